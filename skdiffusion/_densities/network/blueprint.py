"""From the arguments of a network to its core model, and back to attributes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skdiffusion._core.emissions.switching import Diffusions
from skdiffusion._core.model import Attributes
from skdiffusion._core.network.dispersion.curves import N_KNOTS
from skdiffusion._core.network.dispersion.model import StateDispersionNetwork
from skdiffusion._core.network.model import Network, NetworkParams
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.emission import EmissionBlueprint, check_tied
from skdiffusion._input.arguments import (
    check_dt,
    check_integer,
    check_option,
    check_values,
    timing,
)
from skdiffusion._input.columns import Columns, column_indices
from skdiffusion._input.times import UNEVEN

if TYPE_CHECKING:
    from skdiffusion._densities.network.estimator import DiffusionNetworkDensity  # noqa: F401

_TRACKING_PARTICLES = 1000
# The options that switching diffusions lack, and the values that they must have.
_AS_EMISSION = {
    "measurement_noise": False,
    "state_dispersion": False,
    "step": "held",
    "inference": "auto",
}
_TIED = (
    "weights",
    "lag_weights",
    "biases",
    "leak",
    "input_gains",
    "dispersion",
    "initial",
)


class NetworkBlueprint(EmissionBlueprint["DiffusionNetworkDensity"]):
    """A `Network` on its own, and switching diffusions as an emission."""

    solvers = ("em", "cg", "gradient")
    is_of_time = True

    @property
    def timing(self) -> bool | None:
        if self.density.dt == "auto" and self.density.n_lags != 1:
            return False  # lags count frames
        return timing(self.density.dt)

    @property
    def _dt(self) -> float:
        """The time of one tick of the sequences' clock."""
        return 1.0 if isinstance(self.density.dt, str) else float(self.density.dt)

    @property
    def is_pooled(self) -> bool:
        return self.density.prior_type == "pooled"

    @property
    def _is_quiet(self) -> bool:
        """Whether there are hidden units, and no noise drives them."""
        start = self.density.hidden_dispersion_init
        return self.density.n_hidden > 0 and start is not None and not np.any(start)

    def check_arguments(self) -> None:
        check_integer(self.density.n_hidden, "n_hidden", minimum=0)
        check_integer(self.density.n_particles, "n_particles", minimum=1)
        require_memory(
            50.0 * self.density.n_particles, f"n_particles={self.density.n_particles}"
        )
        if self.density.n_tracking_particles is not None:
            n_tracking = self.density.n_tracking_particles
            check_integer(n_tracking, "n_tracking_particles", minimum=1)
            require_memory(50.0 * n_tracking, f"n_tracking_particles={n_tracking}")
        self._check_options()
        check_option(self.density.activation, "activation", ("logistic", "linear"))
        check_option(self.density.covariance_type, "covariance_type", ("diag", "full"))
        check_option(self.density.prior_type, "prior_type", ("weak", "pooled"))
        check_dt(self.density.dt)
        if not (
            self.density.input_function is None or callable(self.density.input_function)
        ):
            raise TypeError("input_function must be a function of time, or None.")

    def _check_options(self) -> None:
        """Refuse options that are unknown, or that do not go together."""
        density = self.density
        for name in "resample", "standardize", "measurement_noise", "state_dispersion":
            if not isinstance(getattr(density, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False.")
        check_option(density.step, "step", ("held", "exact"))
        check_option(density.inference, "inference", ("auto", "particles"))
        if density.state_dispersion:
            self._refuse_with("state_dispersion=True", {})
        check_integer(density.n_lags, "n_lags", minimum=1)
        if density.n_lags > 1:
            self._check_lags()
        elif density.lag_weights_init is not None:
            raise ValueError("lag_weights_init needs n_lags > 1.")
        if density.measurement_std_init is not None and not density.measurement_noise:
            raise ValueError("measurement_std_init needs measurement_noise=True.")

        if density.measurement_noise and density.inference != "auto":
            raise ValueError('measurement_noise=True needs inference="auto".')
        is_linearised = density.measurement_noise and density.activation != "linear"
        if is_linearised and density.solver == "cg":
            raise ValueError(
                "A logistic network with measurement_noise=True stores no paths for "
                'solver="cg". Use "em" or "gradient".'
            )
        if is_linearised and self._is_quiet:
            raise ValueError(
                "A logistic network with measurement_noise=True needs a positive "
                "hidden_dispersion_init."
            )

        is_integrated = density.step == "exact" and density.activation == "linear"
        if is_integrated and (self._is_quiet or density.inference == "particles"):
            raise ValueError(
                'A linear network with step="exact" needs inference="auto", and '
                "noise in its hidden units."
            )

    def _check_lags(self) -> None:
        others = {
            'dt="index"': self.is_timed,
            "state_dispersion=True": self.density.state_dispersion,
        }
        self._refuse_with("n_lags > 1", others)

    def _refuse_with(self, option: str, others: dict[str, bool]) -> None:
        """Refuse an option that needs the plain step, and none of the `others`."""
        density = self.density
        conflicts = {
            "measurement_noise=True": density.measurement_noise,
            'step="exact"': density.step == "exact",
            "hidden_dispersion_init=0": self._is_quiet,
        }
        for name, is_set in (conflicts | others).items():
            if is_set:
                raise ValueError(f"{option} cannot be combined with {name}.")

    def check_as_emission(self) -> None:
        self.check()
        if self.density.n_hidden:
            raise ValueError(
                f"An emission cannot have hidden units; set n_hidden=0, not "
                f"{self.density.n_hidden}. The HMM's states take their place."
            )
        for name, value in _AS_EMISSION.items():
            if getattr(self.density, name) != value:
                raise ValueError(
                    f"An emission cannot have {name}={getattr(self.density, name)!r}; "
                    f"set {name}={value!r}."
                )

    def columns(self, names: list[str | None]) -> Columns:
        given = () if self.density.input_columns is None else self.density.input_columns
        inputs = column_indices(given, "input_columns", names)
        return Columns(
            features=[index for index in range(len(names)) if index not in inputs],
            inputs=inputs,
            input_function=self.density.input_function,
            dt=self._dt,
        )

    def _shapes(
        self, summary: Summary
    ) -> dict[str, tuple[tuple[int, ...], str | None]]:
        """Return the shape and the sign of each start value."""
        d, h = len(summary.scale), self.density.n_hidden
        n = d + h
        return {
            "weights": ((n, n), None),
            "lag_weights": ((self.density.n_lags - 1, n, d), None),
            "biases": ((n,), None),
            "leak": ((n,), "non-negative"),
            "input_gains": ((n, len(summary.input_scale)), None),
            "dispersion": ((d,), "positive"),
            "hidden_dispersion": ((h,), "non-negative"),
            "hidden_mean": ((h,), None),
            "hidden_std": ((h,), "non-negative"),
            "measurement_std": ((d,), "positive"),
        }

    def _settings(
        self,
        summary: Summary,
        alpha: float,
        n_states: int = 1,
        tied: frozenset[str] = frozenset(),
    ) -> NetworkSettings:
        d, h = len(summary.scale), self.density.n_hidden
        n = d + h
        require_memory(200.0 * n**2, f"A network with {d} features and n_hidden={h}")
        n_lags = int(self.density.n_lags)
        require_memory(20.0 * n_states * (d * n_lags) ** 2, f"n_lags={n_lags}")
        for name in "connections", "weights_init":
            if (
                np.ndim(np.asarray(getattr(self.density, name), dtype=object)) == 1
                and n > 1
            ):
                raise ValueError(f"{name} must be a matrix, of shape {(n, n)}.")
        expected = self._shapes(summary)
        given = {
            name: check_values(
                getattr(self.density, f"{name}_init"), f"{name}_init", shape, sign=sign
            )
            for name, (shape, sign) in expected.items()
            if getattr(self.density, f"{name}_init") is not None
        }
        for name in given.keys() & {"hidden_dispersion", "hidden_std"}:
            if given[name].any() and not given[name].all():
                raise ValueError(f"{name}_init must be zero for all units or for none.")
        connections = (
            True if self.density.connections is None else self.density.connections
        )
        return NetworkSettings(
            summary=summary,
            n_hidden=h,
            is_linear=self.density.activation == "linear",
            offset=float(
                check_values(self.density.activation_offset, "activation_offset", ())
            ),
            gain=float(
                check_values(self.density.activation_gain, "activation_gain", ())
            ),
            capacitance=check_values(
                self.density.capacitance, "capacitance", (n,), sign="positive"
            ),
            connections=check_values(connections, "connections", (n, n)) != 0,
            is_correlated=self.density.covariance_type == "full",
            standardise=bool(self.density.standardize),
            step=summary.step * self._dt,
            alpha=alpha,
            share=1 / n_states if self.is_pooled else None,
            given=given,
            frozen=_with_lags(self.frozen((*expected, "initial"))),
            has_measurement_noise=bool(self.density.measurement_noise),
            has_state_dispersion=bool(self.density.state_dispersion),
            has_exact_step=self.density.step == "exact",
            forces_particles=self.density.inference == "particles",
            n_lags=n_lags,
            tied=_with_lags(tied),
            is_timed=self.is_timed or self.state.schema.spacing == UNEVEN,
        )

    def family(self, summary: Summary, n_states: int, alpha: float) -> Diffusions:
        return Diffusions(n_states, self._settings(summary, alpha, n_states))

    def tied_family(
        self, summary: Summary, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Diffusions:
        check_tied(tied, _TIED)
        if "weights" in tied and self.density.activation == "linear":
            tied |= {"leak"}  # which is a linear unit's weight onto itself
        return Diffusions(n_states, self._settings(summary, alpha, n_states, tied))

    def model(self) -> Network:
        self._check_options()  # they may have been set since the fit
        settings = self._settings(self.state.summary, self.alpha())
        n_tracking = self.density.n_tracking_particles or max(
            self.density.n_particles, _TRACKING_PARTICLES
        )
        if settings.has_state_dispersion and "dispersion" in settings.frozen:
            raise ValueError(
                'state_dispersion=True learns the dispersion; take "dispersion" out of '
                "frozen."
            )
        kind = StateDispersionNetwork if settings.has_state_dispersion else Network
        return kind(
            settings,
            self.density.n_particles,
            n_tracking,
            bool(self.density.resample),
            self.state.seed,
        )

    def check_em(self) -> None:
        if self._is_quiet:
            raise ValueError(
                "EM cannot move the weights of hidden units that have no noise. Call "
                'fit with solver="cg" or "gradient", which back-propagate.'
            )

    def store(self, model: Network, params: NetworkParams) -> None:
        self.store_state(model.to_attributes(params))

    def load(self, model: Network) -> NetworkParams:
        state = self.load_state()
        if ((state["measurement_std"] > 0) != self.density.measurement_noise).any():
            raise ValueError(
                "measurement_std_ must be positive with measurement_noise=True, and "
                "zero without it. If that has changed since the fit, fit afresh."
            )
        if (np.diff(state.get("dispersion_knots", [])) <= 0).any():
            raise ValueError("Each row of dispersion_knots_ must rise strictly.")
        return model.from_attributes(state)

    def load_state(self) -> Attributes:
        """Read the attributes, which a user may have set."""
        state, summary = super().load_state(), self.state.summary
        d, n = len(summary.scale), len(summary.scale) + self.density.n_hidden
        shapes = self._shapes(summary) | {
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

    def store_state(self, attributes: Attributes) -> None:
        none, zeros = np.zeros(0), np.zeros(len(self.state.summary.scale))
        absent = {"hidden_mean": none, "hidden_std": none, "measurement_std": zeros}
        for name in "dispersion_knots_", "dispersion_curves_", "lag_weights_":
            self.density.__dict__.pop(name, None)  # of an earlier fit
        super().store_state(absent | attributes)
        settings = self._settings(self.state.summary, 0.0)
        form, d = settings.form, settings.form.n_observed
        observed, hidden = np.split(vars(self.density)["dispersion_"], [d])
        parts = {"dispersion": observed, "hidden_dispersion": hidden}
        # A value that was held comes back from internal units with rounding errors.
        for name, given in settings.given.items():
            values = parts[name] if name in parts else getattr(self.density, f"{name}_")
            if np.abs(values - given).max(initial=0) <= 1e-12 * np.abs(given).sum():
                values[:] = given
        self.density.activation_center_, self.density.activation_scale_ = (
            form.center,
            form.scale,
        )


def _with_lags(names: frozenset[str]) -> frozenset[str]:
    """Let "weights" stand for those of earlier frames too."""
    return names | {"lag_weights"} if "weights" in names else names
