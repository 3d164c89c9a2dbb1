"""What the benchmarks share: processes of their own, timed commands, and a table."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from json import loads
from pathlib import Path
from typing import Any, NamedTuple

from absl import app

import jaxcov
from experiments.assets import ASSETS


class Command(NamedTuple):
    summary: dict[str, Any]
    seconds: float
    peak: float  # memory, in GB


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def fastest(job: Callable[[], object], repeats: int) -> float:
    """Seconds, after a first call that is not timed."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def run_peer(module: str, *arguments: str) -> list[dict[str, Any]]:
    """Runs a module of this package in a process of its own, and returns the JSON lines that it prints."""
    argv, root = [sys.executable, "-m", f"{__package__}.{module}", *arguments], Path(__file__).parents[2]
    printed = subprocess.run(argv, cwd=root, stdout=subprocess.PIPE, check=True).stdout
    return [loads(line) for line in printed.splitlines()]


def yardstick(job: str) -> dict[str, Any]:
    """Returns the yardstick's best run of a job on the CPU."""
    return run_peer("yardstick", f"--jobs={job}")[0]


def spelt(settings: Mapping[str, Any]) -> list[str]:
    """As flags. A list repeats its flag."""
    return [
        f"--{key}={','.join(map(str, each)) if isinstance(each, tuple) else each}"
        for key, value in settings.items()
        for each in (value if isinstance(value, list) else [value])
    ]


def kernel_cache(folder: Path) -> dict[str, str]:
    """An environment whose commands keep their compiled kernels there."""
    return os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "kernels"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def command(name: str, settings: Mapping[str, Any], out: Path) -> Command:
    """Commands with one parent folder share their compiled kernels."""
    argv = [sys.executable, "-m", "jaxcov", name, f"--out={out}", *spelt(settings)]
    start = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=kernel_cache(out.parent)) as process:
        usage = os.wait4(process.pid, 0)[2]
    return Command(jaxcov.load_run(out).summary, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def begin(argv: Sequence[str], jobs: Iterable[str], known: Collection[str], header: Sequence[str]) -> None:
    if unknown := [*argv[1:], *(name for name in jobs if name not in known)]:
        raise app.UsageError(f"unknown job {unknown[0]!r}; --jobs takes {', '.join(known)}", exitcode=2)
    if not ASSETS.is_dir():
        raise app.UsageError(f"{ASSETS} is not a folder; set JAXCOV_ASSETS", exitcode=2)
    print_row(header)
    print("|---" * len(header) + "|")


def run_jobs(argv: Sequence[str], names: Sequence[str], jobs: Mapping[str, Callable[[Path], None]]) -> None:
    """Each gets a folder of its own, and prints rows of a job and its result."""
    begin(argv, names, jobs, ("job", "result"))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](Path(folder))
