"""The hidden Markov model over any family of frame densities.

    p(frames) = sum over paths s of P(s) * prod_t p(frame t | s[t], earlier frames)

A `Topology` gives ``P(s)`` as a `Chain`, and a `Family` gives the log densities, of
shape ``(n_states, n_frames)``. `expect` and `maximise` are the two steps of Baum-Welch.

A frame density on its own is the case of one state, so mixtures and categorical
densities are trained, filtered and sampled by this same code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.linearised import Linearised
from skdiffusion._core.emissions.residuals import from_tails, mixed
from skdiffusion._core.hmm import batched, bridging, outputs, sequential, starts
from skdiffusion._core.hmm.chain import Chain, Counts
from skdiffusion._core.hmm.covariates import Covariates
from skdiffusion._core.hmm.long import LongSequence
from skdiffusion._core.hmm.transitions import Topology
from skdiffusion._core.model import (
    Attributes,
    Evaluation,
    Family,
    FilterState,
    Params,
    Statistics,
    branch,
)
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import LONG
from skdiffusion._core.sde.lags import n_lags_of
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

_CHUNK_VALUES = 750_000  # fewer fit the cache better, and cost more calls
_START_FRAMES = 20_000  # more would not give a better start
_LEAST_CHUNK = 256  # frames; in fewer, the calls cost more than the arithmetic
_LONG_CHUNKS, _LONG_CHUNKS_IF_SPARSE = 0.7, 5  # times the frames of a chunk
_STATE_VALUES = 5  # about how many the recursions keep for each state and frame
_BY_STATE = "startprob", "exitprob"  # the other tables are by source and target
_ORDER_DIGITS = 8  # of a deviation
_OVERFLOW = 1e290  # lesser log densities can be summed without overflow


@dataclass(frozen=True)
class HMMParams(Generic[Params]):
    """The parameters of an HMM, as `HMM.assemble` joins them.

    Attributes
    ----------
    tables : dict of ndarray
        The parameters of the `Topology`.
    emission : object
        The parameters of the `Family`.
    to_chain : callable
        How the transitions read their tables.
    """

    tables: Attributes
    emission: Params
    to_chain: Callable[[Attributes], Chain] = Topology.single_state().chain

    @cached_property
    def chain(self) -> Chain:
        """The arcs that the tables stand for."""
        return self.to_chain(self.tables)


@dataclass(frozen=True)
class HMM(Generic[Params]):
    """A Markov chain whose states emit the frames.

    Attributes
    ----------
    family : Family
        The emission: the frame densities of all states.
    topology : Topology
        Gives the chain, and learns it.
    summary : Summary
    init : str
        How `starts.Setting.guesses` first assigns the frames to states.
    hard : bool
        Whether `expect` gives the best path all the credit (Viterbi training).
    seed : int
        Of the paths that a forecast simulates.
    symbolic : list of int
        The features that are codes, whose order means nothing.
    holds_gaps : bool
        Whether switching diffusions smooth by the zero-order hold, as they score.
    """

    family: Family[Params]
    topology: Topology
    summary: Summary
    init: str
    hard: bool
    seed: int
    symbolic: Sequence[int] = ()
    holds_gaps: bool = False

    @property
    def is_symbolic(self) -> bool:
        """Whether frames hold nothing but codes."""
        return len(self.symbolic) == len(self.summary.scale)

    @property
    def setting(self) -> starts.Setting:
        """What a start may know of this model."""
        n_states, has_memory = self.family.n_states, self.family.has_memory
        is_ordered = self.topology.is_ordered
        return starts.Setting(
            self.summary, n_states, is_ordered, self.symbolic, has_memory
        )

    @cached_property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.family.width + _STATE_VALUES * self.topology.n_chain_states

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces that fit the cache."""
        is_long = data.lengths > self._long_length
        runs = data.apart(is_long) if is_long.any() else [data]
        chunks = [chunk for run in runs for chunk in run.batches(self._chunk_frames)]
        n_frames = data.lengths.max()
        if self._chunk_frames == _LEAST_CHUNK:  # such chunks do not shrink to the cache
            n_frames = max(len(chunk.frames) for chunk in chunks)
        waits = self.topology.durations.max() > 1
        size = "so long a min_duration" if waits else "this many states and components"
        require_memory(
            float(n_frames) * self.width, f"Working on {n_frames} frames, under {size},"
        )
        return chunks

    def is_short(self, data: Sequences) -> bool:
        """Tell whether the working values of all the data fit the cache."""
        return len(data.frames) * self.width <= _CHUNK_VALUES

    def tolerance(self, params: HMMParams[Params]) -> None:
        """Leave it to the course of training when to stop."""

    def is_exact(self, data: Sequences) -> bool:
        """Tell that the recursions have no Monte Carlo error."""
        return True

    def assemble(self, tables: Attributes, emission: Params) -> HMMParams[Params]:
        """Join the parameters of the transitions and those of the emission."""
        return HMMParams(tables, emission, self.topology.chain)

    def initialise(
        self, data: Sequences, rng: np.random.Generator
    ) -> HMMParams[Params]:
        """Segment the sequences, and fit each state to its share."""
        data = self._for_start(data)
        guesses = self.setting.guesses(self.init, data, rng)
        candidates = [self.from_labels(data, labels, rng) for labels in guesses]
        return starts.most_promising(self, candidates, data)

    def restart(self, data: Sequences, rng: np.random.Generator) -> HMMParams[Params]:
        """Draw how long the states last, and some frames to fit each one to."""
        data = self._for_start(data)
        path, labels = self.setting.explore(data, rng)
        tables = self.topology.start(data, path)
        params = self.assemble(tables, self.family.initialise(data, labels, rng))
        # Without a prior, a few frames may leave others with no density in any state.
        is_possible = starts.promise(self, params, data, 0) > -np.inf
        return params if is_possible else self.from_labels(data, path, rng)

    def from_labels(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> HMMParams[Params]:
        """Fit the transitions and the emission to a guess at each frame's state."""
        tables = self.topology.start(data, labels)
        return self.assemble(tables, self.family.initialise(data, labels, rng))

    def expect(
        self, params: HMMParams[Params], data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the sufficient statistics: the E-step."""
        chain, layout = params.chain, (data.offsets, data.weights)
        if long := self._as_long(params, data, self.hard):
            scores, counts, of_frames = long.expect(self.hard)
        else:
            log_density, accumulate = self._evaluate(params, data, self.hard)
            if self.hard:
                best = batched.best_paths(chain, log_density, data.offsets)
                scores, states, arcs = batched.path_posterior(chain, *best, *layout)
            else:
                scores, states, arcs = batched.posterior(chain, log_density, *layout)
            first, last = states.take(data.starts, 1), states.take(data.lasts, 1)
            counts = Counts(first.sum(axis=1), arcs, last.sum(axis=1))
            of_frames = accumulate(states)
        return scores, self.topology.statistics(chain, counts) | of_frames

    def maximise(
        self, params: HMMParams[Params], statistics: Statistics
    ) -> HMMParams[Params]:
        """Update the transitions and the emission: the M-step."""
        return self.assemble(
            self.topology.maximise(params.tables, statistics),
            self.family.maximise(params.emission, branch(statistics, "emission")),
        )

    def log_prior(self, params: HMMParams[Params]) -> float:
        """Add the log priors of the transitions and the emission."""
        emission = self.family.log_prior(params.emission)
        return emission + self.topology.log_prior(params.tables)

    def gradient(
        self, params: HMMParams[Params], statistics: Statistics
    ) -> list[Array]:
        """Differentiate for the transitions, then for the emission."""
        return [
            *self.topology.gradient(params.tables, statistics),
            *self.family.gradient(params.emission, branch(statistics, "emission")),
        ]

    def move(
        self, params: HMMParams[Params], steps: Iterator[Array]
    ) -> HMMParams[Params]:
        """Step along the coordinates of `gradient`."""
        tables = self.topology.move(params.tables, steps)
        return self.assemble(tables, self.family.move(params.emission, steps))

    def n_parameters(self, params: HMMParams[Params]) -> int:
        """Count the parameters of the transitions and the emission."""
        emission = self.family.n_parameters(params.emission)
        return emission + self.topology.n_parameters(params.tables)

    def in_order(self, params: HMMParams[Params]) -> HMMParams[Params]:
        """Sort the states by the mean that they predict after average frames.

        Ties go to the next feature, and after the last one to the variances.
        """
        summary, n_frames = self.summary, n_lags_of(self.family) + 1
        frames = np.tile(summary.center, (n_frames, 1))
        frames[-1] = np.nan
        inputs = np.tile(summary.input_center, (n_frames, 1))
        probe = Sequences.from_lengths(frames, [n_frames])
        probe = replace(probe, inputs=inputs if inputs.size else None)
        shape = self.family.n_states, *frames.shape
        mean, variance = (
            np.broadcast_to(values, shape)[:, -1]
            for values in self.family.moments(params.emission, probe)
        )
        keys = np.hstack([mean - summary.center, np.sqrt(variance)])
        # Tied parameters give values that are equal but for rounding.
        keys = (keys / np.tile(summary.scale, 2)).round(_ORDER_DIGITS)
        order = np.lexsort(keys.T[::-1])
        if (np.diff(order) > 0).all():
            return params
        tables = {
            name: table[order] if name in _BY_STATE else table[np.ix_(order, order)]
            for name, table in params.tables.items()
        }
        states = self.family.to_attributes(params.emission)
        emission = self.family.from_attributes([states[state] for state in order])
        return self.assemble(tables, emission)

    def chain(self, params: HMMParams[Params]) -> Chain:
        """Return the chain, as a network with a clock also does."""
        return params.chain

    def log_density(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Return ``log p(frame | state)``, with a row for each state of the chain.

        A frame so far out that its square overflows has no density.
        """
        return self._evaluate_safely(params, data).log_density

    def score(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Sum over all paths."""
        if long := self._as_long(params, data):
            return long.score()
        log_density = self.log_density(params, data)
        return batched.log_likelihood(params.chain, log_density, data.offsets)

    def best_paths(
        self, params: HMMParams[Params], data: Sequences
    ) -> tuple[Array, Array]:
        """Return each sequence's best joint log density, and that path in the chain."""
        if long := self._as_long(params, data):
            return long.best_path()
        log_density = self.log_density(params, data)
        return batched.best_paths(params.chain, log_density, data.offsets)

    def decode(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Return each frame's state on the best path."""
        scores, path = self.best_paths(params, data)
        require_possible(scores, data)
        return params.chain.emitters_of(path)

    def score_frames(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Return the predictive log densities; the last one includes the exit."""
        if long := self._as_long(params, data):
            return long.score_frames()
        log_density = self.log_density(params, data)
        swept = sequential.forward(params.chain, log_density, data.offsets)
        swept.log_frames[swept.stops - 1] += swept.log_exits
        return swept.log_frames

    def predicted(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Return ``P(state | earlier frames)``, of shape (n_frames, n_states)."""
        chain, log_density = params.chain, self.log_density(params, data)
        swept = sequential.forward(chain, log_density, data.offsets)
        log_predicted = swept.log_predicted + self.log_factors(params, data).T
        return outputs.filter_probabilities(chain, log_predicted, data)

    def residuals(
        self, params: HMMParams[Params], data: Sequences, uniforms: Sequence[Array]
    ) -> Array:
        """Mix the states' tails by `predicted`; a known state has all the weight."""
        shares = self.predicted(params, data).T
        if data.states is not None:
            known = indicators(data.states, self.family.n_states)
            shares = np.where(data.states < 0, shares, known)
        own = np.vstack([uniforms[i] for i in data.ids])
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            tails = self.family.tails(params.emission, data, own)
            result = from_tails(mixed(tails, shares[..., None], axis=1))
        return np.where(np.isnan(data.frames), np.nan, result)

    def filter(self, params: HMMParams[Params], data: Sequences) -> Attributes:
        """Describe each frame, given it and its past."""
        if long := self._as_long(params, data):
            describe = partial(outputs.describe, self.family, params.emission)
            return long.describe(describe, long.filter())
        return self._filter(params, data).description

    def smooth(self, params: HMMParams[Params], data: Sequences) -> Attributes:
        """Describe each frame, given the whole sequence."""
        describe = partial(outputs.describe, self.family, params.emission)
        networks = Linearised.of(self.family, params.emission)
        if self.holds_gaps or (networks is not None and not data.has_missing()):
            networks = None
        if networks is None and (long := self._as_long(params, data)):
            score, shares = long.smooth()
            require_possible(score, data)
            return long.describe(describe, shares)
        chain, log_density = params.chain, self.log_density(params, data)
        found = batched.posterior(chain, log_density, data.offsets, np.ones(len(data)))
        require_possible(found.log_likelihood, data)
        shares = chain.collapse(found.states).T
        if networks is None:
            return describe(data, shares)
        log_factors = self.log_factors(params, data)
        return bridging.bridge(networks, chain, log_density, log_factors, data, shares)

    def forecast(
        self, params: HMMParams[Params], data: Sequences, horizon: int
    ) -> Attributes:
        """Filter through the blank frames; simulate them if frames have memory."""
        filtered = self._filter(params, data)
        if not self.family.has_memory:
            return filtered.description
        return filtered.simulate_moments(horizon, self.seed)

    def impute(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Fill in the smoothed mean, or the likeliest symbol."""
        symbols = self.family.symbols(params.emission)
        smoothed = self.smooth(params, data)
        if symbols is None:
            return smoothed["mean"]
        codes = outputs.likeliest_symbols(
            symbols, data.frames, smoothed["probabilities"]
        )
        return np.where(outputs.holds_symbols(symbols), codes, smoothed["mean"])

    def advance(
        self, params: HMMParams[Params], state: FilterState | None, block: Sequences
    ) -> tuple[FilterState, Attributes]:
        """Go on with the forward algorithm.

        The state holds the log filter and, for a family with memory, the fields of a
        `Sequences` with what it reads of the past.
        """
        (log_filtered, seen), chain = state or (None, None), params.chain
        if state and block.covariates is not None and np.isnan(block.covariates).any():
            raise ValueError("Only a first frame may have NaN in transition_columns.")
        has_past, own = seen and self.family.has_memory, slice(-len(block.frames), None)
        window = Sequences(**seen).followed_by(block) if has_past else block
        log_density = np.ascontiguousarray(self.log_density(params, window)[:, own])
        swept = sequential.forward(
            chain, log_density, block.offsets, log_start=chain.predict(log_filtered)
        )
        shares = outputs.filter_probabilities(chain, swept.log_filtered, block)
        if has_past:  # whose description is not used
            shares = np.vstack([shares[[0] * len(seen["frames"])], shares])
        described = outputs.describe(self.family, params.emission, window, shares)
        result = {name: values[own] for name, values in described.items()}
        seen = self._remembered(window) if self.family.has_memory else None
        state = swept.log_filtered[-1].copy(), seen
        return state, result | {"log_density": swept.log_frames}

    def _remembered(self, window: Sequences) -> dict[str, object] | None:
        """Return the latest frames with any entry, each at the latest values seen."""
        is_seen, n_lags = ~np.isnan(window.frames), n_lags_of(self.family)
        is_kept = is_seen.sum(axis=1) > 0
        is_kept[0] |= n_lags > 1  # even a blank one tells where the opening ends
        if not (rows := np.flatnonzero(is_kept)[-n_lags:]).size:
            return None
        latest = np.maximum.accumulate(is_seen * np.arange(len(is_seen))[:, None])
        held = replace(window, frames=np.take_along_axis(window.frames, latest, 0))
        return vars(held.gather(rows, np.array([len(rows)])))

    def sample(
        self, params: HMMParams[Params], blank: Sequences, rng: np.random.Generator
    ) -> Array:
        """Draw states and frames for sequences of given lengths."""
        return self.sample_with_states(params, blank, rng)[0]

    def sample_with_states(
        self, params: HMMParams[Params], blank: Sequences, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the frames of `sample`, and the states that emitted them."""
        n_values = _STATE_VALUES * len(params.chain.start) * len(blank.frames)
        require_memory(n_values, "A sample of this size, under this many states,")
        log_factors = np.array(self.log_factors(params, blank))
        states = outputs.sample_states(params.chain, log_factors, blank, rng)
        return outputs.emit(self.family, params.emission, blank, states, rng), states

    def sample_ahead(
        self,
        params: HMMParams[Params],
        data: Sequences,
        horizon: int,
        n_paths: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""
        return self._filter(params, data).draw(len(data.frames), horizon, n_paths, rng)

    def _filter(
        self, params: HMMParams[Params], data: Sequences
    ) -> outputs.Filtered[Params]:
        chain, log_density = params.chain, self.log_density(params, data)
        log_filtered = sequential.forward(chain, log_density, data.offsets).log_filtered
        return outputs.Filtered(self.family, params.emission, chain, data, log_filtered)

    def _for_start(self, data: Sequences) -> Sequences:
        """Return as much of the data as a start needs; known states may be anywhere."""
        if data.states is not None:
            return data
        data = data.thin(_START_FRAMES)
        if self.topology.is_ordered:
            return data
        return starts.stretches(data, self.topology.n_chain_states)

    @cached_property
    def _chunk_frames(self) -> int:
        return max(_CHUNK_VALUES // self.width, _LEAST_CHUNK)

    @cached_property
    def _long_length(self) -> int:
        """The length beyond which a sequence goes alone, and in pieces.

        Shorter ones may come in such numbers that batches are faster. Where a chain
        leaves states far behind, pieces take logarithms, and pay only later. With
        covariates there are mostly a few series, which would leave the lanes idle.
        """
        if isinstance(self.topology, Covariates):
            return _LEAST_CHUNK
        n_states = self.topology.n_chain_states
        is_ordered = self.topology.is_ordered and n_states > 1
        is_sparse = is_ordered or n_states > self.family.n_states
        n_chunks = _LONG_CHUNKS_IF_SPARSE if is_sparse else _LONG_CHUNKS
        return max(LONG, int(n_chunks * self._chunk_frames))

    def _as_long(
        self, params: HMMParams[Params], data: Sequences, hard: bool = False
    ) -> LongSequence | None:
        """Return the data as a long sequence, if that is what it is."""
        if len(data.frames) <= self._long_length or len(data) > 1:
            return None
        memory = n_lags_of(self.family) if self.family.has_memory else 0
        if memory and data.has_missing():  # a value is held for however long
            memory = len(data.frames)
        evaluate = partial(self._evaluate_safely, params, hard=hard)
        return LongSequence(params.chain, evaluate, data, self._chunk_frames, memory)

    def _evaluate_safely(
        self, params: HMMParams[Params], data: Sequences, hard: bool = False
    ) -> Evaluation:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            log_density, accumulate = self._evaluate(params, data, hard)
            return Evaluation(summable(log_density), accumulate)

    def _evaluate(
        self, params: HMMParams[Params], data: Sequences, hard: bool = False
    ) -> Evaluation:
        """Score the frames in the chain's states; a known state rules out the rest."""
        log_density, accumulate = self.family.evaluate(params.emission, data, hard)
        if data.states is not None:
            possible = indicators(data.states, self.family.n_states) | (data.states < 0)
            log_density = np.where(possible, log_density, -np.inf)
        chain, log_density = params.chain, params.chain.expand(log_density)
        arcs = self.topology.evaluate(params.tables, chain, data)

        def count(weights: Array) -> Statistics:
            of_arcs = arcs.accumulate(weights) if arcs else {}
            return of_arcs | {"emission": accumulate(chain.collapse(weights))}

        return Evaluation(log_density + arcs[0] if arcs else log_density, count)

    def log_factors(self, params: HMMParams[Params], data: Sequences) -> Array:
        """Return the part of `log_density` that is owed to any covariates."""
        arcs = self.topology.evaluate(params.tables, params.chain, data)
        shape = len(params.chain.end), len(data.frames)
        return arcs.log_density if arcs else np.broadcast_to(0.0, shape)


def summable(log_density: Array) -> Array:
    """Put minus infinity for what has overflowed, or would in a sum."""
    if abs(log_density.sum()) < _OVERFLOW:
        return log_density
    return np.where(np.abs(log_density) < _OVERFLOW, log_density, -np.inf)


def require_possible(scores: Array, data: Sequences) -> None:
    """Refuse sequences that the model gives no probability at all."""
    if (scores == -np.inf).any():
        raise ValueError(
            f"Sequence {data.ids[np.isneginf(scores).argmax()]} has probability zero: "
            "no path fits its length, its known states and its frames. Allow more "
            "arcs or exits, lower any min_duration, or raise alpha."
        )
