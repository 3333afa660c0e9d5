"""A real cluster of worker processes gives the numbers of a single process."""

import os
import pickle
import signal
from copy import deepcopy

import dask.array
import dask.bag
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from ragged import densities, strokes
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiffusionNetworkDensity,
    FisherScores,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    SequenceAnomalyDetector,
    StudentTDensity,
)
from skdiffusion._core.runtime.threads import n_threads
from skdiffusion._input.bags import Scattered

X, y, groups = strokes(30)


@pytest.fixture(scope="module")
def client(quiet_dask):
    loopback = "127.0.0.1"
    with (
        # On a busy machine the cluster would give up on a worker that is restarting.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host=loopback,
            dashboard_address=f"{loopback}:0",
            worker_dashboard_address=f"{loopback}:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def bag_of(sequences, n_parts=4):
    """Each part costs a task in every pass; tests of a model's options take two."""
    return dask.bag.from_sequence(sequences, npartitions=n_parts)


def assert_same_fit(model, sequences, bag):
    expected, got = clone(model).fit(sequences), clone(model).fit(bag)
    assert_allclose(got.history_, expected.history_, rtol=1e-8)
    assert_allclose(
        got.score_samples(bag), expected.score_samples(sequences), rtol=1e-7
    )
    assert got.score(bag) == pytest.approx(expected.score(sequences))


@pytest.mark.parametrize(
    "options",
    [
        {"n_hidden": 0, "state_dispersion": True},
        {"activation": "linear", "measurement_noise": True},
        {"n_fast_units": 2, "max_iter": 3, "tol": 0},
    ],
    ids=str,
)
def test_a_bag_gives_the_same_network_under_each_option(client, options):
    net = DiffusionNetworkDensity(1, tol=0.1, random_state=0).set_params(**options)
    assert_same_fit(net, X, bag_of(X, 2))


def test_a_bag_trains_the_exact_step_alike_from_one_start(client):
    # The search for that start turns a rounding error into one of the fifth digit.
    net = DiffusionNetworkDensity(1, activation="linear", step="exact", random_state=0)
    net.set_params(max_iter=0).fit(bag_of(X, 2))
    net.set_params(max_iter=2, tol=0, warm_start=True)
    expected, got = deepcopy(net).fit(X), net.fit(bag_of(X, 2))
    assert_allclose(got.history_, expected.history_, rtol=1e-8)


@pytest.mark.parametrize("name", list(densities()))
def test_a_bag_gives_the_same_fit(client, name):
    assert_same_fit(densities()[name], X, bag_of(X, 2))


def test_times_inputs_missing_entries_and_a_pooled_prior(client):
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame(x, rng.uniform(0.5, 2, len(x)).cumsum(), ["a", "b"]).assign(u=1.0)
        for x in X
    ]
    frames[20].iloc[3, 0], frames[25].iloc[2, 2] = np.nan, 2.0
    step = DiffusionNetworkDensity(
        0, dt="index", input_columns="u", prior_type="pooled"
    )
    assert_same_fit(HMMDensity(2, emission=step, max_iter=3), frames, bag_of(frames))


def test_covariates_and_the_order_of_states(client):
    hmm = HMMDensity(2, topology="ergodic", transition_columns=1, max_iter=3)
    assert_same_fit(hmm.set_params(random_state=0), X, bag_of(X, 2))


def test_an_alphabet_and_an_empty_partition(client):
    codes = [np.arange(n) % n for n in range(1, 13)]
    bag = bag_of(codes).filter(lambda x: len(x) > 3)
    assert_same_fit(CategoricalDensity(), codes[3:], bag)


def test_text_from_all_partitions_makes_the_alphabet(client):
    X = [np.array([*"lkjihgfedcba"[:n]]) for n in range(1, 13)]
    assert_same_fit(CategoricalDensity(), X, bag_of(X))
    grown = CategoricalDensity().fit(X[:2]).partial_fit(bag_of(X[2:]))
    assert_allclose(grown.probabilities_, CategoricalDensity().fit(X).probabilities_)


def test_counts_and_named_columns(client):
    tables = [pd.DataFrame({"a": x[:, 0], "n": np.abs(x[:, 1]) // 0.3}) for x in X]
    parts = [("n", PoissonDensity(), "n"), ("a", StudentTDensity(), "a")]
    model = HMMDensity(2, emission=ColumnDensity(parts), max_iter=2, tol=0)
    assert_same_fit(model, tables, bag_of(tables, 2))


def test_a_start_from_a_sample_of_the_bag(client, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.hmm.model._START_FRAMES", 100)
    assert_same_fit(densities()["ergodic"], X, bag_of(X))


def test_partial_fit(client):
    expected, got = (
        densities()["hmm"].partial_fit(form(X[:15])).partial_fit(form(X[15:]))
        for form in (list, bag_of)
    )
    assert_allclose(got.score_samples(X), expected.score_samples(X), rtol=1e-8)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("skdiffusion._bank.views.fisher._PART_SEQUENCES", 10)
    monkeypatch.setattr("skdiffusion._training.workers._TASK_SEQUENCES", 10)


def forbid_here(monkeypatch, *targets):
    """Let some functions fail in this process; the workers keep theirs."""
    for target in targets:
        monkeypatch.setattr(f"skdiffusion.{target}", None)


BRIEF = HMMDensity(2, max_iter=1, random_state=0)
SCORES = "_core.fisher.patches.PatchScores.transform"
HEAVY = SCORES, "_core.fisher.ridge._block_inverse", "_bank.views.mmi.displacements"


@pytest.mark.parametrize(
    "member", [None, densities()["network"]], ids=["default", "own"]
)
def test_a_bank_works_on_the_workers(client, small_parts, monkeypatch, member):
    bank = LikelihoodBankClassifier(member, n_jobs=-1)
    expected = clone(bank).fit(X, y).predict_log_proba(X)
    forbid_here(monkeypatch, *HEAVY, "_bank.views.members.fit_afresh")
    with joblib.parallel_config(backend="dask"):
        bank.fit(X, y)
        forbid_here(monkeypatch, "_bank.views.members.Members.described")
        got = bank.predict_log_proba(X)
    assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("density", [None, BRIEF], ids=["default", "own"])
def test_fisher_scores_on_the_workers(client, small_parts, monkeypatch, density):
    monkeypatch.setattr("skdiffusion._input.bags._BLOCK_BYTES", 400_000)
    fisher = FisherScores(density, n_jobs=-1)
    expected = fisher.fit_transform(X)
    forbid_here(monkeypatch, SCORES, "_core.fisher.gradients.sequence_gradients")
    with joblib.parallel_config(backend="dask"):
        assert_allclose(fisher.transform(X), expected, atol=1e-6)
    table = clone(fisher).fit_transform(bag_of(X))
    assert isinstance(table, dask.array.Array)
    assert (table.shape, table.dtype) == (expected.shape, expected.dtype)
    assert_allclose(table.compute(), expected, atol=1e-6)


def test_a_bag_sorted_by_class_gives_the_same_default_bank(
    client, small_parts, monkeypatch
):
    order = np.argsort(y, kind="stable")
    # With a static column, and a copy in another class and partition.
    own = [np.column_stack([X[i], np.full(len(X[i]), y[i] + i / 9)]) for i in order]
    own[19], labels, subjects = own[0], y[order].astype(str), groups[order]
    expected = LikelihoodBankClassifier().fit(own, labels, groups=subjects)
    with monkeypatch.context() as patch:
        forbid_here(patch, *HEAVY)
        bag = bag_of(own, 2)
        bank = LikelihoodBankClassifier()
        bank.fit(bag, bag_of(labels), groups=bag_of(subjects))
        got = bank.predict_log_proba(bag)
        assert bank.score(bag, bag_of(labels)) == 29 / 30
    assert_allclose(got, expected.predict_log_proba(own), atol=1e-4)
    assert_allclose(bank.score_novelty(bag), expected.score_novelty(own), atol=1e-4)

    # It is an ordinary bank, which goes on with lists and with bags.
    bank = pickle.loads(pickle.dumps(bank))
    assert bank.decode([np.vstack(own[::10])])[0].labels.tolist() == ["0", "1", "2"]
    new = [x * [-1, 1, 1] for x in own[:6]]
    for each, form in (bank, bag_of), (expected, list):
        each.partial_fit(own[::5], labels[::5]).add_classes(form(new), ["new"] * 6)
        each.partial_fit(form(own[1::2]), labels[1::2], past_weight=0.5)
    assert_allclose(
        bank.predict_log_proba(own), expected.predict_log_proba(own), atol=1e-4
    )


def test_a_bag_gives_the_same_bank_of_given_members(client):
    bank = LikelihoodBankClassifier(BRIEF, discriminative=True, fisher=True)
    bag = bag_of(X, 2)
    expected = clone(bank).fit(X, y, groups=groups % 2)
    got = bank.fit(bag, y, groups=groups % 2)
    assert_allclose(got.score_classes(bag), expected.score_classes(X), rtol=1e-7)
    assert_allclose(
        got.predict_log_proba(bag), expected.predict_log_proba(X), atol=1e-4
    )


def test_a_bank_learns_new_symbols_from_a_bag(client):
    words, labels = [np.array([*word]) for word in ("ab", "ba", "cb", "dd")], [0, 1] * 2
    bank = LikelihoodBankClassifier(CategoricalDensity())
    expected = clone(bank).fit(words, labels).score_classes(words)
    bank.fit(bag_of(words[:2]), labels[:2]).partial_fit(bag_of(words[2:]), labels[2:])
    assert_allclose(bank.score_classes(bag_of(words)), expected)


def test_a_large_bag_never_comes_here_and_keeps_a_rare_class(client, monkeypatch):
    for name, size in {
        "_input.bags._SAMPLE_SEQUENCES": 20,
        "_bank.views.members._MOST_SCORES": 90,
        "_bank.views.members._MOST_BEGUN": 20,
        "_core.fisher.patches._N_SEQUENCES": 20,
        "_core.hmm.model._START_FRAMES": 100,
    }.items():
        monkeypatch.setattr(f"skdiffusion.{name}", size)
    rng, (many, labels, _) = np.random.default_rng(0), strokes(300, seed=1)
    many = [np.where(rng.random(x.shape) < 0.4, np.nan, x) for x in many]
    rows = np.flatnonzero((labels < 2) | (np.arange(300) < 9))
    sizes, fetch = [], Scattered.fetched
    monkeypatch.setattr(
        Scattered, "fetched", lambda s: sizes.append(len(s)) or fetch(s)
    )
    bag = bag_of([many[row] for row in rows], 2)
    bank = LikelihoodBankClassifier(n_states=2).fit(bag, labels[rows])
    assert 20 <= max(sizes) <= 25
    assert bank.class_count_.tolist() == [100, 100, 3]
    assert "measurements" in bank._views
    assert bank.score(many, labels) > 0.95


def test_a_search_over_parallel_banks(client):
    bank = LikelihoodBankClassifier(densities()["hmm"], n_jobs=-1, sharpness=1.0)
    search = GridSearchCV(bank, {"alpha": [0.1, 10]}, cv=2, scoring="neg_log_loss")
    expected = clone(search).fit(X, y).cv_results_["mean_test_score"]
    with joblib.parallel_config(backend="dask"):
        search.set_params(n_jobs=-1).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], expected)


def test_threads_keep_to_this_machine_and_a_task_to_its_core(client, monkeypatch):
    with joblib.parallel_config(backend="dask"):
        tasks = (joblib.delayed(n_threads)(n_jobs) for n_jobs in (None, -1, 4))
        assert joblib.Parallel()(tasks) == [1, 1, 1]
        monkeypatch.setattr(client, "ncores", lambda: {"far away": 1000})
        monkeypatch.setattr("skdiffusion._core.runtime.threads.cpu_count", lambda: 1)
        assert joblib.effective_n_jobs(None) == 1000
        assert [n_threads(n_jobs) for n_jobs in (None, -1, 500)] == [1, 1, 1]
        monkeypatch.setattr("skdiffusion._core.runtime.threads.cpu_count", lambda: 8)
        assert [n_threads(n_jobs) for n_jobs in (3, 500)] == [3, 8]


def test_what_a_bag_cannot_do_is_refused(client):
    hmm, bag = densities()["hmm"].fit(X), bag_of(X)
    with pytest.raises(TypeError, match=r"X\.compute"):
        hmm.decode(bag)
    bank = LikelihoodBankClassifier(BRIEF).fit(X, y)
    for method in bank.decode, bank.explain:
        with pytest.raises(TypeError, match=r"X\.compute"):
            method(bag)
    with pytest.raises(TypeError, match="this library's densities"):
        LikelihoodBankClassifier(KernelDensity()).fit(bag, y)
    for method in bank.fit, bank.partial_fit, FisherScores().fit:
        with pytest.raises(ValueError, match="no sample_weight"):
            method(bag, y, sample_weight=np.ones(len(X)))
    with pytest.raises(ValueError, match="inconsistent numbers"):
        bank.fit(bag, bag_of(y[1:]))
    with pytest.raises(ValueError, match="no sample_weight"):
        hmm.fit(bag, sample_weight=np.ones(len(X)))
    with pytest.raises(ValueError, match="no sequences"):
        hmm.fit(bag.filter(lambda x: False))
    with pytest.raises(
        ValueError, match=r"from sequence 28 .* Sequence 2 contains inf"
    ):
        hmm.fit(dask.bag.from_sequence([*X, X[0] + np.inf], partition_size=7))
    for settings in {"solver": "gradient"}, {"early_stopping": True}:
        with pytest.raises(ValueError, match="A Dask bag is fitted by"):
            clone(hmm).set_params(**settings).fit(bag)


def test_the_memory_limit_can_be_set_on_running_workers(client):
    name, model = "SKDIFFUSION_MEMORY_LIMIT", densities()["hmm"].fit(X)
    client.run(lambda: os.environ.update({name: "1e-6"}))
    try:
        with pytest.raises(ValueError, match="the limit is 1e-06 GiB"):
            model.score(bag_of(X))
    finally:
        client.run(lambda: os.environ.pop(name, None))


# This comes last, since the new worker would have to load every kernel again.
def test_a_worker_dies_during_the_fit(client):
    before = set(client.run(os.getpid).values())

    def kill_a_worker(fitted):
        if fitted.n_iter_ == 1:
            address = max(held := client.has_what(), key=lambda own: len(held[own]))
            os.kill(client.run(os.getpid)[address], signal.SIGKILL)

    got = densities()["hmm"].set_params(callback=kill_a_worker).fit(bag_of(X))
    assert before - set(client.run(os.getpid).values())
    assert_allclose(got.history_, densities()["hmm"].fit(X).history_, rtol=1e-10)
    client.wait_for_workers(2)


def test_a_detector_fits_and_scores_a_bag(client):
    expected, got = (SequenceAnomalyDetector().fit(data) for data in (X, bag_of(X, 2)))
    new = strokes(6, seed=1)[0]
    assert got.offset_ == expected.offset_
    assert_allclose(
        got.score_samples(bag_of(new, 2)), expected.score_samples(new), 1e-4
    )
    frames = got.score_frames(bag_of(new, 2)), expected.score_frames(new)
    assert_allclose(*map(np.concatenate, frames), atol=1e-4)
