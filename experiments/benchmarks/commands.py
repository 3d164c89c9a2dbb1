"""Every command and its function, on some rows and on ten times as many.

python -m experiments.benchmarks.commands [--jobs=coverage,audit]
"""

import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import app, flags

import jaxcov
from experiments.assets import MNIST
from experiments.benchmarks.harness import begin, fastest, kernel_cache, print_row, spelt
from jaxcov.backends.compiling import make_room
from jaxcov.graph import ops
from jaxcov.graph.graph import GraphBuilder
from jaxcov.graph.module import initial_params

Settings = dict[str, Any]

_SIZES = 300, 3000


def _inception() -> jaxcov.Model:
    """Branches of three kernel sizes, joined by channel. jaxcov was tuned on no such model."""
    net = GraphBuilder((28, 28, 1))

    def conv(name: str, size: int, features: int, source: str, stride: int = 1) -> str:
        op = ops.Conv((size, size), (stride, stride), ((size // 2,) * 2,) * 2, features, (1, 1))
        net.add(name, op, source, activation="swish")
        return name

    conv("stem", 5, 12, net.last, stride=2)
    for block, width in enumerate((8, 16)):
        net.add(source := f"pool{block}", ops.MaxPool((2, 2), (2, 2), ((0, 0), (0, 0))))
        branches = [conv(f"block{block}_{size}", size, width, source) for size in (1, 3, 5)]
        net.add(f"joined{block}", ops.Concatenate(-1), *branches)
    net.add("flatten", ops.Reshape())
    net.add("scores", ops.Dense(10), activation="softmax")
    return jaxcov.Model(net.graph(), initial_params(net.graph(), 0))


class Job(NamedTuple):
    command: str
    function: Callable[..., Any]  # of the model, the data and the settings
    settings: Callable[[int], Settings]  # for so many rows
    model: str = "inception"
    on_run: str | None = None  # the job whose run it takes
    suffix: str | None = ""  # of what it writes, if anything


def _search(method: str, each: int) -> Job:
    function = functools.partial(jaxcov.generate, method)
    return Job("generate", function, lambda rows: {"method": method, "evaluations": each * rows})


def _surveying(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda model, data, criterion, **settings: function(model, data, criterion, **settings)


def _repair(rows: int) -> Settings:
    return {"linf": 25, "rounds": 2, "round_seeds": rows, "test_seeds": rows, "evaluations": 5 * rows}


_PROFILED = {"criterion": ["nc", "kmnc:k=100", "tknc:k=3"]}
JOBS = {
    "train": Job("train", jaxcov.train, lambda _: {"epochs": 2}, suffix=".safetensors"),
    "coverage": Job("coverage", _surveying(jaxcov.measure), lambda n: _PROFILED | {"profile_rows": f"0:{n}"}),
    "prioritize": Job("prioritize", _surveying(jaxcov.prioritize), lambda _: {"criterion": "tknc:k=3"}),
    "auto": _search("auto", 20),
    "deephunter": _search("deephunter", 20),
    "dlfuzz": _search("dlfuzz", 4),
    "replay": Job("replay", jaxcov.replay, lambda _: {}, on_run="auto", suffix=None),
    "report": Job("report", jaxcov.report, lambda _: {"baseline": "none"}, on_run="auto", suffix=".html"),
    "audit": Job("audit", jaxcov.audit, lambda n: {"evaluations": 10 * n, "profile_rows": f"0:{n}"}),
    "mutate": Job("mutate", jaxcov.mutate, lambda _: {"operators": "gf,ws,nai", "mutants": 20}),
    "repair": Job("repair", jaxcov.repair, _repair, suffix=".safetensors"),
    "detect": Job("detect", jaxcov.detect, lambda n: {"profile_rows": f"0:{2 * n}", "k": 3, "m": 10}, "gru"),
}
_CHOSEN = flags.DEFINE_list("jobs", list(JOBS), "Which to run.")


def _seconds(argv: Sequence[str], folder: Path) -> float:
    start = time.perf_counter()
    argv = [sys.executable, "-m", "jaxcov", *argv]
    subprocess.run(argv, env=kernel_cache(folder), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def _timed(name: str, rows: int, folder: Path) -> list[float]:
    """A warm call, and a whole command with an empty cache and then with a warm one."""
    job, numbers = JOBS[name], itertools.count()
    inputs: Settings = {"model": folder / f"{job.model}.safetensors", "data": MNIST}
    settings, run = job.settings(rows), folder / f"{job.on_run}-{rows}-0"
    settings |= {} if job.on_run else {"rows": f"0:{rows}"}

    def out() -> Settings:
        return {} if job.suffix is None else {"out": folder / f"{name}-{rows}-{next(numbers)}{job.suffix}"}

    own = {key: value for key, value in settings.items() if key != "method"}
    warm = fastest(lambda: job.function(*([run] if job.on_run else inputs.values()), **own, **out()), 1)
    argv = [job.command, *([str(run)] if job.on_run else spelt(inputs)), *spelt(settings)]
    return [warm, *(_seconds([*argv, *spelt(out())], folder / f"{name}-{rows}") for _ in range(2))]


def main(argv: Sequence[str]) -> None:
    header = [f"{how}, {rows:,}" for rows in _SIZES for how in ("API", "CLI cold", "CLI warm")]
    begin(argv, _CHOSEN.value, JOBS, ["seconds", *header])
    with tempfile.TemporaryDirectory() as name:
        folder, training = Path(name), {"data": MNIST, "rows": "0:10000", "epochs": 2, "learning_rate": 3e-3}
        for model, start in {"inception": _inception(), "gru": "gru"}.items():
            jaxcov.train(start, **training, out=folder / f"{model}.safetensors")  # type: ignore[arg-type]
        for job in _CHOSEN.value:
            make_room()
            print_row([job, *(f"{each:.2f}" for rows in _SIZES for each in _timed(job, rows, folder))])
        for quick in (["--help"], ["inspect", f"--model={folder}/inception.safetensors"]):
            print_row([quick[0], "", *(f"{_seconds(quick, folder):.2f}" for _ in range(2)), "", "", ""])


if __name__ == "__main__":
    app.run(main)
