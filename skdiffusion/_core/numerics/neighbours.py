"""A kernel classifier that corrects a simpler one, and chooses its own columns.

Example ``j`` has the class ``y[j]``, the weight ``w[j]``, and the class probabilities
``p[j]`` under the simpler model. Near a point ``x``, class ``c`` is

    ratio[c] = (sum_j k(x, j) w[j] [y[j] = c] + a) / (sum_j k(x, j) w[j] p[j, c] + a)

times as common as that model expects, where ``a`` is a pseudo-count. The kernel ``k``
is Gaussian in a few columns, each with its own width. Columns are added while the
likelihood of held-out examples rises by more than chance, so usually none is.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from itertools import combinations, starmap
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_softmax

from skdiffusion._core.arrays import Array

_WIDTHS = (0.25, 0.08, 0.025, 0.002)  # from a trend to the single codes of a category
_PSEUDO_COUNTS = (0.3, 3.0, 1.0, 0.1, 0.01, 0.001)  # the first serves the search
_LEAST_COUNT = 0.05  # over the number of examples; few cannot prove a class impossible
_SIGNIFICANCE = 2.0  # nats, beside the logarithm of the number of candidates
# Of a class's mean loss. In noisy labels, a lesser gain only mends the calibration of
# the other models, and does not hold on new data.
_WORTH = 0.2
_MOST_STEPS = 4  # of the search; in more columns, no example has neighbours
_MOST_PAIRED = 16  # columns; pairs grow as their square
_UNKNOWN = 2.0  # the distance, in widths, between a known value and NaN
_FURTHEST = 6.0  # widths; a smaller kernel would underflow in products, which is slow
_DIGITS = 3  # of a likelihood; rounding must not choose between equal columns
_CHUNK_ROWS = 1000

Widths = dict[int, float]


class Examples(NamedTuple):
    """Labelled points. Those of one block are held out together."""

    points: Array
    codes: Array
    weights: Array
    blocks: Array


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The settings of the kernel.

    Attributes
    ----------
    columns, widths : ndarray of shape (n_chosen,)
        A column's values are spread over the unit interval by `_places`.
    """

    columns: Array
    widths: Array
    pseudo_count: float

    @classmethod
    def learn(
        cls,
        examples: Examples,
        logits: Array,
        others: Array,
        columns: Array,
        paired: Array,
    ) -> Self:
        """Choose the columns and their widths.

        Parameters
        ----------
        examples : Examples
        logits, others : ndarray of shape (n_examples, n_classes)
            Those of the simpler model, and the evidence that other models add to them.
            A column that only repeats that evidence is of no use.
        columns, paired : ndarray of int
            The candidates, and those of which two may say what neither says alone.
        """
        points, counts = examples.points, _counts(examples, logits)
        is_apart = examples.blocks[:, None] != examples.blocks

        @cache
        def places(column: int) -> Array:
            return _places(points[:, column], examples, column).astype(np.float32)

        @lru_cache(2 * _MOST_STEPS)
        def factor(column: int, width: float) -> Array:
            return _kernel(places(column), places(column), width)

        def likelihood(
            widths: Widths, pseudo_count: float = _PSEUDO_COUNTS[0]
        ) -> float:
            kernel = reduce(np.multiply, starmap(factor, widths.items()), is_apart)
            ratios = _log_ratios(kernel, counts, pseudo_count) if widths else 0.0
            log_proba = log_softmax(logits + others + ratios, axis=1)
            own = log_proba[np.arange(len(points)), examples.codes]
            return round(float(examples.weights @ own), _DIGITS)

        n_values = {i: len(np.unique(points[:, i])) for i in columns.tolist()}
        # Flags and codes come first, which are the likeliest to interact.
        varying = sorted(
            (i for i in n_values if n_values[i] > 1), key=n_values.__getitem__
        )
        pairs = list(
            combinations([i for i in varying if i in paired][:_MOST_PAIRED], 2)
        )
        stages = (
            [{i: width} for i in varying for width in _WIDTHS],
            [dict.fromkeys(pair, width) for pair in pairs for width in _WIDTHS[:2]],
        )

        def improvements(widths: Widths) -> Iterator[Widths]:
            for moves in filter(None, stages):
                best = max((widths | move for move in moves), key=likelihood)
                worth = -_WORTH * likelihood(widths) / logits.shape[1]
                price = max(_SIGNIFICANCE + np.log(len(moves)), worth)
                is_larger = len(best) > len(widths)
                if likelihood(best) > likelihood(widths) + price * is_larger:
                    yield best

        widths: Widths = {}
        for _ in range(_MOST_STEPS):
            if (better := next(improvements(widths), None)) is None:
                break
            widths = better
        allowed = [a for a in _PSEUDO_COUNTS if a * len(points) >= _LEAST_COUNT]
        pseudo_count = max(allowed, key=partial(likelihood, widths))
        return cls(np.array([*widths], int), np.array([*widths.values()]), pseudo_count)

    def log_ratios(
        self, examples: Examples, logits: Array, points: Array, blocks: Array
    ) -> Array:
        """Return the log ratio of each class at some points, without their `blocks`."""
        counts, result = _counts(examples, logits), []
        for rows in np.array_split(range(len(points)), -(-len(points) // _CHUNK_ROWS)):
            kernel = 1.0 * (blocks[rows, None] != examples.blocks)
            for i, width in zip(self.columns, self.widths, strict=True):
                known = _places(examples.points[:, i], examples, i)
                kernel *= _kernel(_places(points[rows, i], examples, i), known, width)
            result.append(_log_ratios(kernel, counts, self.pseudo_count))
        return np.vstack(result)


def _counts(examples: Examples, logits: Array) -> Array:
    """Return each example's observed counts of the classes, and its expected ones."""
    observed = examples.codes[:, None] == np.arange(logits.shape[1])
    expected = np.exp(log_softmax(logits, axis=1))
    return examples.weights[:, None] * np.hstack([observed, expected])


def _log_ratios(kernel: Array, counts: Array, pseudo_count: float) -> Array:
    sums = kernel @ counts.astype(kernel.dtype)
    observed, expected = np.hsplit(np.log(sums + pseudo_count), 2)
    return np.asarray(observed - expected)


def _places(values: Array, examples: Examples, column: int) -> Array:
    """Map values to the mean of their rank and their place in the examples' range.

    Ranks part values that an outlier would squeeze together, and places keep the gaps.
    """
    known = ~np.isnan(examples.points[:, column])
    levels, which = np.unique(examples.points[known, column], return_inverse=True)
    shares = np.bincount(which, examples.weights[known]) / examples.weights[known].sum()
    ranks = np.cumsum(shares) - shares / 2
    places = (levels - levels[0]) / (np.ptp(levels) or 1.0)
    return np.where(
        np.isnan(values), np.nan, np.interp(values, levels, (ranks + places) / 2)
    )


def _kernel(first: Array, second: Array, width: float) -> Array:
    """Return the Gaussian kernel between two sets of places in one column."""
    distances = np.abs(first[:, None] / width - second / width)
    if np.isnan(first).any() or np.isnan(second).any():
        is_one_known = np.isnan(first)[:, None] != np.isnan(second)
        distances = np.where(is_one_known, _UNKNOWN, np.nan_to_num(distances))
    return np.exp(-0.5 * np.minimum(distances, _FURTHEST) ** 2)
