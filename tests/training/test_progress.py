"""`verbose` shows each stage of a fit, and changes nothing else."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ragged import densities, strokes
from sklearn.base import clone

from skdiffusion import (
    FisherScores,
    LikelihoodBankClassifier,
    SequenceLabeler,
    SequenceMixture,
)

X, y, groups = strokes()
HMM = densities()["hmm"]
VIEWS = dict.fromkeys(["fisher view", "measurements view", "facts view"], "1/1")


def bars(capsys):
    """Return the name of each bar, in order, with the count at which it ended."""
    return list(
        dict(
            re.findall(r"\r(.+?): +\d+%\|.*?\| (\d+/\d+)", capsys.readouterr().err)
        ).items()
    )


def answers(model):
    for method in "transform", "predict_proba", "score_samples":
        if hasattr(model, method):
            return getattr(model, method)(X)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (HMM, {"HMMDensity": "3/3"}),
        (
            clone(densities()["diagonal"]).set_params(n_init=2),
            {f"DiagonalGMMDensity, start {n} of 2": "3/3" for n in (1, 2)},
        ),
        (
            LikelihoodBankClassifier(),
            {"preparation": "1/1", "members": "3/3", "held-out scores": "3/3"} | VIEWS,
        ),
        (FisherScores(), {"mixtures of patches": "1/1", "scores": "1/1"}),
        (
            FisherScores(HMM),
            {"HMMDensity": "3/3", "scale of the scores": "1/1", "scores": "1/1"},
        ),
        (SequenceMixture(), {"spectral clusters": "1/1"}),
        (
            SequenceMixture(HMM),
            {"spectral clusters": "1/1", "components": "2/2", "mixture": "3/3"},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_each_stage_has_a_bar(model, expected, capsys):
    quiet = answers(clone(model).fit(X, y))
    assert capsys.readouterr() == ("", "")
    assert_array_equal(answers(clone(model).set_params(verbose=1).fit(X, y)), quiet)
    assert bars(capsys) == list(expected.items())


def test_refits_for_held_out_groups_share_one_bar(capsys):
    bank = LikelihoodBankClassifier(HMM, discriminative=True, verbose=1)
    with pytest.warns(match="did not converge"):
        bank.fit(X, y, groups=groups)
    assert bars(capsys)[2:] == [("held-out scores", "4/4"), ("discrimination", "1/1")]


def test_new_classes_have_bars(capsys):
    bank = LikelihoodBankClassifier().fit(X, y).set_params(verbose=1)
    bank.add_classes([-x for x in X[1::3]], [3] * 8)
    assert bars(capsys) == [
        ("members", "4/4"),
        ("fisher view", "1/1"),
        ("facts view", "1/1"),
        ("words view", "1/1"),
    ]


def test_the_labeler_has_bars(capsys):
    labels = np.tile(np.repeat([0, 1], 20), (3, 2))
    recordings = np.random.default_rng(0).normal(labels)[..., None]
    SequenceLabeler(verbose=1, n_jobs=2).fit(recordings, labels)
    assert bars(capsys) == [("windows", "4/4"), ("smoothing", "1/1")]
