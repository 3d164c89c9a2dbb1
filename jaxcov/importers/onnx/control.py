"""Translates branches and loops whose control flow does not depend on the input. A loop is unrolled.

A sequence of tensors, too, exists only while the graph is read, as an array of objects.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from jaxcov.graph.graph import MAX_LAYERS
from jaxcov.importers.onnx.converters.indexing import gather, slice_view
from jaxcov.importers.onnx.converters.shapes import concat
from jaxcov.importers.onnx.limits import MAX_ADDED_NODES, MAX_MADE
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import Doubtful, Excessive, Operand, Unsupported, View, full_shape

TOO_MANY_STEPS = "its loops have too many steps to be unrolled"

RunSubgraph = Callable[[GraphProto, Sequence[Operand]], list[Operand]]


def _read_constant(value: Operand | None, default: int) -> int:
    if isinstance(value, View):
        raise Doubtful("its course must not depend on the input")
    return default if value is None else int(value.item())


def branch(
    run: RunSubgraph, net: Network, condition: Operand, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Operand]:
    return run(then_branch if _read_constant(condition, True) else else_branch, ())


def _stack(net: Network, steps: Sequence[Operand]) -> Operand:
    if len(constants := [step for step in steps if isinstance(step, np.ndarray)]) == len(steps):
        if sum(each.size for each in constants) > MAX_MADE:
            raise Excessive(f"it makes a constant of more than {MAX_MADE:,} numbers")
        return np.stack(constants)
    parts = (step.with_rank(step.ndim + 1) if isinstance(step, View) else step[None] for step in steps)
    return replace(net.lift(concat(net, *parts, axis=0)), dtype=steps[0].dtype)


def _is_endless(body: GraphProto, condition: Operand | None) -> bool:
    """Tells whether only its count can end a loop, because the body passes its condition on unchanged."""
    given, taken = body.output[0].name, body.input[1].name
    copies = (node for node in body.node if node.op_type == "Identity" and given in node.output)
    return condition is None or given == taken or any(taken in node.input for node in copies)


def loop(
    run: RunSubgraph,
    net: Network,
    count: Operand | None,
    condition: Operand | None,
    *carried: Operand,
    body: GraphProto,
) -> list[Operand]:
    gathered: list[list[Operand]] = []
    state, going, label, wanted = list(carried), _read_constant(condition, True), net.label, net.wanted
    steps = _read_constant(count, 0) if going and _is_endless(body, condition) else 0
    if steps > MAX_LAYERS or steps * len(body.node) > MAX_ADDED_NODES:
        raise Excessive("it has too many steps to be unrolled")
    while going and len(gathered) < _read_constant(count, MAX_LAYERS + 1):
        if len(gathered) >= MAX_LAYERS:
            raise Excessive("it has too many steps to be unrolled")
        again, *outputs = run(body, [np.array(len(gathered)), np.array(True), *state])
        state, going = outputs[: len(state)], condition is None or _read_constant(again, True)
        gathered.append(outputs[len(state) :])
    if not gathered and any(wanted[len(state) :]):
        raise Unsupported("it has no steps")
    net.label = label
    return [*state, *(_stack(net, steps) for steps in zip(*gathered, strict=True))]


def split_to_sequence(
    run: RunSubgraph,
    net: Network,
    x: Operand,
    split: Operand | None = None,
    *,
    axis: int = 0,
    keepdims: int = 1,
) -> list[Operand]:
    if isinstance(split, View):
        raise Doubtful("its split must not depend on the input")
    length = full_shape(x)[axis]
    if (len(split) if split is not None and split.ndim else length // _read_constant(split, 1)) > MAX_LAYERS:
        raise Excessive(f"it makes more than {MAX_LAYERS:,} parts")
    ends = (
        np.cumsum([0, *split])
        if split is not None and split.ndim
        else [*range(0, length, _read_constant(split, 1)), length]
    )
    parts = np.empty(len(ends) - 1, object)
    for i, (start, stop) in enumerate(itertools.pairwise(ends)):
        at = np.arange(start, stop) if keepdims or split is not None else np.array(start)
        if isinstance(x, np.ndarray):
            parts[i] = np.asarray(x.take(at, axis))
        else:
            part = (
                slice_view(net, x, {axis: range(start, stop)}) if at.ndim else gather(net, x, at, axis=axis)
            )
            parts[i] = replace(part, dtype=x.dtype)
    return [parts]


def sequence_at(run: RunSubgraph, net: Network, sequence: Operand, position: Operand) -> list[Operand]:
    if isinstance(sequence, View):
        raise Doubtful("it reads no sequence")
    return [sequence[_read_constant(position, 0)]]


FLOWS: dict[str, Callable[..., list[Operand]]] = {
    "If": branch,
    "Loop": loop,
    "SplitToSequence": split_to_sequence,
    "SequenceAt": sequence_at,
}
