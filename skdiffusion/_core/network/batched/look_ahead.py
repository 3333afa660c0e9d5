"""`gaussian.look_ahead` for the batched filter: one sequence in each SIMD lane.

This is the Gaussian filter and smoother where only hidden units are latent, and all
steps are alike. `RegularStep` reduces a frame to the few residuals that depend on
hidden units. A matrix has the shape (n_rows, n_columns, n_lanes), in float64.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.batched.passes import next_batch
from skdiffusion._core.network.batched.step import (
    FIRST_MEAN,
    FIRST_STD,
    KEEP,
    STEP_STD,
    RegularStep,
)
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    empty,
    if_above,
    load,
    log,
    maximum,
    reshaped,
    splat,
    sqrt,
    store,
    zeros,
)
from skdiffusion._core.sde.transitions import (
    INVERSE_STD,
    LEVEL,
    SECOND,
    SLOPE,
    THIRD,
    expand,
    remainder,
)

# Of a step's variance. It is added to those of the filter and the smoother, so that a
# variance of zero gives a twist of zero, and not 0 / 0.
_JITTER = 1e-8


@helper
def _get(matrix: Array, i: int, j: int) -> Lanes:
    return load(matrix, (i, j, 0))


@helper
def _set(matrix: Array, i: int, j: int, lanes: Lanes) -> None:
    store(matrix, (i, j, 0), lanes)


@kernel
def write_twists(
    step: RegularStep,
    drives: Array,
    offsets: Array,
    order: Array,
    twists: Array,
    log_frames: Array,
) -> None:
    """Write each frame's twist, and add its log normaliser to `log_frames`.

    `order` is longest first. `passes` describes a row of `twists`.
    """
    h = step.hidden.shape[1]
    # A Gaussian is a covariance with the mean as its last row. `joint` is that of the
    # hidden units, of those at the frame before, and of the residuals.
    n = max(h + len(drives) + 1, 5)  # the room also holds the five terms of `expand`
    room = reshaped(zeros(4 * n * n), (4, n, n, WIDTH))
    joint, smoothed, spare, other = room[0], room[1], room[2], room[3]
    drive = zeros(len(drives))
    twist = zeros(2 * h * (h + 1) + 1)
    last = empty(WIDTH)
    starts, lengths = empty(WIDTH, np.int64), empty(WIDTH, np.int64)
    while len(order):
        n_lanes = next_batch(offsets, order, starts, lengths)
        pairs = empty((lengths[0], 2 * h + 1, 2 * h, n_lanes))
        for t in range(lengths[0]):
            for lane in range(n_lanes):  # one that has ended stays at its last frame
                last[lane], at = lengths[lane] - 1, min(t, lengths[lane] - 1)
                for i in range(len(drives)):
                    drive[i, lane] = drives[i, starts[lane] + at]
            if t == 0:
                _start(step, joint)
            else:
                _filter(step, drive, joint, spare, other)
            _copy(joint, pairs[t], 2 * h)
        for t in range(lengths[0] - 1, -1, -1):
            _copy(pairs[t], joint, 2 * h)
            _smooth(step, t, last, joint, smoothed, spare, other, twist)
            for lane in range(n_lanes):
                if t < lengths[lane]:
                    at = starts[lane] + t
                    for i in range(twists.shape[1]):
                        twists[at, i] = twist[i, lane]
                    log_frames[at] += twist[-1, lane]
        order = order[n_lanes:]


@routine
def _copy(source: Array, target: Array, n: int) -> None:
    """Copy the Gaussian of the first n entries."""
    for j in range(n):
        _set(target, len(target) - 1, j, _get(source, len(source) - 1, j))
        for i in range(n):
            _set(target, i, j, _get(source, i, j))


@routine
def _sweep(matrix: Array, p: int, n: int) -> None:
    """Regress the first n entries of a covariance on entry p (Goodnight, 1979).

    Swept entries hold minus their precision, and the others their slopes on those and
    the covariance that remains.
    """
    inverse = 1.0 / _get(matrix, p, p)
    for i in range(n):
        if i != p:
            slope = _get(matrix, i, p) * inverse
            for j in range(n):
                _set(matrix, i, j, _get(matrix, i, j) - slope * _get(matrix, p, j))
            _set(matrix, i, p, slope)
    for j in range(n):
        _set(matrix, p, j, _get(matrix, j, p))
    _set(matrix, p, p, 0.0 - inverse)


@helper
def _start(step: RegularStep, joint: Array) -> None:
    """Write the first value's Gaussian; no frame lies before it."""
    h = step.hidden.shape[1]
    for i in range(2 * h):
        _set(joint, len(joint) - 1, i, splat(step.hidden[FIRST_MEAN, i % h]))
        for j in range(2 * h):
            variance = step.hidden[FIRST_STD, i] ** 2 if i == j < h else 0.0
            _set(joint, i, j, splat(variance))


@routine
def _filter(
    step: RegularStep, drive: Array, joint: Array, expansion: Array, rest: Array
) -> None:
    """Advance `joint` by a step, and condition it on the step's residuals."""
    h, mean = step.hidden.shape[1], len(joint) - 1
    offset, gain = step.activation[0], step.activation[1]
    for a in range(h):
        center, std = _get(joint, mean, a), sqrt(maximum(_get(joint, a, a), 0.0))
        for k, term in enumerate(expand(center, std)):
            scaled = gain * term + offset * (k == LEVEL)
            _set(expansion, k, a, term if k == INVERSE_STD else scaled)
        _set(joint, mean, h + a, center)
    # The covariance of the activations beyond their slopes.
    for a in range(h):
        for b in range(h):
            _set(joint, h + a, h + b, _get(joint, a, b))
            rho = _get(joint, a, b) * _get(expansion, INVERSE_STD, a)
            rho *= _get(expansion, INVERSE_STD, b)
            second = _get(expansion, SECOND, a) * _get(expansion, SECOND, b)
            third = _get(expansion, THIRD, a) * _get(expansion, THIRD, b)
            _set(rest, a, b, remainder(rho, second, third))
    # Each row of the coupling gives a hidden unit, or after those a residual, which
    # keeps nothing of its own; there `i % h` only stays in bounds. Row h of `rest` is
    # the covariance of that entry with the activations.
    for i in range(len(drive)):
        row, keep = (i, step.hidden[KEEP, i]) if i < h else (h + i, 0.0)
        total = load(drive, (i, 0)) + keep * _get(joint, mean, h + i % h)
        for b in range(h):
            total += step.coupling[i, b] * _get(expansion, LEVEL, b)
            # How it covaries with a unit before, and with that unit's activation.
            unit, beyond = keep * _get(joint, h + i % h, h + b), splat(0.0)
            for a in range(h):
                slope = step.coupling[i, a] * _get(expansion, SLOPE, a)
                unit += slope * _get(joint, h + a, h + b)
                beyond += step.coupling[i, a] * _get(rest, a, b)
            _set(joint, row, h + b, unit)
            _set(joint, h + b, row, unit)
            _set(rest, h, b, unit * _get(expansion, SLOPE, b) + beyond)
        _set(joint, mean, row, total)
        noise = step.hidden[STEP_STD, i] ** 2 if i < h else 1.0
        for j in range(i + 1):
            column, keep = (j, step.hidden[KEEP, j]) if j < h else (h + j, 0.0)
            total = keep * _get(joint, row, h + j % h) + noise * (i == j)
            for b in range(h):
                total += step.coupling[j, b] * _get(rest, h, b)
            _set(joint, row, column, total)
            _set(joint, column, row, total)
    # With their noise, the residuals are known to be zero.
    for p in range(h + len(drive) - 1, 2 * h - 1, -1):
        _sweep(joint, p, p + 1)
        for i in range(p):
            change = _get(joint, i, p) * _get(joint, mean, p)
            _set(joint, mean, i, _get(joint, mean, i) - change)


@helper
def _jitter(step: RegularStep, a: int) -> float:
    return _JITTER * (step.hidden[STEP_STD, a] ** 2 or 1.0)


@routine
def _smooth(
    step: RegularStep,
    t: int,
    last: Array,
    pair: Array,
    smoothed: Array,
    narrow: Array,
    spare: Array,
    twist: Array,
) -> None:
    """Write the twist of frame t, and take `smoothed` back to the frame before.

    The twist is followed by the log of how it shrinks the noise. `narrow` is the
    smoothed Gaussian, then its precision, and last the system that narrows the noise.
    """
    h, mean = step.hidden.shape[1], len(pair) - 1
    # At a lane's last frame, the smoother knows what the filter does.
    for a in range(h):
        _set(pair, a, a, _get(pair, a, a) + _jitter(step, a))
        for b in range(h + 1):
            i = b if b < h else mean
            own = if_above(load(last, 0), t, _get(smoothed, i, a), _get(pair, i, a))
            _set(narrow, i, a, own)
            _set(smoothed, i, a, own)
    for a in range(h):
        _sweep(pair, a, 2 * h)
        _sweep(narrow, a, h)
        store(twist, (a, 0), _get(narrow, mean, a))
        _set(narrow, mean, a, _get(narrow, mean, a) - _get(pair, mean, a))  # the shift
    # Step back: `pair` holds the regression of the frame before on this one.
    for a in range(h):
        slope, center = splat(0.0), _get(pair, mean, h + a)
        for b in range(h):
            slope -= _get(pair, a, b) * _get(narrow, mean, b)
            center += _get(pair, b, h + a) * _get(narrow, mean, b)
            total = splat(0.0)
            for c in range(h):
                total += _get(pair, c, h + a) * _get(smoothed, c, b)
            _set(spare, a, b, total)
        store(twist, (h + a, 0), slope)
        _set(smoothed, mean, a, center)
    stds = step.hidden[STEP_STD if t else FIRST_STD]
    for a in range(h):
        for b in range(h):
            total = _get(pair, h + a, h + b) + (a == b) * _jitter(step, a)
            for c in range(h):
                total += _get(spare, a, c) * _get(pair, c, h + b)
            _set(smoothed, a, b, total)
            bend = _get(pair, a, b) - _get(narrow, a, b)
            store(twist, (2 * h + a * h + b, 0), bend)
            _set(narrow, a, b, stds[a] * stds[b] * bend + 1.0 * (a == b))
    # A root of the narrowed noise, as in `particles`: each sweep gives a column.
    log_shrink = splat(0.0)
    for a in range(h - 1, -1, -1):
        pivot = sqrt(_get(narrow, a, a))
        log_shrink -= log(pivot)
        _sweep(narrow, a, h)
        for b in range(a, h):
            entry = -stds[b] * pivot * _get(narrow, b, a)
            store(twist, (2 * h + (h + b) * h + a, 0), entry)
    store(twist, (len(twist) - 1, 0), log_shrink)
