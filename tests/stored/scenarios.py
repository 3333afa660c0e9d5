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
    CategoricalDensity,
    ColumnDensity,
    DiffusionNetworkDensity,
    FisherScores,
    FrameDensity,
    GammaDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    SequenceAnomalyDetector,
    SequenceLabeler,
    SequenceMixture,
    StudentTDensity,
    VonMisesDensity,
    online_filter,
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


def with_age(X):
    return [np.column_stack([x, np.full(len(x), 20.0 + len(x))]) for x in X]


def sparse(X):
    """Keep one entry in three."""
    kept = [np.arange(x.size).reshape(x.shape) % 3 == 0 for x in X]
    return [np.where(mask, x, np.nan) for x, mask in zip(X, kept, strict=True)]


def mixed(X):
    """Return a number, a count and a word in each frame."""
    return [
        pd.DataFrame(
            {"a": a, "n": np.floor(abs(b)), "w": np.where(b > 0, "up", "down")}
        )
        for a, b in (x.T for x in X)
    ]


def recordings(X, y):
    """Join the sequences into four recordings, with a label for each frame."""
    labels = [np.full(len(x), label) for x, label in zip(X, y, strict=True)]
    return [[np.concatenate(each[i::4]) for i in range(4)] for each in (X, labels)]


def linear(n_hidden=1, **settings):
    return DiffusionNetworkDensity(n_hidden, activation="linear", **SHORT, **settings)


def mixed_hmm():
    parts = [
        ("number", StudentTDensity(), "a"),
        ("count", PoissonDensity(), "n"),
        ("word", CategoricalDensity(), "w"),
    ]
    return HMMDensity(2, emission=ColumnDensity(parts), topology="ergodic", **SHORT)


def labeler(estimator=None):
    def make(X, y):
        return SequenceLabeler(estimator, random_state=0).fit(*recordings(X, y))

    return make


def running_classifier(make):
    def run(X, y):
        model = make(X, y)
        delay = {"delay": 2} if isinstance(model, SequenceLabeler) else {}
        online = model.online_filter(**delay)
        for frame in X[0][:FRAMES_SO_FAR]:
            online.update(frame)
        return online

    return run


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


def ask_default_bank(bank, X, y):
    yield "novelty", bank.score_novelty(X)
    for name, values in bank.decode([np.vstack(X[:3])])[0].items():
        yield f"decoded {name}", np.asarray(values)
    yield from ask_running_classifier(bank.online_filter(), X, y)
    bank.add_classes([x[::-1] for x in X[:6]], np.full(6, 3))
    yield from ask_bank(bank, X, y)


def ask_running_classifier(online, X, y):
    rows = [online.update(frame) for frame in X[0][FRAMES_SO_FAR:]]
    yield "online probabilities", np.array([row.probabilities for row in rows])


def ask_labeler(labeler, X, y):
    streams, _ = recordings(X, y)
    for delay in None, 3:
        yield f"delay {delay}", np.vstack(labeler.predict_proba(streams[:2], delay))


def ask_clusters(mixture, X, y):
    yield "probabilities", mixture.predict_proba(X)
    yield "labels", mixture.labels_


def ask_scores(transformer, X, y):
    scores = transformer.transform(X[:6]).astype(float)
    yield "products", scores @ scores.T


def ask_pipeline(pipeline, X, y):
    yield "probabilities", pipeline.predict_proba(X)
    with config_context(enable_metadata_routing=True):
        yield "priors", clone(pipeline).fit(X, y, trust=3.0 - y)[-1].class_prior_


def tracks(X):
    """Return a length, an angle and a covariate in each frame."""
    return [
        np.column_stack([np.abs(a).round(1), np.angle(np.exp(1j * b)), np.roll(a, 1)])
        for a, b in (x.T for x in X)
    ]


def walk():
    parts = [("step", GammaDensity(), 0), ("turn", VonMisesDensity(), 1)]
    return HMMDensity(
        2,
        emission=ColumnDensity(parts),
        topology="ergodic",
        transition_columns=2,
        **SHORT,
    )


def words(X):
    """Give the sequences a common course, so that they have a beginning and an end."""
    return [x + 9 * np.cos(np.linspace(0, [3, 6], len(x))) for x in X]


def few(X):
    return X[:12]


def running_pipeline(X, y):
    bank = LikelihoodBankClassifier(DiffusionNetworkDensity(clock=True, **SHORT))
    online = online_filter(
        make_pipeline(DeltaFeatures(), SequenceScaler(), bank).fit(X, y)
    )
    online.extend(X[0][:FRAMES_SO_FAR])
    return online


def running_detector(X, y):
    online = SequenceAnomalyDetector(random_state=0).fit(X).online_filter()
    online.extend(X[0])
    return online


def ask_running_detector(online, X, y):
    rows = online.extend(np.vstack(X[1:4])) + online.pending()
    yield "online scores", np.array([row.score for row in rows if row is not None])


def ask_detector(detector, X, y):
    new = [x[::-1] for x in X[:4]]
    yield "scores", detector.score_samples(new)
    yield "frames", np.concatenate(detector.score_frames(new))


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
    "default bank, all jobs": (
        list,
        fitted(LikelihoodBankClassifier()),
        ask_default_bank,
    ),
    "bank, static column": (with_age, fitted(LikelihoodBankClassifier()), ask_bank),
    "bank, sparse": (sparse, fitted(LikelihoodBankClassifier()), ask_bank),
    "filter, bank": (
        list,
        running_classifier(fitted(LikelihoodBankClassifier())),
        ask_running_classifier,
    ),
    "labeler": (list, labeler(), ask_labeler),
    "labeler, hmms": (
        list,
        labeler(LikelihoodBankClassifier(HMMDensity(2, **SHORT))),
        ask_labeler,
    ),
    "filter, labeler": (list, running_classifier(labeler()), ask_running_classifier),
    "clusters": (
        lambda X: X[:12],
        fitted(SequenceMixture(random_state=0)),
        ask_clusters,
    ),
    "clusters, hmms": (
        list,
        fitted(SequenceMixture(HMMDensity(2, **SHORT), random_state=0)),
        ask_clusters,
    ),
    "patch scores": (list, fitted(FisherScores()), ask_scores),
    "hmm scores": (list, fitted(FisherScores(HMMDensity(2, **SHORT))), ask_scores),
    "mixed columns": (mixed, fitted(mixed_hmm()), ask_density),
    "hmm, rules": (
        with_gaps,
        fitted(HMMDensity(2, min_duration=2, tied="variances", **SHORT)),
        ask_tracker,
    ),
    "hmm, stationary": (
        list,
        fitted(HMMDensity(2, topology="ergodic", startprob_init="stationary", **SHORT)),
        ask_density,
    ),
    "linear, noisy": (with_gaps, fitted(linear(measurement_noise=True)), ask_tracker),
    "linear, exact step": (
        timed,
        fitted(linear(dt="index", step="exact")),
        ask_tracker,
    ),
    "linear, lags": (with_gaps, fitted(linear(n_lags=2)), ask_tracker),
    "state dispersion": (list, fitted(network(0, state_dispersion=True)), ask_density),
    "filter, linear": (with_gaps, running(linear(measurement_noise=True)), ask_filter),
    "words, all jobs": (words, fitted(LikelihoodBankClassifier()), ask_default_bank),
    "hmm, covariates": (tracks, fitted(walk()), ask_tracker),
    "default drift": (
        with_input,
        fitted(
            DiffusionNetworkDensity(
                1, n_fast_units=2, horizon=2, input_columns=2, **SHORT
            )
        ),
        ask_tracker,
    ),
    "clock": (
        with_gaps,
        fitted(DiffusionNetworkDensity(clock=True, **SHORT)),
        ask_tracker,
    ),
    "detector": (few, fitted(SequenceAnomalyDetector(random_state=0)), ask_detector),
    "filter, detector": (few, running_detector, ask_running_detector),
    "filter, pipeline": (list, running_pipeline, ask_running_classifier),
}
# Later formats store none of these. Default banks are large, so others stand for the
# last four, and their members do not take the step that the first four are about.
RETIRED = {
    "moved bank",
    "moved bank, continued",
    "moved bank, timed",
    "moved bank, gaps",
    "bank without a class",
    "bank, static column",
    "default bank, all jobs",
    "filter, bank",
}
