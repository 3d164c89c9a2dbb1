"""Gives each call of a layer a node under its name, which holds the value that a forward hook sees.

It does not import PyTorch, so that an export from the cache is translated without it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.graph.ops import Activate, Dropout, Recurrent
from jaxcov.importers.onnx.file import Program
from jaxcov.importers.onnx.network import Network
from jaxcov.importers.onnx.views import View


class LayerCall(NamedTuple):
    """One call of a layer, with the names of two outputs of the export."""

    layer: str
    taken: str | None
    given: str
    runs: tuple[str, ...]  # of a recurrent module: what each direction at each depth adds to its name


class Export(NamedTuple):
    program: Program
    calls: list[LayerCall]
    escapes: dict[str, str]  # tensors that Python code has read, which a trace freezes, and in which module
    learnt: set[str]


def _name_runs(net: Network, call: LayerCall, view: View) -> View:
    """Names the recurrent nodes of a module's call, which are the latest ones added.

    The top one keeps its own name, so the layer needs another node, which is returned.
    """
    runs = [each for each in net.drafts if isinstance(each.op, Recurrent) and each.op.result == "sequence"]
    for run, suffix in zip(runs[::-1], call.runs[::-1], strict=False):
        run.name = call.layer + suffix
    return net.apply(Activate(), view) if isinstance(view.node.source.op, Recurrent) else view


class Namer:
    def __init__(self, export: Export, cells: Mapping[str, Any]) -> None:
        self.cells = cells
        self.copies = {n.output[0]: n.input[0] for n in export.program.nodes if n.op_type == "Identity"}
        self.escapes, self.in_order = export.escapes, export.calls
        self.views: dict[str, View] = {}
        self.calls: dict[str, list[LayerCall]] = defaultdict(list)
        for call in export.calls:
            self.calls[self._original(call.given)].append(call)
        self.tensors = [*self.calls, *self.escapes]

    def _original(self, tensor: str) -> str:
        while tensor in self.copies:
            tensor = self.copies[tensor]
        return tensor

    def __call__(self, net: Network, tensor: str, view: View) -> View:
        if tensor in self.escapes:
            raise InputError(
                f"the code of {self.escapes[tensor]!r} reads values that depend on the input, as in "
                "`if x.sum() > 0` or `x.item()`, which a graph cannot follow; use torch.where or the like"
            )
        self.views[tensor] = view
        for call in self.calls.get(tensor, ()):
            taken = self.views.get(self._original(call.taken or ""))
            view = _name_runs(net, call, view) if any(call.runs) else view
            self.views[tensor] = view = self._name_layer(net, call.layer, view, taken)
        return view

    def done(self, net: Network) -> None:
        layers = {draft.layer: draft for draft in net.drafts}
        for name, cell in self.cells.items():
            calls = [call for call in self.in_order if call.layer.partition("#")[0] == name]
            taken = [
                view.node for call in calls if (view := self.views.get(self._original(call.taken or "")))
            ]
            if calls and len(taken) == len(calls):
                from jaxcov.importers.torch.loops import roll_up

                roll_up(net, name, cell, taken, [layers[call.layer] for call in calls])

    def _name_layer(self, net: Network, name: str, view: View, taken: View | None) -> View:
        view = net.lay_out_view(view, view.axes())
        node, source = view.node, view.node.source
        computes = not (source.layer or source in net.sources or (taken and source is taken.node.source))
        if computes and node is not source and source.op.has_neurons:
            node = net.add(Activate(), node)
        elif not computes and (node is source or (taken and view.shape == taken.shape)):
            node = net.add(Dropout(0.0), node)
        node.layer = name
        return replace(view, node=node)
