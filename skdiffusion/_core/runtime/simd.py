"""Explicit vectors for compiled loops: `WIDTH` numbers that are worked on at once.

Left to itself, the compiler vectorises only long innermost loops, and keeps their sums
in memory. Ours are short, over states or particles. A `Lanes` value lives in registers,
and LLVM maps its operations to whatever vector unit the machine has.

Within a kernel, lanes support ``+ - * /`` with each other and with numbers. `load` and
`store` run along an array's last axis, which must be contiguous, and stop at its end.
So a loop needs no remainder, and Numba's bounds checks cover the rest of the index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import helper, kernel, routine

WIDTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8
"""Two registers, so that one hides the latency of the other."""

Lanes = Any
intrinsic: Any = extending.intrinsic  # its hints describe the typer, not the call

_ROUNDER = 1.5 * 2**52  # a sum with it is an integer, held in the lowest bits
_BIAS = 1023  # of a float's exponent

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT = ir.IntType(32)
_LONGS = ir.VectorType(ir.IntType(64), WIDTH)


class _LanesType(types.Type):
    pass


_LANES = _LanesType(f"Lanes{WIDTH}")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT, WIDTH)(None))


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def _lowered(emit: Callable[..., Any], *operands: Any, result: Any = _LANES) -> Any:
    """Return the signature and code of an operation; numbers are broadcast first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            value
            if kind == _LANES
            else _broadcast(builder, context.cast(builder, value, kind, types.float64))
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return result(*operands), generate


def _define(instruction: str, *operators: Any) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, instruction)(a, b, flags=["contract"])

    def typer(context: Any) -> Any:
        return lambda a, b: _LANES if _LANES in (a, b) else None

    _, generate = _lowered(emit)
    for own in operators:
        type_callable(own)(typer)
        for pair in (_LANES, _LANES), (_LANES, types.Number), (types.Number, _LANES):
            lower_builtin(own, *pair)(generate)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """Return the number in every lane."""
    return _lowered(lambda builder, vector: vector, number)


@intrinsic
def if_above(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return ``then if a > b else otherwise``, lane by lane."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)

    return _lowered(emit, a, b, then, otherwise)


@intrinsic
def lane_sum(typing: Any, lanes: Any) -> Any:
    """Add the lanes up."""

    def emit(builder: Any, vector: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{WIDTH}f64", ir.DoubleType()(-0.0)
        return _call(builder, name, zero.type, zero, vector, fastmath=["reassoc"])

    return _lowered(emit, lanes, result=types.float64)


@intrinsic
def _low_bits_to_exponent(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.shl(builder.bitcast(vector, _LONGS), _LONGS([52] * WIDTH))
        return builder.bitcast(bits, _VECTOR)

    return _lowered(emit, lanes)


@intrinsic
def _exponent_to_low_bits(typing: Any, lanes: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        bits = builder.lshr(builder.bitcast(vector, _LONGS), _LONGS([52] * WIDTH))
        rounder = builder.bitcast(_VECTOR([_ROUNDER] * WIDTH), _LONGS)
        return builder.bitcast(builder.or_(bits, rounder), _VECTOR)

    return _lowered(emit, lanes)


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, ...]:
    """Return the address of ``array[index]``, whether all lanes fit, and which do."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    pairs = [(args[1], index_type)]
    if isinstance(index_type, types.Tuple | types.UniTuple):
        values = cgutils.unpack_tuple(builder, args[1])
        pairs = list(zip(values, index_type.types, strict=True))
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    address = cgutils.get_item_pointer(
        context,
        builder,
        array_type,
        array,
        index,
        boundscheck=context.enable_boundscheck,
    )
    room = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return (
        builder.bitcast(address, _VECTOR.as_pointer()),
        builder.icmp_signed(">=", room, room.type(WIDTH)),
        builder.icmp_signed("<", _LONGS(list(range(WIDTH))), _broadcast(builder, room)),
    )


def _is_plain(array: Any) -> bool:
    return bool(array.layout == "C" and array.dtype == types.float64)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Return the entries from ``array[index]`` on, and zeros past the end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, fits, mask = _locate(context, builder, signature, args)
        result = cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=8), result)
            with partial:
                name, zeros = f"llvm.masked.load.v{WIDTH}f64.p0", _VECTOR(None)
                lanes = _call(builder, name, _VECTOR, address, _INT(8), mask, zeros)
                builder.store(lanes, result)
        return builder.load(result)

    return (_LANES(array, index), generate) if _is_plain(array) else None


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write the lanes from ``array[index]`` on, as far as there is room."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, fits, mask = _locate(context, builder, signature, args)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(args[2], address, align=8)
            with partial:
                name = f"llvm.masked.store.v{WIDTH}f64.p0"
                _call(builder, name, ir.VoidType(), args[2], address, _INT(8), mask)
        return context.get_dummy_value()

    is_legal = _is_plain(array) and array.mutable and lanes == _LANES
    return (types.void(array, index, lanes), generate) if is_legal else None


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Have the entries from ``array[index]`` on brought into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _, _ = _locate(context, builder, signature, args)
        first = builder.bitcast(address, cgutils.voidptr_t)
        for offset in range(0, 8 * WIDTH, 64):
            line, read_data = builder.gep(first, [_INT(offset)]), map(_INT, (0, 2, 1))
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *read_data)
        return context.get_dummy_value()

    return types.void(array, index), generate


@intrinsic
def pick(typing: Any, matrix: Any, rows: Any) -> Any:
    """Return ``matrix[rows[lane], lane]``, and zero where there is no such entry."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        n_rows, n_columns = (
            _broadcast(builder, size)
            for size in cgutils.unpack_tuple(builder, array.shape)
        )
        rounder, lanes = _VECTOR([_ROUNDER] * WIDTH), _LONGS(list(range(WIDTH)))
        bits = builder.bitcast(builder.fadd(args[1], rounder), _LONGS)
        rows = builder.sub(bits, builder.bitcast(rounder, _LONGS))
        mask = builder.and_(
            builder.icmp_unsigned("<", rows, n_rows),
            builder.icmp_unsigned("<", lanes, n_columns),
        )
        places = builder.add(builder.mul(rows, n_columns), lanes)
        first = _broadcast(builder, builder.ptrtoint(array.data, _LONGS.element))
        addresses = builder.inttoptr(
            builder.add(first, builder.mul(places, _LONGS([8] * WIDTH))),
            ir.VectorType(ir.DoubleType().as_pointer(), WIDTH),
        )
        name = f"llvm.masked.gather.v{WIDTH}f64.v{WIDTH}p0"
        return _call(builder, name, _VECTOR, addresses, _INT(8), mask, _VECTOR(None))

    is_legal = _is_plain(matrix) and matrix.ndim == 2 and rows == _LANES
    return (_LANES(matrix, rows), generate) if is_legal else None


@intrinsic
def _transpose(typing: Any, block: Any) -> Any:
    """Write the transpose of a block's upper half to its lower half."""
    n = WIDTH // 2
    half, pattern = ir.VectorType(ir.DoubleType(), n), ir.VectorType(_INT, n)
    weaves = [
        pattern([k + i // 2 + n * (i % 2) for i in range(n)]) for k in (0, n // 2)
    ]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        halves = builder.bitcast(data, half.as_pointer())

        def at(row: int, side: int) -> Any:
            return builder.gep(halves, [_INT(2 * row + side)])

        for i, j in np.ndindex(2, 2):
            rows = [builder.load(at(i * n + k, j), align=8) for k in range(n)]
            for _ in range(n.bit_length() - 1):
                rows = [
                    builder.shuffle_vector(rows[k], rows[k + n // 2], weave)
                    for k in range(n // 2)
                    for weave in weaves
                ]
            for k, row in enumerate(rows):
                builder.store(row, at(WIDTH + j * n + k, i), align=8)
        return context.get_dummy_value()

    return (types.void(block), generate) if _is_plain(block) else None


@routine
def to_lanes(
    source: Array, starts: Array, n: int, target: Array, stride: int, block: Array
) -> None:
    """Set ``target[k * stride, lane] = source[starts[lane] + k]``, for k below n.

    What lies past the end of `source` is of no use, but is not read.
    """
    for first in range(0, n, WIDTH):
        for lane in range(len(starts)):
            place = min(starts[lane] + first, len(source) - 1)
            store(block, (lane, 0), load(source, place))
        _transpose(block)
        for k in range(min(WIDTH, n - first)):
            store(target, ((first + k) * stride, 0), load(block, (WIDTH + k, 0)))


@routine
def from_lanes(
    source: Array, stride: int, target: Array, starts: Array, stops: Array, block: Array
) -> None:
    """Undo `to_lanes`, up to each lane's stop. No lane is longer than the first."""
    n = stops[0] - starts[0]
    for first in range(0, n, WIDTH):
        for k in range(min(WIDTH, n - first)):
            store(block, (k, 0), load(source, ((first + k) * stride, 0)))
        _transpose(block)
        for lane in range(len(starts)):
            if starts[lane] + first < stops[lane]:
                own = target[: stops[lane]]
                store(own, starts[lane] + first, load(block, (WIDTH + lane, 0)))


@helper
def maximum(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger; `b` where either is NaN."""
    return if_above(a, b, a, b)


@helper
def exp(x: Lanes) -> Lanes:
    """Return the exponential to 14 digits, within exp(±700)."""
    x = maximum(if_above(x, 700.0, 700.0, x), -700.0)
    bits = x * 1.4426950408889634 + (_ROUNDER + _BIAS)
    r = x - (bits - (_ROUNDER + _BIAS)) * 0.6931471805599453
    r2 = r * r
    r4 = r2 * r2
    low = 1 + r + r2 * (1 / 2 + r * (1 / 6))
    middle = 1 / 24 + r * (1 / 120) + r2 * (1 / 720 + r * (1 / 5040))
    high = 1 / 40320 + r * (1 / 362880) + r2 * (1 / 3628800 + r * (1 / 39916800))
    return (low + r4 * (middle + r4 * high)) * _low_bits_to_exponent(bits)


@helper
def binary_scale(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return e and ``2**-e``, such that a positive ``x * 2**-e`` is in [0.5, 1)."""
    power = _exponent_to_low_bits(x) - (_ROUNDER + _BIAS - 1)
    return power, _low_bits_to_exponent(_ROUNDER + _BIAS - power)


@kernel
def aligned(n_rows: int, n_columns: int) -> Array:
    """Return an uninitialised matrix that starts on a cache line."""
    buffer = np.empty(n_rows * n_columns + 8)
    skip = (8 - np.int64(buffer.ctypes.data) // 8) % 8
    return buffer[skip : skip + n_rows * n_columns].reshape(n_rows, n_columns)


@kernel
def zeros(n_rows: int) -> Array:
    """Return `aligned` rows of `WIDTH` zeros; ``2 * WIDTH`` of them are a *block*."""
    result = aligned(n_rows, WIDTH)
    for row in range(n_rows):
        store(result, (row, 0), splat(0.0))
    return result
