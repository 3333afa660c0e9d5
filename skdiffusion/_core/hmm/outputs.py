"""From an HMM's states to its frames: their moments, and draws.

``probabilities`` have shape ``(n_frames, n_states)``, in the states of the emission.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Generic

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import sequential
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import Attributes, Before, Family, Params, angles_of
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sde.lags import n_lags_of
from skdiffusion._core.sequences import Sequences

_FORECAST_PATHS = 1000  # the mean is then right to 3% of a standard deviation
_MOST_DENSE = 300  # states; the powers of a larger matrix cost more than single steps
_PATH_VALUES = 3.0  # that drawing a path keeps for each state and frame


def filter_probabilities(chain: Chain, log_filtered: Array, data: Sequences) -> Array:
    """Return the filter's probabilities, given that the chain has not yet left."""
    logs = log_filtered.T.copy()  # NumPy reduces a short last axis slowly
    top = logs.max(axis=0)
    if np.isneginf(top).any():
        raise ValueError(
            f"Sequence {data.id_of_frame(int(top.argmin()))}, with any forecast, is "
            "longer than every path through the chain."
        )
    odds = np.exp(logs - top)
    return chain.collapse(odds / odds.sum(axis=0)).T


def describe(
    family: Family[Params], params: Params, data: Sequences, probabilities: Array
) -> Attributes:
    """Mix the states' views of the missing entries; observed ones are certain."""
    mean, std = data.frames.copy(), np.zeros(data.frames.shape)
    missing = np.isnan(data.frames)
    if missing.any():
        means, variances = family.moments(params, data)
        shares = probabilities.T[..., None]
        # Working about one state's mean keeps the digits of data far from zero.
        offsets = means - means[0]
        offset = (shares * offsets).sum(axis=0)
        squares = variances + (offsets - offset) ** 2
        # An impossible state adds nothing, even if its variance is infinite.
        spread = (shares * np.where(shares > 0, squares, 0.0)).sum(axis=0)
        middle = means[0] + offset
        if angles := angles_of(family):  # the mean of unit vectors knows of no cut
            vectors = np.exp(1j * means[..., angles] - variances[..., angles] / 2)
            vector = (shares * vectors).sum(axis=0)
            middle[:, angles] = np.angle(vector)
            spread[:, angles] = -2 * np.log(np.abs(vector).clip(1e-300, 1))
        np.copyto(mean, middle, where=missing)
        np.sqrt(spread, out=std, where=missing)
    return {"mean": mean, "std": std, "probabilities": probabilities}


def holds_symbols(symbols: Array) -> Array:
    """Mark the features for which every state has probabilities of symbols."""
    return np.asarray(symbols.any(axis=2).all(axis=0))


def likeliest_symbols(symbols: Array, frames: Array, probabilities: Array) -> Array:
    """Return the frames, with the likeliest code in each missing entry."""
    frames = frames.copy()
    for column, table in zip(frames.T, symbols.swapaxes(0, 1), strict=True):
        missing = np.isnan(column)
        column[missing] = (probabilities[missing] @ table).argmax(axis=1)
    return frames


def sample_lengths(chain: Chain, n_samples: int, rng: np.random.Generator) -> Array:
    """Draw how many frames pass before the exit, by inverting their survival."""
    uniforms = rng.random(n_samples)
    if len(chain.end) > _MOST_DENSE:
        return _lengths_by_steps(chain, uniforms)
    step = chain.matrix(chain.probability)
    # Binary search over the powers step**(2**k) finds each length at once.
    powers = [step]
    while (chain.start @ powers[-1]).sum() > uniforms.min():
        require_memory(2.0 ** len(powers), "A sequence that hardly ever exits")
        powers.append(powers[-1] @ powers[-1])
    alive = np.tile(chain.start, (n_samples, 1))
    lengths = np.ones(n_samples, dtype=np.int64)
    for exponent, power in reversed(list(enumerate(powers))):
        later = alive @ power
        survives = later.sum(axis=1) > uniforms
        alive[survives] = later[survives]
        lengths += survives * 2**exponent
    return lengths


def _lengths_by_steps(chain: Chain, uniforms: Array) -> Array:
    """Follow the survival one frame at a time, at a cost that is linear in the arcs."""
    step, alive, survival = chain.sparse().T, chain.start, [1.0]
    while survival[-1] > uniforms.min():
        n_values = _PATH_VALUES * len(survival) * len(alive)
        require_memory(n_values, "A sequence that hardly ever exits")
        alive = step @ alive
        survival.append(min(alive.sum(), survival[-1]))
    return np.searchsorted(np.negative(survival), -uniforms)


def sample_states(
    chain: Chain, log_factors: Array, blank: Sequences, rng: np.random.Generator
) -> Array:
    """Draw the emission's state at each frame, given the lengths and any covariates."""
    swept = sequential.forward(chain, log_factors, blank.offsets)
    can_end = swept.log_exits > -np.inf
    if not can_end.all():
        raise ValueError(
            f"No path reaches the exit in {blank.lengths[can_end.argmin()]} "
            "frames; ask for another n_frames."
        )
    log_end = chain.in_logs[-1]
    path = sequential.trace(chain, swept.log_filtered, blank.offsets, log_end, rng)
    return chain.emitters_of(path)


def emit(
    family: Family[Params],
    params: Params,
    blank: Sequences,
    states: Array,
    rng: np.random.Generator,
    first: Array | None = None,
) -> Array:
    """Draw the frames of given states: all at once, or one position at a time.

    `first`, of shape (n_sequences, n_given, n_features), holds any frames that are
    given. A family with lags finds its earlier frames after the inputs; they are NaN
    where they would precede the sequence.
    """
    frames, positions = np.zeros(blank.frames.shape), blank.positions
    inputs = frames[:, :0] if blank.inputs is None else blank.inputs
    elapsed = blank.changes(blank.clock, 0.0)
    order = np.argsort(positions, kind="stable")
    edges = np.bincount(positions).cumsum()[:-1] if family.has_memory else 1
    openings = blank.per_frame(blank.starts) + (
        0 if first is None else first.shape[1] - 1
    )
    for rows in interruptible(np.split(order, edges)):
        if first is not None and positions[rows[0]] < first.shape[1]:
            frames[rows] = first[:, positions[rows[0]]]
            continue
        earlier = (
            frames[rows - lag] if lag <= positions[rows[0]] else frames[rows] * np.nan
            for lag in range(2, n_lags_of(family) + 1)
        )
        known = np.hstack([inputs[rows - 1], *earlier])
        before = Before(frames[rows - 1], known, elapsed[rows], frames[openings[rows]])
        frames[rows] = family.draw(params, states[rows], before, rng)
    return frames


@dataclass(frozen=True)
class Filtered(Generic[Params]):
    """Sequences and their log filter. For a forecast, they end in blank frames."""

    family: Family[Params]
    params: Params
    chain: Chain
    data: Sequences
    log_filtered: Array

    @cached_property
    def description(self) -> Attributes:
        """What `describe` gives for each frame, given it and its past."""
        shares = filter_probabilities(self.chain, self.log_filtered, self.data)
        return describe(self.family, self.params, self.data, shares)

    def draw(
        self, stop: int, horizon: int, n_paths: int, rng: np.random.Generator
    ) -> Array:
        """Draw the `horizon` frames before the row `stop`, given that there is no exit.

        The result has the shape (n_paths, horizon, n_features).
        """
        description = self.description  # which refuses a sequence that no path fits
        n_features, n_states = self.data.frames.shape[1], len(self.chain.start)
        n_values = 3.0 * n_paths * horizon * (n_features + n_states)
        require_memory(n_values, "This forecast")
        chain, no_exit, last = self.chain, np.zeros(n_states), stop - horizon - 1
        rows = np.tile(np.arange(last, stop), n_paths)
        tails = self.data.gather(rows, np.full(n_paths, horizon + 1))
        log_filtered, first = self.log_filtered[rows], None
        path = sequential.trace(chain, log_filtered, tails.offsets, no_exit, rng)
        states, n_given = chain.emitters_of(path), 1
        if self.family.has_memory:
            start = self.data.starts[np.searchsorted(self.data.offsets, stop) - 1]
            given = np.arange(max(last + 1 - n_lags_of(self.family), start), last + 1)
            mean, std = description["mean"][given], description["std"][given]
            first, n_given = rng.normal(mean, std, (n_paths, *mean.shape)), len(given)
            rows = np.tile(np.arange(given[0], stop), n_paths)
            tails = self.data.gather(rows, np.full(n_paths, horizon + n_given))
            states = np.pad(
                states.reshape(n_paths, -1), [(0, 0), (n_given - 1, 0)]
            ).ravel()
        frames = emit(self.family, self.params, tails, states, rng, first)
        return frames.reshape(n_paths, horizon + n_given, n_features)[:, n_given:]

    def simulate_moments(self, horizon: int, seed: int) -> Attributes:
        """Return `description`, with the moments of simulated paths in blank frames.

        Where a frame depends on the one before, those are the moments of a mixture that
        grows with every step.
        """
        mean, std = self.description["mean"].copy(), self.description["std"].copy()
        for stop in self.data.offsets[1:]:
            rng, first = np.random.default_rng(seed), stop - horizon
            frames = self.draw(stop, horizon, _FORECAST_PATHS, rng)
            # One step from a complete frame is exact as it stands.
            skip = 0 if std[first - 1].any() else 1
            mean[first + skip : stop] = frames[:, skip:].mean(axis=0)
            std[first + skip : stop] = frames[:, skip:].std(axis=0)
        return self.description | {"mean": mean, "std": std}
