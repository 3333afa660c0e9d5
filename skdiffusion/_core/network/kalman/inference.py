"""Inference in a linear network, without Monte Carlo error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics
from skdiffusion._core.network.inference import Moments, MonteCarlo, Surrogate
from skdiffusion._core.network.kalman.backward import smooth_covariances, smooth_means
from skdiffusion._core.network.kalman.forward import (
    Evidence,
    Filtered,
    Tree,
    last_covariance,
    run_filter,
    simulate,
)
from skdiffusion._core.network.kalman.statistics import expected_statistics
from skdiffusion._core.network.kalman.transitions import Transitions, transitions
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

_CHUNK_VALUES = 1 << 20  # of covariances, where each frame has its own
_CHUNK_FRAMES = 1 << 13  # enough to hide the cost of a call, and of shared covariances
_GAUSSIAN = "gaussian"  # marks an online state, which may also be a cloud of particles
_NO_NOISE = 1e-14  # of a variance; what a Cholesky factor leaves below it is rounding


@dataclass(frozen=True)
class KalmanInference:
    """The Kalman filter and smoother; `Inference` describes the methods."""

    settings: NetworkSettings
    monte_carlo: MonteCarlo
    is_exact = True

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether the network is linear and Gaussian."""
        settings = self.settings
        is_gaussian = settings.is_linear and not settings.has_state_dispersion
        return is_gaussian and not settings.forces_particles

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces whose covariances take little room."""
        return data.chunks(_CHUNK_FRAMES if data.is_regular() else self._n_apart)

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the predictive log densities."""
        record, _ = run_filter(
            self._transitions(params, data), self._evidence(params, data)
        )
        return self._in_units(record.log_frames, data)

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return no error, and the full sample size."""
        n_particles = float(self.monte_carlo.n_particles)
        return np.zeros(len(data)), np.full(len(data), n_particles)

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods, and the sufficient statistics of eq. 51-52."""
        law, evidence = self._transitions(params, data), self._evidence(params, data)
        run = run_filter(law, evidence, keep=True)
        scores = data.sum(self._in_units(run[0].log_frames, data))
        return scores, self._statistics(params, data, law, evidence, run)

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Return the log-likelihoods themselves."""

        def evaluate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
            def statistics(weights: Array) -> Statistics:
                return self.expect(at, replace(data, weights=weights), None)[1]

            return data.sum(self.score_frames(at, data)), statistics

        return evaluate

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Refuse nothing: these surrogates store no paths."""

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Return the predicted means, and the filtered moments."""
        law, evidence = self._transitions(params, data), self._evidence(params, data)
        record, _ = run_filter(law, evidence, moments=True)
        units = np.s_[:, : self.settings.form.n_units]
        moments = Moments(record.means[units], record.variances[units].clip(0))
        return record.predicted[units], moments

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Return the smoothed moments; each frame's variance needs a node to itself."""
        means, variances = [], []
        for chunk in data.chunks(self._n_apart):
            law, evidence = (
                self._transitions(params, chunk),
                self._evidence(params, chunk),
            )
            record, tree = run_filter(law, evidence, keep=True, share=False)
            ones = np.ones(len(chunk.frames))
            spread = smooth_covariances(law, evidence, tree, ones, variances=True)
            means.append(smooth_means(law, evidence, tree, record)[0])
            variances.append(spread.variances)
        units = np.s_[:, : self.settings.form.n_units]
        return Moments(np.vstack(means)[units], np.vstack(variances)[units].clip(0))

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter one frame. The state is the last frame, and its filtered Gaussian."""
        if state is None:
            law = self._transitions(params, frame)
        elif isinstance(state[0], str):
            law = self._continued(params, state, frame)
        else:  # a stored filter that began with particles goes on with them
            particles = ParticleInference(self.settings, self.monte_carlo)
            return particles.advance(params, state, frame)
        evidence = self._evidence(params, frame)
        record, tree = run_filter(law, evidence, moments=True)
        n = self.settings.form.n_units
        mean, variance = record.means[0, : self._size], record.variances[0, :n].clip(0)
        state = _GAUSSIAN, vars(frame), mean, last_covariance(evidence, tree)
        log_density = self._in_units(record.log_frames, frame)[0]
        return state, log_density, Moments(mean[:n], variance)

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw from the filter's last Gaussian."""
        evidence = self._evidence(params, past)
        record, tree = run_filter(
            self._transitions(params, past), evidence, moments=True
        )
        (factor,) = _cholesky(last_covariance(evidence, tree)[None])
        mean = record.means[-1, : len(factor)]
        return mean + rng.standard_normal((n, len(factor))) @ factor.T

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None,
        first: Array | None = None,
    ) -> Array:
        """Simulate eq. 1-2."""
        law = self._transitions(params, blank, dispersion)
        normals, factors = rng.standard_normal(law.pushes.shape), _cholesky(law.noises)
        values = law.pushes
        for unit, column in enumerate(normals.T):
            values += factors[law.index, :, unit] * column[:, None]
        if first is not None:
            values[blank.starts] = first
        simulate(law.matrices, law.index, values)
        return values[:, : self.settings.form.n_units]

    @property
    def _n_apart(self) -> int:
        """How many frames make a chunk, where they share no covariances."""
        n_frames = _CHUNK_VALUES // self._size**2
        return min(max(n_frames, 1), _CHUNK_FRAMES)

    def _in_units(self, log_frames: Array, data: Sequences) -> Array:
        """Take log densities from internal units to the data's."""
        log_scale = np.log(self.settings.form.scale[: data.frames.shape[1]])
        # Only a surprise whose square overflows leaves NaN, or a plus infinity.
        log_frames = np.where(log_frames < np.inf, log_frames, -np.inf)
        return log_frames - np.einsum("ti,i->t", ~np.isnan(data.frames), log_scale)

    @property
    def _size(self) -> int:
        """The number of values in the filter's state; the units come first."""
        return self.settings.form.n_units

    def _transitions(
        self, params: NetworkParams, data: Sequences, dispersion: Array | None = None
    ) -> Transitions:
        return transitions(params, data, dispersion)

    def _statistics(
        self,
        params: NetworkParams,
        data: Sequences,
        law: Transitions,
        evidence: Evidence,
        run: tuple[Filtered, Tree],
    ) -> Statistics:
        return expected_statistics(params, data, law, evidence, run)

    def _evidence(self, params: NetworkParams, data: Sequences) -> Evidence:
        form = params.settings.form
        frames = np.full((len(data.frames), self._size), np.nan)
        frames[:, : form.n_observed] = form.standardise(data.frames)
        is_complete = ~np.isnan(np.einsum("ti->t", data.frames))
        noise = np.append(params.measurement, np.zeros(self._size - form.n_observed))
        return Evidence(frames, data.offsets.copy(), is_complete, noise)

    def _continued(
        self, params: NetworkParams, state: FilterState, frame: Sequences
    ) -> Transitions:
        """Return the law under which a frame is the first, with its predicted prior."""
        _, previous, mean, covariance = state
        law = self._transitions(params, Sequences(**previous).followed_by(frame))
        matrix, noise = law.matrices[law.index[1]], law.noises[law.index[1]]
        law.noises[0] = matrix @ covariance @ matrix.T + noise
        return law._replace(index=law.index[:1], pushes=law.pushes[1:] + matrix @ mean)


def _cholesky(covariances: Array) -> Array:
    """Factor covariances that may be singular."""
    left, factors = covariances.copy(), np.zeros(covariances.shape)
    for j in range(covariances.shape[-1]):
        pivot = left[:, j, j]
        root = np.sqrt(
            np.where(pivot > _NO_NOISE * covariances[:, j, j], pivot, np.inf)
        )
        factors[:, j:, j] = column = left[:, j:, j] / root[:, None]
        left[:, j:, j:] -= column[:, :, None] * column[:, None, :]
    return factors
