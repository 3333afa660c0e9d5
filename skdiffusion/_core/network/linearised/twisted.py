"""Unbiased densities from particles that look ahead.

Blind particles seldom find a state that the later frames pin down. Here they are
weighed and moved by a *twist* at each frame: the smoother's Gaussian over the filter's,
which is about what the later frames say of the state (Guarniero, Johansen and Lee,
2017). It is divided out again after the move, and is one at a sequence's last frame. So
the estimate is unbiased however poor the smoother, and exact where nothing bends.

The arrays within a frame are those of `smc.general_kernels`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.inference import MonteCarlo
from skdiffusion._core.network.law import Law
from skdiffusion._core.network.linearised.smoother import Smoother
from skdiffusion._core.network.smc import general_kernels as blind
from skdiffusion._core.network.smc import shared
from skdiffusion._core.network.smc.general import unit_names
from skdiffusion._core.network.smc.general_kernels import Evidence
from skdiffusion._core.network.smc.shared import Noise, resample
from skdiffusion._core.numerics.gaussian import LOG_2PI
from skdiffusion._core.runtime.compiled import kernel, plain, routine
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.noise import hashed

# Of a step's variance. It is added to those of the filter and the smoother, so that a
# unit which is known has a twist, of one.
JITTER = 1e-8
_VALUES_PER_UNIT = 8.0  # working values a particle, and matrices' rows a frame


class Quadratic(NamedTuple):
    """A function of the latent units at each frame.

    With ``v = x - center``, it is ``level + slope @ v - v @ curvature @ v / 2``.
    """

    center: Array
    level: Array
    slope: Array
    curvature: Array


class TwistedFilter:
    """The particle filter of one chunk."""

    def __init__(self, smoother: Smoother, monte_carlo: MonteCarlo) -> None:
        n, n_particles = smoother.form.n_units, monte_carlo.n_particles
        n_rows = smoother.n_latent**2 * len(smoother.frames)
        require_memory(
            _VALUES_PER_UNIT * (n * n_particles + n_rows),
            f"Scoring {len(smoother.frames)} frames with n_particles={n_particles}",
        )
        self.smoother, self.monte_carlo = smoother, monte_carlo
        self.twist = self.reward = _log_twist(smoother)
        exact = smoother.frames
        if smoother.params.settings.has_measurement_noise:
            self.reward = _with_measurements(self.twist, smoother)
            exact = np.full(exact.shape, np.nan)
        z = np.nan_to_num(smoother.form.regressors(exact, smoother.data.inputs))
        self.evidence = Evidence(
            exact,
            z @ smoother.params.step.drive[0].T,
            smoother.gaps,
            smoother.data.offsets,
            np.maximum(np.arange(n) - smoother.n_known, -1),
            np.zeros((0, 0, 2)),
        )

    def run(self, repeat: int = 0) -> tuple[Array, Array]:
        """Return the frames' log densities, and their effective sample sizes.

        The noise is that of scoring, or its `repeat`-th replacement.
        """
        data, form = self.smoother.data, self.smoother.form
        seed, n_particles = self.monte_carlo.seed, self.monte_carlo.n_particles
        keys = shared.frame_keys(data, seed, None)
        keys = hashed(keys, repeat) if repeat else keys
        names = unit_names(form, np.arange(self.smoother.n_known, form.n_units))
        log_frames, sample_sizes = _run_filter(
            self.smoother.params.law,
            self.evidence,
            self.twist,
            self.reward,
            shared.forward_noise(seed, keys, names, n_particles),
            n_particles,
            shared.resampling_threshold(self.monte_carlo),
        )
        log_scale = np.log(form.scale[: form.n_observed])
        return log_frames - ~np.isnan(data.frames) @ log_scale, sample_sizes


def _log_twist(smoother: Smoother) -> Quadratic:
    """Return the log of the smoother's density over the filter's."""
    track, k = smoother.filter(), smoother.n_latent
    variances = np.diag(smoother.params.law.noise)[-k:]
    jitter = JITTER * np.diag(np.where(variances > 0, variances, 1.0))
    filtered = track.means[:, :k].copy()
    wide = track.covariances[:, :k, :k] + jitter
    smoother.smooth(track)
    center = plain(track.means[:, :k])
    narrow = track.covariances[:, :k, :k] + jitter
    precision, shift = np.linalg.inv(wide), center - filtered
    slope = np.einsum("tij,tj->ti", precision, shift)
    log_ratio = np.linalg.slogdet(wide)[1] - np.linalg.slogdet(narrow)[1]
    level = (log_ratio + (slope * shift).sum(axis=1)) / 2
    curvature = np.linalg.inv(narrow) - precision
    return Quadratic(center, level, slope, (curvature + curvature.swapaxes(1, 2)) / 2)


def _with_measurements(twist: Quadratic, smoother: Smoother) -> Quadratic:
    """Add the log density of each frame, given the state."""
    form, seen = smoother.form, ~np.isnan(smoother.frames)
    variance = np.append(smoother.params.law.measurement, np.ones(form.n_hidden))
    errors = np.nan_to_num(smoother.frames - twist.center)
    misfit = seen * (LOG_2PI + np.log(variance)) + errors**2 / variance
    return Quadratic(
        twist.center,
        twist.level - misfit.sum(axis=1) / 2,
        twist.slope + errors / variance,
        twist.curvature + (seen / variance)[..., None] * np.eye(form.n_units),
    )


@kernel
def _run_filter(
    law: Law,
    evidence: Evidence,
    twist: Quadratic,
    reward: Quadratic,
    noise: Noise,
    n_particles: int,
    threshold: float,
) -> tuple[Array, Array]:
    """Filter each sequence, resampling below a `threshold` share of the particles.

    The `reward` is the `twist`, plus the log density of what is seen through noise.
    """
    frames, offsets, slots = evidence.frames, evidence.offsets, evidence.slots
    (n_frames, n), k = frames.shape, twist.center.shape[1]
    log_frames, sample_sizes = np.empty(n_frames), np.empty(n_frames)
    means, white = np.empty((n, n_particles)), np.empty((n, n_particles))
    values, pulls = np.empty((k, n_particles)), np.empty((k, n_particles))
    shocks, latent = np.empty((k, n_particles)), means[n - k :]
    weights, log_weights = np.empty(n_particles), np.empty(n_particles)
    parents = np.empty(n_particles, dtype=np.uint32)
    counts, column = np.empty(n_particles + 1, dtype=np.int64), (n_particles, 1)
    lane = weights.reshape(column), log_weights.reshape(column), parents.reshape(column)
    keep, gain, std = np.ones(n), np.ones(n), np.ones(n)
    order, factor = np.arange(n), np.zeros((n, n))
    root, bent, system = np.empty((k, k)), np.empty((k, k)), np.empty((k, k))
    for sequence in range(len(offsets) - 1):
        first, gap = offsets[sequence], -1.0
        for t in range(first, offsets[sequence + 1]):
            # 1. Predict, and condition on the entries that are seen exactly.
            n_seen, reordered = blind.observed_first(frames, t, order)
            if t == first:
                blind.cholesky(law.first_covariance, order, factor, 0, n)
                for i in range(n):
                    std[i] = 1.0
                    for p in range(n_particles):
                        means[i, p] = law.first_mean[i]
                        log_weights[p] = -np.log(n_particles)
            else:
                if reordered or t == first + 1:
                    blind.cholesky(law.noise, order, factor, 0, n)
                if evidence.gaps[t] != gap:
                    gap = evidence.gaps[t]
                    blind.span(law.rates, gap, keep, gain, std)
                _add(twist, t - 1, values, -1.0, pulls, log_weights)
                blind.predict(law, evidence, t - 1, values, keep, gain, pulls, means)
            constant = blind.weigh(
                frames, t, order, n_seen, factor, std, means, white, log_weights
            )
            for a in range(n_seen):
                for p in range(n_particles):
                    means[order[a], p] = frames[t, order[a]]
            # 2. Integrate the reward over each particle's noise, which it narrows.
            root[:] = 0.0
            for a in range(n_seen, n):
                for b in range(n_seen, a + 1):
                    size = std[order[a]] * factor[a, b]
                    root[slots[order[a]], slots[order[b]]] = size
            np.dot(reward.curvature[t], root, bent)
            np.dot(root.T, bent, system)
            constant += _narrow(system, root)
            _add(reward, t, latent, 1.0, pulls, log_weights)
            np.dot(root.T, pulls, shocks)
            for a in range(k):
                for p in range(n_particles):
                    log_weights[p] += shocks[a, p] ** 2 / 2
                    parents[p] = p
            log_total, sample_sizes[t] = blind.normalise(log_weights, weights)
            log_frames[t] = constant + log_total
            # 3. Resample if the weights have grown uneven, and move.
            if sample_sizes[t] < threshold * n_particles:
                resample(0, noise.uniforms[t], counts, *lane)
            for a in range(k):
                for p in range(n_particles):
                    fresh = noise.normals[noise.picks[t, a] + p]
                    pulls[a, p] = shocks[a, parents[p]] + fresh
            np.dot(root, pulls, values)
            for a in range(k):
                for p in range(n_particles):
                    values[a, p] += latent[a, parents[p]]
    return log_frames, sample_sizes


@routine
def _narrow(system: Array, root: Array) -> float:
    """Divide `root` by the transposed Cholesky factor of one plus `system`.

    Returns the log of the factor by which that shrinks its volume.
    """
    log_shrink = 0.0
    for a in range(len(root)):
        for b in range(a + 1):
            rest = system[a, b] + (a == b)
            for c in range(b):
                rest -= system[a, c] * system[b, c]
            # Rounding alone can take a pivot below one.
            system[a, b] = np.sqrt(max(rest, 1.0)) if a == b else rest / system[b, b]
        for i in range(len(root)):
            for b in range(a):
                root[i, a] -= system[a, b] * root[i, b]
            root[i, a] /= system[a, a]
        log_shrink -= np.log(system[a, a])
    return log_shrink


@routine
def _add(
    function: Quadratic,
    t: int,
    values: Array,
    sign: float,
    pulls: Array,
    log_weights: Array,
) -> None:
    """Add or subtract a function of `values`, and write its gradient to `pulls`."""
    k, n_particles = values.shape
    for p in range(n_particles):
        log_weights[p] += sign * function.level[t]
    for a in range(k):
        slope = function.slope[t, a]
        for p in range(n_particles):
            pulls[a, p] = slope
        for b in range(k):
            bend, center = function.curvature[t, a, b], function.center[t, b]
            for p in range(n_particles):
                pulls[a, p] -= bend * (values[b, p] - center)
        for p in range(n_particles):
            distance = values[a, p] - function.center[t, a]
            log_weights[p] += sign * distance * (slope + pulls[a, p]) / 2
