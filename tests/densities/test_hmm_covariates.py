"""HMMs whose transitions depend on covariates."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from emissions import assert_gradient, assert_rises
from numpy.testing import assert_allclose, assert_array_equal
from oracles import paths
from scipy.special import expit, logsumexp, softmax
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

from skdiffusion import (
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)

ARCS = np.array([[1, 1, 1], [0, 1, 1], [1, 1, 0]], dtype=bool)


def driven(n_frames, seed=0, slopes=(1.5, -1.0), gap=4.0):
    """Return the columns (value, covariate), and the states."""
    rng = np.random.default_rng(seed)
    z, uniforms = rng.normal(size=n_frames), rng.random(n_frames)
    leaves = uniforms < expit(-2 + np.outer(slopes, z))
    states = np.zeros(n_frames, dtype=int)
    for t in range(1, n_frames):
        states[t] = states[t - 1] ^ leaves[states[t - 1], t]
    return np.column_stack([rng.normal(gap * states), 100 + 10 * z]), states


def two_states(**params):
    params = {
        "topology": "ergodic",
        "transition_columns": 1,
        "random_state": 0,
    } | params
    return HMMDensity(2, **params)


@pytest.fixture(scope="module")
def hmm():
    return two_states().fit([driven(600)[0]])


@pytest.fixture(scope="module")
def sparse():
    """Return three states with forbidden arcs, and coefficients that are set."""
    rng = np.random.default_rng(0)
    model = HMMDensity(topology=ARCS, transition_columns=[2, 0], max_iter=2)
    model.set_params(random_state=0).fit(rng.normal(1, 2, (5, 20, 3)))
    model.transition_coef_ = rng.normal(size=(3, 3, 2))
    return model


def enumerate_paths(model, x):
    covariates = np.nan_to_num(x[:, [2, 0]] - model.covariate_means_)
    logits = paths.log(model.transmat_) + (
        model.transition_coef_ @ covariates.T
    ).transpose(2, 0, 1)
    means, variances = (
        np.array([getattr(state, name)[0, 0] for state in model.emissions_])
        for name in ("means_", "variances_")
    )
    log_density = np.nan_to_num(norm.logpdf(x[:, [1]], means, variances**0.5))
    return *paths.with_covariates(model.startprob_, logits, log_density), logits


def shares_of(every, joint):
    return np.einsum("p,pts->ts", softmax(joint), np.eye(3)[every])


def test_every_answer_agrees_with_all_paths(sparse):
    x = np.random.default_rng(1).normal(1, 2, (6, 3))
    x[0, 2] = x[3, 1] = np.nan
    every, joint, logits = enumerate_paths(sparse, x)
    assert_allclose(sparse.score_samples([x]), logsumexp(joint))
    assert_allclose(sparse.score_viterbi([x]), joint.max())
    assert_array_equal(sparse.decode([x])[0], every[joint.argmax()])
    assert_allclose(sparse.smooth([x])[0].probabilities, shares_of(every, joint))
    assert_allclose(sparse.transition_probabilities([x])[0], softmax(logits, axis=2))
    prefixes = [enumerate_paths(sparse, x[:stop])[:2] for stop in range(1, 7)]
    filtered = [shares_of(*prefix)[-1] for prefix in prefixes]
    assert_allclose(sparse.filter([x])[0].probabilities, filtered, atol=1e-12)
    scores = np.diff([0, *(logsumexp(joint) for _, joint in prefixes)])
    assert_allclose(sparse.score_frames([x])[0], scores, atol=1e-12)
    before = np.einsum("ti,tij->tj", filtered[:-1], softmax(logits[1:], axis=2))
    below = [
        norm.cdf(x[:, 1], state.means_[0], state.variances_[0] ** 0.5)
        for state in sparse.emissions_
    ]
    levels = (np.vstack([sparse.startprob_, before]) * np.transpose(below)).sum(axis=1)
    assert_allclose(sparse.residuals([x])[0][:, 0], norm.ppf(levels))
    live = sparse.online_filter()
    assert_allclose([live.update(row).probabilities for row in x], filtered, atol=1e-12)


def test_forecasts_and_samples_follow_the_covariates(sparse):
    x = np.random.default_rng(2).normal(1, 2, (5, 3))
    x[3:, 1] = np.nan
    (ahead,) = sparse.forecast([x[:3]], 2, inputs=x[3:, [2, 0]])
    assert_allclose(ahead.probabilities, shares_of(*enumerate_paths(sparse, x)[:2])[3:])
    x[:, 1] = np.nan
    X, states = sparse.sample(
        4000, n_frames=5, inputs=x[:, [2, 0]], return_states=True, random_state=0
    )
    assert_array_equal(X[0][:, [0, 2]], x[:, [0, 2]])
    assert ARCS[np.array(states)[:, :-1], np.array(states)[:, 1:]].all()
    expected = shares_of(*enumerate_paths(sparse, x)[:2])
    assert_allclose(np.eye(3)[states].mean(axis=0), expected, atol=4 * 0.5 / 4000**0.5)


def test_known_states_give_a_logistic_regression():
    x, states = driven(500)
    model = two_states(state_column=2, alpha=0).fit([np.column_stack([x, states])])
    for state in 0, 1:
        rows = np.flatnonzero(states[:-1] == state) + 1
        logit = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
        logit.fit(x[rows, 1:], states[rows] != state)
        assert_allclose(model.transition_coef_[state, 1 - state], logit.coef_[0], 1e-4)
        at_mean = logit.predict_proba([model.covariate_means_])[0, 1]
        assert_allclose(model.transmat_[state, 1 - state], at_mean, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"startprob_init": "stationary"},
        {"exitprob_init": 0.1, "min_duration": [1, 3]},
        {"frozen": "transmat"},
        {"frozen": "transition_coef"},
    ],
)
def test_em_rises_to_where_the_gradient_vanishes(options):
    X = list(driven(400, gap=2.0)[0].reshape(8, 50, 2))
    assert_gradient(two_states(max_iter=1, **options).fit(X), X)
    model = two_states(tol=1e-10, **options).fit(X)
    assert_rises(model.history_)
    climbed = deepcopy(model).set_params(
        solver="gradient", warm_start=True, max_iter=2, learning_rate=1e-3
    )
    assert climbed.fit(X).history_[-1] < model.history_[-1] + 1e-6
    assert model.transition_coef_.any() == (options.get("frozen") != "transition_coef")


def test_forbidden_arcs_stay_forbidden_and_do_not_count(sparse):
    assert not sparse.transmat_[~ARCS].any()
    X = [np.random.default_rng(0).normal(size=(9, 3))]
    n_parameters = sparse.aic(X) / 2 + sparse.score(X)
    assert_allclose(n_parameters, 2 + 4 * 3 + 6)  # start; four free arcs; Gaussians


def test_units_names_and_storage_change_nothing(hmm):
    x = driven(600)[0]
    table = pd.DataFrame({"rain": (x[:, 1] - 1e4) / 1e3, "step": x[:, 0]})
    other = two_states(transition_columns="rain").fit([table])
    assert_allclose(other.transition_coef_, 1e3 * hmm.transition_coef_, rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(other)).score([table]), hmm.score([x]))


def test_partial_fit_approaches_the_fit_on_everything():
    X = list(driven(4000)[0].reshape(20, 200, 2))
    whole, stream = two_states().fit(X), two_states().fit(X[:4])
    for first in range(4, 20, 4):
        stream.partial_fit(X[first : first + 4])
    assert_allclose(stream.transition_coef_, whole.transition_coef_, atol=0.01)
    assert_allclose(10 * whole.transition_coef_[[0, 1], [1, 0], 0], [1.5, -1], atol=0.2)


def test_a_long_sequence_in_pieces_gives_the_same_step(hmm, monkeypatch):
    X = [driven(40_000)[0]]
    pieces = deepcopy(hmm).partial_fit(X)
    monkeypatch.setattr("skdiffusion._core.hmm.model._LEAST_CHUNK", 10**6)
    whole = deepcopy(hmm).partial_fit(X)
    assert_allclose(pieces.transition_coef_, whole.transition_coef_)
    assert_allclose(pieces.history_, whole.history_)


def test_switching_diffusions_bridge_a_gap_by_the_covariates():
    x = driven(400)[0]
    step = DiffusionNetworkDensity(0, activation="linear")
    model = two_states(emission=step).fit([x])
    blank = np.array([[0, 100], [np.nan, 160], [np.nan, 100]])
    (smoothed,), (filtered,) = model.smooth([blank]), model.filter([blank])
    assert smoothed.probabilities[1, 1] > 0.99
    assert_allclose(smoothed.probabilities, filtered.probabilities, atol=1e-6)


def test_a_bank_tells_classes_apart_by_their_covariates_alone():
    X = [driven(60, seed, (2.5 * (-1) ** seed,) * 2)[0] for seed in range(30)]
    y = np.arange(30) % 2
    bank = LikelihoodBankClassifier(two_states()).fit(X[:16], y[:16])
    assert bank.score(X[16:], y[16:]) == 1
    with pytest.raises(TypeError, match="transition_columns"):
        bank.decode(X[:1])


@pytest.mark.parametrize("role", ["covariate", "current"])
@pytest.mark.parametrize("in_bank", [False, True])
def test_numbered_categories_are_not_taken_as_amounts(role, in_bank):
    model = two_states(transition_columns="site")
    if role == "current":
        model = DiffusionNetworkDensity(0, input_columns="site", random_state=0)
    model = LikelihoodBankClassifier(model) if in_bank else model

    def scores(n_sites, dtype):
        sites = pd.Series(np.arange(60) % n_sites, dtype=dtype)
        X = [pd.DataFrame({"x": driven(60, i)[0][:, 0], "site": sites}) for i in (0, 1)]
        model.fit(X, [0, 1] if in_bank else None)
        return model.predict_log_proba(X) if in_bank else model.score_samples(X)

    with pytest.raises(ValueError, match="'site' is categorical"):
        scores(3, "category")
    assert_allclose(scores(2, "category"), scores(2, float))


def test_unknown_covariates_are_refused(hmm):
    x = driven(5)[0]
    with pytest.raises(ValueError, match="inputs"):
        hmm.forecast([x], 2)
    with pytest.raises(ValueError, match="no column of X"):
        two_states(transition_columns="rain").fit([x])
    x[2, 1], live = np.nan, hmm.online_filter()
    with pytest.raises(ValueError, match="NaN in its transition_columns"):
        hmm.score([x])
    live.update(x[2])
    with pytest.raises(ValueError, match="NaN in transition_columns"):
        live.update(x[2])
