"""Converts recurrent layers, in one direction or in both."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.graph import ops
from jaxcov.importers.keras.architecture import Version, is_custom, leaves
from jaxcov.importers.keras.call import AddNodes, Converter, KerasCall, KerasTensor
from jaxcov.importers.keras.container import Arrays
from jaxcov.importers.keras.settings import LayerConfig

# From this version recurrent layers and TimeDistributed hand no mask on.
MASK_ENDS = (3, 16)
_CELLS = {"SimpleRNN": "simple", "GRU": "gru", "LSTM": "lstm", "CuDNNGRU": "gru", "CuDNNLSTM": "lstm"}
_MERGES = {"sum": "add", "mul": "multiply", "ave": "average"}
_FLIP = ops.Slice(((None, None, -1),))


class _Direction(NamedTuple):
    op: ops.Recurrent
    gives_state: bool


def _read_cell(kind: str, s: LayerConfig) -> ops.Recurrent:
    activation, cell = s.activation(default="tanh"), _CELLS[kind]
    gate = s.activation("recurrent_activation", "sigmoid")
    bias, reset_after = s.pop("use_bias", True), s.pop("reset_after", kind == "CuDNNGRU")
    return ops.Recurrent(cell, s.pop("units"), "last", gate, activation, activation, bias, reset_after)


def _read_direction(kind: str, s: LayerConfig) -> _Direction:
    if kind == "RNN":
        entry = s.pop("cell")
        if (kind := entry["class_name"].removesuffix("Cell")) not in _CELLS or is_custom(entry):
            raise InputError(f"a cell of class {entry['class_name']!r} is not supported")
        op = _read_cell(kind, inside := LayerConfig(entry["config"], s.version))
        inside.refuse_rest()
    else:
        op = _read_cell(kind, s)
    op = dataclasses.replace(
        op,
        result="sequence" if s.pop("return_sequences") else "last",
        reverse=s.pop("go_backwards"),
        zero_padding=s.pop("zero_output_for_mask", False),
    )
    return _Direction(op, s.pop("return_state", False))


def _from_cudnn(w: Arrays) -> Arrays:
    """Converts the weights of a cuDNN layer, which has transposed gates and two biases in one row."""
    units, width = w["recurrent_kernel"].shape
    if "bias" not in w or w["bias"].shape != (2 * width,):
        return w
    gates, bias = width // units, w["bias"].reshape(2, width)
    return {
        "kernel": np.hstack([k.T.reshape(k.shape, order="F") for k in np.hsplit(w["kernel"], gates)]),
        "recurrent_kernel": np.hstack([k.T for k in np.hsplit(w["recurrent_kernel"], gates)]),
        "bias": bias.sum(axis=0) if gates == 4 else bias,
    }


def _first_states(call: KerasCall) -> list[KerasTensor]:
    return call.inputs[1:] or leaves(call.options.get("initial_state"), KerasTensor)


def _add_direction(
    call: KerasCall, direction: _Direction, first: list[KerasTensor], label: str, *, flip: bool
) -> list[KerasTensor]:
    """Adds one direction, and returns its output and last states. Without a `label` it is the layer."""
    op, mask = dataclasses.replace(direction.op, masked=bool(call.mask)), call.mask
    if mask and op.zero_padding and op.result == "last":
        raise InputError("zero_output_for_mask without return_sequences is not supported")
    add = partial(call.add, part=label, convert=_from_cudnn)
    inputs, sequence = (call.input(), *filter(None, [mask]), *first), op.result == "sequence"
    flip = flip and sequence
    y = run = add(op, *inputs, inner=label or ("backward" if flip else ""), mask=mask if sequence else None)
    if flip:
        y = call.add(_FLIP, run, inner="flipped")
        y = y if label else call.add(ops.Activate(), y, mask=mask and call.add(_FLIP, mask, inner="mask"))

    def state(result: str) -> KerasTensor:
        if result == op.result:
            return KerasTensor(run.node)
        # A row of padding alone keeps its first state, which the sequence does not show.
        if result == "last" and not (mask and first):
            return call.add(ops.LastStep(op.reverse), run, *filter(None, [mask]), inner="state")
        return add(dataclasses.replace(op, result=result), *inputs, inner="state")

    states = ("last", "cell") if op.cell == "lstm" else ("last",)
    return [y, *map(state, states if direction.gives_state else ())]


def _pass_mask_on(call: KerasCall, y: KerasTensor, op: ops.Recurrent, version: Version) -> KerasTensor:
    return KerasTensor(y.node, call.mask if op.result == "sequence" and version < MASK_ENDS else None)


def _recurrent(kind: str, s: LayerConfig) -> AddNodes:
    direction = _read_direction(kind, s)

    def apply(call: KerasCall) -> list[KerasTensor]:
        y, *states = _add_direction(call, direction, _first_states(call), "", flip=direction.op.reverse)
        return [_pass_mask_on(call, y, direction.op, s.version), *states]

    return apply


def _read_wrapped_layer(entry: dict[str, Any], version: Version) -> _Direction:
    if entry["class_name"] not in (*_CELLS, "RNN") or is_custom(entry):
        raise InputError(f"a layer of class {entry['class_name']!r} inside it is not supported")
    op, gives_state = _read_direction(entry["class_name"], s := LayerConfig(entry["config"], version))
    # Keras apart from TensorFlow, which has no `time_major`, repeats the last output over padding.
    zeros = op.result == "sequence" and (version >= (2, 4) or "time_major" in s)
    s.refuse_rest()
    return _Direction(dataclasses.replace(op, zero_padding=zeros), gives_state)


def _bidirectional(s: LayerConfig) -> AddNodes:
    forward, mode = (
        _read_wrapped_layer(s.pop("layer"), s.version),
        s.expect("merge_mode", "concat", None, *_MERGES),
    )
    mirrored = forward._replace(op=dataclasses.replace(forward.op, reverse=not forward.op.reverse))
    backward = _read_wrapped_layer(entry, s.version) if (entry := s.pop("backward_layer", None)) else mirrored

    def apply(call: KerasCall) -> list[KerasTensor]:
        half = len(first := _first_states(call)) // 2
        a, *early = _add_direction(call, forward, first[:half], "forward", flip=forward.op.reverse)
        b, *late = _add_direction(call, backward, first[half:], "backward", flip=not backward.op.reverse)
        y = call.add(ops.Merge(_MERGES[mode]) if mode in _MERGES else ops.Concatenate(), a, b, mask=a.mask)
        outputs = [_pass_mask_on(call, each, forward.op, s.version) for each in ([y] if mode else [a, b])]
        return [*outputs, *early, *late]

    return apply


CONVERTERS: dict[str, Converter] = {
    "Bidirectional": _bidirectional,
    **{kind: partial(_recurrent, kind) for kind in (*_CELLS, "RNN")},
}
