"""Machine code on disk, under one key for all that it was compiled from.

Numba checks only a kernel's own file, though the code holds helpers, constants and
tuple types from others, and pip leaves the old cache behind at an upgrade. So the key
covers every source of `_core`, and it is part of each cache file's *name*: the files of
another key are never opened, which matters since they may name modules that are gone.

Each signature of a kernel has one file, which begins with its checksum. Numba's index
of numbered files is not used: two processes that add to it at once can leave one
signature pointing at the code of another.

This is the only module that touches Numba's cache, for which it has no public hook.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import llvmlite
import numba
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import dumps
from numba.core.typing import Signature
from numba.misc.appdirs import user_cache_dir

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
_CHECKSUM_BYTES = sha256().digest_size


def _key() -> str:
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    options = NUMBA_SETTINGS["BOUNDSCHECK"], NUMBA_SETTINGS["OPT"]
    settings = sys.platform, CPU_NAME, CPU_FEATURES, WIDTH, *options
    digest = sha256(repr((tools, settings)).encode())
    for source in _SOURCES:
        digest.update(source.relative_to(_CORE).as_posix().encode())
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


KEY = _key()

UNSAVED: set[str] = set()
"""The kernels that this process has compiled, and that the next must compile again."""


@cache
def _announce_compiling() -> None:
    """Explain the wait, once. Unless `logging` is set up, a warning goes to stderr."""
    is_worker = multiprocessing.parent_process() is not None
    logging.getLogger("skdiffusion").log(
        logging.INFO if is_worker else logging.WARNING,
        "skdiffusion is compiling its loops for this machine, which can take a minute.",
    )


class _KeyedCache(NullCache):
    """The files of one kernel. Whatever goes wrong with them, it is compiled."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._home = Path(function.__code__.co_filename).parent

    def load_overload(
        self, sig: Signature, target_context: BaseContext
    ) -> CompileResult | None:
        """Return the stored code, or None if it has to be compiled."""
        target_context.refresh()
        for file in self._files(sig):
            with suppress(OSError):
                content = file.read_bytes()
                checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if checksum == sha256(pickled).digest():
                    stored_sig, code = pickle.loads(pickled)
                    if stored_sig == sig:  # two types can have one name
                        return CompileResult._rebuild(target_context, *code)
        _announce_compiling()
        return None

    def save_overload(self, sig: Signature, data: Any) -> None:
        """Store the code in the first folder that takes it."""
        # Such globals are addresses within this process.
        for file in [] if data.library.has_dynamic_globals else self._files(sig):
            pickled = dumps((sig, data._reduce()))
            with suppress(OSError):
                _delete_old_keys(file.parent)
            with suppress(OSError):
                _write_at_once(file, sha256(pickled).digest() + pickled)
                return
        UNSAVED.add(self._function.__qualname__)

    def _files(self, sig: Signature) -> list[Path]:
        function = self._function
        overload = repr((function.__module__, function.__qualname__, sig))
        digest = sha256(overload.encode()).hexdigest()[:16]
        name = f"{_PREFIX}{KEY}.{function.__name__}.{digest}.nbc"
        return [folder / name for folder in _folders(self._home)]


def keep_on_disk(compiled: Dispatcher) -> None:
    """Let later processes load a kernel's machine code."""
    vars(compiled)["_cache"] = _KeyedCache(compiled.py_func)


@cache
def _folders(home: Path) -> list[Path]:
    """Return the first of Numba's places that can be written, and the read-only."""
    if not _SOURCES:  # an install without them, such as a zip file, has no sound key
        return []
    folders = [
        home / "__pycache__",
        Path(user_cache_dir("numba", False), "skdiffusion"),
    ]
    if NUMBA_SETTINGS["CACHE_DIR"]:
        folders.insert(0, Path(NUMBA_SETTINGS["CACHE_DIR"], "skdiffusion").absolute())
    unused = list(filter(_is_writable, folders))[1:]
    return [folder for folder in folders if folder not in unused]


def _is_writable(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, [folder, *folder.parents]), folder)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _write_at_once(file: Path, content: bytes) -> None:
    """Let another process see the whole file or none of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{uuid4().hex[:16]}")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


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
