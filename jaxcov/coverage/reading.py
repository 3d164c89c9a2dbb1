"""What criteria need from a trace, and the forward pass that reads it from a whole data set."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxcov.backends import mesh
from jaxcov.binding.bound_model import BoundModel
from jaxcov.core.buffers import join_rows, pad_rows, take_rows
from jaxcov.core.domain import Batch, Domain
from jaxcov.data.dataset import Dataset, Rows
from jaxcov.graph.trace import Trace

Activations = Mapping[str, Any]  # arrays, or pytrees of them, with one row for each input

NEURONS, SCALED, LOGITS, FINITE = "neurons", "scaled", "logits", "finite"

_SORTED_BATCHES, _SORTED_BYTES, _SHARES = 8, 2**24, 4

_PARTS: dict[str, Callable[[Trace], Array]] = {
    NEURONS: lambda trace: trace.neurons(),
    SCALED: lambda trace: trace.neurons(scaled=True),
    LOGITS: lambda trace: trace.logits,
    FINITE: lambda trace: jnp.isfinite(trace.neurons()).all(axis=1) & ~jnp.isnan(trace.logits).any(axis=1),
}


class Tap(struct.PyTreeNode, metaclass=abc.ABCMeta):
    """A part of a reading that has settings of its own. Two with one name must give the same."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def __call__(self, trace: Trace) -> Any:
        """A pytree of rows."""


Need = str | Tap


class Probe(struct.PyTreeNode):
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
        return jnp.sum, *(jnp.min, jnp.max) * (SCALED in self.parts)

    def __call__(self, trace: Trace) -> Activations:
        return {name: (self.taps.get(name) or _PARTS[name])(trace) for name in self.names}


def _read(subject: BoundModel, probe: Probe, x: Batch) -> Activations:
    return probe(subject(x.astype(jnp.float32), reductions=probe.reductions))


class Reader:
    """Compiles one forward pass when it is made, and runs it on all cores or devices."""

    def __init__(self, subject: BoundModel, domain: Domain, needs: Iterable[Need], lanes: int) -> None:
        self.domain, self.lanes, self.needs = domain, lanes, list(needs)
        self._read = mesh.Batched(_read, subject.lowered(lanes, gradients=False), Probe.of(self.needs))
        blank = domain.blank(lanes)
        self.blank: Activations = self._read.lower(blank)  # a reading's shapes and types
        self._read.compile()
        size = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves((blank, self.blank)))
        self._sorted = (
            int(np.clip(_SORTED_BYTES // size, 1, _SORTED_BATCHES)) if subject.graph.recurrent else 1
        )

    def _order(self, x: Rows) -> Int[np.ndarray, " rows"]:
        """Rows of like length, or that begin alike, share a batch. Recurrent layers then skip more steps."""
        values = self.domain.arranged(x)
        lengths = (
            (values != values[:, :1]).argmax(axis=1)
            if self.domain.padding is None
            else self.domain.real(values).sum(axis=1)
        )
        return lengths.argsort(kind="stable")

    def _parts(self, parts: Sequence[Rows]) -> list[Activations]:
        orders = [self._order(x) if len(x) > self.lanes else None for x in parts]
        batches = (
            (pad_rows(self.domain.packed(rows), self.lanes),)
            for x, order in zip(parts, orders, strict=True)
            for rows in np.split(x if order is None else x[order], range(self.lanes, len(x), self.lanes))
        )
        results = iter(jax.tree.map(np.asarray, self._read(batches)))
        return [
            take_rows(next(results), slice(len(x)))
            if order is None
            else take_rows(join_rows(itertools.islice(results, -(-len(x) // self.lanes))), order.argsort())
            for x, order in zip(parts, orders, strict=True)
        ]

    def __call__(self, data: Dataset) -> Iterator[Activations]:
        """In the order of the rows."""
        # Parts shrink towards the end, so that no core is left waiting for a long one.
        batches = -(-len(data) // self.lanes)
        ends = [0]
        while left := batches - ends[-1]:
            ends.append(ends[-1] + min(self._sorted, -(-left // _SHARES)))
        parts = (slice(start * self.lanes, end * self.lanes) for start, end in itertools.pairwise(ends))
        return mesh.spread(lambda some: self._parts(list(map(data.take, some))), parts)


def regrouped(readings: Iterable[Activations], size: int) -> Iterator[Activations]:
    """The same rows in groups of `size`, and then those that are left."""
    waiting, count = [], 0
    for reading in readings:
        waiting.append(reading)
        count += len(reading[FINITE])
        if count >= size:
            rows = join_rows(waiting)
            yield from (take_rows(rows, slice(end - size, end)) for end in range(size, count + 1, size))
            waiting, count = [take_rows(rows, slice(count - count % size, None))], count % size
    if count:
        yield join_rows(waiting)
