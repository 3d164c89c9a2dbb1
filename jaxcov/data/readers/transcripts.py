"""Folders of sounds, and the tables that list their transcripts."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.folders import entries, media_files, split_folder, with_folder_labels
from jaxcov.data.readers.sound import holds_sound, is_sound, read_sounds
from jaxcov.data.readers.text import some
from jaxcov.data.settings import NO_COLUMN, DataOptions
from jaxcov.data.tables.columns import LABEL, find_column, one_column
from jaxcov.data.tables.formats import open_table
from jaxcov.data.tables.numerals import is_number
from jaxcov.data.tables.table import Cells

_TABLE = re.compile(r"(?i)(transcripts?|transcriptions?|metadata|labels)\.(csv|tsv|txt)")
_FILE = re.compile(r"(?i)(wav|audio)?[-_ ]?(file|path|file[-_ ]?(name|path))|wav|audio")
_SAID = re.compile(rf"(?i)transcript(ion)?s?|sentence|text|{LABEL.pattern}")
_NAMES = re.compile(f"{_FILE.pattern}|{_SAID.pattern.removeprefix('(?i)')}")


def _file_column(table: Cells) -> int | None:
    return next((column for column, cell in enumerate(table.rows[-1]) if is_sound(cell)), None)


def lists_sounds(table: Cells, rate: int | None) -> bool:
    """Tells whether a table lists sound files. One of features may name them too, but is mostly numbers."""
    return _file_column(table) is not None and bool(rate or sum(map(is_number, table.rows[-1])) <= 2)


def _read_listing(
    path: Path, options: DataOptions, known: dict[str, str]
) -> tuple[list[str], list[str] | None]:
    """Returns each row's file and label. A file is named by its path from the table, or as in `known`."""
    with reading(path, "a table of transcripts"):
        table = open_table(path, options, names=_NAMES).read_cells()
        names, given = table.names, options.label_column
        if (file := _file_column(table)) is None:
            file = next((column for column, name in enumerate(names) if _FILE.fullmatch(name)), 0)
        others = [column for column in range(len(names)) if column != file]
        said = [column for column in others if _SAID.fullmatch(names[column])] or others
        if given or options.ignore_labels:
            said = [find_column("label_column", given, names)] if given and given.lower() != NO_COLUMN else []
        label = one_column("label_column", "labels", names, said)
        paths: dict[str, int] = {}
        for line, cells in zip(table.lines or range(1, len(table.rows) + 1), table.rows, strict=True):
            name = cells[file].replace("\\", "/")
            found = path.parent / name
            found = found if found.is_file() else Path(known.get(name.casefold(), found))
            if not found.is_file():
                raise InputError(f"line {line} names {cells[file][:200]!r}, but there is no such file")
            if paths.setdefault(str(found), line) != line:
                raise InputError(f"lines {paths[str(found)]} and {line} both name {cells[file]!r}")
        return list(paths), None if label is None else [cells[label] for cells in table.rows]


def _read_with_labels(
    paths: list[str], labels: list[str] | None, options: DataOptions, wanted: InputSpec
) -> Dataset:
    data = read_sounds(paths, options, wanted).noting(**options.only("label_column", "header").given())
    return dataclasses.replace(data, y=None if labels is None else np.array(labels, object))


def read_sound_table(path: Path, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Rows are in the table's order."""
    return _read_with_labels(*_read_listing(path, options, {}), options, wanted)


def read_sound_folder(folder: Path, options: DataOptions, training: bool, wanted: InputSpec) -> Dataset:
    """Rows are the sounds in order of path."""
    root, split = split_folder(folder, options, training, is_sound)
    tables = [Path(entry.path) for entry in entries(root) if _TABLE.fullmatch(entry.name)]
    paths = media_files(root, is_sound, holds_sound, options)
    if not tables or options.ignore_labels or options.label_file:
        data = read_sounds(paths, options, wanted).noting(split=split)
        return with_folder_labels(data, folder, root, is_sound, options, wanted)
    if len(tables) > 1:
        raise InputError(f"{root} holds {some([table.name for table in tables])}; give one of them as --data")
    spellings = [(spelt.casefold(), path) for path in paths for spelt in (Path(path).name, Path(path).stem)]
    known = dict(spellings) if len(dict(spellings)) == len(spellings) else {}
    files, labels = _read_listing(tables[0], options, known)
    said = dict(zip(files, labels or files, strict=True))
    if missing := [path for path in paths if path not in said]:
        raise InputError(
            f"{missing[0]} is not in {tables[0].name}; add it, or give that table itself as --data"
        )
    return _read_with_labels(paths, labels and [said[path] for path in paths], options, wanted).noting(
        split=split
    )
