"""Exact inference, where nothing that is latent is also random.

That is so on complete frames, if there are no hidden units, or if they start at one
point and no noise drives them. A sequence then has one possible path, and its density
is a product of Gaussians (eq. 10). The particle filter's recursion follows that path
with a single particle, whose weight is the likelihood itself.
"""

from __future__ import annotations

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.network.paths import require_room_for_paths
from skdiffusion._core.network.smc.inference import ParticleInference
from skdiffusion._core.sequences import Sequences


class ExactInference(ParticleInference):
    """Inference along the one path that is possible."""

    is_exact = True

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether the frames are known to be complete, and to fix the rest."""
        settings = self.settings
        is_fixed = settings.is_quiet and settings.has_exact_start
        if settings.has_measurement_noise:
            return False
        if settings.is_integrated:  # a particle knows only the held step
            return False
        if data is None or (settings.n_hidden > 0 and not is_fixed):
            return False
        return not data.has_missing()

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return no error, and the full sample size: all particles would be alike."""
        n_particles = float(self.monte_carlo.n_particles)
        return np.zeros(len(data)), np.full(len(data), n_particles)

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Refuse data of which one path would not fit the memory limit."""
        require_room_for_paths(self.settings.form, data, 1)

    def _can_batch(self, data: Sequences) -> bool:
        # `applies` has looked for missing entries.
        return data.times is None and not self.settings.has_state_dispersion
