"""What a fitted HMM gives beyond scores: imputations, forecasts, samples, tables."""

import numpy as np
import pytest
from emissions import (
    EMISSIONS,
    assert_mean,
    fit,
    hmm_of,
    log_densities,
    sequences,
    tables,
)
from numpy.testing import assert_allclose, assert_array_equal
from oracles import frames, paths

from skdiffusion import HMMDensity

EXITS = [0.05, 0.2, 0.5]


def state_moments(state, frame):
    if hasattr(state, "rates_"):
        return state.rates_, state.rates_
    if hasattr(state, "probabilities_"):
        codes = np.arange(state.probabilities_.shape[1])
        mean = state.probabilities_ @ codes
        return mean, state.probabilities_ @ codes**2 - mean**2
    return frames.mixture_moments(state, frame)


def assert_describes(bunch, model, x, probabilities):
    assert_allclose(bunch.probabilities, probabilities, atol=1e-10)
    for t, (frame, shares) in enumerate(zip(x, probabilities, strict=True)):
        means, variances = np.swapaxes(
            [state_moments(own, frame) for own in model.emissions_], 0, 1
        )
        mean, missing = shares @ means, np.isnan(frame)
        variance = shares @ (variances + (means - mean) ** 2)
        assert_allclose(bunch.mean[t], np.where(missing, mean, frame), atol=1e-9)
        assert_allclose(bunch.std[t] ** 2, variance * missing, atol=1e-8)


@pytest.mark.parametrize(
    "name", ["diagonal", "full", "categorical", "poisson", "counts"]
)
def test_moments_and_forecasts_equal_enumeration(name):
    model = fit(hmm_of(name, exitprob_init=EXITS), sequences(name))
    (x,) = sequences(name, [4], seed=1)
    x[1], x[3, slice(None) if name == "poisson" else 0] = np.nan, np.nan
    whole = np.vstack([x, np.full((2, 2), np.nan)])
    log_density = log_densities(model, whole)
    filtered, _ = paths.filtered(*tables(model), log_density)
    smoothed = paths.enumerated(*tables(model), log_density[:4]).states
    assert_describes(model.filter([x])[0], model, x, filtered[:4])
    assert_describes(model.smooth([x])[0], model, x, smoothed)
    assert_describes(model.forecast([x[:2], x], 2)[1], model, whole[4:], filtered[4:])
    expected = model.smooth([x])[0].mean
    if name == "categorical":
        table = np.array([own.probabilities_ for own in model.emissions_])
        likeliest = np.tensordot(smoothed, table, 1).argmax(axis=2)
        expected = np.where(np.isnan(x), likeliest, x)
    assert_array_equal(model.impute([x])[0], expected)


@pytest.mark.parametrize("name", EMISSIONS)
def test_the_online_filter_equals_the_batch(name):
    X = [np.insert(x, 0, np.nan, axis=1) for x in sequences(name, missing=True)]
    x = X[2]
    x[4, 0], x[0, 1:] = 1, np.nan
    if name != "poisson":
        x[1:3, 1], x[1:3, 2] = np.nan, 2
    model = fit(hmm_of(name, state_column=0, exitprob_init=EXITS, max_iter=1), X)
    online = model.online_filter()
    rows = [online.update(frame) for frame in x]
    for key, expected in model.filter([x])[0].items():
        assert_allclose([row[key] for row in rows], expected, atol=1e-9)
    leaving = np.log(rows[-1].probabilities @ model.exitprob_)
    assert_allclose(online.log_likelihood + leaving, model.score([x]), rtol=1e-10)


@pytest.mark.parametrize("exits", [None, EXITS])
def test_sampled_paths_of_a_given_length_have_their_probabilities(exits):
    model = HMMDensity(
        topology=[[0.5, 0.5, 0], [0, 0.6, 0.4], [0.3, 0, 0.7]],
        exitprob_init=exits,
        max_iter=0,
    ).fit(sequences("gaussian"))
    _, states = model.sample(10_000, n_frames=3, return_states=True, random_state=0)
    truth = paths.enumerated(*tables(model), np.zeros((3, 3)))
    assert_mean((np.array(states)[:, None] == truth.paths).all(axis=2), truth.shares)


def test_the_exit_decides_the_lengths():
    model = HMMDensity(exitprob_init=[0, 0.2, 0.5], frozen=["exitprob"])
    model = fit(model.set_params(max_iter=1), sequences("gaussian"))
    lengths = np.array([len(x) for x in model.sample(10_000, random_state=0)])
    expected = [
        np.exp(paths.all_paths(*tables(model), n)[1]).sum() for n in range(1, 8)
    ]
    assert_mean(lengths[:, None] == np.arange(1, 8), expected)
    going_on = model.transmat_ * (1 - model.exitprob_[:, None])
    assert_mean(lengths, model.startprob_ @ np.linalg.inv(np.eye(3) - going_on).sum(1))
    with pytest.raises(ValueError, match="No path reaches the exit in 1 frames"):
        model.sample(n_frames=1)


@pytest.mark.parametrize(
    "name", ["diagonal", "tied", "categorical", "poisson", "counts"]
)
def test_sampled_frames_come_from_their_states(name):
    model = fit(hmm_of(name), sequences(name))
    X, states = model.sample(200, n_frames=50, return_states=True, random_state=0)
    for index, state in enumerate(model.emissions_):
        own = np.vstack(X)[np.hstack(states) == index]
        mean, variance = state_moments(state, np.full(2, np.nan))
        assert_mean(own, mean)
        assert_mean((own - mean) ** 2, variance)


@pytest.mark.parametrize("name", EMISSIONS)
def test_samples_have_the_columns_of_the_data_and_can_be_scored(name):
    X = [np.insert(x, 1, np.nan, axis=1) for x in sequences(name)]
    model = fit(hmm_of(name, state_column=1, max_iter=1), X)
    drawn, states = model.sample(3, n_frames=[1, 4, 2], return_states=True)
    assert [x.shape for x in drawn] == [(1, 3), (4, 3), (2, 3)]
    assert_array_equal(np.vstack(drawn)[:, 1], np.hstack(states))
    assert_array_equal(np.vstack(drawn), np.vstack(model.sample(3, n_frames=[1, 4, 2])))
    assert np.isfinite(model.score_samples(drawn)).all()
    assert np.isfinite(model.forecast(drawn, 2)[0].std).all()


def test_a_chain_that_must_have_left_has_no_forecast():
    model = HMMDensity(topology=[[0, 1], [0, 1]], exitprob_init=[0, 1])
    X = sequences("gaussian", [2] * 5)
    assert [len(x) for x in model.fit(X).sample(3, random_state=0)] == [2, 2, 2]
    with pytest.raises(ValueError, match="longer than every path"):
        model.forecast(X, 1)


def test_transition_table():
    model = HMMDensity(
        topology=[[0.75, 0.25], [0, 1]], exitprob_init=[0, 0.4], max_iter=0
    )
    assert model.fit(sequences("gaussian")).transition_table(decimals=2).split(
        "\n"
    ) == [
        "          0     1  exit",
        "entry  1.00     .     .",
        "    0  0.75  0.25     .",
        "    1     .  0.60  0.40",
    ]
