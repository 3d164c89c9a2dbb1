"""Folders of files: flat, or with a subfolder for each class, and perhaps one for each split above that."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.images import holds_image, is_image, read_images
from jaxcov.data.settings import DataOptions, listed

_LITTER = ("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")
_SPLIT = re.compile(
    r"(?:.*[-_ .])?((train|test|t10k|val|dev)(?:ing|id|idation)?)(?:[-_ ]?(?:set|data|images))?"
)
_LABEL_TABLE = re.compile(
    r"(?i)(.*(labels?|annotations?|targets?|ground_?truth).*|metadata|train|test|val|valid)\.(csv|tsv|jsonl)"
    r"|labels?\.(txt|npy)"
)
_IMAGES = re.compile(r"(?i)images?|imgs?|JPEGImages")
_MASKS = re.compile(r"(?i)masks?|labels?|annotations?|SegmentationClass")
_YOLO_LABELS = re.compile("labels")
_COCO = re.compile(r"(?i).*\.coco\.json")
_NOT_MEDIA = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".npy")  # too common to be opened one by one

Accepts = Callable[[str], bool]  # a file's name


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder in order of name, without what is hidden or left behind by a system."""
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


def of_types(accepts: Accepts, options: DataOptions) -> Accepts:
    """Returns `accepts`, narrowed to the suffixes of --file_types if that is given."""
    if options.file_types is None:
        return accepts
    suffixes = tuple(f".{suffix}" for suffix in listed(options.file_types))
    return lambda name: accepts(name) and name.lower().endswith(suffixes)


def media_files(
    folder: Path, accepts: Accepts, holds: Callable[[str], bool], options: DataOptions
) -> list[str]:
    """Returns the paths of a folder's images or sounds. `holds` knows one that lacks its suffix."""
    if options.file_types:
        return list(walk(folder, of_types(accepts, options)))
    paths = walk(folder, lambda name: not name.lower().endswith(_NOT_MEDIA))
    return [path for path in paths if accepts(path) or (Path(path).is_file() and holds(path))]


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _role(name: str) -> str | None:
    match = _SPLIT.fullmatch(name.lower())
    return match and match[2].replace("t10k", "test")


def split_files(folder: Path, accepts: Accepts) -> dict[str, list[Path]]:
    """Returns files that are named for a split, as train.tsv and ptb.valid.txt.gz are."""
    found: dict[str, list[Path]] = {}
    for entry in entries(folder):
        stem = entry.name.lower().removesuffix(".gz").rpartition(".")[0]
        if entry.is_file() and accepts(entry.name) and (match := _SPLIT.fullmatch(stem)):
            found.setdefault(match[1], []).append(Path(entry.path))
    return found


def choose_split(
    folder: Path | str, names: Collection[str], split: str | None, training: bool, part: str = "split"
) -> str:
    """Returns the name that --split says, exactly or by its role, as `testing` for test."""
    roles = [_role(split)] if split else ["train"] if training else ["test", "val", "dev"]
    choices = [[name for name in names if name.lower() == (split or "").lower()]]
    choices += [[name for name in names if role and _role(name) == role] for role in roles]
    fitting = next(filter(None, choices), [] if split else list(names))
    if len(fitting) != 1:
        asked = f"has no {part} {split!r}" if split and not fitting else f"holds several {part}s"
        raise InputError(f"{folder} {asked}; choose one of {', '.join(names)} with --split")
    return fitting[0]


def _splits(folder: Path, split: str | None, accepts: Accepts) -> list[str]:
    """Returns the subfolders that are splits. Not every `train` is one: CIFAR-100 has such a class."""
    names = [name for name in _subfolders(folder) if any(walk(folder / name, accepts))]
    roles = set(map(_role, names))
    if None not in roles or ("train" in roles and roles & {"test", "val", "dev"}):
        return [name for name in names if _role(name) or name.lower() == (split or "").lower()]
    return [name for name in names if split and name.lower() == split.lower()]


def split_folder(
    folder: Path, options: DataOptions, training: bool, accepts: Accepts
) -> tuple[Path, str | None]:
    """Returns the folder to read, and the split to record."""
    if not (splits := _splits(folder, options.split, of_types(accepts, options))):
        return folder, None
    split = choose_split(folder, splits, options.split, training)
    return folder / split, options.split or split


def is_yolo_file(name: str) -> bool:
    return name.lower().endswith(".txt")


def _part_masks(root: Path) -> tuple[Path, Path | None]:
    """Returns the folders of the images and of their masks or boxes, if `root` has one named for each."""

    def find(names: re.Pattern[str], accepts: Accepts) -> list[Path]:
        return [
            root / own for own in _subfolders(root) if names.fullmatch(own) and any(walk(root / own, accepts))
        ]

    images, masks = find(_IMAGES, is_image), find(_MASKS, is_image) or find(_YOLO_LABELS, is_yolo_file)
    return (images[0], masks[0]) if len(images) == len(masks) == 1 else (root, None)


def read_image_folder(folder: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset:
    root, split = split_folder(folder, options, training, is_image)
    root, labels = _part_masks(root)
    if labels and not split:  # as in images/val and masks/val
        root, split = split_folder(root, options, training, is_image)
        labels = labels / root.name if split and (labels / root.name).is_dir() else labels
    paths = media_files(root, is_image, holds_image, options)
    data = read_images(paths, options, wanted.shape).noting(split=split)
    if labels := labels or next((Path(e.path) for e in entries(root) if _COCO.fullmatch(e.name)), None):
        is_wanted = wanted.seeks_labels and not (options.ignore_labels or options.label_file)
        return data.noting(label_file=labels) if is_wanted else data
    return with_folder_labels(data, folder, root, is_image, options, wanted)


def _check_no_labels_elsewhere(folder: Path, root: Path, paths: Sequence[str]) -> None:
    """Asks about a table of labels beside unlabelled files, or class folders further down."""
    for place in dict.fromkeys((root, folder)):
        if tables := [entry.path for entry in entries(place) if _LABEL_TABLE.fullmatch(entry.name)]:
            raise InputError(
                f"{tables[0]} may hold labels, but only class folders are read as such; give the labels in "
                "the order of the files' paths as --label_file, or give --ignore_labels"
            )
    if len(parents := {Path(path).parent for path in paths}) > 1:
        inner = os.path.commonpath(list(parents))
        raise InputError(
            f"the folders in {inner} may be classes or splits; give that folder as --data, "
            "or give --ignore_labels to read all files without labels"
        )


def with_folder_labels(
    data: Dataset, folder: Path, root: Path, accepts: Accepts, options: DataOptions, wanted: InputSpec
) -> Dataset:
    """Labels each file under `root`, a split of `folder`, with the name of its class folder."""
    paths, start = data.row_names() or (), len(str(root / "_")) - 1
    labels = [path[start:].rpartition(os.sep)[0].partition(os.sep)[0] for path in paths]
    filled = set(labels) - {""}
    if options.ignore_labels or options.label_file:
        return data
    if filled and "" in labels:
        raise InputError(
            f"{paths[labels.index('')]} lies beside the class folders, so it has no class; "
            "move it, or give --ignore_labels to read all files without labels"
        )
    # A class that is empty or absent in this split still takes up its number.
    others = [set(_subfolders(folder / name)) for name in _splits(folder, options.split, accepts)]
    classes = tuple(sorted(set(_subfolders(root)).union(*(names for names in others if names & filled))))
    y, numbers = np.array(labels, object), tuple(filter(_is_class_number, classes))
    if filled and filled <= set(numbers):
        return dataclasses.replace(data, y=y, folder_numbers=numbers)
    # A single folder is a mere wrapper, such as images/, unless it is known to be a class.
    is_class = options.class_names or {name.casefold() for name in filled} & {
        part.casefold() for name in wanted.classes or () for part in (name, *name.split(", "))
    }
    if filled and (len(classes) > 1 or is_class):
        return dataclasses.replace(data, y=y, classes=classes, classes_sorted=True)
    if wanted.seeks_labels:
        _check_no_labels_elsewhere(folder, root, paths)
    return data


def _is_class_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 10
