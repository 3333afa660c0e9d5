"""The smoother of Bryson and Frazier, compiled; `algebra` has the notation.

It carries back the *adjoint* r and the *curvature* N: the gradient and the negative
Hessian of the log-likelihood for a frame's predicted mean. Given the whole sequence,

    x[t] ~ N(predicted + P r, P - P N P),    its step's noise ~ N(Q r, Q - Q N Q),

so singular covariances need no care. The recursion for N is linear. It therefore runs
once over the nodes of the filter's tree, on the weighted sum over their sequences.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.kalman import algebra
from skdiffusion._core.network.kalman.forward import (
    FRAME,
    PARENT,
    SLOT,
    Evidence,
    Filtered,
    Tree,
)
from skdiffusion._core.network.kalman.transitions import Transitions
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd import WIDTH, load, splat, store

# The matrices that `_step_back` leaves, and those that it works in.
CURVATURE, CROSS, BEFORE, _PASSED, _FILTERED, _LEFT, _RIGHT = range(7)


class Spread(NamedTuple):
    """Weighted sums of covariances, given the whole sequences.

    Attributes
    ----------
    variances : ndarray of shape (n_nodes, n_units)
        Over the frames of each node.
    steps : ndarray of shape (n_entries, 3, n_units, n_units)
        Over the steps of each entry of the `Transitions`: N, the matrix that times
        ``-Q`` is ``Cov(x[t - 1], noise)``, and ``Cov(x[t - 1])``.
    """

    variances: Array
    steps: Array


def smooth_means(
    law: Transitions, evidence: Evidence, tree: Tree, record: Filtered
) -> tuple[Array, Array]:
    """Return the smoothed means and the adjoints; they take the `record`'s place."""
    _smooth_means(law, evidence, tree, record.means, record.corrections)
    n = evidence.frames.shape[1]
    return record.means[:, :n], record.corrections[:, :n]


def smooth_covariances(
    law: Transitions, evidence: Evidence, tree: Tree, weights: Array, *, variances: bool
) -> Spread:
    """Sum the covariances, with one weight a frame."""
    n_nodes, (_, n, width) = len(tree.nodes), tree.swept.shape
    parents = tree.nodes[:, PARENT]
    # A fork has a child that does not come right after it.
    forks = np.unique(parents[(parents >= 0) & (parents != np.arange(n_nodes) - 1)])
    fork_of = np.full(n_nodes, -1)
    fork_of[forks] = np.arange(len(forks))
    spread = Spread(
        np.zeros((n_nodes * variances, n)), np.zeros((len(law.gaps), 3, n, width))
    )
    totals = np.bincount(tree.node_of, weights, n_nodes)
    waiting = np.zeros((len(forks), n, width))
    _smooth_covariances(law, evidence, tree, totals, fork_of, waiting, spread)
    return spread._replace(steps=spread.steps[..., :n])


@kernel
def _smooth_means(
    law: Transitions, evidence: Evidence, tree: Tree, means: Array, adjoints: Array
) -> None:
    """Turn filtered means and corrections into smoothed means and adjoints."""
    frames, noises = evidence.frames, evidence.noise
    (n_frames, n), pulls = frames.shape, np.zeros((1, means.shape[1]))
    for t in range(n_frames - 1, -1, -1):
        k = law.index[t + 1] if t + 1 < n_frames else 0
        slot = tree.nodes[tree.node_of[t], SLOT]
        for j in range(0, n, WIDTH):
            pull = algebra.if_seen(load(frames, (t, j)), load(noises, (j,)), 1.0)
            if k:
                pull *= algebra.combine(adjoints, t + 1, law.matrices, k, j)
            store(pulls, (0, j), pull if k else splat(0.0))
        for j in range(0, n, WIDTH):
            frame, pull = load(frames, (t, j)), load(pulls, (0, j))
            moved = algebra.combine(pulls, 0, tree.swept, slot, j)
            shift = algebra.if_seen(frame, load(noises, (j,)) * moved + pull, moved)
            store(means, (t, j), load(means, (t, j)) + shift)
            own = 0.0 - load(adjoints, (t, j)) - moved
            store(adjoints, (t, j), algebra.if_seen(frame, own, pull))


@kernel
def _smooth_covariances(
    law: Transitions,
    evidence: Evidence,
    tree: Tree,
    weights: Array,
    fork_of: Array,
    waiting: Array,
    spread: Spread,
) -> None:
    """Visit the nodes from the last. `waiting` gathers what forks' children pass."""
    (_, n, width), nodes = tree.swept.shape, tree.nodes
    work, later = np.zeros((7, n, width)), np.zeros((n, width))
    vectors, units = np.zeros((3, width)), np.empty((2, n), dtype=np.uint64)
    for i in range(n):
        units[0, i] = i
    every, known, is_settled = units[0], units[0][:0], False
    for node in range(len(nodes) - 1, -1, -1):
        parent, k = nodes[node, PARENT], law.index[nodes[node, FRAME]]
        has_next = node + 1 < len(nodes) and nodes[node + 1, PARENT] == node
        is_like = (  # this step has the same terms as the last, if those had settled
            has_next
            and fork_of[node] < 0
            and parent >= 0
            and nodes[parent, SLOT] == nodes[node + 1, SLOT]
            and weights[node] == weights[node + 1]
        )
        if not (is_like and is_settled):
            later.fill(0.0)
            if has_next:
                algebra.add_rows(work[_PASSED], 1.0, later, known)
            if fork_of[node] >= 0:
                algebra.add_rows(waiting[fork_of[node]], 1.0, later, every)
            count = _curve(
                evidence, tree, node, weights[node], later, work, vectors, units
            )
            if len(spread.variances):
                _variances(weights[node], later, work, vectors[1], units[1][:count])
            count = _step_back(
                law, evidence, tree, node, weights[node], work, vectors, units
            )
            known = units[1][:count]
            is_settled = is_like and algebra.has_settled(work[_PASSED], later, known)
        algebra.add_rows(work[CURVATURE], 1.0, spread.steps[k, CURVATURE], every)
        algebra.add_rows(work[CROSS], 1.0, spread.steps[k, CROSS], known)
        algebra.add_rows(work[BEFORE], 1.0, spread.steps[k, BEFORE], known)
        if parent >= 0 and parent != node - 1:
            algebra.add_rows(work[_PASSED], 1.0, waiting[fork_of[parent]], known)
        for i in range(n if len(spread.variances) else 0):
            spread.variances[node, i] = vectors[1, i]


@routine
def _curve(
    evidence: Evidence,
    tree: Tree,
    node: int,
    weight: float,
    later: Array,
    work: Array,
    vectors: Array,
    units: Array,
) -> int:
    """Write a node's N, given that for its filtered mean; count its open units."""
    frame = evidence.frames[tree.nodes[node, FRAME]]
    swept, every = tree.swept[tree.nodes[node, SLOT]], units[0]
    doubts, seen = vectors[0], vectors[2]
    known = units[1][: algebra.open_units(frame, evidence.noise, doubts, units[1])]
    left, right, filtered = work[_LEFT], work[_RIGHT], work[_FILTERED]
    for i in range(len(frame)):
        seen[i] = not np.isnan(frame[i])
    algebra.filtered_covariance(swept, frame, doubts, known, filtered)
    # How the filtered mean follows the predicted one.
    for i in known:
        for j in range(0, len(frame), WIDTH):
            store(left, (i, j), -doubts[i] * load(seen, (j,)) * load(swept, (i, j)))
        left[i, i] += 1 - seen[i]
    algebra.multiply(later, left, right, known, known)
    curvature = work[CURVATURE]
    algebra.multiply(left.T, right, curvature, every, known)
    for i in every:
        for j in range(0, len(frame) if seen[i] else 0, WIDTH):
            own = weight * load(seen, (j,)) * load(swept, (i, j))
            store(curvature, (i, j), load(curvature, (i, j)) - own)
    return len(known)


@routine
def _variances(
    weight: float, later: Array, work: Array, result: Array, known: Array
) -> None:
    """Write the summed variances of the node that `_curve` has just seen."""
    filtered, right = work[_FILTERED], work[_RIGHT]
    algebra.multiply(filtered, later, right, known, known)
    for i in range(len(result)):
        result[i] = 0.0
    for i in known:
        result[i] = weight * filtered[i, i] - algebra.dot(right[i], filtered[i])


@routine
def _step_back(
    law: Transitions,
    evidence: Evidence,
    tree: Tree,
    node: int,
    weight: float,
    work: Array,
    vectors: Array,
    units: Array,
) -> int:
    """Write a step's terms and what it passes back; count the parent's open units."""
    t, parent, every = tree.nodes[node, FRAME], tree.nodes[node, PARENT], units[0]
    if parent < 0:
        return 0
    matrix, frame = law.matrices[law.index[t]], evidence.frames[t - 1]
    left, right, filtered = work[_LEFT], work[_RIGHT], work[_FILTERED]
    known = units[1][: algebra.open_units(frame, evidence.noise, vectors[0], units[1])]
    swept = tree.swept[tree.nodes[parent, SLOT]]
    algebra.filtered_covariance(swept, frame, vectors[0], known, filtered)
    algebra.multiply(matrix.T, work[CURVATURE], left, known, every)
    algebra.multiply(filtered, left, work[CROSS], known, known)
    algebra.multiply(left, matrix, work[_PASSED], known, every)
    algebra.multiply(work[_PASSED], filtered, right, known, known)
    for i in known:
        for j in range(0, len(frame), WIDTH):
            store(right, (i, j), 0.0 - load(right, (i, j)))
        right[i, i] += weight
    algebra.multiply(filtered, right, work[BEFORE], known, known)
    return len(known)
