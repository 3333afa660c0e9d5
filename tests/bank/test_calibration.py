"""How a bank weighs its views: held-out evidence, the calibrator, and `groups`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import calibration as oracle
from ragged import strokes
from scipy.special import log_softmax
from sklearn import config_context
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GroupKFold, cross_validate

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion._bank.calibration import LogLinearPool
from skdiffusion._bank.views.members import Members

X, y, groups = strokes()
SHARES = np.array([0.5, 0.3, 0.2])


def views(n, seed=0):
    """Return labels, and evidence: twice a log-likelihood, and noise."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n, p=SHARES)
    good = 2 * (np.eye(3)[labels] + rng.normal(size=(n, 3)))
    return labels, {"good": good, "noise": rng.normal(size=(n, 3))}


def subjects(n_subjects, seed, n_repeats=4):
    """Return ramps of four classes, which each subject makes in a way of their own."""
    rng, ramp = np.random.default_rng(seed), np.linspace(-1, 1, 12)[:, None]
    slopes = np.eye(4) + 0.6 * rng.normal(size=(n_subjects, 4, 4))
    who, y = np.divmod(np.arange(n_subjects * 4).repeat(n_repeats), 4)
    noise = 0.1 * rng.normal(size=(len(y), 12, 4))
    return slopes[who, y][:, None] * ramp + noise, y, who


def test_the_weights_minimise_the_loss():
    labels, evidence = views(40)
    counts, defaults = 1.0 + np.arange(40) % 3, {"good": 2.0, "shares": 0.5}
    pool = LogLinearPool(defaults).fitted(evidence, labels, counts, SHARES)
    evidence["shares"] = np.tile(np.log(SHARES), (40, 1))
    least = oracle.loss(pool.weights, defaults, evidence, labels, counts)
    for name in defaults:
        for factor in 0.97, 1.03:
            other = pool.weights | {name: factor * pool.weights[name]}
            assert oracle.loss(other, defaults, evidence, labels, counts) > least


def test_many_sequences_give_the_true_weights():
    labels, evidence = views(5000)
    defaults = {"good": 3.0, "noise": 1.0, "shares": 0.5}
    pool = LogLinearPool(defaults).fitted(evidence, labels, np.ones(5000), SHARES)
    assert_allclose([pool.weights["good"], pool.weights["noise"]], [0.5, 0], atol=0.05)
    assert_allclose(pool.weights["shares"], 1, atol=0.15)


def test_a_few_separable_sequences_leave_the_weights_near_their_defaults():
    labels = np.arange(20) % 3
    evidence = {"one": 3 * np.eye(3)[labels], "other": 6 * np.eye(3)[labels]}
    defaults = {"one": 1.0, "other": 1.0}
    pool = LogLinearPool(defaults).fitted(evidence, labels, np.ones(20), SHARES)
    assert_allclose(list(pool.weights.values()), 1, atol=0.1)


def test_sequences_without_evidence_on_their_class_are_left_out():
    (labels, evidence), ones = views(30), np.ones(30)
    blank = LogLinearPool({"good": 1.0})
    rest = {name: values[2:] for name, values in evidence.items()}
    expected = blank.fitted(rest, labels[2:], ones[2:], SHARES)
    evidence["good"][0, labels[0]], evidence["noise"][1] = -np.inf, np.nan
    assert blank.fitted(evidence, labels, ones, SHARES) == expected


def test_evidence_without_refits_is_close_to_that_of_refits(monkeypatch):
    seen, cross_fitted = {}, Members.cross_fitted

    def spy(members, training):
        quick, beginnings = cross_fitted(members, training)
        slow = members.refitted(training, discriminative=False)
        scores = {"quick": quick, "slow": slow, "seen": members.scores(training)}
        seen.update({k: members.tempered(x, training.data) for k, x in scores.items()})
        return quick, beginnings

    monkeypatch.setattr(Members, "cross_fitted", spy)
    X, y, who = subjects(6, 0)
    LikelihoodBankClassifier(fisher=False).fit(X, y, groups=who)
    own = {name: values[np.arange(len(y)), y].mean() for name, values in seen.items()}
    assert abs(own["quick"] - own["slow"]) < 0.1 * (own["seen"] - own["slow"])


@pytest.mark.parametrize("member", [None, HMMDensity(3)])
def test_groups_calibrate_for_new_subjects(member):
    (X, y, who), (X_new, y_new, _) = subjects(12, 0), subjects(200, 1, n_repeats=1)

    def overconfidence(**groups):
        bank = LikelihoodBankClassifier(member, random_state=0).fit(X, y, **groups)
        proba = bank.predict_proba(X_new)
        return proba.max(axis=1).mean() - np.mean(proba.argmax(axis=1) == y_new)

    assert abs(overconfidence(groups=who)) < 0.1 < overconfidence()


def test_groups_that_are_the_classes_or_all_one_change_nothing():
    expected = LikelihoodBankClassifier().fit(X, y).predict_proba(X)
    for same in y, ["a"] * len(y):
        bank = LikelihoodBankClassifier().fit(X, y, groups=same)
        assert_array_equal(bank.predict_proba(X), expected)


def test_groups_calibrate_members_of_another_library():
    table, labels, who = subjects(6, 0)
    bank = LikelihoodBankClassifier(GaussianMixture())
    assert bank.fit(table[:, 0], labels).sharpness_ is None
    assert 0 < bank.fit(table[:, 0], labels, groups=who).sharpness_ < 1


@pytest.mark.parametrize("wrong", [groups[1:], [None] * len(y), np.nan * groups])
def test_wrong_groups_are_refused(wrong):
    with pytest.raises(ValueError, match="groups"):
        LikelihoodBankClassifier().fit(X, y, groups=wrong)


def test_groups_are_routed_to_the_bank_only_on_request():
    def sharpness(bank):
        result = cross_validate(
            bank,
            X,
            y,
            cv=GroupKFold(2),
            params={"groups": groups},
            return_estimator=True,
        )
        return result["estimator"][0].sharpness_

    with config_context(enable_metadata_routing=True):
        bank = LikelihoodBankClassifier(HMMDensity(2))
        assert sharpness(bank) is None
        assert sharpness(bank.set_fit_request(groups=True)) > 0


def test_priors_move_the_logits_by_their_ratio_to_the_shares():
    X, y, _ = subjects(3, 0)
    X, y, priors = X[3:], y[3:], np.array([0.7, 0.1, 0.1, 0.1])
    plain, tilted = (
        LikelihoodBankClassifier(priors=p).fit(X, y) for p in (None, priors)
    )
    logits = plain.predict_log_proba(X) + np.log(priors / plain.class_prior_)
    assert_allclose(tilted.predict_log_proba(X), log_softmax(logits, axis=1), atol=1e-9)


def test_a_learned_sharpness_is_one_that_could_have_been_given():
    X, y, _ = subjects(3, 0)
    bank = LikelihoodBankClassifier(fisher=False, discriminative=False)
    expected, learned = bank.fit(X, y).predict_proba(X), bank.sharpness_
    assert pickle.loads(pickle.dumps(bank)).partial_fit(X, y).sharpness_ == learned != 5
    assert_allclose(
        bank.set_params(sharpness=learned).fit(X, y).predict_proba(X), expected
    )


@pytest.mark.parametrize("sharpness", [None, 2.0])
def test_a_given_sharpness_stays(sharpness):
    bank = LikelihoodBankClassifier(sharpness=sharpness).fit(X, y, groups=groups)
    assert bank.sharpness_ == sharpness


def test_a_class_that_has_not_come_yet_has_no_probability():
    bank = LikelihoodBankClassifier(priors="uniform")
    bank.partial_fit(X[:2], y[:2], classes=[0, 1, 2])
    assert_array_equal(bank.predict_proba(X)[:, 2], 0)
    assert bank.partial_fit(X[2:], y[2:]).score(X, y) == 1


def test_fisher_scores_rescue_members_that_cannot_see_the_class():
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    phases = np.outer(0.5 + 0.5 * y, np.arange(50)) + rng.uniform(0, 7, (80, 1))
    X = rng.uniform(1, 2, (80, 1)) * np.sin(phases) + 0.1 * rng.normal(size=(80, 50))

    def accuracy(fisher):
        bank = LikelihoodBankClassifier(HMMDensity(1), fisher=fisher, random_state=0)
        return bank.fit(X[:40, :, None], y[:40]).score(X[40:, :, None], y[40:])

    assert accuracy("auto") < 0.75
    assert accuracy(True) == 1
