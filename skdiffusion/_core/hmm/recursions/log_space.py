"""The forward-backward algorithm in logarithms: slow, and exact however small a term.

With the arcs' probabilities A and the frames' densities b,

    predicted[t, j] = sum_i filtered[t-1, i] A[i, j]
    filtered[t, j] = predicted[t, j] b[j, t] / p(frame t | those before)

Both have shape ``(n_frames, n_states)``. The backward pass is that of `scaled`.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.recursions.scaled import NEGLIGIBLE
from skdiffusion._core.runtime.compiled import kernel

_LOG_ROUNDING = 40.0  # a term this far below another is lost in their sum


def forward(chain: Chain, log_density: Array, offsets: Array) -> tuple[Array, Array]:
    """Return ``log P(state | frames so far)`` and ``log p(frame | those before)``.

    The first has shape (n_frames, n_states). Neither includes the exit.
    """
    return _forward(*chain.in_logs[:4], log_density, offsets)


def sample_paths(
    chain: Chain, log_filtered: Array, offsets: Array, rng: np.random.Generator
) -> Array:
    """Draw each sequence's states from their posterior, last frame first."""
    uniforms = rng.random(len(log_filtered))
    return _sample_paths(*chain.in_logs[1:], log_filtered, offsets, uniforms)


@kernel
def _log_add(a: float, b: float) -> float:
    """Return ``log(exp(a) + exp(b))``."""
    high, low = max(a, b), min(a, b)
    return high + np.log1p(np.exp(low - high)) if low > high - _LOG_ROUNDING else high


@kernel
def _filter(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_density: Array,
    first: int,
    stop: int,
    log_predicted: Array,
    log_filtered: Array,
    log_frames: Array,
) -> None:
    """Fill in rows ``first:stop`` of the last three arrays, for one sequence."""
    for t in range(first, stop):
        # Predict: the start at the first frame, and later the flow along each arc.
        for j in range(len(log_start)):
            log_predicted[t, j] = log_start[j] if t == first else -np.inf
        for arc in range(len(source) if t > first else 0):
            flow = log_filtered[t - 1, source[arc]] + log_probability[arc]
            j = target[arc]
            log_predicted[t, j] = _log_add(log_predicted[t, j], flow)
        # Update: weigh by the frame, whose predictive density is the normaliser.
        total = -np.inf
        for j in range(len(log_start)):
            total = _log_add(total, log_predicted[t, j] + log_density[j, t])
        log_frames[t] = total
        for j in range(len(log_start)):
            # A frame that no state can emit says nothing about the state.
            evidence = log_density[j, t] - total if total > -np.inf else 0.0
            log_filtered[t, j] = log_predicted[t, j] + evidence


@kernel
def _forward(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_density: Array,
    offsets: Array,
) -> tuple[Array, Array]:
    n_states, n_frames = log_density.shape
    log_predicted = np.empty((n_frames, n_states))
    log_filtered, log_frames = np.empty((n_frames, n_states)), np.empty(n_frames)
    for sequence in range(len(offsets) - 1):
        _filter(
            log_start, source, target, log_probability, log_density,
            offsets[sequence], offsets[sequence + 1],
            log_predicted, log_filtered, log_frames,
        )  # fmt: skip
    return log_filtered, log_frames


@kernel
def sum_paths(
    log_start: Array,
    source: Array,
    target: Array,
    log_probability: Array,
    log_end: Array,
    log_density: Array,
    offsets: Array,
    weights: Array,
    sequences: Array,
    log_likelihood: Array,
    states: Array,
    arcs: Array,
) -> None:
    """Fill in a `Posterior` for some sequences; an impossible one counts nowhere."""
    n_states, n_frames = log_density.shape
    log_predicted = np.empty((n_frames, n_states))
    log_filtered, log_frames = np.empty((n_frames, n_states)), np.empty(n_frames)
    smoothed, later = np.empty(n_states), np.empty(n_states)
    for sequence in sequences:
        first, stop = offsets[sequence], offsets[sequence + 1]
        _filter(
            log_start, source, target, log_probability, log_density, first, stop,
            log_predicted, log_filtered, log_frames,
        )  # fmt: skip
        # The likelihood is the product of the predictive densities and the exit.
        log_exit = -np.inf
        for j in range(n_states):
            log_exit = _log_add(log_exit, log_filtered[stop - 1, j] + log_end[j])
        total = log_exit
        for t in range(first, stop):
            total += log_frames[t]
        log_likelihood[sequence] = total
        for j in range(n_states):
            log_share = log_filtered[stop - 1, j] + log_end[j] - log_exit
            smoothed[j] = np.exp(log_share) if total > -np.inf else 0.0
        # Go backwards, if posteriors are wanted: each state hands its probability to
        # its predecessors, in proportion to their shares of its prediction.
        for t in range(stop - 1, first - 1 if len(states) else stop, -1):
            for j in range(n_states):
                later[j] = smoothed[j] if smoothed[j] > NEGLIGIBLE else 0.0
                states[j, t] = weights[sequence] * later[j]
                smoothed[j] = 0.0
            for arc in range(len(source) if t > first else 0):
                i, j = source[arc], target[arc]
                if later[j] > 0.0:
                    log_flow = log_filtered[t - 1, i] + log_probability[arc]
                    flow = later[j] * np.exp(log_flow - log_predicted[t, j])
                    smoothed[i] += flow
                    arcs[arc] += weights[sequence] * flow


@kernel
def _sample_paths(
    source: Array,
    target: Array,
    log_probability: Array,
    log_end: Array,
    log_filtered: Array,
    offsets: Array,
    uniforms: Array,
) -> Array:
    """Sample backwards: ``P(i | next is j)`` goes as ``filtered[t, i] * A[i, j]``."""
    n_frames, n_states = log_filtered.shape
    path, odds = np.empty(n_frames, dtype=np.int64), np.empty(n_states)
    for sequence in range(len(offsets) - 1):
        first, stop = offsets[sequence], offsets[sequence + 1]
        for t in range(stop - 1, first - 1, -1):
            for i in range(n_states):
                odds[i] = log_filtered[t, i] + log_end[i] if t == stop - 1 else -np.inf
            for arc in range(len(source) if t < stop - 1 else 0):
                if target[arc] == path[t + 1]:
                    i = source[arc]
                    odds[i] = log_filtered[t, i] + log_probability[arc]
            total = -np.inf
            for i in range(n_states):
                total = _log_add(total, odds[i])
            # Invert the cumulated odds. Rounding can never pick an impossible state.
            remaining, path[t] = uniforms[t], 0
            for i in range(n_states):
                if remaining >= 0.0 and odds[i] > -np.inf:
                    remaining, path[t] = remaining - np.exp(odds[i] - total), i
    return path
