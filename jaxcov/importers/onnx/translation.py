"""Translates an ONNX graph in one pass at fixed shapes, folding constants and drafting nodes for the rest."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from jaxcov.core.errors import InputError, UntranslatableError
from jaxcov.graph.graph import MAX_ACTIVATIONS, MAX_LAYERS, MisfitError
from jaxcov.graph.ops import Op
from jaxcov.importers.onnx import (
    converters,  # noqa: F401
    folding,
    limits,
    registry,
    roles,
)
from jaxcov.importers.onnx.control import FLOWS, TOO_MANY_STEPS
from jaxcov.importers.onnx.file import STANDARD, Program, initializers
from jaxcov.importers.onnx.network import Network, channels_last
from jaxcov.importers.onnx.views import MIXES, Doubtful, Draft, Excessive, Operand, Unsupported, View
from jaxcov.importers.refusals import AS_BLACK_BOX, Refusal, explain_refusals

_MOST_AXES = 32
_MOST_DRAFTS = 5 * MAX_LAYERS  # many are merged or dropped later
_GROWING = ("ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile")
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)


def check_type(dtype: np.dtype) -> None:
    if dtype.kind not in "biu" and dtype not in (np.float32, np.float64):
        raise Unsupported(f"computing in {dtype} is not supported")


def looks_translatable(program: Program) -> bool:
    """Tells from its operations and weights alone whether a graph is likely to translate."""
    known = {*registry.CONVERTERS, *folding.FOLDED, *FLOWS, "Constant"}
    has_halves = any(x.dtype == np.float16 for x in program.constants.values())
    return not has_halves and all(n.domain in STANDARD and n.op_type in known for n in program.nodes)


def _as_declared(view: View, declared: folding.Type | None, op_type: str) -> View:
    """Checks a view's shape, and gives it ONNX's type. Before opset 22, ONNX miscounts `ceil_mode`."""
    shape, dtype = declared or (None, view.dtype)
    if shape not in (None, view.full_shape) and op_type not in ("MaxPool", "AveragePool"):
        raise MisfitError(f"it should give shape {shape}, but gives {view.full_shape}")
    check_type(dtype)
    return replace(view, dtype=dtype)


class Translation:
    """One pass over an ONNX graph.

    `seen` is called on each tensor that depends on the input, and may swap it for an equal one.
    """

    def __init__(
        self,
        program: Program,
        net: Network,
        maps: Collection[str],
        learnt: Collection[str],
        seen: Callable[[str, View], View] | None,
    ) -> None:
        self.program, self.net, self.maps, self.learnt, self.seen = program, net, maps, learnt, seen
        self.values: dict[str, Operand] = {}
        self.origins: dict[str, frozenset[str]] = {}
        self.refusals: list[Refusal] = []
        self.error: type[InputError] = UntranslatableError  # that reports them
        self.guessed: set[str] = set()  # what follows a failure, and is only looked at for more refusals
        self.misfit: str | None = None
        self.stored = 0  # numbers in the file's own constants
        self.cost = 0  # of the constants that have been computed
        self.steps = 0  # nodes that branches and loops have gone through
        self.alone: dict[str, np.ndarray] = {}  # sizes that would be otherwise in a batch of one
        self._counted: set[str] = set()
        self._take(program.constants)

    def _count(self, constants: Mapping[str, np.ndarray]) -> None:
        """Counts each of the file's constants once, though a loop meets it at every step."""
        self.stored += sum(x.size for name, x in constants.items() if name not in self._counted)
        self._counted.update(constants)

    def _take(self, constants: dict[str, np.ndarray]) -> None:
        self._count(constants)
        self.values |= constants
        self.origins |= {name: frozenset({name}) for name, x in constants.items() if x.dtype.kind == "f"}

    def define(self, name: str, value: Operand) -> None:
        if isinstance(value, View):
            if name in self.maps and value.ndim > 2:
                value = self.net.lay_out_view(value, channels_last(value))
            value = self.seen(name, value) if self.seen else value
        self.values[name] = value

    def run(self, outputs: Sequence[str]) -> list[Operand]:
        self._walk(self.program.nodes, outputs)
        if self.refusals:
            raise self.error(explain_refusals(self.refusals, AS_BLACK_BOX))
        if self.misfit:
            raise MisfitError(self.misfit)
        return [self._read(name) for name in outputs]

    def _read(self, name: str) -> Operand:
        if name not in self.values:
            raise UntranslatableError(f"the graph reads {name!r} before any node gives it")
        return self.values[name]

    def _walk(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> None:
        nodes, read = roles.find_needed(nodes, outputs)
        net, rounded = self.net, roles.find_rounded(nodes)
        for node in nodes:
            if len(net.drafts) > _MOST_DRAFTS:
                raise InputError(f"the model has more than {MAX_LAYERS:,} layers")
            net.rounded = not rounded.isdisjoint(node.output)
            inputs = {name: self._read(name) for name in node.input if name}
            net.label, net.results = node.name or next(filter(None, node.output)), []
            net.wanted = [name in read for name in node.output]
            net.origin = frozenset().union(*(self.origins.get(name, ()) for name in inputs))
            net.learnt = any(name in self.learnt for name in net.origin)
            label, unsure = net.label, not self.guessed.isdisjoint(inputs)
            self.guessed.update(node.output if unsure else ())
            try:
                results = self._translate_node(node, inputs)
            except Unsupported as error:
                if not (unsure and isinstance(error, Doubtful)):
                    self.refusals.append(Refusal(label, node.op_type, str(error)))
                    self.error = InputError if isinstance(error, Excessive) else self.error
                results = self._guess(node, inputs)
            except _MISFITS as error:
                if type(error) in (InputError, UntranslatableError) and node.op_type in ("Constant", *FLOWS):
                    raise
                self.misfit = self.misfit or f"layer {label!r} ({node.op_type}): {error}"
                results = self._guess(node, inputs)
            for name, value in zip(node.output, results, strict=False):
                if name in read:
                    self.define(name, value)

    def _guess(self, node: NodeProto, inputs: dict[str, Operand]) -> list[Any]:
        """Returns placeholders for the outputs of a node that failed, so that the pass can go on."""
        self.guessed.update(node.output)
        types: list[Any] = [None] * len(node.output)
        with contextlib.suppress(Unsupported, *_MISFITS):
            types = folding.infer(node, inputs, self.program.opset)
        like = next((value.full_shape for value in inputs.values() if isinstance(value, View)), (1,))
        shapes = [each.shape if each and each.shape is not None else like for each in types]
        return [
            View(Draft(Op(), [], shape), shape, tuple(range(len(shape))), None, dtype)
            for shape, dtype in zip(shapes, (t.dtype if t else np.dtype("f4") for t in types), strict=True)
        ]

    def _run_subgraph(self, graph: GraphProto, inputs: Sequence[Operand]) -> list[Operand]:
        self.steps += max(len(graph.node), 1)
        if self.steps > limits.MAX_ADDED_NODES:
            raise InputError(TOO_MANY_STEPS)
        self._take(initializers(graph, self.program.path))
        self.values |= {each.name: value for each, value in zip(graph.input, inputs, strict=False)}
        self._walk(graph.node, outputs := [output.name for output in graph.output])
        if not self.guessed.isdisjoint(outputs):
            raise MisfitError("a layer within it failed")
        return [self._read(name) for name in outputs]

    def _fold(self, node: NodeProto, inputs: dict[str, Any]) -> list[np.ndarray]:
        types = folding.infer(node, inputs, self.program.opset)
        size = sum(math.prod(each.shape) for each in types if each and each.shape)
        if node.op_type in _GROWING and any(each is None or each.shape is None for each in types):
            raise Unsupported("the size of the constant that it makes is not defined")
        cost = limits.folding_cost(node, [inputs[name] for name in node.input if name], size)
        if self.cost + cost > limits.folding_allowance(self.stored):
            raise Excessive(f"its constant of {size:,} numbers takes too many operations to compute")
        self.cost += cost
        self.origins |= dict.fromkeys(node.output, self.net.origin)
        results = folding.fold(node, inputs, self.program.opset, types)
        if not self.alone.keys().isdisjoint(inputs) and size <= _MOST_AXES:
            with contextlib.suppress(*_MISFITS):
                alone = {name: self.alone.get(name, value) for name, value in inputs.items()}
                if folding.infer(node, alone, self.program.opset) == types:
                    self._compare(node, results[0], folding.fold(node, alone, self.program.opset, types)[0])
        return results

    def _compare(self, node: NodeProto, sizes: np.ndarray, alone: np.ndarray) -> None:
        if sizes.shape == alone.shape and (sizes != alone).any():
            self.alone[node.output[0]] = alone

    def _translate_node(self, node: NodeProto, inputs: dict[str, Operand]) -> Sequence[Any]:
        net, kind = self.net, node.op_type
        if node.domain not in STANDARD:
            raise Unsupported(f"operations of {node.domain} are not supported")
        node.domain, settings = "", folding.read_attributes(node, self.program.path)
        if kind == "Constant":
            self._count({node.output[0]: (value := folding.read_constant(settings))})
            return [value]
        if kind in FLOWS:
            return FLOWS[kind](self._run_subgraph, net, *map(inputs.get, node.input), **settings)
        if kind == "CastLike" and isinstance(like := inputs[node.input[1]], View):
            inputs = inputs | {node.input[1]: np.zeros((), like.dtype)} if len(inputs) > 1 else inputs
        if kind == "STFT" and isinstance(x := inputs[node.input[0]], View) and x.ndim == 2:
            inputs = inputs | {node.input[0]: net.reshape(x, (*x.full_shape, 1))}  # PyTorch omits that axis
        foldable = kind in folding.FOLDED and (kind, net.opset) != ("Resize", 10)  # which ONNX cannot run
        if foldable and all(isinstance(value, np.ndarray) for value in inputs.values()):
            return self._fold(node, inputs)
        if kind in folding.FOLDED and kind not in registry.CONVERTERS:
            raise Doubtful("it is supported only on values that do not depend on the input")
        registry.check(kind, list(settings))
        if kind in ("Add", "Sub", "Mul", "Div", "Pow") and not self.alone.keys().isdisjoint(inputs):
            raise Unsupported(MIXES)  # it computes with the size of the batch
        types, start = folding.infer(node, inputs, self.program.opset), len(net.drafts)
        net.results = [each and each.shape for each in types]
        if any(math.prod(shape or ()) > MAX_ACTIVATIONS for shape in net.results):
            raise MisfitError(f"it makes more than {MAX_ACTIVATIONS:,} numbers")
        if kind == "Identity" and net.origin:  # exporters store equal weights once, and copy them so
            self.origins[node.output[0]] = net.origin if self.learnt else frozenset(node.output)
        results = registry.convert(net, kind, [inputs.get(name) for name in node.input], settings)
        if kind in ("Shape", "Size") and isinstance(x := inputs[node.input[0]], View):
            self._compare(
                node, results[0], registry.convert(net, kind, [replace(x, batch=None)], settings)[0]
            )
        if any(net.wanted[len(results) :]):
            raise Unsupported("only its first output is supported")
        for i, (value, each) in enumerate(zip(results, types, strict=False)):
            if isinstance(value, View):
                results[i] = _as_declared(value, each, kind)
        first = next((x for x, wanted in zip(results, net.wanted, strict=False) if wanted), None)
        if not self.seen and isinstance(first, View) and first.node.source in net.drafts[start:]:
            first.node.source.layer = net.label
        return results
