"""Robust measures of one column's spread: where outliers begin, and a level's width.

Both look at the distinct values alone. So order, weights and repetition do not matter,
a sentinel counts once however often it occurs, and a column that is quantised or mostly
constant has the spread of the values that it does take.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array

ROUNDING = 8 * np.finfo(np.float64).eps
"""Values that differ by less than this share of their size differ by rounding alone."""

_JITTER = 1e-9  # of the interquartile range: what arithmetic leaves of equal values
_OUTLIER_SHARE, _FEW_OUTLIERS = 0.01, 5  # at each end; more are a level of their own
_FENCE = 20.0  # ranges of the other values; heavy tails seldom reach that far
_N_QUANTILES = 255  # several for each of some dozens of levels
_GAP = 10.0  # median spacings; one in a thousand random spacings is wider
_LEVEL_SHARE = 0.75  # of the values, so that a narrow peak does not speak for the rest


def distinct(column: Array) -> Array:
    """Return the values in rising order, without NaN and without repeats."""
    values = np.unique(column[~np.isnan(column)])
    quarter = len(values) // 4
    if len(values) < 2:
        return values
    jitter = _JITTER * (values[-1 - quarter] - values[quarter]) * (quarter > 0)
    is_new = np.diff(values) > np.maximum(jitter, ROUNDING * np.abs(values[1:]))
    return values[np.append(True, is_new)]


def fences(values: Array) -> tuple[float, float]:
    """Return the bounds beyond which one of the `distinct` values is an outlier."""
    if len(values) < 2:
        return -np.inf, np.inf
    low, high = _bulk(values)[[0, -1]].tolist()
    return low - _FENCE * (high - low), high + _FENCE * (high - low)


def level_variance(values: Array) -> float:
    """Return the variance within the levels that gaps cut the `distinct` values into.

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
