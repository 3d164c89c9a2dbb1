"""Finds the table in a text file: its separator, its header, and the line on which its rows start."""

import functools
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from jaxcov.core.errors import InputError
from jaxcov.data.readers.text import SEPARATORS, Record, check_header, records, stream_lines
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.columns import has_known_name
from jaxcov.data.tables.numerals import is_number

_HEAD_LINES, _HEAD_CHARACTERS = 200, 2**18
_LEAST_LINES = 12  # however long they are

_is_number = functools.lru_cache(2**12)(is_number)


class Layout(NamedTuple):
    separator: str
    header: list[str] | None
    sample: list[Record]  # the first rows, stripped
    width: int


def head_lines(path: Path) -> list[str]:
    head, filled, size = [], 0, 0
    for line in stream_lines(path):
        head.append(line)
        filled, size = filled + bool(line.strip(f"{SEPARATORS} \n")), size + len(line)
        if filled == _HEAD_LINES or size > _HEAD_CHARACTERS * (1 if filled >= _LEAST_LINES else 2**8):
            break
    if not "".join(head).strip():
        raise InputError("it is empty")
    if any("\0" in line for line in head):
        raise InputError("it is not UTF-8 text; save the table as CSV in UTF-8")
    return head


def trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def declared_separator(head: list[str]) -> str | None:
    """As a first line may for Excel."""
    declared = re.fullmatch(r'"?sep=(.)"?\W*', head[0].rstrip("\n"), re.IGNORECASE)
    return declared[1] if declared else None


def _separator(head: list[str]) -> str:
    """The one that brings out the most numbers."""

    def numbers(separator: str) -> int:
        lines = [line for line in head if separator in line and line.strip(f"{SEPARATORS} \n")]
        cut = (line[:2000] for line in lines[-2 * _LEAST_LINES :])
        return sum(sum(map(_is_number, cells)) for line in cut for _, cells in records([line], separator))

    return max(f"{SEPARATORS} ", key=lambda separator: (numbers(separator), separator in head[-1]))


def _lone_words(row: Record, below: list[Record]) -> list[str]:
    """Returns the cells of a row that are no numbers, and that no row below it has."""
    later = {cell for _, cells in below if cells != row[1] for cell in cells}
    return [cell for cell in row[1] if cell and not _is_number(cell) and cell not in later]


def _counts_columns(row: Record, below: list[Record]) -> bool:
    """pandas names the columns of a bare array 0, 1, 2 and so on."""
    line, cells = row
    names = list(itertools.dropwhile(lambda cell: not cell, cells))
    if odd := _lone_words(row, below):  # the name of a column of labels beside the numbered ones
        names = [name for name in names if name not in odd] if len(names) > len(odd) + 1 else names
    if names != list(map(str, range(len(names)))) or not names or not below:
        # A word that stands alone above a few much repeated ones is their name, or a rare class.
        words = {cell for _, row in below for cell in row if not _is_number(cell)}
        if odd and 0 < len(words) <= len(below) / 10:
            raise InputError(
                f"line {line} alone holds {odd[0]!r} and may be a header or a row; "
                "give --header or --noheader"
            )
        return False
    indexed, fractions = not cells[0], any(re.search("[.,]", cell) for cell in below[0][1])
    if (indexed and below[0][1][0]) or fractions or len(names) > 256:
        return True
    if len(names) > 2:
        raise InputError(
            f"line {line} counts 0, 1, 2 and may be a header or a row; give --header or --noheader"
        )
    return False


def is_remark(cell: str) -> bool:
    """Returns whether a line's first cell begins as a comment does."""
    return cell.strip().partition(" ")[0] == "#"


def _is_text(
    cells: list[str], below: list[Record], numeric: list[int], width: int, options: DataOptions
) -> bool:
    """True for a title or a header, but not for a row with a slip in it, which must not vanish."""
    own = [cells[column] for column in numeric if column < len(cells) and cells[column]]
    numbers = sum(map(_is_number, own))
    if not any(map(_is_number, cells)) or numbers < len(own) / 2:
        return True
    if cells[0].startswith("# ") and (options.comments or len(cells) != width):
        return True
    if len(cells) < width:  # such as "Exported, 2024"
        full = next((row for _, row in below if len(row) >= width), None)
        names_follow = full is not None and not any(map(_is_number, full))
        if names_follow or (numbers < len(own) and len(cells) <= width / 2):
            return True
    later = {cell for _, row in below if row != cells for cell in row}
    return any(has_known_name(cell, options) and not _is_number(cell) and cell not in later for cell in cells)


def _header(above: list[Record], width: int, options: DataOptions) -> int | None:
    """Which of the lines above the rows names the columns. A title has one cell."""

    def rank(index: int) -> tuple[bool, bool, int]:
        cells = above[index][1]
        return len(cells) == width, any(has_known_name(cell, options) for cell in cells), index

    def may_be(cells: list[str]) -> bool:
        if cells[0].startswith("# ") and sum(map(_is_number, cells)) >= max(width - 1, 1):
            return False  # a row that is commented out
        return len(cells) == width or (sum(map(bool, cells)) > 1 and not cells[0].startswith("#"))

    return max((index for index, (_, cells) in enumerate(above) if may_be(cells)), key=rank, default=None)


def find_layout(path: Path, options: DataOptions) -> Layout:
    head = head_lines(path)
    separator = declared_separator(head) or _separator(head)
    rows = [(line, trimmed(cells)) for line, cells in records(head, separator)]
    body = [cells for _, cells in rows if any(map(_is_number, cells))]
    if not body:
        raise InputError("it holds no rows of numbers")
    body = body[len(body) // 2 :]
    width = Counter(map(len, reversed(body))).most_common(1)[0][0]
    tally = Counter(column for cells in body for column, cell in enumerate(cells) if _is_number(cell))
    numeric = [column for column, count in tally.items() if count >= len(body) / 2]
    start = 0
    while start < len(rows) and _is_text(rows[start][1], rows[start + 1 :], numeric, width, options):
        start += 1
    at = None if options.header is False else _header(rows[:start], width, options)
    may_count = at is None and options.header is not False and start < len(rows)
    if may_count and (options.header or _counts_columns(rows[start], rows[start + 1 :])):
        at = start
    sample = rows[start if at is None else at + 1 :]
    if not sample:
        raise InputError("it has a header but no rows")
    if at is None:
        return Layout(separator, None, sample, width)
    header = [rows[at][1][0].removeprefix("# ").strip(), *rows[at][1][1:]]  # as numpy.savetxt writes it
    check_header(header)
    return Layout(separator, header, sample, len(header))
