"""Measure the default classifier on the eight sets, the archive and a large set.

Each result is kept under `--output`, so an interrupted run goes on. Ours are measured
afresh after any change to the package's source.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import archive
import matplotlib.pyplot as plt
import numpy as np
from common import load, parser, print_table
from peers import RECORDED, MiniRocket, hmmlearn_for
from protocols import Results, calibration_error, error, has_subjects, standard_error
from recipes import Default
from scipy.stats import gmean
from sklearn.metrics import ConfusionMatrixDisplay

SETS = {
    "arabic_digits": "Arabic",
    "characters": "chars",
    "japanese_vowels": "vowels",
    "lip_letters": "lips",
    "pen_digits": "pen",
    "shoulder_exercises": "shoulder",
    "spoken_digits": "spoken",
    "unistrokes": "unistr.",
}
WITH_BURSTS = ["spoken_digits", "unistrokes"]
WITH_CONFUSIONS = ["spoken_digits", "shoulder_exercises"]
PEERS = {"hmmlearn": hmmlearn_for, "MiniRocket": MiniRocket()}
SECTIONS = ["archive", "large", "eight", "ablation", "calibration", "few", "bursts"]


@dataclass
class Report:
    """Prints the tables; each of `SECTIONS` is a method."""

    results: Results
    names: list[str]
    archive_results: Results
    archive_names: list[str]
    large_names: list[str]
    measures_peers: bool

    def archive(self):
        if self.archive_names:
            archive.report(self.archive_results, self.archive_names)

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
            table = archive.published(self.archive_results.folder)
            right = {
                label: [100 - error(run, key) for run in runs]
                for label, key in ablations(runs)
            }
            means = archive.means(table.loc[self.archive_names].assign(**right))
            archive.print_accuracy("Ablation: mean right (%)", means[list(right)].T)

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
            print_table([title, *map(SETS.get, self.names), *last], rows)

    def peer(self, label, protocol):
        """Return a peer's errors."""
        if self.measures_peers:
            return list(map(error, self.results.of(PEERS[label], self.names, protocol)))
        names = WITH_BURSTS if "bursts" in protocol else SETS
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


def main():
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--output", type=Path, default=Path("build/accuracy"))
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="these tables")
    add("--sets", nargs="+", metavar="NAME", help="only these sets")
    add("--jobs", type=int, default=1, help="processes, each with a set of its own")
    add("--peers", action="store_true", help="measure their errors on the eight sets")
    args = arguments.parse_args()
    folder = args.data / "archive"
    groups = list(SETS), list(archive.published(folder).index), ["Crop"]
    if unknown := set(args.sets or ()).difference(*groups):
        arguments.error(f"there is no set named {', '.join(sorted(unknown))}")
    names, archive_names, large_names = (
        [name for name in group if name in (args.sets or group)] for group in groups
    )
    results = Results(args.data, args.output, args.jobs)
    report = Report(
        results,
        names,
        replace(results, folder=folder),
        archive_names,
        large_names,
        args.peers,
    )
    for section in args.only:
        getattr(report, section)()


if __name__ == "__main__":
    main()
