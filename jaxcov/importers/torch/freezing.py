"""Finds the numbers of a PyTorch module that training must leave alone."""

import contextlib
import copy
import types
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from jaxcov.importers.outputs import named_parts
from jaxcov.importers.torch.probing import call_module

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_STRUCTURE = (dict, list, tuple, set, nn.Module, types.MethodType)


def find_frozen(module: nn.Module) -> frozenset[str]:
    """Names the parameters that need no gradient, lie behind a parametrization, or have a `max_norm`.

    A module of which no parameter needs a gradient is merely in inference mode.
    """
    frozen = {id(each) for each in module.parameters() if not each.requires_grad}
    if not any(each.requires_grad for each in module.parameters()):
        frozen.clear()
    for layer in module.modules():
        if isinstance(layer, parametrize.ParametrizationList) or (
            isinstance(layer, _TABLES) and layer.max_norm is not None
        ):
            frozen.update(map(id, layer.parameters()))
    named = module.named_parameters(remove_duplicate=False)
    return frozenset(name for name, each in named if id(each) in frozen)


def find_detached(module: nn.Module, x: Any) -> frozenset[str]:
    """Names the parameters that the module's own code cuts off from its outputs, as `torch.no_grad` does.

    It makes them all need a gradient, so `module` must be a copy.
    """
    named = {name: p for name, p in module.named_parameters(remove_duplicate=False) if p.is_floating_point()}
    # A module that gives no gradient at all is merely in inference mode.
    with contextlib.suppress(RuntimeError), torch.enable_grad():
        weights = [each.requires_grad_() for each in named.values()]
        parts = (part for _, part in named_parts(call_module(module, x)) if isinstance(part, torch.Tensor))
        if sums := [part.sum() for part in parts if part.requires_grad]:
            gradients = torch.autograd.grad(sums, weights, allow_unused=True)
            return frozenset(name for name, each in zip(named, gradients, strict=True) if each is None)
    return frozenset()


def find_padding_rows(module: nn.Module) -> dict[str, int]:
    """Maps the name of each embedding table to its `padding_idx`, a row that PyTorch never trains."""
    return {
        f"{name}.weight".lstrip("."): layer.padding_idx
        for name, layer in module.named_modules()
        if isinstance(layer, _TABLES) and layer.padding_idx is not None
    }


def share_attributes(module: nn.Module) -> dict[int, Any]:
    """Returns a memo for `copy.deepcopy` that shares plain attributes, since some cannot be copied.

    Examples are a lock, and a tensor that is the result of a computation.
    """
    layers = (layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule))
    values = (value for layer in layers for value in vars(layer).values())
    return {id(value): value for value in values if not isinstance(value, _STRUCTURE)}


def copy_layers(module: nn.Module) -> nn.Module:
    """Returns a copy that shares the module's tensors, or the module itself if it cannot be copied."""
    tensors = {id(each): each for each in (*module.parameters(), *module.buffers())}
    with contextlib.suppress(Exception):  # the user's code may raise anything
        return copy.deepcopy(module, share_attributes(module) | tensors)
    return module
