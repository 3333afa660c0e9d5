"""What models of time offer beyond scores: tracking, forecasts and timed samples.

The quantiles and the sample paths of a forecast rest on one mechanism: the latent state
at the last frame is drawn from the filter, and the model is simulated onwards.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.hmm.outputs import holds_symbols
from skdiffusion._core.model import Attributes
from skdiffusion._core.network.model import Network
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._densities.base.labelled import labelled
from skdiffusion._input.arguments import Seed, check_integer, check_values
from skdiffusion._input.containers import column_labels, is_missing, unwrapped
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.stream import Stream
from skdiffusion._input.times import (
    BUSINESS,
    continued,
    dates_of,
    is_dated,
    new_times,
    require_next,
    steps,
)
from skdiffusion._persistence import Stored

_QUANTILE_PATHS = 4000  # the edge of a 95% band is then right to 4% of a deviation


class TemporalDensity(BaseDensity):
    """A density under which a frame depends on the frames before it."""

    def filter(self, X: SequencesLike) -> list[Bunch]:
        """Describe each frame, given itself and the frames before it.

        {takes_sequences_with_gaps}

        Returns
        -------
        list of Bunch
            For each sequence, arrays with one row a frame. ``mean`` and ``std``
            describe the features; an observed entry is its own mean, with zero
            ``std``, unless a network has measurement noise: they then describe its
            state, which `forecast` adds the noise to. An HMM adds its states'
            ``probabilities``, and a network ``hidden_mean`` and ``hidden_std``.
            One with a clock adds ``clock`` and ``clock_std``, which run from 0 to 1.
            A cyclic clock counts turns since the first frame, and adds its ``phase``.
            The Bunch of a pandas object also has its ``index``, and ``to_frame()``.
        """
        handle = fitted(self)
        return _tracked(handle, X, handle.model.filter)

    def smooth(self, X: SequencesLike) -> list[Bunch]:
        """Describe each frame, given its whole sequence.

        {takes_sequences_with_gaps}

        Returns
        -------
        list of Bunch
            As from `filter`.
        """
        handle = fitted(self)
        return _tracked(handle, X, handle.model.smooth)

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
            gap. Not needed with `times` or `inputs`.
        times : array-like of shape (n_frames,), default=None
            How long after each sequence's last frame the new frames come, as numbers
            or timedeltas; or their dates, if the sequences are indexed by dates.
        inputs : array-like of shape ([n_sequences,] n_frames, n_columns), default=None
            The values of the `input_columns` at the new frames. The columns of a
            DataFrame, or of one for each sequence, are matched by name.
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
            other symbols, unless the size of the alphabet is fixed. The ``index``
            continues that of a pandas object.
        """
        handle = fitted(self)
        data = handle.read(X)
        levels = None if quantiles is None else _check_levels(quantiles)
        if n_samples is not None:
            check_integer(n_samples, "n_samples", minimum=1)
        values = _input_values(handle, inputs)
        if times is None:
            if n_frames is None and values is not None and values.ndim:
                n_frames = values.shape[-2]
            check_integer(n_frames, "n_frames", minimum=1)
        lengths = handle.lengths(len(data), _length(n_frames, times))
        future, horizon = _blank(handle, lengths, times, values, X), int(lengths[0])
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
        _add_symbols(handle, results)
        seed = int(handle.rng(random_state).integers(2**63)) if n_samples else 0
        if n_samples or levels is not None:
            pairs = list(zip(handle.separate(whole).chunks(1), results, strict=True))
            add = partial(_add_spread, handle, levels, n_samples, seed)
            list(map_threads(lambda pair: add(*pair), pairs, handle.n_jobs))
        following = partial(
            _following, handle, ahead.reshape(-1, horizon), times, inputs
        )
        asked = () if levels is None else levels.tolist()
        return labelled(handle, X, results, levels=asked, following=following)

    def online_filter(self) -> OnlineFilter:
        """Start to filter a sequence that arrives one frame at a time.

        Returns
        -------
        OnlineFilter
            It holds all the state; the estimator does not change.
        """
        check_is_fitted(self)
        return OnlineFilter(self)


class OnlineFilter(Stream[Bunch]):
    """The running filter of one sequence, at a constant cost a frame.

    It is made by the ``online_filter`` method of a fitted HMM or network, and gives
    the same results as that model's ``filter``. Each answer is one row of those,
    with the frame's ``log_density`` given those before it.

    Parameters
    ----------
    estimator : HMMDensity or DiffusionNetworkDensity
        The fitted model. A later fit of it does not reach the filter.

    Attributes
    ----------
    n_frames : int
        The number of frames so far.
    log_likelihood : float
        Their log density. If an HMM has an exit state, it is that of a sequence which
        *starts* with these frames, while ``score_samples`` also has it end there. For
        that score, add ``np.log(latest.probabilities @ hmm.exitprob_)``, where
        ``latest`` is what the last `update` returned.
    """

    def __init__(self, estimator: BaseDensity) -> None:
        estimator = copy.copy(estimator)
        estimator.callback = None  # which may be neither copied nor stored
        self._estimator = copy.deepcopy(estimator)
        self._state: object = None
        self.n_frames, self.log_likelihood = 0, 0.0

    def _reading(self) -> tuple[DataSchema, bool]:
        return self._handle.state.schema, self._handle.traits.is_timed

    def _advance(self, data: Sequences, cells: Array) -> list[Bunch]:
        handle = self._handle
        self._state, result = handle.model.advance(
            handle.params, self._state, handle.separate(data)
        )
        self.log_likelihood += float(result["log_density"].sum())
        result = _in_symbols(handle, result, cells)
        rows = zip(*result.values(), strict=True)
        return [Bunch(**dict(zip(result, row, strict=True))) for row in rows]

    def __getstate__(self) -> dict[str, object]:
        state = copy.copy(self)
        vars(state).pop("_handle", None)  # the estimator gives it again
        return Stored.__getstate__(state)

    @cached_property
    def _handle(self) -> Handle:
        return fitted(self._estimator)


def _following(
    handle: Handle, ahead: Array, times: Any, inputs: Any, place: int, index: Any
) -> Callable[[], Any]:
    """Return what makes the index of the forecast of the sequence at a place in X."""
    schema, is_timed = handle.state.schema, handle.traits.is_timed
    is_own = isinstance(inputs, list | tuple) and len(inputs) == len(ahead)
    offered = dates_of(inputs[place] if is_own else inputs)
    if offered is not None and times is None:
        require_next(offered, dates_of(index.to_series()))
    return partial(
        continued,
        index,
        ahead[place],
        1.0 if is_timed else schema.date_gap,
        is_timed=is_timed,
        is_business=schema.spacing == BUSINESS,
        times=None if times is None else np.array(unwrapped(times)),
        offered=offered,
    )


def _input_values(handle: Handle, inputs: ArrayLike | None) -> Array | None:
    """Return inputs with one row a frame, and their columns in the model's order."""
    names, columns = handle.state.schema.names, handle.columns.inputs
    if bool(columns) != (inputs is not None):
        raise ValueError(
            "Pass `inputs` if, and only if, the model has input_columns or "
            "transition_columns: it needs their values at every new frame."
        )

    def ordered(table: Any) -> Any:
        labels = column_labels(table)
        if names is None or not any(isinstance(label, str) for label in labels):
            return unwrapped(table)
        wanted = names[columns].tolist()
        if any(labels.count(name) != 1 for name in wanted):
            raise ValueError(f"inputs needs the columns {wanted}, and has {labels}.")
        return np.asarray(unwrapped(table))[:, list(map(labels.index, wanted))]

    if inputs is None:
        return None
    is_list = isinstance(inputs, list | tuple) and inputs and column_labels(inputs[0])
    tables: Any = inputs
    values = np.asarray(list(map(ordered, tables)) if is_list else ordered(inputs))
    return values[:, None] if values.ndim == 1 else values


def _blank(
    handle: Handle,
    lengths: Array,
    times: ArrayLike | None,
    inputs: Array | None,
    past: SequencesLike | None = None,
) -> Sequences:
    """Return sequences that hold nothing but their inputs, and may follow a `past`."""
    columns = handle.columns
    require_memory(lengths.sum() * handle.model.width, "This many frames")
    frames = np.full((lengths.sum(), handle.state.schema.n_features), np.nan)
    blank = Sequences.from_lengths(frames, lengths)
    if inputs is not None:
        shape = len(lengths), int(lengths.max())
        values = check_values(inputs, "inputs", (*shape, len(columns.inputs)))
        frames[:, columns.inputs] = values[np.arange(shape[1]) < lengths[:, None]]
    if times is None:
        return replace(blank, times=blank.positions * handle.state.summary.step)
    grid = _clock(handle, np.asarray(unwrapped(times)), past)
    grid = check_values(grid, "times", (len(lengths), int(lengths[0])))
    if (np.diff(grid) <= 0).any():
        raise ValueError("times must rise strictly.")
    return replace(blank, times=grid.ravel() / columns.dt)


def _clock(handle: Handle, times: Array, past: SequencesLike | None) -> Array:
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
    handle: Handle,
    n_samples: int,
    n_frames: ArrayLike | None,
    times: ArrayLike | None,
    inputs: ArrayLike | None,
) -> Sequences:
    """Return blank sequences whose time starts at zero."""
    values = _input_values(handle, inputs)
    n_rows = values.shape[-2] if values is not None and values.ndim else 1
    if n_frames is None and times is None and n_rows > 1:  # one row serves any length
        n_frames = n_rows
    lengths = handle.lengths(n_samples, _length(n_frames, times))
    blank = _blank(handle, lengths, times, values)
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
    handle: Handle, X: SequencesLike, method: Callable[..., Attributes]
) -> list[Bunch]:
    """Describe each frame of X by a method of the model."""
    data = handle.read(X)
    bunches, schema = _bunches(data, handle.map(method, data)), handle.state.schema
    if schema.alphabets:
        pairs = zip(bunches, data.split(schema.cells(X).frames), strict=True)
        bunches = [Bunch(**_in_symbols(handle, own, given)) for own, given in pairs]
    return labelled(handle, X, bunches)


def _bunches(data: Sequences, chunks: list[Attributes]) -> list[Bunch]:
    whole = chunks[0]
    if len(chunks) > 1:
        whole = {name: np.concatenate([c[name] for c in chunks]) for name in whole}
    columns = {name: data.split(values) for name, values in whole.items()}
    return [
        Bunch(**dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]


def _in_symbols(handle: Handle, result: Attributes, given: Array) -> Attributes:
    """Put the `given` symbols in the mean, in place of their codes; text has none."""
    alphabets = handle.state.schema.alphabets
    if not alphabets:
        return result
    mean, std = result["mean"].copy(), result["std"].copy()
    for place, column in enumerate(handle.columns.features):
        if column not in alphabets:
            continue
        if alphabets[column].is_numeric:
            values = given[..., column]
            missing = np.vectorize(is_missing, [bool])(values)
            mean[..., place] = np.where(missing, mean[..., place], values)
        else:
            mean[..., place] = std[..., place] = np.nan
    return {**result, "mean": mean, "std": std}


def _add_symbols(handle: Handle, forecasts: list[Bunch]) -> None:
    """Add the probability of each symbol, and the likeliest, to an HMM's forecasts."""
    model, schema = handle.model, handle.state.schema
    if not isinstance(model, HMM):
        return
    table = model.family.symbols(handle.params.emission)
    for bunch in forecasts:
        blank = np.full((len(bunch.mean), schema.n_features), np.nan)
        bunch.update(_in_symbols(handle, bunch, blank))
        if table is not None and holds_symbols(table).any():
            places = np.flatnonzero(holds_symbols(table))
            columns = [handle.columns.features[place] for place in places]
            chances = np.tensordot(bunch.probabilities, table[:, places], 1)
            codes = chances.argmax(axis=-1).astype(np.float64)
            bunch.symbols = schema.decode(codes, columns)
            bunch.symbol_probabilities = chances[:, 0] if len(places) == 1 else chances


def _check_levels(quantiles: ArrayLike) -> Array:
    """Return the levels of quantiles as a flat array."""
    levels = check_values(quantiles, "quantiles", (np.size(quantiles),))
    if not (levels.size and (levels > 0).all() and (levels < 1).all()):
        raise ValueError("quantiles must be one or more levels between 0 and 1.")
    return levels


def _add_spread(
    handle: Handle,
    levels: Array | None,
    n_samples: int | None,
    seed: int,
    one: Sequences,
    forecast: Bunch,
) -> None:
    """Add any quantiles and samples of the blank frames that end one sequence."""
    model, horizon = handle.model, len(forecast.mean)
    draw = partial(model.sample_ahead, handle.params, one, horizon)
    decode = partial(handle.state.schema.decode, columns=handle.columns.features)
    is_gaussian = isinstance(model, Network) and model.settings.is_linear_gaussian
    if levels is not None and is_gaussian:
        forecast.quantiles = forecast.mean + ndtri(levels)[:, None, None] * forecast.std
    elif levels is not None:
        paths = draw(_QUANTILE_PATHS, np.random.default_rng(handle.state.seed))
        # Without interpolation, the quantile of a count or a symbol is one itself.
        quantiles = np.quantile(paths, levels, axis=0, method="inverted_cdf")
        forecast.quantiles = decode(quantiles)
    if n_samples is not None:
        # Different pasts get independent noise, wherever they are in X.
        past = zlib.crc32(np.nan_to_num(one.frames[:-horizon]).tobytes())
        forecast.samples = decode(draw(n_samples, np.random.default_rng([seed, past])))
