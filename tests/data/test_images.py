import dataclasses
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from jaxcov import InputError, load_data
from jaxcov.data import lazy
from jaxcov.data.labels import class_labels
from jaxcov.data.readers import images

RGB = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def save(tmp_path):
    def write(name, image=RGB, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(tmp_path / name, **options)
        return tmp_path / name

    return write


def pixels(source, **settings):
    return load_data(source, **settings).take(slice(None))


def palette(**info):
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(6, 4))
    image.putpalette(RGB.tobytes())
    image.info |= info
    return image


def bilinear(x, size):
    planes = torch.tensor(np.float32(x)).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.PNG", RGB, RGB),
        ("a.bmp", RGB, RGB),
        ("a.png", np.dstack([RGB, GREY]), RGB),
        ("a.png", GREY, GREY[..., None]),
        ("a.png", RGB[..., :2], GREY[..., None]),
        ("a.png", GREY > 127, 255 * (GREY > 127)[..., None]),
        ("a.png", GREY * np.uint16(257), GREY[..., None]),
        ("a.pgm", GREY * np.uint16(257), GREY[..., None]),
        ("a.png", palette(), RGB),
        ("a.png", palette(transparency=bytes(range(24))), RGB),
        ("a.gif", palette(), RGB),
        ("ink.png", np.dstack([0 * RGB, GREY]), 255 - np.dstack([GREY] * 3)),
    ],
)
def test_kinds_of_image(save, name, image, expected):
    x = pixels(save(name, image).parent)
    assert x.dtype == np.uint8
    assert np.array_equal(x, [expected])


def test_a_cmyk_jpeg_keeps_its_colour(save):
    path = save("a.jpg", Image.new("CMYK", (8, 8), (255, 0, 100, 0)), quality=100)
    assert np.allclose(pixels(path), (0, 255, 155), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_photographs_are_turned_upright(save, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(f"a.{suffix}", exif=exif, **({"quality": 100, "subsampling": 0} if suffix == "jpg" else {}))
    assert np.allclose(pixels(path)[0].astype(int), np.rot90(RGB, turns), atol=4 * (suffix == "jpg"))


@pytest.mark.parametrize(
    ("hint", "settings", "shape"),
    [
        ((5, 7, 3), {}, (5, 7, 3)),
        ((5, 7, 1), {}, (5, 7, 1)),
        ((5, 7), {}, (5, 7, 1)),
        ((784,), {}, (28, 28, 1)),
        ((3072,), {}, (32, 32, 3)),
        ((24,), {}, (6, 4, 1)),
        ((None, None, 1), {"resize": 9}, (9, 9, 1)),
        ((5, 7, 3), {"resize": "2,3", "channels": "1"}, (2, 3, 1)),
    ],
)
def test_mixed_images_are_fitted_to_the_model(save, tmp_path, hint, settings, shape):
    save("a.png")
    save("b.png", GREY.T)
    data = load_data(tmp_path, input_shape=hint, **settings)
    assert (data.shape, data.options.resize, data.options.channels) == (shape, shape[:2], shape[2])
    first = RGB if shape[2] == 3 else RGB @ [[0.299], [0.587], [0.114]]
    assert np.allclose(data.take(np.array([0]))[0], bilinear(first, shape[:2]), atol=1.5)
    assert load_data(data.source, **data.options.given()).sha256() == data.sha256()


def test_mixed_sizes_need_a_size(save, tmp_path):
    save("a.png")
    save("b.png", GREY.T)
    with pytest.raises(InputError, match=r"a\.png is 6×4 but .*b\.png is 4×6; give resize="):
        load_data(tmp_path, input_shape=(None, None, 3))


def test_the_centre_is_cropped(save):
    assert np.array_equal(pixels(save("a.png"), resize=2, short_side=4)[0], RGB[2:4, 1:3])
    assert np.allclose(pixels(RGB[None], resize=6, short_side=8)[0], bilinear(RGB, (12, 8))[3:9, 1:7], atol=1)
    with pytest.raises(InputError, match="too small for a crop of 5×5"):
        load_data(save("a.png"), resize=5, short_side=4)


def test_arrays_keep_their_type_and_layout():
    x = np.float32(np.concatenate([RGB, RGB], axis=1)) / 255
    expected = bilinear(x, (9, 5)).numpy()
    assert np.allclose(pixels(x[None], resize=(9, 5))[0], expected, atol=1e-5)
    first = pixels(x.transpose(2, 0, 1)[None], resize=(9, 5))
    assert first.dtype == np.float32
    assert np.allclose(first[0], expected.transpose(2, 0, 1), atol=1e-5)
    assert pixels(GREY[None], resize=3).shape == (1, 3, 3)
    assert np.array_equal(pixels(GREY[None], channels=3)[0], np.dstack([GREY] * 3))
    with pytest.raises(InputError, match=r"resize=\(3, 3\) does not apply to an array"):
        load_data(GREY, resize=3)


def test_a_loaded_set_can_be_resized_and_read_again():
    data = load_data(load_data("digits", rows="3:6"), resize=16)
    assert (data.first_row, data.shape, data.whole.shape) == (3, (16, 16), (16, 16))
    assert load_data(data.source, **data.options.given()).sha256() == data.sha256()


def test_class_folders_among_stray_files(save, tmp_path):
    for name in ("dog/b.png", "dog/more/a.JPEG", "ant/z.png", ".cache/a.png", "__MACOSX/ant/z.png"):
        save(name)
    for name in ("ant/._z.png", "ant/Thumbs.db", "index.json", "dog/notes.txt"):
        (tmp_path / name).write_text("std::string")
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog/loop").symlink_to(tmp_path / "dog")
    data = load_data(tmp_path)
    assert (data.classes, data.y.tolist()) == (("ant", "cat", "dog"), [0, 2, 2])
    assert data.row_names() == [
        str(tmp_path / name) for name in ("ant/z.png", "dog/b.png", "dog/more/a.JPEG")
    ]
    assert load_data(tmp_path, rows="1:2").row_names() == [str(tmp_path / "dog/b.png")]
    assert dataclasses.replace(data, x=data.x[2:], y=None).row_names() == data.row_names()[2:]
    with pytest.raises(InputError, match=r"model has 4 classes but the data names 3.*class_names="):
        class_labels(data, 4)
    assert class_labels(load_data(data, class_names="Dog,bee,cow,ant"), 4).tolist() == [3, 0, 0]


def test_numbered_folders_are_their_numbers(save, tmp_path):
    for name in ("0", "2", "11"):
        save(f"{name}/a.png")
    data = load_data(tmp_path)
    assert (data.y.tolist(), data.classes) == ([0, 11, 2], None)
    with pytest.raises(InputError, match=r"row 1 \(.*11.a\.png\), 11, is not one of the model's classes"):
        class_labels(data, 10)


def test_an_index_of_classes_numbers_a_subset(save, tmp_path):
    save("n03/a.png")
    index = {"0": ["n01", "crane"], "1": ["n02", "crane"], "2": ["n03", "tench"]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    data = load_data(tmp_path, class_names=tmp_path / "index.json")
    assert (data.y.tolist(), data.classes) == ([2], ("crane", "crane", "tench"))
    assert load_data(tmp_path).y is None


def test_splits_share_their_classes(save, tmp_path):
    for name in ("Training/a/1.png", "Training/b/1.png", "Training/c/1.png", "test/c/1.png", "val/b/1.png"):
        save(name)
    assert load_data(tmp_path).y.tolist() == [2]
    assert load_data(tmp_path, split="validation").y.tolist() == [1]
    training = load_data(tmp_path, training=True)
    assert training.y.tolist() == load_data(tmp_path, **training.options.given()).y.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="no split 'dev'; choose one of Training, test, val"):
        load_data(tmp_path, split="dev")


def test_a_class_may_be_called_train(save, tmp_path):
    save("bus/a.png")
    save("train/a.png")
    assert load_data(tmp_path).classes == ("bus", "train")


def test_an_image_beside_the_classes_is_not_dropped(save, tmp_path):
    for name in ("a/1.png", "b/1.png", "cover.png"):
        save(name)
    with pytest.raises(InputError, match=r"cover\.png lies beside the class folders"):
        load_data(tmp_path)
    data = load_data(tmp_path, ignore_labels=True)
    assert (len(data), data.y) == (3, None)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("keep", [0, 20, -30])
def test_a_bad_image_is_named(save, tmp_path, suffix, keep):
    save("a.png")
    path = save(f"b.{suffix}")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=rf"b\.{suffix}.*damaged"):
        pixels(tmp_path, input_shape=(6, 4, 3))


def test_what_is_no_image_is_refused(save, tmp_path):
    with pytest.raises(InputError, match=r"has no images.*it is empty"):
        load_data(tmp_path)
    (tmp_path / "README.txt").write_text("to come")
    with pytest.raises(InputError, match=r"has no images.*it holds 'README\.txt'"):
        load_data(tmp_path)
    with pytest.raises(InputError, match="no image of the formats"):
        pixels(save("postscript.png", format="EPS"))
    with pytest.raises(InputError, match="not of 8 or 16 bits"):
        pixels(save("depth.tiff", np.float32(GREY)))


def test_a_folder_is_decoded_on_demand_and_never_held(save, tmp_path, monkeypatch):
    for row in range(100):
        save(f"{row:03}.png", np.full((4, 4), row, np.uint8))
    opened, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda path, *rest: opened.append(path) or decode(path, *rest))
    monkeypatch.setattr(lazy, "_CACHE_BYTES", 2**20)
    data = load_data(tmp_path, input_shape=(224, 224, 3))
    for _ in range(2):
        assert data.take(np.array([7, 3]))[:, 0, 0, 0].tolist() == [7, 3]
    assert [Path(path).name for path in opened] == ["007.png", "003.png"]
    tracemalloc.start()
    with ThreadPoolExecutor(4) as pool:
        corners = list(pool.map(lambda row: int(data.take(slice(row, row + 1))[0, 0, 0, 0]), range(100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corners == list(range(100))
    assert peak < 100 * 224 * 224 * 3 / 3


def test_the_public_photographs(assets):
    data = load_data(assets / "data/imagenet", input_shape=(224, 224, 3))
    assert (data.x.shape, data.y) == ((40, 224, 224, 3), None)
    first = np.asarray(Image.open(data.row_names()[0]))
    assert np.allclose(data.take(slice(1))[0], bilinear(first, (224, 224)), atol=1.5)
