"""The default classifier on recordings with faults, and on sparse series."""

import time
import warnings

import numpy as np
import pandas as pd
from common import (
    first_fold,
    folds,
    load,
    print_table,
    take,
)
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._core.features.cleaning import Cleaning
from skdiffusion._core.sequences import Sequences

SETS = "japanese_vowels", "characters"
EPOCH = 1.7e9  # seconds since 1970


def wild(X, every=1):
    X = [x.copy() for x in X]
    for x in X[::every]:
        x[len(x) // 2] = 9999
    return X


def padded(X, value):
    length = max(map(len, X))
    return [np.vstack([x, np.full((length - len(x), x.shape[1]), value)]) for x in X]


def held(X, noise=0.0):
    rng, scale, result = np.random.default_rng(0), np.vstack(X).std(axis=0), []
    for x in X:
        ends = [(len(x) // 2,) * 2, (0, 0)]
        longer = np.pad(x, ends, mode="edge")
        is_added = np.pad(np.zeros(x.shape), ends, constant_values=1)
        result.append(longer + is_added * rng.normal(0, noise * scale, longer.shape))
    return result


def scaled(X, factor):
    return [x * np.r_[factor, np.ones(x.shape[1] - 1)] for x in X]


def silence(X):
    """Return a row like the cepstrum of digital silence."""
    return np.r_[-36.04, np.zeros(X[0].shape[1] - 1)]


def shifted(X, n_deviations):
    shift = np.zeros(X[0].shape[1])
    shift[0] = n_deviations * np.vstack(X)[:, 0].std()
    return [x + shift for x in X]


def ended(X, first, value):
    X = [x.copy() for x in X]
    for x in X:
        x[first:, 0] = value
    return X


def with_clocks(X):
    elapsed = [0.01 * np.arange(len(x)) for x in X]
    return [
        np.column_stack([EPOCH + 60 * index + times, times, x])
        for index, (times, x) in enumerate(zip(elapsed, X, strict=True))
    ]


# What is done to the training data, if anything, and to the test data.
FAULTS = {
    "none": (None, list),
    "the middle frame is 9999": (None, wild),
    "also in all of training": (wild, wild),
    "padded with NaN": (None, lambda X: padded(X, np.nan)),
    "padded with zeros": (None, lambda X: padded(X, 0)),
    "also in training": (lambda X: padded(X, 0),) * 2,
    "padded with [-36.04, 0, ...]": (None, lambda X: padded(X, silence(X))),
    "that also in training": (lambda X: padded(X, silence(X)),) * 2,
    "columns of epoch and elapsed time, also in training": (with_clocks,) * 2,
    "ends held for half the length": (None, held),
    "the same, with 3% of noise": (None, lambda X: held(X, 0.03)),
    "a channel is zero": (None, lambda X: scaled(X, 0)),
    "a channel is NaN": (None, lambda X: scaled(X, np.nan)),
    "a channel is 1,000 times larger": (None, lambda X: scaled(X, 1000)),
    "a channel is 9.81 times larger": (None, lambda X: scaled(X, 9.81)),
    "a channel is 1,000 times smaller": (None, lambda X: scaled(X, 0.001)),
    "a channel is ten deviations higher": (None, lambda X: shifted(X, 10)),
    "a channel is NaN from the fifth frame": (None, lambda X: ended(X, 4, np.nan)),
    "a channel is zero from the fifth frame": (None, lambda X: ended(X, 4, 0)),
}


def fitted(X, y, **arguments):
    return LikelihoodBankClassifier(**({"random_state": 0} | arguments)).fit(X, y)


def faults(folder, names):
    """Yield the percent right under each fault, and whether there was a warning."""
    sets = [first_fold(load(folder, name)) for name in names]
    banks = [fitted(X, y) for X, y, _, _ in sets]
    for fault, (in_training, in_test) in FAULTS.items():
        row = [fault]
        for (X, y, X_test, y_test), clean in zip(sets, banks, strict=True):
            bank = fitted(in_training(X), y) if in_training else clean
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                accuracy = 100 * bank.score(in_test(X_test), y_test)
            row.append(f"{accuracy:.1f}" + ", warns" * bool(caught))
        yield row


def static_columns(folder):
    """Yield the percent right on all folds of the shoulder exercises."""
    data, rng = load(folder, "shoulder_exercises"), np.random.default_rng(0)
    subjects, codes = (
        np.unique(a, return_inverse=True)[1] for a in (data.groups, data.y)
    )
    columns = {
        "none": np.empty((len(codes), 0)),
        "three random numbers a subject": rng.normal(size=(len(codes), 3))[subjects],
        "the class's number, with noise of 0.5": rng.normal(codes, 0.5)[:, None],
    }
    for name, values in columns.items():
        X = [
            np.hstack([x, np.tile(row, (len(x), 1))])
            for x, row in zip(data.X, values, strict=True)
        ]
        right = [
            fitted(take(X, train), data.y[train]).predict(take(X, test)) == data.y[test]
            for train, test in folds(data)
        ]
        yield name, f"{100 * np.concatenate(right).mean():.1f}"


def invariances(folder, names):
    """Yield the largest change of a probability under what should change nothing."""

    def timed(origin):
        return lambda x: pd.DataFrame(x, origin + 0.01 * np.arange(len(x)))

    for name in names:
        X, y, X_test, _ = first_fold(load(folder, name))

        def proba(change, X=X, y=y, X_test=X_test, **arguments):
            bank = fitted(list(map(change, X)), y, **arguments)
            return bank.predict_proba(list(map(change, X_test)))

        plain = proba(np.asarray)
        changes = [
            proba(timed(EPOCH), dt="index") - proba(timed(0), dt="index"),
            proba(np.fliplr) - plain,
            proba(np.asarray, random_state=1) - plain,
        ]
        yield name, *(f"{np.abs(change).max():.1g}" for change in changes)


def harm(folder):
    """Clean half of each training part by the other; yield the sets that it changes."""
    for path in sorted([*folder.glob("*.npz"), *folder.glob("archive/*.npz")]):
        X, y, _, _ = first_fold(load(path.parent, path.stem))
        data = Sequences.from_lengths(np.vstack(X), list(map(len, X)))
        order = np.random.default_rng(0).permutation(len(X))
        codes = np.unique(y, return_inverse=True)[1]
        cleaning = Cleaning.learn(data.take(order[::2]), codes[order[::2]])
        data = data.take(order[1::2])
        bare = cleaning.padding.removed(data)
        n_glitches = np.isnan(cleaning.readings(data).frames).sum()
        n_glitches -= np.isnan(bare.frames).sum()
        cut = 1 - len(cleaning.apply(data).paths.frames) / len(data.frames)
        n_warnings = cleaning.apply(data).faults.any(axis=1).sum()
        if cut or n_glitches or n_warnings or len(cleaning.static):
            yield path.stem, f"{cut:.2%}", n_glitches, len(cleaning.static), n_warnings


def faults_table(folder, sets=SETS):
    print_table(["Fault", *sets], faults(folder, sets))


def static_columns_table(folder):
    print_table(["Static columns", "shoulder_exercises"], static_columns(folder))


def invariances_table(folder, sets=SETS):
    header = ["Set", "times since 1970", "columns reversed", "another seed"]
    print_table(header, invariances(folder, sets))


def clean_data_table(folder):
    header = ["Set", "frames cut", "glitches", "static columns", "faulty"]
    print_table(header, harm(folder))


# Death in hospital, predicted from two days of intensive care


SUMMARIES = ["count", "first", "last", "min", "max", "mean", "std"]


def stays(folder):
    """Return the set. X has a table for each stay, with its static values repeated."""
    data = load(folder, "irregular/intensive_care")
    data.X = [
        pd.DataFrame(np.hstack([frames, np.tile(static, (len(frames), 1))]), times)
        for frames, static, times in zip(data.X, data.static, data.times, strict=True)
    ]
    return data


def bank(data, train, test):
    model = fitted(take(data.X, train), data.y[train], dt="index")
    return model.predict_proba(take(data.X, test))[:, 1]


def boosting(data, train, test):
    """Slow, shallow trees: the defaults overfit a few thousand noisy labels."""
    table = pd.concat(data.X, keys=range(len(data.X))).iloc[:, : -data.static.shape[1]]
    table = np.hstack([table.groupby(level=0).agg(SUMMARIES), data.static])
    model = HistGradientBoostingClassifier(
        learning_rate=0.03, max_iter=250, max_depth=4, max_features=0.3, random_state=0
    )
    return model.fit(table[train], data.y[train]).predict_proba(table[test])[:, 1]


def risk_row(method, data, test_folds):
    areas, losses, start = [], [], time.process_time()
    for train, test in take(list(folds(data)), test_folds):
        risk = method(data, train, test)
        areas.append(roc_auc_score(data.y[test], risk))
        losses.append(log_loss(data.y[test], risk))
    seconds = (time.process_time() - start) / len(areas)
    figures = [*areas, np.mean(areas), np.mean(losses)]
    return [method.__name__, *(f"{figure:.4f}" for figure in figures), f"{seconds:.0f}"]


def intensive_care_table(folder, test_folds=(0, 1, 2, 3, 4)):
    data = stays(folder)
    print_table(
        ["Method", *test_folds, "Mean AUC", "Log loss", "CPU seconds a fold"],
        (risk_row(method, data, test_folds) for method in (boosting, bank)),
    )
