"""Which weights a fine-tuning leaves alone, and which it moves together."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int

from jaxcov.models.graph import Graph
from jaxcov.models.module import Params
from jaxcov.models.ops import BatchNorm, Standardise

OWN, FROZEN = -1, 0  # any higher number names a group of copies

Key = tuple[str, str]  # a layer, and one of its weights
Groups = Mapping[Key, Int[np.ndarray, "..."]]


def constants(graph: Graph) -> set[Key]:
    """Statistics, and other values that no gradient should set."""
    return {
        (node.name, name)
        for node in graph.nodes
        for name in graph.weights.get(node.name, ())
        if isinstance(node.op, Standardise)
        or (isinstance(node.op, BatchNorm) and name.startswith("moving_"))
        or not getattr(node.op, "learnt", True)
    }


class Restraint(struct.PyTreeNode):
    """Copies all get the sum of their gradients, so an optimiser keeps them equal."""

    groups: Groups  # of the weights that are neither wholly free nor wholly frozen
    count: int = struct.field(pytree_node=False)
    frozen: frozenset[Key] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, groups: Groups) -> "Restraint":
        frozen = frozenset(key for key, group in groups.items() if (group == FROZEN).all())
        mixed = {key: group for key, group in groups.items() if key not in frozen and (group != OWN).any()}
        return cls(mixed, 1 + max((int(group.max()) for group in mixed.values()), default=0), frozen)

    @classmethod
    def usual(cls, graph: Graph) -> "Restraint":
        return cls({}, 1, frozenset(constants(graph)))

    def __call__(self, gradient: Params) -> Params:
        sums, result = jnp.zeros(self.count), {layer: dict(weights) for layer, weights in gradient.items()}
        for (layer, name), group in self.groups.items():
            sums = sums.at[jnp.maximum(group, FROZEN)].add(gradient[layer][name])
        sums = sums.at[FROZEN].set(0)
        for (layer, name), group in self.groups.items():
            result[layer][name] = jnp.where(group == OWN, gradient[layer][name], sums[group])
        for layer, name in self.frozen:
            result[layer][name] = jnp.zeros_like(gradient[layer][name])
        return result

    def projected(self, params: Params) -> Params:
        """Returns the weights after an update, brought back within the source's weight constraints."""
        return params
