"""What models of time offer beyond scores: tracking, forecasts and timed samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.online import OnlineFilter
from skdiffusion._densities.base.paths import add_quantiles, add_samples, check_levels
from skdiffusion._densities.base.symbols import add_symbols, in_symbols
from skdiffusion._input.arguments import Seed, check_integer, check_values
from skdiffusion._input.containers import unwrapped
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.times import BUSINESS, is_dated, new_times, steps


class TemporalDensity(BaseDensity):
    """A density under which a frame depends on the frames before it."""

    def filter(self, X: SequencesLike) -> list[Bunch]:
        """Describe each frame, given itself and the frames before it.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, with NaN where an entry is missing.

        Returns
        -------
        list of Bunch
            For each sequence, arrays with one row a frame. ``mean`` and ``std``
            describe the features; an observed entry is its own mean, with zero
            ``std``, unless a network has measurement noise: they then describe its
            state, which `forecast` adds the noise to. An HMM adds its states'
            ``probabilities``, and a network ``hidden_mean`` and ``hidden_std``.
        """
        handle = fitted(self)
        data = handle.read(X)
        return _tracked(handle, X, data, handle.model.filter)

    def smooth(self, X: SequencesLike) -> list[Bunch]:
        """Describe each frame, given its whole sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences, with NaN where an entry is missing.

        Returns
        -------
        list of Bunch
            As from `filter`.
        """
        handle = fitted(self)
        data = handle.read(X)
        return _tracked(handle, X, data, handle.model.smooth)

    def forecast(
        self,
        X: SequencesLike,
        n_frames: int | None = None,
        *,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        quantiles: ArrayLike | None = None,
        n_samples: int | None = None,
        random_state: Seed = None,
    ) -> list[Bunch]:
        """Describe the frames that follow each sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences so far.
        n_frames : int, default=None
            How many frames to look ahead, at steps of `dt` or of the median training
            gap. Not needed with `times`.
        times : array-like of shape (n_frames,), default=None
            How long after each sequence's last frame the new frames come, as numbers
            or timedeltas; or their dates, if the sequences are indexed by dates.
        inputs : array-like of shape ([n_sequences,] n_frames, n_columns), default=None
            The values of the `input_columns` at the new frames.
        quantiles : array-like of shape (n_quantiles,), default=None
            Levels between 0 and 1, such as ``[0.025, 0.975]`` for a 95% band. They are
            exact for a linear network with a constant dispersion, and otherwise those
            of 4,000 simulated paths, whose noise the fit has fixed.
        n_samples : int, default=None
            How many paths to draw that continue each sequence.
        random_state : int, RandomState instance or None, default=None
            Fixes those paths. None means the estimator's own `random_state`.

        Returns
        -------
        list of Bunch
            As from `filter`, for the new frames alone. If they are asked for, there are
            also ``quantiles``, of shape (n_quantiles, n_frames, n_features), and
            ``samples``, of shape (n_samples, n_frames, n_features). An HMM of symbols
            adds the likeliest ``symbols`` and the ``symbol_probabilities``, of shape
            (n_frames, n_symbols), or (n_frames, n_columns, n_symbols) for several
            columns of symbols. They follow ``categories_``; one more entry is for all
            other symbols, unless the size of the alphabet is fixed.
        """
        handle = fitted(self)
        data = handle.read(X)
        levels = None if quantiles is None else check_levels(quantiles)
        if n_samples is not None:
            check_integer(n_samples, "n_samples", minimum=1)
        if times is None:
            check_integer(n_frames, "n_frames", minimum=1)
        lengths = handle.lengths(len(data), _length(n_frames, times))
        future, horizon = _blank(handle, lengths, times, inputs, X), int(lengths[0])
        ahead = future.clock + handle.state.summary.step * (times is None)
        if not (ahead > 0).all():
            raise ValueError(
                "times count from the last frame, and must be positive; dates must be "
                "later than its own."
            )
        ends = np.repeat(data.offsets[1:], horizon)
        whole = Sequences.from_lengths(
            np.insert(data.frames, ends, future.frames, axis=0),
            data.lengths + horizon,
            np.insert(data.clock * 1.0, ends, data.clock[ends - 1] + ahead),
        )
        n_rows = float(n_samples or 0) + (0 if levels is None else len(levels))
        require_memory(n_rows * future.frames.size, "This many samples and quantiles")
        results = [
            Bunch(**{name: values[-horizon:] for name, values in bunch.items()})
            for bunch in _bunches(
                whole, handle.map(handle.model.forecast, whole, horizon)
            )
        ]
        add_symbols(handle, results)
        if levels is not None:
            add_quantiles(handle, whole, results, levels)
        if n_samples is not None:
            add_samples(handle, whole, results, n_samples, random_state)
        return results

    def online_filter(self) -> OnlineFilter:
        """Start to filter a sequence that arrives one frame at a time.

        Returns
        -------
        OnlineFilter
            It holds all the state; the estimator does not change.
        """
        check_is_fitted(self)
        return OnlineFilter(self)


def _blank(
    handle: Fitted[Any, Any],
    lengths: Array,
    times: ArrayLike | None,
    inputs: ArrayLike | None,
    past: SequencesLike | None = None,
) -> Sequences:
    """Return sequences that hold nothing but their inputs, and may follow a `past`."""
    columns = handle.columns
    require_memory(lengths.sum() * handle.model.width, "This many frames")
    frames = np.full((lengths.sum(), handle.state.schema.n_features), np.nan)
    blank = Sequences.from_lengths(frames, lengths)
    if bool(columns.inputs) != (inputs is not None):
        raise ValueError(
            "Pass `inputs` if, and only if, the model has input_columns: it needs "
            "their values at every new frame."
        )
    if inputs is not None:
        values, shape = np.asarray(inputs), (len(lengths), int(lengths.max()))
        values = values[:, None] if values.ndim == 1 else values
        values = check_values(values, "inputs", (*shape, len(columns.inputs)))
        frames[:, columns.inputs] = values[np.arange(shape[1]) < lengths[:, None]]
    if times is None:
        return replace(blank, times=blank.positions * handle.state.summary.step)
    grid = _clock(handle, np.asarray(unwrapped(times)), past)
    grid = check_values(grid, "times", (len(lengths), int(lengths[0])))
    if (np.diff(grid) <= 0).any():
        raise ValueError("times must rise strictly.")
    return replace(blank, times=grid.ravel() / columns.dt)


def _clock(handle: Fitted[Any, Any], times: Array, past: SequencesLike | None) -> Array:
    """Return times as numbers in the unit of the fit, for all sequences or for each."""
    if not is_dated(times[0]):
        return times
    schema = handle.state.schema
    if schema.spacing == BUSINESS:
        raise ValueError(
            "The model was fitted on business days or hours, and counts frames. Give "
            "n_frames, or times as numbers of frames."
        )
    seconds = new_times(times, past)
    if schema.date_gap is None:
        return seconds
    gaps = np.diff(seconds, prepend=0.0)
    return steps(gaps, schema.spacing, schema.date_gap).cumsum(axis=-1)


def blank_sample(
    handle: Fitted[Any, Any],
    n_samples: int,
    n_frames: ArrayLike | None,
    times: ArrayLike | None,
    inputs: ArrayLike | None,
) -> Sequences:
    """Return blank sequences whose time starts at zero."""
    lengths = handle.lengths(n_samples, _length(n_frames, times))
    blank = _blank(handle, lengths, times, inputs)
    return replace(blank, times=blank.clock - blank.clock[0])


def _length(n_frames: ArrayLike | None, times: ArrayLike | None) -> ArrayLike | None:
    if times is None:
        return n_frames
    times = np.asarray(times)
    is_flat = times.ndim == 1 and len(times) > 0
    if not (is_flat and (n_frames is None or np.all(np.equal(n_frames, len(times))))):
        raise ValueError("times must be a flat array, with one entry for each frame.")
    return len(times)


def _tracked(
    handle: Fitted[Any, Any],
    X: SequencesLike,
    data: Sequences,
    method: Callable[..., Attributes],
) -> list[Bunch]:
    """Describe each frame of X, which was read as `data`."""
    bunches, schema = _bunches(data, handle.map(method, data)), handle.state.schema
    if not schema.alphabets:
        return bunches
    pairs = zip(bunches, data.split(schema.cells(X).frames), strict=True)
    return [Bunch(**in_symbols(handle, bunch, given)) for bunch, given in pairs]


def _bunches(data: Sequences, chunks: list[Attributes]) -> list[Bunch]:
    whole = chunks[0]
    if len(chunks) > 1:
        whole = {name: np.concatenate([c[name] for c in chunks]) for name in whole}
    columns = {name: data.split(values) for name, values in whole.items()}
    return [
        Bunch(**dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]
