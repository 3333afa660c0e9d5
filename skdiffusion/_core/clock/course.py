"""Whether some classes get a clock, and the `Course` that they then share."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock, statistics_of
from skdiffusion._core.clock.space import (
    GLITCH,
    LEAST_PERIOD,
    Space,
    durations_of,
    periods,
)
from skdiffusion._core.features.ends import openings
from skdiffusion._core.features.profiles import class_samples
from skdiffusion._core.features.trajectories import agreement, block_means
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Course, Summary, weighted_quantile

_MOST_CLASSES, _MOST_FRAMES = 32, 20_000  # of the sample
_LEAST_LENGTH = 5  # frames
_LONGEST_WORD = 300  # frames; a longer recording, alone in its class, is a stream
# The vaguest words reach 0.11. On its own a network also forecasts, which a drift does
# far better where sequences take several courses.
_LEAST_ALIGNMENT = {True: 0.08, False: 0.5}
_LEAST_REGULARITY = 0.3  # the autocorrelation at the period
_MOST_POINTS = 32
_MOST_CORRELATED = 32  # coordinates; time and size grow as the square of their number
_STEADINESS = 12.0, 200.0  # the least and the most; speeds vary by 29 to 7%
_JITTER = 0.1  # a word is said at an even pace; between repetitions there are pauses
_MOST_PACES = 2.0  # the ratio of two classes' periods; people differ about so much
_OWN_STEPS = 8  # of EM
_DIAGONAL_SHARE = {True: 0.4, False: 0.02}  # of the residuals' covariance
_NOISE_SCALE = 0.7  # of that covariance: what is left for the scale of Student's t
_LAG = 0.2  # of a pass; what persists for so long is slow
_SLOW_SHARE = 0.35  # of that, since errors of alignment persist too
_MOST_PERSISTENCE = 0.99
_LEAST_KEPT = 0.1  # of the correlation between neighbours, at that lag
_FLOOR = 1e-6


def sample_of(data: Sequences, codes: Array) -> list[Sequences]:
    """Return some sequences of each of some classes."""
    samples = class_samples(data, codes, _MOST_CLASSES, _MOST_FRAMES)
    return [openings(each, _MOST_FRAMES) for each in samples]


def suitable_clock(classes: list[Sequences], summary: Summary) -> bool | str:
    """Return whether the sequences have a beginning and an end, or else "cyclic"."""
    data, is_bank = Sequences.joined(classes), summary.is_shared
    if summary.length < _LEAST_LENGTH or not summary.varies.any():
        return False
    values = ((data.frames - summary.center) / summary.scale).clip(-GLITCH, GLITCH)
    correlation, n_pairs = agreement(classes, replace(data, frames=values))
    if n_pairs and correlation > max(_LEAST_ALIGNMENT[is_bank], (n_pairs + 1) ** -0.5):
        return True
    if not is_bank:
        return False
    lengths, strengths = periods(data, summary)
    if weighted_quantile(strengths, data.weights) > _LEAST_REGULARITY:
        # A clock takes any speed, so it would hide the pace that tells classes apart.
        edges = np.cumsum([len(each) for each in classes])[:-1]
        usual = [np.median(own) for own in np.split(lengths, edges)]
        return "cyclic" if max(usual) <= _MOST_PACES * min(usual) else False
    return bool(not n_pairs and summary.length <= _LONGEST_WORD)


def learn_course(
    classes: list[Sequences], summary: Summary, n_units: int | None, *, is_cyclic: bool
) -> Course:
    """Align each class to a path of its own, and measure what is left over."""
    data, d = Sequences.joined(classes), summary.varies.sum() or len(summary.varies)
    duration, steadiness = _tempo(data, summary, is_cyclic=is_cyclic)
    # On its own a cyclic clock is there to count. It must not stall, nor leave the
    # movement to its slow units and use its points to tell subjects apart.
    counts = is_cyclic and not summary.is_shared
    steadiness = _STEADINESS[1] if counts else steadiness
    n_points = int(np.clip(np.rint(duration), LEAST_PERIOD, _MOST_POINTS))
    course = Course(
        basis=np.eye(d) / np.sqrt(_NOISE_SCALE / 2),
        variances=np.zeros(d),
        rates=np.ones(d),
        path=np.zeros((n_points, d)),
        contrasts=np.eye(d),
        spreads=np.full(d, np.inf),
        duration=duration,
        steadiness=steadiness,
        jitter=1.0 if is_cyclic else _JITTER,
        persistence=0.0,
        n_units=int(d if n_units is None else min(n_units, d)),
        n_correlated=1,
        is_cyclic=is_cyclic,
    )
    clock = Clock(Space(summary, course), 1.0)
    paths, residuals = zip(*(_aligned(clock, each, 1) for each in classes), strict=True)
    course = _with_slow_units(course, Sequences.joined(list(residuals)), is_bank=True)
    course = course._replace(n_correlated=int(min(d, _MOST_CORRELATED)))
    if not summary.is_shared:
        # Slow units that take up any error leave EM little to align the sequences by.
        path, left = _aligned(Clock(Space(summary, course), 1.0), data, _OWN_STEPS)
        course = _with_slow_units(course, left, is_bank=counts)
        return course._replace(path=path @ course.basis)
    if is_cyclic or len(classes) == 1:  # the phases of two classes do not correspond
        return course
    mean = np.mean(paths, axis=0) @ course.basis
    differences = (paths @ course.basis - mean).reshape(-1, d)
    spreads, contrasts = np.linalg.eigh(differences.T @ differences / len(differences))
    return course._replace(path=mean, contrasts=contrasts, spreads=spreads.clip(0))


def _tempo(
    data: Sequences, summary: Summary, *, is_cyclic: bool
) -> tuple[float, float]:
    """Return the usual steps of one pass, and the shape of the speed's prior."""
    if is_cyclic:
        period = weighted_quantile(periods(data, summary)[0], data.weights)
        return period, _STEADINESS[0]
    durations = durations_of(data, summary)
    mean = np.average(durations, weights=data.weights)
    # One more sequence stands for the least steady speed.
    squares = data.weights @ (durations / mean - 1) ** 2 + 1 / _STEADINESS[0]
    return float(mean), float(np.clip((data.weights.sum() + 1) / squares, *_STEADINESS))


def _aligned(clock: Clock, data: Sequences, n_steps: int) -> tuple[Array, Sequences]:
    """Return the standardised mean path after some steps of EM, and the residuals."""
    space, given = clock.space, data
    if space.course.is_cyclic and not space.summary.is_shared:  # each at its own level
        levels = data.per_frame(block_means(data, data.frames)) - space.summary.center
        data = replace(data, frames=data.frames - levels)
    params = clock.initialise(data)
    for _ in range(n_steps):
        run = space.run(params, data, "statistics")
        params = clock.maximise(params, statistics_of(params, run.sums))
    path = params.path @ np.linalg.inv(space.course.basis)
    residuals = space.standardised(given.frames) - run.sums.posterior[run.given] @ path
    return path, replace(data, frames=residuals)


def _with_slow_units(course: Course, residuals: Sequences, *, is_bank: bool) -> Course:
    """Find the basis in which the slow units and the noise are both independent.

    On its own, a network takes for slow all that persists from one frame to the next,
    which predicts best. In a bank such units would follow a word of any class, so there
    they take only a part of what persists through much of a word.
    """
    total, share = _covariance(residuals, 0), _DIAGONAL_SHARE[is_bank]
    shrunk = (1 - share) * total + np.diag(share * np.diag(total) + _FLOOR)
    near, lag = _covariance(residuals, 1), max(round(_LAG * course.duration), 2)
    far = _covariance(residuals, lag)
    lasting, basis = eigh(far if is_bank else near, shrunk)
    lasting, basis = lasting[::-1].clip(_FLOOR, _MOST_PERSISTENCE), basis[:, ::-1]
    basis *= np.sign(basis[np.abs(basis).argmax(axis=0), np.arange(len(basis))])
    whole, near, far = (np.diag(basis.T @ each @ basis) for each in (total, near, far))
    if is_bank:
        slow, rates = _SLOW_SHARE * lasting, np.full(len(basis), 1 / course.duration)
    else:
        rates = -np.log(np.clip(far / lasting, _LEAST_KEPT, _MOST_PERSISTENCE)) / (
            lag - 1
        )
        slow = np.minimum(lasting * np.exp(rates), _MOST_PERSISTENCE)
    slow[course.n_units :] = 0.0
    kept, whole = (near - slow * np.exp(-rates)).sum(), (whole - slow).sum()
    return course._replace(
        basis=basis / np.sqrt(_NOISE_SCALE * (1 - slow)),
        variances=slow / (1 - slow),
        rates=rates,
        persistence=float(np.clip(kept / max(whole, _FLOOR), 0, _MOST_PERSISTENCE)),
    )


def _covariance(data: Sequences, lag: int) -> Array:
    """Return that of frames which are `lag` apart, made symmetric."""
    rows = np.flatnonzero(data.positions >= lag)
    weights, is_seen = data.per_frame(data.weights)[rows], ~np.isnan(data.frames)
    values = np.nan_to_num(data.frames).clip(-GLITCH, GLITCH)
    sums = (values[rows].T * weights) @ values[rows - lag]
    # Dividing rows and columns alike keeps it a covariance, whatever is missing.
    root = np.sqrt(weights @ (is_seen[rows] & is_seen[rows - lag]) + _FLOOR)
    return (sums + sums.T) / 2 / np.outer(root, root)
