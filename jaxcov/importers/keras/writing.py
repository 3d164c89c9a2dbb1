"""Writes a copy of a Keras file in which only the numbers of some arrays differ."""

import io
import zipfile
from pathlib import Path

import h5py

from jaxcov.core.files import as_path
from jaxcov.graph.graph import Graph
from jaxcov.graph.model_builder import Sizes
from jaxcov.graph.module import Params
from jaxcov.graph.zoo.feedforward import ZOO
from jaxcov.importers.keras.container import ZIPPED_WEIGHTS, is_zip, read_keras
from jaxcov.importers.keras.reading import open_keras
from jaxcov.importers.writing.weight_store import Arrays, WeightStore, ending


class KerasStore(WeightStore):
    kind = "a Keras file"

    def __init__(self, path: Path, architecture: str | None, shape: Sizes, output: str | None) -> None:
        self._path, self._architecture, self._shape, self._output = path, architecture, shape, output
        self.suffixes = (".h5", ".hdf5") if ending(path) in (".h5", ".hdf5") else (ending(path),)
        self._file, self._zipped, self._bytes = read_keras(path), is_zip(path), path.read_bytes()
        with h5py.File(self._hdf5(), "r") as file:
            stored = (file[each] for each in self._file.paths.values())
            self.arrays = {array.name: array[()] for array in stored if array.dtype.kind == "f"}

    def _hdf5(self) -> io.BytesIO:
        whole = io.BytesIO(self._bytes)
        return io.BytesIO(zipfile.ZipFile(whole).read(ZIPPED_WEIGHTS)) if self._zipped else whole

    def import_with(self, arrays: Arrays) -> tuple[Graph, Params]:
        file, named = self._file, self._architecture
        layers = {
            layer: {key: arrays.get(file.paths[layer, key], array) for key, array in own.items()}
            for layer, own in file.layers.items()
        }
        architecture = ZOO.get(named) or as_path(named) if named else None
        builder = open_keras(self._path, architecture, file._replace(layers=layers))
        return builder.select_output(self._output).build(self._shape)

    def write(self, arrays: Arrays, path: Path) -> None:
        with h5py.File(weights := self._hdf5(), "r+") as file:
            for name, array in arrays.items():
                file[name][...] = array
        if not self._zipped:
            path.write_bytes(weights.getvalue())
            return
        with zipfile.ZipFile(io.BytesIO(self._bytes)) as old, zipfile.ZipFile(path, "w") as new:
            for each in old.infolist():
                new.writestr(each, weights.getvalue() if each.filename == ZIPPED_WEIGHTS else old.read(each))

    def spec(self, path: Path) -> str:
        return f"{self._architecture}@{path}" if self._architecture else str(path)
