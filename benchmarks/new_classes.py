"""A fifth of the classes is left out of training: are they told, and then learned?

Each set gives its first fold, cut to a random sample. Draws leave out other classes.
"""

import warnings
from copy import deepcopy

import numpy as np
from accuracy import SETS
from common import folds, load, parser, print_table, take
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score

from skdiffusion import HMMDensity, LikelihoodBankClassifier

N_TRAIN, N_TEST, N_FEW = 500, 400, 5
BANKS = {
    "default": LikelihoodBankClassifier(),
    "hmm": LikelihoodBankClassifier(HMMDensity(5, random_state=0)),
    "mmi": LikelihoodBankClassifier(HMMDensity(5, random_state=0), discriminative=True),
}
COLUMNS = ["AUC", "known > 1", "new > 1", "full fit", "added", "fit with 5", "5 added"]


def measure(model, data, n_draws):
    """Return the mean of each column over the draws, in percent."""
    rng = np.random.default_rng(0)
    train, test = map(rng.permutation, next(folds(data)))
    train, test = train[:N_TRAIN], test[:N_TEST]
    X_test, y_test = take(data.X, test), data.y[test]

    def part(rows):
        return take(data.X, rows), data.y[rows]

    whole = clone(model).fit(*part(train)).score(X_test, y_test)
    classes, results = rng.permutation(np.unique(data.y)), []
    for draw in range(n_draws):
        size = round(len(classes) / 5)
        new = np.roll(classes, -draw * size)[:size]
        old = train[~np.isin(data.y[train], new)]
        rest = np.setdiff1d(train, old)
        few = np.concatenate([train[data.y[train] == label][:N_FEW] for label in new])
        bank = clone(model).fit(*part(old))
        novelty, is_new = bank.score_novelty(X_test), np.isin(y_test, new)
        banks = [
            deepcopy(bank).add_classes(*part(rest)),
            clone(model).fit(*part(np.append(old, few))),
            bank.add_classes(*part(few)),
        ]
        results.append(
            [
                roc_auc_score(is_new, novelty),
                *(np.mean(novelty[rows] > 1) for rows in (~is_new, is_new)),
                whole,
                *(each.score(X_test, y_test) for each in banks),
            ]
        )
    return 100 * np.mean(results, axis=0)


def rows(model, folder, n_draws):
    results = []
    for name in sorted(SETS.keys() - {"lip_letters"}):
        results.append(measure(model, load(folder, name), n_draws))
        yield [SETS[name], *results[-1].round(1)]
    yield ["mean", *np.mean(results, axis=0).round(1)]


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--bank", choices=BANKS, default="default")
    options.add_argument("--draws", type=int, default=5, help="each leaves out a fifth")
    args = options.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_table(["Set", *COLUMNS], rows(BANKS[args.bank], args.data, args.draws))
