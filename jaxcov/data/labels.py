"""Labels, checked against what a model can answer."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.readers.text import some

_NO_LABELS = "give --y_key for another array than y, --label_file, or a subfolder of images for each class"


def _label_of(data: Dataset, wrong: Bool[np.ndarray, " rows"]) -> str:
    return f"the label of {data.describe_row(int(wrong.argmax()))}"


def _columns(data: Dataset) -> Float[np.ndarray, "rows columns"]:
    if data.y is None:
        advice = "name their column with --label_column" if data.options.label_column else _NO_LABELS
        raise InputError(f"{data.source or 'the data'} has no labels; {advice}")
    if data.y.dtype.kind not in "buif":
        raise InputError(f"the labels must be numbers, got {data.y.dtype}")
    y = data.y.reshape(len(data), -1).astype(float)
    if not (finite := np.isfinite(y).all(axis=1)).all():
        raise InputError(f"{_label_of(data, ~finite)} is a NaN or an infinity, or is missing")
    return y


def is_distribution(y: Float[np.ndarray, "rows columns"]) -> Bool[np.ndarray, " rows"]:
    return (y >= 0).all(axis=1) & (np.abs(y.sum(axis=1) - 1) < 0.01)


def class_labels(data: Dataset, classes: int | None = None) -> Int[np.ndarray, " rows"]:
    """Returns each row's class, from labels that are class numbers or one-hot rows."""
    y = _columns(data)
    if data.classes_sorted and data.classes and classes not in (None, len(data.classes)):
        raise InputError(
            f"the model has {classes} classes but the data names {len(data.classes)} ({some(data.classes)}), "
            "so their numbers are unknown; list the model's classes in order with --class_names, "
            "or give --ignore_labels, or --task=embedding if its outputs are no class scores"
        )
    if y.shape[1] > 1 and classes not in (None, y.shape[1]):
        raise InputError(f"the model has {classes} classes, but each label holds {y.shape[1]} numbers")
    if y.shape[1] > 1 and not (fits := is_distribution(y)).all():
        raise InputError(f"{_label_of(data, ~fits)} is neither a class number nor one-hot")
    y = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0]
    if (wrong := (y % 1 != 0) | (y < 0) | (y >= (classes or 2**31))).any():
        wanted = f"one of the model's classes, 0 to {classes - 1}" if classes else "a class number"
        values = ",".join(f"{value:g}" for value in np.unique(y))
        renumbered = len(np.unique(y)) == (classes or 2)
        advice = f"; give --class_names={values} to number them in that order" if renumbered else ""
        raise InputError(f"{_label_of(data, wrong)}, {y[wrong][0]:g}, is not {wanted}{advice}")
    return y.astype(np.int32)


def group_labels(data: Dataset) -> Int[np.ndarray, " rows"]:
    """Returns a number for each row, which is the same for the rows that have the same label."""
    return np.unique(_columns(data), axis=0, return_inverse=True)[1].ravel().astype(np.int32)


def target_values(data: Dataset, outputs: int | None = None) -> Float[np.ndarray, "rows outputs"]:
    y = _columns(data)
    if data.classes_sorted and data.classes:
        raise InputError(f"regression needs numbers, but the labels are names: {some(data.classes)}")
    if outputs not in (None, y.shape[1]):
        raise InputError(f"the model has {outputs} outputs, but each label holds {y.shape[1]} numbers")
    return y.astype(np.float32)


def label_sets(data: Dataset, labels: int | None = None) -> Int[np.ndarray, "rows labels"]:
    """Returns a 0 or a 1 for each label of each row."""
    y = _columns(data)
    if labels not in (None, y.shape[1]):
        raise InputError(
            f"the model has {labels} outputs, but {y.shape[1]} labels a row; give a 0 or a 1 for each"
        )
    if (wrong := np.any((y != 0) & (y != 1), axis=1)).any():
        raise InputError(f"{_label_of(data, np.asarray(wrong))} holds other numbers than 0 and 1")
    return y.astype(np.int32)


def sequence_targets(data: Dataset, task: str) -> Int[np.ndarray, "rows length"]:
    if data.y is None or data.y.ndim != 2 or data.y.dtype.kind != "i":
        raise InputError(
            f"--task={task} needs a sequence of tokens as each row's label, "
            f"which {data.source or 'the data'} does not have"
        )
    return data.y


def every_label(data: Dataset) -> Float[np.ndarray, "rows columns"]:
    """Returns the labels of the rows that --rows left out too, since a few show little of what they are."""
    y, whole = _columns(data), data.whole
    if (
        whole is None
        or whole.y is None
        or whole.y.dtype.kind not in "buif"
        or whole.y.size != len(whole) * y.shape[1]
    ):
        return y
    others = whole.y.reshape(len(whole), -1).astype(float)
    return np.concatenate([y, others[np.isfinite(others).all(axis=1)]])
