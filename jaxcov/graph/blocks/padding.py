"""Finds a transformer's padding where its tokens are not the steps of its input."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.graph import Graph
from jaxcov.graph.ops import Windowed
from jaxcov.graph.ops.tensor import HIDING
from jaxcov.graph.trace import Trace


def mask_trailing_silence(graph: Graph, trace: Trace, heard: Bool[Array, "b samples"]) -> Trace:
    """Masks in each layer the frames that a clip would not have without the silence at its end."""
    samples = heard.shape[1]
    counts = {samples: samples - heard[:, ::-1].argmax(axis=1)}  # of real frames, by the number of all
    for node in graph.nodes:
        op, frames = node.op, graph.shapes[node.inputs[0]][0] if node.shape[1:] else 0
        if isinstance(op, Windowed) and len(op.size) == 1 and frames in counts:
            own = (counts[frames] + sum(op.padding[0]) - op.span[0]) // op.stride[0] + 1
            counts.setdefault(node.shape[0], jnp.maximum(own, 1))
    flags = {frames: jnp.arange(frames)[None] < count[:, None] for frames, count in counts.items()}
    masks = {n.name: flags[n.shape[0]] for n in graph.nodes if len(n.shape) == 2 and n.shape[0] in flags}
    return trace._replace(masks=masks | dict(trace.masks))


def mask_hidden_tokens(graph: Graph, blocks: Sequence[TransformerBlock], trace: Trace) -> Trace:
    """Masks the tokens that a block's own attention hides from every query, unless it has a mask already."""
    masks: dict[str, Array] = {}
    for block in blocks:
        if block.scores and block.scores in trace.layers and block.find_mask(trace.masks) is None:
            scores = trace.layers[block.scores].tiled(None).array
            seen = (scores.reshape(len(scores), -1, scores.shape[-1]) > -HIDING / 2).any(axis=1)
            masks |= dict.fromkeys(graph.in_step_with(block.output), seen)
    return trace._replace(masks=masks | dict(trace.masks))
