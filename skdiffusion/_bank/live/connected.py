"""Connected-word decoding: the best path through a loop of the classes' chains.

A segmentation into words ``w``, with any pauses between them, has the score

    sum_w [log entry[class of w] + log p(frames of w, best path and exit | its class)]
    + sum_pauses [log p(frames | pause) + log entry[PAUSE]].

Log densities have shape ``(n_states, n_frames)``, and are of one recording.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.recursions.viterbi import best_paths
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH

PAUSE = -1
"""The class of a pause."""

_LIVELY = 0.75  # quantile of the windows' spreads: above pauses, and below jumps
_STILL = 0.15  # of that spread, as a deviation; a window that varies less is still
_STILL_GAIN = 1.0  # nats a frame: enough for a word's edge, too little to split one
_HANDICAP = 0.25  # nats a value, which a density gains just by knowing the recording
_LEAST_VARIANCE = 1e-4  # of a pause, in standardised units
_MOST_DRIFT = 1.4  # squared change over a least pause to that over a frame; noise has 1
_KEPT = 0.85  # of those changes; the largest may be the jumps at a pause's ends
_N_ADAPTATIONS = 2  # each costs a pass over the recording
_MOST_SEEDS = 200  # so that the time grows with the length, and not its square


class Segments(NamedTuple):
    """The words of a recording, and the score of that segmentation."""

    score: float
    codes: Array
    starts: Array
    stops: Array


def with_exit(chain: Chain, length: float) -> Chain:
    """Give a chain that is told its length a way out, after about `length` frames.

    One that only moves forward leaves from its last states, and any other from all.
    """
    if (chain.end < 1).any():
        return chain
    n_states = len(chain.end)
    is_last = np.ones(n_states, dtype=bool)
    if (chain.target >= chain.source).all():
        is_last[chain.source[chain.target > chain.source]] = False
        length /= n_states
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
        within = block_diag(*(c.matrix(c.probability) for c in words.values()))
        firsts = np.flatnonzero(start)
        emitters = np.concatenate([np.arange(len(end)), firsts])
        arcs = np.hstack([within, np.outer(end, start[firsts])])[emitters]
        is_first = np.arange(len(emitters)) >= len(end)
        chain = Chain.from_matrix(
            start[emitters] * is_first, arcs, end[emitters], emitters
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


def pause_chain(least: int) -> Chain:
    """Return a chain that lasts `least` frames or more, each length as likely."""
    arcs, states = np.eye(least, k=1), np.eye(least)
    arcs[-1, -1] = 1.0
    return Chain.from_matrix(states[0], arcs, states[-1])


def still_frames(levels: Array, width: int) -> Array:
    """Mark the frames of each window that varies far less than the recording's others.

    `levels` are standardised. A window needs two values of a feature to count.
    """
    if len(levels) < width:
        return np.zeros(len(levels), dtype=bool)
    squares, counts = np.zeros((2, len(levels) - width + 1))
    for first, second in combinations(range(width), 2):
        steps = levels[first:][: len(counts)] - levels[second:][: len(counts)]
        squares += np.nansum(steps**2, axis=1)
        counts += np.isfinite(steps).sum(axis=1)
    spread = squares / np.maximum(counts, 1)
    is_still = (spread <= _STILL**2 * np.quantile(spread, _LIVELY)) & (counts > 0)
    return np.convolve(is_still, np.ones(width)) > 0


def with_pauses(
    loop: WordLoop,
    log_density: Array,
    frames: Array,
    scale: Array,
    is_still: Array,
    least: int,
) -> Segments:
    """Decode with pauses, whose density is adapted to the recording.

    A still frame fits a pause a little better than any word. Others have a Gaussian
    density, fitted to the stretch that best predicts what the words explain badly,
    and then to the pauses found. It is kept if it gains more than the Bayesian
    information criterion asks, and its frames do not drift.
    """
    values, best_word = frames / scale, log_density.max(axis=0)
    held = np.where(is_still, best_word + _STILL_GAIN, -np.inf)

    def decoded(pause: Array) -> Segments:
        return loop.best(np.vstack([log_density, np.tile(pause, (least, 1))]))

    def adapted(rows: Array) -> Iterator[Segments]:
        for _ in range(_N_ADAPTATIONS):
            found = decoded(
                np.where(is_still, held, _log_gaussian(values, scale, rows))
            )
            is_pause = np.repeat(found.codes == PAUSE, found.stops - found.starts)
            rows = np.flatnonzero(is_pause & ~is_still)
            if not rows.size or _drifts(values, rows, least):
                return
            price = values.shape[1] * np.log(len(rows))
            yield found._replace(score=found.score - price)

    candidates = [decoded(held)]
    for rows in _seeds(values, scale, np.where(is_still, np.inf, best_word), 2 * least):
        candidates += adapted(rows)
    return max(candidates, key=lambda found: found.score)


def _drifts(values: Array, rows: Array, lag: int) -> bool:
    """Tell whether some frames go somewhere, where noise would stay in its place."""
    rows = rows[:-lag][rows[lag:] - rows[:-lag] == lag]
    if not rows.size:
        return False
    steps = values[rows + np.array([[1], [lag]])] - values[rows]
    squares = np.sort(np.nan_to_num(steps**2), axis=1)
    near, far = squares[:, : int(np.ceil(_KEPT * len(rows)))].mean(axis=1)
    ratios = (far + _LEAST_VARIANCE) / (near + _LEAST_VARIANCE)
    return bool(np.log(ratios).mean() > np.log(_MOST_DRIFT))


def _seeds(values: Array, scale: Array, rival: Array, width: int) -> list[Array]:
    """Return the stretches whose Gaussians gain most: on other frames, and their own."""
    stride = max(width // 2, len(values) // _MOST_SEEDS)
    windows = np.arange(0, len(values) - width + 1, stride)[:, None] + np.arange(width)
    seeds = [rows for rows in windows if not _drifts(values, rows, width // 2)]
    gains = np.zeros((len(seeds), 2))
    for gain, rows in zip(gains, seeds, strict=True):
        each = np.maximum(_log_gaussian(values, scale, rows) - rival, 0.0)
        gain[:] = np.delete(each, rows).sum(), each[rows].sum()
    return [seeds[best] for best in np.unique(gains.argmax(axis=0))] if seeds else []


def _log_gaussian(values: Array, scale: Array, rows: Array) -> Array:
    """Score all frames, in their own units, by a diagonal Gaussian of some rows.

    One pseudo-count of the features' mean variance steadies the variance of each.
    """
    some = values[rows]
    counts = np.maximum(len(rows) - np.isnan(some).sum(axis=0), 1)
    mean = np.nansum(some, axis=0) / counts
    squares = np.nansum((some - mean) ** 2, axis=0)
    variance = (squares + (squares / counts).mean()) / counts + _LEAST_VARIANCE
    terms = (values - mean) ** 2 / variance + np.log(2 * np.pi * variance * scale**2)
    return np.asarray(-np.nansum(terms / 2 + _HANDICAP, axis=1))
