"""From the scores of windows to the probability of each class at each step.

``scores`` have shape (..., n_steps, n_views, n_classes), and belong to the windows that
end at each step. So a step is also described by the windows of the next few. With j of
those at hand, its *evidence*, a log-likelihood up to a constant, is

    evidence[s] = bias[j] + sum_{lag <= j, view} weights[j, lag, view] scores[s + lag]

Overlapping windows count the same frames several times, so `factors` temper that sum.

An HMM joins the evidence over time. Each class is a row of states, which gives its
duration a negative binomial law. An arc between all pairs of classes would cost their
square at each step. So changes that training has not seen pass through one *hub* state,
which lasts a step and is of any class with equal chances.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from skdiffusion._bank.calibration import Prior, pool
from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import batched, sequential
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.numerics.tables import indicators, log, normalise
from skdiffusion._persistence import stored_as

_MOST_STATES = 8  # of a class; more would make a short segment all but impossible
_STATE_BUDGET = 1000  # for all classes; the chain's matrix is its square
_PSEUDO_SEGMENTS = 1.0  # of each class, with the usual duration
_PRIOR_STD = 30**-0.5  # of weights and biases; it counts as 30 labelled steps
_N_ITERATIONS = 30  # of the search for the weights; further ones change no label
_CHUNK_STEPS = 1 << 14  # that fixed-lag smoothing holds at a time


@stored_as("smoother")
@dataclass(frozen=True, eq=False)
class Smoother:
    """The weights of the windows, and the chain.

    Attributes
    ----------
    weights : ndarray of shape (n_lags, n_lags, n_views)
    bias, factors : ndarray of shape (n_lags, n_classes)
    transitions : ndarray of shape (n_states, n_states)
    emitters : ndarray of shape (n_states,)
        The class of each state, ascending; that of the hub is ``n_classes``.
    """

    weights: Array
    bias: Array
    factors: Array
    transitions: Array
    emitters: Array

    @cached_property
    def chain(self) -> Chain:
        """The chain from its stationary law, since a recording may begin anywhere."""
        ones = np.ones(len(self.emitters))
        start = np.linalg.solve(np.diag(ones) - self.transitions.T + 1, ones)
        return Chain.from_matrix(start, self.transitions, ones, self.emitters)

    def tempered(self, factors: Array) -> Smoother:
        """Set each class's factor; the latest step stays whole, as none repeats it."""
        return replace(self, factors=np.geomspace(1, factors, len(self.bias)))

    def evidence(self, scores: Array) -> Array:
        """Return the evidence of each step, from the windows up to the last step."""
        n_steps, n_lags = scores.shape[-3], len(self.weights)
        n_later = np.minimum(np.arange(n_steps)[::-1], n_lags - 1)
        total = np.zeros((*scores.shape[:-2], scores.shape[-1]))
        for lag in np.flatnonzero(self.weights[:, :n_steps].any(axis=(0, 2))):
            weights = self.weights[n_later[: n_steps - lag], lag]
            total[..., : n_steps - lag, :] += np.einsum(
                "sv,...svc->...sc", weights, scores[..., lag:, :, :]
            )
        # A step without frames, in a gap or before the start, says nothing.
        has_frames = np.asarray(scores.any(axis=(-1, -2)))
        total = (total + self.bias[n_later]) * self.factors[n_later]
        return np.asarray(total * has_frames[..., None])

    def smooth(self, scores: Array) -> Array:
        """Return ``P(class at each step | all steps)``."""
        return self.smooth_evidence(self.evidence(scores)[None])[0]

    def smooth_evidence(self, evidence: Array) -> Array:
        """Smooth several recordings' evidence, of shape (n, n_steps, n_classes)."""
        return self._posterior(self.chain, self._log_density(evidence), evidence)

    def smooth_until(self, scores: Array, steps: Array, latest: Array) -> Array:
        """Return ``P(class at steps[i] | the steps up to latest[i])``; those ascend."""
        n_lags, log_start = len(self.weights), log(self.chain.start)
        scores = np.pad(scores, [(n_lags, 0), (0, 0), (0, 0)])
        return self.smooth_from(log_start, scores, steps + n_lags, latest + n_lags)[0]

    def smooth_from(
        self, log_before: Array, scores: Array, steps: Array, latest: Array
    ) -> tuple[Array, Array]:
        """Do the same, given the filter before the first step.

        `latest` begins at step ``n_lags - 1`` or after, and a step may be one past its
        latest. The second result is ``log P(state | steps so far)`` before each step.
        """
        chain = replace(self.chain, start=np.exp(log_before) @ self.transitions)
        log_density = self._log_density(self.evidence(scores)).T.copy()
        after = sequential.forward(chain, log_density, np.array([0, len(scores)]))[0]
        log_filtered = np.vstack([log_before, after])
        # Each latest step has a *tail*: the steps that are asked for, and those whose
        # evidence is still incomplete. Tails of one depth are smoothed together.
        _, firsts, tails = np.unique(latest, return_index=True, return_inverse=True)
        oldest = np.minimum.reduceat(steps, firsts)[tails]
        depths = np.maximum(latest + 1 - oldest, len(self.weights))
        result = np.empty((len(steps), scores.shape[-1]))
        for depth in np.unique(depths):
            rows = np.flatnonzero(depths == depth)
            cuts = np.flatnonzero(np.diff(tails[rows] * depth // _CHUNK_STEPS)) + 1
            for some in np.split(rows, cuts):
                starts, which = np.unique(latest[some] + 1 - depth, return_inverse=True)
                own = scores[starts[:, None] + np.arange(depth)]
                smoothed = self._smooth_tails(log_filtered[starts], self.evidence(own))
                result[some] = smoothed[which, steps[some] - starts[which]]
        return result, log_filtered

    def _smooth_tails(self, log_filtered: Array, evidence: Array) -> Array:
        """Smooth the latest steps, given the filter before them, and predict one more.

        The shapes are (n_tails, n_states) and (n_tails, depth, n_classes), and that of
        the result is (n_tails, depth + 1, n_classes).
        """
        evidence = np.pad(evidence, [(0, 0), (1, 1), (0, 0)])
        log_density = self._log_density(evidence)
        log_density[:, 0] = log_filtered
        return self._posterior(self._open_chain, log_density, evidence)[:, 1:]

    @cached_property
    def _open_chain(self) -> Chain:
        """The chain that leaves the law of its first state to the first density."""
        return replace(self.chain, start=normalise(self.chain.end))

    def _log_density(self, evidence: Array) -> Array:
        peak = evidence.max(axis=-1, keepdims=True)
        hub = peak + np.log(np.exp(evidence - peak).mean(axis=-1, keepdims=True))
        return np.concatenate([evidence, hub], axis=-1)[..., self.emitters]

    def _posterior(self, chain: Chain, log_density: Array, evidence: Array) -> Array:
        n_sequences, length, n_states = log_density.shape
        states = batched.posterior(
            chain,
            log_density.reshape(-1, n_states).T.copy(),
            length * np.arange(n_sequences + 1),
            np.ones(n_sequences),
        ).states
        firsts = np.flatnonzero(np.diff(self.emitters, prepend=-1))
        shares = np.add.reduceat(states, firsts).T.reshape(n_sequences, length, -1)
        own, hub = np.split(shares, [evidence.shape[-1]], axis=-1)
        return normalise(own + hub.sum(axis=-1, keepdims=True) * softmax(evidence, -1))


def learn_successors(segments: list[Array], n_classes: int) -> Array:
    """Return ``P(next class | class)`` by the arcs seen; the rest is the hub's."""
    counts = np.zeros((n_classes, n_classes))
    for codes in segments:
        np.add.at(counts, (codes[:-1], codes[1:]), 1)
    # After Good and Turing, new arcs are as likely as those that were seen only once.
    novelty = (np.sum(counts == 1) + 1) / (counts.sum() + 1)
    return np.asarray(
        (1 - novelty) * counts / counts.sum(axis=1, keepdims=True).clip(1)
    )


def with_unseen(successors: Array) -> Array:
    """Return ``P(next class | class)`` with the hub's share given to other classes."""
    rest = 1 - successors.sum(axis=1, keepdims=True)
    return np.asarray(successors + rest * normalise(1 - np.eye(len(rest))))


def learn_durations(codes: Array, durations: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of each class's duration."""
    n_segments = np.bincount(codes)
    counts = n_segments + _PSEUDO_SEGMENTS
    own = np.bincount(codes, durations) / n_segments
    # In logarithms, or one usual segment would outweigh many brief events.
    mean = own * (np.median(durations) / own) ** (_PSEUDO_SEGMENTS / counts)
    # The prior's law is geometric, whose deviation is about its mean.
    scatter = np.bincount(codes, (durations - mean[codes]) ** 2)
    return mean, (scatter + _PSEUDO_SEGMENTS * mean**2) / counts


def duration_chain(
    successors: Array, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Return transitions and emitters that match the moments of durations, in steps."""
    mean = np.maximum(mean, 2.0)  # so that every state may last
    # A row of n states that lasts m steps has the variance m (m / n - 1).
    most = np.clip(_STATE_BUDGET // len(mean), 1, _MOST_STATES)
    sizes = np.floor(mean**2 / (variance + mean)).clip(1, most).astype(np.intp)
    # The hub is one more class, of one state that lasts one step.
    arcs = np.pad(successors, (0, 1))
    arcs[:-1, -1], arcs[-1, :-1] = 1 - successors.sum(axis=1), 1 / len(mean)
    sizes, mean = np.append(sizes, 1), np.append(mean, 1.0)
    emitters, lasts = np.repeat(np.arange(len(mean)), sizes), np.cumsum(sizes) - 1
    onward = np.eye(len(emitters), k=1)
    onward[lasts] = 0.0
    onward[np.ix_(lasts, lasts - sizes + 1)] = arcs
    leaving = (sizes / mean)[emitters]
    return np.diag(1 - leaving) + leaving[:, None] * onward, emitters


def learn_weights(
    scores: Array, steps: Array, codes: Array, widths: Array, strides: Array
) -> tuple[Array, Array]:
    """Fit `Smoother`'s weights and bias by `pool`, on out-of-fold scores.

    The given `steps` have the classes `codes`. A window of `widths` strides speaks only
    of the steps in it, and never against its own scores.
    """
    _, n_views, n_classes = scores.shape
    n_lags = (widths * strides).max()
    weights, bias = np.zeros((n_lags, n_lags, n_views)), np.zeros((n_lags, n_classes))
    is_own, ones = indicators(codes, n_classes), np.ones(len(codes))
    log_prior = np.log(normalise(is_own.sum(axis=1) + 1.0))[:, None]
    lags = np.arange(n_lags)[:, None]
    lags, views = np.nonzero((lags % strides == 0) & (lags < widths * strides))
    design = np.empty((len(lags), n_classes, len(steps)), np.float32)
    for rows, lag, view in zip(design, lags, views, strict=True):
        rows[:] = scores[steps + lag, view].T
    for n_later in np.unique(lags):
        used = slice(np.sum(lags <= n_later))
        shares = 1 / np.bincount(views[used])[views[used]] / n_views
        prior = Prior(shares, _PRIOR_STD, least=0.0, bias_std=_PRIOR_STD)
        found, offsets = pool(
            design[used], log_prior, is_own, ones, prior, max_iter=_N_ITERATIONS
        )
        # Repeated scores are no new evidence.
        weights[n_later:, lags[used], views[used]] = found / strides[views[used]]
        bias[n_later:] = offsets / strides.max()
    return weights, bias
