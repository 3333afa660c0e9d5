"""What filters and forecasts say of columns of symbols."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.hmm.tracking import holds_symbols
from skdiffusion._core.model import Attributes
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._input.symbols import is_missing


def in_symbols(
    handle: Fitted[Any, Any], result: Attributes, given: Array
) -> Attributes:
    """Put the `given` symbols in the mean, in place of their codes; text has none."""
    alphabets = handle.state.schema.alphabets
    if not alphabets:
        return result
    mean, std = result["mean"].copy(), result["std"].copy()
    for place, column in enumerate(handle.columns.features):
        if column not in alphabets:
            continue
        if alphabets[column].is_numeric:
            values = given[..., column]
            missing = np.vectorize(is_missing, [bool])(values)
            mean[..., place] = np.where(missing, mean[..., place], values)
        else:
            mean[..., place] = std[..., place] = np.nan
    return {**result, "mean": mean, "std": std}


def add_symbols(handle: Fitted[Any, Any], forecasts: list[Bunch]) -> None:
    """Add the probability of each symbol, and the likeliest, to an HMM's forecasts."""
    model, schema = handle.model, handle.state.schema
    if not isinstance(model, HMM):
        return
    table = model.family.symbols(handle.params.emission)
    for bunch in forecasts:
        blank = np.full((len(bunch.mean), schema.n_features), np.nan)
        bunch.update(in_symbols(handle, bunch, blank))
        if table is not None and holds_symbols(table).any():
            places = np.flatnonzero(holds_symbols(table))
            columns = [handle.columns.features[place] for place in places]
            chances = np.tensordot(bunch.probabilities, table[:, places], 1)
            codes = chances.argmax(axis=-1).astype(np.float64)
            bunch.symbols = schema.decode(codes, columns)
            bunch.symbol_probabilities = chances[:, 0] if len(places) == 1 else chances
