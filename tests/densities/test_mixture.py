"""Gaussian mixtures and categorical densities, on their own."""

import numpy as np
import pandas as pd
import pytest
from emissions import (
    EMISSIONS,
    FRAME_DENSITIES,
    SOLVERS,
    assert_mean,
    assert_rises,
    attributes,
    fit,
    sequences,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles import frames
from sklearn.base import clone
from sklearn.mixture import GaussianMixture

from skdiffusion import CategoricalDensity, DiagonalGMMDensity, GMMDensity

KINDS = ("diagonal", "full", "tied")


def density_of(name, **params):
    return clone(EMISSIONS[name]).set_params(**({"random_state": 0} | params))


def noise_name(kind):
    return "variances" if kind == "diagonal" else "covariances"


def start_values(kind):
    noise = [2.0, 50.0] if kind == "diagonal" else [[2.0, 3.0], [3.0, 50.0]]
    return {
        "weights_init": [0.3, 0.7],
        "means_init": [[3.0, 2.0], [6.0, -15.0]],
        f"{noise_name(kind)}_init": noise,
    }


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("name", FRAME_DENSITIES)
def test_scores_equal_scipy(name, missing):
    X = sequences(name, missing=missing)
    model = fit(density_of(name, max_iter=3), X)
    expected = [frames.log_density(model, x) for x in X]
    assert_allclose(np.hstack(model.score_frames(X)), np.hstack(expected), atol=1e-10)
    assert_allclose(model.score_samples(X), [own.sum() for own in expected], rtol=1e-11)


@pytest.mark.parametrize("kind", KINDS)
def test_components_and_imputation_equal_scipy(kind):
    X = sequences(kind, missing=True)
    model, x = fit(density_of(kind, max_iter=3), X), X[0]
    expected = frames.components(model, x)
    assert_allclose(model.score_components(X)[0], expected, atol=1e-10)
    means = [frames.mixture_moments(model, frame)[0] for frame in x]
    filled = model.impute(X)[0]
    assert_allclose(filled, means, atol=1e-9)
    assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("n_steps", [1, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_em_steps_equal_gaussian_mixture(kind, n_steps):
    X, start = sequences(kind), start_values(kind)
    ours = density_of(kind, alpha=0, max_iter=n_steps, tol=0, **start).fit(X)
    noise = np.array(start[f"{noise_name(kind)}_init"])
    precision = 1 / noise if kind == "diagonal" else np.linalg.inv(noise)
    theirs = GaussianMixture(
        2,
        covariance_type=kind[:4],
        reg_covar=0,
        max_iter=n_steps,
        tol=0,
        init_params="random",
        weights_init=start["weights_init"],
        means_init=start["means_init"],
        precisions_init=precision if kind == "tied" else np.array([precision] * 2),
        random_state=0,
    ).fit(np.vstack(X))
    assert_allclose(ours.weights_, theirs.weights_, rtol=1e-10)
    assert_allclose(ours.means_, theirs.means_, rtol=1e-10)
    noise = getattr(ours, f"{noise_name(kind)}_")
    assert_allclose(
        noise, np.broadcast_to(theirs.covariances_, noise.shape), rtol=1e-10
    )
    assert_allclose(ours.aic(X), theirs.aic(np.vstack(X)), rtol=1e-10)
    assert_allclose(ours.bic(X), theirs.bic(np.vstack(X)), rtol=1e-10)


@pytest.mark.parametrize("distance", [35, 1000])
@pytest.mark.parametrize("kind", KINDS)
def test_the_prior_is_imagined_frames_no_wider_than_four_levels(kind, distance):
    alpha, steps = 2.5, np.r_[np.arange(10), np.arange(20)]
    x = np.column_stack([steps, 7 * steps % 20]).astype(float)
    x[:10] += distance
    widest = np.maximum(x[:10].var(axis=0), x[10:].var(axis=0))
    variances = np.minimum(16 * widest, x.var(axis=0))
    shares = variances / x.var(axis=0)
    pull = alpha * (shares if kind == "diagonal" else shares.min())
    model = fit(density_of(kind, alpha=alpha, max_iter=0), [x])
    counts, means, scatters = [], [], []
    for own in sorted(
        [x[:10], x[10:]], key=lambda own: abs(own[0, 0] - model.means_[0, 0])
    ):
        mean = (own.sum(axis=0) + pull * x.mean(axis=0)) / (len(own) + pull)
        offset = x.mean(axis=0) - mean
        imagined = alpha * np.diag(variances) + pull * np.outer(offset, offset)
        counts.append(len(own) + alpha)
        means.append(mean)
        scatters.append((own - mean).T @ (own - mean) + imagined)
    expected = np.array(scatters) / np.reshape(counts, (2, 1, 1))
    if kind == "tied":
        expected[:] = sum(scatters) / sum(counts)
    if kind == "diagonal":
        expected *= np.eye(2)
    assert_allclose(model.weights_, np.divide(counts, sum(counts)), rtol=1e-10)
    assert_allclose(model.means_, means, rtol=1e-10)
    assert_allclose(frames.covariances(model), expected, rtol=1e-9)


def test_missing_entries_reach_the_closed_form_estimate():
    (x,) = sequences("full", [200])
    x[120:, 1] = np.nan
    model = fit(GMMDensity(alpha=0, max_iter=80, tol=0), [x])
    slope, intercept = np.polyfit(*x[:120].T, deg=1)
    mean, variance = x[:, 0].mean(), x[:, 0].var()
    residual = np.var(x[:120, 1] - slope * x[:120, 0])
    cross = slope * variance
    assert_allclose(model.means_[0], [mean, slope * mean + intercept], rtol=1e-8)
    expected = [[variance, cross], [cross, residual + slope * cross]]
    assert_allclose(model.covariances_[0], expected, rtol=1e-8)
    diagonal = fit(DiagonalGMMDensity(alpha=0, max_iter=40, tol=0), [x])
    assert_allclose(diagonal.variances_[0], np.nanvar(x, axis=0), rtol=1e-8)


@pytest.mark.parametrize("alpha", [0, 2])
@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("solver", ["em", "viterbi"])
@pytest.mark.parametrize("kind", KINDS)
def test_em_rises(kind, solver, missing, alpha):
    model = density_of(kind, n_components=4, solver=solver, alpha=alpha, tol=0)
    model = fit(model.set_params(max_iter=20), sequences(kind, missing=missing))
    assert model.n_iter_ == 20
    assert_rises(model.history_)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_have_the_mixtures_moments(kind):
    model = fit(density_of(kind, max_iter=0, **start_values(kind)), sequences(kind))
    x = np.vstack(model.sample(4, n_frames=5000, random_state=0))
    squares = (
        frames.covariances(model) + model.means_[:, None] * model.means_[..., None]
    )
    assert_mean(x, model.weights_ @ model.means_)
    assert_mean(x[:, None] * x[..., None], np.tensordot(model.weights_, squares, 1))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_units_do_not_matter(kind, solver):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) + np.repeat([0, 6], 100)[:, None]
    template = density_of(kind, solver=solver, max_iter=3, tol=0)
    plain = fit(clone(template), [x])
    assert_allclose(np.sort(plain.means_[:, 0]), [0, 6], atol=5 / np.sqrt(100))
    for scale, shift in (1, 1e8), (1e-4, 0), (np.array([1e-8, 1e8]), 0):
        moved = fit(clone(template), [x * scale + shift])
        scales = np.broadcast_to(scale, 2)
        assert_allclose((moved.means_ - shift) / scale, plain.means_, atol=1e-5)
        noise = frames.covariances(moved) / np.outer(scales, scales)
        assert_allclose(noise, frames.covariances(plain), atol=1e-5)
        score = moved.score([x * scale + shift]) + len(x) * np.log(scales).sum()
        assert_allclose(score, plain.score([x]), atol=1e-4)


@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_constant_and_duplicated_columns(kind, solver, alpha):
    X, other = sequences(kind), sequences(kind, seed=1)
    template = density_of(kind, solver=solver, alpha=alpha, max_iter=3, tol=0)
    plain = fit(clone(template), X).score_frames(other)

    def padded(X):
        return [np.insert(x, 1, 7.0, axis=1) for x in X]

    constant = fit(clone(template), padded(X)).score_frames(padded(other))
    assert np.ptp(np.hstack(constant) - np.hstack(plain)) < 1e-6
    twice = [x[:, [0, 1, 1]] for x in X]
    assert np.isfinite(fit(clone(template), twice).score_samples(twice)).all()


@pytest.mark.parametrize("floor", [None, [0.5, 0.01]])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["diagonal", "full"])
def test_the_floor_holds_after_every_update(kind, solver, floor):
    x = np.random.default_rng(0).normal(5, 1, (200, 2))
    x[:100] = 0.0
    expected, least = 1e-6 * x.var(axis=0) if floor is None else np.array(floor), []

    def watch(model):
        relative = frames.covariances(model) / np.sqrt(np.outer(expected, expected))
        least.append(np.linalg.eigvalsh(relative).min())

    model = density_of(kind, solver=solver, alpha=0, variance_floor=floor, tol=0)
    model = fit(model.set_params(max_iter=5, callback=watch), [x])
    assert_allclose(model.variance_floor_, expected, rtol=1e-10)
    assert len(least) == 5
    assert min(least) >= 1 - 1e-9
    assert min(least) < 1.5
    assert np.isfinite(model.score([x]))


@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_frames", [1, 3])
def test_fewer_frames_than_components(n_frames, kind, solver, alpha):
    X = sequences(kind, [n_frames])
    model = density_of(kind, n_components=8, solver=solver, alpha=alpha, max_iter=3)
    model = fit(model, X)
    assert np.isfinite(attributes(model)).all()
    assert_allclose(model.weights_.sum(), 1, rtol=1e-12)
    assert np.isfinite(model.score(X))


@pytest.mark.parametrize("kind", KINDS)
def test_far_frames(kind):
    model = fit(density_of(kind), sequences(kind))
    x = np.array([[3 + 60 * 1.6, 0.0], [1e6, np.nan]])
    expected = frames.log_density(model, x)
    assert_allclose(model.score_frames([x])[0], expected, rtol=1e-10)
    for value in 1e200, 1.7e308:
        far = np.array([[[value, 0.0]], [[value, -value]], [[np.nan, value]]])
        assert_array_equal(model.score_samples(far), -np.inf)


@pytest.mark.parametrize("name", FRAME_DENSITIES)
def test_weights_order_seeds_and_threads(name, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.hmm.model._CHUNK_VALUES", 1)
    X = sequences(name, [200, 300, 100, 250])
    template = density_of(name, max_iter=2, tol=0)
    weighted = fit(clone(template), X, sample_weight=[2, 0, 1, 1])
    repeated = fit(clone(template), [X[3], X[0], X[2], X[0]])
    assert_allclose(attributes(weighted), attributes(repeated), rtol=1e-9)
    one, two = (fit(clone(template).set_params(n_jobs=n), X) for n in (1, 2))
    assert_array_equal(attributes(one), attributes(two))
    assert_allclose(one.score_samples(X)[2], one.score(X[2:3]), rtol=1e-13)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", KINDS)
def test_start_values_and_frozen_parameters_survive_clone(kind, solver):
    X, start = sequences(kind), start_values(kind)
    names = ("weights", "means", noise_name(kind))
    for frozen in names:
        template = density_of(kind, solver=solver, frozen=[frozen], max_iter=2, **start)
        model = fit(clone(template), X)
        for name in names:
            value, given = getattr(model, f"{name}_"), start[f"{name}_init"]
            assert np.allclose(value, given, rtol=1e-12, atol=0) == (name == frozen)
    held = fit(density_of(kind, solver=solver, frozen=names, max_iter=2, **start), X)
    assert_allclose(held.aic(X), -2 * held.score_samples(X).sum(), rtol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_weight_of_zero_stays_zero(solver):
    model = DiagonalGMMDensity(3, weights_init=[0.5, 0, 0.5], solver=solver, max_iter=2)
    model = fit(model.set_params(random_state=0), sequences("diagonal"))
    assert model.weights_[1] == 0
    assert np.isfinite(attributes(model)).all()


def test_attributes_can_be_set_and_are_checked():
    X = sequences("diagonal")
    model = fit(density_of("diagonal"), X)
    model.means_ = np.array([[0.0, 1.0], [2.0, 3.0]])
    assert_allclose(
        model.score(X[:1]), frames.log_density(model, X[0]).sum(), rtol=1e-12
    )
    model.variances_[0, 0] = -1
    with pytest.raises(ValueError, match="variances_ must be positive"):
        model.score(X)


def test_categorical_counts_under_its_prior():
    X = [np.array([[0, 1], [2, 1], [2, np.nan]]), np.array([[2.0, 0.0]])]
    model = CategoricalDensity(3, alpha=0.5).fit(X, sample_weight=[1, 2])
    counts = np.array([[1, 0, 4], [2, 2, 0]]) + 0.5
    assert_allclose(model.probabilities_, counts / counts.sum(1)[:, None], rtol=1e-12)
    assert_allclose(model.aic(X), 2 * 4 - 2 * model.score_samples(X).sum(), rtol=1e-12)
    x = np.vstack(model.sample(2, n_frames=5000, random_state=0))
    assert_mean(x[..., None] == np.arange(3), model.probabilities_)


def test_unseen_symbols_share_one_category():
    model = CategoricalDensity(alpha=1).fit([np.array([0, 2, 2])])
    assert_allclose(model.probabilities_, np.array([[2, 0, 3, 1]]) / 6, rtol=1e-12)
    scores = model.score_samples([np.array([code]) for code in (1, 3, 1e300)])
    assert_allclose(scores, np.log(1 / 6), rtol=1e-12)
    unsmoothed = CategoricalDensity(alpha=0).fit([np.array([0, 2, 2])])
    assert unsmoothed.score([np.array([0, 1])]) == -np.inf


def test_categorical_imputes_the_likeliest_symbol_and_keeps_labels():
    x = pd.DataFrame({"a": [2, 2, 0, np.nan], "b": [np.nan, 1, 1, 0]}, index=[*"wxyz"])
    (filled,) = CategoricalDensity().fit([x]).impute([x])
    assert filled.equals(x.fillna({"a": 2, "b": 1}))


@pytest.mark.parametrize("solver", SOLVERS)
def test_categorical_start_values(solver):
    X, start = [np.array([0, 2, 2, 2])], [0.5, 0, 0.5]
    model = CategoricalDensity(probabilities_init=start, solver=solver, max_iter=5)
    (learned,) = fit(clone(model), X).probabilities_
    assert learned[1] == 0
    assert learned[2] > 0.6
    held = fit(clone(model.set_params(frozen=["probabilities"])), X)
    assert_array_equal(held.probabilities_, [start])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (DiagonalGMMDensity(0), "n_components"),
        (DiagonalGMMDensity(2.5), "n_components"),
        (DiagonalGMMDensity(10**10), "working memory"),
        (DiagonalGMMDensity(alpha=-1), "alpha"),
        (DiagonalGMMDensity(solver="cg"), "solver"),
        (DiagonalGMMDensity(variance_floor=0), "variance_floor must be positive"),
        (DiagonalGMMDensity(variance_floor=[1, 1, 1]), "variance_floor"),
        (DiagonalGMMDensity(variances_init=-1), "variances_init"),
        (DiagonalGMMDensity(2, weights_init=[0.5, 0.6]), "weights_init sums to 1.1"),
        (DiagonalGMMDensity(2, means_init=np.zeros((3, 2))), "means_init"),
        (DiagonalGMMDensity(frozen=["covariances"]), "frozen"),
        (GMMDensity(covariance_type="diag"), "covariance_type"),
        (GMMDensity(covariances_init=[[1, 2], [2, 1]]), "positive definite"),
        (GMMDensity(covariances_init=[[1, 0.5], [0, 1]]), "symmetric"),
        (
            GMMDensity(
                2, covariance_type="tied", covariances_init=[np.eye(2), 2 * np.eye(2)]
            ),
            "single matrix",
        ),
        (CategoricalDensity(0), "n_categories"),
        (CategoricalDensity(10**10), "working memory"),
        (CategoricalDensity(probabilities_init=[0.1] * 5), "probabilities_init sums"),
    ],
)
def test_refused_arguments(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(sequences("categorical"))
    assert not hasattr(model, "n_iter_")


@pytest.mark.parametrize(
    ("code", "message"), [(-1, "Negative"), (0.5, "Fractional"), (3, "beyond the 3")]
)
def test_refused_symbols(code, message):
    good, bad = np.array([0, 1, 2]), np.array([1, code])
    for method in CategoricalDensity(3).fit, CategoricalDensity(3).fit([good]).score:
        with pytest.raises(ValueError, match=f"{message}.*sequence 1"):
            method([good, bad])


@pytest.mark.parametrize("kind", KINDS)
def test_a_floor_that_rounding_would_swamp_is_raised(kind):
    x = np.random.default_rng(0).normal(5e6, 1e6, (200, 1)).repeat(2, axis=1)
    x[:100] = 0.0
    model = fit(density_of(kind, alpha=0, variance_floor=1e-9), [x])
    assert_allclose(model.variance_floor_, 1e-12 * x.var(axis=0), rtol=1e-10)
    pairs = zip(model.means_, frames.covariances(model), strict=True)
    peak = max(frames.normal(x[0], *pair) for pair in pairs) + np.log(0.5)
    assert_allclose(model.score([x[:1]]), peak, atol=1e-2)
