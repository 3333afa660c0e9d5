"""Sparse series: their statistics, the logistic regression, and the bank's view."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles.measurements import channel_statistics
from scipy.special import softmax
from scipy.stats import norm, rankdata
from sklearn.linear_model import LogisticRegression

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._bank.views import measurements
from skdiffusion._bank.views.base import Batch, TrainingSet, blocks_of
from skdiffusion._bank.views.measurements import Logistic, learn
from skdiffusion._core.sequences import Sequences

NAN = np.nan


def visits(n_sequences, seed, cue="rate", n_classes=3):
    """Sparse noise, in which only the cue tells the class."""
    rng = np.random.default_rng(seed)
    X, y = [], np.arange(n_sequences) % n_classes
    for label in y:
        n_frames = rng.integers(30, 50)
        frames, chance = rng.normal(size=(n_frames, 5)), np.full((n_frames, 5), 0.2)
        if cue == "rate":
            chance[:, label] = 0.6
        elif cue == "presence":
            chance[:, label] = 0.0
        elif cue == "timing":
            chance[:, label] = np.where(np.arange(n_frames) < n_frames / 3, 0.6, 0.0)
        elif cue == "level":
            frames[:, label] += 2
        elif cue == "interaction":
            frames[:, :2] += 2 * rng.choice([-1, 1]) * np.array([1, 2 * label - 1])
        frames[rng.random(frames.shape) >= chance] = NAN
        X.append(pd.DataFrame(frames, rng.exponential(size=n_frames).cumsum()))
    return X, y


def batch_of(X, weights=None):
    times = np.concatenate([x.index - x.index[0] for x in X]).astype(float)
    data = Sequences.from_lengths(np.vstack(X), [len(x) for x in X], times)
    return Batch(X, data if weights is None else replace(data, weights=weights * 1.0))


def labelled(X, y, weights=None, groups=None, n_classes=None):
    batch = batch_of(X, weights)
    blocks = blocks_of(batch.data, y, groups)
    n_classes = n_classes or y.max() + 1
    return TrainingSet(**vars(batch), codes=y, n_classes=n_classes, blocks=blocks)


def learned(*arguments, **options):
    return learn(labelled(*arguments, **options))


def accuracy(view, X, y):
    return np.mean(view.evidence(batch_of(X)).argmax(axis=1) == y)


def test_statistics_match_the_oracle():
    X, _ = visits(6, 0, "presence")
    X += [X[0].iloc[:1].fillna(1.0), X[1] * NAN]
    expected = [
        [channel_statistics(x[column], x.index - x.index[0]) for column in x] for x in X
    ]
    assert_allclose(measurements.statistics(batch_of(X).data), expected, atol=1e-12)


def test_ranks_are_those_of_the_repeated_values():
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.lognormal(size=2000), rng.integers(3, size=2000)])
    table[rng.random(table.shape) < 0.3] = NAN
    weights = np.where(table[:, 0] > 1, 3, 1)
    repeated = table.repeat(weights, axis=0)
    expected = rankdata(repeated, axis=0, nan_policy="omit")
    expected /= np.isfinite(repeated).sum(axis=0)
    ranks = measurements.ranked(repeated, measurements.knots_of(table, weights))
    assert_allclose(ranks, expected, atol=1 / 64)


def test_scores_are_the_gradient_of_a_normal_density():
    data = batch_of(visits(300, 0, "presence")[0]).data
    scores = measurements.Measurements.learn(data).scores(data)
    is_absent = data.sum(np.isfinite(data.frames) * 1) == 0
    assert_array_equal(~scores.any(axis=2), is_absent)
    z, by_spread = scores[~is_absent][:, 0], scores[~is_absent][:, 12]
    assert_allclose([z.mean(), z.std()], [0, 1], atol=0.03)
    slope = (norm.logpdf(z, scale=1.001) - norm.logpdf(z, scale=0.999)) / 0.002
    assert_allclose(by_spread, 0.35 * slope, atol=1e-3)


def problem(n_rows, n_columns):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(n_rows, n_columns)) / np.arange(1, n_columns + 1) ** 0.7
    logits = design @ rng.normal(size=(n_columns, 3))
    return design, np.eye(3)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]


def test_logistic_matches_scikit_learn():
    design, targets = problem(200, 8)
    weights = targets @ (50 / targets.sum(axis=0))  # equal shares give no offset
    reference = LogisticRegression(fit_intercept=False, tol=1e-10)
    reference.fit(design, targets.argmax(axis=1), weights)
    model = Logistic.blank(8, 3).fitted(design, targets * weights[:, None])
    assert_allclose(model.coef, reference.coef_.T, atol=2e-3)


def test_the_curvature_of_two_classes_is_the_hessian():
    design, targets = problem(700, 150)
    model = Logistic.blank(150, 2).updated(design, targets[:, :2])
    p = softmax(design @ model.coef + np.log(model.counts + 0.5), axis=1)
    weights = 2 * p.prod(axis=1) * targets[:, :2].sum(axis=1)
    hessian = design.T * weights @ design
    kept = model.factor.T @ model.factor + np.diag(model.diagonal)
    assert_allclose(np.diag(kept), np.diag(hessian), rtol=1e-8)
    assert_allclose(kept, hessian, atol=0.1)  # beside the prior's one


@pytest.mark.parametrize("past_weight", [0.0, 0.3, 1.0])
def test_an_update_is_close_to_a_fit_on_all_rows(past_weight):
    design, targets = problem(1600, 150)
    blank = Logistic.blank(150, 3)
    old = blank.updated(design[:1200], targets[:1200])
    new = old.updated(design[1200:], targets[1200:], past_weight)
    weights = np.repeat([past_weight, 1.0], [1200, 400])[:, None]
    exact = blank.fitted(design, weights * targets)
    error, way = (np.linalg.norm(m.coef - exact.coef) for m in (new, old))
    assert error < 0.2 * way


@pytest.mark.parametrize("cue", ["rate", "presence", "timing", "level"])
def test_the_view_finds_the_cue(cue):
    X, y = visits(240, 0, cue)
    view, held_out = learned(X, y)
    assert accuracy(view, *visits(150, 1, cue)) > 0.9
    assert np.mean(held_out.argmax(axis=1) == y) > 0.85


def test_channels_interact():
    # The class is an exclusive or, on which a linear model gets half right.
    view = learned(*visits(700, 0, "interaction", 2)).view
    assert accuracy(view, *visits(300, 1, "interaction", 2)) > 0.8


def test_held_out_evidence_does_not_know_its_block():
    X, y = visits(120, 0, cue=None, n_classes=2)
    X, y = X + [x + 0.01 for x in X], np.tile(y, 2)
    with_twin = learned(X, y).out_of_fold
    without = learned(X, y, groups=np.tile(np.arange(120), 2)).out_of_fold
    assert np.mean(with_twin.argmax(axis=1) == y) > 0.8
    assert np.mean(without.argmax(axis=1) == y) < 0.5 + 3 * 0.5 / np.sqrt(120)


def test_order_does_not_matter_and_a_weight_is_a_repetition():
    X, y = visits(45, 0)
    rng, test = np.random.default_rng(0), batch_of(visits(9, 1)[0])
    weights = rng.integers(1, 4, len(X))
    rows = rng.permutation(np.arange(len(X)).repeat(weights))
    one, other = learned(X, y, weights), learned([X[row] for row in rows], y[rows])
    assert_array_equal(one.out_of_fold[rows], other.out_of_fold)
    assert_array_equal(one.view.evidence(test), other.view.evidence(test))


def test_units_padding_and_company_do_not_matter():
    (X, y), (test, _) = visits(45, 0), visits(150, 1)

    def changed(X):
        padded = [x.reindex([-3.0, *x.index, 1000.0]) for x in X]
        return [(x * [1, 1e3, 1e-3, 7, 1] + 5).set_axis(x.index * 60) for x in padded]

    view = learned(X, y).view
    expected = view.evidence(batch_of(test))
    other = learned(changed(X), y).view.evidence(batch_of(changed(test)))
    assert_allclose(other, expected, atol=0.01)
    assert_allclose(view.evidence(batch_of(test[-1:])), expected[-1:], atol=1e-9)


def test_dense_data_has_no_view():
    X, y = visits(12, 0)
    dense = [x.fillna(0.5).assign(age=[40, NAN, NAN][i % 3]) for i, x in enumerate(X)]
    padded = [x.reindex([*x.index, *range(1000, 1100)]) for x in dense]
    assert learned(dense, y) is None
    assert learned(padded, y) is None
    assert learned([x.iloc[:1] for x in X], y) is None


@pytest.mark.parametrize("y", [[0], [0, 0, 0], [0, 1, 2], [0, 2, 2]])
def test_tiny_data_and_empty_sequences(y):
    X, _ = visits(len(y), 0)
    view = learned(X, np.array(y)).view
    empty = batch_of([X[0] * NAN])
    first = np.array([0])
    view = view.updated(
        TrainingSet(
            **vars(empty), codes=first, n_classes=len(view.model.counts), blocks=first
        ),
        0.5,
    )
    assert np.isfinite([view.evidence(empty), view.evidence(batch_of(X[:1]))]).all()


def test_updates_learn_a_late_class_and_forget():
    (X, y), test = visits(240, 0), visits(150, 1)
    early = np.flatnonzero(y[:90] < 2)
    view = learned([X[row] for row in early], y[early], n_classes=3).view
    for start in range(90, 240, 30):
        view = view.updated(
            labelled(X[start : start + 30], y[start : start + 30], n_classes=3), 1.0
        )
    assert accuracy(view, *test) > 0.9
    view = view.updated(labelled(X, (y + 1) % 3), 0.01)
    assert accuracy(view, test[0], (test[1] + 1) % 3) > 0.9


@pytest.mark.parametrize("dt", ["index", 1.0])
def test_the_bank_learns_from_the_pattern_of_measurement(dt):
    (X, y), test = visits(90, 0), visits(90, 1)
    bank = LikelihoodBankClassifier(dt=dt).fit(X, y)
    assert bank.score(*test) > 0.9
    stored = pickle.dumps(bank)
    assert b"_bank.views" not in stored and b"skdiffusion._core" not in stored
    copy = pickle.loads(stored)
    assert_array_equal(copy.predict_proba(test[0]), bank.predict_proba(test[0]))
    assert copy.partial_fit(*visits(30, 2)).score(*test) > 0.9
