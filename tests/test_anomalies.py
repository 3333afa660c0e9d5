"""The anomaly detector, on streams and on whole recordings."""

import copy
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    CategoricalDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    SequenceAnomalyDetector,
)
from skdiffusion._anomalies import detector as detector_module
from skdiffusion._anomalies import model
from skdiffusion._core.anomalies import Known, _errors, nearest
from skdiffusion.datasets import load_japanese_vowels
from skdiffusion.preprocessing import SequenceScaler, labels_to_intervals

LINEAR = DiffusionNetworkDensity(0, activation="linear", covariance_type="full")
KINDS = {"recipe": None, "density": LINEAR}
ODD = slice(1000, 1100)


def plant(n_frames, seed):
    """A wave, and two sensors that read one wandering quantity."""
    rng = np.random.default_rng(seed)
    wave = np.sin(np.arange(n_frames) / 5 + rng.uniform(0, 7))
    shared = lfilter([0.4], [1, -0.9], rng.normal(size=n_frames + 50))[50:]
    return np.column_stack([wave, shared, shared]) + rng.normal(0, 0.1, (n_frames, 3))


def faulty(fault, x):
    """Return the recording with a fault within `ODD`, and the features that have it."""
    x = x.copy()
    if fault == "spike":
        x[1050, 0] += 2.0
    elif fault == "shape":
        x[ODD, 0] = np.sign(x[ODD, 0])
    elif fault == "relation":
        x[ODD, 2] = plant(2000, 99)[ODD, 2]
    else:
        x[ODD, 1] = x[1000, 1]
    return x, {"spike": [0], "shape": [0], "relation": [1, 2], "frozen": [1]}[fault]


def blanked(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def alarm_rate(detector, X):
    return np.mean(np.concatenate(detector.predict_frames(X)) < 0)


@cache
def of_a_stream(kind):
    return SequenceAnomalyDetector(KINDS[kind]).fit([plant(3000, 0)])


@pytest.fixture(params=KINDS)
def detector(request):
    return of_a_stream(request.param)


@pytest.fixture(scope="module")
def of_recordings():
    return SequenceAnomalyDetector(contamination=0.1).fit(
        [plant(120, seed) for seed in range(60)]
    )


def test_the_nearest_patch_agrees_with_all_pairs():
    rng = np.random.default_rng(0)
    patches, known = rng.normal(size=(70, 16)) + 30, rng.normal(size=(50, 16)) + 30
    weights, excluded = np.ones((70, 16)), np.sort(rng.integers(0, 50, (70, 2)))
    weights[40:], weights[69] = rng.integers(0, 3, (30, 16)), 0
    expected = np.full((2, 70), np.nan)
    for i in range(69):
        errors = patches[i] - np.delete(known, slice(*excluded[i]), axis=0)
        shapes = errors - np.average(errors, axis=1, weights=weights[i])[:, None]
        for row, each in enumerate([shapes, errors]):
            expected[row, i] = (
                np.average(each**2, axis=1, weights=weights[i]).min() ** 0.5
            )
    found = nearest(patches, weights, Known.of(known), excluded)
    assert_allclose(found, expected, rtol=1e-4)


def test_errors_are_those_of_a_regression_on_the_entries_that_are_seen():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(4, 9))
    covariance, values = root @ root.T, blanked(rng.normal(size=(30, 4)), 0.3)
    expected = np.full(values.shape, np.nan)
    for row, k in np.argwhere(~np.isnan(values)):
        rest = [j for j in range(4) if j != k and not np.isnan(values[row, j])]
        slopes = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, k])
        variance = covariance[k, k] - slopes @ covariance[rest, k]
        expected[row, k] = (values[row, k] - slopes @ values[row, rest]) / variance**0.5
    assert_allclose(_errors(values, covariance), expected)


@pytest.mark.parametrize("fault", ["spike", "shape", "relation", "frozen"])
@pytest.mark.parametrize("share", [0, 0.15])
def test_each_fault_is_found_and_explained(detector, fault, share):
    x, features = faulty(fault, plant(2000, 1))
    x[:1049], x[1052:] = blanked(x[:1049], share), blanked(x[1052:], share)
    (scores,), (oddness,) = detector.score_frames([x]), detector.explain([x])
    oddest = ODD.start + scores[ODD].argmin()
    assert scores[oddest] < detector.frame_offset_
    (clean,) = detector.score_frames([np.where(np.isnan(x), np.nan, plant(2000, 1))])
    assert scores[oddest] < clean[oddest] + detector.frame_offset_
    assert oddness[oddest].argmax() in features
    assert_allclose(oddness.sum(axis=1), -scores)
    events = labels_to_intervals(detector.predict_frames([x])[0], unlabelled=1)
    assert ((events.starts <= oddest) & (oddest < events.stops)).any()
    assert detector.predict([x[990:1110]]).tolist() == [-1]


def test_sensors_that_all_freeze_are_odd(detector):
    x = plant(300, 2)
    assert detector.predict([np.tile(x[0], (300, 1))]).tolist() == [-1]


@pytest.mark.parametrize("kind", KINDS)
def test_false_alarms_of_frames_follow_the_contamination(kind):
    rates = []
    for seed in range(8):  # one threshold rests on few independent stretches
        detector = SequenceAnomalyDetector(KINDS[kind]).fit([plant(3000, 50 + seed)])
        x = plant(3000, seed)
        rates.append([alarm_rate(detector, [blanked(x, p)]) for p in (0, 0.2, 0.5)])
    clean, *with_gaps = np.mean(rates, axis=0)
    assert 0.025 < clean < 0.075
    assert np.less(with_gaps, [0.1, 0.125]).all()


@pytest.mark.parametrize(
    ("length", "share"), [(120, 0), (50, 0), (900, 0), (120, 0.25)], ids=str
)
def test_scores_of_recordings_do_not_drift(of_recordings, length, share):
    X = [blanked(plant(length, 100 + k), share, k) for k in range(60)]
    scores = of_recordings.score_samples(X)
    assert abs(np.median(scores)) < 0.6 * abs(of_recordings.offset_)
    rate = np.mean(scores < of_recordings.offset_)
    assert 0.03 < rate < 0.2 if (length, share) == (120, 0) else rate < 0.25


def test_a_trend_and_a_season_are_normal():
    rng, t = np.random.default_rng(0), np.arange(4000)
    x = 0.003 * t + np.sin(2 * np.pi * t / 24) + rng.normal(0, 0.1, len(t))
    detector = SequenceAnomalyDetector().fit([x[:1500]])
    assert alarm_rate(detector, [x[1500:]]) < 0.12
    x[3500:3512] -= 1.0
    assert abs(detector.score_frames([x])[0].argmin() - 3506) < 15


def test_an_anomaly_in_the_training_data_is_found_there():
    x, _ = faulty("shape", plant(3000, 0))
    detector = SequenceAnomalyDetector().fit([x])
    assert 990 < detector.score_frames([x])[0].argmin() < 1110
    X = [plant(120, seed) for seed in range(30)]
    X[7][:, 0] = np.sign(X[7][:, 0])
    assert SequenceAnomalyDetector(contamination=0.02).fit_predict(X).tolist() == [
        -1 if k == 7 else 1 for k in range(30)
    ]


@pytest.mark.parametrize("size", [10, 1e6])
def test_a_glitch_in_the_training_data_hides_no_other(size):
    x = plant(3000, 0)
    x[1000, 0] += size
    detector = SequenceAnomalyDetector(contamination=0.01).fit([x])
    for fault in "spike", "shape":
        assert detector.predict_frames([faulty(fault, plant(2000, 1))[0]])[0][1050] < 0


def test_short_batches_leave_the_long_patches():
    detector = copy.deepcopy(of_a_stream("recipe"))
    delay = detector.online_filter().delay
    detector.partial_fit([plant(10, 1), plant(10, 2)])
    assert detector.online_filter().delay == delay


def test_padding_and_a_lost_feature_are_not_odd(of_recordings):
    X = [plant(120, 100 + k) for k in range(20)]
    padded = [np.pad(x, [(5, 60), (0, 0)], constant_values=np.nan) for x in X]
    assert_allclose(of_recordings.score_samples(padded), of_recordings.score_samples(X))
    assert np.mean(of_recordings.predict([x * [1, np.nan, 1] for x in X]) < 0) < 0.25


def test_units_order_batches_and_threads_change_nothing(of_recordings, monkeypatch):
    X = [plant(120, seed) for seed in range(60)]
    new = [plant(length, length) for length in (1, 7, 120, 2500)]
    other = SequenceAnomalyDetector(contamination=0.1, n_jobs=2)
    other.fit([1e3 * x + 5 for x in X[::-1]])
    scores, frames = of_recordings.score_samples(new), of_recordings.score_frames(new)
    assert_allclose(other.score_samples([1e3 * x + 5 for x in new]), scores, atol=1e-3)
    monkeypatch.setattr(model, "_CHUNK_VALUES", 1)
    for k, x in enumerate(new):
        assert_allclose(of_recordings.score_frames([x])[0], frames[k], atol=1e-3)


def test_groups_are_held_out_whole():
    def subjects(seeds):
        offsets = [np.random.default_rng(seed).normal(0, 1, 3) for seed in seeds]
        return [
            plant(40, 9 * s + k) + x
            for s, x in zip(seeds, offsets, strict=True)
            for k in range(5)
        ]

    X, new = subjects(range(10)), subjects(range(20, 40))
    plain, grouped = (
        np.mean(
            SequenceAnomalyDetector(contamination=0.1).fit(X, groups=g).predict(new) < 0
        )
        for g in (None, np.arange(50) // 5)
    )
    assert grouped < 0.15 < plain


def test_other_speakers_are_odd_in_a_search():
    X, y = load_japanese_vowels(return_X_y=True)
    rows = np.r_[np.flatnonzero(y == y[0]), np.flatnonzero(y != y[0])[::10]]
    search = GridSearchCV(
        make_pipeline(SequenceScaler(), SequenceAnomalyDetector()),
        {"sequenceanomalydetector__estimator": [None, GMMDensity()]},
        scoring="roc_auc",
        cv=[(np.arange(30), np.arange(30, len(rows)))],
        refit=False,
    ).fit([X[row] for row in rows], np.where(y[rows] == y[0], 1, -1))
    assert search.cv_results_["mean_test_score"].min() > 0.95


def test_the_online_filter_gives_the_same_scores_late(detector):
    x, live = blanked(plant(1200, 8), 0.05), detector.online_filter()
    assert live.pending() == []
    answers = [live.update(frame) for frame in x[:700]]
    live = pickle.loads(pickle.dumps(live))
    with pytest.raises(ValueError, match="infinity"):
        live.update([np.inf, 0, 0])
    for block in np.split(x[700:], [0, 1, 11, 12, 300, 333]):
        answers += live.extend(block)
    assert answers[: live.delay] == [None] * live.delay
    answers = answers[live.delay :] + live.pending()
    assert [each.index for each in answers] == list(range(1200))
    assert_allclose(
        [each.score for each in answers], detector.score_frames([x])[0], atol=1e-3
    )
    assert_array_equal(
        [each.label for each in answers], detector.predict_frames([x])[0]
    )
    assert len(live._rows) <= 2 * live.delay


def test_frames_that_are_dropped_count_as_missing():
    x, rng = plant(1400, 0), np.random.default_rng(0)
    kept = np.flatnonzero((rng.random(1400) < 0.8) | (np.arange(1400) % 699 < 2))
    detector = SequenceAnomalyDetector(dt="index").fit([pd.DataFrame(x[:700])])
    holed = np.where(np.isin(np.arange(1400), kept)[:, None], x, np.nan)
    (scores,) = detector.score_frames([pd.DataFrame(x[kept], kept)])
    assert_allclose(scores, detector.score_frames([pd.DataFrame(holed)])[0][kept])
    live = detector.online_filter()
    answers = [live.update(x[t], time=t) for t in kept][live.delay :] + live.pending()
    assert_allclose([each.score for each in answers], scores, atol=1e-3)
    live = detector.online_filter()
    answers = live.extend(x[kept[:50]], times=kept[:50])
    answers += live.extend(pd.DataFrame(x[kept[50:]], kept[50:])) + live.pending()
    assert_allclose([each.score for each in answers[live.delay :]], scores, atol=1e-3)


def test_partial_fit_follows_a_plant_that_drifts(detector):
    moved = [plant(2000, seed) * [1.6, 1, 1] + [0, 3, 0] for seed in (10, 11)]
    assert alarm_rate(detector, moved[1:]) > 0.9
    detector = copy.deepcopy(detector).partial_fit(moved[:1], past_weight=0)
    assert alarm_rate(detector, moved[1:]) < 0.15
    assert alarm_rate(detector, [plant(500, 12)]) > 0.9
    detector.partial_fit([plant(2000, 13)])
    assert alarm_rate(detector, [plant(2000, 14), moved[1]]) < 0.15


def test_a_bounded_sample_is_kept(monkeypatch):
    monkeypatch.setattr(detector_module, "_KEPT_FRAMES", (2048, 2048))
    detector = SequenceAnomalyDetector().fit([plant(20_000, 0)])
    for _ in range(2):
        assert 1500 < len(detector._model.data.frames) <= 2048
        x, _ = faulty("shape", plant(2000, 1))
        assert 990 < detector.score_frames([x])[0].argmin() < 1110
        detector.partial_fit([plant(1000, 2)])


def test_a_density_may_have_inputs_or_symbols():
    x = plant(1500, 0)
    driven = copy.deepcopy(LINEAR).set_params(input_columns=1)
    (oddness,) = (
        SequenceAnomalyDetector(driven).fit([x]).explain([faulty("relation", x)[0]])
    )
    assert not oddness[:, 1].any()
    assert np.unravel_index(oddness.argmax(), oddness.shape)[1] == 2
    text = np.array([*"abc" * 400])
    hmm = HMMDensity(3, emission=CategoricalDensity(), topology="ergodic", n_init=3)
    detector = SequenceAnomalyDetector(hmm).fit([text])
    text[600:606] = [*"cbacba"]
    assert abs(detector.score_frames([text])[0].argmin() - 603) < 10


def test_it_is_stored_as_plain_data(detector, of_recordings):
    X = [plant(130, 20)]
    for fitted in detector, of_recordings:
        stored = skops.io.dumps(fitted)
        kinds = skops.io.get_untrusted_types(data=stored)
        assert not [kind for kind in kinds if "._" in kind and "skdiffusion" in kind]
        for back in (
            skops.io.loads(stored, trusted=kinds),
            pickle.loads(pickle.dumps(fitted)),
        ):
            assert_array_equal(back.score_samples(X), fitted.score_samples(X))


@pytest.mark.parametrize(
    ("settings", "X", "message"),
    [
        ({"contamination": 0.7}, [plant(50, 0)], "at most 0.5"),
        ({"contamination": 0}, [plant(50, 0)], "contamination"),
        ({}, [np.full((50, 3), np.nan)], "NaN in every frame"),
        ({}, [plant(50, 0) * np.inf], "infinit"),
        ({}, plant(5000, 0), "plain table"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_whole(
    of_recordings, settings, X, message
):
    detector, new = (
        copy.deepcopy(of_recordings).set_params(**settings),
        [plant(120, 70)],
    )
    with pytest.raises(ValueError, match=message):
        detector.fit(X)
    assert_array_equal(
        detector.decision_function(new), of_recordings.decision_function(new)
    )


@pytest.mark.parametrize(
    "X",
    [[np.ones((1, 2))], [np.ones((90, 2))] * 9],
    ids=["one frame", "constant"],
)
def test_poor_training_data_gives_finite_scores(X):
    detector = SequenceAnomalyDetector().fit(X)
    new = [X[0], np.full((5, 2), np.nan), 1e300 * np.ones((40, 2))]
    assert np.isfinite(detector.score_samples(new)).all()
    assert np.isfinite(np.concatenate(detector.score_frames(new))).all()
    assert roc_auc_score([1, 0], detector.score_samples(new[::2])) == 1
