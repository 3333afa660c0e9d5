"""What the classes have in common, as the centre of a prior on a network's step.

The prior is made of pseudo-counts: steps that were never observed, whose Gram matrix,
of shape (row_size, row_size), is added to that of the real ones. Some are steps of all
classes about their own mean paths (`hmm.mean_paths`), and lend a class with few
sequences the dynamics and the noise of the others. The rest are independent noise on
the frames, as a ridge is. There is much of it on the frame that a step leaves, so only
strong dynamics survive, and a little on the frame that it reaches, so no covariance
collapses.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.summary import Summary

# The pseudo-counts, for each unit of alpha:
_SEQUENCES = 60.0  # sequences of pooled steps
_NOISE_BEFORE = 30.0  # variance on the earlier frame, over that of the data
_NOISE_AFTER = 0.5  # and on the later one
FIRST_FRAMES = 100.0  # first frames


def pseudo_counts(
    summary: Summary, form: StandardForm, alpha: float
) -> tuple[Array, float]:
    """Return the Gram matrix of the pseudo-counts, and their number of steps."""
    d, n = form.n_observed, form.n_units
    pairs, n_steps = _pairs(summary, alpha)
    units = np.eye(d, n) * (summary.scale / form.scale[:d])[:, None]
    # From a pair of frames to a row; the activation is taken as its tangent at zero.
    rows = np.zeros((2 * d, form.row_size))
    rows[:, :n] = np.vstack([-units, units])
    rows[:d, n : 2 * n] = units * form.slope(np.zeros(n))
    rows[:d, form.x_columns] = units
    gram = rows.T @ pairs @ rows
    # Earlier frames get the noise of the one that a step leaves.
    lagged = n + np.arange(form.n_regressors)[form.lag_columns]
    noise = alpha * summary.n_frames * _NOISE_BEFORE * np.diag(rows[:d, n:]) ** 2
    gram[lagged, lagged] += np.tile(noise, form.n_lags - 1)
    return gram, n_steps


def pseudo_scatter(summary: Summary, alpha: float) -> tuple[Array, float]:
    """Return the same for a density without memory: of the later frames alone."""
    pairs, n_steps = _pairs(summary, alpha)
    later = slice(len(summary.scale), None)
    return pairs[later, later].copy(), n_steps


def _pairs(summary: Summary, alpha: float) -> tuple[Array, float]:
    assert summary.pairs is not None
    n_steps = alpha * _SEQUENCES * (summary.length - 1)
    noise = np.outer([_NOISE_BEFORE, _NOISE_AFTER], summary.varies).ravel()
    return n_steps * summary.pairs + np.diag(alpha * summary.n_frames * noise), n_steps
