"""NumPy's `.npz` and `.npy` files."""

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxcov.data.corpus import Texts
from jaxcov.data.dataset import Dataset
from jaxcov.data.mapped import SMALL_BYTES, check_unpacked_size, unpacked
from jaxcov.data.settings import DataOptions, usual_split
from jaxcov.data.vocabularies import as_array, from_array
from jaxcov.errors import InputError
from jaxcov.files import as_path, reading

_HEADERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_SOUND_KEYS, _LABEL_KEYS = ("waveforms", "waveform", "audio"), ("labels", "transcripts")
_VOCABULARIES = ("vocabulary", "output_vocabulary")


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """Unlike `np.load`, which would take a damaged archive for a pickle and say so."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        for member in archive.zip.infolist() if archive.zip else ():
            if member.compress_type != zipfile.ZIP_STORED:
                check_unpacked_size(member.file_size)
        yield archive


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An .npy stream's shape, whether it is in Fortran's order, and its type."""
    shape, fortran, dtype = _HEADERS[np.lib.format.read_magic(file)](file)
    if dtype.hasobject:
        raise InputError(
            "Object arrays cannot be loaded, since they are pickles; save rows of one length and type"
        )
    return shape, fortran, dtype


def _member(path: Path, archive: Any, name: str) -> np.ndarray:
    """A large array is mapped where it lies in the archive or, if compressed, once it is unpacked."""
    member = archive.zip.getinfo(f"{name}.npy")
    with archive.zip.open(member) as file:
        shape, fortran, dtype = _header(file)
        if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{name} has not the size of its shape, {shape}")
        if member.file_size <= SMALL_BYTES:
            return archive[name]
        if member.compress_type == zipfile.ZIP_STORED:
            # A member's data follows a header of 30 bytes, which ends in the lengths of two more fields.
            fields = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
            start = member.header_offset + 30 + int(fields.sum()) + file.tell()
            values: np.ndarray = np.memmap(path, dtype, "r", start, math.prod(shape))
        else:
            values = unpacked(file, dtype)
    return values.reshape(shape, order="F" if fortran else "C")


def _is_float_column(archive: Any, name: str, rows: int) -> bool:
    with contextlib.suppress(InputError, KeyError), archive.zip.open(f"{name}.npy") as file:
        shape, _, dtype = _header(file)
        return dtype.kind == "f" and shape == (rows,)
    return False


def _class_names(archive: Mapping[str, np.ndarray]) -> tuple[str, ...] | None:
    with contextlib.suppress(KeyError, ValueError):  # absent or pickled, and the data can do without them
        names = archive["class_names"]
        return tuple(names.tolist()) if names.dtype.kind == "U" and names.ndim == 1 else None
    return None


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


def _with_sound_keys(keys: Collection[str], options: DataOptions) -> DataOptions:
    def usual(given: str | None, own: str, others: Sequence[str]) -> str | None:
        stems = {key.partition("_")[0] for key in keys}
        return given or (None if own in stems else next((key for key in others if key in stems), None))

    x_key = usual(options.x_key, "x", _SOUND_KEYS)
    y_key = usual(options.y_key, "y", _LABEL_KEYS) if x_key in _SOUND_KEYS else options.y_key
    return dataclasses.replace(options, x_key=x_key, y_key=y_key)


def _stated(archive: Mapping[str, np.ndarray], spelt: Mapping[str, str]) -> dict[str, Any]:
    """What an archive says of its tokens or its sound."""
    stated: dict[str, Any] = {}
    for name in filter(spelt.__contains__, _VOCABULARIES):
        if (tokens := archive[spelt[name]]).dtype.kind == "U":
            stated[name] = from_array(tokens)
    if key := spelt.get("sample_rate") or spelt.get("sampling_rate"):
        rates = np.unique(archive[key])
        if len(rates) != 1 or rates.dtype.kind not in "uif" or not 1 <= rates[0] <= 2**20 or rates[0] % 1:
            raise InputError(f"its {key} must be one whole number from 1 to {2**20:,}, got {rates[:4]}")
        stated["sample_rate"] = int(rates[0])
    return stated


def as_arrays(data: Dataset, rows: Any = slice(None)) -> dict[str, np.ndarray]:
    """What `read_npz` reads as these rows of the data."""
    arrays = {
        "x": data.take(rows),
        "y": None if data.y is None else data.y[rows],
        "sample_rate": data.sample_rate,
    }
    arrays |= {name: as_array(known) for name in _VOCABULARIES if (known := getattr(data, name))}
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def read_npz(path: Path, options: DataOptions, training: bool) -> Dataset | Texts:
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        spelt = {key.lower(): key for key in archive}  # X_train is as common as x_train
        if len(spelt) < len(archive):
            raise InputError(f"its arrays' names differ in letter case alone: {', '.join(archive)}")
        options = _with_sound_keys(spelt, options)
        split = _choose_split(list(spelt), options, usual_split(training))
        suffix = f"_{split}" if split else ""
        x_key, y_key = f"{options.x_key or 'x'}{suffix}".lower(), f"{options.y_key or 'y'}{suffix}".lower()
        if options.y_key and y_key not in spelt and (y_key := options.y_key.lower()) not in spelt:
            raise InputError(f"it has no array {options.y_key} for --y_key; it holds {', '.join(archive)}")
        x = _member(path, archive, spelt[x_key])
        if training and y_key not in spelt and not options.x_key and x.ndim:
            # One number for each input, in the only such array, can be nothing but the target.
            targets = [key for key, name in spelt.items() if _is_float_column(archive, name, len(x))]
            if len(targets) == 1:
                y_key, options = targets[0], dataclasses.replace(options, y_key=targets[0])
        y = _member(path, archive, spelt[y_key]) if y_key in spelt and not options.ignore_labels else None
        used = DataOptions(split=split, x_key=options.x_key, y_key=options.y_key)
        if x.dtype.kind == "U" and x.ndim == 1 and len(x):
            return Texts([text.strip() for text in x.tolist()], y, used)
        return Dataset(x, y, options=used, classes=_class_names(archive), **_stated(archive, spelt))


def map_npy(path: Path) -> np.ndarray:
    with reading(path, "an .npy array"), path.open("rb") as file:
        _header(file)
        return np.lib.format.open_memmap(path, mode="r")


def read_npy(path: Path) -> Dataset:
    x = map_npy(path)
    with reading(path, "an .npy array"):
        return Dataset(x)


def read_vector(spec: str) -> np.ndarray:
    """The array that FILE.npz:KEY names."""
    file, _, key = spec.rpartition(":")
    path = as_path(file)
    with reading(path, "an .npz archive"), open_npz(path) as archive:
        if key not in archive:
            raise InputError(f"it has no array {key!r}; it holds {', '.join(archive)}")
        return archive[key]
