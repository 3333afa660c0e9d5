"""The filter of a network with a clock, with dense matrices and in the data's units."""

import numpy as np
from scipy.stats import binom, multivariate_t


def step_chances(n, is_cyclic, n_trials, mean_step, point):
    """Each point that can be reached, with the size and the chance of that step."""
    mean_step, jitter = min(mean_step, 0.9 * n_trials), 1.0 if is_cyclic else 0.1
    whole, part = divmod(mean_step, 1)
    for size in range(n_trials + 1):
        chance = jitter * binom.pmf(size, n_trials, mean_step / n_trials)
        chance += (1 - jitter) * {whole: 1 - part, whole + 1: part}.get(size, 0)
        target = (point + size) % n if is_cyclic else min(point + size, n - 1)
        yield target, size if is_cyclic else target - point, chance


def filtered(net, variances, rates, shape, x, times):
    """Each frame's log density, the clock's probabilities, and the frame filled in."""
    path, loadings, speed = net.clock_path_, net.clock_basis_, float(net.clock_speed_)
    (n, d), is_cyclic = path.shape, net.clock_ == "cyclic"
    n_trials = min(int(np.ceil(speed + 2 * speed**0.5)), n - 1)
    prior = np.ones(n) if is_cyclic else np.exp(-30 * np.arange(n) / n)
    prior, units, passed = prior / prior.sum(), np.zeros((n, d)), np.zeros(n)
    variance, results = variances.copy(), []
    for t, frame in enumerate(x):
        if t:
            gap, before = times[t] - times[t - 1], (prior, units, passed)
            prior, units, passed = np.zeros(n), np.zeros((n, d)), np.zeros(n)
            for point, (share, own, count) in enumerate(zip(*before, strict=True)):
                step = gap * (shape + count) / (shape / speed + times[t - 1])
                for to, size, chance in step_chances(
                    n, is_cyclic, n_trials, step, point
                ):
                    prior[to] += share * chance
                    units[to] += share * chance * own
                    passed[to] += share * chance * (count + size)
            total, decay = np.maximum(prior, 1e-300), np.exp(-gap * rates)
            units, passed = decay * units / total[:, None], passed / total
            variance = decay**2 * variance + (1 - decay**2) * variances
        seen, densities, filled = ~np.isnan(frame), np.ones(n), np.empty((n, d))
        root = np.sqrt(1 + variance)[:, None] * loadings
        for j in range(n):
            filled[j] = mean = path[j] + units[j] @ loadings
            if not seen.any():
                continue
            scale = root.T @ net.clock_noise_[j] @ root
            own, error = scale[np.ix_(seen, seen)], (frame - mean)[seen]
            densities[j] = multivariate_t.pdf(error, shape=own, df=10)
            whole = scale[:, seen] @ np.linalg.solve(own, error)
            trust = (10 + seen.sum()) / (10 + error @ np.linalg.solve(own, error))
            gain = min(2 * trust, 1) * variance / (1 + variance)
            filled[j] += whole
            units[j] += gain * np.linalg.solve(loadings.T, whole)
        variance = variance - seen.mean() * variance**2 / (1 + variance)
        density, prior = prior @ densities, prior * densities / (prior @ densities)
        results.append((np.log(density), prior, prior @ filled))
    return [np.array(each) for each in zip(*results, strict=True)]
