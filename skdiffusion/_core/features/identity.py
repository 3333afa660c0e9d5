"""Numbering sequences by their content, so that their order in X cannot matter."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

_GOLDEN_ANGLE = 2.399963229728653  # its multiples never repeat, and spread evenly


def ranks(data: Sequences) -> Array:
    """Return each sequence's rank among the distinct ones; copies share theirs.

    The numbers follow a smooth function of the frames that treats all features alike.
    So for standardised data, neither rounding nor the order of the columns moves them.
    """

    def keys(chunk: Sequences) -> Array:
        frames = np.nan_to_num(chunk.frames, nan=_GOLDEN_ANGLE)
        phases = np.cos(_GOLDEN_ANGLE * (chunk.positions + 1.0))
        return chunk.sum(phases * np.sin(frames + 1).sum(axis=1))

    # Sequences that differ only in the order of their columns have the same key.
    contents = [frames.tobytes() for frames in data.split(data.frames)]
    first = dict(zip(contents[::-1], range(len(data))[::-1], strict=True))
    key = np.concatenate(list(data.map(keys)))
    order = sorted(first, key=lambda content: (key[first[content]], content))
    number = {content: rank for rank, content in enumerate(order)}
    return np.array([number[content] for content in contents])


def distinct(data: Sequences) -> tuple[Sequences, Array]:
    """Return each sequence once, in the order of its rank, and every sequence's rank.

    Copies add their weights, so a weight and a repetition come to the same.
    """
    rank = ranks(data)
    first = np.unique(rank, return_index=True)[1]
    return replace(data.take(first), weights=np.bincount(rank, data.weights)), rank
