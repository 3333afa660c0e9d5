"""What the kernels are compiled for: the processor, and the width of a SIMD vector."""

from __future__ import annotations

import os

from llvmlite import binding
from numba.core import codegen, config

NUMBA_SETTINGS = vars(config)
"""Numba makes these at import, from its environment variables."""

CPU_NAME: str = NUMBA_SETTINGS["CPU_NAME"] or binding.get_host_cpu_name()
# Numba's settings can differ from the host, as they do for a cache that must travel.
CPU_FEATURES: str = (
    codegen.get_host_cpu_features()
    if NUMBA_SETTINGS["CPU_FEATURES"] is None
    else NUMBA_SETTINGS["CPU_FEATURES"]
)


def _width() -> int:
    """Return two registers' worth of floats, so one hides the latency of the other."""
    best = "16" if "+avx512f" in CPU_FEATURES.split(",") else "8"
    # LLVM splits a vector that is too wide, so any machine can test both widths.
    chosen = os.environ.get("SKDIFFUSION_SIMD_WIDTH") or best
    if chosen not in ("8", "16"):
        raise ValueError(f"SKDIFFUSION_SIMD_WIDTH must be 8 or 16, got {chosen!r}.")
    return int(chosen)


WIDTH = _width()
"""The number of float64 values, or *lanes*, in a SIMD vector."""
