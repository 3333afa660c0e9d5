"""Frames that are counts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from numpy.typing import ArrayLike
from sklearn.utils import Tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.poisson import Poissons
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.emission import (
    Emission,
    check_tied,
    check_whole_numbers,
)
from skdiffusion._densities.base.report import POSITIVE
from skdiffusion._input.arguments import check_values
from skdiffusion._input.columns import Traits, unscaled

_LARGEST_COUNT = 2.0**53  # beyond it, floats skip whole numbers
_check_counts = partial(
    check_whole_numbers,
    _LARGEST_COUNT,
    "Values too large to be counts",
    "PoissonDensity takes counts 0, 1, 2 and so on, and NaN for a missing one.",
)


@dataclass(kw_only=True, repr=False, eq=False)
class PoissonDensity(Emission):
    """Independent frames of counts, with one Poisson rate for each column.

    Parameters
    ----------
    rates_init : float or array-like of shape (n_features,), default=None
        Start values.
    frozen : collection of {"rates"}, default=()
        Whether the rates keep their start values.
    alpha : float, default=None
        The pseudo-count of events that each rate gets. They come at the mean rate
        of all the data, or at one a frame if that is more. None means an enclosing
        HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two both count.
    {training_parameters}

    Attributes
    ----------
    rates_ : ndarray of shape (n_features,)
        The mean count in a frame.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import PoissonDensity
    >>> PoissonDensity(alpha=0).fit([[[0], [3], [1]], [[2]]]).rates_
    array([1.5])
    """

    rates_init: ArrayLike | None = None

    _bounds: ClassVar = {"rates": POSITIVE}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True  # scikit-learn's one tag for whole numbers
        tags.input_tags.positive_only = True
        return tags

    def _get_traits(self) -> Traits:
        return Traits(columns=partial(unscaled, [_check_counts]))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Poissons:
        check_tied(tied, ("rates",))
        given = self._start_values(["rates"]).get("rates")
        center = self._state.summary.center
        frozen = bool(frozen_of(self, ("rates",)))
        tie = Tie(n_states if tied else 1)
        return Poissons(n_states, center, alpha, given, frozen, tie)

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        return check_values(value, label, (self.n_features_in_,), sign="non-negative")
