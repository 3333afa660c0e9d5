"""What an analyst reports of a density: its estimates, and how well they are known.

A density lists its `Estimate` objects twice: as its fitted attributes, which
`standard_errors` mirrors, and in the words of a paper, which are the rows of `summary`.
"""

from __future__ import annotations

import html
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logit, ndtri
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock
from skdiffusion._core.emissions.residuals import draw_uniforms
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.network.model import Network
from skdiffusion._core.sde.lags import n_lags_of
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._densities.base.labelled import labelled
from skdiffusion._input.arguments import Seed
from skdiffusion._input.forms import SequencesLike
from skdiffusion._training.information import uncertainty
from skdiffusion._training.solvers import Problem

if TYPE_CHECKING:
    import pandas as pd

Bounds = tuple[float, float]
REAL, POSITIVE = (-np.inf, np.inf), (0.0, np.inf)
PROBABILITY, CORRELATION = (0.0, 1.0), (-1.0, 1.0)
ANGLE = (-np.pi, np.pi)  # which are one point, and no bounds

_BOUNDARY, _OPEN, _FIXED = "on a boundary", "not identified", "fixed"
# So many standard errors from a bound, an estimate is on it. That is a quarter of an
# event for a probability, and about half an error of the variance for a deviation.
_NEAR, _NEAR_ZERO = 0.5, 0.9
_MOST_LEFT = 0.125  # nats, which is half a standard error from the maximum
_COLUMNS = "estimate", "std. error", "2.5%", "97.5%", "note"


class Estimate(NamedTuple):
    """Some fitted numbers.

    Attributes
    ----------
    path : tuple
        The keys that lead to a fitted attribute, or the words that name a row.
    values : array-like
    bounds : (float, float)
        The range of the values.
    is_fixed : array-like of bool
        Marks entries that lie at a bound by construction, and not by the fit.
    """

    path: tuple[str | int, ...]
    values: ArrayLike
    bounds: Bounds = REAL
    is_fixed: ArrayLike = False

    def under(self, *keys: str | int) -> Estimate:
        """Return it as a part of a larger model."""
        return self._replace(path=(*keys, *self.path))


def rows_of(
    words: str, estimate: Estimate, *axes: Sequence[object]
) -> Iterator[Estimate]:
    """Yield a row for each entry; `words` has a ``{}`` for the label on each axis."""
    values = np.asarray(estimate.values)
    is_fixed = np.broadcast_to(estimate.is_fixed, values.shape)
    for index in np.ndindex(values.shape):
        name = words.format(*(axis[i] for axis, i in zip(axes, index, strict=True)))
        yield Estimate((name,), values[index], estimate.bounds, is_fixed[index])


def spread_rows(
    covariance: Array, names: Sequence[str], is_correlated: bool, word: str = "std"
) -> Iterator[Estimate]:
    """Yield the standard deviations of a covariance matrix, and any correlations."""
    std = np.sqrt(covariance.diagonal())
    yield from rows_of(word + " of {}", Estimate((), std, POSITIVE), names)
    for i, j in combinations(range(len(std) * is_correlated), 2):
        words = f"correlation of {names[i]} and {names[j]}"
        yield Estimate((words,), covariance[i, j] / std[i] / std[j], CORRELATION)


@dataclass(frozen=True, repr=False)
class Report:
    """The table that ``summary`` returns. It prints, and shows in a notebook.

    Attributes
    ----------
    title : str
    labels : list of (str, str)
        Of each row: the part of the model, and the parameter.
    values : ndarray of shape (n_rows, 4)
        The estimate, its standard error, and the ends of its 95% interval.
    notes : list of str
        Says of a row without an error that it is fixed, on a boundary or not
        identified.
    fit : dict of Bunch
        For all frames, and for those after the opening of an autoregression:
        ``n_frames``, ``n_parameters``, ``log_likelihood``, ``aic`` and ``bic``.
    """

    title: str
    labels: list[tuple[str, str]]
    values: Array
    notes: list[str]
    fit: dict[str, Bunch]

    def to_frame(self) -> pd.DataFrame:
        """Return the rows as a DataFrame, which pandas writes as LaTeX or CSV."""
        import pandas as pd

        index = pd.MultiIndex.from_tuples(self.labels, names=["part", "parameter"])
        table = pd.DataFrame(self.values, index, _COLUMNS[:-1])
        return table.assign(note=self.notes)

    def __repr__(self) -> str:
        lines = [self.title]
        for table, n_left in self._tables():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines.append("")
            for row in table:
                cells = (
                    cell.ljust(width) if k < n_left else cell.rjust(width)
                    for k, (cell, width) in enumerate(zip(row, widths, strict=True))
                )
                lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{html.escape(self.title)}</strong></p>"]
        for table, _ in self._tables():
            parts.append("<table>")
            for number, row in enumerate(table):
                tag = "td" if number else "th"
                cells = (f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
                # A notebook would take the text between two dollar signs for a formula.
                parts.append(
                    f"<tr>{''.join(cells)}</tr>".replace("$", "<span>$</span>")
                )
            parts.append("</table>")
        return "\n".join(parts)

    def _tables(self) -> list[tuple[list[list[str]], int]]:
        """Return each table's cells, and how many of its columns are labels."""
        estimates, before = [["", "", *_COLUMNS]], None
        for (part, name), row, note in zip(
            self.labels, self.values, self.notes, strict=True
        ):
            numbers = [f"{value:#.4g}" for value in (row[:1] if note else row)]
            blanks = [""] * (len(row) - len(numbers))
            estimates.append([part * (part != before), name, *numbers, *blanks, note])
            before = part
        fit = [["", "frames", "parameters", "log-likelihood", "AIC", "BIC"]]
        for name, own in self.fit.items():
            criteria = (f"{x:.3f}" for x in (own.log_likelihood, own.aic, own.bic))
            fit.append([name, f"{own.n_frames:g}", str(own.n_parameters), *criteria])
        return [(estimates, 2), (fit, 1)]


Lister = Callable[[Any], Iterator[Estimate]]
"""Lists the estimates of a fitted density."""


class Reporting(metaclass=ABCMeta):
    """The methods of a density by which it is compared, reported and checked."""

    __slots__ = ()

    def aic(self, X: SequencesLike) -> float:
        """Return Akaike's information criterion; lower is better.

        {takes_sequences}

        Returns
        -------
        float
            Twice the number of free parameters, less twice the log-likelihood.
        """
        handle = self._handle()
        n_parameters = handle.model.n_parameters(handle.params)
        scores = handle.score(handle.read(X, takes_bag=True))
        return float(2 * (n_parameters - scores.sum()))

    def bic(self, X: SequencesLike) -> float:
        """Return the Bayesian information criterion; lower is better.

        {takes_sequences}

        Returns
        -------
        float
            The number of free parameters times the logarithm of the number of
            frames, less twice the log-likelihood.
        """
        handle = self._handle()
        data = handle.read(X)
        penalty = handle.model.n_parameters(handle.params) * np.log(len(data.frames))
        return float(penalty - 2 * handle.score(data).sum())

    def standard_errors(
        self, X: SequencesLike, *, sample_weight: ArrayLike | None = None
    ) -> Bunch:
        """Return the standard errors of the parameters, by the observed information.

        {takes_training_data}

        Returns
        -------
        Bunch
            It mirrors the fitted attributes, as in ``.emissions_[0].means_``. An entry
            is zero where the parameter is fixed, and NaN where it lies on a boundary or
            is not identified; `summary` says which. A network that is an
            autoregression adds the errors of that form, as ``autoregression``.
        """
        handle = self._handle()
        data = handle.state.schema.counted(handle.read(X), sample_weight)
        return _mirror(handle, data, attribute_estimates)

    def summary(
        self, X: SequencesLike, *, sample_weight: ArrayLike | None = None
    ) -> Report:
        """Tabulate the estimates, their standard errors and their 95% intervals.

        {takes_training_data}

        Returns
        -------
        table
            It prints, and shows in a notebook. ``to_frame()`` gives its rows as a
            DataFrame, and ``fit`` holds the log-likelihood, AIC and BIC.
        """
        handle = self._handle()
        data = handle.state.schema.counted(handle.read(X), sample_weight)
        columns = enumerate(handle.state.schema.column_names)
        names = [name or f"x{k}" for k, name in columns]
        return _tabulate(handle, data, partial(row_estimates, names=names))

    def residuals(self, X: SequencesLike, *, random_state: Seed = None) -> list[Array]:
        """Return the one-step quantile residuals, by which to check the model.

        Each entry's probability of a lower value, given the earlier frames, is turned
        into a standard normal quantile. If the model is right, each feature's residuals
        are standard normal and independent in time. A network needs exact scores.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        random_state : int, RandomState instance or None, default=None
            Fixes where a count, a symbol or an exact zero is put within its own
            probability. None means the estimator's own `random_state`. A sequence's
            draw does not depend on the others, except that copies of it get new ones.

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            Without columns of inputs or states. NaN where X is, and at the first
            `n_lags` frames of a network or of switching diffusions.
        """
        handle = self._handle()
        data, seed = handle.read(X), int(handle.rng(random_state).integers(2**63))
        uniforms = draw_uniforms(data, len(handle.columns.features), seed)
        values = np.vstack(handle.map(handle.model.residuals, data, uniforms))
        return labelled(handle, X, data.split(values), "residual")

    @abstractmethod
    def _estimates(self) -> Iterator[Estimate]:
        """Yield the fitted attributes that are parameters."""

    @abstractmethod
    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        """Yield the rows of `summary`, given the names of the columns of X."""

    @abstractmethod
    def _handle(self) -> Handle:
        """Return the fitted model."""


def attribute_estimates(density: Reporting) -> Iterator[Estimate]:
    """List the parameters of a fitted density, under the names of its attributes."""
    return density._estimates()


def row_estimates(density: Reporting, names: list[str]) -> Iterator[Estimate]:
    """List them in the words of a paper, given the names of the columns of X."""
    return density._rows(names)


def _mirror(handle: Handle, data: Sequences, attributes: Lister) -> Bunch:
    """Return the errors of the `attributes`, in Bunches and lists as they are held."""
    estimates, table, _ = _assess(handle, data, attributes)
    tree, first = Bunch(), 0
    for path, values, *_ in estimates:
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, Bunch())
        errors = table[first : first + np.size(values), 1]
        node[path[-1]], first = errors.reshape(np.shape(values)), first + len(errors)
    if "emissions_" in tree:
        tree.emissions_ = list(tree.emissions_.values())
    return tree


def _tabulate(handle: Handle, data: Sequences, rows: Lister) -> Report:
    """Tabulate the `rows`, and the measures of fit."""
    estimates, table, notes = _assess(handle, data, rows)
    labels = [(", ".join(map(str, p[:-1])), str(p[-1])) for p, *_ in estimates]
    scores = np.concatenate(handle.map(handle.model.score_frames, data))
    weights = data.per_frame(data.weights)
    n_parameters, fit = handle.model.n_parameters(handle.params), {}
    parts = {"all frames": weights}
    n_opening = _n_opening(handle.model)
    if n_opening and handle.state.summary.has_few_sequences:
        name = "the first frame" if n_opening == 1 else f"the first {n_opening} frames"
        parts[f"given {name}"] = weights * (data.positions >= n_opening)
    for name, own in parts.items():
        total, n_frames = float(own @ scores), float(own.sum())
        fit[name] = Bunch(
            n_frames=n_frames,
            n_parameters=n_parameters,
            log_likelihood=total,
            aic=2 * n_parameters - 2 * total,
            bic=np.log(max(n_frames, 1)) * n_parameters - 2 * total,
        )
    return Report(handle.state.schema.owner, labels, table, notes, fit)


def _assess(
    handle: Handle, data: Sequences, lister: Lister
) -> tuple[list[Estimate], Array, list[str]]:
    """Return the estimates, and a row of a `Report` and a note for each number."""
    estimates = list(lister(handle.with_params(handle.params)))
    columns = [np.broadcast_arrays(e.values, *e.bounds, e.is_fixed) for e in estimates]
    values, low, high, is_fixed = np.hstack([np.reshape(c, (4, -1)) for c in columns])
    is_angle = low == ANGLE[0]
    low[is_angle], high[is_angle] = REAL

    def numbers(params: object) -> Array:
        listed = lister(handle.with_params(params))
        moved = np.concatenate([np.ravel(each.values) for each in listed])
        return np.where(is_angle, np.unwrap([values, moved], axis=0)[1], moved)

    problem = _problem(handle, data)
    errors, is_open, is_held, left = uncertainty(problem, handle.params, numbers)
    if left > _MOST_LEFT:
        warnings.warn(
            f"The parameters are about {left:.2g} nats below the maximum for this X, "
            "and standard errors hold only at a maximum. Pass the X and the weights of "
            "the fit; if you did, fit with a lower tol.",
            ConvergenceWarning,
            stacklevel=4,
        )
    room = np.minimum(values - low, high - values)
    # Towards a bound the likelihood flattens, so there "open" means the bound.
    reach = np.where(np.isinf(high), _NEAR_ZERO, _NEAR) * errors
    is_near = (room <= reach * ~is_open) | (is_open & (room < 1e-6 * high))
    is_near &= np.isfinite(high) | ~is_open
    kinds = is_fixed > 0, is_held | is_near, is_open, errors == 0
    notes = np.select(kinds, [_FIXED, _BOUNDARY, _OPEN, _FIXED], "")
    errors = np.select([notes == _FIXED, notes != ""], [0.0, np.nan], errors)
    ends = _intervals(values, errors, low, high)
    return estimates, np.column_stack([values, errors, *ends]), notes.tolist()


def _problem(handle: Handle, data: Sequences) -> Problem[object]:
    """Return the likelihood of the data, and refuse one that has no information."""
    model, data = handle.model, handle.separate(data)
    if isinstance(model, HMM):
        model = replace(model, hard=False)
    is_simulated = isinstance(model, Network) and (
        model.settings.horizon > 1 or model.settings.n_fast_units > 0
    )
    if is_simulated or isinstance(model, Clock) or not model.is_exact(data):
        raise ValueError(
            "Standard errors need an exact likelihood, which the fit has maximised. "
            "This network has particles, a clock or a drift from free runs. Fit it "
            'with activation="linear", or with n_hidden=0 on complete frames.'
        )
    return Problem(model, data, handle.n_jobs)


def _n_opening(model: HMM[object] | Network) -> int:
    """Count the first frames of a sequence, which lack a past that the model reads."""
    if isinstance(model, Network):
        return model.settings.n_lags
    return n_lags_of(model.family) * model.family.has_memory


def _intervals(values: Array, errors: Array, low: Array, high: Array) -> Array:
    """Return 95% intervals; a log or a logit keeps them within their bounds."""
    half = ndtri(0.975) * errors * np.array([[-1], [1]])
    with np.errstate(all="ignore"):  # each entry takes only one of the three
        above, span = values - low, high - low
        slope = 1 / above + 1 / (high - values)
        in_logs = low + above * np.exp(half * slope)
        in_logits = low + span * expit(logit(above / span) + half * slope)
    kinds = (errors == 0) | np.isinf(low), np.isinf(high)
    return np.select(kinds, [values + half, in_logs], in_logits)
