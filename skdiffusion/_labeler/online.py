"""Labelling a recording while it arrives."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._input.faults import Monitor
from skdiffusion._labeler.model import Labeling
from skdiffusion._persistence import Stored

if TYPE_CHECKING:
    from skdiffusion._input.schema import DataSchema

_BUNCH_VALUES = 64  # the size of an answer, in float64


class OnlineLabelFilter(Stored):
    """The running labels of one recording, at a constant cost a frame.

    It is made by `SequenceLabeler.online_filter`.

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
        self._frames: list[Array] = []
        # The scores of the latest steps, and the filter before them.
        self._scores = np.zeros((depth, len(model.views), len(classes)))
        self._log_filtered = log(model.smoother.chain.start)
        self._smoothed = np.zeros((depth + 1, len(classes)))

    def update(self, frame: ArrayLike) -> Bunch | None:
        """Take in the next frame, and answer for the one `delay` frames before it.

        Parameters
        ----------
        frame : array-like of shape (n_features,)
            With NaN, or a mask, where an entry is missing.

        Returns
        -------
        Bunch or None
            The `index` of that frame, its `label` and the `probabilities` of the
            classes. None for the first `delay` frames.
        """
        row, monitor = self._schema.read_frame(frame)[0], self._monitor
        if monitor is not None:
            monitor, row = monitor.advanced(self._schema, row)
        frames = [*self._frames, row]
        latest, place = divmod(self.n_frames, self._model.hop)
        if place == 0:
            self._log_filtered, self._scores, self._smoothed = self._stepped(frames)
        # Whole strides are dropped, so the rest count from a multiple of each.
        period = self._model.hop * max(self._model.strides)
        longest = max(length for length, _ in self._model.views)
        self._frames = frames[max((len(frames) - longest) // period - 1, 0) * period :]
        self.n_frames, self._monitor = self.n_frames + 1, monitor
        index = self.n_frames - 1 - self.delay
        return self._answer(index, latest, self._smoothed) if index >= 0 else None

    def pending(self) -> list[Bunch]:
        """Answer for the last `delay` frames, as if the recording ended here.

        Returns
        -------
        list of Bunch
            As from `update`. The filter does not change, and may go on.
        """
        last, smoothed = self.n_frames - 1, self._smoothed
        if last > 0 and last % self._model.hop:
            smoothed = self._stepped(self._frames)[2]
        latest = int(self._model.step_of(last))
        waiting = range(max(self.n_frames - self.delay, 0), self.n_frames)
        return [self._answer(index, latest, smoothed) for index in waiting]

    def _stepped(self, frames: list[Array]) -> tuple[Array, Array, Array]:
        """Return the filter, the scores and their probabilities one step later."""
        smoother = self._model.smoother
        new = self._model.scores(np.array(frames), np.array([len(frames) - 1]))
        oldest = smoother.evidence(self._scores)[:1]
        log_filtered = smoother.advance(self._log_filtered, oldest)
        scores = np.vstack([self._scores[1:], new])
        smoothed = smoother.smooth_tails(log_filtered, smoother.evidence(scores)[None])
        return log_filtered[0], scores, smoothed[0]

    def _answer(self, index: int, latest: int, smoothed: Array) -> Bunch:
        probabilities = smoothed[self._model.step_of(index) - latest - 2].copy()
        label = self._classes[probabilities.argmax()]
        return Bunch(index=index, label=label, probabilities=probabilities)
