"""Rewrites a transformer's dense layers to skip padding, where that provably changes no result."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxcov.backends.padding.analysis import SpoiledSteps, StepsAreReadError
from jaxcov.backends.padding.ops import BIAS, FLAGS, PLACES, NeededSteps, NeededStepsDense, NoScores
from jaxcov.graph.graph import INPUT, Graph, Node
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Dense, Mask
from jaxcov.graph.ops.tensor import Move

NEEDED, _REAL = "(needed steps)", "(real steps)"
LEAST_WEIGHTS = 2**14  # in a kernel, below which a product costs no more than moving its rows


def _find_ancestors(nodes: Iterable[Node], names: Iterable[str]) -> set[str]:
    """Returns these names, and those of all that they are computed from."""
    found = set(names)
    for node in reversed(list(nodes)):
        if node.name in found:
            found.update(node.inputs, filter(None, [node.mask]))
    return found


def _find_flags(graph: Graph, node: Node, axes: Collection[int], padding: float | None) -> str:
    """Returns the node that flags the steps at which a layer is read."""
    if not node.mask:
        if padding is not None and node.name in graph.stepwise and set(axes) == {-len(node.shape)}:
            return _REAL
        raise StepsAreReadError
    mask = next((each for each in graph.nodes if each.name == node.mask), None)
    spread = mask and isinstance(mask.op, Move) and mask.op.function == "broadcast_to"
    flags = mask.inputs[0] if mask and spread else node.mask
    if len(graph.shapes[flags]) > 1 or set(axes) != {len(graph.shapes[node.mask]) - 1 - len(node.shape)}:
        raise StepsAreReadError
    return flags


def _make_biases(graph: Graph, spoiled: SpoiledSteps) -> list[Node]:
    """Returns for each masking a stand-in for its scores, and then its copy that reads those."""
    nodes = []
    for masking in spoiled.maskings:
        blank = NoScores(len(masking.shape))
        zeros = Node(f"{masking.name} (no scores)", blank, (INPUT,), blank.shape(), inner=True)
        inputs = tuple(zeros.name if name in spoiled.later else name for name in masking.inputs)
        shape = masking.op.shape(*(graph.shapes.get(name, zeros.shape) for name in inputs))
        nodes += [zeros, Node(f"{masking.name} (bias)", masking.op, inputs, shape, inner=True)]
    return nodes


def _make_selection(
    graph: Graph, spoiled: SpoiledSteps, read: Collection[str], padding: float | None
) -> list[Node]:
    """Returns the nodes that find the needed steps. The last one flags them."""
    shape, biases = graph.input_shape, _make_biases(graph, spoiled)
    real = [] if padding is None else [Node(_REAL, Mask(padding), (INPUT,), shape, inner=True)]
    flags = [node.name for node in real] + spoiled.flags
    flags += [node.mask for node in graph.nodes if node.mask and graph.shapes[node.mask] == shape]
    flags += [
        _find_flags(graph, node, spoiled.axes[node.name], padding)
        for node in graph.nodes
        if node.name in read and spoiled.axes[node.name]
    ]
    if not (flags and biases) or not spoiled.later.isdisjoint(flags):
        raise StepsAreReadError
    roles = {FLAGS: flags, PLACES: spoiled.places, BIAS: [node.name for node in biases[1::2]]}
    kinds, inputs = zip(*dict.fromkeys((role, name) for role in roles for name in roles[role]), strict=True)
    op = NeededSteps(shape[0], kinds, tuple(sorted(spoiled.picked)))
    return [*real, *biases, Node(NEEDED, op, inputs, shape, inner=True)]


class Padding(NamedTuple):
    """A graph whose node `NEEDED` flags the tokens that matter, and the layers that may skip the others."""

    graph: Graph
    skipping: frozenset[str]
    spoiled: SpoiledSteps


def find_padding(
    graph: Graph, params: Params, *, layers: Collection[str], padding: float | None, masks_output: bool
) -> Padding | None:
    """Finds the steps that nothing depends on, if there provably are any.

    The `layers` keep their values and gradients at the steps that count: those that a node's mask flags, or
    else those whose token is not `padding`. The output keeps them at all steps, unless `masks_output`.
    """
    if not graph.vocabulary or len(graph.input_shape) > 1:
        return None
    outputs = {node.name for node in (graph.nodes[-1], graph.head) if node}
    read = {*layers, *outputs}
    live = _find_ancestors(graph.nodes, read)
    skipping = frozenset(
        node.name
        for node in graph.nodes
        if type(node.op) is Dense
        and node.name in live
        and node.shape[:-1] == graph.input_shape
        and graph.weight_count(node.owner) >= LEAST_WEIGHTS
    )
    try:
        spoiled = SpoiledSteps(graph, params, skipping, live)
        selection = _make_selection(graph, spoiled, read, padding)
    except StepsAreReadError:
        return None
    early = _find_ancestors([*graph.nodes, *selection], [NEEDED])
    is_answered = masks_output or not any(spoiled.axes[name] for name in outputs)
    if not (is_answered and early.isdisjoint(spoiled.later)):
        return None
    first, rest = ([node for node in graph.nodes if (node.name in early) == flag] for flag in (True, False))
    return Padding(graph.with_nodes([*first, *selection, *rest]), skipping, spoiled)


def skip_padding(found: Padding, precision: str) -> Graph:
    """Returns the graph whose dense layers multiply only the needed steps."""

    def rewrite(node: Node) -> Node:
        if node.name not in found.skipping:
            return node
        op = NeededStepsDense(**dataclasses.asdict(node.op), precision=precision)
        return dataclasses.replace(node, op=op, inputs=(*node.inputs, NEEDED))

    return found.graph.with_nodes(map(rewrite, found.graph.nodes))


def cut_after_needed(graph: Graph) -> Graph:
    """Returns the start of a graph, whose output flags the needed steps."""
    nodes = graph.nodes[: [node.name for node in graph.nodes].index(NEEDED) + 1]
    return dataclasses.replace(graph, nodes=nodes, logits_at=None)
