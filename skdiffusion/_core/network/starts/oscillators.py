"""Where a linear network with the exact step starts.

A fit with held coupling says little about an oscillation that is seen at irregular
times, and the likelihood has many peaks along the frequency. So oscillators of all
frequencies compete with that fit. The best few then climb the likelihood itself, by
BFGS. EM could not: the position of an oscillator has hardly any noise of its own, so
the E-step leaves the M-step no room to move.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import branch
from skdiffusion._core.network import infer
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.numerics.optimise import quasi_newton
from skdiffusion._core.sde.exact import ExactLearner, Generator
from skdiffusion._core.sde.step import in_steps
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

# Frames times units. EM goes on from here with all the data.
_SEARCH_VALUES, _CLIMB_VALUES = 6_000, 60_000
_DAMPING_RATIO = 0.15  # wide enough to feel a peak between two trial frequencies
_FREQUENCY_RATIO = 1.3  # from one of those to the next
# In radians a step. Regular times cannot tell more than pi from less, but others can.
_FASTEST_REGULAR, _FASTEST = 0.9 * np.pi, 2 * np.pi
_OWN_NOISE = 0.1  # of an oscillator's variance, which its position gets directly
_WEAK = 0.1  # the coupling of the hidden units that are left over
_N_OSCILLATORS = 2  # that go on to climb
_SEARCH_STEPS, _CLIMB_STEPS = 20, 100
_SEARCH_GAIN, _CLIMB_GAIN = 1e-4, 1e-5  # a frame, in one step


def start_exact(
    held: NetworkParams, data: Sequences, rng: np.random.Generator
) -> NetworkParams:
    """Improve on the start of a network with the held step.

    The start values must be frozen in the settings of `held`.
    """
    n_units = held.settings.form.n_units
    data = data.at_most(_CLIMB_VALUES // n_units)
    sample, rivals = data.at_most(_SEARCH_VALUES // n_units), [held]
    if held.settings.n_hidden and "weights" not in held.settings.frozen:
        rivals += _best_oscillators(held, sample, rng)
    rivals = [_climb(rival, sample, _SEARCH_STEPS, _SEARCH_GAIN) for rival in rivals]
    best = max(rivals, key=lambda rival: _value(rival, data))
    return _climb(best, data, _CLIMB_STEPS, _CLIMB_GAIN)


def _value(params: NetworkParams, data: Sequences) -> float:
    """Return the log-likelihood plus the log prior; minus infinity on an overflow."""
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        score = data.weights @ infer.score(params, data)
        if np.isfinite(value := params.learner.log_prior(params) + score):
            return float(value)
    return -np.inf


def _climb(
    params: NetworkParams, data: Sequences, n_steps: int, gain: float
) -> NetworkParams:
    """Raise that objective, until steps gain less than `gain` a frame."""
    if _value(params, data) == -np.inf:
        return params
    parts, (_, statistics) = params.learner, infer.expect(params, data, 0)
    assert isinstance(parts.step, ExactLearner)
    for_step = parts.step.preconditioner(branch(statistics, "step"))
    first = len(parts.first.gradient(params.first, branch(statistics, "first")))
    first += len(parts.hidden.gradient(params.hidden, branch(statistics, "hidden")))

    def objective(at: NetworkParams) -> tuple[float, Callable[[], list[Array]]]:
        return _value(at, data), lambda: parts.gradient(
            at, infer.expect(at, data, 0)[1]
        )

    def precondition(by: list[Array]) -> list[Array]:
        return [
            *(part / (1 + data.weights.sum()) for part in by[:first]),
            *for_step(by[first : first + 2]),
            *(part / (2 * data.n_frames) for part in by[first + 2 :]),
        ]

    least = gain * data.n_frames
    return quasi_newton(
        objective,
        parts.move,
        params,
        n_steps,
        least_gain=least,
        precondition=precondition,
    )


def _best_oscillators(
    held: NetworkParams, data: Sequences, rng: np.random.Generator
) -> list[NetworkParams]:
    """Return the oscillators at the highest peaks of the objective."""
    settings, frequencies = held.settings, _frequencies(held, data)
    starts = [held]
    if settings.has_measurement_noise and "measurement_std" not in settings.frozen:
        # Too little noise favours the fastest oscillator, which can imitate noise. So
        # also try the most that there can be: half the mean square of an increment.
        summary = settings.summary
        most = held.learner.measurement.from_std(
            summary.scale * np.sqrt(summary.roughness / 2)
        )
        loud = np.where(summary.varies, most, held.measurement)
        starts.append(replace(held, measurement=loud))
    trials = [list(_oscillators(start, frequencies, rng)) for start in starts]
    table = np.array([[_value(trial, data) for trial in row] for row in trials])
    values, rows = table.max(axis=0), table.argmax(axis=0)
    padded = np.pad(values, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
    highest = peaks[np.argsort(-values[peaks])][:_N_OSCILLATORS]
    return [trials[rows[i]][i] for i in highest]


def _frequencies(params: NetworkParams, data: Sequences) -> Array:
    """Return angular frequencies, from the fastest down to a radian a sequence."""
    summary = params.settings.summary
    is_regular = (in_steps(gaps(data, summary.step), 1.0) == 1).all()
    fastest = _FASTEST_REGULAR if is_regular else _FASTEST
    n_trials = np.log(fastest * summary.length) / np.log(_FREQUENCY_RATIO)
    return fastest / _FREQUENCY_RATIO ** np.arange(np.ceil(n_trials))


def _oscillators(
    held: NetworkParams, frequencies: Array, rng: np.random.Generator
) -> Iterator[NetworkParams]:
    """Yield networks in which hidden units are the velocities of observable ones."""
    settings, learner = held.settings, held.learner.step
    assert isinstance(learner, ExactLearner)
    form, summary = settings.form, settings.summary
    d, n = form.n_observed, form.n_units
    live = np.flatnonzero(summary.varies)
    x, v = live[: n - d], d + np.arange(min(len(live), n - d))
    spare = np.arange(d + len(v), n)
    variance = (summary.scale / form.scale[:d]) ** 2
    variance = np.maximum(variance - held.measurement, variance / 2)
    mean = np.append(form.standardise(summary.center), np.zeros(n - d))
    noise = np.diag(Generator.of(held.step).diffusion)
    weak = _WEAK * rng.standard_normal((2, len(spare), len(live)))
    for frequency in frequencies:
        damping = 2 * _DAMPING_RATIO * frequency
        drift, diffusion = np.zeros((n, form.n_regressors)), noise.copy()
        drift[np.arange(n), np.arange(n)] = -damping
        diffusion[:d] = 2 * damping * variance
        # With this pace, the velocity's noise gives the position its variance.
        pace = frequency * np.sqrt(2 * damping * variance[x] / noise[v])
        drift[x, x], drift[x, v], drift[v, x] = 0.0, pace, -(frequency**2) / pace
        diffusion[x] *= _OWN_NOISE / 2
        drift[np.ix_(spare, live)] = weak[0] * damping**0.5
        drift[np.ix_(live, spare)] = weak[1].T * damping**1.5
        drift[:, -1] = -drift[:, :n] @ mean
        step = learner.settled(held.step, Generator(drift, np.diag(diffusion)))
        spread = {
            "weights": np.ones(1),
            "means": np.zeros(n - d),
            "variances": noise[d:] / (2 * damping) * form.scale[d:] ** 2,
        }
        family = held.learner.hidden
        hidden = held.hidden if family.frozen else family.from_attributes([spread])
        yield replace(held, step=step, hidden=hidden)
