"""Times on one core, beside the peers and beside the arithmetic limit."""

import cProfile
import importlib.util
import os
import pstats
import time
from copy import deepcopy
from functools import partial

import numpy as np
from common import best_times, folds, load, print_table, spaced, standard_load, take
from numba import njit
from scipy.linalg import block_diag
from scipy.special import exprel
from sklearn.utils import Bunch

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    FisherScores,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._core.runtime.simd import WIDTH, lane_sum, splat

FIXED = {"max_iter": 5, "tol": 0, "random_state": 0}


def use_one_core():
    """Call this before importing JAX, which starts a thread for each allowed core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def ergodic(n_states):
    return HMMDensity(n_states, topology="ergodic", **FIXED)


def refit(model, X, n_iter):
    model.set_params(warm_start=True, max_iter=n_iter).fit(X)
    assert model.n_iter_ == n_iter, "a fit that stops early cannot be timed"


def per_iteration(ours, theirs, n_iter=(10, 2), repeats=5):
    """Take the difference of two fits, so that nobody is timed on a start.

    The first fit after another library's may pay for fresh pages of memory. On a long
    sequence that costs hmmlearn more than several iterations, so it is not counted.
    """
    extra = np.repeat(n_iter, [1, len(theirs)])
    calls = [
        partial(fit, n)
        for fit, n_more in zip([ours, *theirs], extra.tolist(), strict=True)
        for n in (1, 1, 1 + n_more)
    ]
    _, shorter, longer = best_times(*calls, repeats=repeats).reshape(-1, 3).T
    # A busy machine can still reverse the two. NaN then shows that the time is unknown.
    return np.where(longer > shorter, longer - shorter, np.nan) / extra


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
    from speed_peers import Hmmlearn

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
    from speed_peers import Dynamax, Hmmlearn, Pomegranate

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
        if only and not name.startswith(tuple(only)):
            continue
        names = [kind.name for kind in kinds]
        rows = [row("", t, names) for t in hmm_times(data, n_states, kinds, *options)]
        yield name, *(f"{ratio} {peer[0]}, {own} ms" for _, own, peer, _, ratio in rows)


def other_jobs(folder):
    from speed_peers import fit_gaussian_mixture

    X = standard_load(folder)
    yield row("one prediction, 10 HMMs", one_prediction(X), ["hmmlearn"])

    ours = partial(refit, DiagonalGMMDensity(32, **FIXED).fit(X), X)
    times = per_iteration(ours, [partial(fit_gaussian_mixture, np.vstack(X), 32)])
    yield row("EM iteration, 32-component mixture", times, ["GaussianMixture"])

    # Training makes the weights less even, so the filter resamples more often.
    for n_iter in 5, 30:
        yield from network_jobs(X, n_iter)


def network_jobs(X, n_iter):
    from speed_peers import JaxFilter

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


def hmm_speed_table(folder, shapes=()):
    """--shapes gives the beginnings of the only rows to run, such as "one" or "64"."""
    use_one_core()
    header = "Shape", "EM iteration", "Score", "Decode", "Smooth"
    print_table(header, hmm_shapes(folder, shapes))


def other_speed_table(folder):
    use_one_core()
    header = "Job", "Ours (ms)", "Fastest peer", "Peer (ms)", "Ratio"
    print_table(header, other_jobs(folder))


def impute_speed_table(folder):
    header = "Features of 100,000 frames", "Scattered (ms)", "Dropouts of 50 (ms)"
    print_table(header, imputations(folder))


# One iteration of EM in a linear network. The peers get the fitted network as a
# state-space model, and must give its score. Only their smoother is timed, with the
# lag-one moments that EM needs; ours includes the statistics and the M-step.


N_FRAMES, N_ITERATIONS, REPEATS = 20_000, 10, 3
JITTER = 1e-10  # dynamax cannot do without measurement noise
# Sequences, features, hidden units, the share of NaN, and measurement noise.
LOADS = [
    (200, 13, 8, 0.0, False),
    (200, 13, 8, 0.1, False),
    (200, 3, 4, 0.0, False),
    (200, 3, 4, 0.1, False),
    (200, 13, 8, 0.0, True),
]


def state_space(net):
    """Return the network's step of length one, and its first frame."""
    d, n = len(net.initial_mean_), len(net.leak_)
    gain, std = exprel(-net.leak_), net.dispersion_ * np.sqrt(exprel(-2 * net.leak_))
    return Bunch(
        matrix=np.diag(np.exp(-net.leak_)) + gain[:, None] * net.weights_,
        push=gain * net.biases_,
        noise=block_diag(net.correlation_, np.eye(n - d)) * np.outer(std, std),
        design=np.eye(d, n),
        measurement=np.diag(net.measurement_std_**2),
        mean=np.append(net.initial_mean_, net.hidden_mean_),
        covariance=block_diag(net.initial_covariance_, np.diag(net.hidden_std_**2)),
    )


def with_statsmodels(law, X):
    """Return its smoother, for each of its two ways to filter."""
    from statsmodels.tsa.statespace.kalman_smoother import (
        SMOOTHER_STATE,
        SMOOTHER_STATE_AUTOCOV,
        SMOOTHER_STATE_COV,
        KalmanSmoother,
    )

    def smoother(is_univariate):
        models = [KalmanSmoother(*law.design.shape) for _ in X]
        for model, x in zip(models, X, strict=True):
            model.bind(np.ascontiguousarray(x))
            model["design"], model["obs_cov"] = law.design, law.measurement
            model["transition"], model["state_intercept"] = law.matrix, law.push
            model["selection"], model["state_cov"] = np.eye(len(law.push)), law.noise
            model.initialize_known(law.mean, law.covariance)
            model.filter_univariate = is_univariate
        wanted = SMOOTHER_STATE | SMOOTHER_STATE_COV | SMOOTHER_STATE_AUTOCOV
        return lambda: sum(model.smooth(wanted).llf_obs.sum() for model in models)

    return [smoother(False), smoother(True)]


def with_dynamax(law, X):
    """Return its compiled smoother, mapped over the sequences. It takes no NaN."""
    if np.isnan(X).any():
        return []
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.linear_gaussian_ssm.inference import lgssm_smoother, make_lgssm_params

    measurement = law.measurement + JITTER * np.eye(len(law.design))
    given = law.mean, law.covariance, law.matrix, law.noise, law.design, measurement
    params = make_lgssm_params(
        *map(jax.numpy.array, given), dynamics_bias=jax.numpy.array(law.push)
    )

    @jax.jit
    def expect(params, X):  # summed at once, so the compiler need not store the moments
        result = jax.vmap(lgssm_smoother, (None, 0))(params, X)
        moments = result.smoothed_covariances, result.smoothed_cross_covariances
        means = result.smoothed_means.sum((0, 1))
        return result.marginal_loglik.sum(), means, [m.sum((0, 1)) for m in moments]

    X = jax.numpy.array(X)
    return [lambda: float(jax.block_until_ready(expect(params, X))[0])]


def least_time(function, score=None):
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    if score is not None:
        np.testing.assert_allclose(result, score, rtol=1e-5)
    return min(times)


def kalman_row(frames, n_sequences, n_features, n_hidden, missing, is_noisy):
    X = frames[..., :n_features].reshape(n_sequences, -1, n_features)
    X = np.where(np.random.default_rng(0).random(X.shape) < missing, np.nan, X)
    net = DiffusionNetworkDensity(
        n_hidden,
        activation="linear",
        covariance_type="full",
        measurement_noise=is_noisy,
        max_iter=N_ITERATIONS,
        tol=0,
        random_state=0,
    ).fit(X)
    law, score = state_space(net), net.score_samples(X).sum()
    # A further fit has one E-step more than it has iterations, and that counts too.
    further = net.set_params(warm_start=True)
    ours = least_time(lambda: further.fit(X)) / further.n_iter_
    cells, peers = [], []
    for name, build in ("statsmodels", with_statsmodels), ("dynamax", with_dynamax):
        runs = build(law, X) if importlib.util.find_spec(name) else []
        times = [least_time(run, score) for run in runs]
        cells.append(f"{1e3 * min(times):.0f}" if times else "")
        peers += times
    load = f"{n_sequences} x {X.shape[1]} x {n_features}", n_hidden, f"{missing:.0%}"
    ratio = f"{min(peers) / ours:.1f}" if peers else ""
    return *load, "yes" if is_noisy else "no", f"{1e3 * ours:.1f}", *cells, ratio


def kalman_speed_table(folder):
    use_one_core()
    frames = standard_load(folder, N_FRAMES)
    header = ["Sequences x frames x features", "Hidden", "NaN", "Measurement noise"]
    header += ["Ours, ms", "statsmodels", "dynamax", "Times as fast"]
    print_table(header, (kalman_row(frames, *shape) for shape in LOADS))


# Fisher scores beside MiniRocket, and live answers beside `predict`


TRANSFORMED = "ItalyPowerDemand SwedishLeaf Haptics UWaveGestureLibrary LSST NATOPS"


def against_minirocket(folder, name):
    from aeon.transformations.collection.convolution_based import MiniRocket

    X = np.array(spaced(load(folder / "archive", name).X))
    channels = X.swapaxes(1, 2).copy()
    ours, theirs = FisherScores().fit(X), MiniRocket(random_state=0).fit(channels)
    times = best_times(
        partial(ours.transform, X), partial(theirs.transform, channels), repeats=2
    )
    return [
        name,
        " x ".join(map(str, X.shape)),
        f"{len(ours.get_feature_names_out()):,}",
        *(f"{1000 * seconds:.0f} ms" for seconds in times),
        f"{times[1] / times[0]:.1f}",
    ]


def fisher_speed_table(folder):
    header = "Set", "Shape", "Scores", "`FisherScores`", "MiniRocket", "Times as fast"
    print_table(header, (against_minirocket(folder, n) for n in TRANSFORMED.split()))


def live_rows(folder):
    """Time ten words of 50 frames, under banks of ten classes and 13 features."""
    data = load(folder, "arabic_digits")
    train, test = next(folds(data))
    train = np.random.default_rng(0).permutation(train)[:1000]
    words = [x[:50] for x in take(data.X, test) if len(x) >= 50][::30][:10]
    for name, member in ("default", None), ("HMMs", HMMDensity(8)):
        bank = LikelihoodBankClassifier(member, random_state=0)
        bank.fit(take(data.X, train), data.y[train])

        def by_blocks(size, bank=bank):
            for word in words:
                live = bank.online_filter()
                for first in range(0, 50, size):
                    live.extend(word[first : first + size])

        def by_frames(bank=bank):
            for word in words:
                live = bank.online_filter()
                for frame in word:
                    live.update(frame)

        predict, update, *blocks = best_times(
            lambda bank=bank: [bank.predict([word]) for word in words],
            by_frames,
            lambda: by_blocks(10),
            lambda: by_blocks(50),
        )
        ratios = (f"{each / predict:.2f}" for each in blocks)
        yield name, f"{100 * predict:.2f}", f"{update / 50 / predict:.3f}", *ratios


def live_speed_table(folder):
    header = "Bank", "`predict` (ms)", "one `update`", "blocks of 10", "one block"
    print_table(header, live_rows(folder))


# Each compiled loop beside the rate at which one core can multiply and add. Operations
# are those of the textbook formula. An exponential counts as 25 and a division as 8.


EXP, DIVISION, D = 25, 8, 13


@njit
def spin(n, x):
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    for _ in range(n):
        a, b, c, d, e, f = (
            a * x + x,
            b * x + x,
            c * x + x,
            d * x + x,
            e * x + x,
            f * x + x,
        )
    return lane_sum(a + b + c + d + e + f)


def seconds_in(kernel, function):
    profile = cProfile.Profile()
    profile.runcall(function)
    functions = pstats.Stats(profile).stats.items()
    return sum(own for (_, _, name), (_, _, own, *_) in functions if name == kernel)


def kernel_jobs(X):
    """Yield a job, its kernel, a call that runs it once, and the operations a frame."""
    hmm = HMMDensity(8, topology="ergodic", **FIXED).fit(X)
    mixture = DiagonalGMMDensity(32, **FIXED).fit(X)
    full, network = (
        GMMDensity(8, **FIXED).fit(X),
        DiffusionNetworkDensity(activation="logistic", **FIXED).fit(X),
    )

    def e_step(model):
        return lambda: model.set_params(warm_start=True, max_iter=0).fit(X)

    yield "32 diagonal Gaussians", "diagonal_logs", e_step(mixture), 32 * 4 * D
    yield "their odds", "to_odds", e_step(mixture), 32 * (EXP + 4)
    yield "their statistics", "add_powers", e_step(mixture), 32 * (4 * D + 2)
    yield "8 full Gaussians", "gaussian_logs", e_step(full), 8 * D * (D + 5)
    yield (
        "forward and backward",
        "sum_paths",
        e_step(hmm),
        6 * 64 + 8 * (EXP + 8) + EXP + 2 * DIVISION,
    )
    yield "Viterbi", "_best_paths", lambda: hmm.decode(X), 2 * 64 + 8
    activation = EXP + DIVISION + 3
    particle = 4 * (activation + 5) + 2 * 4 * (4 + 4) + 3 * 4 + EXP
    shared = D * activation + 2 * (D + 4) * (3 * D + 1)
    yield "particle filter", "run_batched", partial(network.score, X), 20 * particle
    yield "what its particles share", "observe", partial(network.score, X), shared


def kernel_rows(X):
    n = 10**7
    peak = 12 * WIDTH * n / best_times(lambda: spin(n, 0.5))[0]
    yield "multiplying and adding in registers", "", f"{peak / 1e9:.0f}", "100%"
    for job, kernel, function, n_operations in kernel_jobs(X):
        seconds = np.min([seconds_in(kernel, function) for _ in range(9)])
        rate = n_operations * X[..., 0].size / seconds
        limit = peak * (2 if kernel == "run_batched" else 1)  # that one is float32
        yield job, f"`{kernel}`", f"{rate / 1e9:.0f}", f"{rate / limit:.0%}"


def kernels_table(folder):
    header = "Job", "Kernel", "GFLOP/s", "Of the limit"
    print_table(header, kernel_rows(standard_load(folder)))
