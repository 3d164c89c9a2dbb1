"""The nodes translated so far, and the few ways in which a converter adds to them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcov.core.inputs import Input
from jaxcov.graph.graph import MisfitError
from jaxcov.graph.ops import Op, Reshape, Shape, Transpose
from jaxcov.graph.ops.tensor import Constant
from jaxcov.importers.onnx.limits import MAX_MADE
from jaxcov.importers.onnx.views import Axes, Draft, Excessive, Operand, View


class Network:
    def __init__(self, inputs: Sequence[Input], opset: int) -> None:
        self.sources = {Draft(Op(), [], each.graph_shape): each for each in inputs}
        self.input = next(iter(self.sources))
        self.drafts: list[Draft] = []
        self.opset = opset
        self._reserved = 0
        self._glue: dict[tuple[Op, Draft], Draft] = {}
        # These describe the ONNX node at hand.
        self.label = ""
        self.origin: frozenset[str] = frozenset()
        self.learnt = False  # a constant that it reads is known to be a parameter
        self.rounded = False  # its value is rounded or compared later, so that its last bit counts
        self.results: list[Shape | None] = []  # its outputs' shapes for the whole batch, where ONNX tells
        self.wanted: list[bool] = []  # which of its outputs are read

    @property
    def result(self) -> Shape:
        if self.results[0] is None:
            raise MisfitError("the shape of its output is not defined")
        return self.results[0]

    def reserve(self, numbers: int) -> None:
        """Counts numbers that a converter is about to make, and refuses once there are too many."""
        if self._reserved + numbers > MAX_MADE:
            raise Excessive(f"it needs a table of {numbers:,} numbers, which with the others is too many")
        self._reserved += numbers

    def add(self, op: Op, *inputs: Draft, activation: str = "linear", **params: Any) -> Draft:
        """Adds a node, and checks its weights' shapes. It ignores `params` that the operation lacks."""
        shapes = [each.shape for each in inputs]
        shape, weights = tuple(op.shape(*shapes)), op.weights(*shapes)
        if min(shape, default=1) < 1:
            raise MisfitError(f"an input of shape {shapes[0]} is too small for it")
        for name, weight in weights.items():
            if params[name].shape != weight.shape:
                raise MisfitError(
                    f"its {name} has shape {params[name].shape}, but its input needs {weight.shape}"
                )
        params = {name: params[name] for name in weights}
        self.drafts.append(Draft(op, list(inputs), shape, params, activation, self.label, self.origin))
        return self.drafts[-1]

    def _add_glue(self, op: Op, node: Draft) -> Draft:
        if (op, node) not in self._glue:
            self._glue[op, node] = self.add(op, node)
            self._glue[op, node].glue = True
        return self._glue[op, node]

    def reshape_node(self, node: Draft, shape: Shape) -> Draft:
        if node.shape != shape and node.glue and not node.layer and isinstance(node.op, Reshape):
            node = node.inputs[0]
        return node if node.shape == shape else self._add_glue(Reshape(shape), node)

    def lay_out(self, value: Operand, axes: Axes) -> Draft:
        """Returns a node that holds these axes of `value`, in this order. Any other axes must have size 1."""
        shape = tuple(value.shape[axis] for axis in axes) or (1,)
        if isinstance(value, np.ndarray):
            array = value.transpose(*(i for i in range(value.ndim) if i not in axes), *axes).reshape(shape)
            return self.add(Constant(shape, self.learnt), self.input, value=array)
        held, wanted = ([axis for axis in each if value.shape[axis] > 1] for each in (value.order, axes))
        node = value.node
        if held != wanted:
            node = self.reshape_node(node, tuple(value.shape[axis] for axis in held))
            order = tuple(map(held.index, wanted))
            if node.glue and not node.layer and isinstance(node.op, Transpose):
                order, node = tuple(node.op.axes[axis] for axis in order), node.inputs[0]
            node = node if list(order) == sorted(order) else self._add_glue(Transpose(order), node)
        return self.reshape_node(node, shape)

    def lay_out_view(self, value: Operand, axes: Axes) -> View:
        """Returns the same tensor as a view of a node that `lay_out` gives."""
        batch = value.batch if isinstance(value, View) else None
        return replace(View.of(self.lay_out(value, axes), axes, value.ndim, batch), dtype=value.dtype)

    def lift(self, value: Operand) -> View:
        return value if isinstance(value, View) else self.lay_out_view(value, range(value.ndim))

    def apply(self, op: Op, x: View, axes: Axes | None = None, **settings: Any) -> View:
        """Applies `op` to these axes of `x`, which it must keep in their order."""
        axes = x.axes() if axes is None else axes
        return View.of(self.add(op, self.lay_out(x, axes), **settings), axes, x.ndim, x.batch)

    def reshape(self, x: View, full_shape: Sequence[int]) -> View:
        if math.prod(full_shape) != math.prod(x.full_shape):
            raise MisfitError(f"cannot reshape {x.full_shape} to {tuple(full_shape)}")
        view = x.try_reshape(tuple(full_shape))
        return view or self.reshape(
            self.lay_out_view(x, [i for i, n in enumerate(x.shape) if n > 1]), full_shape
        )


def channels_last(x: View) -> list[int]:
    """Returns a feature map's axes with the channels last. Axis 0 stays only if an input has several."""
    return [*([0] if x.shape[0] > 1 else []), *range(2, x.ndim), 1]
