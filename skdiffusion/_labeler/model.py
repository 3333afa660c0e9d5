"""The fitted labeler: its steps, its windows and its smoother.

A recording is read in *steps* of `hop` frames. Step s ends with frame ``s * hop``, and
so do its windows, which is why no step depends on a later frame.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._labeler.smoothing import Smoother
from skdiffusion._labeler.windows import WindowClassifier
from skdiffusion._persistence import stored_as

_CHUNK_ENTRIES = 1 << 19  # of the windows that are scored at a time
_CHUNK_WINDOWS = 2048


@stored_as("labeler")
@dataclass(frozen=True, eq=False)
class Labeling:
    """Classifiers of windows, each with its length in frames, and what joins them."""

    hop: int
    views: list[tuple[int, WindowClassifier]]
    smoother: Smoother

    def step_of(self, frames: Array | int) -> Array:
        """Return the step to which each frame belongs."""
        return -(-np.asarray(frames) // self.hop)

    def scores(self, frames: Array, ends: Array) -> Array:
        """Return each view's scores of the windows that end with the given frames."""
        n_classes = self.smoother.bias.shape[1]
        columns = [
            window_scores(view.scores, frames, ends, length, n_classes)
            for length, view in self.views
        ]
        return np.stack(columns, axis=1)

    def probabilities(self, frames: Array, delay: int | None) -> Array:
        """Return each frame's class probabilities, given `delay` frames after it."""
        places = np.arange(len(frames))
        steps = self.step_of(places)
        scores = self.scores(frames, step_ends(len(frames), self.hop))
        result = self.smoother.smooth(scores)[steps]
        if delay is not None and delay < len(frames):
            latest = places[delay:] // self.hop
            early = slice(len(latest))  # later frames see the end of the recording
            result[early] = self.smoother.smooth_until(scores, steps[early], latest)
        return result


def step_ends(n_frames: int, hop: int) -> Array:
    """Return the last frame of each step; the last step may be short."""
    return np.minimum(np.arange(0, n_frames + hop - 1, hop), n_frames - 1)


def cut(frames: Array, ends: Array, length: int) -> Array:
    """Return the windows that end with given frames; the outermost frames repeat."""
    return frames.take(ends[:, None] + np.arange(1 - length, 1), axis=0, mode="clip")


def window_scores(
    score: Callable[[Array], Array],
    frames: Array,
    ends: Array,
    length: int,
    n_classes: int,
) -> Array:
    """Return centred scores, and zeros for a window that is NaN throughout."""
    result = np.zeros((len(ends), n_classes))
    size = min(_CHUNK_ENTRIES // (length * frames.shape[1]) + 1, _CHUNK_WINDOWS)
    for first in range(0, len(ends), size):
        windows = cut(frames, ends[first : first + size], length)
        (seen,) = np.nonzero(~np.isnan(windows).all(axis=(1, 2)))
        if seen.size:
            result[first + seen] = score(windows[seen])
    return result - result.mean(axis=1, keepdims=True)
