"""Learns from an image processor how jaxcov must read images, and checks that on a picture."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxcov.core.errors import InputError
from jaxcov.data.resizing import Size, choose_size, resize_image
from jaxcov.data.settings import DOWN, DataOptions
from jaxcov.graph.ops import Shape
from jaxcov.graph.preprocessing import Preprocessing

_PICTURE = (151, 230, 3)  # its crops have odd margins
_LEVELS = 2.5  # by which PyTorch's resampling may differ from Pillow's
_TRIAL_SIZE = (96, 128)


class ProcessorStudy(NamedTuple):
    shape: Shape  # of the images that are tested, with the channels first
    is_open: bool  # the size follows the image's own
    crop: Size | None  # that the model takes from the centre of those
    reading: dict[str, Any]  # as `DataOptions`
    preprocessing: Preprocessing


def _find_preprocessing(processor: Any) -> Preprocessing:
    divide = round(1 / processor.rescale_factor, 9) if getattr(processor, "do_rescale", False) else 1
    normalises = getattr(processor, "do_normalize", False)
    return Preprocessing().override(
        None if divide == 255 else divide,  # which also serves floats from 0 to 1
        processor.image_mean if normalises else None,
        processor.image_std if normalises else None,
        bgr=getattr(processor, "do_flip_channel_order", None),
    )


def _list_readings(processor: Any, size: Size) -> Iterator[dict[str, Any]]:
    """Yields the ways in which the processor may have come to this size, before any crop."""
    stated = dict(processor.size or {})
    if short := stated.get("shortest_edge"):
        if longest := stated.get("longest_edge"):
            yield {"keep_aspect": (short, longest)}
            yield {"keep_aspect": (short, longest), "size_multiple": 16}  # as for YOLOS
        for side in (int(short / (getattr(processor, "crop_pct", None) or 1)), short):
            yield {"resize": (side, side), "short_side": side, "crop_rounding": DOWN}
    elif "height" in stated:
        yield {"resize": (stated["height"], stated["width"])}
    if size != _PICTURE[:2]:
        yield {"resize": size}


def study_processor(processor: Any, *, crops_later: bool) -> ProcessorStudy:
    """Returns the first reading under which a picture of noise becomes what the processor makes of it."""
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=_PICTURE, dtype=np.uint8))
    expected = np.moveaxis(np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0]), 0, -1)
    scaling, size = _find_preprocessing(processor), expected.shape[:2]
    levels = (expected * scaling.std + scaling.mean) * (scaling.divide or 255)
    resample = Image.Resampling(getattr(processor, "resample", None) or 0).name.lower()
    for reading in _list_readings(processor, size):
        reading["resample"] = resample
        options = DataOptions(**reading)
        whole = options.resize or choose_size([_PICTURE[:2]], options)
        top, left = ((outer - inner) // 2 for outer, inner in zip(whole, size, strict=True))
        got = np.asarray(resize_image(picture, whole, options))[top : top + size[0], left : left + size[1]]
        if (
            got.shape != levels.shape
            or np.abs(got[..., :: -1 if scaling.bgr else 1] - levels).max() > _LEVELS
        ):
            continue
        if whole == size or crops_later:
            shape = (3, *(whole if options.resize else _TRIAL_SIZE))
            return ProcessorStudy(
                shape, not options.resize, None if whole == size else size, reading, scaling
            )
    raise InputError(
        f"its {type(processor).__name__} must resize and normalise an image, and perhaps crop one that is "
        "classified, but does something else; prepare the arrays yourself, and pass the model as a PyTorch "
        "module with an example"
    )
