"""What the compiler's pipeline leaves out, and what it must leave as it was."""

import numba
import pytest

from skdiffusion._core.runtime.compiled import routine
from skdiffusion._core.runtime.pipeline import Kernel, Pipeline


def uncached_kernel(function):
    options = {"nopython": True, "no_cfunc_wrapper": True}
    return Kernel(function, targetoptions=options, pipeline_class=Pipeline)


def test_a_routine_is_compiled_once_for_all_constants():
    @routine
    def scaled(x, factor):
        return x * factor

    total = uncached_kernel(lambda x, n: scaled(x, 2) + scaled(x, 3) + scaled(x, n))
    assert total(1.5, 5) == 15.0
    assert scaled.signatures == [(numba.float64, numba.int64)]


def test_a_kernel_gets_a_wrapper_only_when_python_calls_it():
    @uncached_kernel
    def inner(n):
        if n < 0:
            raise ValueError("negative")
        return n + 1

    outer = uncached_kernel(lambda n: 2 * inner(n))
    assert outer(3) == 8
    with pytest.raises(ValueError, match="negative"):
        outer(-1)
    assert inner.signatures == []
    assert inner(3) == 4
