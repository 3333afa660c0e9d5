"""The promises of scikit-learn's checks, repeated on sequences with transitions."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import ESTIMATORS, OF_NUMBERS, densities, strokes
from ragged import outputs as scores
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._densities.base.density import fitted as handle_of

X, y, _ = strokes()
EXACT = [name for name in OF_NUMBERS if "network" not in name]


@pytest.fixture(params=OF_NUMBERS)
def estimator(request):
    return clone(ESTIMATORS[request.param])


def test_fit_returns_self_and_changes_no_argument_nor_x(estimator):
    arguments, own = estimator.get_params(), copy.deepcopy(X)
    assert estimator.fit(own, y) is estimator
    assert estimator.n_features_in_ == 2
    assert all(estimator.get_params()[name] is arguments[name] for name in arguments)
    for before, after in zip(X, own, strict=True):
        assert_array_equal(before, after)


def test_unfitted(estimator):
    with pytest.raises(NotFittedError):
        scores(estimator, X)


def test_same_seed_same_numbers_whatever_came_before_and_the_threads(estimator):
    first = scores(clone(estimator).fit(X, y), X)
    estimator.set_params(n_jobs=2).fit([x[:, :1] for x in X], y)
    assert_array_equal(scores(estimator.fit(X, y), X), first)


def test_threads_over_many_chunks_change_nothing():
    many = strokes(8000)[0]
    for name in ("ergodic", "network"):
        one, two = (
            densities()[name].set_params(max_iter=1, n_jobs=n).fit(many) for n in (1, 2)
        )
        assert len(handle_of(one).model.chunks(handle_of(one).read(many))) > 1
        assert_array_equal(one.score_samples(many), two.score_samples(many))


def test_a_score_ignores_its_batch(estimator):
    whole = scores(estimator.fit(X, y), X)
    assert_allclose(scores(estimator, X[::-1])[::-1], whole, rtol=1e-10)
    assert_allclose(scores(estimator, X[5:6])[0], whole[5], rtol=1e-10)


def test_scoring_changes_no_state(estimator):
    before = pickle.dumps(estimator.fit(X, y))
    scores(estimator, X)
    assert pickle.dumps(estimator) == before


@pytest.mark.parametrize("name", OF_NUMBERS)
def test_a_table_after_sequences_is_refused_unless_frames_are_independent(name):
    estimator = clone(ESTIMATORS[name]).fit(X, y)
    if name not in ("diagonal", "full", "student"):
        with pytest.raises(ValueError, match=r"pass \[x\]"):
            scores(estimator, X[0])
        return
    with pytest.warns(UserWarning, match=r"for one sequence pass `\[X\]`"):
        assert len(scores(estimator, X[0])) == len(X[0])


def test_a_failed_refit_leaves_the_model_whole(estimator):
    before = scores(estimator.fit(X, y), X)
    with pytest.raises(ValueError, match="NaN in every frame"):
        estimator.fit([np.column_stack([x, x[:, 0] * np.nan]) for x in X], y)
    assert_array_equal(scores(estimator, X), before)


@pytest.mark.parametrize("name", EXACT)
def test_weights_repeat_or_remove_and_order_is_irrelevant(name):
    rng = np.random.default_rng(0)
    weights = np.resize([2, 0, 1, 1, 3], len(X))
    repeats = rng.permutation(np.repeat(np.arange(len(X)), weights))
    weighted = clone(ESTIMATORS[name]).fit(X, y, sample_weight=weights)
    repeated = clone(ESTIMATORS[name]).fit([X[i] for i in repeats], y[repeats])
    assert_allclose(scores(weighted, X), scores(repeated, X), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-4)])
@pytest.mark.parametrize("name", EXACT)
def test_units_change_scores_by_the_jacobian(name, shift, scale):
    moved = [shift + scale * x for x in X]
    plain, other = (
        clone(ESTIMATORS[name]).fit(X, y),
        clone(ESTIMATORS[name]).fit(moved, y),
    )
    if is_classifier(plain):
        assert_allclose(
            other.predict_log_proba(moved),
            plain.predict_log_proba(X),
            rtol=1e-4,
            atol=1e-3,
        )
    elif not hasattr(plain, "score_samples"):
        assert_allclose(scores(other, moved), scores(plain, X), atol=1e-3)
    else:
        jacobian = np.log(scale) * np.array([x.size for x in X])
        assert_allclose(scores(other, moved) + jacobian, scores(plain, X), atol=1e-3)


@pytest.mark.parametrize("name", list(densities()))
def test_alpha_changes_the_fit_on_the_member_and_on_the_bank(name):
    def fitted(own, override):
        member = densities()[name].set_params(alpha=own)
        return scores(LikelihoodBankClassifier(member, alpha=override).fit(X, y), X)

    weak, strong = fitted(0.1, None), fitted(10, None)
    assert np.abs(weak - strong).mean() > 1
    assert_array_equal(fitted(0.1, 10), strong)
