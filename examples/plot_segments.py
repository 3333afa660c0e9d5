"""
Labelling a long recording
==========================

Each subject's shoulder exercises are joined into one recording, in a random order. A
labeler learns from eight subjects, and finds the exercises of another: from the whole
recording, and live, with no look ahead. The live labels change a little late.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import SequenceLabeler
from skdiffusion.datasets import load_shoulder_exercises
from skdiffusion.plotting import SegmentDisplay

data, rng = load_shoulder_exercises(), np.random.default_rng(0)
X, y = [], []
for subject in range(9):
    order = rng.permutation(np.flatnonzero(data.groups == subject))
    pieces = [data.data[index] for index in order]
    names = np.asarray(data.target_names)[data.target[order]]
    X.append(np.vstack(pieces))
    y.append(np.repeat(names, [len(piece) for piece in pieces]))

labeler = SequenceLabeler().fit(X[:8], y[:8])

_, axes = plt.subplots(2, figsize=(9, 5), layout="constrained")
for ax, delay in zip(axes, [None, 0], strict=True):
    (found,) = labeler.predict(X[8:], delay=delay)
    SegmentDisplay.from_predictions(y[8], found, ax=ax)
    ax.set_title(f"delay={delay}: {np.mean(found == y[8]):.0%} of the frames are right")
plt.show()
