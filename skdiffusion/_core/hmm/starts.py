"""Where training starts: guesses at the frames' states, and the choice among them.

`GUESSES` has one entry for each value of an HMM's ``init``, which gives the first
start. The later ones come from `explore`.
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

LEAST_STAY = 15  # frames a state, from which a sequence counts as long
_TRIAL_STEPS = 4  # of EM, before two starts are compared
_STRETCH, _STRETCHES_FRAMES = 100, 30_000  # frames in one stretch, and in all
_LEAST_LEAD = 1e-6  # in log-likelihood a frame, so that rounding never picks the start
_SEGMENTED = 2  # sequences, since any one may be unusual or lack a state
_LONGEST_STROKE = 128  # frames, on average
_LEAST_SMOOTHNESS = 0.4  # noise about a level has a third, and a random walk a half
_LEAST_DRAWN = 5  # frames a state, from which a restart fits its emission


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
        return _equal_slices(data, setting, rng) + _segmentations(data, setting, rng)
    return _clusters(data, setting, rng) + _local_clusters(data, setting, rng)


def _local_clusters(
    data: Sequences,
    setting: Setting,
    rng: np.random.Generator,
    *,
    at_random: bool = False,
) -> list[Array]:
    if setting.is_symbolic:
        return []
    return [
        segmentation.clusters(data, points, setting.n_states, rng, at_random=at_random)
        for points in segmentation.local_moments(data, setting.summary_of(codes=False))
    ]


def _segmentations(
    data: Sequences, setting: Setting, rng: np.random.Generator
) -> list[Array]:
    """Cut each of the longest sequences at its change points, and label no other.

    From equal slices, EM cannot give up a cut inside a long segment to place it among
    several short ones. Strokes have no change points, and classify best from slices.
    """
    if data.lengths.max() < LEAST_STAY * setting.n_states or are_strokes(data):
        return []
    guesses, ranks = [], kinds(data)
    for rank in np.unique(ranks)[:_SEGMENTED]:
        is_own = ranks == rank
        one = data.take(is_own.argmax(keepdims=True))
        segments = segmentation.best_segments(
            terms(one, setting, rng), setting.n_states
        )
        labels = np.full(len(data.frames), -1)
        labels[data.per_frame(is_own)] = np.tile(segments, is_own.sum())
        guesses.append(segmentation.overruled(labels, data))
    return guesses


def are_strokes(data: Sequences) -> bool:
    """Tell whether the sequences are short and smooth, as words and strokes are."""
    return data.n_frames <= _LONGEST_STROKE * data.weights.sum() and is_smooth(data)


def is_smooth(data: Sequences) -> bool:
    """Tell whether steps keep their direction more often than those of noise do."""
    directions = np.sign(np.diff(data.frames, axis=0))
    turns = directions[1:] * directions[:-1]
    weights = (data.per_frame(data.weights) * (data.positions >= 2))[2:]
    kept, changed = (weights @ (turns == sign).sum(axis=1) for sign in (1, -1))
    return bool(kept > _LEAST_SMOOTHNESS * (kept + changed))


def kinds(data: Sequences) -> Array:
    """Rank the sequences, the longest first, whatever their order; copies are level."""
    keys = np.column_stack([-data.lengths, data.sum(np.nansum(data.frames, axis=1))])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def terms(data: Sequences, setting: Setting, rng: np.random.Generator) -> Array:
    """Return columns whose means and variances tell states apart; NaN if missing."""
    numbers = setting.summary_of(codes=False)
    x = ((data.frames - numbers.center) / numbers.scale)[:, numbers.varies]
    # A correlation shows in the variance of a sum, and feedback in that of a step.
    columns = [x, x[:, 1:] + x[:, :-1]]
    if setting.has_memory:
        columns.append(np.diff(x, axis=0, prepend=np.nan))
        columns[-1][data.starts] = np.nan
    if setting.symbolic:
        points = segmentation.symbol_points(data, setting.summary_of(codes=True), rng)
        columns.append(np.where(points.any(axis=1, keepdims=True), points, np.nan))
    return np.hstack(columns)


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


def explore(
    data: Sequences, setting: Setting, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw a restart: the labels that fit the transitions, and those for the emission.

    EM seldom turns brief states into lasting ones, or back, so their durations are
    drawn apart from the frames. And all large samples give much the same emission, so
    it gets a random share of its frames. Both are drawn evenly on a log scale.
    """
    n_states, n_frames = setting.n_states, len(data.frames)
    if setting.is_ordered:
        path = labels = segmentation.slices(data, n_states, rng)
    else:
        longest = np.sqrt(data.lengths.max()) ** rng.uniform(0, 1.5)
        path = segmentation.runs(
            data, 1 + longest ** rng.uniform(0.5, 1, n_states), rng
        )
        guess = _local_clusters if rng.random() < 0.5 else _clusters
        guesses = guess(data, setting, rng, at_random=True) or [path]
        labels = guesses[rng.integers(len(guesses))]
    counts = np.bincount(labels + 1, minlength=n_states + 1)[labels + 1]
    least = _LEAST_DRAWN + data.n_features
    shares = np.minimum(least / counts, 1) ** rng.random()
    return path, np.where(rng.random(n_frames) < shares, labels, -1)


def most_promising(
    model: Model[Params], candidates: Sequence[Params], data: Sequences
) -> Params:
    """Return the start that a few steps of EM take furthest; the first of equals."""
    if len(candidates) == 1:
        return candidates[0]
    best, record = candidates[0], -np.inf
    for candidate in candidates:
        score = promise(model, candidate, data)
        if score > record + _LEAST_LEAD:
            best, record = candidate, score
    return best


def promise(
    model: Model[Params], params: Params, data: Sequences, n_steps: int = _TRIAL_STEPS
) -> float:
    """Return the log-likelihood per frame that a few steps of EM reach."""
    chunks = model.chunks(data)
    for _ in range(n_steps):
        parts = (model.expect(params, chunk, 0)[1] for chunk in chunks)
        params = model.maximise(params, reduce(add, parts))
    total = sum(chunk.weights @ model.score(params, chunk) for chunk in chunks)
    return float(total / (data.weights @ data.lengths))
