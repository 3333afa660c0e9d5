"""The diffusion network of Movellan, Mineiro and Williams (1999), as a `Model`.

The first frame is Gaussian, and so, independently of it, is the first value of the
hidden units. Every later frame is one step of `step`. Hidden units and missing entries
are integrated out by the particle filter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.model import Attributes, Evaluation, Statistics, remembered
from skdiffusion._core.network.paths import Paths
from skdiffusion._core.network.smc.batched import BatchedFilter
from skdiffusion._core.network.smc.batched_kernels import Noise, Sums
from skdiffusion._core.network.smc.general import RESAMPLE_BELOW, GeneralFilter
from skdiffusion._core.network.smc.general_kernels import Cloud, Law
from skdiffusion._core.network.start import start_network
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.noise import frame_keys, hashed, keyed_noise, turns
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sde import m_step
from skdiffusion._core.sde.settings import (
    NetworkSettings,
    first_frame_from_attributes,
    first_frame_to_attributes,
)
from skdiffusion._core.sde.standard_form import DRIFT_ATTRIBUTES
from skdiffusion._core.sde.step import StepParams
from skdiffusion._core.sequences import Sequences

_CHUNK_VALUES = 1 << 17  # particles times hidden units times frames


class NetworkParams(NamedTuple):
    """The first frame, the hidden units' first value, and the step."""

    first: MixtureParams
    hidden: MixtureParams
    step: StepParams


@dataclass(frozen=True)
class Network:
    """A diffusion network with hidden units.

    Attributes
    ----------
    n_particles : int
        For training and scores.
    n_tracking_particles : int
        For the means and standard deviations of single frames.
    """

    settings: NetworkSettings
    n_particles: int
    n_tracking_particles: int
    resample: bool
    seed: int

    @property
    def width(self) -> int:
        """About how many working values one frame takes, particles apart."""
        return 8 * self.settings.form.n_units

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces whose particles fit the cache."""
        n_values = self.n_particles * max(self.settings.n_hidden, 1)
        n_frames = max(_CHUNK_VALUES // n_values, 1)
        return (
            data.batches(4 * n_frames) if data.is_regular() else data.chunks(n_frames)
        )

    def is_exact(self, data: Sequences) -> bool:
        """Tell whether nothing that is latent is also random."""
        settings = self.settings
        hidden = settings.n_hidden == 0 or (
            settings.is_quiet and settings.has_exact_start
        )
        return hidden and not data.has_missing()

    def initialise(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Fit the observable units in closed form, and wire hidden units at random."""
        first, step = start_network(self.settings, data, rng)
        return NetworkParams(first, self.settings.hidden_start.start(), step)

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        """Return the log of eq. 27, and the statistics of eq. 51-52."""
        if data.is_regular() and self.resample and not self.settings.is_quiet:
            return self._expect_regular(params, data, draw)
        scores, paths, log_shares = self._draw_paths(params, data, draw)
        return scores, self._statistics(params, paths, log_shares, data.weights)

    def surrogate(
        self, params: NetworkParams, data: Sequences, draw: int
    ) -> Callable[[NetworkParams], tuple[Array, Callable[[Array], Statistics]]]:
        """Store unresampled paths, and return eq. 27 on them as a smooth function.

        The paths' proposal density stays that of `params` (eq. 29). The function
        returns the log-likelihoods, and a map from their weights to their statistics.
        """
        self.require_room_for_paths(data)
        run = replace(self._filter(params, data), resample=False)
        scores, values, log_shares = run.paths(self.seed, self.n_particles, draw)
        join = partial(
            Paths.from_values, run.form, data, run.frames, run.gaps, run.units
        )
        paths = join(values)
        log_importance = scores[:, None] + log_shares - self._log_joint(params, paths)

        def estimate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
            own, settings = paths, self.settings
            if settings.is_quiet:  # such hidden paths follow from the parameters
                again = self._filter(at, data).replayed(
                    values, settings.has_exact_start
                )
                own = join(again)
            log_weights = log_importance + self._log_joint(at, own)
            scores = logsumexp(log_weights, axis=1)
            log_shares = log_weights - scores[:, None]
            return scores, partial(self._statistics, at, own, log_shares)

        return estimate

    def require_room_for_paths(self, data: Sequences) -> None:
        """Refuse to hold the paths of more frames than fit the memory limit."""
        n_latent = self.settings.n_hidden + np.isnan(data.frames).any(axis=0).sum()
        n_paths = 1 if self.is_exact(data) else self.n_particles
        require_memory(
            len(data.frames) * n_paths * (9.0 * n_latent + self.settings.form.n_units),
            f"Holding {n_paths} paths through {len(data.frames)} frames",
        )

    def maximise(self, params: NetworkParams, statistics: Statistics) -> NetworkParams:
        """Solve eq. 53, and update the noise and the first values."""
        return NetworkParams(
            self._first.maximise(params.first, statistics["first"]),
            self.settings.hidden_start.maximise(params.hidden, statistics["hidden"]),
            m_step.maximise(self.settings.learner, params.step, statistics["step"]),
        )

    def log_prior(self, params: NetworkParams) -> float:
        """Add the log priors of the three parts."""
        return sum(part.log_prior(own) for _, part, own in self._parts(params))

    def gradient(self, params: NetworkParams, statistics: Statistics) -> list[Array]:
        """Return eq. 28 and 50, for the three parts in turn."""
        return [
            array
            for name, part, own in self._parts(params)
            for array in part.gradient(own, statistics[name])
        ]

    def move(self, params: NetworkParams, steps: Iterator[Array]) -> NetworkParams:
        """Step along the coordinates of `gradient`."""
        return NetworkParams(*(p.move(own, steps) for _, p, own in self._parts(params)))

    def n_parameters(self, params: NetworkParams) -> int:
        """Count the free parameters of the three parts."""
        return sum(part.n_parameters(own) for _, part, own in self._parts(params))

    def score(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the log of an unbiased estimate of each sequence's density."""
        return data.sum(self.score_frames(params, data))

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the predictive log densities."""
        if data.is_regular():
            return self._run_regular(params, data, None)[0]
        is_complete = data.sum(np.isnan(data.frames).sum(axis=1)) == 0
        if data.times is not None or not is_complete.any():
            run = self._filter(params, data)
            return run.track(self.seed, self.n_particles).log_frames
        # The two filters round differently, so a sequence's company must not choose.
        log_frames = np.empty(len(data.frames))
        for own in is_complete, ~is_complete:
            part = data.take(np.flatnonzero(own))
            log_frames[data.per_frame(own)] = self.score_frames(params, part)
        return log_frames

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return the scores' spread over fresh noise, and the least sample sizes."""
        run = self._filter(params, data)
        records = [
            run.track(self.seed, self.n_particles, repeat=repeat)
            for repeat in range(n_repeats)
        ]
        scores = np.array([data.sum(record.log_frames) for record in records])
        least = np.minimum.reduceat(records[0].sample_sizes, data.starts)
        copies = self.n_particles / run.n_needed(self.n_particles)
        return (scores - scores[0]).std(axis=0, ddof=1), copies * least

    def log_ratio(self, params: NetworkParams, data: Sequences) -> Array:
        """Return eq. 10, 16 or 27: the density relative to that without drift."""
        form = self.settings.form
        attributes = form.to_attributes(params.step)
        for name in DRIFT_ATTRIBUTES:
            attributes[name] = np.zeros_like(attributes[name])
        brownian = params._replace(step=form.from_attributes(attributes))
        return self.score(params, data) - self.score(brownian, data)

    def drift_gradient(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Return eq. 20 or 28, summed over the sequences, in the data's units."""
        learner, step = self.settings.learner, params.step
        _, paths, log_shares = self._draw_paths(params, data, None)
        statistics = self._statistics(params, paths, log_shares, data.weights)
        by_rates, by_drive, by_log_std = learner.likelihood_gradient(
            step, learner.grams(statistics["step"], pseudo_counts=False)
        )
        by_rates = by_rates + learner.through_held(step, by_drive, by_log_std)
        gradient = learner.form.gradient_to_attributes(step, by_rates, by_drive)
        return {name: values[0] for name, values in gradient.items()}

    def innovations(self, params: NetworkParams, data: Sequences) -> Array:
        """Return what each frame adds to eq. 22: its value, less that predicted."""
        predicted = self._moments(params, data)[:, 0]
        surprises = data.frames - self._describe(predicted, predicted * 0)["mean"]
        surprises[data.starts] *= 0.0
        return surprises

    def filter(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given it and its past."""
        moments = self._moments(params, data)
        return self._describe(moments[:, 1], moments[:, 2], data.frames)

    def smooth(self, params: NetworkParams, data: Sequences) -> Attributes:
        """Describe each frame's units, given the whole sequence."""
        n_frames = max(16 * _CHUNK_VALUES // self.n_tracking_particles, 1)
        n_frames = max(n_frames // self.settings.form.n_units, 1)
        means, variances = [], []
        for chunk in data.chunks(n_frames):
            run = self._filter(params, chunk)
            _, values, log_shares = run.paths(self.seed, self.n_tracking_particles)
            shares = chunk.per_frame(np.exp(log_shares))[:, None]
            mean, variance = run.frames.copy(), np.zeros(run.frames.shape)
            mean[:, run.units] = (shares @ values)[:, 0]
            values -= mean[:, None, run.units]
            variance[:, run.units] = (shares @ np.square(values, out=values))[:, 0]
            means.append(mean)
            variances.append(variance)
        return self._describe(np.vstack(means), np.vstack(variances), data.frames)

    def forecast(
        self, params: NetworkParams, data: Sequences, horizon: int
    ) -> Attributes:
        """Filter through the blank frames."""
        return self.filter(params, data)

    def impute(self, params: NetworkParams, data: Sequences) -> Array:
        """Fill in the smoothed mean."""
        return self.smooth(params, data)["mean"]

    def advance(
        self, params: NetworkParams, state: Any, frame: Sequences
    ) -> tuple[Any, Attributes]:
        """Filter one frame. The state is the cloud, the last frame and its position."""
        units = np.arange(self.settings.form.n_units)
        n_particles = self.n_tracking_particles
        if state is None:
            run, position = self._filter(params, frame), -1
            run.require_room(n_particles)
            cloud = Cloud(np.zeros((len(units), n_particles)), np.zeros(n_particles))
        else:
            (values, log_weights), previous, position = state
            run = self._filter(params, Sequences(**previous).followed_by(frame))
            cloud = Cloud(values.copy(), log_weights.copy())
        keys = hashed(hashed(0, self.seed), max(position, 0) + run.data.positions)
        evidence = run.evidence(self.seed, keys, n_particles, units)
        record = run.run(evidence, cloud, moments=True, resume=state is not None)
        _, mean, variance = record.moments[-1]
        result = self._describe(mean, variance, frame.frames[0])
        result["log_density"] = record.log_frames[-1]
        return (tuple(cloud), vars(frame), position + 1), result

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None = None,
    ) -> Array:
        """Simulate eq. 1-2; with the units' own dispersions unless others are given."""
        form, run = self.settings.form, self._filter(params, blank)
        if dispersion is not None:
            correlation = form.to_attributes(params.step)["correlation"]
            (noise,) = form.noise(params.step.rates, dispersion, correlation)
            run = replace(run, law=run.law._replace(noise=noise))
        values = form.center + form.scale * run.simulate(rng)
        return values[:, : form.n_observed]

    def to_attributes(self, params: NetworkParams) -> Attributes:
        """Express the network in the data's units."""
        settings = self.settings
        step = settings.form.to_attributes(params.step)
        (hidden,) = settings.hidden_start.to_attributes(params.hidden)
        return {
            **{name: values[0] for name, values in step.items()},
            **first_frame_to_attributes(self._first.to_attributes(params.first)[0]),
            "hidden_mean": hidden["means"][0],
            "hidden_std": np.sqrt(hidden["variances"][0])
            * (not settings.has_exact_start),
        }

    def from_attributes(self, attributes: Attributes) -> NetworkParams:
        """Invert `to_attributes`."""
        settings = self.settings
        hidden = {
            "weights": np.ones(1),
            "means": attributes["hidden_mean"],
            "variances": (
                settings.hidden_start.scale
                if settings.has_exact_start
                else attributes["hidden_std"]
            )
            ** 2,
        }
        stacked = {name: values[None] for name, values in attributes.items()}
        return NetworkParams(
            self._first.from_attributes([first_frame_from_attributes(attributes)]),
            settings.hidden_start.from_attributes([hidden]),
            settings.form.from_attributes(stacked),
        )

    @cached_property
    def _first(self) -> Mixtures:
        return self.settings.first_frame(1)

    def _parts(self, params: NetworkParams) -> Iterator[tuple[str, Any, Any]]:
        parts = self._first, self.settings.hidden_start, self.settings.learner
        return zip(params._fields, parts, params, strict=True)

    def _run_regular(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Sums, Evaluation]:
        """Filter on noise that sequences share, or for a `draw` of training paths."""
        h, is_shared, longest = self.settings.n_hidden, draw is None, data.lengths.max()
        is_random = self._law(params).is_random[self.settings.form.n_observed :].any()
        n_particles = self.n_particles if is_random else 1
        require_memory(
            n_particles
            * (2.0 * h + 4)
            * (4 * WIDTH + len(data.frames) * (not is_shared)),
            f"Following n_particles={n_particles} through {len(data.frames)} frames",
        )
        if is_shared:
            keys = hashed(hashed(0, self.seed), np.arange(longest))
            tried = np.zeros(0, dtype=np.int64)
        else:
            keys = frame_keys(data, self.seed, draw)
            tried = turns(self.seed, draw, longest, n_particles)
        noise = keyed_noise(self.seed, keys, np.arange(h), n_particles)
        log_frames, sums = self._regular(params).run(
            data,
            Noise(*noise, tried, is_shared),
            n_particles,
            RESAMPLE_BELOW * self.resample,
            paths=not is_shared,
        )
        first = self._first.evaluate_frames(params.first, data.frames[data.starts])
        log_frames[data.starts] = np.fmax(first.log_density[0], -np.inf)
        return log_frames, sums, first

    def _expect_regular(
        self, params: NetworkParams, data: Sequences, draw: int
    ) -> tuple[Array, Statistics]:
        form = self.settings.form
        log_frames, sums, first = self._run_regular(params, data, draw)
        starts = sums.first.reshape(-1, sums.first.shape[-1])
        values = form.scale[form.n_observed :] * starts[:, :-1]
        hidden = self.settings.hidden_start.evaluate_frames(params.hidden, values)
        shares = starts[:, -1] * data.weights.repeat(sums.first.shape[1])
        return data.sum(log_frames), {
            "first": first.accumulate(data.weights[None]),
            "hidden": hidden.accumulate(shares[None]),
            "step": {0: self._regular(params).gram(data, sums)},
        }

    @remembered
    def _regular(self, params: NetworkParams) -> BatchedFilter:
        return BatchedFilter(self.settings.form, params.step, self._law(params))

    def _filter(self, params: NetworkParams, data: Sequences) -> GeneralFilter:
        settings, law, drive = self.settings, self._law(params), params.step.drive[0]
        step = settings.summary.step
        return GeneralFilter(settings.form, law, drive, data, step, self.resample)

    @remembered
    def _law(self, params: NetworkParams) -> Law:
        settings, form, step = self.settings, self.settings.form, params.step
        n, d = form.n_units, form.n_observed
        first = first_frame_to_attributes(self._first.to_attributes(params.first)[0])
        covariance = np.zeros((n, n))
        covariance[:d, :d] = first["initial_covariance"]
        covariance /= outer(form.scale, form.scale)
        if not settings.has_exact_start:
            covariance[d:, d:] = np.diag(params.hidden.covariances.ravel())
        return Law(
            step.rates[0].copy(),
            step.drive[0, :, :n].copy(),
            step.noise[0] * ~form.quiet,
            np.append(form.standardise(first["initial_mean"]), params.hidden.means),
            covariance,
            form.is_linear,
            form.offset,
            form.gain,
        )

    def _draw_paths(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Paths, Array]:
        run = self._filter(params, data)
        self.require_room_for_paths(data)
        scores, values, log_shares = run.paths(self.seed, self.n_particles, draw)
        paths = Paths.from_values(
            run.form, data, run.frames, run.gaps, run.units, values
        )
        return scores, paths, log_shares

    def _first_values(self, params: NetworkParams, paths: Paths) -> tuple[Any, Any]:
        """Evaluate the paths' first frames and their hidden units' first values."""
        form, d = self.settings.form, self.settings.form.n_observed
        values = form.center + form.scale * paths.first.reshape(-1, form.n_units)
        return (
            self._first.evaluate_frames(params.first, values[:, :d]),
            self.settings.hidden_start.evaluate_frames(params.hidden, values[:, d:]),
        )

    def _log_joint(self, params: NetworkParams, paths: Paths) -> Array:
        first, hidden = self._first_values(params, paths)
        start = (first.log_density + hidden.log_density).reshape(paths.first.shape[:2])
        return start + paths.log_density(params.step)

    def _statistics(
        self, params: NetworkParams, paths: Paths, log_shares: Array, weights: Array
    ) -> Statistics:
        if self.settings.is_quiet:
            paths = paths.with_adjoint(params.step, self.settings.has_exact_start)
        shares = np.exp(log_shares)
        first, hidden = self._first_values(params, paths)
        own = (shares * weights[:, None]).reshape(1, -1)
        return {
            "first": first.accumulate(own),
            "hidden": hidden.accumulate(own),
            "step": paths.grams(shares, weights),
        }

    def _moments(self, params: NetworkParams, data: Sequences) -> Array:
        run = self._filter(params, data)
        return run.track(self.seed, self.n_tracking_particles, moments=True).moments

    def _describe(
        self, mean: Array, variance: Array, frames: Array | float = np.nan
    ) -> Attributes:
        """Take moments to the data's units, where observed entries stay as they are."""
        form, d = self.settings.form, self.settings.form.n_observed
        mean = form.center + form.scale * mean
        std, missing = form.scale * np.sqrt(variance), np.isnan(frames)
        return {
            "mean": np.where(missing, mean[..., :d], frames),
            "std": std[..., :d] * missing,
            "hidden_mean": mean[..., d:],
            "hidden_std": std[..., d:],
        }
