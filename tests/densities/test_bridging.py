"""Switching diffusions fill a gap from both of its sides."""

import numpy as np
import pytest
from emissions import fit, linear, sequences
from numpy.testing import assert_allclose, assert_array_equal
from oracles import bridges
from test_switching import known_model, switching, timed

from skdiffusion import DiffusionNetworkDensity, HMMDensity
from skdiffusion._core.hmm import bridging

HOLES = {
    "frames": np.s_[2:5],
    "entries": np.s_[1:6, 0],
    "beginning": np.s_[:2],
    "scattered": ([0, 1, 3, 3, 4, 6], [0, 1, 0, 1, 1, 0]),
}


def holed(X, hole):
    X = np.array(X)
    for x in X:
        x[hole] = np.nan
    return X


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("hole", HOLES)
def test_one_linear_state_is_exact_at_any_times_and_inputs(hole, standardize):
    rng = np.random.default_rng(0)
    X = [3 + 2 * x for x in sequences("linear", [30, 25, 40, 7])]
    X = timed([np.hstack([x, rng.normal(size=(len(x), 1))]) for x in X])
    emission = linear(
        dt="index", covariance_type="full", input_columns=2, standardize=standardize
    )
    model = fit(HMMDensity(1, emission=emission, max_iter=2), X)
    (x,), inputs = holed([X[-1].to_numpy()[:, :2]], HOLES[hole]), X[-1][[2]].to_numpy()
    X[-1].iloc[:, :2] = x
    mean, std, _ = bridges.enumerated(model, x, X[-1].index.to_numpy(), inputs)
    result = model.smooth(X)[-1]
    assert_allclose([result.mean, result.std], [mean, std], rtol=1e-7)


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("hole", HOLES)
def test_two_states_are_close_to_enumeration(hole, exits):
    model = known_model()
    X = holed(model.sample(4, n_frames=7, random_state=0), HOLES[hole])
    if exits:
        model.transmat_ = np.array([[0.7, 0.3], [0.0, 1.0]])
        model.exitprob_ = np.array([0.0, 0.2])
    for x, result, filled in zip(X, model.smooth(X), model.impute(X), strict=True):
        (mean, std, states), lost = bridges.enumerated(model, x), np.isnan(x)
        # The price of one Gaussian a state: up to 0.16, however many points there are.
        assert_allclose((result.mean - mean)[lost] / std[lost], 0, atol=0.2)
        assert_allclose(result.std, std, rtol=0.1)
        assert_allclose(result.probabilities, states, atol=0.05)
        assert_array_equal(filled, result.mean)
        assert_array_equal(filled[~lost], x[~lost])


def test_a_missing_end_is_exact():
    model = known_model()
    (x,) = holed(model.sample(n_frames=7, random_state=0), np.s_[3:])
    (result,), (mean, std, states) = model.smooth([x]), bridges.enumerated(model, x)
    assert_allclose([result.mean, result.std], [mean, std], rtol=1e-9)
    assert_allclose(result.probabilities, states, rtol=1e-9)


def test_logistic_states_are_close_to_quadrature():
    X = [x[:, :1] for x in sequences("linear")]
    model = fit(switching(DiffusionNetworkDensity(0, activation="logistic")), X)
    for state, weight in zip(model.emissions_, (1.5, -0.5), strict=True):
        state.weights_, state.leak_ = np.full((1, 1), weight), np.ones(1)
        state.biases_, state.dispersion_ = np.zeros(1), np.full(1, 0.7)
    for before, after in (0.2, 1.5), (-2.0, -1.0), (1.0, -0.3):
        mean, std = bridges.on_a_grid(model, before, after, np.linspace(-5, 5, 101))
        (result,) = model.smooth([np.array([[before], [np.nan], [after]])])
        assert_allclose(result.mean[1], mean, atol=0.1 * std)
        assert_allclose(result.std[1], std, rtol=0.1)


def test_results_depend_neither_on_the_batch_nor_on_units():
    X = sequences("linear", [30, 25, 40, 6, 7], missing=True)
    model = fit(switching(linear(covariance_type="full")), X)
    together = model.smooth([*X, np.ones((1, 2)), np.full((1, 2), np.nan)])
    scale = np.array([1e-6, 1e6])
    moved = [(x + 100) * scale for x in X]
    others = fit(switching(linear(covariance_type="full")), moved).smooth(moved)
    for x, result, other in zip(X, together, others, strict=False):
        (alone,) = model.smooth([x])
        for name in alone:
            assert_allclose(result[name], alone[name], atol=1e-10)
        assert_allclose(other.mean / scale - 100, alone.mean, atol=1e-6)


def test_the_cuts_into_groups_and_calls_change_nothing(monkeypatch):
    model = known_model()
    X = list(holed(model.sample(3, n_frames=7, random_state=0), HOLES["scattered"]))
    X.insert(1, np.ones((5, 2)))
    expected = model.smooth(X)
    monkeypatch.setattr(bridging, "_GROUP_VALUES", 0)
    monkeypatch.setattr(bridging, "_CALL_WORK", 0)
    for result, whole in zip(model.smooth(X), expected, strict=True):
        for name in whole:
            assert_array_equal(result[name], whole[name])


def test_many_sequences_of_one_length_keep_their_own_results():
    model = known_model()
    X = holed(model.sample(70, n_frames=7, random_state=0), HOLES["entries"])
    together, (alone,) = model.smooth(X), model.smooth(X[-1:])
    for name in alone:
        assert_allclose(together[-1][name], alone[name], rtol=1e-12)


def test_a_list_of_networks_looks_both_ways_too():
    X = sequences("linear")
    model = fit(switching([linear(), linear(covariance_type="full")]), X)
    (x,) = holed([X[0][:6]], np.s_[2:4])
    mean, std, _ = bridges.enumerated(model, x)
    assert_allclose(model.impute([x])[0], mean, atol=0.1 * std.max())


def test_unstable_states_survive_a_long_gap():
    model = known_model(leak=(0.0, 0.0))
    for state in model.emissions_:
        state.weights_ = state.weights_ + 2 * np.eye(2)
    (result,) = model.smooth(holed(np.ones((1, 400, 2)), np.s_[2:-2]))
    assert np.isfinite([result.mean, result.std]).all()
