"""Time each job beside its peers, on one core."""

import os
import warnings
from copy import deepcopy
from functools import partial

# JAX sizes its pool of threads from the cores that it may use when it is imported.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import numpy as np
from common import best_times, parser, print_table, standard_load
from rivals import Dynamax, Hmmlearn, JaxFilter, Pomegranate, fit_gaussian_mixture
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)

FIXED = {"max_iter": 5, "tol": 0, "random_state": 0}


def ergodic(n_states):
    return HMMDensity(n_states, topology="ergodic", **FIXED)


def refit(model, X, n_iter):
    model.set_params(warm_start=True, max_iter=n_iter).fit(X)


def per_iteration(ours, theirs, n_iter=(10, 2), repeats=5):
    """Take the difference of two fits, so that nobody is timed on a start."""
    fits, extra = [ours, *theirs], np.repeat(n_iter, [1, len(theirs)])
    longer = [partial(fit, 1 + n) for fit, n in zip(fits, extra.tolist(), strict=True)]
    times = best_times(*longer, *(partial(fit, 1) for fit in fits), repeats=repeats)
    return (times[: len(fits)] - times[len(fits) :]) / extra


def hmm_times(X, n_states, kinds, repeats, n_iter):
    """Yield the times of an EM iteration, a score, a decoding and a smoothing."""
    ours, peers = ergodic(n_states).fit(X), [kind(X, n_states) for kind in kinds]
    fits = [peer.fit for peer in peers]
    yield per_iteration(partial(refit, ours, X), fits, n_iter, repeats)
    methods = {
        "score": ours.score_samples,
        "decode": ours.decode,
        "smooth": ours.smooth,
    }
    for name, own in methods.items():
        theirs = [getattr(peer, name) for peer in peers]
        yield best_times(partial(own, X), *theirs, repeats=repeats)


def figure(value):
    return f"{float(f'{value:.3g}'):,g}"


def row(job, times, names):
    fastest = times[1:].argmin()
    own, other = 1000 * times[[0, 1 + fastest]]
    return job, figure(own), names[fastest], figure(other), f"{other / own:.1f}x"


def one_prediction(X):
    y = np.arange(len(X)) % 10
    bank = LikelihoodBankClassifier(ergodic(8)).fit(X, y)
    peers, x = [Hmmlearn(X[y == label], 8) for label in range(10)], X[0]
    for peer in peers:
        peer.fit(2)
    return best_times(
        lambda: bank.predict([x]),
        lambda: np.argmax([peer.model.score(x) for peer in peers]),
        repeats=200,
    )


def hmm_shapes(folder, only):
    X, long = standard_load(folder), standard_load(folder, 300_000).reshape(1, -1, 13)
    wide = np.dstack([np.roll(X, shift, axis=0) for shift in range(5)])[..., :62]
    # pomegranate loops over time in Python, which rules it out on a long sequence.
    every, scans = (Hmmlearn, Pomegranate, Dynamax), (Hmmlearn, Dynamax)
    shapes = {  # X, the states, the peers, the repeats and the iterations
        "1,000 sequences of 100 frames": (X, 8, every, 5, (10, 2)),
        "20 sequences of 100 frames": (X[:20], 8, every, 25, (20, 5)),
        "one sequence of 300,000 frames": (long, 8, scans, 3, (8, 3)),
        "10,000 sequences of 4 frames": (
            X[:400].reshape(-1, 4, 13),
            8,
            every,
            2,
            (6, 1),
        ),
        "2 states": (X, 2, every, 3, (10, 1)),
        "64 states, 200 sequences": (X[:200], 64, every, 2, (4, 1)),
        "1 feature": (X[..., :1].copy(), 8, every, 3, (10, 1)),
        "62 features": (wide.copy(), 8, every, 2, (6, 1)),
    }
    for name, (data, n_states, kinds, *options) in shapes.items():
        if not is_chosen(name, only):
            continue
        names = [kind.name for kind in kinds]
        rows = [row("", t, names) for t in hmm_times(data, n_states, kinds, *options)]
        yield name, *(f"{ratio} {peer[0]}, {own} ms" for _, own, peer, _, ratio in rows)


def other_jobs(folder):
    X = standard_load(folder)
    yield row("one prediction, 10 HMMs", one_prediction(X), ["hmmlearn"])

    ours = partial(refit, DiagonalGMMDensity(32, **FIXED).fit(X), X)
    times = per_iteration(ours, [partial(fit_gaussian_mixture, np.vstack(X), 32)])
    yield row("EM iteration, 32-component mixture", times, ["GaussianMixture"])

    # Training makes the weights less even, so the filter resamples more often.
    for n_iter in 5, 30:
        yield from network_jobs(X, n_iter)


def network_jobs(X, n_iter):
    default = DiffusionNetworkDensity(4, activation="logistic", n_particles=20, **FIXED)
    default.set_params(max_iter=n_iter).fit(X)
    plain, peer = (
        deepcopy(default).set_params(inference="particles"),
        JaxFilter(default, X),
    )
    for name, network in {"plain": plain, "default": default}.items():
        times = best_times(partial(network.score_samples, X), peer.score, repeats=7)
        yield row(f"network after {n_iter} iterations: {name} score", times, ["JAX"])

    def ours(n_more):
        refit(deepcopy(plain), X, n_more)

    def gradients(n_more):
        for _ in range(n_more):
            peer.gradient()

    times = per_iteration(ours, [gradients], (3, 1), repeats=4)
    yield row("the same: training iteration", times, ["JAX"])


def imputations(folder):
    """Time switching diffusions on one recording that lacks a tenth of its entries."""
    frames, rng = np.vstack(standard_load(folder)), np.random.default_rng(0)
    state = DiffusionNetworkDensity(0, activation="linear", covariance_type="full")
    for n_features in 1, 3:
        x = frames[:, :n_features]
        model = ergodic(3).set_params(emission=state).fit([x[:5000]])
        scattered = rng.random(x.shape) < 0.1
        dropouts = np.repeat(rng.random((len(x) // 50, 1)) < 0.1, 50, axis=0)
        calls = [
            partial(model.impute, [np.where(lost, np.nan, x)])
            for lost in (scattered, dropouts)
        ]
        yield n_features, *map(figure, 1000 * best_times(*calls, repeats=3))


def is_chosen(name, only):
    return only is None or name.startswith(tuple(only))


def main():
    options = parser(__doc__)
    options.add_argument(
        "--only", nargs="+", help='"jobs", "impute", or the beginnings of shapes'
    )
    arguments = options.parse_args()
    folder, only = arguments.data, arguments.only
    warnings.simplefilter("ignore", ConvergenceWarning)
    if is_chosen("jobs", only):
        header = "Job", "Ours (ms)", "Fastest peer", "Peer (ms)", "Ratio"
        print_table(header, other_jobs(folder))
    if is_chosen("impute", only):
        header = "Features of 100,000 frames", "Scattered (ms)", "Dropouts of 50 (ms)"
        print_table(header, imputations(folder))
    header = "Shape", "EM iteration", "Score", "Decode", "Smooth"
    print_table(header, hmm_shapes(folder, only))


if __name__ == "__main__":
    main()
