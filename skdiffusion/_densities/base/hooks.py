"""The private methods that join a density to its core model, and their callers.

A density builds a core `Model` from its arguments, and converts that model's parameters
to and from its fitted attributes. The attributes are the only copy of the parameters,
so every method sees a change that is made to them.

Other code, such as a bank or an enclosing HMM, calls the functions here and in
`emission`, and never a private method.
"""

from __future__ import annotations

import copy
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from sklearn.base import DensityMixin

from skdiffusion._core.arrays import Array
from skdiffusion._core.model import Model, Statistics
from skdiffusion._core.sequences import Sequences
from skdiffusion._core.summary import Summary
from skdiffusion._densities.base.fit_arguments import Record, editable, fingerprint
from skdiffusion._input.arguments import check_number, check_option
from skdiffusion._input.bags import Scattered
from skdiffusion._input.columns import Columns
from skdiffusion._input.schema import DataSchema
from skdiffusion._input.symbols import SymbolColumns
from skdiffusion._persistence import StoredEstimator, stored_as
from skdiffusion._training.loop import TrainingSettings, check_settings

Density = TypeVar("Density", bound="Trainable")
Built = TypeVar("Built")
FrameCheck = Callable[[Sequences, bool], None]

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
        if not names:
            return _no_parameters
        return attrgetter(*names, *names if len(names) == 1 else ())  # for a tuple


def _no_parameters(emission: object) -> tuple[object, ...]:
    return ()


def _all_features(names: list[str | None]) -> Columns:
    return Columns(list(range(len(names))), [])


class Traits(NamedTuple):
    """How a density reads data and may be trained; its arguments alone decide it.

    Attributes
    ----------
    is_of_time : bool
        Whether a frame depends on the frames before it.
    timing : bool or None
        Whether times are read from the index; None leaves that to its dates.
    has_scale : bool
        Whether the model works in units that the first fit has fixed.
    is_pooled : bool
        Whether a prior is centred on what the classes have in common.
    columns : callable
        From the names of the columns of X to their roles.
    symbol_columns : callable or None
        Picks the columns of X that hold symbols; None if all hold numbers.
    check_frames : callable or None
        ``check_frames(data, training)`` refuses data that the density cannot describe.
        It is sent to Dask's workers, so it must not hold the density's callback.
    check_em : callable or None
        Refuses arguments under which steps of EM cannot work.
    measure : callable or None
        ``measure(schema, summary, data, codes)`` returns the summary with what is
        chosen once, for all the classes of the data.
    """

    is_of_time: bool = False
    timing: bool | None = False
    has_scale: bool = True
    is_pooled: bool = False
    columns: Callable[[list[str | None]], Columns] = _all_features
    symbol_columns: SymbolColumns | None = None
    check_frames: FrameCheck | None = None
    check_em: Callable[[], None] | None = None
    measure: (
        Callable[[DataSchema, Summary, Sequences, Array | None], Summary] | None
    ) = None

    @property
    def is_timed(self) -> bool:
        """Whether times are read from any index, in its own unit."""
        return bool(self.timing)

    def separate(
        self, columns: Columns, data: Sequences, *, training: bool = False
    ) -> Sequences:
        """Move inputs and known states out of the frames, and check what is left."""
        if isinstance(data, Scattered):
            travelling = Traits(check_frames=self.check_frames)
            return data.transformed(
                partial(travelling.separate, columns, training=training)
            )
        data = columns.separate(data)
        if self.check_frames:
            self.check_frames(data, training)
        for check_part in columns.checks:
            check_part(data)
        return data


class Core(NamedTuple):
    """A core model, with the functions between its parameters and fitted attributes.

    ``load(density, model)`` returns the parameters, and ``store(density, model,
    params)`` sets the attributes.
    """

    model: Model[Any]
    load: Callable[..., Any]
    store: Callable[..., None]


class _Memo(NamedTuple):
    """A handle, with all that it was built from."""

    objects: list[object]
    contents: list[bytes]
    editable: list[object]
    fingerprints: object
    handle: Any

    def holds(self, objects: list[object], contents: list[bytes]) -> bool:
        """Tell whether nothing has been replaced, or edited in place."""
        return (
            self.contents == contents
            and len(self.objects) == len(objects)
            and all(map(is_, self.objects, objects))
            and (not self.editable or fingerprint(self.editable) == self.fingerprints)
        )


@dataclass(kw_only=True, repr=False, eq=False)
class Trainable(TrainingSettings, DensityMixin, StoredEstimator, metaclass=ABCMeta):
    """The private side of a density; `BaseDensity` adds the public methods."""

    __slots__ = ("_memo",)  # a slot is neither copied nor stored
    _solvers: ClassVar[tuple[str, ...]] = ("em", "viterbi", "gradient")

    if TYPE_CHECKING:  # fitted, and so not fields of the dataclass
        _memo: _Memo = field(init=False)
        _state: FitState = field(init=False)
        history_: Array = field(init=False)
        validation_history_: Array = field(init=False)
        n_iter_: int = field(init=False)
        converged_: bool = field(init=False)

    @abstractmethod
    def _build_core(self) -> Core:
        """Build the core model, from the arguments and the `FitState`."""

    @abstractmethod
    def _get_sources(self) -> tuple[list[object], list[object]]:
        """Return all that the model is built from, and the arrays of its parameters."""

    def _get_traits(self) -> Traits:
        return Traits()

    def _check_arguments(self) -> None:
        check_option(self.solver, "solver", self._solvers)
        check_settings(self)

    def _widen_alphabets(self, before: Self, statistics: Statistics) -> Statistics:
        """Take over the attributes of a density whose alphabets are narrower.

        Returns the statistics of its family, which may be empty, in the new codes.
        Only densities of symbols need this.
        """
        return statistics

    def _memoised(self, build: Callable[[Self], Built]) -> Built:
        """Return ``build(self)``, anew only if an argument or attribute has changed."""
        settings, values = self._get_sources()
        objects = settings + values
        contents = list(map(np.ndarray.tobytes, map(np.asarray, values)))
        memo: _Memo | None = getattr(self, "_memo", None)
        if memo and memo.holds(objects, contents):
            return memo.handle
        handle, watched = build(self), editable(self)
        self._memo = _Memo(objects, contents, watched, fingerprint(watched), handle)
        return handle


def check(density: Trainable) -> None:
    """Refuse any argument that is wrong whatever the data."""
    density._check_arguments()


def traits_of(density: Trainable) -> Traits:
    """Return the traits of a density whose arguments have been checked."""
    return density._get_traits()


def core_of(density: Trainable) -> Core:
    """Build the core model of a density that has a `FitState`."""
    return density._build_core()


def state_of(density: Trainable) -> FitState:
    """Return the private state of a fitted density."""
    return density._state


def copied(density: Density, state: FitState | None = None) -> Density:
    """Return a shallow copy, with any new state."""
    result = copy.copy(density)
    if state is not None:
        result._state = replace(state, schema=state.schema.describe(result))
    return result


def portable(density: Density) -> Density:
    """Return a copy without the callback, which may not travel."""
    result = copy.copy(density)
    result.callback = None
    return result


def in_schema(
    density: Density, schema: DataSchema, statistics: Statistics
) -> tuple[Density, Statistics]:
    """Return a fitted density and its family's statistics, in wider alphabets."""
    result = copied(density, replace(state_of(density), schema=schema))
    return result, result._widen_alphabets(density, statistics)


def alpha_of(density: TrainingSettings, inherited: float = DEFAULT_ALPHA) -> float:
    """Return the strength of the prior."""
    if density.alpha is None:
        return inherited
    check_number(density.alpha, "alpha")
    return float(density.alpha)


def frozen_of(density: TrainingSettings, names: tuple[str, ...]) -> frozenset[str]:
    """Return those of the `names` that are frozen, and refuse any other."""
    given = density.frozen
    frozen = [given] if isinstance(given, str) else given or ()
    for name in frozen:
        check_option(name, "Each name in frozen", names)
    return frozenset(frozen)
