"""Complete paths of a network, and their density and sufficient statistics.

The columns of a step's row that come from observed units are the same for all the
paths of a sequence. They are stored once, and only the latent columns for each path.
`Paths` gives the shapes, and `sde.step` the row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Evaluation, Statistics, leaf
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import StepParams, gap_factors, gap_grams
from skdiffusion._core.sequences import Sequences

# A latent unit has three columns in a row, and about three arrays of rows are alive.
_VALUES_PER_LATENT = 9.0


def require_room_for_paths(form: StandardForm, data: Sequences, n_paths: int) -> None:
    """Refuse to hold the paths of more frames than fit the memory limit."""
    n_frames = len(data.frames)
    n_latent = form.n_hidden + np.isnan(data.frames).any(axis=0).sum()
    require_memory(
        n_frames * n_paths * (_VALUES_PER_LATENT * n_latent + form.n_units),
        f"Holding {n_paths} paths through {n_frames} frames",
    )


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

    def log_joint(self, params: NetworkParams) -> Array:
        """Return each whole path's log density, less the constant of `log_density`."""
        first, hidden = first_values(params, self.first)
        start = (first.log_density + hidden.log_density).reshape(self.first.shape[:2])
        return start + self.log_density(params.step)

    def statistics(
        self, params: NetworkParams, log_shares: Array, weights: Array
    ) -> Statistics:
        """Return the sufficient statistics of all three parts of the network.

        `log_shares` has the shape (n_sequences, n_paths), and `weights` (n_sequences,).
        """
        paths, settings = self, params.settings
        if settings.is_quiet:
            paths = self.with_adjoint(params.step, settings.has_exact_start)
        shares = np.exp(log_shares)
        first, hidden = first_values(params, paths.first)
        path_weights = (shares * weights[:, None]).reshape(1, -1)
        return {
            "first": first.accumulate(path_weights),
            "hidden": hidden.accumulate(path_weights),
            **paths.step_statistics(params, shares, weights),
        }

    def step_statistics(
        self, params: NetworkParams, shares: Array, weights: Array
    ) -> Statistics:
        """Return those of the statistics that come from steps."""
        return {"step": self.grams(shares, weights)}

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
        # The mean of the rows' products is the product of the mean rows, plus the
        # scatter of the latent columns.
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
            block = np.s_[:, self.columns[:, None], self.columns]
            for node in scatter:
                leaf(grams, node)[block] += leaf(scatter, node)
        return grams

    def with_adjoint(self, params: StepParams, move_first: bool) -> Paths:
        """Give hidden units without noise the residuals that back-propagation finds.

        Their true residuals are zero, so eq. 28 says nothing about their weights.
        With the derivative of the log-likelihood in place of a residual, the same
        statistics give the true gradient.
        """
        form, d = self.form, self.form.n_observed
        n_hidden = form.n_hidden
        residuals, gain, spread = self._residuals(params)
        root, drive = np.sqrt(self.gaps)[:, None], params.drive[0, :, d : d + n_hidden]
        # What the observed units of the same step ask of the hidden activations.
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
        # A step's residual is the adjoint of the value that it arrives at.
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


def first_values(params: NetworkParams, first: Array) -> tuple[Evaluation, Evaluation]:
    """Evaluate the paths' first frames, and their hidden units' first values."""
    form, parts = params.settings.form, params.parts
    values = form.restore(first.reshape(-1, form.n_units))
    return (
        parts.first.evaluate_frames(params.first, values[:, : form.n_observed]),
        parts.hidden.evaluate_frames(params.hidden, values[:, form.n_observed :]),
    )


@kernel
def back_propagate(
    direct: Array, slopes: Array, keep: Array, gain: Array, weights: Array, last: Array
) -> Array:
    """Differentiate the log-likelihood for the value that each step starts from.

    The units are the hidden ones, without noise. `direct`, of shape (n_steps,
    n_particles, n_hidden), is the derivative for their activations through the noisy
    units of the same step. `last` marks the final step of each sequence.
    """
    n_steps, n_particles, n_hidden = direct.shape
    adjoint = np.empty(direct.shape)
    for t in range(n_steps - 1, -1, -1):
        for p in range(n_particles):
            for j in range(n_hidden):
                total, carried = direct[t, p, j], 0.0
                if not last[t]:
                    carried = keep[t, j] * adjoint[t + 1, p, j]
                    for i in range(n_hidden):
                        total += adjoint[t + 1, p, i] * gain[t, i] * weights[i, j]
                adjoint[t, p, j] = total * slopes[t, p, j] + carried
    return adjoint
