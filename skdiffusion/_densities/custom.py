"""The base class of a user's own frame density, and its adapters to a `Family`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from sklearn.utils import Tags, get_tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import Heterogeneous
from skdiffusion._core.emissions.residuals import randomised
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Family,
    Statistics,
    angles_of,
)
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.arguments import DEFAULT_ALPHA, frozen_of
from skdiffusion._densities.base.density import copied, state_of
from skdiffusion._densities.base.emission import Emission, family_of
from skdiffusion._input.columns import Traits, unscaled


class FrameDensity(Emission):
    """Base class for a density of independent frames that a user defines.

    A subclass writes four pure functions: `initialize`, `log_density`, `statistics`
    and `maximize`. It is then an estimator, an HMM's emission and a bank's member.
    `log_prior`, `draw`, `moments`, `log_cdf`, `gradient` and `move` are optional, and
    :func:`skdiffusion.testing.check_density` verifies all that are there.

    Parameters and statistics are dictionaries of arrays, and frames come as they are
    in X. A parameter ``"rates"`` becomes the fitted attribute ``rates_``. A frame that
    is all NaN is skipped, and only `moments` ever sees one. A frame with some NaN is
    refused unless the subclass sets the tag ``input_tags.allow_nan``.

    Parameters
    ----------
    frozen : collection of str, default=()
        The parameters that keep the values that `initialize` gives them.
    alpha : float, default=None
        The strength of the subclass's prior. None means an enclosing HMM's value,
        or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "gradient" needs `gradient` and `move`.
    {training_parameters}

    Attributes
    ----------
    {training_attributes}
    """

    @abstractmethod
    def initialize(
        self, frames: Array, weights: Array, rng: np.random.Generator
    ) -> Attributes:
        """Return parameters to start from.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_features)
            The frames.
        weights : ndarray of shape (n_frames,)
            How much each belongs to this density. At least one is positive.
        rng : numpy.random.Generator
            The only source of randomness to use.

        Returns
        -------
        dict of ndarray
            The parameters.
        """

    @abstractmethod
    def log_density(self, params: Attributes, frames: Array) -> Array:
        """Return the log density of each frame, with shape (n_frames,)."""

    @abstractmethod
    def statistics(
        self, params: Attributes, frames: Array, weights: Array
    ) -> Attributes:
        """Return sums over the frames, each term times its weight.

        Under a criterion, weights can be negative.
        """

    @abstractmethod
    def maximize(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Return new parameters that maximise the log-likelihood plus `log_prior`.

        The weights behind the statistics may all have been zero. Frozen parameters are
        put back afterwards; if the best value of another depends on one, read its name
        in ``self.frozen`` and its value in `params`.
        """

    def log_prior(self, params: Attributes, alpha: float) -> float:
        """Return the log density of the prior, up to a constant; by default zero."""
        return 0.0

    def draw(
        self, params: Attributes, n_frames: int, rng: np.random.Generator
    ) -> Array:
        """Draw frames, with shape (n_frames, n_features); needed by ``sample``."""
        raise self._lacks("draw")

    def moments(self, params: Attributes, frames: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of missing entries, given the others.

        Both must broadcast to the shape of `frames`. ``impute`` and ``forecast``
        need them.
        """
        raise self._lacks("moments")

    def log_cdf(self, params: Attributes, frames: Array) -> Array:
        """Return ``log P(X <= x)`` for each entry, whatever the rest of its frame.

        The result has the shape of `frames`, which may hold any real numbers.
        ``residuals`` needs it, and finds the jumps of a discrete density by itself.
        """
        raise self._lacks("log_cdf")

    def gradient(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Differentiate the log-likelihood plus `log_prior` for the step of `move`.

        The result has the keys and shapes of `params`.
        """
        raise self._lacks("gradient")

    def move(self, params: Attributes, step: Attributes) -> Attributes:
        """Return legal parameters after a step; one of size 0.1 should be modest."""
        raise self._lacks("move")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = False
        return tags

    def _lacks(self, method: str) -> Exception:
        return NotImplementedError(
            f"This needs {type(self).__name__}.{method}, which is not defined."
        )

    def _get_traits(self) -> Traits:
        complete = partial(_check_complete, type(self).__name__)
        checks = [] if get_tags(self).input_tags.allow_nan else [complete]
        return Traits(columns=partial(unscaled, checks))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Family[Any]:
        if tied:
            raise ValueError(
                f"The states of a {type(self).__name__} cannot share parameters. "
                "Leave tied empty."
            )
        family = _Adapter(copied(self), alpha, len(self._state.summary.scale))
        return family if n_states == 1 else Heterogeneous([family] * n_states)


def _check_complete(name: str, data: Sequences) -> None:
    missing = np.isnan(data.frames).any(axis=1) & _seen(data)
    if missing.any():
        raise ValueError(
            f"Sequence {data.id_of_frame(int(missing.argmax()))} contains NaN beside "
            f"other values, and {name} accepts only frames that are complete or wholly "
            "missing."
        )


@dataclass(frozen=True)
class _Adapter:
    """A `FrameDensity` as a `Family` of one state, less the blank frames."""

    density: FrameDensity
    alpha: float
    width: int
    n_states = 1
    has_memory = False

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> Attributes:
        seen = _seen(data)
        weights, own = data.per_frame(data.weights)[seen], labels[seen] == 0
        weights = weights * own if own.any() else weights
        return self.density.initialize(data.frames[seen], weights, rng)

    def evaluate(self, params: Attributes, data: Sequences, hard: bool) -> Evaluation:
        seen = _seen(data)
        frames, log_density = data.frames[seen], np.zeros((1, len(seen)))
        if seen.any():
            log_density[0, seen] = self.density.log_density(params, frames)
        if not (log_density < np.inf).all():
            sequence = data.id_of_frame(int((log_density < np.inf).argmin()))
            raise ValueError(
                f"{type(self.density).__name__}.log_density returned NaN or plus "
                f"infinity in sequence {sequence}. For a frame that cannot occur, it "
                "must return minus infinity."
            )

        def accumulate(weights: Array) -> Statistics:
            sums = self.density.statistics(params, frames, weights[0, seen])
            return cast(Statistics, sums)

        return Evaluation(log_density, accumulate)

    def maximise(self, params: Attributes, statistics: Statistics) -> Attributes:
        best = self.density.maximize(params, cast(Attributes, statistics), self.alpha)
        return best | {name: params[name] for name in self._frozen(params)}

    def log_prior(self, params: Attributes) -> float:
        return float(self.density.log_prior(params, self.alpha))

    def gradient(self, params: Attributes, statistics: Statistics) -> list[Array]:
        gradient = self.density.gradient(
            params, cast(Attributes, statistics), self.alpha
        )
        return [np.asarray(gradient[name]) for name in self._free(params)]

    def move(self, params: Attributes, steps: Iterator[Array]) -> Attributes:
        step = {name: np.zeros(np.shape(params[name])) for name in params}
        step |= {name: next(steps) for name in self._free(params)}
        return self.density.move(params, step)

    def n_parameters(self, params: Attributes) -> int:
        return sum(np.size(params[name]) for name in self._free(params))

    def symbols(self, params: Attributes) -> None:
        return None

    def moments(self, params: Attributes, data: Sequences) -> tuple[Array, Array]:
        mean, variance = (
            np.broadcast_to(values, (1, *data.frames.shape))
            for values in self.density.moments(params, data.frames)
        )
        return mean, variance

    def tails(self, params: Attributes, data: Sequences, uniforms: Array) -> Array:
        seen, logs = _seen(data), np.zeros((2, 1, *data.frames.shape))
        frames = data.frames[seen]
        if seen.any():
            just_below = np.nextafter(frames, -np.inf)
            logs[0, 0, seen] = self.density.log_cdf(params, just_below)
            logs[1, 0, seen] = self.density.log_cdf(params, frames)
        # An upper tail that has been rounded away still gives a finite residual.
        upper = np.log(np.maximum(-np.expm1(logs), np.finfo(np.float64).tiny))
        before, after = np.stack([logs, upper], axis=1)
        return randomised(before, after, uniforms)

    def draw(
        self,
        params: Attributes,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        return self.density.draw(params, len(states), rng)

    def to_attributes(self, params: Attributes) -> list[Attributes]:
        return [params]

    def from_attributes(self, states: Sequence[Attributes]) -> Attributes:
        return states[0]

    def _frozen(self, params: Attributes) -> frozenset[str]:
        return frozen_of(self.density, tuple(params))

    def _free(self, params: Attributes) -> list[str]:
        return sorted(params.keys() - self._frozen(params))


def _seen(data: Sequences) -> Array:
    return np.asarray(~np.isnan(data.frames).all(axis=1))


class FamilyDensity(FrameDensity):
    """The methods of a `FrameDensity`, from a `Family` of one state.

    In this form `check_density` verifies the library's own densities. Steps and
    gradients are in the family's coordinates, not in those of the attributes.
    """

    def __init__(self, density: Emission) -> None:
        self.density = density

    def initialize(
        self, frames: Array, weights: Array, rng: np.random.Generator
    ) -> Attributes:
        """Start from all the frames."""
        data, family = _sequences(frames, weights), self._family(DEFAULT_ALPHA)
        labels = np.zeros(len(data), dtype=np.intp)
        return family.to_attributes(family.initialise(data, labels, rng))[0]

    def log_density(self, params: Attributes, frames: Array) -> Array:
        """Score the frames."""
        return np.asarray(self._evaluate(params, frames).log_density[0])

    def statistics(
        self, params: Attributes, frames: Array, weights: Array
    ) -> Attributes:
        """Take the E-step; a blank frame stands in where there are none."""
        frames = np.pad(frames, [(0, 1), (0, 0)], constant_values=np.nan)
        accumulate = self._evaluate(params, frames).accumulate
        return cast(Attributes, accumulate(np.append(weights, 0.0)[None]))

    def maximize(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Take the M-step."""
        family = self._family(alpha)
        best = family.maximise(self._core(params), cast(Statistics, statistics))
        return family.to_attributes(best)[0]

    def log_prior(self, params: Attributes, alpha: float) -> float:
        """Return the log density of the prior."""
        return self._family(alpha).log_prior(self._core(params))

    def draw(
        self, params: Attributes, n_frames: int, rng: np.random.Generator
    ) -> Array:
        """Draw frames that nothing precedes."""
        blank = np.full((n_frames, state_of(self.density).schema.n_features), np.nan)
        before = Before(blank, blank[:, :0], np.zeros(n_frames), blank)
        states = np.zeros(n_frames, dtype=np.intp)
        return self._family().draw(self._core(params), states, before, rng)

    def gradient(
        self, params: Attributes, statistics: Attributes, alpha: float
    ) -> Attributes:
        """Return the arrays of the family's gradient, in order."""
        family, sums = self._family(alpha), cast(Statistics, statistics)
        parts = family.gradient(self._core(params), sums)
        return {f"coordinates {k}": part for k, part in enumerate(parts)}

    def move(self, params: Attributes, step: Attributes) -> Attributes:
        """Step along the coordinates of `gradient`."""
        family = self._family()
        moved = family.move(self._core(params), iter(step.values()))
        return family.to_attributes(moved)[0]

    def moments(self, params: Attributes, frames: Array) -> tuple[Array, Array]:
        """Return the moments of missing entries; not those of symbols or angles."""
        family, core = self._family(), self._core(params)
        if family.symbols(core) is not None or angles_of(family):
            return np.zeros(()), np.array(np.inf)
        mean, variance = family.moments(core, _sequences(frames, np.ones(len(frames))))
        return mean[0], variance[0]

    def log_cdf(self, params: Attributes, frames: Array) -> Array:
        """Return the lower tails, at the far end of any jump."""
        data, ends = _sequences(frames, np.ones(len(frames))), np.ones(frames.shape)
        with np.errstate(all="ignore"):
            tails = self._family().tails(self._core(params), data, ends)
        return np.asarray(tails[0, 0])

    def __sklearn_tags__(self) -> Tags:
        return self.density.__sklearn_tags__()

    def _family(self, alpha: float = 0.0) -> Family[Any]:
        return family_of(self.density, 1, alpha)

    def _core(self, params: Attributes) -> Any:
        return self._family().from_attributes([params])

    def _evaluate(self, params: Attributes, frames: Array) -> Evaluation:
        data = _sequences(frames, np.ones(len(frames)))
        return self._family().evaluate(self._core(params), data, False)


def _sequences(frames: Array, weights: Array) -> Sequences:
    """Make each frame a sequence, so that it can have its own weight."""
    offsets = np.arange(len(frames) + 1)
    return Sequences(np.ascontiguousarray(frames), offsets, weights, offsets[:-1])
