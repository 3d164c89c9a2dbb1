"""CSV and TSV files of any size, read a block of lines at a time."""

import array
import collections
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.mapped import gathered
from jaxcov.data.readers.text import Record, check_no_surplus, records, stream_lines
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.columns import Columns, choose_columns
from jaxcov.data.tables.footers import check_last_values, check_last_words, footer_error, is_summary
from jaxcov.data.tables.layout import Layout, find_layout, is_remark, trimmed
from jaxcov.data.tables.numerals import Notation, is_number
from jaxcov.data.tables.pixels import shaped

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
_BLOCK_CELLS = 2**16
_QUOTED_LINES = 1000  # that one cell may span


class _Block(NamedTuple):
    values: Float[np.ndarray, "..."]
    lines: Sequence[int]
    labels: Iterable[str]


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def _footer_line(path: Path, layout: Layout, footer: int | None) -> int | None:
    """Returns the number of the first line that --footer leaves out."""
    if not footer:
        return None
    return collections.deque(records(stream_lines(path), layout.separator), footer)[0][0]


def _texts(path: Path, layout: Layout, end: int | None) -> Iterator[tuple[int, list[str]]]:
    """Blocks of the lines below the header, each with the number of its first."""
    first = layout.sample[0][0]
    stream = itertools.islice(stream_lines(path), first - 1, end and end - 1)
    while lines := list(itertools.islice(stream, max(1, _BLOCK_CELLS // layout.width))):
        if "".join(lines).count('"') % 2:  # the block would end within a cell
            for line in itertools.islice(stream, _QUOTED_LINES):
                lines.append(line)
                if line.count('"') % 2:
                    break
        yield first, lines
        first += len(lines)


def _is_comment(row: Record, layout: Layout, options: DataOptions) -> bool:
    """Returns whether a line is to be left out. One that would also do as a row is not left out unasked."""
    line, cells = row
    if not is_remark(cells[0]):
        return False
    if len(trimmed(cells)) != layout.width or not any(map(is_number, [cells[0].lstrip("# "), *cells[1:]])):
        return True
    if options.comments is not None:
        return options.comments
    # A lone # is a value, such as a character's class. Nor is every row of a table a comment.
    if cells[0].strip() == "#" or all(is_remark(first) for _, (first, *_) in layout.sample):
        return False
    raise InputError(
        f"line {line} begins with '#', but has the cells of a row; "
        "give --comments to leave such lines out, or --nocomments to read them"
    )


def _checked(rows: Iterable[Record], layout: Layout, options: DataOptions) -> Iterator[Record]:
    """Yields rows of the table's width, without comments or the header that joined files repeat."""
    width, header = layout.width, layout.header
    than = "the header" if header else "the other rows"
    for line, cells in rows:
        repeats = header and cells[0].strip() == header[0] and trimmed(cells) == header
        if repeats and not all(map(is_number, filter(None, cells))):
            continue
        if _is_comment((line, cells), layout, options):
            continue
        if len(cells) < width:
            if is_summary(cells[0]):
                raise footer_error(f"line {line}", f"begins with {cells[0].strip()!r}")
            raise InputError(f"line {line} has fewer cells than {than} ({len(cells)} for {width})")
        check_no_surplus(line, cells, width, than)
        yield line, cells


def _check_first_cells(rows: Iterable[Record], columns: Columns) -> None:
    """Refuses a word such as Total where a row's name or number stands. Labels are checked as a whole."""
    for line, (first, *_) in rows if columns.label != 0 else ():
        if is_summary(first):
            raise footer_error(f"line {line}", f"begins with {first.strip()!r}")


def _plain(first: int, lines: list[str], layout: Layout, columns: Columns, mark: str | None) -> _Block | None:
    """Several times faster than `_parsed`, for a block of nothing but full rows of plain numbers."""
    separator, label, text = layout.separator, columns.label, "".join(lines).lower()
    unusual = ('"', "#", *{".", ","} - {separator, mark})
    if any(sign in text for sign in unusual) or separator == " ":
        return None
    if any(line.count(separator) != layout.width - 1 or line.isspace() for line in lines):
        return None
    dotted = [line.replace(",", ".") for line in lines] if mark == "," != separator else lines
    try:
        dtype = float if mark else np.int64  # which parses faster
        values = np.loadtxt(dotted, dtype, delimiter=separator, usecols=columns.inputs).astype(float)
    except ValueError:
        return None
    if 0 not in (label, *columns.inputs) and any(is_summary(line.partition(separator)[0]) for line in lines):
        return None
    labels = [] if label is None else [line.split(separator, label + 1)[label] for line in lines]
    if layout.header and label is not None and layout.header[label] in map(str.strip, labels):
        return None  # the header again, over columns that are named by numbers
    return _Block(values, range(first, first + len(lines)), labels)


def _parsed(
    rows: list[Record], first_row: int, layout: Layout, columns: Columns, notation: Notation
) -> _Block:
    picked = map(operator.itemgetter(*columns.inputs), (cells for _, cells in rows))
    flat = list(itertools.chain.from_iterable(picked) if len(columns.inputs) > 1 else picked)
    try:
        values = notation.numbers(flat)
    except InputError:
        _name_the_cell(rows, first_row, layout, columns, notation)
        raise
    labels = [] if columns.label is None else [cells[columns.label] for _, cells in rows]
    return _Block(values, [line for line, _ in rows], labels)


def _name_the_cell(
    rows: list[Record], first_row: int, layout: Layout, columns: Columns, notation: Notation
) -> None:
    for (row, (line, cells)), column in itertools.product(enumerate(rows, first_row), columns.inputs):
        try:
            notation.number(cells[column])
        except InputError as error:
            name = repr(layout.header[column]) if layout.header else column
            advice = "give the decimal mark as --decimal=. or --decimal=,"
            if not is_number(cells[column]):
                advice = "if the column is no input, name it in --label_column or --ignore_columns"
            raise InputError(f"row {row} (line {line}), column {name}: {error}; {advice}") from None


def read_csv(path: Path, options: DataOptions, wanted: InputSpec) -> Dataset:
    """Reads a table of numbers. Its labels are the cells' text, not yet numbered."""
    with reading(path, "a table"):
        layout = find_layout(path, options)
        start, end = layout.sample[0][0], _footer_line(path, layout, options.footer)
        rows = (row for row in records(stream_lines(path), layout.separator) if row[0] >= start)
        above = itertools.takewhile(lambda row: end is None or row[0] < end, rows)
        if not (sample := list(itertools.islice(_checked(above, layout, options), len(layout.sample)))):
            raise InputError("it has a header but no rows")
        # A footer's word must not make a column of row numbers look like one of inputs.
        plain = [row for _, row in sample if not is_summary(row[0])] or [row for _, row in sample]
        cells = [[row[column].strip() for row in plain] for column in range(layout.width)]
        columns = choose_columns(layout.header, cells, options, wanted)
        # Where semicolons are usual, so is 1.234 for a thousand and more.
        notation = Notation(options.decimal, None if layout.separator == ";" else ".")
        lines, labels = array.array("q"), list[str]()

        def values() -> Iterator[np.ndarray]:
            for first, text in _texts(path, layout, end):
                if (block := _plain(first, text, layout, columns, notation.mark)) is None:
                    rows = list(_checked(records(text, layout.separator, first), layout, options))
                    if options.footer is None:
                        _check_first_cells(rows, columns)
                    block = _parsed(rows, len(lines), layout, columns, notation)
                lines.extend(block.lines)
                labels.extend(sys.intern(label.strip()) for label in block.labels)
                yield block.values

        x = gathered(values(), float).reshape(-1, len(columns.inputs))
        if options.footer is None:
            check_last_words(labels, lambda row: f"line {lines[row]}", first=columns.label == 0)
            check_last_values(x, lambda row: f"line {lines[row]}")
        y = None if columns.label is None else np.array(labels, object)
        data = Dataset(
            x,
            y,
            columns.features,
            options=columns.options,
            lines=np.asarray(lines),
            guessed_column=columns.guessed,
        ).noting(header=layout.header is not None, decimal=notation.mark)
        return shaped(data, options, wanted.shape)
