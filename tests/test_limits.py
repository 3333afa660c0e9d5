"""The package in tight places: little memory, and no folder to write to."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ragged import densities, strokes

import skdiffusion

LIMIT = "SKDIFFUSION_MEMORY_LIMIT"
UNDER_A_CAP = """
import resource
import numpy as np
from skdiffusion import *

X, long = np.random.default_rng(0).normal(size=(3, 50, 2)), [np.arange(2e6)]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))
hmm = HMMDensity(2, max_iter=1).fit(X)
for call in (
    lambda: DiffusionNetworkDensity(n_particles=10**10).fit(X),
    lambda: DiffusionNetworkDensity(activation="logistic", n_particles=10**6).fit(X),
    lambda: DiffusionNetworkDensity(10**5).fit(X),
    lambda: DiffusionNetworkDensity(activation="logistic", n_particles=1000).fit(long),
    lambda: DiffusionNetworkDensity(n_fast_units=10**5).fit(X),
    lambda: DiagonalGMMDensity(10**8).fit(X),
    lambda: GMMDensity().fit(np.arange(4e4).reshape(2, -1)),
    lambda: HMMDensity(10**6).fit(X),
    lambda: HMMDensity(500).fit(long),
    lambda: CategoricalDensity(10**12).fit([np.array([0, 1])]),
    lambda: LikelihoodBankClassifier(n_states=10**6).fit(X, [0, 1, 0]),
    lambda: hmm.sample(10**6, n_frames=10**6),
    lambda: hmm.forecast(X, 10**10),
):
    try:
        call()
    except ValueError as error:
        print(error)
    else:
        print("accepted")
"""


def run(code, **options):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_oversized_work_is_refused_before_it_allocates():
    messages = run(UNDER_A_CAP)
    assert len(messages) == 13
    assert all("the limit is 4 GiB" in message for message in messages), messages


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_the_limit_can_be_set_and_changes_no_result(n_jobs, monkeypatch):
    X, y, _ = strokes()
    bank = skdiffusion.LikelihoodBankClassifier(
        skdiffusion.HMMDensity(3, random_state=0), n_jobs=n_jobs
    )
    expected = bank.fit(X, y).score_classes(X)
    for enough in "0.001", "1000":
        monkeypatch.setenv(LIMIT, enough)
        assert_array_equal(bank.fit(X, y).score_classes(X), expected)
    monkeypatch.setenv(LIMIT, "1e-6")
    with pytest.raises(ValueError, match=f"the limit is 1e-06 GiB.*{LIMIT}"):
        bank.score_classes(X)


@pytest.mark.parametrize("topology", ["auto", "ergodic"])
def test_the_limit_counts_short_sequences_that_go_together(topology, monkeypatch):
    monkeypatch.setenv(LIMIT, "0.25")
    model = skdiffusion.HMMDensity(2, min_duration=30_000, topology=topology)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"min_duration.*the limit is 0\.25 GiB"):
        model.fit(np.random.default_rng(0).normal(size=(20, 50, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**28


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "8GB"])
def test_a_bad_limit_is_named(text, monkeypatch):
    monkeypatch.setenv(LIMIT, text)
    with pytest.raises(ValueError, match=f"{LIMIT} must be a positive .* got '{text}'"):
        densities()["hmm"].fit(strokes()[0])


def test_an_install_works_where_nothing_can_be_written(tmp_path):
    package = tmp_path / "skdiffusion"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(skdiffusion.__file__).parent, package, ignore=ignore)
    # A file in place of each folder stops the superuser too.
    for source in list(package.rglob("__init__.py")):
        source.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    home = str(tmp_path / "home")
    places = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    code = (
        "import skdiffusion as s; print(s.__file__);"
        "print(s.CategoricalDensity(2, alpha=0).fit([[[0], [1]]]).probabilities_)"
    )
    where, table = run(code, cwd=tmp_path, env=os.environ | places)
    assert Path(where).parent.samefile(package)
    assert table == "[[0.5 0.5]]"


@pytest.mark.parametrize("name", list(densities()))
def test_more_frames_cost_one_copy_of_them(name):
    X = np.random.default_rng(0).normal(size=(6000, 100, 4))
    model, peaks = densities()[name].set_params(max_iter=0).fit(X[:9]), []
    for part in X[:2000], X:
        tracemalloc.start()
        model.fit(list(part))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1.2 * X[2000:].nbytes
