"""How much of EM's gain over a single Gaussian do the other solvers reach?

One model is fitted to each digit of `arabic_digits`, on the official training set, with
``tol=1e-3``. Scores are log-likelihoods per frame, summed over all paths whatever the
solver. The row "start" is the model before any iteration.
"""

import time

import numpy as np
from common import folds, load, parser, take
from sklearn.base import clone

from skdiffusion import DiagonalGMMDensity, HMMDensity

MODELS = {
    "HMM, 10 states": HMMDensity(10),
    "HMM, 5 states of 4 Gaussians": HMMDensity(5, emission=DiagonalGMMDensity(4)),
    "mixture of 16": DiagonalGMMDensity(16),
}
RUNS = {
    "em": {"solver": "em"},
    "viterbi": {"solver": "viterbi"},
    "gradient": {"solver": "gradient"},
    "start": {"max_iter": 0},
}


def evaluate(template, splits):
    """Return the training and test scores, the mean iterations, and CPU seconds."""
    totals, n_frames, n_iter, seconds = np.zeros(2), np.zeros(2), [], 0.0
    for split in splits:
        start = time.process_time()
        model = clone(template).set_params(tol=1e-3, random_state=0).fit(split[0])
        seconds += time.process_time() - start
        n_iter.append(model.n_iter_)
        totals += [model.score_samples(X).sum() for X in split]
        n_frames += [sum(map(len, X)) for X in split]
    return totals / n_frames, np.mean(n_iter), seconds


def main():
    data = load(parser(__doc__).parse_args().data, "arabic_digits")
    (fold,) = folds(data)
    splits = [
        [take(data.X, rows[data.y[rows] == digit]) for rows in fold]
        for digit in np.unique(data.y)
    ]
    for solver in "em", "viterbi":  # loads the compiled kernels
        HMMDensity(solver=solver).fit(splits[0][0][:10])
    base, _, _ = evaluate(DiagonalGMMDensity(), splits)
    print(f"One Gaussian: {base[0]:.3f} on the training set, {base[1]:.3f} on test\n")
    print("| Model | Solver | Train | Test | Share, train | Share, test | Iter. | s |")
    print("| --- " * 8 + "|")
    for name, template in MODELS.items():
        for run, settings in RUNS.items():
            model = clone(template).set_params(**settings)
            scores, n_iter, seconds = evaluate(model, splits)
            if run == "em":
                gain = scores - base
            shares = (scores - base) / gain
            print(
                f"| {name} | {run} | {scores[0]:.3f} | {scores[1]:.3f} | "
                f"{shares[0]:.1%} | {shares[1]:.1%} | {n_iter:.0f} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
