"""Threads: their number within workers, and one fitted model that many share."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from numpy.testing import assert_array_equal
from ragged import densities, outputs, strokes
from sklearn.base import clone
from sklearn.model_selection import cross_validate

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion._core.runtime.threads import map_threads, n_threads


def test_results_keep_their_order_and_two_threads_work_at_once():
    barrier = threading.Barrier(2, timeout=30)

    def meet(item):
        barrier.wait()
        return item

    assert list(map_threads(meet, range(6), 2)) == list(range(6))


def test_an_idle_thread_helps_with_a_map_within_the_map():
    barrier = threading.Barrier(2, timeout=30)

    def meet(item):
        barrier.wait()
        return item, threading.get_ident()

    def inner(n_items):
        return list(map_threads(meet, range(n_items), 8))

    none, met = map_threads(inner, [0, 6], 2)
    items, threads = zip(*met, strict=True)
    assert (none, items, len(set(threads))) == ([], tuple(range(6)), 2)


def test_an_error_within_the_inner_map_reaches_the_caller():
    def inner(first):
        return list(map_threads(lambda item: 1 / item, range(first, 9), 2))

    with pytest.raises(ZeroDivisionError):
        list(map_threads(inner, [1, -5], 2))


def test_threads_start_no_further_threads():
    assert n_threads(4) == 4
    assert list(map_threads(n_threads, [4, 2, 1, None], 2)) == [2, 2, 1, 1]
    parallel = joblib.Parallel(2, backend="threading")
    assert parallel(joblib.delayed(n_threads)(n) for n in (4, -1)) == [1, 1]


@pytest.mark.parametrize("share", [1, 2])
def test_a_bank_within_a_search_keeps_to_its_share_of_the_cores(share):
    def note_thread(fitted):
        seen.append(threading.get_ident())

    def count_threads(bank, X, y):
        return len(set(bank.estimator.callback.__closure__[0].cell_contents))

    seen, (X, y, _) = [], strokes()
    member = HMMDensity(2, max_iter=3, callback=note_thread, n_jobs=8)
    with joblib.parallel_config(backend="loky", inner_max_num_threads=share):
        result = cross_validate(
            LikelihoodBankClassifier(member, n_jobs=8),
            X,
            y,
            cv=2,
            n_jobs=2,
            scoring=count_threads,
        )
        inner = joblib.Parallel(2)(joblib.delayed(n_threads)(8) for _ in range(2))
    assert inner == [share, share]
    assert 1 <= result["test_score"].min() <= result["test_score"].max() <= share


@pytest.mark.parametrize("backend", ["sequential", "threading", "multiprocessing"])
def test_the_backend_changes_no_result(backend):
    X, y, _ = strokes(12)
    hmm = densities()["hmm"]
    for model in hmm, LikelihoodBankClassifier(hmm, discriminative=True):
        expected = outputs(model.set_params(random_state=0).fit(X, y), X)
        with joblib.parallel_config(backend=backend):
            again = clone(model).set_params(n_jobs=2).fit(X, y)
            assert_array_equal(outputs(again, X), expected)


@pytest.mark.parametrize("name", [*densities(), "bank"])
def test_several_threads_score_with_one_model(name):
    X, y, _ = strokes(60)
    model = densities().get(name, LikelihoodBankClassifier()).fit(X, y)
    score = getattr(model, "score_samples", None) or model.predict_log_proba
    batches = [X[first::7] for first in range(7)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(score, batches))
    for batch, result in zip(batches, results, strict=True):
        assert_array_equal(result, score(batch))


def test_a_thread_that_outlives_the_main_one_scores_a_long_sequence():
    code = """
import threading
import numpy as np
from skdiffusion import HMMDensity

X = list(np.random.default_rng(0).normal(size=(3, 6000, 1)))
hmm = HMMDensity(2, max_iter=1, tol=0).fit(X)
expected = hmm.score_samples(X)

def serve():
    threading.main_thread().join()
    for n_jobs in None, 2:
        print(np.array_equal(hmm.set_params(n_jobs=n_jobs).score_samples(X), expected))

threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True"], done.stderr
