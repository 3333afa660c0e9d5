"""One network's parameters, laid out for compiled loops.

With ``x`` the units in internal units and ``a`` their activations, a sequence is

    x[0] ~ N(first_mean, first_covariance),
    x[t + 1] = exp(-rates) * x[t] + weights @ a(x[t]) + inputs and biases + N(0, noise)

at regular times; `sde.step` scales the step to other gaps. `Law` holds that as it is.
`RegularStep` holds it with all the algebra done that no frame or particle changes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.sde.standard_form import StandardForm

KEEP, STEP_STD, FIRST_MEAN, FIRST_STD = range(4)  # the rows of `RegularStep.hidden`
_PROBE_STEPS = 16  # enough for a filter to forget its first frame


class Law(NamedTuple):
    """One network, in internal units.

    Attributes
    ----------
    rates : ndarray of shape (n_units,)
    weights : ndarray of shape (n_units, n_units)
        The part of the drive that multiplies the activations.
    noise : ndarray of shape (n_units, n_units)
        The covariance of one step; it may have zeros on its diagonal.
    first_mean, first_covariance : ndarray
        Of all units at the first frame.
    is_linear, offset, gain
        The activation.
    measurement : ndarray of shape (n_observed,)
        The variance of the noise on a frame: positive everywhere, or zero everywhere.
    knots, curves : ndarray
        The two fields of `dispersion.curves.Curves`; no rows if the noise is constant.
    """

    rates: Array
    weights: Array
    noise: Array
    first_mean: Array
    first_covariance: Array
    is_linear: bool
    offset: float
    gain: float
    measurement: Array
    knots: Array = np.zeros((0, 0))
    curves: Array = np.zeros((0, 0, 0))

    @property
    def is_random(self) -> Array:
        """Which units have any noise, in a step or at the first frame."""
        return np.diag(self.noise) + np.diag(self.first_covariance) > 0


class RegularStep(NamedTuple):
    """The step between complete frames that are one reference step apart.

    The observed units' residuals are whitened, then rotated so that the hidden units
    reach only the first ``n_directions = min(n_observed, n_hidden)`` of them. What is
    *shared* by all particles is a linear map of the observed part of the step's row,
    ``(increments, activations, values, inputs, 1)``.

    Attributes
    ----------
    units : ndarray of shape (2, n_observed)
        The centre and the inverse scale of the frames.
    activation : ndarray of shape (2,) or (0,)
        The offset and gain of a logistic activation; nothing for a linear one.
    shared : ndarray of shape (n_hidden + n_observed, n_shared)
        From the observed part of a row to the hidden units' drive, then to the
        whitened and rotated residuals.
    coupling : ndarray of shape (n_hidden + n_directions, n_hidden)
        What a particle's activations add to the first of those.
    hidden : ndarray of shape (4, n_hidden)
        The share that survives a step, the noise of a step, and the first value's mean
        and standard deviation.
    log_peak : float
        The log density of a step without residuals, in the data's units.
    """

    units: Array
    activation: Array
    shared: Array
    coupling: Array
    hidden: Array
    log_peak: float

    def astype(self, dtype: type) -> RegularStep:
        """Return the same step for particles of a given precision."""
        return self._replace(
            activation=self.activation.astype(dtype),
            coupling=self.coupling.astype(dtype),
            hidden=self.hidden.astype(dtype),
        )


def hidden_information(law: Law) -> float:
    """Return what a frame tells of the hidden units, in nats, at their steepest.

    The weights of blind particles have a logarithm with about twice this variance.
    """
    d, total = len(law.measurement), 0.0
    effects = (law.gain / 4 * law.weights + np.diag(np.exp(-law.rates)))[:, d:]
    covariance = law.first_covariance[d:, d:]
    for _ in range(_PROBE_STEPS):
        joint = effects @ covariance @ effects.T + law.noise
        total += np.linalg.slogdet(joint[:d, :d])[1]
        explained = joint[d:, :d] @ np.linalg.solve(joint[:d, :d], joint[:d, d:])
        covariance = joint[d:, d:] - explained
    return float(total / _PROBE_STEPS - np.linalg.slogdet(law.noise[:d, :d])[1]) / 2


def regular_step(form: StandardForm, law: Law, drive: Array) -> RegularStep:
    """Prepare a law, whose whole `drive` has the shape (n_units, n_regressors)."""
    d, n = form.n_observed, form.n_units
    whiten, log_peak = gaussian.whitener(law.noise[:d, :d])
    rotation, triangle = np.linalg.qr(whiten @ drive[:d, d:n], mode="complete")
    # From the observed part of a row to each unit's mean increment.
    observed = np.eye(n, d)
    leak = observed * np.expm1(-law.rates[:d])
    drift = np.hstack([np.zeros((n, d)), drive[:, :d], leak, drive[:, n:]])
    residuals = rotation.T @ whiten @ (np.eye(d, drift.shape[1]) - drift[:d])
    noise, first = (np.diag(c)[d:] for c in (law.noise, law.first_covariance))
    return RegularStep(
        units=np.array([form.center[:d], 1 / form.scale[:d]]),
        activation=np.array([] if law.is_linear else [law.offset, law.gain]),
        shared=plain(np.vstack([drift[d:], residuals])),
        coupling=plain(np.vstack([drive[d:, d:n], -triangle[: n - d]])),
        hidden=np.array(
            [np.exp(-law.rates[d:]), noise**0.5, law.first_mean[d:], first**0.5]
        ),
        log_peak=float(log_peak - np.log(form.scale[:d]).sum()),
    )
