"""From what `--data` says to a data set."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcov.data.arrays import read_npy, read_npz, usual_split
from jaxcov.data.dataset import DataOptions, Dataset
from jaxcov.data.drebin import read_drebin
from jaxcov.data.named import NAMED
from jaxcov.errors import InputError
from jaxcov.files import PathLike, as_path
from jaxcov.options import refuse_unknown

Data = Dataset | PathLike | ArrayLike


def _from(source: str, data: Dataset) -> Dataset:
    if not data.sparse:
        data.x.flags.writeable = False  # a run records the source, so the inputs must stay what it holds
    return dataclasses.replace(data, source=source, whole=data)


def _read(spec: str, options: DataOptions, training: bool) -> Dataset:
    if spec.lower() in NAMED:
        return _from(spec.lower(), NAMED[spec.lower()](options.split or usual_split(training)))
    path = as_path(spec)
    if not spec or not path.exists():
        raise InputError(f"{spec}: no such file or folder, nor a named data set ({', '.join(NAMED)})")
    if path.is_dir():
        data = read_drebin(path)
    elif path.suffix.lower() == ".npz":
        data = read_npz(path, options, training)
    elif path.suffix.lower() == ".npy":
        data = read_npy(path)
    else:
        raise InputError(
            f"cannot read data from {path}; give an .npz or .npy file, or a folder of feature lists"
        )
    return _from(str(path.absolute()), data)


def _array(value: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"the {what} do not form an array: {error}") from None


def load_data(
    data: Data,
    labels: ArrayLike | None = None,
    *,
    training: bool = False,
    input_shape: tuple[int | None, ...] | None = None,
    lenient: bool = False,
    **settings: Any,
) -> Dataset:
    """Reads a file, a folder or a named set, or wraps an array.

    The settings are `split`, `rows`, `x_key` and `y_key`. For `training` the default split is train.
    """
    refuse_unknown(settings, DataOptions)
    options = DataOptions(**settings)
    if isinstance(data, str | Path):
        data = _read(str(data), options, training)
    elif not isinstance(data, Dataset):
        data = Dataset(_array(data, "inputs"))
    for name, value in options.given().items():
        if name != "rows" and not lenient and getattr(data.options, name) != value:
            raise InputError(f"--{name}={value} does not apply to {data.source or 'an array'}")
    if labels is not None:
        data = dataclasses.replace(data, y=_array(labels, "labels"))
    data = data.narrowed(options.rows)
    data.check_finite()
    return data
