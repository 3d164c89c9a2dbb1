"""A graph as an eager PyTorch function, in PyTorch's fastest layout for a CPU."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from jaxcov.binding.bound_model import BoundModel
from jaxcov.graph import ops
from jaxcov.graph.graph import INPUT

# From a channels-last batch in the data's units to logits, output, and every neuron's value.
Net = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": torch.relu_,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(1),
    "angle": lambda x: 2 * x.atan(),
}


def _tensor(weight: ArrayLike) -> Tensor:
    w = torch.tensor(np.asarray(weight), dtype=torch.float32)
    return w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if w.ndim == 4 else w


def _pad(x: Tensor, padding: ops.Padding, fill: float = 0.0) -> Tensor:
    return F.pad(x, (*padding[1], *padding[0]), value=fill) if any(map(any, padding)) else x


def _operate(op: ops.Op, w: dict[str, Tensor], x: Tensor, *more: Tensor) -> Tensor:
    match op:
        case ops.Conv() if all(before == after for before, after in op.padding):
            return F.conv2d(x, w["kernel"], w.get("bias"), op.stride, [before for before, _ in op.padding])
        case ops.Conv():
            return F.conv2d(_pad(x, op.padding), w["kernel"], w.get("bias"), op.stride)
        case ops.MaxPool():
            return F.max_pool2d(_pad(x, op.padding, -torch.inf), op.size, op.stride)
        case ops.AveragePool():
            return F.avg_pool2d(x, op.size, op.stride)
        case ops.Pad():
            return _pad(x, op.padding)
        case ops.Dense():
            return torch.addmm(w["bias"], x, w["kernel"])
        case ops.BatchNorm():
            return F.batch_norm(
                x, w["moving_mean"], w["moving_variance"], w["gamma"], w["beta"], eps=op.epsilon
            )
        case ops.Reshape(target=(-1,)):
            return x.permute(0, 2, 3, 1).flatten(1)
        case ops.GlobalPool(reduction="mean"):
            return x.mean((2, 3))
        case ops.Merge(how="add"):
            return x + more[0]
        case ops.Activate() | ops.Dropout():
            return x
    raise ValueError(f"the yardstick has no counterpart of {op}")


def torch_net(subject: BoundModel) -> Net:
    graph = subject.graph
    weights = {
        layer: {name: _tensor(w) for name, w in held.items()} for layer, held in subject.params.items()
    }
    gain = _tensor(np.broadcast_to(1 / (subject.divide * subject.std), subject.mean.shape))
    offset, shifted = _tensor(-subject.mean / subject.std), bool(subject.mean.any())

    def run(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = torch.addcmul(offset, x.flatten(1), gain) if shifted else x * gain
        x = x.view(-1, *graph.input_shape)
        values, neurons = {INPUT: x.permute(0, 3, 1, 2) if x.ndim == 4 else x}, []
        for node in graph.nodes:
            y = _operate(node.op, weights.get(node.name, {}), *(values[name] for name in node.inputs))
            if node is graph.head:
                logits = y
            y = values[node.name] = _ACTIVATIONS[node.activation](y)
            if node.name in subject.layers:
                neurons.append(y.mean((2, 3)) if y.ndim == 4 else y)
        return logits if graph.head else y, y, torch.cat(neurons, 1)

    return run
