"""From what `--data` says to a data set."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.data.classes import numbered
from jaxcov.data.dataset import Dataset
from jaxcov.data.objects import as_labels, from_object
from jaxcov.data.resizing import resized
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.sources import read_labels, read_source
from jaxcov.errors import InputError
from jaxcov.files import PathLike
from jaxcov.options import refuse_unknown

Data = Dataset | PathLike | ArrayLike | tuple[Any, Any]

_GEOMETRY = ("resize", "short_side", "channels")


def _fitted(data: Dataset, options: DataOptions) -> Dataset:
    """Resizes arrays of images. The reader of image files has done so already."""
    asked, done = (any(getattr(each, name) for name in _GEOMETRY) for each in (options, data.options))
    if not asked or done or len(data.shape) not in (2, 3):
        return data
    return dataclasses.replace(resized(data, options), whole=data.whole and resized(data.whole, options))


def _labelled(data: Dataset, labels: ArrayLike | None, options: DataOptions) -> Dataset:
    new = {name: value for name, value in options.given().items() if getattr(data.options, name) != value}
    if options.ignore_labels:
        data = dataclasses.replace(data, y=None, classes=None, classes_sorted=False)
    elif labels is not None or "label_file" in new:
        y = read_labels(Path(new["label_file"])) if labels is None else as_labels(labels)
        data = dataclasses.replace(data, y=y, classes=None, classes_sorted=False)
    elif "class_names" in new and data.y is not None and data.y.dtype.kind == "i" and data.classes_sorted:
        data = dataclasses.replace(data, y=np.array(data.classes, object)[data.y])  # to be numbered anew
    elif data.options.class_names:
        return data
    noted = {name: new[name] for name in ("label_file", "class_names", "ignore_labels") if name in new}
    return numbered(data, options.class_names or data.options.class_names).noting(**noted)


def _check_applied(data: Dataset, options: DataOptions) -> None:
    for name, value in options.given().items():
        used = getattr(data.options, name)
        if name == "rows" or used == value:
            continue
        flag = f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        cause = "" if used is None else f", which was loaded with {name}={used!r}; load it again"
        raise InputError(f"{flag} does not apply to {data.source or 'an array'}{cause}")


def load_data(
    data: Data,
    labels: ArrayLike | PathLike | None = None,
    *,
    training: bool = False,
    input_shape: Hint = None,
    lenient: bool = False,
    **settings: Any,
) -> Dataset:
    """Reads a file, a folder or a named set, or wraps an array, a tensor, a frame, a list or a pair (x, y).

    The settings are the fields of `DataOptions`, such as `split`, `rows`, `resize` and `label_column`.
    For `training` the default split is train. `input_shape` is the model's, channels last: image files are
    fitted to it, and it tells pixels and labels in a table. With `lenient`, for settings that were meant for
    another data set, those that do not apply to this kind of data are passed over, and so is `label_file`.
    """
    refuse_unknown(settings, DataOptions)
    options = DataOptions(**(settings | {"label_file": None} if lenient else settings))
    if isinstance(labels, str | os.PathLike):
        options, labels = dataclasses.replace(options, label_file=os.fspath(labels)), None
    if isinstance(data, str | os.PathLike):
        data = read_source(os.fspath(data), options, training, input_shape)
    elif not isinstance(data, Dataset):
        data = from_object(data, options, input_shape)
    data = _labelled(_fitted(data, options), labels, options)
    if not lenient:
        _check_applied(data, options)
    if data.source is None:
        # A run saves such data as it now is, so reading that again must not repeat the steps.
        data = dataclasses.replace(data, options=DataOptions(rows=data.options.rows))
    data = data.narrowed(options.rows)
    data.check_finite()
    return data
