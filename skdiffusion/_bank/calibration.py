"""What is learned from out-of-fold scores: their weights, and the scale of novelty.

Several sources ``v`` score each class, for rows that they were not trained on. `pool`
joins them by a logistic regression (stacking), for a bank and for a labeler alike:

    logits = exp(log_scale) * sum_v weight[v] * scores[v] + bias + offsets
    loss = -sum_i count[i] * log softmax(logits[i])[class of i] - log prior
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from skdiffusion._core.anomalies import joined, scale_of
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

# A noisy sequence of a known class is unlikely under all members, but its own stands
# out. The logarithm keeps that from outweighing a density that is far too low.
_CONTRAST = 2.0
_FAR = 3.0  # a difference in a fact that gives a novelty of one

BEGINNINGS = 0.001, 0.04, 0.1, 0.25, 0.5, 1.0
"""Shares of the usual length, from one frame on, after which sharpness is learned."""
_EARLY_SHARPNESS = 5.0  # a priori
_FEWEST_BETWEEN = 25  # frames between two verdicts, each of which costs about as much


class Prior(NamedTuple):
    """Independent normal priors of `pool`. A deviation of zero leaves a term out.

    Attributes
    ----------
    means : ndarray of shape (n_sources,)
        Of the weights, which have the deviation `std` and are at least `least`.
    scale_std, bias_std : float
        Of the logarithm of the common scale, and of each bias. Their means are zero.
    """

    means: Array
    std: float
    least: float
    scale_std: float = 0.0
    bias_std: float = 0.0


def pool(
    scores: Array,
    offsets: Array,
    is_own: Array,
    counts: Array,
    prior: Prior,
    *,
    tol: float | None = None,
    max_iter: int = 15_000,
) -> tuple[Array, Array]:
    """Return the weights, times their common scale, and the biases at their mode.

    `scores` have the shape (n_sources, n_classes, n_rows). `is_own` marks each row's
    class and, like `offsets`, lacks the first axis. `counts` weigh the rows.
    """
    n_sources, n_classes, n_rows = scores.shape
    design = scores.reshape(n_sources, n_classes * n_rows)
    start = np.append(prior.means, np.zeros(1 + n_classes))
    stds = np.repeat(
        [prior.std, prior.scale_std, prior.bias_std], [n_sources, 1, n_classes]
    )
    precisions = np.where(stds > 0, stds, np.inf) ** -2.0
    size = counts.sum() + prior.std**-2  # keeps the first step of the search short

    def unpacked(point: Array) -> tuple[Array, Array]:
        return point[:n_sources] * np.exp(point[n_sources]), point[n_sources + 1 :]

    def loss(point: Array) -> tuple[float, Array]:
        (weights, bias), step = unpacked(point), point - start
        logits = (weights.astype(design.dtype) @ design).reshape(is_own.shape)
        log_proba = log_softmax(logits + (offsets + bias[:, None]), axis=0)
        errors = counts * (np.exp(log_proba) - is_own)
        slopes = design @ errors.ravel().astype(design.dtype)
        gradient = np.hstack(
            [np.exp(point[n_sources]) * slopes, weights @ slopes, errors.sum(axis=1)]
        )
        value = precisions @ step**2 / 2 - counts @ log_proba.T[is_own.T]
        return value / size, (gradient * (stds > 0) + precisions * step) / size

    bounds = (
        [(prior.least, None)] * n_sources + [(-20, 20)] + [(None, None)] * n_classes
    )
    options = {"maxiter": max_iter}
    return unpacked(
        minimize(loss, start, jac=True, bounds=bounds, tol=tol, options=options).x
    )


@stored_as("log-linear")
@dataclass(frozen=True)
class LogLinearPool:
    """A weighted sum of the views' evidence. With no weights, it is Bayes' rule.

    The logarithms of the classes' shares in training are one more source, and

        logits = sum_v weight[v] * evidence[v] + log priors - log shares.

    Attributes
    ----------
    weights : dict of float
        Of the sources whose weight is learned; before `fitted`, the defaults.
    """

    weights: dict[str, float] = field(default_factory=dict)

    def fitted(
        self, out_of_fold: dict[str, Array], codes: Array, counts: Array, shares: Array
    ) -> Self:
        """Minimise the log loss, under a prior that is centred on these weights.

        Sequence ``i`` is of class ``codes[i]``, and counts ``counts[i]`` times. It is
        left out if any evidence on it is NaN, or rules out its class.
        """
        is_own = indicators(codes, len(shares)).T
        sources = out_of_fold | {SHARES: np.broadcast_to(log(shares), is_own.shape)}
        possible = np.all([np.isfinite(each) for each in sources.values()], axis=0)
        rows = possible[is_own]
        possible, is_own, counts = possible[rows], is_own[rows], counts[rows]
        evidence = np.where(possible, [each[rows] for each in sources.values()], 0.0)
        free = np.array([name in self.weights for name in sources])
        names = [name for name in sources if name in self.weights]
        defaults = np.array([self.weights[name] for name in names])
        offsets = log(possible * 1.0) + evidence[~free].sum(axis=0)
        terms = defaults[:, None, None] * evidence[free].swapaxes(1, 2)
        prior = Prior(np.ones(len(names)), _TRUST_STD, _LEAST_TRUST, _SCALE_STD)
        trust, _ = pool(terms, offsets.T, is_own.T, counts, prior, tol=_TOLERANCE)
        return replace(
            self, weights=dict(zip(names, (defaults * trust).tolist(), strict=True))
        )

    def logits(self, evidence: dict[str, Array], priors: Array, shares: Array) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""
        # The members rule out a class that has no share.
        log_shares = np.log(np.where(shares > 0, shares, 1.0))
        base = log(priors) + (self.weights.get(SHARES, 1.0) - 1) * log_shares
        terms = (self.weights.get(name, 1.0) * term for name, term in evidence.items())
        return sum(terms, start=base)


@stored_as("pacing")
@dataclass(frozen=True)
class Pacing:
    """How a bank answers while a sequence arrives. The defaults are those of format 2.

    Attributes
    ----------
    lengths, sharpness : tuple of float
        That of the recipe's members alone, after each of these numbers of blocks.
    least_weight : float
        The whole bank is asked once its posterior would weigh so much.
    interval : float
        The frames until it is asked again.
    late_in_repeats : (float, float)
        The usual lengths over which its weight rises, in a repeated movement.
    """

    lengths: tuple[float, ...] = (1.0,)
    sharpness: tuple[float, ...] = (_EARLY_SHARPNESS,)
    least_weight: float = 0.0
    interval: float = 1.0
    late_in_repeats: tuple[float, float] = (-1.0, 0.0)

    @classmethod
    def of_length(cls, n_frames: float) -> Self:
        """Return the pacing for sequences that usually have so many frames."""
        interval = max(n_frames / 4, _FEWEST_BETWEEN)
        return cls(least_weight=0.5, interval=interval, late_in_repeats=(0.1, 0.5))

    def calibrated(
        self, beginnings: dict[int, Array], codes: Array, counts: Array, shares: Array
    ) -> Self:
        """Learn the sharpness from out-of-fold scores per `Plan.units`, by length."""
        prior = LogLinearPool({"members": _EARLY_SHARPNESS})
        sharpness = tuple(
            prior.fitted({"members": scores}, codes, counts, shares).weights["members"]
            for scores in beginnings.values()
        )
        return replace(self, lengths=tuple(beginnings), sharpness=sharpness)

    def sharpness_at(self, n_blocks: Array) -> Array:
        """Return the members' sharpness after each of some numbers of blocks."""
        return np.interp(n_blocks, self.lengths, self.sharpness)


@stored_as("novelty")
@dataclass(frozen=True)
class Novelty:
    """How unlike all of a bank's classes a sequence is (open-set recognition).

    It has two components. With ``s`` the members' log densities per `Plan.units`,
    and ``p`` the indicators that the Fisher view predicts, they are

        -max(s) - CONTRAST * log(1 + max(s) - median(s))   and   -max(p).

    The first finds what is like nothing at all, and the second a new class among
    similar ones. Each is scaled by its out-of-fold values, and so is their sum.

    Both see the cleaned path. So a sequence is also novel if one of its facts, such as
    a spike that was removed, lies far from those of all training sequences.

    Attributes
    ----------
    scales : list of (float, float)
        The origin and the unit of each component, and last of their sum. Empty for a
        bank that held nothing out, and so has only members.
    """

    scales: list[tuple[float, float]] = field(default_factory=list)

    @classmethod
    def learn(cls, scores: Array, indicators: Array | None, weights: Array) -> Self:
        """Take the scales from held-out sequences; a row of NaN is left out."""
        components = _components(scores, indicators)
        scales = [scale_of(component, weights) for component in components]
        return cls([*scales, scale_of(joined(components, scales), weights)])

    def score(
        self, scores: Array, indicators: Array | None, distances: Array | None = None
    ) -> Array:
        """Return the novelty of each sequence; `distances` are those of its facts."""
        components = _components(scores, indicators)
        if not self.scales:
            return components[0]
        *scales, (origin, unit) = self.scales
        novelty = (joined(components, scales) - origin) / unit
        if distances is None:
            return novelty
        return np.where(
            distances > _FAR, np.maximum(novelty, 0) + distances / _FAR, novelty
        )


def _components(scores: Array, indicators: Array | None) -> list[Array]:
    """Return each view's component. The median is over the possible classes."""
    best, median = scores.max(axis=1), np.zeros(len(scores))
    rows = np.isfinite(best)
    median[rows] = np.ma.median(np.ma.masked_invalid(scores[rows]), axis=1)
    contrast = np.log1p(np.maximum(best - median, 0))
    components = [-best - _CONTRAST * contrast]
    return components if indicators is None else [*components, -indicators.max(axis=1)]
