"""Arrays in kernels: loads, stores, gathers and transposes of vectors, and new arrays.

For `np.empty`, `ravel` and `reshape`, Numba compiles general functions anew for each
type of array. Those here take a few instructions, and so next to no time to compile.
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
from skdiffusion._core.runtime.compiled import kernel, routine
from skdiffusion._core.runtime.simd.lanes import (
    INT,
    Lanes,
    LanesType,
    Lowering,
    broadcast,
    call,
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


def _integers(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type
) -> list[ir.Value]:
    """Unpack an index or a shape: an integer, or a tuple of integers of any kinds."""
    pairs = [(value, kind)]
    if isinstance(kind, types.Tuple | types.UniTuple):
        pairs = list(zip(cgutils.unpack_tuple(builder, value), kind.types, strict=True))
    return [context.cast(builder, *pair, types.intp) for pair in pairs]


def _locate(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the address of ``array[index]``, whether all lanes fit, and which do."""
    array_type, index_type = signature.args[:2]
    kind = kind_of(array_type)
    model = context.data_model_manager[array_type]
    data, shape = (model.get(builder, args[0], name) for name in ("data", "shape"))
    shape = cgutils.unpack_tuple(builder, shape)
    index = _integers(context, builder, args[1], index_type)
    # A contiguous array needs no strides.
    address = cgutils.get_item_pointer2(
        context, builder, data, shape, (), "C", index, False, context.enable_boundscheck
    )
    # Lane i is inside the array if i is less than what is left of the last axis.
    room = builder.sub(shape[-1], index[-1])
    return (
        builder.bitcast(address, kind.vector.as_pointer()),
        builder.icmp_signed(">=", room, room.type(kind.width)),
        builder.icmp_signed("<", _numbered(kind), broadcast(builder, room, kind.width)),
    )


def _is_plain(array: types.Array) -> bool:
    return bool(array.layout == "C" and array.dtype in types.real_domain)


@intrinsic
def load(
    typing: Context, array: types.Array, index: types.Type
) -> Lowering[Lanes] | None:
    """Return the entries from ``array[index]`` on, and zeros past the end."""
    kind = kind_of(array)

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, fits, mask = _locate(context, builder, signature, args)
        # A masked load is slow without AVX-512, so only the last vector takes one.
        result = cgutils.alloca_once(builder, kind.vector)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=kind.n_bytes), result)
            with partial:
                name, zeros = f"llvm.masked.load.{kind.suffix}.p0", kind.vector(None)
                lanes = call(
                    builder, name, kind.vector, address, INT(kind.n_bytes), mask, zeros
                )
                builder.store(lanes, result)
        return builder.load(result)

    return (kind(array, index), generate) if _is_plain(array) else None


@intrinsic
def store(
    typing: Context, array: types.Array, index: types.Type, lanes: types.Type
) -> Lowering[None] | None:
    """Write the lanes from ``array[index]`` on, as far as there is room."""
    kind = kind_of(array)

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, fits, mask = _locate(context, builder, signature, args)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(args[2], address, align=kind.n_bytes)
            with partial:
                name = f"llvm.masked.store.{kind.suffix}.p0"
                call(
                    builder,
                    name,
                    ir.VoidType(),
                    args[2],
                    address,
                    INT(kind.n_bytes),
                    mask,
                )
        return context.get_dummy_value()

    is_legal = _is_plain(array) and array.mutable and lanes == kind
    return (types.void(array, index, lanes), generate) if is_legal else None


@intrinsic
def prefetch(
    typing: Context, array: types.Array, index: types.Type
) -> Lowering[None] | None:
    """Have the entries from ``array[index]`` on brought into the cache."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, _, _ = _locate(context, builder, signature, args)
        first = builder.bitcast(address, cgutils.voidptr_t)
        for offset in range(0, _VECTOR_BYTES, _CACHE_LINE):
            # LLVM's flags: for reading, with moderate locality, into the data cache.
            line, read_data = builder.gep(first, [INT(offset)]), map(INT, (0, 2, 1))
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *read_data)
        return context.get_dummy_value()

    return (types.void(array, index), generate) if _is_plain(array) else None


@intrinsic
def pick(
    typing: Context, matrix: types.Array, rows: types.Type
) -> Lowering[Lanes] | None:
    """Gather ``matrix[rows[lane], lane]``, and zero where there is no such entry."""
    kind = kind_of(matrix)
    longs = _numbered(kind).type

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        n_rows, n_columns = (
            broadcast(builder, size, kind.width)
            for size in cgutils.unpack_tuple(builder, array.shape)
        )
        # The rows come as floats. Adding the rounder leaves integers in the low bits.
        rounder, lanes = kind.vector(kind.rounder), _numbered(kind)
        bits = builder.bitcast(builder.fadd(args[1], rounder), kind.integers)
        rows = builder.sub(bits, builder.bitcast(rounder, kind.integers))
        rows = builder.sext(rows, longs)
        # Compared without a sign, a negative row is too large as well.
        mask = builder.and_(
            builder.icmp_unsigned("<", rows, n_rows),
            builder.icmp_unsigned("<", lanes, n_columns),
        )
        # One address a lane; those that are masked out are not read.
        places = builder.add(builder.mul(rows, n_columns), lanes)
        first = broadcast(
            builder, builder.ptrtoint(array.data, longs.element), kind.width
        )
        addresses = builder.inttoptr(
            builder.add(first, builder.mul(places, longs(kind.n_bytes))),
            ir.VectorType(kind.vector.element.as_pointer(), kind.width),
        )
        name = f"llvm.masked.gather.{kind.suffix}.v{kind.width}p0"
        return call(
            builder,
            name,
            kind.vector,
            addresses,
            INT(kind.n_bytes),
            mask,
            kind.vector(None),
        )

    is_legal = _is_plain(matrix) and matrix.ndim == 2 and rows == kind
    return (kind(matrix, rows), generate) if is_legal else None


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

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        halves = [
            builder.bitcast(
                context.make_array(given)(context, builder, array).data,
                half.as_pointer(),
            )
            for given, array in zip(signature.args, args, strict=True)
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
        return context.get_dummy_value()

    is_legal = _is_plain(source) and _is_plain(target)
    return (types.void(source, target), generate) if is_legal else None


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


@intrinsic
def four_columns(
    typing: Context, matrix: types.Array, row: types.Type, column: types.Type
) -> Lowering[tuple[Lanes, Lanes, Lanes, Lanes]] | None:
    """Return ``matrix[row + lane, column + j]``, for j below four.

    Columns past the last run on into the next row, and zeros follow the last row.
    """
    kind = kind_of(matrix)
    piece = ir.VectorType(kind.vector.element, 4)
    masked_load = f"llvm.masked.load.v4f{kind.number.bitwidth}.p0"

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        array = context.make_array(matrix)(context, builder, args[0])
        stride = cgutils.unpack_tuple(builder, array.shape)[1]
        places = [builder.add(builder.mul(args[1], stride), args[2])]
        while len(places) < kind.width:
            places.append(builder.add(places[-1], stride))

        def read(place: ir.Value, *, is_inside: bool) -> ir.Value:
            address = builder.gep(array.data, [place])
            address = builder.bitcast(address, piece.as_pointer())
            if is_inside:
                return builder.load(address, align=kind.n_bytes)
            room = broadcast(builder, builder.sub(array.nitems, place), 4)
            mask = builder.icmp_signed("<", room.type([0, 1, 2, 3]), room)
            options = INT(kind.n_bytes), mask, piece(None)
            return call(builder, masked_load, piece, address, *options)

        # Vector j first holds the pieces of the rows j, j + 4, j + 8 and so on.
        slots = [cgutils.alloca_once(builder, kind.vector) for _ in range(4)]
        end = builder.add(places[-1], stride.type(4))
        fits = builder.icmp_signed("<=", end, array.nitems)
        with builder.if_else(fits, likely=True) as branches:
            for branch, is_inside in zip(branches, (True, False), strict=True):
                with branch:
                    pieces = [read(place, is_inside=is_inside) for place in places]
                    for j, slot in enumerate(slots):
                        builder.store(_joined(builder, pieces[j::4]), slot)
        columns = _transposed(builder, *map(builder.load, slots))
        return context.make_tuple(builder, signature.return_type, columns)

    signature = types.UniTuple(kind, 4)(matrix, types.intp, types.intp)
    return (signature, generate) if matrix.layout == "C" and matrix.ndim == 2 else None


def _shuffled(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]
) -> ir.Value:
    """Choose among the lanes of two vectors; those of `b` follow those of `a`."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT, len(lanes))(list(lanes)))


def _joined(builder: ir.IRBuilder, pieces: Sequence[ir.Value]) -> ir.Value:
    """Put short vectors end to end."""
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    a, b = _joined(builder, pieces[:half]), _joined(builder, pieces[half:])
    return _shuffled(builder, a, b, range(2 * a.type.count))


def _transposed(builder: ir.IRBuilder, *rows: ir.Value) -> list[ir.Value]:
    """Transpose each square of four lanes: by single lanes, and then by pairs."""
    n = rows[0].type.count

    def weave(a: ir.Value, b: ir.Value, square: Sequence[int]) -> ir.Value:
        lanes = [first + lane for first in range(0, n, 4) for lane in square]
        return _shuffled(builder, a, b, lanes)

    upper, lower = (
        [weave(a, b, (j, n + j, 2 + j, n + 2 + j)) for j in (0, 1)]
        for a, b in (rows[:2], rows[2:])
    )
    return [
        weave(a, b, (j, j + 1, n + j, n + j + 1))
        for j in (0, 2)
        for a, b in zip(upper, lower, strict=True)
    ]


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
        sizes = _integers(context, builder, args[0], shape)
        n_bytes = reduce(builder.mul, sizes, _item_size(kind))
        owner = context.nrt.meminfo_alloc_aligned(builder, n_bytes, _CACHE_LINE)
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
        sizes = _integers(context, builder, args[1], shape)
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
