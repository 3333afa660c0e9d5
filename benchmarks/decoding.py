"""Word error rates on strings of five test sequences, against those in isolation."""

from functools import partial

import numpy as np
from common import folds, load, parser, print_table, take

from skdiffusion import LikelihoodBankClassifier

SETS = [
    "spoken_digits",
    "arabic_digits",
    "characters",
    "japanese_vowels",
]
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


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=SETS)
    arguments.add_argument("--strings", type=int, default=120)
    options = arguments.parse_args()
    print_table(
        ["Word error rate", "isolated", *PAUSES, "run together"],
        decoding_rows(options.data, options.sets, options.strings),
    )
