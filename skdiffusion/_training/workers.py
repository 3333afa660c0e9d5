"""Where tasks run: on threads, through a backend of joblib, or with a Dask bag."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from joblib import effective_n_jobs
from joblib.parallel import get_active_backend
from sklearn import config_context, get_config
from sklearn.utils.parallel import Parallel, delayed

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import map_threads, n_threads, side_by_side
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.bags import Scattered

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASK_SEQUENCES = 256  # fewer are not worth sending a model to another process
_TASK_VALUES = 100_000  # with fewer, an HMM's time goes to Python, which holds the lock


def each(
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None
) -> Iterator[Result]:
    """Map on threads, which get the caller's configuration of scikit-learn."""
    if n_threads(n_jobs) == 1:
        return map(function, items)
    return map_threads(_configured(function), items, n_jobs)


def both(
    first: Callable[[], Item], second: Callable[[], Result], n_jobs: int | None
) -> tuple[Item, Result]:
    """Run two tasks side by side, and let each use the threads that the other leaves.

    Any other backend of joblib is known to the calling thread alone, so there they
    take turns.
    """
    if not _uses_threads():
        return first(), second()
    return side_by_side(_configured(first), _configured(second), n_jobs)


def worthwhile(
    n_jobs: int | None, data: Sequences, n_tasks: int, cost: float = 1.0
) -> int | None:
    """Return one, if tasks on equal parts of the data would only slow threads down.

    `cost` is the compiled work on a value, over that of an HMM.
    """
    is_light = cost * data.offsets[-1] * data.n_features < n_tasks * _TASK_VALUES
    return 1 if is_light and _uses_threads() else n_jobs


def run(
    task: Callable[[int], Callable[[], Result]],
    n_tasks: int,
    n_jobs: int | None,
) -> Iterator[Result]:
    """Run numbered tasks: on threads, unless joblib is told otherwise."""
    if _uses_threads():
        results = each(lambda index: task(index)(), range(n_tasks), n_jobs)
    else:
        lazy = getattr(get_active_backend()[0], "supports_return_generator", False)
        parallel = Parallel(n_jobs, return_as="generator" if lazy else "list")
        results = parallel(delayed(task(index))() for index in range(n_tasks))
    yield from results


def on_subsets(
    task: Callable[[Array], Callable[[Sequences], Result]],
    data: Sequences,
    subsets: list[Array],
    n_jobs: int | None,
) -> Iterator[Result]:
    """Yield what the task of each subset makes of its sequences.

    In this process they take turns, since each may be large and have its own threads.
    Results wait on a bag's workers until they are asked for.
    """
    if isinstance(data, Scattered):
        # In one graph, the arguments of all tasks would grow with the data.
        waiting = [data.take(rows).lazily(task(rows)).persist() for rows in subsets]
        while waiting:
            yield waiting.pop(0).compute()
        return

    def bound(index: int) -> Callable[[], Result]:
        return partial(task(subsets[index]), data.take(subsets[index]))

    yield from run(bound, len(subsets), 1 if _uses_threads() else n_jobs)


def by_rows(
    function: Callable[[Sequences], Array], data: Sequences, n_jobs: int | None
) -> Array:
    """Return a function's row for each sequence, which the others do not affect."""
    if isinstance(data, Scattered):
        return np.concatenate(data.map_parts(function))
    if len(data) <= _TASK_SEQUENCES or _uses_threads():
        return function(data)
    n_tasks = min(-(-len(data) // _TASK_SEQUENCES), 2 * effective_n_jobs(n_jobs))
    subsets = np.array_split(np.arange(len(data)), n_tasks)
    return np.concatenate(list(on_subsets(lambda _: function, data, subsets, n_jobs)))


def _configured(function: Callable[..., Result]) -> Callable[..., Result]:
    """Bind a function to this thread's configuration of scikit-learn."""
    config = get_config()

    def configured(*args: object) -> Result:
        with config_context(**config):
            return function(*args)

    return configured


def _uses_threads() -> bool:
    backend, _ = get_active_backend(prefer="threads")
    return bool(getattr(backend, "uses_threads", False))
