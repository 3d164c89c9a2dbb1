"""A graph's inputs and outputs, as the one input and one output of a model with its batch first."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import MAX_ACTIVATIONS, Graph, MisfitError
from jaxcov.graph.model_builder import OpenShape
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Mask, Shape
from jaxcov.importers.onnx import folding, roles
from jaxcov.importers.onnx.file import Program
from jaxcov.importers.onnx.finishing import finish
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.translation import Translation, check_type
from jaxcov.importers.onnx.views import Batch, Draft, Unsupported, Value, View
from jaxcov.importers.padding import MASK_INPUTS, showing_padding

_DERIVED = (*MASK_INPUTS, "token_type_ids", "segment_ids", "position_ids")
_MOST_CHANNELS = 4  # of an image that no convolution reads


class Modules(NamedTuple):
    """What the exporter of a framework knows, and a bare file does not tell."""

    learnt: Collection[str]  # the initializers that are parameters
    tensors: Sequence[str]  # those to compute besides the output
    seen: Callable[[Network, str, View], View]  # names the layers
    output_shape: Shape | None
    done: Callable[[Network], None]  # may rewrite the nodes, once all are there


def _dtype(info: ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type or 1)


def _role(info: ValueInfoProto) -> str:
    return info.name.partition(":")[0]


def has_floats(info: ValueInfoProto) -> bool:
    """False too for a sequence or a map."""
    return info.type.WhichOneof("value") in (None, "tensor_type") and _dtype(info).kind == "f"


def first_output(program: Program) -> str:
    """Returns the name of the logits, or else of the first output of floats."""
    logits = (each for each in program.outputs if _role(each) == "logits")
    return next(logits, next(filter(has_floats, program.outputs), program.outputs[0])).name


class Interface:
    def __init__(self, program: Program, batch_axis: int | None = None, output: str | None = None) -> None:
        self.program, self.output = program, output or first_output(program)
        self.nodes, read = roles.needed(program.nodes, [self.output])
        inputs = [each for each in program.inputs if each.name in read]
        self.derived = [each for each in inputs if _role(each) in _DERIVED and len(inputs) > 1]
        free = [each for each in inputs if each not in self.derived]
        if len(free) != 1 or (self.derived and _dtype(free[0]).kind not in "iu"):
            names = ", ".join(repr(each.name) for each in inputs) or "none"
            raise InputError(f"a model must have one input, but its output depends on {names}")
        self.input, sizes = free[0], folding.declared(free[0].type)
        try:
            check_type(_dtype(self.input))
        except Unsupported as error:
            raise InputError(f"input {self.input.name!r}: {error}") from None
        self.sizes = sizes and tuple(n if n and n > 0 else None for n in sizes)
        if self.sizes is not None and len(self.sizes) < 2:
            raise InputError(f"input {self.input.name!r} has shape {self.sizes}, without a batch axis")
        if self.sizes and self.sizes[1] is None:  # Hugging Face leaves even the channels open
            channels = roles.input_channels(self.nodes, self.input.name, program.constants)
            self.sizes = (self.sizes[0], channels, *self.sizes[2:])
        labels = [dim.dim_param.lower() for dim in self.input.type.tensor_type.shape.dim]
        named = ["batch" in label for label in labels[:2]] == [False, True]
        second = named or roles.steps_come_first(self.nodes, self.input.name)
        self.batch_axis = int(second) if batch_axis is None else batch_axis

    @property
    def input_shape(self) -> OpenShape | None:
        return self.sizes and (*self.sizes[: self.batch_axis], *self.sizes[self.batch_axis + 1 :])

    def build(self, shape: Shape, modules: Modules | None = None) -> tuple[Graph, Params]:
        if fixed := self.sizes and self.sizes[self.batch_axis]:
            return self._build(shape, fixed, modules)
        try:
            return self._build(shape, 3, modules)  # several inputs, to see whether any layer mixes them
        except MisfitError:  # exporters often declare the batch open, and then reshape it to 1
            return self._build(shape, 1, modules)

    def _build(self, shape: Shape, batch: int, modules: Modules | None) -> tuple[Graph, Params]:
        if math.prod(shape) > MAX_ACTIVATIONS:
            raise MisfitError(f"an input of shape {shape} has more than {MAX_ACTIVATIONS:,} numbers")
        name, axis = self.input.name, self.batch_axis
        maps = roles.feature_maps(self.nodes, name)
        image = len(shape) == 3 and axis == 0
        transposed = any(node.op_type == "Transpose" and name in node.input for node in self.nodes)
        first = image and (name in maps or (shape[0] <= _MOST_CHANNELS < shape[2] and not transposed))
        axes = [2, 3, 1] if first else [i for i in range(len(shape) + 1) if i != axis]
        net = Network((*shape[1:], shape[0]) if first else shape, self.program.opset)
        x = View.of(net.input, axes, len(shape) + 1, Batch(axis, 1, batch) if batch > 1 else None)
        seen = modules and (lambda tensor, view: modules.seen(net, tensor, view))
        translation = Translation(self.program, net, maps, modules.learnt if modules else (), seen)
        net.label = name
        translation.define(name, replace(x, dtype=_dtype(self.input)))
        mask = self._derive(translation, x)
        y = translation.run([self.output, *(modules.tensors if modules else ())])[0]
        output = self._batch_first(net, y, modules and modules.output_shape)
        if modules:
            modules.done(net)
        graph, params = finish(
            net, output, bare=not modules, channels_first=first, mask=mask, stored=translation.stored
        )
        return showing_padding(graph, params), params

    def _padding(self, translation: Translation) -> float:
        name = roles.padding_token(self.nodes, self.input.name)
        token = name and translation.run([name])[0]
        return float(token.item()) if isinstance(token, np.ndarray) and token.size == 1 else 0.0

    def _derive(self, translation: Translation, tokens: View) -> Draft | None:
        """Gives a text encoder its other inputs. Returns the node that flags what is not padding."""
        net, mask = translation.net, None
        for each in self.derived:
            if tokens.ndim != 2 or self.batch_axis:
                raise InputError(f"input {each.name!r} can only be derived from one row of tokens")
            if _role(each) in MASK_INPUTS:
                padding, net.label = self._padding(translation), each.name
                mask = net.add(Mask(padding), net.input)
                translation.define(each.name, replace(tokens, node=mask, dtype=_dtype(each)))
            else:
                row = np.arange(tokens.shape[1]) * (_role(each) == "position_ids")
                translation.define(each.name, np.broadcast_to(row.astype(_dtype(each)), tokens.full_shape))
        return mask

    def _batch_first(self, net: Network, y: Value, shape: Shape | None) -> Draft:
        if not isinstance(y, View):
            raise InputError(f"output {self.output!r} does not depend on the input")
        if shape is None:
            # A batch of one is taken to lie where the input has it, else first, second, or outside the node.
            likely = [y.batch.axis] if y.batch else [self.batch_axis, 0, 1, *y.order[:1]]
            axis = next((i for i in likely if y.shape[i : i + 1] == (1,)), None)
            shape = tuple(n for i, n in enumerate(y.shape) if i != axis)
        net.label = self.output
        wide = [i for i, n in enumerate(y.shape) if n > 1]
        return net.shaped(net.lay(y, wide) if wide != [i for i in y.order if i in wide] else y.node, shape)


def any_interface(program: Program) -> Interface:
    """Returns that of the first output which has one, since another output may need a second input."""
    errors = []
    for name in dict.fromkeys([first_output(program), *(each.name for each in program.outputs)]):
        try:
            return Interface(program, output=name)
        except InputError as error:
            errors.append(error)
    raise errors[0]
