"""Forecasts of limit cycles that are seen through noise, over half a period.

Prints the table of doc/dynamics.md. The oscillators are simulated, with a little noise
in their dynamics. A figure is the root mean squared error of the forecast against the
noise-free coordinates, in units of their standard deviation.
"""

import argparse
import time
import warnings

import numpy as np
from common import print_table
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeCV
from sklearn.neural_network import MLPRegressor
from sklearn.utils import Bunch

from skdiffusion import DiffusionNetworkDensity

N_TRAIN, N_TEST, N_FRAMES, N_PAST, N_LAGS = 30, 200, 150, 60, 16
SUBSTEPS, BURN_IN = 20, 100  # Euler steps a frame, and frames that are dropped
MEASUREMENT_STD = 0.15  # of each coordinate's own


def van_der_pol(x, v):
    return v, 2 * (1 - x**2) * v - x


def fitzhugh_nagumo(v, w):
    return v - v**3 / 3 - w + 0.5, 0.08 * (v + 0.7 - 0.8 * w)


SYSTEMS = {
    "Van der Pol": Bunch(drift=van_der_pol, dt=0.2, dispersion=(0, 0.2), half=19),
    "FitzHugh-Nagumo": Bunch(
        drift=fitzhugh_nagumo, dt=1.0, dispersion=(0.04, 0), half=20
    ),
}


def simulate(system, n_sequences, rng):
    """Return standardised paths of both coordinates, at random phases."""
    state, step = rng.standard_normal((2, n_sequences)), system.dt / SUBSTEPS
    std, frames = np.sqrt(step) * np.array(system.dispersion)[:, None], []
    for _ in range((2 * BURN_IN + N_FRAMES) * SUBSTEPS):
        state = state + step * np.array(system.drift(*state))
        state += std * rng.standard_normal(state.shape)
        frames.append(state)
    paths = np.transpose(frames[::SUBSTEPS], (2, 0, 1))
    starts = BURN_IN + rng.integers(BURN_IN, size=n_sequences)
    paths = np.array([x[t : t + N_FRAMES] for x, t in zip(paths, starts, strict=True)])
    return (paths - paths.mean(axis=(0, 1))) / paths.std(axis=(0, 1))


class OnLags:
    """A regressor on the last frames: of the next one, fed back, or of all at once."""

    def __init__(self, regressor, n_ahead):
        self.regressor, self.n_ahead = regressor, n_ahead

    def fit(self, X):
        width, d = N_LAGS + self.n_ahead, X.shape[2]
        windows = [X[:, t : t + width] for t in range(X.shape[1] - width + 1)]
        past, future = np.split(np.reshape(windows, (-1, width * d)), [N_LAGS * d], 1)
        self.regressor.fit(past, future.squeeze())
        return self

    def forecast(self, X, n_frames):
        end = X.shape[1] + n_frames
        while X.shape[1] < end:
            new = self.regressor.predict(X[:, -N_LAGS:].reshape(len(X), -1))
            X = np.hstack([X, new.reshape(len(X), self.n_ahead, -1)])
        return [Bunch(mean=x[end - n_frames : end]) for x in X]


def models(horizon, seed):
    def perceptron():
        return MLPRegressor(
            hidden_layer_sizes=(64, 64), early_stopping=True, random_state=seed
        )

    return {
        "default network": DiffusionNetworkDensity(4, random_state=seed),
        "logistic network": DiffusionNetworkDensity(
            4, measurement_noise=True, random_state=seed
        ),
        "perceptron, fed back": OnLags(perceptron(), 1),
        "perceptron, all frames at once": OnLags(perceptron(), horizon),
        "linear autoregression": OnLags(RidgeCV(), 1),
    }


def task(system, n_observed, seed):
    """Return the training sequences, the pasts, and the states that follow those."""
    rng = np.random.default_rng(seed)
    states = simulate(system, N_TRAIN + N_TEST, rng)[..., :n_observed]
    X = states + MEASUREMENT_STD * rng.standard_normal(states.shape)
    truth = states[N_TRAIN:, N_PAST : N_PAST + system.half]
    return X[:N_TRAIN], X[N_TRAIN:, :N_PAST], truth


def evaluate(model, train, pasts, truth):
    """Fit a model; return its error and the CPU seconds of the fit."""
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(train)
    seconds = time.process_time() - start
    ahead = np.array([part.mean for part in model.forecast(pasts, truth.shape[1])])
    return np.sqrt(np.mean((ahead - truth) ** 2)), seconds


def rows(seeds):
    for name, system in SYSTEMS.items():
        for n_observed in 1, 2:
            results = []
            for seed in seeds:
                data, rivals = task(system, n_observed, seed), models(system.half, seed)
                results.append([evaluate(model, *data) for model in rivals.values()])
            means = np.mean(results, axis=0)
            yield name, n_observed, *(f"{e:.3f} ({s:.1f} s)" for e, s in means)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    header = ["System", "Coordinates seen", *models(1, 0)]
    print_table(header, rows(options.parse_args().seeds))


if __name__ == "__main__":
    main()
