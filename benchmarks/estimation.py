"""Estimates of HMMs: regime models beside statsmodels, and the solvers beside EM."""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import best_times, folds, load, print_table, take
from scipy.special import expit
from sklearn.base import clone

from skdiffusion import DiagonalGMMDensity, DiffusionNetworkDensity, HMMDensity

# For each state: the intercept, the coefficient, the noise, and the logit of leaving.
TRUTH = {
    "intercept": [-0.5, 1.0],
    "y, lag 1": [0.6, 0.3],
    "std of noise in y": [0.5, 1.0],
    "logit": [-2.5, -2.0],
    "z": [1.0, -0.8],
}


def simulate(n_frames, seed):
    rng = np.random.default_rng(seed)
    z, y, state = rng.normal(size=n_frames), np.zeros(n_frames), rng.integers(2)
    for t in range(1, n_frames):
        state ^= rng.random() < expit(TRUTH["logit"][state] + TRUTH["z"][state] * z[t])
        intercept, slope, std = (TRUTH[name][state] for name in list(TRUTH)[:3])
        y[t] = rng.normal(intercept + slope * y[t - 1], std)
    return pd.DataFrame({"y": y, "z": z})


def filardo():
    from statsmodels.tsa import regime_switching

    path = Path(regime_switching.__file__).parent / "tests/results/mar_filardo.csv"
    data = pd.read_csv(path)
    return pd.DataFrame({"y": data.dlip[1:].to_numpy(), "z": data.dmdlleading[:-1]})


def ours(table, n_lags=1, tied=()):
    hmm = HMMDensity(
        2,
        emission=DiffusionNetworkDensity(0, activation="linear", n_lags=n_lags),
        transition_columns="z",
        startprob_init="stationary",
        tied=tied,
        alpha=0,
        random_state=0,
    )
    return hmm.fit([table]).summary([table])


def theirs(table, n_lags=1, tied=()):
    import statsmodels.api as sm

    lags = np.column_stack([table.y.shift(k)[n_lags:] for k in range(1, n_lags + 1)])
    fit = sm.tsa.MarkovRegression(
        table.y.to_numpy()[n_lags:],
        2,
        exog=lags,
        exog_tvtp=sm.add_constant(table.z.to_numpy()[n_lags:]),
        switching_exog=not tied,
        switching_variance=not tied,
    ).fit()
    return fit.llf, fit.bse


def speed_rows():
    jobs = {f"simulated, {n} frames": (simulate(n, 0),) for n in (500, 2000, 10_000)}
    jobs["Filardo, 518 frames"] = filardo(), 4, ("weights", "dispersion")
    for name, job in jobs.items():
        own, peer = best_times(lambda: ours(*job), lambda: theirs(*job), repeats=2)  # noqa: B023
        *_, given = ours(*job).fit.values()
        scores = f"{given.log_likelihood:.2f}", f"{theirs(*job)[0]:.2f}"
        yield name, *scores, f"{own:.2f}", f"{peer / own:.1f}"


def coverage_rows(n_series):
    hits = []
    for seed in range(n_series):
        table = ours(simulate(1000, seed)).to_frame()
        is_logit = table.index.get_level_values("part").str.startswith("log-odds")
        table = pd.concat(
            [table[~is_logit], table[is_logit].rename({"intercept": "logit"})]
        )
        rows = [table.xs(name, level="parameter") for name in TRUTH]
        hits.append(
            [
                (row["2.5%"] <= truth) & (truth <= row["97.5%"])
                for row, truth in zip(rows, TRUTH.values(), strict=True)
            ]
        )
    for name, shares in zip(TRUTH, 100 * np.mean(hits, axis=0), strict=True):
        yield name, *(f"{share:.1f}" for share in shares)


def regime_speed_table():
    warnings.simplefilter("ignore")  # Filardo's likelihood has no maximum
    header = "Series", "Our log-likelihood", "statsmodels'", "Ours (s)", "Times as fast"
    print_table(header, speed_rows())


def regimes_table(series=200):
    print_table(["Parameter", "State 0, % covered", "State 1"], coverage_rows(series))


# How much of EM's gain over a single Gaussian do the other solvers reach? Scores are
# log-likelihoods per frame, summed over all paths whatever the solver.


MODELS = {
    "HMM, 10 states": HMMDensity(10),
    "HMM, 5 states of 4 Gaussians": HMMDensity(5, emission=DiagonalGMMDensity(4)),
    "mixture of 16": DiagonalGMMDensity(16),
}
RUNS = {
    "em": {"solver": "em"},
    "viterbi": {"solver": "viterbi"},
    "gradient": {"solver": "gradient"},
    "start": {"max_iter": 0},
}


def evaluate(template, splits):
    """Return the training and test scores, the mean iterations, and CPU seconds."""
    totals, n_frames, n_iter, seconds = np.zeros(2), np.zeros(2), [], 0.0
    for split in splits:
        start = time.process_time()
        model = clone(template).set_params(tol=1e-3, random_state=0).fit(split[0])
        seconds += time.process_time() - start
        n_iter.append(model.n_iter_)
        totals += [model.score_samples(X).sum() for X in split]
        n_frames += [sum(map(len, X)) for X in split]
    return totals / n_frames, np.mean(n_iter), seconds


def solver_rows(splits, base):
    for name, template in MODELS.items():
        for run, settings in RUNS.items():
            model = clone(template).set_params(**settings)
            scores, n_iter, seconds = evaluate(model, splits)
            if run == "em":
                gain = scores - base
            cells = [f"{score:.3f}" for score in scores]
            cells += [f"{share:.1%}" for share in (scores - base) / gain]
            yield name, run, *cells, f"{n_iter:.0f}", f"{seconds:.1f}"


def solvers_table(folder):
    data = load(folder, "arabic_digits")
    (fold,) = folds(data)
    splits = [
        [take(data.X, rows[data.y[rows] == digit]) for rows in fold]
        for digit in np.unique(data.y)
    ]
    for solver in "em", "viterbi":  # loads the compiled kernels
        HMMDensity(solver=solver).fit(splits[0][0][:10])
    base, _, _ = evaluate(DiagonalGMMDensity(), splits)
    print(f"One Gaussian: {base[0]:.3f} on the training set, {base[1]:.3f} on test\n")
    header = ["Model", "Solver", "Train", "Test", "Share, train", "Share, test"]
    print_table([*header, "Mean iterations", "CPU seconds"], solver_rows(splits, base))
