"""Lists and small tables, as people and spreadsheets save them."""

import csv
import io
from pathlib import Path

from jaxcov.errors import InputError

MAX_BYTES = 2**28


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return path.read_text(encoding="utf-8-sig")


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, stripped, by line number."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return {number: line for number, line in lines if line}


def read_table(path: Path, key: str) -> dict[int, dict[str, str]]:
    """Rows by line number, below the first line that has the column `key`. Column names are lower-cased."""
    text = read_text(path)
    readings = [rows for separator in ",;\t|" if (rows := _below_header(text, separator, key))]
    if not readings:
        raise InputError(f"no line is a header with a column named {key!r}")
    (_, header), *rows = max(readings, key=lambda rows: len(rows[0][1]))
    header = [name.lower() for name in header]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"the column {twice[0]!r} stands twice")
    table = {}
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"line {number} has more cells than the header; quote any value that holds a comma"
            )
        if any(cells) and [cell.lower() for cell in cells] != header:
            table[number] = dict(zip(header, cells + [""] * len(header), strict=False))
    return table


def _below_header(text: str, separator: str, key: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None
    headers = (index for index, (_, cells) in enumerate(rows) if key in map(str.lower, cells))
    return rows[next(headers, len(rows)) :]
