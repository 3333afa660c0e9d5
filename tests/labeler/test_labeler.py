"""A label for every frame: the labeler, intervals and the display of segments."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from skdiffusion import DiagonalGMMDensity, LikelihoodBankClassifier, SequenceLabeler
from skdiffusion._labeler import smoothing, windows
from skdiffusion.plotting import SegmentDisplay
from skdiffusion.preprocessing import (
    SequenceScaler,
    intervals_to_labels,
    labels_to_intervals,
)

NAMES = np.array(["fast", "high", "slow"])


def recordings(n, seed=0, duration=40):
    """Classes follow each other in a ring; two differ in pace, and one in level."""
    rng, X, y = np.random.default_rng(seed), [], []
    for index in range(n):
        lengths = rng.integers(duration, 3 * duration // 2, 6)
        codes = np.repeat((np.arange(6) + index) % 3, lengths)
        wave = np.sin(np.cumsum(np.where(codes == 0, 1.5, 0.5)))
        X.append(np.column_stack([wave, codes == 1]))
        X[-1] += rng.normal(0, 0.1, X[-1].shape)
        y.append(codes)
    return X, y


def quick():
    return SequenceLabeler(LikelihoodBankClassifier(DiagonalGMMDensity()))


@pytest.fixture(scope="module")
def labeler():
    X, y = recordings(4)
    y = [NAMES[codes].astype(object) for codes in y]
    for labels, blank in zip(y, [None, np.nan, -1, None], strict=True):
        labels[70:85] = blank
    return SequenceLabeler().fit(X, y)


@pytest.fixture(scope="module")
def recording():
    x = recordings(1, seed=1)[0][0][:152]
    x[:3, 0] = x[20:24, 1] = x[90:120] = np.nan
    return x


def test_it_learns_classes_their_order_and_their_durations(labeler):
    X, y = recordings(2, seed=1)
    assert_array_equal(labeler.classes_, NAMES)
    assert labeler.score(X, [NAMES[codes] for codes in y]) > 0.94
    assert_array_equal(labeler.transmat_.argmax(axis=1), [1, 2, 0])
    assert_allclose(labeler.durations_, 50, atol=6)
    assert labeler.hop_ > 1


def test_the_score_counts_labelled_frames_by_weight(labeler):
    X, _ = recordings(2, seed=1)
    y = [np.full(len(x), None) for x in X]
    found = labeler.predict(X)
    y[0][:10], y[1][:5] = found[0][:10], "unseen"
    assert labeler.score(X, y, [1, 4]) == pytest.approx(10 / 30)


@pytest.mark.parametrize("delay", [0, 1, 7, 40])
def test_an_answer_depends_on_nothing_beyond_the_delay(labeler, recording, delay):
    (whole,) = labeler.predict_proba([recording], delay=delay)
    for cut in range(60, 60 + labeler.hop_):
        changed = np.vstack([recording[:cut], 5 - recording[cut:]])
        for other in labeler.predict_proba([changed, recording[:cut]], delay=delay):
            assert_allclose(other[: cut - delay], whole[: cut - delay], atol=1e-5)
            assert_allclose(other.sum(axis=1), 1)


@pytest.mark.parametrize(("delay", "length"), [(0, 152), (2, 1), (7, 152), (50, 72)])
def test_the_online_filter_gives_the_same_answers(labeler, recording, delay, length):
    x, live, sizes = recording[:length], labeler.online_filter(delay), []
    answers = []
    for frame in x:
        answers.append(live.update(frame))
        sizes.append(len(pickle.dumps(live)))
    assert answers[:delay] == [None] * min(delay, length)
    answers = answers[delay:] + live.pending()
    assert [answer.index for answer in answers] == list(range(length))
    (expected,) = labeler.predict_proba([x], delay=delay)
    assert_allclose([answer.probabilities for answer in answers], expected, atol=1e-5)
    assert_array_equal([a.label for a in answers], labeler.predict([x], delay)[0])
    # It stops growing once `delay` frames wait.
    assert sizes[-1] <= sizes[min(max(length // 2, delay), length - 1)] + 16


@pytest.mark.parametrize("delay", [0, 2, 50])
def test_blocks_of_any_size_give_the_same_answers(labeler, recording, delay):
    x, live, answers = recording.copy(), labeler.online_filter(delay), []
    x[60:65, 0] = np.nan
    for block in np.split(x, [0, 1, 3, 4, 61, 62, 70, 200]):
        answers += live.extend(block)
        with pytest.raises(ValueError, match="infinity"):
            live.extend([[0, 0], [0, np.inf]])
    assert answers[:delay] == [None] * delay
    answers = answers[delay:] + live.pending()
    assert [answer.index for answer in answers] == list(range(len(x)))
    (expected,) = labeler.predict_proba([x], delay=delay)
    assert_allclose([answer.probabilities for answer in answers], expected, atol=1e-5)


@pytest.mark.parametrize("emitters", [[0, 0, 1], [0, 1, 2]], ids=["plain", "hub"])
def test_smoothing_against_every_path(emitters):
    rng, n_steps = np.random.default_rng(0), 5
    weights, bias = rng.random((2, 2, 2)), rng.normal(size=(2, 2))
    arcs, emitters = rng.dirichlet(np.ones(3), 3), np.array(emitters)
    scores, factors = rng.normal(size=(n_steps, 2, 2)), rng.random((2, 2))
    start = np.linalg.matrix_power(arcs, 200)[0]

    def oracle(step, latest):
        result = np.zeros(2)
        for path in itertools.product(range(3), repeat=n_steps):
            chance = start[path[0]] * arcs[path[:-1], path[1:]].prod()
            options = [[0, 1] if emitters[k] == 2 else [emitters[k]] for k in path]
            choices = list(itertools.product(*options))
            for codes in choices:
                total = 0.0
                for s, code in enumerate(codes[: latest + 1]):
                    j = min(latest - s, 1)
                    votes = weights[j, : j + 1] * scores[s : s + j + 1, :, code]
                    total += factors[j, code] * (bias[j, code] + votes.sum())
                result[codes[step]] += chance * np.exp(total) / len(choices)
        return result / result.sum()

    smoother = smoothing.Smoother(weights, bias, factors, arcs, emitters)
    assert_allclose(smoother.smooth(scores), [oracle(s, 4) for s in range(n_steps)])
    steps, latest = np.array([[0, 1, 1, 1, 2, 4], [0, 0, 1, 3, 4, 4]])
    expected = list(map(oracle, steps, latest))
    assert_allclose(smoother.smooth_until(scores, steps, latest), expected)


def test_the_chain_has_the_moments_of_the_durations():
    mean, variance = np.array([30.0, 8.0]), np.array([270.0, 56.0])
    arcs, emitters = smoothing.duration_chain(1 - np.eye(2), mean, variance)
    assert_allclose(arcs.sum(axis=1), 1)
    for code in range(2):
        inner, times = arcs[emitters == code][:, emitters == code], np.arange(1, 600)
        alive = [np.linalg.matrix_power(inner, n)[0].sum() for n in range(600)]
        law = -np.diff(alive)
        assert law @ times == pytest.approx(mean[code])
        assert law @ (times - mean[code]) ** 2 == pytest.approx(variance[code])


def test_weights_and_biases_of_a_logistic_model_are_recovered():
    rng = np.random.default_rng(0)
    lagged, prior = rng.normal(size=(1, 2, 3, 20_000)), np.log([0.5, 0.3, 0.2])
    logits = 1.5 * lagged[0, 0] + (prior + np.array([0.5, 0, -0.5]))[:, None]
    codes = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    scores, steps, ones = (
        lagged[0].transpose(2, 0, 1),
        np.arange(20_000),
        np.ones(2, int),
    )
    weights, bias = smoothing.learn_weights(scores, steps, codes, ones, ones)
    assert_allclose(weights[0, 0], [1.5, 0], atol=0.06)
    # The evidence leaves the classes' shares to the chain.
    offsets = bias[0] + np.log(np.bincount(codes)) - prior
    assert_allclose(offsets - offsets.mean(), [0.5, 0, -0.5], atol=0.06)


def test_held_out_scores_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    x, codes, folds = (
        rng.normal(size=(60, 12, 2)),
        rng.integers(3, size=60),
        [0, 1] * 30,
    )
    scale = windows.Scale(np.zeros(2), np.ones(2))
    examples = windows.Examples(x, codes, np.array(folds), 3, 2, scale, 0)

    design = windows._summaries(x)
    forest = ExtraTreesClassifier(24, max_features=0.3, max_leaf_nodes=256)
    forest.set_params(random_state=0).fit(design[1::2], codes[1::2])
    held_out = windows.LevelForest.learn(examples)[1](0).scores(x)
    assert_allclose(np.exp(held_out) - 0.02, forest.predict_proba(design), atol=1e-6)

    model, without = windows.FisherRidge.learn(examples)
    design = windows._whole_scores(model.patches, windows.as_sequences(x))
    design = np.column_stack([design, np.ones(60)])
    ridge = Ridge(windows._RIDGE, fit_intercept=False)
    ridge.fit(design[1::2], 8 * np.eye(3)[codes[1::2]])
    assert_allclose(without(0).scores(x), ridge.predict(design), atol=1e-3)


def test_shifts_double_the_covariance_of_each_class_and_keep_its_shapes():
    rng, codes = np.random.default_rng(0), np.arange(8000) % 2
    spreads = np.array([[[1, 0.5], [0, 1]], [[3, 0], [0, 0.5]]])
    levels = np.einsum("ni,nij->nj", rng.normal(size=(8000, 2)), spreads[codes])
    x = np.full((8000, 2, 3), 7.0)
    x[..., :2] = (levels + 9 * codes[:, None])[:, None] + [[-1], [1]]
    scale = windows.Scale(np.ones(3), np.array([2, 5, np.inf]))
    moved = windows.Examples(x, codes, codes, 2, 2, scale, 0).shifted().windows
    assert_allclose(np.diff(moved, axis=1), np.diff(x, axis=1))
    assert_array_equal(moved[..., 2], 7)
    for code, spread in enumerate(spreads):
        found = moved[codes == code, :, :2].mean(axis=1)
        assert_allclose(found.mean(axis=0), 9 * code, atol=0.2)
        assert_allclose(np.cov(found.T), 2 * spread.T @ spread, rtol=0.1, atol=0.15)


def test_a_new_arc_is_as_likely_as_those_seen_once():
    # Five arcs, of which one was seen once: (1 + 1) / (5 + 1) goes to any other class.
    found = smoothing.learn_successors([np.array([0, 1, 0, 1, 0, 2])], 3)
    assert_allclose(
        18 * smoothing.with_unseen(found), [[0, 11, 7], [15, 0, 3], [9, 9, 0]]
    )


def test_classes_that_interleave_in_level_are_told_apart():
    rng = np.random.default_rng(0)
    levels = np.array([rng.permutation(12) % 6 for _ in range(5)]).repeat(30, axis=1)
    X, y = rng.normal(levels, 0.05)[..., None], levels % 2
    assert SequenceLabeler().fit(X[:4], y[:4]).score(X[4:], y[4:]) > 0.94


def test_one_recording_with_few_labels_is_enough():
    (x, *X), (codes, *y) = recordings(2, duration=100)
    sparse = np.where(np.arange(len(x)) % 10, np.nan, 10 * codes)
    assert SequenceLabeler().fit([x], [sparse]).score(X, [10 * y[0]]) > 0.9


def test_order_units_and_threads_change_nothing():
    X, y = recordings(3, duration=16)
    expected = SequenceLabeler().fit(X, y).predict_proba(X)
    scaled = [1024 * x for x in X]
    other = SequenceLabeler(n_jobs=2).fit(scaled[::-1], y[::-1]).predict_proba(scaled)
    assert_allclose(np.vstack(other), np.vstack(expected), atol=1e-6)


def test_pipelines_splitters_and_searches():
    X, y = recordings(4)
    X = [pd.DataFrame(x, columns=["wave", "level"]) for x in X]
    y = [pd.Series(np.where(codes == 1, "high", "low"), dtype="string") for codes in y]
    y[0][:9] = pd.NA
    pipeline, split = make_pipeline(SequenceScaler(), quick()), GroupKFold(2)
    assert cross_val_score(pipeline, X, y, groups=[0, 0, 1, 1], cv=split).min() > 0.9
    grid = {"estimator__estimator__n_components": [1, 2]}
    search = GridSearchCV(quick(), grid, cv=2).fit(X, y)
    assert search.best_score_ > 0.9
    with pytest.raises(ValueError, match="feature names"):
        search.best_estimator_.online_filter().update(X[0].iloc[0, ::-1])


def test_stored_labelers_are_plain_and_give_the_same_answers(labeler, recording):
    for model in (labeler, quick().fit(*recordings(3))):
        stored = skops.io.dumps(model)
        trusted = skops.io.get_untrusted_types(data=stored)
        assert not any("._" in name for name in trusted)
        for copy in skops.io.loads(stored, trusted), pickle.loads(pickle.dumps(model)):
            assert_array_equal(
                copy.predict_proba([recording], 5), model.predict_proba([recording], 5)
            )


def test_a_stored_filter_is_plain_and_goes_on(labeler, recording):
    live = labeler.online_filter(2)
    for frame in recording[:9]:
        live.update(frame)
    stored = skops.io.dumps(live)
    trusted = skops.io.get_untrusted_types(data=stored)
    assert trusted == ["skdiffusion.OnlineLabelFilter"]
    copies = skops.io.loads(stored, trusted), pickle.loads(pickle.dumps(live))
    for frame in recording[9:15]:
        expected = live.update(frame).probabilities
        for copy in copies:
            assert_array_equal(copy.update(frame).probabilities, expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "requires y"),
        ([0, 1], "use LikelihoodBankClassifier"),
        ([[0, 1, 1]], "2 recordings, but y has 1"),
        ([[0, 1, 1], [0, 1]], "Recording 1 has 3 frames"),
        ([[0, 0, -1], [None] * 3], "at least two classes"),
        ([[0, 1, 1], ["a"] * 3], "all text or all numbers"),
        ([[0, 1, 1], [0.5] * 3], "continuous"),
    ],
)
def test_bad_labels_leave_the_model_whole(labeler, y, message):
    before = dict(vars(labeler))
    with pytest.raises(ValueError, match=message):
        labeler.fit(np.zeros((2, 3, 1)), y)
    assert all(vars(labeler)[name] is value for name, value in before.items())


def test_other_bad_input(labeler, recording):
    with pytest.raises(ValueError, match=r"pass \[X\]"):
        labeler.predict(recording)
    with pytest.raises(ValueError, match="delay"):
        labeler.predict([recording], delay=-1)
    with pytest.raises(ValueError, match="update takes one frame"):
        labeler.online_filter().update(recording[:2])
    with pytest.raises(TypeError, match="classifier of sequences"):
        SequenceLabeler(DiagonalGMMDensity()).fit(*recordings(1))
    for X, y in recordings(2), (np.zeros((2, 9, 1)), np.zeros((2, 9))):
        with pytest.raises(ValueError, match="SequenceLabeler"):
            LikelihoodBankClassifier().fit(X, y)


# scikit-learn's other checks fit a table with one label a row.
@pytest.mark.parametrize(
    "name",
    [
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimators_unfitted",
        "check_get_params_invariance",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_set_params",
        "check_valid_tag_types",
    ],
)
def test_scikit_learn_check(name):
    getattr(estimator_checks, name)("SequenceLabeler", SequenceLabeler())


@pytest.mark.parametrize(
    "labels", [[-1, 3, 3, 0, -1, 0], ["a", None, None, "bb", "a"], [-1, -1], []]
)
def test_intervals_there_and_back(labels):
    intervals = labels_to_intervals(labels)
    runs = [(k, len(list(g))) for k, g in itertools.groupby(labels)]
    found = zip(intervals.labels, intervals.stops - intervals.starts, strict=True)
    assert list(found) == [run for run in runs if run[0] not in (-1, None)]
    for table in intervals, pd.DataFrame(intervals):
        assert intervals_to_labels(table, len(labels)).tolist() == labels


def test_intervals_in_time_and_bad_ones():
    times = pd.date_range("2020-01-01", periods=4, freq="min")
    rows = [(times[1], times[3], "on")]
    for table in rows, pd.DataFrame(rows, columns=["start", "stop", "label"]):
        assert intervals_to_labels(table, times).tolist() == [None, "on", "on", None]
    with pytest.raises(ValueError, match="overlaps"):
        intervals_to_labels([(0, 3, 1), (2, 4, 2)], 5)
    with pytest.raises(ValueError, match="runs from 3 to 1"):
        intervals_to_labels([(3, 1, 1)], 5)


def test_the_display_draws_each_segment_where_it_lies(labeler, recording):
    ax = Figure().subplots()
    SegmentDisplay.from_predictions(["a", None, "b"], ["a", "a", "b"], ax=ax)
    boxes = [bars.get_paths()[0].get_extents() for bars in ax.collections]
    found = [(box.x0, box.x1, round(box.y0 + 0.4)) for box in boxes]
    assert found == [(0, 2, 0), (0, 1, 1), (2, 3, 0), (2, 3, 1)]
    (y,) = labeler.predict([recording])
    display = SegmentDisplay.from_estimator(labeler, recording, y, ax=ax)
    assert_array_equal(display.found.starts, display.true.starts)
