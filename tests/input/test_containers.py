"""Other libraries' containers give what arrays and plain pandas give, or an error."""

from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from ragged import ESTIMATORS, TRANSFORMERS, outputs, strokes
from sklearn.base import clone
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

from skdiffusion import (
    CategoricalDensity,
    DiffusionNetworkDensity,
    LikelihoodBankClassifier,
    SequenceLabeler,
)
from skdiffusion.preprocessing import (
    DeltaFeatures,
    Framewise,
    SequenceScaler,
    intervals_to_labels,
    split_frames,
    split_table,
)

NAMES = ["a", "b"]
X, y, _ = strokes(12)
X = np.array([x[:8] for x in X])
X[1, 3, 0] = np.nan
TIMES = pd.Timestamp("2021-03-28 00:59:57") + pd.to_timedelta(
    [0, 1, 2, 4, 5, 7, 8, 9], unit="s"
)
FRAMES = [pd.DataFrame(x, TIMES, NAMES) for x in X]
EVERY = ESTIMATORS | TRANSFORMERS | {"labeler": SequenceLabeler(random_state=0)}
# Not every container has an index, so these count frames.
EVERY["default bank"] = clone(EVERY["default bank"]).set_params(dt=1.0)
EVERY["deltas"] = DeltaFeatures(dt=1.0)
KINDS = ["hmm", "default bank", "hmm mixture", "hmm fisher", "deltas", "labeler"]


def cube(X, names, dims=("case", "time", "feature")):
    return xr.DataArray(X, {dims[1]: TIMES, dims[2]: names}, dims)


def arrow(x, names):
    return pa.table([pa.array(column, from_pandas=True) for column in x.T], names)


def nested(X, names):
    cells = np.empty((len(X), len(names)), object)
    for case, column in np.ndindex(cells.shape):
        cells[case, column] = pd.Series(X[case, :, column], TIMES)
    return pd.DataFrame(cells, columns=names)


def with_times_apart(X, names):
    coords = {"time": ("row", TIMES), "name": ("entry", names)}
    return xr.DataArray(X, coords, ("case", "row", "entry"))


TIMED = {
    "xarray": cube,
    "xarrays": lambda X, names: list(cube(X, names)),
    "xarray, transposed": lambda X, names: cube(X, names).transpose(
        "case", ..., "time"
    ),
    "xarrays, transposed": lambda X, names: [x.T for x in cube(X, names, tuple("ijk"))],
    "xarray, other coordinates": with_times_apart,
    "nested": nested,
    "arrow in pandas": lambda X, names: [
        pd.DataFrame(x, TIMES.astype("timestamp[ns][pyarrow]"), names).astype(
            "double[pyarrow]"
        )
        for x in X
    ],
}
FORMS = TIMED | {
    "polars": lambda X, names: [
        pl.DataFrame(x, names, orient="row").fill_nan(None) for x in X
    ],
    "pyarrow": lambda X, names: [arrow(x, names) for x in X],
}


def fit(name, data):
    labels = np.repeat(y[:, None], 8, axis=1) if name == "labeler" else y
    return clone(EVERY[name]).fit(data, labels)


@cache
def plain(name):
    # The labeler has no dt to make it count frames.
    unindexed = [frame.reset_index(drop=True) for frame in FRAMES]
    return fit(name, unindexed if name == "labeler" else FRAMES)


@pytest.mark.filterwarnings("error:X does not have", "error:X has", "error:X is")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", KINDS)
def test_a_container_is_read_as_pandas_is_and_its_names_are_checked(name, form):
    model = plain(name)
    result = outputs(model, FORMS[form](X, NAMES)[:3])
    assert_array_equal(result, outputs(model, FRAMES[:3]))
    with pytest.raises(ValueError, match="feature names should match"):
        outputs(model, FORMS[form](X[:3, :, ::-1], NAMES[::-1]))


@pytest.mark.parametrize("form", FORMS)
def test_a_fit_learns_the_names_and_imputes(form):
    data = FORMS[form](X, NAMES)
    model = fit("hmm", data)
    assert model.feature_names_in_.tolist() == NAMES
    assert_array_equal(model.impute(data), np.array(plain("hmm").impute(FRAMES)))


@pytest.mark.parametrize("form", TIMED)
def test_times_pass_through_a_pipeline(form):
    steps = make_pipeline(SequenceScaler(), DeltaFeatures(dt="index"))
    data = TIMED[form](X, NAMES)
    assert_array_equal(
        np.array(steps.fit_transform(data)), np.array(steps.fit_transform(FRAMES))
    )


@pytest.mark.parametrize("form", ["polars", "pyarrow", "xarrays"])
def test_one_frame_is_a_table_with_names_and_can_be_cut(form):
    table = FORMS[form](X, NAMES)[1]
    scaler = SequenceScaler().fit(table)
    assert_allclose(scaler.mean_, np.nanmean(X[1], axis=0))
    other = FORMS[form](X, NAMES[::-1])[1]
    for wrong in other, split_frames(other, [3, 5]), [table, other]:
        with pytest.raises(ValueError, match="feature names should match"):
            scaler.transform(wrong)
    parts = scaler.transform(split_frames(table, [3, 5]))
    assert_array_equal(np.vstack(parts), scaler.transform(table))


def test_dimensions_that_cannot_be_placed_are_refused():
    square = xr.DataArray(X[:, :2], dims=("i", "j", "k"))
    scaler = SequenceScaler().fit(square)
    assert_allclose(scaler.mean_, X[:, :2].mean(axis=(0, 1)))
    for wrong in square.transpose("i", "k", "j"), [square[0], square[1].T]:
        with pytest.raises(ValueError, match=r"along \['k', 'j'\].*Transpose"):
            scaler.transform(wrong)
    for first in "time", "feature":
        with pytest.raises(ValueError, match="first must run over the sequences"):
            scaler.fit(cube(X, NAMES).transpose(first, ...))


@pytest.mark.parametrize(
    "values", [["x", None, "y", "y"], [-1, None, 5, 5], [2**60, None, 2**60 + 1, 7]]
)
def test_a_null_is_no_symbol(values):
    objects = [np.array([values, [1, 0, 1, 1]], dtype=object).T]
    expected = CategoricalDensity().fit(objects).score_samples(objects)
    coded = pa.table({"s": pa.array(values).dictionary_encode(), "n": [1, 0, 1, 1]})
    tables = [coded, coded.to_pandas(types_mapper=pd.ArrowDtype)]
    if values[0] != -1:
        tables.append(pl.DataFrame({"s": values, "n": [1, 0, 1, 1]}))
    if values[0] == "x":
        tables.append(tables[-1].cast({"s": pl.Categorical}))
    for table in tables:
        assert_allclose(CategoricalDensity().fit([table]).score([table]), expected)


def test_a_null_in_a_dictionary_is_no_number_and_no_label():
    coded = pa.table({"s": pa.array([1, None, 5, 6]).dictionary_encode()})
    for table in coded, coded.to_pandas(types_mapper=pd.ArrowDtype):
        assert SequenceScaler().fit([table]).mean_ == 4
    assert SequenceScaler().fit(coded).mean_ == 4
    with pytest.raises(ValueError, match="y contains NaN"):
        LikelihoodBankClassifier().fit(X[:4], coded["s"])
    labeler = plain("labeler")
    labels = [None if t % 2 else label for t, label in enumerate(y[0].repeat(8))]
    holed = pa.chunked_array([pa.array([*labels[:-2], 2, None]).dictionary_encode()])
    assert labeler.score(FRAMES[:1], [holed]) == labeler.score(
        FRAMES[:1], [holed.to_pylist()]
    )


def test_columns_that_are_no_numbers_are_refused():
    dated = pl.DataFrame({"a": X[0, :, 0], "t": TIMES.to_numpy().astype("M8[ns]")})
    with pytest.raises(TypeError, match="Sequence 0 holds text or other"):
        SequenceScaler().fit([dated])
    with pytest.raises(TypeError, match="collect"):
        SequenceScaler().fit([dated.lazy()])
    with pytest.raises(ValueError, match="split_table"):
        DeltaFeatures(dt="index").fit([dated.drop("t")])


def test_a_multiindex_names_the_mend():
    long = pd.concat(FRAMES, keys=range(len(X)), names=["case", "time"])
    with pytest.raises(ValueError, match=r"ChannelsFirst.*split_table"):
        DeltaFeatures().fit(long)
    data = split_table(long, id_column="case", time_column="time").data
    assert_array_equal(np.array(data), X)


def test_nested_series_are_aligned_and_arrays_must_be():
    cells = {"a": [pd.Series([1.0, 3.0], [0, 2])], "b": [pd.Series([5.0], [2])]}
    scaler = SequenceScaler().fit(pd.DataFrame(cells | {"age": [40]}))
    assert scaler.mean_.tolist() == [2, 5, 40]
    with pytest.raises(ValueError, match=r"row 0 .* do not line up"):
        scaler.fit(pd.DataFrame({"a": [np.ones(2)], "b": [np.ones(3)]}))


LONG = pd.DataFrame(
    {
        "id": ["s10", "s2", "s2", "s10", "s2"],
        "t": TIMES[[4, 3, 0, 1, 2]].tz_localize("UTC").tz_convert("Europe/Zurich"),
        "label": [1, 0, 0, 1, 0],
        "x": [0.5, np.nan, 1.5, 2.0, 4.0],
    }
)
TABLES = {
    "polars": pl.from_pandas,
    "polars, categories": lambda t: pl.from_pandas(t).cast({"id": pl.Categorical}),
    "pyarrow": pa.Table.from_pandas,
    "arrow in pandas": lambda t: pa.table(t).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow in the index": lambda t: TABLES["arrow in pandas"](t).set_index(["id", "t"]),
    "nullable": lambda t: t.convert_dtypes(),
    "float16": lambda t: t.astype({"x": "f2", "label": "f2"}),
    "float16 in pyarrow": lambda t: pa.table(t.astype({"x": "f2"})),
}


@pytest.mark.parametrize("clock", ["dates", "durations", "numbers"])
@pytest.mark.parametrize("form", TABLES)
def test_split_table(form, clock):
    elapsed = LONG.t - LONG.t.min()
    times = {"dates": LONG.t, "durations": elapsed, "numbers": elapsed.dt.seconds}
    table = TABLES[form](LONG.assign(t=times[clock]))
    found = split_table(table, id_column="id", time_column="t", target_column="label")
    assert found.ids.tolist() == ["s2", "s10"]
    assert found.target.tolist() == [0, 1] and found.target.dtype != object
    assert found.data[0].index.tolist() == times[clock][[2, 4, 1]].tolist()
    slopes = DeltaFeatures("backward", dt="index").fit_transform(found.data)
    assert_allclose(slopes[0], [[1.5, 0], [4, 1.25], [np.nan, np.nan]])
    assert_allclose(slopes[1], [[2, 0], [0.5, -0.375]])


@pytest.mark.parametrize("form", TABLES)
def test_split_table_refuses_a_missing_time(form):
    table = TABLES[form](LONG.assign(t=LONG.t.mask(LONG.x == 2)))
    with pytest.raises(ValueError, match="'t' is missing in row 3"):
        split_table(table, id_column="id", time_column="t")


@pytest.mark.parametrize("data", [X, list(X), FRAMES, strokes()[0]], ids=range(4))
@pytest.mark.parametrize("name", ["scaler", "framewise", "trajectory"])
def test_a_union_of_sequences_is_refused(name, data):
    union = make_union(SequenceScaler(), clone(TRANSFORMERS[name]))
    with pytest.raises(ValueError, match=r"side by side.*Framewise\(FeatureUnion"):
        union.fit_transform(data)


def test_unions_that_work_and_numpy_on_a_transformers_list():
    scaled = SequenceScaler().fit_transform(X)
    assert np.shape(scaled) == X.shape
    assert np.concatenate([scaled, scaled]).shape == (24, 8, 2)
    assert np.hstack(scaled).shape == (8, 24)
    twice = Framewise(make_union(StandardScaler(), StandardScaler())).fit_transform(X)
    assert_allclose(twice, np.tile(scaled, 2))
    fisher = plain("hmm fisher")
    joined = make_union(fisher, fisher).transform(FRAMES)
    assert_array_equal(joined, np.tile(fisher.transform(FRAMES), 2))


MASKED = np.ma.array(np.nan_to_num(X, nan=99.0), mask=np.isnan(X))
WITH_NA = np.where(np.isnan(X), np.array(pd.NA), X)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", KINDS)
def test_masks_and_na_in_a_batch(name):
    masked = MASKED[:3], list(MASKED[:3]), [list(x) for x in MASKED[:3]]
    for data in *masked, WITH_NA[:3], list(WITH_NA[:3]), WITH_NA[:3].tolist():
        assert_array_equal(outputs(plain(name), data), outputs(plain(name), X[:3]))


def test_na_in_a_table_and_among_symbols():
    expected = SequenceScaler().fit_transform(X[1])
    table = pd.DataFrame(WITH_NA[1])
    for form in WITH_NA[1], WITH_NA[1].tolist(), table, table.astype("Float64"):
        assert_array_equal(SequenceScaler().fit_transform(form), expected)
    words = ["a", pd.NA, "b", "a"]
    model = CategoricalDensity(alpha=0).fit([np.array(words, object)])
    assert_allclose(model.score([pd.Series(["a", "b", "a"])]), np.log(4 / 27))


@pytest.mark.parametrize("form", [pd.Series, pd.Index, pd.array])
@pytest.mark.parametrize(
    "dtype", ["Int64", "UInt8", "boolean", "int64[pyarrow]", "bool[pyarrow]"]
)
def test_nullable_labels_come_back_as_they_were_given(form, dtype):
    labels = pd.array(y > 0).astype(dtype)
    expected = labels.to_numpy(labels.dtype.numpy_dtype)
    bank = LikelihoodBankClassifier(ESTIMATORS["diagonal"])
    for fitted in (
        clone(bank).fit(X, form(labels)),
        clone(bank).partial_fit(X, form(labels), classes=form(labels)),
    ):
        assert_array_equal(fitted.classes_, np.unique(expected), strict=True)
        assert fitted.score(X, form(labels)) == np.mean(fitted.predict(X) == expected)


@pytest.mark.parametrize("own", [["x", "y", "z"], [0, 1, 2], None])
def test_a_side_coordinate_that_repeats_is_neither_names_nor_times(own):
    coords = {
        "time": [0.0, 1, 3, 4],
        "day": ("time", pd.to_datetime(["2020-01-01"] * 4)),
        "unit": ("channel", ["g", "g", "rad"]),
    }
    values = np.arange(24.0).reshape(2, 4, 3)
    array = xr.DataArray(values, coords, ("case", "time", "channel"))
    array = array if own is None else array.assign_coords(channel=own)
    result = DeltaFeatures("backward", dt="index").fit_transform(array)[0]
    assert result.columns[0] == ("x" if own and own[0] else "x0")
    assert_allclose(result.iloc[:, 3], [0, 3, 1.5, 3])


@pytest.mark.parametrize("zone", [None, "Europe/Zurich"])
@pytest.mark.parametrize(
    "form",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda table: table.to_records(),
        lambda table: table.to_dict("records"),
        lambda table: list(table.itertuples()),
    ],
)
def test_intervals_are_read_by_name(form, zone):
    table = pd.DataFrame({"label": [1, 0], "start": [2, 4], "stop": [3, 6]})
    assert intervals_to_labels(form(table), 6).tolist() == [-1, -1, 1, -1, 0, 0]
    times = TIMES.tz_localize(zone)
    table = table.assign(label=["b", "a"], start=times[[2, 4]], stop=times[[3, 6]])
    for frames in times[:6], pl.Series(times[:6]):
        found = intervals_to_labels(form(table), frames)
        assert found.tolist() == [None, None, "b", None, "a", "a"]


def single_frames(x, names):
    tables = arrow(x, names), FORMS["polars"]([x], names)[0]
    rows = [[table[t : t + 1] for t in range(len(x))] for table in tables]
    return [*rows, list(cube(x[None], names)[0])]


@pytest.mark.parametrize("name", ["hmm", "default bank", "labeler"])
def test_online_frames(name):
    def run(frames):
        live = plain(name).online_filter()
        return [live.update(frame).probabilities for frame in frames]

    expected = run(X[1])
    with_na = WITH_NA[1], WITH_NA[1].tolist(), map(pd.array, WITH_NA[1])
    for frames in MASKED[1], *with_na, *single_frames(X[1], NAMES):
        assert_array_equal(run(frames), expected)
    for frames in single_frames(X[1], NAMES[::-1]):
        with pytest.raises(ValueError, match="feature names should be"):
            run(frames)


@pytest.mark.parametrize("day", [(2021, 3, 28), (2021, 10, 31)], ids=["on", "off"])
def test_online_times_across_daylight_saving(day):
    start, zone = datetime(*day, 0, 59, 57, tzinfo=UTC), ZoneInfo("Europe/Zurich")
    seconds = [0, 1, 2, 4, 5, 7, 8, 9]
    local = [(start + timedelta(seconds=s)).astimezone(zone) for s in seconds]
    assert local[0].utcoffset() != local[-1].utcoffset()
    network = DiffusionNetworkDensity(0, dt="index", max_iter=2).fit(FRAMES)
    (expected,) = network.score_samples(FRAMES[:1])
    batch = FRAMES[0].set_axis(pd.DatetimeIndex(local))
    assert network.score_samples([batch]) == expected
    bank = LikelihoodBankClassifier(network).fit(FRAMES, y)
    for times in local, batch.index, cube(X, NAMES).time:
        live, classes = network.online_filter(), bank.online_filter()
        for frame, time in zip(X[0], times, strict=True):
            live.update(frame, time=time)
            latest = classes.update(frame, time=time)
        assert_allclose(live.log_likelihood, expected)
        assert_allclose(latest.probabilities, bank.predict_proba([batch])[0], atol=1e-9)
