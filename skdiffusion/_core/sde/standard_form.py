"""The drift of eq. 4-5 in the data's units, and its translation to `StepParams`.

For unit i, observable units first,

    capacitance[i] * drift[i] = biases[i] + input_gains[i] @ inputs - leak[i] * x[i]
                                + weights[i] @ activation(x).

With lags, ``lag_weights[k - 1, i] @ activation(frame k steps before x)`` are added.

A linear activation is ``x`` itself. A logistic one is ``offset + gain * expit(v)`` of
the standardised value ``v = (x - center) / scale``.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.gaussian import diagonal, outer
from skdiffusion._core.sde.step import StepParams, retained


@dataclass(frozen=True)
class StandardForm:
    """The standardised units and the reference step in which a network is computed.

    Attributes
    ----------
    capacitance, center, scale : ndarray of shape (n_units,)
    input_center, input_scale : ndarray of shape (n_inputs,)
        Of the currents, and then of the earlier frames; see `with_earlier`.
    step : float
        The length of the reference step, in the data's units of time.
    noiseless : ndarray of shape (n_units,)
        True for hidden units without noise. `StepParams` holds a variance of one for
        them, which only sets the size of their gradient steps.
    """

    n_observed: int
    is_linear: bool
    offset: float
    gain: float
    capacitance: Array
    center: Array
    scale: Array
    input_center: Array
    input_scale: Array
    step: float
    noiseless: Array
    n_lags: int = 1

    @property
    def n_units(self) -> int:
        """The number of units, observable and hidden."""
        return len(self.scale)

    @property
    def n_hidden(self) -> int:
        """The number of hidden units."""
        return self.n_units - self.n_observed

    @property
    def n_regressors(self) -> int:
        """The size of z: activations, inputs and a one."""
        return self.n_units + len(self.input_scale) + 1

    @property
    def n_lagged(self) -> int:
        """The number of inputs that are entries of earlier frames."""
        return (self.n_lags - 1) * self.n_observed

    @property
    def lag_columns(self) -> slice:
        """Where z holds those."""
        return slice(self.n_regressors - 1 - self.n_lagged, self.n_regressors - 1)

    @property
    def drift_attributes(self) -> tuple[str, ...]:
        """The names of the drift's parameters."""
        lagged = ("lag_weights",) if self.n_lags > 1 else ()
        return ("weights", "input_gains", *lagged, "biases", "leak")

    @property
    def z_columns(self) -> slice:
        """Where a row holds z."""
        return slice(self.n_units, self.n_units + self.n_regressors)

    @property
    def x_columns(self) -> Array:
        """Where a row holds x. Linear activations are x, so it is not stored twice."""
        first = self.z_columns.start if self.is_linear else self.z_columns.stop
        return first + np.arange(self.n_units)

    @property
    def row_size(self) -> int:
        """The number of columns of a row."""
        return self.z_columns.stop + (0 if self.is_linear else self.n_units)

    def standardise(self, frames: Array) -> Array:
        """Take observable units to internal units."""
        n = self.n_observed
        return (frames - self.center[:n]) / self.scale[:n]

    def restore(self, x: Array) -> Array:
        """Take all units from internal units back to the data's."""
        return self.center + self.scale * x

    def activate(self, x: Array) -> Array:
        """Apply eq. 5, or nothing, to standardised values."""
        if self.is_linear:
            return x
        return self.offset + self.gain / 2 * (1 + np.tanh(x / 2))

    def slope(self, x: Array) -> Array:
        """Differentiate `activate`."""
        if self.is_linear:
            return np.ones(x.shape)
        return self.gain / 4 * (1 - np.tanh(x / 2) ** 2)

    def with_earlier(self, currents: Array | None, earlier: Array) -> Array:
        """Return the inputs: any currents, then the activations of earlier frames."""
        if not self.is_linear:
            frames = self.standardise(earlier.reshape(-1, self.n_observed))
            earlier = self.activate(frames).reshape(earlier.shape)
        return earlier if currents is None else np.hstack([currents, earlier])

    def standardise_inputs(self, inputs: Array | None, n_rows: int) -> Array:
        """Return the inputs, or their first columns, in internal units; then a one."""
        n = 0 if inputs is None else inputs.shape[1]
        result = np.ones((n_rows, n + 1))
        if inputs is not None:
            result[:, :n] = (inputs - self.input_center[:n]) / self.input_scale[:n]
        return result

    def regressors(
        self, x: Array, inputs: Array | None, out: Array | None = None
    ) -> Array:
        """Return z for each row of x, which holds every unit."""
        z = np.empty((len(x), self.n_regressors)) if out is None else out
        z[:, : self.n_units] = self.activate(x)
        z[:, self.n_units :] = self.standardise_inputs(inputs, len(x))
        return z

    def rows(self, x: Array, later: Array, inputs: Array | None, gaps: Array) -> Array:
        """Return the rows, as `step` defines them, of the steps from x to `later`."""
        rows = np.empty((len(x), self.row_size))
        np.subtract(later, x, out=rows[:, : self.n_units])
        self.regressors(x, inputs, rows[:, self.z_columns])
        if not self.is_linear:
            rows[:, self.z_columns.stop :] = x
        if (gaps != 1).any():
            rows[:, : self.n_units] /= np.sqrt(gaps)[:, None]
            rows[:, self.n_units :] *= np.sqrt(gaps)[:, None]
        return rows

    def drift_map(self, params: StepParams) -> Array:
        """Return the matrices that take a row to the mean increment of one step."""
        maps = np.zeros((*params.rates.shape, self.row_size))
        maps[..., self.z_columns] = params.drive
        maps[:, np.arange(self.n_units), self.x_columns] += np.expm1(-params.rates)
        return maps

    def to_attributes(self, params: StepParams) -> Attributes:
        """Express the networks in the data's units, with the state as first axis."""
        d = self.n_observed
        leak = params.rates * self.capacitance / self.step
        center, scale = self._regressor_units()
        currents = params.drive / self._drive_units(params.rates)[..., None] / scale
        std = np.sqrt(diagonal(params.noise))
        return {
            **self._gains(currents),
            "biases": currents[..., -1] - currents @ center + leak * self.center,
            "leak": leak,
            "dispersion": std / self._noise_units(params.rates) * ~self.noiseless,
            "correlation": (params.noise / outer(std, std))[:, :d, :d],
        }

    def from_attributes(self, attributes: Attributes) -> StepParams:
        """Invert `to_attributes`."""
        leak = attributes["leak"]
        rates = leak * self.step / self.capacitance
        center, scale = self._regressor_units()
        lagged = attributes["lag_weights"].swapaxes(0, 1) if self.n_lags > 1 else ()
        gains = attributes["weights"], attributes["input_gains"], *lagged
        currents = np.dstack([*gains, attributes["biases"]])
        currents[..., -1] += currents @ center - leak * self.center
        drive = currents * scale * self._drive_units(rates)[..., None]
        noise = self.noise(rates, attributes["dispersion"], attributes["correlation"])
        return StepParams(rates, drive, noise + np.diag(self.noiseless))

    def noise(self, rates: Array, dispersion: Array, correlation: Array) -> Array:
        """Return the covariance of one step, in internal units."""
        std, d = dispersion * self._noise_units(rates), self.n_observed
        everywhere = np.tile(np.eye(self.n_units), (len(rates), 1, 1))
        everywhere[:, :d, :d] = correlation
        return everywhere * outer(std, std)

    def gradient_to_attributes(
        self, params: StepParams, by_rates: Array, by_drive: Array
    ) -> Attributes:
        """Apply the chain rule of `from_attributes` to a gradient.

        `by_rates` must be taken with the weights and the dispersions held fixed.
        """
        center, scale = self._regressor_units()
        by_currents = by_drive * scale * self._drive_units(params.rates)[..., None]
        by_biases = by_currents[..., -1]
        by_currents = by_currents + by_biases[..., None] * center
        return {
            **self._gains(by_currents),
            "biases": by_biases,
            "leak": by_rates * self.step / self.capacitance - by_biases * self.center,
        }

    def _gains(self, values: Array) -> Attributes:
        """Name the columns that multiply activations, currents and earlier frames."""
        n, lagged = self.n_units, self.lag_columns
        gains = {
            "weights": values[..., :n],
            "input_gains": values[..., n : lagged.start],
        }
        if self.n_lags > 1:
            by_lag = np.split(values[..., lagged], self.n_lags - 1, axis=-1)
            gains["lag_weights"] = np.stack(by_lag, axis=1)
        return gains

    def _regressor_units(self) -> tuple[Array, Array]:
        """Return the centre and scale that standardise z."""
        plain = np.zeros(self.n_units), np.ones(self.n_units)
        center, scale = (self.center, self.scale) if self.is_linear else plain
        return (
            np.concatenate([center, self.input_center, [0.0]]),
            np.concatenate([scale, self.input_scale, [1.0]]),
        )

    def _drive_units(self, rates: Array) -> Array:
        return retained(rates) * self.step / (self.capacitance * self.scale)

    def _noise_units(self, rates: Array) -> Array:
        return np.sqrt(retained(2 * rates) * self.step) / self.scale
