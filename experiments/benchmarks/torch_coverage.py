"""Raw NC, KMNC, NBC, SNAC and TKNC of any module in one pass, as a skilled PyTorch user would batch them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

Layers = Callable[[Tensor], list[Tensor]]  # from a batch to each layer's neuron values
Fuse = Callable[[Callable[..., Any]], Callable[..., Any]]  # `torch.compile`, or `eager`

_SECTIONS = 1000


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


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


class Sections:
    """Each neuron's range on the training data, cut into KMNC's sections."""

    def __init__(self, layers: Layers, train: Tensor, batch: int) -> None:
        with torch.inference_mode():
            values = torch.cat([torch.cat(layers(x), 1) for x in train.split(batch)])
        self.low, self.high = values.aminmax(dim=0)
        self.count = _SECTIONS * len(self.low)
        self._gain, self._varies = _SECTIONS / (self.high - self.low), self.high > self.low
        self._first = _SECTIONS * torch.arange(len(self.low), device=train.device)

    def locate(self, a: Tensor) -> Tensor:
        """Returns each value's bit, or the spare bit `count` where it is out of range."""
        section = ((a - self.low) * self._gain).long().clamp_(0, _SECTIONS - 1) + self._first
        return section.where((a >= self.low) & (a <= self.high) & self._varies, self.count)


class TorchCoverage:
    """The five criteria. `fuse` may compile the work on one batch."""

    def __init__(self, layers: Layers, train: Tensor, batch: int = 8, fuse: Fuse = eager) -> None:
        self.layers, self.sections = layers, Sections(layers, train, batch)
        self._observe = fuse(self._observe_batch)

    def _observe_batch(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layers, start, top = self.layers(x), 0, []
        for layer in layers:
            top.append(start + layer.topk(3, 1).indices)
            start += layer.shape[1]
        a = torch.cat(layers, 1)
        return *a.aminmax(dim=0), self.sections.locate(a), torch.cat(top, 1)

    def __call__(self, test: Tensor, batch: int) -> int:
        """Measures all five, and returns the number of sections covered."""
        sections = self.sections
        with torch.inference_mode():
            active, below, above, top = test.new_zeros(4, len(sections.low), dtype=torch.bool)
            kmnc = test.new_zeros(sections.count + 1, dtype=torch.bool)
            for x in test.split(batch):
                least, most, bits, highest = self._observe(x)
                active |= most > 0.5
                below |= least < sections.low
                above |= most > sections.high
                kmnc[bits] = True
                top[highest] = True
            return int(kmnc[:-1].count_nonzero())
