"""Inference by particles, and the choice between the two filters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics, add
from skdiffusion._core.network.inference import Moments, MonteCarlo, Surrogate
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import require_room_for_paths
from skdiffusion._core.network.smc.batched import BatchedFilter
from skdiffusion._core.network.smc.general import GeneralFilter
from skdiffusion._core.network.smc.general_kernels import (
    MEAN,
    PREDICTED,
    VARIANCE,
    Cloud,
)
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

_CHUNK_VALUES = 1 << 17  # particles times hidden units times frames: a MiB, for cache
_BATCHED_CHUNKS = 16  # the batched filter keeps a history of one batch only
_MOST_LANES = 32  # of a vector, on any machine
_SMOOTHING_CHUNKS = 16  # its many particles would leave too few frames to a chunk


@dataclass(frozen=True)
class ParticleInference:
    """Sequential Monte Carlo; `Inference` describes the methods."""

    settings: NetworkSettings
    monte_carlo: MonteCarlo
    is_exact = False

    def applies(self, data: Sequences | None) -> bool:
        """Tell that particles serve any network, on any data."""
        return True

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces whose particles fit the cache."""
        n_values = self.monte_carlo.n_particles * max(self.settings.n_hidden, 1)
        n_frames = max(_CHUNK_VALUES // n_values, 1)
        if self._can_batch(data):
            # Where lengths are equal, whole batches leave no lane idle.
            n_frames *= _BATCHED_CHUNKS
            batch = _MOST_LANES * len(data.frames) // len(data)
            return data.batches(n_frames // batch * batch or n_frames)
        return data.chunks(n_frames)

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the predictive log densities, whose sum is the log of eq. 27."""
        if self._can_batch(data):
            return self._score_batched(params, data)
        if not (kinds := self._kinds(data)):
            return self._score_general(params, data)
        log_frames = np.empty(len(data.frames))
        for chosen, part in kinds:
            log_frames[data.per_frame(chosen)] = self.score_frames(params, part)
        return log_frames

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return the scores' spread over fresh noise, and the least sample sizes."""
        run = GeneralFilter(params, data, self.monte_carlo)
        n_particles = self.monte_carlo.n_particles
        records = [run.track(n_particles, repeat=i) for i in range(n_repeats)]
        scores = np.array([data.sum(record.log_frames) for record in records])
        least = np.minimum.reduceat(records[0].sample_sizes, data.starts)
        copies = n_particles / run.n_needed(n_particles)
        return (scores - scores[0]).std(axis=0, ddof=1), copies * least

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return the log of eq. 27, and the sufficient statistics of eq. 51-52."""
        # The batched backward pass always tries other ancestors. That needs noise in
        # the hidden units, and it is no part of plain importance sampling.
        mixes = self.monte_carlo.resample and not self.settings.is_quiet
        if draw is not None and mixes:
            if self._can_batch(data):
                return BatchedFilter(params, data, self.monte_carlo).expect(draw)
            if kinds := self._kinds(data):
                scores, total = np.empty(len(data)), Statistics()
                for chosen, part in kinds:
                    scores[chosen], statistics = self.expect(params, part, draw)
                    total = add(total, statistics)
                return scores, total
        self.require_room_for_surrogate(data)  # which holds the same paths
        run = GeneralFilter(params, data, self.monte_carlo)
        scores, values, log_shares = run.draw_paths(self.monte_carlo.n_particles, draw)
        return scores, run.joined(values).statistics(params, log_shares, data.weights)

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Store unresampled paths, and return eq. 27 on them as a smooth function.

        The paths' proposal density stays that of `params` (eq. 29).
        """
        self.require_room_for_surrogate(data)
        run = GeneralFilter(params, data, self.monte_carlo._replace(resample=False))
        scores, values, log_shares = run.draw_paths(self.monte_carlo.n_particles, draw)
        stored = run.joined(values)
        log_importance = scores[:, None] + log_shares - stored.log_joint(params)

        def estimate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
            paths = stored
            if self.settings.is_quiet:  # such hidden paths follow from the parameters
                again = GeneralFilter(at, data, self.monte_carlo).replayed(values)
                paths = run.joined(again)
            log_weights = log_importance + paths.log_joint(at)
            scores = logsumexp(log_weights, axis=1)
            return scores, partial(paths.statistics, at, log_weights - scores[:, None])

        return estimate

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Refuse to hold the paths of more frames than fit the memory limit."""
        require_room_for_paths(self.settings.form, data, self.monte_carlo.n_particles)

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Average over the particles of each frame."""
        run = GeneralFilter(params, data, self.monte_carlo)
        moments = run.track(self.monte_carlo.n_tracking_particles, moments=True).moments
        return moments[:, PREDICTED], Moments(moments[:, MEAN], moments[:, VARIANCE])

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Average over whole paths (eq. 24, 30)."""
        n_particles = self.monte_carlo.n_tracking_particles
        n_frames = max(_SMOOTHING_CHUNKS * _CHUNK_VALUES // n_particles, 1)
        means, variances = [], []
        for chunk in data.chunks(max(n_frames // self.settings.form.n_units, 1)):
            run = GeneralFilter(params, chunk, self.monte_carlo)
            _, values, log_shares = run.draw_paths(n_particles)
            shares = chunk.per_frame(np.exp(log_shares))[:, None]
            mean, variance = run.frames.copy(), np.zeros(run.frames.shape)
            mean[:, run.units] = (shares @ values)[:, 0]
            values -= mean[:, None, run.units]
            variance[:, run.units] = (shares @ np.square(values, out=values))[:, 0]
            means.append(mean)
            variances.append(variance)
        return Moments(np.vstack(means), np.vstack(variances))

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter one frame. The state is the cloud, the last frame and its position."""
        if state is None:
            cloud, data, first = None, frame, 0
        else:
            arrays, previous, first = state
            cloud, data = Cloud(*arrays), Sequences(**previous).followed_by(frame)
        after, record = GeneralFilter(params, data, self.monte_carlo).resume(
            cloud, first
        )
        state = tuple(after), vars(frame), first + len(data.frames) - 1
        last = record.moments[-1]
        return state, record.log_frames[-1], Moments(last[MEAN], last[VARIANCE])

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw from the filter's last particles."""
        cloud, _ = GeneralFilter(params, past, self.monte_carlo).resume(None, 0)
        shares = softmax(cloud.log_weights)
        return cloud.values.T[rng.choice(len(shares), n, p=shares)]

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None,
        first: Array | None = None,
    ) -> Array:
        """Simulate eq. 1-2, as one particle that no observation clamps."""
        form, law = self.settings.form, params.law
        if dispersion is not None:
            correlation = form.to_attributes(params.step)["correlation"]
            (noise,) = form.noise(params.step.rates, dispersion, correlation)
            law = law._replace(noise=noise)
        return GeneralFilter(params, blank, self.monte_carlo).simulate(law, rng, first)

    def _score_batched(self, params: NetworkParams, data: Sequences) -> Array:
        return BatchedFilter(params, data, self.monte_carlo).score_frames()

    def _score_general(self, params: NetworkParams, data: Sequences) -> Array:
        run = GeneralFilter(params, data, self.monte_carlo)
        return run.track(self.monte_carlo.n_particles).log_frames

    def _kinds(self, data: Sequences) -> list[tuple[Array, Sequences]]:
        """Part the sequences that can be batched, if any can, from the others.

        The two filters round differently, so a sequence's company must not choose.
        """
        is_complete = data.sum(np.isnan(data.frames).sum(axis=1)) == 0
        first = np.flatnonzero(is_complete)[:1]
        if not (len(first) and self._can_batch(data.take(first))):
            return []
        return [(m, data.take(np.flatnonzero(m))) for m in (is_complete, ~is_complete)]

    def _can_batch(self, data: Sequences) -> bool:
        settings = self.settings
        is_plain = not (settings.has_state_dispersion or settings.has_measurement_noise)
        return is_plain and data.is_regular()
