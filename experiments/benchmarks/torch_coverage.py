"""Raw NC, KMNC, NBC, SNAC and TKNC of any module in one pass, as a skilled PyTorch user would batch them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

Layers = Callable[[Tensor], list[Tensor]]  # from a batch to each layer's neuron values


def hooked(module: nn.Module, names: Iterable[str]) -> Layers:
    """In the channels-last layout, which is PyTorch's fastest on a CPU."""
    module, layers = module.to(memory_format=torch.channels_last), []

    def keep(_: nn.Module, __: Any, y: Any) -> None:
        y = y[0] if isinstance(y, tuple) else y
        layers.append(y.mean((2, 3)) if y.ndim == 4 else y.mean(1) if y.ndim == 3 else y.clone())

    for name in names:
        module.get_submodule(name).register_forward_hook(keep)

    def run(x: Tensor) -> list[Tensor]:
        layers.clear()
        module(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x)
        return layers

    return run


class TorchCoverage:
    def __init__(self, layers: Layers, train: Tensor) -> None:
        self.layers = layers
        with torch.inference_mode():
            self.low, self.high = torch.cat([torch.cat(layers(x), 1) for x in train.split(8)]).aminmax(dim=0)

    def __call__(self, test: Tensor, batch: int) -> int:
        """The sections covered."""
        low, high, n = self.low, self.high, len(self.low)
        with torch.inference_mode():
            active, below, above, top = torch.zeros(4, n, dtype=torch.bool)
            kmnc, gain, first = (
                torch.zeros(1000 * n + 1, dtype=torch.bool),
                1000 / (high - low),
                1000 * torch.arange(n),
            )
            for x in test.split(batch):
                layers, start = self.layers(x), 0
                a = torch.cat(layers, 1)
                least, most = a.aminmax(dim=0)
                active |= most > 0.5
                below |= least < low
                above |= most > high
                section = ((a - low) * gain).long().clamp_(0, 999) + first
                kmnc[section.where((a >= low) & (a <= high) & (high > low), 1000 * n)] = True
                for layer in layers:
                    top[start + layer.topk(3, 1).indices] = True
                    start += layer.shape[1]
            return int(kmnc[:-1].count_nonzero())
