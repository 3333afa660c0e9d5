"""The default network's start, which makes its choices and trains its drift.

1. EM fits a linear network with and without measurement noise, and BIC picks one. If
   it misses a season, it is fitted again with a hidden unit for each frame of that.
2. Fast units join, and `free_runs` trains the drift.
3. That drift is kept only if it is clearly better than the linear one on held-out
   frames. EM then fits the noise, with the drift held.

A drift that is trained so maps one *filtered* state to the next. It is therefore the
drift of the network's innovation form, in which hidden units are a filter of the
frames, with next to no noise of their own. That filter takes any measurement noise
out, so such a network has none. The same drift on a noisy latent state forecasts worse.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics, branch, scaled
from skdiffusion._core.network import infer
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.starts.free_runs import (
    N_FOLDS,
    FreeRuns,
    Stage,
    drift_of,
    with_drift,
)
from skdiffusion._core.network.starts.multi_step import Drift
from skdiffusion._core.network.starts.network import START_FRAMES, start_network
from skdiffusion._core.network.state_space import with_sub_steps
from skdiffusion._core.sde.settings import DEFAULT_HIDDEN, NetworkSettings, Search
from skdiffusion._core.sequences import Sequences

_EM_FRAMES = 10_000  # that a linear fit sees; training goes on with all of them
_NOISE_FRAMES = 3000
_LINEAR_ITERATIONS, _NOISE_ITERATIONS = 20, 20
_LEAST_GAIN = 1e-3  # in nats an entry, for another of those iterations
_LEAST_STEPS = 100  # with fewer, no held-out frames could vouch for a drift
_LEAST_REACH = 6  # frames; shorter runs say too little of longer ones
_OUTLASTS = 3.0  # times the longest horizon; a longer memory is that of an integrator
_N_FAST_UNITS = 16
_SEASONS = range(DEFAULT_HIDDEN + 1, 25)  # periods, which need a unit for each frame
# The autocorrelation of innovations that shows a season, and its standard errors
_LEAST_SEASON, _SEASON_ERRORS = 0.25, 4.0
# Held-out frames also stop the training, which flatters a drift. If they span n
# horizons, it must lower their loss by this much over the root of n.
_EVIDENCE = 0.15
_HIDDEN_NOISE = 1e-4  # in the innovation form, of a hidden unit's squared increments
_FIRST_SPREAD = 0.01  # and of its variance, at the first frame


def start_default(
    learner: NetworkLearner, data: Sequences, rng: np.random.Generator
) -> NetworkParams:
    """Return the parameters that training starts from, with their own settings."""
    search, data = learner.settings.search, _distinct(data, learner.settings)
    assert search is not None
    settings, sample = learner.settings, data.at_most(_EM_FRAMES)
    if search.n_hidden is None:
        settings = settings.with_hidden(DEFAULT_HIDDEN)
    fits = _linear_fits(settings, search, data, rng)
    if search.n_hidden is None and (period := _missed_season(fits[-1], sample)):
        fits = _linear_fits(settings.with_hidden(period), search, data, rng)
    linear = min(fits, key=lambda fit: _bic(fit, sample))
    is_asked = bool(search.n_fast_units) or (search.horizon or 1) > 1
    is_linear = search.n_fast_units == 0 and search.horizon == 1
    n_steps = len(data.frames) - len(data)
    is_short = n_steps < _LEAST_STEPS or data.lengths.max() < _LEAST_REACH
    if not is_asked and (is_linear or is_short or not search.max_iter):
        return linear
    if n_steps == 0:  # nothing to train on, but later batches may have
        runs, size = FreeRuns(fits[0], data, search), search.n_fast_units or 0
        drift = runs.widened(drift_of(fits[0]), size, rng)
        return with_drift(fits[0], drift, search.horizon or 1)

    data, _ = with_sub_steps(settings, data)
    runs = FreeRuns(_innovation_form(fits[0], data, search), data, search)
    rival, best = FreeRuns(linear, data, search), None
    if not is_asked and any(map(_integrates_inputs, (runs, rival))):
        return linear
    least = margin = _EVIDENCE / np.sqrt(len(data.frames) / N_FOLDS / runs.longest)
    # Fast units overfit most easily in few data, and in a driven network's long runs.
    # There a drift without them is trained too, and they must beat it.
    is_wary = runs.is_few or data.inputs is not None
    sizes = [0, _N_FAST_UNITS] if is_wary else [_N_FAST_UNITS]
    for size in sizes if search.n_fast_units is None else [search.n_fast_units]:
        stage, gain = _cross_validate(runs, rival, size, rng)
        if gain > least or (is_asked and best is None):
            best, least = stage, max(gain, 0) + margin
    if best is None:
        return linear
    return _with_noise(runs, best.drift, search.horizon or best.horizon)


def resume_default(
    params: NetworkParams, data: Sequences, past: Statistics | None
) -> tuple[NetworkParams, Statistics | None]:
    """Train a drift that comes from free runs on more data.

    With statistics of the `past`, the data counts for its share of all that was seen.
    Those statistics are returned as they would be under the new drift.
    """
    settings, search = params.settings, params.settings.search
    share = data.n_frames / settings.summary.n_frames if past else 1.0
    is_frozen = not settings.frozen.isdisjoint(settings.form.drift_attributes)
    if search is None or settings.horizon == 1 or is_frozen or not search.max_iter:
        return params, past
    data = with_sub_steps(settings, _distinct(data, settings))[0]
    horizon = settings.horizon
    runs = FreeRuns(params, data, search)
    if runs.reach < min(horizon, _LEAST_REACH):
        return params, past
    is_held, horizons = runs.held_out(0), [min(horizon, runs.reach)]
    best = runs.train(drift_of(params), is_held, horizons, share)
    if not past:
        return _with_noise(runs, best.drift, horizon), past
    # The past's steps served to learn the noise, and would not fit the new drift. As
    # many steps from the origin, with the present noise, take their place.
    params, n = with_drift(params, best.drift, settings.horizon), settings.form.n_units
    row = np.zeros(params.settings.form.row_size)
    row[:n], row[-1] = params.step.drive[0, :, -1], 1.0
    gram = np.outer(row, row)
    gram[:n, :n] += params.step.noise[0]
    n_steps = params.learner.step.grams(branch(past, "step")).counts.sum()
    return params, {**past, "step": {0: n_steps * gram[None]}}


def _linear_fits(
    settings: NetworkSettings, search: Search, data: Sequences, rng: np.random.Generator
) -> list[NetworkParams]:
    """Fit the linear network without measurement noise and, if it may, with."""
    sample, fits = data.at_most(_EM_FRAMES), []
    for is_noisy in [False, True][: 1 + search.may_be_noisy]:
        own = replace(
            settings, has_measurement_noise=is_noisy, n_fast_units=0, horizon=1
        )
        start = start_network(NetworkLearner(own), data, rng)
        fits.append(_by_em(start, sample, min(search.max_iter, _LINEAR_ITERATIONS)))
    return fits


def _missed_season(params: NetworkParams, data: Sequences) -> int:
    """Return the period of a season that is left in the innovations, or zero."""
    d, positions = data.n_features, data.positions
    errors = params.settings.form.standardise(data.frames)
    errors = np.nan_to_num(errors - infer.moments(params, data, "filter")[0, :, :d])
    errors[positions < params.settings.n_hidden] = 0.0  # the filter has yet to settle
    total = (errors**2).sum() + np.finfo(float).tiny
    shares = np.array([
        (errors[lag:] * errors[:-lag])[positions[lag:] >= lag].sum() / total
        for lag in _SEASONS
    ])  # fmt: skip
    n_entries = len(errors) * max(params.settings.summary.varies.sum(), 1)
    least = max(_LEAST_SEASON, _SEASON_ERRORS / np.sqrt(n_entries), 0.8 * shares.max())
    # The period's multiples show as well, so the shortest that is near the best counts.
    return _SEASONS[np.argmax(shares >= least)] if shares.max() >= least else 0


def _distinct(data: Sequences, settings: NetworkSettings) -> Sequences:
    """Return a bounded sample, in an order of its own, with copies turned into weights.

    So no fold holds out a copy of what it trains on, and X's order does not matter.
    """
    data = data.at_most(START_FRAMES)
    # Sums of squares tell sequences apart, and sort them alike in any units.
    inputs = settings.form.standardise_inputs(data.inputs, len(data.frames))
    values = np.hstack([settings.form.standardise(data.frames), inputs])
    squares = np.nansum(values**2 * np.arange(1, values.shape[1] + 1), axis=1)
    moments = squares, squares * data.positions, np.nansum(values, axis=1), data.clock
    keys = data.sum(np.column_stack(moments))
    _, firsts, places = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return replace(data.take(firsts), weights=np.bincount(places.ravel(), data.weights))


def _cross_validate(
    runs: FreeRuns, rival: FreeRuns, size: int, rng: np.random.Generator
) -> tuple[Stage, float]:
    """Train a drift; also return the held-out loss that it saves over the `rival`'s."""
    data, n_folds = runs.data, N_FOLDS if runs.is_few else 1
    start, linear = drift_of(runs.params), drift_of(rival.params)
    stages, gains = [], []
    for fold in range(n_folds):
        is_held = runs.held_out(fold)
        stage = runs.train(runs.widened(start, size, rng), is_held, runs.horizons())
        stages.append(stage)
        gains.append(
            rival.loss(linear, rival.windows(is_held, runs.longest)) - stage.loss
        )
    everywhere = runs.windows(np.ones(len(data.frames), dtype=bool), runs.longest)
    losses = np.array([runs.loss(stage.drift, everywhere) for stage in stages])
    excess = np.zeros(n_folds)
    if data.inputs is not None:  # a driven network must also follow whole sequences
        least = _whole_loss(rival, linear)
        excess = np.array([max(_whole_loss(runs, s.drift) - least, 0) for s in stages])
    best = int(np.argmin(losses + excess))
    return stages[best], float(np.median(gains) - excess[best])


def _integrates_inputs(runs: FreeRuns) -> bool:
    """Tell whether a driven network remembers for far longer than any window lasts.

    Small errors then add up without end, and no held-out window could show that.
    """
    linear = drift_of(runs.params).linear
    slowest = np.abs(np.linalg.eigvals(linear[:, : len(linear)])).min()
    return runs.data.inputs is not None and bool(slowest * runs.reach * _OUTLASTS < 1)


def _whole_loss(runs: FreeRuns, drift: Drift) -> float:
    """Return the log of the error's size, in free runs through whole sequences."""
    squares = sum(runs.errors(drift, [run])[0].sum() for run in runs.whole_runs())
    loss = float(np.log(squares + np.finfo(float).tiny) / 2)
    return loss if squares < np.inf else np.inf


def _innovation_form(
    params: NetworkParams, data: Sequences, search: Search
) -> NetworkParams:
    """Return the same linear network, with its filter for hidden units.

    The filtered hidden units are ``gain @ frame``, plus a function of the frames before
    it. So ``hidden - gain @ frame`` follows from the last step, and needs no noise.
    """
    runs, drift = FreeRuns(params, data, search), drift_of(params)
    n, d = runs.correction.shape
    shear, back = np.eye(n), np.eye(n)
    shear[d:, :d], back[d:, :d] = -runs.correction[d:], runs.correction[d:]
    linear, states = shear @ drift.linear, runs.regressors[:, :n] @ shear.T
    linear[:, :n] = linear[:, :n] @ back
    # The horizon is yet to be chosen; see `NetworkSettings` for what two means to EM.
    params = with_drift(params, drift._replace(linear=linear), 2)
    noise, scale = params.step.noise.copy(), params.settings.form.scale[d:]
    steps = np.diff(states[:, d:], axis=0)[data.positions[1:] > 0]
    noise[0, d:, d:] = _HIDDEN_NOISE * np.diag(_positive(steps.var(axis=0)))
    first = {
        "weights": np.ones(1),
        "means": scale * states[data.starts, d:].mean(axis=0, keepdims=True),
        "variances": _FIRST_SPREAD
        * scale**2
        * _positive(states[:, d:].var(axis=0))[None],
    }
    hidden = params.learner.hidden.from_attributes([first])
    return replace(params, step=params.step._replace(noise=noise), hidden=hidden)


def _positive(variances: Array) -> Array:
    """Give a hidden unit that the data never moves a variance, so it has a density."""
    return np.where(variances > np.finfo(float).eps, variances, 1.0)


def _with_noise(runs: FreeRuns, drift: Drift, horizon: int) -> NetworkParams:
    """Return the network of `runs` with another drift, and the noise that suits it."""
    params, data = runs.params, runs.data
    # EM would take long to shrink all the noise, so that follows the one-step error.
    steps = runs.windows(np.ones(len(data.frames), dtype=bool), 1)
    factor = np.exp(2 * (runs.loss(drift, steps) - runs.loss(drift_of(params), steps)))
    step = params.step._replace(noise=factor * params.step.noise)
    held = with_drift(replace(params, step=step), drift, max(horizon, 2))
    n_iterations = min(runs.search.max_iter, _NOISE_ITERATIONS)
    fit = _by_em(held, data.at_most(_NOISE_FRAMES), n_iterations)
    return with_drift(fit, drift, horizon)


def _by_em(params: NetworkParams, data: Sequences, n_iterations: int) -> NetworkParams:
    """Take some iterations of EM, for as long as they gain.

    The data is a sample, and stands for all the frames beside the prior.
    """
    summary = params.settings.summary
    factor = summary.n_frames / data.n_frames
    before: float = -np.inf
    for _ in range(n_iterations):
        scores, statistics = infer.expect(params, data, 0)
        statistics = scaled(statistics, factor)
        params = params.learner.maximise(params, statistics)
        value = data.weights @ scores
        if value - before < _LEAST_GAIN * data.n_frames * summary.varies.sum():
            break
        before = float(value)
    return params


def _bic(params: NetworkParams, data: Sequences) -> float:
    penalty = params.learner.n_parameters(params) * np.log(max(data.n_frames, 2))
    return float(penalty - 2 * data.weights @ infer.score(params, data))
