"""The network's gradients, against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from networks import changed, core, draw, draw_many, random_network
from numpy.testing import assert_allclose
from oracles import network as oracle

from skdiffusion._core.numerics.optimise import flatten, unflatten

DRIFT = ("weights", "biases", "leak", "input_gains")
MASK = np.array([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0]])
QUIET = {"hidden_dispersion_init": 0.0}
SETTINGS = {
    "plain": {},
    "no hidden units": {"n_hidden": 0},
    "full": {"covariance_type": "full"},
    "mask": {"connections": MASK, "covariance_type": "full"},
    "unscaled": {"standardize": False},
    "pooled": {"prior_type": "pooled", "covariance_type": "full"},
    "held leak": {"frozen": ("leak", "initial", "hidden_std")},
    "held drive": {"frozen": ("weights", "biases", "input_gains", "hidden_mean")},
    "held noise": {"frozen": ("dispersion", "hidden_dispersion")},
    "exact start": {"hidden_std_init": 0.0},
    "missing": {"missing": 0.25, "covariance_type": "full"},
    "quiet": QUIET | {"covariance_type": "full"},
    "quiet, held": QUIET | {"frozen": ("weights", "dispersion")},
    "quiet, random start": QUIET | {"hidden_std_init": 1.0},
    "quiet, missing": QUIET | {"missing": 0.25},
}


def central_difference(function, width=1e-5):
    return (function(width) - function(-width)) / (2 * width)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize(
    ("activation", "inference"),
    [("logistic", "auto"), ("linear", "auto"), ("linear", "particles")],
)
@pytest.mark.parametrize("dt", [0.4, "index"])
def test_the_training_gradient_is_the_slope_along_a_move(
    settings, activation, inference, dt
):
    rng, settings = np.random.default_rng(0), {"n_hidden": 2} | settings
    missing, settings["inference"] = settings.pop("missing", 0.0), inference
    net = random_network(
        n_inputs=1, activation=activation, dt=dt, alpha=0.7, n_particles=6, **settings
    )
    net.weights_ *= settings.get("connections", 1)
    model, params, data = core(net, draw_many(net, rng, [9, 1, 6, 2], missing))
    params = replace(params, step=model.settings.learner.favour_leak(params.step))
    weights, estimate = rng.uniform(-1, 2, 4), model.surrogate(params, data, 0)
    # The gradient must also hold away from where the paths were drawn.
    shapes = model.gradient(params, estimate(params)[1](weights))
    params = model.move(params, (0.02 * np.sign(part) for part in shapes))
    gradient = model.gradient(params, estimate(params)[1](weights))
    assert np.count_nonzero(flatten(gradient)) >= model.n_parameters(params)

    def slope(direction):
        def objective(length):
            moved = model.move(params, unflatten(length * direction, gradient))
            return weights @ estimate(moved)[0] + model.log_prior(moved)

        return central_difference(objective)

    flat, ends = flatten(gradient), np.cumsum([part.size for part in gradient])
    for entries in np.split(np.arange(flat.size), ends[:-1]):
        direction = np.zeros(flat.size)
        direction[entries] = rng.standard_normal(len(entries))
        error = 1e-6 + (1e-5 if dt == "index" else 1e-7) * np.abs(flat).max()
        assert_allclose(flat @ direction, slope(direction), atol=error)


def slopes(net, name, function):
    values = getattr(net, f"{name}_")
    return np.reshape(
        [
            central_difference(
                lambda h, unit=unit: function(
                    changed(net, **{f"{name}_": values + h * unit})
                )
            )
            for unit in np.eye(values.size).reshape(-1, *values.shape)
        ],
        values.shape,
    )


@pytest.mark.parametrize("n_hidden", [0, 2])
@pytest.mark.parametrize("activation", ["logistic", "linear"])
@pytest.mark.parametrize(("dt", "covariance"), [(0.4, "diag"), ("index", "full")])
def test_the_public_gradient_of_an_exact_network(n_hidden, activation, dt, covariance):
    net = random_network(
        n_hidden,
        n_inputs=1,
        activation=activation,
        dt=dt,
        covariance_type=covariance,
        **QUIET,
    )
    net.leak_[0] = 0.0
    rng = np.random.default_rng(0)
    X, plain = zip(*[draw(net, rng, n_frames) for n_frames in (6, 1, 4)], strict=True)
    gradient = net.log_likelihood_gradient(X)

    def score(net):
        return sum(oracle.product_of_gaussians(net, *own).sum() for own in plain)

    for name in DRIFT:
        assert_allclose(gradient[name], slopes(net, name, score), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({"activation": "linear", "covariance_type": "full", "dt": "index"}, 0.3),
        ({"activation": "linear", "resample": False}, 0.0),
        ({"activation": "linear", "hidden_std_init": 1.0} | QUIET, 0.3),
        ({"activation": "logistic"}, 0.0),
    ],
)
def test_the_public_gradient_of_a_monte_carlo_score(settings, missing):
    net = random_network(
        1, n_inputs=1, n_particles=2000, inference="particles", **settings
    )
    x, plain = draw(net, np.random.default_rng(0), 8, missing)
    runs = [changed(net, seed=seed).log_likelihood_gradient([x]) for seed in range(30)]

    def score(net):
        if net.activation == "linear":
            return oracle.kalman(net, *plain).score
        return oracle.quadrature(net, *plain, grid=np.linspace(-7, 7, 71)).score

    for name in DRIFT:
        values = np.array([run[name] for run in runs])
        error = values.std(axis=0, ddof=1).max() / np.sqrt(len(runs))
        assert error < 0.05
        assert_allclose(values.mean(axis=0), slopes(net, name, score), atol=4 * error)
