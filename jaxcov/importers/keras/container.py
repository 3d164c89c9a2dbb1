"""Reads a Keras file, HDF5 or zip: its arrays, and its architecture if it has one."""

import io
import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.graph.graph import MAX_WEIGHTS

Arrays = dict[str, np.ndarray]  # under their names in the file, in the order in which Keras lists them

ZIPPED_WEIGHTS = "model.weights.h5"
MAX_JSON = 2**26
MAX_SWELLING = 100  # how many times its own size a file may unpack to, beyond `MAX_JSON` bytes
_NOT_WEIGHTS = re.compile(r"(^|/)(StateVar|seed_generator)")  # states of random generators
# The parts of one layer, in the order of its weights.
_PARTS = ("forward_layer", "backward_layer", "query_dense", "key_dense", "value_dense", "output_dense")


class KerasFile(NamedTuple):
    layers: dict[str, Arrays]  # those with weights
    paths: dict[tuple[str, str], str]  # of each layer's each array, within the HDF5 file
    # None if `layers` goes by name, as in `.h5` files. In the newer layout it goes by class and count, as
    # in dense_1, and these are the names, where the file has them.
    names: dict[str, str] | None = None
    architecture: str | None = None  # JSON
    version: str | None = None
    backend: str | None = None
    training: str | None = None  # JSON of the arguments of `compile`, in an `.h5` file


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _refuse_swelling(unpacked: int, size: int) -> None:
    if unpacked > MAX_JSON + MAX_SWELLING * size:
        raise InputError(f"it unpacks to {unpacked:,} bytes, more than {MAX_SWELLING} times its size")


def _list_datasets(file: h5py.File, size: int) -> dict[str, h5py.Dataset]:
    """Returns a file's datasets. Refuses links to other files, and arrays far larger than the file itself."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    if outward := [name for name, link in links.items() if not isinstance(link, h5py.HardLink)]:
        raise InputError(f"{outward[0]!r} is a link, which a model file may not hold")
    arrays = {name: item for name in links if isinstance(item := file[name], h5py.Dataset)}
    if outward := [name for name, array in arrays.items() if array.external or array.is_virtual]:
        raise InputError(f"{outward[0]!r} is stored in another file, which is not allowed")
    if sum(array.size or 0 for array in arrays.values()) > MAX_WEIGHTS:
        raise InputError(f"it holds more than {MAX_WEIGHTS:,} numbers")
    _refuse_swelling(sum((array.size or 0) * array.dtype.itemsize for array in arrays.values()), size)
    return arrays


def _read_numbers(array: h5py.Dataset) -> np.ndarray:
    # Other types, such as a vocabulary's, belong to layers that are then refused by name.
    return np.asarray(array[()], np.float32) if array.dtype.kind in "fiub" else np.zeros(0, np.float32)


def _read_names(group: h5py.Group, key: str) -> list[str]:
    """Reads a list of names, which Keras splits over KEY0, KEY1 and so on if one attribute is too small."""
    chunks = itertools.takewhile(group.attrs.__contains__, (f"{key}{n}" for n in itertools.count()))
    keys = [key] if key in group.attrs else chunks
    return list(dict.fromkeys(_text(name) for each in keys for name in group.attrs[each]))


def _gather(datasets: dict[tuple[str, str], h5py.Dataset]) -> KerasFile:
    layers: dict[str, Arrays] = {}
    for (layer, key), array in datasets.items():
        layers.setdefault(layer, {})[key] = _read_numbers(array)
    return KerasFile(layers, {place: array.name for place, array in datasets.items()})


def _read_by_name(root: h5py.Group) -> KerasFile:
    return _gather(
        {
            (name, key): root[name][key]
            for name in _read_names(root, "layer_names")
            for key in _read_names(root[name], "weight_names")
            if not _NOT_WEIGHTS.search(key)
        }
    )


def _sort_key(path: str) -> list[tuple[int, str, int]]:
    """Returns a key that sorts dense_2 before dense_10, and a layer's parts as Keras lists them."""
    parts = (re.findall(r"^(.*?)_?(\d*)$", part)[0] for part in path.split("/"))
    return [(_PARTS.index(stem) if stem in _PARTS else -1, stem, int(n or 0)) for stem, n in parts]


def _normalise_path(path: str) -> str:
    """Normalises a path from TF-Keras, which keeps private underscores and on Windows uses backslashes."""
    path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
    return path.replace("/_", "/")


def _read_by_class(datasets: dict[str, h5py.Dataset]) -> KerasFile:
    found, names = {}, {}
    paths = {_normalise_path(path): array for path, array in datasets.items()}
    for path in sorted(paths, key=_sort_key):
        if path.startswith("layers/") and not _NOT_WEIGHTS.search(path):
            _, layer, key = path.split("/", 2)
            found[layer, key] = paths[path]
            if key == "vars/0" and "name" in (attributes := paths[path].parent.attrs):
                names[layer] = _text(attributes["name"])
    return _gather(found)._replace(names=names)


def _read_hdf5(source: Path | io.BytesIO, size: int) -> KerasFile:
    with h5py.File(source, "r", locking=False) as file:
        datasets, root = _list_datasets(file, size), file.get("model_weights", file)
        if "layer_names" in root.attrs or "layer_names0" in root.attrs:
            architecture, training = map(file.attrs.get, ("model_config", "training_config"))
            attributes = (architecture, *map(root.attrs.get, ("keras_version", "backend")), training)
            return KerasFile(*_read_by_name(root)[:3], *(text and _text(text) for text in attributes))
        if not any(_normalise_path(key).startswith(("layers", "vars")) for key in file):
            raise InputError("it holds no Keras layers")
        return _read_by_class(datasets)


def _read_zip(path: Path) -> KerasFile:
    with zipfile.ZipFile(path) as archive:
        size = path.stat().st_size
        _refuse_swelling(sum(member.file_size for member in archive.infolist()), size)

        def member(name: str, limit: int) -> bytes:
            if name not in archive.namelist():
                raise InputError(f"it holds no {name}")
            if (stated := archive.getinfo(name).file_size) > limit:
                raise InputError(f"its {name} is larger than {limit:,} bytes")
            with archive.open(name) as stream:
                return stream.read(stated)  # unlike `read()`, this never inflates more than is stated

        return _read_hdf5(io.BytesIO(member(ZIPPED_WEIGHTS, 8 * MAX_WEIGHTS)), size)._replace(
            architecture=member("config.json", MAX_JSON).decode(),
            version=json.loads(member("metadata.json", MAX_JSON))["keras_version"],
        )


def is_zip(path: Path) -> bool:
    """Tells by its contents whether a file is a zip. Before TensorFlow 2.13 a `.keras` file is HDF5."""
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def read_keras(path: Path) -> KerasFile:
    with reading(path, "a Keras file"):
        return _read_zip(path) if is_zip(path) else _read_hdf5(path, path.stat().st_size)
