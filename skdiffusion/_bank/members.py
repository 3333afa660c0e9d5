"""The view that gives a bank its name: one density for each class."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from skdiffusion._bank import foreign, mmi, workers
from skdiffusion._bank.views import Batch, Lesson
from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import score_together
from skdiffusion._core.model import add
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.fitting import fit_afresh, measure, update
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training.solvers import Problem
from skdiffusion.preprocessing._trajectory import TrajectoryFeatures, front_end_of

_N_FOLDS = 6

Outcome = tuple[BaseEstimator | None, bool]
"""A member, and whether its training ran out of iterations."""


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
    displacements: list[list[Array]] = field(default_factory=list)

    @classmethod
    def measure(
        cls, template: BaseEstimator, schema: DataSchema, data: Sequences, codes: Array
    ) -> Self:
        """Plan for the sequences that the members will describe."""
        if not isinstance(template, BaseDensity):
            return cls(template, None, None, _n_varying(summarise(data)))
        summary = measure(template, schema, data, codes)
        return cls(template, schema, summary, _n_varying(summary))

    def units(self, data: Sequences) -> Array:
        """Return the scale of the differences between each sequence's scores."""
        n_frames = data.sum(np.where(np.isnan(data.frames).all(axis=1), 0.0, 1.0))
        return np.maximum(n_frames, 1) * np.sqrt(self.n_varying)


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
    def handles(self) -> list[Fitted[Any, Any]]:
        """Of the members that are this library's densities."""
        return [fitted(d) for d in self.densities if isinstance(d, BaseDensity)]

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
            handles = self.handles
            if all(handle.model.is_short(data) for handle in handles):
                # Members are copies of one template, so their columns' roles agree.
                hmms = [(handle.model, handle.params) for handle in handles]
                return score_together(hmms, handles[0].separate(data))[None]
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

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        return self.trained(self.described(batch), codes, past_weight)

    def trained(
        self, described: Batch, codes: Array, past_weight: float | None = None
    ) -> Self:
        """Fit the members that are None, and update the others."""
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
        outcomes = workers.run(task, n_classes, described.n_jobs, described.verbose)
        return replace(
            self,
            densities=[member for member, _ in outcomes],
            exhausted=[code for code, (_, flag) in enumerate(outcomes) if flag],
        )

    def discriminated(self, described: Batch, codes: Array, log_priors: Array) -> Self:
        """Move the members towards telling the classes apart."""
        data, handles = described.data, self.handles
        steps = mmi.displacements(
            handles, data, codes, self.plan.units(data), log_priors, described.n_jobs
        )
        return replace(
            self,
            densities=list(map(mmi.displaced, handles, steps)),
            plan=replace(self.plan, displacements=steps),
        )

    def subtracted(self, lesson: Lesson) -> Array:
        """Return held-out evidence, from the statistics of the other folds."""
        data, codes, folds = lesson.batch.data, lesson.codes, _folds(lesson)
        rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        parts = [data.take(each) for each in rows]

        def column(code: int) -> Array:
            result, member = np.full(len(data), -np.inf), self.densities[code]
            if member is None:
                return result
            model, params = fitted(member).model, fitted(member).params
            statistics = {
                fold: Problem(model, data.take(own)).expect(params, 0)[1]
                for fold, each in enumerate(rows)
                if len(own := each[codes[each] == code])
            }
            for fold, part in enumerate(parts):
                others = [value for key, value in statistics.items() if key != fold]
                if others:
                    rest = model.maximise(params, reduce(add, others))
                    result[rows[fold]] = Problem(model, part).score(rest)
            return result

        columns = workers.each(column, range(lesson.n_classes), lesson.batch.n_jobs)
        return self.tempered(np.column_stack(list(columns)), data)

    def refitted(self, lesson: Lesson) -> Array:
        """Return held-out evidence, from members that are fitted to the other folds."""
        batch, folds = replace(lesson.batch, verbose=0), _folds(lesson)
        scores = np.empty((len(folds), lesson.n_classes))
        blank = replace(self, densities=[None] * lesson.n_classes)
        for fold in np.unique(folds):
            rest = blank.trained(batch, np.where(folds == fold, -1, lesson.codes))
            part = batch.data.take(np.flatnonzero(folds == fold))
            scores[folds == fold] = rest.log_densities(replace(batch, data=part))
        return self.tempered(scores, batch.data)


def _folds(lesson: Lesson) -> Array:
    """Deal out the blocks to folds, class by class."""
    classes = np.full(lesson.blocks.max() + 1, lesson.n_classes)
    np.minimum.at(classes, lesson.blocks, lesson.codes)
    turns = np.argsort(np.argsort(classes, kind="stable"))
    return turns[lesson.blocks] % _N_FOLDS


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
    member = update(member, data, past_weight)
    if steps is not None and len(data):
        member = mmi.displaced(fitted(member), steps)
    return member, False


def _score(described: Batch, member: BaseEstimator | None) -> Array:
    if member is None:
        return np.full(len(described.data), -np.inf)
    if isinstance(member, BaseDensity):
        return fitted(member).score(described.data)
    return foreign.score(member, described.X, described.data)
