"""Fitting a density to validated data. Each function returns a copy, or raises."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.mean_paths import pair_covariance
from skdiffusion._core.model import Params, Statistics, add, branch, scaled
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise, summarise_robustly
from skdiffusion._densities.base.fit_arguments import record
from skdiffusion._densities.base.hooks import (
    Core,
    Density,
    FitState,
    copied,
    core_of,
    in_schema,
    state_of,
    traits_of,
)
from skdiffusion._input.arguments import draw_seed
from skdiffusion._input.schema import DataSchema
from skdiffusion._training.loop import Run, train
from skdiffusion._training.solvers import Iterate, Problem


def measure(
    density: Density, schema: DataSchema, data: Sequences, codes: Array | None = None
) -> Summary:
    """Return the scale of the data, and the choices that all its classes share.

    `codes` number those classes; None means that they are not known.
    """
    traits = traits_of(density)
    columns = traits.columns(schema.column_names)
    data = traits.separate(columns, data, training=True)
    # The pooled prior is meant to be as wide as all the data.
    summary = summarise(data) if traits.is_pooled else summarise_robustly(data)
    schema.require_observed(summary.maxima, columns.features)
    if traits.is_pooled:
        classes = np.zeros(len(data), dtype=np.intp) if codes is None else codes
        summary = summary._replace(pairs=pair_covariance(data, summary, classes))
    return traits.measure(schema, summary, data, codes) if traits.measure else summary


def fit_afresh(
    density: Density, schema: DataSchema, summary: Summary, data: Sequences
) -> tuple[Density, bool]:
    """Train from the start; also tell whether `max_iter` ended the training."""
    summary = summary._replace(n_frames=data.n_frames)
    columns = traits_of(density).columns(schema.column_names)
    schema = replace(schema, optional=columns.state)
    state = FitState(schema, summary, draw_seed(density.random_state))
    return _train(copied(density, state), data, resume=False)


def fit_further(density: Density, data: Sequences) -> tuple[Density, bool]:
    """Do the same from the fitted parameters, on the scale of the first fit."""
    return _train(_recounted(density, data.n_frames), data, resume=True)


def update(density: Density, data: Sequences, past_weight: float) -> Density:
    """Add the sufficient statistics of more data, and maximise once."""
    state = state_of(density)
    draft = _recounted(density, past_weight * state.summary.n_frames + data.n_frames)
    _check_em(draft)
    if density.criterion is not None:
        raise ValueError("partial_fit takes steps of EM, which follow no criterion.")
    past = scaled(state.statistics, past_weight)
    if len(data) == 0:  # a bank's batch need not hold every class
        return copied(draft, replace(state_of(draft), statistics=past))
    data, core = _training_data(draft, data, resume=True), core_of(draft)
    problem = Problem(core.model, data, density.n_jobs)
    draw = draw_seed(state.seed) + density.n_iter_
    new = problem.visit(core.load(draft, core.model), draw)
    statistics = add(past, new.statistics)
    params = core.model.maximise(new.params, statistics)
    objective = problem.visit(params, draw).objective
    history = [*density.history_, objective / data.weights.sum()]
    return _result(draft, core, Run(Iterate(params, objective, statistics), history))


def widened(density: Density, schema: DataSchema) -> Density:
    """Return a fitted density with the wider alphabets of another schema."""
    state = state_of(density)
    if schema is state.schema:
        return density
    past = state.statistics
    draft, inner = in_schema(density, schema, branch(past, "emission") if past else {})
    statistics: Statistics = {**past, "emission": inner} if past else {}
    summary = widened_summary(density, schema, state.summary)
    return copied(
        draft, replace(state_of(draft), summary=summary, statistics=statistics)
    )


def widened_summary(density: Density, schema: DataSchema, summary: Summary) -> Summary:
    """Let the largest code of each feature follow its alphabet."""
    maxima = summary.maxima.copy()
    features = traits_of(density).columns(schema.column_names).features
    for place, column in enumerate(features):
        if column in schema.alphabets:
            maxima[place] = len(schema.alphabets[column]) - 1
    return summary._replace(maxima=maxima)


def check_further(density: Density, data: Sequences) -> None:
    """Refuse data that could not be learned on the scale of a density's first fit."""
    _training_data(density, data, resume=True)


def _check_em(density: Density) -> None:
    if check_em := traits_of(density).check_em:
        check_em()


def _recounted(density: Density, n_frames: float) -> Density:
    state = state_of(density)
    summary = state.summary._replace(n_frames=n_frames)
    return copied(density, replace(state, summary=summary))


def _train(draft: Density, data: Sequences, *, resume: bool) -> tuple[Density, bool]:
    if draft.solver == "em" and draft.max_iter:
        _check_em(draft)
    data, core = _training_data(draft, data, resume=resume), core_of(draft)

    def report(run: Run[Params]) -> bool | None:
        if draft.callback is None:
            return None
        # As it would be stored, and so without what a pipeline has hung on it for now.
        checkpoint = object.__new__(type(draft))
        checkpoint.__setstate__(_result(draft, core, run).__getstate__())
        return draft.callback(checkpoint)

    start = core.load(draft, core.model) if resume else None
    run = train(draft, core.model, data, state_of(draft).seed, start, report)
    return _result(draft, core, run), run.exhausted


def _training_data(draft: Density, data: Sequences, *, resume: bool) -> Sequences:
    """Separate the columns; raise if one that was constant in `fit` now varies."""
    state, traits = state_of(draft), traits_of(draft)
    schema, summary = state.schema, state.summary
    columns = traits.columns(schema.column_names)
    data = traits.separate(columns, data, training=True)
    if resume and traits.has_scale and not summary.varies.all():
        center, slack = summary.center, 1e-12 * np.abs(summary.center)
        moves = data.map(lambda chunk: (np.abs(chunk.frames - center) > slack).any(0))
        moved = np.any(list(moves), axis=0) & ~summary.varies
        moved[columns.scale_free] = False
        schema.require_constant(moved, columns.features)
    return data


def _result(draft: Density, core: Core, run: Run[Params]) -> Density:
    state = replace(state_of(draft), statistics=run.kept.statistics)
    density = copied(draft, replace(state, arguments=record(draft)))
    density.history_ = np.array(run.history)
    density.validation_history_ = np.array(run.validation_history)
    density.n_iter_, density.converged_ = len(run.history), run.converged
    core.store(density, core.model, run.kept.params)
    return density
