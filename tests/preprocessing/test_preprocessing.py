import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from skdiffusion.preprocessing import DeltaFeatures, Framewise, SequenceScaler

COLUMNS = ["a", "b", "c"]
TRANSFORMERS = [SequenceScaler(), DeltaFeatures(width=2, order=2), Framewise(PCA(2))]


@pytest.fixture(params=TRANSFORMERS, ids=lambda transformer: type(transformer).__name__)
def transformer(request):
    return clone(request.param)


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    return [rng.normal([1, -5, 20], [1, 3, 0.5], (n, 3)) for n in (9, 1, 14, 2, 6)]


@pytest.fixture
def holed(X):
    rng = np.random.default_rng(1)
    holed = [np.where(rng.random(x.shape) < 0.25, np.nan, x) for x in X]
    holed[0][0] = holed[2][5] = np.nan
    return holed


def with_times(X):
    rng = np.random.default_rng(2)
    return [
        pd.DataFrame(x, 100 + rng.uniform(0.001, 0.74, len(x)).cumsum(), COLUMNS)
        for x in X
    ]


def assert_same(actual, expected, atol=1e-12):
    assert [np.shape(x) for x in actual] == [np.shape(x) for x in expected]
    assert_allclose(np.vstack(actual), np.vstack(expected), rtol=1e-9, atol=atol)


@pytest.mark.filterwarnings("ignore:X is a plain table")
@parametrize_with_checks(
    [
        SequenceScaler(),
        DeltaFeatures(),
        Framewise(PCA()),
        Framewise(SelectKBest(k=1)),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# What all three share


def test_forms_of_X_agree(transformer, X):
    equal = [X[2][:6], X[2][6:12], X[4]]
    expected = transformer.fit_transform(equal)
    series = pd.Series(with_times(equal), index=[2, 0, 1], dtype=object)
    for form in (np.array(equal), tuple(equal), [x.tolist() for x in equal], series):
        result = transformer.fit_transform(form)
        assert isinstance(result, list)
        assert_same(result, expected)
    assert all(isinstance(x, pd.DataFrame) for x in result)


def test_dataframes_keep_their_index(transformer, X):
    frames = with_times(X)
    result = transformer.fit_transform([*frames[:-1], X[-1]])
    assert type(result.pop()) is np.ndarray
    for before, after in zip(frames[:-1], result, strict=True):
        pd.testing.assert_index_equal(after.index, before.index)
        assert list(after.columns) == list(transformer.get_feature_names_out())


def test_a_series_becomes_a_dataframe():
    x = pd.Series([0.0, 3.0], index=pd.to_timedelta([0, 500], unit="ms"))
    expected = pd.DataFrame({"x0": x, "delta_x0": 6.0})
    (result,) = DeltaFeatures(dt="index").fit_transform([x])
    pd.testing.assert_frame_equal(result, expected)


@pytest.mark.parametrize("how", ["set_output", "globally"])
def test_pandas_output_governs_tables_only(transformer, X, how):
    table = with_times(X)[2]
    expected = transformer.fit_transform(X)
    expected_table = transformer.fit_transform(table)
    assert type(expected_table) is np.ndarray

    pipeline = make_pipeline(transformer)
    if how == "set_output":
        pipeline.set_output(transform="pandas")
    with config_context(transform_output="pandas" if how == "globally" else "default"):
        for result in (pipeline.fit_transform(X), transformer.transform(X)):
            assert {type(x) for x in result} == {np.ndarray}
            assert_same(result, expected)
        assert_same(pipeline.fit_transform(with_times(X)), expected)
        names = transformer.get_feature_names_out()
        wanted = pd.DataFrame(expected_table, table.index, names)
        for result in (pipeline.fit_transform(table), transformer.transform(table)):
            pd.testing.assert_frame_equal(result, wanted)


@pytest.mark.parametrize(
    "estimator", [*TRANSFORMERS, Framewise(StandardScaler(copy=False))], ids=repr
)
def test_X_is_neither_modified_nor_shared(estimator, X):
    for form in (X[2], X[2].reshape(2, 7, 3)):
        before = form.copy()
        result = clone(estimator).fit_transform(form)
        assert_array_equal(form, before)
        assert not np.shares_memory(result[0], form)


def test_a_sequence_does_not_depend_on_its_batch(transformer, holed):
    transformer.fit(holed)
    alone = [transformer.transform([x])[0] for x in holed]
    assert_same(transformer.transform(holed * 100), alone * 100)


def test_pickle_and_a_failed_refit_keep_the_model(transformer, X):
    with pytest.raises(NotFittedError):
        transformer.transform(X)
    expected = transformer.fit_transform(X)
    with pytest.raises(ValueError, match="infinity"):
        transformer.fit([np.full((2, 5), np.inf)])
    assert_same(pickle.loads(pickle.dumps(transformer)).transform(X), expected)


def test_features_must_match_fit(transformer, X):
    transformer.fit(with_times(X))
    with pytest.raises(ValueError, match="feature names should match"):
        transformer.transform([x[COLUMNS[::-1]] for x in with_times(X)])
    with pytest.raises(ValueError, match="input_features"):
        transformer.get_feature_names_out(["d", "e", "f"])


@pytest.mark.parametrize("routing", [False, True])
def test_times_survive_a_pipeline(X, routing):
    frames = with_times(X)
    steps = SequenceScaler(), Framewise(PCA(1)), DeltaFeatures("backward", dt="index")
    with config_context(enable_metadata_routing=routing):
        result = make_pipeline(*steps).fit(frames).transform(frames)[0]
    slopes = np.diff(result["pca0"]) / np.diff(frames[0].index)
    assert_allclose(result["delta_pca0"], [0, *slopes], rtol=1e-9)


# SequenceScaler


def test_scaler_standardises_over_observed_entries(holed):
    mean, std = (f(np.vstack(holed), axis=0) for f in (np.nanmean, np.nanstd))
    scaler = SequenceScaler().fit(holed)
    assert_allclose([scaler.mean_, scaler.scale_], [mean, std], rtol=1e-12)
    assert_same(scaler.transform(holed), [(x - mean) / std for x in holed])


@pytest.mark.parametrize("routing", [False, True])
def test_scaler_weights_count_sequences(X, routing):
    X[1] = X[1] + 1e30  # Its weight is zero, so it must not cost a digit.
    weights = [2, 0, 1, 3, 1]
    copies = np.vstack([X[i] for i in np.repeat(range(5), weights)])
    scaler = SequenceScaler()
    with config_context(enable_metadata_routing=routing):
        if routing:
            scaler.set_fit_request(sample_weight=True)
        key = "sample_weight" if routing else "sequencescaler__sample_weight"
        make_pipeline(scaler, DeltaFeatures()).fit(X, **{key: weights})
    assert_allclose(scaler.mean_, copies.mean(axis=0), rtol=1e-12)
    assert_allclose(scaler.scale_, copies.std(axis=0), rtol=1e-12)


@pytest.mark.parametrize(("shift", "factor"), [(1e8, 1), (0, 1e-4)])
def test_scaler_ignores_units(X, shift, factor):
    result = SequenceScaler().fit_transform([x * factor + shift for x in X])
    assert_same(result, SequenceScaler().fit_transform(X), atol=1e-7)


def test_scaler_centres_a_constant_column_exactly():
    X = [np.tile([0.1, 1e8 + 0.1, np.nan], (n, 1)) for n in (3, 7)]
    scaler = SequenceScaler().fit(X)
    assert scaler.scale_.tolist() == [1, 1, 1]
    assert_array_equal(scaler.transform(X)[0], [[0, 0, np.nan]] * 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", [SequenceScaler(), Framewise(PCA())], ids=repr)
def test_inverse_transform(estimator, X):
    estimator = clone(estimator)
    X[0][3] = np.nan
    assert_same(estimator.inverse_transform(estimator.fit_transform(X)), X)
    frames = with_times(X)
    restored = estimator.inverse_transform(estimator.fit_transform(frames))
    pd.testing.assert_frame_equal(restored[0], frames[0])
    restored = estimator.inverse_transform(estimator.transform(frames[2]))
    assert_allclose(restored, X[2], rtol=1e-9)
    with pytest.raises(ValueError, match=r"X has 1 features.*expecting the 3"):
        estimator.inverse_transform([np.ones((4, 1))])


# DeltaFeatures


def naive_deltas(x, times, before, after):
    deltas = np.full(x.shape, np.nan)
    for t, j in zip(*np.nonzero(~np.isnan(x)), strict=True):
        window = [s for s in range(len(x)) if -before <= s - t <= after]
        seen = [s for s in window if not np.isnan(x[s, j])]
        if len(window) == 1:
            deltas[t, j] = 0
        elif len(seen) > 1:
            deltas[t, j] = np.polyfit(times[seen] - times[t], x[seen, j], 1)[0]
    return deltas


@pytest.mark.parametrize("data", ["X", "holed"])
@pytest.mark.parametrize("dt", [0.1, "index"])
@pytest.mark.parametrize(
    ("arguments", "window"),
    [
        ({}, (1, 1)),
        ({"width": 3}, (3, 3)),
        ({"width": 10**9}, (99, 99)),
        ({"method": "backward", "width": 3}, (1, 0)),
    ],
)
def test_deltas_are_least_squares_slopes(request, data, dt, arguments, window):
    frames = with_times(request.getfixturevalue(data))
    expected = []
    for frame in frames:
        x = frame.to_numpy()
        times = frame.index.to_numpy() if dt == "index" else dt * np.arange(len(x))
        first = naive_deltas(x, times, *window)
        expected.append(np.hstack([x, first, naive_deltas(first, times, *window)]))
    result = DeltaFeatures(order=2, dt=dt, **arguments).fit_transform(frames)
    assert_same(result, expected, atol=1e-9)


def test_backward_deltas_are_differences(X):
    expected = [np.hstack([x, np.diff(x, axis=0, prepend=x[:1])]) for x in X]
    assert_same(DeltaFeatures("backward").fit_transform(X), expected)


def test_a_full_window_gives_the_formula_of_speech_recognition(X):
    x = X[2]
    expected = (x[3:-1] - x[1:-3] + 2 * (x[4:] - x[:-4])) / 10
    (result,) = DeltaFeatures(width=2).fit_transform([x])
    assert_allclose(result[2:-2, 3:], expected, rtol=1e-9)


def test_a_line_keeps_its_slope_at_ends_gaps_and_a_large_offset():
    x = 1e8 + 0.25 * np.arange(10.0)
    x[[3, 6, 7]] = np.nan
    (result,) = DeltaFeatures(width=2).fit_transform([x])
    assert_array_equal(result[:, 1], np.where(np.isnan(x), np.nan, 0.25))


def test_delta_names():
    deltas = DeltaFeatures(order=2).fit([pd.DataFrame({"a": [1], "b": [2]})])
    names = ["a", "b", "delta_a", "delta_b", "delta2_a", "delta2_b"]
    assert deltas.get_feature_names_out().tolist() == names


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("method", "forward"),
        ("width", 0),
        ("width", 1.5),
        ("order", 0),
        ("order", 3),
        ("dt", 0),
        ("dt", np.nan),
        ("dt", "time"),
        ("dt", "index"),  # X has none.
    ],
)
def test_refused_delta_arguments(X, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        DeltaFeatures(**{name: value}).fit(X)


# Framewise


def test_framewise_fits_a_clone_on_all_frames(X):
    pca = PCA(2)
    result = Framewise(pca).fit_transform(X)
    assert not hasattr(pca, "components_")
    pca.fit(np.vstack(X))
    assert_same(result, [pca.transform(x) for x in X])


def test_framewise_gives_each_frame_its_label(X):
    y = pd.Series(["up", "down", "down", "up", "down"], index=[4, 3, 2, 1, 0])
    labels = [label for x, label in zip(X, y, strict=True) for _ in x]
    lda = LinearDiscriminantAnalysis().fit(np.vstack(X), labels)
    assert_same(Framewise(lda).fit_transform(X, y), [lda.transform(x) for x in X])
    with pytest.raises(ValueError, match="one target for each of the 5 sequences"):
        Framewise(lda).fit(X, labels)


@pytest.mark.parametrize(
    ("request_", "key"),
    [(None, "framewise__sample_weight"), (True, "sample_weight"), ("alias", "alias")],
)
def test_framewise_gives_each_frame_its_weight(X, request_, key):
    weights = [2, 0, 1, 3, 1]
    copies = np.vstack([X[i] for i in np.repeat(range(5), weights)])
    scaler = StandardScaler()
    with config_context(enable_metadata_routing=request_ is not None):
        if request_:
            scaler.set_fit_request(sample_weight=request_)
        pipeline = make_pipeline(Framewise(scaler), DeltaFeatures())
        for fit in (pipeline.fit, pipeline.fit_transform):
            fit(X, **{key: weights})
            assert_allclose(pipeline[0].transformer_.mean_, copies.mean(0), rtol=1e-12)


def test_framewise_refuses_weights_that_were_not_requested(X):
    with (
        config_context(enable_metadata_routing=True),
        pytest.raises(UnsetMetadataPassedError, match="StandardScaler"),
    ):
        Framewise(StandardScaler()).fit(X, sample_weight=np.ones(5))


def test_framewise_selects_columns_by_name(X):
    columns = make_column_transformer(("passthrough", ["c", "a"]))
    result = Framewise(columns).fit_transform(with_times(X))
    assert list(result[0].columns) == ["passthrough__c", "passthrough__a"]
    assert_same(result, [x[:, [2, 0]] for x in X])


def test_framewise_names_what_the_transformer_does_not(X):
    double = FunctionTransformer(partial(np.tile, reps=2))
    for inner in (double, make_pipeline(double, StandardScaler())):
        result = Framewise(inner).fit_transform([x[["a"]] for x in with_times(X)])
        assert list(result[0].columns) == ["framewise0", "framewise1"]


def test_framewise_makes_sparse_output_dense():
    result = Framewise(OneHotEncoder()).fit_transform([np.array([0, 1]), np.array([1])])
    assert_same(result, [[[1, 0], [0, 1]], [[0, 1]]])


@pytest.mark.parametrize(
    "inner", [StandardScaler(), make_pipeline(SimpleImputer(), PCA(2))]
)
def test_framewise_hands_on_missing_entries(holed, inner):
    inner = clone(inner).fit(np.vstack(holed))
    expected = [inner.transform(x) for x in holed]
    assert_same(Framewise(inner).fit_transform(holed), expected)


def test_framewise_spares_a_transformer_that_refuses_missing_entries(holed):
    y = np.array([0, 1, 1, 0, 0])
    frames, labels = np.vstack(holed), np.repeat(y, [len(x) for x in holed])
    complete = np.isfinite(frames).all(axis=1)
    lda = LinearDiscriminantAnalysis().fit(frames[complete], labels[complete])
    result = np.vstack(Framewise(lda).fit_transform(holed, y))
    assert_allclose(result[complete], lda.transform(frames[complete]), rtol=1e-9)
    assert np.isnan(result[~complete]).all()


def test_framewise_raises_other_errors(holed):
    with pytest.raises(ValueError, match="n_components=9"):
        Framewise(PCA(9)).fit(holed)
    with pytest.raises(ValueError, match="contains NaN"):
        Framewise(PCA(1)).fit([np.array([[1, np.nan], [np.nan, 1]])])
    with pytest.raises(ValueError, match="one row for each frame"):
        Framewise(FunctionTransformer(np.ravel)).fit(holed)
    with pytest.raises(TypeError, match="must have fit and transform"):
        Framewise("pca").fit(holed)
    assert not hasattr(Framewise(LinearDiscriminantAnalysis()), "inverse_transform")
