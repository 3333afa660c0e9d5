"""Gaussian mixtures whose states share weights, means or covariances.

A tied parameter gets the pseudo-counts of one state. So if all are tied, the states are
the mixture that would be fitted to all frames on its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.emissions.tied.ties import N_ROUNDS, Ties
from skdiffusion._core.model import Statistics, leaf
from skdiffusion._core.numerics.tables import Table
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class TiedMixtures(Mixtures):
    """`Mixtures`, with `ties` on some of the names that `frozen` takes."""

    ties: Ties = field(kw_only=True)

    @classmethod
    def of(cls, family: Mixtures, names: frozenset[str]) -> TiedMixtures:
        """Tie some parameters of a family."""
        if family.covariance_type == "tied":
            names -= {"covariances"}  # they are one matrix already
        settings = {each.name: getattr(family, each.name) for each in fields(family)}
        return cls(**settings, ties=Ties(family.n_states, names))

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> MixtureParams:
        """Find tied means among all frames, so that the states' components agree."""
        if "means" not in self.ties.names or "means" in self.given:
            return super().initialise(data, labels, rng)
        alone = replace(self._untied, n_states=1)
        (common,) = alone.to_attributes(
            alone.initialise(data, np.minimum(labels, 0), rng)
        )
        seeded = replace(self, given=self.given | {"means": common["means"]})
        return seeded.initialise(data, labels, rng)

    def start(self) -> MixtureParams:
        """Return the given values, and the centre of the whole prior for the rest."""
        return self._untied.start()

    def maximise(self, params: MixtureParams, statistics: Statistics) -> MixtureParams:
        """Pool the statistics; tied means and the covariances are found in turn."""
        if "means" not in self.ties.names - self.frozen:
            return self._equalised(super().maximise(params, statistics))
        others = replace(self, frozen=self.frozen | {"means"})
        moments = leaf(statistics, "moments") + self._pseudo_moments
        mass, sums = moments[..., -1:, -1], moments[..., :-1, -1]
        for _ in range(N_ROUNDS):
            means = self.ties.best_centre(
                "means", params.means, params.covariances, mass, sums
            )
            params = others.maximise(replace(params, means=means), statistics)
        return params

    def gradient(self, params: MixtureParams, statistics: Statistics) -> list[Array]:
        """Add up the gradients of each tied parameter's copies."""
        weights, means, noise = super().gradient(params, statistics)
        return [
            self.ties.total("weights", weights),
            self.ties.centre_gradient("means", params.covariances, means),
            self.ties.total(self._type.noise_name, noise),
        ]

    def move(self, params: MixtureParams, steps: Iterator[Array]) -> MixtureParams:
        """Let all copies take the same step."""
        own_steps = [
            self.ties.repeated("weights", next(steps)),
            self.ties.centre_step("means", params.covariances, next(steps)),
            self.ties.repeated(self._type.noise_name, next(steps)),
        ]
        return self._equalised(super().move(params, iter(own_steps)))

    def n_parameters(self, params: MixtureParams) -> int:
        """Count a tied parameter once."""
        others = replace(self._untied, frozen=self.frozen | self.ties.names)
        return self.ties.count(
            self._untied.n_parameters(params), others.n_parameters(params)
        )

    @cached_property
    def _untied(self) -> Mixtures:
        return Mixtures(*(getattr(self, each.name) for each in fields(Mixtures)))

    @property
    def _table(self) -> Table:
        return replace(super()._table, alpha=self.alpha * self.ties.share("weights"))

    @property
    def _prior(self) -> Array:
        prior = super()._prior.copy()
        prior[:, :-1, :-1] *= self.ties.share(self._type.noise_name)
        prior[:, -1, -1] *= self.ties.share("means")
        return prior

    def _counts(self, statistics: Statistics) -> Array:
        return self.ties.averaged("weights", super()._counts(statistics))

    def _scatter(self, moments: Array, means: Array) -> tuple[Array, Array]:
        scatter, count = super()._scatter(moments, means)
        # The covariance's pseudo-counts follow its own share, and not that of the mean.
        counted = 1 + (self._prior - super()._prior)[:, -1, -1]
        due = self.ties.share(self._type.noise_name)
        return scatter, count + self.alpha * (due - counted)

    def _tied(self, scatter: Array, count: Array) -> tuple[Array, Array]:
        name, (scatter, count) = self._type.noise_name, super()._tied(scatter, count)
        return self.ties.averaged(name, scatter), self.ties.averaged(name, count)

    def _equalised(self, params: MixtureParams) -> MixtureParams:
        return self._params(
            self.ties.equalised("weights", params.weights),
            self.ties.equalised("means", params.means),
            self.ties.equalised(self._type.noise_name, params.covariances),
        )
