"""Small labelled sequences of unequal length, and the estimators to try on them."""

import numpy as np
from sklearn.base import is_classifier
from sklearn.preprocessing import StandardScaler

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FisherScores,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    SequenceMixture,
    StudentTDensity,
)
from skdiffusion.preprocessing import (
    ClockFeatures,
    DeltaFeatures,
    Framewise,
    SequenceScaler,
    TrajectoryFeatures,
)


def strokes(n_sequences=24, seed=0):
    """Return X, y and groups: three classes of noisy curves, from four subjects."""
    rng = np.random.default_rng(seed)
    y, groups = np.arange(n_sequences) % 3, np.arange(n_sequences) // 3 % 4
    X = []
    for label in y:
        t = np.linspace(0, 1, rng.integers(8, 20))
        path = np.column_stack([np.sin((label + 1) * 3 * t), (label - 1) * (t + 1)])
        X.append(path + 0.1 * rng.standard_normal(path.shape))
    return X, y, groups


def densities():
    short = {"max_iter": 3, "tol": 0, "random_state": 0}
    switching = DiffusionNetworkDensity(0, activation="linear", covariance_type="full")
    return {
        "diagonal": DiagonalGMMDensity(2, **short),
        "full": GMMDensity(2, **short),
        "student": StudentTDensity(**short),
        "hmm": HMMDensity(3, **short),
        "ergodic": HMMDensity(2, topology="ergodic", emission=GMMDensity(2), **short),
        "switching": HMMDensity(2, emission=switching, **short),
        "observed": DiffusionNetworkDensity(0, activation="logistic", **short),
        "network": DiffusionNetworkDensity(2, activation="logistic", **short),
        "fast network": DiffusionNetworkDensity(2, n_fast_units=3, **short),
        "clock network": DiffusionNetworkDensity(clock=True, **short),
    }


def outputs(estimator, X):
    """Return the scores or probabilities, or a transformer's stacked frames."""
    if hasattr(estimator, "transform"):
        return np.vstack(estimator.transform(X))
    if is_classifier(estimator):
        return estimator.score_classes(X)
    if not hasattr(estimator, "score_samples"):
        return estimator.predict_proba(X)
    return estimator.score_samples(X)


_SYMBOLS = HMMDensity(2, emission=CategoricalDensity(), max_iter=3, random_state=0)
ESTIMATORS = densities() | {
    "symbols": CategoricalDensity(random_state=0),
    "counts": PoissonDensity(random_state=0),
    "symbol hmm": _SYMBOLS,
    "symbol bank": LikelihoodBankClassifier(_SYMBOLS),
    "default bank": LikelihoodBankClassifier(random_state=0),
    "hmm bank": LikelihoodBankClassifier(densities()["hmm"]),
    "network bank": LikelihoodBankClassifier(densities()["network"]),
    "clusters": SequenceMixture(),
    "hmm mixture": SequenceMixture(densities()["hmm"]),
}
OF_NUMBERS = [name for name in ESTIMATORS if "symbol" not in name and name != "counts"]
TRANSFORMERS = {
    "scaler": SequenceScaler(),
    "deltas": DeltaFeatures(),
    "framewise": Framewise(StandardScaler()),
    "clock": ClockFeatures(),
    "trajectory": TrajectoryFeatures(),
    "fisher": FisherScores(),
    "hmm fisher": FisherScores(densities()["hmm"]),
}
