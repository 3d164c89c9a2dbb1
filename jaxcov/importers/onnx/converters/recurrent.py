"""Converts RNN, GRU and LSTM into one `Recurrent` node for each direction."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcov.graph.ops import Concatenate, FirstSteps, LastStep, Recurrent
from jaxcov.importers.onnx.converters.elements import format_activation
from jaxcov.importers.onnx.converters.indexing import slice_view
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.registry import converts, require
from jaxcov.importers.onnx.views import Doubtful, Draft, Operand, Unsupported, View, align

# The fields that a cell's activations set, with their defaults, and the place in ONNX of each of our blocks.
_CELLS = {
    "simple": ({"candidate": "Tanh"}, [0]),
    "gru": ({"gate": "Sigmoid", "candidate": "Tanh"}, [0, 1, 2]),
    "lstm": ({"gate": "Sigmoid", "candidate": "Tanh", "output": "Tanh"}, [0, 2, 3, 1]),
}
# Our name for each activation, then the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    **{name: (name,) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "affine": ("affine", None, None),
    "leakyrelu": ("leaky_relu", 0.01),
    "thresholdedrelu": ("thresholded_relu", None),
    "scaledtanh": ("scaled_tanh", None, None),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "elu": ("elu", 1.0),
}


def _activations(names: list[str], alphas: list[float], betas: list[float]) -> list[str]:
    """Returns the activations' specs. Each takes the next alpha and beta only if it has a use for them."""
    supplies, specs = (iter(alphas), iter(betas)), []
    for name in names:
        require("activations", name.lower(), *_ACTIVATIONS)
        ours, *defaults = _ACTIVATIONS[name.lower()]
        settings = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        if None in settings:
            raise Unsupported(f"{name} without its activation_alpha or activation_beta is not supported")
        specs.append(format_activation(ours, *settings))
    return specs


def _weights(op: Recurrent, side: int, w: np.ndarray, r: np.ndarray, b: Any, p: Any) -> dict[str, Any]:
    def blocks(array: np.ndarray) -> np.ndarray:
        order = _CELLS[op.cell][1]
        return array.reshape(len(order), op.units, -1)[order].reshape(array.shape)

    weights = {"kernel": blocks(w[side]).T, "recurrent_kernel": blocks(r[side]).T}
    if op.bias:
        both = np.stack([blocks(half) for half in np.split(b[side], 2)])
        weights["bias"] = both if op.reset_after else both.sum(axis=0)
    if op.peepholes:
        weights["peepholes"] = p[side].reshape(3, -1)[[0, 2, 1]]
    return weights


def _real_steps(net: Network, x: View, lengths: Operand | None) -> list[Draft]:
    if lengths is None or (isinstance(lengths, np.ndarray) and (lengths == x.shape[0]).all()):
        return []
    if isinstance(lengths, np.ndarray):
        lengths = x.batch.shift(-1).take_one_input(lengths) if x.batch else lengths
    return [net.add(FirstSteps(x.shape[0]), net.lay_out(lengths, [0]))]


def _first_states(net: Network, x: View, side: int, states: list[Any], units: int) -> list[Draft]:
    if not any(isinstance(state, View) or np.any(state) for state in states):
        return []
    zeros = np.zeros((side + 1, 1, units), np.float32)
    _, *values = align([x, *(zeros if state is None else state for state in states)])[0]
    own = (
        slice_view(net, v, {0: range(side, side + 1)}) if isinstance(v, View) else v[side, None]
        for v in values
    )
    return [net.lay_out(value, [2]) for value in own]


@converts(RNN="simple", GRU="gru", LSTM="lstm")
def recurrent(
    cell: str,
    net: Network,
    x: View,
    weights: np.ndarray,
    recurrent_weights: np.ndarray,
    bias: np.ndarray | None = None,
    lengths: Operand | None = None,
    first_h: Operand | None = None,
    first_c: Operand | None = None,
    peepholes: np.ndarray | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[View | None]:
    require("input_forget", input_forget, 0)
    require("direction", direction, "forward", "reverse", "bidirectional")
    units, fields = recurrent_weights.shape[-1], _CELLS[cell][0]
    sides = 2 if direction == "bidirectional" else 1
    require("hidden_size", hidden_size, None, units)
    states: list[Any] = [first_h, first_c] if cell == "lstm" else [first_h]
    if layout:
        x = x.transpose((1, 0, 2))
        states = [None if state is None else state.transpose((1, 0, 2)) for state in states]
    x.check_axes(0, 2)
    if x.shape[1] > 1:
        raise Doubtful("several sequences for one input are not supported")
    specs = _activations(
        activations or [*fields.values()] * sides, activation_alpha or [], activation_beta or []
    )
    mask = _real_steps(net, x, lengths)
    base = Recurrent(cell, units, bias=bias is not None, reset_after=bool(linear_before_reset), clip=clip)
    base = replace(base, masked=bool(mask), zero_padding=bool(mask), peepholes=peepholes is not None)
    nodes: dict[str, list[Draft]] = {"sequence": [], "last": [], "cell": []}
    net.origin = net.origin or frozenset({net.label})  # so that a second run is tied to the first
    for side, suffix in enumerate((":forward", ":backward") if sides > 1 else ("",)):
        functions: dict[str, Any] = {name: specs[side * len(fields) + i] for i, name in enumerate(fields)}
        op = replace(base, reverse=direction == "reverse" or side == 1, **functions)
        inputs = [net.lay_out(x, [0, 2]), *mask, *_first_states(net, x, side, states, units)]
        params = _weights(op, side, weights, recurrent_weights, bias, peepholes)
        for index, result in enumerate(itertools.compress(nodes, net.wanted)):
            if result == "last" and nodes["sequence"]:
                node = net.add(LastStep(op.reverse), nodes["sequence"][-1], *mask)
            else:
                node = net.add(replace(op, result=result), *inputs, **params)
            node.name = net.label + suffix + (":state" if index else "")
            nodes[result].append(node)
    return [_join_directions(net, x, each, layout) if each else None for each in nodes.values()]


def _join_directions(net: Network, x: View, sides: list[Draft], layout: int) -> View:
    """Joins the directions as (steps, directions, batch, units), or the same without the steps.

    With `layout`, the batch goes first.
    """
    node = net.add(Concatenate(), *sides) if len(sides) > 1 else sides[0]
    shape = (*node.shape[:-1], len(sides), 1, sides[0].shape[-1])
    *others, batch, units = range(len(shape))
    y = View(node, shape, (batch, *others, units), x.batch and x.batch._replace(axis=batch))
    return y.transpose(y.order) if layout else y
