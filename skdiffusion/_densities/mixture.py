"""Gaussian mixtures over frames."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import RELATIVE_FLOOR, Mixtures
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.gaussian import diagonal, outer, transpose
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde import pooling
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.density import fitted
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.report import (
    POSITIVE,
    PROBABILITY,
    Estimate,
    rows_of,
    spread_rows,
)
from skdiffusion._input.arguments import (
    check_integer,
    check_option,
    check_probabilities,
    check_values,
)
from skdiffusion._input.columns import Traits
from skdiffusion._input.forms import SequencesLike

# Below this share of the prior's variance, rounding swamps a component's.
_LEAST_FLOOR = 1e-12


@dataclass(repr=False, eq=False)
class _BaseGMM(Emission):
    n_components: int = 1
    _: KW_ONLY
    variance_floor: ArrayLike | None = None
    weights_init: ArrayLike | None = None
    means_init: ArrayLike | None = None
    prior_type: str = "weak"

    _bounds: ClassVar = {"weights": PROBABILITY, "variances": POSITIVE}

    def score_components(self, X: SequencesLike) -> list[Array]:
        """Return each frame's log density under each component.

        {takes_sequences}

        Returns
        -------
        list of ndarray of shape (n_frames, n_components)
            The weights of the components are not included.
        """
        handle = fitted(self)
        data, model, params = handle.read(X), handle.model, handle.params.emission
        scores = [
            params.components(chunk.frames).log_density.T
            for chunk in model.chunks(data)
        ]
        return data.split(np.vstack(scores))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_integer(self.n_components, "n_components", minimum=1)
        check_option(self.prior_type, "prior_type", ("weak", "pooled"))

    def _get_traits(self) -> Traits:
        return Traits(is_pooled=self.prior_type == "pooled")

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Mixtures:
        summary = self._state.summary
        shape = self.n_components, len(summary.scale)
        require_memory(
            n_states * shape[0] * (4000.0 + 8 * shape[1]), f"n_components={shape[0]}"
        )
        form = self.covariance_type if isinstance(self, GMMDensity) else "diag"
        is_diagonal = form == "diag"
        if not is_diagonal:
            require_memory(10.0 * shape[0] * shape[1] ** 2, "Full covariances")
        names = "weights", "means", "variances" if is_diagonal else "covariances"
        check_tied(tied, names)
        given = self._start_values(names)
        start = given.get("covariances")
        if form == "tied" and start is not None and (start != start[0]).any():
            raise ValueError("A tied covariances_init must be a single matrix.")
        return Mixtures(
            n_states,
            self.n_components,
            summary.center,
            summary.scale,
            summary.varies,
            form,
            alpha,
            self._floor(summary),
            given,
            frozen_of(self, names),
            pooling.pseudo_scatter(summary, alpha / (n_states * shape[0]))
            if self.prior_type == "pooled"
            else None,
            within=summary.within,
            reach=summary.reach,
            tied=tied,
        )

    def _floor(self, summary: Summary) -> Array:
        variance = summary.within * summary.scale**2
        if self.variance_floor is None:
            return RELATIVE_FLOOR * variance
        floor = check_values(
            self.variance_floor,
            "variance_floor",
            summary.scale.shape,
            sign="positive",
        )
        return np.maximum(floor, _LEAST_FLOOR * variance)

    def _estimates(self) -> Iterator[Estimate]:
        for estimate in super()._estimates():
            is_only = estimate.path == ("weights_",) and self.n_components == 1
            yield estimate._replace(is_fixed=np.logical_or(estimate.is_fixed, is_only))

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        own = self._get_parameters()
        is_full = "covariances" in own
        noises = own["covariances"] if is_full else map(np.diag, own["variances"])
        for k, covariance in enumerate(noises):
            rows = [
                *rows_of("mean of {}", Estimate((), own["means"][k]), names),
                *spread_rows(covariance, names, is_full),
            ]
            if self.n_components > 1:
                weight = Estimate(("weight",), own["weights"][k], PROBABILITY)
                rows = [row.under(f"component {k}") for row in (weight, *rows)]
            yield from rows

    def _set_parameters(self, attributes: Attributes) -> None:
        super()._set_parameters(attributes)
        self.variance_floor_ = self._floor(self._state.summary)

    def _check_parameter(self, name: str, value: object, label: str) -> Array:
        shape = self.n_components, self.n_features_in_
        if name == "weights":
            return check_probabilities(value, label, shape[:1])
        if name == "covariances":
            return check_covariances(value, label, (*shape, shape[1]))
        sign = "positive" if name == "variances" else None
        return check_values(value, label, shape, sign=sign)


@dataclass(kw_only=True, repr=False, eq=False)
class DiagonalGMMDensity(_BaseGMM):
    """Independent frames from a mixture of Gaussians with diagonal covariances.

    Training starts from k-means.

    Parameters
    ----------
    n_components : int, default=1
        The number of Gaussians.
    variance_floor : float or array-like of shape (n_features,), default=None
        The least variance, in the data's units. None means a millionth of the
        prior's variance. A floor below 1e-12 of that variance is raised to it.
    weights_init : array-like of shape (n_components,), default=None
        Start values.
    means_init, variances_init : array-like of shape (n_components, n_features), \
default=None
        Start values, in the data's units.
    prior_type : {"weak", "pooled"}, default="weak"
        "pooled" is for classifying from few sequences. It centres a strong prior on
        the scatter of all of a bank's classes about their mean paths.
    frozen : collection of {"weights", "means", "variances"}, default=()
        The parameters that keep their start values.
    alpha : float, default=None
        The pseudo-count of frames that each component gets. They are as wide as the
        data without its outliers, and narrower where its levels lie far apart. None
        means an enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "viterbi" gives each frame to its best component alone.
    {training_parameters}

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        The probability of each component.
    means_, variances_ : ndarray of shape (n_components, n_features)
        In the data's units.
    variance_floor_ : ndarray of shape (n_features,)
        The floor that was used.
    {training_attributes}

    See Also
    --------
    GMMDensity : With correlated features.

    Examples
    --------
    >>> from skdiffusion import DiagonalGMMDensity
    >>> X = [[[0.0], [0.2], [9.8]], [[10.0], [0.1]]]
    >>> model = DiagonalGMMDensity(2, alpha=0, random_state=0).fit(X)
    >>> sorted(model.means_.round(1).ravel().tolist())
    [0.1, 9.9]
    """

    variances_init: ArrayLike | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class GMMDensity(_BaseGMM):
    """Independent frames from a mixture of Gaussians with full covariances.

    Training starts from k-means.

    Parameters
    ----------
    n_components : int, default=1
        The number of Gaussians.
    covariance_type : {"full", "tied"}, default="full"
        "tied" shares one covariance among all components and, as an HMM's emission,
        among all states.
    variance_floor : float or array-like of shape (n_features,), default=None
        In the data's units. Each covariance exceeds this diagonal matrix in every
        direction. None means a millionth of the prior's variance. A floor below
        1e-12 of that variance is raised to it.
    weights_init : array-like of shape (n_components,), default=None
        Start values.
    means_init : array-like of shape (n_components, n_features), default=None
        Start values, in the data's units.
    covariances_init : array-like of shape ([n_components,] n_features, n_features), \
default=None
        Start values, in the data's units.
    prior_type : {"weak", "pooled"}, default="weak"
        "pooled" is for classifying from few sequences. It centres a strong prior on
        the scatter of all of a bank's classes about their mean paths.
    frozen : collection of {"weights", "means", "covariances"}, default=()
        The parameters that keep their start values.
    alpha : float, default=None
        The pseudo-count of frames that each component gets. They are uncorrelated,
        as wide as the data without its outliers, and narrower where its levels lie far
        apart. None means an enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "viterbi" gives each frame to its best component alone.
    {training_parameters}

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        The probability of each component.
    means_ : ndarray of shape (n_components, n_features)
        In the data's units.
    covariances_ : ndarray of shape (n_components, n_features, n_features)
        In the data's units; all equal if tied.
    variance_floor_ : ndarray of shape (n_features,)
        The floor that was used.
    {training_attributes}

    See Also
    --------
    DiagonalGMMDensity : With independent features.
    """

    covariance_type: str = "full"
    covariances_init: ArrayLike | None = None

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.covariance_type == "diag":
            raise ValueError('For covariance_type="diag", use DiagonalGMMDensity.')
        check_option(self.covariance_type, "covariance_type", ("full", "tied"))


def check_covariances(value: object, name: str, shape: tuple[int, ...]) -> Array:
    """Judge the correlations, since the features' scales may be far apart."""
    matrices = check_values(value, name, shape)
    variances = diagonal(matrices)
    if (variances > 0).all():
        correlations = matrices / outer(np.sqrt(variances), np.sqrt(variances))
        asymmetry = np.abs(correlations - transpose(correlations)).max()
        if asymmetry < 1e-6 and np.linalg.eigvalsh(correlations).min() > 0:
            return matrices
    raise ValueError(f"{name} must be symmetric and positive definite.")
