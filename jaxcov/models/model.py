"""A model as users hold it: a graph, its weights and its preprocessing."""

import copy
import functools
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxcov.errors import InputError
from jaxcov.models.graph import Graph
from jaxcov.models.module import GraphModule, Params
from jaxcov.models.preprocessing import Preprocessing


class Source(NamedTuple):
    spec: str  # as `--model` takes it, with absolute paths
    sha256: str | None  # of the file of weights; None for an untrained architecture
    architecture_sha256: str | None  # of a JSON file, if there is one
    checksum: int  # of the weights as they were loaded


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: Graph, params: Params, x: Float[Array, "b ..."]) -> tuple[Array, Array]:
    trace: Any = GraphModule(graph).apply({"params": params}, x)
    return trace.output.reshape(len(x), *graph.nodes[-1].shape), trace.logits


@dataclass(frozen=True, eq=False)
class Model:
    """Calling it gives what the source framework gives: `preprocessing` is applied to data by jobs alone."""

    graph: Graph = field(repr=False)
    params: Params = field(repr=False)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    name: str = "model"
    features: tuple[str, ...] | None = field(default=None, repr=False)  # names of the input's columns
    task: str | None = None  # that it was trained for
    span: float | None = None  # the range of the images that it was trained on, after division
    # Not an argument, so that a model rebuilt with another graph cannot claim to be the file.
    source: Source | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for layer, weights in self.graph.weights.items():
            for name, weight in weights.items():
                if name not in self.params.get(layer, {}):
                    raise InputError(f"layer {layer!r} has no {name}")
                if (shape := np.shape(self.params[layer][name])) != weight.shape:
                    raise InputError(f"layer {layer!r} needs a {name} of shape {weight.shape}, got {shape}")

    def __call__(self, x: Float[ArrayLike, "b ..."]) -> Float[Array, "b ..."]:
        return _forward(self.graph, self.params, self._batch(x))[0]

    def logits(self, x: Float[ArrayLike, "b ..."]) -> Float[Array, "b outputs"]:
        """The values before a closing softmax, sigmoid, tanh or arctangent."""
        return _forward(self.graph, self.params, self._batch(x))[1]

    def checksum(self) -> int:
        """Tells whether the weights have been edited since they were loaded."""
        return functools.reduce(
            lambda crc, weight: zlib.crc32(np.ascontiguousarray(weight).data, crc),
            jax.tree.leaves(self.params),
            0,
        )

    def with_preprocessing(self, **settings: Any) -> "Model":
        """A copy with `divide`, `mean`, `std` or `bgr` replaced."""
        model = copy.copy(self)
        object.__setattr__(model, "preprocessing", self.preprocessing.updated(**settings))
        return model

    def _batch(self, x: Float[ArrayLike, "b ..."]) -> Float[Array, "b ..."]:
        x, wanted = jnp.asarray(x, jnp.float32), self.graph.input_shape
        if wanted not in (x.shape[1:], (*x.shape[1:], 1)):
            raise InputError(
                f"{self.name} takes a batch of inputs of shape {wanted}, got an array of {x.shape}"
            )
        return x.reshape(len(x), *wanted)
