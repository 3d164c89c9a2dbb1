"""The neurons of a transformer: the heads, the feed-forward units and the output of each block."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcov.core.errors import InputError
from jaxcov.graph.blocks.finding import Attention, TransformerBlock
from jaxcov.graph.graph import Graph
from jaxcov.graph.layout import Value
from jaxcov.graph.ops import Conv, Recurrent
from jaxcov.graph.ops.tensor import FUNCTIONS
from jaxcov.graph.trace import Trace

ATTENTION, FEED_FORWARD, OUTPUT = KINDS = ("attention", "feed_forward", "output")

_PART = re.compile(rf"block(\d+)\.({'|'.join(KINDS)})")


class BlockPart(NamedTuple):
    """The neurons of one kind in one block, which count as a layer."""

    name: str
    kind: str
    block: TransformerBlock

    def count_neurons(self, graph: Graph) -> int:
        if self.kind == ATTENTION:
            return sum(each.heads for each in self.block.attention)
        return graph.shapes[self.block.hidden if self.kind == FEED_FORWARD else self.block.output][-1]

    def read(self, trace: Trace) -> Value:
        """Returns the neurons' values at each token."""
        if self.kind == ATTENTION:
            heads = [_measure_heads(trace, each) for each in self.block.attention]
            return Value.plain(jnp.concatenate(heads, axis=2))
        return trace.layers[self.block.hidden if self.kind == FEED_FORWARD else self.block.output]


def _measure_heads(trace: Trace, attention: Attention) -> Float[Array, "b tokens heads"]:
    """Returns the root mean square of each head's output at each token."""
    name, heads, size, _ = attention
    outputs = Value.plain(trace.heads[name]) if name in trace.heads else trace.layers[name]
    return outputs.map_steps(
        lambda y: FUNCTIONS["sqrt"](jnp.square(y.reshape(len(y), -1, heads, size)).mean(axis=3))
    )


def list_parts(blocks: Sequence[TransformerBlock]) -> dict[str, BlockPart]:
    """Returns the parts of all blocks by name. Blocks are numbered from 1, as `hidden_states` has them."""
    parts = (
        BlockPart(f"block{number}.{kind}", kind, block)
        for number, block in enumerate(blocks, 1)
        for kind in KINDS
    )
    return {part.name: part for part in parts}


def parse_part(name: str) -> tuple[int, str] | None:
    """Returns the number of the block and the kind, if this is the name of a part."""
    return (int(found[1]), found[2]) if (found := _PART.fullmatch(name)) else None


def _find_surrounding(graph: Graph, blocks: Sequence[TransformerBlock]) -> Iterator[str]:
    """Yields the nodes of a convolutional or recurrent backbone, those between blocks, and the head's."""
    within = frozenset().union(*(block.nodes for block in blocks))
    stream, outputs = {block.start for block in blocks}, {block.output for block in blocks}
    for node in reversed(graph.nodes):
        if node.name in stream and node.name not in within:
            stream.update(node.inputs)
    found = {blocks[-1].output}
    for node in graph.nodes:
        is_between = node.name in stream and not outputs.isdisjoint(node.inputs)
        starts = is_between or isinstance(node.op, Conv | Recurrent)
        if node.name not in within and (starts or not found.isdisjoint(node.inputs)):
            found.add(node.name)
            yield node.name


def choose_neurons(
    graph: Graph,
    blocks: Sequence[TransformerBlock],
    layers: str | None = None,
    exclude_layers: str | None = None,
) -> dict[str, int]:
    """Returns what `Graph.neurons` does, but with the parts of these blocks in place of their layers.

    `layers` is searched in the parts' names only if it speaks of a block or finds no layer of the model.
    """
    parts, own = list_parts(blocks), {}
    try:
        own = graph.neurons(layers, exclude_layers)
    except InputError as error:
        if not blocks or isinstance(error.__context__, re.error):
            raise
    if not blocks or (layers and own and "block" not in layers):
        return own
    if not layers:
        own = {name: own[name] for name in _find_surrounding(graph, blocks) if name in own}
    keep, drop = re.compile(layers or ""), re.compile(exclude_layers or "(?!)")
    counted = own | {
        name: part.count_neurons(graph)
        for name, part in parts.items()
        if keep.search(name) and not (drop.search(name) or drop.search(part.block.closing))
    }
    if not counted:
        names = ", ".join(node.name for node in graph.nodes if not node.inner)
        raise InputError(
            f"--layers and --exclude_layers leave none of {next(iter(parts))} to {next(reversed(parts))}, "
            f"and no layer of: {names}"
        )
    places = {name: place for place, name in enumerate(graph.shapes)}
    places |= {name: places[part.block.output] for name, part in parts.items()}
    return {name: counted[name] for name in sorted(counted, key=places.__getitem__)}
