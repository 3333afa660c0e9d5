"""The batched particle filter, against the general one on the same noise."""

from dataclasses import replace

import numpy as np
import pytest
from networks import core, draw_many, random_network
from numpy.testing import assert_allclose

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
@pytest.mark.parametrize("activation", ["logistic", "linear"])
def test_scores_and_statistics_agree(settings, activation):
    rng = np.random.default_rng(0)
    net = random_network(
        activation=activation, dt=0.4, n_particles=7, inference="particles", **settings
    )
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
