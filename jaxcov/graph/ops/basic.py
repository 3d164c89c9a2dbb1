"""Dense layers and elementwise operations."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import PRNGKeyArray

from jaxcov.core.errors import InputError
from jaxcov.graph.ops.base import (
    Op,
    Shape,
    Stochastic,
    Tensor,
    Weight,
    Weights,
    add_bias,
    kernel_and_bias,
    matmul,
)


@dataclass(frozen=True)
class Activate(Op):
    """A layer that only applies its node's activation."""

    elementwise = True


@dataclass(frozen=True)
class Rescale(Op):
    scale: float
    offset: float = 0.0
    elementwise = True

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0] * self.scale + self.offset


@dataclass(frozen=True)
class Dropout(Stochastic):
    rate: float
    has_neurons = False
    elementwise = True

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        return jnp.where(jax.random.bernoulli(key, self.rate, x.shape), 0, x / (1 - self.rate)), {}


@dataclass(frozen=True)
class Dense(Op):
    features: int
    bias: bool = True
    init_deviation: float | None = None  # Glorot's uniform rule if None

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][:-1], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return kernel_and_bias((inputs[0][-1], self.features), self.bias, self.init_deviation)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return add_bias(w, matmul(x[0], w["kernel"]))


@dataclass(frozen=True)
class Merge(Op):
    how: str  # "add", "subtract", "multiply", "maximum", "minimum" or "average"
    elementwise = True

    def shape(self, *inputs: Shape) -> Shape:
        if len(set(map(len, inputs))) > 1:
            raise InputError(f"cannot merge shapes of different ranks, {inputs}")
        return jnp.broadcast_shapes(*inputs)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        if self.how == "average":
            return functools.reduce(jnp.add, x) / len(x)
        combine: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "add": jnp.add,
            "subtract": jnp.subtract,
            "multiply": jnp.multiply,
            "maximum": jnp.maximum,
            "minimum": jnp.minimum,
        }
        return functools.reduce(combine[self.how], x)


@dataclass(frozen=True)
class PRelu(Op):
    """ReLU with learnt slopes below zero, of shape `slopes`, which broadcasts against the input."""

    slopes: Shape

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {"alpha": Weight(self.slopes, initializers.zeros)}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.where(x[0] <= 0, w["alpha"] * x[0], x[0])
