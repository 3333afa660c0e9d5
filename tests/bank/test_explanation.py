"""The evidence lies where the class was planted."""

import gzip
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from ragged import strokes
from scipy.stats import norm
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline

from skdiffusion import (
    CategoricalDensity,
    DiagonalGMMDensity,
    DiffusionNetworkDensity,
    HMMDensity,
    LikelihoodBankClassifier,
)
from skdiffusion._bank import explanation
from skdiffusion.plotting import ExplanationDisplay
from skdiffusion.preprocessing import DeltaFeatures

MARKS = {
    "wiggle": lambda u: 1.2 * np.sin(8 * np.pi * u),
    "bump": lambda u: 2 * np.sin(np.pi * u),
    "level": lambda u: np.full(len(u), 1.2),
}


def planted(mark, n_sequences, seed):
    """Return X, y and the place of the mark, which the odd sequences have."""
    rng, X, places = np.random.default_rng(seed), [], []
    y = np.arange(n_sequences) % 2
    for label in y:
        t = np.linspace(0, 1, rng.integers(70, 100))
        x = 5 + np.sin(6 * t)[:, None] + 0.3 * rng.standard_normal((len(t), 2))
        place = ((t > 0.6) & (t < 0.8))[:, None] & [False, True]
        x[place] += label * MARKS[mark]((t[place[:, 1]] - 0.6) / 0.2)
        X.append(x)
        places.append(place)
    return X, y, places


@cache
def bank_for(mark, kind="default"):
    density = HMMDensity(8, random_state=0) if kind == "hmm" else None
    return LikelihoodBankClassifier(density).fit(*planted(mark, 40, seed=0)[:2])


X, y, _ = planted("bump", 6, seed=1)


@pytest.mark.parametrize("kind", ["default", "hmm"])
@pytest.mark.parametrize("mark", MARKS)
def test_the_evidence_lies_on_the_mark(mark, kind):
    X, _, places = planted(mark, 6, seed=1)
    pairs = list(zip(bank_for(mark, kind).explain(X[1::2]), places[1::2], strict=True))
    assert np.mean([roc_auc_score(p.ravel(), e.ravel()) for e, p in pairs]) > 0.9
    assert all(place.flat[evidence.argmax()] for evidence, place in pairs)


def test_independent_entries_share_out_their_log_likelihood_ratios():
    bank = LikelihoodBankClassifier(DiagonalGMMDensity(1)).fit(X, y)
    for x, label, evidence in zip(X, bank.predict(X), bank.explain(X), strict=True):
        own, rival = (
            norm.logpdf(x, member.means_, np.sqrt(member.variances_))
            for member in (bank.estimators_[label], bank.estimators_[1 - label])
        )
        expected = [
            np.vstack([0 * w + w.mean(axis=0) for w in np.array_split(own - rival, n)])
            for n in (1, 2, 3, 5, 8, 13, 21, 34)
        ]
        assert_allclose(evidence, np.mean(expected, axis=0), atol=1e-8)


@pytest.mark.parametrize("filler", [np.nan, 0.0])
def test_padding_gets_no_evidence_and_moves_none(filler):
    padded = np.pad(X[1], [(7, 20), (0, 0)], constant_values=filler)
    plain, other = bank_for("bump").explain([X[1], padded])
    assert_allclose(other, np.pad(plain, [(7, 20), (0, 0)]), atol=1e-6)


@pytest.mark.parametrize("kind", ["default", "hmm"])
def test_gaps_get_no_evidence_and_one_frame_is_enough(kind):
    x, bank = X[1].copy(), bank_for("bump", kind)
    x[10:20, 0] = x[30] = np.nan
    before = pickle.dumps(bank)
    gappy, short, empty = bank.explain([x, x[:1], x[30:31]])
    assert_array_equal(gappy == 0, np.isnan(x))
    assert short.shape == (1, 2) and np.isfinite(short).all()
    assert not empty.any()
    assert pickle.dumps(bank) == before


def test_a_static_feature_speaks_as_a_whole():
    rng = np.random.default_rng(0)
    y = np.arange(31) % 2
    X = [rng.normal(size=(20, 2)) * [1, 0] + [0, c + rng.normal(0, 0.1)] for c in y]
    (evidence,) = LikelihoodBankClassifier().fit(X[1:], y[1:]).explain(X[:1])
    assert np.ptp(evidence[:, 1]) == 0
    assert evidence[:, 1].sum() > abs(evidence[:, 0].sum())


def test_chunks_change_nothing(monkeypatch):
    (whole,) = bank_for("bump", "hmm").explain(X[:1])
    monkeypatch.setattr(explanation, "_CHUNK_ENTRIES", 1000)
    assert_allclose(bank_for("bump", "hmm").explain(X[:1])[0], whole, atol=1e-9)


def test_input_currents_get_no_evidence():
    network = DiffusionNetworkDensity(0, input_columns=0, max_iter=2, tol=0)
    (evidence,) = LikelihoodBankClassifier(network).fit(X, y).explain(X[:1])
    assert not evidence[:, 0].any() and evidence[:, 1].all()


def test_a_symbol_that_rules_out_the_rival_has_finite_evidence():
    X = [np.array([0, 0, 1, 0, 0]), np.zeros(5, dtype=int)]
    bank = LikelihoodBankClassifier(CategoricalDensity(alpha=0)).fit(X, [0, 1])
    (evidence,) = bank.explain(X[:1])
    assert np.isfinite(evidence).all() and evidence.argmax() == 2


def test_the_banks_of_format_1_explain():
    path = Path(__file__).parents[1] / "stored" / "format1.gz"
    stored = pickle.loads(gzip.decompress(path.read_bytes()))
    banks = {name: entry for name, entry in stored.items() if "bank" in name}
    assert len(banks) >= 6
    for name, (bank, frames, times, _) in banks.items():
        x = frames[0]
        x = x if times is None else pd.DataFrame(x, times[0], ["a", "b"])
        (evidence,) = bank.explain([x])
        assert evidence.shape == x.shape and np.isfinite(evidence).all(), name
        assert evidence.sum() > 0, name
    # The second feature is below zero in the first class, and above it in the last.
    clean = strokes(1, seed=5)[0][0]
    marked = clean.copy()
    marked[5:7, 1] *= -1
    for name in "default bank", "hmm bank":
        before, after = banks[name][0].explain([clean, marked])
        frame, feature = np.unravel_index((before - after).argmax(), clean.shape)
        assert frame in (5, 6) and feature == 1, name


def test_what_is_missing_is_named():
    with pytest.raises(NotFittedError):
        LikelihoodBankClassifier().explain(X)
    with pytest.raises(ValueError, match="expecting 2 features"):
        bank_for("bump").explain([X[0][:, :1]])
    table = np.vstack([x[:2] for x in X])
    foreign = LikelihoodBankClassifier(GaussianMixture()).fit(table, y.repeat(2))
    with pytest.raises(TypeError, match="not GaussianMixture"):
        foreign.explain(table)


def test_the_display_shows_the_evidence_and_leaves_text_as_it_is():
    frames = [pd.DataFrame(x, columns=["$a_$", "_b"]) for x in X]
    bank = LikelihoodBankClassifier(DiagonalGMMDensity()).fit(frames, ["$^$", "x"] * 3)
    ax = Figure().subplots()
    display = ExplanationDisplay.from_estimator(bank, frames[0], ax=ax)
    display.figure_.draw_without_rendering()
    assert_array_equal(ax.images[0].get_array().T, bank.explain(frames[:1])[0])
    assert [text.get_text() for text in ax.get_yticklabels()] == ["$a_$", "_b"]
    assert ax.get_legend().get_texts()[0].get_text() == "for $^$"
    assert ax.lines[1].get_ydata().argmin() == X[0][:, 1].argmax()
    with pytest.raises(ValueError, match="needs 2 names"):
        ExplanationDisplay.from_estimator(bank, frames[0], feature_names=["a"])


def test_the_display_of_a_pipeline_shows_what_reaches_the_bank():
    bank = LikelihoodBankClassifier(DiagonalGMMDensity())
    model = make_pipeline(DeltaFeatures(), bank).fit(X, y)
    display = ExplanationDisplay.from_estimator(model, X[0], ax=Figure().subplots())
    assert_array_equal(display.frames, model[0].transform(X[:1])[0])
    with pytest.raises(TypeError, match="needs a bank"):
        ExplanationDisplay.from_estimator(model[0], X[0])
