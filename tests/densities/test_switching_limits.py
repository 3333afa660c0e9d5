"""Simulated paths of switching diffusions stay near the data, unless with cause."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skdiffusion import DiffusionNetworkDensity, HMMDensity


def switching(n_states, **settings):
    step = DiffusionNetworkDensity(0, activation="linear", **settings)
    return HMMDensity(n_states, emission=step, tol=1e-3, random_state=0)


@pytest.mark.parametrize("n_lags", [1, 2])
def test_a_state_that_grows_while_it_lasts_does_not_run_off(n_lags):
    rng = np.random.default_rng(0)
    valley = 1.2 ** np.abs(np.arange(-15, 16))
    X = rng.normal(valley * rng.uniform(0.5, 1, (30, 1)), 0.05)[..., None]
    model = switching(2, n_lags=n_lags).fit(X)
    (ahead,) = model.forecast(X[:1, :25], 100, quantiles=[0.99])
    assert_allclose(ahead.mean[:6], X[0, 25:], rtol=0.1)
    for values in ahead.mean, ahead.quantiles, model.sample(20, n_frames=300):
        assert np.abs(values).max() < 2 * X.max()


def test_a_trend_goes_on():
    x = np.random.default_rng(0).normal(1, 0.1, (200, 1)).cumsum(axis=0)
    model = switching(1).fit([x])
    (ahead,), (exact,) = (m.forecast([x], 600) for m in (model, model.emissions_[0]))
    assert ahead.mean[-1] > 700
    assert_allclose(ahead.mean, exact.mean, rtol=1e-3)


def test_a_far_start_and_large_inputs_are_followed():
    rng = np.random.default_rng(0)
    x = rng.normal(0, [0.1, 1], (500, 2))
    for t in range(1, 500):
        x[t, 0] += -0.9 * x[t - 1, 0] + x[t - 1, 1]
    model = switching(1, input_columns=1).fit([x])
    (ahead,) = model.forecast([[[1000.0, 0]]], 3, inputs=np.zeros(3))
    assert_allclose(ahead.mean[:, 0], [-900, 810, -729], rtol=0.02)
    (ahead,) = model.forecast([[[0.0, 190]]], 100, inputs=np.full(100, 190))
    assert_allclose(ahead.mean[-1], 100, rtol=0.02)
