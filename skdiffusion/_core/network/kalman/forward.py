"""The Kalman filter, compiled; `algebra` has the notation.

Covariances depend on the gaps and on which entries are seen, and not on the values. So
they belong to *nodes* of a tree. Sequences share the nodes of its *trunk* for as long
as their frames are complete and their gaps alike; after that each frame is a node of
its own. Once the covariance has settled, like nodes share one *slot* of the table.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.kalman import algebra
from skdiffusion._core.network.kalman.transitions import Transitions
from skdiffusion._core.numerics.gaussian import transpose
from skdiffusion._core.runtime.compiled import helper, kernel, plain, routine
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH, lane_sum, load, splat, store

FRAME, PARENT, SLOT, IS_STEADY = range(4)  # the columns of `Tree.nodes`


class Evidence(NamedTuple):
    """Some sequences, in internal units.

    Attributes
    ----------
    frames : ndarray of shape (n_frames, n_units)
        NaN where a unit is hidden or its entry is missing.
    offsets : ndarray of shape (n_sequences + 1,)
    is_complete : ndarray of shape (n_frames,)
    noise : ndarray of shape (n_units,)
        The variances of measurement.
    """

    frames: Array
    offsets: Array
    is_complete: Array
    noise: Array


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


def run_filter(
    law: Transitions,
    evidence: Evidence,
    *,
    moments: bool = False,
    keep: bool = False,
    share: bool = True,
) -> tuple[Filtered, Tree]:
    """Filter. Only with `keep` does the tree hold the covariances beyond its trunk."""
    (n_frames, n), lengths = evidence.frames.shape, np.diff(evidence.offsets)
    width = algebra.padded(n)
    depth = int(np.sort(lengths)[-2]) if share and len(lengths) > 1 else 0
    n_slots = n_frames if keep else depth + 2
    if keep and share and len(law.gaps) <= 2 and evidence.is_complete.all():
        n_slots = int(lengths.max())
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
    columns = plain(transpose(law.matrices))
    n_nodes = _filter(law, columns, evidence, depth, tree, record)
    return record, tree._replace(nodes=tree.nodes[:n_nodes])


@kernel
def _filter(
    law: Transitions,
    columns: Array,
    evidence: Evidence,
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
    nodes, n_nodes, n_slots, n_trunk = tree.nodes, 0, 0, 0
    for sequence in range(len(evidence.offsets) - 1):
        start, stop = evidence.offsets[sequence], evidence.offsets[sequence + 1]
        node, on_trunk = -1, True
        for t in range(start, stop):
            place = t - start
            on_trunk = on_trunk and place < depth and evidence.is_complete[t]
            if on_trunk and place < n_trunk:
                on_trunk = law.index[t] == law.index[nodes[trunk[place], FRAME]]
            if on_trunk and place < n_trunk:
                node = trunk[place]
            else:
                slot = n_slots
                if not (keep or on_trunk):  # two spare slots take turns
                    slot = depth + (node >= 0 and nodes[node, SLOT] == depth)
                nodes[n_nodes, FRAME], nodes[n_nodes, PARENT] = t, node
                nodes[n_nodes, SLOT], node, n_nodes = slot, n_nodes, n_nodes + 1
                _grow(law, columns, evidence, tree, node, work, vectors, units)
                n_slots += (keep or on_trunk) and nodes[node, SLOT] == slot
                if on_trunk:
                    trunk[place], n_trunk = node, n_trunk + 1
            tree.node_of[t] = node
            _update(law, columns, evidence, tree, t, record, vectors)
    return n_nodes


@routine
def _grow(
    law: Transitions,
    columns: Array,
    evidence: Evidence,
    tree: Tree,
    node: int,
    work: Array,
    vectors: Array,
    units: Array,
) -> None:
    """Compute the covariance of a new node, or point it to that of its parent."""
    nodes, every = tree.nodes, units[0]
    t, parent, slot = nodes[node, FRAME], nodes[node, PARENT], nodes[node, SLOT]
    k, frame, swept = law.index[t], evidence.frames[t], tree.swept[slot]
    is_like = parent >= 0 and k == law.index[t - 1]
    for i in range(len(frame) if is_like else 0):
        is_like &= np.isnan(frame[i]) == np.isnan(evidence.frames[t - 1, i])
    if is_like and nodes[parent, IS_STEADY]:
        nodes[node, SLOT], nodes[node, IS_STEADY] = nodes[parent, SLOT], 1
        return
    before, known = swept, every[:0]
    if parent >= 0:
        before, past = tree.swept[nodes[parent, SLOT]], evidence.frames[t - 1]
        count = algebra.open_units(past, evidence.noise, vectors[0], units[1])
        known = units[1][:count]
        algebra.filtered_covariance(before, past, vectors[0], known, work[0])
        algebra.multiply(work[0], columns[k], work[1], known, known)
    algebra.multiply(law.matrices[k], work[1], swept, every, known)
    algebra.add_rows(law.noises[k], 1.0, swept, every)
    tree.log_peaks[slot] = algebra.sweep(swept, frame, evidence.noise, vectors)
    nodes[node, IS_STEADY] = is_like and algebra.has_settled(swept, before, every)


@helper
def _update(
    law: Transitions,
    columns: Array,
    evidence: Evidence,
    tree: Tree,
    t: int,
    record: Filtered,
    vectors: Array,
) -> None:
    """Predict the mean of one frame, and correct it."""
    k, slot = law.index[t], tree.nodes[tree.node_of[t], SLOT]
    n, squares = evidence.frames.shape[1], splat(0.0)
    for j in range(0, n, WIDTH):
        frame, ahead = load(evidence.frames, (t, j)), load(law.pushes, (t, j))
        if k:
            ahead += algebra.combine(record.means, t - 1, columns, k, j)
        store(vectors, (0, j), algebra.if_seen(frame, frame - ahead, 0.0))
        store(vectors, (1, j), ahead)
    for j in range(0, n, WIDTH):
        frame, ahead = load(evidence.frames, (t, j)), load(vectors, (1, j))
        correction = algebra.combine(vectors, 0, tree.swept, slot, j)
        squares -= load(vectors, (0, j)) * correction
        near = frame + load(evidence.noise, (j,)) * correction
        store(record.means, (t, j), algebra.if_seen(frame, near, ahead + correction))
        if len(record.corrections):
            store(record.corrections, (t, j), correction)
    record.log_frames[t] = tree.log_peaks[slot] - lane_sum(squares) / 2
    for i in range(n if len(record.variances) else 0):
        variance, noise = tree.swept[slot, i, i], evidence.noise[i]
        if not np.isnan(evidence.frames[t, i]):
            variance = noise * (1 + noise * variance)
        record.predicted[t, i], record.variances[t, i] = vectors[1, i], variance


def last_covariance(evidence: Evidence, tree: Tree) -> Array:
    """Return the filtered covariance of the last frame."""
    is_seen = ~np.isnan(evidence.frames[-1])
    doubts = np.where(is_seen, evidence.noise, 1.0)
    swept = tree.swept[tree.nodes[tree.node_of[-1], SLOT], :, : len(doubts)]
    return np.outer(doubts, doubts) * swept + np.diag(doubts * is_seen)


@kernel
def simulate(matrices: Array, index: Array, values: Array) -> None:
    """Turn what is added at each frame into the path that it drives."""
    for t in range(len(values)):
        for i in range(values.shape[1] if index[t] else 0):
            for j in range(values.shape[1]):
                values[t, i] += matrices[index[t], i, j] * values[t - 1, j]
