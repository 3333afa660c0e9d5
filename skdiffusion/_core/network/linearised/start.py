"""Where EM starts for a logistic network that is seen through noise.

Where the state has little noise of its own, the smoother follows the network as it is,
and leaves an M-step almost nothing to correct. The gradient points the same way, and
Adam's steps along it do not shrink: 200 of them reach what many hundreds of EM do.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.model import Model, scaled
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics.optimise import Adam
from skdiffusion._core.sequences import Sequences

_N_STEPS = 200
_LEARNING_RATE, _HALVING_STEPS = 0.05, 100  # as in the gradient solver
_BATCH_VALUES = 1 << 17  # frames times squared units; it bounds the cost of a step
_LEAST_BATCH = 500  # frames


def climb(
    model: Model[NetworkParams],
    params: NetworkParams,
    data: Sequences,
    rng: np.random.Generator,
) -> NetworkParams:
    """Improve on a start by stochastic gradient, unless start values were given."""
    if params.settings.given:
        return params
    n_frames = max(_BATCH_VALUES // params.settings.form.n_units**2, _LEAST_BATCH)
    pieces, adam = _cut(data, n_frames), Adam()
    n_pieces = max(n_frames * len(pieces) // len(pieces.frames), 1)
    for step in range(_N_STEPS):
        batch = pieces
        if n_pieces < len(pieces):
            batch = pieces.take(rng.choice(len(pieces), n_pieces, replace=False))
        _, statistics = model.expect(params, batch, step)
        statistics = scaled(statistics, len(pieces) / len(batch))
        rate = _LEARNING_RATE / (1 + step / _HALVING_STEPS)
        params = model.move(
            params, adam.steps(model.gradient(params, statistics), rate)
        )
    return params


def _cut(data: Sequences, n_frames: int) -> Sequences:
    """Cut sequences that are longer than a batch."""
    edges = np.append(np.flatnonzero(data.positions % n_frames == 0), len(data.frames))
    return data.gather(np.arange(len(data.frames)), np.diff(edges))
