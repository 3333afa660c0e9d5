"""The blueprint of a density that can be the state of an HMM."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, get_tags

from skdiffusion._core.hmm.model import HMM, HMMParams
from skdiffusion._core.hmm.topology import Topology
from skdiffusion._core.model import Attributes, Family, Statistics, branch
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.blueprint import Blueprint, Density
from skdiffusion._input.arguments import check_option
from skdiffusion._input.schema import DataSchema


class EmissionBlueprint(Blueprint[Density, Any]):
    """Offers a `Family`, and keeps the parameters of one of its states."""

    @abstractmethod
    def family(self, summary: Summary, n_states: int, alpha: float) -> Family[Any]:
        """Build the core of `n_states` densities like this one."""

    def tied_family(
        self, summary: Summary, n_states: int, alpha: float, tied: frozenset[str]
    ) -> Family[Any]:
        """Do the same for states that share the `tied` parameters, or refuse them."""
        raise ValueError(
            f"The states of a {type(self.density).__name__} cannot share parameters. "
            "Leave tied empty."
        )

    def check_as_emission(self) -> None:
        """Refuse arguments that an HMM's state cannot have."""
        self.check()

    def store_state(self, attributes: Attributes) -> None:
        """Set the fitted attributes from those of one state of the family."""
        self.set_state(replace(self.state, parameter_names=list(attributes)))
        for name, values in attributes.items():
            setattr(self.density, f"{name}_", np.array(values))

    def load_state(self) -> Attributes:
        """Read them back; a user may have set them."""
        names = self.state.parameter_names
        return {name: np.asarray(getattr(self.density, f"{name}_")) for name in names}

    def widen_state(self, before: Any, statistics: Statistics) -> Statistics:
        """Do as `widen` does, with the statistics of the family, which may be empty."""
        return statistics

    def widen(self, before: Any, statistics: Statistics) -> Statistics:
        """Widen the one state."""
        inner = branch(statistics, "emission") if statistics else {}
        inner = self.widen_state(before, inner)
        return {**statistics, "emission": inner} if statistics else {}

    def in_alphabets(self, schema: DataSchema) -> Density:
        """Return this fitted density, or a copy, with the alphabets of a schema."""
        own, is_narrower = self.state.schema.alphabets, False
        for column, alphabet in schema.alphabets.items():
            symbols = alphabet.symbols.tolist()
            if column not in own and symbols == list(range(len(symbols))):
                continue
            if column not in own or not set(own[column].symbols) <= set(symbols):
                raise ValueError(
                    "emissions_ holds a density with other symbols than the HMM's in "
                    f"column {schema.name(column)}. Fit the HMM on all of them."
                )
            is_narrower |= len(own[column]) < len(alphabet)
        return self.widened_part(schema, {})[0] if is_narrower else self.density

    def widened_part(
        self, schema: DataSchema, statistics: Statistics
    ) -> tuple[Density, Statistics]:
        """Return a copy of a larger model's fitted part, with wider alphabets."""
        result = self.copied(replace(self.state, schema=schema))
        return result.density, result.widen_state(self, statistics)

    def sources(self) -> tuple[list[object], list[object]]:
        """Return all attributes, and those that are parameters."""
        return self.settings(), self.parameters()

    def settings(self) -> list[object]:
        """Return all that `family` reads."""
        return [*vars(self.density).values()]

    def parameters(self) -> list[object]:
        """Return the arrays that `load_state` reads."""
        state = self.state
        return list(state.parameters_of(self.density)) if state.parameter_names else []


def inherit_tags(tags: Tags, parts: Iterable[object]) -> Tags:
    """Let a density take only the input that all its parts take."""
    inner = [get_tags(p).input_tags for p in parts if isinstance(p, BaseEstimator)]
    tags.input_tags.allow_nan = all(tag.allow_nan for tag in inner)
    tags.input_tags.categorical = any(tag.categorical for tag in inner)
    tags.input_tags.positive_only = any(tag.positive_only for tag in inner)
    return tags


def check_tied(tied: frozenset[str], names: tuple[str, ...]) -> None:
    """Refuse to tie anything but the parameters of these names."""
    for name in sorted(tied):
        check_option(name, "Each name in tied", names)


class FrameBlueprint(EmissionBlueprint[Density]):
    """Of a density of independent frames, which on its own is an HMM of one state."""

    def model(self) -> HMM[Any]:
        """Build the HMM of one state."""
        return HMM(
            family=self.family(self.state.summary, 1, self.alpha()),
            topology=Topology.single_state(),
            summary=self.state.summary,
            init="linear",
            hard=self.density.solver == "viterbi",
            seed=self.state.seed,
        )

    def store(self, model: HMM, params: HMMParams) -> None:
        """Set the attributes of that state."""
        self.store_state(*model.family.to_attributes(params.emission))

    def load(self, model: HMM) -> HMMParams:
        """Read the parameters of that state."""
        emission = model.family.from_attributes([self.load_state()])
        return HMMParams(model.topology.initial, emission)
