"""scikit-learn's own checks, which see one-frame sequences alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FisherScores,
    GammaDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    SequenceAnomalyDetector,
    SequenceMixture,
    StudentTDensity,
)


@pytest.mark.filterwarnings("ignore:X is a plain table")
@parametrize_with_checks(
    [
        CategoricalDensity(),
        DiagonalGMMDensity(),
        DiagonalGMMDensity(3),
        GMMDensity(2),
        GammaDensity(),
        PoissonDensity(),
        StudentTDensity(),
        HMMDensity(),
        HMMDensity(2, topology="ergodic", emission=CategoricalDensity()),
        HMMDensity(2, emission=DiffusionNetworkDensity(0)),
        DiffusionNetworkDensity(),
        DiffusionNetworkDensity(clock=True),
        FisherScores(),
        FisherScores(DiagonalGMMDensity(2)),
        LikelihoodBankClassifier(),
        LikelihoodBankClassifier(DiagonalGMMDensity(2)),
        LikelihoodBankClassifier(DiffusionNetworkDensity(max_iter=2)),
        SequenceAnomalyDetector(),
        SequenceMixture(),
        SequenceMixture(DiagonalGMMDensity()),
    ]
)
def test_scikit_learn_check(estimator, check):
    name = check.func.__name__
    if get_tags(estimator).input_tags.categorical and "equivalence_on_dense" in name:
        # This check ignores the tag and passes fractions, which are no symbols.
        # The next test makes its comparison on codes.
        with pytest.raises(ValueError, match="Fractional values"):
            check(estimator)
    else:
        check(estimator)


def test_weights_on_symbols_repeat_or_remove():
    rng = np.random.default_rng(0)
    X, weights = rng.integers(4, size=(15, 6, 2)), rng.integers(4, size=15)
    for model in (
        CategoricalDensity(),
        PoissonDensity(),
        HMMDensity(2, emission=CategoricalDensity(), random_state=0),
    ):
        weighted = model.fit(X, sample_weight=weights).score_samples(X)
        assert_allclose(model.fit(X.repeat(weights, axis=0)).score_samples(X), weighted)
