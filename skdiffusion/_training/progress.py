"""What `verbose` shows: a named bar on stderr for each stage of a fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")


@contextmanager
def progress(verbose: int, name: str, total: int) -> Iterator[Callable[..., None]]:
    """Give a function that counts one step, and shows the figures that it is given."""
    if not verbose:
        yield lambda **figures: None
        return
    # Even a disabled bar starts a thread and fixes multiprocessing's start method, and
    # in a notebook without widgets the import warns.
    from tqdm.auto import tqdm

    with tqdm(desc=name, total=total) as bar:

        def advance(**figures: float) -> None:
            texts = {key: f"{value:.6g}" for key, value in figures.items()}
            bar.set_postfix(texts, refresh=False)
            bar.update()

        yield advance


@contextmanager
def stage(verbose: int, name: str) -> Iterator[None]:
    """Show work that has no steps to count."""
    with progress(verbose, name, 1) as advance:
        yield
        advance()


def collect(results: Iterable[Item], verbose: int, name: str, total: int) -> list[Item]:
    """List results that are computed on demand, and count each as it comes."""
    collected = []
    with progress(verbose, name, total) as advance:
        for result in results:
            collected.append(result)
            advance()
    return collected
