"""Neither a sentinel nor the distance between levels sets a prior or a floor."""

import pickle

import numpy as np
import pytest
from emissions import assert_rises, fit
from numpy.testing import assert_allclose
from oracles import frames
from sklearn.base import clone

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    StudentTDensity,
)

KINDS = ("diagonal", "full", "hmm", "full hmm")


def density_of(kind, n, **params):
    params = {"random_state": 0} | params
    if kind in ("diagonal", "full"):
        return (GMMDensity if kind == "full" else DiagonalGMMDensity)(n, **params)
    emission = {
        "hmm": None,
        "full hmm": GMMDensity(),
        "tied hmm": GMMDensity(covariance_type="tied"),
        "switching": DiffusionNetworkDensity(0, activation="linear"),
    }[kind]
    return HMMDensity(n, emission=emission, topology="ergodic", **params)


def levels(values, noise, n_features=1, seed=0):
    """Return 200 frames of each level in the first feature, in runs of 20."""
    rng = np.random.default_rng(seed)
    runs = rng.permutation(np.repeat(values, 10))
    x = noise * rng.standard_normal((20 * len(runs), n_features))
    x[:, 0] += np.repeat(runs, 20)
    return x


def gaussians(model):
    """Return the first feature's means and standard deviations, by rising mean."""
    states = getattr(model, "emissions_", [model])
    means = np.hstack([state.means_[:, 0] for state in states])
    variances = np.hstack([frames.covariances(state)[:, 0, 0] for state in states])
    return np.sort(means), np.sqrt(variances[np.argsort(means)])


def assert_finds_both_levels(model):
    means, stds = gaussians(model)
    near = np.abs(means - 21.5) < 2
    # Four standard errors, of 200 frames with a noise of 0.5.
    assert_allclose(means[near], [20, 23], atol=0.14)
    assert_allclose(stds[near], 0.5, atol=0.1)


@pytest.mark.parametrize(
    ("n_features", "sentinels"),
    [(1, [-9999]), (2, [1e9]), (1, [1e30] * 9), (2, [-9999, 9999, 1e9])],
)
@pytest.mark.parametrize("kind", KINDS)
def test_sentinels_leave_the_levels_apart(kind, n_features, sentinels):
    x = levels([20, 23], 0.5, n_features)
    x[:, 1:] += x[:, :1].round() > 21
    for index, value in enumerate(sentinels):
        x[30 + 40 * index, sentinels.index(value) % n_features] = value
    assert_finds_both_levels(fit(density_of(kind, 3), [x]))


@pytest.mark.parametrize("solver", ["em", "viterbi", "gradient"])
@pytest.mark.parametrize("kind", ["diagonal", "tied hmm"])
def test_every_solver_ignores_a_sentinel(kind, solver):
    x = levels([20, 23], 0.5)
    x[30] = -9999
    assert_finds_both_levels(fit(density_of(kind, 3, solver=solver, max_iter=20), [x]))


@pytest.mark.parametrize(("distance", "n_features"), [(100, 3), (1e4, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_distant_levels_keep_their_width(kind, distance, n_features):
    x = levels(distance * np.arange(12), 1.0, n_features)
    if "hmm" not in kind:
        np.random.default_rng(0).shuffle(x)
    means, stds = gaussians(fit(density_of(kind, 12), [x]))
    assert_allclose(means, distance * np.arange(12), atol=0.28)
    assert_allclose(stds, 1, atol=0.2)


@pytest.mark.parametrize(
    ("values", "sentinel"), [([20, 23], -9999), ([20, 23], 1e9), ([0, 1e4, 2e4], None)]
)
def test_switching_diffusions_find_the_noise(values, sentinel):
    x = levels(values, 0.5)
    x[30] = x[30] if sentinel is None else sentinel
    model = fit(density_of("switching", 3, max_iter=20), [x])
    noise = [s.dispersion_[0] / np.sqrt(2 * s.leak_[0]) for s in model.emissions_]
    assert_allclose(np.sort(noise)[: len(values)], 0.5, atol=0.1)


def test_student_t_states_keep_their_width():
    model = density_of("hmm", 4, max_iter=5).set_params(emission=StudentTDensity())
    fit(model, [levels(1e4 * np.arange(4), 1.0)])
    assert_allclose(np.sqrt([state.shape_ for state in model.emissions_]), 1, atol=0.2)


def test_a_sentinel_in_one_class_does_not_blur_the_others():
    X = [levels([value], 0.1, seed=s)[:20] for value in (0, 1, 2) for s in range(4)]
    X[-1][3] = -9999
    bank = LikelihoodBankClassifier(DiagonalGMMDensity(), discriminative=False)
    bank.fit(X, np.repeat([0, 1, 2], 4))
    stds = [gaussians(member)[1][0] for member in bank.estimators_[:2]]
    assert_allclose(stds, 0.1, atol=0.03)


@pytest.fixture
def awkward():
    x = levels([0, 100, 200], 1.0, 2)
    x[30, 1], x[70, 0] = -9999, np.nan
    return np.split(x, 4)


@pytest.mark.parametrize("kind", KINDS)
def test_units_and_repetition_change_nothing(kind, awkward):
    model = density_of(kind, 4, max_iter=4, tol=0)
    expected = fit(clone(model), awkward + awkward[:1] * 2)
    assert_rises(expected.history_)
    moved = [x * [1e-6, 1e5] + [3e-3, -7e6] for x in awkward]
    model = fit(model, moved, sample_weight=[3, 1, 1, 1])
    means, stds = gaussians(model)
    assert_allclose(((means - 3e-3) * 1e6, stds * 1e6), gaussians(expected), atol=1e-6)


def test_the_scale_outlives_storage_and_serves_partial_fit(awkward):
    model = pickle.loads(pickle.dumps(fit(density_of("hmm", 4), awkward)))
    model.partial_fit([levels([0, 100, 200], 1.0, 2, seed=1)])
    assert_allclose(np.sort(gaussians(model)[1])[:3], 1, atol=0.15)


def test_a_bag_gives_the_same_model(awkward):
    dask, bag = pytest.importorskip("dask"), pytest.importorskip("dask.bag")
    template = density_of("diagonal", 4, max_iter=1)
    with dask.config.set(scheduler="synchronous"):
        model = fit(clone(template), bag.from_sequence(awkward, npartitions=2))
    expected = fit(template, awkward)
    assert_allclose(gaussians(model), gaussians(expected), atol=1e-8)


@pytest.mark.parametrize("kind", ["binary", "counts", "jitter", "sparse", "smooth"])
def test_few_distinct_values_keep_a_prior_as_wide_as_the_data(kind):
    rng = np.random.default_rng(0)
    x = {
        "binary": 1.0 * (rng.random(500) < 0.02),
        "counts": 1.0 * rng.poisson(0.3, 500),
        "jitter": np.diff(0.1 * rng.integers(-1, 2, 500).cumsum()),
        "sparse": rng.normal(size=500) * (rng.random(500) < 0.1),
        "smooth": np.sin(np.arange(500) / 30),
    }[kind]
    model = DiagonalGMMDensity().fit([x])
    assert_allclose(model.variance_floor_, 1e-6 * x.var(), rtol=1e-9)
