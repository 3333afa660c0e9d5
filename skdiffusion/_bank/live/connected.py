"""Connected-word decoding: the best path through a loop of the classes' chains.

A segmentation into words ``w``, with any pauses between them, has the score

    sum_w [log entry[class of w] + log p(frames of w, best path and exit | its class)]
    + sum_pauses [log p(frames | pause) + log entry[PAUSE]].

Log densities have shape ``(n_states, n_frames)``, and are of one recording.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.batched import best_paths
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH

PAUSE = -1
"""The class of a pause."""


class Segments(NamedTuple):
    """The words of a recording, and the score of that segmentation."""

    score: float
    codes: Array
    starts: Array
    stops: Array


def has_outline(chain: Chain) -> bool:
    """Tell whether a chain goes through several states in order."""
    return bool(_is_settled(chain).sum() > 1 and (chain.target >= chain.source).all())


def _is_settled(chain: Chain) -> Array:
    """Mark the states in which any minimum duration has passed."""
    return np.diff(chain.emitters_of(np.arange(len(chain.end))), append=-1) != 0


def with_exit(chain: Chain, length: float) -> Chain:
    """Give a chain that is told its length a way out, after about `length` frames.

    One that only moves forward leaves from its last states, and any other from all.
    """
    if (chain.end < 1).any():
        return chain
    is_last = _is_settled(chain)
    if has_outline(chain):
        length = (length - (~is_last).sum()) / is_last.sum()
        is_last[chain.source[chain.target > chain.source]] = False
    end = is_last / max(length, 2.0)
    probability = chain.probability * (1 - end[chain.source])
    return replace(chain, probability=probability, end=end)


@dataclass(frozen=True)
class WordLoop:
    """The chains of all words, joined so that any may follow any.

    Each state has a twin for the first frame of a word, so that a path shows where
    a word follows itself.

    Attributes
    ----------
    chain : Chain
        Its `emitters` are the rows of the words' stacked log densities.
    codes : ndarray of shape (n_states,)
        The class of each state.
    is_first : ndarray of shape (n_states,)
        Marks the twins.
    log_entries : ndarray of shape (n_states,)
        What it costs to begin a word; it is added to the twins' log densities, where
        it cannot underflow.
    """

    chain: Chain
    codes: Array
    is_first: Array
    log_entries: Array

    @classmethod
    def join(cls, words: dict[int, Chain], log_entries: dict[int, float]) -> Self:
        """Join chains that have exits, keyed by their class."""
        sizes = [len(chain.end) for chain in words.values()]
        start = np.concatenate([chain.start for chain in words.values()])
        end = np.concatenate([chain.end for chain in words.values()])
        within = block_diag([chain.sparse() for chain in words.values()])
        firsts = np.flatnonzero(start)
        emitters = np.concatenate([np.arange(len(end)), firsts])
        between = csr_array(end[:, None]) @ csr_array(start[None, firsts])
        arcs = hstack([within, between], format="csr")[emitters].tocoo()
        arcs.eliminate_zeros()
        is_first = np.arange(len(emitters)) >= len(end)
        chain = Chain.from_arcs(
            start[emitters] * is_first,
            arcs.row,
            arcs.col,
            arcs.data,
            end[emitters],
            emitters,
        )
        entries = np.repeat([log_entries[code] for code in words], sizes)[emitters]
        codes = np.repeat(list(words), sizes)[emitters]
        return cls(chain, codes, is_first, np.where(is_first, entries, 0.0))

    def best(self, log_density: Array) -> Segments:
        """Return the best segmentation, with its pauses."""
        n_frames = log_density.shape[1]
        require_memory(
            float(n_frames) * len(self.codes) * WIDTH,
            f"A recording of {n_frames} frames, under this many classes and states,",
        )
        log_density = self.chain.expand(log_density) + self.log_entries[:, None]
        (score,), path = best_paths(self.chain, log_density, np.array([0, n_frames]))
        starts = np.flatnonzero(self.is_first[path])
        stops = np.append(starts, n_frames)[1:]
        return Segments(score, self.codes[path[starts]], starts, stops)
