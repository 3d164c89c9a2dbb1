"""Finds the table in a file's first lines: its separator, and its header below any titles."""

import csv
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.data.readers.text import SEPARATORS, Record, records
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.columns import is_label_name, is_varied, mostly_words
from jaxcov.data.tables.numerals import is_number

_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_TITLE_ROWS = 10

_is_number = functools.lru_cache(2**12)(is_number)


class Layout(NamedTuple):
    """What the first lines of a table show."""

    header: list[str] | None
    rows: list[Record]  # the first ones below the header
    width: int
    title_line: int | None = None  # of a title that no header follows


def trim(cells: Iterable[str]) -> list[str]:
    """Strips each cell, and drops the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def quotes_are_text(lines: Iterable[str], head: Sequence[str]) -> bool:
    """Returns whether a TSV file takes quotation marks as text. Spreadsheets quote whole cells instead."""
    width, opened, stray = _usual_width(line.split("\t") for line in head if line.strip()), False, False
    for line in itertools.dropwhile(lambda line: '"' not in line, lines):
        cells = line.split("\t")
        opened |= any(cell.startswith('"') for cell in cells)
        stray |= any('"' in cell and not _QUOTED.fullmatch(cell.strip()) for cell in cells)
        if opened and len(cells) < width and line.strip():
            return False  # a quoted cell spans lines
    return stray


def _usual_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def split_head(head: Sequence[str], separator: str) -> list[Record]:
    """Returns the cells of a file's first lines."""
    literal = separator == "\t" and quotes_are_text(head, head)
    return list(records(head, separator, quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL))


def find_separator(
    head: Sequence[str], *, may_be_plain: bool, least_numbers: float, key: str | None
) -> str | None:
    """Returns the separator that best cuts the lines, or None for plain text.

    The best brings out the column `key`, or else more than a share `least_numbers` of numbers, or else rows
    of one width.
    """

    lines = list(map(str.lstrip, head)) if may_be_plain else head  # an indent is no column
    lines = [line for line in lines if not line.startswith("# ")] or lines

    def fitness(separator: str) -> tuple[float, ...]:
        try:
            rows = [list(map(str.strip, cells)) for _, cells in split_head(lines, separator)]
        except InputError:  # a quotation mark of plain text opens an endless cell
            return (0,)
        if key:
            return (
                max((len(row) for row in rows if key in map(str.lower, row) and separator != " "), default=0),
            )
        last = [cell for cells in rows[len(rows) // 2 :] for cell in cells[:50]]
        numbers = sum(map(_is_number, last)) / max(sum(map(bool, last)), 1)
        if numbers > least_numbers:
            return numbers, len(last)  # a whole line, such as 1,5, may do as a number too
        widths = list(map(len, rows))
        titles = len(list(itertools.takewhile(lambda width: width == 1, widths[:3])))
        usual = max(Counter(width for width in widths if width > 1).values(), default=0)
        alike = usual / max(len(rows) - titles, len(rows) / 2, 1)
        # Any sentence has spaces, and in plain text other marks must be very regular to count.
        strict = may_be_plain and separator != "\t"
        least = 1 if strict and (separator == "," or len(rows) < 5) else 0.9 if strict else 0.6
        if separator == " " or min(alike, 1) <= least:
            return (0,)
        return 0, alike + (separator == "\t"), numbers

    scores = {separator: fitness(separator) for separator in f"{SEPARATORS} "}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else None if may_be_plain else "\t"


class _HeaderSearch:
    """Tells titles and column names from rows, by what the columns hold further down."""

    def __init__(self, rows: list[list[str]], options: DataOptions, names: re.Pattern[str]) -> None:
        self._rows, self._options, self._names = rows, options, names
        rows = [cells for cells in rows if not cells[0].startswith("# ")] or rows
        last = list(itertools.takewhile(lambda cells: any(map(_is_number, cells)), reversed(rows)))
        is_body = last and (len(last) > _TITLE_ROWS or len(rows) <= _TITLE_ROWS)
        body = rows[-math.ceil(len(last if is_body else rows) / 2) :]  # surely below any titles
        self.width = _usual_width(body)
        columns = enumerate(itertools.zip_longest(*body, fillvalue=""))
        self._numeric = [c for c, cells in columns if sum(map(_is_number, cells)) >= len(body) / 2]
        columns = enumerate(zip(*[cells for cells in rows if len(cells) >= self.width][1:], strict=False))
        self._texts = [c for c, cells in columns if is_varied(cells) and mostly_words(cells)]

    def _above_numbers(self, cells: list[str]) -> list[str]:
        return [cells[column] for column in self._numeric if column < len(cells) and cells[column]]

    def _lone_words(self, index: int) -> list[str]:
        """Returns the cells of a row that are no numbers, and that no row below it has."""
        cells = self._rows[index]
        later = {cell for row in self._rows[index + 1 :] if row != cells for cell in row}
        return [cell for cell in cells if cell and not _is_number(cell) and cell not in later]

    def known_names(self, index: int) -> int:
        """Counts the cells of a row that are usual names of columns, or that the user gave as such."""
        cells, given = self._rows[index], (self._options.text_column, self._options.label_column)
        if any(map(_is_number, cells)):  # numbered columns beside the labels, or a row with a short text
            is_pair = len(cells) == 2 and len(self._rows) > _TITLE_ROWS
            words = set(self._lone_words(index)) - {cells[c] for c in self._texts if is_pair and c < 2}
            return sum(is_label_name(word, given[1]) for word in words)
        names = {name.casefold() for name in given if name}
        return sum(bool(self._names.fullmatch(w)) or w.casefold() in names for w in self._lone_words(index))

    def is_row(self, index: int) -> bool:
        """Returns False for a title or a header, but True for a row with a slip, which must not vanish."""
        cells = self._rows[index]
        own = self._above_numbers(cells)
        numbers = sum(map(_is_number, own))
        if cells[0].startswith("# ") and (self._options.comments or len(cells) != self.width):
            return False
        if self.known_names(index):
            return False
        if not any(map(_is_number, cells)) or numbers < len(own) / 2:
            if len(cells) < self.width or (
                self._numeric and not self._texts and (own or self._lone_words(index))
            ):
                return False
            # Beside texts, one word above numbers may well be a label, such as "maybe" above yes and no.
            is_sentence = any(len(cells[c].split()) > 3 for c in self._texts if c < len(cells))
            return not own or (len(own) == 1 and (is_sentence or own[0] not in self._lone_words(index)))
        if len(cells) < self.width:  # such as "Exported, 2024"
            full = next((row for row in self._rows[index + 1 :] if len(row) >= self.width), ["0"])
            return any(map(_is_number, full)) and (numbers == len(own) or len(cells) > self.width / 2)
        return True

    def best_header(self, count: int) -> int | None:
        """Returns which of the first `count` rows names the columns, if any does."""

        def may_be(index: int) -> bool:
            cells = self._rows[index]
            if cells[0].startswith("# ") and sum(map(_is_number, cells)) >= max(self.width - 1, 1):
                return False  # a row that is commented out
            fits = len(cells) == self.width or (sum(map(bool, cells)) > 1 and not cells[0].startswith("#"))
            return fits and bool(self.known_names(index) or self._above_numbers(cells))

        def rank(index: int) -> tuple[int, ...]:
            known, width = self.known_names(index), len(self._rows[index])
            return known if width >= self.width else 0, width == self.width, known, -index if known else index

        return max(filter(may_be, range(count)), key=rank, default=None)

    def counts_columns(self, index: int, line: int) -> bool:
        """Returns whether a row is 0, 1, 2 and so on, as pandas names the columns of a bare array."""
        cells, below = self._rows[index], self._rows[index + 1 :]
        names, odd = list(itertools.dropwhile(lambda cell: not cell, cells)), self._lone_words(index)
        is_sentence = any(" " in cell for c, cell in enumerate(cells) if c in self._texts)
        if len(names) > len(odd) + 1 and not is_sentence:  # a column of labels beside the numbered ones
            names = [name for name in names if name not in odd]
        if below and names == list(map(str, range(len(names)))):
            numbered = (c for c, cell in enumerate(cells[: len(below[0])]) if cell in names)
            differs = any(c in self._texts or re.search("[.,]", below[0][c]) for c in numbered)
            if (below[0][0] and not cells[0]) or differs or len(names) > 256:
                return True
            doubt = (
                f"counts {', '.join(names[:3])}"
                if len(names) > 2 or (cells[0] in odd and self._texts)
                else None
            )
        else:  # a word that stands alone above a few much repeated ones is their name, or a rare class
            words = {cell for row in below for cell in row if not _is_number(cell)}
            doubt = f"alone holds {odd[0]!r}" if odd and 0 < len(words) <= len(below) / 10 else None
        if doubt:
            raise InputError(f"line {line} {doubt} and may be a header or a row; give --header or --noheader")
        return False


def _find_header(
    rows: list[Record], search: _HeaderSearch, options: DataOptions, key: str | None
) -> tuple[int | None, int]:
    """Returns the places of the header, if there is one, and of the first row of data."""
    if key:
        for index, (_, cells) in enumerate(rows):
            if key in map(str.lower, cells):
                return index, index + 1
        raise InputError(f"no line is a header with a column named {key!r}")
    start = next(filter(search.is_row, range(len(rows))), len(rows))
    if options.header is False:
        return None, start if start < len(rows) else 0
    # Among words, only its names show a header below a title that is as wide as the table.
    named = (
        index + 1 for index in range(start, min(len(rows), _TITLE_ROWS)) if search.known_names(index) > 1
    )
    at = search.best_header(start)
    at = search.best_header(next(named, 0)) if at is None else at
    if at is None and start < len(rows) and (options.header or search.counts_columns(start, rows[start][0])):
        at = start
    return at, start if at is None else at + 1


def find_layout(rows: list[Record], options: DataOptions, names: re.Pattern[str], key: str | None) -> Layout:
    """Finds the header among a table's first rows. It may have `names`, and must have any `key`."""
    if not (rows := [(line, cells) for line, row in rows if (cells := trim(row))]):
        raise InputError("it is empty")
    search = _HeaderSearch([cells for _, cells in rows], options, names)
    at, start = _find_header(rows, search, options, key)
    if at is None:
        return Layout(None, rows[start:], search.width, rows[0][0] if start else None)
    header = [rows[at][1][0].removeprefix("# ").strip(), *rows[at][1][1:]]  # as numpy.savetxt writes it
    return Layout(header, rows[start:], len(header))
