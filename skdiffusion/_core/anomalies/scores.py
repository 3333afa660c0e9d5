"""Joining measures of oddness, each on the scale that it has in held-out data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from skdiffusion._core.anomalies.views import View, nearby
from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

SMOOTHING = 24
"""The reach, in frames, of each of the two moving means that a frame's score takes."""
_USUAL_FRAMES, _USUAL_SEQUENCES = 0.995, 0.95  # the shares that get at most one unit
_LEAST_COMPONENT = -1.0  # or a constant sequence's high density would hide the others
_LEAST_SPREAD = 1e-6  # less is rounding: the held-out sequences were all alike


@dataclass(frozen=True, eq=False)
class FrameScale:
    """What is usual for each view of each feature.

    A view adds ``log(1 + z**2)``, where z counts the units by which it is above its
    median. So no view decides alone, however far out it is.

    Attributes
    ----------
    origins, units, means : ndarray of shape (n_views, n_features)
        The last are what a view adds on average, and where it is missing.
    """

    origins: Array
    units: Array
    means: Array

    @classmethod
    def learn(cls, views: list[View], rows: Array) -> Self:
        """Measure some rows of held-out views."""
        origins, units, means = np.zeros((3, len(views), views[0].values.shape[1]))
        for k, view in enumerate(views):
            values = np.sort(view.values[rows], axis=0)
            n_seen = (~np.isnan(values)).sum(axis=0)
            places = np.outer([0.5, _USUAL_FRAMES], (n_seen - 1).clip(0)).astype(int)
            origins[k], high = np.nan_to_num(np.take_along_axis(values, places, axis=0))
            units[k] = high - origins[k] + view.least_unit
            terms = _terms(values, origins[k], units[k])
            means[k] = np.nansum(terms, axis=0) / n_seen.clip(1)
        return cls(origins, units, means)

    def unsmoothed(self, views: list[View]) -> Array:
        """Return the oddness of each frame and feature."""
        total = np.zeros(views[0].values.shape)
        for view, *scale, mean in zip(
            views, self.origins, self.units, self.means, strict=True
        ):
            terms = _terms(view.values, *scale)
            total += view.weight * np.where(np.isnan(terms), mean, terms)
        return total


def smoothed(data: Sequences, oddness: Array) -> Array:
    """Spread the oddness over neighbouring frames, so that faint signs add up."""
    return nearby(data, nearby(data, oddness, SMOOTHING), SMOOTHING)


def _terms(values: Array, origins: Array, units: Array) -> Array:
    return np.log1p(np.maximum((values - origins) / units, 0) ** 2)


def scale_of(values: Array, weights: Array) -> tuple[float, float]:
    """Return the median of held-out sequences, and how far above it the usual end."""
    rows = np.isfinite(values)
    if not rows.any():
        return 0.0, 1.0
    median, end = (
        weighted_quantile(values[rows], weights[rows], share)
        for share in (0.5, _USUAL_SEQUENCES)
    )
    return median, end - median if end - median > _LEAST_SPREAD else 1.0


def joined(components: list[Array], scales: list[tuple[float, float]]) -> Array:
    """Add up measures of whole sequences, each in the units of its `scale_of`."""
    origins, units = np.transpose(scales)
    scaled = (np.column_stack(components) - origins) / units
    return np.asarray(np.maximum(scaled, _LEAST_COMPONENT).sum(axis=1))
