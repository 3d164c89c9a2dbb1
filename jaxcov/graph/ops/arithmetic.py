"""Arithmetic that a model does between its layers."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import lax

from jaxcov.graph.ops.base import Op, Tensor, Weights

_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "abs": jnp.abs,
    "cos": jnp.cos,
    "divide": jnp.divide,
    "equal": jnp.equal,
    "log": jnp.log,
    "not_equal": jnp.not_equal,
    "power": jnp.power,
    "rsqrt": lax.rsqrt,
    "sin": jnp.sin,
    "sqrt": jnp.sqrt,
    "square": jnp.square,
}


@dataclass(frozen=True)
class Formula(Op):
    """An elementwise function. It never runs on tiles, whose spare places may lie outside its domain."""

    function: str

    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return _FORMULAS[self.function](*x).astype(jnp.float32)


@dataclass(frozen=True)
class Summarise(Op):
    """Reduces its input over some axes."""

    how: str  # "mean", "sum", "max" or "min"
    axes: tuple[int, ...]  # they count the batch axis
    keep_axes: bool = False

    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        ways: dict[str, Callable[..., Tensor]] = {
            "mean": jnp.mean,
            "sum": jnp.sum,
            "max": jnp.max,
            "min": jnp.min,
        }
        return ways[self.how](x[0], self.axes, keepdims=self.keep_axes)
