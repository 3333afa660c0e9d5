"""What a network asks of a way to infer its hidden units and missing entries.

A way holds settings and no parameters, as a model does. It is built from the network's
`NetworkSettings` and `MonteCarlo`, and listed in `model.INFERENCES`. Moments are in the
internal units of `StandardForm`, observable units first; densities are in the data's.
Moments and samples are those of the state: the network adds any measurement noise.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.sequences import Sequences

Surrogate = Callable[[NetworkParams], tuple[Array, Callable[[Array], Statistics]]]
"""From parameters to log-likelihoods, and a map from their weights to statistics."""


class MonteCarlo(NamedTuple):
    """The settings of a way that draws random numbers.

    Attributes
    ----------
    n_particles : int
        For training and scores.
    n_tracking_particles : int
        For the means and standard deviations of single frames.
    resample : bool
        False gives the plain importance sampling of eq. 27.
    seed : int
    """

    n_particles: int
    n_tracking_particles: int
    resample: bool
    seed: int


class Moments(NamedTuple):
    """The units' posterior means and variances, of shape ([n_frames,] n_units)."""

    mean: Array
    variance: Array


class Inference(Protocol):
    """A way to integrate out what is latent."""

    @property
    def is_exact(self) -> bool:
        """Whether the results are free of Monte Carlo error."""

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether this way can serve; None stands for frames yet to come."""

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data into pieces of a good size to work on."""

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return ``log p(frame | those before)``, or other terms with the same sum."""

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return each score's standard error, and its least effective sample size."""

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the expected sufficient statistics.

        Those are ``first`` and ``hidden``, from the families of `NetworkParts`, and
        ``step``, from `sde.step.gap_grams`. With measurement noise, there is also
        ``measurement``, from `measurement_statistics`. `draw` picks the noise of a
        training iteration; None stands for the noise of scoring.
        """

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Return the log-likelihoods as a smooth function of nearby parameters."""

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Refuse data whose surrogates would not fit the memory limit together."""

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Return each frame's mean given its past, and its moments given itself too."""

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Return each frame's moments, given the whole sequence."""

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter one more frame; return the new state, its log density and moments."""

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw all units at the last frame of one sequence, n times, given it."""

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None,
        first: Array | None = None,
    ) -> Array:
        """Simulate all units, with their own dispersions unless others are given.

        `first` has the units at each sequence's first frame, if those are given.
        """
