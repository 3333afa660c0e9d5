"""
What spoke for the answer
=========================

Three sensors follow a slow wave. In one class the second of them trembles for a moment,
and in another the third has a bump. The bank is told only the classes, and its
explanation points at both places.
"""

# %%
# Plant the classes
# -----------------
import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import LikelihoodBankClassifier
from skdiffusion.plotting import ExplanationDisplay

rng = np.random.default_rng(0)


def record(label):
    t = np.linspace(0, 1, rng.integers(70, 100))
    x = np.sin(6 * t[:, None] + [0, 1, 2]) + 0.2 * rng.standard_normal((len(t), 3))
    if label == "tremor":
        x[:, 1] += np.exp(-(((t - 0.7) / 0.08) ** 2)) * 1.5 * np.sin(120 * t)
    elif label == "bump":
        x[:, 2] += np.exp(-(((t - 0.3) / 0.06) ** 2)) * 2
    return x


y = ["plain", "tremor", "bump"] * 15
bank = LikelihoodBankClassifier().fit([record(label) for label in y], y)

# %%
# Explain two new recordings
# --------------------------
figure, axes = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
for axis, label in zip(axes, ["tremor", "bump"], strict=True):
    ExplanationDisplay.from_estimator(
        bank, record(label), feature_names=["first", "second", "third"], ax=axis
    )
    axis.set_title(f"A recording with a {label}")
plt.show()
