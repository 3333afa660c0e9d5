"""Which entries of a sequence spoke for its class, by occlusion.

Each feature is cut into equal windows, at several sizes. One window at a time is
removed, and the bank predicts again (Zeiler and Fergus, 2014). The drop in the log odds
of the predicted class is shared among the window's entries, and the sizes are averaged.

A density marginalises what is removed. The default bank's cleaning would draw a line
through the gap instead, which removes a wiggle but leaves a level. So there the
feature's usual value also stands in, and the two drops are averaged.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from skdiffusion._bank.fitted import FittedBank
from skdiffusion._bank.views.base import Batch
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.features.front_end import FrontEnd
from skdiffusion._core.features.sensors import Sensors
from skdiffusion._core.features.trajectories import progress
from skdiffusion._core.sequences import Sequences
from skdiffusion.preprocessing._trajectory import front_end_of

# Windows a feature. Neighbours share no divisor, so their edges do not pile up.
_PARTITIONS = (1, 2, 3, 5, 8, 13, 21, 34)
_MOST_WINDOWS = 270  # of a sequence: all partitions for up to three features
_FEWEST_PARTITIONS = 4  # however many features; fewer would not say when
_CHUNK_ENTRIES = 1 << 20  # of the variants that are predicted together
_CERTAIN = 745.0  # stands for infinite log odds; a rival's probability underflows here


class Window(NamedTuple):
    """Some frames of one feature, and the weight of their partition."""

    rows: Array
    column: int
    weight: float


Removal = Callable[[Window], Array | float]
"""Gives the values that stand in for a window of one sequence."""


def explain(bank: FittedBank, batch: Batch, codes: Array) -> list[Array]:
    """Return the evidence in each entry of each sequence, for its class in `codes`."""
    if not bank.members.handles:
        raise TypeError(
            "explain needs members that can do without some entries, as this "
            f"library's densities can, and not {bank.members.plan.template!r}."
        )
    if bank.cleaning is not None:  # or a window's stand-in would be a stuck sensor
        sensors = Sensors.unset(len(bank.cleaning.mean))
        bank = replace(bank, cleaning=replace(bank.cleaning, sensors=sensors))
    return [
        _evidence(bank, batch.data.take(np.array([index])), code, batch.n_jobs)
        for index, code in enumerate(codes)
    ]


def _evidence(
    bank: FittedBank, sequence: Sequences, code: int, n_jobs: int | None
) -> Array:
    """Return the evidence for a class in each entry of one sequence."""

    def log_odds(data: Sequences) -> Array:
        logits = bank.logits(bank.cleaned(Batch([], data, n_jobs)))
        rivals = np.where(np.arange(len(bank.priors)) == code, -np.inf, logits)
        with np.errstate(invalid="ignore"):  # no class may be possible
            odds = logits[:, code] - logsumexp(rivals, axis=1)
        return np.asarray(np.nan_to_num(odds, posinf=_CERTAIN, neginf=-_CERTAIN))

    result = np.zeros(sequence.frames.shape)
    removals: list[Removal]
    if bank.members.front_end is None:
        rows, removals = np.arange(len(result)), [lambda window: np.nan]
        windows = _windows(sequence, bank.members.handles[0].columns.features)
    else:
        front_end = front_end_of(bank.members.front_end)
        cleaning, means = front_end.cleaning, front_end.mean
        sequence, rows = _recording(cleaning, sequence)
        windows = _windows(sequence, cleaning.channels.tolist())
        windows += _windows(sequence, cleaning.static.tolist(), partitions=(1,))
        usual = _usual(bank, front_end, sequence)
        removals = [
            lambda window: usual[window.rows, window.column],
            partial(_line, means, sequence),
        ]
    whole, size = log_odds(sequence), max(_CHUNK_ENTRIES // sequence.frames.size, 1)
    for removal, first in product(removals, range(0, len(windows), size)):
        some = windows[first : first + size]
        copies = sequence.take(np.zeros(len(some), dtype=np.intp))
        for frames, window in zip(copies.split(copies.frames), some, strict=True):
            frames[window.rows, window.column] = removal(window)
        for window, drop in zip(some, whole - log_odds(copies), strict=True):
            share = window.weight / len(window.rows) / len(removals)
            result[rows[window.rows], window.column] += share * drop
    return result


def _usual(bank: FittedBank, front_end: FrontEnd, sequence: Sequences) -> Array:
    """Return the mean of all classes at each frame: at that time, if they have a path.

    A frame far from every path would count for little, in its other features too.
    """
    result = np.tile(front_end.mean, (len(sequence.frames), 1))
    members = [d for d in bank.members.densities if getattr(d, "clock_", 0) is True]
    paths = [member.clock_path_ for member in members if member is not None]
    for place, column in enumerate(np.flatnonzero(front_end.support) if paths else ()):
        path = front_end.scale[column] * np.mean(paths, axis=0)[:, place]
        readings = np.linspace(0, 1, len(path))
        result[:, column] += np.interp(progress(sequence), readings, path)
    return result


def _recording(cleaning: Cleaning, sequence: Sequences) -> tuple[Sequences, Array]:
    """Return a sequence without what the bank ignores, and the rows that are left."""
    numbered = replace(sequence, states=np.arange(len(sequence.frames)))
    moving = cleaning.stillness.removed(
        cleaning.standardised(cleaning.readings(numbered))
    )
    assert moving.states is not None
    # A glitch stays, since the facts may count it.
    is_faulty = np.isnan(moving.frames) & cleaning.apply(sequence).faults
    frames = np.where(is_faulty, np.nan, sequence.frames[moving.states])
    return replace(moving, frames=frames, states=None), moving.states


def _windows(
    sequence: Sequences, columns: list[int], partitions: tuple[int, ...] = _PARTITIONS
) -> list[Window]:
    """Cut the observed entries of each column into windows of several sizes."""
    n_affordable = np.sum(np.cumsum(partitions) * len(columns) <= _MOST_WINDOWS)
    partitions = partitions[: max(n_affordable, _FEWEST_PARTITIONS)]
    windows = []
    for column in columns:
        observed = np.flatnonzero(~np.isnan(sequence.frames[:, column]))
        counts = [count for count in partitions if count <= len(observed)]
        windows += [
            Window(rows, column, 1 / len(counts))
            for count in counts
            for rows in np.array_split(observed, count)
        ]
    return windows


def _line(means: Array, sequence: Sequences, window: Window) -> Array | float:
    """Interpolate. NaN would not do: at an end, the cleaning takes it for padding."""
    values, clock = sequence.frames[:, window.column], sequence.clock
    is_known = ~np.isnan(values)
    is_known[window.rows] = False
    if not is_known.any():
        return float(means[window.column])
    return np.interp(clock[window.rows], clock[is_known], values[is_known])
