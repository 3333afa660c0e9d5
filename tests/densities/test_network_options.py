"""A network's options, in combination."""

import pickle
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from networks import all_units, changed, core, draw, random_network, with_holes
from numpy.testing import assert_allclose
from oracles import dispersion
from oracles import network as oracle
from oracles.lags import autoregression, joint
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

from skdiffusion import DiffusionNetworkDensity
from skdiffusion._core.numerics.optimise import flatten, unflatten

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OPTIONS = {
    "lags": {"n_lags": 3},
    "noise": {"measurement_noise": True, "measurement_std_init": 0.4},
    "dispersion": {"state_dispersion": True},
    "exact step": {"step": "exact"},
    "no hidden noise": {"hidden_dispersion_init": 0.0, "solver": "cg"},
    "particles": {"inference": "particles"},
}


def together(*names):
    return {key: value for name in names for key, value in OPTIONS[name].items()}


@pytest.fixture(
    scope="module",
    params=[
        (activation, *names)
        for activation in ("logistic", "linear")
        for names in [*combinations(OPTIONS, 2), tuple(OPTIONS)]
    ],
    ids=", ".join,
)
def combined(request):
    """A network with random parameters, and complete and incomplete sequences."""
    (activation, *names), rng = request.param, np.random.default_rng(0)
    settings = together(*names) | {"activation": activation, "n_particles": 6}
    if "lags" not in names:
        settings["dt"] = "index"
    net = random_network(1, n_inputs=1, covariance_type="full", alpha=0.7, **settings)
    if "lags" in names:
        net.lag_weights_ = rng.uniform(-0.4, 0.4, net.lag_weights_.shape)
    if "dispersion" in names:
        net.dispersion_knots_ = np.linspace([-2.5, -2.0], [2.0, 3.0], 13).T
        net.dispersion_curves_ = 0.3 * np.tanh([net.dispersion_knots_] * 2)
    sizes = (9, 0.25), (1, 0.0), (7, 0.0), (5, 0.25)
    return net, [draw(net, rng, *size)[0] for size in sizes]


def test_the_gradient_is_the_slope_along_a_move(combined):
    rng, (model, params, data) = np.random.default_rng(0), core(*combined)
    params = replace(params, step=model.settings.learner.favour_leak(params.step))
    weights, estimate = rng.uniform(-1, 2, 4), model.surrogate(params, data, 0)
    gradient = model.gradient(params, estimate(params)[1](weights))
    direction, values = rng.standard_normal(flatten(gradient).size), []
    for length in 1e-6, -1e-6:
        moved = model.move(params, unflatten(length * direction, gradient))
        values.append(weights @ estimate(moved)[0] + model.log_prior(moved))
    slope = (values[0] - values[1]) / 2e-6
    assert flatten(gradient) @ direction == pytest.approx(slope, rel=1e-4)


def test_the_online_filter_is_the_filter(combined):
    net, (x, *_) = combined
    (expected,), online = net.filter([x]), net.online_filter()
    times = x.index if net.dt == "index" else [None] * len(x)
    for t, frame in enumerate(np.array(x)):
        online = pickle.loads(pickle.dumps(online))
        estimate = online.update(frame, time=times[t])
        for name in "mean", "std":
            wanted = all_units(expected, name)[t]
            assert_allclose(all_units(estimate, name), wanted, atol=1e-7)


def test_a_fit_improves_on_a_random_network_and_forecasts_its_paths(combined):
    net, X = combined
    fit = changed(net, max_iter=2, warm_start=True).fit(X)
    before, after = (
        own.score_samples(X).sum() + model.log_prior(params)
        for own in (net, fit)
        for model, params, _ in [core(own, X)]
    )
    assert after > before
    (ahead,) = net.forecast(X[:1], 4, inputs=np.ones(4), n_samples=2000)
    assert (np.abs(ahead.samples.mean(axis=0) - ahead.mean) < 0.2 * ahead.std).all()
    assert_allclose(ahead.samples.std(axis=0), ahead.std, rtol=0.15)


@pytest.mark.parametrize("inference", ["auto", "particles"])
def test_an_autoregression_through_noise_is_its_joint_gaussian(inference):
    settings = together("lags", "noise") | {"inference": inference, "capacitance": 1.0}
    net, rng = (
        random_network(1, activation="linear", dt=1.0, **settings),
        np.random.default_rng(0),
    )
    net.lag_weights_ = rng.uniform(-0.4, 0.4, net.lag_weights_.shape)
    x = with_holes(rng, rng.normal(size=(12, 2)), 0.2)
    (mean, state), seen = joint(net, len(x)), ~np.isnan(x.ravel())
    covariance = (state + 0.4**2 * np.eye(x.size))[np.ix_(seen, seen)]
    # Particles that look ahead are exact too, since nothing bends.
    expected = multivariate_normal(mean[seen], covariance).logpdf(x.ravel()[seen])
    assert_allclose(net.score([x]), expected, atol=1e-6)
    smoothed = mean + state[:, seen] @ np.linalg.solve(
        covariance, (x.ravel() - mean)[seen]
    )
    atol = 1e-8 if inference == "auto" else 0.1
    assert_allclose(net.smooth([x])[0].mean.ravel(), smoothed, atol=atol)


def test_an_autoregression_is_recovered_through_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 300, 1))
    for t in range(2, 300):
        x[:, t] += 1.5 * x[:, t - 1] - 0.8 * x[:, t - 2]
    net = DiffusionNetworkDensity(
        0, activation="linear", n_lags=2, measurement_noise=True
    )
    net.fit(x + rng.normal(size=x.shape))
    assert_allclose(autoregression(net)[1].ravel(), [1.5, -0.8], atol=0.03)
    assert_allclose(net.measurement_std_, 1.0, rtol=0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_that_overflows_leaves_the_others_their_scores():
    net, X = random_network(1, **together("noise")), np.ones((3, 8, 2))
    expected = net.score_samples(X)
    X[1, 4, 0] = np.finfo(float).max
    assert_allclose(net.score_samples(X)[::2], expected[::2])


def test_a_gap_that_rounds_to_zero_is_refused():
    with pytest.raises(ValueError, match="gap between them is zero"):
        random_network(1).forecast([np.ones((5, 2))], times=[1e-17])


def test_particles_follow_the_exact_step():
    net = random_network(2, activation="linear", step="exact", dt="index")
    x, plain = draw(net, np.random.default_rng(0), 10, missing=0.2)
    particles = changed(net, inference="particles", n_particles=20_000)
    assert particles.score([x]) == pytest.approx(
        oracle.kalman(net, *plain).score, abs=0.02
    )


def test_a_dispersion_that_depends_on_a_noisy_state_agrees_with_quadrature():
    net = random_network(0, 1, n_particles=5000, **together("noise", "dispersion"))
    net.dispersion_knots_ = np.linspace(-2.5, 2.0, 13)[None]
    net.dispersion_curves_ = 0.7 * np.tanh(net.dispersion_knots_)[None]
    x, _ = draw(net, np.random.default_rng(1), 8, missing=0.2)
    grid, width = np.linspace(-15, 15, 901, retstep=True)
    means, noise = oracle.step(net, grid[:, None], net.dt)
    std = np.sqrt(noise[0, 0]) * dispersion.factors(net, grid[:, None])
    log_mass = norm.logpdf(grid, net.initial_mean_, np.sqrt(net.initial_covariance_[0]))
    for t, (value,) in enumerate(x):
        if t:
            log_mass = logsumexp(log_mass[:, None] + norm.logpdf(grid, means, std), 0)
        log_mass += np.log(width) + np.nan_to_num(norm.logpdf(value, grid, 0.4))
    assert net.score([x]) == pytest.approx(logsumexp(log_mass), abs=0.03)
