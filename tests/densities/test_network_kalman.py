"""Exact inference in linear networks, against the joint Gaussian of a sequence."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from networks import all_units, changed, core, draw, draw_many, random_network
from numpy.testing import assert_allclose, assert_array_equal
from oracles import joint

from skdiffusion import DiffusionNetworkDensity, HMMDensity
from skdiffusion._core.model import add
from skdiffusion._core.numerics.optimise import flatten, unflatten

NOISY, QUIET = {"measurement_noise": True}, {"hidden_dispersion_init": 0.0}
SETTINGS = {
    "plain": {},
    "full, timed": {"covariance_type": "full", "dt": "index"},
    "no hidden units": {"n_hidden": 0, "covariance_type": "full"},
    "exact start": {"hidden_std_init": 0.0},
    "quiet": QUIET,
    "noisy": NOISY,
    "noisy, timed": NOISY | {"covariance_type": "full", "dt": "index"},
    "noisy, unscaled": NOISY | {"standardize": False, "n_hidden": 0},
    "noisy, quiet": NOISY | QUIET | {"dt": "index"},
    "wide": NOISY | {"n_hidden": 4, "n_features": 7, "dt": 0.1},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def linear(n_hidden=2, **settings):
    net = random_network(n_hidden, n_inputs=1, activation="linear", **settings)
    if net.measurement_noise:
        net.measurement_std_ = np.linspace(0.3, 0.8, len(net.initial_mean_))
    return net


def sequences(net, lengths=(9, 1, 6, 9, 2, 7), missing=(0, 0, 0.4, 0, 1, 0.1)):
    rng = np.random.default_rng(0)
    pairs = zip(lengths, missing, strict=True)
    return list(zip(*[draw(net, rng, *pair) for pair in pairs], strict=True))


def assert_describes(bunch, exact, row=slice(None)):
    assert_allclose(all_units(bunch, "mean"), exact.mean[row], atol=1e-9)
    assert_allclose(all_units(bunch, "std") ** 2, exact.std[row] ** 2, atol=1e-9)


@each_setting
def test_scores_and_smoothed_moments(settings):
    net = linear(**settings)
    X, plain = sequences(net)
    exact = [joint.posterior(net, *own) for own in plain]
    assert_allclose(net.score_samples(X), [own.score for own in exact], atol=1e-9)
    assert_array_equal(net.monte_carlo_error(X).standard_error, 0.0)
    results = zip(net.smooth(X), net.impute(X), exact, plain, strict=True)
    for smoothed, filled, own, (frames, _, _) in results:
        assert_describes(smoothed, own)
        expected = np.where(np.isnan(frames), smoothed.mean, frames)
        assert_array_equal(np.array(filled)[:, :-1], expected)


@each_setting
def test_the_filter_is_the_smoother_of_each_beginning(settings):
    net = linear(**settings)
    (x,), ((frames, times, inputs),) = sequences(net, [7], [0.3])
    (filtered,), online = net.filter([x]), net.online_filter()
    for t, frame in enumerate(np.array(x)):
        past = [None if a is None else a[: t + 1] for a in (frames, times, inputs)]
        exact = joint.posterior(net, *past)
        assert_describes({name: v[t] for name, v in filtered.items()}, exact, t)
        online = pickle.loads(pickle.dumps(online))
        row = online.update(frame, time=None if times is None else times[t])
        assert_describes(row, exact, t)
        assert_allclose(online.log_likelihood, exact.score, atol=1e-9)


@pytest.mark.parametrize("settings", [{}, NOISY])
def test_a_forecast_describes_the_frames_with_their_noise(settings):
    net = linear(**settings)
    (x,), ((frames, _, inputs),) = sequences(net, [6], [0.2])
    (ahead,) = net.forecast([x], 3, inputs=np.ones(3))
    frames = np.vstack([frames, np.full((3, 2), np.nan)])
    exact = joint.posterior(net, frames, None, np.vstack([inputs, np.ones((3, 1))]))
    assert_allclose(ahead.mean, exact.mean[-3:, :2])
    assert_allclose(ahead.std, np.hypot(exact.std[-3:, :2], net.measurement_std_))


def test_samples_have_the_joint_law():
    net, n = linear(covariance_type="full", **NOISY), 20_000
    times, inputs = np.array([0.0, 0.3, 1.0]), np.array([[1.0], [-2.0], [0.5]])
    drawn = np.array(net.sample(n, times=times, inputs=inputs))[..., :2].reshape(n, -1)
    mean, covariance = joint.states(net, 3, times, inputs)
    seen = np.flatnonzero(np.arange(12) % 4 < 2)
    noise = np.diag(np.tile(net.measurement_std_**2, 3))
    assert_allclose(drawn.mean(axis=0), mean[seen], atol=0.03)
    assert_allclose(np.cov(drawn.T), covariance[np.ix_(seen, seen)] + noise, atol=0.04)


@pytest.mark.parametrize("dispersion", [None, 0.0, [0.0, 1.0, 0.0, 2.0]])
def test_a_seed_gives_the_same_sample_with_particles(dispersion):
    net = linear(covariance_type="full")
    asked = {"times": [0, 0.2, 1, 1.4], "inputs": np.ones(4), "dispersion": dispersion}
    expected = changed(net, inference="particles").sample(3, **asked)
    assert_allclose(net.sample(3, **asked), expected, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, NOISY])
def test_covariances_that_have_settled_still_follow_a_gap(settings):
    net = linear(1, **settings)
    X, plain = sequences(net, [150, 120], [0, 0])
    X[0][70:73, 0] = plain[0][0][70:73, 0] = np.nan
    exact = [joint.posterior(net, *own) for own in plain]
    assert_allclose(net.score_samples(X), [own.score for own in exact], rtol=1e-11)
    for smoothed, own in zip(net.smooth(X), exact, strict=True):
        assert_describes(smoothed, own)


@pytest.mark.parametrize("settings", [{}, NOISY])
def test_sequences_that_share_covariances_add_up(settings):
    net = linear(1, **settings)
    X, _ = sequences(net, [90, 200, 3, 90, 140], [0, 0, 0, 0.02, 0])
    model, params, data = core(net, X)
    data = replace(data, weights=np.array([1.0, 0.5, 2.0, -1.0, 3.0]))
    scores, together = model.expect(params, data, 0)
    total = {}
    for i in range(len(X)):
        score, own = model.expect(params, data.take(np.array([i])), 0)
        assert score == scores[i]
        total = add(total, own)
    for part, leaves in together.items():
        for name, values in leaves.items():
            assert_allclose(values, total[part][name], rtol=1e-9, atol=1e-9)


@each_setting
def test_the_gradient_is_the_slope_of_the_joint_density(settings):
    net, rng = linear(alpha=0.7, **settings), np.random.default_rng(1)
    X, plain = sequences(net, (6, 1, 5, 4), (0, 0, 0.4, 0))
    model, params, data = core(net, X)
    params = replace(params, step=model.settings.learner.favour_leak(params.step))
    weights = rng.uniform(-1, 2, len(X))
    _, statistics = model.expect(params, replace(data, weights=weights), 0)
    gradient = model.gradient(params, statistics)
    flat, ends = flatten(gradient), np.cumsum([part.size for part in gradient])
    assert np.count_nonzero(flat) >= model.n_parameters(params)

    def objective(step):
        moved = model.move(params, unflatten(step, gradient))
        at = changed(
            net, **{f"{k}_": v for k, v in params.learner.to_attributes(moved).items()}
        )
        scores = [joint.posterior(at, *own).score for own in plain]
        return weights @ scores + model.log_prior(moved)

    for entries in np.split(np.arange(flat.size), ends[:-1]):
        step = np.zeros(flat.size)
        step[entries] = 1e-5 * rng.standard_normal(len(entries))
        slope = (objective(step) - objective(-step)) / 2
        assert_allclose(flat @ step, slope, atol=1e-10 * np.abs(flat).max())


@pytest.mark.parametrize("dt", [0.4, "index"])
@pytest.mark.parametrize("settings", [{}, NOISY])
def test_em_never_falls(settings, dt):
    X = draw_many(linear(dt=dt), np.random.default_rng(0), [30, 12, 25, 1], 0.2)
    net = DiffusionNetworkDensity(
        2, activation="linear", dt=dt, input_columns=2, max_iter=15, tol=0, **settings
    )
    history = net.set_params(random_state=0).fit(X).history_
    assert history[-1] > history[0]
    assert (np.diff(history) > -1e-7).all()


def test_em_with_held_hidden_noise_ends_where_the_gradient_is_zero():
    truth = linear(1)
    X = draw_many(truth, np.random.default_rng(0), [12] * 10)
    model, params, data = core(truth, X)
    _, statistics = model.expect(params, data, 0)
    for _ in range(6):
        params = model.maximise(params, statistics)
    assert_allclose(flatten(model.gradient(params, statistics)), 0.0, atol=1e-4)


def noisy_decay():
    truth = random_network(0, 1, activation="linear", capacitance=1.0, dt=0.1, **NOISY)
    truth.weights_[:], truth.leak_[:], truth.dispersion_[:] = 0.0, 1.0, 1.0
    truth.measurement_std_[:] = 0.5
    return truth, truth.sample(20, n_frames=100)


@pytest.mark.parametrize("solver", ["em", "cg", "gradient"])
def test_each_solver_learns_the_measurement_noise(solver):
    truth, X = noisy_decay()
    net = DiffusionNetworkDensity(
        0, activation="linear", dt=0.1, solver=solver, **NOISY
    )
    net.set_params(tol=1e-4, random_state=0).fit(X)
    assert_allclose(net.measurement_std_, 0.5, rtol=0.06)
    assert net.score(X) > truth.score(X) - 0.3


def test_measurement_noise_follows_the_units_and_can_be_held():
    _, X = noisy_decay()
    net = DiffusionNetworkDensity(1, activation="linear", max_iter=3, tol=0, **NOISY)
    std = net.set_params(random_state=0).fit(X).measurement_std_
    assert_allclose(net.fit([1e6 * x for x in X]).measurement_std_, 1e6 * std)
    net.set_params(measurement_std_init=0.3, frozen="measurement_std").fit(X)
    assert net.measurement_std_ == 0.3


def test_tiny_measurement_noise_is_none():
    net = linear(covariance_type="full")
    X, _ = sequences(net)
    tiny = changed(net, measurement_std_=np.full(2, 1e-12), **NOISY)
    assert_allclose(tiny.score_samples(X), net.score_samples(X), atol=1e-12)
    assert_allclose(tiny.smooth(X)[0].std, 1e-12, rtol=1e-9)


def test_options_that_would_be_ignored_are_refused():
    net, X = linear(), noisy_decay()[1]
    with pytest.raises(ValueError, match="zero without it"):
        changed(net, measurement_std_=np.ones(2)).score(sequences(net)[0])
    with pytest.raises(ValueError, match="needs measurement_noise=True"):
        DiffusionNetworkDensity(measurement_noise=False, measurement_std_init=1.0).fit(
            X
        )
    for option in NOISY, {"inference": "particles"}:
        emission = DiffusionNetworkDensity(0, activation="linear", **option)
        with pytest.raises(ValueError, match="An emission cannot have"):
            HMMDensity(2, emission=emission).fit(X)
