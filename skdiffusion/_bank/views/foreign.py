"""Members of a bank that come from another library."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.forms import is_table, sequences_in


def learn(
    template: BaseEstimator,
    member: BaseEstimator | None,
    X: Any,
    weights: Array | None,
    past_weight: float | None,
) -> tuple[BaseEstimator | None, bool]:
    """Return a new or updated member, and False: it gives its own warnings."""
    if past_weight not in (None, 1.0):
        raise ValueError("past_weight needs members that are this library's densities.")
    if weights is not None and not has_fit_parameter(template, "sample_weight"):
        raise ValueError(f"{type(template).__name__}.fit takes no sample_weight.")
    if len(X) == 0:
        return member, False
    result = clone(template, safe=False) if member is None else copy.deepcopy(member)
    options = {} if weights is None else {"sample_weight": weights}
    (result.fit if member is None else result.partial_fit)(X, **options)
    return result, False


def subset(X: Any, data: Sequences) -> Any:
    """Return some sequences of X; tables and pandas objects stay what they are."""
    if is_table(X):
        return X.iloc[data.ids] if hasattr(X, "iloc") else data.frames
    items = sequences_in(X)
    return [
        items[index] if hasattr(items[index], "iloc") else frames
        for index, frames in zip(data.ids, data.split(data.frames), strict=True)
    ]


def score(member: BaseEstimator, X: Any, data: Sequences) -> Array:
    """Return the member's log density of each sequence."""
    result = np.asarray(member.score_samples(subset(X, data)), dtype=np.float64)
    if result.shape != (len(data),) or not (result < np.inf).all():
        raise ValueError(
            f"{type(member).__name__}.score_samples must return one log density for "
            "each sequence, and neither NaN nor infinity."
        )
    return result
