"""The linearised filter and smoother on one chunk, and EM's statistics from them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.network.inference import Moments
from skdiffusion._core.network.linearised import kernels
from skdiffusion._core.network.linearised.kernels import Track
from skdiffusion._core.network.measurement import measurement_statistics
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import first_values
from skdiffusion._core.numerics.gaussian import diagonal
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import gap_grams, in_steps, share_among_nodes
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps


@dataclass(frozen=True)
class Smoother:
    """One logistic network and one chunk of sequences, in internal units."""

    params: NetworkParams
    data: Sequences

    @property
    def form(self) -> StandardForm:
        """The network's internal units."""
        return self.params.settings.form

    @cached_property
    def frames(self) -> Array:
        """The frames, with a column of NaN for each hidden unit."""
        frames = np.full((len(self.data.frames), self.form.n_units), np.nan)
        frames[:, : self.form.n_observed] = self.form.standardise(self.data.frames)
        return frames

    @cached_property
    def gaps(self) -> Array:
        """The time before each frame, in steps."""
        return in_steps(gaps(self.data, self.params.settings.summary.step), 1.0)

    @cached_property
    def n_known(self) -> int:
        """How many of the first units are known at every frame."""
        is_noisy = self.params.settings.has_measurement_noise
        return int((np.isnan(self.frames).any(axis=0) | is_noisy).argmax())

    @property
    def n_latent(self) -> int:
        """How many units follow those."""
        return self.form.n_units - self.n_known

    @cached_property
    def pushes(self) -> Array:
        """The drive that comes from the known units, the inputs and the biases."""
        z = self.form.regressors(self.frames, self.data.inputs)
        z[:, self.n_known : self.form.n_units] = 0.0
        return np.asarray(z @ self.params.step.drive[0].T)

    def filter(self, first: tuple[Array, Array] | None = None) -> Track:
        """Filter; if given, from the mean and covariance of the `first` pair."""
        n_frames, size = len(self.frames), 2 * self.n_latent
        require_memory(
            float(n_frames) * size * (size + 8), f"Smoothing {n_frames} frames"
        )
        track = Track(
            np.zeros(n_frames),
            np.zeros(self.frames.shape),
            np.empty((n_frames, size)),
            np.empty((n_frames, size, size)),
        )
        if first is not None:
            track.means[0], track.covariances[0] = first
        kernels.run_filter(
            self.params.law, self.frames, self.pushes, self.gaps, self.data.offsets,
            first is not None, track,
        )  # fmt: skip
        log_scale = np.log(self.form.scale[: self.form.n_observed])
        track.log_frames[:] -= ~np.isnan(self.data.frames) @ log_scale
        return track

    def smooth(self, track: Track) -> Track:
        """Revise a filter's track in place, and return it."""
        kernels.run_smoother(self.data.offsets, track)
        return track

    def moments(self, track: Track) -> Moments:
        """Return every unit's mean and variance at each frame of a track."""
        mean, variance = self.frames.copy(), np.zeros(self.frames.shape)
        mean[:, self.n_known :] = track.means[:, : self.n_latent]
        variance[:, self.n_known :] = diagonal(track.covariances)[:, : self.n_latent]
        return Moments(mean, np.maximum(variance, 0.0))

    def statistics(self, track: Track) -> Statistics:
        """Return the expected sufficient statistics, from a smoothed track."""
        moments, data = self.moments(track), self.data
        statistics = self._first_statistics(track, moments.mean[data.starts])
        statistics["step"] = self._step_statistics(track, moments.mean)
        if self.params.settings.has_measurement_noise:
            d = self.form.n_observed
            squares = ((self.frames - moments.mean) ** 2 + moments.variance)[:, :d]
            weights = data.per_frame(data.weights)
            statistics["measurement"] = measurement_statistics(squares, weights)
        return statistics

    def _first_statistics(self, track: Track, mean: Array) -> Statistics:
        """Stand for each first frame by points that have its mean and covariance."""
        k = self.n_latent
        energies, axes = np.linalg.eigh(track.covariances[self.data.starts, :k, :k])
        arms = (axes * np.sqrt(k * np.maximum(energies, 0.0))[:, None]).swapaxes(1, 2)
        points = np.repeat(mean[:, None], 2 * k, axis=1)
        points[..., self.n_known :] += np.hstack([arms, -arms])
        weights = np.repeat(self.data.weights / (2 * k), 2 * k)[None]
        first, hidden = first_values(self.params, points)
        return {
            "first": first.accumulate(weights),
            "hidden": hidden.accumulate(weights),
        }

    def _step_statistics(self, track: Track, mean: Array) -> Statistics:
        """Add the rows' covariances to the Gram matrices of their means."""
        form, data = self.form, self.data
        later = np.flatnonzero(data.positions)
        inputs = None if data.inputs is None else data.inputs[later - 1]
        spans, weights = self.gaps[later], data.per_frame(data.weights)[later]
        rows = form.rows(mean[later - 1], mean[later], inputs, spans)
        units = np.arange(self.n_known, form.n_units)
        activations = form.z_columns.start + units
        expansions = kernels.expand_steps(self.params.law, track, later)
        levels = kernels.mean_activations(expansions)
        rows[:, activations] = levels * np.sqrt(spans)[:, None]
        grams = gap_grams(rows, weights[None], spans)
        columns = np.concatenate([units, activations, form.x_columns[units]])
        for node, chosen, shares in share_among_nodes(spans):
            leaf(grams, node)[0, columns[:, None], columns] += kernels.scatter_of_rows(
                track, later[chosen], expansions[chosen], spans[chosen],
                weights[chosen] * shares,
            )  # fmt: skip
        return grams
