"""
Regression on sequences
=======================

A spring is shaken by noise, and recorded for a random time. How strongly is it damped?
Fisher scores turn each recording into a row of a table, and a ridge does the rest.
"""

# %%
# Simulate recordings
# -------------------
# The springs also differ in frequency and in gain, which the model has to ignore.
import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import lfilter
from sklearn.linear_model import RidgeCV
from sklearn.metrics import PredictionErrorDisplay
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skdiffusion import FisherScores

rng = np.random.default_rng(0)


def record(damping):
    pole = np.exp(-damping + 1j * rng.uniform(0.4, 0.8))
    kicks = rng.normal(0, rng.uniform(0.5, 2), (rng.integers(300, 600), 1))
    return lfilter([1], np.poly([pole, pole.conjugate()]), kicks, axis=0)


y = rng.uniform(0.02, 0.4, 300)
X = [record(damping) for damping in y]
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

# %%
# Fit and predict
# ---------------
model = make_pipeline(FisherScores(), RidgeCV(np.logspace(-2, 2, 9)))
model.fit(X_train, y_train)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for offset, index in enumerate([y.argmax(), y.argmin()]):
    x = X[index]
    left.plot(x / x.std() + 7 * offset, linewidth=0.8, label=f"damping {y[index]:.2f}")
left.set(xlabel="frame", yticks=[])
left.legend()
PredictionErrorDisplay.from_estimator(
    model, X_test, y_test, kind="actual_vs_predicted", ax=right
)
right.set_title(f"$R^2$ = {model.score(X_test, y_test):.2f} on new recordings")
plt.show()
