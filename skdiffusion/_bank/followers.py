"""A bank's causal densities, as they follow one sequence side by side."""

from __future__ import annotations

from copy import copy
from typing import Any, TypeAlias

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.clock.model import Clock
from skdiffusion._core.hmm.model import HMM
from skdiffusion._core.hmm.together import Together
from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.fitted import Handle

States: TypeAlias = Any
"""Plain data: each class's `FilterState` by its code or, of clocks, one for all."""

_LATE_STATES = (0.7, 0.9)  # along a chain or a clock, where a sequence counts as whole


class Followers:
    """Clocks in one space, and HMMs with the same arcs, advance in one call.

    Others, such as members that a user has fitted apart, advance one by one.

    Parameters
    ----------
    handles : dict
        The densities, by the codes of their classes.
    densities : list
        All the members, which are kept as copies that no later fit reaches.
    have_an_end : bool
        Whether their states or points run from the beginning of a sequence to its end.
    """

    def __init__(
        self, handles: dict[int, Handle], densities: list[Any], have_an_end: bool
    ) -> None:
        self.densities = list(map(copy, densities))
        self.handles, self.codes, self.have_an_end = handles, list(handles), have_an_end
        pairs = [(each.model, each.params) for each in handles.values()]
        self._model, self._advance = pairs[0][0], self._one_by_one
        if all(_share_a_space(self._model, model) for model, _ in pairs):
            self._grids = self._model.space.grids([params for _, params in pairs])
            self._advance = self._as_clocks
        elif all(isinstance(model, HMM) for model, _ in pairs):
            self._together = Together(pairs)
            if self._together.share_arcs:
                self._advance = self._as_hmms

    def advance(self, states: States, block: Sequences) -> tuple[States, Array, Array]:
        """Return the new states, and two arrays of shape (n_classes, n_frames).

        They hold each frame's log density, and the chance that the end is near.
        """
        states, scores, places = self._advance(states, block)
        return states, scores, places * self.have_an_end

    def _as_clocks(
        self, states: States, block: Sequences
    ) -> tuple[States, Array, Array]:
        states, scores, readings = self._model.space.run_each(
            self._grids, states, block
        )
        return states, scores, np.interp(readings, _LATE_STATES, (0, 1))

    def _as_hmms(self, states: States, block: Sequences) -> tuple[States, Array, Array]:
        before = [states[code] for code in self.codes] if states else None
        after, scores, log_filtered = self._together.advance(before, block)
        places = (
            _lateness(np.exp(log_filtered))
            if self.have_an_end
            else np.zeros(scores.shape)
        )
        return dict(zip(self.codes, after, strict=True)), scores, places

    def _one_by_one(
        self, states: States, block: Sequences
    ) -> tuple[States, Array, Array]:
        after, results = {}, []
        for code, handle in self.handles.items():
            before = states.get(code) if states else None
            after[code], result = handle.model.advance(handle.params, before, block)
            results.append(result)
        scores = np.array([result["log_density"] for result in results])
        places = np.zeros(scores.shape)
        for own, result in zip(places, results, strict=True):
            if "clock" in result:
                own[:] = np.interp(result["clock"], _LATE_STATES, (0, 1))
            elif "probabilities" in result:
                own[:] = _lateness(result["probabilities"])
        return after, scores, places


def _share_a_space(first: object, second: object) -> bool:
    """Tell whether two models are clocks with the same coordinates and slow units."""
    if not (isinstance(first, Clock) and isinstance(second, Clock)):
        return False
    parts: list[Any] = [
        (*space.course, space.summary.center, space.summary.scale, space.summary.step)
        for space in (first.space, second.space)
    ]
    return all(map(np.array_equal, *parts))


def _lateness(probabilities: Array) -> Array:
    """Return how much of the probability, along the last axis, is on late states."""
    places = np.arange(1, probabilities.shape[-1] + 1) / probabilities.shape[-1]
    return probabilities @ np.interp(places, _LATE_STATES, (0, 1))
