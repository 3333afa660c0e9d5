"""A fitted pipeline, live: its answers are those for the transformed sequence."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceAnomalyDetector,
    SequenceLabeler,
    online_filter,
)
from skdiffusion.preprocessing import (
    ChannelsFirst,
    ClockFeatures,
    DeltaFeatures,
    Framewise,
    SequenceScaler,
    TrajectoryFeatures,
)

RNG = np.random.default_rng(0)
X, Y = list(RNG.normal(size=(6, 30, 3)).cumsum(axis=1)), [0, 1] * 3
HOLED = np.where(RNG.random((30, 3)) < 0.1, np.nan, X[0])
SHORT = {"max_iter": 2, "tol": 0, "random_state": 0}
EDGES = [0, 1, 1, 2, 9, 10, 1000]


def hmm():
    return HMMDensity(2, **SHORT)


def dated(x, seconds):
    return pd.DataFrame(x, pd.to_datetime(seconds, unit="s"), list("abc"))


def in_blocks(live, x):
    answers = [a for i, j in pairwise(EDGES) for a in live.extend(x[i:j])]
    assert len(answers) == live.n_frames == len(x)
    assert answers[: live.delay] == [None] * min(live.delay, len(x))
    return answers[live.delay :] + live.pending()


def assert_same(answers, expected):
    assert len(answers) == len(expected)
    for name in expected[0]:
        found = [answer[name] for answer in answers]
        assert_allclose(found, [each[name] for each in expected], rtol=1e-6, atol=1e-5)


def of_whole(pipeline, x):
    return pipeline[-1].online_filter().extend(pipeline[:-1].transform([x])[0])


@pytest.mark.parametrize(
    ("steps", "delay"),
    [
        ([SequenceScaler(), Framewise(PCA(2))], 0),
        ([DeltaFeatures("backward", order=2)], 0),
        ([DeltaFeatures(), SequenceScaler()], 1),
        ([DeltaFeatures(width=2, order=2, dt=0.1)], 4),
        ([DeltaFeatures(), Framewise(PCA(2)), DeltaFeatures(width=3)], 4),
    ],
)
def test_the_answers_are_those_of_the_transformed_sequence(steps, delay):
    pipeline = make_pipeline(*steps, hmm()).fit(X)
    for x in X[0][:1], X[0][:3], HOLED:
        live, expected = online_filter(pipeline), of_whole(pipeline, x)
        assert (live.delay, live.pending()) == (delay, [])
        assert_same(in_blocks(live, x), expected)
        live, answers = online_filter(pipeline), []
        for frame in x:
            answers.append(live.update(frame))
            live.pending()  # which must leave no trace
        assert_same(answers[delay:] + live.pending(), expected)


@pytest.mark.parametrize("last", ["auto", "index", 1.0])
@pytest.mark.parametrize("first", ["auto", "index", 1.0])
def test_each_step_reads_the_times_in_its_own_way(first, last):
    rng = np.random.default_rng(1)
    data = [dated(x, rng.uniform(1, 5, 30).cumsum()) for x in X]
    network = DiffusionNetworkDensity(0, activation="linear", dt=last, **SHORT)
    steps = SequenceScaler(), DeltaFeatures(order=2, dt=first), Framewise(PCA(2))
    pipeline, x = make_pipeline(*steps, network).fit(data), data[0]
    assert_same(in_blocks(online_filter(pipeline), x), of_whole(pipeline, x))


def test_a_gap_in_even_dates_counts_where_the_times_are_known():
    network = DiffusionNetworkDensity(0, activation="linear", dt="index", **SHORT)
    data = [dated(x, 2 * np.arange(30)) for x in X]
    pipeline = make_pipeline(DeltaFeatures(), network).fit(data)
    x = data[0].iloc[np.arange(30) % 7 != 3]
    assert_same(in_blocks(online_filter(pipeline), x), of_whole(pipeline, x))


def test_a_refused_block_leaves_no_trace():
    network = DiffusionNetworkDensity(0, activation="linear", dt="index", **SHORT)
    capped = FunctionTransformer(lambda x: np.where(x > 1e3, np.inf, x))
    data = [dated(x, np.arange(30)) for x in X]
    pipeline = make_pipeline(Framewise(capped), DeltaFeatures(), network).fit(data)
    live, x = online_filter(pipeline), data[0]
    answers = live.extend(x[:5])
    for block, message in [
        (x[4:5], "not later"),
        (x[5:9].to_numpy(), "Pass `time`"),
        (x[5:9][list("cba")], "feature names"),
        (x[5:9] + 1e4, "'framewise' .* infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            live.extend(block)
    answers += [live.update(row, time=time) for time, row in x[5:].iterrows()]
    assert_same(answers[1:] + live.pending(), of_whole(pipeline, x))


def test_searches_nested_and_frozen_steps_and_channels_first():
    cases, bank = [x.T for x in X], LikelihoodBankClassifier(hmm())
    frozen = FrozenEstimator(SequenceScaler().fit(X))
    inner = Pipeline([("none", None), ("deltas", DeltaFeatures()), ("bank", bank)])
    pipeline = make_pipeline(ChannelsFirst(), "passthrough", frozen, inner)
    search = GridSearchCV(pipeline, {"pipeline__deltas__width": [2]}, cv=2)
    with pytest.raises(NotFittedError, match="GridSearchCV"):
        online_filter(search)
    live = online_filter(search.fit(cases, Y))
    expected = of_whole(search.best_estimator_[-1], frozen.transform(X)[0])
    search.best_estimator_.set_params(pipeline__deltas__width=1).fit(cases[:4], Y[:4])
    assert live.delay == 2
    assert_same(in_blocks(live, X[0]), expected)


def test_an_estimator_alone_may_take_symbols():
    words = [list("abcabba"), list("ccab")]
    model = HMMDensity(2, emission=CategoricalDensity(), **SHORT).fit(words)
    live = online_filter(model)
    assert (live.delay, len(in_blocks(live, words[0]))) == (0, 7)
    assert_allclose(live.final_filter.log_likelihood, model.score_samples(words)[0])


def test_the_delay_of_a_labeler_or_a_detector_is_added():
    labels = [np.arange(30) // 10 % 2] * 6
    labeler = SequenceLabeler(LikelihoodBankClassifier(DiagonalGMMDensity()))
    pipeline = make_pipeline(DeltaFeatures(), labeler).fit(X, labels)
    live = online_filter(pipeline, delay=3)
    found = [answer.probabilities for answer in in_blocks(live, HOLED)]
    assert live.delay == 4
    assert_allclose(found, pipeline.predict_proba([HOLED], delay=3)[0], atol=1e-5)

    detector = SequenceAnomalyDetector(DiagonalGMMDensity())
    pipeline, x = make_pipeline(DeltaFeatures(), detector).fit(X), np.vstack(X)
    found = [answer.score for answer in in_blocks(online_filter(pipeline), x)]
    assert_allclose(found, detector.score_frames(pipeline[0].transform([x]))[0])


def test_a_stored_filter_is_plain_bounded_and_goes_on():
    pipeline = make_pipeline(DeltaFeatures(), SequenceScaler(), hmm()).fit(X)
    live = online_filter(pipeline)
    live.extend(HOLED[:9])
    stored, size = skops.io.dumps(live), len(pickle.dumps(live))
    trusted = skops.io.get_untrusted_types(data=stored)
    assert not any("._" in name for name in trusted)
    for copy in skops.io.loads(stored, trusted), pickle.loads(pickle.dumps(live)):
        answers = copy.extend(HOLED[9:]) + copy.pending()
        assert_same(answers, of_whole(pipeline, HOLED)[8:])
    live.extend(np.vstack(X))
    assert len(pickle.dumps(live)) < size + 64


class Reversing(SequenceScaler):
    def transform(self, X):
        return [x[::-1] for x in super().transform(X)]


@pytest.mark.parametrize(
    ("step", "error", "advice"),
    [
        (ClockFeatures(2), ValueError, "clock=True"),
        (TrajectoryFeatures(causal=True), ValueError, "LikelihoodBankClassifier"),
        (FunctionTransformer(), TypeError, "Framewise"),
        (Reversing(), TypeError, "Framewise"),
        (ChannelsFirst(), TypeError, "first step"),
    ],
)
def test_a_step_that_cannot_run_live_is_refused_by_its_name(step, error, advice):
    inner = Pipeline([("scale", SequenceScaler()), ("culprit", step)])
    pipeline = Pipeline([("front", inner), ("hmm", hmm())]).fit(X)
    with pytest.raises(error, match=f"'front__culprit' .*{advice}"):
        online_filter(pipeline)


def test_the_last_step_must_be_fitted_and_have_a_filter():
    with pytest.raises(NotFittedError):
        online_filter(make_pipeline(DeltaFeatures(), hmm()))
    with pytest.raises(TypeError, match=r"'deltafeatures' .* has no online filter"):
        online_filter(make_pipeline(DeltaFeatures()).fit(X))
