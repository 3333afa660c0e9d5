"""Fitting a density to validated data. Each function returns a copy, or raises."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.mean_paths import pair_covariance
from skdiffusion._core.model import Model, Params, add, scaled
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary, summarise, summarise_robustly
from skdiffusion._densities.base.blueprint import (
    Blueprint,
    Density,
    FitState,
    blueprint_of,
)
from skdiffusion._densities.base.fit_arguments import record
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
    blueprint = blueprint_of(density)
    columns = blueprint.columns(schema.column_names)
    data = blueprint.separate(columns, data, training=True)
    # The pooled prior is meant to be as wide as all the data.
    summary = summarise(data) if blueprint.is_pooled else summarise_robustly(data)
    schema.require_observed(summary.maxima, columns.features)
    if blueprint.is_pooled:
        classes = np.zeros(len(data), dtype=np.intp) if codes is None else codes
        summary = summary._replace(pairs=pair_covariance(data, summary, classes))
    return blueprint.measured(schema, summary, data, codes)


def fit_afresh(
    density: Density, schema: DataSchema, summary: Summary, data: Sequences
) -> tuple[Density, bool]:
    """Train from the start; also tell whether `max_iter` ended the training."""
    summary = summary._replace(n_frames=data.n_frames)
    blueprint = blueprint_of(density)
    schema = replace(schema, optional=blueprint.columns(schema.column_names).state)
    state = FitState(schema, summary, draw_seed(density.random_state))
    return _train(blueprint.copied(state), data, resume=False)


def fit_further(density: Density, data: Sequences) -> tuple[Density, bool]:
    """Do the same from the fitted parameters, on the scale of the first fit."""
    return _train(_recounted(density, data.n_frames), data, resume=True)


def update(density: Density, data: Sequences, past_weight: float) -> Density:
    """Add the sufficient statistics of more data, and maximise once."""
    state = blueprint_of(density).state
    draft = _recounted(density, past_weight * state.summary.n_frames + data.n_frames)
    draft.check_em()
    if density.criterion is not None:
        raise ValueError("partial_fit takes steps of EM, which follow no criterion.")
    past = scaled(state.statistics, past_weight)
    if len(data) == 0:  # a bank's batch need not hold every class
        return draft.copied(replace(draft.state, statistics=past)).density
    data, model = _training_data(draft, data, resume=True), draft.model()
    problem = Problem(model, data, density.n_jobs)
    draw = draw_seed(state.seed) + density.n_iter_
    new = problem.visit(draft.load(model), draw)
    statistics = add(past, new.statistics)
    params = model.maximise(new.params, statistics)
    objective = problem.visit(params, draw).objective
    history = [*density.history_, objective / data.weights.sum()]
    return _result(draft, model, Run(Iterate(params, objective, statistics), history))


def widened(density: Density, schema: DataSchema) -> Density:
    """Return a fitted density with the wider alphabets of another schema."""
    blueprint = blueprint_of(density)
    state = blueprint.state
    if schema is state.schema:
        return density
    draft = blueprint.copied(replace(state, schema=schema))
    statistics = draft.widen(blueprint, state.statistics)
    summary = widened_summary(density, schema, state.summary)
    draft.set_state(replace(draft.state, summary=summary, statistics=statistics))
    return draft.density


def widened_summary(density: Density, schema: DataSchema, summary: Summary) -> Summary:
    """Let the largest code of each feature follow its alphabet."""
    maxima = summary.maxima.copy()
    features = blueprint_of(density).columns(schema.column_names).features
    for place, column in enumerate(features):
        if column in schema.alphabets:
            maxima[place] = len(schema.alphabets[column]) - 1
    return summary._replace(maxima=maxima)


def check_further(density: Density, data: Sequences) -> None:
    """Refuse data that could not be learned on the scale of a density's first fit."""
    _training_data(blueprint_of(density), data, resume=True)


def _recounted(density: Density, n_frames: float) -> Blueprint[Density, Any]:
    blueprint = blueprint_of(density)
    summary = blueprint.state.summary._replace(n_frames=n_frames)
    return blueprint.copied(replace(blueprint.state, summary=summary))


def _train(
    draft: Blueprint[Density, Params], data: Sequences, *, resume: bool
) -> tuple[Density, bool]:
    settings = draft.density
    if settings.solver == "em" and settings.max_iter:
        draft.check_em()
    data, model = _training_data(draft, data, resume=resume), draft.model()

    def report(run: Run[Params]) -> bool | None:
        if settings.callback is None:
            return None
        # As it would be stored, and so without what a pipeline has hung on it for now.
        checkpoint = object.__new__(type(settings))
        checkpoint.__setstate__(_result(draft, model, run).__getstate__())
        return settings.callback(checkpoint)

    start = draft.load(model) if resume else None
    run = train(settings, model, data, draft.state.seed, start, report)
    return _result(draft, model, run), run.exhausted


def _training_data(
    draft: Blueprint[Density, Params], data: Sequences, *, resume: bool
) -> Sequences:
    """Separate the columns; refuse news in one that was constant in the first fit."""
    schema, summary = draft.state.schema, draft.state.summary
    columns = draft.columns(schema.column_names)
    data = draft.separate(columns, data, training=True)
    if resume and draft.has_scale and not summary.varies.all():
        center, slack = summary.center, 1e-12 * np.abs(summary.center)
        moves = data.map(lambda chunk: (np.abs(chunk.frames - center) > slack).any(0))
        moved = np.any(list(moves), axis=0) & ~summary.varies
        moved[columns.scale_free] = False
        schema.require_constant(moved, columns.features)
    return data


def _result(
    draft: Blueprint[Density, Params], model: Model[Params], run: Run[Params]
) -> Density:
    statistics, arguments = run.kept.statistics, record(draft.density)
    result = draft.copied(
        replace(draft.state, statistics=statistics, arguments=arguments)
    )
    density = result.density
    density.history_ = np.array(run.history)
    density.validation_history_ = np.array(run.validation_history)
    density.n_iter_, density.converged_ = len(run.history), run.converged
    result.store(model, run.kept.params)
    return density
