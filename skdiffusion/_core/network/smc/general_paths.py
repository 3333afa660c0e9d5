"""The compiled passes that go with the general filter, to draw whole paths.

`look_ahead` comes before the filter, `trace_back` after it, and `replay` adapts stored
paths to other parameters. Paths have the shape (n_frames, n_particles, n_slots).
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import Law
from skdiffusion._core.network.smc.general_kernels import (
    Evidence,
    Record,
    predict,
    span,
)
from skdiffusion._core.network.smc.shared import Noise
from skdiffusion._core.runtime.compiled import kernel, vector_exp
from skdiffusion._core.runtime.noise import GOLDEN, LOW_BITS


@kernel
def trace_back(offsets: Array, noise: Noise, record: Record) -> Array:
    """Return whole paths, of shape (n_frames, n_particles, n_slots), last frame first.

    Ancestral lines merge within a few dozen resamplings. Where `centers` were kept,
    each path therefore tries another ancestor at every frame, by one Metropolis step
    that leaves the backward kernel invariant. That keeps them apart at linear cost.
    The ancestor that path p tries is ``p + turns[position]``, in a circle.
    """
    n_frames, n_slots, n_particles = record.values.shape
    paths = np.empty((n_frames, n_particles, n_slots))
    current = np.empty(n_particles, dtype=np.int64)
    centers, turns = record.centers, noise.turns
    for sequence in range(len(offsets) - 1):
        first = offsets[sequence]
        for p in range(n_particles):
            current[p] = p
        for t in range(offsets[sequence + 1] - 1, first - 1, -1):
            # Resampling used the high bits of this number; the low ones are fresh.
            uniform = noise.uniforms[t] * LOW_BITS % 1.0
            for p in range(n_particles):
                particle = current[p]
                for slot in range(n_slots):
                    paths[t, p, slot] = record.values[t, slot, particle]
                parent = np.int64(record.ancestors[t, particle])
                if len(record.centers) and t > first:
                    other = (p + turns[t - first]) % n_particles
                    uniform += GOLDEN - (uniform + GOLDEN > 1.0)
                    # The log odds of the other ancestor: its weight, times the density
                    # of the shock that it would have needed.
                    odds = record.log_weights[t, other] - record.log_weights[t, parent]
                    for slot in range(n_slots):
                        shock = noise.normals[noise.picks[t, slot] + particle]
                        shift = centers[t, slot, parent] - centers[t, slot, other]
                        odds -= shift * (shock + shift / 2)
                    if uniform < vector_exp(min(odds, 0.0)):
                        parent = other
                current[p] = parent
    return paths


@kernel
def look_ahead(
    law: Law, evidence: Evidence, pushes: Array, doubts: Array, noise: Array
) -> Array:
    """Return the `guides`, by following each unit back from its next observation.

    `pushes`, of shape (n_frames, n_observed), is a guess at the whole drive, and
    `doubts` its error. Those errors may all point one way, so they add as they are.
    `noise` is the variance of a reference step from each frame.
    """
    frames, offsets, n_observed = evidence.frames, evidence.offsets, pushes.shape[1]
    guides, n_units = np.zeros((len(frames), n_observed, 2)), len(law.rates)
    keep, gain, std = np.ones(n_units), np.ones(n_units), np.ones(n_units)
    target, slope = np.zeros(n_observed), np.zeros(n_observed)
    variance, doubt, gap = np.zeros(n_observed), np.zeros(n_observed), -1.0
    for sequence in range(len(offsets) - 1):
        for i in range(n_observed):
            slope[i] = 0.0
        for t in range(offsets[sequence + 1] - 2, offsets[sequence] - 1, -1):
            if evidence.gaps[t + 1] != gap:
                gap = evidence.gaps[t + 1]
                span(law.rates, gap, keep, gain, std)
            for i in range(n_observed):
                # An observation starts a new guide.
                if not np.isnan(frames[t + 1, i]):
                    target[i], slope[i] = frames[t + 1, i], 1.0
                    variance[i], doubt[i] = 0.0, 0.0
                # Carry it back one step: the observation is about slope * x, plus the
                # drive since, which the target gives up.
                target[i] -= slope[i] * gain[i] * pushes[t, i]
                doubt[i] += slope[i] * gain[i] * doubts[t, i]
                variance[i] += (slope[i] * std[i]) ** 2 * noise[t, i]
                slope[i] *= keep[i]
                if np.isnan(frames[t, i]) and slope[i] > 0.0:
                    width = np.sqrt(variance[i] + doubt[i] ** 2)
                    guides[t, i, 0] = target[i] / width
                    guides[t, i, 1] = slope[i] / width
    return guides


@kernel
def replay(law: Law, evidence: Evidence, n_hidden: int, paths: Array) -> None:
    """Run hidden units that have no noise again, along the rest of some `paths`.

    The paths are those of `trace_back`, and keep their first frame.
    """
    slots, offsets = evidence.slots, evidence.offsets
    n_units, (_, n_paths, n_slots) = len(slots), paths.shape
    values, activations = np.empty((n_slots, n_paths)), np.empty((n_slots, n_paths))
    keep, gain, std = np.ones(n_units), np.ones(n_units), np.ones(n_units)
    means, gap = np.empty((n_units, n_paths)), -1.0
    for sequence in range(len(offsets) - 1):
        for t in range(offsets[sequence] + 1, offsets[sequence + 1]):
            if evidence.gaps[t] != gap:
                gap = evidence.gaps[t]
                span(law.rates, gap, keep, gain, std)
            for slot in range(n_slots):
                for p in range(n_paths):
                    values[slot, p] = paths[t - 1, p, slot]
            predict(law, evidence, t - 1, values, keep, gain, activations, means)
            for i in range(n_units - n_hidden, n_units):
                for p in range(n_paths):
                    paths[t, p, slots[i]] = means[i, p]
