"""Runs a job of each kind through the command line: python -m tests.backends.jobs FOLDER OUT [FLAGS]

It needs a process of its own, since JAX counts its devices once.
"""

import itertools
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.experimental.multihost_utils
import pytest

import jaxcov
from jaxcov.cli.main import main
from jaxcov.store.resuming import RunDirectory
from tests.runs.crashing import SEARCHES, tiny_case

RESUMED = {"gradient": 1, "fuzz": 5, "mutants": 0}  # after how many chances of a checkpoint each is stopped


def commands(folder):
    inputs = [f"--model={folder}/model.safetensors", f"--data={folder}/x.npy", "--rows=0:700"]
    profile = f"--profile={folder}/x.npy", "--profile_rows=700:1200"

    def criteria(*names):
        return [f"--criterion={name}" for name in names]

    def search(engine, **more):
        return ["generate", *inputs, *(f"--{k}={v}" for k, v in (SEARCHES[engine] | more).items())]

    steps = [f"--model={folder}/lstm.safetensors", f"--data={folder}/x.npy", *profile]
    return {
        "merged": ["coverage", *steps, *criteria("nc:t=0.9", "kmnc:k=500", "nbc", "bscov:k=2,m=30")],
        "ordered": ["coverage", *inputs, *criteria("tknp:k=2", "nlc")],
        "gradient": search("gradient", evaluations=1500, round_size=200),
        "fuzz": search("fuzz", evaluations=1500),
        "auto": search("auto", evaluations=4000),
        "mutants": ["mutate", *inputs, "--operators=gf,afrm", "--mutants=20"],
        "retrained": [
            "mutate",
            f"--model={folder}/model.safetensors",
            f"--data={folder}/labelled.npz",
            *("--operators=dm", "--mutants=4", "--repeats=2", "--ratio=0.3", "--epochs=2", "--fine_tune"),
        ],
    }


def signalled(argv, number, after):
    """The second process alone gets the signal."""
    keep, calls = RunDirectory.keep, itertools.count()

    def signalling(*given, **more):
        keep(*given, **more)
        if next(calls) == after and jax.process_index() == 1:
            signal.raise_signal(number)

    with mock.patch.object(RunDirectory, "keep", signalling):
        return main(argv)


def trouble(folder, own):
    """For two processes, which share `folder` and not `own`. It ends the second."""
    index, (model, x) = jax.process_index(), tiny_case(40)
    for message, more in {"flags": {"seed": index}, "data": {"data": x[index:][:30]}}.items():
        with pytest.raises(jaxcov.InputError, match=f"all processes must have the same {message}"):
            jaxcov.generate(**{"method": "dlfuzz", "models": model, "data": x} | more)
    with pytest.raises(jaxcov.InputError, match="same folder as out="):
        jaxcov.generate("dlfuzz", model, x, out=f"{own}/gradient", resume=True)
    for name, after in RESUMED.items():
        argv = [*commands(folder)[name], f"--out={folder}/resumed/{name}", "--resume"]
        assert signalled(argv, signal.SIGINT, after) == 130
        assert index or Path(folder, "resumed", name, "checkpoint.npz").exists()
        jax.experimental.multihost_utils.sync_global_devices("written")  # as between two starts
        assert main(argv) == 0
    assert signalled([*commands(folder)["fuzz"], f"--out={folder}/terminated"], signal.SIGTERM, 3) == 130


if __name__ == "__main__":
    folder, out, *first = sys.argv[1:]
    for name, argv in commands(folder).items():
        assert main([*argv, f"--out={out}/{name}", *first]) == 0
        first = []  # a process joins the others once
    if jax.process_count() > 1:
        trouble(folder, out)
