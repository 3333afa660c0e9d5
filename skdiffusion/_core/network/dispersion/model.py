"""The diffusion network whose dispersion depends on the state, as a `Model`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes, Statistics, add, branch
from skdiffusion._core.network.dispersion.curves import (
    N_COEFFICIENTS,
    CurveLearner,
    Curves,
)
from skdiffusion._core.network.dispersion.paths import curves_of
from skdiffusion._core.network.dispersion.step import WeightedStepLearner, unit_pairs
from skdiffusion._core.network.exact import ExactInference
from skdiffusion._core.network.inference import Inference, MonteCarlo
from skdiffusion._core.network.model import Network
from skdiffusion._core.network.params import NetworkParams, NetworkParts
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.network.start import START_FRAMES
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences

_START_FRAMES = 20_000  # enough for curves that training goes on to refine
_START_ITERATIONS = 6  # of EM, so that every solver starts near the right curves
_COPIES = 4.0  # of the statistics that are alive while they are added
_IRREGULAR_NODES = 30  # about, in the lattice of gaps


@dataclass(frozen=True)
class StateDispersionNetwork(Network):
    """A `Network` with `Curves`."""

    def inference(self, data: Sequences | None) -> Inference:
        """Follow the one possible path, or particles: no step is linear-Gaussian."""
        monte_carlo = MonteCarlo(
            self.n_particles, self.n_tracking_particles, self.resample, self.seed
        )
        exact = ExactInference(self.settings, monte_carlo)
        if exact.applies(data):
            return exact
        return ParticleInference(self.settings, monte_carlo)

    def initialise(self, data: Sequences, rng: np.random.Generator) -> NetworkParams:
        """Start as under constant noise, and let the curves take shape."""
        self._require_room(data)
        curves = self._curves.start(data.thin(START_FRAMES))
        params = replace(super().initialise(data, rng), curves=curves)
        chunks = self.chunks(data.thin(_START_FRAMES))
        for draw in range(_START_ITERATIONS):
            statistics = Statistics()
            for chunk in chunks:
                statistics = add(statistics, self.expect(params, chunk, draw)[1])
            params = self._maximise_step(params, statistics, self._starting_step)
        return replace(params, step=self.settings.with_given(params.step))

    def maximise(self, params: NetworkParams, statistics: Statistics) -> NetworkParams:
        """Update the first values, the step given the curves, and then the curves."""
        first, hidden = self._parts.first, self._parts.hidden
        return replace(
            self._maximise_step(params, statistics, self._step),
            first=first.maximise(params.first, branch(statistics, "first")),
            hidden=hidden.maximise(params.hidden, branch(statistics, "hidden")),
        )

    def log_prior(self, params: NetworkParams) -> float:
        """Add the log prior of the curves."""
        return super().log_prior(params) + self._curves.log_prior(curves_of(params))

    def gradient(self, params: NetworkParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the curves last."""
        curves = self._curves.gradient(curves_of(params), branch(statistics, "curves"))
        return super().gradient(params, statistics) + curves

    def move(self, params: NetworkParams, steps: Iterator[Array]) -> NetworkParams:
        """Step along the coordinates of `gradient`."""
        moved = super().move(params, steps)
        return replace(moved, curves=self._curves.move(curves_of(params), steps))

    def n_parameters(self, params: NetworkParams) -> int:
        """Count the coefficients of the curves too."""
        return super().n_parameters(params) + self._curves.n_parameters()

    def to_attributes(self, params: NetworkParams) -> Attributes:
        """Express the network in the data's units."""
        form, (knots, values) = self.settings.form, curves_of(params)
        d = form.n_observed
        return super().to_attributes(params) | {
            "dispersion_knots": form.center[:d, None] + form.scale[:d, None] * knots,
            "dispersion_curves": values,
        }

    def from_attributes(self, attributes: Attributes) -> NetworkParams:
        """Invert `to_attributes`."""
        knots = self.settings.form.standardise(attributes["dispersion_knots"].T).T
        curves = Curves(knots, attributes["dispersion_curves"])
        return replace(super().from_attributes(attributes), curves=curves)

    @cached_property
    def _curves(self) -> CurveLearner:
        return CurveLearner(self.settings)

    @cached_property
    def _step(self) -> WeightedStepLearner:
        return WeightedStepLearner.of(self.settings)

    @cached_property
    def _starting_step(self) -> WeightedStepLearner:
        """The step, with the start values that were given held."""
        held = self.settings.frozen | self.settings.given.keys()
        return replace(self._step, free=self.settings.holding(frozenset(held)).free)

    @cached_property
    def _parts(self) -> NetworkParts:
        return NetworkParts.of(self.settings)._replace(step=self._step)

    def _maximise_step(
        self,
        params: NetworkParams,
        statistics: Statistics,
        learner: WeightedStepLearner,
    ) -> NetworkParams:
        d = self.settings.form.n_observed
        step = learner.maximise(params.step, branch(statistics, "step"))
        curves, rise = self._curves.maximise(
            curves_of(params),
            branch(statistics, "curves"),
            step.noise[0, :d, :d],
            learner.level_prior(step),
        )
        return replace(params, step=learner.raised(step, rise), curves=curves)

    def _require_room(self, data: Sequences) -> None:
        form, n_pairs = self.settings.form, len(unit_pairs(self.settings)[0])
        n_nodes = 1 if data.times is None else _IRREGULAR_NODES
        n_values = n_nodes * n_pairs * form.row_size**2
        n_values += (N_COEFFICIENTS * form.n_observed) ** 2
        require_memory(
            _COPIES * n_values, f"state_dispersion=True on {form.n_observed} features"
        )
