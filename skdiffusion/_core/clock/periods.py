"""The period of a repeated movement, from its autocorrelation."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.filter import MOST_DURATION
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, weighted_quantile

GLITCH = 6.0
"""In deviations. Before a model can weigh it, a larger value counts as no more."""
LEAST_PERIOD = 4
"""In frames."""
_LEAST_TURNS = 3
_MOST_FRAMES = 5000  # of one sequence
_NEAR = 0.75  # of the highest peak; the period's multiples are peaks too


def steps_of(data: Sequences, summary: Summary) -> Array:
    """Return each frame's time, in usual gaps."""
    return data.clock / (1.0 if data.times is None else summary.step)


def durations_of(data: Sequences, summary: Summary) -> Array:
    """Return the steps that each sequence takes, but for long pauses."""
    durations = steps_of(data, summary)[data.lasts] + 1
    most = MOST_DURATION * weighted_quantile(durations, data.weights)
    return np.asarray(np.minimum(durations, most))


def periods(data: Sequences, summary: Summary) -> tuple[Array, Array]:
    """Return each sequence's period in steps, and the autocorrelation at that lag.

    A peak counts only after the autocorrelation has been negative. A sequence without
    one is a single turn, of strength zero.
    """
    results = []
    for one in data.chunks(1):
        values = ((one.frames - summary.center) / summary.scale)[:_MOST_FRAMES]
        clock = steps_of(one, summary)[: len(values)]
        # Uneven frames go to the nearest step, and the steps between them stay blank.
        places = np.rint(clock[clock < _MOST_FRAMES]).astype(int)
        even = np.full((places[-1] + 1, values.shape[1]), np.nan)
        even[places] = values[: len(places)].clip(-GLITCH, GLITCH)
        results.append(_period(even))
    return tuple(np.transpose(results))


def _period(values: Array) -> tuple[float, float]:
    n_frames, is_seen = len(values), ~np.isnan(values)
    means = np.nansum(values, axis=0) / np.maximum(is_seen.sum(axis=0), 1)
    products, counts = (
        np.fft.irfft((np.abs(np.fft.rfft(each, 2 * n_frames, axis=0)) ** 2).sum(axis=1))
        for each in (np.nan_to_num(values - means), is_seen)
    )
    shares = (products / np.maximum(counts, 1))[: n_frames // _LEAST_TURNS + 2]
    shares = shares / max(shares[0], np.finfo(float).tiny)
    lags = np.arange(1, len(shares) - 1)
    is_peak = (shares[lags] >= np.maximum(shares[lags - 1], shares[lags + 1])) & (
        (np.minimum.accumulate(shares)[lags] < 0) & (shares[lags] > 0)
    )
    if not (peaks := lags[is_peak]).size:
        return float(n_frames), 0.0
    lag = peaks[np.argmax(shares[peaks] >= _NEAR * shares[peaks].max())]
    return float(lag), float(shares[lag]) * (lag >= LEAST_PERIOD)
