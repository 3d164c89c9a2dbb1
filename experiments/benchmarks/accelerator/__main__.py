"""Checks and times jaxcov on the device that JAX finds, prints tables, and writes one JSON file.

python -m experiments.benchmarks.accelerator                          # on a GPU, all parts within 7.5 minutes
python -m experiments.benchmarks.accelerator --parts=floor            # the device loop's cost on the host
python -m experiments.benchmarks.accelerator --parts=speed --size=10  # beside the yardstick, with peak memory
python -m experiments.benchmarks.accelerator --scale=small            # needs no public files

parity     Logits, coverage and kills of the device loop, beside those of the host loop on the CPU.
replay     Findings of the device loop, replayed by a process that has only the CPU.
speed      Whole warm calls beside the yardstick's best run on the same device, and their peak memory.
floor      Evaluations for each dispatch, and the host's CPU time for each, with a batch size of 1,024. On a
           GPU that time includes XLA's own launching of kernels, and its waiting for each loop's condition.
busy       The share of a long call in which the device works.
precision  One search at each precision.
compiled   The yardstick under torch.compile. By default only on a GPU.

The exit status is 1 if a task fails, or if parity or a replay does not hold.
"""

import functools
import importlib.metadata
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags, logging

import jaxcov
from experiments.benchmarks.accelerator import generated
from experiments.benchmarks.accelerator.parts import PARTS, Setup
from experiments.benchmarks.accelerator.processes import Result, Task, run_tasks, untimed
from experiments.benchmarks.accelerator.tables import format_table
from experiments.benchmarks.workloads import WORKLOADS, Files
from jaxcov.backends.batches import count_cores

_PARTS = flags.DEFINE_list("parts", None, f"Some of {', '.join(PARTS)}.")
_JOBS = flags.DEFINE_list("jobs", None, f"Some of {', '.join(WORKLOADS)}. Each part takes those that it has.")
_SCALE = flags.DEFINE_enum(
    "scale",
    "full",
    ["full", "small"],
    "small runs a job of each part on generated data. Its times mean nothing.",
)
_SIZE = flags.DEFINE_integer(
    "size",
    None,
    "Multiplies the jobs of speed, busy and precision. By default 1 on a CPU, and else 10.",
    lower_bound=1,
)
_REPEATS = flags.DEFINE_integer(
    "repeats", None, "Timed calls of jaxcov. By default 3, or 1 for a larger size on a CPU.", lower_bound=1
)
_TOGETHER = flags.DEFINE_integer(
    "together", None, "Tasks that warm up side by side. By default one for each core.", lower_bound=1
)
_DEADLINE = flags.DEFINE_float(
    "deadline",
    None,
    "Seconds after which the rest is skipped. By default 450, but none on a CPU.",
    lower_bound=0,
)
_OUT = flags.DEFINE_string("out", "accelerator.json", "The JSON file, which is rewritten after every task.")

_ACCELERATOR_SIZE, _ACCELERATOR_SECONDS = 10, 450


def _describe_machine(small_files: Files | None) -> Result:
    """Starts the back end, and so runs in a task."""
    if small_files:
        generated.write_files(small_files)
    device = jax.devices()[0]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "torch")}
    machine = {"platform": device.platform, "device": device.device_kind, "devices": jax.device_count()}
    return machine | {"cores": count_cores(), "jaxcov": jaxcov.__version__, **versions}


def _choose(setup: Setup) -> tuple[list[Task], dict[str, list[str]]]:
    """Returns the tasks, and the missing files of each job that is left out."""
    usual = [name for name in PARTS if name != "compiled" or setup.platform == "gpu"]
    tasks, left_out = [], {}
    for part in (part for name, part in PARTS.items() if name in (_PARTS.value or usual)):
        wanted = _JOBS.value or (part.small_jobs if setup.small else part.jobs)
        for job in (job for job in part.jobs if job in wanted):
            if missing := setup.files.list_missing(WORKLOADS[job].needs):
                left_out[job] = missing
            else:
                tasks += part.list_tasks(setup, job)
    return tasks, left_out


def _record(report: Result, key: Sequence[str], result: Result) -> None:
    entry = functools.reduce(lambda entry, name: entry.setdefault(name, {}), key[:-1], report["parts"])
    entry[key[-1]] = result
    if key[0] == "speed":
        rates = {
            side: entry.get(side, {}).get("rate", 0) for side in ("jaxcov", "yardstick", "compiled_yardstick")
        }
        if (ours := rates.pop("jaxcov")) and any(rates.values()):
            entry["ratio"] = ours / max(rates.values())
    if reason := result.get("error", "it does not hold" if result.get("ok") is False else None):
        report["failed"][" ".join(key)] = reason
    if "skipped" in result:
        report["skipped"][" ".join(key)] = result["skipped"]


def _save(report: Result, started: float) -> None:
    path = Path(_OUT.value)
    path.parent.mkdir(parents=True, exist_ok=True)
    report["seconds"] = time.monotonic() - started
    (partial := path.with_name(f".{path.name}.partial")).write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(path)


def _prepare_forks(scratch: Path) -> None:
    """Sets up and imports what every task's process inherits."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first would take most of a GPU
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(scratch / "kernels"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    for name in ("generate", "measure", "mutate", "replay"):
        getattr(jaxcov, name)


def _run(scratch: Path) -> Result:
    started, small = time.monotonic(), _SCALE.value == "small"
    _prepare_forks(scratch)
    files = generated.name_files(scratch) if small else Files()
    ((_, machine),) = run_tasks([Task((), untimed(_describe_machine, files if small else None))], 1)
    if "error" in machine:
        sys.exit(f"The benchmark could not start: {machine['error']}")
    on_cpu = machine["platform"] == "cpu"
    size = _SIZE.value or (1 if on_cpu or small else _ACCELERATOR_SIZE)
    repeats = _REPEATS.value or (1 if small or (on_cpu and size > 1) else 3)
    seconds = _DEADLINE.value if _DEADLINE.value is not None or on_cpu else _ACCELERATOR_SECONDS
    tasks, left_out = _choose(Setup(files, scratch, machine["platform"], small, size, repeats))
    if not tasks and not left_out:
        raise app.UsageError("none of these parts has any of these jobs", exitcode=2)
    settings = {"scale": _SCALE.value, "size": size, "repeats": repeats, "deadline": seconds}
    report: Result = {"machine": machine, "settings": settings, "finished": False, "left_out": left_out}
    report |= {"skipped": {}, "failed": {}, "parts": {}}
    _save(report, started)
    deadline = started + (math.inf if seconds is None else seconds)
    for task, result in run_tasks(tasks, _TOGETHER.value or count_cores(), deadline):
        _record(report, task.key, result)
        _save(report, started)
        print(f"{report['seconds']:4.0f} s  {' '.join(task.key)}", file=sys.stderr, flush=True)
    report["finished"] = True
    _save(report, started)
    return report


def main(argv: Sequence[str]) -> int:
    if argv[1:]:
        raise app.UsageError(f"unexpected argument {argv[1]!r}", exitcode=2)
    for flag, known in ((_PARTS, list(PARTS)), (_JOBS, list(WORKLOADS))):
        if unknown := [name for name in flag.value or () if name not in known]:
            raise app.UsageError(f"--{flag.name} takes {', '.join(known)}; got {unknown[0]!r}", exitcode=2)
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        report = _run(Path(scratch))
    for part in (part for part in PARTS if part in report["parts"]):
        print(format_table(part, report["parts"][part]), end="\n\n")
    for job, missing in report["left_out"].items():
        print(f"Left out {job}: {missing[0]} does not exist; set JAXCOV_ASSETS")
    for outcome in ("skipped", "failed"):
        for name, reason in report[outcome].items():
            print(f"{outcome.capitalize()} {name}: {reason}")
    print(f"Saved in {_OUT.value}")
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    app.run(main)
