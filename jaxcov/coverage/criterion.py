"""What every coverage criterion is: pure functions over a state that the caller holds."""

import abc
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.errors import InputError
from jaxcov.core.options import Kind
from jaxcov.core.plugins import require_same_form, require_shape
from jaxcov.core.pytree import PyTreeNode
from jaxcov.coverage.profile import Profile
from jaxcov.coverage.reading import NEURONS, SCALED, Activations, Need
from jaxcov.coverage.statistics import Statistic

State = Any  # a pytree
Flags = Bool[Array, " b"]
Score = tuple[float, int | None]  # covered, and total if there is one


class Coverage(NamedTuple):
    """The value of one criterion for a test suite.

    `total` is None for a criterion without an upper bound, whose `value` is then `covered`.

    Example:
        >>> jaxcov.Coverage("nc", covered=3, total=4, layers={"dense": (3, 4)}).value
        0.75
    """

    criterion: str  # as typed
    covered: float
    total: int | None
    layers: dict[str, Score] = {}  # noqa: RUF012 (never changed)
    note: str = ""
    sections: tuple[int, ...] = ()  # how much of each is covered, where its paper reports them apart

    @property
    def value(self) -> float:
        return self.covered if self.total is None else self.covered / (self.total or 1)


def setting(kind: Kind, default: Any, *, static: bool = False) -> Any:
    """Declares a field that `--criterion` sets. It is traced, unless it decides a shape and is `static`."""
    return struct.field(pytree_node=not static, default=default, metadata={"kind": kind})


def derived(default: Any = None, *, static: bool = False) -> Any:
    """Declares a field that `bound` or `fit` sets."""
    return struct.field(pytree_node=not static, default=default)


def match_layers(pattern: str, names: Sequence[str], what: str) -> tuple[str, ...]:
    """Returns the layer of that name, or else those in whose name the regular expression is found."""
    try:
        found = [pattern] if pattern in names else list(filter(re.compile(pattern).search, names))
    except re.error:
        found = []
    if not found:
        raise InputError(f"layer={pattern} is none of the {what}: {', '.join(names)}")
    return tuple(found)


class Criterion(PyTreeNode, metaclass=abc.ABCMeta):
    """A measure of coverage. A subclass must define `init`, `update` and `value`.

    It is parsed, then `bound` to a model, then `fit` to a profile if it `needs_profile`. `observe`, `update`,
    `has_room` and `guidance` are compiled, and so is `merge` unless the state `grows`. The other methods run
    on the host. Fields with a number, a flag or a text as their default are its settings.

    >>> import jax.numpy as jnp, numpy as np, jaxcov
    >>> class Winners(jaxcov.Criterion):
    ...     def init(self):
    ...         return np.zeros(self.neurons, bool)
    ...     def update(self, state, seen, counts):
    ...         new = (seen == seen.max(axis=1, keepdims=True)) & counts[:, None] & ~state
    ...         return state | new.any(axis=0), (new & (new.cumsum(axis=0) == 1)).any(axis=1)
    ...     def value(self, state, name=""):
    ...         return jaxcov.Coverage(name, int(state.sum()), self.neurons)
    >>> own = Winners(widths=(("dense", 2),))
    >>> own.value(own.update(own.init(), jnp.array([[0.0, 1.0]]), jnp.array([True]))[0]).value
    0.5
    """

    about: ClassVar[str] = "A plug-in"  # one line, for the help and the manual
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
        """The columns of the neuron values that belong to each layer."""
        ends = np.cumsum([width for _, width in self.widths]).tolist()
        return {name: slice(end - width, end) for (name, width), end in zip(self.widths, ends, strict=True)}

    @property
    def profiled_layers(self) -> tuple[str, ...]:
        """The layers whose value for every row the profile must hold."""
        return ()

    @property
    def statistic(self) -> Statistic | None:
        """Any other statistic that the profile must hold."""
        return None

    @property
    def group(self) -> int:
        """The number of rows that it takes as one group, counted from the first row of each update."""
        return 1

    @property
    def grows(self) -> bool:
        return type(self).reserve is not Criterion.reserve

    @property
    def settings(self) -> dict[str, Any]:
        """The values of what `--criterion` can set."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if "kind" in field.metadata
            or (not field.metadata and isinstance(field.default, int | float | str))
        }

    def configure(self, values: dict[str, Any]) -> Self:
        """Returns the criterion with other values for some of its `settings`."""
        return self.replace(**values)

    def bound(self, subject: BoundModel) -> Self:
        return self.replace(widths=subject.widths)

    def fit(self, profile: Profile) -> Self:
        return self

    def columns(self, layers: Iterable[str]) -> Int[np.ndarray, " d"]:
        spans = self.spans
        return np.r_[tuple(spans[name] for name in layers)]

    def named(self, pattern: str) -> tuple[str, ...]:
        return match_layers(pattern, list(dict(self.widths)), "layers that count")

    @abc.abstractmethod
    def init(self) -> State:
        """Returns the state of an empty suite, as NumPy arrays."""

    def has_room(self, state: State, rows: int) -> Bool[Array, ""]:
        """Tells whether the state can take this many more rows. If not, the host must call `reserve`."""
        return jnp.bool_(True)

    def reserve(self, state: State, rows: int) -> State:
        """Returns the state with room for this many more rows, if it is one that grows."""
        return state

    def observe(self, activations: Activations) -> Any:
        """Does all the work that needs no state, which batches do side by side. By default that is none."""
        return activations[NEURONS]

    @abc.abstractmethod
    def update(self, state: State, seen: Any, counts: Flags) -> tuple[State, Flags]:
        """Adds the observed rows that count, and tells which were the first, in order, to reach something."""

    @property
    def merges(self) -> bool:
        return type(self).merge is not Criterion.merge

    def merge(self, state: State, other: State) -> State:
        """Returns the state of both suites. It is optional, and lets batches be counted side by side."""
        raise InputError(f"the criterion {type(self).__name__} defines no merge")

    def guidance(self, state: State) -> Array:
        """Returns what a gradient search's objective may know of the coverage so far."""
        return jnp.zeros(0, jnp.int32)

    @abc.abstractmethod
    def value(self, state: State, name: str = "") -> Coverage: ...


def check_form(criterion: Criterion) -> None:
    """Refuses a user's criterion whose results have the wrong form, which it traces on blank neurons."""
    state, rows = criterion.init(), 3 * criterion.group
    if not isinstance(value := criterion.value(state, ""), Coverage):
        raise InputError(f"its `value` must return a jaxcov.Coverage, but gave {value!r}")
    if not all(need in (NEURONS, SCALED) for need in criterion.needs):
        return

    def update(criterion: Criterion, state: State, values: Array) -> Any:
        return criterion.update(
            state, criterion.observe(dict.fromkeys((NEURONS, SCALED), values)), jnp.ones(rows, bool)
        )

    result = jax.eval_shape(update, criterion, state, np.zeros((rows, criterion.neurons), np.float32))
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError("its `update` must return the new state, and a flag for each input that is novel")
    require_same_form("its `update`", state, result[0])
    require_shape(f"for {rows} inputs its `update`", "a flag for each", result[1], (rows,), "b")
