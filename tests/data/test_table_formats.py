"""Parquet files, workbooks and frames read as their CSV files do, and pandas changes no value."""

from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxcov
from jaxcov import InputError, load_data
from jaxcov.data.tables import table as tables

X = np.random.default_rng(0).normal(size=(6, 2)).round(12) * [1, 1024]
Y = [2, 0, 1, 1, 0, 2]
FRAME = pd.DataFrame(X.round(9), columns=["a", "b"]).assign(label=Y)
TEXTS = ["NA", "null", 'it is "fine"', "None of it", "007 is back", "one , two"]
WRITERS = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    def write(frame, **settings):
        getattr(frame, WRITERS[request.param])(path := tmp_path / f"a.{request.param}", **settings)
        return path

    return write


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()  # whose first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return write


@pytest.fixture
def csv(tmp_path):
    def write(text):
        (tmp_path / "a.csv").write_text(text)
        return tmp_path / "a.csv"

    return write


def read(path, **settings):
    """Also checks that the recorded settings read the same again."""
    data = load_data(path, **settings)
    again = load_data(data.source, **data.options.given())
    assert (again.sha256(), again.y.tolist()) == (data.sha256(), data.y.tolist())
    return data


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("block", [1, 100])
def test_numbers_are_the_same_in_every_format(saved, monkeypatch, index, block):
    monkeypatch.setattr(tables, "BLOCK_CELLS", block)
    data = read(saved(FRAME.set_axis([9, 4, 7, 1, 0, 3]), index=index))
    assert (data.x.tolist(), data.y.tolist(), data.features) == (X.round(9).tolist(), Y, ("a", "b"))
    assert data.sha256() == load_data(FRAME).sha256()


def test_texts_are_the_same_in_every_format(saved):
    data = read(saved(pd.DataFrame({"text": TEXTS, "label": Y})))
    assert (list(data.texts.inputs), data.y.tolist()) == (TEXTS, Y)


def test_names_of_classes_are_kept_as_written(saved):
    data = read(saved(FRAME.assign(label=np.array(["007", "None", "x"])[Y])))
    assert (data.classes, data.y.tolist()) == (("007", "None", "x"), Y)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, None, 3, 4, 5, 7], r"row 1 .* NaN .* column 'b'"),
        (["1", "2", "3 kg", "4", "5", "7"], r"row 2.*column 'b': '3 kg' is not a number"),
        (pd.date_range("2020-01-01", periods=6), r"row 0.*column 'b': .* is not a number"),
    ],
)
def test_a_bad_cell_is_named_in_every_format(saved, values, message):
    with pytest.raises(InputError, match=message):
        load_data(saved(FRAME.assign(b=values)))


def test_a_damaged_file_is_named(saved):
    (path := saved(FRAME)).write_bytes(b"PK\3\4\0" + path.read_bytes()[40:-40])
    with pytest.raises(InputError, match=path.name):
        load_data(path)


def test_a_folder_of_splits_may_hold_any_format(saved, tmp_path):
    (path := saved(FRAME)).rename(path.with_stem("test"))
    assert read(tmp_path).y.tolist() == Y


def test_parquet_keeps_its_types(tmp_path):
    path, names = tmp_path / "a.parquet", ("low", "mid", "high", "unused")
    frame = pd.DataFrame(np.float32(X)).add_prefix("x").assign(label=pd.Categorical.from_codes(Y, names))
    frame.rename_axis("patient").set_axis([5, 3, 8, 1, 2, 9]).to_parquet(path)
    data = read(path)
    assert (data.x.dtype, data.x.tolist()) == (np.float32, np.float32(X).tolist())
    assert (data.classes, data.y.tolist()) == (names, Y)
    size = pd.Categorical([30, 10])
    pd.DataFrame({"a": [Decimal("1.250"), Decimal("2.5")], "size": size, "y": [0, 1]}).to_parquet(path)
    assert read(path).x.tolist() == [[1.25, 30], [2.5, 10]]


def test_a_dictionary_of_another_program_is_no_order_of_classes(tmp_path):
    labels = pa.array(["dog", "cat", "dog"]).dictionary_encode()
    pq.write_table(pa.table({"a": [1, 2, 4], "label": labels}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").y.tolist() == [1, 0, 1]


@pytest.mark.parametrize("cells", [[[1.0, 2], [3, 4]], [{"bytes": b"a b c"}, {"bytes": b"d e f"}]])
def test_a_nested_column_is_refused(tmp_path, cells):
    pq.write_table(pa.table({"image": cells, "label": [0, 1]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"column 'image': a value of type \w+ is not a number"):
        load_data(tmp_path / "a.parquet")


def test_a_sheet_may_have_titles_margins_and_numbers_as_text(workbook):
    rows = [["Parts"], [], [None, "a", "b", "label"], [None, 1.234, "0,5", 1], [], [None, 2, True, 0]]
    assert read(workbook(parts=rows)).x.tolist() == [[1.234, 0.5], [2, 1]]
    with pytest.raises(InputError, match=r"line 7\), column 'b': '1\.234' is ambiguous"):
        load_data(workbook(parts=[*rows[:3], [], [], rows[5], [None, 3.5, "1.234", 1]]))
    with pytest.raises(InputError, match="line 7 begins with 'Total'"):
        load_data(workbook(parts=[*(row[1:] for row in rows), ["Total", 3.234, 1]]))
    with pytest.raises(InputError, match="line 7 has more cells"):
        load_data(workbook(parts=[*rows, [None, 1, 2, 0, 0]]))


def test_one_of_several_sheets_is_chosen_by_name(workbook):
    first, second = [["a", "y"], [1, 0]], [["a", "y"], [2, 1]]
    with pytest.raises(InputError, match="several sheets; choose one of May, June with split="):
        load_data(path := workbook(May=first, June=second))
    assert read(path, split="june").x.tolist() == [[2]]
    path = workbook(train=first, test=second)
    assert (read(path).x.tolist(), read(path, training=True).x.tolist()) == ([[2]], [[1]])


def test_every_digit_counts(csv):
    x = np.random.default_rng(1).normal(size=(300, 2)) * [1e-30, 1e30]
    assert load_data(csv("".join(f"{a!r},{b:.18e}\n" for a, b in x.tolist()))).x.tolist() == x.tolist()


ROWS = "".join(f"{row}.5,{row % 7},{row}\n" for row in range(300))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n" + ROWS, "line 2 has more cells"),
        ("a,y,id\n" + ROWS + "1,2\n", "line 302 has fewer cells"),
        ("a,y,id\n" + ROWS + "1,2,300,4\n", "line 302 has more cells"),
        ("a,y,id\n" + ROWS + "1," * 30 + "\n", "line 302 has more cells"),
        ("a,y,id\n" + ROWS + '1,2,"300\n3,4,"301"\n', "line 302: .* quotation mark left open"),
        ('a,y,notes\n1,0,"two\nlines"\n\nx,1,\n2,0,\n3,1,\n', r"row 1 \(line 5\)"),
        ("a,y\n,1\n,0\n,1\n", "NaN .* column 'a'"),
        (",cat\n" + "1.5,cat\n2.5,dog\n" * 3, r"row 0 \(line 1\).* NaN"),
        ("file,0,1\na.png,5,6\nb.png,7,8\nc.png,9,9\n", "line 1 counts 0, 1 and may be a header"),
    ],
    ids=range(9),
)
def test_no_cell_slips_and_no_row_vanishes(csv, text, message):
    with pytest.raises(InputError, match=message):
        load_data(csv(text))


def test_a_txt_file_of_numbers_and_classes_is_no_text(tmp_path):
    (tmp_path / "a.txt").write_text("5.1,3.5,setosa\n6.3,2.9,virginica\n4.9,3.1,setosa\n")
    data = read(tmp_path / "a.txt")
    assert (data.x.tolist(), data.y.tolist()) == ([[5.1, 3.5], [6.3, 2.9], [4.9, 3.1]], [0, 1, 0])


def test_whole_numbers_have_no_negative_zero(csv):
    assert np.signbit(load_data(csv("-0,3\n1,5\n")).x).sum() == 0
    assert np.signbit(load_data(csv("-0,3\n1.5,5\n")).x).sum() == 1


@pytest.mark.parametrize("block", [1, 22, 100])
def test_a_footer_is_left_out_across_blocks(csv, monkeypatch, block):
    monkeypatch.setattr(tables, "BLOCK_CELLS", block)
    path = csv("a,b,y\n1,2,0\n3,4,1\n5,7,0\n\nTotal,13,1\nchecked, by me, in May, twice\n\n")
    assert read(path, footer=2).x.tolist() == [[1, 2], [3, 4], [5, 7]]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_regular_file_reads_as_one_with_a_quoted_cell(tmp_path, separator):
    """pandas may give the former's columns their types, but not the latter's."""
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.normal(size=300) * 1e-7, rng.integers(9, size=300)], ["007", "cat", "dog"] * 100
    lines = [separator.join([repr(a), f"{b:g}", label]) for (a, b), label in zip(x.tolist(), y, strict=True)]
    for name, last in (("plain", lines[-1]), ("quoted", lines[-1].replace("dog", '"dog"'))):
        text = "\n".join([separator.join(["a", "b", "label"]), *lines[:-1], last])
        (tmp_path / f"{name}.csv").write_text(text)
    plain, quoted = (jaxcov.load_data(tmp_path / f"{name}.csv") for name in ("plain", "quoted"))
    assert (plain.x == x).all() and (quoted.x == x).all()
    assert plain.classes == quoted.classes == ("007", "cat", "dog")
