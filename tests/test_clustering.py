"""Clusters of sequences. The shared checks are in test_common and test_ragged."""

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

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    HMMDensity,
    SequenceMixture,
)
from skdiffusion._clustering import em, spectral

X, y, _ = strokes(45)


def overlapping():
    rng = np.random.default_rng(0)
    return [rng.normal(i % 3 == 0, 1, (rng.integers(3, 8), 2)) for i in range(60)]


@pytest.mark.parametrize("name", [None, *densities()])
def test_the_classes_are_found_and_new_sequences_join_them(name):
    mixture = SequenceMixture(densities().get(name), n_components=3)
    labels = mixture.fit_predict(X)
    new, classes, _ = strokes(15, seed=1)
    found = np.r_[labels, mixture.predict(new)]
    index = adjusted_rand_score(np.r_[y, classes], found)
    # The recipe misplaces two short strokes, and EM puts them right if it is exact.
    assert index > 0.9 if name in (None, "network") else index == 1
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
    links = spectral._links(points, points)
    walk = links @ np.diag(1 / (weights @ links)) @ links.T @ np.diag(weights)
    values, vectors = map(np.real, np.linalg.eig(walk))
    order = np.argsort(-values)[1:4]
    vectors /= np.sqrt(np.average(vectors**2, axis=0, weights=weights))
    expected = vectors[:, order] * values[order] ** 2
    found = links @ spectral.DiffusionMap.learn(points, weights, 3).coordinates
    assert_allclose(np.abs(found), np.abs(expected), atol=1e-8)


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
    X, history, step = overlapping(), [], em.Mixture.maximised

    def recorded(self, *args):
        scores = np.column_stack([d.score_samples(X) for d in self.densities])
        history.append(logsumexp(scores, b=self.weights, axis=1).sum())
        return step(self, *args)

    monkeypatch.setattr(em.Mixture, "maximised", recorded)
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
