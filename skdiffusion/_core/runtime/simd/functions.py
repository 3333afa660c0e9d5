"""Elementary functions of SIMD vectors, each as accurate as its precision asks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import factorial

from llvmlite import ir
from numba.core.typing import Context

from skdiffusion._core.runtime.compiled import EXP_LIMIT, LN_2, LOG2_E, helper
from skdiffusion._core.runtime.simd.lanes import (
    DOUBLE,
    SINGLE,
    Lanes,
    LanesType,
    Lowering,
    call,
    if_above,
    intrinsic,
    lowered,
)

_SINGLE_EXP_LIMIT = 80.0  # exp of more than 87, of either sign, is not a normal float32
_ROOT_OF_HALF = 0.5**0.5


def _constant(double: float, single: float) -> Callable[..., Lanes]:
    """Define a function of a vector that gives the number for its precision."""

    @intrinsic
    def constant(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
        number = double if lanes == DOUBLE else single
        return lowered(lambda builder, _: lanes.vector(number), lanes)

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

        return lowered(emit, lanes)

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

    return lowered(emit, lanes)


@intrinsic
def _exponent_to_low_bits(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
    """Return the rounder plus the biased exponent of each positive lane."""

    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        bits = builder.bitcast(vector, lanes.integers)
        bits = builder.lshr(bits, lanes.integers(lanes.mantissa_bits))
        rounder = builder.bitcast(lanes.vector(lanes.rounder), lanes.integers)
        return builder.bitcast(builder.or_(bits, rounder), lanes.vector)

    return lowered(emit, lanes)


@intrinsic
def sqrt(typing: Context, lanes: LanesType) -> Lowering[Lanes]:
    """Return the square root."""
    name = f"llvm.sqrt.{lanes.suffix}"
    return lowered(lambda builder, x: call(builder, name, x.type, x), lanes)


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
