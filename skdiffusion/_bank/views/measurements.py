"""The view of sparse series: logistic regression on what was measured, and when.

It is a Gaussian process classifier over the scores of `Measurements`. The kernel is a
linear one plus a radial one, which lets channels interact; the latter is expanded on a
few landmarks (Nystroem's method), so the cost is linear in the number of sequences.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.metrics.pairwise import rbf_kernel

from skdiffusion._bank.views.base import Batch, Learned, TrainingSet, spread
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.identity import ranks
from skdiffusion._core.features.measurements import Measurements, is_sparse
from skdiffusion._core.numerics.logistic import Logistic, log_shares
from skdiffusion._core.sequences import Sequences
from skdiffusion._input import bags
from skdiffusion._persistence import stored_as

stored_as("measurements")(Measurements)
stored_as("logistic")(Logistic)

_N_FOLDS = 5
_GAINS = (0.5, 1.0, 2.0, 4.0, 8.0)  # the scale of the design, so of the logits' prior
_RELEVANCE_PRIOR = 0.1  # draws a factor to one, as this share of a channel would
_N_LANDMARKS = 256  # more gain nothing on thousands of hospital stays
_LINEAR, _RADIAL = 0.5, 1.5  # the size of each kernel's columns
_JITTER = 1e-4  # keeps landmarks that are nearly alike from being told apart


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

        return np.vstack(list(batch.data.map(of_chunk, batch.n_jobs)))

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Learn the coefficients further; the quantiles and the basis stay."""
        n_classes = len(self.model.counts)
        data, chosen = bags.sample(batch.data, codes)
        scores, targets, _ = _merged(self.measurements, data, codes[chosen], n_classes)
        design = self.gain * self.basis.design(scores)
        return replace(self, model=self.model.updated(design, targets, past_weight))

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        coef = spread(self.model.coef, is_known, axis=1)
        counts = spread(self.model.counts, is_known)
        return replace(self, model=replace(self.model, coef=coef, counts=counts))


def learn(training: TrainingSet) -> Learned | None:
    """Fit the view if the data is sparse. Cross-validation chooses the gain."""
    data = training.batch.data
    if not is_sparse(data):
        return None
    sample, chosen = bags.sample(data, training.codes)
    measurements, codes = Measurements.learn(sample), training.codes[chosen]
    scores, targets, rows = _merged(measurements, sample, codes, training.n_classes)
    folds = np.full(len(scores), _N_FOLDS)
    np.minimum.at(folds, rows, training.folds(_N_FOLDS)[chosen])
    gain, held_out = _cross_validated(scores, targets, folds)
    basis = Basis.learn(scores, targets)
    design = gain * basis.design(scores)
    model = Logistic.blank(design.shape[1], training.n_classes).updated(design, targets)
    view = MeasurementView(measurements, basis, gain, model)
    if len(sample) == len(data):
        return Learned(view, held_out[rows])
    evidence = view.evidence(training.batch)  # the rest of a bag is held out as it is
    evidence[chosen] = held_out[rows]
    return Learned(view, evidence)


def _merged(
    measurements: Measurements, data: Sequences, codes: Array, n_classes: int
) -> tuple[Array, Array, Array]:
    """Return the distinct scores, their weight in each class, and each sequence's row.

    The rows are sorted by content, so neither order nor repetition leaves a trace.
    """
    scores = measurements.scores(data)
    table = scores.reshape(len(data), -1)
    rows = ranks(Sequences.from_lengths(table, np.ones(len(data), dtype=int)))
    targets = np.zeros((rows.max() + 1, n_classes))
    np.add.at(targets, (rows, codes), data.weights)
    return scores[np.unique(rows, return_index=True)[1]], targets, rows


def _cross_validated(
    scores: Array, targets: Array, folds: Array
) -> tuple[float, Array]:
    """Raise the gain while the held-out likelihood rises; return it and evidence."""
    if not folds.any():
        return 1.0, np.full_like(targets, np.nan)
    tests = [folds == fold for fold in np.unique(folds)]
    bases = [Basis.learn(scores[~test], targets[~test]) for test in tests]
    shares, best = log_shares(targets.sum(axis=0)), -np.inf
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
