"""Every kind of emission, with data to suit it, for the tests of mixtures and HMMs."""

import warnings

import numpy as np
from numpy.testing import assert_allclose
from oracles import frames
from scipy.special import gammaln, xlogy
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FrameDensity,
    GMMDensity,
    HMMDensity,
    PoissonDensity,
    StudentTDensity,
)
from skdiffusion._densities.base.density import fitted as handle_of

SOLVERS = ("em", "viterbi", "gradient")


class Poisson(FrameDensity):
    def initialize(self, frames, weights, rng):
        return {"rates": np.average(frames, axis=0, weights=weights) + 0.1}

    def log_density(self, params, frames):
        rates = params["rates"]
        return (xlogy(frames, rates) - rates - gammaln(frames + 1)).sum(axis=1)

    def statistics(self, params, frames, weights):
        return {"total": weights @ frames, "count": weights.sum()}

    def maximize(self, params, statistics, alpha):
        if statistics["count"] + alpha == 0:
            return params
        return {"rates": (statistics["total"] + alpha) / (statistics["count"] + alpha)}

    def log_prior(self, params, alpha):
        return (xlogy(alpha, params["rates"]) - alpha * params["rates"]).sum()

    def draw(self, params, n_frames, rng):
        return rng.poisson(params["rates"], (n_frames, len(params["rates"])))

    def moments(self, params, frames):
        return params["rates"], params["rates"]

    def gradient(self, params, statistics, alpha):
        count = statistics["count"] + alpha
        return {"rates": statistics["total"] + alpha - count * params["rates"]}

    def move(self, params, step):
        return {"rates": params["rates"] * np.exp(step["rates"])}


def linear(**params):
    return DiffusionNetworkDensity(0, activation="linear", **{"dt": 1.0} | params)


EMISSIONS = {
    "gaussian": DiagonalGMMDensity(),
    "diagonal": DiagonalGMMDensity(2),
    "full": GMMDensity(2),
    "tied": GMMDensity(2, covariance_type="tied"),
    "categorical": CategoricalDensity(),
    "poisson": Poisson(),
    "counts": PoissonDensity(),
    "student": StudentTDensity(covariance_type="full"),
    "columns": ColumnDensity([("b", GMMDensity(2), 1), ("a", StudentTDensity(), 0)]),
    "linear": linear(),
    "correlated": linear(covariance_type="full", dt=0.5),
    "logistic": DiffusionNetworkDensity(0, activation="logistic", dt=1.0),
    "each": [DiagonalGMMDensity(2), linear(), GMMDensity()],
}
FRAME_DENSITIES = (
    "gaussian",
    "diagonal",
    "full",
    "tied",
    "categorical",
    "poisson",
    "counts",
    "student",
    "columns",
)


def fit(model, X, **options):
    """Fit, where stopping at `max_iter` is intended."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(X, **options)


def hmm_of(name, **params):
    defaults = {"topology": "ergodic", "max_iter": 3, "tol": 0, "random_state": 0}
    return HMMDensity(3, emission=clone(EMISSIONS[name]), **(defaults | params))


def sequences(name, lengths=(20, 31, 12, 25), *, missing=False, seed=0):
    """Return two correlated features that pass through three overlapping levels."""
    rng, X = np.random.default_rng(seed), []
    for length in lengths:
        level = (3 * np.arange(length) // length)[:, None]
        x = level * [1.5, -10.0] + rng.normal(size=(length, 2)) @ [[1, 4], [0, 7]] + 3
        if name in ("categorical", "poisson", "counts"):
            x = 1.0 * rng.binomial(4, 0.2 + 0.25 * level, (length, 2))
        if missing:
            x[rng.random(length) < 0.15] = np.nan
            if name != "poisson":
                x[rng.random(x.shape) < 0.2] = np.nan
        X.append(x)
    return X


def tables(hmm):
    return hmm.startprob_, hmm.transmat_, hmm.exitprob_


def log_densities(hmm, x, **context):
    """Ask the oracle for each frame's log density in each state."""
    return np.column_stack(
        [frames.log_density(own, x, **context) for own in hmm.emissions_]
    )


def attributes(model):
    """Return every fitted parameter of a density, and of its states, as one vector."""
    skipped = ("history_", "validation_history_", "n_iter_", "feature_names_in_")
    own = [
        np.ravel(value)
        for name, value in sorted(vars(model).items())
        if name.endswith("_") and name not in skipped and isinstance(value, np.ndarray)
    ]
    parts = [part for _, part, _ in getattr(model, "densities_", [])]
    parts += getattr(model, "emissions_", [])
    return np.concatenate([*own, *map(attributes, parts)])


def assert_rises(history):
    assert len(history) > 1
    assert np.diff(history).min() >= -1e-9 * np.abs(history).max()


def assert_mean(draws, expected):
    """Allow the mean along the first axis five standard errors."""
    draws = np.asarray(draws, dtype=float)
    error = draws.std(axis=0) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(0) - expected), 5 * error + 1e-12)


def core(model, X):
    """Return the pure functions of a fitted model, its parameters and the data."""
    handle = handle_of(model)
    return handle.model, handle.params, handle.separate(handle.read(X))


def assert_gradient(model, X, *, rtol=1e-5):
    """Compare each array of the gradient with a difference along a random step."""
    inner, params, data = core(model, X)
    gradient = inner.gradient(params, inner.expect(params, data, 0)[1])
    rng, size = np.random.default_rng(0), 1e-6

    def objective(steps):
        moved = inner.move(params, iter(steps))
        return inner.score(moved, data).sum() + inner.log_prior(moved)

    assert max(np.abs(part).max() for part in gradient) > 0.1
    for index, part in enumerate(gradient):
        steps = [np.zeros(own.shape) for own in gradient]
        steps[index] = size * rng.normal(size=part.shape)
        rise = objective(steps) - objective([-own for own in steps])
        expected = (part * steps[index]).sum() / size
        assert_allclose(rise / (2 * size), expected, rtol=rtol, atol=1e-5)
