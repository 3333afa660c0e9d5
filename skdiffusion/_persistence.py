"""Fitted state as it is stored: plain data, with the number of its format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._core.arrays import Array
from skdiffusion._migrations import MIGRATIONS, TAG, State

FORMAT = len(MIGRATIONS) + 1
"""The version of the stored state. Each change to that state needs a migration."""

Class = TypeVar("Class", bound=type)

_CLASSES: dict[str, Callable[..., object]] = {}
_NAMES: dict[type, str] = {}


def stored_as(name: str) -> Callable[[Class], Class]:
    """Let a dataclass or a named tuple be part of an estimator's private state.

    It is stored as a dictionary of its fields, tagged with `name`. So the name and the
    fields belong to the format, and the class is free to move.
    """

    def register(cls: Class) -> Class:
        _CLASSES[name], _NAMES[cls] = cls, name
        return cls

    return register


class Stored:
    """An object whose pickled state is plain, and says which format it is in."""

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__)
        return result

    def __getstate__(self) -> State:
        # The format, not scikit-learn's version, decides whether a model opens.
        own = {k: value for k, value in vars(self).items() if not _is_passing(value)}
        return _of_fitted(_to_plain, own) | {"_format": FORMAT}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        stored = state.pop("_format", 2)  # until then, an online filter had no number
        if stored > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was stored in format {stored}, and this "
                f"skdiffusion reads formats up to {FORMAT}. Upgrade skdiffusion."
            )
        for migrate in MIGRATIONS[stored - 1 :]:
            state = migrate(type(self), state)
        self.__dict__.update(_of_fitted(_from_plain, state))


class StoredEstimator(Stored, BaseEstimator):
    """An estimator that is stored so."""

    def set_params(self, **params: object) -> Self:
        """Set arguments; those of an inner estimator as ``name__argument``."""
        for name in {key.partition("__")[0] for key in params if "__" in key}:
            if params.get(name, getattr(self, name, self)) is None:
                raise ValueError(
                    f"{name} is None, so it has no arguments to set. Give "
                    f"{type(self).__name__} an explicit {name}."
                )
        return super().set_params(**params)


def _is_passing(value: object) -> bool:
    """Tell whether it is what a meta-estimator hangs on an estimator during its fit."""
    # The class is private, and older versions of scikit-learn lack it.
    return type(value).__name__ == "CallbackContext"


def _of_fitted(convert: Callable[[object], object], state: State) -> State:
    """Convert the private and the fitted attributes; arguments stay as they are."""
    return {
        name: convert(value) if "_" in (name[0], name[-1]) else value
        for name, value in state.items()
    }


def _is_symmetric(value: object) -> bool:
    """Tell whether it is a stack of matrices that their triangles give back exactly."""
    if type(value) is not np.ndarray or value.ndim != 3 or value.dtype.kind != "f":
        return False
    return value.flags.c_contiguous and np.array_equal(value, value.swapaxes(1, 2))


def _from_triangles(triangles: Array, size: int) -> Array:
    rows, columns = np.tril_indices(size)
    matrices = np.empty((len(triangles), size, size), triangles.dtype)
    matrices[:, rows, columns] = matrices[:, columns, rows] = triangles
    return matrices


_CLASSES["symmetric"] = _from_triangles


def _to_plain(value: Any) -> object:
    if _is_symmetric(value):
        size = value.shape[1]
        triangles = value[:, *np.tril_indices(size)]
        return {TAG: "symmetric", "triangles": triangles, "size": size}
    if type(value) not in _NAMES:
        return _within(_to_plain, value)
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    else:
        fields = value._asdict()
    return _within(_to_plain, {TAG: _NAMES[type(value)], **fields})


def _from_plain(value: object) -> object:
    fields = _within(_from_plain, value)
    if type(fields) is dict and TAG in fields:
        return _CLASSES[fields.pop(TAG)](**fields)
    return fields


def _within(convert: Callable[[object], object], value: Any) -> object:
    """Convert the entries of a built-in container, and leave anything else."""
    if type(value) is dict:
        return {key: convert(entry) for key, entry in value.items()}
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value
