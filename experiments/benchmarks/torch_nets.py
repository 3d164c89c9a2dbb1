"""A graph as an eager PyTorch function, in the channels-last layout, which is PyTorch's fastest."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from jaxcov.binding.bound_model import BoundModel
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT, Graph

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": torch.relu_,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(1),
    "angle": lambda x: 2 * x.atan(),
}


class Forward(NamedTuple):
    """What a network computes for one batch."""

    logits: Tensor
    output: Tensor
    layers: list[Tensor]  # those that count

    def neurons(self) -> list[Tensor]:
        """Returns each layer's neuron values, which for an image are its channels' means."""
        return [y.mean((2, 3)) if y.ndim == 4 else y for y in self.layers]


Net = Callable[[Tensor], Forward]  # of a channels-last batch


def to_tensor(weight: ArrayLike, device: str = "cpu") -> Tensor:
    """Returns a weight in PyTorch's order of axes."""
    w = torch.tensor(np.asarray(weight), dtype=torch.float32, device=device)
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if w.ndim == 4 else w


def _translate(op: ops.Op, w: Mapping[str, Tensor]) -> Callable[..., Tensor]:
    """Chooses the function once, so that a call costs no more than one written by hand."""
    padding: Any = getattr(op, "padding", ((0, 0), (0, 0)))
    sides, kernel, bias = (*padding[1], *padding[0]), w.get("kernel"), w.get("bias")
    match op:
        case ops.Conv(stride=stride) if all(before == after for before, after in padding):
            each_side = [before for before, _ in padding]
            return lambda x: F.conv2d(x, kernel, bias, stride, each_side)
        case ops.Conv(stride=stride):
            return lambda x: F.conv2d(F.pad(x, sides), kernel, bias, stride)
        case ops.MaxPool(size=size, stride=stride) if any(sides):
            return lambda x: F.max_pool2d(F.pad(x, sides, value=-torch.inf), size, stride)
        case ops.MaxPool(size=size, stride=stride):
            return lambda x: F.max_pool2d(x, size, stride)
        case ops.AveragePool(size=size, stride=stride):
            return lambda x: F.avg_pool2d(x, size, stride)
        case ops.Pad():
            return lambda x: F.pad(x, sides)
        case ops.Dense():
            return lambda x: torch.addmm(bias, x, kernel)
        case ops.BatchNorm(epsilon=epsilon):
            statistics = w["moving_mean"], w["moving_variance"], w["gamma"], w["beta"]
            return lambda x: F.batch_norm(x, *statistics, eps=epsilon)
        case ops.Reshape(target=(-1,)):
            return lambda x: x.permute(0, 2, 3, 1).flatten(1)
        case ops.GlobalPool(reduction="mean"):
            return lambda x: x.mean((2, 3))
        case ops.Merge(how="add"):
            return torch.add
        case ops.Activate() | ops.Dropout():
            return lambda x: x
    raise ValueError(f"the yardstick has no counterpart of {op}")


def make_net(graph: Graph, params: Any, counted: Collection[str], device: str = "cpu") -> Net:
    """Returns the graph as a function of inputs that are already scaled."""
    head, steps = (graph.head or graph.nodes[-1]).name, []
    for node in graph.nodes:
        weights = {name: to_tensor(w, device) for name, w in params.get(node.name, {}).items()}
        functions = _translate(node.op, weights), _ACTIVATIONS[node.activation]
        steps.append((node.name, node.inputs, *functions, node.name in counted))

    def run(x: Tensor) -> Forward:
        values, layers = {INPUT: x.permute(0, 3, 1, 2) if x.ndim == 4 else x}, []
        for name, inputs, operate, activate, counts in steps:
            y = operate(*[values[source] for source in inputs])
            if name == head:
                logits = y
            y = values[name] = activate(y)
            if counts:
                layers.append(y)
        return Forward(logits, y, layers)

    return run


def torch_net(subject: BoundModel) -> Net:
    """Returns the bound model as a function of inputs in the data's units."""
    net, shape = make_net(subject.graph, subject.params, subject.layers), subject.graph.input_shape
    gain = to_tensor(np.broadcast_to(1 / (subject.divide * subject.std), subject.mean.shape))
    offset, shifted = to_tensor(-subject.mean / subject.std), bool(subject.mean.any())
    return lambda x: net(
        (torch.addcmul(offset, x.flatten(1), gain) if shifted else x * gain).view(-1, *shape)
    )


def make_lstm(graph: Graph, params: Any, device: str = "cpu") -> Net:
    """Returns an LSTM and its dense head on PyTorch's fused kernel. Its one layer is h at every step."""
    cell, head = (
        {name: to_tensor(w, device) for name, w in params[layer].items()}
        for layer in graph.weights
        if layer in params
    )
    rnn = torch.nn.LSTM(len(cell["kernel"]), len(cell["recurrent_kernel"]), batch_first=True, device=device)
    rnn.requires_grad_(False)
    rnn.weight_ih_l0.copy_(cell["kernel"].T)
    rnn.weight_hh_l0.copy_(cell["recurrent_kernel"].T)
    rnn.bias_ih_l0.copy_(cell["bias"])
    rnn.bias_hh_l0.zero_()

    def run(x: Tensor) -> Forward:
        states, _ = rnn(x)
        logits = torch.addmm(head["bias"], states[:, -1], head["kernel"])
        return Forward(logits, logits, [states])

    return run
