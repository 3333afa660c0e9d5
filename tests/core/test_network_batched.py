"""The batched particle filter, against the general one on the same noise."""

from dataclasses import replace

import numpy as np
import pytest
from networks import core, draw_many, random_network
from numpy.testing import assert_allclose, assert_array_equal

from skdiffusion._core.network import infer
from skdiffusion._core.network.batched import filter as batched

SETTINGS = {
    "plain": {"n_hidden": 2},
    "no hidden units": {"n_hidden": 0, "covariance_type": "full"},
    "more hidden than observed": {"n_hidden": 5, "covariance_type": "full"},
    "inputs": {"n_hidden": 1, "n_inputs": 2},
    "exact start": {"n_hidden": 2, "hidden_std_init": 0.0},
    "no resampling": {"n_hidden": 2, "resample": False},
    "quiet": {"n_hidden": 2, "hidden_dispersion_init": 0.0},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_scores_and_statistics_agree(settings, monkeypatch):
    monkeypatch.setattr(batched, "_MOST_VALUES", 0)  # so that all is float64
    rng = np.random.default_rng(0)
    net = random_network(dt=0.4, n_particles=7, inference="particles", **settings)
    lengths = [1, 600, 2, *rng.integers(1, 40, 34)]
    model, params, data = core(net, draw_many(net, rng, lengths, 0.0))
    data = replace(data, weights=rng.uniform(-1, 2, len(data)))
    timed = replace(data, times=1.0 * data.positions)
    assert_allclose(
        model.score_frames(params, data), model.score_frames(params, timed), atol=1e-8
    )
    (scores, got), (expected, want) = (
        model.expect(params, form, 3) for form in (data, timed)
    )
    assert_allclose(scores, expected, rtol=1e-9)
    for part, statistics in want.items():
        for key, values in statistics.items():
            assert_allclose(got[part][key], values, rtol=1e-7, atol=1e-7)


def drawn(n_sequences, inference="particles", **settings):
    rng = np.random.default_rng(0)
    net = random_network(activation="logistic", inference=inference, **settings)
    lengths = [1, 300, 2, *rng.integers(1, 40, n_sequences)]
    model, params, data = core(net, draw_many(net, rng, lengths, 0.0))
    return model, params, replace(data, weights=rng.uniform(-1, 2, len(data)))


@pytest.mark.parametrize(
    "settings", ["plain", "more hidden than observed", "inputs", "exact start"]
)
def test_single_precision_is_the_same_filter(settings, monkeypatch):
    model, params, data = drawn(40, n_particles=7, **SETTINGS[settings])
    frames, (scores, got) = (
        model.score_frames(params, data),
        model.expect(params, data, 3),
    )
    monkeypatch.setattr(batched, "_MOST_VALUES", 0)
    exact, (expected, want) = (
        model.score_frames(params, data),
        model.expect(params, data, 3),
    )
    assert 0 < abs(frames - exact).max() < 1e-4
    assert_allclose(scores, expected, rtol=1e-6)
    for part, statistics in want.items():
        for key, values in statistics.items():
            assert_allclose(got[part][key], values, atol=1e-6 * abs(values).max())


@pytest.mark.parametrize("outlier", [1e5, 1e30])
def test_an_outlier_takes_only_its_own_sequence_to_double_precision(outlier):
    model, params, data = drawn(5, n_hidden=2)
    clean = model.score(params, data)
    data.frames[100, 0] = outlier
    scores, timed = model.score(params, data), replace(data, times=1.0 * data.positions)
    assert np.isfinite(scores[1])
    assert_allclose(scores[1], model.score(params, timed)[1], rtol=1e-12)
    assert_array_equal(np.delete(scores, 1), np.delete(clean, 1))


@pytest.mark.parametrize(
    "settings", ["plain", "more hidden than observed", "inputs", "exact start"]
)
def test_particles_look_ahead_alike(settings, monkeypatch):
    monkeypatch.setattr(infer, "_BLIND_INFORMATION", 0.0)
    model, params, data = drawn(
        40, n_particles=7, inference="auto", **SETTINGS[settings]
    )
    expected = model.score_frames(params, replace(data, times=1.0 * data.positions))
    assert_allclose(model.score_frames(params, data), expected, atol=1e-4)
    monkeypatch.setattr(batched, "_MOST_VALUES", 0)
    assert_allclose(model.score_frames(params, data), expected, atol=1e-6)
