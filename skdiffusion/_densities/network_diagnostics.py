"""The methods that look inside a diffusion network: its likelihood, and its drift."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from scipy.linalg import expm
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import add
from skdiffusion._core.network.model import Network
from skdiffusion._core.sde.step import retained
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._densities.base.report import POSITIVE, Estimate, rows_of, spread_rows
from skdiffusion._densities.base.temporal import TemporalDensity
from skdiffusion._densities.network_arguments import NetworkArguments, tick_of
from skdiffusion._input.arguments import check_integer
from skdiffusion._input.forms import SequencesLike


class NetworkDiagnostics(TemporalDensity):
    """A part of `DiffusionNetworkDensity`."""

    n_particles: int

    def monte_carlo_error(self, X: SequencesLike, *, n_repeats: int = 20) -> Bunch:
        """Say how good the Monte Carlo scores are.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.
        n_repeats : int, default=20
            How often each is scored, on independent noise.

        Returns
        -------
        Bunch
            Two arrays of shape (n_sequences,). ``standard_error`` is that of
            `score_samples`, and zero for an exact score. ``effective_sample_size`` is
            the least over the frames, between 1 and `n_particles`.
        """
        check_integer(n_repeats, "n_repeats", minimum=2)
        handle = fitted(self)
        data = handle.read(X)
        errors, sizes = np.outer([0.0, self.n_particles], np.ones(len(data)))
        if isinstance(handle.model, Network):
            parts = handle.map(handle.model.monte_carlo_error, data, n_repeats)
            errors, sizes = np.hstack(parts)
        return Bunch(standard_error=errors, effective_sample_size=sizes)

    def log_likelihood_ratio(self, X: SequencesLike) -> Array:
        """Return the log density relative to Brownian motion (eq. 10, 16, 27).

        The Brownian motion has the network's dispersion and first frame.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            The log ratios. Unlike scores, they cannot compare networks whose
            dispersions differ.
        """
        handle = with_drift(self)
        return np.concatenate(handle.map(handle.model.log_ratio, handle.read(X)))

    def log_likelihood_gradient(self, X: SequencesLike) -> Bunch:
        """Differentiate the summed `log_likelihood_ratio` for the drift (eq. 20, 28).

        It is also the gradient of the summed `score_samples`. The prior is left out.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        Bunch
            ``weights``, ``biases``, ``leak``, ``input_gains`` and any ``lag_weights``,
            each with the shape of the fitted attribute.
        """
        handle = with_drift(self)
        return Bunch(
            **reduce(add, handle.map(handle.model.drift_gradient, handle.read(X)))
        )

    def innovations(self, X: SequencesLike) -> list[Array]:
        """Return the innovation process of eq. 22: the path, less its summed drift.

        With hidden units, the drift is its mean given the past. If the model is
        right, the result is a Brownian motion with the network's dispersion.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            Zero at the first `n_lags` frames, and NaN where X is.
        """
        handle = fitted(self)
        data = handle.read(X)
        return [
            np.where(np.isnan(surprises), np.nan, np.nancumsum(surprises, axis=0))
            for surprises in data.split(
                np.vstack(handle.map(handle.model.innovations, data))
            )
        ]


def with_drift(network: BaseDensity) -> Handle:
    """Return the handle of a network that has no clock."""
    handle = fitted(network)
    if not isinstance(handle.model, Network):
        raise ValueError(
            "This describes a drift and its dispersion, and the network has a clock "
            "in their place. Fit it with clock=False."
        )
    return handle


def is_autoregression(network: NetworkArguments) -> bool:
    """Tell whether a fitted network is linear and Gaussian, with no hidden unit."""
    own = vars(network)
    has_more = own["n_hidden_"] or own["n_fast_units_"] or network.state_dispersion
    return own["activation_"] == "linear" and not (has_more or own["clock_"])


def autoregression(network: NetworkArguments, summary: Summary) -> Bunch:
    """Integrate the drift over one step: its leak alone or, if exact, all of it."""
    own, step = Bunch(**vars(network)), summary.step * tick_of(network)
    n, is_exact = len(own.leak_), network.step == "exact"
    speeds = np.diag(step / np.broadcast_to(network.capacitance, n))
    integrated = speeds @ (own.weights_ * is_exact - np.diag(own.leak_))
    zeros, std = np.zeros((n, n)), own.dispersion_ * np.sqrt(step)
    # The exponential of a block matrix holds the integral (Van Loan, 1978).
    decay, gain = np.hsplit(
        expm(np.block([[integrated, speeds], [zeros, zeros]]))[:n], 2
    )
    if is_exact:
        noise = own.correlation_ * np.outer(std, std)
        blocks = expm(np.block([[-integrated, noise], [zeros, integrated.T]]))
        covariance = decay @ blocks[:n, n:]
    else:
        std = std * np.sqrt(retained(-2 * integrated.diagonal()))
        covariance = own.correlation_ * np.outer(std, std)
    latest = decay + gain @ own.weights_ * (not is_exact)
    earlier = (gain @ weights for weights in own.get("lag_weights_", ()))
    result = Bunch(
        intercept=gain @ own.biases_,
        coefficients=np.array([latest, *earlier]),
        input_coefficients=gain @ own.input_gains_,
        covariance=covariance,
    )
    if "direct_gains_" in own:
        result.direct_coefficients = gain @ own.direct_gains_
    return result


def autoregression_rows(
    network: NetworkArguments, summary: Summary, features: list[str], inputs: list[str]
) -> Iterator[Estimate]:
    """Yield the rows of a summary: each feature's equation, and then the noise."""
    found = autoregression(network, summary)
    n_currents = found.input_coefficients.shape[1]
    inputs = inputs + [f"current {k}" for k in range(n_currents - len(inputs))]
    for row, feature in enumerate(features):
        terms = {"intercept": found.intercept[row]}
        for lag, matrix in enumerate(found.coefficients, start=1):
            for name, value in zip(features, matrix[row], strict=True):
                terms[f"{name}, lag {lag}"] = value
        for k, name in enumerate(inputs):
            terms[f"{name}, lag 1"] = found.input_coefficients[row, k]
            if "direct_coefficients" in found:
                terms[f"{name}, lag 0"] = found.direct_coefficients[row, k]
        prefix = f"{feature}: " * (len(features) > 1)
        yield from (Estimate((prefix + name,), value) for name, value in terms.items())
    noises = [f"noise in {feature}" for feature in features]
    yield from spread_rows(found.covariance, noises, network.covariance_type == "full")
    if (std := vars(network)["measurement_std_"]).any():
        yield from rows_of("std of measuring {}", Estimate((), std, POSITIVE), features)


def unit_rows(
    estimates: Iterator[Estimate], features: list[str], n_hidden: int
) -> Iterator[Estimate]:
    """Yield the rows of any other network: its attributes, by the units' names."""
    units = features + [f"hidden {k}" for k in range(n_hidden)]
    for estimate in estimates:
        name, shape = str(estimate.path[0])[:-1], np.shape(estimate.values)
        first = units[len(features) :] if name.startswith("hidden") else units
        axes: list[Sequence[object]] = [first, *[units] * (len(shape) - 1)]
        if name.endswith("gains") or name == "dispersion_knots":
            axes[-1] = range(shape[-1])
        elif len(shape) == 3:
            axes[0 if name == "lag_weights" else 2] = range(max(shape))
        words = f"{name.replace('_', ' ')} of " + ", ".join(["{}"] * len(shape))
        yield from rows_of(words, estimate, *axes)
