"""EM for a mixture over whole sequences: ``p(x) = sum_k weights[k] * p_k(x)``.

The E-step gives each sequence's responsibilities. In the M-step each component takes
one step of its own EM, on the sequences weighted by them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log, normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import fitted
from skdiffusion._densities.base.fitting import fit_afresh, update
from skdiffusion._input.schema import DataSchema
from skdiffusion._training.loop import StoppingRule, TrainingSettings
from skdiffusion._training.progress import collect, progress

_NEGLIGIBLE = 1e-10  # a responsibility whose sequence is not worth an E-step


class Mixture(NamedTuple):
    """Fitted densities, and the probability of each."""

    densities: list[BaseDensity]
    weights: Array

    @classmethod
    def start(
        cls,
        template: BaseDensity,
        schema: DataSchema,
        summary: Summary,
        data: Sequences,
        members: Array,
        verbose: int = 0,
    ) -> Self:
        """Fit a density to the sequences that each row of `members` marks.

        That of an empty cluster describes all sequences, and has weight zero.
        """
        parts = (data.take(np.flatnonzero(m)) if m.any() else data for m in members)
        fits = (fit_afresh(template, schema, summary, part)[0] for part in parts)
        densities = collect(fits, verbose, "components", len(members))
        return cls(densities, normalise(members @ data.weights))

    def log_joint(self, data: Sequences) -> Array:
        """Return ``log(weights[k] * p_k(x))`` by sequence and component."""
        scores = [fitted(density).score(data) for density in self.densities]
        return np.column_stack(scores) + log(self.weights)

    def trained(
        self, data: Sequences, settings: TrainingSettings, verbose: int = 0
    ) -> tuple[Mixture, int, bool]:
        """Iterate until the log-likelihood meets the stopping rule of `settings`.

        Also returns the number of iterations, and whether that ended them.
        """
        parts = map(fitted, self.densities)
        n_parameters = sum(part.model.n_parameters(part.params) for part in parts)
        rule = StoppingRule(
            settings.tol, settings.n_iter_no_change, True, data.n_frames, n_parameters
        )
        mixture, joint = self, self.log_joint(data)
        objectives = [data.weights @ logsumexp(joint, axis=1)]
        with progress(verbose, "mixture", settings.max_iter) as advance:
            for n_iter in range(1, settings.max_iter + 1):
                mixture = mixture.maximised(data, softmax(joint, axis=1))
                joint = mixture.log_joint(data)
                objectives.append(data.weights @ logsumexp(joint, axis=1))
                advance(objective=objectives[-1] / data.weights.sum())
                if rule.is_met(objectives):
                    return mixture, n_iter, True
        return mixture, settings.max_iter, False

    def maximised(self, data: Sequences, responsibilities: Array) -> Mixture:
        """Take one M-step. A component that no sequence belongs to stays as it is."""
        densities = []
        for density, shares in zip(self.densities, responsibilities.T, strict=True):
            rows = np.flatnonzero(shares > _NEGLIGIBLE)
            part = replace(data, weights=data.weights * shares).take(rows)
            densities.append(update(density, part, 0.0) if rows.size else density)
        return Mixture(densities, normalise(data.weights @ responsibilities))
