"""Results of pandas objects keep their index, and still are what arrays give."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_index_equal
from sklearn.utils import Bunch

from skdiffusion import (
    CategoricalDensity,
    ColumnDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
)

N, AHEAD = 40, 7
VALUES = np.random.default_rng(0).normal(size=(N + AHEAD, 3))
BERLIN = "Europe/Berlin"


def dates(start, freq, **more):
    return pd.date_range(start, periods=N + AHEAD, freq=freq, name="when", **more)


def hmm(**more):
    return HMMDensity(2, topology="ergodic", max_iter=0, random_state=0, **more)


def network(n_hidden=0, **more):
    return DiffusionNetworkDensity(n_hidden, activation="linear", max_iter=0, **more)


def series(index):
    return pd.Series(VALUES[: len(index), 0], index, name="rate")


def forecast(model, index, *args, **more):
    x = series(index)
    return model.fit([x]).forecast([x], *args, **more)[0]


TABLE = pd.DataFrame(VALUES, dates("2020", "MS"), ["a", "u", "v"])
INDEXES = {
    "days into summer time": dates("2021-02-14", "D", tz=BERLIN),
    "hours into summer time": dates("2021-03-26 07:00", "h", tz=BERLIN),
    "weeks": dates("2020", "W"),
    "business days": dates("2020", "B"),
    "business hours": dates("2020-01-01 09:00", pd.offsets.BusinessHour()),
    "month starts": dates("2020", "MS"),
    "month ends": dates("2020", pd.offsets.MonthEnd()),
    "middles of months": dates("2020-01-15", pd.DateOffset(months=1)),
    "quarter starts": dates("2020", "QS"),
    "quarter ends": dates("2020", pd.offsets.QuarterEnd()),
    "plain dates": pd.Index(dates("2020", "D").date),
    "quarters": pd.period_range("1990", periods=N + AHEAD, freq="Q"),
    "every third month": pd.period_range("1990", periods=3 * (N + AHEAD), freq="M")[
        ::3
    ],
    "timedeltas": pd.timedelta_range(0, periods=N + AHEAD, freq="20ms"),
    "years": pd.Index(1871 + np.arange(N + AHEAD), name="year"),
    "rows": pd.RangeIndex(5, 5 + 2 * (N + AHEAD), 2),
    "halves": pd.Index(np.arange(N + AHEAD) / 2),
}


def assert_same_labels(got, expected):
    assert (got.tolist(), got.name) == (expected.tolist(), expected.name)
    assert got.dtype.kind == expected.dtype.kind
    assert str(getattr(got, "tz", None)) == str(getattr(expected, "tz", None))


@pytest.mark.parametrize("name", INDEXES)
@pytest.mark.parametrize("make", [hmm, network])
def test_a_forecast_continues_the_index(make, name):
    index = INDEXES[name]
    past = index[:N]
    model = make().fit([series(past)])
    without_freq = pd.Index(past.tolist(), name=past.name)
    with_a_hole = [] if "hours" in name else [past.delete(20)]
    for own in past, without_freq, *with_a_hole:
        assert_same_labels(model.forecast([series(own)], AHEAD)[0].index, index[N:])
    (some,) = model.forecast([series(past)], times=[2, 5])
    assert_same_labels(some.index, index[[N + 1, N + 4]])


@pytest.mark.parametrize("name", ["days into summer time", "quarters", "plain dates"])
def test_a_forecast_has_the_dates_that_were_asked_for(name):
    past, later = INDEXES[name][:N], INDEXES[name][[N, N + 3]]
    assert_same_labels(forecast(network(), past, times=later).index, later)


def test_other_times_count_from_the_last_frame():
    past = INDEXES["hours into summer time"][:N]
    later = pd.to_timedelta([30, 90], unit="min")
    for model, times in [
        (network(), later),
        (network(), (past[-1] + later).tz_convert("UTC")),
        (network(), [0.5, 1.5]),
        (network(dt=0.1), [0.05, 0.15]),
        (network(dt="index"), [1800, 5400]),
    ]:
        got = forecast(model, past, times=times).index
        assert_same_labels(got, (past[-1] + later).rename("when"))
    got = forecast(network(dt="index"), pd.RangeIndex(0, 80, 2), times=[0.5, 3]).index
    assert got.tolist() == [78.5, 81]


@pytest.mark.parametrize("dt", ["auto", "index"])
def test_uneven_dates_go_on_by_the_step_that_the_model_takes(dt):
    hours = np.resize([1, 5, 5, 9, 5], N).cumsum()
    x = series(pd.Timestamp("2020") + pd.to_timedelta(hours, unit="h"))
    model = network(dt=dt).fit([x])
    for past in x, series(dates("2021", "2h")), x.iloc[:1]:
        (ahead,) = model.forecast([past], 3)
        assert ((ahead.index - past.index[-1]) / pd.Timedelta("5h")).tolist() == [
            1,
            2,
            3,
        ]
        assert_allclose(model.forecast([past], times=ahead.index)[0].std, ahead.std)


def test_a_short_past_knows_of_weekends_from_the_fit():
    x = series(pd.Index(INDEXES["business days"].tolist()))
    (ahead,) = network().fit([x]).forecast([x.iloc[3:8]], 2)  # Monday to Friday
    assert_same_labels(ahead.index, x.index[8:10])


@pytest.mark.parametrize("labels", [list("abcdef"), [3, 1, 2, 2, 9, 0]])
def test_labels_without_an_order_give_way_to_steps(labels):
    got = forecast(hmm(), pd.Index(labels), 2).index
    assert_index_equal(got, pd.Index([1, 2], name="ahead"))


def test_results_join_their_table():
    model, net = hmm().fit([TABLE]), network(1, input_columns="u").fit([TABLE])
    (path,), (smoothed,) = model.decode([TABLE]), model.smooth([TABLE])
    (scores,), (filtered,) = model.score_frames([TABLE]), net.filter([TABLE])
    joined = TABLE.join([each.to_frame() for each in (path, smoothed, scores)])
    assert_array_equal(joined["state"], path)
    assert_array_equal(joined["log_density"], scores)
    assert_array_equal(joined[["state_0", "state_1"]], smoothed.probabilities)
    assert_array_equal(joined["u_mean"], TABLE["u"])
    assert_array_equal(TABLE.assign(state=path)["state"], path)
    names = ["a_mean", "v_mean", "a_std", "v_std", "hidden_mean_0", "hidden_std_0"]
    assert list(filtered.to_frame()) == names
    (ahead,) = model.forecast([TABLE], 3, quantiles=[0.025, 0.975], n_samples=2)
    assert_array_equal(ahead.to_frame()["u_q0.975"], ahead.quantiles[1, :, 1])
    assert ahead.to_frame().shape == (3, 3 * 4 + 2)


def test_columns_are_named_around_symbols_and_an_absent_state():
    x = TABLE[["a"]].assign(sky=np.where(TABLE["u"] > 0, "sun", "rain"))
    parts = [("a", DiagonalGMMDensity(), [0]), ("sky", CategoricalDensity(), [1])]
    (ahead,) = hmm(emission=ColumnDensity(parts)).fit([x]).forecast([x], 2)
    assert_array_equal(ahead.to_frame()["sky_symbols"], ahead.symbols[:, 0])
    model = hmm(state_column="a").fit([TABLE.assign(a=np.nan)])
    (filtered,) = model.filter([TABLE[["u", "v"]]])
    assert_array_equal(filtered.to_frame()["v_mean"], TABLE["v"])


def test_results_are_still_arrays():
    x = series(INDEXES["years"])
    model = hmm().fit([x])
    (path, plain), (bunch, usual) = (
        method([x, x.to_numpy()]) for method in (model.decode, model.filter)
    )
    assert (type(plain), type(usual)) == (np.ndarray, Bunch)
    assert (repr(path), repr(bunch)) == (repr(plain), repr(usual))
    assert json.dumps(path.tolist()) == json.dumps(plain.tolist())
    for use in (
        lambda p: p[-1],
        lambda p: p[1:] != p[:-1],
        lambda p: p[::-1],
        lambda p: p + 1,
        lambda p: p.max(),
        lambda p: p.mean(),
        lambda p: p.std(),
        lambda p: p @ p,
        lambda p: (p == 1).any(),
        np.median,
        np.bincount,
    ):
        assert type(use(path)) is type(use(plain))
        assert_array_equal(use(path), use(plain))
    for derived in np.sort(path), np.roll(path, 1), path.take([1, 0]), path.copy():
        assert not hasattr(derived, "index")
        assert_array_equal(pickle.loads(pickle.dumps(derived)), derived)
        with pytest.raises(AttributeError):
            derived.to_frame()
    for result in path, bunch, model.forecast([x], 2)[0]:
        assert_frame_equal(
            pickle.loads(pickle.dumps(result)).to_frame(), result.to_frame()
        )
    assert_index_equal(copy.deepcopy(bunch).index, x.index)


def test_inputs_are_matched_by_name_and_give_the_length():
    past, future = TABLE.iloc[:N], TABLE.iloc[N:]
    net = network(input_columns=["v", "u"]).fit([past])
    net.input_weights_ = np.array([[1.0, -2.0]])
    values = VALUES[N:, [2, 1]]
    (expected,) = net.forecast([past], AHEAD, inputs=values)
    for inputs in (
        future,
        [future],
        future.assign(note="x"),
        pd.DataFrame(values),
        values,
    ):
        (ahead,) = net.forecast([past], inputs=inputs)
        assert_array_equal(ahead.mean, expected.mean)
        assert_same_labels(ahead.index, future.index)
        assert_array_equal(net.sample(inputs=inputs)[0][:, 1:], VALUES[N:, 1:])
    assert len(net.sample(inputs=values[:1])[0]) == N
    with pytest.raises(ValueError, match=r"needs the columns \['v', 'u'\]"):
        net.forecast([past], inputs=future[["a", "u"]])


def test_the_dates_of_inputs_know_the_holidays():
    table = TABLE.set_axis(INDEXES["business days"])
    past, future = table.iloc[:N], table.iloc[[N, N + 2]]
    net = network(input_columns="u").fit([past])
    assert_same_labels(net.forecast([past], inputs=future)[0].index, future.index)
    (ahead,) = net.forecast([past], inputs=past.iloc[:2])  # a scenario from the past
    assert_same_labels(ahead.index, table.index[N : N + 2])
    for wrong in future[::-1], future.shift(30, freq="D"):
        with pytest.raises(ValueError, match="each frame that follows"):
            net.forecast([past], inputs=wrong)
