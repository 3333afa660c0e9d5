"""
States, a forecast and a decision
=================================

Three questions about one smartwatch recording: which phase is the arm in, what comes
next, and which exercise is it?
"""

# %%
# Leave one person out
# --------------------
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from skdiffusion import DiffusionNetworkDensity, HMMDensity, LikelihoodBankClassifier
from skdiffusion.datasets import load_shoulder_exercises
from skdiffusion.plotting import EvidenceDisplay, ForecastDisplay, StateDisplay

data = load_shoulder_exercises()
X = [pd.DataFrame(x, columns=data.feature_names) for x in data.data]
y, is_new = data.target_names[data.target], data.groups == 0
recording = X[np.flatnonzero(is_new & (y == "FEL"))[0]]
same_exercise = [X[i] for i in np.flatnonzero(~is_new & (y == "FEL"))]

# %%
# Three models
# ------------
# The HMM and the classifier learn from the other people. The network learns this
# person's rhythm from the recording's later part.
hmm = HMMDensity(4, topology="ergodic", random_state=0).fit(same_exercise)
network = DiffusionNetworkDensity(random_state=0).fit([recording[120:]])
bank = LikelihoodBankClassifier().fit(
    [X[i] for i in np.flatnonzero(~is_new)], y[~is_new]
)

# %%
# Their answers
# -------------
figure, axes = plt.subplots(1, 3, figsize=(12, 3.1), layout="constrained")
StateDisplay.from_estimator(hmm, recording[:120], feature="ax", ax=axes[0])
ForecastDisplay.from_estimator(network, recording[:70], 50, feature="ax", ax=axes[1])
axes[1].plot(recording["ax"][69:120], "k:", linewidth=1)
EvidenceDisplay.from_estimator(bank, recording[:50], ax=axes[2])
titles = (
    "Phases of a movement",
    "What comes next (dotted: the truth)",
    "Which exercise?",
)
for ax, title in zip(axes, titles, strict=True):
    ax.set_title(title)
for ax in axes[:2]:
    ax.set_ylim(-1.2, 2.9)
    ax.get_legend().set_loc("upper left")
axes[2].get_legend().set_loc("center right")
plt.show()
