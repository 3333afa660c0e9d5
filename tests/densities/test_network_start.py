"""Where the training of a linear network starts, and that it stays stable."""

import numpy as np
import pytest
from networks import random_times, timed, with_holes
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.stats import norm

from skdiffusion import DiffusionNetworkDensity

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

POLES = np.array([0.9 * np.exp(0.5j), 0.9 * np.exp(-0.5j), -0.6])
POLYNOMIAL = np.poly(POLES).real


def linear(n_hidden=2, **params):
    settings = {"activation": "linear", "max_iter": 0, "random_state": 0}
    return DiffusionNetworkDensity(n_hidden, **(settings | params))


def autoregression(n_sequences, n_frames, polynomial=POLYNOMIAL, seed=0, n_features=1):
    shape = n_sequences, 200 + n_frames, n_features
    shocks = np.random.default_rng(seed).standard_normal(shape)
    return list(lfilter([1.0], polynomial, shocks, axis=1)[:, 200:])


def poles(net):
    """Of one step of unit length, from the manual's formula."""
    leak = np.maximum(net.leak_, 1e-12)
    kept = -np.expm1(-leak) / leak
    return np.linalg.eigvals(np.diag(np.exp(-leak)) + kept[:, None] * net.weights_)


def gap_to_the_true_law(net):
    """Per frame of a new sequence, after the first few."""
    (x,) = autoregression(1, 2000, seed=1)
    truth = norm.logpdf(lfilter(POLYNOMIAL, [1.0], x[:, 0]))
    return (truth - net.score_frames([x])[0])[10:].mean()


def test_the_start_alone_finds_an_autoregression():
    net = linear().fit(autoregression(10, 1000))
    assert_allclose(np.sort_complex(poles(net)), np.sort_complex(POLES), atol=0.05)
    assert gap_to_the_true_law(net) < 0.005
    assert_allclose(net.dispersion_[1:], 1.0)


@pytest.mark.parametrize(
    "params",
    [
        {"n_hidden": 12},
        {"leak_init": 0.3, "frozen": "leak"},
        {"hidden_dispersion_init": [0.1, 5.0]},
        {"hidden_std_init": 0.0},
        {"standardize": False},
        {"frozen": "biases", "biases_init": 0.0},
    ],
    ids=str,
)
def test_settings_that_leave_the_law_free_do_not_spoil_the_start(params):
    net = linear(**params).fit(autoregression(10, 400))
    assert gap_to_the_true_law(net) < 0.02


def test_the_start_respects_connections_and_start_values():
    senders = np.tile([False, True, True], (3, 1))
    given = {"hidden_mean_init": [1.0, 2.0], "hidden_std_init": [3.0, 4.0]}
    X = autoregression(10, 200)
    net = linear(connections=senders, dispersion_init=0.7, **given).fit(X)
    assert_array_equal(net.weights_[:, 0], 0.0)
    assert_allclose(net.dispersion_, [0.7, 1.0, 1.0])
    assert_allclose([net.hidden_mean_, net.hidden_std_], list(given.values()))
    assert net.set_params(max_iter=5).fit(X).score(X) > linear(0).fit(X).score(X)


def test_the_start_learns_from_inputs_and_ignores_a_constant_feature():
    shocks, currents = np.random.default_rng(0).standard_normal((2, 10, 300, 1))
    x = lfilter([1.0], POLYNOMIAL, shocks + 2 * np.roll(currents, 1, axis=1), axis=1)
    X = np.dstack([currents, x])
    net = linear(input_columns=0).fit(X)
    assert net.score(X) / 300 > -norm.entropy() - 0.05
    padded = linear(input_columns=0).fit(np.dstack([X, np.full(x.shape, 7.0)]))
    others = np.ix_([0, 2, 3], [0, 2, 3])
    assert_allclose(padded.weights_[others], net.weights_, atol=1e-6)


def test_a_weight_is_a_repetition():
    X, counts = autoregression(4, 50, n_features=2), [1, 3, 1, 2]
    weighted = linear().fit(X, sample_weight=counts)
    repeated = linear().fit(np.repeat(X, counts, axis=0))
    assert_allclose(weighted.weights_, repeated.weights_, atol=1e-6)


def test_restarts_differ():
    X = autoregression(5, 40)
    scores = [linear(4, random_state=seed).fit(X).score(X) for seed in range(3)]
    assert np.diff(np.sort(scores)).min() > 1e-3


@pytest.mark.parametrize("measurement_noise", [False, True])
@pytest.mark.parametrize("lengths", [[1] * 9, [2] * 40, [3, 1, 4], [30], [60, 1, 2]])
def test_scarce_irregular_and_missing_data_give_a_sound_start(
    lengths, measurement_noise
):
    rng = np.random.default_rng(0)
    X = [with_holes(rng, rng.standard_normal((n, 3)).cumsum(0), 0.3) for n in lengths]
    X[0][0] = 1.0
    X = [timed(x[:, [0, 0, 1, 2]], random_times(rng, len(x))) for x in X]
    net = linear(6, dt="index", measurement_noise=measurement_noise, max_iter=2).fit(X)
    assert np.isfinite(net.score_samples(X)).all()


@pytest.mark.parametrize("missing", [0.0, 0.3])
@pytest.mark.parametrize("std", [0.5, 2.0])
def test_measurement_noise_starts_near_the_truth(std, missing):
    rng = np.random.default_rng(1)
    smooth = np.poly([0.95 * np.exp(0.2j), 0.95 * np.exp(-0.2j)]).real
    X = 0.3 * np.array(autoregression(20, 200, smooth))
    X = with_holes(rng, X + std * rng.standard_normal(X.shape), missing)
    net = linear(1, measurement_noise=True).fit(X)
    assert_allclose(net.measurement_std_, std, rtol=0.15)


@pytest.mark.parametrize("n_hidden", [0, 3])
@pytest.mark.parametrize("connections", [None, "some"])
def test_stationary_data_gives_a_stable_network_and_em_still_rises(
    n_hidden, connections
):
    n_units, n_unstable = 3 + n_hidden, 0
    if connections:
        connections = ~np.eye(n_units, k=1, dtype=bool)
    for seed in range(8):
        X = np.array(autoregression(3, 15, [1.0, -0.995], seed, n_features=3))
        net = linear(n_hidden, connections=connections, max_iter=4, tol=0).fit(X)
        assert np.abs(poles(net)).max() < 1
        assert np.diff(net.history_).min() > -1e-9
        before = np.column_stack([np.vstack(X[:, :-1]), np.ones(3 * 14)])
        slopes = np.linalg.lstsq(before, np.vstack(X[:, 1:]), rcond=None)[0][:3]
        n_unstable += np.abs(np.linalg.eigvals(slopes)).max() > 1
    assert n_unstable > 1  # least squares alone would have failed


@pytest.mark.parametrize("n_hidden", [0, 2])
def test_data_that_grows_gives_a_network_that_grows(n_hidden):
    shocks = np.random.default_rng(0).standard_normal((20, 60, 1))
    X = lfilter([1.0], [1.0, -1.03], shocks, axis=1)
    net = linear(n_hidden, max_iter=20).fit(X)
    assert_allclose(np.abs(poles(net)).max(), 1.03, atol=0.005)
