"""The probabilities of a bank's classes while a sequence arrives."""

import copy
import lzma
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from ragged import densities, strokes
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from stored.scenarios import SCENARIOS, Foreign

from skdiffusion import (
    CategoricalDensity,
    DiffusionNetworkDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._bank.fitted import FittedBank
from skdiffusion.plotting import EvidenceDisplay

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, y, _ = strokes()
X_new, y_new, _ = strokes(6, seed=1)
PRIORS = np.array([0.2, 0.5, 0.3])


@cache
def bank_of(name):
    return LikelihoodBankClassifier(densities().get(name), priors=PRIORS).fit(X, y)


def follow(live, frames, times=None):
    times = [None] * len(frames) if times is None else times
    pairs = zip(frames, times, strict=True)
    return np.array([live.update(x, time=time).probabilities for x, time in pairs])


def trace(bank, frames, times=None):
    return follow(bank.online_filter(), frames, times)


def trace_of(bank, frames):
    return [row.probabilities for row in bank.online_filter().extend(frames)]


def with_gaps(x):
    x = x.copy()
    x[0, 1] = x[3] = x[5, 0] = np.nan
    return x


def timed(X, unit=1.0):
    return [pd.DataFrame(x, unit * np.arange(len(x)) ** 1.2, ["a", "b"]) for x in X]


def bayes(bank, frames, times=None):
    """Bayes' rule on each member's own filter."""
    filters, rows = [member.online_filter() for member in bank.estimators_], []
    for n, frame in enumerate(frames):
        for each in filters:
            each.update(frame, time=None if times is None else times[n])
        rows.append([each.log_likelihood for each in filters])
    return softmax(rows + np.log(bank.class_prior_), axis=1)


@pytest.mark.parametrize("name", ["hmm", "ergodic", "switching", "observed", "network"])
def test_own_densities_give_bayes_rule_on_their_filters(name):
    for x in X_new[0], with_gaps(X_new[1]):
        assert_allclose(trace(bank_of(name), x), bayes(bank_of(name), x), 1e-6, 1e-12)


def test_timed_members_get_the_times():
    member = DiffusionNetworkDensity(0, dt="index", max_iter=3, random_state=0)
    bank, (x,) = LikelihoodBankClassifier(member).fit(timed(X), y), timed(X_new[:1])
    found = trace(bank, x.to_numpy(), x.index + 7)
    assert_allclose(found, bayes(bank, x.to_numpy(), x.index), 1e-6, 1e-12)


@pytest.mark.parametrize("name", ["diagonal", "full", "hmm"])
@pytest.mark.parametrize("settings", [{}, {"sharpness": 2.0}, {"discriminative": True}])
def test_members_without_an_exit_give_the_posterior_of_each_beginning(name, settings):
    bank = LikelihoodBankClassifier(densities()[name], priors=PRIORS, **settings)
    x = with_gaps(X_new[2])
    expected = bank.fit(X, y).predict_proba([x[: n + 1] for n in range(len(x))])
    assert_allclose(trace(bank, x), expected, 1e-4, 1e-6)


def test_the_default_decides_early_and_ends_at_its_own_answer():
    bank = bank_of("default")
    traces = [trace(bank, x) for x in X_new]
    assert_array_equal([p[len(p) // 4].argmax() for p in traces], y_new)
    assert_allclose([p[-1] for p in traces], bank.predict_proba(X_new), atol=0.01)
    assert_allclose(np.vstack(traces).sum(axis=1), 1)


def test_an_early_answer_stays_open_while_two_classes_look_alike():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 30)
    labels = np.arange(42) % 2
    forks = [
        np.column_stack([t, (2 * label - 1) * np.maximum(t - 0.5, 0)])
        + 0.02 * rng.standard_normal((30, 2))
        for label in labels
    ]
    bank = LikelihoodBankClassifier().fit(forks[2:], labels[2:])
    for label in 0, 1:
        own = trace(bank, forks[label])[:, label]
        assert 0.1 < own[10] < 0.9 < own[-1]


@pytest.mark.parametrize("name", ["default", "hmm", "switching", "diagonal", "network"])
def test_blocks_give_what_single_frames_do(name):
    bank, x = bank_of(name), with_gaps(np.vstack(X_new[:5]))
    for cuts in [], [1, 1, 9, 30]:
        live = bank.online_filter()
        rows = [row for block in np.split(x, cuts) for row in live.extend(block)]
        assert_allclose([row.probabilities for row in rows], trace(bank, x), 1e-6, 1e-9)


def test_blocks_of_a_long_timed_sequence_whose_sensor_breaks():
    long = timed(
        [np.repeat(x, 8, axis=0) + 0.01 * np.sin(np.c_[: 8 * len(x)]) for x in X]
    )
    bank, x = LikelihoodBankClassifier(dt="index").fit(long, y), long[0].copy()
    assert bank.front_end_.block_size_ > 2
    x.iloc[40:, 0] = 1e6
    with pytest.warns(UserWarning, match="count as missing") as caught:
        expected, live = trace(bank, x.to_numpy(), x.index), bank.online_filter()
        rows = live.extend(x.iloc[:7]) + live.extend(x.iloc[7:])
    assert len(caught) == 2
    assert_allclose([row.probabilities for row in rows], expected, 1e-6, 1e-9)


@pytest.mark.parametrize("clock", [True, "cyclic"])
def test_clocks_side_by_side_are_each_its_own_filter(clock):
    member = DiffusionNetworkDensity(clock=clock, dt="index", random_state=0)
    bank = LikelihoodBankClassifier(member).fit(timed(X), y)
    (x,) = timed([with_gaps(X_new[0])])
    x.index += 20.0 * (np.arange(len(x)) > 6)  # a gap that is cut into steps
    expected = bayes(bank, x.to_numpy(), x.index)
    assert_allclose(trace(bank, x.to_numpy(), x.index), expected, 1e-6, 1e-12)


def test_early_probabilities_are_as_sure_as_they_are_right():
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 20)[:, None]
    labels = np.arange(700) % 2
    noise = rng.normal(0, 0.25, (700, 20, 2)).cumsum(axis=1)
    words = noise + (2 * labels - 1)[:, None, None] * t * [1, -0.5] + np.sin(5 * t)
    bank = LikelihoodBankClassifier().fit(words[:300], labels[:300])
    found = np.array([trace_of(bank, word[:10]) for word in words[300:]])
    for n_frames in 2, 5, 10:
        proba = found[:, n_frames - 1]
        right = np.mean(proba.argmax(axis=1) == labels[300:])
        assert abs(proba.max(axis=1).mean() - right) < 3 * 0.5 / 400**0.5


def test_the_whole_bank_is_asked_now_and_then(monkeypatch):
    asked, classify = [], FittedBank.classify_pieces

    def spy(bank, pieces, **options):
        asked.append(len(pieces.frames))
        return classify(bank, pieces, **options)

    monkeypatch.setattr(FittedBank, "classify_pieces", spy)
    trace(bank_of("default"), X_new[0])
    assert len(asked) == 1 and asked[0] > len(X_new[0]) / 2


@pytest.mark.parametrize("other", ["refitted", "hmm"])
def test_a_member_that_was_fitted_apart_is_followed_in_its_own_terms(other):
    bank = LikelihoodBankClassifier(DiffusionNetworkDensity(clock=True)).fit(X, y)
    x, live = X_new[1], bank.online_filter()
    before = trace(bank, x)
    follow(live, x[:3])
    if other == "hmm":
        bank.estimators_[1] = clone(densities()["hmm"])
    bank.estimators_[1].fit([X[i] for i in np.flatnonzero(y == 1)])
    assert_allclose(trace(bank, x), bayes(bank, x), 1e-6, 1e-12)
    bank.class_prior_[:] = 0.5, 0.0, 0.5
    for running in pickle.loads(pickle.dumps(live)), live:
        assert_array_equal(follow(running, x[3:]), before[3:])


def test_a_stream_that_no_class_can_give_is_warned_of_once():
    member = CategoricalDensity(alpha=0)
    bank = LikelihoodBankClassifier(member).fit(
        [[["a"], ["b"]], [["c"], ["d"]]], [0, 1]
    )
    with pytest.warns(UserWarning, match="probability zero") as caught:
        found = trace(bank, [["a"], ["c"], ["a"]])
    assert len(caught) == 1
    assert_allclose(found, [[1, 0], [0.5, 0.5], [0.5, 0.5]])


def test_an_endless_stream_needs_bounded_room():
    live, sizes = bank_of("hmm").online_filter(), []
    for _ in range(2):
        follow(live, np.resize(X[0], (80, 2)))
        sizes.append(len(pickle.dumps(live)))
    assert live.n_frames == 160
    assert sizes[1] <= sizes[0] + 16


def test_a_change_of_units_changes_nothing():
    bank = LikelihoodBankClassifier(priors=PRIORS)
    bank.fit([x * [1e3, 0.01] + 5 for x in X], y)
    found = trace(bank, X_new[0] * [1e3, 0.01] + 5)
    assert_allclose(found, trace(bank_of("default"), X_new[0]), atol=1e-3)


def test_the_default_takes_times_of_any_origin_and_kind():
    bank, (x,) = LikelihoodBankClassifier(dt="index").fit(timed(X), y), timed(X_new[:1])
    found = trace(bank, x.to_numpy(), x.index)
    assert_allclose(found[-1], bank.predict_proba([x])[0], atol=0.01)
    dates = pd.Timestamp("2024-05-01") + pd.to_timedelta(x.index, "s")
    rows = [row for _, row in x.iterrows()]
    assert_allclose(trace(bank, rows, dates), found, atol=1e-5)
    with pytest.raises(ValueError, match="Pass `time`"):
        trace(bank, rows)
    with pytest.raises(ValueError, match="not later"):
        trace(bank, rows[:2], [1.0, 1.0])
    with pytest.raises(ValueError, match="feature names"):
        trace(bank, [rows[0][::-1]], [0.0])


@pytest.mark.parametrize("name", ["default", "hmm"])
def test_every_way_to_miss_an_entry_means_the_same(name):
    bank, x = bank_of(name), with_gaps(X_new[0])
    expected = trace(bank, x)
    assert expected[-1].argmax() == y_new[0]
    masked = np.ma.array(np.nan_to_num(x, nan=99.0), mask=np.isnan(x))
    nullable = [row for _, row in pd.DataFrame(x).astype("Float64").iterrows()]
    for frames in masked, nullable, [row.astype(object) for row in nullable]:
        assert_array_equal(trace(bank, frames), expected)


@pytest.mark.parametrize("name", ["default", "hmm"])
def test_frames_without_values_leave_the_priors(name):
    found = trace(bank_of(name), np.full((20, 2), np.nan))
    assert_allclose(found, np.tile(PRIORS, (20, 1)), atol=1e-6)


@pytest.mark.parametrize("name", ["default", "hmm"])
@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ([1.0], "expects 2 features"),
        ([1.0, np.inf], "infinity"),
        (np.ones((2, 2)), "one frame"),
        (["a", "b"], "string"),
    ],
)
def test_a_bad_frame_leaves_the_filter_whole(name, frame, message):
    live, x = bank_of(name).online_filter(), X_new[0][:6]
    follow(live, x[:3])
    with pytest.raises(ValueError, match=message):
        live.update(frame)
    assert_array_equal(follow(live, x[3:]), trace(bank_of(name), x)[3:])


@pytest.mark.parametrize("name", ["default", "switching", "network"])
def test_a_filter_travels_in_mid_stream(name):
    live, x = bank_of(name).online_filter(), X_new[0]
    follow(live, x[:4])
    stored = skops.io.dumps(live)
    unknown = skops.io.get_untrusted_types(data=stored)
    assert all(kind.startswith("skdiffusion.") and "._" not in kind for kind in unknown)
    copies = pickle.loads(pickle.dumps(live)), skops.io.loads(stored, trusted=unknown)
    expected = follow(live, x[4:])
    for other in copies:
        assert_array_equal(follow(other, x[4:]), expected)


@pytest.mark.parametrize("name", ["default", "hmm"])
def test_further_learning_reaches_new_filters_only(name):
    bank, x = copy.deepcopy(bank_of(name)), X_new[0]
    live, before = bank.online_filter(), trace(bank, x)
    bank.partial_fit(X, (y + 1) % 3, past_weight=0.01)
    assert_array_equal(follow(live, x), before)
    assert trace(bank, x)[3].argmax() == (y_new[0] + 1) % 3


@pytest.mark.parametrize("name", ["default", "hmm"])
@pytest.mark.parametrize("way", ["add_classes", "partial_fit"])
def test_a_late_class_is_followed_too(name, way):
    words = np.array(["a", "b", "c"])
    old, new = (
        ([X[i] for i in np.flatnonzero(m)], words[y[m]]) for m in (y != 1, y == 1)
    )
    bank = LikelihoodBankClassifier(densities().get(name))
    if way == "add_classes":
        bank.fit(*old).add_classes(*new)
    else:
        assert not trace(bank.partial_fit(*old, classes=words), X_new[1])[:, 1].any()
        bank.partial_fit(*new)
    for x, word in zip(X_new[:3], words, strict=True):
        live = bank.online_filter()
        labels = [live.update(frame).label for frame in x]
        assert labels[3] == labels[-1] == word


def sparse(x, rng):
    return np.where(rng.random(x.shape) < 0.8, np.nan, x)


AWKWARD = {
    "sparse": sparse,
    "never twice in a row": lambda x, _: np.where(np.c_[: len(x)] % 2, np.nan, x),
    "one frame": lambda x, _: x[:1],
    "two frames": lambda x, _: x[:2],
    "constant": lambda x, _: np.ones_like(x),
    "constant in time": lambda x, _: np.tile(x[0], (5, 1)),
    "a constant column": lambda x, _: np.c_[x, np.ones(len(x))],
    "a static column": lambda x, rng: np.c_[x, np.full(len(x), rng.random())],
    "a column at the start": lambda x, _: np.c_[x, [x[0, 0]] + [np.nan] * (len(x) - 1)],
    "copied columns": lambda x, _: np.c_[x, x],
    "a ramp": lambda x, _: np.c_[x, : len(x)],
    "wide": lambda x, rng: np.c_[x, rng.standard_normal((len(x), 60))],
    "long": lambda x, _: np.repeat(x, 9, axis=0),
    "huge": lambda x, _: 1e30 * x,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "n_sequences"),
    [(name, 6) for name in AWKWARD] + [("one frame", 3), ("sparse", 3)],
)
def test_awkward_data_gets_a_filter(name, n_sequences):
    rng = np.random.default_rng(0)
    data, labels = [AWKWARD[name](x, rng) for x in X[:n_sequences]], y[:n_sequences]
    bank = LikelihoodBankClassifier().fit(data, labels).partial_fit(data, labels)
    assert_allclose(trace(bank, data[0][:9]).sum(axis=1), 1)


@cache
def stored_files():
    path = Path(__file__).parents[1] / "stored" / "format1.xz"
    return pickle.loads(lzma.decompress(path.read_bytes()))


def stored(name):
    frames, _ = pickle.loads(stored_files()["data"])
    return pickle.loads(stored_files()[f"{name}.pickle"]), SCENARIOS[name][0](frames)


@pytest.mark.parametrize(
    "name", ["moved hmms, named", "moved mixtures", "hmms without a class"]
)
def test_own_densities_of_format_1_are_followed(name):
    bank, frames = stored(name)
    found = trace(bank, np.asarray(frames[0]))[-1]
    assert_allclose(found, bank.predict_proba(frames[:1])[0], 1e-4, 1e-6)


def test_a_default_bank_of_format_1_says_what_it_lacks():
    bank, frames = stored("moved bank")
    with pytest.raises(ValueError, match=r"format 1.*companion.*Fit it again"):
        bank.online_filter()
    bank.front_end_.aligned_ = True
    with pytest.raises(ValueError, match="Fit it again"):
        EvidenceDisplay.from_estimator(bank, frames[0])
    assert trace(bank.fit(X, y), X_new[0])[-1].argmax() == y_new[0]


def test_banks_that_cannot_be_followed_say_so():
    with pytest.raises(NotFittedError):
        LikelihoodBankClassifier().online_filter()
    with pytest.raises(TypeError, match="this library's densities"):
        LikelihoodBankClassifier(Foreign()).fit(X, y).online_filter()
