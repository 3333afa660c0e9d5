"""Hidden Markov models over any emission."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdiffusion._core.arrays import Array
from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.topology import (
    stationary,
)
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.docstrings import with_training_docs
from skdiffusion._densities.base.emission import inherit_tags
from skdiffusion._densities.base.fitted import Fitted, fitted
from skdiffusion._densities.base.temporal import TemporalDensity, blank_sample
from skdiffusion._densities.hmm.blueprint import HMMBlueprint
from skdiffusion._input.arguments import (
    Seed,
)
from skdiffusion._input.forms import SequencesLike


@with_training_docs
@dataclass(repr=False, eq=False)
class HMMDensity(TemporalDensity):
    """A hidden Markov model whose states emit frames from any density.

    Parameters
    ----------
    n_states : int, default=None
        The number of emitting states. None means as many as a `topology` matrix, an
        `emission` list or the start values have, and otherwise 5.
    emission : density or list of densities, default=None
        What every state emits, or what each one does: a density of independent frames,
        such as a mixture, or a `DiffusionNetworkDensity` without hidden units. None
        means one diagonal Gaussian. The HMM runs the training, so an emission's own
        `solver`, `max_iter` and seed have no effect, and a fitted one is fitted anew;
        to keep its values, assign it to `emissions_` after `fit`.
    topology : {"auto", "left-to-right", "ergodic"} or array-like of shape (n_states, \
n_states), default="auto"
        "left-to-right" stays or moves to the next state, and "ergodic" allows every
        arc. "auto" is ergodic where states recur, as regimes do, and left to right for
        words, strokes and a series with change points; see `topology_`. A boolean
        matrix says which arcs exist; one of numbers holds start values for
        `transmat_`, which are otherwise counted in the first segmentation. Zeros stay
        zero, and the matrix may be sparse.
    startprob_init : "stationary" or array-like of shape (n_states,), default=None
        Start values; zeros stay zero. None enters a chain without backward arcs at the
        states that no other leads to, and any other chain anywhere. With "stationary"
        the start is no parameter, but the `stationary_distribution` that follows from
        `transmat_`; every state must then be able to reach every other.
    exitprob_init : "last", float or array-like of shape (n_states,), default=None
        Gives the chain an exit state, and so a distribution of lengths. The values
        start each state's probability of leaving, and zeros stay zero; "last" lets
        only the last state leave. With None, a sequence may end in any state.
    min_duration : int or array-like of shape (n_states,), default=1
        The fewest frames for which a state lasts; only then do `transmat_` and
        `exitprob_` apply. A sequence without an exit may end before its last state has
        lasted so long, and one with a stationary start may begin in the middle of it.
    init : {"auto", "linear", "kmeans", "random"}, default="auto"
        How frames are first assigned to states: by equal slices of time, or by
        clustering. For a chain without backward arcs, "auto" is the most promising of
        "linear" and of the change points of long sequences; for any other, of "kmeans"
        and of clusters by the local level, variance and correlation. "random" takes
        slices of random lengths for the one, and clusters around random frames for
        the other. All starts after the first of `n_init` are random.
    state_column : int or str, default=None
        A column of X with the known state of each frame, and NaN or -1 where it is
        unknown. Scores are then joint densities of the frames and those states. An
        emission's `input_columns` are counted without this column. After `fit`, an X
        that lacks it is read as if it were all NaN.
    tied : str or collection of str, default=()
        The parameters of `emission` that all states share, named as in its `frozen`.
        Each of `emissions_` holds a copy. A list of emissions cannot be tied.
    frozen : collection of {"startprob", "transmat", "exitprob"}, default=()
        The tables that keep their start values. Emissions have their own `frozen`.
    alpha : float, default=None
        The count that a Dirichlet prior adds to each allowed arc, and the `alpha` of
        emissions that set none. None means 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        "em" is Baum-Welch. "viterbi" gives the best path all the credit, and its
        `history_` is of that path's score.
    {training_parameters}

    Attributes
    ----------
    topology_ : str or array-like of shape (n_states, n_states)
        `topology`, with "auto" replaced by what it chose.
    startprob_ : ndarray of shape (n_states,)
        The probability of each first state.
    transmat_ : ndarray of shape (n_states, n_states)
        The probability of the next state, given that the sequence goes on.
    exitprob_ : ndarray of shape (n_states,) or None
        The probability that the sequence ends after a frame in each state.
    emissions_ : list of densities
        The fitted density of each state.
    categories_ : list of ndarray
        The symbols of each column, sorted; only if the states emit symbols.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import HMMDensity
    >>> X = [[[0.1], [0.0], [5.1]], [[0.2], [4.9], [5.0], [5.2]]]
    >>> HMMDensity(2).fit(X).decode(X)
    [array([0, 0, 1]), array([0, 1, 1, 1])]
    """

    n_states: int | None = None
    _: KW_ONLY
    emission: BaseDensity | Sequence[BaseDensity] | None = None
    topology: str | ArrayLike = "auto"
    startprob_init: str | ArrayLike | None = None
    exitprob_init: str | ArrayLike | None = None
    init: str = "auto"
    state_column: int | str | None = None
    min_duration: int | ArrayLike = 1
    tied: str | Collection[str] = ()

    @property
    def topology_(self) -> str | ArrayLike:
        """`topology`, with "auto" replaced by what it chose."""
        return cast("str | ArrayLike", self._fitted_blueprint().topology)

    @property
    def categories_(self) -> list[Array]:
        """The symbols of each column, sorted, if the states emit symbols."""
        check_is_fitted(self)
        return list(self.emissions_[0].categories_)

    def decode(self, X: SequencesLike) -> list[Array]:
        """Find the likeliest path of states.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        list of ndarray of shape (n_frames,)
            The state of each frame.
        """
        handle = fitted(self)
        data = handle.read(X)
        return data.split(np.concatenate(handle.map(handle.model.decode, data)))

    def score_viterbi(self, X: SequencesLike) -> Array:
        """Return the log density of each sequence jointly with its likeliest path.

        Parameters
        ----------
        X : list of array-like of shape (n_frames, n_features)
            The sequences.

        Returns
        -------
        ndarray of shape (n_sequences,)
            Never above `score_samples`.
        """
        handle = fitted(self)
        return np.concatenate(handle.map(handle.model.score_viterbi, handle.read(X)))

    def sample(
        self,
        n_samples: int = 1,
        *,
        n_frames: ArrayLike | None = None,
        times: ArrayLike | None = None,
        inputs: ArrayLike | None = None,
        return_states: bool = False,
        random_state: Seed = None,
    ) -> Any:
        """Draw sequences.

        Parameters
        ----------
        n_samples : int, default=1
            The number of sequences.
        n_frames : int or array-like of shape (n_samples,), default=None
            Their lengths. None lets the exit state decide or, without one, means the
            mean length of the training sequences.
        times : array-like of shape (n_frames,), default=None
            The frames' times, for emissions that are diffusions.
        inputs : array-like of shape ([n_samples,] n_frames, n_columns), default=None
            The values of their `input_columns`.
        return_states : bool, default=False
            Whether to return the states too.
        random_state : int, RandomState instance or None, default=None
            Fixes the draw. None means the estimator's own `random_state`.

        Returns
        -------
        X : list of ndarray of shape (n_frames, n_features)
            The sequences, with all the columns that `fit` saw.
        states : list of ndarray of shape (n_frames,)
            Only with `return_states`.
        """
        handle: Fitted[HMM, HMMParams] = fitted(self)
        handle.lengths(n_samples, n_frames)
        model, params, columns = handle.model, handle.params, handle.columns
        rng = handle.rng(random_state)
        if n_frames is None and times is None and self.exitprob_ is not None:
            n_frames = model.sample_lengths(params, n_samples, rng)
        blank = blank_sample(handle, n_samples, n_frames, times, inputs)
        frames, states = model.sample_with_states(params, columns.separate(blank), rng)
        blank.frames[:, columns.features] = frames
        if columns.state is not None:
            blank.frames[:, columns.state] = states
        X = blank.split(handle.state.schema.decode(blank.frames))
        return (X, blank.split(states)) if return_states else X

    def stationary_distribution(self) -> Array:
        """Return the long-run share of time in each state, if the chain never exits.

        Returns
        -------
        ndarray of shape (n_states,)
            Where `transmat_` has several such distributions, the one that is reached
            from `startprob_`. The frames of a `min_duration` count.
        """
        blueprint = self._fitted_blueprint()
        return stationary(
            blueprint.start(), np.asarray(self.transmat_), blueprint.durations
        )

    def transition_table(self, *, decimals: int = 3) -> str:
        """Write the probabilities of all arcs as a table, entry and exit included.

        Parameters
        ----------
        decimals : int, default=3
            The number of digits after the point.

        Returns
        -------
        str
            One row for each source, which sums to one. A dot marks an absent arc.
        """
        start = self._fitted_blueprint().start()
        names = [str(state) for state in range(len(start))]
        table, targets = np.vstack([start, self.transmat_]), names
        if self.exitprob_ is not None:
            leave = np.append(0.0, self.exitprob_)[:, None]
            table, targets = np.hstack([table * (1 - leave), leave]), [*names, "exit"]
        rows = [["", *targets]] + [
            [name, *(f"{value:.{decimals}f}" if value else "." for value in row)]
            for name, row in zip(["entry", *names], table, strict=True)
        ]
        width = max(len(cell) for row in rows for cell in row)
        return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in rows)

    def __sklearn_tags__(self) -> Tags:
        return inherit_tags(super().__sklearn_tags__(), self._blueprint().templates)

    def _fitted_blueprint(self) -> HMMBlueprint:
        return cast(HMMBlueprint, fitted(self).blueprint)

    def _blueprint(self) -> HMMBlueprint:
        return HMMBlueprint(self)
