"""Start values, held parameters, the special cases, and the paper's own settings."""

import numpy as np
import pytest
from networks import changed, core, draw, draw_many, random_network
from numpy.testing import assert_allclose, assert_array_equal
from oracles import network as oracle
from scipy.special import logsumexp
from scipy.stats import norm

from skdiffusion import DiffusionNetworkDensity
from skdiffusion._core.network import infer

SOLVERS = ("em", "cg", "gradient")
GIVEN = {
    "weights": np.random.default_rng(0).uniform(-0.3, 0.3, (3, 3)),
    "biases": np.array([2.0, -1.0, 0.3]),
    "leak": np.array([0.7, 0.0, 1.1]),
    "input_gains": np.array([[0.5], [0.0], [-0.2]]),
    "dispersion": np.array([2.5, 0.4]),
    "hidden_dispersion": np.array([0.6]),
    "hidden_mean": np.array([0.4]),
    "hidden_std": np.array([1.3]),
}


def fitted(net, name):
    d = len(net.initial_mean_)
    if name.endswith("dispersion"):
        return net.dispersion_[d:] if "hidden" in name else net.dispersion_[:d]
    return getattr(net, f"{name}_")


def off_centre(dt):
    truth = random_network(1, n_inputs=1, dt=dt)
    X = draw_many(truth, np.random.default_rng(0), [15] * 4)
    return [x * [3.0, 0.5, 2.0] + [4.0, -2.0, 1.0] for x in X]


def small(n_hidden=1, **params):
    settings = {
        "input_columns": 2,
        "capacitance": [0.8, 1.5, 1.2][: 2 + n_hidden],
        "n_particles": 5,
        "max_iter": 1,
        "tol": 0,
        "random_state": 0,
    }
    return DiffusionNetworkDensity(n_hidden, **(settings | params))


pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("activation", ["logistic", "linear"])
@pytest.mark.parametrize("n_hidden", [0, 1])
@pytest.mark.parametrize("names", [*((name,) for name in GIVEN), tuple(GIVEN)], ids=str)
def test_start_values_are_honoured(activation, n_hidden, names):
    n = 2 + n_hidden
    given = {name: GIVEN[name][: n_hidden if "hidden" in name else n] for name in names}
    if "weights" in given:
        given["weights"] = given["weights"][:, :n]
    starts = {f"{name}_init": values for name, values in given.items()}
    net = small(n_hidden, activation=activation, dt=0.4, max_iter=0, **starts)
    net.fit(off_centre(0.4))
    for name, values in given.items():
        assert_allclose(fitted(net, name), values, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("activation", "dt"), [("logistic", 0.4), ("linear", "index")])
@pytest.mark.parametrize("name", GIVEN)
def test_a_held_value_stays_and_the_others_move(solver, activation, dt, name):
    X = off_centre(dt)
    net = small(
        activation=activation,
        dt=dt,
        solver=solver,
        covariance_type="full",
        frozen=name,
        **{f"{name}_init": GIVEN[name]},
    )
    start = changed(net, max_iter=0).fit(X)
    net.fit(X)
    assert_array_equal(fitted(net, name), GIVEN[name])
    scaleless = {"hidden_dispersion"} if activation == "linear" else set()
    for other in GIVEN.keys() - {name} - scaleless:
        assert np.abs(fitted(net, other) - fitted(start, other)).max() > 1e-6, other


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("activation", ["logistic", "linear"])
def test_a_mask_cuts_connections(solver, activation):
    mask = np.array([[0, 1, 1], [0, 1, 0], [1, 0, 0]], dtype=bool)
    X = off_centre(1.0)
    net = small(activation=activation, solver=solver, connections=mask).fit(X)
    assert_array_equal(net.weights_[~mask], 0.0)
    assert net.weights_[mask & ~np.eye(3, dtype=bool)].all()


def test_a_function_of_time_is_the_same_current_as_a_column():
    rng = np.random.default_rng(0)
    X = [rng.standard_normal((n, 2)) for n in (12, 7, 9)]
    wide = [np.column_stack([x, np.sin(0.3 * np.arange(len(x)))]) for x in X]
    column = small(dt=0.3, max_iter=3).fit(wide)
    function = small(dt=0.3, max_iter=3, input_columns=None, input_function=np.sin)
    function.fit(X)
    assert_allclose(function.input_gains_, column.input_gains_, atol=1e-9)
    assert_allclose(function.score_samples(X), column.score_samples(wide), atol=1e-9)
    future = np.sin(0.3 * np.arange(12, 16))
    assert_allclose(
        function.forecast(X[:1], 4)[0].mean,
        column.forecast(wide[:1], 4, inputs=future)[0].mean,
        atol=1e-9,
    )
    assert_allclose(
        function.sample(n_frames=12)[0],
        column.sample(n_frames=12, inputs=wide[0][:, 2])[0][:, :2],
        atol=1e-9,
    )


def test_kalman_bucy_dynamics_are_a_setting():
    mask = np.array([[False, True], [False, True]])
    truth = random_network(1, 1, activation="linear", capacitance=1.0, dt=0.1)
    truth.weights_ = np.array([[0.0, 3.0], [0.0, 0.0]])
    truth.leak_, truth.dispersion_ = np.array([0.0, 1.0]), np.array([0.5, 1.0])
    X = truth.sample(60, n_frames=40, random_state=0)
    net = DiffusionNetworkDensity(
        1,
        activation="linear",
        dt=0.1,
        connections=mask,
        n_particles=100,
        max_iter=40,
        tol=0,
        random_state=0,
    ).fit(X)
    assert_array_equal(net.weights_[:, 0], 0.0)
    blind = changed(net, n_hidden=0, connections=None, max_iter=2).fit(X)
    scores = [
        sum(oracle.kalman(m, x).score for x in X[:20]) for m in (blind, net, truth)
    ]
    assert scores[1] - scores[0] > 0.9 * (scores[2] - scores[0]) > 20


@pytest.mark.parametrize("solver", ["cg", "gradient"])
def test_a_deterministic_recurrent_network_learns_to_remember(solver):
    rng = np.random.default_rng(0)
    shocks = rng.standard_normal((20, 41, 1))
    X = shocks[:, 1:] + 0.9 * shocks[:, :-1]  # a moving average needs a memory
    net = DiffusionNetworkDensity(
        1, hidden_dispersion_init=0, solver=solver, max_iter=12, random_state=0
    ).fit(X)
    assert net.dispersion_[1] == net.hidden_std_[0] == 0
    assert not net.monte_carlo_error(X).standard_error.any()
    # The best one-step variances are 1.36 without a memory, and 1 with one.
    gain = (net.score(X) - DiffusionNetworkDensity(0).fit(X).score(X)) / 40
    assert gain > 0.6 * np.log(1.36) / 2


def test_em_refuses_hidden_units_without_noise():
    with pytest.raises(ValueError, match='solver="cg"'):
        small(hidden_dispersion_init=0).fit(off_centre(1.0))


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_hidden_start_and_dispersions_are_learned(solver):
    truth = random_network(1, capacitance=1.0, standardize=False)
    truth.weights_[:2, 2], truth.hidden_mean_[:], truth.hidden_std_[:] = 2.0, 0.8, 0.5
    truth.dispersion_ = np.array([0.4, 0.6, 0.7])
    n = 300
    X = truth.sample(n, n_frames=4, random_state=0)
    known = {
        f"{name}_init": fitted(truth, name) for name in ("weights", "biases", "leak")
    }
    net = changed(
        truth,
        solver=solver,
        frozen=("weights", "biases", "leak"),
        hidden_dispersion_init=1.2,
        n_particles=200 if solver == "cg" else 60,  # it does not resample
        batch_size=100,
        max_iter={"em": 30, "cg": 3, "gradient": 8}[solver],
        tol=0,
        **known,
    ).fit(X)
    # The hidden value is read through noise of about its own size.
    assert_allclose(net.hidden_mean_, 0.8, atol=4 * 0.7 / np.sqrt(n))
    assert_allclose(net.hidden_std_, 0.5, atol=4 * 0.7 / np.sqrt(n))
    assert_allclose(net.dispersion_, truth.dispersion_, rtol=4 / np.sqrt(2 * n))


def test_the_solvers_reach_the_same_held_out_likelihood():
    truth = random_network(1, activation="linear", capacitance=1.0, dt=0.3)
    truth.weights_ = np.array([[0, 0.3, 1.2], [-0.3, 0, -0.8], [0, 0, 0]])
    truth.dispersion_[2], truth.hidden_mean_[0] = 1.0, 0.0
    X, held_out = (truth.sample(n, n_frames=8, random_state=n) for n in (60, 61))
    # Known weights and biases leave the hidden unit no symmetry, and one optimum.
    net = changed(
        truth,
        weights_init=truth.weights_,
        biases_init=truth.biases_,
        frozen=("weights", "biases", "hidden_mean"),
        leak_init=0.3,
        dispersion_init=2.0,
        n_particles=60,
        inference="particles",
        tol=0,
    )
    start, *nets = (
        changed(net, solver=solver, max_iter=n).fit(X)
        for solver, n in (("em", 0), ("em", 20), ("cg", 3), ("gradient", 8))
    )
    first, *exact = (
        sum(oracle.kalman(own, x).score for x in held_out) for own in (start, *nets)
    )
    error = np.linalg.norm(nets[0].monte_carlo_error(held_out).standard_error)
    assert np.ptp(exact) < 2 * error < (min(exact) - first) / 10


@pytest.mark.parametrize(("activation", "dt"), [("logistic", 0.4), ("linear", "index")])
def test_the_solvers_agree_where_the_likelihood_is_exact(activation, dt):
    truth = random_network(0, activation=activation, dt=dt, covariance_type="full")
    X = draw_many(truth, np.random.default_rng(0), [30] * 12)
    em, cg, gradient = (
        changed(truth, solver=solver, max_iter=n, tol=0).fit(X).history_[-1]
        for solver, n in zip(SOLVERS, (5, 10, 20), strict=True)
    )
    assert_allclose(cg, em, atol=1e-3)
    assert_allclose(gradient, em, atol=1e-2)


# The paper, to the letter.

DT = 1 / 30


def paper_network(n_hidden, **params):
    rng = np.random.default_rng(0)
    X = [0.3 * rng.standard_normal((n, 2)).cumsum(axis=0) for n in (8, 12, 5)]
    settings = {"max_iter": 0, "alpha": 0.3, "random_state": 0}
    net = DiffusionNetworkDensity.from_paper(n_hidden, **(settings | params)).fit(X)
    if net.max_iter == 0:
        n = 2 + n_hidden
        net.weights_, net.biases_ = rng.normal(0, 2, (n, n)), rng.normal(0, 2, n)
    return net, X


def teacher_forced(net, X, draw=None):
    """The paths that the network draws, as (path, frame, unit) for each sequence."""
    _, params, data = core(net, X)
    part = infer.Part(params, data, infer.Engine.PARTICLES, has_holes=False)
    _, hidden, _ = part.draw_paths(part.space(), net.n_particles, draw)
    return [
        np.array([np.hstack([x, path]) for path in own.swapaxes(0, 1)])
        for x, own in zip(X, data.split(hidden), strict=True)
    ]


def test_the_papers_settings_hold_through_a_fit():
    net, _ = paper_network(3, max_iter=2)
    assert (net.n_particles, net.resample, net.solver) == (20, False, "cg")
    assert_array_equal(net.leak_, 0.0)
    assert_array_equal(net.dispersion_, 1.0)
    assert_array_equal([net.hidden_mean_, net.hidden_std_], [[1, 1, 1], [0, 0, 0]])
    assert_array_equal([net.activation_center_, net.activation_scale_ - 1], 0.0)


def test_the_ratio_and_the_innovations_are_eq_55_and_22():
    net, X = paper_network(0)
    expected = [oracle.ito_sum(net.weights_, net.biases_, x, DT) for x in X]
    assert_allclose(net.log_likelihood_ratio(X), expected, atol=1e-10)
    for x, innovations in zip(X, net.innovations(X), strict=True):
        drift = oracle.paper_drift(net.weights_, net.biases_, x)
        integral = (drift.cumsum(axis=0) - drift) * DT
        assert_allclose(innovations, x - x[0] - integral, atol=1e-10)


def test_hidden_paths_follow_eq_56():
    net, X = paper_network(2, n_particles=2000)
    paths = teacher_forced(net, X)[1]
    assert_array_equal(paths[:, 0, 2:], 1.0)
    drift = oracle.paper_drift(net.weights_, net.biases_, paths[:, :-1])
    shocks = (np.diff(paths, axis=1) - drift * DT)[..., 2:] / np.sqrt(DT)
    assert_allclose(shocks.mean(axis=0), 0.0, atol=4 / np.sqrt(2000))
    assert_allclose(np.cov(shocks.reshape(2000, -1).T), np.eye(22), atol=5 / 1000**0.5)


def test_the_ratio_and_its_gradient_are_eq_27_and_28():
    net, X = paper_network(2)
    ratios, gradient = [], 0.0
    for paths in teacher_forced(net, X):
        log_weights = oracle.paper_log_weights(net.weights_, net.biases_, paths, DT, 2)
        ratios.append(logsumexp(log_weights))
        for share, path in zip(np.exp(log_weights - ratios[-1]), paths, strict=True):
            b, a = oracle.paper_statistics(path, DT)
            gradient += share * (b - np.column_stack([net.weights_, net.biases_]) @ a)
    assert_allclose(net.log_likelihood_ratio(X), ratios, atol=1e-9)
    result = net.log_likelihood_gradient(X)
    assert_allclose(
        np.column_stack([result.weights, result.biases]), gradient, atol=1e-9
    )


def test_an_em_step_is_eq_53():
    net, X = paper_network(2, solver="em")
    model, params, data = core(net, X)
    step = params.learner.to_attributes(
        model.maximise(params, model.expect(params, data, 5)[1])
    )
    expected = oracle.paper_em_step(
        net.weights_, net.biases_, teacher_forced(net, X, 5), DT, 2, net.alpha
    )
    result = np.column_stack([step["weights"], step["biases"]])
    assert_allclose(result, expected, atol=1e-8)


def test_the_objective_is_eq_57_up_to_a_constant():
    net, X = paper_network(2)

    def constant(net):
        model, params, _ = core(net, X)
        penalty = net.alpha / 2 * ((net.weights_**2).sum() + (net.biases_**2).sum())
        paper = net.log_likelihood_ratio(X).sum() - penalty
        return net.score_samples(X).sum() + model.log_prior(params) - paper

    other = changed(net, weights_=net.weights_.T / 2, biases_=net.biases_ + 1)
    assert_allclose(constant(other), constant(net), atol=1e-9)


def test_conjugate_gradient_finds_the_top_of_eq_57():
    net, X = paper_network(0, max_iter=10, tol=0)
    start = np.zeros((2, 2)), np.zeros(2)
    expected = oracle.paper_em_step(*start, [[x] for x in X], DT, 2, net.alpha)
    assert_allclose(np.column_stack([net.weights_, net.biases_]), expected, atol=1e-5)


def test_the_ratio_of_any_network_is_to_brownian_motion():
    net = random_network(1, dt="index", n_inputs=1)
    x, (frames, times, _) = draw(net, np.random.default_rng(0), 12)
    std = net.dispersion_[:2] * np.sqrt(np.diff(times))[:, None]
    brownian = norm.logpdf(np.diff(frames, axis=0), scale=std).sum()
    expected = net.score_frames([x])[0][1:].sum() - brownian
    assert_allclose(net.log_likelihood_ratio([x]), expected, atol=1e-9)


@pytest.mark.parametrize(
    "net",
    [
        DiffusionNetworkDensity.from_paper(100, max_iter=1, random_state=0),
        DiffusionNetworkDensity(100, max_iter=1, random_state=0),
    ],
    ids=["paper", "default"],
)
def test_the_papers_largest_network_fits_and_scores(net):
    X = 0.2 * np.random.default_rng(0).standard_normal((8, 10, 62)).cumsum(axis=1)
    start = changed(net, max_iter=0).fit(X)
    net.fit(X)
    assert net.weights_.shape == (162, 162)
    assert np.isfinite(net.score_samples(X + 0.1)).all()
    assert not np.allclose(net.weights_, start.weights_)
