"""The online filter gives what `filter` gives, one frame at a time."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from networks import draw, random_network
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from skdiffusion import DiffusionNetworkDensity, HMMDensity
from skdiffusion._core.network.batched import filter as batched


@pytest.fixture(autouse=True)
def double_precision(monkeypatch):
    """Online particles are float64; `test_network_batched` bounds float32's error."""
    monkeypatch.setattr(batched, "_MOST_VALUES", 0)


def assert_same_as_batch(model, x):
    online = model.online_filter()
    times = x.index if isinstance(x, pd.DataFrame) else [None] * len(x)
    rows = [online.update(f, time=t) for f, t in zip(np.array(x), times, strict=True)]
    expected = model.filter([x])[0] | {"log_density": model.score_frames([x])[0]}
    assert rows[0].keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose([row[name] for row in rows], values, atol=1e-8, err_msg=name)
    assert online.n_frames == len(x)
    for cuts in [], [1, 2, 2, 7], [3, 4]:
        online, blocks = model.online_filter(), pairwise([0, *cuts, len(x)])
        rows = [
            row
            for a, b in blocks
            for row in online.extend(
                x[a:b] if isinstance(x, np.ndarray) else x.iloc[a:b]
            )
        ]
        for name, values in expected.items():
            assert_allclose([row[name] for row in rows], values, atol=1e-8)
    assert_allclose(online.log_likelihood, model.score_samples([x])[0], atol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_hidden": 2},
        {"n_hidden": 0, "covariance_type": "full"},
        {"n_hidden": 2, "activation": "linear", "dt": "index", "n_inputs": 1},
        {"n_hidden": 2, "activation": "linear", "inference": "particles"},
        {"n_hidden": 2, "hidden_dispersion_init": 0.0, "resample": False},
        {"n_hidden": 1, "n_lags": 3},
        {"n_hidden": 1, "n_lags": 3, "activation": "linear"},
        {"n_hidden": 1, "step": "exact", "dt": "index"},
        {"n_hidden": 1, "activation": "linear", "measurement_noise": True},
    ],
)
@pytest.mark.parametrize("missing", [0.0, 0.4])
def test_a_network_online_is_its_filter(settings, missing):
    net = random_network(n_particles=50, n_tracking_particles=50, **settings)
    assert_same_as_batch(net, draw(net, np.random.default_rng(0), 25, missing)[0])


def test_a_current_that_is_a_function_of_time_is_followed():
    X = np.random.default_rng(0).standard_normal((3, 10, 2))
    net = DiffusionNetworkDensity(
        1, dt=0.3, input_function=np.sin, n_particles=1000, max_iter=0, random_state=0
    )
    assert_same_as_batch(net.fit(X), X[0])


@pytest.mark.parametrize(
    "emission", [None, DiffusionNetworkDensity(0), DiffusionNetworkDensity(0, n_lags=3)]
)
def test_an_hmm_online_is_its_filter(emission):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4, 20, 2)).cumsum(axis=1)
    hmm = HMMDensity(
        2, emission=emission, topology="ergodic", max_iter=0, random_state=0
    )
    hmm.fit(X)
    assert_same_as_batch(hmm, np.where(rng.random((20, 2)) < 0.3, np.nan, X[0]))


@pytest.mark.parametrize("origin", [pd.Timestamp("2020-01-01"), pd.Timedelta(0)])
def test_datetimes_and_timedeltas_count_in_seconds(origin):
    net = random_network(1, dt="index", n_particles=50, n_tracking_particles=50)
    x, _ = draw(net, np.random.default_rng(0), 8)
    x.index = x.index.to_numpy().round(3)
    seconds = net.score_samples([x])
    x.index = origin + pd.to_timedelta(x.index, unit="s").round("ms")
    assert_same_as_batch(net, x)
    online = net.online_filter()
    for frame, time in zip(x.to_numpy(), x.index.to_numpy(), strict=True):
        online.update(frame, time=time)
    assert_allclose(online.log_likelihood, seconds[0], atol=1e-8)


def test_a_bad_block_leaves_the_filter_whole():
    net = random_network(1, dt="index", activation="linear")
    x, _ = draw(net, np.random.default_rng(0), 6)
    online, values = net.online_filter(), x.to_numpy()
    online.extend(values[:3], times=x.index[:3])
    for block, times, message in [
        (values[3:], None, "Pass `time`"),
        (values[3:], x.index[4:], "one entry for each"),
        (values[3:], x.index[[3, 5, 4]], "not later"),
        (values[3], x.index[3:4], "single frame to update"),
    ]:
        with pytest.raises(ValueError, match=message):
            online.extend(block, times=times)
    online.extend(x.iloc[3:])
    assert_allclose(online.log_likelihood, net.score([x]))


def test_the_filter_owns_its_state():
    net = random_network(1)
    x, _ = draw(net, np.random.default_rng(0), 4)
    expected, online, buffer = net.filter([x])[0], net.online_filter(), np.empty(2)
    for frame in x[:3]:
        buffer[:] = frame
        online.update(buffer)
        net.weights_ *= 2
        net.activation_scale_ *= 2
    buffer[:] = 0.0
    assert b"skdiffusion._" not in pickle.dumps(online)
    restored = pickle.loads(pickle.dumps(online))
    for own in online, restored:
        assert_allclose(
            own.update(x[3]).hidden_mean, expected.hidden_mean[3], atol=1e-9
        )


@pytest.mark.parametrize(
    ("frame", "time", "message"),
    [
        ([0.0], 2.0, "1 values"),
        ([[0.0], [1.0]], 2.0, "one frame"),
        ([0.0, np.inf], 2.0, "infinity"),
        (["a", "b"], 2.0, "string"),
        ([0.0, 0.0], None, "Pass `time`"),
        ([0.0, 0.0], 1.0, "not later"),
        ([0.0, 0.0], np.nan, "time"),
        ([0.0, 0.0], "noon", "time must be"),
        ([0.0, 0.0], pd.Timestamp("2020-01-01"), "time must be"),
    ],
)
def test_a_refused_frame_changes_nothing(frame, time, message):
    net = random_network(1, dt="index")
    online, untouched = net.online_filter(), net.online_filter()
    for own in online, untouched:
        own.update([0.1, 0.2], time=1.0)
    with pytest.raises((ValueError, TypeError), match=message):
        online.update(frame, time=time)
    results = [own.update([0.3, 0.1], time=1.5) for own in (online, untouched)]
    assert results[0].log_density == results[1].log_density
    assert online.n_frames == 2


def test_a_time_is_refused_where_it_would_be_ignored():
    with pytest.raises(ValueError, match="Pass `time`"):
        random_network(0).online_filter().update([0.0, 0.0], time=1.0)


def test_an_unfitted_model_has_no_filter():
    with pytest.raises(NotFittedError):
        DiffusionNetworkDensity().online_filter()
