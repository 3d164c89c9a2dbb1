"""Infers the roles of tensors from a graph's wiring alone, before any shape is known."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

_WINDOWS = """Conv ConvTranspose MaxPool AveragePool BatchNormalization GroupNormalization
InstanceNormalization LRN DepthToSpace SpaceToDepth"""
_SAME_AXES = """Add Sub Mul Div Sum Max Min Mean Pow Where Abs Neg Exp Log Sqrt Erf Clip Relu LeakyRelu PRelu
Elu Celu Selu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign ThresholdedRelu Cast
Identity Dropout Concat Split Slice Pad Resize Upsample"""
_REARRANGING = ("Identity", "Concat", "Squeeze", "Unsqueeze", "Transpose", "Reshape")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Clip", "Cast", "Slice", "Gather")
_ROUNDING = ("Floor", "Ceil", "Round", "Mod", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
WINDOWS, SAME_AXES = frozenset(_WINDOWS.split()), frozenset(_SAME_AXES.split())


def reads(node: NodeProto) -> Iterator[str]:
    """Yields the tensors that a node reads: its inputs, and whatever its branches read."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def find_needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """Returns the nodes and the tensors on which these outputs depend."""
    kept, names = [], set(outputs)
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            kept.append(node)
            names.update(reads(node))
    return kept[::-1], names


def find_rounded(nodes: Sequence[NodeProto]) -> set[str]:
    """Returns the tensors that are rounded or compared, with at most some arithmetic in between."""
    names = set[str]()
    for node in reversed(nodes):
        floats = (TensorProto.FLOAT, TensorProto.DOUBLE)
        truncates = node.op_type == "Cast" and not any(
            a.name == "to" and a.i in floats for a in node.attribute
        )
        passes = node.op_type in _ARITHMETIC or node.op_type in _REARRANGING
        if truncates or node.op_type in _ROUNDING or (passes and not names.isdisjoint(node.output)):
            names.update(node.input)
    return names


def _find_dependents(nodes: Sequence[NodeProto], source: str) -> set[str]:
    """Returns the tensors that depend on the values of `source`."""
    names = {source}
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not names.isdisjoint(reads(node)):
            names.update(node.output)
    return names


def side_outputs(nodes: Sequence[NodeProto], inputs: Iterable[str], outputs: Iterable[str]) -> set[str]:
    """Returns the outputs that depend on no input's values, or are a recurrent layer's last state."""
    varying = set[str]().union(*(_find_dependents(nodes, name) for name in inputs))
    states = set[str]()
    for node in nodes:
        if node.op_type in ("RNN", "GRU", "LSTM"):
            states.update(node.output[1:])
        elif node.op_type in _REARRANGING and varying.intersection(node.input) <= states:
            states.update(node.output)
    return {name for name in outputs if name in states or name not in varying}


def _find_connected(
    nodes: Sequence[NodeProto], source: str, seeds: Iterable[str], links: frozenset[str]
) -> set[str]:
    """Returns the tensors joined to `seeds`, in either direction, by operations of the kinds in `links`."""
    computed, neighbours = _find_dependents(nodes, source), defaultdict[str, set[str]](set)
    for node in nodes:
        group = computed.intersection((*node.input, *node.output)) if node.op_type in links else set()
        for name in group:
            neighbours[name] |= group
    found, frontier = set[str](), computed.intersection(seeds)
    while frontier:
        found |= frontier
        frontier = {other for name in frontier for other in neighbours[name]} - found
    return found


def feature_maps(nodes: Sequence[NodeProto], source: str) -> set[str]:
    """Returns the tensors whose second axis is the channels."""
    seeds = (
        name for node in nodes if node.op_type in WINDOWS for name in (*node.input[:1], *node.output[:1])
    )
    return _find_connected(nodes, source, seeds, SAME_AXES)


def steps_come_first(nodes: Sequence[NodeProto], source: str) -> bool:
    """Tells whether a recurrent layer takes axis 0 of `source` for time and axis 1 for the batch."""
    seeds = (
        name
        for node in nodes
        if node.op_type in ("RNN", "GRU", "LSTM")
        and not any(a.name == "layout" and a.i for a in node.attribute)
        for name in node.input[:1]
    )
    computed = _find_dependents(nodes, source)
    kept = [node for node in nodes if node.op_type != "Gather" or node.input[0] not in computed]  # embeddings
    return source in _find_connected(
        kept, source, seeds, SAME_AXES | {"Gather", "MatMul", "LayerNormalization"}
    )


def _readers(nodes: Sequence[NodeProto], source: str, op_type: str) -> Iterator[NodeProto]:
    same = _find_connected(nodes, source, [source], frozenset({"Cast", "Identity"}))
    return (
        node for node in nodes if node.op_type == op_type and len(node.input) > 1 and node.input[0] in same
    )


def padding_token(nodes: Sequence[NodeProto], source: str) -> str | None:
    """Returns the token that the graph skips when it numbers the positions itself, as RoBERTa does."""
    counted = (name for node in nodes if node.op_type == "CumSum" for name in node.input[:1])
    flags = _find_connected(nodes, source, counted, frozenset({"Cast", "Identity", "Not"}))
    return next((n.input[1] for n in _readers(nodes, source, "Equal") if flags.intersection(n.output)), None)


def input_channels(
    nodes: Sequence[NodeProto], source: str, constants: Mapping[str, np.ndarray]
) -> int | None:
    """Returns the number of channels of `source`, if a convolution reads it."""
    for node in _readers(nodes, source, "Conv"):
        if node.input[1] in constants:
            return constants[node.input[1]].shape[1] * next(
                (a.i for a in node.attribute if a.name == "group"), 1
            )
    return None
