"""Classify the eight benchmark sets, beside hmmlearn and MiniRocket.

Each result is kept under `--output`; delete that folder to measure afresh.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import parser, print_table
from joblib import Memory
from peers import MiniRocket, hmmlearn_for
from protocols import calibration_error, error, evaluate, standard_error
from recipes import ABLATIONS, plain_networks, tuned
from scipy.stats import gmean
from sklearn.metrics import ConfusionMatrixDisplay

from skdiffusion import LikelihoodBankClassifier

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
PEERS = {"hmmlearn": hmmlearn_for, "MiniRocket": MiniRocket()}
DEFAULT = {"default": LikelihoodBankClassifier()}


class Results:
    def __init__(self, folder, output):
        self.folder, self.evaluate = folder, Memory(output, verbose=0).cache(evaluate)

    def of(self, model, protocol="all", names=SETS):
        return [
            self.evaluate(
                model(n) if callable(model) else model, self.folder, n, protocol
            )
            for n in names
        ]

    def error_rows(self, models, protocol="all"):
        """Yield the errors, and the geometric mean of their ratios to hmmlearn's."""
        base = list(map(error, self.of(hmmlearn_for, protocol)))
        for label, model in models.items():
            errors = np.array(list(map(error, self.of(model, protocol))))
            yield label, *(f"{e:.2f}" for e in errors), f"{gmean(errors / base):.2f}"

    def burst_rows(self, names=("spoken_digits", "unistrokes")):
        timed = {"default": LikelihoodBankClassifier(dt="index")}
        for label, model in (PEERS | timed).items():
            protocol = "bursts" if label in timed else "bursts, interpolated"
            errors = map(error, self.of(model, protocol, names))
            yield label, *(f"{e:.2f}" for e in errors)


def plot_confusions(results, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 4.3), layout="constrained")
    names = "spoken_digits", "shoulder_exercises"
    outcomes = results.of(DEFAULT["default"], names=names)
    for ax, name, own in zip(axes, names, outcomes, strict=True):
        ConfusionMatrixDisplay.from_predictions(
            own.y, own.predicted, ax=ax, cmap="Blues", colorbar=False
        )
        ax.set_title(name)
    figure.savefig(path, dpi=90)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--output", type=Path, default=Path("build/accuracy"))
    args = arguments.parse_args()
    results, header = Results(args.data, args.output), [*SETS.values(), "Ratio"]
    default = results.of(DEFAULT["default"])
    plot_confusions(results, args.output / "confusion.png")
    print_table(
        ["The default", *SETS.values()],
        [
            ["standard error (%)", *(f"{standard_error(r):.1f}" for r in default)],
            ["calibration error", *(f"{calibration_error(r):.3f}" for r in default)],
        ],
    )
    print_table(["Five a class", *header], results.error_rows(PEERS | DEFAULT, "few"))
    print_table(["With bursts", "spoken", "unistrokes"], results.burst_rows())
    print_table(["Ablation", *header], results.error_rows(ABLATIONS))
    searches = {"plain networks, tuned": plain_networks(), "tuned": tuned()}
    print_table(["Errors (%)", *header], results.error_rows(PEERS | DEFAULT | searches))


if __name__ == "__main__":
    main()
