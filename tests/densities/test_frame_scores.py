"""No frame's score depends on later frames, and together they are the sequence's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skdiffusion import DiffusionNetworkDensity, HMMDensity

RNG = np.random.default_rng(0)
PHASE = 0.3 * np.arange(200) + RNG.uniform(0, 2 * np.pi, (6, 1))
X = RNG.normal(np.dstack([np.sin(PHASE), np.cos(PHASE)]), 0.15)
SHORT = {"max_iter": 5, "tol": 0, "random_state": 0}
MODELS = {
    "noisy": DiffusionNetworkDensity(1, measurement_noise=True, **SHORT),
    "logistic": DiffusionNetworkDensity(2, **SHORT),
    "lags": DiffusionNetworkDensity(2, n_lags=2, **SHORT),
    "blind": DiffusionNetworkDensity(2, inference="particles", **SHORT),
    "kalman": DiffusionNetworkDensity(
        1, activation="linear", measurement_noise=True, **SHORT
    ),
    "switching": HMMDensity(2, emission=DiffusionNetworkDensity(0), **SHORT),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_spike_changes_no_earlier_score(name):
    model = MODELS[name].fit(X[:, :40])
    for is_holed in False, True:
        x = X[0].copy()
        x[37:40, 0] = np.nan if is_holed else x[37:40, 0]
        (clean,) = model.score_frames([x])
        for place in 40, 150:
            spiked = x.copy()
            spiked[place, 0] += 3
            (frames,) = model.score_frames([spiked])
            assert_allclose(frames[:place], clean[:place], atol=1e-9)
            assert frames[place] < clean[place] - 5
        assert_allclose(clean[:100].sum(), model.score([x[:100]]), atol=1e-4)
        error = 0
        if isinstance(model, DiffusionNetworkDensity):
            (error,) = model.monte_carlo_error([x]).standard_error
        assert_allclose(clean.sum(), model.score([x]), atol=4 * error + 1e-9)
