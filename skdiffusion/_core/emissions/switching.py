"""Switching diffusions, an autoregressive HMM: each state is a network.

The networks have no hidden units. A state emits a frame by one step of its network from
the frame before (`sde.step`), and a first frame from a Gaussian of its own. On complete
frames the likelihood is exact. Log densities and weights have the shape (n_states,
n_frames), and the rows of the steps (n_frames, row_size).

With missing entries the exact cost is exponential, so the model uses a *zero-order
hold*: a step starts from the last frame that had any entry, with each feature at its
latest observed value, and spans the whole gap since. Missing entries of the frame that
it arrives at are marginalised exactly. A feature's first value has nothing to step
from, so it comes from the first frame's Gaussian however late it is, and until then
the feature is held at its mean. The result is still a proper density of the observed
entries, and EM on it is still monotone. Earlier frames (`sde.lags`) are held likewise.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.emissions.limits import limited
from skdiffusion._core.emissions.mixture import MixtureParams, Mixtures
from skdiffusion._core.emissions.residuals import normal_tails
from skdiffusion._core.model import (
    Attributes,
    Before,
    Evaluation,
    Statistics,
    add,
    branch,
    leaf,
    stack,
    unstack,
)
from skdiffusion._core.numerics import gaussian
from skdiffusion._core.numerics.tables import indicators
from skdiffusion._core.sde import lags, m_step, pooling
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import (
    StepParams,
    gap_factors,
    gap_grams,
    in_steps,
    share_among_nodes,
)
from skdiffusion._core.sequences import Sequences

_START_SWEEPS = 2  # the first weighs the prior by a guessed noise, the second by a fit
_FIRSTS = 10  # sequences a state; on fewer, a state's first Gaussian may collapse
_DIFFUSE = 10.0  # times the variance of all frames: too wide to sway other estimates


@dataclass(frozen=True, eq=False)
class DiffusionParams:
    """The first frame's Gaussian and the step, for each state."""

    first: MixtureParams
    step: StepParams
    settings: NetworkSettings = field(repr=False)

    @cached_property
    def whitened(self) -> gaussian.Whitened:
        """The density of the row of a regular, complete step."""
        maps = self.settings.learner.residual_maps(self.step, np.ones(1))[:, 0]
        log_unit = np.log(self.settings.form.scale).sum()
        return gaussian.Whitened.of(maps, self.step.noise, log_unit)


class _Steps(NamedTuple):
    """For every frame, the step that would lead to it.

    `is_new` marks the entries whose feature has no earlier value. Their increments
    count as `missing`. `rows` are zero in place of missing increments, and where
    every entry is new.
    """

    is_new: Array
    origins: Array
    gaps: Array
    rows: Array
    missing: Array


@dataclass(frozen=True)
class Diffusions:
    """The family of fully observed diffusion networks."""

    n_states: int
    settings: NetworkSettings
    has_memory = True

    @property
    def width(self) -> int:
        """About how many working values one frame takes."""
        form = self.settings.form
        return 3 * form.row_size + self.n_states * form.n_units

    @property
    def n_lags(self) -> int:
        """How many frames a step reads."""
        return self.settings.n_lags

    def initialise(
        self, data: Sequences, labels: Array, rng: np.random.Generator
    ) -> DiffusionParams:
        """Regress each state's frames on those before them."""
        settings = self.settings
        weights = indicators(labels, self.n_states) * data.per_frame(data.weights)
        step = settings.with_given(settings.blank_step(self.n_states))
        params = DiffusionParams(self._first.start(), step, settings)
        statistics = self.evaluate(params, data, False).accumulate(weights)
        for _ in range(_START_SWEEPS):
            step = m_step.maximise(settings.unknown, step, branch(statistics, "step"))
        if _holds_first(settings, self.n_states):
            first = params.first
        elif self._shares_first:
            unknown = replace(self._first, frozen=frozenset())
            first = unknown.maximise(params.first, self._of_first(statistics))
        else:
            rows = np.flatnonzero(data.positions < self.n_lags)
            opening = data.gather(rows, np.ones(len(rows), dtype=np.intp))
            first = self._first.initialise(opening, labels[rows], rng)
        return DiffusionParams(first, settings.started(step), settings)

    def evaluate(
        self, params: DiffusionParams, data: Sequences, hard: bool
    ) -> Evaluation:
        """Score regular, complete steps by one matrix product, and the others apart."""
        if data.is_regular():
            return self._evaluate_regular(params, data)
        steps, log_scale = self._steps(data), np.log(self.settings.form.scale)
        n_missing = steps.missing.sum(axis=1)
        counted = n_missing < len(log_scale)
        log_density = params.whitened.log_density(steps.rows)

        # Steps of another length, or with missing entries, are scored anew.
        odd = np.flatnonzero(counted & ((steps.gaps != 1) | (n_missing > 0)))
        if odd.size:
            mean, spread, completion = self._complete(params.step, steps, odd)
            log_std = np.log(spread) + np.log(steps.gaps[odd, None]) / 2 + log_scale
            log_std = (log_std * ~steps.missing[odd]).sum(axis=-1)
            log_density[:, odd] = completion.log_density - log_std
        log_density[:, ~counted] = 0.0
        # A feature's first value comes from the first frame's Gaussian.
        early = np.flatnonzero(steps.is_new.any(axis=1))
        fresh = np.where(steps.is_new[early], data.frames[early], np.nan)
        first = self._first.evaluate_frames(params.first, fresh)
        log_density[:, early] += first.log_density

        def accumulate(weights: Array) -> Statistics:
            whole = weights * (counted & (n_missing == 0))
            grams = gap_grams(steps.rows, whole, steps.gaps)
            if n_missing[odd].any():
                partial = weights[:, odd] * (n_missing[odd] > 0)
                filled = _filled_grams(steps, odd, partial, mean, spread, completion)
                grams = add(grams, filled)
            return {"first": first.accumulate(weights[:, early]), "step": grams}

        return Evaluation(log_density, accumulate)

    def maximise(
        self, params: DiffusionParams, statistics: Statistics
    ) -> DiffusionParams:
        """Update the first frame and the step."""
        first = self._first.maximise(params.first, self._of_first(statistics))
        learner = self.settings.learner
        step = m_step.maximise(learner, params.step, branch(statistics, "step"))
        return DiffusionParams(first, step, self.settings)

    def log_prior(self, params: DiffusionParams) -> float:
        """Add the log priors of the first frame and the step."""
        step = self.settings.learner.log_prior(params.step)
        return self._first.log_prior(params.first) + step

    def gradient(self, params: DiffusionParams, statistics: Statistics) -> list[Array]:
        """Differentiate for the first frame, then for the step."""
        step = self.settings.learner.gradient(params.step, branch(statistics, "step"))
        return self._first.gradient(params.first, self._of_first(statistics)) + step

    def move(self, params: DiffusionParams, steps: Iterator[Array]) -> DiffusionParams:
        """Step along the coordinates of `gradient`."""
        means = (step.mean(axis=0) + np.zeros(step.shape) for step in steps)
        first = self._first.move(params.first, means if self._shares_first else steps)
        step = self.settings.learner.move(params.step, steps)
        return DiffusionParams(first, step, self.settings)

    def n_parameters(self, params: DiffusionParams) -> int:
        """Count the parameters of the first frames and the steps."""
        n_copies = self.n_states if self._shares_first else 1
        first = self._first.n_parameters(params.first) // n_copies
        return first + self.settings.learner.n_parameters(params.step)

    def symbols(self, params: DiffusionParams) -> None:
        """Tell that frames are numbers."""

    def moments(self, params: DiffusionParams, data: Sequences) -> tuple[Array, Array]:
        """Return each state's mean and variance of the missing entries."""
        form, steps = self.settings.form, self._steps(data)
        every = np.arange(len(data.frames))
        mean, spread, completion = self._complete(params.step, steps, every)
        root = np.sqrt(steps.gaps)[:, None]
        mean = steps.origins + root * (mean + spread * completion.residuals)
        variance = (root * spread * form.scale) ** 2 * completion.variances()
        fresh = replace(data, frames=np.where(steps.is_new, data.frames, np.nan))
        first_mean, first_variance = self._first.moments(params.first, fresh)
        return (
            np.where(steps.is_new, first_mean, form.restore(mean)),
            np.where(steps.is_new, first_variance, variance),
        )

    def tails(self, params: DiffusionParams, data: Sequences, uniforms: Array) -> Array:
        """Return each entry's tails, or NaN where no step leads to it."""
        steps, every = self._steps(data), np.arange(len(data.frames))
        mean, spread, _ = self._complete(params.step, steps, every)
        std = spread * np.sqrt(gaussian.diagonal(params.step.noise))[:, None]
        z = (steps.rows[:, : data.n_features] - mean) / std
        return normal_tails(np.where(steps.missing, np.nan, z))

    def draw(
        self,
        params: DiffusionParams,
        states: Array,
        before: Before,
        rng: np.random.Generator,
    ) -> Array:
        """Take one step in each of `states`, or draw first frames."""
        form, step = self.settings.form, params.step
        n_currents = len(self.settings.summary.input_scale)
        inputs, earlier, _ = np.hsplit(
            before.inputs, [n_currents, len(form.input_scale)]
        )
        if self.n_lags > 1:
            lags.require_steps(before.elapsed)
            inputs = form.with_earlier(inputs, earlier)
        if not before.elapsed.any() or np.isnan(earlier).any():
            return self._first.draw(params.first, states, before, rng)
        x = form.standardise(before.frames)
        gaps = in_steps(before.elapsed, self.settings.summary.step)[:, None]
        gain, spread = gap_factors(step.rates[states], gaps)
        z, shocks = form.regressors(x, inputs), rng.standard_normal(x.shape)
        drift = np.expm1(-step.rates[states]) * x
        currents, driven = form.n_units + np.arange(n_currents), np.zeros(x.shape)
        for state in np.unique(states):
            in_state, drive = states == state, step.drive[state].T
            drift[in_state] += z[in_state] @ drive
            driven[in_state] = z[in_state][:, currents] @ drive[currents]
            shocks[in_state] = (
                shocks[in_state] @ np.linalg.cholesky(step.noise[state]).T
            )
        free = form.restore(x + gaps * gain * (drift - driven))
        free = limited(self.settings.summary, before.frames, free, gaps, before.opening)
        forced = gaps * gain * driven + np.sqrt(gaps) * spread * shocks
        return np.asarray(free + form.scale * forced)

    def to_attributes(self, params: DiffusionParams) -> list[Attributes]:
        """Express each state's network in the data's units."""
        steps = unstack(self.settings.form.to_attributes(params.step))
        firsts = map(first_frame_to_attributes, self._first.to_attributes(params.first))
        return [step | first for step, first in zip(steps, firsts, strict=True)]

    def from_attributes(self, states: Sequence[Attributes]) -> DiffusionParams:
        """Invert `to_attributes`."""
        firsts = [first_frame_from_attributes(state) for state in states]
        names = *self.settings.form.drift_attributes, "dispersion", "correlation"
        stacked = {name: stack(states, name) for name in names}
        return DiffusionParams(
            self._first.from_attributes(firsts),
            self.settings.form.from_attributes(stacked),
            self.settings,
        )

    @cached_property
    def _first(self) -> Mixtures:
        return first_frame_family(self.settings, self.n_states)

    @property
    def _shares_first(self) -> bool:
        """Whether first frames say nothing of the state: with lags, or if few."""
        are_few = self.settings.summary.n_sequences < _FIRSTS * self.n_states
        is_tied = self.n_lags > 1 or "initial" in self.settings.tied
        return self.n_states > 1 and (is_tied or are_few)

    def _of_first(self, statistics: Statistics) -> Statistics:
        """Return the statistics of first frames; in equal parts, if they are shared."""
        first = branch(statistics, "first")
        if not self._shares_first:
            return first
        moments = leaf(first, "moments")
        return {"moments": moments.mean(axis=0) + np.zeros(moments.shape)}

    def _inputs(self, data: Sequences) -> Array | None:
        """Return the currents at each frame, and the frames before it."""
        if self.n_lags == 1:
            return data.inputs
        center = self.settings.summary.center
        earlier = lags.earlier(lags.held(data, center), data, self.n_lags, center)
        return self.settings.form.with_earlier(data.inputs, earlier)

    def _evaluate_regular(self, params: DiffusionParams, data: Sequences) -> Evaluation:
        """Do what `evaluate` does, in the usual case that needs no bookkeeping."""
        form, starts = self.settings.form, data.starts
        if self.n_lags > 1:
            starts = np.flatnonzero(data.positions < self.n_lags)
        x, inputs = form.standardise(data.frames), self._inputs(data)
        before = None if inputs is None else np.roll(inputs, 1, axis=0)
        rows = form.rows(np.roll(x, 1, axis=0), x, before, np.ones(1))
        rows[starts] = 0.0
        first = self._first.evaluate_frames(params.first, data.frames[starts])
        log_density = params.whitened.log_density(rows)
        log_density[:, starts] = first.log_density
        return Evaluation(
            log_density,
            lambda weights: {
                "first": first.accumulate(weights[:, starts]),
                "step": {0: gaussian.grams(rows, weights)},
            },
        )

    def _steps(self, data: Sequences) -> _Steps:
        form = self.settings.form
        x = form.standardise(data.frames)
        missing, starts = np.isnan(x), data.per_frame(data.starts)
        origin, held = np.arange(len(x)) - 1, x
        is_new = np.zeros(x.shape, dtype=bool)
        if missing.any():
            # The zero-order hold: each feature's latest row with a value, which belongs
            # to an earlier sequence if the feature is as yet unseen.
            latest = np.maximum.accumulate(np.where(missing, -1, origin[:, None] + 1))
            unseen = latest < starts[:, None]
            center = form.standardise(self.settings.summary.center)
            held = np.where(unseen, center, np.take_along_axis(x, latest, axis=0))
            origin[1:], is_new[1:] = latest.max(axis=1)[:-1], unseen[:-1]
        is_new[data.starts] = True
        if self.n_lags > 1:
            is_new[lags.ages(data) < self.n_lags] = True
        missing |= is_new
        is_step, clock = origin >= starts, data.clock
        elapsed = np.where(is_step, clock - clock[origin], self.settings.summary.step)
        gaps = in_steps(elapsed, self.settings.summary.step)
        inputs = self._inputs(data)
        inputs = None if inputs is None else inputs[origin]
        origins = held[origin]
        rows = form.rows(origins, np.where(missing, origins, x), inputs, gaps)
        rows[~is_step] = 0.0
        return _Steps(is_new, origins, gaps, rows, missing)

    def _complete(
        self, params: StepParams, steps: _Steps, frames: Array
    ) -> tuple[Array, Array, gaussian.Completion]:
        """Return the mean and the spread of some rows' increments, and their noise."""
        form, rows = self.settings.form, steps.rows[frames]
        gaps, which = np.unique(steps.gaps[frames], return_inverse=True)
        gain, spread = gap_factors(params.rates[:, None], gaps[:, None])
        mean = gain[:, which] * (rows @ gaussian.transpose(form.drift_map(params)))
        spread = spread[:, which]
        residuals = (rows[:, : form.n_units] - mean) / spread
        return (
            mean,
            spread,
            gaussian.complete(residuals, steps.missing[frames], params.noise),
        )


def first_frame_family(settings: NetworkSettings, n_states: int) -> Mixtures:
    """Return the family of the first frame's density."""
    summary, is_pooled = settings.summary, settings.share is not None
    is_full, variances = settings.is_correlated and not is_pooled, summary.scale**2
    if settings.has_measurement_noise and not np.any(settings.given.get("leak", 1)):
        variances = _DIFFUSE * variances  # a random walk has no level to start near
    of_all_frames = {"means": summary.center[None]} | (
        {"covariances": np.diag(variances)[None]}
        if is_full
        else {"variances": variances[None]}
    )
    is_held = _holds_first(settings, n_states)
    is_frozen = is_held or "initial" in settings.frozen
    return Mixtures(
        n_states,
        1,
        summary.center,
        summary.scale,
        summary.varies,
        "full" if is_full else "diag",
        settings.alpha * (pooling.FIRST_FRAMES if is_pooled else 1.0),
        given=of_all_frames if is_held else {},
        frozen=frozenset(of_all_frames if is_frozen else ()),
        within=summary.within,
        reach=summary.reach,
    )


def _holds_first(settings: NetworkSettings, n_states: int) -> bool:
    """Tell whether a first frame has the moments of all frames, and no parameters.

    That suits the models whose estimates are reported and compared by `bic`. Other
    networks are there to run freely, from where the training sequences began.
    """
    is_reported = n_states > 1 or (settings.is_linear and settings.search is None)
    return is_reported and settings.summary.has_few_sequences


def first_frame_to_attributes(state: Attributes) -> Attributes:
    """Rename the attributes of a one-component mixture as those of a first frame."""
    full = "covariances" in state
    return {
        "initial_mean": state["means"][0],
        "initial_covariance": (
            state["covariances"][0] if full else np.diag(state["variances"][0])
        ),
    }


def first_frame_from_attributes(state: Attributes) -> Attributes:
    """Invert `first_frame_to_attributes`."""
    covariance = np.asarray(state["initial_covariance"])
    return {
        "weights": np.ones(1),
        "means": np.asarray(state["initial_mean"])[None],
        "covariances": covariance[None],
        "variances": np.diag(covariance)[None],
    }


def _filled_grams(
    steps: _Steps,
    frames: Array,
    weights: Array,
    mean: Array,
    spread: Array,
    completion: gaussian.Completion,
) -> Statistics:
    """Return the expected Gram matrices of rows that miss some of their increment."""
    n = mean.shape[-1]
    rows = np.tile(steps.rows[frames], (len(mean), 1, 1))
    rows[..., :n] = mean + spread * completion.residuals
    grams: Statistics = {}
    for node, members, shares in share_among_nodes(steps.gaps[frames]):
        shared = np.zeros(weights.shape)
        shared[:, members] = weights[:, members] * shares
        weighted = rows[:, members] * shared[:, members, None]
        gram = gaussian.transpose(weighted) @ rows[:, members]
        gram[:, :n, :n] += completion.covariance(shared, spread)
        grams[node] = gram
    return grams
