"""HMMs: their answers against oracles, and their training."""

from dataclasses import replace

import numpy as np
import pytest
from emissions import (
    EMISSIONS,
    FRAME_DENSITIES,
    SOLVERS,
    assert_gradient,
    assert_rises,
    attributes,
    core,
    fit,
    hmm_of,
    log_densities,
    sequences,
    tables,
)
from hmmlearn import hmm as hmmlearn
from numpy.testing import assert_allclose, assert_array_equal
from oracles import frames, paths
from sklearn.base import clone

from skdiffusion import CategoricalDensity, DiagonalGMMDensity, GMMDensity, HMMDensity
from skdiffusion._core.model import add

ARCS = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]], dtype=bool)
CHAINS = {
    "ergodic": {},
    "forbidden": {"topology": ARCS, "startprob_init": [0.6, 0.4, 0]},
    "exit": {"topology": ARCS, "exitprob_init": [0, 0.2, 0.3]},
    "known": {"topology": ARCS, "exitprob_init": 0.1, "state_column": 0},
}


def with_states(X, states=(1, 1, 2)):
    """Put first a column in which every other frame's state is known, at the start."""
    result = []
    for x in X:
        column = np.full(len(x), np.nan)
        column[:5:2] = states[: len(column[:5:2])]
        column[1:2] = -1
        result.append(np.column_stack([column, x]))
    return result


@pytest.mark.parametrize(("chain", "missing"), [(c, c != "ergodic") for c in CHAINS])
@pytest.mark.parametrize("name", EMISSIONS)
def test_answers_equal_enumeration(name, chain, missing):
    train = sequences(name, missing=missing)
    test = sequences(name, [1, 3, 6], seed=1)
    test[2][2] = np.nan
    if name != "poisson":
        test[2][0, 1] = test[2][4, 0] = np.nan
    prepare = with_states if chain == "known" else list
    model, X = (
        fit(hmm_of(name, max_iter=1, **CHAINS[chain]), prepare(train)),
        prepare(test),
    )
    scores, best, decoded = (
        model.score_samples(X),
        model.score_viterbi(X),
        model.decode(X),
    )
    # The oracle holds a frame across a gap; test_bridging.py covers the bridge.
    model._state = replace(model._state, holds_gaps=True)
    smoothed, filtered, steps = model.smooth(X), model.filter(X), model.score_frames(X)
    for index, x in enumerate(test):
        known = np.nan_to_num(X[index][:, 0], nan=-1) if chain == "known" else None
        log_density = log_densities(model, x, center=np.nanmean(np.vstack(train), 0))
        truth = paths.enumerated(*tables(model), log_density, known)
        assert_allclose(scores[index], truth.log_likelihood, rtol=1e-9)
        assert_allclose(best[index], truth.best_score, rtol=1e-9)
        assert_array_equal(decoded[index], truth.best_path)
        assert_allclose(smoothed[index].probabilities, truth.states, atol=1e-9)
        probabilities, terms = paths.filtered(*tables(model), log_density, known)
        terms[-1] += truth.log_likelihood - terms.sum()
        assert_allclose(filtered[index].probabilities, probabilities, atol=1e-9)
        assert_allclose(steps[index], terms, atol=1e-8)


@pytest.mark.parametrize("solver", ["em", "viterbi"])
def test_one_update_equals_enumerated_counts(solver):
    X, alpha = sequences("gaussian", [5, 1, 6, 4]), 0.3
    weights = [1, 2, 0.5, 1]
    template = hmm_of("gaussian", alpha=alpha, solver=solver, **CHAINS["exit"])
    template.set_params(emission__alpha=0, emission__variance_floor=1e-3)
    old, new = (
        fit(clone(template).set_params(max_iter=n), X, sample_weight=weights)
        for n in (0, 1)
    )
    start, arcs, exits, shares = 0, 0, 0, []
    for weight, x in zip(weights, X, strict=True):
        truth = paths.enumerated(*tables(old), log_densities(old, x))
        states, taken = truth.states, truth.arcs
        if solver == "viterbi":
            states = np.eye(3)[truth.best_path]
            taken = states[:-1].T @ states[1:]
        start, exits = start + weight * states[0], exits + weight * states[-1]
        arcs = arcs + weight * taken
        shares.append(weight * states)
    counts, shares = (arcs + alpha) * ARCS, np.vstack(shares)
    assert_allclose(new.startprob_, (start + alpha) / (start + alpha).sum(), rtol=1e-9)
    assert_allclose(new.transmat_, counts / counts.sum(1)[:, None], rtol=1e-9)
    leave = (exits + alpha) / (exits + arcs.sum(axis=1) + 2 * alpha) * [0, 1, 1]
    assert_allclose(new.exitprob_, leave, rtol=1e-9)
    means = shares.T @ np.vstack(X) / shares.sum(axis=0)[:, None]
    assert_allclose([own.means_[0] for own in new.emissions_], means, rtol=1e-9)


@pytest.mark.parametrize("exits", [None, [0.7, 0.9]])
def test_probabilities_of_all_sequences_sum_to_one(exits):
    model = HMMDensity(2, emission=CategoricalDensity(2), exitprob_init=exits)
    model = fit(
        model.set_params(frozen=["exitprob"], random_state=0), [np.arange(9) // 5]
    )
    lengths = [5] if exits is None else range(1, 11)
    X = [np.array(x) for n in lengths for x in np.ndindex(*[2] * n)]
    beyond = 0 if exits is None else 0.3**10
    assert 1 - beyond - 1e-12 <= np.exp(model.score_samples(X)).sum() <= 1 + 1e-12


def as_hmmlearn(model, kind):
    options = {"n_iter": 4, "tol": -np.inf, "init_params": ""}
    states = model.emissions_
    if kind == "categorical":
        peer = hmmlearn.CategoricalHMM(3, **options)
        peer.emissionprob_ = np.array([own.probabilities_[0] for own in states])
    else:
        peer = hmmlearn.GaussianHMM(3, kind, covars_prior=0, covars_weight=0, **options)
        peer.means_ = np.array([own.means_[0] for own in states])
        noise = np.array([frames.covariances(own)[0] for own in states])
        peer.n_features = 2
        peer.covars_ = {
            "diag": noise[:, [0, 1], [0, 1]],
            "full": noise,
            "tied": noise[0],
        }[kind]
    peer.startprob_, peer.transmat_ = model.startprob_, model.transmat_
    return peer


@pytest.mark.parametrize(
    ("kind", "emission"),
    [
        ("diag", DiagonalGMMDensity()),
        ("full", GMMDensity()),
        ("tied", GMMDensity(covariance_type="tied")),
        ("categorical", CategoricalDensity(5)),
    ],
)
def test_scores_and_em_equal_hmmlearn(kind, emission):
    X = sequences(kind, [60, 45, 80, 1, 30, 50])
    X = [x[:, :1].astype(int) for x in X] if kind == "categorical" else X
    stacked, lengths = np.vstack(X), [len(x) for x in X]
    model = HMMDensity(3, emission=emission, topology="ergodic", alpha=0, tol=0)
    start = clone(model).set_params(max_iter=0, random_state=0).fit(X)
    peer = as_hmmlearn(start, kind)
    assert_allclose(start.score_samples(X), [peer.score(x) for x in X], rtol=1e-11)
    assert_array_equal(np.hstack(start.decode(X)), peer.predict(stacked, lengths))
    smoothed = np.vstack([own.probabilities for own in start.smooth(X)])
    assert_allclose(smoothed, peer.predict_proba(stacked, lengths), atol=1e-10)
    assert_allclose(start.bic(X), peer.bic(stacked, lengths), rtol=1e-11)
    assert_allclose(start.aic(X), peer.aic(stacked, lengths), rtol=1e-11)
    expected = peer.get_stationary_distribution()
    assert_allclose(start.stationary_distribution(), expected, atol=1e-10)

    peer.fit(stacked, lengths)
    model = fit(model.set_params(max_iter=4, random_state=0), X)
    assert_allclose(model.startprob_, peer.startprob_, atol=1e-9)
    assert_allclose(model.transmat_, peer.transmat_, atol=1e-9)
    assert_allclose(model.score_samples(X), [peer.score(x) for x in X], rtol=1e-9)
    assert_allclose(model.history_[-1], model.score(X), rtol=1e-12)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", EMISSIONS)
def test_every_emission_with_every_solver(name, solver, missing):
    X = sequences(name, missing=missing)
    chain = CHAINS["known"] if missing else {"topology": "left-to-right"}
    X = with_states(X) if missing else X
    template = hmm_of(name, solver=solver, **chain)
    start = fit(clone(template).set_params(max_iter=0), X)
    model = fit(template.set_params(max_iter=1 if solver == "gradient" else 5), X)
    assert np.isfinite(attributes(model)).all()
    assert_array_equal(model.transmat_ > 0, start.transmat_ > 0)
    inner, params, data = core(start, X)
    first = (inner.expect(params, data, 0)[0].sum() + inner.log_prior(params)) / len(X)
    if solver == "gradient":
        assert model.history_[-1] > first
    else:
        assert_rises([first, *model.history_])


@pytest.mark.parametrize("name", EMISSIONS)
def test_em_rises_without_a_prior(name):
    model = hmm_of(name, alpha=0, max_iter=8, **CHAINS["exit"])
    assert_rises(fit(model, sequences(name, missing=True)).history_)


@pytest.mark.parametrize("name", [*FRAME_DENSITIES, "linear", "correlated", "logistic"])
def test_one_state_equals_its_emission(name):
    X, settings = sequences(name), {"max_iter": 10, "tol": 0, "random_state": 0}
    alone = fit(clone(EMISSIONS[name]).set_params(**settings), X)
    model = fit(HMMDensity(1, emission=EMISSIONS[name], **settings), X)
    assert_allclose(model.score_samples(X), alone.score_samples(X), rtol=1e-7)
    assert_allclose(model.emissions_[0].score(X), model.score(X), rtol=1e-10)
    assert_allclose(model.bic(X), alone.bic(X), rtol=1e-7)


def leaves(statistics):
    if not isinstance(statistics, dict):
        return np.ravel(statistics)
    return np.concatenate([leaves(statistics[key]) for key in sorted(statistics)])


@pytest.mark.parametrize("solver", ["em", "viterbi"])
@pytest.mark.parametrize("name", EMISSIONS)
def test_statistics_add(name, solver):
    X = with_states(sequences(name, [20, 9], missing=True) + sequences(name, [1, 14]))
    inner, params, data = core(
        fit(hmm_of(name, solver=solver, max_iter=0, **CHAINS["known"]), X), X
    )
    whole = inner.expect(params, data, 0)[1]
    parts = [
        inner.expect(params, data.take(np.array(own)), 0)[1]
        for own in ([0, 1], [2], [3])
    ]
    assert_allclose(leaves(add(add(*parts[:2]), parts[2])), leaves(whole), atol=1e-10)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("name", EMISSIONS)
def test_gradients_equal_finite_differences(name, missing):
    model = hmm_of(name, alpha=0.7, max_iter=1, **CHAINS["known"])
    model = fit(model, with_states(sequences(name)))
    for own in model.emissions_:
        if hasattr(own, "leak_"):
            own.leak_ = np.array([0.4, 0.9])  # off its bounds, where a step is cut
    assert_gradient(model, with_states(sequences(name, missing=missing, seed=1)))


@pytest.mark.parametrize("name", FRAME_DENSITIES)
def test_the_update_has_no_gradient(name):
    X = sequences(name, missing=True)
    inner, params, data = core(fit(hmm_of(name, **CHAINS["exit"]), X), X)
    statistics = inner.expect(params, data, 0)[1]
    for part in inner.gradient(inner.maximise(params, statistics), statistics):
        assert_allclose(part, 0, atol=1e-9)


def separated(seed):
    rng = np.random.default_rng(seed)
    means = 6.0 * np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    transitions = 0.7 * np.eye(4) + 0.3 * rng.dirichlet(np.full(4, 3.0), 4)
    states = np.empty((10, 60), dtype=int)
    states[:, 0] = rng.integers(4, size=10)
    for t in range(1, 60):
        cumulated = transitions[states[:, t - 1]].cumsum(axis=1)
        states[:, t] = (cumulated < rng.random((10, 1))).sum(axis=1)
    return means[states] + rng.normal(size=(10, 60, 2)), states, means


def test_well_separated_states_are_recovered_and_counted():
    n_recovered = n_counted = 0
    for seed in range(20):
        X, states, means = separated(seed)
        models = {
            n: HMMDensity(n, topology="ergodic", random_state=seed).fit(X)
            for n in range(2, 7)
        }
        found = np.array([own.means_[0] for own in models[4].emissions_])
        names = np.linalg.norm(found[:, None] - means, axis=2).argmin(axis=1)
        n_recovered += np.mean(names[models[4].decode(X)] == states) > 0.99
        n_counted += min(models, key=lambda n: models[n].bic(X)) == 4
    assert n_recovered >= 19
    assert n_counted >= 19
