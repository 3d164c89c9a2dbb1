"""When only a patch of the input changes, convolutions recompute only what the patch can reach.

The gradient still runs through the whole input, so it is the same as without this rewrite.
"""

import dataclasses
import math
from dataclasses import dataclass

import jax
from jax import lax

from jaxcov.backends.cpu.tiled import Box, TiledConv
from jaxcov.graph.activations import ACROSS_CHANNELS
from jaxcov.graph.graph import INPUT, Graph
from jaxcov.graph.layout import MemoOp, Value, stored, tile_counts
from jaxcov.graph.module import operate
from jaxcov.graph.ops import Conv, Op, Pad, Shape, Tensor, Weights, Windowed

# Above this share of a layer, stitching the new part into the old costs what it saves.
_MOST_RECOMPUTED = 0.7


@jax.custom_jvp
def _with_gradient_of(value: Tensor, twin: Tensor) -> Tensor:
    """Returns `value` with the gradient of its equal `twin`, whose own value is then never computed."""
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@dataclass(frozen=True)
class Patched(MemoOp):
    """A convolution, plain or tiled, whose output can change inside `box` alone."""

    conv: Conv
    box: Box

    def recall(self, w: Weights, x: Value, memo: Tensor | None) -> tuple[Value, Tensor]:
        y = operate(self.conv, w, [x])
        y = y if memo is None else self.refresh(w, x, y, memo)
        return y, memo_of(y)

    def refresh(self, w: Weights, x: Value, full: Value, earlier: Tensor) -> Value:
        """Computes `full` from the `earlier` output, whose input differed from `x` only in the patch."""
        conv = self.conv
        if isinstance(conv, TiledConv):
            box = tuple((a // t, -(-b // t)) for (a, b), t in zip(self.box, conv.tile, strict=True))
            outer, corner = earlier.shape[:2], (0, 0, *(a for a, _ in box), 0)
            fresh = conv.tiles(w, x, box).reshape(*outer, *(b - a for a, b in box), x.batch)
        else:
            fresh, corner = self._part(w, x.tiled(None).array), (0, *(a for a, _ in self.box), 0)
        value = stored(lax.dynamic_update_slice(earlier, fresh, corner))
        return full._replace(array=_with_gradient_of(value.reshape(full.array.shape), full.array))

    def _part(self, w: Weights, x: Tensor) -> Tensor:
        conv, window, padding = self.conv, [], []
        for axis, (start, stop) in enumerate(self.box):
            low = start * conv.stride[axis] - conv.padding[axis][0]
            high = low + (stop - 1 - start) * conv.stride[axis] + conv.span[axis]
            window.append(slice(max(low, 0), high))
            padding.append((max(-low, 0), max(high - x.shape[1 + axis], 0)))
        return dataclasses.replace(conv, padding=tuple(padding))(w, x[:, *window])


def memo_of(y: Value) -> Tensor:
    """Returns a `Patched` layer's output with its spatial axes separate, as `refresh` takes it."""
    return (
        y.array if y.tile is None else y.array.reshape(*y.array.shape[:2], *tile_counts(y.shape, y.tile), -1)
    )


def _reach(op: Op, boxes: list[Box], shapes: list[Shape], shape: Shape) -> Box | None:
    """Returns the part of an output that depends on `boxes` of the inputs, or None for all of it."""
    if isinstance(op, Windowed):
        axes = zip(boxes[0], op.span, op.stride, op.padding, shape, strict=False)
        return tuple(
            (max((start + pad - span) // stride + 1, 0), min((stop - 1 + pad) // stride + 1, n))
            for (start, stop), span, stride, (pad, _), n in axes
        )
    if isinstance(op, Pad):
        return tuple((a + pad, b + pad) for (a, b), (pad, _) in zip(boxes[0], op.padding, strict=True))
    if op.elementwise and set(shapes) == {shape}:
        return tuple((min(a for a, _ in axis), max(b for _, b in axis)) for axis in zip(*boxes, strict=True))
    return None


def restrict(graph: Graph, patch: Box) -> Graph:
    """Rewrites a graph to reuse the `memo` of a trace, for inputs that differ only inside `patch`."""
    changed: dict[str, Box] = {INPUT: patch}
    patched: dict[str, Op] = {}
    for node in graph.nodes:
        if not all(name in changed for name in node.inputs) or node.activation in ACROSS_CHANNELS:
            continue
        shapes = [graph.shapes[name] for name in node.inputs]
        box = _reach(node.op, [changed[name] for name in node.inputs], shapes, node.shape)
        # A stride can step over the patch altogether; such a layer is simply computed in full.
        if box is None or any(stop <= start for start, stop in box):
            continue
        changed[node.name] = box
        share = math.prod(stop - start for start, stop in box) / math.prod(node.shape[:-1])
        if isinstance(node.op, Conv) and share <= _MOST_RECOMPUTED:
            patched[node.name] = Patched(node.op, box)
    return graph.with_ops(patched)
