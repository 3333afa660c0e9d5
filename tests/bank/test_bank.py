import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from scipy.stats import norm
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)

X, y, _ = strokes()


class MeanLength(BaseEstimator):
    """A density from elsewhere, which looks at nothing but the length."""

    def fit(self, X):
        self.mean_ = np.mean([len(x) for x in X])
        return self

    def score_samples(self, X):
        return norm.logpdf([len(x) for x in X], self.mean_)


def test_posteriors_follow_bayes_rule():
    priors = np.array([0.7, 0.2, 0.1])
    bank = LikelihoodBankClassifier(DiagonalGMMDensity(alpha=0), priors=priors).fit(
        X, y
    )
    short, joint = [x[:1] * 0.5 for x in X], np.empty((len(X), 3))
    for label in range(3):
        frames = np.vstack([x for x, own in zip(X, y, strict=True) if own == label])
        density = norm(frames.mean(axis=0), frames.std(axis=0)).pdf(np.vstack(short))
        joint[:, label] = priors[label] * density.prod(axis=1)
    expected = joint / joint.sum(axis=1, keepdims=True)
    assert_allclose(bank.predict_proba(short), expected, rtol=1e-8)
    assert_allclose(bank.decision_function(short), np.log(expected), atol=1e-8)
    assert_array_equal(bank.predict(short), expected.argmax(axis=1))


def test_on_a_table_it_is_naive_bayes():
    table, labels = np.vstack(X), np.repeat(y > 0, [len(x) for x in X])
    expected = GaussianNB(var_smoothing=0).fit(table, labels).predict_log_proba(table)
    for density in (
        DiagonalGMMDensity(alpha=0),
        GaussianMixture(covariance_type="diag", reg_covar=0),
    ):
        bank = LikelihoodBankClassifier(density).fit(table, labels)
        assert_allclose(
            bank.decision_function(table), expected[:, 1] - expected[:, 0], atol=1e-8
        )


@pytest.mark.parametrize("names", [["b", "a", "c"], [200, -7, 3], [True, False, True]])
def test_labels_come_back_unchanged(names):
    labels = np.array(names)[y]
    predicted = (
        LikelihoodBankClassifier(densities()["ergodic"]).fit(X, labels).predict(X)
    )
    assert predicted.dtype == labels.dtype
    assert_array_equal(predicted, labels)


def test_priors():
    def priors(value):
        bank = LikelihoodBankClassifier(DiagonalGMMDensity(), priors=value)
        return bank.fit(X[:4], y[:4]).class_prior_

    assert_allclose(priors(None), [0.5, 0.25, 0.25])
    assert_allclose(priors("uniform"), 1 / 3)
    for wrong in "even", [0.5, 0.5], [0.5, 0.5, 0.5], [1.5, -0.5, 0]:
        with pytest.raises(ValueError, match="priors"):
            priors(wrong)


def test_a_foreign_density_gets_the_sequences_of_its_class():
    sequences = [np.zeros((n, 1)) for n in (2, 4, 10, 12)]
    bank = LikelihoodBankClassifier(MeanLength()).fit(sequences, [0, 0, 1, 1])
    assert [member.mean_ for member in bank.estimators_] == [3, 11]
    assert_array_equal(bank.predict([np.zeros((6, 1)), np.zeros((8, 1))]), [0, 1])
    with pytest.raises(ValueError, match="takes no sample_weight"):
        bank.fit(sequences, [0, 0, 1, 1], sample_weight=[1, 2, 1, 1])
    with pytest.raises(ValueError, match="none to override"):
        bank.set_params(alpha=1).fit(sequences, [0, 0, 1, 1])
    with pytest.raises(TypeError, match="score_samples"):
        LikelihoodBankClassifier(GaussianNB()).fit(sequences, [0, 0, 1, 1])


@pytest.mark.parametrize("name", [None, *densities()])
def test_a_column_that_is_constant_everywhere_changes_nothing(name):
    def log_proba(sequences):
        bank = LikelihoodBankClassifier(densities().get(name), random_state=0)
        return bank.fit(sequences, y).predict_log_proba(sequences)

    padded = [np.insert(x, 1, 7.0, axis=1) for x in X]
    assert_allclose(log_proba(padded), log_proba(X), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [None, *densities()])
def test_one_sequence_a_class_and_a_column_constant_in_one_class(name):
    few = [X[0] * [1, 0], X[1], X[2]]
    bank = LikelihoodBankClassifier(densities().get(name), random_state=0)
    assert np.isfinite(bank.fit(few, y[:3]).score_classes(X)).all()
    assert_array_equal(bank.predict(few), y[:3])


def test_all_classes_share_one_smoothed_alphabet():
    train = [np.array([0, 0, 1]), np.array([3, 3, 2])]
    bank = LikelihoodBankClassifier(CategoricalDensity(alpha=1)).fit(train, [0, 1])
    assert_allclose(bank.estimators_[0].probabilities_, np.array([[3, 2, 1, 1, 1]]) / 8)
    assert_allclose(bank.score_classes([np.array([3, 9])]), np.log([[1 / 64, 3 / 64]]))


def test_a_sequence_that_no_class_can_produce_gets_the_priors():
    train = [np.array([0, 0]), np.array([1]), np.array([1, 1])]
    bank = LikelihoodBankClassifier(CategoricalDensity(alpha=0)).fit(train, [0, 1, 1])
    with pytest.warns(UserWarning, match="they get the priors"):
        proba = bank.predict_proba([np.array([0]), np.array([0, 1])])
    assert_allclose(proba, [[1, 0], [1 / 3, 2 / 3]])


def test_classes_share_their_scoring_noise():
    member = densities()["network"].set_params(random_state=None, max_iter=0)
    bank = LikelihoodBankClassifier(member).fit(X + X, [0] * len(X) + [1] * len(X))
    assert_array_equal(*bank.score_classes(X).T)


def test_one_warning_names_the_classes_that_did_not_converge(capsys):
    bank = LikelihoodBankClassifier(HMMDensity(max_iter=1, tol=0), n_jobs=2, verbose=1)
    with pytest.warns(ConvergenceWarning, match=r"classes \[0, 1, 2\]") as caught:
        bank.fit(X, y)
    assert len(caught) == 1
    assert "3/3" in capsys.readouterr().err


def test_partial_fit_equals_fit_though_classes_come_late():
    whole = LikelihoodBankClassifier(DiagonalGMMDensity(alpha=0)).fit(X, y)
    stream = LikelihoodBankClassifier(DiagonalGMMDensity(alpha=0))
    stream.partial_fit(X[:2], y[:2], classes=[0, 1, 2])
    assert_array_equal(stream.predict_proba(X)[:, 2], 0)
    for index in range(2, len(X)):
        stream.partial_fit([X[index]], [y[index]])
    assert_allclose(stream.score_classes(X), whole.score_classes(X), rtol=1e-9)
    assert_allclose(stream.class_prior_, whole.class_prior_)
    with pytest.raises(ValueError, match="not in classes"):
        stream.partial_fit(X[:1], [5])


def test_partial_fit_adapts_to_a_new_subject():
    shifted = [x + np.array([0, 1.2]) for x in X]
    bank = LikelihoodBankClassifier(HMMDensity(3)).fit(X, y)
    assert bank.score(shifted[6:], y[6:]) < 0.8
    bank.partial_fit(shifted[:6], y[:6], past_weight=0.01)
    assert bank.score(shifted[6:], y[6:]) == 1


@pytest.mark.parametrize(
    "member",
    [
        None,
        HMMDensity(1),
        HMMDensity(3, exitprob_init="last"),
        HMMDensity(3, topology="ergodic", alpha=0, solver="viterbi"),
    ],
)
def test_a_sequence_scores_the_same_alone_under_many_classes(member):
    labels = np.arange(2 * len(X)) % 18
    bank = LikelihoodBankClassifier(member, random_state=0).fit(X + X, labels)
    gappy = X[1].copy()
    gappy[2, 0] = np.nan
    new = [X[0], gappy, X[2][:2], 1000 * X[3]]
    alone = np.vstack([bank.score_classes([x]) for x in new])
    assert_allclose(alone, bank.score_classes(new), rtol=1e-12)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("code", [0, 2])
def test_one_prediction_sees_a_member_that_was_edited(covariance_type, code):
    emission = GMMDensity(2, covariance_type=covariance_type)
    member = HMMDensity(2, emission=emission, max_iter=2)
    bank = LikelihoodBankClassifier(member, random_state=0).fit(X, y)
    before = bank.score_classes(X[:1])
    bank.estimators_[code].emissions_[0].means_ += 1
    after = bank.score_classes(X[:1])
    assert abs(after[0, code] - before[0, code]) > 1
    assert_allclose(after[0], [m.score_samples(X[:1])[0] for m in bank.estimators_])
