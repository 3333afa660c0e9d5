"""A Gaussian mixture for each state (eq. 1-2 of Bengio, 2002).

    p(x | state) = sum_k weights[state, k] N(x; means[state, k], covariances[state, k])

Parameters are in standardised units, with the ``n_states * n_components`` Gaussians
on one axis, in the blocks that `components` describes.

The prior gives every component `alpha` pseudo-counts: frames that have the variances
`within` a state, and no correlation. A share ``within / reach**2`` of them lies about
the centre of the data, and the rest about the component's own mean, so that a far
component is not widened by its distance. The pooled prior adds more that bear on the
covariances alone; see `sde.pooling`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.components import (
    Components,
    DiagonalComponents,
    FullComponents,
)
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics import gaussian, products
from skdiffusion._core.numerics.gaussian import outer, transpose
from skdiffusion._core.numerics.kmeans import kmeans, nearest
from skdiffusion._core.numerics.tables import Table, choose, indicators, log
from skdiffusion._core.sequences import Sequences

RELATIVE_FLOOR = 1e-6
"""The default floor on a variance, as a share of the prior's variance."""

_CERTAIN = np.ones((1, 1, 1))  # the odds of a sole component
_LEAST_COUNT = 1e-12  # a component with less weight than this keeps its values
_RESOLUTION = 1e-13  # of a squared mean: the least variance that its moments can show


class _CovarianceType(NamedTuple):
    """What scores the frames, the public name of the noise, and its form."""

    components: type[Components]
    noise_name: str
    is_diagonal: bool
    is_tied: bool


_COVARIANCE_TYPES = {
    "diag": _CovarianceType(DiagonalComponents, "variances", True, False),
    "full": _CovarianceType(FullComponents, "covariances", False, False),
    "tied": _CovarianceType(FullComponents, "covariances", False, True),
}


@dataclass(frozen=True)
class MixtureParams:
    """The parameters of `Mixtures`, in standardised units.

    Attributes
    ----------
    weights : ndarray of shape (n_states, n_components)
    means : ndarray of shape (n_gaussians, n_blocks, size)
    covariances : ndarray of shape (n_gaussians, n_blocks, size, size)
    to_components : callable
        From those means and covariances to Gaussians in the data's units.
    """

    weights: Array
    means: Array
    covariances: Array
    to_components: Callable[[Array, Array], Components]

    @cached_property
    def components(self) -> Components:
        """The Gaussians, ready to score frames."""
        return self.to_components(self.means, self.covariances)

    @cached_property
    def log_weights(self) -> Array:
        """The logarithms of the weights."""
        return log(self.weights)


@dataclass(frozen=True)
class Mixtures:
    """The family of Gaussian mixtures.

    Attributes
    ----------
    center, scale, varies : ndarray of shape (n_features,)
        As in `Summary`.
    covariance_type : {"diag", "full", "tied"}
        "tied" is one full covariance for all components of all states.
    floor : ndarray of shape (n_features,) or None
        The least variance, in the data's units.
    given : dict
        One state's start values, as attributes.
    frozen : frozenset
        Names of attributes that are not learned.
    pooled : (ndarray of shape (n_features, n_features), float) or None
        The scatter of each Gaussian's pooled pseudo-counts, and their number.
    within, reach : ndarray of shape (n_features,) or float
        As in `Summary`.
    """

    n_states: int
    n_components: int
    center: Array
    scale: Array
    varies: Array
    covariance_type: str
    alpha: float
    floor: Array | None = None
    given: Attributes = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    pooled: tuple[Array, float] | None = None
    within: Array | float = 1.0
    reach: Array | float = 1.0
    has_memory = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        n_gaussians = self.n_states * self.n_components
        return 3 * self._blocks[1] + n_gaussians * (1 + (self.n_components > 1))

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> MixtureParams:
        """Cluster each state's frames, and fit a Gaussian to each cluster."""
        start = self.start()
        weights = data.per_frame(data.weights) * ~np.isnan(data.frames).all(axis=1)
        members = np.where(weights > 0, labels, -1)
        if self.n_components > 1:
            members = self._clusters(start, data.frames, members, weights, rng)
        accumulate = start.components(data.frames).accumulate
        moments = accumulate(indicators(members, len(start.means)), weights)
        unknown = replace(self, frozen=frozenset(self.given))
        return unknown.maximise(start, {"moments": moments})

    def start(self) -> MixtureParams:
        """Return the given values, and the centre of the prior for the rest."""
        n_gaussians = self.n_states * self.n_components
        pooled = self._params(
            np.full((self.n_states, self.n_components), 1 / self.n_components),
            np.zeros((n_gaussians, *self._blocks)),
            np.tile(self._prior[:, :-1, :-1], (n_gaussians, 1, 1, 1)),
        )
        states = [state | self.given for state in self.to_attributes(pooled)]
        start = self.from_attributes(states)
        if self._type.noise_name in self.given and self._type.noise_name in self.frozen:
            return start
        return replace(start, covariances=self._floored(start.covariances, start.means))

    def evaluate(
        self, params: MixtureParams, data: Sequences, hard: bool
    ) -> Evaluation:
        """Sum over the components or, if `hard`, keep the best."""
        return self.evaluate_frames(params, data.frames, hard)

    def evaluate_frames(
        self, params: MixtureParams, frames: Array, hard: bool = False
    ) -> Evaluation:
        """Do what `evaluate` does, on bare frames."""
        scored = params.components(frames)
        log_density, odds, total = self._mix(params, scored.log_density, hard)
        if scored.has_missing:
            is_seen = ~np.isnan(frames).all(axis=1)
            log_density[:, ~is_seen] = 0.0

        def accumulate(weights: Array) -> Statistics:
            if self.n_components == 1:
                shares, weights = weights, np.ones(len(frames))
            elif self.n_states == 1:
                shares, weights = odds[0], (weights / total)[0]
            else:
                np.multiply(odds, (weights / total)[:, None], out=odds)
                shares = odds.reshape(scored.log_density.shape)
                weights = np.ones(len(frames))
            if scored.has_missing:
                weights *= is_seen
            return {"moments": scored.accumulate(shares, weights)}

        return Evaluation(log_density, accumulate)

    def maximise(self, params: MixtureParams, statistics: Statistics) -> MixtureParams:
        """Return the posterior mode, with the covariances above the floor."""
        weights, means, covariances = params.weights, params.means, params.covariances
        if self.n_components > 1:
            weights = self._table.maximise(weights, self._counts(statistics))
        moments = leaf(statistics, "moments") + self._pseudo_moments
        if "means" not in self.frozen:
            means = _mean(moments[..., :-1, -1], moments[..., -1:, -1], means)
        if self._type.noise_name not in self.frozen:
            scatter, count = self._tied(*self._scatter(moments, means))
            covariances = self._floored(
                _mean(scatter, count[..., None, None], covariances), means
            )
        return self._params(weights, means, covariances)

    def log_prior(self, params: MixtureParams) -> float:
        """Return the expected log density of the pseudo-counts."""
        (scatter, count), means = self._pseudo_scatter, params.means
        scatter = scatter + outer(self._pseudo_moments[..., -1:, -1] * means, means)
        frames = gaussian.expected_log_density(params.covariances, scatter, count)
        return frames + self._table.log_prior(params.weights)

    def gradient(self, params: MixtureParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the logits, the whitened means and the covariances."""
        moments = leaf(statistics, "moments") + self._pseudo_moments
        offset = moments[..., :-1, -1] - moments[..., -1:, -1] * params.means
        whiten, _ = gaussian.whitener(params.covariances)
        scatter, count = self._tied(*self._scatter(moments, params.means))
        covariances = params.covariances[: len(scatter)]
        noise = gaussian.covariance_gradient(covariances, scatter, count)
        free_means, free_noise = self._free
        return [
            self._table.gradient(params.weights, self._counts(statistics)),
            (whiten @ offset[..., None])[..., 0] * free_means,
            noise * free_noise,
        ]

    def move(self, params: MixtureParams, steps: Iterator[Array]) -> MixtureParams:
        """Step along the coordinates of `gradient`."""
        free_means, free_noise = self._free
        weights = self._table.move(params.weights, next(steps))
        factor = np.linalg.cholesky(params.covariances)
        means = params.means + (factor @ (next(steps) * free_means)[..., None])[..., 0]
        covariances, step = params.covariances, next(steps) * free_noise
        if free_noise.any():
            covariances = gaussian.move_covariance(covariances, step)
            covariances = self._floored(covariances, means)
        return self._params(weights, means, covariances)

    def n_parameters(self, params: MixtureParams) -> int:
        """Count the weights, means and covariances that are learned."""
        free_means, free_noise = self._free
        n_gaussians = self.n_states * self.n_components
        n_covariances = 1 if self._type.is_tied else n_gaussians
        return int(
            self._table.n_parameters()
            + n_gaussians * free_means.sum()
            + n_covariances * np.tril(free_noise).sum()
        )

    def symbols(self, params: MixtureParams) -> None:
        """Tell that frames are numbers."""

    def moments(self, params: MixtureParams, data: Sequences) -> tuple[Array, Array]:
        """Return each state's mean and variance of the missing entries."""
        _, odds, _ = self._mix(
            params, params.components(data.frames).log_density, False
        )
        shares = odds / odds.sum(axis=1, keepdims=True)
        means = params.means.reshape(len(params.means), 1, -1)
        variances = gaussian.diagonal(params.covariances).reshape(means.shape)
        if not self._type.is_diagonal:
            residuals = self._standardise(data.frames) - means
            missing, covariances = np.isnan(data.frames), params.covariances[:, 0]
            completion = gaussian.complete(residuals, missing, covariances)
            means, variances = means + completion.residuals, completion.variances()
        means, variances = self._by_state(means), self._by_state(variances)
        mean = (shares[..., None] * means).sum(axis=1)
        spread = variances + (means - mean[:, None]) ** 2
        variance = (shares[..., None] * spread).sum(axis=1)
        return self.center + self.scale * mean, self.scale**2 * variance

    def draw(
        self,
        params: MixtureParams,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw a component from each of `states`, and a frame from it."""
        chosen = states * self.n_components + choose(params.weights[states], rng)
        frames = rng.standard_normal((len(states), *self._blocks))
        for index, factor in enumerate(np.linalg.cholesky(params.covariances)):
            rows = chosen == index
            noise = np.einsum("bij,tbj->tbi", factor, frames[rows])
            frames[rows] = params.means[index] + noise
        return self.center + self.scale * frames.reshape(len(states), len(self.scale))

    def to_attributes(self, params: MixtureParams) -> list[Attributes]:
        """Express each state's mixture in the data's units."""
        n, shape = len(self.scale), params.weights.shape
        noise_shape = (n,) if self._type.is_diagonal else (n, n)
        noise = (params.covariances * self._noise_units).reshape(*shape, *noise_shape)
        means = self.center + self.scale * params.means.reshape(*shape, n)
        return unstack(
            {"weights": params.weights, "means": means, self._type.noise_name: noise}
        )

    def from_attributes(self, states: Sequence[Attributes]) -> MixtureParams:
        """Invert `to_attributes`."""
        n_gaussians = self.n_states * self.n_components
        rows = stack(states, "means").reshape(n_gaussians, len(self.scale))
        means = self._standardise(rows).reshape(n_gaussians, *self._blocks)
        noise = stack(states, self._type.noise_name)
        noise = noise.reshape(n_gaussians, *self._noise_units.shape) / self._noise_units
        return self._params(stack(states, "weights"), means, noise)

    @cached_property
    def _blocks(self) -> tuple[int, int]:
        n = len(self.scale)
        return (n, 1) if self._type.is_diagonal else (1, n)

    @cached_property
    def _type(self) -> _CovarianceType:
        return _COVARIANCE_TYPES[self.covariance_type]

    @cached_property
    def _noise_units(self) -> Array:
        return outer(self.scale.reshape(self._blocks), self.scale.reshape(self._blocks))

    @cached_property
    def _table(self) -> Table:
        allowed = np.ones((self.n_states, self.n_components), dtype=bool)
        allowed &= self.given.get("weights", 1.0) > 0
        return Table(allowed, self.alpha, "weights" in self.frozen)

    @cached_property
    def _prior(self) -> Array:
        """The moments of one pseudo-count, of which only `_pull` bears on the mean."""
        variances = self._by_block(self.varies * self.within)
        return gaussian.diagonal_matrix(np.column_stack([variances, self._pull]))

    @cached_property
    def _pseudo_moments(self) -> Array:
        """The moments of all pseudo-counts, for each Gaussian."""
        n_gaussians = self.n_states * self.n_components
        return np.repeat([self.alpha * self._prior], n_gaussians, axis=0)

    @cached_property
    def _pseudo_scatter(self) -> tuple[Array, Array]:
        """Their scatter about the centre, and their number."""
        moments = self._pseudo_moments
        return self._scatter(moments, np.zeros((len(moments), *self._blocks)))

    @cached_property
    def _floor(self) -> Array:
        if self.floor is None:
            return self._by_block(RELATIVE_FLOOR * self.within)
        return self._by_block(self.floor / self.scale**2)

    @cached_property
    def _unpulled(self) -> Array:
        """For each block, the pseudo-counts that lie about the Gaussian's own mean."""
        return self.alpha * (1 - self._pull)

    @cached_property
    def _pull(self) -> Array:
        """For each block, the share of the pseudo-counts that lies about the centre."""
        return self._by_block(self.within / self.reach**2).min(axis=1, initial=1.0)

    @cached_property
    def _free(self) -> tuple[Array, Array]:
        """Which entries a gradient may move. A constant feature must stay neutral."""
        varies = self.varies.reshape(self._blocks)
        return (
            varies & ("means" not in self.frozen),
            outer(varies, varies) & (self._type.noise_name not in self.frozen),
        )

    def _clusters(
        self,
        start: MixtureParams,
        frames: Array,
        states: Array,
        weights: Array,
        rng: np.random.Generator,
    ) -> Array:
        """Return each frame's Gaussian, among those of its state; or else -1."""
        width = np.sqrt(self.within)
        points = np.nan_to_num(self._standardise(frames) / width)[:, self.varies]
        centers = self._by_state(start.means.reshape(len(start.means), -1) / width)
        members = np.full(len(states), -1)
        for state in range(self.n_states):
            rows = states == state
            members[rows] = state * self.n_components + (
                nearest(points[rows], centers[state][:, self.varies])
                if "means" in self.given
                else kmeans(points[rows], weights[rows], self.n_components, rng)
            )
        return members

    def _standardise(self, frames: Array) -> Array:
        return (frames - self.center) / self.scale

    def _by_state(self, values: Array) -> Array:
        return values.reshape(self.n_states, self.n_components, *values.shape[1:])

    def _by_block(self, values: Array | float) -> Array:
        return np.broadcast_to(values, self.scale.shape).reshape(self._blocks)

    def _counts(self, statistics: Statistics) -> Array:
        # Every block has the same count, and a network without hidden units has none.
        return self._by_state(leaf(statistics, "moments")[:, :1, -1, -1].sum(axis=1))

    def _floored(self, covariances: Array, means: Array) -> Array:
        floor = self._floor
        if not self._type.is_tied:
            floor = np.maximum(floor, _RESOLUTION * means**2)
        return gaussian.floored(covariances, floor)

    def _scatter(self, moments: Array, means: Array) -> tuple[Array, Array]:
        """Return the sum of outer products about the means, and the count."""
        cross = outer(moments[..., :-1, -1] - moments[..., -1:, -1] * means / 2, means)
        scatter = moments[..., :-1, :-1] - cross - transpose(cross)
        count = moments[..., -1, -1] + self._unpulled
        if self.pooled is None:
            return scatter, count
        shared, n_shared = self.pooled
        if self._type.is_diagonal:
            shared = gaussian.diagonal(shared)[:, None, None]
        return scatter + shared, count + n_shared

    def _tied(self, scatter: Array, count: Array) -> tuple[Array, Array]:
        if not self._type.is_tied:
            return scatter, count
        return scatter.sum(axis=0, keepdims=True), count.sum(axis=0, keepdims=True)

    def _params(
        self, weights: Array, means: Array, covariances: Array
    ) -> MixtureParams:
        in_units = partial(self._type.components, center=self.center, scale=self.scale)
        return MixtureParams(weights, means, covariances, in_units)

    def _mix(
        self, params: MixtureParams, log_components: Array, hard: bool
    ) -> tuple[Array, Array, Array | float]:
        """Return each state's log density, its components' odds, and their total.

        The odds overwrite `log_components`.
        """
        if self.n_components == 1:
            return log_components, _CERTAIN, 1.0
        logs, log_weights = self._by_state(log_components), params.log_weights
        if hard:
            joint = logs + log_weights[..., None]
            winner = joint.argmax(axis=1)[:, None]
            odds = 1.0 * (winner == np.arange(self.n_components)[:, None])
            return joint.max(axis=1), odds, 1.0
        log_density, total = np.empty((2, self.n_states, logs.shape[2]))
        products.to_odds(logs, log_weights, log_density, total)
        return log_density, logs, total


def _mean(total: Array, count: Array, otherwise: Array) -> Array:
    return np.divide(total, count, out=otherwise.copy(), where=count > _LEAST_COUNT)
