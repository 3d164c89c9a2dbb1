"""However a pass of `coverage` ends, resuming it gives what an unbroken one does."""

import signal

import numpy as np
import pytest

import jaxcov
from jaxcov import InputError
from jaxcov.backends import streaming
from jaxcov.store import folder
from jaxcov.store.resuming import RunDirectory
from tests import sequence_toys as toys
from tests.runs.crashing import command, saved_case, signalled, tiny_case

MODEL, X = tiny_case(4000)
SMALL = {"batch_size": 2, "shards": 2}


def outcome(path):
    summary = jaxcov.load_run(path).summary
    return summary | {"seconds": None}, sorted(file.name for file in path.iterdir())


@pytest.fixture
def interrupt(monkeypatch):
    """Sends Ctrl-C at every chance of a checkpoint but that which ends an attempt."""
    keep = RunDirectory.keep

    def keep_and_signal(*given, now):
        keep(*given, now=now)
        if not now:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(streaming, "_HOST_WINDOW_BYTES", 0)
    monkeypatch.setattr(streaming, "_DEVICE_WINDOW_BYTES", 0)
    return lambda: monkeypatch.setattr(RunDirectory, "keep", keep_and_signal)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "x", "criteria", "loop"),
    [
        (MODEL, X, ["kmnc:k=500", "tknp:k=2", "cluster:t=9,layer=hidden", "nlc_rising"], "host"),
        (toys.text_classifier(), toys.texts(900), ["hidden_state", "nlc"], "device"),
    ],
    ids=["ordered", "sorted"],
)
def test_a_pass_that_is_interrupted_again_and_again(model, x, criteria, loop, interrupt, tmp_path):
    settings = {"labels": np.arange(len(x)) % 2, "min_accuracy": 0, "profile": x[:50]}
    unbroken = jaxcov.measure(model, x, criteria, out=tmp_path / "unbroken", loop=loop, **settings, **SMALL)
    interrupt()
    done, out, sizes = [0], tmp_path / "broken", {"loop": loop, **SMALL}
    while True:
        try:
            resumed = jaxcov.measure(model, x, criteria, out=out, resume=True, **settings, **sizes)
            break
        except KeyboardInterrupt:
            summary, sizes = jaxcov.load_run(out).summary, {}  # which it takes from the earlier attempt
            assert summary["stopped"] == "interrupted" and summary["seeds"] > done[-1]
            done.append(summary["seeds"])
    assert len(done) > 1 and outcome(out) == outcome(tmp_path / "unbroken")
    for result in (resumed, jaxcov.measure(model, x, criteria, out=out, resume=True, **settings)):
        assert result == unbroken and vars(result) == vars(unbroken)
    with pytest.raises(InputError, match="was made with other data"):
        jaxcov.measure(model, x[::-1], criteria, out=out, resume=True, **settings)


@pytest.mark.integration
def test_a_process_that_is_killed_and_then_terminated(cli, tmp_path):
    settings = saved_case(tmp_path) | {"criterion": "tknp:k=3", **SMALL}
    np.save(settings["data"], tiny_case(150_000)[1])
    out = tmp_path / "broken"
    argv = command("coverage", settings, f"--out={out}", "--resume", "--checkpoint_seconds=0")
    for number, stopped in ((signal.SIGKILL, "running"), (signal.SIGTERM, "interrupted")):
        assert signalled(argv, out, number, 0) == -number
        assert jaxcov.load_run(out).summary["stopped"] == stopped
    status, text, _ = cli(*argv[3:-1])
    assert status == 0 and "Resuming after" in text
    assert cli(*argv[3:-3], f"--out={tmp_path / 'unbroken'}")[0] == 0
    assert outcome(out) == outcome(tmp_path / "unbroken")


def test_a_profile_that_an_earlier_attempt_saved_is_no_obstacle(tmp_path, monkeypatch):
    settings = {"profile": X[:50], "save_profile": tmp_path / "p", "out": tmp_path / "run", "resume": True}
    write = folder.write_summary

    def fail_at_the_end(path, summary):
        if summary["stopped"] == "finished":
            raise KeyboardInterrupt
        write(path, summary)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "write_summary", fail_at_the_end)
        jaxcov.measure(MODEL, X[:20], "nbc", **settings)
    jaxcov.profile(MODEL, X[:20]).save(tmp_path / "other")
    with pytest.raises(InputError, match="never overwritten"):
        jaxcov.measure(MODEL, X[:20], "nbc", **settings | {"save_profile": tmp_path / "other"})
    assert jaxcov.measure(MODEL, X[:20], "nbc", **settings)[0].total == 54


def test_a_model_that_is_refused_at_the_end_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="of the rows right"):
        labels = np.arange(20) % 3
        jaxcov.measure(MODEL, X[:20], labels=labels, min_accuracy=1, out=tmp_path / "r", checkpoint_seconds=0)
    assert not (tmp_path / "r").exists()
