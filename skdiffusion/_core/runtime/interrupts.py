"""Python loops that end when Ctrl-C has dismissed the thread that runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from skdiffusion._core.runtime.threads import Item, map_threads


def interruptible(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items for as long as someone waits for this thread's result."""
    return map_threads(lambda item: item, items, 1)
