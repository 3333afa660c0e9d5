"""Where the training of a network starts.

A linear network starts from a `subspace` fit, unless start values define its hidden
units or the data is too scarce.

Otherwise the observable units start at their best fit without hidden units. Those then
join as fast and slow filters of the observations, each along a random direction, and at
first feed almost nothing back. So the first step of EM regresses each frame on these
filters of its past, as an echo state network does, and later steps refine the filters.

Their noise is a compromise. With much of it, the regression finds little and scores
need many particles. With none, EM cannot move the filters.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.mixture import MixtureParams
from skdiffusion._core.emissions.switching import Diffusions
from skdiffusion._core.model import Statistics, add, branch, scaled
from skdiffusion._core.network import infer
from skdiffusion._core.network.dispersion import WeightedStepLearner
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.starts.oscillators import start_exact
from skdiffusion._core.network.starts.subspace import Subspace, fit_subspace
from skdiffusion._core.network.state_space import step_inputs
from skdiffusion._core.numerics.gaussian import diagonal, outer
from skdiffusion._core.numerics.optimise import Adam
from skdiffusion._core.sde import m_step
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import MAX_RATE, StepParams
from skdiffusion._core.sequences import Sequences

START_FRAMES = 100_000  # plenty for a regression, and it bounds the cost of a start
_MOST_SWEEPS = 30  # of the M-step, each of which only climbs towards the best step
_SWEEP_GAIN = 1e-5  # per step; less does not pay for another sweep
_FASTEST_RATE = 1.5  # little more than a copy of the last frame, which gives a velocity
# The slowest filter forgets over half a sequence, or over two steps if that is longer.
_SLOWEST_MEMORY, _LEAST_MEMORY = 0.5, 2.0
# What a hidden unit settles at, for a steady input of one standard deviation.
_LOGISTIC_GAINS = (2.0, 1.0)  # in turn: into the activation's bend, and short of it
_LINEAR_GAINS = (3.0,)  # to stand out of a noise that is fixed at one
_OUTPUT_SHARE = 0.1  # of an observable unit's noise
_CURVE_FRAMES = 20_000  # enough for curves that training goes on to refine
_CURVE_ITERATIONS = 6  # of EM, so that every solver starts near the right curves
_ADAM_STEPS = 200  # they reach what many hundreds of iterations of EM do
_LEARNING_RATE, _HALVING_STEPS = 0.05, 100  # as in the gradient solver
_BATCH_VALUES = 1 << 17  # frames times squared units; it bounds the cost of a step
_LEAST_BATCH = 500  # frames


def start_network(
    learner: NetworkLearner, data: Sequences, rng: np.random.Generator
) -> NetworkParams:
    """Return the parameters that training starts from."""
    settings, data = learner.settings, data.thin(START_FRAMES)
    if settings.is_integrated:  # start as with the held step, and improve on that
        held = NetworkLearner(replace(settings, has_exact_step=False))
        # To freeze the biases would move the origin, so they are put back afterwards.
        frozen = frozenset(settings.frozen | (settings.given.keys() - {"biases"}))
        search = NetworkLearner(replace(settings, frozen=frozen))
        values = held.to_attributes(_closed_form(held, data, rng))
        best = start_exact(search.from_attributes(values), data, rng)
        return replace(best, learner=learner, step=settings.with_given(best.step))
    start = _closed_form(learner, data, rng)
    if settings.has_state_dispersion:
        return _with_curves(start, data)
    if settings.has_measurement_noise and not (settings.is_linear or settings.given):
        return _climb(start, data, rng)
    return start


def _with_curves(params: NetworkParams, data: Sequences) -> NetworkParams:
    """Let the curves of the dispersion take shape, with the start values held."""
    learner, settings = params.learner, params.settings
    params = replace(params, curves=learner.curves.start(data))
    held = settings.frozen.union(settings.given)
    if settings.has_noiseless_units:  # whose weights EM cannot move
        held = held.union(settings.form.drift_attributes)
    step = WeightedStepLearner.of(settings, held)
    chunks = infer.chunks(settings, data.thin(_CURVE_FRAMES))
    for draw in range(_CURVE_ITERATIONS):
        statistics = reduce(add, [infer.expect(params, c, draw)[1] for c in chunks])
        params = learner.maximise_step(params, statistics, step)
    return replace(params, step=settings.with_given(params.step))


def _climb(
    params: NetworkParams, data: Sequences, rng: np.random.Generator
) -> NetworkParams:
    """Improve a logistic network that is seen through noise, by stochastic gradient.

    Where the state has little noise of its own, the smoother follows the network as it
    is, and leaves an M-step almost nothing to correct. Adam's steps do not shrink so.
    """
    learner, adam = params.learner, Adam()
    n_frames = max(_BATCH_VALUES // params.settings.form.n_units**2, _LEAST_BATCH)
    edges = np.append(np.flatnonzero(data.positions % n_frames == 0), len(data.frames))
    pieces = data.gather(np.arange(len(data.frames)), np.diff(edges))
    n_pieces = max(n_frames * len(pieces) // len(pieces.frames), 1)
    for step in range(_ADAM_STEPS):
        batch = pieces
        if n_pieces < len(pieces):
            batch = pieces.take(rng.choice(len(pieces), n_pieces, replace=False))
        _, statistics = infer.expect(params, batch, step)
        gradient = learner.gradient(
            params, scaled(statistics, len(pieces) / len(batch))
        )
        rate = _LEARNING_RATE / (1 + step / _HALVING_STEPS)
        params = learner.move(params, adam.steps(gradient, rate))
    return params


def _closed_form(
    learner: NetworkLearner, data: Sequences, rng: np.random.Generator
) -> NetworkParams:
    """Fit in closed form what can be, and wire the other hidden units at random."""
    settings, d = learner.settings, learner.settings.form.n_observed
    data = replace(data, inputs=step_inputs(settings, data))
    labels = np.zeros(len(data.frames), dtype=np.intp)
    family = Diffusions(1, _observable(settings))
    fit = family.initialise(data, labels, rng)
    step, hidden = fit.step, learner.hidden.start()
    measurement = learner.measurement.start(diagonal(step.noise[0])[:d])
    subspace = fit_subspace(settings, data, rng) if _has_free_basis(settings) else None
    if subspace is not None:
        step, std = _from_subspace(settings, subspace)
        mean, variance = std * subspace.first_mean, std**2 * subspace.first_variance
        hidden = _hidden_start(learner, mean, variance)
        if "measurement_std" not in settings.given:
            measurement = np.where(
                subspace.measurement > 0, subspace.measurement, measurement
            )
    elif settings.n_hidden:
        step = _with_filters(settings, step, rng)
    elif settings.is_linear:
        weights = data.per_frame(data.weights)[None]
        statistics = family.evaluate(fit, data, False).accumulate(weights)
        step = m_step.stabilised(settings, step, branch(statistics, "step"))
    projections = np.zeros((0, settings.form.n_units + settings.n_currents + 1))
    return NetworkParams(learner, fit.first, hidden, step, measurement, projections)


def _has_free_basis(settings: NetworkSettings) -> bool:
    """Tell whether there is a latent linear state that no start value has defined."""
    is_latent = settings.n_hidden > 0 or settings.has_measurement_noise
    is_defined = settings.has_noiseless_units or "weights" in settings.given
    return settings.is_linear and is_latent and not is_defined and settings.n_lags == 1


def _from_subspace(
    settings: NetworkSettings, subspace: Subspace
) -> tuple[StepParams, Array]:
    """Take the M-step on a subspace's moments, which respects all that is held.

    Also return the factors that gave the hidden units the noise which they must have.
    """
    learner, form = settings.unknown, settings.form
    d, n = form.n_observed, form.n_units
    step = settings.with_given(settings.blank_step(1))
    rates = step.rates.copy()
    rates[0, d:] = -np.log(np.clip(subspace.decay, np.exp(-MAX_RATE), 1.0))
    step = learner.with_rates(step, np.where(learner.free.rates, rates, step.rates))
    # From the units after a step and before it, the inputs and a one, to a row.
    scale = np.append(np.ones(d), np.sqrt(diagonal(step.noise[0])[d:]))
    to_row = np.eye(form.row_size)
    to_row[:n, n : 2 * n] = -np.eye(n)
    to_row[:, : 2 * n] *= np.tile(scale, 2)
    mean = np.append(subspace.mean, 1.0)
    moments = np.pad(subspace.covariance, (0, 1)) + outer(mean, mean)
    statistics: Statistics = {0: subspace.n_steps * (to_row @ moments @ to_row.T)[None]}
    grams, value = learner.grams(statistics), -np.inf
    # They climb from the plain regression of the increments.
    gram, z = grams.matrices[0, 0], form.z_columns
    drive = np.linalg.lstsq(gram[z, z], gram[z, :n], rcond=None)[0].T
    drive[:, :n] -= np.diag(np.expm1(-step.rates[0]))
    step = step._replace(drive=np.where(learner.free.drive, drive, step.drive))
    step = learner.update_noise(learner.favour_leak(step), grams)
    for _ in range(_MOST_SWEEPS):
        step = m_step.maximise(learner, step, statistics)
        value, previous = learner.objective(step, grams), value
        if value - previous <= _SWEEP_GAIN * subspace.n_steps:
            break
    return settings.started(m_step.stabilised(settings, step, statistics)), scale[d:]


def _hidden_start(
    learner: NetworkLearner, mean: Array, variance: Array
) -> MixtureParams:
    """Return the hidden units' first value: as given or held, or else as proposed."""
    settings, scale = learner.settings, learner.hidden.scale
    (start,) = learner.hidden.to_attributes(learner.hidden.start())
    if not ("hidden_mean" in settings.given or "means" in learner.hidden.frozen):
        start["means"] = (scale * mean)[None]
    if not ("hidden_std" in settings.given or "variances" in learner.hidden.frozen):
        start["variances"] = (scale**2 * variance)[None]
    return learner.hidden.from_attributes([start])


def _with_filters(
    settings: NetworkSettings, seen: StepParams, rng: np.random.Generator
) -> StepParams:
    """Add hidden units, as random filters, to a fit of the observable ones."""
    d, n = settings.form.n_observed, settings.form.n_units
    step = settings.blank_step(1)
    rates, drive, noise = (values[0] for values in step)
    rates[:d], noise[:d, :d] = seen.rates[0], seen.noise[0]
    drive[:d, :d], drive[:d, n:] = seen.drive[0, :, :d], seen.drive[0, :, d:]

    # Constant features take no random numbers, so they change no other unit's start.
    live = np.flatnonzero(settings.summary.varies)
    inward, outward = rng.standard_normal((2, settings.n_hidden, len(live)))
    slowest = 1 / max(_SLOWEST_MEMORY * settings.summary.length, _LEAST_MEMORY)
    rates[d:] = np.geomspace(_FASTEST_RATE, slowest, settings.n_hidden, endpoint=False)
    leaked = -np.expm1(-rates[d:, None])
    gains = _LINEAR_GAINS if settings.is_linear else _LOGISTIC_GAINS
    gain = np.resize(gains, leaked.shape)
    inward /= np.linalg.norm(inward, axis=1, keepdims=True)
    drive[d:, live] = gain * leaked * inward
    std = np.sqrt(diagonal(noise)[live] * leaked / settings.n_hidden)
    drive[live, d:n] = (_OUTPUT_SHARE / gain * std * outward).T
    return settings.started(step)


def _observable(settings: NetworkSettings) -> NetworkSettings:
    """Return the network that is left without its hidden units."""
    d = settings.form.n_observed
    parts = {"weights": np.s_[:d, :d], "lag_weights": np.s_[:, :d]}
    given = {
        name: values[parts.get(name, np.s_[:d])]
        for name, values in settings.given.items()
        if not name.startswith("hidden")
    }
    return replace(
        settings,
        n_hidden=0,
        capacitance=settings.capacitance[:d],
        connections=settings.connections[:d, :d],
        given=given,
    )
