"""Accuracy and calibration while a sequence arrives, and the time of a frame."""

import numpy as np
from common import best_times, folds, load, parser, print_table, take

from skdiffusion import HMMDensity, LikelihoodBankClassifier

SHARES = (0.25, 0.5, 1.0)
SETS = ["characters", "japanese_vowels", "pen_digits", "spoken_digits", "unistrokes"]


def accuracy(folder, names, n_train, n_test):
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


def speed(folder):
    """Time ten words of 50 frames, under banks of ten classes and 13 features."""
    data = load(folder, "arabic_digits")
    train, test = next(folds(data))
    train = np.random.default_rng(0).permutation(train)[:1000]
    words = [x[:50] for x in take(data.X, test) if len(x) >= 50][::30][:10]
    for name, member in ("default", None), ("HMMs", HMMDensity(8)):
        bank = LikelihoodBankClassifier(member, random_state=0)
        bank.fit(take(data.X, train), data.y[train])

        def by_blocks(size, bank=bank):
            for word in words:
                live = bank.online_filter()
                for first in range(0, 50, size):
                    live.extend(word[first : first + size])

        def by_frames(bank=bank):
            for word in words:
                live = bank.online_filter()
                for frame in word:
                    live.update(frame)

        predict, update, *blocks = best_times(
            lambda bank=bank: [bank.predict([word]) for word in words],
            by_frames,
            lambda: by_blocks(10),
            lambda: by_blocks(50),
        )
        ratios = (f"{each / predict:.2f}" for each in blocks)
        yield name, f"{100 * predict:.2f}", f"{update / 50 / predict:.3f}", *ratios


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="*", default=SETS)
    arguments.add_argument("--train", type=int, default=1000)
    arguments.add_argument("--test", type=int, default=500)
    options = arguments.parse_args()
    header = "Bank", "`predict` (ms)", "one `update`", "blocks of 10", "one block"
    print_table(header, speed(options.data))
    print_table(
        ["Set", "a quarter", "half", "whole", "`predict`"],
        accuracy(options.data, options.sets, options.train, options.test),
    )
