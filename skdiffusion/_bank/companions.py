"""The causal HMMs that a default bank of format 2 was stored with.

Its members read features of a whole sequence, so these companions stand in for them in
decoding and online. They go on learning with the bank, but no new ones are made.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._bank.views.base import TrainingSet
from skdiffusion._bank.views.members import Members, Plan
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.features.front_end import CausalFeatures
from skdiffusion._core.sequences import Sequences
from skdiffusion._persistence import stored_as

stored_as("causal-features")(CausalFeatures)


@stored_as("companions")
@dataclass(frozen=True, eq=False)
class Companions:
    """A Gaussian HMM for each class, on causal features.

    Attributes
    ----------
    densities : list of HMMDensity or None
        None for a class that has not been seen.
    """

    features: CausalFeatures
    densities: list[BaseEstimator | None]
    plan: Plan

    @property
    def members(self) -> Members:
        """The densities, as a bank of their own on the causal features."""
        return Members(None, self.densities, self.plan, None)

    def updated(
        self, cleaning: Cleaning, training: TrainingSet, past_weight: float
    ) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        summary = self.plan.summary
        assert summary is not None

        def describe(chunk: Sequences) -> Sequences:
            data = self.features.apply(cleaning.readings(chunk))
            # What was constant in the first fit has no scale to learn anything on.
            frames = np.where(summary.varies, data.frames, summary.center)
            return replace(data, frames=frames)

        training = replace(training, data=training.data.rebuilt(describe))
        members = self.members.trained(training, past_weight, "companions")
        return replace(self, densities=members.densities)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, which `updated` then teaches."""
        return replace(self, densities=self.members.widened(is_known).densities)
