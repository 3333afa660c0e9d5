"""What the weights of a bank's sequences mean.

The total weight of a class says how likely it is, and goes into its prior. It does not
say how much is known of the class: two sequences of weight ten are still two. So the
models see each class's weights in a *unit* of its own, in which they count sequences.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._bank.views.base import Batch, content_ranks, spread
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._input.arguments import check_number, check_option, check_probabilities
from skdiffusion._input.targets import as_counts

ClassWeight = Mapping[object, float] | str | None


@dataclass(frozen=True)
class ClassWeights:
    """The weight that each class has had so far.

    Attributes
    ----------
    totals : ndarray of shape (n_classes,)
        As the user gave them.
    units : ndarray of shape (n_classes,)
        The weight that counts as one sequence. The first batch with a class fixes it,
        and until then it is zero.
    """

    totals: Array
    units: Array

    @property
    def shares(self) -> Array:
        """Each class's share of the counts, which the models have learned from."""
        return normalise(self.totals / np.where(self.units > 0, self.units, 1.0))

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes."""
        return type(self)(spread(self.totals, is_known), spread(self.units, is_known))

    def counted(
        self, batch: Batch, codes: Array, past_weight: float = 1.0, *, is_recipe: bool
    ) -> tuple[Self, Batch]:
        """Add a batch's weights, and return it with counts in their place.

        To the recipe, a copy of a recording is nothing new either. A density of the
        user's choice may be of symbols, which do recur, so there whole numbers count.
        """
        weights, n_classes = batch.data.weights, len(self.totals)
        sizes = totals = np.bincount(codes, weights, n_classes)
        if is_recipe:
            distinct = np.unique([codes, content_ranks(batch.data)], axis=1)
            sizes = np.bincount(distinct[0], minlength=n_classes)
        elif (weights % 1).any():
            sizes = np.bincount(codes, minlength=n_classes)
        units = np.where(self.units > 0, self.units, totals / np.maximum(sizes, 1))
        counts = as_counts(weights, units[codes])
        return (
            type(self)(past_weight * self.totals + totals, units),
            replace(batch, data=replace(batch.data, weights=counts)),
        )

    def priors(
        self, classes: Array, priors: ArrayLike | None, class_weight: ClassWeight
    ) -> Array:
        """Return the probability of each class, given the bank's two arguments."""
        if priors is None:
            result = normalise(self.totals)
        elif isinstance(priors, str):
            check_option(priors, "priors", ("uniform",))
            result = normalise(np.ones(len(classes)))
        else:
            result = check_probabilities(priors, "priors", classes.shape)
        if class_weight is None:
            return result
        if not isinstance(class_weight, Mapping):
            check_option(class_weight, "class_weight", ("balanced",))
            return normalise(1.0 * (result > 0))
        labels = classes.tolist()
        unknown = [label for label in class_weight if label not in labels]
        # As in scikit-learn, a fold may lack a class if all of its own have a weight.
        if unknown and not all(label in class_weight for label in labels):
            raise ValueError(f"class_weight names {unknown}, which y lacks.")
        factors = [class_weight.get(label, 1.0) for label in labels]
        for factor in factors:
            check_number(factor, "Each class_weight")
        if not (result @ factors):
            raise ValueError("class_weight is zero for every class.")
        return normalise(result * factors)
