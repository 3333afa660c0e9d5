"""Joining measures of oddness, each on the scale that it has in held-out data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.anomalies.views import View, nearby
from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

SMOOTHING = 24
"""The reach, in frames, of each of the two moving means that a frame's score takes."""
BLANKED = 0.5
"""The share of the entries that is removed, to learn what gaps do to each measure."""
_GAP_REACH = 8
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
    usual, in_gaps : ndarray of shape (3, n_views, n_features)
        Each view's median, its unit, and the mean that it adds where it is missing. The
        second array is measured with `BLANKED` more of the training data missing.
    missing : ndarray of shape (n_features,)
        The share that is missing in the training data.
    """

    usual: Array
    in_gaps: Array
    missing: Array

    def unsmoothed(self, data: Sequences, views: list[View]) -> Array:
        """Return the oddness of each frame and feature."""
        total, gaps = np.zeros(data.frames.shape), np.zeros(1)
        if (is_missing := np.isnan(data.frames)).any():
            gaps = nearby(data, 1.0 * is_missing, _GAP_REACH) - self.missing
            gaps = np.maximum(gaps, gaps.mean(axis=1, keepdims=True))
            # The first few gaps do most to widen a view's spread.
            gaps = np.sqrt(np.clip(gaps / BLANKED, 0, 1))
        for k, view in enumerate(views):
            pairs = zip(self.usual[:, k], self.in_gaps[:, k], strict=True)
            origin, unit, mean = (a + gaps * (b - a) for a, b in pairs)
            terms = _terms(view.values, origin, unit)
            total += view.weight * np.where(np.isnan(terms), mean, terms)
        return total


def usual_values(parts: Sequence[list[View]]) -> Array:
    """Return what a `FrameScale` holds, for the views of some held-out parts."""
    result = np.zeros((3, len(parts[0]), parts[0][0].values.shape[1]))
    for k, views in enumerate(zip(*parts, strict=True)):
        values = np.sort(np.vstack([view.values for view in views]), axis=0)
        values = np.vstack(
            [values, np.full(values.shape[1], np.nan)]
        )  # there may be none
        n_seen = (~np.isnan(values)).sum(axis=0)
        places = np.outer([0.5, _USUAL_FRAMES], (n_seen - 1).clip(0)).astype(int)
        origin, high = np.nan_to_num(np.take_along_axis(values, places, axis=0))
        origin = high if views[0].is_decisive else origin
        unit = high - origin + views[0].least_unit
        mean = np.nansum(_terms(values, origin, unit), axis=0) / n_seen.clip(1)
        result[:, k] = origin, unit, mean
    return result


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
