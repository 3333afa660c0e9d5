"""Stored models: by every tool today, and from every earlier format.

Run this file at a release, to write the models of a new format. Those of older ones
never change. `formatN.gz` has one fitted model of each kind. `formatN.xz` has the
scenarios of `stored/scenarios.py`, by pickle and by skops, with their answers.

Write them with the lowest scikit-learn and skops, as `make test-oldest` installs them.
Later versions open what those wrote, and skops cannot store the metadata requests of
scikit-learn 1.9, which refer back to their estimator.
"""

import gzip
import io
import lzma
import pickle
import pickletools
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_array_equal
from ragged import ESTIMATORS, TRANSFORMERS, densities, outputs, strokes
from sklearn.base import clone
from stored import filters
from stored.scenarios import RETIRED, SCENARIOS

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    _persistence,
)
from skdiffusion._core.fisher import patches
from skdiffusion._labeler import windows

STORED = Path(__file__).parent / "stored"
X, y, _ = strokes(12)
EVERY = (ESTIMATORS | TRANSFORMERS) | {
    "timed bank": LikelihoodBankClassifier(dt="index"),
    "timed network": DiffusionNetworkDensity(
        1, dt="index", input_columns="b", max_iter=2, random_state=0
    ),
    "long bank": LikelihoodBankClassifier(n_states=2),
    "paper": DiffusionNetworkDensity.from_paper(1, max_iter=1, random_state=0),
    "exit": HMMDensity(
        emission=[DiagonalGMMDensity(), GMMDensity(2, covariance_type="tied")],
        exitprob_init="last",
        random_state=0,
    ),
}


def data_for(name):
    if "long" in name:
        return [np.resize(x, (310, 2)) for x in X]
    if "timed" in name:
        return [pd.DataFrame(x, np.arange(len(x)) ** 1.5, ["a", "b"]) for x in X]
    return (
        [np.floor(2 * np.abs(x)) for x in X]
        if "symbol" in name or name == "counts"
        else X
    )


def results(model, X):
    """Return the outputs, and those after the model has learned from more data."""
    before = outputs(model, X)
    if hasattr(model, "partial_fit"):
        model.partial_fit(X[:4], y[:4])
    return before, outputs(model, X)


def through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    return joblib.load(io.BytesIO(file.getvalue()))


def through_skops(model):
    stored = skops.io.dumps(model)
    unknown = skops.io.get_untrusted_types(data=stored)
    assert all(name.startswith("skdiffusion.") and "._" not in name for name in unknown)
    return skops.io.loads(stored, trusted=unknown)


@pytest.mark.parametrize("name", EVERY)
def test_every_tool_gives_the_model_back_whole(name):
    data = data_for(name)
    model = clone(EVERY[name]).fit(data, y)
    outputs(model, data)
    stored = pickle.dumps(model)
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert not [word for word in words if word.startswith("skdiffusion._")]
    copies = pickle.loads(stored), through_joblib(model), through_skops(model)
    expected = results(model, data)
    for copy in copies:
        assert_array_equal(results(copy, data), expected)


def test_a_default_bank_of_ten_words_is_small_and_goes_on_as_it_would():
    words = np.random.default_rng(0).normal(size=(10, 40, 13)).cumsum(axis=1)
    labels = np.arange(50) % 10
    data = words[labels] + np.random.default_rng(1).normal(size=(50, 40, 13))
    bank = LikelihoodBankClassifier().fit(data, labels)
    stored = pickle.dumps(bank)
    assert len(stored) < 4e6
    answers = [
        each.partial_fit(data[:2] + 1, labels[:2])
        .add_classes(data[:3, ::-1], [10] * 3)
        .predict_log_proba(data[:5])
        for each in (bank, pickle.loads(stored))
    ]
    assert_array_equal(*answers)


def note(model):
    """A callback that can be imported."""


def test_a_callback_is_stored_by_name_and_a_data_frame_leaves_nothing(monkeypatch):
    member = DiagonalGMMDensity(callback=note)
    labels = pd.Series(y.astype(str), dtype="category")
    stored = pickle.dumps(
        LikelihoodBankClassifier(member).fit(data_for("timed"), labels)
    )
    assert b"pandas" not in stored
    assert pickle.loads(stored).estimators_[0].callback is note
    monkeypatch.delitem(globals(), "note")
    with pytest.raises(AttributeError, match="note"):
        pickle.loads(stored)


def test_a_model_that_is_mapped_from_its_file_scores(tmp_path):
    bank = LikelihoodBankClassifier().fit(X, y)
    joblib.dump(bank, tmp_path / "bank")
    mapped = joblib.load(tmp_path / "bank", mmap_mode="r")
    assert_array_equal(mapped.predict_proba(X), bank.predict_proba(X))


def rounding_of(stored):
    """Patches are scored in float32, whose last digits differ between processors."""
    return 1e-4 if b"patch scores" in stored else 1e-6


@contextmanager
def other_noise(draw):
    """Give the models that are opened meanwhile another seed for their particles."""
    record = _persistence._CLASSES["fit"]

    def reseeded(seed, **fields):
        return record(seed=seed + draw, **fields)

    with mock.patch.dict(_persistence._CLASSES, fit=reseeded):
        yield


def redrawing(open_and_ask):
    """Return a function that gives the answers under other noise, and keeps them."""

    @cache
    def redrawn(draw):
        with other_noise(draw):
            return open_and_ask()

    return redrawn


def assert_as_stored(open_and_ask, expected, rounding, redrawn=None):
    """Compare answers up to rounding, and Monte Carlo ones within their error.

    That error is their spread under other noise, and is zero for exact answers.
    """
    redrawn = redrawn or redrawing(open_and_ask)
    answers = open_and_ask()
    for question, stored in expected.items():
        answer = answers[question]
        if stored.dtype.kind not in "fi":
            assert_array_equal(answer, stored, err_msg=question)
            continue
        assert answer.shape == stored.shape, question
        is_close = np.isclose(answer, stored, rounding, rounding, equal_nan=True)
        if not is_close.all():
            draws = [redrawn(draw)[question] for draw in range(100, 112)]
            error = np.std(draws, axis=0, ddof=1)
            # Twelve draws measure each error roughly, and their mean square well.
            error = np.maximum(error, np.sqrt(np.mean(error**2))) * (error > 0)
            is_close |= np.abs(answer - stored) <= 5 * np.sqrt(2) * error
        assert is_close.all(), f"{question}: {answer} is not {stored}"


def test_every_earlier_format_has_its_models():
    for number in {1, 2, *range(1, _persistence.FORMAT)}:
        assert (STORED / f"format{number}.gz").exists()
        assert len(scenarios_in(STORED / f"format{number}.xz")) >= 21


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*.gz")), ids=lambda path: path.stem
)
def test_the_models_of_each_format_open(path):
    stored = pickle.loads(gzip.decompress(path.read_bytes()))
    assert len(stored) >= 20
    for name, (model, frames, times, expected) in stored.items():
        data = frames
        if times is not None:
            pairs = zip(frames, times, strict=True)
            data = [pd.DataFrame(x, t, ["a", "b"]) for x, t in pairs]
        file = pickle.dumps(model)

        def ask(file=file, data=data, name=name):
            return {name: np.array(results(pickle.loads(file), data))}

        assert_as_stored(ask, {name: np.array(expected)}, rounding_of(file))
        clone(model)


@cache
def files_in(path):
    """Return each file's bytes. They are compressed together, since they share much."""
    return pickle.loads(lzma.decompress(path.read_bytes()))


def scenarios_in(path):
    names = files_in(path)
    return [name.removesuffix(".skops") for name in names if name.endswith(".skops")]


def from_skops(stored):
    return skops.io.loads(stored, trusted=skops.io.get_untrusted_types(data=stored))


@cache
def redrawing_of(file, name):
    """A stored model has one Monte Carlo error, whichever tool opens it."""
    return redrawing(partial(answers_of, files_in(STORED / file), name))


# Only the pipeline warns. It is scikit-learn's, which makes no promise about it.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("tool", ["pickle", "skops"])
@pytest.mark.parametrize(
    ("file", "name"),
    [(p.name, name) for p in sorted(STORED.glob("*.xz")) for name in scenarios_in(p)],
)
def test_stored_work_goes_on_as_it_would_have(file, name, tool):
    files = files_in(STORED / file)
    expected = pickle.loads(files[f"{name}.answers"])
    rounding = rounding_of(files[f"{name}.pickle"])
    ask = partial(answers_of, files, name, tool)
    assert_as_stored(ask, expected, rounding, redrawing_of(file, name))


@pytest.mark.parametrize("name", [*filters.KINDS, "bank, lags", "bank, noisy"])
def test_a_stored_filter_of_each_inference_method_goes_on(name):
    file, frames, times, expected = files_in(filters.FILE)[name]
    assert_as_stored(
        lambda: filters.go_on(pickle.loads(file), frames, times), expected, 1e-6
    )


def test_a_stored_filter_of_particles_goes_on_as_the_kalman_filter():
    net = DiffusionNetworkDensity(
        1, activation="linear", inference="particles", random_state=0
    )
    online = (
        net.set_params(max_iter=2, n_tracking_particles=20_000).fit(X).online_filter()
    )
    for frame in X[0][:3]:
        online.update(frame)
    state = online.__getstate__()
    frame, values, log_weights, position = state["_state"]
    del state["_format"]  # as format 1 stored it
    state["_state"] = (values, log_weights), frame, position
    state["_estimator"].inference = net.inference = "auto"
    online.__setstate__(state)
    del online._handle
    means = [online.update(frame).hidden_mean for frame in X[0][3:]]
    (exact,) = net.filter(X[:1])
    assert (abs(means - exact.hidden_mean[3:]) < 0.03 * exact.hidden_std[3:]).all()


def answers_of(files, name, tool="pickle"):
    form, _, ask = SCENARIOS[name]
    frames, labels = pickle.loads(files["data"])
    model = (pickle.loads if tool == "pickle" else from_skops)(files[f"{name}.{tool}"])
    return dict(ask(model, form(frames), labels))


@pytest.mark.parametrize(
    ("name", "change"), [("network, inputs", 1.5), ("linear, noisy", 1.0001)]
)
def test_other_noise_passes_for_the_same_model_and_other_scores_do_not(name, change):
    ask = partial(answers_of, files_in(STORED / "format2.xz"), name)
    with other_noise(1):
        scores = ask()["stored scores"]
    assert (scores != ask()["stored scores"]).any() == (name == "network, inputs")
    redrawn = redrawing_of("format2.xz", name)
    assert_as_stored(ask, {"stored scores": scores}, 1e-6, redrawn)
    with pytest.raises(AssertionError, match="stored scores"):
        assert_as_stored(ask, {"stored scores": change * scores}, 1e-6, redrawn)


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_persistence, "FORMAT", _persistence.FORMAT + 1)
        stored = pickle.dumps(densities()["hmm"].fit(X))
    with pytest.raises(ValueError, match="Upgrade skdiffusion"):
        pickle.loads(stored)


def write_models(path):
    stored = {}
    # scikit-learn and pandas make no promise about their own pickles.
    # The others are large, and the scenarios have their like.
    for name in sorted(
        EVERY.keys() - {"framewise", "clusters", "fisher", "long bank", "default bank"}
    ):
        data = data_for(name)
        model = clone(EVERY[name]).fit(data, y)
        expected = results(pickle.loads(pickle.dumps(model)), data)
        times = [x.index.to_numpy() for x in data] if "timed" in name else None
        stored[name] = model, [np.array(x) for x in data], times, expected
    with open(path, "xb") as file:
        file.write(gzip.compress(pickle.dumps(stored, protocol=4), mtime=0))


def write_scenarios(path):
    # The noise makes the classes overlap, or discriminative training would not move.
    rng = np.random.default_rng(0)
    frames, labels, _ = strokes(48)
    frames = [x + 3.0 * rng.standard_normal(x.shape) for x in frames]
    files = {"data": pickle.dumps((frames, labels), protocol=4)}
    for name in sorted(SCENARIOS.keys() - RETIRED):
        form, make, ask = SCENARIOS[name]
        model = make(form(frames), labels)
        files[f"{name}.pickle"] = pickle.dumps(model, protocol=4)
        files[f"{name}.skops"] = skops.io.dumps(model)
        answers = dict(ask(model, form(frames), labels))
        files[f"{name}.answers"] = pickle.dumps(answers, protocol=4)
    stored = b"".join(files.values())
    tags = _persistence._CLASSES.keys() - {
        "companions",
        "causal-features",
    }  # format 2's
    missing = [tag for tag in tags if tag.encode() not in stored]
    assert not missing, f"Add scenarios that store {missing}."
    path.write_bytes(lzma.compress(pickle.dumps(files, protocol=4), preset=9))


if __name__ == "__main__":
    # A stored state holds its own sizes, and at the default ones it takes megabytes.
    patches._N_COMPONENTS, windows._N_TREES = 3, 2
    for suffix, write in ("gz", write_models), ("xz", write_scenarios):
        path = STORED / f"format{_persistence.FORMAT}.{suffix}"
        if not path.exists():
            write(path)
