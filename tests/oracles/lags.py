"""A vector autoregression as one joint Gaussian, and Hamilton's series."""

import numpy as np

# Quarterly growth of US real GNP in percent, 1951:2 to 1984:4, from J. D. Hamilton, "A
# new approach to the economic analysis of nonstationary time series and the business
# cycle", Econometrica 57 (1989).
GNP_GROWTH = np.array([
    2.59316421, 2.20217133, 0.45827562, 0.9687438, -0.24130757, 0.89647478, 2.05393219,
    1.73353648, 0.93871289, -0.46477833, -0.80983406, -1.39763689, -0.39886093,
    1.1918416, 1.45620048, 2.11808228, 1.08957863, 1.32390273, 0.87296367, -0.19773273,
    0.45420215, 0.07221876, 1.1030364, 0.82097489, -0.05795795, 0.58447772, -1.56192672,
    -2.05041027, 0.53637183, 2.33676839, 2.34014559, 1.2339263, 1.8869648, -0.45920792,
    0.84940469, 1.70139849, -0.28756312, 0.09594627, -0.86080289, 1.03447127,
    1.23685944, 1.42004502, 2.22410631, 1.30210173, 1.03517699, 0.9253425, -0.16559951,
    1.3444382, 1.37500131, 1.73222184, 0.71605635, 2.21032143, 0.85333031, 1.00238776,
    0.42725441, 2.14368343, 1.43789184, 1.57959926, 2.27469826, 1.95962656, 0.25992399,
    1.01946914, 0.49016398, 0.5636338, 0.5959546, 1.43082857, 0.56230122, 1.15388393,
    1.68722844, 0.77438205, -0.09647045, 1.39600146, 0.13646798, 0.55223715,
    -0.39944872, -0.61671102, -0.08722561, 1.2101835, -0.90729755, 2.64916158,
    -0.0080694, 0.51111895, -0.00401437, 2.16821432, 1.92586732, 1.03504717, 1.85897219,
    2.32004929, 0.25570789, -0.09855274, 0.89073682, -0.55896485, 0.28350255,
    -1.31155407, -0.88278776, -1.97454941, 1.01275265, 1.68264723, 1.38271284,
    1.86073637, 0.4447377, 0.41449001, 0.99202275, 1.36283576, 1.59970522, 1.98845816,
    -0.25684232, 0.87786949, 3.1095655, 0.85324478, 1.23337317, 0.00314302, -0.09433369,
    0.89883322, -0.19036628, 0.99772376, -2.39120054, 0.06649673, 1.26136017,
    1.91637838, -0.3348029, 0.44207108, -1.40664911, -1.52129889, 0.29919869,
    -0.80197448, 0.15204792, 0.98585027, 2.13034606, 1.34397924, 1.61550522, 2.70930099,
    1.24461412, 0.50835466, 0.14802167,
])  # fmt: skip


def autoregression(network):
    """Return the intercept, the matrix of each lag, and the covariance; dt is one."""
    leak, d = network.leak_, len(network.initial_mean_)

    def kept(rate):
        return np.array([-np.expm1(-r) / r if r else 1.0 for r in rate])

    gain, std = kept(leak)[:, None], network.dispersion_ * np.sqrt(kept(2 * leak))
    matrices = [np.diag(np.exp(-leak)) + gain * network.weights_]
    for weights in getattr(network, "lag_weights_", []):
        matrices.append(np.pad(gain * weights, [(0, 0), (0, len(leak) - d)]))
    correlation = np.eye(len(leak))
    correlation[:d, :d] = network.correlation_
    return (
        gain[:, 0] * network.biases_,
        np.array(matrices),
        correlation * np.outer(std, std),
    )


def joint(network, n_frames, currents=None):
    """Return the mean and covariance of all frames' entries, in one vector."""
    intercept, matrices, noise = autoregression(network)
    n, d = len(noise), len(network.initial_mean_)
    first = np.diag(np.append(np.zeros(d), network.hidden_std_**2))
    first[:d, :d] = network.initial_covariance_
    system, noises = np.zeros((2, n_frames, n, n_frames, n))
    pushes = np.tile(
        np.append(network.initial_mean_, network.hidden_mean_), (n_frames, 1)
    )
    for t in range(n_frames):
        system[t, :, t], noises[t, :, t] = np.eye(n), first
        if t >= len(matrices):
            noises[t, :, t], pushes[t] = noise, intercept
            if currents is not None:
                gain = [-np.expm1(-r) / r if r else 1.0 for r in network.leak_]
                pushes[t] += gain * (network.input_gains_ @ currents[t - 1])
            for lag, matrix in enumerate(matrices, start=1):
                system[t, :, t - lag] = -matrix
    size = n_frames * n
    inverse = np.linalg.inv(system.reshape(size, size))[np.arange(size) % n < d]
    return inverse @ pushes.ravel(), inverse @ noises.reshape(size, size) @ inverse.T


def conditional(mean, covariance, frames):
    """Return the means and standard deviations of all entries, given those seen."""
    seen = ~np.isnan(frames.ravel())
    gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    mean = mean + gain @ (frames.ravel() - mean)[seen]
    variance = np.diag(covariance - gain @ covariance[seen]).clip(0) * ~seen
    return mean.reshape(frames.shape), np.sqrt(variance).reshape(frames.shape)
