"""The ways in which a classifier is tested, and the folder that keeps the results."""

import hashlib
import time
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from common import (
    folds,
    load,
    take,
)
from sklearn.base import clone
from sklearn.utils import Bunch

import skdiffusion
from skdiffusion import LikelihoodBankClassifier

N_FEW, N_DRAWS = 5, 3


class Default(LikelihoodBankClassifier):
    """Also predicts without each of its views, which needs no second fit."""

    def predict_ablated(self, X):
        """Silence one view at a time; the others keep the weights that they learned."""
        bank = self._fitted()
        batch = bank.cleaned(bank.read(X))
        views = {"members": bank.members, **bank.views}
        views.pop("words", None)  # it has no evidence
        evidence = {name: view.evidence(batch) for name, view in views.items()}
        predictions = {}
        for name, scores in evidence.items():
            rest = evidence | {name: np.zeros_like(scores)}
            logits = bank.calibrator.logits(rest, self.class_prior_, bank.shares)
            predictions[f"without {name}"] = self.classes_[logits.argmax(axis=1)]
        return predictions


@dataclass
class Results:
    """Evaluates what `output` does not hold yet, so an interrupted run goes on."""

    folder: Path
    output: Path
    n_jobs: int = 1

    def of(self, model, names, protocol="all"):
        """Return a result for each set; `model` may be a function of the set's name."""
        models = [model(name) if callable(model) else model for name in names]
        paths = [self.path(*pair, protocol) for pair in zip(models, names, strict=True)]
        joblib.Parallel(self.n_jobs, batch_size=1)(
            joblib.delayed(keep)(path, own, self.folder, name, protocol)
            for path, own, name in zip(paths, models, names, strict=True)
            if not path.exists()
        )
        return [Bunch(**np.load(path)) for path in paths]

    def path(self, model, name, protocol):
        """Hash the set, the configuration, and a peer's version or else our source."""
        code = version(model.package) if hasattr(model, "package") else source_hash()
        if protocol == "timed":  # a peer is timed again whenever we are
            code += source_hash()
        data = content_hash(self.folder / f"{name}.npz")
        key = joblib.hash(repr((data, protocol, model.get_params(), code)))
        return self.output / f"{name}-{type(model).__name__}-{key[:12]}.npz"


@cache
def source_hash():
    files = sorted(Path(skdiffusion.__file__).parent.rglob("*.py"))
    return content_hash(*files, Path(__file__))


def content_hash(*files):
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def keep(path, *arguments):
    """Evaluate, and write the file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft.npz")
    np.savez(draft, **evaluate(*arguments))
    draft.replace(path)


def evaluate(model, folder, name, protocol="all"):
    """Return the labels, predictions, confidences and CPU times of all test folds."""
    data, rng = load(folder, name), np.random.default_rng(0)
    X, splits = data.X, list(folds(data))
    if protocol == "few":
        # Sets with a single fold get several draws of their few sequences.
        splits = splits * (N_DRAWS if len(splits) == 1 else 1)
        splits = [(few(train, data.y, rng), test) for train, test in splits]
    elif protocol in ("bursts", "bursts, interpolated"):
        times = data.times or [np.arange(len(x)) for x in X]
        X = [with_bursts(x, own, rng) for x, own in zip(X, times, strict=True)]
        X = [x.dropna() if protocol == "bursts" else interpolated(x) for x in X]
    elif protocol == "timed":
        # A rehearsal on two classes loads or compiles the kernels.
        some = few(splits[0][0], data.y, rng)[: 2 * N_FEW]
        predict(model, X, data.y, some, some)
    groups = data.groups if protocol == "groups" else None
    parts = [predict(model, X, data.y, *split, groups) for split in splits]
    # A fold that has no use for a view predicts the same without it.
    return {
        name: np.concatenate([part.get(name, part["predicted"]) for part in parts])
        for name in set().union(*parts)
    }


def predict(model, X, y, train, test, groups=None):
    subjects = {} if groups is None else {"groups": groups[train]}
    start, result = time.process_time(), {"y": y[test]}
    model = clone(model).fit(take(X, train), y[train], **subjects)
    if hasattr(model, "predict_proba"):
        proba = model.predict_proba(take(X, test))
        result["predicted"] = model.classes_[proba.argmax(axis=1)]
        result["confidence"] = proba.max(axis=1)
    else:
        result["predicted"] = model.predict(take(X, test))
    result["seconds"] = [time.process_time() - start]
    if hasattr(model, "predict_ablated"):
        result |= model.predict_ablated(take(X, test))
    return result


def has_subjects(data):
    """Tell whether several subjects are known, and are not the classes."""
    if data.groups is None:
        return False
    return 1 < len(set(data.groups)) < len(set(zip(data.groups, data.y, strict=True)))


def few(train, y, rng):
    train = rng.permutation(train)
    return np.concatenate([train[y[train] == label][:N_FEW] for label in np.unique(y)])


def with_bursts(x, times, rng):
    """Blank half of the frames, in runs of 10 to 20% of the length; keep both ends."""
    n, lost = len(x), np.zeros(len(x), dtype=bool)
    while (lacking := n // 2 - lost.sum()) > 0:
        length = min(rng.integers(max(n // 10, 1), n // 5 + 1), lacking)
        start = rng.integers(1, n - length)
        lost[start : start + length] = True
    return pd.DataFrame(np.where(lost[:, None], np.nan, x), times.astype(float))


def interpolated(frame):
    return frame.interpolate(method="index").to_numpy()


def error(result, ablation="predicted"):
    return 100 * np.mean(result.get(ablation, result.predicted) != result.y)


def standard_error(result):
    return np.sqrt(error(result) * (100 - error(result)) / len(result.y))


def calibration_error(result, n_bins=15):
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(result.confidence * n_bins, n_bins - 1).astype(int)
    gaps = np.bincount(bins, result.confidence - (result.predicted == result.y))
    return np.abs(gaps).sum() / len(bins)
