"""Fitting a `Labeling` to recordings that are labelled in part.

The segments' durations give the hop and the chain. Classifiers are fitted to windows of
several lengths, and score stretches that they have not seen. Those scores decide the
weight of each length, and how far the evidence is trusted against the chain.
"""

from __future__ import annotations

import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._bank.views.base import deal_folds
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments
from skdiffusion._labeler.model import Labeling, cut, step_ends, strided, window_scores
from skdiffusion._labeler.smoothing import (
    Smoother,
    duration_chain,
    learn_durations,
    learn_successors,
    learn_weights,
    with_unseen,
)
from skdiffusion._labeler.windows import (
    Examples,
    FisherRidge,
    GivenClassifier,
    Learner,
    LevelForest,
    Scale,
    WindowClassifier,
    WithFallback,
)
from skdiffusion._training.progress import collect, stage
from skdiffusion._training.workers import each

_STEPS_A_SEGMENT = 12  # in a short one, at the lower quartile of the durations
_LEAST_STEPS = 3  # in the briefest class's lowest decile; with fewer it sets the step
_MOST_STRIDE = 64  # the smoother's weights grow with its square
_FEWEST_STEPS = 400  # in all, so that few long segments still give many windows
_RECIPE: list[tuple[int, Learner, bool]] = [
    (1, LevelForest.learn, False),
    (4, LevelForest.learn, True),
    (4, FisherRidge.learn, True),
    (8, FisherRidge.learn, True),
]
"""The default views, with the widths of their windows and whether those are shifted.

The first sees the levels as they are, for classes that only exact levels tell apart.
"""
_WIDTHS = (2, 4, 8)  # that a given estimator is tried on
_N_FOLDS = 3
_N_STRETCHES = 12  # that few recordings are cut into, to be dealt to the folds
_N_WINDOWS = 2500  # that a classifier learns from; the ridge is cubic in this
_MOST_ENTRIES = 1 << 24  # in those windows
_N_STEPS, _STRETCH_STEPS = 4000, 250  # held out, in strides: in all, and in a row
_LEAST_SHARE = 0.03  # of the weights, below which a view is not worth its time
_FACTORS = np.array([0.05, 0.1, 0.2, 0.4, 0.7, 1.0])  # on the evidence


class Recording(NamedTuple):
    """Frames, and the code of each one's class, or -1."""

    frames: Array
    codes: Array

    @classmethod
    def of(cls, frames: Array, places: Array, codes: Array) -> Recording:
        """Put each code at its place; an interpolated frame has none."""
        placed = np.full(len(frames), -1)
        placed[places[codes >= 0]] = codes[codes >= 0]
        return cls(frames, placed)


class _Plan(NamedTuple):
    """A view to fit: its stride in steps, and the width of its windows in strides."""

    stride: int
    width: int
    learn: Learner
    shifts: bool


class _Stretch(NamedTuple):
    """Consecutive steps in one fold: the last frame of each, and its class or -1."""

    frames: Array
    ends: Array
    codes: Array
    fold: int


def learn(
    recordings: list[Recording],
    n_classes: int,
    estimator: BaseEstimator | None,
    seed: int,
    n_jobs: int | None,
    verbose: int,
) -> tuple[Labeling, Array, Array]:
    """Return the model, ``P(next class | class)`` and the mean durations in frames."""
    # In an order of their own, the order of X cannot matter.
    recordings = sorted(
        (recording for recording in recordings if recording.codes.max() >= 0),
        key=lambda r: (zlib.crc32(r.codes.tobytes()), r.frames.tobytes()),
    )
    classes, durations = zip(*(_segments(r.codes) for r in recordings), strict=True)
    kinds, lengths = np.concatenate(classes), np.concatenate(durations)
    if len(np.unique(kinds)) < n_classes:
        raise ValueError(
            "A class only lasts for less than the usual time between two frames. To "
            "count frames and not time, drop the dates from the index."
        )
    hop, stride = _hop_and_stride(kinds, lengths)
    successors = learn_successors(list(classes), n_classes)
    mean, variance = learn_durations(kinds, lengths)
    chain = duration_chain(successors, mean / hop, variance / hop**2)
    brevity = np.maximum(np.average(mean[kinds], weights=lengths) / mean, 1)

    recipe = [(w, partial(WithFallback.learn, f), shifts) for w, f, shifts in _RECIPE]
    if estimator is not None:
        recipe = [
            (w, partial(GivenClassifier.learn, estimator), False) for w in _WIDTHS
        ]
    plans = [_Plan(n, *view) for n in sorted({1, stride}) for view in recipe]
    widths, strides = np.array([(plan.width, plan.stride) for plan in plans]).T
    n_entries = widths.max() * stride * hop * recordings[0].frames.shape[1]
    centres = _sample(
        [r.codes for r in recordings], min(_N_WINDOWS, _MOST_ENTRIES // n_entries)
    )
    codes = np.concatenate(
        [r.codes[c] for r, c in zip(recordings, centres, strict=True)]
    )
    folds, scale = _folds(recordings), _scale(recordings)
    owners = np.concatenate([f[c] for f, c in zip(folds, centres, strict=True)])
    stretches = _stretches(recordings, folds, hop, stride)
    # A class that only one fold has cannot be recognised there, whatever the windows.
    for stretch in stretches:
        stretch.codes[~np.isin(stretch.codes, codes[owners != stretch.fold])] = -1

    def fit(plan: _Plan) -> tuple[tuple[int, WindowClassifier], list[Array]]:
        length = int(plan.width * plan.stride * hop)
        pairs = zip(recordings, centres, strict=True)
        windows = np.vstack([cut(r.frames, c + length // 2, length) for r, c in pairs])
        examples = Examples(windows, codes, owners, n_classes, _N_FOLDS, scale, seed)
        classifier, without = plan.learn(
            examples.shifted() if plan.shifts else examples
        )
        return (length, classifier), [
            window_scores(
                without(s.fold).scores,
                s.frames,
                strided(s.ends, hop, plan.stride),
                length,
                n_classes,
            ).astype(np.float32)
            for s in stretches
        ]

    fits = collect(each(fit, plans, n_jobs), verbose, "windows", len(plans))
    views, columns = zip(*fits, strict=True)
    scores = [np.stack(parts, axis=1) for parts in zip(*columns, strict=True)]
    with stage(verbose, "smoothing"):
        labels = [stretch.codes for stretch in stretches]
        smoother, kept = _smoother(scores, labels, widths, strides, chain, brevity)
    model = Labeling(hop, [views[i] for i in kept], strides[kept].tolist(), smoother)
    return model, with_unseen(successors), mean


def _hop_and_stride(codes: Array, durations: Array) -> tuple[int, int]:
    """Return the step that the briefest class needs, and how many suit most segments.

    Windows that are cut to brief events would miss slow motion in the other classes,
    so each view is fitted at both scales.
    """
    usual = min(
        np.quantile(durations, 0.25) / _STEPS_A_SEGMENT, durations.sum() / _FEWEST_STEPS
    )
    briefest = min(np.quantile(durations[codes == c], 0.1) for c in np.unique(codes))
    is_enough = briefest >= _LEAST_STEPS * usual
    hop = max(round(usual if is_enough else briefest / _STEPS_A_SEGMENT), 1)
    return hop, int(np.clip(round(usual / hop), 1, _MOST_STRIDE))


def _segments(codes: Array) -> tuple[Array, Array]:
    """Return each segment's class and duration; it lasts across unlabelled frames."""
    (known,) = np.nonzero(codes >= 0)
    (changes,) = np.nonzero(np.diff(codes[known]))
    middles = (known[changes] + known[changes + 1] + 1) // 2
    edges = np.concatenate([known[:1], middles, known[-1:] + 1])
    return codes[known[np.append(changes, -1)]], np.diff(edges)


def _scale(recordings: list[Recording]) -> Scale:
    frames = np.vstack([recording.frames for recording in recordings])
    mean, std, varies, _ = column_moments(Sequences.from_lengths(frames, [len(frames)]))
    # A feature that never varies says nothing, whatever it does later.
    return Scale(mean, np.where(varies, std, np.inf))


def _folds(recordings: list[Recording]) -> list[Array]:
    """Return each frame's fold: by recording or, if those are few, by stretch."""
    if len(recordings) >= _N_FOLDS:
        commonest = [np.bincount(r.codes[r.codes >= 0]).argmax() for r in recordings]
        pairs = zip(recordings, deal_folds(np.array(commonest), _N_FOLDS), strict=True)
        return [np.full(len(recording.codes), fold) for recording, fold in pairs]
    counts = np.cumsum(np.concatenate([r.codes >= 0 for r in recordings]))
    folds = (counts - 1).clip(0) * _N_STRETCHES // counts[-1] % _N_FOLDS
    return np.split(folds, np.cumsum([len(r.codes) for r in recordings])[:-1])


def _sample(labels: list[Array], size: int) -> list[Array]:
    """Return evenly spread places with a label; a class has the root of its share."""
    codes = np.concatenate(labels)
    counts = np.bincount(codes[codes >= 0])
    quotas = np.ceil(max(size, 1) * normalise(np.sqrt(counts))).astype(np.intp)
    is_chosen = np.zeros(len(codes), dtype=bool)
    for code in np.flatnonzero(counts):
        # The middle one of each of so many equal runs.
        size, rows = min(quotas[code], counts[code]), np.flatnonzero(codes == code)
        is_chosen[rows[(2 * np.arange(size) + 1) * len(rows) // (2 * size)]] = True
    edges = np.cumsum([len(part) for part in labels])[:-1]
    return [np.flatnonzero(part) for part in np.split(is_chosen, edges)]


def _stretches(
    recordings: list[Recording], folds: list[Array], hop: int, stride: int
) -> list[_Stretch]:
    """Return a bounded sample of the stretches, spread evenly over the classes."""
    stretches = []
    for (frames, codes), fold in zip(recordings, folds, strict=True):
        ends = step_ends(len(frames), hop)
        # A step has the class of its middle frame, or else of any that is labelled.
        own = cut(codes[:, None], ends, hop)[..., 0]
        labels = np.where(own[:, hop // 2] >= 0, own[:, hop // 2], own.max(axis=1))
        steps = np.arange(len(ends))
        is_edge = np.diff(fold[ends]) | np.diff(steps // (_STRETCH_STEPS * stride))
        stretches += [
            _Stretch(frames, ends[part], labels[part], int(fold[ends[part[0]]]))
            for part in np.split(steps, np.flatnonzero(is_edge) + 1)
            if labels[part].max() >= 0
        ]
    known = [stretch.codes[stretch.codes >= 0] for stretch in stretches]
    counts = np.bincount(np.concatenate(known))
    rarity = np.array([np.sum(1 / counts[part]) for part in known])
    # In a random order but a fixed one, where a rare class brings a stretch forward.
    keys = np.random.default_rng(0).exponential(size=len(rarity)) / rarity
    order = np.argsort(keys)
    totals = np.cumsum([len(stretches[index].ends) for index in order])
    n_kept = np.searchsorted(totals, _N_STEPS * stride) + 1
    return [stretches[index] for index in order[:n_kept]]


def _smoother(
    scores: list[Array],
    labels: list[Array],
    widths: Array,
    strides: Array,
    chain: tuple[Array, Array],
    brevity: Array,
) -> tuple[Smoother, Array]:
    """Weigh the views on out-of-fold scores; return the smoother and those it uses."""
    n_lags = (widths * strides).max()
    # One recording, in which steps without frames part the stretches.
    joined = np.vstack([np.pad(s, [(0, n_lags), (0, 0), (0, 0)]) for s in scores])
    codes = np.hstack([np.pad(c, (0, n_lags), constant_values=-1) for c in labels])
    (steps,) = _sample([codes], _N_STEPS)
    weights, bias = learn_weights(joined, steps, codes[steps], widths, strides)
    totals = weights.sum(axis=1) * strides
    is_used = totals >= _LEAST_SHARE * totals.sum(axis=1, keepdims=True)
    (kept,) = np.nonzero(is_used.any(axis=0))
    smoother = Smoother(weights[..., kept], bias, np.ones_like(bias), *chain)
    counts = np.bincount(codes[codes >= 0])
    # What keeps similar, long classes from flickering would erase a brief event. So
    # a class that lasts an nth as long as a usual frame's gets n times the factor.
    candidates = np.minimum(np.outer(_FACTORS, brevity), 1)

    def brier_scores(part: Array, truth: Array) -> Array:
        """Return the error under each row of factors, weighted as `_sample` draws."""
        evidence = [smoother.tempered(f).evidence(part[:, kept]) for f in candidates]
        (known,) = np.nonzero(truth >= 0)
        errors = smoother.smooth_evidence(np.array(evidence))
        errors[:, known, truth[known]] -= 1
        return np.square(errors).sum(axis=2)[:, known] @ counts[truth[known]] ** -0.5

    errors = sum(map(brier_scores, scores, labels))
    return smoother.tempered(candidates[np.argmin(errors) if steps.size else -1]), kept
