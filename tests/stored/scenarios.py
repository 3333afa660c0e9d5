"""Models that are stored in the middle of their work, and what each is then asked.

The archives name this module and its classes, and hold the answers of these very
questions. So add to it, but change nothing that a stored scenario uses.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    DiffusionNetworkDensity,
    FrameDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

SHORT = {"max_iter": 3, "tol": 0, "random_state": 0}
FRAMES_SO_FAR = 5  # that a stored filter has taken in


@dataclass(kw_only=True, repr=False, eq=False)
class Spherical(FrameDensity):
    """A user's density with an argument of its own."""

    width: float = 1.0

    def initialize(self, frames, weights, rng):
        return {"centre": np.average(frames, axis=0, weights=weights)}

    def log_density(self, params, frames):
        squares = ((frames - params["centre"]) / self.width) ** 2
        return -(squares + np.log(2 * np.pi * self.width**2)).sum(axis=1) / 2

    def statistics(self, params, frames, weights):
        return {"total": weights @ frames, "count": weights.sum()}

    def maximize(self, params, statistics, alpha):
        if statistics["count"] == 0:
            return params
        return {"centre": statistics["total"] / statistics["count"]}


class Foreign:
    """A density that knows nothing of this library, or of scikit-learn."""

    def fit(self, X):
        self.sum_, self.count_ = 0.0, 0
        return self.partial_fit(X)

    def partial_fit(self, X):
        frames = np.vstack(X)
        self.sum_ = getattr(self, "sum_", 0.0) + frames.sum(axis=0)
        self.count_ = getattr(self, "count_", 0) + len(frames)
        return self

    def score_samples(self, X):
        return np.array([-((x - self.sum_ / self.count_) ** 2).sum() for x in X])


def switching(**settings):
    step = DiffusionNetworkDensity(0, activation="linear", covariance_type="full")
    return HMMDensity(2, emission=step, **SHORT, **settings)


def network(n_hidden=2, **settings):
    sizes = {"n_particles": 20, "n_tracking_particles": 20}
    return DiffusionNetworkDensity(n_hidden, **sizes, **SHORT, **settings)


def with_gaps(X):
    """Hide single entries and one whole frame."""
    X = [x.copy() for x in X]
    for x in X:
        x[2::4, 0] = x[3::4, 1] = x[5] = np.nan
    return X


def with_input(X):
    return [np.column_stack([x, np.cos(np.arange(len(x)))]) for x in with_gaps(X)]


def named(X):
    return [pd.DataFrame(x, columns=["a", "b"]) for x in X]


def timed(X):
    return [pd.DataFrame(x, np.arange(len(x)) ** 1.2, ["a", "b"]) for x in X]


def timed_with_input(X):
    return [
        pd.DataFrame(x, np.arange(len(x)) ** 1.2, ["a", "b", "u"])
        for x in with_input(X)
    ]


def fitted(estimator):
    return lambda X, y: clone(estimator).fit(X, y)


def moved_bank(estimator=None, **settings):
    def make(X, y):
        banks = [
            LikelihoodBankClassifier(estimator, discriminative=flag, **settings)
            for flag in ("auto" if estimator is None else True, False)
        ]
        moved, generative = (bank.fit(X, y).score_classes(X) for bank in banks)
        assert (np.abs(moved - generative).max(axis=0) > 0.1).all()
        return banks[0]

    return make


def moved_and_continued(X, y):
    return moved_bank()(X, y).partial_fit(X[:5], y[:5], past_weight=0.5)


def bank_that_lacks_a_class(estimator=None):
    def make(X, y):
        bank, seen = LikelihoodBankClassifier(estimator), np.flatnonzero(y != 1)
        for batch in np.array_split(seen, 2):
            bank.partial_fit([X[i] for i in batch], y[batch], classes=[0, 1, 2])
        assert bank.estimators_[1] is None
        return bank

    return make


def running(estimator):
    def make(X, y):
        online = clone(estimator).fit(X).online_filter()
        feed(online, X[0], slice(FRAMES_SO_FAR))
        return online

    return make


def feed(online, x, span):
    times = x.index if isinstance(x, pd.DataFrame) else [None] * len(x)
    pairs = zip(np.array(x)[span], times[span], strict=True)
    return [online.update(frame, time=time) for frame, time in pairs]


def routed_pipeline(X, y):
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            SequenceScaler().set_fit_request(sample_weight=False),
            DeltaFeatures(),
            LikelihoodBankClassifier(HMMDensity(2, **SHORT)).set_fit_request(
                sample_weight="trust"
            ),
        )
        return pipeline.fit(X, y, trust=1.0 + y)


def ask_bank(bank, X, y, past_weight=0.7):
    for stage in "stored", "continued":
        yield f"{stage} scores", bank.score_classes(X)
        yield f"{stage} probabilities", bank.predict_proba(X)
        yield f"{stage} classes", bank.predict(X)
        yield f"{stage} counts", bank.class_count_
        bank.partial_fit(X[6:], y[6:], past_weight=past_weight)
    yield "names", getattr(bank, "feature_names_in_", np.array([])).astype(str)


def ask_density(density, X, y):
    for stage in "stored", "continued":
        yield f"{stage} scores", density.score_samples(X)
        yield f"{stage} frames", np.concatenate(density.score_frames(X))
        density.partial_fit(X[6:])
    yield "names", getattr(density, "feature_names_in_", np.array([])).astype(str)


def ask_tracker(density, X, y):
    yield "imputed", np.vstack(density.impute(X[:2]))
    for name, values in density.smooth(X[:1])[0].items():
        yield f"smoothed {name}", np.asarray(values)
    yield from ask_density(density, X, y)


def ask_filter(online, X, y):
    yield "so far", np.array([online.n_frames, online.log_likelihood])
    rows = feed(online, X[0], slice(FRAMES_SO_FAR, None))
    for name in rows[0]:
        yield name, np.array([row[name] for row in rows])
    yield "in all", np.array([online.n_frames, online.log_likelihood])


def ask_pipeline(pipeline, X, y):
    yield "probabilities", pipeline.predict_proba(X)
    with config_context(enable_metadata_routing=True):
        yield "priors", clone(pipeline).fit(X, y, trust=3.0 - y)[-1].class_prior_


# For each: the form of its data, how it is made from them, and what it is asked.
SCENARIOS = {
    "moved bank": (list, moved_bank(), ask_bank),
    "moved bank, continued": (list, moved_and_continued, ask_bank),
    "moved bank, timed": (timed, moved_bank(dt="index"), ask_bank),
    "moved bank, gaps": (with_gaps, moved_bank(), ask_bank),
    "moved hmms, named": (named, moved_bank(HMMDensity(3, **SHORT)), ask_bank),
    "moved mixtures": (list, moved_bank(GMMDensity(2, **SHORT)), ask_bank),
    "moved networks": (list, moved_bank(network(1)), ask_bank),
    "bank without a class": (list, bank_that_lacks_a_class(), ask_bank),
    "hmms without a class": (list, bank_that_lacks_a_class(switching()), ask_bank),
    "foreign bank": (
        list,
        fitted(LikelihoodBankClassifier(Foreign())),
        partial(ask_bank, past_weight=1.0),
    ),
    "custom density": (list, fitted(Spherical(width=2.0)), ask_density),
    "custom emission": (
        named,
        fitted(HMMDensity(2, emission=Spherical(width=2.0), **SHORT)),
        ask_density,
    ),
    "network, inputs": (with_input, fitted(network(input_columns=[2])), ask_tracker),
    "network, named inputs": (
        timed_with_input,
        fitted(network(dt="index", input_columns="u")),
        ask_tracker,
    ),
    "switching, gaps": (with_gaps, fitted(switching()), ask_tracker),
    "filter, hmm": (with_gaps, running(HMMDensity(3, **SHORT)), ask_filter),
    "filter, switching": (with_gaps, running(switching()), ask_filter),
    "filter, observed network": (with_gaps, running(network(0)), ask_filter),
    "filter, hidden units": (with_gaps, running(network()), ask_filter),
    "filter, timed": (
        timed_with_input,
        running(network(dt="index", input_columns="u")),
        ask_filter,
    ),
    "routed pipeline": (list, routed_pipeline, ask_pipeline),
}
