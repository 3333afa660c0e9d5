"""Frames with heavy tails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.student import DF_GRID, Students
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.report import Estimate, rows_of, spread_rows
from skdiffusion._densities.mixture import check_covariances
from skdiffusion._input.arguments import check_option, check_values

_NAMES = ("location", "shape", "df")
_CORE_SHARE = 0.25  # of a Gaussian prior's width, which heavy tails still inflate
_LARGEST_DF = 1e6  # beyond it, the normalising term loses its digits


@dataclass(kw_only=True, repr=False, eq=False)
class StudentTDensity(Emission):
    """Independent frames from a multivariate Student's t distribution.

    It is ``scipy.stats.multivariate_t(location_, shape_, df_)``. Its tails are heavier
    than a Gaussian's, so outliers hardly move it. All columns share them: an outlier is
    a whole frame. For columns with tails of their own, see `ColumnDensity`.

    Parameters
    ----------
    covariance_type : {"diag", "full"}, default="diag"
        The form of the scale matrix.
    location_init : array-like of shape (n_features,), default=None
        Start values, in the data's units. None means the medians.
    shape_init : array-like of shape (n_features,) or (n_features, n_features), \
default=None
        Start values, in the data's units squared.
    df_init : float, default=None
        The degrees of freedom to start from. None means 4.
    frozen : collection of {"location", "shape", "df"}, default=()
        The parameters that keep their start values.
    alpha : float, default=None
        The pseudo-count of frames that the scale matrix gets, with a robust spread
        of the data and no correlation. None means an enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two are the same.
    {training_parameters}

    Attributes
    ----------
    location_ : ndarray of shape (n_features,)
        The centre, which is the mean if `df_` is above 1.
    shape_ : ndarray of shape (n_features,) or (n_features, n_features)
        The scale matrix, or its diagonal. The covariance is ``df_ / (df_ - 2)`` times
        this, and infinite if `df_` is 2 or less.
    df_ : ndarray of shape ()
        The degrees of freedom. They are learned between 0.5 and 500: 1 is Cauchy's
        distribution, and 500 as good as a Gaussian.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import StudentTDensity
    >>> X = [[[0.8], [1.0], [1.2], [0.9], [1.1], [1000.0]]]
    >>> StudentTDensity().fit(X).location_.round(1)
    array([1.])
    """

    covariance_type: str = "diag"
    location_init: ArrayLike | None = None
    shape_init: ArrayLike | None = None
    df_init: float | None = None

    _bounds: ClassVar = {"df": (DF_GRID.low, DF_GRID.high)}

    @property
    def _is_diagonal(self) -> bool:
        return self.covariance_type == "diag"

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_option(self.covariance_type, "covariance_type", ("diag", "full"))

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Students:
        check_tied(tied, _NAMES)
        summary = self._state.summary
        n = len(summary.scale)
        size = n if self._is_diagonal else n**2
        require_memory(8.0 * n_states * DF_GRID.n_nodes * size, "The scale matrices")
        return Students(
            n_states,
            summary.center,
            summary.scale * summary.within**0.5 * _CORE_SHARE,
            summary.varies,
            self._is_diagonal,
            alpha,
            self._start_values(_NAMES),
            frozen_of(self, _NAMES),
            tied,
        )

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        location, shape, df = self._estimates()
        matrix = np.diag(shape.values) if self._is_diagonal else np.array(shape.values)
        yield from rows_of("location of {}", location, names)
        yield from spread_rows(matrix, names, not self._is_diagonal, "scale")
        yield from rows_of("degrees of freedom", df)

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        n = self.n_features_in_
        if name == "location":
            return check_values(value, label, (n,))
        if name == "shape" and self._is_diagonal:
            return check_values(value, label, (n,), sign="positive")
        if name == "shape":
            return check_covariances(value, label, (n, n))
        df = check_values(value, label, (), sign="positive")
        is_frozen = "df" in frozen_of(self, _NAMES)
        if not (df <= _LARGEST_DF if is_frozen else DF_GRID.low <= df <= DF_GRID.high):
            raise ValueError(
                f"{label} must be from {DF_GRID.low:g} to {DF_GRID.high:g} or, if it "
                f"is frozen, at most {_LARGEST_DF:g}; got {df:g}."
            )
        return df
