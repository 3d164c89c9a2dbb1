"""Finds the blocks of a transformer by the wiring of its graph, whatever the importer and the names.

A block is some attention and then a feed-forward network, each of which is added to the residual stream.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.ops import (
    Activate,
    BatchDot,
    Constant,
    Conv,
    Dense,
    Dropout,
    EachStep,
    Merge,
    Op,
    Rescale,
    Reshape,
    Slice,
    Tensor,
    Transpose,
)
from jaxcov.graph.ops.attention import count_heads
from jaxcov.graph.ops.tensor import Apply, PerChannel

_LINEAR = (Activate, Dropout, PerChannel, Rescale, Reshape, Slice, Transpose)


class Attention(NamedTuple):
    """The place where the outputs of some attention heads lie side by side, before they are projected."""

    node: str
    heads: int
    size: int  # of one head's output
    scores: str | None = None  # the input of its softmax, if a mask that depends on the input hides some


class TransformerBlock(NamedTuple):
    """One block of a transformer, by the names of its nodes."""

    start: str  # the residual stream before it
    attention: tuple[Attention, ...]  # a decoder's block has two
    hidden: str  # the feed-forward units, after their activation
    closing: str  # the layer that projects those back onto the residual stream
    output: str
    nodes: frozenset[str]  # all that lie within it
    scores: str | None  # the masked scores of its tokens for each other, if the graph shows them

    def find_mask(self, masks: Mapping[str, Tensor]) -> Tensor | None:
        """Returns the flags of its tokens that are not padding, if there are any among the layers' masks."""
        return masks.get(self.output, masks.get(self.closing))


def _projects(op: Op) -> bool:
    """Tells whether an operation multiplies each token by one matrix."""
    op = op.op if isinstance(op, EachStep) else op
    return isinstance(op, Dense) or (isinstance(op, Conv) and math.prod(op.size) == op.groups == 1)


def _multiplies(op: Op) -> bool:
    return isinstance(op, BatchDot) or (isinstance(op, Apply) and op.function in ("matmul", "einsum"))


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, Activate | Dropout) and node.activation == "linear"


class _Wiring:
    """Answers questions about who reads whom. A constant reads nothing."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.shapes = graph, graph.shapes
        self.nodes = {node.name: node for node in graph.nodes}
        self.places = {name: place for place, name in enumerate(graph.shapes)}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self._ancestors = {name: 1 << place for name, place in self.places.items()}  # as bits, with itself
        for node in graph.nodes:
            for name in () if isinstance(node.op, Constant) else dict.fromkeys(node.inputs):
                self.readers[name].append(node)
                self._ancestors[node.name] |= self._ancestors[name]

    def feeds(self, source: str, name: str) -> bool:
        return bool(self._ancestors[name] >> self.places[source] & 1)

    def varies(self, name: str) -> bool:
        return any(self.feeds(source, name) for source in self.graph.sources)

    def following(self, name: str) -> Iterator[Node]:
        """Yields the nodes that depend on this one, in running order."""
        later = self.graph.nodes[self.places[name] - len(self.graph.sources) + 1 :]
        return (node for node in later if self.feeds(name, node.name))

    def sole_reader(self, name: str) -> Node | None:
        return readers[0] if len(readers := self.readers[name]) == 1 else None

    def origin(self, name: str) -> str:
        """Returns the node that computes a value, behind any that only pass it on."""
        while name in self.nodes and _passes_on(self.nodes[name]):
            name = self.nodes[name].inputs[0]
        return name

    def weight_ranks(self, node: Node) -> set[int]:
        """Returns how many axes of more than one entry the node's weights have."""
        return {sum(n > 1 for n in w.shape) for w in self.graph.weights.get(node.owner, {}).values()}

    def joins(self, node: Node, branch: str) -> str | None:
        """Returns the residual stream, if the node adds to it what came from `branch`."""
        # An opaque step of a Flax module may hold the sum together with the norm after it.
        if not (node.op == Merge("add") or hasattr(node.op, "jaxpr")):
            return None
        alike = [name for name in node.inputs if self.shapes[name] == node.shape]
        skips = [name for name in alike if not self.feeds(branch, name)]
        return skips[0] if 0 < len(skips) < len(alike) else None


def _find_masked_scores(wiring: _Wiring, softmax: Node) -> str | None:
    """Returns the input of attention's softmax, if more of the model's input has entered it than q·k."""
    earlier = [node for node in wiring.graph.nodes if wiring.feeds(node.name, softmax.name)]
    if not (products := [node.name for node in earlier if _multiplies(node.op)]):
        return None
    between = (
        node for node in earlier if node.name != products[-1] and wiring.feeds(products[-1], node.name)
    )
    entering = (name for node in between for name in node.inputs if not wiring.feeds(products[-1], name))
    return (
        softmax.inputs[0] if isinstance(softmax.op, Activate) and any(map(wiring.varies, entering)) else None
    )


def _find_attention(wiring: _Wiring, node: Node) -> Attention | None:
    """Returns the heads of a node that is a whole attention, or that holds the softmax of one."""
    if heads := count_heads(node.op):
        return Attention(node.name, *heads)
    if node.activation != "softmax" or len(node.shape) < 2:
        return None
    alike = (each for each in wiring.following(node.name) if _multiplies(each.op) or _projects(each.op))
    if (mix := next(alike, None)) is None or not _multiplies(mix.op) or not wiring.varies(mix.name):
        return None
    joined, size = mix, mix.shape[-1]
    while (reader := wiring.sole_reader(joined.name)) and (
        isinstance(reader.op, Reshape | Transpose) or _passes_on(reader)
    ):
        joined = reader
    if joined.shape[-1] % size:
        return None
    # Unless the heads are merged into the last axis, they have the one before it.
    apart = joined.shape[-1] == size and sum(n > 1 for n in joined.shape[:-1]) > 1 and joined is not mix
    count = joined.shape[-2] if apart else joined.shape[-1] // size
    return Attention(joined.name, count, size, _find_masked_scores(wiring, node))


def _find_opening(wiring: _Wiring, closing: Node) -> str | None:
    """Returns the input of the feed-forward network that this layer closes, if it closes one.

    Between its two projections lies something that is not linear, and that nothing else reads.
    """
    size = math.prod(wiring.shapes[closing.inputs[0]])
    within, openings, waiting = {closing.name}, list[str](), [closing.inputs[0]]
    bends = False
    while waiting:
        if (name := waiting.pop()) in within or not wiring.varies(name):
            continue
        node = wiring.nodes.get(name)
        if node is None or math.prod(node.shape) % size or _multiplies(node.op) or count_heads(node.op):
            return None
        within.add(name)
        opens = _projects(node.op)
        bends |= node.activation != "linear" or not (opens or isinstance(node.op, _LINEAR))
        (openings if opens else waiting).extend(node.inputs)
    closed = all(each.name in within for name in within - {closing.name} for each in wiring.readers[name])
    fits = openings and all(wiring.shapes[name] == closing.shape for name in openings)
    return openings[0] if bends and closed and fits else None


def _find_norm(wiring: _Wiring, total: Node) -> Node:
    """Returns the end of the normalisation of a residual sum, which may be spelled out, or else the sum."""
    node = next((each for each in (total, *wiring.following(total.name)) if wiring.weight_ranks(each)), total)
    if wiring.weight_ranks(node) - {0, 1} or node.shape != total.shape:
        return total
    bias = wiring.sole_reader(node.name)
    return bias if bias and isinstance(node.op, PerChannel) and isinstance(bias.op, PerChannel) else node


def _find_output(wiring: _Wiring, closing: Node, opening: str) -> str | None:
    """Returns the node in which a feed-forward network has been added to the residual stream."""
    for node in wiring.following(closing.name):
        if (skip := wiring.joins(node, closing.name)) is not None:
            break
        if wiring.weight_ranks(node) - {0, 1}:
            return None
    else:
        return None
    while skip in wiring.nodes and isinstance(wiring.nodes[skip].op, Rescale):
        skip = wiring.nodes[skip].inputs[0]
    if (stream := wiring.origin(skip)) == wiring.origin(opening):  # no norm came before the network
        is_bare = stream in wiring.nodes and wiring.nodes[stream].op == Merge("add")  # nor after the last sum
        return node.name if is_bare else _find_norm(wiring, node).name
    # Where attention and the network run side by side, their sum has yet to meet the stream.
    reader = wiring.sole_reader(node.name)
    met = wiring.joins(reader, node.name) if reader and reader.op == Merge("add") else None
    return reader.name if reader and met is not None and wiring.feeds(met, opening) else node.name


def _find_start(wiring: _Wiring, attention: str, output: str) -> str | None:
    """Returns the residual stream as it was before this attention."""
    before = (node for node in wiring.following(attention) if wiring.feeds(node.name, output))
    joined = (wiring.joins(node, attention) for node in before if node.shape == wiring.shapes[output])
    skips = [skip for skip in joined if skip is not None]
    for skip in skips:  # the list grows, since a shortcut may rearrange or project the stream
        if wiring.feeds(skip, attention):
            return wiring.origin(skip)
        if skip in wiring.nodes and len(inputs := wiring.nodes[skip].inputs) == 1 and wiring.varies(skip):
            skips.extend(inputs)
    return None


def find_blocks(graph: Graph) -> tuple[TransformerBlock, ...]:
    """Returns the transformer blocks of a graph that has not been lowered, in the order in which they run."""
    if not any(_multiplies(node.op) or count_heads(node.op) for node in graph.nodes):
        return ()
    wiring, blocks = _Wiring(graph), []
    waiting = [found for node in graph.nodes if (found := _find_attention(wiring, node))]
    for closing in (node for node in graph.nodes if _projects(node.op) and len(node.shape) > 1):
        opening = _find_opening(wiring, closing)
        if opening is None or (output := _find_output(wiring, closing, opening)) is None:
            continue
        starts = {each: _find_start(wiring, each.node, output) for each in waiting}
        if not (own := {each: start for each, start in starts.items() if start is not None}):
            continue
        waiting, start = [each for each in waiting if each not in own], next(iter(own.values()))
        nodes = frozenset(node.name for node in wiring.following(start) if wiring.feeds(node.name, output))
        scores, hidden = next(iter(own)).scores, wiring.origin(closing.inputs[0])
        scores = scores if scores and wiring.shapes[scores][-2:] == closing.shape[:-1] * 2 else None
        blocks.append(TransformerBlock(start, tuple(own), hidden, closing.name, output, nodes, scores))
    return tuple(blocks)
