"""Pauses between words, which no training sequence has shown: stillness, or noise."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from skdiffusion._bank.live.connected import PAUSE, Segments, WordLoop
from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.chain import Chain

_LIVELY = 0.75  # quantile of the windows' spreads: above pauses, and below jumps
_STILL = 0.15  # of that spread, as a deviation; a window that varies less is still
_STILL_GAIN = 1.0  # nats a frame: enough for a word's edge, too little to split one
_WELL_EXPLAINED = 0.99  # quantile of the log densities of the frames that move
_QUIET = 0.5  # deviations of the training frames; louder noise may well be words
_WORSE = 1.0  # nats a frame; two stretches of like noise differ by less
_HANDICAP = 0.25  # nats a value, which a density gains just by knowing the recording
_LEAST_VARIANCE = 1e-4  # of a pause, in standardised units
_MOST_DRIFT = 1.4  # squared change over a least pause to that over a frame; noise has 1
_KEPT = 0.85  # of those changes; the largest may be the jumps at a pause's ends
_N_ADAPTATIONS = 2  # each costs a pass over the recording
_MOST_SEEDS = 200  # so that the time grows with the length, and not its square


def pause_chain(least: int) -> Chain:
    """Return a chain that lasts `least` frames or more, each length as likely."""
    arcs, states = np.eye(least, k=1), np.eye(least)
    arcs[-1, -1] = 1.0
    return Chain.from_matrix(states[0], arcs, states[-1])


def _still_frames(levels: Array, width: int) -> Array:
    """Mark the frames of each window that varies far less than the recording's others.

    `levels` are standardised. A window needs two values of a feature to count.
    """
    if len(levels) < width:
        return np.zeros(len(levels), dtype=bool)
    squares, counts = np.zeros((2, len(levels) - width + 1))
    for first, second in combinations(range(width), 2):
        steps = levels[first:][: len(counts)] - levels[second:][: len(counts)]
        squares += np.nansum(steps**2, axis=1)
        counts += np.isfinite(steps).sum(axis=1)
    spread = squares / np.maximum(counts, 1)
    is_still = (spread <= _STILL**2 * np.quantile(spread, _LIVELY)) & (counts > 0)
    return np.convolve(is_still, np.ones(width)) > 0


def with_pauses(
    loop: WordLoop,
    log_density: Array,
    frames: Array,
    scale: Array,
    n_levels: int,
    least: int,
    *,
    outlined: bool,
) -> Segments:
    """Decode with pauses, whose density is adapted to the recording.

    A still frame fits a pause a little better than any word. Others have a Gaussian
    density, fitted to the stretch that best predicts what the words explain badly,
    and then to the pauses found. It is kept if it gains more than the Bayesian
    information criterion asks, and its frames do not drift.

    Words may be still, or noise, themselves. So noise is a pause only if the words
    explain it worse than other frames, or if it is quiet and they are `outlined`; and
    words that are not outlined keep the still frames that they explain best of all.
    The first `n_levels` features are levels, and any others their changes.
    """
    values, best_word = frames / scale, log_density.max(axis=0)
    levels = values[:, :n_levels]
    is_still, ceiling = _still_frames(levels, least + 1), np.inf
    if not (outlined or is_still.all()):
        ceiling = np.quantile(best_word[~is_still], _WELL_EXPLAINED, method="higher")
    held = np.where(is_still, np.minimum(best_word, ceiling) + _STILL_GAIN, -np.inf)

    def is_background(rows: Array) -> bool:
        # Fewer frames than a seed has would fit a Gaussian of their own too well.
        if len(rows) < 2 * least or _drifts(values, rows, least):
            return False
        if outlined and _moments(levels[rows])[1].mean() < _QUIET**2:
            return True
        others = np.delete(best_word, np.union1d(rows, np.flatnonzero(is_still)))
        here = np.median(best_word[rows])
        return bool(others.size and here + _WORSE < np.median(others))

    def decoded(pause: Array) -> Segments:
        return loop.best(np.vstack([log_density, np.tile(pause, (least, 1))]))

    def adapted(rows: Array) -> Iterator[Segments]:
        for _ in range(_N_ADAPTATIONS):
            found = decoded(
                np.where(is_still, held, _log_gaussian(values, scale, rows))
            )
            is_pause = np.repeat(found.codes == PAUSE, found.stops - found.starts)
            rows = np.flatnonzero(is_pause & ~is_still)
            if not is_background(rows):
                return
            price = values.shape[1] * np.log(len(rows))
            yield found._replace(score=found.score - price)

    candidates = [decoded(held)]
    for rows in _seeds(values, scale, np.where(is_still, np.inf, best_word), 2 * least):
        candidates += adapted(rows)
    return max(candidates, key=lambda found: found.score)


def _drifts(values: Array, rows: Array, lag: int) -> bool:
    """Tell whether some frames go somewhere, where noise would stay in its place."""
    rows = rows[:-lag][rows[lag:] - rows[:-lag] == lag]
    if not rows.size:
        return False
    steps = values[rows + np.array([[1], [lag]])] - values[rows]
    squares = np.sort(np.nan_to_num(steps**2), axis=1)
    near, far = squares[:, : int(np.ceil(_KEPT * len(rows)))].mean(axis=1)
    ratios = (far + _LEAST_VARIANCE) / (near + _LEAST_VARIANCE)
    return bool(np.log(ratios).mean() > np.log(_MOST_DRIFT))


def _seeds(values: Array, scale: Array, rival: Array, width: int) -> list[Array]:
    """Return the stretches whose Gaussians gain most, elsewhere and in place."""
    stride = max(width // 2, len(values) // _MOST_SEEDS)
    windows = np.arange(0, len(values) - width + 1, stride)[:, None] + np.arange(width)
    seeds = [rows for rows in windows if not _drifts(values, rows, width // 2)]
    gains = np.zeros((len(seeds), 2))
    for gain, rows in zip(gains, seeds, strict=True):
        each = np.maximum(_log_gaussian(values, scale, rows) - rival, 0.0)
        gain[:] = np.delete(each, rows).sum(), each[rows].sum()
    return [seeds[best] for best in np.unique(gains.argmax(axis=0))] if seeds else []


def _moments(some: Array) -> tuple[Array, Array]:
    """Return the mean and variance, steadied by a pseudo-count of all features'."""
    counts = np.maximum(len(some) - np.isnan(some).sum(axis=0), 1)
    mean = np.nansum(some, axis=0) / counts
    squares = np.nansum((some - mean) ** 2, axis=0)
    return mean, (squares + (squares / counts).mean()) / counts + _LEAST_VARIANCE


def _log_gaussian(values: Array, scale: Array, rows: Array) -> Array:
    """Score all frames, in their own units, by a diagonal Gaussian of some rows."""
    mean, variance = _moments(values[rows])
    terms = (values - mean) ** 2 / variance + np.log(2 * np.pi * variance * scale**2)
    return np.asarray(-np.nansum(terms / 2 + _HANDICAP, axis=1))
