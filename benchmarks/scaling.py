"""The start-up, the gain from a second core, growth, and fits on a Dask cluster."""

import os
import pickle
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
from common import (
    best_times,
    folds,
    load,
    print_table,
    spaced,
    standard_load,
    take,
)
from sklearn.base import clone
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


CLASSIFIED = "arabic_digits", "pen_digits", "shoulder_exercises", "archive/CricketX"


def default_on_two_cores(folder, name):
    data = load(folder, name)
    train, test = map(spaced, next(folds(data)))
    X, y, new = take(data.X, train), data.y[train], take(data.X, test)
    banks = [LikelihoodBankClassifier(n_jobs=n_jobs) for n_jobs in (1, 2)]
    fits = best_times(*(partial(bank.fit, X, y) for bank in banks), repeats=2)
    predictions = [partial(bank.predict_proba, new) for bank in banks]
    np.testing.assert_array_equal(*(predict() for predict in predictions))
    cells = [name.split("/")[-1], len(X)]
    for one, two in fits, best_times(*predictions, repeats=3):
        cells += [f"{one:.2f} s", f"{one / two:.2f}"]
    return cells


def start_up_table(folder):
    print_table(("First fit", "Compiling (s)", "Later processes (s)"), start_up(folder))


def two_cores_table(folder):
    print_table(("Fit", "One core (s)", "Two (s)", "Ratio"), two_cores(folder))


def default_two_cores_table(folder):
    header = "Set", "Sequences", "`fit`", "Gain of two cores", "`predict_proba`", "Gain"
    print_table(header, (default_on_two_cores(folder, name) for name in CLASSIFIED))


def growth_table(folder):
    header = "Density", "10 times the sequences", "10 times as long", "Peak memory"
    print_table(header, growth(folder))


def default_growth_table():
    header = "Default bank", "Fit (s)", "Ratio", "Peak memory (GB)", "Stored (MB)"
    print_table(header, growth_of_default())


# The default bank on a Dask bag: its accuracy, the client's memory, a lost worker.
# The workers cut windows from the recordings of phones, and the client holds a sample.
# Each fit has a fresh process, so that its peak of memory is its own.


N_FRAMES = 8
COLUMNS = [0, 1, 2]  # the accelerometer
N_TEST = 10_000
PARTITION = 10_000
LOOPBACK = "127.0.0.1"


@cache
def recordings(folder, is_test):
    """Return all frames, their labels, and where a window of one label can start."""
    with np.load(folder / "streams" / "phone_activities.npz") as file:
        frames, labels = file["frames"][:, COLUMNS], file["frame_labels"]
        lengths, fold = file["lengths"], file["fold"]
    recording = np.repeat(np.arange(len(lengths)), lengths)
    stretch = np.diff([labels, recording], prepend=0).any(axis=0).cumsum()
    is_used = (labels >= 0) & ((fold[recording] == 0) == is_test)
    starts = np.flatnonzero(stretch[: 1 - N_FRAMES] == stretch[N_FRAMES - 1 :])
    return frames, labels, starts[is_used[starts]]


def windows(partition, folder, size, is_test):
    """Return a partition of `size` evenly spaced windows, each with its label."""
    frames, labels, starts = recordings(folder, is_test)
    starts = starts[np.arange(size) * len(starts) // size]
    starts = starts[partition * PARTITION :][:PARTITION]
    return [(frames[t : t + N_FRAMES], labels[t]) for t in starts]


def bags(folder, size, is_test=False):
    """Return X and y, in the order of the recordings."""
    import dask.bag

    partitions = dask.bag.from_sequence(range(-(-size // PARTITION)), partition_size=1)
    pairs = partitions.map(windows, folder, size, is_test).flatten()
    return pairs.pluck(0), pairs.pluck(1)


def lists(folder, size, is_test=False):
    return [bag.compute(scheduler="sync") for bag in bags(folder, size, is_test)]


def fit(X, y, test):
    """Return the predictions for the test part, and the fit's peak of memory."""
    bank = LikelihoodBankClassifier().fit(X, y)
    peak = peak_bytes() / 1e6
    return bank.predict(test), peak


def on_cluster(folder, size, address):
    from distributed import Client

    with Client(address):
        return fit(*bags(folder, size), bags(folder, N_TEST, is_test=True)[0])


def on_one_machine(folder, size):
    X, y = lists(folder, size)
    test = lists(folder, N_TEST, is_test=True)[0]
    return fit(X, y, test)


def kill_a_worker(client, job):
    """Kill a worker while it solves one of the ridge's parts."""
    while not job.done():
        if address := client.run_on_scheduler(holder_of_a_part):
            os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)
            return
        time.sleep(0.2)
    raise RuntimeError("The fit ended before a worker could be killed.")


def holder_of_a_part(dask_scheduler):
    tasks = dask_scheduler.tasks.values()
    parts = [task for task in tasks if task.prefix.name.endswith("gathered")]
    running = [task.processing_on for task in parts if task.processing_on]
    return running[0].address if len(parts) > 2 and running else None


def compile_loops(folder):
    """Fill the cache, since compiling would count in the peak of the first fit."""
    X, y = lists(folder, 300)
    LikelihoodBankClassifier().fit(X, y).predict(X)


def dask_rows(folder, sizes, most_listed, client):
    truth = np.array(bags(folder, N_TEST, is_test=True)[1].compute())
    fresh = {"mp_context": get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        pool.submit(compile_loops, folder).result()
        for size in sizes:
            job = pool.submit(on_cluster, folder, size, client.scheduler.address)
            if is_struck := size == max(sizes):
                kill_a_worker(client, job)
            got, peak = job.result()
            name = "a bag, and a worker killed" if is_struck else "a bag"
            yield f"{size:,}", name, agreement(got, truth), "", round(peak)
            if size > most_listed:
                continue
            own, peak = pool.submit(on_one_machine, folder, size).result()
            figures = agreement(own, truth), agreement(own, got), round(peak)
            yield f"{size:,}", "a list, in one process", *figures


def agreement(labels, others):
    return f"{100 * np.mean(labels == others):.1f}"


def dask_table(folder, sizes=(10_000, 100_000), most_listed=10_000):
    """--most-listed is the largest of --sizes that is also fitted in one process."""
    import dask
    from distributed import Client, LocalCluster

    with (
        # On a busy machine the cluster would give up on a worker that is restarting.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            worker_dashboard_address=f"{LOOPBACK}:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        header = ["Sequences", "Fitted on", "Right", "As the bag's", "Peak MB"]
        print_table(header, dask_rows(folder.resolve(), sizes, most_listed, client))
