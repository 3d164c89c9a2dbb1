"""Replaces Flax's `RNN` around a built-in cell with the graph's own operations while a module is traced."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxcov.graph import ops
from jaxcov.graph.ops import Tensor, Weights
from jaxcov.importers.flax.patterns import activation_name
from jaxcov.importers.flax.taps import Arguments, call_op

_CELLS = {"LSTMCell": "lstm", "OptimizedLSTMCell": "lstm", "GRUCell": "gru", "SimpleCell": "simple"}
_BLOCKS = {"lstm": "ifgo", "gru": "zrn", "simple": [""]}  # in our order, under Flax's names
_MODES = ("time_major", "reverse", "keep_order", "return_carry")

Parts = Mapping[str, Weights]  # a cell's dense layers


def _runs_as(module: object, kind: type) -> bool:
    return isinstance(module, kind) and inspect.unwrap(type(module).__call__) is inspect.unwrap(kind.__call__)


def _read_dense_layers(cell: Any, flax: Any) -> Parts:
    """Returns a cell's dense layers, or nothing if one has been swapped for another kind of layer."""
    if flax is nn:
        return cell.variables.get("params", {})
    layers = {name.rstrip("_"): part for name, part in vars(cell).items() if isinstance(part, flax.Module)}
    if not all(_runs_as(layer, flax.Linear) for layer in layers.values()):
        return {}
    return {
        name: {"kernel": layer.kernel[...]} | ({"bias": layer.bias[...]} if layer.use_bias else {})
        for name, layer in layers.items()
    }


def _join_blocks(parts: Parts, cell: str, side: str) -> list[Tensor]:
    """Returns the joined kernel and bias for the input ("i") or for the state ("h")."""
    joint = parts.get(f"dense_{side}")
    layers = [joint] if joint else [parts[side + block] for block in _BLOCKS[cell]]
    kernels = [layer["kernel"] for layer in layers]
    biases = [layer.get("bias", jnp.zeros_like(layer["kernel"][0])) for layer in layers]
    if joint and cell == "gru":  # its blocks are r, z, n
        kernels, biases = ([jnp.split(w, 3, -1)[i] for i in (1, 0, 2)] for w in (*kernels, *biases))
    return [jnp.concatenate(blocks, axis=-1) for blocks in (kernels, biases)]


def _convert_cell(cell: Any, flax: Any) -> tuple[ops.Recurrent, Weights] | None:
    kind = next((ours for name, ours in _CELLS.items() if _runs_as(cell, getattr(flax, name))), None)
    if not kind or getattr(cell, "residual", False) or cell.dtype not in (None, jnp.float32):
        return None
    gate, squash = map(activation_name, (getattr(cell, "gate_fn", jax.nn.sigmoid), cell.activation_fn))
    parts = _read_dense_layers(cell, flax)
    if not (gate and squash) or {w.dtype.name for w in jax.tree.leaves(parts)} != {"float32"}:
        return None
    (kernel, early), (back, late) = (_join_blocks(parts, kind, side) for side in "ih")
    bias = jnp.stack([early, late]) if kind == "gru" else early + late
    op = ops.Recurrent(kind, len(back), "sequence", gate, squash, squash, reset_after=kind == "gru")
    return op, {"kernel": kernel, "recurrent_kernel": back, "bias": bias}


def _flip(y: Tensor, lengths: Any, name: str) -> Tensor:
    """Reverses the real steps among themselves, and likewise the padding."""
    if lengths is None:
        return call_op(f"{name}:flipped", ops.Slice(((None, None, -1),)), {}, y)
    order = (lengths[:, None] - 1 - jnp.arange(y.shape[1])[None]) % y.shape[1]
    return jnp.take_along_axis(y, order[..., None], axis=1)


def restate_rnn(module: Any, flax: Any, given: Arguments, name: str, mark: Callable[[Tensor], Tensor]) -> Any:
    """Returns the result of such an RNN's call with `mark` put on its sequence, or None for other calls."""
    if not _runs_as(module, flax.RNN) or not (found := _convert_cell(module.cell, flax)):
        return None
    (op, w), (args, options) = found, given
    x, carry, lengths = (
        args[0] if args else options["inputs"],
        *map(options.get, ("initial_carry", "seq_lengths")),
    )
    if carry is None and module.cell.carry_init not in (None, jax.nn.initializers.zeros):
        return None
    time_major, reverse, keep_order, return_carry = (
        getattr(module, mode) if options.get(mode) is None else options[mode] for mode in _MODES
    )
    if x.ndim != 3 or x.dtype != jnp.float32:
        return None
    x, mask = x.swapaxes(0, 1) if time_major else x, []
    first = [jnp.broadcast_to(state, (len(x), op.units)) for state in jax.tree.leaves(carry)[::-1]]  # h, c
    if lengths is not None:
        counts = jnp.where(lengths == 0, x.shape[1], lengths)  # Flax takes an empty row for a full one
        mask = [call_op(f"{name}:mask", ops.FirstSteps(x.shape[1]), {}, counts[:, None].astype(jnp.float32))]
    op = replace(op, reverse=bool(reverse), masked=bool(mask))
    run = ops.ThroughPadding(**vars(op)) if mask else op
    y = steps = call_op(f"{name}:{'backward' if reverse else 'forward'}", run, w, x, *mask, *first)
    y = _flip(y, lengths, name) if reverse and not keep_order else y
    output = mark(y.swapaxes(0, 1) if time_major else y)
    if not return_carry:
        return output
    # Read behind the mark where it can be, so that the run itself is the layer.
    steps = output if y is steps and not time_major else steps
    h = call_op(f"{name}:state", ops.LastStep(op.reverse), {}, steps, *mask)
    if op.cell != "lstm":
        return h, output
    return (call_op(f"{name}:state", replace(op, result="cell"), w, x, *mask, *first), h), output
