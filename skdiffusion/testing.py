"""Checks for a density that a user has written."""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import get_tags

from skdiffusion._bank.classifier import LikelihoodBankClassifier
from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._densities.base.density import (
    BaseDensity,
    check,
    copied,
    measure,
    state_of,
    traits_of,
)
from skdiffusion._densities.base.emission import Emission, is_of_frames
from skdiffusion._densities.base.fitted import FitState
from skdiffusion._densities.columns import ColumnDensity, placed_parts
from skdiffusion._densities.custom import FamilyDensity, FrameDensity
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input.arguments import Seed, draw_seed
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema

__all__ = ["check_density"]

_MAX_FRAMES = 1000
_N_DRAWS = 20_000
_N_ERRORS = 6.0  # standard errors that a mean over draws may be off
_ALPHAS = (0.0, 2.5)
_N_UPDATES = 5


def check_density(
    density: BaseDensity, X: SequencesLike, *, random_state: Seed = 0
) -> None:
    """Verify that the methods of a `FrameDensity` agree with each other.

    Every optional method that the subclass defines is checked too. With `draw`, the
    check finds a normalising term that is wrong in a way that depends on the
    parameters. It cannot find a constant one, such as a missing factorial.

    Parameters
    ----------
    density : density of independent frames
        An instance of a `FrameDensity` or of one of this library's, such as a
        `ColumnDensity` with parts of your own. It is not changed.
    X : list of array-like of shape (n_frames, n_features)
        Sequences that the density could describe, with 20 frames or more in all.
    random_state : int, RandomState instance or None, default=0
        Fixes the weights, steps and draws of the checks.

    Raises
    ------
    AssertionError
        At the first broken promise. The message names the method.
    """
    if not is_of_frames(density):
        raise TypeError(
            "density must be an instance of a FrameDensity subclass, or another "
            f"density of independent frames; got {density!r}."
        )
    with _blamed("__init__ must store its arguments unchanged, so that clone works"):
        density = clone(density)
    check(density)
    schema, data = DataSchema.learn(density, X, traits_of(density))
    state = FitState(schema, measure(density, schema, data), 0)
    frames = data.frames[~np.isnan(data.frames).all(axis=1)]
    if len(frames) < 20:
        raise ValueError(f"X has {len(frames)} frames; the checks need at least 20.")
    rng = np.random.default_rng(draw_seed(random_state))
    _check_methods(density, state, rng.permutation(frames)[:_MAX_FRAMES], rng)
    items = data.split(schema.cells(X).frames) if schema.is_table else X
    _check_composition(density, list(cast(Iterable[ArrayLike], items)))


def _check_methods(
    density: Emission, state: FitState, frames: Array, rng: np.random.Generator
) -> None:
    if isinstance(density, ColumnDensity):
        for name, part, columns in placed_parts(copied(density, state)):
            own = frames[:, columns]
            try:
                _check_methods(part, state_of(part), own[~np.isnan(own).all(1)], rng)
            except AssertionError as error:
                raise AssertionError(f"In part {name!r}: {error}") from error
        return
    if not isinstance(density, FrameDensity):
        density = FamilyDensity(copied(density, state))
    checks = _Checks(density, frames, rng)
    # Each check relies on those before it, so the first failure names the culprit.
    start = checks.initialize()
    checks.log_density(start)
    checks.statistics(start)
    if get_tags(density).input_tags.allow_nan:
        checks.missing_entries(start)
    checks.maximize(start)
    if checks.defines("gradient") or checks.defines("move"):
        checks.gradient(start)
    if checks.defines("draw"):
        checks.draw(start)
    if checks.defines("moments"):
        checks.moments(start)
    if checks.defines("log_cdf"):
        checks.log_cdf(start)


@contextmanager
def _blamed(promise: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{promise}, but raised {error!r}.") from error


def _require(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(f"{promise}.")


def _same(left: Any, right: Any, rtol: float = 0.0) -> bool:
    """Compare arrays, or containers of them, relative to their largest entry."""
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(
            _same(left[key], right[key], rtol) for key in left
        )
    if isinstance(left, tuple):
        return all(_same(*pair, rtol) for pair in zip(left, right, strict=True))
    if isinstance(left, np.random.Generator):
        return True
    left, right = np.asarray(left, dtype=float), np.asarray(right, dtype=float)
    size = np.abs(left[np.isfinite(left)]).max(initial=0)
    return left.shape == right.shape and np.allclose(
        left, right, rtol=0, atol=rtol * size, equal_nan=True
    )


class _Checks:
    """One check for each method, on one set of frames with random weights."""

    def __init__(
        self, density: FrameDensity, frames: Array, rng: np.random.Generator
    ) -> None:
        self.density, self.frames, self.rng = density, frames, rng
        self.weights = rng.exponential(size=len(frames))

    def defines(self, method: str) -> bool:
        return getattr(type(self.density), method) is not getattr(FrameDensity, method)

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method twice, on copies, to see that it is a pure function."""
        results = []
        for _ in range(2):
            own = copy.deepcopy(arguments)
            with _blamed(f"{method} was given legal arguments"):
                results.append(getattr(self.density, method)(*own))
            _require(_same(arguments, own), f"{method} must not change its arguments")
        with _blamed(f"{method} must return numbers, or a dictionary of arrays"):
            repeats = _same(*results)
        _require(
            repeats,
            f"{method} must give the same result for the same arguments: keep no "
            "state, and take randomness from rng alone",
        )
        return results[0]

    def arrays(
        self, method: str, *arguments: object, like: Attributes | None = None
    ) -> Attributes:
        """Call a method that returns parameters or statistics."""
        result = self.call(method, *arguments)
        values = result.values() if isinstance(result, dict) else ()
        are_arrays = all(isinstance(v, np.ndarray | np.number | float) for v in values)
        _require(values and are_arrays, f"{method} must return a dictionary of arrays")
        shapes = {name: np.shape(values) for name, values in result.items()}
        expected = {name: np.shape(values) for name, values in (like or result).items()}
        _require(
            shapes == expected, f"{method} must return shapes {expected}, got {shapes}"
        )
        for name, array in result.items():
            _require(
                np.isfinite(array).all(),
                f"{method} must return finite values, even if every weight is zero, "
                f"but {name!r} is {array}",
            )
        return dict(result)

    def objective(self, params: Attributes, alpha: float) -> float:
        with _blamed("log_density and log_prior must accept every legal parameter"):
            log_density = self.density.log_density(params, self.frames)
            log_prior = self.density.log_prior(params, alpha)
        return float(self.weights @ log_density + log_prior)

    def update(self, params: Attributes, weights: Array, alpha: float) -> Attributes:
        statistics = self.arrays("statistics", params, self.frames, weights)
        return self.arrays("maximize", params, statistics, alpha, like=params)

    def initialize(self) -> Attributes:
        weights = self.rng.exponential(size=len(self.frames)) ** 2
        params = self.arrays("initialize", self.frames, weights, self.rng)
        _require(
            all(isinstance(name, str) and name.isidentifier() for name in params),
            "initialize must name its parameters as attributes are named, got "
            f"{list(params)}",
        )
        lone = 1.0 * (np.arange(len(weights)) == 0)
        self.arrays("initialize", self.frames, lone, self.rng, like=params)
        return params

    def log_density(self, params: Attributes) -> None:
        whole = self.call("log_density", params, self.frames)
        _require(
            np.shape(whole) == (len(self.frames),),
            f"log_density must return one number for each of the {len(self.frames)} "
            f"frames, got shape {np.shape(whole)}",
        )
        _require(
            np.isfinite(whole).all(),
            "log_density must be finite on the frames that initialize has seen",
        )
        parts = [
            self.call("log_density", params, own)
            for own in np.split(self.frames, [1, 7])
        ]
        _require(
            _same(whole, np.hstack(parts), 1e-9),
            "log_density of a frame must not depend on the other frames",
        )
        for alpha in _ALPHAS:
            log_prior = self.call("log_prior", params, alpha)
            _require(
                np.ndim(log_prior) == 0 and np.isfinite(log_prior),
                f"log_prior must return one finite number, got {log_prior} at "
                f"alpha={alpha}",
            )

    def statistics(self, params: Attributes) -> None:
        frames, weights = self.frames, self.weights
        whole = self.arrays("statistics", params, frames, weights)
        head, tail = (
            self.arrays("statistics", params, frames[own], weights[own], like=whole)
            for own in (np.s_[:7], np.s_[7:])
        )
        _require(
            _same(whole, {name: head[name] + tail[name] for name in whole}, 1e-8),
            "statistics of two sets of frames must add up to those of all: return "
            "sums, not means",
        )
        other = self.rng.normal(size=len(frames))
        signed, rest = (
            self.arrays("statistics", params, frames, own, like=whole)
            for own in (other, weights - other)
        )
        _require(
            _same(whole, {name: signed[name] + rest[name] for name in whole}, 1e-8),
            "statistics must be linear in the weights, which may be negative",
        )
        # A batch can consist of missing frames alone.
        self.arrays("statistics", params, frames[:0], weights[:0], like=whole)

    def missing_entries(self, params: Attributes) -> None:
        """Blank some entries of the frames, for this check and all later ones."""
        n_frames, n_features = self.frames.shape
        holes = self.rng.random(self.frames.shape) < 0.2
        holes[np.arange(n_frames), np.isnan(self.frames).argmin(axis=1)] &= False
        if n_features > 1:
            self.frames = np.where(holes, np.nan, self.frames)
        _require(
            np.isfinite(self.call("log_density", params, self.frames)).all(),
            "log_density must marginalise NaN, since the tag allow_nan is set",
        )
        self.arrays("initialize", self.frames, self.weights, self.rng, like=params)

    def maximize(self, start: Attributes) -> None:
        for alpha in _ALPHAS:
            self.update(start, np.zeros(len(self.frames)), alpha)
            params, before = start, self.objective(start, alpha)
            for _ in range(_N_UPDATES):
                params = self.update(params, self.weights, alpha)
                after = self.objective(params, alpha)
                _require(
                    after >= before - 1e-9 * (1 + abs(before)),
                    "maximize must not lower the log-likelihood plus log_prior, but "
                    f"at alpha={alpha} it went from {before:.8g} to {after:.8g}",
                )
                before = after
            if _same(params, self.update(params, self.weights, alpha), 1e-10):
                self.require_top(params, alpha)

    def require_top(self, params: Attributes, alpha: float) -> None:
        """Look for better parameters near a fixed point of the update.

        Updates under slightly different weights are legal parameters, whatever the
        constraints. A maximum loses in both directions, and a slope gains in one.
        """
        best = self.objective(params, alpha)
        for _ in range(5):
            tilt = 0.02 * self.rng.uniform(-1, 1, len(self.frames))
            for weights in self.weights * (1 + tilt), self.weights * (1 - tilt):
                gain = self.objective(self.update(params, weights, alpha), alpha) - best
                _require(
                    gain <= 1e-9 * (1 + abs(best)),
                    "maximize must end at the top of the log-likelihood plus "
                    f"log_prior, but at alpha={alpha} other parameters are better by "
                    f"{gain:.3g}",
                )

    def gradient(self, params: Attributes) -> None:
        for method, other in ("gradient", "move"), ("move", "gradient"):
            _require(
                self.defines(method), f"{method} must be defined, since {other} is"
            )
        statistics = self.arrays("statistics", params, self.frames, self.weights)
        like = params
        if isinstance(self.density, FamilyDensity):  # which has coordinates of its own
            like = self.density.gradient(params, statistics, 0.0)
        still = {name: np.zeros(np.shape(values)) for name, values in like.items()}
        _require(
            _same(params, self.arrays("move", params, still, like=params), 1e-9),
            "move must leave the parameters as they are under a step of zero",
        )
        for sign in -3.0, 3.0:
            far = self.arrays(
                "move", params, {name: own + sign for name, own in still.items()}
            )
            with np.errstate(all="ignore"):
                value = self.objective(far, _ALPHAS[-1])
            _require(not np.isnan(value), "move must keep the parameters legal")
        for alpha in _ALPHAS:
            gradient = self.arrays("gradient", params, statistics, alpha, like=like)
            for name, part in gradient.items():
                step = 1e-5 * self.rng.standard_normal(np.shape(part))
                up, down = (
                    self.objective(self.call("move", params, still | {name: x}), alpha)
                    for x in (step, -step)
                )
                terms, rise = part * step, (up - down) / 2
                slack = 1e-4 * np.abs(terms).sum() + 1e-12 * (1 + abs(up))
                _require(
                    abs(rise - np.sum(terms)) <= slack,
                    f"gradient of {name!r} must be the slope along move, but at "
                    f"alpha={alpha} it predicts a change of {np.sum(terms):.6g}, not "
                    f"{rise:.6g}",
                )

    def draw(self, params: Attributes) -> None:
        n_features = self.frames.shape[1]
        for n_frames in 0, 1, _N_DRAWS:
            draws = self.call("draw", params, n_frames, self.rng)
            _require(
                np.shape(draws) == (n_frames, n_features),
                f"draw must return shape {(n_frames, n_features)}, got "
                f"{np.shape(draws)}",
            )
        draws = np.asarray(draws, dtype=np.float64)
        own = self.call("log_density", params, draws)
        _require(
            np.isfinite(own).all(), "draw must give frames that log_density allows"
        )
        # Under draws from p, q / p has mean one, for any q that is close to p.
        for _ in range(5):
            weights = self.rng.exponential(size=len(draws)) ** 3
            statistics = self.call("statistics", params, draws, weights)
            other = self.call("maximize", params, statistics, 0.0)
            ratios = np.exp(self.call("log_density", other, draws) - own)
            _require(
                _has_mean(ratios, 1.0),
                "draw must follow log_density, and that must integrate to one, but a "
                f"ratio of two densities has the mean {ratios.mean():.6g} over the "
                "draws",
            )

    def moments(self, params: Attributes) -> None:
        blank = np.full((3, self.frames.shape[1]), np.nan)
        moments = self.call("moments", params, blank)
        with _blamed("moments must return a mean and a variance for every entry"):
            mean, variance = (np.broadcast_to(own, blank.shape)[0] for own in moments)
        _require(
            np.isfinite(mean).all() and (variance >= 0).all(),
            "moments must give a frame of NaN a finite mean and a variance of zero "
            "or more",
        )
        if self.defines("draw"):
            draws = self.call("draw", params, _N_DRAWS, self.rng)
            finite = np.isfinite(variance)  # draws can confirm no other
            draws, mean, variance = draws[:, finite], mean[finite], variance[finite]
            _require(
                _has_mean(draws, mean) and _has_mean((draws - mean) ** 2, variance),
                f"moments gives the mean {mean} and the variance {variance}, but the "
                f"frames of draw have {draws.mean(axis=0)} and {draws.var(axis=0)}",
            )

    def log_cdf(self, params: Attributes) -> None:
        draws = self.frames
        if self.defines("draw"):
            draws = np.asarray(self.call("draw", params, _N_DRAWS, self.rng), float)
        points = np.sort(draws[:_MAX_FRAMES], axis=0)
        points = points[~np.isnan(points).any(axis=1)]
        cdf = np.exp(self.call("log_cdf", params, points))
        _require(
            cdf.shape == points.shape
            and (np.diff(cdf, axis=0, prepend=0, append=1) >= -1e-9).all(),
            "log_cdf must return one logarithm of a probability for each entry, which "
            "rises with that entry",
        )
        if self.defines("draw"):
            shares = np.array([(draws <= point).mean(axis=0) for point in points[::20]])
            _require(
                np.abs(shares - cdf[::20]).max() <= _N_ERRORS / 2 / np.sqrt(_N_DRAWS),
                "log_cdf must give the share of the frames of draw at or below a value",
            )
        if isinstance(self.density, FamilyDensity):  # which takes only legal frames
            return
        step = 1e-6 * np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1.0)
        below, above = (
            np.exp(self.call("log_cdf", params, own))
            for own in (np.nextafter(points, -np.inf), points + step)
        )
        _require(
            (below <= cdf + 1e-9).all(),
            "log_cdf must take any real number, such as one just below a count of zero",
        )
        if points.shape[1] == 1:
            rise = np.where(cdf - below > 1e-12, cdf - below, (above - cdf) / step)
            ratios = rise[:, 0] / np.exp(self.call("log_density", params, points))
            _require(
                np.median(np.abs(ratios - 1)) < 1e-3,
                "log_cdf must rise, or jump, by the density of log_density",
            )


def _has_mean(values: Array, expected: Array | float) -> bool:
    error = values.std(axis=0) / np.sqrt(len(values))
    slack = _N_ERRORS * error + 1e-9 * np.abs(expected)
    return bool((np.abs(values.mean(axis=0) - expected) <= slack).all())


def _check_composition(density: BaseDensity, X: list[ArrayLike]) -> None:
    """Fit the density alone, as an HMM's emission and as a bank's member."""
    name = type(density).__name__
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        with _blamed(f"{name} must work on its own"):
            alone = clone(density).fit(X)
            alone.score_samples(X)
        with _blamed(f"{name} must work as an HMM's emission"):
            HMMDensity(2, emission=density, max_iter=3, random_state=0).fit(X).score(X)
        with _blamed(f"{name} must work in a bank"):
            bank = LikelihoodBankClassifier(density, random_state=0)
            bank.fit(X + X, [0] * len(X) + [1] * len(X)).predict(X)
    if "<locals>" not in type(density).__qualname__:
        with _blamed(
            f"{name} must be fit to pickle, without lambdas among its attributes"
        ):
            pickle.dumps(vars(alone))
