"""How well a diffusion network learns the dynamics of real and simulated systems."""

import itertools
import time

import numpy as np
import pandas as pd
from common import (
    load,
    print_table,
)
from scipy.special import expit
from scipy.stats import multivariate_normal, norm
from sklearn.linear_model import RidgeCV
from sklearn.neural_network import MLPRegressor
from sklearn.utils import Bunch

from skdiffusion import DiffusionNetworkDensity

# Free runs on public benchmarks. Only `n_hidden` and the inputs are given.


DRIVEN = {"silverbox": (1000, "mV"), "cascaded_tanks": (1, "V"), "emps": (1000, "mm")}
MODELS = {"linear": {"n_fast_units": 0, "horizon": 1}, "default": {}}


def driven(folder, name, settings):
    """Return the fit, and the root mean squared error of a run from the input alone."""
    data = load(folder / "dynamics", name)
    n_seen, (factor, unit) = int(data.n_init), DRIVEN[name]
    network = DiffusionNetworkDensity(4, input_columns=0, **settings).fit(data.X[:1])
    errors = []
    for x in data.X[1:3]:
        (ahead,) = network.forecast([x[:n_seen]], len(x) - n_seen, inputs=x[n_seen:, 0])
        errors.append(factor * np.sqrt(np.mean((ahead.mean - x[n_seen:, 1:]) ** 2)))
    return network, "; ".join(f"{error:.3g}" for error in errors) + f" {unit}"


def walking(folder, name, settings):
    """Return the fit, and the mean squared error of 297 frames after three."""
    data = load(folder / "dynamics", name)
    train, test = (np.array(data.X)[data.fold == fold] for fold in (-1, 0))
    network = DiffusionNetworkDensity(6, **settings).fit(train)
    ahead = np.array([part.mean for part in network.forecast(test[:, :3], 297)])
    return network, f"{np.mean((ahead - test[:, 3:]) ** 2):.3g}"


def free_run_rows(folder, seeds):
    for name in *DRIVEN, "walking":
        for label, settings in MODELS.items():
            for seed in seeds:
                start, job = time.process_time(), driven if name in DRIVEN else walking
                network, error = job(folder, name, settings | {"random_state": seed})
                sizes = network.n_fast_units_, network.horizon_
                yield (
                    name,
                    label,
                    seed,
                    error,
                    *sizes,
                    f"{time.process_time() - start:.1f}",
                )


def free_runs_table(folder, seeds=(0, 1, 2)):
    header = "Set", "Drift", "Seed", "Error", "Fast units", "Horizon", "CPU seconds"
    print_table(header, free_run_rows(folder, seeds))


# Forecasts of limit cycles over half a period. A figure is the root mean squared error
# against the noise-free coordinates, in units of their standard deviation.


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


def simulate_cycle(system, n_sequences, rng):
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


def cycle_models(horizon, seed):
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


def cycle_task(system, n_observed, seed):
    """Return the training sequences, the pasts, and the states that follow those."""
    rng = np.random.default_rng(seed)
    states = simulate_cycle(system, N_TRAIN + N_TEST, rng)[..., :n_observed]
    X = states + MEASUREMENT_STD * rng.standard_normal(states.shape)
    truth = states[N_TRAIN:, N_PAST : N_PAST + system.half]
    return X[:N_TRAIN], X[N_TRAIN:, :N_PAST], truth


def cycle_error(model, train, pasts, truth):
    """Fit a model; return its error and the CPU seconds of the fit."""
    start = time.process_time()
    model.fit(train)
    seconds = time.process_time() - start
    ahead = np.array([part.mean for part in model.forecast(pasts, truth.shape[1])])
    return np.sqrt(np.mean((ahead - truth) ** 2)), seconds


def cycle_rows(seeds):
    for name, system in SYSTEMS.items():
        for n_observed in 1, 2:
            results = []
            for seed in seeds:
                data, rivals = (
                    cycle_task(system, n_observed, seed),
                    cycle_models(system.half, seed),
                )
                results.append([cycle_error(model, *data) for model in rivals.values()])
            means = np.mean(results, axis=0)
            yield name, n_observed, *(f"{e:.3f} ({s:.1f} s)" for e, s in means)


def limit_cycles_table(seeds=(0, 1, 2)):
    print_table(["System", "Coordinates seen", *cycle_models(1, 0)], cycle_rows(seeds))


# A damped oscillator, whose position is seen through noise at random times. The gaps
# are exponential, with a mean of one, and the position has unit variance.


FREQUENCIES = 0.2, 1.0, 3.0  # radians a mean gap
DAMPING_RATIOS = 0.03, 0.2, 0.7
NOISES = 0.1, 0.5
N_SEQUENCES, N_READINGS = 30, 100


def draw_oscillator(rng, frequency, damping_ratio, noise):
    """Return sequences, and the mean log density of a frame under their law."""
    decay, turn = frequency * damping_ratio, frequency * np.sqrt(1 - damping_ratio**2)
    X, total = [], 0.0
    for _ in range(N_SEQUENCES):
        times = rng.exponential(1.0, N_READINGS).cumsum()
        lags = np.abs(times - times[:, None])
        waves = np.cos(turn * lags) + decay / turn * np.sin(turn * lags)
        covariance = np.exp(-decay * lags) * waves + noise**2 * np.eye(N_READINGS)
        values = np.linalg.cholesky(covariance) @ rng.standard_normal(N_READINGS)
        total += multivariate_normal(cov=covariance).logpdf(values)
        X.append(pd.Series(values, index=times))
    return X, total / (N_SEQUENCES * N_READINGS)


def fit_oscillator(seed, step, frequency, damping_ratio, noise):
    """Return the shortfall of the score, the error of the noise, and the seconds."""
    rng = np.random.default_rng(seed)
    train, _ = draw_oscillator(rng, frequency, damping_ratio, noise)
    test, best = draw_oscillator(rng, frequency, damping_ratio, noise)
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
    shortfall = best - net.score(test) / N_READINGS
    return shortfall, abs(net.measurement_std_[0] / noise - 1), seconds


def oscillator_table(seeds=(0, 1, 2), step="exact"):
    """Each row gives the worst of the --seeds. --step is exact or held."""

    def row(setting):
        results = [fit_oscillator(seed, step, *setting) for seed in seeds]
        shortfall, error, seconds = np.max(results, axis=0)
        return *setting, f"{shortfall:.4f}", f"{error:.1%}", f"{seconds:.1f}"

    header = ["Frequency", "Damping ratio", "Noise", "Nats a frame below the true law"]
    settings = itertools.product(FREQUENCIES, DAMPING_RATIOS, NOISES)
    print_table([*header, "Error of the noise", "CPU seconds"], map(row, settings))


# Noise that depends on the state. A figure is the true law's held-out log density less
# the network's, a frame. First frames are left out: the law gives them no closed form.


DT, N_STEPS, N_DROPPED, N_HELD_OUT = 0.1, 100, 50, 100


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


def simulate_process(level, dispersion, n_sequences, rng):
    """Return sequences of Euler steps, and the log density of each step."""
    x = np.tile(level, (n_sequences, 1))
    frames, log_densities = [], []
    for _ in range(N_DROPPED + N_STEPS):
        mean, std = x + DT * (level - x), np.sqrt(DT) * dispersion(x)
        x = rng.normal(mean, std)
        frames.append(x)
        log_densities.append(norm.logpdf(x, mean, std).sum(axis=1))
    return np.stack(frames[N_DROPPED:], axis=1), np.array(
        log_densities[N_DROPPED + 1 :]
    )


def state_noise_table(sequences=40, hidden=(0, 4), seed=0):
    models = {"constant noise": DiffusionNetworkDensity(0, activation="logistic")} | {
        f"{activation}, {n_hidden} hidden": DiffusionNetworkDensity(
            n_hidden, activation=activation, state_dispersion=True
        )
        for n_hidden in hidden
        for activation in ("logistic", "linear")
    }

    def losses(process):
        rng = np.random.default_rng(seed)
        train, _ = simulate_process(*process, sequences, rng)
        test, truth = simulate_process(*process, N_HELD_OUT, rng)
        for model in models.values():
            model.set_params(dt=DT, random_state=seed).fit(train)
            scores = np.array(model.score_frames(test))[:, 1:]
            yield f"{truth.mean() - scores.mean():.3f}"

    rows = ([name, *losses(process)] for name, process in PROCESSES.items())
    print_table(["Dispersion", *models], rows)
