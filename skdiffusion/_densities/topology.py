"""The arcs of an HMM: from its arguments or, for ``topology="auto"``, from the data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse

from skdiffusion._core.arrays import Array
from skdiffusion._core.features.ends import openings
from skdiffusion._core.features.profiles import class_samples
from skdiffusion._core.features.trajectories import agreement, cut_evenly
from skdiffusion._core.hmm import starts
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.hmm.transitions import (
    StationaryStart,
    Topology,
    entry_probabilities,
    is_connected,
)
from skdiffusion._core.model import Params
from skdiffusion._core.numerics.tables import normalise
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._input.arguments import check_option, check_probabilities, check_values

_VALUES_A_WAIT = 100.0  # in the arcs and tables of each frame of a `min_duration`
_FIRST_EXIT_PROBABILITY = 0.1  # only a frozen table keeps it

# The choice of topology="auto" is seldom close, so it is made on a sample.
_MOST_CLASSES, _MOST_SEQUENCES = 8, 200  # the latter in each class
_MOST_FRAMES, _FITTED_FRAMES = 50_000, 10_000  # in all classes
_OPENING = 4000  # frames
# Of the ergodic chain's gain over one state. Words and strokes keep half or more.
_LEAST_SHARE = 0.3
_LEAST_AGREEMENT = 0.04  # half of what the vaguest words have


def build_topology(
    n_states: int,
    arcs: str | ArrayLike,
    start: str | ArrayLike | None,
    leave: str | ArrayLike | None,
    min_duration: ArrayLike,
    alpha: float,
    frozen: frozenset[str],
) -> Topology:
    """Check an HMM's `topology`, start values and durations, and build its chain."""
    transitions, tables = _transitions(n_states, arcs), {}
    if isinstance(start, str):
        check_option(start, "startprob_init", ("stationary",))
        _check_stationary(transitions, frozen)
    elif start is None:
        tables["startprob"] = entry_probabilities(transitions)
    else:
        tables["startprob"] = check_probabilities(start, "startprob_init", (n_states,))
    tables["transmat"] = transitions
    is_mask = isinstance(arcs, str) or _dense(arcs).dtype == bool
    masks = {"transmat"} if is_mask else set()
    if leave is not None:
        if isinstance(leave, str):
            check_option(leave, "exitprob_init", ("last",))
            leave = _FIRST_EXIT_PROBABILITY * np.eye(n_states)[-1]
            masks.add("exitprob")
        tables["exitprob"] = exit_table(leave, "exitprob_init", n_states)
    kind = StationaryStart if isinstance(start, str) else Topology
    durations = check_durations(min_duration, n_states)
    return kind(tables, alpha, frozen, frozenset(masks), durations)


def check_durations(given: ArrayLike, n_states: int) -> Array:
    """Return the minimum duration of each state."""
    values = np.asarray(given, dtype=object)
    if values.shape not in ((), (n_states,)) or not all(
        isinstance(value, int | np.integer) and value >= 1 for value in values.flat
    ):
        raise ValueError(
            "min_duration must be a positive whole number of frames, or one for "
            f"each of the {n_states} states; got {given!r}."
        )
    values = np.broadcast_to(values, n_states)
    total = sum(map(int, values))
    require_memory(_VALUES_A_WAIT * total, f"A min_duration of {total} in all")
    return values.astype(np.intp)


def _transitions(n: int, topology: str | ArrayLike) -> Array:
    if isinstance(topology, str):
        check_option(topology, "topology", ("auto", "left-to-right", "ergodic"))
        ergodic = topology == "ergodic"
        return normalise(np.ones((n, n)) if ergodic else np.eye(n) + np.eye(n, k=1))
    matrix = _dense(topology)
    if matrix.shape != (n, n):
        raise ValueError(f"topology has shape {matrix.shape}, for {n} states.")
    if matrix.dtype != bool:
        return check_probabilities(matrix, "topology", (n, n))
    if not matrix.any(axis=1).all():
        raise ValueError(
            f"topology has no arc from state {matrix.any(axis=1).argmin()}. Give "
            "it one to itself; an exitprob_init of one makes it always leave."
        )
    return normalise(matrix)


def _check_stationary(transitions: Array, frozen: frozenset[str]) -> None:
    if not is_connected(transitions):
        raise ValueError(
            'startprob_init="stationary" needs a chain in which every state can reach '
            'every other, which a left-to-right one is not. Use topology="ergodic", or '
            "allow arcs that lead back."
        )
    if "startprob" in frozen and "transmat" not in frozen:
        raise ValueError(
            'With startprob_init="stationary" the start follows from transmat_, so it '
            'cannot be frozen on its own. Freeze "transmat", or give the start values.'
        )


def _dense(matrix: ArrayLike) -> Array:
    try:
        return np.asarray(csr_array(matrix).toarray() if issparse(matrix) else matrix)
    except ValueError as error:
        raise ValueError("The rows of topology differ in length.") from error


def exit_table(value: object, name: str, n_states: int) -> Array:
    """Return each state's probabilities of going on and of leaving."""
    leave = check_values(value, name, (n_states,), sign="non-negative")
    if not 0 < leave.max() <= 1:
        raise ValueError(f"{name} must be probabilities, not all zero.")
    return np.column_stack([1 - leave, leave])


def states_recur(
    ordered: HMM[Params], ergodic: HMM[Params], data: Sequences, codes: Array | None
) -> bool:
    """Tell whether the data needs the `ergodic` model.

    Likelihood alone cannot tell. With arcs that lead back, the states of a word become
    clusters of frames, which fit better and classify worse. So where sequences follow a
    common course, a left-to-right chain is kept unless it misses most of what states
    can explain. Elsewhere the Bayesian information criterion chooses.

    `codes` number the classes, each of which will get a model of its own. None stands
    for classes that are not known, and may each follow a course of their own.
    """
    ergodic.chunks(data)  # an oversized problem is refused before any work
    if any(data.map(_has_states_out_of_order)):
        return True
    labels = np.zeros(len(data), np.intp) if codes is None else codes
    n_sequences = _MOST_SEQUENCES * min(len(np.unique(labels)), _MOST_CLASSES)
    n_frames = min(n_sequences * int(data.lengths.mean()), _MOST_FRAMES)
    classes = class_samples(data, labels, _MOST_CLASSES, n_frames)
    sample = Sequences.joined(classes)
    # Regimes that always begin in the same state agree too, but only at first.
    terms = ordered.setting.terms(sample, np.random.default_rng(0))
    halves = cut_evenly(replace(sample, frames=terms), np.full(len(sample), 2))
    later = halves.take(np.arange(1, len(halves), 2))
    correlation, n_pairs = agreement(classes, later)
    error = 0.5 / np.sqrt(n_pairs) if n_pairs else np.inf
    is_shown = correlation - 3 * error > _LEAST_AGREEMENT
    are_strokes = starts.are_strokes(sample)
    # Where few pairs leave it open, smooth paths are taken to have a course.
    is_bank = len(classes) > 1
    is_presumed = (
        starts.is_smooth(sample) if is_bank else are_strokes and error < np.inf
    )
    is_presumed &= correlation + 2 * error > _LEAST_AGREEMENT
    has_course = is_shown or is_presumed or codes is None
    is_brief = sample.lengths.mean() < starts.LEAST_STAY * ordered.family.n_states
    if (is_shown and are_strokes) or (has_course and is_brief):
        return False  # which spares words the trial fits

    def needs_all_arcs(samples: list[Sequences]) -> bool:
        trials = [_log_likelihoods(ordered, ergodic, each) for each in samples]
        alike, in_order, in_any_order, penalty = np.sum(trials, axis=0)
        misses_most = in_order - alike < _LEAST_SHARE * (in_any_order - alike)
        return bool(
            in_any_order - penalty > in_order and (misses_most or not has_course)
        )

    samples = [each.thin(_FITTED_FRAMES // len(classes)) for each in classes]
    # States that recur in the opening of a long series settle it at little cost.
    is_long = sample.lengths.max() > _FITTED_FRAMES
    if is_long and needs_all_arcs([openings(x, _OPENING) for x in samples]):
        return True
    return needs_all_arcs(samples)


def _has_states_out_of_order(data: Sequences) -> bool:
    """Tell whether any known state is beyond the reach of a left-to-right chain."""
    if data.states is None:
        return False
    is_known = data.states >= 0
    states, positions = data.states[is_known], data.positions[is_known]
    is_next = np.diff(data.per_frame(data.starts)[is_known]) == 0
    is_wrong = (np.diff(states) < 0) | (np.diff(states) > np.diff(positions))
    return bool((is_wrong & is_next).any() or (states > positions).any())


def _log_likelihoods(
    ordered: HMM[Params], ergodic: HMM[Params], data: Sequences
) -> Array:
    """Return those of states that are alike and of both models, and the BIC's term."""
    rng = np.random.default_rng(0)
    fits = [(model, model.initialise(data, rng)) for model in (ordered, ergodic)]
    in_order, in_any_order = (starts.promise(*fit, data) for fit in fits)
    few, many = (model.n_parameters(params) for model, params in fits)
    labels = rng.integers(ergodic.family.n_states, size=len(data.frames))
    alike = starts.promise(ergodic, ergodic.from_labels(data, labels, rng), data, 0)
    penalty = (many - few) * np.log(max(data.n_frames, 2)) / 2
    return np.append(data.n_frames * np.array([alike, in_order, in_any_order]), penalty)
