"""The operations with which a graph finds the steps that matter, and multiplies only those."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcov.backends.compiling import is_cpu
from jaxcov.graph.layout import stored
from jaxcov.graph.ops import Dense, Op, Shape, Tensor, Weights, add_bias
from jaxcov.graph.ops.base import FULL_PRECISION, matmul, using_precision
from jaxcov.graph.ops.tensor import HIDING

FLAGS, PLACES, BIAS = "flags", "places", "bias"

_CPU_CHUNK = 32  # steps, on which a product with the kernel first nears the speed of a long one
_DEVICE_CHUNKS = 16  # in a batch with no padding, so that each fills an accelerator


@dataclass(frozen=True)
class NoScores(Op):
    """Stands in for attention scores, so that the step which masks them gives the mask alone."""

    rank: int
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (1,) * self.rank

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return jnp.zeros((len(x[0]), *self.shape()), jnp.float32)


def _sees_others(bias: Tensor, needed: Bool[Array, "b steps"]) -> Bool[Array, " b"]:
    """Flags the rows in which a needed query gives weight to a key that is not needed."""
    bias = bias.reshape(len(bias), -1, *bias.shape[-2:])
    # A query from which a finite number hides every key sees them all alike.
    seen = (bias >= bias.max(axis=3, keepdims=True) - HIDING / 2) & (bias > -jnp.inf)
    return (seen & needed[:, None, :, None] & ~needed[:, None, None]).any(axis=(1, 2, 3))


@dataclass(frozen=True)
class NeededSteps(Op):
    """Flags the steps on which a result depends. Those are all steps of a row whose masks let others through.

    Each input has one of the `roles`: `FLAGS` of steps that are read, their `PLACES`, or the `BIAS` that a
    mask adds to the scores of an attention. The steps that are `picked` are read in every row.
    """

    steps: int
    roles: tuple[str, ...]
    picked: tuple[int, ...]
    has_neurons = False

    def shape(self, *inputs: Shape) -> Shape:
        return (self.steps,)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        rows, places = len(x[0]), jnp.arange(self.steps)
        needed = jnp.tile(jnp.isin(places, jnp.array(self.picked, places.dtype)), (rows, 1))
        for role, given in zip(self.roles, x, strict=True):
            if role == FLAGS:
                needed |= (given.reshape(rows, self.steps, -1) != 0).any(axis=2)
            elif role == PLACES:
                at = given.reshape(rows, -1, 1).astype(places.dtype) % self.steps
                needed |= (at == places[None, None]).any(axis=1)
        leaks = (_sees_others(bias, needed) for role, bias in zip(self.roles, x, strict=True) if role == BIAS)
        return (needed | functools.reduce(jnp.logical_or, leaks)[:, None]).astype(jnp.float32)


# A compiled function, so that the layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(3, 4))
def multiply_needed(
    x: Float[Array, "steps given"],
    kernel: Float[Array, "i o"],
    needed: Bool[Array, " steps"],
    precision: str,
    backwards: bool,
) -> Float[Array, "steps made"]:
    """Multiplies the needed rows by the kernel, or by its transpose, and gives zeros for the others."""
    size = _CPU_CHUNK if is_cpu() else -(-len(x) // _DEVICE_CHUNKS)
    (order,) = jnp.nonzero(needed, size=len(x) + -len(x) % size, fill_value=len(x))

    def multiply_chunk(index: Array, y: Array) -> Array:
        at = lax.dynamic_slice_in_dim(order, index * size, size)
        chunk = stored(x.at[at].get(mode="clip"))
        with using_precision(precision):
            # A CPU is several times slower at transposing the kernel than the chunk.
            made = stored(matmul(kernel, stored(chunk.T))).T if backwards else matmul(chunk, kernel)
        return y.at[at].set(made, mode="drop")

    empty = jnp.zeros((len(x), kernel.shape[0 if backwards else 1]), x.dtype)
    return lax.fori_loop(0, -(-needed.sum() // size), multiply_chunk, empty)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(precision: str, x: Tensor, kernel: Tensor, needed: Tensor) -> Tensor:
    return multiply_needed(x, kernel, needed, precision, False)


_product.defvjp(
    lambda precision, x, *rest: (_product(precision, x, *rest), rest),
    lambda precision, rest, g: (multiply_needed(g, *rest, precision, True), None, None),
)


@dataclass(frozen=True)
class NeededStepsDense(Dense):
    """A dense layer that packs the steps which its second input flags, from all rows, into a few products.

    The other steps get the bias alone. It has no gradient by its kernel.
    """

    precision: str = FULL_PRECISION

    def multiply(self, w: Weights, x: Tensor, needed: Tensor) -> Tensor:
        return _product(self.precision, x, w["kernel"], needed)

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        y = self.multiply(w, lax.collapse(x[0], 0, 2), x[1].ravel() != 0)
        return add_bias(w, stored(y.reshape(*x[0].shape[:2], -1)))
