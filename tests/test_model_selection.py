"""scikit-learn's own tools on ragged input, with metadata routing on and off."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    StratifiedGroupKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion.preprocessing import DeltaFeatures, Framewise, SequenceScaler

X, y, groups = strokes()


@pytest.fixture(params=[False, True], ids=["plain", "routed"], autouse=True)
def routing(request):
    with config_context(enable_metadata_routing=request.param):
        yield request.param


@pytest.fixture
def by_subject(routing):
    return {"params": {"groups": groups}} if routing else {"groups": groups}


def pipeline(name="hmm"):
    bank = LikelihoodBankClassifier(densities()[name])
    return make_pipeline(SequenceScaler(), Framewise(PCA(2)), DeltaFeatures(), bank)


@pytest.mark.parametrize(
    "cv", [GroupKFold(2), LeaveOneGroupOut(), StratifiedGroupKFold(2)]
)
@pytest.mark.parametrize("name", ["diagonal", "hmm", "network"])
def test_cross_validation_equals_a_loop_by_hand(name, cv, by_subject):
    expected, accuracies = np.empty((len(X), 3)), []
    for train, test in cv.split(X, y, groups):
        model = pipeline(name).fit([X[i] for i in train], y[train])
        expected[test] = model.predict_proba([X[i] for i in test])
        accuracies.append(np.mean(expected[test].argmax(axis=1) == y[test]))
    options = {"cv": cv, **by_subject}
    got = cross_val_predict(pipeline(name), X, y, method="predict_proba", **options)
    assert_array_equal(got, expected)
    assert_allclose(cross_val_score(pipeline(name), X, y, **options), accuracies)
    assert np.mean(accuracies) > 0.9


def test_grid_search_in_two_processes():
    grid = {"likelihoodbankclassifier__estimator__alpha": [1e6, 0.1]}
    one, two = (
        GridSearchCV(
            pipeline(), grid, cv=GroupKFold(2), n_jobs=n_jobs, scoring="neg_log_loss"
        ).fit(X, y, groups=groups)
        for n_jobs in (1, 2)
    )
    assert two.best_params_ == {"likelihoodbankclassifier__estimator__alpha": 0.1}
    assert_allclose(*(own.cv_results_["mean_test_score"] for own in (one, two)))
    assert_array_equal(two.predict(X), y)


def test_a_density_is_tuned_by_its_own_score():
    model = make_pipeline(SequenceScaler(), densities()["ergodic"])
    grid = {"hmmdensity__emission__n_components": [1, 3]}
    search = GridSearchCV(model, grid, cv=GroupKFold(2), error_score="raise")
    search.fit(X, groups=groups)
    assert search.best_params_ == {"hmmdensity__emission__n_components": 3}
    assert search.score(X) == pytest.approx(search.score_samples(X).mean())


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibration(method):
    model = CalibratedClassifierCV(pipeline(), method=method, cv=2).fit(X, y)
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert_array_equal(model.predict(X), y)


def test_weights_reach_the_bank(routing):
    weights, bank = 1.0 + y, LikelihoodBankClassifier(densities()["diagonal"])
    if routing:
        scaler = SequenceScaler().set_fit_request(sample_weight=False)
        model = make_pipeline(scaler, clone(bank).set_fit_request(sample_weight=True))
        model.fit(X, y, sample_weight=weights)
    else:
        model = make_pipeline(SequenceScaler(), bank)
        model.fit(X, y, likelihoodbankclassifier__sample_weight=weights)
    assert_allclose(model[-1].class_prior_, np.array([1, 2, 3]) / 6)


@pytest.mark.parametrize("cv", [KFold(2), TimeSeriesSplit(2, test_size=2)])
def test_stretches_of_one_series_choose_its_number_of_states(cv):
    rng = np.random.default_rng(0)
    regime = (rng.random(803) < 0.05).cumsum() % 2
    series = pd.Series(rng.normal(3 * regime), pd.bdate_range("2020", periods=803))
    stretches = [x for _, x in series.groupby(np.arange(803) * 10 // 803)]
    assert pd.concat(stretches).equals(series)
    hmm = HMMDensity(startprob_init="stationary", random_state=0)
    search = GridSearchCV(hmm, {"n_states": [1, 2, 3]}, cv=cv, refit=False)
    scores = search.fit(stretches).cv_results_["mean_test_score"]
    assert (scores > scores.max() - 1).tolist() == [False, True, True]
