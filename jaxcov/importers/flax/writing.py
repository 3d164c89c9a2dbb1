"""Writes a Flax module's variables as safetensors, each under its path joined by slashes."""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jaxcov.core.errors import InputError
from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import Sizes
from jaxcov.graph.module import Params
from jaxcov.importers.flax.importing import Importer, Pure
from jaxcov.importers.live import Live
from jaxcov.importers.writing.weight_store import Arrays, WeightStore


class FlaxStore(WeightStore):
    kind = "Flax variables"

    def __init__(self, live: Live, shape: Sizes, output: str | None) -> None:
        self._live, self._shape, self._importer = live, shape, Importer(live.module, guessing=False)
        self._output = output
        variables = self._importer.module.variables
        self._all = {each.name: np.asarray(each.value) for each in variables}
        if len(self._all) < len(variables):
            raise InputError(f"two variables of {live.name} have one name once their paths are joined by /")
        self.arrays = {
            each.name: self._all[each.name]
            for each in variables
            if each.learnt and jnp.issubdtype(self._all[each.name].dtype, jnp.floating)
        }

    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        values = list(map(arrays.get, self._all, self._importer.values))
        return self._importer.build(self._shape, values, self._output)

    def write(self, arrays: Arrays, path: Path) -> None:
        tensors = {name: np.asarray(arrays.get(name, old), old.dtype, "C") for name, old in self._all.items()}
        path.write_bytes(safetensors.numpy.save(tensors, {"format": "flax"}))

    def spec(self, path: Path) -> Live:
        tensors, old = safetensors.numpy.load_file(path), self._importer.module
        new: Pure = old._replace(
            variables=[each._replace(value=tensors[each.name]) for each in old.variables]
        )
        return replace(self._live, module=new)
