"""Logistic networks by linearisation, and the particles that it steers."""

import numpy as np
import pytest
from networks import all_units, changed, core, draw, draw_many, random_network
from numpy.testing import assert_allclose
from oracles import network as oracle
from scipy.special import logsumexp
from scipy.stats import norm

from skdiffusion import DiffusionNetworkDensity

NOISY = {"measurement_noise": True, "measurement_std_init": 0.4}
FLAT = 1e-4  # units of this size stay on the activation's tangent


def flat_pair(**settings):
    """A linear network, and a logistic one with the same law."""
    settings |= {"standardize": False, "n_inputs": 1, "covariance_type": "full"}
    pair = [random_network(2, activation=a, **settings) for a in ("linear", "logistic")]
    for net in pair:
        for name in "biases", "input_gains", "dispersion", "initial_mean":
            getattr(net, f"{name}_")[:] *= FLAT
        for name in "hidden_mean", "hidden_std", "measurement_std":
            getattr(net, f"{name}_")[:] *= FLAT
        net.initial_covariance_ = FLAT**2 * net.initial_covariance_
    return pair


def assert_unbiased(net, x, exact):
    scores = np.array([changed(net, seed=s).score_samples([x])[0] for s in range(100)])
    ratios = np.exp(scores - exact)
    error = ratios.std(ddof=1) / np.sqrt(len(ratios))
    assert abs(ratios.mean() - 1) < 4 * error < 0.15


@pytest.mark.parametrize("dt", [0.4, "index"])
def test_on_the_tangent_gaps_are_those_of_a_kalman_smoother(dt):
    linear, net = flat_pair(dt=dt)
    x, plain = draw(linear, np.random.default_rng(0), 20, missing=0.3)
    (smoothed,), exact = net.smooth([x]), oracle.kalman(linear, *plain).smoothed
    for name in "mean", "std":
        assert_allclose(all_units(smoothed, name), getattr(exact, name), 0, 1e-6 * FLAT)


@pytest.mark.parametrize("dt", [0.4, "index"])
def test_on_the_tangent_a_noisy_network_is_the_linear_one(dt):
    linear, net = flat_pair(dt=dt, **NOISY)
    X = draw_many(linear, np.random.default_rng(0), [20, 1, 7], missing=0.2)
    assert_allclose(net.score_samples(X), linear.score_samples(X), atol=1e-3)
    for ask in (lambda n: n.filter(X), lambda n: n.smooth(X)):
        for own, exact in zip(ask(net), ask(linear), strict=True):
            for name in exact:
                assert_allclose(own[name], exact[name], atol=1e-6 * FLAT)
    own, exact = net.log_likelihood_gradient(X), linear.log_likelihood_gradient(X)
    for name in exact:
        assert_allclose(own[name], exact[name], atol=1e-5 * np.abs(exact[name]).max())


def test_one_uncertain_step_has_the_moments_of_the_true_one():
    net, rng = random_network(2, covariance_type="full"), np.random.default_rng(0)
    net.weights_ *= 8
    first = rng.multivariate_normal(*oracle.first_frame(net), 400_000)
    means, noise = oracle.step(net, first, net.dt)
    (blank,) = net.smooth([np.full((2, 2), np.nan)])
    assert_allclose(all_units(blank, "mean")[1], means.mean(axis=0), atol=0.01)
    std = np.sqrt(means.var(axis=0) + np.diag(noise))
    assert_allclose(all_units(blank, "std")[1], std, rtol=0.004)


@pytest.mark.parametrize("dt", [0.4, "index"])
def test_particles_that_look_ahead_are_unbiased_and_precise(dt):
    net = random_network(1, n_inputs=1, dt=dt)
    net.weights_[:, 2] = 5.0, -4.0, 0.5
    x, plain = draw(net, np.random.default_rng(0), 30)
    assert core(net, [x])[1].hidden_information > 0.5
    assert_unbiased(net, x, oracle.quadrature(net, *plain).score)
    blind = changed(net, inference="particles").monte_carlo_error([x]).standard_error
    assert net.monte_carlo_error([x]).standard_error < blind / 2


def test_particles_that_look_ahead_cross_missing_entries():
    net = random_network(1, covariance_type="full")
    net.weights_[:, 2] = 5.0, -4.0, 0.5
    x, _ = draw(net, np.random.default_rng(0), 10, missing=0.3)
    blind = changed(net, inference="particles", n_particles=200_000)
    assert_unbiased(net, x, blind.score([x]))


def test_scores_under_noise_are_unbiased():
    net = random_network(0, 1, **NOISY)
    net.weights_[:] = 3.0  # two stable states
    x, _ = draw(net, np.random.default_rng(1), 15, missing=0.2)
    grid = np.linspace(-15, 15, 901)
    means, noise = oracle.step(net, grid[:, None], net.dt)
    log_moves = norm.logpdf(grid, means, np.sqrt(noise[0, 0])) + np.log(1 / 30)
    std = np.sqrt(net.initial_covariance_[0, 0])
    log_mass = norm.logpdf(grid, net.initial_mean_[0], std) + np.log(1 / 30)
    for t, (value,) in enumerate(x):
        if t:
            log_mass = logsumexp(log_mass[:, None] + log_moves, axis=0)
        log_mass += np.nan_to_num(norm.logpdf(value, grid, net.measurement_std_[0]))
    assert_unbiased(net, x, logsumexp(log_mass))


@pytest.mark.parametrize("settings", [{}, NOISY])
def test_company_changes_no_result(settings):
    net, rng = random_network(2, **settings), np.random.default_rng(0)
    net.weights_[:2, 2:] *= 10
    X = [*draw_many(net, rng, [9, 1]), *draw_many(net, rng, [12], missing=0.3)]
    assert_allclose(net.score_samples(X), [net.score([x]) for x in X], atol=1e-6)
    for x, together in zip(X, net.smooth(X), strict=True):
        assert_allclose(together.hidden_mean, net.smooth([x])[0].hidden_mean, atol=1e-9)


def test_a_noisy_network_filters_online_and_continues_its_past():
    net = random_network(2, **NOISY)
    x, _ = draw(net, np.random.default_rng(0), 8, missing=0.2)
    online = net.online_filter()
    assert_allclose([online.update(frame).mean for frame in x], net.filter([x])[0].mean)
    (ahead,) = net.forecast([x], 3, n_samples=4000, random_state=0)
    assert_allclose(ahead.samples.mean(axis=0), ahead.mean, atol=0.06)
    assert_allclose(ahead.samples.std(axis=0), ahead.std, rtol=0.05)


def test_a_limit_cycle_is_learned_through_noise():
    rng = np.random.default_rng(0)
    (x, v), states = rng.normal(0, 2, (2, 30)), []
    for _ in range(16_000):
        x, v = x + 0.0025 * v, v + 0.0025 * (2 * (1 - x**2) * v - x)
        states.append(x)
    states = np.transpose(states[8000::100])[..., None]
    X = states + 0.2 * rng.standard_normal(states.shape)
    net = DiffusionNetworkDensity(4, measurement_noise=True, tol=1e-3, random_state=0)
    net.fit(X[:12])
    assert_allclose(net.measurement_std_, 0.2, rtol=0.15)
    ahead = np.array([part.mean for part in net.forecast(X[12:, :65], 15)])
    assert np.std(ahead - states[12:, 65:]) < 0.2


def test_the_noise_of_hidden_units_counts_for_nothing_without_any():
    X = np.random.default_rng(0).normal(size=(2, 20, 1))
    net = DiffusionNetworkDensity(0, measurement_noise=True, max_iter=0, random_state=0)
    net.set_params(measurement_std_init=0.5)
    score = net.fit(X).score(X)
    assert net.set_params(hidden_dispersion_init=0).fit(X).score(X) == score
