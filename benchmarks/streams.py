"""Frames labelled right in long recordings, against a smoothed random forest."""

import time

import numpy as np
from common import folds, parser, print_table, take
from sklearn.ensemble import RandomForestClassifier
from sklearn.utils import Bunch

from skdiffusion import SequenceLabeler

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


def load(folder, name):
    with np.load(folder / f"{name}.npz") as file:
        edges = np.cumsum(file["lengths"])[:-1]
        X = np.split(file["frames"].astype(np.float64), edges)
        return Bunch(X=X, y=np.split(file["frame_labels"], edges), fold=file["fold"])


def timed_fit(model, X, y):
    start = time.process_time()
    model.fit(X, y)
    return time.process_time() - start


def row(folder, name):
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


if __name__ == "__main__":
    folder = parser(__doc__).parse_args().data / "streams"
    header = ["Set", "Forest", "Labeler", "Delay 64", "Delay 0"]
    header += ["Forest's fit, s", "Labeler's fit, s"]
    print_table(header, (row(folder, name) for name in WINDOWS))
