"""Diffusion networks: recurrent networks driven by noise, in continuous time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock
from skdiffusion._core.clock.space import ClockParams, Space
from skdiffusion._core.emissions.switching import Diffusions
from skdiffusion._core.model import Attributes, Statistics, leaf
from skdiffusion._core.network.dispersion import N_KNOTS
from skdiffusion._core.network.model import Network
from skdiffusion._core.network.params import NetworkLearner, NetworkParams
from skdiffusion._core.network.starts.default import resume_default
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.arguments import alpha_of
from skdiffusion._densities.base.density import fitted
from skdiffusion._densities.base.emission import Emission, check_tied
from skdiffusion._densities.base.fitted import Fitted
from skdiffusion._densities.base.report import POSITIVE, Estimate
from skdiffusion._densities.base.temporal import blank_sample
from skdiffusion._densities.network_arguments import (
    Choices,
    NetworkArguments,
    build_settings,
    check_arguments,
    check_em,
    check_options,
    clock_attributes,
    columns_of,
    course_of,
    first_choices,
    load_clock,
    shapes_of,
)
from skdiffusion._densities.network_diagnostics import (
    NetworkDiagnostics,
    autoregression,
    autoregression_rows,
    is_autoregression,
    unit_rows,
    with_drift,
)
from skdiffusion._input.arguments import Seed, check_values, timing
from skdiffusion._input.columns import Traits
from skdiffusion._input.schema import DataSchema

_OPTIONAL = (  # the parameters that only some networks have
    "lag_weights",
    "direct_gains",
    "fast_weights",
    "fast_gains",
    "fast_biases",
    "dispersion_knots",
    "dispersion_curves",
    "clock_path",
    "clock_noise",
    "clock_speed",
    "clock_basis",
)
_OF_EVERY_DRIFT = (
    *("weights", "biases", "leak", "input_gains", "dispersion", "correlation"),
    *("measurement_std", "initial_mean", "initial_covariance"),
    *("hidden_mean", "hidden_std", "activation_center", "activation_scale"),
)
_CLOCK_ALPHA = 1.0
_MOST_SCATTER, _MOST_CONDITION = 1e6, 1e4  # that the digits of float32 can bear
_TIED = (
    "weights",
    "lag_weights",
    "biases",
    "leak",
    "input_gains",
    "dispersion",
    "initial",
)


@dataclass(repr=False, eq=False)
class DiffusionNetworkDensity(NetworkArguments, NetworkDiagnostics, Emission):
    """A recurrent network driven by Brownian motion, some of whose units are observed.

    Each feature is an observable unit; hidden units follow them in every array. Unit
    ``i`` obeys ``dx[i] = drift[i] dt + dispersion[i] dB[i]``, where::

        capacitance[i] * drift[i] = (
            biases[i] + input_gains[i] @ inputs - leak[i] * x[i]
            + weights[i] @ activation(x)
        )

    This is eq. 1-5 of [1]_. The first frame is Gaussian. By default the units are
    linear, and the current that they receive has two more terms::

        direct_gains[i] @ next_inputs + fast_weights[i] @ fast
        fast = 4 * expit(fast_gains @ (x, inputs, next_inputs) + fast_biases) - 2

    where ``next_inputs`` are those of the frame that a step reaches. That drift is
    trained on its free runs, and stays linear unless held-out frames gain by it. A
    Gaussian filter gives its scores, which are deterministic. With logistic units, a
    particle filter integrates out hidden units and missing entries.

    Where sequences have a beginning and an end, as words and gestures do, the network
    has a hidden clock in place of that drift. A frame is then the point of a mean path
    that the clock has reached, plus slow hidden units, plus noise; see :doc:`/network`.

    Parameters
    ----------
    n_hidden : int or "auto", default="auto"
        The number of hidden units. An HMM's emission must have none. "auto" is 4. If
        the default drift then misses a season of up to 24 frames, it gets one hidden
        unit for each frame of the season. With a clock these are the slow units, of
        which there is at most one a feature, and "auto" is that many.
    n_particles : int, default=20
        The number of simulated paths for each sequence, where particles are used.
    activation : {"auto", "logistic", "linear"}, default="auto"
        "linear" is ``x`` itself. "logistic" is ``activation_offset + activation_gain
        * expit((x - activation_center_) / activation_scale_)``. "auto" is the default
        drift. It gives way to "logistic" in an HMM, a bank or a mixture, with
        ``measurement_noise=True``, with any start value, and with any other value of
        `activation_gain`, `activation_offset`, `capacitance`, `connections`, `frozen`,
        `inference`, `n_lags`, `prior_type`, `resample`, `solver`, `standardize`,
        `state_dispersion` or `step`.
    n_fast_units : int or "auto", default="auto"
        Of the default drift. "auto" is 16 if held-out frames gain by them, or else
        none. In a bank, the default drift needs a number here or as the `horizon`.
    horizon : int or "auto", default="auto"
        How many frames ahead the default drift is trained to predict; 1 is maximum
        likelihood. "auto" leaves it to held-out frames, and is 1 in a bank.
    clock : bool, "cyclic" or "auto", default="auto"
        True runs a clock once through each sequence, and "cyclic" wraps it round, for
        repeated movements. "auto" is true where the sequences of a class follow a
        common course, and in a bank is "cyclic" where they are periodic. It gives way
        to inputs, `n_fast_units`, `horizon`, `measurement_noise`, and all that
        `activation` gives way to. It also does to ``n_hidden=0`` and, outside a bank,
        to any number as `n_hidden`.
    n_lags : int, default=1
        How many frames the drift reads: the latest through `weights_`, and those before
        it through `lag_weights_`. The first `n_lags` frames of a sequence are then
        independent draws from the Gaussian of the first frame. Lags count frames, so
        more than one cannot be combined with ``dt="index"``.
    dt : float, "index" or "auto", default="auto"
        The time between frames. "index" reads each sequence's times from its pandas
        index: numbers, or datetimes and timedeltas, which count in seconds. "auto" is
        one, but steps over unevenly spaced dates in units of their usual gap.
    covariance_type : {"diag", "full"}, default="diag"
        Whether the noise of the observable units is independent or correlated.
    measurement_noise : bool or "auto", default="auto"
        Whether a frame is the observable units' state plus independent noise. `filter`
        and `smooth` then describe the state; `forecast` and `sample` add the noise.
        "auto" is true if `measurement_std_init` is given. Otherwise the default network
        chooses by BIC, but has none once its drift comes from free runs.
    state_dispersion : bool, default=False
        Whether the dispersion of the observable units depends on their values at the
        frame that a step leaves; see `dispersion_curves_`.
    step : {"held", "exact"}, default="held"
        "held" integrates the leak over a gap, and holds the rest of the drift.
        "exact" integrates all of a linear network, which then holds on any grid of
        times. For any other, it cuts a gap into up to 64 sub-steps of about `dt`, or
        the median gap in training.
    inference : {"auto", "particles"}, default="auto"
        "particles" uses the particle filter even where there is a better method.
    prior_type : {"weak", "pooled"}, default="weak"
        "pooled" is for classifying from few sequences. It centres a strong prior on
        a process without memory, and on the noise of all of a bank's classes.
    resample : bool, default=True
        Whether particles are resampled when their effective number has halved.
        Without it, the error of a score grows quickly with the length.
    n_tracking_particles : int, default=None
        The number of particles behind means and standard deviations of frames. None
        means `n_particles`, but at least 1,000.
    standardize : bool, default=True
        Whether the activation and the prior see standardised features. False takes
        the data as it is, and makes the prior that of eq. 57 to the letter.
    capacitance : float or array-like of shape (n_units,), default=1.0
        Divides each unit's drift.
    activation_offset, activation_gain : float, default=-2.0 and 4.0
        Of the logistic activation. The defaults give it zero value and unit slope at
        its centre.
    connections : array-like of bool of shape (n_units, n_units), default=None
        Whether unit ``i`` receives from unit ``j``. None means all do.
    input_columns : int, str or list of them, default=None
        Columns of X that are input currents. They are conditioned on, not modelled.
    input_function : callable, default=None
        Gives further input currents: from times since the first frame, of shape
        (n,), to an array of shape (n,) or (n, n_currents).
    weights_init : array-like of shape (n_units, n_units), default=None
        Start values, in the data's units, as all of the following are.
    lag_weights_init : array-like of shape (n_lags - 1, n_units, n_features), \
default=None
        Start values.
    biases_init, leak_init : float or array-like of shape (n_units,), default=None
        Start values.
    input_gains_init : array-like of shape (n_units, n_inputs), default=None
        Start values; columns of X come before the currents of `input_function`.
    dispersion_init : float or array-like of shape (n_features,), default=None
        Start values for the observable units.
    hidden_dispersion_init : float or array-like of shape (n_hidden,), default=None
        Start values for the hidden units. Zero makes them a deterministic recurrent
        network, which needs a gradient solver. Linear hidden units keep their value,
        by default one, since it only sets their scale.
    hidden_mean_init, hidden_std_init : float or array-like of shape (n_hidden,), \
default=None
        Start values for the Gaussian of the hidden units at the first frame. A
        standard deviation of zero stays zero.
    measurement_std_init : float or array-like of shape (n_features,), default=None
        Start values for the measurement noise.
    frozen : collection of str, default=()
        The parameters that keep their start values: any of "weights", "biases",
        "leak", "input_gains", "dispersion", "hidden_dispersion", "hidden_mean",
        "hidden_std", "measurement_std", and "initial" for the Gaussian of the first
        frame. "weights" includes "lag_weights", which can also be named alone.
    alpha : float, default=None
        The strength of the prior: a Gaussian on the drift (eq. 57) that is centred on
        a process without memory, and a pseudo-count of `alpha` steps for the noise.
        None means an enclosing HMM's value, or 0.1. With a clock None means 1, and more
        smooths the mean path, and draws it and the noise to those of all classes.
    solver : {"em", "cg", "gradient"}, default="em"
        Monte Carlo EM (eq. 53), conjugate gradient on stored paths (eq. 27-29), or
        stochastic gradient.
    {training_parameters}

    Attributes
    ----------
    activation_ : {"logistic", "linear"}
        That of the units; "linear" in the default drift.
    measurement_noise_ : bool
        Whether there is measurement noise.
    n_hidden_, n_fast_units_, horizon_ : int
        The numbers of such units, and the horizon that the drift was trained on.
    clock_ : bool or "cyclic"
        With a clock, the next four attributes stand in for `weights_` and all after it.
    clock_path_ : ndarray of shape (n_points, n_features)
        The mean path, at up to 32 evenly spaced readings of the clock.
    clock_speed_ : ndarray of shape ()
        The points that the clock usually passes in a unit of time.
    clock_basis_ : ndarray of shape (n_varying_features, n_features)
        What each slow unit adds to the features. It is there to be read.
    clock_noise_ : ndarray of shape (n_points, n_correlated, n_correlated)
        The scale matrix of the noise along the first 32 rows of `clock_basis_`. Along
        any others it is one.
    weights_ : ndarray of shape (n_units, n_units)
        From the unit of the column to the unit of the row.
    lag_weights_ : ndarray of shape (n_lags - 1, n_units, n_features)
        Only with ``n_lags > 1``. Entry ``k`` multiplies the activations of the frame
        ``k + 1`` steps before the one that `weights_` reads.
    biases_, leak_ : ndarray of shape (n_units,)
        The constant current, and the inverse of the resistance.
    input_gains_ : ndarray of shape (n_units, n_inputs)
        The gain of each current at each unit.
    direct_gains_ : ndarray of shape (n_units, n_inputs)
        Only in the default drift, with inputs: the gains of a frame's own currents.
    fast_weights_ : ndarray of shape (n_units, n_fast_units)
        Only with fast units, as the next two are: from those to the units.
    fast_gains_ : ndarray of shape (n_fast_units, n_units + 2 * n_inputs)
        From the units, the inputs and the next inputs to the fast units.
    fast_biases_ : ndarray of shape (n_fast_units,)
        The constant current of each fast unit.
    dispersion_ : ndarray of shape (n_units,)
        In the data's units per square root of time.
    dispersion_knots_ : ndarray of shape (n_features, 13)
        Only with `state_dispersion`: quantiles of each feature, and one more value
        beyond each end of its range.
    dispersion_curves_ : ndarray of shape (n_features, n_features, 13)
        Only with `state_dispersion`. At the frame ``x``, the log dispersion of feature
        ``i`` is ``log(dispersion_[i])`` plus the sum over ``j`` of ``np.interp(x[j],
        dispersion_knots_[j], dispersion_curves_[i, j])``. A curve's mean over the
        training frames is about zero.
    correlation_ : ndarray of shape (n_features, n_features)
        Of the observable units' noise.
    measurement_std_ : ndarray of shape (n_features,)
        Of the measurement noise; zero without it.
    initial_mean_ : ndarray of shape (n_features,)
        Of the first frame.
    initial_covariance_ : ndarray of shape (n_features, n_features)
        Of the first frame.
    hidden_mean_, hidden_std_ : ndarray of shape (n_hidden,)
        Of the hidden units at the first frame.
    activation_center_, activation_scale_ : ndarray of shape (n_units,)
        What a logistic activation subtracts and divides by. They are not learned, and
        are there to be read.
    {training_attributes}

    References
    ----------
    .. [1] J. R. Movellan, P. Mineiro and R. J. Williams, "Modeling path distributions
       using partially observable diffusion networks: a Monte-Carlo approach",
       Technical Report 99.01, Machine Perception Laboratory, UC San Diego, 1999.
    """

    _solvers = ("em", "cg", "gradient")
    _optional = "dispersion", "hidden_std", "measurement_std"
    _bounds: ClassVar = dict.fromkeys([*_optional, "leak"], POSITIVE)

    @classmethod
    def from_paper(cls, n_hidden: int = 4, **params: Any) -> Self:
        """Make a network with the settings of section 4.1 of the paper.

        Those are: unit capacitance and dispersion, no leak, hidden units that start at
        one, 20 paths without resampling, conjugate gradient, 30 frames a second, and
        data that is not scaled. The paper does not give the activation's offset and
        gain; here they are zero and one.

        Parameters
        ----------
        n_hidden : int, default=4
            The number of hidden units.
        **params
            Further arguments, which override those settings.

        Returns
        -------
        DiffusionNetworkDensity
            Not yet fitted.
        """
        settings: dict[str, Any] = {
            "dt": 1 / 30,
            "resample": False,
            "standardize": False,
            "activation_offset": 0.0,
            "activation_gain": 1.0,
            "leak_init": 0.0,
            "dispersion_init": 1.0,
            "hidden_dispersion_init": 1.0,
            "hidden_mean_init": 1.0,
            "hidden_std_init": 0.0,
            "frozen": ("leak", "dispersion", "hidden_dispersion", "hidden_mean"),
            "solver": "cg",
        }
        return cls(n_hidden, **(settings | params))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        dispersion: ArrayLike | None = None,
        random_state: Seed = None,
    ) -> list[Array]:
        """Let the network run freely.

        Parameters
        ----------
        n_samples : int, default=1
            The number of sequences.
        n_frames : int or array-like of shape (n_samples,), default=None
            Their lengths. None means that of `inputs`, or else the mean length of the
            training sequences.
        times : array-like of shape (n_frames,), default=None
            Any rising grid of numbers, timedeltas or dates. None means steps of `dt`,
            or of the median gap in training.
        inputs : array-like of shape ([n_samples,] n_frames, n_columns), default=None
            The values of the `input_columns`; a DataFrame's are matched by name.
        dispersion : float or array-like of shape (n_units,), default=None
            In place of `dispersion_`. With zero, only the first frame, the hidden
            start and any measurement noise are random.
        random_state : int, RandomState instance or None, default=None
            Fixes the draw. None means the estimator's own `random_state`.

        Returns
        -------
        list of ndarray of shape (n_frames, n_features)
            The sequences, with all the columns that `fit` saw.
        """
        handle: Fitted[Network, NetworkParams] = fitted(self)
        blank = blank_sample(handle, n_samples, n_frames, times, inputs)
        draw = partial(handle.model.sample, handle.params, handle.separate(blank))
        if dispersion is not None:
            shape = (with_drift(self).model.settings.form.n_units,)
            given = check_values(dispersion, "dispersion", shape, sign="non-negative")
            draw = partial(draw, dispersion=given)
        blank.frames[:, handle.columns.features] = draw(handle.rng(random_state))
        return blank.split(blank.frames)

    def autoregression(self) -> Bunch:
        """Write a linear network without hidden units as an autoregression.

        Over one step of `dt`, or of the usual gap, a frame is::

            intercept + sum(coefficients[k] @ frame[-1 - k] for k in range(n_lags))
                      + input_coefficients @ inputs[-1] + noise

        With measurement noise, this describes the state.

        Returns
        -------
        Bunch
            ``intercept``, of shape (n_features,); ``coefficients``, (n_lags,
            n_features, n_features); ``input_coefficients``, (n_features, n_inputs); and
            the noise's ``covariance``. The default drift adds ``direct_coefficients``,
            of the inputs in the frame's own row.
        """
        fitted(self)  # which refuses changed arguments and wrong attributes
        if not is_autoregression(self):
            raise ValueError(
                "Only a linear network without hidden units is an autoregression. Fit "
                'it with n_hidden=0, activation="linear" and a constant dispersion.'
            )
        return autoregression(self, self._state.summary)

    def _estimates(self) -> Iterator[Estimate]:
        yield from super()._estimates()
        if is_autoregression(self):
            for name, values in autoregression(self, self._state.summary).items():
                yield Estimate(("autoregression", name), values)

    def _rows(self, names: list[str]) -> Iterator[Estimate]:
        columns = columns_of(self, self._state.schema.column_names)
        features = [names[column] for column in columns.features]
        if not is_autoregression(self):
            return unit_rows(super()._estimates(), features, vars(self)["n_hidden_"])
        inputs = [names[column] for column in columns.inputs]
        return autoregression_rows(self, self._state.summary, features, inputs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_arguments(self)

    def _get_traits(self) -> Traits:
        counts_frames = self.dt == "auto" and self.n_lags != 1  # as lags do
        return Traits(
            is_of_time=True,
            timing=False if counts_frames else timing(self.dt),
            is_pooled=self.prior_type == "pooled",
            columns=partial(columns_of, self),
        )

    def _check_training(self, data: Sequences, *, takes_em_steps: bool) -> None:
        if takes_em_steps:
            check_em(self)

    def _extend_summary(
        self, schema: DataSchema, summary: Summary, data: Sequences, codes: Array | None
    ) -> Summary:
        return summary._replace(course=course_of(self, summary, data, codes))

    def _train(self, data: Sequences, resume: bool, past: Statistics | None) -> bool:
        if not resume:
            for name in *_OPTIONAL, *_OF_EVERY_DRIFT:  # of an earlier fit
                self.__dict__.pop(f"{name}_", None)
            is_shared = self._state.summary.is_shared
            self._set_choices(first_choices(self, is_part=is_shared))
        return super()._train(data, resume, past)

    def _resume(
        self, model: Network | Clock, data: Sequences, past: Statistics | None
    ) -> tuple[NetworkParams | ClockParams, Statistics | None]:
        params = self._load(model)
        if isinstance(params, ClockParams):
            return params, past
        return resume_default(params, data, past)

    def _get_choices(self) -> Choices:
        choices = Choices(*(getattr(self, f"{name}_") for name in Choices._fields))
        if isinstance(self.measurement_noise, str):
            return choices
        return choices._replace(measurement_noise=bool(self.measurement_noise))

    def _set_choices(self, choices: Choices) -> None:
        for name, value in choices._asdict().items():
            setattr(self, f"{name}_", value)

    def _build_model(self) -> Network | Clock:
        check_options(self)  # they may have been set since the fit
        if (course := (summary := self._state.summary).course) is not None:
            return Clock(Space(summary, course), alpha_of(self, _CLOCK_ALPHA))
        settings = build_settings(
            self, self._state, self._get_choices(), alpha_of(self)
        )
        if settings.has_state_dispersion and "dispersion" in settings.frozen:
            raise ValueError(
                'state_dispersion=True learns the dispersion; take "dispersion" out of '
                "frozen."
            )
        return Network(settings)

    def _build_family(
        self, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Diffusions:
        """Build switching diffusions, which a network is as an HMM's emission."""
        check_tied(tied, _TIED)
        if "weights" in tied and self.activation == "linear":
            tied |= {"leak"}  # which is a linear unit's weight onto itself
        choices = first_choices(self, is_part=True)
        settings = build_settings(self, self._state, choices, alpha, n_states, tied)
        return Diffusions(n_states, settings)

    def _get_parameters(self) -> Attributes:
        """Read the attributes, which a user may have set."""
        state, summary = super()._get_parameters(), self._state.summary
        d, k, choices = (
            len(summary.scale),
            len(summary.input_scale),
            self._get_choices(),
        )
        n, m = d + choices.n_hidden, choices.n_fast_units
        shapes = shapes_of(self, summary, choices.n_hidden) | {
            "direct_gains": ((n, k), None),
            "fast_weights": ((n, m), None),
            "fast_gains": ((m, n + 2 * k), None),
            "fast_biases": ((m,), None),
            "dispersion": ((n,), "non-negative"),
            "measurement_std": ((d,), "non-negative"),
            "dispersion_knots": ((d, N_KNOTS), None),
            "dispersion_curves": ((d, d, N_KNOTS), None),
            "correlation": ((d, d), None),
            "initial_mean": ((d,), None),
            "initial_covariance": ((d, d), None),
        }
        return {
            name: check_values(
                values, f"{name}_", shapes[name][0], sign=shapes[name][1]
            )
            for name, values in state.items()
        }

    def _set_parameters(self, attributes: Attributes) -> None:
        if "hidden_mean" not in attributes:  # they are those of an HMM's state
            none, zeros = np.zeros(0), np.zeros(len(self._state.summary.scale))
            absent = {"hidden_mean": none, "hidden_std": none, "measurement_std": zeros}
            attributes = absent | attributes
            self._set_choices(first_choices(self, is_part=True))
        for name in _OPTIONAL:
            self.__dict__.pop(f"{name}_", None)  # of an earlier fit
        super()._set_parameters(attributes)
        settings = build_settings(self, self._state, self._get_choices(), 0.0)
        form, d = settings.form, settings.form.n_observed
        observed, hidden = np.split(vars(self)["dispersion_"], [d])
        parts = {"dispersion": observed, "hidden_dispersion": hidden}
        # A value that was held comes back from internal units with rounding errors.
        for name, given in settings.given.items():
            values = parts[name] if name in parts else getattr(self, f"{name}_")
            if np.abs(values - given).max(initial=0) <= 1e-12 * np.abs(given).sum():
                values[:] = given
        self.activation_center_, self.activation_scale_ = form.center, form.scale

    def _load(self, model: Network | Clock) -> NetworkParams | ClockParams:
        if isinstance(model, Clock):
            return load_clock(self, model.space)
        state, settings = self._get_parameters(), model.settings
        if ((state["measurement_std"] > 0) != settings.has_measurement_noise).any():
            raise ValueError(
                "measurement_std_ must be positive with measurement_noise=True, and "
                "zero without it. If that has changed since the fit, fit afresh."
            )
        if (np.diff(state.get("dispersion_knots", [])) <= 0).any():
            raise ValueError("Each row of dispersion_knots_ must rise strictly.")
        return NetworkLearner(settings).from_attributes(state)

    def _store(self, model: Any, params: NetworkParams | ClockParams) -> None:
        if isinstance(params, ClockParams):
            course = model.space.course
            clock = "cyclic" if course.is_cyclic else True
            self._set_choices(Choices("linear", False, course.n_units, clock=clock))
            self.__dict__.update(clock_attributes(self, model.space, params))
            statistics = dict(self._state.statistics)
            noise, scatter = params.noise, leaf(statistics, "scatter")
            # A bank has many of these matrices. Rounding must leave them definite.
            is_safe = model.alpha >= _CLOCK_ALPHA and scatter.max() < _MOST_SCATTER
            is_safe = is_safe and np.linalg.cond(noise).max() < _MOST_CONDITION
            if model.space.summary.is_shared and is_safe:
                self.clock_noise_ = _in_float32(noise)
                statistics["scatter"] = _in_float32(scatter)
                self._state = replace(self._state, statistics=statistics)
            return
        settings = params.settings
        activation = "linear" if settings.is_linear else "logistic"
        sizes = settings.n_hidden, settings.n_fast_units, settings.horizon
        self._set_choices(Choices(activation, settings.has_measurement_noise, *sizes))
        self._set_parameters(params.learner.to_attributes(params))


def _in_float32(matrices: Array) -> Array:
    """Round matrices, and make them so symmetric that only half of each is stored."""
    return ((matrices + matrices.swapaxes(1, 2)) / 2).astype(np.float32, order="C")
