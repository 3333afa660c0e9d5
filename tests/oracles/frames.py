"""The densities of frames, one frame at a time, from fitted attributes alone."""

import numpy as np
from scipy import stats
from scipy.special import expit, logsumexp

from .paths import all_paths, log


def normal(frame, mean, covariance):
    """Return the marginal log density of the entries that are not NaN."""
    seen = ~np.isnan(frame)
    if not seen.any():
        return 0.0
    block, offset = covariance[seen][:, seen], (frame - mean)[seen]
    log_volume = np.linalg.slogdet(2 * np.pi * block)[1]
    return -(log_volume + offset @ np.linalg.solve(block, offset)) / 2


def conditional(frame, mean, covariance):
    """Return the mean and covariance of a frame, given the entries that are not NaN."""
    seen = ~np.isnan(frame)
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    return mean + gain @ (frame - mean)[seen], covariance - gain @ covariance[seen]


def covariances(mixture):
    if hasattr(mixture, "covariances_"):
        return mixture.covariances_
    return np.array([np.diag(row) for row in mixture.variances_])


def components(mixture, x):
    """Ask SciPy for the marginal density of each frame under each component."""
    x, result = np.asarray(x), np.zeros((len(x), len(mixture.means_)))
    for seen in np.unique(~np.isnan(x), axis=0):
        rows = (np.isnan(x) != seen).all(axis=1)
        for index, covariance in enumerate(covariances(mixture) if seen.any() else []):
            result[rows, index] = stats.multivariate_normal.logpdf(
                x[rows][:, seen], mixture.means_[index, seen], covariance[seen][:, seen]
            )
    return result


def student(location, shape, df, x):
    """Ask SciPy for the marginal density of each frame."""
    x, result = np.asarray(x), np.zeros(len(x))
    shape = shape if np.ndim(shape) == 2 else np.diag(shape)
    for seen in np.unique(~np.isnan(x), axis=0):
        if seen.any():
            rows = (np.isnan(x) != seen).all(axis=1)
            result[rows] = stats.multivariate_t.logpdf(
                x[rows][:, seen], location[seen], shape[seen][:, seen], float(df)
            )
    return result


def mixture_moments(mixture, frame):
    """Return the mean and the variance of each entry, given those that are seen."""
    joint = components(mixture, [frame])[0] + log(mixture.weights_)
    shares = np.exp(joint - logsumexp(joint))
    parts = [
        conditional(frame, *pair)
        for pair in zip(mixture.means_, covariances(mixture), strict=True)
    ]
    mean = shares @ [own for own, _ in parts]
    return mean, shares @ [np.diag(c) + (own - mean) ** 2 for own, c in parts]


def symbols(probabilities, x):
    last = probabilities.shape[1] - 1
    return np.array(
        [
            sum(
                log(row[min(int(code), last)])
                for row, code in zip(probabilities, frame, strict=True)
                if not np.isnan(code)
            )
            for frame in x
        ]
    )


def step(network, gap):
    """Return, over a gap: the state's decay, the held drift's gain, and the noise."""
    leak = np.maximum(network.leak_, 1e-300)
    std = network.dispersion_ * np.sqrt(-np.expm1(-2 * leak * gap) / (2 * leak))
    noise = network.correlation_ * np.outer(std, std)
    return np.exp(-leak * gap), -np.expm1(-leak * gap) / leak, noise


def step_from(network, origin, gap, inputs=()):
    """Return the mean and the covariance of the frame that follows `origin`."""
    decay, gain, noise = step(network, gap)
    activation = origin
    if network.activation == "logistic":
        standard = (origin - network.activation_center_) / network.activation_scale_
        activation = 4 * expit(standard) - 2
    drive = network.weights_ @ activation + network.biases_
    return decay * origin + gain * (drive + network.input_gains_ @ inputs), noise


def held_steps(network, x, times, center, inputs=None):
    """Score each frame under the zero-order hold; exact if nothing is missing."""
    held, known, last = center.copy(), np.zeros(len(center), dtype=bool), None
    scores = []
    for t, frame in enumerate(x):
        fresh = np.where(known, np.nan, frame)
        score = normal(fresh, network.initial_mean_, network.initial_covariance_)
        if last is not None:
            currents = () if inputs is None else inputs[last]
            moments = step_from(network, held, times[t] - times[last], currents)
            score += normal(np.where(known, frame, np.nan), *moments)
        seen = ~np.isnan(frame)
        if seen.any():
            held, known, last = np.where(seen, frame, held), known | seen, t
        scores.append(score)
    return np.array(scores)


def log_density(density, x, times=None, center=None, inputs=None):
    """Return each frame's log density under any fitted emission."""
    if hasattr(density, "leak_"):
        times = np.arange(len(x)) * density.dt if times is None else times
        center = np.zeros(x.shape[1]) if center is None else center
        return held_steps(density, x, times, center, inputs)
    if hasattr(density, "probabilities_"):
        return symbols(density.probabilities_, x)
    if hasattr(density, "densities_"):
        return sum(log_density(part, x[:, own]) for _, part, own in density.densities_)
    if hasattr(density, "df_"):
        return student(density.location_, density.shape_, density.df_, x)
    if hasattr(density, "rates_"):
        return np.nansum(stats.poisson.logpmf(x, density.rates_), axis=1)
    return logsumexp(components(density, x) + log(density.weights_), axis=1)


def propagate(network, mean, covariance):
    """Carry a Gaussian through one step of a linear network."""
    decay, gain, noise = step(network, network.dt)
    matrix = np.diag(decay) + gain[:, None] * network.weights_
    return (
        matrix @ mean + gain * network.biases_,
        matrix @ covariance @ matrix.T + noise,
    )


def exact_switching(hmm, x):
    """Integrate missing entries out of linear states: one joint Gaussian a path."""
    n_frames, n = x.shape
    paths, totals = all_paths(hmm.startprob_, hmm.transmat_, hmm.exitprob_, n_frames)
    # Along a path, system @ frames = offsets + noise, and the noise is independent.
    system, noise = np.zeros((2, len(paths), n_frames, n, n_frames, n))
    offsets = np.zeros((len(paths), n_frames, n))
    for state, network in enumerate(hmm.emissions_):
        decay, gain, covariance = step(network, network.dt)
        own = paths[:, 0] == state
        offsets[own, 0] = network.initial_mean_
        noise[own, 0, :, 0] = network.initial_covariance_
        for t in range(1, n_frames):
            own = paths[:, t] == state
            system[own, t, :, t - 1] = (
                -np.diag(decay) - gain[:, None] * network.weights_
            )
            offsets[own, t], noise[own, t, :, t] = gain * network.biases_, covariance
    shape, seen = (len(paths), x.size, x.size), ~np.isnan(x.ravel())
    response = np.linalg.inv(np.eye(x.size) + system.reshape(shape))[:, seen]
    joint = response @ noise.reshape(shape) @ response.swapaxes(1, 2)
    errors = x.ravel()[seen, None] - response @ offsets.reshape(len(paths), -1, 1)
    squares = (errors * np.linalg.solve(joint, errors)).sum(axis=(1, 2))
    return logsumexp(totals - (squares + np.linalg.slogdet(2 * np.pi * joint)[1]) / 2)
