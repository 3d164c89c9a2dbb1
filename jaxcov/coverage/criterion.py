"""What every coverage criterion is: pure functions over a state that the caller holds."""

import abc
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.options import Kind
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import NEURONS, Activations, Need
from jaxcov.coverage.statistics import Statistic

State = Any  # a pytree
Flags = Bool[Array, " b"]
Score = tuple[float, int | None]  # covered, and total if there is one


class Coverage(NamedTuple):
    """`total` is None for a criterion without an upper bound, whose `value` is then `covered`."""

    criterion: str  # as typed
    covered: float
    total: int | None
    layers: dict[str, Score]
    note: str = ""
    sections: tuple[int, ...] = ()  # how much of each is covered, where its paper reports them apart

    @property
    def value(self) -> float:
        return self.covered if self.total is None else self.covered / (self.total or 1)


def setting(kind: Kind, default: Any, *, static: bool = False) -> Any:
    """A field that `--criterion` sets. It is traced, unless it decides a shape and so is `static`."""
    return struct.field(pytree_node=not static, default=default, metadata={"kind": kind})


def derived(default: Any = None, *, static: bool = False) -> Any:
    """A field that `bound` or `fit` sets."""
    return struct.field(pytree_node=not static, default=default)


def matching(pattern: str, names: Sequence[str], what: str) -> tuple[str, ...]:
    """The layer of that name, or else those in whose name the regular expression is found."""
    try:
        found = [pattern] if pattern in names else list(filter(re.compile(pattern).search, names))
    except re.error:
        found = []
    if not found:
        raise InputError(f"layer={pattern} is none of the {what}: {', '.join(names)}")
    return tuple(found)


class Criterion(PyTreeNode, metaclass=abc.ABCMeta):
    """It is parsed, then `bound` to a model, then `fit` to a profile if it `needs_profile`.

    `observe`, `update`, `has_room` and `guidance` are traceable, and so is `merge` unless the state `grows`.
    The other methods run on the host.
    """

    about: ClassVar[str]  # one line, for the help and the manual
    needs: ClassVar[tuple[Need, ...]] = (NEURONS,)  # from a trace
    needs_profile: ClassVar[bool] = False
    by_neuron: ClassVar[bool] = False  # its `guidance` can tell a search which neuron to wake
    targeted: ClassVar[bool] = False  # it has `losses`: how far a row is from meeting each condition
    ordered: ClassVar[bool] = False  # its value depends on the order of the inputs
    monotone: ClassVar[bool] = True  # no input lowers its value
    efficient_rows: ClassVar[int] = 1  # it works much faster on this many rows at once than on a few

    widths: tuple[tuple[str, int], ...] = derived((), static=True)  # of the layers that count

    @property
    def neurons(self) -> int:
        return sum(width for _, width in self.widths)

    @property
    def spans(self) -> dict[str, slice]:
        """Where each layer's neurons lie in a reading."""
        ends = np.cumsum([width for _, width in self.widths]).tolist()
        return {name: slice(end - width, end) for (name, width), end in zip(self.widths, ends, strict=True)}

    @property
    def profiled_layers(self) -> tuple[str, ...]:
        """The layers whose value for every row the profile must hold."""
        return ()

    @property
    def statistic(self) -> Statistic | None:
        """What else the profile must hold."""
        return None

    @property
    def group(self) -> int:
        """It takes rows in groups of this many, counted from the first of each update."""
        return 1

    @property
    def grows(self) -> bool:
        return type(self).reserve is not Criterion.reserve

    def bound(self, subject: BoundModel) -> Self:
        return self.replace(widths=subject.widths)

    def fit(self, profile: Profile) -> Self:
        return self

    def columns(self, layers: Iterable[str]) -> Int[np.ndarray, " d"]:
        spans = self.spans
        return np.r_[tuple(spans[name] for name in layers)]

    def named(self, pattern: str) -> tuple[str, ...]:
        return matching(pattern, list(dict(self.widths)), "layers that count")

    @abc.abstractmethod
    def init(self) -> State:
        """The state of an empty suite, as NumPy arrays."""

    def has_room(self, state: State, rows: int) -> Bool[Array, ""]:
        """Tells whether the state can take this many more rows. If not, the host must call `reserve`."""
        return jnp.bool_(True)

    def reserve(self, state: State, rows: int) -> State:
        """With room for this many more rows, if the state grows."""
        return state

    @abc.abstractmethod
    def observe(self, reading: Activations) -> Any:
        """All the work that needs no state, so that batches can do it side by side."""

    @abc.abstractmethod
    def update(self, state: State, seen: Any, counts: Flags) -> tuple[State, Flags]:
        """Adds the observed rows that count, and tells which were the first, in order, to reach something."""

    @abc.abstractmethod
    def merge(self, state: State, other: State) -> State:
        """The state of both suites."""

    def guidance(self, state: State) -> Array:
        """Returns what a gradient search's objective may know of the coverage so far."""
        return jnp.zeros(0, jnp.int32)

    @abc.abstractmethod
    def value(self, state: State, name: str = "") -> Coverage: ...
