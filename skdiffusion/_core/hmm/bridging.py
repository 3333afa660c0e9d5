"""The switching Kalman smoother, which bridges the gaps of switching diffusions.

Given its path of states a sequence is Gaussian, so its missing entries are a mixture
with a component for every path. Both passes keep one Gaussian for each state instead.

Forwards, each arc takes a Kalman step, and those that meet in a state are merged by
their moments (Bar-Shalom and Li's GPB2). Backwards, each state's Gaussian is shared out
among the arcs into it, by how well each predicts its values, and a step of Rauch, Tung
and Striebel carries each share back (Barber's expectation correction, 2006). So later
frames inform the states inside a gap, as well as the values. One linear state is exact.

A step is *open* if its frame, or the one before, lacks an entry. Any other is a step of
the plain HMM, and only the frames at either end of an open step have Gaussians. Those
are laid out as in `emissions.linearised`, and `algebra` has the swept matrix Z.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.linearised import Linearised, Steps, predict
from skdiffusion._core.hmm.chain import Arcs, Chain
from skdiffusion._core.hmm.sequential import log_add
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics import algebra
from skdiffusion._core.numerics.gaussian import diagonal
from skdiffusion._core.runtime.compiled import (
    helper,
    kernel,
    plain,
    routine,
    vector_exp,
)
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sde import lags
from skdiffusion._core.sde.transitions import linearising_room
from skdiffusion._core.sequences import Sequences

_POINTS = 64  # that stand for a Gaussian when it is shared out; more gain nothing
_GROUP_VALUES = 1 << 22  # working values of the sequences that are smoothed together
_CALL_WORK = 1 << 26  # products in one call of a kernel, which Ctrl-C cannot end
# About how many a slot takes for each state; with times, it has a step of its own.
_MATRICES, _TIMED_MATRICES = 2.0, 6.0
_WIDEST = 1e4  # standard deviations; unstable states would overflow in a long gap
_LOG_NEGLIGIBLE = -200.0  # lesser odds would underflow in products, which is slow


class _Model(NamedTuple):
    """The networks, the chain, and the points of `_points`."""

    steps: Steps
    emitters: Array
    log_start: Array
    incoming: Arcs
    points: Array


class _Room(NamedTuple):
    """The working arrays of one step.

    Attributes
    ----------
    work, linearising : ndarray
        Those of `predict`.
    vectors, units : ndarray
        Those of `algebra`. The last vector stays zero, and the first list whole.
    clouds : ndarray of shape (3, size, n_points)
        The first has the points that stand for one state's Gaussian.
    claims : ndarray of shape (n_states + 2, n_points)
        The share of each point that the arc from each state has.
    parts, moves : ndarray
        Given the arc from each state and a point, the frame before has the Gaussian in
        `parts`, with the point's column of `moves` added to its mean.
    merged : ndarray of shape (n_states, size + 1, size)
        The smoothed Gaussians of that frame, while the filtered ones are still needed.
    """

    work: Array
    linearising: Array
    vectors: Array
    units: Array
    clouds: Array
    claims: Array
    parts: Array
    moves: Array
    merged: Array

    @classmethod
    def blank(cls, n_states: int, size: int, n_points: int) -> _Room:
        width, gaussians = algebra.padded(size), (n_states, size + 1, size)
        return cls(
            np.zeros((4, size + 1, width)),
            linearising_room(np.eye(size)),
            np.zeros((4, width)),
            np.tile(np.arange(size, dtype=np.uint64), (2, 1)),
            np.zeros((3, size, n_points)),
            np.zeros((n_states + 2, n_points)),
            np.zeros(gaussians),
            np.zeros((n_states, size, n_points)),
            np.zeros(gaussians),
        )


class _Track(NamedTuple):
    """Some sequences, and what the passes find out about them.

    Attributes
    ----------
    frames : ndarray of shape (n_frames, size)
        Standardised.
    is_first, is_open, is_informed : ndarray of shape (n_frames,)
        The last tells whether a frame, or a later one of its sequence, has any entry.
    slots : ndarray of shape (n_frames,)
        The frame's place in `gaussians` and in the `Steps`, if it has one.
    logs : ndarray of shape (n_frames, n_states)
        The log density; for an open step, without that of the entries.
    log_arrivals, log_filtered : ndarray of shape (n_frames, n_states)
        The filter, up to a factor: before `logs` are added, and after.
    smoothed : ndarray of shape (n_frames, n_states)
    gaussians : ndarray of shape (n_slots, n_states, size + 1, size)
        Given the state. The backward pass overwrites those of the filter.
    """

    frames: Array
    is_first: Array
    is_open: Array
    is_informed: Array
    slots: Array
    logs: Array
    log_arrivals: Array
    log_filtered: Array
    smoothed: Array
    gaussians: Array


def bridge(
    networks: Linearised,
    chain: Chain,
    log_density: Array,
    log_factors: Array,
    data: Sequences,
    probabilities: Array,
) -> Attributes:
    """Describe each frame, given its whole sequence.

    The states' `probabilities` are kept for complete sequences. `log_density` is read
    where a frame and the one before it are complete, and otherwise only for the states
    that it rules out.
    """
    result = {
        "mean": data.frames.copy(),
        "std": np.zeros(data.frames.shape),
        "probabilities": probabilities.copy(),
    }
    is_holed = data.sum(np.isnan(data.frames)).sum(axis=1) > 0
    if networks.n_lags > 1:
        center = networks.summary.center[: data.n_features]
        earlier = lags.earlier(data.frames, data, networks.n_lags, center)
        data = replace(data, frames=np.hstack([data.frames, earlier]))
    rows = np.flatnonzero(data.per_frame(is_holed))
    size = max(_GROUP_VALUES // (len(chain.start) * data.n_features**2), 1)
    for group in data.take(np.flatnonzero(is_holed)).chunks(size):
        own, rows = np.split(rows, [len(group.frames)])
        logs = log_density.take(own, axis=1).T, log_factors.take(own, axis=1).T
        for name, values in _smooth(networks, chain, *logs, group).items():
            result[name][own] = values[:, : result[name].shape[1]]
    return result


def _smooth(
    networks: Linearised,
    chain: Chain,
    log_density: Array,
    log_factors: Array,
    data: Sequences,
) -> Attributes:
    """Return the attributes of `bridge`, for one group of sequences."""
    summary, missing = networks.summary, np.isnan(data.frames)
    (n_frames, size), n_states = missing.shape, len(chain.start)
    frames, positions = (data.frames - summary.center) / summary.scale, data.positions
    lacks = np.isnan(np.einsum("ti->t", frames))
    is_open = lacks | (np.roll(lacks, 1) & (positions > 0))
    has_slot = is_open | np.roll(is_open, -1)
    rows, slots = np.flatnonzero(has_slot), has_slot.cumsum() - 1
    n_matrices = _MATRICES if data.times is None else _TIMED_MATRICES
    n_values = n_matrices * len(rows) * n_states * (size + 1) * size
    require_memory(n_values, "Smoothing over this many missing frames")
    gaussians = np.zeros((len(rows), n_states, size + 1, size))
    gaussians[:, :, size] = np.where(missing[rows], 0.0, frames[rows])[:, None]
    is_seen = ~missing[:, : size // networks.n_lags].all(axis=1)
    last = np.maximum.reduceat(np.where(is_seen, positions, -1), data.starts)
    is_due = is_open[:, None] & (log_density > -np.inf)
    logs = np.where(is_due, log_factors, log_density)
    log_arrivals, log_filtered, smoothed = np.zeros((3, n_frames, n_states))
    track = _Track(
        plain(frames), positions == 0, is_open, positions <= data.per_frame(last),
        slots, plain(logs), log_arrivals, log_filtered, smoothed, gaussians,
    )  # fmt: skip

    log_start, *_, log_end = chain.in_logs
    steps, emitters = networks.steps(data, rows), chain.emitters_of(np.arange(n_states))
    model = _Model(steps, emitters, log_start, chain.log_incoming, _points(size))
    room = _Room.blank(n_states, *model.points.shape)
    span = _CALL_WORK // (len(chain.source) * size * model.points.size + 1) + 1
    calls = [(t, min(t + span, n_frames)) for t in range(0, n_frames, span)]
    for ends in interruptible(calls):
        _forward(model, track, room, *ends)
    smoothed[data.lasts] = softmax(log_filtered[data.lasts] + log_end, axis=1)
    for ends in interruptible(calls[::-1]):
        _backward(model, track, room, *ends)

    # Normalising undoes the rounding that has added up over a long sequence.
    smoothed /= np.einsum("tk->t", smoothed)[:, None]
    shares, means = smoothed[lacks], gaussians[slots[lacks], :, size]
    mean = np.einsum("tk,tki->ti", shares, means)
    squares = diagonal(gaussians[:, :, :size])[slots[lacks]]
    squares += (means - mean[:, None]) ** 2
    variance = np.maximum(np.einsum("tk,tki->ti", shares, squares), 0)
    filled, std = data.frames.copy(), np.zeros(data.frames.shape)
    filled[missing] = (summary.center + summary.scale * mean)[missing[lacks]]
    std[missing] = (summary.scale * np.sqrt(variance))[missing[lacks]]
    probabilities = chain.collapse(smoothed.T).T
    return {"mean": filled, "std": std, "probabilities": probabilities}


@kernel
def _forward(model: _Model, track: _Track, room: _Room, start: int, stop: int) -> None:
    """Filter the frames ``start:stop``."""
    for t in range(start, stop):
        top = -np.inf
        for j in range(len(model.emitters)):
            track.log_arrivals[t, j] = _arrive(model, track, room, t, j)
            top = max(top, track.log_arrivals[t, j] + track.logs[t, j])
        for j in range(len(model.emitters)):
            track.log_filtered[t, j] = track.log_arrivals[t, j] + track.logs[t, j] - top


@helper
def _arrive(model: _Model, track: _Track, room: _Room, t: int, j: int) -> float:
    """Merge the arcs into state j at frame t; return their total, in logarithms."""
    arcs, slot, is_first = model.incoming, track.slots[t], track.is_first[t]
    frame, total = track.frames[t], -np.inf
    units = _units(track.frames[t - 1], room)
    # A first frame has one arc, whose step reads nothing of what came before.
    edge, end = (0, 1) if is_first else (arcs.edges[j], arcs.edges[j + 1])
    for arc in range(edge, end if track.logs[t, j] > -np.inf else edge):
        i, log_arc = 0, model.log_start[j]
        if not is_first:
            i = arcs.other[arc]
            log_arc = track.log_filtered[t - 1, i] + arcs.value[arc]
        is_due = track.is_open[t] and log_arc > -np.inf
        if is_due:
            before = track.gaussians[slot - 1 + is_first, i]
            state, work = model.emitters[j], room.work
            predict(model.steps, state, slot, before, units, work, room.linearising)
            log_arc += _observe(work[0], frame, room.vectors)
        total = log_add(total, log_arc)
        if is_due and log_arc > -np.inf:
            share = np.exp(log_arc - total)
            _merge(track.gaussians[slot, j], room.work[0], share, frame)
    if track.is_open[t]:
        _bound(track.gaussians[slot, j], frame)
    return total


@kernel
def _backward(model: _Model, track: _Track, room: _Room, start: int, stop: int) -> None:
    """Smooth the frame before each of ``start:stop``, from the last."""
    arcs, smoothed = model.incoming, track.smoothed
    for t in range(stop - 1, start - 1, -1):
        if track.is_first[t]:
            continue
        if track.is_open[t]:
            _leave(model, track, room, t)
            continue
        for j in range(len(model.emitters)):
            for arc in range(arcs.edges[j], arcs.edges[j + 1] if smoothed[t, j] else 0):
                i, log_share = arcs.other[arc], arcs.value[arc]
                log_share += track.log_filtered[t - 1, i] - track.log_arrivals[t, j]
                smoothed[t - 1, i] += smoothed[t, j] * np.exp(log_share)


@routine
def _leave(model: _Model, track: _Track, room: _Room, t: int) -> None:
    """Share the states of an open frame out among their arcs; merge by source."""
    arcs, slot, smoothed = model.incoming, track.slots[t], track.smoothed
    past, work, units = (
        track.frames[t - 1],
        room.work,
        _units(track.frames[t - 1], room),
    )
    for j in range(len(model.emitters)):
        if smoothed[t, j] == 0:
            continue
        _place(track.gaussians[slot, j], model.points, units[0], work, room.clouds[0])
        for arc in range(arcs.edges[j], arcs.edges[j + 1]):
            i, state = arcs.other[arc], model.emitters[j]
            before = track.gaussians[slot - 1, i]
            predict(model.steps, state, slot, before, units, work, room.linearising)
            log_arc = track.log_filtered[t - 1, i] + arcs.value[arc]
            _carry_back(before, units, track.is_informed[t], log_arc, room, i)
        sources = arcs.other[arcs.edges[j] : arcs.edges[j + 1]]
        _share_out(room.claims, sources)
        for i in sources:
            claim = _add_moments(room.claims[i], room.moves[i], units[1], room.parts[i])
            flow = smoothed[t, j] * claim
            smoothed[t - 1, i] += flow
            if flow > 0:
                _merge(room.merged[i], room.parts[i], flow / smoothed[t - 1, i], past)
    for i in range(len(model.emitters)):
        if smoothed[t - 1, i] > 0:
            _merge(track.gaussians[slot - 1, i], room.merged[i], 1.0, past)


@helper
def _units(frame: Array, room: _Room) -> tuple[Array, Array]:
    """List all entries of a frame, and the missing ones."""
    count = algebra.open_units(frame, room.vectors[3], room.vectors[0], room.units[1])
    return room.units[0], room.units[1][:count]


@routine
def _observe(gaussian: Array, frame: Array, vectors: Array) -> float:
    """Condition the missing entries on the others; return the log density of those."""
    n, surprises = len(frame), vectors[2]
    log_density = algebra.sweep(gaussian, frame, vectors[3], vectors)
    for i in range(n):
        surprises[i] = 0.0 if np.isnan(frame[i]) else frame[i] - gaussian[n, i]
    for i in range(n):
        correction = 0.0
        for k in range(n):
            correction += gaussian[i, k] * surprises[k]
        gaussian[n, i] += correction
        log_density += surprises[i] * correction / 2
    return log_density


@routine
def _merge(mixture: Array, part: Array, share: float, frame: Array) -> None:
    """Give the missing entries the moments of a mixture with a `share` of one more."""
    n, rest = len(frame), 1 - share
    for i in range(n):
        offset = rest * (part[n, i] - mixture[n, i])
        for k in range(n if np.isnan(frame[i]) else 0):
            if np.isnan(frame[k]):
                spread = part[i, k] + offset * (part[n, k] - mixture[n, k])
                mixture[i, k] = rest * mixture[i, k] + share * spread
    for i in range(n):
        if np.isnan(frame[i]):
            mixture[n, i] = rest * mixture[n, i] + share * part[n, i]


@routine
def _bound(gaussian: Array, frame: Array) -> None:
    """Shrink the missing entries towards zero, until none is wider than `_WIDEST`."""
    n, variance = len(frame), 0.0
    for i in range(n):
        variance = max(variance, gaussian[i, i])
    for i in range(n if variance > _WIDEST**2 else 0):
        if np.isnan(frame[i]):
            gaussian[n, i] *= _WIDEST / np.sqrt(variance)
        for k in range(n):
            gaussian[i, k] *= _WIDEST**2 / variance


@routine
def _place(
    gaussian: Array, points: Array, every: Array, work: Array, result: Array
) -> None:
    """Give standard points the moments of a Gaussian."""
    n = len(every)
    algebra.square_root(gaussian[:n], work[0], work[1], work[2])
    algebra.multiply(work[0], points, result, every, every)
    for i in range(n):
        for p in range(points.shape[1]):
            result[i, p] += gaussian[n, i]


@routine
def _carry_back(
    before: Array,
    units: tuple[Array, Array],
    is_informed: bool,
    log_arc: float,
    room: _Room,
    source: int,
) -> None:
    """After `predict`, write an arc's claims, in logarithms, its moves and part."""
    (every, unknown), n, vectors = units, before.shape[1], room.vectors
    after, cross, gain = room.work[0], room.work[1], room.work[2]
    points, surprises, slopes = room.clouds[0], room.clouds[1], room.clouds[2]
    claims, moves, part = room.claims[source], room.moves[source], room.parts[source]
    if is_informed:
        log_arc += algebra.sweep(after, vectors[3][:n], vectors[3], vectors)
    else:  # where nothing more is seen, the filter was right already
        after.fill(0.0)
    for i in range(n):
        for p in range(len(claims)):
            surprises[i, p] = after[n, i] - points[i, p]
    # Z is now minus the prediction's precision, and `gain` minus the smoother's.
    algebra.multiply(after, surprises, slopes, every, every)
    claims.fill(log_arc)
    for i in range(n):
        for p in range(len(claims)):
            claims[p] += surprises[i, p] * slopes[i, p] / 2
    algebra.multiply(cross, after, gain, unknown, every)
    algebra.multiply(cross, slopes, moves, unknown, every)
    for i in unknown:
        part[n, i] = before[n, i]
        for k in unknown:
            part[i, k] = before[i, k] + algebra.dot(gain[i], cross[k])


@routine
def _share_out(claims: Array, sources: Array) -> None:
    """Turn rows of logarithms into shares of each column; the last two are room."""
    top, total = claims[-2], claims[-1]
    top.fill(-np.inf)
    total.fill(0.0)
    for i in sources:
        for p in range(len(top)):
            top[p] = max(top[p], claims[i, p])
    for i in sources:
        for p in range(len(top)):
            log_odds = claims[i, p] - top[p]
            odds = vector_exp(log_odds)
            claims[i, p] = odds if log_odds > _LOG_NEGLIGIBLE else 0.0
            total[p] += claims[i, p]
    for i in sources:
        for p in range(len(top)):
            claims[i, p] /= max(total[p], 1.0)


@routine
def _add_moments(claims: Array, moves: Array, unknown: Array, part: Array) -> float:
    """Add the mean and the covariance of weighted `moves`; return the mean weight."""
    total = 0.0
    for p in range(len(claims)):
        total += claims[p]
    for i in unknown:
        shift = algebra.dot(claims, moves[i]) / total
        part[-1, i] += shift
        for p in range(len(claims)):
            moves[i, p] -= shift
    for i in unknown:
        for k in unknown:
            spread = 0.0
            for p in range(len(claims)):
                spread += claims[p] * moves[i, p] * moves[k, p]
            part[i, k] += spread / total
    return total / len(claims)


@cache
def _points(n_features: int) -> Array:
    """Return a fixed Latin hypercube with the moments of a standard Gaussian.

    Its points are the columns.
    """
    n_pairs = max(_POINTS // 2, 2 * n_features)
    sizes = ndtri(0.5 + (np.arange(n_pairs) + 0.5) / (2 * n_pairs))
    rng = np.random.default_rng(0)
    half = rng.permuted(np.tile(sizes, (n_features, 1)), axis=1).T
    half *= rng.choice([-1, 1], half.shape)
    values, vectors = np.linalg.eigh(half.T @ half / n_pairs)
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return plain(np.vstack([half, -half]).T)
