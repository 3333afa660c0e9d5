"""How the batched filter's particles look ahead; `linearised.twisted` says why.

A frame's *twist* is ``slope @ v - v @ curvature @ v / 2``, with ``v = x - center``. It
has these rows, and one column a lane:

    center, slope  n_hidden each
    curvature      n_hidden * n_hidden
    root           n_hidden * n_hidden  of the noise as the twist narrows it; the
                                        entries below its diagonal are not read
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.smc.shared import Noise
from skdiffusion._core.runtime.compiled import helper, routine
from skdiffusion._core.runtime.simd import Lanes, load, splat, store


@helper
def _evaluate(twist: Array, values: Array, first: int, pulls: Array) -> Lanes:
    """Return the twist of the particle at row `first`, and write its gradient."""
    h, total = len(pulls), splat(0.0, values)
    for a in range(h):
        pull = slope = load(twist, (h + a, 0))
        for b in range(h):
            distance = load(values, (first + b, 0)) - load(twist, (b, 0))
            pull -= load(twist, ((2 + a) * h + b, 0)) * distance
        store(pulls, (a, 0), pull)
        total += (load(values, (first + a, 0)) - load(twist, (a, 0))) * (slope + pull)
    return 0.5 * total


@routine
def steer(twist: Array, values: Array, log_weights: Array, pulls: Array) -> None:
    """Weigh each mean by the twist, integrated over the noise, and shift it."""
    h = len(pulls)
    for p in range(len(log_weights)):
        total = load(log_weights, (p, 0)) + _evaluate(twist, values, p * h, pulls)
        for a in range(h):
            column, shock = (2 + h) * h + a, splat(0.0, values)
            for b in range(a + 1):
                shock += load(twist, (column + b * h, 0)) * load(pulls, (b, 0))
            total += 0.5 * shock * shock
            for b in range(a + 1):
                place, root = (p * h + b, 0), load(twist, (column + b * h, 0))
                store(values, place, load(values, place) + root * shock)
        store(log_weights, (p, 0), total)


@routine
def release(
    twist: Array, noise: Noise, t: int, values: Array, log_weights: Array, pulls: Array
) -> None:
    """Add the narrowed noise of position t, and divide the weights by the twist."""
    h = len(pulls)
    for p in range(len(log_weights)):
        for b in range(h):
            value = load(values, (p * h + b, 0))
            for a in range(b, h):
                shock = noise.normals[np.uint64(noise.picks[t, a] + p)]
                value += load(twist, ((2 + h + b) * h + a, 0)) * shock
            store(values, (p * h + b, 0), value)
        twisted = _evaluate(twist, values, p * h, pulls)
        store(log_weights, (p, 0), load(log_weights, (p, 0)) - twisted)
