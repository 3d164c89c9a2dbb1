"""The contents of a Keras `.h5` file: its weights, and its architecture if it has one."""

from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from jaxcov.errors import InputError
from jaxcov.files import reading
from jaxcov.models.graph import MAX_WEIGHTS, Graph
from jaxcov.models.module import Params
from jaxcov.models.ops import Conv


class KerasFile(NamedTuple):
    architecture: str | None  # JSON
    layers: dict[str, list[Any]]  # those with weights, in the file's order
    backend: str

    def params(self, graph: Graph) -> Params:
        """The weights under the graph's names: matched by name or else, for a plain chain, by order."""
        if self.backend == "theano" and any(isinstance(node.op, Conv) for node in graph.nodes):
            raise InputError("it was saved from Theano, whose kernels are flipped; convert it to TensorFlow")
        needed, layers = graph.weights, self.layers
        if len(layers) != len(needed):
            raise InputError(
                f"it has weights for {len(layers)} layers ({', '.join(layers)}), "
                f"but the architecture has {len(needed)} ({', '.join(needed)})"
            )
        if missing := [name for name in needed if name not in layers]:
            if any(len(node.inputs) > 1 for node in graph.nodes):
                raise InputError(f"it has no weights for layer {missing[0]!r}")
            layers = dict(zip(needed, layers.values(), strict=True))
        for name, weights in needed.items():
            if len(layers[name]) != len(weights):
                raise InputError(f"layer {name!r} needs {', '.join(weights)}, got {len(layers[name])} arrays")
        return {name: dict(zip(weights, layers[name], strict=True)) for name, weights in needed.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _refuse_unsafe(file: h5py.File) -> None:
    """HDF5 can point into other files, and can declare arrays far larger than itself."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    if outward := [name for name, link in links.items() if not isinstance(link, h5py.HardLink)]:
        raise InputError(f"{outward[0]!r} is a link, which a model file may not hold")
    arrays = [item for item in map(file.get, links) if isinstance(item, h5py.Dataset)]
    if outward := [array.name for array in arrays if array.external or array.is_virtual]:
        raise InputError(f"{outward[0]!r} is stored in another file, which is not allowed")
    if sum(array.size or 0 for array in arrays) > MAX_WEIGHTS:
        raise InputError(f"it holds more than {MAX_WEIGHTS:,} numbers")


def read_keras(path: Path) -> KerasFile:
    with reading(path, "a Keras HDF5 file"), h5py.File(path, "r", locking=False) as file:
        _refuse_unsafe(file)
        root = file.get("model_weights", file)
        if "layer_names" not in root.attrs:
            raise InputError(
                "it has no list of layers; in Keras 3, save the model with model.save('NAME.h5')"
            )
        layers = {
            name: [root[name][_text(key)][()].astype(np.float32) for key in keys]
            for name in map(_text, root.attrs["layer_names"])
            if len(keys := root[name].attrs["weight_names"])
        }
        architecture = _text(file.attrs["model_config"]) if "model_config" in file.attrs else None
        return KerasFile(architecture, layers, _text(root.attrs.get("backend", "")))
