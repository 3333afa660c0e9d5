"""Fitting a bank: afresh, on more data, and on new classes.

Each function returns a new `FittedBank` or raises, so a failure changes nothing.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from skdiffusion._bank.ensemble import Ensemble
from skdiffusion._bank.live.reader import Reader
from skdiffusion._bank.settings import Settings
from skdiffusion._bank.views.base import Batch, check_groups, labelled
from skdiffusion._bank.weights import ClassWeights
from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.density import (
    BaseDensity,
    traits_of,
    widened,
    widened_summary,
)
from skdiffusion._input.columns import Traits
from skdiffusion._input.faults import warn_of_faults
from skdiffusion._input.forms import SequencesLike, is_bag
from skdiffusion._input.schema import DataSchema
from skdiffusion.preprocessing._trajectory import front_end_of

_KINDS = dict.fromkeys("OU", "text") | dict.fromkeys("iuf", "numbers") | {"b": "bools"}


class FittedBank(NamedTuple):
    """All that a bank has learned.

    Attributes
    ----------
    classes, priors : ndarray of shape (n_classes,)
        The labels, and the probability of each.
    has_learned_sharpness : bool
        If so, the members' sharpness no longer follows from the arguments.
    """

    schema: DataSchema
    classes: Array
    priors: Array
    weights: ClassWeights
    ensemble: Ensemble
    has_learned_sharpness: bool

    def read(
        self, X: SequencesLike, n_jobs: int | None = None, verbose: int = 0
    ) -> Batch:
        """Validate X as in `fit`; arguments that have changed since do not count."""
        front_end, template = (
            self.ensemble.members.front_end,
            self.ensemble.members.plan.template,
        )
        traits = (
            _traits(template) if front_end is None else Traits.of_time(front_end.dt)
        )
        _require_reachable(template, X)
        data = self.schema.read(X, traits, takes_bag=True)
        return Batch(X, data, n_jobs, verbose)

    def answers(
        self,
        question: Callable[[Ensemble, Batch], Array],
        X: SequencesLike,
        n_jobs: int | None,
    ) -> Array:
        """Read X, and ask the ensemble for a row for each sequence."""
        return self.ensemble.answers(question, self.schema, self.read(X, n_jobs))

    def reader(self) -> Reader:
        """Return what decoding and the online filter work with."""
        return Reader(self.ensemble, self.priors, self.weights.shares)


def start(
    owner: object,
    settings: Settings,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> FittedBank:
    """Fit afresh; messages name the estimator `owner`."""
    density = settings.estimator
    traits = Traits.of_time(settings.dt) if density is None else _traits(density)
    _require_reachable(density, X)
    schema, data = DataSchema.learn(
        owner, X, traits, y=y, sample_weight=sample_weight, takes_bag=True
    )
    batch = Batch(X, data, settings.n_jobs, settings.verbose)
    batch, classes, codes = labelled(batch, y, sample_weight, classes)
    if groups is not None:
        groups = check_groups(groups, data)[batch.data.ids]
    blank = ClassWeights(*np.zeros((2, len(classes))))
    weights, batch = blank.counted(batch, codes, is_recipe=settings.is_recipe)
    priors = weights.priors(classes, settings.priors, settings.class_weight)
    ensemble = Ensemble.learn(settings, schema, batch, codes, groups, priors)
    _warn_if_exhausted(ensemble, classes, stacklevel=4)
    return FittedBank(
        schema, classes, priors, weights, ensemble, settings.learns_sharpness
    )


def go_on(
    bank: FittedBank,
    settings: Settings,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    past_weight: float,
) -> FittedBank:
    """Learn from one more batch of known classes."""
    bank = _with_new_symbols(bank, X, sample_weight)
    batch = bank.read(X, settings.n_jobs, settings.verbose)
    batch, _, codes = labelled(batch, y, sample_weight, bank.classes)
    bank = _update(bank, settings, batch, codes, past_weight)
    if settings.sharpness == "auto" and bank.has_learned_sharpness:
        return bank
    return bank._replace(
        ensemble=bank.ensemble.with_sharpness(settings.initial_sharpness)
    )


def add_classes(
    bank: FittedBank,
    settings: Settings,
    X: SequencesLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
) -> FittedBank:
    """Learn from a batch of new classes, and sort them in."""
    bank = _with_new_symbols(bank, X, sample_weight)
    batch = bank.read(X, settings.n_jobs, settings.verbose)
    batch, new, codes = labelled(batch, y, sample_weight, None)
    classes = _joined(bank.classes, new)
    if np.asarray(settings.priors).shape == bank.classes.shape:
        raise ValueError(
            "priors has no entries for the new classes. First give it one for "
            f"each of {classes.tolist()}, by set_params(priors=...)."
        )
    members = bank.ensemble.members
    if members.front_end is None and (handles := members.handles):
        handles[0].check_further(batch.data)
    is_known = np.isin(classes, bank.classes)
    bank = bank._replace(
        classes=classes,
        weights=bank.weights.widened(is_known),
        ensemble=bank.ensemble.widened(is_known),
    )
    return _update(bank, settings, batch, np.flatnonzero(~is_known)[codes], 1.0)


def _update(
    bank: FittedBank, settings: Settings, batch: Batch, codes: Array, past_weight: float
) -> FittedBank:
    """Teach every view a batch; raise if a column that was constant in `fit` varies."""
    front_end = bank.ensemble.members.front_end
    weights, batch = bank.weights.counted(
        batch, codes, past_weight, is_recipe=front_end is not None
    )
    priors = weights.priors(bank.classes, settings.priors, settings.class_weight)
    if front_end is not None:
        moved = np.any(batch.data.map_parts(front_end_of(front_end).has_moved), axis=0)
        bank.schema.require_constant(moved, range(len(moved)))
    ensemble = bank.ensemble.allowing(batch, codes)
    warn_of_faults(bank.schema, ensemble.cleaning, batch.data)
    ensemble = ensemble.updated(ensemble.cleaned(batch), codes, past_weight)
    _warn_if_exhausted(ensemble, bank.classes, stacklevel=5)
    return bank._replace(priors=priors, weights=weights, ensemble=ensemble)


def _with_new_symbols(
    bank: FittedBank, X: SequencesLike, sample_weight: ArrayLike | None
) -> FittedBank:
    """Add the symbols of more training data to the alphabets of all members."""
    ensemble, members = bank.ensemble, bank.ensemble.members
    wider = bank.schema.widened(X, sample_weight)
    if wider is bank.schema:
        return bank
    plan = members.plan
    if ensemble.views or plan.displacements:
        warnings.warn(
            "X has new symbols, which count as unseen: with fisher or discriminative, "
            "a bank keeps its first alphabet. Fit afresh to tell them apart.",
            UserWarning,
            stacklevel=4,
        )
        return bank
    assert plan.schema is not None and plan.summary is not None
    shared = replace(plan.schema, alphabets=wider.alphabets)
    summary = widened_summary(plan.template, shared, plan.summary)
    densities = [
        widened(each, shared) if isinstance(each, BaseDensity) else each
        for each in members.densities
    ]
    plan = replace(plan, schema=shared, summary=summary)
    members = replace(members, densities=densities, plan=plan)
    return bank._replace(schema=wider, ensemble=replace(ensemble, members=members))


def _joined(known: Array, new: Array) -> Array:
    """Return all labels, sorted; refuse new ones that do not go with those known."""
    old_kind, new_kind = (_KINDS.get(x.dtype.kind, str(x.dtype)) for x in (known, new))
    if old_kind != new_kind:
        raise ValueError(
            f"The labels in y are {new_kind}, but those in classes_ are {old_kind}."
        )
    if repeated := np.intersect1d(known, new).tolist():
        raise ValueError(
            f"The classes {repeated} are already known. add_classes takes only new "
            "ones; partial_fit learns more about the others."
        )
    if known.dtype.kind in "iu" and np.result_type(known, new).kind == "f":
        known, new = known.astype(int), new.astype(int)  # labels are whole numbers
    return np.union1d(known, new)


def _warn_if_exhausted(ensemble: Ensemble, classes: Array, stacklevel: int) -> None:
    members = ensemble.members
    if members.exhausted:
        warnings.warn(
            f"The densities of the classes {classes[members.exhausted].tolist()} did "
            "not converge." + " Raise max_iter or tol." * (members.front_end is None),
            ConvergenceWarning,
            stacklevel=stacklevel,
        )


def _require_reachable(density: object, X: SequencesLike) -> None:
    if is_bag(X) and not isinstance(density, BaseDensity | None):
        raise TypeError(
            "A Dask bag needs members that are this library's densities, and "
            f"{density!r} is not. Pass X.compute()."
        )


def _traits(density: object) -> Traits:
    return traits_of(density) if isinstance(density, BaseDensity) else Traits()
