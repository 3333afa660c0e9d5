"""The view of columns that are constant within each sequence."""

import pickle

import numpy as np
from numpy.testing import assert_allclose
from ragged import strokes
from scipy import stats

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._bank.views import static
from skdiffusion._bank.views.base import Batch, Lesson
from skdiffusion._core.features.cleaning import Cleaned
from skdiffusion._core.sequences import Sequences


def batch_of(values):
    data = Sequences.from_lengths(values, np.ones(len(values), dtype=int))
    return Batch(values, data, cleaning_result=Cleaned(data, values))


def learned(values, codes, blocks=None):
    blocks = np.arange(len(codes)) if blocks is None else blocks
    lesson = Lesson(
        batch=batch_of(values), codes=codes, n_classes=3, blocks=blocks, seed=0
    )
    return static.learn(lesson)


def table(n_rows=30):
    rng, codes = np.random.default_rng(0), np.arange(n_rows) % 3
    values = rng.normal(codes[:, None] * [1, 0.5], 0.5)
    values[::7, 1] = np.nan
    return values, codes


def with_static(X, values):
    pairs = zip(X, values, strict=True)
    return [np.hstack([x, np.tile(row, (len(x), 1))]) for x, row in pairs]


def test_with_much_data_the_evidence_is_that_of_students_t():
    values, codes = table(30_000)
    new, expected = np.array([[0.3, 1.0], [2.5, np.nan]]), np.zeros((2, 3))
    for code in range(3):
        own = values[codes == code]
        law = stats.t(4, np.nanmean(own, axis=0), np.nanstd(own, axis=0))
        expected[:, code] = np.nansum(law.logpdf(new), axis=1)
    got = learned(values, codes).view.evidence(batch_of(new))
    assert_allclose(got, expected - expected.mean(axis=1, keepdims=True), atol=0.01)


def test_held_out_evidence_is_that_of_a_fit_without_the_block():
    (values, codes), blocks = table(), np.arange(30) // 6
    view = learned(values[6:], codes[6:]).view
    got = learned(values, codes, blocks).held_out[:6]
    assert_allclose(got, view.evidence(batch_of(values[:6])))


def test_batches_add_up():
    values, codes = table()
    view = learned(values[:10], codes[:10]).view
    view = view.updated(batch_of(values[10:]), codes[10:], 1.0)
    assert_allclose(view.moments, learned(values, codes).view.moments)


def test_useless_columns_cost_nothing():
    rng = np.random.default_rng(0)
    (X, y, groups), (X_test, y_test, new_groups) = strokes(48), strokes(150, seed=1)
    X, X_test = ([x + rng.normal(size=x.shape) for x in part] for part in (X, X_test))
    plain = LikelihoodBankClassifier(random_state=0).fit(X, y).score(X_test, y_test)
    numbers = rng.normal(size=(8, 3))
    bank = LikelihoodBankClassifier(random_state=0)
    bank.fit(with_static(X, numbers[groups]), y)
    X_test = with_static(X_test, numbers[4 + new_groups])
    assert bank.score(X_test, y_test) >= plain - 0.02


def test_a_useful_column_tells_apart_what_the_paths_do_not():
    X, y, _ = strokes(120)
    is_old = np.arange(120) // 3 % 2
    ages = np.random.default_rng(0).normal(30 + 30 * is_old, 5)
    X, y = with_static(X, ages), y + 3 * is_old
    bank = LikelihoodBankClassifier(random_state=0).fit(X[:48], y[:48])
    assert bank.score(X[48:], y[48:]) > 0.9
    bank = pickle.loads(pickle.dumps(bank)).partial_fit(X[48:72], y[48:72])
    assert bank.score(X[72:], y[72:]) > 0.9
