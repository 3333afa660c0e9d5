"""The arguments of a bank, and the recipe that fills in each None and "auto".

The recipe is made of public parts. `doc/accuracy.md` has the evidence for them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skdiffusion._bank.views import facts, fisher, measurements, mmi
from skdiffusion._bank.views.base import Learned, TrainingSet
from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.density import BaseDensity, check
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.mixture import DiagonalGMMDensity, GMMDensity
from skdiffusion._densities.network import DiffusionNetworkDensity
from skdiffusion._input.arguments import (
    Seed,
    check_dt,
    check_integer,
    check_number,
    check_option,
    check_probabilities,
)
from skdiffusion._persistence import StoredEstimator
from skdiffusion.preprocessing import TrajectoryFeatures

_MOST_CORRELATED = 40  # features; time and size grow as the square of their number
_MOST_CLOCKED = 500  # features; a clock's basis has the square of their number
_WIDE_STATES = 6
_TOL_PER_FEATURE = 0.002


class Source(NamedTuple):
    """A kind of view.

    Attributes
    ----------
    learn : callable
        Fits the view, or returns None if it has nothing to say on such data.
    weight : float
        What usually makes a logit of its evidence.
    is_residual : bool
        Whether it is learned after the others, from what they leave open.
    """

    learn: Callable[[TrainingSet], Learned | None]
    weight: float
    is_residual: bool = False


SOURCES = {
    "fisher": Source(fisher.learn, 8.0),
    "measurements": Source(measurements.learn, 1.0),
    "facts": Source(facts.learn, 1.0, is_residual=True),
}
"""The views beside the members. Their names are part of the stored state."""


@dataclass(repr=False, eq=False)
class Arguments(StoredEstimator):
    """The constructor of `LikelihoodBankClassifier`, which describes each argument."""

    estimator: BaseEstimator | None = None
    _: KW_ONLY
    n_states: int | None = None
    dt: float | str = "auto"
    alpha: float | None = None
    discriminative: bool | str = "auto"
    fisher: bool | str = "auto"
    sharpness: float | str | None = "auto"
    priors: ArrayLike | None = None
    class_weight: Mapping[object, float] | str | None = None
    random_state: Seed = None
    n_jobs: int | None = None
    verbose: int = 0


class Choices(NamedTuple):
    """What the arguments that may be "auto" come to.

    Attributes
    ----------
    sharpness : float or None
        The inverse temperature of the members' scores; if out-of-fold scores are to set
        it, the centre of its prior.
    """

    sources: dict[str, Source]
    discriminative: bool
    sharpness: float | None
    learns_sharpness: bool


def resolve(bank: Arguments, *, has_groups: bool = False) -> Choices:
    """Replace each "auto" by what it means."""
    is_recipe = bank.estimator is None
    has_fisher = is_recipe if bank.fisher == "auto" else bool(bank.fisher)
    discriminative = bank.discriminative != "auto" and bool(bank.discriminative)
    sources = {
        name: source
        for name, source in SOURCES.items()
        if (has_fisher if name == "fisher" else is_recipe)
    }
    if bank.sharpness != "auto":
        sharpness = None if bank.sharpness is None else float(bank.sharpness)
        return Choices(sources, discriminative, sharpness, learns_sharpness=False)
    learns_sharpness = bool(sources or has_groups)
    sharpness = mmi.SHARPNESS if learns_sharpness or discriminative else None
    return Choices(sources, discriminative, sharpness, learns_sharpness)


def sized_member(
    data: Sequences, front_end: TrajectoryFeatures, n_states: int | None
) -> BaseDensity:
    """Return a density that suits `data`, which is the front end's output."""
    aligned, n_features = bool(front_end.aligned_), data.n_features
    if n_states is None and n_features <= _MOST_CLOCKED:
        return DiffusionNetworkDensity(clock=aligned or "cyclic", random_state=0)
    emission = GMMDensity if n_features <= _MOST_CORRELATED else DiagonalGMMDensity
    return HMMDensity(
        n_states or _WIDE_STATES,
        emission=emission(prior_type="pooled"),
        topology="left-to-right" if aligned else "ergodic",
        init="linear" if aligned else "kmeans",
        solver="viterbi",
        max_iter=100,
        tol=_TOL_PER_FEATURE * n_features,
        random_state=0,
    )


def class_priors(bank: Arguments, classes: Array, totals: Array) -> Array:
    """Return the probability of each class, whose summed weights are `totals`."""
    priors, class_weight = bank.priors, bank.class_weight
    if priors is None:
        result = normalise(totals)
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


def check_arguments(bank: Arguments) -> None:
    """Refuse any argument that is wrong whatever the data."""
    check_dt(bank.dt)
    if bank.n_states is not None:
        check_integer(bank.n_states, "n_states", minimum=1)
    if bank.alpha is not None:
        check_number(bank.alpha, "alpha")
    if bank.discriminative not in (True, False, "auto"):
        raise ValueError('discriminative must be True, False or "auto".')
    if bank.fisher not in (True, False, "auto"):
        raise ValueError('fisher must be True, False or "auto".')
    if bank.sharpness not in (None, "auto"):
        check_number(bank.sharpness, "sharpness", positive=True)
    density = bank.estimator
    if density is None:
        return
    if not (hasattr(density, "fit") and hasattr(density, "score_samples")):
        raise TypeError(
            f"estimator must have fit and score_samples, and {density!r} does not."
        )
    if bank.n_states is not None or bank.dt not in ("auto", 1.0):
        raise ValueError(
            "n_states and dt belong to the default recipe. With an estimator, set "
            "them on that."
        )
    if bank.alpha is not None and not hasattr(density, "alpha"):
        raise ValueError(f"alpha is set, but {density!r} has none to override.")
    if isinstance(density, BaseDensity):
        check(density)
    elif resolve(bank).discriminative:
        raise ValueError(
            "Discriminative training needs members that are this library's "
            f"densities, and {density!r} is not."
        )
