"""The adjusted Rand index of SequenceMixture on the archives, beside k-means."""

import time

import numpy as np
import pandas as pd
from common import (
    chosen,
    folds,
    load,
    print_table,
    take,
)
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from skdiffusion import SequenceMixture


def values(X):
    """Fill the gaps, stretch each sequence to the median length, and flatten it."""
    grid = np.linspace(0, 1, int(np.median([len(x) for x in X])))
    rows = []
    for x in X:
        filled = pd.DataFrame(x).interpolate(limit_direction="both").fillna(0)
        clock = np.linspace(0, 1, len(x))
        rows.append(np.hstack([np.interp(grid, clock, filled[c]) for c in filled]))
    return np.array(rows)


def measure(folder, name, part):
    """Return the index of both methods, and the seconds of ours."""
    data = load(folder, name)
    train, test = next(folds(data))
    rows = {"train": train, "test": test, "both": np.arange(len(data.y))}[part]
    X, y = take(data.X, rows), data.y[rows]
    n_classes, start = len(np.unique(y)), time.process_time()
    ours = SequenceMixture(n_components=n_classes).fit_predict(X)
    seconds = time.process_time() - start
    peer = KMeans(n_classes, n_init=10, random_state=0).fit_predict(values(X))
    return adjusted_rand_score(y, ours), adjusted_rand_score(y, peer), seconds


def rows(folder, part):
    names, results = [path.stem for path in sorted(folder.glob("*.npz"))], []
    if not names:
        raise SystemExit(f"{folder} holds no sets.")
    for name in names:
        results.append(measure(folder, name, part))
        yield name, *np.round(results[-1], 3)
    yield f"mean of {len(names)} sets", *np.mean(results, axis=0).round(3)


def clusters_table(folder, part="test"):
    """--part says which sequences are clustered: train, test or both."""
    chosen([part], ["train", "test", "both"])
    header = ["Set", "SequenceMixture", "k-means", "CPU seconds"]
    print_table(header, rows(folder / "archive", part))
