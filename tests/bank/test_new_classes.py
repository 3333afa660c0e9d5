"""Classes that a bank has not been taught: telling them, and adding them."""

import gzip
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import patches as oracle
from ragged import strokes
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KernelDensity

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._bank.calibration import Novelty
from skdiffusion._core.fisher.ridge import Ridge, Sample

X, y, _ = strokes(60)
X_TEST, Y_TEST, _ = strokes(90, seed=1)
BANKS = {
    "default": LikelihoodBankClassifier(),
    "hmm": LikelihoodBankClassifier(HMMDensity(3, random_state=0)),
    "mmi": LikelihoodBankClassifier(HMMDensity(3, random_state=0), discriminative=True),
    "fisher": LikelihoodBankClassifier(DiagonalGMMDensity(), fisher=True),
    "gradient": LikelihoodBankClassifier(
        DiagonalGMMDensity(solver="gradient", tol=0.1, random_state=0)
    ),
}


def only(mask, X=X, y=y):
    return [X[i] for i in np.flatnonzero(mask)], y[mask]


@cache
def stored_without(name, label):
    return pickle.dumps(clone(BANKS[name]).fit(*only(y != label)))


def without(name, label=1):
    return pickle.loads(stored_without(name, label))


@pytest.mark.parametrize("name", BANKS)
@pytest.mark.parametrize("label", [0, 1, 2])
def test_a_class_is_sorted_in_and_the_other_members_stay(name, label):
    bank = without(name, label)
    before = bank.score_classes(X_TEST)
    assert bank.add_classes(*only((y == label) & (np.arange(60) < 15))) is bank
    assert_array_equal(bank.classes_, [0, 1, 2])
    assert_array_equal(bank.class_count_, np.where(bank.classes_ == label, 5, 20))
    assert_allclose(bank.class_prior_, bank.class_count_ / 45)
    assert len(bank.estimators_) == len(bank.n_iter_) == 3
    assert_array_equal(np.delete(bank.score_classes(X_TEST), label, axis=1), before)
    assert bank.score(X_TEST, Y_TEST) > 0.95
    if name != "gradient":
        assert pickle.loads(pickle.dumps(bank)).partial_fit(X, y).score(X, y) > 0.95


def test_classes_can_be_added_in_turn_to_a_bank_of_one():
    names = np.array(["m", "a longer name", "z"])[y]
    bank = LikelihoodBankClassifier().fit(only(y == 0)[0], ["m"] * 20)
    for label in (2, 1):
        sequences, labels = only(y == label, y=names)
        bank.add_classes(sequences, pd.Series(labels))
    assert bank.classes_.tolist() == ["a longer name", "m", "z"]
    assert bank.score(X, names) > 0.95


def test_foreign_members_need_no_partial_fit_and_equal_one_fit():
    table = np.array([x.mean(axis=0) for x in X])
    bank = LikelihoodBankClassifier(KernelDensity(bandwidth=0.2))
    whole = clone(bank).fit(table, y)
    bank.fit(table[y == 1], y[y == 1]).add_classes(table[y != 1], y[y != 1])
    assert_allclose(bank.predict_proba(table), whole.predict_proba(table))


@pytest.mark.parametrize("kind", ["static", "sparse"])
def test_a_class_that_only_another_view_can_tell(kind):
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    data = rng.normal(size=(150, 12, 3))
    if kind == "static":
        data[:, :, 0] = (labels + 0.1 * rng.normal(size=150))[:, None]
    else:  # each class has one channel that is measured often
        rates = np.where(labels[:, None] == range(3), 0.95, 0.2)
        data[rng.random(data.shape) > rates[:, None]] = np.nan
    train = np.arange(150) < 90
    bank = LikelihoodBankClassifier(fisher=False)
    bank.fit(*only(train & (labels != 1), data, labels))
    bank.add_classes(*only(train & (labels == 1), data, labels))
    assert bank.score(*only(~train, data, labels)) > 0.85


def test_weights_count_as_copies():
    new, labels = only((y == 1) & (np.arange(60) < 12))
    weighted = without("default").add_classes(
        [*new, X[0]], [*labels, 7], [2, 1, 1, 1, 0]
    )
    copied = without("default").add_classes([new[0], *new], [1, *labels])
    assert_array_equal(weighted.class_count_, copied.class_count_)
    assert_allclose(weighted.predict_proba(X), copied.predict_proba(X), atol=1e-4)


def ridge_with_a_new_target(n_old, n_new):
    """Return rows, their targets, and the ridge that learned the last target later."""
    rng = np.random.default_rng(0)
    codes = np.append(np.arange(n_old) % 2, np.full(n_new, 2))
    scores = rng.normal(size=(3, 400))[codes] + 2 * rng.normal(size=(len(codes), 400))
    n = len(codes)
    data = Sample(np.float32(scores / 45), np.eye(3)[codes], np.ones(n), np.arange(n))
    model = Ridge.start(np.array([400]), np.ones(1), 0.01, np.array([0.5, 0.5, 0]))
    for rows in (codes < 2, codes == 2):
        model, _ = model.updated(Sample(*(values[rows] for values in data)))
    return data, model


def test_a_new_target_equals_one_fit_while_the_memory_holds_all():
    data, model = ridge_with_a_new_target(30, 5)
    new = np.random.default_rng(1).normal(size=(9, 400)) / 20
    expected = oracle.ridge(*data[:3], 0.01, np.array([0.5, 0.5, 0]), new)
    assert_allclose(model.predict(new), expected, atol=0.02)  # the memory is in bytes


def test_a_long_past_does_not_drown_a_few_rows_of_a_new_target():
    data, model = ridge_with_a_new_target(300, 2)
    predicted = model.predict(data.scores)[:, 2]
    assert predicted[-2:].min() > 0.9 and predicted[:-2].max() < 0.25


def test_priors():
    bank = without("hmm").set_params(priors="uniform").add_classes(X[1:2], [1])
    assert_allclose(bank.class_prior_, 1 / 3)
    bank = without("hmm").set_params(priors=[0.3, 0.7])
    with pytest.raises(ValueError, match=r"one for each of \[0, 1, 2\]"):
        bank.add_classes(*only(y == 1))
    bank.set_params(priors=[0.2, 0.1, 0.7]).add_classes(*only(y == 1))
    assert_allclose(bank.class_prior_, [0.2, 0.1, 0.7])


def test_whole_numbers_keep_the_type_of_the_labels():
    assert without("hmm").add_classes(X[:2], [7.0, 7.0]).classes_.dtype.kind == "i"


@pytest.mark.parametrize("name", ["default", "hmm"])
@pytest.mark.parametrize(
    ("sequences", "labels", "message"),
    [
        (X[:2], [1, 2], r"classes \[2\] are already known"),
        (X[:2], ["a", "a"], "are text, but those in classes_ are numbers"),
        (X[:2], [True, True], "are bools"),
        (X[:2], [1], "inconsistent numbers"),
        (X[:2], [1, None], "needs a label"),
        (X[:2], [0.5, 1.5], "Unknown label type"),
        ([x[:, :1] for x in X[:2]], [1, 1], "features"),
    ],
)
def test_bad_input_leaves_the_bank_whole(name, sequences, labels, message):
    bank = without(name)
    before = pickle.dumps(bank)
    with pytest.raises(ValueError, match=message):
        bank.add_classes(sequences, labels)
    assert pickle.dumps(bank) == before


@pytest.mark.parametrize("name", ["default", "hmm"])
def test_a_new_class_cannot_move_a_column_that_was_constant(name):
    data = [
        np.column_stack([x, (label == 1) * x[:, 0]])
        for x, label in zip(X, y, strict=True)
    ]
    bank = clone(BANKS[name]).fit(*only(y != 1, data))
    with pytest.raises(ValueError, match="constant"):
        bank.add_classes(*only(y == 1, data))
    assert_array_equal(bank.classes_, [0, 2])


def test_both_need_a_fit():
    with pytest.raises(NotFittedError):
        LikelihoodBankClassifier().add_classes(X, y)
    with pytest.raises(NotFittedError):
        LikelihoodBankClassifier().score_novelty(X)


@pytest.mark.parametrize("name", ["default", "hmm", "fisher"])
def test_a_class_is_novel_until_it_is_added(name):
    bank = without(name)
    before = bank.score_novelty(X_TEST)
    assert roc_auc_score(Y_TEST == 1, before) > 0.99
    after = bank.add_classes(*only(y == 1)).score_novelty(X_TEST)
    assert np.median(after[Y_TEST == 1]) < before[Y_TEST == 1].min()
    assert_allclose(bank.score_novelty(X_TEST[:1]), after[:1], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(dead|units|constant):UserWarning")
@pytest.mark.parametrize("name", ["default", "hmm"])
def test_what_is_like_nothing_is_novel(name):
    bank, noise = without(name), np.random.default_rng(0).normal(size=(14, 2))
    usual = bank.score_novelty(only(Y_TEST != 1, X_TEST, Y_TEST)[0])
    odd = [noise, 0 * noise, 0 * noise + 5, 1e3 * X[0], 1e-3 * X[0], 1e12 * noise]
    assert bank.score_novelty(odd).min() > usual.max()


def test_one_in_twenty_known_sequences_is_above_one():
    bank = LikelihoodBankClassifier().fit(*strokes(300)[:2])
    novelty = bank.score_novelty(strokes(600, seed=1)[0])
    # Within three standard errors of the two samples together.
    assert np.mean(novelty > 1) == pytest.approx(0.05, abs=0.046)


def test_the_novelty_of_plain_members_follows_its_formula():
    bank = LikelihoodBankClassifier(DiagonalGMMDensity()).fit(X, y)
    for x, novelty in zip(X_TEST[:6], bank.score_novelty(X_TEST[:6]), strict=True):
        _, median, best = sorted(
            norm.logpdf(x, d.means_, np.sqrt(d.variances_)).sum() / len(x) / 2**0.5
            for d in bank.estimators_
        )
        assert novelty == pytest.approx(-best - 2 * np.log(1 + best - median))


def test_the_scales_are_quantiles_of_the_held_out_signs():
    rng = np.random.default_rng(0)
    scores, indicators = rng.normal(size=(2, 41, 1))
    counts = rng.integers(1, 4, 41)
    scores[0] = np.nan

    def scaled(values):
        repeated = np.repeat(values, counts)
        median, end = np.nanquantile(repeated, [0.5, 0.95], method="inverted_cdf")
        return (values - median) / (end - median)

    signs = [scaled(-values[:, 0]).clip(-1, None) for values in (scores, indicators)]
    expected = scaled(signs[0] + signs[1])
    novelty = Novelty.learn(scores, indicators, counts)
    assert_allclose(novelty.score(scores, indicators), expected)


def test_an_impossible_sequence_is_infinitely_novel():
    bank = LikelihoodBankClassifier(CategoricalDensity(alpha=0))
    bank.fit([[[0], [0]], [[1], [1]]], [0, 1])
    assert_array_equal(bank.score_novelty([[[0], [1]], [[1], [1]]]), [np.inf, 0])


def test_banks_of_the_first_release_tell_and_learn_new_classes():
    path = Path(__file__).parents[1] / "stored" / "format1.gz"
    stored = pickle.loads(gzip.decompress(path.read_bytes()))
    for name in ("default bank", "hmm bank", "network bank"):
        bank, known, _, _ = stored[name]
        new = [np.column_stack([x[:, 1], -x[:, 0]]) for x in only(y == 2)[0]]
        assert bank.score_novelty(new).min() > bank.score_novelty(known).max()
        bank.add_classes(new[:10], [-1] * 10)
        assert_array_equal(bank.predict(new[10:]), -1)
        assert_array_equal(bank.predict(known), y[:12])
