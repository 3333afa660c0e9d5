"""Machine code on disk, under one key for all that it was compiled from.

Numba checks only a kernel's own file, though the code holds helpers, constants and
tuple types from others, and pip leaves the old cache behind at an upgrade. So the key
covers every source of `_core`, and it is part of each cache file's *name*: the files of
another key are never opened, which matters since they may name modules that are gone.

This is the only module that touches Numba's cache, for which it has no public hook.
"""

from __future__ import annotations

import hashlib
import logging
import multiprocessing
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numba
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from skdiffusion._core.runtime.target import (
    CPU_FEATURES,
    CPU_NAME,
    NUMBA_SETTINGS,
    WIDTH,
)

# Enough for the widths, checks and kinds of processor that share one install. A process
# whose files are deleted under it only compiles again.
KEPT_KEYS = 8

_PREFIX = "kernel-"
_CORE = Path(__file__).parents[1]
_SOURCES = sorted(_CORE.rglob("[!.]*.py"))  # editors' lock files begin with a dot
# A full disk, another user's files, or a file that a crash cut short.
_UNUSABLE = OSError, EOFError, pickle.UnpicklingError


def _key() -> str:
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    options = NUMBA_SETTINGS["BOUNDSCHECK"], NUMBA_SETTINGS["OPT"]
    settings = CPU_NAME, CPU_FEATURES, WIDTH, *options
    digest = hashlib.sha256(repr((tools, settings)).encode())
    for source in _SOURCES:
        digest.update(source.relative_to(_CORE).as_posix().encode())
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


KEY = _key()


@cache
def _announce_compiling() -> None:
    """Explain the wait, once. Unless `logging` is set up, a warning goes to stderr."""
    is_worker = multiprocessing.parent_process() is not None
    logging.getLogger("skdiffusion").log(
        logging.INFO if is_worker else logging.WARNING,
        "skdiffusion is compiling its loops for this machine, which can take a minute.",
    )


class _NoCache(NullCache):
    """Stands in where no code can be stored."""

    def load_overload(self, sig: Signature, target_context: BaseContext) -> None:
        """Find nothing, so that the code is compiled."""
        _announce_compiling()


class _KeyedCache(FunctionCache):
    """Numba's cache of one function, in Numba's folder, but under our key."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        module = function.__module__.rpartition(".")[2]
        name = f"{_PREFIX}{KEY}.{module}.{function.__name__}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, source_stamp=KEY)

    def load_overload(
        self, sig: Signature, target_context: BaseContext
    ) -> CompileResult | None:
        """Return the stored code, or None if it has to be compiled."""
        with suppress(*_UNUSABLE):
            if (code := super().load_overload(sig, target_context)) is not None:
                return code
        _announce_compiling()
        return None

    def save_overload(self, sig: Signature, data: CompileResult) -> None:
        """Store the code if that is possible. It runs either way."""
        with suppress(*_UNUSABLE):
            _delete_old_keys(Path(self.cache_path))
        with suppress(*_UNUSABLE):
            super().save_overload(sig, data)


def keep_on_disk(compiled: Dispatcher) -> None:
    """Let later processes load a kernel's machine code, if a folder can be written."""
    vars(compiled)["_cache"] = _NoCache()
    if _SOURCES:  # an install without them, such as a zip file, has no sound key
        with suppress(RuntimeError):  # neither the package nor the user's cache
            vars(compiled)["_cache"] = _KeyedCache(compiled.py_func)


def _delete_old_keys(folder: Path) -> None:
    """Leave a folder the files of our key, and of the others written most recently."""
    others: dict[str, list[Path]] = {}
    for file in folder.glob(f"{_PREFIX}*"):
        key = file.name.removeprefix(_PREFIX).partition(".")[0]
        if key != KEY:
            others.setdefault(key, []).append(file)
    newest_first = sorted(
        others.values(), key=lambda files: -max(file.stat().st_mtime for file in files)
    )
    for files in newest_first[KEPT_KEYS - 1 :]:
        for file in files:
            file.unlink(missing_ok=True)
