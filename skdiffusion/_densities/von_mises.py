"""Frames that are angles.

    p(x) = exp(concentration cos(x - location)) / (2 pi I0(concentration))

The prior is `alpha` frames that are spread evenly round the circle, so that no
direction is favoured.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import i0e, i1e

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.components import LEAST_COUNT
from skdiffusion._core.emissions.independent import Independent, peak
from skdiffusion._core.emissions.residuals import von_mises_tails
from skdiffusion._core.model import Attributes, Before
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.report import ANGLE, POSITIVE
from skdiffusion._input.arguments import check_values
from skdiffusion._input.columns import Traits, unscaled

_LEAST, _MOST = 1e-6, 1e6  # concentrations: as good as uniform, and a std of 0.001
_FULL_TURN = 6.3  # 2 pi, even if it was rounded up


@dataclass(kw_only=True, repr=False, eq=False)
class VonMisesDensity(Emission):
    """Independent frames of angles, with a von Mises distribution a column.

    Angles are in radians, from -pi to pi or from 0 to 2 pi. The ``mean`` and ``std``
    that describe a missing or future angle are the circular ones.

    Parameters
    ----------
    location_init, concentration_init : float or array-like of shape (n_features,), \
default=None
        Start values.
    frozen : collection of {"location", "concentration"}, default=()
        The parameters that keep their start values.
    alpha : float, default=None
        The pseudo-count of frames that are spread evenly round the circle. With n
        frames, it keeps the concentration below about ``n / (2 * alpha)``. None means
        an enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two are the same.
    {training_parameters}

    Attributes
    ----------
    location_ : ndarray of shape (n_features,)
        The mean direction, in radians in (-pi, pi].
    concentration_ : ndarray of shape (n_features,)
        Near zero all directions are alike; a large one is about one over the variance.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import VonMisesDensity
    >>> VonMisesDensity().fit([[[2.9], [-3.1], [3.0]]]).location_.round(2)
    array([3.03])
    """

    location_init: ArrayLike | None = None
    concentration_init: ArrayLike | None = None

    _bounds: ClassVar = {"location": ANGLE, "concentration": POSITIVE}

    def _get_traits(self) -> Traits:
        return Traits(columns=partial(unscaled, [_check_radians]))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> VonMises:
        names, n_features = VonMises.names, len(self._state.summary.scale)
        check_tied(tied, names)
        given, frozen = self._start_values(names), frozen_of(self, names)
        return VonMises(n_states, n_features, alpha, given, frozen, tied)

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        shape = (self.n_features_in_,)
        if name == "concentration":
            return check_values(value, label, shape, sign="positive")
        angles = check_values(value, label, shape)
        if (np.abs(angles) > _FULL_TURN).any():
            raise ValueError(f"{label} must be in radians, not in degrees.")
        return _wrapped(angles)


def _check_radians(data: Sequences) -> None:
    wrong = np.abs(data.frames) > _FULL_TURN
    if wrong.any():
        sequence = data.id_of_frame(int(wrong.any(axis=1).argmax()))
        raise ValueError(
            f"Sequence {sequence} holds the angle {data.frames[wrong][0]:g}, which is "
            "over a full turn. VonMisesDensity takes radians: convert degrees by "
            "np.radians, and wrap other angles by x % (2 * np.pi)."
        )


@dataclass(frozen=True)
class VonMises(Independent):
    """The family."""

    names = "location", "concentration"

    @property
    def angles(self) -> list[int]:
        """The features that are angles."""
        return list(range(self.n_features))

    def neutral(self, frames: Array) -> Attributes:
        """Return a wide distribution."""
        ones = np.ones(self.n_features)
        return {"location": 0 * ones, "concentration": ones}

    def terms(self, frames: Array) -> Attributes:
        """Take each angle as a unit vector."""
        return {"count": np.ones(1), "cos": np.cos(frames), "sin": np.sin(frames)}

    def coefficients(self, params: Attributes) -> Attributes:
        """Return what multiplies each term in the log density."""
        location, kappa = params["location"], params["concentration"]
        return {
            "count": -kappa - np.log(2 * np.pi * i0e(kappa)),
            "cos": kappa * np.cos(location),
            "sin": kappa * np.sin(location),
        }

    def best(self, name: str, params: Attributes, sums: Attributes) -> Array:
        """Return one copy of a parameter's posterior mode, given the other."""
        tie = self.tie(name)
        own, count = tie.first(params[name]), tie.total(sums["count"])
        if name == "location":
            vectors = params["concentration"] * (sums["cos"] + 1j * sums["sin"])
            best = _wrapped(np.angle(tie.total(vectors)))
        else:
            along, count = tie.total(_resultant(params, sums).real), count + self.alpha
            ends = np.full(own.shape, _LEAST), np.full(own.shape, _MOST)
            best = peak(lambda kappa: along - count * _length(kappa), *ends)
        return np.where(count > LEAST_COUNT, best, own)

    def log_prior(self, params: Attributes) -> float:
        """Return the expected log density of the pseudo-counts."""
        kappa = self.tie("concentration").first(params["concentration"])
        return -self.alpha * float((kappa + np.log(i0e(kappa))).sum())

    def slopes(self, params: Attributes, sums: Attributes) -> Attributes:
        """Differentiate each state's log-likelihood and log prior along `stepped`."""
        kappa, resultant = params["concentration"], _resultant(params, sums)
        count = sums["count"] + self.alpha / self.tie("concentration").n_copies
        return {
            "location": kappa * resultant.imag * self._noise(params),
            "concentration": kappa * (resultant.real - count * _length(kappa)),
        }

    def stepped(self, name: str, params: Attributes, step: Array) -> Array:
        """Turn in units of the noise, or step in the logarithm of the concentration."""
        if name == "location":
            return _wrapped(params[name] + step * self._noise(params))
        return np.minimum(params[name] * np.exp(step), np.maximum(params[name], _MOST))

    def moments(self, params: Attributes, data: Sequences) -> tuple[Array, Array]:
        """Return the circular mean, and the square of the circular deviation."""
        variance = -2 * np.log(_length(params["concentration"]))
        return params["location"][:, None], variance[:, None]

    def tails(self, params: Attributes, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails, from -pi and up to pi."""
        # At the cut itself, one tail would be empty and the residual infinite.
        angles = _wrapped(data.frames)
        angles = np.where(angles == np.pi, np.pi - _LEAST * (1 - uniforms), angles)
        return von_mises_tails(angles, *(params[name][:, None] for name in self.names))

    def draw(
        self,
        params: Attributes,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw one frame from each of `states`."""
        return rng.vonmises(params["location"][states], params["concentration"][states])

    def _noise(self, params: Attributes) -> Array:
        """Return about the standard deviation; the same for copies of a location."""
        return 1 / np.sqrt(1 + self.tie("location").averaged(params["concentration"]))


def _wrapped(angles: Array) -> Array:
    """Return the same directions in (-pi, pi]."""
    return np.asarray(angles - 2 * np.pi * np.ceil(angles / (2 * np.pi) - 0.5))


def _length(concentration: Array) -> Array:
    """Return the length of the mean unit vector."""
    return np.asarray(i1e(concentration) / i0e(concentration))


def _resultant(params: Attributes, sums: Attributes) -> Array:
    """Return the sum of the unit vectors, along the location and across it."""
    return (sums["cos"] + 1j * sums["sin"]) * np.exp(-1j * params["location"])
