"""Counter-based random numbers: each is a function of where it is used.

Each frame and unit reads its particles' noise from a pool, at a place that a hash
picks. So a score cannot depend on the batch, the chunks or the threads, and the noise
costs no more than a load from memory.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel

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


def hashed(key: Array | int, value: Array | int) -> Array:
    """Mix two integers into 64 bits that look independent (SplitMix64's finaliser)."""
    key, value = np.asarray(key).astype(np.uint64), np.array(value, ndmin=1)
    # The generator's state, `value + 1` steps after the seed `key`, modulo 2**64.
    bits = key + (value.astype(np.uint64) + _ONE) * _INCREMENT
    # A shift carries the high bits down, and a product carries the low bits up.
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    return bits ^ (bits >> np.uint64(31))


def turns(seed: int, draw: int | None, n_positions: int, n_particles: int) -> Array:
    """Return a random particle for each position, the same for all sequences."""
    keys = hashed(hashed(hashed(1, seed), draw or 0), np.arange(n_positions))
    return (keys % np.uint64(n_particles)).astype(np.int64)


def keyed_noise(
    seed: int, keys: Array, units: Array, n_particles: int
) -> tuple[Array, Array, Array]:
    """Return the `normals`, `picks` and `uniforms` of an `Evidence`.

    The noise of a unit's particles at frame t is the `n_particles` entries of `normals`
    from ``picks[t, unit]`` on. ``uniforms[t]`` is for resampling.
    """
    size = max(_LEAST_POOL, _POOL_PER_PARTICLE * n_particles)
    picks = np.empty((len(keys), len(units)), dtype=np.int64)
    _write_picks(keys, hashed(0, units), size - n_particles, picks)
    return _pool(seed, size), picks, (keys >> _SPARE_BITS) * _TO_UNIT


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
