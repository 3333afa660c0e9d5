"""How unlike all of a bank's classes a sequence is (open-set recognition).

It has two components. With ``s`` the members' log densities per `Plan.units`,
and ``p`` the indicators that the Fisher view predicts, they are

    -max(s) - CONTRAST * log(1 + max(s) - median(s))   and   -max(p).

The first finds what is like nothing at all, and the second a new class among similar
ones. Each is scaled by its values on held-out sequences, and so is their sum.

Both see the cleaned path. So a sequence is also novel if one of its facts, such as a
spike that was removed, lies far from those of all training sequences.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._persistence import stored_as

# A noisy sequence of a known class is unlikely under all members, but its own stands
# out. The logarithm keeps that from outweighing a density that is far too low.
_CONTRAST = 2.0
_LEAST_COMPONENT = (
    -1.0
)  # or a constant sequence's high density would hide the other component
_USUAL_SHARE = 0.95  # of held-out sequences have a novelty of at most one
_FAR = 3.0  # a difference in a fact that gives a novelty of one; see `facts_of`
_LEAST_SPREAD = 1e-6  # less is rounding: the held-out sequences were all alike


@stored_as("novelty")
@dataclass(frozen=True)
class Novelty:
    """Joins the components of novelty.

    Attributes
    ----------
    scales : list of (float, float)
        The origin and the unit of each component, and last of their sum. Empty for a
        bank that held nothing out, and so has only members.
    """

    scales: list[tuple[float, float]] = field(default_factory=list)

    @classmethod
    def learn(cls, scores: Array, indicators: Array | None, weights: Array) -> Self:
        """Take the scales from held-out sequences; a row of NaN is left out."""
        components = _components(scores, indicators)
        scales = [_scale(component, weights) for component in components]
        return cls([*scales, _scale(_sum(components, scales), weights)])

    def score(
        self, scores: Array, indicators: Array | None, distances: Array | None = None
    ) -> Array:
        """Return the novelty of each sequence; `distances` are those of its facts."""
        components = _components(scores, indicators)
        if not self.scales:
            return components[0]
        *scales, (origin, unit) = self.scales
        novelty = (_sum(components, scales) - origin) / unit
        if distances is None:
            return novelty
        return np.where(
            distances > _FAR, np.maximum(novelty, 0) + distances / _FAR, novelty
        )


def _components(scores: Array, indicators: Array | None) -> list[Array]:
    """Return each view's component. The median is over the possible classes."""
    best, median = scores.max(axis=1), np.zeros(len(scores))
    rows = np.isfinite(best)
    median[rows] = np.ma.median(np.ma.masked_invalid(scores[rows]), axis=1)
    contrast = np.log1p(np.maximum(best - median, 0))
    components = [-best - _CONTRAST * contrast]
    return components if indicators is None else [*components, -indicators.max(axis=1)]


def _scale(values: Array, weights: Array) -> tuple[float, float]:
    """Return the median, and how far above it the usual values end."""
    rows = np.isfinite(values)
    if not rows.any():
        return 0.0, 1.0
    median, end = (
        weighted_quantile(values[rows], weights[rows], share)
        for share in (0.5, _USUAL_SHARE)
    )
    return median, end - median if end - median > _LEAST_SPREAD else 1.0


def _sum(components: list[Array], scales: list[tuple[float, float]]) -> Array:
    origins, units = np.transpose(scales)
    scaled = (np.column_stack(components) - origins) / units
    return np.asarray(np.maximum(scaled, _LEAST_COMPONENT).sum(axis=1))
