"""The settings that every compiled loop shares, and fast exponentials."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit

from skdiffusion._core.arrays import Array


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop on its first call, and keep the result on disk."""
    # Sums may be reordered and fused, which lets them use the vector unit. Full
    # `fastmath` would also assume away NaN and infinity, and both have a meaning here.
    loop = njit(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
    compiled = loop(function)
    with suppress(RuntimeError):  # neither the package nor the user's cache is writable
        compiled.enable_caching()
    return compiled


# For what only compiled code calls, and what allocates nothing. It needs no Python
# wrapper, and no counting of references, which would cost more than its arithmetic.
_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
routine = njit(**_INTERNAL)
# The same, for what takes or returns vectors, or is too small to be worth a call.
helper = njit(forceinline=True, **_INTERNAL)


@kernel
def vector_exp(x: float) -> float:
    """Return exp(x) to 13 digits, within exp(±700). It vectorises inside a kernel."""
    x = min(max(x, -700.0), 700.0)
    # Adding 1.5 * 2**52 rounds to an integer, and leaves that in the lowest bits.
    power = np.floor(x * 1.4426950408889634 + 0.5)
    bits = np.float64(power + (6755399441055744.0 + 1023)).view(np.int64)
    r = x - power * 0.6931471805599453
    r2 = r * r
    r4 = r2 * r2
    low = 1 + r + r2 * (1 / 2 + r * (1 / 6))
    middle = 1 / 24 + r * (1 / 120) + r2 * (1 / 720 + r * (1 / 5040))
    high = 1 / 40320 + r * (1 / 362880) + r2 * (1 / 3628800 + r * (1 / 39916800))
    return (low + r4 * (middle + r4 * high)) * np.int64(bits << 52).view(np.float64)


def plain(array: Array) -> Array:
    """Return contiguous, writable floats; any other kind would be compiled anew."""
    if array.flags.carray and array.dtype == np.float64:
        return array
    return np.array(array, dtype=np.float64, order="C")
