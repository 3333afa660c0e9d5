"""Discriminative training against its objective, written out from the bank's scores."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import mmi as oracle
from ragged import densities

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._bank import mmi

MEMBERS = ["recipe", "diagonal", "full", "hmm", "ergodic", "switching", "observed"]


def overlapping_classes():
    """Return six classes: five that compete, and one too far off to be a rival."""
    rng, y = np.random.default_rng(0), np.arange(40) % 6
    centres = [0.0, 0.2, 0.4, 0.6, 0.8, 5.0]
    X = [centres[label] + rng.normal(size=(rng.integers(8, 16), 2)) for label in y]
    X[0][3] = X[1][2, 0] = np.nan
    return X, y, rng.uniform(0.5, 2.0, len(y))


X, y, weights = overlapping_classes()


def fit(name, monkeypatch, displace):
    """Fit with `displace` as the optimiser; return the scores, and what they are of."""

    def minimize(loss, start, **options):
        return SimpleNamespace(x=displace(loss, start, **options))

    bank = LikelihoodBankClassifier(densities().get(name), discriminative=True)
    with monkeypatch.context() as patch:
        patch.setattr(mmi, "minimize", minimize)
        bank.fit(X, y, sample_weight=weights)
    frames = bank.front_end_.transform(X) if name == "recipe" else X
    return bank.score_classes(X), frames


@pytest.mark.parametrize("name", MEMBERS)
def test_the_optimiser_sees_the_objective_and_raises_it(name, monkeypatch):
    seen, minimize = [], mmi.minimize

    def stay(loss, start, **options):
        seen.append((start, -loss(start)[0]))
        return start

    def wander(loss, start, **options):
        step = np.random.default_rng(0).normal(0, 0.05, start.shape)
        seen.append((step, -loss(step)[0]))
        return step

    def optimise(loss, start, **options):
        best = minimize(loss, start, **options).x
        seen.append((best, -loss(best)[0]))
        return best

    fits = [fit(name, monkeypatch, displace) for displace in (stay, wander, optimise)]
    first, whole = fits[0][0], []
    for (scores, frames), (step, value) in zip(fits, seen, strict=True):
        in_contest = oracle.pruned(scores, first, frames, y, weights)
        expected = oracle.objective(in_contest, frames, y, weights, step)
        assert_allclose(value, expected, rtol=1e-8)
        whole.append(oracle.objective(scores, frames, y, weights, step))
    assert not np.allclose(in_contest, scores)  # some rivals were left out
    # With all rivals put back, it still rises by a tenth of the way to its bound of 0.
    assert whole[2] > 0.9 * whole[0]


def test_training_starts_from_the_generative_fit(monkeypatch):
    scores, _ = fit("hmm", monkeypatch, lambda loss, start, **options: start)
    bank = LikelihoodBankClassifier(densities()["hmm"]).fit(X, y, sample_weight=weights)
    assert_allclose(scores, bank.score_classes(X), rtol=1e-10)
