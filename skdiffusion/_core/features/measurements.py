"""Sparse sequences as what was measured, when, and with which result.

Nothing is interpolated. Each value is replaced by its rank among the training values of
its channel, and each channel of a sequence is reduced to the `STATISTICS`. Those are
ranked in their turn, so neither units nor outliers matter, of values or of time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

STATISTICS = (
    *("first", "last", "least", "greatest", "early", "middle", "late", "change"),
    *("count", "mean time", "last time", "longest wait"),
)
"""Eight of a channel's values, and four of the times at which it was measured."""

_LEAST_MISSING = 0.25  # with fewer gaps, interpolation loses little
_LEVELS = (np.arange(64) + 0.5) / 64  # the outermost are 2.4 standard deviations out
_SLICES = np.array([0.0, 0.5, 1.0])  # their centres, as shares of a sequence's duration
_SLICE_REACH = 1 / 6  # over this share of the duration, a weight falls by a factor of e
_DECIMALS = 6  # statistics that differ only by rounding must share a rank
_BEND = 0.35  # the size of a squared score: an effect is expected to be mostly monotone
_PRESENCE = 3.0  # one flag stands for the whole channel, so it outweighs a statistic


def trimmed(data: Sequences) -> Sequences:
    """Drop the empty frames at either end. An empty sequence keeps one."""
    rows = np.arange(len(data.frames))
    is_measured = ~np.isnan(data.frames).all(axis=1)
    last = np.maximum.reduceat(np.where(is_measured, rows, 0), data.starts)
    last = np.maximum(last, data.starts)
    first = np.where(is_measured, rows, data.per_frame(last))
    first = np.minimum.reduceat(first, data.starts)
    kept = (data.per_frame(first) <= rows) & (rows <= data.per_frame(last))
    data = data.gather(rows[kept], last - first + 1)
    return replace(data, times=data.clock - data.per_frame(data.clock[data.starts]))


def is_sparse(data: Sequences) -> bool:
    """Tell whether so much is missing that the pattern of the gaps is data itself."""
    return data.has_missing() and missing_share(data) >= _LEAST_MISSING


def missing_share(data: Sequences) -> float:
    """Return the share of entries that are NaN, padding and static columns apart."""

    def tally(chunk: Sequences) -> Array:
        chunk = trimmed(chunk)
        gaps, lengths = chunk.sum(np.isnan(chunk.frames)), chunk.lengths[:, None]
        is_constant = np.equal(
            *(f.reduceat(chunk.frames, chunk.starts) for f in (np.minimum, np.maximum))
        )
        moves = ~is_constant & (gaps < lengths)
        return np.asarray(
            chunk.weights @ np.array(np.broadcast_arrays(gaps, lengths, moves))
        )

    gaps, lengths, moves = np.sum(list(data.map(tally)), axis=0)
    return (
        float(gaps[moves > 0].sum() / lengths[moves > 0].sum()) if moves.any() else 0.0
    )


def quantiles(table: Array, weights: Array) -> Array:
    """Return each column's weighted quantiles, NaN apart, as one row of the result."""
    knots = np.zeros((table.shape[1], len(_LEVELS)))
    for row, column in zip(knots, table.T, strict=True):
        known = np.flatnonzero(~np.isnan(column))
        if known.size:
            order = known[np.argsort(column[known])]
            cumulated = np.cumsum(weights[order])
            row[:] = column[order[np.searchsorted(cumulated, _LEVELS * cumulated[-1])]]
    return knots


def ranked(table: Array, knots: Array) -> Array:
    """Return each entry's level among its column's quantiles; ties get their middle."""
    ranks = np.full(table.shape, np.nan)
    for rank, column, row in zip(ranks.T, table.T, knots, strict=True):
        known = ~np.isnan(column)
        from_above = np.interp(column[known], row, _LEVELS)
        from_below = np.interp(-column[known], -row[::-1], _LEVELS[::-1])
        rank[known] = (from_above + from_below) / 2
    return ranks


def statistics(data: Sequences) -> Array:
    """Return the `STATISTICS` of sequences that have times.

    Returns
    -------
    ndarray of shape (n_sequences, n_channels, n_statistics)
        NaN where a sequence lacks the channel. "early", "middle" and "late" are means
        in soft slices of the duration. "change" is the mean absolute difference between
        neighbouring values. Waits include those at either end. Times are shares of the
        duration, except for "last time".
    """
    n_channels = data.frames.shape[1]
    result = np.full((len(data), n_channels, len(STATISTICS)), np.nan)
    channels, rows = np.nonzero(~np.isnan(data.frames.T))
    values, times = data.frames[rows, channels], data.clock[rows]
    owners = data.per_frame(np.arange(len(data)))[rows]
    durations = data.clock[data.offsets[1:] - 1]
    progress = times / np.where(durations > 0, durations, 1.0)[owners]

    # A run is the measurements of one channel in one sequence, in the order of time.
    _, first, counts = np.unique(
        channels * len(data) + owners, return_index=True, return_counts=True
    )
    last = first + counts - 1
    changes, waits = (
        np.abs(values - np.roll(values, 1)),
        progress - np.roll(progress, 1),
    )
    changes[first], waits[first] = 0.0, progress[first]
    slices = np.exp(-np.abs(progress[:, None] - _SLICES) / _SLICE_REACH)
    result[owners[first], channels[first]] = np.column_stack(
        [
            values[first],
            values[last],
            np.minimum.reduceat(values, first),
            np.maximum.reduceat(values, first),
            np.add.reduceat(slices * values[:, None], first)
            / np.add.reduceat(slices, first),
            np.add.reduceat(changes, first) / np.maximum(counts - 1, 1),
            counts,
            np.add.reduceat(progress, first) / counts,
            times[last],
            np.maximum(np.maximum.reduceat(waits, first), 1 - progress[last]),
        ]
    )
    return result


@dataclass(frozen=True)
class Measurements:
    """The distributions of the training measurements, and of their statistics.

    Attributes
    ----------
    duration : float
        The median of the sequences that have one: the unit of time.
    value_knots : ndarray of shape (n_channels, n_levels)
    statistic_knots : ndarray of shape (n_channels * n_statistics, n_levels)
    """

    duration: float
    value_knots: Array
    statistic_knots: Array

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Measure the training data."""
        ends = data.map(lambda c: (t := trimmed(c)).clock[t.offsets[1:] - 1])
        durations = np.concatenate(list(ends))
        duration = weighted_quantile(durations, data.weights * (durations > 0)) or 1.0
        knots = quantiles(data.frames, data.per_frame(data.weights))
        draft = cls(duration, knots, np.empty(0))
        table = np.vstack(list(data.map(draft._table)))
        return replace(draft, statistic_knots=quantiles(table, data.weights))

    def scores(self, data: Sequences) -> Array:
        """Describe each channel of each sequence.

        Returns
        -------
        ndarray of shape (n_sequences, n_channels, 2 * n_statistics + 1)
            Each statistic is made standard normal, ``z``. Then ``z`` and ``z**2 - 1``
            are its Fisher scores, for the mean and the variance; both are zero for a
            channel that was not measured. The last entry marks one that was.
        """
        table = np.vstack(list(data.map(self._table)))
        normal = ndtri(ranked(table, self.statistic_knots), dtype=np.float32)
        normal = normal.reshape(len(data), -1, len(STATISTICS))
        presence = np.float32(_PRESENCE) * ~np.isnan(normal[:, :, :1])
        scores = np.dstack([normal, _BEND * (normal**2 - 1), presence])
        return np.nan_to_num(scores, copy=False)

    def _table(self, data: Sequences) -> Array:
        data = trimmed(data)
        ranks, times = ranked(data.frames, self.value_knots), data.clock / self.duration
        table = statistics(replace(data, frames=ranks, times=times))
        return table.reshape(len(data), -1).round(_DECIMALS)
