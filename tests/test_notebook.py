"""What a notebook does with a fitted estimator: show it, and complete its names."""

import inspect

import numpy as np
import pytest
from ragged import strokes
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import skdiffusion
from skdiffusion import (
    DiagonalGMMDensity,
    FisherScores,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceLabeler,
    SequenceMixture,
    preprocessing,
)

X, y, _ = strokes(12)
COUNTS = [np.abs(3 * x[:8]).round() for x in X]  # which every estimator takes
HMM = HMMDensity(2, max_iter=2)
ARGUMENTS = {
    "ColumnDensity": [[("all", DiagonalGMMDensity(), [0, 1])]],
    "Framewise": [StandardScaler()],
}
DEFAULTS = [
    kind(*ARGUMENTS.get(name, []))
    for module in (skdiffusion, preprocessing)
    for name, kind in inspect.getmembers(module, inspect.isclass)
    if name in module.__all__
    and issubclass(kind, BaseEstimator)
    and not inspect.isabstract(kind)
]
OTHERS = [
    FisherScores(HMM),
    LikelihoodBankClassifier(HMM),
    SequenceMixture(HMM),
    GridSearchCV(SequenceMixture(), {"n_components": [2]}, cv=2, error_score="raise"),
]


@pytest.mark.parametrize("model", DEFAULTS + OTHERS, ids=lambda m: type(m).__name__)
def test_a_fitted_estimator_shows_and_lists_its_attributes(model):
    if "max_iter" in model.get_params():
        model.set_params(max_iter=2)
    if isinstance(model, SequenceLabeler):
        model.fit([np.vstack(COUNTS)], [np.repeat(y, 8)])
    else:
        model.fit(COUNTS, y)
    shown = model._repr_mimebundle_()
    assert type(model).__name__ in shown["text/plain"]
    assert "<span>Fitted</span>" in shown["text/html"]
    assert {"fit", "n_features_in_"} <= dict(inspect.getmembers(model)).keys()
