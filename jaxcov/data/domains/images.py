"""The range of an image's values, and the grid of 256 levels on which they lie if they came from 8 bits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcov.core.domain import IMAGE, PerValue
from jaxcov.data.dataset import Dataset
from jaxcov.data.domains import robust
from jaxcov.data.domains.base import DomainOptions, Inferred, outer_bounds, uniform_domain
from jaxcov.data.domains.grids import find_grid, is_on_grid, rounding_of

Values = Float[np.ndarray, "rows values"]

TOP_LEVEL = 255
DIMMEST = 32  # whole numbers that all stay below this are codes or counts, and no grey levels
_FEWEST_ON_USUAL = 8  # fewer distinct values may lie on the grid of a usual range by chance
_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0))


class ImageStatistics(NamedTuple):
    """The range and grid of images. Each is one number or one for each value, in the data's units."""

    low: PerValue
    high: PerValue
    grid: PerValue  # between two levels, or 0 if any number is legal
    spread: PerValue  # the range of all 256 levels, of which the data may show fewer

    @classmethod
    def uniform(cls, low: float, high: float, grid: float) -> "ImageStatistics":
        return cls(*(np.array(value, float) for value in (low, high, grid, high - low)))

    @property
    def eight_bit(self) -> bool:
        """Whether the values are 256 levels, however those are scaled."""
        return bool(np.all(self.grid > 0) and np.allclose(self.spread, TOP_LEVEL * self.grid))

    @property
    def in_usual_range(self) -> bool:
        return self.low.ndim == 0 and (self.low, self.high) in (*_USUAL_RANGES, (0, TOP_LEVEL))


GREY_LEVELS = ImageStatistics.uniform(0, TOP_LEVEL, 1)


def _by_channel(x: Values, channel: Int[np.ndarray, " values"], rounding: float) -> ImageStatistics | None:
    """Finds levels that each channel has scaled and shifted in its own way."""
    found = []
    for number in range(channel.max() + 1):
        values = x[:, channel == number]
        if not (grid := find_grid(values, rounding, TOP_LEVEL)):
            return None
        found.append((values.min(), values.max(), grid, TOP_LEVEL * grid))
    return ImageStatistics(*np.array(found).T[:, channel if channel.any() else 0])


def _less_mean_image(x: Values, rounding: float) -> ImageStatistics | None:
    """Finds levels from which a mean image was subtracted, which shifts each value's grid."""
    low, high = x.min(axis=0), x.max(axis=0)
    grid = find_grid(x - low, 2 * rounding, TOP_LEVEL)
    return ImageStatistics(low, high, np.array(grid), np.array(TOP_LEVEL * grid)) if grid else None


def _channel_layouts(shape: tuple[int, ...]) -> Iterator[Int[np.ndarray, " values"]]:
    """Yields the channel of each value. Flattened colour images may have their channels first or last."""
    size = int(np.prod(shape))
    yield np.arange(size) % shape[-1]
    if shape[1:] == (1, 1) and size % 3 == 0:
        yield from (np.arange(size) % 3, np.arange(size) // (size // 3))


def image_statistics(sample: np.ndarray, shape: tuple[int, ...]) -> ImageStatistics:
    """Returns what flat rows of finite numbers show about images of this (height, width, channels)."""
    x, floating = sample.astype(float), sample.dtype.kind == "f"
    least, most = float(x.min()), float(x.max())
    whole = not floating or bool((x == x.round()).all())
    if whole and least >= 0 and DIMMEST <= most <= TOP_LEVEL:
        return GREY_LEVELS
    lows, highs = robust.extent(x.reshape(-1, shape[-1]))
    usual = [(low, high) for low, high in _USUAL_RANGES if low <= lows.min() and highs.max() <= high]
    if not floating:
        return ImageStatistics.uniform(min(lows.min(), 0), max(highs.max(), 1), 1)
    rounding = rounding_of(sample.dtype) * max(-lows.min(), highs.max())
    telling = len(np.unique(x[:64])) >= _FEWEST_ON_USUAL or (whole and least < most)
    for low, high in usual if telling else ():
        if is_on_grid(x[(low <= x) & (x <= high)] - low, (high - low) / TOP_LEVEL, rounding):
            return ImageStatistics.uniform(low, high, (high - low) / TOP_LEVEL)
    for channel in _channel_layouts(shape):
        if found := _by_channel(x, channel, rounding):
            return found
    if found := _less_mean_image(x, rounding):
        return found
    # Channels of very different sizes are measurements, each with its own range.
    if not 0 < 8 * (highs - lows).min() < (highs - lows).max():
        if usual:
            return ImageStatistics.uniform(*usual[0], 0)
        if lows.min() >= 0 and TOP_LEVEL / 2 < highs.max() <= TOP_LEVEL:
            return ImageStatistics.uniform(0, TOP_LEVEL, 0)
    channel = next(_channel_layouts(shape)) if shape[-1] > 1 else np.array(0)
    spreads = np.where(highs > lows, highs - lows, (highs - lows).max() or 1)
    return ImageStatistics(*(np.array(part[channel]) for part in (lows, highs, 0 * lows, spreads)))


def _within_bounds(seen: ImageStatistics, data: Dataset, options: DomainOptions) -> ImageStatistics:
    low, high = outer_bounds(data, options.bounds)
    if options.bounds is None:
        return seen._replace(low=np.maximum(seen.low, low), high=np.minimum(seen.high, high))
    # Floats whose stated range holds more than 256 levels are not those levels.
    if not seen.grid.any() or (
        data.x.dtype.kind == "f" and high - low > 1.01 * seen.spread.max() and seen.grid.max() != 1
    ):
        return ImageStatistics.uniform(low, high, 0)
    # The bounds move inwards onto the grid.
    low = seen.low + np.ceil((low - seen.low) / seen.grid - 1e-3) * seen.grid
    high = seen.low + np.floor((high - seen.low) / seen.grid + 1e-3) * seen.grid
    return ImageStatistics(low, high, seen.grid, high - low)


def image_domain(
    data: Dataset, seen: ImageStatistics, shape: tuple[int, ...], channels_first: bool, options: DomainOptions
) -> Inferred:
    low, high, grid, spread = _within_bounds(seen, data, options)
    on_grid = bool(grid.any())
    domain = uniform_domain(0, float(spread.max()), integer=on_grid, kind=IMAGE, shape=shape).replace(
        low=low,
        high=high,
        grid=grid if on_grid else 1.0,
        spread=spread,
        channels_first=channels_first,
        eight_bit=data.x.dtype == np.uint8,
        grey_levels=(seen.in_usual_range and bool(seen.high == TOP_LEVEL))
        or options.bounds == (0, TOP_LEVEL),
    )
    layout = f"{shape[0]:,} values" if shape[1:] == (1, 1) else "×".join(map(str, shape))
    if channels_first:
        layout += ", channels first"
    values = "values" if not on_grid else "whole numbers" if np.all(grid == 1) else "8-bit levels"
    description = f"images ({layout}) of {values} from {low.min():.4g} to {high.max():.4g}"
    return Inferred(domain, description, statistics=seen)
