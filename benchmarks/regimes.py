"""Regime models beside statsmodels: the time of a fit with errors, and coverage."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from common import best_times, print_table
from scipy.special import expit
from statsmodels.tsa import regime_switching

from skdiffusion import DiffusionNetworkDensity, HMMDensity

N_SERIES = 200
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


def speed():
    jobs = {f"simulated, {n} frames": (simulate(n, 0),) for n in (500, 2000, 10_000)}
    jobs["Filardo, 518 frames"] = filardo(), 4, ("weights", "dispersion")
    for name, job in jobs.items():
        own, peer = best_times(lambda: ours(*job), lambda: theirs(*job), repeats=2)  # noqa: B023
        *_, given = ours(*job).fit.values()
        scores = f"{given.log_likelihood:.2f}", f"{theirs(*job)[0]:.2f}"
        yield name, *scores, f"{own:.2f}", f"{peer / own:.1f}"


def coverage():
    hits = []
    for seed in range(N_SERIES):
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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header = "Series", "Our log-likelihood", "statsmodels'", "Ours (s)", "Times as fast"
    print_table(header, speed())
    print_table(["Parameter", "State 0, % covered", "State 1"], coverage())
