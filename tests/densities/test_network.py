"""The network's density, M-step and sampler, against their oracles."""

from itertools import product

import numpy as np
import pytest
from networks import all_units, changed, core, draw, draw_many, random_network
from numpy.testing import assert_allclose
from oracles import network as oracle
from scipy.special import expit

from skdiffusion import DiffusionNetworkDensity
from skdiffusion._core.model import add
from skdiffusion._core.numerics.optimise import flatten

ACTIVATIONS, COVARIANCES, DTS = ("logistic", "linear"), ("diag", "full"), (0.4, "index")
every_kind = pytest.mark.parametrize(
    "kind",
    [
        {"activation": activation, "covariance_type": covariance, "dt": dt}
        for activation, covariance, dt in product(ACTIVATIONS, COVARIANCES, DTS)
    ],
    ids=lambda kind: "-".join(map(str, kind.values())),
)


@every_kind
def test_without_hidden_units_the_density_is_a_product_of_gaussians(kind):
    net = random_network(0, 3, n_inputs=2, **kind)
    net.leak_[0] = 0.0
    x, plain = draw(net, np.random.default_rng(0), 15)
    expected = oracle.product_of_gaussians(net, *plain)
    assert_allclose(net.score_frames([x])[0], expected, atol=1e-10)
    assert_allclose(net.score_samples([x]), expected.sum(), atol=1e-9)


@every_kind
def test_hidden_units_without_noise_are_a_deterministic_recurrent_network(kind):
    net = random_network(3, n_inputs=1, hidden_dispersion_init=0.0, **kind)
    x, plain = draw(net, np.random.default_rng(0), 15)
    expected = oracle.product_of_gaussians(net, *plain)
    assert_allclose(net.score_frames([x])[0], expected, atol=1e-10)


@pytest.mark.parametrize("covariance_type", COVARIANCES)
def test_a_linear_fit_is_weighted_least_squares(covariance_type):
    rng = np.random.default_rng(0)
    truth = random_network(0, 3, activation="linear", covariance_type="full")
    X, weights = draw_many(truth, rng, range(5, 25)), rng.uniform(0.2, 3, 20)
    net = DiffusionNetworkDensity(
        0, activation="linear", dt=0.4, covariance_type=covariance_type, alpha=0
    ).fit(X, sample_weight=weights)
    coefficients, covariance = oracle.weighted_least_squares(
        X, weights, lambda x: np.column_stack([x, np.ones(len(x))])
    )
    points = rng.standard_normal((6, 3))
    mean, noise = oracle.step(net, points, 0.4)
    kept = np.eye(3) if covariance_type == "diag" else 1.0
    assert_allclose(
        mean, points @ coefficients[:, :3].T + coefficients[:, 3], atol=1e-8
    )
    assert_allclose(noise, covariance * kept, atol=1e-8)
    firsts = np.array([x[0] for x in X])
    assert_allclose(net.initial_mean_, np.average(firsts, 0, weights), atol=1e-10)
    spread = np.cov(firsts.T, aweights=weights, ddof=0)
    assert_allclose(net.initial_covariance_, spread * kept, atol=1e-10)


def test_a_logistic_fit_is_weighted_least_squares():
    rng = np.random.default_rng(0)
    X, weights = draw_many(random_network(0, 1), rng, [60] * 20), rng.uniform(1, 3, 20)
    net = DiffusionNetworkDensity(0, activation="logistic", alpha=0).fit(
        X, sample_weight=weights
    )

    def features(x):
        v = (x - net.activation_center_) / net.activation_scale_
        return np.column_stack([x, expit(v), np.ones(len(x))])

    coefficients, covariance = oracle.weighted_least_squares(X, weights, features)
    assert 0 < coefficients[0, 0] < 1  # a decay that a leak can give
    points = rng.standard_normal((6, 1))
    mean, noise = oracle.step(net, points, 1.0)
    assert_allclose(mean, features(points) @ coefficients.T, atol=1e-7)
    assert_allclose(noise, covariance, atol=1e-8)


def repeated_scores(net, X, n_particles, n_repeats):
    return np.array(
        [
            changed(net, n_particles=n_particles, seed=seed).score_samples(X)
            for seed in range(n_repeats)
        ]
    )


def assert_unbiased(scores, exact):
    ratios = np.exp(scores - exact)
    standard_error = ratios.std(ddof=1) / np.sqrt(ratios.size)
    assert standard_error < 0.05
    assert_allclose(ratios.mean(), 1.0, atol=4 * standard_error)


@pytest.mark.parametrize("resample", [True, False])
@pytest.mark.parametrize(("dt", "missing"), [(0.4, 0.0), ("index", 0.3)])
def test_the_particle_likelihood_is_unbiased_for_kalmans(resample, dt, missing):
    net = random_network(
        2,
        n_inputs=1,
        activation="linear",
        inference="particles",
        covariance_type="full",
        dt=dt,
        resample=resample,
    )
    x, plain = draw(net, np.random.default_rng(0), 20 if resample else 10, missing)
    scores = repeated_scores(net, [x], 1000, 60)
    assert_unbiased(scores, oracle.kalman(net, *plain).score)


def test_the_error_falls_as_one_over_the_root_of_the_particles():
    net, n_repeats = random_network(2, activation="linear", inference="particles"), 100
    x, plain = draw(net, np.random.default_rng(0), 40)
    exact, sizes = oracle.kalman(net, *plain).score, [40, 320, 2560]
    errors = [
        np.sqrt(np.mean((repeated_scores(net, [x], size, n_repeats) - exact) ** 2))
        for size in sizes
    ]
    slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    standard_error = 1 / np.sqrt(n_repeats) / np.log(sizes[-1] / sizes[0])
    assert_allclose(slope, -0.5, atol=4 * standard_error)


@pytest.mark.parametrize("dt", DTS)
def test_one_logistic_hidden_unit_agrees_with_quadrature(dt):
    net = random_network(1, n_inputs=1, dt=dt, n_tracking_particles=4000)
    net.weights_[:, 2] = 1.5, -1.0, 1.8  # a hidden unit with two stable states
    x, plain = draw(net, np.random.default_rng(0), 15)
    exact = oracle.quadrature(net, *plain)
    assert_unbiased(repeated_scores(net, [x], 300, 60), exact.score)
    for method, expected in ("filter", exact.filtered), ("smooth", exact.smoothed):
        runs = [getattr(changed(net, seed=s), method)([x])[0] for s in range(20)]
        for name in "mean", "std":
            values = np.array([all_units(run, name)[:, 2] for run in runs])
            error = values.std(axis=0, ddof=1).max() / np.sqrt(len(runs))
            assert error < 0.01
            assert_allclose(values.mean(0), getattr(expected, name), atol=4 * error)


@pytest.mark.parametrize("n_hidden", [0, 2])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_density_integrates_to_one(n_hidden, activation):
    net = random_network(n_hidden, 1, activation=activation, n_particles=5)
    grid = np.linspace(-6, 6, 37)
    X = np.array(list(product(grid, repeat=3)))[..., None]
    total = np.exp(net.score_samples(X)).sum() * (grid[1] - grid[0]) ** 3
    assert_allclose(total, 1.0, atol=1e-4)


@every_kind
@pytest.mark.parametrize("n_hidden", [0, 2])
def test_the_gradient_vanishes_where_the_m_step_ends(kind, n_hidden, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.sde.m_step._MAX_SWEEPS", 60)
    monkeypatch.setattr("skdiffusion._core.sde.m_step._SWEEP_GAIN", 0.0)
    net = random_network(n_hidden, n_inputs=1, **kind)
    X = draw_many(net, np.random.default_rng(0), [25] * 8, missing=0.1)
    model, params, data = core(net, X)
    _, statistics = model.expect(params, data, 0)
    before = np.abs(flatten(model.gradient(params, statistics))).max()
    for _ in range(5):
        params = model.maximise(params, statistics)
    after = np.abs(flatten(model.gradient(params, statistics))).max()
    assert after < 1e-4 * before


@every_kind
@pytest.mark.parametrize("frozen", [(), ("dispersion", "weights"), ("biases",)])
def test_exact_em_rises_at_every_step(kind, frozen):
    net = random_network(0, 3, n_inputs=1, frozen=frozen, **kind)
    X = draw_many(random_network(0, 3, n_inputs=1, seed=1, **kind), rng(), [20] * 6)
    model, params, data = core(net, X)
    objectives = []
    for _ in range(5):
        scores, statistics = model.expect(params, data, 0)
        objectives.append(scores.sum() + model.log_prior(params))
        params = model.maximise(params, statistics)
    assert objectives[1] > objectives[0] + 1
    assert np.diff(objectives).min() > -1e-6


def rng():
    return np.random.default_rng(0)


@every_kind
def test_statistics_add_across_sequences(kind):
    net = random_network(2, n_inputs=1, **kind)
    X = draw_many(net, rng(), [7, 1, 12, 2]) + draw_many(net, rng(), [9], missing=0.3)
    model, params, data = core(net, X)
    scores, whole = model.expect(params, data, 3)
    parts = [
        model.expect(params, data.take(np.array(i)), 3) for i in ([0, 1], [2, 3, 4])
    ]
    assert_allclose(np.concatenate([own for own, _ in parts]), scores, atol=1e-10)
    total = add(parts[0][1], parts[1][1])
    for name, part in whole.items():
        assert total[name].keys() == part.keys()
        for key, values in part.items():
            assert_allclose(total[name][key], values, atol=1e-9)


def test_samples_have_the_moments_of_an_ornstein_uhlenbeck_process():
    net, n = random_network(0, 1, activation="linear", capacitance=2.0), 20_000
    net.weights_[:] = 0.0
    times = np.array([0.0, 0.01, 0.5, 0.6, 3.0, 40.0])
    paths = np.array(net.sample(n, times=times, random_state=0))[..., 0]
    rate, level = net.leak_[0] / 2, net.biases_[0] / net.leak_[0]
    keep = np.exp(-rate * times)
    mean = level + keep * (net.initial_mean_[0] - level)
    variance = keep**2 * net.initial_covariance_[0, 0]
    variance += (1 - keep**2) * net.dispersion_[0] ** 2 / (2 * rate)
    earlier = np.minimum.outer(np.arange(6), np.arange(6))
    covariance = variance[earlier] * np.exp(-rate * np.abs(times - times[:, None]))
    assert_allclose(paths.mean(axis=0), mean, atol=4 * np.sqrt(variance.max() / n))
    assert_allclose(
        np.cov(paths.T), covariance, atol=4 * variance.max() * (2 / n) ** 0.5
    )


def test_samples_with_hidden_units_and_inputs_have_kalmans_moments():
    net = random_network(2, n_inputs=1, activation="linear", covariance_type="full")
    times, n = np.array([0.0, 0.1, 0.5, 1.5, 1.7]), 20_000
    inputs = rng().standard_normal((5, 1))
    paths = np.array(net.sample(n, times=times, inputs=inputs, random_state=0))
    exact = oracle.kalman(net, np.full((5, 2), np.nan), times, inputs).predicted
    error = exact.std.max() / np.sqrt(n)
    assert (paths[..., 2:] == inputs).all()
    assert_allclose(paths[..., :2].mean(axis=0), exact.mean[:, :2], atol=4 * error)
    assert_allclose(paths[..., :2].std(axis=0), exact.std[:, :2], atol=4 * error)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_samples_without_noise_follow_the_drift(activation):
    net = random_network(2, activation=activation, hidden_std_init=0.0)
    times = np.array([2.0, 2.1, 2.5, 3.5, 3.7])
    (path,) = net.sample(times=times, dispersion=0.0, random_state=0)
    x = np.append(path[0], net.hidden_mean_)
    for gap, frame in zip(np.diff(times), path[1:], strict=True):
        x, _ = oracle.step(net, x, gap)
        assert_allclose(frame, x[:2], atol=1e-10)


def test_a_samples_dispersion_replaces_the_fitted_one():
    net, dispersion = random_network(1, covariance_type="full"), np.array([0.1, 3, 0.5])
    given = net.sample(2, n_frames=[4, 9], dispersion=dispersion, random_state=1)
    own = changed(net, dispersion_=dispersion).sample(
        2, n_frames=[4, 9], random_state=1
    )
    assert_allclose(np.vstack(given), np.vstack(own), atol=1e-10)


def test_parameters_are_recovered_from_samples():
    truth = random_network(
        0, covariance_type="full", standardize=False, capacitance=1.0
    )
    X = truth.sample(100, n_frames=100, random_state=0)
    net = changed(truth, max_iter=50).fit(X)
    # Twice the likelihood ratio is chi-squared, with a degree for each parameter.
    excess = 2 * (net.score_samples(X).sum() - truth.score_samples(X).sum())
    assert 0 < excess < 16 + 4 * np.sqrt(2 * 16)
    assert_allclose(net.correlation_[0, 1], 0.5, atol=4 * 0.75 / 100)
