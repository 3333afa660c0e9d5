"""From the evidence of a bank's views to the log odds of its classes."""

from __future__ import annotations

from dataclasses import dataclass

from skdiffusion._core.arrays import Array
from skdiffusion._persistence import stored_as


@stored_as("bayes")
@dataclass(frozen=True)
class BayesRule:
    """Takes the evidence of each view as a log-likelihood."""

    def logits(self, evidence: dict[str, Array], log_priors: Array) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""
        return sum(evidence.values(), start=log_priors)
