"""A network's parameters, and the parts that learn them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.emissions.switching import (
    first_frame_family,
    first_frame_to_attributes,
)
from skdiffusion._core.network.dispersion.curves import Curves
from skdiffusion._core.network.law import (
    Law,
    RegularStep,
    hidden_information,
    regular_step,
)
from skdiffusion._core.network.measurement import MeasurementLearner
from skdiffusion._core.numerics.gaussian import outer
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import StepParams


class NetworkParts(NamedTuple):
    """What learns each of the fields of `NetworkParams`."""

    first: Mixtures
    hidden: Mixtures
    step: StepLearner
    measurement: MeasurementLearner

    @classmethod
    def of(cls, settings: NetworkSettings) -> NetworkParts:
        """Build the parts of one network."""
        first = first_frame_family(settings, 1)
        hidden = _hidden_start_family(settings)
        return cls(first, hidden, settings.learner, MeasurementLearner(settings))


@dataclass(frozen=True, eq=False)
class NetworkParams:
    """The first frame, the hidden units' first value, the step, and measurement noise.

    `settings` and `parts` are those of the network that the numbers belong to. There
    are `curves` where the dispersion depends on the state.
    """

    first: MixtureParams
    hidden: MixtureParams
    step: StepParams
    measurement: Array
    settings: NetworkSettings = field(repr=False)
    parts: NetworkParts = field(repr=False)
    curves: Curves | None = None

    @cached_property
    def law(self) -> Law:
        """The network as compiled loops read it."""
        form, step = self.settings.form, self.step
        n, d = form.n_units, form.n_observed
        first = first_frame_to_attributes(self.parts.first.to_attributes(self.first)[0])
        covariance = np.zeros((n, n))
        covariance[:d, :d] = first["initial_covariance"]
        covariance /= outer(form.scale, form.scale)
        if not self.settings.has_exact_start:
            covariance[d:, d:] = np.diag(self.hidden.covariances.ravel())
        return Law(
            step.rates[0].copy(),
            step.drive[0, :, :n].copy(),
            step.noise[0] * ~form.quiet,
            np.append(form.standardise(first["initial_mean"]), self.hidden.means),
            covariance,
            form.is_linear,
            form.offset,
            form.gain,
            self.measurement.copy(),
            *map(plain, self.curves or ()),
        )

    @cached_property
    def regular_step(self) -> RegularStep:
        """The same, prepared for complete frames at regular times."""
        return regular_step(self.settings.form, self.law, self.step.drive[0])

    @cached_property
    def hidden_information(self) -> float:
        """What a frame tells of the hidden units, in nats."""
        return hidden_information(self.law)


def _hidden_start_family(settings: NetworkSettings) -> Mixtures:
    """Return the family of the hidden units' first value.

    An exact start is stored with unit variance, which sets the size of its
    gradient steps. Only back-propagation can move it.
    """
    scale = settings.form.scale[settings.form.n_observed :]
    std = scale if settings.has_exact_start else settings.given.get("hidden_std", scale)
    mean = settings.given.get("hidden_mean", np.zeros(settings.n_hidden))
    stuck = settings.has_exact_start and not settings.is_quiet
    held = {
        "means": stuck or "hidden_mean" in settings.frozen,
        "variances": settings.has_exact_start or "hidden_std" in settings.frozen,
    }
    return Mixtures(
        1,
        1,
        np.zeros(settings.n_hidden),
        scale,
        np.ones(settings.n_hidden, dtype=bool),
        "diag",
        0.0 if all(held.values()) else settings.alpha,
        given={"means": mean[None], "variances": std[None] ** 2},
        frozen=frozenset(name for name in held if held[name]),
    )
