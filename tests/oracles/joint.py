"""A linear network's whole sequence as one Gaussian, conditioned by brute force."""

from types import SimpleNamespace

import numpy as np
from oracles.network import first_frame, step
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal


def states(net, n_frames, times=None, inputs=None):
    """The mean and covariance of all units at all frames, flattened."""
    gaps = np.full(n_frames - 1, net.dt) if times is None else np.diff(times)
    mean, covariance = first_frame(net)
    n, shifts, noises = len(mean), [mean], [covariance]
    system = np.eye(n * n_frames)  # times the states, it gives shifts plus noise
    for t, gap in enumerate(gaps):
        currents = None if inputs is None else inputs[t]
        shift, noise = step(net, np.zeros(n), gap, currents)
        matrix = (step(net, np.eye(n), gap, currents)[0] - shift).T
        system[(t + 1) * n : (t + 2) * n, t * n : (t + 1) * n] = -matrix
        shifts.append(shift)
        noises.append(noise)
    inverse = np.linalg.inv(system)
    return inverse @ np.concatenate(shifts), inverse @ block_diag(*noises) @ inverse.T


def posterior(net, frames, times=None, inputs=None):
    """The score, and each unit's mean and standard deviation given all frames."""
    mean, covariance = states(net, len(frames), times, inputs)
    rows, columns = np.nonzero(~np.isnan(frames))
    seen, values = rows * len(net.leak_) + columns, frames[rows, columns]
    total = covariance[np.ix_(seen, seen)] + np.diag(net.measurement_std_[columns] ** 2)
    gain = np.linalg.solve(total, covariance[seen]).T
    variance = np.diag(covariance - gain @ covariance[seen])
    return SimpleNamespace(
        score=multivariate_normal(mean[seen], total).logpdf(values) if len(seen) else 0,
        mean=(mean + gain @ (values - mean[seen])).reshape(len(frames), -1),
        std=np.sqrt(variance.clip(0)).reshape(len(frames), -1),
    )
