"""Images brought to another size, or between grey and RGB."""

import math
from collections.abc import Collection

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from jaxcov.core.domain import cast_rounding
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.lazy import make_lazy_rows
from jaxcov.data.settings import DOWN, GEOMETRY, DataOptions

Size = tuple[int, int]  # height, width
Planes = Shaped[np.ndarray, "_channels _h _w"]

_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601-2, as in Pillow
_MAX_PIXELS = 2**28


def check_crop(size: Size, short_side: int | None) -> None:
    if short_side and short_side < max(size):
        raise InputError(f"--short_side={short_side} is too small for a crop of {size[0]}×{size[1]}")


def fit_within(source: Size, short: int, long: int) -> Size:
    """Returns the size in these proportions whose sides reach `short` or `long`, as DETR's processor does."""
    side = min(short, long * min(source) / max(source))
    if round(side) == min(source):
        return source
    height, width = (round(side) if n == min(source) else int(side * n / min(source)) for n in source)
    return height, width


def choose_size(sources: Collection[Size], options: DataOptions) -> Size:
    """Returns the size that --keep_aspect gives to images of these sizes."""
    assert options.keep_aspect
    median = sorted(sources, key=lambda size: size[0] / size[1])[len(sources) // 2]
    step = options.size_multiple or 1
    height, width = (max(side - side % step, step) for side in fit_within(median, *options.keep_aspect))
    return height, width


def place_crop(source: Size, size: Size, options: DataOptions) -> tuple[Size, tuple[int, int]]:
    """Returns the size to which an image is scaled, and the top and left of its crop to `size`."""
    if options.short_side is None:
        return size, (0, 0)
    down, across = (options.short_side * side // min(source) for side in source)
    if across * down > _MAX_PIXELS:
        raise InputError(f"an image of {source[0]}×{source[1]} is too narrow for --short_side")
    whole = math.floor if options.crop_rounding == DOWN else round
    return (down, across), (whole((down - size[0]) / 2), whole((across - size[1]) / 2))


def resize_image(image: Image.Image, size: Size, options: DataOptions) -> Image.Image:
    """Resizes as torchvision's Resize(size) does, or its Resize(short_side) and CenterCrop(size)."""
    (down, across), (top, left) = place_crop((image.height, image.width), size, options)
    scaled = image.resize((across, down), Image.Resampling[(options.resample or "bilinear").upper()])
    return scaled if (down, across) == size else scaled.crop((left, top, left + size[1], top + size[0]))


def _fit_planes(planes: Planes, size: Size, channels: int, options: DataOptions) -> Planes:
    dtype = planes.dtype
    if channels < len(planes):
        planes = cast_rounding(np.tensordot(_LUMA, planes, 1)[None], dtype)
    images = (Image.fromarray(plane if dtype == np.uint8 else plane.astype(np.float32)) for plane in planes)
    planes = cast_rounding(
        np.stack([np.asarray(resize_image(image, size, options)) for image in images]), dtype
    )
    return np.broadcast_to(planes, (channels, *size))


def resized(data: Dataset, options: DataOptions) -> Dataset:
    """Resizes arrays of images as --resize, --short_side and --channels say, keeping type and layout."""
    first = len(data.shape) == 3 and data.shape[0] <= 4 < data.shape[2]
    height, width, stored = (*data.shape[1:], data.shape[0]) if first else (*data.shape, 1)[:3]
    size, channels = options.resize or (height, width), options.channels or stored
    size = choose_size([size], options) if options.keep_aspect and not options.resize else size
    if channels != stored and stored not in (1, 3):
        raise InputError(f"--channels converts grey and RGB images, but these have {stored} channels")
    if options.short_side and not options.resize:
        raise InputError("--short_side needs --resize, the size of the crop")
    check_crop(size, options.short_side)
    noted = options.only(*GEOMETRY).given()
    if (*size, channels) == (height, width, stored) and not options.short_side:
        return data.noting(**noted)
    shape: tuple[int, ...] = (channels, *size) if first else (*size, channels)
    shape = size if len(data.shape) == 2 and channels == 1 else shape

    def read(row: int) -> np.ndarray:
        (image,) = data.take(slice(row, row + 1))
        planes = image if first else np.moveaxis(np.atleast_3d(image), -1, 0)
        planes = _fit_planes(planes, size, channels, options)
        return (planes if first else np.moveaxis(planes, 0, -1)).reshape(shape)

    x = make_lazy_rows(read, (len(data), *shape), data.x.dtype, data.row_names())
    return data.derived(x).noting(**noted)
