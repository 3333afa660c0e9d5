"""The default bank, from public parts. `doc/accuracy.md` has the evidence for them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from sklearn.base import clone

from skdiffusion._bank import fisher, measurements, static
from skdiffusion._bank.views import Source
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.network import DiffusionNetworkDensity
from skdiffusion.preprocessing import TrajectoryFeatures

_CHAIN_STATES = 10
_ERGODIC_STATES = 6
_FRAMES_PER_STATE = 1.5  # with fewer, a short sequence could not reach the last state
_TOL_PER_FEATURE = 0.002

FISHER = "fisher"
"""The name of the view that the bank's argument of that name turns on and off."""

SOURCES: dict[str, Source] = {
    FISHER: Source(fisher.learn, 10.0),
    "static": Source(static.learn, 1.0),
    "measurements": Source(measurements.learn, 1.0),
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
        Gets its size, its topology and its tolerance from the data.
    sources : dict of Source
        The other views, by name.
    """

    front_end: TrajectoryFeatures
    member: HMMDensity
    sources: dict[str, Source]

    def sized(self, data: Sequences, aligned: bool, n_states: int | None) -> HMMDensity:
        """Return a member that suits the front end's output."""
        if n_states is None:
            length = weighted_quantile(data.lengths, data.weights)
            room = int(np.ceil(length / _FRAMES_PER_STATE))
            n_states = min(_CHAIN_STATES if aligned else _ERGODIC_STATES, room)
        return clone(self.member).set_params(
            n_states=n_states,
            topology="left-to-right" if aligned else "ergodic",
            tol=_TOL_PER_FEATURE * data.frames.shape[1],
        )


DEFAULT = Recipe(
    TrajectoryFeatures(),
    HMMDensity(
        emission=DiffusionNetworkDensity(
            0, activation="linear", covariance_type="full", prior_type="pooled"
        ),
        solver="viterbi",
        random_state=0,
    ),
    SOURCES,
)
