"""Time the default classifier on two cores, and its Fisher scores against MiniRocket.

BLAS must have one thread. Both transformers have their defaults, and one core.
"""

from functools import partial

import numpy as np
from aeon.transformations.collection.convolution_based import MiniRocket
from common import best_times, folds, load, parser, print_table, take

from skdiffusion import FisherScores, LikelihoodBankClassifier

MOST = 1000  # sequences of a set
CLASSIFIED = "arabic_digits", "pen_digits", "shoulder_exercises", "archive/CricketX"
TRANSFORMED = "ItalyPowerDemand SwedishLeaf Haptics UWaveGestureLibrary LSST NATOPS"


def spaced(rows):
    return rows[:: -(-len(rows) // MOST)]


def two_cores(folder, name):
    data = load(folder, name)
    train, test = map(spaced, next(folds(data)))
    X, y, new = take(data.X, train), data.y[train], take(data.X, test)
    banks = [LikelihoodBankClassifier(n_jobs=n_jobs) for n_jobs in (1, 2)]
    fits = best_times(*(partial(bank.fit, X, y) for bank in banks), repeats=2)
    predictions = [partial(bank.predict_proba, new) for bank in banks]
    np.testing.assert_array_equal(*(predict() for predict in predictions))
    cells = [name.split("/")[-1], len(X)]
    for one, two in fits, best_times(*predictions, repeats=3):
        cells += [f"{one:.2f} s", f"{one / two:.2f}"]
    return cells


def against_minirocket(folder, name):
    X = np.array(spaced(load(folder / "archive", name).X))
    channels = X.swapaxes(1, 2).copy()
    ours, theirs = FisherScores().fit(X), MiniRocket(random_state=0).fit(channels)
    times = best_times(
        partial(ours.transform, X), partial(theirs.transform, channels), repeats=2
    )
    return [
        name,
        " x ".join(map(str, X.shape)),
        f"{len(ours.get_feature_names_out()):,}",
        *(f"{1000 * seconds:.0f} ms" for seconds in times),
        f"{times[1] / times[0]:.1f}",
    ]


def main():
    folder = parser(__doc__).parse_args().data
    print_table(
        ("Set", "Sequences", "`fit`", "Gain of two cores", "`predict_proba`", "Gain"),
        (two_cores(folder, name) for name in CLASSIFIED),
    )
    print_table(
        ("Set", "Shape", "Scores", "`FisherScores`", "MiniRocket", "Times as fast"),
        (against_minirocket(folder, name) for name in TRANSFORMED.split()),
    )


if __name__ == "__main__":
    main()
