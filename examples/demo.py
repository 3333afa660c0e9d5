"""Six jobs on the bundled data, each on held-out recordings and beside a baseline.

Only the second job tunes anything. The defaults were developed on these two sets
among others, so expect a smaller lead elsewhere; doc/accuracy.md has stronger rivals.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import ConfusionMatrixDisplay, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    PredefinedSplit,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skdiffusion import (
    DiffusionNetworkDensity,
    LikelihoodBankClassifier,
    SequenceLabeler,
)
from skdiffusion.datasets import load_japanese_vowels, load_shoulder_exercises
from skdiffusion.plotting import SegmentDisplay
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

watch, vowels = load_shoulder_exercises(), load_japanese_vowels()
exercises = watch.target_names[watch.target]
is_unseen = watch.fold == 0  # two of the ten subjects
ALPHAS = [0.1, 1, 10]


def summaries(X):
    return [np.r_[x.mean(0), x.std(0), x.min(0), x.max(0), x[0], x[-1]] for x in X]


forest = make_pipeline(
    FunctionTransformer(summaries), RandomForestClassifier(random_state=0)
)


def part(data, is_chosen):
    return [data.data[i] for i in np.flatnonzero(is_chosen)], data.target[is_chosen]


def classify(ax):
    """Name the exercise of an unseen subject: % right."""
    ours, plain = (
        cross_val_predict(model, watch.data, exercises, cv=PredefinedSplit(watch.fold))
        for model in (LikelihoodBankClassifier(), forest)
    )
    ConfusionMatrixDisplay.from_predictions(
        exercises, ours, cmap="Blues", colorbar=False, ax=ax
    )
    return np.mean(ours == exercises), np.mean(plain == exercises), "random forest"


def tune_networks(ax):
    """The same by diffusion networks alone, tuned by subject: % right."""
    bank = LikelihoodBankClassifier(DiffusionNetworkDensity())
    search = GridSearchCV(
        make_pipeline(DeltaFeatures(), SequenceScaler(), bank),
        {"likelihoodbankclassifier__estimator__alpha": ALPHAS},
        cv=GroupKFold(3),
    )
    known, unseen = part(watch, ~is_unseen), part(watch, is_unseen)
    search.fit(*known, groups=watch.groups[~is_unseen])
    ax.semilogx(ALPHAS, search.cv_results_["mean_test_score"], "o-")
    ax.set(xlabel="alpha", ylabel="accuracy on held-out subjects")
    plain = clone(forest).fit(*known)
    return search.score(*unseen), plain.score(*unseen), "random forest"


def label_a_stream(ax):
    """Label an unseen subject's workout: % of frames right."""
    rng, X, y = np.random.default_rng(0), [], []
    for subject in range(10):  # a workout is the subject's recordings, joined
        order = rng.permutation(np.flatnonzero(watch.groups == subject))
        X.append(np.vstack([watch.data[i] for i in order]))
        y.append(np.repeat(exercises[order], [len(watch.data[i]) for i in order]))
    found = SequenceLabeler().fit(X[:8], y[:8]).predict(X[8:])
    SegmentDisplay.from_predictions(y[8], found[0], ax=ax)

    def windows(recordings):
        return [w for x in recordings for w in np.split(x, range(50, len(x), 50))]

    middles = [labels[len(labels) // 2] for labels in windows(y[:8])]
    plain = clone(forest).fit(windows(X[:8]), middles).predict(windows(X[8:]))
    plain = np.repeat(plain, [len(window) for window in windows(X[8:])])
    truth, found = np.concatenate(y[8:]), np.concatenate(found)
    return np.mean(found == truth), np.mean(plain == truth), "forest, 5 s windows"


def decide_live(ax):
    """Name the speaker after three frames: % right."""
    (X, y), (X_test, y_test) = (part(vowels, vowels.fold == k) for k in (-1, 0))
    X_test, y_test = X_test[::2], y_test[::2]  # half of them, to be quick
    bank, counts = LikelihoodBankClassifier().fit(X, y), [1, 2, 3]
    filters, ours, plain = [bank.online_filter() for _ in X_test], [], []
    for n in counts:
        pairs = zip(filters, X_test, strict=True)
        ours.append(
            np.mean([live.update(x[n - 1]).label for live, x in pairs] == y_test)
        )
        early = clone(forest).fit([x[:n] for x in X], y)
        plain.append(early.score([x[:n] for x in X_test], y_test))
    ax.plot(counts, ours, "o-", label="online_filter")
    ax.plot(counts, plain, "s--", label="a forest for each length")
    ax.set(xlabel="frames seen", ylabel="accuracy", xticks=counts)
    ax.legend()
    return ours[-1], plain[-1], "forest for that length"


def notice_novelty(ax):
    """Notice a new speaker, each of three in turn: % AUC."""
    X_test, y_test = part(vowels, vowels.fold == 0)
    scores, is_new, areas = [], [], []
    for speaker in range(3):
        X, y = part(vowels, (vowels.fold < 0) & (vowels.target != speaker))
        ours = LikelihoodBankClassifier().fit(X, y).score_novelty(X_test)
        plain = -clone(forest).fit(X, y).predict_proba(X_test).max(axis=1)
        areas.append([roc_auc_score(y_test == speaker, s) for s in (ours, plain)])
        scores.extend(ours)
        is_new.extend(y_test == speaker)
    for name, is_chosen in ("known", np.logical_not(is_new)), ("new", is_new):
        ax.hist(np.compress(is_chosen, scores), 40, density=True, alpha=0.6, label=name)
    ax.set(xlabel="score_novelty", ylabel="density")
    ax.legend()
    return *np.mean(areas, axis=0), "forest's doubt"


def fill_a_gap(ax):
    """Fill a gap of 1.5 s for an unseen subject: % of variance explained."""
    is_raise, gap = exercises == "FEL", np.arange(40, 55)
    network = DiffusionNetworkDensity(8, horizon=len(gap), random_state=0)
    network.fit(part(watch, is_raise & ~is_unseen)[0])
    recordings = part(watch, is_raise & is_unseen)[0]
    truth = np.array(
        [x[t : t + 80] for x in recordings for t in range(0, len(x) - 80, 40)]
    )
    holed = truth.copy()
    holed[:, gap] = np.nan
    smoothed = network.smooth(holed)
    ours = np.array([each.mean[gap] for each in smoothed])
    line = np.linspace(
        truth[:, gap[0] - 1], truth[:, gap[-1] + 1], len(gap) + 2, axis=1
    )

    mean, margin = smoothed[0].mean[:, 4], 1.96 * smoothed[0].std[:, 4]
    ax.plot(truth[0, :, 4], "k.", label="true")
    ax.plot(gap, mean[gap], label="filled, with its 95% band")
    ax.fill_between(gap, (mean - margin)[gap], (mean + margin)[gap], alpha=0.2)
    ax.set(xlabel="frame", ylabel="gyroscope, y axis")
    ax.legend()
    lost, variance = truth[:, gap], truth.var(axis=1).mean(axis=0)
    errors = [np.mean((fill - lost) ** 2 / variance) for fill in (ours, line[:, 1:-1])]
    return 1 - errors[0], 1 - errors[1], "straight line"


def main():
    figure = Figure(figsize=(15, 8), layout="constrained")
    axes = figure.subplot_mosaic("abc;def").values()
    jobs = (
        classify,
        tune_networks,
        label_a_stream,
        decide_live,
        notice_novelty,
        fill_a_gap,
    )
    print(f"{'Job':<67}{'skdiffusion':>11}{'Baseline':>10}")
    for job, ax in zip(jobs, axes, strict=True):
        ours, plain, baseline = job(ax)
        title = job.__doc__.removesuffix(".")
        print(f"{title:<67}{100 * ours:>11.1f}{100 * plain:>10.1f}  {baseline}")
        ax.set_title(title.partition(":")[0])
    path = Path("build/demo.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
