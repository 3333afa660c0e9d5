"""The Kalman filter and smoother of a `StateSpace` without activations, compiled.

`algebra` has the notation. Covariances depend on the gaps and on which entries are
seen, and not on the values. So they belong to *nodes* of a tree. Sequences share the
nodes of its *trunk* for as long as their frames are complete and their gaps alike;
after that each frame is a node of its own. Once the covariance has settled, like nodes
share one *slot* of the table.

The smoother is that of Bryson and Frazier. It carries back the *adjoint* r and the
*curvature* N: the gradient and the negative Hessian of the log-likelihood for a frame's
predicted mean. Given the whole sequence,

    z[t] ~ N(predicted + P r, P - P N P),    its step's noise ~ N(Q r, Q - Q N Q),

so singular covariances need no care. The recursion for N is linear. It therefore runs
once over the nodes of the filter's tree, on the weighted sum over their sequences.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.state_space import StateSpace
from skdiffusion._core.numerics import algebra
from skdiffusion._core.numerics.gaussian import diagonal_matrix, outer, transpose
from skdiffusion._core.runtime.compiled import helper, kernel, plain, routine
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH, empty, lane_sum, load, splat, store

FRAME, PARENT, SLOT, IS_STEADY = range(4)  # the columns of `Tree.nodes`
# The matrices that `_step_back` leaves, and those that it works in.
CURVATURE, CROSS, BEFORE, _PASSED, _FILTERED, _LEFT, _RIGHT = range(7)
_TURNS = 4  # sequences whose means are worked on together
_MATRICES_PER_KIND = 10.0  # in a `Spread`, and the products that its users make


class Tree(NamedTuple):
    """The covariances.

    Attributes
    ----------
    node_of : ndarray of shape (n_frames,)
    nodes : ndarray of shape (n_nodes, 4)
        Each node's first frame, its parent or -1, its slot, and whether it has settled.
        A parent comes before its children.
    swept : ndarray of shape (n_slots, n_units, padded(n_units))
    log_peaks : ndarray of shape (n_slots,)
    """

    node_of: Array
    nodes: Array
    swept: Array
    log_peaks: Array


class Filtered(NamedTuple):
    """What the filter writes down. It skips the arrays that have no rows.

    Rows are `padded` beyond the units.

    Attributes
    ----------
    log_frames : ndarray of shape (n_frames,)
        ``log p(frame | those before)``, in internal units.
    means, corrections : ndarray of shape (n_frames, n_units)
        The filtered means, and Z times the surprise at the seen units.
    predicted, variances : ndarray of shape (n_frames, n_units)
        The means given the past alone, and the filtered variances.
    """

    log_frames: Array
    means: Array
    corrections: Array
    predicted: Array
    variances: Array


class Run(NamedTuple):
    """A filter's results, with the linear model that they are exact for."""

    space: StateSpace
    filtered: Filtered
    tree: Tree


def run_filter(
    space: StateSpace, *, moments: bool = False, keep: bool = False, share: bool = True
) -> Run:
    """Filter. Only with `keep` does the tree hold the covariances beyond its trunk."""
    lengths = np.diff(space.offsets)
    is_complete = ~np.isnan(space.frames.T[: space.n_observed], order="C").any(axis=0)
    depth = int(np.sort(lengths)[-2]) if share and len(lengths) > 1 else 0
    n_slots = len(space.frames) if keep else depth + 2
    if keep and share and np.count_nonzero(space.gaps) <= 1 and is_complete.all():
        n_slots = int(lengths.max())
    _, record, tree = blank_run(space, n_slots, moments=moments, keep=keep)
    columns = plain(transpose(space.matrices))
    n_nodes = _filter(space, columns, is_complete, depth, tree, record)
    return Run(space, record, tree._replace(nodes=tree.nodes[:n_nodes]))


def blank_run(space: StateSpace, n_slots: int, *, moments: bool, keep: bool) -> Run:
    """Return the arrays that a filter fills."""
    n_frames, n = space.frames.shape
    width = algebra.padded(n)
    require_memory(
        float(n_slots) * n * width, f"Keeping {n_slots} covariances of {n} units each"
    )
    tree = Tree(
        np.empty(n_frames, dtype=np.int64),
        np.empty((n_frames, 4), dtype=np.int64),
        np.empty((n_slots, n, width)),
        np.empty(n_slots),
    )
    sizes = n_frames, n_frames * keep, n_frames * moments, n_frames * moments
    record = Filtered(np.empty(n_frames), *(np.empty((size, width)) for size in sizes))
    return Run(space, record, tree)


def filtered_covariances(run: Run, rows: slice) -> Array:
    """Return the covariances of some frames, given themselves and their past."""
    space, _, tree = run
    is_seen = ~np.isnan(space.frames[rows])
    scales = np.where(is_seen, space.measurement, 1.0)
    swept = tree.swept[tree.nodes[tree.node_of[rows], SLOT], :, : scales.shape[1]]
    return outer(scales, scales) * swept + diagonal_matrix(scales * is_seen)


@kernel
def _filter(
    space: StateSpace,
    columns: Array,
    is_complete: Array,
    depth: int,
    tree: Tree,
    record: Filtered,
) -> int:
    """Fill the `tree` and the `record`; `columns` are the transposed matrices."""
    (_, n, width), keep = tree.swept.shape, len(record.corrections) > 0
    work, units = np.zeros((2, n, width)), np.empty((2, n), dtype=np.uint64)
    vectors, trunk = np.zeros((2, width)), np.empty(depth, dtype=np.int64)
    for i in range(n):
        units[0, i] = i
    # The means can wait if all slots stay, and are few enough to stay in the cache.
    is_shared = keep and len(tree.swept) < len(space.frames)
    nodes, n_nodes, n_slots, n_trunk = tree.nodes, 0, 0, 0
    for sequence in range(len(space.offsets) - 1):
        start, stop = space.offsets[sequence], space.offsets[sequence + 1]
        node, on_trunk = -1, True
        for t in range(start, stop):
            place = t - start
            on_trunk = on_trunk and place < depth and is_complete[t]
            if on_trunk and place < n_trunk:
                on_trunk = space.kinds[t] == space.kinds[nodes[trunk[place], FRAME]]
            if on_trunk and place < n_trunk:
                node = trunk[place]
            else:
                slot = n_slots
                if not (keep or on_trunk):  # two spare slots take turns
                    slot = depth + (node >= 0 and nodes[node, SLOT] == depth)
                nodes[n_nodes, FRAME], nodes[n_nodes, PARENT] = t, node
                nodes[n_nodes, SLOT], node, n_nodes = slot, n_nodes, n_nodes + 1
                grow(space, columns, tree, node, work, vectors, units)
                n_slots += (keep or on_trunk) and nodes[node, SLOT] == slot
                if on_trunk:
                    trunk[place], n_trunk = node, n_trunk + 1
            tree.node_of[t] = node
            if not is_shared:
                update(space, columns, tree, t, record, vectors)
    for t in _in_turn(space.offsets if is_shared else space.offsets[:1]):
        update(space, columns, tree, t, record, vectors)
    return n_nodes


@kernel
def _in_turn(offsets: Array) -> Array:
    """List the frames so that a few sequences take turns, and each keeps its order.

    A frame's mean must wait for that of the one before, and others fill that time.
    """
    rows, n_rows, n_sequences = empty(offsets[-1], np.int64), 0, len(offsets) - 1
    for first in range(0, n_sequences, _TURNS):
        stop, place = min(first + _TURNS, n_sequences), 0
        while n_rows < offsets[stop]:
            for sequence in range(first, stop):
                if offsets[sequence] + place < offsets[sequence + 1]:
                    rows[n_rows], n_rows = offsets[sequence] + place, n_rows + 1
            place += 1
    return rows


@routine
def grow(
    space: StateSpace,
    columns: Array,
    tree: Tree,
    node: int,
    work: Array,
    vectors: Array,
    units: Array,
) -> None:
    """Compute the covariance of a new node, or point it to that of its parent."""
    nodes, every = tree.nodes, units[0]
    t, parent, slot = nodes[node, FRAME], nodes[node, PARENT], nodes[node, SLOT]
    k, frame, swept = space.kinds[t], space.frames[t], tree.swept[slot]
    is_like = parent >= 0 and k == space.kinds[t - 1]
    for i in range(len(frame) if is_like else 0):
        is_like &= np.isnan(frame[i]) == np.isnan(space.frames[t - 1, i])
    if is_like and nodes[parent, IS_STEADY]:
        nodes[node, SLOT], nodes[node, IS_STEADY] = nodes[parent, SLOT], 1
        return
    before, known = swept, every[:0]
    if parent >= 0:
        before, past = tree.swept[nodes[parent, SLOT]], space.frames[t - 1]
        count = algebra.open_units(past, space.measurement, vectors[0], units[1])
        known = units[1][:count]
        algebra.filtered_covariance(before, past, vectors[0], known, work[0])
        algebra.multiply(work[0], columns[k], work[1], known, known)
    algebra.multiply(space.matrices[k], work[1], swept, every, known)
    algebra.add_rows(space.noises[k], 1.0, swept, every)
    tree.log_peaks[slot] = algebra.sweep(swept, frame, space.measurement, vectors)
    nodes[node, IS_STEADY] = is_like and algebra.has_settled(swept, before, every)


@helper
def update(
    space: StateSpace,
    columns: Array,
    tree: Tree,
    t: int,
    record: Filtered,
    vectors: Array,
) -> None:
    """Predict the mean of one frame, and correct it."""
    k, slot = space.kinds[t], tree.nodes[tree.node_of[t], SLOT]
    n, squares = space.frames.shape[1], splat(0.0)
    for j in range(0, n, WIDTH):
        frame, ahead = load(space.frames, (t, j)), load(space.drives, (t, j))
        if k:
            ahead += algebra.combine(record.means, t - 1, columns, k, j)
        store(vectors, (0, j), algebra.if_seen(frame, frame - ahead, 0.0))
        store(vectors, (1, j), ahead)
    for j in range(0, n, WIDTH):
        frame, ahead = load(space.frames, (t, j)), load(vectors, (1, j))
        correction = algebra.combine(vectors, 0, tree.swept, slot, j)
        squares -= load(vectors, (0, j)) * correction
        near = frame + load(space.measurement, (j,)) * correction
        store(record.means, (t, j), algebra.if_seen(frame, near, ahead + correction))
        if len(record.corrections):
            store(record.corrections, (t, j), correction)
    record.log_frames[t] = tree.log_peaks[slot] - lane_sum(squares) / 2
    for i in range(n if len(record.variances) else 0):
        variance, noise = tree.swept[slot, i, i], space.measurement[i]
        if not np.isnan(space.frames[t, i]):
            variance = noise * (1 + noise * variance)
        record.predicted[t, i], record.variances[t, i] = vectors[1, i], variance


class Spread(NamedTuple):
    """Weighted sums of covariances, given the whole sequences.

    Attributes
    ----------
    variances : ndarray of shape (n_nodes, n_units)
        Over the frames of each node.
    steps : ndarray of shape (n_kinds, 3, n_units, n_units)
        Over the steps of each kind: N, the matrix that times ``-Q`` is
        ``Cov(z[t - 1], noise)``, and ``Cov(z[t - 1])``.
    """

    variances: Array
    steps: Array


def smooth_means(run: Run) -> tuple[Array, Array]:
    """Return the smoothed means and the adjoints; they overwrite the filtered means."""
    space, record, tree = run
    _smooth_means(space, tree, record.means, record.corrections)
    n = space.frames.shape[1]
    return record.means[:, :n], record.corrections[:, :n]


def smooth_covariances(run: Run, weights: Array, *, variances: bool) -> Spread:
    """Sum the covariances, with one weight a frame."""
    space, _, tree = run
    n_nodes, (_, n, width) = len(tree.nodes), tree.swept.shape
    require_memory(
        _MATRICES_PER_KIND * len(space.gaps) * n * width,
        f"Smoothing {n} units over {len(space.gaps)} different steps",
    )
    parents = tree.nodes[:, PARENT]
    # A fork has a child that does not come right after it.
    forks = parents[(parents >= 0) & (parents != np.arange(n_nodes) - 1)]
    forks = np.bincount(forks).nonzero()[0]
    fork_of = np.full(n_nodes, -1)
    fork_of[forks] = np.arange(len(forks))
    spread = Spread(
        np.zeros((n_nodes * variances, n)), np.zeros((len(space.gaps), 3, n, width))
    )
    totals = np.bincount(tree.node_of, weights, n_nodes)
    waiting = np.zeros((len(forks), n, width))
    _smooth_covariances(space, tree, totals, fork_of, waiting, spread)
    return spread._replace(steps=spread.steps[..., :n])


@kernel
def _smooth_means(space: StateSpace, tree: Tree, means: Array, adjoints: Array) -> None:
    """Turn filtered means and corrections into smoothed means and adjoints."""
    frames, noises = space.frames, space.measurement
    (n_frames, n), gradients = frames.shape, np.zeros((1, means.shape[1]))
    for t in _in_turn(space.offsets)[::-1]:
        k = space.kinds[t + 1] if t + 1 < n_frames else 0
        slot = tree.nodes[tree.node_of[t], SLOT]
        for j in range(0, n, WIDTH):
            gradient = algebra.if_seen(load(frames, (t, j)), load(noises, (j,)), 1.0)
            if k:
                gradient *= algebra.combine(adjoints, t + 1, space.matrices, k, j)
            store(gradients, (0, j), gradient if k else splat(0.0))
        for j in range(0, n, WIDTH):
            frame, gradient = load(frames, (t, j)), load(gradients, (0, j))
            moved = algebra.combine(gradients, 0, tree.swept, slot, j)
            shift = algebra.if_seen(frame, load(noises, (j,)) * moved + gradient, moved)
            store(means, (t, j), load(means, (t, j)) + shift)
            own = 0.0 - load(adjoints, (t, j)) - moved
            store(adjoints, (t, j), algebra.if_seen(frame, own, gradient))


@kernel
def _smooth_covariances(
    space: StateSpace,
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
        parent, k = nodes[node, PARENT], space.kinds[nodes[node, FRAME]]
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
                space, tree, node, weights[node], later, work, vectors, units
            )
            if len(spread.variances):
                _variances(weights[node], later, work, vectors[1], units[1][:count])
            count = _step_back(space, tree, node, weights[node], work, vectors, units)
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
    space: StateSpace,
    tree: Tree,
    node: int,
    weight: float,
    later: Array,
    work: Array,
    vectors: Array,
    units: Array,
) -> int:
    """Write a node's N, given that for its filtered mean; count its open units."""
    frame = space.frames[tree.nodes[node, FRAME]]
    swept, every = tree.swept[tree.nodes[node, SLOT]], units[0]
    scales, seen = vectors[0], vectors[2]
    known = units[1][: algebra.open_units(frame, space.measurement, scales, units[1])]
    left, right, filtered = work[_LEFT], work[_RIGHT], work[_FILTERED]
    for i in range(len(frame)):
        seen[i] = not np.isnan(frame[i])
    algebra.filtered_covariance(swept, frame, scales, known, filtered)
    # How the filtered mean follows the predicted one.
    for i in known:
        for j in range(0, len(frame), WIDTH):
            store(left, (i, j), -scales[i] * load(seen, (j,)) * load(swept, (i, j)))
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
    space: StateSpace,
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
    matrix, frame = space.matrices[space.kinds[t]], space.frames[t - 1]
    left, right, filtered = work[_LEFT], work[_RIGHT], work[_FILTERED]
    known = units[1][
        : algebra.open_units(frame, space.measurement, vectors[0], units[1])
    ]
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
