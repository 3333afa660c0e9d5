"""Pictures of fitted models, in the manner of scikit-learn's displays.

Make one with ``from_estimator``. It keeps the numbers that it shows, so ``plot`` can
draw them again, and its ``ax_`` and ``figure_`` are there to be adjusted. These need
matplotlib.
"""

from skdiffusion import _exports
from skdiffusion.plotting._classifiers import (
    AnomalyDisplay,
    EvidenceDisplay,
    ExplanationDisplay,
    SegmentDisplay,
)
from skdiffusion.plotting._densities import (
    ClockDisplay,
    ForecastDisplay,
    HistoryDisplay,
    ResidualDisplay,
    SampleDisplay,
    StateDisplay,
)

__all__ = [
    "AnomalyDisplay",
    "ClockDisplay",
    "EvidenceDisplay",
    "ExplanationDisplay",
    "ForecastDisplay",
    "HistoryDisplay",
    "ResidualDisplay",
    "SampleDisplay",
    "SegmentDisplay",
    "StateDisplay",
]

_exports.publish(globals())
