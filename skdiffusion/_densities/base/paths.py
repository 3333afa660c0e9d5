"""The quantiles and the sample paths of forecasts.

Both rest on one method of the core model, which draws its latent state at the last
frame from the filter, and simulates onwards.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._input.arguments import Seed, check_values

_QUANTILE_PATHS = 4000  # the edge of a 95% band is then right to 4% of a deviation


class Forecaster(Model[Params], Protocol[Params]):
    """A model that can continue a sequence."""

    @property
    def has_gaussian_forecasts(self) -> bool:
        """Whether the mean and the deviation of `forecast` say all about an entry."""

    def sample_ahead(
        self,
        params: Params,
        data: Sequences,
        horizon: int,
        n_paths: int,
        rng: np.random.Generator,
    ) -> Array:
        """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""


def check_levels(quantiles: ArrayLike) -> Array:
    """Return the levels of quantiles as a flat array."""
    levels = check_values(quantiles, "quantiles", (np.size(quantiles),))
    if not (levels.size and (levels > 0).all() and (levels < 1).all()):
        raise ValueError("quantiles must be one or more levels between 0 and 1.")
    return levels


def add_quantiles(
    handle: Fitted[Forecaster[Any], Any],
    data: Sequences,
    forecasts: list[Bunch],
    levels: Array,
) -> None:
    """Add ``quantiles`` to the forecasts of the blank frames that end the sequences."""
    model, horizon = handle.model, len(forecasts[0].mean)
    if model.has_gaussian_forecasts:
        for bunch in forecasts:
            bunch.quantiles = bunch.mean + ndtri(levels)[:, None, None] * bunch.std
        return

    def simulate(one: Sequences) -> Array:
        rng = np.random.default_rng(handle.state.seed)
        paths = model.sample_ahead(handle.params, one, horizon, _QUANTILE_PATHS, rng)
        # Without interpolation, the quantile of a count or a symbol is one itself.
        return np.quantile(paths, levels, axis=0, method="inverted_cdf")

    for bunch, values in zip(forecasts, _each(handle, simulate, data), strict=True):
        bunch.quantiles = values


def add_samples(
    handle: Fitted[Forecaster[Any], Any],
    data: Sequences,
    forecasts: list[Bunch],
    n_samples: int,
    random_state: Seed,
) -> None:
    """Add ``samples`` to the forecasts of the blank frames that end the sequences."""
    seed, horizon = handle.rng(random_state).integers(2**63), len(forecasts[0].mean)

    def simulate(one: Sequences) -> Array:
        # Different pasts get independent noise, whatever their places in X.
        past = np.nan_to_num(one.frames[:-horizon])
        rng = np.random.default_rng([seed, zlib.crc32(past.tobytes())])
        return handle.model.sample_ahead(handle.params, one, horizon, n_samples, rng)

    for bunch, values in zip(forecasts, _each(handle, simulate, data), strict=True):
        bunch.samples = values


def _each(
    handle: Fitted[Any, Any], function: Callable[[Sequences], Array], data: Sequences
) -> Iterable[Array]:
    singles = handle.separate(data).chunks(1)
    return map_threads(function, singles, handle.blueprint.density.n_jobs)
