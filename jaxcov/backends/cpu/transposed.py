"""A convolution whose gradient by its input is a convolution of stride 1, with a kernel arranged beforehand.

XLA would turn the kernel round in every call. Under a stride it would also multiply the zeros that it puts
between the slopes, which for the patches of a vision transformer takes 50 times as long as the layer.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcov.backends.cpu.tiled import Packed
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Conv, Shape, Tensor, Weights, add_bias


@dataclass(frozen=True)
class BothWaysConv(Conv, Packed):
    """An input's *phase* is its place within a stride. Backwards, each phase has channels of its own.

    It takes no groups or dilation, and has no gradient by its kernel.
    """

    @property
    def _taps(self) -> Shape:
        """How many windows read one input at most, along each axis."""
        return tuple(-(-size // stride) for size, stride in zip(self.size, self.stride, strict=True))

    @property
    def _phases(self) -> Shape:
        """How many phases some window reads, along each axis."""
        return tuple(map(min, self.size, self.stride))

    def pack(self, w: Weights) -> Weights:
        rank, split = len(self.size), np.column_stack([self._taps, self._phases])
        kernel = np.pad(w["kernel"], [*((0, n) for n in split.prod(axis=1) - self.size), (0, 0), (0, 0)])
        kernel = kernel.reshape(*split.ravel(), *kernel.shape[-2:])
        kernel = kernel.transpose(*range(0, 2 * rank, 2), -1, *range(1, 2 * rank, 2), -2)
        backwards: Any = np.flip(kernel, tuple(range(rank))).reshape(*self._taps, self.features, -1)
        return {**w, "backwards": backwards}

    def pull_back(self, extent: Shape, backwards: Tensor, slope: Tensor) -> Tensor:
        """Returns the gradient by an input of that `extent`."""
        rank, stride, before = len(extent), np.array(self.stride), -np.array(self.corner)
        first, end, ones = before // stride, -(-(before + extent) // stride), (1,) * len(extent)
        padding = np.column_stack([self._taps - first - 1, end - slope.shape[1:-1]])
        conv = Conv(self._taps, ones, tuple(map(tuple, padding.tolist())), backwards.shape[-1], ones)
        y = conv({"kernel": backwards}, stored(slope)).reshape(len(slope), *end - first, *self._phases, -1)
        y = jnp.pad(y, [*[(0, 0)] * (1 + rank), *((0, n) for n in stride - self._phases), (0, 0)])
        y = y.transpose(0, *(axis for i in range(1, 1 + rank) for axis in (i, i + rank)), -1)
        y = stored(y).reshape(len(y), *(end - first) * stride, -1)
        return stored(y[:, *map(slice, before % stride, before % stride + extent)])

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return add_bias(w, _convolve(self, x[0].shape[1:-1], x[0], w["kernel"], w["backwards"]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _convolve(op: BothWaysConv, extent: Shape, x: Tensor, kernel: Tensor, backwards: Tensor) -> Tensor:
    return Conv.__call__(op, {"kernel": kernel}, x)


_convolve.defvjp(
    lambda *given: (_convolve(*given), given[-1]),
    lambda op, extent, backwards, slope: (op.pull_back(extent, backwards, slope), None, None),
)
