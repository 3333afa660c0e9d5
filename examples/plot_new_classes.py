"""
Meeting a new class
===================

A bank knows eight speakers. It finds that a ninth is like none of them, and then learns
that speaker from five recordings, without the old ones.
"""

# %%
# Train without one speaker
# -------------------------
import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import ConfusionMatrixDisplay

from skdiffusion import LikelihoodBankClassifier
from skdiffusion.datasets import load_japanese_vowels

data = load_japanese_vowels()
is_train, is_new = data.fold < 0, data.target == 3


def part(rows):
    return [data.data[i] for i in rows], data.target[rows]


bank = LikelihoodBankClassifier(priors="uniform")
bank.fit(*part(np.flatnonzero(is_train & ~is_new)))
X_test, y_test = part(np.flatnonzero(~is_train))
novelty = bank.score_novelty(X_test)

# %%
# Add the speaker
# ---------------
# About one known recording in twenty scores above 1.
bank.add_classes(*part(np.flatnonzero(is_train & is_new)[:5]))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.hist(
    [novelty[~is_new[~is_train]], novelty[is_new[~is_train]]],
    bins=30,
    stacked=True,
    label=["known speakers", "speaker 3"],
)
left.axvline(1, color="black", linestyle="--")
left.set(title="Before add_classes", xlabel="novelty", ylabel="recordings")
left.legend()
ConfusionMatrixDisplay.from_estimator(
    bank, X_test, y_test, cmap="Blues", colorbar=False, ax=right
)
right.set_title("After five recordings of speaker 3")
plt.show()
