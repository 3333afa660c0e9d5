"""The display of what spoke for a classifier's answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from skdiffusion._core.arrays import Array
from skdiffusion._densities.base.density import BaseDensity
from skdiffusion._densities.base.hooks import state_of
from skdiffusion._input.schema import DataSchema
from skdiffusion.plotting._base import Display, Drawn, alone, split_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_HEIGHT = 0.8  # of a feature's band
_SHADE = 1.4  # the colours end this far beyond the evidence, so curves stay visible


@dataclass(kw_only=True, eq=False, repr=False)
class ExplanationDisplay(Display):
    """Each feature of a sequence, on a band coloured by its evidence for a class.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
        The sequence. Each feature is scaled to fill its band.
    evidence : ndarray of shape (n_frames, n_features)
        Red where it speaks for the class, and blue where it speaks against it.
    label : str
        The name of the class.
    feature_names : list of str
        The name of each band.
    """

    frames: Array
    evidence: Array
    label: str
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        sequence: ArrayLike,
        *,
        feature_names: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Explain the prediction for one sequence.

        Parameters
        ----------
        estimator : classifier
            A fitted bank, or a pipeline or search that ends in one. Of a pipeline, the
            picture shows the frames and features that reach the bank.
        sequence : array-like of shape (n_frames, n_features)
            One sequence.
        feature_names : array-like of shape (n_features,), default=None
            None means the names of the columns, or else their positions.
        ax : matplotlib Axes, default=None
            Where to draw. None makes a new figure.

        Returns
        -------
        ExplanationDisplay
        """
        steps, bank = split_steps(estimator)
        X = alone(sequence) if steps is None else steps.transform(alone(sequence))
        if not hasattr(bank, "explain"):
            raise TypeError(f"This needs a bank, got {type(bank).__name__}.")
        (evidence,), n_features = bank.explain(X), bank.n_features_in_
        if feature_names is None:
            feature_names = getattr(bank, "feature_names_in_", range(n_features))
        if np.shape(feature_names) != (n_features,):
            raise ValueError(f"feature_names needs {n_features} names.")
        member = bank.estimators_[0] if bank.front_end_ is None else None
        if isinstance(member, BaseDensity):
            schema = state_of(member).schema
            frames = schema.numbers(schema.cells(X).frames)
        else:
            frames = DataSchema.learn(None, X)[1].frames
        display = cls(
            frames=frames,
            evidence=evidence,
            label=str(bank.predict(X)[0]),
            feature_names=[str(name) for name in np.asarray(feature_names)],
        )
        return display.plot(ax=ax)

    def _draw(self, ax: Axes) -> Drawn:
        limit = _SHADE * (np.abs(self.evidence).max() or 1.0)
        image = ax.imshow(
            self.evidence.T,
            cmap="RdBu_r",
            vmin=-limit,
            vmax=limit,
            aspect="auto",
            interpolation="nearest",
        )
        low, high = np.fmin.reduce(self.frames), np.fmax.reduce(self.frames)
        heights = (self.frames - (low + high) / 2) / np.where(high > low, high - low, 1)
        bands = np.arange(len(self.feature_names))
        # An image's vertical axis points down.
        ax.plot(bands - _CURVE_HEIGHT * heights, color="black", linewidth=1)
        ax.set_yticks(bands, self.feature_names, parse_math=False)
        entries = [  # of empty patches, which only the legend shows
            (ax.fill([], [], color=image.cmap(shade))[0], f"{side} {self.label}")
            for side, shade in (("for", 0.8), ("against", 0.2))
        ]
        return "frame", "", entries
