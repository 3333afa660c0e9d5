"""The layouts of aeon, sktime and the UCR archive."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from ragged import ESTIMATORS, TRANSFORMERS, strokes
from scipy import sparse
from sklearn import clone, config_context
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from skdiffusion import DiagonalGMMDensity, LikelihoodBankClassifier, SequenceLabeler
from skdiffusion.datasets import load_japanese_vowels, load_shoulder_exercises
from skdiffusion.preprocessing import ChannelsFirst, DeltaFeatures, SequenceScaler

RAGGED, y, _ = strokes(12)
EVEN = np.array([x[:8] for x in RAGGED])
CUBE, SINGLE = EVEN.transpose(0, 2, 1), EVEN[:, :, :1]
FRAMES = [pd.DataFrame(x, 2.0 * np.arange(len(x)), ["a", "b"]) for x in RAGGED]
NESTED = pd.DataFrame({name: pd.Series([x[name] for x in FRAMES]) for name in "ab"})
LONG = pd.concat(FRAMES, keys=range(12, 0, -1))
FORMS = {
    "3-D": (CUBE, EVEN),
    "nested lists": (CUBE.tolist(), EVEN),
    "ragged": ([x.T for x in RAGGED], RAGGED),
    "2-D": (CUBE[:, 0], SINGLE),
    "pandas table": (pd.DataFrame(CUBE[:, 0]).add_prefix("t"), SINGLE),
    "polars table": (pl.DataFrame(CUBE[:, 0]), SINGLE),
    "series": ([x["a"] for x in FRAMES], [x[:, :1] for x in RAGGED]),
    "frames": ([x.T for x in FRAMES], RAGGED),
    "nested": (NESTED, RAGGED),
    "multiindex": (LONG, RAGGED),
    "xarray": (xr.DataArray(CUBE), EVEN),
    "xarray, 2-D": (xr.DataArray(CUBE[:, 0]), SINGLE),
    "xarray, named": (xr.DataArray(EVEN, dims=("case", "time", "channel")), EVEN),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_becomes_ours(form):
    X, expected = FORMS[form]
    with config_context(transform_output="pandas"):
        reader = ChannelsFirst().set_output(transform="pandas")
        found = reader.fit_transform(X)
    assert reader.n_features_in_ == expected[0].shape[1]
    for one, other in zip(found, expected, strict=True):
        assert_array_equal(np.asarray(one), other, strict=True)


@pytest.mark.parametrize("form", ["frames", "nested", "multiindex"])
def test_names_and_times_are_kept(form):
    steps = make_pipeline(ChannelsFirst(), DeltaFeatures(dt="index"))
    found = steps.fit_transform(FORMS[form][0])
    expected = DeltaFeatures(dt="index").fit_transform(FRAMES)
    pd.testing.assert_frame_equal(pd.concat(found), pd.concat(expected))
    assert steps.get_feature_names_out().tolist() == ["a", "b", "delta_a", "delta_b"]
    with pytest.raises(ValueError, match="feature names should match"):
        steps.transform(NESTED[["b", "a"]])


@pytest.mark.parametrize("form", ["3-D", "ragged", "2-D", "nested"])
def test_cross_validation(form):
    (X, ours), bank = FORMS[form], ESTIMATORS["hmm bank"]
    options = {"cv": 2, "method": "predict_log_proba"}
    found = cross_val_predict(make_pipeline(ChannelsFirst(), bank), X, y, **options)
    assert_array_equal(found, cross_val_predict(bank, ours, y, **options))


def test_masks_and_symbols_pass():
    masked = np.ma.masked_greater(CUBE, 0.5)
    found = make_pipeline(ChannelsFirst(), DeltaFeatures()).fit_transform(masked)
    assert_array_equal(np.isnan(found)[:, :, :2], EVEN > 0.5)
    assert ChannelsFirst().transform([["a", "b"]])[0].tolist() == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([], "no sequences"),
        (RAGGED, "Case 1 has .* leave ChannelsFirst out"),
        ([x[:8] for x in FRAMES], "named columns.* leave ChannelsFirst out"),
        (CUBE[0, 0], r"For one case, pass \[X\]"),
        (CUBE[None], "Case 0 has shape"),
        (CUBE[:, :1], "X has 1 channels, but ChannelsFirst is expecting 2"),
        ({"a": CUBE[0]}, "got dict"),
        (sparse.csr_array(CUBE[0]), "sparse"),
    ],
)
def test_refused(X, message):
    reader = pickle.loads(pickle.dumps(ChannelsFirst().fit(CUBE)))
    with pytest.raises((ValueError, TypeError), match=message):
        reader.transform(X)


@pytest.mark.parametrize(
    "name",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimators_fit_returns_self",
        "check_estimators_overwrite_params",
        "check_estimators_pickle",
        "check_fit_score_takes_y",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_pipeline_consistency",
        "check_readonly_memmap_input",
    ],
)
def test_scikit_learns_checks_that_take_no_row_for_a_frame(name):
    getattr(estimator_checks, name)("ChannelsFirst", ChannelsFirst())


RNG = np.random.default_rng(0)
WALKS = RNG.normal(size=(12, 2, 24)).cumsum(axis=2)
OF_TIME = ["hmm", "network", "hmm bank", "default bank", "clusters", "hmm mixture"]
OF_TIME += ["fisher", "hmm fisher", "deltas", "clock", "trajectory"]


def fit(name, X, y=None):
    return clone((ESTIMATORS | TRANSFORMERS)[name]).fit(X, y)


@pytest.mark.parametrize("name", [*OF_TIME, "diagonal", "scaler"])
def test_a_fit_on_the_other_layout_is_refused(name):
    noise = RNG.normal(size=(12, 8, 200))
    electrodes = noise[:, :1].cumsum(axis=2) + noise / 10
    for X in WALKS, WALKS[:, :1], noise, electrodes, [x.T for x in RAGGED]:
        with pytest.raises(ValueError, match="ChannelsFirst"):
            fit(name, X, y)


@pytest.mark.parametrize("load", [load_japanese_vowels, load_shoulder_exercises])
def test_the_layouts_of_real_data_are_told_apart(load):
    X, _ = load(return_X_y=True)
    long = np.array([x[:16] for x in X if len(x) >= 16])
    for wrong in long.transpose(0, 2, 1), [x.T for x in long]:
        with pytest.raises(ValueError, match="ChannelsFirst"):
            fit("scaler", wrong)
    for length in 1, 2, 5, 16:  # the vowels then have more features than frames
        assert fit("scaler", long[:, :length]).n_features_in_ == long.shape[2]


def test_wide_frames_pass_if_their_values_or_their_form_show_the_layout():
    embeddings = RNG.normal(size=(12, 10, 300)).cumsum(axis=1)
    assert fit("scaler", embeddings).n_features_in_ == 300
    named = [pd.DataFrame(x).add_prefix("x") for x in WALKS]
    assert fit("scaler", named).n_features_in_ == 24
    steps = make_pipeline(ChannelsFirst(), SequenceScaler(), DeltaFeatures())
    assert steps.fit(WALKS.transpose(0, 2, 1))[-1].n_features_in_ == 24


def test_a_labelers_short_windows_of_spectra_pass():
    labels = np.tile(np.repeat([0, 1], 20), (3, 2))
    spectra = RNG.normal(size=(3, 80, 30)).cumsum(axis=2) + 50 * labels[..., None]
    labeler = SequenceLabeler(LikelihoodBankClassifier(DiagonalGMMDensity()))
    assert labeler.fit(spectra, labels).score(spectra, labels) > 0.9


@pytest.mark.parametrize("name", OF_TIME)
def test_a_table_of_series_is_refused(name):
    rows = WALKS[:, 0]
    for X in rows, pd.DataFrame(rows), rows.tolist(), RNG.normal(size=(12, 60)):
        with pytest.raises(ValueError, match=r"\[:, :, None\].*ChannelsFirst"):
            fit(name, X, y)


@pytest.mark.parametrize("name", OF_TIME)
def test_one_sequence_without_its_list_is_refused(name):
    x = RNG.normal(size=(100, 2)).cumsum(axis=0)
    flat = x[:, 0], x[:, 0].tolist(), pd.Series(x[:, 0]), pl.Series(x[:, 0])
    for X in *flat, x, pd.DataFrame(x), RNG.normal(size=(400, 1)):
        with pytest.raises(ValueError, match=r"pass \[x\]"):
            fit(name, X)


@pytest.mark.parametrize("name", ["hmm", "network"])
def test_a_density_of_time_refuses_one_short_sequence_in_every_method(name):
    x = RNG.normal(size=(30, 1))
    with pytest.raises(ValueError, match=r"pass \[x\]"):
        fit(name, x)
    model = fit(name, [x])
    names = "score score_frames bic impute filter smooth forecast decode partial_fit"
    for method in filter(None, (getattr(model, n, None) for n in names.split())):
        for X in x, pd.Series(x[:, 0]):
            with pytest.raises(ValueError, match=r"pass \[x\]"):
                method(X)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_table_of_frames_suits_a_mixture_of_frames():
    table = RNG.normal(size=(400, 40)).cumsum(axis=1)
    model = DiagonalGMMDensity(alpha=0).fit(table)
    assert_allclose(model.means_[0], table.mean(axis=0))


def test_bagging_is_refused_and_its_mend_works():
    labels = np.arange(24) % 2
    X = np.sin(np.outer(0.3 + labels, np.arange(40)) + RNG.uniform(0, 6, (24, 1)))
    bank = LikelihoodBankClassifier(ESTIMATORS["observed"])
    with pytest.raises(ValueError, match=r"ChannelsFirst.*BaggingClassifier"):
        BaggingClassifier(bank, 2).fit(list(X), labels)
    steps = make_pipeline(ChannelsFirst(), bank)
    bagging = BaggingClassifier(steps, 2, random_state=0).fit(X[:16], labels[:16])
    assert bagging.score(X[16:], labels[16:]) == 1
