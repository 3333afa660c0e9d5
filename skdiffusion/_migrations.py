"""From each format of stored state to the next.

A migration takes an estimator's class and its plain state. Inner estimators come out
of a pickle first, so they are in the newest format already.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

State = dict[str, Any]

TAG = "__record__"
"""The key that marks a dictionary as the fields of a class; see `stored_as`."""

_NETWORK_OPTIONS: State = {
    "measurement_noise": False,
    "state_dispersion": False,
    "step": "held",
    "inference": "auto",
    "measurement_std_init": None,
    "n_lags": 1,
    "lag_weights_init": None,
}

_PLAIN_SCALE: State = {"within": 1.0, "reach": 1.0}  # priors as wide as all the frames


def _from_format_1(cls: type, state: State) -> State:
    """Gather loose private attributes into records."""
    if "discriminative" in state:  # a bank, fitted or not
        state.setdefault("fisher", "auto")
    if "variance_floor" in state:  # a mixture, fitted or not
        state.setdefault("prior_type", "weak")  # a subclass may have one of its own
    if "exitprob_init" in state:  # an HMM, fitted or not
        state.setdefault("min_duration", 1)
        state.setdefault("tied", ())
    if "hidden_std_init" in state:  # a network, fitted or not
        state = _NETWORK_OPTIONS | state
        if "initial_mean_" in state:
            state["measurement_std_"] = np.zeros(len(state["initial_mean_"]))
            state["_parameter_names"] = [*state["_parameter_names"], "measurement_std"]
            if state["activation"] == "logistic" and state["n_hidden"]:
                state["inference"] = "particles"  # which gives the answers that it gave
    if "n_features_in_" not in state:
        return state
    schema = {
        TAG: "schema",
        "owner": cls.__name__,
        "n_features": state["n_features_in_"],
        "names": state.get("feature_names_in_"),
        "labels": state.pop("_column_labels", []),
        "is_table": state.pop("_fitted_on_table", False),
        "usual_gap": state.pop("_usual_gap", None),
        "optional": _state_column(state),
    }
    if "_scale" in state:  # a density, or the template of a bank's members
        state["_state"] = {
            TAG: "fit",
            "schema": schema,
            "summary": {TAG: "summary", **_PLAIN_SCALE, **state.pop("_scale")},
            "seed": state.pop("_seed", 0),
            "statistics": state.pop("_statistics", {}),
            "parameter_names": state.pop("_parameter_names", []),
            "holds_gaps": True,
        }
        return state
    if "_speeds" in state:  # a front end
        state["_cleaning"] = None
    if "_template" in state:
        template = state.pop("_template")
        known = getattr(template, "__dict__", {}).pop("_state", None)
        if getattr(template, "init", None) == "auto" and _has_backward_arcs(state):
            template.init = "kmeans"  # so that a late class starts as the others did
        state["_plan"] = {
            TAG: "plan",
            "template": template,
            "schema": known and known.schema,
            "summary": known and known.summary,
            "n_varying": state.pop("_n_varying"),
            "displacements": state.pop("_displacements"),
        }
        state["_views"], state["_cleaning"] = {}, None
        state["_calibrator"] = {TAG: "log-linear", "weights": {}}
        state["_companions"] = None
        state["_has_learned_sharpness"] = False
        state["_novelty"] = {TAG: "novelty", "scales": []}
    return state | {"_schema": schema}


def _state_column(state: State) -> int | None:
    """Return the position of an HMM's column of known states."""
    column = state.get("state_column")
    if isinstance(column, str):
        names = list(state.get("feature_names_in_", ()))
        return names.index(column) if column in names else None
    return None if column is None else int(column % state["n_features_in_"])


def _has_backward_arcs(bank: State) -> bool:
    members = (getattr(member, "__dict__", {}) for member in bank["estimators_"])
    return any(np.tril(m["transmat_"], -1).any() for m in members if "transmat_" in m)


# For each tag, what turns the fields of such a record in format 2 into today's.
_RECORDS_OF_FORMAT_2: dict[str, Callable[[State], State]] = {}


def _from_format_2(cls: type, state: State) -> State:
    """Give each record the settings that format 2 kept in the code."""
    return {
        name: _with_new_records(value) if name.startswith("_") else value
        for name, value in state.items()
    }


def _with_new_records(value: object) -> object:
    """Migrate the records in some plain state, the inner ones first."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_with_new_records, value))
    if type(value) is not dict:
        return value
    fields = {key: _with_new_records(entry) for key, entry in value.items()}
    migrate = _RECORDS_OF_FORMAT_2.get(str(fields.get(TAG)))
    return migrate(fields) if migrate else fields


MIGRATIONS: list[Callable[[type, State], State]] = [_from_format_1, _from_format_2]
