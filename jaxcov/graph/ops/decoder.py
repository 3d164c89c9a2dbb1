"""The second half of an encoder-decoder: an LSTM that writes tokens while it attends to the encoder."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jaxtyping import Array, Bool, Float, Int

from jaxcov.graph.ops.base import Op, Shape, Tensor, Weight, Weights, einsum, matmul
from jaxcov.graph.ops.recurrent import Recurrent

Attention = Float[Array, "b places"]

_MOVES = (-1, 0, 1, 2, 3)  # of the attention, from one step to the next


def _dense(w: Weights, name: str, x: Tensor) -> Tensor:
    return matmul(x, w[f"{name}_kernel"]) + w[f"{name}_bias"]


def _shift(x: Array, by: int) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), (by, -by, 0)))


def _attend(last: Attention, likeness: Attention, moves: Float[Array, "b moves"], shown: Array) -> Attention:
    scores = likeness + sum(moves[:, k, None] * _shift(last, by) for k, by in enumerate(_MOVES))
    return jax.nn.softmax(jnp.where(shown, scores, -1e9), axis=1)


def _favour_next(key: Array, shape: Shape, dtype: Any) -> Tensor:
    return 6 * (jnp.array(_MOVES) == 1).astype(dtype)


@dataclass(frozen=True)
class AttentionDecoder(Op):
    """Decodes the encoder's steps and their mask greedily into logits (steps + `extra`, `tokens`).

    A place is scored by its content and by how far it lies from the last step's attention, which makes
    copying quick to learn. There is an empty place before the first real step, where attention starts,
    and one after the last.
    """

    tokens: int
    units: int
    features: int  # of a token's embedding
    extra: int

    @property
    def cell(self) -> Recurrent:
        return Recurrent("lstm", self.units, "sequence")

    def shape(self, *inputs: Shape) -> Shape:
        (steps, _), _ = inputs
        return steps + self.extra, self.tokens

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        width = inputs[0][1]
        layers = {
            "query": (self.units, width),
            "moves": (self.units, len(_MOVES)),
            "hidden": (self.units + width, self.units),
            "output": (self.units, self.tokens),
        }
        # The last embedding is what the first step reads.
        weights = {"embeddings": Weight((self.tokens + 1, self.features), initializers.normal(0.3))}
        for name, shape in layers.items():
            weights[f"{name}_kernel"] = Weight(shape, initializers.glorot_uniform())
            weights[f"{name}_bias"] = Weight(
                shape[1:], _favour_next if name == "moves" else initializers.zeros
            )
        return weights | self.cell.weights((1, self.features))

    @staticmethod
    def _prepare_memory(encoded: Tensor, mask: Tensor) -> tuple[Tensor, Bool[Array, "b places"], Attention]:
        """Returns the memory to attend to, a mask of its valid places, and the first attention."""
        real = jnp.pad(mask != 0, ((0, 0), (1, 1)))
        memory = jnp.where(real[..., None], jnp.pad(encoded, ((0, 0), (1, 1), (0, 0))), 0)
        first = jax.nn.one_hot(real.argmax(axis=1) - 1, real.shape[1], dtype=encoded.dtype)
        return memory, real | _shift(real, 1), first

    @staticmethod
    def _logits(w: Weights, h: Tensor, context: Tensor) -> Tensor:
        return _dense(w, "output", jnp.tanh(_dense(w, "hidden", jnp.concatenate([h, context], axis=-1))))

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        memory, shown, first = self._prepare_memory(*x)
        fed = matmul(w["embeddings"], w["kernel"]) + w["bias"]

        def advance(carry: Any, _: None) -> tuple[Any, Tensor]:
            token, state, attention = carry
            state = self.cell.step(w, fed[token], state)[0]
            likeness = einsum("bpf,bf->bp", memory, _dense(w, "query", state[0]))
            attention = _attend(attention, likeness, _dense(w, "moves", state[0]), shown)
            logits = self._logits(w, state[0], einsum("bp,bpf->bf", attention, memory))
            return (logits.argmax(axis=1).astype(jnp.int32), state, attention), logits

        zeros = jnp.zeros((len(memory), self.units), memory.dtype)
        start = jnp.full(len(memory), self.tokens, jnp.int32), (zeros, zeros), first
        return lax.scan(advance, start, length=x[0].shape[1] + self.extra)[1].swapaxes(0, 1)

    def teacher_force(self, w: Weights, targets: Int[Array, "b steps"], *x: Tensor) -> Tensor:
        """Decodes with teacher forcing: each step reads the previous target, not its own answer."""
        memory, shown, first = self._prepare_memory(*x)
        read = jnp.pad(jnp.maximum(targets[:, :-1], 0), ((0, 0), (1, 0)), constant_values=self.tokens)
        h = self.cell(w, jnp.asarray(w["embeddings"])[read])
        likeness = einsum("bsf,bpf->bsp", _dense(w, "query", h), memory)

        def advance(last: Attention, step: tuple[Tensor, Tensor]) -> tuple[Attention, Attention]:
            attention = _attend(last, *step, shown)
            return attention, attention

        moves = _dense(w, "moves", h)
        _, attention = lax.scan(advance, first, (likeness.swapaxes(0, 1), moves.swapaxes(0, 1)))
        return self._logits(w, h, einsum("bsp,bpf->bsf", attention.swapaxes(0, 1), memory))


@dataclass(frozen=True)
class AnswerMask(Op):
    """Flags as many steps as the input has real ones, plus `extra`, so that padding lengthens no answer."""

    extra: int
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0] + self.extra,)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        places = jnp.arange(x[0].shape[1] + self.extra, dtype=jnp.float32)[None]
        return (places < x[0].sum(axis=1, keepdims=True) + self.extra).astype(jnp.float32)
