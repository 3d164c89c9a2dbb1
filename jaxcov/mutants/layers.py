"""DeepMutation's operators on the layers. Each site gives one mutant."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxcov.models import ops
from jaxcov.models.graph import Graph, Node
from jaxcov.mutants.change import Change, Maker, Target, bare

_SAME_SHAPE = "whose input and output have the same shape"


def _inner_layers(target: Target) -> list[Node]:
    """The user's layers before the one that computes the output."""
    graph = target.graph
    weighted = [
        i for i, node in enumerate(graph.nodes) if node.owner in graph.weights and node.op.has_neurons
    ]
    return [
        node
        for node in graph.nodes[: weighted[-1] if weighted else 0]
        if not node.inner and node.op.has_neurons and target.open_to_change(node.name)
    ]


def _shape_keeping(target: Target) -> list[Node]:
    """Activation layers are left to AFR: to repeat a ReLU changes nothing."""
    graph = target.graph
    return [
        node
        for node in _inner_layers(target)
        if node.shape == graph.shapes[node.inputs[0]]
        and (node.owner in graph.weights or (isinstance(node.op, ops.Windowed) and max(node.op.size) > 1))
    ]


def _replaced(graph: Graph, old: Node, *new: Node) -> Graph:
    """One of `new` keeps the old name, for the layers that read it."""
    return graph.with_nodes(each for node in graph.nodes for each in (new if node is old else [node]))


def _unused(graph: Graph, name: str) -> str:
    return _unused(graph, f"{name}_") if name in graph.shapes else name


def _each_site(
    target: Target, sites: Sequence[Node], missing: str, verb: str, change: Callable[[Graph, Node], Graph]
) -> Maker:
    turn = target.in_turn(sites, missing)
    return lambda key, _: Change(f"{verb} {turn(key).name}", graph=change(target.graph, turn(key)))


def _bypassed(graph: Graph, node: Node) -> Graph:
    return _replaced(graph, node, Node(node.name, ops.Activate(), node.inputs[:1], node.shape, inner=True))


def _removable(target: Target) -> list[Node]:
    lent = {node.tied for node in target.graph.nodes}
    return [node for node in _shape_keeping(target) if node.name not in lent]


def deactivation(target: Target) -> Maker:
    """LD: bypasses a layer."""
    return _each_site(target, _removable(target), f"no inner layer {_SAME_SHAPE}", "bypasses", _bypassed)


def removal(target: Target) -> Maker:
    """LR: deletes a dense or batch normalisation layer."""
    sites = [node for node in _removable(target) if isinstance(bare(node.op), ops.Dense | ops.BatchNorm)]
    missing = f"no inner dense or batch normalisation layer {_SAME_SHAPE}"
    return _each_site(target, sites, missing, "deletes", _bypassed)


def repetition(target: Target) -> Maker:
    """LAm: runs a layer twice, with the same weights."""

    def repeated(graph: Graph, node: Node) -> Graph:
        tied = node.owner if node.owner in graph.weights else None
        first = dataclasses.replace(node, name=_unused(graph, f"{node.name}_first"), tied=tied)
        return _replaced(graph, node, first, dataclasses.replace(node, inputs=(first.name, *node.inputs[1:])))

    return _each_site(target, _shape_keeping(target), f"no inner layer {_SAME_SHAPE}", "repeats", repeated)


def activation_removal(target: Target) -> Maker:
    """AFRm and AFRs: makes one activation the identity."""

    def linear(graph: Graph, node: Node) -> Graph:
        if isinstance(node.op, ops.PRelu):
            return _bypassed(graph, node)
        return _replaced(graph, node, dataclasses.replace(node, activation="linear"))

    slopes = [node for node in _removable(target) if isinstance(node.op, ops.PRelu)]
    sites = [node for node in _inner_layers(target) if node.activation != "linear" or node in slopes]
    return _each_site(target, sites, "no inner layer with an activation", "removes the activation of", linear)


def addition(target: Target) -> Maker:
    """LAs: inserts a batch normalisation or a tanh after a layer. A ReLU after a ReLU changes nothing."""
    graph = target.graph
    kinds = {"a batch normalisation": (ops.BatchNorm(), "linear"), "a tanh": (ops.Activate(), "tanh")}
    names = [node.name for node in graph.nodes]
    tokens = names[: names.index(graph.embedding.name)] if graph.embedding else []
    places = [node for node in _inner_layers(target) if node.shape and node.name not in tokens]
    turn = target.in_turn([(node, kind) for node in places for kind in kinds], "no inner layer")

    def make(key: int, _: object) -> Change:
        node, kind = turn(key)
        (op, activation), name = kinds[kind], _unused(graph, f"{node.name}_added")
        rewired = graph.with_nodes(
            dataclasses.replace(each, inputs=tuple(name if i == node.name else i for i in each.inputs))
            if node.name in each.inputs
            else each
            for each in graph.nodes
        )
        added = Node(name, op, (node.name,), node.shape, activation, mask=node.mask)
        return Change(f"adds {kind} after {node.name}", graph=_replaced(rewired, node, node, added))

    return make
