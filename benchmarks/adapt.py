"""A fitted classifier goes on learning: from a new speaker, and new classes."""

from copy import deepcopy

import numpy as np
from common import EIGHT_SETS, chosen, folds, load, print_table, take
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

N_ADAPTING = 2  # utterances of each digit
PAST_WEIGHTS = (1.0, 0.1, 0.02)


def adapted_hits(bank, X, y):
    """Adapt to the first utterances of each digit, and classify the others."""
    own = np.concatenate([np.flatnonzero(y == c)[:N_ADAPTING] for c in bank.classes_])
    others = np.setdiff1d(np.arange(len(y)), own)
    banks = [bank] + [
        deepcopy(bank).partial_fit(take(X, own), y[own], past_weight=weight)
        for weight in PAST_WEIGHTS
    ]
    return np.array([one.predict(take(X, others)) == y[others] for one in banks])


def adapting_table(folder):
    data, adapted = load(folder, "spoken_digits"), []
    for train, test in folds(data):
        bank = LikelihoodBankClassifier(HMMDensity(10, max_iter=20), random_state=0)
        model = make_pipeline(SequenceScaler(), DeltaFeatures(), bank)
        model.fit(take(data.X, train), data.y[train])
        X, y = model[:-1].transform(take(data.X, test)), data.y[test]
        adapted.append(adapted_hits(bank, X, y))
    errors = (f"{100 * (1 - hits.mean()):.1f}" for hits in np.hstack(adapted))
    print_table(
        ["`past_weight`", "not adapted", *PAST_WEIGHTS], [["Errors (%)", *errors]]
    )


# A fifth of the classes is left out of training: are they told, and then learned?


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


def new_class_rows(model, folder, n_draws):
    results = []
    for name in sorted(EIGHT_SETS.keys() - {"lip_letters"}):
        results.append(measure(model, load(folder, name), n_draws))
        yield [EIGHT_SETS[name], *results[-1].round(1)]
    yield ["mean", *np.mean(results, axis=0).round(1)]


def new_classes_table(folder, bank="default", draws=5):
    """--bank is default, hmm or mmi. Each of the --draws leaves out other classes.

    Only the default's novelty has a threshold at 1; for the others, read the AUC.
    """
    chosen([bank], BANKS)
    print_table(["Set", *COLUMNS], new_class_rows(BANKS[bank], folder, draws))
