"""Frames that are symbols: a categorical distribution for each state and feature.

    p(x | state) = prod_i table[state, i, x[i]]

The parameters are that table, of shape ``(n_states, n_features, n_symbols)``. The
sufficient statistics are the weighted ``count`` of each of its entries.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.residuals import randomised
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics.tables import Table, indicators, log, normalise
from skdiffusion._core.sequences import Sequences

_LEAST = 1e-300  # so that a state with no chance of any named symbol draws them evenly


@dataclass(frozen=True)
class Categoricals:
    """A distribution over symbols for each state and feature, as one table.

    Attributes
    ----------
    table : Table
        Of shape (n_states, n_features, n_symbols), or of one state if all are tied.
    is_open : bool
        Whether the last symbol stands for every code from there on.
    given : ndarray of shape (n_features, n_symbols) or None
        Start values.
    named : ndarray of shape (n_features, n_symbols) or None
        Marks the symbols that can be drawn; None means all.
    numbers : ndarray of shape (n_features, n_symbols) or None
        What each symbol counts as in a mean; None means its code.
    """

    table: Table
    is_open: bool
    given: Array | None
    named: Array | None = None
    numbers: Array | None = None
    has_memory = False

    @property
    def n_states(self) -> int:
        """The number of distributions."""
        return len(self.table.allowed) * self.table.tie.n_copies

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return int((self.n_states + 1) * self.table.allowed.shape[1])

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Array:
        """Count each state's symbols, and blend in a noisy share of the others'."""
        if self.given is not None:
            return np.tile(self.given, (self.n_states, 1, 1))
        uniform = normalise(self.table.allowed)
        weights = indicators(labels, self.n_states) * data.per_frame(data.weights)
        counts = leaf(self.evaluate(uniform, data, False).accumulate(weights), "count")
        mode = Table(self.table.allowed, self.table.alpha).maximise(uniform, counts)
        if len(mode) == 1:
            return self.table.tie.repeated(mode)
        # EM cannot leave a zero, nor tell identical states apart.
        blend = (mode.mean(0) + uniform) * rng.random(mode.shape) / 2
        return normalise(mode + blend)

    def evaluate(self, params: Array, data: Sequences, hard: bool) -> Evaluation:
        """Look the symbols up; a missing one has probability one."""
        n_states, n_features, n_symbols = params.shape
        codes = np.minimum(data.frames, n_symbols - 1) if self.is_open else data.frames
        # Each feature gets one more cell, for NaN, in one flat table a state.
        cells = np.nan_to_num(codes, nan=n_symbols).astype(np.intp).T
        cells = cells + (n_symbols + 1) * np.arange(n_features)[:, None]
        log_table = np.pad(log(params), [(0, 0), (0, 0), (0, 1)]).reshape(n_states, -1)

        def accumulate(weights: Array) -> Statistics:
            counts = [
                np.bincount(cells.ravel(), row, log_table.shape[1])
                for row in np.tile(self.table.tie.total(weights), n_features)
            ]
            return {
                "count": np.reshape(counts, (len(counts), n_features, -1))[..., :-1]
            }

        return Evaluation(log_table.take(cells, axis=1).sum(axis=1), accumulate)

    def maximise(self, params: Array, statistics: Statistics) -> Array:
        """Return the posterior mode."""
        return self.table.maximise(params, leaf(statistics, "count"))

    def log_prior(self, params: Array) -> float:
        """Return the log of the Dirichlet prior."""
        return self.table.log_prior(params)

    def gradient(self, params: Array, statistics: Statistics) -> list[Array]:
        """Differentiate with respect to the logits."""
        return [self.table.gradient(params, leaf(statistics, "count"))]

    def move(self, params: Array, steps: Iterator[Array]) -> Array:
        """Add a step to the logits."""
        return self.table.move(params, next(steps))

    def n_parameters(self, params: Array) -> int:
        """Count the free probabilities."""
        return self.table.n_parameters()

    def symbols(self, params: Array) -> Array:
        """Return the table."""
        return params

    def moments(self, params: Array, data: Sequences) -> tuple[Array, Array]:
        """Return the mean and variance of the symbol, taken as a number."""
        codes = np.arange(params.shape[-1]) if self.numbers is None else self.numbers
        mean = (params * codes).sum(axis=-1)
        variance = (params * (codes - mean[..., None]) ** 2).sum(axis=-1)
        return mean[:, None], variance[:, None]

    def tails(self, params: Array, data: Sequences, uniforms: Array) -> Array:
        """Return each symbol's tails, in the order of the codes."""
        _, n_features, n_symbols = params.shape
        codes = np.minimum(np.nan_to_num(data.frames), n_symbols - 1).astype(np.intp)
        padded = np.pad(params, [(0, 0), (0, 0), (1, 1)])
        below, above = padded.cumsum(-1), padded[..., ::-1].cumsum(-1)[..., ::-1]
        edges = log(np.array([below[..., :-1], above[..., 1:]]))
        before, after = (edges[:, :, range(n_features), codes + n] for n in (0, 1))
        return randomised(before, after, uniforms)

    def draw(
        self, params: Array, states: Array, before: Before, rng: np.random.Generator
    ) -> Array:
        """Draw one frame of codes from each of `states`."""
        codes = np.empty((len(states), params.shape[1]))
        if self.named is not None:
            params = normalise((params + _LEAST) * self.named)
        for state, feature in np.ndindex(params.shape[:2]):
            chosen = states // self.table.tie.n_copies == state
            row = params[state, feature]
            codes[chosen, feature] = rng.choice(len(row), chosen.sum(), p=row)
        return codes

    def to_attributes(self, params: Array) -> list[Attributes]:
        """Name each state's row."""
        return unstack({"probabilities": params})

    def from_attributes(self, states: Sequence[Attributes]) -> Array:
        """Stack the states' rows."""
        return self.table.tie.checked(stack(states, "probabilities"), "probabilities")
