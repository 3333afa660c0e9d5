"""Machine code on disk never outlives its source, and is never needed.

Each test runs new processes on an install of the runtime alone, with one tiny kernel.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
        code = f"from skdiffusion._core.kernels import *\n{code}"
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


def test_unchecked_code_is_not_taken_for_checked(install):
    code = "import numpy as np; print(second(np.ones(2)[:1]))"
    assert install.run(code) == "1.0"
    assert "IndexError" in install.run(code, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("room", [0, 3000], ids=["for nothing", "for the index"])
def test_a_full_disk_costs_only_the_cache(install, room):
    limit = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({room}, {room}))"
    assert install.run(f"{limit}\n{ANSWER}") == "5.0 False"
    assert [file.suffix for file in install.cache.iterdir()] == [".nbi"] * bool(room)
    assert install.run(ANSWER) == "5.0 False"


def test_a_file_that_was_cut_short_is_replaced(install):
    install.run(ANSWER)
    (code,) = install.cache.glob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert [install.run(ANSWER) for _ in range(2)] == ["5.0 False", "5.0 True"]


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
