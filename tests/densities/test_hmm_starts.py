"""The choice of a topology, the first start and the restarts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
)
from skdiffusion.datasets import load_japanese_vowels

LENGTHS = [600, 60, 60, 60]


def regimes(n_series, n_frames, rate=0.02, seed=0):
    """Return series that all begin in the state 0, and their states."""
    rng = np.random.default_rng(seed)
    states = (rng.random((n_series, n_frames)) < rate).cumsum(axis=1) % 2
    return list(rng.normal(4.0 * states)[..., None]), states


def agreement(model, X, states):
    share = np.mean(np.array(model.decode(X)) == states)
    return max(share, 1 - share)


def cuts(model, X):
    return [np.flatnonzero(np.diff(path)) + 1 for path in model.decode(X)]


@pytest.mark.parametrize(
    "shape", [(1, 3500), (1, 30_000), (3, 300), (20, 100), (300, 30)]
)
def test_regimes_that_recur_are_found(shape):
    X, states = regimes(*shape, rate=0.02 if shape[1] > 50 else 0.05)
    model = HMMDensity(2, random_state=0).fit(X)
    assert model.topology_ == "ergodic"
    assert agreement(model, X, states) > 0.99


def test_so_are_those_of_one_schedule_and_those_of_variance():
    rng, states = np.random.default_rng(0), np.tile(np.repeat([0, 1], 60), (8, 4))
    for X in rng.normal(4.0 * states), rng.normal(0, 1 + 4.0 * states):
        model = HMMDensity(2, random_state=0).fit(X[..., None])
        assert agreement(model, X[..., None], states) > 0.98


@pytest.mark.parametrize("n_examples", [3, 30])
def test_words_stay_left_to_right(n_examples):
    data = load_japanese_vowels()
    rows = [i for c in range(3) for i in np.flatnonzero(data.target == c)[:n_examples]]
    X, y = [data.data[i] for i in rows], data.target[rows]
    bank = LikelihoodBankClassifier(HMMDensity(3, max_iter=0)).fit(X, y)
    for model in *bank.estimators_, HMMDensity(3, max_iter=0).fit(X[:n_examples]):
        assert model.topology_ == "left-to-right"


def test_a_stroke_that_comes_back_stays_left_to_right():
    rng = np.random.default_rng(0)
    arches = [np.sin(np.linspace(0, 2 * np.pi, n)) for n in rng.integers(80, 120, 20)]
    X = [rng.normal(arch, 0.1)[:, None] for arch in arches]
    assert HMMDensity(4, max_iter=0).fit(X).topology_ == "left-to-right"


def test_a_bank_chooses_once_also_for_later_classes():
    fast, slow = regimes(6, 300, 0.1)[0], regimes(6, 300, 0.03, seed=1)[0]
    still = regimes(3, 300, 0)[0]
    assert HMMDensity(2, max_iter=0).fit(still).topology_ == "left-to-right"
    bank = LikelihoodBankClassifier(HMMDensity(2), random_state=0)
    bank.fit(fast[:3] + slow[:3], [0, 0, 0, 1, 1, 1]).add_classes(still, [2] * 3)
    assert [member.topology_ for member in bank.estimators_] == ["ergodic"] * 3
    assert_array_equal(bank.predict(fast[3:] + slow[3:]), [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("settings", "rate", "topology"),
    [
        ({"exitprob_init": "last"}, 0.05, "left-to-right"),
        ({"exitprob_init": [0, 0.1]}, 0.05, "left-to-right"),
        ({"init": "linear"}, 0.05, "left-to-right"),
        ({"exitprob_init": 0.1}, 0.05, "ergodic"),
        ({"startprob_init": "stationary"}, 0, "ergodic"),
    ],
)
def test_other_arguments_come_before_the_data(settings, rate, topology):
    model = HMMDensity(2, max_iter=0, **settings).fit(regimes(1, 300, rate)[0])
    assert model.topology_ == topology
    assert (model.transmat_[1, 0] > 0) == (topology == "ergodic")


def test_known_states_that_come_back_get_their_arcs():
    x = np.column_stack([np.arange(4.0), [0, 1, np.nan, 0]])
    assert_array_equal(
        HMMDensity(2, state_column=1).fit([x]).decode([x])[0][1::2], [1, 0]
    )


@pytest.mark.parametrize("topology", ["auto", "left-to-right"])
def test_short_segments_after_a_long_one_are_found(topology):
    rng = np.random.default_rng(0)
    for lengths in [LENGTHS], [LENGTHS, [500, 30, 50, 40], [700, 40, 40]]:
        X = [
            rng.normal(np.repeat([0, 5, -4, 3][: len(n)], n))[:, None] for n in lengths
        ]
        model = HMMDensity(4, topology=topology).fit(X)
        for found, own in zip(cuts(model, X), lengths, strict=True):
            assert_array_equal(found, np.cumsum(own)[:-1])


@pytest.mark.parametrize("kind", ["variances", "counts", "symbols", "gaps"])
def test_so_are_other_kinds_of_change(kind):
    rng, states = np.random.default_rng(1), np.repeat(np.arange(4), LENGTHS)
    stray = rng.random(len(states)) < 0.1
    x, emission = {
        "variances": (rng.normal(0, np.array([1, 8, 0.2, 3])[states]), None),
        "counts": (rng.poisson(np.array([2, 12, 0.2, 7])[states]), PoissonDensity()),
        "symbols": ((states + stray) % 3, CategoricalDensity()),
        "gaps": (np.where(stray, np.nan, rng.normal(5.0 * (states % 2))), None),
    }[kind]
    model = HMMDensity(4, emission=emission, topology="left-to-right").fit([x[:, None]])
    assert_allclose(cuts(model, [x[:, None]])[0], [600, 660, 720], atol=3)


def test_starts_from_few_frames_need_no_prior():
    rng = np.random.default_rng(0)
    X = [rng.integers(0, n, (length, 1)) for n, length in [(2, 90), (9, 80)]]
    for topology in "left-to-right", "ergodic":
        model = HMMDensity(2, emission=CategoricalDensity(), topology=topology, alpha=0)
        model.set_params(n_init=5, max_iter=3, tol=0, random_state=0)
        assert np.isfinite(model.fit(X).score(X))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnknownMarkWarning")
def test_restarts_reach_the_optimum_that_statsmodels_reports():
    name = "statsmodels.tsa.regime_switching.tests.test_markov_regression"
    areturns = pytest.importorskip(name).areturns
    X, step = (
        [np.array(areturns)[:, None]],
        DiffusionNetworkDensity(0, activation="linear"),
    )
    model = HMMDensity(
        2, emission=step, startprob_init="stationary", alpha=0, n_init=20
    )
    model.set_params(random_state=0).fit(X)
    assert model.score_frames(X)[0][1:].sum() == pytest.approx(-745.798, abs=2e-3)


def test_restarts_differ_in_how_long_states_last():
    stays = []
    settings = {"n_init": 20, "max_iter": 1, "tol": 0, "random_state": 0}
    model = HMMDensity(
        2, callback=lambda m: stays.append(m.transmat_[0, 0]), **settings
    )
    X = [np.random.default_rng(0).normal(size=(1000, 1))]
    model.set_params(topology="ergodic").fit(X)
    assert min(stays) < 0.6 and max(stays) > 0.95


def test_restarts_of_a_mixture_find_what_k_means_does_not():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(0, 1, 900), rng.normal(1.5, 0.02, 100)])
    truth = np.log(0.9 * norm.pdf(x) + 0.1 * norm.pdf(x, 1.5, 0.02)).sum()
    model = DiagonalGMMDensity(2, alpha=0, n_init=20, random_state=0)
    assert model.fit([x[:, None]]).score([x[:, None]]) > truth
