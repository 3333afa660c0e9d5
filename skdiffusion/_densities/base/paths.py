"""The quantiles and the sample paths of forecasts.

Both rest on one mechanism: the latent state at the last frame is drawn from the filter,
and the model is simulated onwards.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm import model as hmm
from skdiffusion._core.network import model as network
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._input.arguments import Seed, check_values

_QUANTILE_PATHS = 4000  # the edge of a 95% band is then right to 4% of a deviation


def check_levels(quantiles: ArrayLike) -> Array:
    """Return the levels of quantiles as a flat array."""
    levels = check_values(quantiles, "quantiles", (np.size(quantiles),))
    if not (levels.size and (levels > 0).all() and (levels < 1).all()):
        raise ValueError("quantiles must be one or more levels between 0 and 1.")
    return levels


def add_quantiles(
    handle: Fitted[Any, Any],
    data: Sequences,
    forecasts: list[Bunch],
    levels: Array,
) -> None:
    """Add ``quantiles`` to the forecasts of the blank frames that end the sequences."""
    model, horizon = handle.model, len(forecasts[0].mean)
    if _is_gaussian(model):
        for bunch in forecasts:
            bunch.quantiles = bunch.mean + ndtri(levels)[:, None, None] * bunch.std
        return

    def simulate(one: Sequences) -> Array:
        rng = np.random.default_rng(handle.state.seed)
        paths = _draw(handle, one, horizon, _QUANTILE_PATHS, rng)
        # Without interpolation, the quantile of a count or a symbol is one itself.
        return np.quantile(paths, levels, axis=0, method="inverted_cdf")

    for bunch, values in zip(forecasts, _each(handle, simulate, data), strict=True):
        bunch.quantiles = handle.state.schema.decode(values, handle.columns.features)


def add_samples(
    handle: Fitted[Any, Any],
    data: Sequences,
    forecasts: list[Bunch],
    n_samples: int,
    random_state: Seed,
) -> None:
    """Add ``samples`` to the forecasts of the blank frames that end the sequences."""
    seed = int(handle.rng(random_state).integers(2**63))
    horizon = len(forecasts[0].mean)

    def simulate(one: Sequences) -> Array:
        # Different pasts get independent noise, whatever their places in X.
        past = np.nan_to_num(one.frames[:-horizon])
        rng = np.random.default_rng([seed, zlib.crc32(past.tobytes())])
        return _draw(handle, one, horizon, n_samples, rng)

    for bunch, values in zip(forecasts, _each(handle, simulate, data), strict=True):
        bunch.samples = handle.state.schema.decode(values, handle.columns.features)


def _is_gaussian(model: object) -> bool:
    """Tell whether the mean and the deviation of a forecast say all about an entry."""
    if not isinstance(model, network.Network):
        return False
    return model.settings.is_linear and not model.settings.has_state_dispersion


def _draw(
    handle: Fitted[Any, Any],
    one: Sequences,
    horizon: int,
    n_paths: int,
    rng: np.random.Generator,
) -> Array:
    model, params = handle.model, handle.params
    if isinstance(model, network.Network):
        return network.sample_ahead(model, params, one, horizon, n_paths, rng)
    return hmm.sample_ahead(model, params, one, horizon, n_paths, rng)


def _each(
    handle: Fitted[Any, Any], function: Callable[[Sequences], Array], data: Sequences
) -> Iterable[Array]:
    singles = handle.separate(data).chunks(1)
    return map_threads(function, singles, handle.blueprint.density.n_jobs)
