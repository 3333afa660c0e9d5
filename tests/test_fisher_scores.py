"""The transformer from sequences to a table. The shared lists run the common checks."""

import numpy as np
import pandas as pd
import pytest
from emissions import EMISSIONS, FRAME_DENSITIES, Poisson, core, hmm_of, linear
from emissions import sequences as sequences_for
from numpy.testing import assert_allclose, assert_array_equal
from ragged import strokes
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeCV
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FisherScores,
    FrameDensity,
    HMMDensity,
)
from skdiffusion._core.fisher.gradients import sequence_gradients
from skdiffusion._densities.base.density import fitted

X, _, _ = strokes(12)
SHORT = {"max_iter": 3, "tol": 0, "random_state": 0}
DENSITIES = {
    **{name: clone(EMISSIONS[name]).set_params(**SHORT) for name in FRAME_DENSITIES},
    **{f"{name} hmm": hmm_of(name) for name in ("full", "poisson", "each")},
    "correlated hmm": hmm_of("correlated", topology="left-to-right"),
    "gaussian viterbi": hmm_of("gaussian", solver="viterbi"),
    "linear network": linear(alpha=5.0, **SHORT),
    "logistic network": DiffusionNetworkDensity(0, **SHORT),
}
BOTH = pytest.mark.parametrize(
    "scores", [FisherScores(), FisherScores(HMMDensity(2, **SHORT))], ids=repr
)


def differences(density, X, size=1e-7):
    """Differentiate `score_samples` along one coordinate after another."""
    handle = fitted(density)
    shapes = handle.model.gradient(handle.params, handle.state.statistics)

    def scores(part, entry, length):
        steps = [np.zeros(shape.shape) for shape in shapes]
        steps[part][entry] = length
        params = handle.model.move(handle.params, iter(steps))
        return handle.with_params(params).score_samples(X)

    return np.column_stack(
        [
            (scores(part, entry, size) - scores(part, entry, -size)) / (2 * size)
            for part, shape in enumerate(shapes)
            for entry in np.ndindex(shape.shape)
        ]
    )


def normalised(gradients, X):
    per_frame = gradients / [[len(x)] for x in X]
    roots = np.sign(per_frame) * np.sqrt(np.abs(per_frame))
    centred = roots - roots.mean(axis=0)
    return centred / np.sqrt((centred**2).sum(axis=1).mean())


@pytest.mark.parametrize(
    ("name", "missing"),
    [(name, False) for name in DENSITIES]
    + [(name, True) for name in DENSITIES if "network" not in name],
)
def test_scores_are_finite_differences_of_score_samples(name, missing):
    X = sequences_for(name.split()[0], missing=missing)
    scores = FisherScores(DENSITIES[name]).fit(X)
    expected = differences(scores.estimator_, X)
    gradients = sequence_gradients(*core(scores.estimator_, X))
    # Across gaps, the statistics of a diffusion are interpolated; its scores are not.
    is_interpolated = missing and name in ("each hmm", "correlated hmm")
    assert_allclose(
        gradients, expected, rtol=1e-5, atol=1e-4 if is_interpolated else 1e-6
    )
    table, expected = scores.transform(X), normalised(expected, X)
    assert_allclose(table @ table.T, expected @ expected.T, atol=1e-3)


def test_the_scores_of_one_gaussian_are_its_first_two_moments():
    scores = FisherScores(DiagonalGMMDensity(alpha=20)).fit(X)
    gaussian = scores.estimator_
    white = [(x - gaussian.means_) / np.sqrt(gaussian.variances_) for x in X]
    gradients = np.array([np.hstack([z, z**2 - 1]).sum(axis=0) for z in white])
    assert_allclose(scores.transform(X), normalised(gradients, X), atol=1e-4)


def test_times_and_input_currents_reach_the_density():
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame(x, rng.integers(1, 4, len(x)).cumsum()) for x in X]
    network = DiffusionNetworkDensity(0, dt="index", input_columns=[1], **SHORT)
    scores = FisherScores(network)
    table = scores.fit_transform(frames)
    expected = normalised(differences(scores.estimator_, frames), X)
    assert_allclose(table @ table.T, expected @ expected.T, atol=1e-3)


def test_the_gradient_of_a_network_with_hidden_units_is_estimated_by_particles():
    network = DiffusionNetworkDensity(1, resample=False, **SHORT).fit(X)
    network.set_params(n_particles=4000)
    short = [x[:5] for x in X[:3]]
    estimate = sequence_gradients(*core(network, short))
    expected = differences(network, short)
    assert np.linalg.norm(estimate - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "density", [None, HMMDensity(2, **SHORT), DiffusionNetworkDensity(2, **SHORT)]
)
def test_a_row_ignores_its_batch_and_the_threads(density):
    many = strokes(70)[0]
    table = FisherScores(density).fit_transform(many)
    scores = FisherScores(density, n_jobs=2).fit(many)
    assert_array_equal(scores.transform(many), table)
    assert_allclose(scores.transform(many[::-9]), table[::-9], atol=1e-6)


@BOTH
def test_weights_repeat_or_remove_and_order_and_units_are_irrelevant(scores):
    weights = np.resize([2, 0, 1, 1, 3], len(X))
    repeats = np.random.default_rng(0).permutation(np.arange(len(X)).repeat(weights))
    moved = [x * [1e-3, 50] + 7 for x in X]
    assert_allclose(
        clone(scores).fit([moved[i] for i in repeats]).transform(moved),
        clone(scores).fit_transform(X, sample_weight=weights),
        atol=1e-4,
    )


@BOTH
def test_a_linear_model_reads_a_frequency_from_the_scores(scores):
    rng = np.random.default_rng(0)
    y = rng.uniform(0.1, 0.6, 120)
    phases = [w * np.arange(rng.integers(40, 80)) + rng.uniform(0, 7) for w in y]
    waves = [np.sin(np.c_[p, p[1] - p[0] + p]) for p in phases]
    waves = [x + rng.normal(0, 0.05, x.shape) for x in waves]
    if scores.estimator is not None:
        scores = FisherScores(linear())
    model = make_pipeline(clone(scores), RidgeCV(np.logspace(-3, 1, 5)))
    assert model.fit(waves[:80], y[:80]).score(waves[80:], y[80:]) > 0.9


@BOTH
def test_names_and_pandas_output(scores):
    frames = pd.Series([pd.DataFrame(x, columns=["a", "b"]) for x in X], range(5, 17))
    scores = clone(scores).set_output(transform="pandas")
    table = scores.fit_transform(frames)
    assert list(table) == [f"fisherscores{i}" for i in range(table.shape[1])]
    assert list(table) == list(scores.get_feature_names_out())
    # The rows are named by scikit-learn, whose older versions ignore a Series' index.
    stock = FunctionTransformer(lambda X: np.zeros((len(X), 1)))
    stock.set_params(feature_names_out=lambda *_: ["zero"]).set_output(
        transform="pandas"
    )
    assert list(table.index) == list(stock.fit_transform(frames).index)
    assert list(scores.feature_names_in_) == ["a", "b"]


def test_a_static_column_follows_the_scores():
    ages = np.arange(20.0, 32.0)
    wide = [np.insert(x, 0, age, axis=1) for x, age in zip(X, ages, strict=True)]
    scores = FisherScores()
    table = scores.fit_transform(wide)
    assert table.shape[1] == len(scores.get_feature_names_out())
    assert_allclose(table[:, :-1], FisherScores().fit_transform(X), atol=1e-4)
    assert np.corrcoef(table[:, -1], ages)[0, 1] == pytest.approx(1)


@BOTH
def test_an_oversized_table_is_refused(scores, monkeypatch):
    scores = clone(scores).fit(X)
    limit = 100 * scores.transform(X).nbytes / 2**30
    monkeypatch.setenv("SKDIFFUSION_MEMORY_LIMIT", str(limit))
    assert len(scores.transform(X * 100)) == 1200
    with pytest.raises(ValueError, match="scores of 1212 sequences at once would need"):
        scores.transform(X * 101)


class WithoutGradient(Poisson):
    gradient = FrameDensity.gradient


@BOTH
@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"estimator": GaussianMixture()}, TypeError, "this library's densities"),
        ({"estimator": WithoutGradient()}, NotImplementedError, "Gradient.gradient"),
        ({"estimator": linear(), "dt": "index"}, ValueError, "set it on that"),
        ({"estimator": HMMDensity(0)}, ValueError, "n_states"),
        ({"dt": "seconds"}, ValueError, "dt must be"),
    ],
)
def test_a_refused_fit_leaves_the_model_whole(scores, params, error, message):
    scores = clone(scores)
    before = scores.fit_transform(X)
    with pytest.raises(error, match=message):
        scores.set_params(**params).fit([abs(x[:, :1]) // 1 for x in X])
    assert_array_equal(scores.transform(X), before)
    assert scores.n_features_in_ == 2


def test_a_sequence_without_a_gradient_is_named():
    scores = FisherScores(HMMDensity(3, exitprob_init="last", **SHORT)).fit(X)
    with pytest.raises(ValueError, match="Sequence 1 has probability zero"):
        scores.transform([X[0], X[1][:1]])
    with pytest.raises(ValueError, match=r"equence 1 (is not finite|has probability)"):
        scores.transform([X[0], 1e150 * X[1]])


def test_the_seed_overrides_that_of_the_density_which_stays_unfitted():
    mixture = DiagonalGMMDensity(5, max_iter=1, tol=1e-9, random_state=0)
    with pytest.warns(ConvergenceWarning, match="DiagonalGMMDensity did not converge"):
        one, same, other = (
            FisherScores(mixture, random_state=seed).fit_transform(X)
            for seed in (1, 1, 2)
        )
    assert_array_equal(one, same)
    assert not np.allclose(one, other)
    assert not hasattr(mixture, "means_")
