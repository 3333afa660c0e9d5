"""The default drift, written out slowly from the fitted attributes."""

import numpy as np
from oracles.network import decay_integral
from scipy.special import expit


def step(net, x, gap, before, after):
    """The next value of all units, without noise, under the inputs of both frames."""
    total = net.biases_ + net.weights_ @ x + net.input_gains_ @ before
    total += getattr(net, "direct_gains_", net.input_gains_) @ after
    if net.n_fast_units_:
        read = net.fast_gains_ @ np.concatenate([x, before, after]) + net.fast_biases_
        total += net.fast_weights_ @ (4 * expit(read) - 2)
    return np.exp(-net.leak_ * gap) * x + decay_integral(net.leak_, gap) * total


def squared_errors(drift, correction, state, frames, inputs, gains, n_lead):
    """Those of one window, in internal units; NaN frames count nothing."""
    linear, projections, weights = drift
    squares = []
    for t, (frame, own, gain) in enumerate(zip(frames, inputs, gains, strict=True)):
        x = np.append(state, own)
        state = state + gain * (
            linear @ x + weights @ (2 * np.tanh(projections @ x / 2))
        )
        error = np.nan_to_num(frame - state[: len(frame)])
        squares.append(error**2)
        if t < n_lead:
            state = state + correction @ error
    return np.array(squares[n_lead:])
