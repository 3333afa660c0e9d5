"""The fitted labeler: its steps, its windows and its smoother.

A recording is read in *steps* of `hop` frames. Step s ends with frame ``s * hop``, and
so do its windows, which is why no step depends on a later frame. A view with a *stride*
of n scores every nth step, and repeats those scores until the next.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._labeler.smoothing import Smoother
from skdiffusion._labeler.windows import WindowClassifier
from skdiffusion._persistence import stored_as

_CHUNK_ENTRIES = 1 << 19  # of the windows that are scored at a time
_CHUNK_WINDOWS = 2048
_LONGEST_BRIDGE = 8  # usual gaps between two dates that are interpolated
_LONGEST_GAP = 256  # of those; a longer pause would only cost time and memory


@stored_as("labeler")
@dataclass(frozen=True, eq=False)
class Labeling:
    """Classifiers of windows, each with its length in frames, and what joins them."""

    hop: int
    views: list[tuple[int, WindowClassifier]]
    strides: list[int]
    smoother: Smoother

    def step_of(self, frames: Array | int) -> Array:
        """Return the step to which each frame belongs."""
        return -(-np.asarray(frames) // self.hop)

    def scores(self, frames: Array, ends: Array) -> Array:
        """Return each view's scores at the steps that end with the given frames."""
        n_classes = self.smoother.bias.shape[1]
        columns = [
            window_scores(
                view.scores, frames, strided(ends, self.hop, n), length, n_classes
            )
            for (length, view), n in zip(self.views, self.strides, strict=True)
        ]
        return np.stack(columns, axis=1)

    def probabilities(self, frames: Array, places: Array, delay: int | None) -> Array:
        """Return the class probabilities at each place, given `delay` later places."""
        steps = self.step_of(places)
        scores = self.scores(frames, step_ends(len(frames), self.hop))
        result = self.smoother.smooth(scores)[steps]
        if delay is not None and delay < len(places):
            latest = places[delay:] // self.hop
            early = slice(len(latest))  # later frames see the end of the recording
            result[early] = self.smoother.smooth_until(scores, steps[early], latest)
        return result


def evenly_spaced(data: Sequences) -> list[tuple[Array, Array]]:
    """Return each recording at whole times, and the place there of each given frame."""
    if data.times is None:
        return [(x, np.arange(len(x))) for x in data.split(data.frames)]
    return list(map(_resampled, data.split(data.frames), data.split(data.times)))


def _resampled(frames: Array, times: Array) -> tuple[Array, Array]:
    """Interpolate; no place up to a frame's own depends on a later frame."""
    gaps = np.diff(times, prepend=times[0])
    times = np.minimum(gaps, _LONGEST_GAP).cumsum().round(6)
    grid = np.arange(int(times[-1]) + 1)
    values = np.column_stack([np.interp(grid, times, column) for column in frames.T])
    later = times.searchsorted(grid)
    values[(gaps[later] > _LONGEST_BRIDGE) & (times[later] > grid)] = np.nan
    return values, times.astype(np.intp)


def step_ends(n_frames: int, hop: int) -> Array:
    """Return the last frame of each step; the last step may be short."""
    return np.minimum(np.arange(0, n_frames + hop - 1, hop), n_frames - 1)


def strided(ends: Array, hop: int, stride: int) -> Array:
    """Return the ends of the latest windows that a view with this stride has scored."""
    return ends if stride == 1 else ends - ends % (stride * hop)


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
    ends, places = np.unique(ends, return_inverse=True)
    result = np.zeros((len(ends), n_classes))
    size = min(_CHUNK_ENTRIES // (length * frames.shape[1]) + 1, _CHUNK_WINDOWS)
    for first in range(0, len(ends), size):
        windows = cut(frames, ends[first : first + size], length)
        (seen,) = np.nonzero(~np.isnan(windows).all(axis=(1, 2)))
        if seen.size:
            result[first + seen] = score(windows[seen])
    return (result - result.mean(axis=1, keepdims=True))[places]
