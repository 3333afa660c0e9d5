"""The default network: linear units, fast units, and training on free runs."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from networks import all_units, changed, core, with_holes
from numpy.testing import assert_allclose, assert_array_equal
from oracles import fast_units as oracle
from oracles.network import decay_integral
from scipy.signal import lfilter
from scipy.stats import norm
from sklearn.base import clone
from statsmodels.datasets import co2

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion._core.network.starts.free_runs import _instability
from skdiffusion._core.network.starts.multi_step import Drift, Windows, free_run
from skdiffusion._core.numerics.optimise import flatten, unflatten

LINEAR = {"n_fast_units": 0, "horizon": 1}


def network(n_hidden=2, **settings):
    return DiffusionNetworkDensity(n_hidden, **{"random_state": 0} | settings)


def spring(n_frames, seed=0):
    """A driven spring that stiffens; the position is seen through a little noise."""
    rng = np.random.default_rng(seed)
    force = lfilter([0.5], [1, -0.6], rng.normal(size=n_frames))
    x, v, positions = 0.0, 0.0, []
    for u in force:
        positions.append(x)
        for _ in range(10):
            v += 0.05 * (u - 0.4 * v - 0.5 * x - 1.5 * x**3)
            x += 0.05 * v
    return np.column_stack([positions + 0.003 * rng.normal(size=n_frames), force])


TRAIN, TEST = spring(2500), spring(600, seed=1)


def run_error(net, x=TEST, **options):
    (ahead,) = net.forecast(
        [x[:30]], len(x) - 30, inputs=np.array(x)[30:, 1], **options
    )
    return np.sqrt(np.mean((ahead.mean[:, 0] - np.array(x)[30:, 0]) ** 2))


@pytest.fixture(scope="module")
def fitted():
    return network(input_columns=1, max_iter=200).fit([TRAIN])


@pytest.fixture(scope="module")
def linear_error():
    return run_error(network(input_columns=1, **LINEAR).fit([TRAIN]))


@pytest.mark.parametrize("n_fast_units", [0, 4])
def test_free_runs_and_their_gradient(n_fast_units):
    rng, n, d, k, n_steps, n_lead = np.random.default_rng(0), 3, 2, 2, 7, 3
    shapes = (n, n + k), (n_fast_units, n + k), (n, n_fast_units)
    drift, direction = (Drift(*(rng.normal(0, 0.3, s) for s in shapes)) for _ in "ab")
    correction, precisions = (
        rng.normal(0, 0.4, (n, d)),
        rng.random((n_steps - n_lead, d)),
    )
    frames = with_holes(rng, rng.normal(size=(n_steps, d, 5)), 0.2)
    regressors, gains = (
        rng.normal(size=(n_steps + 1, n + k, 5)),
        rng.random((n_steps, n, 5)),
    )
    weights = rng.random(5)

    def expected(drift):
        parts = (
            regressors[0, :n].T,
            *(a.transpose(2, 0, 1) for a in (frames, regressors[:-1, n:], gains)),
        )
        each = [
            oracle.squared_errors(drift, correction, *w, n_lead)
            for w in zip(*parts, strict=True)
        ]
        return np.tensordot(weights, each, 1)

    windows = Windows(regressors.copy(), frames, gains, weights, n_lead)
    squares, gradient = free_run(drift, correction, windows, precisions)
    assert_allclose(squares, expected(drift), rtol=1e-10)
    high, low = (
        (
            expected([a + h * b for a, b in zip(drift, direction, strict=True)])
            * precisions
        ).sum()
        / 2
        for h in (1e-6, -1e-6)
    )
    slope = sum((a * b).sum() for a, b in zip(gradient, direction, strict=True))
    assert slope == pytest.approx((high - low) / 2e-6, rel=1e-6)


def test_the_penalty_on_unstable_poles_has_its_gradient():
    linear, direction = np.random.default_rng(0).normal(0, 0.5, (2, 4, 6))
    gradient = np.zeros(linear.shape)
    assert _instability(linear, 0.9, gradient) > 0
    high, low = (_instability(linear + h * direction, 0.9) for h in (1e-6, -1e-6))
    assert (gradient * direction).sum() == pytest.approx((high - low) / 2e-6, rel=1e-5)


def test_a_spring_that_stiffens_is_identified(fitted, linear_error):
    assert (fitted.activation_, fitted.n_fast_units_) == ("linear", 16)
    assert fitted.horizon_ > 1
    assert run_error(fitted) < linear_error / 5


def test_a_run_without_noise_follows_the_attributes(fitted):
    net = changed(
        fitted, initial_covariance_=np.array([[1e-30]]), hidden_std_=np.full(2, 1e-15)
    )
    times, inputs = np.array([0, 1, 1.3, 2, 2.5]), TEST[:5, 1:]
    (path,) = net.sample(times=times, inputs=inputs, dispersion=0)
    x = [np.append(net.initial_mean_, net.hidden_mean_)]
    for t, gap in enumerate(np.diff(times)):
        x.append(oracle.step(net, x[-1], gap, inputs[t], inputs[t + 1]))
    assert_allclose(path[:, 0], np.array(x)[:, 0], atol=1e-9)


def test_without_hidden_units_a_score_is_a_product_of_gaussians():
    net, x = (
        network(0, input_columns=1, n_fast_units=3, max_iter=5).fit([TRAIN]),
        TEST[:20],
    )
    means = [oracle.step(net, a[:1], 1.0, a[1:], b[1:])[0] for a, b in pairwise(x)]
    std = net.dispersion_ * np.sqrt(decay_integral(2 * net.leak_, 1.0))
    assert_allclose(net.score_frames([x])[0][1:], norm.logpdf(x[1:, 0], means, std))
    gradient, rng = net.log_likelihood_gradient([x]), np.random.default_rng(0)
    for name in "weights", "direct_gains", "fast_weights":
        values = getattr(net, f"{name}_")
        direction = rng.normal(size=values.shape)
        high, low = (
            changed(net, **{f"{name}_": values + h * direction}).score([x])
            for h in (1e-6, -1e-6)
        )
        assert (gradient[name] * direction).sum() == pytest.approx(
            (high - low) / 2e-6, rel=1e-4
        )


def test_scores_are_deterministic_causal_and_near_those_of_particles(fitted):
    x = TEST[:60].copy()
    x[20:24, 0] = np.nan
    (frames,) = fitted.score_frames([x])
    assert_array_equal(changed(fitted, seed=1).score_frames([x])[0], frames)
    assert_allclose(fitted.score_frames([x[:40], TEST])[0], frames[:40])
    assert fitted.monte_carlo_error([x]).standard_error == 0
    particles = changed(fitted, inference="particles", n_particles=20_000)
    assert_allclose(
        particles.score_frames([x])[0][15:].sum(), frames[15:].sum(), atol=0.5
    )
    (expected,), online = fitted.filter([x]), fitted.online_filter()
    for t, frame in enumerate(x):
        assert_allclose(
            all_units(online.update(frame), "mean"),
            all_units(expected, "mean")[t],
            atol=1e-8,
        )
    assert online.log_likelihood == pytest.approx(frames.sum())
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).score_frames([x])[0], frames)


def test_gaps_and_bands_follow_the_spring(fitted, linear_error):
    x = TEST.copy()
    lost = np.arange(len(x)) % 30 >= 20
    x[lost, 0] = np.nan
    (smoothed,) = fitted.smooth([x])
    errors = (smoothed.mean - TEST[:, :1])[lost]
    assert errors.std() < linear_error / 5
    assert np.mean(np.abs(errors) < 1.96 * smoothed.std[lost]) > 0.85


def test_samples_stay_bounded_under_far_larger_inputs(fitted):
    (path,) = fitted.sample(n_frames=3000, inputs=20 * np.resize(TEST[:, 1], 3000))
    assert np.abs(path[:, 0]).max() < 1000


def test_ragged_weighted_and_incomplete_data_train_it(linear_error):
    x = TRAIN.copy()
    x[np.random.default_rng(0).random(len(x)) < 0.2, 0] = np.nan
    X = np.split(x, [1, 300, 320, 700, 1200, 1500, 2000])
    net = network(input_columns=1, max_iter=150).fit(X, sample_weight=[1, 2] * 4)
    assert run_error(net) < linear_error / 3


def test_irregular_times_train_it():
    def sequence(rng):  # Van der Pol's oscillator, at times that are up to 30% apart
        (x, v), frames, gaps = rng.normal(0, 1.5, 2), [], rng.integers(17, 24, 100)
        for n in gaps:
            for _ in range(n):
                x, v = x + 0.01 * v, v + 0.01 * (2 * (1 - x**2) * v - x)
            frames.append([x, v] + 0.02 * rng.normal(size=2))
        return pd.DataFrame(frames, 0.01 * gaps.cumsum())

    rng, errors = np.random.default_rng(0), []
    train, test = ([sequence(rng) for _ in range(n)] for n in (15, 10))
    for settings in LINEAR, {"max_iter": 150}:
        net = network(dt="index", **settings).fit(train)
        ahead = [
            net.forecast([x.iloc[:60]], times=x.index[60:75] - x.index[59])[0].mean
            for x in test
        ]
        errors.append(np.std(np.array(ahead) - [x.iloc[60:75] for x in test]))
    assert errors[1] < errors[0] / 2


def test_a_few_short_sequences_do_not_keep_a_long_one_from_training(linear_error):
    X = [TRAIN, *np.split(TEST[:20], 4)]
    assert run_error(network(input_columns=1, max_iter=60).fit(X)) < linear_error / 3


def test_blank_frames_do_not_inflate_the_noise(fitted):
    x = TEST.copy()
    x[:, 0] = np.nan
    after = changed(fitted).partial_fit([x])
    assert_allclose(after.dispersion_, fitted.dispersion_, rtol=0.1)


def test_the_noise_under_a_held_drift_has_its_gradient():
    net = network(
        input_columns=1,
        dt="index",
        n_fast_units=3,
        horizon=4,
        max_iter=3,
        tol=0,
    )
    x = pd.DataFrame(
        TRAIN[:300], np.random.default_rng(0).uniform(0.7, 1.3, 300).cumsum()
    )
    net.fit([x]).fast_gains_[:, :3] = 0.0  # the filter is then exact
    model, params, data = core(net, [x])
    gradient = model.gradient(params, model.expect(params, data, 0)[1])
    direction = np.random.default_rng(1).normal(size=flatten(gradient).size)
    moved = (
        model.move(params, unflatten(h * direction, gradient)) for h in (1e-6, -1e-6)
    )
    high, low = (model.score(p, data).sum() + model.log_prior(p) for p in moved)
    assert flatten(gradient) @ direction == pytest.approx((high - low) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("gap", [1.4, 2.0, 200.0])
def test_samples_stay_bounded_on_a_coarser_grid(fitted, gap):
    (path,) = fitted.sample(times=gap * np.arange(300), inputs=TEST[:300, 1])
    assert np.abs(path[:, 0]).max() < 3 * np.abs(TRAIN[:, 0]).max()


def test_short_pieces_and_frozen_weights_leave_the_drift(fitted):
    pieces = changed(fitted).partial_fit(np.split(TEST, 120))
    frozen = changed(fitted, warm_start=True, frozen="weights").fit([TEST])
    for net in pieces, frozen:
        assert_allclose(net.weights_, fitted.weights_, atol=1e-9)
    with pytest.raises(ValueError, match="horizon has changed"):
        changed(fitted, warm_start=True, horizon=3).fit([TEST])


def test_copies_order_units_and_threads_change_nothing():
    X, weights = np.split(TRAIN[:1200], 6), [2, 0, 1, 3, 1, 1]
    net = network(input_columns=1, n_fast_units=4, max_iter=6, tol=0)
    expected = clone(net).fit(X, sample_weight=weights).score_samples(X)
    repeated = np.repeat(X, weights, axis=0)[::-1]
    assert_allclose(clone(net).fit(repeated).score_samples(X), expected, rtol=1e-6)
    scaled = clone(net).fit(1e3 * repeated + 5).score_samples(1e3 * np.array(X) + 5)
    assert_allclose(scaled + 200 * np.log(1e3), expected, rtol=1e-6)
    assert_array_equal(
        net.set_params(n_jobs=2).fit(X, sample_weight=weights).score_samples(X),
        expected,
    )


def test_partial_fit_and_a_warm_start_go_on():
    net = network(input_columns=1, max_iter=15).fit([TRAIN])
    before, score = run_error(net), net.score([TEST])
    net.set_params(max_iter=100)
    assert run_error(changed(net, warm_start=True).fit([TRAIN])) < before / 1.5
    for seed in 2, 3, 4:
        net.partial_fit([spring(2500, seed)])
    assert run_error(net) < before / 1.2
    assert net.score([TEST]) > score


def test_a_linear_system_gets_no_fast_units_and_its_measurement_noise():
    rng = np.random.default_rng(0)
    states = lfilter([0.3], [1, -0.95], rng.normal(size=(20, 200)))[..., None]
    net = network(0).fit(states + rng.normal(size=states.shape))
    assert (net.measurement_noise_, net.n_fast_units_, net.horizon_) == (True, 0, 1)
    assert_allclose(net.measurement_std_, 1.0, rtol=0.05)
    assert not network(0).fit(states).measurement_noise_


def test_a_plant_that_integrates_stays_linear_unless_fast_units_are_asked_for():
    rng = np.random.default_rng(0)
    force = rng.normal(size=300).repeat(5)
    position = lfilter([0, 0.1], [1, -1], np.tanh(2 * force) + 0.05)
    X = [np.column_stack([position + 0.001 * rng.normal(size=1500), force])]
    net = network(input_columns=1, max_iter=20).fit(X)
    assert (net.n_fast_units_, net.horizon_) == (0, 1)
    assert net.set_params(n_fast_units=4).fit(X).horizon_ > 1


def test_carbon_dioxide_is_forecast_better_than_by_its_last_year():
    x = co2.load_pandas().data.co2.resample("MS").mean().to_numpy()[:, None]
    (ahead,) = network("auto").fit([x[:-24]]).forecast([x[:-24]], 24)
    errors = ahead.mean - x[-24:]
    assert np.sqrt(np.mean(errors**2)) < 0.8 * np.sqrt(
        np.mean((np.tile(x[-36:-24], (2, 1)) - x[-24:]) ** 2)
    )
    assert np.mean(np.abs(errors) < 1.96 * ahead.std) > 0.75


def test_a_season_of_any_shape_gets_the_hidden_units_that_it_needs():
    rng = np.random.default_rng(0)
    x = (
        0.1 * np.arange(340)
        + np.resize(3 * rng.normal(size=12), 340)
        + rng.normal(size=340)
    )
    net = network("auto").fit([x[:300, None]])
    assert net.n_hidden_ == 12
    assert np.std(net.forecast([x[:300, None]], 40)[0].mean[:, 0] - x[300:]) < 1.5


def test_a_trend_and_a_regressor_of_the_same_row_are_followed():
    rng = np.random.default_rng(0)
    u, noise = rng.normal(size=(2, 340))
    x = np.column_stack([0.2 * np.arange(340) + 5 * u + noise, u])
    net = network(4, input_columns=1).fit([x[:300]])
    (ahead,) = net.forecast([x[:300]], 40, inputs=u[300:])
    errors = ahead.mean - x[300:, :1]
    assert np.sqrt(np.mean(errors**2)) < 1.5
    assert np.mean(np.abs(errors) < 1.96 * ahead.std) > 0.85


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "cg"},
        {"state_dispersion": True},
        {"measurement_noise": True},
        {"leak_init": 0.5},
        {"n_lags": 2},
        {"connections": np.ones((3, 3))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_auto_gives_way_to_the_arguments_of_the_logistic_network(settings):
    X = [TRAIN[:40, :1]]
    auto, logistic = (
        network(activation=name, max_iter=1, tol=0, **settings).fit(X)
        for name in ("auto", "logistic")
    )
    assert (auto.activation_, auto.n_fast_units_, auto.horizon_) == ("logistic", 0, 1)
    assert_array_equal(auto.score_samples(X), logistic.score_samples(X))
    with pytest.raises(ValueError, match=f"{next(iter(settings))} rules that out"):
        network(n_fast_units=3, **settings).fit(X)


def test_an_emission_is_logistic_and_a_bank_keeps_its_members_alike():
    X = np.split(TRAIN[:1200], 6)
    hmm = HMMDensity(2, emission=network(0), max_iter=1, tol=0).fit(X)
    assert hmm.emissions_[0].activation_ == "logistic"
    for settings, size in ({}, 0), ({"n_fast_units": 2}, 2):
        member = network(max_iter=5, tol=0, **settings)
        for own in LikelihoodBankClassifier(member).fit(X, [0, 1] * 3).estimators_:
            assert own.activation_ == ("linear" if size else "logistic")
            assert (own.measurement_noise_, own.n_fast_units_, own.horizon_) == (
                False,
                size,
                1,
            )


def test_a_new_fit_drops_the_old_choices(fitted):
    net = changed(fitted, solver="cg", max_iter=0).fit([TEST[:30]])
    assert (net.activation_, net.n_fast_units_) == ("logistic", 0)
    assert not hasattr(net, "fast_weights_")
    assert not hasattr(net, "direct_gains_")
