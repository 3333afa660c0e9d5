"""The default bank, from public parts. `doc/accuracy.md` has the evidence for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.base import clone

from skdiffusion._bank.views import facts, fisher, measurements
from skdiffusion._bank.views.base import Source
from skdiffusion._core.features.front_end import NARROW
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.mixture import DiagonalGMMDensity, GMMDensity
from skdiffusion._densities.network import DiffusionNetworkDensity
from skdiffusion.preprocessing import TrajectoryFeatures

_CHAIN_STATES = 10
_ERGODIC_STATES = 6
_FRAMES_PER_STATE = 1.5  # with fewer, a short sequence could not reach the last state
_MOST_CORRELATED = 40  # features; time and size grow as the square of their number
_TOL_PER_FEATURE = 0.002

FISHER = "fisher"
"""The name of the view that the bank's argument of that name turns on and off."""

FACTS = "facts"
"""The name of the view that is learned last, from what the others leave open."""

SOURCES: dict[str, Source] = {
    FISHER: Source(fisher.learn, 8.0),
    "measurements": Source(measurements.learn, 1.0),
    FACTS: Source(facts.learn, 1.0),
}
"""The views beside the members. Their names are part of the stored state."""


@dataclass(frozen=True)
class Recipe:
    """What a bank without an `estimator` is made of.

    Attributes
    ----------
    front_end : TrajectoryFeatures
        Gets the bank's `dt`.
    member : HMMDensity
        Gets its size, its topology and its tolerance from the data. Its emission is
        for narrow paths, the only ones on which dynamics add to the other views.
    correlated, independent : density
        The emissions for other paths: with few features, and with many.
    """

    front_end: TrajectoryFeatures
    member: HMMDensity
    correlated: BaseDensity
    independent: BaseDensity

    def sized(
        self, data: Sequences, front_end: TrajectoryFeatures, n_states: int | None
    ) -> HMMDensity:
        """Return a member that suits the front end's output."""
        aligned = front_end.aligned_
        if n_states is None:
            length = weighted_quantile(data.lengths, data.weights)
            room = int(np.ceil(length / _FRAMES_PER_STATE))
            n_states = min(_CHAIN_STATES if aligned else _ERGODIC_STATES, room)
        n_features, member = data.n_features, clone(self.member)
        if n_features > _MOST_CORRELATED:
            member.set_params(emission=clone(self.independent))
        elif front_end.support_.sum() > NARROW:
            member.set_params(emission=clone(self.correlated))
        return member.set_params(
            n_states=n_states,
            topology="left-to-right" if aligned else "ergodic",
            init="linear" if aligned else "kmeans",
            tol=_TOL_PER_FEATURE * n_features,
        )


DEFAULT = Recipe(
    TrajectoryFeatures(),
    HMMDensity(
        emission=DiffusionNetworkDensity(
            0, activation="linear", covariance_type="full", prior_type="pooled"
        ),
        solver="viterbi",
        max_iter=100,
        random_state=0,
    ),
    GMMDensity(prior_type="pooled"),
    DiagonalGMMDensity(prior_type="pooled"),
)
