"""The scale of the weights changes nothing, and a class's total sets its prior."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ragged import outputs, strokes
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from skdiffusion import (
    DiffusionNetworkDensity,
    FisherScores,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceMixture,
)
from skdiffusion.datasets import load_japanese_vowels

X, y, _ = strokes(24)
X = [x + np.random.default_rng(0).normal(size=x.shape) for x in X]
BANKS = [
    LikelihoodBankClassifier(),
    LikelihoodBankClassifier(HMMDensity(3), random_state=0),
]


@pytest.mark.parametrize("bank", BANKS)
@pytest.mark.parametrize("weight", [1e-6, 1 / 24, 1234.5])
def test_equal_weights_are_no_weights(bank, weight):
    got, expected = clone(bank).fit(X, y, np.full(24, weight)), clone(bank).fit(X, y)
    assert_allclose(got.predict_log_proba(X), expected.predict_log_proba(X), atol=1e-6)
    got.partial_fit(X[:5], y[:5], sample_weight=np.full(5, 2 * weight))
    expected.partial_fit(X[:5], y[:5], sample_weight=np.full(5, 2))
    assert_allclose(got.predict_log_proba(X), expected.predict_log_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        GMMDensity(2),
        HMMDensity(3),
        DiffusionNetworkDensity(0),
        FisherScores(HMMDensity(2)),
        SequenceMixture(HMMDensity(2)),
    ],
)
def test_weights_that_add_up_to_one_do_not_drown_in_the_prior(model):
    got, expected = (clone(model).set_params(random_state=0) for _ in range(2))
    got.fit(X, y, np.full(24, 1 / 24)), expected.fit(X, y)
    if hasattr(model, "partial_fit"):
        got.partial_fit(X[:5], sample_weight=np.full(5, 0.5 / 24))
        expected.partial_fit(X[:5], sample_weight=np.full(5, 0.5))
    assert_allclose(outputs(got, X), outputs(expected, X), atol=1e-6)


@pytest.mark.parametrize("bank", BANKS)
def test_balanced_weights_are_uniform_priors(bank):
    X, y = load_japanese_vowels(return_X_y=True)
    rows = [i for i in range(270) if i % 30 < (2 if i < 120 else 15)]
    X, y, X_test = [X[i] for i in rows], y[rows], X[270::5]
    expected = clone(bank).set_params(priors="uniform").fit(X, y).predict_proba(X_test)
    for model in (
        clone(bank).fit(X, y, compute_sample_weight("balanced", y)),
        clone(bank).set_params(class_weight="balanced").fit(X, y),
    ):
        assert_allclose(model.predict_proba(X_test), expected, atol=1e-6)


def test_copies_of_a_rare_class_only_raise_its_prior():
    rows = np.r_[0:24, np.tile(np.flatnonzero(y == 1), 3)]
    copied = LikelihoodBankClassifier().fit([X[i] for i in rows], y[rows])
    weighted = LikelihoodBankClassifier(class_weight={1: 4}).fit(X, y)
    assert_allclose(weighted.class_prior_, [1 / 6, 4 / 6, 1 / 6])
    assert_allclose(copied.predict_proba(X), weighted.predict_proba(X), atol=0.01)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ("even", "class_weight"),
        ({"1": 2.0}, "names \\['1'\\]"),
        ({1: -1.0}, "class_weight"),
        (dict.fromkeys(range(3), 0), "zero for every class"),
    ],
)
def test_a_bad_class_weight_is_refused(class_weight, message):
    with pytest.raises(ValueError, match=message):
        LikelihoodBankClassifier(class_weight=class_weight).fit(X, y)
