"""
Speakers without labels
=======================

Nine men say the same two Japanese vowels. A clusterer that is told only how many they
are finds who spoke which utterance.
"""

# %%
# Cluster the utterances
# ----------------------
import matplotlib.pyplot as plt
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import ConfusionMatrixDisplay, adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from skdiffusion import SequenceMixture
from skdiffusion.datasets import load_japanese_vowels

X, speakers = load_japanese_vowels(return_X_y=True)
X, speakers = X[:270], speakers[:270]
clusters = SequenceMixture(n_components=9).fit_predict(X)

# %%
# Compare them with the speakers
# ------------------------------
# The numbers of clusters mean nothing, so each is put under its speaker.
counts = contingency_matrix(speakers, clusters)
_, order = linear_sum_assignment(counts, maximize=True)
display = ConfusionMatrixDisplay(counts[:, order]).plot(cmap="Blues", colorbar=False)
index = adjusted_rand_score(speakers, clusters)
display.ax_.set(
    xlabel="cluster", ylabel="speaker", title=f"Adjusted Rand index {index:.2f}"
)
plt.show()
