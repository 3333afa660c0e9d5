"""Frames that are lengths, durations or amounts: positive, or exactly zero.

    p(x) = zero_probability if x = 0, else (1 - zero_probability) gamma(x; mean, shape)

with ``shape = (mean / std)**2``. The prior bears on the shape and leaves the mean free,
so it suits any units and states of very different sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, expit, gammaln, logit, xlogy
from sklearn.utils import Tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.components import LEAST_COUNT
from skdiffusion._core.emissions.independent import Independent, peak
from skdiffusion._core.emissions.residuals import gamma_tails
from skdiffusion._core.model import Attributes, Before
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.report import POSITIVE, PROBABILITY
from skdiffusion._input.arguments import check_values
from skdiffusion._input.columns import Traits, unscaled

_ZERO = "zero_probability"
_NARROWEST, _WIDEST = 1e-4, 1e3  # std / mean; when narrower, scores lose their digits
_UNSEEN_ZERO = 1e-6  # the chance of a zero in a column that has no mass there
_MARGIN = 1e-12  # of a learned mass from 0 and 1, which EM could not leave


@dataclass(kw_only=True, repr=False, eq=False)
class GammaDensity(Emission):
    """Independent frames of positive values, with a gamma distribution a column.

    A column that has zeros in training also gets a probability of exactly zero.

    Parameters
    ----------
    mean_init, std_init, zero_probability_init : float or array-like of shape \
(n_features,), default=None
        Start values.
    frozen : collection of {"mean", "std", "zero_probability"}, default=()
        The parameters that keep their start values.
    alpha : float, default=None
        The pseudo-count of frames that lie about `mean_` with the relative spread of
        all the data, and of zeros in a column that has some. None means an enclosing
        HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two are the same.
    {training_parameters}

    Attributes
    ----------
    mean_, std_ : ndarray of shape (n_features,)
        The mean and the standard deviation of the positive values. `std_` is learned
        down to a ten-thousandth of `mean_`.
    zero_probability_ : ndarray of shape (n_features,)
        It is 0, and no parameter, in a column that has had no zero. A new zero there
        is scored as one chance in a million, and so says nothing of an HMM's state.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import GammaDensity
    >>> model = GammaDensity(alpha=0).fit([[[0.0], [1.0], [2.0], [6.0]]])
    >>> model.mean_, model.zero_probability_
    (array([3.]), array([0.25]))
    """

    mean_init: ArrayLike | None = None
    std_init: ArrayLike | None = None
    zero_probability_init: ArrayLike | None = None

    _bounds: ClassVar = {"mean": POSITIVE, "std": POSITIVE, _ZERO: PROBABILITY}
    _optional = (_ZERO,)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _get_traits(self) -> Traits:
        return Traits(columns=partial(unscaled, [_check_sign]))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Gammas:
        check_tied(tied, Gammas.names)
        given, frozen = self._start_values(Gammas.names), frozen_of(self, Gammas.names)
        summary = self._state.summary
        mean = np.where(summary.center > 0, summary.center, 1.0)
        # A constant column is as narrow in every state, and so favours none.
        spread = summary.varies * summary.scale * summary.within**0.5 / mean
        usual = mean, spread.clip(_NARROWEST, _WIDEST) ** -2
        return Gammas(n_states, len(mean), alpha, given, frozen, tied, *usual)

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        sign = "non-negative" if name == _ZERO else "positive"
        values = check_values(value, label, (self.n_features_in_,), sign=sign)
        if name == _ZERO and (values >= 1).any():
            raise ValueError(f"{label} must be below one.")
        return values


def _check_sign(data: Sequences) -> None:
    wrong = data.frames < 0
    if wrong.any():
        sequence = data.id_of_frame(int(wrong.any(axis=1).argmax()))
        raise ValueError(
            f"Negative values in data: sequence {sequence} holds "
            f"{data.frames[wrong][0]:g}. GammaDensity takes values of zero or more, "
            "and NaN for a missing one."
        )


@dataclass(frozen=True)
class Gammas(Independent):
    """The family; `usual_mean` and `usual_shape` are those of all the data."""

    usual_mean: Array
    usual_shape: Array
    names = "mean", "std", _ZERO

    def neutral(self, frames: Array) -> Attributes:
        """Return the centre of the prior."""
        mean, zero = self.usual_mean, 0.5 * (frames == 0).any(axis=0)
        return {"mean": mean, "std": mean / np.sqrt(self.usual_shape), _ZERO: zero}

    def terms(self, frames: Array) -> Attributes:
        """Tell zeros from positive values, and take those and their logarithms."""
        is_zero = frames == 0
        logs = np.log(frames + is_zero)
        return {"zeros": is_zero, "count": ~is_zero, "sum": frames, "logs": logs}

    def coefficients(self, params: Attributes) -> Attributes:
        """Return what multiplies each term in the log density."""
        shape, zero = _shape(params), params[_ZERO]
        rate = shape / params["mean"]
        count = np.log1p(-zero) + shape * np.log(rate) - gammaln(shape)
        zeros = np.log(_chance_of_zero(params))
        return {"zeros": zeros, "count": count, "sum": -rate, "logs": shape - 1}

    def best(self, name: str, params: Attributes, sums: Attributes) -> Array:
        """Return one copy of a parameter's posterior mode, given the others."""
        tie, count = self.tie(name), sums["count"]
        own = tie.first(params[name])
        if name == _ZERO:
            has_mass = (params[_ZERO] + sums["zeros"] > 0).any(axis=0)
            zeros = tie.total(sums["zeros"]) + self.alpha
            total = zeros + tie.total(count) + self.alpha
            best = np.divide(zeros, total, out=own.copy(), where=total > LEAST_COUNT)
            return np.asarray(has_mass * best.clip(_MARGIN, 1 - _MARGIN))
        has_frames = tie.total(count) > LEAST_COUNT
        if name == "mean" and not {"mean", "std"} & (self.frozen | self.tied):
            # The average is best under every shape, and the std comes next.
            return np.divide(sums["sum"], count, out=own.copy(), where=has_frames)

        def slope(values: Array) -> Array:
            return tie.total(self._log_slopes(params | {name: values}, sums)[name])

        other = params["std" if name == "mean" else "mean"]
        other = tie.first(tie.averaged(other))
        best = peak(slope, _NARROWEST * other, _WIDEST * other)
        return np.where(has_frames | (name == "std" and self.alpha > 0), best, own)

    def log_prior(self, params: Attributes) -> float:
        """Return the expected log density of the pseudo-counts."""
        shape, zero = _shape(params), self.tie(_ZERO).first(params[_ZERO])
        frames = shape * (np.log(shape) - 1 - _gap(self.usual_shape)) - gammaln(shape)
        zeros = xlogy(zero > 0, zero * (1 - zero))
        return self.alpha * float(frames.sum() + zeros.sum())

    def slopes(self, params: Attributes, sums: Attributes) -> Attributes:
        """Differentiate each state's log-likelihood and log prior along `stepped`."""
        slopes, zero = self._log_slopes(params, sums), params[_ZERO]
        prior = self.alpha / self.tie(_ZERO).n_copies
        by_logit = (sums["zeros"] + prior) * (1 - zero) - (sums["count"] + prior) * zero
        by_mean = slopes["mean"] / np.sqrt(1 + self.usual_shape)
        return slopes | {"mean": by_mean, _ZERO: by_logit * (zero > 0)}

    def stepped(self, name: str, params: Attributes, step: Array) -> Array:
        """Step in a logit or a logarithm; that of the mean, in units of the noise."""
        if name == _ZERO:
            return np.minimum(expit(logit(params[name]) + step), 1 - _MARGIN)
        if name == "mean":
            return params[name] * np.exp(step / np.sqrt(1 + self.usual_shape))
        least = _NARROWEST * self.tie(name).averaged(params["mean"])
        return np.maximum(params[name] * np.exp(step), np.minimum(least, params[name]))

    def n_parameters(self, params: Attributes) -> int:
        """Count the parameters that are learned; a mass that is absent is none."""
        absent = (self.tie(_ZERO).first(params[_ZERO]) == 0).sum()
        return super().n_parameters(params) - int(absent) * (_ZERO not in self.frozen)

    def moments(self, params: Attributes, data: Sequences) -> tuple[Array, Array]:
        """Return the mean and the variance, zeros included."""
        mean, std, zero = (params[name][:, None] for name in self.names)
        return (1 - zero) * mean, (1 - zero) * (std**2 + zero * mean**2)

    def tails(self, params: Attributes, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails; a zero lies anywhere within its mass."""
        own = {name: values[:, None] for name, values in params.items()}
        shape, zero = _shape(own), own[_ZERO]
        tails = gamma_tails(data.frames * shape / own["mean"], shape) + np.log1p(-zero)
        tails[0] = np.logaddexp(tails[0], np.log(zero))
        below = uniforms * _chance_of_zero(own)
        return np.where(data.frames == 0, np.log([below, 1 - below]), tails)

    def draw(
        self,
        params: Attributes,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Draw one frame from each of `states`."""
        shape = _shape(params)[states]
        values = rng.gamma(shape, params["mean"][states] / shape)
        return np.where(rng.random(shape.shape) < params[_ZERO][states], 0.0, values)

    def _log_slopes(self, params: Attributes, sums: Attributes) -> Attributes:
        """Differentiate for the logarithms of the mean and of the std."""
        mean, shape, count = params["mean"], _shape(params), sums["count"]
        excess = sums["sum"] / mean - count
        spread = excess - sums["logs"] + count * np.log(mean)
        spread = spread + self.alpha * _gap(self.usual_shape)
        by_std = 2 * shape * (spread - (count + self.alpha) * _gap(shape))
        return {"mean": shape * excess - by_std, "std": by_std}


def _shape(params: Attributes) -> Array:
    return (params["mean"] / params["std"]) ** 2


def _gap(shape: Array) -> Array:
    """Return the logarithm of the mean, less the mean of the logarithm."""
    return np.asarray(np.log(shape) - digamma(shape))


def _chance_of_zero(params: Attributes) -> Array:
    return np.where(params[_ZERO] > 0, params[_ZERO], _UNSEEN_ZERO)
