"""From each format of stored state to the next.

A migration takes an estimator's class and its plain state. Inner estimators come out
of a pickle first, so they are in the newest format already.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit

from skdiffusion._core.fisher.ridge import Coded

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


def _cleaning(old: State) -> State:
    """Turn the limits at which format 2 warned of a sensor into those of its faults."""
    old = dict(old)
    extremes = old.pop("extremes")
    low, high, dullest = (extremes[name] for name in ("low", "high", "dullest"))
    unset, margin = np.full(len(low), np.nan), np.where(high > low, high - low, np.nan)
    narrowest = extremes["narrowest"][0]
    sensors = {
        TAG: "sensors",
        "bounds": np.array([low - 10 * margin, high + 10 * margin]),
        "levels": np.array([unset, unset]),
        "spreads": np.array([np.where(dullest > 0, narrowest / 100, np.nan), unset]),
        "patience": unset,
        "dullest": dullest,
        "longest_gap": unset,
        "length": 100.0,
    }
    padding = {"repeats": np.zeros(2, dtype=bool), "fill": unset, "jump": unset}
    return old | {
        "clocks": {TAG: "clocks", "columns": np.zeros(0, dtype=int)},
        "padding": old["padding"] | padding,
        "sensors": sensors,
        "overhang": 0.382,
        "longest_gap": 20.0,
    }


def _no_cleaning(front_end: State) -> State:
    """Return the record that stands for format 1's front end having no cleaning."""
    unset = np.full(len(front_end["mean_"]), np.nan)
    glitches: State = dict.fromkeys(["floor", "ceiling", "height"], unset)
    glitches |= {TAG: "glitches", "in_bursts": False}
    stillness = {"usual": np.ones((2, 2), int), "longest": np.full((2, 2), np.inf)}
    in_format_2 = {
        TAG: "cleaning",
        "padding": {TAG: "padding", "zeros": np.zeros(2, dtype=bool)},
        "bursts": glitches,
        "spikes": glitches,
        "extremes": dict.fromkeys(["low", "high", "dullest"], unset)
        | {"narrowest": [unset]},
        "stillness": {
            TAG: "stillness",
            "length": 0,
            "tolerances": np.zeros(2),
            **stillness,
        },
        "mean": front_end["mean_"],
        "scale": np.ones(len(unset)),
        "channels": np.flatnonzero(front_end["support_"]),
        "static": np.zeros(0, dtype=int),
        "step": front_end["step_"],
        "fills": False,
    }
    return _cleaning(in_format_2) | {"overhang": 1e-6}


def _patch_mixture(old: State) -> State:
    old, places = dict(old), np.arange(0.25, 4, 0.5)
    n_taps, dilation = old.pop("n_taps"), old.pop("dilation")
    grid = {"n_taps": n_taps, "dilation": dilation, "stride": max(dilation // 2, 1)}
    bumps = np.exp(-2 * (places - np.arange(4)[:, None] - 0.5) ** 2)
    return old | {"grid": {TAG: "grid", **grid}, "slices": bumps / bumps.sum(axis=0)}


def _ridge(old: State) -> State:
    """Code the coefficients in as many bits as float32 has."""
    coded = Coded.of(old.pop("coefficients"), 24)
    return old | {"coded": {TAG: "coded", **coded._asdict()}}


def _ridge_memory(old: State) -> State:
    """Keep the bytes, which have one unit a row."""
    table = old.pop("codes") * old.pop("units")[:, None]
    coded = Coded.of(table, 8, table.shape[1])
    return old | {"scores": {TAG: "coded", **coded._asdict()}}


def _static_view(old: State) -> State:
    """Return the view of facts that keeps no examples, and so is only naive Bayes."""
    none = np.zeros(0, dtype=int)
    examples = dict.fromkeys(["points", "codes", "weights", "blocks"], none)
    neighbours = {"columns": none, "widths": none, "pseudo_count": 1.0}
    return old | {
        TAG: "facts",
        "examples": {TAG: "examples", **examples},
        "neighbours": {TAG: "neighbours", **neighbours},
        "capacity": 0,
    }


def _by_new_names(views: State) -> State:
    return {"facts" if key == "static" else key: view for key, view in views.items()}


def _views(old: State, companions: State | None) -> State:
    return _by_new_names(old) | ({"companions": companions} if companions else {})


def _companions(old: State) -> State:
    features, unset = old.pop("features"), {"front_end": None, "sharpness": None}
    members = old | unset | {TAG: "members"}
    return {TAG: "companions", "features": features, "members": members}


def _with_sparse_shares(forest: State) -> State:
    table = csr_array(forest["shares"])
    shares = table.data, table.indices, table.indptr
    return forest | {"shares": shares, "n_classes": table.shape[1]}


def _bank_of_filter(state: State) -> State:
    """Gather what an online filter kept of its bank into one record."""
    reader = state.pop("_reader")
    parts = reader["ensemble"]
    views = _views(parts["views"], parts.pop("companions"))
    return parts | {
        TAG: "bank",
        "views": views,
        "schema": state.pop("_schema"),
        "classes": state["classes_"],
        "priors": reader["priors"],
        "totals": reader["shares"],
        "units": np.ones(len(reader["shares"])),
        "has_learned_sharpness": False,
    }


def _with_levels(clusters: State, cleaning: State) -> State:
    """Give the points their levels, at a scale of zero."""
    n_levels = len(cleaning["channels"]) + len(cleaning["static"])
    landmarks = np.pad(clusters["diffusion_map"]["landmarks"], [(0, 0), (0, n_levels)])
    return clusters | {
        "scores": clusters["scores"] | {"level_scales": np.zeros(n_levels)},
        "diffusion_map": clusters["diffusion_map"] | {"landmarks": landmarks},
    }


def _diffusion_map(fields: State) -> State:
    landmarks = fields.pop("landmarks")
    links = {
        TAG: "links",
        "landmarks": landmarks,
        "bonuses": np.zeros(len(landmarks)),
        "n_neighbours": 10,
        "n_tied": 1,
        "slack": 1e-5,
        "far_share": 0.02,
        "far_decay": 2.0,
    }
    return fields | {"links": links, "is_spherical": True}


def _network_filter(network: object, old: tuple[Any, ...]) -> tuple[Any, ...]:
    """Give the online state of each inference method of a network today's one layout.

    That is the latest frames, the belief's two arrays, and the frame's position.
    """
    arguments, count = vars(network), None
    if "hidden_std_init" not in arguments:  # an HMM
        return old
    is_linear, n_lags = arguments["activation"] == "linear", arguments["n_lags"]
    if arguments["step"] == "exact" and not is_linear:
        old = old[0]  # it lay beside a copy of the last frame, for the sub-steps
    elif n_lags > 1 and not isinstance(old[0], str):
        old, _, count = old  # and this beside the earlier frames, which its inputs hold
    if isinstance(old[0], str):  # the Kalman filter
        return *old[1:], 0
    (values, spread), frame, *position = old
    if not position:  # the linearised filter kept the units of two frames
        n = len(values) // 2
        return frame, values[:n], spread[:n, :n], 0
    if (
        is_linear
        and arguments["inference"] == "auto"
        and not arguments["state_dispersion"]
    ):
        # Format 1 had particles where there is now a Kalman filter.
        weights = np.exp(spread)
        covariance = np.atleast_2d(np.cov(values, aweights=weights, ddof=0))
        return frame, np.average(values, axis=1, weights=weights), covariance, 0
    if count is None:
        return frame, values, spread, *position
    d = frame["frames"].shape[1]
    inputs, earlier = np.hsplit(frame["inputs"], [-d * (n_lags - 1)])
    earlier = earlier.reshape(-1, d)[::-1]
    if not is_linear:  # the inputs are activations
        share = (earlier - arguments["activation_offset"]) / arguments[
            "activation_gain"
        ]
        center, scale = arguments["activation_center_"], arguments["activation_scale_"]
        earlier = center[:d] + scale[:d] * logit(share.clip(1e-16, 1 - 1e-16))
    recent = frame | {
        "frames": np.vstack([earlier, frame["frames"]]),
        "offsets": np.array([0, n_lags]),
        "times": frame["times"] + np.arange(1 - n_lags, 1),
        "inputs": inputs.repeat(n_lags, axis=0) if inputs.size else None,
    }
    return recent, values, spread, count - 1


def _fit(old: State) -> State:
    """Rename the one sufficient statistic that has a new name."""
    statistics = old["statistics"]
    if "curves" in statistics:
        statistics["curves"]["gradient"] = statistics["curves"].pop("pull")
    return old


# For each tag, what turns the fields of such a record in format 2 into today's.
_RECORDS_OF_FORMAT_2: dict[str, Callable[[State], State]] = {
    "cleaning": _cleaning,
    "companions": _companions,
    "fit": _fit,
    "fisher view": lambda old: old | {"abstention": 8},
    "glitches": lambda old: old | {"highest": np.inf, "fewest_entries": 5},
    "log-linear": lambda old: old | {"weights": _by_new_names(old["weights"])},
    "patch mixture": _patch_mixture,
    "patch scores": lambda old: old | {"least_std": 1e-6},
    "ridge": _ridge,
    "ridge memory": _ridge_memory,
    "static": _static_view,
    "stillness": lambda old: (
        old | {"longest": 2 * old["longest"], "tolerances": np.array([0.0, 0.2])}
    ),
    "labeler": lambda fields: fields | {"strides": [1] * len(fields["views"])},
    "smoother": lambda fields: fields | {"factors": np.ones_like(fields["bias"])},
    "window forest": _with_sparse_shares,
    "diffusion map": _diffusion_map,
}


def _from_format_2(cls: type, state: State) -> State:
    """Add the new arguments, and the settings that format 2 kept in the code."""
    if "discriminative" in state:  # a bank, fitted or not
        state["class_weight"] = None
    if "exitprob_init" in state:  # an HMM, fitted or not
        state["transition_columns"] = None
    if "hidden_std_init" in state:  # a network, fitted or not
        state |= {"n_fast_units": "auto", "horizon": "auto", "clock": "auto"}
        if "initial_mean_" in state:
            state |= {"n_hidden_": state["n_hidden"], "n_fast_units_": 0, "horizon_": 1}
            state |= {"activation_": state["activation"], "clock_": False}
            state["measurement_noise_"] = bool(state["measurement_noise"])
    if any(base.__name__ == "TrajectoryFeatures" for base in cls.__mro__):
        state["causal"] = False
    if "_views" in state:
        state["_views"] = _views(state["_views"], state.pop("_companions", None))
        state["_pacing"] = {TAG: "pacing"}
        state["_weight_units"] = np.ones(len(state["classes_"]))
    if cls.__name__ in ("OnlineBankFilter", "OnlineLabelFilter"):
        state["_monitor"] = None
    if cls.__name__ == "OnlineLabelFilter":
        n_frames, n_features = state["n_frames"], state["_schema"]["n_features"]
        state["_frames"] = np.reshape(state["_frames"], (-1, n_features))
        state["_waiting"] = np.arange(max(n_frames - state["delay"], 0), n_frames)
        state |= {"_n_places": n_frames, "_previous": None}
    if cls.__name__ == "OnlineFilter" and state["_state"] is not None:
        state["_state"] = _network_filter(state["_estimator"], state["_state"])
    if cls.__name__ == "OnlineBankFilter":
        state["_believed"], state["_bank"] = state["_frames"], _bank_of_filter(state)
        state["_clock"] = state["_times"][-1] if state["n_frames"] else -np.inf
        members = state["_bank"]["members"]["densities"]
        state["_states"] = {
            code: _network_filter(members[code], old)
            for code, old in state["_states"].items()
        }
    if state.get("_clusters"):
        state["_clusters"] = _with_levels(state["_clusters"], state["_cleaning"])
    if any(base.__name__ == "SequenceLabeler" for base in cls.__mro__):
        state.setdefault("unlabelled", -1)
        if "classes_" in state:
            state["unlabelled_"], state["_monitor"] = -1, None
    state = {
        name: _with_new_records(value) if name.startswith("_") else value
        for name, value in state.items()
    }
    front_end: State = (
        dict(vars(state["front_end_"])) if state.get("front_end_") else state
    )
    if "_speeds" in front_end and state["_cleaning"] is None:
        state["_cleaning"] = _no_cleaning(front_end)
    return state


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
