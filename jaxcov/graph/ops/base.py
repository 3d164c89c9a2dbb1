"""The base class of operations. Tensors have the batch first and the channels last; shapes omit the batch."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, PRNGKeyArray, Shaped

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
Tensor = Shaped[Array, "..."]  # tokens and masks pass through layers too
Weights = Mapping[str, Tensor]

# Accelerators round products by default, which can turn a near tie into a false finding.
PRECISION = lax.Precision.HIGHEST
FULL_PRECISION, HALF_PRECISION = "float32", "bfloat16"
PRECISIONS = (FULL_PRECISION, "tf32", HALF_PRECISION)

_precision = contextvars.ContextVar("precision", default=FULL_PRECISION)


@contextlib.contextmanager
def using_precision(name: str) -> Iterator[None]:
    """Sets the precision of the layers' matrix products, for whatever is traced within the block."""
    token = _precision.set(name)
    try:
        yield
    finally:
        _precision.reset(token)


def multiply(product: Callable[..., Tensor], *operands: Tensor, **settings: Any) -> Tensor:
    """Calls a product of `jax.numpy` or `lax` at the precision in force. The result is float32 either way."""
    if (name := _precision.get()) != HALF_PRECISION:
        return product(*operands, precision=PRECISION if name == FULL_PRECISION else "high", **settings)
    return product(*(jnp.asarray(x, jnp.bfloat16) for x in operands), **settings).astype(jnp.float32)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return multiply(jnp.matmul, a, b)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    return multiply(functools.partial(jnp.einsum, equation), *operands)


class Weight(NamedTuple):
    shape: Shape
    init: Callable[..., Tensor]


@dataclass(frozen=True)
class Op:
    """A layer's computation, without its weights or activation. The base class is the identity."""

    has_neurons: ClassVar[bool] = True
    # True if each output element depends on the same element of the inputs alone.
    elementwise: ClassVar[bool] = False

    def shape(self, *inputs: Shape) -> Shape:
        (only,) = inputs
        return only

    def traced_shape(self, *inputs: Shape) -> Shape:
        """Finds the output's shape by tracing a call, for operations that have no formula for it."""
        w = {
            name: jax.ShapeDtypeStruct(each.shape, jnp.float32)
            for name, each in self.weights(*inputs).items()
        }
        x = [jax.ShapeDtypeStruct((1, *shape), jnp.float32) for shape in inputs]
        return jax.eval_shape(self, w, *x).shape[1:]

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        """Returns each weight's shape and initialiser, in the order in which Keras stores them."""
        return {}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return x[0]


@dataclass(frozen=True)
class Stochastic(Op):
    """An operation that behaves differently in training, such as dropout or batch normalisation."""

    def train(self, w: Weights, key: PRNGKeyArray, x: Tensor) -> tuple[Tensor, Weights]:
        """Returns the output in training, and new values for the weights that no gradient sets."""
        return self(w, x), {}


def kernel_and_bias(shape: Shape, bias: bool, deviation: float | None = None) -> dict[str, Weight]:
    init = initializers.glorot_uniform() if deviation is None else initializers.truncated_normal(deviation)
    return {"kernel": Weight(shape, init)} | (
        {"bias": Weight(shape[-1:], initializers.zeros)} if bias else {}
    )


def add_bias(w: Weights, y: Tensor) -> Tensor:
    return y + w["bias"] if "bias" in w else y
