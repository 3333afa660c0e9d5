"""The peers of the tables of times, each in the fastest mode that we found.

A peer's `fit(n_iter)` starts from given parameters, so it pays for no initialisation.
"""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hmmlearn.hmm import GaussianHMM
from sklearn.mixture import GaussianMixture

logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def spread_means(frames, n_states):
    return frames[:: len(frames) // n_states][:n_states].copy()


class Hmmlearn:
    name = "hmmlearn"

    def __init__(self, X, n_states):
        self.frames, self.lengths = np.vstack(X), [len(x) for x in X]
        self.n_states, self.variances = n_states, self.frames.var(axis=0)

    def fit(self, n_iter):
        n = self.n_states
        self.model = model = GaussianHMM(
            n, n_iter=n_iter, tol=-np.inf, implementation="scaling", init_params=""
        )
        model.startprob_, model.transmat_ = np.full(n, 1 / n), np.full((n, n), 1 / n)
        model.means_ = spread_means(self.frames, n)
        model.covars_ = np.tile(self.variances, (n, 1))
        model.fit(self.frames, self.lengths)
        assert model.monitor_.iter == n_iter, "a fit that stops early cannot be timed"

    def score(self):
        return self.model.score(self.frames, self.lengths)

    def decode(self):
        return self.model.decode(self.frames, self.lengths)

    def smooth(self):
        return self.model.predict_proba(self.frames, self.lengths)


class Pomegranate:
    name = "pomegranate"

    def __init__(self, X, n_states):
        import torch

        torch.set_num_threads(1)
        self.X, self.n_states = torch.tensor(X, dtype=torch.float32), n_states
        self.means = spread_means(np.vstack(X), n_states).astype(np.float32)

    def fit(self, n_iter):
        import torch
        from pomegranate.distributions import Normal
        from pomegranate.hmm import DenseHMM

        n, variances = self.n_states, self.X.var(dim=(0, 1))
        states = [
            Normal(mean.copy(), variances.clone(), "diag", check_data=False)
            for mean in self.means
        ]
        self.model = DenseHMM(
            states, torch.full((n, n), 1 / n), torch.full((n,), 1 / n), check_data=False
        )
        for _ in range(n_iter):
            self.model.summarize(self.X)
            self.model.from_summaries()

    def score(self):
        return self.model.log_probability(self.X)

    def decode(self):
        return self.model.viterbi(self.X)

    def smooth(self):
        return self.model.predict_proba(self.X)


class Dynamax:
    name = "dynamax"

    def __init__(self, X, n_states):
        from dynamax.hidden_markov_model import DiagonalGaussianHMM

        self.X, hmm = jnp.asarray(X), DiagonalGaussianHMM(n_states, X.shape[-1])
        self.start, properties = hmm.initialize(
            emission_means=jnp.asarray(spread_means(np.vstack(X), n_states)),
            emission_scale_diags=jnp.tile(self.X.std(axis=(0, 1)), (n_states, 1)),
        )
        state = hmm.initialize_m_step_state(self.start, properties)

        def step(params, X):  # `fit_em` would compile this anew in every call
            statistics, _ = jax.vmap(partial(hmm.e_step, params))(X)
            return hmm.m_step(params, properties, statistics, state)[0]

        self.step = jax.jit(step)
        self.scores = jax.jit(jax.vmap(hmm.marginal_log_prob, (None, 0)))
        self.paths = jax.jit(jax.vmap(hmm.most_likely_states, (None, 0)))
        smoother = jax.vmap(hmm.smoother, (None, 0))
        self.shares = jax.jit(lambda params, X: smoother(params, X).smoothed_probs)

    def fit(self, n_iter):
        self.params = self.start
        for _ in range(n_iter):
            self.params = jax.block_until_ready(self.step(self.params, self.X))

    def score(self):
        return self.scores(self.params, self.X).block_until_ready()

    def decode(self):
        return self.paths(self.params, self.X).block_until_ready()

    def smooth(self):
        return self.shares(self.params, self.X).block_until_ready()


def fit_gaussian_mixture(frames, n_components, n_iter):
    GaussianMixture(
        n_components,
        covariance_type="diag",
        max_iter=n_iter,
        tol=0,
        init_params="random_from_data",
        random_state=0,
    ).fit(frames)


class JaxFilter:
    """A fitted network's particle filter, in float32, on noise drawn beforehand."""

    name = "JAX"

    def __init__(self, network, X):
        (n_sequences, n_frames, d), rng = X.shape, np.random.default_rng(0)
        center, scale = network.activation_center_, network.activation_scale_
        kept = -np.expm1(-network.leak_) / np.maximum(network.leak_, 1e-300)
        kept = np.where(network.leak_ > 0, kept, 1.0)
        variance = kept * (1 + np.exp(-network.leak_)) / 2 * network.dispersion_**2
        params = {
            "keep": np.exp(-network.leak_),
            "weights": (kept / scale)[:, None] * network.weights_,
            "biases": kept * (network.biases_ - network.leak_ * center) / scale,
            "log_std": np.log(np.sqrt(variance) / scale),
            "hidden_mean": network.hidden_mean_,
            "hidden_std": network.hidden_std_,
        }
        shape = n_sequences, n_frames, network.n_particles, network.n_hidden
        arrays = (X - center[:d]) / scale[:d], rng.normal(size=shape)
        self.args = jax.tree.map(
            partial(jnp.asarray, dtype=jnp.float32),
            (params, *arrays, rng.random(shape[:2])),
        )
        self.log_units = (n_frames - 1) * np.log(scale[:d]).sum()
        batched = jax.vmap(filter_one, (None, 0, 0, 0))
        self.scores = jax.jit(batched)
        self.gradients = jax.jit(jax.grad(lambda *args: batched(*args).sum()))

    def score(self):
        """Return the log densities, given the first frames."""
        return np.asarray(self.scores(*self.args)) - self.log_units

    def gradient(self):
        return jax.block_until_ready(self.gradients(*self.args))


def filter_one(params, x, normals, uniforms):
    n_particles, d = normals.shape[1], x.shape[1]
    keep, weights, std = params["keep"], params["weights"], jnp.exp(params["log_std"])
    pushes = 2 * jnp.tanh(x[:-1] / 2) @ weights[:, :d].T + params["biases"]
    surprises = (x[1:] - keep[:d] * x[:-1] - pushes[:, :d]) / std[:d]
    even, places = -jnp.log(n_particles), jnp.arange(n_particles)

    def step(cloud, frame):
        (hidden, log_weights), (surprise, push, noise, uniform) = cloud, frame
        active = 2 * jnp.tanh(hidden / 2)
        misses = surprise - active @ (weights[:d, d:].T / std[:d])
        log_weights = log_weights - (misses**2).sum(axis=1) / 2
        log_total = jax.nn.logsumexp(log_weights)
        shares = jnp.exp(log_weights - log_total)
        resample = 1 / (shares**2).sum() < n_particles / 2
        marks = (places + uniform) / n_particles
        parents = jnp.searchsorted(shares.cumsum()[:-1], marks, method="compare_all")
        means = keep[d:] * hidden + push + active @ weights[d:, d:].T
        hidden = means[jnp.where(resample, parents, places)] + std[d:] * noise
        return (hidden, jnp.where(resample, even, log_weights - log_total)), log_total

    hidden = params["hidden_mean"] + params["hidden_std"] * normals[0]
    frames = surprises, pushes[:, d:], normals[1:], uniforms[1:]
    _, log_totals = jax.lax.scan(step, (hidden, jnp.full(n_particles, even)), frames)
    return (
        log_totals - params["log_std"][:d].sum() - d * jnp.log(2 * jnp.pi) / 2
    ).sum()
