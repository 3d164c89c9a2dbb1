"""What each framework must provide so that weights can be written back to it."""

import abc
import types
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxcov.graph.graph import Graph
from jaxcov.graph.module import Params

Arrays = Mapping[str, np.ndarray]


def ending(path: Path) -> str:
    """Returns a path's suffix, counting `.weights.h5` as one, since Keras tells its formats apart by that."""
    return ".weights.h5" if path.name.lower().endswith(".weights.h5") else path.suffix.lower()


class WeightStore(abc.ABC):
    """The weights of a model as its source file or module holds them.

    Methods take new values, as float32, for those of its `arrays` that are to change.
    """

    arrays: Arrays  # all that might be weights, in the types and shapes in which they are stored
    pinned: Arrays = types.MappingProxyType({})  # for some of them, True at each number that must stay
    kind: str  # of the file that is written, for messages
    suffixes: tuple[str, ...] = (".safetensors",)  # none for a folder

    @abc.abstractmethod
    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        """Imports the source with these values. They may be NaN, so no output is checked."""

    @abc.abstractmethod
    def write(self, arrays: Arrays, path: Path) -> None:
        """Writes the source with these values to `path`, together with its `companions`."""

    @abc.abstractmethod
    def spec(self, path: Path) -> object:
        """Returns what `load_model` takes to read the written file."""

    def check_writable(self) -> None:  # noqa: B027
        """Refuses a source that can be trained but not written."""

    def companions(self, path: Path) -> list[Path]:
        """Returns the other files that belong with the one at `path`."""
        return []


def rename_weights(like: Graph, graph: Graph, params: Params) -> Params | None:
    """Returns the weights under the layer names of `like`, or None if the graphs differ in more than names.

    An exporter's names may vary from one export to the next.
    """
    if len(graph.nodes) != len(like.nodes):
        return None
    graph = graph.with_varied_input(like.varied)
    names: dict[Any, Any] = {
        ours.name: theirs.name for ours, theirs in zip(graph.nodes, like.nodes, strict=True)
    }
    nodes = (
        replace(
            node,
            inputs=tuple(names.get(name, name) for name in node.inputs),
            name=names[node.name],
            mask=names.get(node.mask),
            tied=names.get(node.tied),
        )
        for node in graph.nodes
    )
    return (
        {names[layer]: params[layer] for layer in graph.weights} if graph.with_nodes(nodes) == like else None
    )
