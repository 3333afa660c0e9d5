"""
A density of your own: directions
=================================

A few short methods make a von Mises density that is an estimator, an HMM's emission and
a member of a bank. Here it finds the two winds at a simulated weather station, and then
tells apart two stations that have the same winds.
"""

# %%
# The density
# -----------
# Each column is an angle, with a ``direction`` and a ``concentration`` about it. The
# prior is ``alpha`` imagined frames that point nowhere. ``draw`` is optional; it adds
# sampling.
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, special, stats
from sklearn.model_selection import cross_val_score

from skdiffusion import FrameDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion.testing import check_density


@np.vectorize
def concentration_for(length):
    """Return the concentration at which the mean unit vector has this length."""
    length = np.clip(length, 1e-6, 1 - 1e-6)
    return optimize.brentq(lambda k: special.i1e(k) / special.i0e(k) - length, 0, 1e6)


class VonMisesDensity(FrameDensity):
    """Independent angles, in radians."""

    def initialize(self, frames, weights, rng):
        direction = np.angle(weights @ np.exp(1j * frames))
        return {"direction": direction, "concentration": np.ones(len(direction))}

    def log_density(self, params, frames):
        terms = stats.vonmises.logpdf(
            frames, params["concentration"], params["direction"]
        )
        return terms.sum(axis=1)

    def statistics(self, params, frames, weights):
        cos, sin = weights @ np.cos(frames), weights @ np.sin(frames)
        return {"cos": cos, "sin": sin, "frames": weights.sum()}

    def maximize(self, params, statistics, alpha):
        n_frames = statistics["frames"] + alpha
        if n_frames == 0:
            return params
        mean = (statistics["cos"] + 1j * statistics["sin"]) / n_frames
        return {
            "direction": np.angle(mean),
            "concentration": concentration_for(abs(mean)),
        }

    def log_prior(self, params, alpha):
        concentration = params["concentration"]
        return -alpha * np.sum(concentration + np.log(special.i0e(concentration)))

    def draw(self, params, n_frames, rng):
        shape = n_frames, len(params["direction"])
        return rng.vonmises(params["direction"], params["concentration"], shape)


# %%
# Two stations
# ------------
# At both the wind switches between two directions, at one slowly and at the other
# quickly. One of them lies where the angle wraps round, which a Gaussian cannot follow.
rng = np.random.default_rng(0)
switching = np.repeat([0.04, 0.3], 30)
winds = (rng.random((60, 100)) < switching[:, None]).cumsum(axis=1) % 2
X = list(rng.vonmises(np.where(winds, 3.0, 0.5), 4.0)[..., None])
y = np.repeat(["slow", "quick"], 30)

check_density(VonMisesDensity(), X)

# %%
# As an HMM's emission
# --------------------
hmm = HMMDensity(2, emission=VonMisesDensity(), topology="ergodic", random_state=0)
hmm.fit(X[:30])
directions = np.array([state.direction_[0] for state in hmm.emissions_])
print("directions:", directions.round(2))
print(hmm.transition_table())

figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
axes.plot(X[0][:, 0], ".", color="gray", label="measured")
axes.plot(directions[hmm.decode(X)[0]], drawstyle="steps-mid", label="decoded wind")
axes.set(xlabel="frame", ylabel="direction (radians)")
axes.legend()

# %%
# In a bank
# ---------
# The directions alone say nothing about the station; their timing does.
accuracy = {
    name: cross_val_score(LikelihoodBankClassifier(density), X, y, cv=3).mean()
    for name, density in [("von Mises", VonMisesDensity()), ("von Mises HMM", hmm)]
}
for name, value in accuracy.items():
    print(f"{name}: {value:.0%}")

plt.show()
