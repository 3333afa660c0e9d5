"""Spoken digits, one speaker left out: how a bank of HMMs adapts to that speaker."""

import copy
import warnings

import numpy as np
from common import folds, load, parser, take
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from skdiffusion import HMMDensity, LikelihoodBankClassifier
from skdiffusion.preprocessing import DeltaFeatures, SequenceScaler

N_ADAPTING = 2  # utterances of each digit
PAST_WEIGHTS = (1.0, 0.1, 0.02)


def adapted_hits(bank, X, y):
    """Adapt to the first utterances of each digit, and classify the others."""
    own = np.concatenate([np.flatnonzero(y == c)[:N_ADAPTING] for c in bank.classes_])
    others = np.setdiff1d(np.arange(len(y)), own)
    banks = [bank] + [
        copy.deepcopy(bank).partial_fit(take(X, own), y[own], past_weight=weight)
        for weight in PAST_WEIGHTS
    ]
    return np.array([one.predict(take(X, others)) == y[others] for one in banks])


def main():
    data, adapted = load(parser(__doc__).parse_args().data, "spoken_digits"), []
    warnings.simplefilter("ignore", ConvergenceWarning)
    for train, test in folds(data):
        bank = LikelihoodBankClassifier(HMMDensity(10, max_iter=20), random_state=0)
        model = make_pipeline(SequenceScaler(), DeltaFeatures(), bank)
        model.fit(take(data.X, train), data.y[train])
        X, y = model[:-1].transform(take(data.X, test)), data.y[test]
        adapted.append(adapted_hits(bank, X, y))
    for weight, hits in zip(("none", *PAST_WEIGHTS), np.hstack(adapted), strict=True):
        print(f"past_weight {weight}: {1 - hits.mean():.1%} wrong")


if __name__ == "__main__":
    main()
