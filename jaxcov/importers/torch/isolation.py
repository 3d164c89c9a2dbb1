"""Runs a user's module in a way that leaves no trace in it, or in PyTorch's global state."""

import collections
import contextlib
import copy
import io
import logging
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from jaxcov.core.errors import InputError

_CONTAINERS = (dict, list, set, collections.deque)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _contents(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _restore(container: Any, contents: list[Any]) -> None:
    """Puts a container's contents back, but only if they changed, since some subclasses refuse writes."""

    def identities(items: list[Any]) -> list[int]:
        return [id(part) for item in items for part in (item if isinstance(container, dict) else [item])]

    if identities(_contents(container)) != identities(contents):
        _refill(container, contents)


def _protect(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Gives each tensor a copy of its memory, and has `undo` put back that memory and all attributes."""
    waiting: list[Any] = [module]
    seen: set[int] = set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            undo.callback(setattr, value, "data", value.data)
            with torch.inference_mode(value.is_inference()):
                value.data = value.data.clone()
        elif isinstance(value, nn.Module):
            # TorchScript keeps all of these outside the attributes.
            undo.callback(setattr, value, "training", value.training)
            waiting += [vars(value), *value.children(), *value.parameters(False), *value.buffers(False)]
        elif isinstance(value, (*_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                undo.callback(_restore, value, _contents(value))
            waiting += value.values() if isinstance(value, dict) else value


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module in eval mode, as float32 on the CPU, silenced. Its changes to itself are undone."""
    name, tensors = type(module).__name__, (*module.parameters(), *module.buffers())
    if any(map(nn.parameter.is_lazy, tensors)):
        raise InputError(f"{name} has no weights yet: it has lazy layers that have never been called")
    if any(t.is_meta for t in tensors):
        raise InputError(f"{name} has no weights yet: they are on the meta device")
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"), torch.no_grad():
        if any(not t.is_cpu or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
            module = copy.deepcopy(module).to("cpu", torch.float32)
        else:
            _protect(module, undo)
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        undo.callback(logging.disable, logging.root.manager.disable)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        torch.backends.mha.set_fastpath_enabled(False)  # its fused kernels cannot be exported
        logging.disable(logging.ERROR)
        module.eval()
        yield module
