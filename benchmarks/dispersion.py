"""Networks on processes whose noise depends on the state, against the true law.

    python benchmarks/dispersion.py [--sequences 40] [--hidden 0 4] [--seed 0]

Each figure is the true law's held-out log density less the network's, a frame. First
frames are left out, since the true law gives them no closed form.
"""

import argparse

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from skdiffusion import DiffusionNetworkDensity

DT, N_FRAMES, BURN_IN, N_HELD_OUT = 0.1, 100, 50, 100


def second_sets_first(x):
    """Return a dispersion for the first feature that the second one sets."""
    return np.stack([0.5 * np.exp(0.8 * x[..., 1]), np.ones(x.shape[:-1])], axis=-1)


# The level that a process reverts to at unit rate, and its dispersion.
PROCESSES = {
    "0.6 x": ([1.0], lambda x: 0.6 * np.abs(x)),
    "0.9 sqrt(x)": ([1.0], lambda x: 0.9 * np.sqrt(np.maximum(x, 1e-3))),
    "sqrt(0.2 + 0.8 x^2)": ([0.0], lambda x: np.sqrt(0.2 + 0.8 * x**2)),
    "0.2 + 0.8 abs(x)": ([0.0], lambda x: 0.2 + 0.8 * np.abs(x)),
    "0.6 exp(0.6 x)": ([0.0], lambda x: 0.6 * np.exp(0.6 * np.minimum(x, 4.0))),
    "0.2 + expit(4 x)": ([0.0], lambda x: 0.2 + expit(4 * x)),
    "set by another feature": ([0.0, 0.0], second_sets_first),
    "constant": ([0.0], np.ones_like),
    "constant, 5 features": ([0.0] * 5, np.ones_like),
}


def simulate(level, dispersion, n_sequences, rng):
    """Return sequences of Euler steps, and the log density of each step."""
    x = np.tile(level, (n_sequences, 1))
    frames, log_densities = [], []
    for _ in range(BURN_IN + N_FRAMES):
        mean, std = x + DT * (level - x), np.sqrt(DT) * dispersion(x)
        x = rng.normal(mean, std)
        frames.append(x)
        log_densities.append(norm.logpdf(x, mean, std).sum(axis=1))
    return np.stack(frames[BURN_IN:], axis=1), np.array(log_densities[BURN_IN + 1 :])


def main():
    """Print a row for each process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=40)
    parser.add_argument("--hidden", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    models = {"constant noise": DiffusionNetworkDensity(0, activation="logistic")} | {
        f"{activation}, {n_hidden} hidden": DiffusionNetworkDensity(
            n_hidden, activation=activation, state_dispersion=True
        )
        for n_hidden in options.hidden
        for activation in ("logistic", "linear")
    }
    print("| Dispersion |", " | ".join(models), "|")
    print("| --- " * (len(models) + 1) + "|")
    for name, process in PROCESSES.items():
        rng = np.random.default_rng(options.seed)
        train, _ = simulate(*process, options.sequences, rng)
        test, truth = simulate(*process, N_HELD_OUT, rng)
        losses = []
        for model in models.values():
            model.set_params(dt=DT, random_state=options.seed).fit(train)
            losses.append(
                truth.mean() - np.array(model.score_frames(test))[:, 1:].mean()
            )
        print(f"| {name} |", " | ".join(f"{x:.3f}" for x in losses), "|", flush=True)


if __name__ == "__main__":
    main()
