"""The particle filter of any `StateSpace`, compiled.

This is teacher forcing (eq. 32-34, 56): observed entries are clamped, the *latent*
ones are simulated, and each particle is weighted by the density of the observed ones.
That weight depends only on where a particle was, so particles are resampled before they
move, and each moves by the exact conditional law.

Blind particles seldom find a state that later frames pin down. With a `LookAhead`, they
are also weighed and moved by its guess at what those frames say (Guarniero, Johansen
and Lee, 2017). It is divided out again after the move. So a sequence's estimate stays
unbiased however poor the guess, and is exact where nothing bends.

Arrays have the particle as their last axis, along which the loops vectorise. A *group*
is a slice of particles whose steps have the same noise: all of them or, where the
dispersion depends on latent entries, each alone. A *slot* is the place of an entry
among those of `StateSpace.latent`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.gaussian import LookAhead
from skdiffusion._core.network.noise import Noise, resample
from skdiffusion._core.network.state_space import StateSpace, noise_factors
from skdiffusion._core.numerics.gaussian import LOG_2PI, diagonal
from skdiffusion._core.runtime.compiled import helper, kernel, routine, vector_exp
from skdiffusion._core.runtime.memory import require_memory

_BLIND = LookAhead(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros((0, 0, 0)))
_VALUES_PER_UNIT = 8.0  # in the working arrays of a particle
_NO_NOISE = 1e-14  # of a variance; what a Cholesky factor leaves below it is rounding


class Cloud(NamedTuple):
    """The particles, and what one step of them works in.

    Attributes
    ----------
    values : ndarray of shape (size + n_activations, n_particles)
        The states, and then their activations.
    varies : ndarray of shape (size + n_activations,)
        Which rows of those differ among the particles.
    log_weights : ndarray of shape (n_particles,)
    means : ndarray of shape (size, n_particles)
        Where their steps lead.
    order : ndarray of shape (size + n_observed,)
        The entries that are seen, then those that are latent; under measurement noise
        an entry can be both.
    rows : ndarray of shape (size + n_observed, n_particles)
        In that order: the means, less the frame where it is seen.
    factor : ndarray of shape (size + n_observed, size + n_observed)
        In that order too: the Cholesky factor of the noise.
    scales : ndarray of shape (size,)
        The state's factors on the noise.
    """

    values: Array
    varies: Array
    log_weights: Array
    means: Array
    order: Array
    rows: Array
    factor: Array
    scales: Array

    @classmethod
    def blank(cls, space: StateSpace, n_particles: int) -> Cloud:
        """Return particles that are yet to be drawn."""
        (m, n) = space.projections.shape
        n_rows = len(space.measurement) + space.n_observed
        require_memory(
            n_particles * (m + n * (_VALUES_PER_UNIT + n * bool(len(space.knots)))),
            f"A filter with n_particles={n_particles}",
        )
        return cls(
            np.zeros((n + m, n_particles)),
            np.ones(n + m, dtype=bool),
            np.zeros(n_particles),
            np.zeros((n, n_particles)),
            np.arange(n_rows),
            np.zeros((n_rows, n_particles)),
            np.zeros((n_rows, n_rows)),
            np.ones(n),
        )


class Record(NamedTuple):
    """What the filter writes down. It skips the arrays that have no rows.

    Attributes
    ----------
    log_frames : ndarray of shape (n_frames,)
        The estimate of ``log p(frame | those before)``, in internal units. With a
        look-ahead, only their sum over a sequence has a meaning.
    sample_sizes : ndarray of shape (n_frames,)
        The effective share of the particles, before resampling.
    moments : ndarray of shape (n_frames, 3, size)
        The predicted mean, the filtered mean and the filtered variance.
    values : ndarray of shape (n_frames, n_slots, n_particles)
        The particles.
    ancestors : ndarray of shape (n_frames, n_particles)
        Which particle of the frame before each one moved on from.
    log_weights : ndarray of shape (n_frames, n_particles)
        The weights of the particles of the frame before, given this frame.
    centers : ndarray of shape (n_frames, n_slots, n_particles)
        The mean that each of those would move to, whitened by the noise of the move.
    has_centers : ndarray of shape (n_frames,)
        False where the moves have no density in common.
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
    has_centers: Array
    final: Array


def run_filter(
    space: StateSpace,
    noise: Noise,
    ahead: LookAhead | None = None,
    *,
    moments: bool = False,
    history: bool = False,
    cloud: Cloud | None = None,
    resume: bool = False,
) -> Record:
    """Filter each sequence. A given `cloud` ends as that of the last frame.

    With `resume`, it already describes the first frame.
    """
    units, (n_frames, n) = space.latent(), space.frames.shape
    if cloud is None:  # without noise in a latent entry, all particles would be alike
        is_random = diagonal(space.noises)[:, units].any()
        cloud = Cloud.blank(space, noise.n_particles if is_random else 1)
    n_particles, n_kept = len(cloud.log_weights), n_frames * history
    # Plain importance sampling has no backward pass.
    n_centered = n_kept if noise.threshold else 0
    record = Record(
        log_frames=np.zeros(n_frames),
        sample_sizes=np.empty(n_frames),
        moments=np.empty((n_frames * moments, 3, n)),
        values=np.empty((n_kept, len(units), n_particles)),
        ancestors=np.empty((n_kept, n_particles), dtype=np.uint32),
        log_weights=np.empty((n_centered, n_particles)),
        centers=np.zeros((n_centered, len(units), n_particles)),
        has_centers=np.zeros(n_frames, dtype=bool),
        final=np.empty((len(space.offsets) - 1, n_particles)),
    )
    _filter(space, slots_of(space), ahead or _BLIND, noise, cloud, record, resume)
    return record


def slots_of(space: StateSpace) -> Array:
    """Return the slot of each entry of the state, or -1."""
    units, slots = space.latent(), np.full(len(space.measurement), -1)
    slots[units] = np.arange(len(units))
    return slots


@kernel
def _filter(
    space: StateSpace,
    slots: Array,
    ahead: LookAhead,
    noise: Noise,
    cloud: Cloud,
    record: Record,
    resume: bool,
) -> None:
    """Fill the `record`."""
    log_weights, order, factor = cloud.log_weights, cloud.order, cloud.factor
    (size, n_particles), everyone = cloud.means.shape, slice(0, len(log_weights))
    weights, spare = np.empty(n_particles), np.empty((2, size, n_particles))
    ancestors = np.empty(n_particles, dtype=np.uint32)
    counts, column = np.empty(n_particles + 1, dtype=np.int64), (n_particles, 1)
    lane = (
        weights.reshape(column),
        log_weights.reshape(column),
        ancestors.reshape(column),
    )
    # For each group, the Cholesky factor of the noise of its move.
    roots = np.zeros((n_particles if len(space.knots) else 1, size, size))
    system, factored, log_peak = np.empty((2, size, size)), (-1, -1), 0.0
    for sequence in range(len(space.offsets) - 1):
        if not resume:
            log_weights.fill(-np.log(n_particles))
        for t in range(space.offsets[sequence] + resume, space.offsets[sequence + 1]):
            # 1. Predict each particle's mean.
            n_groups = predict(space, t, cloud)
            if len(record.moments):
                _normalise(log_weights, weights)
                for i in range(size):
                    record.moments[t, 0, i] = _dot(weights, cloud.means[i])
            n_seen, n, is_reordered = _arrange(space, t, cloud)
            latent, means = order[n_seen:n], cloud.rows[n_seen:n]
            # 2. Weigh by the observed entries and by the look-ahead, and condition the
            # latent entries on both. The noise is factored only when it changes.
            for g in range(n_groups):
                group = slice(g, g + 1) if n_groups > 1 else everyone
                key = space.kinds[t], n_seen
                if is_reordered or key != factored or len(space.knots):
                    factored = key
                    log_peak = factorise(space, t, g, n_seen, n, True, cloud)
                whiten(factor, n_seen, cloud.rows[:n], log_weights, group)
                for a in range(len(latent)):
                    copy(roots[g, a, : a + 1], factor[n_seen + a, n_seen:])
                shift(log_weights[group], log_peak)
                if len(ahead.slopes):
                    places = t, slots, latent
                    _narrow(ahead, places, roots[g], system, log_weights[group])
                    _steer(ahead, places, roots[g], means, spare[0], log_weights, group)
            # 3. The weights' total is the frame's predictive density.
            record.log_frames[t], share = _normalise(log_weights, weights)
            record.sample_sizes[t] = share
            if len(record.moments):
                moments = record.moments[t]
                _describe(
                    space.frames[t], latent, means, roots[:n_groups], weights, moments
                )
            if len(record.centers) and n_groups == 1:
                copy(record.log_weights[t], log_weights)
                record.has_centers[t] = _center(roots[0], means, spare[0], spare[1, 0])
                for a in range(len(latent)):
                    copy(record.centers[t, slots[latent[a]]], spare[0, a])
            # 4. Resample if the weights have grown uneven, and draw the latent entries.
            for p in range(n_particles):
                ancestors[p] = p
            if share < noise.threshold:
                resample(0, noise.uniforms[t], counts, *lane)
            moved = spare[1, : len(latent)]
            _move(noise, t, latent, means, roots[:n_groups], ancestors, moved)
            if len(ahead.slopes):
                places = t, slots, latent
                _weigh_ahead(
                    ahead, places, -1.0, moved, spare[0], log_weights, everyone
                )
            for a in range(n):
                cloud.varies[order[a]] = a >= n_seen
                if a < n_seen:
                    cloud.values[order[a]].fill(space.frames[t, order[a]])
                else:
                    copy(cloud.values[order[a]], moved[a - n_seen])
            if len(record.values):
                for p in range(n_particles):
                    record.ancestors[t, p] = ancestors[p]
                for i in range(size):
                    if slots[i] >= 0:
                        copy(record.values[t, slots[i]], cloud.values[i])
        copy(record.final[sequence], log_weights)


@routine
def predict(space: StateSpace, t: int, cloud: Cloud) -> int:
    """Write where each particle's step to frame t leads; count the groups."""
    values, varies, k = cloud.values, cloud.varies, space.kinds[t]
    size, n_particles = cloud.means.shape
    for a in range(size, len(values) if k else 0):
        row = values[a]
        row.fill(0.0)
        common, varies[a] = _combine(space.projections[a - size], values, varies, row)
        for p in range(n_particles if varies[a] else 1):
            row[p] = 1 / (
                1 + vector_exp(-common - row[p] - space.thresholds[t, a - size])
            )
    for i in range(size):
        row, common = cloud.means[i], space.drives[t, i]
        row.fill(0.0)
        if k:
            common += _combine(space.matrices[k, i], values, varies, row)[0]
            common += _combine(space.weights[k, i], values[size:], varies[size:], row)[
                0
            ]
        shift(row, common)
    for j in range(len(space.knots) if space.gaps[k] > 0 else 0):
        if varies[j]:
            return n_particles
    return 1


@helper
def _combine(
    weights: Array, values: Array, varies: Array, result: Array
) -> tuple[float, bool]:
    """Add the weighted rows that vary; return the others' sum, and whether any did."""
    common, has_varied = 0.0, False
    for j in range(len(weights)):
        if weights[j] == 0.0:
            continue
        if varies[j]:
            add(result, weights[j], values[j])
            has_varied = True
        else:
            common += weights[j] * values[j, 0]
    return common, has_varied


@routine
def _arrange(space: StateSpace, t: int, cloud: Cloud) -> tuple[int, int, bool]:
    """Write the `order` and the `rows`; count seen and all, and tell of a change."""
    frame, n, n_seen, has_changed = space.frames[t], 0, 0, False
    for is_latent in (False, True):
        n_seen = n
        for i in range(len(frame)):
            if np.isnan(frame[i]) == is_latent or (is_latent and space.measurement[i]):
                has_changed |= cloud.order[n] != i
                cloud.order[n] = i
                copy(cloud.rows[n], cloud.means[i])
                shift(cloud.rows[n], 0.0 if is_latent else -frame[i])
                n += 1
    return n_seen, n, has_changed


@routine
def factorise(
    space: StateSpace, t: int, p: int, n_seen: int, n: int, noisy: bool, cloud: Cloud
) -> float:
    """Factor the noise of particle p's step; return the seen entries' peak log density.

    If `noisy`, those have their measurement noise. Variances may be zero.
    """
    order, factor, scales = cloud.order, cloud.factor, cloud.scales
    noise, log_peak = space.noises[space.kinds[t]], 0.0
    if len(space.knots):
        noise_factors(space, t, cloud.values[:, p], scales)
    for a in range(n):
        i, first = order[a], a  # the row's first entry that is not zero
        for b in range(a + 1):
            rest = scales[i] * noise[i, order[b]] * scales[order[b]]
            if noisy and b == a < n_seen:
                rest += space.measurement[i]
            least, first = _NO_NOISE * rest, min(first, b) if rest else first
            for c in range(first, b):
                rest -= factor[a, c] * factor[b, c]
            if b == a:
                factor[a, a] = np.sqrt(rest) if rest > least else 0.0
            else:
                factor[a, b] = rest / factor[b, b] if rest and factor[b, b] else 0.0
        if a < n_seen and factor[a, a]:
            log_peak -= LOG_2PI / 2 + np.log(factor[a, a])
    return log_peak


@routine
def whiten(
    factor: Array, n: int, rows: Array, log_weights: Array, group: slice
) -> None:
    """Whiten the first n rows, weigh by them (eq. 34), and condition the later rows."""
    logs = log_weights[group]
    for a in range(n):  # forward substitution
        row, inverse = rows[a, group], 1 / factor[a, a] if factor[a, a] else 0.0
        for p in range(len(row)):
            row[p] *= inverse
            logs[p] -= row[p] * row[p] / 2
        for b in range(a + 1, len(rows)):
            if factor[b, a]:
                add(rows[b, group], -factor[b, a], row)


@routine
def _narrow(
    ahead: LookAhead,
    places: tuple[int, Array, Array],
    root: Array,
    room: Array,
    log_weights: Array,
) -> None:
    """Narrow the noise's `root` by the look-ahead, and weigh by the loss of volume.

    With L the root and J the curvature, let ``I + L.T @ J @ L = U @ U.T`` for an upper
    triangle U. The new root is ``L @ inv(U.T)``, which is lower triangular again.
    """
    (t, slots, latent), bent, system = places, room[0], room[1]
    n, curvature = len(latent), ahead.curvatures[t]
    for a in range(n):
        for b in range(n):
            total = 0.0
            for c in range(b, n):
                total += curvature[slots[latent[a]], slots[latent[c]]] * root[c, b]
            bent[a, b] = total
    for a in range(n - 1, -1, -1):  # row a of U, from the last
        for b in range(n - 1, a - 1, -1):
            rest = 1.0 * (a == b)
            for c in range(a, n):
                rest += root[c, a] * bent[c, b]
            for c in range(b + 1, n):
                rest -= system[a, c] * system[b, c]
            # Rounding alone can take a pivot below one.
            system[a, b] = np.sqrt(max(rest, 1.0)) if a == b else rest / system[b, b]
        for i in range(a, n):
            for b in range(a + 1, i + 1):
                root[i, a] -= system[a, b] * root[i, b]
            root[i, a] /= system[a, a]
        shift(log_weights, -np.log(system[a, a]))


@routine
def _steer(
    ahead: LookAhead,
    places: tuple[int, Array, Array],
    root: Array,
    means: Array,
    gradients: Array,
    log_weights: Array,
    group: slice,
) -> None:
    """Weigh each mean by the look-ahead, integrated over the noise, and shift it."""
    _weigh_ahead(ahead, places, 1.0, means, gradients, log_weights, group)
    logs = log_weights[group]
    for b in range(len(means)):
        shocks = gradients[b, group]  # becomes row b of ``root.T @ gradients``
        for p in range(len(logs)):
            shocks[p] *= root[b, b]
        for a in range(b + 1, len(means)):
            add(shocks, root[a, b], gradients[a, group])
        for p in range(len(logs)):
            logs[p] += shocks[p] * shocks[p] / 2
        for a in range(b, len(means)):
            add(means[a, group], root[a, b], shocks)


@routine
def _weigh_ahead(
    ahead: LookAhead,
    places: tuple[int, Array, Array],
    sign: float,
    values: Array,
    gradients: Array,
    log_weights: Array,
    group: slice,
) -> None:
    """Add or subtract the look-ahead at some values, and write its gradients."""
    (t, slots, latent), logs = places, log_weights[group]
    for a in range(len(latent)):
        i, gradient = slots[latent[a]], gradients[a, group]
        slope, own = ahead.slopes[t, i], values[a, group]
        gradient.fill(slope)
        for b in range(len(latent)):
            j, other = slots[latent[b]], values[b, group]
            bend, center = ahead.curvatures[t, i, j], ahead.centers[t, j]
            for p in range(len(logs)):
                gradient[p] -= bend * (other[p] - center)
        center = ahead.centers[t, i]
        for p in range(len(logs)):
            logs[p] += sign * (own[p] - center) * (slope + gradient[p]) / 2


@routine
def _normalise(log_weights: Array, weights: Array) -> tuple[float, float]:
    """Make the weights sum to one; return their log total and their effective share."""
    top, total, n = -np.inf, 0.0, len(weights)
    for p in range(n):
        top = max(top, log_weights[p])
    for p in range(n):
        weights[p] = vector_exp(log_weights[p] - top)
        total += weights[p]
    log_total = top + np.log(total)
    if not abs(log_total) < np.inf:  # an overflow has left no particle possible
        weights.fill(1 / n)
        log_weights.fill(-np.log(n))
        return -np.inf, 1 / n
    for p in range(n):
        weights[p] /= total
        log_weights[p] -= log_total
    return log_total, 1 / (n * _dot(weights, weights))


@routine
def _describe(
    frame: Array, latent: Array, means: Array, roots: Array, weights: Array, out: Array
) -> None:
    """Write the filtered moments, with the noise of the last move taken exactly."""
    copy(out[1], frame)
    out[2].fill(0.0)
    for a, i in enumerate(latent):
        mean, variance = _dot(weights, means[a]), 0.0
        for p in range(len(weights)):
            variance += weights[p] * (means[a, p] - mean) ** 2
        for g in range(len(roots)):
            row = roots[g, a, : a + 1]
            variance += _dot(row, row) * (weights[g] if len(roots) > 1 else 1.0)
        out[1, i], out[2, i] = mean, variance


@routine
def _center(root: Array, means: Array, centers: Array, spare: Array) -> bool:
    """Whiten the means by the noise of the move; tell whether that has a density."""
    has_density = True
    for a in range(len(means)):
        copy(centers[a], means[a])
        has_density &= root[a, a] > 0.0
    whiten(root, len(means), centers[: len(means)], spare, slice(0, len(spare)))
    return has_density


@routine
def _move(
    noise: Noise,
    t: int,
    latent: Array,
    means: Array,
    roots: Array,
    ancestors: Array,
    moved: Array,
) -> None:
    """Draw the latent entries of each particle about its ancestor's means."""
    for a in range(len(latent)):
        for p in range(len(ancestors)):
            moved[a, p] = means[a, ancestors[p]]
        for b in range(a + 1):
            shocks = noise.normals[noise.picks[t, latent[b]] :]
            if len(roots) > 1:
                for p in range(len(ancestors)):
                    moved[a, p] += roots[ancestors[p], a, b] * shocks[p]
            elif roots[0, a, b]:
                add(moved[a], roots[0, a, b], shocks)


@helper
def add(target: Array, factor: float, source: Array) -> None:
    """Add a multiple of one row to another, without a temporary array."""
    for p in range(len(target)):
        target[p] += factor * source[p]


@helper
def shift(target: Array, amount: float) -> None:
    """Add a number to a row."""
    for p in range(len(target)):
        target[p] += amount


@helper
def copy(target: Array, source: Array) -> None:
    """Fill one row from the start of another."""
    for p in range(len(target)):
        target[p] = source[p]


@helper
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for p in range(len(left)):
        total += left[p] * right[p]
    return total
