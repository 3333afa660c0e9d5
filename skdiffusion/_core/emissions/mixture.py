"""A Gaussian mixture for each state (eq. 1-2 of Bengio, 2002).

    p(x | state) = sum_k weights[state, k] N(x; means[state, k], covariances[state, k])

Parameters are in standardised units, with the ``n_states * n_components`` Gaussians
on one axis, in the blocks that `components` describes.

The prior gives every component `alpha` pseudo-counts: frames that have the variances
`within` a state, and no correlation. A share ``within / reach**2`` of them lies about
the centre of the data, and the rest about the component's own mean, so that a far
component is not widened by its distance. The pooled prior adds more that bear on the
covariances alone; see `sde.pooling`. A tied parameter gets the pseudo-counts of one
state, so states that share everything are the mixture of all frames.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.components import (
    LEAST_COUNT,
    Components,
    DiagonalComponents,
    Ellipsoids,
    FullComponents,
    Weighted,
)
from skdiffusion._core.emissions.residuals import mixed, normal_tails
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
from skdiffusion._core.numerics.kmeans import kmeans, nearest
from skdiffusion._core.numerics.tables import Table, choose, indicators, log
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.sequences import Sequences

RELATIVE_FLOOR = 1e-6
"""The default floor on a variance, as a share of the prior's variance."""

_CERTAIN = np.ones((1, 1, 1))  # the odds of a sole component
_RESOLUTION = 1e-13  # of a squared mean: the least variance that its moments can show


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
    tied : frozenset
        Names of attributes that all states share.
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
    tied: frozenset[str] = frozenset()
    has_memory = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return 3 * self._form.blocks[1] + self._n_gaussians * (
            1 + (self.n_components > 1)
        )

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> MixtureParams:
        """Cluster each state's frames, and fit a Gaussian to each cluster."""
        if self._tie("means").n_copies > 1 and "means" not in self.given:
            # Find tied means among all frames, so that the states' components agree.
            alone = replace(self, n_states=1)
            common = alone.initialise(data, np.minimum(labels, 0), rng)
            given = self.given | {"means": alone.to_attributes(common)[0]["means"]}
            return replace(self, given=given).initialise(data, labels, rng)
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
        n, form = self._n_gaussians, self._form
        pooled = self._params(
            np.full((self.n_states, self.n_components), 1 / self.n_components),
            np.zeros((n, *form.blocks)),
            np.tile(gaussian.diagonal_matrix(self._variances), (n, 1, 1, 1)),
        )
        states = [state | self.given for state in self.to_attributes(pooled)]
        start = self.from_attributes(states)
        if self._noise_name in self.given and self._noise_name in self.frozen:
            return start
        return replace(start, covariances=form.floored(start.means, start.covariances))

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
        weights, frames = params.weights, self._weighted(leaf(statistics, "moments"))
        if self.n_components > 1:
            weights = self._table.maximise(weights, self._counts(statistics))
        best = self._form.maximise(params.means, params.covariances, frames)
        return self._params(weights, *best)

    def log_prior(self, params: MixtureParams) -> float:
        """Return the expected log density of the pseudo-counts."""
        prior, means = self._pseudo_frames, params.means
        scatter = prior.squares + gaussian.outer(prior.mass * means, means)
        frames = gaussian.expected_log_density(
            params.covariances, scatter, prior.n_frames
        )
        return frames + self._table.log_prior(params.weights)

    def gradient(self, params: MixtureParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the logits, the whitened means and the covariances."""
        frames = self._weighted(leaf(statistics, "moments"))
        return [
            self._table.gradient(params.weights, self._counts(statistics)),
            *self._form.gradient(params.means, params.covariances, frames),
        ]

    def move(self, params: MixtureParams, steps: Iterator[Array]) -> MixtureParams:
        """Step along the coordinates of `gradient`."""
        weights = self._table.move(params.weights, next(steps))
        moved = self._form.move(params.means, params.covariances, steps)
        return self._params(weights, *moved)

    def n_parameters(self, params: MixtureParams) -> int:
        """Count the weights, means and covariances that are learned."""
        return self._table.n_parameters() + self._form.n_parameters(self._n_gaussians)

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
        if not self._form.is_diagonal:
            residuals = self._form.standardise(data.frames) - means
            missing, covariances = np.isnan(data.frames), params.covariances[:, 0]
            completion = gaussian.complete(residuals, missing, covariances)
            means, variances = means + completion.residuals, completion.variances()
        means, variances = self._by_state(means), self._by_state(variances)
        mean = (shares[..., None] * means).sum(axis=1)
        spread = variances + (means - mean[:, None]) ** 2
        variance = (shares[..., None] * spread).sum(axis=1)
        return self.center + self.scale * mean, self.scale**2 * variance

    def tails(self, params: MixtureParams, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails, whatever the rest of its frame."""
        shape = self.n_states, self.n_components, 1, -1
        std = np.sqrt(gaussian.diagonal(params.covariances)).reshape(shape)
        z = (self._form.standardise(data.frames) - params.means.reshape(shape)) / std
        return mixed(normal_tails(z), params.weights[..., None, None], axis=2)

    def draw(
        self,
        params: MixtureParams,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw a component from each of `states`, and a frame from it."""
        chosen = states * self.n_components + choose(params.weights[states], rng)
        white = rng.standard_normal((len(states), *self._form.blocks))
        return self._form.place(params.means, params.covariances, chosen, white)

    def to_attributes(self, params: MixtureParams) -> list[Attributes]:
        """Express each state's mixture in the data's units."""
        weights = params.weights
        means, noise = self._form.to_units(
            params.means, params.covariances, weights.shape
        )
        return unstack({"weights": weights, "means": means, self._noise_name: noise})

    def from_attributes(self, states: Sequence[Attributes]) -> MixtureParams:
        """Invert `to_attributes`."""
        given = stack(states, "means"), stack(states, self._noise_name)
        own = self._form.from_units(*given, self._n_gaussians)
        return self._params(stack(states, "weights"), *own)

    @property
    def _n_gaussians(self) -> int:
        return self.n_states * self.n_components

    @property
    def _noise_name(self) -> str:
        return "variances" if self.covariance_type == "diag" else "covariances"

    def _tie(self, name: str) -> Tie:
        return Tie(self.n_states if name in self.tied else 1)

    @cached_property
    def _form(self) -> Ellipsoids:
        is_diagonal = self.covariance_type == "diag"
        is_one = self.covariance_type == "tied"
        least = RELATIVE_FLOOR * self.within * np.ones(len(self.scale))
        least = least if self.floor is None else self.floor / self.scale**2
        least = least[:, None] if is_diagonal else least[None]
        return Ellipsoids(
            self.center,
            self.scale,
            self.varies,
            is_diagonal,
            partial(_floor, least, 0.0 if is_one else _RESOLUTION),
            learns_centres="means" not in self.frozen,
            learns_noise=self._noise_name not in self.frozen,
            centre_tie=self._tie("means"),
            noise_tie=Tie(self._n_gaussians) if is_one else self._tie(self._noise_name),
        )

    @cached_property
    def _table(self) -> Table:
        tie = self._tie("weights")
        allowed = np.ones(
            (self.n_states // tie.n_copies, self.n_components), dtype=bool
        )
        allowed &= self.given.get("weights", 1.0) > 0
        return Table(allowed, self.alpha, "weights" in self.frozen, tie)

    @cached_property
    def _variances(self) -> Array:
        """Those of a pseudo-count, in blocks."""
        return self._form.by_block(self.varies * self.within)

    @cached_property
    def _pseudo_frames(self) -> Weighted:
        """What the prior adds for each Gaussian; the copies of a tied one share it."""
        form, shape = self._form, (self._n_gaussians, self._form.blocks[0])
        # The share of the pseudo-counts that lies about the centre, for each block.
        central = form.by_block(self.within / self.reach**2).min(axis=1, initial=1.0)
        central = self.alpha * central / form.centre_tie.n_copies
        mass = np.full(shape, central)[..., None]
        # One matrix for all components has the pseudo-counts of each.
        count = self.alpha
        if self.covariance_type != "tied":
            count /= form.noise_tie.n_copies
        squares = count * gaussian.diagonal_matrix(self._variances)
        if self.pooled is not None:
            shared, n_shared = self.pooled
            if form.is_diagonal:
                shared = gaussian.diagonal(shared)[:, None, None]
            squares, count = squares + shared, count + n_shared
        return Weighted(mass, 0 * mass, squares, np.full(shape, count), mass > 0)

    def _weighted(self, moments: Array) -> Weighted:
        """Add the prior to the frames' moments."""
        prior, counts = self._pseudo_frames, moments[..., -1, -1]
        mass, squares = counts[..., None] + prior.mass, moments[..., :-1, :-1]
        return Weighted(
            mass,
            moments[..., :-1, -1],
            squares + prior.squares,
            counts + prior.n_frames,
            mass > LEAST_COUNT,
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
        points = np.nan_to_num(self._form.standardise(frames) / width)[:, self.varies]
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

    def _by_state(self, values: Array) -> Array:
        return values.reshape(self.n_states, self.n_components, *values.shape[1:])

    def _counts(self, statistics: Statistics) -> Array:
        # Every block has the same count, and a network without hidden units has none.
        counts = leaf(statistics, "moments")[:, :1, -1, -1].sum(axis=1)
        return self._table.tie.total(self._by_state(counts))

    def _params(
        self, weights: Array, means: Array, covariances: Array
    ) -> MixtureParams:
        kind = DiagonalComponents if self._form.is_diagonal else FullComponents
        in_units = partial(kind, center=self.center, scale=self.scale)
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


def _floor(least: Array, resolution: float, means: Array) -> Array:
    return np.maximum(least, resolution * means**2)
