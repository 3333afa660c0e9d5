"""A network's parameters, and how sufficient statistics change them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.emissions.switching import (
    first_frame_family,
    first_frame_from_attributes,
    first_frame_to_attributes,
)
from skdiffusion._core.model import Attributes, Statistics, branch, leaf
from skdiffusion._core.network.dispersion import (
    CurveLearner,
    Curves,
    WeightedStepLearner,
)
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.sde import m_step
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import StepParams

_GAINS = "input_gains", "direct_gains", "fast_weights"
_PROBE_STEPS = 16  # enough for a filter to forget its first frame
# Of an increment's mean square. Noise alone would make it a half, and none zero.
_USUAL_SHARE = 0.25
_FLOOR = 1e-6  # of the usual variance; it only keeps the noise from collapsing
_LONGEST_MOVE = 5.0  # of a log standard deviation, in one step of a line search


@dataclass(frozen=True, eq=False)
class NetworkParams:
    """The parts of a network. The `learner` has an attribute of the same name for each.

    Attributes
    ----------
    first, hidden : MixtureParams
        The Gaussians of the first frame, and of the hidden units' first value.
    step : StepParams
    measurement : ndarray of shape (n_observed,)
        The variances of the measurement noise: all positive, or all zero.
    projections : ndarray of shape (n_fast_units, n_units + n_currents + 1)
        What the fast units read. Only training on free runs moves them.
    curves : Curves or None
        Where the dispersion depends on the state.
    """

    learner: NetworkLearner = field(repr=False)
    first: MixtureParams
    hidden: MixtureParams
    step: StepParams
    measurement: Array
    projections: Array
    curves: Curves | None = None

    @property
    def settings(self) -> NetworkSettings:
        """Those of the network that the numbers belong to."""
        return self.learner.settings

    @cached_property
    def first_state(self) -> tuple[Array, Array]:
        """The mean and the covariance of all units at the first frame."""
        form = self.settings.form
        (first,) = self.learner.first.to_attributes(self.first)
        n, d, first = form.n_units, form.n_observed, first_frame_to_attributes(first)
        covariance = np.zeros((n, n))
        covariance[:d, :d] = first["initial_covariance"]
        covariance /= outer(form.scale, form.scale)
        if not self.settings.has_exact_start:
            covariance[d:, d:] = np.diag(self.hidden.covariances.ravel())
        mean = np.append(form.standardise(first["initial_mean"]), self.hidden.means)
        return mean, covariance

    @cached_property
    def hidden_information(self) -> float:
        """What a frame tells of logistic hidden units, in nats, at their steepest.

        The weights of blind particles have a logarithm with about twice this variance.
        """
        form, (rates, drive, noise) = self.settings.form, (v[0] for v in self.step)
        d, n, total = form.n_observed, form.n_units, 0.0
        effects = (form.gain / 4 * drive[:, :n] + np.diag(np.exp(-rates)))[:, d:]
        covariance = self.first_state[1][d:, d:]
        for _ in range(_PROBE_STEPS):
            joint = effects @ covariance @ effects.T + noise
            total += np.linalg.slogdet(joint[:d, :d])[1]
            explained = joint[d:, :d] @ np.linalg.solve(joint[:d, :d], joint[:d, d:])
            covariance = joint[d:, d:] - explained
        return float(total / _PROBE_STEPS - np.linalg.slogdet(noise[:d, :d])[1]) / 2


@dataclass(frozen=True)
class NetworkLearner:
    """A network as a `Learnable`: the part of its training that needs no data."""

    settings: NetworkSettings

    @cached_property
    def first(self) -> Mixtures:
        """The family of the first frame."""
        return first_frame_family(self.settings, 1)

    @cached_property
    def hidden(self) -> Mixtures:
        """The family of the hidden units' first value.

        An exact start is stored with unit variance, which sets the size of its
        gradient steps. Only back-propagation can move it.
        """
        settings = self.settings
        scale = settings.form.scale[settings.form.n_observed :]
        given = {} if settings.has_exact_start else settings.given
        std = given.get("hidden_std", scale)
        mean = settings.given.get("hidden_mean", np.zeros(settings.n_hidden))
        stuck = settings.has_exact_start and not settings.has_noiseless_units
        held = {
            "means": stuck or "hidden_mean" in settings.frozen,
            "variances": settings.has_exact_start or "hidden_std" in settings.frozen,
        }
        return Mixtures(
            1,
            1,
            np.zeros(settings.n_hidden),
            scale,
            np.ones(settings.n_hidden, dtype=bool),
            "diag",
            0.0 if all(held.values()) else settings.alpha,
            given={"means": mean[None], "variances": std[None] ** 2},
            frozen=frozenset(name for name in held if held[name]),
        )

    @cached_property
    def step(self) -> StepLearner:
        """What learns the drift and the dispersion."""
        if self.settings.has_state_dispersion:
            return WeightedStepLearner.of(self.settings, self.settings.frozen)
        return self.settings.learner

    @cached_property
    def measurement(self) -> MeasurementLearner:
        """What learns the measurement noise."""
        return MeasurementLearner(self.settings)

    @cached_property
    def curves(self) -> CurveLearner:
        """What learns how the dispersion depends on the state."""
        return CurveLearner(self.settings)

    @property
    def _parts(self) -> list[str]:
        """The names of the parts that this network has, in the order of `gradient`."""
        noise = ["measurement"] * self.settings.has_measurement_noise
        curves = ["curves"] * self.settings.has_state_dispersion
        return ["first", "hidden", "step", *noise, *curves]

    def maximise(self, params: NetworkParams, statistics: Statistics) -> NetworkParams:
        """Solve eq. 53, and update the noise and the first values."""
        others = {
            name: getattr(self, name).maximise(getattr(params, name), statistics[name])
            for name in self._parts
            if name not in ("step", "curves")
        }
        return replace(self.maximise_step(params, statistics, self.step), **others)

    def maximise_step(
        self, params: NetworkParams, statistics: Statistics, learner: StepLearner
    ) -> NetworkParams:
        """Update what a `learner` leaves free of the step, and then any curves."""
        steps, d = branch(statistics, "step"), self.settings.form.n_observed
        if not (params.curves and isinstance(learner, WeightedStepLearner)):
            best = m_step.maximise(learner, params.step, steps)
            best = m_step.stabilised(self.settings, best, steps, params.step)
            return replace(params, step=best)
        step = m_step.sweep(learner, params.step, learner.grams(steps))
        curves, rise = self.curves.maximise(
            params.curves,
            branch(statistics, "curves"),
            step.noise[0, :d, :d],
            learner.level_prior(step),
        )
        return replace(params, step=learner.raised(step, rise), curves=curves)

    def log_prior(self, params: NetworkParams) -> float:
        """Add the log priors of the parts."""
        return sum(
            getattr(self, name).log_prior(getattr(params, name)) for name in self._parts
        )

    def gradient(self, params: NetworkParams, statistics: Statistics) -> list[Array]:
        """Return eq. 28 and 50, for the parts in turn."""
        gradient = []
        for name in self._parts:
            own = getattr(params, name), statistics[name]
            gradient += getattr(self, name).gradient(*own)
        return gradient

    def move(self, params: NetworkParams, steps: Iterator[Array]) -> NetworkParams:
        """Step along the coordinates of `gradient`."""
        moved = {
            name: getattr(self, name).move(getattr(params, name), steps)
            for name in self._parts
        }
        return replace(params, **moved)

    def n_parameters(self, params: NetworkParams) -> int:
        """Count the free parameters of the parts."""
        if self.settings.horizon > 1:  # this learner holds a drift that was trained
            free = NetworkLearner(replace(self.settings, horizon=1))
            return free.n_parameters(params)
        return params.projections.size + sum(
            getattr(self, name).n_parameters(getattr(params, name))
            for name in self._parts
        )

    def to_attributes(self, params: NetworkParams) -> Attributes:
        """Express the network in the data's units."""
        form, d = self.settings.form, self.settings.form.n_observed
        (first,) = self.first.to_attributes(params.first)
        (hidden,) = self.hidden.to_attributes(params.hidden)
        is_spread = not self.settings.has_exact_start
        attributes = {
            **{name: own[0] for name, own in form.to_attributes(params.step).items()},
            **first_frame_to_attributes(first),
            "hidden_mean": hidden["means"][0],
            "hidden_std": np.sqrt(hidden["variances"][0]) * is_spread,
            "measurement_std": self.measurement.to_std(params.measurement),
        }
        attributes |= self.named_gains(attributes["input_gains"])
        if self.settings.n_fast_units:
            center, scale = self._read_units
            gains = params.projections[:, :-1] / scale
            attributes["fast_gains"] = gains
            attributes["fast_biases"] = params.projections[:, -1] - gains @ center
        if params.curves:
            knots = form.center[:d, None] + form.scale[:d, None] * params.curves.knots
            attributes["dispersion_knots"] = knots
            attributes["dispersion_curves"] = params.curves.values
        return attributes

    def from_attributes(self, attributes: Attributes) -> NetworkParams:
        """Invert `to_attributes`."""
        form, curves = self.settings.form, None
        is_spread = not self.settings.has_exact_start
        std = attributes["hidden_std"] if is_spread else self.hidden.scale
        hidden = {
            "weights": np.ones(1),
            "means": attributes["hidden_mean"],
            "variances": std**2,
        }
        gains = [attributes[name] for name in _GAINS if name in attributes]
        attributes = attributes | {"input_gains": np.hstack(gains)}
        center, scale = self._read_units
        fast = attributes.get("fast_gains", np.zeros((0, len(scale))))
        biases = attributes.get("fast_biases", 0.0) + fast @ center
        if self.settings.has_state_dispersion:
            knots = form.standardise(attributes["dispersion_knots"].T).T
            curves = Curves(knots, attributes["dispersion_curves"])
        return NetworkParams(
            self,
            self.first.from_attributes([first_frame_from_attributes(attributes)]),
            self.hidden.from_attributes([hidden]),
            form.from_attributes({name: own[None] for name, own in attributes.items()}),
            self.measurement.from_std(attributes["measurement_std"]),
            np.column_stack([fast * scale, biases]),
            curves,
        )

    def named_gains(self, gains: Array) -> Attributes:
        """Name the columns of what the step takes for its inputs; the first always."""
        edges = len(self.settings.summary.input_scale), self.settings.n_currents
        parts = zip(_GAINS, np.hsplit(gains, edges), strict=True)
        return {name: own for name, own in parts if own.size or name == _GAINS[0]}

    @property
    def _read_units(self) -> tuple[Array, Array]:
        """The centre and the scale of what fast units read."""
        form, k = self.settings.form, self.settings.n_currents
        center = np.append(form.center, form.input_center[:k])
        return center, np.append(form.scale, form.input_scale[:k])


@dataclass(frozen=True)
class MeasurementLearner:
    """The learnable variances of the noise that a frame adds to its units' state.

    They are in internal units, and zero in a network without such noise. Their prior
    is `alpha` pseudo-counts of the usual size.
    """

    settings: NetworkSettings

    def start(self, step_variance: Array) -> Array:
        """Return the given variances, or a share of what a first fit leaves open."""
        if not self.settings.has_measurement_noise:
            return np.zeros(len(step_variance))
        if "measurement_std" in self.settings.given:
            return self.from_std(self.settings.given["measurement_std"])
        return np.where(self._live, _USUAL_SHARE * step_variance, _FLOOR * self._usual)

    def maximise(self, variance: Array, statistics: Statistics) -> Array:
        """Return the mean square of the errors, the pseudo-counts among them."""
        if not self._free.any():
            return variance
        squares, counts = self._with_prior(statistics)
        best = np.divide(squares, counts, out=variance.copy(), where=counts > 0)
        return self._floored(best, variance)

    def log_prior(self, variance: Array) -> float:
        """Return the log density of the pseudo-counts, up to a constant."""
        ratio = self._usual[self._free] / variance[self._free]
        return self.settings.alpha * float((np.log(ratio) - ratio).sum()) / 2

    def gradient(self, variance: Array, statistics: Statistics) -> list[Array]:
        """Differentiate for the log standard deviations, if any is learned."""
        if not self._free.any():
            return []
        squares, counts = self._with_prior(statistics)
        return [(squares / variance - counts) * self._free]

    def move(self, variance: Array, steps: Iterator[Array]) -> Array:
        """Step along the coordinates of `gradient`."""
        if not self._free.any():
            return variance
        step = np.clip(next(steps), -_LONGEST_MOVE, _LONGEST_MOVE)
        return self._floored(variance * np.exp(2 * step), variance)

    def n_parameters(self, variance: Array) -> int:
        """Count the variances that are learned."""
        return int(self._free.sum())

    def to_std(self, variance: Array) -> Array:
        """Return the standard deviations, in the data's units."""
        return np.sqrt(variance) * self._scale

    def from_std(self, std: Array) -> Array:
        """Invert `to_std`."""
        return (std / self._scale) ** 2

    def _with_prior(self, statistics: Statistics) -> tuple[Array, Array]:
        alpha = self.settings.alpha
        squares, counts = leaf(statistics, "squares"), leaf(statistics, "counts")
        return squares + alpha * self._usual, counts + alpha

    def _floored(self, variance: Array, held: Array) -> Array:
        return np.where(self._free, np.maximum(variance, _FLOOR * self._usual), held)

    @property
    def _scale(self) -> Array:
        return self.settings.form.scale[: self.settings.form.n_observed]

    @property
    def _usual(self) -> Array:
        summary = self.settings.summary
        return _USUAL_SHARE * summary.roughness * (summary.scale / self._scale) ** 2

    @property
    def _live(self) -> Array:
        """A constant feature must favour no model."""
        return self.settings.summary.varies | (not self.settings.standardise)

    @property
    def _free(self) -> Array:
        settings = self.settings
        is_held = "measurement_std" in settings.frozen
        return self._live & (settings.has_measurement_noise and not is_held)
