"""Sparse series: the default bank beside boosting on summaries of each channel.

Both predict death in hospital from two days of intensive care, with the five values
that are known on admission. The table has each test fold's area under the ROC curve.
"""

import time

import numpy as np
import pandas as pd
from common import folds, load, parser, print_table, take
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score

from skdiffusion import LikelihoodBankClassifier

SUMMARIES = ["count", "first", "last", "min", "max", "mean", "std"]


def stays(folder):
    """Return the set. X has a table for each stay, with its static values repeated."""
    data = load(folder, "intensive_care")
    with np.load(folder / "intensive_care.npz") as file:
        data.static = file["static"]
    data.X = [
        pd.DataFrame(np.hstack([frames, np.tile(static, (len(frames), 1))]), times)
        for frames, static, times in zip(data.X, data.static, data.times, strict=True)
    ]
    return data


def bank(data, train, test):
    model = LikelihoodBankClassifier(dt="index", random_state=0)
    model.fit(take(data.X, train), data.y[train])
    return model.predict_proba(take(data.X, test))[:, 1]


def boosting(data, train, test):
    """Slow, shallow trees: the defaults overfit a few thousand noisy labels."""
    table = pd.concat(data.X, keys=range(len(data.X))).iloc[:, : -data.static.shape[1]]
    table = np.hstack([table.groupby(level=0).agg(SUMMARIES), data.static])
    model = HistGradientBoostingClassifier(
        learning_rate=0.03, max_iter=250, max_depth=4, max_features=0.3, random_state=0
    )
    return model.fit(table[train], data.y[train]).predict_proba(table[test])[:, 1]


def row(method, data, chosen):
    areas, losses, start = [], [], time.process_time()
    for train, test in take(list(folds(data)), chosen):
        risk = method(data, train, test)
        areas.append(roc_auc_score(data.y[test], risk))
        losses.append(log_loss(data.y[test], risk))
    seconds = (time.process_time() - start) / len(areas)
    figures = [*areas, np.mean(areas), np.mean(losses)]
    return [method.__name__, *(f"{figure:.4f}" for figure in figures), f"{seconds:.0f}"]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--folds", type=int, nargs="+", default=range(5))
    options = arguments.parse_args()
    data = stays(options.data / "irregular")
    print_table(
        ["Method", *options.folds, "Mean AUC", "Log loss", "CPU seconds a fold"],
        (row(method, data, options.folds) for method in (boosting, bank)),
    )
