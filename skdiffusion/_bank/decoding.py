"""Connected-word decoding: causal densities cut a recording, and the whole bank labels.

The cuts are the best path through a loop of the classes' chains. A segmentation into
words ``w``, with any pauses between them, has the score

    sum_w [log entry[class of w] + log p(frames of w, best path and exit | its class)]
    + sum_pauses [log p(frames | pause) + log entry[PAUSE]].

No training sequence has shown a pause, so it is stillness, or noise whose density is
fitted to the recording. Log densities have the shape ``(n_states, n_frames)``.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack

from skdiffusion._bank.fitted import FittedBank
from skdiffusion._bank.views.base import Batch
from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock
from skdiffusion._core.hmm.batched import best_paths
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.model import HMM, require_possible
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences

PAUSE = -1
"""The class of a pause."""

# Frames are not independent, so a word has to cost more than its prior. The unit is
# that of the bank's sharpness: the usual length times the root of the features.
_WORD_PENALTY = 0.25
_PLAIN_PENALTY = 0.07  # in states of any order, a frame says less about its class
_LEAST_PAUSE = 0.1  # of the usual length of a word
_PAUSE_STATES = (2, 10)  # a variance takes two frames; more states only cost time

_LIVELY = 0.75  # quantile of the windows' spreads: above pauses, and below jumps
_STILL = 0.15  # of that spread, as a deviation; a window that varies less is still
_STILL_GAIN = 1.0  # nats a frame: enough for a word's edge, too little to split one
_WELL_EXPLAINED = 0.99  # quantile of the log densities of the frames that move
_FAINT_STD = 0.5  # deviations of the training frames; louder noise may well be words
_WORSE = 1.0  # nats a frame; two stretches of like noise differ by less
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


def is_ordered(chain: Chain) -> bool:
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
    if is_ordered(chain):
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


def decode(bank: FittedBank, batch: Batch) -> list[Segments]:
    """Return the words of each recording, in its own frames."""
    data, handles = batch.data, bank.causal_handles
    if not all(isinstance(handle.model, HMM | Clock) for handle in handles.values()):
        raise TypeError(
            "decode needs members that are HMMs, densities of frames, or networks with "
            "a clock, whose chains it joins. For other diffusions, use "
            "HMMDensity(emission=DiffusionNetworkDensity(0))."
        )
    if bank.causal_summary.covariates is not None:
        raise TypeError("decode cannot join HMMs that have transition_columns.")
    if monitor := bank.monitor():
        data = monitor.checked(bank.schema, data)
    length = bank.causal_summary.length
    least = int(np.clip(_LEAST_PAUSE * length, *_PAUSE_STATES))
    chains = {code: each.model.chain(each.params) for code, each in handles.items()}
    ordered = all(map(is_ordered, chains.values()))
    penalty = _WORD_PENALTY if ordered else _PLAIN_PENALTY
    penalty *= length * np.sqrt(
        max(bank.causal_summary.varies[_is_local(bank)].sum(), 1)
    )
    words = {code: with_exit(chain, length) for code, chain in chains.items()}
    entries = {code: np.log(bank.priors[code]) - penalty for code in chains}
    loop = WordLoop.join(
        words | {PAUSE: _pause_chain(least)}, entries | {PAUSE: -penalty / 2}
    )
    results = []
    for index in range(len(data)):
        recording = data.take(np.array([index]))
        found = _cut(bank, loop, recording, least, ordered)
        if found.codes.size:
            rows = np.concatenate(list(map(np.arange, found.starts, found.stops)))
            pieces = recording.gather(rows, found.stops - found.starts)
            codes = bank.classify_pieces(pieces, batch.n_jobs).argmax(axis=1)
            found = found._replace(codes=codes)
        results.append(found)
    return results


def _is_local(bank: FittedBank) -> Array:
    """Mark the causal features, but for those that reach back into the word before."""
    result = np.ones(len(bank.causal_summary.scale), dtype=bool)
    if features := bank.causal_features:
        n = len(features.channels)
        result[2 * n : (2 + len(features.lags)) * n] = False
    return result


def _cut(
    bank: FittedBank, loop: WordLoop, recording: Sequences, least: int, ordered: bool
) -> Segments:
    """Find the words of one recording; a pause lasts `least` frames or more."""
    data, handles = bank.causal_frames(recording), list(bank.causal_handles.values())
    is_local = _is_local(bank)
    data = data.without(~is_local)
    log_density = np.vstack([h.model.log_density(h.params, data) for h in handles])
    if handles[0].model.is_symbolic:  # a code has no distance to be still in
        never = np.full((least, len(data.frames)), -np.inf)
        found = loop.best(np.vstack([log_density, never]))
    else:
        scale, features = bank.causal_summary.scale[is_local], bank.causal_features
        n_levels = len(features.channels if features else scale)
        found = _with_pauses(
            loop, log_density, data.frames[:, is_local], scale, n_levels, least, ordered
        )
    n_states = max(len(each.model.chain(each.params).end) for each in handles)
    if np.isneginf(found.score) and len(data.frames) < n_states:
        # No chain is passed so quickly, but the whole bank judges any length.
        edges = np.array([0, len(recording.frames)])
        return Segments(found.score, np.zeros(1, dtype=np.int64), edges[:1], edges[1:])
    require_possible(np.array([found.score]), recording)
    is_word = found.codes != PAUSE
    starts, stops = (
        np.minimum(edges[is_word] * bank.block_size, len(recording.frames))
        for edges in (found.starts, found.stops)
    )
    return Segments(found.score, found.codes[is_word], starts, stops)


def _pause_chain(least: int) -> Chain:
    """Return a chain that lasts `least` frames or more, each length as likely."""
    arcs, states = np.eye(least, k=1), np.eye(least)
    arcs[-1, -1] = 1.0
    return Chain.from_matrix(states[0], arcs, states[-1])


def _still_frames(levels: Array, width: int) -> Array:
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


def _with_pauses(
    loop: WordLoop,
    log_density: Array,
    frames: Array,
    scale: Array,
    n_levels: int,
    least: int,
    ordered: bool,
) -> Segments:
    """Decode with pauses, whose density is adapted to the recording.

    A still frame fits a pause a little better than any word. Others have a Gaussian
    density, fitted to the stretch that best predicts what the words explain badly,
    and then to the pauses found. It is kept if it gains more than the Bayesian
    information criterion asks, and its frames do not drift.

    Words may be still, or noise, themselves. So noise is a pause only if the words
    explain it worse than other frames, or if it is faint and they are `ordered`; and
    words that are not ordered keep the still frames that they explain best of all.
    The first `n_levels` features are levels, and any others their changes.
    """
    values, best_word = frames / scale, log_density.max(axis=0)
    levels = values[:, :n_levels]
    is_still, ceiling = _still_frames(levels, least + 1), np.inf
    if not (ordered or is_still.all()):
        ceiling = np.quantile(best_word[~is_still], _WELL_EXPLAINED, method="higher")
    still_score = np.where(
        is_still, np.minimum(best_word, ceiling) + _STILL_GAIN, -np.inf
    )

    def is_background(rows: Array) -> bool:
        # Fewer frames than a seed has would fit a Gaussian of their own too well.
        if len(rows) < 2 * least or _drifts(values, rows, least):
            return False
        if ordered and _moments(levels[rows])[1].mean() < _FAINT_STD**2:
            return True
        others = np.delete(best_word, np.union1d(rows, np.flatnonzero(is_still)))
        here = np.median(best_word[rows])
        return bool(others.size and here + _WORSE < np.median(others))

    def decoded(pause: Array) -> Segments:
        return loop.best(np.vstack([log_density, np.tile(pause, (least, 1))]))

    def adapted(rows: Array) -> Iterator[Segments]:
        for _ in range(_N_ADAPTATIONS):
            found = decoded(
                np.where(is_still, still_score, _log_gaussian(values, scale, rows))
            )
            is_pause = np.repeat(found.codes == PAUSE, found.stops - found.starts)
            rows = np.flatnonzero(is_pause & ~is_still)
            if not is_background(rows):
                return
            price = values.shape[1] * np.log(len(rows))
            yield found._replace(score=found.score - price)

    candidates = [decoded(still_score)]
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
    """Return the stretches whose Gaussians gain most, elsewhere and in place."""
    stride = max(width // 2, len(values) // _MOST_SEEDS)
    windows = np.arange(0, len(values) - width + 1, stride)[:, None] + np.arange(width)
    seeds = [rows for rows in windows if not _drifts(values, rows, width // 2)]
    gains = np.zeros((len(seeds), 2))
    for gain, rows in zip(gains, seeds, strict=True):
        each = np.maximum(_log_gaussian(values, scale, rows) - rival, 0.0)
        gain[:] = np.delete(each, rows).sum(), each[rows].sum()
    return [seeds[best] for best in np.unique(gains.argmax(axis=0))] if seeds else []


def _moments(some: Array) -> tuple[Array, Array]:
    """Return the mean and variance, steadied by a pseudo-count of all features'."""
    counts = np.maximum(len(some) - np.isnan(some).sum(axis=0), 1)
    mean = np.nansum(some, axis=0) / counts
    squares = np.nansum((some - mean) ** 2, axis=0)
    return mean, (squares + (squares / counts).mean()) / counts + _LEAST_VARIANCE


def _log_gaussian(values: Array, scale: Array, rows: Array) -> Array:
    """Score all frames, in their own units, by a diagonal Gaussian of some rows."""
    mean, variance = _moments(values[rows])
    terms = (values - mean) ** 2 / variance + np.log(2 * np.pi * variance * scale**2)
    return np.asarray(-np.nansum(terms / 2 + _HANDICAP, axis=1))
