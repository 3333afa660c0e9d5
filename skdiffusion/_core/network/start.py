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
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import StepParams
from skdiffusion._core.sequences import Sequences

_START_FRAMES = 100_000  # plenty for a regression, and it bounds the cost of a start
_FASTEST_RATE = 1.5  # little more than a copy of the last frame, which gives a velocity
# The slowest filter forgets over half a sequence, or over two steps if that is longer.
_SLOWEST_MEMORY, _LEAST_MEMORY = 0.5, 2.0
# What a hidden unit settles at, for a steady input of one standard deviation.
_LOGISTIC_GAINS = (2.0, 1.0)  # in turn: into the activation's bend, and short of it
_LINEAR_GAINS = (3.0,)  # to stand out of a noise that is fixed at one
_OUTPUT_SHARE = 0.1  # of an observable unit's noise


def start_network(
    settings: NetworkSettings, data: Sequences, rng: np.random.Generator
) -> tuple[MixtureParams, StepParams]:
    """Return the density of the first frame, and the step."""
    data = data.thin(_START_FRAMES)
    labels = np.zeros(len(data.frames), dtype=np.intp)
    fit = Diffusions(1, _observable(settings)).initialise(data, labels, rng)
    first, seen = fit.first, fit.step
    if settings.n_hidden == 0:
        return first, seen
    d, n = settings.form.n_observed, settings.form.n_units
    step = settings.blank_step(1)
    rates, drive, noise = (values[0] for values in step)
    rates[:d], noise[:d, :d] = seen.rates[0], seen.noise[0]
    drive[:d, :d], drive[:d, n:] = seen.drive[0, :, :d], seen.drive[0, :, d:]

    # Constant features take no random numbers, so they change no other unit's start.
    live = np.flatnonzero(settings.summary.varies)
    inward, outward = rng.standard_normal((2, settings.n_hidden, len(live)))
    slowest = 1 / max(_SLOWEST_MEMORY * settings.summary.length, _LEAST_MEMORY)
    rates[d:] = np.geomspace(_FASTEST_RATE, slowest, settings.n_hidden, endpoint=False)
    leaked = -np.expm1(-rates[d:, None])
    gains = _LINEAR_GAINS if settings.is_linear else _LOGISTIC_GAINS
    gain = np.resize(gains, leaked.shape)
    inward /= np.linalg.norm(inward, axis=1, keepdims=True)
    drive[d:, live] = gain * leaked * inward
    std = np.sqrt(diagonal(noise)[live] * leaked / settings.n_hidden)
    drive[live, d:n] = (_OUTPUT_SHARE / gain * std * outward).T
    return first, settings.started(step)


def _observable(settings: NetworkSettings) -> NetworkSettings:
    """Return the network that is left without its hidden units."""
    d = settings.form.n_observed
    given = {
        name: values[:d, :d] if name == "weights" else values[:d]
        for name, values in settings.given.items()
        if not name.startswith("hidden")
    }
    return replace(
        settings,
        n_hidden=0,
        capacitance=settings.capacitance[:d],
        connections=settings.connections[:d, :d],
        given=given,
    )
