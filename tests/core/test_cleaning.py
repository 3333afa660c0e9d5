"""Recordings as they come: what is cleaned, and what is left alone."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from ragged import strokes
from scipy.stats import binom
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from waves import recalls, stalled, with_spike

from skdiffusion import FisherScores, LikelihoodBankClassifier
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.features.profiles import marks_a_class, profile, quantiles
from skdiffusion._core.sequences import Sequences
from skdiffusion.datasets import load_japanese_vowels
from skdiffusion.preprocessing import TrajectoryFeatures

VOWELS, SPEAKERS = load_japanese_vowels(return_X_y=True)
X, y, X_TEST, y_TEST = (
    VOWELS[:270:2],
    SPEAKERS[:270:2],
    VOWELS[270::3],
    SPEAKERS[270::3],
)


@pytest.fixture(scope="module")
def bank():
    return LikelihoodBankClassifier(random_state=0).fit(X, y)


def pack(X, times=None):
    stacked = None if times is None else np.concatenate(times)
    return Sequences.from_lengths(np.vstack(X), [len(x) for x in X], stacked)


def cleaned(X, X_test=None):
    """Return the paths in the units of X."""
    cleaning = Cleaning.learn(pack(X))
    paths = cleaning.apply(pack(X if X_test is None else X_test)).paths
    return paths.split(cleaning.in_units(paths).frames)


def assert_same(got, expected):
    assert list(map(len, got)) == list(map(len, expected))
    assert_allclose(np.vstack(got), np.vstack(expected), atol=1e-9)


def wild(X, value=9999, width=1):
    X = [x.copy() for x in X]
    for x in X:
        x[len(x) // 2 :][:width] = value
    return X


def padded(X, value, length=30, in_front=False):
    widths = [(0, length - len(x))[:: -1 if in_front else 1] for x in X]
    pairs = zip(X, widths, strict=True)
    return [np.pad(x, [width, (0, 0)], constant_values=value) for x, width in pairs]


def held(X):
    return [np.pad(x, [(len(x) // 2,) * 2, (0, 0)], mode="edge") for x in X]


def with_static(X, values):
    pairs = zip(X, values, strict=True)
    return [np.hstack([x, np.tile(row, (len(x), 1))]) for x, row in pairs]


def test_a_profile_is_of_the_entries_that_are_there():
    rng = np.random.default_rng(0)
    X = rng.integers(5, size=(4, 20, 2)) * np.where(
        rng.random((4, 20, 2)) < 0.3, np.nan, 1
    )
    got = np.array(profile(pack(list(X))))
    for s, i in np.ndindex(4, 2):
        x = X[s, ~np.isnan(X[s, :, i]), i]
        threes = sliding_window_view(x, 3)
        sustained = threes.max(axis=1).min(), threes.min(axis=1).max()
        n_changes = np.count_nonzero(np.diff(x))
        assert_array_equal(
            got[:, s, i], [min(x), max(x), *sustained, len(x), n_changes]
        )


def test_a_weight_in_a_quantile_is_a_repetition():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(30, 3)), rng.integers(1, 4, 30)
    values[::4, 1] = np.nan
    repeated = values.repeat(weights, axis=0)
    expected = np.nanquantile(repeated, 0.9, axis=0, method="inverted_cdf")
    assert_array_equal(quantiles(values, weights, 0.9), expected)


def test_the_front_ends_limits_hold_the_frames_of_one_long_odd_sequence():
    X = np.random.default_rng(0).normal(size=(40, 33, 1))
    X[0] *= 50
    low, high = (sign * np.sort(sign * X.ravel())[-7] for sign in (-1, 1))
    expected = [low - (high - low) / 2, high + (high - low) / 2]
    assert_allclose(trajectories.limits(pack(list(X)))[:, 0], expected)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("share", [0, 0.2, 1])
@pytest.mark.parametrize("value", [9999, -99])
def test_wild_frames_count_as_missing(value, share, width):
    X_long = [x for x in X if len(x) > 9]
    n_wild = int(share * len(X_long))
    got, expected = (
        cleaned(
            wild(X_long[:n_wild], code, width) + X_long[n_wild:],
            wild(X_long, code, width),
        )
        for code in (value, np.nan)
    )
    assert_same(got, expected)


def test_a_burst_of_an_absurd_code_counts_as_missing():
    X_long = [x for x in X if len(x) > 14]
    assert_same(*(cleaned(wild(X_long, code, 5)) for code in (9999, np.nan)))
    assert_same(cleaned(padded(X, -9999)), X)


def test_a_plateau_stays():
    X = np.random.default_rng(0).normal(size=(20, 50, 1))
    X[::2, 20:25] = 500
    assert_same(cleaned(X), X)


def test_wild_frames_cost_no_accuracy(bank):
    least = bank.score(X_TEST, y_TEST) - 0.02
    assert bank.score(wild(X_TEST), y_TEST) >= least
    assert (
        LikelihoodBankClassifier().fit(wild(X), y).score(wild(X_TEST), y_TEST) >= least
    )


def test_a_wild_frame_moves_no_constant_or_static_column():
    dirty = wild(with_static(X, np.column_stack([y % 2, np.ones(len(y))])))
    cleaning = Cleaning.learn(pack(dirty))
    assert (sorted(cleaning.channels), list(cleaning.static)) == ([*range(12)], [12])


def test_spikes_that_training_shows_stay():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 50, 1))
    X[::3, 20] += 200
    assert_same(cleaned(X[:20], X[20:]), X[20:])


def test_a_sequence_that_is_large_throughout_has_no_glitches():
    cleaning, large = Cleaning.learn(pack(X)), pack([1000 * X[0]])
    for glitches in cleaning.bursts, cleaning.spikes:
        assert_array_equal(glitches.removed(large).frames, large.frames)


def test_a_mark_is_of_a_class_if_the_binomial_tail_is_small():
    codes = np.repeat([0, 1], [8, 40])
    for own, other in np.ndindex(9, 20):
        is_shown = np.r_[np.arange(8) < own, np.arange(40) < other][:, None]
        tail = binom.sf(own - 1, 8, (other + 0.5) / 41)
        expected = own >= 2 and 2 * tail < 0.005
        tail = binom.sf(other - 1, 40, (own + 0.5) / 9)
        assert marks_a_class(is_shown, codes, np.ones(48)) == expected | (
            2 * tail < 0.005
        )


@pytest.mark.parametrize(
    ("mark", "share"),
    [
        (with_spike(60), 0.08),
        (with_spike(40, saturates=True), 0.5),
        (with_spike(5000), 0.5),
        (stalled(), 0.04),
        (stalled(0.0), 0.04),
    ],
)
def test_what_marks_a_class_is_not_cleaned_away(mark, share):
    assert min(recalls(mark, share)) > 0.95


@pytest.mark.parametrize("mark", [with_spike(-1e12), stalled()])
def test_the_fisher_scores_of_a_pipeline_keep_it_too(mark):
    model = make_pipeline(FisherScores(), RidgeClassifier(0.1, class_weight="balanced"))
    assert min(recalls(mark, 0.04, model)) > 0.95


def test_glitches_that_strike_at_random_mark_no_class():
    is_hit = np.random.default_rng(0).random(len(X)) < 0.3
    dirty = [wild([x])[0] if hit else x for x, hit in zip(X, is_hit, strict=True)]
    assert np.nanmax(Cleaning.learn(pack(dirty), y).readings(pack(dirty)).frames) < 9


@pytest.mark.parametrize("in_front", [False, True])
@pytest.mark.parametrize("value", [np.nan, 0])
def test_padding_changes_nothing(bank, value, in_front):
    dirty, dirty_test = (padded(part, value, in_front=in_front) for part in (X, X_TEST))
    assert_allclose(bank.predict_proba(dirty_test), bank.predict_proba(X_TEST))
    expected = TrajectoryFeatures().fit(X, y).transform(X_TEST)
    assert_same(TrajectoryFeatures().fit(dirty, y).transform(dirty_test), expected)


def filled(X, row):
    return [np.vstack([x, np.tile(row(x), (30 - len(x), 1))]) for x in X]


def silence(x):
    """Return the cepstrum of a window of zeros."""
    return np.r_[-36.04, np.zeros(11)]


@pytest.mark.parametrize(
    "row", [silence, lambda x: 0.3 + 0 * x[0], lambda x: x[-1], lambda x: x[0] - 8]
)
def test_training_that_is_padded_with_any_row_is_as_clean_training(row):
    short = [x for x in X_TEST if len(x) < 29]
    assert_same(cleaned(filled(X, row), filled(short, row)), short)


def test_a_row_that_no_signal_reaches_may_pad_both_ends():
    centred = [np.roll(x, i % 5 + 2, axis=0) for i, x in enumerate(filled(X, silence))]
    short = [i for i, x in enumerate(X) if len(x) < 22]
    assert_same(cleaned([centred[i] for i in short]), [X[i] for i in short])


def test_a_row_that_no_signal_reaches_is_padding_also_after_clean_training():
    short = [x for x in X_TEST if len(x) < 29]
    assert_same(cleaned(X, filled(short, silence)), short)


@pytest.fixture(scope="module")
def without_times():
    bank = LikelihoodBankClassifier(random_state=0).fit(padded(X, 0), y)
    return bank.predict_proba(X_TEST)


@pytest.mark.parametrize(
    "columns",
    [
        lambda i, n: [1.7e9 + 60 * i + n / 100, n / 100],
        lambda i, n: [n + 1],
        lambda i, n: [1.7e12 + 1e4 * i + 20 * n + 30 * ((n + i) % 40 == 7)],
        lambda i, n: [1.7e9 + 1e4 * i + 60 * (1 + i % 2) * n],
        lambda i, n: [5 * i + n / (50 + 50 * (i % 2))],
        lambda i, n: [np.floor(1.7e9 + 60 * i + n / 5)],
    ],
)
def test_a_column_of_times_changes_nothing(without_times, columns):
    def exported(X):
        return [
            np.column_stack([*columns(i, np.arange(len(x))), x])
            for i, x in enumerate(X)
        ]

    other = LikelihoodBankClassifier(random_state=0).fit(padded(exported(X), 0), y)
    assert_allclose(other.predict_proba(exported(X_TEST)), without_times, atol=1e-4)


@pytest.mark.parametrize("ramp", [lambda n, c: n * (1 + c % 2), lambda n, c: n**3])
def test_a_signal_that_only_rises_is_no_clock(ramp):
    pairs = zip(X, y, strict=True)
    rising = [np.column_stack([ramp(np.arange(len(x)), c), x]) for x, c in pairs]
    assert 0 in Cleaning.learn(pack(rising), y).channels


def test_padding_has_no_duration():
    times = [np.arange(len(x)) ** 1.2 for x in X]
    cleaning = Cleaning.learn(pack(X, times))
    longer = [np.pad(x, [(1, 1), (0, 0)], constant_values=np.nan) for x in X]
    got = cleaning.apply(pack(longer, [np.r_[0, 5 + t, 99] for t in times]))
    assert_allclose(got.paths.frames, cleaning.apply(pack(X, times)).paths.frames)


def test_a_baseline_of_zeros_keeps_the_place_of_a_bump():
    starts = np.random.default_rng(0).integers(2, 30, 40)
    X = [np.roll(np.pad(np.hanning(10), (0, 30)), start)[:, None] for start in starts]
    assert_same(cleaned(X[:20], X[20:]), X[20:])
    (dead,) = cleaned(X[:20], [np.zeros((40, 1))])
    assert_array_equal(dead, np.full((40, 1), np.nan))


def test_held_ends_are_cut(bank):
    assert_allclose(bank.predict_proba(held(X_TEST)), bank.predict_proba(X_TEST))


def test_ends_at_rest_are_cut():
    rng = np.random.default_rng(0)
    noisy = [x + rng.normal(0, 0.003, x.shape) for x in held(X_TEST)]
    # A real frame that is as near to the end as noise goes with it.
    assert_allclose(list(map(len, cleaned(X, noisy))), list(map(len, X_TEST)), atol=1)


def test_sequences_of_one_length_get_it_back():
    X = np.random.default_rng(0).normal(size=(20, 30, 2)).cumsum(axis=1)
    longer = [np.pad(x, [(n, 7), (0, 0)], mode="edge") for n, x in enumerate(X)]
    assert_same(cleaned(X, longer), X)


def test_stillness_that_training_shows_stays():
    assert_same(cleaned(held(X), held(X_TEST)), held(X_TEST))


def test_what_is_clean_or_can_be_cleaned_gets_no_warning(bank):
    absent = [x * np.r_[np.nan, np.ones(11)] for x in X_TEST]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in (wild(X_TEST), padded(X_TEST, 0), absent, *([x] for x in X_TEST)):
            bank.front_end_.transform(batch)


def test_static_columns_are_set_apart():
    values = np.random.default_rng(0).normal(size=(len(X), 1))
    dirty = with_static(X, values)
    dirty[0][1:, -1] = dirty[1][:, -1] = values[1] = np.nan
    cleaning = Cleaning.learn(pack(dirty))
    static = cleaning.apply(pack(dirty)).static
    assert_allclose(cleaning.mean[-1] + cleaning.scale[-1] * static, values)
    expected = TrajectoryFeatures().fit_transform(X, y)
    assert_same(TrajectoryFeatures().fit_transform(dirty, y), expected)


@pytest.mark.parametrize("length", [1, 6])
def test_where_nothing_moves_every_column_is_a_channel(length):
    X = np.random.default_rng(0).normal(size=(9, 1, 3)).repeat(length, axis=1)
    assert_same(cleaned(X), X)


@pytest.mark.parametrize(("n_absent", "n_left"), [(1, len(X[0])), (30, 0)])
def test_a_channel_that_is_often_absent_is_filled(n_absent, n_left):
    absent = [x * np.r_[np.nan, np.ones(11)] for x in X[:n_absent]]
    assert np.isnan(np.vstack(cleaned(absent + X[n_absent:]))).sum() == n_left


@pytest.mark.parametrize("ticks", [(1, 2), (8, 13)])
def test_times_since_1970_are_as_times_from_zero(ticks):
    X, y, _ = strokes()
    rng = np.random.default_rng(0)
    times = [1e-3 * rng.integers(*ticks, len(x)).cumsum() for x in X]

    def proba(origin):
        frames = [pd.DataFrame(x, origin + t) for x, t in zip(X, times, strict=True)]
        bank = LikelihoodBankClassifier(dt="index", random_state=0).fit(frames, y)
        return bank.predict_proba([-frame for frame in frames])

    assert_allclose(proba(1.7e9), proba(0), atol=0.01)


def test_the_order_of_the_columns_does_not_matter(bank):
    other = LikelihoodBankClassifier(random_state=0).fit(list(map(np.fliplr, X)), y)
    got = other.predict_proba(list(map(np.fliplr, X_TEST)))
    assert_allclose(got, bank.predict_proba(X_TEST), atol=0.01)


def test_a_new_class_that_ends_in_zeros_keeps_them_in_all_classes():
    cleaning, new = (
        Cleaning.learn(pack(X)),
        [np.pad(x, [(0, 5), (0, 0)]) for x in X[:9]],
    )
    wider = cleaning.allowing(pack(new), np.zeros(9, dtype=int), are_new=True)
    zeros, gaps = (pack(padded(X_TEST, value)) for value in (0, np.nan))
    assert_array_equal(cleaning.padding.removed(zeros).lengths, pack(X_TEST).lengths)
    assert_array_equal(wider.padding.removed(zeros).lengths, zeros.lengths)
    assert_array_equal(wider.padding.removed(gaps).lengths, pack(X_TEST).lengths)
