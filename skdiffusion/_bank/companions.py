"""Small HMMs that stand in for the default bank until a sequence's ends are known.

The recipe's members read a clock and displacements, which need the whole duration.
Their companions read only the past, and have no say in ``predict``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from skdiffusion._bank.views.base import TrainingSet
from skdiffusion._bank.views.members import Members, Plan
from skdiffusion._core.arrays import Array
from skdiffusion._core.features import trajectories
from skdiffusion._core.features.profiles import even_sample
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._densities.mixture import DiagonalGMMDensity, GMMDensity
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as
from skdiffusion.preprocessing._trajectory import TrajectoryFeatures, front_end_of

_MOST_SEQUENCES = 100  # of a class in one batch; more cost time and add little
_MOST_CORRELATED = 26  # features; time and size grow as the square of their number
_MOST_COVARIANCES = 150_000  # entries in all states of all classes, or about 3 MB
_MOST_MISSING = 0.1  # of the entries; each pattern of gaps costs a factorisation
_N_ITER = 3  # from equal slices, a chain settles quickly


@stored_as("causal-features")
@dataclass(frozen=True, eq=False)
class CausalFeatures:
    """The standardised mean of each block of frames, and its change since the last.

    Attributes
    ----------
    channels : ndarray of int
        The columns of X that are read; the other arrays have an entry for each.
    limits : ndarray of shape (2, n_channels)
        Values beyond these are clipped.
    speed : ndarray of shape (n_channels,)
        The usual size of a change.
    step : float
        The usual time between frames.
    """

    channels: Array
    limits: Array
    mean: Array
    scale: Array
    speed: Array
    block_size: int
    step: float

    @classmethod
    def of(cls, features: TrajectoryFeatures) -> Self:
        """Take the measures of the members' front end."""
        front_end = front_end_of(features)
        channels = np.flatnonzero(front_end.support)
        return cls(
            channels,
            front_end.limits[:, channels],
            front_end.mean[channels],
            front_end.scale[channels],
            front_end.speeds[0],
            front_end.block_size,
            front_end.step,
        )

    def apply(self, data: Sequences) -> Sequences:
        """Return a frame for each block. The first has no change, which is NaN."""
        blocks = data.with_lengths(-(-data.lengths // self.block_size))
        edges = blocks.per_frame(data.starts) + self.block_size * blocks.positions
        values = data.frames[:, self.channels].clip(*self.limits)
        values = (values - self.mean) / self.scale
        counts = np.add.reduceat(1.0 - np.isnan(values), edges)
        means = np.add.reduceat(np.nan_to_num(values), edges)
        means /= np.where(counts > 0, counts, np.nan)
        elapsed = blocks.changes(data.clock[edges]) / (self.step * self.block_size)
        change = blocks.changes(means) / elapsed[:, None]
        motion = trajectories.compressed(change / self.speed)
        return replace(blocks, frames=np.hstack([means, motion]))


@stored_as("companions")
@dataclass(frozen=True, eq=False)
class Companions:
    """A Gaussian HMM for each class, on causal features.

    Attributes
    ----------
    densities : list of HMMDensity or None
        None for a class that has not been seen.
    """

    features: CausalFeatures
    densities: list[BaseEstimator | None]
    plan: Plan

    @classmethod
    def learn(cls, members: Members, training: TrainingSet) -> Self:
        """Fit HMMs of the members' size and topology."""
        assert members.front_end is not None
        features = CausalFeatures.of(members.front_end)
        training = _sample(features, members, training)
        # Sequences of one frame show no change at all, which has to have a scale.
        unseen = np.isnan(training.data.frames).all(axis=0)
        data = replace(
            training.data, frames=np.where(unseen, 0.0, training.data.frames)
        )
        n_features = data.frames.shape[1]
        is_sparse = np.isnan(data.frames).mean() > _MOST_MISSING
        n_states = len(members.densities) * members.plan.template.n_states
        is_large = n_states * n_features**2 > _MOST_COVARIANCES
        is_diagonal = is_sparse or is_large or n_features > _MOST_CORRELATED
        emission = DiagonalGMMDensity if is_diagonal else GMMDensity
        template: HMMDensity = clone(members.plan.template).set_params(
            emission=emission(prior_type="pooled"), max_iter=_N_ITER
        )
        schema = DataSchema(type(template).__name__, n_features, None, [])
        plan = Plan.measure(template, schema, data, training.codes)
        blank = cls(features, [None] * len(members.densities), plan)
        return blank.trained(replace(training, data=data), None)

    @property
    def members(self) -> Members:
        """The densities, as a bank of their own on the causal features."""
        return Members(None, self.densities, self.plan, None)

    def updated(
        self, members: Members, training: TrainingSet, past_weight: float
    ) -> Self:
        """Add a batch to the sufficient statistics of each class."""
        return self.trained(_sample(self.features, members, training), past_weight)

    def widened(self, is_known: Array) -> Self:
        """Make room for new classes, which `updated` then teaches."""
        return replace(self, densities=self.members.widened(is_known).densities)

    def trained(self, training: TrainingSet, past_weight: float | None) -> Self:
        """Fit or update the densities, on sequences of the causal features."""
        assert self.plan.summary is not None
        # What was constant in the first fit has no scale to learn anything on.
        summary = self.plan.summary
        frames = np.where(summary.varies, training.data.frames, summary.center)
        training = replace(training, data=replace(training.data, frames=frames))
        members = self.members.trained(training, past_weight, "companions")
        return replace(self, densities=members.densities)


def _sample(
    features: CausalFeatures, members: Members, training: TrainingSet
) -> TrainingSet:
    """Describe evenly spaced sequences of each class, which weigh as much as all."""
    classes = (np.flatnonzero(training.codes == c) for c in np.unique(training.codes))
    chosen = [rows[even_sample(len(rows), _MOST_SEQUENCES)] for rows in classes]
    totals = np.bincount(training.codes, training.data.weights)
    training = training.take(np.sort(np.concatenate(chosen)))
    data, codes = training.data.fetched(), training.codes
    weights = data.weights * totals[codes] / np.bincount(codes, data.weights)[codes]
    assert members.front_end is not None
    data = front_end_of(members.front_end).cleaning.readings(data)
    return replace(training, data=features.apply(replace(data, weights=weights)))
