"""The default bank, opened up for the ablation."""

import numpy as np

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._core.numerics.tables import log


class Default(LikelihoodBankClassifier):
    """Also predicts without each of its views, which needs no second fit."""

    def predict_ablated(self, X):
        """Silence one view at a time; the others keep the weights that they learned."""
        batch, views = self._read(X), {"members": self._members, **self._views}
        evidence = {name: view.evidence(batch) for name, view in views.items()}
        predictions = {}
        for name, scores in evidence.items():
            rest = evidence | {name: np.zeros_like(scores)}
            logits = self._calibrator.logits(rest, log(self.class_prior_))
            predictions[f"without {name}"] = self.classes_[logits.argmax(axis=1)]
        return predictions
