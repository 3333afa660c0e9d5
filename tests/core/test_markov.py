"""The compiled recursions, against every path."""

from dataclasses import replace
from itertools import groupby, product

import numpy as np
import pytest
from emissions import assert_mean
from numpy.testing import assert_allclose, assert_array_equal
from oracles import paths

from skdiffusion._core.emissions.categorical import Categoricals
from skdiffusion._core.hmm import batched, sequential
from skdiffusion._core.hmm.chain import Chain
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.hmm.transitions import Topology, stationary
from skdiffusion._core.numerics.tables import Table
from skdiffusion._core.runtime.simd import WIDTH
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import summarise

LENGTHS = [1, 5, 2, 6]
OFFSETS = np.cumsum([0, *LENGTHS])


def random_tables(rng, has_exit):
    transitions = rng.random((3, 3)) * (
        (rng.random((3, 3)) < 0.5) | np.eye(3, dtype=bool)
    )
    start = rng.dirichlet(np.ones(3)) * [1, 1, 0]
    exits = rng.random(3) * [0, 1, 1] if has_exit else None
    return start / start.sum(), transitions / transitions.sum(1, keepdims=True), exits


def chain_of(start, transitions, exits):
    if exits is None:
        return Chain.from_matrix(start, transitions, np.ones(len(start)))
    return Chain.from_matrix(start, transitions * (1 - exits)[:, None], exits)


def assert_posterior(tables, log_density, offsets, weights):
    chain = chain_of(*tables)
    got = batched.posterior(chain, log_density.T.copy(), offsets, weights)
    truth = [
        paths.enumerated(*tables, part) for part in np.split(log_density, offsets[1:-1])
    ]
    pairs = list(zip(weights, truth, strict=True))
    assert_allclose(got.log_likelihood, [t.log_likelihood for t in truth], rtol=1e-12)
    states = np.vstack([weight * exact.states for weight, exact in pairs])
    assert_allclose(got.states.T, states, atol=1e-9)
    arcs = sum(weight * exact.arcs for weight, exact in pairs)
    assert_allclose(got.arcs, arcs[chain.source, chain.target], atol=1e-9)
    return truth


@pytest.mark.parametrize("has_exit", [False, True])
@pytest.mark.parametrize("spread", [1, 30, 200, 3000])
@pytest.mark.parametrize("impossible", [0, 0.25])
def test_recursions_equal_enumeration(has_exit, spread, impossible):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        tables = random_tables(rng, has_exit)
        log_density = spread * rng.normal(size=(OFFSETS[-1], 3))
        log_density[rng.random(log_density.shape) < impossible] = -np.inf
        weights = np.array([1.0, 2.5, -0.5, 1.0])
        truth = assert_posterior(tables, log_density, OFFSETS, weights)
        scores, path = batched.best_paths(
            chain_of(*tables), log_density.T.copy(), OFFSETS
        )
        assert_allclose(scores, [exact.best_score for exact in truth], rtol=1e-12)
        for got, exact in zip(np.split(path, OFFSETS[1:-1]), truth, strict=True):
            if exact.best_score > -np.inf:
                assert_array_equal(got, exact.best_path)


@pytest.mark.parametrize("n_states", [2, 3, 5])
@pytest.mark.parametrize("spread", [1, 100, 3000])
@pytest.mark.parametrize("rarest", [1, 1e-40])
def test_a_dense_chain_equals_enumeration(n_states, spread, rarest):
    lengths = [10, 1, 9, 2] * 5 if n_states == 2 else [1, 5, 2, 4]
    for seed in range(4):
        rng, shape = np.random.default_rng(seed), (n_states, n_states)
        transitions = rarest ** rng.random(shape) * rng.uniform(0.1, 1, shape)
        start, exits = np.eye(n_states)[0], np.eye(n_states)[-1] / 2
        tables = start, transitions / transitions.sum(1, keepdims=True), exits
        assert chain_of(*tables).is_dense
        log_density = spread * rng.normal(size=(sum(lengths), n_states))
        log_density[rng.random(log_density.shape) < 0.1] = -np.inf
        weights = rng.normal(size=len(lengths))
        assert_posterior(tables, log_density, np.cumsum([0, *lengths]), weights)


@pytest.mark.parametrize("has_exit", [False, True])
def test_filter_equals_enumeration(has_exit):
    rng = np.random.default_rng(0)
    tables, log_density = random_tables(rng, has_exit), 3 * rng.normal(size=(6, 3))
    log_filtered, _, log_frames, *_ = sequential.forward(
        chain_of(*tables), log_density.T.copy(), np.array([0, 6])
    )
    probabilities, expected = paths.filtered(*tables, log_density)
    assert_allclose(np.exp(log_filtered), probabilities, atol=1e-12)
    assert_allclose(log_frames, expected, atol=1e-12)


@pytest.mark.parametrize("depth", [100, 400, 459, 462, 700, 750, 1e4])
def test_a_path_that_falls_far_behind_can_still_win(depth):
    tables = np.array([0.5, 0.5]), np.eye(2), None
    for lead in (-3.0, 3.0, depth):
        log_density = np.array([[0.0, -depth], [0, -1], [-depth - lead, 0]])
        (truth,) = assert_posterior(tables, log_density, np.array([0, 3]), np.ones(1))
        assert (truth.states[0, 1] > 0.5) == (lead > 0)


@pytest.mark.parametrize("rare", [1e-90, 1e-150, 1e-300])
@pytest.mark.parametrize("depth", [100, 300, 2000])
def test_the_rarest_arcs_starts_and_exits_count(rare, depth):
    log_density = np.array([[0.0, -1.0], [-depth / 2, 0.0], [-depth / 2, 0.0]])
    for tables in (
        (np.array([1.0, 0.0]), np.array([[1, rare], [0, 1]]), None),
        (np.array([1.0, rare]), np.eye(2), None),
        (np.array([0.5, 0.5]), np.eye(2), np.array([0.5, rare])),
    ):
        (truth,) = assert_posterior(tables, log_density, np.array([0, 3]), np.ones(1))
        assert np.isfinite(truth.log_likelihood)


def test_logarithms_are_used_only_where_needed(monkeypatch):
    redone, in_logs = [], sequential.forward

    def spy(*arguments):
        redone.extend(arguments[3])
        return in_logs(*arguments)

    monkeypatch.setattr(sequential, "forward", spy)
    tables = np.array([1.0, 0.0]), np.array([[0.5, 0.5], [0, 1]]), None
    # Sequence 0 is sure of its path. In sequence 1, a path wins from far behind.
    log_density = np.array([[0, -2e3], [-2e3, 0], [0, 0], [-2e3, 0], [0, -3e3]])
    assert_posterior(tables, log_density, np.array([0, 2, 5]), np.ones(2))
    assert redone == [1]


@pytest.mark.parametrize("has_exit", [False, True])
def test_sampled_paths_follow_the_posterior(has_exit):
    rng, n = np.random.default_rng(1), 20_000
    tables, log_density = random_tables(rng, has_exit), rng.normal(size=(3, 3))
    chain, offsets = chain_of(*tables), 3 * np.arange(n + 1)
    log_filtered, *_ = sequential.forward(chain, np.tile(log_density.T, n), offsets)
    drawn = sequential.trace(
        chain, log_filtered, offsets, chain.in_logs[-1], rng
    ).reshape(n, 3)
    truth = paths.enumerated(*tables, log_density)
    hits = (drawn[:, None] == truth.paths).all(axis=2)
    common = truth.shares > 1e-3
    assert not hits[:, truth.shares == 0].any()
    assert_mean(hits[:, common], truth.shares[common])


def test_a_chain_holds_only_its_arcs():
    transitions = (np.eye(500) + np.roll(np.eye(500), 1, axis=1)) / 2
    assert len(chain_of(np.eye(500)[0], transitions, None).source) == 1000


@pytest.mark.parametrize(
    "transitions",
    [
        [[0.9, 0.1, 0], [0.2, 0.5, 0.3], [0.4, 0, 0.6]],
        [[0, 1, 0], [0, 0, 1], [1, 0, 0]],
        [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]],
        [[0.5, 0.1, 0.4], [0, 1, 0], [0, 0, 1]],
        np.eye(3),
    ],
    ids=["ergodic", "periodic", "absorbing", "forked", "apart"],
)
def test_stationary_distribution_is_the_long_run_share(transitions):
    start, transitions = np.array([0.7, 0.3, 0]), np.array(transitions, dtype=float)
    late = [np.linalg.matrix_power(transitions, 3000 + k) for k in range(3)]
    assert_allclose(
        stationary(start, transitions), start @ np.mean(late, 0), atol=1e-10
    )


@pytest.mark.parametrize("same_arcs", [False, True])
@pytest.mark.parametrize("spread", [1, 200, 3000])
@pytest.mark.parametrize("n_chains", [1, 3, WIDTH])
def test_chains_side_by_side_equal_enumeration(same_arcs, spread, n_chains):
    rng, tables = np.random.default_rng(n_chains), []
    for _ in range(n_chains):
        start, transitions, exits = random_tables(rng, has_exit=True)
        if same_arcs:
            transitions = np.triu(rng.random((3, 3)) * [1, 1, rng.choice([1, 1e-150])])
            transitions /= transitions.sum(axis=1, keepdims=True)
        tables.append((start, transitions, exits))
    log_densities = spread * rng.normal(size=(n_chains, 3, 6))
    chains = batched.SideBySide([chain_of(*each) for each in tables])
    got = chains.log_likelihoods(log_densities)
    truth = [
        paths.enumerated(*each, log_density.T).log_likelihood
        for each, log_density in zip(tables, log_densities, strict=True)
    ]
    assert_allclose(got, truth, rtol=1e-12)


class TwoFramesAtLeast(Topology):
    """Two states, each as one that must move on and one that may stay or end."""

    @staticmethod
    def chain(tables):
        start, arcs = np.zeros(4), np.zeros((4, 4))
        start[::2], arcs[[0, 2], [1, 3]] = tables["startprob"], 1.0
        arcs[np.ix_([1], [1, 2])], arcs[np.ix_([3], [0, 3])] = tables["transmat"]
        return Chain.from_matrix(start, arcs, np.tile([0.0, 1], 2), np.arange(4) // 2)

    def statistics(self, chain, counts):
        arcs = chain.matrix(counts.arcs)[1::2].reshape(2, 2, 2).sum(axis=2)
        return {"startprob": counts.start[::2], "transmat": arcs}


def test_another_strategy_for_the_transitions_equals_enumeration():
    rng, codes = np.random.default_rng(0), np.array([0, 0, 1, 2, 2, 0, 1])
    start, transitions = np.array([0.3, 0.7]), np.array([[0.6, 0.4], [0.2, 0.8]])
    symbols = rng.dirichlet(np.ones(3), size=(2, 1))
    data = Sequences.from_lengths(codes[:, None] * 1.0, [len(codes)])
    topology = TwoFramesAtLeast({"startprob": start, "transmat": transitions})
    family = Categoricals(Table(symbols > 0, 0.0), False, None)
    model = HMM(family, topology, summarise(data), "linear", False, 0)
    params = model.assemble(topology.initial, symbols)

    def lasts(path):
        return min(len(list(run)) for _, run in groupby(path)) >= 2

    allowed = np.array(list(filter(lasts, product(range(2), repeat=len(codes)))))
    # The step after a state is entered is forced, and every other is a choice.
    is_choice = np.diff(allowed, prepend=-1)[:, :-1] == 0
    steps = np.where(is_choice, transitions[allowed[:, :-1], allowed[:, 1:]], 1)
    joint = start[allowed[:, 0]] * steps.prod(1) * symbols[allowed, 0, codes].prod(1)
    shares, visits = joint / joint.sum(), np.eye(2)[allowed]
    states = np.einsum("p,pts->ts", shares, visits)
    arcs = np.einsum(
        "p,pt,pti,ptj->ij", shares, is_choice, visits[:, :-1], visits[:, 1:]
    )

    scores, statistics = model.expect(params, data, 0)
    assert_allclose(scores, np.log(joint.sum()), rtol=1e-12)
    assert_allclose(model.score_frames(params, data).sum(), scores, rtol=1e-12)
    assert_allclose(statistics["transmat"], arcs, atol=1e-12)
    counts = statistics["emission"]["count"][:, 0]
    assert_allclose(counts, states.T @ np.eye(3)[codes], atol=1e-12)
    assert_allclose(model.smooth(params, data)["probabilities"], states, atol=1e-12)
    assert_array_equal(model.decode(params, data), allowed[joint.argmax()])
    assert model.score(model.maximise(params, statistics), data) > scores
    best, _ = replace(model, hard=True).expect(params, data, 0)
    assert_allclose(best, np.log(joint.max()), rtol=1e-12)
    assert lasts(model.sample_with_states(params, data, rng)[1])
    state = None
    for t, expected in enumerate(model.filter(params, data)["probabilities"]):
        frame = Sequences.from_lengths(data.frames[t : t + 1], [1])
        state, latest = model.advance(params, state, frame)
        assert_allclose(latest["probabilities"][0], expected, atol=1e-12)


@pytest.mark.parametrize("n_states", [1, 4, 7, WIDTH + 1, 2 * WIDTH + 3])
@pytest.mark.parametrize("share_of_arcs", [0.15, 1])
@pytest.mark.parametrize("spread", [1, 60, 1000])
def test_both_passes_agree_over_several_groups_of_states(
    n_states, share_of_arcs, spread
):
    rng, shape = np.random.default_rng(n_states), (n_states, n_states)
    allowed = (rng.random(shape) < share_of_arcs) | np.eye(n_states, dtype=bool)
    transitions = allowed * 1e-40 ** (rng.random(shape) ** 4)
    transitions /= transitions.sum(axis=1, keepdims=True)
    start = rng.dirichlet(np.ones(n_states))
    chain = chain_of(start, transitions, rng.random(n_states) / 2)
    offsets = np.cumsum([0, *rng.integers(1, 40, WIDTH + 5)])
    log_density = spread * rng.normal(size=(n_states, offsets[-1]))
    log_density[rng.random(log_density.shape) < 0.05] = -np.inf
    weights, states = rng.normal(size=WIDTH + 5), np.empty(log_density.shape)
    swept = sequential.forward(chain, log_density, offsets)
    arcs = sequential.backward(chain, swept, weights, states)
    got = batched.posterior(chain, log_density, offsets, weights)
    assert_allclose(got.log_likelihood, swept.scores, rtol=1e-12, atol=1e-12)
    assert_allclose(got.states, states, atol=1e-10)
    assert_allclose(got.arcs, arcs, atol=1e-9)
    best = sequential.forward(chain, log_density, offsets, best=True)
    scores, _ = batched.best_paths(chain, log_density, offsets)
    assert_allclose(scores, best.scores, rtol=1e-12, atol=1e-12)
