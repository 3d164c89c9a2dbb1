"""A dense layer whose gradient does not transpose its kernel."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.graph.layout import stored
from jaxcov.graph.ops import PRECISION, Dense, Tensor, Weights, add_bias

Inputs = Float[Array, "b i"]
Kernel = Float[Array, "i o"]
Outputs = Float[Array, "b o"]


@jax.custom_vjp
def _product(x: Inputs, kernel: Kernel) -> Outputs:
    return jnp.matmul(x, kernel, precision=PRECISION)


def _gradients(kept: tuple[Inputs, Kernel], g: Outputs) -> tuple[Inputs, Kernel]:
    x, kernel = kept
    by_input = stored(jnp.matmul(kernel, stored(g.T), precision=PRECISION)).T
    return by_input, jnp.matmul(x.T, g, precision=PRECISION)


_product.defvjp(lambda x, kernel: (_product(x, kernel), (x, kernel)), _gradients)


@dataclass(frozen=True)
class FewRowsDense(Dense):
    """A dense layer whose gradient transposes the batch, which on few rows beats g · kernelᵀ severalfold."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        if x[0].ndim == 2:
            return add_bias(w, _product(x[0], w["kernel"]))
        y = _product(x[0].reshape(-1, x[0].shape[-1]), w["kernel"])
        return add_bias(w, stored(y.reshape(*x[0].shape[:-1], -1)))
