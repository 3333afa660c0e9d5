"""The E-step: from the smoother's moments to a network's sufficient statistics."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.model import Statistics, add, leaf
from skdiffusion._core.network.kalman.backward import (
    BEFORE,
    CROSS,
    CURVATURE,
    smooth_covariances,
    smooth_means,
)
from skdiffusion._core.network.kalman.forward import FRAME, Evidence, Filtered, Tree
from skdiffusion._core.network.kalman.transitions import Transitions
from skdiffusion._core.network.measurement import measurement_statistics
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics.gaussian import diagonal_matrix, outer, transpose
from skdiffusion._core.sde.step import (
    Lattice,
    gap_factors,
    gap_grams,
    share_among_nodes,
)
from skdiffusion._core.sequences import Sequences


def expected_statistics(
    params: NetworkParams,
    data: Sequences,
    law: Transitions,
    evidence: Evidence,
    run: tuple[Filtered, Tree],
) -> Statistics:
    """Smooth a `run` of the filter, which is used up, and weigh the sequences.

    The residuals of hidden units without noise are zero, and say nothing about their
    weights. As in `Paths.with_adjoint`, their adjoints take that place.
    """
    settings, form, (record, tree) = params.settings, params.settings.form, run
    d, weights = form.n_observed, data.per_frame(data.weights)
    is_noisy = settings.has_measurement_noise
    spread = smooth_covariances(law, evidence, tree, weights, variances=is_noisy)
    means, adjoints = smooth_means(law, evidence, tree, record)
    noises, arrivals = law.noises, means
    if settings.is_quiet:
        _, widths = gap_factors(params.law.rates, law.gaps[:, None])
        imagined = form.quiet * law.gaps[:, None] * widths**2
        imagined[0] *= settings.has_exact_start
        noises = noises + diagonal_matrix(imagined)
        arrivals = means + imagined[law.index] * adjoints
    # The covariances of the steps' noise; at a first frame, that is the state itself.
    counts = np.bincount(law.index, weights, len(law.gaps))[:, None, None]
    shocks = counts * law.noises - law.noises @ spread.steps[:, CURVATURE] @ law.noises

    gaps, later = law.gaps[law.index[1:]], weights[1:] * (law.index[1:] > 0)
    inputs = None if data.inputs is None else data.inputs[:-1]
    rows = form.rows(means[:-1], arrivals[1:], inputs, gaps)
    cross = -spread.steps[:, CROSS] @ noises
    before, lattice = spread.steps[:, BEFORE], params.parts.step.lattice
    scatter = step_scatter(law, shocks, cross, before, form.row_size, lattice)
    statistics: Statistics = {
        **first_statistics(params, arrivals[data.starts], shocks[0], data.weights),
        "step": add(gap_grams(rows, later[None], gaps, lattice), scatter),
    }
    if is_noisy:
        errors = measurement_statistics((evidence.frames - means)[:, :d] ** 2, weights)
        is_seen = ~np.isnan(evidence.frames[tree.nodes[:, FRAME]])
        doubt = (spread.variances * is_seen).sum(axis=0)[:d]
        statistics["measurement"] = add(errors, {"squares": doubt})
    return statistics


def step_scatter(
    law: Transitions,
    shocks: Array,
    cross: Array,
    before: Array,
    row_size: int,
    lattice: Lattice,
) -> Statistics:
    """Return what covariances add to the Gram matrices of the mean rows.

    They are those of the noise, of the earlier value with it, and of that value.
    """
    n, gaps = shocks.shape[-1], law.gaps[1:, None, None]
    change, cross, before = law.matrices[1:] - np.eye(n), cross[1:], before[1:]
    with_step = before @ transpose(change) + cross
    steps = change @ with_step + transpose(change @ cross) + shocks[1:]
    blocks = np.stack([steps / gaps, with_step, before * gaps], axis=1)
    result: Statistics = {}
    for node, members, shares in share_among_nodes(law.gaps[1:], lattice):
        steps, with_step, before = np.tensordot(shares, blocks[members], 1)
        gram = np.zeros((row_size, row_size))
        gram[:n, :n], gram[n : 2 * n, n : 2 * n] = steps, before
        gram[n : 2 * n, :n] = 2 * with_step
        result[node] = (gram + gram.T)[None] / 2
    return result


def first_statistics(
    params: NetworkParams, means: Array, spread: Array, weights: Array
) -> Statistics:
    """Return the statistics of the units at first frames, from their moments."""
    form, parts = params.settings.form, params.parts
    d, first = form.n_observed, form.restore(means)
    spread = spread * outer(form.scale, form.scale)
    seen, hidden = (first[:, :d], spread[:d, :d]), (first[:, d:], spread[d:, d:])
    return {
        "first": _first_moments(parts.first, params.first, *seen, weights),
        "hidden": _first_moments(parts.hidden, params.hidden, *hidden, weights),
    }


def _first_moments(
    family: Mixtures, params: MixtureParams, means: Array, spread: Array, weights: Array
) -> Statistics:
    """Return the statistics of first values, whose summed covariance is `spread`."""
    statistics = family.evaluate_frames(params, means).accumulate(weights[None])
    (moments,) = leaf(statistics, "moments")
    spread = (spread + spread.T) / outer(2 * family.scale, family.scale)
    is_diagonal = family.covariance_type == "diag"
    moments[:, :-1, :-1] += np.diag(spread)[:, None, None] if is_diagonal else spread
    return statistics
