"""Dates in the index under the default `dt`, and dates as the `times` of new frames."""

import pickle

import dask.bag
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ragged import outputs, strokes
from sklearn.base import clone

from skdiffusion import (
    DiffusionNetworkDensity,
    FisherScores,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceMixture,
)
from skdiffusion.preprocessing import ClockFeatures, DeltaFeatures, TrajectoryFeatures

START = pd.Timestamp("2024-03-29")  # a Friday; in Europe the clocks change on Sunday
X, y, _ = strokes(12)
LINEAR = DiffusionNetworkDensity(0, activation="linear", random_state=0)
MODELS = {
    "bank": LikelihoodBankClassifier(random_state=0),
    "fisher": FisherScores(),
    "trajectory": TrajectoryFeatures(),
    "deltas": DeltaFeatures(),
    "clock": ClockFeatures(),
    "network": LINEAR,
    "switching": HMMDensity(2, emission=LINEAR, max_iter=3, random_state=0),
    "tied": HMMDensity(2, emission=LINEAR, tied="biases", max_iter=3, random_state=0),
    "network bank": LikelihoodBankClassifier(LINEAR),
}
EVEN = {
    "hours": lambda n: pd.date_range(START, periods=n, freq="h"),
    "days in a zone": lambda n: pd.date_range(START, periods=n, tz="Europe/Zurich"),
    "months": lambda n: pd.date_range(START, periods=n, freq=pd.offsets.MonthEnd()),
    "periods": lambda n: pd.period_range(START, periods=n, freq="Q"),
    "business days": lambda n: pd.bdate_range(START, periods=n),
    "with a holiday": lambda n: pd.bdate_range(START, periods=n + 1).delete(3),
    "business hours": lambda n: pd.date_range(START, periods=n, freq="bh"),
    "rounded": lambda n: pd.to_timedelta(np.arange(n) / 30, "s").round("ms"),
}


def ticks(n):
    """Return whole times whose usual gap is one."""
    return np.resize([1, 1, 3, 1, 2], n).cumsum()


def indexed(index, X=X):
    return [pd.DataFrame(x, index(len(x))) for x in X]


def hours(n):
    return pd.to_timedelta(ticks(n), "h")


DATED = indexed(lambda n: START + hours(n))


def with_dt(model, dt):
    (name,) = [name for name in model.get_params() if name.endswith("dt")][-1:]
    return clone(model).set_params(**{name: dt})


@pytest.mark.parametrize("name", MODELS)
def test_uneven_dates_are_times_in_units_of_their_usual_gap(name):
    numbered = indexed(ticks)
    expected = outputs(with_dt(MODELS[name], "index").fit(numbered, y), numbered)
    model = pickle.loads(pickle.dumps(clone(MODELS[name]).fit(DATED, y)))
    for index in hours, lambda n: (START + hours(n)).to_period("h"):
        assert_allclose(outputs(model, indexed(index)), expected, atol=1e-9)
    with pytest.raises(ValueError, match=r"sequence 0 has none.*dt=1.0"):
        outputs(model, X)


@pytest.mark.parametrize("name", MODELS)
def test_a_number_counts_frames_whatever_the_dates(name):
    expected = outputs(clone(MODELS[name]).fit(X, y), X)
    assert_array_equal(outputs(with_dt(MODELS[name], 1.0).fit(DATED, y), X), expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("index", [*EVEN.values(), ticks], ids=[*EVEN, "row numbers"])
@pytest.mark.parametrize("name", ["trajectory", "network"])
def test_even_dates_and_numbers_count_frames(name, index):
    expected = outputs(clone(MODELS[name]).fit(X, y), X)
    model = clone(MODELS[name]).fit(indexed(index), y)
    assert_array_equal(outputs(model, indexed(index)), expected)
    assert_array_equal(outputs(model, X), expected)


def test_frames_that_are_lost_after_an_even_fit_leave_their_gap():
    deltas = DeltaFeatures("backward").fit(indexed(EVEN["hours"]))
    ramp = np.outer(ticks(6), [2.0, -1.0])
    (found,) = deltas.transform([pd.DataFrame(ramp, START + hours(6))])
    assert_allclose(found.iloc[1:, 2:], [[2, -1]] * 5)


def test_dates_that_repeat_are_refused_with_the_mend():
    coarse = indexed(lambda n: START + pd.to_timedelta(np.arange(n) // 2, "s"))
    with pytest.raises(ValueError, match=r"sequence 0 repeat.*frame 1.*dt=1.0"):
        LikelihoodBankClassifier().fit(coarse, y)


def paces(n_sequences, seed):
    """Return one ramp of values, passed quickly at first or at last."""
    rng, labels = np.random.default_rng(seed), np.arange(n_sequences) % 2
    share = np.linspace(0, 1, 30)
    times = [60 * (1 - (1 - share) ** 2), 60 * share**2]
    return [
        pd.Series(rng.normal(share, 0.05), START + pd.to_timedelta(times[label], "s"))
        for label in labels
    ], labels


def test_classes_that_only_the_dates_tell_apart():
    (train, labels), (test, truth) = paces(16, 0), paces(8, 1)
    bank = LikelihoodBankClassifier(random_state=0).fit(train, labels)
    assert bank.partial_fit(train[:4], labels[:4]).score(test, truth) == 1
    for x, label in zip(test[:2], truth, strict=False):
        assert bank.decode([x])[0].labels.tolist() == [label]
        live = bank.online_filter()
        assert [live.update(v, time=t) for t, v in x.items()][-1].label == label
    with pytest.raises(ValueError, match="Pass `time`"):
        bank.online_filter().update(0.0)
    with pytest.raises(TypeError, match="as in fit"):
        bank.online_filter().update(0.0, time=3)
    clusters = SequenceMixture().fit(train)
    assert_array_equal(clusters.predict(test), clusters.labels_[truth])


def test_a_bag_decides_on_all_its_sequences():
    data = indexed(EVEN["hours"])[:6] + DATED[6:]
    with dask.config.set(scheduler="synchronous"):
        model = clone(LINEAR).fit(dask.bag.from_sequence(data, npartitions=2))
    assert_allclose(model.score(data), clone(LINEAR).fit(data).score(data))


@pytest.mark.parametrize("dt", ["auto", "index"])
def test_the_online_filter_takes_periods(dt):
    model, x = with_dt(LINEAR, dt).fit(DATED), DATED[0].to_period("h")
    live = model.online_filter()
    for time, frame in x.iterrows():
        live.update(frame, time=time)
    assert_allclose(live.log_likelihood, model.score(DATED[:1]))


AHEAD = pd.to_timedelta([1, 2, 5], "h")
FORMS = {
    "index": lambda times: times,
    "series": pd.Series,
    "list": list,
    "array": lambda times: times.to_numpy(),
    "coarse array": lambda times: times.to_numpy().astype(f"{times.dtype.kind}8[h]"),
    "python": lambda times: times.to_numpy().astype(f"{times.dtype.kind}8[s]").tolist(),
    "polars": pl.Series,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("dt", "hour"), [("index", 3600), (60.0, 3600), ("auto", 1)])
def test_new_times_as_timedeltas_or_dates(form, dt, hour):
    model, numbers = with_dt(LINEAR, dt).fit(DATED), hour * np.array([1, 2, 5])
    expected = model.forecast(DATED[:1], times=numbers)[0].mean
    drawn = model.sample(times=numbers)
    for times in AHEAD, DATED[0].index[-1] + AHEAD:
        assert_allclose(model.forecast(DATED[:1], times=form(times))[0].mean, expected)
        assert_allclose(model.sample(times=form(times)), drawn)


def test_dates_count_from_the_end_of_each_sequence():
    model, past = with_dt(LINEAR, "index").fit(DATED), [DATED[0][:4], DATED[0][:6]]
    dates = past[1].index[-1] + AHEAD
    for x, found in zip(past, model.forecast(past, times=dates), strict=True):
        seconds = (dates - x.index[-1]).total_seconds()
        assert_allclose(found.mean, model.forecast([x], times=seconds)[0].mean)
    with pytest.raises(ValueError, match="later than"):
        model.forecast(DATED[:1], times=past[0].index)
    with pytest.raises(ValueError, match="sequence 0 has none"):
        model.forecast(indexed(ticks)[:1], times=dates)
    with pytest.raises(TypeError, match="zone"):
        model.forecast(past, times=dates.tz_localize("UTC"))


@pytest.mark.parametrize("name", ["hours", "days in a zone", "months", "periods"])
def test_the_next_dates_of_an_even_index_are_the_next_frames(name):
    data = indexed(EVEN[name])
    model, dates = clone(LINEAR).fit(data), EVEN[name](len(X[0]) + 3)[-3:]
    found, expected = model.forecast(data[:1], times=dates), model.forecast(X[:1], 3)
    assert_allclose(found[0].mean, expected[0].mean)


def test_business_days_ahead_are_counted():
    data = indexed(EVEN["business days"])
    with pytest.raises(ValueError, match="Give n_frames"):
        clone(LINEAR).fit(data).forecast(data, times=AHEAD)
