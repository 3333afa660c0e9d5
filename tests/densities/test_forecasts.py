"""Quantiles and sample paths that continue a past."""

import numpy as np
import pytest
from emissions import fit, linear, sequences
from numpy.testing import assert_allclose, assert_array_equal
from oracles import bridges
from oracles.frames import conditional
from scipy.stats import norm
from test_switching import known_model, switching, timed

from skdiffusion import CategoricalDensity, DiffusionNetworkDensity, HMMDensity

LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
N_PATHS = 4000
NETWORKS = {
    "linear": {"activation": "linear"},
    "particles": {"activation": "linear", "inference": "particles"},
    "linear, noisy": {"activation": "linear", "measurement_noise": True},
    "linear, exact step": {"activation": "linear", "step": "exact"},
    "logistic": {},
    "logistic, noisy": {"measurement_noise": True},
    "sub-steps": {"step": "exact"},
    "sub-steps, noisy": {"step": "exact", "measurement_noise": True},
    "state dispersion": {"activation": "linear", "state_dispersion": True},
}


def driven(lengths):
    """Return sequences at irregular times, whose last column is an input."""
    rng, X = np.random.default_rng(0), sequences("linear", lengths, missing=True)
    X = [np.hstack([x, rng.normal(size=(len(x), 1))]) for x in X]
    return timed(X, low=0.3, high=3)


def assert_moments(paths, mean, std, n=N_PATHS):
    assert_allclose((paths.mean(axis=0) - mean) / std, 0, atol=5 / np.sqrt(n))
    assert_allclose(paths.std(axis=0), std, rtol=5 / np.sqrt(n))


def assert_shares(is_below, levels):
    """Check how often values lie below quantiles, to five standard errors."""
    errors = np.sqrt(levels * (1 - levels) / len(is_below))
    assert_allclose((is_below.mean(axis=0) - levels) / errors, 0, atol=5)


@pytest.mark.parametrize("inference", ["auto", "particles"])
def test_a_linear_network_continues_as_its_joint_gaussian_does(inference):
    X, ahead, inputs = driven([30, 25, 6]), np.array([0.5, 1, 3]), [[2.0], [-3], [1]]
    settings = {"dt": "index", "input_columns": 2, "covariance_type": "full"}
    net = fit(linear(inference=inference, max_iter=2, random_state=0, **settings), X)
    net.input_gains_ = np.array([[1.0], [-0.5]])
    X[-1].iloc[-1, 0] = np.nan
    values, times = X[-1].to_numpy(), X[-1].index.to_numpy()
    gaps = np.diff(np.append(times, times[-1] + ahead))
    prior = bridges.joint([net] * 9, gaps, np.vstack([values[:, 2:], inputs]))
    mean, covariance = conditional(np.append(values[:, :2], [np.nan] * 6), *prior)
    mean, covariance = mean[-6:], covariance[-6:, -6:]
    std = np.sqrt(np.diag(covariance))

    result = net.forecast(
        X, times=ahead, inputs=inputs, quantiles=LEVELS, n_samples=N_PATHS
    )[-1]
    assert result.samples.shape == (N_PATHS, 3, 2)
    assert result.quantiles.shape == (5, 3, 2)
    paths, is_exact = result.samples.reshape(N_PATHS, 6), inference == "auto"
    assert_moments(paths, mean, std, N_PATHS if is_exact else 500)
    assert_allclose(np.corrcoef(paths.T), covariance / np.outer(std, std), atol=0.1)
    scores = (result.quantiles.reshape(5, 6) - mean) / std
    assert_allclose(scores.T - norm.ppf(LEVELS), 0, atol=1e-8 if is_exact else 0.3)


@pytest.mark.parametrize("name", NETWORKS)
def test_paths_have_the_moments_of_the_forecast(name):
    X, settings = driven([30, 25, 8]), {"dt": "index", "input_columns": 2}
    net = DiffusionNetworkDensity(
        2, max_iter=2, n_tracking_particles=N_PATHS, random_state=0, **settings
    )
    fit(net.set_params(**NETWORKS[name]), X)
    future = {"times": [0.2, 1, 4], "inputs": [2, -3, 1]}
    (plain,) = net.forecast(X[-1:], **future)
    (result,) = net.forecast(X[-1:], **future, n_samples=N_PATHS, quantiles=LEVELS)
    assert set(result) - set(plain) == {"samples", "quantiles"}
    for key in plain:
        assert_array_equal(result[key], plain[key])
    assert_moments(result.samples, plain.mean, plain.std, N_PATHS // 2)
    is_below = result.samples[..., None] < np.moveaxis(result.quantiles, 0, -1)
    assert_shares(is_below[: N_PATHS // 4], LEVELS)


def double_well(n_sequences, n_frames, rng, first=None):
    """Return paths of ``x' = x / 2 + 2 tanh(x / 2) + noise``, from near its ridge."""
    x = rng.normal(0, 0.1, (n_sequences, n_frames, 1))
    if first is not None:
        x[:, 0] = first
    for t in range(1, n_frames):
        x[:, t] = x[:, t - 1] / 2 + 2 * np.tanh(x[:, t - 1] / 2) + 3 * x[:, t]
    return x


def test_a_learned_network_covers_both_wells():
    rng = np.random.default_rng(0)
    net = DiffusionNetworkDensity(0, standardize=False, random_state=0)
    fit(net, double_well(300, 15, rng))
    X, levels = double_well(300, 15, rng, first=0.0), LEVELS[[0, 1, 3, 4]]
    (result,) = net.forecast(X[:1, :1], 14, quantiles=levels, n_samples=1000)
    assert_shares(X[:, -1] < result.quantiles[:, -1, 0], levels)
    # From the ridge, the paths part, and the band is narrower than a Gaussian's.
    ends = result.samples[:, -1, 0]
    assert np.mean(np.abs(ends) < 2) < 0.05
    assert_allclose(np.mean(ends > 0), 0.5, atol=0.1)
    assert result.quantiles[-1, -1] < result.mean[-1] + 1.5 * result.std[-1]


def test_bands_widen_where_the_noise_grows_with_the_state():
    def paths(first):
        x = rng.normal(size=(len(first), 20, 1))
        x[:, 0, 0] = first
        for t in range(1, 20):
            x[:, t] = 0.9 * x[:, t - 1] + 0.3 * 2 ** np.tanh(x[:, t - 1]) * x[:, t]
        return x

    rng, levels = np.random.default_rng(0), LEVELS[[0, 2, 4]]
    net = fit(linear(state_dispersion=True), paths(rng.uniform(-2, 1.5, 200)))
    for first in -1.5, 1.0:
        X = paths(np.full(300, first))
        (result,) = net.forecast(X[:1, :1], 4, quantiles=levels)
        assert_shares(X[:, 1:5] < result.quantiles[..., 0].T, levels)


def test_quantiles_of_an_hmm_invert_its_mixture():
    rng = np.random.default_rng(0)
    states = (rng.random((10, 60, 1)) < 0.15).cumsum(axis=1) % 2
    X = 8.0 * states + rng.normal(size=states.shape)
    hmm = fit(HMMDensity(2, topology="ergodic", random_state=0), X)
    (result,) = hmm.forecast(X[:1], 6, quantiles=LEVELS, n_samples=N_PATHS)
    means = np.ravel([state.means_ for state in hmm.emissions_])
    stds = np.ravel([state.variances_ for state in hmm.emissions_]) ** 0.5
    levels = (norm.cdf(result.quantiles, means, stds) * result.probabilities).sum(-1)
    assert_allclose(levels.T - LEVELS, 0, atol=5 * 0.5 / np.sqrt(N_PATHS))
    # The paths keep to a state as the chain does.
    path = np.abs(result.samples - means).argmin(axis=-1)
    stays = (result.probabilities[:-1] @ np.diag(hmm.transmat_)).mean()
    assert_allclose(np.mean(path[:, 1:] == path[:, :-1]), stays, atol=0.02)


def test_switching_diffusions_cover_their_own_law():
    model = known_model()
    X = np.array(model.sample(60, n_frames=8, random_state=0))
    results = model.forecast(X[:, :4], 4, quantiles=LEVELS)
    quantiles = np.moveaxis([result.quantiles for result in results], 1, -1)
    assert_shares(X[:, 4:, :, None] < quantiles, LEVELS)
    X[0, 4:] = np.nan
    mean, std, _ = bridges.enumerated(model, X[0])
    (result,) = model.forecast(X[:1, :4], 4, n_samples=N_PATHS)
    assert_moments(result.samples, mean[4:], std[4:])


def test_symbols_are_forecast_as_symbols():
    X = [np.resize([0, 1, 2], (30, 1))] * 3
    hmm = HMMDensity(3, emission=CategoricalDensity(), topology="ergodic", n_init=5)
    fit(hmm.set_params(random_state=0), X)
    (result,) = hmm.forecast(X[:1], 4, quantiles=[0.5], n_samples=200)
    assert_array_equal(result.quantiles.ravel(), [0, 1, 2, 0])
    assert np.isin(result.samples, [0, 1, 2]).all()
    assert np.mean(result.samples == result.quantiles) > 0.9


@pytest.mark.parametrize(
    "model", [DiffusionNetworkDensity(1, max_iter=1), switching(linear())]
)
def test_paths_follow_the_seed_and_not_the_batch(model):
    X = sequences("linear", [20, 20, 9])
    fit(model, X)
    asked = {"n_frames": 2, "quantiles": [0.1], "n_samples": 500}
    together = model.set_params(n_jobs=2).forecast(X, **asked, random_state=1)
    (alone,), (other,) = (
        model.forecast(X[1:2], **asked, random_state=seed) for seed in (1, 2)
    )
    assert_array_equal(together[1].samples, alone.samples)
    assert_array_equal(together[1].quantiles, other.quantiles)
    for unrelated in other, together[0]:
        pair = unrelated.samples[:, 0, 0], alone.samples[:, 0, 0]
        assert abs(np.corrcoef(*pair)[0, 1]) < 5 / np.sqrt(500)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"quantiles": [0.5, 1]}, "between 0 and 1"),
        ({"quantiles": []}, "between 0 and 1"),
        ({"quantiles": [np.nan]}, "finite"),
        ({"quantiles": [[0.1], [0.9]]}, "shape"),
        ({"n_samples": 0}, "n_samples"),
        ({"n_samples": 10**12}, "working memory"),
    ],
)
def test_bad_requests_are_refused(asked, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        known_model().forecast(np.zeros((1, 3, 2)), 2, **asked)
