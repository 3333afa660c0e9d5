"""Arrays in kernels: loads, stores, gathers and transposes of vectors, and new arrays.

For `np.empty`, `ravel` and `reshape`, Numba compiles general functions anew for each
type of array. Those here take a few instructions, and so next to no time to compile.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import Context
from numba.np.arrayobj import populate_array

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd.lanes import (
    INT,
    Call,
    Lanes,
    LanesType,
    Lowering,
    builtin,
    emitted,
    intrinsic,
    kind_of,
    splat,
    width,
)
from skdiffusion._core.runtime.target import WIDTH

_CACHE_LINE = 64  # bytes
_VECTOR_BYTES = 8 * WIDTH


def _numbered(kind: LanesType) -> ir.Value:
    """Return each lane's own number."""
    return ir.VectorType(ir.IntType(64), kind.width)(list(range(kind.width)))


def _locate(call: Call) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the address of ``array[index]``, whether all lanes fit, and which do."""
    (context, builder, kinds, args), index = call, call.integers(1)
    kind, model = kind_of(kinds[0]), context.data_model_manager[kinds[0]]
    data, shape = (model.get(builder, args[0], name) for name in ("data", "shape"))
    shape = cgutils.unpack_tuple(builder, shape)
    # A contiguous array needs no strides.
    address = cgutils.get_item_pointer2(
        context, builder, data, shape, (), "C", index, False, context.enable_boundscheck
    )
    # Lane i is inside the array if i is less than what is left of the last axis.
    room = builder.sub(shape[-1], index[-1])
    return (
        builder.bitcast(address, kind.vector.as_pointer()),
        builder.icmp_signed(">=", room, room.type(kind.width)),
        builder.icmp_signed("<", _numbered(kind), call.broadcast(room, kind.width)),
    )


def _is_plain(array: types.Array) -> bool:
    return bool(array.layout == "C" and array.dtype in types.real_domain)


@intrinsic
def load(
    typing: Context, array: types.Array, index: types.Type
) -> Lowering[Lanes] | None:
    """Return the entries from ``array[index]`` on, and zeros past the end."""
    kind = kind_of(array)

    def emit(call: Call) -> ir.Value:
        builder = call.builder
        address, fits, mask = _locate(call)
        # A masked load is slow without AVX-512, so only the last vector takes one.
        result = cgutils.alloca_once(builder, kind.vector)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=kind.n_bytes), result)
            with partial:
                name, zeros = f"llvm.masked.load.{kind.suffix}.p0", kind.vector(None)
                lanes = builtin(
                    builder, name, kind.vector, address, INT(kind.n_bytes), mask, zeros
                )
                builder.store(lanes, result)
        return builder.load(result)

    return emitted(kind(array, index), emit) if _is_plain(array) else None


@intrinsic
def store(
    typing: Context, array: types.Array, index: types.Type, lanes: types.Type
) -> Lowering[None] | None:
    """Write the lanes from ``array[index]`` on, as far as there is room."""
    kind = kind_of(array)

    def emit(call: Call) -> None:
        builder = call.builder
        address, fits, mask = _locate(call)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(call.args[2], address, align=kind.n_bytes)
            with partial:
                name = f"llvm.masked.store.{kind.suffix}.p0"
                options = address, INT(kind.n_bytes), mask
                builtin(builder, name, ir.VoidType(), call.args[2], *options)

    is_legal = _is_plain(array) and array.mutable and lanes == kind
    return emitted(types.void(array, index, lanes), emit) if is_legal else None


@intrinsic
def prefetch(
    typing: Context, array: types.Array, index: types.Type
) -> Lowering[None] | None:
    """Have the entries from ``array[index]`` on brought into the cache."""

    def emit(call: Call) -> None:
        builder = call.builder
        address, _, _ = _locate(call)
        first = builder.bitcast(address, cgutils.voidptr_t)
        for offset in range(0, _VECTOR_BYTES, _CACHE_LINE):
            # LLVM's flags: for reading, with moderate locality, into the data cache.
            line, read_data = builder.gep(first, [INT(offset)]), map(INT, (0, 2, 1))
            builtin(builder, "llvm.prefetch.p0", ir.VoidType(), line, *read_data)

    return emitted(types.void(array, index), emit) if _is_plain(array) else None


@intrinsic
def pick(
    typing: Context, matrix: types.Array, rows: types.Type
) -> Lowering[Lanes] | None:
    """Gather ``matrix[rows[lane], lane]``, and zero where there is no such entry."""
    kind = kind_of(matrix)
    longs = _numbered(kind).type

    def emit(call: Call) -> ir.Value:
        builder = call.builder
        array = call.array(0)
        n_rows, n_columns = (
            call.broadcast(size, kind.width)
            for size in cgutils.unpack_tuple(builder, array.shape)
        )
        # The rows come as floats. Adding the rounder leaves integers in the low bits.
        rounder, lanes = kind.vector(kind.rounder), _numbered(kind)
        bits = builder.bitcast(builder.fadd(call.args[1], rounder), kind.integers)
        rows = builder.sub(bits, builder.bitcast(rounder, kind.integers))
        rows = builder.sext(rows, longs)
        # Compared without a sign, a negative row is too large as well.
        mask = builder.and_(
            builder.icmp_unsigned("<", rows, n_rows),
            builder.icmp_unsigned("<", lanes, n_columns),
        )
        # One address a lane; those that are masked out are not read.
        places = builder.add(builder.mul(rows, n_columns), lanes)
        first = call.broadcast(builder.ptrtoint(array.data, longs.element), kind.width)
        addresses = builder.inttoptr(
            builder.add(first, builder.mul(places, longs(kind.n_bytes))),
            ir.VectorType(kind.vector.element.as_pointer(), kind.width),
        )
        name = f"llvm.masked.gather.{kind.suffix}.v{kind.width}p0"
        options = INT(kind.n_bytes), mask, kind.vector(None)
        return builtin(builder, name, kind.vector, addresses, *options)

    is_legal = _is_plain(matrix) and matrix.ndim == 2 and rows == kind
    return emitted(kind(matrix, rows), emit) if is_legal else None


@intrinsic
def transpose(
    typing: Context, source: types.Array, target: types.Array
) -> Lowering[None] | None:
    """Transpose the square at the top of a matrix that is one vector wide."""
    kind = kind_of(source, target)
    n = kind.width // 2
    half, pattern = ir.VectorType(kind.vector.element, n), ir.VectorType(INT, n)
    # The shuffles that interleave two rows: their first halves, and their second.
    weaves = [
        pattern([k + i // 2 + n * (i % 2) for i in range(n)]) for k in (0, n // 2)
    ]

    def emit(call: Call) -> ir.Value:
        builder = call.builder
        halves = [
            builder.bitcast(call.array(k).data, half.as_pointer()) for k in (0, 1)
        ]

        def at(which: int, row: int, side: int) -> ir.Value:
            return builder.gep(halves[which], [INT(2 * row + side)])

        # Each n by n quarter fits the registers. It is transposed there by log2(n)
        # rounds of interleaving row k with row k + n / 2, and goes to the mirror place.
        for i, j in np.ndindex(2, 2):
            rows = [
                builder.load(at(0, i * n + k, j), align=kind.n_bytes) for k in range(n)
            ]
            for _ in range(n.bit_length() - 1):
                rows = [
                    builder.shuffle_vector(rows[k], rows[k + n // 2], weave)
                    for k in range(n // 2)
                    for weave in weaves
                ]
            for k, row in enumerate(rows):
                builder.store(row, at(1, j * n + k, i), align=kind.n_bytes)
        return call.context.get_dummy_value()

    is_legal = _is_plain(source) and _is_plain(target)
    return emitted(types.void(source, target), emit) if is_legal else None


@routine
def to_lanes(
    source: Array, starts: Array, n: int, target: Array, stride: int, block: Array
) -> None:
    """Set ``target[k * stride, lane] = source[starts[lane] + k]``, for k below n.

    What lies past the end of `source` is of no use, but is not read.
    """
    for first in range(0, n, width(block)):
        # Read a vector of each lane as a row; transposed, a row is one k.
        for lane in range(len(starts)):
            place = min(starts[lane] + first, len(source) - 1)
            store(block, (lane, 0), load(source, place))
        transpose(block, block[width(block) :])
        for k in range(min(width(block), n - first)):
            store(target, ((first + k) * stride, 0), load(block, (width(block) + k, 0)))


@routine
def from_lanes(
    source: Array, stride: int, target: Array, starts: Array, stops: Array, block: Array
) -> None:
    """Undo `to_lanes`, up to each lane's stop. No lane is longer than the first."""
    n = stops[0] - starts[0]
    for first in range(0, n, width(block)):
        for k in range(min(width(block), n - first)):
            store(block, (k, 0), load(source, ((first + k) * stride, 0)))
        transpose(block, block[width(block) :])
        for lane in range(len(starts)):
            if starts[lane] + first < stops[lane]:
                # The slice ends the store, before it reaches the next lane's entries.
                head = target[: stops[lane]]
                store(head, starts[lane] + first, load(block, (width(block) + lane, 0)))


def _n_axes(shape: types.Type) -> int:
    return len(shape) if isinstance(shape, types.BaseTuple) else 1


def _item_size(kind: types.Array) -> ir.Value:
    return cgutils.intp_t(np.dtype(kind.dtype.name).itemsize)


def _contiguous(
    call: Call,
    kind: types.Array,
    shape: list[ir.Value],
    data: ir.Value,
    owner: ir.Value,
) -> ir.Value:
    """Return an array in C's order, whose memory Numba's `owner` keeps alive."""
    builder = call.builder
    array = call.context.make_array(kind)(call.context, builder)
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

    def emit(call: Call) -> ir.Value:
        builder = call.builder
        sizes = call.integers(0)
        n_bytes = reduce(builder.mul, sizes, _item_size(kind))
        owner = call.context.nrt.meminfo_alloc_aligned(builder, n_bytes, _CACHE_LINE)
        data = call.context.nrt.meminfo_data(builder, owner)
        return _contiguous(call, kind, sizes, data, owner)

    return emitted(kind(shape, dtype or types.none), emit)


@intrinsic
def reshaped(
    typing: Context, array: types.Array, shape: types.Type
) -> Lowering[Array] | None:
    """Return a view of a contiguous array of numbers. No size may be left as -1."""
    kind = array.copy(ndim=_n_axes(shape))

    def emit(call: Call) -> ir.Value:
        builder = call.builder
        source = call.array(0)
        sizes = call.integers(1)
        differs = builder.icmp_signed("!=", reduce(builder.mul, sizes), source.nitems)
        with cgutils.if_unlikely(builder, differs):
            message = "The shape must keep the number of entries."
            call.context.call_conv.return_user_exc(builder, ValueError, (message,))
        if call.context.enable_nrt:
            call.context.nrt.incref(builder, array, call.args[0])
        return _contiguous(call, kind, sizes, source.data, source.meminfo)

    return emitted(kind(array, shape), emit) if array.layout == "C" else None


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
