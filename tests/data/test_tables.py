import gzip
import re

import numpy as np
import pandas as pd
import pytest

import jaxcov
from jaxcov import InputError, load_data
from jaxcov.data import mapped
from jaxcov.data.domains.inference import DomainOptions, infer_domain
from jaxcov.data.labels import class_labels, target_values
from jaxcov.data.tables import table as tables

CLEAN = "width,label,mass\n0.5,1,1200\n-2.25,0,7\n3,2,1e-3\n"
X, Y = [[0.5, 1200], [-2.25, 7], [3, 0.001]], [1, 0, 2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write(text, name="data.csv"):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


def read(path, **settings):
    """Also checks that the recorded settings read the same again, with no model to go by."""
    data = load_data(path, **settings)
    again = load_data(data.source, **data.options.given())
    assert (again.sha256(), np.array_equal(again.y, data.y)) == (data.sha256(), True)
    return data.x.tolist(), None if data.y is None else data.y.tolist()


def each_line(form):
    return "".join(form.format(line, number) + "\n" for number, line in enumerate(CLEAN.splitlines()))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u00a0200,0").replace("-", "−", 1),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("0.5", '"0,5"').replace("-2.25", '"-2,25"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        "\ufeff" + GERMAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\n" + GERMAN,
        "2024\n" + CLEAN,
        "Parts, weighed in May, 2024\n\n" + CLEAN,
        "Parts;;\nExported;2024;\n;;\n" + GERMAN,
        CLEAN.replace("\n", "\n,,\n\n"),
        "# by the scanner, v2\n# " + CLEAN + "# end\n",
        CLEAN.replace("label", "Class"),
        CLEAN.replace("label", "Y"),
        CLEAN.replace("3,2", "width,label,mass\n3,2.0"),
        each_line("{},"),
        each_line(",{}"),
        each_line('{},"two\nlines"').replace('"two\nlines"', "note", 1),
        each_line("{},checked").replace("checked", "Remarks", 1),
        each_line("{1}.0,{0}").replace("0.0,width", "id,width"),
        each_line("{1},{0}").replace("0,width", ",width"),
        each_line("{1},{0}").replace("0,width", "Unnamed: 0,width"),
        each_line("{1},{0}").replace("0,width", "PartId,width"),
        each_line("{0},p{1}.png").replace("p0.png", "file"),
    ],
)
@pytest.mark.parametrize("block", [1, 100])
def test_tables_as_people_save_them(table, monkeypatch, text, block):
    monkeypatch.setattr(tables, "BLOCK_CELLS", block)
    assert read(table(text)) == (X, Y)
    assert load_data(table(text, "DATA.TSV.gz")).features == ("width", "mass")


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("0.5,2\n1.5,0\n", {}, ([[0.5, 2], [1.5, 0]], None)),
        ("Title\n0.5,2\n1.5,0\n", {"input_shape": (1,)}, ([[0.5], [1.5]], [2, 0])),
        ("0.5,2\n1.5,0\n", {"label_column": 0}, ([[2], [0]], [0.5, 1.5])),
        ("0,5;dog\n1,5;cat\n", {}, ([[0.5], [1.5]], [1, 0])),
        ("a,Price\n1,2.5\n", {"label_column": "price"}, ([[1]], [2.5])),
        ("a,b,c\n1,2,3\n", {"label_column": -1, "ignore_columns": "A"}, ([[2]], [3])),
        ("x,y\n1,2\n", {"input_shape": (2,)}, ([[1, 2]], None)),
        ("x,y,label\n1,2,3\n", {}, ([[1, 2]], [3])),
        ("a,label\n1,2\n", {"label_column": "none"}, ([[1, 2]], None)),
        ("a,label\n1,?\n2,\n", {}, ([[1], [2]], None)),
        ("a,label\nTRUE,yes\nfalse,no\n", {}, ([[1], [0]], [1, 0])),
        ("a,label\n1,-1\n2,1\n", {"class_names": [-1, 1]}, ([[1], [2]], [0, 1])),
        ("a,label\n1,b\n", {"class_names": ["a, or so", "b"]}, ([[1]], [1])),
        ("a,label\n1,e\u0301.\n", {"class_names": "e,\u00c9"}, ([[1]], [1])),
        ("a\tb\n1.250\t1.234.567\n", {}, ([[1250, 1234567]], None)),
        ("a,label\n1,e\u0301\n2,\u00e9\n", {}, ([[1], [2]], [0, 0])),
        ("a,label\n1,1\n", {"class_names": "cat,dog"}, ([[1]], [1])),
        ("0,1,2\n0.5,3,4\n", {}, ([[0.5, 3, 4]], None)),
        (",0,1\n0,5,6\n", {}, ([[5, 6]], None)),
        ("0,1,2,label\n5,6,7,1\n", {}, ([[5, 6, 7]], [1])),
        ("0,1,y\n5,6,1\n0,1,y\n7,8,0\n", {}, ([[5, 6], [7, 8]], [1, 0])),
        ("0,1,2\n3,4,5\n", {"header": False}, ([[0, 1, 2], [3, 4, 5]], None)),
        ("400,500\n3,4\n", {"header": True}, ([[3, 4]], None)),
        ("row,a,y\n1,5,0\n2,5,1\n", {"input_shape": (2,)}, ([[1, 5], [2, 5]], [0, 1])),
        ("shop_id,a\n1,5\n1,6\n", {}, ([[1, 5], [1, 6]], None)),
        ("a;b\n1,250;2\n", {"decimal": ","}, ([[1.25, 2]], None)),
        ("a;b\n1,250;2\n", {"decimal": "."}, ([[1250, 2]], None)),
        ("a,b\n1.250,2\n", {}, ([[1.25, 2]], None)),
        ("a,b\n1,2\n,3\n", {"rows": ":1"}, ([[1, 2]], None)),
    ],
)
def test_columns_and_labels(table, text, settings, expected):
    assert read(table(text), **settings) == expected


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "it is empty"),
        ("a,label\n\n", {}, "no rows"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.replace(",7", ","), {}, r"row 1 \(line 3\).* NaN .* column 'mass'"),
        (CLEAN.replace(",7", ",1e39"), {}, r"row 1 \(line 3\).* beyond float32"),
        (CLEAN.replace(",7", ",7 kg"), {}, r"row 1 \(line 3\), column 'mass': '7 kg' is not a number"),
        (CLEAN.replace(",7", ",7_0"), {}, "'7_0' is not a number"),
        (CLEAN.replace("0.5", "O.5"), {}, r"row 0 \(line 2\), column 'width'"),
        ("1,x,3\n4,5,6\n7,8,9\n", {}, r"row 0 \(line 1\), column 1"),
        (CLEAN.replace(",7", ""), {}, "line 3 has fewer cells than the header"),
        ("1,2\n4,5,6\n7,8,9\n", {}, "line 1 has fewer cells than the other rows"),
        (CLEAN.replace("-2.25", "-2,25"), {}, "line 3 has more cells than the header"),
        ("a,b\n0,5,1,5\n2,5,3,5\n", {}, "line 2 has more cells than the header"),
        ("a;b\n1,250;2\n", {}, r"line 2.*'1,250' is ambiguous, as it may be 1\.25 or 1250.*decimal="),
        ("a;b\n1.250;2\n", {}, r"'1\.250' is ambiguous"),
        ("a;b\n1.250;0,5\n0.125;1\n", {}, r"'1\.250' is ambiguous"),
        ("0,1,2\n3,4,5\n", {}, "header=True or header=False"),
        ("a,a,y\n1,2,3\n", {}, "'a' stands twice"),
        ("a,class,target\n1,2,3\n", {}, "may be in 'class' or 'target'"),
        (CLEAN, {"label_column": "kind"}, "no column 'kind'.*'width', 'label', 'mass'"),
        (CLEAN, {"label_column": 3}, "numbers run from 0 to 2"),
        ("1,4,0\n0,5,1\n", {"input_shape": (2,)}, "3 columns for 2 inputs.*label_column="),
        ("a,y\n1,cat\n2,\n", {}, r"label of row 1 \(line 3\).* is missing"),
        ("a,y\n1,cat\n2,cat\n3,Cat\n", {}, r"row 2 .*'Cat', differs from 'cat'"),
        ("a,y\n1,>50K\n2,>50K\n3,>50K.\n", {}, r"row 2 .*differs from '>50K'"),
        ("y,a\ncat,1\ndog,2\nTotal,3\n", {}, "line 4 begins with 'Total'"),
        ("a,y\n1,0\n2,1\n3,l\n", {}, r"row 2 .*'l', is not a number"),
        ("a,y\n1,cow\n", {"class_names": "cat,dog"}, r"row 0 .*'cow', is not among"),
        (CLEAN, {"row_shape": "2,2"}, "needs 4 columns of inputs, but there are 2"),
        (CLEAN, {"x_key": "raw"}, "x_key=raw does not apply"),
    ],
)
def test_bad_tables(table, text, settings, message):
    with pytest.raises(InputError, match=message):
        load_data(table(text), **settings)


def test_labels_are_checked_against_the_model(table):
    with pytest.raises(InputError, match=r"row 2 \(line 4\), 2, is not one of the model's classes"):
        class_labels(load_data(table(CLEAN), rows="1:"), 2)
    named = load_data(table("a,y\n1,virginica\n2,setosa\n"))
    with pytest.raises(InputError, match="3 classes but the data names 2"):
        class_labels(named, 3)
    with pytest.raises(InputError, match="regression needs numbers"):
        target_values(named)
    listed = table("setosa\r\nversicolor\r\n\r\nvirginica\r\n", "classes.txt")
    assert class_labels(load_data(named.source, class_names=listed), 3).tolist() == [2, 0]


@pytest.mark.parametrize("hint", [None, (28, 28, 1), (28, 28), (784,)])
@pytest.mark.parametrize("header", [False, True])
def test_a_table_of_pixels_is_images(tmp_path, hint, header):
    x = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    x[:, -1, -1] = 0
    frame = pd.DataFrame(x.reshape(3, -1)).add_prefix("pixel")
    frame.insert(0, "label", [7, 2, 1])
    frame.to_csv(tmp_path / "a.csv", index=False, header=header)
    assert read(tmp_path / "a.csv", input_shape=hint) == (x.tolist(), [7, 2, 1])
    assert load_data(tmp_path / "a.csv", input_shape=hint).x.dtype == np.uint8


def test_other_whole_numbers_are_no_pixels(table):
    path = table("a,b,c,d,e,f\n1,2,3,4,5,6\n")
    for hint in (None, (6,), (2, 3)):
        assert load_data(path, input_shape=hint).x.dtype == np.float64
    assert load_data(path, input_shape=(2, 3, 1)).x.dtype == np.uint8
    with pytest.raises(InputError, match=r"row_shape=\(2, 1, 3\).*row_shape=\(3, 2, 1\)"):
        load_data(path, input_shape=(2, 1, 3))


def test_a_long_table_is_exact_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALL_BYTES", 1000)
    monkeypatch.setattr(tables, "BLOCK_CELLS", 600)
    x = np.random.default_rng(0).normal(size=(2000, 4)) * [1, 1e-9, 1e12, 1]
    x[:500] = x[:500].round()
    frame = pd.DataFrame(x).assign(target=np.arange(2000) % 3)
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    data = load_data(tmp_path / "a.csv")
    assert isinstance(data.x, np.memmap)
    assert (data.x.tolist(), data.y.tolist()) == (x.tolist(), frame.target.tolist())
    frame.loc[1777, 2] = np.nan
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"row 1777 \(line 1779\)"):
        load_data(tmp_path / "a.csv")


def test_named_columns_are_never_taken_in_the_wrong_order(table):
    data = load_data(table(CLEAN), rows="1:")
    swapped = data.with_features(["Mass", "Width"])
    assert (swapped.x.tolist(), swapped.source) == ([[7, -2.25], [0.001, 3]], data.source)
    assert swapped.whole.x[0].tolist() == [1200, 0.5]
    with pytest.raises(InputError, match="another order"):
        data.with_features(["mass", "height"])
    rules = table("feature,rule\nmass,grow\nwidth,free\n", "rules.csv")
    with pytest.raises(InputError, match="column 0 of the inputs is 'width'"):
        infer_domain(data, (2,), DomainOptions(domain=rules))


def test_the_public_features_keep_their_rules_as_a_table(assets, tmp_path):
    source = assets / "data/pdf.npz"
    arrays = jaxcov.load_data(source, rows=":200")
    pd.DataFrame(arrays.x).assign(label=arrays.y).to_csv(tmp_path / "a.csv", index=False)
    data = load_data(tmp_path / "a.csv")
    assert np.array_equal(np.float32(data.x), arrays.x)
    assert "33 grow-only" in infer_domain(data, (135,), DomainOptions(domain=source)).description
