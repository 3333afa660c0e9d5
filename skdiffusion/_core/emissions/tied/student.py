"""Student's t distributions whose states share a location, a shape or the df."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.student import (
    DF_GRID,
    StudentParams,
    Students,
    Sums,
    interpolated,
)
from skdiffusion._core.emissions.tied.ties import N_ROUNDS, Ties
from skdiffusion._core.model import Statistics
from skdiffusion._core.sequences import Sequences

_LEAST_COUNT = 1e-12  # a parameter with less weight than this keeps its value


@dataclass(frozen=True)
class TiedStudents(Students):
    """`Students`, with `ties` on some of the names that `frozen` takes."""

    ties: Ties = field(kw_only=True)

    @classmethod
    def of(cls, family: Students, names: frozenset[str]) -> TiedStudents:
        """Tie some parameters of a family. Only the shape has a prior to share out."""
        ties = Ties(family.n_states, names)
        family = replace(family, alpha=family.alpha * ties.share("shape"))
        settings = {each.name: getattr(family, each.name) for each in fields(family)}
        return cls(**settings, ties=ties)

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> StudentParams:
        """Put a tied location at the median of all frames, and average the shapes."""
        location, shape, df = super().initialise(data, labels, rng)
        if "location" in self.ties.names:
            location = super().initialise(data, np.minimum(labels, 0), rng).location
        shape = self.ties.averaged("shape", shape)
        return self._equalised(StudentParams(location, shape, df))

    def maximise(self, params: StudentParams, statistics: Statistics) -> StudentParams:
        """Choose the df with the best bound, and then climb that bound."""
        params, sums = self._equalised(params), self._sums(statistics)
        others = replace(self, frozen=self.frozen | (self.ties.names - {"df"}))
        if "df" not in self.frozen:
            params = params._replace(df=others.best_df(params, sums))
            sums = interpolated(sums, params.df[:, None])
        learned = self.ties.names - self.frozen
        mass, totals = sums.mass[..., None], sums.sum[:, 0]
        for _ in range(N_ROUNDS if "location" in learned else 1):
            if "location" in learned:
                location = self.ties.best_centre(
                    "location", params.location, params.shape, mass, totals
                )
                params = params._replace(location=location)
            params = others.climbed(params, sums)
            if "shape" in learned:
                params = params._replace(shape=self._common_shape(params, sums))
        return self._equalised(params)

    def best_df(self, params: StudentParams, sums: Sums) -> Array:
        """Return the df whose bound has the highest top; if tied, whose sum has."""

        def tops(sums: Sums) -> Array:
            return self.ties.averaged("df", self._bound(sums, *self._top(params, sums)))

        # A floor puts kinks in the bounds, so the present df has to be beaten.
        best = DF_GRID.argmax(tops(sums))
        old, new = tops(interpolated(sums, np.column_stack([params.df, best]))).T
        has_frames = self.ties.averaged("df", sums.frames[:, 0]) > _LEAST_COUNT
        return np.where((new > old) & has_frames, best, params.df)

    def climbed(self, params: StudentParams, sums: Sums) -> StudentParams:
        """Update what is not frozen state by state, from the sums under one df."""
        location, shape = self._top(params, sums)
        return StudentParams(location[:, 0], shape[:, 0], params.df)

    def gradient(self, params: StudentParams, statistics: Statistics) -> list[Array]:
        """Add up the gradients of each tied parameter's copies."""
        location, shape, df = super().gradient(params, statistics)
        return [
            self.ties.centre_gradient("location", params.shape, location),
            self.ties.total("shape", shape),
            self.ties.total("df", df),
        ]

    def move(self, params: StudentParams, steps: Iterator[Array]) -> StudentParams:
        """Let all copies take the same step."""
        own_steps = [
            self.ties.centre_step("location", params.shape, next(steps)),
            self.ties.repeated("shape", next(steps)),
            self.ties.repeated("df", next(steps)),
        ]
        return self._equalised(super().move(params, iter(own_steps)))

    def n_parameters(self, params: StudentParams) -> int:
        """Count a tied parameter once."""
        others = replace(self, frozen=self.frozen | self.ties.names)
        return self.ties.count(
            super().n_parameters(params), Students.n_parameters(others, params)
        )

    def _common_shape(self, params: StudentParams, sums: Sums) -> Array:
        scatter, count = (
            self.ties.averaged("shape", each[:, 0])
            for each in self._scatter(sums, params.location[:, None])
        )
        if count.min() <= _LEAST_COUNT:
            return params.shape
        return self._floored(scatter / count[..., None, None])

    def _equalised(self, params: StudentParams) -> StudentParams:
        return StudentParams(*map(self.ties.equalised, params._fields, params))
