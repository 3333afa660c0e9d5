"""A damped oscillator, whose position is seen through noise at random times.

    python benchmarks/oscillator.py [--seeds 3]

The gaps are exponential, with a mean of one, and the position has unit variance. Each
row gives the worst seed: how far the held-out score lies below the true law's, in nats
a frame, and the relative error of ``measurement_std_``.
"""

import argparse
import itertools
import time

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal

from skdiffusion import DiffusionNetworkDensity

FREQUENCIES = 0.2, 1.0, 3.0  # radians a mean gap
DAMPING_RATIOS = 0.03, 0.2, 0.7
NOISES = 0.1, 0.5
N_SEQUENCES, N_FRAMES = 30, 100


def draw(rng, frequency, damping_ratio, noise):
    """Return sequences, and the mean log density of a frame under their law."""
    decay, turn = frequency * damping_ratio, frequency * np.sqrt(1 - damping_ratio**2)
    X, total = [], 0.0
    for _ in range(N_SEQUENCES):
        times = rng.exponential(1.0, N_FRAMES).cumsum()
        lags = np.abs(times - times[:, None])
        waves = np.cos(turn * lags) + decay / turn * np.sin(turn * lags)
        covariance = np.exp(-decay * lags) * waves + noise**2 * np.eye(N_FRAMES)
        values = np.linalg.cholesky(covariance) @ rng.standard_normal(N_FRAMES)
        total += multivariate_normal(cov=covariance).logpdf(values)
        X.append(pd.Series(values, index=times))
    return X, total / (N_SEQUENCES * N_FRAMES)


def measure(seed, step, frequency, damping_ratio, noise):
    """Return the shortfall of the score, the error of the noise, and the seconds."""
    rng = np.random.default_rng(seed)
    train, _ = draw(rng, frequency, damping_ratio, noise)
    test, best = draw(rng, frequency, damping_ratio, noise)
    start = time.process_time()
    net = DiffusionNetworkDensity(
        1,
        activation="linear",
        step=step,
        measurement_noise=True,
        dt="index",
        random_state=seed,
    ).fit(train)
    seconds = time.process_time() - start
    shortfall = best - net.score(test) / N_FRAMES
    return shortfall, abs(net.measurement_std_[0] / noise - 1), seconds


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--step", choices=["exact", "held"], default="exact")
    arguments = parser.parse_args()
    print("frequency  damping ratio  noise  shortfall  noise error  seconds")
    for setting in itertools.product(FREQUENCIES, DAMPING_RATIOS, NOISES):
        rows = [measure(s, arguments.step, *setting) for s in range(arguments.seeds)]
        line = "{:9.1f}  {:13.2f}  {:5.1f}  {:9.4f}  {:11.1%}  {:7.1f}"
        print(line.format(*setting, *np.max(rows, axis=0)), flush=True)


if __name__ == "__main__":
    main()
