"""A transformer's hidden states: the output of a block, read token by token as the steps of a layer."""

import math
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp

from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.blocks.neurons import OUTPUT, list_parts
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.ops import LastStep, Slice, Steps
from jaxcov.graph.ops.tensor import Move
from jaxcov.graph.trace import Trace


def _picks_tokens(graph: Graph, node: Node) -> bool:
    picks = isinstance(node.op, Slice | Move | LastStep) or getattr(node.op, "picks", False)
    return picks and math.prod(node.shape[:-1]) == 1 < math.prod(graph.shapes[node.inputs[0]][:-1])


def _all_states_matter(graph: Graph, block: TransformerBlock) -> bool:
    """Tells whether the output depends on more of a block's states than one token's, such as [CLS]."""
    reached = {block.output}
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs) and not _picks_tokens(graph, node):
            reached.add(node.name)
    return graph.nodes[-1].name in reached


def choose_states(
    graph: Graph, blocks: Sequence[TransformerBlock], keep: Callable[[str, str], bool], *, every: bool
) -> tuple[str, ...]:
    """Returns the outputs whose states count: `every` one that is kept, or the last whose states all matter.

    `keep` is given the names of a block's output and of the layer that closes it.
    """
    outputs = (part for part in list_parts(blocks).values() if part.kind == OUTPUT)
    kept = [part for part in outputs if keep(part.name, part.block.closing)]
    if every or not kept:
        return tuple(part.name for part in kept)
    feeds_block = kept[-1].block is not blocks[-1]
    return (kept[-1 if feeds_block or len(kept) == 1 or _all_states_matter(graph, blocks[-1]) else -2].name,)


def show_blocks(trace: Trace, blocks: Sequence[TransformerBlock], counted: Collection[str]) -> Trace:
    """Adds to a trace the `counted` parts of the blocks as layers, and the states of all as steps."""
    layers, masks, steps = dict(trace.layers), dict(trace.masks), dict(trace.steps)
    for name, part in list_parts(blocks).items():
        mask = part.block.find_mask(trace.masks)
        if name in counted:
            layers[name] = part.read(trace)
            masks |= {} if mask is None else {name: mask}
        if part.kind == OUTPUT and part.block.output in trace.layers:  # which a mutant may have lost
            states = part.read(trace).tiled(None).array
            states = states.reshape(len(states), -1, states.shape[-1]).swapaxes(0, 1)
            real = None if mask is None else mask.reshape(len(mask), -1).T != 0
            # Padding at the start stands for no state, as it does in a recurrent layer.
            states = states if real is None else jnp.where(real[..., None], states, 0)
            steps[name] = Steps({"h": states}, real, reverse=False)
    return trace._replace(layers=layers, masks=masks, steps=steps)
