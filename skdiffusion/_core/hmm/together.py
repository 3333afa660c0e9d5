"""Several HMMs on one short sequence, which alone would fill only one SIMD lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.hmm.batched import SideBySide
from skdiffusion._core.hmm.model import HMM, HMMParams, summable
from skdiffusion._core.model import Params
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences


class Together(Generic[Params]):
    """HMMs with their parameters. Their chains take a lane each."""

    def __init__(self, hmms: Sequence[tuple[HMM[Params], HMMParams[Params]]]) -> None:
        self.hmms, chains = hmms, [params.chain for _, params in hmms]
        slices = [slice(first, first + WIDTH) for first in range(0, len(hmms), WIDTH)]
        self.groups = [(some, SideBySide(chains[some])) for some in slices]
        self.widest = max((model for model, _ in hmms), key=lambda model: model.width)
        self.mixtures = _as_one_family(hmms)

    def score(self, data: Sequences) -> Array:
        """Return the sequence's log density under each."""
        parts = self._log_densities(data)
        scores = [group.log_likelihoods(parts[some]) for some, group in self.groups]
        return np.concatenate(scores)

    def _log_densities(self, data: Sequences) -> list[Array]:
        if self.mixtures is None or data.states is not None:
            return [model.log_density(params, data) for model, params in self.hmms]
        family, emission = self.mixtures
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            rows = summable(family.evaluate(emission, data, False).log_density)
        return list(rows.reshape(len(self.hmms), -1, len(data.frames)))


def _as_one_family(
    hmms: Sequence[tuple[HMM[Params], HMMParams[Params]]],
) -> tuple[Mixtures, MixtureParams] | None:
    """Join the states of all, if they are Gaussian mixtures of one form."""
    given: list[object] = [model.family for model, _ in hmms]
    families = [family for family in given if isinstance(family, Mixtures)]
    forms = {(f.n_states, f.n_components, f.covariance_type) for f in families}
    waits = any(params.chain.emitters is not None for _, params in hmms)
    if len(families) < len(hmms) or len(forms) > 1 or waits:
        return None
    states = [
        state
        for model, params in hmms
        for state in model.family.to_attributes(params.emission)
    ]
    joined = replace(families[0], n_states=len(states))
    return joined, joined.from_attributes(states)
