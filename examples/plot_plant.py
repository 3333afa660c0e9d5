"""
Identifying a non-linear plant
==============================

A force shakes a spring that stiffens as it stretches. A network learns the plant from
one recording of the force and the position, and then predicts the position under a new
force, without seeing it.
"""

# %%
# Record the plant
# ----------------
import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter

from skdiffusion import DiffusionNetworkDensity

rng = np.random.default_rng(0)


def record(n_frames):
    """Return the measured position and the force, side by side."""
    force = lfilter([0.5], [1, -0.6], rng.normal(size=n_frames))
    x, v, positions = 0.0, 0.0, []
    for u in force:
        positions.append(x + 0.005 * rng.normal())
        for _ in range(10):
            v += 0.05 * (u - 0.4 * v - 0.5 * x - 1.5 * x**3)
            x += 0.05 * v
    return np.column_stack([positions, force])


train, test = record(2500), record(160)

# %%
# Learn it, with and without fast units
# -------------------------------------
networks = {
    "Linear": DiffusionNetworkDensity(2, input_columns=1, n_fast_units=0, horizon=1),
    "Default": DiffusionNetworkDensity(2, input_columns=1),
}
for network in networks.values():
    network.set_params(random_state=0).fit([train])

# %%
# Run freely from the force alone
# -------------------------------
past, future = test[:20], test[20:]
frames = np.arange(len(past), len(test))
figure, axes = plt.subplots(2, sharex=True, sharey=True, layout="constrained")
for ax, (name, network) in zip(axes, networks.items(), strict=True):
    (ahead,) = network.forecast([past], len(future), inputs=future[:, 1])
    mean, margin = ahead.mean[:, 0], 1.96 * ahead.std[:, 0]
    error = np.sqrt(np.mean((mean - future[:, 0]) ** 2))
    ax.fill_between(frames, mean - margin, mean + margin, alpha=0.2, linewidth=0)
    ax.plot(frames, mean)
    ax.plot(test[:, 0], "k.", markersize=3)
    ax.set(title=f"{name} network: an error of {error:.3f}", ylabel="position")
axes[-1].set_xlabel("frame")
plt.show()
