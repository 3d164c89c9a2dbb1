"""Labels, checked against what a model can answer."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.data.dataset import Dataset
from jaxcov.errors import InputError


def _columns(data: Dataset) -> Float[np.ndarray, "rows columns"]:
    if data.y is None:
        raise InputError(f"{data.source or 'the data'} has no labels; if they are not called y, give --y_key")
    if data.y.dtype.kind not in "buif":
        raise InputError(f"the labels must be numbers, got {data.y.dtype}")
    y = data.y.reshape(len(data), -1).astype(float)
    if not (finite := np.isfinite(y).all(axis=1)).all():
        raise InputError(f"the label of row {data.first_row + finite.argmin()} is a NaN or an infinity")
    return y


def _is_distribution(y: Float[np.ndarray, "rows columns"]) -> Bool[np.ndarray, " rows"]:
    return (y >= 0).all(axis=1) & (np.abs(y.sum(axis=1) - 1) < 0.01)


def class_labels(data: Dataset, classes: int | None = None) -> Int[np.ndarray, " rows"]:
    """From class numbers or one-hot rows."""
    y = _columns(data)
    if y.shape[1] > 1 and classes not in (None, y.shape[1]):
        raise InputError(f"the model has {classes} classes, but each label holds {y.shape[1]} numbers")
    if y.shape[1] > 1 and not (fits := _is_distribution(y)).all():
        raise InputError(
            f"the label of row {data.first_row + fits.argmin()} is neither a class number nor one-hot"
        )
    y = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0]
    if (wrong := (y % 1 != 0) | (y < 0) | (y >= (classes or 2**31))).any():
        wanted = f"one of the model's classes, 0 to {classes - 1}" if classes else "a class number"
        raise InputError(
            f"the label of row {data.first_row + wrong.argmax()}, {y[wrong][0]:g}, is not {wanted}"
        )
    return y.astype(np.int32)


def target_values(data: Dataset, outputs: int | None = None) -> Float[np.ndarray, "rows outputs"]:
    y = _columns(data)
    if outputs not in (None, y.shape[1]):
        raise InputError(f"the model has {outputs} outputs, but each label holds {y.shape[1]} numbers")
    return y.astype(np.float32)


def are_quantities(data: Dataset) -> bool:
    """True for labels that cannot be classes."""
    if data.y is None:
        return False
    y = _columns(data)
    return not (_is_distribution(y) if y.shape[1] > 1 else y % 1 == 0).all()
