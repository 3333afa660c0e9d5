"""Classifiers of windows.

Each takes ``windows`` of shape (n_windows, n_frames, n_features), in the units of X and
with NaN where an entry is missing. It gives scores of shape (n_windows, n_classes) on
the scale of log probabilities, for the class at the window's centre.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy.sparse import csr_array, vstack
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.trajectories import as_sequences
from skdiffusion._core.fisher.patches import PatchKind, PatchScores
from skdiffusion._core.fisher.ridge import dual_without, whitener
from skdiffusion._core.numerics.tables import add_leaves, indicators
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.forms import frames_first
from skdiffusion._persistence import stored_as

_PATCH_KINDS = (PatchKind("levels", 3, 12), PatchKind("outline", 9, 12))
_RIDGE = 0.3  # for scores of unit length
_RIDGE_GAIN = 8.0  # from a regression on indicators to about log probabilities
_N_TREES = 24  # for each fold
_TRIED_SHARE = 0.3  # of the summaries, at each split
_MOST_LEAVES = 256  # bounds the stored size
_LEAST_PROBABILITY = 0.02  # no classifier of windows rules a class out
_LOSS_RATE = 0.15  # the chance of each further feature to be lost with the first
_MOST_DEVIATIONS = 1e6  # a wilder value would overflow in float32

Trained: TypeAlias = "tuple[WindowClassifier, Callable[[int], WindowClassifier]]"
"""A classifier, and a function that gives one trained without the numbered fold."""
Learner: TypeAlias = "Callable[[Examples], Trained]"


class WindowClassifier(Protocol):
    """What the labeler asks of a fitted classifier of windows."""

    def scores(self, windows: Array) -> Array:
        """Return a score for each window and class."""


class Examples(NamedTuple):
    """Training windows, the class and the fold of each, and the scale of X."""

    windows: Array
    codes: Array
    folds: Array
    n_classes: int
    n_folds: int
    scale: Scale
    seed: int

    def training_sets(self) -> list[Array]:
        """Return the rows outside each fold, or all where that would leave none."""
        outside = (self.folds != fold for fold in range(self.n_folds))
        return [np.flatnonzero(rows if rows.any() else ~rows) for rows in outside]

    def shifted(self) -> Examples:
        """Move each window by as much as another of its class lies off their mean.

        Levels vary with the subject and the day, and few recordings show only a few
        of them. Once their variance is doubled, a narrow margin is not relied on.
        """
        levels = self.scale.standardise(self.windows).mean(axis=1)
        rng, shifts = np.random.default_rng(self.seed), np.zeros_like(levels)
        for code in np.unique(self.codes):
            rows = self.codes == code
            shifts[rows] = rng.permutation(levels[rows] - levels[rows].mean(axis=0))
        shifts *= rng.choice([-1, 1], (len(shifts), 1))
        units = np.nan_to_num(self.scale.std, posinf=0.0)
        return self._replace(windows=self.windows + (shifts * units)[:, None])

    def with_lost_features(self) -> Examples:
        """Blank some of the varying features of each window, but never all or none."""
        rng, varies = np.random.default_rng(self.seed), np.isfinite(self.scale.std)
        n_windows, n_varying = len(self.windows), varies.sum()
        n_lost = 1 + rng.binomial(n_varying - 2, _LOSS_RATE, (n_windows, 1))
        is_lost = np.zeros((n_windows, len(varies)), dtype=bool)
        is_lost[:, varies] = rng.permuted(np.arange(n_varying) < n_lost, axis=1)
        return self._replace(windows=np.where(is_lost[:, None], np.nan, self.windows))


@stored_as("window scale")
class Scale(NamedTuple):
    """The mean and the standard deviation of each feature."""

    mean: Array
    std: Array

    def standardise(self, windows: Array) -> Array:
        """Standardise, and fill each gap from within its window or else by the mean."""
        values = ((windows - self.mean) / self.std).clip(
            -_MOST_DEVIATIONS, _MOST_DEVIATIONS
        )
        missing = np.isnan(values)
        if not missing.any():
            return np.asarray(values)
        places = np.arange(values.shape[1])[:, None]
        first = missing.argmin(axis=1)[:, None]
        latest = np.maximum.accumulate(np.where(missing, first, places), axis=1)
        return np.nan_to_num(np.take_along_axis(values, latest, axis=1))


@stored_as("window ridge")
@dataclass(frozen=True, eq=False)
class FisherRidge:
    """Ridge regression on the Fisher scores of patches, for a class in the motion."""

    scale: Scale
    patches: PatchScores
    coef: Array
    intercept: Array

    @classmethod
    def learn(cls, examples: Examples) -> Trained:
        """Solve in the dual, where all folds share one factorisation."""
        paths = as_sequences(examples.scale.standardise(examples.windows))
        patches = PatchScores.learn(paths, examples.seed, kinds=_PATCH_KINDS)
        design = _whole_scores(patches, paths)
        white = whitener(design @ design.T + 1, _RIDGE)
        targets = indicators(examples.codes, examples.n_classes).T.astype(np.float32)
        dual = white.T @ (white @ (_RIDGE_GAIN * targets))

        def of(dual: Array) -> FisherRidge:
            return cls(examples.scale, patches, design.T @ dual, dual.sum(axis=0))

        @cache
        def without(fold: int) -> FisherRidge:
            block = np.setdiff1d(np.arange(len(dual)), examples.training_sets()[fold])
            return of(dual_without(white, dual, block))

        return of(dual), without

    def scores(self, windows: Array) -> Array:
        """Return a score for each window and class."""
        paths = as_sequences(self.scale.standardise(windows))
        return _whole_scores(self.patches, paths) @ self.coef + self.intercept


@stored_as("window forest")
@dataclass(frozen=True, eq=False)
class LevelForest:
    """Extremely randomised trees on summaries of windows, for a class in the level.

    The nodes of all trees are kept as arrays, which open under any scikit-learn and
    score a single window quickly.

    Attributes
    ----------
    roots : ndarray of shape (n_trees,)
    feature, threshold : ndarray of shape (n_nodes,)
    children : ndarray of shape (n_nodes, 2)
        A leaf is its own child.
    shares : tuple
        Those of the classes in each leaf: the `data`, `indices` and `indptr` of a
        sparse matrix of shape (n_nodes, n_classes).
    """

    scale: Scale
    roots: Array
    feature: Array
    threshold: Array
    children: Array
    shares: tuple[Array, Array, Array]
    n_classes: int

    @classmethod
    def learn(cls, examples: Examples) -> Trained:
        """Grow trees without each fold in turn; together they are the forest."""
        design = _summaries(examples.scale.standardise(examples.windows))
        roots, nodes, leaves, n_nodes = [], [], [], 0
        for fold, rows in enumerate(examples.training_sets()):
            forest = ExtraTreesClassifier(
                _N_TREES,
                max_features=_TRIED_SHARE,
                max_leaf_nodes=_MOST_LEAVES,
                random_state=examples.seed + fold,
            ).fit(design[rows], examples.codes[rows])
            for tree in (member.tree_ for member in forest.estimators_):
                children = np.column_stack([tree.children_left, tree.children_right])
                itself = np.arange(tree.node_count)[:, None]
                children = n_nodes + np.where(children < 0, itself, children)
                shares = np.zeros((tree.node_count, examples.n_classes), np.float32)
                shares[:, forest.classes_] = tree.value[:, 0]
                leaves.append(csr_array(shares * (tree.children_left < 0)[:, None]))
                nodes.append((tree.feature.clip(0), tree.threshold, children))
                roots.append(n_nodes)
                n_nodes += tree.node_count
        feature, threshold, children = map(np.concatenate, zip(*nodes, strict=True))
        table = vstack(leaves, format="csr")
        whole = cls(
            examples.scale,
            np.array(roots),
            feature,
            threshold,
            children,
            (table.data, table.indices, table.indptr),
            examples.n_classes,
        )
        parts = [replace(whole, roots=r) for r in whole.roots.reshape(-1, _N_TREES)]
        return whole, parts.__getitem__

    def scores(self, windows: Array) -> Array:
        """Return a score for each window and class."""
        design = _summaries(self.scale.standardise(windows))
        trees = self.roots, self.feature, self.threshold, self.children
        shares = np.zeros((len(design), self.n_classes), np.float32)
        add_leaves(design, *trees, *self.shares, shares)
        return np.log(shares / len(self.roots) + _LEAST_PROBABILITY)


@stored_as("window fallback")
@dataclass(frozen=True, eq=False)
class WithFallback:
    """A classifier of complete windows, and one for windows that have lost a feature.

    The second learns from the same windows with features blanked at random, and so it
    estimates ``P(class | the other features)``. The first would believe the mean that
    fills the blank. One classifier for both jobs did each of them worse.
    """

    scale: Scale
    complete: WindowClassifier
    fallback: WindowClassifier

    @classmethod
    def learn(cls, learner: Learner, examples: Examples) -> Trained:
        """Fit both; the fallback on half the windows, which costs about a point."""
        complete, without = learner(examples)
        if np.isfinite(examples.scale.std).sum() < 2:
            return complete, without
        windows, codes = examples.windows[::2], examples.codes[::2]
        half = examples._replace(
            windows=windows, codes=codes, folds=0 * codes, n_folds=1
        )
        fallback, _ = learner(half.with_lost_features())
        return cls(examples.scale, complete, fallback), without

    def scores(self, windows: Array) -> Array:
        """Return a score for each window and class."""
        is_lost = np.isnan(windows).all(axis=1) & np.isfinite(self.scale.std)
        lacks = is_lost.any(axis=1)
        parts = [
            classifier.scores(windows[rows])
            for classifier, rows in [(self.complete, ~lacks), (self.fallback, lacks)]
            if rows.any()
        ]
        return np.vstack(parts)[lacks.argsort(kind="stable").argsort()]


@stored_as("window estimator")
@dataclass(frozen=True, eq=False)
class GivenClassifier:
    """The user's classifier of sequences, fitted to the codes of the classes."""

    estimator: BaseEstimator
    n_classes: int

    @classmethod
    def learn(cls, template: BaseEstimator, examples: Examples) -> Trained:
        """Fit a clone without each fold, and one to all windows."""

        def fit(rows: Array) -> GivenClassifier:
            codes = examples.codes[rows]
            estimator = clone(template) if np.ptp(codes) else DummyClassifier()
            windows = frames_first(examples.windows[rows])
            return cls(estimator.fit(windows, codes), examples.n_classes)

        parts = [fit(rows) for rows in examples.training_sets()]
        return fit(np.arange(len(examples.codes))), parts.__getitem__

    def scores(self, windows: Array) -> Array:
        """Return a score for each window and class."""
        estimator, shares = self.estimator, np.zeros((len(windows), self.n_classes))
        if hasattr(estimator, "predict_proba"):
            shares[:, estimator.classes_] = estimator.predict_proba(windows)
        else:
            shares[np.arange(len(windows)), estimator.predict(windows)] = 1.0
        return np.log(shares + _LEAST_PROBABILITY)


def _whole_scores(patches: PatchScores, paths: Sequences) -> Array:
    """Return the scores of whole windows, at unit length; their slices add little."""
    edges = np.cumsum(patches.group_sizes)[:-1]

    def of_chunk(chunk: Sequences) -> Array:
        groups = np.split(patches.transform(chunk), edges, axis=1)[::2]
        return np.hstack(groups) / np.float32(np.sqrt(len(groups)))

    return np.vstack(list(paths.map(of_chunk)))


def _summaries(windows: Array) -> Array:
    """Return each feature's level and, given several frames, its spread and trend."""
    values = np.ascontiguousarray(windows.swapaxes(0, 1), dtype=np.float32)
    half = len(values) // 2
    if half == 0:
        return values[0]
    # Python's sum adds in the same order however many windows there are.
    mean = sum(values) / len(values)
    spread = sum(abs(values - mean)) / len(values)
    roughness = sum(abs(np.diff(values, axis=0))) / len(values)
    trend = sum(values[-half:] - values[:half]) / half
    return np.hstack([mean, values.min(0), values.max(0), spread, roughness, trend])
