"""Transformers from sequences to sequences, and functions that prepare X and y.

A transformer gives back what it was given: a list for sequences, in which a DataFrame
or a Series becomes a DataFrame with the same index, and a 2-D array for a plain table.
`set_output` governs plain tables only. `TrajectoryFeatures` resamples the frames, and
so gives arrays. `ChannelsFirst` always gives a list.
"""

from skdiffusion import _exports
from skdiffusion.preprocessing._channels import ChannelsFirst
from skdiffusion.preprocessing._framewise import Framewise, SequenceScaler
from skdiffusion.preprocessing._tables import (
    intervals_to_labels,
    labels_to_intervals,
    split_frames,
    split_table,
)
from skdiffusion.preprocessing._trajectory import (
    ClockFeatures,
    DeltaFeatures,
    TrajectoryFeatures,
)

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

_exports.publish(globals())
