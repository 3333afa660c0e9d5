"""Long gaps, cut into sub-steps by blank frames, around any way to infer.

A gap is cut into as many equal parts as it has reference steps, to the nearest whole
number. The cuts depend on no parameter, so training sees one model throughout.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics
from skdiffusion._core.network.inference import Inference, Moments, Surrogate
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.runtime.memory import require_memory
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import gaps

MAX_SUB_STEPS = 64
"""Of one gap, so that a stray time costs little. A longer gap has longer sub-steps."""

# A hair over a half, so that rounding in the times cannot decide a gap of 2.5 steps.
_ROUND_UP = 0.5 + 1e-6


def needs_sub_steps(settings: NetworkSettings, data: Sequences | None) -> bool:
    """Tell whether the exact step has no closed form, and gaps may be long."""
    if not settings.has_exact_step or settings.is_integrated:
        return False
    return data is None or any(data.map(lambda chunk: chunk.times is not None))


@dataclass(frozen=True)
class SubSteps:
    """An `Inference` that hands finer sequences to another, and drops what it added.

    Attributes
    ----------
    inner : Inference
        One that applies to any data.
    step : float
        The reference step, in the units of the sequences' times.
    """

    inner: Inference
    step: float

    @property
    def is_exact(self) -> bool:
        """Whether the inner way is."""
        return self.inner.is_exact

    def applies(self, data: Sequences | None) -> bool:
        """Serve any data."""
        return True

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data as the inner way does."""
        return self.inner.chunks(data)

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the log densities of the frames; a blank one has none."""
        fine, kept = self._refined(data)
        return self.inner.score_frames(params, fine)[kept]

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return the errors and sample sizes of the finer sequences."""
        return self.inner.monte_carlo_error(params, self._refined(data)[0], n_repeats)

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods, and the statistics of the sub-steps."""
        return self.inner.expect(params, self._refined(data)[0], draw)

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Return the surrogate of the finer sequences."""
        return self.inner.surrogate(params, self._refined(data)[0], draw)

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Count the blank frames too."""
        self.inner.require_room_for_surrogate(self._refined(data)[0])

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Filter through the blank frames."""
        fine, kept = self._refined(data)
        predicted, (mean, variance) = self.inner.filter(params, fine)
        return predicted[kept], Moments(mean[kept], variance[kept])

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Smooth through the blank frames."""
        fine, kept = self._refined(data)
        mean, variance = self.inner.smooth(params, fine)
        return Moments(mean[kept], variance[kept])

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter up to a frame. The state is the inner one and the last frame."""
        inner = None
        if state is not None:
            inner, previous = state
            fine, _ = self._refined(Sequences(**previous).followed_by(frame))
            for row in range(1, len(fine.frames) - 1):
                blank = fine.gather(np.array([row]), np.array([1]))
                inner, _, _ = self.inner.advance(params, inner, blank)
        inner, log_density, moments = self.inner.advance(params, inner, frame)
        return (inner, vars(frame)), log_density, moments

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw the last frame, which is also that of the finer sequence."""
        return self.inner.draw_last(params, self._refined(past)[0], n, rng)

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None,
        first: Array | None = None,
    ) -> Array:
        """Simulate on the finer grid."""
        fine, kept = self._refined(blank)
        return self.inner.sample(params, fine, rng, dispersion, first)[kept]

    def _refined(self, data: Sequences) -> tuple[Sequences, Array]:
        """Return the finer sequences, and the rows in them of the frames of `data`."""
        if data.times is None:
            return data, np.arange(len(data.frames))
        # Each frame is followed by the blanks of the next gap, which hold its inputs.
        n_steps = np.roll(gaps(data, self.step), -1)
        counts = np.clip(np.floor(n_steps + _ROUND_UP), 1, MAX_SUB_STEPS).astype(int)
        require_memory(
            float(counts.sum()) * (data.frames.shape[1] + 3),
            f"Cutting the gaps into {counts.sum()} sub-steps",
        )
        rows = np.repeat(np.arange(len(counts)), counts)
        kept, fine = np.cumsum(counts) - counts, data.gather(rows, data.sum(counts))
        places = np.arange(len(rows)) - kept[rows]
        fine.frames[places > 0] = np.nan
        times = data.times[rows] + places * (self.step * n_steps / counts)[rows]
        return replace(fine, times=times), kept
