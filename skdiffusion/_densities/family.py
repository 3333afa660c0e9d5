"""One of the library's frame densities, in the form that `check_density` verifies."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
from sklearn.utils import Tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Before, Evaluation, Family, Statistics
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.blueprint import DEFAULT_ALPHA
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.emission import FrameBlueprint
from skdiffusion._densities.custom import FrameDensity


class FamilyDensity(FrameDensity):
    """The methods of a `FrameDensity`, from a `Family` of one state.

    Steps and gradients are in the family's coordinates, not in those of the attributes.
    """

    def __init__(self, blueprint: FrameBlueprint[BaseDensity]) -> None:
        self.blueprint = blueprint

    def initialize(
        self, frames: Array, weights: Array, rng: np.random.Generator
    ) -> Attributes:
        """Start from all the frames."""
        data, family = _sequences(frames, weights), self._family(DEFAULT_ALPHA)
        labels = np.zeros(len(data), dtype=np.intp)
        return family.to_attributes(family.initialise(data, labels, rng))[0]

    def log_density(self, params: Attributes, frames: Array) -> Array:
        """Score the frames."""
        return np.asarray(self._evaluate(params, frames).log_density[0])

    def statistics(
        self, params: Attributes, frames: Array, weights: Array
    ) -> Attributes:
        """Take the E-step; a blank frame stands in where there are none."""
        frames = np.pad(frames, [(0, 1), (0, 0)], constant_values=np.nan)
        accumulate = self._evaluate(params, frames).accumulate
        return cast(Attributes, accumulate(np.append(weights, 0.0)[None]))

    def maximize(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Take the M-step."""
        family = self._family(alpha)
        best = family.maximise(self._core(params), cast(Statistics, statistics))
        return family.to_attributes(best)[0]

    def log_prior(self, params: Attributes, alpha: float) -> float:
        """Return the log density of the prior."""
        return self._family(alpha).log_prior(self._core(params))

    def draw(
        self, params: Attributes, n_frames: int, rng: np.random.Generator
    ) -> Array:
        """Draw frames that nothing precedes."""
        blank = np.full((n_frames, self.blueprint.state.schema.n_features), np.nan)
        before = Before(blank, blank[:, :0], np.zeros(n_frames), blank)
        states = np.zeros(n_frames, dtype=np.intp)
        return self._family().draw(self._core(params), states, before, rng)

    def gradient(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Return the arrays of the family's gradient, in order."""
        family, sums = self._family(alpha), cast(Statistics, statistics)
        parts = family.gradient(self._core(params), sums)
        return {f"coordinates {k}": part for k, part in enumerate(parts)}

    def move(self, params: Attributes, step: Attributes) -> Attributes:
        """Step along the coordinates of `gradient`."""
        family = self._family()
        moved = family.move(self._core(params), iter(step.values()))
        return family.to_attributes(moved)[0]

    def moments(self, params: Attributes, frames: Array) -> tuple[Array, Array]:
        """Return the moments of missing entries; a symbol, being a name, has none."""
        family, core = self._family(), self._core(params)
        if family.symbols(core) is not None:
            return np.zeros(()), np.array(np.inf)
        mean, variance = family.moments(core, _sequences(frames, np.ones(len(frames))))
        return mean[0], variance[0]

    def __sklearn_tags__(self) -> Tags:
        return self.blueprint.density.__sklearn_tags__()

    def _family(self, alpha: float = 0.0) -> Family[Any]:
        return self.blueprint.family(self.blueprint.state.summary, 1, alpha)

    def _core(self, params: Attributes) -> Any:
        return self._family().from_attributes([params])

    def _evaluate(self, params: Attributes, frames: Array) -> Evaluation:
        data = _sequences(frames, np.ones(len(frames)))
        return self._family().evaluate(self._core(params), data, False)


def _sequences(frames: Array, weights: Array) -> Sequences:
    """Make each frame a sequence, so that it can have its own weight."""
    offsets = np.arange(len(frames) + 1)
    return Sequences(np.ascontiguousarray(frames), offsets, weights, offsets[:-1])
