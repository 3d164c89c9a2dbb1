"""CSV and TSV files of any size, read a block of lines at a time."""

import array
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcov.data.columns import Columns, choose_columns
from jaxcov.data.dataset import Dataset
from jaxcov.data.layout import Layout, find_layout, trimmed
from jaxcov.data.mapped import gathered
from jaxcov.data.numerals import Notation, is_number
from jaxcov.data.pixels import shaped
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.text import Record, check_no_surplus, check_no_total, records, stream_lines
from jaxcov.errors import InputError
from jaxcov.files import reading

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
_BLOCK_CELLS = 2**16
_QUOTED_LINES = 1000  # that one cell may span


class _Block(NamedTuple):
    values: Float[np.ndarray, "..."]
    lines: Sequence[int]
    labels: Iterable[str]


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def _texts(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Blocks of the lines below the header, each with the number of its first."""
    first = layout.sample[0][0]
    stream = itertools.islice(stream_lines(path), first - 1, None)
    while lines := list(itertools.islice(stream, max(1, _BLOCK_CELLS // layout.width))):
        if "".join(lines).count('"') % 2:  # the block would end within a cell
            for line in itertools.islice(stream, _QUOTED_LINES):
                lines.append(line)
                if line.count('"') % 2:
                    break
        yield first, lines
        first += len(lines)


def _checked(rows: Iterable[Record], layout: Layout) -> Iterator[Record]:
    """Rows of the table's width, without remarks or the header that joined files repeat."""
    width, header = layout.width, layout.header
    than = "the header" if header else "the other rows"
    for line, cells in rows:
        first = cells[0].strip()
        repeats = header and first == header[0] and trimmed(cells) == header
        if first.partition(" ")[0] == "#" or (repeats and not all(map(is_number, filter(None, cells)))):
            continue
        check_no_total(line, first)
        if len(cells) < width:
            raise InputError(f"line {line} has fewer cells than {than} ({len(cells)} for {width})")
        check_no_surplus(line, cells, width, than)
        yield line, cells


def _plain(first: int, lines: list[str], layout: Layout, columns: Columns, mark: str | None) -> _Block | None:
    """Several times faster than `_parsed`, for a block of nothing but full rows of plain numbers."""
    separator, label, text = layout.separator, columns.label, "".join(lines).lower()
    unusual = ('"', "#", "total", *{".", ","} - {separator, mark})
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


def read_csv(path: Path, options: DataOptions, hint: Hint) -> Dataset:
    """Labels are the cells' text, not yet numbered."""
    with reading(path, "a table"):
        layout = find_layout(path, options)
        rows = (row for row in records(stream_lines(path), layout.separator) if row[0] >= layout.sample[0][0])
        if not (sample := list(itertools.islice(_checked(rows, layout), len(layout.sample)))):
            raise InputError("it has a header but no rows")
        cells = [[row[column].strip() for _, row in sample] for column in range(layout.width)]
        columns = choose_columns(layout.header, cells, options, hint)
        # Where semicolons are usual, so is 1.234 for a thousand and more.
        notation = Notation(options.decimal, None if layout.separator == ";" else ".")
        lines, labels = array.array("q"), list[str]()

        def values() -> Iterator[np.ndarray]:
            for first, text in _texts(path, layout):
                if (block := _plain(first, text, layout, columns, notation.mark)) is None:
                    rows = list(_checked(records(text, layout.separator, first), layout))
                    block = _parsed(rows, len(lines), layout, columns, notation)
                lines.extend(block.lines)
                labels.extend(sys.intern(label.strip()) for label in block.labels)
                yield block.values

        x = gathered(values(), float).reshape(-1, len(columns.inputs))
        y = None if columns.label is None else np.array(labels, object)
        data = Dataset(x, y, columns.features, options=columns.options, lines=np.asarray(lines))
        return shaped(data.noting(header=layout.header is not None, decimal=notation.mark), options, hint)
