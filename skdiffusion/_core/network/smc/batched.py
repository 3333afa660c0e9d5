"""Running `swarm` on a chunk: its inputs, and its results in the usual form."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.smc.batched_kernels import (
    IMPOSSIBLE,
    Noise,
    Step,
    Sums,
    run_batched,
)
from skdiffusion._core.network.smc.general_kernels import Law
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import StepParams
from skdiffusion._core.sequences import Sequences


class BatchedFilter:
    """One network, ready for complete frames that are one step apart."""

    def __init__(self, form: StandardForm, params: StepParams, law: Law) -> None:
        d, n = form.n_observed, form.n_units
        drive, h = params.drive[0], n - d
        whiten, log_peak = gaussian.whitener(law.noise[:d, :d])
        rotation, triangle = np.linalg.qr(whiten @ drive[:d, d:n], mode="complete")
        own = np.eye(n, d)
        drift = np.hstack([0 * own, drive[:, :d], own * np.expm1(-law.rates[:d])])
        drift = np.hstack([drift, drive[:, n:]])
        residuals = rotation.T @ whiten @ (np.eye(d, drift.shape[1]) - drift[:d])
        noise, first = (np.diag(c)[d:] for c in (law.noise, law.first_covariance))
        self.form = form
        self.constant = log_peak - np.log(form.scale[:d]).sum()
        self.step = Step(
            units=np.array([form.center[:d], 1 / form.scale[:d]]),
            activation=np.array([] if law.is_linear else [law.offset, law.gain]),
            shared=plain(np.vstack([drift[d:], residuals])),
            coupling=plain(np.vstack([drive[d:, d:n], -triangle[:h]])),
            hidden=np.array(
                [np.exp(-law.rates[d:]), noise**0.5, law.first_mean[d:], first**0.5]
            ),
        )

    def run(
        self,
        data: Sequences,
        noise: Noise,
        n_particles: int,
        threshold: float,
        *,
        paths: bool = False,
    ) -> tuple[Array, Sums]:
        """Return the log density of each step, zero for first frames, and the sums."""
        form, n_frames = self.form, len(data.frames)
        h = self.step.hidden.shape[1]
        inputs = np.empty((n_frames, 0))
        if data.inputs is not None:
            inputs = plain((data.inputs - form.input_center) / form.input_scale)
        sums = Sums(
            np.zeros((n_frames * paths, self.step.shared.shape[1] + 3 * h)),
            np.zeros((3 * h * paths, 3 * h * paths)),
            np.empty((len(data) * paths, n_particles, h + 1)),
        )
        log_frames, order = np.zeros(n_frames), (-data.lengths).argsort(kind="stable")
        run_batched(
            self.step, noise, plain(data.frames), inputs, data.offsets, order,
            plain(data.weights), n_particles, threshold, log_frames, sums,
        )  # fmt: skip
        is_possible = log_frames > -IMPOSSIBLE / 4
        log_frames = np.where(is_possible, log_frames + self.constant, -np.inf)
        log_frames[data.starts] = 0.0
        return log_frames, sums

    def gram(self, data: Sequences, sums: Sums) -> Array:
        """Return eq. 51-52, for rows as `step` defines them."""
        d, n_shared = self.form.n_observed, self.step.shared.shape[1]
        grams = gaussian.grams(sums.rows, data.per_frame(data.weights)[None])
        grams[0, n_shared:, n_shared:] = sums.scatter
        observed = np.arange(3 * d).reshape(3, d)
        hidden = np.arange(n_shared, grams.shape[-1]).reshape(3, -1)
        increments, activations, values = np.hstack([observed, hidden])
        order = np.concatenate(
            [increments, activations, range(3 * d, n_shared), values]
        )
        order = order[: self.form.row_size]
        return grams[:, order[:, None], order]
