"""DeepMutation's operators on the layers. Each site gives one mutant."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from jaxcov.graph import ops
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import INPUT, Graph, Node
from jaxcov.mutation.operators.change import Change, Maker, MutationTarget, unwrap_op

Layer = list[Node]  # its inner steps, and then the node that has its name

_KEEP_SIGNS = ops.MaxPool | ops.Reshape | ops.Transpose | ops.Dropout  # a ReLU before them is one after them


def _before_output(graph: Graph) -> tuple[Node, ...]:
    weighted = [
        i for i, node in enumerate(graph.nodes) if node.owner in graph.weights and node.op.has_neurons
    ]
    return graph.nodes[: weighted[-1] if weighted else 0]


def _inner_layers(target: MutationTarget) -> list[Layer]:
    """Returns the user's layers before the one that computes the output."""
    nodes = _before_output(target.graph)
    return [
        [
            *(
                step
                for step in nodes[:place]
                if step.inner and step.name.startswith((f"{node.name}/", f"{node.name}:"))
            ),
            node,
        ]
        for place, node in enumerate(nodes)
        if not node.inner and node.op.has_neurons and target.open_to_change(node.name)
    ]


def _source(layer: Layer) -> str:
    return layer[0].inputs[0]


def _shape_keeping_layers(target: MutationTarget) -> list[Layer]:
    """Returns the self-contained layers whose output has the shape of their input.

    Activation layers are left to AFR, since to repeat a ReLU changes nothing.
    """
    graph = target.graph

    def suits(layer: Layer) -> bool:
        own, first = {node.name for node in layer}, graph.nodes.index(layer[0])
        read = {name for node in graph.nodes if node.name not in own for name in node.inputs}
        works = any(
            n.owner in graph.weights or (isinstance(n.op, ops.Windowed) and max(n.op.size) > 1) for n in layer
        )
        whole = list(graph.nodes[first : first + len(layer)]) == layer and not read & (own - {layer[-1].name})
        return works and whole and layer[-1].shape == graph.shapes[_source(layer)]

    return list(filter(suits, _inner_layers(target)))


def _removable_layers(target: MutationTarget) -> list[Layer]:
    nodes = target.graph.nodes
    return [
        layer
        for layer in _shape_keeping_layers(target)
        if not {node.name for node in layer} & {node.tied for node in nodes if node not in layer}
    ]


def _replace_layer(graph: Graph, old: Layer, new: Iterable[Node]) -> Graph:
    """Replaces a layer's nodes. One of `new` must keep the old name, for the layers that read it."""
    first = graph.nodes.index(old[0])
    return graph.with_nodes([*graph.nodes[:first], *new, *graph.nodes[first + len(old) :]])


def _rename_inputs(node: Node, names: Mapping[str, str]) -> Node:
    return replace(node, inputs=tuple(names.get(name, name) for name in node.inputs))


def _unused_name(graph: Graph, name: str) -> str:
    return _unused_name(graph, f"{name}_") if name in graph.shapes else name


def _each_site(target: MutationTarget, sites: Mapping[str, Callable[[], Graph]], missing: str) -> Maker:
    """Returns a maker that takes the `sites` in turn. Their keys describe the changes."""
    turn = target.in_turn(list(sites), missing)
    return lambda key, _: Change(turn(key), graph=sites[turn(key)]())


def _each_layer(
    target: MutationTarget,
    verb: str,
    alter: Callable[[Graph, Layer], Graph],
    layers: list[Layer],
    kind: str = "",
) -> Maker:
    sites = {f"{verb} {layer[-1].name}": partial(alter, target.graph, layer) for layer in layers}
    return _each_site(target, sites, f"no inner {kind}layer whose input and output have the same shape")


def _bypass(graph: Graph, layer: Layer, source: str | None = None) -> Graph:
    last, inputs = layer[-1], (_source(layer) if source is None else source,)
    return _replace_layer(graph, layer, [Node(last.name, ops.Activate(), inputs, last.shape, inner=True)])


def deactivation(target: MutationTarget) -> Maker:
    """LD: bypasses a layer."""
    return _each_layer(target, "bypasses", _bypass, _removable_layers(target))


def removal(target: MutationTarget) -> Maker:
    """LR: deletes a dense or batch normalisation layer."""

    def suits(layer: Layer) -> bool:
        weighted = [unwrap_op(node.op) for node in layer if node.owner in target.graph.weights]
        return len(weighted) == 1 and isinstance(weighted[0], ops.Dense | ops.BatchNorm)

    layers = list(filter(suits, _removable_layers(target)))
    return _each_layer(target, "deletes", _bypass, layers, "dense or batch normalisation ")


def _repeat(graph: Graph, layer: Layer) -> Graph:
    names = {node.name: _unused_name(graph, f"{node.name}_first") for node in layer}
    first = [
        replace(
            _rename_inputs(node, names),
            name=names[node.name],
            tied=node.owner if node.owner in graph.weights else None,
            mask=names.get(node.mask or INPUT, node.mask),
        )
        for node in layer
    ]
    return _replace_layer(
        graph, layer, [*first, *(_rename_inputs(node, {_source(layer): first[-1].name}) for node in layer)]
    )


def repetition(target: MutationTarget) -> Maker:
    """LAm: runs a layer twice, with the same weights."""
    return _each_layer(target, "repeats", _repeat, _shape_keeping_layers(target))


class _Activations:
    """Finds a graph's activation functions, whether they belong to a layer or lie between two."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.by_name = graph, {node.name: node for node in graph.nodes}
        self.readers: dict[str, list[Node]] = {name: [] for name in graph.shapes}
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def _is_rectified(self, name: str) -> bool:
        if (node := self.by_name.get(name)) is None or node.activation != "linear":
            return node is not None and node.activation in ("relu", "relu6")
        return isinstance(node.op, _KEEP_SIGNS) and self._is_rectified(node.inputs[0])

    def _will_be_rectified(self, name: str) -> bool:
        return bool(self.readers[name]) and all(
            (isinstance(node.op, ops.Activate | _KEEP_SIGNS) and node.activation in ("relu", "relu6"))
            or (
                isinstance(node.op, _KEEP_SIGNS)
                and node.activation == "linear"
                and self._will_be_rectified(node.name)
            )
            for node in self.readers[name]
        )

    def _gated_input(self, node: Node) -> str | None:
        """Returns the x of a node that computes x · f(x), as SiLU and its like are often written."""
        gates = (self.by_name.get(name) for name in node.inputs if node.op == ops.Merge("multiply"))
        return next(
            (g.inputs[0] for g in gates if g and g.op == ops.Activate() and g.inputs[0] in node.inputs), None
        )

    def removal(self, node: Node) -> Callable[[], Graph] | None:
        """Returns a function that builds the graph without the node's activation.

        It returns None if the node has none, or has a ReLU that another makes needless.
        """
        if isinstance(node.op, ops.PRelu) or self._gated_input(node) is not None:
            lent = any(other.tied == node.name for other in self.graph.nodes)
            return None if lent else partial(_bypass, self.graph, [node], self._gated_input(node))
        needless = node.activation == "relu" and (
            self._will_be_rectified(node.name)
            or (node.op == ops.Activate() and self._is_rectified(node.inputs[0]))
        )
        is_gate = node.op == ops.Activate() and any(
            self._gated_input(r) == node.inputs[0] for r in self.readers[node.name]
        )
        if (
            node.activation == "linear"
            or needless
            or is_gate
            or (node.inner and node.activation in ACROSS_CHANNELS)
        ):
            return None
        return partial(_replace_layer, self.graph, [node], [replace(node, activation="linear")])

    def layer_before(self, node: Node) -> str:
        while node.inner and node.inputs[0] in self.by_name:
            node = self.by_name[node.inputs[0]]
        return node.name


def activation_removal(target: MutationTarget) -> Maker:
    """AFRm and AFRs: makes one activation the identity."""
    activations, sites = _Activations(target.graph), {}
    for node in _before_output(target.graph):
        layer = activations.layer_before(node)
        if target.open_to_change(layer) and (without := activations.removal(node)):
            sites[f"removes the activation {f'{node.name} after' if node.inner else 'of'} {layer}"] = without
    return _each_site(target, sites, "no inner layer with an activation")


def _insert_after(graph: Graph, node: Node, op: ops.Op, activation: str) -> Graph:
    added = Node(
        _unused_name(graph, f"{node.name}_added"), op, (node.name,), node.shape, activation, mask=node.mask
    )
    rewired = graph.with_nodes(_rename_inputs(each, {node.name: added.name}) for each in graph.nodes)
    return _replace_layer(rewired, [node], [node, added])


def addition(target: MutationTarget) -> Maker:
    """LAs: inserts a batch normalisation or a tanh after a layer. A ReLU after a ReLU changes nothing."""
    graph = target.graph
    kinds = {"a batch normalisation": (ops.BatchNorm(), "linear"), "a tanh": (ops.Activate(), "tanh")}
    tokens = graph.nodes[: graph.nodes.index(graph.embedding)] if graph.embedding else ()
    sites = {
        f"adds {kind} after {node.name}": partial(_insert_after, graph, node, *added)
        for *_, node in _inner_layers(target)
        if node.shape and node not in tokens
        for kind, added in kinds.items()
    }
    return _each_site(target, sites, "no inner layer")
