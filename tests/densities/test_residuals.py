"""Quantile residuals, against SciPy, statsmodels, enumeration and samples."""

from itertools import product

import numpy as np
import pytest
from emissions import Poisson, fit, linear, sequences
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GammaDensity,
    GMMDensity,
    HMMDensity,
    PoissonDensity,
    StudentTDensity,
    VonMisesDensity,
)
from skdiffusion.plotting import ResidualDisplay
from skdiffusion.testing import check_density

REAL, COUNTS = sequences("gaussian"), sequences("counts")


class WithCDF(Poisson):
    def log_cdf(self, params, frames):
        return stats.poisson.logcdf(frames, params["rates"])


def hmm_of(emission, X, **params):
    settings = {"topology": "ergodic", "max_iter": 3, "random_state": 0}
    return fit(HMMDensity(2, emission=emission, **settings | params), X)


def given(kind, **values):
    starts = {f"{name}_init": value for name, value in values.items()}
    return kind(frozen=list(values), **starts).fit([[[1.0], [2.0]]])


def residuals_of(model, values):
    return model.residuals([np.array(values, float)[:, None]], random_state=0)[0][:, 0]


def by_quadrature(log_density, x, end):
    """Return the size of the residual whose tail runs from x to an end."""
    top = log_density(x)
    area, _ = integrate.quad(lambda t: np.exp(log_density(t) - top), x, end, epsabs=0)
    return -special.ndtri_exp(top + np.log(abs(area)))


@pytest.mark.parametrize(
    ("emission", "X", "params"),
    [
        (GMMDensity(2), REAL, {}),
        (DiagonalGMMDensity(), REAL, {"min_duration": 3}),
        (StudentTDensity(covariance_type="full"), REAL, {}),
        (CategoricalDensity(), COUNTS, {"alpha": 0.01}),
        (PoissonDensity(), COUNTS, {"tied": ["rates"]}),
        (WithCDF(), COUNTS, {}),
        (GammaDensity(), COUNTS, {}),
        (VonMisesDensity(), [x % 6 for x in REAL], {}),
        (
            ColumnDensity([("a", PoissonDensity(), 1), ("b", GammaDensity(), 0)]),
            COUNTS,
            {},
        ),
        (linear(n_lags=2, covariance_type="full"), REAL, {}),
        ([linear(), GMMDensity()], REAL, {}),
    ],
)
def test_samples_of_an_hmm_have_white_normal_residuals(emission, X, params):
    hmm = hmm_of(emission, X, **params)
    samples = hmm.sample(30, n_frames=60, random_state=0)
    z = np.array(hmm.residuals(samples, random_state=0))[:, 2:]
    for column in z.transpose(2, 0, 1):
        assert stats.kstest(column.ravel(), "norm").pvalue > 1e-3
        assert abs((column[:, 1:] * column[:, :-1]).mean()) < 4 / column.size**0.5


def test_an_hmm_mixes_its_states_over_every_path_of_the_past():
    x = np.array([0.3, 2.0, np.nan, 4.1, 1.0])
    known = np.array([-1, 1, -1, -1, 0])
    X = [np.column_stack([own[:, 0], np.full(len(own), -1)]) for own in REAL]
    hmm = hmm_of(DiagonalGMMDensity(), X, state_column=1)
    states = [
        stats.norm(e.means_[0, 0], e.variances_[0, 0] ** 0.5) for e in hmm.emissions_
    ]
    expected = []
    for t in range(len(x)):
        total = below = 0.0
        for path in product(range(2), repeat=t + 1):
            if all(k in (-1, s) for k, s in zip(known, path, strict=False)):
                weight = (
                    hmm.startprob_[path[0]] * hmm.transmat_[path[:-1], path[1:]].prod()
                )
                weight *= np.nanprod([states[path[i]].pdf(x[i]) for i in range(t)])
                total, below = (
                    total + weight,
                    below + weight * states[path[t]].cdf(x[t]),
                )
        expected.append(stats.norm.ppf(below / total))
    (found,) = hmm.residuals([np.column_stack([x, known])])
    assert_allclose(found, np.array(expected)[:, None], rtol=1e-9)


def test_far_tails_keep_their_digits():
    gaussian = DiagonalGMMDensity(alpha=0).fit([[[-1.0], [1.0]]])
    assert_allclose(residuals_of(gaussian, [-1e4, -9, 9, 50]), [-1e4, -9, 9, 50])
    student = given(StudentTDensity, location=0.0, shape=1.0, df=400.0)
    sizes = [by_quadrature(stats.t(400).logpdf, x, 2 * x) for x in (12, 120, 1e4)]
    assert_allclose(
        residuals_of(student, [12, -120, 1e4]) * [1, -1, 1], sizes, rtol=1e-7
    )
    gamma, law = given(GammaDensity, mean=100.0, std=10.0), stats.gamma(100).logpdf
    sizes = [-by_quadrature(law, 0.01, 0), by_quadrature(law, 2e3, 2.1e3)]
    assert_allclose(residuals_of(gamma, [0.01, 2e3]), sizes, rtol=1e-7)
    angle = given(VonMisesDensity, location=0.5, concentration=2e3)
    law = stats.vonmises(2e3, 0.5).logpdf
    sizes = [by_quadrature(law, x, x + 0.3) for x in (0.51, 0.7, 2.0)]
    assert_allclose(residuals_of(angle, [0.51, 0.7, 2.0]), sizes, rtol=1e-7)
    low, high = residuals_of(given(PoissonDensity, rates=1e3), [0, 5000])
    logs = stats.poisson.logpmf(np.arange(5000, 5100), 1e3)
    ends = [-special.ndtri_exp(special.logsumexp(logs[k:])) for k in (0, 1)]
    assert ends[0] < high < ends[1]
    assert special.ndtri_exp(-1020.0) < low < special.ndtri_exp(-1000.0)


@pytest.mark.parametrize("location", [-3.0, 0.4, np.pi])
def test_angles_are_measured_from_minus_pi(location):
    model = given(VonMisesDensity, location=location, concentration=3.0)
    x, law = np.linspace(-3.1, 3.1, 9), stats.vonmises(3.0, location)
    expected = stats.norm.ppf(law.cdf(x) - law.cdf(-np.pi))
    assert_allclose(residuals_of(model, x % (2 * np.pi)), expected, atol=1e-8)
    assert np.isfinite(residuals_of(model, [-np.pi, np.pi])).all()


def test_random_residuals_depend_on_the_seed_and_not_on_the_batch():
    hmm = hmm_of(PoissonDensity(), COUNTS)
    (alone,) = hmm.residuals(COUNTS[2:3], random_state=1)
    assert_allclose(hmm.residuals(COUNTS, random_state=1)[2], alone, rtol=1e-12)
    assert (hmm.residuals(COUNTS[2:3], random_state=2)[0] != alone).all()
    table = np.random.default_rng(0).poisson(1.0, (500, 1, 1))
    z = PoissonDensity().fit(table).residuals(table, random_state=0)
    assert stats.kstest(np.ravel(z), "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "params",
    [
        {"n_hidden": 2, "activation": "linear", "measurement_noise": True},
        {"n_hidden": 0, "activation": "linear", "n_lags": 2},
        {"n_hidden": 0, "activation": "logistic"},
    ],
)
def test_a_networks_residuals_are_those_of_its_scores(params):
    X = [x[:, :1] for x in REAL]
    model = fit(DiffusionNetworkDensity(max_iter=2, random_state=0, **params), X)
    # A Gaussian's log density at three values gives its mean and variance.
    x, shifts = X[0][:9], np.array([-1.0, 0.0, 1.0])
    moved = [np.vstack([x[:-1], x[-1] + shift]) for shift in shifts]
    bend, slope, _ = np.polyfit(shifts, [s[-1] for s in model.score_frames(moved)], 2)
    (found,) = model.residuals([x])
    assert_allclose(found[-1], -slope / np.sqrt(-2 * bend), rtol=1e-6)
    assert_array_equal(np.isnan(found[:, 0]), np.arange(9) < params.get("n_lags", 1))


def test_correlated_features_with_gaps_each_have_their_own_distribution():
    settings = {"activation": "linear", "covariance_type": "full", "max_iter": 2}
    model = DiffusionNetworkDensity(
        1, measurement_noise=True, random_state=0, **settings
    )
    x = sequences("gaussian", missing=True)[1]
    (found,) = fit(model, REAL).residuals([x])
    ahead = model.forecast([x[:t] for t in range(3, len(x))], 1)
    mean, std = (np.vstack([each[name] for each in ahead]) for name in ("mean", "std"))
    assert_allclose(found[3:], (x[3:] - mean) / std, rtol=1e-7)


def test_switching_regressions_agree_with_statsmodels():
    api = pytest.importorskip("statsmodels.tsa.regime_switching.markov_regression")
    y = np.vstack(REAL)[:, 0]
    hmm = hmm_of(DiagonalGMMDensity(), [y[:, None]], startprob_init="stationary")
    mean, variance = (
        np.ravel([getattr(each, name) for each in hmm.emissions_])
        for name in ("means_", "variances_")
    )
    peer = api.MarkovRegression(y, 2, switching_variance=True)
    result = peer.filter(np.r_[hmm.transmat_[:, 0], mean, variance])
    cdfs = stats.norm.cdf(y[:, None], mean, variance**0.5)
    below = (result.predicted_marginal_probabilities * cdfs).sum(axis=1)
    assert_allclose(residuals_of(hmm, y), stats.norm.ppf(below), atol=1e-8)


def test_what_has_no_residuals_says_why():
    network = DiffusionNetworkDensity(1, activation="logistic", max_iter=0)
    with pytest.raises(ValueError, match="needs exact scores"):
        fit(network, REAL).residuals(REAL)
    with pytest.raises(NotImplementedError, match=r"Poisson\.log_cdf"):
        Poisson().fit(COUNTS).residuals(COUNTS)


@pytest.mark.parametrize(
    ("log_cdf", "message"),
    [
        (stats.poisson.logsf, "rises with that entry"),
        (lambda x, rates: stats.poisson.logcdf(x - 1, rates), "share of the frames"),
        (lambda x, rates: stats.poisson.logcdf(x.round(), rates), "rise, or jump"),
    ],
)
def test_check_density_verifies_the_distribution_function(log_cdf, message):
    X = [x[:, :1] for x in COUNTS]
    methods = {"log_cdf": lambda self, p, x: log_cdf(x, p["rates"])}
    with pytest.raises(AssertionError, match=message):
        check_density(type("Wrong", (Poisson,), methods)(), X)


def test_the_display_pairs_residuals_only_within_a_sequence():
    X = sequences("gaussian", missing=True)
    model = DiagonalGMMDensity().fit(X)
    each = [z[:, 1] for z in model.residuals(X)]
    display = ResidualDisplay.from_estimator(model, X, feature=1, n_lags=3)
    values = np.hstack(each)
    assert_allclose(display.ax_.lines[0].get_ydata(), np.sort(values[values == values]))
    display.kind = "autocorrelation"
    for power, line in zip((1, 2), display.plot().ax_.lines, strict=True):
        mean, variance = np.nanmean(values**power), np.nanvar(values**power)
        pairs = np.hstack(
            [(z[2:] ** power - mean) * (z[:-2] ** power - mean) for z in each]
        )
        assert_allclose(line.get_ydata()[1], np.nanmean(pairs) / variance)
    plt.close("all")
