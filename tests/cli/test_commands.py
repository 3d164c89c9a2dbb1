import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxcov
from jaxcov.cli.main import COMMANDS
from jaxcov.graph.preprocessing import Preprocessing
from tests.toys import threshold_model


@pytest.fixture
def search(cli, digit_models, tmp_path):
    def run(*flags):
        models = (f"--model={path}" for path in digit_models)
        return cli(
            "generate", "--method=deepxplore", *models, "--data=digits", f"--out={tmp_path / 'run'}", *flags
        )

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert command in cli("--help")[1]
    status, out, _ = cli(command, "--help")
    assert status == 0
    assert out.startswith(f"Usage: jaxcov {command}")


def test_importing_and_the_overview_leave_jax_alone():
    program = "import sys; from jaxcov.cli.main import main; main(['--help']); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_inspect(cli):
    status, out, _ = cli("inspect", "--model=lenet5", "--exclude_layers=pool")
    assert status == 0
    assert re.search(r"block2_conv1 +Conv, relu +14×14×16 +2,416 +16\n", out)
    assert "9 layers, 107,786 weights, 246 neurons" in out


def test_coverage(cli, digit_models):
    (expected,) = jaxcov.measure(digit_models[0], "digits", "nc:t=0.5", rows="0:9")
    status, out, _ = cli(
        "coverage", "--model", digit_models[0], "--data=digits", "--rows=0:9", "--criterion=nc:t=0.5"
    )
    assert status == 0
    assert re.search(f"all layers +{expected.covered}/52", out)


def test_train_reads_preprocessing_from_flags(cli, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.eye(3) * 4.5, y=[0, 1, 1], spread=[1, 2, 4])
    flags = [
        f"--data={tmp_path / 'd.npz'}",
        "--mean=1, 2,3",
        f"--std={tmp_path / 'd.npz'}:spread",
        "--epochs=2",
    ]
    status, out, _ = cli("train", "--model=drebin2", *flags, f"--out={tmp_path / 'm.safetensors'}")
    assert (status, "epoch 2: loss" in out) == (0, True)
    assert jaxcov.load_model(tmp_path / "m.safetensors").preprocessing == Preprocessing(
        1, (1, 2, 3), (1, 2, 4)
    )


def test_generate_prints_accuracy_first_and_a_closing_table(search, cli, tmp_path):
    status, out, err = search("--constraint=LIGHT", "--patch_size=3")
    findings = jaxcov.load_run(tmp_path / "run").summary["findings"]
    assert (status, err) == (0, "")
    assert re.search(
        rf"(?s)Not used.*--patch_size.*clean accuracy.*\nfindings +{findings}\n.*lenet4 +nc:t=0", out
    )
    assert "\x1b" not in out
    assert cli("replay", tmp_path / "run")[:2] == (
        0,
        f"{findings} findings replayed: each still fails and obeys its constraint.\n",
    )


def test_a_run_that_finds_nothing_says_what_it_tried(search, cli, tmp_path):
    status, out, _ = search("--rows=0:3", "--step=0.001", "--steps=2")
    assert status == 0
    assert re.search(
        r"Nothing found. Tried 3 seeds in \d evaluations, with --constraint=occl --step=0.001 --steps=2", out
    )
    assert cli("replay", tmp_path / "run")[0] == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--stepz=3", "Unknown command line flag 'stepz'. Did you mean"),
        ("--epochs=3", "Unknown command line flag 'epochs'"),
        ("--steps=many", "--steps takes a whole number from 1 to 1,000,000, got 'many'"),
        ("--step=-1", "--step takes a number above 0"),
        ("--step=nan", "--step takes a number above 0"),
        ("--step=1e39", "up to 1e15, got '1e39'"),
        ("--linf=0.1", "--linf=0.1 allows no change"),
        (f"--data={'x' * 300}.npz", "File name too long"),
        ("--method=magic", "unknown --method 'magic'"),
        ("--constraint=fog", "unknown --constraint 'fog'"),
        ("--constraint=tabular", "does not suit image data; choose from occl, light, blackout"),
        ("--target=2", "numbered 0 to 1"),
        ("--patch_corner=7,0", "does not fit in images of (8, 8)"),
        ("--data=nowhere.npz", "nowhere.npz: no such file"),
        ("--model=nowhere.h5", "nowhere.h5: no such file"),
        ("--model=notes.txt", "cannot load a model from 'notes.txt'"),
        ("--model=lenet5", "lenet5 takes inputs of shape (28, 28, 1)"),
        ("--split=dev", "unknown split 'dev'"),
        ("--mean=1,2", "--mean has 2 numbers"),
        ("--std=0", "--std takes finite numbers above 0"),
        ("--bgr", "--bgr needs images with 3 channels"),
        ("--divide=1e9", "The likely cause is preprocessing"),
        ("--flagfile=nowhere.txt", "nowhere.txt"),
        ("stray", "unexpected argument 'stray'"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(search, tmp_path, flag, message):
    status, _, err = search(flag)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["fuzz"], "unknown command 'fuzz'"),
        (["replay"], "RUN is missing"),
        (["generate", "--data=digits"], "--model is required"),
        (
            ["generate", "--model=lenet1", "--model=lenet4", "--std=1", "--std=2", "--std=3"],
            "3 times for 2 models",
        ),
        (["train", "--model=lenet1", "--data=digits", "--out=model.h5"], "saved as a .safetensors file"),
    ],
)
def test_other_bad_usage(cli, argv, message):
    status, _, err = cli(*argv)
    assert status == 2
    assert message in err


def test_one_model_or_two_tasks_are_refused(digit_models):
    with pytest.raises(jaxcov.InputError, match="two or more times"):
        jaxcov.generate("deepxplore", digit_models[0], "digits")
    with pytest.raises(jaxcov.InputError, match=r"one task, but lenet1 has 10 outputs.*has 2"):
        jaxcov.generate("deepxplore", [digit_models[0], threshold_model(np.ones(64), 1)], "digits")


def test_a_terminal_gets_a_progress_bar_and_names_stay_text(tmp_path):
    np.save(tmp_path / "x.npy", np.full((50, 1), 8))
    for name, level in (("[bold]a", 10.5), ("b\x1b[31m", 20.5)):
        jaxcov.save_model(threshold_model([1], level), tmp_path / f"{name}.safetensors")
    models = [f"--model={path.name}" for path in tmp_path.glob("*.safetensors")]
    screen, device = pty.openpty()
    command = [sys.executable, "-m", "jaxcov", "generate", *models, "--data=x.npy"]
    subprocess.run(
        command, cwd=tmp_path, stdout=device, env=os.environ | {"TERM": "xterm"}, check=True, timeout=300
    )
    shown = os.read(screen, 2**16).decode()
    assert re.search(r"\d+/50\S* seeds", shown)
    assert "[bold]a" in shown
    assert r"b\x1b[31m" in shown
    assert (tmp_path / "runs/deepxplore/summary.json").exists()


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Out of memory")])
def test_running_out_of_memory_names_the_flags_that_help(cli, monkeypatch, error):
    def run_out(*_):
        raise error

    monkeypatch.setattr("jaxcov.cli.coverage.run", run_out)
    status, _, message = cli("coverage", "--model=lenet1", "--data=digits")
    assert status == 2 and "does not fit in memory; give a smaller --batch_size" in message
