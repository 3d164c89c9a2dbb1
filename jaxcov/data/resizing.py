"""Images brought to another size, or between grey and RGB."""

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from jaxcov.core.domain import cast_rounding
from jaxcov.core.errors import InputError
from jaxcov.data.dataset import Dataset
from jaxcov.data.lazy import make_lazy_rows
from jaxcov.data.settings import DataOptions

Size = tuple[int, int]  # height, width
Planes = Shaped[np.ndarray, "_channels _h _w"]

_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601-2, as in Pillow
_MAX_PIXELS = 2**28


def check_crop(size: Size, short_side: int | None) -> None:
    if short_side and short_side < max(size):
        raise InputError(f"--short_side={short_side} is too small for a crop of {size[0]}×{size[1]}")


def resize_image(image: Image.Image, size: Size, short_side: int | None) -> Image.Image:
    """Resizes as torchvision's Resize(size) does, or its Resize(short_side) and CenterCrop(size)."""
    height, width = size
    if short_side is None:
        return image.resize((width, height), Image.Resampling.BILINEAR)
    across, down = (short_side * side // min(image.size) for side in image.size)
    if across * down > _MAX_PIXELS:
        raise InputError(f"an image of {image.height}×{image.width} is too narrow for --short_side")
    left, top = round((across - width) / 2), round((down - height) / 2)
    return resize_image(image, (down, across), None).crop((left, top, left + width, top + height))


def _fit_planes(planes: Planes, size: Size, channels: int, short_side: int | None) -> Planes:
    dtype = planes.dtype
    if channels < len(planes):
        planes = cast_rounding(np.tensordot(_LUMA, planes, 1)[None], dtype)
    images = (Image.fromarray(plane if dtype == np.uint8 else plane.astype(np.float32)) for plane in planes)
    planes = cast_rounding(
        np.stack([np.asarray(resize_image(image, size, short_side)) for image in images]), dtype
    )
    return np.broadcast_to(planes, (channels, *size))


def resized(data: Dataset, options: DataOptions) -> Dataset:
    """Resizes arrays of images as --resize, --short_side and --channels say, keeping type and layout."""
    first = len(data.shape) == 3 and data.shape[0] <= 4 < data.shape[2]
    height, width, stored = (*data.shape[1:], data.shape[0]) if first else (*data.shape, 1)[:3]
    size, channels = options.resize or (height, width), options.channels or stored
    if channels != stored and stored not in (1, 3):
        raise InputError(f"--channels converts grey and RGB images, but these have {stored} channels")
    if options.short_side and not options.resize:
        raise InputError("--short_side needs --resize, the size of the crop")
    check_crop(size, options.short_side)
    noted = {"resize": options.resize, "channels": options.channels, "short_side": options.short_side}
    if (*size, channels) == (height, width, stored) and not options.short_side:
        return data.noting(**noted)
    shape: tuple[int, ...] = (channels, *size) if first else (*size, channels)
    shape = size if len(data.shape) == 2 and channels == 1 else shape

    def read(row: int) -> np.ndarray:
        (image,) = data.take(slice(row, row + 1))
        planes = image if first else np.moveaxis(np.atleast_3d(image), -1, 0)
        planes = _fit_planes(planes, size, channels, options.short_side)
        return (planes if first else np.moveaxis(planes, 0, -1)).reshape(shape)

    x = make_lazy_rows(read, (len(data), *shape), data.x.dtype, data.row_names())
    return data.derived(x).noting(**noted)
