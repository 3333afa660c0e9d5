"""The online filter of a whole pipeline.

Each transformer says how many frames before and after a frame it reads. So its output
for a frame is final once those have arrived, and follows from a short window of input.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.stream import Stream
from skdiffusion._input.times import UNEVEN, is_dated, steps
from skdiffusion._persistence import stored_as
from skdiffusion.preprocessing import ChannelsFirst
from skdiffusion.preprocessing._base import SequenceTransformer, live_form


def online_filter(pipeline: BaseEstimator, **params: object) -> OnlinePipelineFilter:
    """Start to pass one sequence through a fitted pipeline while it arrives.

    The answers are those of the last step's own filter on the transformed sequence.
    A step that reads later frames, as `DeltaFeatures` does, makes them come that many
    frames late. A step that needs the whole sequence is refused.

    Parameters
    ----------
    pipeline : estimator
        A fitted `Pipeline` of this library's transformers and an estimator that has an
        ``online_filter``. It may be nested, frozen or within a fitted search, or be
        that estimator alone. A later fit of it does not reach the filter.
    **params : dict
        Passed to the last step's ``online_filter``, as a labeler's ``delay`` is.

    Returns
    -------
    OnlinePipelineFilter
        It holds all the state; the pipeline does not change.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.pipeline import make_pipeline
    >>> from skdiffusion import HMMDensity, online_filter
    >>> from skdiffusion.preprocessing import DeltaFeatures
    >>> x = np.random.default_rng(0).normal(size=(50, 2))
    >>> live = online_filter(make_pipeline(DeltaFeatures(), HMMDensity(2)).fit([x]))
    >>> live.delay, [answer is None for answer in live.extend(x[:3])]
    (1, [True, False, False])
    """
    *before, (name, last) = _flattened(pipeline, "")
    if not hasattr(last, "online_filter"):
        raise TypeError(
            f"{_described(name, last)} has no online filter. A pipeline must end in a "
            "LikelihoodBankClassifier, a SequenceLabeler, a SequenceAnomalyDetector, "
            "an HMMDensity or a DiffusionNetworkDensity."
        )
    before = [pair for pair in before if pair[1] not in (None, "passthrough")]
    if before and type(before[0][1]) is ChannelsFirst:
        del before[0]  # a single frame is the same in either layout
    stages = [_Stage.start(*pair) for pair in before]
    return OnlinePipelineFilter(stages, last.online_filter(**params))


def _flattened(step: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the innermost steps, with their names as `set_params` has them."""
    if isinstance(step, Pipeline):
        for own, inner in step.steps:
            yield from _flattened(inner, f"{name}__{own}" if name else own)
    elif isinstance(step, FrozenEstimator):
        yield from _flattened(step.estimator, name)
    elif hasattr(step, "refit"):  # searches have no public base class
        advice = "Fit this %(name)s first, with refit=True."
        check_is_fitted(step, "best_estimator_", msg=advice)
        yield from _flattened(step.best_estimator_, name)
    else:
        yield name, step


def _described(name: str, step: object) -> str:
    kind = type(step).__name__
    return f"Step {name!r} ({kind})" if name else kind


@stored_as("pipeline stage")
class _Stage(NamedTuple):
    """A transformer, and the frames of its input that it has yet to read.

    Attributes
    ----------
    frames, clock : ndarray of shape (n_frames, n_features) and (n_frames,)
    n_done : int
        So many of them, the first, have been passed on, and are only looked back at.
    """

    name: str
    step: SequenceTransformer
    frames: Array
    clock: Array
    n_done: int = 0

    @classmethod
    def start(cls, name: str, step: Any) -> _Stage:
        """Return the stage of a step before the first frame, or refuse the step."""
        # A subclass with a `transform` of its own may read any frame.
        if getattr(type(step), "transform", None) is not SequenceTransformer.transform:
            raise TypeError(
                f"{_described(name, step)} cannot run live, since it does not say "
                "which frames it reads. Put a transformer that treats each frame "
                "alone in a Framewise, use DeltaFeatures for rates of change, and "
                "keep ChannelsFirst as the first step."
            )
        check_is_fitted(step)
        reach, advice, (schema, _), _ = live_form(step)
        if reach is None:
            raise ValueError(
                f"{_described(name, step)} cannot run live, since it needs the whole "
                f"sequence. {advice}"
            )
        return cls(name, copy(step), np.empty((0, schema.n_features)), np.empty(0))

    @property
    def reach(self) -> tuple[int, int]:
        """How many frames before and after a frame the step reads."""
        reach = live_form(self.step).reach
        assert reach is not None
        return reach

    def advanced(
        self, frames: Array, clock: Array, *, in_seconds: bool, has_ended: bool
    ) -> tuple[_Stage, Array, Array]:
        """Return the stage after more frames; its new output, and the times of that."""
        (back, ahead), first = self.reach, self.n_done
        if len(frames):
            frames, clock = (
                np.vstack([self.frames, frames]),
                np.append(self.clock, clock),
            )
        else:
            frames, clock = self.frames, self.clock
        stop = max(len(frames) - (0 if has_ended else ahead), first)
        start = max(stop - back, 0)
        stage = _Stage(
            self.name, self.step, frames[start:], clock[start:], stop - start
        )
        if stop == first:
            return stage, frames[:0], clock[:0]
        _, _, (schema, is_timed), apply = live_form(self.step)
        times = clock if is_timed else None
        if in_seconds and schema.date_gap:
            gaps = np.diff(clock, prepend=clock[0])
            times = steps(gaps, schema.spacing, schema.date_gap).cumsum()
        window = Sequences.from_lengths(frames, [len(frames)], times)
        result = apply(window).frames[first:stop]
        if np.isinf(result).any():
            raise ValueError(
                f"{_described(self.name, self.step)} turns a frame into infinity."
            )
        return stage, result, clock[first:stop]


class OnlinePipelineFilter(Stream[Bunch | None]):
    """The running answers of a pipeline for one sequence.

    It is made by `skdiffusion.online_filter`, and not directly. It takes frames as the
    first step does, but always with one frame in a row. Each answer is one that the
    last step's filter gives, or None for the first `delay` frames. It needs times if
    any step does.

    A frame that is held back can only be refused by the later steps once it reaches
    them. The sequence then cannot go on, just as the pipeline would refuse it whole.

    Attributes
    ----------
    delay : int
        How many frames must follow a frame before it is answered: those that the
        transformers look ahead, and any delay of the last step's filter.
    final_filter : online filter
        That of the last step, for attributes such as ``classes_`` and
        ``log_likelihood``. Give it no frames yourself.
    n_frames : int
        The number of frames so far.
    """

    def __init__(self, stages: list[_Stage], final_filter: Stream[Any]) -> None:
        self._stages, self.final_filter, self.n_frames = stages, final_filter, 0
        ahead = sum(stage.reach[1] for stage in stages)
        self.delay = int(ahead + getattr(final_filter, "delay", 0))
        readings = [live_form(stage.step).reading for stage in stages]
        schemas, are_timed = zip(*readings, final_filter._reading(), strict=True)
        # Times are checked on the way in, and left in seconds for each step to scale.
        spacing = UNEVEN if any(each.spacing == UNEVEN for each in schemas) else None
        self._schema = replace(schemas[0], spacing=spacing, date_gap=None)
        self._is_timed = any(are_timed)
        self._final_is_timed = are_timed[-1] or schemas[-1].spacing == UNEVEN
        self._times: list[Any] = []  # as given, of frames that it has yet to get

    def pending(self) -> list[Bunch]:
        """Answer for the last `delay` frames, as if the sequence ended here.

        Returns
        -------
        list of Bunch
            What `update` has yet to give, in order. The filter does not change, and
            may go on.
        """
        _, frames = self._transformed(np.empty(0), np.empty(0), has_ended=True)
        final = copy(self.final_filter)
        answers = final.extend(frames, times=self._times[: len(frames)] or None)
        answers += final.pending() if hasattr(final, "pending") else []
        return [answer for answer in answers if answer is not None]

    def _reading(self) -> tuple[DataSchema, bool]:
        return self._schema, self._is_timed

    def _take(self, given: object, cells: Array, times: Any) -> list[Bunch | None]:
        before = self._times
        if self._final_is_timed and times is not None:
            self._times = [*before, *times]
        try:
            return super()._take(given, cells, times)
        except BaseException:
            self._times = before
            raise

    def _advance(self, data: Sequences, cells: Array) -> list[Bunch | None]:
        # Without a transformer, the cells may be symbols.
        frames = data.frames if self._stages else cells
        self._stages, frames = self._transformed(frames, data.clock, has_ended=False)
        times, self._times = self._times[: len(frames)], self._times[len(frames) :]
        # This comes last, since it is not undone if anything fails after it.
        answers = self.final_filter.extend(frames, times=times or None)
        return [None] * (len(cells) - len(answers)) + answers

    def _transformed(
        self, frames: Array, clock: Array, *, has_ended: bool
    ) -> tuple[list[_Stage], Array]:
        """Return the stages after more frames, and what now reaches the last step."""
        stages, in_seconds = [], self._origin is not None and is_dated(self._origin)
        for stage in self._stages:
            later, frames, clock = stage.advanced(
                frames, clock, in_seconds=in_seconds, has_ended=has_ended
            )
            stages.append(later)
        return stages, frames
