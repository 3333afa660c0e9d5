"""Broken sensors count as missing, with a warning, in every estimator that cleans."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skdiffusion import (
    FisherScores,
    LikelihoodBankClassifier,
    SequenceLabeler,
    SequenceMixture,
)
from skdiffusion._core.features.profiles import moments
from skdiffusion._core.features.sensors import Sensors
from skdiffusion._core.sequences import Sequences
from skdiffusion.preprocessing import TrajectoryFeatures

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = list("abcd")
FAULTS = {
    "dead": lambda c: 0 * c,
    "in other units": lambda c: 9.81 * c,
    "far larger": lambda c: 1000 * c,
    "far smaller": lambda c: c / 1000,
    "shifted": lambda c: c + 7.5,
    "lost": lambda c: c.where(c.index < 4),
    "stuck": lambda c: c.where(c.index < 4, 0.3),
}


def gestures(n, seed):
    """Each of the four features tells the three classes apart on its own."""
    rng, y, X = np.random.default_rng(seed), np.arange(n) % 3, []
    for label in y:
        times = np.linspace(0, 2 * np.pi, rng.integers(35, 45))[:, None]
        x = np.sin((1 + label) * times + np.arange(4))
        X.append(pd.DataFrame(x + 0.2 * rng.normal(size=x.shape), columns=NAMES))
    return X, y


X, y = gestures(45, 0)
X_TEST, y_TEST = gestures(9, 1)


def broken(change, X=X_TEST, step=1):
    return [x if i % step else x.assign(c=change(x["c"])) for i, x in enumerate(X)]


def absent(c):
    return np.nan * c


def warns():
    return pytest.warns(UserWarning, match="Readings of feature 'c' count as missing")


def last_update(online, x):
    return [online.update(frame) for frame in x.to_numpy()][-1]


def pack(X):
    return Sequences.from_lengths(np.vstack(X), [len(x) for x in X])


@pytest.fixture(scope="module")
def bank():
    return LikelihoodBankClassifier().fit(X, y)


@pytest.fixture(scope="module")
def methods(bank):
    front_end = TrajectoryFeatures().fit(X)
    return [
        bank.predict_proba,
        bank.score_classes,
        FisherScores().fit(X).transform,
        SequenceMixture(n_components=3).fit(X).predict_proba,
        lambda X: np.vstack(front_end.transform(X)),
    ]


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_sensor_gives_what_nan_gives(methods, fault, step):
    for method in methods:
        with warns() as caught:
            got = method(broken(FAULTS[fault], step=step))
        assert len(caught) == 1
        assert_allclose(got, method(broken(absent, step=step)), atol=1e-6)


def test_it_is_novel_and_explains_nothing(bank):
    with warns():
        assert (bank.score_novelty(broken(FAULTS["shifted"])) > 1).all()
    with warns():
        (evidence,) = bank.explain(broken(FAULTS["shifted"])[:1])
    assert_array_equal(evidence.any(axis=0), [True, True, False, True])


@pytest.mark.parametrize("fault", ["dead", "in other units", "shifted", "lost"])
def test_decoding_and_the_online_filter_do_without_it(bank, fault, monkeypatch):
    words = broken(FAULTS[fault])[:3]
    with warns():
        (found,) = bank.decode([pd.concat(words, ignore_index=True)])
    assert_array_equal(found.labels, y_TEST[:3])
    with warns():
        assert last_update(bank.online_filter(), words[1]).label == y_TEST[1]
    # Where the whole bank is asked at every frame, the two streams can be compared.
    monkeypatch.setattr(bank, "_pacing", replace(bank._pacing, interval=1))
    online = bank.online_filter()
    with warns() as caught:
        result = last_update(online, words[1])
    assert len(caught) == 1
    with warns():
        expected = last_update(bank.online_filter(), broken(absent)[1])
    assert result.label == y_TEST[1]
    assert_allclose(result.probabilities, expected.probabilities, atol=0.03)
    assert pickle.loads(pickle.dumps(online)).n_frames == len(words[1])


def recording(seed):
    """Every feature shakes with the pace of the class."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(12) % 3).repeat(60)
    phases = np.cumsum(0.2 * 2.0**labels)[:, None] + np.arange(4)
    return pd.DataFrame(rng.normal(np.sin(phases), 0.1), columns=NAMES), labels


@pytest.fixture(scope="module")
def labeler():
    return SequenceLabeler().fit(
        *map(list, zip(*map(recording, range(6)), strict=True))
    )


@pytest.mark.parametrize(
    "change", [*map(FAULTS.get, ["dead", "in other units"]), absent]
)
def test_the_labeler_does_without_it(labeler, change):
    x, labels = recording(9)
    (x,) = broken(change, [x])
    with warns():
        assert labeler.score([x], [labels]) > 0.9
    with warns():
        (expected,) = labeler.predict_proba([x[:200]], delay=20)
    online = labeler.online_filter(20)
    with warns() as caught:
        answers = [online.update(frame) for frame in x[:200].to_numpy()][20:]
    assert len(caught) == 1
    assert_allclose([a.probabilities for a in answers], expected[:180], atol=1e-5)


def test_a_stream_in_pieces_has_the_faults_that_end_each_beginning():
    sensors = Sensors.learn(pack(X), y)
    parts = [
        *broken(FAULTS["stuck"])[:2],
        *X[:3],
        *broken(FAULTS["shifted"])[:1],
        *X[:3],
    ]
    stream, state = np.vstack(parts), sensors.start()
    live = [sensors.scan(pack([row[None]]), state)[0][0] for row in stream]
    ends = range(1, len(stream) + 1)
    expected = [sensors.scan(pack([stream[:n]]))[0][-1] for n in ends]
    assert_array_equal(live, expected)
    assert_array_equal(live, sensors.scan(pack([stream]), sensors.start())[0])
    assert np.any(live, axis=0).tolist() == [False, False, True, False]
    assert not np.any(live[-40:])


def test_a_pause_is_no_fault():
    pause = np.tile(X[0].to_numpy()[-1], (500, 1))
    stream = pack([np.vstack([X[0], pause, X[1]])])
    assert not Sensors.learn(pack(X), y).scan(stream)[0].any()


def test_a_burst_in_all_features_costs_only_its_frames():
    x = X_TEST[0].to_numpy().copy()
    x[10:15] = np.random.default_rng(0).normal(40, 1, (5, 4))
    assert_array_equal(Sensors.learn(pack(X), y).faults(pack([x])).entries, x > 20)


def test_a_sequence_without_a_working_sensor_gets_the_priors(bank):
    with pytest.warns(UserWarning, match="feature 'a', feature 'b', feature 'c', f"):
        got = bank.predict_proba([0 * X_TEST[0] + 0.5])
    assert_allclose(got, [bank.class_prior_], atol=0.05)


def test_a_sequence_that_is_too_large_throughout_keeps_its_shape(bank):
    with pytest.warns(UserWarning, match="keeps its readings"):
        assert bank.score([3 * x for x in X_TEST], y_TEST) == 1


@pytest.mark.parametrize("fault", ["dead", "far larger", "in other units"])
def test_a_broken_sensor_in_training_is_not_learned(fault):
    with warns():
        got = FisherScores().fit(broken(FAULTS[fault], X, 30), y).transform(X_TEST)
    expected = FisherScores().fit(broken(absent, X, 30), y).transform(X_TEST)
    assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("fault", ["dead", "far larger"])
def test_what_a_class_always_shows_is_no_fault(bank, fault):
    odd, labels = broken(FAULTS[fault]), np.full(5, 3)
    at_once = LikelihoodBankClassifier().fit(X + odd[:5], np.r_[y, labels])
    later = pickle.loads(pickle.dumps(bank)).add_classes(odd[:5], labels)
    for model in at_once, later:
        assert_array_equal(model.predict(odd[5:] + X_TEST), np.r_[[3] * 4, y_TEST])


def test_partial_fit_does_not_learn_from_a_broken_sensor(bank):
    first, second = (pickle.loads(pickle.dumps(bank)) for _ in range(2))
    with warns():
        first.partial_fit(broken(FAULTS["dead"]), y_TEST)
    second.partial_fit(broken(absent), y_TEST)
    assert_allclose(first.score_classes(X), second.score_classes(X))


def test_partial_fit_learns_the_range_of_a_new_subject(bank):
    bank = pickle.loads(pickle.dumps(bank)).partial_fit(broken(FAULTS["shifted"], X), y)
    assert bank.score(broken(FAULTS["shifted"]), y_TEST) == 1


@pytest.mark.parametrize("height", [4, 30])
def test_a_bump_costs_only_its_frames(height):
    sensors, x = Sensors.learn(pack(X), y), X_TEST[0].to_numpy().copy()
    x[10:14, 2] += height
    stream = pack([np.vstack([*X[:3], x, *X[:3]])])
    assert not sensors.faults(pack([x])).entries[x < 2.5].any()
    assert not sensors.scan(stream)[0][stream.frames < 2.5].any()


def test_the_moments_are_those_of_the_readings():
    x = X[0].where(X[1][:35] > -0.5).to_numpy()
    levels = np.nanmean(x, axis=0)
    expected = [[levels], [np.nanmean(np.abs(x - levels), axis=0)]]
    assert_allclose(moments(pack([x])), expected)


def test_sparse_measurements_are_no_fault():
    rng = np.random.default_rng(0)
    sparse = [x.where(rng.random(x.shape) < [0.9, 0.5, 0.1, 0.1]) for x in X]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        TrajectoryFeatures().fit(sparse[:20]).transform(sparse[20:])


def test_a_prediction_scans_once_and_a_sound_batch_learns_no_limits(monkeypatch):
    bank, faults, calls = LikelihoodBankClassifier().fit(X, y), Sensors.faults, []
    monkeypatch.setattr(Sensors, "faults", lambda *a: calls.append(a) or faults(*a))
    monkeypatch.setattr(Sensors, "learn", None)
    bank.predict(X[:3])
    assert len(calls) == 1
    bank.partial_fit(X[:9], y[:9])
