import statistics
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments, gaps, summarise, weighted_quantile


def pack(X, times=None, weights=None):
    times = None if times is None else np.concatenate(times)
    data = Sequences.from_lengths(np.vstack(X), [len(x) for x in X], times)
    return data if weights is None else replace(data, weights=np.array(weights, float))


def naive_moments(X):
    columns = [[v for v in column if v == v] for column in np.vstack(X).T.tolist()]
    return list(map(statistics.mean, columns)), list(map(statistics.pstdev, columns))


@pytest.fixture
def walks():
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(n, 3)).cumsum(axis=0) for n in (30, 1, 12, 25)]
    X[0][[0, 7], 1] = X[2][4] = np.nan
    return X


@pytest.fixture
def times(walks):
    rng = np.random.default_rng(1)
    return [np.r_[0, rng.uniform(0.1, 3, len(x) - 1).cumsum()] for x in walks]


@pytest.mark.parametrize("chunk_frames", [1, 32, 1000])
def test_moments_are_those_of_the_observed_entries(walks, chunk_frames, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.sequences._CHUNK_FRAMES", chunk_frames)
    center, scale, varies, _ = column_moments(pack(walks))
    assert_allclose([center, scale], naive_moments(walks), rtol=1e-12)
    assert varies.all()


@pytest.mark.parametrize(
    ("shift", "factor"), [(1e8, 1), (0, 1e-4), (0, 1e200), (0, 1e-200)]
)
def test_moments_hold_in_any_units(walks, shift, factor):
    X = [x * factor + shift for x in walks]
    summary = summarise(pack(X))
    assert_allclose([summary.center, summary.scale], naive_moments(X), rtol=1e-12)
    assert_allclose(summary.roughness, summarise(pack(walks)).roughness, rtol=1e-6)


def test_columns_that_do_not_vary():
    nan = np.nan
    x = np.array([[0.1, 0.3, nan, nan, 1], [0.1, 0.1 + 0.2, nan, 7, 5]])
    summary = summarise(pack([x]))
    assert summary.varies.tolist() == [False, False, False, False, True]
    assert summary.center.tolist() == [0.1, 0.3, 0, 7, 3]
    assert summary.scale.tolist() == [1, 1, 1, 1, 2]
    assert np.nanmax(summary.maxima) == 7


def test_rounding_in_a_constant_column_is_not_roughness():
    x = np.array([[0.3], [0.1 + 0.2], [0.3]])
    assert summarise(pack([x])).roughness.tolist() == [1]


def test_a_weight_counts_a_sequence_that_often(walks, times):
    weights = [1, 3, 4, 2]
    copies = np.repeat(range(4), weights)
    expected = summarise(pack([walks[i] for i in copies], [times[i] for i in copies]))
    weighted = summarise(pack(walks, times, weights))
    assert weighted.pairs is expected.pairs is None
    for got, want in zip(weighted, expected, strict=True):
        if want is not None:
            assert_allclose(got, want, rtol=1e-12)


@pytest.mark.parametrize("regular", [True, False])
def test_step_roughness_and_length(walks, times, regular):
    if regular:
        times = [np.arange(len(x)) for x in walks]
    step = statistics.median_low(b - a for t in times for a, b in pairwise(t))
    scale = naive_moments(walks)[1]
    squares = [
        ((x[i] - x[i - 1]) / scale) ** 2 / max((t[i] - t[i - 1]) / step, 1)
        for x, t in zip(walks, times, strict=True)
        for i in range(1, len(x))
    ]
    summary = summarise(pack(walks, None if regular else times))
    assert summary.step == pytest.approx(step, rel=1e-12)
    assert_allclose(summary.roughness, np.nanmean(squares, axis=0), rtol=1e-12)
    assert summary.length == 17


def test_roughness_is_at_most_one():
    assert summarise(pack([np.array([[1.0], [-1.0]] * 5)])).roughness.tolist() == [1]


def test_one_frame_sequences_have_unit_step_and_roughness():
    summary = summarise(pack([[[1.0]], [[4.0]]], times=[[0.0], [0.0]]))
    assert (summary.step, summary.roughness.tolist(), summary.length) == (1, [1], 1)


def test_inputs_are_summarised_apart(walks):
    data = pack(walks)
    assert summarise(data).input_center.shape == (0,)
    inputs = np.arange(68.0)[:, None]
    summary = summarise(replace(data, inputs=inputs))
    moments = [summary.input_center, summary.input_scale]
    assert_allclose(moments, naive_moments([inputs]), rtol=1e-12)


def test_gaps_do_not_span_sequences():
    X = [np.ones((3, 1)), np.ones((2, 1))]
    data = pack(X, times=[[0, 1.0, 4.0], [0, 0.5]])
    assert_array_equal(gaps(data, 2.0), [1, 0.5, 1.5, 1, 0.25])
    assert_array_equal(gaps(pack(X), 2.0), np.ones(5))


@pytest.mark.parametrize("seed", range(5))
def test_weighted_quantile_is_the_median_of_copies(seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(size=8), rng.integers(0, 4, size=8)
    expected = statistics.median_low(np.repeat(values, weights))
    assert weighted_quantile(values, weights) == expected
