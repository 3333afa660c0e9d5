"""The labeler's defaults on signed labels, brief events, lost features and dates."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import make_pipeline

from skdiffusion import SequenceLabeler
from skdiffusion._core.sequences import Sequences
from skdiffusion._labeler import smoothing, training
from skdiffusion._labeler.model import evenly_spaced
from skdiffusion.plotting import SegmentDisplay
from skdiffusion.preprocessing import SequenceScaler, labels_to_intervals

SIGNS = np.tile(np.repeat([-1, 0, 1, 0], 20), (3, 1))
LEVELS = np.random.default_rng(0).normal(SIGNS, 0.05)[..., None]


@pytest.fixture(autouse=True)
def few_windows(monkeypatch):
    monkeypatch.setattr(training, "_N_WINDOWS", 600)


def fitted(y, **settings):
    return SequenceLabeler(DummyClassifier(), **settings).fit(LEVELS, y)


def live_answers(labeler, x, delay):
    live = labeler.online_filter(delay)
    answers = [live.update(frame) for frame in x][delay:] + live.pending()
    return np.array([answer.probabilities for answer in answers])


@pytest.mark.parametrize(
    "y",
    [SIGNS, SIGNS * 1.0, SIGNS.astype(str), SIGNS | 1, SIGNS - 1, SIGNS.clip(-1, 0)],
)
def test_where_minus_one_may_be_a_class_the_user_must_say(y):
    with pytest.raises(ValueError, match="unlabelled=None"):
        fitted(y)
    assert_array_equal(fitted(y, unlabelled=None).classes_, np.unique(y))


def test_minus_one_as_a_class_is_fitted_scored_and_drawn():
    model = make_pipeline(SequenceScaler(), SequenceLabeler(unlabelled=None))
    model.fit(LEVELS, SIGNS)
    assert model.score(LEVELS, SIGNS) == np.mean(model.predict(LEVELS) == SIGNS) > 0.97
    ax = Figure().subplots()
    display = SegmentDisplay.from_estimator(model, LEVELS[0], SIGNS[0], ax=ax)
    assert (
        display.true.labels.tolist() == display.found.labels.tolist() == [-1, 0, 1, 0]
    )
    with pytest.raises(ValueError, match="unlabelled"):
        labels_to_intervals(SIGNS[0])


@pytest.mark.parametrize(
    ("names", "unlabelled"),
    [([-1, 0, 1], -1), ([-1, 1, 2], "auto"), ([0, -1, 1], 0), (["?", "a", "b"], "?")],
)
def test_fit_and_score_leave_out_the_same_frames(names, unlabelled):
    y = np.array(names)[SIGNS + 1]
    labeler = fitted(y, unlabelled=unlabelled)
    assert (labeler.unlabelled_, *labeler.classes_) == tuple(names)
    is_right = labeler.predict(LEVELS) == y
    assert labeler.score(LEVELS, y) == pytest.approx(is_right[SIGNS >= 0].mean())


def test_a_first_minus_one_in_the_score_is_not_guessed_at():
    with pytest.raises(ValueError, match="unlabelled"):
        fitted(abs(SIGNS)).score(LEVELS, SIGNS)


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "category", object])
def test_nullable_labels_come_back_as_given(dtype):
    names = np.array([False, True] if dtype == "boolean" else [2**60, 2**60 + 1])
    y = [pd.Series(names[abs(row)], dtype=dtype) for row in SIGNS]
    y[0][:5] = pd.NA
    (found,) = (labeler := fitted(y)).predict(LEVELS[:1])
    assert_array_equal(labeler.classes_, names, strict=True)
    assert found.dtype == names.dtype


def with_events(rng, durations):
    """Long segments differ in a slow pace, and each third is followed by an event."""
    parts = []
    for index in range(3 * len(durations)):
        wave = np.sin(np.arange(600) * (0.05, 0.1)[index % 2] + rng.uniform(0, 7))
        parts.append([wave, np.full(600, index % 2)])
        if index % 3 == 1:
            parts.append(np.outer([23, 2], np.ones(durations[index // 3])))
    x, y = np.hstack(parts)
    return rng.normal(x)[:, None], y.astype(int)


def test_brief_events_are_found_and_slow_classes_still_told_apart():
    rng = np.random.default_rng(0)
    X, y = zip(*(with_events(rng, [n, 100]) for n in (30, 40, 50)), strict=True)
    labeler = SequenceLabeler().fit(X, y)
    x, truth = with_events(rng, range(10, 101, 10))
    (found,) = labeler.predict([x])
    true, own = (labels_to_intervals(np.where(c == 2, 2, -1)) for c in (truth, found))
    assert_allclose([own.starts, own.stops], [true.starts, true.stops], atol=8)
    assert np.mean(found == truth) > 0.9
    assert labeler.durations_[2] < 100
    (expected,) = labeler.predict_proba([x[900:1310]], delay=9)
    assert_allclose(live_answers(labeler, x[900:1310], 9), expected, atol=1e-5)


def test_a_lost_feature_is_not_taken_for_its_mean():
    # The sharpest feature's mean is the level of the middle class.
    rng = np.random.default_rng(0)
    y = np.array([rng.permutation(9) % 3 for _ in range(5)]).repeat(60, axis=1)
    X = rng.normal(y[..., None], [0.02, 0.3, 0.3], (*y.shape, 3))
    labeler = SequenceLabeler().fit(X[:4], y[:4])
    for start, lost in (0, [0]), (0, [1]), (0, [0, 2]), (200, [0]):
        x = X[4].copy()
        x[start:, lost] = np.nan
        assert labeler.score([x], y[4:]) > 0.93
    assert np.mean(live_answers(labeler, x, 10).argmax(axis=1) == y[4]) > 0.9


def test_the_chain_grows_as_the_classes_do():
    for n_classes in 50, 500:
        order = np.random.default_rng(0).permutation(n_classes)
        successors = smoothing.learn_successors([order], n_classes)
        durations = np.full(n_classes, 100.0)
        arcs, emitters = smoothing.duration_chain(successors, durations, durations)
        assert_allclose(arcs.sum(axis=1), 1)
        assert len(emitters) <= 1001
        assert np.count_nonzero(arcs) <= 2 * (len(emitters) + n_classes)


def test_a_delay_beyond_the_memory_is_refused():
    with pytest.raises(ValueError, match="delay=1000000000 would need"):
        fitted(SIGNS + 1).online_filter(delay=10**9)


def test_uneven_times_are_resampled_and_long_pauses_left_blank():
    times = np.array([0, 0.5, 2, 2.5, 4, 1e6, 1e6 + 1])
    data = Sequences.from_lengths(3 * times[:, None], [7])
    ((frames, places),) = evenly_spaced(replace(data, times=times))
    assert places.tolist() == [0, 0, 2, 2, 4, 260, 261]
    assert_allclose(frames[:, 0], [0, 3, 6, 9, 12, *[np.nan] * 255, 3e6, 3e6 + 3])


def test_uneven_dates_tell_a_pace_from_a_rate_of_sampling():
    # Frame by frame both classes are the same wave, since one is sampled half as often.
    rng, X = np.random.default_rng(0), []
    y = np.array([np.arange(k, k + 6) % 2 for k in range(5)])
    y = [row.repeat(rng.integers(40, 120, 6)) for row in y]
    for codes in y:
        seconds = np.cumsum((1 + codes) * rng.uniform(0.9, 1.1, len(codes)))
        wave = rng.normal(np.sin(0.5 * np.arange(len(codes))), 0.05)
        X.append(pd.DataFrame({"x": wave}, pd.to_datetime(seconds, unit="s")))
    labeler = SequenceLabeler().fit(X[:4], y[:4])
    assert labeler.score(X[4:], y[4:]) > 0.95
    assert labeler.score(X[4:], y[4:], delay=10) > 0.9

    # Live, a long pause is as in a whole recording; without dates, gaps are as usual.
    x = X[4][:150].copy()
    x.index += pd.to_timedelta(100 * (np.arange(150) > 70), unit="s")
    for delay in 0, 10:
        live, answers = labeler.online_filter(delay), []
        for start, stop in pairwise([0, *range(1, 9), 60, 71, 72, 75, 150]):
            answers += live.extend(x[start:stop])
        found = [answer.probabilities for answer in answers[delay:] + live.pending()]
        assert_allclose(found, labeler.predict_proba([x], delay)[0], atol=1e-5)
    with pytest.raises(ValueError, match="Pass `time`"):
        live.update([0.0])
    gap = labeler._schema.date_gap
    x.index = pd.to_timedelta(gap * np.arange(150), unit="s")
    found = live_answers(labeler, x.to_numpy(), 10)
    assert_allclose(found, labeler.predict_proba([x], 10)[0], atol=1e-3)
