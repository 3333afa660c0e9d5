"""The columns of a matrix as SIMD vectors, transposed in the registers."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature

from skdiffusion._core.runtime.simd.lanes import (
    INT,
    Lanes,
    Lowering,
    broadcast,
    call,
    intrinsic,
    kind_of,
)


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
