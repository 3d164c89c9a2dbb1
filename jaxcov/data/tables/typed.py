"""Reads a table for a black box, which takes its strings, types and missing values as they are."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import quote_names
from jaxcov.data.dataset import Dataset
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.text import some
from jaxcov.data.settings import NO_COLUMN, DataOptions, listed
from jaxcov.data.tables.columns import (
    KNOWN_NAME,
    Columns,
    choose_columns,
    find_column,
    find_named_label,
    identifies,
)
from jaxcov.data.tables.form import Frame, TableForm
from jaxcov.data.tables.numerals import MISSING, Notation, is_number
from jaxcov.data.tables.numeric import read_numbers, with_frame_labels
from jaxcov.data.tables.table import SAMPLE_ROWS, DataTable, text_rows
from jaxcov.data.tokens.corpus import Texts, is_text, read_texts

_WHOLE = re.compile(r"[-+]?\d{1,18}")


def list_names(wanted: InputSpec) -> re.Pattern[str]:
    """Matches the names that show a header. A table of strings has no numbers to show it."""
    own = wanted.features if wanted.categories is not None else None
    return re.compile("|".join([KNOWN_NAME.pattern, *map(re.escape, own or ())]), re.IGNORECASE)


def _parse_cells(cells: Sequence[str], spellings: Sequence[str] | None, notation: Notation) -> Any:
    """Types a column of a file as pandas does. It holds strings if the model knows their `spellings`."""
    import pandas as pd

    distinct = {cell.lower() for cell in set(cells)}
    if spellings is None and distinct <= {"true", "false"}:
        return np.array([cell.lower() == "true" for cell in cells])
    if spellings is None and all(map(_WHOLE.fullmatch, distinct)):
        return np.array(list(map(int, cells)))
    if spellings is None and all(map(is_number, distinct - {""})) and distinct.isdisjoint({"yes", "no"}):
        return notation.numbers(cells)
    # Cells are stripped, which those that the model learnt from need not have been.
    meant: dict[str, Any] = {cell: np.nan for cell in set(cells) if cell.lower() in MISSING - {"?"}}
    meant |= {"None": np.nan} | {spelling.strip(): spelling for spelling in spellings or ()}
    return pd.Series([meant.get(cell, cell) for cell in cells])


def simplify_name(name: str) -> str:
    """Returns what is left of a column's name when an exporter has respelt it."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _find_features(names: Sequence[str], wanted: Sequence[str], renamed: bool | None) -> list[int] | None:
    """Returns the column of each feature, or None if they go by position."""
    places = {simplify_name(name): place for place, name in enumerate(names)}
    places |= {name: place for place, name in enumerate(names)}
    found = [places.get(name, places.get(simplify_name(name), -1)) for name in wanted]
    if -1 not in found:
        return found
    if renamed or not any(names) or all(map(str.isdecimal, names)):
        return None
    lacking = [name for name, place in zip(wanted, found, strict=True) if place < 0]
    raise InputError(f"it has no column {some(lacking)}, which the model takes; it has {some(names)}")


def _choose(table: DataTable, wanted: InputSpec) -> Columns:
    """Returns the model's columns if it names them, and else all but the labels: a function may read any."""
    options, (header, rows, _), names = table.options, table.head, table.head.names
    cells = list(zip(*rows, strict=True))
    own = _find_features(names, wanted.features, options.renamed_columns) if wanted.features else None
    if own is None and wanted.shape and wanted.shape[0] != len(names):
        return choose_columns(header, cells, options, wanted._replace(features=None))
    ignored = {find_column("ignore_columns", spec, names) for spec in listed(options.ignore_columns)}
    ignored |= {place for place, name in enumerate(names) if header and not name}  # pandas' index
    free = [place for place in range(len(names)) if place not in ignored.union(own or ())]
    given, label = options.label_column, None
    if given and given.lower() != NO_COLUMN:
        label = find_column("label_column", given, names)
    elif not given and wanted.seeks_labels and not options.ignore_labels and (own or not wanted.shape):
        label = find_named_label(names, free, None)
        spare = [place for place in free if own and not identifies(names[place], cells[place])]
        if label is None and len(spare) > 1:
            raise InputError(
                f"the labels may be in any of the columns {some([names[place] for place in spare])}; "
                f"choose with --label_column, or give --label_column={NO_COLUMN}"
            )
        label = spare[0] if label is None and spare else label
    if not (inputs := own or [place for place in free if place != label]):
        raise InputError("it has no column of inputs")
    if label in inputs:
        raise InputError(
            f"--label_column names {quote_names([names[label]])}, which is an input of the model"
        )
    used: dict[str, Any] = {"label_column": given or (NO_COLUMN if label is None else names[label] or label)}
    features = tuple(names[place] for place in inputs) if header else None
    return Columns(inputs, label, features, DataOptions(**used, ignore_columns=options.ignore_columns), None)


def _list_keys(wanted: InputSpec, count: int) -> Sequence[str]:
    """Returns the name under which the model knows each column."""
    return wanted.features if wanted.features and len(wanted.features) == count else [*map(str, range(count))]


def _encode(frame: Frame, wanted: InputSpec, array_type: str | None) -> dict[str, Any]:
    """Returns the fields `x` and `form` of a `Dataset`."""
    keys = _list_keys(wanted, frame.shape[1])
    categories = [place for place, key in enumerate(keys) if key in (wanted.categories or ())]
    sample = zip(frame.columns, zip(*text_rows(frame.head(SAMPLE_ROWS)), strict=True), strict=True)
    names = [place for place, (name, cells) in enumerate(sample) if identifies(str(name), cells)]
    form, x = TableForm.encode(frame, categories, names)
    return {"x": x, "form": form._replace(array_type=array_type)}


def _read_typed(table: DataTable, columns: Columns, wanted: InputSpec) -> Dataset:
    """Returns the table's inputs as numbers with their form, and its labels as they are written."""
    import pandas as pd

    options, y, lines = table.options, None, None
    keys, array_type = _list_keys(wanted, len(columns.inputs)), None
    if table.frame is None:
        header, rows, lines = table.read_cells()
        cells, notation = list(zip(*rows, strict=True)), Notation(options.decimal)
        typed = {
            header[place] if header else place: _parse_cells(
                cells[place], (wanted.categories or {}).get(key), notation
            )
            for place, key in zip(columns.inputs, keys, strict=True)
        }
        frame = pd.DataFrame(typed)
        array_type = None if header else str(frame.head(1).to_numpy().dtype)
        y = None if columns.label is None else np.array(cells[columns.label], object)
    else:
        frame = table.frame.iloc[:, columns.inputs]
    data = Dataset(
        **_encode(frame, wanted, array_type),
        y=y,
        features=tuple(keys) if keys == wanted.features else columns.features,
        options=columns.options,
        lines=None if lines is None else np.asarray(lines),
        guessed_column=columns.guessed,
    )
    if table.frame is None:
        return data.noting(header=table.layout.header is not None, decimal=options.decimal)
    return data if columns.label is None else with_frame_labels(data, table.frame.iloc[:, columns.label])


def read_as_written(table: DataTable, wanted: InputSpec) -> Dataset | Texts:
    """Reads a table as numbers, unless the model takes its texts or its typed columns as they are."""
    if wanted.categories is None or table.options.row_shape or len(wanted.shape or ()) > 1:
        return read_numbers(table, wanted)
    if not table.layout.header and all(is_number(cell) for row in table.head.rows for cell in row):
        return read_numbers(table, wanted)
    columns = _choose(table, wanted)
    if not wanted.shape and is_text(table.head, table.options, wanted._replace(tokens=None)):
        inputs = {
            table.head.names[place]: [row[place] for row in table.head.rows] for place in columns.inputs
        }
        others = [name for name, cells in inputs.items() if not identifies(name, cells)]
        if len(others) == 1 or (table.frame is None and len(others) == 2 and columns.label is None):
            return read_texts(table, wanted)
    return _read_typed(table, columns, wanted)


def read_mixed_array(array: Any, wanted: InputSpec) -> Dataset | None:
    """Reads a matrix of strings, or of strings and numbers, if it is one and the model takes it."""
    is_mixed = isinstance(array, np.ndarray) and array.ndim == 2 and array.size and array.dtype.kind in "OUT"
    if not is_mixed or wanted.categories is None:
        return None
    import pandas as pd

    return Dataset(**_encode(pd.DataFrame(array, dtype=object), wanted, "object"))


def with_form(data: Dataset, wanted: InputSpec) -> Dataset:
    """Gives a matrix of numbers a form, if it has missing values or the model takes columns as categories."""
    if wanted.categories is None or data.form or len(data.shape) != 1 or not isinstance(data.x, np.ndarray):
        return data
    if not wanted.categories and not (data.x.dtype.kind == "f" and np.isnan(data.x).any()):
        return data
    import pandas as pd

    array_type = None if data.features else str(data.x.dtype)
    fields = _encode(pd.DataFrame(data.x, columns=data.features), wanted, array_type)
    return dataclasses.replace(data, **fields, recorded=fields["x"], whole=None)
