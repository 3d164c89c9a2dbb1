"""Twenty kills at random moments, for each engine."""

import os
import signal
import subprocess
import time
import zipfile

import numpy as np
import pytest

import jaxcov
from tests.runs.crashing import SEARCHES, command, killed_and_resumed, saved_case, signalled, tiny_case

pytestmark = pytest.mark.skipif(not os.environ.get("JAXCOV_SLOW"), reason="set JAXCOV_SLOW=1")

DELAYS = np.random.default_rng(0).uniform(0, 0.2, 20)


@pytest.mark.parametrize(
    ("engine", "longer"),
    [
        ("gradient", {"steps": 40, "step": 1, "evaluations": 40_000}),
        ("fuzz", {"evaluations": 30_000}),
        ("auto", {"evaluations": 150_000}),
    ],
)
def test_nothing_is_lost_or_doubled(engine, longer, tmp_path):
    killed_and_resumed(SEARCHES[engine] | longer, tmp_path, DELAYS)


def read_checkpoint(out):
    """Returns the checksums of a checkpoint's arrays, which change when more work is done."""
    if not (out / "checkpoint.npz").exists():
        return []
    with zipfile.ZipFile(out / "checkpoint.npz") as archive:
        return [each.CRC for each in archive.infolist()]


def kill_repeatedly(out, *given):
    """Kills a command after each delay, which counts in turn from its first checkpoint and from new work."""
    argv = command(*given, f"--out={out}", "--resume", "--checkpoint_seconds=0")
    for early, late in DELAYS.reshape(-1, 2):
        assert signalled(argv, out, signal.SIGKILL, early) == -signal.SIGKILL
        before = read_checkpoint(out)
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and read_checkpoint(out) == before:
                time.sleep(0.02)
            time.sleep(late)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert jaxcov.load_run(out).summary["stopped"] == "running"


def read_folder(path):
    """Returns a run's summary without its times, and the names of its files."""
    return jaxcov.load_run(path).summary | {"seconds": None}, sorted(file.name for file in path.rglob("*"))


def test_coverage_is_that_of_an_uninterrupted_pass(tmp_path):
    files, (_, x) = saved_case(tmp_path), tiny_case(1_000_000)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(len(x)) % 3)
    settings = {"model": files["model"], "data": tmp_path / "data.npz", "profile": files["data"]}
    settings |= {"min_accuracy": 0, "batch_size": 2, "shards": 2}
    # Far from full, so that a lost or doubled stretch of rows changes their values.
    criteria = ["kmnc:k=50000", "tknp:k=6", "nlc_rising"]
    flags = (f"--criterion={each}" for each in criteria)
    kill_repeatedly(tmp_path / "broken", "coverage", settings, *flags)
    resumed = jaxcov.measure(**settings, criteria=criteria, out=tmp_path / "broken", resume=True)
    unbroken = jaxcov.measure(**settings, criteria=criteria, out=tmp_path / "unbroken")
    assert resumed == unbroken and resumed.accuracy == unbroken.accuracy
    assert read_folder(tmp_path / "broken") == read_folder(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("rows", "own"),
    [
        (20_000, {"operators": "gf,ws,nai", "mutants": 3000, "batch_size": 8}),
        (2000, {"operators": "le,dm", "mutants": 40, "repeats": 2, "epochs": 60, "fine_tune": True}),
    ],
    ids=["scoring", "retraining"],
)
def test_mutants_are_those_of_an_uninterrupted_run(rows, own, tmp_path):
    model, x = tiny_case(rows + 1000)
    y = np.asarray(model((x / 255 - 0.5) / 0.1)).argmax(axis=1)
    np.savez(tmp_path / "data.npz", x_train=x[:1000], y_train=y[:1000], x_test=x[1000:], y_test=y[1000:])
    settings = saved_case(tmp_path) | {"data": tmp_path / "data.npz", **own}
    kill_repeatedly(tmp_path / "broken", "mutate", settings)
    resumed = jaxcov.mutate(**settings, out=tmp_path / "broken", resume=True)
    unbroken = jaxcov.mutate(**settings, out=tmp_path / "unbroken")
    assert unbroken.mutants["errors"].any()
    np.testing.assert_equal(resumed.mutants, unbroken.mutants)
    assert read_folder(tmp_path / "broken") == read_folder(tmp_path / "unbroken")
