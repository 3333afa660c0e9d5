"""The steps of switching diffusions from a frame that is known only as a Gaussian.

A linear network takes it to a Gaussian. A logistic activation is replaced by its
regression on the unit's value under that Gaussian, and what the regression leaves joins
the noise (statistical linearisation). Values are standardised by the data's `Summary`.

With lags, a frame stands for itself and the earlier ones, side by side: the companion
form. A step copies them along.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.composite import Heterogeneous
from skdiffusion._core.emissions.switching import DiffusionParams, Diffusions
from skdiffusion._core.model import Family, stack
from skdiffusion._core.numerics.gaussian import diagonal, outer, transpose
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import gap_factors, in_steps
from skdiffusion._core.summary import Summary

# Gauss-Hermite quadrature: three digits of a logistic's mean, to a deviation of three.
_NODES, _WEIGHTS = hermegauss(15)
_WEIGHTS /= _WEIGHTS.sum()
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
    form, summary = params.settings.form, params.settings.summary
    rates, drive, noise = (values[states] for values in params.step)
    n, gaps = form.n_units, in_steps(elapsed, summary.step)[:, None, None]
    # To the network's own units, which differ if it does not standardise.
    size = before.mean.shape[-1]
    shift = np.resize(form.standardise(summary.center), size)
    unit = np.resize(summary.scale / form.scale, size)
    x, covariance = shift + unit * before.mean, before.covariance * outer(unit, unit)

    activation, slope, leftover = _regress(form, x, diagonal(covariance))
    if form.n_lags > 1:  # the earlier frames enter below, with the latest
        inputs = form.with_earlier(inputs, np.zeros((len(x), form.n_lagged)))
    currents = form.regressors(np.zeros((len(x), n)), inputs)
    currents[:, form.lag_columns] = 0.0
    currents = currents[:, None, n:]
    gain, spread = gap_factors(rates, gaps)
    drive, keep = (gaps * gain)[..., None] * drive, np.exp(-rates * gaps)
    weights, std = drive[..., :n], np.sqrt(gaps) * spread
    if size > n:
        unread = np.zeros((*weights.shape[:-1], size - n - form.n_lagged))
        weights = np.concatenate([weights, drive[..., form.lag_columns], unread], -1)
    mean = (
        keep * x[..., :n] + apply(weights, activation) + apply(drive[..., n:], currents)
    )
    transition = weights * slope[..., None, :] + keep[..., None] * np.eye(n, size)
    if size > n:
        mean = np.concatenate([mean, x[..., :-n]], axis=-1)
        copies = np.broadcast_to(
            np.eye(size - n, size), (*x.shape[:-1], size - n, size)
        )
        transition = np.concatenate([transition, copies], axis=-2)
    cross = transition @ covariance
    covariance = cross @ transpose(transition)
    covariance[..., :n, :n] += noise * outer(std, std)
    covariance[..., n:, n:] += _COPY_VARIANCE * np.diag(unit[n:] ** 2)
    if not form.is_linear:
        covariance[..., :n, :n] += (weights * leftover[..., None, :]) @ transpose(
            weights
        )
    after = Gaussians((mean - shift) / unit, covariance / outer(unit, unit))
    return after, cross / outer(unit, unit)


def _regress(
    form: StandardForm, mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """Return the activations' mean, slope, and variance about that line."""
    if form.is_linear:
        return mean, np.ones(mean.shape), np.zeros(mean.shape)
    std = np.sqrt(np.maximum(variance, 0))
    values = form.activate(mean[..., None] + std[..., None] * _NODES)
    average, explained = values @ _WEIGHTS, values @ (_WEIGHTS * _NODES)
    slope = np.divide(explained, std, out=np.zeros(std.shape), where=std > 0)
    total = (values - average[..., None]) ** 2 @ _WEIGHTS
    return average, slope, np.maximum(total - explained**2, 0)


def apply(matrices: Array, vectors: Array) -> Array:
    """Multiply stacked matrices and vectors."""
    return (matrices @ vectors[..., None])[..., 0]
