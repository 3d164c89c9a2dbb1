"""Tells images from series and tables, whose shapes may be the same, by their values."""

import math

import numpy as np
from jaxtyping import Shaped

from jaxcov.data.domains import robust
from jaxcov.data.domains.images import TOP_LEVEL, ImageStatistics

_LEAST_SIDE, _LEAST_VALUES = 8, 64
_SURE_SIDE = 16  # no table of bytes has a square number of columns this large by chance
_ALIKE = 0.3  # the correlation of neighbouring pixels
_CLEARLY = math.log(1.5)


def _has_rows_of(x: Shaped[np.ndarray, "rows values"], width: int) -> bool:
    """Tells whether values that lie `width` apart, one above the other in a picture, are alike.

    They must be more alike than those half as far apart, which a smooth series' are not.
    """
    centred = x[:256] - x[:256].mean(axis=0, dtype=float)
    centred -= centred.mean(axis=1, keepdims=True)

    def correlation(distance: int) -> float:
        a, b = centred[:, :-distance], centred[:, distance:]
        return float((a * b).sum()) / (math.sqrt(np.square(a).sum() * np.square(b).sum()) or 1)

    return correlation(width) > max(_ALIKE, correlation(width // 2 + 1) + _ALIKE / 2)


def _fills_levels(x: np.ndarray, seen: ImageStatistics) -> bool:
    """Tells whether the values lie on an 8-bit grid and use it as a picture does."""
    if not seen.eight_bit:
        return False
    levels = np.unique(((x[:256] - seen.low) / seen.grid).round())
    return levels[-1] > TOP_LEVEL / 2 and (len(levels) >= _LEAST_SIDE or x.dtype == np.uint8)


def may_be_flattened(size: int) -> bool:
    return size >= _LEAST_VALUES


def flattened_shape(x: np.ndarray, seen: ImageStatistics) -> tuple[int, ...] | None:
    """Returns the shape of the images that flat rows hold, or None if they hold none.

    It is (values, 1, 1) where the values are pixels but do not show their arrangement.
    """
    size = x.shape[1]
    side, colour_side = math.isqrt(size), math.isqrt(size // 3)
    if not may_be_flattened(size) or not _fills_levels(x, seen):
        return None
    if side**2 == size and _has_rows_of(x, side):
        return side, side, 1
    # A table's columns are not all multiples of 1/255, though they may all be bytes.
    is_pixels = bool(np.any(seen.grid != 1))
    if 3 * colour_side**2 == size:
        is_pixels |= _has_rows_of(x, colour_side) or _has_rows_of(x, 3 * colour_side)
    if x.dtype == np.uint8:
        widths = (width for width in range(_LEAST_SIDE, size // _LEAST_SIDE + 1) if size % width == 0)
        is_square = size in (side**2, 3 * colour_side**2) and size >= _SURE_SIDE**2
        is_pixels = is_pixels or is_square or any(_has_rows_of(x, width) for width in widths)
    return (size, 1, 1) if is_pixels else None


def is_grey_image(x: np.ndarray, seen: ImageStatistics, height: int, width: int) -> bool:
    """Tells whether flat rows of this height and width are pictures, and not the steps of a series."""
    shorter, longer = sorted((height, width))
    # Bytes are pixels, unless they are small numbers or a few long channels.
    if x.dtype == np.uint8 and seen.eight_bit and (shorter >= _LEAST_SIDE or longer < 3 * shorter):
        return True
    if shorter == 1:
        return flattened_shape(x, seen) is not None
    if height == width:
        return seen.eight_bit or seen.in_usual_range or (height >= _LEAST_SIDE and _has_rows_of(x, width))
    if not _fills_levels(x, seen):
        return False
    if np.any(seen.grid != 1):
        return True
    return shorter >= _LEAST_SIDE and _has_rows_of(x, width)


def channel_axis(x: Shaped[np.ndarray, "rows a b"]) -> int:
    """Returns the axis of a series, 0 or 1, that lists its channels.

    Values vary less within a channel than across channels of different sizes. Where that does not decide, the
    shorter axis holds the channels.
    """

    means, deviations = (part.reshape(x.shape[1:]) for part in robust.moments(x.reshape(len(x), -1)))

    def log_deviation(axis: int) -> float:
        pooled = np.square(deviations).mean(axis=1 - axis) + means.var(axis=1 - axis)
        return float(np.log(pooled[pooled > 0]).mean()) / 2 if pooled.any() else 0.0

    if min(x.shape[1:]) > 1 and abs(gap := log_deviation(0) - log_deviation(1)) > _CLEARLY:
        return int(gap > 0)
    return int(x.shape[2] <= x.shape[1])
