"""Rolls a Python loop that runs a PyTorch cell over a sequence into one recurrent node."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxcov.graph.ops import Activate, Dropout, Recurrent, Reshape, Slice
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import Draft
from jaxcov.importers.torch.probing import call_module

# Our name for each cell, and the place in PyTorch of each of our blocks.
_CELLS = {nn.RNNCell: ("simple", [0]), nn.GRUCell: ("gru", [1, 0, 2]), nn.LSTMCell: ("lstm", [0, 1, 2, 3])}


def _parts(state: Any) -> Sequence[torch.Tensor]:
    return () if state is None else (state,) if torch.is_tensor(state) else state


def find_chained_cells(module: nn.Module, x: Any) -> dict[str, nn.Module]:
    """Returns the cells that start from zeros, and in each later call get the state that they last gave."""
    cells = {name: each for name, each in module.named_modules() if type(each) in _CELLS}
    last: dict[str, Any] = {}
    chained = defaultdict[str, list[bool]](list)

    def note(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        state = _parts(args[1] if len(args) > 1 else kwargs.get("hx"))
        if name in last:
            chained[name].append(list(map(id, state)) == list(map(id, last[name])))
        else:
            chained[name].append(not any(part.any() for part in state))
        last[name] = _parts(output)

    if cells:
        with contextlib.ExitStack() as hooks:
            for name, cell in cells.items():
                hooks.enter_context(
                    cell.register_forward_hook(functools.partial(note, name), with_kwargs=True)
                )
            call_module(module, x)
    return {name: cells[name] for name, calls in chained.items() if all(calls)}


def _find_step(draft: Draft) -> tuple[Draft, int] | None:
    """Returns the sequence of which a node is one whole step, and that step's index."""
    while isinstance(draft.op, Reshape | Dropout | Activate) and draft.activation == "linear":
        draft = draft.inputs[0]
    if isinstance(draft.op, Slice) and draft.shape == (1, draft.inputs[0].shape[-1]):
        (step, _, _), (_, _, stride) = draft.op.ranges
        return (draft.inputs[0], step or 0) if stride == 1 else None
    return None


def _add_recurrent(net: Network, cell: Any, sequence: Draft, reverse: bool) -> Draft:
    (kind, order), units = _CELLS[type(cell)], cell.hidden_size
    w = {
        name: each.detach().unflatten(0, (-1, units))[order].flatten(0, 1).numpy().T
        for name, each in cell.named_parameters()
    }
    biases = np.stack([w["bias_ih"], w["bias_hh"]]) if cell.bias else np.zeros((2, 0))
    squash, gru = getattr(cell, "nonlinearity", "tanh"), kind == "gru"
    op = Recurrent(
        kind, units, "sequence", candidate=squash, bias=cell.bias, reset_after=gru, reverse=reverse
    )
    bias = biases if gru else biases.sum(axis=0)
    return net.add(op, sequence, kernel=w["weight_ih"], recurrent_kernel=w["weight_hh"], bias=bias)


def roll_up(
    net: Network, name: str, cell: nn.Module, taken: Sequence[Draft], layers: Sequence[Draft]
) -> None:
    """Replaces a chained cell's calls with one recurrent node's steps, if they read a sequence in order."""
    steps, order = list(map(_find_step, taken)), list(range(len(taken)))
    if not steps[0] or (sequence := steps[0][0]).shape != (len(steps), cell.input_size):
        return
    order = order[::-1] if (reverse := steps[0][1] > 0) else order
    if steps != [(sequence, step) for step in order]:
        return
    old, net.label, net.origin = len(net.drafts), name, frozenset()
    run = _add_recurrent(net, cell, sequence, reverse)
    run.name = f"{name}:{'backward' if reverse else 'forward'}"
    for step, layer in zip(order, layers, strict=True):
        h = net.reshape_node(net.add(Slice(((step, step + 1, 1), (0, None, 1))), run), layer.shape)
        layer.op, layer.inputs, layer.params, layer.activation = Activate(), [h], {}, "linear"
    at = net.drafts.index(layers[0])
    net.drafts[at:] = net.drafts[old:] + net.drafts[at:old]
