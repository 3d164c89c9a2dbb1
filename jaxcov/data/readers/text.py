"""Lists and small tables, as people and spreadsheets save them."""

import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxcov.core.errors import InputError

MAX_BYTES = 2**28
SEPARATORS = "\t;|,"  # the comma last, since it may be a decimal mark

PROSE = re.compile("(note|remark|comment|description)s?", re.IGNORECASE)  # names of columns for people

Record = tuple[int, list[str]]  # a line's number and its cells

_ENCODING = "utf-8-sig"
_MAX_LINE = 2**26


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_bytes(path: Path) -> IO[bytes] | Any:
    return gzip.open(path) if is_packed(path) else path.open("rb")


def stream_lines(path: Path) -> Iterator[str]:
    """Of a file of any size, which may be packed."""
    with io.TextIOWrapper(open_bytes(path), _ENCODING) as file:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise InputError(f"a line is longer than {_MAX_LINE >> 20} MiB")
            yield line


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return path.read_text(encoding=_ENCODING)


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, stripped, by line number."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return {number: line for number, line in lines if line}


def records(
    lines: Iterable[str], separator: str, first: int = 1, *, strict: bool = False
) -> Iterator[Record]:
    """The rows that are not empty, each with the line on which it starts. Cells are not stripped."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {start}: {error}; is a quotation mark left open?") from None


def check_header(names: Sequence[str]) -> None:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"the column {name!r} stands twice")
        seen.add(name)


def check_no_surplus(line: int, cells: Sequence[str], width: int, than: str = "the header") -> None:
    if any(map(str.strip, cells[width:])):
        raise InputError(
            f"line {line} has more cells than {than} ({len(cells)} for {width}); "
            "quote any value that holds a comma"
        )


def read_table(path: Path, key: str) -> dict[int, dict[str, str]]:
    """Rows by line number, below the first line that has the column `key`. Column names are lower-cased."""
    text = read_text(path)
    readings = [rows for separator in SEPARATORS if (rows := _below_header(text, separator, key))]
    if not readings:
        raise InputError(f"no line is a header with a column named {key!r}")
    (_, header), *rows = max(reversed(readings), key=lambda rows: len(rows[0][1]))
    header = [name.lower() for name in header]
    check_header(header)
    table = {}
    for number, cells in rows:
        check_no_surplus(number, cells, len(header))
        if [cell.lower() for cell in cells] != header:
            table[number] = dict(zip(header, cells + [""] * len(header), strict=False))
    return table


def _below_header(text: str, separator: str, key: str) -> list[Record]:
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in records(io.StringIO(text), separator)]
    headers = (index for index, (_, cells) in enumerate(rows) if key in map(str.lower, cells))
    return rows[next(headers, len(rows)) :]


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(repr(name[:60]) for name in names[:12]) + f" and {len(names) - 12:,} more" * (
        len(names) > 12
    )
