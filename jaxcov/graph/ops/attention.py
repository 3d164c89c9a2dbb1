"""Attention, and other products of one input with another."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights, einsum, multiply

_BARRED = -1e9  # finite, so that a query that may see nothing sees everything alike


def count_heads(op: Op) -> tuple[int, int] | None:
    """Returns the number and size of the heads of an operation that holds some, which its `attend` gives."""
    return getattr(op, "head_shape", None)


def _project(w: Weights, part: str, equation: str, y: Tensor) -> Tensor:
    return einsum(equation, y, w[f"{part}/kernel"]) + w.get(f"{part}/bias", 0.0)


@dataclass(frozen=True)
class MultiHeadAttention(Op):
    """Computes softmax(q·k / √key_size)·v in each head, over the axes between the batch and the last.

    Its inputs are the queries, values and keys, and then any number of flags that broadcast to
    (queries, keys). A query sees the keys that all of them allow.
    """

    heads: int
    key_size: int
    value_size: int
    features: int
    bias: bool = True
    causal: bool = False
    blind_is_zero: bool = False  # a query that may see nothing gathers zeros

    shape = Op.traced_shape

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        query, value, key = (shape[-1] for shape in inputs[:3])
        parts = {
            "query": ((query,), (self.heads, self.key_size)),
            "key": ((key,), (self.heads, self.key_size)),
            "value": ((value,), (self.heads, self.value_size)),
            "attention_output": ((self.heads, self.value_size), (self.features,)),
        }
        weights = {}
        for part, (taken, given) in parts.items():
            weights[f"{part}/kernel"] = Weight((*taken, *given), initializers.glorot_uniform())
            if self.bias:
                weights[f"{part}/bias"] = Weight(given, initializers.zeros)
        return weights

    @property
    def head_shape(self) -> tuple[int, int]:
        return self.heads, self.value_size

    def attend(self, w: Weights, *x: Tensor) -> Tensor:
        """Returns each head's output, as (batch, queries, heads, size)."""
        query, value, key = (
            _project(w, part, "btf,fhd->bthd", y.reshape(len(y), -1, y.shape[-1]))
            for part, y in zip(("query", "value", "key"), x[:3], strict=True)
        )
        scores = einsum("bqhd,bkhd->bhqk", query / math.sqrt(self.key_size), key)
        rules = [flags[:, None] != 0 for flags in x[3:]]
        if self.causal:
            rules.append(jnp.tri(scores.shape[2], scores.shape[3], dtype=bool))
        allowed = functools.reduce(jnp.logical_and, rules, jnp.array(True))
        shares = jax.nn.softmax(jnp.where(allowed, scores, _BARRED))
        return einsum("bhqk,bkhd->bqhd", shares * allowed if self.blind_is_zero else shares, value)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        y = _project(w, "attention_output", "bqhd,hdf->bqf", self.attend(w, *x))
        return y.reshape(*x[0].shape[:-1], -1)


@dataclass(frozen=True)
class BatchDot(Op):
    """Sums the products of two inputs along one axis of each. `axes` count the batch axis."""

    axes: tuple[int, int]

    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        first, second = self.axes
        y = multiply(jax.lax.dot_general, x[0], x[1], dimension_numbers=(((first,), (second,)), ((0,), (0,))))
        return y[:, None] if y.ndim == 1 else y
