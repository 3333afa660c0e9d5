"""Batches of sequences that advance together, one in each lane of a SIMD vector.

A batch holds up to `WIDTH` sequences of similar length. Its *trellis* has shape
``(longest * n_states, n_lanes)``: a row for each position and state.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import (
    WIDTH,
    aligned,
    empty,
    splat,
    store,
    to_lanes,
)

_WIDE_ROWS = 1 << 16  # whole vectors are faster, but spare lanes take memory
_SLACK = 256  # frames by which a sequence may fall short of half its batch's longest


def longest_first(offsets: Array) -> Array:
    """Return the order in which `next_batch` takes the sequences."""
    return (offsets[:-1] - offsets[1:]).argsort(kind="stable")


@kernel
def next_batch(offsets: Array, order: Array) -> tuple[Array, Array, Array, Array]:
    """Return the first sequences of `order`, their starts and their stops.

    Last comes the length in each of the `WIDTH` lanes, which is zero in a spare one.
    """
    starts, stops = empty(WIDTH, np.int64), empty(WIDTH, np.int64)
    lengths, n = empty(WIDTH), 0
    store(lengths, 0, splat(0.0))
    for sequence in order[:WIDTH]:
        starts[n], stops[n] = offsets[sequence], offsets[sequence + 1]
        if stops[n] - starts[n] + _SLACK >= (stops[0] - starts[0]) // 2:
            lengths[n] = stops[n] - starts[n]
            n += 1
    return order[:n], starts[:n], stops[:n], lengths


@kernel
def gather(log_density: Array, starts: Array, stops: Array, block: Array) -> Array:
    """Return the trellis of log densities. Past a sequence's end, they mean nothing."""
    n_states, longest = len(log_density), stops[0] - starts[0]
    n_rows = longest * n_states
    trellis = aligned(n_rows, WIDTH if n_rows < _WIDE_ROWS else len(starts))
    for j in range(n_states):
        to_lanes(log_density[j], starts, longest, trellis[j:], n_states, block)
    return trellis
