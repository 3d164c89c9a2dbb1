"""Unrolls a tree of Keras layers into one graph, for an input of a given shape."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import BOOLEAN, Input
from jaxcov.graph import ops
from jaxcov.graph.graph import MAX_LAYERS, Graph, GraphBuilder, MisfitError, Node
from jaxcov.graph.model_builder import Sizes, as_inputs
from jaxcov.importers.keras.architecture import Layer, Link, Version, leaves
from jaxcov.importers.keras.call import AddNodes, GraphDraft, KerasCall, KerasTensor
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.layers.recurrent import MASK_ENDS
from jaxcov.importers.keras.layers.registry import convert_layers

_Outputs = dict[tuple[str, int], list[KerasTensor]]  # by layer and call
_MASKS_SURVIVE = (3, 7)  # earlier versions of Keras 3 go by the masks that they recorded


def _order_calls(model: Layer, outputs: _Outputs) -> Iterator[tuple[Layer, int]]:
    """Yields each call of each layer, as soon as everything that it reads is among `outputs`."""
    waiting = [(layer, index) for layer in model.layers for index in range(len(layer.calls))]
    while waiting:
        later = []
        for layer, index in waiting:
            if all((link.layer, link.call) in outputs for link in leaves(layer.calls[index], Link)):
                yield layer, index
            else:
                later.append((layer, index))
        if len(later) == len(waiting):
            raise InputError(f"layer {later[0][0].name!r} reads what no earlier layer gives")
        waiting = later


def _changes_nothing(node: Node, net: GraphBuilder) -> bool:
    """Tells whether a node is a reshape, transposition, slice or join that leaves its input as it is."""
    op = node.op
    if isinstance(op, ops.Transpose):
        return list(op.axes) == sorted(op.axes)
    if isinstance(op, ops.Slice) and any(step not in (None, 1) for *_, step in op.ranges):
        return False
    return (
        isinstance(op, ops.Reshape | ops.Slice | ops.Concatenate) and node.shape == net.shapes[node.inputs[0]]
    )


def drop_unread(nodes: Sequence[Node], *, layers_too: bool = False) -> list[Node]:
    """Drops the inner nodes that nothing reads, such as states that were returned and not used."""
    wanted, kept = {nodes[-1].name}, []
    for node in reversed(nodes):
        if node.name in wanted or not (node.inner or layers_too):
            wanted.update(node.inputs, filter(None, (node.mask, node.tied)))
            kept.append(node)
    return kept[::-1]


def _enter(net: GraphBuilder, spec: Input) -> KerasTensor:
    """Returns the Keras tensor of an input. A lone number has an axis in the graph, but none in Keras."""
    node, is_bool = net.source(spec.name), spec.dtype == BOOLEAN
    if not spec.shape:
        node = net.add(f"{spec.name}:number", ops.Reshape(()), node, inner=True)
    return KerasTensor(node, moved=spec.channels_first, flags=is_bool, is_bool=is_bool)


@dataclass(frozen=True)
class _Interpreter:
    """Builds the graph of a model as one version of Keras understands it."""

    model: Layer
    version: Version
    converted: dict[Layer, AddNodes]

    def _run_inner(
        self, outer: KerasCall, layer: Layer, args: list[object], options: dict[str, object]
    ) -> list[KerasTensor]:
        draft = outer.draft
        if draft.uses.total() > 4 * MAX_LAYERS:  # models that only hold others add no nodes to count
            raise InputError(f"the model has more than {MAX_LAYERS:,} layers")
        name = draft.unique(f"{outer.name}/{layer.name}" if outer.name else layer.name)
        return self._run(dataclasses.replace(outer, layer=layer, name=name, args=args, options=options))

    def _run_functional(self, call: KerasCall, inputs: list[KerasTensor]) -> list[KerasTensor]:
        model = call.layer
        outputs: _Outputs = {(link.layer, 0): [x] for link, x in zip(model.inputs, inputs, strict=True)}

        def resolve(link: object) -> object:
            return outputs[link.layer, link.call][link.output] if isinstance(link, Link) else link

        for layer, index in _order_calls(model, outputs):
            outputs[layer.name, index] = self._run_inner(
                call, layer, *jax.tree.map(resolve, layer.calls[index])
            )
        return jax.tree.map(resolve, model.outputs)

    def _run_time_distributed(self, call: KerasCall) -> list[KerasTensor]:
        x, mask = call.input(), call.mask
        within = mask if mask and len(call.shape(mask)) > 1 else None
        inside = KerasCall(
            call.draft, call.layer.layers[0], call.name, [KerasTensor(x.node, within)], {}, call.steps + 1
        )
        inside.padding = mask or call.padding
        outputs = [inside.lay_out(y) for y in self._run(inside)]
        if self.version >= MASK_ENDS:
            return [KerasTensor(y.node) for y in outputs]
        return [KerasTensor(y.node, (y.mask if self.version < (3,) else None) or mask) for y in outputs]

    def _apply(self, call: KerasCall) -> list[KerasTensor]:
        """Adds a layer's nodes, and returns its outputs with the masks that Keras would give them.

        Keras attaches a mask to the tensor itself, so it survives a step that returns that very tensor.
        """
        net, masked = call.draft.net, [x for x in leaves([call.args, call.options], KerasTensor) if x.mask]
        start = len(net.nodes)
        outputs = leaves(self.converted[call.layer](call), KerasTensor)
        if not masked or not all(_changes_nothing(node, net) for node in net.nodes[start:]):
            return outputs
        if (3,) <= self.version < _MASKS_SURVIVE:
            return [dataclasses.replace(y, mask=None) for y in outputs]
        if self.version >= _MASKS_SURVIVE and not any(y.mask for y in outputs):
            raise InputError(
                "it changes nothing, so Keras keeps its input's mask on JAX and drops it on TensorFlow; "
                "remove it from the model"
            )
        return outputs

    def _run(self, call: KerasCall) -> list[KerasTensor]:
        layer = call.layer
        if layer.kind == "TimeDistributed":
            return self._run_time_distributed(call)
        if layer in self.converted:
            try:
                return self._apply(call)
            except MisfitError:
                raise
            except (ValueError, TypeError, IndexError) as error:
                kind = InputError if isinstance(error, InputError) else MisfitError
                raise kind(f"layer {call.name!r} ({layer.kind}): {error}") from None
        flows = call.inputs
        masks = jax.tree.leaves(call.options.get("mask"), is_leaf=lambda mask: mask is None)
        for x, mask in zip(flows, masks, strict=False):
            x.mask = mask or x.mask
        if layer.kind != "Sequential":
            return self._run_functional(call, flows)
        for each in layer.layers:
            if each.kind != "InputLayer":
                flows = self._run_inner(call, each, [flows], {})
        return flows

    def build(self, sizes: Sizes, stored: Mapping[Layer, Arrays]) -> tuple[Graph, GraphDraft]:
        """Builds the graph for `sizes`, whose shapes are in Keras's order."""
        formats = (layer.config.get("data_format") for _, layer in self.model.walk() if "Conv" in layer.kind)
        first = next(formats, None) == "channels_first"
        inputs = [each._replace(channels_first=first and len(each.shape) == 3) for each in as_inputs(sizes)]
        moved = inputs[0].channels_first
        net = GraphBuilder(inputs[0].graph_shape if len(inputs) > 1 or moved else inputs[0].shape, inputs)
        draft = GraphDraft(net, stored)
        call = KerasCall(draft, self.model, "", [_enter(net, each) for each in inputs], {})
        if len(outputs := self._run(call)) != 1:
            raise InputError(f"a model needs one output; this one has {len(outputs)}")
        if (y := call.lay_out(outputs[0])).node != net.last:
            call.add(ops.Reshape(call.shape(y)), y, inner="output")
        return net.graph(channels_first=moved).with_nodes(drop_unread(net.nodes)), draft


class KerasNetwork:
    """A Keras model, ready to be built for a shape. Creating it refuses all that needs no shape to refuse."""

    def __init__(self, model: Layer, versions: list[Version]) -> None:
        self.model = model
        self._interpreters = [
            _Interpreter(model, version, convert_layers(model, version)) for version in versions
        ]

    def build(self, shape: Sizes, stored: Mapping[Layer, Arrays]) -> tuple[Graph, GraphDraft]:
        (graph, draft), *others = (each.build(shape, stored) for each in self._interpreters)
        if any(other != graph for other, _ in others):
            raise InputError(
                "what it does with padding depends on the version of Keras, which it does not state; "
                'add "keras_version": "3.N" at the top level of the JSON'
            )
        return graph, draft
