"""Densities that can be the states of an HMM."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.topology import Topology
from skdiffusion._core.model import Attributes, Family
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base import BaseDensity


class BaseEmission(BaseDensity):
    """A density that offers a `Family`. On its own it is an HMM of one state."""

    @abstractmethod
    def _family(self, summary: Summary, n_states: int, alpha: float) -> Family:
        """Build the core of `n_states` densities like this one."""

    def _check_as_emission(self) -> None:
        """Refuse arguments that an HMM's state cannot have."""
        self._check_model_params()

    def _adopt(self, hmm: BaseDensity, columns: list[int], state: Attributes) -> None:
        """Become one fitted state of an HMM, over some columns of its X."""
        self._scale, self._seed, self._statistics = hmm._scale, hmm._seed, {}
        self._fitted_on_table = False
        self.n_features_in_ = len(columns)
        if hasattr(hmm, "feature_names_in_"):
            self.feature_names_in_ = hmm.feature_names_in_[columns]
        self.n_iter_, self.converged_ = hmm.n_iter_, hmm.converged_
        self.history_, self.validation_history_ = hmm.history_, hmm.validation_history_
        self._store_state(state)

    def _model(self) -> Any:
        return HMM(
            family=self._family(self._summary, 1, self._alpha()),
            topology=Topology.single_state(),
            summary=self._summary,
            init="linear",
            hard=self.solver == "viterbi",
            seed=self._seed,
        )

    def _store(self, model: Any, params: Any) -> None:
        self._store_state(*model.family.to_attributes(params.emission))

    def _load(self, model: Any) -> Any:
        emission = model.family.from_attributes([self._load_state()])
        return HMMParams(model.topology.initial, emission)

    def _sources(self) -> tuple[list[Any], list[Any]]:
        own = vars(self)
        return [*own.values()], [own[f"{name}_"] for name in self._parameter_names]

    def _store_state(self, attributes: Attributes) -> None:
        """Set the fitted attributes from those of one state of the family."""
        self._parameter_names = list(attributes)
        self._set_attributes(attributes)

    def _load_state(self) -> Attributes:
        return self._get_attributes(self._parameter_names)
