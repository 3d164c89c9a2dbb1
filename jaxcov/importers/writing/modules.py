"""What a PyTorch or Flax module allows training to do to its imported weights."""

import dataclasses
from collections.abc import Callable

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.tying import WeightTying
from jaxcov.importers.live import Live
from jaxcov.importers.writing.origins import find_origins
from jaxcov.importers.writing.weight_store import WeightStore, fitted_to


def module_home(
    live: Live, graph: Graph, output: str | None, frozen: frozenset[str] | None = None
) -> WeightStore:
    """Returns the home of a module from which `graph` was imported. `frozen` is as for `TorchHome`."""
    if live.is_torch:
        from jaxcov.importers.torch.writing import TorchHome

        return TorchHome(live, graph, output, frozen)
    from jaxcov.importers.flax.writing import FlaxHome

    return FlaxHome(live, graph.source_shape, output)


def defer_restraint(live: Live) -> Callable[[Graph, str | None], WeightTying]:
    """Returns a function that gives the restraint of the module as it is now, whatever becomes of it later.

    Training may move only those weights that follow one of the module's trainable numbers along a line.
    """
    frozen = None
    if live.is_torch:
        from jaxcov.importers.torch.freezing import copy_layers, find_frozen

        frozen, live = find_frozen(live.module), dataclasses.replace(live, module=copy_layers(live.module))

    def find_restraint(graph: Graph, output: str | None) -> WeightTying:
        home = module_home(live, graph, output, frozen)
        if (params := fitted_to(graph, *home.imported({}))) is None:
            raise InputError(f"{live.name} has changed since it was loaded; load it again")
        return find_origins(home, graph, params).restraint()

    return find_restraint
