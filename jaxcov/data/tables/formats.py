"""Opens CSV, Excel and Parquet files as tables. pandas parses them all."""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaxcov.core.errors import InputError
from jaxcov.data.readers.folders import choose_split
from jaxcov.data.readers.text import SEPARATORS, open_text, records, stream_lines
from jaxcov.data.settings import DataOptions
from jaxcov.data.tables.columns import KNOWN_NAME
from jaxcov.data.tables.layout import Layout, find_layout, find_separator, quotes_are_text, split_head
from jaxcov.data.tables.table import (
    SAMPLE_ROWS,
    DataTable,
    Frame,
    Request,
    block_rows,
    check_header,
    check_width,
    text_rows,
)

_DELIMITED = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
_EXCEL, _PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
_THOUSANDS = re.compile(r"\.\d\d\d\.")
_HEAD_CHARACTERS = 2**18
_LEAST_LINES = 12  # of the head, however long they are
_SPARE_COLUMNS = 8  # for remarks and stray separators, since pandas stops at a row that is too long


def is_table(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(_DELIMITED) or name.lower().endswith(_EXCEL + _PARQUET)


def _read_head(path: Path) -> list[str]:
    head, filled, size = [], 0, 0
    for line in stream_lines(path):
        head.append(line)
        filled, size = filled + bool(line.strip(f"{SEPARATORS} \n")), size + len(line)
        if filled == SAMPLE_ROWS or size > _HEAD_CHARACTERS * (1 if filled >= _LEAST_LINES else 2**8):
            break
    if not "".join(head).strip():
        raise InputError("it is empty")
    if any("\0" in line for line in head):
        raise InputError("it is not UTF-8 text; save the table as CSV in UTF-8")
    return head


def _is_regular(path: Path, head: list[str], separator: str, layout: Layout) -> bool:
    """Tells whether each row is one line with all its cells, in which a point can only be a decimal mark."""
    first, marks = layout.rows[0][0], {",": '"', "\t": '",'}.get(separator)
    above = {line.rstrip() for line in head[: first - 1]}  # as joined files repeat them
    return marks is not None and all(
        line.count(separator) == layout.width - 1
        and line.rstrip() not in above
        and not (any(mark in line for mark in marks) or _THOUSANDS.search(line))
        for line in itertools.islice(stream_lines(path), first - 1, None)
        if line != "\n"
    )


def _parse_delimited(
    path: Path, head: list[str], separator: str, layout: Layout, request: Request
) -> Iterator[Frame]:
    import pandas as pd

    first = line = layout.rows[0][0]
    is_typed = bool(request.numbers) and _is_regular(path, head, separator, layout)
    width = (
        layout.width
        if is_typed
        else max(layout.width, *(len(row) for _, row in layout.rows)) + _SPARE_COLUMNS
    )
    # Cells stay as written: "NA" may be a text, 007 a class and 1.250 a thousand. The C engine is five times
    # faster, but it would fill up a short row, and let a stray quotation mark swallow rows.
    engine: dict[str, Any] = {"engine": "python", "dtype": object}
    if is_typed:
        texts = dict.fromkeys(set(range(width)) - set(request.numbers), object)
        engine = {"engine": "c", "dtype": texts, "low_memory": False}
    quoted = not is_typed and any('"' in line for line in stream_lines(path))
    quoted = quoted and not (separator == "\t" and quotes_are_text(stream_lines(path), head))
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    with open_text(path) as file:
        for _ in range(first - 1):
            file.readline()
        try:
            for block in pd.read_csv(
                file,
                sep=separator,
                header=None,
                names=range(width),
                na_filter=False,
                quoting=quoting,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=request.rows or block_rows(width),
                **engine,
            ):
                if not isinstance(block.index, pd.RangeIndex):
                    raise pd.errors.ParserError("its first row has too many empty cells at the end")
                spans = [1] * len(block)
                if quoted:
                    spans = [1 + "".join(filter(None, row)).count("\n") for row in block.to_numpy()]
                *lines, line = itertools.accumulate(spans, initial=line)
                # Either way the columns of a type become one array, from which rows are quickly taken.
                joined = (
                    block.copy() if is_typed else pd.DataFrame(block.to_numpy(), dtype=object, copy=False)
                )
                joined.index = lines
                yield joined
        except (csv.Error, pd.errors.ParserError) as error:
            # pandas does not tell the line.
            below = itertools.islice(stream_lines(path), first - 1, None)
            for number, cells in records(below, separator, first, strict=True, quoting=quoting):
                if len(cells) > width:
                    check_width(number, len(cells), layout)
            raise InputError(str(error)) from None


def _parse_lines(path: Path) -> Iterator[Frame]:
    import pandas as pd

    lines = enumerate(stream_lines(path), 1)
    while block := dict(itertools.islice(lines, block_rows(2**8))):
        yield pd.Series(block, dtype=object).to_frame()


def _open_delimited(
    path: Path, options: DataOptions, names: re.Pattern[str], key: str | None, of_numbers: bool
) -> DataTable:
    head = _read_head(path)
    if declared := re.fullmatch(r'"?sep=(.)"?\W*', head[0].rstrip("\n"), re.IGNORECASE):  # as Excel takes it
        separator, head[0] = declared[1], "\n"
    else:
        has_columns = of_numbers or key or options.only("text_column", "label_column", "header").given()
        separator = find_separator(
            head,
            may_be_plain=not has_columns and path.name.lower().removesuffix(".gz").endswith(".txt"),
            least_numbers=1 if options.text_column else 0 if of_numbers else 0.5,
            key=key,
        )
    if separator is None:
        rows = [(number, [line.strip()]) for number, line in enumerate(head, 1) if line.strip()]
        return DataTable(Layout(None, rows, 1), lambda _: _parse_lines(path), options)
    layout = find_layout(split_head(head, separator), options, names, key)
    return DataTable(layout, partial(_parse_delimited, path, head, separator, layout), options, separator)


def _open_workbook(
    path: Path, options: DataOptions, names: re.Pattern[str], key: str | None, training: bool
) -> DataTable:
    import pandas as pd

    sheets = pd.read_excel(path, None, engine="openpyxl", header=None, dtype=object, na_filter=False)
    if not (titles := [name for name, cells in sheets.items() if cells.size]):
        raise InputError("it is empty")
    sheet = choose_split("it", titles, options.split, training, "sheet") if titles[1:] else None
    cells = sheets[sheet or titles[0]].rename(index=lambda row: row + 1)
    used = cells != ""
    filled = cells.loc[used.any(axis=1), used.any().cummax()]  # without a margin on the left
    head = zip(filled.index, text_rows(filled.head(SAMPLE_ROWS)), strict=False)
    layout = find_layout(list(head), options, names, key)
    return DataTable(layout, lambda _: iter([filled.loc[layout.rows[0][0] :]]), options, sheet=sheet)


def _open_parquet(path: Path, options: DataOptions) -> DataTable:
    import pandas as pd
    import pyarrow.parquet

    frame = pd.read_parquet(path)
    if not pyarrow.parquet.read_schema(path).pandas_metadata:
        # Other programs list the categories as they first occur, which is no order of classes.
        unordered = [
            name for name, column in frame.select_dtypes("category").items() if not column.cat.ordered
        ]
        frame = frame.astype(dict.fromkeys(unordered, object))
    return DataTable.of_frame(frame, options)


def open_table(
    path: Path,
    options: DataOptions,
    *,
    names: re.Pattern[str] = KNOWN_NAME,
    key: str | None = None,
    of_numbers: bool = False,
    training: bool = False,
) -> DataTable:
    """Finds the table in a file. Call this and read the table within `files.reading`.

    Args:
        names: Matches the names by which a header is known.
        key: The name of a column, in lower case, that the header must have.
        of_numbers: Whether the inputs are known to be numbers, and not texts.
        training: Whether a workbook's sheet `train` goes before `test`.
    """
    if path.name.lower().endswith(_PARQUET):
        return _open_parquet(path, options)
    if path.name.lower().endswith(_EXCEL):
        return _open_workbook(path, options, names, key, training)
    return _open_delimited(path, options, names, key, of_numbers)


def read_keyed_rows(path: Path, key: str) -> dict[int, dict[str, str]]:
    """Returns the rows of a small table with a column `key`, by line and by column name in lower case."""
    table = open_table(path, DataOptions(footer=0), key=key).read_cells()
    check_header(names := [name.lower() for name in table.names])
    rows = zip(table.lines or itertools.count(1), table.rows, strict=False)
    return {line: dict(zip(names, cells, strict=True)) for line, cells in rows}
