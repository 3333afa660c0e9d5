"""Facts about a whole sequence that models of its cleaned path hardly see.

Each fact is scaled so that a difference of three is one that anybody would notice.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.profiles import profile
from skdiffusion._core.sequences import Sequences

LENGTH = 0
"""The column of the fact that is unknown until a sequence has ended."""

_PER_LOG_LENGTH = 3.0  # so three is a factor of 2.7
_PER_SHARE = 6.0  # half of a channel's entries
_PER_CUT = 15.0  # a fifth of the frames
_PER_LOG_HEIGHT = 2.0  # 3.5 deviations


def is_in_path(n_facts: int) -> Array:
    """Mark the facts that a path hints at too: its length, and its repeats."""
    by_channel = np.repeat([False, True, False], (n_facts - 5) // 3)
    return np.append([True, False, False, True, False], by_channel)


def facts_of(
    recorded: Sequences,
    believed: Sequences,
    moving: Sequences,
    paths: Sequences,
    channels: Array,
) -> Array:
    """Compare the stages of the cleaning, all standardised.

    Parameters
    ----------
    recorded : Sequences
        Without padding.
    believed : Sequences
        The same rows, with NaN for glitches and for the readings of broken sensors.
    moving : Sequences
        Without the still ends of those.
    paths : Sequences
        Evenly spaced.
    channels : ndarray of int
        The columns that change within a sequence.

    Returns
    -------
    ndarray of shape (n_sequences, 5 + 3 * n_channels)
        The length of the path, and the share of the frames that were cut. Then, for
        all channels together and for each: the share of missing entries, the share of
        steps without a change, and the most extreme reading that was removed.
    """
    seen = profile(moving)
    n_entries, n_changes = seen.n_entries[:, channels], seen.n_changes[:, channels]
    missing = _PER_SHARE * (1 - n_entries / moving.lengths[:, None])
    n_steps = np.maximum(n_entries - 1, 0)
    repeated = _PER_SHARE * (n_steps - n_changes) / np.maximum(n_steps, 1)
    removed = np.zeros(missing.shape)
    if (is_missing := np.isnan(believed.frames)).any():
        values = np.nan_to_num(recorded.frames * is_missing)[:, channels]
        low, high = (f.reduceat(values, recorded.starts) for f in (np.fmin, np.fmax))
        height = _PER_LOG_HEIGHT * np.log1p(np.maximum(high, -low))
        removed = np.where(high >= -low, height, -height)
    columns = [
        _PER_LOG_LENGTH * np.log(paths.lengths),
        _PER_CUT * (1 - moving.lengths / recorded.lengths),
        missing.mean(axis=1),
        repeated.mean(axis=1),
        np.abs(removed).max(axis=1),
    ]
    return np.column_stack([*columns, missing, repeated, removed])
