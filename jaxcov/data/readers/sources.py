"""Picks the reader for a file, a folder or a name."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError, choose
from jaxcov.core.files import as_path, reading
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.arrays import map_npy, read_npy, read_npz, read_npz_labels
from jaxcov.data.readers.conll import is_conll, read_conll
from jaxcov.data.readers.drebin import holds_apps, is_drebin, read_drebin
from jaxcov.data.readers.folders import choose_split, entries, of_types, read_image_folder, split_files, walk
from jaxcov.data.readers.idx import idx_splits, is_idx, read_idx, read_idx_array, read_idx_folder
from jaxcov.data.readers.images import is_image, read_images
from jaxcov.data.readers.named import NAMED
from jaxcov.data.readers.sound import is_sound, read_sounds
from jaxcov.data.readers.text import read_lines, some
from jaxcov.data.readers.transcripts import lists_sounds, read_sound_folder, read_sound_table
from jaxcov.data.settings import DataOptions, usual_split
from jaxcov.data.tables.formats import is_table, open_table
from jaxcov.data.tables.readings import holds_readings, read_readings
from jaxcov.data.tables.typed import list_names, read_as_written
from jaxcov.data.tokens.corpus import Texts, is_text, read_texts

_BY_NAME = "named:"


def _read_table(path: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset | Texts:
    with reading(path, "a table"):
        of_numbers = wanted.tokens == 0 and not wanted.rate(options) and wanted.categories is None
        table = open_table(path, options, names=list_names(wanted), of_numbers=of_numbers, training=training)
        if holds_readings(table, wanted):
            return read_readings(table, wanted).noting(split=table.sheet and (options.split or table.sheet))
        if options.text_column or not lists_sounds(table.head, wanted.rate(options)):
            holds_text = is_text(table.head, options, wanted)
            data = read_texts(table, wanted) if holds_text else read_as_written(table, wanted)
            return data.noting(split=table.sheet and (options.split or table.sheet))
    return read_sound_table(path, options, wanted)


def _read_folder(folder: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset | Texts:
    if (folder / "summary.json").exists() and (folder / "findings").is_dir():
        raise InputError(
            f"{folder} is a run, not data; its findings are the .npz files in {folder / 'findings'}"
        )
    if is_drebin(folder):
        return read_drebin(folder)
    if idx_splits(folder):
        return read_idx_folder(folder, options, training)
    files, sound = split_files(folder, is_table), next(walk(folder, of_types(is_sound, options)), None)
    if not wanted.rate(options) and (image := next(walk(folder, of_types(is_image, options)), None)):
        if sound and len(wanted.shape or ()) < 3:
            raise InputError(
                f"{folder} holds both images and sounds, such as {image} and {sound}; "
                "name the suffixes to read in --file_types"
            )
        return read_image_folder(folder, options, training, wanted)
    if files:
        split = choose_split(folder, files, options.split, training)
        if len(files[split]) > 1:
            raise InputError(
                f"{folder} holds {some([path.name for path in files[split]])}; give one as --data"
            )
        return _read_file(files[split][0], dataclasses.replace(options, split=None), training, wanted).noting(
            split=options.split or split
        )
    if sound:
        return read_sound_folder(folder, options, training, wanted)
    if holds_apps(folder):
        return read_drebin(folder)
    names = [entry.name for entry in entries(folder)]
    held = f"it holds {some(names)}" if names else "it is empty"
    raise InputError(
        f"{folder} has no images, sounds, IDX files, tables named for splits or lists of "
        f"family::item features; {held}"
    )


def _read_file(path: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset | Texts:
    if not path.is_file():
        raise InputError(f"{path} is not a plain file; save its data as one")
    if path.suffix.lower() == ".npz":
        return read_npz(path, options, training, wanted)
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    if is_conll(path, wanted):
        return read_conll(path, options, wanted)
    if is_table(path.name):
        return _read_table(path, options, training, wanted)
    if is_idx(path):
        return read_idx(path, options)
    if is_image(path.name):
        return read_images([str(path)], options, wanted.shape)
    if is_sound(path.name):
        return read_sounds([str(path)], options, wanted)
    raise InputError(
        f"cannot read data from {path}; give an .npz, .npy, .csv, .tsv, .txt, .parquet, .xlsx, .wav or IDX "
        "file, or a folder of images, of sounds or of feature lists"
    )


def read_source(spec: str, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset | Texts:
    """A file or folder goes before a named set, unless that is written as named:mnist."""
    path, name = as_path(spec).absolute(), spec.lower().removeprefix(_BY_NAME)
    if spec.lower().startswith(_BY_NAME) or (name in NAMED and not path.exists()):
        source, data = spec.lower(), choose("data set", name, NAMED)(options.split or usual_split(training))
    elif not spec or not path.exists():
        raise InputError(f"{spec}: no such file or folder, nor a named data set ({', '.join(NAMED)})")
    else:
        read = _read_folder if path.is_dir() else _read_file
        source, data = str(path), read(path, options, training, wanted)
    if isinstance(data, Texts):
        return data._replace(source=source)
    for array in (data.x, *data.fixed.values()):
        if isinstance(array, np.ndarray):
            array.flags.writeable = False  # a run records the source, so the inputs must stay what it holds
    return dataclasses.replace(data, source=source)


def read_labels(path: Path) -> Labels:
    if path.suffix.lower() == ".npz":
        return read_npz_labels(path)
    if path.suffix.lower() == ".npy":
        return Labels(np.array(map_npy(path)))
    if is_idx(path):
        return Labels(np.array(read_idx_array(path)))
    with reading(path, "a list of labels"):
        if not (labels := list(read_lines(path).values())):
            raise InputError("it lists no label")
        return Labels(np.array(labels, object))
