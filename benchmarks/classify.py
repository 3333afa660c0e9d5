"""The accuracy of classifiers: the default, banks of networks, and explanations."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import EIGHT_SETS, chosen, folds, load, print_table, take
from peers import RECORDED, MiniRocket, hmmlearn_for
from protocols import (
    Default,
    Results,
    calibration_error,
    error,
    has_subjects,
    standard_error,
)
from scipy.stats import gmean, studentized_range
from sklearn.metrics import ConfusionMatrixDisplay, roc_auc_score

from skdiffusion import (
    DiffusionNetworkDensity,
    GMMDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

WITH_BURSTS = ["spoken_digits", "unistrokes"]
WITH_CONFUSIONS = ["spoken_digits", "shoulder_exercises"]
PEERS = {"hmmlearn": hmmlearn_for, "MiniRocket": MiniRocket()}


@dataclass
class Report:
    """Prints the tables of the default classifier."""

    results: Results
    names: list[str]
    archive_results: Results
    archive_names: list[str]
    large_names: list[str]
    measures_peers: bool

    def archives(self):
        table = published(self.archive_results.folder)
        if self.archive_names:
            print_archives(self.archive_results, table.loc[self.archive_names])

    def large(self):
        results = replace(self.results, folder=self.results.folder / "large")
        runs = results.of(Default(), self.large_names, "timed")
        rows = (
            (name, f"{100 - error(run):.1f}", f"{run.seconds.sum():.0f}")
            for name, run in zip(self.large_names, runs, strict=True)
        )
        if runs:
            print_table(["Large set", "Right (%)", "CPU seconds"], rows)

    def eight(self):
        runs = self.results.of(Default(), self.names)
        errors = [f"{standard_error(run):.1f}" for run in runs]
        last = ["the default's standard error", *errors, ""]
        self.print("Errors (%)", [*self.comparison(runs, "all"), last], "Ratio")
        if set(WITH_CONFUSIONS) <= set(self.names):
            plot_confusions(self.results)

    def ablation(self):
        runs = self.results.of(Default(), self.names)
        rows = (self.row(label, runs, "all", key) for label, key in ablations(runs))
        self.print("Ablation: errors (%)", rows, "Ratio")
        if self.archive_names:
            runs = self.archive_results.of(Default(), self.archive_names, "timed")
            table = published(self.archive_results.folder)
            right = {
                label: [100 - error(run, key) for run in runs]
                for label, key in ablations(runs)
            }
            mean = archive_means(table.loc[self.archive_names].assign(**right))
            print_accuracy("Ablation: mean right (%)", mean[list(right)].T)

    def calibration(self):
        results = self.results
        known = [n for n in self.names if has_subjects(load(results.folder, n))]
        plain = dict(zip(self.names, results.of(Default(), self.names), strict=True))
        grouped = dict(zip(known, results.of(Default(), known, "groups"), strict=True))

        def row(label, runs, measure):
            cells = (f"{measure(runs[n]):.3f}" if n in runs else "" for n in self.names)
            return label, *cells

        rows = [
            row("calibration error", plain, calibration_error),
            row("the same with `groups`", grouped, calibration_error),
            row("share wrong with `groups`", grouped, lambda run: error(run) / 100),
        ]
        self.print("Probabilities", rows)

    def few(self):
        runs = self.results.of(Default(), self.names, "few")
        self.print("Five a class: errors (%)", self.comparison(runs, "few"), "Ratio")

    def bursts(self):
        part = replace(self, names=[n for n in self.names if n in WITH_BURSTS])
        rows = {label: part.peer(label, "bursts, interpolated") for label in PEERS}
        runs = self.results.of(Default(dt="index"), part.names, "bursts")
        rows["default"] = map(error, runs)
        cells = ([label, *(f"{e:.2f}" for e in row)] for label, row in rows.items())
        part.print("With bursts: errors (%)", cells)

    def print(self, title, rows, *last):
        if self.names:
            print_table([title, *map(EIGHT_SETS.get, self.names), *last], rows)

    def peer(self, label, protocol):
        """Return a peer's errors."""
        if self.measures_peers:
            return list(map(error, self.results.of(PEERS[label], self.names, protocol)))
        names = WITH_BURSTS if "bursts" in protocol else EIGHT_SETS
        recorded = dict(zip(names, RECORDED[label, protocol], strict=True))
        return [recorded[name] for name in self.names]

    def comparison(self, runs, protocol):
        for label in PEERS:
            errors = self.peer(label, protocol)
            yield label, *(f"{e:.2f}" for e in errors), self.ratio(errors, protocol)
        yield self.row("default", runs, protocol)

    def row(self, label, runs, protocol, key="predicted"):
        errors = [error(run, key) for run in runs]
        # No error at all counts as half of one, or it would take the ratio to zero.
        least = [50 / len(run.y) for run in runs]
        ratio = self.ratio(np.maximum(errors, least), protocol)
        return label, *(f"{e:.2f}" for e in errors), ratio

    def ratio(self, errors, protocol):
        """Return the geometric mean of the errors over hmmlearn's."""
        base = self.peer("hmmlearn", protocol)
        return f"{gmean(np.divide(errors, base)):.2f}" if base else ""


def ablations(runs):
    """Return the label of each row of an ablation, and the key of its predictions."""
    keys = sorted({key for run in runs for key in run if key.startswith("without")})
    return [("default", "predicted"), *zip(keys, keys, strict=True)]


def plot_confusions(results):
    figure, axes = plt.subplots(1, 2, figsize=(9, 4.3), layout="constrained")
    runs = results.of(Default(), WITH_CONFUSIONS)
    for ax, name, run in zip(axes, WITH_CONFUSIONS, runs, strict=True):
        ConfusionMatrixDisplay.from_predictions(
            run.y, run.predicted, ax=ax, cmap="Blues", colorbar=False
        )
        ax.set_title(name)
    figure.savefig(results.output / "confusion.png", dpi=90)


def table_of(method):
    """Return a table that prints a method of `Report`; all have the same options."""

    def table(folder, sets=(), jobs=1, peers=False, output=Path("build/accuracy")):
        """--sets names the only sets to run, in --jobs processes.

        --peers measures hmmlearn and MiniRocket on the eight sets again. Each result is
        kept under --output, so an interrupted run goes on. Ours are measured afresh
        after any change to the package's source.
        """
        archive = folder / "archive"
        groups = EIGHT_SETS, sorted(p.stem for p in archive.glob("*.npz")), ["Crop"]
        chosen(sets, [name for group in groups for name in group])
        eight, archived, large = (
            [name for name in group if name in (sets or group)] for group in groups
        )
        results = Results(folder, output, jobs)
        method(
            Report(
                results, eight, replace(results, folder=archive), archived, large, peers
            )
        )

    return table


archives_table = table_of(Report.archives)
large_table = table_of(Report.large)
eight_sets_table = table_of(Report.eight)
five_a_class_table = table_of(Report.few)
lost_frames_table = table_of(Report.bursts)
calibration_table = table_of(Report.calibration)
ablation_table = table_of(Report.ablation)


# The UCR and UEA archives, beside published results


RECORD = "HIVE-COTE 2"
PUBLISHED = [RECORD, "MultiRocket-Hydra", "MiniRocket", "ROCKET"]


def published(folder):
    """Return percent right for each set, and in "archive" whether it is UCR or UEA."""
    return pd.read_csv(folder / "accuracy.csv", index_col="set")


def archive_means(table):
    """Average over each archive's sets on which the record is known."""
    known = table.dropna(subset=RECORD).groupby("archive")
    labels = {name: f"{n} {name.upper()} sets" for name, n in known.size().items()}
    return known.mean().rename(index=labels)


def print_archives(results, table):
    names, table = list(table.index), table.loc[:, ["archive", *PUBLISHED]]
    ours = results.of(Default(), names, "timed")
    # Rounded as the published figures are, so that a tie is a tie.
    table.insert(0, "default", [round(100 - error(result), 1) for result in ours])
    accuracy = table.drop(columns="archive")
    print_accuracy("Right (%)", accuracy)
    print_accuracy("Mean right (%)", archive_means(table))
    print_table(["Points behind", "Sets", "Which"], losses(accuracy))
    complete = accuracy.dropna()
    if len(complete) > 1:
        plot_ranks(complete, accuracy, results.output / "ranks.png")
    header = ["CPU time of fit and predict", "default", "MiniRocket", "Ratio"]
    print_table(
        header, cpu_times(names, ours, results.of(MiniRocket(), names, "timed"))
    )


def cpu_times(names, ours, peer):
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


# Banks of diffusion networks beside banks of HMMs


REPEATED = "shoulder_exercises"
WORDS = [name for name in EIGHT_SETS if name != REPEATED]


def members(name):
    topology = "ergodic" if name == REPEATED else "auto"
    pooled = GMMDensity(prior_type="pooled")
    return (
        DiffusionNetworkDensity(),
        HMMDensity(10, topology=topology),
        HMMDensity(10, topology=topology, emission=pooled),
    )


def bank_errors(data, densities):
    """Return each bank's percent wrong, and its CPU seconds to fit and predict."""
    wrong, seconds = np.zeros((2, len(densities)))
    X = DeltaFeatures().fit_transform(data.X)  # it learns nothing
    for train, test in folds(data):
        scaler = SequenceScaler().fit(take(X, train))
        known, new = (scaler.transform(take(X, rows)) for rows in (train, test))
        for k, density in enumerate(densities):
            start = time.process_time()
            bank = LikelihoodBankClassifier(density, random_state=0)
            predicted = bank.fit(known, data.y[train]).predict(new)
            seconds[k] += time.process_time() - start
            wrong[k] += (predicted != data.y[test]).sum()
    return 100 * wrong / (data.fold >= 0).sum(), seconds


def network_rows(folder):
    bank_errors(
        load(folder, "japanese_vowels"), members("")
    )  # which compiles the loops
    results = []
    for name in *WORDS, REPEATED:
        errors, seconds = bank_errors(load(folder, name), members(name))
        results.append([*errors, seconds[0] / seconds[1]])
        yield f"`{name}`", *(f"{value:.2f}" for value in results[-1])
    means = gmean(results[: len(WORDS)])
    yield "geometric mean of the first seven", *(f"{value:.2f}" for value in means)
    ratios = (f"{means[0] / mean:.2f}" for mean in means[:3])
    yield "the network's errors over those", *ratios, ""


def networks_table(folder):
    header = "Set", "Network", "HMM", "HMM, full covariances", "Time over the HMM's"
    print_table(header, network_rows(folder))


# The protocol of Table 1 of Movellan, Mineiro and Williams (1999), on AVLetters


FRAME_RATE = 25
# The paper's dispersion and activation are fixed, so they need features of order one.
UNIT = 100.0
ALPHAS = 0.1, 1, 10


def lip_models():
    """Yield each row's name, density and values of alpha."""
    for n_states in 5, 10, 12:
        yield f"HMM, {n_states} states", HMMDensity(n_states, max_iter=10), ALPHAS
    yield "Network", DiffusionNetworkDensity(), ALPHAS
    paper = DiffusionNetworkDensity.from_paper(4, dt=1 / FRAME_RATE, max_iter=1)
    yield "The paper's network, 4 hidden units", paper, ALPHAS[:1]


def lip_accuracy(density, alpha, X, data):
    """Return the percentage of the utterances that is read rightly."""
    bank = LikelihoodBankClassifier(
        density, alpha=alpha, priors="uniform", random_state=0
    )
    right = []
    for train, test in folds(data):
        bank.fit(take(X, train), data.y[train])
        right.extend(bank.predict(take(X, test)) == data.y[test])
    return 100 * np.mean(right)


def lip_rows(data):
    deltas = DeltaFeatures("backward")  # it learns nothing, so it may see every fold
    X = deltas.fit_transform([frames / UNIT for frames in data.X])
    for name, density, alphas in lip_models():
        start = time.process_time()
        row = {alpha: lip_accuracy(density, alpha, X, data) for alpha in alphas}
        cells = (f"{row[alpha]:.1f}" if alpha in row else "" for alpha in ALPHAS)
        seconds = (time.process_time() - start) / len(alphas)
        yield name, *cells, f"{max(row.values()):.1f}", f"{seconds:.0f}"


def lip_reading_table(folder):
    header = ["Model", *(f"alpha {alpha:g}" for alpha in ALPHAS), "Best"]
    print_table(
        [*header, "CPU seconds an alpha"], lip_rows(load(folder, "lip_letters"))
    )


# How well `explain` finds a mark that was planted in a known place


MARKS = {
    "wiggle": lambda u: 1.2 * np.sin(8 * np.pi * u),
    "bump": lambda u: 2 * np.sin(np.pi * u),
    "level": lambda u: np.full(len(u), 1.2),
}
DENSITIES = {"default": None, "`HMMDensity(8)`": HMMDensity(8, random_state=0)}


def planted(mark, y, rng):
    """Return noisy waves, with the mark where `y` is one, and the mark's places."""
    X, places = [], []
    for label in y:
        t = np.linspace(0, 1, rng.integers(70, 100))
        x = np.sin(6 * t)[:, None] + 0.3 * rng.standard_normal((len(t), 3))
        place = ((t > 0.6) & (t < 0.8))[:, None] & [False, True, False]
        x[place] += label * mark((t[place[:, 1]] - 0.6) / 0.2)
        X.append(x)
        places.append(place)
    return X, places


def mark_found(density, mark):
    rng, y = np.random.default_rng(2), np.arange(40) % 2
    bank = LikelihoodBankClassifier(density).fit(planted(mark, y, rng)[0], y)
    X, places = planted(mark, np.ones(10), rng)
    pairs = list(zip(places, bank.explain(X), strict=True))
    area = np.mean([roc_auc_score(p.ravel(), e.ravel()) for p, e in pairs])
    return f"{area:.2f} ({sum(p.flat[e.argmax()] for p, e in pairs)})"


def explanations_table():
    rows = (
        [name, *(mark_found(density, mark) for mark in MARKS.values())]
        for name, density in DENSITIES.items()
    )
    print_table(["Bank", *MARKS], rows)
