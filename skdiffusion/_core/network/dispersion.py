"""A dispersion that depends on the state: its curves, and how they are learned.

The log of unit i's factor is a sum over the observable units j of a curve in ``x[j]``.
A curve is linear between knots at quantiles of the training data, level beyond them,
and about zero on average over the data. The quantiles are evenly spaced in normal
scores, against which the log of a skewed feature is as straight as a Gaussian one.

A curve's *coefficients* are its trend along the knots, and its bend at each. The trend
and the bends have a Student's t prior each. Its narrow peak flattens the many curves
that the data does not ask for, and its heavy tails leave the others alone.

The log-likelihood has no sufficient statistics for the curves, so those of a quadratic
model of it stand in. With ``basis`` a step's regressors, a one first, they are:

    gradient    sum of basis * (derivative for each unit's log noise level)
    curvature   sum of stiffness * outer(basis, basis)
    anchor      sum of stiffness * basis * (each unit's log noise level)
    factors     sum of stiffness * (each unit's log factor)

For a squared standardised residual ``e``, the stiffness is ``(1 + e) / 2``: midway
between Newton's, which overshoots on small residuals, and Fisher's, which does on large
ones. The step of a lone residual is then ``tanh`` of the ideal one.

For the drift, the product of the residuals of units i and j is divided by their two
factors. So each *pair* of units whose noise is correlated, and each observable unit
with itself, has a Gram matrix with those weights. They lie along the axis that an HMM
uses for its states, after the unweighted matrix, which serves the hidden units.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import Grams, StepParams
from skdiffusion._core.sequences import Sequences

_SCORES = np.linspace(-3.0, 3.0, 11)  # of the knots within the data; the ends are its
N_KNOTS = len(_SCORES) + 2
"""One more knot lies beyond each end of the data, and continues the curve."""
N_COEFFICIENTS = len(_SCORES) - 1
_OVERHANG = 0.5  # of the distance from the median to an end, out to that knot
_LEAST_WIDTH = 1e-6  # between knots, in standard deviations; it parts tied quantiles

_DEGREES = 1.0  # of freedom of the prior: a Cauchy distribution
# Its scales at the default alpha, for the trend per normal score and for a bend. There
# are many other units, and few of them matter.
_OWN_SCALES, _OTHER_SCALES, _DEFAULT_ALPHA = (0.05, 0.03), (0.015, 0.01), 0.1
_GROUPS = np.minimum(np.arange(N_COEFFICIENTS), 1)  # the trend, then the bends
_STEP_UNITS = np.array([1.0, 0.2])[_GROUPS]  # bends add up along a curve

_MAX_LOG_FACTOR = 10.0  # keeps the noise from collapsing where the data stands still
_MAX_CHANGE = 1.5  # of a log factor in one update; the quadratic model holds no further
_SWEEPS = 5  # over the units, each with the prior's weights renewed
_RIDGE = 1e-6  # of a step; a direction that the data leaves open stays put
_COPIES = 4.0  # of the statistics that are alive while they are added
_IRREGULAR_NODES = 30  # about, in the lattice of gaps


def _shapes() -> Array:
    """Return what each coefficient adds at each knot."""
    place = np.arange(N_KNOTS) - N_KNOTS // 2
    trend = place * (_SCORES[1] - _SCORES[0])
    bends = np.abs(place - place[2:-2, None]) / 2
    density = np.exp(-(trend**2) / 2)
    bends -= np.outer(bends @ (density * trend), trend) / (density @ trend**2)
    return np.vstack([trend, bends - (bends @ density / density.sum())[:, None]])


_SHAPES = _shapes()
_PROJECTION = np.linalg.pinv(_SHAPES)


class Curves(NamedTuple):
    """The log factors of the dispersion, in internal units.

    Attributes
    ----------
    knots : ndarray of shape (n_observed, n_knots)
    values : ndarray of shape (n_observed, n_observed, n_knots)
        What the unit of the second axis adds to that of the first, at its knots.
    """

    knots: Array
    values: Array

    def log_factors(self, x: Array) -> Array:
        """Evaluate them at states of shape (..., n_observed)."""
        total = np.zeros(x.shape)
        for unit in range(len(self.knots)):
            total += self._between(unit, x, self.values[:, unit])
        return total

    def basis(self, x: Array) -> Array:
        """Return a one, and the derivative of a log factor for its coefficients."""
        parts = [self._between(unit, x, _SHAPES) for unit in range(len(self.knots))]
        return np.concatenate([np.ones((*x.shape[:-1], 1)), *parts], axis=-1)

    def _between(self, unit: int, x: Array, table: Array) -> Array:
        """Interpolate each row of a table over the knots of a unit."""
        place = np.interp(x[..., unit], self.knots[unit], np.arange(N_KNOTS))
        below = np.fmin(place, N_KNOTS - 2).astype(np.intp)
        return table.T[below] + (place - below)[..., None] * np.diff(table).T[below]


class LevelPrior(NamedTuple):
    """The prior's gradient for the log noise levels, and its stiffness."""

    gradient: Array
    stiffness: float


@dataclass(frozen=True)
class CurveLearner:
    """The learnable curves of a network."""

    settings: NetworkSettings

    def start(self, data: Sequences) -> Curves:
        """Place the knots, and lay the curves flat."""
        form, weights = self.settings.form, data.per_frame(data.weights)
        d, n_nodes = form.n_observed, 1 if data.times is None else _IRREGULAR_NODES
        n_values = n_nodes * len(unit_pairs(self.settings)[0]) * form.row_size**2
        require_memory(
            _COPIES * (n_values + (N_COEFFICIENTS * d) ** 2),
            f"state_dispersion=True on {d} features",
        )
        knots = np.array([_knots(x, weights) for x in form.standardise(data.frames).T])
        width = _LEAST_WIDTH * self.settings.summary.scale / form.scale[:d]
        knots += width[:, None] * (np.arange(N_KNOTS) - N_KNOTS // 2)
        return Curves(knots, np.zeros((d, d, N_KNOTS)))

    def log_prior(self, curves: Curves) -> float:
        """Return the log density of the prior, up to a constant."""
        powers, distances = self._distances(curves.values @ _PROJECTION)
        return -float((powers * np.log1p(distances)).sum()) / 2

    def gradient(self, curves: Curves, statistics: Statistics) -> list[Array]:
        """Differentiate the log-likelihood plus the log prior along `move`."""
        coefficients = curves.values @ _PROJECTION
        gradient = leaf(statistics, "gradient")[:, 1:].reshape(coefficients.shape)
        gradient = gradient - self._precisions(coefficients) * coefficients
        return [gradient * _STEP_UNITS * self._free]

    def move(self, curves: Curves, steps: Iterator[Array]) -> Curves:
        """Step along the coordinates of `gradient`."""
        change = (next(steps) * _STEP_UNITS * self._free) @ _SHAPES
        return curves._replace(values=_within(curves.values + change, _MAX_LOG_FACTOR))

    def n_parameters(self, curves: Curves) -> int:
        """Count the coefficients that are learned."""
        return int(self._free.sum())

    def maximise(
        self, curves: Curves, statistics: Statistics, noise: Array, prior: LevelPrior
    ) -> tuple[Curves, Array]:
        """Climb the quadratic model, with each unit's noise level at its best.

        `noise` is the observable units' covariance. Also returns by how much their log
        levels, fitted under the factors of the statistics, must rise to go with the
        new curves.
        """
        d, curvature = len(noise), leaf(statistics, "curvature")
        if not curvature[0, 0] > 0:  # no sequence has a step
            return curves, np.zeros(d)
        # The Fisher information of the log levels in one step.
        information = np.eye(d) + noise * np.linalg.inv(noise)
        target = leaf(statistics, "gradient") + information @ leaf(statistics, "anchor")
        # Eliminate the levels, which is to centre the basis.
        total = curvature[0, 0] + prior.stiffness
        mean, levels = curvature[0, 1:] / total, np.log(np.diag(noise)) / 2
        on_levels = (
            target[:, 0] + prior.gradient + prior.stiffness * information @ levels
        )
        target = target[:, 1:] - np.outer(on_levels, mean)
        centred = curvature[1:, 1:] - np.outer(curvature[0, 1:], mean)

        coefficients = curves.values @ _PROJECTION
        rows, free = coefficients.reshape(d, -1), self._free.reshape(d, -1)
        for _ in range(_SWEEPS):
            precisions = self._precisions(coefficients).reshape(d, -1)
            for i in np.flatnonzero(free.any(axis=1)):
                gradient = target[i] - information[i] @ rows @ centred
                gradient -= precisions[i] * rows[i]
                system = information[i, i] * centred + np.diag(precisions[i] + _RIDGE)
                system = system[np.ix_(free[i], free[i])]
                rows[i, free[i]] += np.linalg.solve(system, gradient[free[i]])
        change = _within(coefficients @ _SHAPES - curves.values, _MAX_CHANGE)
        values = _within(curves.values + change, _MAX_LOG_FACTOR)
        before = leaf(statistics, "factors") / total
        after = (values @ _PROJECTION).reshape(d, -1) @ mean
        return curves._replace(values=values), (before - after) * free.any(axis=1)

    @cached_property
    def _free(self) -> Array:
        """Which coefficients are learned: none of, and none on, a constant feature."""
        varies = self.settings.summary.varies
        return np.dstack([np.outer(varies, varies)] * N_COEFFICIENTS)

    @cached_property
    def _peak_precisions(self) -> Array:
        """One over the squared scale and the degrees of freedom, by curve and group."""
        is_own = np.eye(self.settings.form.n_observed, dtype=bool)[..., None]
        scales = np.where(is_own, _OWN_SCALES, _OTHER_SCALES)
        return self.settings.alpha / _DEFAULT_ALPHA / (_DEGREES * scales**2)

    def _distances(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the exponent of each group's density, and its squared distance."""
        squares = np.add.reduceat(coefficients**2, [0, 1], axis=-1)
        return _DEGREES + np.bincount(_GROUPS), self._peak_precisions * squares

    def _precisions(self, coefficients: Array) -> Array:
        """Return those of the Gaussian that touches the prior here, from below."""
        powers, distances = self._distances(coefficients)
        return (powers * self._peak_precisions / (1 + distances))[..., _GROUPS]


def curve_statistics(
    basis: Array,
    log_factors: Array,
    residuals: Array,
    noise: Array,
    shares: Array,
    weights: Array,
) -> Statistics:
    """Return the statistics of the curves.

    `residuals`, of shape (n_steps, n_paths, n_observed), are divided by their factors,
    and `noise` is their covariance. `basis` and `log_factors` may have one path for
    all. The paths have `shares` in their step, and the steps have `weights`.
    """

    def average(values: Array) -> Array:
        return (values if values.shape[1] == 1 else shares[:, None] @ values)[:, 0]

    slopes = residuals * (residuals @ np.linalg.inv(noise)) - 1
    if basis.shape[1] == 1:
        gradient = (weights[:, None] * average(slopes)).T @ basis[:, 0]
    else:
        slopes *= (weights[:, None] * shares)[..., None]
        gradient = np.tensordot(slopes, basis, axes=([0, 1], [0, 1]))
    # The curvature sets the size of a step and not its goal, so the mean path serves.
    basis, log_factors, variances = average(basis), average(log_factors), np.diag(noise)
    stiffness = weights * (1 + (average(residuals**2) / variances).mean(axis=1)) / 2
    stiff = stiffness[:, None] * basis
    return {
        "gradient": gradient,
        "curvature": stiff.T @ basis,
        "anchor": (log_factors + np.log(variances) / 2).T @ stiff,
        "factors": stiffness @ log_factors,
    }


def _knots(x: Array, weights: Array) -> Array:
    """Return the weighted quantiles of one feature, and a knot beyond each end."""
    counted = ~np.isnan(x) & (weights > 0)
    if not counted.any():
        return np.zeros(N_KNOTS)
    order = np.argsort(x[counted])
    x, below = x[counted][order], np.cumsum(weights[counted][order])
    # Rounding must not choose between the two middle values of an even number.
    inner = x[np.searchsorted(below / below[-1], ndtr(_SCORES[1:-1]) - 1e-9)]
    ends = x[[0, -1]]
    beyond = ends + _OVERHANG * (ends - inner[len(inner) // 2])
    return np.concatenate([beyond[:1], ends[:1], inner, ends[1:], beyond[1:]])


def _within(values: Array, bound: float) -> Array:
    """Shrink the curves of each unit whose log factor could pass a bound."""
    reach = np.abs(values).max(axis=-1).sum(axis=-1)
    return values * (bound / np.maximum(reach, bound))[:, None, None]


def unit_pairs(settings: NetworkSettings) -> tuple[Array, Array]:
    """Return the first and the second unit of each pair."""
    d = settings.form.n_observed
    first, second = np.triu_indices(d) if settings.is_correlated else np.diag_indices(d)
    return first, second


@dataclass(frozen=True)
class WeightedStepLearner(StepLearner):
    """The learnable step, with a Gram matrix for each pair.

    Attributes
    ----------
    places : ndarray of shape (n_units, n_units)
        Which matrix belongs to two units; zero where they are no pair.
    """

    places: Array

    @classmethod
    def of(cls, settings: NetworkSettings, held: frozenset[str]) -> WeightedStepLearner:
        """Build the step of one network, with the named parameters held."""
        plain, (first, second) = settings.holding(held), unit_pairs(settings)
        places = np.zeros((settings.form.n_units,) * 2, dtype=np.intp)
        places[first, second] = places[second, first] = 1 + np.arange(len(first))
        return cls(plain.form, plain.prior, plain.free, places)

    def grams(self, statistics: Statistics, *, pseudo_counts: bool = True) -> Grams:
        """Stack the statistics; the unweighted matrix counts the steps."""
        grams = super().grams(statistics, pseudo_counts=pseudo_counts)
        return grams._replace(counts=grams.counts[:1])

    def matrices_of(self, unit: int) -> slice:
        """Return which of the Gram matrices weighs a unit's own residuals."""
        return slice(self.places[unit, unit], self.places[unit, unit] + 1)

    def weighted_products(
        self, weights: Array, maps: Array, grams: Grams, unit: int
    ) -> Array:
        """Sum the units' weighted residuals times the rows, as `unit` weighs them."""
        return (weights @ self._products(maps, grams, unit)).swapaxes(0, 1)

    def level_prior(self, params: StepParams) -> LevelPrior:
        """Expand the log prior in the log noise levels of the observable units."""
        scatter = np.diag(self.prior.scatter)
        if self.prior.gram is not None:
            maps = self.residual_maps(params, np.ones(1))[0, 0]
            scatter = scatter + maps @ self.prior.gram @ maps.T
        d = self.form.n_observed
        squares = (np.linalg.inv(params.noise[0]) * scatter).sum(axis=-1)[:d]
        n_steps = self.prior.n_steps[:d]
        return LevelPrior(squares - n_steps, float((squares + n_steps).mean()) / 2)

    def raised(self, params: StepParams, log_levels: Array) -> StepParams:
        """Add to the log noise levels of the observable units."""
        std = np.exp(np.append(log_levels, np.zeros(self.form.n_hidden)))
        noise = self._floored(params.noise * outer(std, std), params.noise)
        return params._replace(noise=noise)

    def _products(self, maps: Array, grams: Grams, unit: int) -> Array:
        """Return, by node, the sums of residuals times rows, as `unit` weighs them."""
        products = np.zeros(maps.shape[1:])
        for other, place in enumerate(self.places[unit]):
            if place or other == unit:
                rows = maps[0, :, other, None] @ grams.matrices[place]
                products[:, other] = rows[:, 0]
        return products

    def _map_gradient(self, params: StepParams, maps: Array, grams: Grams) -> Array:
        precision = np.linalg.inv(params.noise[0])
        gradients = [
            row @ self._products(maps, grams, i) for i, row in enumerate(precision)
        ]
        return np.stack(gradients, axis=1)[None]

    def _scatter(self, params: StepParams, grams: Grams) -> Array:
        maps = self.residual_maps(params, grams.gaps)
        rows = [
            np.einsum("gjr,gr->j", self._products(maps, grams, i), maps[0, :, i])
            for i in range(self.form.n_units)
        ]
        return np.array([rows])
