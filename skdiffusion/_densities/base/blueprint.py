"""The translation between a density and the core.

A density is what the user sees: arguments, methods and fitted attributes. Its
*blueprint* builds a core `Model` from those arguments, and converts that model's
parameters to and from the attributes. The attributes are the only copy of the
parameters, so every method sees a change that is made to them.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Params, Statistics
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.fit_arguments import Record, record
from skdiffusion._input.arguments import check_number, check_option
from skdiffusion._input.bags import Scattered
from skdiffusion._input.columns import Columns
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import SymbolColumns
from skdiffusion._persistence import stored_as
from skdiffusion._training.loop import check_settings

if TYPE_CHECKING:
    from skdiffusion._densities.base.density import BaseDensity

Density = TypeVar("Density", bound="BaseDensity")

DEFAULT_ALPHA = 0.1

stored_as("summary")(Summary)


@stored_as("fit")
@dataclass(frozen=True, eq=False)
class FitState:
    """All that a fitted density holds beside its public attributes.

    Attributes
    ----------
    schema : DataSchema
        The columns of X.
    summary : Summary
        The scale of the data, which the first fit fixes.
    seed : int
        Of all Monte Carlo noise.
    statistics : dict
        The sufficient statistics of the training data, to which `partial_fit` adds.
    parameter_names : list of str
        The fitted attributes of an emission that are its parameters.
    holds_gaps : bool
        Whether switching diffusions smooth by the zero-order hold. Those that release 1
        stored do, so that they answer as they did until they are fitted afresh.
    arguments : dict
        The record of the arguments that the parameters were fitted with.
    """

    schema: DataSchema
    summary: Summary
    seed: int
    statistics: Statistics = field(default_factory=dict)
    parameter_names: list[str] = field(default_factory=list)
    holds_gaps: bool = False
    arguments: Record = field(default_factory=dict)

    @cached_property
    def parameters_of(self) -> Callable[[object], tuple[object, ...]]:
        """What reads all an emission's parameters in one call, if it has any."""
        names = [f"{name}_" for name in self.parameter_names]
        return attrgetter(*names, *names if len(names) == 1 else ())  # for a tuple


@dataclass(frozen=True)
class Blueprint(ABC, Generic[Density, Params]):
    """How one density's arguments and attributes relate to a core model."""

    density: Density

    solvers: ClassVar[tuple[str, ...]] = ("em", "viterbi", "gradient")
    is_of_time: ClassVar[bool] = False

    # What each kind of density provides.

    @abstractmethod
    def model(self) -> Model[Params]:
        """Build the core model, from the arguments and the `state`."""

    @abstractmethod
    def store(self, model: Any, params: Params) -> None:
        """Set the fitted attributes."""

    @abstractmethod
    def load(self, model: Any) -> Params:
        """Read the parameters from the fitted attributes."""

    @abstractmethod
    def sources(self) -> tuple[list[object], list[object]]:
        """Return all that `model` reads, and the arrays that `load` reads."""

    # What it may change.

    def check_arguments(self) -> None:
        """Refuse arguments of the model that are wrong whatever the data."""

    def check_em(self) -> None:
        """Refuse arguments under which steps of EM cannot work."""

    def check_frames(self, data: Sequences, *, training: bool) -> None:
        """Refuse data that this density cannot describe."""

    def measured(
        self, schema: DataSchema, summary: Summary, data: Sequences, codes: Array | None
    ) -> Summary:
        """Add to the summary what is chosen once, for all the classes of the data."""
        return summary

    def columns(self, names: list[str | None]) -> Columns:
        """Give each column of X its role."""
        return Columns(list(range(len(names))), [])

    @property
    def symbol_columns(self) -> SymbolColumns | None:
        """What picks the columns of X that hold symbols; None if all hold numbers."""
        return None

    def widen(self, before: Any, statistics: Statistics) -> Statistics:
        """Take over the attributes of a blueprint whose alphabets are narrower.

        Returns its statistics, in the new codes. Only densities of symbols need this.
        """
        return statistics

    @property
    def has_scale(self) -> bool:
        """Whether the model works in units that the first fit has fixed."""
        return True

    @property
    def timing(self) -> bool | None:
        """Whether times are read from the index; None leaves that to its dates."""
        return False

    @property
    def is_timed(self) -> bool:
        """Whether times are read from any index, in its own unit."""
        return bool(self.timing)

    @property
    def is_pooled(self) -> bool:
        """Whether a prior is centred on what the classes have in common."""
        return False

    # What all share.

    @property
    def state(self) -> FitState:
        """The density's private state."""
        return self.density._state

    def set_state(self, state: FitState) -> None:
        """Replace that state."""
        self.density._state = state

    def copied(self, state: FitState | None = None) -> Self:
        """Return the blueprint of a shallow copy of the density, with any new state."""
        result = type(self)(copy.copy(self.density))
        if state is not None:
            schema = state.schema.describe(result.density)
            result.set_state(replace(state, schema=schema))
        return result

    def of_columns(self, whole: FitState, columns: list[int], summary: Summary) -> Self:
        """Return a copy that describes some columns of a larger model's data."""
        schema, arguments = whole.schema.of_columns(columns), record(self.density)
        if self.is_of_time:
            spacing, gap = whole.schema.spacing, whole.schema.date_gap
            schema = replace(schema, spacing=spacing, date_gap=gap)
        return self.copied(FitState(schema, summary, whole.seed, arguments=arguments))

    def portable(self) -> Self:
        """Return a copy without the callback, which may not travel."""
        result = self.copied()
        result.density.callback = None
        return result

    def check(self) -> None:
        """Refuse any argument that is wrong whatever the data."""
        check_option(self.density.solver, "solver", self.solvers)
        check_settings(self.density)
        self.check_arguments()

    def separate(
        self, columns: Columns, data: Sequences, *, training: bool = False
    ) -> Sequences:
        """Move inputs and known states out of the frames, and check what is left."""
        if isinstance(data, Scattered):
            separate = partial(self.portable().separate, columns, training=training)
            return data.transformed(separate)
        data = columns.separate(data)
        self.check_frames(data, training=training)
        for check in columns.checks:
            check(data)
        return data

    def alpha(self, inherited: float = DEFAULT_ALPHA) -> float:
        """Return the strength of the prior."""
        if self.density.alpha is None:
            return inherited
        check_number(self.density.alpha, "alpha")
        return float(self.density.alpha)

    def frozen(self, names: tuple[str, ...]) -> frozenset[str]:
        """Return those of the `names` that are frozen, and refuse any other."""
        given = self.density.frozen
        frozen = [given] if isinstance(given, str) else given or ()
        for name in frozen:
            check_option(name, "Each name in frozen", names)
        return frozenset(frozen)


def blueprint_of(density: Density) -> Blueprint[Density, Any]:
    """Return a density's blueprint."""
    return density._blueprint()
