"""Token numbers and padding."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.nn import initializers

from jaxcov.models.ops.base import Op, Shape, Tensor, Weight, Weights


@dataclass(frozen=True)
class Embedding(Op):
    """A number outside the vocabulary gives NaNs."""

    vocabulary: int
    features: int

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {"embeddings": Weight((self.vocabulary, self.features), initializers.normal(0.05))}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.take(w["embeddings"], x[0].astype(jnp.int32), axis=0, mode="fill")


@dataclass(frozen=True)
class Mask(Op):
    """1 for each step that is not padding. A step is one number or, if `features`, the whole last axis."""

    padding: float = 0.0
    features: bool = False
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0][:-1] if self.features else inputs[0]

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        real = x[0] != self.padding
        return (real.any(axis=-1) if self.features else real).astype(jnp.float32)


@dataclass(frozen=True)
class FillPadding(Op):
    """Puts `value` in the steps of its first input that its second does not flag."""

    value: float = 0.0
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return self.traced_shape(*inputs)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.where(x[1][..., None] != 0, x[0], self.value)
