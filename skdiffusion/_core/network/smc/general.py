"""Running the particle filter on a chunk: its inputs, its noise and its records."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.smc.general_kernels import (
    Cloud,
    Evidence,
    Law,
    Record,
    run_filter,
)
from skdiffusion._core.network.smc.passes import look_ahead, replay, trace_back
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.noise import frame_keys, hashed, keyed_noise, turns
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

RESAMPLE_BELOW = 0.5  # of the particles, as the effective sample size


@dataclass(frozen=True)
class GeneralFilter:
    """One network and one chunk of sequences.

    Attributes
    ----------
    drive : ndarray of shape (n_units, n_regressors)
    step : float
        The reference step, in the units of the chunk's times.
    resample : bool
        False gives the plain importance sampling of eq. 27.
    """

    form: StandardForm
    law: Law
    drive: Array
    data: Sequences
    step: float
    resample: bool

    @cached_property
    def frames(self) -> Array:
        """The frames in internal units, with a column of NaN for each hidden unit."""
        frames = np.full((len(self.data.frames), self.form.n_units), np.nan)
        frames[:, : self.form.n_observed] = self.form.standardise(self.data.frames)
        return frames

    @cached_property
    def gaps(self) -> Array:
        """The time before each frame, in steps."""
        return in_steps(gaps(self.data, self.step), 1.0)

    @cached_property
    def units(self) -> Array:
        """The units that are latent somewhere."""
        return np.flatnonzero(np.isnan(self.frames).any(axis=0))

    def n_needed(self, n_particles: int) -> int:
        """Return one where all particles would be the same."""
        return n_particles if self.law.is_random[self.units].any() else 1

    def require_room(self, n_particles: int) -> None:
        """Refuse a cloud that does not fit the memory limit."""
        n_values = n_particles * (4.0 * self.form.n_units + 40)
        require_memory(n_values, f"A filter with n_particles={n_particles}")

    def keys(self, seed: int, draw: int | None = None) -> Array:
        """Key the noise by the frame; for a training `draw`, by the sequence too."""
        return frame_keys(self.data, seed, draw)

    def evidence(
        self, seed: int, keys: Array, n_particles: int, units: Array | None = None
    ) -> Evidence:
        """Gather what the kernel reads, with slots for `units` or the latent ones."""
        form, units = self.form, self.units if units is None else units
        self.require_room(n_particles)
        z = np.nan_to_num(form.regressors(self.frames, self.data.inputs), copy=False)
        slots = np.full(form.n_units, -1)
        slots[units] = np.arange(len(units))
        # Hidden units are numbered apart, so that one more feature does not move them.
        names = np.where(units < form.n_observed, ~units, units - form.n_observed)
        noise = keyed_noise(seed, keys, names, n_particles)
        pushes, guides = z @ self.drive.T, np.zeros((0, 0, 2))
        return Evidence(
            self.frames, pushes, self.gaps, self.data.offsets, slots, *noise, guides
        )

    def run(
        self,
        evidence: Evidence,
        cloud: Cloud | int,
        *,
        moments: bool = False,
        history: bool = False,
        resume: bool = False,
    ) -> Record:
        """Filter with a `cloud`, which is updated, or with that many new particles."""
        n_frames, n_slots = evidence.picks.shape
        if not isinstance(cloud, Cloud):
            cloud = Cloud(np.zeros((n_slots, cloud)), np.zeros(cloud))
        n_particles = len(cloud.log_weights)
        # A unit without noise has one possible ancestor, its own.
        mixes = history and self.resample and not self.form.quiet.any()
        record = Record(
            log_frames=np.zeros(n_frames),
            sample_sizes=np.empty(n_frames),
            moments=np.empty((n_frames * moments, 3, self.form.n_units)),
            values=np.empty((n_frames * history, n_slots, n_particles)),
            ancestors=np.empty((n_frames * history, n_particles), dtype=np.uint32),
            log_weights=np.empty((n_frames * mixes, n_particles)),
            centers=np.zeros((n_frames * mixes, n_slots, n_particles)),
            final=np.empty((len(self.data), n_particles)),
        )
        threshold = RESAMPLE_BELOW * self.resample
        run_filter(self.law, evidence, cloud, record, threshold, resume)
        log_scale = np.log(self.form.scale[: self.form.n_observed])
        record.log_frames[:] -= ~np.isnan(self.data.frames) @ log_scale
        return record

    def track(
        self, seed: int, n_particles: int, *, moments: bool = False, repeat: int = 0
    ) -> Record:
        """Filter with the noise of scoring, or with its `repeat`-th replacement."""
        n_particles = self.n_needed(n_particles)
        keys = hashed(self.keys(seed), repeat) if repeat else self.keys(seed)
        return self.run(
            self.evidence(seed, keys, n_particles), n_particles, moments=moments
        )

    def paths(
        self, seed: int, n_particles: int, draw: int | None = None
    ) -> tuple[Array, Array, Array]:
        """Return the scores, the paths of the latent units, and their log weights."""
        n_particles = self.n_needed(n_particles)
        self._require_room_for_history(n_particles)
        keys = self.keys(seed, draw)
        evidence = self.evidence(seed, keys, n_particles)
        if (self.units < self.form.n_observed).any():
            pilot = self.evidence(seed, hashed(keys, 0), n_particles)
            evidence = evidence._replace(guides=self._guides(pilot, n_particles))
        record = self.run(evidence, n_particles, history=True)
        scores = self.data.sum(record.log_frames)
        tried = turns(seed, draw, self.data.lengths.max(), n_particles)
        return scores, trace_back(evidence, record, tried), record.final

    def replayed(self, values: Array, has_exact_start: bool) -> Array:
        """Return paths whose hidden units, which have no noise, follow this network."""
        n_hidden = self.form.n_units - self.form.n_observed
        values = values.copy()
        if has_exact_start:
            values[self.data.starts, :, -n_hidden:] = self.law.first_mean[-n_hidden:]
        replay(self.law, self.evidence(0, self.keys(0), 1), n_hidden, values)
        return values

    def simulate(self, rng: np.random.Generator) -> Array:
        """Run one free path for each blank sequence, on noise of its own."""
        picks = np.arange(self.frames.size).reshape(self.frames.shape)
        evidence = self.evidence(0, self.keys(0), 1)._replace(
            normals=rng.standard_normal(picks.size), picks=picks
        )
        return self.run(evidence, 1, history=True).values[..., 0]

    def _require_room_for_history(self, n_particles: int) -> None:
        n_frames = len(self.frames)
        require_memory(
            float(n_frames) * n_particles * (3 * len(self.units) + 2),
            f"Keeping {n_particles} particles for {n_frames} frames",
        )

    def _guides(self, pilot: Evidence, n_particles: int) -> Array:
        """Guess the drive of missing entries from a blind run on other noise."""
        form, d = self.form, self.form.n_observed
        moments = self.run(pilot, n_particles, moments=True).moments
        pushes = form.regressors(moments[:, 1], self.data.inputs) @ self.drive[:d].T
        variances = moments[:, 2]
        if not form.is_linear:
            variances = (form.gain / 4) ** 2 * np.minimum(variances, 4.0)
        doubts = np.sqrt(variances @ self.law.weights[:d].T ** 2)
        return look_ahead(self.law, pilot, pushes, doubts)
