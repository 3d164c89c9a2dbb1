"""Makes variants of a model in which some weights are quantised. The arithmetic stays float32."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxcov.graph.module import Params

Kernel = Float[np.ndarray, "*inputs outputs"]


def _int8(kernel: Kernel) -> Kernel:
    """Rounds a kernel to 8 bits symmetrically, with a scale for each output channel."""
    step = np.abs(kernel).max(axis=tuple(range(kernel.ndim - 1)), keepdims=True) / 127
    return (kernel / np.where(step > 0, step, 1)).round() * step


FORMATS: dict[str, Callable[[Kernel], Kernel]] = {
    "float16": lambda kernel: kernel.astype(np.float16),
    "bfloat16": lambda kernel: kernel.astype(jnp.bfloat16),
    "int8": _int8,
}


def quantise(params: Params, name: str, share: float, rng: np.random.Generator) -> Params:
    """Rounds a random `share` of each kernel to a format. Biases and other vectors stay, as in deployment."""

    def round_share(weight: np.ndarray) -> np.ndarray:
        if weight.ndim < 2:
            return weight
        chosen = rng.permutation(weight.size).reshape(weight.shape) < round(share * weight.size)
        with np.errstate(over="ignore"):  # an overflow is a fault for the search to find
            return np.where(chosen, FORMATS[name](weight).astype(np.float32), weight)

    result: dict = {
        layer: {key: round_share(np.asarray(w[key])) for key in sorted(w)}
        for layer, w in sorted(params.items())
    }
    return result
