"""The recipe's front end and the clock, against loops over single sequences."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import strokes
from sklearn.utils.estimator_checks import parametrize_with_checks

from skdiffusion._core.features import trajectories
from skdiffusion._core.sequences import Sequences
from skdiffusion.preprocessing import ClockFeatures, TrajectoryFeatures

LENGTHS = [13, 1, 2, 27, 10]


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(n, 2)).cumsum(axis=0) for n in LENGTHS]


@pytest.fixture
def times():
    rng = np.random.default_rng(1)
    return [np.append(0, rng.uniform(0.1, 3, n - 1).cumsum()) for n in LENGTHS]


def pack(X, times=None):
    stacked = None if times is None else np.concatenate(times)
    return Sequences.from_lengths(np.vstack(X), [len(x) for x in X], stacked)


def at(new, old, x):
    return np.column_stack([np.interp(new, old, column) for column in x.T])


@pytest.mark.filterwarnings("ignore:X is a plain table")
@parametrize_with_checks([ClockFeatures(), TrajectoryFeatures()])
def test_scikit_learn_check(estimator, check):
    check(estimator)


def test_interpolation_is_linear_in_time(X, times):
    rng = np.random.default_rng(2)
    holed = [np.where(rng.random(x.shape) < 0.5, np.nan, x) for x in X]
    holed[2][:, 0] = np.nan
    expected = [
        pd.DataFrame(x, t).interpolate("index", limit_direction="both")
        for x, t in zip(holed, times, strict=True)
    ]
    got = trajectories.interpolated(pack(holed, times))
    assert_allclose(got.frames, np.vstack(expected))


def test_an_even_grid_spans_each_sequence(X, times):
    expected = [
        at(np.linspace(0, t[-1], int(np.ceil(t[-1] / 0.7)) + 1), t, x)
        for x, t in zip(X, times, strict=True)
    ]
    got = trajectories.on_grid(pack(X, times), 0.7)
    assert_allclose(got.frames, np.vstack(expected), atol=1e-10)


def test_a_long_pause_counts_as_twenty_steps():
    data = pack([np.arange(3.0)[:, None]], [np.array([0, 1, 1e9])])
    assert_array_equal(trajectories.on_grid(data, 1.0).lengths, [22])


def test_blocks_and_their_texture(X):
    expected = []
    for x in X:
        n_blocks, steps = -(-len(x) // 4), np.diff(x, axis=0, prepend=x[:1])
        for k in range(n_blocks):
            own = slice(k * len(x) // n_blocks, (k + 1) * len(x) // n_blocks)
            expected.append([x[own].mean(0), x[own].var(0), (steps[own] ** 2).mean(0)])
    coarse, texture = trajectories.coarsened(pack(X), 4)
    assert_allclose(coarse.frames, np.array(expected)[:, 0])
    powers = np.exp(np.stack(texture, axis=1)) - 1e-4
    assert_allclose(powers, np.array(expected)[:, 1:], atol=1e-12)


def test_velocity_and_displacement(X):
    slopes = [np.gradient(x, axis=0) if len(x) > 1 else 0 * x for x in X]
    assert_allclose(trajectories.velocity(pack(X)), np.vstack(slopes))
    lags = np.array([2.5, 1, -0.25, -4.2, 30])
    ways = [
        at(np.arange(len(x)) + lag, np.arange(len(x)), x) - x
        for x, lag in zip(X, lags, strict=True)
    ]
    assert_allclose(
        trajectories.displacement(pack(X), lags), np.vstack(ways), atol=1e-12
    )


def test_alignment_is_the_mean_correlation_of_outlines():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(7, 30, 2)).cumsum(axis=1), np.arange(7) % 2
    outlines = X.reshape(7, 10, 3, 2).mean(axis=2)
    outlines = (outlines - outlines.mean(axis=1, keepdims=True)).reshape(7, -1)
    pairs = [(i, j) for i, j in combinations(range(7), 2) if y[i] == y[j]]
    expected = np.mean([np.corrcoef(outlines[[i, j]])[0, 1] for i, j in pairs])
    assert_allclose(trajectories.alignment(pack(list(X)), y), expected)


def test_strokes_get_a_clock_and_repeated_movements_do_not():
    X, y, _ = strokes()
    front = TrajectoryFeatures().fit(X, y)
    assert (front.aligned_, front.block_size_) == (True, 1)
    assert_allclose(front.transform(X)[0][:, -1], np.linspace(0, 1, len(X[0])))
    rng, t = np.random.default_rng(0), np.arange(900.0)
    waves = [np.sin(t / rng.uniform(3, 5) + rng.uniform(0, 7)) for _ in range(60)]
    front = TrajectoryFeatures().fit(waves)
    assert (front.aligned_, front.block_size_) == (False, 3)
    assert len(front.transform(waves)[0]) == 300


def test_frames_left_out_equal_frames_that_are_missing():
    X, y, _ = strokes()
    frames = [pd.DataFrame(x, 0.02 * np.arange(len(x))) for x in X]
    for frame in frames:
        frame.iloc[3:5] = np.nan
    expected = TrajectoryFeatures().fit_transform(frames, y)
    got = TrajectoryFeatures(dt="index").fit_transform([f.dropna() for f in frames], y)
    assert_allclose(np.vstack(got), np.vstack(expected), atol=1e-8)


def test_the_clock_follows_each_sequences_own_times(X, times):
    frames = [pd.DataFrame(x, 5 + t) for x, t in zip(X, times, strict=True)]
    results = ClockFeatures(4, dt="index").fit_transform(frames)
    for result, x, t in zip(results, X, times, strict=True):
        shares = t / t[-1] if len(t) > 1 else t
        bumps = np.exp(-0.5 * ((shares[:, None] - np.linspace(0, 1, 4)) * 6) ** 2)
        assert_allclose(result, np.hstack([x, bumps / bumps.sum(1, keepdims=True)]))
        assert_allclose(result.index, 5 + t)


def test_frames_that_arrive_in_packets_keep_the_time_between_those():
    def packets(pause):
        times = (pause * np.arange(10)[:, None] + 1e-4 * np.arange(4)).ravel()
        return [pd.Series(np.arange(40.0) % 7, times)]

    front = TrajectoryFeatures(dt="index").fit(packets(1.0))
    (slow,), (quick,) = front.transform(packets(1.0)), front.transform(packets(0.5))
    assert len(slow) == pytest.approx(2 * len(quick), rel=0.1)


@pytest.mark.parametrize(("length", "n_features"), [(20, 1), (20, 4), (700, 2)])
def test_every_column_has_a_name(length, n_features):
    X = np.random.default_rng(0).normal(size=(4, length, n_features))
    front = TrajectoryFeatures().set_output(transform="pandas").fit(X, X[:, 0, 0])
    assert len(set(front.get_feature_names_out())) == front.transform(X)[0].shape[1]
