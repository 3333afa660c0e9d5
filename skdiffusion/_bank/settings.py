"""The arguments of a bank: their checks, and what each "auto" means."""

from __future__ import annotations

from dataclasses import dataclass, replace

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skdiffusion._bank.recipe import FISHER, SOURCES
from skdiffusion._bank.views import mmi
from skdiffusion._bank.views.base import Source
from skdiffusion._bank.weights import ClassWeight
from skdiffusion._densities.base.density import BaseDensity, check
from skdiffusion._input.arguments import Seed, check_dt, check_integer, check_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `LikelihoodBankClassifier`, and whether `fit` got `groups`."""

    estimator: BaseEstimator | None
    n_states: int | None
    dt: float | str
    alpha: float | None
    discriminative: bool | str
    fisher: bool | str
    sharpness: float | str | None
    priors: ArrayLike | None
    class_weight: ClassWeight
    random_state: Seed
    n_jobs: int | None
    verbose: int
    has_groups: bool = False

    @property
    def is_recipe(self) -> bool:
        """Whether the bank chooses its own members."""
        return self.estimator is None

    @property
    def is_discriminative(self) -> bool:
        """Whether the members are moved towards telling the classes apart."""
        auto = self.discriminative == "auto"
        return self.is_recipe if auto else bool(self.discriminative)

    @property
    def sources(self) -> dict[str, Source]:
        """The views to learn beside the members."""
        fisher = self.is_recipe if self.fisher == "auto" else self.fisher
        return {
            name: source
            for name, source in SOURCES.items()
            if (fisher if name == FISHER else self.is_recipe)
        }

    @property
    def learns_sharpness(self) -> bool:
        """Whether out-of-fold scores set it, with a prior at `initial_sharpness`."""
        return self.sharpness == "auto" and bool(self.sources or self.has_groups)

    @property
    def initial_sharpness(self) -> float | None:
        """The inverse temperature of the members' scores, before any is learned."""
        if self.sharpness != "auto":
            return None if self.sharpness is None else float(self.sharpness)
        return (
            mmi.SHARPNESS if self.learns_sharpness or self.is_discriminative else None
        )

    def generative(self) -> Settings:
        """Return settings without the discriminative step, at the same sharpness."""
        sharpness = self.sharpness if self.learns_sharpness else self.initial_sharpness
        return replace(self, discriminative=False, sharpness=sharpness)

    def check(self) -> None:
        """Refuse any argument that is wrong whatever the data."""
        check_dt(self.dt)
        if self.n_states is not None:
            check_integer(self.n_states, "n_states", minimum=1)
        if self.alpha is not None:
            check_number(self.alpha, "alpha")
        if self.discriminative not in (True, False, "auto"):
            raise ValueError('discriminative must be True, False or "auto".')
        if self.fisher not in (True, False, "auto"):
            raise ValueError('fisher must be True, False or "auto".')
        if self.sharpness not in (None, "auto"):
            check_number(self.sharpness, "sharpness", positive=True)
        density = self.estimator
        if density is None:
            return
        if not (hasattr(density, "fit") and hasattr(density, "score_samples")):
            raise TypeError(
                f"estimator must have fit and score_samples, and {density!r} does not."
            )
        if self.n_states is not None or self.dt not in ("auto", 1.0):
            raise ValueError(
                "n_states and dt belong to the default recipe. With an estimator, set "
                "them on that."
            )
        if self.alpha is not None and not hasattr(density, "alpha"):
            raise ValueError(f"alpha is set, but {density!r} has none to override.")
        if isinstance(density, BaseDensity):
            check(density)
        elif self.is_discriminative:
            raise ValueError(
                "Discriminative training needs members that are this library's "
                f"densities, and {density!r} is not."
            )
