"""Operations over the spatial axes: convolution, pooling, padding and resizing."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import initializers

from jaxcov.core.errors import InputError
from jaxcov.graph.ops.base import (
    Op,
    Padding,
    Shape,
    Tensor,
    Weight,
    Weights,
    add_bias,
    kernel_and_bias,
    multiply,
)


@dataclass(frozen=True)
class Pad(Op):
    padding: Padding
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        return (*(n + sum(pair) for n, pair in zip(extent, self.padding, strict=True)), channels)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.pad(x[0], ((0, 0), *self.padding, (0, 0)))


@dataclass(frozen=True)
class Windowed(Op):
    """An operation that slides a window over the spatial axes."""

    size: Shape
    stride: Shape
    padding: Padding

    @property
    def span(self) -> Shape:
        """The extent of the input that one output reads, along each axis."""
        return self.size

    @property
    def corner(self) -> Shape:
        """The position at which the first window starts."""
        return tuple(-before for before, _ in self.padding)

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        if len(extent) != len(self.size):
            raise InputError(f"a {len(self.size)}-D window cannot slide over shape {inputs[0]}")
        axes = zip(extent, self.span, self.stride, self.padding, strict=True)
        return (*((n + sum(pair) - span) // stride + 1 for n, span, stride, pair in axes), channels)

    def pad_same(self, shape: Shape) -> "Windowed":
        """Returns the operation with the padding that Keras calls "same" for an input of this shape."""
        padding = lax.padtype_to_pads(shape[:-1], self.span, self.stride, "SAME")
        return dataclasses.replace(self, padding=tuple((int(a), int(b)) for a, b in padding))


@dataclass(frozen=True)
class Conv(Windowed):
    features: int
    dilation: Shape
    groups: int = 1
    bias: bool = True

    @property
    def span(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def shape(self, *inputs: Shape) -> Shape:
        return (*super().shape(*inputs)[:-1], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return kernel_and_bias((*self.size, inputs[0][-1] // self.groups, self.features), self.bias)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        space = "HWD"[: len(self.size)]
        y = multiply(
            lax.conv_general_dilated,
            x[0],
            w["kernel"],
            window_strides=self.stride,
            padding=self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=self.groups,
        )
        return add_bias(w, y)


def _reduce_windows(op: Windowed, x: Tensor, start: float, combine: Callable[..., Any]) -> Tensor:
    padding = ((0, 0), *op.padding, (0, 0))
    return lax.reduce_window(x, start, combine, (1, *op.size, 1), (1, *op.stride, 1), padding)


@dataclass(frozen=True)
class MaxPool(Windowed):
    """Max pooling. A window with a tie sends its gradient to its first maximum."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return _reduce_windows(self, x[0], -math.inf, lax.max)


@dataclass(frozen=True)
class AveragePool(Windowed):
    """Average pooling, which leaves the padding out of the mean."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        counts = np.ones((), np.float32)  # in NumPy, since XLA takes seconds to fold a large pool of ones
        for n, size, stride, (before, after) in zip(
            x[0].shape[1:-1], self.size, self.stride, self.padding, strict=True
        ):
            starts = np.arange(-before, n + after - size + 1, stride, dtype=np.float32)
            counts = np.multiply.outer(counts, np.minimum(starts + size, n) - np.maximum(starts, 0))
        return _reduce_windows(self, x[0], 0.0, lax.add) / counts[None, ..., None]


@dataclass(frozen=True)
class GlobalPool(Op):
    reduction: str  # "mean" or "max"
    keep_axes: bool = False

    def shape(self, *inputs: Shape) -> Shape:
        *extent, channels = inputs[0]
        return (*[1] * len(extent), channels) if self.keep_axes else (channels,)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        reduce: Any = {"mean": jnp.mean, "max": jnp.max}[self.reduction]
        return reduce(x[0], axis=tuple(range(1, x[0].ndim - 1)), keepdims=self.keep_axes)


@dataclass(frozen=True)
class ConvTranspose(Op):
    """A transposed convolution, cropped by `padding` at the edges, which may be negative.

    The kernel is laid out as Keras does it: (*size, features, input channels / groups).
    """

    size: Shape
    stride: Shape
    padding: Padding
    features: int
    dilation: Shape
    groups: int = 1
    bias: bool = True

    shape = Op.traced_shape

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        kernel = kernel_and_bias((*self.size, self.features, inputs[0][-1] // self.groups), False)
        return kernel | ({"bias": Weight((self.features,), initializers.zeros)} if self.bias else {})

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        space, reach = "HWD"[: len(self.size)], np.multiply(np.subtract(self.size, 1), self.dilation).tolist()
        y = multiply(
            lax.conv_general_dilated,
            x[0],
            jnp.flip(w["kernel"], range(len(space))),
            window_strides=(1,) * len(space),
            padding=[(n - before, n - after) for n, (before, after) in zip(reach, self.padding, strict=True)],
            lhs_dilation=self.stride,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{space}C", f"{space}OI", f"N{space}C"),
            feature_group_count=self.groups,
        )
        return add_bias(w, y)


@dataclass(frozen=True)
class Resample(Op):
    """Reads the input at `positions` along each of the first axes after the batch.

    A position between two pixels mixes them linearly, and one beyond an edge reads the edge.
    """

    positions: tuple[tuple[float, ...], ...]

    def shape(self, *inputs: Shape) -> Shape:
        return (*map(len, self.positions), *inputs[0][len(self.positions) :])

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        y = x[0]
        for axis, positions in enumerate(self.positions, 1):
            if positions == tuple(range(y.shape[axis])):
                continue
            share, below = np.modf(np.clip(positions, 0, y.shape[axis] - 1).astype(float))
            low, high = (jnp.take(y, np.int32(below + step), axis, mode="clip") for step in (0, 1))
            share = share.astype(np.float32).reshape(-1, *[1] * (y.ndim - axis - 1))
            y = low + share * (high - low) if share.any() else low
        return y
