"""Broken sensors: readings that are unlike all of training, and so count as missing.

Two rules follow the frames, so they serve long recordings and online filters too.

- *Out of range*: three readings in a row lie far outside the range of training. While
  such runs keep coming, the gain is wrong, and those between them are wrong too.
- *Stuck*: a feature repeats its value, or has none, far longer than it ever did in
  training, while another one changes.

Two more judge a feature in a whole sequence. Its *level* or its *spread* is far from
that in every training sequence, or it is *lost* for so long that interpolation would
invent it.

Everything is in the units of X, and arrays have one entry a feature. NaN in a limit
means that training could not set it, and then nothing passes it. The constants leave
room for the new subjects of the benchmark sets, and little more.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import measured_part
from skdiffusion._core.features.profiles import (
    Profile,
    marks_a_class,
    moments,
    profile,
    quantiles,
)
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import weighted_quantile

_LEAST_MISSING = 0.25  # of a sparse series; with fewer gaps, interpolation loses little
_FEW_SEQUENCES = 80  # with so many, the caution is three
_NEW_RANGE = 5  # sequences of a batch; fewer may have a broken sensor
_IN_A_ROW = 3  # fewer readings out of range are a spike, which may be the signal
_MARGIN = 0.18  # in ranges of training, for many sequences with light tails
_MOST_STRETCH = 3.0  # of that margin, for a few sequences that reach far
_SPARSE_MARGIN = 5.0  # the same in sparse series, where only other units can be told
# Page's cumulative sum of runs out of range, of which one a sequence is tolerated. So a
# second run soon after another tells of a wrong gain, and a bump does not.
_ALARM = 1.0
_MANY_OUT = 0.1  # of a whole sequence, and `_SHORTEST_GAP`; so many are no bump either
_PATIENCE, _LEAST_PATIENCE = 2.0, 8.0  # times the longest run in training, plus steps
_LEVEL_MARGIN = 2.2  # in standard deviations
_WIDER, _NARROWER = 1.7, 3.0  # than every spread in training
_SUSPECT = 2.2  # divides the widest spread, if a reading is out of range
_LIGHT_TAIL = 3.0  # the greatest spread, over that of nine sequences in ten
_MISSED_CHANGES = 4  # of the dullest training sequence; fewer may be chance
# As a share of a sequence, and in frames. On handwriting, a line through a longer gap
# does more harm than the loss of the whole feature.
_LONGEST_GAP, _SHORTEST_GAP = 0.25, 6
_DEAD, _WILD = 0.05, 0.15  # the shares of the training sequences that may be so broken
_GROSS = 5.0  # the spread of a wild one, over that of the others

# The rows of the state of a scan.
_LAST, _N_SILENT, _AGE, _N_OUT, _EXCESS, _SUSPECTED = range(6)


class Faults(NamedTuple):
    """What is wrong with whole sequences.

    Attributes
    ----------
    entries : ndarray of bool of shape (n_frames, n_features)
        The readings that count as missing.
    features : ndarray of bool of shape (n_sequences, n_features)
        What the user should hear of.
    """

    entries: Array
    features: Array


@dataclass(frozen=True)
class Sensors:
    """What each sensor does while it works.

    Attributes
    ----------
    bounds : ndarray of shape (2, n_features)
        Readings below the first or above the second are out of range.
    levels, spreads : ndarray of shape (2, n_features)
        Such limits of a sequence's mean, and of its mean absolute deviation.
    patience : ndarray of shape (n_features,)
        For how many changes of other features it may stand still.
    dullest : ndarray of shape (n_features,)
        The least share of a training sequence's steps at which it changes.
    longest_gap : ndarray of shape (n_features,)
        The share of a sequence for which it may be missing, and yet be interpolated.
    length : float
        The median length of the training sequences. A shorter one may spread less, and
        a wrong gain is remembered for no longer.
    """

    bounds: Array
    levels: Array
    spreads: Array
    patience: Array
    dullest: Array
    longest_gap: Array
    length: float

    @classmethod
    def learn(cls, data: Sequences, codes: Array) -> Self:
        """Measure sequences without padding or glitches; `codes` number the classes."""
        unset, weights = cls.unset(data.n_features), data.weights
        least, most = np.fmin.reduce, np.fmax.reduce
        seen, (levels, spreads) = profile(data), moments(data)
        if is_sparse(data):  # a few measurements show little, and silence is usual
            low, high = least(seen.low), most(seen.high)
            margin = _SPARSE_MARGIN * np.where(high > low, high - low, np.nan)
            return replace(unset, bounds=np.array([low - margin, high + margin]))
        # A static column is no sensor, and a few subjects do not show its range.
        is_unfit = _broken(levels, spreads, codes, weights) | ~(spreads > 0).any(axis=0)
        silences = unset.scan(data)[1]
        seen = Profile(*np.where(is_unfit, np.nan, seen))
        levels, spreads, silences = np.where(
            is_unfit, np.nan, [levels, spreads, silences]
        )
        n_judged = np.maximum((~np.isnan(seen.floor)).sum(axis=0), 1)
        caution = 1 + np.sqrt(_FEW_SEQUENCES / n_judged) + _FEW_SEQUENCES / n_judged

        # Where tails are heavy, new sequences go far beyond the old ones.
        low, high = least(seen.floor), most(seen.ceiling)
        usual = quantiles(seen.ceiling, weights, 0.9)
        usual -= quantiles(seen.floor, weights, 0.1)
        tail = _ratio(most(spreads), quantiles(spreads, weights, 0.9))
        heavy = np.maximum(tail / _LIGHT_TAIL, 1) ** 2
        stretch = np.minimum(_ratio(high - low, usual) ** 2, _MOST_STRETCH * heavy)
        margin = _MARGIN * caution * stretch * (high - low)
        room = np.sqrt(caution) * heavy
        shift = _LEVEL_MARGIN * room * _deviation(levels, spreads, weights)

        n_steps = np.where(np.isnan(spreads), np.nan, seen.n_entries - 1)
        dullest = least(seen.n_changes / n_steps)
        is_lively = np.where(dullest > 0, 1.0, np.nan)
        narrowest = is_lively * least(spreads) / (_NARROWER * caution)
        # Where much of a sequence is still, a longer one may be still for longer.
        can_stick = np.where(most(silences / data.lengths[:, None]) < 0.5, 1.0, np.nan)
        usual_gap = quantiles(_longest_gaps(data), weights, 1 - _DEAD)
        return cls(
            np.array([low - margin, high + margin]),
            np.array([least(levels) - shift, most(levels) + shift]),
            np.array([narrowest, _WIDER * room * most(spreads)]),
            can_stick * (_PATIENCE * caution * most(silences) + _LEAST_PATIENCE),
            dullest,
            is_lively * np.maximum(_PATIENCE * usual_gap, _LONGEST_GAP),
            weighted_quantile(data.lengths, weights),
        )

    @classmethod
    def unset(cls, n_features: int) -> Self:
        """Return sensors that have no limits, and so are never faulty."""
        pair, one = np.full((2, n_features), np.nan), np.full(n_features, np.nan)
        return cls(pair, pair, pair, one, one, one, 1.0)

    def faults(self, data: Sequences) -> Faults:
        """Judge whole sequences.

        One in which every feature is off keeps its readings: nothing else is left, and
        their shapes still say something.
        """
        is_seen = ~np.isnan(data.frames)
        entries = self.scan(data)[0] & is_seen
        is_out = (data.frames < self.bounds[0]) | (data.frames > self.bounds[1])
        n_entries, n_out = data.sum(1 * is_seen), data.sum(1 * is_out)
        levels, spreads = moments(data.without(is_out))
        narrowest = self.spreads[0] * np.minimum(n_entries / self.length, 1)
        # Beside a bump the rest is as usual, and under a wrong gain it is wide too.
        widest = self.spreads[1] / np.where(n_out > 0, _SUSPECT, 1)
        is_off = (levels < self.levels[0]) | (levels > self.levels[1])
        is_off |= (spreads > widest) | ((spreads > 0) & (spreads < narrowest))
        is_off |= n_out >= np.maximum(_MANY_OUT * n_entries, _SHORTEST_GAP)
        is_dead = (spreads == 0) & (self.dullest * (n_entries - 1) >= _MISSED_CHANGES)
        if not (is_off.any() or is_dead.any() or entries.any()) and is_seen.all():
            return Faults(entries, is_off)
        is_lost = (
            is_off | is_dead | (_longest_gaps(data.without(entries)) > self.longest_gap)
        )
        entries |= data.per_frame(is_lost) & is_seen
        features = data.sum(1 * entries) > 0
        moves = profile(data).n_changes > 0
        is_sound = moves & ~is_off & (n_out == 0)
        is_kept = moves & (is_off.any(axis=1) & ~is_sound.any(axis=1))[:, None]
        return Faults(entries & ~data.per_frame(is_kept), features)

    def start(self, n_sequences: int = 1) -> Array:
        """Return the state of some streams before their first frame."""
        state = np.zeros((n_sequences, _SUSPECTED + 1, len(self.patience)))
        state[:, _LAST] = np.nan
        return state

    def allowing(self, data: Sequences, codes: Array, *, are_new: bool) -> Self:
        """Widen the limits of the features in which more training data is faulty.

        New classes may do anything. A new subject of known ones may have another range,
        if several sequences show it, but no dead sensor.
        """
        n_faulty = self.faults(data).features.sum(axis=0)
        is_tight = n_faulty >= (1 if are_new else _NEW_RANGE)
        if not is_tight.any():
            return self
        new, limits = self.learn(data, codes), {}
        for name in "bounds", "levels", "spreads":
            old, other = getattr(self, name), getattr(new, name)
            wider = np.minimum(old[0], other[0]), np.maximum(old[1], other[1])
            limits[name] = np.where(is_tight & (are_new | ~np.isnan(wider)), wider, old)
        if are_new:
            for name in "patience", "dullest", "longest_gap":
                limits[name] = np.where(is_tight, np.nan, getattr(self, name))
        return replace(self, **limits, length=self.length)

    def scan(self, data: Sequences, state: Array | None = None) -> tuple[Array, Array]:
        """Mark what is out of range or stuck; also return the longest silences.

        With a `state` from `start`, no mark depends on a later frame, and the frames
        may come in pieces. It is updated in place.
        """
        looks_back = state is None
        state = self.start(len(data)) if state is None else state
        limits = np.vstack([self.bounds, self.patience])
        offsets = np.array(data.offsets)
        is_faulty = np.zeros(data.frames.shape, dtype=np.bool_)
        longest = np.zeros((len(data), len(self.patience)))
        frames, length = plain(data.frames), float(self.length)
        _scan(frames, offsets, limits, length, looks_back, state, is_faulty, longest)
        return is_faulty, longest


def is_sparse(data: Sequences) -> bool:
    """Tell whether so much is missing that the pattern of the gaps is data itself.

    Padding and static columns do not count.
    """

    def tally(chunk: Sequences) -> Array:
        chunk = measured_part(chunk)
        gaps, lengths = chunk.sum(np.isnan(chunk.frames)), chunk.lengths[:, None]
        low, high = (
            f.reduceat(chunk.frames, chunk.starts) for f in (np.minimum, np.maximum)
        )
        moves = (low != high) & (gaps < lengths)
        return np.asarray(chunk.weights @ np.broadcast_arrays(gaps, lengths, moves))

    if not data.has_missing():
        return False
    gaps, lengths, moves = np.sum(list(data.map(tally)), axis=0)
    n_missing, n_entries = gaps[moves > 0].sum(), lengths[moves > 0].sum()
    return bool(n_missing >= _LEAST_MISSING * n_entries > 0)


def _ratio(first: Array, second: Array) -> Array:
    return np.asarray(first / np.where(second > 0, second, np.nan))


def _deviation(levels: Array, spreads: Array, weights: Array) -> Array:
    """Return about the standard deviation of all frames, within and among sequences."""
    weights = weights[:, None] * ~np.isnan(levels)
    shares = _ratio(weights, weights.sum(axis=0))
    among = levels - np.nansum(shares * levels, axis=0)
    # For Gaussian values, the variance is pi / 2 times the squared mean deviation.
    return np.sqrt(np.nansum(shares * (among**2 + np.pi / 2 * spreads**2), axis=0))


def _broken(levels: Array, spreads: Array, codes: Array, weights: Array) -> Array:
    """Mark the few training sequences in which a feature is dead, or grossly off."""
    low, high = (quantiles(levels, weights, q) for q in (_WILD, 1 - _WILD))
    median, wide = (quantiles(spreads, weights, q) for q in (0.5, 1 - _WILD))
    factor = np.maximum(_ratio(wide, median) ** 2, _GROSS)
    shift = factor / 2 * (wide + high - low)
    is_wild = (
        (spreads > factor * wide) | (levels < low - shift) | (levels > high + shift)
    )
    is_broken = np.zeros(levels.shape, dtype=bool)
    for is_odd, share in (spreads == 0, _DEAD), (is_wild, _WILD):
        is_rare = weights @ is_odd <= share * weights.sum()
        # A class of one or two sequences cannot prove that this is its habit.
        is_habit = np.any([is_odd[codes == c].all(axis=0) for c in set(codes)], axis=0)
        is_broken |= (
            is_odd & is_rare & ~is_habit & ~marks_a_class(is_odd, codes, weights)
        )
    return is_broken


def _longest_gaps(data: Sequences) -> Array:
    """Return each feature's longest run of NaN, as a share of its sequence.

    Frames without any reading do not count, and neither does a short run.
    """
    is_seen = ~np.isnan(data.frames)
    if is_seen.all():
        return np.zeros((len(data), is_seen.shape[1]))
    counts = np.where(is_seen.any(axis=1, keepdims=True), 1, 0)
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
    length: float,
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
            n_changed = n_out = 0
            for i in range(n_features):
                n_out += frames[t, i] < low[i] or frames[t, i] > high[i]
                n_changed += (
                    not np.isnan(frames[t, i]) and frames[t, i] != state[_LAST, i]
                )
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
                        # A value that stuck was wrong when it first came.
                        n_run = state[_AGE, i] + (not np.isnan(x))
                        n_marked = 1.0 if was_stuck else n_run

                is_out = x < low[i] or x > high[i]
                if not np.isnan(x):
                    state[_N_OUT, i] = state[_N_OUT, i] + 1 if is_out else 0
                if state[_N_OUT, i] >= _IN_A_ROW:
                    n_marked = max(n_marked, _IN_A_ROW)

                # A code that repeats, or a jolt of most features, is no wrong gain.
                is_new_run = is_out and state[_N_OUT, i] == _IN_A_ROW and has_changed
                excess = state[_EXCESS, i] - 1 / length
                excess += is_new_run and 2 * n_out <= n_features
                state[_EXCESS, i] = min(max(excess, 0), _ALARM + 1)
                state[_SUSPECTED, i] = state[_SUSPECTED, i] + 1 if excess > 0 else 0
                if excess > _ALARM:
                    n_marked = max(n_marked, state[_SUSPECTED, i])
                    state[_SUSPECTED, i] = 0

                n_marked = n_marked if looks_back else min(n_marked, 1.0)
                for row in range(max(t + 1 - int(n_marked), offsets[s]), t + 1):
                    is_faulty[row, i] = True
