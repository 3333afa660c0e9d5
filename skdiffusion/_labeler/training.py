"""Fitting a `Labeling` to recordings that are labelled in part.

The segments' durations give the hop and the chain. Classifiers are fitted to windows of
several lengths, and score stretches that they have not seen. Those scores decide the
weight of each length, and how far the evidence is trusted against the chain.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import indicators, normalise
from skdiffusion._labeler.model import Labeling, cut, step_ends, window_scores
from skdiffusion._labeler.smoothing import (
    Smoother,
    duration_chain,
    learn_durations,
    learn_successors,
    learn_weights,
)
from skdiffusion._labeler.windows import (
    Examples,
    FisherRidge,
    GivenClassifier,
    HeldOut,
    LevelForest,
    Scale,
    WindowClassifier,
)
from skdiffusion._training.progress import collect, stage
from skdiffusion._training.workers import each

Learner: TypeAlias = Callable[[Examples], tuple[WindowClassifier, HeldOut]]

_STEPS_A_SEGMENT = 12  # in a short one, at the lower quartile of the durations
_FEWEST_STEPS = 400  # in all, so that few long segments still give many windows
_RECIPE: list[tuple[int, Learner]] = [
    (1, LevelForest.learn),
    (4, lambda examples: LevelForest.learn(examples.shifted())),
    (4, lambda examples: FisherRidge.learn(examples.shifted())),
    (8, lambda examples: FisherRidge.learn(examples.shifted())),
]
"""The default views, with the widths of their windows in steps.

The first sees the levels as they are, for classes that only exact levels tell apart.
"""
_WIDTHS = (2, 4, 8)  # that a given estimator is tried on
_N_FOLDS = 3
_N_STRETCHES = 12  # that few recordings are cut into, to be dealt to the folds
_N_WINDOWS = 2500  # that a classifier learns from; the ridge is cubic in this
_MOST_ENTRIES = 1 << 24  # in those windows
_N_STEPS, _STRETCH_STEPS = 4000, 250  # that are scored held out: in all, and in a row
_LEAST_SHARE = 0.03  # of the weights, below which a view is not worth its time
_FACTORS = (0.05, 0.1, 0.2, 0.4, 0.7, 1.0)  # on the evidence


class Recording(NamedTuple):
    """Frames, and the code of each one's class, or -1."""

    frames: Array
    codes: Array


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
    lengths = np.concatenate(durations)
    hop = min(
        np.quantile(lengths, 0.25) / _STEPS_A_SEGMENT, lengths.sum() / _FEWEST_STEPS
    )
    hop = max(round(hop), 1)
    successors = learn_successors(list(classes), n_classes)
    mean, variance = learn_durations(np.concatenate(classes), lengths)
    chain = duration_chain(successors, mean / hop, variance / hop**2)

    recipe = _RECIPE
    if estimator is not None:
        recipe = [(w, partial(GivenClassifier.learn, estimator)) for w in _WIDTHS]
    widths, folds = np.array([width for width, _ in recipe]), _folds(recordings)
    n_entries = widths.max() * hop * recordings[0].frames.shape[1]
    centres = _centres(recordings, min(_N_WINDOWS, _MOST_ENTRIES // n_entries))
    codes = np.concatenate(
        [r.codes[c] for r, c in zip(recordings, centres, strict=True)]
    )
    owners = np.concatenate([f[c] for f, c in zip(folds, centres, strict=True)])
    scale = _scale(recordings)
    stretches = _stretches(recordings, folds, hop)
    # A class that only one fold has cannot be recognised there, whatever the windows.
    for stretch in stretches:
        stretch.codes[~np.isin(stretch.codes, codes[owners != stretch.fold])] = -1

    def fit(view: tuple[int, Learner]) -> tuple[WindowClassifier, list[Array]]:
        length, pairs = view[0] * hop, zip(recordings, centres, strict=True)
        windows = np.vstack([cut(r.frames, c + length // 2, length) for r, c in pairs])
        examples = Examples(windows, codes, owners, n_classes, _N_FOLDS, scale, seed)
        classifier, held_out = view[1](examples)
        return classifier, [
            window_scores(
                lambda x, fold=s.fold: held_out(x, fold),  # type: ignore[misc]
                s.frames,
                s.ends,
                length,
                n_classes,
            )
            for s in stretches
        ]

    fits = collect(each(fit, recipe, n_jobs), verbose, "windows", len(recipe))
    classifiers, columns = zip(*fits, strict=True)
    scores = [np.stack(views, axis=1) for views in zip(*columns, strict=True)]
    with stage(verbose, "smoothing"):
        smoother, kept = _smoother(scores, [s.codes for s in stretches], widths, chain)
    views = [(int(widths[index] * hop), classifiers[index]) for index in kept]
    return Labeling(hop, views, smoother), successors, mean


def _segments(codes: Array) -> tuple[Array, Array]:
    """Return each segment's class and duration; it lasts across unlabelled frames."""
    (known,) = np.nonzero(codes >= 0)
    (changes,) = np.nonzero(np.diff(codes[known]))
    middles = (known[changes] + known[changes + 1] + 1) // 2
    edges = np.concatenate([known[:1], middles, known[-1:] + 1])
    return codes[known[np.append(changes, -1)]], np.diff(edges)


def _scale(recordings: list[Recording]) -> Scale:
    frames = np.vstack([recording.frames for recording in recordings])
    seen = ~np.isnan(frames)
    counts = seen.sum(axis=0).clip(1)
    mean = frames.sum(axis=0, where=seen) / counts
    std = np.sqrt(np.square(frames - mean).sum(axis=0, where=seen) / counts)
    # A feature that never varies says nothing, whatever it does later.
    varies = np.fmax.reduce(frames) > np.fmin.reduce(frames)
    return Scale(mean, np.where(varies, std, np.inf))


def _folds(recordings: list[Recording]) -> list[Array]:
    """Return each frame's fold: by recording or, if those are few, by stretch."""
    if len(recordings) >= _N_FOLDS:
        # Dealt in the order of their commonest class, every fold gets each class.
        commonest = [np.bincount(r.codes[r.codes >= 0]).argmax() for r in recordings]
        ranks = np.argsort(np.argsort(commonest, kind="stable"))
        pairs = zip(recordings, ranks % _N_FOLDS, strict=True)
        return [np.full(len(recording.codes), fold) for recording, fold in pairs]
    counts = np.cumsum(np.concatenate([r.codes >= 0 for r in recordings]))
    folds = (counts - 1).clip(0) * _N_STRETCHES // counts[-1] % _N_FOLDS
    return np.split(folds, np.cumsum([len(r.codes) for r in recordings])[:-1])


def _centres(recordings: list[Recording], n_windows: int) -> list[Array]:
    """Return evenly spread labelled frames; a class has the root of its share."""
    codes = np.concatenate([recording.codes for recording in recordings])
    counts = np.bincount(codes[codes >= 0])
    quotas = np.ceil(max(n_windows, 1) * normalise(np.sqrt(counts))).astype(np.intp)
    is_chosen = np.zeros(len(codes), dtype=bool)
    for code, quota in enumerate(quotas):
        is_chosen[np.flatnonzero(codes == code)[_spread(counts[code], quota)]] = True
    edges = np.cumsum([len(recording.codes) for recording in recordings])[:-1]
    return [np.flatnonzero(part) for part in np.split(is_chosen, edges)]


def _spread(n_items: int, most: int) -> Array:
    """Return the indices of at most so many evenly spaced items."""
    n_kept = min(n_items, most)
    return (2 * np.arange(n_kept) + 1) * n_items // (2 * n_kept)


def _stretches(
    recordings: list[Recording], folds: list[Array], hop: int
) -> list[_Stretch]:
    """Return a bounded sample of the stretches that have labels."""
    stretches = []
    for (frames, codes), fold in zip(recordings, folds, strict=True):
        ends = step_ends(len(frames), hop)
        # A step has the class of its middle frame, or else of any that is labelled.
        own = cut(codes[:, None], ends, hop)[..., 0]
        labels = np.where(own[:, hop // 2] >= 0, own[:, hop // 2], own.max(axis=1))
        steps = np.arange(len(ends))
        is_edge = np.diff(fold[ends]) | np.diff(steps // _STRETCH_STEPS)
        stretches += [
            _Stretch(frames, ends[part], labels[part], int(fold[ends[part[0]]]))
            for part in np.split(steps, np.flatnonzero(is_edge) + 1)
            if labels[part].max() >= 0
        ]
    n_steps = sum(len(stretch.ends) for stretch in stretches)
    n_kept = -(-len(stretches) * _N_STEPS // n_steps)
    return [stretches[index] for index in _spread(len(stretches), n_kept)]


def _smoother(
    scores: list[Array], labels: list[Array], widths: Array, chain: tuple[Array, Array]
) -> tuple[Smoother, Array]:
    """Weigh the views on held-out scores; return the smoother and the views it uses."""
    n_lags, n_classes = widths.max(), scores[0].shape[-1]
    # One recording, in which steps without frames part the stretches.
    joined = np.vstack([np.pad(s, [(0, n_lags), (0, 0), (0, 0)]) for s in scores])
    codes = np.hstack([np.pad(c, (0, n_lags), constant_values=-1) for c in labels])
    (known,) = np.nonzero(codes >= 0)
    lagged = joined[known + np.arange(n_lags)[:, None]].transpose(0, 2, 3, 1)
    log_prior = np.log(normalise(np.bincount(codes[known], minlength=n_classes) + 1.0))
    weights, bias = learn_weights(lagged, codes[known], widths, log_prior)
    totals = weights.sum(axis=1)
    is_used = totals >= _LEAST_SHARE * totals.sum(axis=1, keepdims=True)
    (kept,) = np.nonzero(is_used.any(axis=0))
    smoother = Smoother(weights[..., kept], bias, *chain)

    def brier_score(factor: float) -> float:
        candidate = smoother.tempered(factor)
        errors = (
            candidate.smooth(part[:, kept])[truth >= 0]
            - indicators(truth[truth >= 0], n_classes).T
            for part, truth in zip(scores, labels, strict=True)
        )
        return float(sum(np.square(error).sum() for error in errors))

    factor = min(_FACTORS, key=brier_score) if known.size else 1.0
    return smoother.tempered(factor), kept
