"""Explicit SIMD vectors for compiled loops: `WIDTH` numbers that are worked on at once.

Left to itself, the compiler vectorises only long innermost loops, and keeps their sums
in memory. Ours are short, over states or particles. A SIMD vector, of the type `Lanes`,
lives in registers, and LLVM maps its operations to whatever unit the machine has. Each
of its numbers is a *lane*; most kernels give each lane a sequence of its own.

Within a kernel, vectors support ``+ - * /`` with each other and with numbers. `load`
and `store` run along an array's last axis, which must be contiguous, and stop at its
end. So a loop needs no remainder, and Numba's bounds checks cover the other axes.

A vector has the precision of the array that it was loaded from. One of float32 has
``2 * WIDTH`` lanes, in the same registers. Numbers take the precision of the vectors
that they meet, and vectors of two precisions do not mix.

An *intrinsic* is called like any function, without its first argument. Its body runs at
compile time, on the types of the arguments. It returns what `emitted` makes of a
signature and a function that emits LLVM instructions, or None to refuse those types.
"""

from skdiffusion._core.runtime.simd.access import (
    aligned,
    empty,
    from_lanes,
    load,
    pick,
    prefetch,
    reshaped,
    store,
    to_lanes,
    transpose,
    zeros,
)
from skdiffusion._core.runtime.simd.lanes import (
    Lanes,
    binary_scale,
    exp,
    exp_in_range,
    if_above,
    lane_sum,
    log,
    maximum,
    splat,
    sqrt,
    width,
)
from skdiffusion._core.runtime.target import WIDTH

__all__ = [
    "WIDTH",
    "Lanes",
    "aligned",
    "binary_scale",
    "empty",
    "exp",
    "exp_in_range",
    "from_lanes",
    "if_above",
    "lane_sum",
    "load",
    "log",
    "maximum",
    "pick",
    "prefetch",
    "reshaped",
    "splat",
    "sqrt",
    "store",
    "to_lanes",
    "transpose",
    "width",
    "zeros",
]
