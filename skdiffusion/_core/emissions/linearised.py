"""The steps of switching diffusions from a frame that is known only as a Gaussian.

A linear network takes it to a Gaussian, and a logistic one is linearised; see
`sde.transitions`. Values are standardised by the data's `Summary`. With lags, a frame
stands for itself and the earlier ones, side by side: the companion form.

A *Gaussian* of `size` entries is one matrix: its covariance, then its mean as a row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import Heterogeneous
from skdiffusion._core.emissions.switching import DiffusionParams, Diffusions
from skdiffusion._core.model import Family, stack
from skdiffusion._core.numerics import algebra
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.compiled import helper, plain
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sde.transitions import linearise, tabulate
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

_COPY_VARIANCE = 1e-10  # keeps the covariance of copies of known entries invertible


class Steps(NamedTuple):
    """Each state's step into some frames, as in `sde.transitions`.

    Attributes
    ----------
    kinds : ndarray of shape (n_frames,)
        Frames of one kind have the same gap, and the same place in any opening.
    drives : ndarray of shape (n_states, n_frames, size)
    matrices, noises, weights : ndarray of shape (n_states, n_kinds, size, size)
    projections : ndarray of shape (n_states, size, size)
    thresholds : ndarray of shape (n_states, size)
        Both are zero for a linear network.
    """

    kinds: Array
    drives: Array
    matrices: Array
    noises: Array
    weights: Array
    projections: Array
    thresholds: Array


@dataclass(frozen=True)
class Linearised:
    """The networks of all states, in the families that hold them."""

    parts: list[tuple[Diffusions, DiffusionParams]]

    @classmethod
    def of(cls, family: Family[Any], params: Any) -> Linearised | None:
        """Return the networks, or None unless every state is one."""
        parts = [(family, params)]
        if isinstance(family, Heterogeneous):
            parts = list(zip(family.families, params, strict=True))
        networks = [(part, own) for part, own in parts if isinstance(part, Diffusions)]
        return cls(networks) if len(networks) == len(parts) else None

    @cached_property
    def summary(self) -> Summary:
        """What standardises the values."""
        summary = self.parts[0][0].settings.summary
        center, scale = np.tile([summary.center, summary.scale], self.n_lags)
        return summary._replace(center=center, scale=scale)

    @cached_property
    def n_lags(self) -> int:
        """The most frames that any state reads."""
        return max(family.n_lags for family, _ in self.parts)

    def steps(self, data: Sequences, rows: Array) -> Steps:
        """Tabulate the steps into some rows of the data."""
        step = self.summary.step
        gaps = in_steps(data.changes(data.clock, step)[rows], step)
        places = np.minimum(data.positions[rows], self.n_lags)
        keys = np.where(places < self.n_lags, -places, gaps)
        _, examples, kinds = np.unique(keys, return_index=True, return_inverse=True)
        inputs = None if data.inputs is None else data.inputs[rows - 1]
        when = gaps[examples], places[examples], kinds
        parts = (self._tables(*part, *when, inputs) for part in self.parts)
        tables = (plain(np.concatenate(each)) for each in zip(*parts, strict=True))
        return Steps(kinds, *tables)

    def _tables(
        self,
        family: Diffusions,
        params: DiffusionParams,
        gaps: Array,
        places: Array,
        kinds: Array,
        inputs: Array | None,
    ) -> tuple[Array, ...]:
        """Return one family's part of `Steps`, from each kind's gap and place."""
        form, summary = family.settings.form, self.summary
        center, scale = summary.center, summary.scale
        d, size = form.n_units, len(scale)
        matrices, noises, weights, currents, _ = tabulate(form, params.step, gaps, size)
        if form.is_linear:
            weights = np.zeros(matrices.shape)
        # From the network's own units, which differ if it does not standardise.
        shift = np.resize(form.standardise(center[:d]), size)
        unit = np.resize(scale[:d] / form.scale, size)
        currents[..., -1] += matrices @ shift - shift
        matrices, noises = matrices * unit, noises / outer(unit, unit)
        for table in matrices, weights, currents:
            table /= unit[:, None]
        noises[..., d:, d:] += _COPY_VARIANCE * np.eye(size - d)

        # A frame of the opening is a first frame that still shifts the copies along.
        states, opens = family.to_attributes(params), places < family.n_lags
        mean = (stack(states, "initial_mean") - center[:d]) / scale[:d]
        covariance = stack(states, "initial_covariance") / outer(scale[:d], scale[:d])
        for table in matrices, weights, currents:
            table[:, opens, :d] = table[:, places == 0] = 0.0
        noises[:, places == 0] = np.eye(size)
        noises[:, opens, :d, :d] = covariance[:, None]
        currents[..., -1][:, opens, :d] = mean[:, None]

        read = form.standardise_inputs(inputs, len(kinds))
        drives = np.einsum("ktij,tj->kti", currents.take(kinds, axis=1), read)
        is_curved = np.full((len(states), 1), not form.is_linear)
        arguments = is_curved[..., None] * np.diag(unit), is_curved * shift
        return drives, matrices, noises, weights, *arguments


@helper
def predict(
    steps: Steps,
    state: int,
    row: int,
    before: Array,
    units: tuple[Array, Array],
    work: Array,
    room: Array,
) -> None:
    """Take a state's step into one row of `steps`, from the Gaussian `before`.

    `units` lists all entries, and those of `before` that have any variance. `work` gets
    the next frame's Gaussian, and the latter's rows of ``Cov(before, next frame)``; two
    more matrices are working space. `room` is that of `linearise`.
    """
    (every, unknown), n, kind = units, before.shape[1], steps.kinds[row]
    after, cross, columns = work[0], work[1], work[2]
    for i in range(n):
        after[n, i] = steps.drives[state, row, i]
        for j in range(n):
            after[i, j] = steps.noises[state, kind, i, j]
            columns[j, i] = steps.matrices[state, kind, i, j]
    if steps.projections[state, 0, 0]:
        linearise(
            steps.weights[state, kind], steps.projections[state],
            steps.thresholds[state], (before[n], before),
            (columns.T, after[n][:n], after), room,
        )  # fmt: skip
    for j in range(n):
        for i in range(n):
            after[n, i] += before[n, j] * columns[j, i]
    if len(unknown):
        algebra.multiply(before, columns, cross, unknown, unknown)
        algebra.multiply(columns.T, cross, work[3], every, unknown)
        algebra.add_rows(work[3], 1.0, after, every)
