"""Each kind of input that users hold, through every estimator that it can reach.

The files of the single models test the right values in depth; `test_ragged.py` has
seeds, batches, weights and units.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import ESTIMATORS, OF_NUMBERS, TRANSFORMERS, outputs, strokes
from sklearn.base import clone, is_classifier

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier

X, y, _ = strokes(12)
CODES = [np.floor(2 * np.abs(x)) for x in X]  # legal for every estimator
EVERY = ESTIMATORS | TRANSFORMERS


def each(names):
    return pytest.mark.parametrize("name", list(names))


def fitted_outputs(name, X, labels=y):
    return outputs(clone(EVERY[name]).fit(X, labels), X)


def replaced(index, sequence, among=CODES):
    return [sequence if i == index else x for i, x in enumerate(among)]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@each(EVERY)
def test_containers_and_layouts_give_the_same_numbers(name, tmp_path):
    np.save(tmp_path / "frames.npy", np.vstack(CODES))
    mapped = np.load(tmp_path / "frames.npy", mmap_mode="r")
    boxed = np.fromiter(CODES, object)
    expected = fitted_outputs(name, CODES)
    for form in (
        tuple(x.tolist() for x in CODES),
        boxed,
        pd.Series(boxed, index=list("zyxwvutsrqpo")),
        [pd.DataFrame(x, columns=["a", "b"]).astype("Int64") for x in CODES],
        [x.astype(np.float32) for x in CODES],
        [x.astype(np.uint8) for x in CODES],
        [np.asfortranarray(x) for x in CODES],
        [read_only(x) for x in CODES],
        np.split(mapped, np.cumsum([len(x) for x in CODES])[:-1]),
    ):
        assert_array_equal(fitted_outputs(name, form), expected)
    equal = [x[:8] for x in CODES]
    assert_array_equal(
        fitted_outputs(name, np.array(equal)), fitted_outputs(name, equal)
    )


@each(EVERY)
@pytest.mark.parametrize("stop", [8, None], ids=["equal", "ragged"])
def test_flat_items_are_sequences_of_one_feature(name, stop):
    flat = [x[:stop, 0] for x in CODES]
    expected = fitted_outputs(name, [x[:, None] for x in flat])
    assert_array_equal(fitted_outputs(name, flat), expected)
    assert_array_equal(fitted_outputs(name, list(map(pd.Series, flat))), expected)


@each(["hmm", "network", "default bank", "hmm bank"])
def test_a_model_of_time_warns_of_a_table(name):
    table = np.vstack(X)[:12]
    with pytest.warns(UserWarning, match=r"for one sequence pass `\[X\]`"):
        model = clone(EVERY[name]).fit(table, y)
    assert_allclose(outputs(model, table), outputs(model, list(table[:, None])))


@each(EVERY)
def test_columns_that_change_after_fit(name):
    frames = [pd.DataFrame(x, columns=["a", "b"]) for x in CODES]
    model = clone(EVERY[name]).fit(frames, y)
    for columns in ["b", "a"], ["a", "c"]:
        with pytest.raises(ValueError, match="feature names should match"):
            outputs(model, [frame.set_axis(columns, axis=1) for frame in frames])
    with pytest.raises(ValueError, match="expecting 2 features"):
        outputs(model.fit(CODES, y), [x[:, :1] for x in CODES])


@each(EVERY)
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([], "no sequences"),
        (replaced(3, np.empty((0, 2))), "Sequence 3 is empty"),
        (replaced(4, CODES[4] - np.inf), "Sequence 4 contains infinity"),
        (replaced(5, CODES[5].astype(str)), "Sequence 5 holds text"),
        (replaced(6, CODES[6][:, :1]), "Sequence 6 has 1 features"),
        ([x.T for x in CODES], "transpose"),
    ],
    ids=["none", "empty", "infinity", "text", "features", "channels first"],
)
def test_refused(name, wrong, message):
    with pytest.raises((ValueError, TypeError), match=message):
        clone(EVERY[name]).fit(wrong, y)


@each(name for name in ESTIMATORS if "bank" in name)
@pytest.mark.parametrize("labels", [["b", "a", "_"], [200, -7, 0], [True, False, True]])
def test_labels_come_back_unchanged(name, labels):
    own = [labels[code] for code in y]
    bank = clone(EVERY[name]).fit(CODES, own)
    assert bank.classes_.tolist() == sorted(set(labels))
    assert {type(label) for label in bank.predict(CODES).tolist()} == {type(labels[0])}


def holed(x, rng):
    x = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    x[0], x[4] = np.nan, np.nan
    return x


def hard_cases():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(100, 1))
    far = X[0].copy()
    far[-1] += 60 * np.vstack(X).std(axis=0)
    return {
        "constant column": [np.column_stack([x, 3 + 0 * x[:, 0]]) for x in X],
        "duplicated column": [x[:, [0, 1, 1]] for x in X],
        "constant in one class": [x * [1, c > 0] for x, c in zip(X, y, strict=True)],
        "deltas": [np.hstack([x, np.diff(x, axis=0, prepend=0)]) for x in X],
        "exact zeros": [np.zeros((100, 1)), noise, np.vstack([0 * noise, noise])],
        "three frames": list(rng.normal(size=(20, 3, 2))),
        "two frames in all": [X[0][:1], X[1][:1]],
        "one frame each": list(rng.normal(size=(40, 1, 2))),
        "a far last frame": replaced(0, far, X),
        "one sequence a class": X[:3],
        "missing": [holed(x, rng) for x in X],
        "a sequence of nothing": replaced(2, X[2] * np.nan, X),
    }


@each(OF_NUMBERS)
@pytest.mark.parametrize("case", hard_cases())
def test_hard_data_gives_finite_scores(name, case):
    data = hard_cases()[case]
    model = clone(EVERY[name]).fit(data, np.arange(len(data)) % 3)
    assert np.isfinite(outputs(model, data)).all()
    assert np.isfinite(outputs(model, [np.nan_to_num(x) + 60 for x in data])).all()
    if is_classifier(model):
        assert_allclose(model.predict_proba(data).sum(axis=1), 1)
    if isinstance(model, HMMDensity):
        assert_allclose(model.transmat_.sum(axis=1), 1)


@each(name for name in OF_NUMBERS if "bank" in name)
def test_a_column_that_is_constant_everywhere_changes_no_prediction(name):
    wide = hard_cases()["constant column"]
    assert_allclose(
        clone(EVERY[name]).fit(wide, y).predict_proba(wide),
        clone(EVERY[name]).fit(X, y).predict_proba(X),
        atol=1e-6,
    )


@each(name for name in ESTIMATORS if "symbol" in name or name == "counts")
def test_symbols(name):
    model = clone(EVERY[name]).fit(CODES, y)
    assert np.isfinite(outputs(model, [CODES[0] + 50])).all()
    for wrong, message in (-1.0, "Negative"), (0.5, "Fractional"):
        with pytest.raises(ValueError, match=f"{message} values in data: sequence 7"):
            model.fit(replaced(7, np.full((3, 2), wrong)), y)


TIMED = {
    "network": DiffusionNetworkDensity(2, dt="index", max_iter=3, random_state=0),
    "switching": HMMDensity(2, emission=DiffusionNetworkDensity(0, dt="index")),
    "bank": LikelihoodBankClassifier(DiffusionNetworkDensity(0, dt="index")),
    "default bank": LikelihoodBankClassifier(dt="index"),
} | {
    name: clone(TRANSFORMERS[name]).set_params(dt="index")
    for name in ("deltas", "clock", "trajectory", "fisher")
}


@each(TIMED)
def test_times(name):
    rng = np.random.default_rng(0)
    clocks = [rng.choice([1, 10, 10, 740], len(x)).cumsum() for x in X]

    def result(convert):
        frames = [pd.DataFrame(x, convert(t)) for x, t in zip(X, clocks, strict=True)]
        return outputs(clone(TIMED[name]).fit(frames, y), frames)

    expected = result(lambda t: t / 1000)
    assert np.isfinite(expected).all()
    dates = result(lambda t: pd.to_datetime(t + 10**12, unit="ms", utc=True))
    assert_allclose(dates, expected, rtol=1e-4, atol=1e-4)
    for wrong in (lambda t: -t), (lambda t: t // 100):
        with pytest.raises(ValueError, match="times of sequence 0 repeat, go back"):
            result(wrong)
    with pytest.raises(ValueError, match="drop the index"):
        clone(TIMED[name]).fit(X, y)


@each(OF_NUMBERS)
def test_a_million_frames(name):
    model = clone(EVERY[name]).fit(X, y)
    for own in getattr(model, "estimators_", [model]):
        if isinstance(own, DiffusionNetworkDensity):
            own.set_params(n_particles=2)
    assert np.isfinite(outputs(model, [np.resize(X[0], (10**6, 2))])).all()


@each(EVERY)
def test_columns_whose_names_are_numbers_keep_their_order(name):
    frames = list(map(pd.DataFrame, CODES))
    model = clone(EVERY[name]).fit(frames, y)
    with pytest.raises(ValueError, match="feature names should match"):
        outputs(model, [frame[[1, 0]] for frame in frames])


@each(TIMED)
def test_times_in_another_unit_get_a_warning(name):
    frames = [pd.DataFrame(x, 20 * np.arange(len(x))) for x in X]
    model = clone(TIMED[name]).fit(frames, y)
    with pytest.warns(UserWarning, match="another unit, or was it reset"):
        outputs(model, [frame.reset_index(drop=True) for frame in frames])


def test_messages_name_the_cause():
    hmm = HMMDensity(2, max_iter=1)
    with pytest.raises(ValueError, match="transpose"):
        hmm.fit(np.random.default_rng(0).normal(size=(6, 3, 150)))
    with pytest.raises(ValueError, match="transpose"):
        hmm.fit(X).score([X[0].T])
    with pytest.raises(ValueError, match="read as a table"):
        hmm.fit([x[:, 0].tolist() for x in X]).score([X[0][:, 0].tolist()])
    with pytest.raises(ValueError, match="Column 'c' of X is NaN"):
        hmm.fit([pd.DataFrame(x, columns=["a", "b"]).assign(c=np.nan) for x in X])
    with pytest.raises(ValueError, match="explicit emission"):
        hmm.set_params(emission__n_components=2)
    for labels in ["a", None], pd.Series(["a", np.nan]), [1, None]:
        with pytest.raises(ValueError, match="needs a label"):
            LikelihoodBankClassifier().fit(X[:2], labels)
    network = DiffusionNetworkDensity(0).fit(X)
    network.dispersion_[0] = -1
    with pytest.raises(ValueError, match="dispersion_ must be non-negative"):
        network.score(X)
