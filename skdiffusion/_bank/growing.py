"""The bank's methods for classes and symbols that it has not been taught."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from skdiffusion._bank.ensemble import Ensemble
from skdiffusion._bank.views.base import Batch, labelled
from skdiffusion._bank.weights import ClassWeight, ClassWeights
from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitting import check_further, widened, widened_summary
from skdiffusion._input import bags
from skdiffusion._input.forms import SequencesLike
from skdiffusion._input.schema import DataSchema

_KINDS = dict.fromkeys("OU", "text") | dict.fromkeys("iuf", "numbers") | {"b": "bools"}


class NewClassesMixin:
    """Gives a bank `score_novelty` and `add_classes`."""

    if TYPE_CHECKING:
        priors: ArrayLike | None
        classes_: Array
        class_weight: ClassWeight
        _schema: DataSchema

        @property
        def _ensemble(self) -> Ensemble: ...

        def _read(
            self, X: SequencesLike, schema: DataSchema | None = None
        ) -> Batch: ...

        @property
        def _class_weights(self) -> ClassWeights: ...

        def _taught(
            self, ensemble: Ensemble, batch: Batch, codes: Array, past_weight: float
        ) -> Ensemble: ...

        def _warn_if_exhausted(self, labels: Array, stacklevel: int) -> None: ...

        def _keep(
            self, ensemble: Ensemble, weights: ClassWeights, priors: Array
        ) -> None: ...

    def score_novelty(self, X: SequencesLike) -> Array:
        """Return how unlike every known class each sequence is.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Higher where a sequence is like no class, and infinite if none can produce
            it. If `fit` held sequences out, as it does in the recipe, with `fisher` or
            with `groups`, half of those scored above 0 and one in twenty above 1.
            Otherwise, take a threshold from sequences of your own.
        """
        batch, ensemble = self._read(X), self._ensemble
        return ensemble.answers(Ensemble.score_novelty, self._schema, batch)

    def add_classes(
        self, X: SequencesLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn new classes, without the sequences of the known ones.

        Each gets a member, which is fitted generatively, and a place in every view. The
        known members, the front end and the views' weights stay. `class_prior_` follows
        `priors`; if that is an array, first set it to one for all classes, sorted.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            Sequences of new classes only. `partial_fit` takes those of known ones.
        y : array-like of shape (n_sequences,)
            Their labels, of the same type as `classes_`.
        sample_weight : array-like of shape (n_sequences,), default=None
            How much each sequence counts, on the scale of the earlier weights. A class
            whose weights are all zero is left out.

        Returns
        -------
        self : estimator
            With the new labels sorted into `classes_`; or, if an error is raised, as it
            was before.
        """
        check_is_fitted(self)
        ensemble, schema = with_new_symbols(
            self._ensemble, self._schema, X, sample_weight
        )
        batch, new, codes = labelled(self._read(X, schema), y, sample_weight, None)
        classes = _joined(self.classes_, new)
        is_known = np.isin(classes, self.classes_)
        codes = np.flatnonzero(~is_known)[codes]
        weights, batch = self._class_weights.widened(is_known).counted(
            batch, codes, is_recipe=ensemble.members.front_end is not None
        )
        if np.asarray(self.priors).shape == self.classes_.shape:
            raise ValueError(
                "priors has no entries for the new classes. First give it one for "
                f"each of {classes.tolist()}, by set_params(priors=...)."
            )
        priors = weights.priors(classes, self.priors, self.class_weight)
        ensemble = ensemble.widened(is_known)
        members = ensemble.members
        if members.front_end is None and (handles := members.handles):
            check_further(handles[0].blueprint.density, batch.data)
        ensemble = self._taught(ensemble, batch, codes, past_weight=1.0)
        self._warn_if_exhausted(classes[ensemble.members.exhausted], stacklevel=3)
        self.classes_, self._schema = classes, schema
        self._keep(ensemble, weights, priors)
        return self


def with_new_symbols(
    ensemble: Ensemble,
    schema: DataSchema,
    X: SequencesLike,
    sample_weight: ArrayLike | None,
) -> tuple[Ensemble, DataSchema]:
    """Add the symbols of more training data to the alphabets of all members."""
    wider, members = bags.widen(schema, X, sample_weight), ensemble.members
    if wider is schema:
        return ensemble, schema
    plan = members.plan
    if ensemble.views or plan.displacements:
        warnings.warn(
            "X has new symbols, which count as unseen: with fisher or discriminative, "
            "a bank keeps its first alphabet. Fit afresh to tell them apart.",
            UserWarning,
            stacklevel=3,
        )
        return ensemble, schema
    assert plan.schema is not None and plan.summary is not None
    shared = replace(plan.schema, alphabets=wider.alphabets)
    summary = widened_summary(plan.template, shared, plan.summary)
    densities = [
        widened(each, shared) if isinstance(each, BaseDensity) else each
        for each in members.densities
    ]
    plan = replace(plan, schema=shared, summary=summary)
    members = replace(members, densities=densities, plan=plan)
    return replace(ensemble, members=members), wider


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
