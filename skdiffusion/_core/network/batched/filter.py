"""The particle filter batched over sequences: complete frames, one step apart."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Evaluation, Statistics
from skdiffusion._core.network.batched.look_ahead import write_twists
from skdiffusion._core.network.batched.passes import IMPOSSIBLE, Sums, run_batched
from skdiffusion._core.network.batched.step import (
    FIRST_STD,
    KEEP,
    STEP_STD,
    RegularStep,
    observe,
    regular_step,
)
from skdiffusion._core.network.noise import Noise, draw_noise
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences

_WORKING_FRAMES = 4  # the filter's own arrays, counted generously in frames of history
# In internal units. Particles are float32 only if nothing that they meet is larger than
# this, and their noise is no smaller than its inverse.
_MODERATE = 1e3
_MOST_VALUES = 1 << 22  # that a float32 can number, for `pick`


@dataclass(frozen=True)
class BatchedFilter:
    """One network and one chunk of regular sequences."""

    params: NetworkParams
    data: Sequences
    looks_ahead: bool = False

    def score_frames(self) -> Array:
        """Return ``log p(frame | those before)``, on noise that sequences share."""
        return self._run(self._noise(None), paths=False)[0]

    def expect(self, draw: int) -> tuple[Array, Statistics]:
        """Return the log of eq. 27, and the sufficient statistics of eq. 51-52."""
        params, data, form = self.params, self.data, self.params.settings.form
        noise = self._noise(draw)
        log_frames, sums, first = self._run(noise, paths=True)
        starts = sums.first.reshape(-1, sums.first.shape[-1])
        values = form.scale[form.n_observed :] * starts[:, :-1]
        hidden = params.learner.hidden.evaluate_frames(params.hidden, values)
        shares = starts[:, -1] * data.weights.repeat(noise.n_particles)
        return data.sum(log_frames), {
            "first": first.accumulate(data.weights[None]),
            "hidden": hidden.accumulate(shares[None]),
            "step": {0: self._gram(sums)},
        }

    @cached_property
    def _step(self) -> RegularStep:
        return regular_step(self.params)

    def _noise(self, draw: int | None) -> Noise:
        """Return the noise of a training draw, or of a score; check the memory."""
        settings, data = self.params.settings, self.data
        # Without noise in a hidden unit, all particles would be alike.
        is_random = self._step.hidden[[STEP_STD, FIRST_STD]].any()
        n = settings.n_particles if is_random else 1
        n_kept = _WORKING_FRAMES * WIDTH + (0 if draw is None else len(data.frames))
        # For each frame and particle: the history, and a number for the mean rows.
        require_memory(
            n * (2.0 * settings.n_hidden + 4) * n_kept,
            f"Following n_particles={n} through {len(data.frames)} frames",
        )
        hidden = np.arange(settings.form.n_observed, settings.form.n_units)
        return draw_noise(
            settings, data, n, hidden, draw=draw, by_position=draw is None
        )

    def _run(self, noise: Noise, *, paths: bool) -> tuple[Array, Sums, Evaluation]:
        """Return the frames' log densities, the paths' sums, and the first frames."""
        params, data, n_particles = self.params, self.data, noise.n_particles
        step, n_frames, h = self._step, len(data.frames), params.settings.n_hidden
        sums = Sums(
            plain(data.weights),
            np.empty((n_frames * paths, step.shared.shape[1] + 3 * h)),
            np.zeros((3 * h, 3 * h)),
            np.empty((len(data) * paths, n_particles, h + 1)),
        )
        drives, log_frames, is_moderate = self._observe(sums.rows)
        is_single = is_moderate & self._suits_single_precision(n_particles)
        order = (-data.lengths).argsort(kind="stable")
        twists = np.empty((n_frames, 0))
        if self.looks_ahead:
            # For each frame: the twist, and the filter's Gaussian of two frames.
            require_memory(6.0 * h * (h + 1) * n_frames, f"Smoothing {n_frames} frames")
            twists = np.zeros((n_frames, 2 * h * (h + 1)))
            write_twists(step, drives, data.offsets, order, twists, log_frames)
        for dtype, chosen in (np.float32, is_single), (np.float64, ~is_single):
            if chosen.any():
                own = noise._replace(normals=noise.normals.astype(dtype, copy=False))
                run_batched(
                    step.astype(dtype), own, drives, twists, data.offsets,
                    order[chosen[order]], log_frames, sums,
                )  # fmt: skip
        ahead = log_frames[data.starts] if self.looks_ahead else 0.0
        # An overflow costs IMPOSSIBLE / 2; half of that is clear of any rounding.
        is_possible = log_frames > -IMPOSSIBLE / 4
        log_frames = np.where(is_possible, log_frames + step.log_peak, -np.inf)
        first = params.learner.first.evaluate_frames(
            params.first, data.frames[data.starts]
        )
        log_frames[data.starts] = np.fmax(first.log_density[0] + ahead, -np.inf)
        return log_frames, sums, first

    def _observe(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the drives, the rest's log densities, and the moderate sequences."""
        step, data, n_frames = self._step, self.data, len(self.data.frames)
        form, squares = self.params.settings.form, np.empty((2, n_frames))
        inputs = plain(form.standardise_inputs(data.inputs, n_frames)[:, :-1])
        drives = np.empty((len(step.coupling), n_frames))
        observe(step, plain(data.frames), inputs, drives, squares, rows)
        squares[:, data.starts] = 0.0
        largest = np.maximum.reduceat(squares[0], data.starts)
        return drives, -0.5 * squares[1], largest < _MODERATE**2

    def _suits_single_precision(self, n_particles: int) -> bool:
        """Tell whether the network's Monte Carlo error dwarfs the rounding of float32.

        Without resampling the estimate is a smooth function, and should remain one.
        """
        step, settings = self._step, self.params.settings
        return bool(
            settings.resample
            and 0 < n_particles * settings.n_hidden < _MOST_VALUES
            and step.hidden[STEP_STD].min() > 1 / _MODERATE
            and step.hidden[KEEP].max() <= 1
            and max(abs(step.hidden).max(), abs(step.coupling).max()) < _MODERATE
        )

    def _gram(self, sums: Sums) -> Array:
        """Return eq. 51-52, with the columns in the order of `sde.step`."""
        data, form = self.data, self.params.settings.form
        d, n_shared = form.n_observed, self._step.shared.shape[1]
        sums.rows[data.starts] = 0.0
        grams = gaussian.grams(sums.rows, data.per_frame(data.weights)[None])
        # Only products of two hidden columns are not those of the mean rows.
        grams[0, n_shared:, n_shared:] += (
            np.tril(sums.scatter) + np.tril(sums.scatter, -1).T
        )
        observed = np.arange(3 * d).reshape(3, d)
        hidden = np.arange(n_shared, grams.shape[-1]).reshape(3, -1)
        increments, activations, values = np.hstack([observed, hidden])
        order = np.concatenate(
            [increments, activations, range(3 * d, n_shared), values]
        )
        return grams[:, order[:, None], order]
