"""The particle filter batched over sequences: complete frames, one step apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Evaluation, Statistics
from skdiffusion._core.network.inference import MonteCarlo
from skdiffusion._core.network.law import KEEP, STEP_STD
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.smc import shared
from skdiffusion._core.network.smc.batched_kernels import IMPOSSIBLE, run_batched
from skdiffusion._core.network.smc.batched_paths import Sums
from skdiffusion._core.network.smc.batched_rows import observe
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences

_WORKING_FRAMES = 4  # the filter's own arrays, counted generously in frames of history
# In internal units. Particles are float32 only if nothing that they meet is larger than
# this, and their noise is no smaller than its inverse.
_MILD = 1e3
_MOST_VALUES = 1 << 22  # that a float32 can number, for `pick`


@dataclass(frozen=True)
class BatchedFilter:
    """One network and one chunk of regular sequences.

    With `write_twists`, from `linearised.batched`, the particles of a score look ahead.
    """

    params: NetworkParams
    data: Sequences
    monte_carlo: MonteCarlo
    write_twists: Callable[..., None] | None = None

    def score_frames(self) -> Array:
        """Return ``log p(frame | those before)``, on noise that sequences share."""
        seed, n_particles = self.monte_carlo.seed, self._n_particles(n_kept=0)
        keys = shared.position_keys(seed, np.arange(self.data.lengths.max()))
        names = np.arange(self.params.settings.n_hidden)
        noise = shared.forward_noise(seed, keys, names, n_particles)
        return self._run(noise._replace(by_position=True), n_particles, paths=False)[0]

    def expect(self, draw: int) -> tuple[Array, Statistics]:
        """Return the log of eq. 27, and the sufficient statistics of eq. 51-52."""
        params, data, form = self.params, self.data, self.params.settings.form
        n_particles = self._n_particles(n_kept=len(data.frames))
        names = np.arange(params.settings.n_hidden)
        noise = shared.path_noise(self.monte_carlo.seed, data, draw, names, n_particles)
        log_frames, sums, first = self._run(noise, n_particles, paths=True)
        starts = sums.first.reshape(-1, sums.first.shape[-1])
        values = form.scale[form.n_observed :] * starts[:, :-1]
        hidden = params.parts.hidden.evaluate_frames(params.hidden, values)
        shares = starts[:, -1] * data.weights.repeat(n_particles)
        return data.sum(log_frames), {
            "first": first.accumulate(data.weights[None]),
            "hidden": hidden.accumulate(shares[None]),
            "step": {0: self._gram(sums)},
        }

    def _n_particles(self, n_kept: int) -> int:
        """Return how many are needed, if there is room to keep `n_kept` frames."""
        settings, n_frames = self.params.settings, len(self.data.frames)
        hidden = slice(settings.form.n_observed, None)
        n = shared.n_needed(self.params.law, hidden, self.monte_carlo.n_particles)
        # For each frame and particle: the history, and a number for the mean rows.
        require_memory(
            n * (2.0 * settings.n_hidden + 4) * (_WORKING_FRAMES * WIDTH + n_kept),
            f"Following n_particles={n} through {n_frames} frames",
        )
        return n

    def _run(
        self, noise: shared.Noise, n_particles: int, *, paths: bool
    ) -> tuple[Array, Sums, Evaluation]:
        """Return the frames' log densities, the paths' sums, and the first frames."""
        params, data, form = self.params, self.data, self.params.settings.form
        step, n_frames, h = params.regular_step, len(data.frames), form.n_hidden
        sums = Sums(
            plain(data.weights),
            np.empty((n_frames * paths, step.shared.shape[1] + 3 * h)),
            np.zeros((3 * h, 3 * h)),
            np.empty((len(data) * paths, n_particles, h + 1)),
        )
        drives, log_frames, is_mild = self._observe(sums.rows)
        is_single = is_mild & self._suits_single_precision(n_particles)
        order = (-data.lengths).argsort(kind="stable")
        twists = np.empty((n_frames, 0))
        if self.write_twists:
            # For each frame: the twist, and the filter's Gaussian of two frames.
            require_memory(6.0 * h * (h + 1) * n_frames, f"Smoothing {n_frames} frames")
            twists = np.zeros((n_frames, 2 * h * (h + 1)))
            self.write_twists(step, drives, data.offsets, order, twists, log_frames)
        threshold = shared.resampling_threshold(self.monte_carlo)
        for dtype, chosen in (np.float32, is_single), (np.float64, ~is_single):
            if chosen.any():
                run_batched(
                    step.astype(dtype), noise.astype(dtype), drives, twists,
                    data.offsets, order[chosen[order]], n_particles, threshold,
                    log_frames, sums,
                )  # fmt: skip
        ahead = log_frames[data.starts] if self.write_twists else 0.0
        # An overflow costs IMPOSSIBLE / 2; half of that is clear of any rounding.
        is_possible = log_frames > -IMPOSSIBLE / 4
        log_frames = np.where(is_possible, log_frames + step.log_peak, -np.inf)
        first = params.parts.first.evaluate_frames(
            params.first, data.frames[data.starts]
        )
        log_frames[data.starts] = np.fmax(first.log_density[0] + ahead, -np.inf)
        return log_frames, sums, first

    def _observe(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the drives, the rest's log densities, and which sequences are mild."""
        step, data, form = (
            self.params.regular_step,
            self.data,
            self.params.settings.form,
        )
        n_frames = len(data.frames)
        inputs = np.empty((n_frames, 0))
        if data.inputs is not None:
            inputs = plain((data.inputs - form.input_center) / form.input_scale)
        drives, squares = (
            np.empty((len(step.coupling), n_frames)),
            np.empty((2, n_frames)),
        )
        observe(step, plain(data.frames), inputs, drives, squares, rows)
        squares[:, data.starts] = 0.0
        largest = np.maximum.reduceat(squares[0], data.starts)
        return drives, -0.5 * squares[1], largest < _MILD**2

    def _suits_single_precision(self, n_particles: int) -> bool:
        """Tell whether the network's Monte Carlo error dwarfs the rounding of float32.

        Without resampling the estimate is a smooth function, and should remain one.
        """
        step, settings = self.params.regular_step, self.params.settings
        return bool(
            self.monte_carlo.resample
            and not settings.is_linear
            and 0 < n_particles * settings.n_hidden < _MOST_VALUES
            and step.hidden[STEP_STD].min() > 1 / _MILD
            and step.hidden[KEEP].max() <= 1
            and max(abs(step.hidden).max(), abs(step.coupling).max()) < _MILD
        )

    def _gram(self, sums: Sums) -> Array:
        """Return eq. 51-52, with the columns in the order of `sde.step`."""
        data, form = self.data, self.params.settings.form
        d, n_shared = form.n_observed, self.params.regular_step.shared.shape[1]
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
        order = order[: form.row_size]
        return grams[:, order[:, None], order]
