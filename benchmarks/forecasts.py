"""Forecasts and filled gaps on real recordings, against a VAR(4).

A task is one class of one set: 60 sequences train a model, which then forecasts and
fills a gap in other sequences. A figure is the root mean squared error on standardised
features over that of the VAR, as a geometric mean over the tasks.
"""

import ast
import time
from functools import cache

import numpy as np
from common import (
    chosen,
    folds,
    load,
    print_table,
    take,
)
from scipy.stats import gmean, norm
from sklearn.linear_model import RidgeCV
from sklearn.utils import Bunch

from skdiffusion import DiffusionNetworkDensity, HMMDensity

HORIZONS = {
    "characters": 8,
    "shoulder_exercises": 10,
    "arabic_digits": 8,
    "spoken_digits": 10,
}
SPLITS = {"reported": (0, 2, 4), "development": (1, 3, 5)}  # ranks of the classes
N_TRAIN, N_TEST, N_LAGS = 60, 40, 4
LEAST_PAST = 8  # frames before a forecast or a gap
PIECE = 60  # frames; the 20 long recordings of an exercise are cut into such sequences
MODELS = {
    "default": DiffusionNetworkDensity(8),
    "linear": DiffusionNetworkDensity(8, activation="linear", covariance_type="full"),
    "logistic": DiffusionNetworkDensity(
        8, activation="logistic", covariance_type="full"
    ),
    "switching": HMMDensity(
        6,
        topology="ergodic",
        emission=DiffusionNetworkDensity(0, covariance_type="full"),
    ),
}


class VAR:
    """A vector autoregression, with the ridge that leave-one-out prefers.

    It conditions the joint Gaussian of a stretch of frames on those that are seen,
    which is what a Kalman smoother computes, and has the methods of a density.
    """

    def fit(self, X):
        lags = range(N_LAGS + 1)
        rows = np.vstack(
            [np.hstack([x[k : k - N_LAGS or None] for k in lags]) for x in X]
        )
        past, present = np.split(rows, [N_LAGS * X[0].shape[1]], axis=1)
        ridge = RidgeCV(np.logspace(-3, 3, 13)).fit(past, present)
        noise = np.cov(present - ridge.predict(past), rowvar=False)
        whiten = np.linalg.inv(np.linalg.cholesky(noise))
        self.map_ = whiten @ np.hstack([-ridge.coef_, np.eye(len(noise))])
        self.bias_ = whiten @ ridge.intercept_
        return self

    def smooth(self, X):
        return [self._smooth(x) for x in X]

    def forecast(self, X, n_frames):
        blank = np.full((n_frames, X[0].shape[1]), np.nan)
        whole = self.smooth([np.vstack([x, blank]) for x in X])
        return [Bunch(mean=w.mean[-n_frames:], std=w.std[-n_frames:]) for w in whole]

    def _smooth(self, x):
        (d, width), missing = self.map_.shape, np.isnan(x)
        holes = np.flatnonzero(missing.any(axis=1))
        stretch = x[holes[0] - N_LAGS : holes[-1] + N_LAGS + 1].ravel()
        n_steps, unknown = len(stretch) // d - N_LAGS, np.isnan(stretch)
        residuals = np.zeros((n_steps * d, len(stretch)))
        for row in range(0, n_steps * d, d):
            residuals[row : row + d, row : row + width] = self.map_
        target = np.tile(self.bias_, n_steps) - residuals @ np.nan_to_num(stretch)
        design = residuals[:, unknown]
        covariance = np.linalg.inv(design.T @ design)
        mean, std = x.copy(), np.zeros(x.shape)
        mean[missing] = covariance @ (design.T @ target)
        std[missing] = np.sqrt(np.diag(covariance))
        return Bunch(mean=mean, std=std)


@cache
def task(folder, name, rank):
    """Return one class's training sequences, and the pasts and gaps to test on."""
    data, horizon = load(folder, name), HORIZONS[name]
    rng = np.random.default_rng(rank)
    in_class = data.y == np.unique(data.y)[rank]
    train, test = (take(data.X, rows[in_class[rows]]) for rows in next(folds(data)))
    if name == "shoulder_exercises":
        train, test = (
            [x[end - PIECE : end] for x in X for end in range(PIECE, len(x), PIECE)]
            for X in (train, test)
        )
    train = [x for x in train if len(x) > N_LAGS]
    test = [x for x in test if len(x) >= LEAST_PAST + horizon + N_LAGS]
    train = take(train, rng.permutation(len(train))[:N_TRAIN])
    # Where test sequences are few, each serves several times, at different places.
    test = take(test, np.resize(rng.permutation(len(test)), N_TEST))
    center, scale = np.vstack(train).mean(axis=0), np.vstack(train).std(axis=0)
    train, test = ([(x - center) / scale for x in X] for X in (train, test))
    pasts, gapped, truth, rows = [], [], [], []
    for x in test:
        start = rng.integers(LEAST_PAST, len(x) - horizon - N_LAGS + 1)
        rows.append(slice(start, start + horizon))
        pasts.append(x[:start])
        truth.append(x[rows[-1]])
        gapped.append(x.copy())
        gapped[-1][rows[-1]] = np.nan
    return Bunch(train=train, pasts=pasts, gapped=gapped, truth=truth, rows=rows)


def errors(model, task):
    """Return a fitted model's errors, and its bands' coverage: forecast, then gap."""
    truth = np.array(task.truth)
    ahead = model.forecast(task.pasts, truth.shape[1])
    filled = [
        Bunch(mean=bunch.mean[rows], std=bunch.std[rows])
        for bunch, rows in zip(model.smooth(task.gapped), task.rows, strict=True)
    ]
    mean, std = (
        np.array([[bunch[name] for bunch in part] for part in (ahead, filled)])
        for name in ("mean", "std")
    )
    is_covered = np.abs(truth - mean) <= norm.ppf(0.975) * std
    rmse = np.sqrt(((truth - mean) ** 2).mean(axis=(1, 2, 3)))
    return rmse, is_covered.mean(axis=(1, 2, 3))


def evaluate(model, task):
    """Fit a model; return its two error ratios, two coverages and the CPU seconds."""
    peer, _ = errors(VAR().fit(task.train), task)
    start = time.process_time()
    rmse, coverage = errors(model.fit(task.train), task)
    return np.array([*(rmse / peer), *coverage, time.process_time() - start])


def summary(results):
    results = np.array(results)
    return [
        *(f"{ratio:.2f}" for ratio in gmean(results[:, :2])),
        *(f"{share:.0%}" for share in results[:, 2:4].mean(axis=0)),
        f"{results[:, 4].mean():.1f}",
    ]


def forecast_rows(folder, models, sets, ranks, changes):
    for label in models:
        model = VAR()
        if label != "var":
            model = MODELS[label].set_params(random_state=0, **changes)
        results = []
        for name in sets:
            results += [evaluate(model, task(folder, name, rank)) for rank in ranks]
            yield label, name, *summary(results[-len(ranks) :])
        yield label, "**all**", *summary(results)


def forecasts_table(
    folder,
    models=("var", *MODELS),
    sets=tuple(HORIZONS),
    split="reported",
    classes=3,
    arguments=(),
):
    """--arguments go to the models, each as NAME=VALUE.

    Choose them with --split development, which has other classes than the reported
    ones. --classes takes up to three of each set.
    """
    chosen(models, ["var", *MODELS])
    chosen(sets, HORIZONS)
    chosen([split], SPLITS)
    pairs = (argument.split("=") for argument in arguments)
    changes = {name: ast.literal_eval(value) for name, value in pairs}
    rows = forecast_rows(folder, models, sets, SPLITS[split][:classes], changes)
    header = ["Model", "Set", "Forecast", "Gap", "Forecast covered", "Gap covered"]
    print_table([*header, "CPU seconds a task"], rows)
