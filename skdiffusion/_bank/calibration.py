"""From the evidence of a bank's views to the log odds of its classes.

    logits = sum_v weight[v] * evidence[v] + log priors - log training shares

The log training shares are one of the sources ``v``. The weights are learned from
evidence that each view gave on sequences which it had not seen. They are
``default[v] * trust[v] * exp(log_scale)``, with ``trust >= 0``, and minimise

    -sum_i count[i] * log softmax(logits[i])[class of i]
    + sum_v ((trust[v] - 1) / TRUST_STD)^2 / 2 + (log_scale / SCALE_STD)^2 / 2.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators, log
from skdiffusion._persistence import stored_as

SHARES = "shares"
"""The name of the evidence that lies in the classes' shares in training."""

# A few sequences say more of how sure to be than of which view to believe.
_TRUST_STD = 0.5
_SCALE_STD = 0.6
_LEAST_TRUST = 1e-3  # as good as none, but a class that a view rules out stays out
_TOLERANCE = 1e-12  # so that the order of the sequences moves no digit that matters


class Calibrator(Protocol):
    """Joins the evidence of the views, which is keyed by their names."""

    def fitted(
        self, held_out: dict[str, Array], codes: Array, counts: Array, shares: Array
    ) -> Self:
        """Return the calibrator that has learned from held-out evidence.

        Sequence ``i`` is of class ``codes[i]``, and counts ``counts[i]`` times.
        """

    def logits(self, evidence: dict[str, Array], priors: Array, shares: Array) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""


@stored_as("log-linear")
@dataclass(frozen=True)
class LogLinearPool:
    """A weighted sum of evidence. With no weights, it is Bayes' rule.

    Attributes
    ----------
    weights : dict of float
        Of the sources whose weight is learned; before `fitted`, the defaults.
    """

    weights: dict[str, float]

    def fitted(
        self, held_out: dict[str, Array], codes: Array, counts: Array, shares: Array
    ) -> Self:
        """Minimise the log loss, under a prior that is centred on these weights.

        A sequence is left out if any evidence on it is NaN, or rules out its class.
        """
        is_own = indicators(codes, len(shares)).T
        sources = held_out | {SHARES: np.broadcast_to(log(shares), is_own.shape)}
        possible = np.all([np.isfinite(each) for each in sources.values()], axis=0)
        rows = possible[is_own]
        possible, is_own, counts = possible[rows], is_own[rows], counts[rows]
        evidence = np.where(possible, [each[rows] for each in sources.values()], 0.0)
        free = np.array([name in self.weights for name in sources])
        names = [name for name in sources if name in self.weights]
        defaults = np.array([self.weights[name] for name in names])
        offsets = log(possible * 1.0) + evidence[~free].sum(axis=0)
        evidence = evidence[free]

        def loss(point: Array) -> tuple[float, Array]:
            trust, log_scale = point[:-1], point[-1]
            units = defaults * np.exp(log_scale)
            logits = offsets + np.tensordot(units * trust, evidence, 1)
            log_proba = log_softmax(logits, axis=1)
            errors = counts[:, None] * (np.exp(log_proba) - is_own)
            by_trust = units * np.tensordot(evidence, errors, 2)
            deviations = (point - start) / spreads
            value = deviations @ deviations / 2 - counts @ log_proba[is_own]
            return value, np.append(by_trust, by_trust @ trust) + deviations / spreads

        start = np.append(np.ones(len(names)), 0.0)
        spreads = np.append(np.full(len(names), _TRUST_STD), _SCALE_STD)
        best = minimize(
            loss,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=[(_LEAST_TRUST, None)] * len(names) + [(-20, 20)],
            tol=_TOLERANCE,
        )
        learned = (defaults * best.x[:-1] * np.exp(best.x[-1])).tolist()
        return replace(self, weights=dict(zip(names, learned, strict=True)))

    def logits(self, evidence: dict[str, Array], priors: Array, shares: Array) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""
        # The members rule out a class that has no share.
        log_shares = np.log(np.where(shares > 0, shares, 1.0))
        base = log(priors) + (self.weights.get(SHARES, 1.0) - 1) * log_shares
        terms = (self.weights.get(name, 1.0) * term for name, term in evidence.items())
        return sum(terms, start=base)
