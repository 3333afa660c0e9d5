"""Reading the arguments that all densities share, and the record of those of a fit.

Fitted attributes are read with the arguments, so most changes would make them another
model, in silence. A fit therefore records its arguments, those of inner densities as
``name__argument``, and later calls compare them.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterator
from dataclasses import fields
from functools import cache

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.base import BaseEstimator

from skdiffusion._input.arguments import check_number, check_option
from skdiffusion._training.loop import TrainingSettings

DEFAULT_ALPHA = 0.1

Record = dict[str, object]
"""For each argument, plain data that is equal only if its values are."""

# These say how to train or to infer, or at what rate data comes, and not what the model
# is. `frozen` does: it sets the number of parameters and the origin of a network.
_FREE = {field.name for field in fields(TrainingSettings)} - {"frozen"} | {
    "dt",
    "inference",
    "init",
    "measurement_noise",  # which `measurement_std_` must agree with, or it is refused
    "n_particles",
    "n_tracking_particles",
    "resample",
}
# Under another value of these, the fitted attributes are not even a start for training.
_STRUCTURE = {
    "activation",
    "activation_gain",
    "activation_offset",
    "clock",
    "densities",
    "emission",
    "horizon",
    "input_columns",
    "input_function",
    "n_categories",
    "n_components",
    "n_fast_units",
    "n_hidden",
    "n_lags",
    "n_states",
    "prior_type",
    "standardize",
    "state_column",
    "state_dispersion",
    "transition_columns",
}
_CONSTRAINTS = "frozen", "tied"  # which only restrict the M-step
_SCALARS = type(None), bool, int, float, str


def alpha_of(density: TrainingSettings, inherited: float = DEFAULT_ALPHA) -> float:
    """Return the strength of the prior."""
    if density.alpha is None:
        return inherited
    check_number(density.alpha, "alpha")
    return float(density.alpha)


def frozen_of(density: TrainingSettings, names: tuple[str, ...]) -> frozenset[str]:
    """Return those of the `names` that are frozen, and refuse any other."""
    given = density.frozen
    frozen = [given] if isinstance(given, str) else given or ()
    for name in frozen:
        check_option(name, "Each name in frozen", names)
    return frozenset(frozen)


def record(density: object) -> Record:
    """Return the record of the arguments that define a density."""
    return {name: fingerprint(value) for name, value in _arguments(density)}


def changes(density: object, fitted: Record) -> list[str]:
    """Return the names of the arguments that differ from the record of a fit."""
    now = record(density)
    names = [
        name
        for name, value in fitted.items()
        if name in now and not (now[name] is value or now[name] == value)
    ]
    # A density that has been replaced stands for all its own arguments.
    replaced = tuple(f"{name}__" for name in names if is_structure(name))
    return [name for name in names if not name.startswith(replaced)]


def is_structure(name: str) -> bool:
    """Tell whether the fitted attributes are never a start under another value."""
    return name.rpartition("__")[2] in _STRUCTURE


def is_constraint(name: str) -> bool:
    """Tell whether another value leaves the meaning of the statistics as it is."""
    return name.rpartition("__")[2] in _CONSTRAINTS


def refuse_changes(density: object, names: list[str]) -> None:
    """Raise if any arguments are named, as those that a density must not change."""
    if names:
        changed = " and ".join(f"{name} has changed" for name in names)
        raise ValueError(
            f"{changed} since the fit, so the fitted attributes no longer describe "
            f"this {type(density).__name__}. Set it back, or fit again; to fit afresh, "
            "warm_start must be False."
        )


def fingerprint(value: object) -> object:
    """Reduce a value to plain data; a function, or any other object, stays itself."""
    if type(value) in _SCALARS:
        return value if value == value else "nan"
    if isinstance(value, BaseEstimator):
        return type(value).__name__
    if isinstance(value, list | tuple):
        return list(map(fingerprint, value))
    if isinstance(value, set | frozenset | dict):
        entries = value.items() if isinstance(value, dict) else value
        return sorted(map(fingerprint, entries), key=repr)
    if not is_array(value):
        return value
    values = np.asarray(csr_array(value).toarray() if issparse(value) else value)
    if values.dtype.kind not in "biuf" or values.ndim == 0:
        return fingerprint(values.tolist())
    return [*values.shape, zlib.crc32(values.astype("<f8").tobytes())]


def is_array(value: object) -> bool:
    """Tell whether this is an array, a data frame or a sparse matrix."""
    return hasattr(type(value), "__array__") or issparse(value)


def _arguments(density: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    kind: type = type(density)
    for name in _names(kind):
        value = getattr(density, name, None)
        if name == "step" and _activation(density) == "logistic":
            continue  # it only says how finely such a network crosses long gaps
        yield prefix + name, value
        if name in _CONSTRAINTS:  # which moves the origin of a network's statistics
            yield f'{prefix}{name}["biases"]', "biases" in str(value)
        if type(value) not in _SCALARS:
            yield from _inner_arguments(value, f"{prefix}{name}__")


def _activation(density: object) -> object:
    """Return a network's choice or, before it has made one, its argument."""
    return getattr(density, "activation_", getattr(density, "activation", None))


@cache
def _names(cls: type) -> list[str]:
    # `get_params` finds these anew at each call, which takes longer than a prediction.
    return [name for name in inspect.signature(cls).parameters if name not in _FREE]


def _inner_arguments(value: object, prefix: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, BaseEstimator):
        yield from _arguments(value, prefix)
    elif isinstance(value, list | tuple):
        for place, entry in enumerate(value):
            yield from _inner_arguments(entry, f"{prefix}{place}__")
