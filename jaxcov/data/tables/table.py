"""A table as blocks of cells, whether it is a CSV file, a sheet, a Parquet file or a pandas frame."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.readers.text import MAX_BYTES
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.footers import check_last_words, is_summary
from jaxcov.data.tables.layout import Layout, trim
from jaxcov.data.tables.numerals import is_number

Frame = Any  # a pandas.DataFrame

SAMPLE_ROWS = 200  # by which a table's columns are told apart
BLOCK_CELLS = 2**20


class Cells(NamedTuple):
    """Rows of a table as text."""

    header: list[str] | None
    rows: list[list[str]]  # stripped, and of one width
    lines: Sequence[int] | None

    @property
    def names(self) -> list[str]:
        return self.header or [""] * len(self.rows[0])


class Request(NamedTuple):
    """What a caller allows a parser to do."""

    numbers: Sequence[int] = ()  # columns that may come as numbers, if they are written with a decimal point
    rows: int | None = None  # of a block, if only a few are wanted


def as_text(cell: Any) -> str:
    """Returns a cell as stripped text, which is empty if it is absent or holds something like a picture."""
    if isinstance(cell, list | np.ndarray):
        return " ".join(map(as_text, cell))
    return "" if cell is None or isinstance(cell, bytes | dict) else str(cell).strip()


def text_rows(block: Frame) -> list[list[str]]:
    return [list(map(as_text, cells)) for cells in block.astype(object).where(block.notna(), None).to_numpy()]


def categories_of(column: Any) -> tuple[str, ...] | None:
    """Returns the categories of a pandas column in their own order, unless they are just rising numbers."""
    if (categories := getattr(getattr(column, "dtype", None), "categories", None)) is None:
        return None
    names = tuple(map(as_text, categories))
    return None if all(map(is_number, names)) and list(categories) == sorted(categories) else names


def block_rows(width: int) -> int:
    """Returns the rows of a block. A wide one has more cells, since pandas takes long over each column."""
    return max(BLOCK_CELLS // min(width, 2**14), 1)


def check_header(names: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(f"the column {twice[0]!r} stands twice")


def check_width(line: int, count: int, layout: Layout) -> None:
    """Refuses a row that has `count` cells if the table has another number."""
    than = f"than {'the header' if layout.header else 'the other rows'} ({count} for {layout.width})"
    if count > layout.width:
        raise InputError(f"line {line} has more cells {than}; quote any value that holds a comma")
    if count < layout.width:
        raise InputError(f"line {line} has fewer cells {than}")


def _is_remark(first: str) -> bool:
    return first.partition(" ")[0] == "#"


@dataclass(frozen=True)
class DataTable:
    """A table whose header is found, and whose rows are read on request.

    `parse` yields blocks as they are in the file, indexed by line, with None where a row has no cell.
    A Parquet file or a caller's frame has no lines, only typed columns. That `frame` is held whole.
    """

    layout: Layout
    parse: Callable[[Request], Iterator[Frame]]
    options: DataOptions
    separator: str | None = None
    sheet: str | None = None  # its name, if the workbook has several
    frame: Frame = None

    def __post_init__(self) -> None:
        check_header(self.layout.header or ())
        if not self.layout.rows:
            raise InputError("it has a header but no rows")

    @classmethod
    def of_frame(cls, frame: Frame, options: DataOptions) -> "DataTable":
        frame = frame.iloc[: -options.footer] if options.footer else frame
        if frame.empty:
            raise InputError(f"the inputs must be one or more rows of values, got shape {frame.shape}")
        header, size = [str(name).strip() for name in frame.columns], block_rows(frame.shape[1])
        layout = Layout(header, list(enumerate(text_rows(frame.head(SAMPLE_ROWS)))), len(header))
        starts = range(0, len(frame), size)
        return cls(layout, lambda _: (frame.iloc[at : at + size] for at in starts), options, frame=frame)

    @property
    def head(self) -> Cells:
        """The first rows, unchecked, which show what kind of table it is."""
        header, width = self.layout.header, self.layout.width
        rows = [(cells + [""] * width)[:width] for _, cells in self.layout.rows if cells != header]
        return Cells(header, rows or [[""] * width], None)

    def _is_comment(self, line: int, cells: list[str]) -> bool:
        """Returns whether a line that begins with # is left out. It asks about one that would do as a row."""
        if len(cells) != self.layout.width or not any(map(is_number, [cells[0].lstrip("# "), *cells[1:]])):
            return True
        if self.options.comments is not None:
            return self.options.comments
        # A lone # is a value, such as a character's class. Nor is every row of a table a comment.
        if cells[0] == "#" or all(_is_remark(row[0]) for _, row in self.layout.rows):
            return False
        raise InputError(
            f"line {line} begins with '#', but has the cells of a row; "
            "give --comments to leave such lines out, or --nocomments to read them"
        )

    def _is_row(self, line: int, cells: np.ndarray, of_numbers: bool) -> bool:
        """Returns False for a comment, and for the header that joined files repeat."""
        first, header, width = as_text(cells[0]), self.layout.header, self.layout.width
        if header and first == header[0] and trim(map(as_text, cells)) == header:
            return of_numbers and all(map(is_number, filter(None, header)))
        if of_numbers and _is_remark(first) and self._is_comment(line, trim(map(as_text, cells))):
            return False
        if surplus := [cell for cell in cells[width:] if cell is not None and as_text(cell)]:
            check_width(line, width + len(surplus), self.layout)
        return True

    def _flag_odd_rows(self, block: Frame) -> np.ndarray:
        """Flags the rows that may be empty, a comment, the header or too long, and so need a closer look."""
        first, name = block.iloc[:, 0].to_numpy(), (self.layout.header or [""])[0]
        odd = block.iloc[:, self.layout.width :].notna().any(axis=1).to_numpy(bool)
        if first.dtype != object:
            return odd
        return odd | np.array([cell in ("", name) or cell[0] == "#" for cell in map(as_text, first)], bool)

    def blocks(self, request: Request, *, of_numbers: bool = False) -> Iterator[Frame]:
        """Yields the rows of data, without empty ones, the footer and, among numbers, comments."""
        import pandas as pd

        if self.frame is not None:
            yield from self.parse(request)
            return
        footer, found = None, False  # the last rows wait until more follow
        for block in self.parse(request):
            kept, odd = np.ones(len(block), bool), self._flag_odd_rows(block)
            kept[odd] = [any(map(as_text, cells)) for cells in block.loc[odd].to_numpy(object)]
            block = block.loc[kept]
            if count := self.options.footer:
                block = pd.concat([footer, block])
                block, footer = block.iloc[:-count], block.iloc[-count:]
            kept, odd = np.ones(len(block), bool), self._flag_odd_rows(block)
            rows = zip(block.index[odd], block.loc[odd].to_numpy(object), strict=True)
            kept[odd] = [self._is_row(line, cells, of_numbers) for line, cells in rows]
            if kept.any():
                found = True
                yield block.iloc[kept, : self.layout.width]
        if not found:
            raise InputError("it has a header but no rows")

    def read_cells(self) -> Cells:
        """Reads a table of words, in which a row below a header may leave out its last cells."""
        if line := self.layout.title_line:
            raise InputError(f"line {line} is unlike the other rows; a title may stand only above a header")
        rows, lines, size = list[list[str]](), list[int](), 0
        for block in self.blocks(Request()):
            rows += (more := text_rows(block))
            lines += block.index.tolist()
            if (size := size + sum(map(len, itertools.chain(*more)))) > MAX_BYTES and self.frame is None:
                raise InputError(f"it holds more than {MAX_BYTES >> 20} MiB of text")
        if self.frame is not None:
            return Cells(self.layout.header, rows, None)
        for line, cells in () if self.layout.header else zip(lines, rows, strict=True):
            if not cells[-1]:
                check_width(line, len(trim(cells)), self.layout)
        # Only the very last row counts as a footer, since a text may well be the single word "average".
        if self.options.footer is None and is_summary(rows[-1][0]) and any(map(is_number, rows[-1])):
            check_last_words([cells[0] for cells in rows], lambda row: f"line {lines[row]}", first=True)
        return Cells(self.layout.header, rows, lines)
