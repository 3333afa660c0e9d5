"""Complete paths of a network, and their density and statistics.

The columns of a step's row that come from observed units are the same for all the
paths of a sequence. They are stored once, and only the latent columns for each path.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics
from skdiffusion._core.network.smc.passes import back_propagate
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import StepParams, gap_factors, gap_grams
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class Paths:
    """Several complete paths for each sequence, in internal units.

    Attributes
    ----------
    first : ndarray of shape (n_sequences, n_paths, n_units)
        The first frame.
    shared : ndarray of shape (n_steps, row_size)
        The rows, with zeros in the latent columns.
    latent : ndarray of shape (n_steps, n_paths, n_columns)
        The latent columns: increments first, and values last.
    columns : ndarray of shape (n_columns,)
        Where those belong in a row.
    gaps, owners : ndarray of shape (n_steps,)
        Each step's length, and its sequence.
    """

    form: StandardForm
    first: Array
    shared: Array
    latent: Array
    columns: Array
    gaps: Array
    owners: Array

    @classmethod
    def from_values(
        cls,
        form: StandardForm,
        data: Sequences,
        frames: Array,
        gaps: Array,
        units: Array,
        values: Array,
    ) -> Paths:
        """Join the frames with the `values` that `trace_back` gives for `units`."""
        later = np.flatnonzero(data.positions)
        inputs = None if data.inputs is None else data.inputs[later - 1]
        shared = form.rows(frames[later - 1], frames[later], inputs, gaps[later])
        before, root = values[later - 1], np.sqrt(gaps[later])[:, None, None]
        parts = [(values[later] - before) / root, form.activate(before) * root]
        columns = [units, form.z_columns.start + units]
        if not form.is_linear:
            parts.append(before * root)
            columns.append(form.x_columns[units])
        shared[:, np.concatenate(columns)] = 0.0
        first = np.repeat(frames[data.starts, None], values.shape[1], axis=1)
        first[..., units] = values[data.starts]
        owners = data.per_frame(np.arange(len(data)))[later]
        latent = np.concatenate(parts, axis=-1)
        return cls(
            form, first, shared, latent, np.concatenate(columns), gaps[later], owners
        )

    def log_density(self, params: StepParams) -> Array:
        """Return each path's log density after its first frame, less a constant.

        The constant depends on the gaps alone, so this is also eq. 55.
        """
        residuals, _, spread = self._residuals(params)
        whiten, log_peak = gaussian.whitener(params.noise[0])
        white = residuals.reshape(-1, len(whiten)) @ whiten.T
        squares = np.einsum("ti,ti->t", white, white).reshape(residuals.shape[:2])
        stretch = np.log(spread) @ ~self.form.quiet
        steps = log_peak - stretch[:, None] - squares / 2
        total = np.zeros(self.first.shape[:2])
        np.add.at(total, self.owners, steps)
        return total

    def grams(self, shares: Array, weights: Array) -> Statistics:
        """Return eq. 51-52, from the paths' `shares` and the sequences' `weights`."""
        shares, weights = shares[self.owners], weights[self.owners]
        mean = (shares[:, None] @ self.latent)[:, 0]
        rows = self.shared.copy()
        rows[:, self.columns] = mean
        grams = gap_grams(rows, weights[None], self.gaps)
        n_steps, n_paths, n_columns = self.latent.shape
        if n_paths > 1:
            scatter = gap_grams(
                (self.latent - mean[:, None]).reshape(n_steps * n_paths, n_columns),
                (shares * weights[:, None]).reshape(1, -1),
                np.repeat(self.gaps, n_paths),
            )
            for node, gram in scatter.items():
                grams[node][:, self.columns[:, None], self.columns] += gram
        return grams

    def with_adjoint(self, params: StepParams, move_first: bool) -> Paths:
        """Give hidden units without noise the residuals that back-propagation finds.

        Their true residuals are zero, so eq. 28 says nothing about their weights.
        With the derivative of the log-likelihood in place of a residual, the same
        statistics give the true gradient.
        """
        form, d = self.form, self.form.n_observed
        n_hidden = form.n_units - d
        residuals, gain, spread = self._residuals(params)
        root, drive = np.sqrt(self.gaps)[:, None], params.drive[0, :, d : d + n_hidden]
        pull = residuals[..., :d] @ np.linalg.inv(params.noise[0, :d, :d])
        direct = (pull * (root * gain / spread)[:, None, :d]) @ drive[:d]
        last = np.diff(self.owners, append=-1) != 0
        adjoint = back_propagate(
            direct,
            form.slope(self.latent[..., -n_hidden:] / root[:, None]),
            np.exp(-params.rates[0, d:] * self.gaps[:, None]),
            self.gaps[:, None] * gain[:, d:],
            np.ascontiguousarray(drive[d:]),
            last,
        )
        arriving = np.roll(adjoint, -1, axis=0) * ~last[:, None, None]
        latent, first = self.latent.copy(), self.first.copy()
        increments = np.isin(self.columns, np.arange(d, d + n_hidden))
        latent[..., increments] += arriving * (root * spread[:, d:] ** 2)[:, None]
        if move_first:
            opening = np.roll(last, 1)
            first[self.owners[opening], :, d:] += adjoint[opening]
        return replace(self, first=first, latent=latent)

    def _residuals(self, params: StepParams) -> tuple[Array, Array, Array]:
        """Return each path's noise, scaled to one step; and the gain and the spread."""
        n, drift = self.form.n_units, self.form.drift_map(params)[0]
        n_steps, n_paths, n_columns = self.latent.shape
        gain, spread = gap_factors(params.rates, self.gaps[:, None])
        flat = self.latent.reshape(n_steps * n_paths, n_columns)
        residuals = (flat @ drift[:, self.columns].T).reshape(n_steps, n_paths, n)
        residuals *= -gain[:, None]
        residuals += (self.shared[:, :n] - gain * (self.shared @ drift.T))[:, None]
        units = self.columns[self.columns < n]
        residuals[..., units] += self.latent[..., : len(units)]
        residuals /= spread[:, None]
        return residuals, gain, spread
