"""Data that a Python caller holds: arrays, tensors, frames, lists and pairs."""

import contextlib
from collections import Counter
from typing import Any

import numpy as np

from jaxcov.data.columns import choose_columns
from jaxcov.data.dataset import Dataset
from jaxcov.data.pixels import shaped
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.errors import InputError

_SAMPLE_ROWS = 200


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


def as_labels(value: Any) -> np.ndarray:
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


def _from_frame(frame: Any, options: DataOptions, hint: Hint) -> Dataset:
    """A pandas frame is read as its CSV file would be."""
    if frame.empty:
        raise InputError(f"the inputs must be one or more rows of values, got shape {frame.shape}")
    header = [str(name).strip() for name in frame.columns]
    cells = [list(map(str, column)) for column in frame.head(_SAMPLE_ROWS).to_numpy(object).T]
    try:
        columns = choose_columns(header, cells, options, hint)
        inputs = frame.iloc[:, columns.inputs]
        if times := [name for name, dtype in inputs.dtypes.items() if dtype.kind in "mM"]:
            raise InputError(f"the inputs must be numbers, but the column {times[0]!r} holds times")
        narrow = all(dtype == np.float32 for dtype in inputs.dtypes)
        try:
            x = inputs.to_numpy(np.float32 if narrow else float, na_value=np.nan)
        except (TypeError, ValueError):
            x = _stacked(inputs.to_numpy(object), "inputs", "buif")
        y = None if columns.label is None else as_labels(frame.iloc[:, columns.label])
        return shaped(Dataset(x, y, columns.features, options=columns.options), options, hint)
    except InputError as error:
        raise InputError(f"the frame: {error}") from None


def from_object(value: Any, options: DataOptions, hint: Hint) -> Dataset:
    if _is_pair(value):
        inputs = from_object(value[0], options, hint)
        return inputs.derived(inputs.x, y=as_labels(value[1]))
    if hasattr(value, "iloc") and value.ndim == 2:
        return _from_frame(value, options, hint)
    try:
        return Dataset(_inputs(value))
    except TypeError:
        raise InputError(
            f"cannot read data from a {type(value).__name__}; give a path, array, tensor, frame or list"
        ) from None
