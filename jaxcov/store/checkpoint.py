"""All that a search holds at one moment, as one file that is replaced whole."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcov.core.files import reading
from jaxcov.data.readers.arrays import open_npz
from jaxcov.store.folder import CHECKPOINT, write_arrays

T = TypeVar("T")

_NOTES = "notes"


def write(folder: Path, trees: Mapping[str, Sequence[Any]], notes: dict[str, Any]) -> None:
    """Writes a checkpoint. Under each name are pytrees of one structure, whose leaves alone are stored."""
    arrays = {
        f"{name}.{index}.{place}": np.asarray(leaf)
        for name, some in trees.items()
        for index, tree in enumerate(some)
        for place, leaf in enumerate(jax.tree.leaves(tree))
    }
    counts = {name: len(some) for name, some in trees.items()}
    write_arrays(folder / CHECKPOINT, arrays | {_NOTES: np.array(json.dumps([counts, notes]))})


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(self._path, "a checkpoint"), open_npz(self._path) as archive:
            self._arrays = dict(archive)
            self._counts, self.notes = json.loads(self._arrays[_NOTES].item())

    def take(self, name: str, like: T) -> list[T]:
        """Returns the pytrees of that name, which have the structure of `like`, and lets go of them."""
        structure: Any = jax.tree.structure(like)
        with reading(self._path, "a checkpoint"):
            return [
                structure.unflatten(
                    [self._arrays.pop(f"{name}.{index}.{i}") for i in range(structure.num_leaves)]
                )
                for index in range(self._counts[name])
            ]
