"""The IDX files of MNIST and its kin: two zero bytes, a type, a rank, the sizes, then big-endian values."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.mapped import check_unpacked_size, gather_bytes, pieces, unpack
from jaxcov.data.readers.folders import choose_split, entries
from jaxcov.data.readers.text import is_packed, open_bytes
from jaxcov.data.settings import DataOptions

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ENDING = re.compile(r"([-._]idx\d*([-._](u?byte|short|int|float|double))?|[-._]ubyte)(\.gz)?$")
_IMAGES = re.compile(r"[-._]?images?$")
_PLACES = (".", "raw", "MNIST/raw")  # the last two are torchvision's


def _stem(name: str) -> str | None:
    match = _ENDING.search(name.lower())
    return match and name.lower()[: match.start()]


def is_idx(path: Path) -> bool:
    return _stem(path.name) is not None


def _files(folder: Path) -> dict[str, Path]:
    """Lists a folder's IDX files by stem, such as t10k-images. Of two copies the unpacked one counts."""
    paths = [Path(entry.path) for entry in entries(folder) if entry.is_file()]
    return {stem: path for path in sorted(paths, key=is_packed, reverse=True) if (stem := _stem(path.name))}


def read_idx_array(path: Path) -> np.ndarray:
    with reading(path, "an IDX file", struct.error), open_bytes(path) as file:
        zeros, code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _TYPES or not rank:
            raise InputError("it does not begin as an IDX file does; if it is packed, end its name in .gz")
        shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_TYPES[code])
        size = math.prod(shape) * dtype.itemsize
        if is_packed(path):
            check_unpacked_size(size)
        content = unpack(file, np.uint8) if is_packed(path) else np.memmap(path, mode="r")[file.tell() :]
        if len(content) != size:
            raise InputError(
                f"its header promises shape {shape}, or {size:,} bytes, but {len(content):,} follow; "
                "is it cut short or damaged?"
            )
        x, native = content.view(dtype).reshape(shape), dtype.newbyteorder("=")
        if dtype != native and size:
            x = gather_bytes((piece.astype(native) for piece in pieces(x)), native).reshape(shape)
        return x


def read_idx(path: Path, options: DataOptions) -> Dataset:
    """Reads images, with the labels of the file beside them that has `labels` for `images` in its name."""
    x, stem = read_idx_array(path), _stem(path.name) or ""
    if x.ndim == 1:
        raise InputError(f"{path} holds labels; give the file of images, and its labels are found beside it")
    wanted = re.sub("image(?!.*image)", "label", stem)
    apart = wanted == stem or options.label_file or options.ignore_labels
    labels = None if apart else _files(path.parent).get(wanted)
    y = None if labels is None else np.array(read_idx_array(labels))
    with reading(path, "an IDX file"):
        if y is not None and len(y) != len(x):
            raise InputError(f"it holds {len(x):,} images, but {labels} holds {len(y):,} labels")
        return Dataset(x, y)


def idx_splits(folder: Path) -> dict[str, Path]:
    """Returns a folder's files of images, by split."""
    for place in filter(Path.is_dir, (folder / name for name in _PLACES)):
        files = sorted(_files(place).items())
        if found := {_IMAGES.sub("", stem) or stem: path for stem, path in files if _IMAGES.search(stem)}:
            return found
    return {}


def read_idx_folder(folder: Path, options: DataOptions, training: bool) -> Dataset:
    files = idx_splits(folder)
    split = choose_split(folder, files, options.split, training)
    return read_idx(files[split], options).noting(split=options.split or split.replace("t10k", "test"))
