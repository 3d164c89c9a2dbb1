"""Brings each image's own number of boxes into one array of labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcov.core.errors import InputError
from jaxcov.core.inputs import as_numpy
from jaxcov.core.task_names import CROWD, NO_OBJECT

BoxLabels = Float[np.ndarray, "rows _boxes 5"]  # left, top, right, bottom and class


def stack_boxes(rows: Sequence[np.ndarray]) -> BoxLabels:
    y = np.full((len(rows), max(1, *map(len, rows)), 5), NO_OBJECT, np.float32)
    for row, boxes in zip(y, rows, strict=True):
        row[: len(boxes)] = boxes.reshape(-1, 5)
    return y


def _tabulate_target(target: Mapping[str, Any]) -> np.ndarray:
    boxes, labels = as_numpy(target["boxes"]), as_numpy(target["labels"]).ravel()
    crowds = as_numpy(target.get("iscrowd", np.zeros(len(labels)))).ravel()
    if boxes.size != 4 * len(labels) or len(crowds) != len(labels) or labels.dtype.kind not in "uif":
        raise InputError(f"boxes of shape {boxes.shape} need a class number each, but have {labels}")
    return np.c_[boxes.reshape(-1, 4), np.where(crowds, CROWD, labels.astype(float))]


def read_boxes(value: Any) -> BoxLabels | None:
    """Reads a list of torchvision's targets, or of tables with unequal numbers of boxes, if it is one."""
    if not isinstance(value, list | tuple) or not value:
        return None
    if all(isinstance(row, Mapping) and {"boxes", "labels"} <= row.keys() for row in value):
        return stack_boxes(list(map(_tabulate_target, value)))
    try:
        if len(set(map(len, value))) == 1:
            return None
        tables = list(map(as_numpy, value))
    except (TypeError, ValueError):  # its rows are no tables
        return None
    are_boxes = all((each.shape[1:] == (5,) or not each.size) and each.dtype.kind in "uif" for each in tables)
    return stack_boxes(tables) if are_boxes else None
