"""Filtering, smoothing, forecasts and the error of a score."""

import numpy as np
import pytest
from networks import (
    all_units,
    changed,
    core,
    draw,
    draw_many,
    random_network,
    timed,
    with_holes,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles import network as oracle
from scipy.stats import norm

from skdiffusion import DiffusionNetworkDensity
from skdiffusion._densities.base.density import fitted as handle_of


def assert_tracks(runs, expected):
    """Independent runs scatter about the exact moments, in units of the exact std."""
    latent = expected.std > 1e-6
    for name in "mean", "std":
        values = np.array([all_units(run, name) for run in runs])
        errors = values - getattr(expected, name)
        assert_allclose(errors[:, ~latent], 0.0, atol=1e-6)
        errors = errors[:, latent] / expected.std[latent]
        standard_error = np.sqrt(errors.var(axis=0, ddof=1).mean() / len(runs))
        assert standard_error < 0.05
        assert np.sqrt(np.mean(errors.mean(axis=0) ** 2)) < 1.5 * standard_error + 1e-9


@pytest.mark.parametrize(
    ("n_hidden", "n_frames", "missing", "dt", "covariance"),
    [
        (2, 1000, 0.0, 0.4, "diag"),
        (2, 1000, 0.3, "index", "full"),
        (0, 100, 0.5, 0.4, "full"),
    ],
)
def test_a_linear_network_tracks_as_kalman_does(
    n_hidden, n_frames, missing, dt, covariance
):
    net = random_network(
        n_hidden,
        n_inputs=1,
        activation="linear",
        inference="particles",
        dt=dt,
        covariance_type=covariance,
        n_particles=1000,
    )
    x, plain = draw(net, np.random.default_rng(0), n_frames, missing)
    exact, nets = oracle.kalman(net, *plain), [changed(net, seed=s) for s in range(8)]
    assert_tracks([own.filter([x])[0] for own in nets], exact.filtered)
    assert_tracks([own.smooth([x])[0] for own in nets], exact.smoothed)
    scores = np.array([own.score_samples([x])[0] for own in nets])
    spread = scores.std(ddof=1)
    assert spread < 0.002 * n_frames
    # The log of an unbiased estimate lies half its variance too low.
    assert_allclose(
        scores.mean() + spread**2 / 2, exact.score, atol=4 * spread / np.sqrt(len(nets))
    )


@pytest.mark.parametrize("dt", [0.4, "index"])
@pytest.mark.parametrize("ahead", [None, np.array([0.05, 0.5, 2.0])])
def test_a_forecast_is_kalmans_prediction(dt, ahead):
    net = random_network(
        1, n_inputs=1, activation="linear", inference="particles", dt=dt
    )
    rng = np.random.default_rng(0)
    X, plain = zip(*[draw(net, rng, n, 0.2) for n in (9, 1, 5)], strict=True)
    inputs = rng.standard_normal((3, 3, 1))
    runs = [
        changed(net, seed=seed).forecast(X, 3, times=ahead, inputs=inputs)
        for seed in range(10)
    ]
    if ahead is None:
        ahead = np.arange(1, 4) * (
            0.4 if dt == 0.4 else handle_of(net).state.summary.step
        )
    exact = []
    for (frames, times, past), future in zip(plain, inputs, strict=True):
        times = 0.4 * np.arange(len(frames)) if times is None else times
        frames = np.vstack([frames, np.full((3, 2), np.nan)])
        times, currents = np.append(times, times[-1] + ahead), np.vstack([past, future])
        exact.append(oracle.kalman(net, frames, times, currents).predicted)
    expected = type(exact[0])(
        mean=np.vstack([own.mean[-3:] for own in exact]),
        std=np.vstack([own.std[-3:] for own in exact]),
    )
    joined = [{k: np.vstack([b[k] for b in run]) for k in run[0]} for run in runs]
    assert_tracks(joined, expected)


def test_impute_fills_in_the_smoothed_mean_and_keeps_the_labels():
    net = random_network(1, n_inputs=1, dt="index")
    x, (frames, _, inputs) = draw(net, np.random.default_rng(0), 20, 0.3)
    (filled,), (smoothed,) = net.impute([x]), net.smooth([x])
    assert filled.index.equals(x.index)
    assert_array_equal(filled, np.hstack([smoothed.mean, inputs]))
    seen = ~np.isnan(frames)
    assert_array_equal(smoothed.mean[seen], frames[seen])
    assert_array_equal(smoothed.std > 0, ~seen)


def test_innovations_are_the_errors_of_kalmans_predictions():
    net = random_network(
        1, activation="linear", inference="particles", n_tracking_particles=20_000
    )
    x, _ = draw(net, np.random.default_rng(0), 20, 0.2)
    x[0] = 0.3
    surprises = x - oracle.kalman(net, x).predicted.mean[:, :2]
    surprises[0] = 0.0
    expected = np.where(np.isnan(x), np.nan, np.nancumsum(surprises, axis=0))
    runs = np.array([changed(net, seed=s).innovations([x])[0] for s in range(10)])
    error = np.nanmax(runs.std(axis=0, ddof=1)) / np.sqrt(len(runs))
    assert error < 0.01
    assert_allclose(runs.mean(axis=0), expected, atol=4 * error)


def test_the_standard_error_is_the_scatter_about_the_exact_score():
    net, n = (
        random_network(2, activation="linear", inference="particles", n_particles=200),
        100,
    )
    x, plain = draw(net, np.random.default_rng(0), 40)
    scores = np.array([changed(net, seed=s).score_samples([x])[0] for s in range(n)])
    actual = np.sqrt(np.mean((scores - oracle.kalman(net, *plain).score) ** 2))
    report = net.monte_carlo_error([x], n_repeats=n)
    assert_allclose(report.standard_error, actual, rtol=4 / np.sqrt(n))
    assert 1 < report.effective_sample_size[0] < 200


def test_the_report_shows_weights_that_collapse_without_resampling():
    net = random_network(2, n_particles=100)
    X = draw_many(net, np.random.default_rng(0), [2000, 1])
    plain = changed(net, resample=False).monte_carlo_error(X)
    resampled = net.monte_carlo_error(X)
    assert plain.effective_sample_size[0] < 2 < resampled.effective_sample_size[0]
    assert plain.standard_error[0] > 2 * resampled.standard_error[0]
    assert_allclose([plain.standard_error[1], plain.effective_sample_size[1]], [0, 100])


def test_an_exact_score_has_no_error():
    net = random_network(0)
    report = net.monte_carlo_error(draw_many(net, np.random.default_rng(0), [9, 3]))
    assert_array_equal(report.standard_error, 0.0)
    assert_array_equal(report.effective_sample_size, net.n_particles)


@pytest.mark.parametrize(
    ("n_features", "missing", "activation"),
    [(1, 0.0, "linear"), (1, 0.3, "linear"), (3, 0.3, "logistic")],
)
def test_an_ornstein_uhlenbeck_process_is_recovered(n_features, missing, activation):
    rng, leak, dispersion = np.random.default_rng(0), np.full(n_features, 2.0), 1.5

    def sequence(times):
        frames = oracle.ornstein_uhlenbeck(rng, times, leak, 3.0, dispersion)
        return timed(with_holes(rng, frames, missing), times)

    def gaps(n):
        return np.exp(rng.uniform(np.log(0.01), np.log(5), n)) / leak[0]

    X = [sequence(gaps(100).cumsum()) for _ in range(60)]
    net = DiffusionNetworkDensity(0, activation=activation, dt="index", random_state=0)
    net.fit(X)
    assert_allclose(net.dispersion_, dispersion, rtol=0.05)

    ahead, n = np.array([0.01, 0.1, 1.0, 5.0]) / leak[0], 2000 // n_features
    pasts, futures = [], []
    for _ in range(n):
        times = gaps(4).cumsum()
        path = oracle.ornstein_uhlenbeck(
            rng, np.append(times, times[-1] + ahead), leak, 3.0, dispersion
        )
        pasts.append(timed(with_holes(rng, path[:4], missing), times))
        futures.append(path[4:])
    net.n_tracking_particles = 200
    forecasts = net.forecast(pasts, times=ahead)
    mean, std = (np.array([own[name] for own in forecasts]) for name in ("mean", "std"))
    covered = (np.abs(futures - mean) < norm.ppf(0.95) * std).mean(axis=(0, 2))
    assert_allclose(covered, 0.9, atol=0.03)


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize("resample", [True, False])
def test_guided_paths_are_unbiased_and_beat_blind_ones(covariance, resample):
    net = random_network(
        1,
        3,
        activation="linear",
        inference="particles",
        dt="index",
        covariance_type=covariance,
        resample=resample,
        n_particles=200,
    )
    rng, n = np.random.default_rng(0), 200
    times = np.cumsum(np.tile([0.5, 0.01, 0.1], 4))
    frames = with_holes(rng, oracle.simulate(net, rng, 12, times), 0.4)
    model, params, data = core(net, [timed(frames, times)] * n)
    exact = oracle.kalman(net, frames, times).score
    guided = model.expect(params, data, 0)[0]
    ratios = np.exp(guided - exact)
    assert_allclose(ratios.mean(), 1.0, atol=4 * ratios.std(ddof=1) / np.sqrt(n))
    blind = net.monte_carlo_error([timed(frames, times)]).standard_error[0]
    assert guided.std() < blind / 2
