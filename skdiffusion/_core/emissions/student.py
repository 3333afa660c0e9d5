"""A multivariate Student's t distribution for each state.

A frame is Gaussian about `location`, with the covariance ``shape / u``, where u has a
gamma distribution with ``df / 2`` for its shape and its rate. Parameters are in
standardised units, in the blocks that `components` describes.

Given the df, EM weighs each frame by ``E[u] = (df + n_seen) / (df + distance)``. Plain
EM would also learn the df from u, which takes thousands of steps when the tails are
light. So the E-step is taken under *every* df. Each gives a lower bound on the
log-likelihood, and the M-step climbs to the top of the best one: a monotone step that
goes at least as far as ECME's (Liu and Rubin, 1995), from statistics that still add.

The statistics are smooth in log(df), so they are kept at Chebyshev nodes, along their
second axis. They are the weighted sums of u (``mass``), of u x (``sum``) and of u x x'
(``squares``), the rest of the bound (``constant``), and the number of ``frames``.

The prior gives each shape `alpha` pseudo-counts, and leaves location and df free.
A feature that is constant in training is a narrow Gaussian beside the t.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, stdtrit

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import outer, transpose
from skdiffusion._core.numerics.interpolation import LogGrid
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

DF_GRID = LogGrid(0.5, 500.0, 32)
"""A learned df runs from well below Cauchy's to as good as Gaussian. This many nodes
interpolate the statistics to ten digits."""

_START_DF = 4.0
_RELATIVE_FLOOR = 1e-6  # of a shape, in standardised units
_LEAST_COUNT = 1e-12  # a state with less weight than this keeps its values


class StudentParams(NamedTuple):
    """The parameters of `Students`, in standardised units.

    Attributes
    ----------
    location : ndarray of shape (n_states, n_blocks, size)
    shape : ndarray of shape (n_states, n_blocks, size, size)
    df : ndarray of shape (n_states,)
    """

    location: Array
    shape: Array
    df: Array


class Sums(NamedTuple):
    """The statistics under some dfs; their first axes are the state and the df."""

    frames: Array
    constant: Array
    mass: Array
    sum: Array
    squares: Array


class _View(NamedTuple):
    """Some frames as each state sees them.

    Attributes
    ----------
    residuals : ndarray of shape (n_states, n_frames, n_features)
        With each missing entry at its conditional centre.
    distance : ndarray of shape (n_states, n_frames)
        The squared Mahalanobis distance of the seen entries.
    log_peak : ndarray of shape (n_states, n_frames)
        Their Gaussian log density at the location, with that of constant features.
    completion : Completion or None
        Where a full shape meets missing entries.
    """

    residuals: Array
    distance: Array
    log_peak: Array
    completion: gaussian.Completion | None = None


@dataclass(frozen=True)
class Students:
    """The family of Student's t distributions.

    Attributes
    ----------
    center, scale : ndarray of shape (n_features,)
        The origin and the units, which outliers must not have set.
    varies : ndarray of shape (n_features,)
        As in `Summary`.
    given : dict
        One state's start values, as attributes.
    frozen : frozenset
        Names of attributes that are not learned.
    """

    n_states: int
    center: Array
    scale: Array
    varies: Array
    is_diagonal: bool
    alpha: float
    given: Attributes = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    has_memory = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.n_states * (3 * len(self.scale) + 6)

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> StudentParams:
        """Match each state's medians, and its median distances from them."""
        frames, weights = self._standardise(data.frames), data.per_frame(data.weights)
        df = self.given.get("df", np.array(_START_DF))
        location, spread = np.zeros((2, self.n_states, len(self.scale)))
        for state, feature in np.ndindex(location.shape):
            rows = (labels == state) & (weights > 0) & ~np.isnan(frames[:, feature])
            if rows.any():
                values, own = frames[rows, feature], weights[rows]
                location[state, feature] = median = weighted_quantile(values, own)
                spread[state, feature] = weighted_quantile(abs(values - median), own)
        spread = np.where(spread > 0, spread / stdtrit(df, 0.75), self.varies)
        blocks = self.n_states, *self._blocks
        start = StudentParams(
            location.reshape(blocks),
            self._floored(gaussian.diagonal_matrix(spread.reshape(blocks) ** 2)),
            np.full(self.n_states, df),
        )
        return self.from_attributes([s | self.given for s in self.to_attributes(start)])

    def evaluate(
        self, params: StudentParams, data: Sequences, hard: bool
    ) -> Evaluation:
        """Score the frames; the seen entries have a t distribution of the same df."""
        missing = np.isnan(data.frames)
        n_seen, view = self._n_seen(missing), self._view(params, data.frames)
        is_seen = ~missing.all(axis=1)
        log_density = view.log_peak - ~missing @ np.log(self.scale)
        log_density += _log_tail(params.df, n_seen, view.distance)

        def accumulate(weights: Array) -> Statistics:
            return self._accumulate(params, view, missing, weights * is_seen)

        return Evaluation(np.where(is_seen, log_density, 0.0), accumulate)

    def maximise(self, params: StudentParams, statistics: Statistics) -> StudentParams:
        """Choose the df with the best bound, and go to the top of that bound."""
        sums, candidates = self._sums(statistics), params.df[:, None]
        if "df" not in self.frozen:
            best = DF_GRID.argmax(self._bound(sums, *self._top(params, sums)))
            # A floor puts kinks in the bounds, so the present df has to be beaten.
            candidates = np.column_stack([params.df, best])
            sums = interpolated(sums, candidates)
        location, shape = self._top(params, sums)
        winners = self._bound(sums, location, shape).argmax(axis=1)
        winners[sums.frames[:, 0] <= _LEAST_COUNT] = 0
        chosen = np.arange(self.n_states), winners
        return StudentParams(location[chosen], shape[chosen], candidates[chosen])

    def log_prior(self, params: StudentParams) -> float:
        """Return the expected log density of the pseudo-counts."""
        return gaussian.expected_log_density(
            params.shape, self.alpha * self._prior, np.array(self.alpha)
        )

    def gradient(self, params: StudentParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the whitened location, the shape and log(df)."""
        sums, slope = self._sums(statistics), np.zeros(self.n_states)
        location, shape = params.location[:, None], params.shape[:, None]
        if "df" not in self.frozen:
            slope = DF_GRID.slope(self._bound(sums, location, shape), params.df)
            sums = interpolated(sums, params.df[:, None])
        offset = sums.sum - sums.mass[..., None, None] * location
        whiten, _ = gaussian.whitener(shape)
        noise = gaussian.covariance_gradient(shape, *self._scatter(sums, location))
        free_location, free_shape = self._free
        return [
            (whiten @ offset[..., None])[:, 0, ..., 0] * free_location,
            noise[:, 0] * free_shape,
            slope,
        ]

    def move(self, params: StudentParams, steps: Iterator[Array]) -> StudentParams:
        """Step along the coordinates of `gradient`."""
        (location, shape, df), (free_location, free_shape) = params, self._free
        shift = np.linalg.cholesky(shape) @ (next(steps) * free_location)[..., None]
        stretch, growth = next(steps) * free_shape, next(steps)
        if free_shape.any():
            shape = self._floored(gaussian.move_covariance(shape, stretch))
        if "df" not in self.frozen:
            df = DF_GRID.move(df, growth)
        return StudentParams(location + shift[..., 0], shape, df)

    def n_parameters(self, params: StudentParams) -> int:
        """Count the locations, shapes and dfs that are learned."""
        free_location, free_shape = self._free
        each = free_location.sum() + np.tril(free_shape).sum()
        return self.n_states * int(each + ("df" not in self.frozen))

    def symbols(self, params: StudentParams) -> None:
        """Tell that frames are numbers."""

    def moments(self, params: StudentParams, data: Sequences) -> tuple[Array, Array]:
        """Return the centre of missing entries, and their variance, if infinite too."""
        view, df = self._view(params, data.frames), params.df[:, None]
        room = df + self._n_seen(np.isnan(data.frames)) - 2
        factor = np.full(room.shape, np.inf)
        np.divide(df + view.distance, room, out=factor, where=room > 0)
        variances = gaussian.diagonal(params.shape).reshape(self.n_states, 1, -1)
        if view.completion is not None:
            missing = np.isnan(data.frames)
            variances = np.where(missing, view.completion.variances(), variances)
        mean = params.location.reshape(self.n_states, 1, -1) + view.residuals
        variances = variances * np.where(self._is_tailed, factor[..., None], 1.0)
        return self.center + self.scale * mean, self.scale**2 * variances

    def draw(
        self,
        params: StudentParams,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw a Gaussian frame from each of `states`, and stretch it at random."""
        frames, df = (
            rng.standard_normal((len(states), *self._blocks)),
            params.df[states],
        )
        stretch = np.sqrt(df / rng.chisquare(df))[:, None, None]
        frames *= np.where(self._is_tailed.reshape(self._blocks), stretch, 1.0)
        for state, factor in enumerate(np.linalg.cholesky(params.shape)):
            rows = states == state
            noise = np.einsum("bij,tbj->tbi", factor, frames[rows])
            frames[rows] = params.location[state] + noise
        return self.center + self.scale * frames.reshape(len(states), len(self.scale))

    def to_attributes(self, params: StudentParams) -> list[Attributes]:
        """Express each state's distribution in the data's units."""
        n = len(self.scale)
        shape = params.shape * self._shape_units
        return unstack(
            {
                "location": self.center + self.scale * params.location.reshape(-1, n),
                "shape": shape.reshape((-1, n) if self.is_diagonal else (-1, n, n)),
                "df": params.df,
            }
        )

    def from_attributes(self, states: Sequence[Attributes]) -> StudentParams:
        """Invert `to_attributes`."""
        units = self._shape_units
        return StudentParams(
            self._standardise(stack(states, "location")).reshape(-1, *self._blocks),
            stack(states, "shape").reshape(-1, *units.shape) / units,
            stack(states, "df"),
        )

    @property
    def _blocks(self) -> tuple[int, int]:
        n = len(self.scale)
        return (n, 1) if self.is_diagonal else (1, n)

    @property
    def _shape_units(self) -> Array:
        return outer(self.scale.reshape(self._blocks), self.scale.reshape(self._blocks))

    @property
    def _prior(self) -> Array:
        """The scatter of one pseudo-count."""
        return gaussian.diagonal_matrix(self.varies.reshape(self._blocks))

    @property
    def _free(self) -> tuple[Array, Array]:
        """Which entries a gradient may move. A constant feature must stay neutral."""
        varies = self.varies.reshape(self._blocks)
        return (
            varies & ("location" not in self.frozen),
            outer(varies, varies) & ("shape" not in self.frozen),
        )

    @property
    def _is_tailed(self) -> Array:
        """The features of the t. A constant one would count as a dimension of it."""
        return self.varies | ("shape" in self.given)

    def _n_seen(self, missing: Array) -> Array:
        return np.asarray((~missing & self._is_tailed).sum(axis=1))

    def _standardise(self, frames: Array) -> Array:
        return (frames - self.center) / self.scale

    def _floored(self, shape: Array) -> Array:
        return gaussian.floored(shape, np.full(self._blocks, _RELATIVE_FLOOR))

    def _view(self, params: StudentParams, frames: Array) -> _View:
        location = params.location.reshape(self.n_states, 1, -1)
        residuals, missing = self._standardise(frames) - location, np.isnan(frames)
        residuals[:, missing] = 0.0
        variances = gaussian.diagonal(params.shape).reshape(location.shape)
        apart = ~self._is_tailed
        off = (residuals[..., apart] ** 2 / variances[..., apart]).sum(axis=-1) / 2
        residuals[..., apart] = 0.0
        whiten, log_peak = gaussian.whitener(params.shape)
        if self.is_diagonal:
            distance = residuals**2 @ whiten[..., 0] ** 2
            return _View(residuals, distance[..., 0], log_peak @ ~missing.T - off)
        completion, shape = None, params.shape[:, 0]
        if missing.any():
            completion = gaussian.complete(residuals, missing, shape)
            peaks = gaussian.complete(np.zeros(residuals.shape), missing, shape)
            residuals, log_peak = completion.residuals, peaks.log_density
        distance = ((residuals @ transpose(whiten[:, 0])) ** 2).sum(axis=-1)
        return _View(residuals, distance, log_peak - off, completion)

    def _accumulate(
        self, params: StudentParams, view: _View, missing: Array, weights: Array
    ) -> Statistics:
        """Take the E-step at each node or, if the df is frozen, under that df."""
        filled = view.residuals + params.location.reshape(self.n_states, 1, -1)
        n_seen, shape = self._n_seen(missing), params.shape
        # A missing entry varies as 1 / u, so its share of u x x' is that of a Gaussian.
        unseen = np.zeros(shape.shape)
        if self.is_diagonal:
            unseen, powers = (weights @ missing)[..., None, None] * shape, filled**2
        elif view.completion is not None:
            unseen = view.completion.covariance(weights)[:, None]

        def under(df: Array) -> Sums:
            u = (df[:, None] + n_seen) / (df[:, None] + view.distance)
            rest = _log_tail(df, n_seen, view.distance) + u * view.distance / 2
            masses = (weights * u)[:, None]
            squares = (
                masses @ powers
                if self.is_diagonal
                else (masses * transpose(filled)) @ filled
            )
            return Sums(
                weights.sum(axis=1),
                (weights * rest).sum(axis=1),
                masses.sum(axis=(1, 2)),
                (masses @ filled).reshape(params.location.shape),
                squares.reshape(shape.shape) + unseen,
            )

        nodes = np.repeat(DF_GRID.nodes[:, None], self.n_states, axis=1)
        sums = map(under, [params.df] if "df" in self.frozen else nodes)
        columns = zip(Sums._fields, zip(*sums, strict=True), strict=True)
        return {self._key(name): np.stack(own, axis=1) for name, own in columns}

    def _key(self, name: str) -> str:
        """Keep sums under a frozen df from being added to those at the nodes."""
        return f"{name} at df" if "df" in self.frozen else name

    def _sums(self, statistics: Statistics) -> Sums:
        keys = [self._key(name) for name in Sums._fields]
        if statistics.keys() != set(keys):
            raise ValueError(
                'Whether "df" is frozen has changed since the earlier data was seen. '
                "Change it back, or fit afresh."
            )
        return Sums(*(leaf(statistics, key) for key in keys))

    def _scatter(self, sums: Sums, location: Array) -> tuple[Array, Array]:
        """Return the scatter about a location, and its count, with the prior's."""
        cross = outer(sums.sum - sums.mass[..., None, None] * location / 2, location)
        scatter = sums.squares - cross - transpose(cross) + self.alpha * self._prior
        return scatter, (sums.frames + self.alpha)[..., None]

    def _top(self, params: StudentParams, sums: Sums) -> tuple[Array, Array]:
        """Return the best location and shape under each df of the sums."""
        location = np.broadcast_to(params.location[:, None], sums.sum.shape).copy()
        shape = np.broadcast_to(params.shape[:, None], sums.squares.shape).copy()
        if "location" not in self.frozen:
            mass, count = sums.mass[..., None, None], sums.frames[..., None, None]
            has_frames = (count > _LEAST_COUNT) & (mass > 0)
            np.divide(sums.sum, mass, out=location, where=has_frames)
        if "shape" not in self.frozen:
            scatter, count = self._scatter(sums, location)
            count = count[..., None, None]
            np.divide(scatter, count, out=shape, where=count > _LEAST_COUNT)
            shape = self._floored(shape)
        return location, shape

    def _bound(self, sums: Sums, location: Array, shape: Array) -> Array:
        """Return each df's lower bound on the objective, up to one constant."""
        scatter, count = self._scatter(sums, location)
        whiten, log_peak = gaussian.whitener(shape)
        distance = ((whiten @ scatter) * whiten).sum(axis=(-2, -1))
        return np.asarray(sums.constant + (count * log_peak - distance / 2).sum(-1))


def _log_tail(df: Array, n_seen: Array, distance: Array) -> Array:
    """Return the log density less that of the Gaussian's peak, with a row a state."""
    half, sizes = df[:, None] / 2, np.arange(n_seen.max(initial=0) + 1) / 2
    constants = gammaln(half + sizes) - gammaln(half) - sizes * np.log(half)
    tail = (half + n_seen / 2) * np.log1p(distance / df[:, None])
    return np.asarray(constants[:, n_seen] - tail)


def interpolated(sums: Sums, df: Array) -> Sums:
    """Return the statistics under some dfs for each state, from those at the nodes."""
    shares = DF_GRID.shares(df)
    return Sums(*(np.einsum("sdg,sg...->sd...", shares, part) for part in sums))
