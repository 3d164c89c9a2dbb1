"""Branches and loops whose course does not depend on the input. A loop is unrolled."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import GraphProto

from jaxcov.models.graph import MAX_LAYERS
from jaxcov.models.onnx.converters.shapes import concat
from jaxcov.models.onnx.network import Network
from jaxcov.models.onnx.views import Doubtful, Unsupported, Value, View

Run = Callable[[GraphProto, Sequence[Value]], list[Value]]


def _known(value: Value | None, default: int) -> int:
    if isinstance(value, View):
        raise Doubtful("its condition must not depend on the input")
    return default if value is None else int(value.item())


def branch(
    run: Run, net: Network, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Value]:
    return run(then_branch if _known(condition, True) else else_branch, ())


def _stacked(net: Network, steps: Sequence[Value]) -> Value:
    if len(constants := [step for step in steps if isinstance(step, np.ndarray)]) == len(steps):
        return np.stack(constants)
    parts = (step.with_rank(step.ndim + 1) if isinstance(step, View) else step[None] for step in steps)
    return concat(net, *parts, axis=0)


def loop(
    run: Run, net: Network, count: Value | None, condition: Value | None, *carried: Value, body: GraphProto
) -> list[Value]:
    gathered: list[list[Value]] = []
    state, going, label, wanted = list(carried), _known(condition, True), net.label, net.wanted
    while going and len(gathered) < _known(count, MAX_LAYERS + 1):
        if max(len(gathered), len(net.drafts) // 10) >= MAX_LAYERS:
            raise Unsupported("it has too many steps to be unrolled")
        again, *outputs = run(body, [np.array(len(gathered)), np.array(True), *state])
        state, going = outputs[: len(state)], condition is None or _known(again, True)
        gathered.append(outputs[len(state) :])
    if not gathered and any(wanted[len(state) :]):
        raise Unsupported("it has no steps")
    net.label = label
    return [*state, *(_stacked(net, steps) for steps in zip(*gathered, strict=True))]


FLOWS: dict[str, Callable[..., list[Value]]] = {"If": branch, "Loop": loop}
