"""Counts."""

import numpy as np
import pytest
from emissions import SOLVERS, fit, sequences
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skdiffusion import HMMDensity, LikelihoodBankClassifier, PoissonDensity
from skdiffusion.testing import check_density

# Earthquakes of magnitude 7 or more in each year from 1900 to 2006, as counted by the
# US Geological Survey: table 1.1 of W. Zucchini and I. L. MacDonald, "Hidden Markov
# Models for Time Series" (2009).
EARTHQUAKES = np.fromstring(
    """13 14 8 10 16 26 32 27 18 32 36 24 22 23 22 18 25 21 21 14 8 11 14 23 18 17 19
    20 22 19 13 26 13 14 22 24 21 22 26 21 23 24 27 41 31 27 35 26 28 36 39 21 17 22
    17 19 15 34 10 15 22 18 15 20 15 22 19 16 30 27 29 23 20 16 21 21 25 16 18 15 18
    14 10 15 8 15 6 11 8 7 18 16 13 12 13 20 15 16 12 18 15 16 13 15 16 11 11""",
    sep=" ",
)
X = sequences("counts", missing=True)


@pytest.mark.parametrize(
    ("log_likelihood", "rates"),
    [(-341.8787, [15.42, 26.02]), (-328.5275, [13.13, 19.71, 29.71])],
)
@pytest.mark.parametrize(("alpha", "slack"), [(0, 1e-4), (None, 0.4)])
def test_the_earthquakes_of_zucchini_and_macdonald(log_likelihood, rates, alpha, slack):
    model = HMMDensity(len(rates), emission=PoissonDensity(), topology="ergodic")
    model.set_params(alpha=alpha, random_state=0).fit([EARTHQUAKES])
    assert model.converged_
    assert model.score([EARTHQUAKES]) == pytest.approx(log_likelihood, abs=slack)
    assert_allclose(sorted(s.rates_[0] for s in model.emissions_), rates, atol=0.2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_rates_are_the_means_of_the_seen_counts(solver):
    model = fit(PoissonDensity(alpha=0, solver=solver, rates_init=1, random_state=0), X)
    tolerance = 1e-2 if solver == "gradient" else 1e-12
    assert_allclose(model.rates_, np.nanmean(np.vstack(X), axis=0), rtol=tolerance)
    expected = [np.nansum(stats.poisson.logpmf(x, model.rates_)) for x in X]
    assert_allclose(model.score_samples(X), expected)
    assert_allclose(model.impute([[[np.nan, 3]]])[0], [[model.rates_[0], 3]])
    held = fit(PoissonDensity(solver=solver, rates_init=[2, 3], frozen="rates"), X)
    assert_array_equal(held.rates_, [2, 3])


def test_the_prior_spares_rates_that_lie_far_apart():
    x = np.random.default_rng(0).poisson(np.repeat([0.5, 1e6], 200))
    model = HMMDensity(2, emission=PoissonDensity()).fit([x])
    found = np.array([state.rates_[0] for state in model.emissions_])
    assert_allclose(found, x.reshape(2, -1).mean(axis=1), atol=1e-3, rtol=1e-6)


def test_a_column_of_zeros_may_count_later():
    zeros, later = [np.zeros((9, 1))], [np.array([[10.0]])]
    assert_allclose(PoissonDensity().fit(zeros).partial_fit(later).rates_, 1)
    model = PoissonDensity(alpha=0).fit(zeros)
    assert_array_equal(model.score_samples(zeros + later), [0, -np.inf])


@pytest.mark.parametrize(
    ("value", "message"),
    [(-1, "Negative"), (2.0000001, "Fractional.*2.0000001"), (1e300, "too large")],
)
def test_what_is_no_count_is_refused(value, message):
    bad = [X[0], np.array([[1, value]])]
    for call in PoissonDensity().fit, PoissonDensity().fit(X).score:
        with pytest.raises(ValueError, match=message):
            call(bad)
    with pytest.raises(ValueError, match="rates_init must be non-negative"):
        PoissonDensity(rates_init=-1).fit(X)


def test_a_discriminative_bank_and_the_check():
    y = np.arange(40) % 2
    counts = list(np.random.default_rng(0).poisson(3 + y[:, None, None], (40, 30, 2)))
    bank = LikelihoodBankClassifier(PoissonDensity(), discriminative=True)
    assert bank.fit(counts, y).score(counts, y) > 0.9
    check_density(PoissonDensity(), X)
