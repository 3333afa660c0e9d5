"""Noisy sines, and the marks that a class of faulty machines may leave on them.

A mark is a function of a sequence, whether it is of that class, and a generator.
"""

import copy
from functools import cache

import numpy as np

from skdiffusion import LikelihoodBankClassifier


def waves(n, rng, pace=0.3):
    times = (np.arange(length)[:, None] for length in rng.integers(50, 71, n))
    return [
        np.sin(pace * t + rng.uniform(0, 7)) + 0.1 * noise(len(t), rng) for t in times
    ]


def noise(length, rng):
    return rng.normal(size=(length, 1))


def marked(mark, n, share, rng):
    y = (np.arange(n) < share * n).astype(int)
    return [mark(x, label, rng) for x, label in zip(waves(n, rng), y, strict=True)], y


def recalls(mark, share, model=None):
    """Return the recall of each class on new data, after a fit on 200 sequences."""
    rng, model = np.random.default_rng(0), model or LikelihoodBankClassifier()
    model.fit(*marked(mark, 200, share, rng))
    X, y = marked(mark, 200, 0.5, rng)
    predicted = model.predict(X)
    return [np.mean(predicted[y == label] == label) for label in (0, 1)]


def with_spike(height, saturates=False):
    def mark(x, is_marked, rng):
        x, place = x.copy(), rng.integers(5, len(x) - 5)
        if is_marked:
            x[place] = height if saturates else x[place] + height
        return x

    return mark


def stalled(value=None):
    def mark(x, is_marked, rng):
        x = x.copy()
        if is_marked:
            x[-20:] = x[-21] if value is None else value
        return x

    return mark


def with_gaps(x, is_marked, rng):
    return np.where(rng.random(x.shape) < 0.1 * is_marked, np.nan, x)


@cache
def _fitted():
    rng = np.random.default_rng(1)
    X, new = (waves(40, rng) + waves(40, rng, pace=0.6) for _ in range(2))
    return LikelihoodBankClassifier().fit(X, np.arange(80) // 40), new


def fitted():
    """Return a bank of slow and quick waves without marks, and more such waves."""
    return copy.deepcopy(_fitted())
