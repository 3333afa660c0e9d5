"""The E-step: a network's sufficient statistics, from a smoother or from paths.

They are ``first`` and ``hidden``, of the first frames; ``step``, the Gram matrices of
eq. 51-52; and ``measurement`` and ``curves`` where the network has those. A Gram matrix
is that of the mean rows (see `sde.step`), plus the rows' covariances. Rows are built
here for the whole state, and `_select` keeps the columns that the learner reads.

The residuals of hidden units without noise are zero, and say nothing about their
weights. With the derivative of the log-likelihood, their *adjoint*, in place of a
residual, the same statistics give the true gradient.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.model import Statistics, add, leaf
from skdiffusion._core.network import kalman
from skdiffusion._core.network.dispersion import curve_statistics, unit_pairs
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import follow, measurement_errors
from skdiffusion._core.network.state_space import StateSpace
from skdiffusion._core.numerics.gaussian import (
    diagonal,
    diagonal_matrix,
    outer,
    transpose,
)
from skdiffusion._core.runtime.compiled import plain
from skdiffusion._core.sde.standard_form import StandardForm
from skdiffusion._core.sde.step import (
    Lattice,
    gap_factors,
    gap_grams,
    share_among_nodes,
)
from skdiffusion._core.sde.transitions import linearise_each, linearising_room

_KINDS = 1024  # whose covariances are in memory together


def from_smoother(
    params: NetworkParams, model: StateSpace, run: kalman.Run, weights: Array
) -> Statistics:
    """Smooth a filter's `run` on a `model`, and use it up; `weights` are by frame.

    For a logistic network this is the E-step of Ghahramani and Roweis (1999).
    """
    settings, form, space = params.settings, params.settings.form, run.space
    is_noisy, kinds = settings.has_measurement_noise, space.kinds
    spread = kalman.smooth_covariances(run, weights, variances=is_noisy)
    means, adjoints = kalman.smooth_means(run)
    noises, arrivals = space.noises, means
    if settings.has_noiseless_units:
        variances = _adjoint_variances(params, space)
        noises = noises + diagonal_matrix(variances)
        arrivals = means + variances[kinds] * adjoints
    is_step = space.gaps > 0
    counts = np.bincount(kinds, weights, len(is_step))[:, None, None]
    # The covariances of the steps' noise; at a first frame, that is the state itself.
    curvatures = spread.steps[:, kalman.CURVATURE]
    shocks = counts * space.noises - space.noises @ curvatures @ space.noises
    if settings.n_fast_units and settings.horizon > 1:
        grams = _noise_grams(params, model, curvatures[1:], adjoints, weights)
    else:
        parts = counts, shocks, noises, means, arrivals
        grams = _select(
            form, space, _step_grams(params, space, spread, *parts, weights)
        )

    n, firsts = form.n_units, ~is_step[kinds]
    first = arrivals[firsts, :n], weights[firsts], shocks[~is_step, :n, :n].sum(axis=0)
    statistics = first_statistics(params, *first) | {"step": grams}
    if is_noisy:
        d, is_seen = form.n_observed, ~np.isnan(space.frames)
        errors = _measurement((space.frames - means)[:, :d] ** 2, weights)
        variances = spread.variances * is_seen[run.tree.nodes[:, kalman.FRAME]]
        statistics["measurement"] = add(errors, {"squares": variances.sum(axis=0)[:d]})
    return statistics


def _step_grams(
    params: NetworkParams,
    space: StateSpace,
    spread: kalman.Spread,
    counts: Array,
    shocks: Array,
    noises: Array,
    means: Array,
    arrivals: Array,
    weights: Array,
) -> Statistics:
    """Return the Gram matrices of the rows, from the terms of `from_smoother`."""
    form, kinds, size = params.settings.form, space.kinds, len(space.measurement)
    is_step, lattice = space.gaps > 0, params.learner.step.lattice
    gaps = np.where(is_step, space.gaps, 1.0)
    # Where there are activations, every frame but a first one has a kind of its own.
    frames = np.append(0, np.flatnonzero(kinds))
    activations, grams = np.zeros(space.thresholds.shape), Statistics()
    for start in range(0, len(gaps), _KINDS):
        own = slice(start, start + _KINDS)
        # The covariances of the state before, and of that with the increment.
        _, cross, before = spread.steps[own].swapaxes(0, 1)
        change, cross = space.matrices[own] - np.eye(size), -cross @ noises[own]
        moved = before @ transpose(change) + cross
        increments = change @ moved + transpose(change @ cross) + shocks[own]
        blocks = [[increments, transpose(moved)], [moved, before]]
        if len(space.projections):
            rows, count = frames[own], counts[own]
            each = np.divide(
                before, count, out=np.zeros(before.shape), where=count != 0
            )
            levels, slopes, rest = _regress(form, space, rows, means[rows - 1], each)
            activations[rows] = levels
            with_step = slopes @ moved
            with_state = slopes @ before
            blocks = [
                [increments, transpose(with_step), transpose(moved)],
                [with_step, with_state @ transpose(slopes) + count * rest, with_state],
                [moved, transpose(with_state), before],
            ]
        grams = add(grams, _sum_blocks(space, blocks, space.gaps[own], lattice))
    parts = arrivals[1:] - means[:-1], activations[1:], space.inputs[1:], means[:-1]
    rows, later = _rows(*parts, gaps[kinds[1:]]), (weights * is_step[kinds])[None, 1:]
    return add(grams, gap_grams(rows, later, gaps[kinds[1:]], lattice))


def _noise_grams(
    params: NetworkParams,
    model: StateSpace,
    curvatures: Array,
    adjoints: Array,
    weights: Array,
) -> Statistics:
    """Return those of steps from the origin, which are all that a held drift needs.

    They have the noise of the `model` itself. So what linearising its activations
    leaves, which grows across a gap, is not learned as noise.
    """
    steps, (rates, drive, _) = np.flatnonzero(model.kinds), params.step
    gaps, noises = model.gaps[model.kinds[steps]], model.noises[model.kinds[steps]]
    n, root, weights = noises.shape[-1], np.sqrt(gaps)[:, None], weights[steps]
    rows = np.zeros((len(steps), params.settings.form.row_size))
    rows[:, :n] = root * gap_factors(rates, root**2)[0] * drive[0, :, -1]
    rows[:, :n] += (noises @ adjoints[steps, :, None])[..., 0] / root
    rows[:, -1:] = root
    grams = gap_grams(rows, weights[None], gaps)
    spread = weights[:, None, None] * noises - noises @ curvatures @ noises
    for node, members, shares in share_among_nodes(gaps):
        total = np.tensordot(shares / gaps[members], spread[members], 1)
        leaf(grams, node)[0, :n, :n] += (total + total.T) / 2
    return grams


def from_paths(
    params: NetworkParams,
    space: StateSpace,
    paths: Array,
    shares: Array,
    weights: Array,
) -> Statistics:
    """Average over the `paths`. Each frame has its weight, and its paths' `shares`."""
    settings, form, units = params.settings, params.settings.form, space.latent()
    arrivals, n_paths = paths, paths.shape[1]
    if settings.has_noiseless_units or params.curves is not None:
        followed = follow(space, paths, adjoints=settings.has_noiseless_units)
    if settings.has_noiseless_units:
        variances = _adjoint_variances(params, space)[space.kinds, None]
        arrivals = paths + (variances * followed.adjoints)[..., units]

    def states(values: Array, rows: Array) -> Array:
        whole = np.repeat(space.frames[rows, None], n_paths, axis=1)
        whole[..., units] = values[rows]
        return whole

    gaps = space.gaps[space.kinds]
    firsts, steps = np.flatnonzero(gaps == 0), np.flatnonzero(gaps)
    first = states(arrivals, firsts)[..., : form.n_units].reshape(-1, form.n_units)
    statistics = first_statistics(
        params, first, (weights[firsts, None] * shares[firsts]).ravel()
    )
    if space.measurement.any():
        squares = (shares[:, None] @ measurement_errors(space, paths) ** 2)[:, 0]
        statistics["measurement"] = _measurement(squares, weights)

    # The columns that come from observed entries are the same for all paths.
    gaps, shares, weights = gaps[steps], shares[steps], weights[steps]
    known, before, m = space.frames[steps - 1], paths[steps - 1], len(space.projections)
    parts = (
        space.frames[steps] - known,
        form.activate(known[:, :m]),
        space.inputs[steps],
    )
    rows, columns = _rows(*parts, known, gaps), _columns(space, units)
    parts = arrivals[steps] - before, form.activate(before[..., :m]), before[..., :0]
    latent = _rows(*parts, before, gaps[:, None])
    precisions = np.ones((1, len(steps), 1))
    if params.curves is not None:
        d, (left, right) = form.n_observed, unit_pairs(settings)
        origins = states(paths, steps - 1)[:, : n_paths if (units < d).any() else 1, :d]
        log_factors = params.curves.log_factors(origins)
        inverse, noise = np.exp(-log_factors), params.step.noise[0, :d, :d]
        pairs = np.moveaxis(inverse[..., left] * inverse[..., right], -1, 0)
        precisions = np.vstack([np.ones((1, *pairs.shape[1:])), pairs])
        to_one_step = np.sqrt(np.diag(noise) / diagonal(space.noises)[:, :d])
        residuals = followed.residuals[steps, :, :d] * inverse
        residuals *= to_one_step[space.kinds[steps], None]
        statistics["curves"] = curve_statistics(
            params.curves.basis(origins), log_factors, residuals, noise, shares, weights
        )
    weights, lattice = precisions * weights[:, None], params.learner.step.lattice
    each = (weights * shares).reshape(len(weights), -1)
    flat = (len(steps) * n_paths, len(columns))
    if precisions.shape[-1] > 1:  # each path has precisions of its own
        rows = np.repeat(rows, n_paths, axis=0)
        rows[:, columns] = latent.reshape(flat)
        grams = gap_grams(rows, each, np.repeat(gaps, n_paths), lattice)
        return statistics | {"step": _select(form, space, grams)}
    mean = shares[:, None] @ latent
    rows[:, columns] = mean[:, 0]
    grams = gap_grams(rows, weights[..., 0], gaps, lattice)
    if n_paths > 1:
        away = (latent - mean).reshape(flat)
        scatter = gap_grams(away, each, np.repeat(gaps, n_paths), lattice)
        for node in scatter:
            leaf(grams, node)[:, columns[:, None], columns] += leaf(scatter, node)
    return statistics | {"step": _select(form, space, grams)}


def first_statistics(
    params: NetworkParams, units: Array, weights: Array, spread: Array | None = None
) -> Statistics:
    """Return the statistics of the units at first frames.

    They are weighted points, plus any summed covariance about those.
    """
    form, learner = params.settings.form, params.learner
    d, values = form.n_observed, form.restore(units)
    spread = outer(form.scale, form.scale) * (0.0 if spread is None else spread)
    seen, hidden = (values[:, :d], spread[:d, :d]), (values[:, d:], spread[d:, d:])
    return {
        "first": _moments(learner.first, params.first, *seen, weights),
        "hidden": _moments(learner.hidden, params.hidden, *hidden, weights),
    }


def _moments(
    family: Mixtures, params: MixtureParams, means: Array, spread: Array, weights: Array
) -> Statistics:
    statistics = family.evaluate_frames(params, means).accumulate(weights[None])
    (moments,) = leaf(statistics, "moments")
    spread = (spread + spread.T) / outer(2 * family.scale, family.scale)
    is_diagonal = family.covariance_type == "diag"
    moments[:, :-1, :-1] += np.diag(spread)[:, None, None] if is_diagonal else spread
    return statistics


def _measurement(squares: Array, weights: Array) -> Statistics:
    """Sum the expected squares of frame less state, which are NaN if it is missing."""
    seen = ~np.isnan(squares)
    return {"squares": weights @ np.where(seen, squares, 0.0), "counts": weights @ seen}


def _adjoint_variances(params: NetworkParams, space: StateSpace) -> Array:
    """Return, by kind, the variances that learners assume for units without any."""
    form, gaps = params.settings.form, space.gaps[:, None]
    _, spread = gap_factors(params.step.rates, gaps)
    variances = np.zeros(space.noises.shape[:2])
    assumed = np.where(gaps > 0, gaps * spread**2, params.settings.has_exact_start)
    variances[:, : form.n_units] = form.noiseless * assumed
    return variances


def _regress(
    form: StandardForm, space: StateSpace, rows: Array, means: Array, covariances: Array
) -> tuple[Array, Array, Array]:
    """Return the activations' means, slopes, and covariances beyond the slopes.

    They are those of the steps to some `rows`, from Gaussian states.
    """
    m, n = space.projections.shape
    slopes, rest = np.zeros((len(rows), m, n)), np.zeros((len(rows), m, m))
    levels = np.full((len(rows), m), form.offset)
    linearise_each(
        np.tile(form.gain * np.eye(m), (len(rows), 1, 1)),
        space.projections,
        space.thresholds[rows],
        (plain(means), plain(covariances)),
        (slopes, levels, rest),
        linearising_room(space.projections),
    )
    return levels + (slopes @ means[..., None])[..., 0], slopes, rest


def _sum_blocks(
    space: StateSpace, blocks: list[list[Array]], gaps: Array, lattice: Lattice
) -> Statistics:
    """Return what covariances, in blocks by kind, add to the Gram matrices of rows."""
    is_step, gaps = gaps > 0, np.where(gaps > 0, gaps, 1.0)
    columns, grams = _columns(space, np.arange(len(space.measurement))), Statistics()
    for node, members, shares in share_among_nodes(gaps, lattice):
        # A row's increments are divided by its gap's root, and the rest multiplied.
        factors = shares * is_step[members] * gaps[members] ** np.c_[[-1, 0, 1]]
        sums = [
            [
                np.tensordot(factors[(i > 0) + (j > 0)], block[members], 1)
                for j, block in enumerate(row)
            ]
            for i, row in enumerate(blocks)
        ]
        gram = np.zeros((columns[-1] + 1, columns[-1] + 1))
        gram[columns[:, None], columns] = np.block(sums)
        grams[node] = (gram + gram.T)[None] / 2
    return grams


def _rows(
    increments: Array, activations: Array, inputs: Array, values: Array, gaps: Array
) -> Array:
    """Join the parts of the rows, and scale them to their gaps."""
    rows = np.concatenate([increments, activations, inputs, values], axis=-1)
    if (gaps != 1).any():
        n, root = values.shape[-1], np.sqrt(gaps)[..., None]
        rows[..., :n] /= root
        rows[..., n:] *= root
    return rows


def _columns(space: StateSpace, units: Array) -> Array:
    """Return where a row has the increments, activations and values of some entries.

    Unless these are all entries, each activation must read one entry alone.
    """
    (m, size), reads = space.projections.shape, space.projections[:, units].any(axis=1)
    reads |= len(units) == size
    values = size + m + space.inputs.shape[1] + units
    return np.concatenate([units, size + np.flatnonzero(reads), values])


def _select(form: StandardForm, space: StateSpace, grams: Statistics) -> Statistics:
    """Put the columns in the order of `sde.step`.

    Fast units and the copies of earlier frames go among its inputs.
    """
    n, (m, size) = form.n_units, space.projections.shape
    one = size + m + space.inputs.shape[1] - 1
    activations, values = np.arange(size, size + m), one + 1 + np.arange(size)
    read, fast = (values, activations) if form.is_linear else (activations, values[:0])
    columns = np.r_[:n, read[:n], size + m : one, fast, read[n:], one, values[:n]]
    columns = columns[: form.row_size]
    return {node: leaf(grams, node)[:, columns[:, None], columns] for node in grams}
