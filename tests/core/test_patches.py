"""The multi-scale Fisher scores, and the ridge regression on them."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import patches as oracle
from ragged import strokes
from scipy.optimize import approx_fprime

from skdiffusion import GMMDensity, LikelihoodBankClassifier
from skdiffusion._bank import recipe
from skdiffusion._bank.views import fisher
from skdiffusion._core.features.profiles import ranks
from skdiffusion._core.fisher import patches, ridge
from skdiffusion._core.fisher.kernels import SOFTNESS, write_scores
from skdiffusion._core.fisher.patches import (
    SLICES,
    PatchKind,
    PatchMixture,
    PatchScores,
    Signal,
)
from skdiffusion._core.sequences import Sequences


def stacked(X):
    return Sequences.from_lengths(np.vstack(X), [len(x) for x in X])


def roots(mixture, X, dtype):
    """Return the signed roots of the whole of each sequence, and of each slice."""
    n = mixture.n_scores
    table, center = np.empty((len(X), 5 * n), dtype), np.zeros(5 * n, dtype)
    signal, grid = Signal.of(stacked(X)), mixture.grid
    write_scores(
        signal.sums, signal.layout(grid), grid, mixture.terms, (0, n), center, 0, table
    )
    return table.reshape(len(X), 5, n)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-6), (np.float32, 3e-5)])
@pytest.mark.parametrize(
    ("n_features", "n_taps", "dilation", "n_components"),
    [(1, 9, 1, 16), (2, 3, 2, 16), (1, 5, 8, 16), (6, 3, 4, 16), (13, 3, 1, 6)],
)
def test_scores_are_the_gradient_of_the_patches_log_density(
    n_features, n_taps, dilation, n_components, dtype, atol, monkeypatch
):
    monkeypatch.setattr(patches, "_N_COMPONENTS", n_components)
    monkeypatch.setattr(patches, "_PRECISION", dtype)
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(n, n_features)).cumsum(axis=0) for n in (1, 7, 70, 200)]
    reading = PatchKind("levels", n_taps, 2)
    mixture = PatchMixture.learn(Signal.of(stacked(X)), reading, dilation, rng)
    n_dims = mixture.means.shape[1]
    order = np.r_[n_dims : 2 * n_dims, :n_dims, 2 * n_dims]
    for x, found in zip(X[:3], roots(mixture, X, dtype), strict=False):
        points = (
            oracle.rows(x, n_taps, dilation, mixture.least_size) @ mixture.projection.T
        )
        segments = ((np.arange(len(points)) + 0.5) / len(points) * 8).astype(int)
        for index, shares in (0, np.ones(len(points))), (2, SLICES[1, segments]):
            slope = oracle.gradient(
                points,
                shares / shares.sum(),
                mixture.weights,
                mixture.means,
                mixture.variances,
            )
            slope = slope.reshape(len(order), -1)[order].T.ravel()
            assert_allclose(
                found[index] * np.sqrt(abs(slope) + SOFTNESS), slope, 1e-4, atol
            )


@pytest.mark.parametrize(
    ("n_frames", "room", "n_slices"),
    [(40, 0, 4), (40, 50_000, 8), (40, 10**6, 12), (20, 10**6, 4)],
)
def test_slices_are_as_fine_as_room_and_length_allow(n_frames, room, n_slices):
    rng = np.random.default_rng(0)
    data = stacked([rng.normal(size=(n, 1)) for n in (1, 2, *[n_frames] * 5)])
    scores = PatchScores.learn(data, 0, room=room)
    whole, sliced = scores.group_sizes.reshape(-1, 2).T
    assert_array_equal(sliced, n_slices * whole)
    # One frame is one patch, so even the farthest slice equals the whole.
    roots = scores.roots(data)[0, : whole[0] + sliced[0]]
    n = scores.mixtures[0][1][0].n_scores
    expected = np.tile(roots[:n], n_slices)
    assert_allclose(roots[whole[0] :][: n * n_slices], expected, atol=0.01)
    assert np.isfinite(scores.transform(data)).all()


def test_single_precision_keeps_a_faint_shape_on_a_high_level(monkeypatch):
    rng = np.random.default_rng(0)
    X = [level + 1e-5 * rng.normal(size=(5000, 1)) for level in (-2, 1, 3)]
    mixture = PatchMixture.learn(
        Signal.of(stacked(X)), PatchKind("levels", 9, 8), 2, rng
    )
    single = roots(mixture, X, np.float32)
    monkeypatch.setattr(patches, "_PRECISION", np.float64)
    double = roots(replace(mixture), X, np.float64)
    assert (single - double).std() < 1e-3 * double.std()


def test_where_a_sequence_lies_in_a_tile_changes_no_digit():
    rng = np.random.default_rng(0)
    x, *others = (rng.normal(size=(n, 2)) for n in (90, *range(1, 34)))
    mixture = PatchMixture.learn(
        Signal.of(stacked([x])), PatchKind("levels", 9, 20), 1, rng
    )
    alone = roots(mixture, [x], np.float32)[0]
    for other in others:
        assert_array_equal(
            roots(mixture, [1e6 * other, x, other], np.float32)[1], alone
        )


def test_the_projection_standardises_the_training_patches():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2)).cumsum(axis=0)
    mixture = PatchMixture.learn(
        Signal.of(stacked([x])), PatchKind("levels", 5, 4), 2, rng
    )
    points = oracle.rows(x, 5, 2, mixture.least_size) @ mixture.projection.T
    assert_allclose(points.mean(axis=0), 0, atol=1e-9)
    assert_allclose(points.std(axis=0), 1)
    assert_allclose(np.cov(points[:, :4].T, bias=True), np.eye(4), atol=1e-9)


def test_neither_order_nor_copies_nor_threads_change_the_scores():
    X, _, _ = strokes(300)
    counts = 1 + np.arange(300) % 3
    data = replace(stacked(X), weights=counts * 1.0)
    expected = PatchScores.learn(data, 0).transform(data)
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(300), counts))
    scores = PatchScores.learn(stacked([X[i] for i in order]), 0, 2)
    assert_array_equal(scores.transform(data, 2), expected)
    assert_allclose(scores.transform(stacked(X[7:8]))[0], expected[7], atol=1e-7)
    assert_allclose((expected**2).sum(axis=1), len(scores.group_sizes), rtol=1e-4)


def test_ranks_tell_apart_sequences_whose_columns_are_swapped():
    x = np.arange(6.0).reshape(3, 2)
    first, swapped, copy = ranks(stacked([x, x[:, ::-1], x.copy()]))
    assert first == copy != swapped


SIZES, WEIGHTS, MEAN = np.array([30, 20]), np.array([0.8, 0.2]), np.array([0.2, 0.8])


def sample(n, seed=0):
    rng = np.random.default_rng(seed)
    scores = (rng.normal(size=(n, 50)) / 5).astype(np.float32)
    targets = np.eye(2)[1 * (scores[:, :3].sum(axis=1) > 0)]
    return ridge.Sample(
        scores, targets, rng.uniform(0.5, 2, n), rng.integers(n // 2, size=n)
    )


def refit(data, rows, new, weights=WEIGHTS, penalty=0.1, mean=MEAN):
    scale = np.repeat(np.sqrt(weights), SIZES)
    train = data.scores[rows] * scale, data.targets[rows], data.counts[rows]
    return oracle.ridge(*train, penalty, mean, new * scale)


def held_out(data, *args):
    result = np.empty(data.targets.shape)
    for block in np.unique(data.blocks):
        rows = data.blocks == block
        result[rows] = refit(data, ~rows, data.scores[rows], *args)
    return result


def test_the_memory_holds_the_leading_singular_vectors_and_measures_the_rest():
    rng = np.random.default_rng(0)
    scores = (rng.normal(size=(300, 200)) / np.arange(1, 201)).astype(np.float32)
    kernel = (scores @ scores.T).astype(float)
    rows = ridge.Rows(scores, np.zeros(300))
    memory = ridge.Memory.empty(20, 200).of(rows, kernel, np.ones(300), 20, 0.0)
    left, values, _ = np.linalg.svd(scores)
    assert_allclose(np.linalg.norm(memory.rows().scores, axis=1), values[19::-1], 2e-3)
    tail = left[:, 20:200] * values[20:] ** 2 @ left[:, 20:200].T
    overlap = (tail**2).sum() - (np.diag(tail) ** 2).sum()
    assert memory.rest == pytest.approx(overlap / np.trace(tail), rel=1e-3)


def test_the_ridge_and_its_held_out_predictions_equal_refits():
    data, new = sample(20), sample(5, 1).scores
    model, predicted = ridge.Ridge.start(SIZES, WEIGHTS, 0.1, MEAN).updated(data)
    assert_allclose(model.predict(new), refit(data, ..., new), atol=1e-5)
    assert_allclose(predicted, held_out(data), atol=1e-5)


@pytest.mark.parametrize("past_weight", [1.0, 0.999])
def test_updates_equal_one_fit_while_the_memory_holds_all(past_weight):
    data, new = sample(30), sample(5, 1).scores
    model = ridge.Ridge.start(SIZES, WEIGHTS, 0.1, MEAN)
    for rows in np.split(np.arange(30), 3):
        model, _ = model.updated(ridge.Sample(*(v[rows] for v in data)), past_weight)
    assert_allclose(model.predict(new), refit(data, ..., new), atol=0.02)  # bytes


def solved(data, n_parts, n_jobs=1, is_blind=False):
    """Return the solver's ridge and predictions, and how many passes it made."""
    rows = np.array_split(np.arange(len(data.scores)), n_parts)
    parts, passes = [ridge.Sample(*(v[own] for v in data)) for own in rows], []
    start = ridge.Ridge.start(SIZES, WEIGHTS, 0.1, MEAN)
    start = start.sketched(parts[0], data.counts.sum())
    if is_blind:
        blank = start.memory.scores.alike(0 * start.memory.rows().scores)
        start = replace(start, memory=start.memory._replace(scores=blank))
    result = ridge.solve(start, lambda f: passes.append(f) or map(f, parts), n_jobs)
    return *result, len(passes)


def converge(monkeypatch):
    monkeypatch.setattr(ridge, "_TOLERANCE", 1e-12)
    monkeypatch.setattr(ridge, "_MOST_STEPS", 200)


@pytest.mark.parametrize(("n", "n_parts"), [(30, 3), (1400, 2), (1400, 35)])
def test_parts_give_one_ridge_and_its_out_of_fold_refits(n, n_parts, monkeypatch):
    converge(monkeypatch)
    data, new = sample(n), sample(5, 1).scores
    model, predicted, _ = solved(data, n_parts)
    assert_allclose(model.predict(new), refit(data, ..., new), atol=1e-4)
    folds = data._replace(blocks=data.blocks % ridge.N_FOLDS)
    assert_allclose(predicted, held_out(folds), atol=1e-4)
    assert_array_equal(solved(data, n_parts, n_jobs=2)[1], predicted)


@pytest.mark.parametrize("n_parts", [2, 20])
def test_the_solver_stops_near_the_solution_and_its_preconditioner_helps(
    n_parts, monkeypatch
):
    data, sizes = sample(200 * n_parts), np.float32(10 / np.arange(1, 51))
    data, new = data._replace(scores=data.scores * sizes), sample(50, 1).scores * sizes
    expected = refit(data, ..., new)
    model, _, n_passes = solved(data, n_parts)
    assert n_passes < ridge._MOST_STEPS
    assert (model.predict(new) - expected).std() < 0.05 * expected.std()
    monkeypatch.setattr(ridge, "_MOST_STEPS", 5)
    error, without = (
        (solved(data, n_parts, is_blind=flag)[0].predict(new) - expected).std()
        for flag in (False, True)
    )
    assert error < without / 2


def test_a_ridge_of_parts_remembers_the_weight_of_all():
    data, more, new = sample(2000), sample(500, 1), sample(50, 2).scores
    more = more._replace(targets=1 - more.targets)
    both = ridge.Sample(*map(np.concatenate, zip(data, more, strict=True)))
    model, _ = solved(data, 4)[0].updated(more)
    expected = refit(both, ..., new)
    error, change = model.predict(new) - expected, refit(data, ..., new) - expected
    assert error.std() < 0.4 * change.std()


def test_targets_that_equal_their_mean_give_no_coefficients():
    model, predicted, _ = solved(sample(30)._replace(targets=np.tile(MEAN, (30, 1))), 2)
    assert not model.coefficients.any()
    assert_array_equal(predicted, np.tile(MEAN, (30, 1)))


def test_a_ridge_that_forgets_follows_the_new_labels():
    data = sample(200)
    model, _ = ridge.Ridge.start(SIZES, WEIGHTS, 0.1, MEAN).updated(data)
    new = sample(100, 1)
    new = new._replace(targets=1 - new.targets)
    kept, forgot = (
        np.mean(
            model.updated(new, w)[0].predict(data.scores).argmax(1)
            == data.targets[:, 1]
        )
        for w in (1.0, 0.001)
    )
    assert kept > 0.7
    assert forgot < 0.35


def test_the_search_has_the_held_out_error_and_its_slope():
    data, steps, start = (
        sample(20),
        np.array([0.3, -0.2, 0.5]),
        np.array([0.5, 0.5, 0.1]),
    )
    groups = np.split(data.scores.astype(float), [30], axis=1)
    kernels = np.array([group @ group.T for group in groups])

    def naive(steps):
        values = start * np.exp(steps)
        mean = np.average(data.targets, axis=0, weights=data.counts)
        errors = data.targets - held_out(data, values[:2], values[2], mean)
        return (
            10 * np.log(data.counts @ (errors**2).sum(1))
            + ridge.PRIOR_PRECISION / 2 * steps @ steps
        )

    value, gradient = ridge.search_objective(steps, start, kernels, data)
    assert_allclose(value, naive(steps))
    assert_allclose(gradient, approx_fprime(steps, naive, 1e-6), atol=1e-4)


def test_the_search_finds_the_group_that_matters():
    data = sample(200)
    groups = np.split(data.scores.astype(float), [30], axis=1)
    weights, _ = ridge.choose(data, np.array([x @ x.T for x in groups]))
    assert weights[0] > 0.75


def small_difference(n, seed):
    """Long wandering paths, of which half have one brief wiggle."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    X = rng.normal(size=(n, 400)).cumsum(axis=1).cumsum(axis=1) / 30
    for x in X[1::2]:
        x[rng.integers(50, 330) + np.arange(16)] += 0.5 * np.sin(
            np.arange(16) * np.pi / 2
        )
    return X[..., None], y


@pytest.mark.parametrize("n_parts", [1, 2])
def test_the_default_finds_a_class_in_a_small_part_of_the_signal(n_parts, monkeypatch):
    monkeypatch.setattr(fisher, "_PART_SEQUENCES", 60)
    bank = LikelihoodBankClassifier().fit(*small_difference(60 * n_parts, 0))
    assert bank.score(*small_difference(100, 1)) > 0.9


def test_a_bank_solves_one_ridge_and_holds_out_whole_groups(monkeypatch):
    X, y, groups = strokes(48)
    weights, seen = 1 + np.arange(48) % 2, []
    source = recipe.Source(lambda own: seen.append(own) or fisher.learn(own), 8.0)
    monkeypatch.setitem(recipe.SOURCES, "fisher", source)
    monkeypatch.setattr(fisher, "_PART_SEQUENCES", 20)
    bank = LikelihoodBankClassifier(GMMDensity(), fisher=True, random_state=0)
    expected = bank.fit(X, y, weights, groups=groups)._views["fisher"].ridge
    bank.set_params(n_jobs=2).fit(X[::-1], y[::-1], weights[::-1], groups=groups[::-1])
    got = bank._views["fisher"].ridge
    assert_allclose(got.coefficients, expected.coefficients, atol=1e-5)

    converge(monkeypatch)
    training = seen[0]
    view, out_of_fold = fisher.learn(training)
    model, scores = view.ridge, view.patches.transform(training.cleaned.paths)
    # Rotated into the span of the rows, the oracle's primal system is small.
    scaled = scores * np.repeat(np.sqrt(model.weights), model.sizes)
    features, counts = np.linalg.qr(scaled.T, mode="r").T, training.data.weights

    def fitted_on(rows):
        train = features[rows], np.eye(3)[y[rows]], counts[rows]
        return oracle.ridge(*train, model.ridge, training.shares, features)

    assert_allclose(model.predict(scores), fitted_on(...), atol=1e-3)
    for out in groups == np.arange(4)[:, None]:
        assert_allclose(out_of_fold[out], fitted_on(~out)[out], atol=1e-3)


@pytest.mark.parametrize(("n_bits", "error"), [(2, 0.36), (8, 8e-3), (12, 5e-4)])
def test_a_coded_table_is_near_at_any_scale_and_survives_being_coded_again(
    n_bits, error
):
    # For two bits, no four levels do better on a Gaussian than 0.343 deviations.
    scales = np.repeat([1e-3, 1.0, 0.0, 50.0], 256)[:-3]
    table = np.random.default_rng(0).normal(size=(20, len(scales))) * scales
    coded = ridge.Coded.of(table, n_bits)
    assert coded.planes.nbytes == 20 * 128 * n_bits
    first = coded.table()
    assert not first[:, scales == 0].any()
    assert ((first - table)[:, scales > 0] / scales[scales > 0]).std() < error
    for _ in range(20):
        coded = coded.alike(coded.table())
    assert_allclose(coded.table(), first, rtol=1e-5)
