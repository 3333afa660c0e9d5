"""Earlier frames as inputs, for any way to infer.

Each frame of the opening but its last becomes a sequence of its own. The result is
exact on complete frames. An earlier entry that is missing is held at its feature's
latest value, which still gives a proper density of the observed entries.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import FilterState, Statistics
from skdiffusion._core.network.inference import Inference, Moments, Surrogate
from skdiffusion._core.network.params import NetworkParams
from skdiffusion._core.runtime.threads import interruptible
from skdiffusion._core.sde import lags
from skdiffusion._core.sde.settings import NetworkSettings
from skdiffusion._core.sequences import Sequences


@dataclass(frozen=True)
class LagsAsInputs:
    """Wraps a way that knows no lags; `Inference` describes the methods."""

    inner: Inference
    settings: NetworkSettings

    @property
    def is_exact(self) -> bool:
        """Whether the results are free of Monte Carlo error."""
        return self.inner.is_exact

    def applies(self, data: Sequences | None) -> bool:
        """Tell whether the inner way does."""
        return self.inner.applies(data)

    def chunks(self, data: Sequences) -> list[Sequences]:
        """Cut the data as the inner way does."""
        return self.inner.chunks(data)

    def score_frames(self, params: NetworkParams, data: Sequences) -> Array:
        """Return the predictive log densities."""
        return self.inner.score_frames(params, self._pieces(data))

    def monte_carlo_error(
        self, params: NetworkParams, data: Sequences, n_repeats: int
    ) -> tuple[Array, Array]:
        """Return those of each sequence's last piece; the others are exact."""
        errors = self.inner.monte_carlo_error(params, self._pieces(data), n_repeats)
        last = self._counts(data).cumsum() - 1
        return errors[0][last], errors[1][last]

    def expect(
        self, params: NetworkParams, data: Sequences, draw: int | None
    ) -> tuple[Array, Statistics]:
        """Return the log-likelihoods and the sufficient statistics."""
        scores, statistics = self.inner.expect(params, self._pieces(data), draw)
        return self._joined(scores, data), statistics

    def surrogate(self, params: NetworkParams, data: Sequences, draw: int) -> Surrogate:
        """Add up the surrogates of each sequence's pieces."""
        inner = self.inner.surrogate(params, self._pieces(data), draw)

        def evaluate(at: NetworkParams) -> tuple[Array, Callable[[Array], Statistics]]:
            scores, statistics = inner(at)
            return (
                self._joined(scores, data),
                lambda weights: statistics(weights.repeat(self._counts(data))),
            )

        return evaluate

    def require_room_for_surrogate(self, data: Sequences) -> None:
        """Refuse what the inner way does."""
        self.inner.require_room_for_surrogate(data)

    def filter(self, params: NetworkParams, data: Sequences) -> tuple[Array, Moments]:
        """Return the predicted means, and the filtered moments."""
        return self.inner.filter(params, self._pieces(data))

    def smooth(self, params: NetworkParams, data: Sequences) -> Moments:
        """Return the smoothed moments."""
        return self.inner.smooth(params, self._pieces(data))

    def advance(
        self, params: NetworkParams, state: FilterState | None, frame: Sequences
    ) -> tuple[FilterState, Array, Moments]:
        """Filter one frame. The state is the inner one, the held frames and a count."""
        form, center = self.settings.form, self.settings.summary.center
        inner, earlier, count = state or (None, np.tile(center, form.n_lags - 1), 0)
        lagged = replace(frame, inputs=form.with_earlier(frame.inputs, earlier[None]))
        inner, log_density, moments = self.inner.advance(
            params, inner if count >= form.n_lags else None, lagged
        )
        (held,) = lags.held(frame, earlier[: len(center)])
        earlier = np.append(held, earlier[: -len(center)])
        return (inner, earlier, count + 1), log_density, moments

    def draw_last(
        self, params: NetworkParams, past: Sequences, n: int, rng: np.random.Generator
    ) -> Array:
        """Draw the units, and put the earlier frames after them."""
        pieces, earlier = self._pieces(past), self._earlier(past)[-1]
        last = pieces.take(np.array([len(pieces) - 1]))
        units = self.inner.draw_last(params, last, n, rng)
        return np.hstack([units, np.tile(earlier, (n, 1))])

    def sample(
        self,
        params: NetworkParams,
        blank: Sequences,
        rng: np.random.Generator,
        dispersion: Array | None,
        first: Array | None = None,
    ) -> Array:
        """Simulate all sequences together, one position at a time."""
        form, step, law = self.settings.form, params.step, params.law
        n, d, positions = form.n_units, form.n_observed, blank.positions
        lags.require_steps(np.diff(blank.clock, prepend=0.0) * (positions > 0))
        noise = law.noise
        if dispersion is not None:
            correlation = form.to_attributes(step)["correlation"]
            (noise,) = form.noise(step.rates, dispersion, correlation)
        is_step = (blank.clock > form.n_lags - 0.5) & (positions > 0)
        values = np.zeros((len(positions), n + form.n_lagged))
        for part, mean, covariance in (
            (is_step, np.zeros(n), noise),
            (~is_step, law.first_mean, law.first_covariance),
        ):
            std = np.sqrt(np.diag(covariance))
            unit = np.where(std > 0, std, 1.0)
            factor = np.linalg.cholesky(
                covariance / np.outer(unit, unit) + np.diag(std == 0)
            )
            values[part, :n] = mean + std * (
                rng.normal(size=(part.sum(), n)) @ factor.T
            )
        if first is not None:
            values[blank.starts] = first
        order = np.argsort(positions, kind="stable")
        for rows in interruptible(
            np.split(order, np.bincount(positions).cumsum()[:-1])[1:]
        ):
            x, earlier = np.hsplit(values[rows - 1], [n])
            values[rows, n:] = np.hstack([form.restore(x)[:, :d], earlier[:, :-d]])
            inputs = None if blank.inputs is None else blank.inputs[rows - 1]
            z = form.regressors(x, form.with_earlier(inputs, earlier))
            mean = np.exp(-law.rates) * x + z @ step.drive[0].T
            values[rows, :n] += mean * is_step[rows, None]
        return values[:, :n]

    def _earlier(self, data: Sequences) -> Array:
        center = self.settings.summary.center
        return lags.earlier(lags.held(data, center), data, self.settings.n_lags, center)

    def _counts(self, data: Sequences) -> Array:
        """Return the number of pieces of each sequence."""
        return np.minimum(data.lengths, self.settings.n_lags)

    def _pieces(self, data: Sequences) -> Sequences:
        counts = self._counts(data)
        starts = np.flatnonzero(data.positions < self.settings.n_lags)
        return Sequences(
            data.frames,
            np.append(starts, len(data.frames)),
            data.weights.repeat(counts),
            data.ids.repeat(counts),
            inputs=self.settings.form.with_earlier(data.inputs, self._earlier(data)),
        )

    def _joined(self, scores: Array, data: Sequences) -> Array:
        counts = self._counts(data)
        return np.add.reduceat(scores, counts.cumsum() - counts)
