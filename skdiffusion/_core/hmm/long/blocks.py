"""A piece as `WIDTH` blocks in the lanes, for a chain that forgets its past.

Each block is run with a `MARGIN` of frames on either side, as if nothing were known of
the states beyond. That is a *guess*. It is right if the values that a block has on
entering its own frames are those that its neighbour has on leaving, to rounding error.
The blocks are checked against each other here, and against other pieces by the `Sweep`.

On 300,000 frames and 8 states, an EM iteration is twice as fast as by sweeps alone.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batches import gather
from skdiffusion._core.hmm.chain import Arcs, Chain
from skdiffusion._core.hmm.recursions import dense, viterbi
from skdiffusion._core.runtime.compiled import helper, kernel, routine
from skdiffusion._core.runtime.simd import (
    WIDTH,
    aligned,
    empty,
    from_lanes,
    lane_sum,
    load,
    log,
    reshaped,
    splat,
    store,
    zeros,
)

MARGIN = 64

_SUMS_AGREE = 1e-12  # in logarithms
_MAXIMA_AGREE = 1e-9  # they grow with a block's length, and so does their rounding
_LOG_IMPOSSIBLE = -1e299  # `dense` gives less for a frame that no state can emit
_NO_ROWS = np.empty((0, 0))


class Passage(NamedTuple):
    """How a recursion gets through a piece, if it enters as was guessed.

    Attributes
    ----------
    before, after : ndarray of shape (n_states,)
        The logarithms of the values at the frame before the piece, and at its last.
        Both are in the order of the recursion.
    gain : float
        To be added to `after`, to put it on the scale of `before`.
    tolerance : float
        Of a difference between logarithms.
    """

    before: Array
    after: Array
    gain: float
    tolerance: float


def score(chain: Chain, logs: Array) -> Passage | None:
    """Run the filter, for its passage alone; `logs` have the margins."""
    return _filter_or_smooth(chain, logs, _NO_ROWS, _NO_ROWS, np.empty(0))[0]


def filter_frames(chain: Chain, logs: Array) -> tuple[Passage | None, Array, Array]:
    """Also return the filter, up to a factor, and the predictive log densities."""
    result = np.empty((len(logs) + 1, logs.shape[1]))
    passage, _ = _filter_or_smooth(chain, logs, result, _NO_ROWS, np.empty(0))
    return passage, result[:-1, MARGIN:-MARGIN], result[-1, MARGIN:-MARGIN]


def smooth(
    chain: Chain, logs: Array, counts: Array
) -> tuple[Passage | None, Passage | None, Array]:
    """Return both passages, and posteriors that are zero in the margins.

    `counts`, unless it is empty, gains the arcs that leave the piece's frames.
    """
    states = np.empty(logs.shape)
    states[:, :MARGIN] = states[:, -MARGIN:] = 0.0
    return *_filter_or_smooth(chain, logs, _NO_ROWS, states, counts), states


def best_path(chain: Chain, logs: Array, path: Array) -> Passage | None:
    """Return Viterbi's passage, and write the best path to a guessed last state."""
    marks, gain = _maximise(chain.for_maxima[1], logs, path.reshape(WIDTH, -1))
    return _passage(marks[0, :, 0], marks[1, :, -1], gain, _MAXIMA_AGREE)


def _filter_or_smooth(
    chain: Chain, logs: Array, frames: Array, states: Array, counts: Array
) -> tuple[Passage | None, Passage | None]:
    marks, gain, back = _add_up(chain.for_products, logs, frames, states, counts)
    return (
        _passage(marks[0, :, 0], marks[1, :, -1], gain, _SUMS_AGREE),
        _passage(marks[2, :, -1], marks[3, :, 0], back, _SUMS_AGREE),
    )


def _passage(
    before: Array, after: Array, gain: float, tolerance: float
) -> Passage | None:
    return Passage(before, after, gain, tolerance) if gain > _LOG_IMPOSSIBLE else None


@routine
def _joined(left: Array, right: Array, tolerance: float) -> float:
    """Return by how much each lane of `left` exceeds the next of `right`, in total.

    That is NaN unless it is the same for all states, but those that both rule out.
    """
    total = 0.0
    for lane in range(WIDTH - 1):
        lowest, highest = np.inf, -np.inf
        for j in range(len(left)):
            if left[j, lane] > -np.inf or right[j, lane + 1] > -np.inf:
                step = left[j, lane] - right[j, lane + 1]
                lowest, highest = min(lowest, step), max(highest, step)
        total += highest if abs(highest - lowest) < tolerance else np.nan
    return total


@kernel
def _windows(logs: Array, block: Array) -> tuple[Array, Array, int]:
    """Return the trellis of the blocks with their margins, their starts, and a size."""
    size, starts = (logs.shape[1] - 2 * MARGIN) // WIDTH, empty(2 * WIDTH, np.int64)
    for lane in range(WIDTH):
        starts[lane], starts[WIDTH + lane] = lane * size, (lane + 1) * size + 2 * MARGIN
    return gather(logs, starts[:WIDTH], starts[WIDTH:], block), starts, size


@kernel
def _add_up(
    matrices: Array, logs: Array, frames: Array, states: Array, counts: Array
) -> tuple[Array, float, float]:
    """Return the blocks' values before and after both passages, and the two gains.

    Where they have rows, `frames` get the filter and the predictive log densities, and
    `states` the posteriors. A gain is NaN if the blocks do not join.
    """
    n, block, marks = len(logs), zeros(2 * WIDTH), zeros(4 * len(logs))
    trellis, bounds, size = _windows(logs, block)
    first, stop, length = np.int64(MARGIN), MARGIN + size, size + 2 * MARGIN
    starts, stops = bounds[:WIDTH], bounds[WIDTH:]
    for lane in range(WIDTH):
        starts[lane], stops[lane] = starts[lane] + MARGIN, stops[lane] - MARGIN
    filtered = aligned(len(trellis), WIDTH) if len(states) else trellis
    log_frames, gain = aligned(length if len(states) else stop, WIDTH), splat(0.0)
    dense.forward(matrices, trellis, filtered, log_frames)
    for t in range(first, stop):
        gain += load(log_frames, (t, 0))
    _mark(filtered[(first - 1) * n :], marks[:n])
    _mark(filtered[(stop - 1) * n :], marks[n : 2 * n])
    if len(frames):
        from_lanes(log_frames[first:], np.int64(1), frames[n], starts, stops, block)
        for j in range(n):
            from_lanes(filtered[first * n + j :], n, frames[j], starts, stops, block)
    if len(states):
        onward, lengths, weights = (
            zeros((dense.SPAN + 1) * n),
            empty(WIDTH),
            zeros(1),
        )
        store(lengths, 0, splat(length))
        store(weights, (0, 0), splat(1.0))
        work = onward, zeros(n * n), lengths, weights
        dense.backward(matrices, trellis, filtered, work, stop, length, counts[:0])
        _mark(onward, marks[2 * n : 3 * n])
        dense.backward(matrices, trellis, filtered, work, first, stop, counts)
        _mark(onward, marks[3 * n :])
        for j in range(n):
            from_lanes(trellis[first * n + j :], n, states[j], starts, stops, block)
    ends = reshaped(marks, (4, n, WIDTH))
    there = lane_sum(gain) + _joined(ends[1], ends[0], _SUMS_AGREE)
    return ends, there, _joined(ends[2], ends[3], _SUMS_AGREE)


@helper
def _mark(values: Array, shares: Array) -> None:
    """Write the logarithms of the shares of the first few rows."""
    total = splat(0.0)
    for j in range(len(shares)):
        total += load(values, (j, 0))
    for j in range(len(shares)):
        store(shares, (j, 0), log(load(values, (j, 0)) / total))


@kernel
def _maximise(incoming: Arcs, logs: Array, paths: Array) -> tuple[Array, float]:
    """Return the same for Viterbi's passage, and write a row of `paths` a block."""
    n, lengths = len(logs), empty(WIDTH)
    trellis, _, size = _windows(logs, zeros(2 * WIDTH))
    best, marks, length = zeros(2 * n), zeros(2 * n), size + 2 * MARGIN
    store(lengths, 0, splat(length))
    for j in range(n):
        store(best, (j, 0), load(trellis, (j, 0)))
    ends = np.int64(1), np.int64(MARGIN), MARGIN + size, length
    for k in range(3):
        viterbi.extend(incoming, lengths, trellis, best, ends[k], ends[k + 1])
        for j in range(n if k < 2 else 0):
            store(marks, (k * n + j, 0), load(best, (j, 0)))
    states = empty(WIDTH, np.int64)
    for lane in range(WIDTH):
        states[lane] = 0
        for j in range(n):
            if best[j, lane] > best[states[lane], lane]:
                states[lane] = j
    for t in range(length - 1, MARGIN - 1, -1):
        place = np.uint64(min(t - MARGIN, size - 1))  # the margin's are overwritten
        for lane in range(WIDTH):
            paths[np.uint64(lane), place] = state = states[lane]
            states[lane] = trellis[np.uint64(t * n + state), np.uint64(lane)]
    gain = _joined(marks[n:], marks[:n], _MAXIMA_AGREE)
    for lane in range(1, WIDTH):
        if states[lane] != paths[lane - 1, size - 1]:
            gain = np.nan
    return reshaped(marks, (2, n, WIDTH)), gain
