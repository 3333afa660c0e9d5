"""The hidden Markov model over any family of frame densities.

A frame density on its own is the case of one state, so mixtures and categorical
densities are trained, filtered and sampled by this same code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import recursions, segmentation
from skdiffusion._core.hmm.recursions import Chain
from skdiffusion._core.hmm.topology import Topology, is_ordered
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Family,
    Statistics,
    add,
    remembered,
)
from skdiffusion._core.numerics.tables import indicators, log, normalise
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

_CHUNK_VALUES = 750_000  # fewer fit the cache better, and cost more calls
_START_FRAMES = 20_000  # more would not give a better start
_TRIAL_STEPS = 4  # of EM, before two starts are compared
_FORECAST_PATHS = 1000


class HMMParams(NamedTuple):
    """The chain's tables, as `Topology` names them, and the family's parameters."""

    tables: Attributes
    emission: Any


@dataclass(frozen=True)
class HMM:
    """A Markov chain whose states emit the frames.

    Attributes
    ----------
    init : {"linear", "kmeans", "random"}
        How the frames are first assigned to states.
    hard : bool
        Whether `expect` gives the best path all the credit (Viterbi training).
    seed : int
        Of the paths that a forecast simulates.
    is_symbolic : bool
        Whether frames are codes, whose order means nothing.
    """

    family: Family
    topology: Topology
    summary: Summary
    init: str
    hard: bool
    seed: int
    is_symbolic: bool = False

    @cached_property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.family.width + 5 * self.family.n_states

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces that fit the cache."""
        longest = data.lengths.max()
        require_memory(
            float(longest) * self.width,
            f"A sequence of {longest} frames, under this many states and components,",
        )
        return data.batches(max(_CHUNK_VALUES // self.width, 256))

    def is_short(self, data: Sequences) -> bool:
        """Tell whether the working values of all the data fit the cache."""
        return len(data.frames) * self.width <= _CHUNK_VALUES

    def is_exact(self, data: Sequences) -> bool:
        """Tell that the recursions have no Monte Carlo error."""
        return True

    def initialise(self, data: Sequences, rng: np.random.Generator) -> HMMParams:
        """Segment the sequences, and fit each state to its share."""
        if data.states is None:
            data = data.thin(_START_FRAMES)
        first, *others = (
            HMMParams(
                self.topology.start(data, labels),
                self.family.initialise(data, labels, rng),
            )
            for labels in self._segmentations(data, rng)
        )
        for other in others:
            if self._promise(other, data) > self._promise(first, data) + 1e-6:
                first = other
        return first

    def expect(
        self, params: HMMParams, data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods, and the expected counts and moments."""
        chain, n_states = self._chain(params), self.family.n_states
        log_density, accumulate = self._evaluate(params, data, self.hard)
        transitions = np.zeros((n_states, n_states))
        if self.hard:
            scores, path = recursions.viterbi(chain, log_density, data.offsets)
            weights = data.per_frame(data.weights)
            states = indicators(path, n_states) * weights
            weights[data.starts] = 0.0
            np.add.at(transitions, (path[:-1], path[1:]), weights[1:])
        else:
            scores, states, transitions[chain.source, chain.target] = (
                recursions.posterior(chain, log_density, data.offsets, data.weights)
            )
        exits = states[:, data.offsets[1:] - 1].sum(axis=1)
        return scores, {
            "startprob": states[:, data.starts].sum(axis=1),
            "transmat": transitions,
            "exitprob": np.column_stack([transitions.sum(axis=1), exits]),
            "emission": accumulate(states),
        }

    def maximise(self, params: HMMParams, statistics: Statistics) -> HMMParams:
        """Update the tables and the emission."""
        tables = {
            name: table.maximise(params.tables[name], statistics[name])
            for name, table in self.topology.tables.items()
        }
        emission = self.family.maximise(params.emission, statistics["emission"])
        return HMMParams(tables, emission)

    def log_prior(self, params: HMMParams) -> float:
        """Add the log priors of the tables and the emission."""
        return self.family.log_prior(params.emission) + sum(
            table.log_prior(params.tables[name])
            for name, table in self.topology.tables.items()
        )

    def gradient(self, params: HMMParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the tables' logits, then for the emission."""
        return [
            table.gradient(params.tables[name], statistics[name])
            for name, table in self.topology.tables.items()
        ] + self.family.gradient(params.emission, statistics["emission"])

    def move(self, params: HMMParams, steps: Iterator[Array]) -> HMMParams:
        """Step along the coordinates of `gradient`."""
        tables = {
            name: table.move(params.tables[name], next(steps))
            for name, table in self.topology.tables.items()
        }
        return HMMParams(tables, self.family.move(params.emission, steps))

    def n_parameters(self, params: HMMParams) -> int:
        """Count the allowed arcs and the emission's parameters."""
        arcs = sum(table.n_parameters() for table in self.topology.tables.values())
        return arcs + self.family.n_parameters(params.emission)

    def score(self, params: HMMParams, data: Sequences) -> Array:
        """Sum over all paths."""
        log_density = self._log_density(params, data)
        return recursions.log_likelihood(self._chain(params), log_density, data.offsets)

    def score_viterbi(self, params: HMMParams, data: Sequences) -> Array:
        """Keep only the best path."""
        return self._viterbi(params, data)[0]

    def decode(self, params: HMMParams, data: Sequences) -> Array:
        """Return each frame's state on the best path."""
        scores, path = self._viterbi(params, data)
        require_possible(scores, data)
        return path

    def score_frames(self, params: HMMParams, data: Sequences) -> Array:
        """Return the predictive log densities; the last one includes the exit."""
        log_filtered, log_frames = self._forward(params, data)
        last = data.offsets[1:] - 1
        log_frames[last] += logsumexp(
            log_filtered[last] + log(self._chain(params).end), 1
        )
        return log_frames

    def filter(self, params: HMMParams, data: Sequences) -> Attributes:
        """Describe each frame, given it and its past."""
        log_filtered, _ = self._forward(params, data)
        return self._describe(params, data, _probabilities(log_filtered, data))

    def smooth(self, params: HMMParams, data: Sequences) -> Attributes:
        """Describe each frame, given the whole sequence."""
        return self._describe(params, data, self._smoothed(params, data))

    def forecast(self, params: HMMParams, data: Sequences, horizon: int) -> Attributes:
        """Filter through the blank frames; simulate them if frames have memory."""
        log_filtered, _ = self._forward(params, data)
        result = self._describe(params, data, _probabilities(log_filtered, data))
        if not self.family.has_memory:
            return result
        n_values = len(self.summary.center) + self.family.n_states
        require_memory(3.0 * _FORECAST_PATHS * horizon * n_values, "This forecast")
        chain = replace(self._chain(params), end=np.ones(self.family.n_states))
        for stop in data.offsets[1:]:
            rng = np.random.default_rng(self.seed)
            rows = np.tile(np.arange(stop - horizon - 1, stop), _FORECAST_PATHS)
            tails = data.gather(rows, np.full(_FORECAST_PATHS, horizon + 1))
            states = recursions.sample_paths(
                chain, log_filtered[rows], tails.offsets, rng
            )
            mean, std = result["mean"][rows[0]], result["std"][rows[0]]
            first = rng.normal(mean, std, (_FORECAST_PATHS, len(mean)))
            paths = self._emit(params, tails, states, rng, first)
            # One step from a complete frame is exact as it stands.
            skip = 1 if std.any() else 2
            paths = paths.reshape(_FORECAST_PATHS, horizon + 1, -1)[:, skip:]
            result["mean"][rows[0] + skip : stop] = paths.mean(axis=0)
            result["std"][rows[0] + skip : stop] = paths.std(axis=0)
        return result

    def impute(self, params: HMMParams, data: Sequences) -> Array:
        """Fill in the smoothed mean, or the likeliest symbol."""
        symbols = self.family.symbols(params.emission)
        if symbols is None:
            return self.smooth(params, data)["mean"]
        frames, states = data.frames.copy(), self._smoothed(params, data)
        for column, table in zip(frames.T, symbols.swapaxes(0, 1), strict=True):
            missing = np.isnan(column)
            column[missing] = (states[missing] @ table).argmax(axis=1)
        return frames

    def advance(
        self, params: HMMParams, state: Any, frame: Sequences
    ) -> tuple[Any, Attributes]:
        """Filter one frame. The state is the log filter and the latest values seen."""
        log_predicted, source, target, log_chances, _ = self._chain(params).in_logs
        log_filtered, seen = state or (None, None)
        if log_filtered is not None:
            log_predicted = np.full(len(log_filtered), -np.inf)
            np.logaddexp.at(log_predicted, target, log_filtered[source] + log_chances)
        window = frame if seen is None else Sequences(**seen).followed_by(frame)
        log_joint = log_predicted + self._log_density(params, window)[:, -1]
        log_density = logsumexp(log_joint)
        log_filtered = (
            log_joint - log_density if log_density > -np.inf else log_predicted
        )
        probabilities = _probabilities(log_filtered[None], frame)
        probabilities = np.tile(probabilities, (len(window.frames), 1))
        result = self._describe(params, window, probabilities)
        if not np.isnan(frame.frames).all():
            held = np.where(np.isnan(frame.frames), window.frames[:1], frame.frames)
            seen = vars(frame) | {"frames": held}
        latest = {name: values[-1] for name, values in result.items()}
        return (log_filtered, seen), latest | {"log_density": log_density}

    def sample(
        self, params: HMMParams, blank: Sequences, rng: np.random.Generator
    ) -> Array:
        """Draw states and frames for sequences of given lengths."""
        return self.sample_with_states(params, blank, rng)[0]

    def sample_with_states(
        self, params: HMMParams, blank: Sequences, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the frames of `sample`, and the states that emitted them."""
        chain = self._chain(params)
        no_evidence = np.zeros((self.family.n_states, len(blank.frames)))
        log_filtered, _ = recursions.forward(chain, no_evidence, blank.offsets)
        can_end = np.isfinite(log_filtered[blank.offsets[1:] - 1]) @ chain.end > 0
        if not can_end.all():
            raise ValueError(
                f"No path reaches the exit in {blank.lengths[can_end.argmin()]} "
                "frames; ask for another n_frames."
            )
        states = recursions.sample_paths(chain, log_filtered, blank.offsets, rng)
        return self._emit(params, blank, states, rng), states

    def sample_lengths(
        self, params: HMMParams, n_samples: int, rng: np.random.Generator
    ) -> Array:
        """Draw how many frames pass before the exit, by inverting their survival."""
        step = params.tables["transmat"] * params.tables["exitprob"][:, :1]
        uniforms = rng.random(n_samples)
        # Binary search over the powers step**(2**k) finds each length at once.
        powers = [step]
        while (params.tables["startprob"] @ powers[-1]).sum() > uniforms.min():
            require_memory(2.0 ** len(powers), "A sequence that hardly ever exits")
            powers.append(powers[-1] @ powers[-1])
        alive = np.tile(params.tables["startprob"], (n_samples, 1))
        lengths = np.ones(n_samples, dtype=np.int64)
        for exponent, power in reversed(list(enumerate(powers))):
            later = alive @ power
            survives = later.sum(axis=1) > uniforms
            alive[survives] = later[survives]
            lengths += survives * 2**exponent
        return lengths

    def _segmentations(self, data: Sequences, rng: np.random.Generator) -> list[Array]:
        """Return one or two guesses at the frames' states."""
        n_states, at_random = self.family.n_states, self.init == "random"
        if self.init == "linear" or n_states == 1:
            return [segmentation.slices(data, n_states, None)]
        if at_random and is_ordered(self.topology.initial["transmat"]):
            return [segmentation.slices(data, n_states, rng)]
        # One frame may say little of a state that emits symbols, or steps.
        if self.is_symbolic:
            points = segmentation.symbol_points(data, self.summary, rng)
            views = [points, segmentation.local_average(data, points)]
        else:
            views = [segmentation.levels(data, self.summary)]
        if self.family.has_memory:
            motions = segmentation.motions(data, self.summary)
            views.append(segmentation.local_average(data, motions))
        return [
            segmentation.clusters(data, points, n_states, rng, at_random=at_random)
            for points in views
        ]

    def _promise(self, params: HMMParams, data: Sequences) -> float:
        """Return the log-likelihood per frame that a few steps of EM reach."""
        chunks = self.chunks(data)
        for _ in range(_TRIAL_STEPS):
            parts = (self.expect(params, chunk, 0)[1] for chunk in chunks)
            params = self.maximise(params, reduce(add, parts))
        total = sum(chunk.weights @ self.score(params, chunk) for chunk in chunks)
        return float(total / (data.weights @ data.lengths))

    @remembered
    def _chain(self, params: HMMParams) -> Chain:
        start, transitions = params.tables["startprob"], params.tables["transmat"]
        go_on, leave = params.tables.get("exitprob", np.ones((len(start), 2))).T
        return Chain.from_matrix(start, transitions * go_on[:, None], leave)

    def _evaluate(
        self, params: HMMParams, data: Sequences, hard: bool = False
    ) -> Evaluation:
        evaluation = self.family.evaluate(params.emission, data, hard)
        if data.states is None:
            return evaluation
        possible = indicators(data.states, self.family.n_states) | (data.states < 0)
        log_density = np.where(possible, evaluation.log_density, -np.inf)
        return evaluation._replace(log_density=log_density)

    def _log_density(self, params: HMMParams, data: Sequences) -> Array:
        """Score new frames. One so far out that its square overflows has no density."""
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_density = self._evaluate(params, data).log_density
            if abs(log_density.sum()) < 1e290:
                return log_density
        return np.where(np.abs(log_density) < 1e290, log_density, -np.inf)

    def _forward(self, params: HMMParams, data: Sequences) -> tuple[Array, Array]:
        log_density = self._log_density(params, data)
        return recursions.forward(self._chain(params), log_density, data.offsets)

    def _viterbi(self, params: HMMParams, data: Sequences) -> tuple[Array, Array]:
        log_density = self._log_density(params, data)
        return recursions.viterbi(self._chain(params), log_density, data.offsets)

    def _smoothed(self, params: HMMParams, data: Sequences) -> Array:
        log_density, weights = self._log_density(params, data), np.ones(len(data))
        chain = self._chain(params)
        scores, states, _ = recursions.posterior(
            chain, log_density, data.offsets, weights
        )
        require_possible(scores, data)
        return states.T

    def _describe(
        self, params: HMMParams, data: Sequences, probabilities: Array
    ) -> Attributes:
        """Mix the states' views of the missing entries; observed ones are certain."""
        mean, variance = data.frames.copy(), np.zeros(data.frames.shape)
        missing = np.isnan(data.frames)
        if missing.any():
            means, variances = self.family.moments(params.emission, data)
            shares = probabilities.T[..., None]
            # Working about one state's mean keeps the digits of data far from zero.
            offsets = means - means[0]
            offset = (shares * offsets).sum(axis=0)
            spread = (shares * (variances + (offsets - offset) ** 2)).sum(axis=0)
            np.copyto(mean, means[0] + offset, where=missing)
            np.copyto(variance, spread, where=missing)
        return {"mean": mean, "std": np.sqrt(variance), "probabilities": probabilities}

    def _emit(
        self,
        params: HMMParams,
        blank: Sequences,
        states: Array,
        rng: np.random.Generator,
        first: Array | None = None,
    ) -> Array:
        """Draw the frames of given states: all at once, or one position at a time."""
        frames, positions = np.zeros(blank.frames.shape), blank.positions
        inputs = frames[:, :0] if blank.inputs is None else blank.inputs
        elapsed = np.diff(blank.clock, prepend=0.0) * (positions > 0)
        order = np.argsort(positions, kind="stable")
        edges = np.bincount(positions).cumsum()[:-1] if self.family.has_memory else 1
        for rows in np.split(order, edges):
            if first is not None and positions[rows[0]] == 0:
                frames[rows] = first
                continue
            before = Before(frames[rows - 1], inputs[rows - 1], elapsed[rows])
            frames[rows] = self.family.draw(params.emission, states[rows], before, rng)
        return frames


def score_together(hmms: Sequence[tuple[HMM, HMMParams]], data: Sequences) -> Array:
    """Score one sequence under each HMM. Alone, it would fill only one vector lane."""
    scores = []
    for first in range(0, len(hmms), WIDTH):
        group = hmms[first : first + WIDTH]
        chains = [model._chain(params) for model, params in group]
        log_densities = [model._log_density(params, data) for model, params in group]
        scores.append(recursions.log_likelihoods(chains, log_densities))
    return np.concatenate(scores)


def _probabilities(log_filtered: Array, data: Sequences) -> Array:
    """Return the filter's probabilities, given that the chain has not yet left."""
    top = log_filtered.max(axis=1, keepdims=True)
    if np.isneginf(top).any():
        raise ValueError(
            f"Sequence {data.id_of_frame(int(top.argmin()))}, with any forecast, is "
            "longer than every path through the chain."
        )
    return normalise(np.exp(log_filtered - top))


def require_possible(scores: Array, data: Sequences) -> None:
    """Refuse sequences that the model gives no probability at all."""
    if np.isneginf(scores).any():
        raise ValueError(
            f"Sequence {data.ids[np.isneginf(scores).argmax()]} has probability zero: "
            "no path fits its length, its known states and its frames. Allow more "
            "arcs or exits, or raise alpha."
        )
