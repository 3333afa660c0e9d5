"""Checks of an estimator's arguments, and of attributes that a user has set."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from skdiffusion._core.arrays import Array

Seed: TypeAlias = int | np.random.RandomState | None
"""A `random_state`."""


def draw_seed(random_state: Seed) -> int:
    """Turn any `random_state` into one integer."""
    return int(check_random_state(random_state).randint(2**31 - 1))


def check_integer(value: object, name: str, *, minimum: int) -> None:
    """Refuse anything but an integer of at least `minimum`."""
    check_scalar(value, name, Integral, min_val=minimum)


def check_number(
    value: object, name: str, *, positive: bool = False, below: float = np.inf
) -> None:
    """Refuse anything but a number from zero, or from above zero, to `below`."""
    closed = "neither" if positive else "left"
    check_scalar(value, name, Real, min_val=0, max_val=below, include_boundaries=closed)
    if np.isnan(np.asarray(value, dtype=float)):
        raise ValueError(f"{name} must be a number, got NaN.")


def check_option(value: object, name: str, options: Collection[str]) -> None:
    """Refuse anything but one of the options."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, got {value!r}.")


def check_dt(dt: object) -> None:
    """Refuse anything but a positive time between frames, "index" or "auto"."""
    if not isinstance(dt, str):
        check_number(dt, "dt", positive=True)
    elif dt not in ("auto", "index"):
        raise ValueError(f'dt must be a number or "index" or "auto", got {dt!r}.')


def timing(dt: object) -> bool | None:
    """Tell whether `dt` reads times from the index; None leaves that to the dates."""
    return None if dt == "auto" else dt == "index"


def check_values(
    value: object, name: str, shape: tuple[int, ...], *, sign: str | None = None
) -> Array:
    """Broadcast finite numbers to a shape; `sign` is "positive" or "non-negative"."""
    try:
        values = np.broadcast_to(np.asarray(value, dtype=np.float64), shape).copy()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers of shape {shape}.") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite.")
    if sign is not None and (values <= 0 if sign == "positive" else values < 0).any():
        raise ValueError(f"{name} must be {sign}.")
    return values


def check_probabilities(value: object, name: str, shape: tuple[int, ...]) -> Array:
    """Return probabilities whose last axis sums to one."""
    values = check_values(value, name, shape, sign="non-negative")
    totals = values.sum(axis=-1, keepdims=True)
    wrong = np.flatnonzero(np.abs(totals - 1) > 1e-6)
    if wrong.size:
        where = f"Row {wrong[0]} of {name}" if values.ndim > 1 else name
        raise ValueError(
            f"{where} sums to {totals.flat[wrong[0]]:.6g}; it must sum to one."
        )
    return values / totals
