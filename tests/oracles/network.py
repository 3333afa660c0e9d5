"""Diffusion networks written out slowly, in the data's units.

A network is any object with the public fitted attributes and arguments of the
estimator. Nothing here imports the package.
"""

from types import SimpleNamespace

import numpy as np
from scipy.linalg import expm
from scipy.special import expit, logsumexp
from scipy.stats import multivariate_normal, norm


def activate(net, x):
    if net.activation == "linear":
        return x
    v = (x - net.activation_center_) / net.activation_scale_
    return net.activation_offset + net.activation_gain * expit(v)


def decay_integral(rate, gap):
    """The integral of exp(-rate * s) for s from zero to gap."""
    return np.array([-np.expm1(-r * gap) / r if r else gap for r in rate])


def exact_step(net, x, gap, currents):
    """The solution of a linear network's equation, by quadrature."""
    coupling = (net.weights_ - np.diag(net.leak_)) / np.reshape(
        net.capacitance, (-1, 1)
    )
    push = net.biases_ + (0 if currents is None else net.input_gains_ @ currents)
    correlation, d = np.eye(len(push)), len(net.correlation_)
    correlation[:d, :d] = net.correlation_
    diffusion = correlation * np.outer(net.dispersion_, net.dispersion_)
    nodes, weights = np.polynomial.legendre.leggauss(20)
    flows = expm(coupling * gap * (1 + nodes[:, None, None]) / 2)
    weighted = flows * weights[:, None, None] * gap / 2
    mean = x @ expm(coupling * gap).T + weighted.sum(axis=0) @ (push / net.capacitance)
    return mean, (weighted @ diffusion @ flows.swapaxes(1, 2)).sum(axis=0)


def step(net, x, gap, currents=None):
    """Mean and covariance of the next value of all units; x may be a batch."""
    if net.activation == "linear" and getattr(net, "step", "held") == "exact":
        return exact_step(net, x, gap, currents)
    rate = net.leak_ / net.capacitance
    total = net.biases_ + activate(net, x) @ net.weights_.T
    if currents is not None:
        total = total + net.input_gains_ @ currents
    mean = np.exp(-rate * gap) * x + decay_integral(rate, gap) * total / net.capacitance
    std = net.dispersion_ * np.sqrt(decay_integral(2 * rate, gap))
    correlation, d = np.eye(len(std)), len(net.correlation_)
    correlation[:d, :d] = net.correlation_
    return mean, correlation * np.outer(std, std)


def first_frame(net):
    d = len(net.initial_mean_)
    covariance = np.diag(np.append(np.zeros(d), net.hidden_std_**2))
    covariance[:d, :d] = net.initial_covariance_
    return np.append(net.initial_mean_, net.hidden_mean_), covariance


def _steps(net, frames, times, inputs):
    gaps = np.full(len(frames) - 1, net.dt) if times is None else np.diff(times)
    return [(gap, None if inputs is None else inputs[t]) for t, gap in enumerate(gaps)]


def product_of_gaussians(net, frames, times=None, inputs=None):
    """Each frame's log density, where any hidden units are free of noise."""
    d, hidden = frames.shape[1], net.hidden_mean_
    start = multivariate_normal(net.initial_mean_, net.initial_covariance_)
    log_frames = [start.logpdf(frames[0])]
    for t, (gap, currents) in enumerate(_steps(net, frames, times, inputs)):
        mean, covariance = step(net, np.append(frames[t], hidden), gap, currents)
        law = multivariate_normal(mean[:d], covariance[:d, :d])
        log_frames.append(law.logpdf(frames[t + 1]))
        hidden = mean[d:]
    return np.array(log_frames)


def kalman(net, frames, times=None, inputs=None):
    """Filter and smooth a linear network; each moment has a row a frame."""
    mean, covariance = first_frame(net)
    n, steps = len(mean), _steps(net, frames, times, inputs)
    predicted, filtered, maps, log_frames = [], [], [], []
    for t, frame in enumerate(frames):
        if t:
            shift, noise = step(net, np.zeros(n), *steps[t - 1])
            matrix = (step(net, np.eye(n), *steps[t - 1])[0] - shift).T
            mean = matrix @ mean + shift
            covariance = matrix @ covariance @ matrix.T + noise
            maps.append(matrix)
        predicted.append((mean, covariance))
        seen = np.flatnonzero(~np.isnan(frame))
        block, surprise = covariance[np.ix_(seen, seen)], frame[seen] - mean[seen]
        inverse = np.linalg.inv(block)
        log_volume = np.linalg.slogdet(2 * np.pi * block)[1]
        log_frames.append(-(log_volume + surprise @ inverse @ surprise) / 2)
        gain = covariance[:, seen] @ inverse
        mean, covariance = mean + gain @ surprise, covariance - gain @ covariance[seen]
        filtered.append((mean, covariance))
    smoothed = [filtered[-1]]
    for t in range(len(frames) - 2, -1, -1):
        (now, spread), (ahead, ahead_spread) = filtered[t], predicted[t + 1]
        back = spread @ maps[t].T @ np.linalg.pinv(ahead_spread)
        mean = now + back @ (mean - ahead)
        covariance = spread + back @ (covariance - ahead_spread) @ back.T
        smoothed.append((mean, covariance))
    return SimpleNamespace(
        log_frames=np.array(log_frames),
        score=sum(log_frames),
        predicted=_moments(predicted),
        filtered=_moments(filtered),
        smoothed=_moments(smoothed[::-1]),
    )


def _moments(pairs):
    variances = np.array([np.diag(covariance) for _, covariance in pairs])
    means = np.array([mean for mean, _ in pairs])
    return SimpleNamespace(mean=means, std=np.sqrt(np.maximum(variances, 0)))


def quadrature(net, frames, times=None, inputs=None, grid=None):
    """Integrate over one hidden unit on a grid: the score, and its moments."""
    grid = np.linspace(-12, 12, 601) if grid is None else grid
    d, width = frames.shape[1], grid[1] - grid[0]
    start = multivariate_normal(net.initial_mean_, net.initial_covariance_)
    score = start.logpdf(frames[0])
    forward = [norm.pdf(grid, net.hidden_mean_[0], net.hidden_std_[0]) * width]
    kernels = []
    for t, (gap, currents) in enumerate(_steps(net, frames, times, inputs)):
        x = np.column_stack([np.tile(frames[t], (len(grid), 1)), grid])
        mean, covariance = step(net, x, gap, currents)
        seen = multivariate_normal(frames[t + 1], covariance[:d, :d]).pdf(mean[:, :d])
        moves = norm.pdf(grid, mean[:, d:], np.sqrt(covariance[d, d])) * width
        kernels.append(seen[:, None] * moves)
        joint = forward[-1] @ kernels[-1]
        score += np.log(joint.sum())
        forward.append(joint / joint.sum())
    backward = [np.ones(len(grid))]
    for kernel in kernels[::-1]:
        backward.append(kernel @ backward[-1] / backward[-1].max())

    def moments(masses):
        masses = masses / masses.sum(axis=1, keepdims=True)
        mean = masses @ grid
        return SimpleNamespace(mean=mean, std=np.sqrt(masses @ grid**2 - mean**2))

    filtered = np.array(forward)
    return SimpleNamespace(
        score=score,
        filtered=moments(filtered),
        smoothed=moments(filtered * backward[::-1]),
    )


def simulate(net, rng, n_frames, times=None, inputs=None):
    """One path of the observable units."""
    x = [rng.multivariate_normal(*first_frame(net))]
    for gap, currents in _steps(net, np.empty(n_frames), times, inputs):
        mean, covariance = step(net, x[-1], gap, currents)
        noisy = np.flatnonzero(np.diag(covariance))
        factor = np.linalg.cholesky(covariance[np.ix_(noisy, noisy)])
        mean[noisy] += factor @ rng.standard_normal(len(noisy))
        x.append(mean)
    return np.array(x)[:, : len(net.initial_mean_)]


def weighted_least_squares(sequences, weights, features):
    """Regress each frame on the `features` of the one before; add the covariance."""
    design = np.vstack([features(x[:-1]) for x in sequences])
    targets = np.vstack([x[1:] for x in sequences])
    root = np.sqrt(np.repeat(weights, [len(x) - 1 for x in sequences]))[:, None]
    coefficients = np.linalg.lstsq(root * design, root * targets, rcond=None)[0]
    residuals = root * (targets - design @ coefficients)
    return coefficients.T, residuals.T @ residuals / (root**2).sum()


def ornstein_uhlenbeck(rng, times, leak, mean, dispersion):
    """An exact, stationary path, with a column for each entry of `leak`."""
    std = dispersion / np.sqrt(2 * leak)
    x = [std * rng.standard_normal(np.shape(leak))]
    for gap in np.diff(times):
        keep = np.exp(-leak * gap)
        shock = std * np.sqrt(1 - keep**2) * rng.standard_normal(np.shape(leak))
        x.append(keep * x[-1] + shock)
    return mean + np.array(x)


# The paper's section 4.1: unit capacitance and dispersion, and no leak.


def paper_drift(weights, biases, x):
    """Eq. 4-5."""
    return biases + expit(x) @ weights.T


def ito_sum(weights, biases, path, dt, units=slice(None)):
    """Eq. 55, over some of the units."""
    drift = paper_drift(weights, biases, path[:-1])[:, units]
    increments = np.diff(path, axis=0)[:, units]
    return (drift * increments).sum() - (drift**2).sum() * dt / 2


def paper_statistics(path, dt):
    """b and a of eq. 46-47, with the bias as a weight from a constant unit."""
    z = np.column_stack([expit(path[:-1]), np.ones(len(path) - 1)])
    return np.diff(path, axis=0).T @ z, z.T @ z * dt


def paper_log_weights(weights, biases, paths, dt, n_observed):
    """The logarithm of eq. 34, for teacher-forced paths."""
    sums = [ito_sum(weights, biases, path, dt, slice(n_observed)) for path in paths]
    return np.array(sums) - np.log(len(paths))


def paper_em_step(weights, biases, paths_by_sequence, dt, n_observed, alpha):
    """Solve eq. 53 under the prior of eq. 57; the biases are the last column."""
    b = a = 0.0
    for paths in paths_by_sequence:
        log_weights = paper_log_weights(weights, biases, paths, dt, n_observed)
        shares = np.exp(log_weights - logsumexp(log_weights))
        for share, path in zip(shares, paths, strict=True):
            own_b, own_a = paper_statistics(path, dt)
            b, a = b + share * own_b, a + share * own_a
    return b @ np.linalg.inv(a + alpha * np.eye(len(a)))
