"""Frames that are symbols."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from skdiffusion._core.emissions.categorical import Categoricals
from skdiffusion._core.model import Attributes
from skdiffusion._core.numerics.tables import Table
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.docstrings import with_training_docs
from skdiffusion._densities.base.emission import FrameBlueprint
from skdiffusion._input.arguments import check_integer, check_probabilities


@with_training_docs
@dataclass(repr=False, eq=False)
class CategoricalDensity(BaseDensity):
    """Independent frames of symbols, coded 0, 1, 2 and so on.

    Several columns are independent of each other, and share the size of the alphabet.

    Parameters
    ----------
    n_categories : int, default=None
        The size of the alphabet; a code outside it is an error. None means the codes
        up to the largest in training, and one more category that stands for all
        larger ones.
    probabilities_init : array-like of shape ([n_features,] n_categories), default=None
        Start values. They fix the alphabet, and their zeros stay zero.
    frozen : collection of {"probabilities"}, default=()
        Whether the probabilities keep their start values.
    alpha : float, default=None
        The count that a Dirichlet prior adds to each category. None means an
        enclosing HMM's value, or 0.1.
    solver : {"em", "viterbi", "gradient"}, default="em"
        The first two both count.
    {training_parameters}

    Attributes
    ----------
    probabilities_ : ndarray of shape (n_features, n_categories)
        Each row sums to one.
    {training_attributes}

    Examples
    --------
    >>> from skdiffusion import CategoricalDensity
    >>> X = [[[0], [1], [1]], [[1]]]
    >>> CategoricalDensity(2, alpha=0).fit(X).probabilities_
    array([[0.25, 0.75]])
    """

    n_categories: int | None = None
    _: KW_ONLY
    probabilities_init: ArrayLike | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.positive_only = True
        return tags

    def _blueprint(self) -> _Blueprint:
        return _Blueprint(self)


class _Blueprint(FrameBlueprint[CategoricalDensity]):
    """Sizes the alphabet, and checks the codes."""

    @property
    def _fixed_size(self) -> int | None:
        if (
            self.density.n_categories is None
            and self.density.probabilities_init is not None
        ):
            return np.atleast_1d(self.density.probabilities_init).shape[-1]
        return self.density.n_categories

    def check_arguments(self) -> None:
        if self.density.n_categories is not None:
            check_integer(self.density.n_categories, "n_categories", minimum=1)

    def check_frames(self, data: Sequences, *, training: bool) -> None:
        list(data.map(self._check_codes))

    def _check_codes(self, data: Sequences) -> None:
        codes, size = data.frames, self._fixed_size or np.inf
        for wrong, problem in (
            (codes < 0, "Negative values in data"),
            (codes > np.floor(codes), "Fractional values in data"),
            (codes >= size, f"Codes beyond the {size} categories"),
        ):
            if wrong.any():
                sequence = data.id_of_frame(int(wrong.any(axis=1).argmax()))
                raise ValueError(
                    f"{problem}: sequence {sequence} holds {codes[wrong][0]:g}. Code "
                    "the symbols as 0, 1, 2 and so on, and a missing one as NaN."
                )

    def family(self, summary: Summary, n_states: int, alpha: float) -> Categoricals:
        shape = len(summary.scale), self._n_symbols(summary)
        require_memory(
            8.0 * n_states * shape[0] * shape[1], f"An alphabet of {shape[1]} symbols"
        )
        allowed, given = np.ones((n_states, *shape), dtype=bool), None
        if self.density.probabilities_init is not None:
            given = check_probabilities(
                self.density.probabilities_init, "probabilities_init", shape
            )
            allowed &= given > 0
        table = Table(allowed, alpha, bool(self.frozen(("probabilities",))))
        return Categoricals(table, self._fixed_size is None, given)

    def load_state(self) -> Attributes:
        shape = self.density.n_features_in_, self._n_symbols(self.state.summary)
        table = super().load_state()["probabilities"]
        return {"probabilities": check_probabilities(table, "probabilities_", shape)}

    def _n_symbols(self, summary: Summary) -> int:
        return self._fixed_size or int(summary.maxima.max()) + 2

    @property
    def has_scale(self) -> bool:
        return False
