"""
Gestures in a row
=================

A bank learns four gestures from isolated examples. It then cuts a recording of five
into labelled segments, with pauses that it has never seen or with none.
"""

# %%
# Train on isolated gestures
# --------------------------
import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import LikelihoodBankClassifier

rng = np.random.default_rng(0)
SHAPES = {
    "circle": lambda t: (np.cos(2 * np.pi * t), np.sin(2 * np.pi * t)),
    "eight": lambda t: (np.sin(4 * np.pi * t), np.cos(2 * np.pi * t)),
    "tick": lambda t: (2 * t - 1, 3 * np.abs(t - 0.3) - 1),
    "wave": lambda t: (1 - 2 * t, np.sin(4 * np.pi * t)),
}


def gesture(name):
    t = np.linspace(0, 1, rng.integers(30, 50)) ** rng.uniform(0.8, 1.25)
    path = rng.uniform(0.85, 1.15) * np.column_stack(SHAPES[name](t))
    return path + 0.03 * rng.normal(size=path.shape)


y = np.repeat(list(SHAPES), 15)
bank = LikelihoodBankClassifier(random_state=0).fit([gesture(name) for name in y], y)

# %%
# Decode
# ------
# The shaded segments are those that were found.
names = ["tick", "circle", "circle", "wave", "eight"]
PAUSES = {
    "No pauses": lambda last: np.empty((0, 2)),
    "The hand stops": lambda last: np.tile(last, (20, 1)),
    "The sensor gives noise": lambda last: 0.2 * rng.normal(size=(20, 2)),
}
figure, axes = plt.subplots(3, figsize=(9, 6), sharex=True, layout="constrained")
for ax, (title, pause) in zip(axes, PAUSES.items(), strict=True):
    recording = np.vstack(
        [part for x in map(gesture, names) for part in (x, pause(x[-1]))]
    )
    (found,) = bank.decode([recording])
    ax.plot(recording[:, 0], "k-", recording[:, 1], "k:", linewidth=1)
    for label, start, stop in zip(found.labels, found.starts, found.stops, strict=True):
        color = f"C{list(SHAPES).index(label)}"
        ax.axvspan(start, stop - 1, color=color, alpha=0.25, linewidth=0)
        ax.text((start + stop) / 2, 1.4, label, horizontalalignment="center")
    ax.set(title=title, ylim=(-1.4, 1.9), ylabel="position")
figure.suptitle(f"Drawn: {', '.join(names)}")
axes[-1].set_xlabel("frame")
plt.show()
