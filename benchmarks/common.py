"""What the benchmarks share: the data sets, their folds, timing and printing."""

import time
import warnings
from itertools import chain

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Bunch

# Many fits have a fixed number of iterations. Worker processes import this module too.
warnings.simplefilter("ignore", ConvergenceWarning)

EIGHT_SETS = {
    "arabic_digits": "Arabic",
    "characters": "chars",
    "japanese_vowels": "vowels",
    "lip_letters": "lips",
    "pen_digits": "pen",
    "shoulder_exercises": "shoulder",
    "spoken_digits": "spoken",
    "unistrokes": "unistr.",
}


def chosen(names, known):
    """Return the names that an option gave, or exit if one is not known."""
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(
            f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}."
        )
    return names


def load(folder, name):
    """Return a set's arrays as a Bunch, with X, y and times cut into sequences."""
    with np.load(folder / f"{name}.npz") as file:
        data = Bunch(**file)
    edges = np.cumsum(data.lengths)[:-1]

    def cut(key):
        return np.split(data[key], edges) if key in data else None

    data.frames = data.frames.astype(np.float64)
    y = data.get("labels", cut("frame_labels"))
    data.update(X=cut("frames"), y=y, times=cut("times"), groups=data.get("groups"))
    return data


def folds(data):
    """Yield the training and test indices of each fold."""
    for fold in np.unique(data.fold[data.fold >= 0]):
        yield np.flatnonzero(data.fold != fold), np.flatnonzero(data.fold == fold)


def take(X, indices):
    return [X[index] for index in indices]


def first_fold(data):
    """Return X and y of the first fold's training part, and then of its test part."""
    train, test = next(folds(data))
    return take(data.X, train), data.y[train], take(data.X, test), data.y[test]


def spaced(rows, most=1000):
    return rows[:: -(-len(rows) // most)]


def standard_load(folder, n_frames=100_000):
    """Return sequences of 100 frames and 13 features, cut from the Arabic digits."""
    frames = load(folder, "arabic_digits").frames
    return np.resize(frames, (n_frames // 100, 100, 13))


def best_times(*functions, repeats=5):
    """Return each function's least time. They take turns, after a call to warm up."""
    times = np.empty((repeats + 1, len(functions)))
    for turn, index in np.ndindex(times.shape):
        start = time.perf_counter()
        functions[index]()
        times[turn, index] = time.perf_counter() - start
    return times[1:].min(axis=0)


def print_table(header, rows):
    """Print Markdown, each row as soon as it is there."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
