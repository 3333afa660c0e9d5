"""The HMMs of a bank on one short sequence, where a call costs more than its work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.hmm import batched
from skdiffusion._core.hmm.chain import Arcs
from skdiffusion._core.hmm.model import HMM, HMMParams, summable
from skdiffusion._core.hmm.sequential import _forward
from skdiffusion._core.model import FilterState, Params
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences


class Together(Generic[Params]):
    """Several HMMs on one short sequence, which alone would fill only one SIMD lane."""

    def __init__(self, hmms: Sequence[tuple[HMM[Params], HMMParams[Params]]]) -> None:
        self.hmms, chains = hmms, [params.chain for _, params in hmms]
        slices = [slice(first, first + WIDTH) for first in range(0, len(hmms), WIDTH)]
        self.groups = [(some, batched.SideBySide(chains[some])) for some in slices]
        self.widest = max((model for model, _ in hmms), key=lambda model: model.width)
        self.mixtures = _as_one_family(hmms)

    def score(self, data: Sequences) -> Array:
        """Return the sequence's log density under each."""
        parts = self._log_densities(data)
        scores = [group.log_likelihoods(parts[some]) for some, group in self.groups]
        return np.concatenate(scores)

    def advance(
        self, states: Sequence[FilterState] | None, block: Sequences
    ) -> tuple[list[FilterState], Array, Array]:
        """Do what each `HMM.advance` does, if they `share_arcs`.

        Returns their states, the log densities, of shape (n_hmms, n_frames), and the
        log filters, with the states as a third axis.
        """
        chain, log_density = self.hmms[0][1].chain, self._log_densities(block)
        log_starts, log_arcs, *values = self._tables
        if states is not None:
            flows = np.array([state[0] for state in states]).T[chain.source] + log_arcs
            log_starts = np.full(log_starts.shape, -np.inf)
            np.logaddexp.at(log_starts.T, chain.target, flows)
        log_filtered = np.empty((len(self.hmms), len(block.frames), len(chain.end)))
        log_frames = np.empty(log_filtered.shape[:2])
        arcs = chain.incoming_vectors, chain.log_incoming
        _forward_each(
            log_starts, *arcs, *values, np.array(log_density), log_filtered, log_frames
        )
        return (
            [(row, None) for row in log_filtered[:, -1].copy()],
            log_frames,
            log_filtered,
        )

    @cached_property
    def share_arcs(self) -> bool:
        """Whether they have the same arcs, and neither memory nor covariates."""
        patterns = {params.chain.pattern for _, params in self.hmms}
        is_plain = all(
            not model.family.has_memory and model.summary.covariates is None
            for model, _ in self.hmms
        )
        return len(patterns) == 1 and is_plain

    @cached_property
    def _tables(self) -> tuple[Array, Array, Array, Array]:
        """The log starts, and the arcs in the three forms that `advance` takes."""
        chains = [params.chain for _, params in self.hmms]
        return (
            np.array([chain.in_logs[0] for chain in chains]),
            np.array([chain.in_logs[3] for chain in chains]).T,
            np.array([chain.incoming_vectors.value for chain in chains]),
            np.array([chain.log_incoming.value for chain in chains]),
        )

    def _log_densities(self, data: Sequences) -> Sequence[Array]:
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


@kernel
def _forward_each(
    log_starts: Array,
    incoming: Arcs,
    singly: Arcs,
    values: Array,
    log_values: Array,
    log_density: Array,
    log_filtered: Array,
    log_frames: Array,
) -> None:
    """Filter the same frames under each row of the other arrays."""
    log_predicted, ends = np.empty(log_filtered.shape[1:]), np.zeros(2, np.int64)
    ends[1] = len(log_predicted)
    for k in range(len(log_starts)):
        _forward(
            log_starts[k],
            Arcs(incoming.edges, incoming.other, values[k], incoming.places),
            Arcs(singly.edges, singly.other, log_values[k], singly.places),
            False, log_density[k], ends[:1], ends[1:],
            log_filtered[k], log_predicted, log_frames[k], np.zeros(1),
        )  # fmt: skip
