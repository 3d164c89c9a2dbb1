"""Folders of files: flat, or with a subfolder for each class, and perhaps one for each split above that."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from jaxcov.data.dataset import Dataset
from jaxcov.data.images import is_image, read_images
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.errors import InputError

_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_SPLIT = re.compile(
    r"(?:.*[-_ .])?((train|test|t10k|val|dev)(?:ing|id|idation)?)(?:[-_ ]?(?:set|data|images))?"
)

Accepts = Callable[[str], bool]  # a file's name


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In order of name, without what is hidden or left behind by a system."""
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(kept, key=lambda entry: entry.name)


def walk(folder: Path, accepts: Accepts, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        return  # a link that leads back up
    for entry in entries(folder):
        if entry.is_dir():
            yield from walk(Path(entry.path), accepts, (*above, real))
        elif accepts(entry.name):
            yield entry.path


def holds_images(folder: Path) -> bool:
    return any(walk(folder, is_image))


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _role(name: str) -> str | None:
    match = _SPLIT.fullmatch(name.lower())
    return match and match[2].replace("t10k", "test")


def split_files(folder: Path, accepts: Accepts) -> dict[str, list[Path]]:
    """Files that are named for a split, as train.tsv and ptb.valid.txt.gz are."""
    found: dict[str, list[Path]] = {}
    for entry in entries(folder):
        stem = entry.name.lower().removesuffix(".gz").rpartition(".")[0]
        if entry.is_file() and accepts(entry.name) and (match := _SPLIT.fullmatch(stem)):
            found.setdefault(match[1], []).append(Path(entry.path))
    return found


def choose_split(folder: Path, names: Collection[str], split: str | None, training: bool) -> str:
    """The name that --split says, exactly or by its role, as `testing` for test."""
    roles = [_role(split)] if split else ["train"] if training else ["test", "val", "dev"]
    choices = [[name for name in names if name.lower() == (split or "").lower()]]
    choices += [[name for name in names if role and _role(name) == role] for role in roles]
    fitting = next(filter(None, choices), [] if split else list(names))
    if len(fitting) != 1:
        asked = f"has no split {split!r}" if split and not fitting else "holds several splits"
        raise InputError(f"{folder} {asked}; choose one of {', '.join(names)} with --split")
    return fitting[0]


def _splits(folder: Path, split: str | None, accepts: Accepts) -> list[str]:
    """Not every folder called train is a split: CIFAR-100 has such a class."""
    names = [name for name in _subfolders(folder) if any(walk(folder / name, accepts))]
    roles = set(map(_role, names))
    if None not in roles or ("train" in roles and roles & {"test", "val", "dev"}):
        return [name for name in names if _role(name) or name.lower() == (split or "").lower()]
    return [name for name in names if split and name.lower() == split.lower()]


def split_folder(
    folder: Path, options: DataOptions, training: bool, accepts: Accepts
) -> tuple[Path, str | None]:
    """The folder to read, and the split to record."""
    if not (splits := _splits(folder, options.split, accepts)):
        return folder, None
    split = choose_split(folder, splits, options.split, training)
    return folder / split, options.split or split


def read_image_folder(folder: Path, options: DataOptions, training: bool, hint: Hint) -> Dataset:
    return read_class_folders(
        folder, options, training, is_image, lambda paths: read_images(paths, options, hint)
    )


def read_class_folders(
    folder: Path, options: DataOptions, training: bool, accepts: Accepts, read: Callable[[list[str]], Dataset]
) -> Dataset:
    """Rows are the files in order of path. Labels are the names of their class folders, not yet numbered."""
    root, split = split_folder(folder, options, training, accepts)
    paths = list(walk(root, accepts))
    data = read(paths).noting(split=split)
    start = len(str(root / "_")) - 1
    labels = [path[start:].rpartition(os.sep)[0].partition(os.sep)[0] for path in paths]
    filled = set(labels) - {""}
    if not filled or options.ignore_labels or options.label_file:
        return data
    if "" in labels:
        raise InputError(
            f"{paths[labels.index('')]} lies beside the class folders, so it has no class; "
            "move it, or give --ignore_labels to read all files without labels"
        )
    if all(name.isdecimal() and len(name) < 10 for name in filled):
        return dataclasses.replace(data, y=np.array(labels, object))
    # A class that is empty or absent in this split still takes up its number.
    others = [set(_subfolders(folder / name)) for name in _splits(folder, options.split, accepts)]
    classes = set(_subfolders(root)).union(*(names for names in others if names & filled))
    if len(classes) == 1 and not options.class_names:
        return data  # a mere wrapper, such as images/
    return dataclasses.replace(
        data, y=np.array(labels, object), classes=tuple(sorted(classes)), classes_sorted=True
    )
