"""The diffusion network of Movellan, Mineiro and Williams (1999), as a `Model`.

The first frame is Gaussian, and so, independently of it, is the first value of the
hidden units. Every later frame is one step of `sde.step`. The network learns from
sufficient statistics and converts between units. It leaves the integral over hidden
units and missing entries to an `Inference`, the first of `INFERENCES` that applies.

Frames have the shape (n_frames, n_observed). Arrays over all ``n_units`` have the
observable units first, and the hidden ones after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.switching import (
    first_frame_from_attributes,
    first_frame_to_attributes,
)
from skdiffusion._core.model import Attributes, FilterState, Statistics, branch
from skdiffusion._core.network.exact import ExactInference
from skdiffusion._core.network.exact_start import start_exact
from skdiffusion._core.network.inference import (
    Inference,
    Moments,
    MonteCarlo,
    Surrogate,
)
from skdiffusion._core.network.kalman.inference import KalmanInference
from skdiffusion._core.network.lagged.companion import CompanionInference
from skdiffusion._core.network.lagged.regressors import LagsAsInputs
from skdiffusion._core.network.linearised.inference import (
    LinearisedInference,
    NoisyInference,
)
from skdiffusion._core.network.linearised.prefixes import score_by_prefixes
from skdiffusion._core.network.linearised.start import climb
from skdiffusion._core.network.params import NetworkParams as NetworkParams
from skdiffusion._core.network.params import NetworkParts
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.network.stability import stabilised
from skdiffusion._core.network.start import START_FRAMES, start_network
from skdiffusion._core.network.sub_steps import SubSteps, needs_sub_steps
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde import m_step
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

INFERENCES: dict[str, Callable[[NetworkSettings, MonteCarlo], Inference]] = {
    "exact": ExactInference,
    "kalman": KalmanInference,
    "noisy": NoisyInference,
    "linearised": LinearisedInference,
    "smc": ParticleInference,
}
"""The ways to infer, the best first. The last one applies to everything."""

_VALUES_PER_UNIT = 8  # about, in a frame's rows, its drive and its moments


@dataclass(frozen=True)
class Network:
    """A diffusion network; `MonteCarlo` describes the arguments after the first."""

    settings: NetworkSettings
    n_particles: int
    n_tracking_particles: int
    resample: bool
    seed: int

    @property
    def width(self) -> int:
        """About how many working values one frame takes, particles apart."""
        form = self.settings.form
        return _VALUES_PER_UNIT * (form.n_units + form.n_lagged)

    def inference(self, data: Sequences | None) -> Inference:
        """Return the best way to infer on the data, or with None on any data."""
        monte_carlo = MonteCarlo(
            self.n_particles, self.n_tracking_particles, self.resample, self.seed
        )
        ways = (build(self.settings, monte_carlo) for build in INFERENCES.values())
        if needs_sub_steps(self.settings, data):
            inner = next(way for way in ways if way.applies(None))
            return SubSteps(inner, self.settings.summary.step)
        way = next(way for way in ways if way.applies(data))
        if self.settings.n_lags == 1:
            return way
        if isinstance(way, KalmanInference) and (data is None or data.has_missing()):
            return CompanionInference(self.settings, monte_carlo)
        return LagsAsInputs(way, self.settings)

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces of a good size to work on."""
        return self.inference(data).chunks(data)

    def is_exact(self, data: Sequences) -> bool:
        """Tell whether `expect` is free of Monte Carlo error on this data."""
        return self.inference(data).is_exact

    def initialise(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Fit in closed form what can be, and wire the other hidden units at random."""
        if self.settings.is_integrated:
            return self._start_exact(data, rng)
        start = start_network(self.settings, self._parts, data, rng)
        if self.settings.has_measurement_noise and not self.settings.is_linear:
            return climb(self, start, data.thin(START_FRAMES), rng)
        return start

    def restart(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Start again: only hidden units give several optima, and those are drawn."""
        return self.initialise(data, rng)

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        """Return the log of eq. 27, and the sufficient statistics of eq. 51-52."""
        return self.inference(data).expect(params, data, draw)

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Return the log-likelihoods as a smooth function of parameters (eq. 29)."""
        return self.inference(data).surrogate(params, data, draw)

    def require_room_for_paths(self, data: Sequences) -> None:
        """Refuse data whose surrogates would not fit the memory limit together."""
        self.inference(data).require_room_for_surrogate(data)

    def maximise(self, params: NetworkParams, statistics: Statistics) -> NetworkParams:
        """Solve eq. 53, and update the noise and the first values."""
        first, hidden, step, measurement = self._parts
        steps = branch(statistics, "step")
        best = m_step.maximise(step, params.step, steps)
        return replace(
            params,
            first=first.maximise(params.first, branch(statistics, "first")),
            hidden=hidden.maximise(params.hidden, branch(statistics, "hidden")),
            step=stabilised(self.settings, best, steps, params.step),
            measurement=measurement.maximise(params.measurement, _errors(statistics)),
        )

    def log_prior(self, params: NetworkParams) -> float:
        """Add the log priors of the parts."""
        first, hidden, step, measurement = self._parts
        start = first.log_prior(params.first), hidden.log_prior(params.hidden)
        noise = measurement.log_prior(params.measurement)
        return sum((*start, step.log_prior(params.step), noise))

    def gradient(self, params: NetworkParams, statistics: Statistics) -> list[Array]:
        """Return eq. 28 and 50, for the parts in turn."""
        first, hidden, step, measurement = self._parts
        return [
            *first.gradient(params.first, branch(statistics, "first")),
            *hidden.gradient(params.hidden, branch(statistics, "hidden")),
            *step.gradient(params.step, branch(statistics, "step")),
            *measurement.gradient(params.measurement, _errors(statistics)),
        ]

    def move(self, params: NetworkParams, steps: Iterator[Array]) -> NetworkParams:
        """Step along the coordinates of `gradient`."""
        first, hidden, step, measurement = self._parts
        return replace(
            params,
            first=first.move(params.first, steps),
            hidden=hidden.move(params.hidden, steps),
            step=step.move(params.step, steps),
            measurement=measurement.move(params.measurement, steps),
        )

    def n_parameters(self, params: NetworkParams) -> int:
        """Count the free parameters of the parts."""
        first, hidden, step, measurement = self._parts
        start = first.n_parameters(params.first) + hidden.n_parameters(params.hidden)
        noise = measurement.n_parameters(params.measurement)
        return start + step.n_parameters(params.step) + noise

    def score(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the log of each sequence's density, or of an unbiased estimate."""
        return data.sum(self.inference(data).score_frames(params, data))

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the predictive log densities."""
        way = self.inference(data)
        inner = way.inner if isinstance(way, SubSteps | LagsAsInputs) else way
        if isinstance(inner, LinearisedInference) and inner.looks_ahead(params):
            return score_by_prefixes(partial(self.score, params), data)
        return way.score_frames(params, data)

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return each score's standard error, and its least effective sample size."""
        return self.inference(data).monte_carlo_error(params, data, n_repeats)

    def log_ratio(self, params: NetworkParams, data: Sequences) -> Array:
        """Return eq. 10, 16 or 27: the density relative to that without drift."""
        form = self.settings.form
        attributes = form.to_attributes(params.step)
        for name in form.drift_attributes:
            attributes[name] = np.zeros_like(attributes[name])
        brownian = replace(params, step=form.from_attributes(attributes))
        return self.score(params, data) - self.score(brownian, data)

    def drift_gradient(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Return eq. 20 or 28, summed over the sequences, in the data's units."""
        _, statistics = self.inference(data).expect(params, data, None)
        gradient = self._parts.step.drift_gradient(
            params.step, branch(statistics, "step")
        )
        return {name: values[0] for name, values in gradient.items()}

    def innovations(self, params: NetworkParams, data: Sequences) -> Array:
        """Return what each frame adds to eq. 22: its value, less that predicted."""
        form = self.settings.form
        predicted, _ = self.inference(data).filter(params, data)
        surprises = data.frames - form.restore(predicted)[:, : form.n_observed]
        surprises[data.positions < form.n_lags] *= 0.0  # a missing entry stays NaN
        return surprises

    def filter(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given it and its past."""
        _, moments = self.inference(data).filter(params, data)
        return _describe(self.settings, moments, data.frames)

    def smooth(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given the whole sequence."""
        moments = self.inference(data).smooth(params, data)
        return _describe(self.settings, moments, data.frames)

    def forecast(
        self, params: NetworkParams, data: Sequences, horizon: int
    ) -> Attributes:
        """Filter through the blank frames, and add the noise of measuring them."""
        result = self.filter(params, data)
        if isinstance(self.inference(data), LagsAsInputs):
            _simulate_moments(self, params, data, horizon, result)
        noise = self._parts.measurement.to_std(params.measurement)
        return result | {"std": np.hypot(result["std"], noise)}

    def impute(self, params: NetworkParams, data: Sequences) -> Array:
        """Fill in the smoothed mean."""
        mean = self.smooth(params, data)["mean"]
        return np.where(np.isnan(data.frames), mean, data.frames)

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Attributes]:
        """Filter one frame, in a way that will also serve whatever frames follow."""
        state, log_density, moments = self.inference(None).advance(params, state, frame)
        result = _describe(self.settings, moments, frame.frames[0])
        return state, result | {"log_density": log_density}

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None = None,
        first: Array | None = None,
    ) -> Array:
        """Simulate eq. 1-2; with the units' own dispersions unless others are given."""
        form = self.settings.form
        values = self.inference(None).sample(params, blank, rng, dispersion, first)
        if self.settings.has_measurement_noise:
            shape = len(values), form.n_observed
            values[:, : form.n_observed] += rng.normal(
                0, params.measurement**0.5, shape
            )
        return form.restore(values)[:, : form.n_observed]

    def to_attributes(self, params: NetworkParams) -> Attributes:
        """Express the network in the data's units."""
        step = self.settings.form.to_attributes(params.step)
        (first,) = self._parts.first.to_attributes(params.first)
        (hidden,) = self._parts.hidden.to_attributes(params.hidden)
        is_spread = not self.settings.has_exact_start
        return {
            **{name: values[0] for name, values in step.items()},
            **first_frame_to_attributes(first),
            "hidden_mean": hidden["means"][0],
            "hidden_std": np.sqrt(hidden["variances"][0]) * is_spread,
            "measurement_std": self._parts.measurement.to_std(params.measurement),
        }

    def from_attributes(self, attributes: Attributes) -> NetworkParams:
        """Invert `to_attributes`."""
        settings, parts = self.settings, self._parts
        is_spread = not settings.has_exact_start
        std = attributes["hidden_std"] if is_spread else parts.hidden.scale
        hidden = {
            "weights": np.ones(1),
            "means": attributes["hidden_mean"],
            "variances": std**2,
        }
        stacked = {name: values[None] for name, values in attributes.items()}
        return NetworkParams(
            parts.first.from_attributes([first_frame_from_attributes(attributes)]),
            parts.hidden.from_attributes([hidden]),
            settings.form.from_attributes(stacked),
            parts.measurement.from_std(attributes["measurement_std"]),
            settings,
            parts,
        )

    def _start_exact(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Start as with the held step, and improve on all that is not given."""
        settings = self.settings
        held = replace(self, settings=replace(settings, has_exact_step=False))
        # To freeze the biases would move the origin, so they are put back afterwards.
        frozen = settings.frozen | (settings.given.keys() - {"biases"})
        search = replace(self, settings=replace(settings, frozen=frozenset(frozen)))
        start = search.from_attributes(held.to_attributes(held.initialise(data, rng)))
        best = start_exact(search, start, data, rng)
        step = settings.with_given(best.step)
        return replace(best, step=step, settings=settings, parts=self._parts)

    @cached_property
    def _parts(self) -> NetworkParts:
        return NetworkParts.of(self.settings)


def sample_ahead(
    model: Network,
    params: NetworkParams,
    data: Sequences,
    horizon: int,
    n_paths: int,
    rng: np.random.Generator,
) -> Array:
    """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""
    tails, last = _tails(model, params, data, horizon, n_paths, rng)
    frames = model.sample(params, tails, rng, first=last)
    return frames.reshape(n_paths, horizon + 1, -1)[:, 1:]


def _simulate_moments(
    model: Network,
    params: NetworkParams,
    data: Sequences,
    horizon: int,
    out: Attributes,
) -> None:
    """Describe the blank frames by simulated paths, where a filter would hold lags."""
    n_paths = model.n_tracking_particles
    for stop, one in zip(data.offsets[1:], data.chunks(1), strict=True):
        rng, ahead = np.random.default_rng(model.seed), np.s_[stop - horizon : stop]
        tails, last = _tails(model, params, one, horizon, n_paths, rng)
        values = model.inference(None).sample(params, tails, rng, None, last)
        values = values.reshape(n_paths, horizon + 1, -1)[:, 1:]
        moments = Moments(values.mean(axis=0), values.var(axis=0))
        for name, rows in _describe(
            model.settings, moments, data.frames[ahead]
        ).items():
            out[name][ahead][1:] = rows[1:]  # the first step holds no blank frame


def _tails(
    model: Network,
    params: NetworkParams,
    data: Sequences,
    horizon: int,
    n_paths: int,
    rng: np.random.Generator,
) -> tuple[Sequences, Array]:
    """Return copies of one sequence's blank end, and draws of the state before it."""
    require_memory(float(n_paths) * (horizon + 1) * model.width, "This forecast")
    rows = np.arange(len(data.frames))
    past = data.gather(rows[:-horizon], np.array([len(rows) - horizon]))
    last = model.inference(None).draw_last(params, past, n_paths, rng)
    # Each path starts at the past's last frame, whose time and inputs it steps from.
    rows = np.tile(rows[-horizon - 1 :], n_paths)
    tails = data.gather(rows, np.full(n_paths, horizon + 1))
    tails.frames[:] = np.nan
    return tails, last


def _errors(statistics: Statistics) -> Statistics:
    """Return the statistics of the measurement noise, where there is any."""
    return branch(statistics, "measurement") if "measurement" in statistics else {}


def _describe(settings: NetworkSettings, moments: Moments, frames: Array) -> Attributes:
    """Take moments to the data's units; entries without noise stay as they are."""
    form, latent = settings.form, np.isnan(frames) | settings.has_measurement_noise
    d = form.n_observed
    mean, std = form.restore(moments.mean), form.scale * np.sqrt(moments.variance)
    return {
        "mean": np.where(latent, mean[..., :d], frames),
        "std": std[..., :d] * latent,
        "hidden_mean": mean[..., d:],
        "hidden_std": std[..., d:],
    }
