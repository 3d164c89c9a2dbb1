"""Array arithmetic that is no layer of its own in Keras. Truth values and integers are held as floats."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers

from jaxcov.core.inputs import MAX_EXACT
from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights, einsum, matmul

HIDING = 1e4  # masks move a score by this much or more, so that a softmax ignores it


def _divide_exactly(x: Tensor, y: Tensor) -> Tensor:
    """Divides without the shortcut that XLA takes for a shared divisor.

    It would multiply by the reciprocal, and 41 × (1 / 41) is below 1 in float32.
    """
    return x / jnp.where(jnp.isnan(x), x, y)


def _local_response(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    ones = (1,) * x.ndim
    padding = [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)]
    energy = lax.reduce_window(x * x, 0.0, lax.add, (*ones[1:], size), ones, padding)
    return x / (bias + alpha / size * energy) ** beta


def _safe_sqrt(x: Tensor) -> Tensor:
    """Returns the square root, with a slope of 0 at zero: an infinite one would turn a gradient into NaNs."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _pad(x: Tensor, widths: tuple[tuple[int, int], ...], mode: str, fill: float) -> Tensor:
    return jnp.pad(x, widths, constant_values=fill) if mode == "constant" else jnp.pad(x, widths, mode)


_NUMPY = """abs square negative reciprocal exp log floor ceil round trunc sign sin cos tan arcsin arccos
arctan sinh cosh arcsinh arccosh arctanh isnan add subtract multiply divide power mod fmod equal less
less_equal greater greater_equal logical_and logical_or logical_xor logical_not where cumsum flip tile
broadcast_to"""
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(jnp, name) for name in ("sum", "mean", "max", "min", "prod", "argmax", "argmin")},
    "logsumexp": jax.nn.logsumexp,
}
# Each takes the tensors of one input, and then its settings.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _NUMPY.split()},
    **{name: functools.partial(reduce, keepdims=True) for name, reduce in _REDUCTIONS.items()},
    "sqrt": _safe_sqrt,
    "erf": lax.erf,
    "nonzero": lambda x: x != 0,
    "quotient": lambda x, y: lax.div(x.astype(jnp.int32), y.astype(jnp.int32)),
    "divide_exactly": _divide_exactly,
    "whole_mod": lambda x, y: jnp.where(jnp.abs(x) > MAX_EXACT, jnp.nan, jnp.mod(x, y)),
    "whole_fmod": lambda x, y: jnp.where(jnp.abs(x) > MAX_EXACT, jnp.nan, jnp.fmod(x, y)),
    "wrap": lambda x, low, count: jnp.mod(jnp.trunc(x) - low, count) + low,
    "visible": lambda x: jnp.where(jnp.abs(x) >= HIDING, 0, x),
    "raise": lambda x, exponent: x**exponent,
    "matmul": matmul,
    "einsum": lambda *given: einsum(given[-1], *given[:-1]),
    "take": lambda x, at, axis: jnp.take(x, at.astype(jnp.int32), axis, mode="fill"),
    "take_along": lambda x, at, axis: jnp.take_along_axis(x, at.astype(jnp.int32), axis, mode="fill"),
    "rank": lambda x, axis, descending: jnp.argsort(x, axis, descending=descending),
    "pad": _pad,
    "local_response": _local_response,
}


@dataclass(frozen=True)
class Apply(Op):
    """Applies one of `FUNCTIONS` to each input of the batch. Axes in `settings` omit the batch."""

    function: str
    settings: tuple[Any, ...] = ()

    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jax.vmap(lambda *one: FUNCTIONS[self.function](*one, *self.settings))(*x).astype(x[0].dtype)


@dataclass(frozen=True)
class Move(Apply):
    """A function that picks or repeats numbers without changing them."""

    has_neurons = False


@dataclass(frozen=True)
class OneHot(Op):
    """Encodes token ids as one-hot vectors. An id outside the vocabulary gives zeros."""

    vocabulary: int
    wraps: bool = True  # a negative number counts from the end
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0], self.vocabulary)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        tokens = x[0].astype(jnp.int32)
        tokens = jnp.where(tokens < 0, tokens + self.vocabulary, tokens) if self.wraps else tokens
        return jax.nn.one_hot(tokens, self.vocabulary, dtype=jnp.float32)


def _value(w: Weights, learnt: bool) -> Tensor:
    return w["value"] if learnt else lax.stop_gradient(w["value"])


@dataclass(frozen=True)
class Constant(Op):
    """Gives the same tensor for every input. Training changes it only if it is `learnt`."""

    size: Shape
    learnt: bool = False
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return self.size

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {"value": Weight(self.size, initializers.zeros)}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.broadcast_to(_value(w, self.learnt), (len(x[0]), *self.size))


@dataclass(frozen=True)
class PerChannel(Op):
    """Adds, subtracts, multiplies or divides by one number for each channel."""

    function: str
    learnt: bool = False
    elementwise = True

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {"value": Weight(inputs[0][-1:], initializers.ones)}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return FUNCTIONS[self.function](x[0], _value(w, self.learnt))
