"""An HMM's transitions as its user sees them: fitted attributes, and their reports."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.covariates import Covariates
from skdiffusion._core.hmm.model import HMMParams
from skdiffusion._core.hmm.transitions import Topology
from skdiffusion._core.model import Attributes, Params
from skdiffusion._core.numerics.tables import log
from skdiffusion._densities.base.report import PROBABILITY, Estimate, rows_of
from skdiffusion._densities.topology import exit_table
from skdiffusion._input.arguments import check_probabilities, check_values


class FittedTables:
    """The fitted attributes of `HMMDensity` that describe its chain."""

    startprob_: Array
    transmat_: Array
    exitprob_: Array | None
    transition_coef_: Array
    covariate_means_: Array


def store_tables(
    hmm: FittedTables, topology: Topology, params: HMMParams[Params]
) -> None:
    """Set the attributes."""
    hmm.startprob_ = params.chain.collapse(params.chain.start).copy()
    hmm.transmat_ = params.tables["transmat"].copy()
    exits = params.tables.get("exitprob")
    hmm.exitprob_ = None if exits is None else exits[:, 1].copy()
    for name in "transition_coef_", "covariate_means_":  # of an earlier fit
        vars(hmm).pop(name, None)
    if isinstance(topology, Covariates):
        hmm.transition_coef_ = params.tables["transition_coef"].copy()
        hmm.covariate_means_ = topology.scales[0].copy()


def fitted_tables(hmm: FittedTables, topology: Topology) -> Attributes:
    """Read and check the attributes, which a user may have set."""
    n = len(topology.durations)
    tables = {
        "startprob": check_probabilities(hmm.startprob_, "startprob_", (n,)),
        "transmat": check_probabilities(hmm.transmat_, "transmat_", (n, n)),
    }
    if hmm.exitprob_ is not None:
        tables["exitprob"] = exit_table(hmm.exitprob_, "exitprob_", n)
    elif "exitprob" in topology.initial:
        raise ValueError("exitprob_ is None, but the HMM has an exit state.")
    if isinstance(topology, Covariates):
        given, shape = hmm.transition_coef_, (n, n, topology.scales.shape[1])
        tables["transition_coef"] = check_values(given, "transition_coef_", shape)
    return tables


def write_table(hmm: FittedTables, start: Array, decimals: int) -> str:
    """Write the probabilities of all arcs, with a dot for one that is absent."""
    names = [str(state) for state in range(len(start))]
    table, targets = np.vstack([start, hmm.transmat_]), names
    if hmm.exitprob_ is not None:
        leave = np.append(0.0, hmm.exitprob_)[:, None]
        table, targets = np.hstack([table * (1 - leave), leave]), [*names, "exit"]
    rows = [["", *targets]] + [
        [name, *(f"{value:.{decimals}f}" if value else "." for value in row)]
        for name, row in zip(["entry", *names], table, strict=True)
    ]
    width = max(len(cell) for row in rows for cell in row)
    return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in rows)


def table_estimates(hmm: FittedTables, topology: Topology) -> Iterator[Estimate]:
    """Yield the attributes that are parameters, or follow from them."""
    for name in "startprob", "transmat", "exitprob":
        if (values := getattr(hmm, f"{name}_")) is not None:
            is_fixed = _is_fixed(topology, name)
            yield Estimate((f"{name}_",), values, PROBABILITY, is_fixed)
    if isinstance(topology, Covariates):
        yield Estimate(("transition_coef_",), hmm.transition_coef_)


def table_rows(
    hmm: FittedTables, topology: Topology, covariates: list[str]
) -> Iterator[Estimate]:
    """Yield the probabilities of the arcs that exist, the durations and any logits."""
    where = " at the mean" * bool(covariates)
    allowed, is_fixed = (
        topology.initial["transmat"] > 0,
        _is_fixed(topology, "transmat"),
    )
    for i, j in np.argwhere(allowed):
        path = f"transitions{where}", f"from {i} to {j}"
        yield Estimate(path, hmm.transmat_[i, j], PROBABILITY, is_fixed[i, j])
    if isinstance(topology, Covariates):
        means = Estimate((), hmm.covariate_means_)
        yield from (
            row.under("covariates") for row in rows_of("mean of {}", means, covariates)
        )
        yield from _logit_rows(hmm, topology, covariates)
    stays = hmm.transmat_.diagonal()
    if hmm.exitprob_ is not None:
        stays = stays * (1 - hmm.exitprob_)
    for i, least in enumerate(topology.durations):
        if allowed[i].sum() > 1 or stays[i] < 1:  # or it lasts for ever
            duration = least + stays[i] / max(1 - stays[i], np.finfo(float).eps)
            path = f"expected duration{where}", f"state {i}"
            yield Estimate(path, duration, (least, np.inf), not allowed[i, i])
    for name, part in ("startprob", "start"), ("exitprob", "exit"):
        if name in topology.initial:
            is_fixed, values = _is_fixed(topology, name), getattr(hmm, f"{name}_")
            for i in np.flatnonzero(~is_fixed | (values > 0)):
                yield Estimate(
                    (part, f"state {i}"), values[i], PROBABILITY, is_fixed[i]
                )


def _logit_rows(
    hmm: FittedTables, topology: Covariates, covariates: list[str]
) -> Iterator[Estimate]:
    """Yield each move's intercept, where all covariates are zero, and coefficients."""
    logs = np.maximum(log(hmm.transmat_), np.log(np.finfo(float).tiny))
    logs = logs - hmm.transition_coef_ @ hmm.covariate_means_
    for i, j in np.argwhere(topology.allowed):
        if j != (reference := topology.reference[i]):
            against = "staying" if reference == i else f"to {reference}"
            part = f"log-odds from {i} to {j}, against {against}"
            yield Estimate((part, "intercept"), logs[i, j] - logs[i, reference])
            for name, value in zip(covariates, hmm.transition_coef_[i, j], strict=True):
                yield Estimate((part, name), value)


def _is_fixed(topology: Topology, name: str) -> Array:
    """Mark the entries of an attribute that are not learned."""
    if name not in topology.tables:  # a stationary start follows from the transitions
        return np.zeros(len(topology.durations), dtype=bool)
    table = topology.tables[name]
    is_only = table.allowed.sum(axis=-1, keepdims=True) == 1
    is_fixed = ~table.allowed | is_only | table.frozen
    return np.asarray(is_fixed[:, 1] if name == "exitprob" else is_fixed)
