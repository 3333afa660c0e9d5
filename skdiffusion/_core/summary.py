"""The scale of a data set, which makes priors and floors relative.

A bank summarises all classes together and hands the result to each member, so that
their priors agree and their scores can be compared.

Where outliers begin, and how wide a level is, are found from a column's distinct values
alone. So order, weights and repetition do not matter, a sentinel counts once however
often it occurs, and a column that is quantised or mostly constant has the spread of the
values that it does take.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.runtime.simd import WIDTH, if_above, load, maximum, splat, store
from skdiffusion._core.sequences import Sequences

_MEDIAN_FRAMES = 100_000  # a sample of this size fixes a quantile well enough
_SPREAD_FRAMES = 20_000  # and one of this size the levels of a feature
_LEVEL_MARGIN = 16.0  # a prior may be four times as wide as a level: narrow is riskier
_USUAL_REACH = 6.0  # standard deviations, which Gaussian frames all but never exceed
_MOST_REACH = 1e100  # of outliers, in units of the scale; their squares must be finite
_PER_FEATURE = ("center", "scale", "varies", "maxima", "roughness", "within", "reach")

Columns = Callable[[Sequences], Array]
_ROUNDING = 8 * np.finfo(np.float64).eps  # of a value; a lesser difference is none
_JITTER = 1e-9  # of the interquartile range: what arithmetic leaves of equal values
_OUTLIER_SHARE, _FEW_OUTLIERS = 0.01, 5  # at each end; more are a level of their own
_FENCE = 20.0  # ranges of the other values; heavy tails seldom reach that far
_N_QUANTILES = 255  # several for each of some dozens of levels
_GAP = 10.0  # median spacings; one in a thousand random spacings is wider
_LEVEL_SHARE = 0.75  # of the values, so that a narrow peak does not speak for the rest


class Course(NamedTuple):
    """What the classes share, if their networks have a clock; see `_core.clock`.

    Attributes
    ----------
    basis : ndarray of shape (n_varying, n_varying)
        From standardised features to coordinates, in which the shared noise is white
        and of unit scale, and each has one slow unit.
    variances, rates : ndarray of shape (n_varying,)
        Of the slow units at rest, and of their decay in a step.
    path : ndarray of shape (n_points, n_varying)
        The mean of the classes' paths.
    contrasts, spreads : ndarray of shape (n_varying, n_varying) and (n_varying,)
        The principal directions in which those paths differ, and their variances.
    duration : float
        The steps that the clock usually takes to pass all its points.
    steadiness : float
        The shape of the speed's gamma prior, which weighs as much as an advance by
        this many points.
    jitter : float
        The share of the clock's steps whose size is binomial, and not just rounded.
    persistence : float
        The correlation of the noise from one step to the next.
    n_units : int
        How many of the slow units there are; the others have no variance.
    n_correlated : int
        The first coordinates, in which a class's noise may vary along its path.
    """

    basis: Array
    variances: Array
    rates: Array
    path: Array
    contrasts: Array
    spreads: Array
    duration: float
    steadiness: float
    jitter: float
    persistence: float
    n_units: int
    n_correlated: int
    is_cyclic: bool


class Summary(NamedTuple):
    """Weighted moments of the training frames, missing entries left out.

    Those of `summarise_robustly` leave out outliers too.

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
    within : ndarray of shape (n_features,) or float
        The variance that a prior expects within a state, over ``scale**2``: one, or
        less for a feature whose levels lie far apart.
    reach : ndarray of shape (n_features,) or float
        How many times further than is usual the furthest entry lies from the centre;
        at least one.
    is_ergodic : bool
        Whether an HMM whose topology is left to the data gets every arc.
    limits : ndarray of shape (2, n_features) or None
        What `emissions.limits.measure_limits` gives, for switching diffusions.
    is_shared : bool
        Whether it is that of several classes or clusters, whose networks must be alike.
    course : Course or None
        Only for networks with a clock.
    covariates : ndarray of shape (3, n_covariates) or None
        What `hmm.covariates.measure_covariates` gives, for an HMM that has some.
    n_sequences : float
        Their summed weight in the first fit of a density that stands alone. Where it
        is small, diffusions learn less of their first frames.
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
    within: Array | float = 1.0
    reach: Array | float = 1.0
    is_ergodic: bool = False
    limits: Array | None = None
    is_shared: bool = False
    course: Course | None = None
    covariates: Array | None = None
    n_sequences: float = np.inf

    @property
    def has_few_sequences(self) -> bool:
        """Whether first frames are so few that a Gaussian of them would collapse."""
        return self.n_sequences < 3

    def of_features(self, features: list[int]) -> Summary:
        """Return the summary of frames that hold only some of the features."""
        n = len(self.scale)
        own = {
            name: np.broadcast_to(getattr(self, name), n)[features]
            for name in _PER_FEATURE
        }
        if self.pairs is not None:
            both = features + [n + feature for feature in features]
            own["pairs"] = self.pairs[np.ix_(both, both)]
        return Summary._make((self._asdict() | own).values())


def summarise(data: Sequences) -> Summary:
    """Measure the scale of the data."""
    center, scale, varies, maxima = column_moments(data)
    input_center, input_scale, _, _ = column_moments(data, _inputs)
    step = usual_gap(data)
    roughness = _roughness(data, partial(_increments, step), scale)
    return Summary(
        center=center,
        scale=scale,
        varies=varies,
        maxima=maxima,
        roughness=np.where(varies, roughness, 1.0),
        input_center=input_center,
        input_scale=input_scale,
        step=step,
        length=float(np.average(data.lengths, weights=data.weights)),
        n_frames=data.n_frames,
    )


def summarise_robustly(data: Sequences) -> Summary:
    """Measure a scale that neither outliers nor the distance between levels can set."""
    summary, sample = summarise(data), data.thin(_SPREAD_FRAMES)
    values = _distinct(sample, _frames)
    center, scale = _inlier_moments(
        data, _frames, values, summary.center, summary.scale
    )
    inputs = _distinct(sample, _inputs), summary.input_center, summary.input_scale
    input_center, input_scale = _inlier_moments(data, _inputs, *inputs)
    levels = [
        _level_variance((column - origin) / unit)
        for column, origin, unit in zip(values, center, scale, strict=True)
    ]
    within = np.minimum(_LEVEL_MARGIN * np.array(levels), 1.0)
    within = np.where(summary.varies & (within > 0), within, 1.0)
    increments: Columns = partial(_increments, summary.step)
    increments = _inliers(increments, _distinct(sample, increments))
    roughness = np.where(summary.varies, _roughness(data, increments, scale), 1.0)
    furthest = np.nan_to_num(np.abs(_extremes(data, _frames) - center)).max(axis=0)
    return summary._replace(
        center=center,
        scale=scale,
        roughness=np.minimum(roughness, within),
        input_center=input_center,
        input_scale=input_scale,
        within=within,
        reach=np.maximum(summary.varies * furthest / (_USUAL_REACH * scale), 1.0),
    )


def _frames(data: Sequences) -> Array:
    return data.frames


def _distinct(data: Sequences, columns: Columns) -> list[Array]:
    return [_column_distinct(column) for column in columns(data).T]


def _inliers(columns: Columns, distinct: list[Array]) -> Columns:
    """Return the columns with NaN for outliers, judged by their `distinct` values."""
    low, high = np.transpose([_fences(values) for values in distinct])

    def inliers(data: Sequences) -> Array:
        values = columns(data)
        return np.where((values < low) | (values > high), np.nan, values)

    return inliers


def _inlier_moments(
    data: Sequences, columns: Columns, values: list[Array], center: Array, scale: Array
) -> tuple[Array, Array]:
    """Take the outliers out of the columns' `center` and `scale`."""
    if not values:
        return center, scale
    mean, std, varies, _ = column_moments(data, _inliers(columns, values))
    std = np.maximum(std, scale / _MOST_REACH)
    return np.where(varies, mean, center), np.where(varies, std, scale)


def column_moments(
    data: Sequences, columns: Columns = _frames
) -> tuple[Array, Array, Array, Array]:
    """Return each column's mean, standard deviation, whether it varies, and maximum.

    The maximum is NaN for a column that is never seen.
    """
    low, high = _extremes(data, columns)
    varies = high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))
    if not varies.any():  # as where there are no inputs; it spares a bag two trips
        return np.nan_to_num(low), np.ones(len(low)), varies, high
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
    return data.changes(data.times, step) / step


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


def _increments(step: float, data: Sequences) -> Array:
    result = data.changes(data.frames)
    if data.times is not None:
        result /= np.sqrt(np.maximum(gaps(data, step), 1.0))[:, None]
    return result


def _roughness(data: Sequences, increments: Columns, scale: Array) -> Array:
    _, roughness = _averages(data, increments, np.zeros(len(scale)), scale)
    return np.where(roughness > 0, np.minimum(roughness, 1.0), 1.0)


def _extremes(data: Sequences, columns: Columns) -> Array:
    lows, highs = zip(*data.map(lambda chunk: _range(columns(chunk))), strict=True)
    return np.array([np.fmin.reduce(lows), np.fmax.reduce(highs)])


def _range(values: Array) -> Array:
    result = np.empty((2, values.shape[1]))
    _write_range(plain(values), result)
    return np.where(result[0] <= result[1], result, np.nan)


def _averages(data: Sequences, columns: Columns, origin: Array, unit: Array) -> Array:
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


def _column_distinct(column: Array) -> Array:
    """Return the values in rising order, without NaN and without repeats."""
    values = np.unique(column[~np.isnan(column)])
    quarter = len(values) // 4
    if len(values) < 2:
        return values
    jitter = _JITTER * (values[-1 - quarter] - values[quarter]) * (quarter > 0)
    is_new = np.diff(values) > np.maximum(jitter, _ROUNDING * np.abs(values[1:]))
    return values[np.append(True, is_new)]


def _fences(values: Array) -> tuple[float, float]:
    """Return the bounds beyond which one of the distinct values is an outlier."""
    if len(values) < 2:
        return -np.inf, np.inf
    low, high = _bulk(values)[[0, -1]].tolist()
    return low - _FENCE * (high - low), high + _FENCE * (high - low)


def _level_variance(values: Array) -> float:
    """Return the variance within the levels that gaps cut the distinct values into.

    A value that stands alone counts as part of one level that holds them all.
    """
    if len(values) < 2:
        return np.inf
    whole = _bulk(values).var()
    if len(values) > _N_QUANTILES:
        ranks = (np.arange(_N_QUANTILES) + 0.5) * len(values) / _N_QUANTILES - 0.5
        values = values[np.rint(ranks).astype(np.intp)]
    spacings = np.diff(values)
    # The margin keeps rounding from deciding for values on a grid.
    is_gap = spacings > (_GAP + 1e-3) * _quantile(spacings, 0.5)
    levels = np.append(0, is_gap.cumsum())
    sizes = np.bincount(levels)
    squares = (values - (np.bincount(levels, values) / sizes)[levels]) ** 2
    variances = np.where(sizes > 1, np.bincount(levels, squares) / sizes, whole)
    return _quantile(variances[levels], _LEVEL_SHARE)


def _quantile(values: Array, share: float) -> float:
    """Return the value at a share of the ranks, or the one just below."""
    return float(np.sort(values)[int(share * (len(values) - 1))])


def _bulk(values: Array) -> Array:
    """Leave out as many at each end as may be outliers."""
    n = len(values)
    n_outer = max(int(_OUTLIER_SHARE * n), min(_FEW_OUTLIERS, (n - 1) // 4))
    return values[n_outer : n - n_outer]
