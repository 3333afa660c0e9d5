"""The view that gives a bank its name: one density for each class."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from skdiffusion._bank.calibration import BEGINNINGS
from skdiffusion._bank.views import mmi
from skdiffusion._bank.views.base import AnyBatch, Batch, TrainingSet
from skdiffusion._bank.views.mmi import Steps
from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock, WholeWord
from skdiffusion._core.features.front_end import CausalFeatures
from skdiffusion._core.features.profiles import content_ranks, even_sample
from skdiffusion._core.hmm.together import Together
from skdiffusion._core.model import Model, Params, Statistics, add
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise
from skdiffusion._densities.base.density import (
    BaseDensity,
    fit_afresh,
    fitted,
    measure,
    update,
)
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input import bags
from skdiffusion._input.containers import is_pandas
from skdiffusion._input.forms import sequences_in, stack
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers
from skdiffusion._training.progress import collect, progress, stage
from skdiffusion._training.solvers import Problem
from skdiffusion.preprocessing._trajectory import TrajectoryFeatures, front_end_of

_N_FOLDS = 6
_MOST_SCORES = 40_000  # sequences times classes, which would grow as a square
_FEW = 30.5  # sequences of a class; among more, one has little say in the alignments
_MOST_BEGUN = 200  # sequences; enough to fix how sharp their beginnings are
_MOST_JUDGED = 2_000  # sequences; enough to fix a few weights

Result = TypeVar("Result")
Samples = list[ArrayLike] | Array
"""What a member of another library gets: a list of sequences, or a table."""
Outcome = tuple[BaseEstimator | None, bool]
"""A member, and whether its training ran out of iterations."""

# Joining a bank's HMMs takes longer than to score one short sequence with them, so the
# latest join is kept, for as long as the plan lives and the handles are the same.
_JOINED: WeakKeyDictionary[Plan, tuple[list[Handle], Together[Any]]] = (
    WeakKeyDictionary()
)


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
            return cls(template, None, None, max(int(summarise(data).varies.sum()), 1))
        summary = measure(template, schema, data, codes)
        return cls(template, schema, summary, max(int(summary.varies.sum()), 1))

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

    def described(self, batch: AnyBatch) -> AnyBatch:
        """Return the sequences that the densities describe."""
        return describe(self.front_end, batch)

    def scores(self, described: Batch, *, are_densities: bool = False) -> Array:
        """Return a column of log densities for each class.

        In the recipe a clock must also reach its end, unless they `are_densities`.
        """
        data, densities = described.data, self.densities
        if len(data) == 1 and all(isinstance(d, HMMDensity) for d in densities):
            handles, data = self.handles, data.fetched()
            joined, together = _JOINED.get(self.plan, (None, None))
            if together is None or joined != handles:
                together = Together([(each.model, each.params) for each in handles])
                _JOINED[self.plan] = handles, together
            if together.widest.is_short(data):
                # Members are copies of one template, so their columns' roles agree.
                return together.score(handles[0].separate(data))[None]
        score = partial(_score, described, bool(self.front_end) and not are_densities)
        return np.column_stack(list(workers.each(score, densities, described.n_jobs)))

    def evidence(self, batch: Batch) -> Array:
        """Return the log densities at their temperature."""
        described = self.described(batch)
        return self.tempered(self.scores(described), described.data)

    def tempered(self, scores: Array, data: Sequences) -> Array:
        """Turn the log densities of some sequences into evidence."""
        if self.sharpness is None:
            return scores
        return scores * (self.sharpness / self.plan.units(data))[:, None]

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        return self.trained(self.described(training), past_weight)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, whose members will have no displacement."""
        densities, steps = list(self.densities), list(self.plan.displacements)
        for code in np.flatnonzero(~is_known):
            densities.insert(code, None)
            steps.insert(code, [])
        plan = replace(self.plan, displacements=self.plan.displacements and steps)
        return replace(self, densities=densities, plan=plan, exhausted=[])

    def trained(self, described: TrainingSet, past_weight: float | None = None) -> Self:
        """Fit the members that are None, and update the others."""
        plan = self.plan

        def task(code: int) -> Callable[[], Outcome]:
            member = self.densities[code]
            data = described.data.take(np.flatnonzero(described.codes == code))
            if plan.summary is not None:
                steps = plan.displacements[code] if plan.displacements else None
                shared = replace(plan, displacements=[])
                return partial(_learn, shared, member, data, past_weight, steps)
            weights = data.weights if described.is_weighted else None
            X = _as_given(described.X, data)
            return partial(
                _learn_foreign, plan.template, member, X, weights, past_weight
            )

        n_classes, n_jobs = described.n_classes, described.n_jobs
        if isinstance(described.data, bags.Scattered):  # this process leads the workers
            results = workers.each(lambda c: task(c)(), range(n_classes), n_jobs)
        else:
            results = workers.run(task, n_classes, n_jobs)
        outcomes = collect(results, described.verbose, "members", n_classes)
        return replace(
            self,
            densities=[member for member, _ in outcomes],
            exhausted=[code for code, (_, flag) in enumerate(outcomes) if flag],
        )

    def discriminated(self, described: TrainingSet, log_priors: Array) -> Self:
        """Move the members towards telling the classes apart, if none is lacking."""
        if any(density is None for density in self.densities):
            return self
        with stage(described.verbose, "discrimination"):
            if self.front_end is None:
                some = described.sampled()[0]
            else:
                most = _MOST_SCORES // described.n_classes
                some = described.take(np.flatnonzero(_spread(described, most)))
            task = partial(self._steps, some.codes, log_priors, some.n_jobs)
            rows = [np.arange(len(some.data))]
            (steps,) = workers.on_subsets(lambda _: task, some.data, rows, some.n_jobs)
        return replace(
            self,
            densities=list(map(mmi.displaced, self.handles, steps)),
            plan=replace(self.plan, displacements=steps),
        )

    def cross_fitted(self, training: TrainingSet) -> tuple[Array, dict[int, Array]]:
        """Return the out-of-fold scores of a sample, and NaN for the other sequences.

        Also return, by length, those of a smaller sample's beginnings per `Plan.units`.
        A fold is held out without a refit, by maximising on the others' statistics.
        """
        data, codes, n_classes = training.data, training.codes, training.n_classes
        folds = training.folds(_N_FOLDS)
        judged = _spread(training, min(_MOST_SCORES // n_classes // 2, _MOST_JUDGED))
        parts = {
            fold: data.take(np.flatnonzero(judged & (folds == fold))).fetched()
            for fold in np.unique(folds[judged])
        }

        assert self.plan.summary is not None
        usual = round(self.plan.summary.length)
        lengths = np.unique(np.ceil(np.multiply(BEGINNINGS, usual)))
        is_begun = judged & _spread(training, _MOST_BEGUN)
        begun = {
            fold: part.take(np.flatnonzero(is_begun[judged & (folds == fold)]))
            for fold, part in parts.items()
        }

        def column(code: int) -> Array:
            scores = np.full((1 + len(lengths), len(codes)), np.nan)
            scores[0, judged] = scores[1:, is_begun] = -np.inf
            if (member := self.densities[code]) is None:
                return scores
            handle, own = fitted(member), np.flatnonzero(codes == code)
            model = handle.model

            def expect(params: object, rows: Array) -> Statistics:
                return Problem(model, data.take(rows)).expect(params, 0)[1]

            statistics = {
                fold: expect(handle.params, own[folds[own] == fold])
                for fold in np.unique(folds[own])
            }
            for fold, part in parts.items():
                if others := [each for key, each in statistics.items() if key != fold]:
                    params = model.maximise(handle.params, reduce(add, others))
                    rest = own[folds[own] != fold]
                    if data.weights[rest].sum() < _FEW:
                        # Their alignments still lean towards the fold.
                        params = model.maximise(params, expect(params, rest))
                    rows = judged & (folds == fold)
                    scores[0, rows] = Problem(_of_words(model), part).score(params)
                    if len(some := begun[fold]):
                        each = model.score_frames(params, some)
                        scores[1:, rows & is_begun] = _beginnings(each, some, lengths)
            return scores

        results = workers.each(column, range(n_classes), training.n_jobs)
        columns = collect(results, training.verbose, "held-out scores", n_classes)
        whole, *early = np.stack(columns, axis=-1)
        unit, sizes = np.sqrt(self.plan.n_varying), lengths.astype(int).tolist()
        return whole, {n: each / unit for n, each in zip(sizes, early, strict=True)}

    def refitted(self, training: TrainingSet, *, discriminative: bool) -> Array:
        """Return out-of-fold scores for members of any kind, by fitting them again."""
        folds, silent = training.folds(_N_FOLDS), replace(training, verbose=0)
        scores, used = np.empty((len(folds), training.n_classes)), np.unique(folds)
        blank = replace(self, densities=[None] * training.n_classes)
        with progress(training.verbose, "held-out scores", len(used)) as advance:
            for fold in used:
                rest = silent.take(np.flatnonzero(folds != fold))
                own = silent.take(np.flatnonzero(folds == fold))
                members = blank.trained(rest)
                if discriminative:
                    members = members.discriminated(rest, log(training.shares))
                scores[folds == fold] = members.scores(own)
                advance()
        return scores

    def _steps(
        self, codes: Array, log_priors: Array, n_jobs: int | None, data: Sequences
    ) -> Steps:
        # Beside the recipe's other views, a second round would add little.
        n_rounds, units = 1 if self.front_end else mmi.N_ROUNDS, self.plan.units(data)
        return mmi.displacements(
            self.handles, data, codes, units, log_priors, n_jobs, n_rounds
        )


stored_as("causal-features")(CausalFeatures)


@stored_as("companions")
@dataclass(frozen=True, eq=False)
class Companions:
    """A view without evidence: the causal HMMs of a default bank of format 2.

    That bank's members read features of a whole sequence, so these stand in for them in
    decoding and online. They go on learning with the bank, but no new ones are made.
    """

    features: CausalFeatures
    members: Members

    def evidence(self, batch: Batch) -> Array:
        """Return zeros."""
        return np.zeros((len(batch.data), len(self.members.densities)))

    def updated(self, training: TrainingSet, past_weight: float) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        summary, cleaning = self.members.plan.summary, training.cleaning
        assert summary is not None and cleaning is not None

        def describe(chunk: Sequences) -> Sequences:
            data = self.features.apply(cleaning.readings(chunk))
            # What was constant in the first fit has no scale to learn anything on.
            frames = np.where(summary.varies, data.frames, summary.center)
            return replace(data, frames=frames)

        training = replace(training, data=training.data.rebuilt(describe), verbose=0)
        return replace(self, members=self.members.trained(training, past_weight))

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        return replace(self, members=self.members.widened(is_known))


def describe(front_end: TrajectoryFeatures | None, batch: AnyBatch) -> AnyBatch:
    """Pass a cleaned batch through the front end, if there is one."""
    if front_end is None:
        return batch
    apply = front_end_of(front_end).apply
    data = apply(batch.cleaned, batch.n_jobs, is_causal=front_end.causal)
    return replace(batch, data=data)


def _spread(training: TrainingSet, most: int) -> Array:
    """Mark about so many sequences, evenly over the classes; copies stay together."""
    rank = content_ranks(training.data)
    keys, place = np.unique(training.codes * len(rank) + rank, return_inverse=True)
    return np.isin(place, even_sample(len(keys), max(most, 1)))


def _beginnings(scores: Array, data: Sequences, lengths: Array) -> Array:
    """Return the mean of the frames' scores up to each length, or NaN if it is over."""
    is_early = data.positions < lengths[:, None]
    means = data.sum(np.where(is_early, scores, 0.0).T).T / lengths[:, None]
    return np.where(data.lengths >= lengths[:, None], means, np.nan)


def _n_seen(data: Sequences) -> Array:
    return data.sum(np.where(np.isnan(data.frames).all(axis=1), 0.0, 1.0))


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


def _of_words(model: Model[Params]) -> Model[Any]:
    return WholeWord(model.space, model.alpha) if isinstance(model, Clock) else model


def _score(described: Batch, are_words: bool, member: BaseEstimator | None) -> Array:
    if member is None:
        return np.full(len(described.data), -np.inf)
    if not isinstance(member, BaseDensity):
        return _score_foreign(member, _as_given(described.X, described.data))
    handle = fitted(member)
    if are_words:
        handle = replace(handle, model=_of_words(handle.model))
    return handle.score(described.data)


def _learn_foreign(
    template: BaseEstimator,
    member: BaseEstimator | None,
    X: Samples,
    weights: Array | None,
    past_weight: float | None,
) -> Outcome:
    """Fit or update a member of another library, which gives its own warnings."""
    if past_weight not in (None, 1.0):
        raise ValueError("past_weight needs members that are this library's densities.")
    if weights is not None and not has_fit_parameter(template, "sample_weight"):
        raise ValueError(f"{type(template).__name__}.fit takes no sample_weight.")

    def fit(samples: Samples, stacked: Sequences | None) -> BaseEstimator:
        new = clone(template, safe=False) if member is None else copy.deepcopy(member)
        options = {}
        if weights is not None:
            options["sample_weight"] = (
                stacked.per_frame(weights) if stacked else weights
            )
        (new.fit if member is None else new.partial_fit)(samples, **options)
        _require_columns(new, stacked)
        return new

    return _in_either_form(template, X, fit) if len(X) else member, False


def _score_foreign(member: BaseEstimator, X: Samples) -> Array:
    def score(samples: Samples, stacked: Sequences | None) -> Array:
        _require_columns(member, stacked)
        result = np.asarray(member.score_samples(samples), dtype=np.float64)
        if result.shape != (len(samples),) or not (result < np.inf).all():
            raise ValueError(
                f"{type(member).__name__}.score_samples must return one log density "
                "for each sequence, and neither NaN nor infinity."
            )
        return stacked.sum(result) if stacked else result

    return _in_either_form(member, X, score)


def _as_given(X: Any, data: Sequences) -> Samples:
    """Return some sequences of X; tables and pandas objects stay what they are."""
    if (items := sequences_in(X)) is None:
        return X.iloc[data.ids] if hasattr(X, "iloc") else data.frames
    return [
        items[index] if hasattr(items[index], "iloc") else frames
        for index, frames in zip(data.ids, data.split(data.frames), strict=True)
    ]


def _in_either_form(
    member: BaseEstimator,
    X: Samples,
    call: Callable[[Samples, Sequences | None], Result],
) -> Result:
    """Call with X or, if that fails, with a table of its frames and their `Sequences`.

    A foreign member takes a list of sequences or, as scikit-learn's densities do, a
    table of frames, which then count as independent. No tag tells the two apart.
    """
    try:
        return call(X, None)
    except (TypeError, ValueError) as error:
        if not isinstance(X, list):
            raise
        refusal = error
    data = stack(X)
    table: Samples = data.frames
    first: Any = X[0]
    if is_pandas(first) and first.ndim == 2:  # A member may pick columns by name.
        table = type(first)(table, columns=first.columns)
    try:
        return call(table, data)
    except Exception as error:
        raise ValueError(
            "A member must take a list of sequences, or a table of frames as "
            f"scikit-learn's densities do. {type(member).__name__} failed on the list "
            f"({refusal}) and on the table ({error})."
        ) from refusal


def _require_columns(member: BaseEstimator, stacked: Sequences | None) -> None:
    """Refuse a member of sequences that has taken each frame of a table for one."""
    if stacked and getattr(member, "n_features_in_", None) != stacked.n_features:
        raise ValueError(f"its n_features_in_ is not {stacked.n_features}")
