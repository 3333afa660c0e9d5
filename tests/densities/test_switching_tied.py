"""Switching diffusions whose states share parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles.lags import GNP_GROWTH, autoregression

from skdiffusion import DiffusionNetworkDensity, HMMDensity
from skdiffusion._densities.base.density import fitted

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TIES = [
    ("weights",),
    ("biases",),
    ("leak",),
    ("dispersion", "input_gains"),
    ("weights", "dispersion", "initial"),
    ("weights", "biases", "leak", "input_gains"),
]


def regimes():
    """Return two features, a current and the known state."""
    rng, X = np.random.default_rng(0), []
    for first in 0, 1, 0, 1, 0, 1:
        states = (first + np.arange(60) // 20) % 2
        x = rng.normal(size=(60, 3))
        for t, state in enumerate(states[1:], start=1):
            drift = [0.3, 0.6][state] * x[t - 1, :2] + 0.2 * x[t - 1, 1:] + state
            x[t, :2] = drift + (1 + state) * (x[t, :2] + 0.5 * x[t, 0])
        X.append(np.column_stack([x, states]))
    return X


def model(tied, **settings):
    settings = {"covariance_type": "full", "input_columns": 2} | settings
    emission = DiffusionNetworkDensity(0, **settings)
    return HMMDensity(
        2, emission=emission, topology="ergodic", state_column=3, tied=tied, tol=0
    )


@pytest.mark.parametrize(
    "tied", [("weights", "leak", "dispersion"), ("weights", "dispersion")]
)
def test_hamiltons_gnp_growth(tied):
    step = DiffusionNetworkDensity(0, activation="linear", n_lags=4)
    hmm = HMMDensity(
        2,
        emission=step,
        topology="ergodic",
        tied=tied,
        startprob_init="stationary",
        alpha=0,
        random_state=0,
    )
    X = [GNP_GROWTH[:, None]]
    assert hmm.fit(X).score_frames(X)[0][4:].sum() == pytest.approx(-180.184, abs=2e-3)
    low, high = sorted(map(autoregression, hmm.emissions_), key=lambda fit: fit[0][0])
    assert_allclose([low[0][0], high[0][0]], [-0.447, 1.113], atol=0.02)
    assert_allclose(low[1], high[1])
    assert_allclose(low[2], high[2])
    # Two arcs, two intercepts, four lags, and a variance.
    assert hmm.aic(X) == pytest.approx(2 * 9 - 2 * hmm.score(X))


@pytest.mark.parametrize("settings", [{"activation": "linear", "n_lags": 2}, {}])
@pytest.mark.parametrize("tied", TIES)
def test_em_keeps_the_ties_and_rises_to_where_the_gradient_vanishes(tied, settings):
    hmm = model(tied, **settings).set_params(max_iter=1)
    # With this weight, there are sequences enough for a first Gaussian a state.
    hmm.fit(regimes(), sample_weight=np.full(len(regimes()), 20))
    for emission in hmm.emissions_:  # at its bound, a leak has no derivative
        emission.leak_ = np.minimum(emission.leak_, 3.0)
    handle, rng = fitted(hmm), np.random.default_rng(0)
    core, data = handle.model, handle.separate(handle.read(regimes()))

    def objective(params):
        return core.score(params, data).sum() + core.log_prior(params)

    statistics = core.expect(handle.params, data, 0)[1]
    steps = [rng.normal(size=g.shape) for g in core.gradient(handle.params, statistics)]
    params = core.move(handle.params, (0.02 * step for step in steps))
    gradient = core.gradient(params, statistics)
    slope = sum((g * step).sum() for g, step in zip(gradient, steps, strict=True))
    up, down = (core.move(params, (h * step for step in steps)) for h in (1e-6, -1e-6))
    assert (objective(up) - objective(down)) / 2e-6 == pytest.approx(slope, rel=1e-5)

    moved, values = params, [objective(params)]
    for _ in range(15):  # the states are known, so the statistics stay
        params = core.maximise(params, statistics)
        values.append(objective(params))
    assert (np.diff(values) > -1e-8).all()
    assert max(np.abs(g).max() for g in core.gradient(params, statistics)) < 0.01
    for result in moved, params:
        first, second = core.family.to_attributes(result.emission)
        for name in "weights", "biases", "input_gains", "dispersion", "leak":
            if name in tied:
                assert_allclose(first[name], second[name], atol=1e-12)
            elif name != "leak":
                assert not np.allclose(first[name], second[name])
        is_shared = "initial" in tied or "n_lags" in settings
        assert np.allclose(first["initial_mean"], second["initial_mean"]) == is_shared


def test_a_tied_dispersion_is_the_pooled_variance_of_separate_regressions():
    X = regimes()
    hmm = (
        model("dispersion", activation="linear", alpha=0).set_params(max_iter=3).fit(X)
    )
    before, after = np.vstack([x[:-1] for x in X]), np.vstack([x[1:] for x in X])
    residuals = []
    for state, emission in enumerate(hmm.emissions_):
        rows = after[:, 3] == state
        z = np.column_stack([before[rows, :3], np.ones(rows.sum())])
        solution = np.linalg.lstsq(z, after[rows, :2], rcond=None)[0]
        assert_allclose(autoregression(emission)[1][0], solution[:2].T, atol=1e-6)
        residuals.append(after[rows, :2] - z @ solution)
    for emission in hmm.emissions_:
        pooled = np.cov(np.vstack(residuals).T, bias=True)
        assert_allclose(autoregression(emission)[2], pooled, atol=1e-6)
    free = model((), activation="linear", alpha=0).set_params(max_iter=1).fit(X)
    counts = [fit.aic(X) / 2 + fit.score_samples(X).sum() for fit in (free, hmm)]
    assert counts[0] - counts[1] == pytest.approx(3)


@pytest.mark.parametrize("tied", [("dispersion",), ("weights", "dispersion")])
def test_ties_hold_at_irregular_times(tied):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    X = [pd.DataFrame(x, rng.uniform(0.5, 1.5, 60).cumsum()) for x in regimes()]
    hmm = model(tied, activation="linear", dt="index").set_params(max_iter=5).fit(X)
    assert (np.diff(hmm.history_) > -1e-6).all()
    first, second = hmm.emissions_
    assert_allclose(first.dispersion_, second.dispersion_)
    assert np.allclose(first.leak_, second.leak_) == ("weights" in tied)


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="tied"):
        model("means").fit(regimes())
