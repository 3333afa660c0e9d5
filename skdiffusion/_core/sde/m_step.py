"""The M-step of a network (eq. 48, 53).

Given the leak, the drive solves a ridge regression. The leak joins that regression at
regular times. At irregular times it is improved by a safeguarded Newton step on the
profile of the objective, which can never lower it.

All states are solved at once, along the first axis of every array. The gradient for a
unit's drive has the shape (..., n_regressors), and the *decay* is ``exp(-rates)``. Each
solve is for a change from the present parameters.

On few or slow sequences, the best linear fit to a stationary process can be unstable by
chance, and its long samples then grow without bound. In `stabilised` such a fit gives
way to a stable one that is nearly as likely. That one is also no less likely than the
parameters before the M-step, so EM still rises at every step.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Statistics
from skdiffusion._core.numerics.gaussian import (
    diagonal,
    diagonal_matrix,
    outer,
    transpose,
)
from skdiffusion._core.sde.exact import ExactLearner
from skdiffusion._core.sde.learner import StepLearner
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sde.step import (
    MAX_RATE,
    Grams,
    StepParams,
    gap_factors,
    log_retained_slope,
    retained,
)
from skdiffusion._core.sde.tying import TiedLearner, solve_tied

# A direction that the data leaves open, such as a duplicated column's, stays put.
_RIDGE = 1e-13
_TINY = 1e-100  # keeps a divisor or a logarithm's argument above zero, and no more
_TIE = 1e-11  # objectives that differ by a smaller share differ by rounding alone
_AT_BOUND = 1e-12  # a rate this near a bound is on it, but for rounding
_MAX_SWEEPS = 5  # each raises the objective, and EM needs no more than a rise
_SWEEP_GAIN = 1e-4  # per step; less does not pay for another sweep
# Of a Newton step, tried together. With zero among them, the objective cannot fall.
_STEP_FRACTIONS = np.array([0.0, 1.0, 0.3, 0.05])
_WIDE_PROBE = 0.5, 0.4  # the middle and half-width of decays that span most of (0, 1)
_NARROW_PROBE = 1e-3  # of the range over which the profile bends, as a half-width
_LEAST_RANGE = 0.1  # added to the decay in that range
_SCALE_PROBE = 0.01  # of the log of a factor on all states' leaks, as a half-width
_UPHILL_WIDTHS = 100  # the step where the parabola has no top, in half-widths
# The log-likelihood that growth must gain. By chance it gains half a squared normal
# deviate, so this is four standard errors.
_EVIDENCE = 8.0
_MOST_PULLS = 50  # each moves the largest pole, and may push others out
_PULL_LENGTHS = 10.0  # a pole that is pulled in forgets over this many sequences
_PULL_RIDGE = 1e-10  # of the mean curvature, for regressors that repeat each other


def maximise(
    learner: StepLearner, params: StepParams, statistics: Statistics
) -> StepParams:
    """Update the drift given the noise, then the noise given the drift."""
    if isinstance(learner, ExactLearner):
        return learner.maximise(params, statistics)
    grams = learner.grams(statistics)
    is_shortcut = grams.is_regular
    if isinstance(learner, TiedLearner):
        params, is_shortcut = learner.tie(params), False
    if is_shortcut and learner.is_plain_regression:
        return learner.update_noise(_update_together(learner, params, grams), grams)
    value = learner.objective(params, grams)
    if is_shortcut and learner.is_regression_but_for_hidden_noise:
        trial = learner.update_noise(_update_together(learner, params, grams), grams)
        if learner.objective(trial, grams) >= value:
            return trial
    for _ in range(_MAX_SWEEPS):
        params = sweep(learner, params, grams)
        value, previous = learner.objective(params, grams), value
        if value - previous <= _SWEEP_GAIN * grams.counts.sum():
            break
    return params


def sweep(learner: StepLearner, params: StepParams, grams: Grams) -> StepParams:
    """Update the leak and the drive of one unit after another, and then the noise."""
    left, z = (
        learner.free.rates | learner.free.drive.any(axis=1),
        learner.form.z_columns,
    )
    if grams.is_regular and type(learner) is StepLearner:
        params, done = _update_apart(learner, params, grams)
        left &= ~done
    precision = np.linalg.inv(params.noise)
    maps = learner.residual_maps(params, grams.gaps)
    z_grams = grams.matrices[..., z, z].reshape(*grams.matrices.shape[:2], -1)
    for unit in np.flatnonzero(left).tolist():
        for moving in _turns(learner, unit, len(params.rates)):
            # With correlated noise, the others' residuals predict part of this one's.
            others = precision[:, unit] * (np.arange(len(left)) != unit)
            coupling = learner.weighted_products(others, maps, grams, unit)
            own = learner.matrices_of(unit)
            given = params, grams._replace(matrices=grams.matrices[own]), unit
            terms = precision[:, unit, unit], coupling, z_grams[own]
            if isinstance(learner, TiedLearner):
                params = TiedProblem(learner, *given, *terms, moving).improved()
                precision = np.linalg.inv(params.noise)  # which may follow the leak
            else:
                params = UnitProblem(learner, *given, *terms).improved()
            if learner.free.correlated[unit]:
                maps = learner.residual_maps(params, grams.gaps)
    return learner.update_noise(params, grams)


def _turns(learner: StepLearner, unit: int, n_states: int) -> Array:
    """Mark the states whose leaks move: all at once, and under ties also one by one."""
    is_apart = isinstance(learner, TiedLearner) and not learner.ties.rates[unit]
    n_alone = n_states if is_apart and learner.free.rates[unit] else 0
    return np.vstack([np.ones(n_states), np.eye(n_alone, n_states)])[..., None] > 0


def _update_together(
    learner: StepLearner, params: StepParams, grams: Grams
) -> StepParams:
    """Solve for all units at once, in the eigenvectors of the noise and of z."""
    z, precision = learner.form.z_columns, learner.prior.precision[0]
    gram, maps = grams.matrices[:, 0], learner.residual_maps(params, grams.gaps)[:, 0]
    gradient = (
        maps @ gram[..., z] - precision * params.noise @ learner.deviations(params)[0]
    )
    variances, left = np.linalg.eigh(params.noise)
    energies, right = np.linalg.eigh(gram[:, z, z])
    ridge = _RIDGE * energies[:, -1:] + _TINY
    curvature = (np.abs(energies) + ridge)[:, None] + precision * variances[..., None]
    change = left @ (transpose(left) @ gradient @ right / curvature) @ transpose(right)
    units = np.flatnonzero(learner.free.rates & ~learner.free.noise)
    if units.size:
        change[:, units] = _scoring_step(learner, params, grams, gradient, units)
    drive = params.drive + change * learner.free.drive
    return learner.favour_leak(params._replace(drive=drive))


def _scoring_step(
    learner: StepLearner,
    params: StepParams,
    grams: Grams,
    gradient: Array,
    units: Array,
) -> Array:
    """Return Fisher's scoring step for the drive of units whose dispersion is held.

    The variance of their step follows their leak, so theirs is no plain regression.
    """
    z = learner.form.z_columns
    gram = grams.matrices[:, 0]
    rates = params.rates[:, units]
    maps = learner.residual_maps(params, grams.gaps)[:, 0, units]
    variance = diagonal(params.noise)[:, units]
    expected, squares = grams.counts * variance, (maps @ gram * maps).sum(axis=-1)
    # Of the log variance, for the decay; beyond its bounds only the self-weight moves.
    slope = -2 * log_retained_slope(2 * rates) * np.exp(rates)
    slope *= diagonal(params.drive)[:, units] == 0
    own = np.eye(*params.drive.shape[1:])[units] * slope[..., None]
    gradient = gradient[:, units] + own * (squares - expected)[..., None] / 2
    ridge = _RIDGE * diagonal(gram)[:, z].max(axis=-1, keepdims=True) + _TINY
    penalty = (ridge + learner.prior.precision[0] * variance)[..., None]
    added = diagonal_matrix(penalty + own**2 * expected[..., None] / 2)
    return np.linalg.solve(gram[:, None, z, z] + added, gradient[..., None])[..., 0]


def _update_apart(
    learner: StepLearner, params: StepParams, grams: Grams
) -> tuple[StepParams, Array]:
    """Solve at once for the units that are plain regressions; also say which they are.

    They share the matrix of eq. 47. The decay is one more regressor, a different one
    for each unit, and is eliminated first.
    """
    form, free, prior = learner.form, learner.free, learner.prior
    used = free.drive.any(axis=0)
    holds_more = ~free.noise | (params.drive * ~free.drive).any(axis=(0, 2))
    # Such a unit uses the common regressors, has independent noise, and holds nothing
    # that a new leak would rescale.
    done = (
        (free.drive == used).all(axis=1)
        & (np.count_nonzero(params.noise, axis=-1) == 1).all(axis=0)
        & ~(free.rates & (holds_more | form.is_linear))
        & used.any()
    )
    if not done.any():
        return params, done
    units, columns = np.flatnonzero(done), np.flatnonzero(used)
    z, x = form.z_columns.start + columns, form.x_columns[units]
    block, each = np.s_[:, units[:, None], columns], np.arange(len(units))
    gram = grams.matrices[:, 0]
    gradient = learner.residual_maps(params, grams.gaps)[:, 0, units] @ gram
    penalty = (prior.precision * diagonal(params.noise))[:, units]
    drive_off, decay_off = learner.deviations(params)
    # In the eigenvectors of z's Gram matrix, each unit's ridge system is diagonal.
    energies, vectors = np.linalg.eigh(gram[:, z[:, None], z])
    ridge = _RIDGE * energies[:, -1:] + _TINY
    curvature = (np.abs(energies) + ridge)[:, None] + penalty[..., None]
    by_drive = (gradient[..., z] - penalty[..., None] * drive_off[block]) @ vectors
    cross = gram[:, x[:, None], z] @ vectors
    # With the drive eliminated (a Schur complement), the objective is a parabola in the
    # decay.
    slope = gradient[:, each, x] - penalty * decay_off[:, units]
    slope -= (cross * by_drive / curvature).sum(axis=-1)
    bend = gram[:, x, x] + penalty - (cross**2 / curvature).sum(axis=-1)
    bend = np.abs(bend) + _RIDGE * gram[:, x, x] + _TINY
    rates, drive = params.rates.copy(), params.drive.copy()
    before = np.exp(-rates[:, units])
    decay = np.clip(before + slope / bend, np.exp(-MAX_RATE), 1.0)
    rates[:, units] = np.where(free.rates[units], -np.log(decay), rates[:, units])
    # Solve for the drive at the decay that the bounds allowed.
    by_drive -= cross * (np.exp(-rates[:, units]) - before)[..., None]
    drive[block] += by_drive / curvature @ transpose(vectors)
    return StepParams(rates, drive, params.noise), done


def _vertex(values: Array) -> tuple[Array, Array]:
    """Return the top and the slope of parabolas through values at -1, 0 and 1."""
    low, mid, high = values.T[..., None]
    slope, bend = (high - low) / 2, 2 * mid - low - high
    uphill = _UPHILL_WIDTHS * np.sign(slope)
    return np.divide(slope, bend, out=uphill, where=bend > 0), slope


@dataclass(frozen=True)
class UnitProblem:
    """The objective as a function of one unit's leak and drive, for every state."""

    learner: StepLearner
    params: StepParams
    grams: Grams
    unit: int
    precision: Array
    coupling: Array
    z_grams: Array

    def improved(self) -> StepParams:
        """Return the networks with the unit's new rate and drive."""
        rates = self.params.rates.copy()
        rates[:, self.unit], drive = self.solve()
        params = self.learner.with_rates(self.params, rates)
        params.drive[:, self.unit] = drive
        return params

    def solve(self) -> tuple[Array, Array]:
        """Return the new rate and drive."""
        rates = self.params.rates[:, self.unit, None]
        if self.learner.free.rates[self.unit]:
            rates = np.minimum(self._trials(rates), MAX_RATE)
        at_bound = self._at_bound(rates)
        values, drives = self._profile(rates, at_bound)
        # At a bound, the self-weight can imitate the best leak. That tie is the leak's.
        values -= _TIE * np.abs(values) * at_bound
        # Near the top, rounding would choose among the trials. Newton's step is best.
        values[:, 1:2] += _TIE / 2 * np.abs(values[:, 1:2])
        best = np.arange(len(rates)), values.argmax(axis=1)
        return rates[best], drives[best]

    def _trials(self, rates: Array) -> Array:
        decay = np.exp(-rates)
        trials = decay + self._newton_step(decay) * _STEP_FRACTIONS
        return np.asarray(-np.log(np.clip(trials, _TINY, 1.0)))

    def _at_bound(self, rates: Array) -> Array:
        return (rates <= _AT_BOUND) | (rates >= MAX_RATE - _AT_BOUND)

    @property
    def _is_parabola(self) -> bool:
        """Whether the profile is one in the decay: the leak rescales nothing."""
        in_drive, in_noise = self.learner.follows_leak
        held = self.params.drive[:, self.unit] * in_drive[self.unit]
        return self.grams.is_regular and not (in_noise[self.unit] or held.any())

    def _newton_step(self, decay: Array) -> Array:
        """Step to the top of a parabola through three values of the decay."""
        if self._is_parabola:
            # Points far apart keep its digits.
            middle, width = (np.full(decay.shape, value) for value in _WIDE_PROBE)
        else:
            reach = np.maximum(1 - decay, 1 / self.grams.gaps.max())
            # A width that shrank with the decay would measure nothing but rounding.
            reach = np.minimum(decay + _LEAST_RANGE, reach)
            width = np.minimum(_NARROW_PROBE * reach, decay / 2)
            middle = decay
        rates = -np.log(middle + width * np.array([-1.0, 0.0, 1.0]))
        values, _ = self._profile(rates, np.zeros(rates.shape, dtype=bool))
        step, slope = _vertex(values)
        return (middle + step * width - decay) * (slope != 0)

    def _profile(self, rates: Array, at_bound: Array) -> tuple[Array, Array]:
        """Return the best drive, and its objective, for each trial rate of a state."""
        learner, unit = self.learner, self.unit
        value, linear, quadratic = self._quadratic(rates)
        gain = retained(rates) / retained(self.params.rates[:, unit, None])
        drive = self.params.drive[:, unit, None] * gain[..., None]
        free = np.broadcast_to(learner.free.drive[unit], drive.shape).copy()
        if learner.merged[unit]:
            free[..., unit] = at_bound
            drive[..., unit] = 0.0
        gradient = linear - (quadratic @ drive[..., None])[..., 0]
        ridge = _RIDGE * np.einsum("...ii->...i", quadratic) + _TINY
        drive = drive + self._change(rates, quadratic, gradient, np.abs(ridge), free)
        mean_slope = linear - (quadratic @ drive[..., None])[..., 0] / 2
        return value + (mean_slope * drive).sum(axis=-1), drive

    def _change(
        self, rates: Array, quadratic: Array, gradient: Array, ridge: Array, free: Array
    ) -> Array:
        # A held coefficient stays: it gets a row of the identity and no gradient.
        system = quadratic * outer(free, free) + diagonal_matrix(ridge + ~free)
        return np.linalg.solve(system, (gradient * free)[..., None])[..., 0]

    def _growth(self, rates: Array) -> Array:
        """Return the factor on a step's variance, if that follows the leak."""
        return retained(2 * rates) / retained(2 * self.params.rates[:, self.unit, None])

    def _quadratic(self, rates: Array) -> tuple[Array, Array, Array]:
        """Return c, b and A of the objective ``c + b @ w - w @ A @ w / 2``."""
        learner, grams, unit = self.learner, self.grams, self.unit
        x, z = learner.form.x_columns[unit], learner.form.z_columns
        gain, spread = gap_factors(rates[..., None], grams.gaps)
        if learner.follows_leak[1][unit]:
            spread = spread * np.sqrt(self._growth(rates))[..., None]
        # The residual is on_step * row[unit] + on_x * row[x] - on_z * (w @ row[z]).
        on_step, on_z = 1 / spread, gain / spread
        on_x = -on_z * np.expm1(-rates)[..., None]
        gram, precision = grams.matrices, self.precision[:, None, None]
        coupling = self.coupling[:, None]
        target = precision[..., None] * (
            on_step[..., None] * gram[:, None, :, unit]
            + on_x[..., None] * gram[:, None, :, x]
        )
        half = target / 2 + coupling
        value = on_step * half[..., unit] + on_x * half[..., x]
        value = -(value + grams.counts[:, None] * np.log(spread)).sum(axis=-1)
        linear = (on_z[..., None] * (target + coupling)[..., z]).sum(axis=-2)
        size = linear.shape[-1]
        quadratic = precision * on_z**2 @ self.z_grams

        prior = learner.prior
        decay = (np.exp(-rates) - prior.memory) * learner.free.rates[unit]
        if learner.form.is_linear:
            linear[..., unit] -= prior.precision[unit] * decay
        return (
            value - prior.precision[unit] * decay**2 / 2,
            linear,
            quadratic.reshape(*linear.shape, size)
            + prior.precision[unit] * np.eye(size),
        )


@dataclass(frozen=True)
class TiedProblem(UnitProblem):
    """The same for states with ties, which have one objective between them.

    Only the leaks of the `moving` states, of shape (n_states, 1), are tried anew.
    """

    learner: TiedLearner
    moving: Array

    def improved(self) -> StepParams:
        """Return the networks with the unit's new rate, drive and dispersion."""
        params = super().improved()
        std = np.ones(params.rates.shape[1])
        (std[self.unit],) = self._level(params.rates[:, self.unit, None]) ** -0.5
        return params._replace(noise=params.noise * outer(std, std))

    @property
    def _learns_dispersion(self) -> bool:
        """Whether the unit's dispersion is learned, and tied across unequal leaks."""
        learner = self.learner
        return bool((learner.free.noise & learner.follows_leak[1])[self.unit])

    def _level(self, rates: Array) -> Array:
        """Return the states' mean growth, which such a dispersion makes up for.

        Otherwise it and the leaks could only take short steps in turn.
        """
        logs = np.log(super()._growth(rates)) * self._learns_dispersion
        return np.asarray(np.exp(logs.mean(axis=0)))

    def _growth(self, rates: Array) -> Array:
        return super()._growth(rates) / self._level(rates)

    def solve(self) -> tuple[Array, Array]:
        """Return the new rate and drive."""
        unit, before = self.unit, self.params.rates[:, self.unit]
        if not (self.learner.has_spare_leak[unit] and self._is_parabola):
            rates, drive = super().solve()
            return np.where(self.moving[:, 0], rates, before), drive
        # Any leak gives the same steps. It takes the mean of what the states keep.
        rates = before[:, None]
        drive = self._profile(rates, np.zeros(rates.shape, dtype=bool))[1][:, 0]
        total = np.exp(-before) + drive[:, unit]
        decay = np.clip(total.mean(), np.exp(-MAX_RATE), 1.0)
        drive[:, unit] = total - decay
        return np.full(len(before), -np.log(decay)), drive

    def _trials(self, rates: Array) -> Array:
        trials = super()._trials(rates)
        if self.learner.ties.rates[self.unit]:
            return trials
        # Ties bind the ratios of unequal leaks, so those also try a common factor.
        probes = rates * np.exp(_SCALE_PROBE * np.array([-1.0, 0.0, 1.0]))
        step, _ = _vertex(self._profile(probes, np.zeros(probes.shape, dtype=bool))[0])
        step = np.clip(step, -_UPHILL_WIDTHS, _UPHILL_WIDTHS)
        return np.hstack(
            [trials, rates * np.exp(_SCALE_PROBE * step * _STEP_FRACTIONS)]
        )

    def _at_bound(self, rates: Array) -> Array:
        return np.asarray(super()._at_bound(rates) & self.learner.merged[self.unit])

    def _profile(self, rates: Array, at_bound: Array) -> tuple[Array, Array]:
        learner, unit, before = self.learner, self.unit, self.params.rates[:, self.unit]
        rates = np.where(self.moving, rates, before[:, None])
        values, drives = super()._profile(rates, at_bound)
        if self._learns_dispersion:
            growth = self._growth(rates)
            squares = learner.prior.scatter[unit] * self.precision[:, None] / growth
            values -= (learner.prior.n_steps[unit] * np.log(growth) + squares) / 2
        return np.tile(values.sum(axis=0), (len(rates), 1)), drives

    def _change(
        self, rates: Array, quadratic: Array, gradient: Array, ridge: Array, free: Array
    ) -> Array:
        tied = self.learner.ties.drive[self.unit]
        own, gain = free & ~tied, retained(rates)
        return solve_tied(quadratic, gradient, ridge, own, free & tied, gain)


def stabilised(
    settings: NetworkSettings,
    best: StepParams,
    statistics: Statistics,
    before: StepParams | None = None,
) -> StepParams:
    """Return an M-step's `best` result, or a stable step in its place.

    An M-step of EM gives the step that it began with, as `before`. A start gives none:
    it is made stable at any cost but that of its start values, and EM may undo that.
    """
    is_one_step = settings.n_lags == 1 and not settings.has_exact_step
    is_free = settings.is_linear and settings.horizon == 1
    if not (is_free and is_one_step) or _is_stable(best):
        return best
    learner = settings.unknown if before is None else settings.learner
    grams, length = learner.grams(statistics), settings.summary.length
    pulled = _pull_in(learner, best, grams, np.exp(-1 / (_PULL_LENGTHS * length)))
    if before is None:
        return pulled if _is_stable(pulled) else best
    rivals = pulled, learner.update_noise(before, grams)
    values = [learner.objective(rival, grams) for rival in rivals]
    least = max(learner.objective(best, grams) - _EVIDENCE, values[-1])
    for rival, value in zip(rivals, values, strict=True):
        if value >= least and _is_stable(rival):
            return rival
    return best


def _is_stable(step: StepParams) -> bool:
    """Tell whether all poles of a single linear network lie inside the unit circle."""
    return bool(np.abs(np.linalg.eigvals(_transition(step))).max() < 1)


def _transition(step: StepParams) -> Array:
    rates = step.rates[0]
    return np.asarray(np.diag(np.exp(-rates)) + step.drive[0, :, : len(rates)])


def _pull_in(
    learner: StepLearner, step: StepParams, grams: Grams, radius: float
) -> StepParams:
    """Move one pole after another to a radius, by the changes that cost least."""
    n, z, free = learner.form.n_units, learner.form.z_columns, learner.free.drive
    gram = grams.matrices[0].sum(axis=0)[z, z]
    gram += _PULL_RIDGE * gram.trace() * np.eye(len(gram))
    patterns, kinds = np.unique(free, axis=0, return_inverse=True)
    spreads = np.linalg.pinv(gram * outer(patterns, patterns), hermitian=True)
    # Only units with the same regressors can make up for each other's changes.
    noise = step.noise[0] * np.equal.outer(kinds.ravel(), kinds.ravel())
    for _ in range(_MOST_PULLS):
        poles, right = np.linalg.eig(_transition(step))
        k = np.abs(poles).argmax()
        if abs(poles[k]) < np.sqrt(radius):
            break
        # The derivative of the pole's modulus, from its left and right eigenvectors.
        left = np.linalg.pinv(right)[k] * abs(poles[k]) / poles[k]
        slope = np.zeros(free.shape)
        slope[:, :n] = np.outer(left, right[:, k]).real
        change = ((noise @ slope)[:, None] @ spreads[kinds.ravel()])[:, 0]
        effect = (slope * change * free).sum()
        if not effect > 0:
            break  # held weights fix this pole
        change *= free * (radius - abs(poles[k])) / effect
        step = step._replace(drive=step.drive + change)
    return learner.update_noise(learner.favour_leak(step), grams)
