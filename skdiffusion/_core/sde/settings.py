"""From a network's arguments and the scale of the data to its `StepLearner`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.gaussian import diagonal_matrix
from skdiffusion._core.sde import pooling
from skdiffusion._core.sde.exact import ExactLearner
from skdiffusion._core.sde.learner import Freedom, Prior, StepLearner
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import MAX_RATE, StepParams
from skdiffusion._core.sde.tying import TiedLearner, Ties
from skdiffusion._core.summary import Summary

DEFAULT_HIDDEN = 4
# At the default alpha of 0.1, a standardised coefficient has a standard normal prior.
_PRECISION_PER_ALPHA = 10.0
_HIDDEN_VARIANCE = 0.01  # of one step of a logistic hidden unit, a priori
_NOISE_FLOOR = 1e-6  # of the prior's variance; it only keeps the noise from collapsing
_BLANK_RATE = 0.5  # a leak per step that is far from both of its bounds


class Search(NamedTuple):
    """What the default network is asked for; None leaves a choice to the data."""

    may_be_noisy: bool
    n_hidden: int | None
    n_fast_units: int | None
    horizon: int | None
    max_iter: int
    n_jobs: int | None


@dataclass(frozen=True)
class NetworkSettings:
    """The settings of a network, checked; see `DiffusionNetworkDensity`.

    Attributes
    ----------
    step : float
        The length of the reference step, in the data's units of time.
    share : float or None
        Of the pooled prior, which an HMM's states divide; None for the weak prior.
    given : dict
        Start values: ``weights``, ``biases``, ``leak``, ``input_gains`` and
        ``lag_weights``;
        ``dispersion`` of the observable units; ``hidden_dispersion``, ``hidden_mean``
        and ``hidden_std``; ``measurement_std``.
    frozen : frozenset
        Which of those names, or of ``initial`` for the first frame, are not learned.
    tied : frozenset
        Which of the same names all states of an HMM share.
    is_timed : bool
        Whether frames come with times of their own.
    seed : int
        Of the particles' noise.
    search : Search or None
        Of the default network, whose steps also read the inputs of the frame that they
        reach. Its start chooses the measurement noise and the next two settings.
    n_fast_units : int
    horizon : int
        Above one, the drift comes from free runs, and the likelihood moves only the
        noise and the first values.
    """

    summary: Summary
    n_hidden: int
    is_linear: bool
    offset: float
    gain: float
    capacitance: Array
    connections: Array
    is_correlated: bool
    standardise: bool
    step: float
    alpha: float
    share: float | None
    given: Attributes
    frozen: frozenset[str]
    has_measurement_noise: bool = False
    has_state_dispersion: bool = False
    has_exact_step: bool = False
    forces_particles: bool = False
    n_lags: int = 1
    tied: frozenset[str] = frozenset()
    is_timed: bool = False
    n_particles: int = 1
    n_tracking_particles: int = 1
    resample: bool = True
    seed: int = 0
    search: Search | None = None
    n_fast_units: int = 0
    horizon: int = 1

    @property
    def has_noiseless_units(self) -> bool:
        """Whether there are hidden units, and no noise drives them."""
        return self.n_hidden > 0 and not np.any(self.given.get("hidden_dispersion", 1))

    @property
    def has_exact_start(self) -> bool:
        """Whether the hidden units start at one point."""
        return not np.any(self.given.get("hidden_std", not self.has_noiseless_units))

    @property
    def is_integrated(self) -> bool:
        """Whether the exact step is taken in closed form, and not by sub-steps."""
        return (
            self.has_exact_step
            and self.is_linear_gaussian
            and not self.has_noiseless_units
        )

    @property
    def is_linear_gaussian(self) -> bool:
        """Whether all units and frames have one joint Gaussian."""
        return self.is_linear and not (self.has_state_dispersion or self.n_fast_units)

    def with_hidden(self, n_hidden: int) -> NetworkSettings:
        """Return the default network with another number of hidden units."""
        n = len(self.summary.scale) + n_hidden
        ones = np.ones((n, n), dtype=bool)
        return replace(
            self, n_hidden=n_hidden, capacitance=np.ones(n), connections=ones
        )

    @property
    def n_currents(self) -> int:
        """The number of inputs that a step reads, of either frame."""
        return len(self.summary.input_scale) * (2 if self.search else 1)

    @property
    def fast_columns(self) -> slice:
        """Where the drive has the fast units, which count as its last inputs."""
        first = self.form.n_units + self.n_currents
        return slice(first, first + self.n_fast_units)

    @cached_property
    def form(self) -> StandardForm:
        """The units of measurement."""
        summary, unit = self.summary, float(self.standardise)
        shift = unit * (not self._keeps_origin)
        # Earlier frames are inputs; a logistic activation has standardised them.
        d, n_earlier = len(summary.scale), self.n_lags - 1
        center = np.tile(summary.center * shift * self.is_linear, n_earlier)
        scale = np.tile(summary.scale ** (unit * self.is_linear), n_earlier)
        k, fast = self.n_currents, np.zeros(self.n_fast_units)
        center = np.r_[np.resize(summary.input_center, k) * shift, fast, center]
        scale = np.r_[np.resize(summary.input_scale, k) ** unit, 1 + fast, scale]
        # With this scale, a linear hidden unit's dispersion is one inside and out.
        hidden_scale = np.sqrt(self.step) ** (unit * self.is_linear)
        return StandardForm(
            n_observed=d,
            is_linear=self.is_linear,
            offset=self.offset,
            gain=self.gain,
            capacitance=self.capacitance,
            center=self._by_unit(summary.center * shift, 0.0),
            scale=self._by_unit(summary.scale**unit, hidden_scale),
            input_center=center,
            input_scale=scale,
            step=self.step,
            noiseless=self._by_unit(False, self.has_noiseless_units),
            n_lags=self.n_lags,
        )

    @cached_property
    def learner(self) -> StepLearner:
        """The step, with the frozen parameters held."""
        drift = self.form.drift_attributes if self.horizon > 1 else ()
        return self.holding(self.frozen.union(drift))

    def holding(self, names: frozenset[str]) -> StepLearner:
        """Return the step with the named parameters held."""
        form, live = self.form, self._live
        n = form.n_units
        drive, linked = live[:, None] & ~self._columns(names), self.connections & live
        drive[:, :n] &= linked
        lagged = np.tile(linked[:, : form.n_observed], self.n_lags - 1)
        drive[:, form.lag_columns] &= lagged
        # A linear hidden unit has no scale but that which its noise gives it, unless
        # the drift is held.
        is_scale = self.is_linear and self.horizon == 1
        fixed = is_scale or self.has_noiseless_units or "hidden_dispersion" in names
        noise = live & self._by_unit("dispersion" not in names, not fixed)
        correlated = noise & self._by_unit(self.is_correlated, False)
        rates = live & ("leak" not in names)
        if self.tied - {"initial"}:
            return self._tied_learner(Freedom(rates, drive, noise, correlated))
        kind = ExactLearner if self.is_integrated else StepLearner
        return kind(form, self._prior, Freedom(rates, drive, noise, correlated))

    @cached_property
    def unknown(self) -> StepLearner:
        """The step, with what a first fit has to leave as it is given."""
        # On centred data no internal value stands for a bias; `started` puts it in.
        later = {"biases"} - self.frozen if self.standardise else set()
        return self.holding(frozenset(self.given.keys() - later))

    def blank_step(self, n_states: int) -> StepParams:
        """Return networks with a middling leak, no drive and the prior's noise."""
        form = self.form
        variance = np.where(self._live, self._variance, self._prior.floor)
        return StepParams(
            np.tile(np.where(self._live, _BLANK_RATE, MAX_RATE), (n_states, 1)),
            np.zeros((n_states, form.n_units, form.n_regressors)),
            np.tile(diagonal_matrix(variance), (n_states, 1, 1)),
        )

    def with_given(self, params: StepParams) -> StepParams:
        """Put the start values in their places, and cut the forbidden connections."""
        d = self.form.n_observed
        attributes = self.form.to_attributes(params)
        if self.is_linear:
            attributes["dispersion"][:, d:] = 1.0
        attributes["dispersion"][:, d:] *= not self.has_noiseless_units
        for name, units in ("dispersion", np.s_[:d]), ("hidden_dispersion", np.s_[d:]):
            if name in self.given:
                attributes["dispersion"][:, units] = self.given[name]
        for name in self.given.keys() & self.form.drift_attributes:
            attributes[name][:] = self.given[name]
        attributes["weights"] = attributes["weights"] * self.connections
        if self.n_lags > 1:
            attributes["lag_weights"] *= self.connections[:, :d]
        started = self.form.from_attributes(attributes)
        if "biases" not in self.given:
            # Internal biases belong to the centred data, whatever else has changed.
            started.drive[..., -1] = params.drive[..., -1]
        return started

    def started(self, params: StepParams) -> StepParams:
        """Return the networks that training starts from, given a first fit."""
        params = self.with_given(params)
        if self.given.keys() & {"weights", "leak"}:
            return params
        return self.with_given(self.learner.favour_leak(params))

    def _columns(self, names: frozenset[str]) -> Array:
        """Mark the regressors whose coefficients have these names."""
        form = self.form
        sizes = form.n_units, self.n_currents + self.n_fast_units, form.n_lagged, 1
        every = "weights", "input_gains", "lag_weights", "biases"
        return np.repeat([name in names for name in every], sizes)

    def _tied_learner(self, free: Freedom) -> TiedLearner:
        """Tie a linear unit's leak and self-weight, which are one quantity, together.

        If neither is tied, it is the self-weight that differs among the states, so that
        equal biases and dispersions give equal steps. With times it is the leak, which
        alone holds over any gap.
        """
        units = np.arange(self.form.n_units)
        drive = np.tile(self._columns(self.tied), (len(units), 1))
        rates = np.full(len(units), "leak" in self.tied)
        if self.is_linear and "leak" in self.tied:
            drive[units, units] = True
        elif self.is_linear and self.is_timed:
            free.drive[units, units] &= "leak" in self.frozen
        elif self.is_linear:
            rates = self.connections.diagonal() & ("weights" not in self.frozen)
        ties = Ties(rates, drive, "dispersion" in self.tied)
        return TiedLearner(self.form, self._prior, free, ties)

    @property
    def _keeps_origin(self) -> bool:
        """Whether a bias that is held, or tied, would not stay so on centred data."""
        movers = {"leak"}
        if len(self.summary.input_scale):
            movers.add("input_gains")
        if self.is_linear:
            movers.add("weights")
        is_tied = "biases" in self.tied and not movers <= self.tied
        return is_tied or "biases" in self.frozen

    def _by_unit(self, observed: Array | float, hidden: float) -> Array:
        observed = np.broadcast_to(observed, self.summary.scale.shape)
        return np.concatenate([observed, np.full(self.n_hidden, hidden)])

    @cached_property
    def _live(self) -> Array:
        """The units that take part. A constant feature must favour no model."""
        return self._by_unit(self.summary.varies | (not self.standardise), True)

    @cached_property
    def _variance(self) -> Array:
        """Of one step, a priori."""
        units = self.summary.scale / self.form.scale[: self.form.n_observed]
        return self._by_unit(self.summary.roughness * units**2, _HIDDEN_VARIANCE)

    @cached_property
    def _prior(self) -> Prior:
        form, gram = self.form, None
        if self.standardise:
            precision, memory = np.full(form.n_units, _PRECISION_PER_ALPHA), 0.0
        else:
            precision, memory = (self.capacitance / self.step) ** 2, 1.0
        # One more pseudo-count keeps a hidden unit's noise proper at alpha = 0.
        count = self._by_unit(self.alpha, self.alpha + 1.0)
        scatter, floor = count * self._variance, _NOISE_FLOOR * self._variance
        if self.share is not None:
            strength = self.alpha * self.share
            gram, n_steps = pooling.pseudo_counts(self.summary, form, strength)
            count = count + self._by_unit(n_steps, 0.0)
        return Prior(self.alpha * precision, memory, count, scatter, floor, gram)
