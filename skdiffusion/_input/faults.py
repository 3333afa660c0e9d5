"""Telling the user of broken sensors, in a batch, a long recording or a live stream."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.artefacts import Clocks, Glitches
from skdiffusion._core.features.cleaning import Cleaned, Cleaning
from skdiffusion._core.features.ends import Padding, Stillness
from skdiffusion._core.features.sensors import Sensors
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments
from skdiffusion._input import bags
from skdiffusion._input.schema import DataSchema
from skdiffusion._persistence import stored_as

stored_as("cleaning")(Cleaning)
stored_as("clocks")(Clocks)
stored_as("padding")(Padding)
stored_as("glitches")(Glitches)
stored_as("sensors")(Sensors)
stored_as("stillness")(Stillness)


def learn_cleaning(
    schema: DataSchema, data: Sequences, codes: Array | None = None
) -> tuple[Cleaning, Cleaned]:
    """Learn what is usual in validated data, and clean it; refuse an unseen feature."""
    schema.require_observed(column_moments(data)[3], range(schema.n_features))
    cleaning = Cleaning.learn(data, codes)
    return cleaning, clean(schema, cleaning, data)


def clean(schema: DataSchema, cleaning: Cleaning, data: Sequences) -> Cleaned:
    """Clean validated data, and name the features whose readings count as missing."""
    cleaned = bags.clean(cleaning, data)
    warn_of_faults(schema, cleaned.faults, data.ids)
    return cleaned


@stored_as("monitor")
@dataclass(frozen=True, eq=False)
class Monitor:
    """Removes the readings of broken sensors from streams, and warns of them.

    Attributes
    ----------
    state : ndarray
        Of the scan of one live stream.
    is_reported : ndarray of bool of shape (n_features,)
        The features of that stream that have had their warning.
    """

    clocks: Clocks
    sensors: Sensors
    state: Array
    is_reported: Array

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Measure long recordings, whose frames are of the classes `codes`.

        Each segment of one class counts as a sequence of its own.
        """
        clocks = Clocks.learn(data, np.zeros(len(data), dtype=int))
        starts = np.union1d(data.starts, 1 + np.flatnonzero(np.diff(codes)))
        lengths = np.diff(starts, append=len(codes))
        segments = Sequences.from_lengths(clocks.removed(data).frames, lengths)
        sensors = Sensors.learn(segments, codes[starts])
        return cls.start(
            clocks, replace(sensors, length=float(np.median(data.lengths)))
        )

    @classmethod
    def start(cls, clocks: Clocks, sensors: Sensors) -> Self:
        """Return the monitor of a stream that has not begun."""
        return cls(
            clocks, sensors, sensors.start(), np.zeros(len(sensors.patience), bool)
        )

    def checked(
        self, schema: DataSchema, data: Sequences, *, is_causal: bool = False
    ) -> Sequences:
        """Return whole recordings with NaN for what is faulty, and without clocks."""
        data = self.clocks.removed(data)
        state = self.sensors.start(len(data)) if is_causal else None
        is_faulty, _ = self.sensors.scan(data, state)
        warn_of_faults(schema, np.logical_or.reduceat(is_faulty, data.starts), data.ids)
        return data.without(is_faulty)

    def would_report(self, frames: Array) -> bool:
        """Tell whether the next frames show a fault that has had no warning."""
        _, is_faulty, _ = self._scanned(frames)
        return bool((is_faulty & ~self.is_reported).any())

    def advanced(self, schema: DataSchema, rows: Array) -> tuple[Self, Array]:
        """Return the monitor that saw the next frames, and those without faults."""
        data, is_faulty, state = self._scanned(np.atleast_2d(rows))
        warn_of_faults(schema, is_faulty & ~self.is_reported)
        monitor = replace(
            self, state=state, is_reported=self.is_reported | is_faulty.any(axis=0)
        )
        return monitor, data.without(is_faulty).frames.reshape(rows.shape)

    def _scanned(self, frames: Array) -> tuple[Sequences, Array, Array]:
        """Return the frames without clocks, their faults, and the state after them."""
        data = self.clocks.removed(Sequences.from_lengths(frames, [len(frames)]))
        state = self.state.copy()
        return data, self.sensors.scan(data, state)[0], state


def warn_of_faults(
    schema: DataSchema, is_faulty: Array, ids: Array | None = None
) -> None:
    """Warn of the features that are marked in any sequence, or in a live stream."""
    if not is_faulty.any():
        return
    columns = np.flatnonzero(is_faulty.any(axis=0)).tolist()
    names = ", ".join(f"feature {schema.name(i)}" for i in columns)
    place = "this stream"
    if ids is not None:
        ids = ids[is_faulty.any(axis=1)]
        place = f"{len(ids)} of the sequences, first in sequence {ids[0]}"
    warnings.warn(
        f"Readings of {names} count as missing in {place}. They are constant, lost, or "
        "far larger or smaller than in the training data. Is the sensor dead, is it in "
        "other units, or have the columns changed places? A sequence in which all "
        "features are too large or too small keeps its readings.",
        UserWarning,
        stacklevel=5 if ids is not None else 7,
    )
