"""The reductions of a forward pass that criteria read."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from jaxcov.core.pytree import PyTreeNode
from jaxcov.graph.trace import Trace

Activations = Mapping[str, Any]  # arrays, or pytrees of them, with one row for each input

NEURONS, SCALED, LOGITS, FINITE = "neurons", "scaled", "logits", "finite"

_PARTS: dict[str, Callable[[Trace], Array]] = {
    NEURONS: lambda trace: trace.neurons(),
    SCALED: lambda trace: trace.neurons(scaled=True),
    LOGITS: lambda trace: trace.logits,
    FINITE: lambda trace: jnp.isfinite(trace.neurons()).all(axis=1) & ~jnp.isnan(trace.logits).any(axis=1),
}


class Tap(PyTreeNode, metaclass=abc.ABCMeta):
    """A reduction of a trace that has settings of its own. Two taps with one name must give the same."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def __call__(self, trace: Trace) -> Any:
        """Returns a pytree of arrays with one row for each input."""


Need = str | Tap


class Probe(PyTreeNode):
    """Reduces a trace to the parts named, inside the step that made it."""

    parts: frozenset[str] = struct.field(pytree_node=False)
    taps: dict[str, Tap]

    @classmethod
    def of(cls, needs: Iterable[Need]) -> "Probe":
        needs = [*needs, FINITE]
        taps = {need.name: need for need in needs if isinstance(need, Tap)}
        return cls(frozenset(need for need in needs if isinstance(need, str)), taps)

    @property
    def names(self) -> list[str]:
        return sorted({*self.parts, *self.taps})

    @property
    def reductions(self) -> tuple[Any, ...]:
        return (jnp.sum, jnp.min, jnp.max) if SCALED in self.parts else (jnp.sum,)

    def __call__(self, trace: Trace) -> Activations:
        return {name: (self.taps.get(name) or _PARTS[name])(trace) for name in self.names}
