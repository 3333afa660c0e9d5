"""The anomaly detector, with no argument, on streams and on whole recordings."""

import time

import numpy as np
from common import (
    folds,
    load,
    print_table,
    take,
)
from scipy.signal import argrelmax, correlate
from sklearn.metrics import f1_score, roc_auc_score

from skdiffusion import SequenceAnomalyDetector

STREAMS = {
    "one feature": ["ucr", "nab", "smap", "msl", "mgab"],
    "several features": ["smap_multivariate", "msl_multivariate"],
}
RECORDINGS = [
    "archive/PLAID",
    "archive/NATOPS",
    "archive/SwedishLeaf",
    "japanese_vowels",
    "shoulder_exercises",
]
N_THRESHOLDS, NEAR = 250, 100


def streams(folder, name):
    """Yield the labels, training length, first feature, oddness and alarms of each."""
    data = load(folder / "anomalies", name)
    for x, y, n_train in zip(data.X, data.y, data.n_train, strict=True):
        detector = SequenceAnomalyDetector().fit([x[:n_train]])
        (scores,) = detector.score_frames([x])
        yield y > 0, n_train, x[:, 0], -scores, scores < detector.frame_offset_


def widest_margin(x):
    """Return TSB-AD's: the lag of the autocorrelation's highest peak, or else 125."""
    x = x[:20_000].astype(float) - x[:20_000].mean()
    products = correlate(x, x, method="fft")[len(x) - 1 :][3:401]
    (peaks,) = argrelmax(products)
    best = peaks[products[peaks].argmax()] if peaks.size else 0
    return best + 3 if 3 <= best <= 300 else 125


def volume_under_pr(y, oddness, widest):
    """Return the VUS-PR of Paparrizos and others (2022): a mean over margins."""
    cuts = np.sort(oddness)[::-1][np.linspace(0, len(y) - 1, N_THRESHOLDS).astype(int)]
    ranks = np.searchsorted(-cuts, -oddness)  # the first cut that marks each frame
    starts, stops = np.flatnonzero(np.diff(y, prepend=0, append=0)).reshape(-1, 2).T

    def marked(rows, weights=None):
        return np.bincount(ranks[rows], weights, N_THRESHOLDS).cumsum()

    n_marked, n_right, areas = marked(slice(None)), marked(y), []
    for width in range(widest + 1):
        half, credit = width // 2, np.zeros(len(y) + 2 * widest)
        fading = np.sqrt(1 - np.arange(1, half + 1) / max(width, 1))
        for start, stop in zip(starts + widest, stops + widest, strict=True):
            credit[start - half : start] += fading[::-1]
            credit[stop : stop + half] += fading
        credit = credit[widest:][: len(y)]
        rows = np.flatnonzero((credit > 0) & ~y)
        n_near = marked(rows, np.minimum(credit[rows], 1))
        is_new = np.append(True, starts[1:] - stops[:-1] >= 2 * half)
        events = zip(
            starts[is_new] - half, stops[np.roll(is_new, -1)] + half, strict=True
        )
        firsts = [ranks[max(start, 0) : stop].min() for start, stop in events]
        found = np.bincount(firsts, minlength=N_THRESHOLDS).cumsum() / len(firsts)
        recall = np.minimum((n_right + n_near) / (y.sum() + n_near / 2), 1) * found
        areas.append(np.diff(recall, prepend=0) @ ((n_right + n_near) / n_marked))
    return np.mean(areas)


def stream_rows(folder):
    for label, names in STREAMS.items():
        start = time.process_time()
        runs = {name: list(streams(folder, name)) for name in names}
        seconds = time.process_time() - start
        every = [run for own in runs.values() for run in own]
        volumes = [volume_under_pr(y, s, widest_margin(x)) for y, _, x, s, _ in every]
        yield f"VUS-PR, {len(every)} recordings of {label}", f"{np.mean(volumes):.3f}"
        yield "CPU seconds for those", f"{seconds:.0f}"
        if "ucr" in runs:
            peaks = [(y, n + s[n:].argmax()) for y, n, _, s, _ in runs["ucr"]]
            hits = [y[max(peak - NEAR, 0) : peak + NEAR + 1].any() for y, peak in peaks]
            yield "`ucr`: the oddest frame is near the anomaly", f"{np.mean(hits):.2f}"
    y, alarms = np.hstack([(y[n:], a[n:]) for y, n, *_, a in streams(folder, "pump")])
    yield (
        "`pump`: F1; false alarms",
        f"{f1_score(y, alarms):.2f}; {alarms[~y].mean():.2f}",
    )


def recording_rows(folder):
    results = []
    for name in RECORDINGS:
        data, own = load(folder, name), []
        train, test = next(folds(data))
        for label in np.unique(data.y):
            rows, is_normal = train[data.y[train] == label], data.y[test] == label
            groups = data.groups[rows] if name == "shoulder_exercises" else None
            detector = SequenceAnomalyDetector().fit(take(data.X, rows), groups=groups)
            margins = detector.decision_function(take(data.X, test))
            false = np.mean(margins[is_normal] < 0) / detector.contamination
            own.append([roc_auc_score(is_normal, margins), false])
        results.append(np.mean(own, axis=0))
        yield name.removeprefix("archive/"), *(f"{x:.2f}" for x in results[-1])
    yield "mean", *(f"{x:.3f}" for x in np.mean(results, axis=0))


def odd_frames_table(folder):
    print_table(["Streams", "Measured"], stream_rows(folder))


def odd_recordings_table(folder):
    header = "Whole recordings", "AUC", "False alarms over `contamination`"
    print_table(header, recording_rows(folder))
