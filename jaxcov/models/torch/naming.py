"""Gives each call of a layer a node under its name, which holds the value that a forward hook sees."""

from collections import defaultdict
from dataclasses import replace

from jaxcov.errors import InputError
from jaxcov.models.onnx.network import Network
from jaxcov.models.onnx.views import View
from jaxcov.models.ops import Activate, Dropout
from jaxcov.models.torch.tracing import Call, Export


class Namer:
    def __init__(self, export: Export) -> None:
        self.copies = {n.output[0]: n.input[0] for n in export.program.nodes if n.op_type == "Identity"}
        self.escapes = export.escapes
        self.views: dict[str, View] = {}
        self.calls: dict[str, list[Call]] = defaultdict(list)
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
            self.views[tensor] = view = self._named(net, call.layer, view, taken)
        return view

    def _named(self, net: Network, name: str, view: View, taken: View | None) -> View:
        view = net.laid(view, view.axes())
        node, source = view.node, view.node.source
        computes = not (source.layer or source is net.input or (taken and source is taken.node.source))
        if computes and node is not source and source.op.has_neurons:
            node = net.add(Activate(), node)
        elif not computes and (node is source or (taken and view.shape == taken.shape)):
            node = net.add(Dropout(0.0), node)
        node.layer = name
        return replace(view, node=node)
