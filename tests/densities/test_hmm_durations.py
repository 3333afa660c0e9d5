"""HMMs whose states last for a minimum duration."""

import pickle
from itertools import groupby

import numpy as np
import pytest
from emissions import (
    SOLVERS,
    assert_gradient,
    assert_mean,
    assert_rises,
    fit,
    hmm_of,
    linear,
    log_densities,
    sequences,
    tables,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles.durations import enumerated, long_run
from sklearn.base import clone

from skdiffusion import HMMDensity, LikelihoodBankClassifier

DURATIONS = [2, 1, 3]
CHAINS = {
    "ergodic": {},
    "left-to-right": {"topology": "left-to-right"},
    "exit": {"exitprob_init": [0.1, 0, 0.3]},
    "stationary": {"startprob_init": "stationary", "exitprob_init": 0.1},
}


def trained(name="gaussian", **params):
    return fit(hmm_of(name, **{"min_duration": DURATIONS} | params), sequences(name))


def oracle(hmm, log_density, **options):
    start, *rest = tables(hmm)
    start = None if isinstance(hmm.startprob_init, str) else start
    return enumerated(start, *rest, DURATIONS, log_density, **options)


def runs(path):
    return np.array([(state, len(list(run))) for state, run in groupby(path)])


@pytest.mark.parametrize("chain", CHAINS)
def test_answers_equal_enumeration(chain):
    hmm = pickle.loads(pickle.dumps(trained(**CHAINS[chain])))
    (x,) = X = sequences("gaussian", (6,), seed=1)
    log_density = log_densities(hmm, x)
    exact = oracle(hmm, log_density)
    assert hmm.transmat_.shape == (3, 3) and len(hmm.emissions_) == 3
    assert_allclose(hmm.score_samples(X), exact.log_likelihood, rtol=1e-10)
    assert_allclose(hmm.score_frames(X)[0].sum(), exact.log_likelihood, rtol=1e-10)
    assert_allclose(hmm.smooth(X)[0].probabilities, exact.states, atol=1e-10)
    assert_allclose(hmm.score_viterbi(X), exact.best_score, rtol=1e-10)
    assert_array_equal(hmm.decode(X)[0], exact.best_path)

    online, filtered = hmm.online_filter(), hmm.filter(X)[0].probabilities
    for t in range(4):
        expected = oracle(hmm, log_density[: t + 1], ended=False).states[-1]
        assert_allclose(filtered[t], expected, atol=1e-10)
        assert_allclose(online.update(x[t]).probabilities, expected, atol=1e-10)
    log_density[3:] = 0.0
    expected = oracle(hmm, log_density, ended=False).states[-1]
    assert_allclose(hmm.forecast([x[:3]], 3)[0].probabilities[-1], expected, atol=1e-10)


@pytest.mark.parametrize("exits", [None, 0.2])
def test_one_update_equals_enumeration(exits):
    hmm, X = trained(exitprob_init=exits), sequences("gaussian", (6, 5, 4), seed=1)
    exact = [oracle(hmm, log_densities(hmm, x)) for x in X]
    fit(hmm.set_params(warm_start=True, max_iter=1, alpha=0), X)
    choices = sum(each.choices for each in exact)
    assert_allclose(hmm.transmat_, choices / choices.sum(1)[:, None], atol=1e-9)
    assert_allclose(hmm.startprob_, np.mean([e.states[0] for e in exact], 0), atol=1e-9)
    shares = np.vstack([each.states for each in exact])
    means = shares.T @ np.vstack(X) / shares.sum(axis=0)[:, None]
    assert_allclose([state.means_[0] for state in hmm.emissions_], means, rtol=1e-7)
    if exits:
        ends = sum(each.states[-1] for each in exact)
        assert_allclose(hmm.exitprob_, ends / (ends + choices.sum(1)), atol=1e-9)


def test_viterbi_training_counts_the_choices_on_the_best_path():
    hmm, X = trained(solver="viterbi"), sequences("gaussian")
    counts = np.full((3, 3), 0.1)
    for path in hmm.decode(X):
        visits = runs(path)
        np.add.at(counts, (visits[:-1, 0], visits[1:, 0]), 1)
        for state, length in visits:
            counts[state, state] += max(length - DURATIONS[state], 0)
    fit(hmm.set_params(warm_start=True, max_iter=1), X)
    assert_allclose(hmm.transmat_, counts / counts.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("solver", SOLVERS)
def test_segments_do_not_flicker(solver):
    hmm = trained(solver=solver, min_duration=5, exitprob_init=0.1)
    X = sequences("gaussian", missing=True, seed=1)
    assert min(runs(path)[:, 1].min() for path in hmm.decode(X)) >= 5
    assert_gradient(hmm.set_params(solver="em"), X)
    if solver != "gradient":
        assert_rises(hmm.history_)


def test_samples_last_long_enough_and_have_the_long_run_shares():
    hmm = trained(startprob_init="stationary")
    shares = np.zeros(3)
    for (state, _), share in long_run(hmm.transmat_, DURATIONS).items():
        shares[state] += share
    assert_allclose([hmm.startprob_, hmm.stationary_distribution()], [shares] * 2)
    _, paths = hmm.sample(1000, n_frames=15, return_states=True)
    assert_mean(np.eye(3)[np.array(paths)].mean(axis=1), shares)
    inner = np.vstack([runs(path)[1:-1] for path in paths])
    assert [inner[inner[:, 0] == state, 1].min() for state in range(3)] == DURATIONS


@pytest.mark.parametrize("duration", [3, 400])
def test_sampled_lengths_are_the_duration_and_a_geometric_wait(duration):
    hmm = HMMDensity(1, min_duration=duration, exitprob_init=0.8, frozen="exitprob")
    hmm.fit([np.arange(400.0)[:, None]])
    lengths = [len(x) for x in hmm.sample(40, random_state=0)]
    assert min(lengths) == duration
    assert_mean(lengths, duration - 1 + 1 / 0.8)


def test_forecast_paths_finish_the_state_that_has_just_begun():
    x = np.repeat([0.0, 50, 0, 50], 4) + np.random.default_rng(0).normal(size=16)
    hmm = HMMDensity(2, topology="ergodic", min_duration=4, random_state=0)
    (ahead,) = hmm.fit([x[:, None]]).forecast([x[:5, None]], 4, n_samples=50)
    assert (ahead.samples[:, :3] > 25).all() and (ahead.samples[:, 3] < 25).mean() > 0.7


def test_known_states_are_the_users():
    x = np.column_stack([np.arange(6.0), [0, np.nan, 1, np.nan, np.nan, 0]])
    hmm = HMMDensity(topology="ergodic", min_duration=[2, 3], state_column=1)
    assert_array_equal(fit(hmm, [x]).decode([x])[0], [0, 0, 1, 1, 1, 0])
    with pytest.raises(ValueError, match=r"probability zero.*min_duration"):
        clone(hmm).set_params(min_duration=3).fit([x])


def test_the_switching_smoother_keeps_the_durations():
    # With equal emissions the frames say nothing of the states, nor these of the gap.
    hmm, (x,) = trained("linear"), sequences("linear", (6,), seed=1)
    hmm.emissions_, x[2:4, 0] = [hmm.emissions_[0]] * 3, np.nan
    alone = fit(HMMDensity(1, emission=linear(), max_iter=1), sequences("linear"))
    alone.emissions_ = hmm.emissions_[:1]
    (found,), (expected,) = hmm.smooth([x]), alone.smooth([x])
    assert_allclose(
        found.probabilities, oracle(hmm, np.zeros((6, 3))).states, atol=1e-9
    )
    assert_allclose([found.mean, found.std], [expected.mean, expected.std], atol=1e-7)


@pytest.mark.parametrize("topology", ["left-to-right", "ergodic"])
def test_a_bank_trains_by_mmi_and_decodes_words(topology):
    rng, y = np.random.default_rng(0), np.arange(16) % 2
    X = [rng.normal(np.repeat([0.0, 4], 8) + 9 * code)[:, None] for code in y]
    member = HMMDensity(2, topology=topology, min_duration=6)
    bank = LikelihoodBankClassifier(member, discriminative=True, random_state=0)
    (found,) = bank.fit(X, y).decode([np.vstack(X[:3])])
    assert_array_equal([found.labels, found.stops], [[0, 1, 0], [16, 32, 48]])


def test_a_duration_that_would_fill_the_memory_is_refused():
    with pytest.raises(ValueError, match="under so long a min_duration"):
        HMMDensity(2, min_duration=40_000).fit([np.arange(5000.0)[:, None]])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        *(({"min_duration": v}, "positive whole") for v in (0, 2.5, "3", None, [2, 2])),
        ({"min_duration": 10**30}, "min_duration .* working memory"),
        (
            {"min_duration": 5, "topology": "left-to-right", "exitprob_init": "last"},
            "12 frames, too short to reach the exit, which takes 15",
        ),
    ],
)
def test_bad_durations_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        trained(**params)
