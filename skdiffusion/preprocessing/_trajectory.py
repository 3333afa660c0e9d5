"""The front end of the default bank."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.multiclass import type_of_target

from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments, weighted_quantile
from skdiffusion._input.arguments import check_dt
from skdiffusion._input.validation import (
    check_constant,
    check_labels,
    check_observed,
    check_sequences,
    weighted,
)
from skdiffusion._persistence import draft_of
from skdiffusion.preprocessing._base import SequenceOutput, TableOutput

# Stored models depend on these rules, and on those in `trajectories`.
_LEAST_ALIGNMENT = 0.08  # repeated movements reach 0.06, and the vaguest words 0.11
_ALIGNED_LENGTH = 50  # five frames for each state of a chain
_UNALIGNED_LENGTH = 300  # without an outline to follow, the detail is all there is
_NARROW = 3  # features; so few say little about where in a path a frame lies
_REACHES = (0.06, 0.18)  # of a path's length


class TrajectoryFeatures(SequenceOutput, TableOutput):
    """Describe each frame by its place on the path and by the motion around it.

    This is the front end of the default bank. It clips glitches, standardises the
    features, fills in missing entries, shortens long sequences, and appends velocities.
    Paths of up to three features also get accelerations and longer displacements, and
    sequences that follow a common outline get a clock. The manual gives the rules.

    The new frames are evenly spaced, and need not be as many as the old. So sequences
    come back as arrays, also if they were DataFrames.

    Parameters
    ----------
    dt : float or "index", default=1.0
        "index" reads each sequence's times from its index, and resamples it at even
        times. Any number means that frames are evenly spaced.

    Attributes
    ----------
    limits_ : ndarray of shape (2, n_features)
        The least and the greatest value of each feature; others are clipped.
    mean_, scale_ : ndarray of shape (n_features,)
        The mean and the standard deviation of each feature.
    support_ : ndarray of bool of shape (n_features,)
        The features that are used: those that vary within their limits.
    step_ : float
        The time between resampled frames, or one unless `dt` is "index".
    aligned_ : bool
        Whether the sequences of a class follow a common outline, as words and strokes
        do and repeated movements do not.
    block_size_ : int
        About how many frames are averaged into one.
    n_features_in_ : int
        The number of features in a frame.
    feature_names_in_ : ndarray of shape (n_features,)
        Only when the sequences are DataFrames whose column names are strings.

    Examples
    --------
    >>> from skdiffusion.datasets import load_japanese_vowels
    >>> from skdiffusion.preprocessing import TrajectoryFeatures
    >>> X, y = load_japanese_vowels(return_X_y=True)
    >>> X[0].shape, TrajectoryFeatures().fit_transform(X, y)[0].shape
    ((20, 12), (20, 25))
    """

    def __init__(self, *, dt: float | str = 1.0) -> None:
        self.dt = dt

    def fit(
        self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Measure the sequences.

        Parameters
        ----------
        X : sequences
            Each of shape (n_frames, n_features).
        y : array-like of shape (n_sequences,), default=None
            Their classes. None, or a continuous target, puts all in one.
        sample_weight : array-like of shape (n_sequences,), default=None
            How often each sequence counts.

        Returns
        -------
        self
        """
        with draft_of(self) as draft:
            data = draft._validate(X, reset=True)
            is_one = y is None or type_of_target(y).startswith("continuous")
            labels = np.zeros(len(data)) if is_one else check_labels(y, data)
            data = weighted(data, sample_weight)
            draft._fit(data, np.unique(labels[data.ids], return_inverse=True)[1])
        return self

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the names of the features in use, then of those made from them.

        Parameters
        ----------
        input_features : array-like of str, default=None
            By default `feature_names_in_`, or else "x0", "x1" and so on.

        Returns
        -------
        ndarray of str objects
        """
        names = super().get_feature_names_out(input_features)[self.support_]
        kinds = ["", "velocity_"]
        if len(names) <= _NARROW:
            kinds += [f"{way}{n}_" for n in (1, 2) for way in ("back", "ahead")]
            kinds += ["acceleration_"]
        kinds += ["variance_", "roughness_"] * (self.block_size_ > 1)
        made = [kind + name for kind in kinds for name in names]
        return np.array(made + ["clock"] * self.aligned_, dtype=object)

    def _transform(self, X: Any) -> tuple[Sequences, Array]:
        data = self._apply(self._validate(X, reset=False))
        return data, data.frames

    def _sequences(self, X: Any, data: Sequences, frames: Array) -> list[Any]:
        return data.split(frames)

    def _validate(self, X: Any, *, reset: bool) -> Sequences:
        check_dt(self.dt)
        return check_sequences(self, X, reset=reset, timed=self.dt == "index")

    def _fit(self, data: Sequences, codes: Array) -> None:
        self.limits_ = trajectories.limits(data)
        check_observed(self, self.limits_[1], range(self.n_features_in_))
        self.mean_, self.scale_, varies, _ = column_moments(
            data, lambda chunk: chunk.frames.clip(*self.limits_)
        )
        self.support_ = varies | (not varies.any())
        self.step_ = trajectories.grid_step(data)
        data = self._regular(data)
        self.aligned_ = trajectories.alignment(data, codes) >= _LEAST_ALIGNMENT
        length = weighted_quantile(data.lengths, data.weights)
        longest = _ALIGNED_LENGTH if self.aligned_ else _UNALIGNED_LENGTH
        self.block_size_ = int(np.ceil(length / longest))
        self._speeds: list[Array] = []
        self._describe(data, measure=True)

    def _check_still_constant(self, data: Sequences) -> None:
        """Refuse more training data in which a feature that is left out has news."""
        usual = trajectories.limits(data)
        moved = np.abs(usual - self.mean_) > 1e-12 * np.abs(self.mean_)
        is_constant = ~self.support_ | (self.limits_[0] == self.limits_[1])
        check_constant(self, moved.any(axis=0) & is_constant, range(len(self.mean_)))

    def _apply(self, data: Sequences, n_jobs: int | None = 1) -> Sequences:
        parts = data.map(lambda chunk: self._describe(self._regular(chunk)), n_jobs)
        return Sequences.joined(list(parts))

    def _regular(self, data: Sequences) -> Sequences:
        """Return standardised, complete sequences at even times."""
        frames = data.frames.clip(*self.limits_)
        frames = ((frames - self.mean_) / self.scale_)[:, self.support_]
        data = trajectories.interpolated(replace(data, frames=frames))
        return data if data.times is None else trajectories.on_grid(data, self.step_)

    def _describe(self, data: Sequences, *, measure: bool = False) -> Sequences:
        """Append the features; with `measure`, first learn each motion's usual size."""
        is_narrow, extras = data.frames.shape[1] <= _NARROW, []
        if self.block_size_ > 1:
            data, texture = trajectories.coarsened(data, self.block_size_)
            extras += list(texture.swapaxes(0, 1))
        motions = [trajectories.velocity(data)]
        if is_narrow:
            spans = np.where(self.aligned_, data.lengths, _ALIGNED_LENGTH)
            motions += [
                trajectories.displacement(data, sign * reach * spans)
                for reach in _REACHES
                for sign in (-1, 1)
            ]
        if measure:
            self._speeds = [trajectories.usual_size(data, own) for own in motions]
        motions = [
            trajectories.compressed(own / size)
            for own, size in zip(motions, self._speeds, strict=True)
        ]
        if is_narrow:
            motions.append(trajectories.velocity(replace(data, frames=motions[0])))
        if self.aligned_:
            extras.append(trajectories.progress(data)[:, None])
        return replace(data, frames=np.hstack([data.frames, *motions, *extras]))
