"""Data that a Python caller holds: arrays, tensors, frames, lists, dictionaries and pairs."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import as_numpy, check_names, quote_names
from jaxcov.core.task import find_task
from jaxcov.core.task_names import NO_TOKEN
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.boxes import read_boxes
from jaxcov.data.readers.images import fit_images
from jaxcov.data.readers.keys import named_labels, unnamed_labels
from jaxcov.data.settings import DataOptions
from jaxcov.data.several import arrange_inputs
from jaxcov.data.tables.numerals import is_wordy
from jaxcov.data.tables.readings import holds_readings, read_readings
from jaxcov.data.tables.table import DataTable, categories_of
from jaxcov.data.tables.typed import read_as_written, read_mixed_array
from jaxcov.data.tokens.corpus import Texts, find_pairs, is_text, read_texts
from jaxcov.data.tokens.padding import NO_FILL, padded, stated_padding
from jaxcov.data.tokens.tags import join_tags

Rows = TypeVar("Rows", Dataset, Texts)


class Collected(dict[Any, Any]):
    """The columns of a stream that has been read: by name, or by position if its items were tuples."""

    classes: Mapping[str, tuple[str, ...]] = {}  # the names of the numbers in a column, where they are known


class Images(list[np.ndarray]):
    """Decoded images, which may differ in their sizes and channels."""


def to_array(value: Any) -> np.ndarray:
    """Converts a value by the methods that it offers, so that no framework is imported."""
    if hasattr(value, "toarray"):
        value = value.toarray()
    elif np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    elif isinstance(value, list | tuple) and any(hasattr(row, "detach") for row in value):
        value = list(map(to_array, value))
    array = as_numpy(value)
    return array.astype(np.float32) if array.dtype.kind == "V" and "float" in array.dtype.name else array


def _stack(rows: Any, what: str, kinds: str) -> np.ndarray:
    """Stacks rows one by one, so that an error can name the one at fault."""
    arrays = []
    for number, row in enumerate(rows):
        try:
            arrays.append(to_array(row.tolist() if getattr(row, "dtype", None) == np.object_ else row))
        except ValueError:
            raise InputError(f"row {number} of the {what} is ragged: its parts differ in length") from None
        if arrays[-1].dtype.kind not in kinds:
            raise InputError(f"the {what} must be numbers, but row {number} is {row!r:.80}")
    usual = Counter(array.shape for array in arrays).most_common(1)
    for number, array in enumerate(arrays):
        if array.shape != usual[0][0]:
            raise InputError(f"row {number} of the {what} has shape {array.shape}, but others {usual[0][0]}")
    return np.array(arrays)


def _read_inputs(value: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):
        x = to_array(value)
        if x.dtype.kind in "buif":
            return x
        if x.ndim == 0:
            raise TypeError
    return _stack(value, "inputs", "buif")


def _as_ragged_rows(value: Any) -> list[np.ndarray] | None:
    """Returns the rows, if they are sequences of numbers that differ in nothing but their length."""
    if not isinstance(value, list | tuple) and getattr(value, "dtype", None) != np.object_:
        return None
    with contextlib.suppress(ValueError, TypeError):
        rows = list(map(to_array, value))
        numbers = all(row.ndim in (1, 2) and row.dtype.kind in "buif" for row in rows)
        if numbers and len({row.shape[1:] for row in rows}) == 1 < len(set(map(len, rows))):
            return rows
    return None


def _from_ragged(rows: list[np.ndarray], options: DataOptions, wanted: InputSpec) -> Dataset:
    dtype = np.result_type(*{row.dtype for row in rows if len(row)})
    if wanted.rate(options):
        return Dataset(padded(rows, 0, dtype))
    if (fill := stated_padding(options, wanted.padding, wanted.vocabulary)) is None:
        if options.padding is not None or (rows[0].ndim == 1 and any(0 in row for row in rows)):
            raise InputError(f"the rows differ in length, but {NO_FILL}")
        fill = None if wanted.domain else 0
    x = padded(rows, fill or 0, dtype, options=options.only("padding_side"))
    return Dataset(x, options=DataOptions(padding=fill))


def _find_texts(value: Any) -> list[str] | None:
    """Returns the texts of a list or an array of strings, or else None. A list of words is one text."""
    kind = getattr(getattr(value, "dtype", None), "kind", "")
    if not isinstance(value, list | tuple) and kind not in ("O", "U", "T"):
        return None

    def text(row: Any) -> str | None:
        words = [row] if isinstance(row, str) else row if isinstance(row, list | tuple) else ()
        return " ".join(words).strip() if words and all(isinstance(word, str) for word in words) else None

    if getattr(value, "ndim", 1) != 1 or not len(value) or not is_wordy(text(next(iter(value))) or ""):
        return None
    texts = list(map(text, value))
    if None in texts:
        raise InputError(f"row {texts.index(None)} of the inputs is no text, as the first is")
    return [text or "" for text in texts]


def as_labels(value: Any, task: str | None = None) -> Labels:
    """Reads the labels that a caller holds. A pandas category keeps the order of its classes."""
    if find_task(task).by_word and (tags := join_tags(value)):
        return tags
    y = _read_label_array(value, task)
    column = value.iloc[:, 0] if hasattr(value, "iloc") and value.shape[1:] == (1,) else value
    if (classes := categories_of(column)) is None:
        return Labels(y)
    return Labels(np.array([str(label) for label in y.ravel()], object), classes)


def with_labels(data: Rows, labels: Labels) -> Rows:
    """Returns the data with these labels in place of its own."""
    if isinstance(data, Texts):
        return data._replace(y=labels.y, classes=labels.classes)
    are_names = bool(labels.classes) and labels.y.dtype.kind in "OUST"
    return dataclasses.replace(
        data, y=labels.y, classes=labels.classes, classes_sorted=are_names, folder_numbers=None
    )


def _read_label_array(value: Any, task: str | None) -> np.ndarray:
    if find_task(task).sequential and (rows := _as_ragged_rows(value)):
        return padded(rows, NO_TOKEN, float)
    if (boxes := read_boxes(value)) is not None:
        return boxes
    try:
        y = to_array(value)
    except ValueError:
        return _stack(value, "labels", "buifU")
    holds_rows = y.dtype == object and y.ndim == 1 and any(np.ndim(label) for label in y)
    return _stack(y, "labels", "buifU") if holds_rows else y


def _is_pair(value: Any) -> bool:
    """Tells whether a value is (x, y), as against two rows of inputs."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    if isinstance(value[0], Mapping):
        return not isinstance(value[1], Mapping)
    try:
        x, y = (part.shape if hasattr(part, "shape") else to_array(part).shape for part in value)
    except ValueError:
        return isinstance(value, tuple)  # ragged, which is reported by row
    if isinstance(value, tuple) and getattr(value[0], "dtype", None) == np.object_:
        return len(y) > 0  # rows that are yet to be stacked
    if isinstance(value, tuple) and len(x) > 1 and x == y:
        raise InputError(
            "a tuple of two like arrays may be (x, y) or two inputs; pass labels apart, or stack them"
        )
    return len(x) > 1 and (len(y) == 1 or (len(y) == 2 and isinstance(value, tuple)))


def _from_frame(frame: Any, options: DataOptions, wanted: InputSpec) -> Dataset | Texts:
    """Reads a pandas frame as its CSV file would be read."""
    try:
        is_timed = wanted.meaning.reads_series and (frame.index.dtype.kind == "M" or frame.index.name)
        table = DataTable.of_frame(frame.reset_index() if is_timed else frame, options)
        if holds_readings(table, wanted):
            return read_readings(table, wanted)
        holds_text = is_text(table.head, options, wanted)
        return read_texts(table, wanted) if holds_text else read_as_written(table, wanted)
    except InputError as error:
        raise InputError(f"the frame: {error}") from None


def _read_named_input(name: str, value: Any) -> np.ndarray:
    try:
        return _read_inputs(value)
    except (InputError, TypeError) as error:
        raise InputError(f"the input {name!r}: {str(error) or 'it must be rows of numbers'}") from None


def _holds_arrays(column: Any) -> bool:
    """Tells whether each row of a column is an array, as against one number or one text."""
    if isinstance(column, list | tuple):
        return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in column[:1])
    return len(getattr(column, "shape", ())) > 1


def _choose_inputs(
    value: Mapping[Any, Any], label: Any, options: DataOptions, wanted: InputSpec
) -> list[Any]:
    """Returns the keys of the model's inputs, or none if the columns together are a table."""
    names = [key for key in value if key != label]
    if len(wanted.inputs) > 1 or not names:
        check_names(names := list(wanted.inputs) or ["x"], value, "the dictionary")
        return names
    if options.x_key:
        check_names([options.x_key], value, "the data")
        return [options.x_key]
    if wanted.has_model and (named := [name for name in (*wanted.inputs, "x") if name in value]):
        return named[:1]
    if options.text_column or (wanted.meaning.by_word and any(_find_texts(value[key]) for key in names)):
        return []
    if len(names) == 1 or not (wanted.has_model or isinstance(value, Collected)):
        return names
    arrays = [key for key in names if _holds_arrays(value[key]) and key != options.label_column]
    if len(arrays) > 1 and wanted.has_model:
        raise InputError(
            f"the model takes one input, but the data holds {quote_names(arrays)}; choose with --x_key"
        )
    return names if len(arrays) > 1 else arrays


def _with_column(data: Rows, value: Mapping[Any, Any], key: Any, wanted: InputSpec) -> Rows:
    """Returns the data with that column as its labels."""
    labels, classes = as_labels(value[key], wanted.task), getattr(value, "classes", {}).get(key)
    if classes and (labels.y == -1).all():  # how Hugging Face marks a split whose labels are withheld
        return data._replace(y=None) if isinstance(data, Texts) else dataclasses.replace(data, y=None)
    return with_labels(data, labels._replace(classes=classes) if classes else labels)


def _from_columns(value: Mapping[str, Any], options: DataOptions, wanted: InputSpec) -> Dataset | Texts:
    """Reads columns with one number or text in each row as a table, whose last row is no footer."""
    import pandas as pd

    if wanted.meaning.by_word:  # whose words and tags come in lists
        columns = {name: list(column) for name, column in value.items()}
    else:
        columns = {name: column for name, column in value.items() if not _holds_arrays(column)}
    try:
        frame = pd.DataFrame({name: c if isinstance(c, list) else to_array(c) for name, c in columns.items()})
    except ValueError as error:
        raise InputError(f"the columns {quote_names(columns)} make no table: {error}") from None
    data: Any = _from_frame(frame, dataclasses.replace(options, footer=options.footer or 0), wanted)
    label = data.options.label_column
    is_named = data.y is not None and label in getattr(value, "classes", {}) and not options.footer
    return _with_column(data, value, label, wanted) if is_named else data


def _name_parts(value: Collected, wanted: InputSpec) -> Collected:
    """Names the parts of tuples: the model's inputs in their order, and then perhaps the labels."""
    parts = [value[key] for key in value if isinstance(key, int)]
    named = Collected({key: column for key, column in value.items() if not isinstance(key, int)})
    names = () if named else wanted.inputs if len(wanted.inputs) > 1 else ("x",)
    if len(parts) - len(names) not in (0, 1):
        raise InputError(
            f"each item of the data has {len(value)} parts, which are not the model's inputs and then the "
            "labels; give (x, y), or a dictionary with each input under its name"
        )
    named.update(zip((*names, "y"), parts, strict=False))
    return named


def _from_dictionary(value: Mapping[Any, Any], options: DataOptions, wanted: InputSpec) -> Dataset | Texts:
    """Reads the model's inputs by their names, and labels from another key such as y or labels."""
    if isinstance(value, Collected) and any(isinstance(key, int) for key in value):
        if 0 in value and len(value) <= 2 and len(wanted.inputs) < 2:
            data: Any = from_object(value[0], options, wanted)
            return _with_column(data, value, 1, wanted) if 1 in value else data
        value = _name_parts(value, wanted)
    others = {key: str(key).lower() for key in value if key not in wanted.inputs}
    asked = {name: key for name in ("y_key", "label_column") if (key := getattr(options, name)) in others}
    label = next(iter(asked.values())) if asked else named_labels(others)
    if not (names := _choose_inputs(value, label, options, wanted)):
        with_label = dataclasses.replace(options, label_column=options.label_column or label)
        return _from_columns(value, with_label, wanted).noting(**asked)
    if len(names) == 1:
        data = from_object(value[names[0]], options, wanted).noting(x_key=options.x_key)
    else:
        arrays = {name: _read_named_input(name, value[name]) for name in names}
        data = Dataset(**arrange_inputs(arrays, wanted.varied))
    if options.ignore_labels:
        return data
    if label is None and wanted.seeks_labels and isinstance(value, Collected):
        rest = {
            key: np.asarray(value[key]) for key in others if not (key in names or _holds_arrays(value[key]))
        }
        # Captions and names of files differ from row to row, as the names of classes do not.
        likely = {
            k: v
            for k, v in rest.items()
            if v.dtype.kind in "buif" or (v.dtype.kind == "U" and len(set(v)) < len(v))
        }
        label = unnamed_labels(others, likely, None, wanted, False)
    return data if label is None else _with_column(data.noting(**asked), value, label, wanted)


def from_object(value: Any, options: DataOptions, wanted: InputSpec) -> Dataset | Texts:
    """Reads data that is held in memory. A stream must have been collected."""
    if isinstance(value, Mapping):
        return _from_dictionary(value, options, wanted)
    if isinstance(value, Images):
        return fit_images(value, options, wanted.shape)
    if mixed := read_mixed_array(value, wanted):
        return mixed
    if pairs := find_pairs(value, wanted):
        return pairs
    if isinstance(value, tuple) and len(value) == 2 and (pairs := find_pairs(value[0], wanted)):
        return with_labels(pairs, as_labels(value[1], wanted.task))
    if isinstance(value, tuple) and len(value) == 2 and (texts := _find_texts(value[0])):
        return with_labels(Texts(texts), as_labels(value[1], wanted.task))
    if texts := _find_texts(value):
        return Texts(texts)
    if _is_pair(value):
        inputs: Any = from_object(value[0], options, wanted)
        return with_labels(inputs, as_labels(value[1], wanted.task))
    if hasattr(value, "iloc") and value.ndim == 2:
        return _from_frame(value, options, wanted)
    is_sequence = wanted.stepwise or wanted.vocabulary or wanted.meaning.sequential or wanted.rate(options)
    if (is_sequence or options.padding is not None) and (rows := _as_ragged_rows(value)):
        return _from_ragged(rows, options, wanted)
    try:
        return Dataset(_read_inputs(value))
    except TypeError:
        raise InputError(
            f"cannot read data from a {type(value).__name__}; "
            "give a path, array, tensor, frame, list or iterable of batches"
        ) from None
