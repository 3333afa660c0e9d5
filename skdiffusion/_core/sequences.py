"""The one internal form of a set of sequences.

The frames of all sequences stand one below the other, so that whatever does not
depend on their order is one array operation. Sequence ``i`` is
``frames[offsets[i]:offsets[i + 1]]``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.threads import LONG, map_threads

Result = TypeVar("Result")

_BESIDE_FRAMES = "times", "inputs", "states", "covariates"
_CHUNK_FRAMES = 1 << 12  # enough to hide the cost of a call, and few for the cache
_BATCH_SEQUENCES = 64  # among this many, those that share a SIMD vector are alike
_BATCH_GROWTH = 8  # beyond this factor, leaving the cache costs more than idle lanes


@dataclass(frozen=True)
class Sequences:
    """Sequences of unequal length, already validated.

    Attributes
    ----------
    frames : ndarray of shape (n_frames, n_features)
        Contiguous float64. NaN marks a missing entry.
    offsets : ndarray of shape (n_sequences + 1,)
        Where each sequence starts, and where the last one ends.
    weights : ndarray of shape (n_sequences,)
        How often each sequence counts.
    ids : ndarray of shape (n_sequences,)
        Each sequence's place in the user's X. It survives chunking, so it can name
        the sequence in a message and key its training noise.
    times : ndarray of shape (n_frames,) or None
        Time since the sequence's first frame. None means regular steps.
    inputs : ndarray of shape (n_frames, n_inputs) or None
        Input currents, which a model is conditioned on and does not describe.
    states : ndarray of shape (n_frames,) or None
        Known states of an HMM, -1 where unknown.
    covariates : ndarray of shape (n_frames, n_covariates) or None
        What an HMM's move into each frame depends on.
    """

    frames: Array
    offsets: Array
    weights: Array
    ids: Array
    times: Array | None = None
    inputs: Array | None = None
    states: Array | None = None
    covariates: Array | None = None

    @classmethod
    def from_lengths(
        cls, frames: Array, lengths: ArrayLike, times: Array | None = None
    ) -> Sequences:
        """Cut stacked frames into sequences of weight one."""
        offsets = _offsets(np.asarray(lengths))
        n_sequences = len(offsets) - 1
        return cls(frames, offsets, np.ones(n_sequences), np.arange(n_sequences), times)

    @classmethod
    def joined(cls, parts: list[Sequences]) -> Sequences:
        """Put several sets of sequences one after the other."""
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in ("frames", "weights", "ids", *_BESIDE_FRAMES)
            if getattr(parts[0], name) is not None
        }
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(offsets=_offsets(lengths), **columns)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def lengths(self) -> Array:
        """The number of frames in each sequence."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def n_frames(self) -> float:
        """The number of frames, each counted as often as its sequence."""
        return float(self.weights @ self.lengths)

    @property
    def n_features(self) -> int:
        """The number of entries in a frame."""
        return int(self.frames.shape[1])

    @property
    def starts(self) -> Array:
        """The row of each sequence's first frame."""
        return self.offsets[:-1]

    @property
    def lasts(self) -> Array:
        """The row of each sequence's last frame."""
        return self.offsets[1:] - 1

    @property
    def positions(self) -> Array:
        """Each frame's place in its sequence, from zero."""
        return np.arange(len(self.frames)) - self.per_frame(self.starts)

    @property
    def clock(self) -> Array:
        """Each frame's time or, where there are no times, its position."""
        return self.positions if self.times is None else self.times

    def has_missing(self) -> bool:
        """Tell whether any entry is NaN."""
        return any(self.map_parts(lambda part: np.isnan(part.frames.min())))

    def is_regular(self) -> bool:
        """Tell whether the frames are complete and carry no times."""
        return self.times is None and not self.has_missing()

    def per_frame(self, values: Array) -> Array:
        """Repeat one value a sequence for each of its frames."""
        return np.repeat(values, self.lengths, axis=0)

    def sum(self, values: Array) -> Array:
        """Add up one value a frame within each sequence."""
        return np.add.reduceat(values, self.starts, axis=0)

    def changes(self, values: Array, first: float = np.nan) -> Array:
        """Subtract from each frame's values those before; a first frame has `first`."""
        result = np.empty(values.shape)
        np.subtract(values[1:], values[:-1], out=result[1:])
        result[self.starts] = first
        return result

    def split(self, values: Array) -> list[Array]:
        """Cut one value a frame into a list with one entry a sequence."""
        lengths = self.lengths
        if len(lengths) > _BATCH_SEQUENCES and (lengths == lengths[0]).all():
            shape = len(self), lengths[0], *values.shape[1:]
            return list(values.reshape(shape))  # three times as fast as slices
        return [values[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def id_of_frame(self, row: int) -> int:
        """Return the place in X of the sequence that holds a row of `frames`."""
        return int(self.ids[np.searchsorted(self.offsets, row, side="right") - 1])

    def take(self, indices: Array) -> Sequences:
        """Copy the chosen sequences."""
        lengths = self.lengths[indices]
        offsets = _offsets(lengths)
        shifts = np.repeat(self.starts[indices] - offsets[:-1], lengths)
        return self._select(indices, np.arange(offsets[-1]) + shifts, offsets)

    def gather(self, rows: Array, lengths: Array) -> Sequences:
        """Build new sequences from rows; each inherits from that of its first row."""
        offsets = _offsets(lengths)
        owners = np.searchsorted(self.offsets, rows[offsets[:-1]], side="right") - 1
        return self._select(owners, rows, offsets)

    def of_columns(self, columns: Array | list[int]) -> Sequences:
        """Return the sequences with only some of their features."""
        return replace(self, frames=self.frames.take(columns, axis=1))

    def without(self, entries: Array) -> Sequences:
        """Return the sequences with NaN in the entries that a mask marks."""
        if not entries.any():
            return self
        return replace(self, frames=np.where(entries, np.nan, self.frames))

    def with_lengths(self, lengths: Array) -> Sequences:
        """Return the same sequences at other lengths, with no features and no times."""
        offsets = _offsets(lengths)
        return Sequences(np.empty((offsets[-1], 0)), offsets, self.weights, self.ids)

    def followed_by(self, later: Sequences) -> Sequences:
        """Join two pieces of a single sequence."""
        both, offsets = self.joined([self, later]), self.offsets + later.offsets
        return replace(both, offsets=offsets, weights=self.weights, ids=self.ids)

    def map(
        self, function: Callable[[Sequences], Result], n_jobs: int | None = 1
    ) -> Iterable[Result]:
        """Apply a function to one chunk after another, so that it needs little room."""
        return map_threads(function, self.chunks(_CHUNK_FRAMES), n_jobs)

    def rebuilt(
        self, function: Callable[[Sequences], Sequences], n_jobs: int | None = 1
    ) -> Sequences:
        """Join the new sequences that a function makes of each chunk."""
        return Sequences.joined(list(self.map(function, n_jobs)))

    # The sequences of a Dask bag are in several parts, and elsewhere.

    def map_parts(self, function: Callable[[Sequences], Result]) -> list[Result]:
        """Apply a function to each part, where that is."""
        return [function(self)]

    def transformed(self, function: Callable[[Sequences], Sequences]) -> Sequences:
        """Pass each part through a function that keeps the lengths."""
        return function(self)

    def fetched(self) -> Sequences:
        """Return the sequences with their frames in this process."""
        return self

    def chunks(self, n_frames: int) -> list[Sequences]:
        """Return views of whole, consecutive sequences, about `n_frames` in each."""
        if len(self.frames) <= n_frames:
            return [self]
        return self._cut(np.diff(self.starts // n_frames))

    def apart(self, is_alone: Array) -> list[Sequences]:
        """Return views of each marked sequence, and of the runs between them."""
        return self._cut(is_alone[:-1] | is_alone[1:])

    def piece(self, start: int, stop: int) -> Sequences:
        """Return a view of some frames of a single sequence."""
        return self._select(slice(1), slice(start, stop), np.array([0, stop - start]))

    def batches(self, n_frames: int) -> list[Sequences]:
        """Return `chunks`, made larger where that fills the SIMD vectors."""
        filling = _BATCH_SEQUENCES * len(self.frames) // len(self)
        return self.chunks(min(max(filling, n_frames), _BATCH_GROWTH * n_frames))

    def thin(self, n_frames: int) -> Sequences:
        """Keep evenly spaced sequences with about `n_frames` frames in all."""
        stride = len(self.frames) // n_frames
        return self.take(np.arange(0, len(self), stride)) if stride > 1 else self

    def at_most(self, n_frames: int) -> Sequences:
        """Return `thin` sequences, each of which is cut after `n_frames` frames."""
        data = self.thin(n_frames)
        rows = np.flatnonzero(data.positions < n_frames)
        return data.gather(rows, np.minimum(data.lengths, n_frames))

    def _cut(self, is_cut: Array) -> list[Sequences]:
        """Cut after each marked sequence; the last one has no mark."""
        edges = [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(self)]
        return [
            self._select(
                slice(first, last),
                slice(self.offsets[first], self.offsets[last]),
                self.offsets[first : last + 1] - self.offsets[first],
            )
            for first, last in pairwise(edges)
        ]

    def _select(
        self, sequences: Array | slice, rows: Array | slice, offsets: Array
    ) -> Sequences:
        beside = (
            None if column is None else column[rows]
            for column in (self.times, self.inputs, self.states, self.covariates)
        )
        weights, ids = self.weights[sequences], self.ids[sequences]
        return Sequences(self.frames[rows], offsets, weights, ids, *beside)


def map_chunks(
    function: Callable[[Sequences], Result], chunks: list[Sequences], n_jobs: int | None
) -> Iterable[Result]:
    """Call `map_threads`, and stay open to an interrupt if the sequences are long."""
    aside = any(len(chunk.frames) > LONG * len(chunk) for chunk in chunks)
    return map_threads(function, chunks, n_jobs, aside=aside)


def _offsets(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
