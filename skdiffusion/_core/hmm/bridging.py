"""The switching Kalman smoother, which bridges the gaps of switching diffusions.

Given its path of states a sequence is Gaussian, so its missing entries are a mixture
with a component for every path. Both passes keep one Gaussian for each state instead.

Forwards, each arc takes a Kalman step, and those that meet in a state are merged by
their moments (Bar-Shalom and Li's GPB2). Backwards, each state's Gaussian is shared out
among the arcs into it, by how well each predicts its values, and a step of Rauch, Tung
and Striebel carries each share back (Barber's expectation correction, 2006). So later
frames inform the states inside a gap, as well as the values. One linear state is exact.

All sequences are worked on together, one position at a time. Arrays have the sequence
as their first axis, and the state or the arc as their second.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtri

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.linearised import Gaussians, Linearised, apply
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.gaussian import diagonal, outer, transpose, whitener
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sde import lags
from skdiffusion._core.sequences import Sequences

_POINTS = 64  # that stand for a Gaussian when it is shared out; more gain nothing
_STEP_ARRAYS = 6  # about how many arrays of points a backward step holds
_GROUP_VALUES = 1 << 22  # working values of the sequences that are smoothed together
_WIDEST = 1e4  # standard deviations; unstable states would overflow in a long gap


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
    is_open = np.asarray(np.isnan(data.frames).any(axis=1), dtype=np.intp)
    if not is_open.any():
        return result
    if networks.n_lags > 1:
        center = networks.summary.center[: data.frames.shape[1]]
        earlier = lags.earlier(data.frames, data, networks.n_lags, center)
        data = replace(data, frames=np.hstack([data.frames, earlier]))
        is_open = np.asarray(np.isnan(data.frames).any(axis=1), dtype=np.intp)
    n_open, d = data.sum(is_open), data.frames.shape[1]
    a_step = _STEP_ARRAYS * len(chain.source) * d * len(_points(d))
    n_values = a_step + 4.0 * n_open.max() * len(chain.start) * d * d
    require_memory(n_values, "Smoothing over this many missing frames")
    holed, size = np.flatnonzero(n_open), max(int(_GROUP_VALUES // n_values), 1)
    rows_of = data.split(np.arange(len(data.frames)))
    for group in np.split(holed, range(size, len(holed), size)):
        rows = np.concatenate([rows_of[index] for index in group])
        logs = log_density.T[rows], log_factors.T[rows]
        smoother = _Smoother(networks, chain, *logs, data.take(group))
        for name, values in smoother.run().items():
            result[name][rows] = values[:, : result[name].shape[1]]
    return result


@dataclass(frozen=True)
class _Beliefs:
    """The Gaussians of frames given their states; only incomplete ones are stored."""

    frames: Array
    slots: Array
    stored: Gaussians

    @classmethod
    def blank(cls, frames: Array, n_states: int) -> _Beliefs:
        is_open, d = np.isnan(frames).any(axis=1), frames.shape[1]
        shape = is_open.sum() + 1, n_states, d  # complete frames share the slot zero
        stored = Gaussians(np.zeros(shape), np.zeros((*shape, d)))
        return cls(frames, is_open.cumsum() * is_open, stored)

    def get(self, rows: Array) -> Gaussians:
        mean, covariance = self.stored.at(self.slots[rows])
        frames = self.frames[rows, None]
        missing = np.isnan(frames)
        mean = np.where(missing, mean, frames)
        return Gaussians(mean, covariance * outer(missing, missing))

    def put(self, rows: Array, values: Gaussians) -> None:
        self.stored.mean[self.slots[rows]] = values.mean
        self.stored.covariance[self.slots[rows]] = values.covariance


@dataclass(frozen=True)
class _Groups:
    """The group of each entry of the second axis, such as the target of each arc."""

    labels: Array
    n_groups: int

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """Join the values of each group; an empty one gets zero."""
        order, starts, present = self._runs
        result = np.zeros((len(values), self.n_groups, *values.shape[2:]))
        result[:, present] = operation.reduceat(values[:, order], starts, axis=1)
        return result

    def merge(self, weights: Array, parts: Gaussians) -> Gaussians:
        """Return the moments of each group's mixture."""
        totals = self.reduce(np.add, weights)[:, self.labels]
        shares = (weights / np.where(totals > 0, totals, 1.0))[..., None]
        mean = self.reduce(np.add, shares * parts.mean)
        offsets = parts.mean - mean[:, self.labels]
        spread = shares[..., None] * (outer(offsets, offsets) + parts.covariance)
        return Gaussians(mean, self.reduce(np.add, spread))

    @cached_property
    def _runs(self) -> tuple[Array, Array, Array]:
        """The entries in the order of their groups, each group's first, and those."""
        order = np.argsort(self.labels, kind="stable")
        present, starts = np.unique(self.labels[order], return_index=True)
        return order, starts, present


@dataclass(frozen=True)
class _Smoother:
    """One group of sequences. The backward pass overwrites the filter's `_beliefs`."""

    networks: Linearised
    chain: Chain
    log_density: Array
    log_factors: Array
    data: Sequences

    def run(self) -> Attributes:
        """Return the attributes of `bridge`."""
        data, summary = self.data, self.networks.summary
        order = np.argsort(data.positions, kind="stable")
        later = np.split(order, np.bincount(data.positions).cumsum()[:-1])[1:]
        log_filtered = np.empty(self.log_density.shape)
        log_filtered[data.starts] = self._start(data.starts)
        for rows in interruptible(later):
            log_filtered[rows] = self._forward(rows, log_filtered[rows - 1])
        shares, last = np.empty(log_filtered.shape), data.lasts
        log_last = log_filtered[last] + log(self.chain.end)
        shares[last] = np.exp(_normalised(log_last))
        for rows in interruptible(later[::-1]):
            shares[rows - 1] = self._backward(
                rows, log_filtered[rows - 1], shares[rows]
            )

        rows = np.flatnonzero(self._beliefs.slots)
        everything = _Groups(np.zeros(len(self.chain.start), dtype=np.intp), 1)
        mean, covariance = everything.merge(shares[rows], self._beliefs.get(rows))
        filled, std = data.frames.copy(), np.zeros(data.frames.shape)
        filled[rows] = summary.center + summary.scale * mean[:, 0]
        std[rows] = summary.scale * np.sqrt(np.maximum(diagonal(covariance[:, 0]), 0))
        missing = np.isnan(data.frames)
        return {
            "mean": np.where(missing, filled, data.frames),
            "std": std * missing,
            "probabilities": self.chain.collapse(shares.T).T,
        }

    def _start(self, rows: Array) -> Array:
        """Filter first frames; return the log probabilities of their states."""
        emitters = self.chain.emitters_of(np.arange(len(self.chain.start)))
        prior = self.networks.first().at(emitters[None])
        posterior, log_density = _observe(prior, self._beliefs.frames[rows])
        self._beliefs.put(rows, posterior)
        log_density[np.isneginf(self.log_density[rows])] = -np.inf
        return _normalised(log(self.chain.start) + log_density)

    def _forward(self, rows: Array, log_before: Array) -> Array:
        """Filter later frames; return the log probabilities of their states."""
        log_arcs, is_open = self._log_arcs(rows, log_before)
        opened = rows[is_open]
        if opened.size:
            _, predicted, _ = self._predict(opened)
            posterior, log_density = _observe(predicted, self._beliefs.frames[opened])
            log_arcs[is_open] += log_density
        shares, log_states = self._by_target(log_arcs)
        if opened.size:
            merged = self._into.merge(shares[is_open], posterior)
            self._beliefs.put(opened, _bounded(merged))
        return _normalised(log_states)

    def _backward(self, rows: Array, log_before: Array, smoothed: Array) -> Array:
        """Smooth the frames before `rows`; return the probabilities of their states."""
        log_arcs, is_open = self._log_arcs(rows, log_before)
        flows = self._by_target(log_arcs)[0] * smoothed[:, self.chain.target]
        opened = rows[is_open]
        if opened.size:
            shares, earlier = self._carry_back(opened, log_arcs[is_open])
            flows[is_open] = shares * smoothed[is_open][:, self.chain.target]
            merged = self._out_of.merge(flows[is_open], earlier)
            self._beliefs.put(opened - 1, merged)
        return self._out_of.reduce(np.add, flows)

    def _carry_back(self, rows: Array, log_arcs: Array) -> tuple[Array, Gaussians]:
        """Return each arc's share of its target, and the smoothed frame before."""
        before, predicted, cross = self._predict(rows)
        mean, covariance = self._beliefs.get(rows)
        points = mean[:, :, None] + _points(mean.shape[-1]) @ _root(covariance)
        whiten, log_peak = whitener(predicted.covariance)
        # Where nothing more is seen, the filter was right already.
        informs = self._is_informed[rows, None, None]
        whiten = whiten * informs[..., None]
        surprises = points[:, self.chain.target] - predicted.mean[:, :, None]
        white = surprises @ transpose(whiten)
        log_points = -(white**2).sum(axis=-1) / 2 + informs * log_peak[..., None]
        claims, _ = self._by_target(log_arcs[..., None] + log_points)

        weights = _shares(claims)
        shift = apply(transpose(white), weights)
        centred = white - shift[:, :, None]
        spread = transpose(centred * weights[..., None]) @ centred
        gain = transpose(whiten @ cross)
        change = gain @ (spread - np.eye(shift.shape[-1])) @ transpose(gain)
        earlier = Gaussians(
            before.mean + apply(gain, shift), before.covariance + change
        )
        return claims.mean(axis=-1), earlier

    def _predict(self, rows: Array) -> tuple[Gaussians, Gaussians, Array]:
        """Return for each arc the frame before, its step, and their covariance."""
        data, chain = self.data, self.chain
        before = self._beliefs.get(rows - 1).at(slice(None), chain.source)
        inputs = None if data.inputs is None else data.inputs[rows - 1]
        states = chain.emitters_of(chain.target)
        when = self._elapsed[rows], self._positions[rows]
        return before, *self.networks.step(states, before, inputs, *when)

    def _log_arcs(self, rows: Array, log_before: Array) -> tuple[Array, Array]:
        """Weigh the arcs; a step is *open* if its density is still to be added."""
        _, source, target, log_chances, _ = self.chain.in_logs
        is_open = self._beliefs.slots[rows] + self._beliefs.slots[rows - 1] > 0
        log_density = self.log_density[rows]
        is_due = is_open[:, None] & (log_density > -np.inf)
        np.copyto(log_density, self.log_factors[rows], where=is_due)
        return log_before[:, source] + log_chances + log_density[:, target], is_open

    def _by_target(self, log_arcs: Array) -> tuple[Array, Array]:
        """Return each arc's share of those into its target, and their log total."""
        top = self._into.reduce(np.maximum, log_arcs)
        top[np.isneginf(top)] = 0.0
        odds = np.exp(log_arcs - top[:, self.chain.target])
        totals = self._into.reduce(np.add, odds)
        return odds / np.maximum(totals, 1)[:, self.chain.target], top + log(totals)

    @cached_property
    def _beliefs(self) -> _Beliefs:
        summary = self.networks.summary
        frames = (self.data.frames - summary.center) / summary.scale
        return _Beliefs.blank(frames, len(self.chain.start))

    @cached_property
    def _positions(self) -> Array:
        return self.data.positions

    @cached_property
    def _elapsed(self) -> Array:
        return np.diff(self.data.clock, prepend=0.0)

    @cached_property
    def _is_informed(self) -> Array:
        """Whether a frame, or a later one of its sequence, has any entry."""
        latest = np.hsplit(self.data.frames, self.networks.n_lags)[0]
        is_seen, positions = ~np.isnan(latest).all(axis=1), self._positions
        last = np.maximum.reduceat(np.where(is_seen, positions, -1), self.data.starts)
        return positions <= self.data.per_frame(last)

    @cached_property
    def _into(self) -> _Groups:
        return _Groups(self.chain.target, len(self.chain.start))

    @cached_property
    def _out_of(self) -> _Groups:
        return _Groups(self.chain.source, len(self.chain.start))


def _observe(prior: Gaussians, frames: Array) -> tuple[Gaussians, Array]:
    """Condition on the entries; their log density lacks a constant of the frame."""
    seen = ~np.isnan(frames)[:, None]
    block = np.where(outer(seen, seen), prior.covariance, np.eye(frames.shape[1]))
    whiten, log_peak = whitener(block)
    white = apply(whiten, np.where(seen, frames[:, None] - prior.mean, 0.0))
    gain = transpose(whiten @ (seen[..., None] * prior.covariance))
    posterior = Gaussians(
        prior.mean + apply(gain, white), prior.covariance - gain @ transpose(gain)
    )
    return posterior, log_peak - (white**2).sum(axis=-1) / 2


def _bounded(values: Gaussians) -> Gaussians:
    variance = diagonal(values.covariance).max(axis=-1, keepdims=True)
    shrink = _WIDEST / np.sqrt(np.maximum(variance, _WIDEST**2))
    return Gaussians(values.mean * shrink, values.covariance * shrink[..., None] ** 2)


def _shares(weights: Array) -> Array:
    """Normalise the last axis, unless it is all zeros."""
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1.0)


def _normalised(log_weights: Array) -> Array:
    return log_weights - np.logaddexp.reduce(log_weights, axis=1, keepdims=True)


def _root(covariance: Array) -> Array:
    """Return the symmetric square root, which a singular matrix has too."""
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ transpose(vectors)


@cache
def _points(n_features: int) -> Array:
    """Return a fixed Latin hypercube with the moments of a standard Gaussian."""
    n_pairs = max(_POINTS // 2, 2 * n_features)
    sizes = ndtri(0.5 + (np.arange(n_pairs) + 0.5) / (2 * n_pairs))
    rng = np.random.default_rng(0)
    half = rng.permuted(np.tile(sizes, (n_features, 1)), axis=1).T
    half *= rng.choice([-1, 1], half.shape)
    half = half @ np.linalg.inv(_root(half.T @ half / n_pairs))
    return np.vstack([half, -half])
