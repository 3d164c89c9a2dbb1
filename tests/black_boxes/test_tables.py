"""A black box takes a table with its strings, types and missing values, and its findings keep them."""

import csv
import itertools
import os
import signal
import sys
import types

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge

import jaxcov
from jaxcov import InputError
from jaxcov.data.tables.form import TableForm
from jaxcov.planning.inputs import load_inputs
from tests.black_boxes.subjects import export_pipeline, fit_pipeline, label_in_runtime, make_loans

TRAINING, (FRAME, LABELS) = make_loans(400), make_loans(60, seed=1)


@pytest.fixture(scope="module")
def forest():
    return fit_pipeline(RandomForestClassifier(5, random_state=0), *TRAINING)


def first_batch(data, labels=None, **settings):
    """What a function is first called on."""
    seen = []
    box = jaxcov.black_box(lambda batch: seen.append(batch) or np.full((len(batch), 2), 0.5))
    load_inputs([box], data, labels, settings)
    return seen[1]


def test_a_frame_comes_back_as_it_was():
    frame = pd.DataFrame(
        {
            "word": ["b", None, "a"],
            "object": pd.Series(["x", None, "1"], dtype=object),
            "level": pd.Categorical(["low", "high", None], ["low", "high", "unseen"], ordered=True),
            "count": pd.array([1, None, 3], "Int64"),
            "flag": [True, False, True],
            "small": np.array([0, 255, 7], np.uint8),
            "account": [2**60, 2**60 + 1, 5],
            "day": pd.to_datetime(["2024-02-01", None, "2023-12-31"]),
            "share": [0.1, np.nan, 1e-9],
        }
    )
    form, x = TableForm.encode(frame)
    pd.testing.assert_frame_equal(TableForm.from_json(form.to_json()).decode(x), frame)
    assert list(frame.columns[form.categories]) == ["word", "object", "level"]
    assert list(frame.columns[form.frozen]) == ["account", "day"]


def test_a_function_gets_a_frame_or_its_file_as_pandas_holds_it(tmp_path):
    pd.testing.assert_frame_equal(first_batch(FRAME, LABELS), FRAME, check_exact=True)
    FRAME.assign(label=LABELS).to_csv(path := tmp_path / "loans.csv", index=False, sep=";", decimal=",")
    pd.testing.assert_frame_equal(first_batch(path), FRAME, check_exact=True)


def test_arrays_keep_their_strings_and_missing_values():
    mixed, gaps = FRAME[["age", "job"]].to_numpy(), FRAME[["age", "income"]].to_numpy()
    assert first_batch(mixed).tolist() == mixed.tolist()
    np.testing.assert_array_equal(first_batch(gaps), gaps)


def test_names_and_codes_are_no_quantities():
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    codes = pd.DataFrame({"postcode": np.arange(120) % 40, "shop": np.arange(120) % 3})
    coded = make_pipeline(OneHotEncoder(), Ridge()).fit(codes, codes.shop)
    assert not load_inputs([coded], codes, None, {}).inferred.domain.can_grow.any()
    box = jaxcov.black_box(lambda frame: frame.age / 100, task="regression")
    assert list(FRAME.columns[load_inputs([box], FRAME, None, {}).inferred.domain.can_grow]) == [
        "age",
        "income",
    ]


def test_a_missing_column_and_an_unfitted_estimator_are_named(forest):
    with pytest.raises(InputError, match="no column 'job'"):
        load_inputs([forest], FRAME.drop(columns="job"), LABELS, {})
    with pytest.raises(InputError, match="Ridge is not fitted"):
        jaxcov.black_box(Ridge())


@pytest.mark.integration
def test_an_audit_finds_every_failure_of_a_linear_pipeline(tmp_path):
    pipeline = fit_pipeline(LogisticRegression(), *TRAINING)
    run = jaxcov.audit(
        pipeline,
        FRAME,
        LABELS,
        out=tmp_path / "run",
        changes="all,discrete",
        evaluations=3000,
        gradient_linf=0.3,
    )
    table, family = jaxcov.load_run(run.path).to_table(), run.findings["family"]
    assert (pipeline.predict(table) != LABELS[table.index]).all()
    assert table.dtypes.equals(FRAME.dtypes)
    small, seeds = table[family == "feature"], FRAME.loc[table.index[family == "feature"]]
    assert (small[["customer_id", "job", "region"]].to_numpy() == seeds.iloc[:, ::2].to_numpy()).all()
    assert (small.income.isna().to_numpy() == seeds.income.isna().to_numpy()).all()

    # A linear model fails at a corner of the bound, or nowhere within it.
    right = pipeline.predict(FRAME) == LABELS
    years, money = int(0.3 * FRAME.age.std()), 0.3 * FRAME.income.std()
    failing = np.zeros(len(FRAME), bool)
    for a, b in itertools.product((-1, 1), repeat=2):
        corner = FRAME.assign(age=FRAME.age + a * years, income=FRAME.income + b * money)
        failing |= right & (pipeline.predict(corner) != LABELS)
    assert set(small.index) == set(np.flatnonzero(failing)) != set()

    with (run.path / "findings.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["job"] for row in rows] == [job.replace("=", "'=") for job in table.job]
    assert {row["changed"] for row in rows} >= {"job", "income"}
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert "as a black box" in page and "clerk" in page and "<b>chef" not in page
    assert jaxcov.replay(run, models=[pipeline]).ok
    with pytest.raises(InputError, match="give each"):
        jaxcov.replay(run)
    for path in run.path.rglob("*.npz"):
        with np.load(path, allow_pickle=False) as archive:
            assert all(array.dtype != object for array in archive.values())


@pytest.mark.integration
def test_an_exported_pipeline_runs_from_the_command_line(forest, tmp_path, cli):
    model, data, out = export_pipeline(forest, tmp_path / "forest.onnx"), tmp_path / "d.csv", tmp_path / "run"
    FRAME.assign(decision=LABELS).iloc[:, ::-1].to_csv(data, index=False)
    flags = f"--model={model}", f"--data={data}", f"--out={out}", "--gradient_linf=0.5"
    status, printed, _ = cli("audit", *flags, "--evaluations=1500", "--max_failing_seeds=0")
    assert status == 1 and "ai.onnx.ml" in printed and "one row at a time" not in printed
    run = jaxcov.load_run(out)
    table = run.to_table()
    assert len(table) and (label_in_runtime(model, table) != LABELS[table.index]).all()
    assert run.summary["models"][0]["accuracy"] == np.mean(label_in_runtime(model, FRAME) == LABELS)
    assert cli("replay", out)[0] == 0
    assert cli("export", out, f"--out={tmp_path / 'export'}")[0] == 0
    assert (tmp_path / "export/findings.csv").read_bytes() == (out / "findings.csv").read_bytes()


@pytest.mark.integration
def test_a_run_that_is_interrupted_resumes_to_the_same_findings(forest, tmp_path, cli, monkeypatch):
    calls, last = itertools.count(), None

    def predict(frame):
        if next(calls) == last:
            os.kill(os.getpid(), signal.SIGINT)
        return forest.predict_proba(frame)

    monkeypatch.setitem(sys.modules, "loans", types.SimpleNamespace(box=jaxcov.black_box(predict)))
    FRAME.assign(label=LABELS).to_csv(data := tmp_path / "d.csv", index=False)
    flags = "generate", "--method=auto", "--model=loans:box", f"--data={data}", "--gradient_linf=0.5"
    flags += "--evaluations=1200", "--batch_size=24", "--shards=1"
    assert cli(*flags, f"--out={tmp_path / 'whole'}")[0] == 0
    last, calls = next(calls) // 3, itertools.count()
    assert cli(*flags, f"--out={tmp_path / 'parts'}")[0] == 130
    assert 0 < jaxcov.load_run(tmp_path / "parts").summary["evaluations"] < 1200
    assert cli(*flags, f"--out={tmp_path / 'parts'}", "--resume")[0] == 0
    whole, parts = ((tmp_path / name / "findings.csv").read_bytes() for name in ("whole", "parts"))
    assert whole == parts and whole.count(b"\n") > 3
