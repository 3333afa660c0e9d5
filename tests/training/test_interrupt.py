"""A real Ctrl-C ends a fit that would go on for ever, and leaves the model whole."""

import signal
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ragged import ESTIMATORS, outputs, strokes
from sklearn.base import clone

from skdiffusion._core.hmm import bridging
from skdiffusion._core.sequences import Sequences, map_chunks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")

X, y, _ = strokes(300)
X[0][3, 0] = np.nan  # for the network's other filter


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture(autouse=True)
def usual_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("name", ["hmm", "switching", "network", "network bank"])
def test_a_fit_and_its_threads_stop(name, n_jobs):
    model = clone(ESTIMATORS[name]).set_params(n_jobs=n_jobs).fit(X, y)
    before = outputs(model, X)
    getattr(model, "estimator", model).set_params(max_iter=10**9)
    for delay in 0.02, 0.05, 0.11:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, ctrl_c).start()
            model.fit([2 * x for x in X], y)
    # A thread that was starting at the interrupt is listed, but cannot be joined yet.
    deadline = time.monotonic() + 60
    while any(t.name.startswith("skdiffusion") for t in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert_array_equal(outputs(model, X), before)


def test_an_interrupt_does_not_wait_for_the_loop_over_a_long_sequence():
    release, ended = threading.Event(), []

    def long_loop(chunk):
        assert threading.current_thread() is not threading.main_thread()
        ctrl_c()
        ended.append(release.wait(timeout=60))

    long = Sequences.from_lengths(np.zeros((10**5, 1)), [10**5])
    with pytest.raises(KeyboardInterrupt):
        list(map_chunks(long_loop, [long], 1))
    assert not ended
    release.set()


def test_the_thread_that_fills_the_gaps_of_a_long_sequence_stops(monkeypatch):
    model, steps = clone(ESTIMATORS["switching"]).fit(X), []
    forward, is_interrupted = bridging._forward, threading.Event()

    def counted(*args):
        steps.append(threading.current_thread())
        if len(steps) == 10:
            ctrl_c()
            is_interrupted.wait(timeout=60)
        return forward(*args)

    monkeypatch.setattr(bridging, "_forward", counted)
    monkeypatch.setattr(bridging, "_CALL_WORK", 0)  # one frame in each call
    with pytest.raises(KeyboardInterrupt):
        model.impute([np.tile(X[0], (6000 // len(X[0]), 1))])
    is_interrupted.set()
    steps[0].join(timeout=60)
    assert len(steps) == 10
