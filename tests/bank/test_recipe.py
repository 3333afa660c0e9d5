"""The default bank: its size, its prior, discriminative training and probabilities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from scipy.integrate import trapezoid
from scipy.linalg import solve_sylvester
from scipy.signal import lfilter
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.mixture import GaussianMixture

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._bank.views import mmi
from skdiffusion.datasets import load_japanese_vowels

X, y, _ = strokes()


def noisy(seed=0):
    rng = np.random.default_rng(seed)
    return [x + 1.5 * rng.standard_normal(x.shape) for x in X]


def test_the_default_on_the_vowels():
    X, y = load_japanese_vowels(return_X_y=True)
    bank = LikelihoodBankClassifier().fit(X[:270], y[:270])
    proba = bank.predict_proba(X[270:])
    accuracy = np.mean(bank.classes_[proba.argmax(axis=1)] == y[270:])
    assert accuracy > 0.98
    assert abs(proba.max(axis=1).mean() - accuracy) < 0.05


@pytest.mark.parametrize(
    ("n_features", "n_states", "emission"),
    [(4, 2, GMMDensity), (21, 2, DiagonalGMMDensity), (251, None, DiagonalGMMDensity)],
)
def test_wider_data_gets_plainer_states(n_features, n_states, emission):
    X = np.random.default_rng(0).normal(size=(6, 12, n_features)).cumsum(axis=1)
    X = pd.DataFrame(X.reshape(72, -1)).add_prefix("x").groupby(np.arange(72) // 12)
    bank = LikelihoodBankClassifier(n_states=n_states, fisher=False)
    bank.fit([x for _, x in X], np.arange(6) % 2)
    assert type(bank.estimators_[0].emissions_[0]) is emission


def test_the_default_tells_processes_apart_by_their_dynamics_alone():
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    X = [lfilter([1], [1, 0.5 - label], rng.standard_normal(80)) for label in y]
    bank = LikelihoodBankClassifier().fit(X[:20], y[:20])
    assert bank.estimators_[0].clock_ == "cyclic"
    assert bank.score(X[20:], y[20:]) > 0.97


@pytest.mark.parametrize(("length", "n_points"), [(2, 4), (6, 6), (40, 32)])
def test_the_clock_is_sized_from_the_lengths(length, n_points):
    rng, labels = np.random.default_rng(0), np.arange(8) % 2
    ramp = np.linspace(-3, 3, length)
    ramps = [(1 - 2 * label) * ramp + 0.1 * rng.normal(size=length) for label in labels]
    bank = LikelihoodBankClassifier().fit(ramps, labels)
    assert len(bank.estimators_[0].clock_path_) == n_points
    bank.set_params(n_states=3).fit(ramps, labels)
    assert len(bank.estimators_[0].transmat_) == 3


def test_sharpness_scales_the_score_per_frame_and_root_of_features():
    bank = LikelihoodBankClassifier(HMMDensity(2), sharpness=3).fit(X[:-1], y[:-1])
    lengths = np.array([len(x) for x in X])[:, None]
    logits = 3 * bank.score_classes(X) / lengths / np.sqrt(2) + np.log([8, 8, 7])
    assert_allclose(bank.predict_proba(X), softmax(logits, axis=1))


@pytest.mark.parametrize("name", densities())
def test_discriminative_training_raises_the_right_posterior(name):
    def loss(discriminative):
        bank = LikelihoodBankClassifier(
            densities()[name], discriminative=discriminative, sharpness=8
        )
        return log_loss(y, bank.fit(noisy(), y).predict_proba(noisy()))

    assert loss(True) < 0.9 * loss(False)


@pytest.mark.parametrize("name", ["hmm", "switching", "observed"])
def test_the_discriminative_gradient_is_the_slope_of_its_loss(name, monkeypatch):
    losses, minimize = [], mmi.minimize

    def spy(loss, start, **options):
        losses.append((loss, start))
        return minimize(loss, start, **options)

    monkeypatch.setattr(mmi, "minimize", spy)
    monkeypatch.setattr(mmi, "_LEAST_ERROR", 0.0)
    LikelihoodBankClassifier(densities()[name], discriminative=True).fit(noisy(), y)
    loss, start = losses[0]
    value, gradient = loss(start)
    direction = gradient * np.random.default_rng(0).random(gradient.shape)
    # One-sided, since a leak may sit at its bound.
    slope = (value - loss(-1e-7 * direction)[0]) / 1e-7
    assert_allclose(gradient @ direction, slope, rtol=1e-4)


def test_a_member_still_integrates_to_one():
    pairs = [x[3:5, :1] for x in noisy()]
    bank = LikelihoodBankClassifier(densities()["switching"], discriminative=True)
    grid = np.linspace(-70, 70, 301)
    plane = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2, 1)
    density = np.exp(bank.fit(pairs, y).score_classes(plane)).reshape(301, 301, 3)
    assert_allclose(trapezoid(trapezoid(density, grid, axis=0), grid, axis=0), 1, 1e-3)


def test_the_discriminative_step_of_the_recipe_raises_the_right_posterior():
    def loss(flag):
        bank = LikelihoodBankClassifier(discriminative=flag, fisher=False, sharpness=8)
        return log_loss(y, bank.fit(noisy(), y).predict_proba(noisy()))

    assert loss(True) < loss(False)


def test_partial_fit_keeps_the_discriminative_correction():
    member = DiagonalGMMDensity(alpha=0)
    bank = LikelihoodBankClassifier(member, discriminative=True).fit(noisy(), y)
    before = bank.score_classes(X)
    assert_allclose(bank.partial_fit(noisy(), y).score_classes(X), before, rtol=1e-8)


def test_the_pooled_prior_is_a_regression_with_imagined_steps():
    rng, alpha, labels = np.random.default_rng(0), 0.2, np.arange(6) % 2
    X = rng.normal(size=(6, 20, 2)).cumsum(axis=1)
    X = (X - X.mean(axis=(0, 1))) / X.std(axis=(0, 1))
    member = DiffusionNetworkDensity(
        0, activation="linear", covariance_type="full", prior_type="pooled", alpha=alpha
    )
    bank = LikelihoodBankClassifier(member.set_params(tol=0, max_iter=30))
    net = bank.fit(X, labels).estimators_[0]

    residuals = X.copy()
    for label in (0, 1):
        slices = X[labels == label].reshape(3, 10, 2, 2).mean(axis=(0, 2))
        residuals[labels == label] -= slices.repeat(2, axis=0)
    pairs = np.dstack([residuals[:, :-1], residuals[:, 1:]]).reshape(-1, 4)
    own = X[labels == 0]
    rows = np.dstack([np.ones((3, 19)), own[:, :-1], own[:, 1:]]).reshape(-1, 5)
    gram, n_imagined = rows.T @ rows, 60 * alpha * 19
    gram[1:, 1:] += n_imagined * pairs.T @ pairs / len(pairs)
    gram[1:, 1:] += alpha * 60 * np.diag([30, 30, 0.5, 0.5])
    roughness = np.minimum((np.diff(X, axis=1) ** 2).mean(axis=(0, 1)), 1)
    noise = np.eye(2)
    for _ in range(20):  # the weak prior is there too, and ties the two together
        slopes = solve_sylvester(gram[:3, :3], 10 * alpha * noise, gram[:3, 3:])
        errors = np.vstack([-slopes, np.eye(2)])
        scatter = errors.T @ gram @ errors + alpha * np.diag(roughness)
        noise = scatter / (len(rows) + n_imagined + alpha)

    miss = own[0, 1] - np.append(1, own[0, 0]) @ slopes
    expected = miss @ np.linalg.solve(noise, miss) + np.log(np.linalg.det(noise))
    got = net.score_frames(own[:1])[0][1]
    assert_allclose(got, -expected / 2 - np.log(2 * np.pi), rtol=1e-6)


@pytest.mark.parametrize("kind", [GMMDensity, DiagonalGMMDensity])
def test_a_pooled_gaussian_borrows_the_scatter_about_the_mean_paths(kind):
    rng, alpha, labels = np.random.default_rng(0), 0.2, np.arange(6) % 2
    X = rng.normal(size=(6, 20, 2)).cumsum(axis=1)
    X = (X - X.mean(axis=(0, 1))) / X.std(axis=(0, 1))
    bank = LikelihoodBankClassifier(kind(prior_type="pooled", alpha=alpha))
    member = bank.fit(X, labels).estimators_[0]

    residuals = X.copy()
    for label in (0, 1):
        slices = X[labels == label].reshape(3, 10, 2, 2).mean(axis=(0, 2))
        residuals[labels == label] -= slices.repeat(2, axis=0)
    later, frames = residuals[:, 1:].reshape(-1, 2), X[labels == 0].reshape(-1, 2)
    mean, n_pooled = frames.sum(axis=0) / (60 + alpha), 60 * alpha * 19
    scatter = (frames - mean).T @ (frames - mean) + alpha * np.outer(mean, mean)
    scatter += n_pooled * later.T @ later / len(later) + alpha * (1 + 30) * np.eye(2)
    expected = scatter / (60 + alpha + n_pooled)

    assert_allclose(member.means_[0], mean)
    if kind is GMMDensity:
        assert_allclose(member.covariances_[0], expected)
    else:
        assert_allclose(member.variances_[0], np.diag(expected))


def test_n_jobs_changes_nothing_in_discriminative_training():
    one, two = (LikelihoodBankClassifier(n_jobs=n).fit(noisy(), y) for n in (1, 2))
    assert_array_equal(one.score_classes(X), two.score_classes(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"estimator": GaussianMixture(), "discriminative": True}, "this library's"),
        ({"estimator": HMMDensity(), "n_states": 3}, "belong to the default"),
        ({"discriminative": "yes"}, "discriminative"),
        ({"sharpness": 0}, "sharpness"),
        ({"n_states": 0}, "n_states"),
        ({"dt": "time"}, "dt"),
    ],
)
def test_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        LikelihoodBankClassifier(**arguments).fit(X, y)


@pytest.fixture(scope="module")
def vowels():
    X, y = load_japanese_vowels(return_X_y=True)
    return X[::3], y[::3], X[1::3], y[1::3]


def spiked(x, column, value):
    x = x.copy()
    x[3, column] = value
    return x


def test_a_glitch_decides_no_class(vowels):
    X, y, X_test, y_test = vowels
    bank = LikelihoodBankClassifier().fit([spiked(X[0], ..., -9999), *X[1:]], y)
    assert bank.score(X_test, y_test) > 0.97
    assert bank.score([spiked(x, 0, 30) for x in X_test], y_test) > 0.93


def test_a_sequence_without_a_channel_is_left_to_the_members():
    # Two channels measure one level, so a patch with only one is like none in training.
    rng, y = np.random.default_rng(1), np.arange(120) % 3
    X = y[:, None, None] - 1 + 0.2 * rng.normal(size=(120, 1, 1))
    X = X + 0.3 * rng.normal(size=(120, 20, 1)) + 0.05 * rng.normal(size=(120, 20, 2))
    joined, members = (
        LikelihoodBankClassifier(fisher=fisher)
        .fit(X[:30], y[:30])
        .score(X[30:] * [np.nan, 1], y[30:])
        for fisher in (True, False)
    )
    assert members > 0.95
    assert joined > members - 0.03


def test_a_flag_that_rose_once_decides_no_class(vowels):
    X, y, X_test, y_test = vowels
    X, X_test = ([np.pad(x, [(0, 0), (0, 1)]) for x in own] for own in (X, X_test))
    bank = LikelihoodBankClassifier().fit([spiked(X[0], -1, 1), *X[1:]], y)
    assert bank.score([spiked(x, -1, 1) for x in X_test], y_test) > 0.97


def test_brief_events_that_many_sequences_have_are_kept():
    X, y = (
        np.random.default_rng(0).normal(size=(40, 250, 2)) * [1, 0],
        np.arange(40) % 2,
    )
    X[y == 1, 100, 1] = 1.0
    assert LikelihoodBankClassifier().fit(X[:20], y[:20]).score(X[20:], y[20:]) == 1


def test_partial_fit_refuses_a_column_that_the_front_end_left_out(vowels):
    X, y, _, _ = vowels
    bank = LikelihoodBankClassifier().partial_fit(
        [x * np.r_[0, [1] * 11] for x in X], y, y
    )
    with pytest.raises(ValueError, match="Column 0 of X was constant"):
        bank.partial_fit(X, y)


def test_arguments_that_change_after_fit_change_no_prediction(vowels):
    X, y, _, _ = vowels
    bank = LikelihoodBankClassifier().fit(X, y)
    before = bank.predict_proba(X)
    assert_allclose(bank.set_params(dt="index", n_states=2).predict_proba(X), before)
