"""Computes convolutions over three axes as convolutions over two.

On a CPU, XLA's 3-D convolution is several times slower than its 2-D one. Where it is strided, its gradient is
up to hundreds of times slower.
"""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Conv, ConvTranspose, Tensor, Weights

Convolution = TypeVar("Convolution", Conv, ConvTranspose)


def _convolve_frames(
    op: Convolution,
    kind: type[Convolution],
    w: Weights,
    x: Float[Array, "b frames height width channels"],
    stride: int,
) -> Float[Array, "b new_frames new_height new_width features"]:
    """Stacks the frames that each window reads as channels, and convolves those images in two dimensions.

    `x` is padded already along its frames. The stacked channels are ordered by group, frame and channel.
    """
    size, dilation = op.size[0], op.dilation[0]
    starts = x.shape[1] - (size - 1) * dilation
    x = x.reshape(*x.shape[:-1], op.groups, -1)
    read = [lax.slice_in_dim(x, i * dilation, i * dilation + starts, stride, axis=1) for i in range(size)]
    images = jnp.concatenate(read, axis=-1)
    planar = {name: getattr(op, name)[1:] for name in ("size", "stride", "padding", "dilation")}
    convolve = kind(**dataclasses.asdict(op) | planar)
    y = convolve(w, stored(images.reshape(len(x) * images.shape[1], *x.shape[2:4], -1)))
    return y.reshape(len(x), -1, *y.shape[1:])


def _pad_frames(x: Tensor, before: int, after: int, between: int = 0) -> Tensor:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (before, after, between), *[(0, 0, 0)] * 3])


@dataclass(frozen=True)
class FramewiseConv(Conv):
    """A 3-D convolution that runs as a 2-D one over stacks of frames."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        kernel = jnp.moveaxis(w["kernel"], 0, 2).reshape(*self.size[1:], -1, self.features)
        padded = _pad_frames(x[0], *self.padding[0])
        return _convolve_frames(self, Conv, {**w, "kernel": kernel}, padded, self.stride[0])


@dataclass(frozen=True)
class FramewiseConvTranspose(ConvTranspose):
    """A transposed 3-D convolution that runs as a 2-D one over stacks of frames."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        kernel = jnp.moveaxis(w["kernel"][::-1], 0, 3).reshape(*self.size[1:], self.features, -1)
        reach, (before, after) = (self.size[0] - 1) * self.dilation[0], self.padding[0]
        spread = _pad_frames(x[0], reach - before, reach - after, self.stride[0] - 1)
        return _convolve_frames(self, ConvTranspose, {**w, "kernel": kernel}, spread, 1)
