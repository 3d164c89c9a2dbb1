"""Maps an ONNX graph's inputs and outputs to those of a model with one output and its batch first."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ValueInfoProto, helper

from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.core.inputs import INTEGER, Input, type_name
from jaxcov.graph.graph import MAX_ACTIVATIONS, Graph, MisfitError
from jaxcov.graph.model_builder import OpenShape, Sizes, as_inputs
from jaxcov.graph.module import Params
from jaxcov.graph.ops import Mask, Shape
from jaxcov.graph.ops.tensor import Apply
from jaxcov.graph.ops.tokens import TokenTypes
from jaxcov.importers.onnx import folding, roles
from jaxcov.importers.onnx.file import Program
from jaxcov.importers.onnx.finishing import finish
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.translation import Translation, check_type
from jaxcov.importers.onnx.views import BatchAxis, Draft, Operand, Unsupported, View
from jaxcov.importers.padding import MASK_INPUTS, TYPE_INPUTS, record_padding

DERIVED = (*MASK_INPUTS, *TYPE_INPUTS, "position_ids")
_MOST_CHANNELS = 4  # of an image that no convolution reads


class Modules(NamedTuple):
    """What a framework's exporter knows about the layers, and a bare ONNX file does not tell."""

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
    """Tells whether a value is a tensor of floats, and not a sequence or a map."""
    return info.type.WhichOneof("value") in (None, "tensor_type") and _dtype(info).kind == "f"


def first_output(program: Program) -> str:
    """Returns the name of the logits, or else of the first output of floats."""
    logits = (each for each in program.outputs if _role(each) == "logits")
    return next(logits, next(filter(has_floats, program.outputs), program.outputs[0])).name


def _find_given_mask(net: Network) -> tuple[Draft, Draft] | None:
    """Returns the flags of an attention mask that comes from the data, with the input of its tokens."""
    masks = [source for source, spec in net.sources.items() if spec.name.partition(":")[0] in MASK_INPUTS]
    for source, spec in net.sources.items() if len(masks) == 1 and len(masks[0].shape) == 1 else ():
        if (
            source.shape == masks[0].shape
            and spec.dtype == INTEGER
            and spec.name not in DERIVED
            and source not in masks
        ):
            net.label = net.sources[masks[0]].name
            return net.add(Apply("nonzero"), masks[0]), source
    return None


class _Port(NamedTuple):
    """An input as the file declares it."""

    info: ValueInfoProto
    sizes: OpenShape | None  # with the batch
    batch_axis: int

    @property
    def spec(self) -> Input:
        shape = self.sizes and (*self.sizes[: self.batch_axis], *self.sizes[self.batch_axis + 1 :])
        return Input(self.info.name, shape, type_name(_dtype(self.info)))


class Interface:
    def __init__(
        self,
        program: Program,
        batch_axis: int | None = None,
        output: str | None = None,
        *,
        derives: bool = True,
    ) -> None:
        """Finds the inputs that `output` reads.

        With `derives`, a text encoder's further inputs are derived from its tokens, and else they come from
        the data.
        """
        self.program, self.output = program, output or first_output(program)
        self.nodes, read = roles.find_needed(program.nodes, [self.output])
        if not (inputs := [each for each in program.inputs if each.name in read]):
            # Or its nodes are out of order, as converters to float16 leave them.
            raise UntranslatableError(
                f"a model needs an input, but its output {self.output!r} depends on none"
            )
        free = [each for each in inputs if _role(each) not in DERIVED]
        free = free if derives and len(free) == 1 and _dtype(free[0]).kind in "iu" else inputs
        self.derived, self.input = [each for each in inputs if each not in free], free[0]
        self.ports = {each.name: self._port(each, batch_axis, len(free) == 1 and derives) for each in free}
        self.batch_axis = self.ports[self.input.name].batch_axis

    def _port(self, info: ValueInfoProto, batch_axis: int | None, is_alone: bool) -> _Port:
        try:
            check_type(_dtype(info))
        except Unsupported as error:
            raise UntranslatableError(f"input {info.name!r}: {error}") from None
        sizes: Any = folding.read_shape(info.type)
        sizes = sizes and tuple(n if n and n > 0 else None for n in sizes)
        if sizes is not None and len(sizes) < 1 + is_alone:
            raise InputError(f"input {info.name!r} has shape {sizes}, without a batch axis")
        if sizes and sizes[1:2] == (None,):  # Hugging Face leaves even the channels open
            sizes = (
                sizes[0],
                roles.input_channels(self.nodes, info.name, self.program.constants),
                *sizes[2:],
            )
        labels = [dim.dim_param.lower() for dim in info.type.tensor_type.shape.dim]
        named = ["batch" in label for label in labels[:2]] == [False, True]
        second = named or roles.steps_come_first(self.nodes, info.name)
        return _Port(info, sizes, int(second) if batch_axis is None else batch_axis)

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(port.spec for port in self.ports.values())

    def build(self, sizes: Sizes, modules: Modules | None = None) -> tuple[Graph, Params]:
        if len(inputs := as_inputs(sizes)) == 1:
            inputs = (inputs[0]._replace(name=self.input.name),)
        batches = (port.sizes[port.batch_axis] for port in self.ports.values() if port.sizes)
        if fixed := next(filter(None, batches), None):
            return self._build(inputs, fixed, modules)
        try:
            return self._build(inputs, 3, modules)  # several inputs, to see whether any layer mixes them
        except MisfitError:  # exporters often declare the batch open, and then reshape it to 1
            return self._build(inputs, 1, modules)

    def _with_layout(self, spec: Input, maps: Collection[str]) -> Input:
        """Marks an image whose channels the file has first."""
        name, shape = spec.name, spec.shape
        if math.prod(shape) > MAX_ACTIVATIONS:
            raise MisfitError(f"an input of shape {shape} has more than {MAX_ACTIVATIONS:,} numbers")
        image = len(shape) == 3 and not (name in self.ports and self.ports[name].batch_axis)
        transposed = any(node.op_type == "Transpose" and name in node.input for node in self.nodes)
        first = image and (name in maps or (shape[0] <= _MOST_CHANNELS < shape[2] and not transposed))
        return spec._replace(channels_first=first)

    def _enter(self, translation: Translation, source: Draft, spec: Input, batch: int) -> View:
        """Defines the tensor of one input."""
        port, rank = self.ports[spec.name], len(spec.shape) + 1
        axes = [2, 3, 1] if spec.channels_first else [i for i in range(rank) if i != port.batch_axis] or [0]
        x = View.of(source, axes, rank, BatchAxis(port.batch_axis, 1, batch) if batch > 1 else None)
        translation.net.label = spec.name
        translation.define(spec.name, replace(x, dtype=_dtype(port.info)))
        return x

    def _build(self, inputs: Sequence[Input], batch: int, modules: Modules | None) -> tuple[Graph, Params]:
        maps = set[str]().union(*(roles.feature_maps(self.nodes, name) for name in self.ports))
        net = Network([self._with_layout(each, maps) for each in inputs], self.program.opset)
        seen = modules and (lambda tensor, view: modules.seen(net, tensor, view))
        translation = Translation(self.program, net, maps, modules.learnt if modules else (), seen)
        views = [
            self._enter(translation, *pair, batch)
            for pair in net.sources.items()
            if pair[1].name in self.ports
        ]
        derived = self._derive(translation, views[0])
        mask = (derived, net.input) if derived else _find_given_mask(net)
        y = translation.run([self.output, *(modules.tensors if modules else ())])[0]
        output = self._batch_first(net, y, modules and modules.output_shape)
        if modules:
            modules.done(net)
        graph, params = finish(net, output, bare=not modules, mask=mask, stored=translation.stored)
        return record_padding(graph, params), params

    def _padding(self, translation: Translation) -> float:
        if self.program.tokenizer and self.program.tokenizer.padding is not None:
            return float(self.program.tokenizer.padding)
        name = roles.padding_token(self.nodes, self.input.name)
        token = name and translation.run([name])[0]
        return float(token.item()) if isinstance(token, np.ndarray) and token.size == 1 else 0.0

    def _derive(self, translation: Translation, tokens: View) -> Draft | None:
        """Gives a text encoder its other inputs. Returns the node that flags what is not padding."""
        net, mask, separator = translation.net, None, getattr(self.program.tokenizer, "separator", None)
        for each in self.derived:
            if tokens.ndim != 2 or self.batch_axis:
                raise InputError(f"input {each.name!r} can only be derived from one row of tokens")
            if _role(each) in MASK_INPUTS:
                padding, net.label = self._padding(translation), each.name
                mask = net.add(Mask(padding), net.input)
                translation.define(each.name, replace(tokens, node=mask, dtype=_dtype(each)))
            elif _role(each) in TYPE_INPUTS and separator is not None:
                net.label = each.name
                types = net.add(TokenTypes(separator), net.input)
                translation.define(each.name, replace(tokens, node=types, dtype=_dtype(each)))
            else:
                row = (
                    np.arange(tokens.shape[1]) if _role(each) == "position_ids" else np.zeros(tokens.shape[1])
                )
                translation.define(each.name, np.broadcast_to(row.astype(_dtype(each)), tokens.full_shape))
        return mask

    def _batch_first(self, net: Network, y: Operand, shape: Shape | None) -> Draft:
        if not isinstance(y, View):
            raise InputError(f"output {self.output!r} does not depend on the input")
        if shape is None:
            # A batch of one is taken to lie where the input has it, else first, second, or outside the node.
            likely = [y.batch.axis] if y.batch else [self.batch_axis, 0, 1, *y.order[:1]]
            axis = next((i for i in likely if y.shape[i : i + 1] == (1,)), None)
            shape = tuple(n for i, n in enumerate(y.shape) if i != axis)
        net.label = self.output
        wide = [i for i, n in enumerate(y.shape) if n > 1]
        return net.reshape_node(
            net.lay_out(y, wide) if wide != [i for i in y.order if i in wide] else y.node, shape
        )


def any_interface(program: Program, preferred: Sequence[str]) -> Interface:
    """Returns the interface of the first output that has a valid one, trying the `preferred` ones first."""
    errors = []
    for name in dict.fromkeys([*preferred, *(each.name for each in program.outputs)]):
        try:
            return Interface(program, output=name)
        except InputError as error:
            errors.append(error)
    raise errors[0]
