"""
Tracking through a dropout
==========================

A smartwatch records someone who raises an arm again and again, and for three seconds
its samples are lost. A network that has learned the first half of the recording bridges
the gap, and says how sure it is.
"""

# %%
# Learn from the first half
# -------------------------
import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import DiffusionNetworkDensity
from skdiffusion.datasets import load_shoulder_exercises

dt = 0.1
exercises = load_shoulder_exercises()
forward_elevation = list(exercises.target_names).index("FEL")
recording = exercises.data[np.flatnonzero(exercises.target == forward_elevation)[0]]
channels = [list(exercises.feature_names).index(name) for name in ("wy", "ax")]
train, test = np.array_split(recording[:, channels], 2)

network = DiffusionNetworkDensity(dt=dt, random_state=0)
network.fit([train])

# %%
# Lose both channels
# ------------------
# NaN marks what is missing. The filter knows only the past, so its band widens until
# the signal returns. The smoother also knows what came after.
truth, gap = test[:100], slice(40, 70)
received = truth.copy()
received[gap] = np.nan
estimates = {
    "Filter": network.filter([received])[0],
    "Smoother": network.smooth([received])[0],
}

# %%
# Plot the gyroscope
# ------------------
times = dt * np.arange(len(truth))
figure, axes = plt.subplots(2, sharex=True, sharey=True, layout="constrained")
for axis, (title, estimate) in zip(axes, estimates.items(), strict=True):
    mean, margin = estimate.mean[:, 0], 1.645 * estimate.std[:, 0]
    axis.fill_between(times, mean - margin, mean + margin, alpha=0.3, label="90% band")
    axis.plot(times, mean, label="mean")
    axis.plot(times, received[:, 0], "k.", label="received")
    axis.plot(times[gap], truth[gap, 0], "C3x", markersize=4, label="lost")
    axis.set(title=title, ylabel="gyroscope, y axis")
axes[-1].set_xlabel("time (s)")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
plt.show()
