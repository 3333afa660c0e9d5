"""One long sequence, in pieces: against every path, and against the batched kernels."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import paths
from test_markov import chain_of, random_tables

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
)
from skdiffusion._core.hmm import batched, model, sequential
from skdiffusion._core.hmm import long as pieces
from skdiffusion._core.hmm.long import LongSequence
from skdiffusion._core.model import Evaluation
from skdiffusion._core.sequences import Sequences


@pytest.fixture(autouse=True)
def small_guesses(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_GUESS", 1)


def in_pieces(tables, log_density, size, weight=1.0):
    """Each frame is its own number, so the statistics can hold the posteriors."""

    def evaluate(piece):
        rows = piece.frames[:, 0].astype(int)

        def accumulate(weights):
            states = np.zeros(log_density.shape)
            states[rows] = weights.T
            return {"states": states}

        return Evaluation(log_density[rows].T.copy(), accumulate)

    n = len(log_density)
    data = Sequences.from_lengths(np.arange(float(n))[:, None], [n])
    data = replace(data, weights=np.array([weight]))
    return LongSequence(chain_of(*tables), evaluate, data, size, memory=0)


def assert_equals_enumeration(tables, log_density, size):
    long = in_pieces(tables, log_density, size, weight=-2.0)
    truth, chain = paths.enumerated(*tables, log_density), long.chain
    assert_allclose(long.score(), truth.log_likelihood, rtol=1e-12)
    best, path = long.best_path()
    assert_allclose(best, truth.best_score, rtol=1e-12)
    if truth.log_likelihood == -np.inf:
        score, counts, statistics = long.expect(hard=False)
        assert score == -np.inf
        assert not statistics["states"].any() and not counts.arcs.any()
        return
    assert_array_equal(path, truth.best_path)
    score, counts, statistics = long.expect(hard=False)
    assert_allclose(score, truth.log_likelihood, rtol=1e-12)
    assert_allclose(statistics["states"], -2 * truth.states, atol=1e-9)
    assert_allclose(counts.arcs, -2 * truth.arcs[chain.source, chain.target], atol=1e-9)
    assert_allclose([counts.start, counts.end], -2 * truth.states[[0, -1]], atol=1e-9)
    assert_allclose(long.smooth()[1].T, truth.states, atol=1e-9)
    filtered, log_frames = paths.filtered(*tables, log_density)
    log_frames[-1] += truth.log_likelihood - log_frames.sum()
    assert_allclose(long.filter().T, filtered, atol=1e-9)
    assert_allclose(long.score_frames(), log_frames, rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize("has_exit", [False, True])
@pytest.mark.parametrize("spread", [1, 30, 200, 3000])
@pytest.mark.parametrize("impossible", [0, 0.25])
def test_pieces_equal_enumeration(has_exit, spread, impossible):
    for seed in range(9):
        rng = np.random.default_rng(seed)
        start, transitions, exits = random_tables(rng, has_exit)
        if seed > 5:
            transitions = rng.dirichlet(np.full(3, 0.05), size=3)
        log_density = spread * rng.normal(size=(6, 3))
        log_density[rng.random(log_density.shape) < impossible] = -np.inf
        size = (2, 3, 6)[seed % 3]
        assert_equals_enumeration((start, transitions, exits), log_density, size)


@pytest.mark.parametrize("depth", [40, 100, 290, 310, 350, 750, 1e4])
@pytest.mark.parametrize("rare", [0, 1e-90, 1e-150, 1e-300])
def test_a_path_that_falls_far_behind_can_still_win(depth, rare):
    tables = np.array([0.4, 0.6]), np.array([[1, rare], [rare / 2, 1]]), None
    for shift in range(6):
        log_density = np.zeros((6, 2))
        log_density[:3] = [[0.0, -depth], [0, -1], [-depth - 3, 0]]
        for size in 2, 6:
            assert_equals_enumeration(tables, np.roll(log_density, shift, 0), size)


def chains(n, rng):
    start, exits = rng.dirichlet(np.ones(n)), rng.random(n) / 10
    step = 0.99 * np.eye(n) + 0.01 * np.roll(np.eye(n), 1, axis=1)
    ordered = np.triu(step) / np.triu(step).sum(axis=1, keepdims=True)
    return {
        "ergodic": (start, rng.dirichlet(np.full(n, 0.2), size=n), exits),
        "cyclic": (start, step, None),
        "ordered": (np.eye(n)[0], ordered, np.eye(n)[-1] / 2),
        "apart": (start, np.eye(n), None),
    }


@pytest.mark.parametrize("kind", ["ergodic", "cyclic", "ordered", "apart"])
@pytest.mark.parametrize("n_states", [2, 8, 19])
@pytest.mark.parametrize("spread", [0.1, 10])
def test_many_frames_equal_the_other_recursions(kind, n_states, spread):
    rng = np.random.default_rng(n_states)
    tables = chains(n_states, rng)[kind]
    log_density = spread * rng.normal(size=(579, n_states))
    log_density[180:260] *= 1e-3  # next to no evidence across the first cut
    log_density[385] *= 1e3  # an outlier before the second
    log_density[386, :-1] = -np.inf  # and a known state behind it
    long = in_pieces(tables, log_density, 200)
    if tables[2] is None:
        exact = paths.log_likelihood(*tables[:2], log_density)
        assert_allclose(long.score(), exact, rtol=1e-12)
    assert_equals_logarithms(long, log_density)


def test_a_piece_in_which_states_fall_far_behind_is_exact():
    rng = np.random.default_rng(0)
    tables, log_density = chains(3, rng)["cyclic"], 10 * rng.normal(size=(400, 3))
    log_density[150, 1:] = -1e4
    score = in_pieces(tables, log_density, 100).score()
    assert_allclose(score, paths.log_likelihood(*tables[:2], log_density), rtol=1e-12)


def assert_equals_logarithms(long, log_density):
    chain, n = long.chain, len(log_density)
    whole = log_density.T.copy(), long.data.offsets
    expected = batched.posterior(chain, *whole, np.ones(1))
    best = batched.best_paths(chain, *whole)
    best = batched.path_posterior(chain, *best, whole[1], np.ones(1))
    assert_allclose(long.score(), expected[0], rtol=1e-12)
    for hard, (score, states, arcs) in enumerate([expected, best]):
        found, counts, statistics = long.expect(hard)
        assert_allclose(found, score, rtol=1e-12)
        assert_allclose(statistics["states"].T, states, atol=1e-9)
        assert_allclose(counts.arcs, arcs, atol=1e-10 * n)
    log_filtered, _, log_frames, *_ = sequential.forward(chain, *whole)
    assert_allclose(long.filter().T, np.exp(log_filtered), atol=1e-9)
    assert_allclose(long.score_frames()[:-1], log_frames[:-1], atol=1e-9)


@pytest.mark.parametrize(
    ("gap", "n_taken"),
    [
        (slice(0), 3),
        (slice(2790, 2870), None),
        (slice(3264 - 80, 3264), None),
        (slice(3264, 3264 + 80), None),
        (slice(3264, 3264 + 800), None),
        (slice(None), 0),
    ],
    ids=["none", "between blocks", "before a cut", "behind a cut", "long", "all"],
)
def test_a_guess_is_taken_only_where_the_chain_forgets(gap, n_taken, monkeypatch):
    swept, backward = [], sequential.backward
    monkeypatch.setattr(
        sequential, "backward", lambda *a: swept.append(a) or backward(*a)
    )
    for seed in range(4):
        rng = np.random.default_rng(seed)
        sticky = 0.99 * np.eye(3) + 0.01 * rng.dirichlet(np.ones(3), size=3)
        tables = np.full(3, 1 / 3), sticky, None
        log_density = 10 * rng.normal(size=(9728, 3))  # cut at 64, 3264, 6464 and 9664
        log_density[gap] *= 1e-4
        log_density -= 1.0
        long = in_pieces(tables, log_density, 3200)
        swept.clear()
        long.smooth()
        assert 5 - len(swept) in ([1, 2] if n_taken is None else [n_taken])
        assert_equals_logarithms(long, log_density)


@pytest.mark.parametrize("row", [0, 63, 64, 100, 300, 399])
def test_a_frame_that_no_state_emits_is_noticed(row):
    rng = np.random.default_rng(0)
    log_density = 10 * rng.normal(size=(400, 2))
    log_density[row] = -np.inf
    long = in_pieces(chains(2, rng)["ergodic"], log_density, 100)
    assert long.score() == long.best_path()[0] == -np.inf
    assert long.smooth()[0] == long.score_frames()[row] == -np.inf
    whole = sequential.forward(long.chain, log_density.T.copy(), long.data.offsets)
    filtered = np.exp(whole.log_filtered)
    assert_allclose(long.filter().T, filtered / filtered.sum(1)[:, None], atol=1e-12)


def switching(**settings):
    return DiffusionNetworkDensity(n_hidden=0, **settings)


DENSITIES = {
    "ergodic": HMMDensity(3, topology="ergodic"),
    "ordered": HMMDensity(3),
    "viterbi": HMMDensity(3, topology="ergodic", solver="viterbi"),
    "durations": HMMDensity(2, topology="ergodic", min_duration=3),
    "switching": HMMDensity(2, topology="ergodic", emission=switching()),
    "lags": HMMDensity(2, topology="ergodic", emission=switching(n_lags=3)),
    "mixture": DiagonalGMMDensity(3),
}


def answers(density, X):
    density.fit(X, sample_weight=[1, 2, 0.5, 1])
    found = [density.history_, density.score_samples(X), *density.score_frames(X)]
    found += density.impute(X)
    if isinstance(density, HMMDensity):
        found += [density.transmat_, density.score_viterbi(X), *density.decode(X)]
        found += [a for b in density.filter(X) + density.smooth(X) for a in b.values()]
    return np.concatenate([np.ravel(each) for each in found])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_neither_pieces_nor_threads_change_an_answer(name, has_gaps, monkeypatch):
    rng = np.random.default_rng(0)
    X = [
        np.sin(np.arange(n) / 7)[:, None] + rng.normal(size=(n, 2)) / 4
        for n in (30, 400, 20, 25)
    ]
    if has_gaps:
        X[1][95:105], X[1][197:201, 0] = np.nan, np.nan
    density = DENSITIES[name].set_params(max_iter=2, tol=0, random_state=0, n_jobs=1)
    whole = answers(density, X)
    for constant, value in ("LONG", 50), ("_CHUNK_VALUES", 1), ("_LEAST_CHUNK", 100):
        monkeypatch.setattr(model, constant, value)
    monkeypatch.setattr(model, "_LONG_CHUNKS_IF_SPARSE", 1)
    cut = answers(density, X)
    assert_allclose(cut, whole, rtol=1e-8, atol=1e-9)
    assert_array_equal(answers(density.set_params(n_jobs=2), X), cut)


@pytest.mark.parametrize("n_sequences", [1, 2])
def test_the_start_on_a_very_long_sequence_sees_every_phase_of_a_cycle(n_sequences):
    levels = np.resize(np.repeat([0.0, 10.0, 20.0], 100), 90_050)
    noise = np.random.default_rng(0).standard_normal((n_sequences, len(levels)))
    hmm = HMMDensity(3, topology="ergodic", max_iter=0, random_state=0)
    hmm.fit((levels + noise)[..., None])
    means = sorted(state.means_.item() for state in hmm.emissions_)
    assert_allclose(means, [0, 10, 20], atol=0.3)
