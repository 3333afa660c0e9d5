"""Frames that are counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.poisson import Poissons
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.ties import Tie
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import with_training_docs
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.hooks import Traits, frozen_of
from skdiffusion._input.arguments import check_values

_LARGEST_COUNT = 2.0**53  # beyond it, floats skip whole numbers


@with_training_docs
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True  # scikit-learn's one tag for whole numbers
        tags.input_tags.positive_only = True
        return tags

    def _get_traits(self) -> Traits:
        return Traits(has_scale=False, check_frames=_check_frames)

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Poissons:
        check_tied(tied, ("rates",))
        given, center = self.rates_init, self._state.summary.center
        if given is not None:
            given = _check_rates(given, "rates_init", len(center))
        frozen = bool(frozen_of(self, ("rates",)))
        tie = Tie(n_states if tied else 1)
        return Poissons(n_states, center, alpha, given, frozen, tie)

    def _get_parameters(self) -> Attributes:
        rates = super()._get_parameters()["rates"]
        return {"rates": _check_rates(rates, "rates_", self.n_features_in_)}


def _check_frames(data: Sequences, training: bool) -> None:
    list(data.map(_check_counts))


def _check_rates(value: object, name: str, n_features: int) -> Array:
    return check_values(value, name, (n_features,), sign="non-negative")


def _check_counts(data: Sequences) -> None:
    counts = data.frames
    for wrong, problem in (
        (counts < 0, "Negative values in data"),
        (counts > np.floor(counts), "Fractional values in data"),
        (counts > _LARGEST_COUNT, "Values too large to be counts"),
    ):
        if wrong.any():
            sequence = data.id_of_frame(int(wrong.any(axis=1).argmax()))
            raise ValueError(
                f"{problem}: sequence {sequence} holds {float(counts[wrong][0])}. "
                "PoissonDensity takes counts 0, 1, 2 and so on, and NaN for a missing "
                "one."
            )
