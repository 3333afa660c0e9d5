"""One long sequence, which would fill a single SIMD lane and leave the cache.

It is cut into *pieces*, and `sequential` carries the recursion from each to the next.
But a dense chain soon forgets its past. So threads run ahead and *guess* whole pieces:
each is cut into `WIDTH` *blocks*, which `batched` takes for sequences, with a *margin*
of frames on either side. A guess is right if each block enters its own frames with the
values that its neighbour leaves with, to rounding error. Only then is it taken.

The pieces depend on the sequence and the model alone, so `n_jobs` changes no result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import batched, sequential
from skdiffusion._core.hmm.chain import LEAST_DENSE_ARC, Chain, Counts
from skdiffusion._core.hmm.outputs import filter_probabilities
from skdiffusion._core.model import Attributes, Evaluation, Statistics, add, scaled
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.simd import WIDTH, zeros
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences

_LEAST_GUESS = 4096  # frames; in a smaller piece, the margins would cost too much
_LEAST_MARGIN = 64  # frames, in which well separated states forget their past
_MARGIN_SHARE = 0.1  # of a block; larger blocks can afford to wait for a slower chain
_SUMS_AGREE = 1e-12  # of the filter's logarithms, and of posteriors
_MAXIMA_AGREE = 1e-9  # they grow with a block's length, and so does their rounding
# In a dense chain, no arcs can make a lesser share of the filter count.
_LOG_IRRELEVANT = float(np.log(1e-30 * LEAST_DENSE_ARC**2))

_Expected = tuple[Array, Counts, Iterable[Statistics]]
"""The log-likelihood, the counts, and the statistics of each piece's frames."""


class _Guess(NamedTuple):
    """How the forward pass gets through a piece, if it enters as was guessed.

    Attributes
    ----------
    before, after : ndarray of shape (n_states,)
        The log filter at the frame before the piece, and at its last frame.
    gain : float
        The log density of the piece's frames, given those before.
    """

    before: Array
    after: Array
    gain: float


class _Sweep(NamedTuple):
    """A piece that was done in order; `after` and `gain` are as in a `_Guess`."""

    after: Array
    gain: float
    swept: sequential.Swept
    accumulate: Callable[[Array], Statistics]


class _Smoothed(NamedTuple):
    """What the backward pass leaves of a piece.

    Attributes
    ----------
    first : ndarray of shape (n_states,)
        The posterior of its first frame.
    arcs : ndarray of shape (n_arcs,)
        The expected counts of the arcs that leave its frames.
    statistics : callable
        Gives those of the emission.
    """

    first: Array
    arcs: Array
    statistics: Callable[[], Statistics]


class _Blocks:
    """A piece as a batch of overlapping blocks; `scored` includes its margins."""

    def __init__(self, chain: Chain, scored: Evaluation, margin: int) -> None:
        logs, self.accumulate = scored
        self.chain, self.n, self.margin = chain, len(logs), margin
        self.size = (logs.shape[1] - 2 * margin) // WIDTH
        self.starts, self.stop = self.size * np.arange(WIDTH), margin + self.size
        self.lengths = np.full(WIDTH, float(self.stop + margin))
        self.trellis = batched.gather(logs, self.starts, self.stop + margin)

    def filter(self, *, smooths: bool = False) -> _Guess | None:
        """Run `batched.forward`, and keep its `predicted` and `log_frames`."""
        _, _, incoming, no_lower, _ = self.chain.for_batches
        trellis = self.trellis if smooths else self.trellis[: self.stop * self.n]
        self.predicted, self.log_frames = batched.forward(
            incoming, no_lower, self.lengths, trellis, self.n, smooths
        )
        gain = self.log_frames[self.margin : self.stop].sum()
        if not gain > -np.inf:
            return None
        ends = self._at(self.trellis, [self.margin - 1, self.stop - 1])
        return _joined(log(ends / ends.sum(axis=1, keepdims=True)), gain, _SUMS_AGREE)

    def smooth(self, *, counts: bool) -> tuple[Array, Array] | None:
        """Turn `predicted` into posteriors; return that after the piece, and arcs.

        Going backwards, a difference between posteriors can only shrink.
        """
        outgoing, weights = self.chain.for_batches[-1], np.ones(WIDTH)
        taken = zeros(len(outgoing.value))
        batched.backward(
            outgoing, self.lengths, weights, self.trellis, self.predicted, self.n,
            self.margin, taken if counts else taken[:0],
        )  # fmt: skip
        first, later = self._at(self.predicted, [self.margin, self.stop])
        if not _agree(first[:, 1:], later[:, :-1], _SUMS_AGREE):
            return None
        return later[:, -1], outgoing.counts(taken.sum(axis=1))

    def best_path(self, path: Array) -> _Guess | None:
        """Run Viterbi's algorithm, and write the path to a guessed last state."""
        n, length, marks = self.n, self.stop + self.margin, []
        best, incoming = zeros(2 * n), self.chain.log_incoming_pairs
        best[:n] = self.trellis[:n]
        for ends in pairwise([1, self.margin, self.stop, length]):
            batched.extend(incoming, self.lengths, self.trellis, best, *ends)
            marks.append(best[:n].copy())
        tops = np.max(marks, axis=1, keepdims=True)
        paths, starts = np.empty((WIDTH, length), np.int64), length * np.arange(WIDTH)
        states = marks[-1].argmax(axis=0)
        batched.retrace(self.trellis, n, states, starts, starts + length, paths.ravel())
        is_joined = (paths[1:, self.margin - 1] == paths[:-1, self.stop - 1]).all()
        if not (is_joined and tops.min() > -np.inf):
            return None
        path.reshape(WIDTH, -1)[:] = paths[:, self.margin : self.stop]
        return _joined((marks - tops)[:2], (tops[1] - tops[0]).sum(), _MAXIMA_AGREE)

    def by_frame(self, trellis: Array, n_rows: int) -> Array:
        """Lay a trellis out with a column for each frame, and zeros in the margins."""
        margin, starts = self.margin, self.starts + self.margin
        result = np.empty((n_rows, WIDTH * self.size + 2 * margin))
        result[:, :margin] = result[:, -margin:] = 0.0
        batched.scatter(trellis[margin * n_rows :], starts, starts + self.size, result)
        return result

    def _at(self, trellis: Array, positions: list[int]) -> Array:
        """Return some positions of a trellis, as (n_positions, n_states, n_blocks)."""
        return trellis.reshape(-1, self.n, WIDTH)[positions]


def _joined(ends: Array, gain: float, tolerance: float) -> _Guess | None:
    """Join the blocks, if the log filter `ends` each as it begins the next."""
    before, after = np.maximum(ends, _LOG_IRRELEVANT)
    if not _agree(before[:, 1:], after[:, :-1], tolerance):
        return None
    return _Guess(before[:, 0], ends[1, :, -1], gain)


def _agree(left: Array, right: Array, tolerance: float) -> bool:
    return bool(np.abs(left - right).max() < tolerance)


@dataclass(frozen=True)
class LongSequence:
    """One sequence under one HMM.

    Attributes
    ----------
    chain : Chain
    evaluate : callable
        Scores frames in the chain's states.
    data : Sequences
    size : int
        About how many frames fit the cache.
    memory : int
        How many earlier frames the density of a frame can depend on.
    """

    chain: Chain
    evaluate: Callable[[Sequences], Evaluation]
    data: Sequences
    size: int
    memory: int

    def score(self) -> Array:
        """Return the log-likelihood."""
        if self.chain.is_trivial:
            sums = map_threads(lambda rows: self._evaluate(rows)[0].sum(), self._pieces)
            return np.array([sum(sums)])
        return self._total(
            piece for _, _, piece in self._forward(lambda _, b: b.filter())
        )

    def expect(self, hard: bool) -> tuple[Array, Counts, Statistics]:
        """Return the log-likelihood, and the weighted counts and statistics."""
        if self.chain.is_trivial:
            score, counts, parts = self._expect_independent()
        else:
            score, counts, parts = self._expect_best() if hard else self._smooth(None)
        (weight,) = self.data.weights
        counts = Counts(*(weight * each for each in counts))
        return score, counts, scaled(reduce(add, parts), weight)

    def best_path(self) -> tuple[Array, Array]:
        """Return the best joint log density, and each frame's state in it."""
        chain, path = self.chain, np.empty(len(self.data.frames), dtype=np.int64)
        _, source, target, log_chances, onward = chain.in_logs
        passed = list(self._forward(lambda rows, b: b.best_path(path[rows]), best=True))
        for rows, before, piece in reversed(passed):
            state = (piece.after + onward).argmax()
            if isinstance(piece, _Guess) and path[rows.stop - 1] != state:
                piece = self._sweep(self._evaluate(rows), before, best=True)
            if isinstance(piece, _Sweep):
                scores = piece.swept.log_filtered
                path[rows] = sequential.trace(chain, scores, _whole(scores), onward)
            # The piece before must lead to this one's first state.
            leads, onward = target == path[rows.start], np.full(len(onward), -np.inf)
            onward[source[leads]] = log_chances[leads]
        return self._total((piece for _, _, piece in passed), np.maximum), path

    def score_frames(self) -> Array:
        """Return the predictive log densities; the last one includes the exit."""
        result = np.empty(len(self.data.frames))

        def guess(rows: slice, blocks: _Blocks) -> _Guess | None:
            if found := blocks.filter():
                result[rows] = blocks.by_frame(blocks.log_frames, 1)[0, self._inner]
            return found

        for rows, _, piece in self._forward(guess):
            if isinstance(piece, _Sweep):
                result[rows] = piece.swept.log_frames
                log_exit = piece.swept.log_exits[0]
        result[-1] += log_exit
        return result

    def filter(self) -> Array:
        """Return ``P(state | frames so far)``, with a row a state of the emission."""
        chain = self.chain
        result = np.empty((chain.n_emitters, len(self.data.frames)))

        def guess(rows: slice, blocks: _Blocks) -> _Guess | None:
            if found := blocks.filter():
                values = blocks.by_frame(blocks.trellis, blocks.n)[:, self._inner]
                result[:, rows] = chain.collapse(values / values.sum(axis=0))
            return found

        for rows, _, piece in self._forward(guess):
            if isinstance(piece, _Sweep):
                log_filtered = piece.swept.log_filtered
                result[:, rows] = filter_probabilities(chain, log_filtered, self.data).T
        return result

    def smooth(self) -> tuple[Array, Array]:
        """Return the log-likelihood and ``P(state | all frames)``, shaped as above."""
        result = np.empty((self.chain.n_emitters, len(self.data.frames)))
        return self._smooth(result)[0], result

    def describe(
        self, describe: Callable[[Sequences, Array], Attributes], shares: Array
    ) -> Attributes:
        """Describe the frames under such probabilities, piece by piece."""
        frames = self.data.frames
        mean, std = np.empty(frames.shape), np.empty(frames.shape)

        def write(rows: slice) -> None:
            mean[rows], std[rows] = frames[rows], 0.0
            if np.isnan(frames[rows].min()):
                piece, n_past = self._with_past(rows)
                own = describe(piece, _behind(shares[:, rows], n_past).T)
                mean[rows], std[rows] = own["mean"][n_past:], own["std"][n_past:]

        list(map_threads(write, self._pieces))
        return {"mean": mean, "std": std, "probabilities": shares.T}

    @cached_property
    def _margin(self) -> int:
        """The frames of a margin, or zero if nothing is guessed."""
        n_frames = len(self.data.frames)
        block = min(self.size, n_frames) // WIDTH
        margin = max(_LEAST_MARGIN, int(_MARGIN_SHARE * block))
        return margin * bool(
            self.chain.is_dense and self.memory + 4 * margin < n_frames
        )

    @property
    def _inner(self) -> slice:
        return slice(self._margin, -self._margin)

    @cached_property
    def _pieces(self) -> list[slice]:
        """The rows of each piece. Where they are guessed, each end has a short one."""
        n_frames, margin = len(self.data.frames), self._margin
        if margin:
            n_inner = n_frames - 2 * margin
            n_pieces = -(-n_inner // max(self.size, _LEAST_GUESS))
            size = n_inner // n_pieces // WIDTH * WIDTH
            cuts = [0, *(margin + k * size for k in range(n_pieces + 1)), n_frames]
        else:
            n_pieces = -(-n_frames // max(self.size, self.memory))
            cuts = [k * n_frames // n_pieces for k in range(n_pieces + 1)]
        return [slice(*ends) for ends in pairwise(cuts)]

    def _with_past(self, rows: slice) -> tuple[Sequences, int]:
        """Return some frames behind those that they depend on, and their number."""
        n_past = min(self.memory, rows.start)
        return self.data.piece(rows.start - n_past, rows.stop), n_past

    def _evaluate(self, rows: slice) -> Evaluation:
        """Score some frames, given those that they depend on."""
        piece, n_past = self._with_past(rows)
        log_density, accumulate = self.evaluate(piece)
        return Evaluation(
            np.ascontiguousarray(log_density[:, n_past:]),
            lambda weights: accumulate(_behind(weights, n_past)),
        )

    def _forward(
        self, guess: Callable[[slice, _Blocks], _Guess | None], best: bool = False
    ) -> Iterator[tuple[slice, Array | None, _Guess | _Sweep]]:
        """Yield each piece's rows, the log filter before it, and its forward pass.

        Threads run ahead to guess, or else to score the frames.
        """
        margin, tolerance = self._margin, _MAXIMA_AGREE if best else _SUMS_AGREE

        def begin(rows: slice) -> _Guess | Evaluation:
            if margin and rows.start > 0 and rows.stop < len(self.data.frames):
                scored = self._evaluate(slice(rows.start - margin, rows.stop + margin))
                if found := guess(rows, _Blocks(self.chain, scored, margin)):
                    return found
            return self._evaluate(rows)

        before: Array | None = None
        piece: _Guess | _Sweep
        begun = map_threads(begin, self._pieces)
        for rows, found in zip(self._pieces, begun, strict=True):
            if isinstance(found, Evaluation):
                piece = self._sweep(found, before, best)
            elif before is not None and _agree(
                found.before, np.maximum(before, _LOG_IRRELEVANT), tolerance
            ):
                piece = found
            else:
                piece = self._sweep(self._evaluate(rows), before, best)
            yield rows, before, piece
            before = piece.after

    def _sweep(self, scored: Evaluation, before: Array | None, best: bool) -> _Sweep:
        """Go through a piece frame by frame, from the log filter before it."""
        (logs, accumulate), chain = scored, self.chain
        log_start = chain.predict(before, np.maximum if best else np.logaddexp)
        swept = sequential.forward(
            chain, logs, _whole(logs.T), log_start=log_start, best=best
        )
        after = swept.log_filtered[-1].copy()
        return _Sweep(after, swept.log_frames.sum(), swept, accumulate)

    def _total(
        self, pieces: Iterable[_Guess | _Sweep], join: np.ufunc = np.logaddexp
    ) -> Array:
        """Return the score: the pieces' gains, and the exit from the last."""
        total = 0.0
        for piece in pieces:
            total += piece.gain
        return np.array([total + join.reduce(piece.after + self.chain.in_logs[-1])])

    def _smooth(self, result: Array | None) -> _Expected:
        """Go forwards and back. Write a `result` of `smooth`, or else count."""
        chain, guessed = self.chain, dict[int, tuple[Array, _Smoothed]]()

        def guess(rows: slice, blocks: _Blocks) -> _Guess | None:
            found = blocks.filter(smooths=True)
            back = blocks.smooth(counts=result is None) if found else None
            if back is None:
                return None
            # Use the posteriors while they are in the cache.
            (later, arcs), padded = back, blocks.by_frame(blocks.predicted, blocks.n)
            statistics = blocks.accumulate(padded) if result is None else {}
            if result is not None:
                result[:, rows] = chain.collapse(padded[:, self._inner])
            first = padded[:, self._margin].copy()
            guessed[rows.start] = later, _Smoothed(first, arcs, lambda: statistics)
            return found

        passed, done = list(self._forward(guess)), list[_Smoothed]()
        score = self._total(piece for _, _, piece in passed)
        end = np.zeros(len(chain.end))  # an impossible sequence counts nowhere
        if score > -np.inf:
            end = softmax(passed[-1][2].after + chain.in_logs[-1])
        while passed:
            rows, before, piece = passed.pop()
            if isinstance(piece, _Guess):
                later, smoothed = guessed[rows.start]
                if _agree(later, done[-1].first, _SUMS_AGREE):
                    done.append(smoothed)
                    continue
                piece = self._sweep(self._evaluate(rows), before, best=False)
            states = np.empty(piece.swept.log_filtered.shape[::-1])
            last, arcs = (
                self._cross(piece.after, done[-1].first) if done else (end, 0.0)
            )
            arcs += sequential.backward(
                chain, piece.swept, np.ones(1), states, last[None]
            )
            done.append(
                _Smoothed(states[:, 0], arcs, partial(piece.accumulate, states))
            )
            if result is not None:
                result[:, rows] = chain.collapse(states)
        counts = Counts(
            done[-1].first, np.sum([each.arcs for each in done], axis=0), end
        )
        return score, counts, map_threads(lambda each: each.statistics(), done[::-1])

    def _cross(self, after: Array, later: Array) -> tuple[Array, Array]:
        """Take posteriors back over a cut; return them, and the arcs taken."""
        _, source, target, log_chances, _ = self.chain.in_logs
        log_predicted = np.where(later > 0, self.chain.predict(after), np.inf)
        arcs = later[target] * np.exp(
            after[source] + log_chances - log_predicted[target]
        )
        return np.bincount(source, arcs, len(after)), arcs

    def _expect_best(self) -> _Expected:
        """Give the best path all the probability."""
        best = *self.best_path(), self.data.offsets, np.ones(1)
        score, states, arcs = batched.path_posterior(self.chain, *best)
        parts = map_threads(
            lambda rows: self._evaluate(rows).accumulate(states[:, rows]), self._pieces
        )
        return score, Counts(states[:, 0], arcs, states[:, -1]), parts

    def _expect_independent(self) -> _Expected:
        """Count frames that need no recursion."""

        def count(rows: slice) -> tuple[float, Statistics]:
            logs, accumulate = self._evaluate(rows)
            return logs.sum(), accumulate(np.ones(logs.shape))

        scores, parts = zip(*map_threads(count, self._pieces), strict=True)
        counts = Counts(np.ones(1), self.data.lengths - 1.0, np.ones(1))
        return np.array([sum(scores)]), counts, parts


def _whole(frames: Array) -> Array:
    """Return the offsets of one sequence."""
    return np.array([0, len(frames)])


def _behind(weights: Array, n_past: int) -> Array:
    """Put columns of zeros first."""
    return np.pad(weights, ((0, 0), (n_past, 0))) if n_past else weights
