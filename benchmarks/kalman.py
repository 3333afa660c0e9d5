"""Time one iteration of EM in a linear network, beside two other Kalman smoothers.

The peers get the fitted network as a state-space model, and must give its score. Only
their smoother is timed, with the lag-one moments that EM needs; ours includes the
sufficient statistics and the M-step. All work in double precision, on one core.
"""

import importlib.util
import os
import time
import warnings

import numpy as np
from common import parser, print_table, standard_load
from scipy.linalg import block_diag
from scipy.special import exprel
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Bunch

from skdiffusion import DiffusionNetworkDensity

N_FRAMES, N_ITERATIONS, REPEATS = 20_000, 10, 3
JITTER = 1e-10  # dynamax cannot do without measurement noise
# Sequences, features, hidden units, the share of NaN, and measurement noise.
LOADS = [
    (200, 13, 8, 0.0, False),
    (200, 13, 8, 0.1, False),
    (200, 3, 4, 0.0, False),
    (200, 3, 4, 0.1, False),
    (200, 13, 8, 0.0, True),
]


def state_space(net):
    """Return the network's step of length one, and its first frame."""
    d, n = len(net.initial_mean_), len(net.leak_)
    gain, std = exprel(-net.leak_), net.dispersion_ * np.sqrt(exprel(-2 * net.leak_))
    return Bunch(
        matrix=np.diag(np.exp(-net.leak_)) + gain[:, None] * net.weights_,
        push=gain * net.biases_,
        noise=block_diag(net.correlation_, np.eye(n - d)) * np.outer(std, std),
        design=np.eye(d, n),
        measurement=np.diag(net.measurement_std_**2),
        mean=np.append(net.initial_mean_, net.hidden_mean_),
        covariance=block_diag(net.initial_covariance_, np.diag(net.hidden_std_**2)),
    )


def with_statsmodels(law, X):
    """Return its smoother, for each of its two ways to filter."""
    from statsmodels.tsa.statespace.kalman_smoother import (
        SMOOTHER_STATE,
        SMOOTHER_STATE_AUTOCOV,
        SMOOTHER_STATE_COV,
        KalmanSmoother,
    )

    def smoother(is_univariate):
        models = [KalmanSmoother(*law.design.shape) for _ in X]
        for model, x in zip(models, X, strict=True):
            model.bind(np.ascontiguousarray(x))
            model["design"], model["obs_cov"] = law.design, law.measurement
            model["transition"], model["state_intercept"] = law.matrix, law.push
            model["selection"], model["state_cov"] = np.eye(len(law.push)), law.noise
            model.initialize_known(law.mean, law.covariance)
            model.filter_univariate = is_univariate
        wanted = SMOOTHER_STATE | SMOOTHER_STATE_COV | SMOOTHER_STATE_AUTOCOV
        return lambda: sum(model.smooth(wanted).llf_obs.sum() for model in models)

    return [smoother(False), smoother(True)]


def with_dynamax(law, X):
    """Return its compiled smoother, mapped over the sequences. It takes no NaN."""
    if np.isnan(X).any():
        return []
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm.inference import lgssm_smoother, make_lgssm_params

    measurement = law.measurement + JITTER * np.eye(len(law.design))
    given = law.mean, law.covariance, law.matrix, law.noise, law.design, measurement
    params = make_lgssm_params(
        *map(jax.numpy.array, given), dynamics_bias=jax.numpy.array(law.push)
    )

    @jax.jit
    def expect(params, X):  # summed at once, so the compiler need not store the moments
        result = jax.vmap(lgssm_smoother, (None, 0))(params, X)
        moments = result.smoothed_covariances, result.smoothed_cross_covariances
        means = result.smoothed_means.sum((0, 1))
        return result.marginal_loglik.sum(), means, [m.sum((0, 1)) for m in moments]

    X = jax.numpy.array(X)
    return [lambda: float(jax.block_until_ready(expect(params, X))[0])]


def least_time(function, score=None):
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    if score is not None:
        np.testing.assert_allclose(result, score, rtol=1e-5)
    return min(times)


def row(frames, n_sequences, n_features, n_hidden, missing, is_noisy):
    X = frames[..., :n_features].reshape(n_sequences, -1, n_features)
    X = np.where(np.random.default_rng(0).random(X.shape) < missing, np.nan, X)
    net = DiffusionNetworkDensity(
        n_hidden,
        activation="linear",
        covariance_type="full",
        measurement_noise=is_noisy,
        max_iter=N_ITERATIONS,
        tol=0,
        random_state=0,
    ).fit(X)
    law, score = state_space(net), net.score_samples(X).sum()
    # A further fit has one E-step more than it has iterations, and that counts too.
    further = net.set_params(warm_start=True)
    ours = least_time(lambda: further.fit(X)) / further.n_iter_
    cells, peers = [], []
    for name, build in ("statsmodels", with_statsmodels), ("dynamax", with_dynamax):
        runs = build(law, X) if importlib.util.find_spec(name) else []
        times = [least_time(run, score) for run in runs]
        cells.append(f"{1e3 * min(times):.0f}" if times else "")
        peers += times
    load = f"{n_sequences} x {X.shape[1]} x {n_features}", n_hidden, f"{missing:.0%}"
    ratio = f"{min(peers) / ours:.1f}" if peers else ""
    return *load, "yes" if is_noisy else "no", f"{1e3 * ours:.1f}", *cells, ratio


def main():
    arguments = parser(__doc__).parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX would take every core
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore", ConvergenceWarning)
    frames = standard_load(arguments.data, N_FRAMES)
    header = ["Sequences x frames x features", "Hidden", "NaN", "Measurement noise"]
    header += ["Ours, ms", "statsmodels", "dynamax", "Times as fast"]
    print_table(header, (row(frames, *load) for load in LOADS))


if __name__ == "__main__":
    main()
