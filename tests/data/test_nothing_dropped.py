"""The readers read all that a file holds as it is meant, or ask."""

import cv2
import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from jaxcov import InputError, load_data

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)).round(3), np.array([2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2])
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(label=Y)
SOUND = 0.5 * np.sin(np.arange(16000) / 9) + RNG.normal(0, 0.05, 16000)


def reread(path, **settings):
    """Loads a file, and checks that the recorded settings read it the same way."""
    data = load_data(path, **settings)
    again = load_data(data.source, **data.options.given())
    assert again.sha256() == data.sha256()
    assert np.array_equal(again.y, data.y)
    return data


@pytest.fixture
def csv(tmp_path):
    def write(text):
        (tmp_path / "set.csv").write_text(text)
        return tmp_path / "set.csv"

    return write


@pytest.fixture
def image(tmp_path):
    def write(name, values=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.eye(4, dtype=np.uint8) if values is None else values).save(
            tmp_path / name, **options
        )

    return write


@pytest.mark.parametrize(
    ("arrays", "settings"),
    [
        *(({"x": X, key: Y}, {}) for key in ("labels", "Label", "target", "targets", "classes", "class_id")),
        *(({"x_test": X, key: Y}, {}) for key in ("labels_test", "test_labels", "test_y", "ytest", "target")),
        ({"x_test": X, "target_test": Y, "x_train": X, "target_train": Y[::-1]}, {}),
        ({"x_test": X, "y_test": Y, "y_train": Y[::-1]}, {"x_key": "x_test"}),
        ({"test_images": X, "test_labels": Y, "val_labels": Y[::-1]}, {"x_key": "test_images"}),
        ({"data": X, "target": Y, "target_names": np.array(["a", "b", "c"])}, {"x_key": "data"}),
        ({"x": X, "labels": Y, "classes": np.array(["a", "b", "c"])}, {}),
    ],
)
def test_labels_under_another_name_are_read(npz, arrays, settings):
    assert reread(npz(**arrays), **settings).y.tolist() == Y.tolist()


@pytest.mark.parametrize("values", [Y, Y.astype(float), np.eye(3)[Y], np.array(["a", "b", "c"])[Y]])
@pytest.mark.parametrize("suffix", ["", "_test"])
def test_an_array_that_may_be_labels_is_asked_about(npz, values, suffix):
    path = npz(**{f"x{suffix}": X, f"digit{suffix}": values})
    with pytest.raises(InputError, match="y_key=digit to read those, or ignore_labels=True"):
        load_data(path)
    assert load_data(path, y_key="digit").y is not None
    assert load_data(path, ignore_labels=True).y is None
    assert load_data(path, Y).y.tolist() == Y.tolist()


def test_arrays_that_are_no_labels_raise_no_question(npz):
    path = npz(
        x=X, ids=Y * 7, row=np.arange(12), sample_weight=X[:, 0], raw=X, mean=X[0], classes=np.arange(3)
    )
    assert load_data(path).y is load_data(path, training=True).y is None


def test_a_regression_takes_the_only_quantity_and_asks_about_two(npz):
    assert np.array_equal(load_data(npz(x=X, price=X[:, 0]), task="regression").y, X[:, 0])
    with pytest.raises(InputError, match="'price', 'age' may hold labels"):
        load_data(npz(x=X, price=X[:, 0], age=X[:, 1]), training=True)
    with pytest.raises(InputError, match="'labels', 'target'; choose with y_key="):
        load_data(npz(x=X, labels=Y, target=Y))


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("label,a,b\n#,1,2\nx,3,4\n#,5,7\n", [0, 1, 0]),
        ("#,1.5,2.5\nx,3.5,4.5\n#,5.5,7.5\n", [0, 1, 0]),
        ("id,a,label\n# 1,1,0\n# 2,3,1\n# 3,4,1\n", [0, 1, 1]),
        ("label,a\n#red,1\n#blue,3\n# a remark\n#red,4\n", [1, 0, 1]),
    ],
)
def test_rows_that_start_with_a_hash_are_read(csv, text, labels):
    assert reread(csv(text)).y.tolist() == labels


@pytest.mark.parametrize("header", ["", "label,a,b\n"])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_row_that_may_be_commented_out_is_asked_about(csv, header, place):
    rows = ["cat,1.5,2.5\n", "dog,3.5,4.5\n", "cat,5.5,9.5\n"]
    path = csv(header + "".join([*rows[:place], "# cow,7.5,0.5\n", *rows[place:]]))
    with pytest.raises(InputError, match=r"begins with '#'.*comments=True.*comments=False"):
        load_data(path)
    assert reread(path, comments=True).x[:, 0].tolist() == [1.5, 3.5, 5.5]
    assert reread(path, comments=False).x[place].tolist() == [7.5, 0.5]


@pytest.mark.parametrize("word", ["Sum", "TOTAL:", "Mean", "Average (n=12)", "Somme", ""])
@pytest.mark.parametrize("figure", ["sum", "mean"])
@pytest.mark.parametrize("place", ["index", "label"])
def test_a_footer_is_not_read_as_data(csv, word, figure, place):
    frame = FRAME.assign(label=np.array(["u", "v", "w"])[Y]) if place == "label" else FRAME.copy()
    frame.loc[word] = frame.select_dtypes("number").agg(figure).round(3)
    if place == "label":
        frame.loc[word, "label"] = word
    path = csv(frame.to_csv(index=place == "index"))
    for source in (path, frame):
        with pytest.raises(InputError, match=r"(line 14|row 12) .*footer=N"):
            load_data(source)
        data = load_data(source, footer=1)
        assert (data.x.tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())
    assert len(reread(path, footer=1)) == 12


def test_a_footer_below_row_numbers_or_texts_is_found(csv):
    with pytest.raises(InputError, match="line 4 begins with 'Sum'"):
        load_data(csv("id,a,label\n1,5,0\n2,6,1\nSum,11,1\n"))
    path = csv("text,label\na fine film,1\na dull film,0\nSum,1\n")
    with pytest.raises(InputError, match="line 4 begins with 'Sum'"):
        load_data(path)
    assert (len(reread(path, footer=1)), len(reread(path, footer=0))) == (2, 3)


def test_a_header_of_numbers_and_one_name_is_no_row(csv):
    rows = "0.5,1.5,2.5,cat\n3.5,1.5,0.5,dog\n" * 10
    assert reread(csv("0,1,2,kind\n" + rows)).y.tolist() == [0, 1] * 10
    with pytest.raises(InputError, match="header=True or header=False"):
        load_data(csv("400,410,420,kind\n" + rows))


def test_a_class_may_be_called_average(csv):
    assert load_data(csv("label,a\naverage,1\ngood,2\naverage,4\n")).y.tolist() == [0, 1, 0]


def test_a_table_with_dummies_needs_no_flag(csv):
    colour = np.array(["red", "green", "blue"])[Y[::-1]]
    frame = pd.get_dummies(FRAME.assign(colour=colour, member=Y == 1), columns=["colour"])
    for data in (reread(csv(frame.to_csv(index=False))), reread(csv(frame.to_csv())), load_data(frame)):
        assert data.features == ("a", "b", "c", "member", "colour_blue", "colour_green", "colour_red")
        assert data.x.tolist() == frame.drop(columns="label").to_numpy(float).tolist()
        assert data.y.tolist() == Y.tolist()


def test_a_text_column_is_not_the_labels_if_another_may_be(csv):
    path = csv("sex,age,outcome\nm,31,0\nf,64,1\nf,25,0\n")
    with pytest.raises(InputError, match=r"'sex' is text.*label_column="):
        load_data(path)
    assert reread(path, label_column="outcome", ignore_columns="sex").y.tolist() == [0, 1, 0]


def test_a_category_keeps_its_order():
    names = ("low", "mid", "high", "unused")
    labels = pd.Series(pd.Categorical.from_codes(Y, names))
    texts = pd.DataFrame({"text": [f"this is text {row}" for row in range(12)], "label": labels})
    sources = [(X, labels), (X, labels.array), (X, labels.to_frame()), (texts.text, labels)]
    sources += [(FRAME.assign(label=labels), None), ((X, labels), None), (texts, None)]
    for source in sources:
        data = load_data(*source)
        assert (data.y.tolist(), data.classes) == (Y.tolist(), names)
    assert load_data(X, labels, class_names="high,mid,low").y.tolist() == (2 - Y).tolist()
    assert load_data(X, pd.Categorical(Y * 2)).y.tolist() == (Y * 2).tolist()


def test_class_names_move_the_numbers_of_an_archive(npz):
    for y in (Y, np.eye(3)[Y]):
        path = npz(x=X, y=y, class_names=np.array(["a", "b", "c"]))
        assert np.array_equal(load_data(path, class_names="c,b,a").y, 2 - y if y.ndim == 1 else y[:, ::-1])
        assert np.array_equal(load_data(path, class_names="u,v,w").y, y)


def test_renamed_columns_are_not_taken_by_position():
    for names in (["u", "v", "w"], ["a", "b", "w"]):
        with pytest.raises(
            InputError, match=r"is missing; the column '[ac]' is unknown.*renamed_columns=True"
        ):
            load_data(FRAME).with_features(names)
        assert load_data(FRAME, renamed_columns=True).with_features(names).x.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "bits"), [("png", "u2", 12), ("tiff", "u2", 10), ("tiff", "i4", 8)]
)
def test_a_dim_deep_image_is_not_read_as_black(image, tmp_path, name, dtype, bits):
    values = RNG.integers(0, 2**bits, (3, 28, 28))
    for index, each in enumerate(values):
        image(f"{index}.{name}", each.astype(dtype))
    with pytest.raises(InputError, match=f"bit_depth={bits} if white is {2**bits - 1}"):
        load_data(tmp_path).take(slice(None))
    x = reread(tmp_path, bit_depth=bits).take(slice(None))
    assert np.abs(x[..., 0] - values * 255 / (2**bits - 1)).max() <= 0.5
    with pytest.raises(InputError, match="too large for bit_depth=7"):
        load_data(tmp_path, bit_depth=7).take(slice(None))


def test_one_dark_or_one_stuck_pixel_does_not_decide_the_depth(image, tmp_path):
    values = RNG.integers(0, 4096, (28, 28)).astype("u2")
    for name, each in (("a", values), ("b", values * 16), ("c", values * 16)):
        image(f"full/{name}.png", each)
    assert load_data(tmp_path / "full").take(slice(None)).max(axis=(1, 2, 3)).tolist() == [16, 255, 255]
    values[0, 0] = 65535
    image("stuck.png", values)
    with pytest.raises(InputError, match="bit_depth=12"):
        load_data(tmp_path / "stuck.png").take(slice(None))


@pytest.mark.parametrize("suffix", ["png", "tiff", "ppm"])
def test_dim_deep_colour_is_not_read_as_black(tmp_path, suffix):
    values, path = RNG.integers(0, 4096, (8, 8, 3)).astype("u2"), tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), values)
    with pytest.raises(InputError, match="bit"):
        load_data(path).take(slice(None))
    cv2.imwrite(str(path), values * 16)
    assert np.abs(load_data(path).take(slice(None))[0] - values[..., ::-1] * 16.0 / 257).max() <= 1


def test_no_image_is_passed_over(image, tmp_path):
    image("a.png")
    image("b", format="PNG")
    assert len(reread(tmp_path)) == 2
    image("c.tga")
    with pytest.raises(InputError, match=r"c\.tga.*file_types="):
        load_data(tmp_path)
    assert len(reread(tmp_path, file_types="PNG")) == 1


def test_labels_near_a_folder_are_not_dropped(image, tmp_path):
    for name in ("flat/a.png", "flat/b.png", "deep/images/cat/a.png", "deep/images/dog/a.png"):
        image(name)
    (tmp_path / "flat/labels.csv").write_text("file,label\na.png,cat\nb.png,dog\n")
    for name, message in (("flat", r"labels\.csv may hold labels"), ("deep", "images may be classes")):
        with pytest.raises(InputError, match=message):
            load_data(tmp_path / name)
        assert load_data(tmp_path / name, ignore_labels=True).y is None
        assert load_data(tmp_path / name, [1, 0]).y.tolist() == [1, 0]


def test_more_than_ten_numbered_folders_have_two_readings(image, tmp_path):
    for number in range(12):
        image(f"plain/{number}/a.png")
        image(f"padded/{number:02}/a.png")
    with pytest.raises(InputError, match=r"'10' .* class 10 \(class_order='number'\) or class 2, .*='text'"):
        load_data(tmp_path / "plain")
    assert reread(tmp_path / "plain", class_order="text").y.tolist() == list(range(12))
    assert reread(tmp_path / "plain", class_order="number").y.tolist() == [0, 1, 10, 11, *range(2, 10)]
    assert reread(tmp_path / "padded").y.tolist() == list(range(12))


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "rf64", "flac", "mp3", "ogg"])
def test_a_truncated_sound_is_refused(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", SOUND, 8000)
    assert load_data(path).shape == (16000,)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=r"cut short|no sound"):
        load_data(path)


def test_a_wav_may_be_truncated_on_request_or_streamed(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", SOUND, 8000)
    content = path.read_bytes()
    path.write_bytes(content[:-2000])
    assert reread(path, allow_truncated=True).shape == (15000,)
    path.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert load_data(path).shape == (16000,)


def test_no_sound_is_passed_over(image, tmp_path):
    for name in ("a.wav", "b.mp3", "c.ogg"):
        soundfile.write(tmp_path / name, SOUND, 8000)
    x = reread(tmp_path).x
    assert (np.corrcoef(x)[0] > 0.95).tolist() == [True] * 3
    (tmp_path / "d.m4a").write_bytes(b"\0\0\0\x20ftypM4A ")
    with pytest.raises(InputError, match=r"d\.m4a.*file_types="):
        load_data(tmp_path)
    image("cover.png")
    with pytest.raises(InputError, match="both images and sounds"):
        load_data(tmp_path)
    assert len(reread(tmp_path, file_types="wav,mp3")) == 2
