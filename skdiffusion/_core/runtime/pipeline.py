"""Numba's compiler, less the work whose result would never run.

Numba treats every function as one that Python may call: it wraps it, optimises it and
makes machine code of it, and does the last two again in each caller. Here a function
that compiled code calls stays LLVM's intermediate code until a kernel links it in.

That also keeps results repeatable. With Numba's own pipeline, a kernel that was just
compiled and the same kernel from the cache can round differently, and so would the
workers of a cluster. `pyproject.toml` bounds Numba to the versions that are tested.

This is the only module that derives from Numba's dispatcher and its code library, for
which it has no public hook.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from llvmlite import binding, ir
from numba.core import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import CPUDispatcher

_WRAPPER = "wrapper"  # Numba's name for the module that unpacks Python's arguments


class _KernelCode(JITCodeLibrary):
    """Optimises a kernel but not its wrapper, which is long and runs once a call."""

    def add_ir_module(self, ir_module: ir.Module) -> None:
        """Take the kernel or its wrapper."""
        for function in ir_module.functions:
            if ir_module.name == _WRAPPER and not function.is_declaration:
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: binding.ModuleRef) -> None:
        if ll_module.name != _WRAPPER:
            super()._optimize_functions(ll_module)


class _RoutineCode(JITCodeLibrary):
    """Keeps a routine for its callers, and makes no machine code."""

    def _optimize_final_module(self) -> None:
        """Leave that to the kernel."""

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # keeps the copy that callers get
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # LLVM emits none of these
        super()._finalize_final_module()


class Pipeline(Compiler):
    """Numba's usual passes, which write to one of the libraries above."""

    def compile_extra(self, func: Callable[..., object]) -> CompileResult:
        """Compile a function for one signature."""
        state = self.state
        kind = _RoutineCode if state.flags.no_cpython_wrapper else _KernelCode
        state.library = kind(state.targetctx.codegen(), func.__qualname__)
        state.library.enable_object_caching()
        return super().compile_extra(func)


class Routine(CPUDispatcher):
    """A function that only compiled code calls."""

    def get_call_template(self, args: Sequence[Any], kws: Any) -> Any:
        """Compile for the arguments' types, and not anew for each constant."""
        return super().get_call_template([types.unliteral(arg) for arg in args], kws)


class Kernel(CPUDispatcher):
    """A function that Python calls. To compiled code it is a `Routine`."""

    @cached_property
    def _routine(self) -> Routine:
        options = self.targetoptions | {"no_cpython_wrapper": True}
        return Routine(self.py_func, targetoptions=options, pipeline_class=Pipeline)

    @property
    def _numba_type_(self) -> Any:
        routine: Any = self._routine
        return types.Dispatcher(routine)
