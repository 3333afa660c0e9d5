"""The fitted labeler, for a whole recording and for one that is arriving.

A recording is read in *steps* of `hop` frames. Step s ends with frame ``s * hop``, and
so do its windows, which is why no step depends on a later frame. A view with a *stride*
of n scores every nth step, and repeats those scores until the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.faults import Monitor
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.stream import Stream
from skdiffusion._labeler.smoothing import Smoother
from skdiffusion._labeler.windows import WindowClassifier
from skdiffusion._persistence import stored_as

_CHUNK_ENTRIES = 1 << 19  # of the windows that are scored at a time
_CHUNK_WINDOWS = 2048
_LONGEST_BRIDGE = 8  # usual gaps between two dates that are interpolated
_LONGEST_GAP = 256  # of those; a longer pause would only cost time and memory

_BUNCH_VALUES = 64  # the size of an answer, in float64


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
    pairs = zip(data.split(data.frames), data.split(data.times), strict=True)
    return [_resampled(*pair)[:2] for pair in pairs]


def _resampled(
    frames: Array, times: Array, start: float = 0.0
) -> tuple[Array, Array, float]:
    """Interpolate; no place up to a frame's own depends on a later frame.

    The first frame lies at `start` on the new scale. The last result is where the last
    frame lies, from which a recording can go on.
    """
    gaps = np.diff(times, prepend=times[0])
    elapsed = start + np.minimum(gaps, _LONGEST_GAP).cumsum()
    times = elapsed.round(6)
    grid = np.arange(int(times[0]), int(times[-1]) + 1)
    values = np.column_stack([np.interp(grid, times, column) for column in frames.T])
    later = times.searchsorted(grid)
    values[(gaps[later] > _LONGEST_BRIDGE) & (times[later] > grid)] = np.nan
    return values, times.astype(np.intp), float(elapsed[-1])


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


class OnlineLabelFilter(Stream[Bunch | None]):
    """The running labels of one recording, at a constant cost a frame.

    It is made by `SequenceLabeler.online_filter`. Each answer is for the frame `delay`
    frames back: a Bunch of its ``index``, its ``label`` and the ``probabilities`` of
    the classes. It is None for the first `delay` frames.

    After a fit on unevenly spaced dates, give the date of every frame or of none.
    Frames without dates are taken to come at the usual gap.

    Attributes
    ----------
    delay : int
        How many frames each answer waits for.
    n_frames : int
        The number of frames so far.
    """

    def __init__(
        self,
        model: Labeling,
        schema: DataSchema,
        classes: Array,
        delay: int,
        monitor: Monitor | None,
    ) -> None:
        self._model, self._schema, self._classes = model, schema, classes
        self.delay, self.n_frames, self._monitor = delay, 0, monitor
        depth = max(len(model.smoother.weights), delay // model.hop + 2)
        # Each waiting frame gets a Bunch, and each step goes through forward-backward.
        per_step = 3 * len(model.views) * len(classes)
        per_step += 2 * WIDTH * len(model.smoother.emitters)
        require_memory(_BUNCH_VALUES * delay + per_step * depth, f"delay={delay}")
        # The latest evenly spaced frames, and how many there have been.
        self._frames, self._n_places = np.empty((0, schema.n_features)), 0
        self._waiting = np.empty(0, np.intp)  # the places of frames without an answer
        self._previous: tuple[Array, float] | None = None  # the last frame with a date
        # The scores of the latest steps, and the filter before them.
        self._scores = np.zeros((depth, len(model.views), len(classes)))
        self._log_filtered = log(model.smoother.chain.start)
        self._smoothed = np.zeros((depth + 1, len(classes)))

    def pending(self) -> list[Bunch]:
        """Answer for the last `delay` frames, as if the recording ended here.

        Returns
        -------
        list of Bunch
            As from `update`. The filter does not change, and may go on.
        """
        model, last = self._model, self._n_places - 1
        if not len(self._waiting):
            return []
        ends = np.array([last] if last % model.hop else [], np.intp)
        latest = np.full(len(self._waiting), model.step_of(last))
        found = copy(self)._stepped(last + 1, ends, self._waiting, latest)
        return self._answers(self.n_frames, found)

    def _reading(self) -> tuple[DataSchema, bool]:
        return self._schema, False

    def _read_times(
        self,
        schema: DataSchema,
        is_timed: bool,
        times: Sequence[object] | None,
        origin: object,
        n_frames: int,
    ) -> Array:
        if times is None and origin is None:
            schema = replace(schema, spacing=None)
        return super()._read_times(schema, is_timed, times, origin, n_frames)

    def _advance(self, data: Sequences, cells: Array) -> list[Bunch | None]:
        model, frames, n_before = self._model, data.frames, self._n_places
        if self._monitor is not None:
            self._monitor, frames = self._monitor.advanced(self._schema, frames)
        frames, places = self._evenly_spaced(frames, data.clock)
        self._frames = np.concatenate([self._frames, frames])
        self._n_places += len(frames)
        places = np.concatenate([self._waiting, places])
        latest = places[self.delay :] // model.hop
        due, self._waiting = places[: len(latest)], places[len(latest) :]
        ends = np.arange(n_before + -n_before % model.hop, self._n_places, model.hop)
        found = self._stepped(n_before, ends, due, latest)
        # Whole strides are dropped, so the rest count from a multiple of each.
        period = model.hop * max(model.strides)
        n_spare = len(self._frames) - max(length for length, _ in model.views)
        self._frames = self._frames[max(n_spare // period - 1, 0) * period :]
        answers = self._answers(self.n_frames + len(cells) - self.delay, found)
        return [*[None] * (len(cells) - len(answers)), *answers]

    def _evenly_spaced(self, frames: Array, clock: Array) -> tuple[Array, Array]:
        """Return what some frames add to the resampled recording, and their places."""
        if self._origin is None:
            return frames, clock.astype(np.intp)
        start, n_old = 0.0, 0
        if self._previous is not None:
            (previous, start), n_old = self._previous, 1
            frames, clock = np.vstack([previous, frames]), np.append(self._clock, clock)
        values, places, elapsed = _resampled(frames, clock, start)
        self._previous = frames[-1], elapsed
        return values[n_old:], places[n_old:]

    def _stepped(self, n_before: int, ends: Array, due: Array, latest: Array) -> Array:
        """Take the steps with these `ends`, which follow the first `n_before` places.

        Returns the class probabilities at the places that are `due`, each given the
        steps up to its `latest`.
        """
        model, n_old = self._model, len(self._scores)
        origin = model.step_of(n_before) - n_old  # the oldest step that is kept
        steps, latest = model.step_of(due) - origin, latest - origin
        is_new = latest >= n_old
        known = self._smoothed[steps[~is_new]]
        if not len(ends):
            return np.asarray(known)
        new = model.scores(self._frames, ends - self._n_places + len(self._frames))
        scores = np.concatenate([self._scores, new])
        # Until the next step, all answers come from the steps that are now kept.
        waiting = model.step_of(self._waiting[:1]) - origin
        first = min([len(scores) - len(model.smoother.weights), *waiting])
        kept = np.arange(first, len(scores) + 1)
        steps = np.append(steps[is_new], kept)
        latest = np.append(latest[is_new], np.full(len(kept), len(scores) - 1))
        found, log_filtered = model.smoother.smooth_from(
            self._log_filtered, scores, steps, latest
        )
        self._scores, self._log_filtered = scores[first:], log_filtered[first]
        self._smoothed = found[-len(kept) :]
        return np.concatenate([known, found[: -len(kept)]])

    def _answers(self, stop: int, probabilities: Array) -> list[Bunch]:
        """Describe the frames just before number `stop`."""
        labels = self._classes[probabilities.argmax(axis=1)]
        return [
            Bunch(index=stop - len(labels) + k, label=label, probabilities=row)
            for k, (label, row) in enumerate(zip(labels, probabilities, strict=True))
        ]
