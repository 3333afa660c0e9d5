"""Machine code on disk never outlives its source, and is never needed.

Each test runs new processes on an install of the runtime alone, with one tiny kernel.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

import skdiffusion
from skdiffusion._core.runtime.cache import KEPT_KEYS

HELPER = """
from typing import NamedTuple
from skdiffusion._core.runtime.compiled import helper

class Pair(NamedTuple):
    a: float
    b: float

@helper
def combine(pair):
    return pair.a + pair.b
"""
KERNELS = """
from skdiffusion._core.parts import Pair, combine
from skdiffusion._core.runtime.compiled import kernel
from skdiffusion._core.runtime.simd import lane_sum, splat

@kernel
def answer(pair):
    return combine(pair)

@kernel
def width():
    return lane_sum(splat(1.0))

@kernel
def second(values):
    return values[1]
"""
# The result, and whether it was loaded from the disk.
ANSWER = "print(answer(Pair(2.0, 3.0)), bool(answer.stats.cache_hits))"
ALOUD = "import sys; sys.stderr = sys.stdout"
# Half of a short process would go to the collector, and to Numba's import of SciPy.
LEAN = "import gc, sys; gc.disable(); sys.modules['scipy'] = None"
NOTICE = "skdiffusion is compiling its loops for this machine, which can take a minute."


def python(code, folder, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NUMBA_", "SKDIFFUSION_"))
    }
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        text=True,
    )
    return done.stdout.strip() if done.returncode == 0 else done.stderr


class Install:
    def __init__(self, folder):
        self.folder, self.core = folder, folder / "skdiffusion" / "_core"
        self.cache = self.core / "__pycache__"
        source = Path(skdiffusion.__file__).parent / "_core"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source / "runtime", self.core / "runtime", ignore=ignore)
        shutil.copy(source / "arrays.py", self.core)
        (self.core.parent / "__init__.py").touch()
        (self.core / "parts.py").write_text(HELPER)
        (self.core / "kernels.py").write_text(KERNELS)

    def run(self, code, **variables):
        code = f"{LEAN}\nfrom skdiffusion._core.kernels import *\n{code}"
        return python(code, self.folder, **variables)

    def keys(self):
        return {file.name.partition(".")[0] for file in self.cache.iterdir()}


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_code_is_reused_until_a_helper_in_another_file_changes(install):
    assert install.run(f"{ALOUD}\n{ANSWER}") == f"{NOTICE}\n5.0 False"
    assert install.run(f"{ALOUD}\n{ANSWER}") == "5.0 True"
    (install.core / "parts.py").write_text(HELPER.replace("+", "*"))
    assert install.run(ANSWER) == "6.0 False"


def test_a_module_that_the_old_cache_names_can_be_renamed(install):
    # As release 1 did, this leaves an index under Numba's own name too.
    plain = "import numba; numba.njit(cache=True)(answer.py_func)(Pair(2.0, 3.0))"
    assert install.run(f"{plain}\n{ANSWER}") == "5.0 False"
    (install.core / "parts.py").rename(install.core / "pieces.py")
    (install.core / "kernels.py").write_text(KERNELS.replace("parts", "pieces"))
    assert install.run(ANSWER) == "5.0 False"


def test_one_cache_serves_each_width(install):
    code = "print(width(), bool(width.stats.cache_hits))"
    results = [install.run(code, SKDIFFUSION_SIMD_WIDTH=n) for n in ("8", "16", "8")]
    assert results == ["8.0 False", "16.0 False", "8.0 True"]
    assert install.run(code, NUMBA_CPU_NAME="generic") == "8.0 False"
    assert "must be 8 or 16" in install.run(code, SKDIFFUSION_SIMD_WIDTH="5")


def test_code_for_a_named_processor_serves_another_machine(install):
    elsewhere = f"""{LEAN}
from llvmlite import binding
binding.get_host_cpu_name = lambda: "another"
from numba.core import codegen
codegen.get_host_cpu_features = lambda: ""
from skdiffusion._core.kernels import *
{ANSWER}
"""
    named = {"NUMBA_CPU_NAME": binding.get_host_cpu_name(), "NUMBA_CPU_FEATURES": ""}
    assert install.run(ANSWER, **named) == "5.0 False"
    assert python(elsewhere, install.folder, **named) == "5.0 True"


def test_unchecked_code_is_not_taken_for_checked(install):
    code = "import numpy as np; print(second(np.ones(2)[:1]))"
    assert install.run(code) == "1.0"
    assert "IndexError" in install.run(code, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("room", [0, 3000], ids=["for nothing", "for a part"])
def test_a_full_disk_costs_only_the_cache(install, room):
    limit = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({room}, {room}))"
    unsaved = "from skdiffusion._core.runtime.cache import UNSAVED; print(UNSAVED)"
    assert install.run(f"{limit}\n{ANSWER}\n{unsaved}") == "5.0 False\n{'answer'}"
    assert not list(install.cache.iterdir())
    assert install.run(ANSWER) == "5.0 False"


def test_files_that_were_emptied_cut_short_or_overwritten_are_replaced(install):
    code = "for x in 1, 1.0, 1j: second((x, x))\nprint(len(second.stats.cache_hits))"
    install.run(code)
    emptied, short, holed = install.cache.iterdir()
    emptied.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:100])
    content = holed.read_bytes()
    holed.write_bytes(content[:500] + bytes(500) + content[1000:])
    assert [install.run(code) for _ in range(2)] == ["0", "3"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_processes_store_different_signatures_at_once(install):
    race = """
import multiprocessing, os
context = multiprocessing.get_context("fork")
barrier, replace = context.Barrier(2, timeout=60), os.replace
os.replace = lambda *paths: (barrier.wait(), replace(*paths))  # both have looked by now
workers = [context.Process(target=second, args=[x]) for x in [(1, 2), (1.5, 2.5)]]
[worker.start() for worker in workers], [worker.join() for worker in workers]
print([worker.exitcode for worker in workers])
"""
    assert install.run(race) == "[0, 0]"
    code = "print(second((1, 2)), second((1.5, 2.5)), len(second.stats.cache_hits))"
    assert install.run(code) == "2 2.5 2"


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's capabilities")
def test_a_warm_cache_in_a_read_only_install_is_read(install, tmp_path_factory):
    # Permissions bind root too, once a process has given up its capabilities.
    as_a_user = f"""
import ctypes, os
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)())
try:
    open({str(install.cache / "probe")!r}, "w")
except PermissionError:
    {ANSWER}
    print(second((1, 2)), bool(second.stats.cache_hits))
"""
    install.run(ANSWER)
    for folder in install.cache, install.core, install.folder:
        folder.chmod(0o555)
    nowhere = {"XDG_CACHE_HOME": str(install.folder / "home")}
    assert install.run(as_a_user, **nowhere) == "5.0 True\n2 False"
    # What the install lacks goes to the user's cache.
    home = {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("home"))}
    results = [install.run(as_a_user, **home) for _ in range(2)]
    assert results == ["5.0 True\n2 False", "5.0 True\n2 True"]


def test_a_folder_that_the_user_chose_takes_the_place_of_the_usual(install):
    install.run(ANSWER)
    chosen = {"NUMBA_CACHE_DIR": str(install.folder / "chosen")}
    results = [install.run(ANSWER, **chosen) for _ in range(2)]
    assert results == ["5.0 False", "5.0 True"]


def test_only_the_newest_keys_are_kept(install):
    install.cache.mkdir()
    for age in range(20):
        file = install.cache / f"kernel-{age}.kernels.answer.nbi"
        file.touch()
        os.utime(file, (1e9 - age, 1e9 - age))
    (install.cache / "bystander.pyc").touch()
    assert install.run(ANSWER) == "5.0 False"
    newest = {f"kernel-{age}" for age in range(KEPT_KEYS - 1)}
    assert len(install.keys() - newest - {"bystander"}) == 1
    assert install.keys() > newest | {"bystander"}


def test_a_process_survives_the_loss_of_its_files(install):
    install.run(ANSWER)
    delete = f"import shutil; shutil.rmtree({str(install.cache)!r})"
    assert install.run(f"{delete}\n{ANSWER}") == "5.0 False"


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_only_the_main_process_logs_its_compiling_and_only_once(install):
    install.cache.touch()  # with a file in place of each folder, nothing is stored
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(install.cache))
    code = f"""
import logging, multiprocessing, sys, warnings
logging.basicConfig(stream=sys.stdout)
worker = multiprocessing.get_context("fork").Process(target=width)
worker.start(), worker.join()
print(worker.exitcode)
warnings.simplefilter("error")
width()
{ANSWER}
"""
    expected = ["0", f"WARNING:skdiffusion:{NOTICE}", "5.0 False"]
    assert install.run(code, **places).splitlines() == expected


def test_without_the_compiler_the_import_works_and_a_fit_says_why_not():
    code = """
import numpy as np
import skdiffusion as s

X = np.random.default_rng(0).normal(size=(4, 9, 2))
for model in s.HMMDensity(), s.DiffusionNetworkDensity(), s.LikelihoodBankClassifier():
    try:
        model.fit(X, [0, 1, 0, 1])
    except RuntimeError as error:
        print(error)
"""
    output = python(code, Path(skdiffusion.__file__).parents[1], NUMBA_DISABLE_JIT="1")
    assert output.count("NUMBA_DISABLE_JIT is set") == 3, output
