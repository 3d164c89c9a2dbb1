"""Image files, decoded as Keras and torchvision do, but upright."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.data.dataset import Dataset, evenly_spaced
from jaxcov.data.lazy import make_lazy_rows
from jaxcov.data.resizing import Size, check_crop, choose_size, resize_image
from jaxcov.data.settings import GEOMETRY, DataOptions, Hint

# Those after PNM mostly cannot be read, but are listed so that images are not passed over in silence.
_SUFFIX = re.compile(
    r"\.(png|jpe?g|jpe|jfif|bmp|gif|tiff?|webp|p[bgnp]m|apng|dib|mpo|hei[cf]|avif|jp[2x]|j2k|jxl|tga|pcx|qoi"
    r"|pfm|exr|psd|svg|dcm|dicom|nii(\.gz)?|fits|dng|cr[23]|nef|arw)$",
    re.IGNORECASE,
)
# Pillow goes by a file's content, and would hand PostScript to an interpreter.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap height and width
_SAMPLED_IMAGES = 32  # that show how many bits a set uses


def is_image(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def holds_image(path: str) -> bool:
    """Returns whether a file is an image, going by its first bytes."""
    with contextlib.suppress(OSError, ValueError, SyntaxError), Image.open(path, formats=_FORMATS):
        return True
    return False


@contextlib.contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    with reading(Path(path), "an image", SyntaxError):  # which is Pillow's word for a broken PNG
        try:
            with Image.open(path, formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError:
            raise InputError(
                f"it is damaged, or no image of the formats {', '.join(_FORMATS)}; "
                "convert it, or name the suffixes to read in --file_types"
            ) from None
        except Image.DecompressionBombError:
            raise InputError(f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None


def _is_grey_and_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep(image: Image.Image) -> bool:
    """Returns whether a file that is not yet decoded has more than 8 bits a channel.

    Pillow keeps only the upper 8 bits of a colour image, whose depth shows in the decoder's arguments alone.
    """
    arguments = str([tile[3] for tile in getattr(image, "tile", ())])
    return _is_grey_and_deep(image) or bool(re.search(r";16[BLN]|, 65535\)", arguments))


def _deep_values(image: Image.Image) -> np.ndarray:
    """Returns the values of a deep image, on the scale of 16 bits if it is in colour."""
    if not _is_grey_and_deep(image):
        return np.asarray(image.convert("RGB")) * np.uint16(257)
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise InputError("its values are not of 8 or 16 bits; scale them yourself and save an .npy array")
    return values


def _full_depth(paths: Sequence[str]) -> int:
    """Returns 16 if most of the deep images need that many bits. A file does not say how many it uses."""
    deep, peaks = [], []
    for path in paths:
        with open_image(path) as image:
            if _is_deep(image):
                deep.append(path)
    for index in evenly_spaced(len(deep), _SAMPLED_IMAGES):
        with open_image(deep[index]) as image:
            values = _deep_values(image)
        if not _is_grey_and_deep(image) or values.any():  # a few stuck pixels do not count
            peaks.append(np.percentile(values[values > 0], 99) if values.any() else 0)
    if not peaks or (peak := np.median(peaks)) >= 2**14:
        return 16
    needed = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
    raise InputError(
        f"the images are stored with more than 8 bits, but their values reach only about {peak:.0f}; "
        f"give --bit_depth={needed} if white is {2**needed - 1}, or --bit_depth=16 if they are dark"
    )


def _eight_bit(image: Image.Image, bits: int | None) -> Image.Image:
    """Scales an image to 8 bits, where Pillow's own conversion would clip it to white."""
    if bits is None or not _is_grey_and_deep(image):
        if bits not in (None, 16):
            raise InputError(f"{bits}-bit colour cannot be read; save the images as an .npy array")
        return image
    values, white = _deep_values(image), 2**bits - 1
    if values.max() > white:
        raise InputError(f"it holds the value {values.max()}, which is too large for --bit_depth={bits}")
    return Image.fromarray(np.round(values * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """Prepares an image to lose its alpha: one that lies in alpha alone, as ink may, gets a ground."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    *colours, (clearest, densest) = (np.array(band.getextrema()) for band in image.split())
    if clearest == densest or any(least != most for least, most in colours):
        return image
    ground = Image.new("RGBA", image.size, "white" if np.mean(colours) < 128 else "black")
    return Image.alpha_composite(ground, image)


def _decode(
    path: str, size: Size, channels: int, options: DataOptions, bit_depth: Callable[[], int]
) -> UInt8[np.ndarray, "h w c"]:
    with open_image(path) as image:
        bits = bit_depth() if _is_deep(image) else None
        ImageOps.exif_transpose(image, in_place=True)
        plain = _opaque(_eight_bit(image, bits)).convert("L" if channels == 1 else "RGB")
        return np.asarray(resize_image(plain, size, options)).reshape(*size, channels)


def find_upright_size(image: Image.Image) -> Size:
    # Pillow gives a TIFF's size upright already.
    may_turn = image.height != image.width and image.format != "TIFF"
    turned = may_turn and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return image.size if turned else (image.height, image.width)


def _stored_as(paths: Sequence[str]) -> tuple[dict[Size, str], int]:
    """Reads from the files' headers each upright size, with a file that has it, and the channels needed."""
    sizes: dict[Size, str] = {}
    channels = 1
    for path in paths:
        with open_image(path) as image:
            sizes.setdefault(find_upright_size(image), path)
            channels = channels if image.mode[0] in "1LIF" and image.mode != "LAB" else 3
    return sizes, channels


def _unflatten_shape(values: int, sizes: Sequence[Size]) -> tuple[int, ...]:
    """Returns the images' shape for a model with a flat input: their own if that fits, or else square."""
    squares = [(math.isqrt(values // channels),) * 2 for channels in (1, 3)]
    shapes = [(*size, channels) for size in (*sizes[:1], *squares) for channels in (1, 3)]
    return next((shape for shape in shapes if math.prod(shape) == values), ())


def _geometry(
    find_stored: Callable[[], tuple[dict[Size, str], int]], options: DataOptions, hint: Hint
) -> tuple[Size, int]:
    """Chooses the size and channels: the user's, or else the model's, or else the files'."""
    stored = None
    if hint and len(hint) == 1 and hint[0] and not (options.resize and options.channels):
        stored = None if options.resize else find_stored()
        hint = _unflatten_shape(hint[0], list(stored[0]) if stored else [options.resize or (0, 0)])
    height, width, channels = (*hint, 1)[:3] if hint and len(hint) in (2, 3) else (None, None, None)
    size = options.resize or ((height, width) if height and width else None)
    channels = options.channels or (channels if channels in (1, 3) else None)
    if size and channels:
        return size, channels
    sizes, own_channels = stored or find_stored()
    if size is None and options.keep_aspect:
        size = choose_size(sizes, options)
    if size is None and len(sizes) > 1:
        examples = " but ".join(f"{path} is {h}×{w}" for (h, w), path in list(sizes.items())[:2])
        raise InputError(f"the images differ in size: {examples}; give --resize=HEIGHT,WIDTH")
    return size or next(iter(sizes)), channels or own_channels


def read_images(paths: Sequence[str], options: DataOptions, hint: Hint) -> Dataset:
    """Returns a set of images whose files are decoded when their rows are taken."""
    size, channels = _geometry(lambda: _stored_as(paths), options, hint)
    check_crop(size, options.short_side)
    bit_depth = functools.cache(lambda: options.bit_depth or _full_depth(paths))

    def read(row: int) -> np.ndarray:
        return _decode(paths[row], size, channels, options, bit_depth)

    x = make_lazy_rows(read, (len(paths), *size, channels), np.uint8, paths)
    return Dataset(x).noting(**options.only(*GEOMETRY).given() | {"resize": size, "channels": channels})


def decode_image(image: Image.Image) -> UInt8[np.ndarray, "h w ..."]:
    """Returns the grey or RGB pixels of an image that is open already."""
    if _is_grey_and_deep(image):
        raise InputError(f"an image of mode {image.mode} has more than 8 bits; give its values as an array")
    is_grey = image.mode in ("1", "L", "LA")
    return np.asarray(_opaque(image).convert("L" if is_grey else "RGB"))


def fit_images(images: Sequence[UInt8[np.ndarray, "_h _w ..."]], options: DataOptions, hint: Hint) -> Dataset:
    """Brings decoded images to one size and one number of channels, as `read_images` does files."""
    sizes = {(image.shape[0], image.shape[1]): f"row {row}" for row, image in enumerate(images)}
    stored = sizes, 3 if any(image.ndim == 3 for image in images) else 1
    size, channels = _geometry(lambda: stored, options, hint)
    check_crop(size, options.short_side)

    def read(row: int) -> np.ndarray:
        plain = Image.fromarray(images[row]).convert("L" if channels == 1 else "RGB")
        return np.asarray(resize_image(plain, size, options)).reshape(*size, channels)

    x = make_lazy_rows(read, (len(images), *size, channels), np.uint8, None)
    return Dataset(x).noting(**options.only(*GEOMETRY).given() | {"resize": size, "channels": channels})
