"""What the probabilities of an HMM's states say of the frames, and the online filter.

``probabilities`` have shape ``(n_frames, n_states)``, in the states of the emission.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.model import (
    Attributes,
    Family,
    FilterState,
    Params,
)
from skdiffusion._core.sde.lags import n_lags_of
from skdiffusion._core.sequences import Sequences


def filter_probabilities(chain: Chain, log_filtered: Array, data: Sequences) -> Array:
    """Return the filter's probabilities, given that the chain has not yet left."""
    logs = log_filtered.T.copy()  # NumPy reduces a short last axis slowly
    top = logs.max(axis=0)
    if np.isneginf(top).any():
        raise ValueError(
            f"Sequence {data.id_of_frame(int(top.argmin()))}, with any forecast, is "
            "longer than every path through the chain."
        )
    odds = np.exp(logs - top)
    return chain.collapse(odds / odds.sum(axis=0)).T


def describe(
    family: Family[Params], params: Params, data: Sequences, probabilities: Array
) -> Attributes:
    """Mix the states' views of the missing entries; observed ones are certain."""
    mean, std = data.frames.copy(), np.zeros(data.frames.shape)
    missing = np.isnan(data.frames)
    if missing.any():
        means, variances = family.moments(params, data)
        shares = probabilities.T[..., None]
        # Working about one state's mean keeps the digits of data far from zero.
        offsets = means - means[0]
        offset = (shares * offsets).sum(axis=0)
        squares = variances + (offsets - offset) ** 2
        # An impossible state adds nothing, even if its variance is infinite.
        spread = (shares * np.where(shares > 0, squares, 0.0)).sum(axis=0)
        np.copyto(mean, means[0] + offset, where=missing)
        np.sqrt(spread, out=std, where=missing)
    return {"mean": mean, "std": std, "probabilities": probabilities}


def holds_symbols(symbols: Array) -> Array:
    """Mark the features for which every state has probabilities of symbols."""
    return np.asarray(symbols.any(axis=2).all(axis=0))


def likeliest_symbols(symbols: Array, frames: Array, probabilities: Array) -> Array:
    """Return the frames, with the likeliest code in each missing entry."""
    frames = frames.copy()
    for column, table in zip(frames.T, symbols.swapaxes(0, 1), strict=True):
        missing = np.isnan(column)
        column[missing] = (probabilities[missing] @ table).argmax(axis=1)
    return frames


def advance(
    family: Family[Params],
    params: Params,
    chain: Chain,
    score: Callable[[Sequences], Array],
    state: FilterState | None,
    frame: Sequences,
) -> tuple[FilterState, Attributes]:
    """Take one step of the forward algorithm; `score` gives the chain's log densities.

    The state holds the log filter, and the fields of a `Sequences` of one frame with
    the latest values seen, on which a family with memory conditions the next frame.
    With lags, there is one such frame for each.
    """
    log_filtered, seen = state or (None, None)
    log_predicted = chain.predict(log_filtered)
    window = frame if seen is None else Sequences(**seen).followed_by(frame)
    log_joint = log_predicted + score(window)[:, -1]
    log_density = logsumexp(log_joint)
    log_filtered = log_joint - log_density if log_density > -np.inf else log_predicted
    probabilities = filter_probabilities(chain, log_filtered[None], frame)
    probabilities = np.tile(probabilities, (len(window.frames), 1))
    result = describe(family, params, window, probabilities)
    n_lags = n_lags_of(family)
    # With lags, even a blank first frame tells where the opening ends.
    if not np.isnan(frame.frames).all() or (seen is None and n_lags > 1):
        rows = np.arange(len(window.frames))[-n_lags:]
        seen = vars(window.gather(rows, np.array([len(rows)])))
        before = window.frames[-2:][0]
        np.copyto(seen["frames"][-1], before, where=np.isnan(frame.frames[0]))
    latest = {name: values[-1] for name, values in result.items()}
    return (log_filtered, seen), latest | {"log_density": log_density}
