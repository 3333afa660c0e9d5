"""Whether a network with near-default settings learns what only it can."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_lyapunov
from scipy.stats import multivariate_normal, norm

from skdiffusion import DiffusionNetworkDensity

# A damped oscillator, of which only the first coordinate is seen.
TRANSITION = 0.95 * np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]])
NOISE = np.diag([0.3, 0.5]) ** 2
STATIONARY = solve_discrete_lyapunov(TRANSITION, NOISE)


def oscillations(n_sequences, n_frames, rng):
    states = [rng.multivariate_normal([0, 0], STATIONARY, n_sequences)]
    for shock in rng.multivariate_normal([0, 0], NOISE, (n_frames - 1, n_sequences)):
        states.append(states[-1] @ TRANSITION.T + shock)
    return np.stack(states, axis=1)[..., :1]


def kalman_scores(X):
    mean, covariance, scores = np.zeros((len(X), 2)), STATIONARY, 0.0
    for seen in X[..., 0].T:
        surprise, gain = seen - mean[:, 0], covariance[0] / covariance[0, 0]
        scores = scores + norm.logpdf(surprise, scale=np.sqrt(covariance[0, 0]))
        mean = (mean + np.outer(surprise, gain)) @ TRANSITION.T
        covariance = covariance - np.outer(gain, covariance[0])
        covariance = TRANSITION @ covariance @ TRANSITION.T + NOISE
    return scores


def share_of_gap_closed(seed, **settings):
    rng = np.random.default_rng(seed)
    train, test = oscillations(30, 100, rng), oscillations(50, 100, rng)
    network = DiffusionNetworkDensity(random_state=seed, **settings).fit(train)
    # No network without hidden units suits this system better than a linear one.
    without = DiffusionNetworkDensity(0, activation="linear").fit(train).score(test)
    gap = kalman_scores(test).mean() - without
    assert gap > 30
    return (network.score(test) - without) / gap


def test_the_kalman_oracle_equals_the_joint_gaussian():
    X = oscillations(3, 12, np.random.default_rng(0))
    by_lag = [
        (np.linalg.matrix_power(TRANSITION, lag) @ STATIONARY)[0, 0]
        for lag in range(12)
    ]
    lags = np.abs(np.subtract.outer(np.arange(12), np.arange(12)))
    joint = multivariate_normal(cov=np.array(by_lag)[lags])
    assert_allclose(kalman_scores(X), joint.logpdf(X[..., 0]), rtol=1e-10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "settings",
    [{}, {"activation": "linear"}, {"activation": "linear", "n_hidden": 1}],
    ids=["default", "linear", "one linear unit"],
)
def test_hidden_units_close_the_gap_to_the_true_model(settings, seed):
    assert 0.9 <= share_of_gap_closed(seed, **settings) <= 1.02


def branching_paths(n_sequences, rng):
    """Stay at 0 for ten frames, move to -1 or 1 in ten more, and stay there."""
    progress = np.clip(np.linspace(-1, 2, 30), 0, 1)
    branch = progress**2 * (3 - 2 * progress)
    paths = np.outer(np.resize([-1, 1], n_sequences), branch)
    return rng.normal(paths, 0.05)[..., None]


def shares_on_branches(seed, **settings):
    X = branching_paths(40, np.random.default_rng(seed))
    network = DiffusionNetworkDensity(random_state=seed, **settings).fit(X)
    ends = np.array(network.sample(1000))[:, -1, 0]
    return np.array([np.mean(np.abs(ends - end) < 0.25) for end in (-1, 1)])


@pytest.mark.parametrize("seed", range(3))
def test_samples_end_on_both_branches(seed):
    shares = shares_on_branches(seed)
    assert shares.sum() >= 0.9
    assert 0.35 <= shares.min() <= shares.max() <= 0.65


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_network_misses_the_branches(seed):
    # Its last frame is Gaussian, and so cannot be on both branches but not between.
    assert shares_on_branches(seed, activation="linear", max_iter=100).sum() < 0.5


@pytest.mark.parametrize("activation", ["logistic", "linear"])
def test_a_constant_column_does_not_change_the_start_of_other_units(activation):
    X = np.random.default_rng(0).standard_normal((5, 20, 2)).cumsum(axis=1)
    network = DiffusionNetworkDensity(activation=activation, max_iter=0, random_state=0)
    plain = vars(network.fit(X)).copy()
    network.fit(np.insert(X, 1, 7.0, axis=2))
    others = np.delete(np.arange(7), 1)
    weights = network.weights_[np.ix_(others, others)]
    assert weights[2:, :2].all()
    assert_allclose(weights, plain["weights_"], rtol=1e-6, atol=1e-9)
    for name in "biases_", "leak_", "dispersion_":
        assert_allclose(getattr(network, name)[others], plain[name], atol=1e-6)
