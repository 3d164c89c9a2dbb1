"""Searches that are quick to start and long enough to kill, and what must survive that."""

import os
import signal
import subprocess
import sys
import time

import numpy as np

import jaxcov
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from tests.toys import random_params

SEARCHES = {
    "gradient": {"method": "dlfuzz", "round_size": 24, "steps": 4, "evaluations": 4000, "criterion": "nc"},
    "auto": {"method": "auto", "round_size": 96, "evaluations": 12000, "gradient_linf": 4, "strength": 0.2},
    "fuzz": {
        "method": "deephunter",
        "round_size": 80,
        "evaluations": 6000,
        "criterion": "tknp:k=2",
        "corpus_size": 100,
    },
}


def tiny_case(rows=1200):
    net, rng = GraphBuilder((8, 8, 1)), np.random.default_rng(0)
    net.add("flat", ops.Reshape())
    net.add("hidden", ops.Dense(24), activation="relu")
    net.add("scores", ops.Dense(3, bias=False), activation="softmax")
    model = jaxcov.Model(net.graph(), random_params(net.graph(), rng)).with_preprocessing(mean=0.5, std=0.1)
    return model, rng.integers(256, size=(rows, 8, 8, 1), dtype=np.uint8)


def saved_case(folder):
    """The flags for it."""
    model, x = tiny_case()
    jaxcov.save_model(model, folder / "model.safetensors")
    np.save(folder / "x.npy", x)
    return {"model": folder / "model.safetensors", "data": folder / "x.npy"}


def command(name, settings, *more):
    return [
        sys.executable,
        "-m",
        "jaxcov",
        name,
        *(f"--{key}={value}" for key, value in settings.items()),
        *more,
    ]


def outcome(run):
    """All that a run found and counted, without its times."""
    run = jaxcov.load_run(run)
    summary = {name: value for name, value in run.summary.items() if name not in ("seconds", "device")}
    summary["timeline"] = [point | {"seconds": 0} for point in summary["timeline"]]
    trails = [run.mutations(i) for i in range(len(run.findings["x"]))] if "parent" in run.findings else []
    files = sorted(str(path.relative_to(run.path)) for path in run.path.rglob("*") if path.name != ".lock")
    corpus = dict(np.load(run.path / "corpus.npz")) if "corpus.npz" in files else None
    return summary, run.findings, trails, files, corpus


def assert_same(run, unbroken):
    np.testing.assert_equal(outcome(run), outcome(unbroken))


def signalled(argv, out, number, delay):
    """Sends the signal this long after the attempt's first checkpoint. Returns the exit status."""

    def stamp():
        return next((path.stat().st_mtime_ns for path in out.glob("checkpoint.npz")), None)

    before, quick = (
        stamp(),
        {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
    )
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=os.environ | quick) as process:
        while process.poll() is None and stamp() == before:
            time.sleep(0.002)
        time.sleep(delay)
        process.send_signal(number)
    return process.returncode


def killed_and_resumed(settings, folder, delays, number=signal.SIGKILL):
    settings = saved_case(folder) | settings
    method, model, data = (settings[name] for name in ("method", "model", "data"))
    own = {name: value for name, value in settings.items() if name not in ("method", "model", "data")}
    argv = command("generate", settings, f"--out={folder}/broken", "--resume", "--checkpoint_seconds=0")
    for delay in delays:
        assert signalled(argv, folder / "broken", number, delay) == -number
        stopped = jaxcov.load_run(folder / "broken").summary["stopped"]
        assert stopped == ("running" if number == signal.SIGKILL else "interrupted")
    run = jaxcov.generate(method, model, data, out=folder / "broken", resume=True, **own)
    assert run.summary["findings"] > 20
    jaxcov.generate(method, model, data, out=folder / "unbroken", **own)
    assert_same(folder / "broken", folder / "unbroken")
