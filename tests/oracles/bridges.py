"""The posterior of switching diffusions with missing entries, by brute force."""

import numpy as np
from oracles.frames import conditional, normal, step, step_from
from oracles.paths import all_paths
from scipy.linalg import block_diag
from scipy.special import softmax


def joint(networks, gaps, inputs):
    """Return the mean and the covariance of all frames, along one path of networks."""
    n = len(networks[0].leak_)
    system = np.eye(n * len(networks))
    offsets, noises = [networks[0].initial_mean_], [networks[0].initial_covariance_]
    for t, network in enumerate(networks[1:]):
        decay, gain, noise = step(network, gaps[t])
        matrix = np.diag(decay) + gain[:, None] * network.weights_
        system[n * (t + 1) : n * (t + 2), n * t : n * (t + 1)] = -matrix
        offsets.append(gain * (network.biases_ + network.input_gains_ @ inputs[t]))
        noises.append(noise)
    response = np.linalg.inv(system)
    return response @ np.hstack(offsets), response @ block_diag(*noises) @ response.T


def enumerated(hmm, x, times=None, inputs=None):
    """Return means, deviations and state probabilities, from every path's Gaussian."""
    gaps = np.ones(len(x)) if times is None else np.diff(times)
    inputs = np.zeros((len(x), 0)) if inputs is None else inputs
    paths, totals = all_paths(hmm.startprob_, hmm.transmat_, hmm.exitprob_, len(x))
    means, variances = np.zeros((2, len(paths), x.size))
    for index, path in enumerate(paths):
        prior = joint([hmm.emissions_[state] for state in path], gaps, inputs)
        totals[index] += normal(x.ravel(), *prior)
        means[index], covariance = conditional(x.ravel(), *prior)
        variances[index] = np.diag(covariance)
    shares = softmax(totals)
    mean = shares @ means
    variance = (shares @ (variances + (means - mean) ** 2)) * np.isnan(x.ravel())
    states = np.tensordot(shares, np.eye(len(hmm.startprob_))[paths], 1)
    return mean.reshape(x.shape), np.sqrt(variance).reshape(x.shape), states


def on_a_grid(hmm, before, after, grid):
    """Return the mean and deviation of one lost value between two, by quadrature."""

    def chances(origin, value):
        moments = (step_from(state, np.array([origin]), 1) for state in hmm.emissions_)
        return np.exp([normal(np.array([value]), *pair) for pair in moments])

    first = [
        normal(np.array([before]), state.initial_mean_, state.initial_covariance_)
        for state in hmm.emissions_
    ]
    prior = (hmm.startprob_ * np.exp(first)) @ hmm.transmat_
    density = np.array(
        [prior * chances(before, x) @ hmm.transmat_ @ chances(x, after) for x in grid]
    )
    mean = np.average(grid, weights=density)
    return mean, np.average((grid - mean) ** 2, weights=density) ** 0.5
