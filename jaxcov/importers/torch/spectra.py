"""Exports a spectrogram as its real and imaginary parts, since ONNX has no complex numbers."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

_READINGS = {
    "abs": lambda real, imag: (real**2 + imag**2).sqrt(),
    "real": lambda real, imag: real,
    "imag": lambda real, imag: imag,
    "view_as_real": lambda real, imag: torch.stack([real, imag], -1),
}
# These do to each part what they do to the whole, unless another argument is complex too.
_LINEAR = "__getitem__ contiguous div div_ mul permute reshape squeeze transpose unsqueeze view"


class RealSpectra(TorchFunctionMode):
    """A mode that tracks the real and imaginary parts of each spectrum.

    The complex tensors are still computed, but an export leaves out what nothing reads.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parts: dict[torch.Tensor, tuple[torch.Tensor, ...]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.stft and kwargs.get("return_complex"):
            pairs = func(*args, **kwargs | {"return_complex": False})
            self.parts[spectrum := torch.view_as_complex(pairs)] = pairs.unbind(-1)
            return spectrum
        result = func(*args, **kwargs)
        if args and torch.is_tensor(args[0]) and (parts := self.parts.get(args[0])):
            name = (resolve_name(func) or "").removesuffix(".__get__").rpartition(".")[2]
            if name in _READINGS:
                return _READINGS[name](*parts)
            if name in _LINEAR.split() and not any(torch.is_tensor(a) and a.is_complex() for a in args[1:]):
                self.parts[result] = tuple(func(part.clone(), *args[1:], **kwargs) for part in parts)
        return result
