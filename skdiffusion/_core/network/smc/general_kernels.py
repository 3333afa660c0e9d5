"""The general particle filter of a diffusion network (see `Law`), compiled.

This is teacher forcing (eq. 32-34, 56): observed entries are clamped, the *latent*
ones, hidden or missing, are simulated, and each particle is weighted by the density of
the observed increments. That weight depends only on where a particle was, so particles
are resampled before they move, and each moves by the exact conditional law.

A missing entry that is simulated blindly seldom lands where the next observation of its
unit wants it, and the paths then overstate the noise. Whole paths are therefore drawn
with *guides*: Gaussian guesses of that observation's density. A guide joins the weights
and the move at its frame, and is divided out at the next, so the estimate stays
unbiased however poor the guess.

Arrays of particles have the particle as their last axis, which is the one that SIMD
vectors run along. A *slot* is a row of such an array for one unit that is latent
somewhere in the chunk. Within a frame, the steps hand each other these arrays:

    order           (n_units,)              the units, the `n_seen` observed ones first
    factor          (n_units, n_units)      the noise's Cholesky factor, in that order
    keep, gain, std (n_units,)              the scaling of one step to the frame's gap
    means           (n_units, n_particles)  where each particle's step leads
    values          (n_slots, n_particles)  where it is

A loop over ``range(n if condition else 0)`` stands for an ``if`` around that loop.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.law import Law
from skdiffusion._core.network.smc.shared import Noise, resample
from skdiffusion._core.network.smc.stretch import (
    Stretch,
    shrink_residuals,
    stretch,
    stretch_moments,
    stretch_moves,
)
from skdiffusion._core.numerics.gaussian import LOG_2PI
from skdiffusion._core.runtime.compiled import kernel, routine, vector_exp

PREDICTED, MEAN, VARIANCE = range(3)  # the rows of a frame's `Record.moments`
_LEAST_RATE = 1e-100  # stands for no leak, at which the factors of a gap are 0 / 0
_VOLUME_RANGE = 1e100  # a product of widths is far from overflow within this factor


class Evidence(NamedTuple):
    """A chunk of sequences, as the filter reads it.

    Attributes
    ----------
    frames : ndarray of shape (n_frames, n_units)
        NaN where latent.
    pushes : ndarray of shape (n_frames, n_units)
        The share of the drive that comes from the observed entries, the inputs and the
        biases. It is the same for every particle.
    gaps : ndarray of shape (n_frames,)
    offsets : ndarray of shape (n_sequences + 1,)
    slots : ndarray of shape (n_units,)
        Each unit's slot, or -1.
    guides : ndarray of shape (n_frames, n_observed, 2), or with no rows
        The target and the slope of ``exp(-(target - slope * x)**2 / 2)``. With guides,
        `log_frames` are right only in their sum over a sequence.
    """

    frames: Array
    pushes: Array
    gaps: Array
    offsets: Array
    slots: Array
    guides: Array


class Cloud(NamedTuple):
    """The particles, of shape (n_slots, n_particles), and their log weights."""

    values: Array
    log_weights: Array


class Record(NamedTuple):
    """What the filter writes down. It skips the arrays that have no rows.

    Attributes
    ----------
    log_frames : ndarray of shape (n_frames,)
        The estimate of ``log p(frame | those before)``.
    sample_sizes : ndarray of shape (n_frames,)
        The effective sample size, before resampling.
    moments : ndarray of shape (n_frames, 3, n_units)
        The predicted mean, the filtered mean and the filtered variance.
    values : ndarray of shape (n_frames, n_slots, n_particles)
        The particles.
    ancestors : ndarray of shape (n_frames, n_particles)
        Which particle of the frame before each one moved on from.
    log_weights : ndarray of shape (n_frames, n_particles)
        The weights of the particles of the frame before, given this frame.
    centers : ndarray of shape (n_frames, n_slots, n_particles)
        The mean that each of those would move to, whitened by the noise of the move.
    final : ndarray of shape (n_sequences, n_particles)
        The log weights at each sequence's end.
    """

    log_frames: Array
    sample_sizes: Array
    moments: Array
    values: Array
    ancestors: Array
    log_weights: Array
    centers: Array
    final: Array


@kernel
def run_filter(
    law: Law,
    evidence: Evidence,
    noise: Noise,
    cloud: Cloud,
    record: Record,
    threshold: float,
    resume: bool,
) -> None:
    """Filter each sequence, resampling below a `threshold` share of the particles.

    With `resume`, `cloud` already describes the first frame. It ends as the last one.
    """
    frames, slots, offsets = evidence.frames, evidence.slots, evidence.offsets
    values, log_weights = cloud
    n_units, n_particles = len(slots), len(log_weights)
    order, factor = np.arange(n_units), np.zeros((n_units, n_units))
    block, guided = np.zeros((n_units, n_units)), np.zeros((n_units, n_units))
    means, white = np.empty((n_units, n_particles)), np.empty((n_units, n_particles))
    activations, weights = np.empty(values.shape), np.empty(n_particles)
    ancestors = np.empty(n_particles, dtype=np.uint32)
    counts = np.empty(n_particles + 1, dtype=np.int64)
    column = n_particles, 1  # `resample` takes one lane of several
    one_lane = (
        weights.reshape(column),
        log_weights.reshape(column),
        ancestors.reshape(column),
    )
    keep, gain, std = np.ones(n_units), np.ones(n_units), np.ones(n_units)
    shape = len(law.knots), n_particles
    work = Stretch(np.empty(shape), np.empty(shape), np.empty(values.shape))

    for sequence in range(len(offsets) - 1):
        first, gap, stretched = offsets[sequence], -1.0, False
        for p in range(0 if resume else n_particles):
            log_weights[p] = -np.log(n_particles)
        for t in range(first + resume, offsets[sequence + 1]):
            # 1. Predict each particle's mean. The noise is factored anew only when the
            # pattern of NaN changes, and scaled anew when the gap does.
            n_seen, reordered = observed_first(frames, t, order)
            if t == first:
                cholesky(law.first_covariance, order, factor, 0, n_units)
                for i in range(n_units):
                    std[i] = 1.0
                    for p in range(n_particles):
                        means[i, p] = law.first_mean[i]
            else:
                if reordered or t == first + 1:
                    cholesky(law.noise, order, factor, 0, n_units)
                if evidence.gaps[t] != gap or len(law.knots):
                    gap = evidence.gaps[t]
                    span(law.rates, gap, keep, gain, std)
                predict(law, evidence, t - 1, values, keep, gain, activations, means)
            if len(record.moments):
                normalise(log_weights, weights)
                for i in range(n_units):
                    record.moments[t, PREDICTED, i] = _average(means, i, weights)

            was_stretched = stretched
            if len(law.knots) and t > first:
                stretched = stretch(law, frames, slots, t - 1, values, std, work)
                if stretched:
                    shrink_residuals(frames, t, means, log_weights, work)

            # 2. Weigh by the observed entries, and condition the latent means on them.
            constant = weigh(
                frames, t, order, n_seen, factor, std, means, white, log_weights
            )
            # 3. Trade the last frame's guides for this one's, which narrow the noise
            # that the move will use.
            proposal = factor
            if len(evidence.guides):
                proposal = guided
                if t > first:
                    drawn = work.drawn if was_stretched else values
                    _release(evidence, t - 1, drawn, log_weights)
                stop = evidence.guides.shape[1]
                _latent_noise(order, n_seen, stop, factor, block, proposal)
                constant += _guide(
                    evidence, t, order[n_seen:stop], std, block, means, log_weights
                )
                cholesky(block, order, proposal, n_seen, stop)
            # 4. The weights' total is the frame's predictive density.
            log_total, sample_size = normalise(log_weights, weights)
            record.log_frames[t] = constant + log_total
            record.sample_sizes[t] = sample_size
            if len(record.moments):
                _describe(frames, t, order, factor, std, means, weights, record.moments)
                if stretched:
                    mean, variance = (
                        record.moments[t, MEAN],
                        record.moments[t, VARIANCE],
                    )
                    stretch_moments(frames, t, means, weights, work, mean, variance)
            if len(record.centers):
                _center(t, order, n_seen, slots, proposal, std, means, record.centers)
                for p in range(n_particles):
                    record.log_weights[t, p] = log_weights[p]

            # 5. Resample if the weights have grown uneven, and draw the latent entries.
            if sample_size < threshold * n_particles:
                resample(0, noise.uniforms[t], counts, *one_lane)
            else:
                for p in range(n_particles):
                    ancestors[p] = p
            _move(
                evidence, noise, t, order, n_seen, proposal, std, means, ancestors,
                values,
            )  # fmt: skip
            if stretched:
                stretch_moves(frames, slots, t, ancestors, values, record.centers, work)
            if len(record.values):
                for slot in range(len(values)):
                    for p in range(n_particles):
                        record.values[t, slot, p] = values[slot, p]
                for p in range(n_particles):
                    record.ancestors[t, p] = ancestors[p]
        for p in range(n_particles):
            record.final[sequence, p] = log_weights[p]


@routine
def observed_first(frames: Array, t: int, order: Array) -> tuple[int, bool]:
    """Sort the units; return how many are observed, and whether the order changed."""
    place, n_seen, changed = 0, 0, False
    for latent in (False, True):
        n_seen = place
        for unit in range(len(order)):
            if np.isnan(frames[t, unit]) == latent:
                changed |= order[place] != unit
                order[place] = unit
                place += 1
    return n_seen, changed


@routine
def cholesky(
    covariance: Array, order: Array, factor: Array, start: int | np.int64, stop: int
) -> None:
    """Factor the covariance of ``order[start:stop]``; zero variances are allowed."""
    for a in range(start, stop):
        for b in range(start, a + 1):
            rest = covariance[order[a], order[b]]
            for c in range(start, b):
                rest -= factor[a, c] * factor[b, c]
            if a == b:
                factor[a, a] = np.sqrt(max(rest, 0.0))
            else:
                factor[a, b] = rest / factor[b, b] if factor[b, b] > 0.0 else 0.0


@routine
def span(rates: Array, gap: float, keep: Array, gain: Array, std: Array) -> None:
    """Scale the decay, the drive and the noise of one step to a gap."""
    for i in range(len(rates)):
        rate = max(rates[i], _LEAST_RATE)
        keep[i] = np.exp(-rate * gap)
        gain[i] = np.expm1(-rate * gap) / np.expm1(-rate)
        std[i] = np.sqrt(np.expm1(-2 * rate * gap) / np.expm1(-2 * rate))


@routine
def predict(
    law: Law,
    evidence: Evidence,
    t: int,
    values: Array,
    keep: Array,
    gain: Array,
    activations: Array,
    means: Array,
) -> None:
    """Write where each particle's step from frame t leads, before noise."""
    frames, slots = evidence.frames, evidence.slots
    n_units, n_particles = means.shape
    # What is left of each unit's own value, and the drive that all particles share.
    for i in range(n_units):
        push, slot = gain[i] * evidence.pushes[t, i], slots[i]
        if np.isnan(frames[t, i]):
            for p in range(n_particles):
                means[i, p] = push + keep[i] * values[slot, p]
            for p in range(0 if law.is_linear else n_particles):
                activations[slot, p] = law.offset + law.gain / (
                    1 + vector_exp(-values[slot, p])
                )
        else:
            push += keep[i] * frames[t, i]
            for p in range(n_particles):
                means[i, p] = push
    # The drive that comes from latent units.
    sources = values if law.is_linear else activations
    for j in range(n_units):
        slot = slots[j]
        for i in range(n_units if np.isnan(frames[t, j]) else 0):
            weight = gain[i] * law.weights[i, j]
            for p in range(n_particles):
                means[i, p] += weight * sources[slot, p]


@routine
def weigh(
    frames: Array,
    t: int,
    order: Array,
    n_seen: int,
    factor: Array,
    std: Array,
    means: Array,
    white: Array,
    log_weights: Array,
) -> float:
    """Condition the weights (eq. 34) and the latent means on the observed entries.

    Returns the part of the log density that all particles share.
    """
    n_particles = len(log_weights)
    log_volume, volume = 0.0, 1.0
    # Forward substitution: whiten one observed entry, then shift the means of all later
    # units by what its noise says of theirs.
    for a in range(n_seen):
        i = order[a]
        width = std[i] * factor[a, a]
        value, inverse = frames[t, i], 1.0 / width
        for p in range(n_particles):
            white[a, p] = (value - means[i, p]) * inverse
            log_weights[p] -= 0.5 * white[a, p] * white[a, p]
        for b in range(a + 1, len(order)):
            j, slope = order[b], std[order[b]] * factor[b, a]
            for p in range(n_particles if slope != 0.0 else 0):
                means[j, p] += slope * white[a, p]
        # Multiply the widths, and take a logarithm only when the product must.
        volume *= width
        if not 1 / _VOLUME_RANGE < volume < _VOLUME_RANGE:
            log_volume, volume = log_volume + np.log(volume), 1.0
    return -n_seen * LOG_2PI / 2 - log_volume - np.log(volume)


@routine
def _release(evidence: Evidence, t: int, values: Array, log_weights: Array) -> None:
    """Divide the weights by the guides of frame t."""
    for i in range(evidence.guides.shape[1]):
        target, slope = evidence.guides[t, i, 0], evidence.guides[t, i, 1]
        for p in range(len(log_weights) if slope > 0.0 else 0):
            log_weights[p] += 0.5 * (target - slope * values[evidence.slots[i], p]) ** 2


@routine
def _latent_noise(
    order: Array,
    n_seen: int,
    n_observed: int,
    factor: Array,
    block: Array,
    copy: Array,
) -> None:
    """Write the covariance of the missing entries, given the observed ones, to `block`.

    The latent part of `factor` goes to `copy`. No hidden unit shares their noise.
    """
    for a in range(n_seen, len(order)):
        for b in range(n_seen, a + 1):
            copy[a, b], total = factor[a, b], 0.0
            for c in range(n_seen, b + 1 if a < n_observed else 0):
                total += factor[a, c] * factor[b, c]
            block[order[a], order[b]], block[order[b], order[a]] = total, total


@routine
def _guide(
    evidence: Evidence,
    t: int,
    units: Array,
    std: Array,
    block: Array,
    means: Array,
    log_weights: Array,
) -> float:
    """Condition the weights, the means and `block` on the guides of missing `units`.

    Returns the part of the log weight that all particles share.
    """
    n_particles, constant = len(log_weights), 0.0
    for i in units:
        target, slope = evidence.guides[t, i, 0], evidence.guides[t, i, 1]
        if not slope > 0.0:
            continue
        # A guide is an observation of slope * x with unit noise, so this is a scalar
        # Kalman update: first of the other missing units, then of unit i itself.
        reach = slope * std[i]
        shrink = 1 / (1 + reach**2 * block[i, i])
        constant += np.log(shrink) / 2
        for j in units:
            if j != i and block[i, j] != 0.0:
                share = block[i, j] * reach * shrink
                for p in range(n_particles):
                    means[j, p] += std[j] * share * (target - slope * means[i, p])
                for k in units:
                    block[j, k] -= share * reach * block[i, k] * (k != i)
        for p in range(n_particles):
            miss = target - slope * means[i, p]
            log_weights[p] -= 0.5 * shrink * miss**2
            means[i, p] += std[i] * block[i, i] * reach * shrink * miss
        for j in units:
            block[i, j] *= shrink
            block[j, i] = block[i, j]
    return constant


@routine
def normalise(log_weights: Array, weights: Array) -> tuple[float, float]:
    """Make the weights sum to one; return their log total and the sample size."""
    top = -np.inf
    for p in range(len(weights)):
        top = max(top, log_weights[p])
    total = squares = 0.0
    for p in range(len(weights)):
        weights[p] = vector_exp(log_weights[p] - top)
        total += weights[p]
        squares += weights[p] * weights[p]
    log_total, inverse = top + np.log(total), 1.0 / total
    if not log_total > -np.inf:  # an overflow has left no particle possible
        for p in range(len(weights)):
            weights[p], log_weights[p] = 1 / len(weights), -np.log(len(weights))
        return -np.inf, 1.0
    for p in range(len(weights)):
        weights[p] *= inverse
        log_weights[p] -= log_total
    return log_total, total * total / squares


@routine
def _move(
    evidence: Evidence,
    noise: Noise,
    t: int,
    order: Array,
    n_seen: int,
    factor: Array,
    std: Array,
    means: Array,
    ancestors: Array,
    values: Array,
) -> None:
    """Draw the latent entries of frame t, and copy observed ones that have a slot."""
    slots, normals, n_particles = evidence.slots, noise.normals, len(ancestors)
    for a in range(len(order)):
        i, slot = order[a], slots[order[a]]
        if a < n_seen:
            for p in range(n_particles if slot >= 0 else 0):
                values[slot, p] = evidence.frames[t, i]
            continue
        # Start at the ancestor's mean, and add the factor's row times the shocks. An
        # unsigned index needs no wrap-around, so that loop vectorises.
        for p in range(n_particles):
            values[slot, p] = means[i, ancestors[p]]
        for b in range(n_seen, a + 1):
            size = std[i] * factor[a, b]
            pick = np.uint64(noise.picks[t, slots[order[b]]])
            for p in range(n_particles if size != 0.0 else 0):
                values[slot, p] += size * normals[pick + np.uint64(p)]


@routine
def _average(values: Array, row: int, weights: Array) -> float:
    total = 0.0
    for p in range(len(weights)):
        total += weights[p] * values[row, p]
    return total


@routine
def _describe(
    frames: Array,
    t: int,
    order: Array,
    factor: Array,
    std: Array,
    means: Array,
    weights: Array,
    moments: Array,
) -> None:
    """Write the filter's moments, with the noise of the last move taken exactly."""
    for a in range(len(order)):
        i = order[a]
        mean, variance = frames[t, i], 0.0
        if np.isnan(mean):
            mean = _average(means, i, weights)
            # The variance of the particles' means, plus that of the move about them.
            for p in range(len(weights)):
                variance += weights[p] * (means[i, p] - mean) ** 2
            for b in range(a + 1):
                if np.isnan(frames[t, order[b]]):
                    variance += (std[i] * factor[a, b]) ** 2
        moments[t, MEAN, i], moments[t, VARIANCE, i] = mean, variance


@routine
def _center(
    t: int,
    order: Array,
    n_seen: int,
    slots: Array,
    factor: Array,
    std: Array,
    means: Array,
    centers: Array,
) -> None:
    """Whiten the latent means by the noise of the move. Other slots stay zero."""
    n_particles = means.shape[1]
    for a in range(n_seen, len(order)):
        i, slot = order[a], slots[order[a]]
        inverse = 1.0 / (std[i] * factor[a, a])
        for p in range(n_particles):
            centers[t, slot, p] = means[i, p] * inverse
        for b in range(n_seen, a):
            other, slope = slots[order[b]], factor[a, b] / factor[a, a]
            for p in range(n_particles if factor[a, b] != 0.0 else 0):
                centers[t, slot, p] -= slope * centers[t, other, p]
