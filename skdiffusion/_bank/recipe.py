"""The members of the default bank. `doc/accuracy.md` has the evidence for them."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.network import DiffusionNetworkDensity

_CHAIN_STATES = 10
_ERGODIC_STATES = 6
_FRAMES_PER_STATE = 1.5  # with fewer, a short sequence could not reach the last state
_TOL_PER_FEATURE = 0.002


def default_member(data: Sequences, aligned: bool, n_states: int | None) -> HMMDensity:
    """Return switching diffusions of a size that suits the front end's output."""
    if n_states is None:
        room = np.ceil(
            weighted_quantile(data.lengths, data.weights) / _FRAMES_PER_STATE
        )
        n_states = min(_CHAIN_STATES if aligned else _ERGODIC_STATES, int(room))
    emission = DiffusionNetworkDensity(
        0, activation="linear", covariance_type="full", prior_type="pooled"
    )
    return HMMDensity(
        n_states,
        emission=emission,
        topology="left-to-right" if aligned else "ergodic",
        solver="viterbi",
        tol=_TOL_PER_FEATURE * data.frames.shape[1],
        random_state=0,
    )
