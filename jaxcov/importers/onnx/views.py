"""Represents an ONNX tensor as a view of a node, so that most rearrangements only change the view."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxcov.graph.ops import Op, Shape

Axes = Sequence[int]


class Unsupported(Exception):
    """Raised with the reason why one layer is refused."""


class Doubtful(Unsupported):
    """A refusal that is caused by the layer's inputs, and so may only follow from an earlier failure."""


class Excessive(Doubtful):
    """A refusal of a layer that asks for too much work, which ONNX Runtime must not be given either."""


MIXES = "it mixes the inputs of a batch"


@dataclass(eq=False)
class Draft:
    """A node that may yet be renamed, merged or dropped."""

    op: Op
    inputs: list["Draft"]
    shape: Shape
    params: dict[str, np.ndarray] = field(default_factory=dict)
    activation: str = "linear"
    label: str = ""  # the ONNX node that it came from
    origin: frozenset[str] = frozenset()  # the initializers behind its weights
    layer: str | None = None  # its name, if it is one of the user's layers
    name: str | None = None  # and if it is not, but users must be able to name it
    glue: bool = False  # it only lays another node out for a reader
    mask: "Draft | None" = None

    @property
    def source(self) -> "Draft":
        """The node that computed these numbers."""
        return self.inputs[0].source if self.glue and not self.layer else self


class BatchAxis(NamedTuple):
    """Where the batch lies in a tensor. Its axis may hold more, and splits into (outer, `size`, `inner`)."""

    axis: int
    inner: int
    size: int

    def shift(self, by: int) -> "BatchAxis":
        return self._replace(axis=self.axis + by)

    def take_one_input(self, array: np.ndarray) -> np.ndarray:
        """Returns one input's share of a constant that was made for the whole batch."""
        if array.shape[self.axis] == 1:
            return array
        before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
        split = np.moveaxis(array.reshape(*before, -1, self.size, self.inner, *after), self.axis + 1, 0)
        if not (split == split[0]).all():
            raise Unsupported("it treats the inputs of a batch unalike")
        return split[0].reshape(*before, -1, *after)


@dataclass(frozen=True)
class View:
    """An ONNX tensor that depends on the input. `node` holds its numbers, with its axes in `order`."""

    node: Draft
    shape: Shape  # for a batch of one
    order: tuple[int, ...]
    batch: BatchAxis | None = None  # None if the graph is read for a batch of one
    dtype: np.dtype = field(default=np.dtype(np.float32))

    @classmethod
    def of(cls, node: Draft, axes: Axes, rank: int, batch: BatchAxis | None) -> "View":
        """Returns the tensor whose `axes` are those of the node. Its other axes have size 1."""
        sizes = dict(zip(axes, node.shape, strict=True)) if rank else {}
        order = (*(axis for axis in range(rank) if axis not in sizes), *sizes)
        return cls(node, tuple(sizes.get(axis, 1) for axis in range(rank)), order, batch)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def full_shape(self) -> Shape:
        """The tensor's shape for the whole batch."""
        batch = self.batch
        return tuple(n * batch.size if batch and i == batch.axis else n for i, n in enumerate(self.shape))

    def check_axes(self, *axes: int) -> list[int]:
        """Returns these axes counted from 0. Refuses the batch's, since that would mix the inputs."""
        counted = [range(self.ndim)[axis] for axis in axes]
        if self.batch and self.batch.axis in counted:
            raise Unsupported(MIXES)
        return counted

    def axes(self, also: Iterable[int] = (), last: Axes = ()) -> list[int]:
        """Returns the axes for a node that reads this view, as near to its layout as `last` allows."""
        needed = {*also, *(axis for axis, n in enumerate(self.shape) if n > 1)}
        held = self.order[-len(self.node.shape) :]
        whole = needed <= set(held) and tuple(self.shape[axis] for axis in held) == self.node.shape
        if not last:  # a single channel stays an axis, and so do those of a pooled map, but not the batch's
            needed |= {*self.order[-1:], *(axis for axis in held if axis and whole)}
        return [*(axis for axis in self.order if axis in needed and axis not in last), *last]

    def transpose(self, axes: Axes) -> "View":
        batch = self.batch and self.batch._replace(axis=axes.index(self.batch.axis))
        shape, order = tuple(self.shape[axis] for axis in axes), tuple(map(axes.index, self.order))
        return replace(self, shape=shape, order=order, batch=batch)

    def with_rank(self, rank: int) -> "View":
        """Adds leading axes of size 1, as broadcasting does."""
        new = rank - self.ndim
        order = (*range(new), *(axis + new for axis in self.order))
        batch = self.batch and self.batch.shift(new)
        return replace(self, shape=(1,) * new + self.shape, order=order, batch=batch)

    def _batch_in(self, full_shape: Shape) -> BatchAxis | None:
        if self.batch is None:
            return None
        after = self.batch.inner * math.prod(self.shape[self.batch.axis + 1 :])
        for axis, n in enumerate(full_shape):
            inner, rest = divmod(after, math.prod(full_shape[axis + 1 :]))
            if not rest and n % (inner * self.batch.size) == 0:
                return BatchAxis(axis, inner, self.batch.size)
        raise Unsupported(MIXES)

    def try_reshape(self, full_shape: Shape) -> "View | None":
        """Returns the view in another shape, or None if the numbers would have to move."""
        batch = self._batch_in(full_shape)
        shape = tuple(n // batch.size if batch and i == batch.axis else n for i, n in enumerate(full_shape))
        if shape == self.shape:
            return replace(self, batch=batch)
        held = [self.shape[axis] for axis in self.order]
        strides = [math.prod(held[self.order.index(axis) + 1 :]) for axis in range(self.ndim)]
        stand_in = np.lib.stride_tricks.as_strided(np.zeros(1, np.int8), self.shape, strides)  # never read
        try:
            steps = stand_in.reshape(shape, copy=False).strides
        except ValueError:
            return None
        order = sorted(range(len(shape)), key=lambda axis: (-steps[axis], shape[axis] == 1))
        return replace(self, shape=shape, order=tuple(order), batch=batch)


Operand = View | np.ndarray


def full_shape(value: Operand) -> Shape:
    return value.full_shape if isinstance(value, View) else value.shape


def align(values: Sequence[Operand]) -> tuple[list[Operand], BatchAxis | None]:
    """Brings operands to one rank and cuts constants to one input. Also returns where their batch lies."""
    rank = max(value.ndim for value in values)
    values = [
        value.with_rank(rank) if isinstance(value, View) else value[(None,) * (rank - value.ndim) + (...,)]
        for value in values
    ]
    batches = {value.batch for value in values if isinstance(value, View) and value.batch}
    if len(batches) > 1:
        raise Unsupported(MIXES)
    batch = next(iter(batches), None)
    return [batch.take_one_input(v) if batch and isinstance(v, np.ndarray) else v for v in values], batch
