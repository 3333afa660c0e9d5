"""Clusters of sequences. The shared checks are in test_common and test_ragged."""

import pickle
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.utils import shuffle

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    HMMDensity,
    SequenceMixture,
)
from skdiffusion._clustering import Mixture
from skdiffusion._core.fisher import spectral
from skdiffusion.datasets import load_japanese_vowels

X, y, _ = strokes(45)


def overlapping():
    rng = np.random.default_rng(0)
    return [rng.normal(i % 3 == 0, 1, (rng.integers(3, 8), 2)) for i in range(60)]


def levels(*sizes):
    """Groups of noise that are ten deviations apart, one group after the other."""
    rng, y = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    return [rng.normal(10 * label, 1, (rng.integers(20, 30), 1)) for label in y], y


def waves(*sizes):
    """Groups of noisy sines that differ in their pace, at any phase."""
    rng, y = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    paces = np.array([0.2, 0.5, 0.9, 1.5, 2.4])[y]
    angles = [rng.uniform(0, 7) + p * np.arange(rng.integers(40, 50)) for p in paces]
    return [rng.normal(np.sin(angle), 0.2)[:, None] for angle in angles], y


def speakers(*sizes):
    X, y = load_japanese_vowels(return_X_y=True)
    pairs = zip(np.unique(y)[[2, 0, 5]], sizes, strict=False)
    rows = np.concatenate([np.flatnonzero(y == one)[:size] for one, size in pairs])
    assert len(rows) == sum(sizes)
    return [X[row] for row in rows], y[rows]


@pytest.mark.parametrize("density", [None, HMMDensity(2)], ids=["recipe", "hmm"])
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (levels, (80, 20)),
        (levels, (270, 30)),
        (levels, (100, 50, 25, 15, 10)),
        (speakers, (118, 12)),
        (speakers, (118, 30, 12)),
    ],
)
def test_groups_of_unequal_sizes_are_found(make, sizes, density):
    X, y = make(*sizes)
    labels = SequenceMixture(density, n_components=len(sizes)).fit_predict(X)
    assert adjusted_rand_score(y, labels) == 1


def test_offsets_that_form_no_groups_do_not_hide_those_of_shape():
    X, y = waves(80, 20)
    offsets = np.random.default_rng(0).normal(0, 3, len(X))
    X = [x + offset for x, offset in zip(X, offsets, strict=True)]
    assert adjusted_rand_score(y, SequenceMixture().fit_predict(X)) == 1


def test_an_outlier_does_not_take_the_place_of_a_group():
    X, y = waves(40, 20)
    labels = SequenceMixture().fit_predict([*X, X[0] + 100])
    assert adjusted_rand_score(y, labels[:-1]) == 1


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (levels, (60,)),
        (levels, (30, 30)),
        (waves, (60, 15)),
        (waves, (20, 20, 20)),
        (levels, (50, 25, 15)),
        (levels, (15, 15, 15, 15, 15)),
        (waves, (40, 25, 20, 15, 15)),
    ],
)
def test_a_search_chooses_the_true_number_of_clusters(make, sizes):
    X, n_groups = shuffle(make(*sizes)[0], random_state=0), len(sizes)
    grid = {"n_components": range(max(n_groups - 1, 1), n_groups + 3)}
    search = GridSearchCV(SequenceMixture(), grid, cv=3, refit=False).fit(X)
    assert search.best_params_ == {"n_components": n_groups}


def test_a_cut_through_a_group_that_is_not_scored_still_lowers_the_score():
    X, y = levels(60, 15)
    assert SequenceMixture().fit(X).score(X[60:]) == pytest.approx(2)
    mixture = SequenceMixture(n_components=3).fit(X)
    assert len(set(mixture.labels_[y == 1])) == 1
    assert mixture.score(X[60:]) < 2


def test_ten_times_the_clusters_take_less_than_ten_times_as_long():
    X, seconds = np.random.default_rng(0).normal(size=(1000, 12, 1)), {}
    for n_clusters in 2, 50, 500:  # the first may have to compile
        start = time.process_time()
        labels = SequenceMixture(n_components=n_clusters).fit_predict(X)
        seconds[n_clusters] = time.process_time() - start
        assert len(set(labels)) == n_clusters
    assert seconds[500] < 10 * seconds[50]


def test_a_fitted_model_ignores_the_defaults_of_a_later_release(monkeypatch):
    X = overlapping()
    mixture = SequenceMixture(n_components=3).fit(X[:40])
    stored, expected = pickle.dumps(mixture), mixture.predict_proba(X)
    for name, value in list(vars(spectral).items()):
        if name.isupper() and isinstance(value, int | float):
            monkeypatch.setattr(spectral, name, 2 * value)
    assert_allclose(pickle.loads(stored).predict_proba(X), expected, rtol=1e-9)


@pytest.mark.parametrize("name", [None, *densities()])
def test_the_classes_are_found_and_new_sequences_join_them(name):
    mixture = SequenceMixture(densities().get(name), n_components=3)
    labels = mixture.fit_predict(X)
    new, classes, _ = strokes(15, seed=1)
    found = np.r_[labels, mixture.predict(new)]
    index = adjusted_rand_score(np.r_[y, classes], found)
    least = {"network": 0.9, "clock network": 0.8}.get(name)
    assert index > least if least else index == 1
    assert_array_equal(mixture.predict(X), labels)
    assert_allclose(mixture.predict_proba(new).sum(axis=1), 1)
    assert_allclose(mixture.weights_, np.bincount(labels) / len(X), atol=0.01)


def test_samples_of_the_sequences_are_enough(monkeypatch):
    monkeypatch.setattr(spectral, "_N_SAMPLED", 20)
    monkeypatch.setattr(spectral, "_N_LANDMARKS", 60)
    X, y, _ = strokes(150)
    assert adjusted_rand_score(y, SequenceMixture(n_components=3).fit_predict(X)) == 1


def test_the_diffusion_map_holds_the_eigenvectors_of_the_walk():
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(30, 3)), rng.uniform(1, 3, 30)
    found = spectral.DiffusionMap.learn(points, weights, 2)
    links = found.links.transform(points)
    walk = links @ np.diag(1 / (weights @ links)) @ links.T @ np.diag(weights)
    values, vectors = map(np.real, np.linalg.eig(walk))
    order = np.argsort(-values)[1:4]
    vectors /= np.sqrt(np.average(vectors**2, axis=0, weights=weights))
    expected = vectors[:, order] * values[order] ** 2
    assert_allclose(np.abs(found.transform(points)), np.abs(expected), atol=1e-8)


def test_the_likelihood_and_the_fixed_point_of_em_written_out():
    X, weights = overlapping(), np.resize([1.0, 2.5], 60)
    density = DiagonalGMMDensity(1, alpha=0, tol=1e-13, max_iter=500)
    mixture = SequenceMixture(density).fit(X, sample_weight=weights)
    parts = mixture.estimators_
    joint = np.log(mixture.weights_) + [
        [norm.logpdf(x, d.means_, np.sqrt(d.variances_)).sum() for d in parts]
        for x in X
    ]
    assert_allclose(mixture.score_samples(X), logsumexp(joint, axis=1))
    assert_allclose(mixture.predict_proba(X), softmax(joint, axis=1))
    shares = weights[:, None] * softmax(joint, axis=1)
    assert_allclose(mixture.weights_, shares.sum(axis=0) / weights.sum(), atol=1e-5)
    for part, share in zip(parts, shares.T, strict=True):
        by_frame = np.repeat(share, [len(x) for x in X])
        mean = np.average(np.vstack(X), axis=0, weights=by_frame)
        assert_allclose(part.means_[0], mean, atol=1e-5)


def test_the_likelihood_rises_at_every_step(monkeypatch):
    X, history, step = overlapping(), [], Mixture.maximised

    def recorded(self, *args):
        scores = np.column_stack([d.score_samples(X) for d in self.densities])
        history.append(logsumexp(scores, b=self.weights, axis=1).sum())
        return step(self, *args)

    monkeypatch.setattr(Mixture, "maximised", recorded)
    SequenceMixture(HMMDensity(2, alpha=0, max_iter=8, tol=0)).fit(X)
    assert len(history) == 8 and (np.diff(history) > 0).all()


@pytest.mark.parametrize("density", [None, densities()["hmm"]])
def test_the_order_does_not_matter_where_the_clusters_are_unclear(density):
    X, order = overlapping(), np.random.default_rng(0).permutation(60)
    mixture = SequenceMixture(density, n_components=4)
    labels = mixture.fit_predict(X)
    assert_array_equal(mixture.fit_predict([X[i] for i in order]), labels[order])


@pytest.mark.parametrize("density", [None, densities()["hmm"]])
def test_a_sequence_of_weight_zero_gets_a_label(density):
    mixture = SequenceMixture(density, n_components=3)
    labels = mixture.fit_predict(X, sample_weight=np.arange(45) > 5)
    assert adjusted_rand_score(y, labels) == 1


@pytest.mark.parametrize("density", [None, DiagonalGMMDensity()])
@pytest.mark.parametrize("n_distinct", [1, 2])
def test_too_few_distinct_sequences_leave_clusters_empty(density, n_distinct):
    mixture = SequenceMixture(density, n_components=3)
    with pytest.warns(ConvergenceWarning, match=f"only {n_distinct} distinct"):
        mixture.fit(X[:n_distinct] * 4)
    assert np.count_nonzero(mixture.weights_) == n_distinct
    assert_allclose(mixture.predict_proba(X)[:, :n_distinct].sum(axis=1), 1)


def test_symbols_that_differ_in_their_order_alone():
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    X = [np.cumsum(rng.random(60) < (0.1, 0.9)[label]) % 3 for label in y]
    hmm = HMMDensity(3, topology="ergodic", emission=CategoricalDensity())
    assert adjusted_rand_score(y, SequenceMixture(hmm).fit_predict(X)) == 1


def test_times_gaps_and_input_currents():
    frames = [pd.DataFrame(x, np.arange(len(x)) ** 1.1, ["a", "b"]) for x in X]
    for frame in frames:
        frame["u"], frame.iloc[3, 0] = np.cos(frame.index), np.nan
    network = replace(densities()["observed"], dt="index", input_columns="u")
    labels = SequenceMixture(network, n_components=3).fit_predict(frames)
    assert adjusted_rand_score(y, labels) == 1


def test_a_search_finds_that_one_component_is_too_few():
    grid = {"n_components": [1, 3]}
    search = GridSearchCV(SequenceMixture(densities()["hmm"]), grid, cv=2).fit(X)
    assert search.best_params_ == {"n_components": 3}
    assert not hasattr(SequenceMixture(), "score_samples")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components"),
        ({"n_components": 46}, ValueError, "X has 45"),
        ({"estimator": GaussianMixture()}, TypeError, "this library's densities"),
    ],
)
def test_bad_arguments_leave_the_model_whole(arguments, error, message):
    mixture = SequenceMixture().fit(X)
    with pytest.raises(error, match=message):
        mixture.set_params(**arguments).fit(X)
    assert_array_equal(mixture.predict(X), mixture.labels_)
