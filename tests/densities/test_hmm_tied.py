"""HMMs whose states share parameters of their emission."""

import pickle

import numpy as np
import pytest
from emissions import (
    Poisson,
    assert_gradient,
    assert_rises,
    attributes,
    core,
    fit,
    sequences,
)
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from oracles import paths
from scipy import stats
from scipy.optimize import minimize
from sklearn.base import clone

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    PoissonDensity,
    StudentTDensity,
)

FULL_T = StudentTDensity(covariance_type="full")
# The emission, what is tied, and the number of its parameters in three states.
CASES = [
    (DiagonalGMMDensity(), ["means"], 2 + 6),
    (DiagonalGMMDensity(2), ["variances"], 3 + 12 + 4),
    (DiagonalGMMDensity(2, prior_type="pooled"), ["weights", "means"], 1 + 4 + 12),
    (GMMDensity(2), ["means"], 3 + 4 + 18),
    (GMMDensity(2), ["means", "covariances"], 3 + 4 + 6),
    (GMMDensity(2, covariance_type="tied"), ["means", "covariances"], 3 + 4 + 3),
    (GMMDensity(frozen="covariances"), ["covariances"], 6),
    (StudentTDensity(covariance_type="diag"), ["df"], 6 + 6 + 1),
    (FULL_T, ["location"], 2 + 9 + 3),
    (FULL_T, ["shape", "df"], 6 + 3 + 1),
    (PoissonDensity(), ["rates"], 2),
    (CategoricalDensity(5), ["probabilities"], 8),
]


def hmm_with(emission, tied, n_states=3, **params):
    params = {"max_iter": 4, "tol": 0, "random_state": 0} | params
    return HMMDensity(
        n_states, emission=clone(emission), tied=tied, topology="ergodic", **params
    )


def data_for(emission, **options):
    is_whole = isinstance(emission, PoissonDensity | CategoricalDensity)
    return sequences("categorical" if is_whole else "gaussian", **options)


def assert_tied(hmm):
    for name in hmm.tied:
        first, *others = (getattr(state, name + "_") for state in hmm.emissions_)
        assert_array_equal(others, [first] * len(others))


@pytest.mark.parametrize(("emission", "tied", "n_parameters"), CASES)
def test_every_way_to_train_keeps_the_ties(emission, tied, n_parameters):
    X = data_for(emission, missing=True)
    hmm = fit(hmm_with(emission, tied, alpha=0.7), X)
    assert_rises(hmm.history_)
    assert_tied(hmm)
    assert_allclose(hmm.aic(X) / 2 + hmm.score_samples(X).sum(), 8 + n_parameters)
    assert_gradient(hmm, data_for(emission, missing=True, seed=1))
    assert np.isfinite(hmm.impute(X)[0]).all() and hmm.sample(1)[0].shape[1] == 2
    assert_tied(pickle.loads(pickle.dumps(hmm)).partial_fit(X[:2]))
    for solver in "viterbi", "gradient":
        assert_tied(fit(hmm_with(emission, tied, solver=solver, max_iter=1), X))


@pytest.mark.parametrize(("emission", "tied", "_"), CASES)
def test_the_gradient_vanishes_where_m_steps_lead(emission, tied, _):
    X = data_for(emission)
    model, params, data = core(fit(hmm_with(emission, tied, alpha=0.7), X), X)
    _, statistics = model.expect(params, data, 0)
    for _ in range(15):
        params = model.maximise(params, statistics)
    gradient = np.concatenate(model.gradient(params, statistics), axis=None)
    assert_allclose(gradient, 0, atol=1e-4)


@pytest.mark.parametrize(
    ("emission", "tied"),
    [
        (
            DiagonalGMMDensity(2, means_init=[[3, 0], [6, -9]]),
            "weights means variances",
        ),
        (GMMDensity(prior_type="pooled"), "means covariances"),
        (FULL_T, "location shape df"),
        (PoissonDensity(), "rates"),
        (CategoricalDensity(), "probabilities"),
    ],
)
def test_states_that_share_everything_are_the_emission_with_one_prior(emission, tied):
    X = data_for(emission)
    hmm = fit(hmm_with(emission, tied.split(), alpha=5.0, max_iter=30), X)
    alone = fit(clone(emission).set_params(alpha=5.0, max_iter=30, tol=0), X)
    assert_allclose(attributes(hmm.emissions_[2]), attributes(alone), rtol=1e-5)


def test_a_tied_mean_weighs_frames_by_their_states_precision():
    rng, states = np.random.default_rng(0), np.arange(40) // 20
    x = rng.normal(states, 1 + 4.0 * states)
    X = [np.column_stack([x, states])]
    hmm = hmm_with(DiagonalGMMDensity(), "means", 2, state_column=1, alpha=0)
    quiet, loud = fit(hmm, X).emissions_
    variances = np.ravel([quiet.variances_, loud.variances_])
    assert_allclose(quiet.means_, np.average(x, weights=1 / variances[states]))
    assert_allclose(variances, ((x - quiet.means_[0]) ** 2).reshape(2, 20).mean(1))


def test_a_tied_covariance_takes_the_step_of_hmmlearn():
    X = sequences("gaussian")
    hmm = fit(hmm_with(GMMDensity(), "covariances", alpha=0), X)
    peer = GaussianHMM(3, "tied", covars_prior=0, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_ = hmm.startprob_, hmm.transmat_
    peer.means_ = np.vstack([state.means_ for state in hmm.emissions_])
    peer.covars_, peer.covars_weight = hmm.emissions_[0].covariances_[0], 0
    peer.fit(np.vstack(X), list(map(len, X)))
    fit(hmm.set_params(warm_start=True, max_iter=1), X)
    assert_allclose([s.covariances_[0] for s in hmm.emissions_], peer.covars_)


def test_a_shared_df_and_location_reach_the_maximum_of_a_direct_search():
    rng = np.random.default_rng(0)
    x = 1 + np.repeat([1.0, 6, 1, 6], 50)[:, None] * rng.standard_t(3, (200, 1))
    chain = [0.5, 0.5], [[0.98, 0.02], [0.02, 0.98]]
    hmm = HMMDensity(
        emission=StudentTDensity(),
        tied=["location", "df"],
        topology=chain[1],
        frozen=["startprob", "transmat"],
        alpha=0,
        tol=1e-12,
        random_state=0,
    )

    def loss(vector):
        df, *scales = np.exp(vector[1:])
        return -paths.log_likelihood(*chain, stats.t.logpdf(x, df, vector[0], scales))

    best = minimize(loss, [0, 1, 0, 2])
    assert_allclose(fit(hmm, [x]).score_samples([x]), -best.fun, atol=1e-6)
    assert_allclose(hmm.emissions_[1].df_, np.exp(best.x[1]), rtol=1e-3)


def test_mmi_moves_a_tied_parameter_as_one():
    X, y = sequences("gaussian", (8,) * 12), np.arange(12) % 2
    member = hmm_with(GMMDensity(), ["means"], 2, tol=1e-2, max_iter=100)
    before, after = (
        LikelihoodBankClassifier(member, discriminative=mmi).fit(X, y).estimators_[0]
        for mmi in (False, True)
    )
    assert_tied(after)
    assert np.abs(after.emissions_[0].means_ - before.emissions_[0].means_).min() > 1e-3


def test_a_warm_start_ties_what_was_free():
    X = sequences("gaussian")
    hmm = fit(hmm_with(DiagonalGMMDensity(), ()), X)
    assert_tied(fit(hmm.set_params(tied=["variances"], warm_start=True), X))


def test_tied_rates_that_are_set_in_one_state_only_are_refused():
    X = sequences("poisson")
    hmm = fit(hmm_with(PoissonDensity(), "rates"), X)
    hmm.emissions_[1].rates_ *= 2
    with pytest.raises(ValueError, match="rates_ is tied, but differs"):
        hmm.score(X)


@pytest.mark.parametrize(
    ("emission", "tied", "message"),
    [
        (DiagonalGMMDensity(), "covariances", "in tied must be one of .*'variances'"),
        (CategoricalDensity(), "means", "in tied must be one of .'probabilities'"),
        (DiagonalGMMDensity(), True, "tied must name parameters"),
        (Poisson(), "rates", "Poisson cannot share parameters"),
        ([GMMDensity()] * 3, "means", "emission is a list"),
    ],
)
def test_what_cannot_be_tied_is_refused(emission, tied, message):
    with pytest.raises(ValueError, match=message):
        hmm_with(emission, tied).fit(sequences("categorical"))
