"""Transformers from sequences to sequences, and functions that prepare X and y.

A transformer gives back what it was given: a list for sequences, in which a DataFrame
or a Series becomes a DataFrame with the same index, and a 2-D array for a plain table.
`set_output` governs plain tables only. `TrajectoryFeatures` resamples the frames, and
so gives arrays. `ChannelsFirst` always gives a list.
"""

from skdiffusion import _persistence
from skdiffusion.preprocessing._channels import ChannelsFirst
from skdiffusion.preprocessing._clock import ClockFeatures
from skdiffusion.preprocessing._deltas import DeltaFeatures
from skdiffusion.preprocessing._framewise import Framewise
from skdiffusion.preprocessing._intervals import (
    intervals_to_labels,
    labels_to_intervals,
)
from skdiffusion.preprocessing._scaler import SequenceScaler
from skdiffusion.preprocessing._split import split_frames, split_table
from skdiffusion.preprocessing._trajectory import TrajectoryFeatures

__all__ = [
    "ChannelsFirst",
    "ClockFeatures",
    "DeltaFeatures",
    "Framewise",
    "SequenceScaler",
    "TrajectoryFeatures",
    "intervals_to_labels",
    "labels_to_intervals",
    "split_frames",
    "split_table",
]

_persistence.publish(globals())
