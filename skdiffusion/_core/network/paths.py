"""Whole paths of a `StateSpace`: from particles, or running freely, and their density.

Paths from particles hold only the latent entries, in an array of shape (n_frames,
n_paths, n_slots).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.gaussian import LookAhead
from skdiffusion._core.network.noise import GOLDEN, LOW_BITS, Noise
from skdiffusion._core.network.particles import (
    Cloud,
    Record,
    add,
    copy,
    factorise,
    predict,
    run_filter,
    shift,
    slots_of,
    whiten,
)
from skdiffusion._core.network.state_space import StateSpace
from skdiffusion._core.runtime.compiled import kernel, vector_exp


class Followed(NamedTuple):
    """Paths under one network. Arrays have the axes (n_frames, n_paths, ...).

    Attributes
    ----------
    paths : ndarray
        Entries without noise are where this network takes them.
    log_frames : ndarray
        The log density of each step, and of its measurement, up to a constant.
    residuals : ndarray
        Each step's noise, for all entries of the state.
    adjoints : ndarray
        The derivative of a path's log density for the means of its steps.
    """

    paths: Array
    log_frames: Array
    residuals: Array
    adjoints: Array


def draw_paths(
    space: StateSpace, noise: Noise, ahead: LookAhead | None
) -> tuple[Array, Array, Array]:
    """Return the filter's `log_frames`, paths (eq. 24, 30) and their log weights."""
    record = run_filter(space, noise, ahead, history=True)
    paths = _trace_back(space.offsets, space.latent(), noise, record)
    return record.log_frames, paths, record.final


@kernel
def _trace_back(offsets: Array, units: Array, noise: Noise, record: Record) -> Array:
    """Follow each particle of a last frame back through its ancestors.

    Ancestral lines merge within a few dozen resamplings. Where `centers` were kept,
    each path therefore tries another ancestor at every frame, by one Metropolis step
    that leaves the backward kernel invariant. That keeps them apart at linear cost.
    The ancestor that path p tries is ``p + turns[position]``, in a circle.
    """
    n_frames, n_slots, n_particles = record.values.shape
    paths = np.empty((n_frames, n_particles, n_slots))
    current, centers = np.empty(n_particles, dtype=np.int64), record.centers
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
                if record.has_centers[t]:
                    other = (p + noise.turns[t - first]) % n_particles
                    uniform += GOLDEN - (uniform + GOLDEN > 1.0)
                    # The log odds of the other ancestor: its weight, times the density
                    # of the shock that it would have needed.
                    odds = record.log_weights[t, other] - record.log_weights[t, parent]
                    for slot in range(n_slots):
                        shock = noise.normals[noise.picks[t, units[slot]] + particle]
                        away = centers[t, slot, parent] - centers[t, slot, other]
                        odds -= away * (shock + away / 2)
                    if uniform < vector_exp(min(odds, 0.0)):
                        parent = other
                current[p] = parent
    return paths


def follow(space: StateSpace, paths: Array, *, adjoints: bool = False) -> Followed:
    """Evaluate paths under a network, which need not have drawn them (eq. 55)."""
    (n_frames, n_paths, _), size = paths.shape, len(space.measurement)
    result = Followed(
        paths.copy(),
        np.zeros((n_frames, n_paths)),
        np.empty((n_frames * bool(len(space.knots)), n_paths, size)),
        np.empty((n_frames * adjoints, n_paths, size)),
    )
    slots = slots_of(space)
    _follow(space, slots, Cloud.blank(space, n_paths), result)
    if adjoints:
        _back_propagate(space, slots, result)
    if space.measurement.any():
        variances = space.measurement[: space.n_observed]
        squares = measurement_errors(space, paths) ** 2 / variances + np.log(variances)
        result.log_frames[:] -= np.nansum(squares, axis=-1) / 2
    return result


def measurement_errors(space: StateSpace, paths: Array) -> Array:
    """Return each frame less its paths' states, under measurement noise."""
    return space.frames[:, None, : space.n_observed] - paths[..., : space.n_observed]


@kernel
def _follow(space: StateSpace, slots: Array, cloud: Cloud, result: Followed) -> None:
    """Fill the `result`, but for the adjoints of entries without noise."""
    paths, factor, (size, n_paths) = result.paths, cloud.factor, cloud.means.shape
    rows, factored, log_peak = cloud.rows[:size], -1, 0.0
    for t in range(len(paths)):
        n_groups, k = predict(space, t, cloud), space.kinds[t]
        for i in range(size):
            for p in range(n_paths):
                if slots[i] >= 0 and space.noises[k, i, i] == 0.0:
                    paths[t, p, slots[i]] = cloud.means[i, p]
                value = paths[t, p, slots[i]] if slots[i] >= 0 else space.frames[t, i]
                rows[i, p] = value - cloud.means[i, p]
                cloud.means[i, p] = value
                if len(result.residuals):
                    result.residuals[t, p, i] = rows[i, p]
        for g in range(n_groups):
            group = slice(g, g + 1) if n_groups > 1 else slice(0, n_paths)
            if k != factored or len(space.knots):
                factored, log_peak = k, factorise(space, t, g, size, size, False, cloud)
            whiten(factor, size, rows, result.log_frames[t], group)
            shift(result.log_frames[t, group], log_peak)
            # Back substitution gives the precision times the residuals.
            for a in range(size - 1 if len(result.adjoints) else -1, -1, -1):
                inverse = 1 / factor[a, a] if factor[a, a] else 0.0
                for p in range(group.start, group.stop):
                    result.adjoints[t, p, a] = rows[a, p] = rows[a, p] * inverse
                for b in range(a):
                    add(rows[b, group], -factor[a, b], rows[a, group])
        for i in range(size):
            copy(cloud.values[i], cloud.means[i])
            cloud.varies[i] = slots[i] >= 0


@kernel
def _back_propagate(space: StateSpace, slots: Array, result: Followed) -> None:
    """Give each entry without noise the derivative of all that later steps make of it.

    Such an entry is read by one activation at most, which has its place.
    """
    adjoints, is_logistic = result.adjoints, len(space.projections) > 0
    for t in range(len(adjoints) - 2, -1, -1):
        k = space.kinds[t + 1]
        for j in range(len(slots)):
            if slots[j] < 0 or space.noises[space.kinds[t], j, j] > 0.0:
                continue
            for p in range(adjoints.shape[1]):
                level = 1 / (1 + vector_exp(-result.paths[t, p, slots[j]]))
                for i in range(len(slots)):
                    effect = space.matrices[k, i, j]
                    if is_logistic:
                        effect += space.weights[k, i, j] * level * (1 - level)
                    adjoints[t, p, j] += effect * adjoints[t + 1, p, i]


def simulate(space: StateSpace, rng: np.random.Generator) -> Array:
    """Return one free path of the whole state through each sequence (eq. 1-2)."""
    values = rng.standard_normal(space.frames.shape)
    _simulate(space, Cloud.blank(space, 1), values)
    return values


@kernel
def _simulate(space: StateSpace, cloud: Cloud, values: Array) -> None:
    """Turn standard normal `values` into the paths that they drive."""
    size, factored = values.shape[1], -1
    for t in range(len(values)):
        predict(space, t, cloud)
        if space.kinds[t] != factored or len(space.knots):
            factored = space.kinds[t]
            factorise(space, t, 0, 0, size, False, cloud)
        for i in range(size - 1, -1, -1):
            total = cloud.means[i, 0]
            for j in range(i + 1):
                total += cloud.factor[i, j] * values[t, j]
            values[t, i] = cloud.values[i, 0] = total
