"""Tells images from series and tables, whose shapes may be the same, by their values."""

import math

import numpy as np
from jaxtyping import Float

from jaxcov.data import robust
from jaxcov.data.domains.images import TOP_LEVEL, ImageStatistics

_LEAST_SIDE, _LEAST_VALUES = 8, 64
_SURE_SIDE = 16  # no table has just this many columns squared, all of them bytes, by chance
_ALIKE = 0.3  # the correlation of neighbouring pixels
_CLEARLY = math.log(1.5)


def _is_smooth(x: Float[np.ndarray, "rows values"], distance: int) -> bool:
    """Whether values this far apart within a row rise and fall together from row to row."""
    centred = x[:256] - x[:256].mean(axis=0, dtype=float)
    a, b = centred[:, :-distance], centred[:, distance:]
    return bool((a * b).sum() > _ALIKE * math.sqrt(np.square(a).sum() * np.square(b).sum()))


def _fills_levels(x: np.ndarray, seen: ImageStatistics) -> bool:
    """Whether the values lie on an 8-bit grid and use it as a picture does."""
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
    if side**2 == size and _is_smooth(x, 1) and _is_smooth(x, side):
        return side, side, 1
    square = side if side**2 == size else colour_side if 3 * colour_side**2 == size else 0
    # A table's columns are not all multiples of 1/255, though they may all be bytes.
    scaled = bool(np.any(seen.grid != 1))
    return (size, 1, 1) if scaled or square >= _SURE_SIDE or _is_smooth(x, 1) or _is_smooth(x, 3) else None


def is_grey_image(x: np.ndarray, seen: ImageStatistics, height: int, width: int) -> bool:
    """Whether flat rows of this height and width are pictures, and not the steps of a series."""
    shorter, longer = sorted((height, width))
    # Bytes are pixels, unless they are small numbers or a few long channels.
    if x.dtype == np.uint8 and seen.eight_bit and (shorter >= _LEAST_SIDE or longer < 3 * shorter):
        return True
    if shorter == 1:
        return flattened_shape(x, seen) is not None
    if height == width:
        return (
            seen.eight_bit
            or seen.in_usual_range
            or (height >= _LEAST_SIDE and _is_smooth(x, 1) and _is_smooth(x, width))
        )
    if not _fills_levels(x, seen):
        return False
    if np.any(seen.grid != 1):
        return True
    return shorter >= _LEAST_SIDE and _is_smooth(x, 1) and _is_smooth(x, width)


def channel_axis(x: Float[np.ndarray, "rows a b"]) -> int:
    """Returns the axis of a series, 0 or 1, that lists its channels.

    Values vary less within a channel than across channels of different sizes. Where that does not decide, the
    shorter axis holds the channels.
    """

    def log_deviation(axis: int) -> float:
        deviations = robust.moments(np.moveaxis(x, axis + 1, 2).reshape(-1, x.shape[axis + 1]))[1]
        return float(np.log(deviations[deviations > 0]).mean()) if deviations.any() else 0.0

    if min(x.shape[1:]) > 1 and abs(gap := log_deviation(0) - log_deviation(1)) > _CLEARLY:
        return int(gap > 0)
    return int(x.shape[2] <= x.shape[1])
