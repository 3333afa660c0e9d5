"""How well `explain` finds a mark that was planted in a known place."""

import numpy as np
from common import print_table
from sklearn.metrics import roc_auc_score

from skdiffusion import HMMDensity, LikelihoodBankClassifier

MARKS = {
    "wiggle": lambda u: 1.2 * np.sin(8 * np.pi * u),
    "bump": lambda u: 2 * np.sin(np.pi * u),
    "level": lambda u: np.full(len(u), 1.2),
}
DENSITIES = {"default": None, "`HMMDensity(8)`": HMMDensity(8, random_state=0)}


def planted(mark, y, rng):
    """Return noisy waves, with the mark where `y` is one, and the mark's places."""
    X, places = [], []
    for label in y:
        t = np.linspace(0, 1, rng.integers(70, 100))
        x = np.sin(6 * t)[:, None] + 0.3 * rng.standard_normal((len(t), 3))
        place = ((t > 0.6) & (t < 0.8))[:, None] & [False, True, False]
        x[place] += label * mark((t[place[:, 1]] - 0.6) / 0.2)
        X.append(x)
        places.append(place)
    return X, places


def cell(density, mark):
    rng, y = np.random.default_rng(2), np.arange(40) % 2
    bank = LikelihoodBankClassifier(density).fit(planted(mark, y, rng)[0], y)
    X, places = planted(mark, np.ones(10), rng)
    pairs = list(zip(places, bank.explain(X), strict=True))
    area = np.mean([roc_auc_score(p.ravel(), e.ravel()) for p, e in pairs])
    return f"{area:.2f} ({sum(p.flat[e.argmax()] for p, e in pairs)})"


if __name__ == "__main__":
    print_table(
        ["Bank", *MARKS],
        (
            [name, *(cell(density, mark) for mark in MARKS.values())]
            for name, density in DENSITIES.items()
        ),
    )
