"""
Deciding before the end
=======================

A bank names the speaker while the frames of a vowel arrive, one at a time.
"""

# %%
# Follow each recording
# ---------------------
import matplotlib.pyplot as plt
import numpy as np

from skdiffusion import LikelihoodBankClassifier
from skdiffusion.datasets import load_japanese_vowels
from skdiffusion.plotting import EvidenceDisplay

X, y = load_japanese_vowels(return_X_y=True)
bank = LikelihoodBankClassifier().fit(X[:270], y[:270])
X_test, y_test = X[270::15], y[270::15]

n_frames = min(map(len, X_test))
confidence = []
for sequence, speaker in zip(X_test, y_test, strict=True):
    live = bank.online_filter()
    answers = [live.update(frame).probabilities for frame in sequence[:n_frames]]
    confidence.append(np.array(answers)[:, bank.classes_ == speaker].ravel())

# %%
# Draw the evidence
# -----------------
# Most recordings are clear at once. On the right is the one that changes most.
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.plot(np.arange(1, n_frames + 1), np.transpose(confidence), color="C0", alpha=0.4)
left.set(title="The true speaker", xlabel="frames seen", ylabel="probability")
hardest = np.ptp(confidence, axis=1).argmax()
EvidenceDisplay.from_estimator(bank, X_test[hardest], ax=right)
right.set_title(f"One recording of speaker {y_test[hardest]}")
plt.show()
