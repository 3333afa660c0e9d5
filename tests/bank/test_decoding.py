"""Connected-word decoding: the word loop, pauses, and every kind of bank."""

import copy
import lzma
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles.paths import enumerated
from oracles.words import best_cover, best_cut
from scipy import stats
from sklearn.exceptions import NotFittedError
from stored.scenarios import Foreign, named

from skdiffusion import (
    CategoricalDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._bank import decoding
from skdiffusion._core.hmm.chain import Chain

NAMES = np.array(["arc", "loop", "wave", "zigzag"])
SPOKEN = [0, 2, 2, 1, 0]


def word(code, rng, length=30):
    t = np.linspace(0, 1, rng.integers(0.8 * length, 1.2 * length))
    path = [np.sin((code + 2) * 2 * t + code), (-1) ** code * (2 * t - 1)]
    return np.column_stack(path) + 0.04 * rng.normal(size=(len(t), 2))


def isolated(codes=(0, 1, 2), length=30):
    rng, y = np.random.default_rng(0), np.repeat(codes, 12)
    return [word(code, rng, length) for code in y], NAMES[y]


def recording(codes=SPOKEN, pause=None, length=30):
    """Return the frames, and where the words start and stop."""
    rng, parts = np.random.default_rng(1), []
    for code in codes:
        x = word(code, rng, length)
        noise = rng.normal(size=(length * (pause is not None), 2))
        level = np.array([1.5, -0.3]) if pause == "noisy" else x[-1]
        parts += [x, level + {"noisy": 0.2, "trembling": 0.01}.get(pause, 0) * noise]
    edges = np.cumsum([0, *map(len, parts)])
    return np.vstack(parts), edges[:-1:2], edges[1::2]


@cache
def default_bank():
    return LikelihoodBankClassifier(random_state=0).fit(*isolated())


def check(found, starts, stops, codes=SPOKEN, slack=4):
    assert_array_equal(found.labels, NAMES[codes])
    assert_allclose([found.starts, found.stops], [starts, stops], atol=slack)
    assert (found.starts[1:] >= found.stops[:-1]).all()


def assert_same(found, other):
    for key in "labels", "starts", "stops":
        assert_array_equal(found[key], other[key])


@pytest.mark.parametrize("seed", range(8))
def test_the_word_loop_finds_the_best_of_all_cuts(seed):
    rng, words = np.random.default_rng(seed), {}
    for key, n_states in {4: 1, 0: 2, 7: 3}.items():
        arcs = rng.dirichlet(np.ones(n_states), n_states)
        start, exits = rng.dirichlet(np.ones(n_states)), rng.uniform(0, 0.6, n_states)
        if n_states == 3:
            arcs = np.triu(arcs) / np.triu(arcs).sum(axis=1, keepdims=True)
            start, exits = np.eye(3)[0], exits * np.eye(3)[-1]
        words[key] = start, arcs, exits
    entries = {key: rng.normal(-1) for key in words}
    densities = {key: rng.normal(0, 2, (7, len(w[0]))) for key, w in words.items()}
    chains = {
        key: Chain.from_matrix(start, arcs * (1 - exits[:, None]), exits)
        for key, (start, arcs, exits) in words.items()
    }
    loop = decoding.WordLoop.join(chains, entries)
    penalties = [0.0, 2.0, -3.0]
    paths = loop.best(np.hstack(list(densities.values())).T, penalties)
    for penalty, found in zip(penalties[: 1 + 2 * (seed < 2)], paths, strict=False):
        less = {key: entry - penalty for key, entry in entries.items()}
        best_score, best_words = best_cut(words, less, densities)
        assert_allclose(found.net(penalty).sum(), best_score)
        assert_array_equal(np.transpose(found[:3]), best_words)
        # A segment has the same score on its own.
        key, start, stop = best_words[0]
        own = enumerated(*words[key], densities[key][start:stop]).best_score
        assert_allclose(found.scores[0], entries[key] + own)


@pytest.mark.parametrize("seed", range(5))
def test_the_route_is_the_best_of_all_in_the_lattice(seed):
    rng = np.random.default_rng(seed)
    cuts = [[0, *np.sort(rng.permutation(5)[:n] + 1), 6] for n in (1, 2, 3)]
    starts, stops = np.hstack([[cut[:-1], cut[1:]] for cut in cuts])
    gains = rng.normal(size=len(starts))
    route = decoding.best_route(decoding.Segments(starts, starts, stops, gains), gains)
    assert tuple(sorted(route)) == best_cover(starts, stops, gains)


def test_durations_are_those_of_all_batches_at_the_tempo_of_the_recording():
    (X, y), (slow, names) = isolated(), isolated([1], length=45)
    bank = copy.deepcopy(default_bank()).partial_fit(slow, names, past_weight=0.5)
    logs, labels = np.log(list(map(len, X + slow))), np.append(y, names)
    weights = np.repeat([0.5, 1.0], [len(X), len(slow)])
    shares = [weights * (labels == name) for name in NAMES[:3]]
    means = np.array([np.average(logs, weights=each) for each in shares])
    stds = np.sqrt([np.cov(logs, aweights=each, ddof=0) + 0.01 for each in shares])
    lengths = np.array([20, 50, 12])
    law = stats.t(4, means + np.median(np.log(lengths) - means), stds)
    assert_allclose(
        bank._views["words"].log_durations(np.arange(3), lengths),
        law.logpdf(np.log(lengths)) - law.logpdf(law.mean()),
        atol=1e-9,
    )


def test_the_penalty_is_learned_whatever_the_order_and_the_threads(monkeypatch):
    """Classes that differ little lose words under the usual penalty."""
    monkeypatch.setattr(decoding, "_JOINED_SHARE", 1.0)
    rng, y = np.random.default_rng(0), np.arange(48) % 2
    X = [x + 0.9 * rng.normal(size=x.shape) for x in (word(code, rng) for code in y)]
    bank, order = LikelihoodBankClassifier().fit(X, y), rng.permutation(len(y))
    decoder = decoding.Decoder(bank._fitted())
    assert decoder.penalty < 0.7 * decoding._WORD_PENALTY * decoder.unit
    other = LikelihoodBankClassifier(n_jobs=2).fit([X[i] for i in order], y[order])
    assert_allclose(other._views["words"].penalty, decoder.penalty)


@pytest.mark.parametrize("member", [None, HMMDensity(6, max_iter=5, random_state=0)])
def test_a_number_overrides_the_penalty(member):
    bank = (
        LikelihoodBankClassifier(member).fit(*isolated()) if member else default_bank()
    )
    x, own = recording()[0], decoding.Decoder(bank._fitted()).penalty
    assert_same(bank.decode([x])[0], bank.decode([x], word_penalty=own)[0])
    assert len(bank.decode([x], word_penalty=1e6)[0].labels) <= 1


@pytest.mark.parametrize("penalty", [-1.0, np.nan, np.inf, 1e308, "high", None, [1.0]])
def test_a_bad_penalty_is_refused(penalty):
    with pytest.raises((TypeError, ValueError), match="word_penalty"):
        default_bank().decode([recording()[0]], word_penalty=penalty)


def test_words_that_lack_their_ends_and_are_fast_are_found():
    rng = np.random.default_rng(2)
    parts = [np.delete(word(code, rng)[3:-3], np.s_[::4], axis=0) for code in SPOKEN]
    edges = np.cumsum([0, *map(len, parts)])
    check(default_bank().decode([np.vstack(parts)])[0], edges[:-1], edges[1:])


@pytest.mark.parametrize("is_forward", [True, False])
def test_a_chain_that_gains_an_exit_lasts_the_usual_length(is_forward):
    arcs = np.array([[0.9, 0.1, 0.0], [0.0, 0.9, 0.1], [0.0, 0.0, 1.0]])
    if not is_forward:
        arcs[2] = 0.5, 0.0, 0.5
    chain = decoding.with_exit(Chain.from_matrix(np.eye(3)[0], arcs, np.ones(3)), 30)
    within = chain.matrix(chain.probability)
    assert_allclose(within.sum(axis=1) + chain.end, 1)
    assert_allclose(np.linalg.inv(np.eye(3) - within)[0].sum(), 30)


@pytest.mark.parametrize("pause", [None, "held", "trembling", "noisy"])
def test_the_default_bank_finds_the_words(pause):
    x, starts, stops = recording(pause=pause)
    check(default_bank().decode([x])[0], starts, stops)


def test_noise_is_a_pause_beside_frames_that_are_held():
    held, noisy = recording([0, 1], "held"), recording([2, 1, 0], "noisy")
    (found,) = default_bank().decode([np.vstack([held[0], noisy[0]])])
    edges = np.hstack([held[1:], np.array(noisy[1:]) + len(held[0])])
    check(found, *edges, [0, 1, 2, 1, 0])


def test_segments_are_in_the_frames_of_long_words():
    bank = LikelihoodBankClassifier(random_state=0).fit(*isolated(length=200))
    x, starts, stops = recording(length=200)
    (found,) = bank.decode([x])
    check(found, starts, stops, slack=25)
    assert found.stops[-1] <= len(x)


@pytest.mark.parametrize("pause", [None, "held", "noisy"])
@pytest.mark.parametrize("exits", [None, "last"])
def test_a_bank_of_hmms_finds_the_words(exits, pause):
    hmm = HMMDensity(6, exitprob_init=exits, max_iter=5, random_state=0)
    x, starts, stops = recording(pause=pause)
    check(LikelihoodBankClassifier(hmm).fit(*isolated()).decode([x])[0], starts, stops)


def test_a_bank_of_mixtures_finds_levels_that_are_far_apart():
    rng, y = np.random.default_rng(0), np.arange(12) % 3
    X = [100 * code + rng.normal(size=(30, 2)) for code in y]
    bank = LikelihoodBankClassifier(GMMDensity(1)).fit(X, NAMES[y])
    (found,) = bank.decode([np.vstack(X[:4])])
    check(found, [0, 30, 60, 90], [30, 60, 90, 120], y[:4], slack=0)


def test_a_class_that_is_still_is_no_pause():
    rng, y = np.random.default_rng(0), np.arange(12) % 2
    X = [[1.0, 0.02][code] * rng.normal(size=(rng.integers(50, 70), 3)) for code in y]
    bank = LikelihoodBankClassifier(random_state=0).fit(X, NAMES[y])
    edges = np.cumsum([0, *map(len, X[:4])])
    check(bank.decode([np.vstack(X[:4])])[0], edges[:-1], edges[1:], y[:4])


def test_a_bank_of_symbols_finds_the_words():
    spellings = {"ab": [0, 1], "ba": [1, 0], "cd": [2, 3]}
    X = [np.repeat(s, n)[:, None] for s in spellings.values() for n in (4, 5, 6)]
    hmm = HMMDensity(2, emission=CategoricalDensity(), random_state=0)
    bank = LikelihoodBankClassifier(hmm).fit(X, np.repeat(list(spellings), 3))
    (found,) = bank.decode([np.vstack([X[1], X[7], X[4], X[7], X[7]])])
    assert list(found.labels) == ["ab", "cd", "ba", "cd", "cd"]
    assert_array_equal(found.starts, [0, 10, 20, 30, 40])


def test_new_classes_and_batches_reach_the_decoder():
    bank = copy.deepcopy(default_bank()).add_classes(*isolated([3]))
    x, starts, stops = recording([3, 0, 3, 1], "held")
    check(bank.decode([x])[0], starts, stops, [3, 0, 3, 1])
    bank = LikelihoodBankClassifier(random_state=0)
    bank.partial_fit(*isolated([0, 1]), classes=NAMES)
    assert set(bank.decode([x])[0].labels) <= set(NAMES[:2])
    bank.partial_fit(*isolated([0, 1, 3]))
    check(bank.decode([x])[0], starts, stops, [3, 0, 3, 1])


@pytest.mark.parametrize("pause", [None, "held", "noisy"])
def test_missing_entries_are_no_pause(pause):
    x, starts, stops = recording(pause=pause)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    x[10:16] = np.nan
    check(default_bank().decode([x])[0], starts, stops, slack=5)


def test_tables_with_times():
    def table(x):
        seconds = np.cumsum(np.random.default_rng(len(x)).uniform(0.8, 1.2, len(x)))
        times = pd.Timestamp("2020-01-01") + pd.to_timedelta(seconds, unit="s")
        return pd.DataFrame(x, times, ["u", "v"])

    (X, y), (x, starts, stops) = isolated(), recording(pause="noisy")
    bank = LikelihoodBankClassifier(dt="index").fit(list(map(table, X)), y)
    check(bank.decode([table(x)])[0], starts, stops)
    with pytest.raises(ValueError, match="w"):
        bank.decode([table(x).rename(columns={"v": "w"})])


def test_answers_depend_on_neither_batch_nor_units_nor_storage():
    bank, X = default_bank(), [recording(pause=p)[0] for p in (None, "noisy")]
    words, y = isolated()
    scaled = LikelihoodBankClassifier(random_state=0).fit([1e3 * w for w in words], y)
    stored = pickle.loads(pickle.dumps(bank)).set_params(n_jobs=2)
    for x, found in zip(X, bank.decode(X), strict=True):
        assert_same(found, stored.decode([x])[0])
        assert_same(found, scaled.decode([1e3 * x])[0])


@pytest.mark.parametrize("n_frames", [1, 2, 5])
def test_a_recording_that_is_shorter_than_any_chain_is_one_word(n_frames):
    x = recording()[0][: 5 * n_frames : 5]
    (found,) = default_bank().decode([x])
    assert_array_equal(found.labels, default_bank().predict([x]))
    assert_array_equal([found.starts, found.stops], [[0], [n_frames]])


@pytest.mark.parametrize("value", [0.3, np.nan])
def test_a_recording_of_nothing_has_no_words(value):
    (found,) = default_bank().decode([np.full((50, 2), value)])
    assert found.labels.size == found.starts.size == found.stops.size == 0


def test_errors_say_what_is_wrong():
    x = recording()[0]
    with pytest.raises(NotFittedError):
        LikelihoodBankClassifier().decode([x])
    with pytest.raises(ValueError, match="features"):
        default_bank().decode([x[:, :1]])
    for member, message in [
        (DiffusionNetworkDensity(0, max_iter=1, tol=0), "HMMs, densities of frames"),
        (Foreign(), "this library's"),
    ]:
        with pytest.raises(TypeError, match=message):
            LikelihoodBankClassifier(member).fit(*isolated()).decode([x])


def test_banks_of_format_1_decode_or_say_what_they_lack():
    path = Path(__file__).parents[1] / "stored" / "format1.xz"
    files = pickle.loads(lzma.decompress(path.read_bytes()))
    X, _ = pickle.loads(files["data"])
    with pytest.raises(ValueError, match=r"format 1.*companion.*Fit it again"):
        pickle.loads(files["moved bank.pickle"]).decode(X)
    bank = pickle.loads(files["moved hmms, named.pickle"])
    # The stored classes overlap too much to be cut where they were joined.
    x = np.vstack(X[:3])
    (found,) = bank.decode(named([x]))
    pieces = [x[start:stop] for start, stop in np.c_[found.starts, found.stops]]
    assert sum(map(len, pieces)) > 0.8 * len(x)
    assert_array_equal(found.labels, bank.predict(named(pieces)))
