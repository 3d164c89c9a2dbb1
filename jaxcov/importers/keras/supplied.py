"""The operation that runs a function which the user has written for a Keras layer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jaxcov.core.plugins import Plugin, require_shape
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops import Op, Shape, Tensor, Weight, Weights


@dataclass(frozen=True)
class LayerFunction:
    """The part that `as_layer` makes."""

    function: Callable[..., Any]
    keeps_mask: bool | None = None


@dataclass(frozen=True)
class SuppliedLayer(Op):
    """Runs the function on each input as a batch of one, so that no answer depends on the rest of a batch."""

    digest: str  # of the code and its settings, so that equal layers share their kernels
    needs: tuple[Shape, ...]  # of the weights
    steps: int  # how many TimeDistributed layers it lies in
    moved: bool  # Keras has the channels first
    run: Callable[..., Any] = field(compare=False, repr=False)  # takes the weights, and then the inputs
    plugin: Plugin = field(compare=False, repr=False)

    def shape(self, *inputs: Shape) -> Shape:
        return self.traced_shape(*inputs)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return {f"weight{index}": Weight(shape, initializers.zeros) for index, shape in enumerate(self.needs)}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        def one(*rows: Tensor) -> Tensor:
            batches = (jnp.moveaxis(row, -1, 0) if self.moved and row.ndim else row for row in rows)
            with jax.default_matmul_precision("highest"):
                y = self.run([jnp.asarray(w[name]) for name in self.weights()], *(a[None] for a in batches))
            shape = (1, *getattr(y, "shape", ())[1:])
            y = require_shape("for a batch of one it", "one array", y, shape)[0].astype(jnp.float32)
            return jnp.moveaxis(y, 0, -1) if self.moved and y.ndim else y

        mapped = one
        for _ in range(1 + self.steps):
            mapped = jax.vmap(mapped)
        return mapped(*x)


def list_supplied(graph: Graph) -> list[Plugin]:
    """Returns the plug-ins that a graph runs."""
    return [node.op.plugin for node in graph.nodes if isinstance(node.op, SuppliedLayer)]
