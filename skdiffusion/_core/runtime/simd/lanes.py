"""The type of a SIMD vector, its arithmetic and its elementary functions.

Each function is as accurate as the vector's precision asks.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from math import factorial
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.cpu import CPUContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from skdiffusion._core.runtime.compiled import EXP_LIMIT, LN_2, LOG2_E, helper
from skdiffusion._core.runtime.target import NUMBA_SETTINGS, WIDTH

_SINGLE_EXP_LIMIT = 80.0  # exp of more than 87, of either sign, is not a normal float32
_ROOT_OF_HALF = 0.5**0.5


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

INT = ir.IntType(32)


class LanesType(types.Type):
    """The type that Numba infers for a SIMD vector, and what LLVM needs to know."""

    def __init__(self, number: types.Float, element: ir.Type) -> None:
        self.number, self.n_bytes = number, number.bitwidth // 8
        self.width = WIDTH * 8 // self.n_bytes
        self.vector = ir.VectorType(element, self.width)
        self.integers = ir.VectorType(ir.IntType(number.bitwidth), self.width)
        self.suffix = f"v{self.width}f{number.bitwidth}"  # of LLVM's functions
        # The exponent lies above the mantissa, with a bias added. A sum with the
        # rounder is an integer, held in the lowest bits.
        layout = np.finfo(number.name)
        self.mantissa_bits, self.bias = layout.nmant, layout.maxexp - 1
        self.rounder = 1.5 * 2**layout.nmant
        super().__init__(f"Lanes{self.width}x{number}")

    def __reduce__(self) -> str:
        return "DOUBLE" if self.number == types.float64 else "SINGLE"


DOUBLE = LanesType(types.float64, ir.DoubleType())
SINGLE = LanesType(types.float32, ir.FloatType())


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    """Tell Numba that such a value is one LLVM vector."""

    def __init__(self, manager: DataModelManager, kind: LanesType) -> None:
        super().__init__(manager, kind, kind.vector)


def kind_of(*operands: types.Type | None) -> LanesType:
    """Return the type of the vectors that go with these vectors, arrays and dtypes."""
    numbers = {x.number for x in operands if isinstance(x, LanesType)}
    numbers |= {
        x.dtype for x in operands if isinstance(x, types.Array | types.DTypeSpec)
    }
    if len(numbers) > 1:
        raise TypeError(f"SIMD vectors of two precisions do not mix: {operands}.")
    return SINGLE if types.float32 in numbers else DOUBLE


def intrinsic(body: Callable[..., Lowering[Result] | None]) -> Callable[..., Result]:
    """Define an operation by its LLVM instructions. It has no Python version."""

    def refuse(*args: object) -> NoReturn:
        raise RuntimeError(
            "This computation uses SIMD instructions, which exist only in compiled "
            "code, and NUMBA_DISABLE_JIT is set. Unset it before importing skdiffusion."
        )

    return refuse if NUMBA_SETTINGS["DISABLE_JIT"] else extending.intrinsic(body)


class Call(NamedTuple):
    """One call of an intrinsic, for which instructions are being emitted.

    Attributes
    ----------
    context, builder : CPUContext and IRBuilder
    kinds, args : sequence
        The arguments' types in Numba, and their values in LLVM.
    """

    context: CPUContext
    builder: ir.IRBuilder
    kinds: Sequence[types.Type]
    args: Sequence[ir.Value]

    def broadcast(self, scalar: ir.Value, n: int) -> ir.Value:
        """Put a scalar in lane 0, and copy it to all by a shuffle with indices of 0."""
        empty = ir.Constant(ir.VectorType(scalar.type, n), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, INT(0))
        return self.builder.shuffle_vector(first, empty, ir.VectorType(INT, n)(None))

    def array(self, place: int) -> ir.Value:
        """Return the fields of an argument that is an array."""
        fields = self.context.make_array(self.kinds[place])
        return fields(self.context, self.builder, self.args[place])

    def integers(self, place: int) -> list[ir.Value]:
        """Unpack an index or a shape: an integer, or a tuple of any kinds of them."""
        value, kind = self.args[place], self.kinds[place]
        pairs = [(value, kind)]
        if isinstance(kind, types.Tuple | types.UniTuple):
            values = cgutils.unpack_tuple(self.builder, value)
            pairs = list(zip(values, kind.types, strict=True))
        return [self.context.cast(self.builder, *pair, types.intp) for pair in pairs]


def emitted(
    signature: Signature, emit: Callable[[Call], ir.Value | None]
) -> Lowering[ir.Value]:
    """Return what Numba asks of an intrinsic, from a function that emits its code."""

    def generate(
        context: CPUContext,
        builder: ir.IRBuilder,
        given: Signature,
        args: list[ir.Value],
    ) -> ir.Value:
        result = emit(Call(context, builder, given.args, args))
        return context.get_dummy_value() if result is None else result

    return signature, generate


def builtin(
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
    operate: Callable[..., ir.Value],
    *operands: types.Type,
    result: types.Type | None = None,
) -> Lowering[ir.Value]:
    """Do the same for an operation on vectors; numbers are broadcast first."""

    def emit(call: Call) -> ir.Value:
        kind, values = kind_of(*call.kinds), list(call.args)
        for i, given in enumerate(call.kinds):
            if isinstance(given, types.Number | types.Boolean):
                number = call.context.cast(call.builder, values[i], given, kind.number)
                values[i] = call.broadcast(number, kind.width)
        return operate(call.builder, *values)

    return emitted((result or kind_of(*operands))(*operands), emit)


def _define(instruction: str, *operators: Callable[..., object]) -> None:
    """Make Python's operators emit an instruction, if either side is a vector."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return getattr(builder, instruction)(a, b, flags=["contract"])

    def typer(context: Context) -> Callable[..., types.Type | None]:
        return lambda a, b: kind_of(a, b) if {a, b} & {DOUBLE, SINGLE} else None

    (_, generate), number = _lowered(emit), types.Number
    for function in operators:
        type_callable(function)(typer)
        for pair in (LanesType, LanesType), (LanesType, number), (number, LanesType):
            lower_builtin(function, *pair)(generate)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


@intrinsic
def splat(
    typing: Context, number: types.Type, like: types.Type | None = None
) -> Lowering[Lanes]:
    """Return the number in every lane: as float64, or `like` an array or a vector."""
    return _lowered(lambda builder, vector, _: vector, number, like or types.none)


@intrinsic
def width(typing: Context, like: types.Type) -> Lowering[int]:
    """Return the number of lanes, a constant, of an array, a dtype or a vector."""
    n = ir.IntType(64)(kind_of(like).width)
    return _lowered(lambda builder, _: n, like, result=types.int64)


@intrinsic
def if_above(
    typing: Context,
    a: types.Type,
    b: types.Type,
    then: types.Type,
    otherwise: types.Type,
) -> Lowering[Lanes]:
    """Return ``then if a > b else otherwise``, lane by lane."""

    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", *values[:2]), *values[2:])

    return _lowered(emit, a, b, then, otherwise)


@intrinsic
def lane_sum(typing: Context, lanes: LanesType) -> Lowering[float]:
    """Add the lanes up."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        # With "reassoc" this is a tree of sums, and not a chain.
        name, zero = (
            f"llvm.vector.reduce.fadd.{lanes.suffix}",
            vector.type.element(-0.0),
        )
        return builtin(builder, name, zero.type, zero, vector, fastmath=["reassoc"])

    return _lowered(emit, lanes, result=lanes.number)


def _constant(double: float, single: float) -> Callable[..., Lanes]:
    """Define a function of a vector that gives the number for its precision."""

    @intrinsic
    def constant(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
        number = double if lanes == DOUBLE else single
        return _lowered(lambda builder, _: lanes.vector(number), lanes)

    return constant


def _polynomial(
    double: Sequence[float], single: Sequence[float]
) -> Callable[..., Lanes]:
    """Define a polynomial by its coefficients in each precision, the lowest first."""

    @intrinsic
    def polynomial(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
        def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
            def horner(terms: Sequence[ir.Value], x: ir.Value) -> ir.Value:
                if len(terms) == 1:
                    return terms[0]
                rest = builder.fmul(x, horner(terms[1:], x), flags=["contract"])
                return builder.fadd(terms[0], rest, flags=["contract"])

            # Estrin's scheme: pairs of terms need not wait for each other.
            terms = list(map(lanes.vector, double if lanes == DOUBLE else single))
            while len(terms) > 4:
                terms = [horner(terms[i : i + 2], x) for i in range(0, len(terms), 2)]
                x = builder.fmul(x, x)
            return horner(terms, x)

        return _lowered(emit, lanes)

    return polynomial


_exp_limit = _constant(EXP_LIMIT, _SINGLE_EXP_LIMIT)
_biased_rounder = _constant(DOUBLE.rounder + DOUBLE.bias, SINGLE.rounder + SINGLE.bias)
# Taylor's series of exp(r), and of 2 * atanh(s) / s in the square of s.
_exp_series = _polynomial(*([1 / factorial(k) for k in range(n)] for n in (12, 7)))
_log_series = _polynomial(*([2 / (2 * k + 1) for k in range(n)] for n in (10, 4)))


@intrinsic
def _low_bits_to_exponent(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
    """Return ``2**e``, where the lowest bits of each lane hold e plus the bias."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.bitcast(vector, lanes.integers)
        bits = builder.shl(bits, lanes.integers(lanes.mantissa_bits))
        return builder.bitcast(bits, lanes.vector)

    return _lowered(emit, lanes)


@intrinsic
def _exponent_to_low_bits(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
    """Return the rounder plus the biased exponent of each positive lane."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.bitcast(vector, lanes.integers)
        bits = builder.lshr(bits, lanes.integers(lanes.mantissa_bits))
        rounder = builder.bitcast(lanes.vector(lanes.rounder), lanes.integers)
        return builder.bitcast(builder.or_(bits, rounder), lanes.vector)

    return _lowered(emit, lanes)


@intrinsic
def sqrt(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
    """Return the square root."""
    name = f"llvm.sqrt.{lanes.suffix}"
    return _lowered(lambda builder, x: builtin(builder, name, x.type, x), lanes)


@helper
def maximum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """Return the larger; `b` where either is NaN."""
    return if_above(a, b, a, b)


@helper
def exp(x: Lanes) -> Lanes:
    """Return the exponential: to 14 digits within exp(±700), or 6 within exp(±80)."""
    limit = _exp_limit(x)
    return exp_in_range(maximum(if_above(x, limit, limit, x), 0.0 - limit))


@helper
def exp_in_range(x: Lanes) -> Lanes:
    """Do the same for numbers that are known to lie within those limits."""
    rounder = _biased_rounder(x)
    # As in `vector_exp`: exp(x) = 2**power * exp(r). The sum rounds x / ln(2) to the
    # power, and holds it with its bias in the lowest bits; a difference gives it back.
    bits = x * LOG2_E + rounder
    return _exp_series(x - (bits - rounder) * LN_2) * _low_bits_to_exponent(bits)


@helper
def binary_scale(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return e and ``2**-e``, such that a positive ``x * 2**-e`` is in [0.5, 1)."""
    # This is `frexp`. Multiplying by a power of two rescales without any rounding.
    rounder = _biased_rounder(x)
    power = _exponent_to_low_bits(x) - (rounder - 1.0)
    return power, _low_bits_to_exponent(rounder - power)


@helper
def log(x: Lanes) -> Lanes:
    """Return the logarithm of what `exp` can give; NaN stays NaN."""
    # x = 2**power * m, with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1)).
    power, scale = binary_scale(x * _ROOT_OF_HALF)
    s = (x * scale - 1.0) / (x * scale + 1.0)
    return power * LN_2 + s * _log_series(s * s)
