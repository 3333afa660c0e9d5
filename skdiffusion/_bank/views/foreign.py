"""Members of a bank that come from another library.

A member takes a list of sequences or, as scikit-learn's densities do, a table of
frames, which then count as independent. No tag tells the two apart, so one that refuses
the list is offered the table.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from skdiffusion._core.arrays import Array
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import sequences_in, stack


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

    def fit(samples: Any, counts: Array | None) -> BaseEstimator:
        new = clone(template, safe=False) if member is None else copy.deepcopy(member)
        options = {} if counts is None else {"sample_weight": counts}
        (new.fit if member is None else new.partial_fit)(samples, **options)
        return new

    def fit_frames(table: Any, data: Sequences) -> BaseEstimator:
        new = fit(table, None if weights is None else data.per_frame(weights))
        _require_table(new, data)
        return new

    return _either(template, X, lambda: fit(X, weights), fit_frames), False


def subset(X: Any, data: Sequences) -> Any:
    """Return some sequences of X; tables and pandas objects stay what they are."""
    if (items := sequences_in(X)) is None:
        return X.iloc[data.ids] if hasattr(X, "iloc") else data.frames
    return [
        items[index] if hasattr(items[index], "iloc") else frames
        for index, frames in zip(data.ids, data.split(data.frames), strict=True)
    ]


def score(member: BaseEstimator, X: Any, data: Sequences) -> Array:
    """Return the member's log density of each sequence."""

    def scores(samples: Any) -> Array:
        result = np.asarray(member.score_samples(samples), dtype=np.float64)
        if result.shape != (len(samples),) or not (result < np.inf).all():
            raise ValueError(
                f"{type(member).__name__}.score_samples must return one log density "
                "for each sequence, and neither NaN nor infinity."
            )
        return result

    def score_frames(table: Any, data: Sequences) -> Array:
        _require_table(member, data)
        return data.sum(scores(table))

    X = subset(X, data)
    return np.asarray(_either(member, X, lambda: scores(X), score_frames))


def _either(
    member: BaseEstimator,
    X: Any,
    on_sequences: Callable[[], Any],
    on_frames: Callable[[Any, Sequences], Any],
) -> Any:
    """Call the first function or, if the member refuses the sequences, the second."""
    try:
        return on_sequences()
    except (TypeError, ValueError) as error:
        if not isinstance(X, list):
            raise
        refusal = error
    data = stack(X)
    table = data.frames
    if is_pandas(X[0]) and X[0].ndim == 2:  # A member may pick columns by name.
        table = type(X[0])(table, columns=X[0].columns)
    try:
        return on_frames(table, data)
    except Exception as error:
        raise ValueError(
            "A member must take a list of sequences, or a table of frames as "
            f"scikit-learn's densities do. {type(member).__name__} failed on the list "
            f"({refusal}) and on the table ({error})."
        ) from refusal


def _require_table(member: BaseEstimator, data: Sequences) -> None:
    """Refuse a member of sequences that has taken each frame for one."""
    if getattr(member, "n_features_in_", None) != data.n_features:
        raise ValueError(f"its n_features_in_ is not {data.n_features}")
