"""Running filters of networks, one for each inference method that format 2 had.

Run with the package of that format, this file wrote `filters2.bin`.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from skdiffusion import DiffusionNetworkDensity, LikelihoodBankClassifier

FILE = Path(__file__).with_name("filters2.bin")
SO_FAR = 6
KINDS = {
    "lags": {"n_lags": 3},
    "lags, inputs": {"n_lags": 2, "input_columns": 1},
    "linear, lags": {"n_lags": 3, "activation": "linear"},
    "linear, lags, particles": {
        "n_lags": 3,
        "activation": "linear",
        "inference": "particles",
    },
    "noisy": {"measurement_noise": True, "measurement_std_init": 0.3},
    "sub-steps": {"step": "exact", "dt": "index"},
    "noisy, sub-steps": {
        "step": "exact",
        "dt": "index",
        "measurement_noise": True,
        "measurement_std_init": 0.3,
    },
    "dispersion": {"state_dispersion": True},
}


def go_on(online, frames, times, span=slice(SO_FAR, None)):
    rows = [
        online.update(frame, time=t)
        for frame, t in zip(frames[span], times[span], strict=True)
    ]
    names = [name for name in rows[0] if name != "label"]
    return {name: np.array([row[name] for row in rows]) for name in names}


if __name__ == "__main__":
    rng, stored = np.random.default_rng(0), {}
    X = rng.normal(size=(6, 12, 2)).cumsum(axis=1)
    frames, grid = X[0].copy(), rng.exponential(size=12).cumsum()
    frames[[4, 5, 8], 0] = np.nan
    sizes = {"n_tracking_particles": 50, "max_iter": 2, "tol": 0, "random_state": 0}
    for name, settings in KINDS.items():
        net = DiffusionNetworkDensity(1, **sizes, **settings)
        times = list(grid) if net.dt == "index" else [None] * len(grid)
        data = [pd.DataFrame(x, grid) for x in X] if net.dt == "index" else X
        models = {name: net.fit(data)}
        if name in ("lags", "noisy"):
            models[f"bank, {name}"] = LikelihoodBankClassifier(net).fit(X, [0, 1] * 3)
        for label, model in models.items():
            online = model.online_filter()
            go_on(online, frames, times, slice(SO_FAR))
            stored[label] = (
                pickle.dumps(online, protocol=4),
                frames,
                times,
                go_on(online, frames, times),
            )
    FILE.write_bytes(lzma.compress(pickle.dumps(stored, protocol=4)))
