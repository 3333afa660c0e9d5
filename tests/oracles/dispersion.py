"""Networks whose dispersion depends on the state, from their public attributes."""

import numpy as np
from oracles import network
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def factors(net, x):
    """What multiplies the dispersion of every unit, at a batch of states."""
    logs = np.zeros(x.shape)
    for i, curves in enumerate(net.dispersion_curves_):
        for j, curve in enumerate(curves):
            logs[..., i] += np.interp(x[..., j], net.dispersion_knots_[j], curve)
    return np.exp(logs)


def log_frames(net, paths, times=None, inputs=None):
    """Each frame's log density; paths have the shape (n_frames, n_paths, n_units)."""
    result = [multivariate_normal(*network.first_frame(net)).logpdf(paths[0])]
    for t in range(len(paths) - 1):
        gap = net.dt if times is None else times[t + 1] - times[t]
        currents = None if inputs is None else inputs[t]
        mean, covariance = network.step(net, paths[t], gap, currents)
        scale = factors(net, paths[t])
        law = multivariate_normal(cov=covariance)
        log_density = law.logpdf((paths[t + 1] - mean) / scale)
        result.append(log_density - np.log(scale).sum(axis=-1).squeeze())
    return np.array(result)


def quadrature(net, frames, times=None):
    """Integrate over the NaN of all units on a grid: the score, means and stds."""
    grid, latent = np.linspace(-5.5, 5.5, 45), np.isnan(frames)
    points = np.reshape(np.meshgrid(*[grid] * latent.sum()), (latent.sum(), -1))
    paths = np.repeat(frames[..., None], points.shape[1], axis=-1)
    paths[latent] = points
    log_joint = log_frames(net, paths.transpose(0, 2, 1), times).sum(axis=0)
    weights = np.exp(log_joint - logsumexp(log_joint))
    mean = paths @ weights
    std = np.sqrt((paths - mean[..., None]) ** 2 @ weights)
    return logsumexp(log_joint) + latent.sum() * np.log(grid[1] - grid[0]), mean, std
