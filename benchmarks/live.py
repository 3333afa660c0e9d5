"""Accuracy while a sequence arrives, and what the default bank's companions cost."""

import pickle
import time

import numpy as np
from common import folds, load, parser, print_table, take

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion._bank.live.companions import Companions

SHARES = (0.25, 0.5, 1.0)
SETS = ["characters", "japanese_vowels", "pen_digits", "spoken_digits", "unistrokes"]


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def online_accuracy(bank, X, y):
    """Return the accuracy after each share of the frames."""
    hits = []
    for x, label in zip(X, y, strict=True):
        live = bank.online_filter()
        labels = [live.update(frame).label for frame in x]
        hits.append([labels[int(np.ceil(s * len(x))) - 1] == label for s in SHARES])
    return np.mean(hits, axis=0)


def costs(X, y):
    """Return the default bank, and its companions' share of its time, and their MB."""
    LikelihoodBankClassifier().fit(X[::10], y[::10])  # loads the compiled code
    bank, seconds = timed(LikelihoodBankClassifier(random_state=0).fit, X, y)
    codes = np.searchsorted(bank.classes_, y)
    learned, part = timed(
        Companions.learn, bank._ensemble.members, bank._read(X), codes
    )
    return bank, f"{part / seconds:.0%}", f"{len(pickle.dumps(learned)) / 1e6:.1f}"


def rows(folder, names, n_sequences):
    for name in names:
        data = load(folder, name)
        train, test = next(folds(data))
        test = np.random.default_rng(0).permutation(test)[:n_sequences]
        X, y = take(data.X, test), data.y[test]
        known = take(data.X, train), data.y[train]
        default, share, size = costs(*known)
        hmms = LikelihoodBankClassifier(HMMDensity(10), random_state=0).fit(*known)
        # These HMMs have no exit, so their filter is `predict` on a beginning.
        beginnings = [[x[: int(np.ceil(s * len(x)))] for x in X] for s in SHARES[:2]]
        others = [hmms.score(part, y) for part in beginnings] + [default.score(X, y)]
        ours, seconds = timed(online_accuracy, default, X, y)
        pairs = [f"{100 * a:.0f} ({100 * b:.0f})" for a, b in np.c_[ours, others]]
        yield name, *pairs, f"{1000 * seconds / sum(map(len, X)):.1f}", share, size


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="*", default=SETS)
    arguments.add_argument("--sequences", type=int, default=100)
    options = arguments.parse_args()
    accuracies = ["a quarter (HMMs)", "half (HMMs)", "whole (`predict`)"]
    print_table(
        ["Set", *accuracies, "ms a frame", "share of the fit", "MB"],
        rows(options.data, options.sets, options.sequences),
    )
