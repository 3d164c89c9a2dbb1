"""Lists and small tables, as people and spreadsheets save them."""

import csv
import gzip
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxcov.core.errors import InputError

MAX_BYTES = 2**28
SEPARATORS = "\t;|,"  # the comma last, since it may be a decimal mark

Record = tuple[int, list[str]]  # a line's number and its cells

_ENCODING = "utf-8-sig"
_MAX_LINE = 2**26


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_bytes(path: Path) -> IO[bytes] | Any:
    return gzip.open(path) if is_packed(path) else path.open("rb")


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), _ENCODING)


def stream_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a file of any size, which may be compressed."""
    with open_text(path) as file:
        while line := file.readline(_MAX_LINE):
            if len(line) == _MAX_LINE:
                raise InputError(f"a line is longer than {_MAX_LINE >> 20} MiB")
            yield line


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return path.read_text(encoding=_ENCODING)


def read_lines(path: Path) -> dict[int, str]:
    """Returns the lines that are not blank, stripped, by line number."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return {number: line for number, line in lines if line}


def records(lines: Iterable[str], separator: str, first: int = 1, **dialect: Any) -> Iterator[Record]:
    """Yields the rows that are not empty, each with the line on which it starts. Cells are not stripped."""
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {start}: {error}; is a quotation mark left open?") from None


def some(names: Sequence[str]) -> str:
    """Lists the first few names, for a message."""
    first = ", ".join(repr(name[:60]) for name in names[:12])
    return f"{first} and {len(names) - 12:,} more" if len(names) > 12 else first
