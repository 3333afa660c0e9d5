"""Networks that read earlier frames, on their own and as the states of an HMM."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles.lags import autoregression, conditional, joint
from scipy.stats import multivariate_normal
from statsmodels.tsa.api import VAR

from skdiffusion import DiffusionNetworkDensity, HMMDensity

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def network(n_hidden=0, **settings):
    defaults = {"activation": "linear", "n_lags": 3, "covariance_type": "full"}
    defaults |= {"random_state": 0, "max_iter": 5}
    return DiffusionNetworkDensity(n_hidden, **defaults | settings)


def switching(n_states=2, **settings):
    emission = network(**settings)
    return HMMDensity(
        n_states, emission=emission, topology="ergodic", max_iter=5, random_state=0
    )


def series(lengths=(60, 45, 2, 1, 50, 40), missing=0.0):
    rng, X = np.random.default_rng(0), []
    for length in lengths:
        x = rng.normal(size=(length, 2)) @ [[1.0, 0.5], [0.0, 1.0]]
        for t in range(3, length):
            x[t] += [0.6, -0.4] * x[t - 1] - 0.4 * x[t - 2] + 0.2 * x[t - 3, ::-1]
        X.append(
            np.where(rng.random(x.shape) < missing, np.nan, x * [2, 0.1] + [5, -1])
        )
    return X


def holed():
    x = series()[0][:14]
    x[[1, 5, 8], [0, 1, 0]] = x[6] = x[10:12] = np.nan
    return x


MODELS = {
    "linear": network(),
    "hidden": network(1),
    "logistic": network(activation="logistic"),
    "logistic, hidden": network(1, activation="logistic", max_iter=2),
    "switching": switching(),
    "logistic, switching": switching(activation="logistic"),
    "pooled": switching(prior_type="pooled"),
    "list": switching().set_params(emission=[network(n_lags=1), network()]),
}


@pytest.fixture(scope="module", params=MODELS)
def fitted(request):
    return MODELS[request.param].fit(series())


def test_a_linear_network_is_statsmodels_autoregression():
    (x,) = series([120])
    ours, theirs = network(alpha=0, max_iter=100).fit([x]), VAR(x).fit(3)
    intercept, matrices, noise = autoregression(ours)
    assert_allclose(matrices, theirs.coefs, atol=1e-7)
    assert_allclose(intercept, theirs.intercept, atol=1e-6)
    assert_allclose(noise, theirs.sigma_u_mle, atol=1e-7)
    assert_allclose(ours.score_frames([x])[0][3:].sum(), theirs.llf)
    (ahead,) = ours.forecast([x], 6)
    assert_allclose(ahead.mean, theirs.forecast(x[-3:], 6), atol=1e-6)
    assert ours.aic([x]) == pytest.approx(2 * (14 + 3) - 2 * ours.score([x]))


@pytest.mark.parametrize("n_hidden", [0, 1])
@pytest.mark.parametrize("x", [series()[0][:14], holed(), holed()[:2]])
def test_a_linear_network_is_its_joint_gaussian(n_hidden, x):
    rng = np.random.default_rng(1)
    X = [np.column_stack([x, rng.normal(3, 2, len(x))]) for x in [x, *series()]]
    model = network(n_hidden, input_columns=2).fit(X[1:])
    mean, covariance = joint(model, len(x), X[0][:, 2:])
    seen = ~np.isnan(x.ravel())
    law = multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
    assert_allclose(model.score(X[:1]), law.logpdf(x.ravel()[seen]))
    (smoothed,) = model.smooth(X[:1])
    expected = conditional(mean, covariance, x)
    assert_allclose([smoothed.mean, smoothed.std], expected, atol=1e-7)


@pytest.mark.parametrize("standardize", [True, False])
def test_one_switching_state_is_smoothed_exactly(standardize):
    hmm, x = switching(1, standardize=standardize).fit(series()), holed()
    (smoothed,) = hmm.smooth([x])
    expected = conditional(*joint(hmm.emissions_[0], len(x)), x)
    assert_allclose([smoothed.mean, smoothed.std], expected, atol=1e-4)
    assert_allclose(
        hmm.score_samples(series()), hmm.emissions_[0].score_samples(series())
    )


@pytest.mark.parametrize("activation", ["linear", "logistic"])
def test_the_gradient_is_that_of_the_score(activation):
    is_linear = activation == "linear"
    model = network(int(is_linear), activation=activation).fit(series())
    X = series(missing=0.2 * is_linear)
    gradient, rng = model.log_likelihood_gradient(X), np.random.default_rng(0)
    for name in "lag_weights", "weights", "biases":
        start = getattr(model, name + "_")
        step, scores = 1e-6 * rng.normal(size=start.shape), []
        for sign in 1, -1, 0:
            setattr(model, name + "_", start + sign * step)
            scores.append(model.score_samples(X).sum())
        slope = (gradient[name] * step).sum()
        assert_allclose((scores[0] - scores[1]) / 2, slope, rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("model", [network(1), switching()])
def test_em_rises_with_missing_entries(model):
    model.set_params(max_iter=12, tol=0).fit(series(missing=0.2))
    assert (np.diff(model.history_) > -1e-7).all()


@pytest.mark.parametrize("solver", ["cg", "gradient"])
def test_other_solvers_find_the_same_maximum(solver):
    X = series(missing=0.1)
    best = network(max_iter=50, tol=1e-6).fit(X).history_[-1]
    other = network(solver=solver, max_iter=25, tol=1e-6).fit(X).history_[-1]
    assert other == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("blank_start", [False, True])
def test_the_online_filter_is_the_filter(fitted, blank_start):
    x, online = holed(), fitted.online_filter()
    x[:2] *= np.nan if blank_start else 1.0
    rows = [online.update(frame) for frame in x[:7]]
    online = pickle.loads(pickle.dumps(online))
    rows += [online.update(frame) for frame in x[7:]]
    # Particles, which a logistic network may draw, differ between the two.
    slack = 0.2 if getattr(fitted, "activation", None) == "logistic" else 1e-8
    assert_allclose([row.mean for row in rows], fitted.filter([x])[0].mean, atol=slack)
    assert_allclose(online.log_likelihood, fitted.score([x]), atol=10 * slack)


@pytest.mark.parametrize("length", [1, 20])
def test_forecasts_agree_with_their_paths(fitted, length):
    x = series()[0][:length]
    (ahead,) = fitted.forecast([x], 5, n_samples=2000, quantiles=[0.5], random_state=1)
    assert (np.abs(ahead.samples.mean(axis=0) - ahead.mean) < 0.15 * ahead.std).all()
    assert_allclose(ahead.samples.std(axis=0), ahead.std, rtol=0.12)
    assert (np.abs(ahead.quantiles[0] - ahead.mean) < 0.5 * ahead.std).all()
    assert np.isfinite(fitted.impute([holed()])[0]).all()
    with pytest.raises(ValueError, match="dt apart"):
        fitted.forecast([series()[0]], times=[1.0, 3.0])


@pytest.mark.parametrize("name", ["linear", "logistic", "switching"])
def test_samples_have_the_lags_of_their_model(name):
    model = MODELS[name].fit(series())
    settings = {"activation": getattr(model, "activation", "linear")}
    ours = network(**settings).fit(model.sample(100, n_frames=50))
    expected = autoregression(network(**settings).fit(series()))[1]
    assert_allclose(
        np.diagonal(autoregression(ours)[1][1:], 0, 1, 2),
        np.diagonal(expected[1:], 0, 1, 2),
        atol=0.15,
    )


@pytest.mark.parametrize("name", ["linear", "logistic", "switching"])
def test_units_and_weights_change_nothing(name):
    model, X = MODELS[name], series()
    before = model.fit([X[0], *X]).score_samples(X)
    other = [x * [1e3, 1e-3] + [1e4, 0] for x in X]
    after = model.fit([other[0], *other]).score_samples(other)
    assert_allclose(after, before, rtol=1e-5)
    if name != "switching":  # whose start draws frames
        model.fit(X, sample_weight=[2, 1, 1, 1, 1, 1])
        assert_allclose(model.score_samples(X), before, rtol=1e-5)


def test_partial_fit_adds_up_to_least_squares():
    X, model = series(), network(alpha=0)
    model.partial_fit(X[:2]).partial_fit(X[2:])
    whole = network(alpha=0).fit(X)
    assert_allclose(autoregression(model)[1], autoregression(whole)[1], atol=1e-6)


def test_frozen_weights_and_connections_cover_the_lags():
    given = np.full((2, 2, 2), 0.01)
    model = network(weights_init=0.0, lag_weights_init=given, frozen="weights")
    assert_allclose(model.fit(series()).lag_weights_, given)
    model = network(connections=np.eye(2)).fit(series())
    assert ((model.lag_weights_ != 0) == np.eye(2)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"dt": "index"},
        {"n_lags": 0},
        {"n_lags": 10**9},
        {"n_lags": 1, "lag_weights_init": 0.0},
    ],
)
def test_what_lags_cannot_do_is_refused(settings):
    with pytest.raises((ValueError, MemoryError), match="n_lags"):
        network(**settings).fit(series())


def test_other_lags_need_another_fit():
    model = network().fit(series()).set_params(n_lags=1)
    with pytest.raises(ValueError, match="n_lags"):
        model.score(series())
    assert not hasattr(model.fit(series()), "lag_weights_")
