"""
A fan chart and a filled gap
============================

A smartwatch records someone who raises an arm again and again. A network that has
learned most of the recording says how the rest may go on, and what happened while the
watch was silent.
"""

# %%
# Learn the motion
# ----------------
import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import DiffusionNetworkDensity
from skdiffusion.datasets import load_shoulder_exercises

dt = 0.1
exercises = load_shoulder_exercises()
forward_elevation = list(exercises.target_names).index("FEL")
recording = exercises.data[np.flatnonzero(exercises.target == forward_elevation)[0]]
channel = list(exercises.feature_names).index("wy")
train, truth = recording[:-110], recording[-110:-30]

network = DiffusionNetworkDensity(
    4, activation="linear", covariance_type="full", dt=dt, random_state=0
)
network.fit([train])

# %%
# Forecast three seconds, and fill a gap of two
# ---------------------------------------------
# The quantiles come in pairs, from the outermost band inwards.
past, levels = truth[:50], [0.025, 0.975, 0.1, 0.9, 0.25, 0.75]
(ahead,) = network.forecast([past], 30, quantiles=levels, n_samples=3, random_state=0)

received, gap = truth.copy(), slice(30, 50)
received[gap] = np.nan
(smoothed,) = network.smooth([received])

# %%
# Plot the gyroscope
# ------------------
times = dt * np.arange(len(truth))
later = times[len(past) :]
figure, (fan, bridge) = plt.subplots(2, sharex=True, sharey=True, layout="constrained")
for low, high in ahead.quantiles[..., channel].reshape(3, 2, -1):
    fan.fill_between(later, low, high, color="C0", alpha=0.2, linewidth=0)
fan.plot(later, ahead.samples[..., channel].T, "C0", linewidth=0.7)
fan.plot(times[: len(past)], past[:, channel], "k.")
fan.plot(later, truth[len(past) :, channel], "C3x", markersize=4)
fan.set(title="Bands of 50, 80 and 95%, and three paths", ylabel="gyroscope, y axis")

mean, margin = smoothed.mean[:, channel], 1.96 * smoothed.std[:, channel]
bridge.fill_between(times, mean - margin, mean + margin, alpha=0.2, linewidth=0)
bridge.plot(times, mean)
bridge.plot(times, received[:, channel], "k.", label="seen")
bridge.plot(times[gap], truth[gap, channel], "C3x", markersize=4, label="not seen")
bridge.set(title="A gap, with its 95% band", xlabel="time (s)")
bridge.set_ylabel("gyroscope, y axis")
figure.legend(loc="outside upper right", ncols=2)
plt.show()
