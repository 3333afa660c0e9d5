"""Explicit SIMD vectors for compiled loops: `WIDTH` numbers that are worked on at once.

Left to itself, the compiler vectorises only long innermost loops, and keeps their sums
in memory. Ours are short, over states or particles. A SIMD vector, of the type `Lanes`,
lives in registers, and LLVM maps its operations to whatever unit the machine has. Each
of its numbers is a *lane*; most kernels give each lane a sequence of its own.

Within a kernel, vectors support ``+ - * /`` with each other and with numbers. `load`
and `store` run along an array's last axis, which must be contiguous, and stop at its
end. So a loop needs no remainder, and Numba's bounds checks cover the other axes.

An *intrinsic* is called like any function, without its first argument. Its body runs at
compile time, on the types of the arguments. It returns a signature and a function that
emits LLVM instructions, or None to refuse those types.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol, TypeVar

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import (
    EXP_LIMIT,
    EXPONENT_BIAS,
    LN_2,
    LOG2_E,
    MANTISSA_BITS,
    ROUNDER,
    helper,
    kernel,
    routine,
)
from skdiffusion._core.runtime.target import NUMBA_SETTINGS, WIDTH


class Lanes(Protocol):
    """A SIMD vector in annotations. Its values exist only in compiled code."""

    def __add__(self, other: Lanes | float) -> Lanes: ...
    def __radd__(self, other: Lanes | float) -> Lanes: ...
    def __sub__(self, other: Lanes | float) -> Lanes: ...
    def __rsub__(self, other: Lanes | float) -> Lanes: ...
    def __mul__(self, other: Lanes | float) -> Lanes: ...
    def __rmul__(self, other: Lanes | float) -> Lanes: ...
    def __truediv__(self, other: Lanes | float) -> Lanes: ...
    def __rtruediv__(self, other: Lanes | float) -> Lanes: ...


Result = TypeVar("Result")
# What an intrinsic's body returns. `Result` is what a call in a kernel then gives.
Lowering = tuple[Signature, Callable[..., Result]]

_FLOAT_BYTES = 8  # also all the alignment that an address is known to have
_CACHE_LINE = 64  # bytes

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT = ir.IntType(32)
_ALIGNMENT = _INT(_FLOAT_BYTES)
_LONGS = ir.VectorType(ir.IntType(64), WIDTH)


class _LanesType(types.Type):
    """The type that Numba infers for a SIMD vector."""


_LANES = _LanesType(f"Lanes{WIDTH}")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    """Tell Numba that such a value is one LLVM vector."""

    def __init__(self, manager: DataModelManager, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def intrinsic(body: Callable[..., Lowering[Result] | None]) -> Callable[..., Result]:
    """Define an operation by its LLVM instructions. It has no Python version."""

    def refuse(*args: object) -> NoReturn:
        raise RuntimeError(
            "This computation uses SIMD instructions, which exist only in compiled "
            "code, and NUMBA_DISABLE_JIT is set. Unset it before importing skdiffusion."
        )

    return refuse if NUMBA_SETTINGS["DISABLE_JIT"] else extending.intrinsic(body)


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Put a scalar in lane 0, and copy it to all by a shuffle with indices of 0."""
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT, WIDTH)(None))


def _call(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    *args: ir.Value,
    fastmath: Sequence[str] = (),
) -> ir.Value:
    """Call one of LLVM's built-in functions."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def _lowered(
    emit: Callable[..., ir.Value], *operands: types.Type, result: types.Type = _LANES
) -> Lowering[ir.Value]:
    """Return the signature and code of an operation; numbers are broadcast first."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        vectors = [
            value
            if kind == _LANES
            else _broadcast(builder, context.cast(builder, value, kind, types.float64))
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return result(*operands), generate


def _define(instruction: str, *operators: Callable[..., object]) -> None:
    """Make Python's operators emit an instruction, if either side is a vector."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return getattr(builder, instruction)(a, b, flags=["contract"])

    def typer(context: Context) -> Callable[..., types.Type | None]:
        return lambda a, b: _LANES if _LANES in (a, b) else None

    _, generate = _lowered(emit)
    for function in operators:
        type_callable(function)(typer)
        for pair in (_LANES, _LANES), (_LANES, types.Number), (types.Number, _LANES):
            lower_builtin(function, *pair)(generate)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


@intrinsic
def splat(typing: Context, number: types.Type) -> Lowering[Lanes]:
    """Return the number in every lane."""
    return _lowered(lambda builder, vector: vector, number)


@intrinsic
def if_above(
    typing: Context,
    a: types.Type,
    b: types.Type,
    then: types.Type,
    otherwise: types.Type,
) -> Lowering[Lanes]:
    """Return ``then if a > b else otherwise``, lane by lane."""

    def emit(
        builder: ir.IRBuilder,
        a: ir.Value,
        b: ir.Value,
        then: ir.Value,
        otherwise: ir.Value,
    ) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)

    return _lowered(emit, a, b, then, otherwise)


@intrinsic
def lane_sum(typing: Context, lanes: types.Type) -> Lowering[float]:
    """Add the lanes up."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        # With "reassoc" this is a tree of sums, and not a chain.
        name, zero = f"llvm.vector.reduce.fadd.v{WIDTH}f64", ir.DoubleType()(-0.0)
        return _call(builder, name, zero.type, zero, vector, fastmath=["reassoc"])

    return _lowered(emit, lanes, result=types.float64)


@intrinsic
def _low_bits_to_exponent(typing: Context, lanes: types.Type) -> Lowering[Lanes]:
    """Return ``2**e``, where the lowest bits of each lane hold e plus the bias."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.shl(
            builder.bitcast(vector, _LONGS), _LONGS([MANTISSA_BITS] * WIDTH)
        )
        return builder.bitcast(bits, _VECTOR)

    return _lowered(emit, lanes)


@intrinsic
def _exponent_to_low_bits(typing: Context, lanes: types.Type) -> Lowering[Lanes]:
    """Return `ROUNDER` plus the biased exponent of each positive lane."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.lshr(
            builder.bitcast(vector, _LONGS), _LONGS([MANTISSA_BITS] * WIDTH)
        )
        rounder = builder.bitcast(_VECTOR([ROUNDER] * WIDTH), _LONGS)
        return builder.bitcast(builder.or_(bits, rounder), _VECTOR)

    return _lowered(emit, lanes)


def _locate(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the address of ``array[index]``, whether all lanes fit, and which do."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    # The index is an integer, or a tuple of integers of any kinds.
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
    # Lane i is inside the array if i is less than what is left of the last axis.
    room = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return (
        builder.bitcast(address, _VECTOR.as_pointer()),
        builder.icmp_signed(">=", room, room.type(WIDTH)),
        builder.icmp_signed("<", _LONGS(list(range(WIDTH))), _broadcast(builder, room)),
    )


def _is_plain(array: types.Array) -> bool:
    return bool(array.layout == "C" and array.dtype == types.float64)


@intrinsic
def load(
    typing: Context, array: types.Array, index: types.Type
) -> Lowering[Lanes] | None:
    """Return the entries from ``array[index]`` on, and zeros past the end."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, fits, mask = _locate(context, builder, signature, args)
        # A masked load is slow without AVX-512, so only the last vector takes one.
        result = cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=_FLOAT_BYTES), result)
            with partial:
                name, zeros = f"llvm.masked.load.v{WIDTH}f64.p0", _VECTOR(None)
                lanes = _call(builder, name, _VECTOR, address, _ALIGNMENT, mask, zeros)
                builder.store(lanes, result)
        return builder.load(result)

    return (_LANES(array, index), generate) if _is_plain(array) else None


@intrinsic
def store(
    typing: Context, array: types.Array, index: types.Type, lanes: types.Type
) -> Lowering[None] | None:
    """Write the lanes from ``array[index]`` on, as far as there is room."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, fits, mask = _locate(context, builder, signature, args)
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                builder.store(args[2], address, align=_FLOAT_BYTES)
            with partial:
                name = f"llvm.masked.store.v{WIDTH}f64.p0"
                _call(builder, name, ir.VoidType(), args[2], address, _ALIGNMENT, mask)
        return context.get_dummy_value()

    is_legal = _is_plain(array) and array.mutable and lanes == _LANES
    return (types.void(array, index, lanes), generate) if is_legal else None


@intrinsic
def prefetch(typing: Context, array: types.Array, index: types.Type) -> Lowering[None]:
    """Have the entries from ``array[index]`` on brought into the cache."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        address, _, _ = _locate(context, builder, signature, args)
        first = builder.bitcast(address, cgutils.voidptr_t)
        for offset in range(0, _FLOAT_BYTES * WIDTH, _CACHE_LINE):
            # LLVM's flags: for reading, with moderate locality, into the data cache.
            line, read_data = builder.gep(first, [_INT(offset)]), map(_INT, (0, 2, 1))
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *read_data)
        return context.get_dummy_value()

    return types.void(array, index), generate


@intrinsic
def pick(
    typing: Context, matrix: types.Array, rows: types.Type
) -> Lowering[Lanes] | None:
    """Gather ``matrix[rows[lane], lane]``, and zero where there is no such entry."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Sequence[ir.Value],
    ) -> ir.Value:
        array = context.make_array(signature.args[0])(context, builder, args[0])
        n_rows, n_columns = (
            _broadcast(builder, size)
            for size in cgutils.unpack_tuple(builder, array.shape)
        )
        # The rows come as floats. Adding the rounder leaves integers in the low bits.
        rounder, lanes = _VECTOR([ROUNDER] * WIDTH), _LONGS(list(range(WIDTH)))
        bits = builder.bitcast(builder.fadd(args[1], rounder), _LONGS)
        rows = builder.sub(bits, builder.bitcast(rounder, _LONGS))
        # Compared without a sign, a negative row is too large as well.
        mask = builder.and_(
            builder.icmp_unsigned("<", rows, n_rows),
            builder.icmp_unsigned("<", lanes, n_columns),
        )
        # One address a lane; those that are masked out are not read.
        places = builder.add(builder.mul(rows, n_columns), lanes)
        first = _broadcast(builder, builder.ptrtoint(array.data, _LONGS.element))
        addresses = builder.inttoptr(
            builder.add(first, builder.mul(places, _LONGS([_FLOAT_BYTES] * WIDTH))),
            ir.VectorType(ir.DoubleType().as_pointer(), WIDTH),
        )
        name = f"llvm.masked.gather.v{WIDTH}f64.v{WIDTH}p0"
        return _call(builder, name, _VECTOR, addresses, _ALIGNMENT, mask, _VECTOR(None))

    is_legal = _is_plain(matrix) and matrix.ndim == 2 and rows == _LANES
    return (_LANES(matrix, rows), generate) if is_legal else None


@intrinsic
def _transpose(typing: Context, block: types.Array) -> Lowering[None] | None:
    """Write the transpose of a block's upper half to its lower half."""
    n = WIDTH // 2
    half, pattern = ir.VectorType(ir.DoubleType(), n), ir.VectorType(_INT, n)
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
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        halves = builder.bitcast(data, half.as_pointer())

        def at(row: int, side: int) -> ir.Value:
            return builder.gep(halves, [_INT(2 * row + side)])

        # Each n by n quarter fits the registers. It is transposed there by log2(n)
        # rounds of interleaving row k with row k + n / 2, and goes to the mirror place.
        for i, j in np.ndindex(2, 2):
            rows = [
                builder.load(at(i * n + k, j), align=_FLOAT_BYTES) for k in range(n)
            ]
            for _ in range(n.bit_length() - 1):
                rows = [
                    builder.shuffle_vector(rows[k], rows[k + n // 2], weave)
                    for k in range(n // 2)
                    for weave in weaves
                ]
            for k, row in enumerate(rows):
                builder.store(row, at(WIDTH + j * n + k, i), align=_FLOAT_BYTES)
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
        # Read `WIDTH` entries of each lane as a row; transposed, a row is one k.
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
                # The slice ends the store, before it reaches the next lane's entries.
                head = target[: stops[lane]]
                store(head, starts[lane] + first, load(block, (WIDTH + lane, 0)))


@helper
def maximum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """Return the larger; `b` where either is NaN."""
    return if_above(a, b, a, b)


@helper
def exp(x: Lanes) -> Lanes:
    """Return the exponential to 14 digits, within exp(±700)."""
    x = maximum(if_above(x, EXP_LIMIT, EXP_LIMIT, x), -EXP_LIMIT)
    # As in `vector_exp`: exp(x) = 2**power * exp(r). The sum rounds x / ln(2) to the
    # power, and holds it with its bias in the lowest bits; a difference gives it back.
    bits = x * LOG2_E + (ROUNDER + EXPONENT_BIAS)
    r = x - (bits - (ROUNDER + EXPONENT_BIAS)) * LN_2
    # Taylor's series of exp(r), by Estrin's scheme.
    r2 = r * r
    r4 = r2 * r2
    low = 1 + r + r2 * (1 / 2 + r * (1 / 6))
    middle = 1 / 24 + r * (1 / 120) + r2 * (1 / 720 + r * (1 / 5040))
    high = 1 / 40320 + r * (1 / 362880) + r2 * (1 / 3628800 + r * (1 / 39916800))
    return (low + r4 * (middle + r4 * high)) * _low_bits_to_exponent(bits)


@helper
def binary_scale(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return e and ``2**-e``, such that a positive ``x * 2**-e`` is in [0.5, 1)."""
    # This is `frexp`. Multiplying by a power of two rescales without any rounding.
    power = _exponent_to_low_bits(x) - (ROUNDER + EXPONENT_BIAS - 1)
    return power, _low_bits_to_exponent(ROUNDER + EXPONENT_BIAS - power)


@kernel
def aligned(n_rows: int, n_columns: int) -> Array:
    """Return an uninitialised matrix that starts on a cache line."""
    line = _CACHE_LINE // _FLOAT_BYTES
    buffer = np.empty(n_rows * n_columns + line)
    skip = (line - np.int64(buffer.ctypes.data) // _FLOAT_BYTES) % line
    return buffer[skip : skip + n_rows * n_columns].reshape(n_rows, n_columns)


@kernel
def zeros(n_rows: int) -> Array:
    """Return `aligned` rows of `WIDTH` zeros; ``2 * WIDTH`` of them are a *block*."""
    result = aligned(n_rows, WIDTH)
    for row in range(n_rows):
        store(result, (row, 0), splat(0.0))
    return result
