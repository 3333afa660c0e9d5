"""The view of sparse series: logistic regression on what was measured, and when.

Nothing is interpolated. Each value is replaced by its rank among the training values of
its channel, and each channel of a sequence is reduced to the `STATISTICS`. Those are
ranked in their turn, so neither units nor outliers matter, of values or of time.

A Gaussian process classifies the scores of those `Measurements`. Its kernel is a linear
one plus a radial one, which lets channels interact; the latter is expanded on a few
landmarks (Nystroem's method), so the cost is linear in the number of sequences.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, ndtri
from sklearn.metrics.pairwise import rbf_kernel

from skdiffusion._bank.views.base import (
    Batch,
    Learned,
    TrainingSet,
    least_of_each,
    with_new_classes,
)
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import measured_part
from skdiffusion._core.features.profiles import ranks
from skdiffusion._core.features.sensors import is_sparse
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile
from skdiffusion._persistence import stored_as

STATISTICS = (
    *("first", "last", "least", "greatest", "early", "middle", "late", "change"),
    *("count", "mean time", "last time", "longest wait"),
)
"""Eight of a channel's values, and four of the times at which it was measured."""

_LEVELS = (np.arange(64) + 0.5) / 64  # the outermost are 2.4 standard deviations out
_SLICES = np.array([0.0, 0.5, 1.0])  # their centres, as shares of a sequence's duration
_SLICE_REACH = 1 / 6  # over this share of the duration, a weight falls by a factor of e
_DECIMALS = 6  # statistics that differ only by rounding must share a rank
_BEND = 0.35  # the size of a squared score: an effect is expected to be mostly monotone
_PRESENCE = 3.0  # one flag stands for the whole channel, so it outweighs a statistic

_N_FOLDS = 5
_GAINS = (0.5, 1.0, 2.0, 4.0, 8.0)  # the scale of the design, so of the logits' prior
_RELEVANCE_PRIOR = 0.1  # draws a factor to one, as this share of a channel would
_N_LANDMARKS = 256  # more gain nothing on thousands of hospital stays
_LINEAR, _RADIAL = 0.5, 1.5  # the size of each kernel's columns
_JITTER = 1e-4  # keeps landmarks that are nearly alike from being told apart

_RANK = 128
_BLOCK_ROWS = 512  # join the curvature at a time; the cost is cubic in this
_PSEUDO_COUNT = 0.5  # gives a share to a class that has no row yet
_TOL = 1e-7  # the relative gain at which to stop: all that a float32 design resolves


def knots_of(table: Array, weights: Array) -> Array:
    """Return each column's weighted quantiles, NaN apart, as one row of the result."""
    knots = np.zeros((table.shape[1], len(_LEVELS)))
    for row, column in zip(knots, table.T, strict=True):
        known = np.flatnonzero(~np.isnan(column))
        if known.size:
            order = known[np.argsort(column[known])]
            cumulated = np.cumsum(weights[order])
            row[:] = column[order[np.searchsorted(cumulated, _LEVELS * cumulated[-1])]]
    return knots


def ranked(table: Array, knots: Array) -> Array:
    """Return each entry's level among its column's quantiles; ties get their middle."""
    levels = np.full(table.shape, np.nan)
    for rank, column, row in zip(levels.T, table.T, knots, strict=True):
        known = ~np.isnan(column)
        from_above = np.interp(column[known], row, _LEVELS)
        from_below = np.interp(-column[known], -row[::-1], _LEVELS[::-1])
        rank[known] = (from_above + from_below) / 2
    return levels


def statistics(data: Sequences) -> Array:
    """Return the `STATISTICS` of sequences that have times.

    Returns
    -------
    ndarray of shape (n_sequences, n_channels, n_statistics)
        NaN where a sequence lacks the channel. "early", "middle" and "late" are means
        in soft slices of the duration. "change" is the mean absolute difference between
        neighbouring values. Waits include those at either end. Times are shares of the
        duration, except for "last time".
    """
    n_channels = data.frames.shape[1]
    result = np.full((len(data), n_channels, len(STATISTICS)), np.nan)
    channels, rows = np.nonzero(~np.isnan(data.frames.T))
    values, times = data.frames[rows, channels], data.clock[rows]
    owners = data.per_frame(np.arange(len(data)))[rows]
    durations = data.clock[data.lasts]
    progress = times / np.where(durations > 0, durations, 1.0)[owners]

    # A run is the measurements of one channel in one sequence, in the order of time.
    _, first, counts = np.unique(
        channels * len(data) + owners, return_index=True, return_counts=True
    )
    last = first + counts - 1
    changes = np.abs(values - np.roll(values, 1))
    waits = progress - np.roll(progress, 1)
    changes[first], waits[first] = 0.0, progress[first]
    slices = np.exp(-np.abs(progress[:, None] - _SLICES) / _SLICE_REACH)
    result[owners[first], channels[first]] = np.column_stack(
        [
            values[first],
            values[last],
            np.minimum.reduceat(values, first),
            np.maximum.reduceat(values, first),
            np.add.reduceat(slices * values[:, None], first)
            / np.add.reduceat(slices, first),
            np.add.reduceat(changes, first) / np.maximum(counts - 1, 1),
            counts,
            np.add.reduceat(progress, first) / counts,
            times[last],
            np.maximum(np.maximum.reduceat(waits, first), 1 - progress[last]),
        ]
    )
    return result


@stored_as("measurements")
@dataclass(frozen=True)
class Measurements:
    """The distributions of the training measurements, and of their statistics.

    Attributes
    ----------
    duration : float
        The median of the sequences that have one: the unit of time.
    value_knots : ndarray of shape (n_channels, n_levels)
    statistic_knots : ndarray of shape (n_channels * n_statistics, n_levels)
    """

    duration: float
    value_knots: Array
    statistic_knots: Array

    @classmethod
    def learn(cls, data: Sequences) -> Self:
        """Measure the training data."""
        parts = data.map(measured_part)
        durations = np.concatenate([part.clock[part.lasts] for part in parts])
        duration = weighted_quantile(durations, data.weights * (durations > 0)) or 1.0
        knots = knots_of(data.frames, data.per_frame(data.weights))
        table = _table(data, duration, knots)
        return cls(duration, knots, knots_of(table, data.weights))

    def scores(self, data: Sequences) -> Array:
        """Describe each channel of each sequence.

        Returns
        -------
        ndarray of shape (n_sequences, n_channels, 2 * n_statistics + 1)
            Each statistic is made standard normal, ``z``. Then ``z`` and ``z**2 - 1``
            are its Fisher scores, for the mean and the variance; both are zero for a
            channel that was not measured. The last entry marks one that was.
        """
        table = _table(data, self.duration, self.value_knots)
        normal = ndtri(ranked(table, self.statistic_knots), dtype=np.float32)
        normal = normal.reshape(len(data), -1, len(STATISTICS))
        presence = np.float32(_PRESENCE) * ~np.isnan(normal[:, :, :1])
        scores = np.dstack([normal, _BEND * (normal**2 - 1), presence])
        return np.nan_to_num(scores, copy=False)


def _table(data: Sequences, duration: float, knots: Array) -> Array:
    """Return a row of the statistics of each sequence's ranked values."""

    def of_chunk(chunk: Sequences) -> Array:
        chunk = measured_part(chunk)
        levels, times = ranked(chunk.frames, knots), chunk.clock / duration
        return statistics(replace(chunk, frames=levels, times=times))

    return np.vstack(list(data.map(of_chunk))).reshape(len(data), -1).round(_DECIMALS)


@stored_as("measurement basis")
@dataclass(frozen=True)
class Basis:
    """From scores to the design of the regression.

    Attributes
    ----------
    mean, scale : ndarray of shape (n_channels, n_scores)
        The scale is larger for relevant scores, and gives rows a mean square of one.
    landmarks : ndarray of shape (n_landmarks, n_channels * n_scores)
    whitening : ndarray of shape (n_landmarks, n_landmarks)
        An inverse square root of the radial kernel among the landmarks.
    """

    mean: Array
    scale: Array
    landmarks: Array
    whitening: Array

    @classmethod
    def learn(cls, scores: Array, targets: Array) -> Self:
        """Weigh the scores by their relevance, and take evenly spaced landmarks."""
        mean = np.average(scores, axis=0, weights=targets.sum(axis=1))
        centred = scores - mean.astype(scores.dtype)
        scale = _relevance(centred, targets)
        landmarks = _flat(centred[:: -(-len(scores) // _N_LANDMARKS)], scale)
        gram = rbf_kernel(landmarks.astype(np.float64), gamma=0.5)
        root = np.linalg.cholesky(gram + _JITTER * np.eye(len(gram)))
        return cls(mean, scale, landmarks, np.linalg.inv(root).T)

    def design(self, scores: Array) -> Array:
        """Return a constant and the columns of both kernels, as precise as `scores`."""
        dtype = scores.dtype
        points = _flat(scores - self.mean.astype(dtype), self.scale)
        radial = rbf_kernel(points, self.landmarks, gamma=0.5) @ self.whitening
        columns = [np.ones((len(points), 1)), _LINEAR * points, _RADIAL * radial]
        return np.hstack(columns, dtype=dtype)


@stored_as("logistic")
@dataclass(frozen=True)
class Logistic:
    """Multinomial logistic regression that can go on learning without its old data.

    A row ``x`` of the design has the probabilities ``softmax(x @ coef + log share)``,
    where ``share`` is each class's part of the data. So ``x @ coef`` is a
    log-likelihood ratio. Every coefficient has a standard normal prior: the design's
    scale sets the strength of the fit. ``targets``, of shape (n_rows, n_classes), holds
    the weight with which each row was seen in each class.

    The loss of earlier rows is kept as a parabola (Laplace's approximation). All
    classes share its curvature, which is a matrix of low rank plus a diagonal.

    Attributes
    ----------
    coef : ndarray of shape (n_columns, n_classes)
    counts : ndarray of shape (n_classes,)
    factor : ndarray of shape (rank, n_columns)
    diagonal : ndarray of shape (n_columns,)
        The curvature is ``factor.T @ factor + diag(diagonal)``.
    """

    coef: Array
    counts: Array
    factor: Array
    diagonal: Array

    @classmethod
    def blank(cls, n_columns: int, n_classes: int) -> Self:
        """Return the model that has seen nothing."""
        coef, factor = np.zeros((n_columns, n_classes)), np.zeros((0, n_columns))
        return cls(coef, np.zeros(n_classes), factor, np.zeros(n_columns))

    def log_proba(self, design: Array) -> Array:
        """Return the log probability of each class for each row."""
        logits = design @ self.coef.astype(design.dtype)
        return np.asarray(log_softmax(logits + _log_shares(self.counts), axis=1))

    def curvatures(self, design: Array, targets: Array) -> Array:
        """Return the second derivative of each row's loss, averaged over directions."""
        impurity = 1 - np.exp(2 * self.log_proba(design)).sum(axis=1)
        n_directions = max(len(self.counts) - 1, 1)
        return np.asarray(targets.sum(axis=1) * impurity.clip(0) / n_directions)

    def fitted(self, design: Array, targets: Array, past_weight: float = 1.0) -> Self:
        """Return the posterior mode. It cannot learn further: see `updated`."""
        counts = past_weight * self.counts + targets.sum(axis=0)
        weights = targets.sum(axis=1, keepdims=True)

        def loss(flat: Array) -> tuple[float, Array]:
            coef = flat.reshape(self.coef.shape)
            log_proba = replace(self, coef=coef, counts=counts).log_proba(design)
            errors = (weights * np.exp(log_proba) - targets).astype(design.dtype)
            # At the old mode, the slope of the old loss cancelled that of the prior.
            step = coef - self.coef
            pull = self.factor.T @ (self.factor @ step) + self.diagonal[:, None] * step
            past = np.vdot(step, pull / 2 - self.coef)
            value = flat @ flat / 2 + past_weight * past - np.vdot(targets, log_proba)
            slope = coef + past_weight * (pull - self.coef) + design.T @ errors
            return float(value), slope.ravel()

        best = minimize(loss, self.coef.ravel(), jac=True, method="L-BFGS-B", tol=_TOL)
        return replace(self, coef=best.x.reshape(self.coef.shape), counts=counts)

    def updated(self, design: Array, targets: Array, past_weight: float = 1.0) -> Self:
        """Return the posterior mode, with the new rows added to the curvature."""
        model = self.fitted(design, targets, past_weight)
        roots = np.sqrt(model.curvatures(design, targets))[:, None]
        factor = np.sqrt(past_weight) * self.factor
        diagonal = past_weight * self.diagonal
        for start in range(0, len(design), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            rows = np.vstack([factor, roots[block] * design[block]])
            rows = np.linalg.eigh(rows @ rows.T)[1].T @ rows  # from weak to strong
            factor = rows[-_RANK:]
            diagonal = diagonal + (rows[:-_RANK] ** 2).sum(axis=0)
        return replace(model, factor=factor.astype(design.dtype), diagonal=diagonal)


@stored_as("measurement view")
@dataclass(frozen=True)
class MeasurementView:
    """Log-likelihood ratios from the values and the pattern of the measurements."""

    measurements: Measurements
    basis: Basis
    gain: float
    model: Logistic

    def evidence(self, batch: Batch) -> Array:
        """Return each class's log-likelihood, up to a constant for each sequence."""

        def of_chunk(chunk: Sequences) -> Array:
            scores = self.measurements.scores(chunk).astype(np.float64)
            return np.asarray(self.gain * self.basis.design(scores) @ self.model.coef)

        return np.vstack(list(batch.without_clocks.map(of_chunk, batch.n_jobs)))

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Learn the coefficients further; the quantiles and the basis stay."""
        scores, targets, _ = _merged(self.measurements, training.sampled()[0])
        design = self.gain * self.basis.design(scores)
        return replace(self, model=self.model.updated(design, targets, past_weight))

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        coef = with_new_classes(self.model.coef, is_known, axis=1)
        counts = with_new_classes(self.model.counts, is_known)
        return replace(self, model=replace(self.model, coef=coef, counts=counts))


def learn(training: TrainingSet) -> Learned | None:
    """Fit the view if the data is sparse. Cross-validation chooses the gain."""
    if not is_sparse(training.without_clocks):
        return None
    sample, chosen = training.sampled()
    measurements = Measurements.learn(sample.without_clocks)
    scores, targets, rows = _merged(measurements, sample)
    folds = least_of_each(rows, training.folds(_N_FOLDS)[chosen])
    gain, out_of_fold = _cross_validated(scores, targets, folds)
    basis = Basis.learn(scores, targets)
    design = gain * basis.design(scores)
    model = Logistic.blank(design.shape[1], training.n_classes).updated(design, targets)
    view = MeasurementView(measurements, basis, gain, model)
    if len(chosen) == len(training.data):
        return Learned(view, out_of_fold[rows])
    evidence = view.evidence(training)  # the rest of a bag is held out as it is
    evidence[chosen] = out_of_fold[rows]
    return Learned(view, evidence)


def _merged(
    measurements: Measurements, training: TrainingSet
) -> tuple[Array, Array, Array]:
    """Return the distinct scores, their weight in each class, and each sequence's row.

    The rows are sorted by content, so neither order nor repetition leaves a trace.
    """
    scores = measurements.scores(training.without_clocks)
    table = scores.reshape(len(scores), -1)
    rows = ranks(Sequences.from_lengths(table, np.ones(len(table), dtype=int)))
    targets = training.class_totals(rows)
    return scores[np.unique(rows, return_index=True)[1]], targets, rows


def _cross_validated(
    scores: Array, targets: Array, folds: Array
) -> tuple[float, Array]:
    """Raise the gain while the held-out likelihood rises; return it and evidence."""
    if not folds.any():
        return 1.0, np.full_like(targets, np.nan)
    tests = [folds == fold for fold in np.unique(folds)]
    bases = [Basis.learn(scores[~test], targets[~test]) for test in tests]
    shares, best = _log_shares(targets.sum(axis=0)), -np.inf
    for gain in _GAINS:
        evidence = np.empty_like(targets)
        for test, basis in zip(tests, bases, strict=True):
            design = gain * basis.design(scores)
            blank = Logistic.blank(design.shape[1], len(shares))
            model = blank.fitted(design[~test], targets[~test])
            evidence[test] = design[test] @ model.coef
        likelihood = np.vdot(targets, log_softmax(evidence + shares, axis=1))
        if likelihood <= best:
            break
        best, result = likelihood, (gain, evidence)
    return result


def _relevance(centred: Array, targets: Array) -> Array:
    """Return a scale for each score: a factor for its channel, and one for its kind.

    A linear model is fitted, and a factor grows if its coefficients are larger than
    their prior predicts. That is one of MacKay's updates for automatic relevance
    determination, with a diagonal Hessian. More of them fit the noise.
    """
    variance = np.average(centred**2, axis=0, weights=targets.sum(axis=1))
    scale = _normalised(np.ptp(centred, axis=0) > 0, variance)
    design = _flat(centred, scale)
    model = Logistic.blank(scale.size, targets.shape[1]).fitted(design, targets)
    found = (model.coef**2).sum(axis=1).reshape(scale.shape)
    curvature = model.curvatures(design, targets).sum() * variance * scale**2
    expected = curvature / (1 + curvature)
    if not (found.any() and expected.any()):
        return scale
    found *= expected.sum() / found.sum()
    prior = _RELEVANCE_PRIOR * expected.sum(axis=1).mean()
    for axis in (1, 0):
        factor = found.sum(axis, keepdims=True) + prior
        factor /= expected.sum(axis, keepdims=True) + prior
        found, scale = found / factor, scale * np.sqrt(factor)
    return _normalised(scale, variance)


def _normalised(scale: Array, variance: Array) -> Array:
    return np.asarray(scale / (np.sqrt((variance * scale**2).sum()) or 1.0))


def _flat(centred: Array, scale: Array) -> Array:
    return np.asarray(centred * scale.astype(centred.dtype)).reshape(len(centred), -1)


def _log_shares(counts: Array) -> Array:
    """Return the logarithm of each class's share, which is never zero."""
    counts = counts + _PSEUDO_COUNT
    return np.asarray(np.log(counts / counts.sum()))
