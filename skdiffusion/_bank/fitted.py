"""A fitted bank: its parts, and the answers that they give together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from skdiffusion._bank.calibration import LogLinearPool, Novelty, Pacing
from skdiffusion._bank.followers import Followers
from skdiffusion._bank.views.base import AnyBatch, Batch, View
from skdiffusion._bank.views.facts import FactsView
from skdiffusion._bank.views.members import Companions, Members, Plan
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.cleaning import LENGTH, Cleaning
from skdiffusion._core.features.ends import from_time_zero
from skdiffusion._core.features.front_end import CausalFeatures
from skdiffusion._core.numerics.tables import log, normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity, fitted, traits_of
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._input import bags
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import Monitor, warn_of_faults
from skdiffusion._input.forms import SequencesLike, is_bag
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion._training import workers
from skdiffusion.preprocessing._trajectory import front_end_of

MEMBERS = "members"
"""The name of the members among the views."""

Question = Callable[["FittedBank", Batch], Array]
"""Gives a row for each sequence of a cleaned batch."""

# Each word gets a new filter, and to lay out its members takes as long as to follow it.
_FOLLOWERS: WeakKeyDictionary[Plan, Followers] = WeakKeyDictionary()


@stored_as("bank")
@dataclass(frozen=True, eq=False)
class FittedBank:
    """All that a bank has learned.

    Attributes
    ----------
    classes, priors : ndarray of shape (n_classes,)
        The labels, and the probability of each.
    totals, units : ndarray of shape (n_classes,)
        The summed weight of each class, and the weight that counts as one of its
        sequences. The first batch with a class fixes its unit; until then it is zero.
    cleaning : Cleaning or None
        What the views share; None where none of them needs it.
    has_learned_sharpness : bool
        If so, the members' sharpness no longer follows from the arguments.
    """

    schema: DataSchema
    classes: Array
    priors: Array
    totals: Array
    units: Array
    members: Members
    cleaning: Cleaning | None
    has_learned_sharpness: bool = False
    views: dict[str, View] = field(default_factory=dict)
    calibrator: LogLinearPool = field(default_factory=LogLinearPool)
    novelty: Novelty = field(default_factory=Novelty)
    pacing: Pacing = field(default_factory=Pacing)

    @property
    def shares(self) -> Array:
        """Each class's share of the counts, which the models have learned from."""
        return normalise(self.totals / np.where(self.units > 0, self.units, 1.0))

    @cached_property
    def traits(self) -> Traits:
        """How X is read; arguments that have changed since `fit` do not count."""
        if (front_end := self.members.front_end) is not None:
            return Traits.of_time(front_end.dt)
        return traits_of_member(self.members.plan.template)

    def read(
        self, X: SequencesLike, n_jobs: int | None = None, verbose: int = 0
    ) -> Batch:
        """Validate X as in `fit`."""
        require_reachable(self.members.plan.template, X)
        data = self.schema.read(X, self.traits, takes_bag=True)
        return Batch(X, data, n_jobs, verbose)

    def cleaned(self, batch: AnyBatch) -> AnyBatch:
        """Return the batch, ready for the views."""
        if self.cleaning is None:
            return batch
        cleaned = bags.clean(self.cleaning, batch.data)
        return replace(batch, cleaning_result=cleaned, cleaning=self.cleaning)

    def answers(
        self, question: Question, X: SequencesLike, n_jobs: int | None
    ) -> Array:
        """Read and clean X, and ask a question of it wherever the workers are."""
        batch = self.read(X, n_jobs)
        if self.members.are_foreign:
            rows = self._answer(question, X, n_jobs, batch.data)
        else:
            ask = partial(self._answer, question, [], n_jobs)
            rows = workers.by_rows(ask, batch.data, n_jobs)
        if self.cleaning is None:
            return rows
        answers, faults = np.hsplit(rows, [-self.schema.n_features])
        warn_of_faults(self.schema, faults > 0, batch.data.ids)
        return answers.copy()

    def log_densities(self, batch: Batch) -> Array:
        """Return the members' scores."""
        return self.members.scores(self.members.described(batch), are_densities=True)

    def logits(self, batch: Batch) -> Array:
        """Return the log posteriors, up to a constant for each sequence."""
        views: dict[str, View] = {MEMBERS: self.members, **self.views}
        n_jobs = batch.n_jobs if len(batch.data) > 1 else 1
        scores = workers.each(
            lambda name: views[name].evidence(batch), [*views], n_jobs
        )
        evidence = dict(zip(views, scores, strict=True))
        return self.calibrator.logits(evidence, self.priors, self.shares)

    def log_posteriors(self, logits: Array) -> Array:
        """Normalise in logarithms; where no class is possible, give the priors."""
        hopeless = logits.max(axis=-1, keepdims=True) == -np.inf
        logits = np.where(hopeless, log(self.priors), logits)
        logits -= logits.max(axis=-1, keepdims=True)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

    def score_novelty(self, batch: Batch) -> Array:
        """Return one column: how unlike every class each sequence is."""
        described = self.members.described(batch)
        units = self.members.plan.units(described.data)[:, None]
        fisher, facts = self.views.get("fisher"), self.views.get("facts")
        return self.novelty.score(
            self.members.scores(described) / units,
            fisher.evidence(batch) if fisher else None,
            facts.distances(batch) if isinstance(facts, FactsView) else None,
        )[:, None]

    def _answer(
        self, question: Question, X: SequencesLike, n_jobs: int | None, data: Sequences
    ) -> Array:
        """Append a column of faults for each feature: a worker's warning is lost."""
        batch = self.cleaned(Batch(X, data, n_jobs))
        answer = question(self, batch)
        return np.hstack([answer, batch.cleaned.faults]) if self.cleaning else answer

    # Decoding and the online filter follow the frames with densities that read only the
    # past, and ask the whole bank about pieces of a recording.

    @cached_property
    def causal(self) -> Members:
        """The members, or any companions that stand in for them."""
        if isinstance(companions := self.views.get("companions"), Companions):
            return companions.members
        if self.members.front_end and not self.members.front_end.causal:
            raise ValueError(
                "This default bank was stored in format 1, so it lacks the companion "
                "HMMs that decode and online_filter need: its members read features "
                "of a whole sequence. Fit it again."
            )
        if self.members.are_foreign:
            raise TypeError(
                "decode and online_filter need members that are this library's "
                f"densities, and {self.members.plan.template!r} is not."
            )
        return self.members

    @cached_property
    def causal_handles(self) -> dict[int, Handle]:
        """The causal density of each class that is possible."""
        return {
            code: fitted(density)
            for code, density in enumerate(self.causal.densities)
            if isinstance(density, BaseDensity) and self.priors[code] > 0
        }

    @cached_property
    def followers(self) -> Followers:
        """The same, ready to follow a sequence."""
        latest, handles = _FOLLOWERS.get(self.causal.plan), self.causal_handles
        if latest is None or latest.handles != handles:
            has_features = self.causal_features is not None
            latest = Followers(handles, self.causal.densities, has_features)
            _FOLLOWERS[self.causal.plan] = latest
        return latest

    def snapshot(self) -> FittedBank:
        """Return the bank for an online filter, apart from what a user can edit."""
        is_own = self.causal is self.members
        densities = self.followers.densities if is_own else self.members.densities
        members = replace(self.members, densities=list(densities))
        result = replace(self, priors=self.priors.copy(), members=members)
        vars(result).update(
            causal_handles=self.causal_handles, followers=self.followers
        )
        return result

    @property
    def causal_summary(self) -> Summary:
        """The scale and the mean length of what those densities describe."""
        assert self.causal.plan.summary is not None
        return self.causal.plan.summary

    @cached_property
    def causal_features(self) -> CausalFeatures | None:
        """What they read in the recipe. Members of the user's choice read X."""
        if isinstance(companions := self.views.get("companions"), Companions):
            return companions.features
        front_end = self.causal.front_end
        return front_end and front_end_of(front_end).causal

    @property
    def block_size(self) -> int:
        """How many frames of X make one of theirs."""
        return self.causal_features.block_size if self.causal_features else 1

    def causal_frames(self, data: Sequences) -> Sequences:
        """Return what their models take."""
        data = self.causal_features.apply(data) if self.causal_features else data
        return next(iter(self.causal_handles.values())).separate(data)

    def monitor(self) -> Monitor | None:
        """Return what finds broken sensors; members of the user's choice take all."""
        if self.cleaning is None or self.causal_features is None:
            return None
        return Monitor.start(self.cleaning.clocks, self.cleaning.sensors)

    def classify_pieces(
        self, pieces: Sequences, n_jobs: int | None = None, *, has_ended: bool = True
    ) -> Array:
        """Return the log posteriors, taking each piece as a whole sequence.

        The length of one that has not ended is no evidence.
        """
        batch = self.cleaned(Batch([], from_time_zero(pieces), n_jobs))
        if self.cleaning and not has_ended:
            batch.cleaned.facts[:, LENGTH] = np.nan
        return self.log_posteriors(self.logits(batch))


def traits_of_member(density: object) -> Traits:
    """Return how a density reads X, which may be one of another library."""
    return traits_of(density) if isinstance(density, BaseDensity) else Traits()


def require_reachable(density: object, X: SequencesLike) -> None:
    """Refuse a Dask bag for members that would need it in this process."""
    if is_bag(X) and not isinstance(density, BaseDensity | None):
        raise TypeError(
            "A Dask bag needs members that are this library's densities, and "
            f"{density!r} is not. Pass X.compute()."
        )
