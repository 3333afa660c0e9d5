"""Random networks and data, for the tests of `DiffusionNetworkDensity`."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
from oracles import network as oracle

from skdiffusion import DiffusionNetworkDensity
from skdiffusion._core.network.starts import network as starts
from skdiffusion._core.network.starts import oscillators
from skdiffusion._densities.base.density import fitted as handle_of


def timed(frames, times):
    return pd.DataFrame(frames, index=times)


def random_times(rng, n_frames):
    return np.cumsum(0.4 * np.exp(rng.uniform(-1.5, 1.2, n_frames)))


def with_holes(rng, frames, share):
    return np.where(rng.random(frames.shape) < share, np.nan, frames)


def changed(net, *, seed=None, **values):
    """A copy with other arguments, fitted attributes or Monte Carlo noise."""
    net = copy.copy(net)
    if seed is not None:
        net._state = replace(net._state, seed=seed)
    for name, value in values.items():
        setattr(net, name, value)
    return net


def random_network(n_hidden, n_features=2, *, n_inputs=0, seed=0, **params):
    """A fitted network whose attributes are then all set at random."""
    rng, d, n = np.random.default_rng(seed), n_features, n_features + n_hidden
    settings = {
        "activation": "logistic",
        "measurement_noise": False,
        "dt": 0.4,
        "capacitance": rng.uniform(0.7, 1.5, n),
        "input_columns": list(range(d, d + n_inputs)),
        "max_iter": 0,
        "random_state": seed,
    }
    net = DiffusionNetworkDensity(n_hidden, **(settings | params))
    X = [0.5 + 1.5 * rng.standard_normal((12, d + n_inputs)) for _ in range(3)]
    if net.dt == "index":
        X = [timed(x, random_times(rng, 12)) for x in X]
    # A good start would take seconds, and be overwritten.
    with (
        mock.patch.multiple(oscillators, _SEARCH_STEPS=1, _CLIMB_STEPS=1),
        mock.patch.multiple(starts, _ADAM_STEPS=2),
    ):
        net.fit(X)
    net.weights_ = rng.uniform(-0.6, 0.6, (n, n))
    net.biases_, net.leak_ = rng.uniform(-0.5, 0.5, n), rng.uniform(0.9, 1.6, n)
    net.input_gains_ = rng.uniform(-1, 1, net.input_gains_.shape)
    net.dispersion_ = rng.uniform(0.6, 1.2, n) * (net.dispersion_ > 0)
    net.hidden_mean_ = rng.uniform(-0.5, 0.5, n_hidden)
    net.hidden_std_ = rng.uniform(0.6, 1.2, n_hidden) * (net.hidden_std_ > 0)
    shared = 0.5 * (net.covariance_type == "full")
    net.correlation_ = shared + (1 - shared) * np.eye(d)
    net.initial_mean_ = rng.uniform(-1, 1, d)
    net.initial_covariance_ = 0.8 * net.correlation_
    return net


def draw(net, rng, n_frames, missing=0.0):
    """A sequence as the estimator takes it, and as the oracles do."""
    times = random_times(rng, n_frames) if net.dt == "index" else None
    inputs = rng.standard_normal((n_frames, net.input_gains_.shape[1]))
    frames = with_holes(
        rng, oracle.simulate(net, rng, n_frames, times, inputs), missing
    )
    table = np.hstack([frames, inputs])
    return table if times is None else timed(table, times), (frames, times, inputs)


def draw_many(net, rng, lengths, missing=0.0):
    return [draw(net, rng, n_frames, missing)[0] for n_frames in lengths]


def core(net, X):
    """The core model, its parameters, and X as it takes them."""
    handle = handle_of(net)
    return handle.model, handle.params, handle.separate(handle.read(X))


def all_units(bunch, name):
    return np.hstack([bunch[name], bunch[f"hidden_{name}"]])
