"""The default bank, opened up for the ablation."""

import numpy as np

from skdiffusion import LikelihoodBankClassifier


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
