"""A mutation run's mutants are exported, made again and put to other data."""

import csv
import json
import shutil

import numpy as np
import pytest

import jaxcov
from jaxcov.core.errors import InputError
from tests.runs.mutate.cases import ECHO, X, Y
from tests.toys import dense_model


@pytest.mark.integration
def test_the_command_repeats_reuses_and_exports(reduced, cli, digit_models, digits, tmp_path):
    assert cli("mutate", f"--flagfile={reduced.path}/flags.txt", f"--out={tmp_path}/again")[0] == 0
    np.testing.assert_equal(jaxcov.load_run(tmp_path / "again").mutants, reduced.mutants)

    status, said, _ = cli(
        "mutate",
        f"--model={digit_models[1]}",
        "--data=digits",
        f"--reuse={reduced.path}",
        f"--out={tmp_path}/few",
    )
    few = jaxcov.load_run(tmp_path / "few").summary
    assert status == 0 and few["mutants"] == reduced.summary["kept"] and "Mutation score" in said
    assert few["mutation_score"] == pytest.approx(reduced.summary["reduction"]["mutation_score"])
    assert (
        cli("mutate", f"--flagfile={tmp_path}/few/flags.txt", f"--out={tmp_path}/fewer", "--rows=0:50")[0]
        == 0
    )
    assert jaxcov.load_run(tmp_path / "fewer").summary["mutation_score"] < few["mutation_score"]

    name, file = reduced.mutants["name"][-1], tmp_path / "mutant.safetensors"
    assert cli("export", reduced.path, f"--mutant={name.upper()}", f"--out={file}")[0] == 0
    assert jaxcov.measure(file, digits).accuracy == pytest.approx(reduced.mutants["accuracy"][-1])
    for argv, message in [
        (
            ["export", reduced.path, "--mutant=gf-999", f"--out={tmp_path}/no.safetensors"],
            "no mutant 'gf-999'",
        ),
        (["export", reduced.path, f"--mutant={name}", f"--out={file}"], "never overwritten"),
        (["export", reduced.path, f"--out={tmp_path}/no"], "--mutant=NAME"),
        (
            ["mutate", f"--model={digit_models[0]}", "--data=digits", f"--reuse={reduced.path}"],
            "another model",
        ),
        (
            ["mutate", f"--model={digit_models[1]}", "--data=digits", f"--reuse={reduced.path}", "--sigma=1"],
            "leave out --sigma",
        ),
    ]:
        status, _, error = cli(*argv)
        assert status == 2 and message in error


@pytest.mark.integration
def test_a_recipe_that_gives_another_mutant_is_refused(reduced, tmp_path):
    folder = shutil.copytree(reduced.path, tmp_path / "copy")
    edited = reduced.summary | {"settings": reduced.summary["settings"] | {"seed": 1}}
    (folder / "summary.json").write_text(json.dumps(edited))
    with pytest.raises(InputError, match="gf-0 is not the mutant that the run made"):
        jaxcov.load_mutant(folder, "gf-0")
    (folder / "mutants.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="damaged"):
        jaxcov.load_mutant(folder, "gf-0")


def test_reuse_needs_the_same_layers_and_preprocessing(tmp_path):
    jaxcov.mutate(ECHO, X, operators="gf", mutants=3, std=2, out=tmp_path)
    with pytest.raises(InputError, match="another std="):
        jaxcov.mutate(ECHO, X, reuse=tmp_path)
    with pytest.raises(InputError, match="another model"):
        jaxcov.mutate(
            dense_model((np.eye(2), [0, 0], "tanh"), (np.eye(2), [0, 0], "softmax")), X, std=2, reuse=tmp_path
        )


def test_reuse_keeps_the_classes_names_and_order(tmp_path):
    np.savez(data := tmp_path / "x.npz", x=X, y=np.array(["dog", "cat"])[Y])
    first = jaxcov.mutate(ECHO, data, operators="neb", max_error=1, class_names="dog,cat", out=tmp_path / "a")
    assert jaxcov.mutate(ECHO, data, reuse=first).summary["classes"] == first.summary["classes"]
    unsaved = jaxcov.mutate(ECHO, X, Y, operators="neb", max_error=1, class_names="dog,cat")
    assert jaxcov.mutate(ECHO, X, Y, reuse=unsaved).summary["classes"] == first.summary["classes"]
    with (tmp_path / "a/mutants.csv").open() as file:
        errors = {row["change"]: (row["errors_dog"], row["errors_cat"]) for row in csv.DictReader(file)}
    assert errors == {"blocks d0[0]": ("2", "0"), "blocks d0[1]": ("0", "3")}


def test_resuming_needs_the_same_reused_mutants(tmp_path):
    jaxcov.mutate(ECHO, X, operators="gf", mutants=3, out=tmp_path / "a")
    jaxcov.mutate(ECHO, X, reuse=tmp_path / "a", out=tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    jaxcov.mutate(ECHO, X, operators="gf", mutants=4, out=tmp_path / "a")
    with pytest.raises(InputError, match="another reuse="):
        jaxcov.mutate(ECHO, X, reuse=tmp_path / "a", out=tmp_path / "b", resume=True)


def test_a_regression_s_gap_follows_its_outputs_and_stays_when_reused(capsys):
    model, x = dense_model(([[100.0]], [0], "linear")), np.float32([[-1], [1]] * 10)
    model = model.changed(task="regression")
    run = jaxcov.mutate(model, x, operators="gf", sigma=20, mutants=20, max_error=1, keep=0.5, verbose=True)
    moved = np.array([jaxcov.load_mutant(run, name)(x[:1])[0, 0] + 100 for name in run.mutants["name"]])
    assert (
        run.summary["settings"]["max_gap"] == 20
        and 0 < run.summary["mutation_score"] == (abs(moved) > 20).mean()
    )
    assert "Not used by this method on this data: keep=" in capsys.readouterr().out
    assert jaxcov.mutate(model, x / 2, reuse=run).summary["mutation_score"] == (abs(moved) > 40).mean()
    with pytest.raises(InputError, match="give max_gap="):
        jaxcov.mutate(model, x[:1])
