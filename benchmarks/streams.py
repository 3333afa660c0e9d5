"""Labels in long recordings, connected words, and answers while a sequence arrives."""

import time
from functools import partial

import numpy as np
from common import chosen, folds, load, print_table, take
from sklearn.ensemble import RandomForestClassifier

from skdiffusion import LikelihoodBankClassifier, SequenceLabeler

# The forest's window and hop, in frames: 2.56 s is the custom for phones.
WINDOWS = {
    "phone_activities": (128, 32),
    "room_occupancy": (4, 1),
    "motion_capture": (16, 2),
}


class SmoothedForest:
    """A random forest on summaries of centred windows, and Viterbi over its votes."""

    def __init__(self, window, hop):
        self.window, self.hop = window, hop

    def summaries(self, x):
        centres = np.arange(0, len(x), self.hop) + self.hop // 2
        rows = centres[:, None] + np.arange(self.window) - self.window // 2
        w = x.take(rows, axis=0, mode="clip")
        half, spectrum = self.window // 2, abs(np.fft.rfft(w, axis=1))[:, 1:]
        bands = np.array_split(spectrum, min(4, spectrum.shape[1]), axis=1)
        return np.hstack(
            [
                w.mean(axis=1),
                w.std(axis=1),
                *np.percentile(w, [0, 25, 50, 75, 100], axis=1),
                abs(np.diff(w, axis=1)).mean(axis=1),
                w[:, half:].mean(axis=1) - w[:, :half].mean(axis=1),
                *(band.mean(axis=1) for band in bands),
            ]
        )

    def fit(self, X, y):
        y = [
            c.take(np.arange(0, len(c), self.hop) + self.hop // 2, mode="clip")
            for c in y
        ]
        design, labels = np.vstack([self.summaries(x) for x in X]), np.hstack(y)
        self.forest = RandomForestClassifier(random_state=0)
        classes = self.forest.fit(design[labels >= 0], labels[labels >= 0]).classes_
        counts = np.full((len(classes), len(classes)), 0.1)
        for codes in (np.searchsorted(classes, c[c >= 0]) for c in y):
            np.add.at(counts, (codes[:-1], codes[1:]), 1)
        self.log_arcs = np.log(counts / counts.sum(axis=1, keepdims=True))
        return self

    def predict_one(self, x):
        votes = np.log(self.forest.predict_proba(self.summaries(x)) + 1e-3)
        best, pointers = votes[0], []
        for row in votes[1:]:
            arriving = best[:, None] + self.log_arcs
            pointers.append(arriving.argmax(axis=0))
            best = arriving.max(axis=0) + row
        path = [best.argmax()]
        for sources in reversed(pointers):
            path.append(sources[path[-1]])
        return self.forest.classes_[path[::-1]].repeat(self.hop)[: len(x)]


def timed_fit(model, X, y):
    start = time.process_time()
    model.fit(X, y)
    return time.process_time() - start


def labeler_row(folder, name):
    data, truth, found, seconds = load(folder, name), [], [], []
    SequenceLabeler().fit([np.arange(200.0)], [np.arange(200) // 100])  # loads kernels
    for train, test in folds(data):
        models = SmoothedForest(*WINDOWS[name]), SequenceLabeler()
        X, y = take(data.X, train), take(data.y, train)
        seconds.append([timed_fit(model, X, y) for model in models])
        (forest, labeler), X = models, take(data.X, test)
        answers = [[forest.predict_one(x) for x in X]]
        answers += [labeler.predict(X, delay=delay) for delay in (None, 64, 0)]
        found.append([np.hstack(answer) for answer in answers])
        truth += take(data.y, test)
    truth = np.hstack(truth)
    right = 100 * (np.hstack(found) == truth)[:, truth >= 0].mean(axis=1)
    return [name, *(f"{value:.1f}" for value in [*right, *np.mean(seconds, axis=0)])]


def streams_table(folder, sets=tuple(WINDOWS)):
    header = ["Set", "Forest", "Labeler", "Delay 64", "Delay 0"]
    header += ["Forest's fit, s", "Labeler's fit, s"]
    print_table(
        header,
        (labeler_row(folder / "streams", name) for name in chosen(sets, WINDOWS)),
    )


# Word error rates on strings of five test sequences, against those in isolation


N_WORDS = 5
PAUSES = {"none": 0.0, "held": 0.0, "trembling": 0.05, "noisy": 0.2}
"""The noise in deviations: about a quiet frame if noisy, else about a word's last."""


def edit_distance(found, true):
    row = np.arange(len(true) + 1)
    for count, label in enumerate(found, 1):
        above, row = row, np.full(len(row), count)
        for j, wanted in enumerate(true, 1):
            row[j] = min(above[j] + 1, row[j - 1] + 1, above[j - 1] + (label != wanted))
    return row[-1]


def strings(data, test, n_strings, rng):
    """Deal test sequences to strings, each of one speaker where those are known."""
    order = rng.permutation(test)
    if data.groups is not None:
        order = order[np.argsort(data.groups[order], kind="stable")]
    rows = order[: len(order) // N_WORDS * N_WORDS].reshape(-1, N_WORDS)
    return rng.permutation(rows)[:n_strings]


def joined(words, pause, rng):
    """Join words, each followed by a pause of a quarter to all of its length."""
    frames, parts = np.vstack(words), []
    quiet = frames[frames[:, 0].argmin()]
    for word in words:
        length = rng.integers(len(word) // 4, len(word)) * (pause != "none")
        noise = frames.std(axis=0) * rng.normal(size=(length, len(quiet)))
        level = quiet if pause == "noisy" else word[-1]
        parts += [word, level + PAUSES[pause] * noise]
    return np.vstack(parts)


def run_together(words, rng):
    """Join words that lose up to 12% at each end, go up to 30% faster and overlap."""
    result = words[0][:0]
    for word in words:
        first, last = (rng.uniform(0, 0.12, 2) * len(word)).astype(int)
        length = int(np.ceil((len(word) - first - last) * rng.uniform(0.7, 1)))
        part = word[
            np.linspace(first, len(word) - 1 - last, length).round().astype(int)
        ]
        n = min(3, length // 4, len(result))
        kept, faded = np.split(result, [len(result) - n])
        share = np.arange(1, n + 1)[:, None] / (n + 1)
        result = np.vstack([kept, faded + share * (part[:n] - faded), part[n:]])
    return result


def word_errors(bank, data, rows):
    """Return the error rate on isolated words, and on each kind of string."""
    rng, words = np.random.default_rng(0), rows.ravel()
    rates = [1 - bank.score(take(data.X, words), data.y[words])]
    for join in *(partial(joined, pause=pause) for pause in PAUSES), run_together:
        found = bank.decode([join(take(data.X, row), rng=rng) for row in rows])
        labels = [each.labels for each in found]
        rates.append(sum(map(edit_distance, labels, data.y[rows])) / rows.size)
    return 100 * np.array(rates)


def fit(data, train):
    bank = LikelihoodBankClassifier(random_state=0)
    return bank.fit(take(data.X, train), data.y[train])


def decoding_rows(folder, names, n_strings):
    for name in names:
        data, rng = load(folder, name), np.random.default_rng(0)
        splits = list(folds(data))
        rates = [
            word_errors(
                fit(data, train),
                data,
                strings(data, test, n_strings // len(splits), rng),
            )
            for train, test in splits
        ]
        yield name, *np.mean(rates, axis=0).round(1)


def connected_words_table(
    folder,
    sets=("spoken_digits", "arabic_digits", "characters", "japanese_vowels"),
    strings=120,
):
    header = ["Word error rate", "isolated", *PAUSES, "run together"]
    print_table(header, decoding_rows(folder, sets, strings))


# Accuracy and calibration while a sequence arrives


SHARES = (0.25, 0.5, 1.0)
LIVE_SETS = [
    "characters",
    "japanese_vowels",
    "pen_digits",
    "spoken_digits",
    "unistrokes",
]


def live_rows(folder, names, n_train, n_test):
    for name in names:
        data = load(folder, name)
        train, test = next(folds(data))
        rng = np.random.default_rng(0)
        train, test = rng.permutation(train)[:n_train], rng.permutation(test)[:n_test]
        groups = None if data.groups is None else data.groups[train]
        bank = LikelihoodBankClassifier(random_state=0)
        bank.fit(take(data.X, train), data.y[train], groups=groups)
        X, y = take(data.X, test), data.y[test]
        answers = [bank.online_filter().extend(x) for x in X]
        cells = []
        for share in SHARES:
            latest = [each[int(np.ceil(share * len(each))) - 1] for each in answers]
            right = np.mean([answer.label for answer in latest] == y)
            sure = np.mean([answer.probabilities.max() for answer in latest])
            cells.append(f"{100 * right:.1f} ({100 * sure:.1f})")
        yield name, *cells, f"{100 * bank.score(X, y):.1f}"


def live_table(folder, sets=LIVE_SETS, train=1000, test=500):
    """--train and --test are the most sequences to take of each set's first fold."""
    header = ["Set", "a quarter", "half", "whole", "`predict`"]
    print_table(header, live_rows(folder, sets, train, test))
