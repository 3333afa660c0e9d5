"""Every cell of the table in doc/classifier.md."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import model_selection as selection
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import RFE, SequentialFeatureSelector
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import (
    OneVsOneClassifier,
    OneVsRestClassifier,
    OutputCodeClassifier,
)
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.semi_supervised import SelfTrainingClassifier

from skdiffusion import (
    DiagonalGMMDensity,
    FisherScores,
    HMMDensity,
    LikelihoodBankClassifier,
    SequenceLabeler,
    SequenceMixture,
)
from skdiffusion.preprocessing import SequenceScaler


class NearestMean(ClassifierMixin, BaseEstimator):
    """The cheapest classifier of windows, since a labeler fits many."""

    def fit(self, X, y):
        self.classes_, levels = np.unique(y), np.array([x.mean() for x in X])
        self.means_ = np.array([levels[y == k].mean() for k in self.classes_])
        return self

    def predict(self, X):
        return self.classes_[[abs(self.means_ - x.mean()).argmin() for x in X]]


DENSITY = DiagonalGMMDensity(max_iter=1, random_state=0)
ESTIMATORS = {
    "Bank": LikelihoodBankClassifier(DENSITY),
    "Density": DENSITY,
    "Mixture": SequenceMixture(DENSITY, random_state=0),
    "Labeler": SequenceLabeler(NearestMean()),
    "Fisher": FisherScores(DENSITY),
    "Transformer": SequenceScaler(),
}
CV = selection.KFold(2)
ONE_FOLD = {"cv": selection.PredefinedSplit([0] * 4 + [-1] * 4), "error_score": "raise"}


@cache
def data(form, by_frame=False):
    """Return eight sequences of two classes that lie far apart."""
    rng, y = np.random.default_rng(0), np.arange(8) % 2
    lengths = 6 + np.arange(8) * (form == "ragged")
    X = [rng.normal(9 * k, 1, (n, 2)) for k, n in zip(y, lengths, strict=True)]
    if by_frame:
        y = [np.full(len(x), k) for x, k in zip(X, y, strict=True)]
    return (np.array(X), np.array(y)) if form == "3-D" else (X, y)


FITS = {}


def alone(model, X, y, start=0, stop=8):
    """Fit without any tool, and only once."""
    if (key := (model, id(X), start, stop)) not in FITS:
        FITS[key] = X, clone(model).fit(X[start:stop], y[start:stop])
    return FITS[key][1]


def answers(model, X):
    names = [n for n in ("predict", "score_samples", "transform") if hasattr(model, n)]
    return np.concatenate([np.ravel(each) for each in getattr(model, names[0])(X)])


def same(wrap):
    """The wrapped estimator answers as it does alone."""

    def check(model, X, y):
        wrapped = wrap(clone(model)).fit(X, y)
        assert_array_equal(answers(wrapped, X), answers(alone(model, X, y), X))

    return check


def search(kind, **options):
    return same(lambda model: kind(model, {"n_jobs": [1]}, **ONE_FOLD, **options))


def scores(tool, part, **options):
    def check(model, X, y):
        got = tool(model, X, y, **ONE_FOLD, **options)[part]
        assert got.item() == pytest.approx(alone(model, X, y, 4).score(X[:4], y[:4]))

    return check


def cross_val_predict(model, X, y):
    got = selection.cross_val_predict(model, X, y, cv=CV)
    assert_array_equal(got[:4], alone(model, X, y, 4).predict(X[:4]))
    assert_array_equal(got[4:], alone(model, X, y, 0, 4).predict(X[4:]))


def frozen(model, X, y):
    expected = answers(alone(model, X, y), X)
    kept = FrozenEstimator(alone(model, X, y)).fit(X[:2], y[:2])
    assert_array_equal(answers(kept, X), expected)


def union(model, X, y):
    both = make_union(clone(model), clone(model)).fit_transform(X)
    for twice, once in zip(both, alone(model, X, y).transform(X), strict=True):
        assert_array_equal(twice, np.concatenate([once, once], axis=-1))


def columns(model, X, y):
    table = pd.DataFrame({"signal": list(X), "age": np.arange(8.0)})
    join = make_column_transformer((model, "signal"), remainder="passthrough")
    got = join.fit_transform(table)
    assert_array_equal(got[:, :-1], alone(model, X, y).transform(X))
    assert_array_equal(got[:, -1], table["age"])


def several(kind):
    def check(model, X, y):
        targets = np.column_stack([y, 1 - y])
        assert_array_equal(kind(model).fit(X, targets).predict(X), targets)

    return check


def selects(kind, **options):
    def check(model, X, y):
        selector = kind(model, n_features_to_select=1, **options).fit(X, y)
        assert selector.transform(X).shape == (8, 1)

    return check


def importance(model, X, y):
    fitted = alone(model, X, y)
    found = permutation_importance(fitted, X, y, n_repeats=1)
    assert len(found.importances) == fitted.n_features_in_


TOOLS = {
    "Pipeline": same(lambda m: make_pipeline("passthrough", m)),
    "FrozenEstimator": frozen,
    "GridSearchCV": search(selection.GridSearchCV),
    "RandomizedSearchCV": search(selection.RandomizedSearchCV, n_iter=1),
    "HalvingGridSearchCV": search(selection.HalvingGridSearchCV),
    "HalvingRandomSearchCV": search(
        selection.HalvingRandomSearchCV, n_candidates=1, min_resources=8
    ),
    "cross_val_score": scores(selection.cross_val_score, 0),
    "learning_curve": scores(selection.learning_curve, 2, train_sizes=[4]),
    "validation_curve": scores(
        selection.validation_curve, 1, param_name="n_jobs", param_range=[1]
    ),
    "cross_val_predict": cross_val_predict,
    "FeatureUnion": union,
    "ColumnTransformer": columns,
    "CalibratedClassifierCV": same(lambda m: CalibratedClassifierCV(m, cv=CV)),
    "FixedThresholdClassifier": same(selection.FixedThresholdClassifier),
    "TunedThresholdClassifierCV": same(
        lambda m: selection.TunedThresholdClassifierCV(m, cv=CV, thresholds=[0.4, 0.6])
    ),
    "VotingClassifier": same(lambda m: VotingClassifier([("a", m)], voting="soft")),
    "StackingClassifier": same(lambda m: StackingClassifier([("a", m)], cv=CV)),
    "OneVsRestClassifier": same(OneVsRestClassifier),
    "OutputCodeClassifier": same(lambda m: OutputCodeClassifier(m, random_state=1)),
    "MultiOutputClassifier": several(MultiOutputClassifier),
    "AdaBoostClassifier": same(lambda m: AdaBoostClassifier(m, n_estimators=2)),
    "BaggingClassifier": same(lambda m: BaggingClassifier(m, 2, random_state=0)),
    "OneVsOneClassifier": same(OneVsOneClassifier),
    "SelfTrainingClassifier": same(SelfTrainingClassifier),
    "ClassifierChain": several(ClassifierChain),
    "RFE": selects(RFE),
    "SequentialFeatureSelector": selects(SequentialFeatureSelector, cv=CV),
    "permutation_importance": importance,
}


def cells():
    page = (Path(__file__).parents[1] / "doc" / "classifier.md").read_text()
    page = page.split("## scikit-learn's tools")[1]
    head, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in re.findall(r"^\|.*", page, re.M)
    )
    for tools, *verdicts in rows:
        for tool in re.findall(r"`(\w+)`", tools):
            for column, verdict in zip(head[1:], verdicts, strict=True):
                if verdict:
                    yield tool, column, verdict


CELLS = list(cells())
FORMS_THAT_WORK = {"yes": ["ragged", "3-D"], "3-D": ["3-D"], "no": []}


def test_the_table_has_every_tool_and_estimator():
    tools, estimators, _ = map(set, zip(*CELLS, strict=True))
    assert (tools, estimators) == (set(TOOLS), set(ESTIMATORS))


@pytest.mark.parametrize(("tool", "column", "verdict"), CELLS)
def test_cell(tool, column, verdict):
    for form in "ragged", "3-D":
        arguments = ESTIMATORS[column], *data(form, column == "Labeler")
        if form in FORMS_THAT_WORK[verdict]:
            TOOLS[tool](*arguments)
        else:
            with pytest.raises(
                ValueError, match=r"with a sequence|dim|2D|side by side"
            ):
                TOOLS[tool](*arguments)


@pytest.mark.filterwarnings("ignore:y contains no unlabeled")
@pytest.mark.parametrize(
    "tool", [tool for tool, *cell in CELLS if cell in (["Bank", "no"], ["Bank", "3-D"])]
)
def test_the_way_round(tool):
    X, y = data("ragged")
    table = alone(ESTIMATORS["Fisher"], X, y).transform(X)
    TOOLS[tool](LogisticRegression(C=100), table, y)


def test_frames_that_a_tool_has_turned_into_features_get_a_warning():
    X, y = data("3-D")
    bank = LikelihoodBankClassifier(HMMDensity(1, max_iter=1))
    with pytest.warns(UserWarning, match=r"plain table.*\(n_frames, 1\)"):
        OneVsOneClassifier(bank).fit(list(X[:, :, 0]), y)
