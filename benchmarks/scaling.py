"""Measure the start-up, the gain from a second core, and growth in time and memory."""

import os
import pickle
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from common import best_times, parser, print_table, standard_load
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, cross_val_score

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion.datasets import load_shoulder_exercises

warnings.simplefilter("ignore", ConvergenceWarning)

FIXED = {"max_iter": 2, "tol": 0, "random_state": 0}
DENSITIES = {
    "diagonal mixture": DiagonalGMMDensity(8, **FIXED),
    "full mixture": GMMDensity(4, **FIXED),
    "symbols": CategoricalDensity(**FIXED),
    "HMM": HMMDensity(8, **FIXED),
    "switching diffusions": HMMDensity(8, emission=DiffusionNetworkDensity(0), **FIXED),
    "network": DiffusionNetworkDensity(4, activation="logistic", **FIXED),
}


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def data_for(name, X):
    return np.floor(np.abs(X, out=X), out=X) if name == "symbols" else X


def first_run(job):
    """Return how much longer the first run of a job takes than the second."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return times[0] - times[1]


def readme_example(data):
    bank, folds = LikelihoodBankClassifier(), GroupKFold(5)
    cross_val_score(bank, data.data, data.target, groups=data.groups, cv=folds)


def fit_and_score(name, X):
    DENSITIES[name].fit(X).score(X)


def start_up(folder):
    X = standard_load(folder, 2000)
    jobs = {"the README's example": partial(readme_example, load_shoulder_exercises())}
    jobs |= {name: partial(fit_and_score, name, X) for name in ("HMM", "network")}
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            times = [in_new_process(first_run, job) for _ in range(2)]
        del os.environ["NUMBA_CACHE_DIR"]
        yield name, *(f"{value:.1f}" for value in times)


def two_cores(folder):
    X, y = standard_load(folder, 300_000), np.arange(3000) % 10
    hmm = clone(DENSITIES["HMM"]).set_params(topology="ergodic", max_iter=30)
    network = clone(DENSITIES["network"]).set_params(max_iter=5)
    long = X.reshape(1, -1, X.shape[2])
    jobs = {
        "one HMM on one long sequence": (hmm, long, None),
        "the same, from a warm start": (clone(hmm).set_params(warm_start=True), long),
        "one HMM, 30 iterations": (hmm, X, None),
        "one network, 5 iterations": (network, X, None),
        "a bank of 10 such HMMs": (LikelihoodBankClassifier(hmm), X, y),
        "a bank of 10 such networks": (LikelihoodBankClassifier(network), X, y),
    }
    for name, (model, *data) in jobs.items():
        fits = [partial(clone(model).set_params(n_jobs=n).fit, *data) for n in (1, 2)]
        one, two = best_times(*fits, repeats=3)
        yield name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x"


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def peak_memory(name, folder):
    """Return the peak of the whole process, X included, over the size of X."""
    X = data_for(name, standard_load(folder, 10_000_000))
    DENSITIES[name].fit(list(X))
    return peak_bytes() / X.nbytes


def growth(folder):
    for name, model in DENSITIES.items():
        X = data_for(name, standard_load(folder, 1_000_000))
        shapes = X[:1000], X, X.reshape(1000, 1000, -1)
        base, *times = best_times(*(partial(model.fit, x) for x in shapes), repeats=2)
        ratios = *(times / base), in_new_process(peak_memory, name, folder)
        yield name, *(f"{ratio:.1f}x" for ratio in ratios)


def fit_default(n_classes=10, n_features=10, n_each=20):
    """Return the default bank's CPU seconds, peak bytes and stored bytes.

    Each class is a random walk of 100 frames, under walks that are half as wide again.
    """
    rng, y = np.random.default_rng(0), np.arange(n_classes * n_each) % n_classes
    steps = rng.normal(size=(n_classes, 100, n_features))[y]
    X = (steps + 1.5 * rng.normal(size=steps.shape)).cumsum(axis=1)
    few = np.flatnonzero(y < 2)[:12]
    LikelihoodBankClassifier().fit(X[few], y[few])  # loads the compiled code
    start = time.process_time()
    bank = LikelihoodBankClassifier().fit(X, y)
    return time.process_time() - start, peak_bytes(), len(pickle.dumps(bank))


def growth_of_default():
    cases = {
        "10 classes of 20 sequences, 10 features": {},
        "100 classes": {"n_classes": 100},
        "200 sequences a class": {"n_each": 200},
        "30 features": {"n_features": 30},
        "100 features": {"n_features": 100},
    }
    base = None
    for name, sizes in cases.items():
        seconds, peak, stored = in_new_process(partial(fit_default, **sizes))
        base = base or seconds
        figures = seconds, seconds / base, peak / 1e9, stored / 1e6
        yield name, *(f"{figure:.1f}" for figure in figures)


def main():
    folder = parser(__doc__).parse_args().data
    print_table(("First fit", "Compiling (s)", "Later processes (s)"), start_up(folder))
    print_table(("Fit", "One core (s)", "Two (s)", "Ratio"), two_cores(folder))
    header = "Density", "10 times the sequences", "10 times as long", "Peak memory"
    print_table(header, growth(folder))
    header = "Default bank", "Fit (s)", "Ratio", "Peak memory (GB)", "Stored (MB)"
    print_table(header, growth_of_default())


if __name__ == "__main__":
    main()
