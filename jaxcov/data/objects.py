"""Data that a Python caller holds: arrays, tensors, frames, lists and pairs."""

import contextlib
from collections import Counter
from typing import Any

import numpy as np

from jaxcov.data.cells import SAMPLE_ROWS, Cells, is_wordy
from jaxcov.data.columns import choose_columns
from jaxcov.data.corpus import Texts, from_cells, is_text
from jaxcov.data.dataset import Dataset
from jaxcov.data.padding import NO_FILL, padded, stated_padding
from jaxcov.data.pixels import shaped
from jaxcov.data.settings import DataOptions
from jaxcov.data.tasks import NO_TOKEN, SEQUENCE_TASKS
from jaxcov.data.wanted import Wanted
from jaxcov.errors import InputError


def _converted(value: Any) -> np.ndarray:
    """By what the value offers, so that no framework is imported."""
    if hasattr(value, "detach"):  # a torch tensor; NumPy lacks its narrow floats
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    elif hasattr(value, "toarray"):
        value = value.toarray()
    elif np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    elif isinstance(value, list | tuple) and any(hasattr(row, "detach") for row in value):
        value = list(map(_converted, value))
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "V" and "float" in array.dtype.name else array


def _stacked(rows: Any, what: str, kinds: str) -> np.ndarray:
    """Row by row, to name the one at fault."""
    arrays = []
    for number, row in enumerate(rows):
        try:
            arrays.append(_converted(row.tolist() if getattr(row, "dtype", None) == np.object_ else row))
        except ValueError:
            raise InputError(f"row {number} of the {what} is ragged: its parts differ in length") from None
        if arrays[-1].dtype.kind not in kinds:
            raise InputError(f"the {what} must be numbers, but row {number} is {row!r:.80}")
    usual = Counter(array.shape for array in arrays).most_common(1)
    for number, array in enumerate(arrays):
        if array.shape != usual[0][0]:
            raise InputError(f"row {number} of the {what} has shape {array.shape}, but others {usual[0][0]}")
    return np.array(arrays)


def _inputs(value: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):
        x = _converted(value)
        if x.dtype.kind in "buif":
            return x
        if x.ndim == 0:
            raise TypeError
    return _stacked(value, "inputs", "buif")


def _ragged(value: Any) -> list[np.ndarray] | None:
    """The rows, if they are sequences of numbers that differ in nothing but their length."""
    if not isinstance(value, list | tuple) and getattr(value, "dtype", None) != np.object_:
        return None
    with contextlib.suppress(ValueError, TypeError):
        rows = list(map(_converted, value))
        numbers = all(row.ndim in (1, 2) and row.dtype.kind in "buif" for row in rows)
        if numbers and len({row.shape[1:] for row in rows}) == 1 < len(set(map(len, rows))):
            return rows
    return None


def _from_ragged(rows: list[np.ndarray], options: DataOptions, wanted: Wanted) -> Dataset:
    dtype = np.result_type(*{row.dtype for row in rows if len(row)})
    if wanted.rate(options):
        return Dataset(padded(rows, 0, dtype))
    if (fill := stated_padding(options, wanted.padding, wanted.vocabulary)) is None:
        if options.padding is not None or (rows[0].ndim == 1 and any(0 in row for row in rows)):
            raise InputError(f"the rows differ in length, but {NO_FILL}")
        fill = None if wanted.domain else 0
    x = padded(rows, fill or 0, dtype, options=options.only("padding_side"))
    return Dataset(x, options=DataOptions(padding=fill))


def _texts(value: Any) -> list[str] | None:
    """A list or an array of strings. A list of words is one text."""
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


def as_labels(value: Any, task: str | None = None) -> np.ndarray:
    if task in SEQUENCE_TASKS and (rows := _ragged(value)):
        return padded(rows, NO_TOKEN, float)
    try:
        y = _converted(value)
    except ValueError:
        return _stacked(value, "labels", "buifU")
    holds_rows = y.dtype == object and y.ndim == 1 and any(np.ndim(label) for label in y)
    return _stacked(y, "labels", "buifU") if holds_rows else y


def _is_pair(value: Any) -> bool:
    """True for (x, y), as against two rows of inputs."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    try:
        x, y = (part.shape if hasattr(part, "shape") else _converted(part).shape for part in value)
    except ValueError:
        return isinstance(value, tuple)  # ragged, which is reported by row
    if isinstance(value, tuple) and getattr(value[0], "dtype", None) == np.object_:
        return len(y) > 0  # rows that are yet to be stacked
    if isinstance(value, tuple) and len(x) > 1 and x == y:
        raise InputError(
            "a tuple of two like arrays may be (x, y) or two inputs; pass labels apart, or stack them"
        )
    return len(x) > 1 and (len(y) == 1 or (len(y) == 2 and isinstance(value, tuple)))


def _cells(frame: Any, header: list[str]) -> Cells:
    values = frame.astype(object).where(frame.notna(), "").to_numpy()
    return Cells(header, [[str(cell).strip() for cell in row] for row in values], None)


def _from_frame(frame: Any, options: DataOptions, wanted: Wanted) -> Dataset | Texts:
    """A pandas frame is read as its CSV file would be."""
    if frame.empty:
        raise InputError(f"the inputs must be one or more rows of values, got shape {frame.shape}")
    header = [str(name).strip() for name in frame.columns]
    cells = [list(map(str, column)) for column in frame.head(SAMPLE_ROWS).to_numpy(object).T]
    try:
        if is_text(_cells(frame.head(SAMPLE_ROWS), header), options, wanted):
            return from_cells(_cells(frame, header), options, wanted.task)
        columns = choose_columns(header, cells, options, wanted.shape)
        inputs = frame.iloc[:, columns.inputs]
        if times := [name for name, dtype in inputs.dtypes.items() if dtype.kind in "mM"]:
            raise InputError(f"the inputs must be numbers, but the column {times[0]!r} holds times")
        narrow = all(dtype == np.float32 for dtype in inputs.dtypes)
        try:
            x = inputs.to_numpy(np.float32 if narrow else float, na_value=np.nan)
        except (TypeError, ValueError):
            x = _stacked(inputs.to_numpy(object), "inputs", "buif")
        y = None if columns.label is None else as_labels(frame.iloc[:, columns.label])
        return shaped(Dataset(x, y, columns.features, options=columns.options), options, wanted.shape)
    except InputError as error:
        raise InputError(f"the frame: {error}") from None


def from_object(value: Any, options: DataOptions, wanted: Wanted) -> Dataset | Texts:
    if isinstance(value, tuple) and len(value) == 2 and (texts := _texts(value[0])):
        return Texts(texts, as_labels(value[1], wanted.task))
    if texts := _texts(value):
        return Texts(texts)
    if _is_pair(value):
        inputs, y = from_object(value[0], options, wanted), as_labels(value[1], wanted.task)
        return inputs._replace(y=y) if isinstance(inputs, Texts) else inputs.derived(inputs.x, y=y)
    if hasattr(value, "iloc") and value.ndim == 2:
        return _from_frame(value, options, wanted)
    is_sequence = (
        wanted.stepwise or wanted.vocabulary or wanted.task in SEQUENCE_TASKS or wanted.rate(options)
    )
    if (is_sequence or options.padding is not None) and (rows := _ragged(value)):
        return _from_ragged(rows, options, wanted)
    try:
        return Dataset(_inputs(value))
    except TypeError:
        raise InputError(
            f"cannot read data from a {type(value).__name__}; give a path, array, tensor, frame or list"
        ) from None
