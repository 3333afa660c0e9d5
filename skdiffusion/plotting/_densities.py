"""Displays of a density."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._input.arguments import Seed, check_integer, check_number, check_option
from skdiffusion._input.columns import column_indices
from skdiffusion._input.forms import SequencesLike
from skdiffusion.plotting._base import Display, Drawn, alone, pattern

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PATHS = 50  # of the data; more would hide each other


@dataclass(kw_only=True, eq=False, repr=False)
class SampleDisplay(Display):
    """Paths that a density draws, over those of the data.

    Parameters
    ----------
    data, samples : list of ndarray of shape (n_frames, 2)
        The horizontal and the vertical coordinate of each path.
    x_label, y_label : str
        What those are.
    """

    data: list[Array]
    samples: list[Array]
    x_label: str
    y_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: SequencesLike,
        *,
        feature: int | str = 0,
        against: int | str | None = None,
        n_samples: int = 5,
        random_state: Seed = None,
        ax: Axes | None = None,
    ) -> Self:
        """Draw samples at the lengths, the times and the inputs of some sequences.

        Parameters
        ----------
        estimator : density
            Fitted.
        X : list of array-like of shape (n_frames, n_features)
            The sequences, of which at most 50 are shown.
        feature : int or str, default=0
            The column on the vertical axis.
        against : int or str, default=None
            The column on the horizontal axis. None means time.
        n_samples : int, default=5
            The number of samples.
        random_state : int, RandomState instance or None, default=None
            Fixes the draw. None means the estimator's own `random_state`.
        {ax}

        Returns
        -------
        SampleDisplay
        """
        check_integer(n_samples, "n_samples", minimum=1)
        view = _View(estimator, X, "sample")
        rng = view.handle.rng(random_state)
        y, y_label = view.column(feature)
        x, x_label = (None, view.unit) if against is None else view.column(against)

        def path(index: int, frames: Array) -> Array:
            horizontal = view.times[index] if x is None else frames[:, x]
            return np.column_stack([horizontal, frames[:, y]])

        def sample(index: int) -> Array:
            frames = view.frames[index]
            options: dict[str, object] = {}
            if view.is_timed:
                options["times"] = view.times[index]
            if inputs := view.handle.columns.inputs:
                options["inputs"] = frames[:, inputs]
            options["random_state"] = rng.integers(2**31)
            (drawn,) = estimator.sample(n_frames=len(frames), **options)
            return view.handle.state.schema.numbers(drawn)

        n = len(view.frames)
        shown = range(0, n, -(-n // _MOST_PATHS))
        copied = [k * n // n_samples for k in range(n_samples)]
        return cls(
            data=[path(index, view.frames[index]) for index in shown],
            samples=[path(index, sample(index)) for index in copied],
            x_label=x_label,
            y_label=y_label,
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        data = [ax.plot(*path.T, color="0.75", linewidth=1)[0] for path in self.data]
        samples = [ax.plot(*path.T, color="C0")[0] for path in self.samples]
        return self.x_label, self.y_label, [(data[0], "data"), (samples[0], "samples")]


@dataclass(kw_only=True, eq=False, repr=False)
class StateDisplay(Display):
    """The likeliest states of an HMM, as colours behind one feature.

    Parameters
    ----------
    times, values, states : ndarray of shape (n_frames,)
        The time, the feature and the state of each frame.
    x_label, y_label : str
        What the first two are.
    """

    times: Array
    values: Array
    states: Array
    x_label: str
    y_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        *,
        feature: int | str = 0,
        ax: Axes | None = None,
    ) -> Self:
        """Decode one sequence.

        Parameters
        ----------
        estimator : HMMDensity
            Fitted.
        sequence : array-like of shape (n_frames, n_features)
            One sequence.
        feature : int or str, default=0
            The column to show.
        {ax}

        Returns
        -------
        StateDisplay
        """
        X = alone(sequence)
        view = _View(estimator, X, "decode")
        column, name = view.column(feature)
        return cls(
            times=view.times[0],
            values=view.frames[0][:, column],
            states=estimator.decode(X)[0],
            x_label=view.unit,
            y_label=name,
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        times, entries = self.times, []
        edges = np.concatenate([times[:1], (times[:-1] + times[1:]) / 2, times[-1:]])
        starts = np.flatnonzero(np.diff(self.states, prepend=-1))
        spans = np.column_stack([edges[starts], np.diff(edges[[*starts, -1]])])
        for state in np.unique(self.states):
            band = ax.broken_barh(
                spans[self.states[starts] == state],
                (0, 1),
                transform=ax.get_xaxis_transform(),
                facecolor=f"C{state}",
                alpha=0.3,
                hatch=pattern(state, [None, "//", "..", "xx"]),
            )
            entries.append((band, f"state {state}"))
        ax.plot(times, self.values, color="black", linewidth=1)
        return self.x_label, self.y_label, entries


@dataclass(kw_only=True, eq=False, repr=False)
class ClockDisplay(Display):
    """Sequences against a network's clock, which aligns them, and its mean path.

    Parameters
    ----------
    data : list of ndarray of shape (n_frames, 2)
        The clock and the feature at each frame of each sequence.
    mean_path : ndarray of shape (n_points, 2)
        The same for the mean path.
    x_label, y_label : str
        What those are.
    """

    data: list[Array]
    mean_path: Array
    x_label: str
    y_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: SequencesLike,
        *,
        feature: int | str = 0,
        ax: Axes | None = None,
    ) -> Self:
        """Smooth some sequences. Of a cyclic clock, the phase is shown.

        Parameters
        ----------
        estimator : DiffusionNetworkDensity
            Fitted, with a clock.
        X : list of array-like of shape (n_frames, n_features)
            The sequences, of which at most 50 are shown.
        feature : int or str, default=0
            The column to show.
        {ax}

        Returns
        -------
        ClockDisplay
        """
        view = _View(estimator, X, "smooth")
        if not (clock := getattr(estimator, "clock_", False)):
            raise TypeError("This needs a DiffusionNetworkDensity that has a clock.")
        (column, name), is_cyclic = view.column(feature), clock == "cyclic"
        x_label, path = "phase" if is_cyclic else "clock", estimator.clock_path_
        pairs = zip(estimator.smooth(X), view.frames, strict=True)
        data = [np.column_stack([own[x_label], x[:, column]]) for own, x in pairs]
        readings = np.linspace(0, 1, len(path), endpoint=not is_cyclic)
        return cls(
            data=data[:: -(-len(data) // _MOST_PATHS)],
            mean_path=np.column_stack([readings, path[:, column]]),
            x_label=x_label,
            y_label=name,
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        (data,) = ax.plot(*np.vstack(self.data).T, ".", color="0.6", markersize=3)
        (mean,) = ax.plot(*self.mean_path.T, color="C0", linewidth=2)
        return self.x_label, self.y_label, [(data, "data"), (mean, "mean path")]


@dataclass(kw_only=True, eq=False, repr=False)
class ForecastDisplay(Display):
    """One feature of a sequence, and its forecast with a band.

    Parameters
    ----------
    times, values : ndarray of shape (n_frames,)
        The sequence so far.
    future_times, mean, std : ndarray of shape (n_new_frames,)
        The forecast.
    coverage : float
        The share of a Gaussian with those moments that the band holds.
    x_label, y_label : str
        What the times and the values are.
    """

    times: Array
    values: Array
    future_times: Array
    mean: Array
    std: Array
    coverage: float
    x_label: str
    y_label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        n_frames: int,
        *,
        feature: int | str = 0,
        coverage: float = 0.9,
        inputs: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Forecast one sequence.

        Parameters
        ----------
        estimator : HMMDensity or DiffusionNetworkDensity
            Fitted.
        sequence : array-like of shape (n_frames, n_features)
            One sequence.
        n_frames : int
            How many frames to look ahead.
        feature : int or str, default=0
            The column to show.
        coverage : float, default=0.9
            The share of a Gaussian forecast that the band holds.
        inputs : array-like of shape (n_frames, n_columns), default=None
            The values of the model's `input_columns` at the new frames.
        {ax}

        Returns
        -------
        ForecastDisplay
        """
        check_number(coverage, "coverage", positive=True, below=1)
        X = alone(sequence)
        view = _View(estimator, X, "forecast")
        (column, name), features = view.column(feature), view.handle.columns.features
        if column not in features:
            raise ValueError(f"Column {feature!r} is given to the model, not forecast.")
        alphabet = view.handle.state.schema.alphabets.get(column)
        if alphabet and not alphabet.is_numeric:
            raise ValueError(
                f"Column {feature!r} holds text, which has no mean to draw. See the "
                "forecast's symbol_probabilities."
            )
        (ahead,), (times,) = estimator.forecast(X, n_frames, inputs=inputs), view.times
        step = view.handle.state.summary.step * view.handle.columns.dt
        return cls(
            times=times,
            values=view.frames[0][:, column],
            future_times=times[-1] + step * np.arange(1, n_frames + 1),
            mean=ahead.mean[:, features.index(column)],
            std=ahead.std[:, features.index(column)],
            coverage=coverage,
            x_label=view.unit,
            y_label=name,
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        future, margin = self.future_times, ndtri(0.5 + self.coverage / 2) * self.std
        (seen,) = ax.plot(self.times, self.values, color="black", linewidth=1)
        (mean,) = ax.plot(future, self.mean, "C0-" if len(future) > 1 else "C0o")
        low, high = self.mean - margin, self.mean + margin
        band = ax.fill_between(future, low, high, facecolor="C0", alpha=0.25)
        names = "data", "forecast", f"{100 * self.coverage:g}% band"
        entries = zip((seen, mean, band), names, strict=True)
        return self.x_label, self.y_label, list(entries)


@dataclass(kw_only=True, eq=False, repr=False)
class HistoryDisplay(Display):
    """The objective after each iteration of training.

    Parameters
    ----------
    histories : dict of ndarray of shape (n_iter,)
        The curves, by their names.
    """

    histories: dict[str, Array]

    @classmethod
    def from_estimator(
        cls, estimator: BaseEstimator, *, ax: Axes | None = None
    ) -> Self:
        """Show `history_` and any `validation_history_`.

        Parameters
        ----------
        estimator : density or LikelihoodBankClassifier
            Fitted. A bank gives the history of each class.
        {ax}

        Returns
        -------
        HistoryDisplay
        """
        check_is_fitted(estimator)
        members = {"training": estimator}
        if hasattr(estimator, "estimators_"):
            names = map(str, estimator.classes_)
            members = dict(zip(names, estimator.estimators_, strict=True))
        histories = {
            n: m.history_ for n, m in members.items() if hasattr(m, "history_")
        }
        if not histories:
            raise TypeError(f"{type(estimator).__name__} has no history_ to show.")
        if len(getattr(estimator, "validation_history_", ())):
            histories["held out"] = estimator.validation_history_
        return cls(histories=histories).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        entries = []
        for index, (name, history) in enumerate(self.histories.items()):
            style = pattern(index, [".-", ".--", ".:", ".-."])
            (line,) = ax.plot(range(1, len(history) + 1), history, style)
            entries.append((line, name))
        ax.locator_params(axis="x", integer=True)
        return "iteration", "objective per sequence", entries


@dataclass(kw_only=True, eq=False, repr=False)
class ResidualDisplay(Display):
    """The quantile plot or the autocorrelation of one feature's residuals.

    Parameters
    ----------
    residuals : ndarray of shape (n_residuals,)
        Those that are not NaN, in rising order.
    autocorrelation : ndarray of shape (2, n_lags)
        Of the residuals and of their squares, from lag one on.
    n_pairs : ndarray of shape (n_lags,)
        How many pairs of residuals lie that far apart within a sequence.
    kind : {"quantiles", "autocorrelation"}
        What `plot` draws.
    label : str
        The feature.
    """

    residuals: Array
    autocorrelation: Array
    n_pairs: Array
    kind: str
    label: str

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: SequencesLike,
        *,
        feature: int | str | None = None,
        kind: str = "quantiles",
        n_lags: int = 20,
        random_state: Seed = None,
        ax: Axes | None = None,
    ) -> Self:
        """Check a density by its `residuals`.

        Parameters
        ----------
        estimator : density
            Fitted.
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        feature : int or str, default=None
            The column. None means the first that the density describes.
        kind : {"quantiles", "autocorrelation"}, default="quantiles"
            The residuals against a standard normal's quantiles, or their correlation
            in time. Under a right model, each point has a 95% chance to be in the band.
        n_lags : int, default=20
            The longest lag, in frames.
        random_state : int, RandomState instance or None, default=None
            As for `residuals`.
        {ax}

        Returns
        -------
        ResidualDisplay
        """
        check_option(kind, "kind", ("quantiles", "autocorrelation"))
        check_integer(n_lags, "n_lags", minimum=1)
        view = _View(estimator, X, "residuals")
        features = view.handle.columns.features
        column, label = view.column(features[0] if feature is None else feature)
        if column not in features:
            raise ValueError(f"{label} holds inputs or states, and has no residuals.")
        each = estimator.residuals(X, random_state=random_state)
        values = np.vstack(each)[:, features.index(column)]
        owners = np.repeat(np.arange(len(each)), [len(own) for own in each])
        seen = ~np.isnan(values)
        if seen.sum() < 2 or np.isinf(values).any():
            raise ValueError(
                f"{label} has fewer than two residuals, or a value that the density "
                "rules out."
            )
        both = np.array([values, values**2])
        both = (both - both[:, seen].mean(1)[:, None]) / both[:, seen].std(1)[:, None]
        lags = range(1, min(n_lags, max(map(len, each)) - 1) + 1)
        sums, n_pairs = np.zeros((2, len(lags))), np.zeros(len(lags))
        for lag in lags:
            is_pair = (owners[lag:] == owners[:-lag]) & seen[lag:] & seen[:-lag]
            sums[:, lag - 1] = (both[:, lag:] * both[:, :-lag])[:, is_pair].sum(axis=1)
            n_pairs[lag - 1] = is_pair.sum()
        return cls(
            residuals=np.sort(values[seen]),
            autocorrelation=sums / np.where(n_pairs > 0, n_pairs, np.nan),
            n_pairs=n_pairs,
            kind=kind,
            label=label,
        ).plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        if self.kind == "quantiles":
            ranks = np.arange(1, len(self.residuals) + 1)
            # The k-th of n uniform values has a beta distribution.
            levels = [[0.025], [0.5], [0.975]]
            low, x, high = ndtri(betaincinv(ranks, ranks[::-1], levels))
            curves = {"residuals": self.residuals}
            labels = "normal quantile", f"residual of {self.label}"
        else:
            x = np.arange(1, len(self.n_pairs) + 1)
            low, high = ndtri([[0.025], [0.975]]) / np.sqrt(self.n_pairs.clip(1))
            curves = dict(
                zip(("residuals", "squares"), self.autocorrelation, strict=True)
            )
            labels = "lag", f"autocorrelation of {self.label}"
            ax.locator_params(axis="x", integer=True)
        band = ax.fill_between(x, low, high, color="0.88")
        entries = [(ax.plot(x, y, ".")[0], name) for name, y in curves.items()]
        return *labels, [*entries, (band, "95% band")]


class _View:
    """Sequences as a density reads them: their frames, times and column names."""

    def __init__(self, estimator: BaseEstimator, X: SequencesLike, method: str) -> None:
        if not (isinstance(estimator, BaseDensity) and hasattr(estimator, method)):
            raise TypeError(
                f"This needs a density that can {method}, got "
                f"{type(estimator).__name__}. A bank has its densities in estimators_; "
                "they take the output of any front_end_ or earlier pipeline step."
            )
        self.handle = handle = fitted(estimator)
        data, dt = handle.read(X), handle.columns.dt
        schema, frames = handle.state.schema, data.frames
        if schema.alphabets:
            frames = schema.numbers(schema.cells(X).frames)
        self.frames, self.times = data.split(frames), data.split(data.clock * dt)
        self.is_timed = data.times is not None
        self.unit = "time" if self.is_timed or dt != 1 else "frame"
        self.labels = schema.column_names

    def column(self, feature: int | str) -> tuple[int, str]:
        (index,) = column_indices([feature], "feature", self.labels)
        return index, self.labels[index] or f"feature {index}"
