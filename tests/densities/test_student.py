"""Student's t."""

import numpy as np
import pytest
from emissions import (
    SOLVERS,
    assert_gradient,
    assert_mean,
    assert_rises,
    fit,
    sequences,
)
from numpy.testing import assert_allclose
from oracles import frames
from scipy import stats

from skdiffusion import HMMDensity, LikelihoodBankClassifier, StudentTDensity
from skdiffusion.testing import check_density

LOCATION = np.array([1.0, -20.0, 300.0])
SHAPE = np.array([[1, 1, 0], [1, 4, -6], [0, -6, 100.0]])
forms = pytest.mark.parametrize("form", ["diag", "full"])


def draws(df, n_frames, form="full", missing=0.0):
    rng = np.random.default_rng(0)
    shape = SHAPE if form == "full" else np.diag(np.diag(SHAPE))
    x = stats.multivariate_t(LOCATION, shape, df).rvs(n_frames, random_state=rng)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


@forms
def test_the_density_is_scipys_and_em_ends_at_its_top(form):
    x = draws(3, 200, missing=0.2)
    model = fit(StudentTDensity(covariance_type=form, tol=0, max_iter=30, alpha=0), [x])
    best = model.location_, model.shape_, model.df_
    assert_allclose(model.score_frames([x])[0], frames.student(*best, x), atol=1e-10)
    assert_rises(model.history_)
    for k in range(3):
        for factor in 0.999, 1.001:
            other = [v * factor if i == k else v for i, v in enumerate(best)]
            assert frames.student(*other, x).sum() < model.score([x])
    assert_gradient(model, [draws(1, 50, missing=0.2)])


@forms
@pytest.mark.parametrize("df", [1, 3, 10, np.inf])
def test_default_arguments_recover_the_parameters(form, df):
    model = StudentTDensity(covariance_type=form).fit([draws(df, 4000, form)])
    units = np.sqrt(np.diag(SHAPE))
    assert model.converged_
    assert model.n_iter_ < 30
    assert_allclose((model.location_ - LOCATION) / units, 0, atol=0.07)
    assert_allclose(1 / model.df_, 1 / df, atol=0.02, rtol=0.07)
    if form == "full":
        assert_allclose((model.shape_ - SHAPE) / np.outer(units, units), 0, atol=0.12)
    else:
        assert_allclose(model.shape_, units**2, rtol=0.12)


@pytest.mark.parametrize("sentinel", [None, -9999, 1e30])
def test_a_short_cauchy_sample_gets_scipys_fit(sentinel):
    x = 5 + 0.01 * np.random.default_rng(0).standard_cauchy(200)
    x[7] = sentinel or x[7]
    model = StudentTDensity().fit([x])
    df, location, scale = stats.t.fit(x, 1, loc=5, scale=0.01)
    assert model.location_[0] == pytest.approx(location, abs=0.05 * scale)
    assert np.sqrt(model.shape_[0]) == pytest.approx(scale, rel=0.05)
    assert model.df_ == pytest.approx(df, rel=0.05)


@pytest.mark.parametrize("df", [1, 3])
def test_two_regimes_of_volatility(df):
    rng = np.random.default_rng(0)
    states = (rng.random(2000) < 0.01).cumsum() % 2
    x = np.where(states, 4, 1) * rng.standard_t(df, 2000)
    model = HMMDensity(
        2, emission=StudentTDensity(), topology="ergodic", random_state=0
    )
    found = model.fit([x]).emissions_
    for k, state in enumerate(sorted(found, key=lambda state: state.shape_[0])):
        known_df, _, scale = stats.t.fit(x[states == k], df, loc=0, scale=1)
        assert np.sqrt(state.shape_[0]) == pytest.approx(scale, rel=0.05)
        assert state.df_ == pytest.approx(known_df, rel=0.1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", ["location", "shape", "df"])
def test_a_frozen_parameter_keeps_its_start(solver, name):
    start = {"location": LOCATION + 1, "shape": 2 * SHAPE, "df": 9.0}
    model = StudentTDensity(covariance_type="full", frozen=name, solver=solver)
    model.set_params(max_iter=3, tol=0, **{f"{k}_init": v for k, v in start.items()})
    fit(model, [draws(2, 100)])
    for key, value in start.items():
        assert np.allclose(getattr(model, f"{key}_"), value) == (key == name)


def test_a_missing_entry_has_the_moments_of_the_conditional_density():
    model = StudentTDensity(covariance_type="full", max_iter=0, df_init=5)
    model.set_params(location_init=LOCATION, shape_init=SHAPE)
    hmm = HMMDensity(1, emission=model, max_iter=0).fit([draws(5, 30)])
    grid = np.linspace(-220, 180, 40_001)
    line = np.column_stack([np.full(len(grid), 4.0), grid, np.full(len(grid), 290.0)])
    density = np.exp(frames.student(LOCATION, SHAPE, 5, line))
    mean = np.average(grid, weights=density)
    (result,) = hmm.smooth([np.array([[4.0, np.nan, 290.0]])])
    assert result.mean[0, 1] == pytest.approx(mean)
    variance = np.average((grid - mean) ** 2, weights=density)
    assert result.std[0, 1] ** 2 == pytest.approx(variance, rel=1e-5)
    (sample,) = hmm.sample(n_frames=5000, random_state=0)
    limit = LOCATION[0] + stats.t.ppf([0.01, 0.3, 0.9], 5)
    assert_mean(sample[:, :1] < limit, [0.01, 0.3, 0.9])


def test_a_variance_that_does_not_exist_is_infinite():
    states = [StudentTDensity(df_init=df, frozen="df") for df in (1, 5)]
    x = draws(3, 60)
    model = HMMDensity(emission=states, topology="left-to-right").fit([x])
    assert np.isposinf(model.forecast([x[:2]], 1)[0].std).all()
    model.startprob_ = np.array([0.0, 1.0])
    assert np.isfinite(model.forecast([x[:2]], 1)[0].std).all()


def test_partial_fit_follows_a_stream():
    x, model = draws(3, 4000), StudentTDensity(covariance_type="full")
    for batch in np.split(x, 20):
        model.partial_fit([batch])
    whole = StudentTDensity(covariance_type="full").fit([x])
    assert model.df_ == pytest.approx(whole.df_, rel=0.05)
    assert whole.score([x]) - model.score([x]) < 3
    with pytest.raises(ValueError, match="frozen has changed"):
        model.set_params(frozen="df").partial_fit([x])


@pytest.mark.parametrize(
    "wrong",
    [
        {"df_init": 0},
        {"df_init": 1000},
        {"shape_init": -1},
        {"covariance_type": "tied"},
    ],
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        StudentTDensity(**wrong).fit([draws(3, 20)])


def test_a_discriminative_bank_and_the_check():
    y, model = np.arange(40) % 2, StudentTDensity(covariance_type="full")
    X = [x + label for x, label in zip(np.split(draws(2, 800), 40), y, strict=True)]
    bank = LikelihoodBankClassifier(model, discriminative=True)
    assert bank.fit(X, y).score(X, y) > 0.9
    check_density(model, sequences("student"))
