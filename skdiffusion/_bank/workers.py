"""Running one task for each class, and the views side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from joblib.parallel import get_active_backend
from sklearn import config_context, get_config
from sklearn.utils.parallel import Parallel, delayed

from skdiffusion._core.runtime.threads import map_threads, n_threads

Item = TypeVar("Item")
Result = TypeVar("Result")


def each(
    function: Callable[[Item], Result], items: Sequence[Item], n_jobs: int | None
) -> Iterator[Result]:
    """Map on threads, which get the caller's configuration of scikit-learn."""
    if n_threads(n_jobs) == 1:
        return map(function, items)
    config = get_config()

    def configured(item: Item) -> Result:
        with config_context(**config):
            return function(item)

    return map_threads(configured, items, n_jobs)


def both(
    first: Callable[[], Item], second: Callable[[], Result], n_jobs: int | None
) -> tuple[Item, Result]:
    """Run two tasks side by side, and let each use the threads that the other leaves.

    Any other backend of joblib is known to the calling thread alone, so there they
    take turns.
    """
    backend, _ = get_active_backend(prefer="threads")
    if not getattr(backend, "uses_threads", False):
        return first(), second()
    tasks: list[Callable[[], Any]] = [first, second]
    one, other = each(lambda task: task(), tasks, n_jobs)
    return one, other


def run(
    task: Callable[[int], Callable[[], Result]],
    n_tasks: int,
    n_jobs: int | None,
) -> Iterator[Result]:
    """Run the task of each class: on threads, unless joblib is told otherwise."""
    backend, _ = get_active_backend(prefer="threads")
    if getattr(backend, "uses_threads", False):
        results = each(lambda code: task(code)(), range(n_tasks), n_jobs)
    else:
        lazy = getattr(backend, "supports_return_generator", False)
        parallel = Parallel(n_jobs, return_as="generator" if lazy else "list")
        results = parallel(delayed(task(code))() for code in range(n_tasks))
    yield from results
