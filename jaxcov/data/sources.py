"""Picks the reader for a file, a folder or a name."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxcov.data.arrays import map_npy, read_npy, read_npz
from jaxcov.data.dataset import Dataset
from jaxcov.data.drebin import holds_apps, is_drebin, read_drebin
from jaxcov.data.folders import entries, holds_images, read_image_folder
from jaxcov.data.idx import idx_splits, is_idx, read_idx, read_idx_array, read_idx_folder
from jaxcov.data.images import is_image, read_images
from jaxcov.data.named import NAMED
from jaxcov.data.settings import DataOptions, Hint, usual_split
from jaxcov.data.tables import is_table, read_csv
from jaxcov.data.text import read_lines, some
from jaxcov.errors import InputError, choose
from jaxcov.files import as_path, reading

_BY_NAME = "named:"


def _read_folder(folder: Path, options: DataOptions, training: bool, hint: Hint) -> Dataset:
    if is_drebin(folder):
        return read_drebin(folder)
    if idx_splits(folder):
        return read_idx_folder(folder, options, training)
    if holds_images(folder):
        return read_image_folder(folder, options, training, hint)
    if holds_apps(folder):
        return read_drebin(folder)
    names = [entry.name for entry in entries(folder)]
    told = f"it holds {some(names)}" if names else "it is empty"
    raise InputError(f"{folder} has no images, IDX files or lists of family::item features; {told}")


def _read_file(path: Path, options: DataOptions, training: bool, hint: Hint) -> Dataset:
    if not path.is_file():
        raise InputError(f"{path} is not a plain file; save its data as one")
    if path.suffix.lower() == ".npz":
        return read_npz(path, options, training)
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    if is_table(path):
        return read_csv(path, options, hint)
    if is_idx(path):
        return read_idx(path, options)
    if is_image(path.name):
        return read_images([str(path)], options, hint)
    raise InputError(
        f"cannot read data from {path}; give an .npz, .npy, .csv, .tsv or IDX file, "
        "or a folder of images or of feature lists"
    )


def read_source(spec: str, options: DataOptions, training: bool, hint: Hint) -> Dataset:
    """A file or folder goes before a named set, unless that is written as named:mnist."""
    path, name = as_path(spec).absolute(), spec.lower().removeprefix(_BY_NAME)
    if spec.lower().startswith(_BY_NAME) or (name in NAMED and not path.exists()):
        source, data = spec.lower(), choose("data set", name, NAMED)(options.split or usual_split(training))
    elif not spec or not path.exists():
        raise InputError(f"{spec}: no such file or folder, nor a named data set ({', '.join(NAMED)})")
    else:
        read = _read_folder if path.is_dir() else _read_file
        source, data = str(path), read(path, options, training, hint)
    if isinstance(data.x, np.ndarray):
        data.x.flags.writeable = False  # a run records the source, so the inputs must stay what it holds
    return dataclasses.replace(data, source=source)


def read_labels(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return np.array(map_npy(path))
    if is_idx(path):
        return np.array(read_idx_array(path))
    with reading(path, "a list of labels"):
        if not (labels := list(read_lines(path).values())):
            raise InputError("it lists no label")
        return np.array(labels, object)
