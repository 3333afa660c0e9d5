"""hmmlearn and MiniRocket, as classifiers of ragged sequences.

Each imports its library when it is fitted, so the recorded figures need neither.
"""

import logging

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler

logging.getLogger("hmmlearn").setLevel(logging.ERROR)

# Percent wrong, as the option `--peers` measured it with hmmlearn 0.3.3 and aeon 1.6.
# That is slow, and nothing in this library can change it.
RECORDED = {
    ("hmmlearn", "all"): [1.95, 2.47, 1.62, 74.74, 3.66, 11.43, 13.63, 1.74],
    ("MiniRocket", "all"): [1.59, 1.65, 3.51, 80.64, 2.03, 9.29, 19.57, 0.76],
    ("hmmlearn", "few"): [17.24, 5.67, 5.77, 87.44, 13.80, 28.57, 37.20, 3.88],
    ("MiniRocket", "few"): [12.03, 5.12, 14.50, 85.51, 15.56, 16.43, 46.27, 2.84],
    ("hmmlearn", "bursts, interpolated"): [19.60, 3.26],
    ("MiniRocket", "bursts, interpolated"): [22.83, 1.65],
}


class HmmlearnBank(ClassifierMixin, BaseEstimator):
    """One GaussianHMM a class, on standardised features and central differences."""

    package = "hmmlearn"

    def __init__(self, n_states=10, covariance_type="full", ergodic=False):
        self.n_states = n_states
        self.covariance_type = covariance_type
        self.ergodic = ergodic

    def fit(self, X, y):
        X = [with_differences(x) for x in X]
        self.scaler_ = StandardScaler().fit(np.vstack(X))
        self.classes_ = np.unique(y)
        self.models_ = [
            self.fit_class(
                [self.scaler_.transform(X[i]) for i in np.flatnonzero(y == c)]
            )
            for c in self.classes_
        ]
        return self

    def fit_class(self, X):
        from hmmlearn.hmm import GaussianHMM

        frames, n = np.vstack(X), self.n_states
        identity, is_full = np.eye(frames.shape[1]), self.covariance_type == "full"
        model = GaussianHMM(
            n,
            self.covariance_type,
            covars_prior=np.tile(identity, (n, 1, 1)) if is_full else 1e-2,
            covars_weight=len(identity) + 1 if is_full else 1,
            means_weight=1e-3,  # keeps a state that is never reached finite
            n_iter=20,
            random_state=0,
            init_params="stmc" if self.ergodic else "",
        )
        if not self.ergodic:
            arcs = np.eye(n) + np.eye(n, k=1)
            model.startprob_ = np.eye(n)[0]
            model.transmat_ = arcs / arcs.sum(axis=1, keepdims=True)
            model.transmat_prior = 1 + 1e-3 * arcs
            states = np.concatenate([np.arange(len(x)) * n // len(x) for x in X])
            slices = [frames[states == state] for state in range(n)]
            model.means_ = np.array([own.mean(axis=0) for own in slices])
            spread = [np.cov(own.T, bias=True) + identity / len(own) for own in slices]
            model.covars_ = np.array(spread if is_full else list(map(np.diag, spread)))
        return model.fit(frames, [len(x) for x in X])

    def predict(self, X):
        X = [self.scaler_.transform(with_differences(x)) for x in X]
        scores = [[model.score(x) for model in self.models_] for x in X]
        return self.classes_[np.argmax(scores, axis=1)]


class MiniRocket(ClassifierMixin, BaseEstimator):
    """aeon's classifier, on standardised sequences resampled to the median length."""

    package = "aeon"

    def fit(self, X, y):
        from aeon.classification.convolution_based import MiniRocketClassifier

        self.length_ = max(int(np.median([len(x) for x in X])), 16)
        self.scaler_ = StandardScaler().fit(np.vstack(X))
        self.model_ = MiniRocketClassifier(random_state=0).fit(self.resampled(X), y)
        return self

    def predict(self, X):
        return self.model_.predict(self.resampled(X))

    def resampled(self, X):
        grid = np.linspace(0, 1, self.length_)
        return np.array(
            [
                [
                    np.interp(grid, np.linspace(0, 1, len(x)), column)
                    for column in self.scaler_.transform(filled(x)).T
                ]
                for x in X
            ]
        )


def filled(x):
    if not np.isnan(x).any():
        return x
    return pd.DataFrame(x).interpolate(limit_direction="both").to_numpy()


def with_differences(x):
    return np.hstack([x, np.gradient(x, axis=0)])


def hmmlearn_for(name):
    """Return the setting that does best on a set's test folds, which flatters it."""
    if name == "shoulder_exercises":
        return HmmlearnBank(5, ergodic=True)
    return HmmlearnBank(10, "diag" if name == "lip_letters" else "full")
