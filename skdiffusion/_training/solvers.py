"""The solvers. Each yields one `Iterate` after another, and none decides to stop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import count, islice
from typing import Any, Generic, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import require_possible
from skdiffusion._core.model import Model, Params, Statistics, add, branch, leaf, scaled
from skdiffusion._core.network.model import Network
from skdiffusion._core.numerics.optimise import Adam, conjugate_gradient
from skdiffusion._core.runtime.threads import map_threads
from skdiffusion._core.sequences import Sequences, map_chunks
from skdiffusion._input.bags import Scattered

Criterion = Callable[[Array, Array], tuple[float, Array]]

_LEAST_STEPS = 10  # of gradient ascent in one iteration, however little the data
_DECAY_ITERATIONS = 10  # until the learning rate has halved
_CG_STEPS = 15  # on one draw of paths
_PLAIN_STEPS = 10  # the first steps are long, and their course is not yet straight
_GROWTH = 2.0  # the factor by which the longest jump follows success and failure
_LEAST_SHARE = 0.1  # of a count is left by a jump, since EM never revives a zero


class Iterate(NamedTuple, Generic[Params]):
    """Parameters, with the objective and the training statistics that they give."""

    params: Params
    objective: float
    statistics: Statistics


class Options(NamedTuple):
    """What a solver may need beside its problem; `draws` pick the noise of E-steps."""

    draws: Iterator[int]
    rng: np.random.Generator
    learning_rate: float
    batch_size: int


@dataclass(frozen=True)
class Problem(Generic[Params]):
    """A model and its training data.

    The objective is the weighted sum of the log-likelihoods, or the criterion of
    them, plus the log prior.
    """

    model: Model[Params]
    data: Sequences
    n_jobs: int | None = None
    criterion: Criterion | None = None

    @cached_property
    def chunks(self) -> list[Sequences]:
        """The data in pieces."""
        return self.model.chunks(self.data)

    def score(self, params: Params) -> Array:
        """Return the log-likelihoods."""
        if isinstance(self.data, Scattered):
            model, n_jobs = self.model, self.n_jobs  # all that a worker is sent
            scores = self.data.map_parts(
                lambda part: Problem(model, part, n_jobs).score(params)
            )
            return np.concatenate(scores)
        score = partial(self.model.score, params)
        return np.concatenate(list(map_chunks(score, self.chunks, self.n_jobs)))

    def expect(self, params: Params, draw: int) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the statistics, added in a fixed order."""
        model = self.model
        parts: Iterable[tuple[Array, Statistics]]
        if isinstance(self.data, Scattered):
            parts = self.data.map_parts(
                lambda part: Problem(model, part, 1).expect(params, draw)
            )
        else:
            expect = partial(model.expect, params, draw=draw)
            parts = map_chunks(expect, self.chunks, self.n_jobs)
        scores, total = [], Statistics()
        for part_scores, statistics in parts:
            scores.append(part_scores)
            total = add(total, statistics)
        return np.concatenate(scores), total

    def visit(self, params: Params, draw: int) -> Iterate[Params]:
        """Evaluate some parameters."""
        scores, statistics = self.expect(params, draw)
        require_possible(scores, self.data)
        objective = self.value(scores)[0] + self.model.log_prior(params)
        if not math.isfinite(objective):
            raise ValueError(
                "Training reached an objective that is not finite. Raise alpha or, "
                "for gradient training, lower learning_rate."
            )
        return Iterate(params, objective, statistics)

    def value(self, scores: Array) -> tuple[float, Array]:
        """Return the data's part of the objective, and its derivative by score."""
        if self.criterion is None:
            return float(self.data.weights @ scores), self.data.weights
        value, derivative = self.criterion(scores.copy(), self.data.weights.copy())
        derivative = np.asarray(derivative, dtype=np.float64)
        if derivative.shape != scores.shape or not np.isfinite(derivative).all():
            raise ValueError(
                "criterion must return its value and a finite derivative for each of "
                f"the {len(scores)} log-likelihoods, got shape {derivative.shape}."
            )
        return float(value), derivative


def expectation_maximisation(
    problem: Problem[Params], start: Iterate[Params], options: Options
) -> Iterator[Iterate[Params]]:
    """Alternate the two steps; Viterbi training if the model's posteriors are hard."""
    current = start
    while True:
        params = problem.model.maximise(current.params, current.statistics)
        current = problem.visit(params, next(options.draws))
        yield current


def stochastic_gradient(
    problem: Problem[Params], start: Iterate[Params], options: Options
) -> Iterator[Iterate[Params]]:
    """Climb by Adam, for at least one pass over shuffled batches an iteration."""
    model, data, params, adam = problem.model, problem.data, start.params, Adam()
    _, rng, learning_rate, batch_size = options
    n_batches = -(-len(data) // batch_size)
    batches = (
        batch
        for _ in count()
        for batch in np.array_split(rng.permutation(len(data)), n_batches)
    )
    # A criterion always sees every sequence, each at its latest score.
    scores = problem.score(params)
    for iteration in count():
        rate = learning_rate / (1 + iteration / _DECAY_ITERATIONS)
        for batch in islice(batches, max(n_batches, _LEAST_STEPS)):
            part = data.take(batch)
            if problem.criterion is not None:
                scores[batch] = replace(problem, data=part).score(params)
                part = replace(part, weights=problem.value(scores)[1][batch])
            _, statistics = replace(problem, data=part).expect(
                params, next(options.draws)
            )
            gradient = model.gradient(params, scaled(statistics, n_batches))
            params = model.move(params, adam.steps(gradient, rate))
        yield problem.visit(params, next(options.draws))


def stored_path_gradient(
    problem: Problem[Params], start: Iterate[Params], options: Options
) -> Iterator[Iterate[Params]]:
    """Draw paths, climb eq. 57 on them by conjugate gradient, and draw again."""
    params = start.params
    while True:
        objective = _on_stored_paths(problem, params, next(options.draws))
        params = conjugate_gradient(objective, problem.model.move, params, _CG_STEPS)
        yield problem.visit(params, next(options.draws))


def _on_stored_paths(
    problem: Problem[Params], proposal: Params, draw: int
) -> Callable[[Params], tuple[float, Callable[[], list[Array]]]]:
    """Return the objective on one draw of paths, with a way to get its gradient."""
    model, chunks, n_jobs = problem.model, problem.chunks, problem.n_jobs
    assert isinstance(model, Network)
    model.require_room_for_paths(problem.data)
    parts = list(
        map_chunks(lambda c: model.surrogate(proposal, c, draw), chunks, n_jobs)
    )

    def objective(params: Params) -> tuple[float, Callable[[], list[Array]]]:
        results = list(map_threads(lambda part: part(params), parts, n_jobs))
        value, derivative = problem.value(np.concatenate([part for part, _ in results]))

        def gradient() -> list[Array]:
            weights = np.split(derivative, np.cumsum([len(c) for c in chunks])[:-1])
            pairs = list(zip(results, weights, strict=True))
            statistics = map_threads(lambda pair: pair[0][1](pair[1]), pairs, n_jobs)
            return model.gradient(params, reduce(add, statistics))

        return value + model.log_prior(params), gradient

    return objective


def accelerated_em(
    problem: Problem[Params], start: Iterate[Params], options: Options
) -> Iterator[Iterate[Params]]:
    """Take steps of EM; every second one from a point ahead, if that gains.

    This is SQUAREM (Varadhan and Roland, 2008), on the sufficient statistics. EM maps
    statistics to statistics, and any model can maximise a linear combination of them.
    So the jumps need to know nothing of the parameters.
    """
    trail, current, longest = [start.statistics], start, _GROWTH**2
    n_steps = _PLAIN_STEPS
    while True:
        steps = expectation_maximisation(problem, current, options)
        for current in islice(steps, n_steps):
            trail = [*trail[-2:], current.statistics]
            yield current
        target, length = _extrapolated(trail, longest)
        landing = _land(problem, current, target, options) if length > 1 else None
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
    options: Options,
) -> tuple[Iterate[Params], Iterate[Params]] | None:
    """Return the jump's end and the step of EM from it, unless that is no gain.

    No data may have the `target`, so only the second has parameters that are sure to be
    legal. A jump that cannot be evaluated is just a bad one.
    """
    maximise = problem.model.maximise
    with np.errstate(all="ignore"), suppress(ValueError, ArithmeticError):
        ahead = problem.visit(maximise(current.params, target), next(options.draws))
        after = problem.visit(
            maximise(ahead.params, ahead.statistics), next(options.draws)
        )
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


Solver = Callable[
    [Problem[Params], Iterate[Params], Options], Iterator[Iterate[Params]]
]
SOLVERS: dict[str, Solver[Any]] = {
    "em": expectation_maximisation,
    "viterbi": expectation_maximisation,
    "gradient": stochastic_gradient,
    "cg": stored_path_gradient,
}
