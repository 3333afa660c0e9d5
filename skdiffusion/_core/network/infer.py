"""Which engine serves a network and a task, and each task through its engine.

Moments are in internal units, observable units first, and are those of the state: the
network adds any measurement noise. Densities are in the data's units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics, add
from skdiffusion._core.network import gaussian, kalman, particles, paths
from skdiffusion._core.network.batched.filter import BatchedFilter
from skdiffusion._core.network.dispersion import N_COEFFICIENTS, unit_pairs
from skdiffusion._core.network.noise import Noise, draw_noise
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.state_space import (
    StateSpace,
    earlier_frames,
    state_space,
    takes_sub_steps,
    with_sub_steps,
)
from skdiffusion._core.network.statistics import from_paths, from_smoother
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sde import lags
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences

Task = Literal["score", "train", "filter", "smooth"]
Surrogate = Callable[[NetworkParams], tuple[Array, Callable[[Array], Statistics]]]
"""From parameters to log-likelihoods, and a map from their weights to statistics."""

# In nats a frame. Here 20 blind particles miss a score of 50 frames by about one, and
# looking ahead, which cuts that tenfold, is worth several times their cost.
_BLIND_INFORMATION = 0.25
_CHUNK_FRAMES = 1 << 13  # enough to hide the cost of a call, and of shared covariances
_CHUNK_COVARIANCES = 1 << 20  # values, where each frame has a covariance of its own
_CHUNK_PARTICLES = 1 << 17  # particles times hidden units times frames, for the cache
_LARGE_CHUNKS = 16  # times that, where few frames are kept or each has many particles
_MOST_LANES = 32  # of a vector, on any machine
# A latent unit has three columns in a row, and about three arrays of rows are alive.
_VALUES_PER_LATENT = 9.0
# Frames of the past that a frame's score reads at least, and half of the most. Without
# a bound, the cost of looking ahead would grow with the square of the length.
_PAST = 64
_PREFIXES = 256  # that are scored together


class Engine(Enum):
    """The modules that integrate out what is latent."""

    KALMAN = auto()
    GAUSSIAN = auto()
    PARTICLES = auto()
    BATCHED = auto()


def choose(
    settings: NetworkSettings, task: Task, *, has_times: bool, has_holes: bool
) -> Engine:
    """Return the engine for sequences with or without times and missing entries."""
    if settings.n_fast_units and (task == "train" or not settings.forces_particles):
        return Engine.GAUSSIAN
    if _is_deterministic(settings):
        return Engine.KALMAN
    if _linearises_well(settings):
        if settings.has_measurement_noise and task != "score":
            return Engine.GAUSSIAN
        if has_holes and task == "smooth" and settings.resample:
            return Engine.GAUSSIAN  # paths bridge a gap poorly
    options = settings.has_measurement_noise, settings.has_state_dispersion
    if any((settings.is_linear, settings.n_lags > 1, has_times, has_holes, *options)):
        return Engine.PARTICLES
    # The batched backward pass always tries other ancestors. That needs noise in the
    # hidden units, and it is no part of plain importance sampling.
    mixes = settings.resample and not settings.has_noiseless_units
    is_batched = task == "score" or (task == "train" and mixes)
    return Engine.BATCHED if is_batched else Engine.PARTICLES


def _is_deterministic(settings: NetworkSettings) -> bool:
    """Tell whether a Gaussian engine serves every task, scores among them."""
    is_gaussian = settings.is_linear and not settings.has_state_dispersion
    return is_gaussian and not settings.forces_particles


def _linearises_well(settings: NetworkSettings) -> bool:
    """Tell whether the Gaussian filter may stand in for particles, or steer a score."""
    is_plain = not (settings.has_noiseless_units or settings.has_state_dispersion)
    return is_plain and not (settings.is_linear or settings.forces_particles)


def _scores_look_ahead(params: NetworkParams) -> bool:
    """Tell whether there are particles, and blind ones would score poorly."""
    settings = params.settings
    if settings.has_measurement_noise:
        return not _is_deterministic(settings)
    may_steer = _linearises_well(settings) and settings.resample
    return may_steer and params.hidden_information > _BLIND_INFORMATION


def holds_lags(settings: NetworkSettings) -> bool:
    """Tell whether earlier frames are inputs even where they miss entries."""
    if settings.n_lags == 1 or settings.has_measurement_noise:
        return False
    return settings.forces_particles or not settings.is_linear_gaussian


class Part(NamedTuple):
    """Some sequences, which have their sub-steps, and the engine that serves them."""

    params: NetworkParams
    data: Sequences
    engine: Engine
    has_holes: bool

    def space(self) -> StateSpace:
        """Return the record that the engines read."""
        settings = self.params.settings
        is_unsure = self.has_holes or settings.has_measurement_noise
        companion = is_unsure and not holds_lags(settings)
        return state_space(self.params, self.data, companion=companion)

    def run(self, space: StateSpace, **options: bool) -> kalman.Run:
        """Run the engine, if it is a Gaussian one; `kalman` has the `options`."""
        if self.engine is Engine.KALMAN:
            return kalman.run_filter(space, **options)
        return gaussian.run_filter(space, moments=options.get("moments", False))

    def noise(
        self,
        space: StateSpace,
        n_particles: int,
        draw: int | None = None,
        repeat: int = 0,
    ) -> Noise:
        """Return the random numbers of particles."""
        settings, units = self.params.settings, np.arange(len(space.measurement))
        return draw_noise(
            settings, self.data, n_particles, units, draw=draw, repeat=repeat
        )

    def draw_paths(
        self,
        space: StateSpace,
        n_paths: int,
        draw: int | None,
        *,
        resample: bool = True,
    ) -> tuple[Array, Array, Array]:
        """Return the sequences' scores, whole paths, and their log weights."""
        n_frames = len(space.frames)
        n_paths = 1 if is_exact(self.params.settings, self.data) else n_paths
        # The values, their centres and the paths; the log weights and the ancestors.
        require_memory(
            float(n_frames) * n_paths * (3 * len(space.latent()) + 2),
            f"Keeping {n_paths} particles for {n_frames} frames",
        )
        noise, ahead = self.noise(space, n_paths, draw), None
        if self.has_holes or space.measurement.any():
            ahead = gaussian.look_ahead(space)  # blind paths would overstate the noise
        noise = noise._replace(threshold=noise.threshold * resample)
        log_frames, drawn, log_shares = paths.draw_paths(space, noise, ahead)
        return self.data.sum(self.in_units(log_frames)), drawn, log_shares

    def in_units(self, log_frames: Array) -> Array:
        """Take log densities from internal units to the data's."""
        log_scale = np.log(self.params.settings.form.scale[: self.data.n_features])
        # Only a surprise whose square overflows leaves NaN, or a plus infinity.
        log_frames = np.where(log_frames < np.inf, log_frames, -np.inf)
        return log_frames - np.einsum("ti,i->t", ~np.isnan(self.data.frames), log_scale)


def chunks(
    settings: NetworkSettings, data: Sequences, task: Task = "train"
) -> list[Sequences]:
    """Cut the data into chunks whose covariances or particles take little room."""
    has_times, has_holes = data.times is not None, data.has_missing()
    engine = choose(settings, task, has_times=has_times, has_holes=has_holes)
    form, is_regular = settings.form, not (has_times or has_holes)
    if engine is Engine.KALMAN and is_regular and task != "smooth":
        return data.chunks(_CHUNK_FRAMES)
    n_apart = _CHUNK_COVARIANCES // (form.n_units + form.n_lagged) ** 2
    n_apart = min(n_apart, _CHUNK_FRAMES)
    n_frames = _CHUNK_PARTICLES // (settings.n_particles * max(form.n_hidden, 1))
    if engine is Engine.BATCHED:  # with equal lengths, whole batches fill the lanes
        n_frames *= _LARGE_CHUNKS
        batch = _MOST_LANES * len(data.frames) // len(data)
        return data.batches(n_frames // batch * batch or max(n_frames, 1))
    if engine is not Engine.PARTICLES:
        n_frames = n_apart
    elif task == "smooth":
        n_frames = _LARGE_CHUNKS * _CHUNK_PARTICLES
        n_frames //= settings.n_tracking_particles * form.n_units
    is_light = is_regular and not settings.has_measurement_noise
    return data.chunks(max(n_frames if is_light else min(n_frames, n_apart), 1))


def is_exact(settings: NetworkSettings, data: Sequences) -> bool:
    """Tell whether there are no particles, or nothing that is latent is also random."""
    if _is_deterministic(settings):
        return True
    is_fixed = settings.n_hidden == 0 or (
        settings.has_noiseless_units and settings.has_exact_start
    )
    if settings.has_measurement_noise or not is_fixed:
        return False
    return not (takes_sub_steps(settings, data) or data.has_missing())


def _parts(
    params: NetworkParams, data: Sequences, task: Task
) -> tuple[list[Part], Array]:
    """Return the parts, and the place of each sequence among theirs.

    Complete sequences are kept apart from the others, so that a sequence's result does
    not depend on the rest of the batch.
    """
    settings, has_times = params.settings, data.times is not None
    has_holes, groups = np.zeros(len(data), dtype=bool), [(False, data)]
    if data.has_missing():
        has_holes = data.sum(np.isnan(data.frames).sum(axis=1)) > 0
        kinds = np.unique(has_holes).tolist()
        groups = [(own, data.take(np.flatnonzero(has_holes == own))) for own in kinds]
    parts = []
    for holes, group in groups:
        engine = choose(settings, task, has_times=has_times, has_holes=holes)
        own = chunks(settings, group, task)
        parts += [Part(params, chunk, engine, holes) for chunk in own]
    return parts, has_holes.argsort(kind="stable").argsort()


def _by_frame(
    function: Callable[[Part], Array],
    params: NetworkParams,
    data: Sequences,
    task: Task,
) -> Array:
    """Join the rows that a function gives for the frames of each part."""
    parts, places = _parts(params, data, task)
    if len(parts) == 1:
        return function(parts[0])
    lengths = np.concatenate([part.data.lengths for part in parts])
    rows = data.per_frame((lengths.cumsum() - lengths)[places]) + data.positions
    return np.concatenate([function(part) for part in interruptible(parts)])[rows]


def score(params: NetworkParams, data: Sequences) -> Array:
    """Return the log of each sequence's density, or of its estimate by eq. 27."""
    fine, _ = with_sub_steps(params.settings, data)
    return fine.sum(_by_frame(_log_frames, params, fine, "score"))


def _log_frames(part: Part) -> Array:
    looks_ahead = _scores_look_ahead(part.params)
    if part.engine is Engine.BATCHED:
        return BatchedFilter(part.params, part.data, looks_ahead).score_frames()
    space = part.space()
    if part.engine is not Engine.PARTICLES:
        return part.in_units(part.run(space).filtered.log_frames)
    noise = part.noise(space, part.params.settings.n_particles)
    ahead = gaussian.look_ahead(space) if looks_ahead else None
    return part.in_units(particles.run_filter(space, noise, ahead).log_frames)


def score_frames(params: NetworkParams, data: Sequences) -> Array:
    """Return each frame's log density, given those before it.

    The terms of particles that look ahead add up to a good score, but each borrows from
    later frames. There a frame's term is the score of the sequence up to it, less the
    score up to the frame before. Both use the same noise, which cancels.
    """
    if not _scores_look_ahead(params):
        fine, given = with_sub_steps(params.settings, data)
        return _by_frame(_log_frames, params, fine, "score")[given]

    def score_windows(firsts: Array, lengths: Array) -> Array:
        scores = []
        for start in interruptible(range(0, len(firsts), _PREFIXES)):
            own, sizes = (part[start : start + _PREFIXES] for part in (firsts, lengths))
            rows = np.arange(sizes.sum()) + (own - sizes.cumsum() + sizes).repeat(sizes)
            scores.append(score(params, data.gather(rows, sizes)))
        return np.concatenate(scores)

    rows, positions = np.arange(len(data.frames)), data.positions
    n_before = np.minimum(positions, _PAST + positions % _PAST)
    through = score_windows(rows - n_before, n_before + 1)
    before = np.where(positions > 0, np.roll(through, 1), 0.0)
    moved = np.flatnonzero((n_before == _PAST) & (positions > _PAST))
    if moved.size:  # the window has just moved on, so the frame before had another
        before[moved] = score_windows(moved - _PAST, n_before[moved])
    # After a frame that has no density, the others can add nothing.
    return np.subtract(through, before, out=np.zeros(len(rows)), where=before > -np.inf)


def monte_carlo_error(
    params: NetworkParams, data: Sequences, n_repeats: int
) -> tuple[Array, Array]:
    """Return each score's spread over fresh noise, and its least sample size."""
    n_particles = params.settings.n_particles
    if is_exact(params.settings, data):
        return np.zeros(len(data)), np.full(len(data), float(n_particles))

    def repeat(part: Part) -> Array:
        space = part.space()
        ahead = gaussian.look_ahead(space) if _scores_look_ahead(params) else None
        noises = (part.noise(space, n_particles, repeat=i) for i in range(n_repeats))
        runs = [particles.run_filter(space, noise, ahead) for noise in noises]
        return np.column_stack(
            [runs[0].sample_sizes, *(run.log_frames for run in runs)]
        )

    fine, _ = with_sub_steps(params.settings, data)
    table = _by_frame(repeat, params, fine, "filter")
    scores = fine.sum(table[:, 1:])
    least = np.minimum.reduceat(table[:, 0], fine.starts)
    return (scores - scores[:, :1]).std(axis=1, ddof=1), n_particles * least


def expect(
    params: NetworkParams, data: Sequences, draw: int | None
) -> tuple[Array, Statistics]:
    """Return the log-likelihoods, and the sufficient statistics of eq. 51-52.

    `draw` picks the noise of a training iteration; None stands for that of scoring.
    """
    parts, places = _parts(params, with_sub_steps(params.settings, data)[0], "train")
    scores, statistics = zip(*(_expect(part, draw) for part in parts), strict=True)
    return np.concatenate(scores)[places], reduce(add, statistics)


def _expect(part: Part, draw: int | None) -> tuple[Array, Statistics]:
    params, data = part.params, part.data
    if part.engine is Engine.BATCHED and draw is not None:
        return BatchedFilter(params, data).expect(draw)
    space, weights = part.space(), data.per_frame(data.weights)
    if part.engine in (Engine.KALMAN, Engine.GAUSSIAN):
        run = part.run(space, keep=True)
        scores = data.sum(part.in_units(run.filtered.log_frames))
        return scores, from_smoother(params, space, run, weights)
    require_room_for_paths(params.settings, data)
    scores, drawn, log_shares = part.draw_paths(
        space, params.settings.n_particles, draw
    )
    shares = data.per_frame(np.exp(log_shares))
    return scores, from_paths(params, space, drawn, shares, weights)


def surrogate(params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
    """Return the log-likelihoods as a smooth function of nearby parameters."""
    parts, places = _parts(params, with_sub_steps(params.settings, data)[0], "train")
    functions = [_surrogate(part, draw) for part in parts]
    edges = np.cumsum([len(part.data) for part in parts])[:-1]

    def evaluate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
        scores, maps = zip(*(function(at) for function in functions), strict=True)

        def statistics(weights: Array) -> Statistics:
            pairs = zip(maps, np.split(weights[places.argsort()], edges), strict=True)
            return reduce(add, (weigh(own) for weigh, own in pairs))

        return np.concatenate(scores)[places], statistics

    return evaluate


def _surrogate(part: Part, draw: int) -> Surrogate:
    """Return the exact scores, or eq. 27 on stored paths that were not resampled."""
    params, data = part.params, part.data
    if part.engine is Engine.KALMAN or params.settings.n_fast_units:
        return lambda at: (
            score(at, data),
            lambda weights: expect(at, replace(data, weights=weights), None)[1],
        )
    require_room_for_paths(params.settings, data)
    space, n_paths = part.space(), params.settings.n_particles
    scores, drawn, log_shares = part.draw_paths(space, n_paths, draw, resample=False)
    # The paths' proposal density stays that of these parameters (eq. 29).
    log_importance = scores[:, None] + log_shares
    log_importance -= data.sum(paths.follow(space, drawn).log_frames)

    def estimate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
        moved = part._replace(params=at).space()
        followed = paths.follow(moved, drawn)
        log_weights = log_importance + data.sum(followed.log_frames)
        shares = data.per_frame(softmax(log_weights, axis=1))
        weigh = partial(from_paths, at, moved, followed.paths, shares)
        return logsumexp(log_weights, axis=1), lambda own: weigh(data.per_frame(own))

    return estimate


def require_room_for_paths(settings: NetworkSettings, data: Sequences) -> None:
    """Refuse to hold the paths of more frames than fit the memory limit."""
    if _is_deterministic(settings):
        return
    n_paths = 1 if is_exact(settings, data) else settings.n_particles
    frames = with_sub_steps(settings, data)[0].frames
    is_latent = np.isnan(frames).any(axis=0) | settings.has_measurement_noise
    n_values = _VALUES_PER_LATENT * (settings.n_hidden + is_latent.sum())
    if settings.has_state_dispersion and is_latent.any():  # each path has its own noise
        n_values += 3 * (N_COEFFICIENTS * is_latent.size + len(unit_pairs(settings)[0]))
    require_memory(
        len(frames) * n_paths * (n_values + settings.form.n_units),
        f"Holding {n_paths} paths through {len(frames)} frames",
    )


def moments(params: NetworkParams, data: Sequences, task: Task) -> Array:
    """Filter or smooth; return arrays of shape (n_frames, n_units).

    The last two are the means and the variances. A filter puts the means given the past
    alone before them.
    """
    fine, given = with_sub_steps(params.settings, data)
    result = _by_frame(_filter if task == "filter" else _smooth, params, fine, task)
    return result[given, :, : params.settings.form.n_units].swapaxes(0, 1)


def _filter(part: Part) -> Array:
    space = part.space()
    if part.engine is Engine.PARTICLES:
        noise = part.noise(space, part.params.settings.n_tracking_particles)
        return particles.run_filter(space, noise, moments=True).moments
    _, means, _, predicted, variances = part.run(space, moments=True).filtered
    n = part.params.settings.form.n_units
    return np.stack([predicted, means, variances], axis=1)[..., :n]


def standardised_errors(params: NetworkParams, data: Sequences) -> Array:
    """Return the Gaussian filter's errors of prediction, over their deviations."""

    def errors(part: Part) -> Array:
        space, d = part.space(), data.n_features
        _, filtered, tree = part.run(space, moments=True, keep=True)
        surprises = space.frames[:, :d] - filtered.predicted[:, :d]
        # Among the seen entries, a swept matrix is minus the inverse covariance.
        swept = tree.swept[tree.nodes[tree.node_of, kalman.SLOT], :d, :d]
        is_missing = np.isnan(surprises[:, None] + surprises[..., None])
        covariances = np.linalg.inv(np.where(is_missing, np.eye(d), -swept))
        return np.asarray(surprises / np.sqrt(np.einsum("tii->ti", covariances)))

    fine, given = with_sub_steps(params.settings, data)
    return _by_frame(errors, params, fine, "smooth")[given]


def _smooth(part: Part) -> Array:
    space, n = part.space(), part.params.settings.form.n_units
    if part.engine is not Engine.PARTICLES:  # each frame's variance needs its own node
        run, ones = part.run(space, keep=True, share=False), np.ones(len(space.frames))
        variances = kalman.smooth_covariances(run, ones, variances=True).variances
        return np.stack([kalman.smooth_means(run)[0], variances], axis=1)[..., :n]
    n_paths = part.params.settings.n_tracking_particles
    _, drawn, log_shares = part.draw_paths(space, n_paths, None)
    shares, units = part.data.per_frame(np.exp(log_shares))[:, None], space.latent()
    result = np.stack([space.frames, np.zeros(space.frames.shape)], axis=1)
    result[:, :1, units] = mean = shares @ drawn
    drawn -= mean
    result[:, 1:, units] = shares @ np.square(drawn, out=drawn)
    return result[..., :n]


class Belief(NamedTuple):
    """The filter's law of the state at one frame.

    Attributes
    ----------
    values, spread : ndarray
        A mean and a covariance, or particles and their log weights.
    position : int
        Of the frame, with sub-steps counted. It picks the particles' noise.
    """

    values: Array
    spread: Array
    position: int


def _filter_to_end(
    params: NetworkParams, data: Sequences, n_new: int, known: Belief | None = None
) -> tuple[Belief, Array, Array]:
    """Filter one sequence, from any belief that is `known` before its `n_new` frames.

    Returns the last frame's belief, and those frames' log densities and moments.
    """
    settings, row = params.settings, len(data.frames) - n_new - 1 if known else 0
    fine, given = with_sub_steps(settings, data)
    new = np.arange(len(fine.frames))[given][-n_new:] - row
    engine = choose(settings, "filter", has_times=True, has_holes=True)
    space = Part(params, fine, engine, has_holes=True).space().since(row)
    part = Part(params, fine.piece(row, len(fine.frames)), engine, has_holes=True)
    size, first = len(space.measurement), known.position if known else 0
    if engine is Engine.PARTICLES:
        n_particles = settings.n_tracking_particles
        cloud = particles.Cloud.blank(space, n_particles)
        if known:
            cloud.values[:size], cloud.log_weights[:], _ = known
            cloud.varies[:size] = np.ptp(known.values, axis=1) > 0
        noise = draw_noise(
            settings, part.data, n_particles, np.arange(size), first=first
        )
        record = particles.run_filter(
            space, noise, moments=True, cloud=cloud, resume=known is not None
        )
        law, log_frames = (cloud.values[:size], cloud.log_weights), record.log_frames
        moments = record.moments[new, 1:].swapaxes(0, 1)
    else:
        run = part.run(space.starting_at(*known[:2]) if known else space, moments=True)
        log_frames, means, _, _, variances = run.filtered
        law = means[-1, :size], kalman.filtered_covariances(run, slice(-1, None))[0]
        moments = np.array([means[new], variances[new]])
    belief = Belief(*law, first + len(log_frames) - 1)
    return belief, part.in_units(log_frames)[new], moments[..., : settings.form.n_units]


def advance(
    params: NetworkParams, state: FilterState | None, block: Sequences
) -> tuple[FilterState, Array, Array]:
    """Filter the next frames; return the new state, their log densities and moments.

    The state is the latest `n_lags` frames, with missing entries held, and the belief.
    """
    settings, data, known = params.settings, block, None
    if state is not None:
        data, known = Sequences(**state[0]).followed_by(block), Belief(*state[1:])
    n_frames = len(data.frames)
    belief, *result = _filter_to_end(params, data, len(block.frames), known)
    held = replace(data, frames=lags.held(data, settings.summary.center))
    recent = held.piece(max(n_frames - settings.n_lags, 0), n_frames)
    return (vars(recent), *belief), result[0], result[1]


def sample(
    params: NetworkParams,
    blank: Sequences,
    rng: np.random.Generator,
    dispersion: Array | None = None,
    past: Sequences | None = None,
) -> Array:
    """Simulate the units (eq. 1-2), with their own dispersions unless others are given.

    Each blank sequence may begin at the last frame of one `past`.
    """
    settings, form = params.settings, params.settings.form
    fine, given = with_sub_steps(settings, blank)
    space = state_space(params, fine, companion=True, dispersion=dispersion)
    if past is not None:
        (values, spread, _), _, _ = _filter_to_end(params, past, 1)
        if values.ndim == 2:  # each sequence starts from a particle
            values = values.T[rng.choice(len(spread), len(blank), p=softmax(spread))]
            spread = np.zeros(space.noises.shape[1:])
        if values.shape[-1] < len(spread):  # the filter took the lags as inputs
            earlier = earlier_frames(settings, past)[-1].reshape(-1, form.n_observed)
            copies = np.tile(form.standardise(earlier).ravel(), (len(values), 1))
            values = np.hstack([values, copies])
        space = space.starting_at(values, spread)
    return paths.simulate(space, rng)[given, : form.n_units]
