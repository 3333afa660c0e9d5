"""Carrying a recursion through one piece after another.

What crosses a cut is in logarithms. So each piece can be swept in the fast way, and be
done again in logarithms if it needs that, whatever became of its neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Arcs, Chain
from skdiffusion._core.hmm.long import kernels
from skdiffusion._core.hmm.long.blocks import Passage
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.simd import WIDTH, aligned


class Densities(NamedTuple):
    """What the states make of a piece's frames, of which there are at least two.

    Attributes
    ----------
    logs, ratios : ndarray of shape (n_states, n_frames)
        The log densities, and the densities relative to each frame's largest.
    tops : ndarray of shape (n_frames,)
        The largest log densities.
    """

    logs: Array
    ratios: Array
    tops: Array

    @classmethod
    def of(cls, logs: Array) -> Densities:
        """Derive the rest from the log densities."""
        ratios, tops = np.empty(logs.shape), np.empty(logs.shape[1])
        kernels.to_ratios(logs, tops, ratios)
        return cls(logs, ratios, tops)


class Swept(NamedTuple):
    """A piece after a sweep.

    Attributes
    ----------
    values, shifts : ndarray
        As `kernels.sweep` leaves them.
    in_logs : bool
        Whether the values are logarithms.
    before, after : ndarray of shape (n_states,)
        The logarithms of the message that entered the piece, and of the shares of the
        values at the frame where the sweep left it.
    """

    values: Array
    shifts: Array
    in_logs: bool
    before: Array
    after: Array

    def logs(self) -> Array:
        """Return the logarithms of the values."""
        return self.values if self.in_logs else log(self.values)

    def filtered(self) -> tuple[Array, Array]:
        """Return the filter, up to a factor, and ``log p(frame | those before)``."""
        values = np.exp(self.values) if self.in_logs else self.values
        return values, self.shifts + np.diff(np.log(values.sum(axis=0)), prepend=0.0)


class Sweep:
    """A recursion under way: forwards with a `step` of 1, and backwards with -1.

    It adds paths up or, if `combine` is the maximum, keeps the best.

    Attributes
    ----------
    after : ndarray of shape (n_states,)
        The logarithms of the values at the latest frame.
    log_scale : float
        What was taken out of those.
    """

    def __init__(
        self, chain: Chain, step: int = 1, combine: np.ufunc = np.logaddexp
    ) -> None:
        log_start, source, target, self._log_chances, log_end = chain.in_logs
        self._source, self._target = (source, target)[::step]
        self._message, self._log_exit = (log_start, log_end)[::step]
        self._step, self._combine = step, combine
        self.after, self.log_scale = self._message, 0.0
        self._arcs = _in_vectors(self._source, self._target, chain)
        self._log_arcs = self._arcs._replace(value=_aligned(log(self._arcs.value)))

    @property
    def total(self) -> float:
        """The log density of the paths, if the sequence ends here."""
        return float(self.log_scale + self._combine.reduce(self.after + self._log_exit))

    def takes(self, passage: Passage) -> bool:
        """Jump over the next piece, if it was guessed from the right message."""
        if self.log_scale == -np.inf:
            return False
        steps = (self._message - self._send(passage.before)).tolist()
        if not max(steps) - min(steps) < passage.tolerance:
            return False
        self._cross(passage.after, passage.gain + steps[0])
        return True

    def skim(self, densities: Densities) -> None:
        """Sum over the paths through the next piece."""
        self._add_up(densities, np.empty((0, 0)))

    def add_up(self, densities: Densities) -> Swept:
        """Do the same, and keep the values. Going backwards uses up the ratios."""
        ratios = densities.ratios
        return self._add_up(
            densities, np.empty_like(ratios) if self._step > 0 else ratios
        )

    def maximise(self, logs: Array) -> Array:
        """Extend the best paths through the next piece; return the back-pointers."""
        message, pointers = _padded(self._message, -np.inf), np.empty(logs.shape)
        kernels.sweep(
            kernels.MAXIMA, 1, self._log_arcs, logs, message, logs[0], pointers
        )
        self._cross(message.ravel()[: len(logs)] + logs[:, -1], 0.0)
        return pointers

    def _add_up(self, densities: Densities, values: Array) -> Swept:
        (logs, ratios, tops), before, step = densities, self._message, self._step
        message, shifts = _padded(np.exp(before), 0.0), tops.copy()
        is_exact = kernels.sweep(
            kernels.SUMS, step, self._arcs, ratios, message, shifts, values
        )
        if is_exact:
            message = log(message)
        else:
            message, shifts = _padded(before, -np.inf), tops.copy()
            kernels.sweep(
                kernels.LOGS, step, self._log_arcs, logs, message, shifts, values
            )
        # No message has yet vouched for what was dropped at the last frame.
        last = -1 if step > 0 else 0
        after = message.ravel()[: len(logs)] + (logs[:, last] - tops[last])
        self._cross(after, shifts[::step][:-1].sum() + tops[last])
        return Swept(values, shifts, not is_exact, before, self.after)

    def _cross(self, after: Array, gain: float) -> None:
        """Leave a piece, with the logarithms of its last values and of their scale."""
        total = self._combine.reduce(after)
        self.log_scale += gain + total
        self.after = after - total if total > -np.inf else after
        self._message = self._send(self.after)

    def _send(self, after: Array) -> Array:
        """Return the message that follows some values, in logarithms."""
        message, flows = np.full(len(after), -np.inf), after[self._source]
        self._combine.at(message, self._target, flows + self._log_chances)
        return message


def join(
    chain: Chain, forward: Swept, backward: Swept, ahead: Array | None, counts: Array
) -> Array:
    """Return a piece's posteriors, and add the arcs that leave its frames to `counts`.

    `ahead` is the next piece's `after` in the backward sweep, if there is one.
    """
    _, source, target, log_chances, _ = chain.in_logs
    edges = chain.for_sums[2].edges
    if forward.in_logs or backward.in_logs:
        states, arcs = forward.logs(), Arcs(edges, target, log_chances)
        kernels.join_logs(arcs, backward.logs(), states, counts)
    else:
        states, arcs = forward.values, Arcs(edges, target, chain.probability)
        kernels.join_sums(arcs, backward.values, states, counts)
    states[:, -1] = _shares(forward.after + backward.before)
    if ahead is not None and len(counts):
        counts += _shares(forward.after[source] + log_chances + ahead[target])
    return states


def _shares(logs: Array) -> Array:
    odds = np.exp(logs - logs.max())
    return np.asarray(odds / odds.sum())


def _in_vectors(source: Array, target: Array, chain: Chain) -> Arcs:
    """Group the arcs by vectors of targets, with a row for each source of a vector."""
    n_states = len(chain.end)
    vector, lane = np.divmod(target.astype(np.int64), WIDTH)
    is_used = np.zeros((-(-n_states // WIDTH), n_states), dtype=bool)
    is_used[vector, source] = True
    places = is_used.cumsum(axis=1)
    edges = np.append(0, (places[:, -1] + -places[:, -1] % kernels.UNROLL).cumsum())
    rows = edges[vector] + places[vector, source] - 1
    other, value = np.zeros(edges[-1], np.uint64), np.zeros((edges[-1], WIDTH))
    other[rows], value[rows, lane] = source, chain.probability
    return Arcs(edges, other, _aligned(value))


def _aligned(values: Array) -> Array:
    result = aligned(*values.shape)
    result[:] = values
    return result


def _padded(values: Array, nothing: float) -> Array:
    """Lay one value a state out in vectors."""
    result = np.full((-(-len(values) // WIDTH), WIDTH), nothing)
    result.ravel()[: len(values)] = values
    return result
