"""The frames before the one that a step leaves, which a drift may also read.

A network with ``n_lags`` takes those ``n_lags - 1`` *earlier* frames as further inputs,
side by side and the latest first. The first ``n_lags`` frames, the *opening*, have no
whole past to step from: each is drawn on its own from the Gaussian of first frames.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences


def n_lags_of(family: object) -> int:
    """Return how many frames a family looks back, if it has memory."""
    return getattr(family, "n_lags", 1)


def ages(data: Sequences) -> Array:
    """Count the steps since each sequence began; an online filter omits blank ones."""
    return np.rint(data.clock - data.per_frame(data.clock[data.starts]))


def earlier(frames: Array, data: Sequences, n_lags: int, blank: Array | float) -> Array:
    """Return the earlier frames of each of `frames`; `blank` precedes a sequence."""
    age, starts = ages(data), data.per_frame(data.starts)
    spans = age[data.offsets[1:] - 1] + 1
    clock = age + data.per_frame(spans.cumsum() - spans)
    rows = np.searchsorted(clock, clock[:, None] - np.arange(1, n_lags), "right") - 1
    values = np.where((rows >= starts[:, None])[..., None], frames[rows], blank)
    return values.reshape(len(frames), -1)


def held(data: Sequences, blank: Array) -> Array:
    """Return each feature's latest value at every frame; `blank` before its first."""
    rows = np.arange(len(data.frames))[:, None]
    latest = np.maximum.accumulate(np.where(np.isnan(data.frames), -1, rows))
    values = np.take_along_axis(data.frames, latest, axis=0)
    return np.where(latest < data.per_frame(data.starts)[:, None], blank, values)


def require_steps(elapsed: Array) -> None:
    """Refuse any time between frames, counted in steps, but one; zero is a start."""
    if not np.isin(in_steps(elapsed, 1.0), (0.0, 1.0)).all():
        raise ValueError(
            "With n_lags > 1, frames must be dt apart. Give n_frames, and no times."
        )
