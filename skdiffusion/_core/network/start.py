"""Where the training of a network starts.

The observable units start at their best fit without hidden units. Those then join as
fast and slow filters of the observations, each along a random direction, and at first
feed almost nothing back. So the first step of EM regresses each frame on these filters
of its past, as an echo state network does, and later steps refine the filters.

Their noise is a compromise. With much of it, the regression finds little and scores
need many particles. With none, EM cannot move the filters. There is no stage of
back-propagation through one noise-free path: 45 steps of it cost about as much as a
whole fit of a linear system by EM, and score worse on held-out sequences.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdiffusion._core.emissions.mixture import MixtureParams
from skdiffusion._core.emissions.switching import Diffusions
from skdiffusion._core.numerics.gaussian import diagonal
from skdiffusion._core.sde.step import StepParams
from skdiffusion._core.sde.wiring import Wiring
from skdiffusion._core.sequences import Sequences

_START_FRAMES = 100_000
_FASTEST_RATE = 1.5  # little more than a copy of the last frame, which gives a velocity
# What a hidden unit settles at, for a steady input of one standard deviation.
_LOGISTIC_GAINS = (2.0, 1.0)  # in turn: into the activation's bend, and short of it
_LINEAR_GAINS = (3.0,)  # to stand out of a noise that is fixed at one
_OUTPUT_SHARE = 0.1  # of an observable unit's noise


def start_network(
    wiring: Wiring, data: Sequences, rng: np.random.Generator
) -> tuple[MixtureParams, StepParams]:
    """Return the density of the first frame, and the step."""
    data = data.thin(_START_FRAMES)
    labels = np.zeros(len(data.frames), dtype=np.intp)
    first, seen = Diffusions(1, _observable(wiring)).initialise(data, labels, rng)
    if wiring.n_hidden == 0:
        return first, seen
    d, n = wiring.circuit.n_observed, wiring.circuit.n_units
    step = wiring.blank_step(1)
    rates, drive, noise = (values[0] for values in step)
    rates[:d], noise[:d, :d] = seen.rates[0], seen.noise[0]
    drive[:d, :d], drive[:d, n:] = seen.drive[0, :, :d], seen.drive[0, :, d:]

    # Constant features take no random numbers, so they change no other unit's start.
    live = np.flatnonzero(wiring.summary.varies)
    inward, outward = rng.standard_normal((2, wiring.n_hidden, len(live)))
    slowest = min(2 / wiring.summary.length, 0.5)
    rates[d:] = np.geomspace(_FASTEST_RATE, slowest, wiring.n_hidden, endpoint=False)
    leaked = -np.expm1(-rates[d:, None])
    gains = _LINEAR_GAINS if wiring.is_linear else _LOGISTIC_GAINS
    gain = np.resize(gains, leaked.shape)
    inward /= np.linalg.norm(inward, axis=1, keepdims=True)
    drive[d:, live] = gain * leaked * inward
    std = np.sqrt(diagonal(noise)[live] * leaked / wiring.n_hidden)
    drive[live, d:n] = (_OUTPUT_SHARE / gain * std * outward).T
    return first, wiring.started(step)


def _observable(wiring: Wiring) -> Wiring:
    """Return the network that is left without its hidden units."""
    d = wiring.circuit.n_observed
    given = {
        name: values[:d, :d] if name == "weights" else values[:d]
        for name, values in wiring.given.items()
        if not name.startswith("hidden")
    }
    return replace(
        wiring,
        n_hidden=0,
        capacitance=wiring.capacitance[:d],
        connections=wiring.connections[:d, :d],
        given=given,
    )
