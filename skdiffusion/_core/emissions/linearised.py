"""The steps of switching diffusions from a frame that is known only as a Gaussian.

A linear network takes it to a Gaussian, and a logistic one is linearised; see
`sde.transitions`. Values are standardised by the data's `Summary`. With lags, a frame
stands for itself and the earlier ones, side by side: the companion form.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import Heterogeneous
from skdiffusion._core.emissions.switching import DiffusionParams, Diffusions
from skdiffusion._core.model import Family, stack
from skdiffusion._core.numerics.gaussian import outer, transpose
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.sde.step import StepParams, in_steps
from skdiffusion._core.sde.transitions import linearise_each, linearising_room, tabulate
from skdiffusion._core.summary import Summary

_COPY_VARIANCE = 1e-10  # keeps the covariance of copies of known entries invertible


class Gaussians(NamedTuple):
    """Means of shape (..., n_features), and their covariance matrices."""

    mean: Array
    covariance: Array

    def at(self, *index: Array | slice) -> Gaussians:
        """Index the leading axes."""
        return Gaussians(self.mean[index], self.covariance[index])


@dataclass(frozen=True)
class Linearised:
    """The networks of all states, in the families that hold them."""

    parts: list[tuple[Diffusions, DiffusionParams]]

    @classmethod
    def of(cls, family: Family[Any], params: Any) -> Linearised | None:
        """Return the networks, or None unless every state is one."""
        parts = [(family, params)]
        if isinstance(family, Heterogeneous):
            parts = list(zip(family.families, params, strict=True))
        networks = [(part, own) for part, own in parts if isinstance(part, Diffusions)]
        return cls(networks) if len(networks) == len(parts) else None

    @cached_property
    def summary(self) -> Summary:
        """What standardises the values."""
        summary = self.parts[0][0].settings.summary
        center, scale = np.tile([summary.center, summary.scale], self.n_lags)
        return summary._replace(center=center, scale=scale)

    @cached_property
    def n_lags(self) -> int:
        """The most frames that any state reads."""
        return max(family.n_lags for family, _ in self.parts)

    def first(self) -> Gaussians:
        """Return each state's Gaussian of first frames."""
        states = [s for family, own in self.parts for s in family.to_attributes(own)]
        mean, covariance = (
            stack(states, "initial_mean"),
            stack(states, "initial_covariance"),
        )
        d, size = mean.shape[1], len(self.summary.scale)
        center, scale = self.summary.center[:d], self.summary.scale[:d]
        first = Gaussians(
            np.zeros((len(mean), size)), np.tile(np.eye(size), (len(mean), 1, 1))
        )
        first.mean[:, :d] = (mean - center) / scale
        first.covariance[:, :d, :d] = covariance / outer(scale, scale)
        return first

    def step(
        self,
        states: Array,
        before: Gaussians,
        inputs: Array | None,
        elapsed: Array,
        positions: Array,
    ) -> tuple[Gaussians, Array]:
        """Return the next frame, and its covariance with the frame before.

        The means have the shape (n, len(states), n_features); `inputs`, `elapsed` and
        the `positions` of the next frames have n rows.
        """
        mean, covariance = map(np.empty_like, before)
        cross, first = np.empty_like(covariance), 0
        for family, params in self.parts:
            own = (first <= states) & (states < first + family.n_states)
            (mean[:, own], covariance[:, own]), cross[:, own] = _step(
                params,
                states[own] - first,
                before.at(slice(None), own),
                inputs,
                elapsed,
            )
            if family.n_lags > 1 and (positions < family.n_lags).any():
                d, opening = family.settings.form.n_units, self.first().at(states[own])
                rows, columns = np.ix_(positions < family.n_lags, own)
                mean[rows, columns, :d] = opening.mean[:, :d]
                cross[rows, columns, :d] = 0.0
                covariance[rows, columns, d:, :d] = 0.0
                covariance[rows, columns, :d] = opening.covariance[:, :d]
            first += family.n_states
        return Gaussians(mean, covariance), cross


def _step(
    params: DiffusionParams,
    states: Array,
    before: Gaussians,
    inputs: Array | None,
    elapsed: Array,
) -> tuple[Gaussians, Array]:
    """Step the networks of one family; the results have its `states` as second axis."""
    form, summary = params.settings.form, params.settings.summary
    n, size = form.n_units, before.mean.shape[-1]
    # To the network's own units, which differ if it does not standardise.
    shift = np.resize(form.standardise(summary.center), size)
    unit = np.resize(summary.scale / form.scale, size)
    x, covariance = shift + unit * before.mean, before.covariance * outer(unit, unit)

    chosen = StepParams(*(values[states] for values in params.step))
    *tables, projections = tabulate(form, chosen, in_steps(elapsed, summary.step), size)
    matrices, noises, weights, currents = (plain(t.swapaxes(0, 1)) for t in tables)
    drives = plain(apply(currents, form.standardise_inputs(inputs, len(x))[:, None]))
    if not form.is_linear:
        linearise_each(
            _flat(weights),
            projections,
            np.zeros(_flat(x).shape),
            (_flat(x), _flat(covariance)),
            (_flat(matrices), _flat(drives), _flat(noises)),
            linearising_room(projections),
        )
    cross = matrices @ covariance
    covariance = cross @ transpose(matrices) + noises
    covariance[..., n:, n:] += _COPY_VARIANCE * np.diag(unit[n:] ** 2)
    mean = apply(matrices, x) + drives
    after = Gaussians((mean - shift) / unit, covariance / outer(unit, unit))
    return after, cross / outer(unit, unit)


def _flat(values: Array) -> Array:
    """Join the first two axes; of a contiguous array, the result is a view."""
    return plain(values).reshape(-1, *values.shape[2:])


def apply(matrices: Array, vectors: Array) -> Array:
    """Multiply stacked matrices and vectors."""
    return (matrices @ vectors[..., None])[..., 0]
