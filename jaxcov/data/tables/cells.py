"""Tables whose cells are words, which `layout` cannot find by their numbers. Plain text has one column."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.data.readers.text import (
    MAX_BYTES,
    SEPARATORS,
    Record,
    check_header,
    check_no_surplus,
    records,
    stream_lines,
)
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.footers import check_last_words, is_summary
from jaxcov.data.tables.layout import declared_separator, head_lines, trimmed
from jaxcov.data.tables.numerals import is_number

SAMPLE_ROWS = 200  # by which a table's columns are told apart

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_TITLE_ROWS = 10


class Cells(NamedTuple):
    header: list[str] | None
    rows: list[list[str]]  # stripped, and of one width
    lines: Sequence[int] | None

    @property
    def names(self) -> list[str]:
        return self.header or [""] * len(self.rows[0])


def is_wordy(cell: str) -> bool:
    words = cell[:200].split()
    return (
        sum(map(is_number, words)) <= len(words) / 2 and any(map(str.isalpha, cell)) and not is_number(cell)
    )


def _tabbed(lines: Sequence[str], *, whole: bool) -> list[Record]:
    """Most TSV files take a quotation mark as text. A spreadsheet's puts each within a quoted cell."""
    rows = [(n, line.rstrip("\n").split("\t")) for n, line in enumerate(lines, 1) if line.strip()]
    marked = [cell.strip() for _, cells in rows for cell in cells if '"' in cell]
    opened = [(n, cells) for n, cells in rows if any(cell.startswith('"') for cell in cells)]
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    spans_lines = any(len(cells) < width for n, cells in rows if opened and n >= opened[0][0])
    quoted = marked and (all(map(_QUOTED.fullmatch, marked)) or spans_lines)
    return list(records(lines, "\t", strict=whole)) if quoted else rows


def _split(lines: Sequence[str], separator: str | None, *, whole: bool = False) -> list[Record]:
    if separator is None:
        return [(n, [line]) for n, line in enumerate(lines, 1) if line.strip()]
    return _tabbed(lines, whole=whole) if separator == "\t" else list(records(lines, separator, strict=whole))


def _separator(head: Sequence[str], plain: bool) -> str | None:
    """The one that cuts most lines alike. In a .txt file a comma is text, as is a mark in a few lines."""

    def share(separator: str) -> float:
        try:
            widths = [
                len(cells) for _, cells in _split(list(map(str.lstrip, head)) if plain else head, separator)
            ]
        except InputError:  # as an open quotation mark of plain text may cause
            return 0
        if separator != "\t" and plain and (separator == "," or len(widths) < 5):
            return 0
        usual = Counter(width for width in widths if width > 1).most_common(1)
        # Titles have one cell, and are not held against it.
        titles = len(list(itertools.takewhile((1).__eq__, widths[:3])))
        return usual[0][1] / max(len(widths) - titles, len(widths) / 2) if usual else 0

    shares = {separator: share(separator) for separator in SEPARATORS}
    best = "\t" if shares["\t"] > 0.6 else max(shares, key=shares.__getitem__)
    return best if shares[best] > (0.9 if plain and best != "\t" else 0.6) else None if plain else "\t"


def _heads_numbers(name: str, below: Sequence[str]) -> bool:
    return is_wordy(name) and any(below) and all(map(is_number, filter(None, below)))


def _header(
    rows: Sequence[list[str]], width: int, options: DataOptions, names: re.Pattern[str]
) -> int | None:
    """The row that has a known name, or a word above a column of numbers. Above it may stand titles."""
    specs = (options.text_column, options.label_column)
    given = {spec.casefold() for spec in specs if spec and not is_number(spec)}
    first = next((index for index, cells in enumerate(rows[:_TITLE_ROWS]) if len(cells) >= width), 0)
    for index, cells in enumerate(rows[:_TITLE_ROWS]):
        below = [row for row in rows[index + 1 : SAMPLE_ROWS] if row != cells and len(row) >= len(cells)]
        columns = [(name, [row[column] for row in below]) for column, name in enumerate(cells)]
        known = [
            name.casefold() in given or bool(names.fullmatch(name) and name not in rest)
            for name, rest in columns
        ]
        stands_first = index <= first and len(cells) >= min(width, 2)
        if any(known) and not any(map(is_number, cells)) and (stands_first or sum(known) > 1):
            return index
        counts = list(filter(None, cells)) == list(map(str, range(width - (not cells[0]))))  # as pandas does
        short = all(len(cell.split()) < 4 for cell in cells)
        if index == first and (
            options.header or counts or (short and any(itertools.starmap(_heads_numbers, columns)))
        ):
            return index
    return None


def read_cells(path: Path, options: DataOptions, names: re.Pattern[str], *, whole: bool = True) -> Cells:
    """`names` are those that mark a header. If not `whole`, the first rows, with their widths unchecked."""
    head = head_lines(path)
    plain = path.name.lower().removesuffix(".gz").endswith(".txt")
    plain &= not options.only("text_column", "label_column", "header").given()
    lines, size = [], 0
    for line in stream_lines(path) if whole else head:
        lines.append(line)
        if (size := size + len(line)) > MAX_BYTES:
            raise InputError(f"it holds more than {MAX_BYTES >> 20} MiB of text")
    if declared := declared_separator(head):
        lines[0] = "\n"
    separator = declared or _separator(head, plain)
    numbers, rows = [], []
    for number, cells in _split(lines, separator, whole=whole):
        numbers.append(number)
        rows.append(trimmed(cells))
    if separator is None or not rows:
        return Cells(None, rows, numbers)
    widths = Counter(map(len, rows[:SAMPLE_ROWS]))
    width = max(widths, key=lambda width: (widths[width], width))
    at = None if options.header is False else _header(rows, width, options, names)
    header = None if at is None else rows[at]
    check_header(header or [])
    body = [(n, cells) for n, cells in zip(numbers, rows, strict=True) if cells != header][at or 0 :]
    if whole and options.footer:
        body = body[: -options.footer]
    if not body:
        raise InputError("it has a header but no rows")
    width = len(header) if header else width
    for number, cells in body if whole else ():
        check_no_surplus(number, cells, width, "the header" if header else "the other rows")
        if len(cells) < width and not header:
            advice = "; a title may stand only above a header" * (number == body[0][0])
            raise InputError(
                f"line {number} has fewer cells than the other rows ({len(cells)} for {width}){advice}"
            )
    if whole and options.footer is None and any(map(is_number, body[-1][1])):
        # Only the very last, since a text may well be the single word "average".
        firsts = [cells[0] for _, cells in body]
        if is_summary(firsts[-1]):
            check_last_words(firsts, lambda row: f"line {body[row][0]}", first=True)
    return Cells(header, [(cells + [""] * width)[:width] for _, cells in body], [n for n, _ in body])
