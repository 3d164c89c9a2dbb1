"""However a run ends, resuming it gives what an unbroken one does."""

import dataclasses
import errno
import itertools
import json
import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import jaxcov
from jaxcov.core import signals
from jaxcov.core.errors import InputError
from jaxcov.jobs.recorder import Recorder
from jaxcov.store.resuming import RunDirectory
from tests.runs.crashing import SEARCHES, assert_same, killed_and_resumed, tiny_case
from tests.sequence_toys import (
    LETTERS,
    row_classifier,
    spell_checker,
    text_classifier,
    texts,
)
from tests.tiers import in_tiers

MODEL, X = tiny_case(300)


def search(out, settings, model=MODEL, x=X, **more):
    return jaxcov.generate(**{"models": model, "data": x, "out": out} | settings | more)


def disk_full_after(monkeypatch, writes):
    """Every file is put in place by a rename."""
    count, replace = itertools.count(), Path.replace

    def failing(path, target):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)


CASES = {
    "gradient": (SEARCHES["gradient"] | {"evaluations": 900}, MODEL, X),
    "fuzz": (SEARCHES["fuzz"] | {"evaluations": 700, "save_corpus": True}, MODEL, X[:30]),
    "auto": (SEARCHES["auto"] | {"evaluations": 3000, "round_size": 16}, MODEL, X[:100]),
    "genetic": (
        {
            "method": "testrnn",
            "evaluations": 600,
            "round_size": 80,
            "profile": X[:40, ..., 0],
            "save_corpus": True,
        },
        row_classifier(),
        X[:20, ..., 0],
    ),
    "sequences": (
        {"method": "rnntest", "round_size": 8, "oracle": "label"},
        spell_checker(),
        texts(60, 12, LETTERS),
    ),
}


@pytest.mark.parametrize("case", in_tiers(CASES))
def test_a_disk_that_fills_up_again_and_again(case, tmp_path, monkeypatch):
    settings, *inputs = CASES[case]
    assert search(tmp_path / "unbroken", settings, *inputs).summary["findings"]
    resumed, restore = [], Recorder.restore
    monkeypatch.setattr(Recorder, "restore", lambda *given: resumed.append(restore(*given)))
    for writes in [*(range(8) if case == "gradient" else ()), 8, 9, 10, 11, math.inf]:
        with monkeypatch.context() as patch:
            disk_full_after(patch, writes)
            try:
                search(tmp_path / "broken", settings, *inputs, resume=True, checkpoint_seconds=0)
                break
            except InputError as error:
                assert "No space left" in str(error)
        if (tmp_path / "broken/summary.json").exists():
            run = jaxcov.load_run(tmp_path / "broken")
            assert sum(len(part["x"]) for part in run.parts()) >= run.summary["findings"]
    assert len(resumed) > 2
    assert_same(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_fills_up_within_a_checkpoint_or_a_picture(tmp_path, monkeypatch):
    (settings, *inputs), out, keep = CASES["fuzz"], tmp_path / "broken", RunDirectory.keep
    search(tmp_path / "unbroken", settings, *inputs)
    for name in ("checkpoint.npz", "corpus.npz", "findings.png", "progress.png"):
        partial = out / f".{name}.{os.getpid()}.partial"

        def keep_and_fill(*given, partial=partial, **more):
            keep(*given, **more)
            if not partial.is_symlink():
                partial.symlink_to("/dev/full")

        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match=f"{name}: No space.*resume=True"),
        ):
            patch.setattr(RunDirectory, "keep", keep_and_fill)
            search(out, settings, *inputs, resume=True, checkpoint_seconds=0)
        assert (out / "checkpoint.npz").exists() and jaxcov.load_run(out).summary["stopped"] == "running"
    search(out, settings, *inputs, resume=True)
    assert_same(out, tmp_path / "unbroken")


def test_sigterm_does_not_hide_a_failed_checkpoint(monkeypatch, capsys):
    monkeypatch.setattr(signal, "raise_signal", (raised := []).append)
    with pytest.raises(InputError), signals.defer_signals():
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        raise InputError("no space")
    assert raised == [signal.SIGTERM] and capsys.readouterr().err == "jaxcov: no space\n"


@pytest.mark.integration
@pytest.mark.parametrize(
    ("engine", "number"), [("gradient", signal.SIGKILL), ("fuzz", signal.SIGKILL), ("fuzz", signal.SIGTERM)]
)
def test_a_process_that_is_killed(engine, number, tmp_path):
    killed_and_resumed(SEARCHES[engine], tmp_path, [0.1], number)


def pressing_ctrl_c(monkeypatch, then=lambda: None):
    """During the first round."""
    add, rounds = Recorder.add, itertools.count()

    def add_and_press(recorder, *result):
        add(recorder, *result)
        if next(rounds) == 0:
            then()
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Recorder, "add", add_and_press)


@pytest.mark.integration
def test_ctrl_c_then_the_flag_file_and_then_nothing_more(tmp_path, monkeypatch, cli):
    settings, out = CASES["gradient"][0], tmp_path / "broken"
    search(tmp_path / "unbroken", settings)
    pressing_ctrl_c(monkeypatch)
    assert search(out, settings).summary["stopped"] == "interrupted"
    with pytest.raises(InputError, match="or resume=True to carry it on"):
        search(out, settings)
    for said in ("Resuming with", "ended already"):
        status, printed, error = cli("generate", f"--flagfile={out}/flags.txt", f"--out={out}", "--resume")
        assert (status, error) == (0, "") and said in printed
        assert_same(out, tmp_path / "unbroken")


def test_other_inputs_and_a_second_writer_are_refused(tmp_path, monkeypatch):
    settings = CASES["fuzz"][0] | {
        "criterion": "nbc",
        "profile": X,
        "min_accuracy": 0,
        "labels": np.zeros(300, int),
    }

    def second_writer():
        with pytest.raises(InputError, match="another process is writing"):
            search(tmp_path, settings, resume=True)

    pressing_ctrl_c(monkeypatch, second_writer)
    search(tmp_path, settings)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    other = MODEL.changed(params={**MODEL.params, "scores": {"kernel": -MODEL.params["scores"]["kernel"]}})
    nodes = (
        dataclasses.replace(n, activation="tanh") if n.name == "hidden" else n for n in MODEL.graph.nodes
    )
    rewired = MODEL.changed(graph=dataclasses.replace(MODEL.graph, nodes=tuple(nodes)))
    for more, message in [
        ({"model": rewired}, "another model"),
        ({"seed": 1}, "seed=0"),
        ({"evaluations": 701}, "evaluations=700"),
        ({"seconds": 5}, "no seconds="),
        ({"method": "random"}, "method='deephunter'"),
        ({"model": other}, "another model"),
        ({"std": 0.2}, "another std="),
        ({"x": X[::-1]}, "other data"),
        ({"labels": np.ones(300, int)}, "other labels"),
        ({"profile": X[1:]}, "another profile="),
    ]:
        with pytest.raises(InputError, match=f"was made with {message}"):
            search(tmp_path, settings, resume=True, **more)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    (tmp_path / "checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"damaged.*Delete it"):
        search(tmp_path, settings, resume=True)
    summary = jaxcov.load_run(tmp_path).summary
    summary["device"] |= {"backend": "gpu", "kind": "A100", "count": 4}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="on gpu; resume it there"):
        search(tmp_path, settings, resume=True)


@pytest.mark.integration
def test_synonyms_may_move_but_not_change(tmp_path):
    settings, inputs = {"method": "deephunter", "evaluations": 40}, (text_classifier(), texts(8))
    (file := tmp_path / "a.txt").write_text("good, fine\n")
    first = search(tmp_path / "run", settings, *inputs, synonyms=file)
    (moved := tmp_path / "b.txt").write_text(file.read_text())
    assert search(tmp_path / "run", settings, *inputs, synonyms=moved, resume=True).summary == first.summary
    file.write_text("bad, dull\n")
    with pytest.raises(InputError, match="another synonyms="):
        search(tmp_path / "run", settings, *inputs, synonyms=file, resume=True)


def test_resuming_touches_no_folder_that_is_not_a_search(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        search(tmp_path, SEARCHES["fuzz"], resume=True)
    (tmp_path / "findings").mkdir()
    (tmp_path / "inputs").mkdir()
    with pytest.raises(InputError, match="never overwritten"):
        search(tmp_path, SEARCHES["fuzz"], resume=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["findings", "inputs", "notes.txt"]
    with pytest.raises(InputError, match="needs the run's folder"):
        search(None, SEARCHES["fuzz"], resume=True)
