"""A user's own density, and the check that verifies it."""

import pickle
import runpy
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from emissions import SOLVERS, Poisson, assert_mean, fit, sequences
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from skdiffusion import FrameDensity, HMMDensity
from skdiffusion.testing import check_density

COUNTS = sequences("poisson")


class Bare(FrameDensity):
    """The four methods that are required."""

    initialize, log_density = Poisson.initialize, Poisson.log_density
    statistics = Poisson.statistics

    def maximize(self, params, statistics, alpha):
        return Poisson.maximize(self, params, statistics, 0)


@dataclass(kw_only=True, repr=False, eq=False)
class Student(FrameDensity):
    """A location with heavy tails: an argument, a latent variable, missing entries."""

    df: float = 5.0

    def initialize(self, frames, weights, rng):
        return {"location": np.nanmedian(frames, axis=0) + rng.normal()}

    def log_density(self, params, frames):
        return np.nansum(stats.t.logpdf(frames - params["location"], self.df), axis=1)

    def statistics(self, params, frames, weights):
        trust = (self.df + 1) / (self.df + (frames - params["location"]) ** 2)
        return {
            "total": weights @ np.nan_to_num(trust * frames),
            "trust": weights @ np.nan_to_num(trust),
        }

    def maximize(self, params, statistics, alpha):
        total, trust, old = statistics["total"], statistics["trust"], params["location"]
        return {"location": np.divide(total, trust, out=old.copy(), where=trust > 0)}

    def draw(self, params, n_frames, rng):
        size = n_frames, len(params["location"])
        return params["location"] + rng.standard_t(self.df, size)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class Coin(FrameDensity):
    """Probabilities that must sum to one."""

    def initialize(self, frames, weights, rng):
        return {"odds": softmax(rng.normal(size=5))}

    def log_density(self, params, frames):
        return np.log(params["odds"])[frames[:, 0].astype(int)]

    def statistics(self, params, frames, weights):
        return {"counts": weights @ (frames == np.arange(5))}

    def maximize(self, params, statistics, alpha):
        counts = statistics["counts"]
        return {"odds": counts / counts.sum()} if counts.any() else params

    def draw(self, params, n_frames, rng):
        return rng.choice(5, (n_frames, 1), p=params["odds"])


def test_sound_densities_pass():
    for density, X in (
        (Poisson(), sequences("poisson", missing=True)),
        (Bare(), COUNTS),
        (Student(df=4), sequences("gaussian", missing=True)),
        (Coin(), [x[:, :1] for x in COUNTS]),
    ):
        check_density(density, X)
        assert not hasattr(density, "n_features_in_")


def after(method, change):
    """Return a method that changes what Poisson's gives."""
    sound = getattr(Poisson, method)
    return {method: lambda self, *args: change(sound(self, *args), *args)}


def rates(change):
    return lambda result, *_: {"rates": change(result["rates"])}


def in_place(result, params, *_):
    params["rates"][:] = result["rates"]
    return params


BROKEN = {
    "initialize must return a dictionary": after(
        "initialize", lambda r, *_: r["rates"]
    ),
    "initialize must return finite": after("initialize", rates(lambda r: r * np.nan)),
    "initialize must give the same result": after(
        "initialize", rates(lambda r: r + np.random.default_rng().random())
    ),
    "initialize must name": after("initialize", lambda r, *_: {0: r["rates"]}),
    "log_density must return one number": after("log_density", lambda r, *_: r.sum()),
    "log_density must be finite": after("log_density", lambda r, *_: r - np.inf),
    "log_density of a frame must not": after("log_density", lambda r, *_: r / len(r)),
    "log_density was given legal.*KeyError": after(
        "log_density", lambda _, p, f: p["x"]
    ),
    "log_density must marginalise": {
        "__sklearn_tags__": lambda self: Student().__sklearn_tags__()
    },
    "log_prior must return one": {"log_prior": lambda self, p, a: a * p["rates"]},
    "statistics of two sets": after(
        "statistics", lambda r, p, f, w: {key: r[key] / max(len(f), 1) for key in r}
    ),
    "statistics must be linear": after(
        "statistics", lambda r, p, f, w: r | {"count": 1.0 * len(f)}
    ),
    "statistics must return shapes": after(
        "statistics", lambda r, p, f, w: r | {"all": f}
    ),
    "maximize must not change": after("maximize", in_place),
    "maximize must return shapes": after("maximize", rates(np.mean)),
    "maximize must return finite values, even if": after(
        "maximize",
        lambda r, p, s, a: r if s["count"] else {"rates": r["rates"] * np.nan},
    ),
    "maximize must not lower": after("maximize", rates(lambda r: 3 * r)),
    "maximize must end at the top.*alpha=0": after(
        "maximize", rates(lambda r: 1.01 * r)
    ),
    "maximize must .*alpha=2.5": {"log_prior": FrameDensity.log_prior},
    "move must be defined": {"move": FrameDensity.move},
    "move must leave": after("move", rates(lambda r: r + 0.1)),
    "move must keep": {
        "move": lambda self, p, step: {"rates": p["rates"] + step["rates"]}
    },
    "gradient of 'rates'.*alpha=0": after("gradient", rates(np.negative)),
    "gradient of 'rates'.*alpha=2.5": {
        "gradient": lambda self, p, s, alpha: Poisson.gradient(self, p, s, 0)
    },
    "draw must return shape": after("draw", lambda r, *_: r[:, 0]),
    "draw must give frames": after("draw", lambda r, *_: r - 1),
    "draw must follow": {
        "draw": lambda self, p, n, rng: rng.poisson(1.1 * p["rates"], (n, 2))
    },
    # The exponent holds too much of the rate, and the update agrees with it.
    "draw must follow log_density, and that must integrate": {
        **after("log_density", lambda r, p, f: r - p["rates"].sum() / 4),
        **after("statistics", lambda r, *_: r | {"count": 1.25 * r["count"]}),
    },
    "moments must return a mean": {"moments": lambda self, p, f: np.zeros(5)},
    "moments gives the mean": after("moments", lambda r, *_: (r[0], np.sqrt(r[1]))),
    "__init__ must store": {"__init__": lambda self, n=1: setattr(self, "m", n)},
}


@pytest.mark.parametrize("message", BROKEN)
def test_each_broken_density_is_caught(message):
    density = type("Broken", (Poisson,), BROKEN[message])()
    with pytest.raises(AssertionError, match=message):
        check_density(density, COUNTS)


def test_the_check_refuses_what_it_cannot_judge():
    for density in Poisson, HMMDensity():
        with pytest.raises(TypeError, match="instance of a FrameDensity"):
            check_density(density, COUNTS)
    with pytest.raises(ValueError, match="at least 20"):
        check_density(Poisson(), [COUNTS[0][:5]])


@pytest.mark.parametrize("solver", SOLVERS)
def test_it_is_an_estimator(solver):
    model = Poisson(alpha=0, solver=solver, random_state=0).fit(COUNTS)
    tolerance = 1e-2 if solver == "gradient" else 1e-12
    assert_allclose(model.rates_, np.vstack(COUNTS).mean(axis=0), rtol=tolerance)
    stored = pickle.loads(pickle.dumps(model))
    assert_array_equal(stored.score_samples(COUNTS), model.score_samples(COUNTS))
    assert_mean(model.sample(n_frames=5000)[0], model.rates_)
    held = fit(Poisson(solver=solver, frozen=["rates"], max_iter=2), COUNTS)
    assert_allclose(held.rates_, np.vstack(COUNTS).mean(axis=0) + 0.1, rtol=1e-12)


def test_its_own_arguments_can_be_tuned_inside_an_hmm():
    X = list(np.random.default_rng(0).standard_t(2, (4, 50, 1)))
    model = HMMDensity(2, emission=Student(), random_state=0)
    search = GridSearchCV(clone(model), {"emission__df": [100, 2]}, cv=2).fit(X)
    assert search.best_estimator_.emissions_[0].df == 2


def test_whole_frames_may_be_missing_but_not_parts():
    model = HMMDensity(2, emission=Poisson()).fit(COUNTS)
    assert_allclose(model.score([np.full((3, 2), np.nan)]), 0, atol=1e-12)
    with pytest.raises(ValueError, match="Sequence 1 contains NaN"):
        model.score([COUNTS[0], np.array([[1, np.nan]])])


def test_what_is_lacking_or_wrong_is_named():
    model = Bare().fit(COUNTS)
    for method, call in (
        ("draw", model.sample),
        ("moments", lambda: model.impute([np.full((1, 2), np.nan)])),
        ("gradient", lambda: Bare(solver="gradient").fit(COUNTS)),
    ):
        with pytest.raises(NotImplementedError, match=f"Bare.{method}"):
            call()
    model.rates_ = -model.rates_
    with pytest.raises(ValueError, match=r"Bare\.log_density returned NaN"):
        model.score(COUNTS)


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_the_von_mises_example():
    matplotlib.use("Agg")
    result = runpy.run_path(Path(__file__).parents[2] / "examples/plot_directions.py")
    assert_allclose(np.sort(result["directions"]), [0.5, 3], atol=5 / np.sqrt(3 * 1400))
    assert result["accuracy"]["von Mises"] < 0.75
    assert result["accuracy"]["von Mises HMM"] > 0.95
