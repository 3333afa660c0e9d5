"""Which results of a logistic network come from its Gaussian approximation."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics, add
from skdiffusion._core.network.inference import Moments
from skdiffusion._core.network.linearised.batched import write_twists
from skdiffusion._core.network.linearised.smoother import Smoother
from skdiffusion._core.network.linearised.twisted import TwistedFilter
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.smc.batched import BatchedFilter
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.sequences import Sequences

_CHUNK_VALUES = 1 << 20  # in the covariances of a chunk's pairs
# In nats a frame. Here 20 blind particles miss a score of 50 frames by about one, and
# looking ahead, which cuts that tenfold, is worth several times their cost.
_BLIND_INFORMATION = 0.25


class LinearisedInference(ParticleInference):
    """Particles, with linearisation to fill gaps and, where they need it, to steer."""

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether the network is logistic, and nothing asks for particles."""
        settings = self.settings
        is_plain = not (settings.is_quiet or settings.has_state_dispersion)
        wants_paths = settings.forces_particles or not self.monte_carlo.resample
        return is_plain and not (settings.is_linear or wants_paths)

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return the scores' spread over fresh noise, and the least sample sizes."""
        if not self.looks_ahead(params):
            return super().monte_carlo_error(params, data, n_repeats)
        errors, sizes = [], []
        for run in _smoothers(params, data):
            particles = TwistedFilter(run, self.monte_carlo)
            records = [particles.run(repeat) for repeat in range(n_repeats)]
            scores = np.array([run.data.sum(log_frames) for log_frames, _ in records])
            errors.append(scores.std(axis=0, ddof=1))
            sizes.append(np.minimum.reduceat(records[0][1], run.data.starts))
        return np.concatenate(errors), np.concatenate(sizes)

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Linearise the sequences with missing entries, which paths bridge poorly."""
        has_holes = data.sum(np.isnan(data.frames).sum(axis=1)) > 0
        moments = np.empty((2, len(data.frames), self.settings.form.n_units))
        for chosen, way in (has_holes, _smooth), (~has_holes, super().smooth):
            if chosen.any():
                part = data.take(np.flatnonzero(chosen))
                moments[:, data.per_frame(chosen)] = way(params, part)
        return Moments(*moments)

    def _score_batched(self, params: NetworkParams, data: Sequences) -> Array:
        steer = write_twists if self.looks_ahead(params) else None
        return BatchedFilter(params, data, self.monte_carlo, steer).score_frames()

    def _score_general(self, params: NetworkParams, data: Sequences) -> Array:
        if not self.looks_ahead(params):
            return super()._score_general(params, data)
        runs = _smoothers(params, data)
        return np.concatenate(
            [TwistedFilter(r, self.monte_carlo).run()[0] for r in runs]
        )

    def looks_ahead(self, params: NetworkParams) -> bool:
        """Tell whether blind particles, which cost far less, would score poorly."""
        is_noisy = self.settings.has_measurement_noise
        return is_noisy or params.hidden_information > _BLIND_INFORMATION


class NoisyInference(LinearisedInference):
    """With measurement noise: all moments by linearisation, scores by its particles."""

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether the network is logistic, and is seen through noise."""
        return self.settings.has_measurement_noise and not self.settings.is_linear

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces whose covariances take little room."""
        return _pieces(data, self.settings.form.n_units)

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return approximate log-likelihoods and statistics."""
        scores, total = [], Statistics()
        for run in _smoothers(params, data):
            track = run.smooth(run.filter())
            scores.append(run.data.sum(track.log_frames))
            total = add(total, run.statistics(track))
        return np.concatenate(scores), total

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Return the Gaussian smoother's moments."""
        return _smooth(params, data)

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Return the Gaussian filter's predictions and moments."""
        parts = []
        for run in _smoothers(params, data):
            track = run.filter()
            parts.append((track.predicted, *run.moments(track)))
        predicted, mean, variance = map(np.vstack, zip(*parts, strict=True))
        return predicted, Moments(mean, variance)

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter one frame. The state is the last pair, and the last frame."""
        if state is None:
            pair, data = None, frame
        else:
            pair, previous = state
            data = Sequences(**previous).followed_by(frame)
        run = Smoother(params, data)
        track = run.filter(pair)
        mean, variance = run.moments(track)
        state = (track.means[-1], track.covariances[-1]), vars(frame)
        return state, track.log_frames[-1], Moments(mean[-1], variance[-1])

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw from the filter's last Gaussian."""
        track, k = Smoother(params, past).filter(), self.settings.form.n_units
        mean, covariance = track.means[-1, :k], track.covariances[-1, :k, :k]
        return rng.multivariate_normal(mean, covariance, n, check_valid="ignore")


def _pieces(data: Sequences, n_latent: int) -> list[Sequences]:
    return data.chunks(max(_CHUNK_VALUES // (2 * n_latent) ** 2, 1))


def _smoothers(params: NetworkParams, data: Sequences) -> list[Smoother]:
    pieces = _pieces(data, Smoother(params, data).n_latent)
    return [Smoother(params, piece) for piece in pieces]


def _smooth(params: NetworkParams, data: Sequences) -> Moments:
    parts = [run.moments(run.smooth(run.filter())) for run in _smoothers(params, data)]
    return Moments(*map(np.vstack, zip(*parts, strict=True)))
