"""The table of ways to infer, and what the two particle filters share."""

import numpy as np
import pytest
from networks import core, draw_many, random_network
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from skdiffusion._core.network.exact import ExactInference
from skdiffusion._core.network.linearised.inference import LinearisedInference
from skdiffusion._core.network.model import INFERENCES
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.network.smc.shared import resample

QUIET = {"n_hidden": 2, "hidden_dispersion_init": 0.0}


def problem(missing=0.0, **settings):
    net = random_network(**settings)
    return core(net, draw_many(net, np.random.default_rng(0), [9, 1, 14], missing))


@pytest.mark.parametrize(
    ("settings", "missing", "way"),
    [
        ({"n_hidden": 0}, 0.0, ExactInference),
        (QUIET, 0.0, ExactInference),
        ({"n_hidden": 0}, 0.3, LinearisedInference),
        (QUIET | {"hidden_std_init": 1.0}, 0.0, ParticleInference),
        ({"n_hidden": 2}, 0.0, LinearisedInference),
        ({"n_hidden": 2, "inference": "particles"}, 0.0, ParticleInference),
        ({"n_hidden": 2, "resample": False}, 0.0, ParticleInference),
    ],
)
def test_the_first_way_that_applies_is_chosen(settings, missing, way):
    model, _, data = problem(missing, **settings)
    assert type(model.inference(data)) is way
    assert model.is_exact(data) == (way is ExactInference)
    # Frames that are yet to come may have missing entries.
    assert not model.inference(None).is_exact


@pytest.mark.parametrize("settings", [{"n_hidden": 0}, QUIET])
def test_particles_find_no_error_where_inference_is_exact(settings, monkeypatch):
    model, params, data = problem(**settings)
    exact = model.monte_carlo_error(params, data, 3)
    monkeypatch.delitem(INFERENCES, "exact")
    assert not model.is_exact(data)
    assert_allclose(model.monte_carlo_error(params, data, 3), exact, rtol=1e-12)


@njit
def call_resample(lane, uniform, counts, weights, log_weights, parents):
    resample(lane, uniform, counts, weights, log_weights, parents)


@pytest.mark.parametrize("n", [1, 2, 7, 100])
def test_resampling_takes_the_particle_under_each_mark(n):
    rng = np.random.default_rng(n)
    counts = np.zeros(n + 1, dtype=np.int64)
    given = np.vstack([rng.dirichlet(np.full(n, 0.3), 20), np.eye(n)[[0, -1]]]).T
    weights, (log_weights, parents) = given.copy(), np.empty((2, *given.shape))
    for lane, uniform in enumerate(rng.random(given.shape[1])):
        call_resample(lane, uniform, counts, weights, log_weights, parents)
        edges, marks = given[:, lane].cumsum(), (np.arange(n) + uniform) / n
        assert_array_equal(parents[:, lane], np.searchsorted(edges, marks))
    assert_allclose([weights, np.exp(log_weights)], 1 / n, rtol=1e-12)
