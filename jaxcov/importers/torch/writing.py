"""Writes a PyTorch module's whole `state_dict` as safetensors. The module itself is never changed."""

import contextlib
import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params
from jaxcov.importers.live import Live
from jaxcov.importers.torch.exporting import probe_module, translate_module
from jaxcov.importers.torch.freezing import find_detached, find_frozen, find_padding_rows, share_attributes
from jaxcov.importers.torch.isolation import evaluating
from jaxcov.importers.torch.probing import probe_output
from jaxcov.importers.writing.weight_store import Arrays, WeightStore, rename_weights


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole storage of which a tensor is a view."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _view_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Returns the part of `memory` that corresponds to the tensor's part of its own."""
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class TorchStore(WeightStore):
    """The weights of a PyTorch module.

    Each array is a block of memory, so tied weights share one, even where one is the other's transpose.
    `frozen` names the parameters that must stay, by default those that `find_frozen` names now.
    """

    kind = "a PyTorch state_dict"

    def __init__(
        self, live: Live, graph: Graph, output: str | None, frozen: frozenset[str] | None = None
    ) -> None:
        self._live, self._state = live, live.module.state_dict()
        learnt, first = dict(live.module.named_parameters(remove_duplicate=False)), dict[int, str]()
        self._owners = {
            name: first.setdefault(tensor.untyped_storage().data_ptr(), name)
            for name, tensor in self._state.items()
            if name in learnt and tensor.is_floating_point()
        }
        self.arrays = {name: self._array(_memory(self._state[name])) for name in first.values()}
        self._trial = self._copy().to("cpu", torch.float32)
        with evaluating(self._trial) as ready:
            found = probe_module(ready, graph.source_sizes, live.example)
            self._found = probe_output(ready, found, output)
            self._dynamo = True
            with contextlib.suppress(InputError):
                self._dynamo = rename_weights(graph, *translate_module(ready, self._found, False)) is None
            detached = find_detached(ready, self._found.traced)
        self._pin(detached | (find_frozen(live.module) if frozen is None else frozen))

    def _pin(self, frozen: frozenset[str]) -> None:
        """Pins frozen parameters and padding rows, and drops the arrays that are frozen throughout."""
        marks = {owner: torch.zeros(len(array), dtype=torch.bool) for owner, array in self.arrays.items()}
        parts = find_padding_rows(self._live.module) | dict.fromkeys(frozen, ...)
        for name in parts.keys() & self._owners.keys():
            _view_like(self._state[name], marks[self._owners[name]])[parts[name]] = True
        self.arrays = {owner: array for owner, array in self.arrays.items() if not marks[owner].all()}
        self.pinned = {owner: mark.numpy() for owner, mark in marks.items() if mark.any()}

    def check_writable(self) -> None:
        if odd := [name for name, value in self._state.items() if not torch.is_tensor(value)]:
            raise InputError(
                f"{odd[0]} of {self._live.name}'s state_dict is no tensor, so safetensors cannot hold it"
            )

    @staticmethod
    def _array(tensor: torch.Tensor) -> Any:
        if tensor.dtype == torch.bfloat16:  # which PyTorch does not hand to NumPy
            return tensor.float().numpy(force=True).astype("bfloat16")
        return tensor.numpy(force=True)

    @torch.no_grad()
    def _copy(self) -> torch.nn.Module:
        try:
            return copy.deepcopy(self._live.module, share_attributes(self._live.module))
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"{self._live.name} cannot be copied with copy.deepcopy: {error}") from error

    def _make_state_dict(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        state = self._state.copy()
        for name, owner in self._owners.items():
            if owner in arrays:
                state[name] = _view_like(state[name], torch.from_numpy(arrays[owner].copy()))
        return state

    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        self._trial.load_state_dict(self._make_state_dict(arrays))
        with evaluating(self._trial) as ready:
            return translate_module(ready, self._found, self._dynamo)

    def write(self, arrays: Arrays, path: Path) -> None:
        apart = {
            name: tensor.to("cpu", self._state[name].dtype, copy=True).contiguous()
            for name, tensor in self._make_state_dict(arrays).items()
        }
        path.write_bytes(safetensors.torch.save(apart, {"format": "pt"}))

    def spec(self, path: Path) -> Live:
        module = self._copy()
        module.load_state_dict(safetensors.torch.load_file(path), strict=True)
        return replace(self._live, module=module)
