"""Operations on token ids and padding."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.nn import initializers

from jaxcov.data.tokens.subwords import follow_separator
from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights
from jaxcov.graph.ops.recurrent import Recurrent, Steps
from jaxcov.graph.ops.shaping import Reshape


@dataclass(frozen=True)
class Whole(Reshape):
    """Truncates to integers. That leaves token ids as they are, so an embedding is still found behind it."""

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.trunc(x[0])


@dataclass(frozen=True)
class Embedding(Op):
    """Looks token ids up in a table. A NaN or an id outside the vocabulary gives NaNs."""

    vocabulary: int
    features: int

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0], self.features)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {"embeddings": Weight((self.vocabulary, self.features), initializers.normal(0.05))}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        tokens = jnp.where(jnp.isnan(x[0]), self.vocabulary, x[0]).astype(jnp.int32)
        return jnp.take(w["embeddings"], tokens, axis=0, mode="fill")


@dataclass(frozen=True)
class Mask(Op):
    """Flags each step that is not padding. A step is one number or, if `features`, the whole last axis."""

    padding: float = 0.0
    features: bool = False
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0][:-1] if self.features else inputs[0]

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        real = x[0] != self.padding
        return (real.any(axis=-1) if self.features else real).astype(jnp.float32)


@dataclass(frozen=True)
class TokenTypes(Op):
    """Flags the tokens of a pair's second text, which follow the first `separator`."""

    separator: int
    has_neurons = False
    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return follow_separator(x[0], self.separator).astype(jnp.float32)


@dataclass(frozen=True)
class FillPadding(Op):
    """Puts `value` in the steps of its first input that its second does not flag."""

    value: float = 0.0
    has_neurons = False
    shape = Op.traced_shape

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.where(x[1][..., None] != 0, x[0], self.value)


@dataclass(frozen=True)
class FirstSteps(Op):
    """Turns a sequence's length into a mask of its `steps`, which flags those that are not padding."""

    steps: int
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (self.steps,)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return (jnp.arange(self.steps)[None] < x[0].reshape(-1, 1).astype(jnp.int32)).astype(jnp.float32)


@dataclass(frozen=True)
class LastStep(Op):
    """Picks the last step, or if `reverse` the first, among those that an optional mask flags.

    It takes a recurrent layer's last h from its sequence, which spares a second run.
    """

    reverse: bool = False
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0][1:]

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        if len(x) == 1:
            return x[0][:, 0 if self.reverse else -1]
        at = x[1].argmax(axis=1) if self.reverse else -1 - x[1][:, ::-1].argmax(axis=1)
        return x[0][jnp.arange(len(at)), at]


@dataclass(frozen=True)
class ThroughPadding(Recurrent):
    """A masked layer as Flax runs it: padding leaves the last state alone, but the sequence runs on."""

    def unroll(self, w: Weights, *x: Tensor) -> tuple[Tensor, Steps]:
        y, steps = super().unroll(w, *x)
        last = [steps.vectors[name][0 if self.reverse else -1] for name in "hc" if name in steps.vectors]
        beyond, _ = super().unroll(w, x[0], 1 - x[1], *last)
        return jnp.where(x[1][..., None] != 0, y, beyond), steps
