"""The filter over the clock's grid, and the pass back that gives EM its statistics.

Each point holds a probability, and the mean of the slow units given that the clock is
there. A step mixes those of the points that lead to it. The units' variance does not
depend on the clock's path, so one serves all points. At a point, the frame's error over
its predicted deviation has a Student's t density. So each frame has a mixture for its
density given the past, which is normalised however the mixing approximates.

The speed is hidden, with a gamma prior. Its mean follows from how far the clock has
come and in what time, as for a Poisson process, so it needs no grid of its own.

Arrays have the point as their last axis, which fills the SIMD lanes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    exp,
    if_above,
    lane_sum,
    load,
    log,
    maximum,
    splat,
    sqrt,
    store,
    zeros,
)

DEGREES = 10.0
"""Of freedom, of the noise."""
MOST_CHANCE = 0.9
"""Of each trial in the binomial step of the clock."""
MOST_DURATION = 2.0
"""Times the usual. A word that lasts longer had a pause, which is not its speed."""
LONGEST_GAP = 4.0
"""Passes of the clock; a longer gap counts as no more."""
_IMPOSSIBLE = 1e-80  # a point that is less likely is dropped, and costs no more work
_LEAST_LOG = -200.0  # of a likelihood ratio; products with a lesser one would underflow
_NEGLIGIBLE = 1e-3  # a lesser posterior adds nothing to the statistics


class Grid(NamedTuple):
    """The parameters as the filter takes them, in the coordinates of the basis.

    Attributes
    ----------
    path : ndarray of shape (n_features, n_points)
    factors : ndarray of shape (n_correlated, n_correlated, n_points)
        Of the noise, by Cholesky, with the diagonal inverted. In any further
        coordinates the noise has unit scale.
    log_peaks, start : ndarray of shape (n_points,)
        The log determinant of each factor's inverse, and the first probabilities.
    basis : ndarray of shape (n_features, n_features)
        Row ``i`` has the coordinates of feature ``i``.
    variances, rates : ndarray of shape (n_features,)
        Of the slow units at rest, and of their decay.
    speed, steadiness : float
        The mean of the speed's prior, in points a step, and its shape.
    jitter : float
        The share of steps whose size is binomial. The others are rounded at random.
    n_trials : int
        The most points that the clock can pass in one step.
    """

    path: Array
    factors: Array
    log_peaks: Array
    start: Array
    basis: Array
    variances: Array
    rates: Array
    speed: float
    steadiness: float
    jitter: float
    n_trials: int
    is_cyclic: bool


class Frames(NamedTuple):
    """Sequences, with blank frames in their long gaps.

    Attributes
    ----------
    values, is_missing : ndarray of shape (n_frames, n_features)
        The coordinates, to which a missing feature adds nothing; and those features.
    gaps, clock : ndarray of shape (n_frames,)
        The steps since the frame before, which are zero for a first frame, and since
        the first.
    n_before : ndarray of shape (n_frames + 1,)
        How many entries are missing before each frame, blank frames apart.
    """

    values: Array
    is_missing: Array
    gaps: Array
    clock: Array
    n_before: Array
    offsets: Array
    weights: Array


class Trace(NamedTuple):
    """What the filter finds. Frame ``t`` of a sequence is in row ``t``.

    An array of two rows keeps no history, and takes the frames in turn.
    If a sequence goes on from earlier frames, the last rows describe those.

    Attributes
    ----------
    prior, filtered, log_frames, trust : ndarray of shape (n_rows, n_points)
        The probabilities before the frame and after it; its log density, less what is
        the same at all points; and the weight that Student's t gives it.
    arrivals : ndarray of shape (n_rows, n_trials + 1, n_points)
        The probability of each size of step, given the point that it reaches.
    predicted, errors : ndarray of shape (n_rows, n_features, n_points)
        The slow units before the frame, and what is left of that, its gaps filled in.
    units : ndarray of shape (n_rows, n_features + 1, n_trials + n_points)
        The slow units after the frame, and then how many points the clock has passed.
        The first columns repeat the last ones, for a clock that wraps round.
    variances, scales : ndarray of shape (n_rows, n_features)
        Of the slow units after the frame, and the inverse deviations of the errors.
    doubts : ndarray of shape (n_missing, n_features)
        For all sequences: a row for each missing entry. The outer products of a frame's
        rows add up to the covariance of what was filled in.
    endings : ndarray of shape (n_sequences, n_points)
        The probabilities after each sequence's last frame.
    """

    prior: Array
    filtered: Array
    log_frames: Array
    trust: Array
    arrivals: Array
    predicted: Array
    errors: Array
    units: Array
    variances: Array
    scales: Array
    doubts: Array
    endings: Array


class Sums(NamedTuple):
    """What the pass back adds to. It is left out if `posterior` has no rows.

    Attributes
    ----------
    posterior : ndarray of shape (n_frames, n_points)
    counts, trust : ndarray of shape (n_points,)
        Of the frames, plain and with their weights from Student's t.
    errors, units : ndarray of shape (n_points, n_features)
        The sums of those, and of the predicted slow units.
    scatter : ndarray of shape (n_points, n_correlated, n_correlated)
        Of the scaled errors.
    advance : ndarray of shape (2,)
        The points that the clock has passed, and the steps that this took.
    """

    posterior: Array
    counts: Array
    trust: Array
    errors: Array
    units: Array
    scatter: Array
    advance: Array


@kernel
def run(grid: Grid, frames: Frames, trace: Trace, sums: Sums, scores: Array) -> None:
    """Write each frame's log density, less the constants of its Student's t."""
    n, room = grid.path.shape[1], _room(grid, frames)
    for i in range(len(frames.weights)):
        first, stop = frames.offsets[i], frames.offsets[i + 1]
        for row in range(first, stop):
            when = row - first, frames.gaps[row], frames.clock[row]
            scores[row] = _step(grid, frames, trace, row, when, room)
        for j in range(n):
            trace.endings[i, j] = trace.filtered[_rows(trace, stop - first - 1)[1], j]
        if len(sums.posterior):
            _smooth(grid, trace, trace.endings[i], sums.posterior[first:stop])
            _accumulate(grid, frames, trace, sums, i, room[-1])


@kernel
def run_each(
    grids: Grid,
    frames: Frames,
    states: tuple[Array, Array, Array, Array],
    scores: Array,
    readings: Array,
) -> None:
    """Go on with one sequence under several classes, and update their `states`.

    Those are the time so far, and the rows of a `Trace`'s ``filtered``, ``units`` and
    ``variances``. They, the results and all that a class has of its own in `grids`
    have the class as a first axis. The clocks' mean `readings` are added to zeros. The
    last of the `frames` is a blank one, with which each class cuts its long gaps.
    """
    (_, d, n), (elapsed, filtered, units, variances) = grids.path.shape, states
    for c in range(len(scores)):
        most, speed = grids.n_trials[c], grids.speed[c]  # type: ignore[index]
        grid = Grid(
            grids.path[c], grids.factors[c], grids.log_peaks[c], grids.start,
            grids.basis, grids.variances, grids.rates, speed, grids.steadiness,
            grids.jitter, most, grids.is_cyclic,
        )  # fmt: skip
        rows, wide = np.zeros((4, 2, n)), np.zeros((2, 2, d, n))
        trace = Trace(
            rows[0], rows[1], rows[2], rows[3], np.zeros((2, most + 1, n)), wide[0],
            wide[1], np.zeros((2, d + 1, most + n)), np.zeros((2, d)), np.zeros((2, d)),
            np.zeros((frames.n_before[-1], d)), rows[0],
        )  # fmt: skip
        room, t, blank = _room(grid, frames), 0, len(frames.gaps) - 1
        _copy(filtered[c : c + 1], trace.filtered[1:])
        _copy(units[c], trace.units[1])
        _copy(variances[c : c + 1], trace.variances[1:])
        for row in range(blank):
            gap = min(frames.gaps[row], LONGEST_GAP * n / speed)
            n_steps = max(int(np.ceil(gap / max(most / (2 * speed), 1.0) - 1e-9)), 1)
            for left in range(n_steps - 1, -1, -1):
                elapsed[c] += gap / n_steps
                when, own = (t, gap / n_steps, elapsed[c]), blank if left else row
                scores[c, row] = _step(grid, frames, trace, own, when, room)
                t += 1
            for j in range(1, n):
                readings[c, row] += trace.filtered[(t - 1) & 1, j] * j / (n - 1)
        last = (t - 1) & 1
        _copy(trace.filtered[last : last + 1], filtered[c : c + 1])
        _copy(trace.units[last], units[c])
        _copy(trace.variances[last : last + 1], variances[c : c + 1])


@routine
def _copy(source: Array, target: Array) -> None:
    """Copy the columns that two matrices both have."""
    for i in range(len(source)):
        for j in range(min(source.shape[1], target.shape[1])):
            target[i, j] = source[i, j]


@kernel
def _room(grid: Grid, frames: Frames) -> tuple[Array, Array, Array, Array]:
    """Return the working arrays of `_step`."""
    d, n = grid.path.shape
    # Room for a frame's errors and for each missing feature, plain and whitened.
    vectors = zeros(2 * d * (d + 1) if frames.n_before[-1] else 2 * d)
    flows = np.zeros((grid.n_trials + 1, grid.n_trials + n))
    return vectors, flows, np.arange(n) * 1.0, np.zeros(max(d, n))


@routine
def _step(
    grid: Grid,
    frames: Frames,
    trace: Trace,
    row: int,
    when: tuple[int, float, float],
    room: tuple[Array, Array, Array, Array],
) -> float:
    """Filter a frame, given its place, its gap and its time; return its log density."""
    (t, gap, time), (vectors, flows, places, spare) = when, room
    if gap > 0:
        _leave(grid, trace, t, gap, time - gap, places, flows)
    _arrive(grid, trace, t, gap, flows, spare)
    return _observe(grid, frames, trace, t, row, vectors)


@helper
def _rows(trace: Trace, t: int) -> tuple[int, int, int]:
    """Return frame t's row in what the statistics need, and in the other arrays.

    Also return the row of the frame before, in the latter.
    """
    kept = t if len(trace.errors) > 2 else t & 1
    return (kept, t, t - 1) if len(trace.units) > 2 else (kept, t & 1, 1 - (t & 1))


@helper
def _leave(
    grid: Grid,
    trace: Trace,
    t: int,
    gap: float,
    elapsed: float,
    places: Array,
    flows: Array,
) -> None:
    """Write the probability of each size of step, and of the point that it leaves."""
    (d, n), most = grid.path.shape, grid.n_trials
    _, _, then = _rows(trace, t)
    before, units = trace.filtered[then], trace.units[then]
    last = np.inf if grid.is_cyclic else n - 1.5
    pace = gap / most / (grid.steadiness / grid.speed + elapsed)
    for j in range(0, n, WIDTH):
        chance = pace * (grid.steadiness + load(units, (d, most + j)))
        chance = if_above(chance, MOST_CHANCE, MOST_CHANCE, chance)
        odds, left = chance / (1.0 - chance), load(before, j)
        binomial, steady = grid.jitter * left, (1 - grid.jitter) * left
        for _ in range(most):
            binomial *= 1.0 - chance
        for size in range(most + 1):
            excess = chance * most - size
            flow = binomial + steady * maximum(1.0 - maximum(excess, 0.0 - excess), 0.0)
            # A clock that runs once stops at the last point.
            flow = if_above(load(places, j) + size, last, left, flow)
            store(flows, (size, most + j), flow)
            left = maximum(left - flow, 0.0)
            binomial *= odds * ((most - size) / (size + 1))
    for j in range(most if grid.is_cyclic else 0):
        for size in range(most + 1):
            flows[size, j] = flows[size, n + j]


@helper
def _arrive(
    grid: Grid, trace: Trace, t: int, gap: float, flows: Array, decays: Array
) -> None:
    """Predict the clock and the slow units at a frame."""
    (d, n), most = grid.path.shape, grid.n_trials
    kept, now, then = _rows(trace, t)
    prior, arrivals = trace.prior[now], trace.arrivals[kept]
    before, after = trace.units[then], trace.units[now]
    predicted = trace.predicted[kept]
    for k in range(0, d, WIDTH):
        decay = exp(-gap * load(grid.rates, k)) * (1.0 if gap > 0 else 0.0)
        rest = load(grid.variances, k)
        variance = rest + decay * decay * (load(trace.variances[then], k) - rest)
        store(decays, k, decay)
        store(trace.variances[now], k, variance)
        store(trace.scales[kept], k, 1.0 / sqrt(1.0 + variance))
    for j in range(0, n, WIDTH):
        total = splat(0.0) if gap > 0 else load(grid.start, j)
        n_sizes = most + 1 if gap > 0 else 0
        for size in range(n_sizes):
            total += load(flows, (size, most + j - size))
        store(prior, j, if_above(total, _IMPOSSIBLE, total, 0.0))
        inverse = if_above(total, _IMPOSSIBLE, 1.0 / total, 0.0)
        passed = splat(0.0)
        for size in range(n_sizes):
            share = load(flows, (size, most + j - size)) * inverse
            store(arrivals, (size, j), share)
            passed += share * (load(before, (d, most + j - size)) + size)
        store(after, (d, most + j), passed)
        n_sizes *= lane_sum(inverse) > 0
        for k in range(d):
            mean = splat(0.0)
            for size in range(n_sizes):
                mean += load(arrivals, (size, j)) * load(before, (k, most + j - size))
            store(predicted, (k, j), mean * decays[k])


@helper
def _observe(
    grid: Grid, frames: Frames, trace: Trace, t: int, row: int, vectors: Array
) -> float:
    """Correct the predictions by a frame, and return its log density."""
    (d, n), most = grid.path.shape, grid.n_trials
    kept, now, _ = _rows(trace, t)
    prior, predicted = trace.prior[now], trace.predicted[kept]
    scales, variances = trace.scales[kept], trace.variances[now]
    errors, units = trace.errors[kept], trace.units[now]
    log_frames = trace.log_frames[t if len(trace.log_frames) > 2 else now]
    doubts = trace.doubts[frames.n_before[row] : frames.n_before[row + 1]]
    n_seen = d - len(doubts) if len(doubts) or not frames.is_missing[row, 0] else 0
    for j in range(0, n, WIDTH):
        is_used = n_seen > 0 and lane_sum(load(prior, j)) > 0
        log_frame, trust = splat(0.0), splat(0.0)
        for k in range(d):
            mean = load(grid.path, (k, j)) + load(predicted, (k, j))
            store(
                vectors, (k, 0), frames.values[row, k] - mean if is_used else splat(0.0)
            )
        if is_used:
            _whiten(grid, j, scales, vectors, 0)
            if len(doubts):
                _fill(grid, j, scales, frames.is_missing[row], prior, vectors, doubts)
                log_frame = load(vectors, (len(vectors) - 1, 0))
            size = splat(DEGREES)
            for k in range(d, 2 * d):
                size += load(vectors, (k, 0)) * load(vectors, (k, 0))
            log_frame += load(grid.log_peaks, j)
            log_frame -= (DEGREES + n_seen) / 2 * log(size / DEGREES)
            trust = (DEGREES + n_seen) / size
        store(log_frames, j, log_frame)
        store(trace.trust[kept], j, trust)
        share = if_above(trust, 0.5, 1.0, 2.0 * trust)  # a glitch moves no slow unit
        for k in range(d):
            error, gain = load(vectors, (k, 0)), variances[k] * scales[k] ** 2
            store(errors, (k, j), error)
            store(units, (k, most + j), load(predicted, (k, j)) + gain * share * error)
    for j in range(most if grid.is_cyclic else 0):
        for k in range(d + 1):
            units[k, j] = units[k, n + j]
    log_scale, product = 0.0, 1.0
    for k in range(d if n_seen else 0):
        variances[k] -= n_seen / d * (variances[k] * scales[k]) ** 2
        product *= scales[k]
        if product < _IMPOSSIBLE:
            log_scale, product = log_scale + np.log(product), 1.0
    top, total, filtered = -np.inf, 0.0, trace.filtered[now]
    for j in range(n):
        top = max(top, log_frames[j] if prior[j] > 0 else top)
    for j in range(0, n, WIDTH):
        store(
            filtered,
            j,
            load(prior, j) * exp(maximum(load(log_frames, j) - top, _LEAST_LOG)),
        )
        total += lane_sum(load(filtered, j))
    for j in range(0, n, WIDTH):
        store(filtered, j, load(filtered, j) * (1 / total))
    return float(top + log_scale + np.log(total * product)) if n_seen else 0.0


@helper
def _whiten(grid: Grid, j: int, scales: Array, vectors: Array, first: int) -> None:
    """Follow some coordinates in `vectors` by the same in units of the noise."""
    d, factors = len(scales), grid.factors
    white = vectors[first + d : first + 2 * d]
    for k in range(d):
        value = load(vectors, (first + k, 0)) * scales[k]
        if k < len(factors):
            for i in range(k):
                value -= load(factors, (k, i, j)) * load(white, (i, 0))
            value *= load(factors, (k, k, j))
        store(white, (k, 0), value)


@routine
def _fill(
    grid: Grid,
    j: int,
    scales: Array,
    is_missing: Array,
    prior: Array,
    vectors: Array,
    doubts: Array,
) -> None:
    """Integrate out the missing features, by Gram and Schmidt's method.

    The error loses its part along each of them, which fills them in. The last of the
    `vectors` becomes the logarithm of the integral's volume.
    """
    d, n_done, log_volume = len(scales), 0, splat(0.0)
    for feature in range(d):
        if not is_missing[feature]:
            continue
        own = 2 * d * (n_done + 1)
        for k in range(d):
            store(vectors, (own + k, 0), splat(grid.basis[feature, k]))
        _whiten(grid, j, scales, vectors, own)
        for other in range(2 * d, own, 2 * d):
            _remove(vectors, own, other, d)
        size = splat(0.0)
        for k in range(own + d, own + 2 * d):
            size += load(vectors, (k, 0)) * load(vectors, (k, 0))
        size = if_above(size, 0.0, size, 1.0)  # in lanes past the last point
        inverse = 1.0 / sqrt(size)
        log_volume += log(inverse)
        for k in range(own, own + 2 * d):
            store(vectors, (k, 0), load(vectors, (k, 0)) * inverse)
        for k in range(d):
            doubts[n_done, k] += lane_sum(load(prior, j) * load(vectors, (own + k, 0)))
        _remove(vectors, 0, own, d)
        n_done += 1
    store(vectors, (len(vectors) - 1, 0), log_volume)


@routine
def _remove(vectors: Array, own: int, other: int, d: int) -> None:
    """Take from a vector its part along another, whose whitened length is one."""
    part = splat(0.0)
    for k in range(d, 2 * d):
        part += load(vectors, (own + k, 0)) * load(vectors, (other + k, 0))
    for k in range(2 * d):
        rest = load(vectors, (own + k, 0)) - part * load(vectors, (other + k, 0))
        store(vectors, (own + k, 0), rest)


@routine
def _smooth(grid: Grid, trace: Trace, ending: Array, posterior: Array) -> None:
    """Write the clock's probabilities given the whole sequence, into zeros."""
    n_frames, n = posterior.shape
    for j in range(n):
        posterior[-1, j] = ending[j]
    for t in range(n_frames - 1, 0, -1):
        for j in range(n):
            if posterior[t, j] > _IMPOSSIBLE:
                for size in range(grid.n_trials + 1):  # a negative index wraps round
                    arrival = trace.arrivals[t, size, j]
                    posterior[t - 1, j - size] += posterior[t, j] * arrival


@routine
def _accumulate(
    grid: Grid, frames: Frames, trace: Trace, sums: Sums, i: int, spare: Array
) -> None:
    """Add one sequence to the statistics."""
    first, stop, weight = frames.offsets[i], frames.offsets[i + 1], frames.weights[i]
    n, d = sums.errors.shape
    for row in range(first, stop):
        t = row - first
        for j in range(n):
            if sums.posterior[row, j] < _NEGLIGIBLE or trace.trust[t, j] == 0:
                continue
            count = weight * sums.posterior[row, j]
            trust = count * trace.trust[t, j]
            sums.counts[j] += count
            sums.trust[j] += trust
            for k in range(d):
                sums.errors[j, k] += trust * trace.errors[t, k, j]
                sums.units[j, k] += trust * trace.predicted[t, k, j]
                spare[k] = trace.errors[t, k, j] * trace.scales[t, k]
            _add_outer(sums.scatter[j], trust, spare)
            for doubt in range(frames.n_before[row], frames.n_before[row + 1]):
                for k in range(d):
                    spare[k] = trace.doubts[doubt, k] * trace.scales[t, k]
                _add_outer(sums.scatter[j], count, spare)
    passed = trace.units[_rows(trace, stop - first - 1)[1], d, -n:]
    for j in range(n):
        sums.advance[0] += weight * sums.posterior[stop - 1, j] * passed[j]
    longest = np.inf if grid.is_cyclic else MOST_DURATION * n / grid.speed
    sums.advance[1] += weight * min(frames.clock[stop - 1], longest)


@helper
def _add_outer(matrix: Array, weight: float, vector: Array) -> None:
    for i in range(0, len(matrix), WIDTH):
        part = weight * load(vector, i)
        for k in range(len(matrix)):
            store(matrix, (k, i), load(matrix, (k, i)) + vector[k] * part)
