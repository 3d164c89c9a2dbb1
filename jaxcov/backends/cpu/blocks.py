"""The layers of a transformer's blocks, in the forms that a CPU runs fastest. None trains its weights."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcov.backends.cpu.dense import FewRowsDense
from jaxcov.backends.cpu.tiled import Packed
from jaxcov.backends.padding.ops import NeededStepsDense, multiply_needed
from jaxcov.graph.activations import activation
from jaxcov.graph.blocks.finding import TransformerBlock
from jaxcov.graph.graph import Graph, Node
from jaxcov.graph.layout import LayoutOp, stored
from jaxcov.graph.ops import Dense, LayerNorm, Op, Shape, Tensor, Weight, Weights, add_bias
from jaxcov.graph.ops.base import FULL_PRECISION, matmul

_LANES = 16  # of a vector
_PANEL = 768  # columns of a kernel at most. A product with longer rows loses a quarter of its speed.
_WIDE = 256  # channels, below which XLA's own forms are as fast


def _sum_rows(x: Tensor) -> Tensor:
    """Sums the last axis as a product, since XLA reduces that axis one number at a time."""
    return matmul(x.reshape(-1, x.shape[-1]), stored(jnp.ones(x.shape[-1], x.dtype))).reshape(
        *x.shape[:-1], 1
    )


def _find_row_maxima(x: Tensor) -> Tensor:
    if (size := x.shape[-1]) > _LANES:
        starts = (min(start, size - _LANES) for start in range(0, size, _LANES))
        x = stored(functools.reduce(jnp.maximum, (x[..., start : start + _LANES] for start in starts)))
    return stored(x.max(axis=-1, keepdims=True))


@jax.custom_vjp
def _softmax(x: Tensor) -> Tensor:
    x = stored(x)
    powers = stored(jnp.exp(x - _find_row_maxima(x)))
    return stored(powers * stored(1 / _sum_rows(powers)))


_softmax.defvjp(lambda x: (_softmax(x),) * 2, lambda y, slope: (stored(y * (slope - _sum_rows(y * slope))),))


@dataclass(frozen=True)
class Stored(Packed):
    """An operation with its activation. XLA would fuse those into each reshape or sum that reads them."""

    op: Op
    activation: str

    def shape(self, *inputs: Shape) -> Shape:
        return self.op.shape(*inputs)

    def weights(self, *inputs: Shape) -> dict[str, Weight]:
        return self.op.weights(*inputs)

    def pack(self, w: Weights) -> Weights:
        return self.op.pack(w) if isinstance(self.op, Packed) else w

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        # A gradient keeps one array of each: more would cost more in page faults than computing them again.
        apply = _softmax if self.activation == "softmax" else jax.checkpoint(activation(self.activation))
        return stored(apply(self.op(w, *x)))


def _standardise_keeping(epsilon: float, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    x = stored(x)
    centred = x - _sum_rows(x) / x.shape[-1]
    gain = stored(lax.rsqrt(_sum_rows(jnp.square(centred)) / x.shape[-1] + epsilon))
    return centred * gain, (centred * gain, gain)


def _standardise_backwards(epsilon: float, kept: tuple[Tensor, Tensor], slope: Tensor) -> tuple[Tensor]:
    (y, gain), slope = kept, stored(slope)
    return (stored(gain * (slope - (_sum_rows(slope) + y * _sum_rows(slope * y)) / y.shape[-1])),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _standardise(epsilon: float, x: Tensor) -> Tensor:
    return _standardise_keeping(epsilon, x)[0]


_standardise.defvjp(_standardise_keeping, _standardise_backwards)


@dataclass(frozen=True)
class RowNorm(LayerNorm):
    """A layer normalisation over the last axis, with sums that fill vectors."""

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        return stored(_standardise(self.epsilon, x[0]) * w.get("gamma", 1.0) + w.get("beta", 0.0))


def _cut_into_panels(name: str, kernel: np.ndarray) -> Weights:
    panels = np.array_split(kernel, -(-kernel.shape[1] // _PANEL), axis=1)
    return {f"{name} {number:03}": panel for number, panel in enumerate(panels)}  # type: ignore[misc]


def _multiply_by_panels(x: Tensor, panels: Sequence[Tensor]) -> Tensor:
    y = jnp.concatenate([matmul(x.reshape(-1, x.shape[-1]), panel) for panel in panels], axis=1)
    return stored(y.reshape(*x.shape[:-1], -1))


@jax.custom_vjp
def _panel_product(x: Tensor, forwards: Sequence[Tensor], backwards: Sequence[Tensor]) -> Tensor:
    return _multiply_by_panels(x, forwards)


_panel_product.defvjp(
    lambda x, forwards, backwards: (_multiply_by_panels(x, forwards), backwards),
    lambda backwards, slope: (_multiply_by_panels(slope, backwards), None, None),
)


@dataclass(frozen=True)
class PanelDense(Dense, Packed):
    """A dense layer for gradients, whose kernel and its transpose are both cut into panels of columns."""

    def pack(self, w: Weights) -> Weights:
        others = dict(w)
        kernel = np.asarray(others.pop("kernel"))
        return {**others, **_cut_into_panels("forwards", kernel), **_cut_into_panels("backwards", kernel.T)}

    def __call__(self, w: Weights, *x: Tensor) -> Tensor:
        panels = ([w[key] for key in sorted(w) if way in key] for way in ("forwards", "backwards"))
        return add_bias(w, _panel_product(x[0], *panels))


@jax.custom_vjp
def _turned_product(x: Tensor, turned: Tensor, kernel: Tensor | None, needed: Tensor) -> Tensor:
    return multiply_needed(x, turned, needed, FULL_PRECISION, True)


_turned_product.defvjp(
    lambda x, turned, *kept: (_turned_product(x, turned, *kept), kept),
    lambda kept, slope: (multiply_needed(slope, *kept, FULL_PRECISION, True), None, None, None),
)


@dataclass(frozen=True)
class TurnedStepsDense(NeededStepsDense, Packed):
    """A dense layer that skips padding and stores its kernel transposed, which is faster on few tokens."""

    gradients: bool = False

    def pack(self, w: Weights) -> Weights:
        kept = {name: value for name, value in w.items() if self.gradients or name != "kernel"}
        return kept | {"turned": w["kernel"].T}

    def multiply(self, w: Weights, x: Tensor, needed: Tensor) -> Tensor:
        return _turned_product(x, w["turned"], w.get("kernel"), needed)


def lower_blocks(graph: Graph, blocks: Sequence[TransformerBlock], *, gradients: bool) -> Graph:
    """Returns a lowered graph with faster products, normalisations and activations within these blocks."""
    within = frozenset().union(*(block.nodes for block in blocks)) - graph.floored
    hidden = {block.hidden for block in blocks}

    def rewrite(node: Node) -> Node:
        op, shape = node.op, graph.shapes[node.inputs[0]]
        if node.name not in within or isinstance(op, Packed | LayoutOp):
            return node
        is_wide = min(shape[-1:], node.shape[-1:]) >= (_WIDE,)  # a single number has no last axis
        if is_wide and type(op) is NeededStepsDense:
            op = TurnedStepsDense(**dataclasses.asdict(op), gradients=gradients)
        elif is_wide and gradients and type(op) in (Dense, FewRowsDense):
            op = PanelDense(**dataclasses.asdict(op))
        elif type(op) is LayerNorm and op.axes in ((-1,), (len(shape),)) and is_wide:
            op = RowNorm(**dataclasses.asdict(op))
        if node.name in hidden or node.activation == "softmax":
            return dataclasses.replace(node, op=Stored(op, node.activation), activation="linear")
        return dataclasses.replace(node, op=op)

    return graph.with_nodes(map(rewrite, graph.nodes)) if blocks else graph
