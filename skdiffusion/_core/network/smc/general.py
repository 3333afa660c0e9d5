"""The general particle filter, for any times and any pattern of missing entries."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.dispersion.paths import ScaledPaths
from skdiffusion._core.network.inference import MonteCarlo
from skdiffusion._core.network.law import Law
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import Paths
from skdiffusion._core.network.smc import shared
from skdiffusion._core.network.smc.general_kernels import (
    MEAN,
    VARIANCE,
    Cloud,
    Evidence,
    Record,
    run_filter,
)
from skdiffusion._core.network.smc.general_paths import look_ahead, replay, trace_back
from skdiffusion._core.network.smc.shared import Noise, frame_keys
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.noise import hashed
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

# Working values a particle. For each unit: its value, activation, mean and residual.
# Apart from those: its share of the pool of noise, its weights and its ancestor.
_VALUES_PER_UNIT, _OTHER_VALUES = 4.0, 40
# The logistic function's tangent at zero spans its whole range within ±2, so a greater
# variance than this adds nothing to that of an activation.
_SATURATING_VARIANCE = 4.0


def unit_names(form: StandardForm, units: Array) -> Array:
    """Return keys for the units, of which no hidden one depends on a feature."""
    return np.where(units < form.n_observed, ~units, units - form.n_observed)


@dataclass(frozen=True)
class GeneralFilter:
    """One network and one chunk of sequences."""

    params: NetworkParams
    data: Sequences
    monte_carlo: MonteCarlo

    @property
    def form(self) -> StandardForm:
        """The network's internal units."""
        return self.params.settings.form

    @cached_property
    def frames(self) -> Array:
        """The frames in internal units, with a column of NaN for each hidden unit."""
        frames = np.full((len(self.data.frames), self.form.n_units), np.nan)
        frames[:, : self.form.n_observed] = self.form.standardise(self.data.frames)
        return frames

    @cached_property
    def gaps(self) -> Array:
        """The time before each frame, in steps."""
        return in_steps(gaps(self.data, self.params.settings.summary.step), 1.0)

    @cached_property
    def units(self) -> Array:
        """The units that are latent somewhere."""
        return np.flatnonzero(np.isnan(self.frames).any(axis=0))

    def n_needed(self, n_particles: int) -> int:
        """Return how many particles to run, if there is room for them."""
        n_particles = shared.n_needed(self.params.law, self.units, n_particles)
        self._require_room(n_particles)
        return n_particles

    def track(
        self, n_particles: int, *, moments: bool = False, repeat: int = 0
    ) -> Record:
        """Filter with the noise of scoring, or with its `repeat`-th replacement."""
        n_particles, seed = self.n_needed(n_particles), self.monte_carlo.seed
        keys = frame_keys(self.data, seed, None)
        keys = hashed(keys, repeat) if repeat else keys
        noise = shared.forward_noise(
            seed, keys, unit_names(self.form, self.units), n_particles
        )
        evidence, cloud = self._evidence(self.units), self._cloud(n_particles)
        return self._run(self.params.law, evidence, noise, cloud, moments=moments)

    def resume(self, cloud: Cloud | None, position: int) -> tuple[Cloud, Record]:
        """Filter one sequence whose first frame lies at `position` in a longer one.

        A `cloud`, which has a slot for every unit, already describes that frame.
        """
        seed, n_particles = self.monte_carlo.seed, self.monte_carlo.n_tracking_particles
        units, resume = np.arange(self.form.n_units), cloud is not None
        self._require_room(n_particles)
        if cloud is None:
            cloud = Cloud(np.zeros((len(units), n_particles)), np.zeros(n_particles))
        else:
            cloud = Cloud(cloud.values.copy(), cloud.log_weights.copy())
        keys = shared.position_keys(seed, position + self.data.positions)
        noise = shared.forward_noise(
            seed, keys, unit_names(self.form, units), n_particles
        )
        law, evidence = self.params.law, self._evidence(units)
        record = self._run(law, evidence, noise, cloud, moments=True, resume=resume)
        return cloud, record

    def draw_paths(
        self, n_particles: int, draw: int | None = None
    ) -> tuple[Array, Array, Array]:
        """Return the scores, the paths of the latent units, and their log weights."""
        n_particles, seed = self.n_needed(n_particles), self.monte_carlo.seed
        n_frames, names = len(self.frames), unit_names(self.form, self.units)
        # The values, their centres and the paths; the log weights and the ancestors.
        require_memory(
            float(n_frames) * n_particles * (3 * len(self.units) + 2),
            f"Keeping {n_particles} particles for {n_frames} frames",
        )
        evidence = self._evidence(self.units)
        if (self.units < self.form.n_observed).any():
            keys = hashed(frame_keys(self.data, seed, draw), 0)
            pilot = shared.forward_noise(seed, keys, names, n_particles)
            guides = self._guides(evidence, pilot, n_particles)
            evidence = evidence._replace(guides=guides)
        noise = shared.path_noise(seed, self.data, draw, names, n_particles)
        cloud = self._cloud(n_particles)
        record = self._run(self.params.law, evidence, noise, cloud, history=True)
        values = trace_back(self.data.offsets, noise, record)
        return self.data.sum(record.log_frames), values, record.final

    def joined(self, values: Array) -> Paths:
        """Complete the paths of the latent units with what is observed."""
        kind = Paths if self.params.curves is None else ScaledPaths
        return kind.from_values(
            self.form, self.data, self.frames, self.gaps, self.units, values
        )

    def replayed(self, values: Array) -> Array:
        """Return paths whose hidden units, which have no noise, follow this network."""
        law, n_hidden, values = self.params.law, self.form.n_hidden, values.copy()
        if self.params.settings.has_exact_start:
            values[self.data.starts, :, -n_hidden:] = law.first_mean[-n_hidden:]
        replay(law, self._evidence(self.units), n_hidden, values)
        return values

    def simulate(
        self, law: Law, rng: np.random.Generator, first: Array | None
    ) -> Array:
        """Run one free path for each blank sequence, from any `first` values."""
        picks = np.arange(self.frames.size).reshape(self.frames.shape)
        noise = Noise(rng.standard_normal(picks.size), picks, np.zeros(len(picks)))
        if first is not None:  # under a standard law, a first frame is its own noise
            noise.normals[picks[self.data.starts]] = first
            n = self.form.n_units
            law = law._replace(first_mean=np.zeros(n), first_covariance=np.eye(n))
        evidence, cloud = self._evidence(self.units), self._cloud(1)
        return self._run(law, evidence, noise, cloud, history=True).values[..., 0]

    def _require_room(self, n_particles: int) -> None:
        n_values = n_particles * (_VALUES_PER_UNIT * self.form.n_units + _OTHER_VALUES)
        require_memory(n_values, f"A filter with n_particles={n_particles}")

    def _cloud(self, n_particles: int) -> Cloud:
        return Cloud(np.zeros((len(self.units), n_particles)), np.zeros(n_particles))

    def _evidence(self, units: Array) -> Evidence:
        """Gather what the kernel reads, with a slot for each of `units`."""
        z = self.form.regressors(self.frames, self.data.inputs)
        pushes = np.nan_to_num(z, copy=False) @ self.params.step.drive[0].T
        slots, guides = np.full(self.form.n_units, -1), np.zeros((0, 0, 2))
        slots[units] = np.arange(len(units))
        offsets = self.data.offsets
        return Evidence(self.frames, pushes, self.gaps, offsets, slots, guides)

    def _run(
        self,
        law: Law,
        evidence: Evidence,
        noise: Noise,
        cloud: Cloud,
        *,
        moments: bool = False,
        history: bool = False,
        resume: bool = False,
    ) -> Record:
        """Run the kernel, which updates the `cloud`."""
        form, n_frames = self.form, len(self.frames)
        n_slots, n_particles = cloud.values.shape
        # A unit without noise has one possible ancestor, its own.
        mixes = history and self.monte_carlo.resample and not form.quiet.any()
        record = Record(
            log_frames=np.zeros(n_frames),
            sample_sizes=np.empty(n_frames),
            moments=np.empty((n_frames * moments, 3, form.n_units)),
            values=np.empty((n_frames * history, n_slots, n_particles)),
            ancestors=np.empty((n_frames * history, n_particles), dtype=np.uint32),
            log_weights=np.empty((n_frames * mixes, n_particles)),
            centers=np.zeros((n_frames * mixes, n_slots, n_particles)),
            final=np.empty((len(self.data), n_particles)),
        )
        threshold = shared.resampling_threshold(self.monte_carlo)
        run_filter(law, evidence, noise, cloud, record, threshold, resume)
        log_scale = np.log(form.scale[: form.n_observed])
        record.log_frames[:] -= ~np.isnan(self.data.frames) @ log_scale
        return record

    def _guides(self, evidence: Evidence, pilot: Noise, n_particles: int) -> Array:
        """Guess the drive of missing entries from a blind run on other noise."""
        law, form, d = self.params.law, self.form, self.form.n_observed
        cloud = self._cloud(n_particles)
        moments = self._run(law, evidence, pilot, cloud, moments=True).moments
        z = form.regressors(moments[:, MEAN], self.data.inputs)
        pushes, variances = z @ self.params.step.drive[0, :d].T, moments[:, VARIANCE]
        if not form.is_linear:  # the activation's steepest slope is gain / 4
            capped = np.minimum(variances, _SATURATING_VARIANCE)
            variances = (form.gain / 4) ** 2 * capped
        doubts = np.sqrt(variances @ law.weights[:d].T ** 2)
        noise = np.tile(np.diag(law.noise)[:d], (len(pushes), 1))
        if self.params.curves is not None:
            noise *= np.exp(2 * self.params.curves.log_factors(moments[:, MEAN, :d]))
        return look_ahead(law, evidence, pushes, doubts, noise)
