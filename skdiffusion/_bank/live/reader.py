"""What decoding and the online filter need of a fitted bank."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import log_softmax

from skdiffusion._bank.ensemble import Ensemble
from skdiffusion._bank.views.base import Batch
from skdiffusion._bank.views.members import Members
from skdiffusion._core.arrays import Array
from skdiffusion._core.features.facts import LENGTH
from skdiffusion._core.numerics.tables import log
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity, fitted
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._input.faults import Monitor
from skdiffusion._persistence import stored_as


@stored_as("reader")
@dataclass(frozen=True, eq=False)
class Reader:
    """Causal densities that follow the frames, and the whole bank to judge a piece.

    Attributes
    ----------
    priors, shares : ndarray of shape (n_classes,)
        The probability of each class, and its share in training.
    """

    ensemble: Ensemble
    priors: Array
    shares: Array

    def __post_init__(self) -> None:
        members = self.ensemble.members
        if members.front_end is not None and self.ensemble.companions is None:
            raise ValueError(
                "This default bank was stored in format 1, so it lacks the companion "
                "HMMs that decode and online_filter need: its members read features "
                "of a whole sequence. Fit it again."
            )
        if members.plan.summary is None:
            raise TypeError(
                "decode and online_filter need members that are this library's "
                f"densities, and {members.plan.template!r} is not."
            )

    @property
    def causal(self) -> Members:
        """The companions, or members of the user's choice."""
        companions = self.ensemble.companions
        return self.ensemble.members if companions is None else companions.members

    @property
    def summary(self) -> Summary:
        """The scale and the mean length of what the causal densities describe."""
        assert self.causal.plan.summary is not None
        return self.causal.plan.summary

    @property
    def block_size(self) -> int:
        """How many frames of X make one of those."""
        companions = self.ensemble.companions
        return 1 if companions is None else companions.features.block_size

    @property
    def is_timed(self) -> bool:
        """Whether frames come with times."""
        if (front_end := self.ensemble.members.front_end) is not None:
            return bool(front_end.dt == "index")
        return next(iter(self.handles.values())).traits.is_timed

    @cached_property
    def handles(self) -> dict[int, Fitted[Any, Any]]:
        """The causal density of each class that is possible."""
        return {
            code: fitted(density)
            for code, density in enumerate(self.causal.densities)
            if isinstance(density, BaseDensity) and self.priors[code] > 0
        }

    def monitor(self) -> Monitor | None:
        """Return what finds broken sensors; members of the user's choice take all."""
        cleaning = self.ensemble.cleaning
        if cleaning is None or self.ensemble.companions is None:
            return None
        return Monitor.start(cleaning.clocks, cleaning.sensors)

    def described(self, data: Sequences) -> Sequences:
        """Return what the causal densities' models take."""
        companions = self.ensemble.companions
        data = data if companions is None else companions.features.apply(data)
        return next(iter(self.handles.values())).separate(data)

    def log_posteriors(
        self, pieces: Sequences, n_jobs: int | None = None, *, has_ended: bool = True
    ) -> Array:
        """Return the bank's log posteriors, taking each piece as a whole sequence.

        The length of one that has not ended is no evidence.
        """
        if pieces.times is not None:
            origins = pieces.per_frame(pieces.times[pieces.starts])
            pieces = replace(pieces, times=pieces.times - origins)
        batch = self.ensemble.cleaned(Batch([], pieces, n_jobs))
        if batch.cleaning_result is not None and not has_ended:
            batch.cleaned.facts[:, LENGTH] = np.nan
        return self.posterior(self.ensemble.logits(batch, self.priors, self.shares))

    def posterior(self, logits: Array) -> Array:
        """Normalise in logarithms; where no class is possible, give the priors."""
        hopeless = np.isneginf(logits).all(axis=-1, keepdims=True)
        logits = np.where(hopeless, log(self.priors), logits)
        return np.asarray(log_softmax(logits, axis=-1))
