"""Operations that move numbers without changing them."""

import math
from dataclasses import dataclass

import jax.numpy as jnp

from jaxcov.core.errors import InputError
from jaxcov.graph.ops.base import Op, Shape, Tensor, Weights


@dataclass(frozen=True)
class Reshape(Op):
    """Reshapes each input to `target`, in which one size may be -1."""

    target: Shape = (-1,)
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        size = math.prod(inputs[0])
        shape = tuple(size // -math.prod(self.target) if n == -1 else n for n in self.target)
        if math.prod(shape) != size:
            raise InputError(f"cannot reshape {inputs[0]} to {self.target}")
        return shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0].reshape(len(x[0]), *self.shape(x[0].shape[1:]))


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int = -1  # counts the batch axis

    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.concatenate(x, self.axis)


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]  # the new order, counted from 0 without the batch
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        if sorted(self.axes) != list(range(len(inputs[0]))):
            raise InputError(f"{self.axes} is no order of the axes of shape {inputs[0]}")
        return tuple(inputs[0][axis] for axis in self.axes)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0].transpose(0, *(axis + 1 for axis in self.axes))


@dataclass(frozen=True)
class Slice(Op):
    """Slices the first axes after the batch, each by Python's start, stop and step."""

    ranges: tuple[tuple[int | None, int | None, int | None], ...]
    has_neurons = False
    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0][:, *(slice(*each) for each in self.ranges)]
