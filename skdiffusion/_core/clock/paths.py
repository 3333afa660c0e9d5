"""The frames under a clock: their moments given others, and random paths."""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.filter import DEGREES
from skdiffusion._core.clock.space import ClockParams, Run, Space
from skdiffusion._core.model import Attributes
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences

_VARIANCE = DEGREES / (DEGREES - 2)  # of Student's t with unit scale
_TEMPO_MEMORY = 4.0  # points, over which a drawn clock keeps to a passing speed


def describe(
    space: Space, params: ClockParams, data: Sequences, *, smooths: bool
) -> Attributes:
    """Return what `filter` or `smooth` gives, for all frames."""
    each = []
    for one in data.chunks(1):
        run = space.run(params, one, "history")
        each.append(described(space, params, one, run, smooths=smooths))
    return {name: np.concatenate([own[name] for own in each]) for name in each[0]}


def described(
    space: Space, params: ClockParams, one: Sequences, run: Run, *, smooths: bool
) -> Attributes:
    """Do the same for one sequence, from the history of its filter."""
    trace, rows, n = run.trace, run.given, space.n_points
    shares = (run.sums.posterior if smooths else trace.filtered)[rows]
    at_points = trace.units[rows, :, -n:]
    units, between = _moments(at_points, shares)
    slow, variances = units[:, :-1], trace.variances[rows]
    change = np.zeros(slow.shape)
    if smooths:
        gaps = one.changes(space.steps(one))
        smoothed, variances = _smoothed(space, gaps, slow, variances)
        slow, change = smoothed, smoothed - slow

    lacking = np.flatnonzero(np.isnan(one.frames).any(axis=1))
    filled = (
        params.path.T + trace.predicted[rows[lacking]] + trace.errors[rows[lacking]]
    )
    means, spreads = _moments(space.loadings.T @ filled, shares[lacking])
    for place, t in enumerate(lacking):
        doubts = trace.doubts[slice(*run.frames.n_before[rows[t] : rows[t] + 2])]
        if run.frames.is_missing[rows[t]].all():
            doubts, m = np.eye(len(variances[t])), space.course.n_correlated
            doubts[:m, :m] = np.linalg.cholesky(
                np.tensordot(shares[t], params.noise, 1)
            ).T
            doubts *= np.sqrt(1 + variances[t])
        spreads[place] += _VARIANCE * ((doubts @ space.loadings) ** 2).sum(axis=0)
    mean, std = one.frames.copy(), np.zeros(one.frames.shape)
    mean[lacking], std[lacking] = space.restored(change[lacking]) + means, spreads**0.5

    is_missing, h = np.isnan(one.frames), space.course.n_units
    result = {
        "mean": np.where(is_missing, mean, one.frames),
        "std": std * is_missing,
        "hidden_mean": slow[:, :h],
        "hidden_std": np.sqrt(variances + between[:, :-1])[:, :h],
    }
    if not space.course.is_cyclic:
        clock, spread = _moments(np.linspace(0, 1, n)[None, None], shares)
        return result | {"clock": clock[:, 0], "clock_std": spread[:, 0] ** 0.5}
    phase = np.angle(shares @ np.exp(2j * np.pi * np.arange(n) / n)) / (2 * np.pi) % 1
    spread = between[:, -1] ** 0.5
    return result | {"clock": units[:, -1] / n, "clock_std": spread / n, "phase": phase}


def predictions(space: Space, params: ClockParams, one: Sequences) -> Array:
    """Return the mean of each frame of one sequence, given those before it."""
    run = space.run(params, one, "history")
    at_points = params.path.T + run.trace.predicted[run.given]
    return space.restored(_moments(at_points, run.trace.prior[run.given])[0])


def draw(
    space: Space, params: ClockParams, blank: Sequences, rng: np.random.Generator
) -> Array:
    """Draw one sequence, stretched so that a clock that runs once ends with it."""
    n, gaps = space.n_points, blank.changes(space.steps(blank), 0.0)
    shape = space.course.steadiness
    speeds = rng.gamma(shape, params.speed / shape, 1)
    clock = _advance(space, params, speeds, gaps, rng)
    if space.course.is_cyclic:
        clock += rng.uniform(0, n)
    else:
        clock *= (n - 1) / (clock[0, -1] or 1.0)
    variances = space.course.variances
    return _emit(space, params, clock, gaps, 0 * variances, variances, rng)[0]


def draw_ahead(
    space: Space,
    params: ClockParams,
    one: Sequences,
    horizon: int,
    n_paths: int,
    rng: np.random.Generator,
) -> Array:
    """Draw the blank end of one sequence, as (n_paths, horizon, n_features)."""
    require_memory(8.0 * n_paths * horizon * one.n_features, "This forecast")
    past = one.piece(0, len(one.frames) - horizon)
    _, elapsed, shares, units, variances = space.run(params, past, "history").state
    points = rng.choice(len(shares), n_paths, p=shares)
    units, gaps = units[:, points - len(shares)].T, np.diff(space.steps(one))[-horizon:]
    shape = space.course.steadiness
    speeds = rng.gamma(shape + units[:, -1], 1 / (shape / params.speed + elapsed))
    clock = points[:, None] + _advance(space, params, speeds, gaps, rng)
    return _emit(space, params, clock, gaps, units[:, :-1], variances, rng)


def _advance(
    space: Space,
    params: ClockParams,
    speeds: Array,
    gaps: Array,
    rng: np.random.Generator,
) -> Array:
    """Return how far clocks of some mean speeds have come after each gap.

    They spread as quickly as on the grid, but their speed changes smoothly.
    """
    chances = space.step_chances(params)
    variance = chances @ (np.arange(len(chances)) - params.speed) ** 2
    spread = np.sqrt(variance / (2 * _TEMPO_MEMORY * params.speed))
    wander, steps = rng.standard_normal(len(speeds)), np.empty((len(speeds), len(gaps)))
    for t, gap in enumerate(gaps):
        wander = _decayed(wander, np.exp(-gap * speeds / _TEMPO_MEMORY), 1.0, rng)
        steps[:, t] = gap * speeds * np.exp(spread * wander - spread**2 / 2)
    return steps.cumsum(axis=1)


def _emit(
    space: Space,
    params: ClockParams,
    clock: Array,
    gaps: Array,
    means: Array,
    variances: Array,
    rng: np.random.Generator,
) -> Array:
    """Draw frames at some readings of the clock, from the slow units' first moments.

    The filter takes the noise as white. Here it keeps the correlation from frame to
    frame that the training data has, so that paths are as smooth as those.
    """
    course, n, m = space.course, space.n_points, space.course.n_correlated
    below, share = np.divmod(clock if course.is_cyclic else np.minimum(clock, n - 1), 1)
    below, share = below.astype(int) % n, share[..., None]
    frames = (1 - share) * params.path[below] + share * params.path[(below + 1) % n]
    slow, noise = rng.standard_normal((2, len(clock), len(variances)))
    slow *= np.sqrt(variances)
    sizes = np.sqrt(DEGREES / rng.chisquare(DEGREES, (len(clock), 1)))
    for t, gap in enumerate(gaps):
        decay = np.exp(-gap * course.rates)
        means, slow = decay * means, _decayed(slow, decay, course.variances, rng)
        noise = _decayed(noise, course.persistence**gap, 1.0, rng)
        both = sizes * (slow + noise)
        both[:, :m] = (params.roots[below[:, t]] @ both[:, :m, None])[..., 0]
        frames[:, t] += means + both
    return space.restored(frames)


def _decayed(
    values: Array, decay: Array, variance: Array | float, rng: np.random.Generator
) -> Array:
    """Take a step of an Ornstein-Uhlenbeck process."""
    new = np.sqrt(variance * (1 - decay**2)) * rng.standard_normal(values.shape)
    return decay * values + new


def _moments(values: Array, shares: Array) -> tuple[Array, Array]:
    """Return the mean and the variance over the points, which are the last axis."""
    mean = values @ shares[..., None]
    return mean[..., 0], ((values - mean) ** 2 @ shares[..., None])[..., 0]


def _smoothed(
    space: Space, gaps: Array, means: Array, variances: Array
) -> tuple[Array, Array]:
    """Smooth the slow units' filtered moments, as Rauch, Tung and Striebel do."""
    rest, decays = space.course.variances, np.exp(-gaps[1:, None] * space.course.rates)
    ahead = rest + decays**2 * (variances[:-1] - rest)
    gains = decays * variances[:-1] / np.where(ahead > 0, ahead, 1.0)
    means, variances = means.copy(), variances.copy()
    for t in reversed(range(len(gains))):
        means[t] += gains[t] * (means[t + 1] - decays[t] * means[t])
        variances[t] += gains[t] ** 2 * (variances[t + 1] - ahead[t])
    return means, variances
