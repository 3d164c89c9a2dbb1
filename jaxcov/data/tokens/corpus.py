"""Texts as they are read, before they are tokens: from lines, or from a column of a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.task import find_task
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.settings import NO_COLUMN, DataOptions, listed
from jaxcov.data.tables.columns import (
    PROSE,
    TARGET,
    TEXT,
    find_column,
    identifies,
    is_varied,
    mostly_words,
    one_column,
)
from jaxcov.data.tables.numerals import is_wordy
from jaxcov.data.tables.table import SAMPLE_ROWS, Cells, DataTable, categories_of

_NARROW = 4  # columns of a table that is taken for text with no model to go by


class Texts(NamedTuple):
    inputs: Sequence[str]
    y: np.ndarray | None = None  # as they are written
    options: DataOptions = DataOptions()
    lines: Sequence[int] | None = None
    source: str | None = None
    wanted: InputSpec | None = None  # what they were last encoded for
    classes: tuple[str, ...] | None = None  # as `Dataset.classes`, if their order came with the labels

    def noting(self, **settings: Any) -> "Texts":
        return self._replace(options=dataclasses.replace(self.options, **settings))

    def describe_row(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"row {row}{line} of {self.source or 'the texts'}"


def is_prose(cells: Sequence[str]) -> bool:
    """Tells whether the cells are sentences, as against the names of classes."""
    return (
        is_varied(cells) and sum(len(cell.split()) > 2 and is_wordy(cell) for cell in cells) > len(cells) / 2
    )


def _sample(table: Cells) -> list[list[str]]:
    return [list(cells) for cells in zip(*table.rows[:SAMPLE_ROWS], strict=True)]


def is_text(table: Cells, options: DataOptions, wanted: InputSpec) -> bool:
    """Tells whether the inputs are a column of text, and not the columns of numbers."""
    if options.text_column or wanted.tokens == 0:
        return bool(options.text_column)
    columns = _sample(table)
    wordy = [(name, cells) for name, cells in zip(table.names, columns, strict=True) if mostly_words(cells)]
    named = any(TEXT.fullmatch(name) and is_varied(cells) for name, cells in wordy)
    asked = options.tokens or options.vocabulary_size or wanted.meaning.reads_text
    if asked or wanted.tokens or wanted.vocabulary:
        return named or any(is_prose(cells) or len(columns) - len(wordy) < 3 for _, cells in wordy)
    prose = any(is_prose(cells) and not PROSE.fullmatch(name) for name, cells in wordy)
    return ((named or prose) and len(columns) <= _NARROW) or len(wordy) == len(columns) == 1


def _choose(table: Cells, options: DataOptions, task: str | None) -> tuple[int, int | None]:
    columns = _sample(table)
    names, given = table.names, options.label_column
    text = find_column("text_column", options.text_column, names) if options.text_column else None
    label = find_column("label_column", given, names) if given and given.lower() != NO_COLUMN else None
    if text == label is not None:
        raise InputError("--text_column and --label_column name the same column")
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(options.ignore_columns)}
    free = [c for c, cells in enumerate(columns) if c not in {text, label, *ignored} and any(cells)]
    free = [c for c in free if (names[c] or not table.header) and not identifies(names[c], columns[c])]
    if text is None:
        wordy = [c for c in free if mostly_words(columns[c]) and not TARGET.fullmatch(names[c])]
        prose, varied = ([c for c in wordy if fits(columns[c])] for fits in (is_prose, is_varied))
        paired = (
            len(free) == len(wordy) == 2
            and label is None
            and (find_task(task).has_end or (task is None and prose == wordy))
        )
        named = [c for c in free if TEXT.fullmatch(names[c])]
        text = one_column("text_column", "text", names, named, wordy[:paired], prose, varied, wordy)
    if text is None:
        raise InputError("it has no column of text; name one with --text_column")
    if (
        given is None
        and not find_task(task).predicts_next
        and not options.ignore_labels
        and not options.label_file
    ):
        others = [c for c in free if c != text and not PROSE.fullmatch(names[c])]
        codes = [c for c in others if mostly_words(columns[c]) and len(set(columns[c])) == len(columns[c])]
        likely = codes if find_task(task).has_end else [c for c in others if c not in codes]
        named = [c for c in others if TARGET.fullmatch(names[c])]
        label = one_column("label_column", "labels", names, named, likely, others)
    return text, label


def read_texts(table: DataTable, task: str | None) -> Texts:
    """Returns a table's column of texts, and its labels as they are written."""
    options, cells = table.options, table.read_cells()
    text, label = _choose(cells, options, task)
    y = None if label is None else np.array([row[label] for row in cells.rows], object)
    classes = None if label is None or table.frame is None else categories_of(table.frame.iloc[:, label])
    used = options.only("text_column", "label_column", "ignore_columns", "header", "decimal")
    if len(names := cells.names) > 1:
        labels = None if label is None else names[label] or label
        inferred: dict[str, Any] = {"text_column": names[text] or text, "label_column": labels}
        used = DataOptions(**inferred | used.given())
    return Texts([row[text] for row in cells.rows], y, used, cells.lines, classes=classes)
