"""The Gaussian filter of a `StateSpace` that is not linear.

Before each step it linearises the network under the filtered Gaussian, which is
assumed-density filtering. That gives every frame a linear step of its own, so the
routines and the smoother of `kalman` do the rest. A dispersion that depends on the
state is taken at the filtered mean.

The results are approximate, but they can steer particles to unbiased ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network import kalman
from skdiffusion._core.network.kalman import FRAME, PARENT, SLOT, Filtered, Run, Tree
from skdiffusion._core.network.state_space import StateSpace, noise_factors
from skdiffusion._core.numerics import algebra
from skdiffusion._core.numerics.gaussian import transpose
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.transitions import linearise, linearising_room

_MATRICES_PER_FRAME = 6.0  # its step, its covariance, and what they are made from
_LEAST_RATIO = 1e-9  # of a smoothed variance to the filtered one; less is rounding


class LookAhead(NamedTuple):
    """What the later frames say of each frame's latent entries, as a log density.

    With ``v = z - centers[t]``, it is ``slopes[t] @ v - v @ curvatures[t] @ v / 2``.
    It is zero at a sequence's last frame.
    """

    centers: Array
    slopes: Array
    curvatures: Array


def run_filter(space: StateSpace, *, moments: bool = False) -> Run:
    """Filter, and keep all that the smoother needs."""
    n_frames, n = space.frames.shape
    require_memory(
        _MATRICES_PER_FRAME * n_frames * n * algebra.padded(n),
        f"Linearising {n_frames} frames of {n} units",
    )
    # Each frame but a first one becomes a kind, which starts as the step's linear part.
    is_later = space.kinds > 0
    origins = np.append(0, space.kinds[is_later])
    linear = space._replace(
        drives=space.drives.copy(),
        kinds=np.cumsum(is_later) * is_later,
        gaps=space.gaps[origins],
        matrices=space.matrices[origins],
        noises=space.noises[origins],
        weights=np.zeros((0, n, 0)),
    )
    run = kalman.blank_run(linear, n_frames, moments=moments, keep=True)
    rows = run.tree.node_of[:] = np.arange(n_frames)
    run.tree.nodes[:, FRAME] = run.tree.nodes[:, SLOT] = rows
    run.tree.nodes[:, PARENT] = np.where(is_later, rows - 1, -1)
    columns, room = np.zeros(linear.matrices.shape), linearising_room(space.projections)
    _filter(space, linear, columns, run.tree, run.filtered, room)
    return run


@kernel
def _filter(
    space: StateSpace,
    linear: StateSpace,
    columns: Array,
    tree: Tree,
    record: Filtered,
    room: Array,
) -> None:
    """Complete the `linear` model, and run the Kalman filter on it, frame by frame."""
    _, n, width = tree.swept.shape
    work, units = np.zeros((2, n, width)), np.empty((2, n), dtype=np.uint64)
    vectors, covariance = np.zeros((2, width)), np.zeros((n, width))
    for i in range(n):
        units[0, i] = i
    for t in range(len(space.frames)):
        k = linear.kinds[t]
        if k:
            mean, past, scales = record.means[t - 1], space.frames[t - 1], vectors[0]
            algebra.open_units(past, space.measurement, scales, units[1])
            swept = tree.swept[tree.nodes[t - 1, SLOT]]
            algebra.filtered_covariance(swept, past, scales, units[0], covariance)
            matrix, noise, factors = linear.matrices[k], linear.noises[k], vectors[1]
            if len(space.knots):
                noise_factors(space, t, mean, factors)
                for i in range(n):
                    for j in range(n):
                        noise[i, j] *= factors[i] * factors[j]
            weights = space.weights[space.kinds[t]]
            step = matrix, linear.drives[t], noise
            before, thresholds = (mean, covariance), space.thresholds[t]
            linearise(weights, space.projections, thresholds, before, step, room)
            for i in range(n):
                for j in range(n):
                    columns[k, j, i] = matrix[i, j]
        kalman.grow(linear, columns, tree, t, work, vectors, units)
        kalman.update(linear, columns, tree, t, record, vectors)


def look_ahead(space: StateSpace) -> LookAhead:
    """Return the log of the smoother's density over the filter's, up to a constant."""
    run, units = run_filter(space), space.latent()
    filtered = kalman.filtered_covariances(run, slice(None))[:, units[:, None], units]
    spread = kalman.smooth_covariances(run, np.ones(len(filtered)), variances=False)
    means, adjoints = kalman.smooth_means(run)
    # Carry the next frame's adjoint and curvature back through its step.
    kinds = np.roll(run.space.kinds, -1)
    matrices = run.space.matrices[..., units][kinds]
    slopes = (np.roll(adjoints, -1, axis=0)[:, None] @ matrices)[:, 0]
    passed = transpose(matrices) @ spread.steps[kinds, kalman.CURVATURE] @ matrices
    slopes[kinds == 0] = passed[kinds == 0] = 0.0  # even if the next sequence overflows
    # That curvature is for the filtered mean, so the filter's own spread is taken out.
    ratios = (1 + _LEAST_RATIO) * np.eye(len(units)) - passed @ filtered
    curvatures = np.linalg.solve(ratios, passed)
    curvatures = (curvatures + transpose(curvatures)) / 2
    return LookAhead(plain(means[:, units]), plain(slopes), plain(curvatures))
