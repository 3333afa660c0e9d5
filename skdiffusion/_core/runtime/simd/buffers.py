"""Arrays that a kernel makes for itself, and other shapes for those that it is given.

For `np.empty`, `ravel` and `reshape`, Numba compiles general functions anew for each
type of array. These take a few instructions, and so next to no time to compile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.cpu import CPUContext
from numba.core.typing import Context, Signature
from numba.np.arrayobj import populate_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd.access import CACHE_LINE, integers, store
from skdiffusion._core.runtime.simd.lanes import Lowering, intrinsic, splat, width


def _n_axes(shape: types.Type) -> int:
    return len(shape) if isinstance(shape, types.BaseTuple) else 1


def _item_size(kind: types.Array) -> ir.Value:
    return cgutils.intp_t(np.dtype(kind.dtype.name).itemsize)


def _contiguous(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    shape: Sequence[ir.Value],
    data: ir.Value,
    owner: ir.Value,
) -> ir.Value:
    """Return an array in C's order, whose memory Numba's `owner` keeps alive."""
    array = context.make_array(kind)(context, builder)
    strides = [_item_size(kind)]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(size, strides[0]))
    data = builder.bitcast(data, array.data.type)
    return populate_array(array, data, shape, strides, strides[-1], owner)._getvalue()


@intrinsic
def empty(
    typing: Context, shape: types.Type, dtype: types.DTypeSpec | None = None
) -> Lowering[Array]:
    """Return an uninitialised array, of float64 by default, on a cache line."""
    kind = types.Array(dtype.dtype if dtype else types.float64, _n_axes(shape), "C")

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        sizes = integers(context, builder, args[0], shape)
        n_bytes = reduce(builder.mul, sizes, _item_size(kind))
        owner = context.nrt.meminfo_alloc_aligned(builder, n_bytes, CACHE_LINE)
        data = context.nrt.meminfo_data(builder, owner)
        return _contiguous(context, builder, kind, sizes, data, owner)

    return kind(shape, dtype or types.none), generate


@intrinsic
def reshaped(
    typing: Context, array: types.Array, shape: types.Type
) -> Lowering[Array] | None:
    """Return a view of a contiguous array of numbers. No size may be left as -1."""
    kind = array.copy(ndim=_n_axes(shape))

    def generate(
        context: CPUContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        source = context.make_array(array)(context, builder, args[0])
        sizes = integers(context, builder, args[1], shape)
        differs = builder.icmp_signed("!=", reduce(builder.mul, sizes), source.nitems)
        with cgutils.if_unlikely(builder, differs):
            message = "The shape must keep the number of entries."
            context.call_conv.return_user_exc(builder, ValueError, (message,))
        if context.enable_nrt:
            context.nrt.incref(builder, array, args[0])
        return _contiguous(context, builder, kind, sizes, source.data, source.meminfo)

    return (kind(array, shape), generate) if array.layout == "C" else None


@kernel
def aligned(n_rows: int, n_columns: int, dtype: type = np.float64) -> Array:
    """Return an uninitialised matrix that starts on a cache line."""
    return empty((n_rows, n_columns), dtype)


@kernel
def zeros(n_rows: int, dtype: type = np.float64) -> Array:
    """Return `aligned` rows of one vector of zeros; two for each lane are a *block*."""
    result = empty((n_rows, width(dtype)), dtype)
    for row in range(n_rows):
        store(result, (row, 0), splat(0.0, result))
    return result
