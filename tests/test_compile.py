"""The command that compiles ahead of production."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from ragged import strokes
from sklearn.pipeline import make_pipeline

import skdiffusion
from skdiffusion import HMMDensity, LikelihoodBankClassifier, compile
from skdiffusion._core.runtime import cache
from skdiffusion.preprocessing import DeltaFeatures

X, y, _ = strokes(12)

# Runs the command, and then notes each loop that further questions have to look for.
PRODUCTION = """
import runpy, joblib, numpy as np
from skdiffusion._core.runtime.cache import _KeyedCache

runpy.run_module("skdiffusion.compile", run_name="__main__")
load, sought = _KeyedCache.load_overload, []
_KeyedCache.load_overload = lambda own, *args: sought.append(args) or load(own, *args)
bank, rng = joblib.load("model"), np.random.default_rng(0)
X = [rng.normal(size=(n, 2)) for n in range(2, 40)]
holed = [np.where(rng.random(x.shape) < 0.3, np.nan, x) for x in X]
for batch in X, X[-1:], holed, holed[-1:], [np.vstack(X)], [1e6 * X[9]]:
    bank.predict_proba(batch), bank.score_novelty(batch), bank.decode(batch[-2:])
    list(map(bank.online_filter().update, batch[-1][:20]))
print(sought)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(model, examples, file="model", dump=joblib.dump):
        dump(model, file), joblib.dump(examples, "examples")
        compile._main([file, "examples"])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compile, "LONG", 50)
    monkeypatch.setattr(cache, "UNSAVED", set())
    return run


def test_later_questions_need_no_other_loop(tmp_path):
    bank = LikelihoodBankClassifier(HMMDensity(3, max_iter=2)).fit(X, y)
    (tmp_path / "model").write_bytes(pickle.dumps(bank))
    joblib.dump(X[:3], tmp_path / "examples")
    paths = str(Path(skdiffusion.__file__).parents[1]), os.getenv("PYTHONPATH", "")
    done = subprocess.run(
        [sys.executable, "-c", PRODUCTION, "model", "examples"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("\n[]\n"), done.stdout + done.stderr


def test_a_pipeline_is_also_asked_what_only_its_last_step_answers(run):
    bank = LikelihoodBankClassifier(HMMDensity(2, max_iter=2))
    output = run(make_pipeline(DeltaFeatures(), bank).fit(X, y), X[:2])
    assert "decode, online_filter, partial_fit, predict," in output


def test_a_filter_gets_the_times_of_a_table_and_skops_is_read(run):
    tables = [pd.DataFrame(x, np.arange(len(x)) ** 1.5, ["a", "b"]) for x in X]
    net = skdiffusion.DiffusionNetworkDensity(0, dt="index", max_iter=1).fit(tables)
    assert "online_filter" in run(net, tables[:2], "model.skops", skops.io.dump)


def test_files_that_do_not_go_together_are_refused(run):
    hmm = HMMDensity(2, max_iter=1).fit(X)
    with pytest.raises(ValueError, match="features"):
        run(hmm, [np.ones((5, 3))])
    with pytest.raises(TypeError, match="Expected a fitted model, got a list"):
        run(X, hmm)
    with pytest.raises(SystemExit):
        compile._main(["absent", "examples"])


def test_it_fails_if_a_loop_was_not_stored(run):
    cache.UNSAVED.add("a loop")
    with pytest.raises(SystemExit, match="NUMBA_CACHE_DIR"):
        run(HMMDensity(2, max_iter=1).fit(X), X[:1])
