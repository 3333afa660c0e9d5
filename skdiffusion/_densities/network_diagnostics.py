"""The methods that look inside a diffusion network's likelihood."""

from __future__ import annotations

from functools import reduce

import numpy as np
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import add
from skdiffusion._core.network.model import Network
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._densities.base.fitted import Handle
from skdiffusion._densities.base.temporal import TemporalDensity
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
