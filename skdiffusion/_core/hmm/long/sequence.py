"""What an HMM computes of one long sequence, piece by piece.

Threads evaluate the emission ahead of the forward sweep, and count behind the backward
sweep. The pieces depend on the sequence and the model alone, so `n_jobs` changes no
result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from threading import Lock
from typing import NamedTuple, TypeVar

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.long import kernels
from skdiffusion._core.hmm.long.sweeps import Densities, Sweep, Swept, join
from skdiffusion._core.hmm.recursions import viterbi
from skdiffusion._core.hmm.transitions import Counts
from skdiffusion._core.model import Attributes, Evaluation, Statistics, add, scaled
from skdiffusion._core.runtime.threads import map_pieces
from skdiffusion._core.sequences import Sequences

Result = TypeVar("Result")
Accumulate = Callable[[Array], Statistics]
Describe = Callable[[Sequences, Array], Attributes]
"""From frames and their states' probabilities to what `tracking.describe` gives."""

_NO_VALUES = np.empty((0, 0))


class ImpossibleError(Exception):
    """No path fits the sequence, so it has no posteriors."""


class _Filtered(NamedTuple):
    """A piece behind the forward sweep."""

    rows: slice
    densities: Densities
    accumulate: Accumulate
    forward: Swept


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
        The most frames in a piece.
    memory : int
        How many earlier frames the density of a frame depends on.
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

        def prepare(rows: slice) -> Densities:
            logs = self._evaluate(rows).log_density
            return Densities.of(logs, np.empty(logs.shape))

        sweep = Sweep(self.chain, 1)
        for densities in map_pieces(prepare, self._pieces):
            sweep.add_up(densities, _NO_VALUES)
        return np.array([sweep.log_likelihood])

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
        pieces = map_pieces(lambda rows: self._evaluate(rows)[0], self._pieces)
        return self._best_path(pieces)

    def score_frames(self) -> Array:
        """Return the predictive log densities; the last one includes the exit."""
        _, pieces = self._filter()
        parts = map_pieces(lambda piece: piece.forward.filtered()[1], pieces)
        log_frames, log_end = np.concatenate(list(parts)), self.chain.in_logs[-1]
        log_frames[-1] += np.logaddexp.reduce(pieces[-1].forward.after + log_end)
        return log_frames

    def filter(self, describe: Describe) -> Attributes:
        """Describe each frame, given it and its past."""
        (_, pieces), (result, write) = self._filter(), self._description(describe)
        list(map_pieces(lambda p: write(p.rows, p.forward.filtered()[0]), pieces))
        return result

    def smooth(self, describe: Describe) -> Attributes:
        """Describe each frame, given the whole sequence."""
        result, write = self._description(describe)
        self._smooth(lambda piece, states, _: write(piece.rows, states), n_counts=0)
        return result

    @cached_property
    def _pieces(self) -> list[slice]:
        n_frames = len(self.data.frames)
        n_pieces = -(-n_frames // self.size)
        cuts = [k * n_frames // n_pieces for k in range(n_pieces + 1)]
        return [slice(*ends) for ends in pairwise(cuts)]

    def _with_past(self, rows: slice) -> tuple[Sequences, int]:
        """Return a piece behind the frames that it depends on, and their number."""
        n_past = min(self.memory, rows.start)
        return self.data.piece(rows.start - n_past, rows.stop), n_past

    def _evaluate(self, rows: slice) -> Evaluation:
        """Score a piece; its `accumulate` takes weights for the chain's states."""
        piece, n_past = self._with_past(rows)
        log_density, accumulate = self.evaluate(piece)
        return Evaluation(
            np.ascontiguousarray(log_density[:, n_past:]),
            lambda weights: accumulate(_behind(self.chain.collapse(weights), n_past)),
        )

    def _room(self) -> Callable[[slice], Array]:
        """Give each piece a value for each state and frame.

        They share one allocation, which the system maps much faster than many.
        """
        n = len(self.chain.end)
        room = np.empty(n * len(self.data.frames))
        return lambda rows: room[n * rows.start : n * rows.stop].reshape(n, -1)

    def _filter(self) -> tuple[float, list[_Filtered]]:
        ratios, values = self._room(), self._room()

        def prepare(rows: slice) -> tuple[slice, Densities, Accumulate]:
            logs, accumulate = self._evaluate(rows)
            return rows, Densities.of(logs, ratios(rows)), accumulate

        sweep = Sweep(self.chain, 1)
        pieces = [
            _Filtered(rows, own, accumulate, sweep.add_up(own, values(rows)))
            for rows, own, accumulate in map_pieces(prepare, self._pieces)
        ]
        if not sweep.log_likelihood > -np.inf:
            raise ImpossibleError
        return sweep.log_likelihood, pieces

    def _smooth(
        self, use: Callable[[_Filtered, Array, Array], Result], n_counts: int
    ) -> tuple[float, list[Result]]:
        """Hand each piece, its posteriors and its arcs to `use`."""
        score, pieces = self._filter()
        sweep, turn, n_pieces = Sweep(self.chain, -1), Lock(), len(pieces)

        def finish_one(_: int) -> tuple[int, Result]:
            with turn:  # whichever thread comes next takes the last piece that is left
                ahead = sweep.after if len(pieces) < n_pieces else None
                piece, counts = pieces.pop(), np.zeros(n_counts)
                backward = sweep.add_up(piece.densities, piece.densities.ratios)
            states = join(self.chain, piece.forward, backward, ahead, counts)
            return piece.rows.start, use(piece, states, counts)

        results = dict(map_pieces(finish_one, range(n_pieces)))
        return score, [results[rows.start] for rows in self._pieces]

    def _best_path(self, log_densities: Iterator[Array]) -> tuple[Array, Array]:
        _, source, target, log_chances, log_end = self.chain.in_logs
        sweep, pointers = Sweep(self.chain, 1), self._room()
        scores = [
            (rows, sweep.maximise(logs, pointers(rows)))
            for logs, rows in zip(log_densities, self._pieces, strict=True)
        ]
        path, onward = np.empty(len(self.data.frames), dtype=np.int64), log_end
        for rows, best in reversed(scores):
            kernels.follow(pointers(rows), (best + onward).argmax(), path[rows])
            # The piece before must lead to this one's first state.
            onward, leads = np.full(len(best), -np.inf), target == path[rows.start]
            onward[source[leads]] = log_chances[leads]
        return (sweep.after + log_end).max(keepdims=True), path

    def _expect_all(self) -> tuple[float, Counts, list[Statistics]]:
        def count(
            piece: _Filtered, states: Array, arcs: Array
        ) -> tuple[Counts, Statistics]:
            counts = Counts(states[:, 0].copy(), arcs, states[:, -1].copy())
            return counts, piece.accumulate(states)

        score, results = self._smooth(count, len(self.chain.source))
        counts, parts = zip(*results, strict=True)
        arcs = np.sum([each.arcs for each in counts], axis=0)
        return score, Counts(counts[0].start, arcs, counts[-1].end), list(parts)

    def _expect_best(self) -> tuple[float, Counts, list[Statistics]]:
        scored = list(map_pieces(self._evaluate, self._pieces))
        best = self._best_path(piece.log_density for piece in scored)
        _, states, arcs = viterbi.credit(
            self.chain, *best, self.data.offsets, np.ones(1)
        )
        parts = map_pieces(
            lambda pair: pair[0].accumulate(states[:, pair[1]]),
            list(zip(scored, self._pieces, strict=True)),
        )
        return best[0][0], Counts(states[:, 0], arcs, states[:, -1]), list(parts)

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
        mean, std = np.empty(frames.shape), np.zeros(frames.shape)
        probabilities = np.empty((n_emitters, len(frames)))

        def write(rows: slice, states: Array) -> None:
            probabilities[:, rows] = shares = self.chain.collapse(states)
            mean[rows] = frames[rows]
            if np.isnan(mean[rows].min()):
                piece, n_past = self._with_past(rows)
                own = describe(piece, _behind(shares, n_past).T)
                mean[rows], std[rows] = own["mean"][n_past:], own["std"][n_past:]

        return {"mean": mean, "std": std, "probabilities": probabilities.T}, write


def _behind(weights: Array, n_past: int) -> Array:
    """Put columns of zeros first."""
    return np.pad(weights, ((0, 0), (n_past, 0))) if n_past else weights
