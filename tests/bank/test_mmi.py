"""Discriminative training against its objective, written out from the bank's scores."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import mmi as oracle
from ragged import densities

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion._bank.views import mmi

MEMBERS = ["pooled", "diagonal", "full", "hmm", "ergodic", "switching", "observed"]
POOLED = HMMDensity(
    3,
    emission=DiffusionNetworkDensity(
        0, activation="linear", covariance_type="full", prior_type="pooled"
    ),
    solver="viterbi",
    max_iter=100,
    random_state=0,
)


def overlapping_classes():
    """Return six classes: five that compete, and one too far off to be a rival."""
    rng, y = np.random.default_rng(0), np.arange(40) % 6
    centres = [0.0, 0.2, 0.4, 0.6, 0.8, 5.0]
    X = [centres[label] + rng.normal(size=(rng.integers(8, 16), 2)) for label in y]
    X[0][3] = X[1][2, 0] = np.nan
    weights = rng.uniform(0.5, 2.0, len(y))
    # With a mean of one in each class, the bank takes them as they are.
    return X, y, weights * (np.bincount(y) / np.bincount(y, weights))[y]


X, y, weights = overlapping_classes()


def bank(name, **arguments):
    """Return a bank that takes one discriminative step on all the sequences."""
    member = densities().get(name) or POOLED
    return LikelihoodBankClassifier(member, **{"discriminative": True} | arguments)


def fit(name, monkeypatch, displace):
    """Return the scores after one unchecked round, with `displace` as its optimiser."""

    def one_round(objective, start, scores, active):
        return displace(partial(objective.in_contests, scores, active), start), scores

    with monkeypatch.context() as patch:
        patch.setattr(mmi, "_round", one_round)
        patch.setattr(mmi, "N_ROUNDS", 1)
        return bank(name).fit(X, y, sample_weight=weights).score_classes(X)


@pytest.mark.parametrize("name", MEMBERS)
def test_the_optimiser_sees_the_objective_and_raises_it(name, monkeypatch):
    seen = []

    def stay(loss, start):
        seen.append((start, -loss(start)[0]))
        return start

    def wander(loss, start):
        step = np.random.default_rng(0).normal(0, 0.05, start.shape)
        seen.append((step, -loss(step)[0]))
        return step

    fits = [fit(name, monkeypatch, displace) for displace in (stay, wander)]
    for scores, (step, value) in zip(fits, seen, strict=True):
        in_contest = oracle.pruned(scores, fits[0], X, y, weights)
        expected = oracle.objective(in_contest, X, y, weights, step)
        assert_allclose(value, expected, rtol=1e-8)
    assert not np.allclose(in_contest, scores)  # some rivals were left out
    # With all rivals put back, it still rises by a tenth of the way to its bound of 0.
    trained = bank(name).fit(X, y, sample_weight=weights)
    before = oracle.objective(fits[0], X, y, weights, [])
    assert whole_objective(trained, X, y, weights) > 0.9 * before


def whole_objective(trained, X, y, weights):
    steps = [np.ravel(s) for member in trained._plan.displacements for s in member]
    step = np.concatenate([[], *steps])
    return oracle.objective(trained.score_classes(X), X, y, weights, step)


def test_training_starts_from_the_generative_fit(monkeypatch):
    scores = fit("hmm", monkeypatch, lambda loss, start: start)
    generative = bank("hmm", discriminative=False).fit(X, y, sample_weight=weights)
    assert_allclose(scores, generative.score_classes(X), rtol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_many_classes_that_overlap_do_not_collapse(seed):
    """Most classes are then out of a sequence's contest, but close behind."""
    rng, y, ones = np.random.default_rng(seed), np.arange(160) % 8, np.ones(160)
    centres = 0.15 * rng.normal(size=(8, 4))
    X = centres[y, None] + rng.normal(size=(160, 1, 4)) + rng.normal(size=(160, 12, 4))
    before, after = (
        bank("pooled", discriminative=flag, sharpness=8).fit(X, y)
        for flag in (False, True)
    )
    assert after.score(X, y) > before.score(X, y)
    assert whole_objective(after, X, y, ones) > whole_objective(before, X, y, ones)


def test_a_round_that_goes_astray_is_not_taken(monkeypatch):
    def astray(loss, start, **options):
        return SimpleNamespace(x=np.random.default_rng(0).normal(0, 2, start.shape))

    monkeypatch.setattr(mmi, "minimize", astray)
    moved, generative = (bank("hmm", discriminative=f).fit(X, y) for f in (True, False))
    assert_allclose(moved.score_classes(X), generative.score_classes(X), rtol=1e-10)


def test_a_trial_that_makes_a_network_unstable_is_only_a_bad_one():
    rng, X = np.random.default_rng(0), []
    for n in [25] * 8 + [1, 2]:
        t = rng.exponential(1, n).cumsum()
        x = np.column_stack([np.sin(0.5 * t + rng.uniform(0, 6)), np.cos(0.3 * t)])
        x += 0.1 * rng.normal(size=x.shape)
        x[rng.random(x.shape) < 0.1] = np.nan
        X.append(pd.DataFrame(x, index=t))
    y, options = np.arange(10) % 2, {"measurement_noise": True, "step": "exact"}
    net = DiffusionNetworkDensity(
        0, activation="linear", dt="index", max_iter=1, random_state=0, **options
    )
    plain, moved = (
        LikelihoodBankClassifier(net, discriminative=flag).fit(X, y)
        for flag in (False, True)
    )
    assert moved.score(X, y) >= plain.score(X, y)
