"""HMMs on hard but legal input, from given start values, and what they refuse."""

import numpy as np
import pandas as pd
import pytest
from emissions import (
    EMISSIONS,
    SOLVERS,
    attributes,
    fit,
    hmm_of,
    linear,
    log_densities,
    sequences,
)
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from oracles import paths
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.mixture import GaussianMixture

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)

STEPS = 5.0 * np.arange(5)


def staircases(seed, n_sequences=10):
    rng = np.random.default_rng(seed)
    levels = [np.repeat(STEPS, rng.integers(4, 25, 5)) for _ in range(n_sequences)]
    return [(own + rng.normal(size=len(own)))[:, None] for own in levels]


def means_of(model):
    return np.array([own.means_[0, 0] for own in model.emissions_])


def sticky_states(rng):
    return (rng.random((15, 150)) < 0.04).cumsum(axis=1) % 2


def agreement(model, X, states):
    share = np.mean(np.array(model.decode(X)) == states)
    return max(share, 1 - share)


@pytest.mark.parametrize("solver", SOLVERS)
def test_staircases_give_the_five_steps_for_every_seed(solver):
    for seed in range(3 if solver == "gradient" else 30):
        model = HMMDensity(5, solver=solver, random_state=seed).fit(staircases(seed))
        assert_allclose(means_of(model), STEPS, atol=5 / np.sqrt(100))


def test_long_states_do_not_collapse_into_the_last():
    rng = np.random.default_rng(0)
    X = np.repeat(0.5 * np.arange(4), 200)[:, None] + rng.normal(size=(3, 800, 1))
    model = HMMDensity(4).fit(X)
    assert_allclose(means_of(model), 0.5 * np.arange(4), atol=5 / np.sqrt(600))


@pytest.mark.parametrize("topology", ["left-to-right", "ergodic"])
def test_random_starts_differ_and_lead_somewhere(topology):
    X, model = staircases(0), HMMDensity(5, topology=topology, init="random")
    starts = [
        means_of(clone(model).set_params(max_iter=0, random_state=seed).fit(X))
        for seed in (0, 1)
    ]
    assert np.abs(starts[0] - starts[1]).max() > 0.5
    model.set_params(n_init=5, random_state=0).fit(X)
    assert_allclose(np.sort(means_of(model)), STEPS, atol=5 / np.sqrt(100))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_symbols", [4, 40])
def test_states_are_found_whatever_the_order_of_the_codes(n_symbols, seed):
    rng = np.random.default_rng(seed)
    states = sticky_states(rng)
    parity = states ^ (rng.random(states.shape) < 0.15)
    X = (2 * rng.integers(n_symbols // 2, size=states.shape) + parity)[..., None]
    model = HMMDensity(2, emission=CategoricalDensity(), topology="ergodic")
    assert agreement(model.set_params(random_state=seed).fit(X), X, states) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_states_are_found_that_differ_in_their_dynamics_alone(seed):
    rng = np.random.default_rng(seed)
    states = sticky_states(rng)
    x = rng.normal(size=states.shape)
    for t in range(1, x.shape[1]):
        x[:, t] = np.where(states[:, t], 0.8, -0.8) * x[:, t - 1] + 0.6 * x[:, t]
    model = HMMDensity(2, emission=linear(), topology="ergodic", random_state=seed)
    assert agreement(model.fit(x[..., None]), x[..., None], states) > 0.9


def awkward(case, name):
    if case == "far":
        X = sequences(name)
        X[0][-1] = 40 if name in ("categorical", "poisson", "counts") else 1e4
        return X
    return sequences(name, {"short": [3] * 20, "single": [1] * 40, "one": [2]}[case])


@pytest.mark.parametrize(("solver", "alpha"), [*((s, 0) for s in SOLVERS), ("em", 0.1)])
@pytest.mark.parametrize("name", ["gaussian", "full", "categorical", "correlated"])
@pytest.mark.parametrize("case", ["short", "single", "one", "far"])
def test_states_with_few_frames_or_none(case, name, solver, alpha):
    X = awkward(case, name)
    model = HMMDensity(5, emission=EMISSIONS[name], solver=solver, alpha=alpha)
    n_steps = 1 if solver == "gradient" else 6
    model = fit(model.set_params(max_iter=n_steps, tol=0, random_state=0), X)
    assert np.isfinite(attributes(model)).all()
    assert_allclose(model.transmat_.sum(axis=1), 1, rtol=1e-12)
    assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("init", ["kmeans", "random"])
@pytest.mark.parametrize("name", EMISSIONS)
def test_clustered_starts_on_next_to_nothing(name, init):
    for X in sequences(name, [1, 1]), [np.ones((4, 2))]:
        assert np.isfinite(fit(hmm_of(name, init=init, max_iter=1), X).score(X))


@pytest.mark.parametrize("place", [0, 2, 30, -1])
@pytest.mark.parametrize("value", [-60.0, 80.0])
def test_a_frame_sixty_deviations_out(place, value):
    model, (x,) = HMMDensity(5).fit(staircases(0)), staircases(1, 1)
    x[place] = value
    expected = paths.log_likelihood(
        model.startprob_, model.transmat_, log_densities(model, x)
    )
    assert_allclose(model.score([x]), expected, rtol=1e-11)
    assert_allclose(model.score_frames([x])[0].sum(), expected, rtol=1e-11)
    assert_allclose(model.smooth([x])[0].probabilities.sum(axis=1), 1, rtol=1e-9)


def test_a_million_frames():
    model = HMMDensity(2, topology="ergodic", random_state=0).fit(staircases(0))
    x = np.random.default_rng(0).normal(10, 8, 10**6)
    std = np.sqrt([own.variances_[0, 0] for own in model.emissions_])
    log_density = stats.norm.logpdf(x[:, None], means_of(model), std)
    expected = paths.log_likelihood(model.startprob_, model.transmat_, log_density)
    assert_allclose(model.score([x]), expected, rtol=1e-11)


@pytest.mark.parametrize("name", ["gaussian", "full", "linear", "logistic"])
def test_a_frame_whose_square_overflows_has_no_density(name):
    model, X = fit(hmm_of(name), sequences(name)), sequences(name, [4, 4, 4])
    X[0][1], X[1][2] = [1e200, -1e200], [1.7e308, np.nan]
    scores = model.score_samples(X)
    assert_array_equal(scores, [-np.inf, -np.inf, scores[2]])
    assert_allclose(scores[2], model.score(X[2:]), rtol=1e-12)


@pytest.mark.parametrize("name", ["diagonal", "tied", "correlated", "logistic", "each"])
@pytest.mark.parametrize("topology", ["left-to-right", "ergodic"])
def test_units_and_constant_columns_do_not_matter(name, topology):
    X, template = sequences(name, missing=True), hmm_of(name, topology=topology)
    plain = fit(clone(template), X).score_samples(X)
    n_seen = np.array([np.isfinite(x).sum() for x in X])
    for scale, shift in (1, 1e8), (1e-4, 0):
        moved = [scale * x + shift for x in X]
        scores = fit(clone(template), moved).score_samples(moved)
        assert_allclose(scores + n_seen * np.log(scale), plain, atol=1e-4)
    X = sequences(name)
    padded = [np.insert(x, 1, 7.0, axis=1) for x in X]
    one, other = (fit(clone(template), own).smooth(own)[0] for own in (X, padded))
    assert_allclose(one.probabilities, other.probabilities, atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_floor_holds_in_every_state(solver):
    x = np.append(np.zeros(100), np.random.default_rng(0).normal(5, 1, 100))
    least = []
    model = HMMDensity(2, solver=solver, alpha=0, max_iter=4, tol=0, random_state=0)
    model.callback = lambda own: least.append(own.emissions_[0].variances_[0, 0])
    fit(model, [x])
    assert 1 - 1e-12 <= min(least) / (1e-6 * x.var()) < 1.5


@pytest.mark.parametrize("init", ["linear", "kmeans", "random"])
@pytest.mark.parametrize("name", ["diagonal", "categorical", "linear"])
def test_weights_and_order(name, init):
    X, template = sequences(name, missing=True), hmm_of(name, init=init)
    weighted = fit(clone(template), X, sample_weight=[2, 0, 1, 1])
    repeated = fit(clone(template), [X[3], X[0], X[2], X[0]])
    assert_allclose(weighted.score_samples(X), repeated.score_samples(X), rtol=1e-7)


@pytest.mark.parametrize("name", ["diagonal", "categorical", "correlated"])
def test_seeds_threads_and_batches(name, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.hmm.model._CHUNK_VALUES", 1)
    X = sequences(name, [200, 300, 100, 250], missing=True)
    one, two = (fit(hmm_of(name, max_iter=1, n_jobs=n), X) for n in (1, 2))
    assert_array_equal(attributes(one), attributes(two))
    assert_allclose(two.score_samples(X)[1], one.score(X[1:2]), rtol=1e-12)


def test_alpha_governs_the_emissions_that_set_none():
    X = staircases(0)

    def spread(own, outer):
        model = HMMDensity(5, emission=DiagonalGMMDensity(alpha=own), alpha=outer)
        return np.ptp(means_of(model.set_params(max_iter=0).fit(X)))

    assert spread(None, 50) == spread(50, 0) < spread(0, 50) == spread(None, 0)


def test_a_prior_can_be_added_to_a_fit_that_has_zeros():
    X = staircases(0)
    model = HMMDensity(5, topology="ergodic", solver="viterbi", alpha=0, random_state=0)
    assert not model.fit(X).transmat_.all()
    assert model.set_params(alpha=0.1, warm_start=True).fit(X).transmat_.all()


def test_an_unseen_symbol_is_finite_for_every_class():
    X, y = [np.array([0, 0, 1]), np.array([4, 3, 4])], [0, 1]
    density = HMMDensity(2, emission=CategoricalDensity())
    bank = LikelihoodBankClassifier(density, random_state=0).fit(X, y)
    assert np.isfinite(bank.score_classes([*X, np.array([2, 9])])).all()
    assert_array_equal(bank.predict(X), y)


START = np.array([[0.8, 0.2, 0], [0, 0.6, 0.4], [0.1, 0, 0.9]])


@pytest.mark.parametrize("solver", SOLVERS)
def test_start_values_and_frozen_tables_survive_clone(solver):
    given = {"startprob": [0.7, 0.3, 0], "transmat": START, "exitprob": [0, 0.1, 0.2]}
    template = HMMDensity(
        topology=START,
        startprob_init=given["startprob"],
        exitprob_init=given["exitprob"],
        solver=solver,
        alpha=5,
        random_state=0,
    )
    X, n_free = sequences("gaussian"), {"startprob": 1, "transmat": 3, "exitprob": 2}
    start = clone(template).set_params(max_iter=0).fit(X)
    for frozen in given:
        assert_allclose(getattr(start, f"{frozen}_"), given[frozen], rtol=1e-12)
        model = fit(clone(template.set_params(frozen=[frozen], max_iter=2)), X)
        for name, values in given.items():
            learned = getattr(model, f"{name}_")
            assert_array_equal(learned > 0, np.array(values) > 0)
            assert np.allclose(learned, values, rtol=1e-12) == (name == frozen)
        n_parameters = model.aic(X) / 2 + model.score_samples(X).sum()
        assert_allclose(n_parameters, 3 * 4 + 6 - n_free[frozen], atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_each_state_has_its_own_start_values(solver):
    emission = [
        DiagonalGMMDensity(means_init=1.0, frozen=["means"]),
        GMMDensity(covariances_init=[[30.0]], frozen=["covariances"]),
    ]
    model = clone(HMMDensity(emission=emission, solver=solver, max_iter=2))
    first, second = fit(model.set_params(random_state=0), staircases(0)).emissions_
    assert_allclose(first.means_, 1, rtol=1e-12)
    assert_allclose(second.covariances_, 30, rtol=1e-12)
    assert not hasattr(model.emission[0], "means_")


@pytest.mark.parametrize("form", [np.ndarray.tolist, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("matrix", [START, START > 0])
def test_forms_of_a_topology(form, matrix):
    X = sequences("gaussian")
    expected, model = (
        fit(HMMDensity(topology=own, max_iter=1, random_state=0), X)
        for own in (matrix, form(matrix))
    )
    assert_array_equal(model.transmat_, expected.transmat_)


def test_only_the_last_state_exits():
    X = staircases(0)
    model = HMMDensity(5, exitprob_init="last", alpha=0).fit(X)
    n_last = sum((path == 4).sum() for path in model.decode(X))
    assert_allclose(model.exitprob_, [0, 0, 0, 0, len(X) / n_last], rtol=0.02)
    assert model.score([X[0][:4]]) == -np.inf
    assert model.score_frames([X[0][:4]])[0].sum() == -np.inf
    for method in model.decode, model.smooth:
        with pytest.raises(ValueError, match="Sequence 1 has probability zero"):
            method([X[0], X[0][:4]])


def test_fully_known_states_give_the_counts():
    X = [pd.DataFrame({"x": [1.0, 3, 10, 12, 5], "state": [1, 1, 0, 0, 1]})]
    model = HMMDensity(2, topology="ergodic", state_column="state", alpha=0).fit(X)
    assert_allclose(means_of(model), [11, 3], rtol=1e-12)
    assert_allclose(model.transmat_, 0.5, rtol=1e-12)
    assert_allclose(model.startprob_, [0, 1], atol=1e-12)
    assert list(model.emissions_[0].feature_names_in_) == ["x"]


@pytest.mark.parametrize("form", ["array", "named", "numbered"])
@pytest.mark.parametrize("name", ["diagonal", "categorical"])
def test_an_absent_state_column_is_all_unknown(name, form):
    def shaped(x, columns):
        labels = np.array(["a", "state", "b"] if form == "named" else range(3))
        x = x[:, columns]
        return x if form == "array" else pd.DataFrame(x, columns=labels[columns])

    arrays = [np.insert(x, 1, np.nan, axis=1) for x in sequences(name, missing=True)]
    full, short = ([shaped(x, c) for x in arrays] for c in ([0, 1, 2], [0, 2]))
    arrays[0][0, 1] = 1
    model = hmm_of(name, state_column="state" if form == "named" else -2, max_iter=1)
    fit(model, [shaped(x, [0, 1, 2]) for x in arrays])
    for method in model.decode, model.score_frames, model.score_samples:
        assert_equal(method(short), method(full))
    for method in model.filter, model.smooth, lambda X: model.forecast(X, 2):
        assert_equal(method(short), method(full))
    filled = np.asarray(model.impute(full)[0])[:, [0, 2]]
    assert_array_equal(model.impute(short)[0], filled)
    online = model.online_filter()
    for frame in short[0] if form == "array" else short[0].iloc:
        online.update(frame)
    assert_allclose(online.log_likelihood, model.score_samples(full)[0], rtol=1e-10)
    with pytest.raises(ValueError, match="feature"):
        model.decode([shaped(arrays[0], [0] if form == "array" else [0, 1])])


def test_text_is_decoded_without_the_state_column():
    X = [pd.DataFrame({"word": list("aabb"), "tag": [0, 0, 1, 1]})]
    model = HMMDensity(2, emission=CategoricalDensity(), state_column="tag").fit(X)
    assert model.decode([X[0][["word"]]])[0].tolist() == [0, 0, 1, 1]
    assert model.online_filter().update("a").probabilities.argmax() == 0


@pytest.mark.parametrize("name", EMISSIONS)
def test_fitted_emissions_are_kept_as_the_warning_says(name):
    X = sequences(name)
    first = fit(hmm_of(name, max_iter=3), X)
    with pytest.warns(UserWarning, match="fitted anew.*emissions_ ="):
        second = HMMDensity(emission=first.emissions_, max_iter=0).fit(X)
    second.emissions_ = first.emissions_
    second.set_params(warm_start=True).fit(X)
    second.startprob_, second.transmat_ = first.startprob_, first.transmat_
    assert_allclose(second.score_samples(X), first.score_samples(X), rtol=1e-8)


def test_the_exit_completes_the_online_score():
    X = sequences("diagonal")
    model = fit(hmm_of("diagonal", exitprob_init=0.1, max_iter=2), X)
    online = model.online_filter()
    latest = [online.update(frame) for frame in X[0]][-1]
    leaving = np.log(latest.probabilities @ model.exitprob_)
    assert_allclose(online.log_likelihood + leaving, model.score(X[:1]), rtol=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_a_few_known_frames_name_the_states(seed):
    X = [np.column_stack([x, np.full(len(x), np.nan)]) for x in staircases(seed)]
    X[0][0, 1], X[0][-1, 1] = 3, 1
    model = HMMDensity(5, topology="ergodic", state_column=1, random_state=seed).fit(X)
    assert_allclose(means_of(model)[[3, 1]], [0, 20], atol=5 / np.sqrt(100))
    assert_allclose(np.sort(means_of(model)), STEPS, atol=5 / np.sqrt(100))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_states": 0}, "n_states"),
        ({"n_states": 10**6}, "working memory"),
        ({"topology": "bakis"}, "topology"),
        ({"topology": [[0.5, 0.5], [0.5, 0.4]]}, "Row 1 of topology sums to 0.9"),
        ({"topology": [[1.5, -0.5], [0, 1]]}, "topology must be non-negative"),
        ({"topology": [[1.0], [0.5, 0.5]]}, "topology differ in length"),
        ({"topology": [[True, True], [False, False]]}, "no arc from state 1"),
        ({"topology": np.eye(2), "n_states": 3}, r"shape \(2, 2\), for 3 states"),
        ({"startprob_init": [0.5, 0.6]}, "startprob_init sums to 1.1"),
        ({"exitprob_init": 0}, "exitprob_init"),
        ({"exitprob_init": 1.5}, "exitprob_init"),
        ({"exitprob_init": "first"}, "exitprob_init"),
        ({"exitprob_init": "last", "n_states": 13}, "Sequence 2 has 12 frames, too"),
        (
            {"topology": np.eye(2), "startprob_init": [1, 0], "exitprob_init": "last"},
            "No path leads from the entry to the exit",
        ),
        ({"init": "flat"}, "init"),
        ({"frozen": ["means"]}, "frozen"),
        ({"alpha": -1}, "alpha"),
        ({"emission": GaussianMixture()}, "cannot be an emission"),
        ({"emission": HMMDensity()}, "cannot be an emission"),
        ({"emission": DiffusionNetworkDensity(2)}, "n_hidden=0"),
        ({"emission": [GMMDensity()], "n_states": 2}, "1 densities for 2 states"),
        ({"emission": [linear(), linear(dt=2)]}, "share dt"),
        ({"emission": CategoricalDensity()}, "sequence 0"),
        ({"state_column": 2}, "state_column"),
        ({"state_column": [0, 1]}, "state_column"),
        ({"state_column": 0}, "Sequence 0 has the known state"),
    ],
)
def test_refused(params, message):
    model = HMMDensity(**params)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(sequences("gaussian"))
    assert not hasattr(model, "n_iter_")


def test_known_states_that_no_path_allows_are_refused():
    X = [np.array([[0.0, 0], [1, 1]]), np.array([[0.0, 1], [1, 0]])]
    with pytest.raises(ValueError, match="Sequence 1 has probability zero"):
        HMMDensity(2, topology="left-to-right", state_column=1).fit(X)
