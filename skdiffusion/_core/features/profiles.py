"""Summaries of each sequence, and how the sequences of a set compare by them."""

from __future__ import annotations

from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from skdiffusion._core.arrays import Array
from skdiffusion._core.runtime.compiled import kernel, plain
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import column_moments

FEWEST_ENTRIES = 5  # fewer do not show what is normal in a sequence
_FEWEST_SAMPLED = 4  # sequences of a class, so that there are pairs to compare
_BY_CHANCE = 0.005  # how often faults that strike at random may seem to mark a class

_GOLDEN_ANGLE = 2.399963229728653  # its multiples never repeat, and spread evenly
_FINGERPRINT = np.dtype([("key", float), ("digest", "S32")])


class Profile(NamedTuple):
    """Arrays of shape (n_sequences, n_features); missing entries are skipped.

    Attributes
    ----------
    low, high : ndarray
        The extremes, or NaN if there is no entry.
    floor, ceiling : ndarray
        The extremes that three entries in a row reach, or NaN if there are fewer.
    n_entries, n_changes : ndarray
        How many entries there are, and how many differ from the one before.
    """

    low: Array
    high: Array
    floor: Array
    ceiling: Array
    n_entries: Array
    n_changes: Array


def profile(data: Sequences, skips_repeats: bool = False) -> Profile:
    """Measure each feature of each sequence; a run of one value may count once."""
    result = np.empty((len(Profile._fields), len(data), data.frames.shape[1]))
    _write_profile(plain(data.frames), data.offsets, skips_repeats, result)
    result[np.isinf(result)] = np.nan
    return Profile(*result)


def moments(data: Sequences) -> Array:
    """Return each sequence's means, and its mean absolute deviations from them.

    The result has the shape (2, n_sequences, n_features), and is NaN for a feature with
    only a few entries.
    """
    is_seen = ~np.isnan(data.frames)
    counts = data.sum(1 * is_seen)
    counts = np.where(counts >= FEWEST_ENTRIES, counts, np.nan)

    def offsets(origins: Array) -> Array:
        return np.where(is_seen, data.frames - data.per_frame(origins), 0.0)

    # Counted from one of the entries, equal ones have a deviation of exactly zero.
    highest = np.fmax.reduceat(data.frames, data.starts)
    means = highest + data.sum(offsets(highest)) / counts
    return np.array([means, data.sum(np.abs(offsets(means))) / counts])


def even_sample(n_items: int, most: int) -> Array:
    """Return the indices of at most so many evenly spaced items."""
    n_kept = min(n_items, most)
    return np.arange(n_kept) * n_items // max(n_kept, 1)


def class_samples(
    data: Sequences, codes: Array, most_classes: int, most_frames: int
) -> list[Sequences]:
    """Return evenly spaced sequences of each of some classes."""
    present = np.unique(codes)
    chosen = present[:: -(-len(present) // most_classes)]
    size, samples = most_frames // len(chosen), []
    for rows in (np.flatnonzero(codes == code) for code in chosen):
        stride = min(data.lengths[rows].sum() // size, len(rows) // _FEWEST_SAMPLED)
        samples.append(data.take(rows[:: max(stride, 1)]).fetched())
    return samples


def quantiles(values: Array, weights: Array, share: float) -> Array:
    """Return `summary.weighted_quantile` of each column."""
    order = np.argsort(values, axis=0)
    values = np.take_along_axis(values, order, axis=0)
    cumulated = np.cumsum(weights[order] * ~np.isnan(values), axis=0)
    rows = (cumulated < share * cumulated[-1]).sum(axis=0)
    return values[rows, np.arange(values.shape[1])]


def marks_a_class(
    is_shown: Array, codes: Array, weights: Array, least_share: float = 0.0
) -> Array:
    """Tell, for each column of marks, whether they gather in some class beyond chance.

    A fault strikes all classes alike, so what does not is signal. This is a binomial
    test of each class against the rate in the others, with Bonferroni's correction.
    The marks must also be on `least_share` of that class.
    """
    codes = np.unique(codes, return_inverse=True)[1]
    sizes = np.bincount(codes, weights)[:, None]
    counts = np.zeros((len(sizes), is_shown.shape[1]))
    np.add.at(counts, codes, weights[:, None] * is_shown)
    rates = (counts.sum(axis=0) - counts + 0.5) / (sizes.sum() - sizes + 1)
    tails = betainc(np.maximum(counts, 1), sizes - counts + 1, rates)
    # One sequence proves nothing, and one class has no others to differ from.
    is_marked = (counts >= np.maximum(least_share * sizes, 2)) & (
        tails * len(sizes) < _BY_CHANCE
    )
    return np.asarray(is_marked.any(axis=0) & (len(sizes) > 1))


@kernel
def _write_profile(
    frames: Array, offsets: Array, skips_repeats: bool, result: Array
) -> None:
    for s, i in np.ndindex(result.shape[1:]):
        low, high, floor, ceiling = np.inf, -np.inf, np.inf, -np.inf
        last = before_last = 0.0
        n_entries = n_changes = 0
        for t in range(offsets[s], offsets[s + 1]):
            x = frames[t, i]
            if np.isnan(x) or (skips_repeats and n_entries > 0 and x == last):
                continue
            low, high = min(low, x), max(high, x)
            if n_entries >= 2:
                floor = min(floor, max(x, last, before_last))
                ceiling = max(ceiling, min(x, last, before_last))
            n_changes += n_entries > 0 and x != last
            n_entries += 1
            last, before_last = x, last
        result[0, s, i], result[1, s, i] = low, high
        result[2, s, i], result[3, s, i] = floor, ceiling
        result[4, s, i], result[5, s, i] = n_entries, n_changes


def ranks(data: Sequences) -> Array:
    """Return each sequence's rank among the distinct ones; copies share theirs.

    Whatever picks or deals sequences goes by this, so that their order cannot matter.
    The numbers follow a smooth function of the frames that treats all features alike.
    So for standardised data, neither rounding nor the order of the columns moves them.
    """
    prints = np.concatenate(list(data.map(_fingerprints)))
    _, first, which = np.unique(
        prints["digest"], return_index=True, return_inverse=True
    )
    # Sequences that differ only in the order of their columns have the same key.
    order = np.argsort(prints["key"][first], kind="stable")
    return np.argsort(order)[which]


def content_ranks(data: Sequences) -> Array:
    """Return the `ranks` of sequences in any units."""
    center, scale, varies, _ = column_moments(data)

    def standardised(part: Sequences) -> Sequences:
        return replace(part, frames=((part.frames - center) / scale)[:, varies])

    return ranks(data.transformed(standardised))


def _fingerprints(data: Sequences) -> Array:
    frames = np.nan_to_num(data.frames, nan=_GOLDEN_ANGLE)
    phases = np.cos(_GOLDEN_ANGLE * (data.positions + 1.0))
    result = np.empty(len(data), _FINGERPRINT)
    result["key"] = data.sum(phases * np.sin(frames + 1).sum(axis=1))
    result["digest"] = [sha256(x.tobytes()).digest() for x in data.split(data.frames)]
    return result


def distinct(data: Sequences) -> tuple[Sequences, Array]:
    """Return each sequence once, in the order of its rank, and every sequence's rank.

    Copies add their weights, so a weight and a repetition come to the same.
    """
    rank = ranks(data)
    first = np.unique(rank, return_index=True)[1]
    return replace(data.take(first), weights=np.bincount(rank, data.weights)), rank
