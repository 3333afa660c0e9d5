"""Accuracy while a sequence arrives."""

import time

import numpy as np
from common import folds, load, parser, print_table, take

from skdiffusion import HMMDensity, LikelihoodBankClassifier

SHARES = (0.25, 0.5, 1.0)


def online_accuracy(bank, X, y):
    """Return the accuracy after each share of the frames, and the time of a frame."""
    hits, start = [], time.process_time()
    for x, label in zip(X, y, strict=True):
        live = bank.online_filter()
        labels = [live.update(frame).label for frame in x]
        hits.append([labels[int(np.ceil(s * len(x))) - 1] == label for s in SHARES])
    seconds = (time.process_time() - start) / sum(map(len, X))
    return [*100 * np.mean(hits, axis=0), 1000 * seconds]


def fit(data, train, *estimator):
    bank = LikelihoodBankClassifier(*estimator, random_state=0)
    return bank.fit(take(data.X, train), data.y[train])


def online_rows(folder, names, n_sequences):
    for name in names:
        data = load(folder, name)
        train, test = next(folds(data))
        test = np.random.default_rng(0).permutation(test)[:n_sequences]
        X, y = take(data.X, test), data.y[test]
        default, hmms = fit(data, train), fit(data, train, HMMDensity(10))
        # These HMMs have no exit, so their filter is `predict` on a beginning.
        beginnings = [[x[: int(np.ceil(s * len(x)))] for x in X] for s in SHARES[:2]]
        others = [hmms.score(part, y) for part in beginnings] + [default.score(X, y)]
        figures = [*online_accuracy(default, X, y), *100 * np.array(others)]
        yield name, *np.round(figures, 1)


if __name__ == "__main__":
    arguments = parser(__doc__)
    digits = ["spoken_digits", "arabic_digits"]
    arguments.add_argument("--online", nargs="*", default=["characters", *digits])
    arguments.add_argument("--sequences", type=int, default=100)
    options = arguments.parse_args()
    ours = ["a quarter", "half", "whole", "ms a frame"]
    print_table(
        ["Accuracy", *ours, "HMMs, a quarter", "HMMs, half", "predict"],
        online_rows(options.data, options.online, options.sequences),
    )
