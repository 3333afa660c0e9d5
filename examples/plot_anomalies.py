"""
Finding faults in a machine
===========================

A detector learns from a machine that runs well, with no labels and no window length.
Later three things go wrong, and it says when, and in which sensor.
"""

# %%
# Record the machine
# ------------------
# Its vibration is periodic, its flow follows its pressure, and it slowly warms up.
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.signal import lfilter

from skdiffusion import SequenceAnomalyDetector
from skdiffusion.plotting import AnomalyDisplay
from skdiffusion.preprocessing import labels_to_intervals

rng, time = np.random.default_rng(0), np.arange(6000)
load = lfilter([0.6], [1, -0.8], rng.normal(size=len(time)))
machine = pd.DataFrame(
    {
        "vibration": np.sin(time / 4) + np.sin(time / 2) / 2,
        "pressure": load,
        "flow": 2 * load,
        "temperature": time / 1000,
    }
) + rng.normal(0, 0.1, (len(time), 4))
healthy, later = machine[:4500], machine[4500:].reset_index(drop=True)

later.loc[300:360, "vibration"] = np.sin(np.arange(61) / 2)
later.loc[700:780, "flow"] *= -1
later.loc[1100:1160, "temperature"] = later.temperature[1100]

# %%
# Find the faults
# ---------------
detector = SequenceAnomalyDetector(contamination=0.005).fit([healthy])
(alarms,), (oddness,) = detector.predict_frames([later]), detector.explain([later])
events = labels_to_intervals(alarms, unlabelled=1)
for start, stop in zip(events.starts, events.stops, strict=True):
    sensor = later.columns[oddness[start:stop].sum(axis=0).argmax()]
    print(f"frames {start} to {stop}: {sensor}")

_, ax = plt.subplots(figsize=(9, 4), layout="constrained")
AnomalyDisplay.from_estimator(detector, later, feature="vibration", ax=ax)
plt.show()
