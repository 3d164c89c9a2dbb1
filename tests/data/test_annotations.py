"""Masks and boxes, in the forms in which people store them."""

import json

import numpy as np
import pytest
from PIL import Image

import jaxcov

MASK = np.zeros((8, 12), np.uint8)
MASK[2:6, 4:10], MASK[0] = 2, 255
BINARY = np.uint8(255) * (MASK == 2)


def save(image, path, palette=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(image)
    if palette:
        picture.putpalette(palette)
    picture.save(path)


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        save(np.zeros((8, 12, 3), np.uint8), tmp_path / "images" / f"{name}.jpg")
    return tmp_path


MASK_FILES = {
    "grey": ("{}.png", MASK, None, MASK),
    "palette": ("{}.png", MASK, [0, 0, 0, 128, 0, 0, *[255] * 3 * 254], MASK),
    "white first in the palette": ("{}.png", np.uint8(MASK != 2), [255] * 3 + [0] * 3, BINARY),
    "RGB, with a suffix": ("{}_mask.png", np.dstack([BINARY] * 3), None, BINARY),
    "one bit": ("{}.png", MASK == 2, None, MASK == 2),
    "16 bits": ("{}.png", np.uint16(MASK), None, MASK),
    "floats": ("{}.tif", np.float32(MASK), None, MASK),
    "twice as large": ("{}.png", MASK.repeat(2, 0).repeat(2, 1), None, MASK),
}


@pytest.mark.parametrize(("name", "stored", "palette", "expected"), MASK_FILES.values(), ids=MASK_FILES)
def test_masks_are_found_beside_their_images(folder, name, stored, palette, expected):
    for stem in "ab":
        save(stored, folder / "masks" / name.format(stem), palette)
    data = jaxcov.load_data(folder)
    assert data.x.shape == (2, 8, 12, 3)
    assert (data.y == expected).all()


def write_coco(folder, **changes):
    objects = [
        {"image_id": 7, "category_id": 3, "bbox": [4, 2, 6, 4], "segmentation": [[4, 2, 9, 2, 9, 5, 4, 5]]},
        # Column by column: 1 pixel off, 2 on, 5 off, 3 on, and 85 off.
        {"image_id": 7, "category_id": 1, "bbox": [0, 0, 2, 3], "iscrowd": 1},
    ]
    objects[1]["segmentation"] = {"size": [8, 12], "counts": "1251`2"}
    content = {
        "images": [
            {"id": 5, "file_name": "val\\a.jpg"},
            {"id": 7, "file_name": "b.jpg", "width": 12, "height": 8},
        ],
        "annotations": objects,
        "categories": [{"id": 3, "name": "café"}, {"id": 1, "name": "dog"}],
    }
    (path := folder / "coco.json").write_text(json.dumps(content | changes), encoding="utf-8-sig")
    return path


def test_coco_gives_boxes_that_are_resized_with_their_images(folder):
    data = jaxcov.load_data(folder / "images", write_coco(folder), resize=(16, 6))
    assert data.y.tolist() == [[[-1] * 5] * 2, [[2, 4, 5, 12, 3], [0, 0, 1, 6, -2]]]
    assert data.classes == ("", "dog", "", "café")
    named = jaxcov.load_data(folder / "images", write_coco(folder), class_names=["Café", "dog"], rows="1:2")
    assert named.y[0, 0].tolist() == [4, 2, 10, 6, 0]


def test_coco_gives_masks_from_outlines_and_run_lengths(folder):
    expected = np.where(MASK == 2, 2, 0)
    expected[1:3, 0] = expected[:3, 1] = -1
    data = jaxcov.load_data(folder / "images", write_coco(folder), task="segmentation")
    assert (data.y == [0 * expected, expected]).all()


def test_labels_are_cropped_with_their_images(folder):
    for stem in "ab":
        save(MASK, folder / "masks" / f"{stem}.png")
    crop = {"resize": (8, 8), "short_side": 8}
    assert (jaxcov.load_data(folder, **crop).y == MASK[:, 2:10]).all()
    assert jaxcov.load_data(folder / "images", write_coco(folder), **crop).y[1].tolist() == [[2, 2, 8, 6, 3]]


def test_yolo_files_give_boxes_and_need_not_exist_for_empty_images(folder):
    (folder / "labels").mkdir()
    (folder / "labels/b.txt").write_bytes(b"1 0.5 0.5 0.5 0.25\r\n\r\n0 0 0 0.5 0 0.25 0.5\r\n")
    assert jaxcov.load_data(folder).y.tolist() == [[[-1] * 5] * 2, [[3, 3, 9, 5, 1], [0, 0, 6, 4, 0]]]


def test_a_caller_may_give_each_image_its_own_number_of_boxes():
    x, expected = np.zeros((2, 8, 12, 3), np.uint8), [[[-1] * 5], [[1, 2, 3, 4, 5]]]
    targets = [{"boxes": np.zeros((0, 4)), "labels": []}, {"boxes": [[1, 2, 3, 4]], "labels": [5]}]
    assert jaxcov.load_data(x, targets).y.tolist() == expected
    assert jaxcov.load_data(x, [[], [(1, 2, 3, 4, 5)]]).y.tolist() == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"masks/a.png": MASK}, "no mask for .*b.jpg"),
        ({"masks/a.png": MASK, "masks/b.png": MASK.T}, "labels 12×8 pixels, but .*b.jpg is 8×12"),
        ({"masks/a.png": MASK, "masks/b.png": MASK, "masks/b.tif": MASK}, "keep one"),
        ({"masks/a.png": MASK, "masks/b.png": np.dstack([MASK, BINARY, MASK])}, "its classes are colours"),
        ({"labels/a.txt": "0 4 2 6 4"}, "a.txt: line 1 is not a class and a box"),
        ({"images/_annotations.coco.json": "[]"}, "it is no COCO file"),
    ],
)
def test_faulty_labels_get_one_clear_error(folder, files, message):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content) if isinstance(content, str) else save(content, folder / name)
    with pytest.raises(jaxcov.InputError, match=message):
        jaxcov.load_data(folder / "images" if "coco" in name else folder)
