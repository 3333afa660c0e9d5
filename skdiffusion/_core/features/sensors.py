"""Broken sensors: readings that are unlike all of training, and so count as missing.

Two rules follow the frames, so they serve long recordings and online filters too.

- *Out of range*: three readings in a row lie far outside the range of training. If
  they vary, and most features are in range, the sensor's gain or offset is wrong, so
  its readings nearby are wrong too.
- *Stuck*: a feature repeats its value, or has none, far longer than it ever did in
  training, while another one changes.

Three more judge a feature in a whole sequence: it is *flat*, the first two rules took
much of it, or it is *lost* for so long that interpolation would invent it.

Everything is in the units of X, and arrays have one entry a feature. NaN in a limit
means that training could not set it, and then nothing passes it.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.measurements import is_sparse
from skdiffusion._core.features.profiles import (
    Profile,
    marks_a_class,
    profile,
    quantiles,
)
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.sequences import Sequences

_IN_A_ROW = 3  # fewer readings out of range are a spike, which may be the signal
# In ranges of training, for many sequences with light tails. New subjects of the
# benchmark sets stay within it, and a shift by ten deviations does not.
_MARGIN = 0.18
_FEW_SEQUENCES = 80  # with so many, the margins are three times as wide
_PATIENCE, _LEAST_PATIENCE = 2.0, 8.0  # times the longest run in training, plus steps
_MISSED_CHANGES = 4  # of the dullest training sequence; fewer may be chance
_FEWEST_ENTRIES = 5  # fewer do not show the range of a sequence
_FAINT = 3.0  # the least range in training, over that of a flat feature
# As a share of a sequence, and in frames. On handwriting, a line through a longer gap
# does more harm than the loss of the whole feature.
_LONGEST_GAP, _SHORTEST_GAP = 0.25, 6
_MOST_FAULTY = 1 / 3  # of a feature's readings; the rest of more is not believed
_RARE = 0.05  # the share of the training sequences whose sensor may be broken
_GROSS = 10.0  # how far out of range one of those is, in ranges of the others

# The rows of the state of a scan.
_LAST, _N_SILENT, _AGE, _N_OUT, _DISTRUST = range(5)


@dataclass(frozen=True)
class Sensors:
    """What each sensor does while it works.

    Attributes
    ----------
    low, high : ndarray of shape (n_features,)
        Readings beyond these are out of range.
    patience : ndarray of shape (n_features,)
        For how many changes of other features it may stand still.
    dullest : ndarray of shape (n_features,)
        The least share of a training sequence's steps at which it changes.
    least_span : ndarray of shape (n_features,)
        A sequence of `length` frames in which it spans less is flat.
    longest_gap : ndarray of shape (n_features,)
        The share of a sequence for which it may be missing, and yet be interpolated.
    length : float
        The median length of the training sequences. In a stream, a wrong gain is
        taken to last so many frames.
    """

    low: Array
    high: Array
    patience: Array
    dullest: Array
    least_span: Array
    longest_gap: Array
    length: float

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Measure sequences without padding or glitches; `codes` number the classes."""
        seen, weights = profile(data), data.weights
        if (is_broken := _broken(seen, codes, weights)).any():
            seen = Profile(*np.where(is_broken, np.nan, seen))
        least, most = np.fmin.reduce, np.fmax.reduce
        n_judged = np.maximum((~np.isnan(seen.floor)).sum(axis=0), 1)
        caution = 1 + np.sqrt(_FEW_SEQUENCES / n_judged) + _FEW_SEQUENCES / n_judged
        low, high = least(seen.floor), most(seen.ceiling)
        margin = _MARGIN * caution * _stretched(seen, weights, low, high, 0.1)
        # A static column is no sensor, and a few subjects do not show its range.
        margin[~(seen.n_changes > 0).any(axis=0)] = np.nan
        spans = _spans(seen)
        dullest = least(
            seen.n_changes / np.where(spans >= 0, seen.n_entries - 1, np.nan)
        )
        is_lively = np.where(dullest > 0, 1.0, np.nan)
        silences = np.where(is_broken, np.nan, _longest_silences(data))
        # Where much of a sequence is still, a longer one may be still for longer.
        can_stick = np.where(most(silences / data.lengths[:, None]) < 0.5, 1.0, np.nan)
        usual_gap = quantiles(_longest_gaps(data), weights, 1 - _RARE)
        sensors = cls(
            low - margin,
            high + margin,
            can_stick * (_PATIENCE * caution * most(silences) + _LEAST_PATIENCE),
            dullest,
            is_lively * least(spans) / (_FAINT * caution),
            is_lively * np.maximum(_PATIENCE * usual_gap, _LONGEST_GAP),
            float(quantiles(data.lengths[:, None], weights, 0.5)[0]),
        )
        if not is_sparse(data):
            return sensors
        # Where each feature is measured now and then, no silence is a fault.
        return replace(cls.unset(len(low)), low=sensors.low, high=sensors.high)

    @classmethod
    def unset(cls, n_features: int) -> Self:
        """Return sensors that have no limits, and so are never faulty."""
        return cls(**dict.fromkeys(_LIMITS, np.full(n_features, np.nan)), length=1.0)

    def faults(self, data: Sequences) -> Array:
        """Mark the entries of whole sequences that count as missing."""
        state = self.start(len(data))
        is_faulty = self.scan(data, state, reach=len(data.frames))[0]
        seen = profile(data)
        spans = _spans(seen)
        extent = np.minimum(seen.n_entries / self.length, 1)
        is_dead = self.dullest * (seen.n_entries - 1) >= _MISSED_CHANGES
        is_lost = np.where(spans == 0, is_dead, spans < extent * self.least_span)
        if is_faulty.any() or np.isnan(data.frames.min()):
            is_faulty &= ~np.isnan(data.frames)
            is_lost |= data.sum(is_faulty) > _MOST_FAULTY * seen.n_entries
            rest = replace(data, frames=np.where(is_faulty, np.nan, data.frames))
            is_lost |= _longest_gaps(rest) > self.longest_gap
        if is_lost.any():
            is_faulty |= data.per_frame(is_lost) & ~np.isnan(data.frames)
        return is_faulty

    def faults_in_streams(self, data: Sequences, state: Array | None = None) -> Array:
        """Mark what is out of range or stuck, in recordings of any length.

        With a `state` from `start`, no mark depends on a later frame, and the frames
        may come in pieces. It is updated in place.
        """
        if state is None:
            return self.scan(data, self.start(len(data)), int(self.length))[0]
        return self.scan(data, state, int(self.length), looks_back=False)[0]

    def start(self, n_sequences: int = 1) -> Array:
        """Return the state of some streams before their first frame."""
        state = np.zeros((n_sequences, _DISTRUST + 1, len(self.low)))
        state[:, _LAST] = np.nan
        return state

    def allowing(self, data: Sequences, codes: Array) -> Self:
        """Widen the limits of the features in which new classes would be faulty."""
        is_tight, new = self.faults(data).any(axis=0), self.learn(data, codes)
        limits = {}
        for name in _LIMITS:
            wider = np.minimum if name in _LOWER_LIMITS else np.maximum
            old = getattr(self, name)
            limits[name] = np.where(is_tight, wider(old, getattr(new, name)), old)
        return replace(self, **limits)

    def scan(
        self, data: Sequences, state: Array, reach: int, *, looks_back: bool = True
    ) -> tuple[Array, Array]:
        """Return the faulty entries, and each sequence's longest silences."""
        limits = np.array([self.low, self.high, self.patience])
        is_faulty = np.zeros(data.frames.shape, dtype=np.bool_)
        longest = np.zeros((len(data), len(self.low)))
        offsets = np.array(data.offsets)
        _scan(
            plain(data.frames),
            offsets,
            limits,
            reach,
            looks_back,
            state,
            is_faulty,
            longest,
        )
        return is_faulty, longest


_LIMITS = [field.name for field in fields(Sensors) if field.name != "length"]
_LOWER_LIMITS = "low", "dullest", "least_span"


def _spans(seen: Profile) -> Array:
    return np.where(seen.n_entries >= _FEWEST_ENTRIES, seen.high - seen.low, np.nan)


def _stretched(
    seen: Profile, weights: Array, low: Array, high: Array, share: float
) -> Array:
    """Return a range, times its squared ratio to that of all but a share of sequences.

    With heavy tails that ratio is large, and new sequences go far beyond the old.
    """
    usual = quantiles(seen.ceiling, weights, 1 - share)
    usual = usual - quantiles(seen.floor, weights, share)
    return (high - low) * ((high - low) / np.where(usual > 0, usual, np.nan)) ** 2


def _broken(seen: Profile, codes: Array, weights: Array) -> Array:
    """Mark the few training sequences in which a feature is dead, or grossly off."""
    low = quantiles(seen.floor, weights, _RARE)
    high = quantiles(seen.ceiling, weights, 1 - _RARE)
    reach = _GROSS * _stretched(seen, weights, low, high, 0.25)
    is_odd = (seen.floor < low - reach) | (seen.ceiling > high + reach)
    is_odd |= _spans(seen) == 0
    is_rare = weights @ is_odd <= _RARE * weights.sum()
    # A class of one or two sequences cannot prove that this is its habit.
    is_habit = np.any([is_odd[codes == c].all(axis=0) for c in set(codes)], axis=0)
    return is_odd & is_rare & ~is_habit & ~marks_a_class(is_odd, codes, weights)


def _longest_silences(data: Sequences) -> Array:
    unset = Sensors.unset(data.n_features)
    return unset.scan(data, unset.start(len(data)), 0)[1]


def _longest_gaps(data: Sequences) -> Array:
    """Return each feature's longest run of NaN, as a share of its sequence.

    Frames without any reading do not count, and neither does a short run.
    """
    is_seen = ~np.isnan(data.frames)
    if is_seen.all():
        return np.zeros((len(data), is_seen.shape[1]))
    counts = is_seen.any(axis=1, keepdims=True).astype(np.int64)
    places = np.cumsum(counts, axis=0)
    origins = data.per_frame((places - counts)[data.starts])
    latest = np.maximum.accumulate(np.where(is_seen, places, origins))
    longest = np.maximum.reduceat(places - latest, data.starts)
    return longest * (longest >= _SHORTEST_GAP) / np.maximum(data.sum(counts), 1)


@kernel
def _scan(
    frames: Array,
    offsets: Array,
    limits: Array,
    reach: int,
    looks_back: bool,
    states: Array,
    is_faulty: Array,
    longest: Array,
) -> None:
    """Apply the two rules that follow the frames; also find the longest silences.

    A fault is noticed late. It may then be marked back to where it can have begun.
    """
    low, high, patience, n_features = limits[0], limits[1], limits[2], frames.shape[1]
    for s in range(len(states)):
        state = states[s]
        for t in range(offsets[s], offsets[s + 1]):
            n_changed = n_out = n_judged = 0
            for i in range(n_features):
                x = frames[t, i]
                n_changed += not np.isnan(x) and x != state[_LAST, i]
                n_out += x < low[i] or x > high[i]
                n_judged += not np.isnan(x + low[i])
            for i in range(n_features):
                x, n_marked = frames[t, i], 0.0
                has_changed = not np.isnan(x) and x != state[_LAST, i]
                if has_changed:
                    state[_LAST, i], state[_N_SILENT, i], state[_AGE, i] = x, 0, 0
                else:
                    was_stuck = state[_N_SILENT, i] > patience[i]
                    state[_AGE, i] += 1
                    state[_N_SILENT, i] += n_changed > 0
                    longest[s, i] = max(longest[s, i], state[_N_SILENT, i])
                    if state[_N_SILENT, i] > patience[i]:
                        n_marked = 1.0 if was_stuck else state[_AGE, i] + 1
                if x < low[i] or x > high[i]:
                    state[_N_OUT, i] += 1
                    if state[_N_OUT, i] >= _IN_A_ROW:
                        n_marked = max(n_marked, _IN_A_ROW)
                        if has_changed and 2 * n_out <= n_judged:
                            if state[_DISTRUST, i] == 0:
                                n_marked = max(n_marked, reach)
                            state[_DISTRUST, i] = reach
                elif not np.isnan(x):
                    state[_N_OUT, i] = 0
                if state[_DISTRUST, i] > 0:
                    state[_DISTRUST, i] -= 1
                    n_marked = max(n_marked, 1.0)
                n_marked = n_marked if looks_back else min(n_marked, 1.0)
                for row in range(max(t + 1 - int(n_marked), offsets[s]), t + 1):
                    is_faulty[row, i] = True
