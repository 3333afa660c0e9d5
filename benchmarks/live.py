"""Accuracy while a sequence arrives, and the time of a frame."""

import time
from dataclasses import replace

import numpy as np
from common import folds, load, parser, print_table, take
from scipy.special import softmax

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion._bank import online

SHARES = (0.25, 0.5, 1.0)
N_CHECKED = 3  # sequences that go through `update`, to check the answers in bulk
SETS = ["characters", "japanese_vowels", "pen_digits", "spoken_digits", "unistrokes"]


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def follow(bank, x):
    live = bank.online_filter()
    return [live.update(frame).probabilities for frame in x]


def in_bulk(bank, beginnings):
    """Return the filter's answer after each beginning, in a small part of its time."""
    if not bank.front_end_.aligned_:
        return bank.predict_proba(beginnings)
    fitted = bank._fitted()
    size, members = fitted.block_size, fitted.causal
    batch = fitted.read([x[: len(x) // size * size] for x in beginnings])
    data = fitted.causal_frames(batch.data)
    scores = members.log_densities(replace(batch, data=data))
    scores *= online._SHARPNESS / members.plan.units(data)[:, None]
    early = softmax(scores + np.log(bank.class_prior_), axis=1)
    parts = np.split(data.frames, data.starts[1:])
    clocks = [[f.clock[-1] for f in d.filter(parts)] for d in members.densities]
    progress = np.interp(clocks, online._LATE_STATES, (0, 1))
    usual = fitted.causal_summary.length * size
    elapsed = np.array([len(x) for x in beginnings]) / usual
    weight = np.maximum(
        np.interp(elapsed, online._LATE_TIME, (0, 1)), (early * progress.T).sum(axis=1)
    )[:, None]
    return (1 - weight) * early + weight * bank.predict_proba(beginnings)


def rows(folder, names, n_train, n_test):
    for name in names:
        data = load(folder, name)
        train, test = next(folds(data))
        rng = np.random.default_rng(0)
        train, test = rng.permutation(train)[:n_train], rng.permutation(test)[:n_test]
        X, y = take(data.X, test), data.y[test]
        known = take(data.X, train), data.y[train]
        default = LikelihoodBankClassifier(random_state=0).fit(*known)
        hmms = LikelihoodBankClassifier(HMMDensity(10), random_state=0).fit(*known)
        # These HMMs have no exit, so their filter is `predict` on a beginning.
        beginnings = [[x[: int(np.ceil(s * len(x)))] for x in X] for s in SHARES]
        others = [hmms.score(part, y) for part in beginnings[:2]] + [
            default.score(X, y)
        ]
        answers = [in_bulk(default, part) for part in beginnings]
        for index in range(N_CHECKED):
            live, seconds = timed(follow, default, X[index])
            for part, answer in zip(beginnings, answers, strict=True):
                assert np.allclose(
                    live[len(part[index]) - 1], answer[index], atol=0.011
                )
        ours = (default.classes_[np.argmax(answers, axis=2)] == y).mean(axis=1)
        pairs = [f"{100 * a:.1f} ({100 * b:.1f})" for a, b in np.c_[ours, others]]
        yield name, *pairs, f"{1000 * seconds / len(live):.0f}"


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="*", default=SETS)
    arguments.add_argument("--train", type=int, default=1000)
    arguments.add_argument("--test", type=int, default=500)
    options = arguments.parse_args()
    accuracies = ["a quarter (HMMs)", "half (HMMs)", "whole (`predict`)"]
    print_table(
        ["Set", *accuracies, "ms a frame"],
        rows(options.data, options.sets, options.train, options.test),
    )
