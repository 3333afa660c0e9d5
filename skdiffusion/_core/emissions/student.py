"""A multivariate Student's t distribution for each state.

A frame is Gaussian about `location`, with the covariance ``shape / u``, where u has a
gamma distribution with ``df / 2`` for its shape and its rate. Parameters are in
standardised units, in the blocks that `components` describes.

Given the df, EM weighs each frame by ``E[u] = (df + n_seen) / (df + distance)``. Plain
EM would also learn the df from u, which takes thousands of steps when the tails are
light. So the E-step is taken under *every* df. Each gives a lower bound on the
log-likelihood, and the M-step climbs to the top of the best one: a monotone step that
goes at least as far as ECME's (Liu and Rubin, 1995), from statistics that still add.

The statistics are smooth in log(df), so they are kept at Chebyshev nodes, along their
second axis. They are the weighted sums of u (``mass``), of u x (``sum``) and of u x x'
(``squares``), the rest of the bound (``constant``), and the number of ``frames``.

The prior gives each shape `alpha` pseudo-counts, and leaves location and df free.
A feature that is constant in training is a narrow Gaussian beside the t.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import gammaln, stdtrit

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.components import LEAST_COUNT, Ellipsoids, Weighted
from skdiffusion._core.emissions.residuals import normal_tails, student_tails
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.gaussian import transpose
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_N_TRIALS = 129  # evenly spaced, so that the best is within Newton's reach of the top
_N_NEWTON_STEPS = 3
_START_DF = 4.0
_RELATIVE_FLOOR = 1e-6  # of a shape, in standardised units


@dataclass(frozen=True)
class _LogGrid:
    """Chebyshev interpolation in the logarithm, from `low` to `high`.

    ``values`` hold one function a row, and one node a column.
    """

    low: float
    high: float
    n_nodes: int

    @cached_property
    def nodes(self) -> Array:
        """Where a function must be known."""
        return self._from_unit(chebyshev.chebpts1(self.n_nodes))

    def shares(self, points: Array) -> Array:
        """Return each node's weight in the value at each point, along a new axis."""
        return self._terms(self._to_unit(points)) @ self._series[0]

    def slope(self, values: Array, points: Array) -> Array:
        """Differentiate each function at its own point, along `move`."""
        unit = self._to_unit(points)
        return self._derivative(values, unit, 1) * (1 - unit**2) / self._half_width

    def move(self, points: Array, step: Array) -> Array:
        """Step in the logarithm, and ever less far towards the ends of the range."""
        with np.errstate(divide="ignore"):
            unbounded = np.arctanh(self._to_unit(points))
        return self._from_unit(np.tanh(unbounded + step / self._half_width))

    def argmax(self, values: Array) -> Array:
        """Return where each function is largest."""
        values = values - values.max(axis=1, keepdims=True)
        trials, spacing = np.linspace(-1, 1, _N_TRIALS, retstep=True)
        best = trials[(values @ (self._terms(trials) @ self._series[0]).T).argmax(1)]
        low, high = np.maximum(best - spacing, -1), np.minimum(best + spacing, 1)
        for _ in range(_N_NEWTON_STEPS):
            slope, bend = (self._derivative(values, best, order) for order in (1, 2))
            step = np.divide(slope, bend, out=np.zeros(len(best)), where=bend < 0)
            best = np.clip(best - step, low, high)
        return self._from_unit(best)

    @cached_property
    def _series(self) -> list[Array]:
        """The maps from values to the series of a function and of two derivatives."""
        series = np.linalg.inv(self._terms(chebyshev.chebpts1(self.n_nodes)))
        return [
            np.pad(chebyshev.chebder(series, n), [(0, n), (0, 0)]) for n in range(3)
        ]

    @property
    def _half_width(self) -> float:
        return float(np.log(self.high / self.low)) / 2

    def _terms(self, unit: Array) -> Array:
        return np.cos(np.arccos(unit)[..., None] * np.arange(self.n_nodes))

    def _derivative(self, values: Array, unit: Array, order: int) -> Array:
        return np.asarray((self._terms(unit) @ self._series[order] * values).sum(1))

    def _to_unit(self, points: Array) -> Array:
        return np.clip(np.log(points / self.low) / self._half_width - 1, -1, 1)

    def _from_unit(self, unit: Array) -> Array:
        return np.minimum(
            self.low * (self.high / self.low) ** ((unit + 1) / 2), self.high
        )


DF_GRID = _LogGrid(0.5, 500.0, 32)
"""A learned df runs from well below Cauchy's to as good as Gaussian. This many nodes
interpolate the statistics to ten digits."""


class StudentParams(NamedTuple):
    """The parameters of `Students`, in standardised units.

    Attributes
    ----------
    location : ndarray of shape (n_states, n_blocks, size)
    shape : ndarray of shape (n_states, n_blocks, size, size)
    df : ndarray of shape (n_states,)
    """

    location: Array
    shape: Array
    df: Array


class Sums(NamedTuple):
    """The statistics under some dfs; their first axes are the state and the df."""

    frames: Array
    constant: Array
    mass: Array
    sum: Array
    squares: Array


class _View(NamedTuple):
    """Some frames as each state sees them.

    Attributes
    ----------
    residuals : ndarray of shape (n_states, n_frames, n_features)
        With each missing entry at its conditional centre.
    distance : ndarray of shape (n_states, n_frames)
        The squared Mahalanobis distance of the seen entries.
    log_peak : ndarray of shape (n_states, n_frames)
        Their Gaussian log density at the location, with that of constant features.
    completion : Completion or None
        Where a full shape meets missing entries.
    """

    residuals: Array
    distance: Array
    log_peak: Array
    completion: gaussian.Completion | None = None


@dataclass(frozen=True)
class Students:
    """The family of Student's t distributions.

    Attributes
    ----------
    center, scale : ndarray of shape (n_features,)
        The origin and the units, which outliers must not have set.
    varies : ndarray of shape (n_features,)
        As in `Summary`.
    given : dict
        One state's start values, as attributes.
    frozen : frozenset
        Names of attributes that are not learned.
    tied : frozenset
        Names of attributes that all states share.
    """

    n_states: int
    center: Array
    scale: Array
    varies: Array
    is_diagonal: bool
    alpha: float
    given: Attributes = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    tied: frozenset[str] = frozenset()
    has_memory = False

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        return self.n_states * (3 * len(self.scale) + 6)

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> StudentParams:
        """Match each state's medians, and its median distances from them."""
        form, (location, shape, df) = self._form, self._medians(data, labels)
        if "location" in self.tied:
            location = self._medians(data, np.minimum(labels, 0)).location
        shape = form.noise_tie.averaged(shape)
        return StudentParams(form.centre_tie.equalised(location), shape, df)

    def evaluate(
        self, params: StudentParams, data: Sequences, hard: bool
    ) -> Evaluation:
        """Score the frames; the seen entries have a t distribution of the same df."""
        missing = np.isnan(data.frames)
        n_seen, view = self._n_seen(missing), self._view(params, data.frames)
        is_seen = ~missing.all(axis=1)
        log_density = view.log_peak - ~missing @ np.log(self.scale)
        log_density += _log_tail(params.df, n_seen, view.distance)

        def accumulate(weights: Array) -> Statistics:
            return self._accumulate(params, view, missing, weights * is_seen)

        return Evaluation(np.where(is_seen, log_density, 0.0), accumulate)

    def maximise(self, params: StudentParams, statistics: Statistics) -> StudentParams:
        """Choose the df with the best bound, and go to the top of that bound."""
        form, sums, tie = self._form, self._sums(statistics), self._tie("df")
        location = form.centre_tie.equalised(params.location)
        shape, df = form.noise_tie.equalised(params.shape), tie.equalised(params.df)
        if "df" not in self.frozen:
            df = self._best_df(StudentParams(location, shape, df), sums)
            sums = _interpolated(sums, df[:, None])
        frames = self._weighted(Sums(*(part[:, 0] for part in sums)))
        return StudentParams(*form.maximise(location, shape, frames), tie.equalised(df))

    def log_prior(self, params: StudentParams) -> float:
        """Return the expected log density of the pseudo-counts."""
        squares, count = self._prior
        return gaussian.expected_log_density(params.shape, squares, np.array(count))

    def gradient(self, params: StudentParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the whitened location, the shape and log(df)."""
        (location, shape, df), slope = params, np.zeros(self.n_states)
        sums = self._sums(statistics)
        if "df" not in self.frozen:
            bounds = self._bound(sums, location[:, None], shape[:, None])
            slope, sums = DF_GRID.slope(bounds, df), _interpolated(sums, df[:, None])
        frames = self._weighted(Sums(*(part[:, 0] for part in sums)))
        slope = self._tie("df").total(slope)
        return [*self._form.gradient(location, shape, frames), slope]

    def move(self, params: StudentParams, steps: Iterator[Array]) -> StudentParams:
        """Step along the coordinates of `gradient`."""
        location, shape = self._form.move(params.location, params.shape, steps)
        df, growth = self._tie("df").first(params.df), next(steps)
        if "df" not in self.frozen:
            df = DF_GRID.move(df, growth)
        return StudentParams(location, shape, self._tie("df").repeated(df))

    def n_parameters(self, params: StudentParams) -> int:
        """Count the locations, shapes and dfs that are learned."""
        n_dfs = len(self._tie("df").first(params.df)) * ("df" not in self.frozen)
        return self._form.n_parameters(self.n_states) + n_dfs

    def symbols(self, params: StudentParams) -> None:
        """Tell that frames are numbers."""

    def moments(self, params: StudentParams, data: Sequences) -> tuple[Array, Array]:
        """Return the centre of missing entries, and their variance, if infinite too."""
        view, df = self._view(params, data.frames), params.df[:, None]
        room = df + self._n_seen(np.isnan(data.frames)) - 2
        factor = np.full(room.shape, np.inf)
        np.divide(df + view.distance, room, out=factor, where=room > 0)
        variances = gaussian.diagonal(params.shape).reshape(self.n_states, 1, -1)
        if view.completion is not None:
            missing = np.isnan(data.frames)
            variances = np.where(missing, view.completion.variances(), variances)
        mean = params.location.reshape(self.n_states, 1, -1) + view.residuals
        variances = variances * np.where(self._is_tailed, factor[..., None], 1.0)
        return self.center + self.scale * mean, self.scale**2 * variances

    def tails(self, params: StudentParams, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails, whatever the rest of its frame."""
        shape = self.n_states, 1, -1
        t = self._form.standardise(data.frames) - params.location.reshape(shape)
        t /= np.sqrt(gaussian.diagonal(params.shape)).reshape(shape)
        tails = student_tails(t, params.df.reshape(shape))
        return np.where(self._is_tailed, tails, normal_tails(t))

    def draw(
        self,
        params: StudentParams,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw a Gaussian frame from each of `states`, and stretch it at random."""
        form, df = self._form, params.df[states]
        white = rng.standard_normal((len(states), *form.blocks))
        stretch = np.sqrt(df / rng.chisquare(df))[:, None, None]
        white *= np.where(form.by_block(self._is_tailed), stretch, 1.0)
        return form.place(params.location, params.shape, states, white)

    def to_attributes(self, params: StudentParams) -> list[Attributes]:
        """Express each state's distribution in the data's units."""
        location, shape = self._form.to_units(*params[:2], params.df.shape)
        return unstack({"location": location, "shape": shape, "df": params.df})

    def from_attributes(self, states: Sequence[Attributes]) -> StudentParams:
        """Invert `to_attributes`."""
        location, shape, df = (stack(states, name) for name in StudentParams._fields)
        return StudentParams(*self._form.from_units(location, shape, len(df)), df)

    def _tie(self, name: str) -> Tie:
        return Tie(self.n_states if name in self.tied else 1)

    @cached_property
    def _form(self) -> Ellipsoids:
        return Ellipsoids(
            self.center,
            self.scale,
            self.varies,
            self.is_diagonal,
            _floor,
            learns_centres="location" not in self.frozen,
            learns_noise="shape" not in self.frozen,
            centre_tie=self._tie("location"),
            noise_tie=self._tie("shape"),
        )

    @cached_property
    def _prior(self) -> tuple[Array, float]:
        """The scatter of a state's pseudo-counts, and their number."""
        count = self.alpha / self._form.noise_tie.n_copies
        return count * gaussian.diagonal_matrix(self._form.by_block(self.varies)), count

    @property
    def _is_tailed(self) -> Array:
        """The features of the t. A constant one would count as a dimension of it."""
        return self.varies | ("shape" in self.given)

    def _n_seen(self, missing: Array) -> Array:
        return np.asarray((~missing & self._is_tailed).sum(axis=1))

    def _medians(self, data: Sequences, labels: Array) -> StudentParams:
        """Return the given values, and robust estimates of each state's others."""
        frames = self._form.standardise(data.frames)
        weights = data.per_frame(data.weights)
        df = self.given.get("df", np.array(_START_DF))
        location, spread = np.zeros((2, self.n_states, len(self.scale)))
        for state, feature in np.ndindex(location.shape):
            rows = (labels == state) & (weights > 0) & ~np.isnan(frames[:, feature])
            if rows.any():
                values, own = frames[rows, feature], weights[rows]
                location[state, feature] = median = weighted_quantile(values, own)
                spread[state, feature] = weighted_quantile(abs(values - median), own)
        spread = np.where(spread > 0, spread / stdtrit(df, 0.75), self.varies)
        blocks = self.n_states, *self._form.blocks
        location, shape = location.reshape(blocks), spread.reshape(blocks) ** 2
        shape = self._form.floored(location, gaussian.diagonal_matrix(shape))
        start = StudentParams(location, shape, np.full(self.n_states, df))
        return self.from_attributes([s | self.given for s in self.to_attributes(start)])

    def _view(self, params: StudentParams, frames: Array) -> _View:
        location = params.location.reshape(self.n_states, 1, -1)
        residuals, missing = self._form.standardise(frames) - location, np.isnan(frames)
        residuals[:, missing] = 0.0
        variances = gaussian.diagonal(params.shape).reshape(location.shape)
        apart = ~self._is_tailed
        off = (residuals[..., apart] ** 2 / variances[..., apart]).sum(axis=-1) / 2
        residuals[..., apart] = 0.0
        whiten, log_peak = gaussian.whitener(params.shape)
        if self.is_diagonal:
            distance = residuals**2 @ whiten[..., 0] ** 2
            return _View(residuals, distance[..., 0], log_peak @ ~missing.T - off)
        completion, shape = None, params.shape[:, 0]
        if missing.any():
            completion = gaussian.complete(residuals, missing, shape)
            peaks = gaussian.complete(np.zeros(residuals.shape), missing, shape)
            residuals, log_peak = completion.residuals, peaks.log_density
        distance = ((residuals @ transpose(whiten[:, 0])) ** 2).sum(axis=-1)
        return _View(residuals, distance, log_peak - off, completion)

    def _accumulate(
        self, params: StudentParams, view: _View, missing: Array, weights: Array
    ) -> Statistics:
        """Take the E-step at each node or, if the df is frozen, under that df."""
        filled = view.residuals + params.location.reshape(self.n_states, 1, -1)
        n_seen, shape = self._n_seen(missing), params.shape
        # A missing entry varies as 1 / u, so its share of u x x' is that of a Gaussian.
        unseen = np.zeros(shape.shape)
        if self.is_diagonal:
            unseen, powers = (weights @ missing)[..., None, None] * shape, filled**2
        elif view.completion is not None:
            unseen = view.completion.covariance(weights)[:, None]

        def under(df: Array) -> Sums:
            u = (df[:, None] + n_seen) / (df[:, None] + view.distance)
            rest = _log_tail(df, n_seen, view.distance) + u * view.distance / 2
            masses = (weights * u)[:, None]
            squares = (
                masses @ powers
                if self.is_diagonal
                else (masses * transpose(filled)) @ filled
            )
            return Sums(
                weights.sum(axis=1),
                (weights * rest).sum(axis=1),
                masses.sum(axis=(1, 2)),
                (masses @ filled).reshape(params.location.shape),
                squares.reshape(shape.shape) + unseen,
            )

        nodes = np.repeat(DF_GRID.nodes[:, None], self.n_states, axis=1)
        sums = map(under, [params.df] if "df" in self.frozen else nodes)
        columns = zip(Sums._fields, zip(*sums, strict=True), strict=True)
        return {self._key(name): np.stack(own, axis=1) for name, own in columns}

    def _key(self, name: str) -> str:
        """Keep sums under a frozen df from being added to those at the nodes."""
        return f"{name} at df" if "df" in self.frozen else name

    def _sums(self, statistics: Statistics) -> Sums:
        keys = [self._key(name) for name in Sums._fields]
        if statistics.keys() != set(keys):
            raise ValueError(
                'Whether "df" is frozen has changed since the earlier data was seen. '
                "Change it back, or fit afresh."
            )
        return Sums(*(leaf(statistics, key) for key in keys))

    def _weighted(self, sums: Sums) -> Weighted:
        """Add the prior to the sums."""
        (squares, count), mass = self._prior, sums.mass[..., None, None]
        has_frames = (sums.frames[..., None, None] > LEAST_COUNT) & (mass > 0)
        counts = (sums.frames + count)[..., None]
        return Weighted(mass, sums.sum, sums.squares + squares, counts, has_frames)

    def _best_df(self, params: StudentParams, sums: Sums) -> Array:
        """Return the df whose bound has the highest top; if tied, whose sum has."""
        # Each state climbs alone, so whatever else is tied stays where it is.
        held, tie = self.frozen | self.tied, self._tie("df")
        alone = replace(
            self._form,
            learns_centres="location" not in held,
            learns_noise="shape" not in held,
        )

        def tops(sums: Sums) -> Array:
            location = np.broadcast_to(params.location[:, None], sums.sum.shape)
            shape = np.broadcast_to(params.shape[:, None], sums.squares.shape)
            top = alone.maximise(location, shape, self._weighted(sums))
            return tie.averaged(self._bound(sums, *top))

        # A floor puts kinks in the bounds, so the present df has to be beaten.
        best = DF_GRID.argmax(tops(sums))
        old, new = tops(_interpolated(sums, np.column_stack([params.df, best]))).T
        has_frames = tie.averaged(sums.frames[:, 0]) > LEAST_COUNT
        return np.where((new > old) & has_frames, best, params.df)

    def _bound(self, sums: Sums, location: Array, shape: Array) -> Array:
        """Return each df's lower bound on the objective, up to one constant."""
        frames = self._weighted(sums)
        scatter, count = frames.scatter(location), frames.n_frames
        whiten, log_peak = gaussian.whitener(shape)
        distance = ((whiten @ scatter) * whiten).sum(axis=(-2, -1))
        return np.asarray(sums.constant + (count * log_peak - distance / 2).sum(-1))


def _floor(location: Array) -> Array:
    return np.full(location.shape[-2:], _RELATIVE_FLOOR)


def _log_tail(df: Array, n_seen: Array, distance: Array) -> Array:
    """Return the log density less that of the Gaussian's peak, with a row a state."""
    half, sizes = df[:, None] / 2, np.arange(n_seen.max(initial=0) + 1) / 2
    constants = gammaln(half + sizes) - gammaln(half) - sizes * np.log(half)
    tail = (half + n_seen / 2) * np.log1p(distance / df[:, None])
    return np.asarray(constants[:, n_seen] - tail)


def _interpolated(sums: Sums, df: Array) -> Sums:
    """Return the statistics under some dfs for each state, from those at the nodes."""
    shares = DF_GRID.shares(df)
    return Sums(*(np.einsum("sdg,sg...->sd...", shares, part) for part in sums))
