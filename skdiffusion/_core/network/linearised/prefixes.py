"""Each frame's density given its past, from particles that look ahead.

Their terms add up to a good score, but each borrows from later frames. Blind particles
would not, and miss that score by nats. So a frame's term is the score of the sequence
up to it, less the score up to the frame before. Both use the same noise, which cancels.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sequences import Sequences

# Frames of the past that are read at least, and half of the most. Without a bound the
# cost would grow with the square of the length.
_PAST = 64
_GROUP = 256  # prefixes that are scored together


def score_by_prefixes(score: Callable[[Sequences], Array], data: Sequences) -> Array:
    """Return each frame's log density, from a function that scores whole sequences."""
    rows, positions = np.arange(len(data.frames)), data.positions
    n_before = np.minimum(positions, _PAST + positions % _PAST)
    through = _score_windows(score, data, rows - n_before, n_before + 1)
    before = np.where(positions > 0, np.roll(through, 1), 0.0)
    moved = np.flatnonzero((n_before == _PAST) & (positions > _PAST))
    if moved.size:  # the window has just moved on, so the frame before had another
        before[moved] = _score_windows(score, data, moved - _PAST, n_before[moved])
    # After a frame that has no density, the others can add nothing.
    return np.subtract(through, before, out=np.zeros(len(rows)), where=before > -np.inf)


def _score_windows(
    score: Callable[[Sequences], Array], data: Sequences, firsts: Array, lengths: Array
) -> Array:
    scores = []
    for start in interruptible(range(0, len(firsts), _GROUP)):
        own, sizes = firsts[start : start + _GROUP], lengths[start : start + _GROUP]
        rows = np.arange(sizes.sum()) + np.repeat(own - sizes.cumsum() + sizes, sizes)
        scores.append(score(data.gather(rows, sizes)))
    return np.concatenate(scores)
