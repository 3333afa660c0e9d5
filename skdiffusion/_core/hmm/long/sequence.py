"""What an HMM computes of one long sequence, piece by piece.

The pieces depend on the sequence and the model alone, so `n_jobs` changes no result.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.long import blocks, kernels
from skdiffusion._core.hmm.long.blocks import MARGIN, Passage
from skdiffusion._core.hmm.long.sweeps import Densities, Sweep, Swept, join
from skdiffusion._core.hmm.recursions import viterbi
from skdiffusion._core.hmm.transitions import Counts
from skdiffusion._core.model import Attributes, Evaluation, Statistics, add, scaled
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.runtime.threads import map_pieces
from skdiffusion._core.sequences import Sequences

Result = TypeVar("Result")
Guessed = TypeVar("Guessed")
Accumulate = Callable[[Array], Statistics]
Describe = Callable[[Sequences, Array], Attributes]
"""From frames and their states' probabilities to what `tracking.describe` gives."""

_LEAST_GUESS = 4096  # frames; in a smaller piece, the margins would cost too much


class ImpossibleError(Exception):
    """No path fits the sequence, so it has no posteriors."""


class _Passed(NamedTuple, Generic[Guessed, Result]):
    """A piece behind the forward sweep.

    Attributes
    ----------
    rows : slice
    entry : Sweep
        As it was before the piece.
    guessed, swept
        What came of a guess that was right, or else of the sweep. The other is None.
    """

    rows: slice
    entry: Sweep
    guessed: Guessed | None
    swept: Result | None


class _Smoothed(NamedTuple):
    """A piece's posteriors, with `margin` columns of zeros on each side."""

    rows: slice
    margin: int
    padded: Array
    arcs: Array
    accumulate: Accumulate

    @property
    def states(self) -> Array:
        """The posteriors of the piece's own frames."""
        return self.padded[:, self.margin : self.padded.shape[1] - self.margin]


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
            sums = map_pieces(lambda rows: self._evaluate(rows)[0].sum(), self._pieces)
            return np.array([sum(sums)])
        sweep = Sweep(self.chain)
        self._forward(
            sweep,
            lambda _, scored: (blocks.score(self.chain, scored.log_density), None),
            lambda sweep, _, scored: sweep.skim(Densities.of(scored.log_density)),
        )
        return np.array([sweep.total])

    def expect(self, hard: bool) -> tuple[Array, Counts, Statistics]:
        """Return the log-likelihood, and the weighted counts and statistics."""
        if self.chain.is_trivial:
            score, counts, parts = self._expect_apart()
        else:
            score, counts, parts = self._expect_best() if hard else self._expect_all()
        (weight,) = self.data.weights
        counts = Counts(*(weight * each for each in counts))
        return np.array([score]), counts, scaled(reduce(add, parts), weight)

    def best_path(self) -> tuple[Array, Array]:
        """Return the best joint log density, and each frame's state in it."""
        _, source, target, log_chances, onward = self.chain.in_logs
        sweep = Sweep(self.chain, combine=np.maximum)
        path = np.empty(len(self.data.frames), dtype=np.int64)

        def guess(rows: slice, scored: Evaluation) -> tuple[Passage | None, None]:
            return blocks.best_path(self.chain, scored.log_density, path[rows]), None

        pieces = self._forward(sweep, guess, lambda s, _, scored: s.maximise(scored[0]))
        after = sweep.after
        for rows, entry, _, pointers in reversed(pieces):
            state = (after + onward).argmax()
            if pointers is None and state != path[rows.stop - 1]:
                pointers = copy(entry).maximise(self._evaluate(rows).log_density)
            if pointers is not None:
                kernels.follow(pointers, state, path[rows])
            # The piece before must lead to this one's first state.
            after, leads = entry.after, target == path[rows.start]
            onward = np.full(len(after), -np.inf)
            onward[source[leads]] = log_chances[leads]
        return np.array([sweep.total]), path

    def score_frames(self) -> Array:
        """Return the predictive log densities; the last one includes the exit."""
        result = np.empty(len(self.data.frames))
        sweep = self._filter(lambda rows, _, logs: np.copyto(result[rows], logs))
        result[-1] += np.logaddexp.reduce(sweep.after + self.chain.in_logs[-1])
        return result

    def filter(self, describe: Describe) -> Attributes:
        """Describe each frame, given it and its past."""
        result, write = self._description(describe)
        self._filter(lambda rows, values, _: write(rows, values / values.sum(axis=0)))
        return result

    def smooth(self, describe: Describe) -> Attributes:
        """Describe each frame, given the whole sequence."""
        result, write = self._description(describe)
        self._smooth(lambda piece: write(piece.rows, piece.states), n_arcs=0)
        return result

    @cached_property
    def _guesses(self) -> bool:
        """Whether the pieces are guessed, but for a short one at each end."""
        has_room = self.memory + 4 * MARGIN < len(self.data.frames)
        return self.chain.is_dense and has_room and not self.chain.is_trivial

    @cached_property
    def _pieces(self) -> list[slice]:
        n_frames = len(self.data.frames)
        if self._guesses:
            n_inner = n_frames - 2 * MARGIN
            n_pieces = -(-n_inner // max(self.size, _LEAST_GUESS))
            size = n_inner // n_pieces // WIDTH * WIDTH
            cuts = [0, *(MARGIN + k * size for k in range(n_pieces + 1)), n_frames]
        else:
            n_pieces = -(-n_frames // max(self.size, self.memory))
            cuts = [k * n_frames // n_pieces for k in range(n_pieces + 1)]
        return [slice(*ends) for ends in pairwise(cuts)]

    def _with_past(self, rows: slice) -> tuple[Sequences, int]:
        """Return some frames behind those that they depend on, and their number."""
        n_past = min(self.memory, rows.start)
        return self.data.piece(rows.start - n_past, rows.stop), n_past

    def _evaluate(self, rows: slice) -> Evaluation:
        """Score some frames; `accumulate` takes weights for the chain's states."""
        piece, n_past = self._with_past(rows)
        log_density, accumulate = self.evaluate(piece)
        return Evaluation(
            np.ascontiguousarray(log_density[:, n_past:]),
            lambda weights: accumulate(_behind(self.chain.collapse(weights), n_past)),
        )

    def _forward(
        self,
        sweep: Sweep,
        guess: Callable[[slice, Evaluation], tuple[Passage | None, Guessed]],
        work: Callable[[Sweep, slice, Evaluation], Result],
    ) -> list[_Passed[Guessed, Result]]:
        """Take the sweep through each piece: by its `guess`, or else by `work`.

        Threads run ahead to guess, or to score the frames. A guess sees the margins.
        """

        def begin(rows: slice) -> tuple[Passage | Evaluation, Guessed | None]:
            if self._guesses and rows.start > 0 and rows.stop < len(self.data.frames):
                wider = slice(rows.start - MARGIN, rows.stop + MARGIN)
                passage, guessed = guess(rows, self._evaluate(wider))
                if passage is not None:
                    return passage, guessed
            return self._evaluate(rows), None

        passed: list[_Passed[Guessed, Result]] = []
        begun = map_pieces(begin, self._pieces)
        for rows, (found, guessed) in zip(self._pieces, begun, strict=True):
            entry = copy(sweep)
            if isinstance(found, Passage) and sweep.takes(found):
                passed.append(_Passed(rows, entry, guessed, None))
            else:
                scored = self._evaluate(rows) if isinstance(found, Passage) else found
                passed.append(_Passed(rows, entry, None, work(sweep, rows, scored)))
        return passed

    def _filter(self, use: Callable[[slice, Array, Array], None]) -> Sweep:
        """Hand over each piece's filter, up to a factor, and its frames' scores."""

        def guess(rows: slice, scored: Evaluation) -> tuple[Passage | None, None]:
            passage, *filtered = blocks.filter_frames(self.chain, scored.log_density)
            if passage is not None:
                use(rows, *filtered)
            return passage, None

        def work(sweep: Sweep, rows: slice, scored: Evaluation) -> None:
            swept = sweep.add_up(Densities.of(scored.log_density))
            if sweep.log_scale == -np.inf:
                raise ImpossibleError
            use(rows, *swept.filtered())

        sweep = Sweep(self.chain)
        self._forward(sweep, guess, work)
        return sweep

    def _smooth(
        self, use: Callable[[_Smoothed], Result], n_arcs: int
    ) -> tuple[float, list[Result]]:
        """Return the log-likelihood, and what `use` makes of each piece."""

        def guess(
            rows: slice, scored: Evaluation
        ) -> tuple[Passage | None, tuple[Passage, Result] | None]:
            (logs, accumulate), arcs = scored, np.zeros(n_arcs)
            there, back, states = blocks.smooth(self.chain, logs, arcs)
            if there is None or back is None:
                return None, None
            return there, (back, use(_Smoothed(rows, MARGIN, states, arcs, accumulate)))

        def work(
            sweep: Sweep, rows: slice, scored: Evaluation
        ) -> tuple[Densities, Swept, Accumulate]:
            densities = Densities.of(scored.log_density)
            return densities, sweep.add_up(densities), scored.accumulate

        forward, backward, turn = Sweep(self.chain), Sweep(self.chain, step=-1), Lock()
        pieces = self._forward(forward, guess, work)
        if not forward.total > -np.inf:
            raise ImpossibleError

        def finish_one(_: slice) -> tuple[int, Result]:
            with turn:  # whichever thread comes next takes the last piece that is left
                rows, entry, guessed, swept = pieces.pop()
                if guessed is not None and backward.takes(guessed[0]):
                    return rows.start, guessed[1]
                ahead = backward.after if rows.stop < len(self.data.frames) else None
                swept = swept or work(entry, rows, self._evaluate(rows))
                (densities, there, accumulate), arcs = swept, np.zeros(n_arcs)
                back = backward.add_up(densities)
            states = join(self.chain, there, back, ahead, arcs)
            return rows.start, use(_Smoothed(rows, 0, states, arcs, accumulate))

        results = dict(map_pieces(finish_one, self._pieces))
        return forward.total, [results[rows.start] for rows in self._pieces]

    def _expect_all(self) -> tuple[float, Counts, list[Statistics]]:
        def count(piece: _Smoothed) -> tuple[Counts, Statistics]:
            first, last = piece.states[:, [0, -1]].T
            return Counts(first, piece.arcs, last), piece.accumulate(piece.padded)

        score, results = self._smooth(count, len(self.chain.source))
        counts, parts = zip(*results, strict=True)
        arcs = np.sum([each.arcs for each in counts], axis=0)
        return score, Counts(counts[0].start, arcs, counts[-1].end), list(parts)

    def _expect_best(self) -> tuple[float, Counts, list[Statistics]]:
        best = *self.best_path(), self.data.offsets, np.ones(1)
        scores, states, arcs = viterbi.credit(self.chain, *best)
        parts = map_pieces(
            lambda rows: self._evaluate(rows).accumulate(states[:, rows]), self._pieces
        )
        return scores[0], Counts(states[:, 0], arcs, states[:, -1]), list(parts)

    def _expect_apart(self) -> tuple[float, Counts, list[Statistics]]:
        """Count independent frames, which need no sweep."""

        def count(rows: slice) -> tuple[float, Statistics]:
            logs, accumulate = self._evaluate(rows)
            return logs.sum(), accumulate(np.ones(logs.shape))

        scores, parts = zip(*map_pieces(count, self._pieces), strict=True)
        counts = Counts(np.ones(1), self.data.lengths - 1.0, np.ones(1))
        return sum(scores), counts, list(parts)

    def _description(
        self, describe: Describe
    ) -> tuple[Attributes, Callable[[slice, Array], None]]:
        """Return room for all frames, and what fills in a piece from its states."""
        frames, n_emitters = self.data.frames, self.chain.n_emitters
        mean, std = np.empty(frames.shape), np.empty(frames.shape)
        probabilities = np.empty((n_emitters, len(frames)))

        def write(rows: slice, states: Array) -> None:
            probabilities[:, rows] = shares = self.chain.collapse(states)
            mean[rows], std[rows] = frames[rows], 0.0
            if np.isnan(frames[rows].min()):
                piece, n_past = self._with_past(rows)
                own = describe(piece, _behind(shares, n_past).T)
                mean[rows], std[rows] = own["mean"][n_past:], own["std"][n_past:]

        return {"mean": mean, "std": std, "probabilities": probabilities.T}, write


def _behind(weights: Array, n_past: int) -> Array:
    """Put columns of zeros first."""
    return np.pad(weights, ((0, 0), (n_past, 0))) if n_past else weights
