"""What each framework must provide so that weights can be written back to it."""

import abc
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxcov.models.graph import Graph
from jaxcov.models.module import Params

Arrays = Mapping[str, np.ndarray]


def ending(path: Path) -> str:
    """Keras tells its formats apart by these."""
    return ".weights.h5" if path.name.lower().endswith(".weights.h5") else path.suffix.lower()


class Home(abc.ABC):
    """A model's source. Methods take those of its `arrays` that are to have other values, as float32."""

    arrays: Arrays  # all that might be weights, in the types and shapes in which they are stored
    kind: str  # of the file that is written, for messages
    suffixes: tuple[str, ...] = (".safetensors",)

    @abc.abstractmethod
    def imported(self, arrays: Arrays) -> tuple[Graph, Params]:
        """What the importer makes of it. The values may be NaN, so no output is checked."""

    @abc.abstractmethod
    def write(self, arrays: Arrays, path: Path) -> None:
        """Also writes the `companions`."""

    @abc.abstractmethod
    def spec(self, path: Path) -> object:
        """What `load_model` takes to read the written file."""

    def companions(self, path: Path) -> list[Path]:
        """Other files that belong to it."""
        return []
