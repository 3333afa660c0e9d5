"""The view that gives a bank its name: one density for each class."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._bank.views import foreign, mmi
from skdiffusion._bank.views.base import Batch, TrainingSet, content_ranks, spread_list
from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import Together
from skdiffusion._core.model import add
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.fitting import fit_afresh, measure, update
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input import bags
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers
from skdiffusion._training.progress import collect, progress, stage
from skdiffusion._training.solvers import Problem
from skdiffusion.preprocessing._trajectory import TrajectoryFeatures, front_end_of

_N_FOLDS = 6  # even, so that they make two halves
_MOST_SCORES = 40_000  # sequences times classes, which would grow as a square
_MOST_JUDGED = 2_000  # sequences; enough to fix a few weights

Steps = list[list[Array]]
"""For each member, the steps of its displacement."""
Outcome = tuple[BaseEstimator | None, bool]
"""A member, and whether its training ran out of iterations."""


Handle = Fitted[Any, Any]


class _Joined:
    """Keeps some HMMs joined, which takes longer than to score a short sequence."""

    def __init__(self) -> None:
        self._latest: tuple[list[Handle], Together[Any]] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Joined, ()  # a worker joins its own

    def of(self, handles: list[Handle]) -> Together[Any]:
        """Join HMMs. A handle never changes, so the result lasts as long as these."""
        latest = self._latest
        if latest is None or latest[0] != handles:
            hmms = [(handle.model, handle.params) for handle in handles]
            latest = self._latest = handles, Together(hmms)
        return latest[1]


@stored_as("plan")
@dataclass(frozen=True, eq=False)
class Plan:
    """What the members share, so that their priors agree and their scores compare.

    Attributes
    ----------
    template : density
        Not fitted; each member starts as a copy.
    schema, summary : DataSchema and Summary, or None
        Of all classes together; None for a density of another library.
    n_varying : int
        The number of features that are not constant.
    displacements : list of lists of ndarray
        Each member's steps in MMI training, if there was any.
    """

    template: BaseEstimator
    schema: DataSchema | None
    summary: Summary | None
    n_varying: int
    displacements: Steps = field(default_factory=list)

    @classmethod
    def measure(
        cls, template: BaseEstimator, schema: DataSchema, data: Sequences, codes: Array
    ) -> Self:
        """Plan for the sequences that the members will describe."""
        if not isinstance(template, BaseDensity):
            return cls(template, None, None, _n_varying(summarise(data)))
        summary = measure(template, schema, data, codes)
        return cls(template, schema, summary, _n_varying(summary))

    @cached_property
    def joined(self) -> _Joined:
        """The members as one, for scoring a single sequence at twice the speed."""
        return _Joined()

    def units(self, data: Sequences) -> Array:
        """Return the scale of the differences between each sequence's scores."""
        n_frames = np.concatenate(data.map_parts(_n_seen))
        return np.maximum(n_frames, 1) * np.sqrt(self.n_varying)


@stored_as("members")
@dataclass(frozen=True)
class Members:
    """A bank's densities, behind any front end.

    Attributes
    ----------
    densities : list of density or None
        None for a class that has not been seen.
    sharpness : float or None
        The inverse temperature of a score per `Plan.units`; None leaves it as it is.
    exhausted : list of int
        The classes whose latest training ran out of iterations.
    """

    front_end: TrajectoryFeatures | None
    densities: list[BaseEstimator | None]
    plan: Plan
    sharpness: float | None
    exhausted: list[int] = field(default_factory=list)

    @property
    def handles(self) -> list[Handle]:
        """Of the members that are this library's densities."""
        return [fitted(d) for d in self.densities if isinstance(d, BaseDensity)]

    @property
    def are_foreign(self) -> bool:
        """Whether they come from another library, and so read X as it was given."""
        return self.plan.summary is None

    def described(self, batch: Batch) -> Batch:
        """Return the sequences that the densities describe."""
        if self.front_end is None:
            return batch
        data = front_end_of(self.front_end).apply(
            batch.data, batch.n_jobs, batch.cleaning_result
        )
        return replace(batch, data=data)

    def log_densities(self, described: Batch) -> Array:
        """Return a column of log densities for each class."""
        data, densities = described.data, self.densities
        if len(data) == 1 and all(isinstance(d, HMMDensity) for d in densities):
            handles, data = self.handles, data.fetched()
            if (together := self.plan.joined.of(handles)).widest.is_short(data):
                # Members are copies of one template, so their columns' roles agree.
                return together.score(handles[0].separate(data))[None]
        scores = workers.each(partial(_score, described), densities, described.n_jobs)
        return np.column_stack(list(scores))

    def evidence(self, batch: Batch) -> Array:
        """Return the log densities at their temperature."""
        described = self.described(batch)
        return self.tempered(self.log_densities(described), described.data)

    def tempered(self, scores: Array, data: Sequences) -> Array:
        """Turn the log densities of some sequences into evidence."""
        if self.sharpness is None:
            return scores
        return scores * (self.sharpness / self.plan.units(data))[:, None]

    def per_unit(self, evidence: Array, data: Sequences) -> Array:
        """Turn evidence back into log densities, per `Plan.units`."""
        if self.sharpness is None:
            return np.asarray(evidence / self.plan.units(data)[:, None])
        return evidence / self.sharpness

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        return self.trained(self.described(batch), codes, past_weight)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, whose members will have no displacement."""
        steps = self.plan.displacements
        plan = replace(
            self.plan, displacements=steps and spread_list(steps, is_known, [])
        )
        densities = spread_list(self.densities, is_known, None)
        return replace(self, densities=densities, plan=plan, exhausted=[])

    def trained(
        self,
        described: Batch,
        codes: Array,
        past_weight: float | None = None,
        name: str = "members",
    ) -> Self:
        """Fit the members that are None and update the others; `name` heads the bar."""
        plan = self.plan

        def task(code: int) -> Callable[[], Outcome]:
            member = self.densities[code]
            data = described.data.take(np.flatnonzero(codes == code))
            if plan.summary is not None:
                steps = plan.displacements[code] if plan.displacements else None
                shared = replace(plan, displacements=[])
                return partial(_learn, shared, member, data, past_weight, steps)
            weights = data.weights if described.is_weighted else None
            X = foreign.subset(described.X, data)
            return partial(
                foreign.learn, plan.template, member, X, weights, past_weight
            )

        n_classes = len(self.densities)
        if isinstance(described.data, bags.Scattered):  # this process leads the workers
            results = workers.each(
                lambda c: task(c)(), range(n_classes), described.n_jobs
            )
        else:
            results = workers.run(task, n_classes, described.n_jobs)
        outcomes = collect(results, described.verbose, name, n_classes)
        return replace(
            self,
            densities=[member for member, _ in outcomes],
            exhausted=[code for code, (_, flag) in enumerate(outcomes) if flag],
        )

    def discriminated(self, described: Batch, codes: Array, log_priors: Array) -> Self:
        """Move the members towards telling the classes apart."""
        with stage(described.verbose, "discrimination"):
            data, rows = bags.sample(described.data, codes)
            n_jobs = described.n_jobs
            steps = self._steps(codes[rows], log_priors, n_jobs, mmi.N_ROUNDS, data)
        return self._displaced(steps)

    def cross_fitted(
        self, training: TrainingSet, *, discriminative: bool
    ) -> tuple[Self, Array]:
        """Return the finished members, and their held-out evidence without refits.

        A fold is held out by maximising once on the other folds' statistics. MMI runs
        on the even folds and on the odd ones, and the members take half of each
        displacement; so a fold is also held out by leaving out that of its own half.
        """
        folds, (chosen, judged) = training.folds(_N_FOLDS), _samples(training)
        others = [np.flatnonzero(chosen & (folds % 2 != half)) for half in (0, 1)]
        members, halves = self, []
        if discriminative and all(rows.size for rows in others):
            steps = self._half_steps(training, others)
            halves = collect(
                steps, training.batch.verbose, "discrimination", len(others)
            )
            members = self._displaced(
                [list(map(np.add, *pair)) for pair in zip(*halves, strict=True)]
            )
        scores = self._held_out(training, folds, judged, halves)
        return members, self.tempered(scores, training.batch.data)

    def refitted(
        self, training: TrainingSet, *, discriminative: bool
    ) -> tuple[Self, Array]:
        """Do the same for members of any kind, by fitting them again for each fold."""
        batch, folds = replace(training.batch, verbose=0), training.folds(_N_FOLDS)

        def finished(members: Self, rows: Array, verbose: int = 0) -> Self:
            if not discriminative or any(d is None for d in members.densities):
                return members
            part = replace(batch, data=batch.data.take(rows), verbose=verbose)
            return members.discriminated(
                part, training.codes[rows], log(training.shares)
            )

        scores = np.empty((len(folds), training.n_classes))
        blank = replace(self, densities=[None] * training.n_classes)
        verbose, used = training.batch.verbose, np.unique(folds)
        with progress(verbose, "held-out scores", len(used)) as advance:
            for fold in used:
                rest = blank.trained(batch, np.where(folds == fold, -1, training.codes))
                rest = finished(rest, np.flatnonzero(folds != fold))
                part = batch.data.take(np.flatnonzero(folds == fold))
                scores[folds == fold] = rest.log_densities(replace(batch, data=part))
                advance()
        members = finished(self, np.arange(len(folds)), verbose)
        return members, self.tempered(scores, batch.data)

    def _steps(
        self,
        codes: Array,
        log_priors: Array,
        n_jobs: int | None,
        n_rounds: int,
        data: Sequences,
    ) -> Steps:
        units = self.plan.units(data)
        return mmi.displacements(
            self.handles, data, codes, units, log_priors, n_jobs, n_rounds
        )

    def _half_steps(
        self, training: TrainingSet, subsets: list[Array]
    ) -> Iterator[Steps]:
        log_priors, n_jobs = log(training.shares), training.batch.n_jobs

        def task(rows: Array) -> Callable[[Sequences], Steps]:
            # A second round would add little beside the other views.
            return partial(self._steps, training.codes[rows], log_priors, n_jobs, 1)

        for steps in workers.on_subsets(task, training.batch.data, subsets, n_jobs):
            yield [[step / 2 for step in member] for member in steps]

    def _displaced(self, steps: Steps) -> Self:
        return replace(
            self,
            densities=list(map(mmi.displaced, self.handles, steps)),
            plan=replace(self.plan, displacements=steps),
        )

    def _held_out(
        self, training: TrainingSet, folds: Array, judged: Array, halves: list[Steps]
    ) -> Array:
        """Return the scores, or NaN where not `judged`.

        Any `halves` are the steps for the even folds and for the odd ones.
        """
        data, codes = training.batch.data, training.codes
        parts = {
            fold: data.take(np.flatnonzero(judged & (folds == fold))).fetched()
            for fold in np.unique(folds[judged])
        }

        def column(code: int) -> Array:
            scores = np.where(judged, -np.inf, np.nan)
            if (member := self.densities[code]) is None:
                return scores
            handle = fitted(member)
            model, statistics = handle.model, {}
            for fold in np.unique(folds[codes == code]):
                rows = np.flatnonzero((codes == code) & (folds == fold))
                problem = Problem(model, data.take(rows))
                _, statistics[fold] = problem.expect(handle.params, 0)
            for fold, part in parts.items():
                if others := [each for key, each in statistics.items() if key != fold]:
                    params = model.maximise(handle.params, reduce(add, others))
                    if halves:
                        params = model.move(params, iter(halves[fold % 2][code]))
                    scores[judged & (folds == fold)] = Problem(model, part).score(
                        params
                    )
            return scores

        batch, n_classes = training.batch, training.n_classes
        results = workers.each(column, range(n_classes), batch.n_jobs)
        columns = collect(results, batch.verbose, "held-out scores", n_classes)
        return np.column_stack(columns)


def _samples(training: TrainingSet) -> tuple[Array, Array]:
    """Mark the sequences for MMI, and those for held-out evidence.

    Both are spread evenly over the classes, and keep copies together.
    """
    rank = content_ranks(training.batch.data)
    keys, place = np.unique(training.codes * len(rank) + rank, return_inverse=True)
    most = _MOST_SCORES // training.n_classes
    chosen, judged = (
        np.isin(place, np.arange(size) * len(keys) // size)
        for size in (max(most, 1), np.clip(most // 2, 1, _MOST_JUDGED))
    )
    return chosen, judged


def _n_seen(data: Sequences) -> Array:
    return data.sum(np.where(np.isnan(data.frames).all(axis=1), 0.0, 1.0))


def _n_varying(summary: Summary) -> int:
    return max(int(summary.varies.sum()), 1)


def _learn(
    plan: Plan,
    member: BaseDensity | None,
    data: Sequences,
    past_weight: float | None,
    steps: list[Array] | None,
) -> Outcome:
    if member is None or past_weight is None:
        if len(data) == 0:
            return None, False
        assert plan.schema is not None and plan.summary is not None
        return fit_afresh(copy.deepcopy(plan.template), plan.schema, plan.summary, data)
    if len(data) == 0 and past_weight == 1:
        return member, False
    member = update(member, data, past_weight)
    if steps and len(data):
        member = mmi.displaced(fitted(member), steps)
    return member, False


def _score(described: Batch, member: BaseEstimator | None) -> Array:
    if member is None:
        return np.full(len(described.data), -np.inf)
    if isinstance(member, BaseDensity):
        return fitted(member).score(described.data)
    return foreign.score(member, described.X, described.data)
