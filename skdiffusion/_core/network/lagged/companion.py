"""The Kalman filter of a linear network with lags, on its companion form.

The state is the units, and then copies of the earlier frames, which no noise drives and
which are never seen. The hidden units start anew at each frame of the opening.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.network.kalman.backward import (
    BEFORE,
    CROSS,
    CURVATURE,
    smooth_covariances,
    smooth_means,
)
from skdiffusion._core.network.kalman.forward import Evidence, Filtered, Tree
from skdiffusion._core.network.kalman.inference import KalmanInference
from skdiffusion._core.network.kalman.statistics import first_statistics, step_scatter
from skdiffusion._core.network.kalman.transitions import Transitions, transitions
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.sde import lags
from skdiffusion._core.sde.step import LATTICE
from skdiffusion._core.sequences import Sequences

_FIRST, _STEP, _OPENING = range(3)  # the entries of the `Transitions`


@dataclass(frozen=True)
class CompanionInference(KalmanInference):
    """Exact inference, whichever entries are missing."""

    @property
    def _size(self) -> int:
        return self.settings.form.n_units + self.settings.form.n_lagged

    def _transitions(
        self, params: NetworkParams, data: Sequences, dispersion: Array | None = None
    ) -> Transitions:
        form, size = self.settings.form, self._size
        n, d = form.n_units, form.n_observed
        lags.require_steps(np.diff(data.clock, prepend=0.0) * (data.positions > 0))
        # Earlier frames at their centre push nothing.
        centers = np.tile(form.center[:d], (len(data.frames), form.n_lags - 1))
        inputs = form.with_earlier(data.inputs, centers)
        plain = Sequences(
            data.frames, data.offsets, data.weights, data.ids, None, inputs
        )
        law = transitions(params, plain, dispersion)

        matrices, noises = np.zeros((2, 3, size, size))
        copied = np.r_[:d, n : size - d]
        matrices[_STEP:, np.arange(n, size), copied] = 1.0
        matrices[_STEP, :n, :n] = law.matrices[_STEP]
        matrices[_STEP, :n, n:] = params.step.drive[0, :, form.lag_columns]
        noises[:, :n, :n] = law.noises[[_FIRST, _STEP, _FIRST]]
        is_opening = (data.clock < form.n_lags - 0.5) & (law.index != _FIRST)
        pushes = np.pad(law.pushes, [(0, 0), (0, size - n)])
        pushes[is_opening, :n] = params.law.first_mean
        index = np.where(is_opening, _OPENING, law.index)
        return Transitions(matrices, noises, np.ones(3), index, pushes)

    def _statistics(
        self,
        params: NetworkParams,
        data: Sequences,
        law: Transitions,
        evidence: Evidence,
        run: tuple[Filtered, Tree],
    ) -> Statistics:
        form, size, (record, tree) = self.settings.form, self._size, run
        n, weights = form.n_units, data.per_frame(data.weights)
        spread = smooth_covariances(law, evidence, tree, weights, variances=False).steps
        means, _ = smooth_means(law, evidence, tree, record)
        counts = np.bincount(law.index, weights, 3)[:, None, None]
        shocks = counts * law.noises - law.noises @ spread[:, CURVATURE] @ law.noises
        is_step, start = law.index == _STEP, shocks[_FIRST] + shocks[_OPENING]
        opening = means[~is_step, :n], start[:n, :n], weights[~is_step]

        center, scale = form.input_center, form.input_scale
        earlier = center[-form.n_lagged :] + scale[-form.n_lagged :] * means[:, n:]
        inputs = form.with_earlier(data.inputs, earlier)
        rows = form.rows(means[:-1, :n], means[1:, :n], inputs[:-1], np.ones(1))
        gram = gaussian.grams(rows, (weights * is_step)[None, 1:])
        parts = shocks, -spread[:, CROSS] @ law.noises, spread[:, BEFORE]
        steps = law._replace(matrices=law.matrices[:_OPENING], gaps=np.ones(2))
        shocks, cross, before = (part[:_OPENING] for part in parts)
        scatter = leaf(step_scatter(steps, shocks, cross, before, 2 * size, LATTICE), 0)
        # From the state's increments and values to the columns of a row.
        source = np.r_[:n, size : 2 * size]
        target = np.r_[: 2 * n, n + np.arange(form.n_regressors)[form.lag_columns]]
        gram[:, target[:, None], target] += scatter[:, source[:, None], source]
        return first_statistics(params, *opening) | {"step": {0: gram}}
