"""What the two particle filters share: their random numbers and their resampling."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.inference import MonteCarlo
from skdiffusion._core.network.law import Law
from skdiffusion._core.runtime.compiled import helper
from skdiffusion._core.runtime.noise import hashed, keyed_noise, turns
from skdiffusion._core.sequences import Sequences

# Of the particles, as the effective sample size. Resampling adds noise, and waiting
# wastes particles; a half is the usual compromise.
_RESAMPLE_BELOW = 0.5
_NO_TURNS = np.zeros(0, dtype=np.int64)


class Noise(NamedTuple):
    """The random numbers of one run. There is a row for each frame or each position.

    Attributes
    ----------
    normals : ndarray
        A pool of standard normal numbers.
    picks : ndarray of shape (n_rows, n_units)
        Where in the pool the particles' noise starts, for each unit that needs any.
    uniforms : ndarray of shape (n_rows,)
        For resampling.
    turns : ndarray of shape (n_positions,)
        Which other ancestors the backward pass tries; empty if there is no such pass.
    by_position : bool
        Whether the rows are positions, which all sequences share, and not frames.
    """

    normals: Array
    picks: Array
    uniforms: Array
    turns: Array = _NO_TURNS
    by_position: bool = False

    def astype(self, dtype: type) -> Noise:
        """Return the same noise for particles of a given precision."""
        return self._replace(normals=self.normals.astype(dtype, copy=False))


def position_keys(seed: int, positions: Array) -> Array:
    """Return the keys of the noise of scoring, which depend on the position alone."""
    return hashed(hashed(0, seed), positions)


def forward_noise(seed: int, keys: Array, names: Array, n_particles: int) -> Noise:
    """Return the noise of a filter, with a row for each key and a column a name."""
    return Noise(*keyed_noise(seed, keys, names, n_particles))


def path_noise(
    seed: int, data: Sequences, draw: int | None, names: Array, n_particles: int
) -> Noise:
    """Return the noise of a filter and of its backward pass, for a training `draw`."""
    noise = forward_noise(seed, frame_keys(data, seed, draw), names, n_particles)
    return noise._replace(turns=turns(seed, draw, data.lengths.max(), n_particles))


def n_needed(law: Law, latent: Array | slice, n_particles: int) -> int:
    """Return one if no `latent` unit is random, since all particles would be alike."""
    return n_particles if law.is_random[latent].any() else 1


def resampling_threshold(monte_carlo: MonteCarlo) -> float:
    """Return the share of the particles below which the sample size must not fall."""
    return _RESAMPLE_BELOW * monte_carlo.resample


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


def frame_keys(data: Sequences, seed: int, draw: int | None) -> Array:
    """Key each frame by its position; for a training `draw`, by its sequence too."""
    key = hashed(0, seed)
    if draw is not None:  # the complement keeps these keys apart from those of scoring
        key = data.per_frame(hashed(hashed(~key, draw), data.ids))
    return hashed(key, data.positions)
