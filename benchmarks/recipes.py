"""Our classifiers in the accuracy benchmark, beside the default bank."""

from dataclasses import replace

from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skdiffusion import LikelihoodBankClassifier
from skdiffusion._bank import recipe
from skdiffusion.preprocessing import (
    ClockFeatures,
    TrajectoryFeatures,
)


def tuned():
    grid = {"alpha": [0.03, 0.1, 0.3], "n_states": [6, 10, 16]}
    return GridSearchCV(LikelihoodBankClassifier(), grid, scoring="neg_log_loss")


def plain_networks():
    """One network a class, with no switching: a clock lets its mean follow a path."""
    bank = LikelihoodBankClassifier(
        clone(recipe.DEFAULT.member.emission), discriminative=True, random_state=0
    )
    steps = [
        ("front", TrajectoryFeatures()),
        ("clock", ClockFeatures()),
        ("bank", bank),
    ]
    grid = [
        {
            "clock__n_bumps": [n],
            "bank__estimator__input_columns": [range(-n, 0)],
            "bank__alpha": [0.1, 0.3],
        }
        for n in (10, 20)
    ]
    return GridSearchCV(Pipeline(steps), grid, scoring="neg_log_loss")


class Ablated(LikelihoodBankClassifier):
    """The default bank, with `changes` to the member of its recipe."""

    def __init__(self, changes=None, discriminative="auto"):
        super().__init__(discriminative=discriminative)
        self.changes = changes

    @property
    def _recipe(self):
        member = clone(recipe.DEFAULT.member).set_params(**self.changes or {})
        return replace(recipe.DEFAULT, member=member)


ABLATIONS = {
    "no dynamics": Ablated(
        {
            "emission__weights_init": 0.0,
            "emission__leak_init": 9.0,
            "emission__frozen": ("weights", "leak"),
        }
    ),
    "independent noise": Ablated({"emission__covariance_type": "diag"}),
    "no pooled prior": Ablated({"emission__prior_type": "weak"}),
    "no discriminative step": Ablated(discriminative=False),
}
