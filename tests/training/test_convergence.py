"""Default arguments reach the maximum, where EM is slow or starts on a plateau."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.special import expit
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
)
from skdiffusion._training.loop import StoppingRule

FAIR, LOADED = [1 / 6] * 6, [0.1] * 5 + [0.5]


def regimes(n_states, n_frames, stay, rng):
    moves = (rng.random(n_frames) > stay) * rng.integers(1, n_states, n_frames)
    return moves.cumsum() % n_states


def returns(stds, seed, n_frames=2500, stay=0.98, n_features=1):
    rng = np.random.default_rng(seed)
    states = regimes(len(stds), n_frames, stay, rng)
    x = rng.normal(size=(n_frames, n_features))
    x[:, 0] *= np.take(stds, states)
    return x, states


def ergodic(n_states, **arguments):
    return HMMDensity(n_states, topology="ergodic", random_state=0, **arguments)


def left_to_gain(model, x, states):
    """Compare with long, plain EM from the true states."""
    best = clone(model).set_params(solver="em", state_column=x.shape[1], max_iter=0)
    best.fit([np.column_stack([x, states])])
    best.set_params(warm_start=True, tol=1e-7, max_iter=300)
    best.fit([np.column_stack([x, np.full(len(x), np.nan)])])
    assert model.fit([x]).converged_
    return best.history_[-1] - model.history_[-1]


@pytest.mark.parametrize("seed", range(10))
def test_two_volatility_regimes(seed):
    model = ergodic(2).set_params(random_state=seed)
    assert left_to_gain(model, *returns([0.01, 0.02], seed)) < 0.05
    stds = sorted(state.variances_.item() ** 0.5 for state in model.emissions_)
    assert_allclose(stds, [0.01, 0.02], rtol=0.08)


@pytest.mark.parametrize(
    ("stds", "options"),
    [
        ([1, 2, 4], {}),
        ([1, 1.5], {}),
        ([1, 3], {"stay": 0.8}),
        ([1, 2], {"n_frames": 500, "stay": 0.95}),
        ([1, 2], {"n_features": 8}),
    ],
)
@pytest.mark.parametrize("seed", [0, 2])
def test_other_volatility_regimes(stds, options, seed):
    assert left_to_gain(ergodic(len(stds)), *returns(stds, seed, **options)) < 0.1


def test_regimes_of_correlation_alone():
    x, states = returns([1, 1], 0, n_features=2)
    x[:, 1] = np.where(states, 0.6 * x[:, 0] + 0.8 * x[:, 1], x[:, 1])
    assert left_to_gain(ergodic(2, emission=GMMDensity()), x, states) < 0.1


@pytest.mark.parametrize(
    ("dice", "solver"),
    [
        ([FAIR, LOADED], "em"),
        ([FAIR, LOADED], "gradient"),
        ([FAIR, [0.13] * 5 + [0.35]], "em"),
        ([FAIR, LOADED, LOADED[::-1]], "em"),
    ],
)
def test_fair_and_loaded_dice(dice, solver):
    rng = np.random.default_rng(0)
    states = regimes(len(dice), 3000, 0.97, rng)
    x = (rng.random((3000, 1)) > np.cumsum(dice, 1)[states]).sum(1, keepdims=True)
    model = ergodic(len(dice), emission=CategoricalDensity(), solver=solver)
    assert left_to_gain(model, x, states) < 0.5


@pytest.mark.parametrize(
    ("share", "mean", "std"), [(0.5, 1.5, 1), (0.2, 2, 1), (0.5, 0, 2), (0.1, 0, 4)]
)
def test_overlapping_components_reach_what_bfgs_does(share, mean, std):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    x = np.where(rng.random(2000) < share, mean + std * x, x)

    def loss(p):
        densities = norm.pdf(x[:, None], p[:2], np.exp(p[2:4]))
        return -np.log(densities @ expit([-p[4], p[4]])).sum()

    best = minimize(loss, [0, mean, 0, np.log(std), np.log(share / (1 - share))])
    model = DiagonalGMMDensity(2, alpha=0, random_state=0).fit([x[:, None]])
    assert model.converged_
    assert model.score([x[:, None]]) > -best.fun - 0.2


def test_measurement_noise_is_followed_along_its_ridge():
    rng = np.random.default_rng(0)
    paths = lfilter([0.4], [1, -0.9], rng.normal(size=(20, 200)))
    X = list((paths + 0.3 * rng.normal(size=paths.shape))[..., None])
    model = DiffusionNetworkDensity(0, activation="linear", measurement_noise=True)
    best = clone(model).set_params(solver="cg").fit(X)
    assert_allclose(model.fit(X).measurement_std_, best.measurement_std_, rtol=0.01)
    assert_allclose(model.measurement_std_, 0.3, rtol=0.08)


def test_a_plateau_is_crossed_without_a_step_down():
    X = [returns([1, 2], 0)[0]]
    early = ergodic(2, init="kmeans", tol=1e-3).fit(X)
    model = ergodic(2, init="kmeans").fit(X)
    assert model.history_[-1] > early.history_[-1] + 50
    assert model.history_[-1] == pytest.approx(ergodic(2).fit(X).history_[-1], abs=0.05)
    assert np.diff(model.history_).min() > -1e-8
    plain = ergodic(2, init="kmeans", tol=0, max_iter=model.n_iter_).fit(X)
    assert plain.history_[-1] < model.history_[-1] - 1
    with pytest.warns(ConvergenceWarning):
        assert not model.set_params(max_iter=early.n_iter_ + 4).fit(X).converged_


def test_jumps_depend_on_neither_units_nor_order_nor_repeats():
    X = np.split(returns([1, 1.5], 0)[0], 5)
    model = ergodic(2).fit(X, sample_weight=[2, 1, 1, 1, 1])
    other = ergodic(2).fit([1000 * x + 7 for x in [*X[::-1], X[0]]])
    assert model.n_iter_ == other.n_iter_ > 12
    assert_allclose(model.transmat_, other.transmat_, atol=1e-6)


def test_small_weights_do_not_end_training_early():
    X = [returns([1, 1.5], 0)[0]]
    model = ergodic(2, alpha=0, init="kmeans")
    score = model.fit(X).score(X)
    assert model.fit(X, sample_weight=[1e-6]).score(X) > score - 0.5


def stop_of(objectives, is_monotone=True):
    rule = StoppingRule("auto", 5, is_monotone, n_frames=1000, n_parameters=5)
    steps = range(1, len(objectives))
    return next((n for n in steps if rule.is_met(objectives[: n + 1])), None)


@pytest.mark.parametrize("rate", [0.9, 0.99, 0.999])
def test_the_rule_leaves_the_same_to_gain_at_any_rate(rate):
    gaps = 10 * rate ** np.arange(7000.0)
    assert 0.02 * rate <= gaps[stop_of(-gaps) - 10] < 0.02


def test_a_quick_climb_does_not_hide_a_slow_one():
    steps = np.arange(7000.0)
    gaps = 100 * 0.5**steps + 0.999**steps
    assert gaps[stop_of(-gaps)] < 0.02


def test_the_rule_waits_while_small_gains_grow():
    assert stop_of(1e-4 * 1.01 ** np.arange(200)) is None


def test_the_rule_stops_when_noise_hides_the_gain():
    noise = np.random.default_rng(0).normal(size=200)
    assert 50 < stop_of(3 * np.minimum(np.arange(200), 50) + noise, False) < 70
