"""The settings that every compiled loop shares, and a fast exponential.

There are three kinds of compiled function. Python calls a `kernel`. Only compiled code
calls a `routine`, and a `helper` is a routine that is always inlined.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.cache import keep_on_disk
from skdiffusion._core.runtime.pipeline import Kernel, Pipeline, Routine
from skdiffusion._core.runtime.target import NUMBA_SETTINGS

# Arguments have no static types, since Numba converts between kinds of integer.
Result = TypeVar("Result")

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
EXP_LIMIT = 700.0  # exp of more than 708, of either sign, is not a normal float64
MANTISSA_BITS = 52  # of a float64; its exponent lies above them
EXPONENT_BIAS = 1023
ROUNDER = 1.5 * 2**MANTISSA_BITS  # a sum with it is an integer, held in the lowest bits

_OPTIONS = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    # Sums may be reordered and fused, which lets them use the SIMD unit. Full
    # `fastmath` would also assume away NaN and infinity, and both have a meaning here.
    "fastmath": {"contract", "reassoc"},
    "no_cfunc_wrapper": True,
}


def kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a loop on its first call, and keep the result on disk."""
    if NUMBA_SETTINGS["DISABLE_JIT"]:
        return function
    options = _OPTIONS | {"_nrt": True, "forceinline": False}
    compiled = Kernel(function, targetoptions=options, pipeline_class=Pipeline)
    keep_on_disk(compiled)
    return compiled


def routine(
    function: Callable[..., Result], *, inline: bool = False
) -> Callable[..., Result]:
    """Compile what only compiled code calls, and what allocates nothing."""
    if NUMBA_SETTINGS["DISABLE_JIT"]:
        return function
    # It needs no Python wrapper, and no counting of references (Numba's "NRT"), which
    # would cost more than its arithmetic.
    bare = {"_nrt": False, "no_cpython_wrapper": True, "forceinline": inline}
    return Routine(function, targetoptions=_OPTIONS | bare, pipeline_class=Pipeline)


def helper(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a routine that takes or returns SIMD vectors, or is not worth a call."""
    return routine(function, inline=True)


@kernel
def vector_exp(x: float) -> float:
    """Return exp(x) to 13 digits, within exp(±700). It vectorises inside a kernel."""
    x = min(max(x, -EXP_LIMIT), EXP_LIMIT)
    # Range reduction: exp(x) = 2**power * exp(r), where |r| <= ln(2) / 2.
    power = np.floor(x * LOG2_E + 0.5)
    # The biased power, in the lowest bits. Shifted into the exponent, it is 2**power.
    bits = np.float64(power + (ROUNDER + EXPONENT_BIAS)).view(np.int64)
    r = x - power * LN_2
    # Taylor's series to r**11, in three parts that need not wait for each other
    # (Estrin's scheme).
    r2 = r * r
    r4 = r2 * r2
    low = 1 + r + r2 * (1 / 2 + r * (1 / 6))
    middle = 1 / 24 + r * (1 / 120) + r2 * (1 / 720 + r * (1 / 5040))
    high = 1 / 40320 + r * (1 / 362880) + r2 * (1 / 3628800 + r * (1 / 39916800))
    series = low + r4 * (middle + r4 * high)
    return series * np.int64(bits << MANTISSA_BITS).view(np.float64)


def plain(array: Array) -> Array:
    """Return contiguous, writable floats; any other kind would be compiled anew."""
    if array.flags.carray and array.dtype == np.float64:
        return array
    return np.array(array, dtype=np.float64, order="C")
