"""Sets of the UCR and UEA archives, beside published results; run by accuracy.py."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import print_table
from peers import MiniRocket
from protocols import error
from recipes import Default
from scipy.stats import studentized_range

RECORD = "HIVE-COTE 2"
PUBLISHED = [RECORD, "MultiRocket-Hydra", "MiniRocket", "ROCKET"]


def published(folder):
    """Return percent right for each set, and in "archive" whether it is UCR or UEA."""
    return pd.read_csv(folder / "accuracy.csv", index_col="set")


def means(table):
    """Average over each archive's sets on which the record is known."""
    known = table.dropna(subset=RECORD).groupby("archive")
    labels = {name: f"{n} {name.upper()} sets" for name, n in known.size().items()}
    return known.mean().rename(index=labels)


def report(results, names):
    table = published(results.folder).loc[names, ["archive", *PUBLISHED]]
    ours = results.of(Default(), names, "timed")
    # Rounded as the published figures are, so that a tie is a tie.
    table.insert(0, "default", [round(100 - error(result), 1) for result in ours])
    accuracy = table.drop(columns="archive")
    print_accuracy("Right (%)", accuracy)
    print_accuracy("Mean right (%)", means(table))
    print_table(["Points behind", "Sets", "Which"], losses(accuracy))
    complete = accuracy.dropna()
    if len(complete) > 1:
        plot_ranks(complete, accuracy, results.output / "ranks.png")
    header = ["CPU time of fit and predict", "default", "MiniRocket", "Ratio"]
    print_table(header, times(names, ours, results.of(MiniRocket(), names, "timed")))


def times(names, ours, peer):
    """Yield the total times, and those of the sets that span the range of ratios."""
    seconds = np.array([[run.seconds.sum() for run in runs] for runs in (ours, peer)])
    order = np.argsort(seconds[0] / seconds[1])
    places = {"least": order[0], "median": order[len(order) // 2], "worst": order[-1]}
    rows = {"all sets": seconds.sum(axis=1)}
    rows |= {f"{label} ratio: {names[i]}": seconds[:, i] for label, i in places.items()}
    for label, (own, base) in rows.items():
        yield label, f"{own:.1f} s", f"{base:.1f} s", f"{own / base:.2f}"


def print_accuracy(title, table):
    cells = table.map(lambda value: "" if np.isnan(value) else f"{value:.1f}")
    print_table([title, *table], cells.itertuples())


def losses(accuracy):
    """Yield the sets on which the default is far behind the record and ROCKET."""
    gaps = (accuracy[[RECORD, "ROCKET"]].min(axis=1) - accuracy["default"]).round(1)
    has_record = accuracy[RECORD].notna()
    for rivals, own in (
        (f"both {RECORD} and ROCKET", gaps[has_record]),
        (f"ROCKET, where {RECORD} is not known", gaps[~has_record]),
    ):
        for points in 10, 5:
            lost = own.index[own > points]
            count = f"{len(lost)} of {len(own)}"
            yield f"over {points}, {rivals}", count, ", ".join(lost)


def critical_difference(n_sets, n_classifiers):
    """Return the least gap in mean rank that Nemenyi's test finds at 5%."""
    quantile = studentized_range.ppf(0.95, n_classifiers, np.inf)
    return quantile * np.sqrt(n_classifiers * (n_classifiers + 1) / (12 * n_sets))


def plot_ranks(complete, accuracy, path):
    """Draw the mean ranks on the `complete` sets, and all sets beside the record."""
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(9, 3.8), width_ratios=(4, 3), layout="constrained"
    )
    ranks = complete.rank(axis=1, ascending=False).mean().sort_values(ascending=False)
    reach = critical_difference(*complete.shape) / 2
    for name, rank in ranks.items():
        color = "tab:blue" if name == "default" else "tab:gray"
        left.errorbar(rank, name, xerr=reach, fmt="o", capsize=3, color=color)
        left.annotate(
            f"{rank:.2f}", (rank, name), (0, 6), textcoords="offset points", ha="center"
        )
    left.margins(y=0.15)
    left.set_title(f"Mean rank on {len(complete)} sets; 1 is best")
    left.set_xlabel("Bars that do not overlap differ (Nemenyi's test, 5%)")

    record, ours = accuracy[[RECORD, "default"]].dropna().to_numpy().T
    right.axline((100, 100), slope=1, color="tab:gray", linewidth=0.8)
    right.scatter(record, ours, 14)
    tally = (np.sum(np.sign(ours - record) == sign) for sign in (1, 0, -1))
    right.set_title("{} wins, {} ties, {} losses".format(*tally))
    limits = min(record.min(), ours.min()) - 3, 103
    right.set(xlim=limits, ylim=limits, aspect="equal")
    right.set(xlabel=f"{RECORD}, % right", ylabel="default, % right")
    figure.savefig(path, dpi=90)
