"""CSV and TSV files of any size, read a block of rows at a time."""

import array
import itertools
import operator
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxcov.data.columns import Columns, choose_columns
from jaxcov.data.dataset import Dataset
from jaxcov.data.layout import Layout, find_layout, trimmed
from jaxcov.data.mapped import gathered
from jaxcov.data.numerals import Notation, is_number
from jaxcov.data.pixels import shaped
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.text import Record, check_no_surplus, records, stream_lines
from jaxcov.errors import InputError
from jaxcov.files import reading

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")

_BLOCK_CELLS = 2**16


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or cells[0] == "#"


def _rows(path: Path, layout: Layout) -> Iterator[Record]:
    """The rows below the header, all of its width."""
    first, width, header = layout.sample[0][0], layout.width, layout.header
    than = "the header" if header else "the other rows"
    for line, cells in records(stream_lines(path), layout.separator):
        # Files that were joined repeat their header.
        repeats = header and cells[0].strip() == header[0] and trimmed(cells) == header
        if line < first or _is_remark(cells) or (repeats and not all(map(is_number, filter(None, cells)))):
            continue
        if len(cells) < width:
            raise InputError(f"line {line} has fewer cells than {than} ({len(cells)} for {width})")
        if len(cells) > width:
            check_no_surplus(line, cells, width, than)
        yield line, cells


def _values(
    block: list[Record], first_row: int, layout: Layout, columns: Columns, notation: Notation
) -> Float[np.ndarray, " cells"]:
    picked = map(operator.itemgetter(*columns.inputs), (cells for _, cells in block))
    flat = list(itertools.chain.from_iterable(picked) if len(columns.inputs) > 1 else picked)
    try:
        return notation.numbers(flat)
    except InputError:
        pass  # once more, slowly, to name the first cell at fault
    for (row, (line, cells)), column in itertools.product(enumerate(block, first_row), columns.inputs):
        try:
            notation.number(cells[column])
        except InputError as error:
            name = repr(layout.header[column]) if layout.header else column
            advice = "give the decimal mark as --decimal=. or --decimal=,"
            if not is_number(cells[column]):
                advice = "if the column is no input, name it in --label_column or --ignore_columns"
            raise InputError(f"row {row} (line {line}), column {name}: {error}; {advice}") from None
    raise AssertionError("a block failed, but none of its cells")


def read_csv(path: Path, options: DataOptions, hint: Hint) -> Dataset:
    """Labels are the cells' text, not yet numbered."""
    with reading(path, "a table"):
        layout = find_layout(path, options)
        rows = _rows(path, layout)
        sample = list(itertools.islice(rows, len(layout.sample)))
        if not sample:
            raise InputError("it has a header but no rows")
        cells = [[row[column].strip() for _, row in sample] for column in range(layout.width)]
        columns = choose_columns(layout.header, cells, options, hint)
        # Where semicolons are usual, so is 1.234 for a thousand and more.
        notation = Notation(options.decimal, None if layout.separator == ";" else ".")
        rows, lines, labels = itertools.chain(sample, rows), array.array("q"), list[str]()

        def blocks() -> Iterator[np.ndarray]:
            while block := list(itertools.islice(rows, max(1, _BLOCK_CELLS // layout.width))):
                yield _values(block, len(lines), layout, columns, notation)
                lines.extend(line for line, _ in block)
                if columns.label is not None:
                    labels.extend(sys.intern(row[columns.label].strip()) for _, row in block)

        x = gathered(blocks(), float).reshape(-1, len(columns.inputs))
        y = None if columns.label is None else np.array(labels, object)
        data = Dataset(x, y, columns.features, options=columns.options, lines=np.asarray(lines))
        data = data.noting(header=layout.header is not None, decimal=notation.mark)
        return shaped(data, options, hint)
