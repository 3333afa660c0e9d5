"""HMMs whose start is the stationary distribution of their transitions."""

import numpy as np
import pytest
from emissions import SOLVERS, assert_gradient, assert_rises, fit, hmm_of, sequences
from numpy.testing import assert_allclose
from oracles import paths
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import norm

from skdiffusion import DiagonalGMMDensity, HMMDensity

CYCLE = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], dtype=bool)


def two_states(**params):
    params = {"alpha": 0, "tol": 1e-12, "max_iter": 500, "random_state": 0} | params
    return HMMDensity(2, topology="ergodic", startprob_init="stationary", **params)


@pytest.mark.parametrize("lengths", [(40,), (3,) * 12])
def test_em_reaches_the_maximum_that_a_direct_search_finds(lengths):
    rng = np.random.default_rng(1)
    levels = 3.0 * ((rng.random(sum(lengths)) < 0.2).cumsum() % 2)
    X = np.split(rng.normal(levels)[:, None], np.cumsum(lengths)[:-1])

    def loss(vector):
        (up, down), means, stds = expit(vector[:2]), vector[2:4], np.exp(vector[4:])
        chain = np.array([down, up]) / (up + down), [[1 - up, up], [down, 1 - down]]
        return -sum(
            paths.log_likelihood(*chain, norm.logpdf(x, means, stds)) for x in X
        )

    best = minimize(loss, [-1, -1, 0, 3, 0, 0])
    hmm = fit(two_states(), X)
    assert_rises(hmm.history_)
    assert_allclose(hmm.score_samples(X).sum(), -best.fun, atol=1e-6)
    changes = np.sort(1 - hmm.transmat_.diagonal())
    assert_allclose(changes, np.sort(expit(best.x[:2])), atol=1e-4)
    assert_allclose(hmm.startprob_ @ hmm.transmat_, hmm.startprob_, rtol=1e-12)


def test_the_start_opens_an_arc_that_no_path_takes():
    # The likelihood b / (a + b) * (1 - a)^4 * a * (1 - b)^4 has its top at a = b = 1/9.
    X = [np.repeat([[0.0, 0], [9.0, 1]], 5, axis=0) + [[0.1, 0], [0, 0]] * 5]
    hmm = fit(two_states(state_column=1, solver="viterbi"), X)
    assert_allclose(hmm.transmat_, [[8 / 9, 1 / 9], [1 / 9, 8 / 9]], atol=1e-6)


def test_states_that_never_change_start_in_their_shares():
    rng = np.random.default_rng(0)
    X = [rng.normal(level, size=(20, 1)) for level in (0, 0, 0, 50)]
    hmm = fit(two_states(max_iter=20), X)
    assert_allclose(np.sort(hmm.startprob_), [0.25, 0.75], atol=1e-4)


@pytest.mark.parametrize(
    "params",
    [{}, {"topology": CYCLE, "exitprob_init": 0.1}, {"min_duration": [1, 3, 2]}],
)
def test_the_gradient_follows_the_start(params):
    X = sequences("gaussian", (9, 4, 12, 7, 3))
    hmm = fit(hmm_of("gaussian", startprob_init="stationary", **params), X)
    assert_rises(hmm.history_)
    assert_allclose(hmm.startprob_, hmm.stationary_distribution(), rtol=1e-10)
    assert_gradient(hmm, sequences("gaussian", (5, 3, 8, 4), seed=1))


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_start_is_no_parameter(solver):
    X = sequences("gaussian")
    free = fit(hmm_of("gaussian", solver=solver), X)
    hmm = fit(hmm_of("gaussian", solver=solver, startprob_init="stationary"), X)
    counts = [m.aic(X) / 2 + m.score_samples(X).sum() for m in (free, hmm)]
    assert_allclose(counts, [20, 18])
    if solver != "gradient":
        hmm.partial_fit(X[:1])
    assert_allclose(hmm.startprob_ @ hmm.transmat_, hmm.startprob_, rtol=1e-12)


def test_the_start_follows_transitions_that_are_set_by_hand():
    hmm = fit(two_states(max_iter=2), sequences("gaussian"))
    hmm.transmat_ = np.array([[0.9, 0.1], [0.3, 0.7]])
    (blank,) = hmm.filter([np.full((1, 2), np.nan)])
    assert_allclose(blank.probabilities, [[0.75, 0.25]])
    assert hmm.transition_table().splitlines()[1].split() == ["entry", "0.750", "0.250"]


def test_one_state_is_its_own_stationary_start():
    X = sequences("gaussian")
    hmm = HMMDensity(1, startprob_init="stationary").fit(X)
    assert_allclose(hmm.score(X), DiagonalGMMDensity().fit(X).score(X))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"topology": "left-to-right"}, "every state can reach every other"),
        ({"topology": np.eye(3)}, "every state can reach every other"),
        ({"frozen": "startprob"}, "cannot be frozen on its own"),
        ({"startprob_init": "steady"}, "one of .'stationary'"),
    ],
)
def test_a_stationary_start_that_makes_no_sense_is_refused(params, message):
    hmm = hmm_of("gaussian", **{"startprob_init": "stationary"} | params)
    with pytest.raises(ValueError, match=message):
        hmm.fit(sequences("gaussian"))
