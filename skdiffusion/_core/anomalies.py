"""How odd frames are: views of them, joined on the scale of held-out data.

A *view* is a measure of each frame and feature that is high where that is odd.

- Shape and level: the distance to the nearest training patch, at each scale.
- Spike: the error of a prediction from the frames on both sides.
- Relation: the error of a prediction from the other features.
- Stillness: the negative logarithm of the squared steps, which finds frozen sensors.

Each reads only the frames nearby, and marginalises missing entries. So a stream can be
scored in pieces. All values here are standardised, and frames are evenly spaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import even_sample
from skdiffusion._core.features.trajectories import interpolated
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import if_above, lane_sum, load, splat, store, width
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

N_TAPS = 16
"""The means of consecutive blocks of frames that make a patch."""
_MOST_KNOWN = 4096  # patches of one feature at one scale
_PHASES = 4  # of the known patches, within a block
_BRIEF_GAP = 3  # frames on either side; a line through such a gap is a fair guess
_LEAST_SEEN = 0.3  # of a patch; less matches any other
_AROUND = 8  # frames on either side, for the views other than patches
_FAR_AROUND = 32  # and for the level of a feature that drifts
_RIDGE = 1e-6, 0.01  # of the covariances of neighbouring frames, and of the features
_ANY_LEVEL = 100.0  # a variance; with it, a spike is found wherever the level is
_LEAST_STEP = 1e-5
_GLITCH = 10.0  # deviations; a larger value counts as no more in a covariance
_INVERTED = 1 << 20  # entries of the covariances that are inverted at once

_SMOOTHING = 24  # frames on either side, of each of two moving means of the oddness
MARGIN = _FAR_AROUND + _AROUND + 2 * _SMOOTHING
"""The frames on either side that have a say in a frame's oddness, but for patches."""
BLANKED = 0.5
"""The share of the entries that is removed, to learn what gaps do to each measure."""
_GAP_REACH = 8
_USUAL_FRAMES, _USUAL_SEQUENCES = 0.995, 0.95  # the shares that get at most one unit
_LEAST_COMPONENT = -1.0  # or a constant sequence's high density would hide the others
_LEAST_SPREAD = 1e-6  # less is rounding: the held-out sequences were all alike

_FAR = 1e30  # the squared distance to a patch that does not count


class View(NamedTuple):
    """One measure of each frame and feature; NaN where too much is missing.

    Attributes
    ----------
    values : ndarray of shape (n_frames, n_features)
    weight, least_unit : float or ndarray of shape (n_features,)
        Its say in the score, and the least rise that can count as odd.
    is_decisive : bool
        Whether it is silent through all its usual range, and can then have a large say.
    """

    values: Array
    weight: Array | float
    least_unit: Array | float
    is_decisive: bool = False


class Known(NamedTuple):
    """Training patches, as the search reads them.

    Attributes
    ----------
    shapes : ndarray of shape (n_known, n_taps)
        Each patch less its mean.
    moments : ndarray of shape (n_known, 2)
        That mean, and the mean square of the shape.
    """

    shapes: Array
    moments: Array

    @classmethod
    def of(cls, patches: Array) -> Known:
        """Centre patches of shape (n_known, n_taps)."""
        patches = np.ascontiguousarray(patches, np.float32)
        levels = patches.mean(axis=1)
        shapes = patches - levels[:, None]
        return cls(shapes, np.column_stack([levels, (shapes**2).mean(axis=1)]))


@dataclass(frozen=True, eq=False)
class Memory:
    """The training frames that new ones are compared with.

    Attributes
    ----------
    data : Sequences
    blocks : list of int
        The frames in a tap, at each scale.
    wander : ndarray of shape (n_features,)
        How far each feature's level strays in training; infinite under a trend.
    """

    data: Sequences
    blocks: list[int]
    wander: Array

    def views(self, whole: Sequences, rows: slice = slice(None)) -> list[View]:
        """Measure each frame. Frames of the training data do not match themselves.

        Of a single sequence, some `rows` may be chosen. Patches and spikes still read
        all of it, and the other views only those rows.
        """
        sums, places, views = _sums(whole, _bridged(whole)), self._places(whole), []
        data = whole if rows.stop is None else whole.piece(rows.start, rows.stop)
        has_level = np.isfinite(self.wander)
        level = 0.5 * has_level, 0.02 + 2 * np.where(has_level, self.wander, 0.0)
        for block in self.blocks:
            shapes, levels = self._distances(whole, rows, sums, places, block)
            views += [View(shapes, 1.0, 0.02), View(levels, *level)]
        spikes = _peaks(data, self._spikes(whole, rows))
        views += [View(spikes, 2.0, 0.2), _stillness(data)]
        if data.n_features > 1:
            errors = _errors(self._levelled(data), self._covariance)
            views.append(
                View(np.sqrt(_nearby(data, errors**2, _AROUND).clip(0)), 3.0, 0.2)
            )
        return views

    def _distances(
        self, data: Sequences, rows: slice, sums: Array, places: Array, block: int
    ) -> tuple[Array, Array]:
        """Return the least distance among the patches that have a frame well inside."""
        stride, span = max(block, 2), N_TAPS * block
        grid = data.with_lengths(-(-data.lengths // stride))
        cells = (data.per_frame(grid.starts) + data.positions // stride)[rows]
        reach = span // (4 * stride)
        near = slice(max(cells[0] - reach, 0), cells[-1] + reach + 1)
        centres = (grid.per_frame(data.starts) + stride * grid.positions)[near]
        edges = _edges(data, centres + stride // 2, centres, block)
        # Where in the training data these frames stand, if they are of it.
        found = places[np.minimum(edges, grid.per_frame(data.lasts)[near, None])]
        own = np.where(found < 0, -np.inf, found - edges + centres[:, None]).max(axis=1)
        known_centres, known = self._known[block]
        excluded = np.searchsorted(known_centres, own[:, None] + [-span, span])
        sizes = (edges[:, -1] - edges[:, 0])[:, None]
        result = np.empty((2, len(centres), data.n_features), np.float32)
        for feature, patches in enumerate(known):
            totals, counts, n_seen = np.diff(sums[:, edges, feature])
            weights = n_seen * (n_seen.sum(1, keepdims=True) >= _LEAST_SEEN * sizes)
            mean = totals.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
            taps = np.where(counts > 0, totals / counts.clip(1), mean)
            result[..., feature] = nearest(taps, weights, patches, excluded)
        # The least of the centres within reach, but of the same sequence.
        around = np.arange(-reach, reach + 1)[:, None] + np.arange(
            cells[0], cells[-1] + 1
        )
        ends = (
            grid.per_frame(each)[around[reach]] for each in (grid.starts, grid.lasts)
        )
        least = np.fmin.reduce(result[:, around.clip(*ends) - near.start], axis=1)
        return least[0, cells - cells[0]], least[1, cells - cells[0]]

    def _spikes(self, data: Sequences, rows: slice) -> Array:
        columns = zip(data.frames.T, self._autocovariances, strict=True)
        return np.column_stack(
            [
                np.abs(_errors(_around(data, x, rows), own)[:, _AROUND])
                for x, own in columns
            ]
        )

    def _levelled(self, data: Sequences) -> Array:
        """Take a feature with a trend from its level nearby."""
        levels = _nearby(data, data.frames, _FAR_AROUND)
        return data.frames - np.where(np.isfinite(self.wander), 0.0, levels)

    def _places(self, data: Sequences) -> Array:
        """Return the row of each frame in the training data, or -1."""
        (keys, rows), own = self._index, _keys(data)
        found = np.searchsorted(keys, own)
        return np.where(keys[found] == own, rows[found], -1)

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        keys, rows, n = np.unique(
            _keys(self.data), return_index=True, return_counts=True
        )
        return np.append(keys[n == 1], np.inf), np.append(rows[n == 1], -1)

    @cached_property
    def _known(self) -> dict[int, tuple[Array, list[Known]]]:
        """For each scale, the centres of the known patches, and each feature's taps."""
        data, result = self.data, {}
        sums = _sums(data, np.nan_to_num(interpolated(data).frames))
        is_constant = ~(np.diff(np.nan_to_num(data.frames), axis=0) != 0).any(axis=0)
        for block in self.blocks:
            centres = np.flatnonzero(data.positions % max(block // _PHASES, 1) == 0)
            centres = centres[even_sample(len(centres), _MOST_KNOWN)]
            edges = _edges(data, centres, centres, block)
            totals, counts = np.diff(sums[:2, edges], axis=2)
            # A tap beyond an end has the value at that end.
            ends = np.minimum(edges[:, :-1], edges[:, -1:] - 1)
            taps = np.where(
                counts > 0, totals / counts.clip(1), np.diff(sums[0], axis=0)[ends]
            )
            result[block] = (
                centres,
                [
                    Known.of(taps[: 2 if is_flat else None, :, feature])
                    for feature, is_flat in enumerate(is_constant)
                ],
            )
        return result

    @cached_property
    def _autocovariances(self) -> list[Array]:
        data, result = self.data, []
        rows = even_sample(len(data.frames), 2 * _MOST_KNOWN)
        for column in np.nan_to_num(interpolated(data).frames).T:
            windows = _around(data, column.clip(-_GLITCH, _GLITCH), rows, pads=True)
            result.append(_covariance(windows, _RIDGE[0]) + _ANY_LEVEL)
        return result

    @cached_property
    def _covariance(self) -> Array:
        data = replace(self.data, frames=self._levelled(self.data))
        values = np.nan_to_num(interpolated(data).frames).clip(-_GLITCH, _GLITCH)
        return _covariance(values, _RIDGE[1])


def reach(blocks: list[int]) -> int:
    """Return how many frames on either side have a say in the oddness of a frame."""
    if not blocks:
        return _AROUND + 1 + 2 * _SMOOTHING
    patches = (3 * N_TAPS // 4 + 2) * max(blocks) + N_TAPS + _BRIEF_GAP
    return max(patches + 2 * _SMOOTHING, MARGIN)


def of_surprise(data: Sequences, surprise: Array, shares: Array) -> list[View]:
    """Return the views of a density's surprise, in which features may have shares."""
    shares = _nearby(data, shares if shares.size else 0 * data.frames, _AROUND)
    shares = np.nan_to_num(shares).clip(0) + 1e-6
    weight = 3.0 * shares / shares.sum(axis=1, keepdims=True)
    both = _peaks(data, surprise), _nearby(data, surprise, _AROUND)
    shape = data.frames.shape
    return [
        *(View(np.broadcast_to(x, shape), weight, 0.2) for x in both),
        _stillness(data),
    ]


def _stillness(data: Sequences) -> View:
    """Return the view that finds frozen sensors."""
    squares = np.minimum(data.changes(data.frames) ** 2, 1)
    means = _nearby(data, squares, _AROUND).clip(0)
    means[_nearby(data, 1.0 * ~np.isnan(squares), _AROUND) < _LEAST_SEEN] = np.nan
    return View(-np.log(means + _LEAST_STEP**2), 20.0, 3.0, is_decisive=True)


def _nearby(data: Sequences, values: Array, reach: int) -> Array:
    """Return the mean over the frames within `reach` of each, NaN left out."""
    rows, is_seen = np.arange(len(values)), ~np.isnan(values)
    first = np.maximum(rows - reach, data.per_frame(data.starts))
    stop = np.minimum(rows + reach, data.per_frame(data.lasts)) + 1
    sums = np.zeros((2, len(values) + 1, values.shape[1]))
    np.cumsum([np.where(is_seen, values, 0.0), is_seen], axis=1, out=sums[:, 1:])
    totals, counts = sums[:, stop] - sums[:, first]
    return np.asarray(totals / np.where(counts > 0, counts, np.nan))


def _peaks(data: Sequences, values: Array) -> Array:
    """Return the largest value nearby, or smoothing would wipe out one frame."""
    return np.column_stack([np.fmax.reduce(_around(data, x), axis=1) for x in values.T])


def _bridged(data: Sequences) -> Array:
    """Fill in brief gaps, so that a block's mean is that of its middle."""
    if not (is_missing := np.isnan(data.frames)).any():
        return data.frames
    rows = _rows(data)[:, None]
    seen = np.where(is_missing, np.nan, rows)
    before, after = np.fmax.accumulate(seen), np.fmin.accumulate(seen[::-1])[::-1]
    first = np.maximum(rows - _BRIEF_GAP, data.per_frame(data.starts)[:, None])
    last = np.minimum(rows + _BRIEF_GAP, data.per_frame(data.lasts)[:, None])
    is_brief = (before >= first) & (after <= last)
    return np.where(is_brief, interpolated(data).frames, np.nan)


def _rows(data: Sequences) -> Array:
    return np.arange(len(data.frames))


def _sums(data: Sequences, filled: Array) -> Array:
    """Return the running sums of values, of their number, and of the entries seen."""
    sums = np.zeros((3, len(filled) + 1, data.n_features))
    terms = np.nan_to_num(filled), ~np.isnan(filled), ~np.isnan(data.frames)
    np.cumsum(terms, axis=1, out=sums[:, 1:])
    return sums


def _edges(data: Sequences, centres: Array, owners: Array, block: int) -> Array:
    """Return the rows at which taps begin and end, within the `owners`' sequences."""
    which = np.searchsorted(data.offsets, owners, side="right")[:, None]
    edges = centres[:, None] + block * (np.arange(N_TAPS + 1) - N_TAPS // 2)
    return np.asarray(edges.clip(data.offsets[which - 1], data.offsets[which]))


def _around(
    data: Sequences,
    column: Array,
    rows: Array | slice = slice(None),
    *,
    pads: bool = False,
) -> Array:
    """Return each frame amid its neighbours; beyond an end, NaN or the last value."""
    near = _rows(data)[rows, None] + np.arange(-_AROUND, _AROUND + 1)
    ends = (data.per_frame(each)[rows, None] for each in (data.starts, data.lasts))
    inside = near.clip(*ends)
    return np.where((near == inside) | pads, column[inside], np.nan)


def _keys(data: Sequences) -> Array:
    """Return a number for each frame that only the same recent frames would give."""
    values = np.nan_to_num(data.frames, nan=np.pi) * np.sqrt(
        np.arange(2, data.n_features + 2)
    )
    values, keys = values.sum(axis=1), np.zeros(len(values))
    for lag in range(N_TAPS):
        keys += np.cbrt(lag + 2) * values[_rows(data) - np.minimum(data.positions, lag)]
    return keys


def _covariance(values: Array, ridge: float) -> Array:
    return values.T @ values / len(values) + ridge * np.eye(values.shape[1])


def _errors(values: Array, covariance: Array) -> Array:
    """Return each entry's deviations from its mean, given its row's other entries."""
    is_missing, values = np.isnan(values), np.nan_to_num(values)
    precision, rows = np.linalg.inv(covariance), np.flatnonzero(is_missing.any(axis=1))
    result = values @ (precision / np.sqrt(np.diag(precision)))
    size = _INVERTED // covariance.size + 1
    for some in (rows[first : first + size] for first in range(0, len(rows), size)):
        packed = np.packbits(is_missing[some], axis=1)
        _, firsts, which = np.unique(
            packed, axis=0, return_index=True, return_inverse=True
        )
        is_seen = ~is_missing[some[firsts]]
        pairs = is_seen[:, :, None] & is_seen[:, None]
        own = np.linalg.inv(np.where(pairs, covariance, np.eye(len(covariance))))
        own /= np.sqrt(np.diagonal(own, axis1=1, axis2=2))[:, None]
        result[some] = (values[some, None] @ own[which.ravel()])[:, 0]
    return np.where(is_missing, np.nan, result)


@dataclass(frozen=True, eq=False)
class FrameScale:
    """What is usual for each view of each feature.

    A view adds ``log(1 + z**2)``, where z counts the units by which it is above its
    median. So no view decides alone, however far out it is.

    Attributes
    ----------
    usual, in_gaps : ndarray of shape (3, n_views, n_features)
        Each view's median, its unit, and the mean that it adds where it is missing. The
        second array is measured with `BLANKED` more of the training data missing.
    missing : ndarray of shape (n_features,)
        The share that is missing in the training data.
    """

    usual: Array
    in_gaps: Array
    missing: Array

    def oddness(self, data: Sequences, views: list[View]) -> Array:
        """Return the oddness of each frame and feature."""
        total, gaps = np.zeros(data.frames.shape), np.zeros(1)
        if (is_missing := np.isnan(data.frames)).any():
            gaps = _nearby(data, 1.0 * is_missing, _GAP_REACH) - self.missing
            gaps = np.maximum(gaps, gaps.mean(axis=1, keepdims=True))
            # The first few gaps do most to widen a view's spread.
            gaps = np.sqrt(np.clip(gaps / BLANKED, 0, 1))
        for k, view in enumerate(views):
            pairs = zip(self.usual[:, k], self.in_gaps[:, k], strict=True)
            origin, unit, mean = (a + gaps * (b - a) for a, b in pairs)
            terms = _terms(view.values, origin, unit)
            total += view.weight * np.where(np.isnan(terms), mean, terms)
        # Spread over neighbouring frames, faint signs add up.
        return _nearby(data, _nearby(data, total, _SMOOTHING), _SMOOTHING)


def usual_values(parts: Sequence[list[View]]) -> Array:
    """Return what a `FrameScale` holds, for the views of some held-out parts."""
    result = np.zeros((3, len(parts[0]), parts[0][0].values.shape[1]))
    for k, views in enumerate(zip(*parts, strict=True)):
        values = np.sort(np.vstack([view.values for view in views]), axis=0)
        values = np.pad(values, [(0, 1), (0, 0)], constant_values=np.nan)  # if empty
        n_seen = (~np.isnan(values)).sum(axis=0)
        places = np.outer([0.5, _USUAL_FRAMES], (n_seen - 1).clip(0)).astype(int)
        origin, high = np.nan_to_num(np.take_along_axis(values, places, axis=0))
        origin = high if views[0].is_decisive else origin
        unit = high - origin + views[0].least_unit
        mean = np.nansum(_terms(values, origin, unit), axis=0) / n_seen.clip(1)
        result[:, k] = origin, unit, mean
    return result


def _terms(values: Array, origins: Array, units: Array) -> Array:
    return np.log1p(np.maximum((values - origins) / units, 0) ** 2)


def scale_of(values: Array, weights: Array) -> tuple[float, float]:
    """Return the median of held-out sequences, and how far above it the usual end."""
    rows = np.isfinite(values)
    if not rows.any():
        return 0.0, 1.0
    median, end = (
        weighted_quantile(values[rows], weights[rows], share)
        for share in (0.5, _USUAL_SEQUENCES)
    )
    return median, end - median if end - median > _LEAST_SPREAD else 1.0


def joined(components: list[Array], scales: list[tuple[float, float]]) -> Array:
    """Add up measures of whole sequences, each in the units of its `scale_of`."""
    origins, units = np.transpose(scales)
    scaled = (np.column_stack(components) - origins) / units
    return np.asarray(np.maximum(scaled, _LEAST_COMPONENT).sum(axis=1))


def nearest(patches: Array, weights: Array, known: Known, excluded: Array) -> Array:
    """Return the root mean square distances to `known` patches: in shape, and in all.

    Parameters
    ----------
    patches, weights : ndarray of shape (n_patches, n_taps)
        A tap counts with its weight. A shape is a patch less its mean.
    known : Known
    excluded : ndarray of shape (n_patches, 2)
        For each patch, a range of the known ones that does not count.

    Returns
    -------
    ndarray of shape (2, n_patches)
        NaN where no tap or no known patch counts.
    """
    totals = weights.sum(axis=1)
    shares = weights.T / np.where(totals > 0, totals, 1.0)
    # Single precision would lose a faint shape beside a high level, so those go apart.
    levels = (shares * patches.T).sum(axis=0)
    shapes = patches.T - levels
    is_partial = weights.min(axis=1) < weights.max(axis=1)
    own = [levels, (shares * shapes**2).sum(axis=0), is_partial, *(excluded.T - 0.5)]
    arrays = 2 * shares * shapes, shares, own, *known
    squares = np.empty((2, len(patches)), np.float32)
    _search(*(np.ascontiguousarray(x, np.float32) for x in arrays), squares)
    is_found = (squares < _FAR / 2) & (totals > 0)
    return np.sqrt(np.where(is_found, np.maximum(squares, 0), np.nan))


@kernel
def _search(
    shapes: Array,
    shares: Array,
    own: Array,
    known: Array,
    others: Array,
    squares: Array,
) -> None:
    """Each lane holds a new patch. Both kinds are centred, and squares are expanded."""
    for i in range(0, shapes.shape[1], width(shapes)):
        level, power = load(own, (0, i)), load(own, (1, i))
        is_partial = lane_sum(load(own, (2, i))) > 0
        first, stop = load(own, (3, i)), load(own, (4, i))
        least_shape = least_whole = splat(_FAR, shapes)
        for j in range(len(known)):
            mean, square = splat(0.0, shapes), splat(others[j, 1], shapes)
            if is_partial:
                square = mean
                for k in range(known.shape[1]):
                    part = load(shares, (k, i)) * known[j, k]
                    mean, square = mean + part, square + part * known[j, k]
            shape = power + square - mean * mean
            for k in range(known.shape[1]):
                shape -= load(shapes, (k, i)) * known[j, k]
            shape += if_above(first, j, 0.0, if_above(stop, j, _FAR, 0.0))
            rise = level - others[j, 0] - mean
            whole = shape + rise * rise
            least_shape = if_above(least_shape, shape, shape, least_shape)
            least_whole = if_above(least_whole, whole, whole, least_whole)
        store(squares, (0, i), least_shape)
        store(squares, (1, i), least_whole)
