"""The solvers. Each yields one `Iterate` after another, and none decides to stop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import count, islice
from typing import Any, Generic, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import require_possible
from skdiffusion._core.model import Model, Params, Statistics, add, scaled
from skdiffusion._core.network.model import Network
from skdiffusion._core.numerics.optimise import Adam, conjugate_gradient
from skdiffusion._core.runtime.threads import map_chunks, map_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.bags import Scattered

Criterion = Callable[[Array, Array], tuple[float, Array]]

_LEAST_STEPS = 10  # of gradient ascent in one iteration, however little the data
_DECAY_ITERATIONS = 10  # until the learning rate has halved
_CG_STEPS = 15  # on one draw of paths


class Iterate(NamedTuple, Generic[Params]):
    """Parameters, with the objective and the training statistics that they give."""

    params: Params
    objective: float
    statistics: Statistics


class Options(NamedTuple):
    """What a solver may need beside its problem."""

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
        model, n_jobs = self.model, self.n_jobs
        scores: Iterable[Array]
        if isinstance(self.data, Scattered):
            scores = self.data.map_parts(
                lambda part: Problem(model, part, n_jobs).score(params)
            )
        else:
            scores = map_chunks(partial(model.score, params), self.chunks, n_jobs)
        return np.concatenate(list(scores))

    def expect(self, params: Params, draw: int) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the statistics, added in a fixed order."""
        model = self.model
        parts: Iterable[tuple[Array, Statistics]]
        if isinstance(self.data, Scattered):
            parts = self.data.map_parts(
                lambda part: Problem(model, part, 1).expect(params, draw)
            )
        else:
            parts = map_chunks(
                lambda chunk: model.expect(params, chunk, draw),
                self.chunks,
                self.n_jobs,
            )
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
    problem: Problem[Params],
    start: Iterate[Params],
    draws: Iterator[int],
    options: Options,
) -> Iterator[Iterate[Params]]:
    """Alternate the two steps; Viterbi training if the model's posteriors are hard."""
    current = start
    while True:
        params = problem.model.maximise(current.params, current.statistics)
        current = problem.visit(params, next(draws))
        yield current


def stochastic_gradient(
    problem: Problem[Params],
    start: Iterate[Params],
    draws: Iterator[int],
    options: Options,
) -> Iterator[Iterate[Params]]:
    """Climb by Adam, for at least one pass over shuffled batches an iteration."""
    model, data, params, adam = problem.model, problem.data, start.params, Adam()
    rng, learning_rate, batch_size = options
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
            _, statistics = replace(problem, data=part).expect(params, next(draws))
            gradient = model.gradient(params, scaled(statistics, n_batches))
            params = model.move(params, adam.steps(gradient, rate))
        yield problem.visit(params, next(draws))


def stored_path_gradient(
    problem: Problem[Params],
    start: Iterate[Params],
    draws: Iterator[int],
    options: Options,
) -> Iterator[Iterate[Params]]:
    """Draw paths, climb eq. 57 on them by conjugate gradient, and draw again."""
    params = start.params
    while True:
        objective = _on_stored_paths(problem, params, next(draws))
        params = conjugate_gradient(objective, problem.model.move, params, _CG_STEPS)
        yield problem.visit(params, next(draws))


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


Solver = Callable[
    [Problem[Params], Iterate[Params], Iterator[int], Options],
    Iterator[Iterate[Params]],
]
SOLVERS: dict[str, Solver[Any]] = {
    "em": expectation_maximisation,
    "viterbi": expectation_maximisation,
    "gradient": stochastic_gradient,
    "cg": stored_path_gradient,
}
