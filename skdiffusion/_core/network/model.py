"""The diffusion network of Movellan, Mineiro and Williams (1999), as a `Model`.

The first frame is Gaussian, and so, independently of it, is the first value of the
hidden units. Every later frame is one step of `sde.step`. The network learns from
sufficient statistics, and leaves the integral over all that is latent to `infer`.

Frames have the shape (n_frames, n_observed). Arrays over all ``n_units`` have the
observable units first, and the hidden ones after them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, FilterState, Statistics, branch
from skdiffusion._core.network import infer
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.starts.default import start_default
from skdiffusion._core.network.starts.network import start_network
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

_VALUES_PER_UNIT = 8  # about, in a frame's rows, its drive and its moments
# What an iteration of the default network must gain, in nats an entry. That of a linear
# fit is times the root of the number of frames, since more of them cost more time.
_TRAINED_GAIN, _LINEAR_GAIN = 1e-2, 3e-6


@dataclass(frozen=True)
class Network:
    """A diffusion network. `Model` describes the methods that it shares with an HMM.

    The default network's start completes the settings, so training follows those of
    the parameters.
    """

    settings: NetworkSettings

    @property
    def width(self) -> int:
        """About how many working values one frame takes, particles apart."""
        form = self.settings.form
        return _VALUES_PER_UNIT * (form.n_units + form.n_lagged)

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces of a good size to work on."""
        return infer.chunks(self.settings, data)

    def is_exact(self, data: Sequences) -> bool:
        """Tell whether `expect` is free of Monte Carlo error on this data."""
        return infer.is_exact(self.settings, data)

    def initialise(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Return a start. Only hidden units give several optima; they are drawn."""
        start = start_default if self.settings.search else start_network
        return start(NetworkLearner(self.settings), data, rng)

    restart = initialise
    expect = staticmethod(infer.expect)
    score = staticmethod(infer.score)
    score_frames = staticmethod(infer.score_frames)
    monte_carlo_error = staticmethod(infer.monte_carlo_error)
    surrogate = staticmethod(infer.surrogate)

    def tolerance(self, params: NetworkParams) -> float | None:
        """Let little be enough for the default network, whose start does most."""
        settings = params.settings
        if settings.search is None:
            return None
        is_trained = settings.n_fast_units or settings.horizon > 1
        d, n_frames = len(settings.summary.scale), settings.summary.n_frames
        return d * (_TRAINED_GAIN if is_trained else _LINEAR_GAIN * n_frames**0.5)

    def maximise(self, params: NetworkParams, statistics: Statistics) -> NetworkParams:
        """Take the M-step."""
        return params.learner.maximise(params, statistics)

    def log_prior(self, params: NetworkParams) -> float:
        """Return the log density of the prior."""
        return params.learner.log_prior(params)

    def gradient(self, params: NetworkParams, statistics: Statistics) -> list[Array]:
        """Differentiate the objective."""
        return params.learner.gradient(params, statistics)

    def move(self, params: NetworkParams, steps: Iterator[Array]) -> NetworkParams:
        """Step along the coordinates of `gradient`."""
        return params.learner.move(params, steps)

    def n_parameters(self, params: NetworkParams) -> int:
        """Count the free parameters."""
        return params.learner.n_parameters(params)

    def require_room_for_paths(self, data: Sequences) -> None:
        """Refuse data whose surrogates would not fit the memory limit together."""
        infer.require_room_for_paths(self.settings, data)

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
        free = NetworkLearner(replace(params.settings, horizon=1))  # holds no drift
        steps = branch(
            infer.expect(replace(params, learner=free), data, None)[1], "step"
        )
        gradient = params.learner.step.drift_gradient(params.step, steps)
        gradient = {name: values[0] for name, values in gradient.items()}
        return gradient | params.learner.named_gains(gradient["input_gains"])

    def innovations(self, params: NetworkParams, data: Sequences) -> Array:
        """Return what each frame adds to eq. 22: its value, less that predicted."""
        form, predicted = self.settings.form, infer.moments(params, data, "filter")[0]
        surprises = data.frames - form.restore(predicted)[:, : form.n_observed]
        surprises[data.positions < form.n_lags] *= 0.0  # a missing entry stays NaN
        return surprises

    def residuals(
        self, params: NetworkParams, data: Sequences, uniforms: Sequence[Array]
    ) -> Array:
        """Return each entry's error of prediction, over its standard deviation."""
        if not self.is_exact(data):
            raise ValueError(
                "residuals needs exact scores, and this network estimates those of X "
                'by particles. Use activation="linear" with a constant dispersion, or '
                "no hidden units on complete frames."
            )
        errors = infer.standardised_errors(params, data)
        errors[data.positions < self.settings.n_lags] = np.nan
        return errors

    def filter(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given it and its past."""
        return self._describe(infer.moments(params, data, "filter"), data.frames)

    def smooth(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given the whole sequence."""
        return self._describe(infer.moments(params, data, "smooth"), data.frames)

    def forecast(
        self, params: NetworkParams, data: Sequences, horizon: int
    ) -> Attributes:
        """Filter through the blank frames, and add the noise of measuring them."""
        settings, moments = self.settings, infer.moments(params, data, "filter")
        if infer.holds_lags(settings):  # which would leave the blank frames unread
            n_paths = settings.n_tracking_particles
            for stop, one in zip(data.offsets[1:], data.chunks(1), strict=True):
                rng = np.random.default_rng(settings.seed)
                later = self._ahead(params, one, horizon, n_paths, rng)[:, 1:]
                moments[1:, stop - horizon + 1 : stop] = later.mean(0), later.var(0)
        result = self._describe(moments, data.frames)
        noise = params.learner.measurement.to_std(params.measurement)
        return result | {"std": np.hypot(result["std"], noise)}

    def impute(self, params: NetworkParams, data: Sequences) -> Array:
        """Fill in the smoothed mean."""
        mean = self.smooth(params, data)["mean"]
        return np.where(np.isnan(data.frames), mean, data.frames)

    def advance(
        self, params: NetworkParams, state: FilterState | None, block: Sequences
    ) -> tuple[FilterState, Attributes]:
        """Filter the next frames, by an engine that will serve whatever follows."""
        state, log_density, moments = infer.advance(params, state, block)
        result = self._describe(moments, block.frames)
        return state, result | {"log_density": log_density}

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None = None,
    ) -> Array:
        """Simulate eq. 1-2; with the units' own dispersions unless others are given."""
        return self._measure(params, infer.sample(params, blank, rng, dispersion), rng)

    def sample_ahead(
        self,
        params: NetworkParams,
        data: Sequences,
        horizon: int,
        n_paths: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""
        return self._measure(
            params, self._ahead(params, data, horizon, n_paths, rng), rng
        )

    def _ahead(
        self,
        params: NetworkParams,
        data: Sequences,
        horizon: int,
        n_paths: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the same for all units, in internal units."""
        require_memory(float(n_paths) * (horizon + 1) * self.width, "This forecast")
        n_past = len(data.frames) - horizon
        # Each path starts at the past's last frame, with its time and its inputs.
        rows = np.tile(np.arange(n_past - 1, len(data.frames)), n_paths)
        tails = data.gather(rows, np.full(n_paths, horizon + 1))
        units = infer.sample(params, tails, rng, past=data.piece(0, n_past))
        return units.reshape(n_paths, horizon + 1, -1)[:, 1:]

    def _measure(
        self, params: NetworkParams, units: Array, rng: np.random.Generator
    ) -> Array:
        """Return the frames that show some states."""
        frames = self.settings.form.restore(units)[..., : len(params.measurement)]
        if self.settings.has_measurement_noise:
            std = params.learner.measurement.to_std(params.measurement)
            frames = frames + rng.normal(0, std, frames.shape)
        return frames

    def _describe(self, moments: Array, frames: Array) -> Attributes:
        """Take moments to the data's units; entries without noise stay as they are."""
        form, d = self.settings.form, frames.shape[-1]
        latent = np.isnan(frames) | self.settings.has_measurement_noise
        mean, std = form.restore(moments[-2]), form.scale * np.sqrt(moments[-1].clip(0))
        return {
            "mean": np.where(latent, mean[..., :d], frames),
            "std": std[..., :d] * latent,
            "hidden_mean": mean[..., d:],
            "hidden_std": std[..., d:],
        }
