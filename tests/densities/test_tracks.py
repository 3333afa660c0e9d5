"""Lengths and angles, as in the steps and turns of an animal's track."""

import pickle

import numpy as np
import pytest
from emissions import assert_gradient, fit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from skdiffusion import ColumnDensity, GammaDensity, HMMDensity, VonMisesDensity
from skdiffusion.testing import check_density

rng = np.random.default_rng(0)
STATES = (rng.random(1500) < 0.08).cumsum() % 2
STEPS = rng.gamma(np.array([1.0, 3.0])[STATES], np.array([0.2, 1.0])[STATES])[:, None]
STEPS_WITH_ZEROS = STEPS * (rng.random(1500) > 0.1 * (STATES == 0))[:, None]
TURNS = rng.vonmises(np.array([np.pi, 0.0])[STATES], 1 + 3 * STATES)[:, None]
TRACK = np.hstack([STEPS_WITH_ZEROS, TURNS])
PARTS = [("step", GammaDensity(), 0), ("turn", VonMisesDensity(), 1)]


def hmm_of(emission, **params):
    return HMMDensity(
        2, emission=emission, topology="ergodic", random_state=0, **params
    )


def test_both_pass_the_checks():
    check_density(GammaDensity(), [np.hstack([STEPS, STEPS_WITH_ZEROS])[:100]])
    check_density(VonMisesDensity(), [np.hstack([TURNS, TURNS / 3 + 3])[:100]])


def test_gamma_agrees_with_scipy():
    x = STEPS_WITH_ZEROS[:, 0]
    model = GammaDensity(alpha=0).fit([STEPS_WITH_ZEROS])
    law, zero = stats.gamma(*stats.gamma.fit(x[x > 0], floc=0)), (x == 0).mean()
    found = np.hstack([model.mean_, model.std_, model.zero_probability_])
    assert_allclose(found, [law.mean(), law.std(), zero], rtol=1e-8)
    expected = np.where(x > 0, np.log1p(-zero) + law.logpdf(x), np.log(zero))
    assert_allclose(model.score_frames([STEPS_WITH_ZEROS])[0], expected, atol=1e-7)


def test_von_mises_agrees_with_scipy_wherever_the_circle_is_cut():
    kappa, location, _ = stats.vonmises.fit(TURNS[STATES == 0, 0], fscale=1)
    for x in TURNS[STATES == 0], TURNS[STATES == 0] % (2 * np.pi):
        model = VonMisesDensity(alpha=0).fit([x])
        assert_allclose([*model.location_, *model.concentration_], [location, kappa])
        expected = stats.vonmises.logpdf(x[:, 0], kappa, location)
        assert_allclose(model.score_frames([x])[0], expected)


@pytest.mark.parametrize(("held", "free"), [("mean", "std"), ("std", "mean")])
def test_a_frozen_moment_leaves_the_other_at_its_best(held, free):
    def loss(value):
        own = {held: 2.0, free: value}
        shape = (own["mean"] / own["std"]) ** 2
        return -stats.gamma.logpdf(STEPS, shape, scale=own["mean"] / shape).sum()

    model = GammaDensity(alpha=0, frozen=[held], **{f"{held}_init": 2.0}).fit([STEPS])
    best = optimize.minimize_scalar(loss, bounds=(0.1, 10), options={"xatol": 1e-8}).x
    assert getattr(model, f"{held}_") == 2.0
    assert_allclose(getattr(model, f"{free}_"), best, rtol=1e-6)


def test_the_prior_respects_units_and_batches_add_up():
    model = GammaDensity(alpha=5).fit([STEPS_WITH_ZEROS])
    small = GammaDensity(alpha=5).fit([1e-9 * STEPS_WITH_ZEROS])
    assert_allclose([small.mean_, small.std_], [1e-9 * model.mean_, 1e-9 * model.std_])
    whole = ColumnDensity(PARTS, alpha=0).fit([TRACK])
    is_zero = TRACK[:, 0] == 0  # so the first batch has none
    online = ColumnDensity(PARTS, alpha=0).partial_fit([TRACK[~is_zero]])
    online = pickle.loads(pickle.dumps(online)).partial_fit([TRACK[is_zero]])
    assert_allclose(online.score([TRACK]), whole.score([TRACK]))


def test_an_hmm_finds_the_states_of_a_track():
    hmm = hmm_of(ColumnDensity(PARTS)).fit([TRACK])
    parts = [state.named_densities_ for state in hmm.emissions_]
    slow, fast = sorted(parts, key=lambda part: part.step.mean_[0])
    assert_allclose([slow.step.mean_, fast.step.mean_], [[0.2], [3.0]], rtol=0.1)
    assert_allclose(
        np.cos([slow.turn.location_, fast.turn.location_]), [[-1], [1]], 0.02
    )
    assert fast.step.zero_probability_ < 0.01 < 0.07 < slow.step.zero_probability_
    assert (hmm.sample(n_frames=500)[0][:, 0] >= 0).all()


@pytest.mark.parametrize(
    "tied",
    [
        [],
        ["step__std", "turn__location"],
        ["step__mean", "step__zero_probability", "turn__concentration"],
    ],
)
def test_em_rises_and_gradients_are_exact(tied):
    X = [np.where(np.arange(200).reshape(100, 2) % 7, TRACK[:100], np.nan)]
    hmm = fit(hmm_of(ColumnDensity(PARTS), tied=tied, alpha=1, max_iter=4, tol=0), X)
    assert (np.diff(hmm.history_) > -1e-9).all()
    assert_gradient(hmm, X)


def test_a_first_zero_says_nothing_of_the_state():
    hmm = hmm_of(GammaDensity()).fit([STEPS[:300]])
    assert [state.zero_probability_[0] for state in hmm.emissions_] == [0, 0]
    zero, blank = STEPS[:50].copy(), STEPS[:50].copy()
    zero[20], blank[20] = 0.0, np.nan
    assert_array_equal(*hmm.decode([zero, blank]))
    assert_allclose(np.diff(hmm.score_samples([blank, zero])), np.log(1e-6))
    single = GammaDensity().fit([STEPS])
    assert_allclose(single.aic([STEPS]), 2 * 2 - 2 * single.score([STEPS]))


def test_a_constant_column_favours_no_state():
    X = [np.hstack([STEPS[:200], np.full((200, 1), 7.0)])]
    stds = [state.std_[1] for state in fit(hmm_of(GammaDensity()), X).emissions_]
    assert_allclose(stds, 7e-4, rtol=1e-4)


def test_angles_are_averaged_across_the_cut():
    hmm = fit(hmm_of(ColumnDensity(PARTS), max_iter=1), [TRACK[:100]])
    for state, location in zip(hmm.emissions_, (2.8, -2.9), strict=True):
        state.named_densities_.turn.location_[:] = location
        state.named_densities_.turn.concentration_[:] = 10
    hmm.transmat_[:] = 0.5
    (ahead,) = hmm.forecast([TRACK[:9]], 1, n_samples=20_000, random_state=0)
    turns = ahead.samples[:, 0, 1]
    assert_allclose(ahead.mean[0, 1], stats.circmean(turns), atol=0.015)
    assert_allclose(ahead.std[0, 1], stats.circstd(turns), atol=0.015)
    (filled,) = hmm.impute([np.vstack([TRACK[:9], [np.nan, np.nan]])])
    assert_allclose(filled[-1], ahead.mean[0])


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (GammaDensity(), TURNS, "Negative values in data: sequence 0"),
        (GammaDensity(zero_probability_init=1), STEPS, "must be below one"),
        (VonMisesDensity(), np.degrees(TURNS), "convert degrees"),
        (VonMisesDensity(location_init=180), TURNS, "not in degrees"),
    ],
)
def test_bad_input_names_its_cause(model, x, message):
    with pytest.raises(ValueError, match=message):
        model.fit([x])
