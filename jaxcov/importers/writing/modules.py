"""Finds which of the weights imported from a PyTorch or Flax module training may change."""

import dataclasses
from collections.abc import Callable

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.tying import WeightTying
from jaxcov.importers.live import Live
from jaxcov.importers.writing.origins import find_origins
from jaxcov.importers.writing.weight_store import WeightStore, rename_weights


def open_module_store(
    live: Live, graph: Graph, output: str | None, frozen: frozenset[str] | None = None
) -> WeightStore:
    """Returns the store of the module that `graph` was imported from. `frozen` is as for `TorchStore`."""
    if live.is_torch:
        from jaxcov.importers.torch.writing import TorchStore

        return TorchStore(live, graph, output, frozen)
    from jaxcov.importers.flax.writing import FlaxStore

    return FlaxStore(live, graph.source_sizes, output)


def defer_tying(live: Live) -> Callable[[Graph, str | None], WeightTying]:
    """Returns a function that gives the module's present weight tying, whatever becomes of the module later.

    Training may move only those weights that follow one of the module's trainable numbers along a line.
    """
    frozen = None
    if live.is_torch:
        from jaxcov.importers.torch.freezing import copy_layers, find_frozen

        frozen, live = find_frozen(live.module), dataclasses.replace(live, module=copy_layers(live.module))

    def find_tying(graph: Graph, output: str | None) -> WeightTying:
        store = open_module_store(live, graph, output, frozen)
        if (params := rename_weights(graph, *store.import_with({}))) is None:
            raise InputError(f"{live.name} has changed since it was loaded; load it again")
        return find_origins(store, graph, params).tying()

    return find_tying
