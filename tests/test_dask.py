"""A real cluster of worker processes gives the numbers of a single process."""

import os
import signal
from copy import deepcopy

import dask.bag
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose
from ragged import densities, strokes
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    StudentTDensity,
)

X, y, _ = strokes(30)


@pytest.fixture(scope="module")
def client():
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


def bag_of(sequences):
    return dask.bag.from_sequence(sequences, npartitions=4)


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
    ],
    ids=str,
)
def test_a_bag_gives_the_same_network_under_each_option(client, options):
    net = DiffusionNetworkDensity(1, tol=0.1, random_state=0).set_params(**options)
    assert_same_fit(net, X, bag_of(X))


def test_a_bag_trains_the_exact_step_alike_from_one_start(client):
    # The search for that start turns a rounding error into one of the fifth digit.
    net = DiffusionNetworkDensity(1, activation="linear", step="exact", random_state=0)
    net.set_params(max_iter=0).fit(bag_of(X))
    net.set_params(max_iter=2, tol=0, warm_start=True)
    expected, got = deepcopy(net).fit(X), net.fit(bag_of(X))
    assert_allclose(got.history_, expected.history_, rtol=1e-8)


@pytest.mark.parametrize("name", list(densities()))
def test_a_bag_gives_the_same_fit(client, name):
    assert_same_fit(densities()[name], X, bag_of(X))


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
    assert_same_fit(model, tables, bag_of(tables))


def test_a_start_from_a_sample_of_the_bag(client, monkeypatch):
    monkeypatch.setattr("skdiffusion._core.hmm.model._START_FRAMES", 100)
    assert_same_fit(densities()["ergodic"], X, bag_of(X))


def test_partial_fit(client):
    expected, got = (
        densities()["hmm"].partial_fit(form(X[:15])).partial_fit(form(X[15:]))
        for form in (list, bag_of)
    )
    assert_allclose(got.score_samples(X), expected.score_samples(X), rtol=1e-8)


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


@pytest.mark.parametrize(
    "member", [None, densities()["network"]], ids=["default", "own"]
)
def test_a_bank_fits_its_classes_on_the_workers(client, member):
    bank = LikelihoodBankClassifier(member, n_jobs=-1)
    expected = clone(bank).fit(X, y).predict_log_proba(X)
    with joblib.parallel_config(backend="dask"), get_task_stream() as tasks:
        got = bank.fit(X, y).predict_log_proba(X)
    assert len(tasks.data) >= 3
    assert_allclose(got, expected, rtol=1e-8, atol=1e-10)


def test_a_search_over_parallel_banks(client):
    bank = LikelihoodBankClassifier(densities()["hmm"], n_jobs=-1, sharpness=1.0)
    search = GridSearchCV(bank, {"alpha": [0.1, 10]}, cv=2, scoring="neg_log_loss")
    expected = clone(search).fit(X, y).cv_results_["mean_test_score"]
    with joblib.parallel_config(backend="dask"):
        search.set_params(n_jobs=-1).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], expected)


def test_what_a_bag_cannot_do_is_refused(client):
    hmm, bag = densities()["hmm"].fit(X), bag_of(X)
    with pytest.raises(TypeError, match=r"X\.compute"):
        hmm.decode(bag)
    with pytest.raises(TypeError, match=r"X\.compute"):
        LikelihoodBankClassifier().fit(bag, y)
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
