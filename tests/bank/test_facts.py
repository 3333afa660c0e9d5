"""The view of static columns, and of the facts that cleaning takes from a path."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ragged import strokes
from scipy import stats
from waves import fitted, noise, recalls, stalled, with_gaps, with_spike

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._bank.views import facts
from skdiffusion._bank.views.base import Batch, TrainingSet
from skdiffusion._core.features.cleaning import Cleaned
from skdiffusion._core.numerics.neighbours import Examples, Neighbours
from skdiffusion._core.sequences import Sequences


def batch_of(values):
    data = Sequences.from_lengths(values, np.ones(len(values), dtype=int))
    facts, faults = np.zeros((len(values), 8)), np.zeros(values.shape, dtype=bool)
    return Batch(values, data, cleaning_result=Cleaned(data, values, facts, faults))


def labelled(values, codes, blocks=None):
    blocks = np.arange(len(codes)) if blocks is None else blocks
    return TrainingSet(
        **vars(batch_of(values)), codes=codes, n_classes=3, blocks=blocks
    )


def learned(values, codes, blocks=None):
    return facts.learn(labelled(values, codes, blocks))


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
    got = facts._naive_evidence(learned(values, codes).view.moments, new)
    assert_allclose(got, expected - expected.mean(axis=1, keepdims=True), atol=0.01)


def test_held_out_evidence_is_that_of_a_fit_without_the_block():
    (values, codes), blocks = table(), np.arange(30) // 6
    view = learned(values[6:], codes[6:]).view
    got = learned(values, codes, blocks).out_of_fold[:6]
    assert_allclose(got, view.evidence(batch_of(values[:6])))


def test_batches_add_up():
    values, codes = table()
    view = learned(values[:10], codes[:10]).view
    view = view.updated(labelled(values[10:], codes[10:]), 1.0)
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


def test_a_ratio_is_of_the_observed_and_the_expected_counts_nearby():
    rng = np.random.default_rng(0)
    points, logits = rng.normal(size=(9, 3)), rng.normal(size=(9, 3))
    codes, weights, blocks = np.arange(9) % 3, rng.uniform(1, 2, 9), np.arange(9) // 2
    ranks = [[weights @ ((x < v) + (x == v) / 2) for v in x] for x in points.T]
    spans = (points - points.min(axis=0)) / np.ptp(points, axis=0)
    places = (np.transpose(ranks) / weights.sum() + spans) / 2
    observed, expected = np.full((2, 9, 3), 0.5)
    for i, j in np.argwhere(blocks[:, None] != blocks):
        steps = (places[i] - places[j])[[0, 2]] / [0.2, 0.3]
        weight = weights[j] * np.exp(-steps @ steps / 2)
        observed[i, codes[j]] += weight
        expected[i] += weight * np.exp(logits[j]) / np.exp(logits[j]).sum()
    model = Neighbours(np.array([0, 2]), np.array([0.2, 0.3]), 0.5)
    got = model.log_ratios(
        Examples(points, codes, weights, blocks), logits, points, blocks
    )
    assert_allclose(got, np.log(observed / expected))


@pytest.mark.parametrize("seed", range(5))
def test_no_column_of_noise_is_chosen(seed):
    values = np.random.default_rng(seed).normal(size=(90, 6)).round()
    assert not learned(values, np.arange(90) % 3).view.neighbours.columns.size


def longer(x, is_marked, rng):
    return noise(rng.integers(55, 65) if is_marked else rng.integers(40, 50), rng)


def with_code(x, is_marked, rng):
    return with_static([x], [[2 * rng.integers(5) + is_marked]])[0]


def with_flags(x, is_marked, rng):
    flag = rng.integers(2)
    return with_static([x], [[flag, *rng.normal(size=17), flag ^ is_marked]])[0]


@pytest.mark.parametrize("change", [longer, with_gaps, with_code, with_flags])
def test_a_fact_tells_the_classes_apart(change):
    assert min(recalls(change, share=0.5)) > 0.95


def test_a_fact_finds_a_rare_class():
    assert min(recalls(with_gaps, share=0.08)) > 0.9


@pytest.mark.parametrize("mark", [with_spike(60), stalled(), stalled(0.0)])
def test_a_class_that_comes_later_is_known_by_what_cleaning_removes(mark):
    bank, X = fitted()
    rng = np.random.default_rng(0)
    marked = [mark(x, True, rng) for x in X]
    bank.add_classes(marked[::5], np.full(16, -1))
    assert np.mean(bank.predict(marked[1::5] + marked[2::5]) == -1) > 0.85
    assert np.mean(bank.predict(X[1::5] + X[2::5]) == -1) < 0.05


@pytest.mark.parametrize("change", [with_spike(60), with_spike(-5000), stalled()])
def test_what_cleaning_removes_is_novel(change):
    (bank, X), rng = fitted(), np.random.default_rng(0)
    assert np.mean(bank.score_novelty(X) > 1) < 0.15
    assert (bank.score_novelty([change(x, True, rng) for x in X]) > 1).all()


def test_padding_is_not_novel():
    bank, X = fitted()
    padded = [np.pad(x, [(0, 80 - len(x)), (0, 0)]) for x in X]
    assert_allclose(bank.score_novelty(padded), bank.score_novelty(X))
