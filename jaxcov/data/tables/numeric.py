"""Reads a table whose inputs are columns of numbers, a block of rows at a time."""

import array
import dataclasses
import itertools
import sys
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.mapped import gather_bytes
from jaxcov.data.tables.columns import Columns, choose_columns
from jaxcov.data.tables.footers import check_last_values, check_last_words, footer_error, is_summary
from jaxcov.data.tables.numerals import Notation, is_number
from jaxcov.data.tables.pixels import reshape_rows
from jaxcov.data.tables.table import (
    SAMPLE_ROWS,
    DataTable,
    Frame,
    Request,
    as_text,
    categories_of,
    check_width,
    text_rows,
)


def _full_rows(table: DataTable, request: Request) -> Iterator[Frame]:
    """Yields the table's blocks. A row that lacks a cell is refused, since any of them may be the one."""
    for block in table.blocks(request, of_numbers=True):
        if table.frame is None and len(
            short := block.loc[[cell is None for cell in block.iloc[:, -1].tolist()]]
        ):
            _check_first_cells(short.head(1))
            check_width(short.index[0], short.iloc[0].count(), table.layout)
        yield block


def _check_first_cells(block: Frame) -> None:
    """Refuses a word such as Total where a row's name or number stands."""
    if block.iloc[:, 0].dtype.kind in "buif":
        return
    for line, first in zip(block.index, map(as_text, block.iloc[:, 0].tolist()), strict=True):
        if is_summary(first):
            raise footer_error(f"line {line}", f"begins with {first!r}")


def _to_numbers(
    block: Frame, first_row: int, table: DataTable, columns: Columns, notation: Notation
) -> Float[np.ndarray, "..."]:
    inputs = block.iloc[:, columns.inputs]
    kinds = {dtype.kind for dtype in inputs.dtypes}
    if "f" in kinds and table.separator:
        notation.learn(["0.5"])  # the parser has met decimal points
    if kinds <= set("buif"):
        return inputs.to_numpy(float, na_value=np.nan)
    cells = inputs.to_numpy(object) if table.frame is None else inputs.astype(object).fillna("").to_numpy()
    try:
        values = notation.numbers(cells.ravel().tolist())
    except InputError:
        for (row, place), cell in np.ndenumerate(cells):
            try:
                notation.number(cell)
            except InputError as error:
                where = f"row {first_row + row}" + (
                    f" (line {block.index[row]})" if table.frame is None else ""
                )
                column = columns.inputs[place]
                name = repr(table.layout.header[column]) if table.layout.header else column
                advice = "the inputs must be numbers, so name any other in --label_column or --ignore_columns"
                if isinstance(cell, str) and is_number(cell):
                    advice = "give the decimal mark as --decimal=. or --decimal=,"
                raise InputError(f"{where}, column {name}: {error}; {advice}") from None
        raise
    # Among whole numbers -0 is 0. The checksums of stored runs depend on that.
    return values + 0.0 if notation.mark is None and table.separator not in (None, " ") else values


def with_frame_labels(data: Dataset, column: Frame) -> Dataset:
    """Labels keep their type, and a category the order of its classes."""
    if classes := categories_of(column):
        y = np.array([str(label) for label in column], object)
        return dataclasses.replace(data, y=y, classes=classes, classes_sorted=True)
    if (y := np.asarray(column)).dtype == object and np.ndim(y[0]):  # such as one-hot rows
        if len(set(map(np.shape, y))) > 1:
            raise InputError(f"the labels in the column {column.name!r} differ in length")
        y = np.stack(list(y))
    return dataclasses.replace(data, y=y)


def read_numbers(table: DataTable, wanted: InputSpec) -> Dataset:
    """Returns the table's inputs, and its labels as they are written."""
    options, header, frame = table.options, table.layout.header, table.frame
    first_rows = (
        text_rows(block.head(SAMPLE_ROWS)) for block in _full_rows(table, Request(rows=SAMPLE_ROWS))
    )
    sample = list(itertools.islice(itertools.chain.from_iterable(first_rows), len(table.layout.rows)))
    # A footer's word must not make a column of row numbers look like one of inputs.
    sample = [cells for cells in sample if not is_summary(cells[0])] or sample
    columns = choose_columns(header, list(zip(*sample, strict=True)), options, wanted)
    # Where semicolons are usual, so is 1.234 for a thousand and more. Nor does a sheet show its language.
    notation = Notation(options.decimal, None if table.separator in (";", None) and frame is None else ".")
    is_narrow = frame is not None and (frame.dtypes.iloc[columns.inputs] == np.float32).all()
    dtype, lines, labels = np.float32 if is_narrow else np.float64, array.array("q"), list[str]()

    def values() -> Iterator[np.ndarray]:
        for block in _full_rows(table, Request(() if options.decimal == "," else columns.inputs)):
            if frame is None and options.footer is None and columns.label != 0:
                _check_first_cells(block)
            yield _to_numbers(block, len(lines), table, columns, notation).astype(dtype, copy=False)
            lines.extend(block.index if frame is None else range(len(lines), len(lines) + len(block)))
            if columns.label is not None:
                labels.extend(sys.intern(as_text(label)) for label in block.iloc[:, columns.label].tolist())

    x = gather_bytes(values(), dtype).reshape(-1, len(columns.inputs))
    if options.footer is None:
        describe = (lambda row: f"line {lines[row]}") if frame is None else "row {}".format
        if frame is not None and frame.index.dtype.kind == "O":
            check_last_words(list(map(str, frame.index)), describe, first=True)
        check_last_words(labels, describe, first=columns.label == 0)
        check_last_values(x, describe)
    data = Dataset(x, None, columns.features, options=columns.options, guessed_column=columns.guessed)
    if frame is None:
        y = None if columns.label is None else np.array(labels, object)
        data = dataclasses.replace(data, y=y, lines=np.asarray(lines)).noting(header=header is not None)
    elif columns.label is not None:
        data = with_frame_labels(data, frame.iloc[:, columns.label])
    return reshape_rows(data.noting(decimal=notation.mark), options, wanted.shape)
