"""Brings masks, in the forms in which people store them, to class numbers on a model's own grid."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset

IGNORED = -1  # a pixel that does not count

_WHITE = 255
_NOISE = 32  # by which JPEG or smoothing may move black and white


def find_planes(y: np.ndarray, sizes: Sequence[tuple[int, ...]]) -> Shaped[np.ndarray, "rows h w c"] | None:
    """Returns labels with their channels last, if they have one of these heights and widths."""
    forms = [y[..., None]] if y.ndim == 3 else [y, np.moveaxis(y, 1, -1)] if y.ndim == 4 else []
    fitting = (form for form in forms if form.shape[1:3] in sizes and y.dtype.kind in "buif")
    return min(fitting, key=lambda form: form.shape[3], default=None)


def _to_numbers(planes: Shaped[np.ndarray, "rows h w c"], classes: int) -> Shaped[np.ndarray, "rows h w"]:
    if planes.shape[3] == 1:
        return planes[..., 0].view(np.uint8) if planes.dtype == bool else planes[..., 0]
    if planes.shape[3] != classes or ((planes != 0).sum(axis=3) > 1).any():
        raise InputError(
            f"the masks have {planes.shape[3]} channels, but are not one-hot in the model's {classes} "
            "classes; give one class number for each pixel"
        )
    return np.where(planes.any(axis=3), planes.argmax(axis=3), IGNORED)


def _is_black_and_white(values: np.ndarray, y: np.ndarray) -> bool:
    """Tells masks of 0 and 255, perhaps with soft edges, from class numbers beside an ignored 255."""
    if values[-1] < _WHITE - _NOISE or values.tolist() in ([0, 1, _WHITE], [1, _WHITE]):
        return False
    return bool(np.mean((y < _NOISE) | (y > _WHITE - _NOISE)) > 0.8 and np.mean(y == 1) < np.mean(y > _NOISE))


def read_mask_labels(
    data: Dataset,
    classes: int,
    ignored: int | None,
    image: tuple[int, int],
    places: Sequence[Float[np.ndarray, " _size"]],
) -> Int[np.ndarray, "rows h w"]:
    """Returns the class, or `IGNORED`, at the rows and columns that lie at these shares of the image."""
    grid = tuple(map(len, places))
    if data.y is None or (planes := find_planes(data.y, [image, grid])) is None:
        given = "no labels" if data.y is None else f"labels of shape {data.y.shape[1:]}"
        raise InputError(
            f"segmentation needs a mask of {image[0]}×{image[1]} for each image, but the data has {given}; "
            "give a folder of masks as --label_file, or give --ignore_labels"
        )
    if planes.shape[1:3] != grid:
        rows, columns = ((own * size).astype(int) for own, size in zip(places, image, strict=True))
        planes = planes[:, rows[:, None], columns]
    y = _to_numbers(planes, classes)
    values = np.unique(y)
    if classes == 2 and ignored is None and _is_black_and_white(values, y):
        return np.where(y < _NOISE, 0, np.where(y > _WHITE - _NOISE, 1, np.int16(IGNORED)))
    if ignored is None and classes <= _WHITE and values.tolist() == [0, _WHITE]:
        raise InputError(
            f"the masks hold only 0 and 255, but the model has {classes} classes; give masks of class "
            "numbers, or --ignore_label=255 if those pixels do not count"
        )
    ignored = _WHITE if ignored is None and classes <= _WHITE else ignored
    counted = values[~(values < 0) & (values != ignored)]
    if len(odd := counted[(counted % 1 != 0) | (counted >= classes)]):
        row = int(np.argmax([np.isin(mask, odd[0]).any() for mask in y]))
        raise InputError(
            f"the mask of {data.describe_row(row)} holds {odd[0]:g}, which is not one of the model's "
            f"classes, 0 to {classes - 1}; renumber the masks, or give --ignore_label={odd[0]:g} if it does "
            "not count"
        )
    return np.where((y < 0) | (y == ignored), np.int16(IGNORED), y.astype(np.int16))
