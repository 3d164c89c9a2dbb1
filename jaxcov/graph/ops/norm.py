"""Normalisation layers."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import PRNGKeyArray

from jaxcov.graph.ops.base import Op, Shape, Stochastic, Tensor, Weight, Weights


@dataclass(frozen=True)
class BatchNorm(Stochastic):
    epsilon: float = 1e-3
    scale: bool = True
    center: bool = True
    elementwise = True

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        one, zero = Weight(inputs[0][-1:], initializers.ones), Weight(inputs[0][-1:], initializers.zeros)
        learned = ({"gamma": one} if self.scale else {}) | ({"beta": zero} if self.center else {})
        return learned | {"moving_mean": zero, "moving_variance": one}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        # Without the barrier XLA takes the root anew for each element.
        gain = lax.optimization_barrier(w.get("gamma", 1.0) * lax.rsqrt(w["moving_variance"] + self.epsilon))
        return (x[0] - w["moving_mean"]) * gain + w.get("beta", 0.0)

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        axes = tuple(range(x.ndim - 1))
        batch = {"moving_mean": x.mean(axes), "moving_variance": x.var(axes)}
        # A short memory, so that the statistics have settled by the end of a short training.
        return self({**w, **batch}, x), {name: 0.9 * w[name] + 0.1 * batch[name] for name in batch}


@dataclass(frozen=True)
class LayerNorm(Op):
    """Standardises each input over `axes`, which count the batch axis and are in rising order."""

    epsilon: float = 1e-3
    axes: tuple[int, ...] = (-1,)
    scale: bool = True
    center: bool = True

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        shape = tuple((1, *inputs[0])[axis] for axis in self.axes)
        gamma, beta = Weight(shape, initializers.ones), Weight(shape, initializers.zeros)
        return ({"gamma": gamma} if self.scale else {}) | ({"beta": beta} if self.center else {})

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        others = [axis for axis in range(x[0].ndim) if not {axis, axis - x[0].ndim} & set(self.axes)]
        w = {name: jnp.expand_dims(weight, others) for name, weight in w.items()}
        centred = x[0] - x[0].mean(self.axes, keepdims=True)
        gain = lax.rsqrt(jnp.square(centred).mean(self.axes, keepdims=True) + self.epsilon)
        return centred * gain * w.get("gamma", 1.0) + w.get("beta", 0.0)


@dataclass(frozen=True)
class GroupNorm(Op):
    """Standardises each input over space and within each of `groups` groups of channels."""

    groups: int
    epsilon: float = 1e-3
    scale: bool = True
    center: bool = True

    shape = Op.traced_shape

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return LayerNorm(scale=self.scale, center=self.center).weights(*inputs)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        grouped = x[0].reshape(len(x[0]), math.prod(x[0].shape[1:-1]), self.groups, -1)
        y = LayerNorm(self.epsilon, (1, 3))({}, grouped).reshape(x[0].shape)
        return y * w.get("gamma", 1.0) + w.get("beta", 0.0)


@dataclass(frozen=True)
class Standardise(Op):
    """Standardises by a fixed mean and variance, whose shape `size` broadcasts against the input."""

    size: Shape
    invert: bool = False

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {
            "mean": Weight(self.size, initializers.zeros),
            "variance": Weight(self.size, initializers.ones),
        }

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        mean, variance = lax.stop_gradient((w["mean"], w["variance"]))
        deviation = jnp.maximum(jnp.sqrt(variance), 1e-7)
        return x[0] * deviation + mean if self.invert else (x[0] - mean) / deviation


@dataclass(frozen=True)
class UnitLength(Op):
    """Scales each input to an L2 norm of 1 over `axes`."""

    axes: tuple[int, ...] = (-1,)  # they count the batch axis

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0] * lax.rsqrt(jnp.maximum(jnp.square(x[0]).sum(self.axes, keepdims=True), 1e-12))
