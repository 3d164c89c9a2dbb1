import dataclasses
import json
import os
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import jaxcov
from jaxcov import InputError
from jaxcov.jobs.recorder import Recorder
from tests.toys import threshold_model


@pytest.fixture(scope="module")
def original(digit_models, digits, tmp_path_factory):
    """A run on models and data that exist in memory alone."""
    models = [jaxcov.Model(model.graph, model.params) for model in map(jaxcov.load_model, digit_models)]
    out = tmp_path_factory.mktemp("runs") / "run"
    return jaxcov.generate("deepxplore", models, digits.x, digits.y, rows="30:400", threshold=0.25, out=out)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "moved")


def rewrite_first_part(folder, change):
    path = min((folder / "findings").iterdir())
    part = dict(np.load(path))
    change(part)
    np.savez(path, **part)
    return part


def test_the_summary(original):
    summary = json.loads((original.path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary == original.summary == jaxcov.load_run(original.path).summary
    assert (summary["format"], summary["seeds"], summary["stopped"]) == (1, 370, "finished")
    assert summary["findings"] == summary["failing_seeds"] == len(original.findings["x"]) > 0
    assert (
        sum(summary[key] for key in ("findings", "already_failing", "unconfirmed", "out_of_steps", "stalled"))
        == 370
    )
    assert summary["seconds"]["total"] > summary["seconds"]["compile"] > 0
    assert [(c["model"], c["criterion"], c["total"]) for c in summary["coverage"]] == [
        (0, "nc:t=0.25", 52),
        (1, "nc:t=0.25", 148),
    ]
    assert all(c["value"] == c["covered"] / c["total"] for c in summary["coverage"])
    pairs = {
        (e, g)
        for e, got in zip(original.findings["expected"], original.findings["got"], strict=True)
        for g in got
        if g != e
    }
    assert summary["distinct_faults"] == len(pairs)


def test_the_sheet_shows_seed_finding_and_difference(original, digits):
    sheet = np.asarray(Image.open(original.path / "findings.png"))
    seed, x = digits.x[original.findings["seed_row"][0]], original.findings["x"][0]
    first, second, third = (
        sheet[36 + 7 : 36 + 112 : 14, left + 7 : left + 112 : 14] for left in (10, 132, 254)
    )
    assert np.array_equal(first[..., 0], seed)
    assert np.array_equal(second[..., 0], x)
    assert np.array_equal(third.min(axis=2) < 255, x != seed)


def test_the_flag_file_repeats_the_run(original, cli, tmp_path):
    assert cli("generate", f"--flagfile={original.path / 'flags.txt'}", f"--out={tmp_path / 'again'}")[0] == 0
    again = jaxcov.load_run(tmp_path / "again")
    assert again.summary["coverage"] == original.summary["coverage"]
    for name, column in original.findings.items():
        assert np.array_equal(again.findings[name], column)


def test_a_moved_folder_replays(folder, original):
    assert jaxcov.replay(folder)[:3] == (original.summary["findings"], [], [])


def test_replay_catches_a_false_finding_and_a_broken_constraint(folder, digits, cli):
    def falsify(part):
        part["x"][0] = digits.x[part["seed_row"][0]]
        part["x"][1, 7, 7] ^= 1

    rows = rewrite_first_part(folder, falsify)["seed_row"].tolist()
    result = jaxcov.replay(folder)
    assert (result.ok, result.not_failing[0], result.breaking_constraint) == (False, rows[0], [rows[1]])
    status, out, _ = cli("replay", folder)
    assert status == 1
    assert f"outside the constraint; seed rows: {rows[1]}" in out


def truncate(path):
    path.write_bytes(path.read_bytes()[:200])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: truncate(f / "summary.json"), "summary.json cannot be read"),
        (lambda f: truncate(min((f / "findings").iterdir())), "npz cannot be read"),
        (lambda f: min((f / "findings").iterdir()).unlink(), r"holds \d+ findings, but the run made"),
        (lambda f: rewrite_first_part(f, lambda part: part.pop("seed_row")), "'seed_row' is missing"),
        (
            lambda f: rewrite_first_part(f, lambda part: part["seed_row"].fill(3)),
            "not one of the run's seeds",
        ),
        (
            lambda f: rewrite_first_part(f, lambda part: part.update(x=part["x"][:, 1:])),
            "the findings are uint8",
        ),
        (lambda f: (f / "inputs/model0.safetensors").unlink(), "model0.safetensors: no such file"),
        (
            lambda f: shutil.copy(f / "inputs/model0.safetensors", f / "inputs/model1.safetensors"),
            "not what the run used",
        ),
        (
            lambda f: np.savez(f / "inputs/data.npz", x=np.ones((400, 8, 8), np.uint8)),
            "data.npz is not what the run used",
        ),
        (lambda f: (f / "summary.json").write_text('{"format": 2}'), "format 2; upgrade"),
        (lambda f: (f / "summary.json").unlink(), "not a run folder"),
    ],
)
def test_a_damaged_run_is_an_error(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        jaxcov.replay(folder)


def test_replay_takes_files_that_have_moved(folder, tmp_path):
    inputs = (folder / "inputs").rename(tmp_path / "elsewhere")
    assert jaxcov.replay(folder, models=sorted(inputs.glob("model*")), data=inputs / "data.npz").ok


def test_a_run_is_never_overwritten(folder, digit_models):
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for out in (folder, folder / "summary.json"):
        with pytest.raises(InputError, match="never overwritten"):
            jaxcov.generate("deepxplore", digit_models, "digits", out=out)
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}


def test_ctrl_c_keeps_what_was_found(tmp_path, monkeypatch):
    add, handler, pressed = Recorder.add, signal.getsignal(signal.SIGINT), []

    def add_and_press(recorder, *result):
        add(recorder, *result)
        if not pressed:
            pressed.append(os.kill(os.getpid(), signal.SIGINT))

    monkeypatch.setattr(Recorder, "add", add_and_press)
    models, seeds = [threshold_model([1], 10.5), threshold_model([1], 20.5)], np.full((5000, 1), 8)
    run = jaxcov.generate("deepxplore", models, seeds, step=1, linf=9, target=0, round_size=100, out=tmp_path)
    assert run.summary["stopped"] == "interrupted"
    assert 100 <= run.summary["findings"] == jaxcov.replay(tmp_path).findings < 5000
    assert (tmp_path / "findings.png").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_inputs_edited_in_memory_are_saved_with_the_run(digit_models, digits, tmp_path):
    models = list(map(jaxcov.load_model, digit_models))
    models[1].params["before_softmax"]["bias"] = np.float32(np.arange(10) / 3)
    edited = dataclasses.replace(digits, x=digits.x // 2)
    run = jaxcov.generate("deepxplore", models, edited, rows="5:99", min_accuracy=0, out=tmp_path)
    assert sorted(path.name for path in (tmp_path / "inputs").iterdir()) == [
        "data.npz",
        "data.statistics.npz",
        "model1.safetensors",
    ]
    assert jaxcov.replay(run)[:3] == (run.summary["findings"], [], []) != (0, [], [])


def test_rules_inside_the_data_file_are_hashed_and_move_with_it(tmp_path):
    models, path = [threshold_model([1], 10.5), threshold_model([1], 20.5)], tmp_path / "d.npz"
    np.savez(path, x=[[8.5]], increase_only=[True], increase_or_decrease=[False])
    run = jaxcov.generate("deepxplore", models, path, target=0, out=tmp_path / "run")
    assert jaxcov.replay(run, data=path.rename(tmp_path / "moved.npz"))[:3] == (1, [], [])
    np.savez(path, x=[[8.5]], increase_only=[False], increase_or_decrease=[False])
    with pytest.raises(InputError, match="is not what the run used"):
        jaxcov.replay(run)
