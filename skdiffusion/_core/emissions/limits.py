"""How far the drift may carry a simulated path of switching diffusions.

A state's network is fitted to brief visits, in one part of the space. It is often
unstable, and rightly so there; but a path that stays in the state for longer then runs
off to values that no data supports. Stable states would not prevent that, since
switches among them can diverge too. So far beyond the data the drift stops pushing
outwards, except as fast as a trend of the data itself. Noise and inputs are not held.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

_MARGIN = 1.5  # times the distance of the furthest entry from the centre
_LEAST_RISE = 2.0  # standard deviations in a sequence; a straight line rises by 3.5
_FASTEST = 3.0  # times the mean trend, of which one state may have more than its share


def measure_limits(data: Sequences, summary: Summary) -> Array:
    """Return each feature's largest distance from the centre, and its trend a step."""

    def of_chunk(chunk: Sequences) -> Array:
        distances = np.nan_to_num(np.abs(chunk.frames - summary.center))
        rises, spans = np.zeros((2, chunk.n_features))
        weights, owners = chunk.per_frame(chunk.weights), chunk.per_frame(chunk.starts)
        for feature, column in enumerate(chunk.frames.T):
            rows = np.flatnonzero(~np.isnan(column))
            steps = weights[rows[1:]] * (np.diff(owners[rows]) == 0)
            rises[feature] = steps @ np.diff(column[rows])
            spans[feature] = steps @ np.diff(chunk.clock[rows])
        return np.array([distances.max(axis=0), rises, spans / summary.step])

    parts = np.array(list(data.map(of_chunk)))
    rise, span = parts[:, 1:].sum(axis=0)
    trends = np.abs(rise) > _LEAST_RISE * summary.scale * data.weights.sum()
    trend = np.divide(rise, span, out=np.zeros(len(rise)), where=trends)
    return np.array([np.maximum(parts[:, 0].max(axis=0), summary.scale), trend])


def limited(
    summary: Summary, before: Array, after: Array, gaps: Array, opening: Array
) -> Array:
    """Return where the drift takes the frames `before`, which would be to `after`.

    Each path began at its row of `opening`, and one that began far out has more room.
    """
    if summary.limits is None:
        return after
    center, (furthest, trend) = summary.center, summary.limits
    excess = (np.abs(opening - center) / furthest).max(axis=1, keepdims=True)
    room = np.maximum(_MARGIN * furthest * np.maximum(excess, 1), abs(before - center))
    pace = _FASTEST * trend * gaps
    low = np.minimum(center - room, before + np.minimum(pace, 0))
    high = np.maximum(center + room, before + np.maximum(pace, 0))
    return np.asarray(np.clip(after, low, high))
