"""The default bank on a Dask bag: its accuracy, the client's memory, a lost worker.

The workers cut windows from the recordings of phones, and the client holds a sample.
Each fit has a fresh process, so that its peak of memory is its own.
"""

import os
import resource
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import dask.bag
import numpy as np
from common import parser, print_table
from distributed import Client, LocalCluster

from skdiffusion import LikelihoodBankClassifier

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
    partitions = dask.bag.from_sequence(range(-(-size // PARTITION)), partition_size=1)
    pairs = partitions.map(windows, folder, size, is_test).flatten()
    return pairs.pluck(0), pairs.pluck(1)


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def fit(X, y, test):
    """Return the predictions for the test part, and the fit's peak of memory."""
    bank = LikelihoodBankClassifier().fit(X, y)
    peak = peak_megabytes()
    return bank.predict(test), peak


def on_cluster(folder, size, address):
    with Client(address):
        return fit(*bags(folder, size), bags(folder, N_TEST, is_test=True)[0])


def on_one_machine(folder, size):
    X, y = dask.compute(*bags(folder, size), scheduler="sync")
    test = bags(folder, N_TEST, is_test=True)[0].compute(scheduler="sync")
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
    X, y = dask.compute(*bags(folder, 300), scheduler="sync")
    LikelihoodBankClassifier().fit(X, y).predict(X)


def rows(folder, sizes, most_listed, client):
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


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    arguments.add_argument(
        "--most-listed", type=int, default=10_000, help="largest fit in one process"
    )
    args = arguments.parse_args()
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
        table = rows(args.data.resolve(), args.sizes, args.most_listed, client)
        print_table(header, table)


if __name__ == "__main__":
    main()
