"""The layouts of aeon, sktime and the UCR archive."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from ragged import ESTIMATORS, TRANSFORMERS, strokes
from scipy import sparse
from sklearn import clone, config_context
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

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


def warnings_of(estimator, X, y=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clone(estimator).fit(X, y)
    return sum("ChannelsFirst" in str(each.message) for each in caught)


WALKS = np.random.default_rng(0).normal(size=(12, 2, 24)).cumsum(axis=2)


@pytest.mark.parametrize(
    "name", ["hmm", "hmm bank", "default bank", "hmm mixture", "hmm fisher", "deltas"]
)
def test_a_fit_on_the_other_layout_warns_once_or_is_refused(name):
    estimator = (ESTIMATORS | TRANSFORMERS)[name]
    assert warnings_of(estimator, WALKS, y) == 1
    with pytest.raises(ValueError, match="ChannelsFirst"):
        clone(estimator).fit([x.T for x in RAGGED], y)


@pytest.mark.parametrize("load", [load_japanese_vowels, load_shoulder_exercises])
def test_the_warning_tells_the_layouts_of_real_data_apart(load):
    X, _ = load(return_X_y=True)
    long = np.array([x[:16] for x in X if len(x) >= 16])
    for wrong in long.transpose(0, 2, 1), [x.T for x in long]:
        assert warnings_of(SequenceScaler(), wrong) == 1
    for length in 1, 2, 5, 16:  # the vowels then have more features than frames
        assert warnings_of(SequenceScaler(), long[:, :length]) == 0


def test_a_pipeline_warns_once_and_never_after_channels_first():
    steps = SequenceScaler(), DeltaFeatures(), SequenceScaler()
    assert warnings_of(make_pipeline(*steps), WALKS) == 1
    wide = WALKS.transpose(0, 2, 1)
    assert warnings_of(make_pipeline(ChannelsFirst(), *steps), wide) == 0
