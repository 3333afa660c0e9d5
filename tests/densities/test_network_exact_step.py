"""The exact step of linear networks, and the sub-steps of logistic ones."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from networks import all_units, changed, core, draw, draw_many, random_network, timed
from numpy.testing import assert_allclose, assert_array_equal
from oracles import joint
from scipy.linalg import solve_continuous_lyapunov
from scipy.stats import multivariate_normal

from skdiffusion import DiffusionNetworkDensity, HMMDensity
from skdiffusion._core.numerics.optimise import flatten, unflatten
from skdiffusion._core.sde.exact import Flow, Generator
from skdiffusion._core.sde.step import FINE_LATTICE, share_among_nodes

LINEAR = {"activation": "linear", "step": "exact", "dt": "index"}
SETTINGS = {
    "regular": {"dt": 0.4},
    "no hidden units": {"n_hidden": 0, "covariance_type": "full"},
    "noisy, full": {"measurement_noise": True, "covariance_type": "full"},
    "unscaled": {"standardize": False, "hidden_std_init": 0.0},
    "leak alone": {"frozen": ("weights", "dispersion")},
    "pooled": {"prior_type": "pooled", "frozen": ("leak", "biases")},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def linear(n_hidden=1, **settings):
    net = random_network(n_hidden, n_inputs=1, **(LINEAR | settings))
    net.measurement_std_ = np.array([0.3, 0.6]) * net.measurement_noise
    return net


def sequences(net):
    rng, shapes = np.random.default_rng(0), [(6, 0), (1, 0), (5, 0.4)]
    return list(zip(*[draw(net, rng, *shape) for shape in shapes], strict=True))


def oscillations(seed, frequency, damping_ratio, noise, n_sequences=20, times=None):
    """Positions with unit variance, and each sequence's true log density."""
    rng, X, scores = np.random.default_rng(seed), [], []
    decay, turn = frequency * damping_ratio, frequency * np.sqrt(1 - damping_ratio**2)
    for _ in range(n_sequences):
        own = rng.exponential(1.0, 80).cumsum() if times is None else times
        lags = np.abs(own - own[:, None])
        waves = np.cos(turn * lags) + decay / turn * np.sin(turn * lags)
        covariance = np.exp(-decay * lags) * waves + noise**2 * np.eye(len(own))
        values = np.linalg.cholesky(covariance) @ rng.standard_normal(len(own))
        X.append(pd.Series(values, index=own))
        scores.append(multivariate_normal(cov=covariance).logpdf(values))
    return X, np.array(scores)


def test_tiny_and_endless_gaps_have_their_limits():
    drift = np.array([[0.0, 2.0, 0.5], [-3.0, -0.1, 1.0]])
    coupling, diffusion = drift[:, :2], np.diag([0.0, 1.0])
    flow = Flow(Generator(drift, diffusion), np.array([1e-12, 1e12]))
    assert_allclose(flow.increments[0], 1e-12 * drift, atol=1e-22)
    assert_allclose(flow.covariances[0, 0, 0], 4e-36 / 3)
    rest = np.column_stack([-np.eye(2), -np.linalg.solve(coupling, drift[:, 2])])
    assert_allclose(flow.increments[1], rest, atol=1e-12)
    stationary = solve_continuous_lyapunov(coupling, -diffusion)
    assert_allclose(flow.covariances[1], stationary, atol=1e-12)


def test_the_fine_lattice_follows_an_oscillation():
    gaps, total = np.append(np.geomspace(1e-4, 12, 300), 1e9), np.zeros(301)
    for node, rows, shares in share_among_nodes(gaps, FINE_LATTICE):
        (gap,) = FINE_LATTICE.gaps(np.array([node]))
        total[rows] += shares * np.cos(3 * gap) * np.exp(-gap / 50)
    assert_allclose(total, np.cos(3 * gaps) * np.exp(-gaps / 50), atol=1e-5)


@each_setting
def test_scores_and_moments_are_those_of_the_joint_gaussian(settings):
    net = linear(**settings)
    X, plain = sequences(net)
    exact = [joint.posterior(net, *own) for own in plain]
    assert_allclose(net.score_samples(X), [own.score for own in exact], atol=1e-9)
    for smoothed, own in zip(net.smooth(X), exact, strict=True):
        assert_allclose(all_units(smoothed, "mean"), own.mean, atol=1e-9)
        assert_allclose(all_units(smoothed, "std") ** 2, own.std**2, atol=1e-9)
    online, times = net.online_filter(), plain[0][1]
    for t, frame in enumerate(np.array(X[0])):
        online.update(frame, time=None if times is None else times[t])
    assert_allclose(online.log_likelihood, exact[0].score)


def test_blank_rows_change_no_score_and_no_forecast():
    net = linear(measurement_noise=True)
    x, _ = draw(net, np.random.default_rng(0), 8)
    finer = x.reindex(x.index.union(np.linspace(x.index[0], x.index[-1], 30)))
    finer[2] = finer[2].ffill()
    assert_allclose(net.score_samples([finer]), net.score_samples([x]))
    held = float(x.iloc[-1, 2])
    (far,) = net.forecast([x], times=[3.0], inputs=[held])
    (near,) = net.forecast([x], times=[0.1, 1.0, 3.0], inputs=[held] * 3)
    assert_allclose([near.mean[-1], near.std[-1]], [far.mean[0], far.std[0]])


def test_samples_follow_the_equation():
    net, times, inputs = linear(), np.array([0.0, 0.3, 2.5]), np.ones((3, 1))
    for dispersion in net.dispersion_, np.array([0.0, 0.0, 2.0]):
        asked = {"times": times, "inputs": inputs, "dispersion": dispersion}
        drawn = np.array(net.sample(10_000, **asked))[:, -1, :2]
        law = changed(net, dispersion_=dispersion)
        mean, covariance = joint.states(law, 3, times, inputs)
        assert_allclose(drawn.mean(axis=0), mean[6:8], atol=0.03)
        assert_allclose(np.cov(drawn.T), covariance[6:8, 6:8], rtol=0.05, atol=0.02)


@each_setting
def test_the_gradient_is_the_slope_of_the_objective(settings):
    net, rng = linear(alpha=0.7, **settings), np.random.default_rng(1)
    model, params, data = core(net, sequences(net)[0])
    data = replace(data, weights=np.array([2.0, 1.0, -0.5]))
    gradient = model.gradient(params, model.expect(params, data, 0)[1])
    flat, ends = flatten(gradient), np.cumsum([part.size for part in gradient])

    def objective(step):
        moved = model.move(params, unflatten(step, gradient))
        return data.weights @ model.score(moved, data) + model.log_prior(moved)

    for entries in np.split(np.arange(flat.size), ends[:-1]):
        step = np.zeros(flat.size)
        step[entries] = 1e-5 * rng.standard_normal(len(entries))
        slope = (objective(step) - objective(-step)) / 2
        assert_allclose(flat @ step, slope, atol=1e-10 * np.abs(flat).max())


@pytest.mark.parametrize("name", ["weights", "biases", "leak", "input_gains"])
def test_the_gradient_in_the_units_of_the_data(name):
    net = linear()
    X, values = sequences(net)[0], getattr(net, f"{name}_")
    step = 1e-5 * np.random.default_rng(0).standard_normal(values.shape)
    up, down = (changed(net, **{f"{name}_": values + s}) for s in (step, -step))
    slope = (up.score_samples(X) - down.score_samples(X)).sum() / 2
    assert_allclose((net.log_likelihood_gradient(X)[name] * step).sum(), slope, 1e-5)


@pytest.mark.parametrize("solver", ["em", "cg", "gradient", "partial_fit"])
def test_each_solver_learns_the_equation(solver):
    truth = random_network(0, **LINEAR, capacitance=1.0)
    truth.weights_ = np.array([[0.0, 2.0], [-2.0, 0.0]])
    X = truth.sample(60, times=np.cumsum([0.1, 0.4, 1.2] * 15))
    X = [timed(x, np.cumsum([0.1, 0.4, 1.2] * 15)) for x in X]
    start = {"weights_init": 0.5 * truth.weights_, "leak_init": 2.0, "random_state": 0}
    net = DiffusionNetworkDensity(0, **LINEAR, **start, max_iter=15, tol=1e-5)
    if solver == "partial_fit":
        for first in range(0, 60, 10):
            net.partial_fit(X[first : first + 10])
    else:
        net.set_params(solver=solver).fit(X)
    for name in "weights_", "leak_", "dispersion_":
        assert_allclose(getattr(net, name), getattr(truth, name), atol=0.2)
    if solver == "em":
        assert np.diff(net.history_).min() > -1e-9


@pytest.mark.parametrize("frozen", [True, False])
def test_given_values_start_the_fit_and_frozen_ones_stay(frozen):
    X, _ = oscillations(0, 1.0, 0.2, 0.3, 4)
    given = {"leak": [0.1, 0.4], "biases": [0.2, 0.0], "dispersion": [0.3]}
    connections = ~np.eye(2, dtype=bool)
    net = DiffusionNetworkDensity(
        1,
        **LINEAR,
        **{f"{name}_init": values for name, values in given.items()},
        connections=connections,
        frozen=tuple(given) * frozen,
        max_iter=3 * frozen,
        tol=0,
        random_state=0,
    ).fit(X)
    for name, values in given.items():
        assert_allclose(getattr(net, f"{name}_")[: len(values)], values, atol=1e-12)
    assert_array_equal(net.weights_ != 0, connections)


@pytest.mark.parametrize("law", [(0.3, 0.3, 0.2), (1.5, 0.1, 1.0), (3.0, 0.1, 0.2)])
def test_a_noisy_oscillator_is_found_and_holds_on_another_grid(law):
    net = DiffusionNetworkDensity(1, **LINEAR, measurement_noise=True, random_state=0)
    net.fit(oscillations(0, *law)[0])
    assert_allclose(net.measurement_std_, law[2], rtol=0.15)
    for times in None, 0.3 * np.arange(80), 2.7 * np.arange(80):
        X, best = oscillations(1, *law, times=times)
        assert (best.mean() - net.score(X)) / 80 < 0.03
    roots = np.linalg.eigvals(net.weights_ - np.diag(net.leak_))
    assert_allclose(np.abs(roots), law[0], rtol=0.1)


def test_a_gap_over_which_a_network_overflows_is_refused():
    net = linear()
    net.weights_ = 3 * np.eye(3)
    with pytest.raises(ValueError, match="unstable"):
        net.score([timed(np.ones((2, 3)), [0.0, 1e4])])


def test_an_emission_cannot_have_it():
    X, _ = oscillations(0, 1.0, 0.2, 0.3, 2)
    with pytest.raises(ValueError, match="An emission cannot have step"):
        HMMDensity(2, emission=DiffusionNetworkDensity(0, **LINEAR)).fit(X)


def logistic():
    """A network whose reference step is one, a sequence, and the same with blanks."""
    rng = np.random.default_rng(0)
    net = DiffusionNetworkDensity(
        1, dt="index", step="exact", input_columns=1, max_iter=0, random_state=0
    ).fit([timed(rng.standard_normal((20, 2)), np.arange(20.0))])
    x = timed(rng.standard_normal((5, 2)), [0.0, 0.25, 3.25, 4.5, 7.0 - 0.25])
    finer = x.reindex(x.index.union([1.25, 2.25, 5.625]))
    finer[1] = finer[1].ffill()
    return net, x, finer


def test_sub_steps_are_blank_rows():
    net, x, finer = logistic()
    held, kept = changed(net, step="held"), finer.index.isin(x.index)
    assert_allclose(net.score_frames([x, x])[1], held.score_frames([finer])[0][kept])
    for method in "filter", "smooth":
        own, other = getattr(net, method)([x])[0], getattr(held, method)([finer])[0]
        assert_allclose(all_units(own, "mean"), all_units(other, "mean")[kept])
    own, other = net.log_likelihood_gradient([x]), held.log_likelihood_gradient([finer])
    assert_allclose(own.weights, other.weights)
    (path,) = net.sample(times=x.index, inputs=x[1])
    assert_allclose(path, held.sample(times=finer.index, inputs=finer[1])[0][kept])
    online = net.online_filter()
    for time, frame in zip(x.index, x.to_numpy(), strict=True):
        online = pickle.loads(pickle.dumps(online))
        last = online.update(frame, time=time)
    assert_allclose(last.hidden_mean, net.filter([x])[0].hidden_mean[-1])


def test_paths_ahead_take_sub_steps():
    net, x, finer = logistic()
    asked, held = {"n_samples": 3, "random_state": 0}, changed(net, step="held")
    (own,) = net.forecast([finer], times=[2.0], inputs=[0.0], **asked)
    inputs = [x.iloc[-1, 1], 0.0]
    (other,) = held.forecast([finer], times=[1.0, 2.0], inputs=inputs, **asked)
    assert_allclose(own.samples[:, 0], other.samples[:, 1])


def test_an_endless_gap_has_a_bounded_number_of_sub_steps():
    net, x, _ = logistic()
    assert np.isfinite(net.score([x.set_axis([0, 1, 2, 3, 1e12])]))


@pytest.mark.parametrize("solver", ["em", "cg", "gradient"])
def test_a_logistic_network_learns_with_sub_steps(solver):
    X = draw_many(random_network(0, dt="index"), np.random.default_rng(0), [20] * 8)
    net = DiffusionNetworkDensity(1, dt="index", step="exact", random_state=0, tol=0)
    start = net.set_params(max_iter=0).fit(X).score(X)
    assert net.set_params(max_iter=3, solver=solver).fit(X).score(X) > start
