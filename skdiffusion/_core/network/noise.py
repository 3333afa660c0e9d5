"""The particles' random numbers, and their resampling.

The numbers are counter-based: each is a function of where it is used. Each frame and
unit reads its particles' noise from a pool, at a place that a hash picks. So a score
cannot depend on the batch, the chunks or the threads, and the noise costs no more than
a load from memory.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import helper, kernel
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

LOW_BITS = 2.0**20  # the fraction of a uniform number times this is another one
GOLDEN = 0.6180339887498949  # steps of it, in a circle, stay uniform and spread evenly

_LEAST_POOL = 1 << 16  # half a megabyte, which stays in the processor's cache
_POOL_PER_PARTICLE = 32  # so that the stretches of two picks seldom overlap
_ONE = np.uint64(1)
# SplitMix64's constants: its increment, and the shift and the factor of each round.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = np.array([[30, 0xBF58476D1CE4E5B9], [27, 0x94D049BB133111EB]], np.uint64)
# The top 53 of 64 bits fill a float64 exactly, and scale to a uniform number in [0, 1).
_SPARE_BITS = np.uint64(11)
_TO_UNIT = 2.0**-53
# Of the particles, as the effective sample size. Resampling adds noise, and waiting
# wastes particles; a half is the usual compromise.
_RESAMPLE_BELOW = 0.5


class Noise(NamedTuple):
    """The random numbers of one run. There is a row for each frame or each position.

    Attributes
    ----------
    normals : ndarray
        A pool of standard normal numbers.
    picks : ndarray of shape (n_rows, n_units)
        Where in the pool the noise of a unit's particles starts.
    uniforms : ndarray of shape (n_rows,)
        For resampling.
    turns : ndarray of shape (n_positions,)
        Which other ancestors a backward pass tries.
    n_particles : int
    threshold : float
        The share of the particles below which the effective sample size must not fall.
    by_position : bool
        Whether the rows are positions, which all sequences share, and not frames.
    """

    normals: Array
    picks: Array
    uniforms: Array
    turns: Array
    n_particles: int
    threshold: float
    by_position: bool


def draw_noise(
    settings: NetworkSettings,
    data: Sequences,
    n_particles: int,
    units: Array,
    *,
    draw: int | None = None,
    repeat: int = 0,
    first: int = 0,
    by_position: bool = False,
) -> Noise:
    """Return the noise of some `units`, for sequences that begin at position `first`.

    That of a score depends on the position alone, and `repeat` picks a replacement for
    it. That of a training `draw` also depends on the sequence.
    """
    seed, d = settings.seed, settings.form.n_observed
    key, every = _hashed(0, seed), np.arange(data.lengths.max())
    if draw is not None:  # the complement keeps these keys apart from those of scoring
        key = data.per_frame(_hashed(_hashed(~key, draw), data.ids))
    keys = _hashed(key, first + (every if by_position else data.positions))
    keys = _hashed(keys, repeat) if repeat else keys
    # The names of hidden units do not depend on the number of features.
    salts = _hashed(0, np.where(units < d, ~units, units - d))
    size = max(_LEAST_POOL, _POOL_PER_PARTICLE * n_particles)
    require_memory(float(size), f"A filter with n_particles={n_particles}")
    picks = np.empty((len(keys), len(units)), dtype=np.int64)
    _write_picks(keys, salts, size - n_particles, picks)
    turns = _hashed(_hashed(_hashed(1, seed), draw or 0), every) % np.uint64(
        n_particles
    )
    return Noise(
        _pool(seed, size),
        picks,
        (keys >> _SPARE_BITS) * _TO_UNIT,
        turns.astype(np.int64),
        int(n_particles),
        _RESAMPLE_BELOW * settings.resample,
        by_position,
    )


def _hashed(key: Array | int, value: Array | int) -> Array:
    """Mix two integers into 64 bits that look independent (SplitMix64's finaliser)."""
    key, value = np.asarray(key).astype(np.uint64), np.array(value, ndmin=1)
    # The generator's state, `value + 1` steps after the seed `key`, modulo 2**64.
    bits = key + (value.astype(np.uint64) + _ONE) * _INCREMENT
    # A shift carries the high bits down, and a product carries the low bits up.
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    return bits ^ (bits >> np.uint64(31))


@kernel
def _write_picks(keys: Array, salts: Array, n_places: int, picks: Array) -> None:
    """Hash each frame's key with each unit's salt, to a place below `n_places`."""
    for t in range(len(keys)):
        for unit in range(len(salts)):
            # Both are hashes already, so two products mix them well enough.
            bits = (keys[t] ^ salts[unit]) * _ROUNDS[0, 1]
            bits = (bits ^ (bits >> np.uint64(32))) * _ROUNDS[1, 1]
            picks[t, unit] = np.int64(bits >> _SPARE_BITS) * _TO_UNIT * n_places


@lru_cache(maxsize=4)
def _pool(seed: int, size: int) -> Array:
    """Draw normals whose mean and variance are exact, so the pool adds no bias."""
    normals = np.random.default_rng(seed).standard_normal(size)
    return (normals - normals.mean()) / normals.std()


@helper
def resample(
    lane: int,
    uniform: float,
    counts: Array,
    weights: Array,
    log_weights: Array,
    parents: Array,
) -> None:
    """Choose `parents` by systematic resampling, and even out the weights.

    Those arrays have the shape (n_particles, n_lanes), and one `lane` of them changes.

    Lay the weights end to end, stretched to a total of `n_particles`. Particle p
    descends from the one under the mark ``p + uniform``, whose number is that of the
    edges below the mark. Counting those needs no branch, as a search would. `counts` is
    room for ``n_particles + 1`` integers.
    """
    n_particles, edge = len(weights), 1.0 - uniform
    for p in range(n_particles):
        counts[p] = 0
    # Count each edge at the first mark above it; the shift makes that its integer part.
    for p in range(n_particles - 1):
        edge += weights[p, lane] * n_particles
        counts[np.uint64(min(int(edge), n_particles))] += 1
    parent, even = 0, -np.log(n_particles)
    for p in range(n_particles):
        parent += counts[p]
        parents[p, lane], log_weights[p, lane] = parent, even
        weights[p, lane] = 1 / n_particles
