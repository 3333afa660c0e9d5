"""What the displays share."""

from __future__ import annotations

from abc import ABCMeta, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from skdiffusion._input.containers import Labelled, as_sequence

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

Drawn: TypeAlias = "tuple[str, str, Sequence[tuple[Artist, str]]]"
Pattern = TypeVar("Pattern")


class Display(metaclass=ABCMeta):
    """Holds the numbers of a picture."""

    def plot(self, *, ax: Axes | None = None) -> Self:
        """Draw the picture.

        Parameters
        ----------
        {ax}

        Returns
        -------
        self
            With ``ax_`` and ``figure_``.
        """
        if ax is None:
            import matplotlib.pyplot as plt

            _, ax = plt.subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        x_label, y_label, entries = self._draw(ax)
        # Names come from the user, and a dollar sign in one is not mathematics.
        ax.set_xlabel(x_label, parse_math=False)
        ax.set_ylabel(y_label, parse_math=False)
        for artist, name in entries:
            artist.set_label(_escaped(name))
        # Set afterwards, a name that starts with an underscore is not dropped.
        legend = ax.legend([artist for artist, _ in entries], ["."] * len(entries))
        for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=name, parse_math=False)
        return self

    @abstractmethod
    def _draw(self, ax: Axes) -> Drawn:
        """Return the axes' labels, and the artists and names of the legend."""


def _escaped(name: str) -> str:
    """Return the label that the user's own ``ax.legend()`` shows as this name."""
    # It would drop an empty one, or one that starts with an underscore.
    start = "\N{ZERO WIDTH SPACE}" if name[:1] in "_" else ""
    return start + name.replace("$", r"\$")


def alone(sequence: ArrayLike) -> list[Labelled]:
    """Return an X that holds one sequence."""
    if isinstance(sequence, list | tuple) and sequence and np.ndim(sequence[0]) > 1:
        raise ValueError("This display takes one sequence, such as X[0].")
    return [as_sequence(sequence)]


def pattern(index: int, patterns: list[Pattern]) -> Pattern:
    """Tell curves apart once the ten usual colours have run out."""
    return patterns[index // 10 % len(patterns)]
