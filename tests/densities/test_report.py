"""Standard errors, summaries, and the order of states."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm, solve_continuous_lyapunov
from scipy.stats import t as student
from sklearn.exceptions import ConvergenceWarning
from statsmodels.tools.numdiff import approx_hess
from statsmodels.tsa.regime_switching.tests import test_markov_regression as shipped

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    PoissonDensity,
    StudentTDensity,
    VonMisesDensity,
)

RATE, GAP, INFLATION = map(np.array, (shipped.fedfunds, shipped.ogap, shipped.inf))


def linear(n_hidden=0, **params):
    return DiffusionNetworkDensity(n_hidden, activation="linear", **params)


def regimes(n_states, **params):
    settings = {"startprob_init": "stationary", "alpha": 0, "random_state": 0}
    return HMMDensity(n_states, **settings | params)


def column(table, parameter, name):
    return table.xs(parameter, level="parameter")[name].to_numpy()


def test_the_federal_funds_rate_with_a_switching_mean():
    peer = sm.tsa.MarkovRegression(RATE, 2).fit()
    X = [RATE[:, None]]
    hmm = regimes(2, tied="variances").fit(X)
    errors = hmm.standard_errors(X)
    for model, expected, rtol in (hmm, peer.params, 1e-3), (errors, peer.bse, 2e-3):
        means = [state.means_[0, 0] for state in model.emissions_]
        ours = *model.transmat_[:, 0], *means, model.emissions_[1].variances_[0, 0]
        assert_allclose(ours, expected, rtol=rtol)
    assert_allclose([hmm.aic(X), hmm.bic(X)], [peer.aic, peer.bic])


@pytest.mark.parametrize("n_states", [2, 3])
def test_the_federal_funds_rate_as_a_switching_regression(n_states):
    inputs = np.column_stack([GAP, INFLATION])[4:, : 2 * (n_states - 2)]
    exog = np.column_stack([RATE[3:-1], inputs])
    X = [np.column_stack([RATE[3:], np.pad(inputs, [(0, 1), (0, 0)])])]
    step = linear(input_columns=list(range(1, exog.shape[1])))
    hmm = regimes(n_states, emission=step, tied="dispersion", n_init=n_states**2 - 3)
    report = hmm.fit(X).summary(X)
    table, fit = report.to_frame(), report.fit["given the first frame"]
    names = ["intercept", *(f"x{k}, lag 1" for k in range(exog.shape[1]))]
    moves = [f"from {i} to {j}" for j in range(n_states - 1) for i in range(n_states)]
    ours, errors = (
        np.concatenate([column(table, row, name) for row in moves + names])
        for name in ("estimate", "std. error")
    )
    variance = hmm.emissions_[0].autoregression().covariance[0, 0]
    model = sm.tsa.MarkovRegression(RATE[4:], n_states, exog=exog)
    peer = model.fit(start_params=np.append(ours, variance))
    assert_allclose(ours, peer.params[:-1], atol=1e-3)
    assert_allclose(errors, peer.bse[:-1], rtol=0.01)
    assert_allclose([fit.log_likelihood, fit.bic], [peer.llf, peer.bic], atol=1e-3)
    assert_allclose(hmm.aic(X) / 2 + hmm.score(X), len(peer.params))
    if n_states == 3:  # of many optima, statsmodels' own tests search for this one
        assert fit.log_likelihood > -182.272


def test_filardo_reaches_the_likelihood_of_statsmodels():
    path = shipped.__file__.replace("test_markov_regression.py", "results")
    data = pd.read_csv(f"{path}/mar_filardo.csv")
    growth, leading = data.dlip.to_numpy()[1:], data.dmdlleading.to_numpy()[:-1]
    lags = np.column_stack([growth[4 - k : -k] for k in range(1, 5)])
    logits = sm.add_constant(leading[4:])
    peer = sm.tsa.MarkovRegression(
        growth[4:], 2, exog=lags, switching_exog=False, exog_tvtp=logits
    ).fit()
    X, tied = [np.column_stack([growth, leading])], ("weights", "dispersion")
    hmm = regimes(2, emission=linear(n_lags=4), tied=tied, transition_columns=1).fit(X)
    assert hmm.score_frames(X)[0][4:].sum() > peer.llf


def test_the_local_level_of_the_nile():
    flow = sm.datasets.nile.load_pandas().data.volume.to_numpy()
    walk = {"weights_init": 0, "leak_init": 0, "biases_init": 0}
    level = linear(measurement_noise=True, frozen=("weights", "leak", "biases"), **walk)
    X = [flow[:, None]]
    level.set_params(alpha=0).fit(X)
    stds = np.append(level.measurement_std_, level.dispersion_)
    assert_allclose(stds**2, [15099, 1469.1], rtol=0.01)
    errors = level.standard_errors(X)
    peer = sm.tsa.UnobservedComponents(flow, "llevel").smooth(
        stds**2, cov_type="approx"
    )
    ours = np.append(errors.measurement_std_, errors.dispersion_)
    assert_allclose(2 * stds * ours, peer.bse, rtol=0.02)
    assert errors.leak_ == errors.weights_ == errors.initial_mean_ == 0


def test_covariates_have_the_errors_of_statsmodels():
    rng = np.random.default_rng(0)
    z = np.append(0.0, rng.normal(size=599))
    z[1:] -= z[1:].mean()  # so both start from the same matrix
    truth = regimes(2, transition_columns=1, max_iter=0).fit([np.column_stack([z, z])])
    truth.transmat_ = np.array([[0.9, 0.1], [0.2, 0.8]])
    truth.transition_coef_[[0, 1], [1, 0]] = [[1.0], [-0.7]]
    X = truth.sample(n_frames=600, inputs=z)
    hmm = regimes(2, transition_columns=1, tied="variances").fit(X)
    table = hmm.summary(X).to_frame()
    ours, errors = (
        np.concatenate([column(table, row, name) for row in ("intercept", "x1")])
        for name in ("estimate", "std. error")
    )
    ours *= [-1, 1, -1, 1]  # statsmodels has the log-odds of moving to the first state
    rest = *column(table, "mean of x0", "estimate"), hmm.emissions_[0].variances_[0, 0]
    model = sm.tsa.MarkovRegression(X[0][:, 0], 2, exog_tvtp=sm.add_constant(z))
    peer = model.fit(start_params=np.append(ours, rest))
    assert_allclose(ours, peer.params[:4], atol=0.02)
    assert_allclose(errors, peer.bse[:4], rtol=0.02)


def test_frame_densities_have_the_textbook_errors():
    rng, n = np.random.default_rng(0), 400
    table = pd.DataFrame(
        rng.normal(size=(n, 2)) @ [[1, 0.5], [0, 2]], columns=["a", "b"]
    )
    table = table.assign(n=rng.poisson(3, n), s=rng.choice(["u", "v"], n))
    table["t"] = rng.standard_t(4, n)
    parts = [
        ("g", GMMDensity(), ["a", "b"]),
        ("p", PoissonDensity(), "n"),
        ("c", CategoricalDensity(), "s"),
        ("t", StudentTDensity(), "t"),
    ]
    model = ColumnDensity(parts, alpha=0).fit([table])
    errors, fit = (
        model.standard_errors([table]).named_densities_,
        model.named_densities_,
    )
    assert_allclose(errors.g.means_[0], table[["a", "b"]].std(ddof=0) / n**0.5, 1e-3)
    assert_allclose(errors.p.rates_, (table.n.mean() / n) ** 0.5, 1e-3)
    share = np.mean(table.s == "u")
    assert_allclose(
        errors.c.probabilities_[0, :2], (share * (1 - share) / n) ** 0.5, 1e-3
    )
    hessian = approx_hess(
        np.hstack([fit.t.location_, fit.t.shape_, fit.t.df_]),
        lambda v: -student.logpdf(table.t, v[2], v[0], v[1] ** 0.5).sum(),
    )
    ours = np.hstack([errors.t.location_, errors.t.shape_, errors.t.df_])
    assert_allclose(ours, np.linalg.inv(hessian).diagonal() ** 0.5, rtol=0.01)
    rows, r = model.summary([table]).to_frame().loc[""], table.a.corr(table.b)
    half = 1.959964 / n**0.5  # Fisher's transformation
    expected = r, (1 - r**2) / n**0.5, *np.tanh(np.arctanh(r) + np.array([-half, half]))
    assert_allclose(
        rows.loc["correlation of a and b"].iloc[:4].astype(float), expected, 1e-3
    )
    assert_allclose(rows.estimate["P(s = u)"], share)
    weighted = model.standard_errors([table], sample_weight=[4]).named_densities_
    assert_allclose(weighted.p.rates_, errors.p.rates_ / 2)


def test_an_autoregression_is_least_squares():
    x = np.column_stack([RATE, GAP, INFLATION])[4:]
    network = linear(
        n_lags=2, input_columns=2, covariance_type="full", dt=0.25, alpha=0
    )
    found, errors = network.fit([x]).autoregression(), network.standard_errors([x])
    design = sm.add_constant(np.column_stack([x[1:-1, :2], x[:-2, :2], x[1:-1, 2]]))
    fits = [sm.OLS(x[2:, row], design).fit() for row in (0, 1)]
    shrink = (fits[0].df_resid / fits[0].nobs) ** 0.5
    for ours, expected in (
        (found, [fit.params for fit in fits]),
        (errors.autoregression, [fit.bse * shrink for fit in fits]),
    ):
        terms = ours.intercept, *ours.coefficients, ours.input_coefficients
        assert_allclose(np.column_stack(terms), expected, rtol=1e-3)
    residuals = np.array([fit.resid for fit in fits])
    assert_allclose(found.covariance, np.cov(residuals, ddof=0), rtol=1e-6)


def test_the_autoregression_of_the_exact_step():
    network = linear(step="exact", dt=0.5, max_iter=2).fit([np.c_[RATE, GAP][4:]])
    drift, found = network.weights_ - np.diag(network.leak_), network.autoregression()
    decay = expm(drift / 2)
    at_rest = solve_continuous_lyapunov(drift, -np.diag(network.dispersion_**2))
    assert_allclose(found.coefficients[0], decay)
    assert_allclose(found.covariance, at_rest - decay @ at_rest @ decay.T)
    level = np.linalg.solve(drift, -network.biases_)
    assert_allclose(found.intercept, level - decay @ level)


def test_what_is_fixed_on_a_boundary_or_not_identified_says_so():
    rng = np.random.default_rng(0)
    X = [rng.normal(np.repeat([0.0, 9, 20, 0, 9, 20], 30))[:, None]]
    arcs = np.array([[1, 1, 1], [0, 1, 1], [1, 0, 1]], dtype=bool)
    known = DiagonalGMMDensity(means_init=0.0, frozen="means")
    floored = DiagonalGMMDensity(means_init=9.0, variance_floor=4.0)
    emission = [known, floored, DiagonalGMMDensity(means_init=20.0)]
    hmm = HMMDensity(emission=emission, topology=arcs, alpha=0, random_state=0).fit(X)
    errors, notes = hmm.standard_errors(X), hmm.summary(X).to_frame().note
    assert errors.transmat_[1, 0] == errors.emissions_[0].means_ == 0
    assert np.isnan([errors.transmat_[0, 2], *errors.startprob_]).all()
    assert_allclose(errors.transmat_[0, 1], (2 * 58 / 60**3) ** 0.5, rtol=1e-3)
    assert_allclose(errors.emissions_[1].means_, 2 / 60**0.5, rtol=1e-3)
    assert notes["state 0", "mean of x0"] == "fixed"
    assert notes["state 1", "std of x0"] == "on a boundary"
    assert notes["transitions", "from 0 to 2"] == "on a boundary"
    assert ("transitions", "from 1 to 0") not in notes

    # Two copies of one covariate share its effect in any way.
    z = rng.normal(size=200)
    X = [np.column_stack([rng.normal(5.0 * (z > rng.logistic(size=200))), z, z])]
    hmm = regimes(2, transition_columns=[1, 2], alpha=None).fit(X)
    notes = hmm.summary(X).to_frame().note
    assert set(notes.xs("x2", level="parameter")) == {"not identified"}
    assert set(notes.xs("intercept", level="parameter")) == {""}


def test_hidden_units_can_be_rotated():
    X = [RATE[:, None]]
    errors = linear(2, random_state=0, max_iter=30).fit(X)
    with pytest.warns(ConvergenceWarning, match="below the maximum"):
        errors = errors.standard_errors([3 * X[0]])
    assert np.isnan(errors.weights_[1:]).all()
    # One hidden unit can still be shifted, and the biases with it.
    notes = (
        linear(1, alpha=0, random_state=0, max_iter=60)
        .fit(X)
        .summary(X)
        .to_frame()
        .note
    )
    assert (
        notes["", "biases of x0"]
        == notes["", "hidden mean of hidden 0"]
        == "not identified"
    )


def test_errors_far_from_zero_at_the_cut_of_the_circle_and_at_a_ceiling():
    far = [RATE[:, None] + 1e9]
    errors = DiagonalGMMDensity(alpha=0).fit(far).standard_errors(far)
    assert_allclose(errors.means_, RATE.std() / len(RATE) ** 0.5, rtol=0.01)
    angles = np.radians(np.repeat([-90, -45, 0, 45, 90], [5, 20, 50, 20, 5]))[:, None]
    ahead, behind = (
        VonMisesDensity().fit([x]).standard_errors([x]).location_
        for x in (angles, angles + np.pi)
    )
    assert_allclose(ahead, behind)
    X = [np.linspace(0, 1, 50)[:, None]]
    notes = StudentTDensity().fit(X).summary(X).to_frame().note
    assert notes["", "degrees of freedom"] == "on a boundary"


def test_a_model_without_an_exact_likelihood_is_refused():
    X = [RATE[:, None]]
    network = DiffusionNetworkDensity(1, activation="logistic", max_iter=0).fit(X)
    with pytest.raises(ValueError, match="exact likelihood"):
        network.summary(X)
    with pytest.raises(ValueError, match="without hidden units"):
        network.autoregression()


def test_the_table_prints_and_a_name_stays_text():
    X = [pd.DataFrame({"<b>$a$ {0}": RATE})]
    hmm = regimes(2, min_duration=3).fit(X)
    report = hmm.summary(X)
    assert "mean of <b>$a$ {0}" in str(report) and f"{hmm.bic(X):.3f}" in str(report)
    assert "&lt;b&gt;<span>$</span>a" in report._repr_html_()
    durations = report.to_frame().estimate["expected duration"]
    assert_allclose(durations, 2 + 1 / (1 - hmm.transmat_.diagonal()))


@pytest.mark.parametrize(
    ("params", "key"),
    [
        ({}, lambda state: state.means_[0, 0]),
        ({"tied": "means"}, lambda state: state.variances_[0, 0]),
        ({"emission": PoissonDensity()}, lambda state: state.rates_[0]),
        ({"emission": linear(), "tied": "weights"}, lambda state: state.biases_[0]),
    ],
)
def test_the_states_are_sorted_whatever_the_seed(params, key):
    rng = np.random.default_rng(0)
    X = [rng.poisson(np.tile(np.repeat([30, 2, 100], 25), 3))[:, None]]
    hmms = [
        regimes(3, init="random", random_state=seed, max_iter=20, **params).fit(X)
        for seed in range(4)
    ]
    for hmm in hmms:
        assert (np.diff([key(state) for state in hmm.emissions_]) > 0).all()
        assert_allclose(hmm.score(X), hmm.history_[-1])
        before = hmm.decode(X)[0]
        if hmm.converged_:  # the statistics were sorted too
            assert_array_equal(hmm.partial_fit(X).decode(X)[0], before)


def test_states_that_an_argument_tells_apart_keep_their_places():
    x = np.random.default_rng(0).normal(np.repeat([9.0, 0, 9, 0], 20))[:, None]
    for params in {"startprob_init": [1, 0]}, {"topology": [[0.9, 0.1], [0.2, 0.8]]}:
        hmm = HMMDensity(2, **{"topology": "ergodic"} | params, init="linear")
        assert hmm.fit([x[10:30]]).decode([x])[0][0] == 0
