"""The loop that every density shares: stopping, restarts, criteria and streams."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
)

X, y, _ = strokes()


@pytest.fixture(params=list(densities()))
def density(request):
    return densities()[request.param]


def test_zero_tol_runs_every_iteration_and_says_so(density):
    with pytest.warns(ConvergenceWarning, match="did not converge in 3"):
        density.fit(X)
    assert (density.n_iter_, len(density.history_), density.converged_) == (3, 3, False)


@pytest.mark.filterwarnings("error")
def test_tol_is_the_gain_per_frame():
    model = HMMDensity(4, tol=1e-3).fit(X)
    gains = np.diff(model.history_) / np.mean([len(x) for x in X])
    assert model.converged_
    assert gains[-1] < 1e-3 <= gains[:-1].min()


def test_without_a_prior_the_history_ends_at_the_score():
    model = HMMDensity(3, alpha=0, max_iter=4, tol=0).fit(X)
    assert model.history_[-1] == pytest.approx(model.score(X), rel=1e-10)


def test_restarts_keep_the_best():
    def objective(n_init, seed):
        model = DiagonalGMMDensity(6, n_init=n_init, max_iter=2, random_state=seed)
        return model.fit(X).history_[-1]

    gains = [objective(5, seed) - objective(1, seed) for seed in range(5)]
    assert min(gains) >= 0
    assert max(gains) > 0.1


@pytest.mark.parametrize("name", ["diagonal", "ergodic", "switching", "observed"])
def test_warm_start_goes_on(name):
    once = densities()[name].set_params(max_iter=6).fit(X)
    twice = densities()[name].set_params(warm_start=True).fit(X).fit(X)
    assert_allclose(twice.history_, once.history_[3:], rtol=1e-8)


def test_a_callback_sees_each_iteration_and_can_stop(density):
    seen = []

    def callback(fitted):
        seen.append(fitted)
        return fitted.n_iter_ == 2

    density.set_params(callback=callback).fit(X)
    assert [fitted.n_iter_ for fitted in seen] == [1, 2]
    assert not density.converged_
    assert_array_equal(seen[1].score_samples(X), density.score_samples(X))
    one = clone(density).set_params(callback=lambda fitted: True)
    if not getattr(density, "n_fast_units_", 0):  # whose start `max_iter` bounds too
        one.set_params(callback=None, max_iter=1)
    assert_array_equal(seen[0].score_samples(X), one.fit(X).score_samples(X))


def test_an_interrupt_leaves_the_earlier_model_whole(density):
    def interrupt(fitted):
        raise KeyboardInterrupt

    before = density.fit(X).score_samples(X)
    with pytest.raises(KeyboardInterrupt):
        density.set_params(callback=interrupt).fit([2 * x for x in X])
    assert_array_equal(density.score_samples(X), before)


def test_the_held_out_score_is_of_sequences_that_were_not_trained_on():
    pair = [np.array([0.0, 1.0, 2.0]), np.array([10.0, 14.0])]
    model = DiagonalGMMDensity(alpha=0, validation_fraction=0.5, random_state=0).fit(
        pair
    )
    trained, held = pair if model.means_[0, 0] < 5 else pair[::-1]
    expected = norm(trained.mean(), trained.std()).logpdf(held).sum()
    assert_allclose(model.validation_history_, [expected] * model.n_iter_)


def test_early_stopping_keeps_the_best_held_out_iteration():
    noise, seen = list(np.random.default_rng(0).normal(size=(12, 10, 2))), []
    model = GMMDensity(
        8,
        alpha=1e-3,
        early_stopping=True,
        validation_fraction=0.3,
        n_iter_no_change=3,
        tol=1e-9,
        callback=seen.append,
        random_state=0,
    ).fit(noise)
    best = model.validation_history_.argmax()
    assert model.converged_
    assert model.n_iter_ == best + 4
    at_best = clone(model).set_params(max_iter=best + 1).fit(noise)
    assert_array_equal(model.means_, at_best.means_)


@pytest.mark.parametrize(
    ("name", "solver"),
    [("diagonal", "gradient"), ("observed", "gradient"), ("observed", "cg")],
)
def test_a_linear_criterion_acts_as_sample_weights(name, solver):
    weights = np.where(y == 0, 3.0, 0.01)
    base = densities()[name].set_params(alpha=0, max_iter=40)
    base.set_params(
        **{"n_components": 1} if name == "diagonal" else {"activation": "linear"}
    )
    followed = clone(base).set_params(
        solver=solver, criterion=lambda scores, _: (weights @ scores, weights)
    )
    best = clone(base).fit(X, sample_weight=weights).score(X, sample_weight=weights)
    start = clone(base).fit(X).score(X, sample_weight=weights)
    reached = followed.fit(X).score(X, sample_weight=weights)
    assert best - reached < 0.01 * (best - start)


@pytest.mark.parametrize("name", ["hmm", "switching", "network"])
def test_a_criterion_that_couples_the_sequences_is_followed(name):
    def soft_minimum(scores, weights):
        return -len(scores) * logsumexp(-scores), len(scores) * softmax(-scores)

    plain = densities()[name].set_params(solver="gradient", max_iter=8)
    robust = clone(plain).set_params(criterion=soft_minimum)
    usual, guarded = (model.fit(X).score_samples(X) for model in (plain, robust))
    assert guarded.min() > usual.min() + 1
    assert guarded.mean() < usual.mean()


def test_negative_derivatives_push_sequences_away():
    signs = np.where(y == 0, 1.0, -0.02)
    model = HMMDensity(2, solver="gradient", max_iter=5, tol=0, random_state=0)
    before = clone(model).fit(X, sample_weight=np.maximum(signs, 0)).score_samples(X)
    model.set_params(criterion=lambda scores, _: (signs @ scores, signs), max_iter=20)
    assert signs @ model.fit(X).score_samples(X) > signs @ before


@pytest.mark.parametrize(
    "model",
    [GMMDensity(alpha=0), DiffusionNetworkDensity(0, activation="linear", alpha=0)],
)
@pytest.mark.parametrize("past_weight", [1.0, 0.25])
def test_partial_fit_weighs_the_past(model, past_weight):
    stream = clone(model)
    for start in (0, 8, 16):
        stream.partial_fit(X[start : start + 8], past_weight=past_weight)
    whole = clone(model).fit(
        X, sample_weight=np.repeat(past_weight ** np.array([2, 1, 0]), 8)
    )
    assert_allclose(stream.score_samples(X), whole.score_samples(X), atol=1e-6)


def test_a_stream_learns_from_batches_that_it_never_holds_together(density):
    held_out = strokes(60, seed=99)[0]
    before = density.partial_fit(strokes(3, seed=1)[0]).score(held_out)
    for seed in range(2, 12):
        density.partial_fit(strokes(12, seed)[0])
    assert density.score(held_out) > before


def test_a_stream_refuses_a_column_that_was_constant():
    model = DiagonalGMMDensity().fit([x * [1, 0] for x in X])
    with pytest.raises(ValueError, match="Column 1 of X was constant"):
        model.partial_fit(X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("alpha", -1),
        ("alpha", np.nan),
        ("solver", "newton"),
        ("max_iter", 1.5),
        ("tol", -1),
        ("tol", "tight"),
        ("n_init", 0),
        ("batch_size", 0),
        ("learning_rate", 0),
        ("n_iter_no_change", 0),
        ("validation_fraction", 1),
        ("validation_fraction", 0.99),
        ("callback", 3),
        ("criterion", sum),
        ("frozen", ["nothing"]),
    ],
)
def test_a_wrong_argument_is_named(density, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        density.set_params(**{name: value}).fit(X)
