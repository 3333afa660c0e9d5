"""EM with jumps: SQUAREM (Varadhan and Roland, 2008), on the sufficient statistics.

EM maps statistics to statistics, and any model can maximise a linear combination of
them. So the jumps need to know nothing of the parameters.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from skdiffusion._core.model import Params, Statistics, add, branch, leaf, scaled
from skdiffusion._training.solvers import (
    Iterate,
    Options,
    Problem,
    expectation_maximisation,
)

_PLAIN_STEPS = 10  # the first steps are long, and their course is not yet straight
_GROWTH = 2.0  # the factor by which the longest jump follows success and failure
_LEAST_SHARE = 0.1  # of a count is left by a jump, since EM never revives a zero


def accelerated_em(
    problem: Problem[Params],
    start: Iterate[Params],
    draws: Iterator[int],
    options: Options,
) -> Iterator[Iterate[Params]]:
    """Take steps of EM; every second one from a point ahead, if that gains."""
    trail, current, longest = [start.statistics], start, _GROWTH**2
    n_steps = _PLAIN_STEPS
    while True:
        steps = expectation_maximisation(problem, current, draws, options)
        for current in islice(steps, n_steps):
            trail = [*trail[-2:], current.statistics]
            yield current
        target, length = _extrapolated(trail, longest)
        landing = _land(problem, current, target, draws) if length > 1 else None
        if landing is None:
            longest, n_steps = max(length / _GROWTH, _GROWTH), 2
            continue
        if length == longest:
            longest *= _GROWTH
        ahead, current = landing
        trail, n_steps = [ahead.statistics, current.statistics], 1
        yield current


def _extrapolated(trail: list[Statistics], longest: float) -> tuple[Statistics, float]:
    """Follow the parabola through three statistics; a length of 1 gives the last."""
    first, second, third = trail
    step = add(second, scaled(first, -1))
    bend = add(add(third, scaled(second, -1)), scaled(step, -1))
    size, curvature = _square(step), _square(bend)
    length = longest if size >= longest**2 * curvature else (size / curvature) ** 0.5
    target = add(first, add(scaled(step, 2 * length), scaled(bend, length**2)))
    return _with_positive_counts(target, third), length


def _land(
    problem: Problem[Params],
    current: Iterate[Params],
    target: Statistics,
    draws: Iterator[int],
) -> tuple[Iterate[Params], Iterate[Params]] | None:
    """Return the jump's end and the step of EM from it, unless that is no gain.

    No data may have the `target`, so only the second has parameters that are sure to be
    legal. A jump that cannot be evaluated is just a bad one.
    """
    maximise = problem.model.maximise
    with np.errstate(all="ignore"), suppress(ValueError, ArithmeticError):
        ahead = problem.visit(maximise(current.params, target), next(draws))
        after = problem.visit(maximise(ahead.params, ahead.statistics), next(draws))
        if after.objective >= current.objective:
            return ahead, after
    return None


def _square(statistics: Statistics) -> float:
    return sum(
        _square(value) if isinstance(value, dict) else float(np.vdot(value, value))
        for value in statistics.values()
    )


def _with_positive_counts(target: Statistics, latest: Statistics) -> Statistics:
    """Keep away from zero the arrays that have no negative entry."""
    result = dict(target)
    for key, value in latest.items():
        if isinstance(value, dict):
            result[key] = _with_positive_counts(branch(target, key), value)
        elif value.min(initial=0.0) >= 0:
            result[key] = np.maximum(leaf(target, key), _LEAST_SHARE * value)
    return result
