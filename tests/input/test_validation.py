import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator

from skdiffusion._input.arguments import (
    check_integer,
    check_number,
    check_option,
    check_probabilities,
    check_values,
)
from skdiffusion._input.columns import Traits, column_indices
from skdiffusion._input.forms import is_table
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.targets import check_weights, weighted
from skdiffusion.preprocessing import SequenceScaler


def validate(X, timed=False):
    return DataSchema.learn(BaseEstimator(), X, Traits(timing=timed))[1]


def fitted_on(X):
    return DataSchema.learn(BaseEstimator(), X)[0]


def make_sequences(lengths=(3, 1, 5), n_features=2):
    # Small whole numbers, which every dtype holds exactly.
    rng = np.random.default_rng(0)
    return [rng.integers(0, 99, (n, n_features)).astype(float) for n in lengths]


def object_array(items):
    array = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def assert_holds(data, expected):
    assert data.frames.dtype == np.float64
    assert data.frames.flags.c_contiguous
    assert data.lengths.tolist() == [len(x) for x in expected]
    assert_array_equal(data.frames, np.vstack(expected))
    assert data.ids.tolist() == list(range(len(expected)))


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "object array": object_array,
    "Series": lambda X: pd.Series(object_array(X), index=[2, 0, 1]),
}
ITEMS = {
    "array": np.asarray,
    "nested list": np.ndarray.tolist,
    "DataFrame": lambda x: pd.DataFrame(x, columns=["a", "b"]),
    "nullable": lambda x: pd.DataFrame(x).astype("Int64"),
    "float32": lambda x: x.astype(np.float32),
    "integer": lambda x: x.astype(np.uint8),
    "object": lambda x: x.astype(object),
    "Fortran": np.asfortranarray,
    "read-only": read_only,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("lengths", [(3, 1, 5), (2, 2, 2)])
def test_every_container_of_every_item_gives_the_same_frames(container, lengths):
    expected = make_sequences(lengths)
    for item in ITEMS.values():
        X = container([item(x) for x in expected])
        assert not is_table(X)
        assert_holds(validate(X), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
@pytest.mark.parametrize("order", "CF")
def test_three_dimensional_array(dtype, order):
    expected = make_sequences((4, 4, 4))
    assert_holds(validate(np.array(expected, dtype=dtype, order=order)), expected)


def test_memory_mapped_frames(tmp_path):
    expected = make_sequences((4, 4, 4))
    np.save(tmp_path / "X.npy", expected)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_holds(validate(X), expected)
    assert_holds(validate(list(X)), expected)


@pytest.mark.parametrize("item", [np.asarray, pd.Series])
@pytest.mark.parametrize("lengths", [(3, 1, 5), (2, 2, 2)])
def test_one_dimensional_items_are_univariate_sequences(item, lengths):
    expected = make_sequences(lengths, n_features=1)
    assert_holds(validate([item(x[:, 0]) for x in expected]), expected)


@pytest.mark.parametrize("form", ITEMS.values(), ids=ITEMS)
def test_rows_of_a_table_are_one_frame_sequences(form):
    (table,) = make_sequences((4,))
    assert is_table(form(table))
    assert_holds(validate(form(table)), table[:, None])


def test_every_mark_of_a_missing_entry_becomes_nan():
    expected = np.array([[1.0, np.nan], [3.0, 4.0]])
    for x in [
        expected,
        [[1, None], [3, 4]],
        pd.DataFrame({"a": [1, 3], "b": pd.array([pd.NA, 4], dtype="Int64")}),
        np.ma.masked_equal([[1, -9], [3, 4]], -9),
    ]:
        assert_holds(validate([x]), [expected])
        assert_holds(validate(x), expected[:, None])


def test_masked_input_is_not_modified():
    x = np.ma.masked_equal([[1.0, -9.0]], -9)
    for X in (x, [x], x[None]):
        assert np.isnan(validate(X).frames[0, 1])
        assert x.data.tolist() == [[1, -9]]


@pytest.mark.parametrize("columns", [["b", "a"], ["a", "c"]])
def test_columns_must_keep_their_names_and_order(columns):
    before, after = (
        [pd.DataFrame(x, columns=names) for x in make_sequences()]
        for names in (["a", "b"], columns)
    )
    estimator = SequenceScaler().fit(before)
    assert estimator.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.transform(after)
    with pytest.raises(ValueError, match="Sequence 2 has the columns"):
        validate([*before[:2], after[2]])


def test_a_new_fit_forgets_the_names():
    estimator = SequenceScaler().fit([pd.DataFrame({"a": [1.0]})])
    estimator.fit(make_sequences())
    assert estimator.n_features_in_ == 2
    assert not hasattr(estimator, "feature_names_in_")


@pytest.mark.parametrize("X", [make_sequences(n_features=3), np.ones((4, 3))])
def test_feature_count_must_match_fit(X):
    with pytest.raises(ValueError, match=r"3 features.*expecting 2"):
        fitted_on(make_sequences()).read(X)


GOOD = np.ones((3, 2))
REFUSED = {
    "no sequences": ([], "no sequences"),
    "no sequences, 3-D": (np.ones((0, 3, 2)), "no sequences"),
    "no rows": (np.ones((0, 2)), "0 sample"),
    "empty": ([GOOD, np.ones((0, 2))], "Sequence 1 is empty; remove"),
    "empty list": ([GOOD, []], "Sequence 1 is empty"),
    "empty, 3-D": (np.ones((2, 0, 2)), "Sequence 0 is empty"),
    "no features": ([np.ones((3, 0))], "no features"),
    "infinity": ([GOOD, GOOD, -np.inf * GOOD], "Sequence 2 contains infinity. Replace"),
    "infinity, table": ([[1, 2], [3, np.inf]], "Sequence 1 contains infinity"),
    "text": ([GOOD, [["a", "b"]]], "Sequence 1 holds text"),
    "digits as text": ([GOOD, pd.DataFrame({"a": [1], "b": ["2"]})], "1 holds text"),
    "text, table": (np.array([["a", "b"]]), "strings"),
    "complex": ([GOOD, 1j * GOOD], "Sequence 1 holds .* not real"),
    "dates": ([pd.DataFrame({"t": pd.to_datetime([0]), "a": [1]})], "in the index"),
    "widths": ([GOOD, np.ones((4, 3))], "Sequence 1 has 3 features.*n_features\\).$"),
    "channels first": ([x.T for x in make_sequences()], "transpose"),
    "ragged frames": ([GOOD, [[1, 2], [3]]], "Sequence 1 has frames of differing"),
    "too deep": ([GOOD, np.ones((2, 2, 2))], "Sequence 1 has shape"),
    "one flat array": (np.ones(4), "Expected 2D array"),
    "sparse": ([GOOD, sparse.csr_array(GOOD)], "Sequence 1 is sparse"),
    "sparse table": (sparse.dok_array(GOOD), "(?i)sparse data"),
    "dict": ({"a": GOOD}, "list of sequences, got dict"),
    "iterator": (iter([GOOD]), "list of sequences"),
}


@pytest.mark.parametrize(("X", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        validate(X)


def timed(index):
    return pd.DataFrame({"a": np.ones(len(index))}, index=index)


STEPS = pd.to_timedelta([0, 1, 741], unit="ms")


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ([-1.5, 0.0, 4.0], [0, 1.5, 5.5]),
        (pd.RangeIndex(10, 16, 2), [0, 2, 4]),
        (1_700_000_000_000_000_000 + np.array([0, 1, 3]), [0, 1, 3]),
        (STEPS + pd.Timedelta(days=1), [0, 0.001, 0.741]),
        (STEPS + pd.Timestamp("2026-01-01"), [0, 0.001, 0.741]),
        (STEPS + pd.Timestamp("2026-01-01", tz="UTC"), [0, 0.001, 0.741]),
        (pd.date_range("2026-01-01", periods=3, unit="s"), [0, 86400, 172800]),
    ],
)
def test_times_count_from_each_first_frame(index, expected):
    X = [timed(index), timed([7]), timed(index)["a"]]
    assert_allclose(validate(X, timed=True).times, [*expected, 0, *expected], rtol=1e-9)
    assert validate(X).times is None


@pytest.mark.parametrize(
    "index",
    [
        [0, 1, 1],
        [0, 2, 1],
        np.array([2, 1], dtype=np.uint8),
        [0, np.nan, 2],
        [np.nan],
        [0, np.inf],
        [np.inf, np.inf],
        pd.to_datetime(["2026-01-01", None]),
        pd.Index([0, None], dtype="Int64"),
    ],
)
def test_times_must_rise(index):
    with pytest.raises(ValueError, match="times of sequence 1 repeat, go backwards"):
        validate([timed([0, 1]), timed(index)], timed=True)


def test_times_need_an_index_of_times():
    with pytest.raises(ValueError, match=r"sequence 1 has type ndarray.*drop the"):
        validate([timed([0, 1]), np.ones((2, 1))], timed=True)
    with pytest.raises(TypeError, match="index of sequence 0 must hold numbers"):
        validate([timed(["a", "b"])], timed=True)


def test_weights():
    assert check_weights(None, 2).tolist() == [1, 1]
    assert check_weights(3, 2).tolist() == [3, 3]
    X = make_sequences()
    data = weighted(validate(X), [2, 0, 1])
    assert data.weights.tolist() == [2, 1]
    assert data.ids.tolist() == [0, 2]
    assert_array_equal(data.frames, np.vstack([X[0], X[2]]))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, 1], "each of the 2 sequences"),
        ([1, -1], "negative for sequence 1"),
        ([0, 0], "at least one must be positive"),
        ([1, np.nan], "sample_weight contains NaN"),
    ],
)
def test_refused_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        check_weights(weights, 2)


@pytest.mark.parametrize(
    ("check", "value", "kwargs"),
    [
        (check_integer, 0, {"minimum": 1}),
        (check_integer, 1.5, {"minimum": 1}),
        (check_number, -1, {}),
        (check_number, np.nan, {}),
        (check_number, np.inf, {}),
        (check_number, 0, {"positive": True}),
        (check_number, 1, {"below": 1}),
        (check_option, "b", {"options": ["a"]}),
        (check_values, [1, 2, 3], {"shape": (2,)}),
        (check_values, [1, np.nan], {"shape": (2,)}),
        (check_values, [1, 0], {"shape": (2,), "sign": "positive"}),
        (check_probabilities, [[1, 0], [0.5, 0.4]], {"shape": (2, 2)}),
        (check_probabilities, [1.5, -0.5], {"shape": (2,)}),
    ],
)
def test_refused_arguments_are_named(check, value, kwargs):
    with pytest.raises((ValueError, TypeError), match="my_argument"):
        check(value, "my_argument", **kwargs)


def test_columns_by_name_or_position():
    labels = ["a", "b", "c"]
    assert column_indices(["b", 0, -1], "inputs", labels) == [1, 0, 2]
    assert column_indices("c", "inputs", labels) == [2]
    for column in ("d", 3):
        with pytest.raises(ValueError, match=r"inputs has .* no column of X"):
            column_indices(column, "inputs", labels)
