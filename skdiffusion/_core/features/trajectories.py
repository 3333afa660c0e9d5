"""Operations on the shape of a path: filling it in, coarsening it, and its motion."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import from_time_zero
from skdiffusion._core.hmm.mean_paths import N_SLICES
from skdiffusion._core.hmm.starts import kinds
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps, weighted_quantile

_RARE_FRAMES, _RARE_SEQUENCES = 0.005, 0.05  # shares that glitches may take up
_MARGIN = 0.5  # of the usual range, on each side; about 5 deviations of a Gaussian
LONGEST_GAP = 20.0  # in steps; a longer pause would swamp the frames that were seen
_STILL = 0.05  # of the usual speed; the direction of a slower motion is noise
_SMOOTH = 1e-4  # of the variance; less within a block counts as none
_BETWEEN_PACKETS = 0.95  # the quantile of the gaps that stands for the long ones
_SAME_GAP = 0.0137  # of a gap; more than rounding, and no ratio of a clock's ticks
_ROUNDING = 1e-9  # of standardised values and of shares; less counts as zero

_CHUNK_FRAMES = 1 << 11  # so that the running sums stay in the cache


def limits(data: Sequences) -> Array:
    """Return the lowest and highest value of each feature that is not a glitch.

    The usual range holds all but the rarest frames, and the extremes of all but a few
    sequences, so events that are brief but common stay. The limits lie beyond it.
    """
    weights, total = data.per_frame(data.weights), data.weights.sum()
    share = max(1 - max(_RARE_SEQUENCES, 1 / total), 0.5) - _ROUNDING

    def usual_top(column: Array) -> float:
        peaks = np.fmax.reduceat(column, data.starts)
        top = weighted_quantile(peaks, data.weights, share)
        # Only the frames above that can raise it, so only they need sorting.
        above, rare = column > top, _RARE_FRAMES * (weights @ ~np.isnan(column))
        if (weight := weights @ above) <= rare:
            return top
        return weighted_quantile(column[above], weights[above], 1 - rare / weight)

    low, high = np.array([(-usual_top(-x), usual_top(x)) for x in data.frames.T]).T
    return np.array([low - _MARGIN * (high - low), high + _MARGIN * (high - low)])


def grid_step(data: Sequences) -> float:
    """Return the median gap or, if frames come in packets, a step that spans those."""
    if data.times is None or len(data.frames) == len(data):
        return 1.0
    later = data.positions > 0
    spans, weights = gaps(data, 1.0)[later], data.per_frame(data.weights)[later]

    def typical(share: float) -> float:
        # Large times round each gap, and the errors cancel in the mean of its like.
        gap = weighted_quantile(spans, weights, share)
        alike = np.abs(spans - gap) <= _SAME_GAP * gap
        return gap + float(np.average(spans[alike] - gap, weights=weights[alike]))

    return max(typical(0.5), typical(_BETWEEN_PACKETS) / LONGEST_GAP)


def interpolated(data: Sequences) -> Sequences:
    """Fill in missing entries linearly in time, and by the nearest one at the ends.

    A feature that a sequence never shows stays missing.
    """
    missing = np.isnan(data.frames)
    if not missing.any():
        return data
    frames, clock = data.frames.copy(), data.clock
    first, stop = data.per_frame(data.starts), data.per_frame(data.offsets[1:])
    for column, unseen in zip(frames.T, missing.T, strict=True):
        holes = np.flatnonzero(unseen)
        seen = np.concatenate([[-1], np.flatnonzero(~unseen), [len(frames)]])
        # Find the seen rows on either side of each hole. Where one lies in another
        # sequence the other stands in, and where both do, the hole itself.
        place = np.searchsorted(seen, holes)
        before, after = seen[place - 1], seen[place]
        before = np.where(before >= first[holes], before, after)
        before = np.where(before < stop[holes], before, holes)
        after = np.where(after < stop[holes], after, before)
        span = np.where(after > before, clock[after] - clock[before], np.inf)
        share = (clock[holes] - clock[before]) / span
        column[holes] = column[before] + share * (column[after] - column[before])
    return replace(data, frames=frames)


def on_grid(
    data: Sequences,
    step: float,
    overhang: float = 1e-6,
    longest_gap: float = LONGEST_GAP,
) -> Sequences:
    """Resample timed sequences at even times, about one `step` apart.

    A duration that is over by less than `overhang` steps gets no further frame.
    """
    elapsed = np.minimum(gaps(data, step), longest_gap).cumsum()
    first, last = elapsed[data.starts], elapsed[data.lasts]
    lengths = np.ceil(last - first - overhang).astype(np.int64) + 1
    grid = data.with_lengths(lengths)
    spacing = (last - first) / np.maximum(lengths - 1, 1)
    times = grid.per_frame(first) + grid.positions * grid.per_frame(spacing)
    return replace(grid, frames=_at(data, grid, np.interp(times, elapsed, _rows(data))))


def cut_evenly(data: Sequences, counts: Array) -> Sequences:
    """Cut each sequence into a number of equal pieces, which keep its id."""
    grid = data.with_lengths(counts)
    edges = grid.per_frame(data.lengths) * grid.positions // grid.per_frame(counts)
    lengths = np.diff(grid.per_frame(data.starts) + edges, append=len(data.frames))
    return from_time_zero(data.gather(np.arange(len(data.frames)), lengths))


def as_sequences(windows: Array) -> Sequences:
    """Stack an array of shape (n_windows, n_frames, n_features)."""
    n_windows, length, n_features = windows.shape
    frames = np.ascontiguousarray(windows.reshape(-1, n_features))
    return Sequences.from_lengths(frames, np.full(n_windows, length))


def block_means(blocks: Sequences, values: Array) -> Array:
    """Return the mean of each block's values that are not NaN."""
    if not (is_missing := np.isnan(values)).any():
        return blocks.sum(values) / blocks.lengths[:, None]
    counts = blocks.sum(1.0 - is_missing)
    totals = blocks.sum(np.where(is_missing, 0.0, values))
    return totals / np.where(counts > 0, counts, np.nan)


def texture(blocks: Sequences, steps: Array) -> list[Array]:
    """Return what blocks' means hide: the log of the variance and of squared steps."""
    errors = blocks.frames - blocks.per_frame(block_means(blocks, blocks.frames))
    variance, roughness = (block_means(blocks, x**2) for x in (errors, steps))
    return [np.log(power + _SMOOTH) for power in (variance + 0 * roughness, roughness)]


def coarsened(data: Sequences, size: int) -> tuple[Sequences, list[Array]]:
    """Average blocks of about `size` frames; also return their `texture`, if any."""
    if size == 1:
        return data, []
    coarse = data.with_lengths(-(-data.lengths // size))
    blocks = cut_evenly(data, coarse.lengths)
    coarse = replace(coarse, frames=block_means(blocks, data.frames))
    return coarse, texture(blocks, data.changes(data.frames, 0.0))


def displacement(data: Sequences, lags: Array) -> Array:
    """Return the change from each frame to that `lags` later, one lag a sequence."""
    return _at(data, data, _rows(data) + data.per_frame(lags)) - data.frames


def velocity(data: Sequences) -> Array:
    """Return central differences, which are one-sided at the ends."""
    rows, last = np.arange(len(data.frames)), data.per_frame(data.lasts)
    before = np.maximum(rows - 1, data.per_frame(data.starts))
    after = np.minimum(rows + 1, last)
    change = data.frames[after] - data.frames[before]
    return change / np.maximum(after - before, 1)[:, None]


def usual_size(data: Sequences, motion: Array) -> Array:
    """Return the root mean square of each column, or one if it is always still."""
    weights = data.per_frame(data.weights)
    size = np.sqrt(weights @ np.nan_to_num(motion**2) / weights.sum())
    return np.where(size > _ROUNDING, size, 1.0)


def compressed(motion: Array) -> Array:
    """Keep each frame's direction, and take the square root of its speed."""
    power = np.nan_to_num(motion**2).mean(axis=1, keepdims=True)
    return motion / np.sqrt(np.sqrt(power + _STILL**2))


def progress(data: Sequences) -> Array:
    """Return the share of its sequence's duration that has passed at each frame."""
    clock = data.clock
    duration = data.per_frame(clock[data.lasts])
    return clock / np.where(duration > 0, duration, 1.0)


def alignment(data: Sequences, codes: Array) -> float:
    """Return the mean correlation of the coarse paths of two sequences of a class.

    A coarse path is the mean of each slice of time, less the sequence's own mean.
    Without any two different ones in a class, the result is one.
    """
    slices = cut_evenly(data, np.full(len(data), N_SLICES))
    paths = slices.sum(np.nan_to_num(data.frames)) / slices.lengths.clip(1)[:, None]
    paths = paths.reshape(len(data), N_SLICES, -1)
    paths = (paths - paths.mean(axis=1, keepdims=True)).reshape(len(data), -1)
    # A sequence that is there twice agrees with itself, which shows nothing.
    rows, which = np.unique(
        np.column_stack([codes, paths]), axis=0, return_inverse=True
    )
    weights = np.bincount(which.ravel(), data.weights)
    sizes = np.linalg.norm(rows[:, 1:], axis=1)
    weights = weights * (sizes > _ROUNDING)
    units = rows[:, 1:] * (weights / np.maximum(sizes, _ROUNDING))[:, None]
    starts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
    # The square of a class's sum holds every pair, and each path with itself.
    self_pairs = weights @ weights
    agreement = (np.add.reduceat(units, starts) ** 2).sum() - self_pairs
    n_pairs = (np.add.reduceat(weights, starts) ** 2).sum() - self_pairs
    return float(agreement / n_pairs) if n_pairs > _ROUNDING * self_pairs else 1.0


def agreement(classes: list[Sequences], paths: Sequences) -> tuple[float, float]:
    """Return the `alignment` of a path for each sequence, and the pairs that show it.

    By chance, the correlation of a pair has a deviation of up to a half.
    """
    sizes = np.array([kinds(each).max() + 1 for each in classes])
    codes = np.repeat(np.arange(len(classes)), [len(each) for each in classes])
    return alignment(paths, codes), float(sizes @ (sizes - 1) / 2)


def _rows(data: Sequences) -> Array:
    return np.arange(len(data.frames), dtype=np.float64)


def _at(data: Sequences, target: Sequences, rows: Array) -> Array:
    """Interpolate at fractional rows, one a frame of `target`, within each sequence."""
    last = target.per_frame(data.lasts)
    below, share = np.divmod(np.clip(rows, target.per_frame(data.starts), last), 1)
    below = below.astype(np.intp)
    low, high = data.frames[below], data.frames[np.minimum(below + 1, last)]
    return low + share[:, None] * (high - low)


def append_deltas(
    data: Sequences, window: tuple[int, int], order: int, dt: float
) -> Array:
    """Return the frames, followed by their deltas; each order is that of the last.

    The delta of an entry is the slope of the least-squares line through the observed
    entries of its feature from ``window[0]`` frames before it to ``window[1]`` after.
    So (1, 0) is the backward difference. In a full, regular window of ``width`` on each
    side, it is the usual formula of speech recognition,

        sum_k k (x[t + k] - x[t - k]) / (2 sum_k k^2),    k = 1, ..., width.

    Frames beyond either end of a sequence are left out, just as missing entries are.
    Replicating the end frames instead would halve the slope of a straight line there,
    and would have to invent times for the copies.

    A delta is NaN where its entry is missing, or where all the others in its window
    are. It is zero where the window holds no other frame, so that complete sequences
    stay complete. `dt` is the time between frames, where `data` carries no times.
    """
    unit = dt if data.times is None else 1.0
    parts = []
    for chunk in data.chunks(_CHUNK_FRAMES):
        blocks = [chunk.frames]
        for _ in range(order):
            blocks.append(_slopes(chunk, blocks[-1], *window) / unit)
        parts.append(np.hstack(blocks))
    return np.concatenate(parts)


def _slopes(data: Sequences, values: Array, before: int, after: int) -> Array:
    """Return least-squares slopes over the frames from t - before to t + after."""
    rows, positions = np.arange(len(values)), data.positions
    times = positions.astype(np.float64) if data.times is None else data.times
    lengths = data.per_frame(data.lengths)
    missing = np.isnan(values)
    complete = not missing.any()

    # Times and values are measured from the entry itself, so an offset in either
    # costs no digits. Without missing entries all features share the sums over time.
    count = np.ones((len(values), 1))
    sum_t = sum_tt = sum_x = sum_tx = np.zeros((len(values), 1))
    alone = np.ones(len(values), dtype=bool)
    reach = int(lengths.max()) - 1
    for lag in (*range(-min(before, reach), 0), *range(1, min(after, reach) + 1)):
        inside = (positions + lag >= 0) & (positions + lag < lengths)
        alone &= ~inside
        # A frame stands in for the neighbour that it lacks, and so adds zeros.
        neighbours = np.where(inside, rows + lag, rows)
        t = (times[neighbours] - times)[:, None]
        x = values[neighbours] - values
        seen = inside[:, None]
        if not complete:
            seen = seen & ~np.isnan(x)
            t, x = np.where(seen, t, 0.0), np.where(seen, x, 0.0)
        count = count + seen
        sum_t, sum_tt = sum_t + t, sum_tt + t * t
        sum_x, sum_tx = sum_x + x, sum_tx + t * x

    spread = np.where(count > 1, count * sum_tt - sum_t**2, np.nan)
    slopes = (count * sum_tx - sum_t * sum_x) / spread
    return np.where(alone[:, None] & ~missing, 0.0, slopes)
