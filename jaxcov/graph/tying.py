"""Says which weights fine-tuning must leave frozen, keep equal to each other, or keep within constraints."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int

from jaxcov.core.errors import InputError
from jaxcov.core.pytree import PyTreeNode
from jaxcov.graph.constraints import UNKNOWN, WeightConstraint
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params
from jaxcov.graph.ops import BatchNorm, Standardise

OWN, FROZEN = -1, 0  # any higher number names a group of copies
_NAMED = 8

Key = tuple[str, str]  # a layer, and one of its weights
Groups = Mapping[Key, Int[np.ndarray, "..."]]


def list_weights(graph: Graph) -> list[Key]:
    """Lists the weights of a graph in its order."""
    return [(layer, name) for layer, weights in graph.weights.items() for name in weights]


def find_constants(graph: Graph) -> set[Key]:
    """Returns the weights that no gradient should set, such as moving statistics."""
    return {
        (node.name, name)
        for node in graph.nodes
        for name in graph.weights.get(node.name, ())
        if isinstance(node.op, Standardise)
        or (isinstance(node.op, BatchNorm) and name.startswith("moving_"))
        or not getattr(node.op, "learnt", True)
    }


def describe_frozen(names: Sequence[str]) -> str:
    """Returns a line that names the first few of the weights that `WeightTying.list_frozen` gave."""
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return (
        f"Frozen, quantised or derived in the source, and so not trained: {', '.join(names[:_NAMED])}{more}"
    )


class WeightTying(PyTreeNode):
    """The frozen, tied and constrained weights of a model's source. Calling it adjusts a gradient to them.

    Copies all get the sum of their gradients, so an optimiser keeps them equal.
    """

    # Of the weights that are neither wholly free nor wholly frozen.
    groups: Groups = struct.field(default_factory=dict)
    count: int = struct.field(pytree_node=False, default=1)
    frozen: frozenset[Key] = struct.field(pytree_node=False, default=frozenset())
    constraints: tuple[tuple[Key, WeightConstraint], ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def of(cls, groups: Groups) -> "WeightTying":
        frozen = frozenset(key for key, group in groups.items() if (group == FROZEN).all())
        mixed = {key: group for key, group in groups.items() if key not in frozen and (group != OWN).any()}
        return cls(mixed, 1 + max((int(group.max()) for group in mixed.values()), default=0), frozen)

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

    def project(self, params: Params) -> Params:
        """Projects updated weights onto the source's weight constraints."""
        result = {layer: dict(weights) for layer, weights in params.items()}
        for (layer, name), constraint in self.constraints:
            if (layer, name) not in self.frozen:
                result[layer][name] = constraint.project(params[layer][name])
        return result

    def combine(self, other: "WeightTying") -> "WeightTying":
        """Returns a tying that obeys both this one and `other`. At most one may tie any one weight."""
        groups = dict(self.groups)
        for key, theirs in other.groups.items():
            ours = groups.get(key, OWN)
            renumbered = np.where(theirs > FROZEN, theirs + self.count - 1, theirs)
            groups[key] = np.where((ours == OWN) | (theirs == FROZEN), renumbered, ours)
        frozen, constraints = self.frozen | other.frozen, self.constraints + other.constraints
        return WeightTying(groups, self.count + other.count - 1, frozen, constraints)

    def restrict_to(self, graph: Graph) -> "WeightTying":
        """Drops the weights that the graph lacks, since it may have been edited after its import."""
        shapes = {(layer, name): graph.weights[layer][name].shape for layer, name in list_weights(graph)}
        return self.replace(
            groups={key: group for key, group in self.groups.items() if shapes.get(key) == group.shape},
            frozen=self.frozen.intersection(shapes),
            constraints=tuple(pair for pair in self.constraints if pair[0] in shapes),
        )

    def check_trainable(self, graph: Graph, model: str) -> None:
        """Refuses a model that has nothing to train, or a constraint that training could not keep."""
        if not set(list_weights(graph)) - find_constants(graph) - self.frozen:
            raise InputError(f"{model} has no weights to train; are they all frozen, quantised or derived?")
        if unknown := [
            f"{constraint.name} on {'/'.join(key)}"
            for key, constraint in self.constraints
            if constraint.kind == UNKNOWN and key not in self.frozen
        ]:
            raise InputError(
                f"training cannot keep the constraint {', '.join(unknown)} of {model}; "
                "remove it, or save the layer with trainable=False"
            )

    def list_frozen(self, graph: Graph) -> list[str]:
        """Names the weights that are wholly or partly frozen, other than statistics and constants."""
        fixed = find_constants(graph)
        partly = {key for key, group in self.groups.items() if (group == FROZEN).any()}
        return [
            "/".join(key) if key in self.frozen else f"part of {'/'.join(key)}"
            for key in list_weights(graph)
            if key not in fixed and (key in self.frozen or key in partly)
        ]

    def find_frozen_layers(self, graph: Graph) -> frozenset[str]:
        """Returns the layers of which every weight is frozen. Their statistics must stay, too."""
        return frozenset(graph.weights) - {key[0] for key in list_weights(graph) if key not in self.frozen}

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns a description for JSON, and the tensors that go with it."""
        record = {"groups": list(self.groups), "count": self.count, "frozen": sorted(self.frozen)}
        tensors = {
            f"restraint:{index}": np.asarray(group) for index, group in enumerate(self.groups.values())
        }
        return record | {"constraints": self.constraints}, tensors

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensor: Callable[[str], np.ndarray]) -> "WeightTying":
        """Undoes `to_record`, given a record whose lists are tuples."""
        groups = {key: tensor(f"restraint:{index}") for index, key in enumerate(record["groups"])}
        constraints = tuple((key, WeightConstraint(*fields)) for key, fields in record["constraints"])
        return cls(groups, record["count"], frozenset(record["frozen"]), constraints)


class LazyWeightTying:
    """A weight tying that is computed on first use, since for a module that takes several imports."""

    def __init__(self, source: WeightTying | Callable[[], WeightTying]) -> None:
        self._source = source

    @functools.cached_property
    def value(self) -> WeightTying:
        return self._source if isinstance(self._source, WeightTying) else self._source()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyWeightTying, (self.value,)  # a module may not be picklable
