"""Where training starts: guesses at the frames' states, and the choice among them.

`GUESSES` has one entry for each value of an HMM's ``init``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.constants import golden

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import segmentation
from skdiffusion._core.model import (
    Model,
    Params,
    add,
)
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary

_TRIAL_STEPS = 4  # of EM, before two starts are compared
_STRETCH, _STRETCHES_FRAMES = 100, 30_000  # frames in one stretch, and in all
_LEAST_LEAD = 1e-6  # in log-likelihood a frame, so that rounding never picks the start


class Setting(NamedTuple):
    """What a guess may know of the model.

    Attributes
    ----------
    summary : Summary
    n_states : int
    is_ordered : bool
        Whether paths pass through the states in order.
    symbolic : list of int
        The features that are codes.
    has_memory : bool
        Whether a frame depends on the one before it.
    """

    summary: Summary
    n_states: int
    is_ordered: bool
    symbolic: Sequence[int]
    has_memory: bool

    @property
    def is_symbolic(self) -> bool:
        """Whether frames hold nothing but codes."""
        return len(self.symbolic) == len(self.summary.scale)

    def summary_of(self, *, codes: bool) -> Summary:
        """Return a summary in which only the codes, or only the numbers, vary."""
        summary = self.summary
        own = np.isin(np.arange(len(summary.scale)), self.symbolic) == codes
        return summary._replace(
            varies=summary.varies & own, maxima=summary.maxima * own
        )


Guess = Callable[[Sequences, Setting, np.random.Generator], list[Array]]
"""Returns one or more candidates, each with a state for every frame."""


def _equal_slices(
    data: Sequences, setting: Setting, rng: np.random.Generator
) -> list[Array]:
    return [segmentation.slices(data, setting.n_states, None)]


def _clusters(
    data: Sequences,
    setting: Setting,
    rng: np.random.Generator,
    *,
    at_random: bool = False,
) -> list[Array]:
    # One frame may say little of a state that emits symbols, or steps.
    views = []
    if not setting.is_symbolic:
        views.append(segmentation.levels(data, setting.summary_of(codes=False)))
    if setting.symbolic:
        points = segmentation.symbol_points(data, setting.summary_of(codes=True), rng)
        views += [points, segmentation.local_average(data, points)]
    if setting.has_memory:
        motions = segmentation.motions(data, setting.summary)
        views.append(segmentation.local_average(data, motions))
    return [
        segmentation.clusters(data, points, setting.n_states, rng, at_random=at_random)
        for points in views
    ]


def _automatic(
    data: Sequences, setting: Setting, rng: np.random.Generator
) -> list[Array]:
    """Slice or cluster; also look for states that overlap, but last a while."""
    if setting.is_ordered:
        return _equal_slices(data, setting, rng)
    guesses = _clusters(data, setting, rng)
    if setting.is_symbolic:
        return guesses
    return guesses + [
        segmentation.clusters(data, points, setting.n_states, rng, at_random=False)
        for points in segmentation.local_moments(data, setting.summary_of(codes=False))
    ]


def _random(data: Sequences, setting: Setting, rng: np.random.Generator) -> list[Array]:
    if setting.is_ordered:
        return [segmentation.slices(data, setting.n_states, rng)]
    return _clusters(data, setting, rng, at_random=True)


GUESSES: dict[str, Guess] = {
    "auto": _automatic,
    "linear": _equal_slices,
    "kmeans": _clusters,
    "random": _random,
}


def stretches(data: Sequences, n_states: int) -> Sequences:
    """Stand in for very long sequences by stretches from all over them."""
    length = max(_STRETCH, 4 * n_states)  # leaves room for any minimum durations
    share = _STRETCHES_FRAMES / len(data.frames)
    if share > 0.5:
        return data
    # Steps of the golden ratio cover a sequence evenly, and keep time with no cycle.
    positions = data.positions
    rows = np.flatnonzero(positions // length * golden % 1 < share)
    firsts = np.flatnonzero(positions[rows] % length == 0)
    # A sequence's end may cut its last stretch short; only whole sequences may be so.
    lengths = np.diff(firsts, append=len(rows))
    is_kept = (lengths == length) | (positions[rows[firsts]] == 0)
    return data.gather(rows[np.repeat(is_kept, lengths)], lengths[is_kept])


def guess_states(
    init: str, data: Sequences, setting: Setting, rng: np.random.Generator
) -> list[Array]:
    """Return the candidates of one of the `GUESSES`; a single state needs none."""
    guess = GUESSES[init] if setting.n_states > 1 else _equal_slices
    return guess(data, setting, rng)


def most_promising(
    model: Model[Params], candidates: Sequence[Params], data: Sequences
) -> Params:
    """Return the start that a few steps of EM take furthest; the first of equals."""
    if len(candidates) == 1:
        return candidates[0]
    best, record = candidates[0], -np.inf
    for candidate in candidates:
        promise = _promise(model, candidate, data)
        if promise > record + _LEAST_LEAD:
            best, record = candidate, promise
    return best


def _promise(model: Model[Params], params: Params, data: Sequences) -> float:
    """Return the log-likelihood per frame that a few steps of EM reach."""
    chunks = model.chunks(data)
    for _ in range(_TRIAL_STEPS):
        parts = (model.expect(params, chunk, 0)[1] for chunk in chunks)
        params = model.maximise(params, reduce(add, parts))
    total = sum(chunk.weights @ model.score(params, chunk) for chunk in chunks)
    return float(total / (data.weights @ data.lengths))
