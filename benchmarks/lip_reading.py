"""The protocol of Table 1 of Movellan, Mineiro and Williams (1999), on AVLetters.

Prints the table of doc/lip_reading.md, one row as soon as it is done.
"""

import time
import warnings

import numpy as np
from common import folds, load, parser, print_table, take
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion.preprocessing import DeltaFeatures

FRAME_RATE = 25
# The paper's dispersion and activation are fixed, so they need features of order one.
UNIT = 100.0
ALPHAS = 0.1, 1, 10


def models():
    """Yield each row's name, density and values of alpha."""
    for n_states in 5, 10, 12:
        yield f"HMM, {n_states} states", HMMDensity(n_states, max_iter=10), ALPHAS
    yield "Network", DiffusionNetworkDensity(), ALPHAS
    paper = DiffusionNetworkDensity.from_paper(4, dt=1 / FRAME_RATE, max_iter=1)
    yield "The paper's network, 4 hidden units", paper, ALPHAS[:1]


def accuracy(density, alpha, X, data):
    """Return the percentage of the utterances that is read rightly."""
    bank = LikelihoodBankClassifier(
        density, alpha=alpha, priors="uniform", random_state=0
    )
    right = []
    for train, test in folds(data):
        bank.fit(take(X, train), data.y[train])
        right.extend(bank.predict(take(X, test)) == data.y[test])
    return 100 * np.mean(right)


def rows(data):
    deltas = DeltaFeatures("backward")  # it learns nothing, so it may see every fold
    X = deltas.fit_transform([frames / UNIT for frames in data.X])
    for name, density, alphas in models():
        start = time.process_time()
        row = {alpha: accuracy(density, alpha, X, data) for alpha in alphas}
        cells = (f"{row[alpha]:.1f}" if alpha in row else "" for alpha in ALPHAS)
        seconds = (time.process_time() - start) / len(alphas)
        yield name, *cells, f"{max(row.values()):.1f}", f"{seconds:.0f}"


def main():
    data = load(parser(__doc__).parse_args().data, "lip_letters")
    warnings.simplefilter("ignore", ConvergenceWarning)
    header = ["Model", *(f"alpha {alpha:g}" for alpha in ALPHAS), "Best"]
    print_table([*header, "CPU seconds an alpha"], rows(data))


if __name__ == "__main__":
    main()
