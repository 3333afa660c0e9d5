"""Banks of diffusion networks beside banks of HMMs, on the eight sets.

Prints the table of doc/clock.md.
"""

import time

import numpy as np
from common import folds, load, parser, print_table, take
from scipy.stats import gmean

from skdiffusion import (
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

REPEATED = "shoulder_exercises"
WORDS = [
    "arabic_digits",
    "characters",
    "japanese_vowels",
    "lip_letters",
    "pen_digits",
    "spoken_digits",
    "unistrokes",
]


def members(name):
    topology = "ergodic" if name == REPEATED else "auto"
    pooled = GMMDensity(prior_type="pooled")
    return (
        DiffusionNetworkDensity(),
        HMMDensity(10, topology=topology),
        HMMDensity(10, topology=topology, emission=pooled),
    )


def measure(data, densities):
    """Return each bank's percent wrong, and its CPU seconds to fit and predict."""
    wrong, seconds = np.zeros((2, len(densities)))
    X = DeltaFeatures().fit_transform(data.X)  # it learns nothing
    for train, test in folds(data):
        scaler = SequenceScaler().fit(take(X, train))
        known, new = (scaler.transform(take(X, rows)) for rows in (train, test))
        for k, density in enumerate(densities):
            start = time.process_time()
            bank = LikelihoodBankClassifier(density, random_state=0)
            predicted = bank.fit(known, data.y[train]).predict(new)
            seconds[k] += time.process_time() - start
            wrong[k] += (predicted != data.y[test]).sum()
    return 100 * wrong / (data.fold >= 0).sum(), seconds


def rows(folder):
    measure(load(folder, "japanese_vowels"), members(""))  # which compiles the loops
    results = []
    for name in *WORDS, REPEATED:
        errors, seconds = measure(load(folder, name), members(name))
        results.append([*errors, seconds[0] / seconds[1]])
        yield f"`{name}`", *(f"{value:.2f}" for value in results[-1])
    means = gmean(results[: len(WORDS)])
    yield "geometric mean of the first seven", *(f"{value:.2f}" for value in means)
    ratios = (f"{means[0] / mean:.2f}" for mean in means[:3])
    yield "the network's errors over those", *ratios, ""


if __name__ == "__main__":
    header = "Set", "Network", "HMM", "HMM, full covariances", "Time over the HMM's"
    print_table(header, rows(parser(__doc__).parse_args().data))
