"""The part of each step that no particle changes, for the batched filter, compiled.

A step's *row* is here ``(increments, activations, values, inputs, 1)`` of the observed
units, then ``(increments, activations, values)`` of the hidden ones. The observed part
follows from two frames, so each SIMD lane takes a frame. It is always in float64, since
frames may be far from zero, and their increments small.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import RegularStep
from skdiffusion._core.numerics.products import four_rows
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    Lanes,
    empty,
    exp,
    from_lanes,
    load,
    reshaped,
    splat,
    store,
    to_lanes,
    zeros,
)


@helper
def activate(activation: Array, x: Lanes) -> Lanes:
    """Apply eq. 5, or nothing, to standardised values."""
    if len(activation) == 0:
        return x
    return activation[0] + activation[1] / (1.0 + exp(0.0 - x))


@kernel
def observe(
    step: RegularStep,
    frames: Array,
    inputs: Array,
    drive: Array,
    squares: Array,
    rows: Array,
) -> None:
    """Apply `step.shared` to the step to each frame; a first frame gets nonsense.

    The entries that particles add to go to `drive`, which has a column a frame. The two
    rows of `squares` get the sum of their squares, and that of the other entries. If
    there are `rows`, their observed part is written.
    """
    (n_frames, d), (n_results, n_shared) = frames.shape, step.shared.shape
    row, block = zeros(n_shared), zeros(2 * WIDTH)
    places, stops = empty(WIDTH, np.int64), empty(WIDTH, np.int64)
    store(row, (n_shared - 1, 0), splat(1.0))
    for t in range(0, n_frames, WIDTH):
        # Transpose into the lanes: each frame, the one before, and the inputs at that.
        for source, first, lag in (
            (frames, 0, 0),
            (frames, 2 * d, 1),
            (inputs, 3 * d, 1),
        ):
            n = source.shape[1]
            for lane in range(WIDTH):
                places[lane] = max(t + lane - lag, 0) * n
            to_lanes(reshaped(source, source.size), places, n, row[first:], 1, block)
        # Standardise, and turn the two frames into increments, activations and values.
        for i in range(d):
            center, inverse = step.units[0, i], step.units[1, i]
            x = (load(row, (2 * d + i, 0)) - center) * inverse
            store(row, (i, 0), (load(row, (i, 0)) - center) * inverse - x)
            store(row, (d + i, 0), activate(step.activation, x))
            store(row, (2 * d + i, 0), x)
        coupled = rest = splat(0.0)
        for i in range(0, n_results, 4):
            sums = four_rows(step.shared, i, 0, row, 0, 0, n_shared)
            for r in range(4):
                if i + r < len(drive):
                    store(drive, (i + r, t), sums[r])
                    coupled += sums[r] * sums[r]
                elif i + r < n_results:
                    rest += sums[r] * sums[r]
        store(squares, (0, t), coupled)
        store(squares, (1, t), rest)
        if len(rows):
            n = min(WIDTH, n_frames - t)
            for lane in range(n):
                places[lane] = (t + lane) * rows.shape[1]
                stops[lane] = places[lane] + n_shared
            from_lanes(row, 1, reshaped(rows, rows.size), places[:n], stops, block)
