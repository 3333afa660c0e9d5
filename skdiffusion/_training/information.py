"""Standard errors from the observed information.

The information is minus the derivative of a model's `gradient` along its `move`, by
central differences. At a maximum it does not matter that those coordinates are local.
The delta method carries it to any quantities that are functions of the parameters.

Not every coordinate is a parameter. Some are frozen, some are redundant, as one logit
in each row is, and hidden units can be rotated. All these are the directions in which
no frame's predictive density changes. That test holds exactly, wherever training
stopped and whatever the prior, which a small eigenvalue of the information does not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Params
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import map_chunks
from skdiffusion._training.solvers import Problem

_STEP = 1e-4  # in units of the model's noise; differences then keep eight digits
_BOTH_WAYS = _STEP, -_STEP
_FLAT = 1e-11  # of the largest squared slope of the scores; less is rounding
_KINK = 0.1  # the share by which a slope differs on its two sides, at a bound
_ROUNDING = 1e-4  # such a difference, over all frames, that is none
_RESOLUTION = 1e-11  # of a quantity; a lesser slope is its rounding over a step
_LEAK = 1e-2  # a share of a slope that counts as none


class Uncertainty(NamedTuple):
    """What the data says of some quantities.

    Attributes
    ----------
    errors : ndarray of shape (n_quantities,)
        The standard errors; zero for what nothing moves.
    is_open : ndarray of shape (n_quantities,)
        Marks those that can change while the likelihood stays the same, or rises.
    is_held : ndarray of shape (n_quantities,)
        Marks those that a floor or a ceiling holds.
    left_to_gain : float
        How much a step of Newton's method would add to the objective.
    """

    errors: Array
    is_open: Array
    is_held: Array
    left_to_gain: float


def uncertainty(
    problem: Problem[Params], params: Params, quantities: Callable[[Params], Array]
) -> Uncertainty:
    """Return the uncertainty of `quantities`, at parameters that fit the data."""
    model, data = problem.model, problem.data
    parts = model.gradient(params, problem.expect(params, 0)[1])
    edges, size = np.cumsum([part.size for part in parts]), sum(map(np.size, parts))
    require_memory(
        float(size) * (len(data.frames) + 4 * size),
        f"The information of {size} parameters in {len(data.frames)} frames",
    )

    def moved(step: Array) -> Params:
        pieces = zip(np.split(step, edges[:-1]), parts, strict=True)
        return model.move(params, (own.reshape(like.shape) for own, like in pieces))

    def scores(at: Params) -> Array:
        score = partial(model.score_frames, at)
        return np.concatenate(list(map_chunks(score, problem.chunks, problem.n_jobs)))

    def gradient(at: Params) -> Array:
        arrays = model.gradient(at, problem.expect(at, 0)[1])
        return np.concatenate([each.ravel() for each in arrays])

    # The slopes of the frames' scores and of the quantities, along each coordinate.
    here = moved(np.zeros(size))
    middle, values, by_axes = scores(here), quantities(here), gradient(here)
    # Those without a gradient are mostly frozen, and one look at them all shows that.
    axes, idle = np.eye(size), (by_axes == 0) * np.sqrt(np.arange(size) + 2.0)
    if all(np.allclose(scores(moved(s * idle)), middle, 0, 1e-12) for s in _BOTH_WAYS):
        axes = np.vstack([axes[by_axes != 0], idle / max(np.linalg.norm(idle), 1)])
    slopes, jacobian = (np.zeros((len(axes), len(each))) for each in (middle, values))
    is_bound = np.zeros(len(axes), dtype=bool)
    for k, step in enumerate(_STEP * axes):
        ahead, behind = moved(step), moved(-step)
        rises = np.array([scores(ahead) - middle, middle - scores(behind)]) / _STEP
        slopes[k], sizes = rises.mean(axis=0), np.linalg.norm(rises, axis=1)
        is_bound[k] = np.ptp(sizes) > _KINK * sizes.max() + _ROUNDING
        if is_bound[k] and sizes[1] > sizes[0]:
            ahead = behind
        jacobian[k] = (quantities(ahead) - values) / _STEP
    held = np.linalg.norm(jacobian[is_bound], axis=0)
    slopes[is_bound] = jacobian[is_bound] = 0.0

    # The information, in the directions that change some frame's score.
    squares, directions = np.linalg.eigh(slopes @ slopes.T)
    basis = directions[:, squares > _FLAT * squares[-1]]
    steps = _STEP * basis.T @ axes
    changes = [gradient(moved(-step)) - gradient(moved(step)) for step in steps]
    information = np.reshape(changes, (-1, size)) @ axes.T @ basis / (2 * _STEP)
    curvatures, turn = np.linalg.eigh((information + information.T) / 2)
    basis, curvatures = basis @ turn[:, curvatures > 0], curvatures[curvatures > 0]

    along, total = jacobian.T @ basis, np.linalg.norm(jacobian, axis=0)
    # In the other directions, the slopes of an identified quantity cancel or vanish.
    others = np.eye(len(axes)) - basis @ basis.T
    outside, uncancelled = (
        np.linalg.norm(each, axis=0)
        for each in (others @ jacobian, np.abs(others) @ np.abs(jacobian))
    )
    moves = total > _RESOLUTION * np.abs(values)
    return Uncertainty(
        errors=np.sqrt(along**2 @ (1 / curvatures)) * moves,
        is_open=moves & (outside > np.maximum(_LEAK * uncancelled, _STEP * total)),
        is_held=total < _LEAK * held,
        left_to_gain=float((axes @ by_axes @ basis) ** 2 @ (1 / curvatures)) / 2,
    )
