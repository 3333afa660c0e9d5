"""The one training loop: restarts, stopping, history and progress."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Generic, Literal

import numpy as np

from skdiffusion._core.model import Model, Params
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import Seed, check_integer, check_number, check_option
from skdiffusion._input.bags import Scattered
from skdiffusion._training.progress import progress
from skdiffusion._training.solvers import (
    SOLVERS,
    Criterion,
    Iterate,
    Options,
    Problem,
    Solver,
    accelerated_em,
)

Tolerance = float | Literal["auto"]

# What may be left to gain, in nats. Chance alone gives half a nat a parameter.
_LEAST_SLACK = 0.02
_SLACK_A_PARAMETER = 1e-3
_MOST_SLACK_A_FRAME = 1e-3  # so that small weights do not end training early
_STRICT_SHARE = 1e-3  # of the slack: that is under a hundredth of a standard error
_STRICT_ITERATIONS = 100  # an estimate that needs more is creeping towards a boundary
_ROUNDING = 1e-10  # nats a frame; a lesser gain marks a fixed point


@dataclass(frozen=True)
class StoppingRule:
    """Judges the course of an objective, which is a sum over frames.

    Attributes
    ----------
    tol : float or "auto"
        The least gain of an iteration, per frame; or that what is left to gain decides.
    window : int
        How many iterations are judged together.
    is_monotone : bool
        Whether the objective is free of noise, and never falls.
    n_frames : float
        Each counts with the weight of its sequence.
    n_parameters : int
    wants_digits : bool
        Whether the estimates are to be compared with published ones, as those of
        maximum likelihood are. The first iterations then ask for far less to be left.
    """

    tol: Tolerance
    window: int
    is_monotone: bool
    n_frames: float
    n_parameters: int
    wants_digits: bool = False

    def is_met(self, objectives: Sequence[float]) -> bool:
        """Tell whether to stop, given the objective at the start and ever since."""
        recent = objectives[-2 * self.window - 1 :]
        if self.tol != "auto":
            window = 1 if self.is_monotone else self.window
            least = self.tol * self.n_frames
            return self.tol > 0 and _rise(recent, window) / window < least
        if abs(recent[-1] - recent[-2]) < _ROUNDING * self.n_frames:
            return True
        if len(recent) <= 2 * self.window:
            return False
        if self.is_monotone:
            is_strict = self.wants_digits and len(objectives) <= _STRICT_ITERATIONS
            slack = self._slack * (_STRICT_SHARE if is_strict else 1.0)
            return _left_to_gain(recent, self.window) < slack
        error = _noise(recent) * np.sqrt(2 / self.window)
        return _rise(recent, self.window) < max(error, self._slack)

    @property
    def _slack(self) -> float:
        slack = max(_LEAST_SLACK, _SLACK_A_PARAMETER * self.n_parameters)
        return min(slack, _MOST_SLACK_A_FRAME * self.n_frames)


def _rise(objectives: Sequence[float], window: int) -> float:
    """Return the difference between the means of the last two windows."""
    if len(objectives) < 2 * window:
        return np.inf
    earlier, later = objectives[-2 * window : -window], objectives[-window:]
    return (sum(later) - sum(earlier)) / window


def _left_to_gain(objectives: Sequence[float], window: int) -> float:
    """Sum the geometric series of the gains of the last two windows and all later ones.

    This is Aitken's extrapolation. On a plateau the gains are small but do not shrink,
    and the series has no sum. The two windows count because the end of a quick climb
    would hide the rate of a slow one.
    """
    first, middle, last = objectives[::window]
    earlier, later = middle - first, last - middle
    if later <= 0:
        return 0.0
    return earlier / (1 - later / earlier) if later < earlier else np.inf


def _noise(objectives: Sequence[float]) -> float:
    """Estimate the standard deviation about a smooth course, by second differences."""
    bends = np.abs(np.diff(objectives, 2))
    return float(np.median(bends) / (0.6745 * np.sqrt(6)))  # the median of |N(0, 6)|


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingSettings:
    """The arguments that every density takes; `_exports` describes them."""

    alpha: float | None = None
    solver: str = "em"
    max_iter: int = 1000
    tol: Tolerance = "auto"
    n_iter_no_change: int = 5
    n_init: int = 1
    warm_start: bool = False
    frozen: str | Collection[str] = ()
    learning_rate: float = 0.05
    batch_size: int = 32
    criterion: Criterion | None = None
    early_stopping: bool = False
    validation_fraction: float | None = None
    callback: Callable[[Any], bool | None] | None = None
    random_state: Seed = None
    n_jobs: int | None = None
    verbose: int = 0


def check_settings(settings: TrainingSettings) -> None:
    """Refuse training arguments that are out of range."""
    check_integer(settings.max_iter, "max_iter", minimum=0)
    if isinstance(settings.tol, str):
        check_option(settings.tol, "tol", ("auto",))
    else:
        check_number(settings.tol, "tol")
    check_number(settings.learning_rate, "learning_rate", positive=True)
    for name in ("n_iter_no_change", "n_init", "batch_size"):
        check_integer(getattr(settings, name), name, minimum=1)
    if settings.validation_fraction is not None:
        check_number(
            settings.validation_fraction, "validation_fraction", positive=True, below=1
        )
    for name in ("criterion", "callback"):
        if not (getattr(settings, name) is None or callable(getattr(settings, name))):
            raise TypeError(f"{name} must be a function or None.")
    if settings.criterion is not None and settings.solver in ("em", "viterbi"):
        raise ValueError('A criterion needs a gradient: set solver="gradient".')


@dataclass
class Run(Generic[Params]):
    """One restart so far.

    Attributes
    ----------
    kept : Iterate
        The latest or, with early stopping, the best on the held-out sequences.
    history, validation_history : list of float
        Per sequence, as `score` is.
    converged, exhausted : bool
        Whether the stopping rule ended the run, and whether `max_iter` did.
    """

    kept: Iterate[Params]
    history: list[float] = field(default_factory=list)
    validation_history: list[float] = field(default_factory=list)
    converged: bool = False
    exhausted: bool = False


def train(
    settings: TrainingSettings,
    model: Model[Params],
    data: Sequences,
    seed: int,
    start: Params | None,
    report: Callable[[Run[Params]], bool | None],
) -> Run[Params]:
    """Return the best of the restarts, or the one run from a given `start`.

    `report` is called after each iteration, and ends the run by returning true.
    """
    if isinstance(data, Scattered):
        _require_whole_passes(settings)
    rng = np.random.default_rng(seed)
    data, held_out = _hold_out(settings, data, rng)
    problem = Problem(model, data, settings.n_jobs, settings.criterion)
    validation = None if held_out is None else Problem(model, held_out, settings.n_jobs)
    model.chunks(data)  # an oversized problem is refused before any work
    draws = count(int(rng.integers(2**62)))
    runs, n_runs = [], settings.n_init if start is None else 1
    for number, stream in enumerate(rng.spawn(n_runs), start=1):
        name = type(settings).__name__ + f", start {number} of {n_runs}" * (n_runs > 1)
        with progress(settings.verbose, name, settings.max_iter) as advance:
            begin = model.initialise if number == 1 else model.restart
            params = begin(data, stream) if start is None else start
            options = Options(
                draws, stream, settings.learning_rate, settings.batch_size
            )
            run = Run(problem.visit(params, next(draws)))
            own = copy(settings)
            if settings.tol == "auto":
                own.tol = model.tolerance(params) or "auto"
            iterates = _solver(own, problem)(problem, run.kept, options)
            for _ in _follow(own, problem, validation, iterates, run):
                advance(objective=run.history[-1])
                if report(run):
                    break
        runs.append(run)
    if settings.early_stopping and settings.max_iter:
        return max(runs, key=lambda run: max(run.validation_history))
    return max(runs, key=lambda run: run.kept.objective)


def _solver(settings: TrainingSettings, problem: Problem[Params]) -> Solver[Params]:
    """Return the solver. A number as `tol` judges plain steps, so EM takes no other."""
    may_jump = settings.solver == "em" and settings.tol == "auto"
    if may_jump and problem.model.is_exact(problem.data):
        return accelerated_em
    return SOLVERS[settings.solver]


def _require_whole_passes(settings: TrainingSettings) -> None:
    holds_out = settings.early_stopping or settings.validation_fraction
    if holds_out or settings.solver not in ("em", "viterbi"):
        raise ValueError(
            'A Dask bag is fitted by solver="em" or "viterbi", and without '
            "early_stopping or validation_fraction. A callback can score a second bag."
        )


def _follow(
    settings: TrainingSettings,
    problem: Problem[Params],
    validation: Problem[Params] | None,
    iterates: Iterator[Iterate[Params]],
    run: Run[Params],
) -> Iterator[None]:
    """Record a solver's iterates in `run`, and pause after each, until it is done."""
    data, patience = problem.data, settings.n_iter_no_change
    is_monotone = settings.solver != "gradient" and problem.model.is_exact(data)
    n_parameters = problem.model.n_parameters(run.kept.params)
    sizes = data.n_frames, n_parameters
    rule = StoppingRule(
        settings.tol, patience, is_monotone, *sizes, settings.alpha == 0
    )
    objectives, total_weight = [run.kept.objective], data.weights.sum()
    for iterate in islice(iterates, settings.max_iter):
        run.history.append(iterate.objective / total_weight)
        objectives.append(iterate.objective)
        n_since_best = 0
        if validation is not None:
            scores = validation.score(iterate.params)
            mean = np.average(scores, weights=validation.data.weights)
            run.validation_history.append(float(mean))
        if settings.early_stopping:
            best = int(np.argmax(run.validation_history))
            n_since_best = len(run.history) - 1 - best
        if n_since_best == 0:
            run.kept = iterate
        is_overfitting = settings.tol != 0 and n_since_best >= patience
        run.converged = bool(is_overfitting or rule.is_met(objectives))
        yield
        if run.converged:
            return
    run.exhausted = settings.max_iter > 0


def _hold_out(
    settings: TrainingSettings, data: Sequences, rng: np.random.Generator
) -> tuple[Sequences, Sequences | None]:
    fraction = settings.validation_fraction or 0.1 * settings.early_stopping
    if not fraction:
        return data, None
    n_held = int(np.ceil(fraction * len(data)))
    if n_held >= len(data):
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {len(data)} sequences "
            "to train on."
        )
    held, kept = np.split(rng.permutation(len(data)), [n_held])
    return data.take(np.sort(kept)), data.take(np.sort(held))
