"""A network with a hidden clock, on its own and in a bank."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import clock as oracle
from scipy.integrate import trapezoid
from scipy.signal import lfilter
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceMixture,
)
from skdiffusion._densities.base.density import fitted, state_of
from skdiffusion.datasets import load_japanese_vowels, load_shoulder_exercises
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler


def shape(clock, label=0):
    turn = 2 * np.pi * clock
    return np.column_stack(
        [
            np.sin((1 + label / 2) * turn),
            np.cos(1.5 * turn + label) + clock,
            2 * np.exp(-20 * (clock - 0.3 - 0.2 * label) ** 2),
        ]
    )


def word(rng, label=0, length=None, noise=0.05):
    """A warped path with a subject's offset; also return its clock."""
    time = np.linspace(0, 1, length or rng.integers(24, 40))
    clock = time ** np.exp(rng.normal(0, 0.25))
    wobble = lfilter([noise], [1, -0.7], rng.normal(size=(len(time), 3)), axis=0)
    return shape(clock, label) + rng.normal(0, 0.2, 3) + wobble, clock


def words(n, seed=0, n_classes=1, **options):
    rng, y = np.random.default_rng(seed), np.arange(n) % n_classes
    X, clocks = zip(*(word(rng, label, **options) for label in y), strict=True)
    return list(X), y, clocks


def exercises(n, seed=0):
    """Repetitions at a wandering tempo; also return the turns since the first frame."""
    rng = np.random.default_rng(seed)
    X, turns = [], []
    for _ in range(n):
        tempo = np.exp(lfilter([0.04], [1, -0.9], rng.normal(size=150)))
        clock = np.cumsum(tempo) / rng.uniform(13, 17) + rng.uniform()
        path = [np.sin(2 * np.pi * k * clock + k) / k for k in (1, 2, 3)]
        X.append(np.transpose(path) + rng.normal(0, 0.1, (150, 3)))
        turns.append(clock - clock[0])
    return X, turns


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.fixture(scope="module")
def net():
    return DiffusionNetworkDensity().fit(words(40)[0])


@pytest.fixture(scope="module")
def ring():
    return DiffusionNetworkDensity(clock="cyclic").fit(exercises(8)[0])


@pytest.fixture(scope="module")
def bank():
    X, y, _ = words(60, n_classes=3)
    return LikelihoodBankClassifier(DiffusionNetworkDensity()).fit(X, y)


@pytest.mark.parametrize("name", ["net", "ring"])
def test_the_filter_agrees_with_dense_matrices(name, request):
    net, rng = copy.deepcopy(request.getfixturevalue(name)), np.random.default_rng(1)
    x = words(1, seed=1)[0][0] if name == "net" else exercises(1, seed=1)[0][0][:40]
    x[rng.random(x.shape) < 0.25], x[5], x[9, 0] = np.nan, np.nan, 8.0
    times = np.append(0, rng.uniform(0.3, 1.3, len(x) - 1).cumsum())
    course = state_of(net).summary.course
    scores, shares, filled = oracle.filtered(
        net, course.variances, course.rates, course.steadiness, x, times
    )
    X = [pd.DataFrame(x, times)]
    (result,) = net.set_params(dt="index").filter(X)
    assert_allclose(net.score_frames(X)[0], scores, atol=1e-8)
    assert_allclose(result.mean, filled, atol=1e-8)
    if name == "net":
        assert_allclose(result.clock, shares @ np.linspace(0, 1, len(shares[0])))


def test_each_frame_has_a_normalised_density_given_its_past(net):
    past, grid = words(1, seed=2)[0][0][:12], np.linspace(-6, 6, 3001)
    before = net.score_samples([past])
    last = np.column_stack([grid, np.full((len(grid), 2), np.nan)])
    scores = net.score_samples([np.vstack([past, frame]) for frame in last])
    density = np.exp(scores - before)
    assert trapezoid(density, grid) == pytest.approx(1, abs=1e-6)
    (ahead,) = net.forecast([past], 1)
    mean = trapezoid(grid * density, grid)
    assert ahead.mean[0, 0] == pytest.approx(mean, abs=1e-6)
    variance = trapezoid((grid - mean) ** 2 * density, grid)
    assert ahead.std[0, 0] ** 2 == pytest.approx(variance, rel=0.05)


def test_a_missing_entry_is_integrated_out(net):
    x, grid = words(1, seed=3)[0][0][:10], np.linspace(-8, 8, 4001)
    X = np.repeat(x[None], len(grid), axis=0)
    X[:, -1, 1], x[-1, 1] = grid, np.nan
    ratios = np.exp(net.score_samples(X) - net.score_samples([x]))
    assert trapezoid(ratios, grid) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("name", ["net", "ring"])
def test_scores_are_causal_and_the_online_filter_gives_them(name, request):
    net, x = request.getfixturevalue(name), words(1, seed=4)[0][0]
    x[3, 1] = x[7] = np.nan
    (scores,), (whole,), live = (
        net.score_frames([x]),
        net.filter([x]),
        net.online_filter(),
    )
    assert_allclose(net.score_samples([x[:9], x]), [scores[:9].sum(), scores.sum()])
    for t, frame in enumerate(x):
        live = pickle.loads(pickle.dumps(live)) if t == 5 else live
        result = live.update(frame)
        assert result.log_density == pytest.approx(scores[t])
        for key, values in whole.items():
            assert_allclose(result[key], values[t], atol=1e-9)


def test_the_clock_aligns_recordings(net):
    X, _, clocks = words(20, seed=5)
    found = np.concatenate([each.clock for each in net.smooth(X)])
    even = np.concatenate([np.linspace(0, 1, len(x)) for x in X])
    truth = np.concatenate(clocks)
    assert net.clock_ is True
    assert rms(found - truth) < 0.4 * rms(even - truth)
    assert rms(net.clock_path_ - shape(np.linspace(0, 1, len(net.clock_path_)))) < 0.2


def test_a_cyclic_clock_counts_repetitions(ring):
    X, turns = exercises(10, seed=1)
    for result, truth in zip(ring.smooth(X), turns, strict=True):
        assert result.clock[-1] == pytest.approx(truth[-1], abs=0.15)
        assert abs(np.exp(2j * np.pi * (result.phase - truth)).mean()) > 0.95


def test_gaps_and_forecasts_follow_the_mean_path(net):
    truth = np.array(words(30, seed=6, length=32)[0])
    X = truth.copy()
    X[:, 10:20] = np.nan
    line = np.linspace(truth[:, 9], truth[:, 20], 12, axis=1)[:, 1:-1]
    filled = np.array(net.impute(X))[:, 10:20]
    assert rms(filled - truth[:, 10:20]) < 0.5 * rms(line - truth[:, 10:20])
    ahead = net.forecast(truth[:, :12], 12, quantiles=[0.025, 0.975])
    mean, future = np.array([each.mean for each in ahead]), truth[:, 12:24]
    assert rms(mean - future) < 0.4 * rms(truth[:, 11:12] - future)
    low, high = np.array([each.quantiles for each in ahead]).swapaxes(0, 1)
    assert np.mean((low < future) & (future < high)) > 0.9
    assert np.mean(high - low) < 5 * np.mean([each.std for each in ahead])


def test_samples_are_smooth_and_look_like_their_class(net, bank):
    def roughness(X):
        return rms(np.vstack([np.diff(x, axis=0) for x in X]))

    real = words(30, length=32)[0]
    for density in net, bank.estimators_[0]:
        drawn = density.sample(30, n_frames=32, random_state=0)
        assert roughness(drawn) < 1.25 * roughness(real)
        assert rms(np.mean(drawn, axis=0) - np.mean(real, axis=0)) < 0.15
        assert (bank.predict(drawn) == 0).all()


def test_the_clock_runs_in_real_time():
    X, _, _ = words(40, length=40)
    rng, frames = np.random.default_rng(0), []
    for x in X:
        kept = np.append(0, np.flatnonzero(rng.random(39) < 0.6) + 1)
        frames.append(pd.DataFrame(x[kept], 0.01 * kept))
    net = DiffusionNetworkDensity(dt="index").fit(frames)
    assert len(net.clock_path_) / net.clock_speed_ == pytest.approx(0.4, rel=0.1)
    start = pd.DataFrame(X[0][:6], 0.01 * np.arange(6))
    (ahead,) = net.forecast([start], times=[0.15, 1e9])
    assert_allclose(ahead.clock, [0.5, 1], atol=0.15)
    live, later = net.online_filter(), pd.DataFrame(X[0][[0, 1, 25]], [0, 0.01, 0.25])
    for time, frame in later.iterrows():
        live.update(frame, time=time)
    assert live.log_likelihood == pytest.approx(net.score_samples([later])[0])


@pytest.mark.parametrize("clock", [True, "cyclic"])
def test_a_long_pause_does_not_slow_the_clock(clock):
    X = exercises(4)[0] if clock == "cyclic" else words(20)[0]
    X = [pd.DataFrame(x) for x in X]
    paused = X[0].set_axis(X[0].index + 1e5 * (X[0].index > len(X[0]) // 2))
    net = DiffusionNetworkDensity(clock=clock, dt="index")
    speeds = [
        net.fit(data).clock_speed_ / len(net.clock_path_)
        for data in (X, [paused, *X[1:]])
    ]
    assert speeds[1] == pytest.approx(speeds[0], rel=0.12)
    if clock == "cyclic":
        scores = net.score_frames([X[0], paused])
        assert scores[1][-50:].mean() > scores[0][-50:].mean() - 0.2


def test_dirty_training_data_gives_nearly_the_same_path(net):
    X, rng = words(40)[0], np.random.default_rng(0)
    for x in X:
        x[rng.random(x.shape) < 0.2] = np.nan
    X[3][10, 0] = 1e6
    dirty, clean = DiffusionNetworkDensity().fit(X), words(20, seed=7)[0]
    assert rms(dirty.clock_path_ - net.clock_path_) < 0.08
    assert dirty.score(clean) > net.score(clean) - 0.3 * 32 * 3


def test_weights_units_and_a_constant_column_change_nothing(net):
    X, weights = words(20)[0], np.arange(20) % 3
    weighted = DiffusionNetworkDensity().fit(X, sample_weight=weights)
    copies = [x for x, weight in zip(X, weights, strict=True) for _ in range(weight)]
    other = [np.column_stack([1e4 * x + 5, np.full(len(x), 3.0)]) for x in copies[::-1]]
    path = DiffusionNetworkDensity().fit(other).clock_path_
    assert_allclose((path[:, :3] - 5) / 1e4, weighted.clock_path_, atol=1e-7)
    assert_allclose(path[:, 3], 3)


def test_partial_fit_and_a_warm_start_go_on(net):
    X, test = words(40)[0], words(20, seed=8)[0]
    first = DiffusionNetworkDensity(clock=True).fit(X[:4])
    gain = net.score(test) - first.score(test)
    warm = copy.deepcopy(first).set_params(warm_start=True).fit(X)
    for start in range(4, 40, 6):
        first.partial_fit(X[start : start + 6])
    assert gain > 0
    assert min(first.score(test), warm.score(test)) > net.score(test) - gain / 2


def test_the_gradient_is_that_of_the_score_without_slow_units():
    X = words(10)[0]
    handle = fitted(DiffusionNetworkDensity(0, clock=True).fit(X[:5]))
    model, params, data = handle.model, handle.params, handle.read(X)
    (gradient,) = model.gradient(params, model.expect(params, data, 0)[1])
    step = 1e-5 * gradient / np.linalg.norm(gradient)
    up, down = (model.score(model.move(params, iter([s])), data) for s in (step, -step))
    assert (up - down).sum() / 2 == pytest.approx(np.vdot(gradient, step), rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"clock": False},
        {"n_hidden": 1},
        {"activation": "linear"},
        {"input_columns": 0},
        {"horizon": 1},
        {"measurement_noise": False},
    ],
    ids=str,
)
def test_auto_gives_way_and_a_new_fit_drops_the_old_attributes(net, settings):
    net = copy.deepcopy(net).set_params(max_iter=0, **settings).fit(words(10)[0])
    assert net.clock_ is False
    assert not hasattr(net, "clock_path_")
    net.set_params(**DiffusionNetworkDensity().get_params()).fit(words(10)[0])
    assert net.clock_ is True
    assert not hasattr(net, "weights_")


def test_sequences_without_a_common_course_get_no_clock():
    rng, y = np.random.default_rng(0), np.arange(12) % 2
    X = [lfilter([1], [1, -0.8 * label], rng.normal(size=(60, 1)), 0) for label in y]
    net = DiffusionNetworkDensity(max_iter=0)
    assert net.fit(X).clock_ is False
    assert net.fit(words(1)[0]).clock_ is False
    assert LikelihoodBankClassifier(net).fit(X, y).estimators_[0].clock_ is False


def test_what_a_clock_cannot_do_is_refused(net):
    X = words(5)[0]
    with pytest.raises(ValueError, match="clock=True cannot go with input_columns"):
        DiffusionNetworkDensity(clock=True, input_columns=0).fit(X)
    with pytest.raises(ValueError, match="clock"):
        DiffusionNetworkDensity(clock="yes").fit(X)
    with pytest.raises(ValueError, match="An emission cannot have clock"):
        HMMDensity(2, emission=DiffusionNetworkDensity(0, clock=True)).fit(X)
    with pytest.raises(ValueError, match="clock=False"):
        net.log_likelihood_ratio(X)
    with pytest.raises(ValueError, match="clock has changed"):
        copy.deepcopy(net).set_params(clock=False).score(X)
    assert not net.monte_carlo_error(X).standard_error.any()


def test_innovations_add_up_the_errors_of_one_step_forecasts(net):
    x = words(1, seed=9)[0][0][:8]
    ahead = net.forecast([x[:t] for t in range(1, 8)], 1)
    errors = x[1:] - [each.mean[0] for each in ahead]
    assert_allclose(net.innovations([x])[0][1:], errors.cumsum(axis=0), atol=1e-9)


def test_alpha_smooths_the_paths_and_makes_the_members_alike():
    X, y, _ = words(15, n_classes=3, noise=0.3)
    measures = []
    for alpha in 0, 1, 30:
        bank = LikelihoodBankClassifier(DiffusionNetworkDensity(), alpha=alpha)
        a, b, _ = bank.fit(X, y).estimators_
        assert_array_equal(a.clock_basis_, b.clock_basis_)
        paths, noises = a.clock_path_ - b.clock_path_, a.clock_noise_ - b.clock_noise_
        measures.append([rms(np.diff(a.clock_path_, axis=0)), rms(paths), rms(noises)])
    assert (np.diff(measures, axis=0) < 0).all()


def test_a_bank_decodes_follows_explains_and_knows_novelty(bank):
    X, y, _ = words(9, seed=10, n_classes=3)
    order = [0, 4, 2, 5, 1]
    (found,) = bank.decode([np.vstack([X[i] for i in order])])
    assert_array_equal(found.labels, y[order])
    assert_allclose(found.stops, np.cumsum([len(X[i]) for i in order]), atol=3)
    live = bank.online_filter()
    results = [live.update(frame) for frame in X[1]]
    assert results[len(results) // 2].label == 1
    assert_allclose(results[-1].probabilities, bank.predict_proba(X[1:2])[0], atol=1e-9)
    (evidence,) = bank.explain(X[:1])
    assert evidence.shape == X[0].shape
    assert evidence.sum() > 0
    unknown = [word(np.random.default_rng(seed), label=4)[0] for seed in range(5)]
    assert bank.score_novelty(unknown).min() > bank.score_novelty(X).max()


def test_a_bank_learns_a_class_that_differs_where_the_others_do_not(bank):
    def marked(X):
        return [x + np.outer(np.hanning(len(x)), [0, 1, -1]) for x in X]

    more = copy.deepcopy(bank).add_classes(marked(words(10, seed=11)[0]), [3] * 10)
    X = words(20, seed=12)[0]
    assert more.score(X + marked(X), [0] * 20 + [3] * 20) >= 0.95


def test_discriminative_training_raises_the_posterior_of_the_right_class():
    X, y, _ = words(45, n_classes=3, noise=1.0)
    plain, trained = (
        LikelihoodBankClassifier(
            DiffusionNetworkDensity(), sharpness=5, discriminative=flag
        )
        .fit(X, y)
        .predict_log_proba(X)[np.arange(45), y]
        for flag in (False, True)
    )
    assert trained.sum() > 0.9 * plain.sum()


def test_a_mixture_of_clocks_finds_the_classes():
    X, y, _ = words(30, n_classes=2)
    mixture = SequenceMixture(DiffusionNetworkDensity(clock=True), random_state=0)
    assert (
        len(set(zip(mixture.set_params(n_components=2).fit_predict(X), y, strict=True)))
        == 2
    )


@pytest.mark.parametrize(
    ("load", "clock", "topology"),
    [
        (load_japanese_vowels, True, "auto"),
        (load_shoulder_exercises, "cyclic", "ergodic"),
    ],
)
def test_a_bank_of_networks_beats_one_of_hmms(load, clock, topology):
    data, errors = load(), []
    groups = data.groups if clock == "cyclic" else np.arange(len(data.target))
    X = make_pipeline(DeltaFeatures(), SequenceScaler()).fit_transform(data.data)
    for member in HMMDensity(10, topology=topology), DiffusionNetworkDensity():
        bank = LikelihoodBankClassifier(member, random_state=0)
        folds = cross_validate(
            bank, X, data.target, groups=groups, cv=GroupKFold(5), return_estimator=True
        )
        errors.append(1 - folds["test_score"].mean())
    assert {each.clock_ for each in folds["estimator"][0].estimators_} == {clock}
    assert errors[1] < errors[0]


@pytest.mark.parametrize("exercise", ["ER", "IR"])
def test_a_cyclic_clock_counts_the_repetitions_of_several_people(exercise):
    data = load_shoulder_exercises()
    X = [
        data.data[i] for i in np.flatnonzero(data.target_names[data.target] == exercise)
    ]
    smoothed = DiffusionNetworkDensity(clock="cyclic").fit(X).smooth(X)
    assert_allclose([each.clock[-1] for each in smoothed], 20, atol=3.5)


def test_classes_that_differ_in_pace_get_no_cyclic_clock():
    rng, y = np.random.default_rng(0), np.arange(24) % 2
    angles = np.outer(0.3 + 0.6 * y, np.arange(120)) + rng.uniform(0, 6.3, (24, 1))
    X = np.sin(angles)[..., None] + 0.2 * rng.normal(size=(24, 120, 1))
    member = DiffusionNetworkDensity(max_iter=3, random_state=0)
    bank = LikelihoodBankClassifier(member).fit(X[:12], y[:12])
    assert bank.estimators_[0].clock_ is False
    assert bank.score(X[12:], y[12:]) == 1
