"""Several devices, and several processes, against one device."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcov
from jaxcov.backends import batches, compiling
from jaxcov.cli.main import main
from tests.backends.jobs import RESUMED, commands
from tests.runs.crashing import outcome, saved_case, tiny_case
from tests.sequence_toys import row_classifier


def started(folder, out, devices, *flags):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    argv = [sys.executable, "-m", "tests.backends.jobs", folder, out, *flags]
    return subprocess.Popen(
        argv, env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    saved_case(folder)
    model, x = tiny_case(400)
    y = np.asarray(model((x / 255 - 0.5) / 0.1).argmax(axis=1))
    np.savez(folder / "labelled.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    jaxcov.save_model(row_classifier(classes=3), folder / "lstm.safetensors")
    for name, argv in commands(folder).items():
        assert main([*argv, f"--out={folder}/alone/{name}"]) == 0
    return folder


def assert_as_alone(folder, out, devices, processes, names=None):
    for name in names or commands(folder):
        ours, theirs = (jaxcov.load_run(each / name) for each in (out, folder / "alone"))
        assert (ours.summary["device"]["count"], ours.summary["device"]["processes"]) == (devices, processes)
        assert ours.summary["coverage"] == theirs.summary["coverage"], name
        assert all(result["covered"] for result in ours.summary["coverage"])
        if "timeline" in ours.summary:
            assert ours.summary["findings"] > 20
            found, alone = outcome(ours.path), outcome(theirs.path)
            assert (found[0]["settings"].pop("loop"), alone[0]["settings"].pop("loop")) == ("device", "host")
            np.testing.assert_equal(found, alone)
        if "mutants" in ours.summary:
            np.testing.assert_equal(ours.mutants, theirs.mutants)


@pytest.mark.integration
def test_four_devices(alone, tmp_path):
    with started(alone, tmp_path, 4) as process:
        process.communicate(timeout=600)
    assert process.returncode == 0
    assert_as_alone(alone, tmp_path, 4, 1)


@pytest.mark.integration
def test_two_processes_of_which_the_first_alone_writes_and_the_second_is_stopped(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"
    processes = [
        started(alone, tmp_path / str(index), 1, *flags, f"--process_index={index}") for index in (0, 1)
    ]
    try:
        said = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, -signal.SIGTERM]
    assert "Saved in" in said[0] and "Data:" not in said[1] and not (tmp_path / "1").exists()
    assert_as_alone(alone, tmp_path / "0", 2, 2)
    assert said[0].count("Resuming with") == 2
    assert_as_alone(alone, alone / "resumed", 2, 2, RESUMED)
    assert jaxcov.load_run(alone / "terminated").summary["stopped"] == "interrupted"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator=127.0.0.1:1234"], "together"),
        (["--coordinator=here", "--processes=2", "--process_index=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1234", "--processes=2", "--process_index=2"], "below --processes=2"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(cli, flags, message):
    status, _, error = cli("coverage", "--model=lenet1", "--data=digits", *flags)
    assert status == 2 and message in error


def test_a_port_in_use_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--coordinator=127.0.0.1:{taken.getsockname()[1]}", "--processes=2", "--process_index=0"
        status, _, error = cli("coverage", "--model=lenet1", "--data=digits", *flags)
    assert status == 2 and "cannot listen" in error and "in use" in error


def test_kernels_are_dropped_before_their_memory_maps_run_out(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(limit))
    monkeypatch.setattr(Path, "read_bytes", lambda _: b"a map\n" * 600)
    for limit in ("2000", "1000"):
        monkeypatch.setattr(Path, "read_text", lambda _, limit=limit: limit)
        compiling.make_room()
    assert cleared == ["1000"]


def test_batches_fit_an_accelerator_s_memory(monkeypatch):
    def count(gigabytes):
        device = type("Device", (), {"memory_stats": lambda _: {"bytes_limit": gigabytes * 2**30}})()
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        return batches.accelerator_batch_size(2**22, 2**25)  # 256 MiB for an input, and 384 for the weights

    assert [count(gigabytes) for gigabytes in (0.25, 2, 8, 64)] == [1, 4, 16, 128]
