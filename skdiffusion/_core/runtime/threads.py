"""Working on several things at once. The compiled loops release the interpreter."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Protocol, TypeVar

from joblib import effective_n_jobs
from joblib.parallel import get_active_backend

from skdiffusion._core.arrays import Array


class _HasFrames(Protocol):
    """What `map_chunks` reads of `Sequences`."""

    @property
    def frames(self) -> Array: ...

    def __len__(self) -> int: ...


Chunk = TypeVar("Chunk", bound=_HasFrames)
Item = TypeVar("Item")
Result = TypeVar("Result")

_LONG = 5000  # frames; a compiled loop over more may be deaf to Ctrl-C for too long
_worker = threading.local()  # in our own threads, `stop` says that nobody waits


def n_threads(n_jobs: int | None) -> int:
    """Resolve `n_jobs`. Within a worker, that is at most its share of the cores."""
    wanted = 1 if n_jobs == 1 else effective_n_jobs(n_jobs)
    if wanted == 1 or hasattr(_worker, "stop"):
        return 1
    if not get_active_backend()[0].nesting_level:
        return wanted
    # This is how joblib tells a worker process its share. A worker thread has one core.
    share = os.environ.get("OMP_NUM_THREADS", "")
    is_process = threading.current_thread() is threading.main_thread()
    return max(min(wanted, int(share)), 1) if is_process and share.isdigit() else 1


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    n_jobs: int | None,
    *,
    aside: bool = False,
) -> Iterator[Result]:
    """Yield the function of each item, in order; `aside` keeps this thread free.

    joblib's threads poll for results, which takes longer than many an E-step, and they
    work on after an interrupt. These stop at their next call of this function.
    """
    n_workers = min(n_threads(n_jobs), len(items)) if len(items) > 1 else 1
    stop = getattr(_worker, "stop", None)
    if stop is not None or (n_workers == 1 and not aside):
        for item in items:
            if stop is not None and stop.is_set():
                raise CancelledError
            yield function(item)
        return
    stop = threading.Event()
    pool = ThreadPoolExecutor(
        n_workers, "skdiffusion", setattr, (_worker, "stop", stop)
    )
    try:
        yield from pool.map(function, items)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def map_chunks(
    function: Callable[[Chunk], Result], chunks: list[Chunk], n_jobs: int | None
) -> Iterator[Result]:
    """Do the same for `Sequences`, and stay open to an interrupt during long ones."""
    aside = any(len(chunk.frames) > _LONG * len(chunk) for chunk in chunks)
    return map_threads(function, chunks, n_jobs, aside=aside)
