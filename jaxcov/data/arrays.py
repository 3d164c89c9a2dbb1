"""NumPy's `.npz` and `.npy` files."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.errors import InputError
from jaxcov.files import as_path, reading

MAX_BYTES = 2**34  # of one unpacked array; an .npy file is mapped, not read, and has no limit


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Unlike `np.load`, which would take a damaged archive for a pickle and say so."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if archive.zip and any(member.file_size > MAX_BYTES for member in archive.zip.infolist()):
            raise InputError(f"an array unpacks to more than {MAX_BYTES >> 30} GiB; save it as an .npy file")
        yield archive


def usual_split(training: bool) -> str:
    return "train" if training else "test"


def _choose_split(keys: list[str], options: DataOptions, preferred: str) -> str | None:
    stem = options.x_key or "x"
    splits = [key.removeprefix(f"{stem.lower()}_") for key in keys if key.startswith(f"{stem.lower()}_")]
    if options.split is not None and options.split.lower() not in splits:
        raise InputError(f"it has no array {stem}_{options.split} for --split; it holds {', '.join(keys)}")
    if options.split is not None or stem.lower() in keys:
        return options.split
    if preferred in splits or len(splits) == 1:
        return preferred if preferred in splits else splits[0]
    advice = "choose one with --split" if splits else "name the inputs with --x_key"
    raise InputError(f"it has no array {stem} or {stem}_{preferred}; it holds {', '.join(keys)}; {advice}")


def read_npz(path: Path, options: DataOptions, training: bool) -> Dataset:
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        spelt = {key.lower(): key for key in archive}  # X_train is as common as x_train
        if len(spelt) < len(archive):
            raise InputError(f"its arrays' names differ in letter case alone: {', '.join(archive)}")
        split = _choose_split(list(spelt), options, usual_split(training))
        suffix = f"_{split}" if split else ""
        x_key, y_key = f"{options.x_key or 'x'}{suffix}".lower(), f"{options.y_key or 'y'}{suffix}".lower()
        if options.y_key and y_key not in spelt and (y_key := options.y_key.lower()) not in spelt:
            raise InputError(f"it has no array {options.y_key} for --y_key; it holds {', '.join(archive)}")
        x = archive[spelt[x_key]]
        if training and y_key not in spelt and not options.x_key:
            # One number for each input, in the only such array, can be nothing but the target.
            others = {key: archive[name] for key, name in spelt.items() if key != x_key}
            targets = [key for key, a in others.items() if a.dtype.kind == "f" and a.shape == x.shape[:1]]
            if len(targets) == 1:
                y_key, options = targets[0], dataclasses.replace(options, y_key=targets[0])
        y = archive[spelt[y_key]] if y_key in spelt else None
        return Dataset(x, y, options=dataclasses.replace(options, split=split, rows=None))


def read_npy(path: Path) -> Dataset:
    with reading(path, "an .npy array"):
        return Dataset(np.lib.format.open_memmap(path, mode="r"))


def read_vector(spec: str) -> np.ndarray:
    """The array that FILE.npz:KEY names."""
    file, _, key = spec.rpartition(":")
    path = as_path(file)
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        if key not in archive:
            raise InputError(f"it has no array {key!r}; it holds {', '.join(archive)}")
        return archive[key]
