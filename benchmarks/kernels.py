"""Compare each compiled loop with the rate at which one core can multiply and add.

Operations are those of the textbook formula. An exponential counts as 25 and a division
as 8, which is about what they cost here.
"""

import cProfile
import pstats
import warnings
from functools import partial

import numpy as np
from common import best_times, parser, print_table, standard_load
from numba import njit
from sklearn.exceptions import ConvergenceWarning

from skdiffusion import (
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
)
from skdiffusion._core.runtime.simd import WIDTH, lane_sum, splat

EXP, DIVISION, D = 25, 8, 13
FIXED = {"max_iter": 5, "tol": 0, "random_state": 0}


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


def jobs(X):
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


def main():
    X = standard_load(parser(__doc__).parse_args().data)
    warnings.simplefilter("ignore", ConvergenceWarning)
    n = 10**7
    peak = 12 * WIDTH * n / best_times(lambda: spin(n, 0.5))[0]
    rows = [["multiplying and adding in registers", "", f"{peak / 1e9:.0f}", "100%"]]
    for job, kernel, function, n_operations in jobs(X):
        seconds = np.min([seconds_in(kernel, function) for _ in range(9)])
        rate = n_operations * X[..., 0].size / seconds
        limit = peak * (2 if kernel == "run_batched" else 1)  # that one is float32
        rows.append([job, f"`{kernel}`", f"{rate / 1e9:.0f}", f"{rate / limit:.0%}"])
    print_table(("Job", "Kernel", "GFLOP/s", "Of the limit"), rows)


if __name__ == "__main__":
    main()
