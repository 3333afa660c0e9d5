"""Patches and ridge regression, written out naively."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm


def rows(x, n_taps, dilation, least_size):
    stride, result = max(dilation // 2, 1), []
    for center in range((len(x) - 1) % stride // 2, len(x), stride):
        times = center - n_taps * dilation // 2 + np.arange(n_taps * dilation)
        taps = x[times.clip(0, len(x) - 1)].reshape(n_taps, dilation, -1).mean(axis=1)
        shape = taps - taps.mean(axis=0)
        size = np.sqrt((shape**2).mean()) + least_size
        result.append([*shape.T.ravel() / size, *taps.mean(axis=0), np.log(size), 1])
    return np.array(result)


def gradient(points, shares, weights, means, variances):
    """Differentiate a weighted mean log density numerically, in the Fisher metric."""
    n_dims = means.shape[1]

    def log_likelihood(step):
        step = step / np.sqrt(weights)
        logits = np.log(weights) + step[-1]
        mean = means + step[:n_dims].T * np.sqrt(variances)
        std = np.sqrt(variances) * np.exp(step[n_dims:-1].T / np.sqrt(2))
        logs = norm.logpdf(points[:, None], mean, std).sum(axis=2)
        return shares @ logsumexp(logs + logits - logsumexp(logits), axis=1)

    steps = 1e-6 * np.eye((2 * n_dims + 1) * len(weights))
    steps = steps.reshape(len(steps), -1, len(weights))
    return np.array([log_likelihood(s) - log_likelihood(-s) for s in steps]) / 2e-6


def ridge(features, targets, counts, penalty, mean, new):
    """Solve in the primal, with an intercept whose prior is centred on `mean`."""
    features, new = (np.column_stack([f, np.ones(len(f))]) for f in (features, new))
    normal = features.T * counts @ features + penalty * np.eye(features.shape[1])
    return mean + new @ np.linalg.solve(normal, features.T * counts @ (targets - mean))
