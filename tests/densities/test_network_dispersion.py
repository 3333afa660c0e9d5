"""Networks whose dispersion depends on the state."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from networks import (
    all_units,
    changed,
    core,
    draw,
    draw_many,
    random_network,
    random_times,
    timed,
    with_holes,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles import dispersion as oracle
from oracles.network import step
from scipy.stats import norm
from sklearn.base import clone

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion._core.numerics.optimise import flatten, unflatten

NAN = np.nan


def network(n_hidden=0, **params):
    defaults = {"state_dispersion": True, "dt": 0.1, "random_state": 0}
    return DiffusionNetworkDensity(n_hidden, **(defaults | params))


def curved(n_hidden, **params):
    """A random network whose units all set each other's noise."""
    net = random_network(n_hidden, state_dispersion=True, **params)
    net.dispersion_knots_ = np.linspace([-2.5, -2.0], [2.0, 3.0], 13).T
    slopes = np.array([[0.5, -0.3], [0.4, 0.3]])[..., None]
    net.dispersion_curves_ = slopes * np.tanh(net.dispersion_knots_)
    return net


def simulate(n_sequences, seed=0, slope=0.6, correlation=0.0, n_frames=60):
    """Two features, of which the second sets the noise of both; and the true score."""
    rng = np.random.default_rng(seed)
    x, frames, scores = 0.7 * rng.standard_normal((n_sequences, 2)), [], []
    factor = np.linalg.cholesky([[1, correlation], [correlation, 1]])
    for _ in range(n_frames):
        std = 0.3 * np.exp(slope * np.tanh(x[:, 1:]) * [1.5, -1.0])
        shocks = rng.standard_normal(x.shape)
        x = 0.9 * x + std * (shocks @ factor.T)
        frames.append(x)
        scores.append((norm.logpdf(shocks) - np.log(std * np.diag(factor))).sum(axis=1))
    return np.stack(frames, axis=1), np.mean(scores[1:])


def loss(net, **process):
    X, truth = simulate(60, seed=1, **process)
    return truth - np.array(net.score_frames(X))[:, 1:].mean()


@pytest.fixture(scope="module")
def fitted():
    return network().fit(simulate(40)[0])


@pytest.mark.parametrize("activation", ["logistic", "linear"])
@pytest.mark.parametrize("dt", [0.4, "index"])
def test_complete_frames_have_the_density_that_the_attributes_state(activation, dt):
    net = curved(0, n_inputs=1, activation=activation, dt=dt, covariance_type="full")
    x, (frames, times, inputs) = draw(net, np.random.default_rng(0), 30)
    expected = oracle.log_frames(net, frames[:, None], times, inputs)
    assert_allclose(net.score_frames([x])[0], expected, rtol=1e-9)
    assert net.monte_carlo_error([x]).standard_error == 0


@pytest.mark.parametrize("activation", ["logistic", "linear"])
@pytest.mark.parametrize(
    "frames",
    [
        [[0.3, -0.4], [NAN, 0.2], [NAN, NAN], [1.4, -0.5]],
        [[NAN, 0.5], [0.8, NAN], [-0.2, NAN], [0.1, 1.5]],
        [[0.3, -0.4, NAN], [1.1, 0.6, NAN], [0.2, 1.0, NAN]],
    ],
    ids=["gap", "late start", "hidden"],
)
def test_particles_agree_with_quadrature(activation, frames):
    frames = np.array(frames)
    settings = {"covariance_type": "full", "dt": "index"}
    net = curved(frames.shape[1] - 2, activation=activation, **settings)
    net.n_particles = 40_000  # only now, or the start would use them too
    times = np.array([0.0, 0.5, 1.3, 1.6])[: len(frames)]
    X = [timed(frames[:, :2], times)]
    score, mean, std = oracle.quadrature(net, frames, times)
    assert net.score_samples(X)[0] == pytest.approx(score, abs=0.02)
    model, params, data = core(net, X)
    assert model.expect(params, data, 0)[0] == pytest.approx(score, abs=0.02)
    runs = [changed(net, seed=seed).smooth(X)[0] for seed in range(8)]
    for name, expected in ("mean", mean), ("std", std):
        average = np.mean([all_units(run, name) for run in runs], axis=0)
        assert_allclose(average, expected, atol=0.015)
    (filtered,) = net.filter(X)
    _, mean, std = oracle.quadrature(net, frames[:3], times)
    assert_allclose(all_units(filtered, "mean")[2], mean[2], atol=0.01)
    assert_allclose(all_units(filtered, "std")[2], std[2], atol=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_hidden": 0, "activation": "linear"},
        {"dt": "index", "covariance_type": "full"},
        {"prior_type": "pooled", "covariance_type": "full", "activation": "linear"},
        {"missing": 0.25, "covariance_type": "full", "dt": "index"},
        {"missing": 0.25, "standardize": False, "frozen": ("weights",)},
    ],
    ids=str,
)
def test_the_training_gradient_is_the_slope_along_a_move(settings):
    rng, settings = np.random.default_rng(0), {"n_hidden": 2} | settings
    missing = settings.pop("missing", 0.0)
    net = curved(n_inputs=1, alpha=0.7, n_particles=6, **settings)
    model, params, data = core(net, draw_many(net, rng, [9, 1, 6, 2], missing))
    params = replace(params, step=model.settings.learner.favour_leak(params.step))
    weights, estimate = rng.uniform(-1, 2, 4), model.surrogate(params, data, 0)
    gradient = model.gradient(params, estimate(params)[1](weights))
    for _ in range(3):
        direction = rng.standard_normal(flatten(gradient).size)
        values = []
        for length in 1e-6, -1e-6:
            moved = model.move(params, unflatten(length * direction, gradient))
            values.append(weights @ estimate(moved)[0] + model.log_prior(moved))
        slope = (values[0] - values[1]) / 2e-6
        assert flatten(gradient) @ direction == pytest.approx(slope, rel=1e-4)


def test_the_drift_gradient_is_the_slope_of_the_oracle():
    net = curved(0, dt="index", covariance_type="full")
    x, (frames, times, _) = draw(net, np.random.default_rng(0), 20)
    gradient = net.log_likelihood_gradient([x])
    for name in "weights", "biases", "leak":
        values = getattr(net, f"{name}_")
        direction = np.random.default_rng(1).standard_normal(values.shape)
        high, low = (
            oracle.log_frames(
                changed(net, **{f"{name}_": values + length * direction}),
                frames[:, None],
                times,
            ).sum()
            for length in (1e-6, -1e-6)
        )
        slope = (gradient[name] * direction).sum()
        assert slope == pytest.approx((high - low) / 2e-6, rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"covariance_type": "full"}, {"prior_type": "pooled"}, {"dt": "index"}],
    ids=str,
)
def test_em_rises_to_where_the_gradient_vanishes(settings):
    X, rng = list(simulate(10, correlation=0.8)[0]), np.random.default_rng(0)
    if "dt" in settings:
        X = [timed(x, random_times(rng, len(x))) for x in X]
    net = network(tol=0, max_iter=60, activation="linear", **settings).fit(X)
    assert np.diff(net.history_).min() > -1e-6
    model, params, data = core(net, X)
    gradient = model.gradient(params, model.expect(params, data, 0)[1])
    assert np.abs(flatten(gradient)).max() < 0.02


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "linear"},
        {"solver": "cg", "max_iter": 3},
        {"solver": "gradient", "max_iter": 20},
        {"n_hidden": 4, "max_iter": 10},
        {"n_hidden": 4, "max_iter": 10, "activation": "linear"},
    ],
    ids=str,
)
def test_a_fit_comes_near_the_true_law(settings):
    assert loss(network(**settings).fit(simulate(40)[0])) < 0.02


def test_correlated_noise_is_learned_through_missing_entries():
    X = with_holes(np.random.default_rng(0), simulate(40, correlation=0.8)[0], 0.15)
    net = network(covariance_type="full", max_iter=10).fit(X)
    assert net.correlation_[0, 1] == pytest.approx(0.8, abs=0.03)
    assert loss(net, correlation=0.8) < 0.02


def test_constant_noise_costs_next_to_nothing():
    costs = []
    for seed in range(2, 7):
        X = simulate(10, seed, slope=0.0)[0]
        plain = network(state_dispersion=False).fit(X)
        costs.append(loss(network().fit(X), slope=0.0) - loss(plain, slope=0.0))
    assert np.mean(costs) < 0.002


def test_partial_fit_comes_near_the_true_law():
    net = network()
    for batch in np.split(simulate(60)[0], 12):
        net.partial_fit(batch)
    assert loss(net) < 0.02


def test_start_values_are_where_training_starts():
    starts = {"biases_init": [0.3, -0.2], "dispersion_init": [0.5, 2.0]}
    net = network(activation="linear", max_iter=0, **starts).fit(simulate(6)[0])
    assert_allclose(net.biases_, starts["biases_init"])
    assert_allclose(net.dispersion_, starts["dispersion_init"])


def test_weights_are_repeats():
    X, weights = simulate(6)[0], [2, 0, 1, 3, 1, 1]
    net = network(max_iter=3, tol=0)
    weighted = clone(net).fit(X, sample_weight=weights)
    repeated = clone(net).fit(np.repeat(X, weights, axis=0))
    assert_allclose(weighted.score_samples(X), repeated.score_samples(X), rtol=1e-7)


def test_units_change_no_model(fitted):
    X, scale = simulate(40)[0], np.array([1e4, -1e-2])
    other = network(dt=60.0).fit(X * scale + 5.0)
    expected = fitted.score_samples(X) - X.shape[1] * np.log(np.abs(scale)).sum()
    assert_allclose(other.score_samples(X * scale + 5.0), expected, rtol=1e-4)


def test_samples_forecasts_and_innovations_follow_the_state(fitted):
    (path,) = fitted.sample(n_frames=5000, random_state=0)
    mean, covariance = step(fitted, path[:-1], fitted.dt)
    std = oracle.factors(fitted, path[:-1]) * np.sqrt(np.diag(covariance))
    white = (path[1:] - mean) / std
    for half in path[:-1, 1] > 0, path[:-1, 1] < 0:
        assert_allclose(white[half].std(axis=0), 1.0, atol=0.05)
    (innovations,) = fitted.innovations([path])
    assert_allclose(np.diff(innovations, axis=0), path[1:] - mean, atol=1e-9)
    (ahead,) = fitted.forecast([path[:10]], 1)
    assert_allclose(ahead.std[0], std[9])
    calm, wild = fitted.forecast([[[0.0, -1.0]], [[0.0, 1.0]]], 3)
    assert (wild.std[:, 0] > 2 * calm.std[:, 0]).all()


def test_the_online_filter_is_the_filter():
    net = curved(1, covariance_type="full")
    x, _ = draw(net, np.random.default_rng(0), 12, missing=0.4)
    (expected,), online = net.filter([x]), net.online_filter()
    for t, frame in enumerate(x):
        estimate = online.update(frame)
        for name in "mean", "std":
            assert_allclose(all_units(estimate, name), all_units(expected, name)[t])


def test_a_stored_network_answers_the_same(fitted):
    X = simulate(3)[0]
    stored = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(stored.score_samples(X), fitted.score_samples(X))


def test_a_bank_tells_classes_by_how_their_noise_depends_on_the_state():
    def both(seed):
        X = [simulate(10, seed + i, slope)[0] for i, slope in enumerate([0.3, -0.3])]
        return np.vstack(X), np.repeat([0, 1], 10)

    bank = LikelihoodBankClassifier(network(), discriminative=True, random_state=0)
    assert bank.fit(*both(0)).score(*both(2)) >= 0.95


@pytest.mark.parametrize("n_frames", [1, 2, 40])
def test_still_and_tied_features_leave_the_dispersion_bounded(n_frames):
    x = simulate(8, n_frames=40)[0][:, :n_frames]
    X = np.dstack([np.maximum(x[..., 0], 0), np.round(x[..., 1]), np.ones(x.shape[:2])])
    net = network(max_iter=10).fit(X)
    assert not net.dispersion_curves_[2].any()
    assert not net.dispersion_curves_[:, 2].any()
    assert np.isfinite(net.score_samples([*X, 1e6 * X[0]])).all()


def test_a_frozen_dispersion_is_refused():
    with pytest.raises(ValueError, match="state_dispersion=True"):
        network(1, frozen=("dispersion",)).fit(simulate(3)[0])


def test_an_emission_and_a_changed_option_are_refused(fitted):
    X = simulate(3)[0]
    with pytest.raises(ValueError, match="emission cannot have state_dispersion"):
        HMMDensity(2, emission=network()).fit(X)
    plain = network(state_dispersion=False).fit(X)
    for net in fitted, plain:
        with pytest.raises(ValueError, match="state_dispersion has changed"):
            changed(net, state_dispersion=not net.state_dispersion).score(X)
    with pytest.raises(ValueError, match="must rise"):
        changed(fitted, dispersion_knots_=-fitted.dispersion_knots_).score(X)


def test_a_refit_without_the_option_drops_its_attributes(fitted):
    net = changed(fitted, state_dispersion=False).fit(simulate(3)[0])
    assert not hasattr(net, "dispersion_curves_")
