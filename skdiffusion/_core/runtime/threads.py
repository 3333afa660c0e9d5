"""The one map on threads. The compiled loops release the interpreter.

Maps within a map share its `ThreadPoolExecutor`, so `n_jobs` bounds them all together.
Tasks for other processes go through joblib, in `_training/workers.py`.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, TypeVar

from joblib import cpu_count, effective_n_jobs
from joblib.parallel import (
    LokyBackend,
    MultiprocessingBackend,
    SequentialBackend,
    ThreadingBackend,
    get_active_backend,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

LONG = 5000  # frames; a compiled loop over more may be deaf to Ctrl-C for too long
_worker = threading.local()  # each of our own threads knows its `pool`
_LOCAL_BACKENDS = (
    LokyBackend,
    MultiprocessingBackend,
    SequentialBackend,
    ThreadingBackend,
)


class _Pool:
    """The threads of the outermost map. They share every map within it."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs, self.size = n_jobs, n_threads(n_jobs)
        self.is_dismissed = False
        self.executor = ThreadPoolExecutor(
            self.size, "skdiffusion", setattr, (_worker, "pool", self)
        )

    def share(
        self, function: Callable[[Item], Result], items: Sequence[Item], n_workers: int
    ) -> Iterator[Result]:
        """Let any thread that falls idle take items. One of the pool takes part."""
        takes_part = getattr(_worker, "pool", None) is self
        futures: deque[Future[Result]] = deque(Future() for _ in items)
        waiting = deque(zip(futures, items, strict=True))

        def take_one() -> bool:
            try:
                future, item = waiting.popleft()
            except IndexError:
                return False
            try:
                future.set_result(self.call(function, item))
            except BaseException as error:
                future.set_exception(error)
            return True

        # An offer that nobody takes stays in the queue, and must hold no data.
        offer = [take_one]
        try:
            try:
                for _ in range(n_workers - takes_part):
                    self.executor.submit(_help, offer)
            except RuntimeError:  # none takes work once the main thread has ended
                takes_part = True
            while futures:
                if futures[0].done() or not (takes_part and take_one()):
                    yield futures.popleft().result()
        finally:
            offer.clear()

    def call(self, function: Callable[[Item], Result], item: Item) -> Result:
        """Apply the function, unless nobody waits for it any more."""
        if self.is_dismissed:
            raise CancelledError
        return function(item)


def _help(offer: list[Callable[[], bool]]) -> None:
    while any(take_one() for take_one in offer):
        pass


def n_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs`. Within a worker, that is at most its share of the cores."""
    pool: _Pool | None = getattr(_worker, "pool", None)
    if pool is not None and n_jobs == pool.n_jobs:
        return pool.size  # which may come from joblib's settings in another thread
    if n_jobs == 1:
        return 1
    backend, usual = get_active_backend()
    is_process = threading.current_thread() is threading.main_thread()
    if not isinstance(backend, _LOCAL_BACKENDS):
        # Dask's counts the cores of the whole cluster, whatever `n_jobs` is, and does
        # not mark its tasks as nested. They run on threads, which have one core each.
        asked = (usual or -1) if n_jobs is None else n_jobs
        wanted = ThreadingBackend().effective_n_jobs(asked)
        return min(wanted, cpu_count()) if is_process else 1
    wanted = effective_n_jobs(n_jobs)
    if pool is not None:
        return min(wanted, pool.size)
    if not backend.nesting_level:
        return wanted
    # This is how joblib tells a worker process its share. A worker thread has one core.
    share = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(wanted, int(share)), 1) if is_process and share.isdigit() else 1


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_jobs: int | Literal["inherit"] | None = "inherit",
    *,
    aside: bool = False,
) -> Iterator[Result]:
    """Yield the function of each item, in order.

    By default this shares the threads of the map that it is called within, if any. With
    `aside` even one item goes to a thread, which leaves this one open to Ctrl-C.

    joblib's threads poll for results, which takes longer than many an E-step, and they
    work on after an interrupt. These stop at their next call of this function.
    """
    pool: _Pool | None = getattr(_worker, "pool", None)
    if n_jobs == "inherit":
        n_jobs = 1 if pool is None else pool.n_jobs
    n_workers = min(n_threads(n_jobs), len(items)) if len(items) > 1 else 1
    if pool is not None and n_workers > 1:
        yield from pool.share(function, items, n_workers)
    elif pool is not None:
        yield from map(partial(pool.call, function), items)
    elif n_workers == 1 and not aside:
        yield from map(function, items)
    else:
        pool = _Pool(n_jobs)
        try:
            yield from pool.share(function, items, n_workers)
        finally:
            pool.is_dismissed = True
            pool.executor.shutdown(wait=False, cancel_futures=True)


def side_by_side(
    first: Callable[[], Item], second: Callable[[], Result], n_jobs: int | None
) -> tuple[Item, Result]:
    """Run two tasks at once, and let each use the threads that the other leaves."""
    tasks: list[Callable[[], Any]] = [first, second]
    one, other = map_threads(lambda task: task(), tasks, n_jobs)
    return one, other


def interruptible(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items for as long as someone waits for this thread's result.

    So a Python loop over them ends when Ctrl-C has dismissed the thread that runs it.
    """
    return map_threads(lambda item: item, items, 1)
