"""A bank of scikit-learn's own densities, which take frames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from ragged import strokes
from scipy.stats import multivariate_normal
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline

from skdiffusion import LikelihoodBankClassifier

X, y, _ = strokes(12)


def gaussian_scores(X):
    frames = [np.vstack(X[label::3]) for label in range(3)]
    laws = [multivariate_normal(f.mean(0), np.cov(f.T, bias=True)) for f in frames]
    return [[law.logpdf(x).sum() for law in laws] for x in X]


@pytest.mark.parametrize("form", [X, np.array([x[:8] for x in X])], ids=["list", "3-D"])
def test_a_sequence_scores_the_sum_of_its_frames(form):
    bank = LikelihoodBankClassifier(GaussianMixture(reg_covar=0)).fit(form, y)
    assert_allclose(bank.score_classes(form), gaussian_scores(form))


def test_a_member_can_pick_columns_by_name():
    frames = [pd.DataFrame(x, columns=["a", "b"]) for x in X]
    pick = make_column_transformer(("passthrough", ["b"]))
    bank = LikelihoodBankClassifier(make_pipeline(pick, GaussianMixture(reg_covar=0)))
    expected = gaussian_scores([x[:, 1:] for x in X])
    assert_allclose(bank.fit(frames, y).score_classes(frames), expected)


def test_each_frame_gets_the_weight_of_its_sequence():
    weights, bank = 1 + np.arange(12) % 2, LikelihoodBankClassifier(KernelDensity())
    rows = np.arange(12).repeat(weights)
    expected = bank.fit([X[row] for row in rows], y[rows]).score_classes(X)
    assert_allclose(bank.fit(X, y, weights).score_classes(X), expected)


class Choosy(BaseEstimator):
    """A density of sequences that needs many, and would take frames for them."""

    def fit(self, X):
        if len(X) < 10:
            raise ValueError("too few")
        return self

    def score_samples(self, X):
        return np.zeros(len(X))


def test_a_member_that_takes_neither_form_keeps_its_own_reason():
    with pytest.raises(ValueError, match=r"must take a list of sequences.*too few"):
        LikelihoodBankClassifier(Choosy()).fit(X, y)
    with pytest.raises(ValueError, match="contains NaN"):
        LikelihoodBankClassifier(GaussianMixture()).fit([np.nan * X[0], *X[1:]], y)
