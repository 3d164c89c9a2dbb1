"""Texts as they are read, before they are tokens: from lines, or from a column of a table."""

import dataclasses
import itertools
import re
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
from jaxcov.data.tokens.subwords import SubwordVocabulary

# The columns of sentence pairs, as transformers and GLUE name them.
_PAIRED = re.compile(
    r"text,text_?pair|premise,hypothesis|question,(sentence|passage)|query,(passage|document)"
    r"|(?P<stem>text|sentence|question)_?(1,(?P=stem)_?2|a,(?P=stem)_?b)",
    re.IGNORECASE,
)
_WORDS, _TAGS = (re.compile(names, re.IGNORECASE) for names in ("tokens|words", r"(\w+_)?tags|ner|u?pos"))
_NARROW = 4  # columns of a table that is taken for text with no model to go by


class Texts(NamedTuple):
    inputs: Sequence[str]
    y: np.ndarray | None = None  # as they are written
    options: DataOptions = DataOptions()
    lines: Sequence[int] | None = None
    source: str | None = None
    wanted: InputSpec | None = None  # what they were last encoded for
    classes: tuple[str, ...] | None = None  # as `Dataset.classes`, if their order came with the labels
    seconds: Sequence[str] | None = None  # the other text of each row, if the rows are sentence pairs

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


def _takes_pairs(wanted: InputSpec) -> bool:
    return isinstance(wanted.vocabulary, SubwordVocabulary) and not wanted.meaning.answers_each_token


def _given_columns(names: Sequence[str], spec: str | None, wanted: InputSpec) -> list[int]:
    """Returns the one or two columns of texts that --text_column or the names of a pair state."""
    if spec is None:
        pairs = itertools.permutations(range(len(names)), 2)
        found = [list(pair) for pair in pairs if _PAIRED.fullmatch(",".join(names[c] for c in pair))]
        return found[0] if len(found) == 1 and _takes_pairs(wanted) else []
    parts = [spec] if spec in names else listed(spec)
    columns = [find_column("text_column", part, names) for part in parts]
    if len(columns) > min(len(set(columns)), 2):
        raise InputError(f"--text_column takes one column, or two for sentence pairs, got {spec!r}")
    return columns


def _choose(table: Cells, options: DataOptions, wanted: InputSpec) -> tuple[list[int], int | None]:
    columns, task = _sample(table), wanted.task
    names, given = table.names, options.label_column
    text, second = [*_given_columns(names, options.text_column, wanted), None, None][:2]
    label = find_column("label_column", given, names) if given and given.lower() != NO_COLUMN else None
    if label is not None and label in (text, second):
        raise InputError("--text_column and --label_column name the same column")
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(options.ignore_columns)}
    free = [c for c, cells in enumerate(columns) if c not in {text, second, label, *ignored} and any(cells)]
    free = [c for c in free if (names[c] or not table.header) and not identifies(names[c], columns[c])]
    if wanted.meaning.by_word and text is None:
        text = one_column("text_column", "text", names, [c for c in free if _WORDS.fullmatch(names[c])])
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
        named = [c for c in others if (_TAGS if wanted.meaning.by_word else TARGET).fullmatch(names[c])]
        named = named or [c for c in others if TARGET.fullmatch(names[c])]
        label = one_column("label_column", "labels", names, named, likely, others)
    return [text] if second is None else [text, second], label


def read_texts(table: DataTable, wanted: InputSpec) -> Texts:
    """Returns a table's column of texts, and its labels as they are written."""
    options, cells = table.options, table.read_cells()
    columns, label = _choose(cells, options, wanted)
    y = None if label is None else np.array([row[label] for row in cells.rows], object)
    classes = None if label is None or table.frame is None else categories_of(table.frame.iloc[:, label])
    used = options.only("text_column", "label_column", "ignore_columns", "header", "decimal")
    if len(names := cells.names) > 1:
        labels = None if label is None else names[label] or label
        chosen = ",".join(names[column] or str(column) for column in columns)
        inferred: dict[str, Any] = {"text_column": chosen, "label_column": labels}
        used = DataOptions(**inferred | used.given())
    texts, *seconds = ([row[column] for row in cells.rows] for column in columns)
    return Texts(texts, y, used, cells.lines, classes=classes, seconds=next(iter(seconds), None))


def find_pairs(value: Any, wanted: InputSpec) -> Texts | None:
    """Reads rows of two texts each as sentence pairs, if a real tokenizer is to take them."""
    rows = value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" else value
    if not _takes_pairs(wanted) or not isinstance(rows, list) or not rows:
        return None
    if not all(isinstance(row, list | tuple) and list(map(type, row)) == [str, str] for row in rows):
        return None
    firsts, seconds = ([text.strip() for text in column] for column in zip(*rows, strict=True))
    if not any(" " in text for text in seconds) and len(set(seconds)) < len(seconds):
        raise InputError(
            f"the rows may be sentence pairs, or texts with labels such as {seconds[0][:60]!r}; pass labels "
            "apart, or give pairs as a dictionary with the keys 'text' and 'text_pair'"
        )
    return Texts(firsts, seconds=seconds)
