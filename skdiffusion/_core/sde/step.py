"""One step of a diffusion network, over a gap of any length.

Internally, units are standardised and time is counted in reference steps: `dt`, or the
median gap. Over one such step,

    x' = exp(-rates) * x + drive @ z + N(0, noise),    z = (activations, inputs, 1).

This is the Euler step of eq. 56 with the leak integrated exactly and the rest of the
drift held, so it is stable however long the gap. Over ``gap`` steps, the mean of the
increment is that of one step times ``gap * gain``, and its standard deviation times
``sqrt(gap) * spread``; see `gap_factors`.

A step's density is then a quadratic form in its *row*,

    ((x' - x) / sqrt(gap), sqrt(gap) * z, sqrt(gap) * x),

whose coefficients vary smoothly with the logarithm of the gap. So the sufficient
statistics are the Gram matrices of the rows, shared out among the nodes of a lattice of
gaps by polynomial interpolation. They add across sequences and have a fixed size, yet
give EM's auxiliary function for any leak: exactly at regular times, where there is one
node, and to about seven digits otherwise. Scores never interpolate.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, exprel

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.numerics import gaussian

MAX_RATE = float(np.log(1e4))
"""The fastest leak that is learned; it forgets all but 1e-4 of the state in a step."""

_SPACING = 0.2  # between the nodes' logarithms
_STENCIL = np.arange(-3, 5)  # the nodes that share a gap, counted from the one below
_EVEN_STEPS = 16.0  # few gaps are longer than this many median ones
_NEWTON_STEPS = 12  # enough to find any node's gap to the last digit
_GAP_ROUNDING = 1e-9  # of a step: what differences of large times may be off by
_SERIES_BELOW = 1e-4  # a smaller rate loses more to cancellation than its series drops


class StepParams(NamedTuple):
    """The reference step of several networks with the same settings.

    Attributes
    ----------
    rates : ndarray of shape (n_states, n_units)
        The leak, per step.
    drive : ndarray of shape (n_states, n_units, n_regressors)
        What one step adds, per unit of each regressor.
    noise : ndarray of shape (n_states, n_units, n_units)
        The covariance of one step.
    """

    rates: Array
    drive: Array
    noise: Array


def in_steps(elapsed: Array, step: float) -> Array:
    """Count time in steps; a gap that is one step but for rounding is one step."""
    gaps = elapsed / step
    return np.where(np.abs(gaps - 1) < _GAP_ROUNDING, 1.0, gaps)


def retained(rates: Array) -> Array:
    """Return ``(1 - exp(-rate)) / rate``: how much of a step's input the leak keeps."""
    return np.asarray(exprel(-rates))


def log_retained_slope(rates: Array) -> Array:
    """Differentiate the logarithm of `retained`."""
    small = np.abs(rates) < _SERIES_BELOW
    safe = np.where(small, 1.0, rates)
    exact = np.exp(-safe) / -np.expm1(-safe) - 1 / safe
    return np.where(small, rates / 12 - 0.5, exact)


def gap_factors(rates: Array, gaps: Array) -> tuple[Array, Array]:
    """Return gain and spread, which are one without a leak or over one step."""
    gain = retained(rates * gaps) / retained(rates)
    return gain, np.sqrt(retained(2 * rates * gaps) / retained(2 * rates))


class Lattice(NamedTuple):
    """Where the nodes lie. Node zero is the reference step.

    Attributes
    ----------
    density : float
        Nodes a step, beside those that are evenly spaced in the gap's logarithm.
        Beyond `_EVEN_STEPS`, they too thin out.
    """

    density: float

    def place(self, logs: Array) -> Array:
        """Return where gaps lie among the nodes, given their logarithms."""
        if not self.density:
            return logs / _SPACING
        knee = np.log(_EVEN_STEPS)
        even = np.logaddexp(knee, logs) - np.logaddexp(knee, 0.0)
        return logs / _SPACING + self.density * _EVEN_STEPS * even

    def gaps(self, nodes: Array) -> Array:
        """Invert `place`, which is convex, by Newton's method."""
        logs = _SPACING * nodes
        for _ in range(_NEWTON_STEPS if self.density else 0):
            even = _EVEN_STEPS * expit(logs - np.log(_EVEN_STEPS))
            logs -= (self.place(logs) - nodes) / (1 / _SPACING + self.density * even)
        return np.exp(logs)


LATTICE = Lattice(0.0)
FINE_LATTICE = Lattice(8.0)
"""For the exact step, which may oscillate as the gap grows."""


def share_among_nodes(
    gaps: Array, lattice: Lattice = LATTICE
) -> Iterator[tuple[int, Array | slice, Array]]:
    """Yield each node, the rows that it has a share in, and those shares."""
    if (gaps == 1).all():
        yield 0, slice(None), gaps
        return
    below, fraction = np.divmod(lattice.place(np.log(gaps)), 1)
    # Each gap's Lagrange weights, on the nodes around it.
    lagrange = np.ones((len(_STENCIL), len(gaps)))
    for shares, node in zip(lagrange, _STENCIL, strict=True):
        for other in _STENCIL[node != _STENCIL]:
            shares *= (fraction - other) / (node - other)
    nodes = below.astype(np.intp) + _STENCIL[:, None]
    place, rows = np.nonzero(lagrange)
    nodes, shares = nodes[place, rows], lagrange[place, rows]
    order = np.argsort(nodes, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(nodes[order])) + 1):
        yield int(nodes[members[0]]), rows[members], shares[members]


def gap_grams(
    rows: Array, weights: Array, gaps: Array, lattice: Lattice = LATTICE
) -> Statistics:
    """Return, by node, each state's weighted Gram matrix of the rows."""
    return {
        node: gaussian.grams(rows[members], weights[:, members] * shares)
        for node, members, shares in share_among_nodes(gaps, lattice)
    }


class Grams(NamedTuple):
    """Sufficient statistics of steps, as arrays.

    Attributes
    ----------
    gaps : ndarray of shape (n_nodes,)
    matrices : ndarray of shape (n_states, n_nodes, row_size, row_size)
    counts : ndarray of shape (n_states, n_nodes)
        The weighted number of steps.
    """

    gaps: Array
    matrices: Array
    counts: Array

    @classmethod
    def from_statistics(
        cls, statistics: Statistics, constant: int, lattice: Lattice
    ) -> Grams:
        """Stack the nodes; `constant` is the column of the rows that holds z's one."""
        nodes = sorted(statistics)
        gaps = lattice.gaps(np.array(nodes))
        matrices = np.stack([leaf(statistics, node) for node in nodes], axis=1)
        return cls(gaps, matrices, matrices[..., constant, constant] / gaps)

    @property
    def is_regular(self) -> bool:
        """Whether every step was a reference step."""
        return bool((self.gaps == 1).all())
