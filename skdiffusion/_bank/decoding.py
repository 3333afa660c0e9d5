"""Connected-word decoding: causal densities cut a recording, and the whole bank labels.

The cuts are the best path through a loop of the classes' chains. A segmentation into
words ``w``, with any pauses between them, has the score

    sum_w [log prior[class of w] + log p(frames of w, best path and exit | its class)
           - penalty] + sum_pauses [log p(frames | pause) - penalty / 2].

No training sequence has shown a pause, so it is stillness, or noise whose density is
fitted to the recording. Log densities have the shape ``(n_states, n_frames)``.

A default bank has learned its `Words`. Its best paths under several penalties make a
lattice, in which each word is rescored by its duration and by the bank's posterior.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack
from scipy.special import softmax

from skdiffusion._bank.fitted import FittedBank
from skdiffusion._bank.views.base import Batch, TrainingSet, with_new_classes
from skdiffusion._bank.views.members import HeldOut
from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock
from skdiffusion._core.features.profiles import content_ranks
from skdiffusion._core.hmm.batched import best_paths
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.model import HMM, require_possible
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences
from skdiffusion._persistence import stored_as

PAUSE = -1
"""The class of a pause."""

# Frames are not independent, so a word has to cost more than its prior. The unit is
# that of the bank's sharpness: the usual length times the root of the features. These
# are the penalties of banks that hold nothing out, and where the others start from.
_WORD_PENALTY = 0.25
_PLAIN_PENALTY = 0.07  # in states of any order, a frame says less about its class
_LEAST_PAUSE = 0.1  # of the usual length of a word
_PAUSE_STATES = (2, 10)  # a variance takes two frames; more states only cost time

_TRIED = 2.0 ** np.linspace(-2, 3.25, 8)  # times that penalty; a SIMD lane for each
_PENALTY_STD = 0.8  # of the prior of its logarithm
_N_WORDS = 4  # in a string
# So that strings cost little beside the fit. Both hold for up to ten classes, and the
# loop's arcs grow as the square of their number.
_MOST_STRINGS = 48
_JOINED_SHARE = 0.06  # of the training sequences
_LONGEST = 3.0  # usual lengths; a longer sequence is left out
_MOST_TRIMMED = 0.12  # of a word, at each end
_FASTEST = 0.7  # of a word's length; words in a row are said faster than on their own

_ALTERNATIVES = (1.0, 0.15, 0.35, 0.6, 1.6, 2.5)  # times the penalty
_KEPT_PENALTY = 0.6  # of it in the lattice, where the next two terms do the rest
_TRUST = 0.4  # units for each nat of the bank's log posterior of its label
_DURATION_WEIGHT = 0.05  # and of the duration's log density
_DURATION_DEGREES = 4  # of Student's t: some words go on for twice as long as others
_TEMPO_STD = 0.1  # of a log duration, beyond what training showed
_LINGERING = 1.0  # penalties, for a pause of a word's length that is like words' edges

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
    """The words and pauses of a recording. Their `scores` leave out the penalties."""

    codes: Array
    starts: Array
    stops: Array
    scores: Array

    def take(self, rows: Array) -> Segments:
        """Choose some of them."""
        return Segments(*(field[rows] for field in self))

    def net(self, penalty: float) -> Array:
        """Return the scores, less the penalties."""
        return self.scores - penalty * _share_of_penalty(self.codes)


def _share_of_penalty(codes: Array) -> Array:
    return np.where(codes == PAUSE, 0.5, 1.0)


@stored_as("words")
@dataclass(frozen=True, eq=False)
class Words:
    """A view without evidence: what a default bank has learned for decoding.

    Attributes
    ----------
    penalty : float
        Of each word, in nats. The first fit fixes it.
    moments : ndarray of shape (n_classes, 3)
        The weighted sums of the log lengths to the powers 0, 1 and 2.
    """

    penalty: float
    moments: Array

    def evidence(self, batch: Batch) -> Array:
        """Return zeros."""
        return np.zeros((len(batch.data), len(self.moments)))

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Add the lengths of a batch."""
        powers = np.log(training.cleaned.paths.lengths)[:, None] ** np.arange(3)
        moments = past_weight * self.moments
        np.add.at(moments, training.codes, training.data.weights[:, None] * powers)
        return replace(self, moments=moments)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        return replace(self, moments=with_new_classes(self.moments, is_known))

    def log_durations(self, codes: Array, lengths: Array) -> Array:
        """Return the log density of each word's log length, less that at the mode.

        The words are of one recording, and share its tempo: their median deviation.
        """
        counts, sums, squares = self.moments[codes].T
        # A class that `past_weight` has wiped out takes any length.
        is_known, counts = counts > 0, np.where(counts > 0, counts, 1.0)
        deviations = is_known * (np.log(lengths) - sums / counts)
        variances = squares / counts - (sums / counts) ** 2 + _TEMPO_STD**2
        distances = is_known * (deviations - np.median(deviations)) ** 2 / variances
        degrees = _DURATION_DEGREES
        return np.asarray(-(degrees + 1) / 2 * np.log1p(distances / degrees))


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
        The log prior of a word. Like the penalty, it is added to the twins' log
        densities, where it cannot underflow.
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

    def best(self, log_density: Array, penalties: Sequence[float]) -> list[Segments]:
        """Return the best segmentation under each penalty, with its pauses."""
        chain, n_frames, n = self.chain, log_density.shape[1], len(penalties)
        require_memory(
            float(n_frames) * len(self.codes) * (WIDTH + n),
            f"A recording of {n_frames} frames, under this many classes and states,",
        )
        log_density = chain.expand(log_density) + self.log_entries[:, None]
        costs = np.outer(self.is_first * _share_of_penalty(self.codes), penalties)
        lanes = (log_density[:, None] - costs[..., None]).reshape(len(costs), -1)
        totals, paths = best_paths(chain, lanes, n_frames * np.arange(n + 1))
        if np.isneginf(totals[0]):
            zero = np.zeros(1, dtype=np.int64)  # one impossible word
            return [Segments(zero, zero, zero + n_frames, totals[:1])] * n
        return [self._along(path, log_density) for path in paths.reshape(n, -1)]

    def _along(self, path: Array, log_density: Array) -> Segments:
        """Cut a path of states into its segments, and score each."""
        starts = np.flatnonzero(self.is_first[path])
        stops = np.append(starts[1:], len(path))
        moves = self._arcs[np.roll(path, 1), path]
        moves[starts] = self.chain.start[path[starts]] * self.chain.end[path[stops - 1]]
        each = np.log(moves) + log_density[path, np.arange(len(path))]
        codes = self.codes[path[starts]]
        return Segments(codes, starts, stops, np.add.reduceat(each, starts))

    @cached_property
    def _arcs(self) -> csr_array:
        return self.chain.sparse()


def best_route(lattice: Segments, gains: Array) -> Array:
    """Return the rows of the segments that cover a recording with the greatest gain."""
    best: dict[int, tuple[float, int]] = {0: (0.0, -1)}
    for row in np.argsort(lattice.starts, kind="stable"):
        total, stop = best[lattice.starts[row]][0] + gains[row], lattice.stops[row]
        if stop not in best or total > best[stop][0]:
            best[stop] = total, row
    rows = [best[max(best)][1]]
    while start := lattice.starts[rows[-1]]:
        rows.append(best[start][1])
    return np.array(rows[::-1])


class Decoder:
    """All that a bank's recordings share: the loop, its penalty and the pauses' size.

    Attributes
    ----------
    is_local : ndarray of shape (n_features,)
        Marks the causal features that do not reach back into the word before.
    least : int
        The frames of the shortest pause.
    unit, penalty : float
        In nats: what the constants of a word's score multiply, and the bank's own.
    """

    def __init__(self, bank: FittedBank) -> None:
        handles, summary = bank.causal_handles, bank.causal_summary
        if not all(isinstance(each.model, HMM | Clock) for each in handles.values()):
            raise TypeError(
                "decode needs members that are HMMs, densities of frames, or networks "
                "with a clock, whose chains it joins. For other diffusions, use "
                "HMMDensity(emission=DiffusionNetworkDensity(0))."
            )
        if summary.covariates is not None:
            raise TypeError("decode cannot join HMMs that have transition_columns.")
        self.bank, self.is_local = bank, np.ones(len(summary.scale), dtype=bool)
        if bank.causal_features:
            self.is_local[bank.causal_features.lagged] = False
        self.unit = summary.length * np.sqrt(
            max(summary.varies[self.is_local].sum(), 1)
        )
        self.least = int(np.clip(_LEAST_PAUSE * summary.length, *_PAUSE_STATES))
        chains = {code: each.model.chain(each.params) for code, each in handles.items()}
        self.ordered = all(map(is_ordered, chains.values()))
        self.penalty = self.unit * (_WORD_PENALTY if self.ordered else _PLAIN_PENALTY)
        words = bank.views.get("words")
        self.words = words if isinstance(words, Words) else None
        if self.words:
            self.penalty = self.words.penalty
        self.chains = {code: with_exit(x, summary.length) for code, x in chains.items()}

    @cached_property
    def loop(self) -> WordLoop:
        """Of the words and the pause."""
        entries = {code: np.log(self.bank.priors[code]) for code in self.chains}
        chains = self.chains | {PAUSE: _pause_chain(self.least)}
        return WordLoop.join(chains, entries | {PAUSE: 0.0})

    @cached_property
    def edges(self) -> Array:
        """The rows of the log densities at which the words usually begin and end."""
        sizes = np.array([len(each.end) for each in self.chains.values()])
        edges = [[x.start.argmax(), x.end.argmax()] for x in self.chains.values()]
        return np.ravel(edges + (sizes.cumsum() - sizes)[:, None])

    def log_density(self, data: Sequences, params: Sequence[Any] = ()) -> Array:
        """Stack those of all words, under the members' parameters or under others."""
        handles, data = self.bank.causal_handles, data.without(~self.is_local)
        return np.vstack(
            [
                each.model.log_density(params[code] if params else each.params, data)
                for code, each in handles.items()
            ]
        )

    def paths(
        self, log_density: Array, pause: Array | float, penalties: Sequence[float]
    ) -> list[Segments]:
        """Return the best segmentations, given each frame's log density in a pause."""
        pauses = np.broadcast_to(pause, (self.least, log_density.shape[1]))
        return self.loop.best(np.vstack([log_density, pauses]), penalties)

    def decode(
        self, recording: Sequences, penalty: float, n_jobs: int | None
    ) -> Segments:
        """Return the words of one recording, in its own frames."""
        lattice = self._lattice(recording, penalty)
        words = np.flatnonzero(lattice.codes != PAUSE)
        found, gains = lattice.take(words), lattice.net(_KEPT_PENALTY * penalty)
        if not words.size:
            return found
        # Paths may take the same frames for different words.
        spans, which = np.unique(found[1:3], axis=1, return_inverse=True)
        rows = np.concatenate(list(map(np.arange, *spans)))
        pieces = recording.gather(rows, spans[1] - spans[0])
        log_posteriors = self.bank.classify_pieces(pieces, n_jobs)[which.ravel()]
        found = found._replace(codes=log_posteriors.argmax(axis=1))
        if not self.words:
            return found
        lengths, beliefs = found.stops - found.starts, log_posteriors.max(axis=1)
        durations = self.words.log_durations(lattice.codes[words], lengths)
        gains[words] += self.unit * (_TRUST * beliefs + _DURATION_WEIGHT * durations)
        return found.take(np.isin(words, best_route(lattice, gains)))

    def _lattice(self, recording: Sequences, penalty: float) -> Segments:
        """Return the distinct segments of the best paths, in order of their starts."""
        data = self.bank.causal_frames(recording)
        log_density = self.log_density(data)
        is_short = len(data.frames) < max(len(x.end) for x in self.chains.values())
        pause, factors = np.full(len(data.frames), -np.inf), np.ones(1)
        if self.words and not is_short:
            # Words begin and end in whatever lay around them in training: in speech,
            # the room's noise. More of that is a pause. It must resemble most of the
            # edges, as any stretch of a word resembles one or another.
            cost = _LINGERING * self.penalty / self.bank.causal_summary.length
            pause = np.median(log_density[self.edges], axis=0) - cost
            factors = np.array(_ALTERNATIVES)
        if not next(iter(self.bank.causal_handles.values())).model.is_symbolic:
            # A code has no distance to be still in.
            adapted = _fitted_pause(self, log_density, data.frames, penalty)
            pause = np.maximum(pause, adapted)
        paths = self.paths(log_density, pause, list(penalty * factors))
        # No chain is passed very quickly, but the whole bank judges any length.
        if not is_short:
            require_possible(paths[0].scores.sum(keepdims=True), recording)
        codes, *edges, scores = map(np.concatenate, zip(*paths, strict=True))
        spans = np.minimum(
            np.array(edges) * self.bank.block_size, len(recording.frames)
        )
        _, rows = np.unique([*spans, codes], axis=1, return_index=True)
        return Segments(codes, spans[0], spans[1], scores).take(rows)


def decode(bank: FittedBank, batch: Batch, penalty: float | None) -> list[Segments]:
    """Return the words of each recording; a `penalty` of None means the bank's own."""
    decoder, data = Decoder(bank), batch.data
    if monitor := bank.monitor():
        data = monitor.checked(bank.schema, data)
    penalty = decoder.penalty if penalty is None else penalty
    return [
        decoder.decode(data.take(np.array([index])), penalty, batch.n_jobs)
        for index in range(len(data))
    ]


def learn_words(
    bank: FittedBank, training: TrainingSet, described: Sequences, held_out: HeldOut
) -> dict[str, Words]:
    """Return the view of `Words`, by its name, if the classes have a beginning and end.

    Strings are joined from the sequences of one fold each, and decoded by the members
    that lack it. The penalty is a posterior mean, in which each word too many or too
    few costs a nat: so a few strings, or easy ones, leave it near the usual one.
    """
    decoder = Decoder(bank)
    if not decoder.ordered:
        return {}
    rng, tried = np.random.default_rng(0), decoder.penalty * _TRIED
    # A random order that the content fixes, without copies.
    keys = [content_ranks(described), held_out.folds]
    rows = rng.permutation(np.unique(keys, axis=1, return_index=True)[1])
    rows = rows[described.lengths[rows] <= _LONGEST * bank.causal_summary.length]
    ease = min(10 / len(bank.classes), 1.0)
    total = int(ease * min(_JOINED_SHARE * len(rows) / _N_WORDS, ease * _MOST_STRINGS))
    errors = np.zeros(len(tried))
    for turn, (fold, params) in enumerate(held_out.params.items()):
        own = rows[held_out.folds[rows] == fold]
        n = min(len(range(turn, total, len(held_out.params))), len(own) // _N_WORDS)
        if n == 0 or any(params[code] is None for code in bank.causal_handles):
            continue
        strings = _strings(described.take(own[: n * _N_WORDS]).fetched(), rng)
        for each in strings.split(decoder.log_density(strings, params).T):
            paths = decoder.paths(each.T, -np.inf, list(tried))
            errors += [abs(len(path.codes) - _N_WORDS) for path in paths]
    chances = softmax(-errors - (np.log(_TRIED) / _PENALTY_STD) ** 2 / 2)
    penalty = float(np.exp(chances @ np.log(tried)))
    blank = Words(penalty, np.zeros((len(bank.classes), 3)))
    return {"words": blank.updated(training, 1.0)}


def _strings(words: Sequences, rng: np.random.Generator) -> Sequences:
    """Join words as if they were said in a row: with less of their ends, and faster."""
    parts = []
    for start, length in zip(words.starts, words.lengths, strict=True):
        first, last = (rng.uniform(0, _MOST_TRIMMED, 2) * length).astype(int)
        n_frames = np.ceil((length - first - last) * rng.uniform(_FASTEST, 1))
        places = np.linspace(first, length - 1 - last, int(n_frames))
        parts.append(start + np.rint(places).astype(int))
    lengths = np.reshape(list(map(len, parts)), (-1, _N_WORDS)).sum(axis=1)
    return Sequences.from_lengths(words.frames[np.concatenate(parts)], lengths)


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


def _fitted_pause(
    decoder: Decoder, log_density: Array, frames: Array, penalty: float
) -> Array:
    """Return each frame's log density in a pause, adapted to the recording.

    A still frame fits a pause a little better than any word. Others have a Gaussian
    density, fitted to the stretch that best predicts what the words explain badly,
    and then to the pauses found. It is kept if it gains more than the Bayesian
    information criterion asks, and its frames do not drift.

    Words may be still, or noise, themselves. So noise is a pause only if the words
    explain it worse than other frames, or if it is faint and they are `ordered`; and
    words that are not ordered keep the still frames that they explain best of all.
    """
    least, ordered, features = (
        decoder.least,
        decoder.ordered,
        decoder.bank.causal_features,
    )
    scale = decoder.bank.causal_summary.scale[decoder.is_local]
    values, best_word = frames[:, decoder.is_local] / scale, log_density.max(axis=0)
    levels = values[:, : len(features.channels)] if features else values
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

    def tried(pause: Array) -> tuple[float, Array, Array]:
        """Return the best score, the density, and the rows of pauses that move."""
        (found,) = decoder.paths(log_density, pause, [penalty])
        is_pause = np.repeat(found.codes == PAUSE, found.stops - found.starts)
        return found.net(penalty).sum(), pause, np.flatnonzero(is_pause & ~is_still)

    def adapted(rows: Array) -> Iterator[tuple[float, Array]]:
        for _ in range(_N_ADAPTATIONS):
            score, pause, rows = tried(
                np.where(is_still, still_score, _log_gaussian(values, scale, rows))
            )
            if not is_background(rows):
                return
            yield score - values.shape[1] * np.log(len(rows)), pause

    candidates = [tried(still_score)[:2]]
    for rows in _seeds(values, scale, np.where(is_still, np.inf, best_word), 2 * least):
        candidates += adapted(rows)
    return max(candidates, key=lambda each: each[0])[1]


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
