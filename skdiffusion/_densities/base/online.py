"""Filtering a sequence while it arrives."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Bunch

from skdiffusion._core.sequences import Sequences
from skdiffusion._densities.base.blueprint import blueprint_of
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.symbols import in_symbols
from skdiffusion._input.online import check_frame, check_time, frame_cells


class OnlineFilter:
    """The running filter of one sequence, at a constant cost a frame.

    It is made by the ``online_filter`` method of a fitted HMM or network, and gives
    the same results as that model's ``filter``.

    Parameters
    ----------
    estimator : HMMDensity or DiffusionNetworkDensity
        The fitted model. A later fit of it does not reach the filter.

    Attributes
    ----------
    n_frames : int
        The number of frames so far.
    log_likelihood : float
        Their log density. If an HMM has an exit state, it is that of a sequence which
        *starts* with these frames, while ``score_samples`` also has it end there. For
        that score, add ``np.log(latest.probabilities @ hmm.exitprob_)``, where
        ``latest`` is what the last `update` returned.
    """

    def __init__(self, estimator: BaseDensity) -> None:
        self._estimator = copy.deepcopy(blueprint_of(estimator).portable().density)
        self._state: object = None
        self._origin: object = None
        self._clock = -np.inf
        self.n_frames = 0
        self.log_likelihood = 0.0

    def update(self, frame: ArrayLike, *, time: object = None) -> Bunch:
        """Take in the next frame.

        Parameters
        ----------
        frame : array-like of shape (n_features,)
            With NaN, or a mask, where an entry is missing.
        time : number, datetime or timedelta, default=None
            Its time. Needed if, and only if, the model has ``dt="index"``, or was
            fitted on unevenly spaced dates.

        Returns
        -------
        Bunch
            One row of what ``filter`` returns, and the frame's ``log_density`` given
            those before it.
        """
        origin = time if self.n_frames == 0 else self._origin
        handle = self._handle
        schema, timed = handle.state.schema, handle.blueprint.is_timed
        clock = check_time(schema, time, origin, self._clock, timed=timed)
        row = check_frame(schema, frame)
        data = Sequences.from_lengths(row, [1], np.array([clock]))
        self._state, result = handle.model.advance(
            handle.params, self._state, handle.separate(data)
        )
        self._origin, self._clock = origin, clock
        self.n_frames += 1
        self.log_likelihood += float(result["log_density"])
        given = frame_cells(frame, schema) if schema.alphabets else row
        return Bunch(**in_symbols(handle, result, given[0]))

    def __getstate__(self) -> dict[str, object]:
        # The estimator carries the format number, and gives the model again.
        return {k: value for k, value in vars(self).items() if k != "_handle"}

    @cached_property
    def _handle(self) -> Fitted[Any, Any]:
        return fitted(self._estimator)
