"""The arguments of a diffusion network: their checks, and the core's settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.course import learn_course, sample_of, suitable_clock
from skdiffusion._core.clock.space import ClockParams, Space
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.settings import DEFAULT_HIDDEN, NetworkSettings, Search
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Course, Summary
from skdiffusion._densities.base.arguments import frozen_of
from skdiffusion._densities.base.fitted import FitState
from skdiffusion._input.arguments import (
    check_dt,
    check_integer,
    check_option,
    check_values,
    timing,
)
from skdiffusion._input.columns import Columns, ColumnsLike, column_indices
from skdiffusion._input.times import UNEVEN
from skdiffusion._training.loop import TrainingSettings

_TRACKING_PARTICLES = 1000
# The options that switching diffusions lack, and the values that they must have.
_AS_EMISSION = {
    "measurement_noise": (False, "auto"),
    "state_dispersion": (False,),
    "step": ("held",),
    "inference": ("auto",),
    "n_fast_units": ("auto",),
    "horizon": ("auto",),
    "clock": ("auto", False),
}
# These describe the paper's drift, or how its particles train. Any of them that is
# given, like any start value or `measurement_noise=True`, makes "auto" logistic.
_OF_THE_PAPER = (
    "activation",
    "activation_gain",
    "activation_offset",
    "capacitance",
    "connections",
    "frozen",
    "inference",
    "n_lags",
    "prior_type",
    "resample",
    "solver",
    "standardize",
    "state_dispersion",
    "step",
)
_OF_A_DRIFT = "horizon", "measurement_noise", "n_fast_units"
_OF_INPUTS = "input_columns", "input_function"


class Choices(NamedTuple):
    """What the arguments that may be "auto" stand for, as the fitted attributes say."""

    activation: str
    measurement_noise: bool
    n_hidden: int
    n_fast_units: int = 0
    horizon: int = 1
    clock: bool | str = False


@dataclass(repr=False, eq=False)
class NetworkArguments(TrainingSettings):
    """The arguments of `DiffusionNetworkDensity`, which describes them."""

    n_hidden: int | str = "auto"
    _: KW_ONLY
    n_particles: int = 20
    activation: str = "auto"
    n_fast_units: int | str = "auto"
    horizon: int | str = "auto"
    clock: bool | str = "auto"
    dt: float | str = "auto"
    covariance_type: str = "diag"
    measurement_noise: bool | str = "auto"
    state_dispersion: bool = False
    step: str = "held"
    inference: str = "auto"
    prior_type: str = "weak"
    resample: bool = True
    n_tracking_particles: int | None = None
    standardize: bool = True
    capacitance: ArrayLike = 1.0
    activation_offset: float = -2.0
    activation_gain: float = 4.0
    connections: ArrayLike | None = None
    input_columns: ColumnsLike | None = None
    input_function: Callable[[Array], ArrayLike] | None = None
    weights_init: ArrayLike | None = None
    biases_init: ArrayLike | None = None
    leak_init: ArrayLike | None = None
    input_gains_init: ArrayLike | None = None
    dispersion_init: ArrayLike | None = None
    hidden_dispersion_init: ArrayLike | None = None
    hidden_mean_init: ArrayLike | None = None
    hidden_std_init: ArrayLike | None = None
    measurement_std_init: ArrayLike | None = None
    n_lags: int = 1
    lag_weights_init: ArrayLike | None = None


def _is_auto(value: object) -> bool:
    """Tell whether an argument is left to the data."""
    return isinstance(value, str) and value == "auto"


def _rules_out_default(network: NetworkArguments) -> str | None:
    """Return the name of an argument that the default drift gives way to, if any."""
    if network.measurement_noise and not _is_auto(network.measurement_noise):
        return "measurement_noise"
    for field in fields(NetworkArguments):
        if field.name in _OF_THE_PAPER or field.name.endswith("_init"):
            value = getattr(network, field.name)
            is_empty = field.name == "frozen" and not value
            is_default = np.ndim(value) == 0 and value == field.default
            if not (is_empty or is_default or field.name == "n_init"):
                return field.name
    return None


def _rules_out_clock(network: NetworkArguments) -> str | None:
    """Return the name of an argument that describes a network without one, if any."""
    given = [name for name in _OF_A_DRIFT if not _is_auto(getattr(network, name))]
    given += [name for name in _OF_INPUTS if getattr(network, name) is not None]
    return given[0] if given else _rules_out_default(network)


def first_choices(network: NetworkArguments, *, is_part: bool) -> Choices:
    """Return the choices that the arguments settle, before any data is seen.

    A network that `is_part` of an HMM, a bank or a mixture is judged by its likelihood.
    The logistic one serves that better, unless the default drift was asked for.
    """
    is_asked = not (_is_auto(network.n_fast_units) and _is_auto(network.horizon))
    activation, noise = network.activation, network.measurement_noise
    if activation == "auto":
        activation = (
            "logistic"
            if (is_part and not is_asked) or _rules_out_default(network)
            else "linear"
        )
    is_noisy = network.measurement_std_init is not None if _is_auto(noise) else noise
    n_hidden = DEFAULT_HIDDEN if _is_auto(network.n_hidden) else int(network.n_hidden)
    return Choices(activation, bool(is_noisy), n_hidden)


def _search(network: NetworkArguments, summary: Summary) -> Search:
    """Say what the default network leaves to its data.

    Members of a bank must be alike, so there each "auto" has a fixed value.
    """
    n_hidden, n_fast_units, horizon = (
        (alike if summary.is_shared else None) if _is_auto(value) else int(value)
        for value, alike in (
            (network.n_hidden, DEFAULT_HIDDEN),
            (network.n_fast_units, 0),
            (network.horizon, 1),
        )
    )
    may_be_noisy = _is_auto(network.measurement_noise) and not summary.is_shared
    return Search(
        may_be_noisy, n_hidden, n_fast_units, horizon, network.max_iter, network.n_jobs
    )


def tick_of(network: NetworkArguments) -> float:
    """Return the time of one tick of the sequences' clock."""
    return 1.0 if isinstance(network.dt, str) else float(network.dt)


def _has_noiseless_units(network: NetworkArguments) -> bool:
    """Tell whether there are hidden units, and no noise drives them."""
    start = network.hidden_dispersion_init
    return network.n_hidden != 0 and start is not None and not np.any(start)


def check_arguments(network: NetworkArguments) -> None:
    """Refuse arguments of the model that are wrong whatever the data."""
    if not _is_auto(network.n_hidden):
        check_integer(network.n_hidden, "n_hidden", minimum=0)
    check_integer(network.n_particles, "n_particles", minimum=1)
    require_memory(50.0 * network.n_particles, f"n_particles={network.n_particles}")
    if network.n_tracking_particles is not None:
        n_tracking = network.n_tracking_particles
        check_integer(n_tracking, "n_tracking_particles", minimum=1)
        require_memory(50.0 * n_tracking, f"n_tracking_particles={n_tracking}")
    check_options(network)
    check_option(network.activation, "activation", ("auto", "logistic", "linear"))
    for name, least in ("n_fast_units", 0), ("horizon", 1):
        if isinstance(value := getattr(network, name), str):
            check_option(value, name, ("auto",))
            continue
        check_integer(value, name, minimum=least)
        if value > least and (other := _rules_out_default(network)):
            raise ValueError(
                f"{name}={value} needs the default drift, and {other} rules that out. "
                f"Leave {other} at its default."
            )
        require_memory(1000.0 * value * (value if least == 0 else 1), f"{name}={value}")
    if not isinstance(clock := network.clock, bool | np.bool_):
        check_option(clock, "clock, if it is not True or False,", ("auto", "cyclic"))
    if clock and not _is_auto(clock) and (other := _rules_out_clock(network)):
        raise ValueError(
            f"clock={clock!r} cannot go with {other}, which describes a network "
            f"without a clock. Leave {other} at its default."
        )
    check_option(network.covariance_type, "covariance_type", ("diag", "full"))
    check_option(network.prior_type, "prior_type", ("weak", "pooled"))
    check_dt(network.dt)
    if not (network.input_function is None or callable(network.input_function)):
        raise TypeError("input_function must be a function of time, or None.")


def check_options(network: NetworkArguments) -> None:
    """Refuse options that are unknown, or that do not go together."""
    for name in "resample", "standardize", "state_dispersion":
        if not isinstance(getattr(network, name), bool | np.bool_):
            raise TypeError(f"{name} must be True or False.")
    noise = network.measurement_noise
    if not (isinstance(noise, bool | np.bool_) or _is_auto(noise)):
        raise TypeError('measurement_noise must be True, False or "auto".')
    check_option(network.step, "step", ("held", "exact"))
    check_option(network.inference, "inference", ("auto", "particles"))
    check_integer(network.n_lags, "n_lags", minimum=1)
    if network.n_lags > 1 and timing(network.dt):
        raise ValueError('n_lags > 1 counts frames, and cannot go with dt="index".')
    if network.n_lags == 1 and network.lag_weights_init is not None:
        raise ValueError("lag_weights_init needs n_lags > 1.")
    if network.measurement_std_init is not None and not network.measurement_noise:
        raise ValueError("measurement_std_init needs measurement_noise=True.")


def check_as_emission(network: NetworkArguments) -> None:
    """Refuse arguments that an HMM's state cannot have."""
    if network.n_hidden:
        raise ValueError(
            f"An emission cannot have hidden units; set n_hidden=0, not "
            f"{network.n_hidden!r}. The HMM's states take their place."
        )
    for name, (value, *others) in _AS_EMISSION.items():
        if getattr(network, name) not in (value, *others):
            raise ValueError(
                f"An emission cannot have {name}={getattr(network, name)!r}; "
                f"set {name}={value!r}."
            )


def check_em(network: NetworkArguments) -> None:
    """Refuse arguments under which steps of EM cannot work."""
    if _has_noiseless_units(network):
        raise ValueError(
            "EM cannot move the weights of hidden units that have no noise. Call "
            'fit with solver="cg" or "gradient", which back-propagate.'
        )


def columns_of(network: NetworkArguments, names: list[str | None]) -> Columns:
    """Give each column of X its role."""
    given = () if network.input_columns is None else network.input_columns
    inputs = column_indices(given, "input_columns", names)
    return Columns(
        features=[index for index in range(len(names)) if index not in inputs],
        inputs=inputs,
        input_function=network.input_function,
        dt=tick_of(network),
    )


def shapes_of(
    network: NetworkArguments, summary: Summary, n_hidden: int
) -> dict[str, tuple[tuple[int, ...], str | None]]:
    """Return the shape and the sign of each start value."""
    d, h = len(summary.scale), n_hidden
    n = d + h
    return {
        "weights": ((n, n), None),
        "lag_weights": ((network.n_lags - 1, n, d), None),
        "biases": ((n,), None),
        "leak": ((n,), "non-negative"),
        "input_gains": ((n, len(summary.input_scale)), None),
        "dispersion": ((d,), "positive"),
        "hidden_dispersion": ((h,), "non-negative"),
        "hidden_mean": ((h,), None),
        "hidden_std": ((h,), "non-negative"),
        "measurement_std": ((d,), "positive"),
    }


def build_settings(
    network: NetworkArguments,
    state: FitState,
    choices: Choices,
    alpha: float,
    n_states: int = 1,
    tied: frozenset[str] = frozenset(),
) -> NetworkSettings:
    """Check the start values, and translate the arguments for the core."""
    summary = state.summary
    d, h = len(summary.scale), choices.n_hidden
    n = d + h
    require_memory(200.0 * n**2, f"A network with {d} features and n_hidden={h}")
    n_lags = int(network.n_lags)
    require_memory(20.0 * n_states * (d * n_lags) ** 2, f"n_lags={n_lags}")
    for name in "connections", "weights_init":
        if np.ndim(np.asarray(getattr(network, name), dtype=object)) == 1 and n > 1:
            raise ValueError(f"{name} must be a matrix, of shape {(n, n)}.")
    expected = shapes_of(network, summary, h)
    given = {
        name: check_values(
            getattr(network, f"{name}_init"), f"{name}_init", shape, sign=sign
        )
        for name, (shape, sign) in expected.items()
        if getattr(network, f"{name}_init") is not None
    }
    for name in given.keys() & {"hidden_dispersion", "hidden_std"}:
        if given[name].any() and not given[name].all():
            raise ValueError(f"{name}_init must be zero for all units or for none.")
    connections = True if network.connections is None else network.connections
    is_default = network.activation == "auto" and choices.activation == "linear"
    return NetworkSettings(
        summary=summary,
        n_hidden=h,
        is_linear=choices.activation == "linear",
        offset=float(check_values(network.activation_offset, "activation_offset", ())),
        gain=float(check_values(network.activation_gain, "activation_gain", ())),
        capacitance=check_values(
            network.capacitance, "capacitance", (n,), sign="positive"
        ),
        connections=check_values(connections, "connections", (n, n)) != 0,
        is_correlated=network.covariance_type == "full",
        standardise=bool(network.standardize),
        step=summary.step * tick_of(network),
        alpha=alpha,
        share=1 / n_states if network.prior_type == "pooled" else None,
        given=given,
        frozen=_with_lags(frozen_of(network, (*expected, "initial"))),
        has_measurement_noise=choices.measurement_noise,
        has_state_dispersion=bool(network.state_dispersion),
        has_exact_step=network.step == "exact",
        forces_particles=network.inference == "particles",
        n_lags=n_lags,
        tied=_with_lags(tied),
        is_timed=bool(timing(network.dt)) or state.schema.spacing == UNEVEN,
        n_particles=int(network.n_particles),
        n_tracking_particles=int(
            network.n_tracking_particles
            or max(network.n_particles, _TRACKING_PARTICLES)
        ),
        resample=bool(network.resample),
        seed=state.seed,
        search=_search(network, summary) if is_default else None,
        n_fast_units=choices.n_fast_units,
        horizon=choices.horizon,
    )


def _with_lags(names: frozenset[str]) -> frozenset[str]:
    """Let "weights" stand for those of earlier frames too."""
    return names | {"lag_weights"} if "weights" in names else names


def course_of(
    network: NetworkArguments, summary: Summary, data: Sequences, codes: Array | None
) -> Course | None:
    """Choose the clock, if any, for all the classes that `codes` number."""
    clock, n_hidden = network.clock, network.n_hidden
    if _is_auto(clock):
        # Outside a bank, hidden units are asked for to learn dynamics.
        is_free = _is_auto(n_hidden) or (summary.is_shared and n_hidden != 0)
        clock = clock if is_free and codes is not None else False
    if not clock or _rules_out_clock(network):
        return None
    classes = sample_of(data, np.zeros(len(data), np.intp) if codes is None else codes)
    if not (clock := suitable_clock(classes, summary) if _is_auto(clock) else clock):
        return None
    require_memory(20.0 * len(summary.scale) ** 2, "A clock on this many features")
    n_units = None if _is_auto(n_hidden) else int(n_hidden)
    return learn_course(classes, summary, n_units, is_cyclic=clock == "cyclic")


def clock_attributes(
    network: NetworkArguments, space: Space, params: ClockParams
) -> dict[str, Array]:
    """Return the fitted attributes, by their names."""
    return {
        "clock_path_": space.restored(params.path),
        "clock_speed_": np.array(params.speed / space.summary.step / tick_of(network)),
        "clock_basis_": space.loadings.copy(),
        "clock_noise_": params.noise,
    }


def load_clock(network: NetworkArguments, space: Space) -> ClockParams:
    """Invert `clock_attributes`; a user may have set them."""
    n, m = space.n_points, space.course.n_correlated
    path, speed, noise = (
        check_values(getattr(network, name), name, shape, sign=sign)
        for name, shape, sign in (
            ("clock_path_", (n, len(space.live)), None),
            ("clock_speed_", (), "positive"),
            ("clock_noise_", (n, m, m), None),
        )
    )
    speed = speed * space.summary.step * tick_of(network)
    path = space.standardised(path) @ space.course.basis
    return ClockParams(path, noise, float(speed))
