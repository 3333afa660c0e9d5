"""The choice of an engine, and what the two particle filters share."""

import numpy as np
import pytest
from networks import core, draw_many, random_network
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from skdiffusion._core.network import infer
from skdiffusion._core.network.noise import resample

QUIET = {"n_hidden": 2, "hidden_dispersion_init": 0.0}


def problem(missing=0.0, **settings):
    net = random_network(**settings)
    return core(net, draw_many(net, np.random.default_rng(0), [9, 1, 14], missing))


@pytest.mark.parametrize(
    ("settings", "missing", "engines", "is_exact"),
    [
        ({"n_hidden": 0}, 0.0, "BBPP", True),
        (QUIET, 0.0, "BPPP", True),
        ({"n_hidden": 0}, 0.3, "PPPG", False),
        (QUIET | {"hidden_std_init": 1.0}, 0.0, "BPPP", False),
        ({"n_hidden": 2}, 0.0, "BBPP", False),
        ({"n_hidden": 2, "inference": "particles"}, 0.3, "PPPP", False),
        ({"n_hidden": 2, "resample": False}, 0.0, "BPPP", False),
        ({"n_hidden": 2, "measurement_noise": True}, 0.0, "PGGG", False),
        ({"n_hidden": 2, "activation": "linear"}, 0.3, "KKKK", True),
    ],
)
def test_each_task_has_its_engine(settings, missing, engines, is_exact):
    model, _, data = problem(missing, **settings)
    chosen = [
        infer.choose(model.settings, task, has_times=False, has_holes=missing > 0)
        for task in ("score", "train", "filter", "smooth")
    ]
    assert "".join(engine.name[0] for engine in chosen) == engines
    assert model.is_exact(data) == is_exact


@pytest.mark.parametrize("settings", [{"n_hidden": 0}, QUIET])
def test_particles_find_no_error_where_inference_is_exact(settings, monkeypatch):
    model, params, data = problem(**settings)
    exact = model.monte_carlo_error(params, data, 3)
    monkeypatch.setattr(infer, "is_exact", lambda settings, data: False)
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
