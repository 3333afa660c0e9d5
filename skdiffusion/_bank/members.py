"""Fitting and scoring one member of a bank, be it this library's or another's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from joblib.parallel import get_active_backend
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter
from tqdm.auto import tqdm

from skdiffusion._bank.mmi import displace
from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import score_together
from skdiffusion._core.runtime.threads import map_threads, n_threads
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base import BaseDensity
from skdiffusion._densities.hmm import HMMDensity
from skdiffusion._input.validation import is_table


def each(
    function: Callable[[Any], Any], items: Sequence[Any], n_jobs: int | None
) -> Iterator[Any]:
    """Map on threads, which get the caller's configuration of scikit-learn."""
    if n_threads(n_jobs) == 1:
        return map(function, items)
    config = get_config()

    def configured(item: Any) -> Any:
        with config_context(**config):
            return function(item)

    return map_threads(configured, items, n_jobs)


def run(
    task: Callable[[int], Callable[[], Any]],
    n_tasks: int,
    n_jobs: int | None,
    verbose: int,
) -> list[Any]:
    """Run the task of each class: on threads, unless joblib is told otherwise."""
    backend, _ = get_active_backend(prefer="threads")
    if getattr(backend, "uses_threads", False):
        results = each(lambda code: task(code)(), range(n_tasks), n_jobs)
    else:
        parallel = Parallel(n_jobs, return_as="generator")
        results = parallel(delayed(task(code))() for code in range(n_tasks))
    return list(tqdm(results, total=n_tasks, unit="class", disable=not verbose))


def scores(members: list[Any], X: Any, data: Sequences, n_jobs: int | None) -> Array:
    """Return a column of log densities for each member; `data` is X, validated."""
    if len(data) == 1 and all(isinstance(own, HMMDensity) for own in members):
        hmms = [member._loaded() for member in members]
        if all(model.is_short(data) for model, _ in hmms):
            # Members are copies of one template, so they agree on the columns' roles.
            return score_together(hmms, members[0]._separate(data))[None]
    score = partial(_score, X=X, data=data)
    return np.column_stack(list(each(score, members, n_jobs)))


def learn_own(
    template: BaseDensity,
    member: BaseDensity | None,
    data: Sequences,
    past_weight: float | None,
    displacement: list[Array] | None,
) -> tuple[BaseDensity | None, bool]:
    """Return a new or updated member, and whether it ran out of iterations."""
    if member is None or past_weight is None:
        if len(data) == 0:
            return None, False
        member = copy.deepcopy(template)
        return member, member._fit(data, summary=template._summary)
    member = copy.copy(member)
    member._update(data, past_weight)
    if displacement is not None and len(data):
        displace(member, displacement)
    return member, False


def learn_foreign(
    template: Any,
    member: Any,
    X: Any,
    weights: Array | None,
    past_weight: float | None,
) -> tuple[Any, bool]:
    """Do the same for a member of another library, which gives its own warnings."""
    if past_weight not in (None, 1.0):
        raise ValueError("past_weight needs members that are this library's densities.")
    if weights is not None and not has_fit_parameter(template, "sample_weight"):
        raise ValueError(f"{type(template).__name__}.fit takes no sample_weight.")
    if len(X) == 0:
        return member, False
    fresh = member is None
    member = clone(template, safe=False) if fresh else copy.deepcopy(member)
    options = {} if weights is None else {"sample_weight": weights}
    (member.fit if fresh else member.partial_fit)(X, **options)
    return member, False


def foreign_input(X: Any, data: Sequences) -> Any:
    """Return some sequences of X; tables and pandas objects stay what they are."""
    if is_table(X):
        return X.iloc[data.ids] if hasattr(X, "iloc") else data.frames
    items = list(X)
    return [
        items[index] if hasattr(items[index], "iloc") else frames
        for index, frames in zip(data.ids, data.split(data.frames), strict=True)
    ]


def _score(member: Any, X: Any, data: Sequences) -> Array:
    if member is None:
        return np.full(len(data), -np.inf)
    if isinstance(member, BaseDensity):
        return member._score(data)
    result = np.asarray(member.score_samples(foreign_input(X, data)), dtype=np.float64)
    if result.shape != (len(data),) or not (result < np.inf).all():
        raise ValueError(
            f"{type(member).__name__}.score_samples must return one log density for "
            "each sequence, and neither NaN nor infinity."
        )
    return result
