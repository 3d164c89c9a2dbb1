"""Labels that lie in the image: masks, COCO's file or YOLO's. They are resized and cropped with it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Float, Integer
from PIL import Image, ImageDraw, ImageOps

from jaxcov.core.errors import InputError
from jaxcov.core.files import reading
from jaxcov.core.task_names import CROWD, NO_OBJECT, SEGMENTATION
from jaxcov.data.classes import find_class_numbers
from jaxcov.data.dataset import Dataset, Labels
from jaxcov.data.input_spec import InputSpec
from jaxcov.data.readers.boxes import stack_boxes
from jaxcov.data.readers.folders import is_yolo_file, walk
from jaxcov.data.readers.images import find_upright_size, is_image, open_image
from jaxcov.data.readers.text import read_text
from jaxcov.data.resizing import Size, place_crop
from jaxcov.data.settings import DataOptions

Mask = Integer[np.ndarray, "_h _w"]

_AFFIX = re.compile(r"(?i)^(mask|label|seg|gt)[-_. ]|[-_. ](masks?|labels?|seg|segmentation|gt|trimap)$")
_MOST_ID = 10**5  # beyond which a category's id cannot be the number of a model's class
_LEAST_VISIBLE = 0.5  # of a box that a crop cuts, for it to count


def holds_annotations(path: str | None) -> bool:
    return path is not None and (Path(path).is_dir() or path.lower().endswith(".json"))


def _match_files(
    images: Sequence[str], others: Iterable[str], what: str, *, needed: bool = True
) -> list[str]:
    """Returns the other file that has each image's stem, or "". Of several, it is the one in like folders."""
    exact, loose = defaultdict(list), defaultdict(list)
    for other in others:
        exact[stem := PurePosixPath(other.replace("\\", "/")).stem].append(other)
        loose[_AFFIX.sub("", stem)].append(other)

    def match(image: Path) -> str:
        if not (found := exact.get(image.stem) or loose.get(image.stem)):
            if not needed:
                return ""
            raise InputError(f"it has no {what} for {image}; move that image away, or give --ignore_labels")
        if len(found) > 1:
            found = [other for other in found if Path(other).parent.name == image.parent.name] or found
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} may be the {what} for {image}; keep one")
        return found[0]

    return [match(Path(image)) for image in images]


def _read_size(path: str) -> Size:
    with open_image(path) as image:
        return find_upright_size(image)


def _check_proportions(size: Size, source: Size, image: str) -> None:
    if abs(size[0] / size[1] * source[1] / source[0] - 1) > 0.02 + 1 / min(size):
        raise InputError(f"it labels {size[0]}×{size[1]} pixels, but {image} is {source[0]}×{source[1]}")


def _fit_mask(mask: Mask, image: str, size: Size, options: DataOptions) -> Mask:
    """Returns the mask's value at the centre of each pixel of the resized and cropped image."""
    source = _read_size(image)
    if mask.shape != size or options.short_side:  # or else it has been stretched already
        _check_proportions((mask.shape[0], mask.shape[1]), source, image)
    each = zip(size, *place_crop(source, size, options), mask.shape, strict=True)
    rows, columns = (
        ((np.arange(n) + start + 0.5) * own / scaled).astype(int) for n, scaled, start, own in each
    )
    return mask[rows[:, None], columns]


def _read_mask(path: str, image: str, size: Size, options: DataOptions) -> Mask:
    with open_image(path) as file:
        ImageOps.exif_transpose(file, in_place=True)
        values = np.asarray(file)  # a palette's indices, and not its colours
        if file.mode == "P" and (palette := file.getpalette()):
            # An optimiser stores a black and white mask under any two indices.
            colours = np.resize(np.array(palette, np.uint8), (256, 3))
            if np.isin(colours.sum(axis=1), (0, 765)).all():
                values = colours[values, 0]
        if values.ndim == 3:
            if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
                raise InputError("its classes are colours; save it with a class number for each pixel")
            in_alpha = file.mode.endswith("A") and not np.ptp(values[..., 0]) and np.ptp(values[..., -1])
            values = values[..., -1 if in_alpha else 0]
        if values.dtype.kind == "f" and not (values % 1 == 0).all():
            raise InputError("it holds fractions; save it with a class number for each pixel")
        whole = {"b": np.uint8, "f": np.int32}.get(values.dtype.kind, values.dtype)
        return _fit_mask(values.astype(whole), image, size, options)


def _decode_counts(text: str) -> list[int]:
    """Decodes COCO's run lengths: groups of five bits, each run as its difference from the last but one."""
    counts, value, shift = list[int](), 0, 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            counts.append(value - ((code & 16) << shift - 4) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _draw_mask(objects: Sequence[Any], numbers: dict[Any, int], size: Size) -> Mask:
    """Draws an image's objects over a background of class 0, the smaller over the larger."""
    mask = np.zeros(size, np.int16)
    for each in sorted(objects, key=lambda each: -each.get("area", 0)):
        if not (outline := each["segmentation"]):
            raise InputError("an object has no outline, so the file cannot give masks")
        if isinstance(outline, dict):
            counts = _decode_counts(text) if isinstance(text := outline["counts"], str) else text
            if min(counts) < 0 or sum(counts) != mask.size:
                raise InputError("an object's run lengths do not fill its image")
            inside = np.repeat(np.arange(len(counts)) % 2 > 0, counts).reshape(size, order="F")
        else:
            drawn = Image.new("1", size[::-1])
            for polygon in outline:
                ImageDraw.Draw(drawn).polygon(list(map(float, polygon)), 1)
            inside = np.asarray(drawn)
        mask[inside] = NO_OBJECT if each.get("iscrowd") else numbers[each["category_id"]]
    return mask


def _fit_boxes(
    objects: Sequence[Any], numbers: dict[Any, int], stated: Size, crop: tuple[Size, Size], size: Size
) -> Float[np.ndarray, "boxes 5"]:
    """Returns (left, top, right, bottom, class) in the pixels of the resized and cropped image."""
    corner, sides = (
        np.array([each["bbox"] for each in objects], float).reshape(len(objects), 2, 2).swapaxes(0, 1)
    )
    scale, offset = np.divide(crop[0], stated)[::-1], crop[1][::-1]
    corners = np.stack([corner, corner + sides], axis=1) * scale - offset
    visible = corners.clip(0, size[::-1])
    area, whole = (np.diff(each, axis=1)[:, 0].prod(axis=1) for each in (visible, corners))
    labels = [CROWD if each.get("iscrowd") else numbers[each["category_id"]] for each in objects]
    return np.c_[visible.reshape(-1, 4), np.where(area < _LEAST_VISIBLE * whole, CROWD, labels)][area > 0]


def _number_categories(
    content: Any, options: DataOptions, wanted: InputSpec
) -> tuple[dict[Any, int], tuple[str, ...] | None]:
    """Returns the class of each category's id. Unless the model's names decide that, it gives names too."""
    names = dict(sorted((each["id"], str(each["name"])) for each in content["categories"]))
    used = {each["category_id"] for each in content["annotations"]}
    if unknown := used - names.keys():
        raise InputError(f"an object has the category {unknown.pop()!r}, which the file does not list")
    if options.class_names or wanted.classes:
        known = find_class_numbers([names[key] for key in sorted(used)], options.class_names, wanted)
        return dict(zip(sorted(used), known, strict=True)), None
    if wanted.task == SEGMENTATION:
        return {key: place + 1 for place, key in enumerate(names)}, ("background", *names.values())
    if all(isinstance(key, int) and 0 <= key < _MOST_ID for key in names):
        return {key: key for key in names}, tuple(
            names.get(key, "") for key in range(max(names, default=0) + 1)
        )
    return {key: place for place, key in enumerate(names)}, tuple(names.values())


def _read_coco(
    path: Path, images: Sequence[str], size: Size, options: DataOptions, wanted: InputSpec
) -> Labels:
    with reading(path, "a COCO file"):
        content = json.loads(read_text(path))
        if not isinstance(content, dict) or not content.keys() >= {"images", "annotations", "categories"}:
            raise InputError("it is no COCO file, which has images, annotations and categories")
        numbers, classes = _number_categories(content, options, wanted)
        entries, objects = {each["file_name"]: each for each in content["images"]}, defaultdict(list)
        for each in content["annotations"]:
            objects[each["image_id"]].append(each)
        rows: list[np.ndarray] = []
        for image, name in zip(images, _match_files(images, entries, "entry"), strict=True):
            entry, source = entries[name], _read_size(image)
            own, stated = (
                objects[entry["id"]],
                (int(entry.get("height") or source[0]), int(entry.get("width") or source[1])),
            )
            _check_proportions(stated, source, image)
            if wanted.task == SEGMENTATION:
                rows.append(_fit_mask(_draw_mask(own, numbers, stated), image, size, options))
            else:
                rows.append(_fit_boxes(own, numbers, stated, place_crop(source, size, options), size))
    if wanted.task == SEGMENTATION:
        return Labels(np.stack(rows), classes)
    return Labels(stack_boxes(rows), classes)


def _read_yolo_file(path: str, image: str, size: Size, options: DataOptions) -> Float[np.ndarray, "boxes 5"]:
    """Reads lines of a class and, in shares of the image, a box's centre and size or an outline."""
    objects: list[dict[str, Any]] = []
    with reading(Path(path), "a file of YOLO labels"):
        for number, line in enumerate(read_text(Path(path)).splitlines() if path else (), 1):
            if not (values := np.array(line.split(), float)).size:
                continue
            label, shares = values[0], values[1:]
            if len(shares) < 4 or len(shares) % 2 or label % 1 or label < 0 or not np.abs(shares).max() < 1.1:
                raise InputError(f"line {number} is not a class and a box's centre and size from 0 to 1")
            points = shares.reshape(-1, 2)
            low, sides = points.min(axis=0), np.ptp(points, axis=0)
            box = (points[0] - points[1] / 2, points[1]) if len(points) == 2 else (low, sides)
            objects.append({"bbox": np.ravel(box), "category_id": int(label)})
        numbers = {each["category_id"]: each["category_id"] for each in objects}
        return _fit_boxes(objects, numbers, (1, 1), place_crop(_read_size(image), size, options), size)


def _read_folder(folder: Path, images: Sequence[str], size: Size, options: DataOptions) -> Labels:
    """Reads masks, or else YOLO's text files, of which an image that shows nothing needs none."""
    with reading(folder, "a folder of labels"):
        own = set(images)
        masks = [path for path in walk(folder, is_image) if path not in own]
        texts = [] if masks else _match_files(images, walk(folder, is_yolo_file), "labels", needed=False)
        paths = texts if any(texts) else _match_files(images, masks, "mask")
    read, stack = (_read_mask, np.stack) if masks else (_read_yolo_file, stack_boxes)
    return Labels(stack([read(*pair, size, options) for pair in zip(paths, images, strict=True)]))


def read_annotations(path: Path, data: Dataset, options: DataOptions, wanted: InputSpec) -> Labels:
    """Returns the masks or the boxes of these rows of image files."""
    if not (images := data.row_names()) or not (size := data.options.resize):
        raise InputError(
            f"--label_file={path} is matched to images by their names, so --data must be their folder"
        )
    options = data.noting(**options.only("class_names").given()).options
    labels = (
        _read_folder(path, images, size, options)
        if path.is_dir()
        else _read_coco(path, images, size, options, wanted)
    )
    return labels._replace(first_row=data.first_row)
