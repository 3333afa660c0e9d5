"""HMMs whose states are diffusions: real times, inputs, and the zero-order hold."""

import numpy as np
import pandas as pd
import pytest
from emissions import (
    assert_gradient,
    assert_mean,
    assert_rises,
    fit,
    linear,
    log_densities,
    sequences,
    tables,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles import frames, paths

from skdiffusion import DiffusionNetworkDensity, HMMDensity


def timed(X, *, seed=0, low=0.001, high=0.74):
    rng = np.random.default_rng(seed)
    gaps = [np.exp(rng.uniform(np.log(low), np.log(high), len(x))) for x in X]
    return [pd.DataFrame(x, index=own.cumsum()) for x, own in zip(X, gaps, strict=True)]


def switching(emission, **params):
    defaults = {"topology": "ergodic", "max_iter": 2, "tol": 0, "random_state": 0}
    return HMMDensity(2, emission=emission, **(defaults | params))


def known_model(leak=(0.1, 0.3), dt=1.0):
    """Return two rotations with correlated noise, which last ten frames on average."""
    model = switching(
        linear(covariance_type="full", dt=dt), topology=[[0.9, 0.1], [0.1, 0.9]]
    )
    X = list(2 * np.random.default_rng(0).normal(size=(4, 50, 2)))
    model.set_params(max_iter=0).fit(timed(X, low=1, high=1) if dt == "index" else X)
    for state, rate, turn in zip(model.emissions_, leak, (0.2, -0.2), strict=True):
        state.leak_, state.biases_ = np.full(2, rate), np.array([turn, 0.0])
        state.weights_ = np.array([[0, turn], [-turn, 0]])
        state.dispersion_ = np.array([1.0, 1 - 2 * turn])
        state.correlation_ = np.array([[1, 0.5], [0.5, 1]])
        state.initial_mean_, state.initial_covariance_ = np.zeros(2), 4 * np.eye(2)
    return model


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("activation", ["linear", "logistic"])
def test_irregular_times_and_inputs_equal_enumeration(activation, missing):
    rng = np.random.default_rng(0)
    X = sequences("linear", [30, 25, 40, 6, 7], missing=missing)
    if missing:
        X[-1][:3, 0], X[-2][0] = np.nan, np.nan
    currents = [rng.normal(size=(len(x), 1)) for x in X]
    data = timed([np.hstack(pair) for pair in zip(X, currents, strict=True)])
    emission = DiffusionNetworkDensity(
        0, activation=activation, dt="index", covariance_type="full", input_columns=2
    )
    model = fit(switching(emission, exitprob_init=[0.1, 0.2]), data)
    for index in -1, -2:
        log_density = log_densities(
            model,
            X[index],
            times=data[index].index.to_numpy(),
            center=np.nanmean(np.vstack(X), axis=0),
            inputs=currents[index],
        )
        truth, own = paths.enumerated(*tables(model), log_density), [data[index]]
        assert_allclose(model.score(own), truth.log_likelihood, rtol=1e-9)
        if not missing:  # smoothing over missing entries does not use the hold
            (smoothed,) = model.smooth(own)
            assert_allclose(smoothed.probabilities, truth.states, atol=1e-9)
        assert_array_equal(model.decode(own)[0], truth.best_path)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("covariance_type", ["diag", "full"])
def test_training_at_irregular_times(covariance_type, missing):
    X = timed(sequences("linear", missing=missing))
    emission = linear(dt="index", covariance_type=covariance_type)
    model = fit(switching(emission, max_iter=3), X)
    assert_rises(model.history_)
    for state in model.emissions_:
        state.leak_ = np.array([2.0, 5.0])  # off its bounds, where a step is cut
        np.fill_diagonal(state.weights_, 0)  # there, the leak stands for these
    assert_gradient(model, X, rtol=1e-4)


def test_the_hold_is_exact_for_complete_data_and_a_missing_end():
    model = known_model()
    (x,) = model.sample(n_frames=5, random_state=0)
    assert_allclose(model.score([x]), frames.exact_switching(model, x), rtol=1e-10)
    x[-1], x[-2, 0] = np.nan, np.nan
    assert_allclose(model.score([x]), frames.exact_switching(model, x), rtol=1e-10)


def test_a_gap_is_exact_where_one_state_only_leaks():
    model = known_model()
    model.startprob_, model.transmat_ = np.array([1.0, 0]), np.eye(2)
    model.emissions_[0].weights_ = np.zeros((2, 2))
    (x,) = model.sample(n_frames=6, random_state=0)
    x[1:4] = np.nan
    assert_allclose(model.score([x]), frames.exact_switching(model, x), rtol=1e-10)


@pytest.mark.parametrize(("whole_frames", "bound"), [(True, 0.2), (False, 0.6)])
def test_the_hold_is_close_to_the_exact_score(whole_frames, bound):
    model, rng = known_model(), np.random.default_rng(0)
    X = model.sample(200, n_frames=6, random_state=0)
    for x in X:
        x[rng.integers(1, 5), slice(None) if whole_frames else rng.integers(2)] = np.nan
    loss = [frames.exact_switching(model, x) for x in X] - model.score_samples(X)
    assert -3 * loss.std() / np.sqrt(len(X)) < loss.mean() < bound


def test_the_hold_integrates_to_one():
    model, grid = known_model(), np.linspace(-14, 14, 57)
    X = np.full((len(grid) ** 2, 4, 2), np.nan)
    X[:, 1, 0], X[:, 3, 1] = np.repeat(grid, len(grid)), np.tile(grid, len(grid))
    assert_allclose(np.exp(model.score_samples(X)).sum() * 0.5**2, 1, rtol=1e-6)
    X[:, 3] = X[:, 3, ::-1]
    assert_allclose(np.exp(model.score_samples(X)).sum() * 0.5**2, 1, rtol=1e-6)


def test_a_feature_that_starts_late_does_not_inflate_the_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 1, 2)) + 0.03 * rng.normal(size=(50, 40, 2)).cumsum(axis=1)
    X[:10, 0, 0] = np.nan
    (state,) = HMMDensity(1, emission=linear()).fit(X).emissions_
    assert_allclose(state.dispersion_, 0.03, rtol=5 / np.sqrt(2 * 1900))


def test_the_filter_takes_the_step_from_the_held_frame():
    model = known_model()
    (x,) = model.sample(n_frames=5, random_state=0)
    x[2, 0] = np.nan
    shares = paths.enumerated(*tables(model), log_densities(model, x[:3])).states[2]
    means = [
        frames.conditional(x[2], *frames.step_from(state, x[1], 1.0))[0]
        for state in model.emissions_
    ]
    assert_allclose(model.filter([x])[0].mean[2], shares @ means, rtol=1e-9)


def test_forecasts_follow_the_moments_of_every_path():
    model = known_model()
    (x,) = model.sample(n_frames=3, random_state=0)
    log_density = np.vstack([log_densities(model, x), np.zeros((3, 2))])
    truth = paths.enumerated(*tables(model), log_density)
    means, squares = np.zeros((2, 3, 2))
    for share, path in zip(truth.shares, truth.paths, strict=True):
        mean, covariance = x[-1], np.zeros((2, 2))
        for t, state in enumerate(path[3:]):
            mean, covariance = frames.propagate(
                model.emissions_[state], mean, covariance
            )
            means[t] += share * mean
            squares[t] += share * (np.diag(covariance) + mean**2)
    std, (forecast,) = np.sqrt(squares - means**2), model.forecast([x], 3)
    assert_allclose(forecast.probabilities, truth.states[3:], atol=1e-10)
    assert_allclose([forecast.mean[0], forecast.std[0]], [means[0], std[0]], rtol=1e-9)
    assert_allclose((forecast.mean - means) / std, 0, atol=5 / np.sqrt(1000))
    assert_allclose(forecast.std, std, rtol=5 / np.sqrt(2 * 1000))
    assert_array_equal(model.forecast([x + 1, x], 3)[1].mean, forecast.mean)


def test_sampled_steps_have_their_states_moments_at_any_time():
    model, times = known_model(dt="index"), [0.0, 0.2, 3.2]
    X, states = model.sample(3000, times=times, return_states=True, random_state=0)
    white = []
    for x, path in zip(X, states, strict=True):
        mean, noise = frames.step_from(model.emissions_[path[2]], x[1], 3.0)
        white.append(np.linalg.solve(np.linalg.cholesky(noise), x[2] - mean))
    white = np.array(white)
    assert_mean(white, 0)
    assert_mean(white[:, None] * white[..., None], np.eye(2))
    assert_mean(np.square(X)[:, 0], 4)


def test_parameters_are_recovered_from_samples():
    truth = known_model()
    X = truth.sample(40, n_frames=200, random_state=0)
    model = switching(linear(covariance_type="full"), tol=1e-4, max_iter=100).fit(X)
    found = sorted(model.emissions_, key=lambda state: -state.weights_[0, 1])
    error = 1 / np.sqrt(4000)  # of a unit-scale coefficient, from one state's steps
    for state, true in zip(found, truth.emissions_, strict=True):
        for name in ("weights_", "biases_", "leak_", "dispersion_", "correlation_"):
            assert_allclose(getattr(state, name), getattr(true, name), atol=5 * error)
    assert_allclose(model.transmat_, truth.transmat_, atol=5 * error / 2)
