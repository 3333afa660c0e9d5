"""The scale of a data set, which makes priors and floors relative.

A bank summarises all classes together and hands the result to each member, so that
their priors agree and their scores can be compared.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.runtime.simd import WIDTH, if_above, load, maximum, splat, store
from skdiffusion._core.sequences import Sequences

# Values that differ by less than this share of their size differ by rounding alone.
_ROUNDING = 8 * np.finfo(np.float64).eps
_MEDIAN_FRAMES = 100_000  # a sample of this size fixes a quantile well enough


class Summary(NamedTuple):
    """Weighted moments of the training frames, missing entries left out.

    Attributes
    ----------
    center, scale : ndarray of shape (n_features,)
        Mean and standard deviation. A constant feature has scale one.
    varies : ndarray of shape (n_features,)
        False for a constant feature.
    maxima : ndarray of shape (n_features,)
        The largest entries, or NaN for a feature that is never seen.
    roughness : ndarray of shape (n_features,)
        Mean square of the standardised increment over one `step`, at most one.
    input_center, input_scale : ndarray of shape (n_inputs,)
        As `center` and `scale`, for the input currents.
    step : float
        The median time between frames, or one where frames carry no times.
    length : float
        The mean number of frames in a sequence.
    n_frames : float
        The summed weight of the frames. A bank's member counts those of its class.
    pairs : ndarray of shape (2 * n_features, 2 * n_features) or None
        What `hmm.mean_paths.pair_covariance` gives, where a prior needs it.
    """

    center: Array
    scale: Array
    varies: Array
    maxima: Array
    roughness: Array
    input_center: Array
    input_scale: Array
    step: float
    length: float
    n_frames: float
    pairs: Array | None = None


def summarise(data: Sequences) -> Summary:
    """Measure the scale of the data."""
    center, scale, varies, maxima = column_moments(data)
    input_center, input_scale, _, _ = column_moments(data, _inputs)
    step = usual_gap(data)
    return Summary(
        center=center,
        scale=scale,
        varies=varies,
        maxima=maxima,
        roughness=np.where(varies, _roughness(data, scale, step), 1.0),
        input_center=input_center,
        input_scale=input_scale,
        step=step,
        length=float(np.average(data.lengths, weights=data.weights)),
        n_frames=data.n_frames,
    )


def column_moments(
    data: Sequences, columns: Callable[[Sequences], Array] = attrgetter("frames")
) -> tuple[Array, Array, Array, Array]:
    """Return each column's mean, standard deviation, whether it varies, and maximum.

    The maximum is NaN for a column that is never seen.
    """
    lows, highs = zip(*data.map(lambda chunk: _range(columns(chunk))), strict=True)
    low, high = np.fmin.reduce(lows), np.fmax.reduce(highs)
    varies = high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))
    # Working within the range keeps squares from overflowing or losing their digits.
    low, span = np.nan_to_num(low), np.where(varies, high - low, 1.0)
    mean, _ = _averages(data, columns, low, span)
    center = low + np.where(varies, mean * span, 0.0)
    _, variance = _averages(data, columns, center, span)
    return center, np.where(varies, np.sqrt(variance) * span, 1.0), varies, high


def gaps(data: Sequences, step: float) -> Array:
    """Return the time since the frame before, in steps; one for a first frame."""
    if data.times is None:
        return np.ones(len(data.frames))
    result = np.diff(data.times, prepend=0.0) / step
    result[data.starts] = 1.0
    return result


def weighted_quantile(values: Array, weights: Array, share: float = 0.5) -> float:
    """Return the least value with a share of the weight at or below it, NaN apart."""
    order = np.argsort(values)
    cumulated = np.cumsum((weights * ~np.isnan(values))[order])
    return float(values[order[np.searchsorted(cumulated, share * cumulated[-1])]])


def _inputs(data: Sequences) -> Array:
    return data.frames[:, :0] if data.inputs is None else data.inputs


def usual_gap(data: Sequences, share: float = 0.5) -> float:
    """Return a quantile of the time between frames, or one if there is none."""
    if not any(data.map(lambda chunk: chunk.times is not None)):
        return 1.0
    data = data.thin(_MEDIAN_FRAMES)
    later = data.positions > 0
    if not later.any():
        return 1.0
    weights = data.per_frame(data.weights)
    return weighted_quantile(gaps(data, 1.0)[later], weights[later], share)


def _roughness(data: Sequences, scale: Array, step: float) -> Array:
    def increments(chunk: Sequences) -> Array:
        result = np.empty(chunk.frames.shape)
        np.subtract(chunk.frames[1:], chunk.frames[:-1], out=result[1:])
        result[chunk.starts] = np.nan
        if chunk.times is not None:
            result /= np.sqrt(np.maximum(gaps(chunk, step), 1.0))[:, None]
        return result

    _, roughness = _averages(data, increments, np.zeros(len(scale)), scale)
    return np.where(roughness > 0, np.minimum(roughness, 1.0), 1.0)


def _range(values: Array) -> Array:
    result = np.empty((2, values.shape[1]))
    _write_range(plain(values), result)
    return np.where(result[0] <= result[1], result, np.nan)


def _averages(
    data: Sequences, columns: Callable[[Sequences], Array], origin: Array, unit: Array
) -> Array:
    """Return the weighted means of ``(columns - origin) / unit`` and of its square."""

    def sums(chunk: Sequences) -> Array:
        result, weights = np.empty((3, len(unit))), chunk.per_frame(chunk.weights)
        _write_sums(plain(columns(chunk)), plain(weights), origin, unit, result)
        return result

    total = np.sum(list(data.map(sums)), axis=0)
    return total[1:] / np.where(total[0] > 0, total[0], 1.0)


@kernel
def _write_range(values: Array, result: Array) -> None:
    """Write each column's least and largest value; NaN wins no comparison."""
    for i in range(0, values.shape[1], WIDTH):
        low, high = splat(np.inf), splat(-np.inf)
        for t in range(len(values)):
            x = load(values, (t, i))
            low, high = if_above(low, x, x, low), maximum(x, high)
        store(result, (0, i), low)
        store(result, (1, i), high)


@kernel
def _write_sums(
    values: Array, weights: Array, origin: Array, unit: Array, result: Array
) -> None:
    """Write the weighted sums of 1, x and x**2, with one column in each SIMD lane."""
    for i in range(0, values.shape[1], WIDTH):
        count = total = squares = splat(0.0)
        for t in range(len(values)):
            x = (load(values, (t, i)) - load(origin, i)) / load(unit, i)
            # Only NaN fails this comparison, so a missing entry adds nothing.
            weight = if_above(x * x, -1.0, weights[t], 0.0)
            x = if_above(x * x, -1.0, x, 0.0)
            count += weight
            total += weight * x
            squares += weight * x * x
        store(result, (0, i), count)
        store(result, (1, i), total)
        store(result, (2, i), squares)
