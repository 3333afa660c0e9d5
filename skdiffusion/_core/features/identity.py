"""Numbering sequences by their content, so that their order in X cannot matter."""

from __future__ import annotations

from dataclasses import replace
from hashlib import sha256

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences

_GOLDEN_ANGLE = 2.399963229728653  # its multiples never repeat, and spread evenly
_FINGERPRINT = np.dtype([("key", float), ("digest", "S32")])


def ranks(data: Sequences) -> Array:
    """Return each sequence's rank among the distinct ones; copies share theirs.

    The numbers follow a smooth function of the frames that treats all features alike.
    So for standardised data, neither rounding nor the order of the columns moves them.
    """
    prints = np.concatenate(list(data.map(_fingerprints)))
    _, first, which = np.unique(
        prints["digest"], return_index=True, return_inverse=True
    )
    # Sequences that differ only in the order of their columns have the same key.
    order = np.argsort(prints["key"][first], kind="stable")
    return np.argsort(order)[which]


def _fingerprints(data: Sequences) -> Array:
    frames = np.nan_to_num(data.frames, nan=_GOLDEN_ANGLE)
    phases = np.cos(_GOLDEN_ANGLE * (data.positions + 1.0))
    result = np.empty(len(data), _FINGERPRINT)
    result["key"] = data.sum(phases * np.sin(frames + 1).sum(axis=1))
    result["digest"] = [sha256(x.tobytes()).digest() for x in data.split(data.frames)]
    return result


def distinct(data: Sequences) -> tuple[Sequences, Array]:
    """Return each sequence once, in the order of its rank, and every sequence's rank.

    Copies add their weights, so a weight and a repetition come to the same.
    """
    rank = ranks(data)
    first = np.unique(rank, return_index=True)[1]
    return replace(data.take(first), weights=np.bincount(rank, data.weights)), rank
