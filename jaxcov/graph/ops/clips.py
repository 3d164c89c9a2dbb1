"""Operations that hide the zeros which fill up a sound, so that a model answers as to the sound alone.

An `axis` counts the batch axis, and a second input flags the real steps along it.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights
from jaxcov.graph.ops.norm import LayerNorm


def _spread_flags(flags: Tensor, axis: int, x: Tensor) -> Tensor:
    return jnp.expand_dims(flags != 0, [each for each in range(1, x.ndim) if each != axis])


def _average(x: Tensor, real: Tensor, axes: tuple[int, ...]) -> Tensor:
    share = real.mean(axes, keepdims=True, dtype=jnp.float32)
    return jnp.where(real, x, 0).mean(axes, keepdims=True) / share


@dataclass(frozen=True)
class ClipSteps(Op):
    """Flags the first (n + offset) // stride of a layer's `steps`, or one, for a sound of n samples."""

    steps: int
    offset: int = 0
    stride: int = 1
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (self.steps,)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        sound = x[0].reshape(len(x[0]), math.prod(x[0].shape[1:]))
        samples = jnp.where(sound != 0, jnp.arange(1, sound.shape[1] + 1)[None], 0).max(axis=1, keepdims=True)
        count = jnp.maximum((samples + self.offset) // self.stride, 1)
        return (jnp.arange(self.steps)[None] < count).astype(jnp.float32)


@dataclass(frozen=True)
class ClipFill(Op):
    """Puts `value` in the steps of padding or, if that is None, the mean of the real ones."""

    axis: int
    value: float | None = 0.0
    has_neurons = False
    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        real = _spread_flags(x[1], self.axis, x[0])
        return jnp.where(real, x[0], _average(x[0], real, (self.axis,)) if self.value is None else self.value)


@dataclass(frozen=True)
class ClipNorm(Op):
    """Standardises the real steps over `axes`, within each of `groups` of channels if there are any."""

    axis: int
    axes: tuple[int, ...]
    epsilon: float
    groups: int = 0
    scale: bool = False
    center: bool = False
    shape = Op.traced_shape

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return LayerNorm(scale=self.scale, center=self.center).weights(inputs[0])

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        y = x[0].reshape(*x[0].shape[:-1], self.groups, -1) if self.groups else x[0]
        real = _spread_flags(x[1], self.axis, y)
        y = jnp.where(real, y - _average(y, real, self.axes), 0)
        y = (y * lax.rsqrt(_average(y * y, real, self.axes) + self.epsilon)).reshape(x[0].shape)
        w = {name: weight.reshape(*[1] * (y.ndim - 1), -1) for name, weight in w.items()}
        return y * w.get("gamma", 1.0) + w.get("beta", 0.0)
