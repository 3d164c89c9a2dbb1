"""A trained model keeps its class names, and later data is numbered by them."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxcov
from jaxcov import InputError
from jaxcov.binding.pairing import load_paired

NAMES = ("zero", "one", "two")
Y = np.arange(30) % 3
X = np.float32(np.eye(4)[Y] * 3 + np.random.default_rng(0).normal(0, 0.2, (30, 4)))
WORDS = np.array(NAMES)[Y]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    jaxcov.train("pdf1", X, WORDS, class_names=NAMES, epochs=20, out=path)
    return jaxcov.load_model(path)


def paired(model, data, labels=None, **settings):
    return load_paired([model], data, labels, {}, settings)[1]


def test_a_saved_model_keeps_its_class_order(model):
    assert model.classes == NAMES
    assert jaxcov.measure(model, X, labels=WORDS).accuracy == 1


def test_later_data_is_numbered_by_the_model(model, tmp_path):
    x, words, y = X[Y != 1], WORDS[Y != 1], Y[Y != 1]
    pd.DataFrame(x).assign(kind=words).to_csv(tmp_path / "a.csv", index=False)
    np.savez(tmp_path / "a.npz", x=x, y=y == 0, class_names=np.array(["two", "zero"]))
    sources = [(x, words), (x, np.char.upper(words)), (x, y), (x, pd.Categorical(words, ["two", "zero"]))]
    sources += [(tmp_path / name,) for name in ("a.csv", "a.npz")]
    for source in sources:
        for data in (paired(model, *source), paired(model, jaxcov.load_data(*source))):
            assert (data.y.tolist(), data.classes) == (y.tolist(), NAMES)
    assert paired(model, x).classes == NAMES
    with pytest.raises(InputError, match="'three', is not among the class names 'zero', 'one', 'two'"):
        paired(model, X[:2], ["one", "three"])


def test_class_folders_are_numbered_by_the_model(model, tmp_path):
    for name in ("both/two", "both/zero", "lone/one"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    assert paired(model, tmp_path / "both").y.tolist() == [2, 0]
    assert paired(model, tmp_path / "lone").y.tolist() == [1]


def test_classes_may_be_numerals(model):
    signed = model.changed(classes=("-1", "1", "5"))
    assert paired(signed, X[:3], [5, -1, 1]).y.tolist() == [2, 0, 1]
    assert paired(signed, X[:3], [2, 0, 1]).y.tolist() == [2, 0, 1]


def test_class_names_may_rename_but_not_move(model):
    assert paired(model, X[:2], ["II", "O"], class_names="O,I,II").y.tolist() == [2, 0]
    with pytest.raises(InputError, match=r"'one' as class 0, but the model was trained with it as class 1"):
        paired(model, X, WORDS, class_names="one,two,zero")


def test_a_model_trained_on_numbered_folders_needs_no_question_later(tmp_path):
    for number in range(12):
        (tmp_path / str(number)).mkdir()
        Image.new("L", (2, 2), number).save(tmp_path / str(number) / "a.png")
    trained = jaxcov.train("pdf1", tmp_path, epochs=1)
    assert paired(trained, tmp_path).y.tolist() == [0, 1, 10, 11, *range(2, 10)]


def test_further_training_keeps_the_order(model):
    further = jaxcov.train(model, X[Y != 0], WORDS[Y != 0], epochs=1)
    assert further.classes == NAMES
    assert np.array_equal(np.argmax(further(X), axis=1), Y)


@pytest.mark.parametrize("header", ["sex,age,bmi,outcome", "species,age,bmi,mass"])
def test_training_does_not_guess_the_label_column(tmp_path, header):
    last = Y % 2 if "outcome" in header else X[:, 1]
    frame = pd.DataFrame(dict(zip(header.split(","), (WORDS, Y + 40, X[:, 0], last), strict=True)))
    frame.to_csv(tmp_path / "a.csv", index=False)
    for data in (tmp_path / "a.csv", frame):
        with pytest.raises(InputError, match="label_column="):
            jaxcov.train("pdf1", data, epochs=1)
        with pytest.raises(InputError, match="label_column="):
            jaxcov.train("pdf1", jaxcov.load_data(data), epochs=1)
