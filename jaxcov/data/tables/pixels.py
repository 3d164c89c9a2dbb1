"""Tables whose rows are flattened images. Only they become `uint8`."""

import math
import re

import numpy as np

from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.mapped import gather_bytes, pieces
from jaxcov.data.settings import DataOptions, Hint
from jaxcov.data.tables.columns import MNIST_PIXELS

_PIXEL = re.compile(r"(pixel|pix|px)[-_ .]?\d.*|\d+x\d+", re.IGNORECASE)


def _brightest(x: np.ndarray) -> float:
    """Returns the largest value if all are whole and from 0 to 255, or else 0. NaNs are reported later."""
    most = 0.0
    for piece in map(np.nan_to_num, pieces(x)):
        if piece.min() < 0 or piece.max() > 255 or (piece != piece.round()).any():
            return 0
        most = max(most, piece.max())
    return most


def _row_shape(data: Dataset, hint: Hint) -> tuple[int, ...]:
    (count,) = data.shape
    shape = tuple(size or 0 for size in hint or ())
    fits = len(shape) in (2, 3) and math.prod(shape) == count
    if fits and shape[2:] == (1,):
        return shape[:2]
    if fits and len(shape) == 3:
        height, width, channels = shape
        raise InputError(
            f"its rows may hold each pixel's channels together (--row_shape={height},{width},{channels}) "
            f"or one channel after another (--row_shape={channels},{height},{width}); say which"
        )
    if fits:  # perhaps a sequence, whose small counts are no grey levels
        return (count,) if 1 < _brightest(data.x) <= 127 else shape
    side = math.isqrt(count)
    named = data.features is not None and all(map(_PIXEL.fullmatch, data.features))
    likely = side * side == count and (named or count == MNIST_PIXELS)
    return (side, side) if likely and _brightest(data.x) > 127 else (count,)


def reshape_rows(data: Dataset, options: DataOptions, hint: Hint) -> Dataset:
    """Reshapes a table's rows as --row_shape or the model says, or as their names suggest."""
    shape = options.row_shape or _row_shape(data, hint)
    if math.prod(shape) != data.shape[0]:
        raise InputError(
            f"--row_shape={','.join(map(str, shape))} needs {math.prod(shape):,} columns of inputs, "
            f"but there are {data.shape[0]:,}"
        )
    x = data.x
    if len(shape) == 1:
        return data.noting(row_shape=shape)
    if _brightest(x) > 1:  # zeros and ones are scaled already
        data.check_finite()
        x = gather_bytes((piece.astype(np.uint8) for piece in pieces(x)), np.uint8)
    return data.derived(x.reshape(len(data), *shape), features=None).noting(row_shape=shape)
