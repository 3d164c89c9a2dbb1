"""Rewrites the operations that the exporters translate wrongly or not at all, in terms of others."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _operands(a: Any, b: Any) -> tuple[torch.Tensor, torch.Tensor]:
    dtype = torch.result_type(a, b)
    a, b = (x if torch.is_tensor(x) else torch.tensor(x, dtype=dtype) for x in (a, b))
    return a if a.dtype == dtype else a.to(dtype), b if b.dtype == dtype else b.to(dtype)


def _rest(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the remainder with the sign of `a`, and where that is not the sign of `b`."""
    rest = torch.fmod(a, b)
    return rest, torch.sign(rest) * torch.sign(b) < 0


def _remainder(a: Any, b: Any) -> torch.Tensor:
    a, b = _operands(a, b)
    rest, opposed = _rest(a, b)
    return torch.where(opposed, rest + b, rest)


def _floor_divide(a: Any, b: Any) -> torch.Tensor:
    """Divides as PyTorch does, for which 1 // 0.1 is 9 though 1 / 0.1 rounds to 10."""
    a, b = _operands(a, b)
    rest, opposed = _rest(a, b)
    whole = ((a - rest) / b).round() if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")
    return whole - opposed.to(a.dtype)


def _truncate(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> torch.Tensor | None:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    is_float = torch.result_type(a, b).is_floating_point
    return _truncate(a / b) if rounding_mode == "trunc" and is_float else None


def _renormalise(weight: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
    norms = weight.abs().pow(norm_type).sum(1, keepdim=True).pow(1 / norm_type)
    return weight * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1.0)


_SPELLINGS: dict[str, Callable[..., torch.Tensor | None]] = {
    **dict.fromkeys(("floor_divide", "floordiv"), _floor_divide),
    **dict.fromkeys(("remainder", "mod"), _remainder),
    **dict.fromkeys(("div", "divide"), _divide),
    "rfloordiv": lambda a, b: _floor_divide(b, a),
    "rmod": lambda a, b: _remainder(b, a),
}
_IN_PLACE = {"__ifloordiv__": "floordiv", "__imod__": "mod"}


def _is_size(value: Any) -> bool:
    """Tells whether an operand is a size, which is a tensor in a trace.

    Sizes are left alone: the exporter must be able to follow them, and it divides them correctly.
    """
    if not torch.is_tensor(value):
        return isinstance(value, int) and value >= 0
    return torch.jit.is_tracing() and value.ndim == 0 and not value.is_floating_point() and bool(value >= 0)


class Respelling(TorchFunctionMode):
    """A mode in which those operations run in their rewritten form."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (functional.embedding, functional.embedding_bag) and kwargs.get("max_norm") is not None:
            weight = _renormalise(args[1], kwargs["max_norm"], kwargs["norm_type"])
            return func(args[0], weight, *args[2:], **kwargs | {"max_norm": None})
        if func is functional.logsigmoid and args:  # exported as log(sigmoid(x)), which ends in −∞
            return -functional.softplus(-args[0])
        spelling = _SPELLINGS.get(_IN_PLACE.get(name, name.strip("_")))
        operands = [*args, *(kwargs[key] for key in ("input", "other") if key in kwargs)]
        if spelling and len(operands) == 2 and "out" not in kwargs and not all(map(_is_size, operands)):
            settings = {key: value for key, value in kwargs.items() if key == "rounding_mode"}
            if (result := spelling(*operands, **settings)) is not None:
                in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
                return operands[0].copy_(result) if in_place else result
        return func(*args, **kwargs)
