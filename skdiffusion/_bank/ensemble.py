"""The models of a bank: its members, its other views, and their calibrator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from sklearn.base import clone

from skdiffusion._bank.calibration import SHARES, Calibrator, LogLinearPool
from skdiffusion._bank.live.companions import Companions
from skdiffusion._bank.novelty import Novelty
from skdiffusion._bank.recipe import DEFAULT, FACTS, FISHER
from skdiffusion._bank.settings import Settings
from skdiffusion._bank.views.base import Batch, Learned, TrainingSet, View, blocks_of
from skdiffusion._bank.views.facts import FactsView
from skdiffusion._bank.views.members import Members, Plan
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import check
from skdiffusion._input import bags
from skdiffusion._input.arguments import draw_seed
from skdiffusion._input.faults import learn_cleaning, warn_of_faults
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers
from skdiffusion._training.progress import stage
from skdiffusion.preprocessing._trajectory import (
    fit_front_end,
    front_end_of,
    with_cleaning,
)

MEMBERS = "members"
"""The name of the members among the views."""

_MEMBERS_WEIGHT = 0.25  # beside other views, which see much of the same
_CERTAIN = 20.0  # log odds; no view is believed beyond them
_SHARES_WEIGHT = 0.5  # a ridge's evidence has the shares in it, and the members' not


@stored_as("ensemble")
@dataclass(frozen=True)
class Ensemble:
    """The fitted parts of a bank.

    Attributes
    ----------
    cleaning : Cleaning or None
        What the views share; None where none of them needs it.
    companions : Companions or None
        What stands in for the recipe's members in decoding and online.
    """

    members: Members
    views: dict[str, View]
    calibrator: Calibrator
    cleaning: Cleaning | None
    companions: Companions | None = None
    novelty: Novelty = field(default_factory=Novelty, kw_only=True)

    @classmethod
    def learn(
        cls,
        settings: Settings,
        schema: DataSchema,
        batch: Batch,
        codes: Array,
        groups: Array | None,
        priors: Array,
    ) -> Self:
        """Fit each view, and weigh them by their evidence on held-out sequences."""
        with stage(batch.verbose, "preparation"):
            blank, batch, described = cls._blank(settings, schema, batch, codes, priors)
        if not (settings.sources or settings.learns_sharpness):
            trained = blank._trained(settings, batch, described, codes)
            if not settings.is_discriminative:
                return trained
            members = trained.members.discriminated(described, codes, log(priors))
            return replace(trained, members=members)
        # Without a seed the recipe has that of its member, so a fit repeats itself.
        template = blank.members.plan.template
        seed = getattr(template, "random_state", settings.random_state)
        blocks = blocks_of(batch.data, codes, groups)
        training = TrainingSet(batch, codes, len(priors), blocks, draw_seed(seed))
        # The members hold the interpreter's lock for most of their time, and the other
        # views for little of theirs.
        outcome, others = workers.both(
            lambda: blank._judged(settings, training, described),
            lambda: _other_views(settings, training),
            batch.n_jobs,
        )
        judged, evidence = outcome
        return judged._joined(settings, training, evidence, others, described)

    def with_sharpness(self, sharpness: float | None) -> Self:
        """Return the ensemble whose members have another inverse temperature."""
        return replace(self, members=replace(self.members, sharpness=sharpness))

    def allowing(self, batch: Batch, codes: Array) -> Self:
        """Widen the cleaning's limits for more training data."""
        if (cleaning := self.cleaning) is None:
            return self
        is_new = np.array([density is None for density in self.members.densities])
        for are_new in True, False:
            if (rows := np.flatnonzero(is_new[codes] == are_new)).size:
                data, chosen = bags.sample(batch.data.take(rows), codes[rows])
                cleaning = cleaning.allowing(data, codes[rows][chosen], are_new=are_new)
        front_end = self.members.front_end
        members = replace(
            self.members, front_end=front_end and with_cleaning(front_end, cleaning)
        )
        return replace(self, members=members, cleaning=cleaning)

    def cleaned(self, batch: Batch) -> Batch:
        """Return the batch, ready for the views."""
        if self.cleaning is None:
            return batch
        data = batch.data
        if self.members.front_end is not None:
            data = data.transformed(self.cleaning.clocks.removed)
        return replace(
            batch, data=data, cleaning_result=bags.clean(self.cleaning, data)
        )

    def answers(
        self, question: Callable[[Self, Batch], Array], schema: DataSchema, batch: Batch
    ) -> Array:
        """Clean the sequences and ask for a row for each, wherever the workers are."""
        warn_of_faults(schema, self.cleaning, batch.data)
        if self.members.are_foreign:
            return question(self, self.cleaned(batch))
        ask = partial(self._answer, question, batch.n_jobs)
        return workers.by_rows(ask, batch.data, batch.n_jobs)

    def log_densities(self, batch: Batch) -> Array:
        """Return the members' scores."""
        return self.members.log_densities(self.members.described(batch))

    def logits(self, batch: Batch, priors: Array, shares: Array) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""
        views: dict[str, View] = {MEMBERS: self.members, **self.views}
        n_jobs = batch.n_jobs if len(batch.data) > 1 else 1
        scores = workers.each(
            lambda name: views[name].evidence(batch), [*views], n_jobs
        )
        evidence = dict(zip(views, scores, strict=True))
        return self.calibrator.logits(evidence, priors, shares)

    def score_novelty(self, batch: Batch) -> Array:
        """Return how unlike every class each sequence is."""
        members, described = self.members, self.members.described(batch)
        units = members.plan.units(described.data)
        indicators = (
            self.views[FISHER].evidence(batch) if FISHER in self.views else None
        )
        facts = self.views.get(FACTS)
        return self.novelty.score(
            members.log_densities(described) / units[:, None],
            indicators,
            facts.distances(batch) if isinstance(facts, FactsView) else None,
        )

    def updated(self, batch: Batch, codes: Array, past_weight: float) -> Self:
        """Let each view learn from a batch. Their weights stay."""
        members, views = self.members.updated(batch, codes, past_weight), {}
        companions = self.companions and self.companions.updated(
            self.members, batch, codes, past_weight
        )
        for name, view in self.views.items():
            with stage(batch.verbose, f"{name} view"):
                views[name] = view.updated(batch, codes, past_weight)
        return replace(self, members=members, views=views, companions=companions)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, which `updated` then teaches; see `View`."""
        views = {name: view.widened(is_known) for name, view in self.views.items()}
        companions = self.companions and self.companions.widened(is_known)
        members = self.members.widened(is_known)
        return replace(self, members=members, views=views, companions=companions)

    def _answer(
        self,
        question: Callable[[Self, Batch], Array],
        n_jobs: int | None,
        data: Sequences,
    ) -> Array:
        return question(self, self.cleaned(Batch([], data, n_jobs)))

    @classmethod
    def _blank(
        cls,
        settings: Settings,
        schema: DataSchema,
        batch: Batch,
        codes: Array,
        priors: Array,
    ) -> tuple[Self, Batch, Batch]:
        """Return untrained members, the cleaned batch, and what they will describe."""
        front_end, cleaning, cleaned, data = None, None, None, batch.data
        if settings.is_recipe:
            front_end = clone(DEFAULT.front_end).set_params(dt=settings.dt)
            cleaned = fit_front_end(front_end, schema, data, codes)
            cleaning = front_end_of(front_end).cleaning
            batch = replace(batch, data=data.transformed(cleaning.clocks.removed))
            data = front_end_of(front_end).apply(data, batch.n_jobs, cleaned)
            template = DEFAULT.sized(data, front_end, settings.n_states)
            check(template)
            schema = DataSchema("", data.n_features, None, [], schema.is_table)
        else:
            template = clone(settings.estimator, safe=False)
            if settings.sources:
                sample, rows = bags.sample(data, codes)
                cleaning = learn_cleaning(schema, sample, codes[rows])
                cleaned = bags.clean(cleaning, data)
        if settings.alpha is not None:
            template.alpha = settings.alpha
        if hasattr(template, "random_state"):
            seed = settings.random_state
            template.random_state = draw_seed(
                template.random_state if seed is None else seed
            )
        schema = replace(schema, owner=type(template).__name__)
        plan = Plan.measure(template, schema, data, codes)
        members = Members(
            front_end, [None] * len(priors), plan, settings.initial_sharpness
        )
        return (
            cls(members, {}, LogLinearPool({}), cleaning),
            replace(batch, cleaning_result=cleaned),
            replace(batch, data=data),
        )

    def _trained(
        self, settings: Settings, batch: Batch, described: Batch, codes: Array
    ) -> Self:
        """Fit the members and, in the recipe, their companions."""
        members, companions = self.members.trained(described, codes), None
        if settings.is_recipe:
            companions = Companions.learn(members, batch, codes)
        return replace(self, members=members, companions=companions)

    def _judged(
        self, settings: Settings, training: TrainingSet, described: Batch
    ) -> tuple[Self, Array]:
        """Finish the members; also return their held-out evidence."""
        batch = training.batch
        if settings.is_recipe:
            n_jobs = workers.worthwhile(
                batch.n_jobs, described.data, training.n_classes
            )
            batch, described = (replace(b, n_jobs=n_jobs) for b in (batch, described))
        trained = self._trained(settings, batch, described, training.codes)
        members = trained.members
        judge = members.cross_fitted if settings.is_recipe else members.refitted
        members, evidence = judge(
            replace(training, batch=described),
            discriminative=settings.is_discriminative,
        )
        return replace(trained, members=members), evidence

    def _joined(
        self,
        settings: Settings,
        training: TrainingSet,
        evidence: Array,
        others: dict[str, Learned],
        described: Batch,
    ) -> Self:
        """Add the other views to members that gave some held-out evidence."""
        views = {name: learned.view for name, learned in others.items()}
        held_out = {MEMBERS: evidence} | {
            n: each.held_out for n, each in others.items()
        }
        defaults = {name: settings.sources[name].weight for name in others}
        if others:
            defaults[SHARES] = _SHARES_WEIGHT
        if settings.learns_sharpness:
            defaults[MEMBERS] = _MEMBERS_WEIGHT if others else 1.0
        labels = training.codes, training.batch.data.weights, training.shares
        pool = LogLinearPool(defaults).fitted(held_out, *labels)
        if last := settings.sources.get(FACTS):
            training = replace(training, known=_known(pool, held_out, training.shares))
            with stage(training.batch.verbose, f"{FACTS} view"):
                learned = last.learn(training)
            if learned:
                views[FACTS], held_out[FACTS] = learned
            if learned and learned.held_out.any():
                pool = LogLinearPool(defaults | {FACTS: last.weight}).fitted(
                    held_out, *labels
                )
        # Views that lack a block give weaker evidence than the final ones will.
        caution = 1 - 1 / max(int(training.blocks.max()) + 1, 2)
        weights = {name: caution * weight for name, weight in pool.weights.items()}
        # The members' weight goes into their sharpness, where users can see it.
        sharpness = self.members.sharpness
        sharpness = sharpness and sharpness * weights.pop(MEMBERS, 1.0)
        scores = self.members.per_unit(evidence, described.data)
        novelty = Novelty.learn(scores, held_out.get(FISHER), described.data.weights)
        joined = replace(
            self, views=views, calibrator=LogLinearPool(weights), novelty=novelty
        )
        return joined.with_sharpness(sharpness)


def _known(pool: Calibrator, held_out: dict[str, Array], shares: Array) -> Array:
    """Return the log-likelihood ratios of some views together, which are finite."""
    # NaN marks a sequence that a view did not judge.
    evidence = {name: np.where(np.isnan(x), 0.0, x) for name, x in held_out.items()}
    logits = np.nan_to_num(pool.logits(evidence, np.ones(len(shares)), shares))
    return np.maximum(logits - logits.max(axis=1, keepdims=True), -_CERTAIN)


def _other_views(settings: Settings, training: TrainingSet) -> dict[str, Learned]:
    """Fit the views beside the members, as far as they have something to say."""
    others = {}
    for name, source in settings.sources.items():
        if name == FACTS:
            continue
        with stage(training.batch.verbose, f"{name} view"):
            if (learned := source.learn(training)) is not None:
                others[name] = learned
    return others
